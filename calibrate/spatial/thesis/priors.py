"""The hyperpriors of the thesis model. Log densities are unnormalized."""

import math
from dataclasses import dataclass

import numpy as np

# With this concentration, the square root of a Dirichlet-Laplace variance is exponential with rate sqrt(2).
DIRICHLET_ALPHA = 0.5


@dataclass(frozen=True)
class Hyperpriors:
    """Priors on the variances, the ranges, and the amplitudes sqrt(noise_variance lambda) of the coefficient fields."""

    variance_shape: float = 0.01
    variance_scale: float = 0.01
    range_shape: float = 0.01
    range_rate: float = 0.01  # per km
    # The gamma prior alone has nearly all its mass at ranges that no network can distinguish from zero.
    range_floor_km: float = 0.1
    # The intercept is outside the Dirichlet. Its amplitude has an effect's prior, scaled by this factor.
    intercept_scale: float = 10.0

    def compute_variance_log_density(self, log_variance: float) -> float:
        """Return the log density of the logarithm of an inverse-gamma variance."""
        return -self.variance_shape * log_variance - self.variance_scale * math.exp(-log_variance)

    def compute_range_log_density(self, log_range: float) -> tuple[float, float]:
        """Return the log density of the log of a gamma range tapered by exp(-floor / range), and its derivative."""
        upper_penalty = self.range_rate * math.exp(log_range)
        lower_penalty = self.range_floor_km * math.exp(-log_range)
        log_density = self.range_shape * log_range - upper_penalty - lower_penalty
        return log_density, self.range_shape - upper_penalty + lower_penalty

    def get_amplitude_scales(self, group_count: int) -> np.ndarray:
        """Return each group's prior scale, in noise standard deviations. Group 0 is the intercept."""
        return np.concatenate([[self.intercept_scale], np.ones(group_count - 1)])

    def compute_amplitude_rates(self, group_count: int, noise_variance: float) -> np.ndarray:
        """Return the rate of each group's exponential prior on its amplitude."""
        return math.sqrt(2 / noise_variance) / self.get_amplitude_scales(group_count)
