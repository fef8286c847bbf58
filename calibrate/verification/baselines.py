"""The forecasters against which the spatial model is compared. Distances are in km.

`LinearCalibration`, `Emos` and `PersistedResidual` predict a normal for log(1 + PM2.5), whose standard deviation is
estimated from their past errors. `SingleTargetModel` predicts only an exceedance probability or the 90th percentile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_ndtr
lazy from scipy.optimize import minimize

from smokecal.calibrate.data import FORECAST, History, Places
from smokecal.calibrate.gaussian_process import kriging
from smokecal.calibrate.verification.forecasters import (
    FORECAST_DIMS,
    build_normal_forecast,
    compute_finite_mean,
    find_site_indices,
    stack_raw_forecasts,
)
from smokecal.calibrate.verification.results import LEAD_BAND_ENDS, QUANTILES
from smokecal.calibrate.verification.scores import reaches_threshold
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
lazy from smokecal.calibrate.models.logistic import LogisticRegression
lazy from smokecal.calibrate.models.quantile import QuantileRegression

# The prior variance of ordinary kriging's unknown mean, relative to a field of variance 1.
_MEAN_VARIANCE = 1e3
_MIN_DISTANCE_KM = 1e-3
# The log-scale distribution for a history that has no readings.
DEFAULT_LOG_MEAN = 2.0
DEFAULT_LOG_SD = 1.0
MIN_LOG_SD = 0.02
_MIN_PAIRS_PER_PARAMETER = 10
# A log forecast with a smaller standard deviation gives no slope that would hold once it varies.
_MIN_FORECAST_SD = 0.01
_MAX_EMOS_PAIRS = 20_000
# While any site has a reading this recent, older readings are not interpolated to other locations.
_MAX_READING_AGE_STEPS = 2
# Candidates for the variance of the bias's daily change, relative to the observation noise.
_BIAS_VARIANCE_RATIOS = (0.01, 0.06, 0.3, 1.5)
_DIFFUSE_VARIANCE = 1e9

# The settings of `SingleTargetModel`.
_NEIGHBOR_RANGE_KM = 60
_TRAINING_ISSUE_COUNT = 110
_MAX_TRAINING_ROWS = 3000
_MIN_TRAINING_ROWS = 50
_MIN_EVENTS = 5
# Short chains suffice: only posterior means are used.
_SAMPLER_OPTIONS: dict[str, Any] = {"prior": "horseshoe", "chains": 2, "warmup": 50, "draws": 150, "random_state": 0}

type PredictFunction = Callable[[pd.DataFrame], np.ndarray]


class Interpolator(Protocol):
    """A linear spatial predictor. `site_distances` is (site, site)."""

    def predict(self, distances: np.ndarray, site_distances: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the estimate at each location, from (location, site) `distances` and finite (site,) `values`."""

    def predict_leave_one_out(self, site_distances: np.ndarray, fields: np.ndarray) -> np.ndarray:
        """Return the estimate of each finite value of (time, site) `fields` from the others at its time; else NaN."""


@dataclass(frozen=True)
class InverseDistance:
    """Weights proportional to distance ** -power. An infinite `power` selects the nearest site."""

    power: float = 2

    def predict(self, distances: np.ndarray, site_distances: np.ndarray, values: np.ndarray) -> np.ndarray:
        distances = np.maximum(distances, _MIN_DISTANCE_KM)
        ratios = distances.min(axis=1, keepdims=True) / distances
        weights = ratios == 1 if np.isinf(self.power) else ratios**self.power
        return weights @ values / weights.sum(axis=1)

    def predict_leave_one_out(self, site_distances: np.ndarray, fields: np.ndarray) -> np.ndarray:
        distances = site_distances + np.diag(np.full(len(site_distances), np.inf))
        estimates = np.full(fields.shape, np.nan)
        for values, estimate in zip(fields, estimates, strict=True):
            observed = np.flatnonzero(np.isfinite(values))
            if len(observed) > 1:
                estimate[observed] = self.predict(distances[observed][:, observed], site_distances, values[observed])
        return estimates


