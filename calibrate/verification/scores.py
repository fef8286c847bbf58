"""Scores of forecasts against observations.

`compute_scores` scores every model, overall and by lead, site, week and smoke level, with bootstrap intervals on their
differences. `score_categories` counts correct AQI categories and missed warnings, and `score_edits` verifies
forecasters' edits.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

from smokecal.calibrate.aggregation import MIN_DAILY_COVERAGE, compute_daily_means, find_representative_monitors
from smokecal.calibrate.data import History
from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.verification.results import (
    EFFECT_PREFIX,
    QUANTILES,
    RAW_PREFIX,
    ForecastResults,
    assign_lead_bands,
    compute_forecast_columns,
)
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
from smokecal.ingest.common.geodesy import compute_distance_km

# On the log scale. A value equal to a threshold must not fall below it by float32 rounding.
LOG_TOLERANCE = 1e-6
# By the sign of the forecaster's category error less the model's.
_OUTCOMES = {-1: "forecaster closer", 0: "equally close", 1: "model closer"}
BRIER_SCORE = f"brier_{SENSITIVE_GROUPS_THRESHOLD:g}"
# Air is clean at an issue time if the latest reading is below this, in ug/m3.
CLEAN_AIR_LIMIT = 20.0
# The (by, group) labels of forecasts issued in clean air, and of those for which the raw model forecast 35.5 or more.
CLEAN_AIR_GROUP = ("air at issue", "clean")
ARRIVAL_GROUP = ("air at issue and raw forecast", "clean, smoke")
PIT_BIN_COUNT = 10
MIN_BOOTSTRAP_DAYS = 10
_RESAMPLE_COUNT = 1000
_MAX_JOINT_GROUPS = 10_000  # in a cross-tabulation of several groupings
_COMPARED_SCORES = ("mse", "crps", "quantile_score", "mae", BRIER_SCORE, "pinball")
_SCORED_QUANTILES = ("q05", "q10", "q20", "q30", "q40", "q50", "q60", "q70", "q80", "q90", "q95")
_INTERVALS = {"coverage": ("q025", "q975"), "coverage_90": ("q05", "q95"), "coverage_50": ("q25", "q75")}
# The upper limit of each concentration level, in ug/m3.
_LEVELS = {"0-9": 9.0, "9-35": 35.0, "above 35": np.inf}
_ONE_WEEK = pd.Timedelta(days=7)

type Columns = dict[str, np.ndarray]
type Losses = Iterator[tuple[str, np.ndarray]]


def reaches_threshold(log_pm25: np.ndarray, threshold: float) -> np.ndarray:
    """Return whether each log(1 + PM2.5) is at least `threshold` ug/m3; false for NaN."""
    return log_pm25 >= np.log1p(threshold) - LOG_TOLERANCE


def assign_categories(log_pm25: np.ndarray, breakpoints: Sequence[float]) -> np.ndarray:
    """Return the category index of each finite log(1 + PM2.5): the count of `breakpoints` (ug/m3) that it reaches."""
    return np.searchsorted(np.log1p(breakpoints) - LOG_TOLERANCE, log_pm25, side="right")


def compute_scores(results: ForecastResults, breakpoints: Sequence[float]) -> pd.DataFrame:
    """Return one row of scores for each `model`, grouping (`by`) and non-empty `group`.

    docs/evaluate.md defines the columns. `<score>_diff` is the model's score less that of the first model, the
    `reference`, so it is negative where the model is better.

    Parameters
    ----------
    results
        The forecasts and observations.
    breakpoints
        The lowest concentration of each AQI category after Good, in ug/m3.
    """
    observed = results.rows["observed"].to_numpy()
    common_groups = _group_rows(results)
    bootstrap = BlockBootstrap(results.rows["time_end"])
    reference = next(iter(results.forecasts))
    reference_losses: Columns = {}
    tables = []
    for model, forecast in results.forecasts.items():
        columns = compute_forecast_columns(forecast)
        groups = _Groups([*common_groups, *_group_by_median(results, columns)])
        with np.errstate(invalid="ignore", divide="ignore"):
            scores = {
                "observed_mean": groups.average(np.expm1(observed)),
                "event_frequency": groups.average(reaches_threshold(observed, SENSITIVE_GROUPS_THRESHOLD)),
            }
            for name, loss in _iter_losses(forecast, columns, observed, breakpoints):
                scores[name] = groups.average(loss)
                if name in _COMPARED_SCORES and model == reference:
                    reference_losses[name] = loss
                elif name in reference_losses:
                    difference = np.subtract(loss, reference_losses[name], dtype=float)
                    scores |= _summarize_difference(name, difference, common_groups, groups, bootstrap)
            scores |= _count_warnings(columns, observed, breakpoints, groups)
            scores |= _compute_pit_histogram(forecast, observed, groups)
            scores |= _derive_ratios(scores, groups.counts)
        scores.pop("pm25_mse", None)
        labels = {"model": model, **groups.labels, "count": groups.counts, "reference": reference}
        tables.append(pd.DataFrame(labels | scores)[groups.counts > 0])
    return pd.concat(tables, ignore_index=True).copy()  # in few blocks, so that selecting rows is fast


def add_daily_hits(scores: pd.DataFrame, daily_scores: pd.DataFrame | None) -> pd.DataFrame:
    """Return `scores` with the count of `days` and `daily_hits`, the fraction of them in the correct category."""
    if daily_scores is None or "category_hits" not in daily_scores:
        return scores.assign(days=0, daily_hits=np.nan)
    keys = ["model", "by", "group"]
    days = daily_scores[daily_scores["by"].isin(["all", "band", "site"])].set_index(keys)
    return scores.join(days[["count", "category_hits"]].set_axis(["days", "daily_hits"], axis=1), on=keys)


def classify_arrivals(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of `ForecastResults.rows`: clean air at the issue time, and a raw forecast of 35.5 or more."""
    persistence = rows["persistence"].to_numpy()
    is_clean = np.isfinite(persistence) & ~reaches_threshold(persistence, CLEAN_AIR_LIMIT)
    return is_clean, reaches_threshold(rows["raw"].to_numpy(), SENSITIVE_GROUPS_THRESHOLD)


