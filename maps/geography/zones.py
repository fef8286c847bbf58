"""Forecast zones: their polygons, and their population or area weights on the grid.

Results are cached, so a run with unchanged inputs imports no GIS library.
"""

import hashlib
import json
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import rasterio
lazy import shapely
lazy from rasterio.warp import Resampling, reproject
lazy from scipy.sparse import csr_array

from smokecal.calibrate.aggregation import ZoneWeights
from smokecal.configs.base import Box
from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings
from smokecal.ingest.common.geodesy import KM_PER_DEGREE, compute_distance_km
from smokecal.ingest.common.grid import Grid
from smokecal.maps.geography.atlas import Arrays, get_input_signature, load_or_build, read_counties
from smokecal.maps.geography.places import load_town_populations
from smokecal.maps.local_time import find_timezone_indices
lazy from smokecal.ingest.places import read_features

MAX_ZONE_COUNT = 10_000
MIN_COUNTY_COVERAGE = 0.5  # the fraction of a built-in county that must lie inside the region
MAX_PART_RADIUS_KM = 11  # a part is split while its weighted mean distance from its centroid exceeds this
MAX_SPLIT_DEPTH = 4
TOWN_DENSITY = 1500  # people per km2
RURAL_DENSITY = 0.5  # people per km2
GEOMETRY_PRECISION = 1e-5  # degrees, about 1 m
COUNTY_OUTLINE_TOLERANCE = 0.004  # degrees; the square root of the area of the largest triangle that is removed
COUNTY_OUTLINE_PRECISION = 1e-4  # degrees
TABLE_COLUMNS = ("id", "name", "latitude", "longitude", "weighting", "coverage", "timezone")


