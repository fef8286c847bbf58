"""Kriging and simulation from nearest neighbors, at a cost linear in the number of locations.

Points are (..., coordinate) arrays in a Euclidean space measured in km. The process has mean zero.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree

from smokecal.calibrate.gaussian_process.kriging import compute_kriging_weights, invert_covariance
from smokecal.ingest.common.executors import run_in_threads
from smokecal.ingest.common.jit import cached_jit

KRIGING_NEIGHBOR_COUNT = 40
VECCHIA_PARENT_COUNT = 16
VECCHIA_JITTER = 1e-6
LOCATION_CHUNK_SIZE = 1024
MIN_KRIGING_VARIANCE = 1e-6
LOG_PARAMETER_SD = 1.0  # of the normal prior on the logarithm of each kernel parameter


class Kernel(Protocol):
    """A covariance function."""

    def __call__(self, first: np.ndarray, second: np.ndarray, /) -> np.ndarray:
        """Return the (..., first point, second point) covariances."""

    def compute_variance(self, points: np.ndarray, /) -> np.ndarray:
        """Return the variance at each point."""


class Neighborhood(NamedTuple):
    """Locations that have the same nearest site, and their kriging from the sites nearest to that site."""

    location_indices: np.ndarray
    site_indices: np.ndarray
    weights: np.ndarray  # (time, location, site)
    variance: np.ndarray  # (time, location)


@dataclass(frozen=True)
class NeighborKriging:
    """Simple kriging of independent time steps with gaps, each location from `KRIGING_NEIGHBOR_COUNT` sites."""

    kernel: Kernel
    sites: np.ndarray  # (site, coordinate)
    noise_variance: np.ndarray  # (site,)

    def predict(
        self, points: np.ndarray, values: np.ndarray, exclusion_km: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (..., time, location) kriging mean and the (time, location) variance, in float32.

        Parameters
        ----------
        points
            The (location, coordinate) prediction points.
        values
            (..., time, site) observations. A gap (NaN) in any of the leading fields is a gap in all of them.
        exclusion_km
            Sites closer than this to a location's nearest site are not used. With the sites as `points`, any positive
            value gives leave-one-out predictions.
        """
        mean = np.empty((*values.shape[:-1], len(points)), np.float32)
        variance = np.empty(mean.shape[-2:], np.float32)
        is_observed = np.isfinite(values).all(axis=tuple(range(values.ndim - 2)))
        filled = np.nan_to_num(values)
        for neighborhood in self.iter_neighborhoods(points, is_observed, exclusion_km):
            indices = neighborhood.location_indices
            mean[..., indices] = (neighborhood.weights @ filled[..., neighborhood.site_indices, None])[..., 0]
            variance[:, indices] = neighborhood.variance
        return mean, variance

    def iter_neighborhoods(
        self, points: np.ndarray, is_observed: np.ndarray, exclusion_km: float = 0.0
    ) -> Iterator[Neighborhood]:
        """Yield the kriging weights of every location, given the (time, site) mask `is_observed`."""
        tree = KDTree(self.sites)
        neighbor_ranks = list(range(1, min(KRIGING_NEIGHBOR_COUNT, len(self.sites)) + 1))
        nearest_sites = tree.query(points)[1]
        order = np.argsort(nearest_sites, kind="stable")
        sites, starts = np.unique(nearest_sites[order], return_index=True)
        for site, group in zip(sites, np.split(order, starts)[1:], strict=True):
            distance_km, site_indices = tree.query(self.sites[site], neighbor_ranks)
            neighbors = self.sites[site_indices]
            is_used = is_observed[:, site_indices] & (distance_km >= exclusion_km)
            covariance = self.kernel(neighbors, neighbors) + np.diag(self.noise_variance[site_indices])
            precision = invert_covariance(_mask_covariance(covariance, is_used), jitter=0)
            for indices in np.array_split(group, -(-len(group) // LOCATION_CHUNK_SIZE)):
                cross_covariance = is_used[:, None, :] * self.kernel(points[indices], neighbors)
                prior_variance = self.kernel.compute_variance(points[indices])
                weights, variance = compute_kriging_weights(cross_covariance, precision, prior_variance)
                yield Neighborhood(indices, site_indices, weights, np.maximum(variance, MIN_KRIGING_VARIANCE))


def fit_kernel[K: Kernel](
    kernel_type: Callable[..., K],
    prior: tuple[float, ...],
    sites: np.ndarray,
    values: np.ndarray,
    noise_variance: np.ndarray,
) -> K:
    """Return the kernel at the posterior mode of its positive parameters, which are log-normal about `prior`.

    The likelihood of the (time, site) `values`, which have mean zero and NaN for gaps, treats time steps and spatial
    tiles of at most `KRIGING_NEIGHBOR_COUNT` sites as independent.
    """
    log_prior_mean = np.log(prior)
    tiles = list(_split_into_tiles(sites, np.arange(len(sites))))
    is_observed = np.isfinite(values)
    filled = np.nan_to_num(values)
    # Time steps with the same pattern of gaps share one covariance matrix.
    patterns = [np.unique(is_observed[:, tile], axis=0, return_inverse=True) for tile in tiles]

    def compute_mean_deviance(log_parameters: np.ndarray) -> float:
        kernel = kernel_type(*np.exp(log_parameters))
        deviance = np.sum(((log_parameters - log_prior_mean) / LOG_PARAMETER_SD) ** 2)
        for tile, (masks, pattern_indices) in zip(tiles, patterns, strict=True):
            covariance = _mask_covariance(kernel(sites[tile], sites[tile]) + np.diag(noise_variance[tile]), masks)
            solved = np.linalg.solve(covariance[pattern_indices.ravel()], filled[:, tile, None])[..., 0]
            deviance += np.linalg.slogdet(covariance)[1][pattern_indices.ravel()].sum() + np.sum(
                solved * filled[:, tile]
            )
        return float(deviance / max(is_observed.sum(), 1))

    bounds = np.column_stack([log_prior_mean - 4 * LOG_PARAMETER_SD, log_prior_mean + 4 * LOG_PARAMETER_SD])
    options = {"ftol": 1e-4, "maxiter": 20}
    result = minimize(compute_mean_deviance, log_prior_mean, method="L-BFGS-B", bounds=bounds, options=options)
    return kernel_type(*np.exp(result.x).tolist())


class VecchiaSimulator:
    """Unconditional simulation by Vecchia's approximation, in which each point depends on its nearest predecessors.

    The field x solves (I - W) x = s z for white noise z, where row i of W holds the kriging weights of point i on
    `VECCHIA_PARENT_COUNT` earlier points, and s is the kriging sd. The points should be in random order.
    """

    def __init__(self, kernel: Kernel, points: np.ndarray) -> None:
        self._parents, is_parent = _find_parents(points)
        self._weights = np.empty(self._parents.shape, np.float32)
        self._conditional_sd = np.empty(len(points), np.float32)
        identity = np.eye(VECCHIA_PARENT_COUNT)

        def fill_chunk(start: int) -> None:
            chunk = slice(start, start + LOCATION_CHUNK_SIZE)
            neighbors = points[self._parents[chunk]]
            mask = is_parent[chunk]
            covariance = np.where(mask[:, :, None] & mask[:, None], kernel(neighbors, neighbors), identity)
            cross_covariance = kernel(points[chunk, None], neighbors) * mask[:, None, :]
            weights, variance = compute_kriging_weights(
                cross_covariance,
                invert_covariance(covariance, VECCHIA_JITTER),
                kernel.compute_variance(points[chunk])[:, None],
            )
            self._weights[chunk] = weights[:, 0]
            self._conditional_sd[chunk] = np.sqrt(variance[:, 0])

        run_in_threads(*(partial(fill_chunk, start) for start in range(0, len(points), LOCATION_CHUNK_SIZE)))

    def correlate_in_place(self, values: np.ndarray) -> None:
        """Replace (point, draw) standard normal float32 `values` by draws of the field."""
        _substitute_forward(values, self._parents, self._weights, self._conditional_sd)


def _find_parents(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (point, parent) indices of each point's nearest predecessors, and the mask of those that exist."""
    parents = np.zeros((len(points), VECCHIA_PARENT_COUNT), np.int32)
    is_parent = np.zeros(parents.shape, bool)
    start = 1
    while start < len(points):
        # At least four fifths of the points in the tree precede the chunk, so the candidates hold enough parents.
        stop = min(start + max(start // 4, 1), len(points))
        rows = np.arange(start, stop)[:, None]
        candidates = KDTree(points[:stop]).query(points[start:stop], 2 * VECCHIA_PARENT_COUNT)[1]
        earlier_first = np.argsort(candidates >= rows, axis=1, kind="stable")[:, :VECCHIA_PARENT_COUNT]
        candidates = np.take_along_axis(candidates, earlier_first, 1)
        is_parent[start:stop] = candidates < rows
        parents[start:stop] = np.where(candidates < rows, candidates, 0)
        start = stop
    return parents, is_parent


@cached_jit(nogil=True)
def _substitute_forward(values: np.ndarray, parents: np.ndarray, weights: np.ndarray, sd: np.ndarray) -> None:
    """Solve (I - W) x = sd * values in place, for all columns of a row at once."""
    for point in range(len(values)):
        row = values[point]
        for draw in range(len(row)):
            row[draw] *= sd[point]
        for rank in range(parents.shape[1]):
            parent_row = values[parents[point, rank]]
            weight = weights[point, rank]
            for draw in range(len(row)):
                row[draw] += weight * parent_row[draw]


def _mask_covariance(covariance: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """Return (time, site, site) covariances in which an unobserved site is independent, with variance 1."""
    return np.where(is_observed[:, :, None] & is_observed[:, None, :], covariance, np.eye(len(covariance)))


def _split_into_tiles(sites: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Bisect `indices` along the widest coordinate until each part is small enough."""
    if len(indices) <= KRIGING_NEIGHBOR_COUNT:
        yield indices
        return
    order = np.argsort(sites[indices, np.ptp(sites[indices], axis=0).argmax()], kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _split_into_tiles(sites, half)
