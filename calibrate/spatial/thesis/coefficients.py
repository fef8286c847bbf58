"""The coefficient fields of the thesis model, with their amplitudes and range, given the residual process.

There are two updates. `CoefficientTarget` is the density for Hamiltonian Monte Carlo. `update_regional_patterns` draws
the amplitudes with each field's mean and broadest spatial patterns integrated out. The ring covariates are nearly
collinear and the data constrain those patterns most, so that update lets effects substitute for one another.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.fft import dct
from scipy.linalg import lapack

from smokecal.calibrate.mcmc.primitives import RELATIVE_JITTER, draw_slice_sample, jit, jit_helper, jit_simd, sum_logs
from smokecal.calibrate.mcmc.priors import update_group_variances
from smokecal.calibrate.spatial.thesis.priors import DIRICHLET_ALPHA, Hyperpriors
from smokecal.calibrate.spatial.thesis.residuals import PrecisionFactors, ResidualProcess, multiply_by_precision

MAX_LOG_RANGE = 30
# An effect has this many regional patterns per column on average, assigned where the data are most informative.
PATTERNS_PER_COLUMN = 3
# The most for one column. The intercept has this many, because a persistent residual is confounded with it.
MAX_PATTERNS = 12
AMPLITUDE_SWEEP_COUNT = 4  # a sweep is cheap beside the inner products, and collinear amplitudes mix slowly
TIME_CHUNK_SIZE = 12  # keeps a chunk of regression terms near the size of the CPU cache


@dataclass(frozen=True)
class Coefficients:
    """Column k's field at the sites is L `whitened[k]`, with L the Cholesky factor of their correlation matrix."""

    whitened: np.ndarray  # (column, pattern); each entry's prior is normal, with its group's amplitude as sd
    amplitudes: np.ndarray  # (group,) sqrt(noise_variance lambda)
    range_km: float


