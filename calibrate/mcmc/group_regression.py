"""Gaussian regression on groups of columns under the group Dirichlet-Laplace prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import block_diag, coo_array

from smokecal.calibrate.mcmc.primitives import (
    MIN_VARIANCE,
    draw_slice_sample,
    eliminate_columns,
    jit,
    jit_helper,
    jit_simd,
    solve_gaussian_posterior,
)
from smokecal.calibrate.mcmc.priors import MAX_PRODUCT, compute_log_group_prior, draw_group_scale

# Up to MAX_JOINT_COLUMNS, all groups are updated jointly; beyond it, in correlated blocks of MAX_BLOCK_COLUMNS.
MAX_JOINT_COLUMNS = 320
MAX_BLOCK_COLUMNS = 100
BLOCK_UPDATE_PROBABILITY = 0.25  # a block update costs as much as several single-group sweeps
SINGLE_GROUP_SWEEPS_PER_STEP = 3
COLLAPSED_UPDATES_PER_GROUP = 2  # an update is cheap beside integrating out the other groups
_ZERO: Any = np.intp(0)  # numba would compile each callee once more for a literal 0


@dataclass(frozen=True)
class SufficientStatistics:
    """X'X, X'y, y'y and n, as the data set with fewest rows for which design'design = X'X and design'response = X'y."""

    design: np.ndarray
    response: np.ndarray
    residual_sum_of_squares: float  # y'y - response'response
    row_count: float

    @classmethod
    def from_products(cls, gram: np.ndarray, score: np.ndarray, sum_of_squares: float, row_count: float) -> Self:
        """Build from X'X, X'y, y'y and n. They may be weighted sums and an effective sample size."""
        norms = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1.0))
        eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(norms, norms))
        is_nonzero = eigenvalues > 1e-12 * len(eigenvalues)
        singular_values = np.sqrt(eigenvalues[is_nonzero])
        rotation = eigenvectors[:, is_nonzero].T
        response = rotation @ (score / norms) / singular_values
        design = singular_values[:, None] * rotation * norms
        return cls(design, response, max(sum_of_squares - response @ response, 0.0), row_count)

    @classmethod
    def from_data(cls, design: np.ndarray, response: np.ndarray) -> Self:
        """Build from a (row, column) design and a (row,) response."""
        if len(design) <= design.shape[1]:
            return cls(design, response, 0.0, len(design))
        return cls.from_products(design.T @ design, design.T @ response, response @ response, len(design))


class GroupState(NamedTuple):
    """The state of a `GroupRegression` chain."""

    rotated_coefficients: np.ndarray  # (column,) on each group's principal axes
    variances: np.ndarray  # (group,) lambda
    noise_variance: float


class _GroupBlock(NamedTuple):
    """Groups that are updated jointly."""

    groups: np.ndarray
    column_indices: np.ndarray
    edges: np.ndarray  # the groups' boundaries within `column_indices`
    gram: np.ndarray


