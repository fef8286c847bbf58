"""Shrinkage priors, each a normal scale mixture: the updates of their variances, and the selection of effects.

A single coefficient is N(0, v), with v as follows:

| Kind | v |
|---|---|
| NORMAL | `slab_variance` |
| SPIKE_SLAB | `spike_variance` (0 for a point mass) or the slab's variance, which is inverse gamma for a Cauchy slab |
| DIRICHLET_LAPLACE | 2 psi^2 e, with psi ~ Gamma(alpha, scale 2) and e ~ Exp(1), so the coefficient is Laplace(psi) |
| LASSO | tau^2 e |
| ADAPTIVE_LASSO | tau^2 e / g, with a rate g ~ Exp(1) for each coefficient |
| HORSESHOE | tau^2 lambda^2, with lambda half-Cauchy |

The last three have a global scale tau ~ half-Cauchy(0, `global_scale`); tau^2 is called `global_variance`. A
coefficient's `mixing` variable is its e under Dirichlet-Laplace, and its slab variance under spike and slab.

Under the group Dirichlet-Laplace prior, a group's coefficients are N(0, noise_variance lambda). Lambda is exponential
with mean phi tau, where phi ~ Dirichlet(alpha) and tau ~ Gamma(p alpha, scale 2) for p groups. The products phi tau,
called group scales, are therefore independent Gamma(alpha, scale 2).

A continuous prior sets no effect to exactly zero, so `select_effects` selects them by the variation that they explain
(Wei, chapters 2 and 4).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smokecal.calibrate.mcmc.primitives import (
    MAX_VARIANCE,
    MIN_VARIANCE,
    draw_generalized_inverse_gaussian,
    draw_slice_sample,
    jit,
    jit_helper,
)

# The order matters: kinds up to SPIKE_SLAB are discrete, and those from LASSO on have a global scale.
NORMAL, SPIKE_SLAB, DIRICHLET_LAPLACE, LASSO, ADAPTIVE_LASSO, HORSESHOE = range(6)
# A running product is folded into a sum of logarithms when it exceeds this, which saves a log call per factor.
MAX_PRODUCT = 1e100
UPPER_QUANTILE = 0.9  # the upper limit of the central 80% interval
PRODUCT_CHUNK_SIZE = 10**7  # elements of (draw, effect, effect)


class ShrinkagePrior(NamedTuple):
    """A prior on single coefficients, with the hyperparameters of the table above."""

    kind: int
    slab_variance: float = 1.0
    spike_variance: float = 0.0
    cauchy_slab: bool = False
    inclusion_shape: float = 0.5  # of the symmetric beta prior on the inclusion probability; 0 if the caller sets it
    alpha: float = 0.1
    global_scale: float = 1.0
    max_variance: float = 1e4  # the joint prior is truncated where any v exceeds this, so that posterior means exist


@jit_helper
def compute_log_prior(prior: ShrinkagePrior, variance: float, scale: float) -> float:
    """Return the unnormalized log density of log v. `scale` is tau^2, or e under Dirichlet-Laplace."""
    if not MIN_VARIANCE / 2 < variance <= prior.max_variance:
        return -math.inf
    ratio = variance / scale
    if prior.kind == HORSESHOE:
        return math.log(math.sqrt(ratio) / (1 + ratio))
    if prior.kind == ADAPTIVE_LASSO:
        return math.log(ratio / (1 + ratio) ** 2)
    if prior.kind == LASSO:
        return math.log(ratio) - ratio
    return prior.alpha * math.log(ratio) / 2 - math.sqrt(ratio / 8)


@jit_helper
def compute_log_global_prior(prior: ShrinkagePrior, global_variance: float) -> float:
    """Return the unnormalized log density of log tau^2."""
    return math.log(math.sqrt(global_variance) / (prior.global_scale**2 + global_variance))


@jit_helper
def compute_log_evidence(variance: float, information: float, score: float) -> float:
    """Return log E[exp(score b - information b^2 / 2)] for b ~ N(0, variance)."""
    precision_ratio = 1 + variance * information
    return (variance * score * score / precision_ratio - math.log(precision_ratio)) / 2


@jit_helper
def update_local_variance(
    rng: np.random.Generator, prior: ShrinkagePrior, variance: float, scale: float, information: float, score: float
) -> float:
    """Return a new v under a continuous prior, with the coefficient integrated out."""
    width = 4 + 3 / prior.alpha if prior.kind == DIRICHLET_LAPLACE else 10.0
    arguments = (prior, scale, information, score)
    return math.exp(draw_slice_sample(rng, _compute_local_log_density, math.log(variance), width, arguments))


@jit_helper
def _compute_local_log_density(log_variance: float, arguments: tuple) -> float:
    prior, scale, information, score = arguments
    variance = math.exp(log_variance)
    return compute_log_prior(prior, variance, scale) + compute_log_evidence(variance, information, score)


@jit_helper
def draw_spike_or_slab(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    slab_variance: float,
    log_odds: float,
    information: float,
    score: float,
) -> float:
    """Return the slab's or the spike's variance, given the prior `log_odds`, with the coefficient integrated out."""
    slab_evidence = compute_log_evidence(slab_variance, information, score)
    log_odds += slab_evidence - compute_log_evidence(prior.spike_variance, information, score)
    return slab_variance if rng.random() * (1 + math.exp(-log_odds)) < 1 else prior.spike_variance


@jit_helper
def update_mixing_variables(
    rng: np.random.Generator, prior: ShrinkagePrior, coefficients: np.ndarray, variances: np.ndarray, mixing: np.ndarray
) -> None:
    """Redraw `mixing`, and the `variances` that depend on it, in place, given the coefficients."""
    for index in range(len(coefficients)):
        magnitude = abs(coefficients[index])
        if prior.kind == DIRICHLET_LAPLACE:
            psi = draw_generalized_inverse_gaussian(rng, prior.alpha - 1, 1.0, 2 * magnitude)
            exponential = draw_generalized_inverse_gaussian(rng, 0.5, 2.0, (magnitude / psi) ** 2 / 2)
            variance = 2 * psi * psi * exponential
            if MIN_VARIANCE < variance <= prior.max_variance:
                variances[index] = variance
                mixing[index] = exponential
        elif prior.cauchy_slab:
            is_included = variances[index] != prior.spike_variance
            shape = 1.0 if is_included else 0.5
            variance = (prior.slab_variance + magnitude * magnitude) / 2 / rng.standard_gamma(shape)
            if variance <= prior.max_variance:
                variances[index] = variance if is_included else prior.spike_variance
                mixing[index] = variance


@jit_helper
def draw_noncentered_mask(rng: np.random.Generator, variances: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return a mask that selects each coefficient with probability 1 / (1 + v information).

    Given all the variances, tau mixes slowly. The selected coefficients are prior-dominated, so they can be rescaled
    together with tau (a non-centered update) at little cost in likelihood.
    """
    is_noncentered = np.empty(len(variances), dtype=np.bool_)
    for index in range(len(variances)):
        is_noncentered[index] = rng.random() * (1 + variances[index] * information[index]) < 1
    return is_noncentered


