"""The `thesis` preset: the spatially varying additive model of Wei's chapter 4, sampled by exact MCMC.

    y(s, t) = level + sum_k beta_k(s) x_k(s, t) + e(s, t) + noise

x holds an intercept and each covariate's basis functions, each beta_k is a Matern field, and e is AR(1) in time and
Matern in space. docs/thesis.md gives the priors.
"""

import numpy as np

from smokecal.calibrate.data import History
from smokecal.calibrate.spatial.thesis.fitted import ThesisFit
from smokecal.configs.model import ModelSettings

# Lazy, so that prediction from a stored fit does not load numba.
lazy from smokecal.calibrate.spatial.thesis.fitting import fit_posterior


def fit(history: History, settings: ModelSettings) -> ThesisFit:
    """Sample the posterior given `history`."""
    return fit_posterior(history, settings)


def from_arrays(arrays: dict[str, np.ndarray]) -> ThesisFit:
    """Restore a fit from `ThesisFit.to_arrays`."""
    return ThesisFit.from_arrays(arrays)
