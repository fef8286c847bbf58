"""Every model's forecasts for every issue time, computed in parallel jobs that each share one fit.

A `ReplaySource` loads the inputs available at an issue time, from the configured feeds or from a table of pairs.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from functools import cache, cached_property, lru_cache, partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self
from warnings import catch_warnings

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK
from smokecal.calibrate.spatial.estimator import SpatialAdditive
from smokecal.calibrate.verification.baselines import compute_reference_forecasts
from smokecal.calibrate.verification.catalog import ModelSpec
from smokecal.calibrate.verification.forecasters import Forecaster, SpatialForecaster
from smokecal.calibrate.verification.results import ForecastResults, ResultCollector
from smokecal.configs.errors import ProductWarning
from smokecal.configs.model import ModelSettings
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.flows.fitting import FitStore, ServingFit, get_fit_time, get_history_span
from smokecal.flows.inputs import SENSOR_TRAINING_SPAN, Inputs
from smokecal.flows.steps import Progress
from smokecal.flows.storage.decisions import Decisions, MonitorDecision
from smokecal.ingest.common.executors import Executor
from smokecal.ingest.observations import Observations

_FOLDS_PER_JOB = 8
_MAX_PROGRESS_LINES = 25


class ReplaySource(Protocol):
    """Implemented by `FeedSource` and by `smokecal.calibrate.verification.pairs.PairsSource`."""

    def get_fit_time(self, issue_time: pd.Timestamp, /) -> pd.Timestamp:
        """Return the time of the fit that serves `issue_time`."""

    def load_training_history(self, fitted_at: pd.Timestamp, /) -> History:
        """Return the training window of the fit made at `fitted_at`."""

    def load_update_history(self, issue_time: pd.Timestamp, fitted_at: pd.Timestamp, /) -> History:
        """Return the history that updates the fit made at `fitted_at` to `issue_time`."""

    def load_targets(self, sites: Places, history: History, /) -> Places:
        """Return `sites` with the positions and forecasts that were known at the history's issue time."""


def fit_whole_history(settings: ModelSettings, training: History) -> ServingFit:
    """Return the spatial model fitted to all of `training`, whatever `settings.window` is."""
    window = (len(training.times) * training.step).ceil("h").to_pytimedelta()
    model = SpatialAdditive(settings, window=window).fit(training)
    warning = ProductWarning(f"The fit of {training.issue_time:%Y-%m-%d %H}Z has not converged.")
    return ServingFit(model, training.issue_time, refitted=True, warnings=() if model.fit_.converged else (warning,))


@dataclass(frozen=True)
class FeedSource:
    """The configured feeds, read as `smokecal run` reads them.

    Attributes
    ----------
    output_directory
        Holds the monitor store and the caches.
    fit_directory
        Holds this evaluation's fits only, so that no fit by an earlier release is reused.
    decisions
        The forecasters' decisions. Those about monitors are applied to the inputs.
    use_later_runs
        Predict with the runs that the targets already have, whenever they were published, as Wei's protocol does.
    """

    settings: Settings
    output_directory: Path
    fit_directory: Path
    decisions: Decisions
    use_later_runs: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Send only the fields to a worker, without the cached inputs."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.decisions.apply_exclusions(self.settings), self.output_directory)

    @property
    def monitor_decisions(self) -> list[MonitorDecision]:
        return self.decisions.select(MonitorDecision)

    def drop_later_decisions(self, issue_time: pd.Timestamp) -> Self:
        """Return this source without the decisions about monitors that were made after the issue of `issue_time`."""
        records = tuple(record for record in self.decisions.records if record.issue_time <= issue_time)
        earlier = replace(self, decisions=Decisions(issue_time, records))
        return self if earlier.monitor_decisions == self.monitor_decisions else earlier

    def get_fit_time(self, issue_time: pd.Timestamp) -> pd.Timestamp:
        return get_fit_time(issue_time, self.settings)

    def load_training_history(self, fitted_at: pd.Timestamp) -> History:
        return self.inputs.history(fitted_at, self.settings.model.window)

    def load_update_history(self, issue_time: pd.Timestamp, fitted_at: pd.Timestamp) -> History:
        span = get_history_span(issue_time, fitted_at, self.settings)
        return self.inputs.build_history(self._load_observations(issue_time, span), issue_time, span)

    def load_targets(self, sites: Places, history: History) -> Places:
        if self.use_later_runs:
            return sites
        # A monitor that was moved after this issue time is still at its earlier position.
        indices = pd.Index(history.ids).get_indexer(pd.Index(sites.ids))
        earlier = history.sites.positions.select(indices[indices >= 0])
        targets = Places(sites.latitude.copy(), sites.longitude.copy(), ids=sites.ids)
        targets.latitude[indices >= 0] = earlier.latitude
        targets.longitude[indices >= 0] = earlier.longitude
        return self.inputs.load_places(targets, history.issue_time - FORECAST_LOOKBACK, history.issue_time)

    def attach_sensors(self, history: History) -> History:
        """Return `history` with low-cost sensors, corrected against its own monitors: remove held-out ones first."""
        return self.inputs.add_sensors(history, self._load_observations(history.issue_time, len(history.times) * HOUR))

    def load_or_fit(self, model: ModelSettings, fitted_at: pd.Timestamp) -> ServingFit:
        """Return the fit that `smokecal run` would use for the issues with this fit time."""
        inputs = self.inputs
        if model != self.settings.model:
            inputs = Inputs(inputs.settings.model_copy(update={"model": model}), self.output_directory)
        return FitStore(inputs, self.fit_directory).get_serving_fit(fitted_at)

    @cached_property
    def _load_observations(self) -> Callable[[pd.Timestamp, timedelta], Observations]:
        return lru_cache(1)(partial(self.inputs.load_observations, sensors=SENSOR_TRAINING_SPAN))


