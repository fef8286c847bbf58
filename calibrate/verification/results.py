"""Tables of forecasts and their observations, by step and by day. Every model has the same rows."""

from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import MIN_DAILY_COVERAGE
from smokecal.calibrate.data import History
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
from smokecal.configs.timestamps import DAY

# The last lead of each band but the last, in steps.
LEAD_BAND_ENDS = (0, 6, 24, 48)
_PERCENTILES = (1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99)
QUANTILES = {"q025": 0.025, "q975": 0.975} | {f"q{percentile:02}": percentile / 100 for percentile in _PERCENTILES}
FORECAST_COLUMNS = ("log_mean", "log_sd", *QUANTILES, "pm25_mean", "p_exceed")
# Prefixes of a forecast model's name: its raw log forecast, and its additive effect on the calibrated one.
RAW_PREFIX = "raw_"
EFFECT_PREFIX = "effect_"


def compute_forecast_columns(forecast: xr.Dataset) -> dict[str, np.ndarray]:
    """Return those of `FORECAST_COLUMNS` that `forecast` contains or that follow from its `log_quantile`.

    `pm25_mean` is in ug/m3, `p_exceed` is the probability of 35.5 ug/m3 or more, and the rest are log(1 + PM2.5).
    """
    explicit = {name: forecast[name].to_numpy() for name in FORECAST_COLUMNS if name in forecast}
    if "log_quantile" not in forecast:
        return explicit
    distribution = Predictive(forecast["log_quantile"])
    derived = {
        "log_mean": distribution.log_mean(),
        "log_sd": distribution.log_sd(),
        **{name: distribution.log_quantile_at(level) for name, level in QUANTILES.items()},
        "pm25_mean": distribution.mean(),
        "p_exceed": distribution.exceedance(SENSITIVE_GROUPS_THRESHOLD),
    }
    return {name: column.to_numpy() for name, column in derived.items()} | explicit


class LeadBands(NamedTuple):
    """`codes` holds each lead's index in `labels`, which are texts such as "7-24"."""

    codes: np.ndarray
    labels: list[str]


def assign_lead_bands(lead: np.ndarray, max_lead: int) -> LeadBands:
    """Return the band of each lead, among the bands up to `max_lead` steps."""
    ends = [*(end for end in LEAD_BAND_ENDS if end < max_lead), max_lead]
    labels = ["0", *(f"{low + 1}-{high}" if high > low + 1 else str(high) for low, high in pairwise(ends))]
    return LeadBands(np.searchsorted(LEAD_BAND_ENDS, lead), labels)


@dataclass(frozen=True)
class ForecastResults:
    """Each model's forecasts for the same observations.

    Attributes
    ----------
    rows
        `site`, `issue_time`, `time_end` and `lead`; and on the log scale `observed`, `at_issue` (the reading at the
        issue time), `persistence` (the latest reading known then) and `raw` (the first forecast model's value).
    forecasts
        By model name, on the dimension `row`.
    step
        The unit of `lead`.
    averaging_period
        The period of which each observation is the mean.
    max_lead
        In steps.
    """

    rows: pd.DataFrame
    forecasts: dict[str, xr.Dataset]
    step: pd.Timedelta
    averaging_period: timedelta
    max_lead: int


