"""Building blocks of the samplers: random variates, Gaussian algebra, and Metropolis, slice and Hamiltonian steps.

Compiled kernels use plain loops. An array expression, an assignment to a slice or a call of `np.linalg` each adds
seconds of compile time, which every new installation pays.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numba.extending import register_jitable

from smokecal.ingest.common.jit import cached_jit

# Release the GIL so that chains run in parallel, and follow NumPy's rules for division by zero.
_JIT_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
jit = cached_jit(**_JIT_OPTIONS)
# Also allows sums to be reordered, so that they compile to SIMD instructions.
jit_simd = cached_jit(**_JIT_OPTIONS, fastmath={"reassoc", "contract"})
# For functions that only kernels call. It compiles no wrapper for Python, where the function runs uncompiled.
jit_helper = register_jitable(**_JIT_OPTIONS)
jit_simd_helper = register_jitable(**_JIT_OPTIONS, fastmath={"reassoc", "contract"})

# Within these bounds, the square and the reciprocal of a variance are finite.
MIN_VARIANCE = 1e-100
MAX_VARIANCE = 1e100
# Relative increase of a precision's diagonal, so that duplicate columns under a vague prior can be factorized.
RELATIVE_JITTER = 1e-11
MAX_SLICE_EXPANSIONS = 16
_POLYA_GAMMA_CUTOFF = 0.64  # where the two series for the Polya-gamma density meet

MAX_LEAPFROG_STEPS = 150
TARGET_ACCEPTANCE = 0.8
# The fractions of the warm-up at which the scales are re-estimated. After the last, only the step size adapts.
ADAPTATION_FRACTIONS = (0.1, 0.2, 0.4, 0.75)
SCALE_PRIOR_COUNT = 2  # the weight of the current scales, in draws, which regularizes a short adaptation window

# position -> (log density, gradient)
type LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]


@jit
def sum_logs(values: np.ndarray) -> float:
    """Return the sum of the logs of 1-D `values` from 1e-150 to 1e150, from their products, which is much faster."""
    total = 0.0
    product = 1.0
    for value in values:
        product *= value
        if not 1e-150 < product < 1e150:
            total += math.log(product)
            product = 1.0
    return total + math.log(product)


@jit_helper
def _draw_exponential(rng: np.random.Generator) -> float:
    """Return a standard exponential draw by inversion, which compiles faster than NumPy's ziggurat."""
    return -math.log(1 - rng.random())


@jit_helper
def accept_proposal(rng: np.random.Generator, log_ratio: float) -> bool:
    """Return true with probability min(1, exp(log_ratio)). A NaN ratio is rejected."""
    return log_ratio > -_draw_exponential(rng)


@register_jitable(inline="always")
def draw_slice_sample(
    rng: np.random.Generator, log_density: Callable[..., float], current: float, width: float, arguments: tuple
) -> float:
    """Return the next state of Neal's stepping-out slice sampler for a scalar.

    It runs as plain Python, and inside compiled functions when `log_density` is compiled too.

    Parameters
    ----------
    log_density
        Called as `log_density(x, arguments)`; -inf outside the support. Its last call is at the returned point.
    current
        The current state, which must have a finite log density.
    width
        The initial width of the interval.
    """
    threshold = log_density(current, arguments) - _draw_exponential(rng)
    if not math.isfinite(threshold):
        raise FloatingPointError("log_density is not finite at the slice sampler's current state")
    lower = current - width * rng.random()
    upper = lower + width
    left_expansions = int(MAX_SLICE_EXPANSIONS * rng.random())
    right_expansions = MAX_SLICE_EXPANSIONS - 1 - left_expansions
    while left_expansions > 0 and log_density(lower, arguments) > threshold:
        lower -= width
        left_expansions -= 1
    while right_expansions > 0 and log_density(upper, arguments) > threshold:
        upper += width
        right_expansions -= 1
    proposal = lower + (upper - lower) * rng.random()
    while not log_density(proposal, arguments) >= threshold:
        if proposal < current:
            lower = proposal
        else:
            upper = proposal
        proposal = lower + (upper - lower) * rng.random()
    return proposal


