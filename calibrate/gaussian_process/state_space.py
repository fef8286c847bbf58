"""Kalman filtering, smoothing, kriging and simulation of a sum of fields that are AR(1) in time.

    value[t, s] = sum_k field[k, t, s] + noise[t, s]
    field[k, t] = rho[k] field[k, t - 1] + innovation[k, t]

The state vector holds every field at every site, ordered by field. A NaN value is omitted from its time step.
The filter works in the precision of the covariance that it starts from.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import blas, lapack
from scipy.special import erfcx

from smokecal.calibrate.gaussian_process.kriging import compute_kriging_weights, invert_covariance

# Above MAX_EXACT_LOCATIONS, variances are computed in float32 and omit the sites and fields with negligible weights.
MAX_EXACT_LOCATIONS = 256
MIN_KRIGING_WEIGHT = 1e-3
MIN_CORRELATION = 1e-7
# Series of up to this many values are cached, because a large region requests them for many groups of zones.
MAX_CACHED_VALUES = 2**22

# (observed site indices, innovations, their precision) -> extra variance of the last field at those sites
type OutlierModel = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class FilterState(NamedTuple):
    """The distribution of the fields at the sites at one time step."""

    mean: np.ndarray  # (field, site)
    covariance: np.ndarray  # (field * site, field * site)


class FilterStep(NamedTuple):
    """The result of one update of the Kalman filter."""

    state: FilterState
    observed_indices: np.ndarray
    whitener: np.ndarray  # the inverse of the lower Cholesky factor of the innovation covariance
    innovations: np.ndarray  # premultiplied by `whitener`
    gain: np.ndarray  # Cov(values, state), premultiplied by `whitener`


@dataclass(frozen=True)
class StateSpaceModel:
    """Independent AR(1) fields at a fixed set of sites."""

    rho: np.ndarray  # (field,) lag-one autocorrelations
    covariance: np.ndarray  # (field, site, site) stationary covariances

    def get_stationary_state(self, dtype: DTypeLike = float) -> FilterState:
        """Return the state before any observation."""
        return FilterState(np.zeros(self.covariance.shape[:2]), _build_block_diagonal(self.covariance.astype(dtype)))

    def filter(
        self,
        state: FilterState,
        values: np.ndarray,
        noise_variance: np.ndarray,
        outlier_model: OutlierModel | None = None,
        is_censored: np.ndarray | None = None,
    ) -> Iterator[FilterStep]:
        """Yield the filtered state after each row of `values`.

        Parameters
        ----------
        state
            The state one time step before the first row.
        values
            (time, site) observations; NaN for a gap.
        noise_variance
            The observation variance; it broadcasts to `values`.
        outlier_model
            Adds variance to the last field where an innovation is large, which gives that field heavy tails.
        is_censored
            A (time, site) mask of the values that are only lower bounds.
        """
        field_count, site_count = state.mean.shape
        dtype = state.covariance.dtype
        decay = np.repeat(self.rho, site_count)
        covariance_decay = np.outer(decay, decay).astype(dtype)
        process_covariances = ((1 - self.rho**2)[:, None, None] * self.covariance).astype(dtype)
        field_weights = np.ones(field_count, dtype)
        is_observed = np.isfinite(values)
        noise_variance = np.broadcast_to(noise_variance, values.shape)
        is_censored = np.zeros_like(is_observed) if is_censored is None else is_censored & is_observed
        for row, has_censored in enumerate(is_censored.any(axis=1)):
            mean = self.rho[:, None] * state.mean
            covariance = state.covariance * covariance_decay
            diagonal_blocks = np.einsum("kikj->kij", covariance.reshape(2 * (field_count, site_count)))
            diagonal_blocks += process_covariances
            if not len(indices := is_observed[row].nonzero()[0]):
                state = FilterState(mean, covariance)
                yield FilterStep(state, indices, np.zeros((0, 0), dtype), np.zeros(0), np.zeros((0, mean.size), dtype))
                continue
            cross_covariance = (field_weights @ covariance.reshape(field_count, -1)).reshape(site_count, -1)[indices]
            by_field = cross_covariance.reshape(len(indices), field_count, site_count)
            innovation_covariance = (field_weights @ by_field).take(indices, axis=1).astype(float)
            innovation_covariance.flat[:: len(indices) + 1] += noise_variance[row, indices]
            innovations = (values[row] - mean.sum(axis=0))[indices]
            whitener = compute_whitener(innovation_covariance)
            censored_mask = is_censored[row, indices]
            if outlier_model is not None:
                clipped = (
                    _clip_censored(innovations, innovation_covariance, censored_mask) if has_censored else innovations
                )
                if (extra_variance := outlier_model(indices, clipped, whitener.T @ whitener)).any():
                    state_indices = (field_count - 1) * site_count + indices
                    covariance[state_indices, state_indices] += extra_variance
                    cross_covariance[np.arange(len(indices)), state_indices] += extra_variance
                    innovation_covariance.flat[:: len(indices) + 1] += extra_variance
                    whitener = compute_whitener(innovation_covariance)
            if has_censored:
                innovations, extra_variance = _match_censored_moments(innovations, innovation_covariance, censored_mask)
                whitener = compute_whitener(innovation_covariance + np.diag(extra_variance))
            innovations = whitener @ innovations
            whitener = whitener.astype(dtype, copy=False)
            gain = whitener @ cross_covariance
            covariance = _add_product(covariance, -1.0, gain, gain)
            state = FilterState(mean + (innovations.astype(dtype) @ gain).reshape(field_count, site_count), covariance)
            yield FilterStep(state, indices, whitener, innovations, gain)

    def apply_gain(self, step: FilterStep, means: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Filter other series with the gain of `step`, which is valid because the filtered mean is linear in the data.

        `means` is their (field, site, series) state at the previous step, and `values` their (site, series)
        observations. Return the new state and the (observed site, series) whitened innovations.
        """
        dtype = step.gain.dtype
        means = np.multiply(self.rho[:, None, None], means, dtype=dtype)
        innovations = step.whitener @ np.subtract(values, means.sum(axis=0), dtype=dtype)[step.observed_indices]
        updated = _add_product(means.reshape(-1, means.shape[2]), 1.0, step.gain, innovations)
        return updated.reshape(means.shape), innovations

    def whiten(self, columns: np.ndarray, noise_variance: np.ndarray) -> np.ndarray:
        """Return (time, site, column) values as (row, column) values that are independent with unit variance.

        A time and site whose first column is NaN gives no row. The filter has the precision of `columns`.
        """
        means = np.zeros((*self.covariance.shape[:2], columns.shape[2]))
        blocks = [np.zeros((0, columns.shape[2]))]
        steps = self.filter(self.get_stationary_state(columns.dtype), columns[:, :, 0], noise_variance)
        for step, values in zip(steps, columns, strict=True):
            means, innovations = self.apply_gain(step, means, values)
            blocks.append(innovations)
        return np.vstack(blocks)

    def smooth(self, steps: list[FilterStep]) -> list[FilterState]:
        """Return the state at each step given all steps, by the Bryson-Frazier recursion, which inverts no matrix."""
        field_count, site_count = self.covariance.shape[:2]
        decay = np.repeat(self.rho, site_count)
        adjoint = np.zeros(len(decay))
        information = np.zeros((len(decay), len(decay)))
        smoothed = []
        for step in reversed(steps):
            mean = step.state.mean
            covariance = step.state.covariance.astype(float, copy=False)
            smoothed_mean = mean + (covariance @ adjoint).reshape(mean.shape)
            smoothed.append(FilterState(smoothed_mean, covariance - covariance @ information @ covariance))
            design = step.whitener @ np.tile(np.eye(site_count)[step.observed_indices], field_count)
            adjoint = decay * (adjoint + design.T @ (step.innovations - step.gain @ adjoint))
            information = information - design.T @ (step.gain @ information)
            information = information - (information @ step.gain.T) @ design + design.T @ design
            information *= np.outer(decay, decay)
        return smoothed[::-1]

    def build_kriging(self, cross_covariance: np.ndarray, variance: np.ndarray) -> FieldKriging:
        """Return the regression of the fields at other locations on the fields at the sites.

        `cross_covariance` is (field, location, site), and the prior `variance` broadcasts to (field, location).
        """
        weights = np.zeros_like(cross_covariance)
        kriging_variance = np.broadcast_to(variance, weights.shape[:2]).astype(float)
        for field, covariance in enumerate(cross_covariance):
            # A field of short range is independent of the sites at most locations.
            rows = _select_nonzero(covariance.max(axis=1, initial=0) > MIN_CORRELATION * kriging_variance[field])
            weights[field, rows], kriging_variance[field, rows] = compute_kriging_weights(
                covariance[rows], self._precision[field], kriging_variance[field, rows]
            )
        return FieldKriging(weights, kriging_variance)

    def transfer_state(self, state: FilterState, source_indices: np.ndarray, target_indices: np.ndarray) -> FilterState:
        """Return a `state` of another set of sites as a state of this model's sites.

        Site `source_indices[i]` of that set is site `target_indices[i]` of this one. The remaining sites are kriged.
        """
        field_count, source_count = state.mean.shape
        state_indices = (np.arange(field_count)[:, None] * source_count + source_indices).ravel()
        common = StateSpaceModel(self.rho, self.covariance[:, target_indices][:, :, target_indices])
        weights = self.covariance[:, :, target_indices] @ common._precision
        weights[:, target_indices] = np.eye(len(target_indices))
        projection = _build_block_diagonal(weights)
        reduction = common.get_stationary_state().covariance - state.covariance[np.ix_(state_indices, state_indices)]
        mean = np.einsum("kps,ks->kp", weights, state.mean[:, source_indices])
        return FilterState(mean, self.get_stationary_state().covariance - projection @ reduction @ projection.T)

    @cached_property
    def _precision(self) -> np.ndarray:
        return invert_covariance(self.covariance)


