"""The calibrated effect of each forecast model, as if it were the only one.

    effect(s, t) = beta * identity(x_0(s, t)) + sum over spans and terms j of f_j(x_j(s, t))
                   + slope(s) * x_slope(s, t) + offset(s)

The x are `Predictors`: the model's ring covariates, averaged in time. The f are splines, and `identity` is the effect
that the forecast would have if it were exact.

A plume forecast predicts that smoke is nearby better than its timing, and omits smoke that lingers. Each covariate
therefore enters over three spans: a few hours, about a day, and an exponential memory of the previous two days.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from smokecal.calibrate.data import FORECAST, SITE_MEAN, Places
from smokecal.calibrate.spatial.operational.site_parameters import SiteParameters
from smokecal.configs.feeds import ForecastKind
from smokecal.configs.hyperparameters import SmoothingPriors
from smokecal.features.rings import COVARIATE_NAMES, RADII_KM
lazy from smokecal.calibrate.basis import compute_spline_basis

SPANS = ("hours", "day", "memory")
SHORT_SPAN, DAY_SPAN, MEMORY_SPAN = range(len(SPANS))
LOOKBACK_SECONDS = 48 * 3600
LOOKAHEAD_SECONDS = 24 * 3600
SLOW_STRIDE_SECONDS = 4 * 3600  # the day and memory spans are evaluated at this interval, and interpolated
TIME_CHUNK_SIZE = 168  # time steps per call, which keeps the cost linear in the length of a window
MAX_LOG_FORECAST = 10.0  # about 22,000 ug/m3
SPLINE_COLUMN_COUNT = 4
TABLE_MAX_LOG = 8.0  # the splines are tabulated up to this log concentration, and are constant above it
TABLE_SIZE = 2048
LOCATION_CHUNK_SIZE = 2048  # with smaller chunks, threads mostly wait for the GIL
# The uncalibrated forecast as the post-processor receives it: the local value or the regional mean, by span.
RAW_SIGNALS = ("local_hourly", "local_short", "local_day", "local_memory", "regional_short", "regional_day")


@dataclass(frozen=True)
class TermSet:
    """The covariates that have a curve. Any other variable of a run is ignored."""

    names: tuple[str, ...]

    @classmethod
    def from_covariates(cls, covariates: Collection[str]) -> Self:
        """Return the terms that are among `covariates`, in catalog order."""
        return cls(tuple(name for name in (*COVARIATE_NAMES, SITE_MEAN) if name in covariates))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def local_index(self) -> int:
        """The index of the forecast of the location's cell."""
        return self.names.index(FORECAST)

    @property
    def regional_index(self) -> int:
        """The index of the widest spatial mean."""
        return self._find_first(f"mean_{RADII_KM[-1]}", SITE_MEAN, FORECAST)

    @property
    def identity_index(self) -> int:
        """The index of the term whose uncalibrated effect is the prior mean."""
        return self._find_first("mean_10", SITE_MEAN, FORECAST)

    @property
    def slope_index(self) -> int:
        """The index of the term that the spatially varying slope multiplies."""
        return self._find_first("mean_20", FORECAST)

    def _find_first(self, *names: str) -> int:
        return next(self.names.index(name) for name in names if name in self.names)