@jit_helper
def draw_gaussian_posterior(
    rng: np.random.Generator, gram: np.ndarray, score: np.ndarray, prior_variances: np.ndarray, noise_variance: float
) -> np.ndarray:
    """Return a draw from N(Q^-1 score, noise_variance Q^-1), where Q = gram + diag(1 / prior_variances)."""
    size = len(score)
    products = np.empty((size + 1, size + 1))
    draw = np.empty(size)
    for row in range(size):
        for column in range(row + 1):
            products[row, column] = gram[row, column]
        products[size, row] = score[row]
        draw[row] = math.sqrt(noise_variance) * rng.standard_normal()
    products[size, size] = 0.0
    solve_gaussian_posterior(products, prior_variances, draw)
    return draw


@jit_helper
def solve_gaussian_posterior(products: np.ndarray, prior_variances: np.ndarray, noise: np.ndarray) -> None:
    """Overwrite `noise` with Q^-1 score + L^-T noise, where L L' = Q = gram + diag(1 / prior_variances).

    The lower triangle of `products` holds `gram` with `score` as a further row, and is overwritten too.
    """
    size = len(noise)
    eliminate_columns(products, size + 1, prior_variances, size)
    for row in range(size):
        noise[row] += products[size, row]
    for offset in range(size):
        row = size - 1 - offset
        solution = noise[row] / products[row, row]
        noise[row] = solution
        for column in range(row):
            noise[column] -= products[row, column] * solution


@jit_simd_helper
def eliminate_columns(products: np.ndarray, size: int, prior_variances: np.ndarray, count: int) -> None:
    """Integrate out the coefficients of the first `count` columns, by a partial Cholesky factorization in place.

    The lower triangle of `products[:size, :size]` holds inner products [[A, B'], [B, C]], where A has `count` rows.
    With L L' = A + diag(1 / prior_variances), it becomes that of [[L, .], [B L^-T, C - B (L L')^-1 B']].
    """
    for row in range(size):
        for column in range(row + 1):
            explained = 0.0
            for index in range(column if column < count else count):
                explained += products[row, index] * products[column, index]
            remainder = products[row, column] - explained
            if column >= count:
                products[row, column] = remainder
            elif column < row:
                products[row, column] = remainder / products[column, column]
            else:
                remainder += RELATIVE_JITTER * explained
                products[row, row] = math.sqrt((remainder if remainder > 0 else 0.0) + 1 / prior_variances[row])


@jit
def draw_generalized_inverse_gaussian(rng: np.random.Generator, order: float, a: float, b: float) -> float:
    """Return a draw with density proportional to x^(order - 1) exp(-(a x + b / x) / 2), within the variance bounds.

    The density of log x is log-concave, so rejection sampling from an envelope with a flat top and two exponential
    tails is efficient for any arguments.
    """
    a = max(a, MIN_VARIANCE)
    b = max(b, MIN_VARIANCE)
    radical = math.sqrt(order * order + a * b)
    mode = (order + radical) / a if order >= 0 else b / (radical - order)
    right_rate = a * mode / 2
    left_rate = b / mode / 2
    if not math.isfinite(right_rate + left_rate):
        return math.nan
    right_width = _estimate_flat_width(right_rate, left_rate)
    left_width = _estimate_flat_width(left_rate, right_rate)
    # Beyond each end of the flat top, the log density lies below the chord from the mode.
    right_drop = _compute_log_density_drop(right_width, right_rate, left_rate)
    left_drop = _compute_log_density_drop(-left_width, right_rate, left_rate)
    right_mass = right_width / right_drop * math.exp(-right_drop)
    left_mass = left_width / left_drop * math.exp(-left_drop)
    while True:
        uniform = rng.random() * (left_width + right_width + right_mass + left_mass)
        if uniform < left_width + right_width:
            envelope_drop = 0.0
            offset = uniform - left_width
        elif uniform < left_width + right_width + right_mass:
            envelope_drop = right_drop + _draw_exponential(rng)
            offset = right_width * envelope_drop / right_drop
        else:
            envelope_drop = left_drop + _draw_exponential(rng)
            offset = -left_width * envelope_drop / left_drop
        if _draw_exponential(rng) >= _compute_log_density_drop(offset, right_rate, left_rate) - envelope_drop:
            return min(max(mode * math.exp(offset), MIN_VARIANCE), MAX_VARIANCE)