@dataclass(frozen=True)
class OrdinaryKriging:
    """Kriging with an unknown constant mean and the covariance exp(-distance / range_km) + nugget * I."""

    range_km: float
    nugget: float

    def predict(self, distances: np.ndarray, site_distances: np.ndarray, values: np.ndarray) -> np.ndarray:
        precision = self._compute_precision(site_distances)
        weights, _ = kriging.compute_kriging_weights(self._compute_kernel(distances), precision, 1 + _MEAN_VARIANCE)
        return weights @ values

    def predict_leave_one_out(self, site_distances: np.ndarray, fields: np.ndarray) -> np.ndarray:
        precision = self._compute_precision(site_distances)
        estimates = np.full(fields.shape, np.nan)
        for values, estimate in zip(fields, estimates, strict=True):
            is_observed = np.isfinite(values)
            if is_observed.sum() > 1:
                # The observed sites' precision is the Schur complement of the missing block, which is usually small.
                missing_rows = precision[~is_observed]
                cross = missing_rows[:, is_observed]
                correction = cross.T @ np.linalg.solve(missing_rows[:, ~is_observed], cross)
                marginal = precision[is_observed][:, is_observed] - correction
                estimate[is_observed] = kriging.predict_leave_one_out(marginal, values[is_observed])
        return estimates

    def _compute_kernel(self, distances: np.ndarray) -> np.ndarray:
        return np.exp(-distances / self.range_km) + _MEAN_VARIANCE

    def _compute_precision(self, site_distances: np.ndarray) -> np.ndarray:
        covariance = self._compute_kernel(site_distances) + self.nugget * np.eye(len(site_distances))
        return kriging.invert_covariance(covariance, jitter=0)


_KRIGING_CANDIDATES = [OrdinaryKriging(*parameters) for parameters in product((50, 200, 800), (0.03, 0.1, 0.4))]


class _LinearFit(NamedTuple):
    intercept: float
    slopes: np.ndarray
    residual_sd: float


