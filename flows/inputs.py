"""The inputs of the model at an issue time: stored readings as a `History`, and forecast runs as `Places`.

`Inputs` builds them from a configuration. `assemble_history` and `UsableRuns` build them from data in memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
lazy from dask.delayed import Delayed

from smokecal.calibrate.data import History, Places, Run, to_log
from smokecal.calibrate.sensors import pool_sensors
from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK
from smokecal.configs.base import Box
from smokecal.configs.errors import InputError, ProductWarning
from smokecal.configs.feeds import ForecastKind
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.features.covariate_cache import CellCovariates, CovariateCache, ReadableRun, RegionCovariates, RunExtent
from smokecal.flows.storage.directory import get_configured_directory
from smokecal.ingest.common.executors import compute_graph
from smokecal.ingest.common.files import compute_hash
from smokecal.ingest.common.grid import Grid, is_inside_box
from smokecal.ingest.forecasts.archive import ForecastArchive
from smokecal.ingest.health_check import SCALE_CHECK_WINDOW, check_forecast_scale
from smokecal.ingest.observations import Observations
from smokecal.ingest.store import MonitorStore

MAX_OUTPUT_CELLS = 8_000_000  # five times the contiguous US at 3 km
MAX_WINDOW = timedelta(days=800)
MAX_MONITORS = 4_000
SENSOR_TRAINING_SPAN = timedelta(days=14)  # over which the errors of low-cost sensors are estimated
SENSOR_UPDATE_SPAN = timedelta(hours=48)  # of sensor readings that an update assimilates
_EMPTY_COORDINATES = np.empty(0)


@dataclass(frozen=True)
class InMemoryRun:
    """A `ReadableRun` whose field, in ug/m3 on (time, lat, lon), is in memory. It is available from its start."""

    model: str
    init: pd.Timestamp
    field: xr.DataArray
    fingerprint: str = ""

    @property
    def available(self) -> pd.Timestamp:
        return self.init

    @property
    def end(self) -> pd.Timestamp:
        return self.field.indexes["time"][-1]

    @property
    def cell_count(self) -> int:
        return self.field.sizes["lat"] * self.field.sizes["lon"]

    def read(self, hours: slice = slice(None)) -> xr.DataArray:
        return self.field.isel(time=hours)


@dataclass(frozen=True)
class GridPlaces:
    """The output grid, and the runs' covariates over the region, which are read only for the locations requested."""

    grid: Grid
    models: Mapping[str, ForecastKind]
    runs: tuple[tuple[ReadableRun, RegionCovariates], ...]  # oldest first
    availability_lead: pd.Timedelta | None = None  # as in `Run`

    def at(self, latitude: np.ndarray, longitude: np.ndarray) -> Places:
        """Return the `Places` at any locations in the region, given in degrees."""
        return _build_places(self, latitude, longitude)

    def build_tasks(self) -> list[Delayed]:
        """Return the dask tasks that verify or compute the cached covariates which `at` reads."""
        return [task for _, covariates in self.runs for task in covariates.build_tasks()]


