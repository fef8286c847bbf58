"""Parameters that vary over the map and not in time, including the background level and its diurnal cycle."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from smokecal.calibrate.data import History, Indexer, Places, to_seconds
from smokecal.calibrate.gaussian_process.kriging import (
    compute_kriging_weights,
    compute_posterior_mean,
    invert_covariance,
)
from smokecal.configs.hyperparameters import BackgroundPriors, SurfacePrior
from smokecal.configs.timestamps import SECONDS_PER_DAY

HARMONIC_COUNT = 4  # the cosine and sine of a daily and a half-daily wave
MIN_STEPS_PER_DAY = 6  # for a diurnal cycle to be resolved
REWEIGHTING_STEPS = 6


class SiteParameters(NamedTuple):
    """Arrays whose last axis is the location."""

    level: np.ndarray  # the background level without smoke
    cycle: np.ndarray  # (harmonic, location) coefficients of the diurnal cycle
    slope: np.ndarray  # (model, location) local deviation of the response to each forecast model
    offset: np.ndarray  # (model, location) cancels the background that a total-PM2.5 model includes in its effect
    skill: np.ndarray  # (model, statistic, location): `model_weights.SKILL_STATISTICS`, then conditional errors
    variance_ratio: np.ndarray  # log multiplier of the variance of the fast local field
    noise_ratio: np.ndarray  # log multiplier of the instrument noise variance

    @classmethod
    def from_level(cls, level: float, location_count: int, model_count: int) -> SiteParameters:
        """Return parameters with a constant `level`, no skill statistics, and zero for everything else."""
        return cls(
            level=np.full(location_count, level),
            cycle=np.zeros((HARMONIC_COUNT, location_count)),
            slope=np.zeros((model_count, location_count)),
            offset=np.zeros((model_count, location_count)),
            skill=np.zeros((model_count, 0, location_count)),
            variance_ratio=np.zeros(location_count),
            noise_ratio=np.zeros(location_count),
        )

    def select(self, indices: Indexer) -> SiteParameters:
        """Return the parameters of the locations at `indices`."""
        return SiteParameters(*(values[..., indices] for values in self))

    def compute_background(self, seconds: np.ndarray) -> np.ndarray:
        """Return the (time, location) level plus diurnal cycle, at Unix timestamps `seconds`."""
        return self.level + _compute_harmonics(seconds).astype(self.cycle.dtype) @ self.cycle


@dataclass(frozen=True)
class SiteParameterInterpolator:
    """Kriges all site parameters to other locations, with the kriging weights of the background level."""

    level_prior: SurfacePrior
    parameters: SiteParameters
    site_distance_km: np.ndarray

    def interpolate(self, distance_km: np.ndarray) -> tuple[SiteParameters, np.ndarray]:
        """Return the parameters and the kriging variance of the level, from (location, site) distances."""
        prior = self.level_prior
        cross_covariance = compute_surface_covariance(prior, distance_km)
        variance = compute_surface_covariance(prior, np.zeros(1))
        weights, level_variance = compute_kriging_weights(cross_covariance, self._precision, variance)
        centered = self.parameters._replace(level=self.parameters.level - prior.mean)
        kriged = SiteParameters(*(values @ weights.T for values in centered))
        return kriged._replace(level=kriged.level + prior.mean), level_variance

    @cached_property
    def _precision(self) -> np.ndarray:
        return invert_covariance(compute_surface_covariance(self.level_prior, self.site_distance_km), jitter=3e-5)


def interpolate_site_parameters(
    level_prior: SurfacePrior, sites: Places, parameters: SiteParameters, locations: Places
) -> SiteParameters:
    """Return the `parameters` of `sites`, kriged to `locations`."""
    interpolator = SiteParameterInterpolator(level_prior, parameters, sites.compute_distances(sites))
    return interpolator.interpolate(locations.compute_distances(sites))[0]


def compute_surface_covariance(prior: SurfacePrior, distance_km: np.ndarray) -> np.ndarray:
    """Return shared^2 + regional^2 exp(-d / regional_km) + local^2 exp(-d / local_km)."""
    regional = prior.regional**2 * np.exp(-distance_km / prior.regional_km)
    return prior.shared**2 + regional + prior.local**2 * np.exp(-distance_km / prior.local_km)


def fit_level(priors: BackgroundPriors, values: np.ndarray, steps_per_day: int, distance_km: np.ndarray) -> np.ndarray:
    """Return the background level of each site, from (time, site) `values`, by iterative reweighting.

    A value that exceeds the level by x has the weight 1 / (1 + (x / smoke_threshold)^4), so smoke is almost ignored.
    """
    is_finite = np.isfinite(values)
    filled = np.where(is_finite, values, 0).astype(np.float32)
    covariance = compute_surface_covariance(priors.level, distance_km)
    level = np.full(values.shape[1], priors.level.mean)
    for _ in range(REWEIGHTING_STEPS):
        excess = np.maximum(filled - level.astype(np.float32), 0) / priors.smoke_threshold
        weights = is_finite / (1 + np.square(np.square(excess)))
        total_weight = weights.sum(axis=0, dtype=float) + 1e-6
        anomaly = (weights * filled).sum(axis=0, dtype=float) / total_weight - priors.level.mean
        noise_variance = priors.day_variance * steps_per_day / total_weight
        level = priors.level.mean + compute_posterior_mean(covariance, anomaly, noise_variance)
    return level


def fit_cycle(priors: BackgroundPriors, values: np.ndarray, history: History, distance_km: np.ndarray) -> np.ndarray:
    """Return (harmonic, site) coefficients, fitted to (time, site) `values` minus their running daily mean."""
    steps_per_day = history.steps_per_day
    if steps_per_day < MIN_STEPS_PER_DAY:
        return np.zeros((HARMONIC_COUNT, values.shape[1]))
    daily_mean = pd.DataFrame(values).rolling(steps_per_day, center=True, min_periods=3 * steps_per_day // 4).mean()
    deviations = values - daily_mean.to_numpy()
    count = np.isfinite(deviations).sum(axis=0) + 1e-3
    deviations = np.nan_to_num(deviations)
    estimates = 2 * _compute_harmonics(to_seconds(history.times)).T @ deviations / count
    variance = priors.cycle_inflation * 2 * (np.square(deviations).sum(axis=0) + 1) / count**2
    return compute_posterior_mean(compute_surface_covariance(priors.cycle, distance_km), estimates.T, variance).T


def _compute_harmonics(seconds: np.ndarray) -> np.ndarray:
    angle = 2 * np.pi * (seconds % SECONDS_PER_DAY) / SECONDS_PER_DAY
    return np.column_stack([np.cos(angle), np.sin(angle), np.cos(2 * angle), np.sin(2 * angle)])