@dataclass(frozen=True)
class FieldKriging:
    """The regression of the fields at a set of locations on the fields at the sites."""

    weights: np.ndarray  # (field, location, site)
    kriging_variance: np.ndarray  # (field, location): the variance given exact values at the sites

    def compute_mean(self, state: FilterState) -> np.ndarray:
        """Return the (field, location) conditional mean."""
        return (self.weights @ state.mean[:, :, None].astype(self.weights.dtype))[:, :, 0]

    def compute_covariance(self, state: FilterState) -> np.ndarray:
        """Return the (field, field, location) error covariance of `compute_mean`."""
        field_count, location_count, site_count = self.weights.shape
        blocks = state.covariance.reshape(2 * (field_count, site_count))
        result = np.zeros((field_count, field_count, location_count))
        for first, (rows, sites, weights) in enumerate(self._truncated_weights):
            first_weights = weights[rows]
            first_blocks = blocks[first, sites].astype(weights.dtype, copy=False)
            for second, (_, second_sites, second_weights) in enumerate(self._truncated_weights[: first + 1]):
                products = second_weights[rows] @ first_blocks[:, second, second_sites].T
                result[first, second, rows] = np.einsum("ps,ps->p", products, first_weights)
                result[second, first] = result[first, second]
            result[first, first] += self.kriging_variance[first]
        return result

    @cached_property
    def _truncated_weights(self) -> Sequence[tuple[np.ndarray | slice, np.ndarray | slice, np.ndarray]]:
        """For each field: the locations and the sites with any weight, and the weights of those sites everywhere."""
        if self.weights.shape[1] <= MAX_EXACT_LOCATIONS:
            return [(slice(None), slice(None), weights) for weights in self.weights]
        by_field = []
        for weights in self.weights:
            magnitudes = np.abs(weights)
            is_significant = magnitudes > MIN_KRIGING_WEIGHT
            sites = np.flatnonzero(is_significant.any(axis=0))
            # Subnormal numbers make matrix products many times slower.
            truncated = (weights * (magnitudes > MIN_KRIGING_WEIGHT**3)).take(sites, axis=1)
            by_field.append(
                (_select_nonzero(is_significant.any(axis=1)), sites, truncated.astype(np.float32, copy=False))
            )
        return by_field


