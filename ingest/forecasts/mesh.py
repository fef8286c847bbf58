"""A model's native cells (latitude-longitude, projected or curvilinear), and their regridding.

Regridding is conservative: each target cell is the mean of the mesh's cells, weighted by their area of overlap.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
lazy from pyproj import Transformer
lazy from scipy.sparse import csr_array

from smokecal.configs.base import Box
from smokecal.ingest.common.files import compute_hash, load_state, save_state
from smokecal.ingest.common.grid import SPACING_TOLERANCE, Grid, intersect_boxes
from smokecal.ingest.forecasts.errors import GridError

WEIGHTS_VERSION = 1
MIN_COVERED_FRACTION = 0.5  # a target cell with values over less of its area is NaN
_SAMPLES_PER_SIDE = 100  # corners that are projected to locate a mesh on the globe
_PAIR_CHUNK_SIZE = 2**17  # of a mesh cell and a grid cell


class RegularLayout(NamedTuple):
    """An evenly spaced latitude-longitude mesh as a Grid, with the file's index of each of its rows and columns."""

    grid: Grid
    row_order: np.ndarray
    column_order: np.ndarray


class _Footprint(NamedTuple):
    bounds: Box
    cell_degrees: float  # the side of the median cell, in degrees of latitude
    crosses_antimeridian: bool