class GroupRegression:
    """A sampler for y = X b + N(0, noise_variance), where group j's coefficients are N(0, noise_variance lambda_j).

    It records `coefficients`, `variances` (lambda) and `noise` (the noise variance). Up to `MAX_JOINT_COLUMNS` the
    draws are nearly independent, and `Schedule(chains=2, warmup=20, draws=150, max_draws=1200)` is sufficient.

    Parameters
    ----------
    statistics
        The data.
    sizes
        The number of consecutive columns in each group.
    fixed_variances
        lambda_j for each group, large for an unpenalized one. Where it is NaN, as by default, lambda_j has the group
        Dirichlet-Laplace prior.
    alpha
        The Dirichlet concentration.
    noise_prior
        The shape and scale of the inverse-gamma prior on the noise variance.
    """

    def __init__(
        self,
        statistics: SufficientStatistics,
        sizes: Sequence[int] | np.ndarray,
        fixed_variances: Sequence[float] | np.ndarray | None = None,
        *,
        alpha: float = 0.5,
        noise_prior: tuple[float, float] = (0.01, 0.01),
    ) -> None:
        self.statistics = statistics
        self.alpha = float(alpha)
        self.noise_prior = noise_prior
        self.sizes = np.asarray(sizes, dtype=np.int64)
        self.fixed_variances = (
            np.full(len(sizes), np.nan) if fixed_variances is None else np.asarray(fixed_variances, dtype=float)
        )
        self.is_shrunk = np.isnan(self.fixed_variances)
        self.edges = np.concatenate([[0], np.cumsum(self.sizes)])
        designs = np.split(statistics.design, self.edges[1:-1], axis=1)
        self.rotation = block_diag(
            [coo_array(np.linalg.eigh(design.T @ design)[1]) for design in designs], format="csr"
        )
        self.columns = np.ascontiguousarray((statistics.design @ self.rotation).T)
        self.information = np.square(self.columns).sum(axis=1)
        max_columns = MAX_JOINT_COLUMNS if self.edges[-1] <= MAX_JOINT_COLUMNS else MAX_BLOCK_COLUMNS
        self.blocks = [self._build_block(groups) for groups in partition_groups(self.columns, self.sizes, max_columns)]
        # The prior precision of each coefficient whose lambda is fixed, and 0 for the others.
        self.fixed_precisions = np.repeat(np.where(self.is_shrunk, 0, 1 / self.fixed_variances), self.sizes)
        self.prior_shape = noise_prior[0] + alpha * self.is_shrunk.sum() + self.sizes[~self.is_shrunk].sum() / 2

    def initialize_state(self, rng: np.random.Generator) -> GroupState:
        shape, scale = self.noise_prior
        statistics = self.statistics
        sum_of_squares = statistics.response @ statistics.response + statistics.residual_sum_of_squares
        noise_variance = (sum_of_squares + 2 * scale) / (statistics.row_count + 2 * shape) * rng.uniform(0.3, 1.0)
        variances = np.where(self.is_shrunk, rng.lognormal(-4.0, 2.0, len(self.sizes)), self.fixed_variances)
        return GroupState(np.zeros(self.edges[-1]), variances, noise_variance)

    def step(self, rng: np.random.Generator, state: GroupState) -> GroupState:
        coefficients = state.rotated_coefficients.copy()
        variances = state.variances.copy()
        noise_variance = state.noise_variance
        residuals = self.statistics.response - coefficients @ self.columns
        arrays = (residuals, coefficients, variances)
        if len(self.blocks) == 1:
            total_scale = self._update_block(rng, self.blocks[0], noise_variance, *arrays)
            noise_variance = self._update_noise(rng, noise_variance, total_scale, *arrays)
            return GroupState(coefficients, variances, noise_variance)
        if rng.random() < BLOCK_UPDATE_PROBABILITY:
            self._update_block(rng, self.blocks[rng.integers(len(self.blocks))], noise_variance, *arrays)
        model = (self.columns, self.information, self.edges, self.is_shrunk, self.alpha)
        for _ in range(SINGLE_GROUP_SWEEPS_PER_STEP):
            score = np.empty(self.sizes.max())
            total_scale = _update_single_groups(rng, *model, math.sqrt(noise_variance), score, *arrays)
            noise_variance = self._update_noise(rng, noise_variance, total_scale, *arrays)
        return GroupState(coefficients, variances, noise_variance)

    def record_state(self, state: GroupState) -> dict[str, Any]:
        coefficients = self.rotation @ state.rotated_coefficients
        return {"coefficients": coefficients, "variances": state.variances, "noise": state.noise_variance}

    def _update_block(
        self,
        rng: np.random.Generator,
        block: _GroupBlock,
        noise_variance: float,
        residuals: np.ndarray,
        coefficients: np.ndarray,
        variances: np.ndarray,
    ) -> float:
        """Apply `update_groups` to one block, in place, and return the sum of its group scales."""
        groups, indices, edges, gram = block
        columns = self.columns if len(self.blocks) == 1 else self.columns[indices]
        residuals += coefficients[indices] @ columns
        column_variances = variances[groups].repeat(self.sizes[groups])
        draw, total_scale = update_groups(
            rng, gram, columns @ residuals, edges, column_variances, self.is_shrunk[groups], noise_variance, self.alpha
        )
        variances[groups] = column_variances[edges[:-1]]
        coefficients[indices] = draw
        residuals -= draw @ columns
        return total_scale

    def _update_noise(
        self,
        rng: np.random.Generator,
        noise_variance: float,
        total_scale: float,
        residuals: np.ndarray,
        coefficients: np.ndarray,
        variances: np.ndarray,
    ) -> float:
        """Return a new noise variance given the sum of all group scales, and rescale `variances` in place.

        Holding noise_variance * lambda fixed keeps the prior-dominated coefficients from constraining the noise.
        """
        statistics = self.statistics
        squares = statistics.residual_sum_of_squares + residuals @ residuals + self.fixed_precisions @ coefficients**2
        scale = self.noise_prior[1] + (squares + noise_variance * total_scale) / 2
        new_variance = scale / rng.standard_gamma(self.prior_shape + statistics.row_count / 2)
        np.maximum(variances * (noise_variance / new_variance), MIN_VARIANCE, out=variances, where=self.is_shrunk)
        return new_variance

    def _build_block(self, groups: np.ndarray) -> _GroupBlock:
        indices = np.concatenate([np.arange(self.edges[group], self.edges[group + 1]) for group in groups])
        columns = self.columns[indices]
        edges = np.concatenate([[0], np.cumsum(self.sizes[groups])])
        return _GroupBlock(groups, indices, edges, columns @ columns.T)