@dataclass(frozen=True)
class Zones:
    """The zones of a region.

    Attributes
    ----------
    table
        One row for each zone, with `kind` and TABLE_COLUMNS.
    weights
        The weight of each grid cell in each zone's mean.
    footprints
        For each zone, the indices of the cells that lie mostly inside it.
    geojson
        A JSON array of the zones' geometries.
    outline_geojson
        The same for publication. The built-in counties are simplified, and a user's zones are unchanged.
    """

    table: pd.DataFrame
    weights: ZoneWeights
    footprints: list[np.ndarray]
    geojson: bytes
    outline_geojson: bytes

    @cached_property
    def geometries(self) -> list[dict[str, Any]]:
        """The GeoJSON Polygon or MultiPolygon of each zone."""
        return json.loads(self.geojson)

    @cached_property
    def outlines(self) -> dict[str, dict[str, Any]]:
        """The geometries of `outline_geojson`, by zone id."""
        return dict(zip(self.table.id, json.loads(self.outline_geojson), strict=True))

    def find_members(self, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
        """Return the (2, pair) indices of each point and each zone whose polygon contains it."""
        shapes = [shapely.geometry.shape(geometry) for geometry in self.geometries]
        return shapely.STRtree(shapely.points(longitude, latitude)).query(np.array(shapes, object), "intersects")[::-1]


def load_zones(settings: Settings, output_directory: Path, grid: Grid) -> Zones:
    """Return the configured zones, or the built-in counties, with their weights on `grid`."""
    zones_path, population_path, signature = _resolve_inputs(settings)
    is_population_weighted = settings.output.zone_weights == "people"

    def build_arrays() -> Arrays:
        zones = read_zones(zones_path, settings.output.zone_name, grid.bounds)
        population = read_population(population_path, grid) if population_path and is_population_weighted else None
        towns = np.empty((0, 3))
        if is_population_weighted and population is None and len(zones):
            town_table = load_town_populations(settings, output_directory)
            towns = town_table[["longitude", "latitude", "population"]].to_numpy()
        weights = _compute_weights(zones, grid, population, towns, settings.region.timezones)
        return _describe_zones(zones, grid, simplify=zones_path is None) | weights

    key = (signature, is_population_weighted, grid.bounds, grid.shape, settings.region.timezones)
    arrays = load_or_build(output_directory, "zones", key, build_arrays)
    parts = csr_array((arrays["weights"], arrays["cells"], arrays["first_cell"]), (len(arrays["anchors"]), grid.size))
    return Zones(
        pd.DataFrame({"kind": "zone"} | {name: arrays[name] for name in TABLE_COLUMNS}),
        ZoneWeights(parts, arrays["first_part"], arrays["anchors"]),
        np.split(arrays["footprints"], arrays["footprint_ends"])[:-1],
        arrays["geojson"].tobytes(),
        arrays.get("outline_geojson", arrays["geojson"]).tobytes(),
    )


def load_zone_members(zones: Zones, points: pd.DataFrame, output_directory: Path) -> np.ndarray:
    """Return `Zones.find_members` for the `latitude` and `longitude` of `points`, cached in `output_directory`."""
    positions = points[["latitude", "longitude"]].to_numpy(float)
    key = hashlib.sha256(zones.geojson + positions.tobytes()).hexdigest()
    return load_or_build(output_directory, "members", key, lambda: {"pairs": zones.find_members(*positions.T)})["pairs"]


def check_zones(settings: Settings, output_directory: Path) -> None:
    """Raise InputError if `[output] zones` or `population` is unusable. Unchanged files are not read again."""
    zones_path, population_path, signature = _resolve_inputs(settings)

    def read_inputs() -> Arrays:
        west, south, east, north = settings.region.bbox
        read_zones(zones_path, settings.output.zone_name, settings.region.bbox)
        if population_path:
            read_population(population_path, Grid(np.linspace(south, north, 50), np.linspace(west, east, 50)))
        return {}

    if zones_path or population_path:
        load_or_build(output_directory, "checked", (signature, settings.region.bbox), read_inputs)


def read_zones(path: Path | None, name_column: str | None, bounds: Box) -> pd.DataFrame:
    """Return the `id`, `name`, `shape` and `coverage` of the zones in `path` that intersect `bounds`.

    Without `path`, return the US counties whose coverage is at least MIN_COUNTY_COVERAGE.
    """
    zones = read_counties(bounds) if path is None else _read_zone_file(path, name_column)
    shapes = zones["shape"].to_numpy()
    zones["coverage"] = shapely.area(shapely.intersection(shapes, shapely.box(*bounds))) / shapely.area(shapes)
    if path is None:
        return zones[zones["coverage"] >= MIN_COUNTY_COVERAGE]
    zones = zones[zones["coverage"] > 1e-6]
    if zones.empty:
        raise InputError(f"{path} has no zone inside the region. Check its coordinate system and [region] bbox.")
    if len(zones) > MAX_ZONE_COUNT:
        raise InputError(f"{path} has {len(zones):,} zones in the region; the limit is {MAX_ZONE_COUNT:,}. Merge some.")
    return zones


def read_population(path: Path, grid: Grid) -> np.ndarray:
    """Return the population of each cell of `grid`, from a raster of people per pixel in any coordinate system."""
    population = np.zeros(grid.shape)
    target = {"dst_transform": rasterio.Affine(*grid.raster_transform), "dst_crs": "EPSG:4326", "dst_nodata": np.nan}
    try:
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as raster:
            if raster.count != 1 or raster.crs is None:
                raise InputError(f"{path} needs one band and a coordinate system. Save it as a GeoTIFF with both.")
            reproject(rasterio.band(raster, 1), population, resampling=Resampling.sum, **target)
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError) as error:
        raise InputError(f"{path} cannot be read as a population grid ({error}). Save it as a GeoTIFF.") from error
    population[np.isnan(population)] = 0
    if (population < 0).any():
        raise InputError(f"{path} has negative populations. Declare that value as the file's no-data value.")
    if not population.any():
        raise InputError(f"{path} has no population in the region. Check its coordinate system and [region] bbox.")
    return population[::-1].ravel()


