"""Distances and neighbor searches on a spherical Earth. Coordinates are in degrees, distances in km."""

import math

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.spatial import KDTree

lazy from smokecal.configs.settings import RegionSettings

EARTH_RADIUS_KM = 6371.0088
KM_PER_DEGREE = math.radians(EARTH_RADIUS_KM)  # along a meridian


def compute_distance_km(lat0: ArrayLike, lon0: ArrayLike, lat1: ArrayLike, lon1: ArrayLike) -> np.ndarray:
    """Return the great-circle distance between two sets of points. The arguments broadcast.

    d = 2 R asin(sqrt(sin^2((lat1 - lat0) / 2) + cos(lat0) cos(lat1) sin^2((lon1 - lon0) / 2)))
    """
    phi0, lambda0, phi1, lambda1 = (np.radians(np.asarray(angle, float)) for angle in (lat0, lon0, lat1, lon1))
    haversine = np.sin((phi1 - phi0) / 2) ** 2 + np.cos(phi0) * np.cos(phi1) * np.sin((lambda1 - lambda0) / 2) ** 2
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.minimum(haversine, 1)))


def to_unit_vectors(latitude: ArrayLike, longitude: ArrayLike) -> np.ndarray:
    """Return (point, 3) unit vectors. The axes point to (0N, 0E), (0N, 90E) and the north pole."""
    phi = np.radians(np.asarray(latitude, float))
    lambda_ = np.radians(np.asarray(longitude, float))
    return np.column_stack([np.cos(phi) * np.cos(lambda_), np.cos(phi) * np.sin(lambda_), np.sin(phi)])


def to_cartesian_km(latitude: ArrayLike, longitude: ArrayLike) -> np.ndarray:
    """Return (point, 3) Earth-centered coordinates in km, on the axes of `to_unit_vectors`."""
    return EARTH_RADIUS_KM * to_unit_vectors(latitude, longitude)


def find_nearest_neighbors(latitude: ArrayLike, longitude: ArrayLike, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `(chord_km, indices)` of each point's `count` nearest points, itself included, nearest first.

    Both arrays have the shape (point, min(count, number of points)).
    """
    points = to_cartesian_km(latitude, longitude)
    return KDTree(points).query(points, list(range(1, min(count, len(points)) + 1)))


def is_near_region(latitude: np.ndarray, longitude: np.ndarray, region: RegionSettings) -> np.ndarray:
    """Return a mask of the points within `region.buffer_km` of `region.bbox`.

    The point (0, 0) is excluded, because feeds write it for an unknown position.
    """
    west, south, east, north = region.bbox
    with np.errstate(invalid="ignore"):
        distance_km = compute_distance_km(
            latitude, longitude, np.clip(latitude, south, north), np.clip(longitude, west, east)
        )
    is_valid = (np.abs(latitude) <= 90) & (np.abs(longitude) <= 180) & ((latitude != 0) | (longitude != 0))
    return is_valid & (distance_km <= region.buffer_km)
