"""The three protocols of an evaluation: rolling issues, Wei's single split, and a table of pairs.

Each turns the command's options into a `ReplayPlan`.
"""

import logging
import math
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from smokecal.calibrate.data import History
from smokecal.calibrate.spatial.base import REVISION_WINDOW
from smokecal.calibrate.verification.catalog import select_models
from smokecal.calibrate.verification.folds import assign_site_folds
from smokecal.calibrate.verification.pairs import MIN_REFIT_GROWTH, PairsSource, build_pairs_history, select_fit_times
from smokecal.configs.errors import InputError
from smokecal.configs.model import ModelSettings
from smokecal.configs.timestamps import DAY, HOUR, check_issue_time, get_current_time
from smokecal.flows.evaluation.replay import FeedSource, ReplayPlan
from smokecal.ingest.monitors.pairs import read_pairs
from smokecal.maps.local_time import get_local_dates
lazy from smokecal.flows.cycle import check_first_run

DEFAULT_INTERVAL = timedelta(hours=6)
DEFAULT_HORIZON_HOURS = 48
MAX_HORIZON = 1_000
MAX_PERIOD = timedelta(days=800)
# Issue times x leads x sites x models.
MAX_FORECAST_COUNT = 400_000_000
# Each fold needs its own fits, so the default refit interval is multiplied by ceil(folds / 8), up to 7.
FOLDS_PER_REFIT_INTERVAL = 8
MAX_REFIT_MULTIPLE = 7

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProtocolOptions:
    """The parsed arguments of `evaluate_forecasts`. None selects the protocol's default."""

    start: pd.Timestamp
    end: pd.Timestamp | None
    split: pd.Timestamp | None
    every: timedelta | None
    horizon: int | None
    models: str | None
    fold_count: int | None
    refit_every: timedelta | None

    def get_leads(self, default_horizon: int, unit: str) -> range:
        """Return the leads to score. Lead 0 is among them only for held-out sites."""
        horizon = default_horizon if self.horizon is None else self.horizon
        leads = range(0 if self.fold_count else 1, horizon + 1)
        if not leads or horizon > MAX_HORIZON:
            raise InputError(
                f"--horizon must be from 1 to {MAX_HORIZON} {unit}, or 0 with --holdout-folds; got {horizon}."
            )
        return leads

    def get_refit_interval(self, default: timedelta) -> timedelta:
        """Return `refit_every`, or else `default` multiplied as `FOLDS_PER_REFIT_INTERVAL` describes."""
        # The requested fold count, unlike the actual one, does not depend on monitors that start later.
        multiple = math.ceil((self.fold_count or 1) / FOLDS_PER_REFIT_INTERVAL)
        return self.refit_every or default * min(multiple, MAX_REFIT_MULTIPLE)

    def check_period(self) -> pd.Timestamp:
        """Check that `start`, `split` and `end` are valid issue times in order, and return `end`."""
        if self.end is None:
            raise InputError("--end is missing. Give the last issue time, such as --end 2015-09-14.")
        times = {"--start": self.start, **({} if self.split is None else {"--split": self.split}), "--end": self.end}
        for time in times.values():
            check_issue_time(time)
        for earlier, later in pairwise(times):
            if times[later] < times[earlier]:
                raise InputError(
                    f"{later} ({times[later]:%Y-%m-%d %H}Z) is before {earlier} ({times[earlier]:%Y-%m-%d %H}Z). "
                    "Put them in order."
                )
        if self.end - self.start > MAX_PERIOD:
            raise InputError(
                f"The period from --start to --end is {(self.end - self.start).days:,} days, over the limit of "
                f"{MAX_PERIOD.days} days. Check the years, or split it."
            )
        return self.end


