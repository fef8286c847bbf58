"""Regression on horseshoe processes and linear covariates. A sweep takes time linear in the number of knots.

The level at knot k is the sum of increments 0 to k. Increment k > 0 has variance tau^2 lambda_k^2 `spacing[k]`, and
increment 0 has a fixed variance. `sign` is 1 or -1 for a monotone process, and otherwise 0.

If the process is unconstrained and level f_k has log likelihood score[k] f_k - weights[k] f_k^2 / 2, the levels are
integrated out: see `_update_collapsed_variances` and `_draw_increments`. A monotone or Poisson process needs the
Metropolis steps of `_update_increments`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from smokecal.calibrate.mcmc.likelihoods import (
    GAUSSIAN,
    POISSON,
    Likelihood,
    compute_log_likelihood,
    draw_quadratic_form,
    estimate_information,
    sum_log_likelihood,
    update_scale,
)
from smokecal.calibrate.mcmc.primitives import (
    MIN_VARIANCE,
    accept_proposal,
    draw_gaussian_posterior,
    draw_slice_sample,
    jit,
    jit_helper,
)
from smokecal.calibrate.mcmc.priors import (
    MAX_PRODUCT,
    ShrinkagePrior,
    compute_log_evidence,
    compute_log_global_prior,
    compute_log_prior,
    compute_rescaled_log_prior,
    draw_noncentered_mask,
    update_local_variance,
)
from smokecal.calibrate.mcmc.sparse_regression import compute_block_products

_INDEPENDENT_PROPOSAL, _RESCALING_PROPOSAL, _RANDOM_WALK_PROPOSAL = range(3)


class ProcessTerm(NamedTuple):
    """A horseshoe process: increment k has variance tau^2 lambda_k^2 spacing[k], and increment 0 is the first level."""

    knot_indices: np.ndarray  # (row,)
    spacing: np.ndarray  # (knot,)
    sign: float  # 1 or -1 if monotone, and otherwise 0


class ProcessState(NamedTuple):
    """The state of a `ProcessRegression` chain."""

    increments: np.ndarray  # of all terms, concatenated
    variances: np.ndarray  # of the increments
    global_variances: np.ndarray  # (term,) tau^2
    coefficients: np.ndarray  # of the linear covariates
    scale: float  # of the likelihood


class ProcessRegression:
    """A sampler whose sweep is linear in the numbers of rows and knots.

    It records `levels_0`, `levels_1`, ..., `coefficients`, `global_scale` and, for a Gaussian response, `scale`.

    Parameters
    ----------
    terms
        The horseshoe processes.
    design
        (row, column) linear covariates, without an intercept.
    y
        (row,) responses.
    likelihood
        Gaussian, Bernoulli or Poisson.
    prior
        A horseshoe prior, for the increments.
    linear_variance
        The prior variance of each term's first level and of each linear coefficient.
    prior_mean
        The prior mean of the first term's first level.
    sweep_count
        Sweeps over all terms per step.
    offsets
        The known part of each row's linear predictor.
    """

    def __init__(
        self,
        terms: Sequence[ProcessTerm],
        design: np.ndarray,
        y: np.ndarray,
        likelihood: Likelihood,
        prior: ShrinkagePrior,
        linear_variance: float,
        prior_mean: float = 0.0,
        sweep_count: int = 6,
        offsets: np.ndarray | float = 0.0,
    ) -> None:
        self.edges = np.cumsum([0, *(len(term.spacing) for term in terms)])
        self.knot_indices = np.array([term.knot_indices for term in terms])
        self.spacing = np.concatenate([term.spacing for term in terms])
        self.signs = np.array([term.sign for term in terms], dtype=float)
        self.columns = np.array(design.T, order="C")
        self.y = np.array(y, dtype=float)
        self.likelihood = likelihood
        self.prior = prior
        self.linear_variance = linear_variance
        self.prior_mean = prior_mean
        self.sweep_count = sweep_count
        self.offsets = np.full(len(y), prior_mean) + offsets

    def initialize_state(self, rng: np.random.Generator) -> ProcessState:
        """Start with large variances, because the chain removes spurious jumps faster than it finds missing ones."""
        knot_counts = np.diff(self.edges)
        global_variances = rng.lognormal(size=len(self.signs))
        variances = np.minimum(np.repeat(global_variances, knot_counts) * self.spacing, self.prior.max_variance / 2)
        variances[self.edges[:-1]] = self.linear_variance
        increments = np.repeat(self.signs, knot_counts) * self.spacing * rng.exponential(size=len(variances))
        increments[self.edges[:-1]] = -self.signs / 2
        return ProcessState(increments, variances, global_variances, np.zeros(len(self.columns)), 1.0)

    def step(self, rng: np.random.Generator, state: ProcessState) -> ProcessState:
        arrays = (
            state.increments.copy(),
            state.variances.copy(),
            state.global_variances.copy(),
            state.coefficients.copy(),
        )
        data = (self.edges, self.knot_indices, self.spacing, self.signs, self.columns, self.y, self.offsets)
        model = (self.likelihood, self.prior, self.linear_variance)
        return ProcessState(*arrays, _run_sweeps(rng, *data, *model, self.sweep_count, *arrays, state.scale))

    def record_state(self, state: ProcessState) -> dict[str, Any]:
        """Only the sum of the terms' constants is identified, so all terms but the first are centered over knots."""
        levels = [np.cumsum(state.increments[start:stop]) for start, stop in pairwise(self.edges)]
        levels[0] += self.prior_mean
        for term_levels in levels[1:]:
            levels[0] += term_levels.mean()
            term_levels -= term_levels.mean()
        record = {f"levels_{term}": term_levels for term, term_levels in enumerate(levels)}
        record |= {"coefficients": state.coefficients, "global_scale": np.sqrt(state.global_variances)}
        return record | {"scale": state.scale} if self.likelihood.kind == GAUSSIAN else record