@dataclass(frozen=True)
class ReplayPlan:
    """The issue times, leads and models of an evaluation, and the readings that verify them.

    Attributes
    ----------
    truth
        The readings after revisions and quality control, at the sites to be forecast.
    dates
        The local date of each of `truth.times`.
    leads
        The leads to score, in steps.
    folds
        The indices of the truth's sites that are held out together; empty without cross-validation.
    description
        The protocol, in a few sentences for the reader.
    site_names
        By site id.
    warnings
        About the inputs.
    """

    source: ReplaySource
    truth: History
    dates: pd.DatetimeIndex
    issue_times: pd.DatetimeIndex
    leads: range
    models: list[ModelSpec]
    folds: list[np.ndarray]
    description: str
    site_names: dict[str, str] = field(default_factory=dict)
    warnings: tuple[ProductWarning, ...] = ()

    @cached_property
    def peak_issue_time(self) -> pd.Timestamp:
        """The issue time with the highest mean log reading, whose fit the report shows."""
        readings = pd.DataFrame(self.truth.observed, self.truth.times).loc[self.issue_times]
        return readings.mean(axis=1).fillna(0).idxmax()

    @property
    def spatial_model(self) -> ModelSpec | None:
        """The first spatial model that uses every forecast model."""
        return next((spec for spec in self.models if spec.settings and not spec.excluded_forecast), None)


@dataclass(frozen=True)
class ReplayOutput:
    """The results by step and by day. `peak_fit` served `peak_issue_time`; it is None if sites were held out."""

    results: ForecastResults
    daily_results: ForecastResults | None
    warnings: list[ProductWarning]
    peak_fit: ServingFit | None


def replay_forecasts(plan: ReplayPlan, executor: Executor) -> ReplayOutput:
    """Fit and predict with each of the plan's models at each of its issue times."""
    names = [spec.name for spec in plan.models]
    collector = ResultCollector(plan.truth, plan.issue_times, plan.leads, plan.dates, names)
    jobs = list(_iter_jobs(plan, collector.day_index))
    # Every stored fit is made first, because an issue whose own fit fails falls back on an earlier one.
    fit_jobs = [job for job in jobs if job.uses_fit_store(job.models[0])]
    list(_map_with_progress("fit", executor, _store_fit, fit_jobs))
    warnings: list[tuple[str, str]] = []
    peak_fit = None
    for output in _map_with_progress("forecast", executor, _run_job, jobs):
        for model, issue_time, sites, steps, days in output.forecasts:
            collector.add_forecast(model, plan.issue_times.get_loc(issue_time), sites, steps, days)
        for issue_time, sites, references in output.references:
            collector.add_references(plan.issue_times.get_loc(issue_time), sites, references)
        warnings += output.warnings
        peak_fit = output.fit or peak_fit
    return ReplayOutput(*collector.build_results(), [*plan.warnings, *_summarize_warnings(warnings)], peak_fit)