@dataclass(frozen=True)
class LinearCalibration:
    """Least-squares regression on the forecast models that cover a step: mean = a + sum(b[m] * forecast[m]).

    Each subset of models has its own regression. The empty subset gives the training mean and standard deviation.

    Attributes
    ----------
    models
        The names of the forecast models.
    forecasts, observed
        The training pairs on the log scale: (reading, model) and (reading,).
    calibrate
        If false, a = 0 and b = 1 / count of models, and only the spread is estimated.
    """

    models: tuple[str, ...]
    forecasts: np.ndarray
    observed: np.ndarray
    calibrate: bool
    _fits: dict[tuple[int, ...], _LinearFit] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, history: History, horizon: int = 0, *, models: Sequence[str] | None = None, calibrate: bool = True
    ) -> Self:
        """Fit to the named forecast models, by default all. The fit does not depend on `horizon`."""
        models = tuple(history.sites.models if models is None else models)
        is_observed = np.isfinite(history.observed)
        forecasts = stack_raw_forecasts(history.sites, history.times, history.issue_time, models)
        return cls(models, forecasts[is_observed], history.observed[is_observed], calibrate)

    @classmethod
    def fit_raw(cls, history: History, horizon: int = 0, model: str | None = None) -> Self:
        """Fit only the spread around one model's unchanged forecast, by default the first model's."""
        return cls.fit(history, models=[model] if model else list(history.sites.models)[:1], calibrate=False)

    @cached_property
    def training_mean(self) -> float:
        return compute_finite_mean(self.observed, DEFAULT_LOG_MEAN)

    @property
    def residual_sd(self) -> float:
        """Where every model has a forecast."""
        return self._get_fit(tuple(range(len(self.models)))).residual_sd

    def predict(self, history: History, locations: Places, times: pd.DatetimeIndex) -> xr.Dataset:
        forecasts = stack_raw_forecasts(locations, times, history.issue_time, self.models)
        return build_normal_forecast(*self.compute_moments(forecasts))

    def compute_moments(self, forecasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log mean and standard deviation for (..., model) log forecasts, which may be NaN."""
        is_covered = np.isfinite(forecasts)
        model_indices = range(len(self.models))
        bitmasks = np.zeros(forecasts.shape[:-1], int)
        for index in model_indices:
            bitmasks |= is_covered[..., index] << index
        # Coefficient tables, indexed by bitmask.
        counts = np.bincount(bitmasks.ravel())
        intercepts = np.zeros(len(counts))
        sds = np.zeros(len(counts))
        slopes = np.zeros((len(self.models), len(counts)))
        for bitmask in np.flatnonzero(counts):
            subset = [index for index in model_indices if bitmask >> index & 1]
            intercepts[bitmask], slopes[subset, bitmask], sds[bitmask] = self._get_fit(tuple(subset))
        mean = intercepts[bitmasks]
        for index in model_indices:
            mean += slopes[index][bitmasks] * np.where(is_covered[..., index], forecasts[..., index], 0)
        return mean, sds[bitmasks]

    def _get_fit(self, subset: tuple[int, ...]) -> _LinearFit:
        if subset not in self._fits:
            self._fits[subset] = self._fit_subset(subset)
        return self._fits[subset]

    def _fit_subset(self, subset: tuple[int, ...]) -> _LinearFit:
        if not subset:
            return _LinearFit(self.training_mean, np.empty(0), _estimate_sd(self.observed - self.training_mean))
        is_covered = np.isfinite(self.forecasts[:, subset])
        is_complete = is_covered.all(axis=1)
        x = self.forecasts[is_complete][:, subset]
        y = self.observed[is_complete]
        if not self.calibrate:
            return _LinearFit(0.0, np.full(len(subset), 1 / len(subset)), _estimate_sd(y - x.mean(axis=1)))
        if len(y) < _MIN_PAIRS_PER_PARAMETER * len(subset):
            # The model with the shortest record gets no weight until it has enough pairs.
            shortest = int(is_covered.sum(axis=0).argmin())
            reduced = self._get_fit(subset[:shortest] + subset[shortest + 1 :])
            return reduced._replace(slopes=np.insert(reduced.slopes, shortest, 0))
        centered = (x - x.mean(axis=0)) * (x.std(axis=0) > _MIN_FORECAST_SD)
        slopes = np.linalg.lstsq(centered, y - y.mean(), rcond=1e-6)[0]
        intercept = y.mean() - x.mean(axis=0) @ slopes
        return _LinearFit(intercept, slopes, _estimate_sd(y - intercept - x @ slopes))


@dataclass(frozen=True)
class Emos:
    """Ensemble model output statistics: a normal censored at zero, fitted by maximum likelihood.

        mean = a + b * forecast + c * site anomaly
        log(sd) = d + e * min(forecast, max_forecast)

    The site anomaly is the site's training mean less the network's. With several forecast models, `forecast` is their
    linear calibration.

    Attributes
    ----------
    monitored, unmonitored
        The coefficients (a, b, c, d, e) with and without the site anomaly. With too few pairs they are None, and
        `linear` is used.
    """

    linear: LinearCalibration
    training: History
    site_anomalies: np.ndarray
    max_forecast: float = 0
    monitored: np.ndarray | None = None
    unmonitored: np.ndarray | None = None

    @classmethod
    def fit(cls, history: History, horizon: int = 0) -> Self:
        """Fit to at most 20,000 evenly spaced pairs. The fit does not depend on `horizon`."""
        linear = LinearCalibration.fit(history)
        model = cls(linear, history, pd.DataFrame(history.observed).mean().to_numpy() - linear.training_mean)
        forecast = model._combine_forecasts(linear.forecasts)
        pairs = np.flatnonzero(np.isfinite(forecast))
        if len(pairs) < 5 * _MIN_PAIRS_PER_PARAMETER:
            return model
        pairs = pairs[:: len(pairs) // _MAX_EMOS_PAIRS + 1]
        anomaly = model.site_anomalies[np.nonzero(np.isfinite(history.observed))[1][pairs]]
        return replace(
            model,
            max_forecast=forecast[pairs].max(),
            monitored=_fit_censored_normal(forecast[pairs], anomaly, linear.observed[pairs]),
            unmonitored=_fit_censored_normal(forecast[pairs], np.zeros(len(pairs)), linear.observed[pairs]),
        )

    def predict(self, history: History, locations: Places, times: pd.DatetimeIndex) -> xr.Dataset:
        forecasts = stack_raw_forecasts(locations, times, history.issue_time, self.linear.models)
        mean, sd = self.linear.compute_moments(forecasts)
        if self.monitored is not None and self.unmonitored is not None:
            forecast = self._combine_forecasts(forecasts)
            sites = find_site_indices(self.training, locations)
            a, b, c, d, e = np.where(sites >= 0, self.monitored[:, None], self.unmonitored[:, None])
            anomaly = np.where(sites >= 0, self.site_anomalies[sites], 0)
            emos_sd = np.maximum(np.exp(d + e * np.minimum(forecast, self.max_forecast)), MIN_LOG_SD)
            mean = np.where(np.isnan(forecast), mean, a + b * forecast + c * anomaly)
            sd = np.where(np.isnan(forecast), sd, emos_sd)
        return build_normal_forecast(mean, sd)

    def _combine_forecasts(self, forecasts: np.ndarray) -> np.ndarray:
        if len(self.linear.models) == 1:
            return forecasts[..., 0]
        return np.where(np.isfinite(forecasts).any(axis=-1), self.linear.compute_moments(forecasts)[0], np.nan)


@dataclass(frozen=True)
class PersistedResidual:
    """A trend plus each site's latest residual, carried forward in time and interpolated to unmonitored locations.

        mean = trend(forecast) + weight[lead] * residual

    Attributes
    ----------
    bias_variance_ratio
        If set, the residuals first pass through a Kalman filter for each site and time of day.
    weight, sd
        (2, lead): for monitored and for unmonitored locations. `sd` comes from backtests over the training window,
        which leave the site out for the second row.
    """

    trend: LinearCalibration
    interpolator: Interpolator
    bias_variance_ratio: float | None = None
    weight: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))
    sd: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))

    @classmethod
    def fit_persistence(cls, history: History, horizon: int) -> Self:
        """Fit the site's latest reading or, at an unmonitored location, the nearest monitor's."""
        model = cls._build_persistence(history)
        return model._fit_leads(history, model._compute_residuals(history), horizon)

    @classmethod
    def fit_kalman(cls, history: History, horizon: int) -> Self:
        """Fit the models' mean plus its filtered bias, interpolated by inverse squared distance."""
        model = cls(LinearCalibration.fit(history, calibrate=False), InverseDistance())
        residuals = model._compute_residuals(history)
        period = history.steps_per_day

        def compute_day_ahead_mse(ratio: float) -> float:
            return compute_finite_mean((residuals[period:] - _filter_bias(residuals, period, ratio)[:-period]) ** 2, 0)

        ratio = min(_BIAS_VARIANCE_RATIOS, key=compute_day_ahead_mse)
        return replace(model, bias_variance_ratio=ratio)._fit_leads(history, residuals, horizon)

    @classmethod
    def fit_kriging(cls, history: History, horizon: int) -> Self:
        """Fit the linear calibration plus its latest residuals, kriged, with a weight estimated for each lead."""
        model = cls(LinearCalibration.fit(history), _KRIGING_CANDIDATES[0])
        residuals = model._compute_residuals(history)
        fields = residuals[_select_backtest_steps(history)[::4]]
        site_distances = history.sites.compute_distances(history.sites)

        def compute_leave_one_out_mse(candidate: OrdinaryKriging) -> float:
            return compute_finite_mean((fields - candidate.predict_leave_one_out(site_distances, fields)) ** 2, 0)

        interpolator = min(_KRIGING_CANDIDATES, key=compute_leave_one_out_mse)
        return replace(model, interpolator=interpolator)._fit_leads(history, residuals, horizon, fit_weights=True)

    def predict(self, history: History, locations: Places, times: pd.DatetimeIndex) -> xr.Dataset:
        row = (find_site_indices(history, locations) < 0).astype(int)
        forecasts = stack_raw_forecasts(locations, times, history.issue_time, self.trend.models)
        residuals = self._persist_residuals(history, locations, len(times))
        mean = self.trend.compute_moments(forecasts)[0] + self.weight[row, : len(times)].T * residuals
        return build_normal_forecast(mean, self.sd[row, : len(times)].T)

    @classmethod
    def _build_persistence(cls, history: History) -> Self:
        return cls(LinearCalibration.fit(history, models=()), InverseDistance(np.inf))

    def _persist_residuals(self, history: History, locations: Places, lead_count: int) -> np.ndarray:
        """Return the unweighted residual on (lead, place); 0 where no site has one."""
        steps = _select_latest_steps(history) if self.bias_variance_ratio is None else slice(None)
        site_states, source_states = self._compute_states(self._compute_residuals(history, steps), history)
        site_indices = find_site_indices(history, locations)
        distances = locations.compute_distances(history.sites)
        site_distances = history.sites.compute_distances(history.sites)
        lags = self._compute_lags(history, lead_count)
        residuals = np.zeros((lead_count, len(locations)))
        for lag in np.unique(lags[lags < len(site_states)]):
            site_residuals = np.append(site_states[-1 - lag], np.nan)[site_indices]
            sources = source_states[-1 - lag] if np.isfinite(source_states[-1 - lag]).any() else site_states[-1 - lag]
            is_source = np.isfinite(sources)
            is_missing = np.isnan(site_residuals)
            if is_source.any() and is_missing.any():
                site_residuals[is_missing] = self.interpolator.predict(
                    distances[is_missing][:, is_source], site_distances[is_source][:, is_source], sources[is_source]
                )
            residuals[lags == lag] = np.nan_to_num(site_residuals)
        return residuals

    def _compute_residuals(self, history: History, steps: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return observed less trend on (time, site). An uncalibrated trend has none where there is no forecast."""
        forecasts = stack_raw_forecasts(history.sites, history.times[steps], history.issue_time, self.trend.models)
        residuals = history.observed[steps] - self.trend.compute_moments(forecasts)[0]
        return residuals if self.trend.calibrate else np.where(np.isnan(forecasts).all(axis=-1), np.nan, residuals)

    def _compute_states(self, residuals: np.ndarray, history: History) -> tuple[np.ndarray, np.ndarray]:
        """Return the residual known at each (time, site): for that site, and as a source for interpolation."""
        if self.bias_variance_ratio is not None:
            bias = _filter_bias(residuals, history.steps_per_day, self.bias_variance_ratio)
            return bias, bias
        table = pd.DataFrame(residuals)
        return table.ffill().to_numpy(), table.ffill(limit=_MAX_READING_AGE_STEPS).to_numpy()

    def _compute_lags(self, history: History, lead_count: int) -> np.ndarray:
        """Return the steps from each lead's state to the issue time. A filtered bias is from the same time of day."""
        return -np.arange(lead_count) % (1 if self.bias_variance_ratio is None else history.steps_per_day)

    def _fit_leads(self, history: History, residuals: np.ndarray, horizon: int, *, fit_weights: bool = False) -> Self:
        """Estimate `sd` by backtest, and `weight` by least squares within [0, 1] if `fit_weights`; else it is 1."""
        origins = _select_backtest_steps(history)
        site_states, source_states = self._compute_states(residuals, history)
        site_distances = history.sites.compute_distances(history.sites)
        states = (site_states[origins], self.interpolator.predict_leave_one_out(site_distances, source_states[origins]))
        weight = np.ones((2, horizon + 1))
        sd = np.empty_like(weight)
        for lead, lag in enumerate(self._compute_lags(history, horizon + 1)):
            has_outcome = origins + lead + lag < len(residuals)
            outcome = residuals[origins[has_outcome] + lead + lag]
            for row, state in enumerate(state[has_outcome] for state in states):
                if fit_weights:
                    products = outcome * state
                    variance = compute_finite_mean(np.where(np.isnan(products), np.nan, state**2), 0)
                    weight[row, lead] = np.clip(compute_finite_mean(products, 0) / variance, 0, 1) if variance else 0
                sd[row, lead] = _estimate_sd(outcome - weight[row, lead] * state, self.trend.residual_sd)
        return replace(self, weight=weight, sd=sd)


def compute_reference_forecasts(history: History, locations: Places, times: pd.DatetimeIndex) -> xr.Dataset:
    """Return the log forecasts `persistence` and `raw` on (time, place), which need no fit.

    They are the medians of the baselines of those names, except that `raw` is NaN where no run covers a step.
    """
    model = PersistedResidual._build_persistence(history)
    persistence = model.trend.training_mean + model._persist_residuals(history, locations, len(times))
    raw = np.full_like(persistence, np.nan)
    if locations.models:
        raw = locations.get_forecast(times, history.issue_time).to_numpy()
    return xr.Dataset({"persistence": (FORECAST_DIMS, persistence), "raw": (FORECAST_DIMS, raw)})


def _estimate_sd(errors: np.ndarray, default: float = DEFAULT_LOG_SD) -> float:
    """Return the root mean square of the finite errors, or `default` if there are too few."""
    finite = errors[np.isfinite(errors)]
    if len(finite) < _MIN_PAIRS_PER_PARAMETER:
        return default
    return max(float(np.sqrt(np.mean(finite**2))), MIN_LOG_SD)


def _select_latest_steps(history: History) -> np.ndarray:
    """Return the indices of the steps that an unfiltered final state depends on: the last few, and each site's last."""
    ages = np.r_[np.isfinite(history.observed)[::-1].argmax(axis=0), : _MAX_READING_AGE_STEPS + 1]
    return np.unique(np.maximum(len(history.times) - 1 - ages, 0))


def _select_backtest_steps(history: History) -> np.ndarray:
    """Return up to 150 evenly spaced indices of steps with readings; fewer for a large network, as each is a solve."""
    steps = np.flatnonzero(np.isfinite(history.observed).any(axis=1))
    count = int(np.clip(15_000 // max(len(history.sites), 1), 8, 150))
    return steps[:: len(steps) // count + 1]


def _filter_bias(residuals: np.ndarray, period: int, variance_ratio: float) -> np.ndarray:
    """Return the Kalman-filtered bias on (time, site); NaN before the first residual at that time of day.

    bias[t] = bias[t - period] + N(0, variance_ratio), and residual[t] = bias[t] + N(0, 1).
    """
    padded = np.pad(residuals, ((0, -len(residuals) % period), (0, 0)), constant_values=np.nan)
    is_observed = np.isfinite(padded)
    padded = np.nan_to_num(padded)
    filtered = np.empty(padded.shape)
    bias = np.zeros((period, residuals.shape[1]))
    variance = np.full(bias.shape, _DIFFUSE_VARIANCE)
    for start in range(0, len(residuals), period):
        day = slice(start, start + period)
        variance += variance_ratio
        gain = is_observed[day] * variance / (variance + 1)
        bias += gain * (padded[day] - bias)
        variance *= 1 - gain
        filtered[day] = np.where(variance < _DIFFUSE_VARIANCE, bias, np.nan)
    return filtered[: len(residuals)]


def _fit_censored_normal(forecast: np.ndarray, anomaly: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the maximum-likelihood coefficients (a, b, c, d, e) of `Emos`."""
    design = np.stack([np.ones(len(forecast)), forecast, anomaly])
    is_censored = observed <= 0

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_sd = coefficients[3:] @ design[:2]
        z = (observed - coefficients[:3] @ design) * np.exp(-log_sd)
        loss = z**2 / 2 + log_sd
        loss[is_censored] = -log_ndtr(z[is_censored])
        z_gradient = z.copy()
        z_gradient[is_censored] = -np.exp(loss[is_censored] - z[is_censored] ** 2 / 2) / np.sqrt(2 * np.pi)
        mean_gradient = design @ (-z_gradient * np.exp(-log_sd))
        sd_gradient = design[:2] @ (~is_censored - z_gradient * z)
        return loss.mean(), np.concatenate([mean_gradient, sd_gradient]) / len(z)

    slope = np.cov(forecast, observed, bias=True)[0, 1] / forecast.var() if forecast.std() > _MIN_FORECAST_SD else 0.0
    initial = [observed.mean() - slope * forecast.mean(), slope, 0, np.log(max(observed.std(), MIN_LOG_SD)), 0]
    bounds = [(None, None)] * 3 + [(np.log(MIN_LOG_SD), 2), (-0.5, 0.5)]
    return minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds).x


@dataclass(frozen=True)
class SingleTargetModel:
    """A horseshoe regression for each lead band, on the columns of `_build_features`.

    Attributes
    ----------
    target
        The name of the predicted variable.
    predictors
        By lead band.
    """

    target: str
    predictors: dict[int, PredictFunction]

    @classmethod
    def fit_logistic(cls, history: History, horizon: int) -> Self:
        """Fit `p_exceed`, the probability of 35.5 ug/m3 or more, for leads up to `horizon`."""
        return cls("p_exceed", _fit_lead_bands(history, horizon, _fit_exceedance))

    @classmethod
    def fit_quantile(cls, history: History, horizon: int) -> Self:
        """Fit `q90`, the 90th percentile on the log scale, for leads up to `horizon`."""
        return cls("q90", _fit_lead_bands(history, horizon, _fit_upper_quantile))

    def predict(self, history: History, locations: Places, times: pd.DatetimeIndex) -> xr.Dataset:
        features = _build_features(history, locations, times)
        bands = _assign_bands(features["lead"].to_numpy())
        values = np.empty(len(features))
        for band in np.unique(bands):
            values[bands == band] = self.predictors[band](features[bands == band])
        return xr.Dataset({self.target: (FORECAST_DIMS, values.reshape(len(times), len(locations)))})


def _build_features(history: History, locations: Places, times: pd.DatetimeIndex) -> pd.DataFrame:
    """Return the predictors available at the issue time, with one row for each (time, place) in C order.

    The columns are each forecast model's covariates, which may be NaN, the summaries of recent readings, the lead and
    the hour of day.
    """
    location_features = _summarize_readings(history, locations)
    covariate_features: dict[str, np.ndarray] = {}
    for index, model in enumerate(locations.models):
        covariates = locations.get_covariates(times, history.issue_time, model)
        suffix = f"_{model}" if index else ""
        for name in locations.covariate_names:
            covariate_features[name + suffix] = covariates.sel(covariate=name).to_numpy().ravel()
        location_features[f"forecast_now{suffix}"] = covariate_features[FORECAST + suffix][: len(locations)]
    angle = 2 * np.pi * times.hour.to_numpy() / 24
    time_features = {"lead": np.arange(len(times)), "hour_sin": np.sin(angle), "hour_cos": np.cos(angle)}
    return pd.DataFrame(
        covariate_features
        | {name: np.tile(values, len(times)) for name, values in location_features.items()}
        | {name: np.repeat(values, len(locations)) for name, values in time_features.items()}
    )


def _summarize_readings(history: History, locations: Places) -> dict[str, np.ndarray]:
    """Return (place,) summaries of the log readings. An unmonitored location takes its neighbors' weighted mean."""
    readings = pd.DataFrame(history.observed)
    summaries = {
        "latest": readings.ffill().iloc[-1],
        "six_steps": readings.iloc[-6:].mean(),
        "last_day": readings.iloc[-history.steps_per_day :].mean(),
        "median": readings.median(),
    }
    sites = find_site_indices(history, locations)
    weights = np.exp(-locations.compute_distances(history.sites) / _NEIGHBOR_RANGE_KM) + 1e-12
    weights[sites >= 0, sites[sites >= 0]] = 0
    network_mean = compute_finite_mean(history.observed, DEFAULT_LOG_MEAN)
    features = {}
    for name, summary in summaries.items():
        values = summary.fillna(summaries["latest"]).to_numpy()
        total_weight = weights @ np.isfinite(values)
        neighbor_mean = np.full(len(locations), network_mean)
        np.divide(weights @ np.nan_to_num(values), total_weight, out=neighbor_mean, where=total_weight > 0)
        features[name] = np.where(sites >= 0, np.append(values, np.nan)[sites], neighbor_mean)
        if name in ("latest", "last_day"):
            features[f"neighbor_{name}"] = neighbor_mean
    return features


def _build_training_table(history: History, horizon: int) -> pd.DataFrame:
    """Return the features at evenly spaced issue times in the history, with the `observed` log readings."""
    steps = np.flatnonzero(np.isfinite(history.observed).any(axis=1))
    tables = []
    for step in steps[:: len(steps) // _TRAINING_ISSUE_COUNT + 1]:
        past = history.select_window(history.times[step], (step + 1) * history.step)
        future = slice(step, step + horizon + 1)
        features = _build_features(past, past.sites, history.times[future])
        tables.append(features.assign(observed=history.observed[future].ravel()).dropna(subset="observed"))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame({"lead": [], "observed": []})


def _assign_bands(lead: np.ndarray) -> np.ndarray:
    """Return each lead's band. Lead 0 joins the first and is not trained on, because its outcome is a feature."""
    return np.searchsorted(LEAD_BAND_ENDS[1:], lead)


def _fit_lead_bands(
    history: History, horizon: int, fit: Callable[[pd.DataFrame, np.ndarray], PredictFunction]
) -> dict[int, PredictFunction]:
    table = _build_training_table(history, max(horizon, 1))
    table = table[table["lead"] > 0]
    predictors = {}
    for band in np.unique(_assign_bands(np.arange(horizon + 1))):
        rows = table[_assign_bands(table["lead"].to_numpy()) == band]
        rows = rows.sample(min(len(rows), _MAX_TRAINING_ROWS), random_state=0)
        features = rows.drop(columns="observed")
        predictors[band] = fit(features.loc[:, features.std() > 1e-3], rows["observed"].to_numpy())
    return predictors


def _fit_exceedance(features: pd.DataFrame, observed: np.ndarray) -> PredictFunction:
    is_event = reaches_threshold(observed, SENSITIVE_GROUPS_THRESHOLD)
    if len(observed) < _MIN_TRAINING_ROWS or features.empty or min(is_event.sum(), (~is_event).sum()) < _MIN_EVENTS:
        return lambda table: np.full(len(table), (is_event.sum() + 0.5) / (len(observed) + 1))
    means = features.mean()
    model = LogisticRegression(**_SAMPLER_OPTIONS).fit(features.fillna(means), is_event)
    return lambda table: model.predict_proba(table[means.index].fillna(means))[:, 1]


def _fit_upper_quantile(features: pd.DataFrame, observed: np.ndarray) -> PredictFunction:
    level = QUANTILES["q90"]
    if len(observed) < _MIN_TRAINING_ROWS or features.empty or not np.ptp(observed):
        constant = np.quantile(observed, level) if len(observed) else DEFAULT_LOG_MEAN + DEFAULT_LOG_SD
        return lambda table: np.full(len(table), constant)
    means = features.mean()
    model = QuantileRegression(quantile=level, **_SAMPLER_OPTIONS).fit(features.fillna(means), observed)
    return lambda table: np.maximum(model.predict(table[means.index].fillna(means)), 0)