@jit_helper
def _compute_log_density_drop(offset: float, right_rate: float, left_rate: float) -> float:
    """Return the decrease in the log density of log x, from its mode to `offset` from the mode."""
    if abs(offset) < 1e-8:  # expm1(x) - x cancels, so use its Taylor series
        return (right_rate + left_rate) * offset * offset / 2
    return right_rate * (math.expm1(offset) - offset) + left_rate * (math.expm1(-offset) + offset)


@jit_helper
def _estimate_flat_width(rate: float, opposite_rate: float) -> float:
    """Return the approximate distance from the mode at which the log density has decreased by 1."""
    quadratic_width = math.sqrt(2 / (rate + opposite_rate))
    return quadratic_width if quadratic_width < 1 else min(1 + 1 / opposite_rate, math.log(math.e + 1 / rate))


@jit
def draw_inverse_gaussian(rng: np.random.Generator, mean: float, shape: float) -> float:
    """Return a draw distributed as `rng.wald(mean, shape)`, without its cancellation at a very large `mean`."""
    excess = mean * rng.standard_normal() ** 2 / (2 * shape)
    ratio = 1 + excess + math.sqrt(excess * (excess + 2))
    return mean / ratio if rng.random() * (1 + ratio) <= ratio else mean * ratio


@jit
def draw_polya_gamma(rng: np.random.Generator, tilt: float) -> float:
    """Return an exact PG(1, tilt) draw, by the alternating series method of Polson, Scott and Windle (2013)."""
    z = abs(tilt) / 2
    if not math.isfinite(z):
        raise FloatingPointError("tilt, the linear predictor of a Polya-gamma draw, is not finite")
    rate = math.pi**2 / 8 + z * z / 2
    tail_probability = 0.0
    if z < 20:
        tail_mass = math.pi / (2 * rate) * math.exp(-rate * _POLYA_GAMMA_CUTOFF)
        exp_z = math.exp(z)
        width = math.sqrt(2 * _POLYA_GAMMA_CUTOFF)
        shift = _POLYA_GAMMA_CUTOFF * z
        head_mass = math.erfc((1 - shift) / width) / exp_z + math.erfc((1 + shift) / width) * exp_z
        tail_probability = tail_mass / (tail_mass + head_mass)
    while True:
        if rng.random() < tail_probability:
            proposal = _POLYA_GAMMA_CUTOFF + rng.standard_exponential() / rate
            decay = math.pi**2 * proposal / 2
        else:
            proposal = _draw_truncated_inverse_gaussian(rng, z)
            decay = 2 / proposal
        uniform = rng.random()
        partial_sum = 1.0
        term = 1
        while uniform > 0.99:  # every partial sum of the series exceeds 0.99
            partial_sum -= (2 * term + 1) * math.exp(-term * (term + 1) * decay)
            if uniform <= partial_sum:
                return proposal / 4
            partial_sum += (2 * term + 3) * math.exp(-(term + 1) * (term + 2) * decay)
            if uniform > partial_sum:
                break
            term += 2
        else:
            return proposal / 4


@jit_helper
def _draw_truncated_inverse_gaussian(rng: np.random.Generator, z: float) -> float:
    """Return an inverse Gaussian draw with mean 1 / z and shape 1, truncated to below `_POLYA_GAMMA_CUTOFF`."""
    while True:
        if z * _POLYA_GAMMA_CUTOFF > 1:
            proposal = draw_inverse_gaussian(rng, 1 / z, 1.0)
            if proposal < _POLYA_GAMMA_CUTOFF:
                return proposal
        else:
            excess = rng.standard_exponential()
            proposal = _POLYA_GAMMA_CUTOFF / (1 + _POLYA_GAMMA_CUTOFF * excess) ** 2
            if 2 * rng.standard_exponential() >= _POLYA_GAMMA_CUTOFF * excess * excess + z * z * proposal:
                return proposal