@dataclass(frozen=True, eq=False)
class Mesh:
    """Cell centers in the order of the file.

    `y` and `x` are 1-D axes, in degrees or in the units of `crs`, or the 2-D latitude and longitude of each cell.
    """

    y: np.ndarray
    x: np.ndarray
    crs: str | None = None

    @classmethod
    def from_points(cls, latitude: np.ndarray, longitude: np.ndarray) -> Self:
        """Return the mesh of 2-D coordinates, reduced to 1-D axes if it is rectilinear."""
        if np.ptp(latitude, axis=1).max() < 1e-5 and np.ptp(longitude, axis=0).max() < 1e-5:
            return cls(latitude[:, 0], longitude[0])
        return cls(latitude, longitude)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        """A hash of the geometry."""
        return compute_hash(self.shape, self.y, self.x, self.crs)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and columns."""
        return self.y.shape[0], self.x.shape[-1]

    @property
    def bounds(self) -> Box:
        """The latitude-longitude box around the cells."""
        return self.regular.grid.bounds if self.regular else self._footprint.bounds

    @cached_property
    def regular(self) -> RegularLayout | None:
        """The layout of an evenly spaced latitude-longitude mesh, or None for any other."""
        if self.crs or self.y.ndim > 1:
            return None
        longitude = np.where(self.x > 180, self.x - 360, self.x).round(8)
        row_order = np.argsort(self.y)
        column_order = np.argsort(longitude)
        grid = Grid(self.y[row_order], longitude[column_order])
        for steps in (np.diff(grid.lat), np.diff(grid.lon)):
            if not np.abs(steps - steps.mean()).max() <= SPACING_TOLERANCE * steps.mean():
                return None
        return RegularLayout(grid, row_order, column_order)

    def validate(self) -> None:
        """Raise GridError unless there are at least 2 x 2 cells with finite coordinates and monotonic axes."""
        limits = (np.inf, np.inf) if self.crs else (90.001, 720)
        for name, centers, limit in zip(("latitude", "longitude"), (self.y, self.x), limits, strict=True):
            if min(self.shape) < 2 or not (np.abs(centers) < limit).all():
                raise GridError(f"its {name}s are not two or more values in degrees. Supply a grid of cells")
            steps = np.diff(centers if self.crs else np.unwrap(centers, period=360))
            if centers.ndim == 1 and not ((steps > 1e-5).all() or (steps < -1e-5).all()):
                raise GridError(f"its {name}s are out of order. Sort them, and save it again")

    def compute_corners(self, rows: np.ndarray | slice, columns: np.ndarray | slice) -> np.ndarray:
        """Return the latitude and longitude of cell corners as (2, row, column). There are `shape + 1` corners."""
        if self.y.ndim > 1:
            unwrapped = np.unwrap(np.unwrap(self.x, period=360), period=360, axis=0)
            y, x = (_compute_edges(_compute_edges(centers).T).T[rows][:, columns] for centers in (self.y, unwrapped))
        else:
            x_axis = self.x if self.crs else np.unwrap(self.x, period=360)
            x, y = np.meshgrid(_compute_edges(x_axis)[columns], _compute_edges(self.y)[rows])
        if self.crs:
            x, y = Transformer.from_crs(self.crs, "EPSG:4326", always_xy=True).transform(x, y)
        if not np.isfinite(x + y).all():
            raise GridError("its projection does not place every cell on the globe. Check its grid's description")
        return np.stack([np.clip(y, -90, 90), wrap_longitude(x)])

    def get_window(self, box: Box) -> tuple[slice, slice]:
        """Return row and column slices that contain every cell which touches `box`."""
        west, south, east, north = box
        rows, columns, lat, lon = self._sampled_corners
        lat_step, lon_step = (
            max(np.abs(wrap_longitude(np.diff(degrees, axis=axis))).max() for axis in (0, 1)) for degrees in (lat, lon)
        )
        is_near = np.abs(wrap_longitude(lon - (west + east) / 2)) <= (east - west) / 2 + 3 * lon_step
        is_near &= np.abs(lat - (south + north) / 2) <= (north - south) / 2 + 3 * lat_step
        if not is_near.any():
            return slice(0, 1), slice(0, 1)
        rows = rows[is_near.any(axis=1)]
        columns = columns[is_near.any(axis=0)]
        return slice(int(rows[0]), int(rows[-1])), slice(int(columns[0]), int(columns[-1]))

    def build_grid(self, box: Box | None = None, resolution: float | None = None) -> Grid:
        """Return the grid to read this mesh on, limited to `box`.

        A regular mesh keeps its cells unless `resolution`, in degrees, differs. Any other gets cells of `resolution`,
        which defaults to the mesh's cell size rounded to one significant digit.
        """
        if self.regular:
            grid = self.regular.grid
            if resolution is None or np.allclose(grid.spacing, resolution, SPACING_TOLERANCE / 100):
                return grid.crop(box) if box else grid
        elif box is None and self._footprint.crosses_antimeridian:
            raise GridError("it crosses 180 degrees of longitude. Give a bbox on one side")
        resolution = resolution or float(f"{self._footprint.cell_degrees:.1g}")
        if resolution < 1e-4:
            raise GridError(
                f"its cells measure {resolution:g} degrees, below the limit of 0.0001. Check its coordinates"
            )
        if box:
            return Grid.from_resolution(intersect_boxes(self.bounds, box), resolution)
        return Grid.from_resolution(self.bounds, resolution, self.bounds[:2] if self.regular else (0, 0))

    @cached_property
    def _sampled_corners(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Evenly spaced corner rows and columns, the outermost included, and their latitudes and longitudes."""
        rows, columns = (np.unique(np.linspace(0, size, _SAMPLES_PER_SIDE).astype(int)) for size in self.shape)
        lat, lon = self.compute_corners(rows, columns)
        return rows, columns, lat, lon

    @cached_property
    def _footprint(self) -> _Footprint:
        rows, columns, lat, lon = self._sampled_corners
        crosses_antimeridian = bool(max(np.abs(np.diff(lon, axis=axis)).max() for axis in (0, 1)) > 180)
        lat_by_row, lat_by_column = np.gradient(lat, rows, columns)
        lon_by_row, lon_by_column = np.gradient(np.unwrap(lon, period=360), rows, columns)
        cell_area = np.abs(lat_by_row * lon_by_column - lat_by_column * lon_by_row) * np.cos(np.radians(lat))
        west, east = (-180, 180) if crosses_antimeridian else (lon.min(), lon.max())
        return _Footprint(
            (west, lat.min(), east, lat.max()), float(np.sqrt(np.median(cell_area))), crosses_antimeridian
        )


def wrap_longitude(longitude: np.ndarray) -> np.ndarray:
    """Return `longitude` in [-180, 180)."""
    return (longitude + 180) % 360 - 180


def build_regular_axis(first: float, step: float, count: int) -> np.ndarray:
    """Return `count` cell centers, taking the float32 `first` and `step` as their shortest decimal forms."""
    first, step = (float(str(np.float32(value))) for value in (first, step))
    return np.round(first + step * np.arange(count), 8)


def _compute_edges(centers: np.ndarray) -> np.ndarray:
    """Return the midpoints between `centers` along the first axis, extrapolated by one at each end."""
    midpoints = (centers[:-1] + centers[1:]) / 2
    return np.concatenate([2 * centers[:1] - midpoints[:1], midpoints, 2 * centers[-1:] - midpoints[-1:]])


