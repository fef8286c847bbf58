"""Bias correction of low-cost sensors, and their pooling into a bounded number of super-observations.

On the log scale,

    reading = air + (offset + slope * level, common to all sensors) + sensor bias + noise

A sensor also differs from its neighbors because the air does. That component grows with distance and the sensor's own
error does not, which identifies the two.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr
from scipy.sparse import csr_array
from scipy.spatial import KDTree
lazy from scipy.optimize import nnls

from smokecal.calibrate.data import to_log
from smokecal.ingest.common.geodesy import compute_distance_km, to_unit_vectors

NEIGHBOR_COUNT = 10
COLLOCATED_KM = 2.0  # weights stop increasing below this distance, where instrument error dominates
REFERENCE_LEVEL = 2.5  # the log level, about 11 ug/m3, at which the common offset applies
COMMON_ERROR_PRIOR_SD = np.array([0.3, 0.1])  # of the common offset and slope
# Priors of (sensor variance, air variance per km), for the persistent and the hourly error.
PERSISTENT_VARIANCE_PRIOR = np.array([0.2**2, 0.001])
HOURLY_VARIANCE_PRIOR = np.array([0.15**2, 0.002])
PRIOR_SENSOR_COUNT = 10
PRIOR_HOUR_COUNT = 12
MONITOR_BIAS_VARIANCE = 0.1**2
AIRSHED_KM = 80  # at this separation a monitor may sample a different airshed
MIN_SENSOR_VARIANCE = 0.08**2
BIAS_DEGREES_OF_FREEDOM = 4  # biases are Student-t, so a large one is removed almost entirely
OUTLIER_THRESHOLD_SD = 3
DECORRELATION_HOURS = 6
CHI_SQUARED_MEDIAN = 0.455  # with one degree of freedom
MIN_CELL_DEGREES = 0.02
MIN_CELL_LIMIT = 600
CELL_LIMIT_PER_MONITOR = 2


@dataclass(frozen=True)
class InverseDistanceWeights:
    """Inverse-square-distance interpolation from source to target positions."""

    weights: csr_array  # (target, source); each row sums to 1
    neighbors: np.ndarray  # (target, neighbor) indices of the sources with nonzero weight
    separation_km: np.ndarray  # (target,) interpolation variance under a linear variogram with a slope of 1 per km

    @classmethod
    def from_positions(cls, targets: np.ndarray, sources: np.ndarray, *, leave_one_out: bool = False) -> Self:
        """Build from (point, [latitude, longitude]) arrays. With `leave_one_out`, target i does not use source i."""
        count = min(NEIGHBOR_COUNT + leave_one_out, len(sources))
        tree = KDTree(to_unit_vectors(*sources.T))
        neighbors = tree.query(to_unit_vectors(*targets.T), list(range(1, count + 1)))[1]
        latitude, longitude = np.moveaxis(sources[neighbors], -1, 0)
        distance_km = compute_distance_km(targets[:, :1], targets[:, 1:], latitude, longitude)
        weights = 1 / (distance_km**2 + COLLOCATED_KM**2)
        if leave_one_out:
            weights[neighbors == np.arange(len(targets))[:, None]] = 0
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        pairwise_km = compute_distance_km(
            latitude[..., None], longitude[..., None], latitude[:, None], longitude[:, None]
        )
        separation_km = 2 * (weights * distance_km).sum(axis=1) - np.einsum(
            "ti,tij,tj->t", weights, pairwise_km, weights
        )
        row_starts = np.arange(len(targets) + 1) * count
        matrix = csr_array((weights.ravel(), neighbors.ravel(), row_starts), (len(targets), len(sources)))
        return cls(matrix, neighbors, separation_km)

    def interpolate(self, values: np.ndarray, source_weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Return (time, target) estimates from (time, source) `values` with gaps; NaN where no source has a value."""
        counts = np.isfinite(values) * source_weights
        total = (self.weights @ (np.nan_to_num(values) * counts).T).T
        weight = (self.weights @ counts.T).T
        return total / np.where(weight > 0, weight, np.nan)