@dataclass(frozen=True)
class _ReplayJob:
    """Some models and folds, at consecutive issue times that share a fit time."""

    source: ReplaySource
    models: tuple[ModelSpec, ...]
    issue_times: pd.DatetimeIndex
    day_index: np.ndarray  # the part of `ResultCollector.day_index` for these issue times
    sites: Places
    folds: tuple[np.ndarray, ...]
    is_held_out: bool
    return_fit: bool
    return_references: bool

    @property
    def fitted_at(self) -> pd.Timestamp:
        return self.source.get_fit_time(self.issue_times[0])

    def uses_fit_store(self, spec: ModelSpec) -> bool:
        """Return whether the model is fitted exactly as `smokecal run` fits it."""
        has_all_inputs = not (self.is_held_out or spec.excluded_forecast)
        return spec.settings is not None and has_all_inputs and isinstance(self.source, FeedSource)

    def hold_out(self, history: History, fold: np.ndarray) -> History:
        """Return `history` without the fold's sites, if sites are held out."""
        if not self.is_held_out:
            return history
        assert self.sites.ids is not None
        return history.select(np.flatnonzero(~np.isin(history.ids, self.sites.ids[fold])))


@dataclass
class _JobOutput:
    # Model name, issue time, site indices, and the forecasts by step and by day.
    forecasts: list[tuple[str, pd.Timestamp, np.ndarray, xr.Dataset, xr.Dataset | None]] = field(default_factory=list)
    # Issue time, site indices, and the result of `compute_reference_forecasts`.
    references: list[tuple[pd.Timestamp, np.ndarray, xr.Dataset]] = field(default_factory=list)
    # Model name and message.
    warnings: list[tuple[str, str]] = field(default_factory=list)
    fit: ServingFit | None = None


class _FittedModel(NamedTuple):
    spec: ModelSpec
    forecaster: Forecaster
    fitted_at: pd.Timestamp


def _iter_jobs(plan: ReplayPlan, day_index: np.ndarray) -> Iterator[_ReplayJob]:
    """Yield separate jobs for each expensive model. The first also has the baselines, which share its histories."""
    expensive: list[tuple[ModelSpec, ...]] = [(spec,) for spec in plan.models if spec.is_expensive] or [()]
    model_groups = [(*expensive[0], *(spec for spec in plan.models if not spec.is_expensive)), *expensive[1:]]
    truth = plan.truth
    use_later_runs = isinstance(plan.source, FeedSource) and plan.source.use_later_runs
    sites = truth.sites if use_later_runs else truth.sites.positions
    for source, indices in _group_issues_by_fit(plan):
        issue_times = plan.issue_times[indices]
        first, last = truth.times.get_indexer(issue_times[[0, -1]])
        is_scored = np.isfinite(truth.observed[first + plan.leads[0] : last + plan.leads[-1] + 1]).any(axis=0)
        folds = [fold for fold in plan.folds or [np.arange(len(sites))] if is_scored[fold].any()]
        has_peak_fit = plan.peak_issue_time in issue_times and not plan.folds
        for models in model_groups:
            for job_folds in batched(folds, _FOLDS_PER_JOB, strict=False):
                yield _ReplayJob(
                    source,
                    models,
                    issue_times,
                    day_index[indices],
                    sites,
                    job_folds,
                    is_held_out=bool(plan.folds),
                    return_fit=has_peak_fit and models[0] is plan.spatial_model,
                    return_references=models is model_groups[0],
                )


def _group_issues_by_fit(plan: ReplayPlan) -> Iterator[tuple[ReplaySource, list[int]]]:
    """Yield a source and the indices of its issue times. As in `run`, a decision about a monitor causes a refit."""
    sources: list[ReplaySource] = []
    keys: list[object] = []
    for issue_time in plan.issue_times:
        feeds = plan.source.drop_later_decisions(issue_time) if isinstance(plan.source, FeedSource) else None
        sources.append(feeds or plan.source)
        keys.append((plan.source.get_fit_time(issue_time), feeds and feeds.monitor_decisions))
    for _, group in groupby(range(len(keys)), keys.__getitem__):
        indices = list(group)
        yield sources[indices[0]], indices


