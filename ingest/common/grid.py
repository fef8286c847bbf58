"""Regular latitude-longitude grids, and boxes of (west, south, east, north) in degrees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
lazy import xarray as xr

from smokecal.configs.base import Box
from smokecal.ingest.common.geodesy import KM_PER_DEGREE

type Window = tuple[slice, slice]  # rows and columns

GLOBE: Box = (-180, -90, 180, 90)
COORDINATE_TOLERANCE = 1e-4  # degrees: grid files store their geometry in single precision
SPACING_TOLERANCE = 0.02  # the fraction of a cell by which an evenly spaced axis may deviate
DEFAULT_RESOLUTION = 0.04  # degrees, as in BlueSky's 4 km domains


@dataclass(frozen=True, eq=False)
class Grid:
    """Cell centers in degrees, both ascending. A cell's index counts row by row from the south-west."""

    lat: np.ndarray
    lon: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset | xr.DataArray) -> Self:
        """Return the grid of the `lat` and `lon` coordinates."""
        return cls(dataset["lat"].to_numpy().astype(float), dataset["lon"].to_numpy().astype(float))

    @classmethod
    def from_box(cls, box: Box, resolution: float | None = None) -> Self:
        """Return a grid over `box`. Without `resolution`, cells of about DEFAULT_RESOLUTION fill it exactly."""
        if resolution:
            return cls.from_resolution(box, resolution)
        west, south, east, north = box
        return cls(_divide_interval(south, north), _divide_interval(west, east))

    @classmethod
    def from_resolution(cls, box: Box, resolution: float, origin: tuple[float, float] = (0, 0)) -> Self:
        """Return the cells centered in `box` whose edges are multiples of `resolution` from `origin` (lon, lat)."""
        west, south, east, north = box
        return cls(
            _build_lattice(origin[1] + resolution / 2, resolution, south, north),
            _build_lattice(origin[0] + resolution / 2, resolution, west, east),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and np.array_equal(self.lat, other.lat) and np.array_equal(self.lon, other.lon)

    def __hash__(self) -> int:
        return hash((self.lat.tobytes(), self.lon.tobytes()))

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and columns."""
        return len(self.lat), len(self.lon)

    @property
    def size(self) -> int:
        """The number of cells."""
        return len(self.lat) * len(self.lon)

    @property
    def spacing(self) -> tuple[float, float]:
        """Degrees between rows and between columns. An axis of one cell takes the other's, or DEFAULT_RESOLUTION."""
        steps = [float(np.ptp(axis)) / (len(axis) - 1) for axis in (self.lat, self.lon) if len(axis) > 1]
        return (steps[0], steps[-1]) if steps else (DEFAULT_RESOLUTION, DEFAULT_RESOLUTION)

    @property
    def bounds(self) -> Box:
        """The outer edges of the cells."""
        half_lat, half_lon = np.array(self.spacing) / 2
        edges = (self.lon[0] - half_lon, self.lat[0] - half_lat, self.lon[-1] + half_lon, self.lat[-1] + half_lat)
        west, south, east, north = (round(float(edge), 8) for edge in edges)
        return west, south, east, north

    @property
    def raster_transform(self) -> tuple[float, ...]:
        """The affine coefficients of a raster of these cells whose first row is the northernmost."""
        west, _, _, north = self.bounds
        return self.spacing[1], 0, west, 0, -self.spacing[0], north

    def get_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the latitude and longitude of every cell, in index order."""
        return np.repeat(self.lat, len(self.lon)), np.tile(self.lon, len(self.lat))

    def get_centers(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the latitude and longitude of the cells with the given indices."""
        rows, columns = np.unravel_index(cells, self.shape)
        return self.lat[rows], self.lon[columns]

    def get_window(self, box: Box, margin: int = 0) -> Window:
        """Return the rows and columns whose centers lie in `box`, with `margin` more on each side."""
        west, south, east, north = box
        return _slice_axis(self.lat, south, north, margin), _slice_axis(self.lon, west, east, margin)

    def list_cells(self, window: Window) -> np.ndarray:
        """Return the indices of the cells in `window`, on (row, column)."""
        return np.arange(len(self.lat))[window[0], None] * len(self.lon) + np.arange(len(self.lon))[window[1]]

    def crop(self, box: Box) -> Self:
        """Return the cells whose centers lie in `box`."""
        rows, columns = self.get_window(box)
        return type(self)(self.lat[rows], self.lon[columns])

    def extend_to(self, box: Box) -> Self:
        """Return all cells of this grid's lattice whose centers lie in `box`."""
        west, south, east, north = box
        lat_step, lon_step = self.spacing
        return type(self)(
            _build_lattice(self.lat[0], lat_step, south, north), _build_lattice(self.lon[0], lon_step, west, east)
        )

    def covers(self, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
        """Return whether each point lies within `bounds`."""
        return is_inside_box(self.bounds, latitude, longitude)

    def locate_cells(self, latitude: np.ndarray, longitude: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and column of the cell that contains each point. Both are -1 outside the grid."""
        rows = _locate_on_axis(self.lat, latitude)
        columns = _locate_on_axis(self.lon, longitude)
        is_outside = (rows < 0) | (columns < 0)
        return np.where(is_outside, -1, rows), np.where(is_outside, -1, columns)

    def find_nearest_cells(self, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
        """Return the index of the cell nearest to each point, even outside the grid."""
        return _find_nearest(self.lat, latitude) * len(self.lon) + _find_nearest(self.lon, longitude)


def is_inside_box(box: Box, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return whether each point lies in `box`, edges included."""
    west, south, east, north = box
    return np.asarray((south <= latitude) & (latitude <= north) & (west <= longitude) & (longitude <= east))


def expand_box(box: Box, margin_km: float) -> Box:
    """Return `box` with a margin on every side, limited to the globe."""
    west, south, east, north = box
    # Stored runs are named by a hash of the result, so these roundings are part of the storage format.
    lat_margin = margin_km / round(KM_PER_DEGREE, 3)
    lon_margin = lat_margin / math.cos(math.radians(min(max(-south, north), 85)))
    edges = (west - lon_margin, south - lat_margin, east + lon_margin, north + lat_margin)
    west, south, east, north = (round(edge, 6) for edge in edges)
    return intersect_boxes((west, south, east, north), GLOBE)


def intersect_boxes(first: Box, second: Box) -> Box:
    """Return the area common to two boxes, which is inverted if they are disjoint."""
    return max(first[0], second[0]), max(first[1], second[1]), min(first[2], second[2]), min(first[3], second[3])


def merge_boxes(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that contains all of `boxes`."""
    west, south, east, north = zip(*boxes, strict=True)
    return min(west), min(south), max(east), max(north)


def split_into_tiles(shape: tuple[int, int], max_cells: int) -> list[Window]:
    """Return the row and column slices of nearly square tiles, each of at most `max_cells`, that partition `shape`."""
    row_count, column_count = shape
    height = math.ceil(row_count / math.ceil(row_count / max(math.isqrt(max_cells), 1)))
    width = math.ceil(column_count / math.ceil(column_count / max(max_cells // height, 1)))
    return [
        (slice(row, row + height), slice(column, column + width))
        for row in range(0, row_count, height)
        for column in range(0, column_count, width)
    ]


def _build_lattice(anchor: float, step: float, low: float, high: float) -> np.ndarray:
    """Return the values `anchor + k * step`, for integers k, that lie in [low, high]."""
    first = math.ceil((low - anchor) / step - 1e-6)
    last = math.floor((high - anchor) / step + 1e-6)
    return np.round(anchor + step * np.arange(first, last + 1), 8)


def _divide_interval(low: float, high: float) -> np.ndarray:
    count = max(round((high - low) / DEFAULT_RESOLUTION), 2)
    return low + (np.arange(count) + 0.5) * (high - low) / count


def _slice_axis(axis: np.ndarray, low: float, high: float, margin: int) -> slice:
    start, stop = np.searchsorted(axis, [low - COORDINATE_TOLERANCE, high + COORDINATE_TOLERANCE])
    return slice(max(int(start) - margin, 0), min(int(stop) + margin, len(axis)))


def _find_nearest(axis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted((axis[:-1] + axis[1:]) / 2, np.asarray(values, float))


def _locate_on_axis(axis: np.ndarray, values: np.ndarray) -> np.ndarray:
    max_distance = np.diff(axis).max(initial=0) / 2 + COORDINATE_TOLERANCE
    indices = _find_nearest(axis, values)
    return np.where(np.abs(axis[indices] - values) <= max_distance, indices, -1)