def plan_rolling_issues(source: FeedSource, options: ProtocolOptions) -> ReplayPlan:
    """Return a plan that issues from `start` to `end`, both included, as `smokecal run` would have."""
    end = options.check_period()
    every = options.every or DEFAULT_INTERVAL
    for name, interval in (("--every", every), ("--refit-every", options.refit_every or HOUR)):
        if interval % HOUR:
            raise InputError(f"{name} must be a whole number of hours, such as 6h or 1d; got {interval / HOUR:g} h.")
    leads = options.get_leads(DEFAULT_HORIZON_HOURS, "hours")
    issue_times = pd.date_range(options.start, end, freq=every)
    refit_every = options.get_refit_interval(source.settings.model.refit_every)
    description = (
        f"Issued every {every // HOUR} h from {options.start:%Y-%m-%d %H}Z to {issue_times[-1]:%Y-%m-%d %H}Z, at leads "
        f"{leads[0]} to {leads[-1]} h; refitted every {refit_every // HOUR} h."
    )
    source = _override_model_settings(source, refit_every=refit_every)
    return _plan_from_feeds(source, issue_times, leads, issue_times[-1], description, options)


def plan_single_split(source: FeedSource, options: ProtocolOptions) -> ReplayPlan:
    """Return Wei's plan: one fit, no readings after it, and each later hour from the newest run that covers it."""
    end = options.check_period()
    split = options.split
    if split is None or split in (options.start, end):
        raise InputError("--split must lie after --start and before --end, so that there are hours to fit and to test.")
    window = (split - options.start).to_pytimedelta()
    leads = range(1, (end - split) // HOUR + 1)
    description = (
        f"Fitted to the {window // HOUR} hours from {options.start:%Y-%m-%d %H}Z, and tested on the {len(leads)} "
        f"from {split:%Y-%m-%d %H}Z with no further monitor data, each from the newest run that covers it."
    )
    delay = max((forecast.delay for forecast in source.settings.forecasts), default=timedelta(0))
    source = _override_model_settings(replace(source, use_later_runs=True), window=window, refit_every=HOUR)
    plan = _plan_from_feeds(source, pd.DatetimeIndex([split]), leads, (end + delay).ceil("h"), description, options)
    sites = plan.truth.sites
    runs = tuple(replace(run, available=min(run.available, split)) for run in sites.runs if run.init < end)
    return replace(plan, truth=replace(plan.truth, sites=replace(sites, runs=runs)))


def _plan_from_feeds(
    source: FeedSource,
    issue_times: pd.DatetimeIndex,
    leads: range,
    last_run_time: pd.Timestamp,
    description: str,
    options: ProtocolOptions,
) -> ReplayPlan:
    """Ingest the period and return its plan, whose truth is every reading after the feeds' revisions."""
    settings = source.settings
    inputs = source.inputs
    models = select_models(options.models, settings.model, [forecast.name for forecast in settings.forecasts])
    first_time = source.get_fit_time(issue_times[0]) - max(settings.model.window, REVISION_WINDOW)
    last_time = issue_times[-1] + leads[-1] * HOUR
    revised_by = (last_time + max(feed.delay for feed in settings.monitors) + REVISION_WINDOW).ceil("h")
    cutoff = min(revised_by, get_current_time().floor("h"))
    logger.info("Reading the monitors, and each run's covariates at them")
    feed_warnings = inputs.refresh(first_time, cutoff)
    warnings = (*inputs.fetch_runs(first_time, cutoff), *feed_warnings)
    observations = inputs.load_observations(cutoff, cutoff - first_time)
    truth_end = max(last_time, last_run_time)
    truth = inputs.build_history(observations, truth_end, truth_end - first_time)
    check_first_run(inputs, first_time, last_run_time, feed_warnings)
    dates = get_local_dates(truth.times, settings.region.timezone, settings.output.local_day)
    folds = _assign_folds(truth, options.fold_count)
    site_names = observations.sites["name"].to_dict()
    return ReplayPlan(source, truth, dates, issue_times, leads, models, folds, description, site_names, warnings)


def plan_pairs(path_or_table: Path | pd.DataFrame, options: ProtocolOptions) -> ReplayPlan:
    """Return a plan that scores the table from `start` to `end`, with models that are refitted to all earlier rows."""
    leads = options.get_leads(1, "steps")
    horizon = leads[-1]
    pairs = read_pairs(path_or_table)
    table = build_pairs_history(pairs, horizon, options.start)
    step = table.step
    every = options.every or step
    if every % step:
        raise InputError(
            f"--every must be a whole number of the table's steps of {step / HOUR:g} h; got {every / HOUR:g} h."
        )
    end = options.end or table.issue_time
    issue_times = _select_table_issue_times(table, options.start, end, every // step, leads)
    path = path_or_table if isinstance(path_or_table, Path) else Path("The table")
    if issue_times.empty:
        raise InputError(
            f"{path}: no observed value lies between --start ({options.start}) and --end ({end}); the table runs from "
            f"{table.times[1]} to {table.times[-1]}. Change --start or --end."
        )
    last_time = issue_times[-1] + horizon * step
    truth = table.assign_values(log_pm25=np.where((table.times <= end)[:, None], table.observed, np.nan))
    truth = truth.select_window(last_time, last_time - table.times[0] + step)
    dates = (truth.times - step / 2).normalize() if step < DAY else truth.times.normalize()

    refit_every = options.get_refit_interval(DAY)
    source = PairsSource(table, select_fit_times(table, refit_every, require_growth=not options.refit_every))
    lead_text = "one step ahead" if list(leads) == [1] else f"at leads of {leads[0]} to {horizon} steps"
    description = (
        f"{path.name}, in steps of {step / HOUR:g} h: issued every {every / HOUR:g} h from "
        f"{issue_times[0]:%Y-%m-%d %H}Z to {issue_times[-1]:%Y-%m-%d %H}Z, {lead_text}; "
        f"refitted to all the past every {max(refit_every, step) / HOUR:g} h"
    )
    description += "." if options.refit_every else f", once it has grown by {MIN_REFIT_GROWTH:.0%}."
    if not pairs.has_issue_times:
        description += " The table has no issue_time, so every forecast within the horizon counts as known"
        description += ", which flatters the longer leads." if horizon > 1 else "."
    models = select_models(options.models, ModelSettings.model_validate({}), list(table.sites.models))
    folds = _assign_folds(table, options.fold_count)
    return ReplayPlan(source, truth, dates, issue_times, leads, models, folds, description)


def _select_table_issue_times(
    table: History, start: pd.Timestamp, end: pd.Timestamp, stride: int, leads: range
) -> pd.DatetimeIndex:
    """Return every `stride`-th step from `start` that has a reading to score at one of `leads`.

    With a stride of 1 the issues begin one step earlier, so that the reading at `start` is scored too.
    """
    is_scored = np.isfinite(table.observed).any(axis=1) & (table.times >= start) & (table.times <= end)
    first = max(int(table.times.searchsorted(start)) - (stride == 1 and leads[-1] > 0), 0)
    candidates = range(first, len(table.times), stride)
    return table.times[[index for index in candidates if is_scored[index + leads[0] : index + leads[-1] + 1].any()]]


def _assign_folds(truth: History, fold_count: int | None) -> list[np.ndarray]:
    if fold_count is None:
        return []
    folds = assign_site_folds(truth, fold_count) if fold_count > 1 else []
    if len(folds) < 2:
        raise InputError(
            f"--holdout-folds {fold_count} needs at least two folds, and monitors at two or more separate locations."
        )
    return folds


def check_plan(plan: ReplayPlan) -> None:
    """Raise InputError if the plan has over `MAX_FORECAST_COUNT` forecasts, or no reading to score."""
    count = len(plan.issue_times) * len(plan.leads) * len(plan.truth.sites) * len(plan.models)
    if count > MAX_FORECAST_COUNT:
        raise InputError(
            f"The evaluation has {count:,} forecasts, over the limit of {MAX_FORECAST_COUNT:,}. "
            "Increase --every, or name fewer --models."
        )
    steps = plan.truth.times.get_indexer(plan.issue_times)[:, None] + np.array(plan.leads)
    if not np.isfinite(plan.truth.observed).any(axis=1)[steps].any():
        raise InputError("No monitor has a reading in the hours to be scored. Check --start, --end and the feeds.")


def _override_model_settings(source: FeedSource, **changes: timedelta) -> FeedSource:
    model = source.settings.model.model_copy(update=changes)
    return replace(source, settings=source.settings.model_copy(update={"model": model}))
