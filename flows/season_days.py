"""The daily estimates of a season: one independent task for each calendar window, then a blend for each date."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import batched, chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import compute_daily_means
from smokecal.calibrate.data import History, Places, to_log
from smokecal.calibrate.exposure.analysis import (
    MIN_DRAW_COUNT,
    DailyAnalysis,
    DailyPrediction,
    RankSimulator,
    StudyUnits,
)
from smokecal.calibrate.exposure.estimation import (
    CalendarWindow,
    DailyEstimate,
    SensorHours,
    WindowData,
    blend_predictions,
    compute_daily_field,
    list_daily_windows,
)
from smokecal.calibrate.exposure.smoke import AttributedDistribution, SmokeAttribution, compute_plume_density
from smokecal.calibrate.spatial.base import REVISION_WINDOW
from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings, SmokeDefinition
from smokecal.configs.timestamps import DAY, HOUR
from smokecal.features.covariate_cache import CovariateCache, ReadableRun
from smokecal.flows.inputs import GridPlaces, InMemoryRun, Inputs, UsableRuns
from smokecal.flows.prediction import predict_grid
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.fires import FireFeeds
from smokecal.ingest.reading import read_samples
from smokecal.maps.geography.places import load_town_populations
from smokecal.maps.local_time import get_day_hours, get_local_dates, split_local_days
from smokecal.maps.writers.season import ExposureDay, label_plumes, summarize_exposure

NO_FIRE_MODEL_NAME = "no-fire"
WINDOW_BATCH_SIZE = 16

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DailyPlan:
    """The dates and units to estimate."""

    dates: pd.DatetimeIndex
    current_time: pd.Timestamp
    units: StudyUnits
    unit_table: pd.DataFrame
    draw_count: int = 0  # of the draws to write
    fold_count: int | None = None

    def list_windows(self, settings: Settings) -> list[CalendarWindow]:
        """Return the windows that contribute to `dates`, in order."""
        return list_daily_windows(self.dates[0], self.dates[-1], settings.model) if len(self.dates) else []


@dataclass
class DailySummary:
    """The data behind the daily estimates, accumulated for the methods paragraph."""

    site_ids: set[str] = field(default_factory=set)
    site_day_count: int = 0
    has_sensors: bool = False
    model_names: set[str] = field(default_factory=set)  # of the models that had runs
    validation_tables: list[pd.DataFrame] = field(default_factory=list)
    omitted_dates: list[pd.Timestamp] = field(default_factory=list)
    unobserved_dates: list[pd.Timestamp] = field(default_factory=list)
    unconverged_dates: list[pd.Timestamp] = field(default_factory=list)
    unattributed_dates: list[pd.Timestamp] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        dates_by_problem = {
            "There is no estimate, because no monitor has a daily mean in the surrounding weeks,": self.omitted_dates,
            "No monitor has a daily mean": self.unobserved_dates,
            "The fit has not converged": self.unconverged_dates,
            "Smoke PM2.5 is unknown, because the plumes or the no-fire run are missing,": self.unattributed_dates,
        }
        return [
            f"{problem} on {len(dates)} days from {dates[0]:%Y-%m-%d}."
            for problem, dates in dates_by_problem.items()
            if dates
        ]


class DayResult(NamedTuple):
    """One date's estimates on the grid and for the study's units."""

    cells: AttributedDistribution
    exposure: ExposureDay


class WindowInputs(NamedTuple):
    """A window's daily means at the monitors, and the models' on the grid."""

    data: WindowData
    region: GridPlaces
    model_fields: dict[str, xr.DataArray]  # ug/m3 on (time, lat, lon), on each model's native grid


@dataclass(frozen=True)
class WindowEstimate:
    """One window's results, as a worker returns them. The axis `day` of each array follows `dates`."""

    window: CalendarWindow
    dates: pd.DatetimeIndex  # those of the plan that lie in the window
    training_dates: pd.DatetimeIndex
    analysis: DailyAnalysis
    site_ids: list[str]  # of the analysis's monitors and sensors
    converged: bool
    cells: DailyPrediction
    places: DailyPrediction
    no_fire: np.ndarray  # (day, cell) ug/m3 in the run without fires; NaN if unknown
    model_smoke: np.ndarray  # (day, cell) the largest smoke PM2.5 of any model; NaN if unknown
    monitor_distance_km: np.ndarray  # (day, unit)
    is_observed: pd.DataFrame  # (date, monitor id)
    model_names: set[str]  # of the models that had runs
    validation: pd.DataFrame  # empty without folds


def has_plume_feed(settings: Settings) -> bool:
    return any(feed.source == "hms-plumes" for feed in settings.fires)