def _resolve_inputs(settings: Settings) -> tuple[Path | None, Path | None, object]:
    """Return the paths of the zone and population files, and a cache key that changes with them."""
    output = settings.output
    zones_path = settings.resolve(output.zones) if output.zones else None
    population_path = settings.resolve(output.population) if output.population else None
    signatures = get_input_signature(zones_path, "zones"), get_input_signature(population_path, "population")
    return zones_path, population_path, (*signatures, output.zone_name)


def _read_zone_file(path: Path, name_column: str | None) -> pd.DataFrame:
    features = read_features(path, name_column)
    if (has_no_area := shapely.area(features.to_numpy()) == 0).any():
        name = features.index[has_no_area][0]
        raise InputError(f"{path}: {name!r} is not a polygon. List points as `places` instead.")
    # Features that share a name, such as a county's islands, form one zone.
    shapes = {name: group.union_all() for name, group in features.groupby(level=0, sort=False)}
    return pd.DataFrame({"id": list(shapes), "name": list(shapes), "shape": list(shapes.values())})


def _describe_zones(zones: pd.DataFrame, grid: Grid, *, simplify: bool) -> Arrays:
    """Return each zone's labels, a point inside it, its geometry, and with `simplify` its simplified outline."""
    shapes = zones["shape"].to_numpy()
    label_points = shapely.point_on_surface(shapely.intersection(shapes, shapely.box(*grid.bounds)))
    polygons = shapely.buffer(shapes, 0)  # drops the points and lines that repairing a polygon can leave in it
    arrays = {
        "id": zones["id"].to_numpy(str),
        "name": zones["name"].to_numpy(str),
        "latitude": shapely.get_y(label_points).round(4),
        "longitude": shapely.get_x(label_points).round(4),
        "coverage": zones["coverage"].to_numpy(float).round(3),
        "geojson": _encode_geojson(polygons, GEOMETRY_PRECISION),
    }
    if simplify and len(zones):
        # Simplifying them together keeps the shared edges identical.
        outlines = shapely.buffer(shapely.coverage_simplify(polygons, COUNTY_OUTLINE_TOLERANCE), 0)
        arrays["outline_geojson"] = _encode_geojson(outlines, COUNTY_OUTLINE_PRECISION)
    return arrays


def _encode_geojson(polygons: np.ndarray, precision: float) -> np.ndarray:
    """Return the bytes of a JSON array of `polygons`, rounded to `precision` degrees and oriented as in RFC 7946."""
    oriented = shapely.orient_polygons(shapely.set_precision(polygons, precision))
    return np.frombuffer(f"[{','.join(shapely.to_geojson(oriented))}]".encode(), np.uint8)


def _compute_weights(
    zones: pd.DataFrame, grid: Grid, population: np.ndarray | None, towns: np.ndarray, timezones: tuple[str, ...]
) -> Arrays:
    """Return the arrays of `ZoneWeights`, the footprints, and the time zone that holds most of each zone's weight.

    A zone is weighted by `population` if that has people in it, else by `towns`, else by area. `towns` holds
    (town, 3) longitudes, latitudes and populations.
    """
    parts: list[tuple[np.ndarray, np.ndarray]] = []
    first_part = [0]
    weightings = []
    footprints = []
    timezone_names = []
    towns = towns[grid.covers(towns[:, 1], towns[:, 0]) & (towns[:, 2] > 0)]
    town_tree = shapely.STRtree(shapely.points(towns[:, :2]))
    for shape in zones["shape"]:
        cells, fractions = _compute_cell_overlap(shape, grid)
        latitude, longitude = grid.get_centers(cells)
        weights = fractions * np.cos(np.radians(latitude)) * np.prod(grid.spacing) * KM_PER_DEGREE**2  # km2
        zone_towns = towns[np.sort(town_tree.query(shape, "contains"))]
        weighting = "area"
        if population is not None and population[cells].any():
            weights = fractions * population[cells]
            weighting = "population"
        elif len(zone_towns):
            weights = RURAL_DENSITY * weights + _distribute_towns(zone_towns, cells, fractions, grid)
            weighting = "towns"
        parts += _split_into_parts(cells[weights > 0], weights[weights > 0] / weights.sum(), grid, MAX_SPLIT_DEPTH)
        first_part.append(len(parts))
        weightings.append(weighting)
        timezone_weights = np.bincount(find_timezone_indices(timezones, latitude, longitude), weights)
        timezone_names.append(timezones[timezone_weights.argmax()])
        footprints.append(cells[fractions >= min(0.5, fractions.max())])
    anchors = [cells[_compute_centroid_distance(cells, weights, grid).argmin()] for cells, weights in parts]
    return {
        "weighting": np.array(weightings, str),
        "timezone": np.array(timezone_names, str),
        "cells": np.concatenate([np.empty(0, int), *(cells for cells, _ in parts)]),
        "weights": np.concatenate([np.empty(0), *(weights for _, weights in parts)]),
        "footprints": np.concatenate([np.empty(0, int), *footprints]),
        "footprint_ends": np.cumsum([len(cells) for cells in footprints], dtype=int),
        "first_cell": np.cumsum([0, *(len(cells) for cells, _ in parts)]),
        "first_part": np.array(first_part),
        "anchors": np.array(anchors, int),
    }


