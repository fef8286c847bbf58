"""The residual: four fields that are AR(1) in time and exponentially correlated in space, plus instrument noise.

Their parameters are the posterior mode under Whittle's likelihood. Frequencies are pooled into `BAND_COUNT` bands, so
the cost of one evaluation does not depend on the length of the window.

A network of more than `PatchSizes.exact_sites` monitors is divided into patches, so that the cost of fitting and
filtering is linear in its size.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
lazy from scipy.fft import dct
lazy from scipy.optimize import minimize

from smokecal.calibrate.data import Places
from smokecal.calibrate.gaussian_process.state_space import StateSpaceModel, compute_whitener
from smokecal.calibrate.spatial.operational.site_parameters import SiteParameters
from smokecal.configs.hyperparameters import PatchSizes, ResidualPriors
from smokecal.configs.timestamps import HOUR

FIELDS = ("slow_regional", "fast_regional", "slow_local", "fast_local")
SLOW_REGIONAL, FAST_REGIONAL, SLOW_LOCAL, FAST_LOCAL = range(len(FIELDS))
REGIONAL = [SLOW_REGIONAL, FAST_REGIONAL]
BAND_COUNT = 14  # about one for each factor of 1.5 in frequency over 30 days
MIN_STEP_COUNT = 12  # of a site, for it to enter the likelihood
PREWHITENING_HOURS = 4.5  # the time scale of the fast local field, which dominates hourly changes
MAX_PRIOR_SCORE = 6  # the bound of each parameter, in standard deviations of its prior
MIN_LOG_CORRELATION = -20  # smaller values give subnormal products in float32, which are many times slower


class ResidualParameters(NamedTuple):
    """The time scale and variance of each field, the ranges of the regional fields, and the noise variance."""

    slow_regional_hours: float
    fast_regional_hours: float
    slow_local_hours: float
    fast_local_hours: float
    slow_regional_variance: float
    fast_regional_variance: float
    slow_local_variance: float
    fast_local_variance: float
    slow_regional_km: float
    fast_regional_km: float
    noise_variance: float

    def get_by_field(self, quantity: str) -> np.ndarray:
        """Return `quantity` ("hours", "variance" or "km") of each field that has it."""
        return np.array([getattr(self, name) for field in FIELDS if (name := f"{field}_{quantity}") in self._fields])


@dataclass(frozen=True)
class ResidualFields:
    """The covariance model of the residual."""

    priors: ResidualPriors
    parameters: ResidualParameters

    @classmethod
    def from_priors(cls, priors: ResidualPriors) -> Self:
        """Return the model at the prior medians."""
        return cls(priors, ResidualParameters(*(getattr(priors, name).median for name in ResidualParameters._fields)))

    def compute_rho(self, step: pd.Timedelta) -> np.ndarray:
        """Return the autocorrelation of each field over one `step`."""
        return np.exp(-(step / HOUR) / self.parameters.get_by_field("hours"))

    def compute_correlations(self, distance_km: np.ndarray) -> np.ndarray:
        """Return the spatial correlation of each field, along a new first axis."""
        ranges_km = [*self.parameters.get_by_field("km").tolist(), self.priors.local_km]
        *regional, local = (np.exp(np.maximum(distance_km / -range_km, MIN_LOG_CORRELATION)) for range_km in ranges_km)
        return np.stack([*regional, local, local])

    def compute_variances(self, variance_ratio: np.ndarray) -> np.ndarray:
        """Return the (field, location) stationary variances at locations with the log ratios `variance_ratio`."""
        variances = np.repeat(self.parameters.get_by_field("variance")[:, None], len(variance_ratio), axis=1)
        variances[FAST_LOCAL] *= np.exp(variance_ratio)
        return variances

    def compute_covariances(
        self, distance_km: np.ndarray, row_ratio: np.ndarray, column_ratio: np.ndarray
    ) -> np.ndarray:
        """Return (field, row, column) covariances between two sets of locations with those log variance ratios."""
        dtype = distance_km.dtype
        covariances = self.compute_correlations(distance_km)
        covariances *= self.parameters.get_by_field("variance").astype(dtype)[:, None, None]
        covariances[FAST_LOCAL] *= np.outer(np.exp(row_ratio / 2).astype(dtype), np.exp(column_ratio / 2).astype(dtype))
        return covariances

    def build_state_space(
        self, distance_km: np.ndarray, variance_ratio: np.ndarray, step: pd.Timedelta
    ) -> StateSpaceModel:
        """Return the state-space model of the fields at sites with the pairwise distances `distance_km`."""
        covariances = self.compute_covariances(distance_km, variance_ratio, variance_ratio)
        return StateSpaceModel(self.compute_rho(step), covariances)

    def compute_noise_variance(self, sites: SiteParameters, log_pm25: np.ndarray) -> np.ndarray:
        """Return the variance of readings of `log_pm25`. An error of a few ug/m3 shrinks on the log scale in smoke."""
        clean_air_weight = np.exp(-2 * np.fmax(log_pm25 - sites.level, 0))
        multiplier = self.priors.noise_in_smoke + self.priors.noise_in_clean_air * clean_air_weight
        return self.parameters.noise_variance * np.exp(sites.noise_ratio) * multiplier

    def inflate_slow_field(self) -> Self:
        """Return the model with the variance of the slow regional field multiplied by `priors.slow_inflation`."""
        variance = self.priors.slow_inflation * self.parameters.slow_regional_variance
        return replace(self, parameters=self.parameters._replace(slow_regional_variance=variance))

    def clip_local_anomaly(self, means: np.ndarray) -> np.ndarray:
        """Return the part of the fast local field that is interpolated regionally, from (field, site, ...) `means`.

        In clean air a local anomaly belongs to its site. In smoke it is usually the edge of a plume, which extends much
        farther. The anomaly is therefore clipped to the size of the regional fields at the site.
        """
        limit = self.priors.min_shared_anomaly + np.maximum(means[REGIONAL].sum(axis=0), 0)
        return np.clip(means[FAST_LOCAL], -limit, limit)

    def compute_outlier_variance(self, innovations: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Return extra variance for the fast local field of each site whose innovation its neighbors do not explain.

        This is a Huber update: the site follows a sudden plume at once, and its influence on the map is bounded.
        """
        variance = 1 / precision.diagonal()
        leave_one_out_error = np.abs(variance * (precision @ innovations))
        return np.maximum(leave_one_out_error * np.sqrt(variance) / self.priors.outlier_threshold_sd - variance, 0)