class HamiltonianResult(NamedTuple):
    """The state after one transition."""

    position: np.ndarray
    gradient: np.ndarray
    acceptance_probability: float


@dataclass(frozen=True)
class HamiltonianTuning:
    """The integrator's settings, and the draws collected for adapting them."""

    scales: np.ndarray  # of each coordinate
    step_size: float
    samples: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # positions and gradients of this adaptation window

    def adapt_step_size(self, position: np.ndarray, gradient: np.ndarray, acceptance_probability: float) -> Self:
        """Record a draw, and move the step size towards `TARGET_ACCEPTANCE` by a Robbins-Monro step."""
        samples = (*self.samples, (position, gradient))
        factor = math.exp(1.5 * (acceptance_probability - TARGET_ACCEPTANCE) / len(samples) ** 0.6)
        return replace(self, step_size=self.step_size * factor, samples=samples)

    def adapt_scales(self) -> Self:
        """End an adaptation window, setting each scale to (Var(position) / Var(gradient))^(1/4).

        That is the geometric mean of the coordinate's marginal and conditional standard deviations.
        """
        if not self.samples:
            return self
        samples = self.samples[len(self.samples) // 4 :]
        position_variance, gradient_variance = np.var(samples, axis=0)
        weight = SCALE_PRIOR_COUNT / len(samples)
        scales = ((position_variance + weight * self.scales**2) / (gradient_variance + weight / self.scales**2)) ** 0.25
        return replace(self, scales=scales, samples=())


def is_adaptation_step(step_count: int, warmup: int) -> bool:
    """Return whether an adaptation window ends after `step_count` steps."""
    return step_count in {round(fraction * warmup) for fraction in ADAPTATION_FRACTIONS}


def run_hamiltonian_step(
    rng: np.random.Generator,
    target: LogDensity,
    approximate_target: LogDensity,
    initial_position: np.ndarray,
    tuning: HamiltonianTuning,
    path_length: float,
) -> HamiltonianResult:
    """Return the state after one leapfrog trajectory of about `path_length` scales, and its Metropolis test.

    The step size and the path length are jittered, which avoids periodic orbits and escapes stiff regions.

    The trajectory follows `approximate_target` and the test uses `target`. Leapfrog steps are reversible and preserve
    volume for any force field, so the approximation can lower the acceptance rate but cannot bias the chain.
    """
    step_size = tuning.step_size * rng.uniform(0.6, 1.2)
    step_count = min(math.ceil(path_length * rng.uniform(0.5, 1.5) / step_size), MAX_LEAPFROG_STEPS)
    steps = step_size * tuning.scales
    half_steps = steps / 2
    momentum = rng.standard_normal(len(initial_position))
    log_density, initial_gradient = target(initial_position)
    initial_energy = momentum @ momentum / 2 - log_density
    position = initial_position
    with np.errstate(over="ignore", invalid="ignore"):
        momentum += half_steps * approximate_target(position)[1]
        for index in range(step_count):
            position = position + steps * momentum
            log_density, gradient = approximate_target(position)
            if not math.isfinite(log_density):
                return HamiltonianResult(initial_position, initial_gradient, 0.0)
            momentum += (steps if index < step_count - 1 else half_steps) * gradient
        log_density, gradient = target(position)
        log_ratio = float(initial_energy + log_density - momentum @ momentum / 2)
    probability = math.exp(min(log_ratio, 0.0)) if math.isfinite(log_ratio) else 0.0
    if rng.random() < probability:
        return HamiltonianResult(position, gradient, probability)
    return HamiltonianResult(initial_position, initial_gradient, probability)