@jit
def _run_sweeps(
    rng: np.random.Generator,
    edges: np.ndarray,
    all_knot_indices: np.ndarray,
    all_spacing: np.ndarray,
    signs: np.ndarray,
    columns: np.ndarray,
    y: np.ndarray,
    offsets: np.ndarray,
    likelihood: Likelihood,
    prior: ShrinkagePrior,
    linear_variance: float,
    sweep_count: int,
    all_increments: np.ndarray,
    all_variances: np.ndarray,
    global_variances: np.ndarray,
    coefficients: np.ndarray,
    scale: float,
) -> float:
    """Update the state's arrays in place, one term at a time, and return the new scale."""
    is_poisson = likelihood.kind == POISSON
    linear_variances = np.full(len(columns), linear_variance)
    row_information = np.empty(len(y))
    predictor = offsets.copy()
    _add_linear_terms(predictor, columns, coefficients, 1.0)
    for term in range(len(signs)):
        _add_process(predictor, all_knot_indices[term], all_increments[edges[term] : edges[term + 1]], 1.0)
    for iteration in range(sweep_count * len(signs)):
        term = iteration % len(signs)
        sign = signs[term]
        knot_indices = all_knot_indices[term]
        spacing = all_spacing[edges[term] : edges[term + 1]]
        increments = all_increments[edges[term] : edges[term + 1]]
        variances = all_variances[edges[term] : edges[term + 1]]
        size = len(spacing)
        scale = update_scale(rng, likelihood, y, predictor, scale)
        for row in range(len(y)):
            row_information[row] = estimate_information(likelihood, y[row], scale)
        information = _sum_by_knot(row_information, knot_indices, size)
        if sign or likelihood.kind != GAUSSIAN:
            _shift_segments(
                rng, likelihood, y, scale, knot_indices, sign, information, variances, increments, predictor
            )
        if sign or is_poisson:
            _perturb_coefficients(
                rng, likelihood, y, scale, columns, row_information, linear_variances, coefficients, predictor
            )
            if is_poisson:
                weights = np.exp(predictor)
                gradient = y
            else:
                weights, gradient = draw_quadratic_form(rng, likelihood, y, predictor, scale)
            knot_gradient = _sum_by_knot(gradient, knot_indices, size)
            knot_weights = _sum_by_knot(weights, knot_indices, size)
            expansion = LevelLikelihood(is_poisson, knot_gradient, knot_weights, information)
            _add_process(predictor, knot_indices, increments, -1.0)
            global_variances[term] = _update_increments(
                rng, prior, spacing, sign, expansion, increments, variances, global_variances[term]
            )
        else:
            weights, gradient = draw_quadratic_form(rng, likelihood, y, predictor, scale)
            expansion_point = predictor.copy()
            _add_process(predictor, knot_indices, increments, -1.0)
            _move_expansion_point(gradient, weights, expansion_point, predictor)
            knot_weights = _sum_by_knot(weights, knot_indices, size)
            score = _sum_by_knot(gradient, knot_indices, size)
            global_variances[term] = _update_collapsed_variances(
                rng, prior, spacing, knot_weights, score, variances, global_variances[term]
            )
            if len(columns):
                _add_linear_terms(predictor, columns, coefficients, -1.0)
                _move_expansion_point(gradient, weights, expansion_point, predictor)
                _update_collapsed_coefficients(
                    rng, columns, knot_indices, weights, gradient, variances, linear_variances, coefficients
                )
                _add_linear_terms(predictor, columns, coefficients, 1.0)
                _move_expansion_point(gradient, weights, expansion_point, predictor)
                score = _sum_by_knot(gradient, knot_indices, size)
            for k, increment in enumerate(_draw_increments(rng, knot_weights, score, variances, 1.0)):
                increments[k] = increment
        _add_process(predictor, knot_indices, increments, 1.0)
    return scale


