"""Covariates that do not change in time: terrain and population.

Smoke collects in valleys, and mountain ranges separate air masses. Towns emit PM2.5, and mostly lie in those valleys.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial import KDTree

from smokecal.ingest.common.geodesy import to_cartesian_km

# elevation.npz contains multiples of ELEVATION_STEP_KM, on a grid whose first corner is at 90 S, 180 W.
CELLS_PER_DEGREE = 12
ELEVATION_STEP_KM = 0.028
VALLEY_SIGMA_CELLS = 3  # 28 km
UPLAND_SIGMA_CELLS = 8  # 74 km
VALLEY_DEPTH_LIMITS_KM = -0.2, 0.8  # the range of the monitors' sites, which exclude summits
DECAY_KM = 5.0
CUTOFF_KM = 8 * DECAY_KM
BASE_POPULATION = 300  # approximates the villages that are too small to be listed
_LOCATION_CHUNK_SIZE = 20_000


class Terrain(NamedTuple):
    """Covariates for each location, in km."""

    upland_km: np.ndarray  # the elevation, smoothed by UPLAND_SIGMA_CELLS
    valley_km: np.ndarray  # the depth below the elevation smoothed by VALLEY_SIGMA_CELLS


def compute_terrain(latitude: np.ndarray, longitude: np.ndarray, center: tuple[float, float]) -> Terrain:
    """Return the terrain at each location, independently of the others.

    The Gaussian smoothing is isotropic at `center`, a latitude and longitude in the region.
    """
    if not np.size(latitude):
        return Terrain(np.empty(0), np.empty(0))
    unwrapped_longitude = center[1] + (np.subtract(longitude, center[1]) + 180) % 360 - 180
    coordinates = np.array([np.add(latitude, 90), unwrapped_longitude + 180]) * CELLS_PER_DEGREE - 0.5
    aspect = np.array([1, 1 / max(np.cos(np.radians(center[0])), 0.2)])
    margin = 4 * UPLAND_SIGMA_CELLS * aspect + 2
    start = np.floor(coordinates.min(axis=1) - margin).astype(int)
    stop = np.ceil(coordinates.max(axis=1) + margin).astype(int)
    rows, columns = map(np.arange, start, stop, strict=True)
    elevation = _load_elevation_steps().take(rows, 0, mode="clip").take(columns, 1, mode="wrap") * ELEVATION_STEP_KM
    local, surrounding, upland = (
        map_coordinates(gaussian_filter(elevation, sigma * aspect), coordinates - start[:, None], order=1)
        for sigma in (0, VALLEY_SIGMA_CELLS, UPLAND_SIGMA_CELLS)
    )
    return Terrain(upland, np.clip(surrounding - local, *VALLEY_DEPTH_LIMITS_KM))


@cache
def _load_elevation_steps() -> np.ndarray:
    with (files("smokecal.features") / "elevation.npz").open("rb") as stream:
        return np.load(stream)["steps"]


def compute_log_population(towns: pd.DataFrame, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return log(BASE_POPULATION + sum(population * exp(-distance / DECAY_KM))) at each location.

    `towns` has the columns `latitude`, `longitude` and `population`.
    """
    town_tree = KDTree(to_cartesian_km(towns["latitude"], towns["longitude"]))
    town_populations = towns["population"].to_numpy()
    positions = to_cartesian_km(latitude, longitude)
    population = np.full(len(positions), BASE_POPULATION, float)
    for start in range(0, len(positions), _LOCATION_CHUNK_SIZE):
        location_tree = KDTree(positions[start : start + _LOCATION_CHUNK_SIZE])
        pairs = location_tree.sparse_distance_matrix(town_tree, CUTOFF_KM, output_type="ndarray")
        np.add.at(population, start + pairs["i"], town_populations[pairs["j"]] * np.exp(-pairs["v"] / DECAY_KM))
    return np.log(population)