def get_smoke_definition(settings: Settings) -> SmokeDefinition:
    """Return `[exposure] smoke_definition`, or the default for the configured inputs."""
    exposure = settings.exposure
    if exposure.smoke_definition == "plume" and not has_plume_feed(settings):
        raise InputError('[exposure] smoke_definition = "plume" needs a [[fires]] table with source = "hms-plumes".')
    return exposure.smoke_definition or (
        "no-fire" if exposure.no_fire else "plume" if has_plume_feed(settings) else "excess"
    )


def get_data_cutoff(last_hour: pd.Timestamp, settings: Settings, current_time: pd.Timestamp) -> pd.Timestamp:
    """Return the time by which every feed has delivered the `REVISION_WINDOW` after `last_hour`, at most now."""
    return min((last_hour + REVISION_WINDOW + max(feed.delay for feed in settings.monitors)).ceil("h"), current_time)


def get_training_dates(window: CalendarWindow, settings: Settings, current_time: pd.Timestamp) -> pd.DatetimeIndex:
    """Return the dates that a window is fitted to, shifted back if it extends past the last complete day."""
    next_hour = pd.DatetimeIndex([current_time + HOUR])
    today = get_local_dates(next_hour, settings.region.timezone, settings.output.local_day)[0]
    return pd.date_range(end=min(window.end, today - DAY), periods=window.length, freq="D")


def load_window(
    inputs: Inputs, samples: pd.DataFrame, grid: Grid, window: CalendarWindow, current_time: pd.Timestamp
) -> WindowInputs | None:
    """Return a window's daily means, with the `samples` of `read_samples`; None if no monitor has any."""
    settings = inputs.settings
    dates = get_training_dates(window, settings, current_time)
    hours = get_day_hours(dates[0], dates[-1], settings)
    days = [day.hours for day in split_local_days(hours, settings)]
    cutoff = get_data_cutoff(hours[-1], settings, current_time)
    span = cutoff - hours[0] + HOUR
    observations = inputs.load_observations(cutoff, span, sensors=span)
    means = pd.DataFrame(compute_daily_means(observations.pm25.reindex(hours), days), dates, observations.pm25.columns)
    means, sites = _add_filter_samples(means, observations.sites, samples)
    if sites.empty:
        return None

    times = dates + DAY
    model_fields = {
        name: values.assign_coords(time=times) for name, values in _load_daily_fields(inputs, hours, days).items()
    }
    daily_runs = [InMemoryRun(name, dates[0], values) for name, values in model_fields.items()]
    positions = (sites["latitude"].to_numpy(float), sites["longitude"].to_numpy(float))
    runs = UsableRuns.from_runs(inputs.models, daily_runs, CovariateCache(None, settings.region.bbox), *positions)
    runs = replace(runs, availability_lead=pd.Timedelta(DAY))
    places = replace(runs.at(*positions), ids=sites.index.to_numpy(str))
    history = History.from_array(places, times, to_log(means.to_numpy(float)), DAY)
    history = history.select(runs.select_relevant_sites(places))
    if not len(history.sites):
        return None

    region = runs.load_region(grid, times)
    sensors = None
    if observations.sensors is not None:
        sensors = SensorHours(observations.sensors.readings, observations.readings, hours, days, grid.bounds, region.at)
    towns = load_town_populations(settings, inputs.output_directory)
    return WindowInputs(WindowData(window, history, sensors, towns, settings.model), region, model_fields)