def compute_forecast_variance(
    rho: np.ndarray, stationary_variance: np.ndarray, error_covariance: np.ndarray, leads: np.ndarray
) -> np.ndarray:
    """Return the (lead, location) variance of the sum of the fields, `leads` time steps after a filtered state.

    V(h) = sum_jk rho_j^h rho_k^h error_covariance[j, k] + sum_k (1 - rho_k^(2 h)) stationary_variance[k]
    """
    decay = rho ** leads[:, None]
    pair_decay = (decay[:, :, None] * decay[:, None, :]).reshape(len(leads), -1)
    return pair_decay @ error_covariance.reshape(len(rho) ** 2, -1) + (1 - decay**2) @ stationary_variance


def _select_nonzero(mask: np.ndarray) -> np.ndarray | slice:
    """Return the indices at which `mask` is true; a slice if that is everywhere, so that indexing makes no copy."""
    return slice(None) if mask.all() else np.flatnonzero(mask)


def _build_block_diagonal(blocks: np.ndarray) -> np.ndarray:
    count, row_count, column_count = blocks.shape
    matrix = np.zeros((count, row_count, count, column_count), blocks.dtype)
    matrix[np.arange(count), :, np.arange(count)] = blocks
    return matrix.reshape(count * row_count, count * column_count)


def _add_product(total: np.ndarray, factor: float, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return total + factor * left' right, overwriting `total`. A temporary would cost as much as the product."""
    if not (total.size and len(left)):
        return total
    multiply = blas.sgemm if total.dtype == np.float32 else blas.dgemm
    return multiply(factor, right.T, left.T, 1.0, total.T, trans_b=True, overwrite_c=True).T


def compute_whitener(covariance: np.ndarray) -> np.ndarray:
    """Return the inverse of the lower Cholesky factor of `covariance`."""
    factor, status = lapack.dpotrf(covariance, lower=True)
    if status:
        raise np.linalg.LinAlgError(f"The covariance is not positive definite (dpotrf info={status})")
    return lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]