class ResultCollector:
    """Matches forecasts, in any order of arrival, to the readings and daily means that verify them.

    Parameters
    ----------
    truth
        The readings.
    issue_times
        A subset of `truth.times`.
    leads
        The leads to score, in steps.
    dates
        The local date of each of `truth.times`.
    models
        The names of the models, in the order of the results.

    Attributes
    ----------
    day_index
        (issue, lead, site): the count of local days since the issue time. It is -1 where the step is not scored, or
        where this issue scores less than `MIN_DAILY_COVERAGE` of that day.
    """

    def __init__(
        self, truth: History, issue_times: pd.DatetimeIndex, leads: range, dates: pd.DatetimeIndex, models: list[str]
    ) -> None:
        self._step = truth.step
        self._max_lead = leads[-1]
        steps = truth.times.get_indexer(issue_times)[:, None] + np.arange(leads[-1] + 1)
        is_scored = np.isfinite(truth.observed)[steps]
        is_scored[:, : leads[0]] = False
        issue, lead, site = np.nonzero(is_scored)
        self._row_index = _enumerate_mask(is_scored)
        self._rows = pd.DataFrame(
            {
                "site": pd.Categorical.from_codes(site, pd.Index(truth.ids)),
                "issue_time": issue_times[issue],
                "time_end": truth.times[steps[issue, lead]],
                "lead": lead,
                "observed": truth.observed[steps[issue, lead], site],
                "at_issue": truth.observed[steps[issue, 0], site],
            }
        )

        self.day_index = _index_complete_days(is_scored, dates.to_numpy()[steps], truth.step)
        day = self.day_index[is_scored]
        self._rows_in_days = np.flatnonzero(day >= 0)
        day_cells = tuple(index[self._rows_in_days] for index in (issue, day, site))
        is_complete = np.zeros((len(issue_times), self.day_index.max(initial=-1) + 1, len(truth.sites)), bool)
        is_complete[day_cells] = True
        self._daily_row_index = _enumerate_mask(is_complete)
        self._daily_row_of_step = self._daily_row_index[day_cells]
        # A day takes the lead and `time_end` of its last scored step.
        self._last_rows = np.zeros(is_complete.sum(), int)
        np.maximum.at(self._last_rows, self._daily_row_of_step, self._rows_in_days)
        self._dates = dates[steps[issue[self._last_rows], lead[self._last_rows]]]

        self._references = _RowBuffer(len(self._rows))
        self._step_buffers = {model: _RowBuffer(len(self._rows)) for model in models}
        self._daily_buffers = {model: _RowBuffer(len(self._last_rows)) for model in models}

    def add_forecast(
        self, model: str, issue_index: int, site_indices: np.ndarray, steps: xr.Dataset, days: xr.Dataset | None = None
    ) -> None:
        """Store one issue's forecast on (time, place), from lead 0, and its daily means on (day, place)."""
        self._step_buffers[model].write_rows(self._row_index[issue_index][:, site_indices], steps)
        if days is not None:
            rows = self._daily_row_index[issue_index][: days.sizes["day"], site_indices]
            self._daily_buffers[model].write_rows(rows, days)

    def add_references(self, issue_index: int, site_indices: np.ndarray, references: xr.Dataset) -> None:
        """Store the `persistence` and `raw` log forecasts on (time, place), by which the scores are stratified."""
        self._references.write_rows(self._row_index[issue_index][:, site_indices], references)

    def build_results(self) -> tuple[ForecastResults, ForecastResults | None]:
        """Return the results by step, and by day if any day is complete.

        For a model that gave no daily distribution, a day's `q50` is the mean of its medians.
        """
        rows = self._rows.assign(**{"persistence": np.nan, "raw": np.nan} | self._references.values)
        forecasts = {model: buffer.to_dataset() for model, buffer in self._step_buffers.items()}
        results = ForecastResults(rows, forecasts, self._step, self._step, self._max_lead)
        daily_forecasts = {}
        for model, forecast in forecasts.items():
            if self._daily_buffers[model].values:
                daily_forecasts[model] = self._daily_buffers[model].to_dataset()
            elif "log_quantile" in forecast and len(self._last_rows):
                medians = Predictive(forecast["log_quantile"]).log_quantile_at(0.5).to_numpy()
                daily_forecasts[model] = xr.Dataset({"q50": ("row", self._average_by_day(medians))})
        if not daily_forecasts:
            return results, None
        means = {name: self._average_by_day(rows[name].to_numpy()) for name in ("observed", "raw")}
        daily_rows = rows.iloc[self._last_rows].reset_index(drop=True).assign(date=self._dates, **means)
        return results, ForecastResults(daily_rows, daily_forecasts, self._step, DAY, self._max_lead)

    def _average_by_day(self, log_pm25: np.ndarray) -> np.ndarray:
        """Return log(1 + mean concentration) for each daily row, from one log value for each step row."""
        totals = np.bincount(self._daily_row_of_step, np.expm1(log_pm25[self._rows_in_days]))
        return np.log1p(totals / np.bincount(self._daily_row_of_step))


@dataclass
class _RowBuffer:
    """Preallocated float32 variables, whose last axis is the row."""

    row_count: int
    values: dict[str, np.ndarray] = field(default_factory=dict)
    normal_scores: np.ndarray = field(default_factory=lambda: np.empty(0))

    def write_rows(self, rows: np.ndarray, forecast: xr.Dataset) -> None:
        """Copy each point of `forecast` to its row in `rows`, skipping those marked -1."""
        is_scored = rows >= 0
        for name, variable in forecast.data_vars.items():
            values = self._align_knots(variable) if name == "log_quantile" else variable.to_numpy()
            if name not in self.values:
                self.values[str(name)] = np.zeros((*values.shape[:-2], self.row_count), np.float32)
            self.values[str(name)][..., rows[is_scored]] = values[..., is_scored]

    def to_dataset(self) -> xr.Dataset:
        variables = {name: ((KNOT, "row")[-values.ndim :], values) for name, values in self.values.items()}
        return xr.Dataset(variables, {KNOT: self.normal_scores} if len(self.normal_scores) else None)

    def _align_knots(self, knots: xr.DataArray) -> np.ndarray:
        """Put the stored and the new quantiles on the union of their normal scores, and return the new ones.

        A fallback may have other knots than the fit that it replaces. Adding knots changes no distribution.
        """
        union = np.union1d(self.normal_scores, knots.indexes[KNOT].to_numpy())
        if "log_quantile" in self.values and len(union) > len(self.normal_scores):
            stored = Predictive(self.to_dataset()["log_quantile"])
            self.values["log_quantile"] = stored.resample_knots(union).log_quantile.to_numpy()
        self.normal_scores = union
        return Predictive(knots).resample_knots(union).log_quantile.to_numpy()


def _index_complete_days(is_scored: np.ndarray, dates: np.ndarray, step: pd.Timedelta) -> np.ndarray:
    """Return `ResultCollector.day_index` from an (issue, lead, site) mask and (issue, lead) local dates."""
    day_index = np.full(is_scored.shape, -1, np.int16)
    if step < DAY:
        days_since_issue = (dates - dates[:, :1]) // np.timedelta64(1, "D")
        for day in range(days_since_issue.max() + 1):
            in_day = is_scored & (days_since_issue == day)[:, :, None]
            day_index[in_day & (in_day.sum(axis=1, keepdims=True) >= MIN_DAILY_COVERAGE * (DAY / step))] = day
    return day_index


def _enumerate_mask(mask: np.ndarray) -> np.ndarray:
    """Number the true elements in C order, and mark the others -1."""
    indices = np.full(mask.shape, -1, np.int32)
    indices[mask] = np.arange(mask.sum())
    return indices