@dataclass(frozen=True)
class Predictors:
    """The merged runs of one forecast model around a period. Times are Unix timestamps."""

    priors: SmoothingPriors
    step_seconds: int
    seconds: np.ndarray
    log_values: np.ndarray  # (time, location, term); 0 where no run has a value
    is_covered: np.ndarray  # (time, location), as 1.0 or 0.0
    age_hours: np.ndarray  # (time, location); 0 where no run has a value

    @classmethod
    def from_runs(
        cls,
        priors: SmoothingPriors,
        locations: Places,
        model: str,
        terms: TermSet,
        seconds: np.ndarray,
        issue_seconds: int,
        step_seconds: int,
        chunk: slice = slice(None),
    ) -> Self | None:
        """Return the predictors that the times `seconds` need at `locations[chunk]`, or None if no run is near."""
        span_seconds = seconds[-1] - seconds[0] + LOOKAHEAD_SECONDS + get_slow_stride(step_seconds)
        padded = seconds[0] + step_seconds * np.arange(
            -(LOOKBACK_SECONDS // step_seconds), span_seconds // step_seconds
        )
        values, age_hours = locations.merge_runs(padded, issue_seconds, model, terms.names, chunk)
        is_covered = np.isfinite(age_hours)
        if not len(covered_rows := np.flatnonzero(is_covered.any(axis=1))):
            return None
        rows = slice(covered_rows[0], covered_rows[-1] + 1)
        log_values = values[rows]
        log_values[~is_covered[rows]] = 0
        log_values.clip(0, MAX_LOG_FORECAST, out=log_values)
        age_hours = np.where(is_covered[rows], age_hours[rows], 0)
        return cls(priors, step_seconds, padded[rows], log_values, is_covered[rows].astype(np.float32), age_hours)

    def average(self, span: int, seconds: np.ndarray) -> np.ndarray:
        """Return the (time, location, term) log covariates, averaged over `span` around each of `seconds`."""
        weights = self._get_weights(span, seconds)
        values = self.log_values.reshape(len(self.log_values), -1)
        covered_weight = weights @ self.is_covered + 1e-20
        if self._has_uniform_coverage:  # as inside a model's domain, where normalizing the weights is cheaper
            means = (weights / covered_weight[:, :1]) @ values
        else:
            means = weights @ values / np.repeat(covered_weight, self.log_values.shape[2], axis=1)
        return means.reshape(len(seconds), *self.log_values.shape[1:])

    def get_hourly(self, seconds: np.ndarray, term: int, default: np.ndarray) -> np.ndarray:
        """Return the unsmoothed (time, location) values of `term`, and `default` where no run has a value."""
        rows = np.minimum(self.seconds.searchsorted(seconds), len(self.seconds) - 1)
        is_covered = (self.seconds[rows] == seconds)[:, None] & (self.is_covered[rows] > 0)
        return np.where(is_covered, self.log_values[rows, :, term], default)

    def compute_coverage(self, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three (time, location) arrays that describe the runs within the day span.

        They are the fraction of the span that runs cover; a factor that is 1 near any run and fades to 0 over the two
        days after the last; and the mean age of the forecast in hours.
        """
        weights = self._get_weights(DAY_SPAN, seconds)
        covered_weight = weights @ self.is_covered
        fraction = covered_weight / _build_kernels(self.priors, self.step_seconds)[DAY_SPAN].sum()
        fade = covered_weight / (covered_weight + self.priors.gap_weight)
        return fraction, fade, weights @ self.age_hours / (covered_weight + 1e-20)

    @cached_property
    def _has_uniform_coverage(self) -> bool:
        return bool((self.is_covered == self.is_covered[:, :1]).all())

    def _get_weights(self, span: int, seconds: np.ndarray) -> np.ndarray:
        lags = (seconds[:, None] - self.seconds) // self.step_seconds + LOOKAHEAD_SECONDS // self.step_seconds + 1
        return _build_kernels(self.priors, self.step_seconds)[span].take(lags, mode="clip")


def get_slow_stride(step_seconds: int) -> int:
    """Return `SLOW_STRIDE_SECONDS` as a whole number of time steps, in seconds."""
    return max(SLOW_STRIDE_SECONDS // step_seconds, 1) * step_seconds


@lru_cache(8)
def _build_kernels(priors: SmoothingPriors, step_seconds: int) -> np.ndarray:
    """Return (span, lag) weights from the longest look-ahead to the longest look-back, padded with a zero each side."""
    last_lag = (LOOKBACK_SECONDS - get_slow_stride(step_seconds)) // step_seconds + 1
    lag_hours = np.arange(-(LOOKAHEAD_SECONDS // step_seconds), last_lag + 1) * step_seconds / 3600
    kernels = [np.exp(-((lag_hours / sd_hours) ** 2) / 2) for sd_hours in (priors.short_hours, priors.day_hours)]
    kernels.append((lag_hours >= 0) * np.exp(-np.abs(lag_hours) / priors.memory_hours))
    # An hour that no run covers takes the values of the surrounding hours, and so is not mistaken for clean air.
    weights = np.array(kernels) + priors.gap_weight * np.exp(-np.abs(lag_hours) / priors.gap_hours)
    return np.pad(weights, ((0, 0), (1, 1))).astype(np.float32)


@dataclass(frozen=True)
class EffectCurves:
    """The region-wide curves of one forecast model."""

    name: str
    kind: ForecastKind
    terms: TermSet
    clean_air: float  # 1 + a typical background in ug/m3
    spline_table: np.ndarray  # `build_spline_table()`, stored so that prediction needs no spline library
    coefficient_draws: np.ndarray  # (draw, column of `build_design`)
    variance_draws: np.ndarray  # (draw, group): the Dirichlet-Laplace variance of each of `group_sizes`

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The posterior mean."""
        return self.coefficient_draws.mean(axis=0)

    @property
    def group_sizes(self) -> list[int]:
        """The lengths of the groups of design columns that share a prior variance."""
        return [1] + [SPLINE_COLUMN_COUNT] * (len(SPANS) * len(self.terms))

    @property
    def column_terms(self) -> np.ndarray:
        """The index of the term of each design column."""
        spline_terms = np.repeat(np.tile(np.arange(len(self.terms)), len(SPANS)), SPLINE_COLUMN_COUNT)
        return np.r_[self.terms.identity_index, spline_terms]

    def compute_identity_effect(self, log_forecast: np.ndarray) -> np.ndarray:
        """Return the effect of an exact forecast: smoke adds to clean air, and total PM2.5 replaces it."""
        if self.kind == "total":
            return log_forecast - math.log(self.clean_air)
        return np.log(1 + (np.exp(log_forecast) - 1) / self.clean_air)

    def build_design(self, predictors: np.ndarray) -> np.ndarray:
        """Return the (time, location, column) design from (span, time, location, term) `predictors`."""
        splines = self.spline_table[_get_table_rows(np.moveaxis(predictors, 0, 2))]
        identity = self.compute_identity_effect(predictors[SHORT_SPAN, :, :, self.terms.identity_index])
        return np.dstack([identity, splines.reshape(*predictors.shape[1:3], sum(self.group_sizes) - 1)])

    def evaluate_span(self, span: int, predictors: np.ndarray) -> np.ndarray:
        """Return one span's part of `design @ coefficients` by table lookup, from (time, location, term) values."""
        time_count, location_count, term_count = predictors.shape
        # Locations and terms share an axis, because NumPy is slow over a short last axis.
        rows = _get_table_rows(predictors.reshape(time_count, -1))
        rows += np.tile(np.arange(term_count) * TABLE_SIZE, location_count)
        values = self._curve_tables[span].take(rows, mode="wrap").reshape(-1, term_count)
        total = (values @ np.ones(term_count, np.float32)).reshape(time_count, location_count)
        if span == SHORT_SPAN:
            total += float(self.coefficients[0]) * self.compute_identity_effect(
                predictors[:, :, self.terms.identity_index]
            )
        return total

    def evaluate_uniform(self, log_forecast: np.ndarray) -> np.ndarray:
        """Return the sum of the curves for a forecast that is uniform in space and constant in time."""
        splines = self._curve_tables.sum(axis=(0, 1))[_get_table_rows(log_forecast)]
        return splines + self.coefficients[0] * self.compute_identity_effect(log_forecast)

    def evaluate_term(self, name: str, values: np.ndarray, slope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and sd of term `name` at (point, location) `values` that are constant in time."""
        term = self.terms.names.index(name)
        values = np.maximum(values, 0)
        draws = self.coefficient_draws
        spline_draws = draws[:, 1:].reshape(len(draws), len(SPANS), -1, SPLINE_COLUMN_COUNT)[:, :, term].sum(axis=1)
        term_draws = np.column_stack([draws[:, 0] * (term == self.terms.identity_index), spline_draws])
        design = np.dstack([self.compute_identity_effect(values), self.spline_table[_get_table_rows(values)]])
        mean = design @ term_draws.mean(axis=0) + (term == self.terms.slope_index) * slope * values
        variance = np.einsum("npi,ij,npj->np", design, np.cov(term_draws.T, ddof=0), design)
        return mean, np.sqrt(np.maximum(variance, 0))

    @cached_property
    def _curve_tables(self) -> np.ndarray:
        """The (span, term, table row) values of the posterior mean curves."""
        coefficients = self.coefficients[1:].astype(np.float32).reshape(len(SPANS), -1, SPLINE_COLUMN_COUNT)
        return coefficients @ self.spline_table.T


class ModelEffects(NamedTuple):
    """(model, time, location) arrays, which are zero where no run is near."""

    effect: np.ndarray
    coverage: np.ndarray  # the fraction of the surrounding day that runs cover
    age_hours: np.ndarray
    raw_signals: np.ndarray  # (model, signal, time, location) identity effects of `RAW_SIGNALS`, if requested


def compute_model_effects(
    priors: SmoothingPriors,
    models: tuple[EffectCurves, ...],
    locations: Places,
    site_parameters: SiteParameters,
    seconds: np.ndarray,
    issue_seconds: int,
    step_seconds: int,
    *,
    with_signals: bool = False,
) -> ModelEffects:
    """Return the effect of each model at increasing Unix times `seconds`, from the runs available at the issue time."""
    shape = (len(seconds), len(locations))
    effect, coverage, age_hours = np.zeros((3, len(models), *shape), np.float32)
    signals = np.zeros((len(models), len(RAW_SIGNALS) if with_signals else 0, *shape), np.float32)
    for first_row in range(0, len(seconds) if locations.runs else 0, TIME_CHUNK_SIZE):
        rows = slice(first_row, first_row + TIME_CHUNK_SIZE)
        times = seconds[rows]
        slow_times, interpolation = _build_slow_interpolation(times, step_seconds)
        for first_location in range(0, len(locations), LOCATION_CHUNK_SIZE):
            chunk = slice(first_location, first_location + LOCATION_CHUNK_SIZE)
            for index, curves in enumerate(models):
                terms = curves.terms
                predictors = Predictors.from_runs(
                    priors, locations, curves.name, terms, times, issue_seconds, step_seconds, chunk
                )
                if predictors is None:
                    continue
                coverage[index, rows, chunk], fade, age_hours[index, rows, chunk] = predictors.compute_coverage(times)
                if curves.kind == "smoke" and not predictors.log_values.any():
                    continue
                short = predictors.average(SHORT_SPAN, times)
                day = predictors.average(DAY_SPAN, slow_times)
                memory = predictors.average(MEMORY_SPAN, slow_times)
                slow_effect = curves.evaluate_span(DAY_SPAN, day) + curves.evaluate_span(MEMORY_SPAN, memory)
                slow_effect += site_parameters.slope[index, chunk] * day[:, :, terms.slope_index]
                slow_effect += site_parameters.offset[index, chunk]
                effect[index, rows, chunk] = fade * (
                    curves.evaluate_span(SHORT_SPAN, short) + interpolation @ slow_effect
                )
                if with_signals:
                    local_short = short[:, :, terms.local_index]
                    log_signals = [
                        predictors.get_hourly(times, terms.local_index, local_short),
                        local_short,
                        interpolation @ day[:, :, terms.local_index],
                        interpolation @ memory[:, :, terms.local_index],
                        short[:, :, terms.regional_index],
                        interpolation @ day[:, :, terms.regional_index],
                    ]
                    signals[index, :, rows, chunk] = fade * curves.compute_identity_effect(np.stack(log_signals))
    return ModelEffects(effect, coverage, age_hours, signals)


@cache
def build_spline_table() -> np.ndarray:
    """Return the (table row, column) spline basis, which is zero at zero smoke.

    The scale is fixed, so it needs no training range, and is warped by x / (x + 2) to put most knots in light smoke.
    """
    log_forecast = np.linspace(0, TABLE_MAX_LOG, TABLE_SIZE)
    warped = log_forecast / (log_forecast + 2)
    basis = compute_spline_basis(warped / warped[-1], SPLINE_COLUMN_COUNT + 1, orthonormal=False)
    return (basis - basis[0]).astype(np.float32)


def _get_table_rows(log_forecast: np.ndarray) -> np.ndarray:
    position = log_forecast * ((TABLE_SIZE - 1) / TABLE_MAX_LOG)
    position += 0.5
    return position.clip(0, TABLE_SIZE - 1, out=position).astype(np.intp)


def _build_slow_interpolation(seconds: np.ndarray, step_seconds: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes at fixed times of day that bracket `seconds`, and the (time, node) linear interpolation weights."""
    stride = get_slow_stride(step_seconds)
    offset = seconds % stride // step_seconds * step_seconds
    nodes = np.union1d(seconds - offset, seconds - offset + stride * (offset > 0))
    return nodes, np.maximum(1 - np.abs(seconds[:, None] - nodes) / stride, 0).astype(np.float32)