def _map_with_progress[Output](
    stage: str, executor: Executor, function: Callable[[_ReplayJob], Output], jobs: list[_ReplayJob]
) -> Iterator[Output]:
    progress = Progress(len(jobs))
    for count, (job, output) in enumerate(zip(jobs, executor(function, jobs), strict=True), 1):
        progress.advance(f"{stage} {job.issue_times[0]:%Y-%m-%d %H}Z {job.models[0].name}", 1)
        if count % (len(jobs) // _MAX_PROGRESS_LINES + 1) == 0 or count == len(jobs):
            progress.log()
        yield output


def _summarize_warnings(warnings: list[tuple[str, str]]) -> Iterator[ProductWarning]:
    """Yield each model's first message, with the count of its other distinct ones."""
    first_messages = dict(reversed(warnings))
    for model, count in Counter(model for model, _ in dict.fromkeys(warnings)).items():
        suffix = f" ({count - 1} more like it.)" if count > 1 else ""
        yield ProductWarning(f"{model}: {first_messages[model]}{suffix}")


def _store_fit(job: _ReplayJob) -> None:
    _load_stored_fit(job, job.models[0])


def _load_stored_fit(job: _ReplayJob, spec: ModelSpec) -> ServingFit:
    assert isinstance(job.source, FeedSource) and spec.settings is not None
    return job.source.load_or_fit(spec.settings, job.fitted_at)


def _run_job(job: _ReplayJob) -> _JobOutput:
    output = _JobOutput()
    load_training = cache(partial(job.source.load_training_history, job.fitted_at))
    fitted = [[_fit_model(job, spec, fold, load_training, output) for spec in job.models] for fold in job.folds]
    for issue_time, day_index in zip(job.issue_times, job.day_index, strict=True):
        # A fit that failed is replaced by an earlier one, which needs a longer history.
        load_history = cache(partial(job.source.load_update_history, issue_time))
        history = load_history(fitted[0][0].fitted_at)
        targets = job.source.load_targets(job.sites, history)
        times = pd.date_range(issue_time, periods=len(day_index), freq=history.step)
        for fold, models in zip(job.folds, fitted, strict=True):
            locations = targets.select(fold)
            if job.return_references:
                references = compute_reference_forecasts(job.hold_out(history, fold), locations, times)
                output.references.append((issue_time, fold, references))
            for model in models:
                visible = job.hold_out(load_history(model.fitted_at), fold)
                forecasts = _predict(job, model, visible, locations, times, day_index[:, fold])
                output.forecasts.append((model.spec.name, issue_time, fold, *forecasts))
    return output


def _fit_model(
    job: _ReplayJob, spec: ModelSpec, fold: np.ndarray, load_training: Callable[[], History], output: _JobOutput
) -> _FittedModel:
    """Fit one model for one fold, and record its warnings in `output`."""
    if spec.settings is None:
        assert spec.fit is not None
        training = job.hold_out(load_training(), fold)
        with catch_warnings(record=True) as caught:
            forecaster = spec.fit(training, job.day_index.shape[1] - 1)
        prefix = f"In the fit of {job.fitted_at:%Y-%m-%d %H}Z"
        output.warnings += [(spec.name, f"{prefix}, {warning.message}.") for warning in caught]
        return _FittedModel(spec, forecaster, job.fitted_at)
    if job.uses_fit_store(spec):
        fit = _load_stored_fit(job, spec)
    else:
        training = _drop_forecast_from_history(job.hold_out(load_training(), fold), spec.excluded_forecast)
        fit = fit_whole_history(spec.settings, training)
    output.warnings += [(spec.name, str(warning)) for warning in fit.warnings]
    output.fit = fit if job.return_fit else None
    return _FittedModel(spec, SpatialForecaster(fit.model), fit.time)


def _predict(
    job: _ReplayJob,
    model: _FittedModel,
    history: History,
    locations: Places,
    times: pd.DatetimeIndex,
    day_index: np.ndarray,
) -> tuple[xr.Dataset, xr.Dataset | None]:
    """Return the forecasts by step and, for a spatial model, by day."""
    if isinstance(model.forecaster, SpatialForecaster):
        if isinstance(job.source, FeedSource):
            history = job.source.attach_sensors(history)
        history = _drop_forecast_from_history(history, model.spec.excluded_forecast)
        locations = _drop_forecast(locations, model.spec.excluded_forecast)
        steps, days = model.forecaster.predict_with_days(history, locations, times, day_index)
    else:
        steps = model.forecaster.predict(history, locations, times)
        days = None
    if not np.isfinite(next(iter(steps.values())).to_numpy()).all():
        raise FloatingPointError(f"Model {model.spec.name!r} predicted a non-finite value at issue time {times[0]}.")
    return steps, days


def _drop_forecast_from_history(history: History, model: str | None) -> History:
    if model is None:
        return history
    sensors = history.sensors and _drop_forecast_from_history(history.sensors, model)
    return replace(history, sites=_drop_forecast(history.sites, model), sensors=sensors)


def _drop_forecast(locations: Places, model: str | None) -> Places:
    if model is None:
        return locations
    models = {name: kind for name, kind in locations.models.items() if name != model}
    return replace(locations, runs=tuple(run for run in locations.runs if run.model != model), models=models)