def compute_reliability(probability: np.ndarray, is_event: np.ndarray, edges: Sequence[float]) -> pd.DataFrame:
    """Return the mean `probability`, the observed `frequency` and the `count` of each non-empty probability bin.

    `edges` are the boundaries between bins, in increasing order; a value on one belongs to the bin above.
    """
    bins = np.searchsorted(edges, probability, side="right")
    table = pd.DataFrame({"probability": probability, "frequency": is_event}, dtype=float).groupby(bins)
    return table.mean().assign(count=table.size())


def summarize_contributions(results: ForecastResults) -> pd.DataFrame:
    """Return one row for each forecast model, from the first scored model that reports their effects.

    `covered` is the fraction of rows that have its forecast, and `correlation` is that of its log forecast with the
    observations. One further column for each lead band holds the standard deviation of its effect on the log scale.
    """
    observed = results.rows["observed"]
    bands, labels = assign_lead_bands(results.rows["lead"].to_numpy(), results.max_lead)
    for forecast in results.forecasts.values():
        summaries = {}
        for model in (name.removeprefix(RAW_PREFIX) for name in map(str, forecast) if name.startswith(RAW_PREFIX)):
            raw = pd.Series(forecast[RAW_PREFIX + model].to_numpy(), dtype=float)
            effect = pd.Series(forecast[EFFECT_PREFIX + model].to_numpy(), dtype=float)
            has_variance = raw.nunique() > 1 and observed[raw.notna()].nunique() > 1
            summaries[model] = {
                "covered": raw.notna().mean(),
                "correlation": raw.corr(observed) if has_variance else np.nan,
                **effect.groupby(bands).std(ddof=0).rename(dict(enumerate(labels))).to_dict(),
            }
        if summaries:
            return pd.DataFrame.from_dict(summaries, "index")
    return pd.DataFrame()


