"""The residual of the thesis model, an AR(1) x Matern field plus white noise: its likelihood and its Gibbs updates.

Rotating the sites by the eigenvectors of their correlation matrix splits the residual into independent scalar series,
each of which has a scalar Kalman filter. Arrays are (site, time) unless stated otherwise.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from smokecal.calibrate.gaussian_process.kernels import SiteCorrelation
from smokecal.calibrate.mcmc.primitives import draw_slice_sample, jit, sum_logs
from smokecal.calibrate.spatial.thesis.priors import Hyperpriors
from smokecal.configs.model import ThesisSettings

# Independent residuals have this range, at which only locations with identical coordinates are correlated.
INDEPENDENT_RANGE_KM = 1e-3
# No posterior has mass beyond these magnitudes of `ResidualProcess.parameters`, and within them nothing overflows.
MAX_PARAMETERS = np.array([30.0, 10.0, 30.0, 30.0])
FILTER_TOLERANCE = 1e-12  # the relative change of the innovation variance at which the Kalman filter has converged

type DrawNormals = Callable[[tuple[int, ...]], np.ndarray]


class PrecisionFactors(NamedTuple):
    """The inverse covariance as a rotation of the sites, followed by a Kalman filter of each series."""

    eigenvectors: np.ndarray  # (site, series)
    gains: np.ndarray  # (time, series)
    inverse_sds: np.ndarray  # (time, series) of the innovations
    rho: Any  # a scalar of the arrays' type


@dataclass(frozen=True)
class ResidualProcess:
    """The residual's distribution at a set of sites over `time_count` steps."""

    parameters: np.ndarray  # log range, artanh(rho), log field variance, log noise variance
    sites: SiteCorrelation
    time_count: int
    eigenvalues: np.ndarray  # (series,) of the sites' correlation matrix
    eigenvectors: np.ndarray  # (site, series)

    @classmethod
    def from_parameters(cls, parameters: np.ndarray, sites: SiteCorrelation, time_count: int) -> Self:
        return cls(parameters, sites, time_count, *np.linalg.eigh(sites.compute_matrix(math.exp(parameters[0]))))

    def replace_parameters(self, parameters: np.ndarray) -> Self:
        """Return the process with new parameters, reusing the eigendecomposition if the range is unchanged."""
        if parameters[0] == self.parameters[0]:
            return replace(self, parameters=parameters)
        return self.from_parameters(parameters, self.sites, self.time_count)

    @property
    def range_km(self) -> float:
        return math.exp(self.parameters[0])

    @property
    def rho(self) -> float:
        return math.tanh(self.parameters[1])

    @property
    def variance(self) -> float:
        return math.exp(self.parameters[2])

    @property
    def noise_variance(self) -> float:
        return math.exp(self.parameters[3])

    @property
    def log_determinant(self) -> float:
        """The log determinant of the covariance matrix of all sites and times."""
        return self._filter[2]

    def rotate_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as independent (time, series) series."""
        return values.T @ self.eigenvectors

    def compute_log_likelihood(self, rotated: np.ndarray) -> float:
        """Return the log density of `rotate_values(values)` with the field integrated out, without the 2 pi term."""
        whitened = _whiten_rotated(rotated, self._factors)
        return -(self.log_determinant + float(np.vdot(whitened, whitened))) / 2

    def compute_log_prior(self, amplitudes: np.ndarray, priors: Hyperpriors) -> float:
        """Return the log prior of `parameters` and of the coefficients' `amplitudes`, which depends on the noise."""
        log_range, artanh_rho, log_variance, log_noise_variance = self.parameters
        rates = priors.compute_amplitude_rates(len(amplitudes), self.noise_variance)
        return (
            priors.compute_range_log_density(log_range)[0]
            - 2 * math.log(math.cosh(artanh_rho))
            + priors.compute_variance_log_density(log_variance)
            + priors.compute_variance_log_density(log_noise_variance)
            + np.sum(np.log(rates) - rates * amplitudes)
        )

    def get_factors(self, dtype: np.dtype) -> PrecisionFactors:
        """Return the factors of the precision, in float32 or float64."""
        return self._float32_factors if dtype == np.float32 else self._factors

    def compute_products(self, chunks: Iterable[np.ndarray], term_count: int) -> np.ndarray:
        """Return (term, term) inner products under the precision, from consecutive (term, time, site) chunks.

        The chunks are overwritten.
        """
        site_count = len(self.eigenvectors)
        products = np.zeros((term_count, term_count))
        means = np.zeros((term_count, site_count))
        gains, inverse_sds, _ = self._filter
        start = 0
        for chunk in chunks:
            rotated = (chunk.reshape(-1, site_count) @ self.eigenvectors).reshape(chunk.shape)
            _whiten_series(rotated, gains, inverse_sds, self.rho, start, means, chunk)
            whitened = chunk.reshape(term_count, -1)
            products += whitened @ whitened.T
            start += chunk.shape[1]
        return products

    def compute_field_spectrum(self, frequencies: np.ndarray) -> np.ndarray:
        """Return the field's temporal spectral density at one site, for frequencies in radians per step."""
        return self.variance * (1 - self.rho**2) / ((1 - self.rho) ** 2 + 4 * self.rho * np.sin(frequencies / 2) ** 2)

    def compute_spectral_precision(self, frequencies: np.ndarray) -> np.ndarray:
        """Return the (series, frequency) reciprocal of the spectral density of field plus noise."""
        return 1 / (np.outer(self.eigenvalues, self.compute_field_spectrum(frequencies)) + self.noise_variance)

    def draw_field(self, draw_normals: DrawNormals, values: np.ndarray) -> np.ndarray:
        """Return a draw of the field without its noise, given residual `values` that have no gaps."""
        rotated = self.eigenvectors.T @ values
        variances = self.variance * self.eigenvalues
        _draw_all_series(rotated, variances, self.rho, self.noise_variance, draw_normals(values.shape))
        return self.eigenvectors @ rotated

    def fill_gaps(self, draw_normals: DrawNormals, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return `values` after a Gibbs update of those in the mask `gaps`.

        Given the field at the other sites, one site's field is again AR(1), so a gap of any length is drawn jointly.
        With `np.zeros` as `draw_normals`, repeated calls converge to the kriging mean.
        """
        if not gaps.any():
            return values
        field = self.draw_field(draw_normals, values)
        precision = self.eigenvectors / self.eigenvalues @ self.eigenvectors.T
        filled = np.ascontiguousarray(np.where(gaps, np.nan, values))
        sites = np.flatnonzero(gaps.any(axis=1))
        normals = draw_normals((len(sites), self.time_count))
        _redraw_sites(field, filled, sites, precision / self.variance, self.rho, self.noise_variance, normals)
        filled[gaps] = field[gaps] + math.sqrt(self.noise_variance) * draw_normals((gaps.sum(),))
        return filled

    @property
    def _factors(self) -> PrecisionFactors:
        return PrecisionFactors(self.eigenvectors, *self._filter[:2], self.rho)

    @cached_property
    def _float32_factors(self) -> PrecisionFactors:
        return PrecisionFactors._make(map(np.float32, self._factors))

    @cached_property
    def _filter(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The (time, series) Kalman gains and inverse innovation sds with no gaps, and the log determinant.

        The rows end when the filter has converged, and the last then applies to all later times.
        """
        gains = np.empty((self.time_count, len(self.eigenvalues)))
        inverse_sds = np.empty_like(gains)
        variances = self.variance * self.eigenvalues
        row_count = _fill_filter_gains(variances, self.rho, self.noise_variance, variances.copy(), gains, inverse_sds)
        inverse_sds = inverse_sds[:row_count]
        log_precision = sum_logs(inverse_sds.ravel()) + (self.time_count - row_count) * sum_logs(inverse_sds[-1])
        return gains[:row_count], inverse_sds, -2 * log_precision


def update_residual_process(
    rng: np.random.Generator,
    process: ResidualProcess,
    residuals: np.ndarray,
    amplitudes: np.ndarray,
    directions: np.ndarray,
    priors: Hyperpriors,
) -> ResidualProcess:
    """Return the process after one slice step along each row of `directions`, given `residuals` without gaps.

    The coefficients' `amplitudes` are held fixed instead of lambda, so that they barely constrain the noise variance.
    """
    rotated = process.rotate_values(residuals)

    def compute_log_density(distance: float, line: tuple[np.ndarray, np.ndarray]) -> float:
        nonlocal process, rotated
        origin, direction = line
        parameters = origin + distance * direction
        if (np.abs(parameters) > MAX_PARAMETERS).any():
            return -math.inf
        previous_eigenvectors = process.eigenvectors
        process = process.replace_parameters(parameters)
        if process.eigenvectors is not previous_eigenvectors:
            rotated = process.rotate_values(residuals)
        return process.compute_log_prior(amplitudes, priors) + process.compute_log_likelihood(rotated)

    for direction in directions:
        # The slice sampler's last evaluation is at the accepted point, so `process` holds the result.
        draw_slice_sample(rng, compute_log_density, 0.0, 4.0, (process.parameters, direction))
    return process


def compute_slice_directions(process: ResidualProcess, settings: ThesisSettings) -> np.ndarray:
    """Return (direction, parameter) steps of about one posterior sd, decorrelated by Whittle's Fisher information.

    Only the first changes the range, which costs an eigendecomposition. None changes a parameter that `settings` fix.
    """
    rho = process.rho
    frequencies = np.pi * (np.arange(process.time_count) + 0.5) / process.time_count
    spectrum = process.compute_field_spectrum(frequencies)
    precision = process.compute_spectral_precision(frequencies)
    field_fraction = 1 - process.noise_variance * precision
    eigenvectors = process.eigenvectors
    range_derivative = eigenvectors.T @ process.sites.compute_derivative(process.range_km) @ eigenvectors
    rho_derivative = 2 * (np.cos(frequencies) - rho) * spectrum / process.variance - 2 * rho
    weighted_spectrum = spectrum * precision
    # The derivatives of the log spectral density with respect to the four parameters.
    by_range = np.diag(range_derivative)[:, None] * weighted_spectrum
    derivatives = np.reshape([by_range, rho_derivative * field_fraction, field_fraction, 1 - field_fraction], (4, -1))
    information = derivatives @ derivatives.T / 2
    information[0, 0] = np.vdot(range_derivative**2, weighted_spectrum @ weighted_spectrum.T) / 2
    free_axes = np.eye(4)[[settings.residuals == "spatial", settings.autoregressive, True, True]]
    covariance = np.linalg.inv(free_axes @ (information + np.eye(4)) @ free_axes.T)
    # If the two variances are not separately identified their ridge is curved, and only this step changes their sum.
    scale_both = np.array([0, 0, 1, 1]) * math.sqrt(2 / field_fraction.size)
    return np.vstack([np.linalg.cholesky(covariance).T @ free_axes, scale_both])


def initialize_residual_process(
    rng: np.random.Generator,
    readings: np.ndarray,
    sites: SiteCorrelation,
    settings: ThesisSettings,
    priors: Hyperpriors,
) -> tuple[ResidualProcess, np.ndarray]:
    """Return a process roughly fitted to `readings` with no regression, and the readings with their gaps filled."""
    variance = max(float(np.nanvar(readings)), 0.01)
    parameters = np.array([math.log(10), 1.0, math.log(variance), math.log(variance / 10)]) + rng.uniform(-1, 1, 4)
    if settings.residuals == "independent":
        parameters[0] = math.log(INDEPENDENT_RANGE_KM)
    if not settings.autoregressive:
        parameters[1] = 0.0
    process = ResidualProcess.from_parameters(parameters, sites, readings.shape[1])
    values = np.nan_to_num(readings)
    for step_factor in np.geomspace(20, 2, 10):
        values = process.fill_gaps(rng.standard_normal, values, np.isnan(readings))
        directions = step_factor * compute_slice_directions(process, settings)
        process = update_residual_process(rng, process, values, np.zeros(1), directions, priors)
    return process, values


# The inner loops are kernels, because each call of NumPy makes the chains' threads contend for the GIL.
@jit
def multiply_by_precision(values: np.ndarray, factors: PrecisionFactors) -> np.ndarray:
    """Return the inverse covariance times contiguous `values`, which have the type of `factors`."""
    eigenvectors, gains, inverse_sds, rho = factors
    result = _whiten_rotated(values.T @ eigenvectors, factors)
    _apply_whitening_transpose(result, gains, inverse_sds, rho, np.zeros(len(eigenvectors), values.dtype))
    return eigenvectors @ result.T


@jit
def _whiten_rotated(rotated: np.ndarray, factors: PrecisionFactors) -> np.ndarray:
    """Return the standardized innovations of contiguous (time, series) values."""
    shape = (1, *rotated.shape)
    whitened = np.empty(shape, rotated.dtype)
    means = np.zeros((1, rotated.shape[1]), rotated.dtype)
    _whiten_series(rotated.reshape(shape), factors.gains, factors.inverse_sds, factors.rho, 0, means, whitened)
    return whitened[0]


@jit
def _fill_filter_gains(
    variances: np.ndarray,
    rho: float,
    noise_variance: float,
    state_variances: np.ndarray,
    gains: np.ndarray,
    inverse_sds: np.ndarray,
) -> int:
    """Fill the rows of `gains` and `inverse_sds` until they converge, and return their count.

    `state_variances` starts as a copy of the series' stationary `variances`, and is overwritten.
    """
    for time in range(len(gains)):
        unconverged_count = 0
        for series in range(len(variances)):
            state_variance = state_variances[series]
            precision = 1 / (state_variance + noise_variance)
            gain = rho * state_variance * precision
            gains[time, series] = gain
            inverse_sds[time, series] = math.sqrt(precision)
            next_variance = rho * gain * noise_variance + (1 - rho * rho) * variances[series]
            state_variances[series] = next_variance
            unconverged_count += abs(next_variance - state_variance) * precision > FILTER_TOLERANCE
        if not unconverged_count:
            return time + 1
    return len(gains)


@jit
def _whiten_series(
    values: np.ndarray,
    gains: np.ndarray,
    inverse_sds: np.ndarray,
    rho: float,
    start: int,
    means: np.ndarray,
    whitened: np.ndarray,
) -> None:
    """Fill `whitened` with the standardized innovations of (term, time, series) `values` from time `start`.

    The filter's (term, series) `means` are updated in place.
    """
    term_count, time_count, series_count = values.shape
    for term in range(term_count):
        for time in range(time_count):
            row = min(start + time, len(gains) - 1)
            for series in range(series_count):
                mean = means[term, series]
                innovation = values[term, time, series] - mean
                whitened[term, time, series] = innovation * inverse_sds[row, series]
                means[term, series] = rho * mean + gains[row, series] * innovation


@jit
def _apply_whitening_transpose(
    whitened: np.ndarray, gains: np.ndarray, inverse_sds: np.ndarray, rho: float, adjoint: np.ndarray
) -> None:
    """Multiply (time, series) values by the transpose of the whitening operator, in place. `adjoint` starts at 0."""
    for offset in range(len(whitened)):
        time = len(whitened) - 1 - offset
        row = min(time, len(gains) - 1)
        for series in range(len(adjoint)):
            value = whitened[time, series] * inverse_sds[row, series] - gains[row, series] * adjoint[series]
            whitened[time, series] = value
            adjoint[series] = value + rho * adjoint[series]


@jit
def _draw_all_series(
    values: np.ndarray, variances: np.ndarray, rho: float, noise_variance: float, normals: np.ndarray
) -> None:
    """Replace each row of `values` with its result of `_draw_series`."""
    for series in range(len(values)):
        path = _draw_series(values[series], variances[series], rho, noise_variance, normals[series])
        for time in range(len(path)):
            values[series, time] = path[time]


@jit
def _redraw_sites(
    field: np.ndarray,
    values: np.ndarray,
    sites: np.ndarray,
    precision: np.ndarray,
    rho: float,
    noise_variance: float,
    normals: np.ndarray,
) -> None:
    """Redraw `field` in place at each of `sites`, given its noisy `values` and the field's spatial `precision`."""
    for index, site in enumerate(sites):
        variance = 1 / precision[site, site]
        innovations = precision[site] @ field  # times the variance, the field minus its mean given the other sites
        deviations = np.empty_like(innovations)
        for time in range(len(deviations)):
            field[site, time] -= variance * innovations[time]
            deviations[time] = values[site, time] - field[site, time]
        path = _draw_series(deviations, variance, rho, noise_variance, normals[index])
        for time in range(len(path)):
            field[site, time] += path[time]


@jit
def _draw_series(
    values: np.ndarray, variance: float, rho: float, noise_variance: float, normals: np.ndarray
) -> np.ndarray:
    """Return one AR(1) series given noisy `values` with NaN for gaps, by forward filtering and backward sampling."""
    path = np.empty(len(values))
    filtered_variances = np.empty(len(values))
    process_variance = (1 - rho * rho) * variance
    mean = 0.0
    state_variance = variance
    for time in range(len(values)):
        if not math.isnan(values[time]):
            gain = state_variance / (state_variance + noise_variance)
            mean += gain * (values[time] - mean)
            state_variance = gain * noise_variance
        path[time] = mean
        filtered_variances[time] = state_variance
        mean *= rho
        state_variance = rho * rho * state_variance + process_variance
    path[-1] += math.sqrt(filtered_variances[-1]) * normals[-1]
    for time in range(len(values) - 2, -1, -1):
        ratio = filtered_variances[time] / (rho * rho * filtered_variances[time] + process_variance)
        correction = rho * ratio * (path[time + 1] - rho * path[time])
        path[time] += correction + math.sqrt(ratio * process_variance) * normals[time]
    return path
