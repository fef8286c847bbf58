"""Each forecast run's ring covariates, computed once and cached on disk.

A location takes the covariates of the cell that contains it. Monitors' cells are cached for the whole training window,
and the region's cells only for the hours that a prediction needs.
"""

import logging
import mmap
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import batched, count
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr
lazy import dask
lazy from dask.delayed import Delayed

from smokecal import features
from smokecal.configs.base import Box
from smokecal.configs.errors import InputError
from smokecal.features.rings import COVARIATE_NAMES
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT, compute_hash, load_state, save_state, write_atomically
from smokecal.ingest.common.grid import Grid, Window

CACHE_VERSION = 6
BLOCK_HOURS = 3  # in one file, so that hours which a newer run replaces are neither computed nor read
MAX_TASK_VALUES = 2_000_000  # hours times cells of the blocks that one task reads from a run, if it has several
MAX_READ_VALUES = 28_000_000  # hours times cells that are read at once for the monitors' cells
MAX_RETAINED_BYTES = 2**22  # a block up to this size stays mapped between reads
_TRANSPOSE_CHUNK_SIZE = 2048  # cells, so that a chunk fits in the CPU cache
_CHECKSUM_BYTES = 4
_READ_CHUNK_BYTES = 2**20
_NO_GAPS = 0
_CELLS_SUFFIX = "cells.npz"
_REGION_SUFFIX = "region"

logger = logging.getLogger(__name__)


class ReadableRun(Protocol):
    """A run in a file or in memory, with the members that `RunFile` documents."""

    @property
    def model(self) -> str: ...
    @property
    def init(self) -> pd.Timestamp: ...
    @property
    def available(self) -> pd.Timestamp: ...
    @property
    def end(self) -> pd.Timestamp: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def cell_count(self) -> int: ...
    def read(self, hours: slice = ...) -> xr.DataArray: ...


@dataclass(frozen=True)
class RunExtent:
    """The grid and hours of a run, and which hours have values in a region."""

    grid: Grid
    times: pd.DatetimeIndex
    maxima: np.ndarray  # by time: the region's largest log value, or NaN if no cell has one
    gap_checksums: np.ndarray  # by time: identifies the set of the region's cells that have none

    @classmethod
    def from_field(cls, field: xr.DataArray, box: Box) -> Self:
        """Return the extent in `box` of a (time, lat, lon) log field."""
        grid = Grid.from_dataset(field)
        times = pd.DatetimeIndex(field["time"].to_numpy()).as_unit("s")
        window = grid.get_window(box, margin=1)
        maxima = np.fmax.reduce(field.to_numpy()[:, *window], axis=(1, 2), initial=np.nan)
        gap_checksums = np.full(len(times), _NO_GAPS, np.int64)
        for step, values in enumerate(field.to_numpy()):
            is_finite = np.isfinite(values[window])
            if not is_finite.all():
                gap_checksums[step] = 1 + zlib.crc32(np.packbits(is_finite).tobytes())
        return cls(grid, times, maxima, gap_checksums)

    @property
    def has_values(self) -> np.ndarray:
        """By time: whether any cell of the region has a value."""
        return ~np.isnan(self.maxima)

    def append_hours(self, later: Self) -> Self:
        """Return this extent followed by the `later` hours of the same run."""
        maxima = np.r_[self.maxima, later.maxima]
        gap_checksums = np.r_[self.gap_checksums, later.gap_checksums]
        return replace(self, times=self.times.append(later.times), maxima=maxima, gap_checksums=gap_checksums)

    def select_steps(self, start: pd.Timestamp, end: pd.Timestamp, newer_extents: Sequence[Self]) -> slice:
        """Return the steps from `start` to `end`, less any at either end that a newer run replaces in every cell."""
        is_needed = self.has_values & (self.times >= start) & (self.times <= end)
        for newer in newer_extents:
            if is_needed.any() and newer.grid == self.grid:
                indices = newer.times.get_indexer(self.times)
                checksums = newer.gap_checksums[indices]
                is_needed &= (indices < 0) | ((checksums != _NO_GAPS) & (checksums != self.gap_checksums))
        return _find_true_span(is_needed)


