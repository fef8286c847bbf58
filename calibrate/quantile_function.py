"""Distributions of Y = Q(Z), where Z is standard normal and Q is increasing and piecewise linear.

`scores` are the values of Z at the knots, and `knots` the values of Y there, along the first axis. The two outer
segments extend to infinity, so two knots define a normal distribution. Where Y is log(1 + PM2.5), values below zero
count as zero.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.special import ndtr

MIN_SLOPE = 1e-6
INFINITE_SCORE = 30.0
MAX_QUADRATURE_SCORE = 6.0
MAX_LOG_PM25 = 14.0  # 1.2 g/m3: bounds the contribution of the far tail to a mean


def compute_hat_weights(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return (..., node) weights of linear interpolation at `points`, extrapolating beyond the outer `nodes`."""
    # Row k + 1 is the fraction of segment k that lies below each point.
    ramps = np.empty((len(nodes) + 1, *points.shape), points.dtype)
    ramps[0] = 1
    ramps[-1] = 0
    for index, (start, end) in enumerate(pairwise(nodes.tolist())):
        lower = 0 if index else -np.inf
        upper = 1 if index < len(nodes) - 2 else np.inf
        np.clip((points - start) / (end - start), lower, upper, out=ramps[index + 1, ...])
    return np.moveaxis(ramps[:-1] - ramps[1:], 0, -1)


def compute_values(scores: np.ndarray, knots: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return Q(ranks), for normal scores `ranks` that broadcast against `knots[0]`."""
    values = np.zeros(np.broadcast_shapes(knots.shape[1:], ranks.shape), np.result_type(knots, ranks))
    values += knots[0]
    step = np.empty_like(values)
    for index, (lower, upper, slope) in enumerate(_iterate_segments(scores, knots)):
        np.subtract(ranks.clip(lower, upper), float(scores[index]), out=step)
        step *= slope
        values += step
    return values


def compute_ranks(scores: np.ndarray, knots: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Return the normal scores of `values`: the inverse of `compute_values`."""
    shape = np.broadcast_shapes(knots.shape[1:], np.shape(values))
    ranks = np.full(shape, scores[0], np.result_type(knots, values, 1.0))
    step = np.empty_like(ranks)
    for index, (lower, upper, slope) in enumerate(_iterate_segments(scores, knots)):
        score = float(scores[index])
        np.subtract(values, knots[index], out=step)
        step *= 1 / slope
        ranks += step.clip(lower - score, upper - score, out=step)
    return ranks


def compute_log_mean(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return E Y."""
    return np.tensordot(_compute_weight_moments(tuple(scores))[0].astype(knots.dtype), knots, 1)


def compute_log_sd(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the standard deviation of Y."""
    increments = np.diff(knots, axis=0)
    covariance = _compute_weight_moments(tuple(scores))[1].astype(knots.dtype)
    return np.sqrt(np.maximum((increments * np.tensordot(covariance, increments, 1)).sum(axis=0), 0))


def compute_mean(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return E max(exp(Y) - 1, 0) in ug/m3, by quadrature with an error of about 0.1% or 0.01 ug/m3."""
    weights, mass = _build_quadrature(tuple(scores), 3)
    values = np.tensordot(weights.astype(knots.dtype), knots, 1)
    np.exp(np.clip(values, 0, MAX_LOG_PM25, out=values), out=values)
    return np.maximum(np.tensordot(mass.astype(knots.dtype), values, 1) - 1, 0)


def compute_crps(scores: np.ndarray, knots: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the CRPS of max(Y, 0) for `observed` >= 0, in closed form.

    CRPS = 2 E max(Y - observed, 0) - 2 E[Phi(Z) max(Y, 0)] + observed
    """
    zero_rank = compute_ranks(scores, knots, 0.0)
    observed_rank = compute_ranks(scores, knots, observed)
    total = np.asarray(observed, float)
    for index, (lower, upper, slope) in enumerate(_iterate_segments(scores, knots)):
        intercept = knots[index] - slope * float(scores[index])
        for bound, factor in ((upper, 2), (lower, -2)):
            above_observed = np.maximum(observed_rank, bound)
            above_zero = np.maximum(zero_rank, bound)
            cdf = ndtr(above_zero)
            weighted = slope * (ndtr(2**0.5 * above_zero) / (2 * np.pi**0.5) - _compute_density(above_zero) * cdf)
            excess = (intercept - observed) * ndtr(above_observed) - slope * _compute_density(above_observed)
            total = total + factor * (excess - intercept * cdf**2 / 2 - weighted)
    return total


def get_segment_bounds(scores: np.ndarray) -> np.ndarray:
    """Return the (lower or upper, segment) scores at which each linear segment ends."""
    bounds = np.r_[-INFINITE_SCORE, scores[1:-1], INFINITE_SCORE]
    return np.stack([bounds[:-1], bounds[1:]])


def _iterate_segments(scores: np.ndarray, knots: np.ndarray) -> Iterator[tuple[float, float, np.ndarray]]:
    """Yield the lower score, upper score and slope of each linear segment."""
    for index, (lower, upper) in enumerate(get_segment_bounds(scores).T.tolist()):
        slope = (knots[index + 1] - knots[index]) / float(scores[index + 1] - scores[index])
        yield lower, upper, slope.clip(MIN_SLOPE, np.inf)


@cache
def _build_quadrature(scores: tuple[float, ...], node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hat weights and normal probability mass of Gauss-Legendre nodes, in panels that end at each knot."""
    lower_tail = np.arange(scores[0] - 1, -MAX_QUADRATURE_SCORE, -1)
    upper_tail = np.arange(scores[-1] + 1, MAX_QUADRATURE_SCORE)
    edges = np.unique(np.r_[-MAX_QUADRATURE_SCORE, scores, lower_tail, upper_tail, MAX_QUADRATURE_SCORE])
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    ranks = (edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2).ravel()
    mass = (np.diff(edges)[:, None] * weights).ravel() * _compute_density(ranks)
    return compute_hat_weights(np.array(scores), ranks), mass / mass.sum()


@cache
def _compute_weight_moments(scores: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the hat weights at Z, and the covariance of the weights of the knots' increments."""
    weights, mass = _build_quadrature(scores, 12)
    increment_weights = np.cumsum(weights[:, :0:-1], axis=1)[:, ::-1]
    return mass @ weights, np.atleast_2d(np.cov(increment_weights.T, aweights=mass, ddof=0))


def _compute_density(scores: np.ndarray) -> np.ndarray:
    return np.exp(-(scores**2) / 2) * (2 * np.pi) ** -0.5