@jit_helper
def _update_collapsed_coefficients(
    rng: np.random.Generator,
    columns: np.ndarray,
    knot_indices: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    variances: np.ndarray,
    linear_variances: np.ndarray,
    coefficients: np.ndarray,
) -> None:
    """Redraw the linear coefficients in place with one process integrated out.

    The information in a column is that of its residual after smoothing by the process.
    """
    gram = np.zeros((len(columns), len(columns)))
    score = np.zeros(len(columns))
    weighted_column = np.empty(len(weights))
    knot_weights = _sum_by_knot(weights, knot_indices, len(variances))
    for i in range(len(columns)):
        column = columns[i]
        for row in range(len(weights)):
            weighted_column[row] = weights[row] * column[row]
        knot_score = _sum_by_knot(weighted_column, knot_indices, len(variances))
        residuals = column.copy()
        _add_process(residuals, knot_indices, _draw_increments(rng, knot_weights, knot_score, variances, 0.0), -1.0)
        for row in range(len(weights)):
            score[i] += residuals[row] * gradient[row]
            for j in range(i + 1):
                gram[i, j] += residuals[row] * weights[row] * columns[j, row]
                gram[j, i] = gram[i, j]
    for i, coefficient in enumerate(draw_gaussian_posterior(rng, gram, score, linear_variances, 1.0)):
        coefficients[i] = coefficient


@jit_helper
def _perturb_coefficients(
    rng: np.random.Generator,
    likelihood: Likelihood,
    y: np.ndarray,
    scale: float,
    columns: np.ndarray,
    row_information: np.ndarray,
    variances: np.ndarray,
    coefficients: np.ndarray,
    predictor: np.ndarray,
) -> None:
    """Update the linear coefficients and `predictor` in place, by random-walk Metropolis on the exact likelihood."""
    size = len(columns)
    if size == 0:
        return
    zero_gradient = np.zeros(len(y))
    gram, zero_score = compute_block_products(columns, np.arange(size), row_information, zero_gradient, np.zeros(size))
    log_likelihood = sum_log_likelihood(likelihood, y, predictor, scale)
    for _ in range(size + 1):
        change = draw_gaussian_posterior(rng, gram, zero_score, variances, 4 / size)
        proposal = predictor.copy()
        _add_linear_terms(proposal, columns, change, 1.0)
        proposed_log_likelihood = sum_log_likelihood(likelihood, y, proposal, scale)
        log_ratio = proposed_log_likelihood - log_likelihood
        for i in range(size):
            log_ratio += _compute_increment_log_prior_ratio(coefficients, variances, 0.0, i, change[i])
        if accept_proposal(rng, log_ratio):
            log_likelihood = proposed_log_likelihood
            _add_linear_terms(predictor, columns, change, 1.0)
            for i in range(size):
                coefficients[i] += change[i]


