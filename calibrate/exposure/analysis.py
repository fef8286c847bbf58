"""The spatial analysis of daily means, and joint draws from it for a study's places and areas.

On the scale log(1 + PM2.5), at location s on day d:

    y(s, d) = level + b log_population(s) + c valley_depth(s) + effect(s, d) + anomaly(s, d)

`effect` is the forecast models' contribution, from the additive model fitted to daily means. That model also gives each
monitor's background. Anomalies and backgrounds are kriged. The slopes b and c, and the variance, shape and
autocorrelation of the errors, are estimated from leave-one-out residuals at the monitors.

For the draws, each day's field is simulated at the locations and the sites together, and kriged back from the sites.
The difference is a draw of the kriging error (conditional simulation). Every random number is seeded by its date, and
by its site where it has one, so a day's draws do not depend on which other days are requested.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from scipy.special import ndtr, ndtri, stdtrit

from smokecal.calibrate.aggregation import ZoneWeights, sample_zone_means
from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.exposure.smoke import AttributedDistribution, SmokeAttribution
from smokecal.calibrate.gaussian_process.neighbors import NeighborKriging, VecchiaSimulator, fit_kernel
from smokecal.calibrate.verification.folds import COLLOCATED_KM
from smokecal.features.static_covariates import compute_terrain
from smokecal.ingest.common.executors import run_in_threads
from smokecal.ingest.common.geodesy import to_cartesian_km
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.common.jit import cached_jit

ALL_DAYS = slice(None)

# The kernel.
VALLEY_AXIS = 4  # the index of valley depth among a point's coordinates
ELEVATION_DISTANCE_SCALE = 300  # 1 km between upland elevations counts as this many km of distance
VALLEY_VARIANCE_FACTOR = 0.6  # the relative increase of the regional variance in a valley 1 km deep
LOCAL_RANGE_KM = 4.0
INSTRUMENT_VARIANCE = 0.004  # of a monitor's log daily mean

# The priors on the slopes (b, c) and on a site's mean residual.
SLOPE_PRIOR_MEAN = np.array([0.035, 0.4])
SLOPE_PRIOR_SD = np.array([0.03, 0.3])
SITE_RESIDUAL_PRIOR_SD = 0.25
SITE_RESIDUAL_PRIOR_COUNT = 3

# The background.
PERSISTENT_EFFECT_QUANTILE = 0.25  # this quantile of a location's effects is not smoke, up to MAX_PERSISTENT_EFFECT
MAX_PERSISTENT_EFFECT = 0.5
CLEAN_DAY_QUANTILE = 0.1  # a background exceeds this quantile of the readings by at most MAX_BACKGROUND_EXCESS
MAX_BACKGROUND_EXCESS = 0.5

# The error distribution.
NORMAL_SCORES = np.array([-2.326, -1.645, -0.674, 0, 0.674, 1.645, 2.326])
PRIOR_DEGREES_OF_FREEDOM = 5  # of the Student t that is the prior for the standardized errors
PRIOR_ERROR_COUNT = 200  # the weight of the priors on shape and autocorrelation, in errors
VARIANCE_COEFFICIENT_PRIOR_MEAN = np.array([-0.5, 0.2, 0.2, 0.2, 0.75])
VARIANCE_COEFFICIENT_PRIOR_SD = 0.4
MAX_INFLATED_VARIANCE = 0.6
MAX_EXCESS = 4.0  # the limits of two predictors of the variance, on the log scale
MAX_EFFECT_CONTRAST = 2.0
DISPERSION_NEIGHBOR_COUNT = 8
DISPERSION_OFFSET_KM = 20.0
TYPICAL_NEIGHBOR_VARIANCE = 0.05
LONG_LAGS = range(4, 11)  # days
PRIOR_LONG_LAG_CORRELATION = 0.25
PRIOR_LAG_ONE_CORRELATION = 0.55

# The draws.
MIN_DRAW_COUNT = 200  # for standardizing ranks and summarizing areas, however few draws are written
PLACE_CHUNK_SIZE = 1024  # so that the draws of a chunk fit in the CPU cache
# Indexing these evenly spaced quantiles with random 16-bit integers is several times faster than drawing normal values.
_NORMAL_QUANTILES = ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)
_ORDER_STREAM, _CONSTANT_STREAM, _INNOVATION_STREAM, _NOISE_STREAM = range(4)


def compute_terrain_coordinates(latitude: np.ndarray, longitude: np.ndarray, origin: tuple[float, float]) -> np.ndarray:
    """Return (point, 5) coordinates in km: east, north and up at `origin`, scaled upland elevation, and valley depth.

    Distances in the first three are chords, so a kernel of them is positive definite over a whole continent.
    """
    outward, east, polar = to_cartesian_km(latitude, np.subtract(longitude, origin[1])).T
    angle = np.radians(origin[0])
    north = polar * np.cos(angle) - outward * np.sin(angle)
    up = polar * np.sin(angle) + outward * np.cos(angle)
    terrain = compute_terrain(latitude, longitude, origin)
    return np.column_stack([east, north, up, ELEVATION_DISTANCE_SCALE * terrain.upland_km, terrain.valley_km])


class TerrainKernel(NamedTuple):
    """A covariance on terrain coordinates, with r the distance in the first four and v the valley depth:

    regional_variance (1 + 0.6 v v') exp(-(r / range_km)^p) + local_variance exp(-r / 4 km)

    The exponent p = 2 smoothness / (1 + smoothness) lies between 0 and 2. With p = 1 the kernel is exponential.
    """

    regional_variance: float
    range_km: float
    local_variance: float
    smoothness: float = 1.0

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        differences = (first[..., :, None, axis] - second[..., None, :, axis] for axis in range(VALLEY_AXIS))
        distance_km = np.sqrt(sum(difference**2 for difference in differences))
        first_depth = first[..., :, None, VALLEY_AXIS]
        valley_factor = 1 + VALLEY_VARIANCE_FACTOR * first_depth * second[..., None, :, VALLEY_AXIS]
        exponent = 2 * self.smoothness / (1 + self.smoothness)
        regional = self.regional_variance * valley_factor * np.exp(-((distance_km / self.range_km) ** exponent))
        return regional + self.local_variance * np.exp(-distance_km / LOCAL_RANGE_KM)

    def compute_variance(self, points: np.ndarray) -> np.ndarray:
        return self.regional_variance * (1 + VALLEY_VARIANCE_FACTOR * points[:, VALLEY_AXIS] ** 2) + self.local_variance


ANOMALY_PRIOR = TerrainKernel(0.6, 700.0, 0.04)
BACKGROUND_PRIOR = TerrainKernel(0.05, 150.0, 0.03)


class ErrorAutocorrelation(NamedTuple):
    """The correlation of a location's errors h days apart: constant_fraction + (1 - constant_fraction) rho^h."""

    constant_fraction: float
    rho: float


class DailyPrediction(NamedTuple):
    """The distribution of log daily means, median + standard_quantiles * sqrt(variance), at `NORMAL_SCORES`."""

    median: np.ndarray  # (day, location)
    variance: np.ndarray  # (day, location), without instrument noise
    standard_quantiles: np.ndarray  # (score,)
    log_background: np.ndarray  # (location,)

    def compute_log_quantiles(self, day: int, noise_variance: float = 0.0) -> np.ndarray:
        """Return the (score, location) quantiles of one day."""
        return self.median[day] + self.standard_quantiles[:, None] * np.sqrt(self.variance[day] + noise_variance)


class _KrigingEstimate(NamedTuple):
    """Kriging results on (day, location), and the predictors of their error variance."""

    mean: np.ndarray
    excess: np.ndarray  # the part of `mean` above the trend's level
    kriging_variance: np.ndarray
    log_dispersion: np.ndarray  # the log variance among nearby sites, relative to a typical value
    mean_log_dispersion: np.ndarray  # (location,) over all days of the window
    effect_contrast: np.ndarray  # the effect minus the effect kriged from the sites

    def compute_variance(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the kriging variance times exp(coefficients . predictors), inflating to at most a fixed bound."""
        predictors = (
            1.0,
            np.clip(self.excess, 0, MAX_EXCESS),
            self.log_dispersion,
            self.mean_log_dispersion,
            np.minimum(np.abs(self.effect_contrast), MAX_EFFECT_CONTRAST),
        )
        terms = (weight * predictor for weight, predictor in zip(coefficients.tolist(), predictors, strict=True))
        factor = np.exp(sum(terms))
        return np.minimum(self.kriging_variance * factor, np.maximum(self.kriging_variance, MAX_INFLATED_VARIANCE))


class _SpatialTrend(NamedTuple):
    """A linear trend in log population and valley depth, each clipped to the range that the monitors sample."""

    level: float
    slopes: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    center: np.ndarray

    def predict(self, points: np.ndarray, log_population: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the level with the population term, which is background, and the valley term, which is not."""
        covariates = np.column_stack([log_population, points[:, VALLEY_AXIS]])
        terms = self.slopes * (np.clip(covariates, self.lower, self.upper) - self.center)
        return (self.level + terms[:, 0]).astype(np.float32), terms[:, 1].astype(np.float32)


@dataclass(frozen=True)
class DailyAnalysis:
    """The model of the module's docstring, fitted to one window of days."""

    origin: tuple[float, float]  # latitude and longitude
    trend: _SpatialTrend
    background_kriging: NeighborKriging
    backgrounds: np.ndarray  # (1, monitor), minus the trend's level
    anomaly_kriging: NeighborKriging  # its sites are the monitors, followed by any sensors
    anomalies: np.ndarray  # (day, site)
    site_effects: np.ndarray  # (day, site)
    variance_coefficients: np.ndarray
    standard_quantiles: np.ndarray  # of the standardized errors, at NORMAL_SCORES
    autocorrelation: ErrorAutocorrelation

    @classmethod
    def fit(cls, monitors: xr.Dataset, sensors: xr.Dataset | None = None) -> Self:
        """Fit the analysis.

        Parameters
        ----------
        monitors
            `log_pm25` and `effect` on (time, place); `latitude`, `longitude`, `log_population` and the log
            `background` on (place).
        sensors
            The same, with the error `variance` on (place) instead of `background`. They enter only the kriging of
            anomalies.
        """
        origin = (float(monitors["latitude"].mean()), float(monitors["longitude"].mean()))
        points = _get_site_points(monitors, origin)
        log_population = monitors["log_population"].to_numpy()
        observed = monitors["log_pm25"].to_numpy()
        effect = monitors["effect"].to_numpy()
        site_background = monitors["background"].to_numpy()
        noise_variance = np.full(len(points), INSTRUMENT_VARIANCE)

        centered = observed - effect - site_background.mean()
        kernel = fit_kernel(TerrainKernel, ANOMALY_PRIOR, points, centered, noise_variance)
        anomaly_kriging = NeighborKriging(kernel, points, noise_variance)
        trend = _fit_trend(anomaly_kriging, observed - effect, log_population, float(site_background.mean()))
        level, valley_term = trend.predict(points, log_population)
        anomalies = observed - effect - level - valley_term

        # Weeks of smoke inflate the additive model's background, so the cleanest days bound it.
        max_background = np.nanquantile(observed, CLEAN_DAY_QUANTILE, axis=0) + MAX_BACKGROUND_EXCESS
        backgrounds = (np.minimum(site_background, max_background - _compute_persistent_effect(effect)) - level)[None]
        centered_backgrounds = backgrounds - backgrounds.mean()
        background_kernel = fit_kernel(TerrainKernel, BACKGROUND_PRIOR, points, centered_backgrounds, noise_variance)
        background_kriging = NeighborKriging(background_kernel, points, noise_variance)

        site_effects = effect
        if sensors is not None:
            site_effects = np.hstack([effect, sensors["effect"].to_numpy()])
            sensor_points = _get_site_points(sensors, origin)
            sensor_trend = np.add(*trend.predict(sensor_points, sensors["log_population"].to_numpy()))
            sensor_anomalies = sensors["log_pm25"].to_numpy() - (sensors["effect"].to_numpy() + sensor_trend)
            anomalies = np.hstack([anomalies, sensor_anomalies])
            all_noise_variance = np.r_[noise_variance, sensors["variance"].to_numpy()]
            anomaly_kriging = NeighborKriging(kernel, np.vstack([points, sensor_points]), all_noise_variance)

        prior_errors = (VARIANCE_COEFFICIENT_PRIOR_MEAN, NORMAL_SCORES, ErrorAutocorrelation(0, 0))
        analysis = cls(
            origin, trend, background_kriging, backgrounds, anomaly_kriging, anomalies, site_effects, *prior_errors
        )
        return analysis._fit_errors(points, observed, effect, log_population)

    def predict(
        self,
        latitude: np.ndarray,
        longitude: np.ndarray,
        effect: np.ndarray,
        log_population: np.ndarray,
        days: slice = ALL_DAYS,
    ) -> DailyPrediction:
        """Predict `days`, given the whole window's (day, location) `effect` and the (location,) `log_population`."""
        points = compute_terrain_coordinates(latitude, longitude, self.origin)
        estimate = self._krige(points, effect, log_population, days)
        mean_background = float(self.backgrounds.mean())
        background = self.trend.predict(points, log_population)[0] + mean_background
        background += self.background_kriging.predict(points, self.backgrounds - mean_background)[0][0]
        return DailyPrediction(
            estimate.mean,
            estimate.compute_variance(self.variance_coefficients),
            self.standard_quantiles.astype(np.float32),
            np.maximum(background + _compute_persistent_effect(effect), 0),
        )

    def _fit_errors(
        self, points: np.ndarray, observed: np.ndarray, effect: np.ndarray, log_population: np.ndarray
    ) -> Self:
        """Return the analysis with its error distribution fitted to the monitors' leave-one-out errors."""
        leave_one_out = self._krige(points, effect, log_population, exclusion_km=COLLOCATED_KM)
        errors = observed - leave_one_out.mean
        coefficients = _fit_variance_coefficients(leave_one_out, errors)
        standard_errors = errors / np.sqrt(leave_one_out.compute_variance(coefficients) + INSTRUMENT_VARIANCE)
        return replace(
            self,
            variance_coefficients=coefficients,
            standard_quantiles=_fit_standard_quantiles(standard_errors),
            autocorrelation=_fit_autocorrelation(standard_errors),
        )

    def _krige(
        self,
        points: np.ndarray,
        effect: np.ndarray,
        log_population: np.ndarray,
        days: slice = ALL_DAYS,
        exclusion_km: float = 0.0,
    ) -> _KrigingEstimate:
        site_values = np.stack([self.anomalies[days], self.site_effects[days]])
        (anomaly, kriged_effect), variance = self.anomaly_kriging.predict(points, site_values, exclusion_km)
        effect = effect[days].astype(np.float32)
        level, valley_term = self.trend.predict(points, log_population)
        excess = effect + valley_term + anomaly
        log_dispersion = self._compute_log_dispersion(points, exclusion_km)
        return _KrigingEstimate(
            level + excess, excess, variance, log_dispersion[days], log_dispersion.mean(axis=0), effect - kriged_effect
        )

    def _compute_log_dispersion(self, points: np.ndarray, exclusion_km: float) -> np.ndarray:
        """Return the (day, location) log of the distance-weighted variance of the nearest sites' anomalies."""
        sites = self.anomaly_kriging.sites
        neighbor_ranks = list(range(1, min(DISPERSION_NEIGHBOR_COUNT, len(sites)) + 1))
        distance_km, neighbor_indices = KDTree(sites).query(points, neighbor_ranks)
        distance_weights = (distance_km + DISPERSION_OFFSET_KM) ** -2.0 * (distance_km >= exclusion_km)
        row_starts = np.arange(len(points) + 1) * len(neighbor_ranks)
        weights = csr_array((distance_weights.ravel(), neighbor_indices.ravel(), row_starts), (len(points), len(sites)))
        is_observed = np.isfinite(self.anomalies).T.astype(float)
        values = np.nan_to_num(self.anomalies).T
        total_weight = weights @ is_observed + 1e-30
        variance = weights @ values**2 / total_weight - (weights @ values / total_weight) ** 2
        # The weighted variance is biased low by this fraction, which is imputed at the typical value.
        imputed_fraction = (weights.power(2) @ is_observed + 1e-60) / total_weight**2
        return np.log(variance / TYPICAL_NEIGHBOR_VARIANCE + imputed_fraction + 0.01).T.astype(np.float32)


def _get_site_points(sites: xr.Dataset, origin: tuple[float, float]) -> np.ndarray:
    return compute_terrain_coordinates(sites["latitude"].to_numpy(), sites["longitude"].to_numpy(), origin)


def _compute_persistent_effect(effect: np.ndarray) -> np.ndarray:
    """Return the part of a (day, location) effect that is background, such as urban PM2.5 in a total-PM2.5 model."""
    return np.minimum(np.quantile(effect, PERSISTENT_EFFECT_QUANTILE, axis=0), MAX_PERSISTENT_EFFECT)


def _fit_trend(kriging: NeighborKriging, values: np.ndarray, log_population: np.ndarray, level: float) -> _SpatialTrend:
    """Ridge-regress each site's mean leave-one-out residual of `values` on the same residuals of the covariates."""

    def compute_mean_residuals(field: np.ndarray) -> np.ndarray:
        return np.nanmean(field - kriging.predict(kriging.sites, field, COLLOCATED_KM)[0], axis=0)

    covariates = np.column_stack([log_population, kriging.sites[:, VALLEY_AXIS]])
    response = compute_mean_residuals(values - level)
    fields = (np.where(np.isfinite(values), column - column.mean(), np.nan) for column in covariates.T)
    design = np.array([compute_mean_residuals(field) for field in fields])
    prior_sum_of_squares = SITE_RESIDUAL_PRIOR_COUNT * SITE_RESIDUAL_PRIOR_SD**2
    residual_variance = (response @ response + prior_sum_of_squares) / (len(response) + SITE_RESIDUAL_PRIOR_COUNT)
    penalty = residual_variance / SLOPE_PRIOR_SD**2
    slopes = np.linalg.solve(design @ design.T + np.diag(penalty), design @ response + penalty * SLOPE_PRIOR_MEAN)
    lower = np.quantile(covariates, 0.1, axis=0)
    return _SpatialTrend(level, slopes, lower, upper=covariates.max(axis=0), center=covariates.mean(axis=0))


def _fit_variance_coefficients(estimate: _KrigingEstimate, errors: np.ndarray) -> np.ndarray:
    """Return the posterior mode of the coefficients of `compute_variance`, under a Student t likelihood."""

    def compute_deviance(coefficients: np.ndarray) -> float:
        variance = (estimate.compute_variance(coefficients) + INSTRUMENT_VARIANCE).astype(float)
        log_kernel = np.log1p(errors**2 / variance / PRIOR_DEGREES_OF_FREEDOM)
        terms = np.log(variance) + (PRIOR_DEGREES_OF_FREEDOM + 1) * log_kernel
        prior_scores = (coefficients - VARIANCE_COEFFICIENT_PRIOR_MEAN) / VARIANCE_COEFFICIENT_PRIOR_SD
        return float(np.nansum(terms) + np.sum(prior_scores**2))

    options = {"eps": 1e-3, "ftol": 1e-6}
    return minimize(compute_deviance, VARIANCE_COEFFICIENT_PRIOR_MEAN, method="L-BFGS-B", options=options).x


def _fit_standard_quantiles(standard_errors: np.ndarray) -> np.ndarray:
    """Return the errors' quantiles, shrunk towards a Student t. The median stays 0, so kriging interpolates."""
    errors = standard_errors[np.isfinite(standard_errors)]
    levels = ndtr(NORMAL_SCORES)
    prior = stdtrit(PRIOR_DEGREES_OF_FREEDOM, levels)
    quantiles = prior + (np.quantile(errors, levels) - prior) * len(errors) / (len(errors) + PRIOR_ERROR_COUNT)
    increasing = np.r_[0, np.cumsum(np.maximum(np.diff(np.where(NORMAL_SCORES == 0, 0, quantiles)), 0.1))]
    return increasing - increasing[NORMAL_SCORES == 0]


def _fit_autocorrelation(standard_errors: np.ndarray) -> ErrorAutocorrelation:
    errors = np.clip(standard_errors, -3, 3)
    errors = errors / np.sqrt(np.nanmean(errors**2) + 1e-9)

    def estimate_correlation(lags: range, prior: float) -> float:
        products = np.concatenate([(errors[lag:] * errors[:-lag]).ravel() for lag in lags])
        return (np.nansum(products) + PRIOR_ERROR_COUNT * prior) / (np.isfinite(products).sum() + PRIOR_ERROR_COUNT)

    constant_fraction = float(np.clip(estimate_correlation(LONG_LAGS, PRIOR_LONG_LAG_CORRELATION), 0, 0.9))
    rho = (estimate_correlation(range(1, 2), PRIOR_LAG_ONE_CORRELATION) - constant_fraction) / (1 - constant_fraction)
    return ErrorAutocorrelation(constant_fraction, float(np.clip(rho, 0, 0.95)))


class RankSimulator:
    """Standard normal scores with the dependence of one window's errors, at a cost linear in locations and days.

    The white noise behind the field is a constant part plus an AR(1) part, which starts on the window's first day.
    Overlapping windows use the same constant part and innovations, so their scores agree and the autocorrelation
    continues from one window to the next.

    Parameters
    ----------
    analysis
        The fitted window.
    site_ids, dates
        The ids of the analysis's sites, and the dates of its days.
    latitude, longitude
        The locations, in degrees. Those with equal coordinates get equal scores.
    draw_count
        At least `MIN_DRAW_COUNT`.
    seed
        The random seed.
    """

    def __init__(
        self,
        analysis: DailyAnalysis,
        site_ids: Sequence[str],
        dates: pd.DatetimeIndex,
        latitude: np.ndarray,
        longitude: np.ndarray,
        draw_count: int,
        seed: int,
    ) -> None:
        self._analysis = analysis
        self._dates = dates
        self._draw_count = draw_count
        self._seed = seed
        self._site_keys = [zlib.crc32(site_id.encode()) for site_id in site_ids]
        positions, inverse = np.unique(latitude + 1j * longitude, return_inverse=True)
        order = np.random.default_rng([seed, _ORDER_STREAM]).permutation(len(positions))
        self._point_indices = np.argsort(order)[inverse]
        self._points = compute_terrain_coordinates(positions[order].real, positions[order].imag, analysis.origin)
        kriging = analysis.anomaly_kriging
        self._simulator = VecchiaSimulator(kriging.kernel, np.vstack([kriging.sites, self._points]))
        self._constant_indices = self._draw_quantile_indices(_CONSTANT_STREAM, 0)
        self._day = 0
        self._autoregressive = _NORMAL_QUANTILES[self._draw_quantile_indices(_INNOVATION_STREAM, dates[0].toordinal())]

    def draw_ranks(self, date: pd.Timestamp) -> np.ndarray:
        """Return the (draw, location) scores for `date`, which must not precede that of the previous call."""
        constant_fraction, rho = self._analysis.autocorrelation
        if date < self._dates[self._day]:
            raise ValueError(f"date {date:%Y-%m-%d} precedes the simulator's {self._dates[self._day]:%Y-%m-%d}")
        while self._dates[self._day] < date:
            self._day += 1
            innovation_indices = self._draw_quantile_indices(_INNOVATION_STREAM, self._dates[self._day].toordinal())
            _mix_noise_in_place(self._autoregressive, innovation_indices, _NORMAL_QUANTILES, 1 - rho**2)
        field = self._autoregressive.copy()
        _mix_noise_in_place(field, self._constant_indices, _NORMAL_QUANTILES, constant_fraction)
        self._simulator.correlate_in_place(field)
        at_sites, at_points = np.split(field, [len(self._site_keys)])
        kriging = self._analysis.anomaly_kriging
        noise = _NORMAL_QUANTILES[self._draw_site_indices(_NOISE_STREAM, date.toordinal())]
        readings = at_sites + np.sqrt(kriging.noise_variance, dtype=np.float32)[:, None] * noise
        is_observed = np.isfinite(self._analysis.anomalies[[self._day]])
        for indices, site_indices, weights, _ in kriging.iter_neighborhoods(self._points, is_observed):
            errors = at_points[indices] - weights[0].astype(np.float32) @ readings[site_indices]
            # Use the sample variance, because Vecchia's approximation misses the kriging variance at a few points.
            at_points[indices] = errors / np.sqrt(np.mean(errors**2, axis=1, keepdims=True))
        return at_points[self._point_indices].T

    def _draw_quantile_indices(self, stream: int, ordinal: int) -> np.ndarray:
        """Return random (site + point, draw) indices into `_NORMAL_QUANTILES`."""
        at_points = self._draw_integers([stream, ordinal], len(self._points))
        return np.vstack([self._draw_site_indices(stream, ordinal), at_points])

    def _draw_site_indices(self, stream: int, ordinal: int) -> np.ndarray:
        return np.vstack([self._draw_integers([stream, ordinal, key], 1) for key in self._site_keys])

    def _draw_integers(self, keys: list[int], row_count: int) -> np.ndarray:
        count = row_count * self._draw_count
        words = np.random.PCG64([self._seed, *keys]).random_raw(-(-count // 4))
        return words.view(np.uint16)[:count].reshape(row_count, self._draw_count)


@cached_jit(nogil=True)
def _mix_noise_in_place(values: np.ndarray, indices: np.ndarray, quantiles: np.ndarray, fraction: float) -> None:
    """Set the 2-D `values` to sqrt(1 - fraction) values + sqrt(fraction) quantiles[indices]."""
    old_weight = (1 - fraction) ** 0.5
    new_weight = fraction**0.5
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            values[row, column] = old_weight * values[row, column] + new_weight * quantiles[indices[row, column]]


@dataclass(frozen=True)
class StudyUnits:
    """A study's places, its groups of places and its zones. Results list them in that order; the last two are areas.

    Attributes
    ----------
    places
        `latitude` and `longitude`, and optionally `population` and `group`.
    zone_weights
        The weights of the cells of `grid` in each zone.
    grid
        The output grid.
    all_group_id
        The name of the group of all places, which exists if they have a `population`.
    """

    places: pd.DataFrame
    zone_weights: ZoneWeights
    grid: Grid
    all_group_id: str

    @property
    def place_positions(self) -> tuple[np.ndarray, np.ndarray]:
        return self.places["latitude"].to_numpy(float), self.places["longitude"].to_numpy(float)

    @property
    def rank_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The latitude and longitude at which ranks are needed: the places, followed by the zones' anchors."""
        latitude, longitude = self.grid.get_centers(self.zone_weights.anchors)
        return np.r_[self.places["latitude"], latitude], np.r_[self.places["longitude"], longitude]

    @property
    def group_totals(self) -> pd.Series:
        """Each group's population or, without one, its number of places, by name."""
        return self._groups[0]

    def map_place_chunks[Result](self, function: Callable[[slice], Result]) -> list[Result]:
        """Return `function` of each consecutive slice of `PLACE_CHUNK_SIZE` places, computed in threads."""
        starts = range(0, len(self.places), PLACE_CHUNK_SIZE)
        return run_in_threads(*(partial(function, slice(start, start + PLACE_CHUNK_SIZE)) for start in starts))

    def average_groups(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted (group, ...) means of (place, ...) values."""
        return self._groups[1] @ values

    def average_zones(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted (zone,) means of (cell,) values."""
        return self.zone_weights.mean(values[None])[0] if len(self.zone_weights) else np.empty(0)

    def average_rank_positions(self, values: np.ndarray) -> np.ndarray:
        """Return a value for each unit, from one for each of `rank_positions`."""
        at_places, at_anchors = np.split(values, [len(self.places)])
        in_zones = np.empty(0)
        if len(self.zone_weights):
            in_zones = self.zone_weights.average_anchors(xr.DataArray(at_anchors)).to_numpy()
        return np.r_[at_places, self.average_groups(at_places), in_zones]

    def draw_totals(self, places: Predictive, cells: Predictive, ranks: np.ndarray) -> np.ndarray:
        """Return (draw, unit) daily means in ug/m3, given (draw, position) `ranks` at `rank_positions`."""
        place_ranks, anchor_ranks = np.hsplit(ranks, [len(self.places)])
        # The draws of a unit are contiguous, as in the ranks and in the Parquet file.
        totals = np.empty((len(self.places) + len(self.group_totals) + len(self.zone_weights), len(ranks)), np.float32)
        at_places, in_groups, in_zones = np.split(totals, np.cumsum([len(self.places), len(self.group_totals)]))

        def fill_chunk(chunk: slice) -> None:
            chunk_ranks = xr.DataArray(place_ranks[:, chunk].T, dims=("place", "draw"))
            at_places[chunk] = places.isel(place=chunk).sample(chunk_ranks).to_numpy()

        self.map_place_chunks(fill_chunk)
        in_groups[:] = self.average_groups(at_places)
        in_zones[:] = sample_zone_means(cells, self.zone_weights, anchor_ranks).T
        return totals.T

    def attribute_areas(self, places: AttributedDistribution, cells: AttributedDistribution) -> SmokeAttribution:
        """Return the attribution for the groups, followed by the zones."""
        groups = places.attribution.aggregate(self.average_groups, places.total.median().to_numpy())
        zones = cells.attribution.aggregate(self.average_zones, cells.total.median().to_numpy())
        return groups.append_locations(zones)

    @cached_property
    def _groups(self) -> tuple[pd.Series, csr_array]:
        """`group_totals`, and the (group, place) weights, whose rows sum to 1."""
        places = self.places.reset_index(drop=True)
        population = places.get("population", pd.Series(1.0, places.index))
        memberships = [places["group"].dropna()] if "group" in places else []
        if "population" in places:
            memberships.append(pd.Series(self.all_group_id, places.index))
        members = pd.concat(memberships) if memberships else pd.Series([], dtype=str)
        members = members[population[members.index].to_numpy() > 0]
        group_indices, names = pd.factorize(members, sort=True)
        member_population = population[members.index].to_numpy(float)
        totals = np.bincount(group_indices, member_population, len(names))
        coordinates = (group_indices, members.index.to_numpy(int))
        weights = csr_array((member_population / totals[group_indices], coordinates), (len(names), len(places)))
        return pd.Series(totals, names), weights.astype(np.float32)
