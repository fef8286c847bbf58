"""The dask graph that turns an issue's lazy grid into calibrated.nc, daily grids, zone means and stored tiles.

Each tile is predicted once, reduced to all of these, and released, so memory is set by the tile and not by the region.
Tiles depend on the grid's shape alone, so the results are identical on any scheduler.

    stored runs -> covariates, by hours -> prediction, by tile -> _reduce_tile -+-> calibrated.nc
                                                                                +-> daily grid, zone means
                                                                                +-> stored tiles, for images and tables
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import (
    DAILY_EXCEEDANCE,
    DailyMeanSampler,
    GridPaths,
    RankSampler,
    ZoneWeights,
)
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.quantile_function import compute_hat_weights
from smokecal.configs.settings import OutputSettings, Settings
from smokecal.ingest.common.executors import compute_graph, limit_blas_threads, map_tiles
from smokecal.ingest.common.files import write_atomically
from smokecal.ingest.common.grid import Window, split_into_tiles
from smokecal.maps import netcdf
from smokecal.maps.aqi import AQI_TABLES
from smokecal.maps.issue import Issue
from smokecal.maps.local_time import LocalDay
from smokecal.maps.stored_grid import StoredGrid, StoredTile, TileArray, TileLayout

DAILY_PERCENTILES = (5, 95)
RANK_BLOCKS_PER_TILE = 6
MIN_RANK_BLOCK_CELLS = 512
MAX_IN_MEMORY_VALUES = 4_000_000  # hours times cells; the tiles of a larger grid are stored on disk


@dataclass(frozen=True)
class GraphOptions:
    """Where the graph runs, and what it writes.

    Attributes
    ----------
    netcdf_path
        The path of calibrated.nc, or None to omit it.
    tile_directory
        Where the tiles of a large grid are stored while the `StoredGrid` is in use. If None, they stay in memory.
    scheduler
        The address of a dask cluster that shares the file system, or None for this process's threads.
    has_daily_grid
        Whether to compute `StoredGrid.daily`, which only maps use.
    """

    netcdf_path: Path | None = None
    tile_directory: Path | None = None
    scheduler: str | None = None
    has_daily_grid: bool = True


class LocalDays(NamedTuple):
    """The forecast days of each time zone, as slices of `Issue.path_times`, and a map from positions to zones."""

    by_timezone: Sequence[Sequence[LocalDay]]
    find_timezones: Callable[[np.ndarray, np.ndarray], np.ndarray]

    @property
    def dates(self) -> list[pd.Timestamp]:
        """The dates that any time zone has, in order."""
        return sorted({day.date for days in self.by_timezone for day in days})


def compute_grid(
    issue: Issue, settings: Settings, zones: ZoneWeights, days: LocalDays, options: GraphOptions
) -> StoredGrid:
    """Compute the grid of `issue` in one graph, write calibrated.nc if `options` has its path, and return the rest."""
    scores = issue.grid[KNOT].to_numpy()
    hindcast = issue.grid.isel(time=slice(0)) if issue.hindcast is None else issue.hindcast
    resampling = compute_hat_weights(hindcast[KNOT].to_numpy(), scores).astype(np.float32)
    layout = TileLayout(issue.cells, issue.times, issue.path_times, scores, resampling, list(issue.raw_forecasts))
    if issue.grid["pm25_raw"].size <= MAX_IN_MEMORY_VALUES:
        options = replace(options, tile_directory=None)
    if not options.has_daily_grid:
        days = days._replace(by_timezone=())
    arrays = {
        "knots": issue.grid["log_quantile"],
        "hindcast_knots": hindcast["log_quantile"],
        "raw": issue.grid["pm25_raw"],
        **{f"raw:{model}": field for model, field in issue.raw_forecasts.items()},
    }
    job = _TileJob(layout, issue.draw, zones, days, settings.output, options)
    outputs = map_tiles(_reduce_tile, arrays, netcdf.get_tile_shape(*issue.grid["pm25_raw"].shape), job)
    daily = np.empty((job.daily_statistic_count, len(days.dates), *layout.grid.shape), np.float32)
    results: dict[tuple[int, int], _TileResult] = {}

    def write_result(result: _TileResult) -> None:
        rows, columns = result.tile.window
        if netcdf_path:
            netcdf.write_tile(netcdf_path, (rows, columns), result.hourly_variables)
        daily[..., rows, columns] = result.daily
        results[rows.start, columns.start] = result._replace(hourly_variables={}, daily=np.empty(0))

    with (
        write_atomically(options.netcdf_path) if options.netcdf_path else nullcontext() as netcdf_path,
        limit_blas_threads(),
    ):
        if netcdf_path:
            netcdf.create_calibrated(issue, settings, netcdf_path)
        compute_graph(outputs, write_result, options.scheduler)
    return _combine_results(job, [results[corner] for corner in sorted(results)], daily)


@dataclass(frozen=True)
class _TileJob:
    """The arguments that all tiles share."""

    layout: TileLayout
    draw: RankSampler
    zones: ZoneWeights
    days: LocalDays
    output: OutputSettings
    options: GraphOptions

    @property
    def thresholds(self) -> tuple[float, ...]:
        return AQI_TABLES[self.output.aqi_table].breakpoints

    @property
    def daily_statistic_count(self) -> int:
        """The median, DAILY_PERCENTILES, one probability for each threshold, and whether the day is partial."""
        return 2 + len(DAILY_PERCENTILES) + len(self.thresholds)


class _TileResult(NamedTuple):
    tile: StoredTile
    hourly_variables: dict[str, np.ndarray]  # of calibrated.nc
    daily: np.ndarray  # (statistic, day, row, column)
    raw_counts: np.ndarray  # (layer, time) cells with a value
    parts: np.ndarray  # the indices of the zones' parts that have cells in the tile
    knot_sums: np.ndarray  # (knot, path time, part) weighted sums of 1 + PM2.5
    raw_sums: np.ndarray  # (model, time, part)


def _reduce_tile(window: Window, arrays: dict[str, np.ndarray], job: _TileJob) -> _TileResult:
    """Store one tile, and return its NetCDF variables, daily statistics and zone sums."""
    knots, hindcast_knots, *raw_fields = (np.asarray(array, np.float32) for array in arrays.values())
    raw = np.stack(raw_fields)
    cells = job.layout.grid.list_cells(window).ravel()
    path_knots = job.layout.join_knots(hindcast_knots, knots).reshape(len(knots), -1, len(cells))
    daily = _compute_daily_fields(job, cells.reshape(knots.shape[2:]), path_knots)
    weights = job.zones.parts[:, cells].astype(np.float32)
    parts = np.flatnonzero(np.diff(weights.indptr))
    weights = weights[parts]

    def sum_by_part(values: np.ndarray) -> np.ndarray:
        sums = [weights @ field for field in values.reshape(-1, len(cells))]
        return np.array(sums, np.float32).reshape(*values.shape[:2], len(parts))

    knot_sums = sum_by_part(np.exp(path_knots, out=path_knots))
    del path_knots
    values = [knots, hindcast_knots, raw]
    stored: Sequence[TileArray] = values
    if directory := job.options.tile_directory:
        stored = [_save_array(directory / f"{cells[0]}-{index}.npy", array) for index, array in enumerate(values)]
    hourly_variables = {}
    if job.options.netcdf_path:
        hourly_variables = netcdf.compute_hourly_variables(job.layout.scores, knots, raw[0], job.output)
    return _TileResult(
        tile=StoredTile(window, *stored),
        hourly_variables=hourly_variables,
        daily=daily.reshape(*daily.shape[:2], *knots.shape[2:]),
        raw_counts=np.isfinite(raw).sum(axis=(2, 3)),
        parts=parts,
        knot_sums=knot_sums,
        raw_sums=sum_by_part(raw[1:]),
    )


def _compute_daily_fields(job: _TileJob, cells: np.ndarray, path_knots: np.ndarray) -> np.ndarray:
    """Return the statistics of the daily mean on (statistic, day, cell), from (knot, path time, cell) quantiles.

    `cells` are the tile's, on (row, column). The temporal dependence varies slowly in space, so the tile is split into
    blocks, whose cells share the ranks sampled at the block's center.
    """
    layout = job.layout
    dates = job.days.dates
    fields = np.full((job.daily_statistic_count, len(dates), cells.size), np.nan, np.float32)
    if not dates:
        return fields
    tile_indices = np.arange(cells.size).reshape(cells.shape)
    block_size = max(cells.size // RANK_BLOCKS_PER_TILE, MIN_RANK_BLOCK_CELLS)
    blocks = [tile_indices[window] for window in split_into_tiles(cells.shape, block_size)]
    centers = cells.take([block[block.shape[0] // 2, block.shape[1] // 2] for block in blocks])
    paths = GridPaths(layout.grid, layout.path_times, layout.scores, lambda _: path_knots, job.draw)
    ranks = paths.sample_ranks(centers, job.output.draws, joint=False).to_numpy()
    timezones = job.days.find_timezones(*layout.grid.get_centers(cells.ravel()))
    for block, block_ranks in zip(blocks, np.moveaxis(ranks, -1, 0), strict=True):
        sampler = DailyMeanSampler.from_ranks(layout.scores, block_ranks)
        for timezone in np.unique(timezones[block]):
            indices = block[timezones[block] == timezone]
            knots = path_knots.take(indices, axis=2)
            for day in job.days.by_timezone[timezone]:
                date_index = dates.index(day.date)
                statistics = sampler.compute_statistics(knots, day.hours, (50, *DAILY_PERCENTILES), job.thresholds)
                fields[:-1, date_index, indices] = statistics
                fields[-1, date_index, indices] = day.hour_count < day.full_hour_count
    return fields


def _combine_results(job: _TileJob, results: Sequence[_TileResult], daily: np.ndarray) -> StoredGrid:
    """Sum the tiles' results in the order given, so that rounding does not depend on the scheduler."""
    layout = job.layout
    zones = job.zones
    part_count = zones.parts.shape[0]
    knot_sums = np.zeros((len(layout.scores), len(layout.path_times), part_count), np.float32)
    raw_sums = np.zeros((len(layout.models), len(layout.times), part_count), np.float32)
    for result in results:
        knot_sums[..., result.parts] += result.knot_sums
        raw_sums[..., result.parts] += result.raw_sums
    knot_sums /= zones.parts.sum(axis=1)
    part_knots = xr.DataArray(np.log(knot_sums, out=knot_sums), {KNOT: layout.scores}, (KNOT, "time", "place"))
    raw_counts = np.sum([result.raw_counts for result in results], axis=0)
    coordinates = {"model": layout.models, "time": layout.times}
    zone_raw = np.add.reduceat(raw_sums, zones.first_part[:-1], axis=2)
    return StoredGrid(
        layout=layout,
        tiles=[result.tile for result in results],
        draw=job.draw,
        raw_coverage=xr.DataArray(raw_counts[1:] / layout.grid.size, coordinates, ("model", "time")),
        has_raw_forecast=bool(raw_counts[:, 1:].any()),
        zone_raw=xr.DataArray(zone_raw, coordinates, ("model", "time", "zone")),
        zone_parts=Predictive(part_knots),
        daily=_label_daily_fields(job, daily),
    )