@jit_helper
def compute_rescaled_log_prior(
    prior: ShrinkagePrior,
    factor: float,
    global_variance: float,
    spacing: np.ndarray,
    variances: np.ndarray,
    information: np.ndarray,
    is_noncentered: np.ndarray,
) -> float:
    """Return the log prior, including that of the mask, after tau^2 and the masked variances are scaled by `factor`.

    The prior scale of `variances[k]` is tau^2 `spacing[k]`.
    """
    total = compute_log_global_prior(prior, factor * global_variance)
    product = 1.0
    for index in range(len(variances)):
        if not is_noncentered[index]:
            total += compute_log_prior(prior, variances[index], factor * global_variance * spacing[index])
        elif MIN_VARIANCE < factor * variances[index] <= prior.max_variance:
            product *= 1 + factor * variances[index] * information[index]
            if product > MAX_PRODUCT:
                total -= math.log(product)
                product = 1.0
        else:
            return -math.inf
    return total - math.log(product)


@jit_helper
def draw_group_scale(rng: np.random.Generator, variance: float, alpha: float) -> float:
    """Return a draw of a group's phi tau given its lambda, `variance`."""
    return draw_generalized_inverse_gaussian(rng, alpha - 1, 1.0, 2 * variance)


@jit
def update_group_variances(
    rng: np.random.Generator, variances: np.ndarray, sums_of_squares: np.ndarray, sizes: np.ndarray, alpha: float
) -> np.ndarray:
    """Return each group's new lambda, given its `sizes` coefficients' sum of squares over the noise variance."""
    updated = np.empty(len(variances))
    for group in range(len(variances)):
        scale = draw_group_scale(rng, variances[group], alpha)
        updated[group] = draw_generalized_inverse_gaussian(rng, 1 - sizes[group] / 2, 2 / scale, sums_of_squares[group])
    return updated


