"""Verification of each forecast model against the monitors, and the mixture weights that follow from it.

A model's error ratio R is its mean squared error divided by that of the background alone, on the same readings:

    R(s, age) = (window error(s, age) + recent error(s) + floor) / (the same with no forecast effect)

The window is that of the fit, the recent error is exponentially weighted, and both are pooled over nearby monitors.
Each error includes a small fraction of the uncalibrated error. No valid time after the issue time is used. Then

    weight_m(s, t) is proportional to coverage_m(s, t)^2 R_m(s, age)^-exponent

The component with no forecast has R = 1 and a small prior weight, so it matters only if every model is far worse.
"""

from typing import NamedTuple

import numpy as np

from smokecal.calibrate.data import FORECAST, History, Places, to_seconds
from smokecal.calibrate.quantile_function import compute_hat_weights
from smokecal.calibrate.spatial.operational.forecast_effect import (
    MAX_LOG_FORECAST,
    RAW_SIGNALS,
    EffectCurves,
    ModelEffects,
)
from smokecal.calibrate.spatial.operational.site_parameters import SiteParameters
from smokecal.configs.hyperparameters import WeightPriors
from smokecal.configs.timestamps import HOUR

# A window is verified three times: with the newest run, and with the newest that was at least one and two days old.
MIN_AGE_HOURS = (-np.inf, 24, 48)
TYPICAL_AGE_HOURS = np.array([12, 36, 60])
SKILL_STATISTICS = (
    *(f"log_error_ratio_{age}h" for age in TYPICAL_AGE_HOURS),
    "window_log_error_ratio",
    "window_correlation",
    "window_slope",
    "window_log_forecast_variance",
    "window_log_anomaly_variance",
    "window_forecast",
    "window_completeness",
    "recent_log_error_ratio",
    "recent_anomaly",
    "recent_forecast",
)
# The identity effects at which the recent error of a forecast is estimated. Only a total-PM2.5 model goes below zero.
EFFECT_NODES = np.array([-0.8, 0, 1, 2, 3.2], np.float32)
# The (hours, km) over which that error is averaged: for the plume that is passing now, and for the episode.
CONDITIONAL_ERROR_SCALES = ((6, 250), (48, 400))


class ErrorMoments(NamedTuple):
    """Sums or means of products of the anomaly (reading minus background) and the forecast's identity effect."""

    weight: np.ndarray
    squared_error: np.ndarray  # of the calibrated effect
    squared_raw_error: np.ndarray  # of the identity effect
    anomaly: np.ndarray
    squared_anomaly: np.ndarray
    forecast: np.ndarray
    squared_forecast: np.ndarray
    product: np.ndarray


def verify_window(
    priors: WeightPriors, models: tuple[EffectCurves, ...], history: History, parameters: SiteParameters
) -> np.ndarray:
    """Return (moment, model, age, site) sums of `ErrorMoments` over `history`, weighted in days."""
    time_weights = np.full(len(history.times), 1 / history.steps_per_day)
    by_age = [_sum_moments(priors, models, history, parameters, time_weights, age) for age in MIN_AGE_HOURS]
    return np.stack(by_age, axis=2)


def verify_recent(
    priors: WeightPriors, models: tuple[EffectCurves, ...], history: History, parameters: SiteParameters
) -> np.ndarray:
    """Return (moment, model, site) sums of `ErrorMoments`, with exponential weights that sum to at most 1."""
    decay = np.exp(-(history.step / HOUR) / priors.recent_hours)
    time_weights = (1 - decay) * decay ** np.arange(len(history.times))[::-1]
    return _sum_moments(priors, models, history, parameters, time_weights, MIN_AGE_HOURS[0])


