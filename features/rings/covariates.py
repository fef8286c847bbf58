"""The ring covariates of a field, computed in parallel over its hours.

The maxima are in `maxima`, and the means are computed here, by FFT.
"""

import threading
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import fft

from smokecal.configs.errors import InputError
from smokecal.features.rings import COVARIATE_NAMES, RADII_KM, subtract_inner_means
from smokecal.features.rings.layout import MIN_DISTANCE_KM, CellLayout, find_cutoff_offset
from smokecal.features.rings.maxima import DenseMaxima, SparseMaxima
from smokecal.ingest.common.executors import run_in_threads
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.common.grid import SPACING_TOLERANCE, Grid, Window
from smokecal.ingest.common.jit import cached_jit

_MIN_SPECTRUM_FRACTION = 1e-8  # of the total weight; smaller coefficients are dropped
_ROUNDING_ERROR = 5e-6  # smaller means are set to zero, so that clean air is exactly zero
_MIN_WEIGHT_FRACTION = 0.15  # with less of its weight on cells that have values, a mean is summed directly
_DIMS = ("time", "lat", "lon")
_VALUES_PER_TASK = 1_300_000  # hours x cells, which bounds a task's memory
_ROW_CHUNK_SIZE = 32  # target rows whose kernels are interpolated at once
_MIN_HOURS_PER_TASK = 3  # on grids smaller than _LARGE_GRID_CELLS
_LARGE_GRID_CELLS = 3_000_000
_MAX_SPARSE_TARGETS = 300  # for `SparseMaxima` on any grid
_MAX_SPARSE_FRACTION = 0.002  # of a large grid's cells
_OPERATOR_LOCK = threading.Lock()


def ring_covariates(log_forecast: xr.DataArray, window: Window | None = None) -> xr.DataArray:
    """Compute the 11 ring covariates in the thesis's form: Z, Mean(10) - Z, Max(10), Mean(20) - Mean(10), ...

    Parameters
    ----------
    log_forecast
        log(1 + PM2.5) on (time, lat, lon), with evenly spaced coordinates in degrees.
    window
        Row and column slices of the cells to compute. Cells outside it still count as neighbors.

    Returns
    -------
    xarray.DataArray
        Unscaled float32 values on (covariate, time, lat, lon), which are lazy if `log_forecast` is chunked.
    """
    field = _validate_field(log_forecast)
    window = window or (slice(None), slice(None))
    layout, cropped = _crop_to_window(field, window)
    if cropped.chunks is None:
        values = _compute_eagerly(cropped, layout)
        subtract_inner_means(values)
    else:
        hours = cropped.data.rechunk((_get_hours_per_task(layout), -1, -1))
        chunks = ((len(COVARIATE_NAMES),), hours.chunks[0], (len(layout.rows),), (layout.width,))
        meta = np.empty((0,) * 4, np.float32)
        values = hours.map_blocks(partial(_compute_differenced_chunk, layout), new_axis=0, chunks=chunks, meta=meta)
    coordinates = {"covariate": list(COVARIATE_NAMES), **field.isel(lat=window[0], lon=window[1]).coords}
    return xr.DataArray(values, coordinates, ("covariate", *_DIMS), name="ring_covariates")


def compute_window_covariates(log_forecast: xr.DataArray, window: Window) -> np.ndarray:
    """Return the (covariate, time, lat, lon) covariates in `window` for a few hours, on the calling thread."""
    layout, cropped = _crop_to_window(_validate_field(log_forecast), window)
    return _compute_chunk(layout, cropped.values)


def compute_cell_covariates(log_forecast: xr.DataArray, rows: ArrayLike, columns: ArrayLike) -> np.ndarray:
    """Return the (time, cell, covariate) covariates at the cells `(rows[i], columns[i])` only."""
    field = _validate_field(log_forecast)
    # Indexing checks the bounds, and resolves negative indices.
    row_indices = np.arange(field.sizes["lat"])[np.asarray(rows, int)].tolist()
    column_indices = np.arange(field.sizes["lon"])[np.asarray(columns, int)].tolist()
    if len(row_indices) != len(column_indices):
        raise ValueError(f"rows has {len(row_indices)} elements, but columns has {len(column_indices)}")
    if not row_indices:
        return np.empty((field.sizes["time"], 0, len(COVARIATE_NAMES)), np.float32)
    layout, cropped = _crop_to_targets(field, tuple(row_indices), tuple(column_indices), 1)
    return np.ascontiguousarray(_compute_eagerly(cropped, layout)[..., 0].transpose(1, 2, 0))