def _add_filter_samples(
    means: pd.DataFrame, sites: pd.DataFrame, samples: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the (date, site) means and the site table, with each sampler as a site and without empty sites."""
    if len(samples):
        is_duplicate = samples["site"].isin(sites.index)
        samples = samples.assign(site=samples["site"].mask(is_duplicate, samples["site"] + " (24 h)"))
        means = means.join(samples.pivot_table("pm25", "date", "site"))
        sites = pd.concat([table for table in (sites, samples.groupby("site").first()) if len(table)])
    means = means.dropna(axis="columns", how="all")
    return means, sites.loc[means.columns]


def _load_daily_fields(inputs: Inputs, hours: pd.DatetimeIndex, days: Sequence[slice]) -> dict[str, xr.DataArray]:
    """Return `compute_daily_field` for each model that has runs, preferring newer runs."""
    runs = inputs.list_runs(hours[-1], hours[-1] - hours[0] + HOUR)
    fields = {name: compute_daily_field(_read_runs(runs[::-1], name), hours, days) for name in inputs.models}
    return {name: values for name, values in fields.items() if values is not None}


def _read_runs(runs: Sequence[ReadableRun], model_name: str) -> Iterator[xr.DataArray]:
    for run in runs:
        if run.model == model_name:
            with suppress(InputError):  # the hourly estimates skip an unreadable run too
                yield run.read()


def _sample_cells(fields: xr.DataArray | None, days: slice, grid: Grid) -> np.ndarray:
    """Return the (day, cell) values of a model's fields, by nearest neighbor; NaN where it has no value."""
    if fields is None:
        return np.full((days.stop - days.start, grid.size), np.nan, np.float32)
    tolerance = max(np.diff(fields[axis]).max(initial=0) for axis in ("lat", "lon")) / 2 + 1e-4
    sampled = fields[days].reindex(lat=grid.lat, lon=grid.lon, method="nearest", tolerance=tolerance)
    return sampled.to_numpy().reshape(-1, grid.size)


def _load_no_fire_fields(inputs: Inputs, dates: pd.DatetimeIndex) -> xr.DataArray | None:
    """Return the daily means of `[exposure.no_fire]` on `dates`; None if it is not set or has no run."""
    settings = inputs.settings
    if settings.exposure.no_fire is None:
        return None
    model = settings.exposure.no_fire.model_copy(update={"name": NO_FIRE_MODEL_NAME})
    inputs = replace(inputs, settings=settings.model_copy(update={"forecasts": (model,)}))
    hours = get_day_hours(dates[0], dates[-1], settings)
    days = [day.hours for day in split_local_days(hours, settings)]
    return _load_daily_fields(inputs, hours, days).get(NO_FIRE_MODEL_NAME)


def _compute_model_smoke(
    inputs: Inputs, model_fields: dict[str, xr.DataArray], no_fire: np.ndarray, days: slice, grid: Grid
) -> np.ndarray:
    """Return the largest smoke PM2.5 of any model, in ug/m3 on (day, cell); NaN if no model gives one.

    The candidates are each model of smoke, and the first model of total PM2.5 minus the run without fires, `no_fire`.
    """
    total_name = next((name for name, kind in inputs.models.items() if kind == "total"), "")
    smoke = _sample_cells(model_fields.get(total_name), days, grid) - no_fire
    for name, fields in model_fields.items():
        if inputs.models[name] == "smoke":
            smoke = np.fmax(smoke, _sample_cells(fields, days, grid))
    return smoke


def estimate_window(inputs: Inputs, plan: DailyPlan, window: CalendarWindow) -> WindowEstimate | None:
    """Fit one window, and predict its dates of `plan` at the cells and the places; None if it has no reading."""
    logger.info("Fitting the daily means from %s to %s", f"{window.start:%Y-%m-%d}", f"{window.end:%Y-%m-%d}")
    units = plan.units
    grid = units.grid
    window_inputs = load_window(inputs, read_samples(inputs.settings), grid, window, plan.current_time)
    if window_inputs is None:
        return None
    data, region, model_fields = window_inputs
    fit = data.fit()
    dates = window.select_times(plan.dates)
    days = data.select_days(dates)
    times = data.history.times
    effect = np.zeros((len(times), grid.size), np.float32)
    if region.runs:
        effect = predict_grid(fit.additive, region, times, times[-1], ("effect",))["effect"].to_numpy()
        effect = effect.reshape(len(times), -1)

    no_fire = _sample_cells(_load_no_fire_fields(inputs, data.dates), days, grid)
    positions = Places(*units.rank_positions)
    distance_km = [units.average_rank_positions(data.compute_monitor_distance(date, positions)) for date in dates]
    return WindowEstimate(
        window=window,
        dates=dates,
        training_dates=data.dates,
        analysis=fit.analysis,
        site_ids=fit.site_ids,
        converged=fit.converged,
        cells=fit.predict(*grid.get_points(), effect, days),
        places=fit.predict(*units.place_positions, effect[:, grid.find_nearest_cells(*units.place_positions)], days),
        no_fire=no_fire,
        model_smoke=_compute_model_smoke(inputs, model_fields, no_fire, days, grid),
        monitor_distance_km=np.array(distance_km),
        is_observed=pd.DataFrame(np.isfinite(data.history.observed[days]), dates, data.history.ids),
        model_names={run.model for run in data.history.sites.runs},
        validation=data.cross_validate(dates, plan.fold_count) if plan.fold_count else pd.DataFrame(),
    )


class DailyEstimator:
    """Blends the windows for the dates of a plan, in chronological order, and draws from the result.

    Parameters
    ----------
    inputs, plan
        The data, and the dates and units to estimate.
    map_windows
        Yields `estimate_window` for each of some windows, in order. It is given `WINDOW_BATCH_SIZE` at a time, which
        bounds the results that wait in memory.
    """

    def __init__(
        self,
        inputs: Inputs,
        plan: DailyPlan,
        map_windows: Callable[[Sequence[CalendarWindow]], Iterator[WindowEstimate | None]],
    ) -> None:
        self.summary = DailySummary()
        self.smoke_definition = get_smoke_definition(inputs.settings)
        self.fires = FireFeeds(inputs.settings, inputs.output_directory)
        self._settings = inputs.settings
        self._plan = plan
        batches = batched(plan.list_windows(inputs.settings), WINDOW_BATCH_SIZE, strict=False)
        self._pending_estimates = chain.from_iterable(map(map_windows, batches))
        self._estimates: dict[CalendarWindow, WindowEstimate | None] = {}
        self._simulators: dict[CalendarWindow, RankSimulator] = {}  # of the current main window alone

    def estimate_day(self, date: pd.Timestamp, hour_count: int) -> DayResult | None:
        """Return the estimates for a date and add it to `summary`; None if none of its windows has a reading."""
        weighted = self._get_weighted_estimates(date)
        if not weighted:
            self.summary.omitted_dates.append(date)
            return None
        # The distributions are blended. The draws' dependence and the evidence come from the window of most weight.
        _, main, day = max(weighted, key=itemgetter(0))
        units = self._plan.units
        plumes = self.fires.read_daily_plumes(date.date())

        def attribute_smoke(
            estimate: DailyEstimate, latitude: np.ndarray, longitude: np.ndarray
        ) -> AttributedDistribution:
            indices = units.grid.find_nearest_cells(latitude, longitude)
            background = main.no_fire[day, indices] if self.smoke_definition == "no-fire" else estimate.background
            density = compute_plume_density(plumes, latitude, longitude)
            attribution = SmokeAttribution.from_evidence(
                self.smoke_definition, background, density, main.model_smoke[day, indices]
            )
            return AttributedDistribution(estimate.distribution, attribution)

        cell_estimate = blend_predictions([(weight, estimate.cells, index) for weight, estimate, index in weighted])
        place_estimate = blend_predictions([(weight, estimate.places, index) for weight, estimate, index in weighted])
        cells = attribute_smoke(cell_estimate, *units.grid.get_points())
        places = attribute_smoke(place_estimate, *units.place_positions)
        labels = self._plan.unit_table.assign(date=f"{date:%Y-%m-%d}", hours=hour_count)
        exposure = summarize_exposure(labels, units, places, cells, self._draw_ranks(main, date), self._settings)
        table = exposure.table.assign(km_to_monitor=main.monitor_distance_km[day].round(1))
        if has_plume_feed(self._settings):
            positions = (table["latitude"].to_numpy(float), table["longitude"].to_numpy(float))
            table = table.assign(**label_plumes(compute_plume_density(plumes, *positions)))
        self._record_day(date, main, table)
        return DayResult(cells, exposure._replace(table=table))

    def _get_weighted_estimates(self, date: pd.Timestamp) -> list[tuple[float, WindowEstimate, int]]:
        """Return the weight, the estimate and the index of `date` in it, for each of its windows that has readings."""
        windows = list_daily_windows(date, date, self._settings.model)
        self._estimates = {window: estimate for window, estimate in self._estimates.items() if window in windows}
        for window in windows:
            if window not in self._estimates:
                self._estimates[window] = next(self._pending_estimates)
                if estimate := self._estimates[window]:
                    self.summary.validation_tables.append(estimate.validation)
        return [
            (window.compute_weights(pd.DatetimeIndex([date])).item(), estimate, (date - estimate.dates[0]).days)
            for window, estimate in self._estimates.items()
            if estimate
        ]

    def _draw_ranks(self, estimate: WindowEstimate, date: pd.Timestamp) -> np.ndarray:
        if estimate.window not in self._simulators:
            self._simulators.clear()
            self._simulators[estimate.window] = RankSimulator(
                estimate.analysis,
                estimate.site_ids,
                estimate.training_dates,
                *self._plan.units.rank_positions,
                max(self._plan.draw_count, MIN_DRAW_COUNT),
                self._settings.model.seed,
            )
        return self._simulators[estimate.window].draw_ranks(date)

    def _record_day(self, date: pd.Timestamp, estimate: WindowEstimate, table: pd.DataFrame) -> None:
        summary = self.summary
        monitor_ids = estimate.is_observed.columns
        reporting_ids = monitor_ids[estimate.is_observed.loc[date]]
        summary.site_ids.update(reporting_ids)
        summary.site_day_count += len(reporting_ids)
        summary.has_sensors |= len(estimate.site_ids) > len(monitor_ids)
        summary.model_names |= estimate.model_names
        if reporting_ids.empty:
            summary.unobserved_dates.append(date)
        if not estimate.converged:
            summary.unconverged_dates.append(date)
        if table["pm25_smoke"].isna().any():
            summary.unattributed_dates.append(date)
