"""Sampled hourly paths at grid cells and over zones, their daily means, and summaries of the draws."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
lazy from scipy.sparse import csr_array

from smokecal.calibrate import quantile_function
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.ingest.common.grid import Grid

ZONE_CHUNK_SIZE = 20
MAX_JOINT_PARTS = 64  # the cost of a joint draw grows with the square of the number of locations
VALUE_CHUNK_SIZE = 100_000  # draws that fit in the CPU cache
MIN_DAILY_COVERAGE = 0.75  # EPA's completeness rule for a daily mean
MIN_DAILY_HOURS = round(24 * MIN_DAILY_COVERAGE)
MONITOR_RADIUS_KM = 5.0  # a monitor represents the locations within this distance
DAILY_EXCEEDANCE = "probability_of_pm25_daily_above_threshold"
MIN_DAILY_RANK, MAX_DAILY_RANK = -3, 4  # of the interpolation in `DailyMeanSampler`; ranks beyond are clipped
DAILY_CHUNK_SIZE = 512  # cells, so that their draws fit in the CPU cache


class RankSampler(Protocol):
    def __call__(
        self, latitude: np.ndarray, longitude: np.ndarray, count: int, *, joint: bool = True
    ) -> np.ndarray | xr.DataArray:
        """Return `count` draws of standard normal scores on (draw, time, place), from lead 0.

        The scores are correlated in time. With `joint` they are also correlated across up to about 2,000 locations.
        """


@dataclass(frozen=True)
class GridPaths:
    """Hourly predictive distributions on a grid, with their dependence. Cells are indexed in row-major order.

    Attributes
    ----------
    grid
        The cells.
    times
        The hours of the hindcast, followed by those of the forecast.
    normal_scores
        The normal score of each knot.
    select_knots
        Returns a new (knot, time, cell) array of the log quantiles at the given cells.
    draw
        Samples ranks for the hours of the forecast. The hindcast reuses the rank of lead 0.
    """

    grid: Grid
    times: pd.DatetimeIndex
    normal_scores: np.ndarray
    select_knots: Callable[[np.ndarray], np.ndarray]
    draw: RankSampler

    def to_predictive(self, knots: np.ndarray) -> Predictive:
        """Return the distributions that have the (knot, time, place) log quantiles `knots`."""
        return Predictive(xr.DataArray(knots, {KNOT: self.normal_scores}, (KNOT, "time", "place")))

    def sample_ranks(self, cells: np.ndarray, draw_count: int, *, joint: bool) -> xr.DataArray:
        """Return standard normal scores on (time, draw, place)."""
        forecast_ranks = np.asarray(self.draw(*self.grid.get_centers(cells), draw_count, joint=joint), np.float32)
        ranks = np.empty((len(self.times), draw_count, len(cells)), np.float32)
        past_hour_count = len(ranks) - forecast_ranks.shape[1]
        ranks[past_hour_count:] = forecast_ranks.transpose(1, 0, 2)
        ranks[:past_hour_count] = ranks[past_hour_count]
        return xr.DataArray(ranks, dims=("time", "draw", "place"))


@dataclass(frozen=True)
class ZoneWeights:
    """Weights of grid cells in zones. A zone is split into compact parts, whose cells share one rank.

    Attributes
    ----------
    parts
        (part, cell) weights. Those of a zone's parts sum to 1.
    first_part
        The index of each zone's first part, followed by the number of parts.
    anchors
        For each part, the cell at which its rank is sampled.
    """

    parts: csr_array
    first_part: np.ndarray
    anchors: np.ndarray

    def __len__(self) -> int:
        return len(self.first_part) - 1

    def mean(self, fields: np.ndarray) -> np.ndarray:
        """Return the (n, zone) weighted means of (n, cell) `fields`."""
        return np.add.reduceat(self.parts @ fields.T, self.first_part[:-1]).T

    def average_anchors(self, values: xr.DataArray) -> xr.DataArray:
        """Return the weighted mean by zone of `values`, whose first dimension runs over `anchors`."""
        weighted = values * xr.Variable(values.dims[:1], self.parts.sum(axis=1))
        coordinates = weighted.isel({values.dims[0]: 0}, drop=True).coords
        return xr.DataArray(np.add.reduceat(weighted.to_numpy(), self.first_part[:-1]), coordinates, values.dims)


@dataclass(frozen=True)
class DailyMeanSampler:
    """Samples the daily means of cells that share their ranks, as one matrix product.

    Draw d of a day's mean is the average over its hours t of X_t(z[t, d]), where X_t(z) = max(exp(Q_t(z)) - 1, 0) and
    Q_t is the hour's log quantile function. X_t is evaluated only at a few nodes z_j and interpolated quadratically,
    so the mean is sum_tj X_t(z_j) w[t, j, d], with the same weights w for every cell.

    Attributes
    ----------
    knot_weights
        (node, knot) weights that give Q at the nodes.
    node_weights
        (time, node, draw) weights w.
    """

    knot_weights: np.ndarray
    node_weights: np.ndarray

    @classmethod
    def from_ranks(cls, scores: np.ndarray, ranks: np.ndarray) -> Self:
        """Return the sampler for knots at the normal scores `scores`, and for (time, draw) `ranks`."""
        # A panel has a node at each end and one in the middle. Panels end at the knots, where Q has kinks.
        integers = np.arange(MIN_DAILY_RANK, MAX_DAILY_RANK + 1)
        edges = np.union1d(scores, integers[np.abs(integers[:, None] - scores).min(axis=1) > 0.5])
        nodes = np.union1d(edges, (edges[:-1] + edges[1:]) / 2)
        position = np.interp(ranks, edges, np.arange(len(edges))).astype(np.float32)
        panels = np.minimum(position.astype(int), len(edges) - 2)
        x = position - panels.astype(np.float32)
        hour_count, draw_count = ranks.shape
        first_index = (np.arange(hour_count)[:, None] * len(nodes) + 2 * panels) * draw_count + np.arange(draw_count)
        weights = np.zeros((hour_count, len(nodes), draw_count), np.float32)
        for offset, lagrange_weight in enumerate([(1 - x) * (1 - 2 * x), 4 * x * (1 - x), x * (2 * x - 1)]):
            weights.ravel()[first_index + offset * draw_count] = lagrange_weight
        return cls(quantile_function.compute_hat_weights(scores, nodes).astype(np.float32), weights)

    def compute_statistics(
        self, knots: np.ndarray, hours: slice, percentiles: tuple[float, ...], thresholds: tuple[float, ...]
    ) -> np.ndarray:
        """Return statistics of the mean over `hours`, on (statistic, cell).

        Parameters
        ----------
        knots
            The float32 log quantiles on (knot, time, cell).
        hours
            The day, as positions on the time axis.
        percentiles
            The levels of the first statistics, which are in ug/m3.
        thresholds
            The concentrations in ug/m3 whose exceedance probabilities follow the percentiles.
        """
        hour_count, _, draw_count = self.node_weights[hours].shape
        weights = self.node_weights[hours].reshape(-1, draw_count)
        statistics = np.empty((len(percentiles) + len(thresholds), knots.shape[2]), np.float32)
        for start in range(0, knots.shape[2], DAILY_CHUNK_SIZE):
            chunk = slice(start, start + DAILY_CHUNK_SIZE)
            values = self.knot_weights @ knots[:, hours, chunk].swapaxes(0, 1)
            np.exp(values.clip(0, quantile_function.MAX_LOG_PM25, out=values), out=values)
            sums = values.reshape(len(weights), -1).T @ weights  # of 1 + PM2.5, on (cell, draw)
            sums.sort()
            statistics[: len(percentiles), chunk] = _interpolate_percentiles(sums, percentiles) / hour_count - 1
            counts = _count_at_least(sums, hour_count * (1 + np.array(thresholds, np.float32)))
            statistics[len(percentiles) :, chunk] = counts / draw_count
        return np.maximum(statistics, 0)


def iter_zone_paths(paths: GridPaths, zones: ZoneWeights, parts: Predictive, draw_count: int) -> Iterator[xr.DataArray]:
    """Yield zone means in ug/m3 on (time, draw, zone), in chunks. The coordinate `zone` indexes `zones`.

    `parts` is the distribution of each part's mean on (time, place), as `StoredGrid.zone_parts` does.
    """
    part_weights = zones.parts.sum(axis=1).astype(np.float32)
    for start in range(0, len(zones), ZONE_CHUNK_SIZE):
        zone_indices = np.arange(start, min(start + ZONE_CHUNK_SIZE, len(zones)))
        means = []
        for offsets in _group_zones(zones.first_part[start : zone_indices[-1] + 2]):
            group = slice(offsets[0], offsets[-1])
            ranks = paths.sample_ranks(zones.anchors[group], draw_count, joint=True).to_numpy()
            knots = parts.log_quantile.to_numpy()[:, :, None, group]
            part_draws = _compute_concentrations(paths.normal_scores, knots, ranks)
            membership = np.repeat(np.eye(len(offsets) - 1, dtype=np.float32), np.diff(offsets), axis=0)
            means.append(part_draws @ (membership * part_weights[group, None]))
        coordinates = {"time": paths.times, "zone": zone_indices}
        yield xr.DataArray(np.concatenate(means, axis=2), coordinates, ("time", "draw", "zone"))


def sample_zone_means(cells: Predictive, zones: ZoneWeights, ranks: np.ndarray) -> np.ndarray:
    """Return (draw, zone) means in ug/m3 for one time step, from distributions on `place` and (draw, anchor) ranks."""
    if not len(zones):
        return np.empty((len(ranks), 0), np.float32)
    part_weights = zones.parts.sum(axis=1)
    knots = cells.log_quantile
    part_knots = np.log(zones.parts @ np.exp(knots.to_numpy().T) / part_weights[:, None]).T
    parts = Predictive(xr.DataArray(part_knots, {KNOT: knots[KNOT]}, knots.dims))
    part_draws = parts.sample(xr.DataArray(ranks, dims=("draw", "place"))).to_numpy()
    return np.add.reduceat(part_draws * part_weights, zones.first_part[:-1], axis=1)


def compute_percentiles(values: np.ndarray, percentiles: tuple[float, ...], axis: int) -> np.ndarray:
    """Return `np.percentile(values, percentiles, axis)`, computed by sorting, which is several times faster."""
    return _interpolate_percentiles(np.sort(np.moveaxis(values, axis, -1)), percentiles)


def get_percentile_column(percentile: float, quantity: str = "pm25") -> str:
    """Return a column name such as "pm25_p05"."""
    return f"{quantity}_p{percentile:02g}"


def summarize_draws(draws: np.ndarray, percentiles: tuple[float, ...], quantity: str = "pm25") -> dict[str, np.ndarray]:
    """Return the median, mean and `percentiles` of (..., draw, location) `draws`, keyed by column name."""
    median, *others = compute_percentiles(draws, (50, *percentiles), axis=-2)
    names = (get_percentile_column(percentile, quantity) for percentile in percentiles)
    mean = draws.mean(axis=-2, dtype=float)
    return {quantity: median, f"{quantity}_mean": mean, **dict(zip(names, others, strict=True))}


def compute_smoke_pm25(total: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return max(total - background, 0) in ug/m3. It is monotonic in `total`, so it applies to quantiles too."""
    return np.maximum(total - background, 0)


