"""Quantiles of a mixture of the distributions of `quantile_function`.

This is a compiled kernel, in a module apart so that a forecast with one component does not import numba.
"""

import numpy as np
from scipy.special import ndtr

from smokecal.calibrate.quantile_function import MIN_SLOPE, get_segment_bounds
from smokecal.ingest.common.jit import cached_jit

BISECTION_STEPS = 10
BLOCK_SIZE = 256  # points that are bisected together, so that the inner loops use SIMD and stay in the L1 cache
# Abramowitz and Stegun 26.2.19: Phi(-x) = (1 + d_1 x + ... + d_6 x^6)^-16 / 2 for x >= 0, to within 1.5e-7.
TAIL_COEFFICIENTS = tuple(
    map(np.float32, [4.9867347e-2, 2.11410061e-2, 3.2776263e-3, 3.80036e-5, 4.88906e-5, 5.383e-6])
)


def compute_mixture_knots(scores: np.ndarray, components: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (knot, ...) float32 quantiles of a mixture of distributions, at the normal scores `scores`.

    `components` is (component, knot, ...), and `weights` is (component, ...) and sums to 1 over the components.
    """
    shape = components.shape[2:]
    knots = np.ascontiguousarray(components, np.float32).reshape(len(components), len(scores), -1)
    point_weights = np.ascontiguousarray(np.broadcast_to(weights, (len(weights), *shape)), np.float32)
    slopes = np.maximum(np.diff(knots, axis=1) / np.diff(scores).astype(np.float32)[:, None], MIN_SLOPE)
    bounds = (get_segment_bounds(scores) - scores[:-1]).astype(np.float32)
    lower = knots.min(axis=0)
    upper = knots.max(axis=0)
    levels = ndtr(scores).astype(np.float32)
    _narrow_brackets(
        knots,
        1 / slopes,
        point_weights.reshape(len(weights), -1).copy(),
        np.float32(scores[0]),
        bounds,
        levels,
        lower,
        upper,
    )
    return ((lower + upper) / 2).reshape(len(scores), *shape)


@cached_jit(nogil=True, fastmath=True, error_model="numpy")
def _narrow_brackets(
    knots: np.ndarray,
    inverse_slopes: np.ndarray,
    weights: np.ndarray,
    first_score: np.float32,
    bounds: np.ndarray,
    levels: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
) -> None:
    """Narrow the (knot, point) brackets `lower` and `upper` in place, to where the mixture's CDF equals `levels`."""
    d1, d2, d3, d4, d5, d6 = TAIL_COEFFICIENTS
    half = np.float32(0.5)
    one = np.float32(1)
    middle = np.empty(BLOCK_SIZE, np.float32)
    rank = np.empty(BLOCK_SIZE, np.float32)
    cdf = np.empty(BLOCK_SIZE, np.float32)
    for start in range(0, knots.shape[2], BLOCK_SIZE):
        for knot in range(len(levels)):
            low = lower[knot, start : start + BLOCK_SIZE]
            high = upper[knot, start : start + BLOCK_SIZE]
            count = len(low)
            for _ in range(BISECTION_STEPS):
                for index in range(count):
                    middle[index] = half * (low[index] + high[index])
                    cdf[index] = 0
                for component in range(len(knots)):
                    for index in range(count):
                        rank[index] = first_score
                    for segment in range(bounds.shape[1]):
                        origin = knots[component, segment, start:]
                        scale = inverse_slopes[component, segment, start:]
                        min_step = bounds[0, segment]
                        max_step = bounds[1, segment]
                        for index in range(count):
                            rank[index] += min(max((middle[index] - origin[index]) * scale[index], min_step), max_step)
                    weight = weights[component, start:]
                    for index in range(count):
                        x = min(abs(rank[index]), np.float32(8))
                        power = one + x * (d1 + x * (d2 + x * (d3 + x * (d4 + x * (d5 + x * d6)))))
                        power = power * power * (power * power)
                        tail = half / (power * power * (power * power))
                        cdf[index] += weight[index] * (half + np.copysign(half - tail, rank[index]))
                level = levels[knot]
                for index in range(count):
                    is_below = np.float32(cdf[index] < level)
                    half_width = middle[index] - low[index]
                    low[index] += is_below * half_width
                    high[index] = low[index] + half_width
