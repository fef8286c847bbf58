"""Retrospective estimates for a past period, which the commands `backfill` and `exposure` share.

Hours are smoothed in chunks, so that memory does not grow with the period and the work can be resumed or distributed.
Chunks of hours and windows of days are both anchored to the calendar and blended where they overlap, so no estimate
depends on the period requested.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import compute_smoke_pm25
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.exposure.analysis import StudyUnits
from smokecal.calibrate.exposure.estimation import CalendarWindow, list_daily_windows, list_windows
from smokecal.calibrate.spatial.base import REVISION_WINDOW
from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR, get_current_time
from smokecal.flows.fitting import FitStore, get_fit_time
from smokecal.flows.inputs import Inputs
from smokecal.flows.prediction import predict_grid
from smokecal.flows.retention import COVARIATE_RETENTION
from smokecal.flows.season_days import (
    DailyEstimator,
    DailyPlan,
    DailySummary,
    DayResult,
    WindowEstimate,
    estimate_window,
    get_data_cutoff,
    get_smoke_definition,
    get_training_dates,
)
from smokecal.flows.steps import Progress
from smokecal.flows.storage.decisions import read_service_decisions
from smokecal.flows.storage.directory import Lease
from smokecal.ingest.common.executors import Executor
from smokecal.ingest.common.files import StateFile, compute_hash, load_state, save_state
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.places import ALL_GROUP_ID
from smokecal.ingest.reading import read_samples
from smokecal.maps.geography.zones import load_zones
from smokecal.maps.issue import Provenance
from smokecal.maps.local_time import get_day_hours, split_local_days
from smokecal.maps.writers.season import SEASON_FILENAME, build_unit_table, open_exposure_writer, open_season_writer

MAX_PERIOD = timedelta(days=3700)
CHUNK_DIRECTORY = Path("cache", "season")
SEASON_STATE_PATH = Path("state", "season.zip")
FORMAT_VERSION = 5
# Chunks start up to MAX_CHUNK_DAYS apart, and fewer on a grid so large that they would exceed MAX_CHUNK_VALUES.
MAX_CHUNK_DAYS = 4
MAX_CHUNK_VALUES = 30_000_000  # hours * cells
CHUNK_OVERLAP_HOURS = 11
# The modes of a season, in increasing severity, and the description of their missing input.
MISSING_INPUTS = {
    "monitors only": "no forecast",
    "no monitors": "no monitor reading",
    "prior": "no fit, only the prior",
}
GRID_DIMS = ("time", "lat", "lon")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HourlyChunk:
    """The requested hours of one calendar window."""

    window: CalendarWindow
    hours: pd.DatetimeIndex
    grid: Grid
    fit_time: pd.Timestamp
    data_cutoff: pd.Timestamp
    key: str  # a hash of the settings and data that its estimates depend on


@dataclass(frozen=True)
class SeasonPlan:
    """The hours and days of a season."""

    hours: pd.DatetimeIndex
    chunks: list[HourlyChunk]
    daily: DailyPlan


@dataclass(frozen=True)
class SeasonTasks:
    """The context of tasks that read their inputs from files. It is small enough to send to a worker."""

    settings: Settings
    output_directory: Path
    lease: Lease

    def load_inputs(self, issue_time: datetime = datetime.max) -> Inputs:
        """Return new inputs, without the monitors that had been excluded at the desk by `issue_time`."""
        if not self.lease.path.parent.is_dir():
            raise InputError(
                f"A dask worker cannot see {self.output_directory}. Every worker must share that directory."
            )
        self.lease.renew()
        decisions = read_service_decisions(self.settings, self.output_directory, issue_time)
        return Inputs(decisions.apply_exclusions(self.settings), self.output_directory)

    def estimate_chunk(self, chunk: HourlyChunk) -> bool:
        """Estimate and store a chunk's hours. Return false if an interrupted run had already stored them."""
        inputs = self.load_inputs()
        path = _get_chunk_path(self.output_directory, chunk)
        if load_state(path, FORMAT_VERSION):
            return False
        # REVISION_WINDOW on each side is several times the decorrelation time of the slowest residual field.
        start = chunk.window.start - REVISION_WINDOW
        end = min(chunk.window.end + REVISION_WINDOW, chunk.data_cutoff)
        reading_span = chunk.data_cutoff - start
        observations = inputs.load_observations(chunk.data_cutoff, reading_span, sensors=reading_span)
        history = inputs.build_history(observations, end, end - start)
        history = inputs.add_sensors(history, observations, span=end - start)
        # Which earlier fits are stored depends on the dates requested, so none may replace an unconverged fit.
        fit = FitStore(inputs).get_serving_fit(chunk.fit_time, allow_earlier_fit=False)
        region = inputs.grid_places(end, chunk.hours, chunk.grid)
        fields = predict_grid(fit.model.hindcast(history), region, chunk.hours, end, ("log_quantile", "background"))

        is_missing = {
            "monitors only": np.isnan(fields["pm25_raw"].to_numpy()).all(axis=(1, 2)),
            "no monitors": np.isnan(history.observed[history.times.isin(chunk.hours)]).all(axis=1),
            "prior": np.full(len(chunk.hours), fit.is_prior),
        }
        weights = chunk.window.compute_weights(chunk.hours)
        record = {
            "missing_hours": {mode: float(weights @ mask) for mode, mask in is_missing.items()},
            "warnings": [warning.message for warning in fit.warnings],
        }
        # Unlike NetCDF, a state file has checksums, and several threads may write one each at the same time.
        save_state(path, FORMAT_VERSION, record, {str(name): fields[name].to_numpy() for name in (*fields, KNOT)})
        return True

    def estimate_days(self, plan: DailyPlan, window: CalendarWindow) -> WindowEstimate | None:
        """Return `estimate_window`, from new inputs."""
        return estimate_window(self.load_inputs(), plan, window)