def _condition_on_uncensored(
    innovations: np.ndarray, covariance: np.ndarray, is_censored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of the censored innovations, given the others."""
    cross_covariance = covariance[np.ix_(~is_censored, is_censored)]
    weights = np.linalg.solve(covariance[np.ix_(~is_censored, ~is_censored)], cross_covariance)
    variance = covariance.diagonal()[is_censored] - (weights * cross_covariance).sum(axis=0)
    return innovations[~is_censored] @ weights, variance


def _clip_censored(innovations: np.ndarray, covariance: np.ndarray, is_censored: np.ndarray) -> np.ndarray:
    """Raise censored innovations to their conditional mean, because a low lower bound is not an outlier."""
    clipped = innovations.copy()
    mean = _condition_on_uncensored(innovations, covariance, is_censored)[0]
    clipped[is_censored] = np.maximum(innovations[is_censored], mean)
    return clipped


def _match_censored_moments(
    innovations: np.ndarray, covariance: np.ndarray, is_censored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return innovations and extra noise variances whose update has the moments that the lower bounds imply."""
    mean, variance = _condition_on_uncensored(innovations, covariance, is_censored)
    score = np.maximum((innovations[is_censored] - mean) / np.sqrt(variance), -6)
    inverse_mills_ratio = np.sqrt(2 / np.pi) / erfcx(score / np.sqrt(2))
    variance_reduction = np.minimum(inverse_mills_ratio * (inverse_mills_ratio - score), 1)
    innovations = innovations.copy()
    innovations[is_censored] = mean + np.sqrt(variance) * inverse_mills_ratio / variance_reduction
    extra_variance = np.zeros(len(innovations))
    extra_variance[is_censored] = variance * (1 - variance_reduction) / variance_reduction
    return innovations, extra_variance


def simulate_ranks(
    seed: tuple[int, ...],
    count: int,
    variance_fractions: np.ndarray,
    rho: np.ndarray,
    correlations: np.ndarray,
    leads: np.ndarray,
) -> np.ndarray:
    """Return (draw, time, location) standard normal scores of a sum of independent fields, in antithetic pairs.

    Parameters
    ----------
    seed
        The seed of the random numbers.
    count
        The number of draws.
    variance_fractions
        (field, time, location) fraction of the variance that each field contributes; it sums to 1 over the fields.
    rho
        (field,) lag-one autocorrelations. A field with a value of 1 is constant in time.
    correlations
        (field, location, location) spatial correlations. With the shape (field, 1, 1), all locations share the random
        numbers.
    leads
        Time steps after the issue time. If none is negative, the fields with `rho` below 1 start from zero at lead 0.
    """
    spatial_roots = np.linalg.cholesky(correlations + 1e-6 * np.eye(correlations.shape[1])).astype(np.float32)
    pair_count = (count + 1) // 2
    source_count = spatial_roots.shape[1]
    padded_count = 2 ** (source_count - 1).bit_length()
    ranks = np.zeros((pair_count, *variance_fractions.shape[1:]), np.float32)
    for index, (fraction, spatial_root) in enumerate(zip(variance_fractions, spatial_roots, strict=True)):
        arguments = (*seed, index), pair_count, float(rho[index]), tuple(leads.tolist())
        if padded_count * pair_count * len(leads) <= MAX_CACHED_VALUES:
            series = _get_cached_series(padded_count, *arguments)[:source_count]
        else:
            series = _simulate_series(source_count, *arguments)
        field = series.reshape(source_count, -1).T @ spatial_root.T
        ranks += field.reshape(*series.shape[1:], source_count) * np.sqrt(fraction, dtype=np.float32)
    return np.concatenate([ranks, -ranks])[:count]


def _simulate_series(
    source_count: int, seed: tuple[int, ...], pair_count: int, rho: float, leads: tuple[int, ...]
) -> np.ndarray:
    """Return (source, draw, time) independent AR(1) series. A source's values do not depend on `source_count`."""
    rng = np.random.default_rng(seed)
    if rho == 1:
        return rng.standard_normal((source_count, pair_count, 1), np.float32)
    normals = rng.standard_normal((source_count, pair_count, len(leads)), np.float32)
    return normals @ _compute_temporal_root(rho, np.array(leads)).T


_get_cached_series = lru_cache(maxsize=10)(_simulate_series)


def _compute_temporal_root(rho: float, leads: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of the correlation matrix of an AR(1) series at `leads`."""
    covariance = rho ** np.abs(leads[:, None] - leads)
    if leads[0] >= 0:
        covariance = covariance - rho ** (leads[:, None] + leads)
    root = np.linalg.cholesky(covariance + 1e-9 * np.eye(len(leads)))
    return (root / np.linalg.norm(root, axis=1, keepdims=True)).astype(np.float32)