def compute_skill(priors: WeightPriors, sites: Places, window_sums: np.ndarray, recent_sums: np.ndarray) -> np.ndarray:
    """Return the (model, statistic, site) `SKILL_STATISTICS`, from the results of `verify_window` and `verify_recent`.

    The sums belong to the first sites of `sites`; the others have no record.
    """
    if not window_sums.shape[1]:
        return np.zeros((0, len(SKILL_STATISTICS), len(sites)))
    # Besides the nearby monitors, the whole network counts as much as one monitor at zero distance.
    kernel = np.exp(-sites.approximate_distances(sites) / priors.pooling_km) + 1 / max(len(sites), 1)
    window_sums = window_sums @ kernel[: window_sums.shape[-1]]
    recent_sums = recent_sums @ kernel[: recent_sums.shape[-1]]
    window_means = window_sums[:, :, 0] / (window_sums[0, :, 0] + priors.prior_days)
    by_age = ErrorMoments(
        *(window_sums + priors.prior_days * window_means[:, :, None]) / (window_sums[0] + priors.prior_days)
    )
    window = ErrorMoments(*window_means)
    recent = ErrorMoments(*recent_sums / (recent_sums[0] + priors.recent_prior_weight))

    def compute_log_ratio(squared_error: np.ndarray, squared_anomaly: np.ndarray) -> np.ndarray:
        return np.log((squared_error + priors.error_floor) / (squared_anomaly + priors.error_floor))

    total_error = by_age.squared_error + recent.squared_error[:, None]
    total_error += priors.raw_error_weight * (by_age.squared_raw_error + recent.squared_raw_error[:, None])
    combined = compute_log_ratio(total_error, by_age.squared_anomaly + recent.squared_anomaly[:, None])
    covariance = window.product - window.anomaly * window.forecast
    forecast_variance = window.squared_forecast - window.forecast**2 + priors.variance_floor
    anomaly_variance = window.squared_anomaly - window.anomaly**2 + priors.variance_floor
    statistics = [
        *np.moveaxis(combined, 1, 0),
        compute_log_ratio(window.squared_error, window.squared_anomaly),
        covariance / np.sqrt(forecast_variance * anomaly_variance),
        covariance / forecast_variance,
        np.log(forecast_variance / priors.variance_floor),
        np.log(anomaly_variance / priors.variance_floor),
        window.forecast,
        window.weight,
        compute_log_ratio(recent.squared_error, recent.squared_anomaly),
        recent.anomaly,
        recent.forecast,
    ]
    return np.stack(statistics, axis=1)


def compute_conditional_errors(
    priors: WeightPriors, sites: Places, monitors: Places, anomaly: np.ndarray, effects: ModelEffects, step_hours: float
) -> np.ndarray:
    """Return each model's recent mean error at the `monitors` where it forecast a given amount of smoke.

    With x the smoothed identity effect, b_k(x) the linear interpolation weight of `EFFECT_NODES[k]`, and
    w = coverage b_k(x) exp(-age / hours - distance / km) / hours, summed over monitors and time steps:

        error_k = sum w (anomaly - x) / (sum w + prior weight)
        evidence_k = 2 sum w / (sum w + 2)

    The result is (model, statistic, site), where the statistics are the flattened (scale, error or evidence, node).
    `anomaly` holds the (time, monitor) readings minus the background, and `effects` must hold raw signals.
    """
    forecast = effects.raw_signals[:, RAW_SIGNALS.index("local_short")]
    weights = compute_node_weights(forecast) * (effects.coverage * np.isfinite(anomaly))
    terms = np.stack([weights * np.nan_to_num(anomaly - forecast), weights])
    age_hours = np.arange(len(anomaly))[::-1] * step_hours
    distance_km = monitors.approximate_distances(sites)
    statistics = []
    for hours, range_km in CONDITIONAL_ERROR_SCALES:
        time_weights = np.exp(-age_hours / hours) * step_hours / hours
        total_error, total_weight = time_weights @ terms @ np.exp(-distance_km / range_km)
        statistics += [
            total_error / (total_weight + priors.recent_prior_weight),
            2 * total_weight / (total_weight + 2),
        ]
    return np.concatenate(statistics).swapaxes(0, 1)


def compute_node_weights(identity_effect: np.ndarray) -> np.ndarray:
    """Return the (node, ...) weights of linear interpolation between `EFFECT_NODES`, constant beyond the outer ones."""
    return np.moveaxis(compute_hat_weights(EFFECT_NODES, np.clip(identity_effect, *EFFECT_NODES[[0, -1]])), -1, 0)