@dataclass(frozen=True)
class UsableRuns:
    """The runs that can be read and have values in the region."""

    models: Mapping[str, ForecastKind]  # in the configuration's order, with or without runs
    runs: tuple[tuple[ReadableRun, CellCovariates], ...]  # oldest first
    errors: tuple[str, ...]  # why other runs were omitted
    cache: CovariateCache
    availability_lead: pd.Timedelta | None = None  # as in `Run`

    @classmethod
    def from_runs(
        cls,
        models: Mapping[str, ForecastKind],
        runs: Sequence[ReadableRun],
        cache: CovariateCache,
        latitude: np.ndarray = _EMPTY_COORDINATES,
        longitude: np.ndarray = _EMPTY_COORDINATES,
    ) -> Self:
        """Read `runs`, omit the unusable ones, and load the others' covariates at the given locations."""
        usable = []
        errors = []
        for run, result in zip(runs, cache.load_cells(runs, latitude, longitude), strict=True):
            if isinstance(result, InputError):
                errors.append(str(result))
            elif error := _check_extent(run, result.extent, cache.box):
                errors.append(error)
            else:
                usable.append((run, result))
        return cls(models, tuple(usable), tuple(errors), cache)

    @classmethod
    def from_newest_run(
        cls, models: Mapping[str, ForecastKind], runs: Sequence[ReadableRun], cache: CovariateCache
    ) -> Self:
        """Return only the newest usable run of the first model that has one, reading no older run."""
        errors: tuple[str, ...] = ()
        for run in [run for model in models for run in reversed(runs) if run.model == model]:
            candidate = cls.from_runs(models, [run], cache)
            if candidate.runs:
                return candidate
            errors += candidate.errors
        return cls(models, (), errors, cache)

    def at(self, latitude: np.ndarray, longitude: np.ndarray) -> Places:
        """Return the `Places` at any of the locations that were given to `from_runs`."""
        return _build_places(self, latitude, longitude)

    def select_relevant_sites(self, sites: Places) -> np.ndarray:
        """Return the indices of the sites that are in the region or that a run covers; all, if there is no run."""
        is_relevant = is_inside_box(self.cache.box, sites.latitude, sites.longitude) | (not sites.runs)
        for run in sites.runs:
            if is_relevant.all():
                break
            is_relevant |= np.isfinite(run.forecast.to_numpy()).any(axis=0)
        return np.flatnonzero(is_relevant)

    def find_newest_run(self, model: str, after: pd.Timestamp) -> tuple[ReadableRun, RunExtent] | None:
        """Return the newest run of `model` that has values later than `after`, and its extent."""
        for run, covariates in reversed(self.runs):
            extent = covariates.extent
            if run.model == model and extent.times[extent.has_values][-1] > after:
                return run, extent
        return None

    def list_covered_hours(self) -> pd.DatetimeIndex:
        """Return the hours for which any run has values in the region, in order."""
        hours = [covariates.extent.times.to_numpy()[covariates.extent.has_values] for _, covariates in self.runs]
        return pd.DatetimeIndex(np.unique(np.concatenate(hours)) if hours else [])

    def get_output_grid(self, default: Grid) -> Grid:
        """Return the region's cells in the newest run of the first model that has one, or else `default`."""
        grids = (
            covariates.extent.grid.crop(self.cache.box)
            for model in self.models
            for run, covariates in reversed(self.runs)
            if run.model == model
        )
        grid = next(grids, default)
        if grid.size > MAX_OUTPUT_CELLS:
            raise InputError(
                f"The region has {grid.size:,} cells, and the limit is {MAX_OUTPUT_CELLS:,}. Shrink [region] bbox, or "
                "set a coarser resolution."
            )
        return grid

    def find_max_forecast(self, times: pd.DatetimeIndex) -> float:
        """Return the first model's maximum in the region over `times`, in ug/m3, or NaN if no run covers any."""
        maxima = pd.Series(np.nan, times)
        for run, covariates in reversed(self.runs):
            if run.model == next(iter(self.models)):
                maxima = maxima.fillna(pd.Series(covariates.extent.maxima, covariates.extent.times, float))
        return float(np.expm1(maxima.max()))

    def plan_region(self, grid: Grid, times: pd.DatetimeIndex) -> GridPlaces:
        """Return the lazy covariates for predictions on `grid` at `times`. Their `build_tasks` computes them."""
        runs = tuple(
            (run, self.cache.plan_region(run, extent, steps)) for run, extent, steps in self._select_steps(times)
        )
        return GridPlaces(grid, self.models, runs, self.availability_lead)

    def load_region(self, grid: Grid, times: pd.DatetimeIndex) -> GridPlaces:
        """Return `plan_region`, after computing any covariates that are not cached."""
        region = self.plan_region(grid, times)
        compute_graph(region.build_tasks())
        return region

    def list_region_files(self, times: pd.DatetimeIndex) -> list[Path]:
        """Return the cache files that `load_region` reads for `times`."""
        regions = (self.cache.plan_region(*selection) for selection in self._select_steps(times))
        return [block.path for region in regions for block in region.blocks if block.path]

    def _select_steps(self, times: pd.DatetimeIndex) -> list[tuple[ReadableRun, RunExtent, slice]]:
        """Return each run's steps near `times` that no newer run of its model replaces, for the runs that have any."""
        selections = []
        for index, (run, covariates) in enumerate(self.runs):
            newer = [other.extent for newer_run, other in self.runs[index + 1 :] if newer_run.model == run.model]
            steps = covariates.extent.select_steps(times[0] - FORECAST_LOOKBACK, times[-1] + FORECAST_LOOKBACK, newer)
            if steps.stop > steps.start:
                selections.append((run, covariates.extent, steps))
        return selections