@jit_helper
def _shift_segments(
    rng: np.random.Generator,
    likelihood: Likelihood,
    y: np.ndarray,
    scale: float,
    knot_indices: np.ndarray,
    sign: float,
    information: np.ndarray,
    variances: np.ndarray,
    increments: np.ndarray,
    predictor: np.ndarray,
) -> None:
    """Shift each segment of levels between large increments in place, by Metropolis steps on the exact likelihood.

    Some proposals are very wide, because the likelihood of a segment of zero counts is flat in one direction.
    """
    size = len(increments)
    segment_starts = np.empty(size, dtype=np.int64)  # by knot; the next three arrays are indexed by these starts
    segment_stops = np.full(size, size)
    shifts = np.zeros(size)
    log_likelihood_changes = np.zeros(size)
    threshold = 30 ** -rng.random()
    start = 0
    segment_information = 0.0
    for k in range(size):
        segment_starts[k] = start
        segment_information += information[k]
        if k == size - 1 or variances[k + 1] * segment_information > 30 * threshold:
            prior_variance = variances[start] if k == size - 1 else min(variances[start], variances[k + 1])
            proposal_information = segment_information * (1.0 if rng.random() < 0.6 else rng.random() ** 6)
            shifts[start] = 2 * rng.standard_normal() / math.sqrt(proposal_information + 1 / prior_variance)
            segment_stops[start] = k + 1
            start = k + 1
            segment_information = 0.0
    for row in range(len(y)):
        start = segment_starts[knot_indices[row]]
        shifted = predictor[row] + shifts[start]
        log_likelihood_changes[start] += compute_log_likelihood(likelihood, y[row], shifted, scale)
        log_likelihood_changes[start] -= compute_log_likelihood(likelihood, y[row], predictor[row], scale)
    start = 0
    while start < size:
        stop = segment_stops[start]
        shift = shifts[start]
        log_ratio = log_likelihood_changes[start]
        log_ratio += _compute_increment_log_prior_ratio(increments, variances, sign, start, shift)
        log_ratio += _compute_increment_log_prior_ratio(increments, variances, sign, stop, -shift)
        if accept_proposal(rng, log_ratio):
            increments[start] += shift
            if stop < size:
                increments[stop] -= shift
        else:
            shifts[start] = 0.0
        start = stop
    for row in range(len(y)):
        predictor[row] += shifts[segment_starts[knot_indices[row]]]


@jit_helper
def _sum_by_knot(values: np.ndarray, knot_indices: np.ndarray, knot_count: int) -> np.ndarray:
    totals = np.zeros(knot_count)
    for row in range(len(knot_indices)):
        totals[knot_indices[row]] += values[row]
    return totals


@jit_helper
def _add_process(predictor: np.ndarray, knot_indices: np.ndarray, increments: np.ndarray, factor: float) -> None:
    """Add `factor` times each row's level to `predictor`, in place."""
    levels = increments.copy()
    for k in range(1, len(levels)):
        levels[k] += levels[k - 1]
    for row in range(len(knot_indices)):
        predictor[row] += factor * levels[knot_indices[row]]


@jit_helper
def _add_linear_terms(predictor: np.ndarray, columns: np.ndarray, coefficients: np.ndarray, factor: float) -> None:
    """Add `factor * coefficients @ columns` to `predictor`, in place."""
    for i in range(len(columns)):
        for row in range(len(predictor)):
            predictor[row] += factor * coefficients[i] * columns[i, row]


@jit_helper
def _move_expansion_point(
    gradient: np.ndarray, weights: np.ndarray, expansion_point: np.ndarray, predictor: np.ndarray
) -> None:
    """Re-expand a quadratic form about `predictor`, updating `gradient` and `expansion_point` in place."""
    for row in range(len(gradient)):
        gradient[row] -= weights[row] * (predictor[row] - expansion_point[row])
        expansion_point[row] = predictor[row]


