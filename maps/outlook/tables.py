"""The model's hourly and daily statistics for places, monitors and zones, computed from sampled paths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import (
    MIN_DAILY_HOURS,
    ZONE_CHUNK_SIZE,
    ZoneWeights,
    compute_daily_means,
    compute_percentiles,
    get_percentile_column,
    iter_zone_paths,
    summarize_draws,
)
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.trend import TREND_PERCENTILES, compute_change_limits, compute_change_probabilities
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.maps.aqi import AQI_TABLES, CATEGORIES, PROBABILITY_COLUMNS, ROUNDING_TOLERANCE, compute_nowcast
from smokecal.maps.geography.zones import Zones
from smokecal.maps.issue import ISO_TIME_FORMAT, Issue
from smokecal.maps.local_time import (
    MIN_FORECAST_DAY_HOURS,
    LocalDay,
    format_hour_starts,
    list_forecast_days,
    localize_settings,
)
from smokecal.maps.outlook.conditions import get_readings
from smokecal.maps.scales import get_sensitive_threshold
from smokecal.maps.stored_grid import StoredGrid

POINT_CHUNK_SIZE = 100
HOUR_CHUNK_SIZE = 4  # hours of a chunk of points whose draws fit in the CPU cache
PAST_HOURS = 24  # hours before lead 0 in `AreaPaths`, which cover today and the NowCast's window
FIRST_FORECAST_INDEX = PAST_HOURS + 1  # of lead 1


@dataclass(frozen=True)
class AreaPaths:
    """Hourly PM2.5 in ug/m3 for a chunk of areas, from PAST_HOURS before lead 0. Unknown hours are NaN.

    Attributes
    ----------
    areas
        One row for each area, with its `timezone`.
    times
        The hour ends.
    paths
        Draws on (time, draw, area). A monitor's reading replaces all draws of its hour.
    nowcast
        The NowCast of each path, on (time, draw, area) from lead 0.
    readings
        Those readings, on (time, area).
    percentiles
        The model's TREND_PERCENTILES on (percentile, time, area).
    hourly_columns
        Statistics on (time, area) from lead 0, by column name.
    """

    areas: pd.DataFrame
    times: pd.DatetimeIndex
    paths: np.ndarray
    nowcast: np.ndarray
    readings: np.ndarray
    percentiles: np.ndarray
    hourly_columns: dict[str, np.ndarray]

    def split_by_timezone(self) -> Iterator[tuple[str, AreaPaths]]:
        """Yield each time zone's name, and the `paths`, `nowcast` and `readings` of its areas."""
        groups = self.areas.groupby("timezone").indices
        for timezone, indices in groups.items():
            if len(groups) == 1:
                yield str(timezone), self
                continue
            arrays = {name: getattr(self, name).take(indices, axis=-1) for name in ("paths", "nowcast", "readings")}
            yield str(timezone), replace(self, areas=self.areas.iloc[indices], **arrays)


