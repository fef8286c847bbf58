"""Terrain covariates against known elevations."""

import numpy as np
import pytest

from smokecal.features.static_covariates import compute_terrain

WASHINGTON = 47.0, -120.0


def get_terrain(latitude, longitude, center=WASHINGTON):
    return compute_terrain(np.atleast_1d(latitude), np.atleast_1d(longitude), center)


@pytest.mark.parametrize(
    ("latitude", "longitude", "upland", "valley"),
    [
        pytest.param(47.6, -120.66, (0.8, 1.2), (0.2, 0.8), id="Leavenworth"),
        pytest.param(46.85, -121.76, (0.6, 1.0), (-0.2, -0.2), id="Mount Rainier"),
        pytest.param(39.3, -101.0, (0.85, 1.05), (-0.06, 0.06), id="the plains of Kansas"),
        pytest.param(31.5, 88.0, (4.6, 5.3), (-0.2, 0.5), id="Tibet"),
        pytest.param(-40.0, -140.0, (0, 0), (0, 0), id="the open sea"),
    ],
)
def test_known_locations_have_their_expected_terrain(latitude, longitude, upland, valley):
    terrain = get_terrain(latitude, longitude, (latitude, longitude))
    assert upland[0] <= terrain.upland_km[0] <= upland[1]
    assert valley[0] <= terrain.valley_km[0] <= valley[1]


def test_a_location_is_independent_of_its_batch():
    latitude, longitude = np.random.default_rng(0).uniform([40, -125], [55, -105], (12, 2)).T
    individual = np.hstack([get_terrain(*location) for location in zip(latitude, longitude, strict=True)])
    np.testing.assert_allclose(individual, get_terrain(latitude, longitude), atol=1e-9)


def test_terrain_is_continuous_at_the_antimeridian_and_finite_at_the_poles():
    upland_km = get_terrain([67.0] * 3, [179.999, -179.999, 180.001], (67.0, 179.0)).upland_km
    assert upland_km == pytest.approx(upland_km[0], abs=1e-3) and upland_km[0] > 0.2
    assert np.isfinite(get_terrain([90.0, -90.0], [0.0, 0.0], (89.0, 0.0))).all()