def _label_daily_fields(job: _TileJob, fields: np.ndarray) -> xr.Dataset:
    days = [day for timezone_days in job.days.by_timezone for day in timezone_days]
    shortest = [
        min((day for day in days if day.date == date), key=lambda day: day.hour_count) for date in job.days.dates
    ]
    dims = ("day", "lat", "lon")
    first_threshold = 1 + len(DAILY_PERCENTILES)
    return xr.Dataset(
        {
            "pm25_daily": (dims, fields[0]),
            "pm25_daily_percentile": (("percentile", *dims), fields[1:first_threshold]),
            DAILY_EXCEEDANCE: (("threshold", *dims), fields[first_threshold:-1]),
            "cell_part_day": (dims, fields[-1] == 1),
        },
        {
            "day": pd.DatetimeIndex(job.days.dates),
            "hours_in_day": ("day", np.array([day.hour_count for day in shortest], np.int32)),
            "part_day": ("day", np.array([day.hour_count < day.full_hour_count for day in shortest], bool)),
            "percentile": list(DAILY_PERCENTILES),
            "threshold": list(job.thresholds),
            "lat": job.layout.grid.lat,
            "lon": job.layout.grid.lon,
        },
    )


def _save_array(path: Path, array: np.ndarray) -> Path:
    # Written atomically, because a worker that the scheduler considers dead may still be writing the same tile.
    with write_atomically(path, flush=False) as temporary_path:
        np.save(temporary_path, array, allow_pickle=False)
    return path