@dataclass(frozen=True)
class PathSampler:
    """Samples the paths of an issue's areas, with hourly columns for percentile `levels` and `thresholds` in ug/m3."""

    issue: Issue
    grid: StoredGrid
    draw_count: int
    levels: tuple[float, ...]
    thresholds: tuple[float, ...]

    def list_tasks(self, points: pd.DataFrame, zones: Zones) -> list[Callable[[], AreaPaths]]:
        """Return an independent task for each chunk of `points`, and then for each chunk of `zones`."""
        point_starts = range(0, len(points), POINT_CHUNK_SIZE)
        zone_starts = range(0, len(zones.table), ZONE_CHUNK_SIZE)
        return [
            *(partial(self._sample_points, points.iloc[start : start + POINT_CHUNK_SIZE]) for start in point_starts),
            *(partial(self._sample_zones, zones, start) for start in zone_starts),
        ]

    @property
    def _times(self) -> pd.DatetimeIndex:
        return pd.date_range(self.issue.issue_time - PAST_HOURS * HOUR, self.issue.times[-1], freq="h")

    def _sample_points(self, points: pd.DataFrame) -> AreaPaths:
        """Return the paths of places and monitors. Their hourly columns are exact, and not taken from the draws."""
        issue = self.issue
        grid_paths = self.grid.paths
        times = self._times
        cells = issue.cells.find_nearest_cells(points.latitude, points.longitude)
        is_off_grid = ~issue.cells.covers(points.latitude, points.longitude) & (points.kind == "monitor").to_numpy()
        at_points = _substitute_monitors(self.grid.select_cells(cells), issue, points)
        forecast = Predictive(at_points.log_quantile)
        knots = grid_paths.select_knots(cells)
        knots[:, :, is_off_grid] = np.nan
        knots[:, -len(issue.times) :] = forecast.log_quantile.transpose(KNOT, ...)
        predictive = grid_paths.to_predictive(knots)
        ranks = grid_paths.sample_ranks(cells, self.draw_count, joint=False)
        paths = np.full((len(times), *ranks.shape[1:]), np.nan, np.float32)
        model_paths = paths[-len(ranks) :]
        for start in range(0, len(ranks), HOUR_CHUNK_SIZE):
            hours = slice(start, start + HOUR_CHUNK_SIZE)
            model_paths[hours] = predictive.isel(time=hours).sample(ranks[hours])
        readings = get_readings(issue, points, times)
        np.copyto(paths, readings[:, None], where=~np.isnan(readings[:, None]), casting="same_kind")
        percentiles = [_pad_past(predictive.quantile(level / 100).values, len(times)) for level in TREND_PERCENTILES]
        statistics = {
            "pm25": forecast.median(),
            "pm25_mean": forecast.mean(),
            **{get_percentile_column(level): forecast.quantile(level / 100) for level in self.levels},
            **{get_exceedance_column(threshold): forecast.exceedance(threshold) for threshold in self.thresholds},
            "pm25_raw": at_points.pm25_raw,
        }
        columns = {name: values.to_numpy() for name, values in statistics.items()}
        columns["observed"] = readings[PAST_HOURS:].round(1)
        nowcast = compute_nowcast(paths, PAST_HOURS)
        return AreaPaths(points, times, paths, nowcast, readings, np.array(percentiles), columns)

    def _sample_zones(self, zones: Zones, start: int) -> AreaPaths:
        """Return the paths of the means of ZONE_CHUNK_SIZE zones, from the index `start`."""
        times = self._times
        table = zones.table.iloc[start : start + ZONE_CHUNK_SIZE]
        offsets = zones.weights.first_part[start : start + len(table) + 1]
        parts = slice(offsets[0], offsets[-1])
        weights = ZoneWeights(zones.weights.parts[parts], offsets - offsets[0], zones.weights.anchors[parts])
        (draws,) = iter_zone_paths(self.grid.paths, weights, self.grid.zone_parts.isel(place=parts), self.draw_count)
        paths = _pad_past(draws.to_numpy(), len(times))
        forecast = paths[PAST_HOURS:]
        columns = summarize_draws(forecast, self.levels)
        columns |= {get_exceedance_column(limit): (forecast >= limit).mean(axis=1) for limit in self.thresholds}
        readings = np.full((len(times), len(table)), np.nan)
        percentiles = compute_percentiles(paths, TREND_PERCENTILES, axis=1)
        return AreaPaths(table, times, paths, compute_nowcast(paths, PAST_HOURS), readings, percentiles, columns)


def get_exceedance_column(threshold: float) -> str:
    """Return a column name such as "p_above_35.5"."""
    return f"p_above_{threshold:g}"


def get_percentile_levels(settings: Settings) -> tuple[float, ...]:
    """Return `[output] percentiles` with 5 and 95, which the images and the page need."""
    return tuple(sorted({5, 95, *settings.output.percentiles}))