def compute_daily_means(
    values: ArrayLike, days: Sequence[slice] | pd.Index | np.ndarray, min_count: float = MIN_DAILY_HOURS
) -> np.ndarray:
    """Return the mean of each day's finite values, on (day, ...).

    Parameters
    ----------
    values
        Values on (time, ...), NaN where missing.
    days
        One slice of the time axis for each day, or one date for each time step. With dates, the result
        follows the sorted distinct dates.
    min_count
        A day with fewer finite values has the mean NaN.
    """
    values = np.asarray(values)
    selections = [days == date for date in np.unique(days)] if isinstance(days, pd.Index | np.ndarray) else days
    means = np.full((len(selections), *values.shape[1:]), np.nan)
    for index, selection in enumerate(selections):
        is_finite = np.isfinite(values[selection])
        count = is_finite.sum(axis=0)
        total = np.sum(values[selection], axis=0, dtype=float, where=is_finite)
        np.divide(total, count, out=means[index, ...], where=count >= max(min_count, 1))
    return means


def find_representative_monitors(distance_km: np.ndarray) -> np.ndarray:
    """Return the index of each location's nearest monitor, or -1 if none is within MONITOR_RADIUS_KM.

    `distance_km` is on (location, monitor). An infinite distance excludes a monitor.
    """
    if not distance_km.shape[1]:
        return np.full(len(distance_km), -1)
    return np.where(distance_km.min(axis=1) <= MONITOR_RADIUS_KM, distance_km.argmin(axis=1), -1)


