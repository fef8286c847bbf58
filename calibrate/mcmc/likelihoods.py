"""The likelihoods, each as a log density and as a quadratic form conditional on latent variables."""

import math
from typing import NamedTuple

import numpy as np

from smokecal.calibrate.mcmc.primitives import accept_proposal, draw_inverse_gaussian, draw_polya_gamma, jit, jit_helper

GAUSSIAN, BERNOULLI, POISSON, ASYMMETRIC_LAPLACE = range(4)
# Lower bound on the Gaussian scale of a standardized response, so that noise-free data have a proper posterior.
MIN_GAUSSIAN_SCALE = 1e-3


class Likelihood(NamedTuple):
    """A likelihood and the prior on its scale.

    The Gaussian scale is half-Cauchy(0, 1). The asymmetric Laplace scale is inverse gamma, with shape
    `scale_prior_shape` and scale `scale_prior_scale`. The Bernoulli has a logit link and the Poisson a log link.
    """

    kind: int
    quantile: float = 0.5
    scale_prior_shape: float = 0.01
    scale_prior_scale: float = 0.01


@jit_helper
def compute_log_likelihood(likelihood: Likelihood, y: float, predictor: float, scale: float) -> float:
    """Return one observation's log density, up to terms that do not depend on the linear `predictor`."""
    if likelihood.kind == BERNOULLI:
        return y * predictor - max(predictor, 0.0) - math.log(1 + math.exp(-abs(predictor)))
    if likelihood.kind == POISSON:
        return y * predictor - math.exp(predictor)
    residual = (y - predictor) / scale
    if likelihood.kind == GAUSSIAN:
        return -residual * residual / 2
    return -residual * (likelihood.quantile - (residual < 0))


@jit_helper
def sum_log_likelihood(likelihood: Likelihood, y: np.ndarray, predictor: np.ndarray, scale: float) -> float:
    """Return the sum of `compute_log_likelihood` over all rows."""
    total = 0.0
    for row in range(len(y)):
        total += compute_log_likelihood(likelihood, y[row], predictor[row], scale)
    return total


@jit_helper
def estimate_information(likelihood: Likelihood, y: float, scale: float) -> float:
    """Return one observation's approximate Fisher information about its linear predictor, for scaling proposals."""
    if likelihood.kind == BERNOULLI:
        return 0.2
    return y + 0.3 if likelihood.kind == POISSON else 1 / scale**2


@jit_helper
def update_scale(
    rng: np.random.Generator, likelihood: Likelihood, y: np.ndarray, predictor: np.ndarray, scale: float
) -> float:
    """Return a new scale given the linear predictor, marginal over latent variables; `scale` if there is none."""
    if likelihood.kind in (BERNOULLI, POISSON):
        return scale
    loss = -sum_log_likelihood(likelihood, y, predictor, 1.0)
    if likelihood.kind == ASYMMETRIC_LAPLACE:
        return (likelihood.scale_prior_scale + loss) / rng.standard_gamma(likelihood.scale_prior_shape + len(y))
    # A squared half-Cauchy variable is an inverse-gamma mixture of inverse gammas.
    mixing = rng.standard_exponential() / (1 + 1 / scale**2)
    proposal = math.sqrt((loss + mixing) / rng.standard_gamma((len(y) + 1) / 2))
    if proposal >= MIN_GAUSSIAN_SCALE:
        return proposal
    # The conditional is concentrated below the bound, so fall back on a short random-walk step.
    proposal = scale * math.exp(rng.standard_normal() / len(y) ** rng.random())
    log_ratio = (len(y) + 1) * math.log(scale / proposal) + (loss + mixing) * (1 / scale**2 - 1 / proposal**2)
    return proposal if proposal >= MIN_GAUSSIAN_SCALE and accept_proposal(rng, log_ratio) else scale


@jit
def draw_quadratic_form(
    rng: np.random.Generator, likelihood: Likelihood, y: np.ndarray, predictor: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the latent variables of a data augmentation, and return `(weights, gradient)`, each by row.

    Given them, a change d in the predictor changes the log likelihood by sum(gradient d - weights d^2 / 2).
    The Poisson has no such form, so its samplers use `compute_log_likelihood`.
    """
    weights = np.empty(len(y))
    gradient = np.empty(len(y))
    quantile_variance = likelihood.quantile * (1 - likelihood.quantile)
    for row in range(len(y)):
        residual = y[row] - predictor[row]
        if likelihood.kind == BERNOULLI:
            weights[row] = draw_polya_gamma(rng, predictor[row])
            gradient[row] = y[row] - 0.5 - weights[row] * predictor[row]
        elif likelihood.kind == ASYMMETRIC_LAPLACE:
            mean = 1 / (quantile_variance * max(abs(residual), 1e-9 * scale))
            latent = draw_inverse_gaussian(rng, mean, 1 / (2 * quantile_variance * scale))
            weights[row] = latent * quantile_variance / (2 * scale)
            gradient[row] = weights[row] * residual + (likelihood.quantile - 0.5) / scale
        else:
            weights[row] = 1 / scale**2
            gradient[row] = weights[row] * residual
    return weights, gradient
