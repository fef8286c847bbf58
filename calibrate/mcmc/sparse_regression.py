"""Linear regression under a shrinkage prior on single coefficients, for any likelihood with a quadratic form.

`SparseRegression` is one regression. `SpatialInclusion` has one at each of many sites, and makes each covariate's log
odds of inclusion a smooth surface.

`columns` is the (column, row) design, with the intercept first. `weights` and `gradient` are as returned by
`draw_quadratic_form`; every function that changes a coefficient updates `gradient` in place.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from smokecal.calibrate.basis import AFFINE_COLUMN_COUNT
from smokecal.calibrate.mcmc.group_regression import partition_groups, update_groups
from smokecal.calibrate.mcmc.likelihoods import (
    BERNOULLI,
    Likelihood,
    draw_quadratic_form,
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
    jit_simd_helper,
)
from smokecal.calibrate.mcmc.priors import (
    DIRICHLET_LAPLACE,
    LASSO,
    NORMAL,
    SPIKE_SLAB,
    ShrinkagePrior,
    compute_log_evidence,
    compute_log_global_prior,
    compute_log_prior,
    compute_rescaled_log_prior,
    draw_noncentered_mask,
    draw_spike_or_slab,
    update_local_variance,
    update_mixing_variables,
)

# Up to MAX_JOINT_COLUMNS, all columns are updated jointly; beyond it, in correlated blocks of MAX_BLOCK_COLUMNS.
MAX_JOINT_COLUMNS = 32
MAX_BLOCK_COLUMNS = 8
PARTITION_COUNT = 3  # each sweep uses one of this many partitions into blocks, at random
MAX_ACTIVE_COLUMNS = 400
GLOBAL_UPDATES_PER_SWEEP = 3  # tau mixes slowest, and is cheap to update
ROW_CHUNK_SIZE = 1024  # keeps a block's weighted columns in the CPU cache
LOG_ODDS_SCALE = 2.0  # multiplies the basis, and so every prior standard deviation
SURFACE_ALPHA = 1.0  # of the group Dirichlet-Laplace prior on a surface's non-affine weights
SURFACE_UPDATES_PER_STEP = 3


class SparseState(NamedTuple):
    """The state of a `SparseRegression` chain. Arrays are by column, with the intercept first."""

    coefficients: np.ndarray
    variances: np.ndarray
    mixing: np.ndarray
    log_odds: np.ndarray  # prior log odds of inclusion
    global_variance: float
    scale: float  # of the likelihood


class SparseRegression:
    """A sampler whose sweep costs O(rows * columns), also with more columns than rows.

    It records `intercept`, `coefficients` and, where the model has them, `scale`, `included` and `global_scale`.

    Parameters
    ----------
    design
        (row, column) predictors, without an intercept.
    y
        (row,) responses.
    likelihood
        Any but the Poisson.
    prior
        The prior on every coefficient but the intercept.
    intercept_variance
        The variance of the intercept's normal prior.
    sweep_count
        Gibbs sweeps per step.
    """

    def __init__(
        self,
        design: np.ndarray,
        y: np.ndarray,
        likelihood: Likelihood,
        prior: ShrinkagePrior,
        intercept_variance: float,
        sweep_count: int = 4,
    ) -> None:
        self.columns = np.ascontiguousarray(np.vstack([np.ones(len(y)), design.T]))
        self.y = np.array(y, dtype=float)
        self.likelihood = likelihood
        self.prior = prior
        self.intercept_variance = intercept_variance
        self.sweep_count = sweep_count
        self.partitions = _build_partitions(self.columns)

    def initialize_state(self, rng: np.random.Generator) -> SparseState:
        size = len(self.columns)
        prior = self.prior
        global_variance = rng.lognormal() / size
        variances = global_variance * rng.lognormal(size=size)
        mixing = np.ones(size)
        if prior.kind <= SPIKE_SLAB:
            mixing *= prior.slab_variance
            is_included = (prior.kind == NORMAL) | (rng.random(size) * size < 3)
            variances = np.where(is_included, prior.slab_variance, prior.spike_variance)
        variances[0] = self.intercept_variance
        coefficients = rng.normal(size=size) * np.sqrt(np.minimum(variances, 1 / size))
        return SparseState(coefficients, variances, mixing, np.full(size, -math.log(size)), global_variance, 1.0)

    def step(self, rng: np.random.Generator, state: SparseState) -> SparseState:
        arrays = (state.coefficients.copy(), state.variances.copy(), state.mixing.copy(), state.log_odds.copy())
        model = (self.columns, self.partitions, self.y, self.likelihood, self.prior)
        global_variance, scale = _run_sweeps(rng, *model, self.sweep_count, *arrays, state.global_variance, state.scale)
        return SparseState(*arrays, global_variance, scale)

    def record_state(self, state: SparseState) -> dict[str, Any]:
        record = {"intercept": state.coefficients[0], "coefficients": state.coefficients[1:]}
        if self.likelihood.kind != BERNOULLI:
            record["scale"] = state.scale
        if self.prior.kind == SPIKE_SLAB:
            record["included"] = state.variances[1:] != self.prior.spike_variance
        if self.prior.kind >= LASSO:
            record["global_scale"] = math.sqrt(state.global_variance)
        return record


def _build_partitions(columns: np.ndarray) -> np.ndarray:
    """Return (partition, block, member) column indices. Each block starts with the intercept and is padded with -1."""
    count = len(columns) - 1
    if count <= MAX_JOINT_COLUMNS:
        return np.arange(count + 1).reshape(1, 1, -1)
    partitions = np.full((PARTITION_COUNT, math.ceil(count / MAX_BLOCK_COLUMNS), MAX_BLOCK_COLUMNS + 1), -1)
    partitions[:, :, 0] = 0
    for index, partition in enumerate(partitions):
        blocks = partition_groups(columns[1:], np.ones(count, dtype=int), MAX_BLOCK_COLUMNS, index * count // 7)
        for padded_block, block in zip(partition, blocks, strict=True):
            padded_block[1 : len(block) + 1] = block + 1
    return partitions


@jit
def _run_sweeps(
    rng: np.random.Generator,
    columns: np.ndarray,
    partitions: np.ndarray,
    y: np.ndarray,
    likelihood: Likelihood,
    prior: ShrinkagePrior,
    sweep_count: int,
    coefficients: np.ndarray,
    variances: np.ndarray,
    mixing: np.ndarray,
    log_odds: np.ndarray,
    global_variance: float,
    scale: float,
) -> tuple[float, float]:
    """Update the state's arrays in place, and return the new `(global_variance, scale)`."""
    information = np.empty(len(columns))
    for _ in range(sweep_count):
        predictor = _combine_columns(columns, coefficients)
        if likelihood.kind == BERNOULLI:
            global_variance = _rescale_predictor(
                rng, y, likelihood, prior, predictor, coefficients, variances, mixing, global_variance
            )
        scale = update_scale(rng, likelihood, y, predictor, scale)
        weights, gradient = draw_quadratic_form(rng, likelihood, y, predictor, scale)
        partition = partitions[int(rng.random() * len(partitions))]
        for block_index in range(len(partition)):
            padded_block = partition[block_index]  # iteration would lose contiguity, and compile each callee twice
            size = len(padded_block)
            while padded_block[size - 1] < 0:
                size -= 1
            block = padded_block[:size]
            gram, score = compute_block_products(columns, block, weights, gradient, coefficients)
            if prior.kind != NORMAL:
                _update_block_variances(rng, prior, block, gram, score, global_variance, log_odds, variances, mixing)
            _update_block_coefficients(rng, columns, block, gram, score, variances, weights, gradient, coefficients)
            for i in range(size):
                information[block[i]] = gram[i, i] / 3  # conditioning on latent variables overstates the information
        if partitions.shape[1] > 1:
            block = _select_active_columns(rng, variances, information)
            gram, score = compute_block_products(columns, block, weights, gradient, coefficients)
            _update_block_coefficients(rng, columns, block, gram, score, variances, weights, gradient, coefficients)
        for _ in range(GLOBAL_UPDATES_PER_SWEEP if prior.kind >= LASSO else 0):
            global_variance = _update_global_variance(
                rng,
                columns[1:],
                prior,
                weights,
                gradient,
                information[1:],
                coefficients[1:],
                variances[1:],
                global_variance,
            )
        update_mixing_variables(rng, prior, coefficients[1:], variances[1:], mixing[1:])
        if prior.kind == SPIKE_SLAB and prior.inclusion_shape > 0:
            included_shape = prior.inclusion_shape
            excluded_shape = prior.inclusion_shape
            for variance in variances[1:]:
                included_shape += variance != prior.spike_variance
                excluded_shape += variance == prior.spike_variance
            log_odds.fill(math.log(rng.standard_gamma(included_shape) / rng.standard_gamma(excluded_shape)))
    return global_variance, scale