@dataclass(frozen=True)
class Design:
    """The design matrix, and its products with coefficient fields.

    A product is limited by memory bandwidth. An `approximate` one therefore reads a copy in 16-bit integers and works
    in float32, which gives a relative error near 1e-5.
    """

    values: np.ndarray  # (site, column, time)

    def compute_mean(self, beta: np.ndarray) -> np.ndarray:
        """Return the (site, time) regression mean of (column, site) coefficients."""
        mean = np.zeros(self.values.shape[::2])
        _add_regression_mean(*self.get_scaled_values(approximate=False), np.ascontiguousarray(beta), mean)
        return mean

    def get_scaled_values(self, *, approximate: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return (site, column, time) values, and the (column, site) scales by which to multiply them."""
        return self._quantized if approximate else (self.values, np.ones(self.values.shape[1::-1]))

    @cached_property
    def by_time(self) -> np.ndarray:
        """The values as (time, column, site)."""
        return np.ascontiguousarray(self.values.T)

    @cached_property
    def spectrum(self) -> np.ndarray:
        """The (site, column, frequency) cosine transform."""
        return dct(self.values, norm="ortho")

    @cached_property
    def _quantized(self) -> tuple[np.ndarray, np.ndarray]:
        scales = np.maximum(np.abs(self.values).max(axis=2), 1e-30, dtype=float) / np.iinfo(np.int16).max
        return np.rint(self.values / scales[:, :, None]).astype(np.int16), scales.T.copy()


@dataclass(frozen=True)
class CoefficientTarget:
    """The conditional posterior of `Coefficients`, in coordinates that are nearly spherical at any amplitudes.

    With amplitude a and data information g, whitened = z a / sqrt(1 + a^2 g). This parameterization is non-centered
    where the prior dominates and centered where the data do, which avoids both funnels. The posterior is exact for any
    g. A position is the concatenation of z, the amplitudes and the log range. Amplitudes may be negative there, and
    only their magnitude matters.
    """

    design: Design
    sizes: np.ndarray  # (group,) number of columns
    values: np.ndarray  # (site, time) readings, with gaps filled
    information: np.ndarray  # (column, site)
    residual: ResidualProcess
    priors: Hyperpriors

    @cached_property
    def groups(self) -> np.ndarray:
        """The group of each column."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def amplitude_rates(self) -> np.ndarray:
        return self.priors.compute_amplitude_rates(len(self.sizes), self.residual.noise_variance)

    def to_position(self, coefficients: Coefficients) -> np.ndarray:
        z = coefficients.whitened / self._compute_scales(coefficients.amplitudes, coefficients.range_km)
        return np.concatenate([z.ravel(), coefficients.amplitudes, [math.log(coefficients.range_km)]])

    def to_coefficients(self, position: np.ndarray) -> Coefficients:
        z, amplitudes, log_range = self._split_position(position)
        range_km = math.exp(log_range)
        return Coefficients(z * self._compute_scales(amplitudes, range_km), np.abs(amplitudes), range_km)

    def get_canonical_signs(self, position: np.ndarray) -> np.ndarray:
        """Return the signs that map `position` to the equivalent one with positive amplitudes."""
        z, amplitudes, _ = self._split_position(position)
        signs = np.copysign(1, amplitudes)
        return np.concatenate([np.repeat(signs[self.groups], z.shape[1]), signs, [1]])

    def update_amplitudes(self, rng: np.random.Generator, coefficients: Coefficients) -> Coefficients:
        """Return the conjugate draw of the amplitudes given the fields."""
        unit_variances = self.residual.noise_variance * self.priors.get_amplitude_scales(len(self.sizes)) ** 2
        sums_of_squares = np.bincount(self.groups, np.square(coefficients.whitened).sum(axis=1)) / unit_variances
        counts = self.sizes * coefficients.whitened.shape[1]
        variances = coefficients.amplitudes**2 / unit_variances
        variances = update_group_variances(rng, variances, sums_of_squares, counts, DIRICHLET_ALPHA)
        return replace(coefficients, amplitudes=np.sqrt(variances * unit_variances))

    def compute_misfit(self, beta: np.ndarray, *, approximate: bool = False) -> tuple[float, np.ndarray]:
        """Return r' P r and the (column, site) score X' P r, for the residuals r of (column, site) coefficients."""
        readings = self._float32_values if approximate else self.values
        design = self.design.get_scaled_values(approximate=approximate)
        return _compute_misfit(*design, np.ascontiguousarray(beta), readings, self.residual.get_factors(readings.dtype))

    def __call__(self, position: np.ndarray, *, approximate: bool = False) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient, with a relative error near 1e-5 if `approximate`."""
        z, amplitudes, log_range = self._split_position(position)
        if not abs(log_range) < MAX_LOG_RANGE:
            return -math.inf, position
        sites = self.residual.sites
        factorize = sites.interpolate_cholesky if approximate else sites.compute_cholesky_and_derivative
        cholesky, cholesky_derivative = map(np.ascontiguousarray, factorize(math.exp(log_range)))
        fields = _build_fields(z, amplitudes[self.groups], self._contiguous_information, cholesky)
        misfit, score = self.compute_misfit(fields.beta, approximate=approximate)
        gradient = np.zeros_like(position)
        _fill_gradient(
            fields, score, self._contiguous_information, cholesky, cholesky_derivative, self.groups, gradient
        )
        range_log_prior, range_gradient = self.priors.compute_range_log_density(log_range)
        gradient[z.size : -1] -= self.amplitude_rates * np.sign(amplitudes)
        gradient[-1] += range_gradient
        log_prior = fields.log_prior + range_log_prior - self.amplitude_rates @ np.abs(amplitudes)
        return log_prior - misfit / 2, gradient

    @cached_property
    def _contiguous_information(self) -> np.ndarray:
        return np.ascontiguousarray(self.information)

    @cached_property
    def _float32_values(self) -> np.ndarray:
        return self.values.astype(np.float32)

    def _split_position(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        count = len(position) - len(self.sizes) - 1
        return position[:count].reshape(len(self.information), -1), position[count:-1], position[-1]

    def _compute_scales(self, amplitudes: np.ndarray, range_km: float) -> np.ndarray:
        """Return the (column, pattern) ratio of `Coefficients.whitened` to z."""
        cholesky = np.ascontiguousarray(self.residual.sites.compute_cholesky(range_km))
        z = np.ones(self.information.shape)
        return _build_fields(z, amplitudes[self.groups], self._contiguous_information, cholesky).whitened


class _Fields(NamedTuple):
    """The coefficient fields at a position of `CoefficientTarget`, on (column, pattern) unless stated otherwise."""

    amplitudes: np.ndarray  # (column,) a
    information: np.ndarray  # g
    shrinkage: np.ndarray  # 1 / sqrt(1 + a^2 g)
    standardized: np.ndarray  # z times the shrinkage
    whitened: np.ndarray  # a times that
    beta: np.ndarray  # (column, site)
    log_prior: float  # of z


# The inner loops are kernels, because each call of NumPy makes the chains' threads contend for the GIL.
@jit_simd
def _build_fields(z: np.ndarray, amplitudes: np.ndarray, site_information: np.ndarray, cholesky: np.ndarray) -> _Fields:
    information = site_information @ np.square(cholesky)
    shrinkage = np.empty_like(z)
    standardized = np.empty_like(z)
    whitened = np.empty_like(z)
    sum_of_squares = 0.0
    for column, amplitude in enumerate(amplitudes):
        for pattern in range(z.shape[1]):
            factor = 1 / math.sqrt(1 + amplitude**2 * information[column, pattern])
            value = factor * z[column, pattern]
            shrinkage[column, pattern] = factor
            standardized[column, pattern] = value
            whitened[column, pattern] = amplitude * value
            sum_of_squares += value**2
    log_prior = sum_logs(shrinkage.ravel()) - sum_of_squares / 2
    return _Fields(amplitudes, information, shrinkage, standardized, whitened, whitened @ cholesky.T, log_prior)


@jit_simd
def _fill_gradient(
    fields: _Fields,
    score: np.ndarray,
    site_information: np.ndarray,
    cholesky: np.ndarray,
    cholesky_derivative: np.ndarray,
    groups: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Fill the zero `gradient` of a position, from the likelihood's `score` for beta and the prior of z."""
    whitened_gradient = score @ cholesky
    range_score = score @ cholesky_derivative
    half_information_derivative = site_information @ (cholesky * cholesky_derivative)
    pattern_count = len(cholesky)
    for column, amplitude in enumerate(fields.amplitudes):
        amplitude_gradient = 0.0
        range_gradient = 0.0
        for pattern in range(pattern_count):
            index = column, pattern
            standardized = fields.standardized[index]
            standardized_gradient = amplitude * whitened_gradient[index] - standardized
            # The gradient with respect to a^2 g / 2, through the shrinkage.
            shrinkage_gradient = -(standardized * standardized_gradient + 1) * fields.shrinkage[index] ** 2
            gradient[column * pattern_count + pattern] = fields.shrinkage[index] * standardized_gradient
            amplitude_gradient += standardized * whitened_gradient[index]
            amplitude_gradient += shrinkage_gradient * amplitude * fields.information[index]
            range_gradient += range_score[index] * fields.whitened[index]
            range_gradient += shrinkage_gradient * amplitude**2 * half_information_derivative[index]
        gradient[score.size + groups[column]] += amplitude_gradient
        gradient[-1] += range_gradient


@jit_simd
def _compute_misfit(
    design: np.ndarray, scales: np.ndarray, beta: np.ndarray, readings: np.ndarray, factors: PrecisionFactors
) -> tuple[float, np.ndarray]:
    """Return `CoefficientTarget.compute_misfit`, working in the type of `readings`."""
    site_count, column_count, time_count = design.shape
    errors = np.negative(readings)
    _add_regression_mean(design, scales, beta, errors)
    weighted_errors = multiply_by_precision(errors, factors)
    misfit = 0.0
    score = np.empty((column_count, site_count))
    for offset in range(site_count):
        site = site_count - 1 - offset  # the sites that `_add_regression_mean` read last are still in the CPU cache
        for time in range(time_count):
            misfit += errors[site, time] * weighted_errors[site, time]
        for column in range(column_count):
            total = errors.dtype.type(0)
            for time in range(time_count):
                total += weighted_errors[site, time] * design[site, column, time]
            score[column, site] = -total * scales[column, site]
    return misfit, score


@jit_simd
def _add_regression_mean(design: np.ndarray, scales: np.ndarray, beta: np.ndarray, mean: np.ndarray) -> None:
    site_count, column_count, time_count = design.shape
    for site in range(site_count):
        for column in range(column_count):
            coefficient = mean.dtype.type(beta[column, site] * scales[column, site])
            for time in range(time_count):
                mean[site, time] += coefficient * design[site, column, time]


def update_regional_patterns(
    rng: np.random.Generator, target: CoefficientTarget, coefficients: Coefficients, cholesky: np.ndarray
) -> Coefficients:
    """Redraw the amplitudes with the regional part of each field integrated out, and then that part.

    The remaining, local part of each group is held fixed relative to its amplitude, so the amplitude is its regression
    coefficient. The regression's terms are the regional patterns, the groups' local parts, and last the readings.
    """
    amplitudes = coefficients.amplitudes.copy()
    patterns = _compute_broad_patterns(cholesky)
    site_patterns = cholesky @ patterns
    is_regional = _select_regional_patterns(target, site_patterns)
    standardized = coefficients.whitened / amplitudes[target.groups, None]
    local = standardized - (standardized @ patterns * is_regional) @ patterns.T
    columns, pattern_indices = np.nonzero(is_regional)
    groups = target.groups[columns]
    regional_count = len(columns)
    term_count = regional_count + len(amplitudes) + 1
    chunks = _iter_term_chunks(target, columns, site_patterns.T[pattern_indices], local @ cholesky.T, term_count)
    products = target.residual.compute_products(chunks, term_count)
    for _ in range(AMPLITUDE_SWEEP_COUNT):
        for group, rate in enumerate(target.amplitude_rates):
            marginal_products = _marginalize_other_groups(products, groups, amplitudes, group)
            amplitudes[group] = _draw_amplitude(rng, amplitudes[group], rate, *marginal_products)
    scales = amplitudes[groups]
    factor = _factorize_regional_precision(products, scales)
    score = scales * (products[:regional_count, regional_count:] @ np.append(-amplitudes, 1))
    whitened_draw = lapack.dtrtrs(factor, score, lower=True)[0] + rng.standard_normal(regional_count)
    regional = np.zeros(is_regional.shape)
    regional[is_regional] = lapack.dtrtrs(factor, whitened_draw, lower=True, trans=True)[0]
    standardized = local + regional @ patterns.T
    return replace(coefficients, whitened=amplitudes[target.groups, None] * standardized, amplitudes=amplitudes)


def _compute_broad_patterns(cholesky: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that `cholesky` maps to a constant and to the field's leading eigenvectors."""
    constant = np.linalg.lstsq(cholesky, np.ones(len(cholesky)))[0]
    return np.linalg.qr(np.column_stack([constant, *np.linalg.svd(cholesky)[2][: MAX_PATTERNS - 1]]))[0]


def _select_regional_patterns(target: CoefficientTarget, site_patterns: np.ndarray) -> np.ndarray:
    """Return a (column, pattern) mask. It must not depend on the fields or amplitudes, which the update changes."""
    ranks = []
    for information in np.split(target.information @ site_patterns**2, np.cumsum(target.sizes)[:-1]):
        ranks.append(np.argsort(np.argsort(-information.ravel())).reshape(information.shape))
    return np.vstack(ranks) < np.append(MAX_PATTERNS, PATTERNS_PER_COLUMN * target.sizes[1:])[target.groups, None]


def _factorize_regional_precision(products: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of the posterior precision of regional terms with amplitudes `scales`."""
    precision = scales[:, None] * products[: len(scales), : len(scales)]
    precision *= scales
    np.fill_diagonal(precision, 1 + (1 + RELATIVE_JITTER) * precision.diagonal())
    return lapack.dpotrf(precision.T, lower=True, overwrite_a=True, clean=False)[0]


def _marginalize_other_groups(
    products: np.ndarray, groups: np.ndarray, amplitudes: np.ndarray, group: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one group's inner products, with the other groups' regional terms integrated out.

    Its regional terms are rotated to be orthogonal. Let u be its local term, and r the readings minus the other local
    terms. The result is the regional terms' squared norms; their (term, 2) products with u and r; and (u'u, u'r).
    """
    regional_count = len(groups)
    other_amplitudes = np.where(np.arange(len(amplitudes)) == group, 0, amplitudes)
    terms = np.append(np.flatnonzero(groups == group), regional_count + group)
    columns = np.column_stack([products[:, terms], products[:, regional_count:] @ np.append(-other_amplitudes, 1)])
    scales = other_amplitudes[groups]
    factor = _factorize_regional_precision(products, scales)
    explained = lapack.dtrtrs(factor, scales[:, None] * columns[:regional_count], lower=True)[0]
    marginal = columns[terms] - explained[:, :-1].T @ explained
    squared_norms, eigenvectors, _ = lapack.dsyev(marginal[:-1, :-2])
    return np.maximum(squared_norms, 0), eigenvectors.T @ marginal[:-1, -2:], marginal[-1, -2:]


@jit
def _draw_amplitude(
    rng: np.random.Generator,
    amplitude: float,
    rate: float,
    squared_norms: np.ndarray,
    cross_products: np.ndarray,
    local_products: np.ndarray,
) -> float:
    log_amplitude = math.log(amplitude)
    arguments = (rate, squared_norms, cross_products, local_products)
    for _ in range(3):
        log_amplitude = draw_slice_sample(rng, _compute_amplitude_log_density, log_amplitude, 3.0, arguments)
    return math.exp(log_amplitude)


@jit_helper
def _compute_amplitude_log_density(log_amplitude: float, arguments: tuple) -> float:
    rate, squared_norms, cross_products, local_products = arguments
    amplitude = math.exp(log_amplitude)
    log_density = log_amplitude + amplitude * (local_products[1] - amplitude * local_products[0] / 2 - rate)
    for term in range(len(squared_norms)):
        precision = 1 + amplitude**2 * squared_norms[term]
        score = amplitude * (cross_products[term, 1] - amplitude * cross_products[term, 0])
        log_density += (score**2 / precision - math.log(precision)) / 2
    return log_density


def _iter_term_chunks(
    target: CoefficientTarget,
    columns: np.ndarray,
    regional_fields: np.ndarray,
    local_fields: np.ndarray,
    term_count: int,
) -> Iterator[np.ndarray]:
    """Yield the regression's terms in consecutive (term, time, site) chunks.

    The terms are each design column in `columns` times its (term, site) `regional_fields`; each group's design times
    its (column, site) `local_fields`; and the readings.
    """
    site_count, time_count = target.values.shape
    term_indices = np.r_[: len(columns), len(columns) + target.groups]
    design_columns = np.r_[columns, : len(local_fields)]
    fields = np.ascontiguousarray(np.vstack([regional_fields, local_fields]))
    for start in range(0, time_count, TIME_CHUNK_SIZE):
        design = target.design.by_time[start : start + TIME_CHUNK_SIZE]
        terms = np.zeros((term_count, len(design), site_count))
        terms[-1] = target.values[:, start : start + TIME_CHUNK_SIZE].T
        _add_terms(design, design_columns, fields, term_indices, terms)
        yield terms


@jit
def _add_terms(
    design: np.ndarray, columns: np.ndarray, fields: np.ndarray, term_indices: np.ndarray, terms: np.ndarray
) -> None:
    """Add `design[:, columns[i]] * fields[i]` to `terms[term_indices[i]]`, for each i."""
    time_count, _, site_count = design.shape
    for index in range(len(columns)):
        column = columns[index]
        term = term_indices[index]
        for time in range(time_count):
            for site in range(site_count):
                terms[term, time, site] += design[time, column, site] * fields[index, site]