class BlockBootstrap:
    """Circular block bootstrap of whole days, for errors that are correlated in time and between sites.

    Each day is resampled with all its sites, leads and issues. A block is ceil(cbrt(day count)) days long.

    Parameters
    ----------
    valid_times
        The time of each row.
    """

    def __init__(self, valid_times: pd.Series) -> None:
        self._day_index, days = pd.factorize(valid_times.dt.floor("D"), sort=True)
        self._day_count = len(days)
        self._block_length = int(np.ceil(np.cbrt(len(days))))
        block_count = math.ceil(len(days) / self._block_length)
        starts = np.random.default_rng(0).integers(len(days), size=(_RESAMPLE_COUNT, block_count, 1))
        samples = ((starts + np.arange(self._block_length)) % len(days)).reshape(_RESAMPLE_COUNT, -1)[:, : len(days)]
        self._multiplicity = np.stack([np.bincount(sample, minlength=len(days)) for sample in samples]).astype(float)

    def compute_interval(self, values: np.ndarray, group_index: np.ndarray, group_count: int) -> np.ndarray:
        """Return the (2, group) 95% bounds of each group's mean; NaN with under `MIN_BOOTSTRAP_DAYS` effective days.

        This is Student's t interval on the bootstrap standard error. With a few dozen days, the percentiles of the
        resamples would be too narrow.
        """
        shape = (self._day_count, group_count)
        cells = self._day_index * group_count + group_index
        sums = np.bincount(cells, values, self._day_count * group_count).reshape(shape)
        counts = np.bincount(cells, minlength=self._day_count * group_count).reshape(shape).astype(float)
        # Kish's effective sample size, in which a day with few forecasts counts for little.
        effective_days = counts.sum(axis=0) ** 2 / np.maximum((counts**2).sum(axis=0), 1)
        is_valid = effective_days >= MIN_BOOTSTRAP_DAYS
        sums = sums[:, is_valid]
        counts = counts[:, is_valid]
        block_count = np.maximum(effective_days[is_valid] / self._block_length, 2)
        mean = sums.sum(axis=0) / counts.sum(axis=0)
        deviations = self._multiplicity @ (sums - mean * counts) / counts.sum(axis=0)
        margin = stdtrit(block_count - 1, 0.975) * deviations.std(axis=0) * np.sqrt(block_count / (block_count - 1))
        bounds = np.full((2, group_count), np.nan)
        bounds[:, is_valid] = [mean - margin, mean + margin]
        return bounds


@dataclass(frozen=True)
class _Grouping:
    """A partition of the rows. `codes` holds each row's index in `labels`."""

    name: str
    codes: np.ndarray
    labels: list[str]

    def cross_with(self, other: _Grouping) -> _Grouping:
        labels = [f"{outer}, {inner}" for outer in self.labels for inner in other.labels]
        return _Grouping(f"{self.name} and {other.name}", self.codes * len(other.labels) + other.codes, labels)


