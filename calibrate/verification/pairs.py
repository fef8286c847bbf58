"""A table of observed and forecast pairs as a `History`, and the part available at each issue time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.data import (
    FORECAST,
    History,
    Places,
    Run,
    add_site_means,
    infer_forecast_kind,
    label_covariates,
    to_log,
)
from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK, REVISION_WINDOW

# The steps before its fit time that an update receives: 30 days of an hourly table.
UPDATE_STEPS = 720
# The steps of forecast before an issue time that are retained when FORECAST_LOOKBACK spans fewer.
MIN_LOOKBACK_STEPS = 8
# A fit to the whole past changes little with a few more readings, which the filter assimilates in any case.
MIN_REFIT_GROWTH = 0.02
MAX_REFIT_INTERVAL = timedelta(days=30)


class PairsData(Protocol):
    """The result of `smokecal.ingest.monitors.pairs.read_pairs`, which documents each attribute."""

    @property
    def sites(self) -> pd.DataFrame: ...
    @property
    def times(self) -> pd.DatetimeIndex: ...
    @property
    def observed(self) -> np.ndarray: ...
    @property
    def forecasts(self) -> Mapping[str, pd.DataFrame]: ...
    @property
    def has_issue_times(self) -> bool: ...


def build_pairs_history(pairs: PairsData, horizon: int = 1, start: pd.Timestamp | None = None) -> History:
    """Return the whole table on the log scale, at its own time step. The first step holds no reading.

    Parameters
    ----------
    pairs
        The readings and forecasts in ug/m3.
    horizon
        If the table has no issue times, a forecast counts as known this many steps before its valid time.
    start
        Each model's kind, smoke or total PM2.5, is inferred from its values before this time; by default the last.
    """
    times = pairs.times
    step = times[1] - times[0]
    runs: list[Run] = []
    kinds = {}
    for model, rows in pairs.forecasts.items():
        is_earlier = times[rows["time_index"]] < (start or times[-1])
        kinds[model] = infer_forecast_kind(to_log(rows["pm25"].to_numpy()[is_earlier]))
        if pairs.has_issue_times:
            runs += _iter_issued_runs(pairs, model)
        else:
            runs.append(Run(times[0], times[0], _to_covariates(pairs, rows, 0, len(times)), model, horizon * step))
    runs.sort(key=lambda run: run.init)
    latitude = pairs.sites["latitude"].to_numpy()
    longitude = pairs.sites["longitude"].to_numpy()
    sites = Places(latitude, longitude, tuple(runs), pairs.sites.index.to_numpy(str), (FORECAST,), kinds)
    return History.from_array(add_site_means(sites), times, to_log(pairs.observed), step)


def _iter_issued_runs(pairs: PairsData, model: str) -> Iterator[Run]:
    # A bare date labels a whole day, so a run issued during that day is available with the day's reading.
    is_daily = (pairs.times == pairs.times.normalize()).all()
    for issue_time, rows in pairs.forecasts[model].groupby("issue_time"):
        covariates = _to_covariates(pairs, rows, rows["time_index"].min(), rows["time_index"].max() + 1)
        yield Run(issue_time, issue_time.normalize() if is_daily else issue_time, covariates, model)


def _to_covariates(pairs: PairsData, rows: pd.DataFrame, start: int, stop: int) -> xr.DataArray:
    """Return the log forecasts in `rows` as (time, location, covariate), for the time indices `start:stop`."""
    values = np.full((stop - start, len(pairs.sites), 1), np.nan, np.float32)
    values[rows["time_index"] - start, rows["site_index"], 0] = to_log(rows["pm25"].to_numpy())
    return label_covariates(values, pairs.times[start:stop], (FORECAST,))


def select_fit_times(table: History, interval: timedelta, *, require_growth: bool) -> pd.DatetimeIndex:
    """Return the times at which models are refitted, starting at the table's first time.

    Parameters
    ----------
    table
        The whole table.
    interval
        The time between candidate fits, rounded down to whole steps.
    require_growth
        Keep a candidate only if the count of readings has grown by `MIN_REFIT_GROWTH` since the previous fit, or has
        grown at all and `MAX_REFIT_INTERVAL` has passed. The choice never depends on later rows.
    """
    stride = max(interval // table.step, 1)
    times = table.times[::stride]
    if not require_growth:
        return times
    counts = np.isfinite(table.observed).sum(axis=1).cumsum()[::stride]
    indices = [0]
    for index in np.flatnonzero(np.diff(counts)) + 1:
        has_grown = counts[index] >= (1 + MIN_REFIT_GROWTH) * counts[indices[-1]]
        if has_grown or (index - indices[-1]) * stride * table.step >= MAX_REFIT_INTERVAL:
            indices.append(int(index))
    return times[indices]


@dataclass(frozen=True)
class PairsSource:
    """The inputs of each fit and issue, selected from a table of pairs so that none contains later data.

    The training window is the table's whole past, because seasons leave long gaps.

    Parameters
    ----------
    table
        Every reading and forecast run in the table.
    fit_times
        Increasing times from the table's first, as `select_fit_times` returns them.
    """

    table: History
    fit_times: pd.DatetimeIndex

    def get_fit_time(self, issue_time: pd.Timestamp) -> pd.Timestamp:
        """Return the latest fit time at or before `issue_time`."""
        return self.fit_times[self.fit_times.searchsorted(issue_time, side="right") - 1]

    def load_training_history(self, fit_time: pd.Timestamp) -> History:
        """Return the data available at `fit_time`, at the sites that had reported."""
        return self._select_period(self.table.times[0], fit_time)

    def load_update_history(self, issue_time: pd.Timestamp, fit_time: pd.Timestamp) -> History:
        """Return the history that updates the fit of `fit_time` to `issue_time`."""
        return self._select_period(fit_time - max(UPDATE_STEPS * self.table.step, 2 * REVISION_WINDOW), issue_time)

    def load_targets(self, sites: Places, history: History) -> Places:
        """Return every site of the table, with the forecasts known at the history's issue time."""
        lookback = max(FORECAST_LOOKBACK, MIN_LOOKBACK_STEPS * history.step)
        return _select_known_runs(self.table.sites, history.issue_time - lookback, history.issue_time)

    def _select_period(self, start: pd.Timestamp, end: pd.Timestamp) -> History:
        history = self.table.select_window(end, end - max(start, self.table.times[0]) + self.table.step)
        return replace(history, sites=_select_known_runs(history.sites, history.times[0], end)).drop_empty_sites()


def _select_known_runs(sites: Places, start: pd.Timestamp, issue_time: pd.Timestamp) -> Places:
    """Drop the runs that end before `start`, and every forecast value that was published after `issue_time`."""

    def truncate_run(run: Run) -> Run:
        if run.availability_lead is None:
            return run
        steps = run.times.slice_indexer(start, issue_time + run.availability_lead)
        return replace(run, covariates=run.covariates.isel(time=steps))

    runs = (truncate_run(run) for run in sites.runs if run.available <= issue_time and run.times[-1] >= start)
    return replace(sites, runs=tuple(runs))