@dataclass(frozen=True)
class Stage:
    """Independent tasks that may run in parallel."""

    name: str
    task: Callable[[Any], bool]  # returns false if its item was already complete
    items: Sequence[Any]
    start_times: Sequence[pd.Timestamp]  # of each item
    cost: float  # per item, in arbitrary units, for the estimated time remaining
    on_completion: Callable[[], Any] | None = None  # called in the main process after each item


def run_stages(
    stages: list[Stage], map_tasks: Executor, inputs: Inputs, lease: Lease, report: Callable[[Progress], None]
) -> None:
    """Run the stages in order, calling `report` after each task."""
    progress = Progress(sum(stage.cost * len(stage.items) for stage in stages))
    for stage in stages:
        for time, was_computed in zip(stage.start_times, map_tasks(stage.task, stage.items), strict=True):
            lease.renew()
            inputs.cache.delete_regions_before(end_time=time - COVARIATE_RETENTION)
            if stage.on_completion:
                stage.on_completion()
            progress.advance(f"{stage.name} {time:%Y-%m-%d %H}Z", stage.cost, skipped=not was_computed)
            report(progress)


def check_period(start: pd.Timestamp, end: pd.Timestamp, time_format: str) -> None:
    """Raise InputError unless `end` is from 0 to `MAX_PERIOD` after `start`."""
    if end < start:
        raise InputError(f"--end ({end:{time_format}}) is before --start ({start:{time_format}}). Swap them.")
    if end - start > MAX_PERIOD:
        raise InputError(
            f"--start and --end are {(end - start).days:,} days apart, and the limit is {MAX_PERIOD.days:,}. "
            "Check the years, or split the period."
        )