@dataclass(frozen=True)
class Snapshot:
    """The inputs of one issue.

    Attributes
    ----------
    observations
        Every monitor in and around the region.
    history
        The monitors that the model uses, with the forecast at each.
    runs
        The usable forecast runs.
    grid
        The products' cells.
    key
        A hash of these data, and of the settings and code that turn them into products.
    feed_times
        The latest hour of each monitor feed, by label.
    formats
        The formats of the feeds' files, for the credits.
    pending_run_count
        The number of older runs that are not downloaded yet.
    warnings
        For the operator.
    """

    observations: Observations
    history: History
    runs: UsableRuns
    grid: Grid
    key: str
    feed_times: dict[str, pd.Timestamp | None]
    formats: list[str]
    pending_run_count: int
    warnings: tuple[ProductWarning, ...]

    @property
    def issue_time(self) -> pd.Timestamp:
        return self.history.issue_time

    def add_warnings(self, warnings: Sequence[ProductWarning]) -> Snapshot:
        """Return a copy with `warnings` appended, without repeats."""
        return replace(self, warnings=tuple(dict.fromkeys([*self.warnings, *warnings])))


@dataclass(frozen=True)
class Inputs:
    """Builds the model's `History` and `Places` from a configuration.

    Each result depends only on the arguments and on the content of the feeds. Times are naive UTC, and a `span` is the
    period that ends at the issue time.

    Parameters
    ----------
    settings
        From `smokecal.configs.loading.load_settings`.
    output_directory
        The directory of the stored readings, downloads and covariates.
    limit_downloads
        Whether to download only the newest data and a little of the backlog in each call.
    use_service_store
        Whether the readings and runs stored under `[output] dir` are used too, when that is not `output_directory`.
        They include those that the feeds no longer offer.
    """

    settings: Settings
    output_directory: Path
    limit_downloads: bool = False
    use_service_store: bool = True

    def __post_init__(self) -> None:
        window = self.settings.model.window
        if window > MAX_WINDOW:
            raise InputError(f"[model] window is {window.days} days, and the limit is {MAX_WINDOW.days}. Shorten it.")

    @cached_property
    def cache(self) -> CovariateCache:
        """The runs' ring covariates."""
        return CovariateCache(self.output_directory / "cache" / "covariates", self.settings.region.bbox)

    @cached_property
    def archive(self) -> ForecastArchive:
        """The forecast runs. All calls share it, and so share one issue time's download budget."""
        return ForecastArchive(self.settings, self.output_directory, self._service_directory)

    @property
    def models(self) -> dict[str, ForecastKind]:
        """The kind of each forecast model, by name."""
        return {model.name: model.kind for model in self.settings.forecasts}

    def open_store(self) -> MonitorStore:
        """Return the monitor store, with no warnings yet."""
        return MonitorStore(self.settings, self.output_directory, self._service_directory)

    def refresh(self, start: pd.Timestamp, end: pd.Timestamp) -> list[ProductWarning]:
        """Store the monitor feeds' readings from `start` to `end`, and return warnings."""
        store = self.open_store()
        store.refresh(start, end, limit_downloads=self.limit_downloads)
        return store.warnings

    def fetch_runs(self, start: pd.Timestamp, end: pd.Timestamp) -> list[ProductWarning]:
        """Download the runs from `start` to `end` before several processes read them, and return warnings."""
        self.archive.list_runs(start, end, limit_downloads=self.limit_downloads)
        return self.archive.warnings

    def list_runs(self, issue_time: pd.Timestamp, span: timedelta) -> Sequence[ReadableRun]:
        """Return the runs published by `issue_time` that cover any of `span`, downloading them if necessary."""
        return self.archive.list_runs(issue_time - span + HOUR, issue_time, limit_downloads=self.limit_downloads)

    def load_observations(
        self, issue_time: pd.Timestamp, span: timedelta, sensors: timedelta = timedelta(0)
    ) -> Observations:
        """Return the stored readings of `span`, with the low-cost sensors' for its last `sensors`."""
        return self.open_store().load_observations(issue_time, issue_time - span, sensors)

    def load_snapshot(self, issue_time: pd.Timestamp, span: timedelta) -> Snapshot:
        """Return the stored readings of `span`, and the runs that cover it."""
        store = self.open_store()
        observations = store.load_observations(issue_time, issue_time - span, SENSOR_TRAINING_SPAN)
        available_runs = self.list_runs(issue_time, span)
        monitors = observations.readings
        history, runs = assemble_history(monitors, self.models, available_runs, self.cache, issue_time, span)
        if observations.sensors is not None:
            history = attach_sensors(history, observations.sensors.readings, monitors, available_runs, self.cache)
        run_warnings = [ProductWarning("A forecast run was skipped.", error) for error in runs.errors[-1:]]
        return Snapshot(
            observations=observations,
            history=history,
            runs=runs,
            grid=self._select_grid(runs),
            key=self._hash_inputs(observations, available_runs),
            feed_times=store.find_latest_times(issue_time),
            formats=store.list_formats(),
            pending_run_count=self.archive.pending_run_count,
            warnings=(*self.archive.warnings, *run_warnings, *store.warnings),
        )

    def compute_key(self, issue_time: pd.Timestamp, span: timedelta) -> str:
        """Return the `key` of `load_snapshot`, without opening any run."""
        observations = self.load_observations(issue_time, span, SENSOR_TRAINING_SPAN)
        return self._hash_inputs(observations, self.list_runs(issue_time, span))

    def history(self, issue_time: pd.Timestamp, span: timedelta) -> History:
        """Return the monitors that reported during `span`, with the forecast at each."""
        return self.build_history(self.load_observations(issue_time, span), issue_time, span)

    def build_history(self, observations: Observations, issue_time: pd.Timestamp, span: timedelta) -> History:
        """Return `history` from given `observations`, which may have been loaded for a later time."""
        runs = self.list_runs(issue_time, span)
        return assemble_history(observations.readings, self.models, runs, self.cache, issue_time, span)[0]

    def add_sensors(
        self, history: History, observations: Observations, span: timedelta = SENSOR_UPDATE_SPAN
    ) -> History:
        """Return `history` with any low-cost sensors of `observations`, as `attach_sensors` pools them."""
        if observations.sensors is None:
            return history
        runs = self.list_runs(history.issue_time, span + FORECAST_LOOKBACK)
        return attach_sensors(history, observations.sensors.readings, observations.readings, runs, self.cache, span)

    def load_places(self, sites: Places, start: pd.Timestamp, issue_time: pd.Timestamp) -> Places:
        """Return `sites` with the runs that cover `start` or later and were published by `issue_time`."""
        available_runs = self.list_runs(issue_time, issue_time - start + HOUR)
        runs = UsableRuns.from_runs(self.models, available_runs, self.cache, sites.latitude, sites.longitude)
        return replace(runs.at(sites.latitude, sites.longitude), ids=sites.ids)

    def get_output_grid(self, issue_time: pd.Timestamp, span: timedelta) -> Grid:
        """Return the products' cells, from the newest run of `span`."""
        return self._select_grid(UsableRuns.from_newest_run(self.models, self.list_runs(issue_time, span), self.cache))

    def grid_places(self, issue_time: pd.Timestamp, times: pd.DatetimeIndex, grid: Grid | None = None) -> GridPlaces:
        """Return the covariates for predictions at `times`. Their `at` returns `Places` anywhere in the region."""
        grid = grid or self.get_output_grid(issue_time, self.settings.model.window)
        available_runs = self.list_runs(issue_time, issue_time - times[0] + FORECAST_LOOKBACK + HOUR)
        return UsableRuns.from_runs(self.models, available_runs, self.cache).load_region(grid, times)

    @cached_property
    def _service_directory(self) -> Path | None:
        directory = get_configured_directory(self.settings)
        return directory if self.use_service_store and directory != self.output_directory.resolve() else None

    def _hash_inputs(self, observations: Observations, runs: Sequence[ReadableRun]) -> str:
        missing_value = -1e9  # NaN has several bit patterns
        pm25 = observations.pm25.dropna(axis="columns", how="all")
        parts = [
            compute_settings_key(self.settings),
            self.settings.output,
            observations.sites.loc[pm25.columns].reset_index().to_csv(index=False),
            observations.flags.to_csv(index=False),
            pm25.fillna(missing_value).to_numpy(),
        ]
        if (sensors := observations.sensors) is not None:
            parts += [sensors.sites.to_csv(), sensors.pm25.fillna(missing_value).to_numpy()]
        return compute_hash(*parts, *(run.fingerprint for run in runs))

    def _select_grid(self, runs: UsableRuns) -> Grid:
        return runs.get_output_grid(Grid.from_box(self.settings.region.bbox, self.settings.resolution))