@dataclass(frozen=True)
class CellCovariates:
    """A run's covariates at selected cells."""

    extent: RunExtent
    cells: np.ndarray  # indices in `extent.grid`
    values: np.ndarray  # (time, cell, covariate)

    def find_missing_cells(self, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
        """Return the cells of the locations that are not in `cells`."""
        return np.setdiff1d(_find_cells(self.extent.grid, latitude, longitude), self.cells)

    def select_locations(self, latitude: np.ndarray, longitude: np.ndarray) -> xr.DataArray:
        """Return (time, place, covariate) over the hours with values, with NaN outside the run's grid."""
        indices = pd.Index(self.cells).get_indexer(pd.Index(_locate_in_window(self.extent.grid, latitude, longitude)))
        steps = _find_true_span(self.extent.has_values)
        values = _take_cells(self.values[steps], indices, cell_axis=1)
        return _join_blocks([values], indices < 0, _build_coordinates(self.extent.times[steps]))


@dataclass
class CovariateBlock:
    """Consecutive hours of a run's covariates at every cell of a window, as float32 on (cell, time, covariate).

    The file at `path` contains the raw values, followed by their CRC-32. Without a path they are only in `values`.
    """

    run: ReadableRun
    hours: slice  # positions on the run's time axis
    window: Window
    path: Path | None
    values: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        hour_count, row_count, column_count = (span.stop - span.start for span in (self.hours, *self.window))
        return row_count * column_count, hour_count, len(COVARIATE_NAMES)

    def is_cached(self) -> bool:
        """Return whether the values are in memory, or in a file that matches its checksum."""
        if self.path is None:
            return self.values is not None
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return False
        with file:
            size = 4 * int(np.prod(self.shape))
            checksum = 0
            for start in range(0, size, _READ_CHUNK_BYTES):
                checksum = zlib.crc32(file.read(min(_READ_CHUNK_BYTES, size - start)), checksum)
            is_intact = file.read() == checksum.to_bytes(_CHECKSUM_BYTES)
        if not is_intact:
            logger.warning("Warning: %s is damaged (it fails its checksum) and is being rebuilt.", self.path)
        return is_intact

    def save_covariates(self, covariates: np.ndarray) -> None:
        """Cache the block's (covariate, time, lat, lon) `covariates`."""
        if self.path is None:
            self.values = _to_cell_major(covariates)
            return
        with write_atomically(self.path, flush=False) as temporary_path, temporary_path.open("wb") as file:
            checksum = 0
            by_cell = covariates.reshape(*covariates.shape[:2], -1)
            for start in range(0, by_cell.shape[2], _TRANSPOSE_CHUNK_SIZE):
                chunk = _to_cell_major(by_cell[:, :, start : start + _TRANSPOSE_CHUNK_SIZE])
                checksum = zlib.crc32(chunk, checksum)
                file.write(chunk)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))

    def read_values(self) -> np.ndarray:
        """Return the values. A large file is mapped anew, so that its pages are released with the result."""
        if self.values is not None:
            return self.values
        if self.path is not None:
            # Another process may have applied the retention settings.
            with suppress(FileNotFoundError), self.path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
                values = np.ndarray(self.shape, np.float32, content)
                if values.nbytes <= MAX_RETAINED_BYTES:
                    self.values = values
                return values
        log_field = to_log_field(self.run.read(self.hours))
        self.values = _to_cell_major(features.compute_window_covariates(log_field, self.window))
        return self.values


