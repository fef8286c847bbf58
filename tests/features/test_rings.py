"""Ring covariates against a brute-force evaluation of their definition."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from smokecal.configs.errors import InputError
from smokecal.features import COVARIATE_NAMES, compute_cell_covariates, ring_covariates
from smokecal.features.rings import difference_ring_means


def build_field(values, lat0=45.0, lon0=-122.0, dlat=0.04, dlon=0.04):
    hours, rows, columns = values.shape
    coords = {"time": np.arange(hours), "lat": lat0 + dlat * np.arange(rows), "lon": lon0 + dlon * np.arange(columns)}
    return xr.DataArray(values, coords, ("time", "lat", "lon"))


def compute_by_brute_force(field, rows, columns):
    """Return (time, cell, 11) by the definition, with distances from the chords between unit vectors."""
    lat, lon = np.meshgrid(np.radians(field.lat), np.radians(field.lon), indexing="ij")
    unit = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)
    z = field.values.astype(float)
    out = np.empty((len(z), len(rows), 11))
    for i, (row, column) in enumerate(zip(rows, columns, strict=True)):
        distance = 2 * 6371.0088 * np.arcsin(np.minimum(np.linalg.norm(unit - unit[row, column], axis=-1) / 2, 1))
        is_other = distance > 1e-6
        is_finite = np.isfinite(z[:, is_other])
        values = np.nan_to_num(z[:, is_other])
        previous = z[:, row, column]
        out[:, i, 0] = previous
        for k, radius in enumerate((10, 20, 30, 40, 50)):
            weight = np.exp(-distance[is_other] / radius)
            total = is_finite @ weight
            mean = np.divide(values @ weight, total, out=z[:, row, column].copy(), where=total > 0)
            out[:, i, 2 * k + 1] = mean - previous
            out[:, i, 2 * k + 2] = (values * weight).max(axis=1, initial=0)
            previous = mean
    out[np.isnan(out[..., 0])] = np.nan
    return out


def assert_matches_definition(field, cells=None):
    rows, columns = np.indices(field.shape[1:]).reshape(2, -1) if cells is None else cells
    expected = compute_by_brute_force(field, rows, columns)
    np.testing.assert_allclose(ring_covariates(field).values[:, :, rows, columns].transpose(1, 2, 0), expected, 0, 5e-5)
    expected[..., 1::2] = expected[..., :1] + expected[..., 1::2].cumsum(axis=-1)
    for subset in (slice(None), slice(None, None, 7)):  # dense and sparse targets use different algorithms
        np.testing.assert_allclose(
            compute_cell_covariates(field, rows[subset], columns[subset]), expected[:, subset], 0, 5e-5
        )


def simulate_fields(rng, shape):
    """Return seven hours: noise, isolated cells, plumes, one corner cell, a constant, a cone, and zeros."""
    isolated = rng.uniform(0, 9, shape) * (rng.random(shape) < 0.01)
    corner = np.zeros(shape)
    corner[0, -1] = 9
    cone = 8 * np.exp(-np.hypot(*np.indices(shape)) * rng.uniform(0.05, 0.4))
    plumes = np.log1p(300 * gaussian_filter(isolated, 2.5))
    return np.stack([rng.uniform(0, 9, shape), isolated, plumes, corner, np.full(shape, 7.0), cone, np.zeros(shape)])


@pytest.mark.slow
def test_every_cell_matches_the_definition():
    assert_matches_definition(build_field(simulate_fields(np.random.default_rng(0), (37, 53))))


@pytest.mark.slow
def test_far_plumes_on_a_large_grid_match_the_definition():
    rng = np.random.default_rng(1)
    values = simulate_fields(rng, (230, 420))[1:4]
    values[:2, 60:, :] = values[:2, :, 90:] = 0
    rows = np.r_[0, 0, 229, 229, rng.integers(0, 230, 36)]
    columns = np.r_[0, 419, 0, 419, rng.integers(0, 420, 36)]
    assert_matches_definition(build_field(values, lat0=39.75), (rows, columns))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 22), st.integers(1, 22)),
    lat0=st.floats(-66, 66),
    dlat=st.sampled_from([0.005, 0.04, -0.04, 0.09, -0.25, 1.0]),
    dlon=st.sampled_from([0.01, 0.04, -0.04, 0.15, 1.0]),
    gaps=st.sampled_from([0, 0, 0.1, 0.95]),
)
def test_any_grid_matches_the_definition(seed, shape, lat0, dlat, dlon, gaps):
    rng = np.random.default_rng(seed)
    values = simulate_fields(rng, shape)
    values[rng.random(values.shape) < gaps] = np.nan
    assert_matches_definition(build_field(values, lat0, 179.0, dlat, dlon))


def test_differencing_accepts_any_subset_and_order_of_covariates():
    means = xr.DataArray(
        [[9.0, 5, 7, 1]], {"covariate": ["mean_20", "max_10", "mean_10", "forecast"]}, ("place", "covariate")
    )
    np.testing.assert_array_equal(difference_ring_means(means), [[2, 5, 6, 1]])


def test_a_circumpolar_band_wraps_in_longitude():
    assert_matches_definition(build_field(simulate_fields(np.random.default_rng(2), (6, 120)), 86.0, 0.0, 0.5, 3.0))


def test_missing_cells_get_no_weight_and_stay_nan():
    values = np.full((2, 20, 30), 5.0)
    values[0, :, 12:] = values[1] = np.nan
    result = ring_covariates(build_field(values)).values
    np.testing.assert_allclose(result[1::2, 0, :, :12], 0, atol=2e-5)
    assert np.isnan(result[:, 0, :, 12:]).all()
    assert np.isnan(result[:, 1]).all()


def test_clean_air_far_from_smoke_is_exactly_zero():
    values = np.zeros((2, 12, 500))
    values[0, 3:8, :10] = 6
    result = ring_covariates(build_field(values)).values
    assert not result[:, 0, :, 400:].any()
    assert not result[:, 1].any()


@pytest.mark.parametrize("chunks", [{"time": 1}, {"time": 3, "lat": 7, "lon": 11}])
def test_a_chunked_field_stays_lazy_and_matches_the_eager_result(chunks):
    field = build_field(simulate_fields(np.random.default_rng(3), (20, 30)))
    lazy = ring_covariates(field.chunk(chunks).transpose("lon", "time", "lat"))
    assert lazy.chunks is not None
    assert list(lazy.covariate) == list(COVARIATE_NAMES)
    xr.testing.assert_allclose(lazy.compute(), ring_covariates(field), atol=1e-6)
    np.testing.assert_array_equal(
        compute_cell_covariates(field.chunk(chunks), [3], [4]), compute_cell_covariates(field, [3], [4])
    )


def test_a_window_counts_the_cells_outside_it():
    field = build_field(simulate_fields(np.random.default_rng(4), (30, 700))[:3])
    window = ring_covariates(field, (slice(5, 19), slice(340, 361)))
    xr.testing.assert_allclose(window, ring_covariates(field)[:, :, 5:19, 340:361], rtol=0, atol=2e-5)


def test_invalid_grids_are_rejected():
    field = build_field(np.ones((1, 3, 3)))
    with pytest.raises(InputError, match="evenly spaced"):
        ring_covariates(field.assign_coords(lat=[45, 45.1, 45.5]))
    with pytest.raises(InputError, match="time, lat and lon"):
        ring_covariates(field.rename(lat="y"))
    assert compute_cell_covariates(field, [], []).shape == (1, 0, 11)


@pytest.mark.slow
def test_importing_the_names_loads_neither_numba_nor_dask():
    code = "import sys; from smokecal.features import COVARIATE_NAMES; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numba", "dask", "xarray"} & set(loaded)