class _Groups:
    """The groups of several groupings, concatenated along one axis.

    Consecutive groupings are cross-tabulated, so that one pass over the rows gives the sums of several as its margins.
    """

    def __init__(self, groupings: list[_Grouping]) -> None:
        self._tables: list[tuple[np.ndarray, tuple[int, ...]]] = []  # each row's flat index, and the table's shape
        for grouping in groupings:
            codes = grouping.codes
            shape: tuple[int, ...] = (len(grouping.labels),)
            if self._tables and math.prod(self._tables[-1][1] + shape) <= _MAX_JOINT_GROUPS:
                outer_codes, outer_shape = self._tables.pop()
                codes = outer_codes * shape[0] + codes
                shape = outer_shape + shape
            self._tables.append((codes, shape))
        self.labels = {
            "by": [grouping.name for grouping in groupings for _ in grouping.labels],
            "group": [label for grouping in groupings for label in grouping.labels],
        }
        self.counts = self._sum_margins(np.bincount(codes, None, math.prod(shape)) for codes, shape in self._tables)[0]

    def average(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of (row,) `values` in each group; 0 in an empty group."""
        weights = values.astype(float, copy=False)
        sums = self._sum_margins(np.bincount(codes, weights, math.prod(shape)) for codes, shape in self._tables)
        return sums[0] / np.maximum(self.counts, 1)

    def count_bins(self, bins: np.ndarray, bin_count: int) -> np.ndarray:
        """Return the (bin, group) histogram of (row,) bin indices."""
        return self._sum_margins(
            np.bincount(bins * math.prod(shape) + codes, None, bin_count * math.prod(shape))
            for codes, shape in self._tables
        )

    def _sum_margins(self, flat_tables: Iterable[np.ndarray]) -> np.ndarray:
        """Return (bin, group) sums, from each cross-tabulation flattened from (bin, *shape)."""
        margins = []
        for flat_table, (_, shape) in zip(flat_tables, self._tables, strict=True):
            table = flat_table.reshape(-1, *shape)
            margins += [np.einsum(table, range(table.ndim), [0, axis]) for axis in range(1, table.ndim)]
        return np.hstack(margins)


def _group_rows(results: ForecastResults) -> list[_Grouping]:
    """Return the groupings that are the same for every model."""
    rows = results.rows
    lead = rows["lead"].to_numpy()
    first_day = rows["issue_time"].min().floor("D")
    week = ((rows["time_end"] - first_day) // _ONE_WEEK).to_numpy()
    is_clean, is_raw_smoke = classify_arrivals(rows)
    air = _Grouping(CLEAN_AIR_GROUP[0], is_clean.astype(int), ["not clean", "clean"])
    return [
        _Grouping("all", np.zeros(len(rows), int), ["all"]),
        _Grouping("band", *assign_lead_bands(lead, results.max_lead)),
        _Grouping("lead", lead, [str(index) for index in range(results.max_lead + 1)]),
        _Grouping("site", rows["site"].cat.codes.to_numpy(int), list(rows["site"].cat.categories)),
        _Grouping("week", week, [f"{first_day + index * _ONE_WEEK:%Y-%m-%d}" for index in range(week.max() + 1)]),
        _Grouping("latest reading", rows["at_issue"].notna().to_numpy(int), ["older", "at the issue time"]),
        _group_by_level("level at issue", rows["at_issue"].to_numpy()),
        _group_by_level("observed level", rows["observed"].to_numpy()),
        air,
        air.cross_with(_Grouping("raw forecast", is_raw_smoke.astype(int), ["no smoke", "smoke"])),
    ]


def _group_by_median(results: ForecastResults, columns: Columns) -> list[_Grouping]:
    if "q50" not in columns:
        return []
    level = _group_by_level("predicted level", columns["q50"])
    bands = _Grouping("band", *assign_lead_bands(results.rows["lead"].to_numpy(), results.max_lead))
    return [level, level.cross_with(bands)]


def _group_by_level(name: str, log_pm25: np.ndarray) -> _Grouping:
    """NaN sorts after every limit, into the group "none"."""
    return _Grouping(name, np.searchsorted([*_LEVELS.values()], np.expm1(log_pm25).round(4)), [*_LEVELS, "none"])


def _iter_losses(forecast: xr.Dataset, columns: Columns, observed: np.ndarray, breakpoints: Sequence[float]) -> Losses:
    """Yield the name and (row,) terms of each mean score that the model supports, one at a time to bound memory."""
    if "log_mean" in columns:
        error = columns["log_mean"] - observed
        yield "mse", error**2
        yield "mad", np.abs(error)
        yield "bias", error
    if "log_quantile" in forecast:
        yield from _iter_distribution_losses(Predictive(forecast["log_quantile"]), columns, observed, breakpoints)
    if "p_exceed" in columns:
        yield BRIER_SCORE, (columns["p_exceed"] - reaches_threshold(observed, SENSITIVE_GROUPS_THRESHOLD)) ** 2
        yield "p_exceed", columns["p_exceed"]
    if "q90" in columns:
        yield "pinball", _compute_pinball_loss(columns["q90"], observed, QUANTILES["q90"])
        yield "below_q90", observed <= columns["q90"]
    if "q50" in columns:
        error = np.expm1(columns["q50"]) - np.expm1(observed)
        yield "mae", np.abs(error)
        yield "pm25_bias", error
        yield "pm25_mse", error**2
        predicted_category = assign_categories(columns["q50"], breakpoints)
        category_error = np.abs(predicted_category - assign_categories(observed, breakpoints))
        yield "category_hits", category_error == 0
        yield "category_within_one", category_error <= 1


def _iter_distribution_losses(
    distribution: Predictive, columns: Columns, observed: np.ndarray, breakpoints: Sequence[float]
) -> Losses:
    yield "crps", distribution.crps(observed).to_numpy()
    for name, transform in (("quantile_score", np.asarray), ("pm25_quantile_score", np.expm1)):
        outcome = transform(observed)
        terms = (_compute_pinball_loss(transform(columns[key]), outcome, QUANTILES[key]) for key in _SCORED_QUANTILES)
        yield name, np.asarray(2 * sum(terms) / len(_SCORED_QUANTILES))
    yield "variance", columns["log_sd"] ** 2
    for name, (lower, upper) in _INTERVALS.items():
        yield name, (columns[lower] <= observed) & (observed <= columns[upper])
    yield "below_q05", observed < columns["q05"]
    yield "above_q95", observed > columns["q95"]
    yield "above_q99", observed > columns["q99"]
    yield "pm25_mean", columns["pm25_mean"]
    for threshold in breakpoints:
        if threshold != SENSITIVE_GROUPS_THRESHOLD:
            probability = distribution.exceedance(threshold).to_numpy()
            yield f"brier_{threshold:g}", (probability - reaches_threshold(observed, threshold)) ** 2


def _compute_pinball_loss(quantile: np.ndarray, observed: np.ndarray, level: float) -> np.ndarray:
    """Return max(level * e, (level - 1) * e), where e = observed - quantile."""
    error = observed - quantile
    return np.maximum(level * error, (level - 1) * error)


def _summarize_difference(
    name: str, difference: np.ndarray, common_groups: list[_Grouping], groups: _Groups, bootstrap: BlockBootstrap
) -> Columns:
    """Return the mean difference and its 95% bounds in each of `groups`; NaN beyond the leading `common_groups`."""
    bounds = np.hstack([bootstrap.compute_interval(difference, part.codes, len(part.labels)) for part in common_groups])
    summary = np.full((3, len(groups.counts)), np.nan)
    summary[:, : bounds.shape[1]] = [groups.average(difference)[: bounds.shape[1]], *bounds]
    return dict(zip((f"{name}_diff", f"{name}_diff_low", f"{name}_diff_high"), summary, strict=True))


def _count_warnings(columns: Columns, observed: np.ndarray, thresholds: Sequence[float], groups: _Groups) -> Columns:
    """Return the contingency scores at each threshold. A warning is a probability of one half or more."""
    if "q50" in columns:
        predicted = assign_categories(columns["q50"], thresholds)
    elif "p_exceed" in columns:
        thresholds = [SENSITIVE_GROUPS_THRESHOLD]
        predicted = (columns["p_exceed"] >= 0.5).astype(int)
    else:
        return {}
    size = len(thresholds) + 1
    cells = predicted * size + assign_categories(observed, thresholds)
    confusion = groups.count_bins(cells, size**2).reshape(size, size, -1)
    scores: Columns = {}
    for category, threshold in enumerate(thresholds, 1):
        events = confusion[:, category:].sum(axis=(0, 1))
        warnings = confusion[category:].sum(axis=(0, 1))
        hits = confusion[category:, category:].sum(axis=(0, 1))
        scores |= {
            f"events_{threshold:g}": events,
            f"warnings_{threshold:g}": warnings,
            f"hits_{threshold:g}": hits,
            f"hit_rate_{threshold:g}": hits / events,
            f"false_alarm_ratio_{threshold:g}": 1 - hits / warnings,
        }
    return scores


def _compute_pit_histogram(forecast: xr.Dataset, observed: np.ndarray, groups: _Groups) -> Columns:
    """Return the fraction of each group's probability integral transforms in each tenth."""
    if "log_quantile" not in forecast:
        return {}
    pit = ndtr(Predictive(forecast["log_quantile"]).rank(observed).to_numpy())
    # A zero reading is drawn uniformly from the mass at zero, so that a calibrated forecast has a uniform PIT.
    pit *= np.where(observed > 0, 1, np.random.default_rng(0).random(len(observed)))
    counts = groups.count_bins(np.minimum(pit * PIT_BIN_COUNT, PIT_BIN_COUNT - 1).astype(int), PIT_BIN_COUNT)
    return {f"pit_{number}": fraction for number, fraction in enumerate(counts / groups.counts, 1)}


def _derive_ratios(scores: Columns, counts: np.ndarray) -> Columns:
    """Return the scores that are functions of group means.

    brier_skill = 1 - Brier score / sample variance of the event indicator. It is NaN if the outcome never varies.
    """
    numerators = {"nmb": "pm25_bias", "nme": "mae", "mean_ratio": "pm25_mean"}
    ratios = {name: scores[key] / scores["observed_mean"] for name, key in numerators.items() if key in scores}
    if "pm25_mse" in scores:
        ratios["rmse"] = np.sqrt(scores["pm25_mse"])
    if BRIER_SCORE in scores:
        variance = scores["event_frequency"] * (1 - scores["event_frequency"]) * counts / (counts - 1)
        ratios["brier_skill"] = np.where(variance > 0, 1 - scores[BRIER_SCORE] / variance, np.nan)
    return ratios


@dataclass(frozen=True)
class CategoryScores:
    """Counts of forecasts. An event is an observation, and a warning a forecast, of 35.5 ug/m3 or more.

    Attributes
    ----------
    count
        The forecasts that have an observation.
    correct_count
        Those in the observed category.
    event_count
        Those whose observation was an event.
    missed_count
        The events that had no warning.
    false_alarm_count
        The warnings that had no event.
    """

    count: int
    correct_count: int
    event_count: int
    missed_count: int
    false_alarm_count: int

    @property
    def correct_fraction(self) -> float:
        """NaN if there is no forecast."""
        return self.correct_count / self.count if self.count else np.nan

    @property
    def hit_count(self) -> int:
        return self.event_count - self.missed_count

    @property
    def warning_count(self) -> int:
        return self.hit_count + self.false_alarm_count


def score_categories(forecast: ArrayLike, observed: ArrayLike, breakpoints: Sequence[float]) -> CategoryScores:
    """Count the correct categories, missed warnings and false alarms.

    Parameters
    ----------
    forecast, observed
        Concentrations in ug/m3, of the same shape: medians and readings, or their daily means. A pair with a NaN on
        either side is left out.
    breakpoints
        The lowest concentration of each category after Good, in ug/m3.
    """
    pairs = np.array([forecast, observed], float).reshape(2, -1)
    log_forecast, log_observed = np.log1p(np.maximum(pairs[:, np.isfinite(pairs).all(axis=0)], 0))
    is_warning = reaches_threshold(log_forecast, SENSITIVE_GROUPS_THRESHOLD)
    is_event = reaches_threshold(log_observed, SENSITIVE_GROUPS_THRESHOLD)
    is_correct = assign_categories(log_forecast, breakpoints) == assign_categories(log_observed, breakpoints)
    return CategoryScores(
        count=len(is_event),
        correct_count=int(is_correct.sum()),
        event_count=int(is_event.sum()),
        missed_count=int((is_event & ~is_warning).sum()),
        false_alarm_count=int((is_warning & ~is_event).sum()),
    )


def score_edits(
    edits: pd.DataFrame,
    truth: History,
    dates: pd.DatetimeIndex,
    zone_sites: Mapping[str, np.ndarray],
    categories: Mapping[str, float],
) -> pd.DataFrame:
    """Return `edits` with the columns `observed_category`, missing without a monitor, and `outcome`.

    Parameters
    ----------
    edits
        With `kind`, `id`, `latitude`, `longitude`, `date`, `category` and `model_category`.
    truth
        The readings.
    dates
        The local date of each of `truth.times`.
    zone_sites
        The indices of the truth's sites in each zone, by zone id.
    categories
        The lowest concentration of each category in ug/m3, by name, in increasing order.
    """
    means = compute_daily_means(np.expm1(truth.observed), dates, MIN_DAILY_COVERAGE * truth.steps_per_day)
    daily_means = pd.DataFrame(means, dates.unique().sort_values()).reindex(pd.to_datetime(edits["date"])).to_numpy()
    names = list(categories)
    observed_categories: list[str | None] = []
    outcomes = []
    for edit, site_means in zip(edits.to_dict("records"), daily_means, strict=True):
        values = _select_verifying_values(edit, site_means, truth, zone_sites)
        if not len(values):
            observed_categories.append(None)
            outcomes.append("no monitor")
            continue
        observed = int(assign_categories(np.log1p(values.mean()), list(categories.values())[1:]))
        observed_categories.append(names[observed])
        if edit["model_category"] in names:
            edit_error, model_error = (abs(names.index(edit[key]) - observed) for key in ("category", "model_category"))
            outcomes.append(_OUTCOMES[np.sign(edit_error - model_error)])
        else:
            outcomes.append("no forecast to compare")
    return edits.assign(observed_category=observed_categories, outcome=outcomes)


def _select_verifying_values(
    edit: Mapping, site_means: np.ndarray, truth: History, zone_sites: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return the finite daily means of the monitors that represent the edited zone, monitor or location."""
    if edit["kind"] == "zone":
        values = site_means[zone_sites.get(edit["id"], [])]
    elif edit["kind"] == "monitor":
        values = site_means[truth.ids == edit["id"]]
    else:
        sites = truth.sites
        distance_km = compute_distance_km(edit["latitude"], edit["longitude"], sites.latitude, sites.longitude)
        nearest = find_representative_monitors(np.where(np.isfinite(site_means), distance_km, np.inf)[None])
        values = site_means[nearest[nearest >= 0]]
    return values[np.isfinite(values)]