def build_hourly_table(paths: AreaPaths, current_pm25: np.ndarray, settings: Settings) -> pd.DataFrame:
    """Return one row for each area and lead. `current_pm25` is each area's NowCast at lead 0."""
    aqi_table = AQI_TABLES[settings.output.aqi_table]
    times = paths.times[PAST_HOURS:]
    hour_starts = {timezone: format_hour_starts(times, timezone) for timezone in paths.areas.timezone.unique()}
    nowcast = np.vstack([current_pm25, compute_percentiles(paths.nowcast[1:], (50,), axis=1)[0]]).T.ravel()
    columns = {
        "time_end": np.tile(times.strftime(ISO_TIME_FORMAT), len(paths.areas)),
        "local_start": np.concatenate([hour_starts[timezone] for timezone in paths.areas.timezone]),
        "lead": np.tile(np.arange(len(times)), len(paths.areas)),
    }
    columns |= {name: values.T.ravel() for name, values in paths.hourly_columns.items()}
    columns |= {
        "nowcast_aqi": pd.array(aqi_table.compute_aqi(nowcast), "Int64"),
        "nowcast_category": np.array([*CATEGORIES, ""])[aqi_table.classify(nowcast)],
    }
    areas = paths.areas.iloc[np.repeat(np.arange(len(paths.areas)), len(times))].reset_index(drop=True)
    return pd.concat([areas, pd.DataFrame(columns)], axis=1)


def build_daily_table(paths: AreaPaths, settings: Settings) -> pd.DataFrame:
    """Return one row for each area and forecast day that has at least MIN_FORECAST_DAY_HOURS known hours."""
    frames = [
        frame
        for timezone, local_paths in paths.split_by_timezone()
        for frame in _iter_daily_frames(local_paths, localize_settings(settings, timezone))
    ]
    return pd.concat(frames) if frames else pd.DataFrame(columns=["kind", "id", "date"])


def _iter_daily_frames(paths: AreaPaths, settings: Settings) -> Iterator[pd.DataFrame]:
    """Yield the rows of each forecast day, for areas in the one time zone of `settings`."""
    hour_starts = format_hour_starts(paths.times, settings.region.timezone)
    medians = compute_percentiles(paths.paths, (50,), axis=1)[0]
    for day in list_forecast_days(paths.times, paths.times[PAST_HOURS], settings):
        forecast_hours = slice(max(day.hours.start, FIRST_FORECAST_INDEX), day.hours.stop)
        past_hours = slice(day.hours.start, forecast_hours.start)
        daily_means = np.maximum(compute_daily_means(paths.paths, [day.hours], min_count=1)[0], 0)
        columns = {
            "kind": paths.areas.kind,
            "id": paths.areas.id,
            "date": f"{day.date:%Y-%m-%d}",
            **summarize_daily_draws(daily_means, settings),
            **_count_hours(paths, day, forecast_hours),
            "past_pm25": compute_daily_means(medians, [past_hours], min_count=1)[0],
            "best_hour": _find_peak_hour(-paths.paths[forecast_hours], hour_starts[forecast_hours]),
            "best_pm25": medians[forecast_hours].min(axis=0),
            "worst_hour": _find_peak_hour(paths.paths[forecast_hours], hour_starts[forecast_hours]),
            "worst_pm25": medians[forecast_hours].max(axis=0),
            **_summarize_changes(paths, forecast_hours, settings),
        }
        frame = pd.DataFrame(columns, paths.areas.index)
        yield frame[frame.hours_past + frame.hours_forecast >= MIN_FORECAST_DAY_HOURS]


def summarize_daily_draws(daily_means: np.ndarray, settings: Settings) -> dict[str, np.ndarray]:
    """Return the columns that describe (draw, area) daily means: the median's category and AQI, and their spread."""
    aqi_table = AQI_TABLES[settings.output.aqi_table]
    concentrations = summarize_draws(daily_means, get_percentile_levels(settings))
    category = aqi_table.classify(concentrations["pm25"])
    # The cumulative probabilities are rounded, so that any sum of the categories' probabilities is exact to 0.001.
    limits = [-np.inf, *(limit - ROUNDING_TOLERANCE for limit in aqi_table.breakpoints), np.inf]
    at_least = np.round([(daily_means >= limit).mean(axis=0) for limit in limits], 3)
    return {
        "category": np.array(CATEGORIES)[category],
        "p_category_or_worse": at_least[category, np.arange(len(category))],
        "aqi": aqi_table.compute_aqi(concentrations["pm25"]).astype(int),
        **concentrations,
        **dict(zip(PROBABILITY_COLUMNS, at_least[:-1] - at_least[1:], strict=True)),
    }