class IndexRegridder:
    """Copies values to a grid that has the same lattice as the mesh.

    `rows` and `columns` give the mesh's index for each row and column of the grid, with -1 beyond the mesh.
    """

    def __init__(self, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray) -> None:
        self._shape = shape
        self._target_window = _to_slice(np.flatnonzero(rows >= 0)), _to_slice(np.flatnonzero(columns >= 0))
        rows = rows[self._target_window[0]]
        columns = columns[self._target_window[1]]
        self.window = _to_slice(rows), _to_slice(columns)
        is_ordered = (np.diff(rows) == 1).all() and (np.diff(columns) == 1).all()
        self._order = ... if is_ordered else np.ix_(rows - rows.min(), columns - columns.min())

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return (lat, lon) values on the grid, given those in `window` of the mesh."""
        values = values[self._order]
        if values.shape == self._shape:
            return values
        padded = np.full(self._shape, np.nan, np.float32)
        padded[self._target_window] = values
        return padded


class AreaRegridder:
    """Applies a sparse matrix of area fractions, stored in `arrays` in CSR form with the mesh's `window`."""

    def __init__(self, shape: tuple[int, int], arrays: dict[str, np.ndarray]) -> None:
        row_start, row_stop, column_start, column_stop = arrays["window"].tolist()
        source_count = (row_stop - row_start) * (column_stop - column_start)
        self.window = slice(row_start, row_stop), slice(column_start, column_stop)
        self._shape = shape
        matrix_shape = shape[0] * shape[1], source_count
        self._weights = csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), matrix_shape)
        self._complete_normalization = self._compute_normalization(np.ones(source_count, np.float32))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return (lat, lon) values on the grid, given those in `window` of the mesh. NaN cells get no weight."""
        values = np.asarray(values, np.float32).ravel()
        normalization = self._complete_normalization
        if (is_missing := np.isnan(values)).any():
            values = np.where(is_missing, np.float32(0), values)
            normalization = self._compute_normalization((~is_missing).astype(np.float32))
        return (self._weights @ values * normalization).reshape(self._shape)

    def _compute_normalization(self, is_present: np.ndarray) -> np.ndarray:
        covered_fraction = self._weights @ is_present
        return 1 / np.where(covered_fraction >= MIN_COVERED_FRACTION - 1e-4, covered_fraction, np.float32(np.nan))


@lru_cache(maxsize=6)
def create_regridder(mesh: Mesh, grid: Grid, cache_directory: Path | None = None) -> IndexRegridder | AreaRegridder:
    """Return a callable that maps its `window` of a field on `mesh` to `grid`. Weights persist in `cache_directory`."""
    if layout := mesh.regular:
        rows = _match_axis(layout.grid.lat, layout.row_order, grid.lat)
        columns = _match_axis(layout.grid.lon, layout.column_order, grid.lon)
        if rows is not None and columns is not None:
            return IndexRegridder(grid.shape, rows, columns)
    if grid.size < 2:
        raise GridError("the box contains only one of its cells. Widen the box, or set a finer resolution")
    path = cache_directory / f"{compute_hash(mesh.key, grid.lat, grid.lon)}.zip" if cache_directory else None
    if path and (state := load_state(path, WEIGHTS_VERSION)):
        return AreaRegridder(grid.shape, state.get_arrays())
    weights, window = compute_area_weights(mesh, grid)
    arrays = {"data": weights.data, "indices": weights.indices, "indptr": weights.indptr, "window": np.array(window)}
    if path:
        save_state(path, WEIGHTS_VERSION, arrays=arrays)
    return AreaRegridder(grid.shape, arrays)


def compute_area_weights(mesh: Mesh, grid: Grid) -> tuple[csr_array, tuple[int, int, int, int]]:
    """Return the fraction of each grid cell that each mesh cell covers, as a (grid cell, mesh cell) matrix.

    Mesh cells are numbered row by row within a window, whose row and column starts and stops are returned too. Areas
    are measured in (longitude, sin(latitude)), an equal-area projection in which grid cells are rectangles.
    """
    west, south, east, _ = grid.bounds
    lat_step, lon_step = grid.spacing
    height, width = grid.shape
    row_edges = np.sin(np.radians(np.clip(south + lat_step * np.arange(height + 1), -90, 90)))
    mesh_rows, mesh_columns = mesh.get_window(grid.bounds)
    lat, lon = mesh.compute_corners(*(slice(span.start, span.stop + 1) for span in (mesh_rows, mesh_columns)))
    y = _stack_cell_corners(np.sin(np.radians(lat)))
    x = _stack_cell_corners(lon)
    x = wrap_longitude(x[0] - (west + east) / 2) + wrap_longitude(x - x[0])
    x = (x + (east - west) / 2) / lon_step

    # Each mesh cell's bounding box, in rows and columns of the grid.
    first_rows = np.searchsorted(row_edges[1:], y.min(axis=0), "right")
    row_counts = np.searchsorted(row_edges[:-1], y.max(axis=0)) - first_rows
    first_columns = np.clip(np.floor(x.min(axis=0)), 0, width).astype(int)
    column_counts = np.clip(np.ceil(x.max(axis=0)), 0, width).astype(int) - first_columns
    overlapping = np.flatnonzero((row_counts > 0) & (column_counts > 0))
    if not len(overlapping):
        raise GridError("none of its cells lies in the box. Check it: west, south, east, north")
    pair_counts = (row_counts * column_counts)[overlapping]
    if pair_counts.sum() > 64 * (grid.size + len(overlapping)):
        raise GridError("its cells overlap each other. Check its coordinates")

    def intersect_cells(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the area fraction, grid cell and mesh cell of each overlap of the cells `overlapping[chunk]`."""
        counts = pair_counts[chunk]
        sources = np.repeat(overlapping[chunk], counts)
        index_in_box = np.arange(len(sources)) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = first_rows[sources] + index_in_box // column_counts[sources]
        columns = first_columns[sources] + index_in_box % column_counts[sources]
        unit_y = (y[:, sources] - row_edges[rows]) / np.diff(row_edges)[rows]
        fractions = _compute_area_in_unit_square(x[:, sources] - columns, unit_y)
        keep_mask = fractions > 1e-9
        targets = rows * width + columns
        return fractions[keep_mask].astype("f4"), targets[keep_mask].astype("i4"), sources[keep_mask].astype("i4")

    chunks = np.array_split(np.arange(len(overlapping)), pair_counts.sum() // _PAIR_CHUNK_SIZE + 1)
    fractions, targets, sources = map(np.concatenate, zip(*map(intersect_cells, chunks), strict=True))

    # Renumber the mesh cells within the smallest window that contains those which overlap the grid.
    row_span, column_span = (_to_slice(indices) for indices in np.divmod(overlapping, lat.shape[1] - 1))
    rows, columns = np.divmod(sources, lat.shape[1] - 1)
    window_width = column_span.stop - column_span.start
    sources = (rows - row_span.start) * window_width + columns - column_span.start
    weights = csr_array((fractions, (targets, sources)), (grid.size, (row_span.stop - row_span.start) * window_width))
    return weights, (
        mesh_rows.start + row_span.start,
        mesh_rows.start + row_span.stop,
        mesh_columns.start + column_span.start,
        mesh_columns.start + column_span.stop,
    )


def _stack_cell_corners(corners: np.ndarray) -> np.ndarray:
    """Return (4, cell): each cell's corners in order around it."""
    return np.stack([corners[:-1, :-1], corners[:-1, 1:], corners[1:, 1:], corners[1:, :-1]]).reshape(4, -1)


def _compute_area_in_unit_square(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the area within [0, 1]^2 of each polygon, given (vertex, polygon) coordinates.

    By Green's theorem it is |sum over edges of the integral of clip(y, 0, 1) dx|, with x limited to [0, 1].
    """
    next_x = np.roll(x, -1, axis=0)
    next_y = np.roll(y, -1, axis=0)
    start_x = np.clip(x, 0, 1)
    stop_x = np.clip(next_x, 0, 1)
    slope = np.divide(next_y - y, next_x - x, out=np.zeros_like(x), where=start_x != stop_x)
    start_y = y + slope * (start_x - x)
    stop_y = y + slope * (stop_x - x)

    def integrate_clipped(height: np.ndarray) -> np.ndarray:
        return np.clip(height, 0, 1) ** 2 / 2 + np.maximum(height - 1, 0)

    mean_height = np.divide(
        integrate_clipped(stop_y) - integrate_clipped(start_y),
        stop_y - start_y,
        out=np.clip(start_y, 0, 1),
        where=np.abs(stop_y - start_y) > 1e-7,
    )
    return np.abs(((stop_x - start_x) * mean_height).sum(axis=0))


def _match_axis(source: np.ndarray, file_order: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return the file's index of each `target` center, with -1 beyond `source`, or None if the lattices differ."""
    step = np.ptp(source) / (len(source) - 1)
    indices = np.rint((target - source[0]) / step).astype(int)
    is_inside = (indices >= 0) & (indices < len(source))
    if not is_inside.any() or (np.diff(indices) != 1).any():
        return None
    if np.abs(source[indices[is_inside]] - target[is_inside]).max() > SPACING_TOLERANCE * step:
        return None
    return np.where(is_inside, file_order[np.where(is_inside, indices, 0)], -1)


def _to_slice(indices: np.ndarray) -> slice:
    return slice(int(indices.min()), int(indices.max()) + 1)