def _count_at_least(sorted_values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return how many of each row's `sorted_values` are at least each of `limits`, on (limit, row), by bisection."""
    row_count, size = sorted_values.shape
    row_ends = size * np.arange(1, row_count + 1)
    counts = np.zeros((len(limits), row_count), int)
    for bit in reversed(range(size.bit_length())):
        candidates = np.minimum(counts + 2**bit, size)
        counts = np.where(sorted_values.take(row_ends - candidates) >= limits[:, None], candidates, counts)
    return counts


def _group_zones(first_part: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the slice of `first_part` for each group of zones: one zone, or several within MAX_JOINT_PARTS parts."""
    start = 0
    while start < len(first_part) - 1:
        stop = max(int(first_part.searchsorted(first_part[start] + MAX_JOINT_PARTS, "right")) - 1, start + 1)
        yield first_part[start : stop + 1]
        start = stop


def _compute_concentrations(scores: np.ndarray, knots: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return ug/m3 at (time, draw, place) `ranks`, which are overwritten, from (knot, time, 1, place) log quantiles."""
    hour_count = max(VALUE_CHUNK_SIZE // ranks[0].size, 1)
    for start in range(0, len(ranks), hour_count):
        hours = slice(start, start + hour_count)
        log_values = quantile_function.compute_values(scores, knots[:, hours], ranks[hours])
        np.exp(log_values.clip(0, np.inf), out=ranks[hours])
    return np.subtract(ranks, 1, out=ranks)


def _interpolate_percentiles(sorted_values: np.ndarray, percentiles: tuple[float, ...]) -> np.ndarray:
    """Return the `percentiles` of the last axis, on a new first axis."""
    position = np.array(percentiles) / 100 * (sorted_values.shape[-1] - 1)
    lower = sorted_values[..., np.floor(position).astype(int)]
    upper = sorted_values[..., np.ceil(position).astype(int)]
    return np.moveaxis(lower + (upper - lower) * (position % 1), -1, 0)