def partition_groups(
    columns: np.ndarray, sizes: np.ndarray, max_columns: int, first_group: int = 0
) -> list[np.ndarray]:
    """Partition groups of columns into blocks of correlated groups, and return each block's sorted group indices.

    Each block is the next unassigned group, counting from `first_group`, with the groups most correlated with it.

    Parameters
    ----------
    columns
        The (column, row) design.
    sizes
        The number of consecutive columns in each group.
    max_columns
        The most columns in a block, unless one group alone has more.
    """
    edges = np.concatenate([[0], np.cumsum(sizes)])
    unit_columns = columns / np.sqrt(np.maximum(np.square(columns).sum(axis=1), MIN_VARIANCE))[:, None]
    unassigned = np.roll(np.arange(len(sizes)), -first_group)
    blocks = []
    while len(unassigned):
        seed_columns = unit_columns[edges[unassigned[0]] : edges[unassigned[0] + 1]]
        squared_correlations = np.square(unit_columns @ seed_columns.T).sum(axis=1)
        similarity = np.add.reduceat(squared_correlations, edges[:-1]) / sizes
        candidates = unassigned[np.argsort(-similarity[unassigned], kind="stable")]
        count = max(int(np.searchsorted(np.cumsum(sizes[candidates]), max_columns, side="right")), 1)
        blocks.append(np.sort(candidates[:count]))
        unassigned = unassigned[~np.isin(unassigned, blocks[-1])]
    return blocks


def update_groups(
    rng: np.random.Generator,
    gram: np.ndarray,
    score: np.ndarray,
    edges: np.ndarray,
    variances: np.ndarray,
    is_shrunk: np.ndarray,
    noise_variance: float,
    alpha: float,
) -> tuple[np.ndarray, float]:
    """Update each shrunk group's lambda with all coefficients integrated out, so that collinear groups mix.

    The groups are bisected recursively, integrating out one half at a time. This costs about two Cholesky
    factorizations in all, and avoids cancellation when a variance is nearly zero.

    Parameters
    ----------
    gram, score
        X'X and X'y.
    edges
        The groups' boundaries among the columns.
    variances
        (column,) lambda of each column's group, updated in place.
    is_shrunk
        (group,) mask of the groups to update.

    Returns
    -------
    tuple
        A (column,) draw of the coefficients given the new variances, and the sum of the new group scales phi tau.
    """
    size = len(score)
    # One matrix for each depth of the bisection, and one for a single group.
    products = np.empty(((len(is_shrunk) - 1).bit_length() + 2, size + 1, size + 1))
    products[0, :-1, :-1] = gram
    products[0, -1, :-1] = score
    products[0, -1, -1] = 0.0
    draw = rng.normal(0, math.sqrt(noise_variance), size)
    model = (edges, variances, is_shrunk, noise_variance, alpha)
    return draw, _run_collapsed_sweep(rng, products, *model, np.empty(size), draw)


@jit
def _run_collapsed_sweep(
    rng: np.random.Generator,
    products: np.ndarray,
    edges: np.ndarray,
    variances: np.ndarray,
    is_shrunk: np.ndarray,
    noise_variance: float,
    alpha: float,
    trial_variances: np.ndarray,
    draw: np.ndarray,
) -> float:
    """Return the sum of the new group scales, and turn the noise in `draw` into the coefficients.

    At each depth, `products[depth]` has the columns that were just integrated out, then from `offset` those of the
    groups `start:stop`, then y. `trial_variances` is work space.
    """
    total_scale = 0.0
    for group in range(len(is_shrunk)):
        start = _ZERO
        depth = _ZERO
        offset = _ZERO
        stop = len(is_shrunk)
        while stop - start > 1:
            middle = (start + stop) // 2
            size = edges[stop] - edges[start]
            shift = edges[middle] - edges[start] if group < middle else 0
            count = size - shift if group < middle else edges[middle] - edges[start]
            if group == (start if group < middle else middle):  # the first visit to this half
                _copy_products(products, depth, offset, size, shift)
                eliminate_columns(products[depth + 1], size + 1, variances[edges[start] + shift :], count)
            start, stop = (start, middle) if group < middle else (middle, stop)
            depth += 1
            offset = count
        if is_shrunk[group]:
            size = edges[stop] - edges[start]
            variance = variances[edges[group]]
            ratio = 1.0
            for _ in range(COLLAPSED_UPDATES_PER_GROUP):
                # With the ratio of lambda to the group scale held fixed, one step can cross the prior's whole range.
                ratio = variance / draw_group_scale(rng, variance, alpha)
                arguments = (ratio, alpha, noise_variance, products, depth, offset, size, trial_variances)
                variance = math.exp(
                    draw_slice_sample(rng, _compute_collapsed_log_density, math.log(variance), 2 + 1 / alpha, arguments)
                )
            for column in range(size):
                variances[edges[group] + column] = variance
            total_scale += variance / ratio
    solve_gaussian_posterior(products[0], variances, draw)
    return total_scale