def compute_weights(priors: WeightPriors, skill: np.ndarray, coverage: np.ndarray, age_hours: np.ndarray) -> np.ndarray:
    """Return (component, time, location) weights that sum to 1. The last component is the one with no forecast.

    `skill` is (model, statistic, location); `coverage` and `age_hours` are those of `ModelEffects`.
    """
    if not len(skill):
        return np.ones((1, *coverage.shape[1:]), np.float32)
    spacing = float(TYPICAL_AGE_HOURS[1] - TYPICAL_AGE_HOURS[0])
    log_ratios = skill[:, : len(TYPICAL_AGE_HOURS), None].astype(np.float32)
    log_ratio = log_ratios[:, 0]
    for index, age in enumerate(TYPICAL_AGE_HOURS[:-1].tolist()):
        log_ratio = log_ratio + (log_ratios[:, index + 1] - log_ratios[:, index]) * np.clip(
            (age_hours - age) / spacing, 0, 1
        )
    presence = np.square(coverage) + np.float32(1e-12)
    weights = np.concatenate(
        [presence * np.exp(-priors.exponent * log_ratio), priors.no_forecast_weight * presence.max(axis=0)[None]]
    )
    # Negligible components are removed continuously, so that they need not be evaluated.
    weights = np.maximum(weights / weights.sum(axis=0) - priors.min_weight, 0)
    return weights / weights.sum(axis=0)


def combine_effects(priors: WeightPriors, skill: np.ndarray, effects: ModelEffects) -> np.ndarray:
    """Return the (time, location) weighted mean of the models' effects."""
    weights = compute_weights(priors, skill, effects.coverage, effects.age_hours)
    return (weights[:-1] * effects.effect).sum(axis=0)


def _sum_moments(
    priors: WeightPriors,
    models: tuple[EffectCurves, ...],
    history: History,
    parameters: SiteParameters,
    time_weights: np.ndarray,
    min_age_hours: float,
) -> np.ndarray:
    """Return (moment, model, site) sums over the readings for which each model had a forecast.

    The error is the distance from the anomaly to the range of the calibrated effect over the previous
    `timing_tolerance_hours`, so that a plume is not counted as false while it may only be late.
    """
    seconds = to_seconds(history.times)
    anomaly = (history.observed - parameters.compute_background(seconds)).astype(np.float32)
    sums = np.zeros((len(ErrorMoments._fields), len(models), len(history.sites)))
    for index, curves in enumerate(models):
        merged = history.sites.merge_runs(seconds, seconds[-1], curves.name, (FORECAST,), min_age_hours=min_age_hours)
        is_covered = np.isfinite(merged.age_hours)
        if not (is_paired := is_covered & np.isfinite(anomaly)).any():
            continue
        log_forecast = np.clip(np.where(is_covered, merged.values[:, :, 0], 0), 0, MAX_LOG_FORECAST)
        effect = (
            curves.evaluate_uniform(log_forecast) + parameters.slope[index] * log_forecast + parameters.offset[index]
        )
        identity = curves.compute_identity_effect(log_forecast)
        effects = np.where(is_covered, np.array([effect, identity], np.float32), np.nan)
        errors = _compute_range_errors(anomaly, effects, priors.timing_tolerance_hours * HOUR // history.step)
        error, raw_error = np.where(is_paired, errors, 0)
        observed = np.where(is_paired, anomaly, 0)
        forecast = is_paired * identity
        moments = ErrorMoments(
            is_paired, error**2, raw_error**2, observed, observed**2, forecast, forecast**2, observed * forecast
        )
        sums[:, index] = [time_weights.astype(np.float32) @ moment for moment in moments]
    return sums


def _compute_range_errors(anomaly: np.ndarray, effects: np.ndarray, max_lag: int) -> np.ndarray:
    """Return the distance from `anomaly` to the range of each (time, site) effect over the last `max_lag` steps."""
    lowest = effects.copy()
    highest = effects.copy()
    for lag in range(1, max_lag + 1):
        np.fmin(lowest[:, lag:], effects[:, :-lag], out=lowest[:, lag:])
        np.fmax(highest[:, lag:], effects[:, :-lag], out=highest[:, lag:])
    return anomaly - np.clip(anomaly, lowest, highest)