def _pad_past(values: np.ndarray, hour_count: int) -> np.ndarray:
    """Return `values` preceded by NaN along the first axis, up to `hour_count`."""
    return np.pad(values, [(hour_count - len(values), 0), *[(0, 0)] * (values.ndim - 1)], constant_values=np.nan)


def _substitute_monitors(at_cells: xr.Dataset, issue: Issue, points: pd.DataFrame) -> xr.Dataset:
    """Return `at_cells` on (..., time, place), with the prediction at each monitor in place of that of its cell."""
    is_site = ((points.kind == "monitor") & points.id.isin(issue.at_monitors["site"].to_numpy())).to_numpy()
    if not is_site.any():
        return at_cells
    for name in ("log_quantile", "pm25_raw"):
        at_sites = issue.at_monitors[name].sel(site=points.id[is_site].tolist())
        at_cells[name].data[..., is_site] = at_sites.transpose(..., "time", "site")
    return at_cells


def _find_peak_hour(paths: np.ndarray, hour_starts: np.ndarray) -> np.ndarray:
    """Return each area's modal hour of the maximum of (time, draw, area) `paths`, or "" if the paths disagree.

    The paths agree if the fraction that peaks within one hour of it exceeds (1 + 3 / hours) / 2, which is halfway
    between chance and unanimity.
    """
    fractions = (paths.argmax(axis=0) == np.arange(len(paths))[:, None, None]).mean(axis=1)
    padded = np.pad(fractions, [(1, 1), (0, 0)])
    is_agreed = padded[:-2] + fractions + padded[2:] > (1 + 3 / len(paths)) / 2 + 1e-9
    is_variable = (paths != paths[0]).any(axis=(0, 1))
    peak_hours = hour_starts[np.where(is_agreed, fractions, -1).argmax(axis=0)]
    return np.where(is_agreed.any(axis=0) & is_variable, peak_hours, "")


def _count_hours(paths: AreaPaths, day: LocalDay, forecast_hours: slice) -> dict[str, np.ndarray]:
    """Return the column `part_day`, and the numbers of the day's hours that come from each source."""
    valid_count = (~np.isnan(paths.paths[day.hours, 0])).sum(axis=0)
    observed_count = (~np.isnan(paths.readings[day.hours])).sum(axis=0)
    forecast_count = np.full_like(valid_count, forecast_hours.stop - forecast_hours.start)
    # EPA's completeness rule allows gaps in a monitor's readings. A day that is cut short at either end is partial.
    required_count = np.where(observed_count > 0, MIN_DAILY_HOURS, day.full_hour_count)
    return {
        "part_day": (valid_count < required_count) | (day.hour_count < day.full_hour_count),
        "hours_observed": observed_count,
        "hours_estimated": valid_count - observed_count - forecast_count,
        "hours_forecast": forecast_count,
        "hours_past": valid_count - forecast_count,
    }


def _summarize_changes(paths: AreaPaths, forecast_hours: slice, settings: Settings) -> dict[str, np.ndarray]:
    """Return the NowCast's category before `forecast_hours`, and the probabilities that it changes during them."""
    aqi_table = AQI_TABLES[settings.output.aqi_table]
    threshold = get_sensitive_threshold(settings.output)
    hour_count = forecast_hours.stop - forecast_hours.start
    nowcast = paths.nowcast[forecast_hours.start - FIRST_FORECAST_INDEX :]
    # The NowCast is NaN until two hours are known.
    nowcast = np.where(np.isnan(nowcast), paths.paths[forecast_hours.start - 1 :], nowcast)
    initial = compute_percentiles(nowcast[0], (50,), axis=0)[0]
    limits = compute_change_limits(initial, aqi_table.breakpoints, threshold)
    p_clears, p_worsens = compute_change_probabilities(nowcast[1:], hour_count, limits)
    return {
        "start_category": np.array(CATEGORIES)[aqi_table.classify(initial)],
        "p_clear_at_end": (nowcast[hour_count] < threshold).mean(axis=0),
        "p_clears": p_clears,
        "p_worsens": p_worsens,
    }