@jit_helper
def _update_collapsed_variances(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    spacing: np.ndarray,
    weights: np.ndarray,
    score: np.ndarray,
    variances: np.ndarray,
    global_variance: float,
) -> float:
    """Update `variances` in place with the levels integrated out, and return a new tau^2.

    Adjacent variances may also swap, which moves a jump to the next gap.
    """
    backward_weights, backward_score = _filter_backward(weights, score, variances)
    # The forward filter's estimate of level k - 1, given the data up to it.
    level_mean = 0.0
    level_variance = 0.0
    for k in range(len(weights)):
        if k > 0:
            precision_ratio = 1 + level_variance * backward_weights[k]
            information = backward_weights[k] / precision_ratio
            increment_score = (backward_score[k] - backward_weights[k] * level_mean) / precision_ratio
            prior_scale = global_variance * spacing[k]
            variances[k] = update_local_variance(rng, prior, variances[k], prior_scale, information, increment_score)
        if 0 < k < len(weights) - 1:
            messages = (
                level_mean,
                level_variance,
                weights[k],
                score[k],
                backward_weights[k + 1],
                backward_score[k + 1],
            )
            log_ratio = _compute_pair_log_evidence(variances[k + 1], variances[k], *messages)
            log_ratio -= _compute_pair_log_evidence(variances[k], variances[k + 1], *messages)
            log_ratio += _compute_swap_log_prior_ratio(prior, global_variance, spacing, variances, k)
            if accept_proposal(rng, log_ratio):
                variances[k], variances[k + 1] = variances[k + 1], variances[k]
        level_variance += variances[k]
        level_variance /= 1 + level_variance * weights[k]
        level_mean += level_variance * (score[k] - weights[k] * level_mean)
    arguments = (prior, global_variance, weights, score, variances)
    factor = math.exp(draw_slice_sample(rng, _compute_collapsed_global_log_density, 0.0, 1.5, arguments))
    for k in range(1, len(variances)):
        variances[k] *= factor
    return global_variance * factor


@jit_helper
def _draw_increments(
    rng: np.random.Generator, weights: np.ndarray, score: np.ndarray, variances: np.ndarray, noise_scale: float
) -> np.ndarray:
    """Return a posterior draw of the increments if `noise_scale` is 1, or their posterior mean if it is 0."""
    backward_weights, backward_score = _filter_backward(weights, score, variances)
    increments = np.empty(len(weights))
    level = 0.0
    for k in range(len(weights)):
        variance = variances[k] / (1 + variances[k] * backward_weights[k])
        increments[k] = variance * (backward_score[k] - backward_weights[k] * level)
        if noise_scale:
            increments[k] += noise_scale * math.sqrt(variance) * rng.standard_normal()
        level += increments[k]
    return increments