@jit_helper
def _copy_products(products: np.ndarray, depth: int, offset: int, size: int, shift: int) -> None:
    """Copy the lower triangle of `size` columns from `offset`, and y, to the next depth, rotated left by `shift`."""
    for row in range(size + 1):
        first = offset + (size if row == size else row + shift - size * (row + shift >= size))
        for column in range(row + (row < size)):
            second = offset + column + shift - size * (column + shift >= size)
            source = products[depth, first, second] if first > second else products[depth, second, first]
            products[depth + 1, row, column] = source
    products[depth + 1, size, size] = 0.0


@jit_helper
def _compute_collapsed_log_density(log_variance: float, arguments: tuple) -> float:
    """Return log prior + (s' Q^-1 s / noise_variance - log det(lambda Q)) / 2, where Q = gram + I / lambda."""
    ratio, alpha, noise_variance, products, depth, offset, size, variances = arguments
    total = compute_log_group_prior(log_variance, ratio, alpha) - size * log_variance / 2
    variance = math.exp(log_variance)
    for column in range(size):
        variances[column] = variance
    _copy_products(products, depth, offset, size, _ZERO)
    factor = products[depth + 1]
    eliminate_columns(factor, size + 1, variances, size)
    for column in range(size):
        total -= math.log(factor[column, column])
    return total - factor[size, size] / noise_variance / 2


@jit_simd
def _update_single_groups(
    rng: np.random.Generator,
    columns: np.ndarray,
    information: np.ndarray,
    edges: np.ndarray,
    is_shrunk: np.ndarray,
    alpha: float,
    noise_sd: float,
    score: np.ndarray,
    residuals: np.ndarray,
    coefficients: np.ndarray,
    variances: np.ndarray,
) -> float:
    """Redraw in place each group's lambda and coefficients given the other groups; return the sum of group scales.

    A group's columns are orthogonal, with squared norms `information`. `score` is work space for the largest group.
    """
    total_scale = 0.0
    for group in range(len(is_shrunk)):
        start = edges[group]
        size = edges[group + 1] - start
        for axis in range(size):
            total = information[start + axis] * coefficients[start + axis]
            for row in range(len(residuals)):
                total += columns[start + axis, row] * residuals[row]
            score[axis] = total / noise_sd
        if is_shrunk[group]:
            ratio = variances[group] / draw_group_scale(rng, variances[group], alpha)
            arguments = (ratio, alpha, information[start : start + size], score)
            log_variance = math.log(variances[group])
            log_variance = draw_slice_sample(rng, _compute_group_log_density, log_variance, 2 + 1 / alpha, arguments)
            variances[group] = math.exp(log_variance)
            total_scale += variances[group] / ratio
        for axis in range(size):
            precision = information[start + axis] + 1 / variances[group]
            draw = noise_sd * (score[axis] / precision + rng.standard_normal() / math.sqrt(precision))
            change = draw - coefficients[start + axis]
            coefficients[start + axis] = draw
            for row in range(len(residuals)):
                residuals[row] -= change * columns[start + axis, row]
    return total_scale


@jit_helper
def _compute_group_log_density(log_variance: float, arguments: tuple) -> float:
    """Return `_compute_collapsed_log_density` for a diagonal gram, and a score divided by the noise's sd."""
    ratio, alpha, information, score = arguments
    variance = math.exp(log_variance)
    total = compute_log_group_prior(log_variance, ratio, alpha)
    determinant = 1.0
    for index in range(len(information)):
        precision_ratio = 1 + variance * information[index]
        total += variance * score[index] * score[index] / precision_ratio / 2
        determinant *= precision_ratio
        if determinant > MAX_PRODUCT:
            total -= math.log(determinant) / 2
            determinant = 1.0
    return total - math.log(determinant) / 2
