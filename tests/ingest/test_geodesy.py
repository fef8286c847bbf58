"""Spherical geodesy, against PROJ."""

import numpy as np
from pyproj import Geod

from smokecal.ingest.common.geodesy import EARTH_RADIUS_KM, compute_distance_km, find_nearest_neighbors

SPHERE = Geod(a=EARTH_RADIUS_KM, b=EARTH_RADIUS_KM)


def test_distances_and_nearest_neighbors_match_proj():
    rng = np.random.default_rng(0)
    latitude = rng.uniform(-90, 90, 40)
    longitude = rng.uniform(-180, 180, 40)
    lat0, lat1 = np.meshgrid(latitude, latitude)
    lon0, lon1 = np.meshgrid(longitude, longitude)
    expected = SPHERE.inv(lon0, lat0, lon1, lat1)[2]
    np.testing.assert_allclose(compute_distance_km(lat0, lon0, lat1, lon1), expected, atol=1e-6)
    np.testing.assert_array_equal(find_nearest_neighbors(latitude, longitude, 5)[1], expected.argsort(axis=1)[:, :5])