@jit_simd_helper
def _combine_columns(columns: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return `coefficients @ columns`."""
    total = np.zeros(columns.shape[1])
    for index in range(len(coefficients)):
        coefficient = coefficients[index]
        if coefficient != 0:
            for row in range(len(total)):
                total[row] += coefficient * columns[index, row]
    return total


@jit_simd_helper
def compute_block_products(
    columns: np.ndarray, block: np.ndarray, weights: np.ndarray, gradient: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(gram, score)` for the column indices in `block`, conditional on the other coefficients."""
    size = len(block)
    gram = np.zeros((size, size))
    score = np.zeros(size)
    weighted_column = np.empty(ROW_CHUNK_SIZE)
    for start in range(0, len(weights), ROW_CHUNK_SIZE):
        stop = start + ROW_CHUNK_SIZE
        chunk_weights = weights[start:stop]
        chunk_gradient = gradient[start:stop]
        for i in range(size):
            column = columns[block[i]][start:stop]
            total = 0.0
            for row in range(len(column)):
                weighted_column[row] = column[row] * chunk_weights[row]
                total += column[row] * chunk_gradient[row]
            score[i] += total
            for j in range(i + 1):
                column = columns[block[j]][start:stop]
                total = 0.0
                for row in range(len(column)):
                    total += weighted_column[row] * column[row]
                gram[i, j] += total
                gram[j, i] = gram[i, j]
    for i in range(size):
        for j in range(size):
            score[i] += gram[i, j] * coefficients[block[j]]
    return gram, score


@jit_helper
def _update_block_coefficients(
    rng: np.random.Generator,
    columns: np.ndarray,
    block: np.ndarray,
    gram: np.ndarray,
    score: np.ndarray,
    variances: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    coefficients: np.ndarray,
) -> None:
    """Redraw the block's coefficients jointly, in place. A coefficient with zero variance is exactly zero."""
    block_variances = np.empty(len(block))
    for i in range(len(block)):
        block_variances[i] = max(variances[block[i]], MIN_VARIANCE)
    draw = draw_gaussian_posterior(rng, gram, score, block_variances, 1.0)
    for i, index in enumerate(block):
        coefficient = draw[i] if variances[index] > 0 else 0.0
        change = coefficient - coefficients[index]
        coefficients[index] = coefficient
        if change != 0:
            column = columns[index]
            for row in range(len(gradient)):
                gradient[row] -= change * weights[row] * column[row]


@jit_helper
def _update_block_variances(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    block: np.ndarray,
    gram: np.ndarray,
    score: np.ndarray,
    global_variance: float,
    log_odds: np.ndarray,
    variances: np.ndarray,
    mixing: np.ndarray,
) -> None:
    """Update in place each variance but the intercept's, with all of the block's coefficients integrated out."""
    gram = gram.copy()
    score = score.copy()
    for i, index in enumerate(block):
        _apply_rank_one_update(gram, score, i, variances[index])
    for i in range(1, len(block)):
        index = block[i]
        variance = variances[index]
        # Remove this column's own contribution from the marginal covariance.
        deflation = max(1 - variance * gram[i, i], 1e-15)
        information = max(gram[i, i], 0.0) / deflation
        column_score = score[i] / deflation
        if prior.kind == SPIKE_SLAB:
            new_variance = draw_spike_or_slab(rng, prior, mixing[index], log_odds[index], information, column_score)
        else:
            prior_scale = mixing[index] if prior.kind == DIRICHLET_LAPLACE else global_variance
            new_variance = update_local_variance(rng, prior, variance, prior_scale, information, column_score)
        _apply_rank_one_update(gram, score, i, new_variance - variance)
        variances[index] = new_variance
    if prior.kind == SPIKE_SLAB:
        _swap_inclusions(rng, prior, block, gram, score, log_odds, variances, mixing)


@jit_helper
def _swap_inclusions(
    rng: np.random.Generator,
    prior: ShrinkagePrior,
    block: np.ndarray,
    gram: np.ndarray,
    score: np.ndarray,
    log_odds: np.ndarray,
    variances: np.ndarray,
    mixing: np.ndarray,
) -> None:
    """Propose to swap each included column with each excluded one, since collinear columns rarely enter together."""
    for first in range(1, len(block)):
        for second in range(1, first):
            i, j = (first, second) if variances[block[first]] == prior.spike_variance else (second, first)
            entering = block[i]
            leaving = block[j]
            if variances[entering] != prior.spike_variance or variances[leaving] == prior.spike_variance:
                continue
            change = variances[leaving] - prior.spike_variance
            gain = change / (1 + change * gram[i, i]) * gram[i, j]
            log_ratio = log_odds[entering] - log_odds[leaving] + compute_log_evidence(change, gram[i, i], score[i])
            log_ratio += compute_log_evidence(-change, gram[j, j] - gain * gram[i, j], score[j] - gain * score[i])
            if math.isfinite(log_ratio) and accept_proposal(rng, log_ratio):
                _apply_rank_one_update(gram, score, i, change)
                _apply_rank_one_update(gram, score, j, -change)
                variances[entering], variances[leaving] = variances[leaving], variances[entering]
                mixing[entering], mixing[leaving] = mixing[leaving], mixing[entering]


@jit_helper
def _apply_rank_one_update(gram: np.ndarray, score: np.ndarray, index: int, change: float) -> None:
    """Update gram = X' C^-1 X and score = X' C^-1 y in place for C += change x x', where x is column `index`."""
    if change == 0:
        return
    shrinkage = 1 / max(1 + change * gram[index, index], 1e-15)
    for i in range(len(score)):
        if i != index:
            gain = change * shrinkage * gram[i, index]
            score[i] -= gain * score[index]
            for j in range(len(score)):
                gram[i, j] -= gain * gram[index, j]
    # The column's own entries are multiplied, because subtraction would cancel when its variance is large.
    score[index] *= shrinkage
    for j in range(len(score)):
        gram[index, j] *= shrinkage
        gram[j, index] = gram[index, j]


@jit_helper
def _select_active_columns(rng: np.random.Generator, variances: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return the indices of the intercept and of the columns whose information exceeds their prior precision."""
    active = np.empty(MAX_ACTIVE_COLUMNS, dtype=np.int64)
    count = 0
    first_index = int(rng.random() * len(variances))
    for offset in range(len(variances)):
        index = (first_index + offset) % len(variances)
        if count < MAX_ACTIVE_COLUMNS and (index == 0 or variances[index] * information[index] > 1):
            active[count] = index
            count += 1
    return active[:count]


@jit_helper
def _update_global_variance(
    rng: np.random.Generator,
    columns: np.ndarray,
    prior: ShrinkagePrior,
    weights: np.ndarray,
    gradient: np.ndarray,
    information: np.ndarray,
    coefficients: np.ndarray,
    variances: np.ndarray,
    global_variance: float,
) -> float:
    """Rescale tau together with the non-centered coefficients and their variances, and return the new tau^2."""
    is_noncentered = draw_noncentered_mask(rng, variances, information)
    noncentered_coefficients = coefficients.copy()
    for index in range(len(coefficients)):
        noncentered_coefficients[index] *= is_noncentered[index]
    direction = _combine_columns(columns, noncentered_coefficients)
    linear = 0.0
    quadratic = 0.0
    for row in range(len(direction)):
        linear += gradient[row] * direction[row]
        quadratic += weights[row] * direction[row] ** 2
    spacing = np.ones(len(coefficients))
    arguments = (prior, global_variance, spacing, variances, information, is_noncentered, linear, quadratic)
    factor = math.exp(draw_slice_sample(rng, _compute_global_log_density, 0.0, 0.7, arguments))
    for index in range(len(coefficients)):
        if is_noncentered[index]:
            coefficients[index] *= factor
            variances[index] *= factor**2
    for row in range(len(gradient)):
        gradient[row] -= (factor - 1) * weights[row] * direction[row]
    return global_variance * factor**2


@jit_helper
def _compute_global_log_density(log_factor: float, arguments: tuple) -> float:
    prior, global_variance, spacing, variances, information, is_noncentered, linear, quadratic = arguments
    change = math.expm1(log_factor)
    log_prior = compute_rescaled_log_prior(
        prior, (1 + change) ** 2, global_variance, spacing, variances, information, is_noncentered
    )
    return log_prior + linear * change - quadratic * change**2 / 2


@jit_helper
def _rescale_predictor(
    rng: np.random.Generator,
    y: np.ndarray,
    likelihood: Likelihood,
    prior: ShrinkagePrior,
    predictor: np.ndarray,
    coefficients: np.ndarray,
    variances: np.ndarray,
    mixing: np.ndarray,
    global_variance: float,
) -> float:
    """Rescale all coefficients in place by two Metropolis steps on the exact likelihood, and return the new tau^2.

    Polya-gamma augmentation mixes slowest in this direction, and hardly at all when the classes are separable.
    """
    log_likelihood = sum_log_likelihood(likelihood, y, predictor, 1.0)
    proposal = predictor.copy()
    for attempt in range(2):
        log_factor = rng.standard_normal() * (5 / math.sqrt(len(y)) if attempt else rng.random())
        factor = math.exp(log_factor)
        for row in range(len(y)):
            proposal[row] = factor * predictor[row]
        proposed_log_likelihood = sum_log_likelihood(likelihood, y, proposal, 1.0)
        log_ratio = proposed_log_likelihood - log_likelihood
        if prior.kind >= LASSO:
            proposed_log_prior = compute_log_global_prior(prior, factor**2 * global_variance)
            log_ratio += proposed_log_prior - compute_log_global_prior(prior, global_variance)
        for index, variance in enumerate(variances):
            if index == 0 or prior.kind <= SPIKE_SLAB:
                if variance > 0:
                    log_ratio += log_factor - (factor**2 - 1) * coefficients[index] ** 2 / variance / 2
            elif not MIN_VARIANCE < factor**2 * variance <= prior.max_variance:
                log_ratio = -math.inf
            elif prior.kind == DIRICHLET_LAPLACE:
                log_ratio += compute_log_prior(prior, factor**2 * variance, mixing[index])
                log_ratio -= compute_log_prior(prior, variance, mixing[index])
        if accept_proposal(rng, log_ratio):
            log_likelihood = proposed_log_likelihood
            if prior.kind >= LASSO:
                global_variance *= factor**2
            for row in range(len(y)):
                predictor[row] = proposal[row]
            for index in range(len(variances)):
                coefficients[index] *= factor
                if index > 0 and prior.kind > SPIKE_SLAB:
                    variances[index] *= factor**2
    return global_variance


class InclusionState(NamedTuple):
    """The state of a `SpatialInclusion` chain."""

    site_states: list[SparseState]
    surfaces: np.ndarray  # (covariate, basis column) weights
    variances: np.ndarray  # (covariate, basis column) prior variances of the weights


class SpatialInclusion:
    """A sampler that records each site's variables along a first axis, and the `surfaces`.

    Parameters
    ----------
    site_samplers
        One regression per site, each with a point-mass spike and `inclusion_shape=0`.
    basis
        The (site, column) values of a `ThinPlateBasis`.
    """

    def __init__(self, site_samplers: Sequence[SparseRegression], basis: np.ndarray) -> None:
        self.site_samplers = site_samplers
        self.basis = LOG_ODDS_SCALE * basis
        self.edges = np.unique([0, AFFINE_COLUMN_COUNT, basis.shape[1]])

    def initialize_state(self, rng: np.random.Generator) -> InclusionState:
        shape = (len(self.site_samplers[0].columns) - 1, self.basis.shape[1])
        site_states = [sampler.initialize_state(rng) for sampler in self.site_samplers]
        return InclusionState(site_states, rng.normal(0, 0.3, shape), np.ones(shape))

    def step(self, rng: np.random.Generator, state: InclusionState) -> InclusionState:
        log_odds = np.pad(self.basis @ state.surfaces.T, ((0, 0), (1, 0)))
        site_states = [
            sampler.step(rng, site_state._replace(log_odds=site_log_odds))
            for sampler, site_state, site_log_odds in zip(self.site_samplers, state.site_states, log_odds, strict=True)
        ]
        included = np.array([site_state.variances[1:] > 0 for site_state in site_states], dtype=float).T.copy()
        surfaces = state.surfaces.copy()
        variances = state.variances.copy()
        for index in range(len(surfaces)):
            for _ in range(SURFACE_UPDATES_PER_STEP):
                surfaces[index] = self._update_surface(rng, surfaces[index], variances[index], included[index])
        return InclusionState(site_states, surfaces, variances)

    def record_state(self, state: InclusionState) -> dict[str, Any]:
        records = list(map(SparseRegression.record_state, self.site_samplers, state.site_states, strict=True))
        by_site = {name: np.array([record[name] for record in records]) for name in records[0]}
        return by_site | {"surfaces": LOG_ODDS_SCALE * state.surfaces}

    def _update_surface(
        self, rng: np.random.Generator, surface: np.ndarray, variances: np.ndarray, included: np.ndarray
    ) -> np.ndarray:
        """Return new weights from the logistic regression of `included` on the basis; update `variances` in place."""
        weights, _ = draw_quadratic_form(rng, Likelihood(BERNOULLI), included, self.basis @ surface, 1.0)
        gram = self.basis.T @ (weights[:, None] * self.basis)
        score = (included - 0.5) @ self.basis
        return update_groups(rng, gram, score, self.edges, variances, self.edges[:-1] > 0, 1.0, SURFACE_ALPHA)[0]