def correct_sensors(sensors: xr.Dataset, monitors: xr.Dataset) -> xr.Dataset:
    """Remove the biases of sensors, and estimate the variance of their remaining error.

    Parameters
    ----------
    sensors, monitors
        `pm25(time, site)` in ug/m3, with `latitude` and `longitude`. Every hour of `sensors` is used for estimation, so
        it must not hold readings from after the issue time.

    Returns
    -------
    `log_pm25` and `variance` on (time, site), and `bias` on site. Sensors without a reading are omitted.
    """
    sensors = _drop_empty_sites(sensors)
    monitors = _drop_empty_sites(monitors.reindex(time=sensors["time"]))
    readings = to_log(sensors["pm25"].transpose("time", "site").to_numpy())
    reference = to_log(monitors["pm25"].transpose("time", "site").to_numpy())
    sensor_positions = _get_positions(sensors)
    monitor_positions = _get_positions(monitors)
    bias = np.zeros(len(sensor_positions))
    variance = np.zeros(readings.shape)
    if len(sensor_positions):
        if len(monitor_positions):
            to_monitors = InverseDistanceWeights.from_positions(monitor_positions, sensor_positions)
            offset, slope = _estimate_common_error(readings, reference, to_monitors)
            readings = REFERENCE_LEVEL + (readings - REFERENCE_LEVEL - offset) / (1 + slope)
        all_positions = np.vstack([sensor_positions, monitor_positions])
        to_sensors = InverseDistanceWeights.from_positions(sensor_positions, all_positions, leave_one_out=True)
        bias, variance = _estimate_sensor_errors(readings, reference, to_sensors)
    variables = {
        "log_pm25": (("time", "site"), readings - bias),
        "variance": (("time", "site"), np.where(np.isnan(readings), np.nan, variance)),
        "bias": ("site", bias),
    }
    return xr.Dataset(variables, sensors["pm25"].coords)


def pool_sensors(sensors: xr.Dataset, monitors: xr.Dataset, max_count: int | None = None) -> xr.Dataset:
    """Average bias-corrected sensors by cell, so that the cost of filtering does not grow with their number.

    Parameters
    ----------
    sensors, monitors
        As for `correct_sensors`.
    max_count
        The maximum number of cells. The default is 600, or two per monitor if that is more.

    Returns
    -------
    `log_pm25` and `variance` on (time, site), NaN in gaps, with `latitude`, `longitude` and the number of `sensors`.
    """
    corrected = correct_sensors(sensors, monitors)
    latitude, longitude = _get_positions(corrected).T
    max_count = max_count or max(MIN_CELL_LIMIT, CELL_LIMIT_PER_MONITOR * monitors.sizes["site"])
    cells = _assign_cells(latitude, longitude, max_count)
    counts = np.bincount(cells)
    membership = csr_array((np.ones(len(cells)), (cells, np.arange(len(cells)))), (len(counts), len(cells)))
    cell_latitude = membership @ latitude / counts
    cell_longitude = membership @ longitude / counts
    offset_km = compute_distance_km(latitude, longitude, cell_latitude[cells], cell_longitude[cells])
    precision = np.nan_to_num(1 / (corrected["variance"].to_numpy() + HOURLY_VARIANCE_PRIOR[1] * offset_km))
    total_precision = (membership @ precision.T).T
    total_precision[total_precision == 0] = np.nan
    mean = (membership @ (precision * np.nan_to_num(corrected["log_pm25"].to_numpy())).T).T / total_precision
    ids = [f"sensors@{lat:.4f},{lon:.4f}" for lat, lon in zip(cell_latitude, cell_longitude, strict=True)]
    variables = {
        "log_pm25": (("time", "site"), np.maximum(mean, 0)),
        "variance": (("time", "site"), np.maximum(1 / total_precision, MIN_SENSOR_VARIANCE)),
    }
    coordinates = {
        "time": corrected["time"],
        "site": np.array(ids, str),
        "latitude": ("site", cell_latitude),
        "longitude": ("site", cell_longitude),
        "sensors": ("site", counts),
    }
    return xr.Dataset(variables, coordinates)


def _estimate_common_error(
    readings: np.ndarray, reference: np.ndarray, to_monitors: InverseDistanceWeights
) -> np.ndarray:
    """Return the common (offset, slope). Each monitor is one comparison, weighted down as its sensors get farther."""
    estimate = to_monitors.interpolate(readings)
    # Both series are noisy, so the difference is regressed on their mean to avoid regression dilution.
    level = (estimate + reference) / 2 - REFERENCE_LEVEL
    difference = estimate - reference
    is_paired = np.isfinite(difference)
    weights = to_monitors.weights
    variance = MONITOR_BIAS_VARIANCE + (to_monitors.separation_km / AIRSHED_KM) ** 2
    variance += PERSISTENT_VARIANCE_PRIOR @ [weights.power(2).sum(axis=1), to_monitors.separation_km]
    variance *= np.maximum(weights @ weights.sum(axis=0), 1)  # monitors that share sensors are not independent
    precision = np.broadcast_to(1 / (variance * (is_paired.sum(axis=0) + PRIOR_HOUR_COUNT)), is_paired.shape)[is_paired]
    design = np.stack([np.ones(is_paired.sum()), level[is_paired]])
    gram = design * precision @ design.T + np.diag(COMMON_ERROR_PRIOR_SD**-2)
    offset, slope = np.linalg.solve(gram, design * precision @ difference[is_paired])
    return np.array([offset, slope]) / (1 - np.clip(slope, -1, 1) / 2)  # per unit of the monitors' level