def assemble_history(
    monitors: xr.Dataset,
    models: Mapping[str, ForecastKind],
    runs: Sequence[ReadableRun],
    cache: CovariateCache,
    issue_time: pd.Timestamp,
    span: timedelta,
) -> tuple[History, UsableRuns]:
    """Return the history of `span` and the usable `runs`, with their covariates at the monitors.

    `monitors` has the form of `Observations.to_dataset`, in which only `pm25` is required. The history has the
    same variables, except that concentrations become log(1 + ug/m3), and `pm25` becomes `log_pm25`.
    """
    if monitors.sizes["site"] > MAX_MONITORS:
        raise InputError(
            f"There are {monitors.sizes['site']:,} monitors in and around the region, and the limit is "
            f"{MAX_MONITORS:,}. Shrink [region] bbox or buffer_km."
        )
    names = [name for name in ("pm25", "lower_bound", "unresolved", "unresolved_probability") if name in monitors]
    times = pd.date_range(end=issue_time, periods=span // HOUR, freq="h")
    readings = monitors[names].reindex(time=times, fill_value={"lower_bound": False}).transpose("time", "site")
    for name in {"pm25", "unresolved"}.intersection(names):
        readings[name] = (readings[name].dims, to_log(readings[name].to_numpy()))
    readings = readings.rename(pm25="log_pm25")
    positions = {name: ("site", monitors[name].to_numpy()) for name in ("latitude", "longitude")}
    return _attach_runs(readings.assign_coords(positions), models, runs, cache)


def attach_sensors(
    history: History,
    sensors: xr.Dataset,
    monitors: xr.Dataset,
    runs: Sequence[ReadableRun],
    cache: CovariateCache,
    span: timedelta = SENSOR_UPDATE_SPAN,
) -> History:
    """Return `history` with the pooled `sensors` of its last `span`.

    Their errors are estimated against the monitors of `history` only, so a held-out monitor has no influence.
    """
    start = history.issue_time - span
    pooled = pool_sensors(sensors, monitors.sel(site=history.ids)).reindex(time=history.times[history.times > start])
    recent_runs = [run for run in runs if run.end > start - FORECAST_LOOKBACK]
    return replace(history, sensors=_attach_runs(pooled, history.sites.models, recent_runs, cache)[0])


def find_latest_reading_time(history: History) -> pd.Timestamp | None:
    """Return the last time at which any monitor of `history` has a reading."""
    times = history.times[np.isfinite(history.observed).any(axis=1)]
    return times[-1] if len(times) else None


def list_scale_warnings(history: History) -> list[ProductWarning]:
    """Return a warning for each model that is implausibly high at the monitors, over the last day or all hours."""
    warnings = []
    observed = np.expm1(history.observed)
    is_recent = history.times > history.issue_time - SCALE_CHECK_WINDOW
    for model in history.sites.models:
        forecast = np.expm1(history.sites.get_forecast(history.times, history.issue_time, model).to_numpy())
        is_paired = np.isfinite(forecast) & np.isfinite(observed)
        for mask in (is_paired & is_recent[:, None], is_paired):
            if warning := check_forecast_scale(model, forecast[mask], observed[mask]):
                warnings.append(warning)
                break
    return warnings


def compute_settings_key(settings: Settings) -> str:
    """Return a hash of the package version and of every setting that can change a fit."""
    sections = (settings.model, settings.region, settings.forecasts, settings.monitors, settings.exclude)
    return compute_hash(version("smokecal"), *sections)


def _attach_runs(
    readings: xr.Dataset, models: Mapping[str, ForecastKind], runs: Sequence[ReadableRun], cache: CovariateCache
) -> tuple[History, UsableRuns]:
    """Return a history of the relevant sites that have any of the (time, site) log `readings`, and the usable runs."""
    has_readings = np.zeros(readings.sizes["site"], bool)
    for name in {"log_pm25", "unresolved"}.intersection(readings.data_vars):
        has_readings |= np.isfinite(readings[name].to_numpy()).any(axis=0)
    latitude = readings["latitude"].to_numpy().astype(float)[has_readings]
    longitude = readings["longitude"].to_numpy().astype(float)[has_readings]
    usable_runs = UsableRuns.from_runs(models, runs, cache, latitude, longitude)
    sites = replace(usable_runs.at(latitude, longitude), ids=readings["site"].to_numpy().astype(str)[has_readings])
    variables = {name: (("time", "place"), values.to_numpy()[:, has_readings]) for name, values in readings.items()}
    history = History(sites, xr.Dataset(variables, {"time": readings.indexes["time"]}))
    return history.select(usable_runs.select_relevant_sites(sites)), usable_runs


def _build_places(source: GridPlaces | UsableRuns, latitude: np.ndarray, longitude: np.ndarray) -> Places:
    runs = tuple(
        Run(
            run.init,
            run.available,
            covariates.select_locations(latitude, longitude),
            run.model,
            source.availability_lead,
        )
        for run, covariates in source.runs
    )
    return Places(latitude, longitude, runs, models=source.models)


def _check_extent(run: ReadableRun, extent: RunExtent, box: Box) -> str | None:
    """Return an error message if the run has no value in `box`."""
    name = f"the {run.model} run of {run.init:%Y-%m-%d %H}Z"
    if not extent.grid.crop(box).size:
        return (
            f"The region {list(box)} lies outside the grid of {name}, whose cells span "
            f"{[round(edge, 2) for edge in extent.grid.bounds]}. Check [region] bbox: west, south, east, north."
        )
    return None if extent.has_values.any() else f"There is no value for the region in {name}. Check its file."