@jit_helper
def _filter_backward(weights: np.ndarray, score: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each level's weight and score from the data at and after it (the backward information filter)."""
    backward_weights = weights.copy()
    backward_score = score.copy()
    for k in range(len(weights) - 1, 0, -1):
        attenuation = 1 / (1 + variances[k] * backward_weights[k])
        backward_weights[k - 1] += attenuation * backward_weights[k]
        backward_score[k - 1] += attenuation * backward_score[k]
    return backward_weights, backward_score


@jit_helper
def _compute_pair_log_evidence(
    first_variance: float,
    second_variance: float,
    level_mean: float,
    level_variance: float,
    weight: float,
    score: float,
    backward_weight: float,
    backward_score: float,
) -> float:
    """Return the log marginal likelihood as a function of the variances of two adjacent increments."""
    attenuation = 1 / (1 + second_variance * backward_weight)
    second_score = backward_score - backward_weight * level_mean
    first_score = score - weight * level_mean + attenuation * second_score
    second_evidence = compute_log_evidence(second_variance, backward_weight, second_score)
    first_information = weight + attenuation * backward_weight
    return second_evidence + compute_log_evidence(level_variance + first_variance, first_information, first_score)


@jit_helper
def _compute_swap_log_prior_ratio(
    prior: ShrinkagePrior, global_variance: float, spacing: np.ndarray, variances: np.ndarray, k: int
) -> float:
    """Return the change in the log prior if increments k and k + 1 are swapped."""
    if abs(spacing[k] - spacing[k + 1]) < 1e-9 * spacing[k]:
        return 0.0
    first_scale = global_variance * spacing[k]
    second_scale = global_variance * spacing[k + 1]
    log_ratio = compute_log_prior(prior, variances[k + 1], first_scale)
    log_ratio += compute_log_prior(prior, variances[k], second_scale)
    log_ratio -= compute_log_prior(prior, variances[k], first_scale)
    return log_ratio - compute_log_prior(prior, variances[k + 1], second_scale)


@jit_helper
def _compute_collapsed_global_log_density(log_factor: float, arguments: tuple) -> float:
    prior, global_variance, weights, score, variances = arguments
    factor = math.exp(log_factor)
    backward_weight = 0.0
    backward_score = 0.0
    total = 0.0
    determinant = 1.0
    for k in range(len(weights) - 1, -1, -1):
        variance = variances[k] * factor if k else variances[0]
        if k and not MIN_VARIANCE < variance <= prior.max_variance:
            return -math.inf
        precision_ratio = 1 + variance * (backward_weight + weights[k])
        backward_weight = (backward_weight + weights[k]) / precision_ratio
        backward_score = (backward_score + score[k]) / precision_ratio
        total += variance * backward_score**2 * precision_ratio
        determinant *= precision_ratio
        if determinant > MAX_PRODUCT:
            total -= math.log(determinant)
            determinant = 1.0
    return (total - math.log(determinant)) / 2 + compute_log_global_prior(prior, global_variance * factor)


class LevelLikelihood(NamedTuple):
    """The likelihood expanded about the current levels. Arrays are by knot.

    Shifting a level by d changes the log likelihood by gradient d - weights d^2 / 2, or for the Poisson by
    gradient d - weights (e^d - 1). For a segment of levels, `gradient` and `weights` are summed.
    """

    is_poisson: bool
    gradient: np.ndarray
    weights: np.ndarray
    information: np.ndarray  # approximate, and used only to shape proposals


@jit_helper
def _update_increments(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    spacing: np.ndarray,
    sign: float,
    likelihood: LevelLikelihood,
    increments: np.ndarray,
    variances: np.ndarray,
    global_variance: float,
) -> float:
    """Update `increments` and `variances` in place by Metropolis steps, and return a new tau^2.

    The arrays of `likelihood` are overwritten.
    """
    size = len(increments)
    is_poisson, gradient, weights, information = likelihood
    total_information = 0.0
    for k in range(size):
        total_information += information[k]
    anchor_variance = size ** rng.random() / total_information
    _update_between_anchors(
        rng, prior, spacing, sign, likelihood, increments, variances, global_variance, anchor_variance
    )
    # Swap forwards and then backwards, so that a jump can move far in either direction.
    for step in range(2 * size - 4):
        k = step + 1 if step < size - 2 else 2 * size - 4 - step
        shift = increments[k + 1] - increments[k]
        log_ratio = _compute_shift_log_likelihood(is_poisson, gradient[k], weights[k], shift)
        log_ratio += _compute_swap_log_prior_ratio(prior, global_variance, spacing, variances, k)
        if accept_proposal(rng, log_ratio):
            increments[k], increments[k + 1] = increments[k + 1], increments[k]
            variances[k], variances[k + 1] = variances[k + 1], variances[k]
            gradient[k], weights[k] = _shift_expansion(is_poisson, gradient[k], weights[k], shift)
    mask_information = np.full(size - 1, total_information / size ** rng.random())
    return _update_global_variance(
        rng, prior, spacing, sign, likelihood, increments, variances, global_variance, mask_information
    )


@jit_helper
def _compute_increment_log_prior_ratio(
    increments: np.ndarray, variances: np.ndarray, sign: float, k: int, change: float
) -> float:
    """Return the change in the log prior if `change` is added to increment k; 0 if k is past the last knot."""
    if k == len(increments):
        return 0.0
    if k > 0 and sign * (increments[k] + change) < 0:
        return -math.inf
    return -change * (increments[k] + change / 2) / variances[k]


@jit_helper
def _compute_shift_log_likelihood(is_poisson: bool, gradient: float, weight: float, shift: float) -> float:
    return gradient * shift - weight * (math.exp(shift) - 1 if is_poisson else shift * shift / 2)


@jit_helper
def _shift_expansion(is_poisson: bool, gradient: float, weight: float, shift: float) -> tuple[float, float]:
    """Return `(gradient, weight)` expanded about a level that has moved by `shift`."""
    return (gradient, weight * math.exp(shift)) if is_poisson else (gradient - weight * shift, weight)


@jit_helper
def _update_between_anchors(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    spacing: np.ndarray,
    sign: float,
    likelihood: LevelLikelihood,
    increments: np.ndarray,
    variances: np.ndarray,
    global_variance: float,
    anchor_variance: float,
) -> None:
    """Update each increment and its variance in turn, in place.

    Changing one increment alone would shift all later levels, and be rejected. Instead the nearest anchors on each
    side (increments with variance above `anchor_variance`) compensate. The segments to the left and to the right then
    shift in opposite directions, and their information-weighted mean level is unchanged.
    """
    size = len(increments)
    is_poisson, gradient, weights, information = likelihood
    initial_increments = increments.copy()
    # Sums over the segment from each level up to the next anchor.
    segment_gradient = gradient.copy()
    segment_weights = weights.copy()
    segment_information = information.copy()
    next_anchors = np.full(size, size)
    for k in range(size - 2, -1, -1):
        next_anchors[k] = k + 1
        if variances[k + 1] <= anchor_variance:
            next_anchors[k] = next_anchors[k + 1]
            segment_gradient[k] += segment_gradient[k + 1]
            segment_weights[k] += segment_weights[k + 1]
            segment_information[k] += segment_information[k + 1]
    left_anchor = 0
    left_gradient = gradient[0]
    left_weight = weights[0]
    left_information = information[0]
    pending_shift = 0.0  # of the levels from k up to the next anchor
    for k in range(1, size):
        if next_anchors[k - 1] == k:
            pending_shift = 0.0
        right_anchor = next_anchors[k]
        right_gradient, right_weight = _shift_expansion(
            is_poisson, segment_gradient[k], segment_weights[k], pending_shift
        )
        prior_scale = global_variance * spacing[k]
        total_information = left_information + segment_information[k] + 2 * MIN_VARIANCE
        right_fraction = (left_information + MIN_VARIANCE) / total_information
        increment_information = right_fraction * segment_information[k]
        for kind in range(_RANDOM_WALK_PROPOSAL + 1):
            increment, variance, log_ratio = _propose_increment(
                rng, prior, kind, sign, increments[k], variances[k], prior_scale, increment_information
            )
            right_shift = (increment - increments[k]) * right_fraction
            left_shift = right_shift - (increment - increments[k])
            left_change = _compute_shift_log_likelihood(is_poisson, left_gradient, left_weight, left_shift)
            right_change = _compute_shift_log_likelihood(is_poisson, right_gradient, right_weight, right_shift)
            log_ratio += left_change + right_change
            log_ratio += _compute_increment_log_prior_ratio(increments, variances, sign, left_anchor, left_shift)
            log_ratio += _compute_increment_log_prior_ratio(increments, variances, sign, right_anchor, -right_shift)
            is_in_support = sign * increment >= 0 and MIN_VARIANCE < variance <= prior.max_variance
            if is_in_support and accept_proposal(rng, log_ratio):
                increments[k] = increment
                variances[k] = variance
                pending_shift += right_shift
                increments[left_anchor] += left_shift
                if right_anchor < size:
                    increments[right_anchor] -= right_shift
                left_gradient, left_weight = _shift_expansion(is_poisson, left_gradient, left_weight, left_shift)
                right_gradient, right_weight = _shift_expansion(is_poisson, right_gradient, right_weight, right_shift)
        # A squared half-Cauchy variable is an inverse-gamma mixture of inverse gammas.
        mixing = rng.standard_exponential() / (1 / prior_scale + 1 / variances[k])
        variance = (mixing + increments[k] ** 2 / 2) / rng.standard_exponential()
        if MIN_VARIANCE < variance <= prior.max_variance:
            variances[k] = variance
        if variances[k] > anchor_variance:
            left_anchor = k
            left_gradient = 0.0
            left_weight = 0.0
            left_information = 0.0
        level_gradient, level_weight = _shift_expansion(is_poisson, gradient[k], weights[k], pending_shift)
        left_gradient += level_gradient
        left_weight += level_weight
        left_information += information[k]
    shift = 0.0
    for k in range(size):
        shift += increments[k] - initial_increments[k]
        gradient[k], weights[k] = _shift_expansion(is_poisson, gradient[k], weights[k], shift)


@jit_helper
def _propose_increment(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    kind: int,
    sign: float,
    increment: float,
    variance: float,
    prior_scale: float,
    information: float,
) -> tuple[float, float, float]:
    """Return a proposed increment, its variance, and the log ratio of the prior and proposal densities."""
    if kind == _INDEPENDENT_PROPOSAL:
        variance = prior_scale * (rng.standard_normal() / rng.standard_normal()) ** 2
        increment = math.sqrt(variance) * rng.standard_normal()
        return sign * abs(increment) if sign else increment, variance, 0.0
    if kind == _RESCALING_PROPOSAL:
        factor = math.exp(2.5 * rng.standard_normal())
        new_variance = variance * factor**2
        log_ratio = compute_log_prior(prior, new_variance, prior_scale)
        log_ratio -= compute_log_prior(prior, variance, prior_scale)
        return increment * factor, new_variance, log_ratio
    change = 2 * rng.standard_normal() / math.sqrt(information + 1 / variance)
    return increment + change, variance, -change * (increment + change / 2) / variance


@jit_helper
def _update_global_variance(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    spacing: np.ndarray,
    sign: float,
    likelihood: LevelLikelihood,
    increments: np.ndarray,
    variances: np.ndarray,
    global_variance: float,
    mask_information: np.ndarray,
) -> float:
    """Rescale tau with the non-centered increments, each segment about its mean level, and return the new tau^2."""
    size = len(increments)
    is_noncentered = draw_noncentered_mask(rng, variances[1:], mask_information)
    direction = np.empty(size)  # each level's deviation from its segment's information-weighted mean
    start = 0
    level = 0.0
    weighted_sum = 0.0
    information = MIN_VARIANCE
    for k in range(size):
        level += increments[k] if k > start else 0.0
        direction[k] = level
        weighted_sum += level * likelihood.information[k]
        information += likelihood.information[k]
        if k == size - 1 or not is_noncentered[k]:
            for index in range(start, k + 1):
                direction[index] -= weighted_sum / information
            start = k + 1
            level = 0.0
            weighted_sum = 0.0
            information = MIN_VARIANCE
    state = (increments, variances, global_variance)
    arguments = (prior, spacing, sign, likelihood, state, mask_information, is_noncentered, direction)
    factor = math.exp(draw_slice_sample(rng, _compute_global_log_density, 0.0, 0.7, arguments))
    for k in range(size):
        if k > 0 and is_noncentered[k - 1]:
            increments[k] *= factor
            variances[k] *= factor**2
        else:
            increments[k] += (factor - 1) * (direction[k] - (direction[k - 1] if k else 0.0))
    return global_variance * factor**2


@jit_helper
def _compute_global_log_density(log_factor: float, arguments: tuple) -> float:
    prior, spacing, sign, likelihood, state, mask_information, is_noncentered, direction = arguments
    increments, variances, global_variance = state
    is_poisson, gradient, weights, _ = likelihood
    change = math.expm1(log_factor)
    total = compute_rescaled_log_prior(
        prior, (1 + change) ** 2, global_variance, spacing[1:], variances[1:], mask_information, is_noncentered
    )
    for k in range(len(increments)):
        total += _compute_shift_log_likelihood(is_poisson, gradient[k], weights[k], change * direction[k])
        if k == 0 or not is_noncentered[k - 1]:
            increment_change = change * (direction[k] - (direction[k - 1] if k else 0.0))
            total += _compute_increment_log_prior_ratio(increments, variances, sign, k, increment_change)
    return total