class WeightedMeans:
    """Mean(r) = sum(w Z) / sum(w) at every radius, for one layout. Its kernels are reused for every field.

    A distance depends only on the two rows and the column offset, so each pair of rows is a convolution along
    longitude, and thus a product of spectra. Distant rows couple only at low wavenumbers, so their spectra are
    truncated. The kernel's spectrum is smooth in latitude, and is interpolated from a few Chebyshev nodes.
    """

    def __init__(self, layout: CellLayout) -> None:
        lat = layout.grid.lat
        lon = layout.grid.lon
        self._layout = layout
        self._target_rows, segment_rows = np.unique(layout.rows, return_inverse=True)
        self._row_layout = replace(layout, rows=tuple(segment_rows))  # indexes an array of the target rows only
        max_latitude = np.abs(lat).max()
        padding = find_cutoff_offset(compute_distance_km(max_latitude, 0, max_latitude, lon - lon[0]), RADII_KM[-1])
        self._fft_length = 2 * fft.next_fast_len((len(lon) + padding + 1) // 2, real=True)
        nodes, self._node_weights = _select_latitude_nodes(lat[self._target_rows], layout.grid.spacing[0])
        self._kernels = [self._compute_kernel(nodes, radius) for radius in RADII_KM]
        self._complete_weight_sums = self._convolve(np.ones((1, len(lat), len(lon)), np.float32))[:, 0]
        # The last mask and its result: the cells outside a model's domain are the same at every hour.
        self._cached_weight_sums: tuple[np.ndarray, ...] = (np.empty(0),) * 3

    def __call__(self, field: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Return (radius, hour, segment, width) for a (hour, lat, lon) field that is zero where `is_missing`."""
        means = self._convolve(field)
        for hour, mask in enumerate(is_missing):
            weight_sums, isolated_targets = self._compute_weight_sums(mask)
            means[:, hour] /= weight_sums
            if len(isolated_targets):
                self._sum_directly(field[hour], mask, isolated_targets, means[:, hour])
        means *= np.abs(means) > _ROUNDING_ERROR
        return means

    def _compute_weight_sums(self, is_missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return sum(w) over the cells with values, and the (segment, offset) of targets where it is too small."""
        cached_mask, weight_sums, isolated_targets = self._cached_weight_sums
        if not np.array_equal(cached_mask, is_missing):
            weight_sums = self._complete_weight_sums
            if is_missing.any():
                weight_sums = self._convolve((~is_missing[None]).astype(np.float32))[:, 0]
            is_accurate = (weight_sums > _MIN_WEIGHT_FRACTION * self._complete_weight_sums).all(axis=0)
            is_accurate &= is_missing.size > 1
            weight_sums = np.where(is_accurate, weight_sums, np.float32(np.inf))
            isolated_targets = np.argwhere(~is_accurate & ~self._layout.take_targets(is_missing[None])[0])
            self._cached_weight_sums = is_missing.copy(), weight_sums, isolated_targets
        return weight_sums, isolated_targets

    def _convolve(self, field: np.ndarray) -> np.ndarray:
        """Return sum(w * field) as (radius, hour, segment, width)."""
        spectra = fft.rfft(field, self._fft_length)
        # The kernel is even, so its spectrum is real and acts on the two parts separately.
        parts = np.concatenate([spectra.real, spectra.imag])
        sums = np.empty((len(RADII_KM), len(field), len(self._layout.rows), self._layout.width), np.float32)
        rows = self._target_rows
        products = np.empty((len(field), len(rows), spectra.shape[-1]), np.complex64)
        for out, (node_kernels, offsets) in zip(sums, self._kernels, strict=True):
            for start in range(0, len(rows), _ROW_CHUNK_SIZE):
                chunk = slice(start, start + _ROW_CHUNK_SIZE)
                totals = np.zeros((len(parts), len(rows[chunk]), parts.shape[-1]), np.float32)
                _multiply_spectra(parts, rows[chunk], self._node_weights[chunk] @ node_kernels, offsets, totals)
                products.real[:, chunk], products.imag[:, chunk] = np.split(totals, 2)
            out[:] = self._row_layout.take_targets(fft.irfft(products, self._fft_length))
        return sums

    def _compute_kernel(self, nodes: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights' truncated spectra for all row offsets, as (node, coefficient), and each one's start."""
        lat_step, lon_step = self._layout.grid.spacing
        height, width = self._layout.grid.shape
        max_row_offset = find_cutoff_offset(compute_distance_km(0, 0, lat_step * np.arange(height), 0), radius)
        lon_offsets = lon_step * np.arange(self._fft_length // 2 + 1)
        # Weights are scaled so that the nearest cell has 1, or coarse grids would underflow. Interpolation between
        # nodes needs one scale for all of them.
        nearest_km = compute_distance_km(nodes, 0, nodes, lon_step) if width > 1 else np.full(len(nodes), np.inf)
        if height > 1:
            nearest_km = np.minimum(nearest_km, compute_distance_km(0, 0, lat_step, 0))
        if len(nodes) < len(self._target_rows) or height * width == 1:
            nearest_km[:] = 0
        source_lat = np.clip(nodes[:, None] + lat_step * np.arange(-max_row_offset, max_row_offset + 1), -90, 90)
        spectra = np.empty((*source_lat.shape, len(lon_offsets)), np.float32)
        for node, out in enumerate(spectra):
            distance = compute_distance_km(nodes[node], 0, source_lat[node][:, None], lon_offsets)
            weights = np.exp(np.minimum(nearest_km[node] - distance, 0) / radius) * (distance > MIN_DISTANCE_KM)
            out[:] = fft.dct(weights, type=1)
        threshold = _MIN_SPECTRUM_FRACTION * spectra[..., :1].sum(axis=1, keepdims=True)
        is_significant = (np.abs(spectra) > threshold).any(axis=0)
        keep_mask = np.logical_or.accumulate(is_significant[:, ::-1], axis=1)[:, ::-1]
        return np.ascontiguousarray(spectra[:, keep_mask]), np.cumsum([0, *keep_mask.sum(axis=1)])

    def _sum_directly(self, field: np.ndarray, is_missing: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
        """Write the means at `targets` by the definition. Without another cell, the mean is the target's value."""
        lat = self._layout.grid.lat
        lon = self._layout.grid.lon
        rows, columns = self._layout.get_cells()
        source_rows, source_columns = np.nonzero(~is_missing)
        values = field[~is_missing]
        radii = np.array(RADII_KM)[:, None]
        for target in map(tuple, targets):
            distance = compute_distance_km(
                lat[rows[target]], lon[columns[target]], lat[source_rows], lon[source_columns]
            )
            is_other = distance > MIN_DISTANCE_KM
            if is_other.any():
                weights = np.exp((distance[is_other].min() - distance[is_other]) / radii)
                out[:, *target] = weights @ values[is_other] / weights.sum(axis=1)
            else:
                out[:, *target] = field[rows[target], columns[target]]


def _select_latitude_nodes(latitudes: np.ndarray, lat_step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return Chebyshev nodes that span `latitudes`, and the (latitude, node) interpolation weights."""
    center = (latitudes.max() + latitudes.min()) / 2
    half_range = np.ptp(latitudes) / 2
    # The rate of convergence is set by the singularity at 82 degrees, where the widest kernel reaches the pole.
    singularity = (82 - abs(center)) / max(half_range, 1e-9)
    node_count = int(np.ceil(16 / np.arccosh(singularity))) + 1 if singularity > 1.01 else len(latitudes)
    if node_count >= len(latitudes) or abs(lat_step) > 0.1:
        return latitudes, np.eye(len(latitudes), dtype=np.float32)
    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(node_count)
    inverse_vandermonde = np.linalg.inv(chebyshev.chebvander(nodes, node_count - 1))
    weights = chebyshev.chebvander((latitudes - center) / half_range, node_count - 1) @ inverse_vandermonde
    return center + half_range * nodes, weights.astype(np.float32)


@cached_jit(nogil=True, fastmath=True)
def _multiply_spectra(
    spectra: np.ndarray, rows: np.ndarray, kernels: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    """Add to out[part, i] the sum over row offsets of the spectrum in `kernels[i]` times that of `rows[i]` + offset.

    The parts of `spectra` and `out` are every hour's real part, followed by every hour's imaginary part.
    """
    max_row_offset = (len(offsets) - 2) // 2
    hour_count = len(out) // 2
    for i in range(len(rows)):
        row = rows[i]
        for hour in range(hour_count):
            for source in range(max(row - max_row_offset, 0), min(row + max_row_offset + 1, spectra.shape[1])):
                start = offsets[source - row + max_row_offset]
                stop = offsets[source - row + max_row_offset + 1]
                # Unsigned indices avoid the check for negative ones, which would prevent vectorization.
                for k in range(np.uint64(stop - start)):
                    weight = kernels[i, np.uint64(start) + k]
                    out[hour, i, k] += weight * spectra[hour, source, k]
                    out[hour_count + hour, i, k] += weight * spectra[hour_count + hour, source, k]


def _validate_field(field: xr.DataArray) -> xr.DataArray:
    if set(field.dims) != set(_DIMS) or not {"lat", "lon"} <= set(field.coords) or 0 in field.shape:
        raise InputError(
            f"log_forecast must be an array over time, lat and lon, with coordinates; got {dict(field.sizes)}"
        )
    return field.transpose(*_DIMS)


def _crop_to_window(field: xr.DataArray, window: Window) -> tuple[CellLayout, xr.Variable]:
    rows = range(field.sizes["lat"])[window[0]]
    columns = range(field.sizes["lon"])[window[1]]
    if not rows or not columns or columns.step != 1:
        raise InputError(f"window = {window} must select at least one row and a range of adjacent columns")
    return _crop_to_targets(field, tuple(rows), (columns.start,) * len(rows), len(columns))


def _crop_to_targets(
    field: xr.DataArray, rows: tuple[int, ...], first_columns: tuple[int, ...], width: int
) -> tuple[CellLayout, xr.Variable]:
    grid = Grid(_normalize_axis(field["lat"]), _normalize_axis(field["lon"]))
    layout, source_rows, source_columns = CellLayout(grid, rows, first_columns, width).crop_grid()
    return layout, field.variable[:, source_rows, source_columns]


def _normalize_axis(axis: xr.DataArray) -> np.ndarray:
    """Return exactly even, ascending centers. A descending axis is negated, which preserves distances."""
    degrees = np.unwrap(axis.to_numpy().astype(float), period=360)
    even = np.linspace(degrees[0], degrees[-1], len(degrees))
    if len(even) > 1 and not np.abs(even - degrees).max() < SPACING_TOLERANCE * abs(even[1] - even[0]):
        raise InputError(f"the grid's {axis.name} values are not evenly spaced; regrid it to a regular lat/lon grid")
    return even if even[0] <= even[-1] else -even


def _get_hours_per_task(layout: CellLayout) -> int:
    # Single cells need little memory, and more hours amortize the interpolation of each row's kernel.
    is_sparse = layout.width == 1
    hour_count = _VALUES_PER_TASK * (4 if is_sparse else 1) // layout.grid.size
    if layout.grid.size < _LARGE_GRID_CELLS:
        return max(hour_count, _MIN_HOURS_PER_TASK * (2 if is_sparse else 1))
    return max(hour_count, 1)


def _compute_eagerly(field: xr.Variable, layout: CellLayout) -> np.ndarray:
    """Return (covariate, hour, segment, width). Each thread computes a slice of the hours."""
    is_chunked = field.chunks is not None
    if not is_chunked:
        field = field.compute()  # a lazily opened file must not be read from several threads
    out = _allocate_result(layout, len(field))
    step = _get_hours_per_task(layout)

    def fill_hours(hours: slice) -> None:
        _fill_covariates(layout, field[hours].values, out[:, hours])

    tasks = (partial(fill_hours, slice(start, start + step)) for start in range(0, len(field), step))
    run_in_threads(*tasks, max_workers=1 if is_chunked else None)
    return out


def _compute_chunk(layout: CellLayout, field: np.ndarray) -> np.ndarray:
    out = _allocate_result(layout, len(field))
    _fill_covariates(layout, field, out)
    return out


def _compute_differenced_chunk(layout: CellLayout, field: np.ndarray) -> np.ndarray:
    out = _compute_chunk(layout, field)
    subtract_inner_means(out)
    return out


def _allocate_result(layout: CellLayout, hour_count: int) -> np.ndarray:
    return np.zeros((len(COVARIATE_NAMES), hour_count, len(layout.rows), layout.width), np.float32)


@lru_cache(maxsize=4)
def _create_operators(layout: CellLayout) -> tuple[WeightedMeans, DenseMaxima | SparseMaxima]:
    is_sparse = layout.width == 1 and len(layout.rows) <= max(
        _MAX_SPARSE_TARGETS, layout.grid.size * _MAX_SPARSE_FRACTION
    )
    return WeightedMeans(layout), SparseMaxima(layout) if is_sparse else DenseMaxima(layout)


def _fill_covariates(layout: CellLayout, field: np.ndarray, out: np.ndarray) -> None:
    """Write the covariates of a (hour, lat, lon) field into `out`, which must be all zero."""
    if not field.any():
        return
    with _OPERATOR_LOCK:
        compute_means, fill_maxima = _create_operators(layout)
    field = np.ascontiguousarray(field, np.float32)
    is_missing = ~np.isfinite(field)
    has_gaps = is_missing.any()
    if has_gaps:
        field = np.where(is_missing, np.float32(0), field)
    out[0] = layout.take_targets(field)
    out[1::2] = compute_means(field, is_missing)
    fill_maxima(field, out[2::2])
    if has_gaps:
        np.copyto(out, np.nan, where=layout.take_targets(is_missing))