@dataclass(frozen=True)
class RegionCovariates:
    """Some hours of a run's covariates at every cell of a window, read on demand."""

    grid: Grid
    window: Window
    times: pd.DatetimeIndex
    steps: slice  # the positions of `times` on the run's time axis
    blocks: tuple[CovariateBlock, ...]  # consecutive, and covering `steps`

    def build_tasks(self) -> list[Delayed]:
        """Return dask tasks that verify the cached blocks and compute the others. Run them before reading."""
        block_count = max(MAX_TASK_VALUES // (BLOCK_HOURS * self.grid.size), 1)
        batches = batched(self.blocks, block_count, strict=False)
        return [dask.delayed(partial(_cache_blocks, batch))() for batch in batches]

    def select_locations(self, latitude: np.ndarray, longitude: np.ndarray) -> xr.DataArray:
        """Return (time, place, covariate), with NaN outside the window."""
        indices = _locate_in_window(self.grid, latitude, longitude, self.window)
        blocks = (
            _take_cells(block.read_values(), indices, cell_axis=0)[
                max(self.steps.start - block.hours.start, 0) : self.steps.stop - block.hours.start
            ]
            for block in self.blocks
        )
        return _join_blocks(blocks, indices < 0, self._coordinates)

    @cached_property
    def _coordinates(self) -> xr.Coordinates:
        return _build_coordinates(self.times)


class CovariateCache:
    """The covariates of runs over the region `box`, in files under `directory`, or only in memory if that is None.

    A file's name is a time and a hash of the run's fingerprint, so a run that is replaced is computed again.
    """

    def __init__(self, directory: Path | None, box: Box) -> None:
        self.directory = directory
        self.box = box
        self._last_results: dict[str, CellCovariates | InputError] = {}  # by key, from the last `load_cells`

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, without the loaded covariates."""
        return type(self), (self.directory, self.box)

    def load_cells(
        self, runs: Sequence[ReadableRun], latitude: np.ndarray, longitude: np.ndarray
    ) -> list[CellCovariates | InputError]:
        """Return each run's covariates at cells that include these locations, or the error from reading it."""
        results = [self._load_run_cells(run, latitude, longitude) for run in runs]
        self._last_results = dict(zip(map(self._get_key, runs), results, strict=True))
        return results

    def plan_region(self, run: ReadableRun, extent: RunExtent, steps: slice) -> RegionCovariates:
        """Return a run's covariates at every cell of the region for `steps`, without reading or computing any."""
        # The cell nearest to a point on the region's edge may lie just outside it.
        window = extent.grid.get_window(self.box, margin=1)
        blocks = []
        for first_step in range(steps.start - steps.start % BLOCK_HOURS, steps.stop, BLOCK_HOURS):
            hours = slice(int(first_step), int(min(first_step + BLOCK_HOURS, len(extent.times))))
            path = self._get_path(run, extent.times[hours.stop - 1], _REGION_SUFFIX)
            blocks.append(CovariateBlock(run, hours, window, path))
        if any(block.path and not block.path.exists() for block in blocks):
            logger.info("Computing covariates for the %s run of %s", run.model, f"{run.init:%Y-%m-%d %H}Z")
        return RegionCovariates(extent.grid, window, extent.times[steps], steps, tuple(blocks))

    def delete_regions_except(self, paths: Collection[Path]) -> None:
        """Delete all region files but `paths`."""
        for path in set(self._list_files(_REGION_SUFFIX)) - set(paths):
            path.unlink(missing_ok=True)

    def delete_regions_before(self, end_time: pd.Timestamp) -> None:
        """Delete the region files whose last hour is before `end_time`."""
        self._delete_before(_REGION_SUFFIX, end_time)

    def delete_cells_before(self, init_time: pd.Timestamp) -> None:
        """Delete the cell files of runs that started before `init_time`."""
        self._delete_before(_CELLS_SUFFIX, init_time)

    def _delete_before(self, suffix: str, time: pd.Timestamp) -> None:
        for path in self._list_files(suffix):
            if path.name < f"{time:{FILENAME_TIME_FORMAT}}":
                path.unlink(missing_ok=True)

    def _load_run_cells(
        self, run: ReadableRun, latitude: np.ndarray, longitude: np.ndarray
    ) -> CellCovariates | InputError:
        path = self._get_path(run, run.init, _CELLS_SUFFIX)
        cached = self._last_results.get(self._get_key(run)) or _read_cells(path)
        if isinstance(cached, InputError) or (cached and not len(cached.find_missing_cells(latitude, longitude))):
            return cached
        try:
            covariates = _add_locations(run, cached, self.box, latitude, longitude)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which would keep the run in memory
        if path:
            _write_cells(path, covariates)
        return covariates

    def _get_key(self, run: ReadableRun) -> str:
        return compute_hash(CACHE_VERSION, BLOCK_HOURS, self.box, run.model, run.init, run.fingerprint)

    def _get_path(self, run: ReadableRun, time: pd.Timestamp, suffix: str) -> Path | None:
        return self.directory and self.directory / f"{time:{FILENAME_TIME_FORMAT}}-{self._get_key(run)}.{suffix}"

    def _list_files(self, suffix: str) -> list[Path]:
        return list(self.directory.glob(get_cache_file_pattern(suffix))) if self.directory else []


def get_cache_file_pattern(suffix: str) -> str:
    """Return a glob for files named `YYYYMMDDHH-hash.suffix`."""
    return f"{'[0-9]' * 10}-{'[0-9a-f]' * len(compute_hash())}.{suffix}"


def to_log_field(field: xr.DataArray) -> xr.DataArray:
    """Return log(1 + max(field, 0)) on (time, lat, lon), as float32."""
    field = field.transpose("time", "lat", "lon")
    values = np.maximum(field.to_numpy(), 0, dtype=np.float32)
    return field.copy(data=np.log1p(values, out=values))


def _find_true_span(mask: np.ndarray) -> slice:
    indices = np.flatnonzero(mask)
    return slice(indices[0], indices[-1] + 1) if len(indices) else slice(0, 0)


def _locate_in_window(
    grid: Grid, latitude: np.ndarray, longitude: np.ndarray, window: Window | None = None
) -> np.ndarray:
    """Return the index of each location's cell within `window`, by default the whole grid, or -1 outside it."""
    row_span, column_span = window or (slice(0, len(grid.lat)), slice(0, len(grid.lon)))
    rows, columns = grid.locate_cells(latitude, longitude)
    is_inside = (rows >= row_span.start) & (rows < row_span.stop)
    is_inside &= (columns >= column_span.start) & (columns < column_span.stop)
    indices = (rows - row_span.start) * (column_span.stop - column_span.start) + columns - column_span.start
    return np.where(is_inside, indices, -1)


def _build_coordinates(times: pd.DatetimeIndex) -> xr.Coordinates:
    return xr.Coordinates({"time": times, "covariate": list(COVARIATE_NAMES)})


def _take_cells(values: np.ndarray, indices: np.ndarray, cell_axis: int) -> np.ndarray:
    """Return the cells at `indices` on (time, place, covariate). The values for an index of -1 are arbitrary.

    The first two axes of `values` are cell and time, in either order. `take` would copy all of a transposed array.
    """
    if not values.shape[cell_axis]:
        return np.empty((values.shape[1 - cell_axis], len(indices), values.shape[2]), np.float32)
    return values.take(indices, axis=cell_axis).swapaxes(cell_axis, 1)


def _join_blocks(blocks: Iterable[np.ndarray], is_outside: np.ndarray, coordinates: xr.Coordinates) -> xr.DataArray:
    """Return consecutive (time, place, covariate) `blocks` as one array, with NaN at the places `is_outside`."""
    values = np.empty((coordinates.sizes["time"], len(is_outside), len(COVARIATE_NAMES)), np.float32)
    first_step = 0
    for block in blocks:
        values[first_step : first_step + len(block)] = block
        first_step += len(block)
    values[:, is_outside] = np.nan
    return xr.DataArray(values, coordinates, ("time", "place", "covariate"))


def _write_cells(path: Path, covariates: CellCovariates) -> None:
    extent = covariates.extent
    arrays = {
        "lat": extent.grid.lat,
        "lon": extent.grid.lon,
        "times": extent.times.to_numpy("datetime64[s]"),
        "maxima": extent.maxima,
        "gap_checksums": extent.gap_checksums,
        "cells": covariates.cells,
        "values": covariates.values,
    }
    save_state(path, CACHE_VERSION, arrays=arrays)


def _read_cells(path: Path | None) -> CellCovariates | None:
    if not (state := path and load_state(path, CACHE_VERSION)):
        return None
    arrays = state.get_arrays()
    grid = Grid(arrays["lat"], arrays["lon"])
    extent = RunExtent(grid, pd.DatetimeIndex(arrays["times"]), arrays["maxima"], arrays["gap_checksums"])
    return CellCovariates(extent, arrays["cells"], arrays["values"])


def _find_cells(grid: Grid, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return the distinct cells of `grid` that contain any of the locations, in order."""
    cells = _locate_in_window(grid, latitude, longitude)
    return np.unique(cells[cells >= 0])


def _add_locations(
    run: ReadableRun, cached: CellCovariates | None, box: Box, latitude: np.ndarray, longitude: np.ndarray
) -> CellCovariates:
    """Return the covariates at the cells of `cached` and of the locations, reading the run a few hours at a time."""
    extents = []
    chunks = []
    for log_field in _iter_log_fields(run):
        extents.append(RunExtent.from_field(log_field, box))
        grid = extents[0].grid
        cells = cached.find_missing_cells(latitude, longitude) if cached else _find_cells(grid, latitude, longitude)
        if len(cells):
            chunks.append(features.compute_cell_covariates(log_field, *np.unravel_index(cells, grid.shape)))
        else:  # without importing numba
            chunks.append(np.empty((len(log_field), 0, len(COVARIATE_NAMES)), np.float32))
    values = np.concatenate(chunks)
    if cached:
        cells = np.r_[cached.cells, cells]
        values = np.concatenate([cached.values, values], axis=1)
    return CellCovariates(reduce(RunExtent.append_hours, extents), cells, values)


def _iter_log_fields(run: ReadableRun) -> Iterator[xr.DataArray]:
    hour_count = max(MAX_READ_VALUES // run.cell_count, 1)
    for start in count(0, hour_count):
        log_field = to_log_field(run.read(slice(start, start + hour_count)))
        if len(log_field):
            yield log_field
        if len(log_field) < hour_count:
            return


def _cache_blocks(blocks: Sequence[CovariateBlock]) -> None:
    """Compute those of a run's consecutive `blocks` that are not cached, reading the run once."""
    if missing := [block for block in blocks if not block.is_cached()]:
        first_step = missing[0].hours.start
        log_field = to_log_field(missing[0].run.read(slice(first_step, missing[-1].hours.stop)))
        for block in missing:
            hours = slice(block.hours.start - first_step, block.hours.stop - first_step)
            block.save_covariates(features.compute_window_covariates(log_field[hours], block.window))


def _to_cell_major(covariates: np.ndarray) -> np.ndarray:
    """Return (covariate, time, ...) values as a contiguous (cell, time, covariate) array."""
    by_hour = np.ascontiguousarray(covariates.reshape(*covariates.shape[:2], -1).swapaxes(0, 1))
    return np.ascontiguousarray(by_hour.transpose(2, 0, 1))