@jit_helper
def compute_log_group_prior(log_variance: float, ratio: float, alpha: float) -> float:
    """Return the unnormalized log density of a group's log lambda, given the `ratio` of lambda to its group scale."""
    variance = math.exp(log_variance)
    if not MIN_VARIANCE / 2 < variance < MAX_VARIANCE:
        return -math.inf
    return alpha * log_variance - variance / ratio / 2


@dataclass(frozen=True)
class Selection:
    """The selected effects and the statistics behind the choice."""

    selected: np.ndarray  # (effect,) mask
    inclusion: np.ndarray  # (effect,) fraction of draws in which the effect is among the `selected.sum()` largest
    variation_explained: np.ndarray  # (draw, effect + 1): V(k) for k from 0 to the number of effects
    mean_squares: np.ndarray  # (effect,) posterior mean of each effect's mean square


def compute_effect_products(coefficients: np.ndarray, gram: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the (draw, effect, effect) inner products of the effects.

    Parameters
    ----------
    coefficients
        (draw, column) posterior draws.
    gram
        X'X / N, for a design X with centered columns.
    sizes
        The number of consecutive columns in each effect.
    """
    stops = np.cumsum(sizes)
    starts = stops - sizes
    products = np.empty((len(coefficients), len(sizes), len(sizes)))
    for effect, columns in enumerate(map(slice, starts, stops, strict=True)):
        products[:, effect] = np.add.reduceat(coefficients[:, columns] @ gram[columns] * coefficients, starts, axis=1)
    return products


def select_effects(products: np.ndarray, residual_variance: np.ndarray) -> Selection:
    """Select the smallest set of effects that explains as much variation as all p of them.

    With f the sum of all effects, f_k the sum of the k largest and v the residual variance,

        V(k) = |f|^2 / (|f|^2 + N v + |f - f_k|^2).

    The number selected is the smallest k whose 80% interval reaches the posterior mean of V(p). The effects selected
    are those most often among the k largest.

    Parameters
    ----------
    products
        (draw, effect, effect): the mean of f_i f_j over the N observations.
    residual_variance
        (draw,) values of v.
    """
    return _select_from_squares(*_compute_cumulative_squares(products), residual_variance)


def select_groups(
    coefficients: np.ndarray, gram: np.ndarray, sizes: np.ndarray, residual_variance: np.ndarray
) -> Selection:
    """Return `select_effects` of `compute_effect_products`, computed in chunks of draws to bound memory."""
    chunk_count = min(1 + len(coefficients) * len(sizes) ** 2 // PRODUCT_CHUNK_SIZE, len(coefficients))
    products = (compute_effect_products(chunk, gram, sizes) for chunk in np.array_split(coefficients, chunk_count))
    squares, cumulative_squares = zip(*map(_compute_cumulative_squares, products), strict=True)
    return _select_from_squares(np.concatenate(squares), np.concatenate(cumulative_squares), residual_variance)


def _compute_cumulative_squares(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean square of each effect, and of the sum of the i smallest effects for i from 0, by draw."""
    squares = np.diagonal(products, axis1=1, axis2=2).copy()
    cumulative_squares = np.zeros((len(products), squares.shape[1] + 1))
    for draw, ascending in enumerate(np.argsort(squares, axis=1)):
        cumulative_squares[draw, 1:] = np.diagonal(products[draw][np.ix_(ascending, ascending)].cumsum(0).cumsum(1))
    return squares, cumulative_squares


def _select_from_squares(
    squares: np.ndarray, cumulative_squares: np.ndarray, residual_variance: np.ndarray
) -> Selection:
    total = cumulative_squares[:, -1:]
    explained = total / (total + residual_variance[:, None] + cumulative_squares[:, ::-1])
    is_sufficient = np.quantile(explained, UPPER_QUANTILE, axis=0) >= explained[:, -1].mean()
    count = int(np.argmax(is_sufficient)) if is_sufficient.any() else squares.shape[1]
    inclusion = (np.argsort(np.argsort(-squares, axis=1), axis=1) < count).mean(axis=0)
    mean_squares = squares.mean(axis=0)
    selected = np.zeros(len(mean_squares), dtype=bool)
    selected[np.lexsort((-mean_squares, -inclusion))[:count]] = True
    return Selection(selected, inclusion, explained, mean_squares)