def get_ingest_period(hours: pd.DatetimeIndex, settings: Settings) -> tuple[pd.Timestamp, pd.Timestamp]:
    """Return the first and last issue times whose inputs cover all that the estimates for `hours` depend on."""
    current_time = get_current_time().floor("h")
    days = split_local_days(hours, settings)
    windows = list_daily_windows(days[0].date, days[-1].date, settings.model)
    first_date = get_training_dates(windows[0], settings, current_time)[0]
    daily_hours = get_day_hours(first_date, windows[-1].end, settings)
    max_chunk_length = (24 * MAX_CHUNK_DAYS + CHUNK_OVERLAP_HOURS) * HOUR
    first_hour = min(daily_hours[0], hours[0] - max_chunk_length - REVISION_WINDOW) - HOUR
    last_hour = max(daily_hours[-1], hours[-1] + max_chunk_length + settings.model.window / 2)
    # An issue time's inputs reach back by at least the model's window.
    first_issue_time = min(first_hour + settings.model.window, hours[0] - HOUR).floor("h")
    return first_issue_time, get_data_cutoff(last_hour, settings, current_time)


def plan_season(
    inputs: Inputs, hours: pd.DatetimeIndex, places: pd.DataFrame, draw_count: int = 0, fold_count: int | None = None
) -> SeasonPlan:
    """Plan the estimates for consecutive `hours`, and for every complete local day that they overlap."""
    settings = inputs.settings
    current_time = get_current_time().floor("h")
    first_issue_time, last_issue_time = get_ingest_period(hours, settings)
    grid = inputs.get_output_grid(last_issue_time, last_issue_time - first_issue_time + settings.model.window)
    stride = 24 * int(np.clip(MAX_CHUNK_VALUES // (24 * grid.size), 1, MAX_CHUNK_DAYS))
    windows = list_windows(hours[0], hours[-1], HOUR, stride + CHUNK_OVERLAP_HOURS, CHUNK_OVERLAP_HOURS)
    chunks = [_plan_chunk(inputs, window, window.select_times(hours), grid, current_time) for window in windows]

    dates = pd.DatetimeIndex([day.date for day in split_local_days(hours, settings)])
    if get_day_hours(dates[-1], dates[-1], settings)[-1] > current_time:
        logger.warning("Warning: %s is not over yet, so it has no daily estimate.", f"{dates[-1]:%Y-%m-%d}")
        dates = dates[:-1]
    zones = load_zones(settings, inputs.output_directory, grid)
    units = StudyUnits(places, zones.weights, grid, ALL_GROUP_ID)
    unit_table = build_unit_table(units, zones.table)
    return SeasonPlan(hours, chunks, DailyPlan(dates, current_time, units, unit_table, draw_count, fold_count))


def _plan_chunk(
    inputs: Inputs, window: CalendarWindow, hours: pd.DatetimeIndex, grid: Grid, current_time: pd.Timestamp
) -> HourlyChunk:
    """Assign a chunk the fit whose training window is most nearly centered on it."""
    settings = inputs.settings
    delay = max(feed.delay for feed in settings.monitors)
    chunk_fit_time = get_fit_time(min(window.end + settings.model.window / 2 + delay, current_time), settings)
    cutoff = get_data_cutoff(window.end, settings, current_time)
    data_keys = (
        inputs.compute_key(chunk_fit_time, settings.model.window),
        inputs.compute_key(cutoff, cutoff - window.start + REVISION_WINDOW),
    )
    key = compute_hash(window.start, window.end, hours[0], hours[-1], grid.lat, grid.lon, *data_keys)
    return HourlyChunk(window, hours, grid, chunk_fit_time, cutoff, key)


def is_season_current(inputs: Inputs, plan: SeasonPlan) -> bool:
    """Return whether `season.nc` was written from this plan and these data, and is unmodified."""
    state = load_state(inputs.output_directory / SEASON_STATE_PATH, FORMAT_VERSION)
    exists = (inputs.output_directory / SEASON_FILENAME).exists()
    return state is not None and exists and state.record["key"] == _compute_season_key(inputs, plan)


def write_season(
    tasks: SeasonTasks, plan: SeasonPlan, map_tasks: Executor, on_day: Callable[[pd.DataFrame], Any] | None = None
) -> tuple[DailySummary, Provenance]:
    """Estimate the days, write them with the stored chunks of hours, and delete those chunks.

    The windows of days are fitted by `map_tasks`. `on_day` receives each day's rows of `exposure.csv`.
    """
    inputs = tasks.load_inputs()
    directory = inputs.output_directory
    settings = inputs.settings
    provenance = _build_provenance(inputs, plan)
    estimator = DailyEstimator(inputs, plan.daily, partial(map_tasks, partial(tasks.estimate_days, plan.daily)))
    load_fields = lru_cache(2)(partial(_load_chunk_fields, directory, plan.chunks))
    grid = plan.daily.units.grid
    with (
        open_season_writer(directory, grid, settings, provenance, estimator.smoke_definition) as season,
        open_exposure_writer(directory, plan.daily.draw_count, settings, provenance) as exposure,
    ):
        for day in split_local_days(plan.hours, settings):
            result = estimator.estimate_day(day.date, day.full_hour_count) if day.date in plan.daily.dates else None
            if result:
                season.append_day(day.date, day.full_hour_count, result.cells)
                exposure.append_day(result.exposure)
                if on_day:
                    on_day(result.exposure.table)
            fields = _blend_chunks(plan.chunks, plan.hours[day.hours], load_fields)
            season.append_hours(_apply_daily_estimate(fields, result, settings))
            del result  # its draws must be freed before the next day's are made
            tasks.lease.renew()
        if plan.daily.draw_count and not estimator.summary.site_day_count:
            raise InputError(
                "No monitor has a daily mean on those days. Check --start, --end and the [[monitors]] feeds."
            )
        season.append_warnings(estimator.summary.warnings)
    for warning in (*provenance.warnings, *estimator.summary.warnings, *estimator.fires.warnings[:1]):
        logger.warning("Warning: %s", warning)
    save_state(directory / SEASON_STATE_PATH, FORMAT_VERSION, {"key": _compute_season_key(inputs, plan)})
    _delete_chunks(directory)
    return estimator.summary, provenance


def _blend_chunks(
    chunks: list[HourlyChunk], hours: pd.DatetimeIndex, load_fields: Callable[[int], xr.Dataset]
) -> xr.Dataset:
    """Return the chunks' fields at `hours`, with `log_quantile` and the log `background` weighted across overlaps."""
    blended = None
    for index, chunk in enumerate(chunks):
        if not len(common_hours := chunk.window.select_times(hours)):
            continue
        fields = load_fields(index).sel(time=slice(common_hours[0], common_hours[-1]))
        if blended is None:
            blended = fields.isel(time=np.zeros(len(hours), int)).assign_coords(time=hours).map(xr.zeros_like)
        rows = hours.get_indexer(common_hours)
        weights = chunk.window.compute_weights(common_hours).astype(np.float32)[:, None, None]
        blended["pm25_raw"].data[rows] = fields["pm25_raw"].data
        for name in ("log_quantile", "background"):
            blended[name].data[..., rows[0] : rows[-1] + 1, :, :] += weights * fields[name].data
    if blended is None:
        raise ValueError(f"no chunk contains the hours from {hours[0]} to {hours[-1]}")
    return blended


def _apply_daily_estimate(fields: xr.Dataset, day: DayResult | None, settings: Settings) -> xr.Dataset:
    """Return one day's hours with `pm25_smoke`, scaled to the daily estimate if that includes filter samples."""
    median = Predictive(fields["log_quantile"]).median()
    if day and any(feed.is_daily for feed in settings.monitors):
        daily_median = day.cells.total.median().to_numpy().reshape(median.shape[1:])
        shift = np.log1p(daily_median) - np.log1p(median.mean("time"))
        fields = fields.assign(log_quantile=fields["log_quantile"] + shift)
        median = Predictive(fields["log_quantile"]).median()
    definition = get_smoke_definition(settings)
    background = np.expm1(np.maximum(fields["background"].to_numpy(), 0)).reshape(len(median), -1)
    if day is None:
        smoke_fraction = np.array(1.0 if definition == "excess" else np.nan)
    else:
        smoke_fraction = day.cells.attribution.smoke_fraction
        background = day.cells.attribution.background if definition == "no-fire" else background
    smoke = compute_smoke_pm25(median.to_numpy().reshape(len(median), -1), background) * smoke_fraction
    return fields.assign(pm25_smoke=(GRID_DIMS, smoke.reshape(median.shape)))


def _build_provenance(inputs: Inputs, plan: SeasonPlan) -> Provenance:
    settings = inputs.settings
    missing_hours: Counter[str] = Counter()
    warnings = []
    for chunk in plan.chunks:
        record = _load_chunk(inputs.output_directory, chunk).record
        missing_hours.update(record["missing_hours"])
        warnings += record["warnings"]
    if all(feed.is_daily for feed in settings.monitors):
        warnings = [
            "There are only 24-hour samples: each day's hours are scaled to its estimate, and follow the model."
        ]
        del missing_hours["no monitors"], missing_hours["prior"]
    counts = {mode: round(missing_hours[mode]) for mode in MISSING_INPUTS}
    hour_count = len(plan.hours)
    warnings += [
        f"{count} of {hour_count} hours have {MISSING_INPUTS[mode]}." for mode, count in counts.items() if count
    ]
    formats = ", ".join(inputs.open_store().list_formats())
    return Provenance(
        mode=next((mode for mode in reversed(MISSING_INPUTS) if counts[mode] == hour_count), "normal"),
        made_at=get_current_time(),
        forecast_init=None,
        warnings=tuple(dict.fromkeys(warnings)),
        details={"smokecal_version": version("smokecal"), "model": settings.model.preset, "monitor_formats": formats},
        simulated=settings.operations.simulated,
    )


def _compute_season_key(inputs: Inputs, plan: SeasonPlan) -> str:
    settings = inputs.settings
    daily = plan.daily
    file_stat = (inputs.output_directory / SEASON_FILENAME).stat()
    tables = [table.to_csv() for table in (daily.unit_table, daily.units.places, read_samples(settings))]
    keys = [chunk.key for chunk in plan.chunks]
    for window in daily.list_windows(settings):
        dates = get_training_dates(window, settings, daily.current_time)
        hours = get_day_hours(dates[0], dates[-1], settings)
        cutoff = get_data_cutoff(hours[-1], settings, daily.current_time)
        keys.append(inputs.compute_key(cutoff, cutoff - hours[0] + HOUR))
    return compute_hash(
        file_stat.st_size, file_stat.st_mtime_ns, daily.dates[-1:], settings.fires, settings.exposure, *tables, *keys
    )


def _get_chunk_path(directory: Path, chunk: HourlyChunk) -> Path:
    return directory / CHUNK_DIRECTORY / f"{chunk.key}.npz"


def _delete_chunks(directory: Path) -> None:
    hash_pattern = "[0-9a-f]" * len(compute_hash())
    for path in (directory / CHUNK_DIRECTORY).glob(f"{hash_pattern}.npz"):
        path.unlink()
    with suppress(OSError):
        (directory / CHUNK_DIRECTORY).rmdir()


def _load_chunk(directory: Path, chunk: HourlyChunk) -> StateFile:
    path = _get_chunk_path(directory, chunk)
    if (state := load_state(path, FORMAT_VERSION)) is None:
        raise OSError(f"{path} was deleted or corrupted while the season was being estimated")
    return state


def _load_chunk_fields(directory: Path, chunks: list[HourlyChunk], index: int) -> xr.Dataset:
    chunk = chunks[index]
    arrays = _load_chunk(directory, chunk).get_arrays()
    dims = {"log_quantile": (KNOT, *GRID_DIMS), "background": GRID_DIMS, "pm25_raw": GRID_DIMS}
    coords = {KNOT: arrays[KNOT], "time": chunk.hours, "lat": chunk.grid.lat, "lon": chunk.grid.lon}
    return xr.Dataset({name: (variable_dims, arrays[name]) for name, variable_dims in dims.items()}, coords)