def _distribute_towns(towns: np.ndarray, cells: np.ndarray, fractions: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the population of a zone's `cells`, from (town, 3) longitudes, latitudes and populations.

    A town of P people has a density proportional to exp(-pi TOWN_DENSITY r^2 / P), normalized within the zone.
    """
    population = np.zeros(len(cells))
    centers = grid.get_centers(cells)
    for longitude, latitude, town_population in towns:
        squared_km = compute_distance_km(latitude, longitude, *centers) ** 2
        kernel = fractions * np.exp((squared_km.min() - squared_km) * np.pi * TOWN_DENSITY / town_population)
        population += town_population * kernel / kernel.sum()
    return population


def _compute_cell_overlap(shape: shapely.Geometry, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the cells that `shape` overlaps, and the fraction of each that it covers."""
    west, south, east, north = shape.bounds
    rows, columns = np.unravel_index(
        grid.find_nearest_cells(np.array([south, north]), np.array([west, east])), grid.shape
    )
    cells = (np.arange(rows[0], rows[1] + 1)[:, None] * len(grid.lon) + np.arange(columns[0], columns[1] + 1)).ravel()
    latitude, longitude = grid.get_centers(cells)
    height, width = grid.spacing
    boxes = shapely.box(longitude - width / 2, latitude - height / 2, longitude + width / 2, latitude + height / 2)
    shapely.prepare(shape)
    fractions = shapely.contains(shape, boxes).astype(float)
    is_edge = shapely.intersects(shape, boxes) & (fractions == 0)
    fractions[is_edge] = shapely.area(shapely.intersection(shape, boxes[is_edge])) / (height * width)
    return cells[fractions > 0], fractions[fractions > 0]


def _compute_centroid_distance(cells: np.ndarray, weights: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the distance in km of each cell from the weighted centroid of `cells`."""
    latitude, longitude = grid.get_centers(cells)
    centroid = np.average(latitude, weights=weights), np.average(longitude, weights=weights)
    return compute_distance_km(*centroid, latitude, longitude)


def _split_into_parts(
    cells: np.ndarray, weights: np.ndarray, grid: Grid, max_depth: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return `(cells, weights)` parts, bisecting by weight along the longer axis down to MAX_PART_RADIUS_KM."""
    radius_km = np.average(_compute_centroid_distance(cells, weights, grid), weights=weights)
    if not max_depth or radius_km <= MAX_PART_RADIUS_KM:
        return [(cells, weights)]
    latitude, longitude = grid.get_centers(cells)
    easting = longitude * np.cos(np.radians(latitude.mean()))
    order = np.argsort(max(latitude, easting, key=np.ptp), kind="stable")
    middle = np.clip(np.searchsorted(weights[order].cumsum(), weights.sum() / 2), 1, len(cells) - 1)
    halves = np.split(order, [middle])
    return [part for half in halves for part in _split_into_parts(cells[half], weights[half], grid, max_depth - 1)]