def _estimate_sensor_errors(
    readings: np.ndarray, reference: np.ndarray, to_sensors: InverseDistanceWeights
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bias of each sensor, and the (time, sensor) variance of its corrected readings."""
    sensor_count = readings.shape[1]
    values = np.hstack([readings, reference])
    # A residual holds the sensor's error, a fraction of its neighbors' errors, and the spatial difference of the air.
    loadings = np.stack([1 + to_sensors.weights[:, :sensor_count].power(2).sum(axis=1), to_sensors.separation_km])
    source_weights = np.ones(values.shape[1])
    for _ in range(2):  # the second pass weights down the neighbors that the first found faulty
        residuals = readings - to_sensors.interpolate(values, source_weights)
        hour_count = np.isfinite(residuals).sum(axis=0)
        has_record = hour_count >= PRIOR_HOUR_COUNT
        mean_residual = np.nansum(residuals, axis=0) / np.maximum(hour_count, 1)
        sum_of_squares = np.nansum((residuals - mean_residual) ** 2, axis=0)

        sample_variance = sum_of_squares / np.maximum(hour_count - 1, 1)
        hourly = _fit_variance_components(sample_variance, loadings, has_record, HOURLY_VARIANCE_PRIOR)
        expected = hourly @ loadings
        residual_variance = (sum_of_squares + PRIOR_HOUR_COUNT * expected) / (hour_count + PRIOR_HOUR_COUNT)
        # Near a fire all residuals are large. Only the excess over the neighbors' is attributed to the sensor.
        ratio = np.append(residual_variance / expected, np.full(reference.shape[1], np.nan))
        neighbor_ratio = np.nanmedian(np.column_stack([ratio[to_sensors.neighbors], np.ones(sensor_count)]), axis=1)
        excess_variance = np.maximum(residual_variance - 2 * neighbor_ratio * expected, 0)
        noise_variance = np.maximum(hourly[0] + excess_variance, MIN_SENSOR_VARIANCE)

        bias_variance, air_variance = _fit_variance_components(
            mean_residual**2, loadings, has_record, PERSISTENT_VARIANCE_PRIOR, CHI_SQUARED_MEDIAN
        )
        other_variance = bias_variance * (loadings[0] - 1) + air_variance * loadings[1]
        other_variance += residual_variance * DECORRELATION_HOURS / np.maximum(hour_count, 1e-6)
        standardized_square = mean_residual**2 / (bias_variance + other_variance)
        inflation = (BIAS_DEGREES_OF_FREEDOM + standardized_square) / (BIAS_DEGREES_OF_FREEDOM + 1)
        bias_variance = bias_variance * np.maximum(inflation, 1)
        shrinkage = bias_variance / (bias_variance + other_variance)
        variance = noise_variance + bias_variance * (1 - shrinkage)
        source_weights[:sensor_count] = np.minimum(2 * np.median(variance) / variance, 1)
    outlier_variance = np.nan_to_num((residuals - mean_residual) ** 2) - OUTLIER_THRESHOLD_SD**2 * residual_variance
    return shrinkage * mean_residual, variance + np.maximum(outlier_variance, 0)


def _fit_variance_components(
    squares: np.ndarray, loadings: np.ndarray, mask: np.ndarray, prior: np.ndarray, median_ratio: float = 1
) -> np.ndarray:
    """Return two variances v such that `v @ loadings` fits `squares[mask]`, robustly to a few faulty sensors.

    `median_ratio` is the median of a square divided by its expectation.
    """
    squares = squares[mask]
    loadings = loadings[:, mask]
    components = prior
    for _ in range(4 if len(squares) else 0):
        expected = components @ loadings
        ratio = np.minimum(squares / expected, (2.5 / median_ratio**2) * np.median(squares / expected))
        scale = max(ratio.mean(), 1e-3)
        # Prior rows fix the proportion of the components when the separations are too similar to identify it.
        prior_rows = np.diag(1 / prior) * np.sqrt(PRIOR_SENSOR_COUNT / (scale * (expected / (prior @ loadings)).mean()))
        design = np.vstack([(loadings / expected).T / scale, prior_rows])
        components = nnls(design, np.append(ratio / scale, np.full(2, np.sqrt(PRIOR_SENSOR_COUNT))))[0]
    return components


def _assign_cells(latitude: np.ndarray, longitude: np.ndarray, max_count: int) -> np.ndarray:
    """Return the cell index of each sensor, on the finest fixed lattice with at most `max_count` occupied cells."""
    cell_degrees = MIN_CELL_DEGREES
    while True:
        row = (latitude + 90) // cell_degrees
        row_latitude = np.minimum((row + 0.5) * cell_degrees - 90, 90)
        column = (longitude + 180) * np.cos(np.radians(row_latitude)) // cell_degrees
        occupied, cells = np.unique(row * 1e6 + column, return_inverse=True)
        if len(occupied) <= max_count:
            return cells
        cell_degrees *= 2**0.25


def _drop_empty_sites(readings: xr.Dataset) -> xr.Dataset:
    return readings.isel(site=readings["pm25"].notnull().any("time").to_numpy())


def _get_positions(readings: xr.Dataset) -> np.ndarray:
    return np.column_stack([readings["latitude"], readings["longitude"]])