@dataclass(frozen=True)
class Periodogram:
    """Band-averaged cross-periodograms of the prewhitened residuals of one group of sites."""

    site_indices: np.ndarray
    distance_km: np.ndarray
    overlap: np.ndarray  # (site, site) normalized count of the time steps at which both report
    power: np.ndarray  # (band, site, site)
    frequencies: np.ndarray
    band_edges: np.ndarray
    completeness: float  # the fraction of time steps with a reading
    step: pd.Timedelta

    @classmethod
    def from_residuals(
        cls, residuals: np.ndarray, site_indices: np.ndarray, distance_km: np.ndarray, step: pd.Timedelta
    ) -> Periodogram | None:
        """Return the periodogram of (time, site) `residuals`, or None if no site has `MIN_STEP_COUNT` of them."""
        # Gaps in a nearly white series can be filled with zeros; `overlap` corrects the expected power for them.
        whitened = residuals[1:] - _compute_prewhitening(step) * residuals[:-1]
        whitened = whitened[np.isfinite(whitened).any(axis=1)]
        counts = np.isfinite(whitened).sum(axis=0)
        mask = counts >= max(MIN_STEP_COUNT, counts.max(initial=0) / 4)
        if not mask.any():
            return None
        whitened = whitened[:, mask]
        step_count = len(whitened)
        presence = np.isfinite(whitened) / np.sqrt(counts[mask])
        amplitudes = dct(np.nan_to_num(whitened), norm="ortho", axis=0) * np.sqrt(step_count / counts[mask])
        band_edges = np.unique(np.r_[0, np.geomspace(2, step_count, BAND_COUNT).round()].astype(int))
        return cls(
            site_indices=site_indices[mask],
            distance_km=distance_km[np.ix_(mask, mask)],
            overlap=presence.T @ presence,
            power=np.array([band.T @ band / len(band) for band in np.split(amplitudes, band_edges[1:-1])]),
            frequencies=np.pi * (np.arange(step_count) + 0.5) / step_count,
            band_edges=band_edges,
            completeness=counts[mask].mean() / step_count,
            step=step,
        )

    def compute_negative_log_likelihood(
        self, fields: ResidualFields, ratios: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return sum_b n_b (log det S_b + tr(S_b^-1 P_b)) / 2, for expected power S and periodogram P in band b.

        Also return its gradients in the logs of `fields.parameters` and in `ratios`, which are the (2, site) log
        variance and noise ratios.
        """
        variance_ratio, noise_ratio = ratios
        cosine = np.cos(self.frequencies)
        rho = fields.compute_rho(self.step)[:, None]
        denominator = 1 + rho**2 - 2 * rho * cosine
        density = self._average_bands((1 - rho**2) / denominator)
        density_slope = self._average_bands((cosine * (1 + rho**2) - 2 * rho) / denominator**2) * -2 * rho * np.log(rho)
        white_density = self._average_bands(np.ones_like(cosine))
        covariances = fields.compute_covariances(self.distance_km, variance_ratio, variance_ratio) * self.overlap
        noise_variance = fields.parameters.noise_variance * np.exp(noise_ratio)
        expected = np.tensordot(density.T, covariances, 1)
        np.einsum("bii->bi", expected)[:] += white_density[:, None] * noise_variance

        counts = fields.priors.tempering * self.completeness * np.diff(self.band_edges) / 2
        value = 0.0
        power_gradient = np.empty_like(expected)
        for band, count in enumerate(counts):
            whitener = compute_whitener(expected[band])
            inverse = whitener.T @ whitener
            power_ratio = inverse @ self.power[band]
            value += count * (power_ratio.trace() - 2 * np.log(whitener.diagonal()).sum())
            np.multiply(count, inverse - power_ratio @ inverse, out=power_gradient[band])
        field_gradient = np.tensordot(density, power_gradient, 1) * covariances
        noise_gradient = white_density @ power_gradient.diagonal(0, 1, 2) * noise_variance
        hours_gradient = (np.tensordot(covariances, power_gradient, ((1, 2), (1, 2))) * density_slope).sum(axis=1)
        range_gradient = (field_gradient[REGIONAL] * self.distance_km).sum(axis=(1, 2))
        range_gradient /= fields.parameters.get_by_field("km")
        gradient = np.r_[hours_gradient, field_gradient.sum(axis=(1, 2)), range_gradient, noise_gradient.sum()]
        return value, gradient, np.array([field_gradient[FAST_LOCAL].sum(axis=1), noise_gradient])

    def _average_bands(self, density: np.ndarray) -> np.ndarray:
        """Return a spectral density after prewhitening, averaged over each band."""
        return density @ self._band_weights

    @cached_property
    def _band_weights(self) -> np.ndarray:
        """(frequency, band): the gain of the prewhitening filter over the band's width, and 0 outside the band."""
        phi = _compute_prewhitening(self.step)
        widths = np.diff(self.band_edges)
        return (1 + phi**2 - 2 * phi * np.cos(self.frequencies))[:, None] * np.diag(1 / widths).repeat(widths, axis=0)


def fit_residual_fields(
    priors: ResidualPriors, periodograms: list[Periodogram], site_count: int
) -> tuple[ResidualFields, np.ndarray]:
    """Return the posterior mode of the fields, and of the (2, site) log variance and noise ratios."""
    medians = np.array(ResidualFields.from_priors(priors).parameters)
    log_sds = np.array([getattr(priors, name).log_sd for name in ResidualParameters._fields])
    shared_count = len(medians)
    # The shared parameters are far better determined than a site's, so they take smaller steps.
    scale = np.r_[np.full(shared_count, 1 / np.sqrt(1 + site_count / 4)), np.ones(2 * site_count)]

    def unpack_parameters(scores: np.ndarray) -> tuple[ResidualFields, np.ndarray]:
        parameters = ResidualParameters(*(medians * np.exp(log_sds * scores[:shared_count])).tolist())
        return ResidualFields(priors, parameters), priors.site_ratio_sd * scores[shared_count:].reshape(2, site_count)

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        scores = scale * point
        fields, ratios = unpack_parameters(scores)
        total = scores @ scores / 2
        shared_gradient = np.zeros(shared_count)
        ratio_gradient = np.zeros_like(ratios)
        for periodogram in periodograms:
            indices = periodogram.site_indices
            value, gradient, site_gradient = periodogram.compute_negative_log_likelihood(fields, ratios[:, indices])
            total += value
            shared_gradient += gradient
            ratio_gradient[:, indices] = site_gradient
        return total, scale * (scores + np.r_[log_sds * shared_gradient, priors.site_ratio_sd * ratio_gradient.ravel()])

    bounds = MAX_PRIOR_SCORE * np.column_stack([-1 / scale, 1 / scale])
    options = {"maxiter": 80, "ftol": 1e-5}
    result = minimize(
        compute_objective, np.zeros(len(scale)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return unpack_parameters(scale * result.x)


def _compute_prewhitening(step: pd.Timedelta) -> float:
    return np.exp(-step / HOUR / PREWHITENING_HOURS)


@dataclass(frozen=True)
class Patch:
    """Indices of sites that are filtered together."""

    core: np.ndarray  # each site is in the core of exactly one patch
    sites: np.ndarray  # the core and the sites nearest to it


def split_disjoint_groups(sites: Places, sizes: PatchSizes) -> list[np.ndarray]:
    """Return the indices of compact groups of sites, which fitting treats as independent."""
    is_exact = len(sites) <= sizes.exact_sites
    return _partition_sites(sites, sizes.exact_sites if is_exact else (sizes.core_sites + sizes.patch_sites) // 2)


def build_patches(sites: Places, sizes: PatchSizes) -> list[Patch]:
    """Return overlapping patches, each with a margin so that its core sites have all their neighbors."""
    if len(sites) <= sizes.exact_sites:
        return [Patch(np.arange(len(sites)), np.arange(len(sites)))]
    positions = sites.positions
    patches = []
    for core in _partition_sites(positions, sizes.core_sites):
        nearest = np.argsort(positions.compute_nearest_distance(positions.select(core)), kind="stable")
        patches.append(Patch(core, np.union1d(core, nearest[: sizes.patch_sites])))
    return patches


def compute_blend_weights(locations: Places, sites: Places, patches: list[Patch], blend_km: float) -> np.ndarray:
    """Return (patch, location) weights that sum to 1 and change continuously between patches.

    Patches differ most far from any site, so the transition is `blend_km` plus half the distance to the nearest site.
    """
    if len(patches) == 1:
        return np.ones((1, len(locations)))
    width_km = blend_km + locations.compute_nearest_distance(sites) / 2
    is_candidate = np.zeros(len(sites), bool)
    is_candidate[locations.find_candidate_neighbors(sites, width_km.max(initial=0))] = True
    distance_km = np.full((len(patches), len(locations)), np.inf, np.float32)
    for index, patch in enumerate(patches):
        if len(core := patch.core[is_candidate[patch.core]]):
            distance_km[index] = sites.select(core).approximate_distances(locations).min(axis=0)
    weights = np.maximum(1 - (distance_km - distance_km.min(axis=0)) / width_km, 0) ** 2
    return weights / weights.sum(axis=0)


def _partition_sites(sites: Places, max_size: int) -> list[np.ndarray]:
    """Return groups of at most `max_size` site indices, by recursive bisection along the longer axis."""
    northing = sites.latitude
    easting = sites.longitude * np.cos(np.radians(sites.latitude))

    def bisect_group(group: np.ndarray) -> list[np.ndarray]:
        part_count = -(-len(group) // max_size)
        if part_count <= 1:
            return [group]
        coordinate = max(northing[group], easting[group], key=np.ptp)
        ordered = group[np.argsort(coordinate, kind="stable")]
        first, second = np.split(ordered, [len(group) * (part_count // 2) // part_count])
        return bisect_group(np.sort(first)) + bisect_group(np.sort(second))

    return bisect_group(np.arange(len(sites)))
