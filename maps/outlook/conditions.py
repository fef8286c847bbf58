"""Current conditions: the monitors' readings and status, and the NowCast and trend at any location."""

import datetime as dt
from dataclasses import dataclass
from functools import cache
from typing import cast
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from smokecal.calibrate.aggregation import MONITOR_RADIUS_KM, find_representative_monitors
from smokecal.calibrate.trend import TREND_PERCENTILES, TrendCode, detect_trends
from smokecal.configs.base import sanitize_text
from smokecal.configs.settings import Settings
from smokecal.ingest.common.geodesy import KM_PER_DEGREE, compute_distance_km
from smokecal.ingest.observations import MAX_SILENCE, RECENT_WINDOW
from smokecal.maps.aqi import AQI_TABLES, NOWCAST_HOURS, compute_nowcast, truncate_pm25
from smokecal.maps.issue import Issue
from smokecal.maps.localization import Language
from smokecal.maps.outlook.official import TrendEvent, TrendType
from smokecal.maps.scales import get_sensitive_threshold

LATITUDE_BAND_SIZE = 1024  # points that are compared at once with the monitors near their latitudes
STATUSES = ("unresolved", "full scale", "withheld", "silent", "reporting")  # most urgent first


def get_readings(issue: Issue, locations: pd.DataFrame, times: pd.DatetimeIndex) -> np.ndarray:
    """Return the (time, location) readings in ug/m3 of `locations.monitor`; NaN without one or after the issue time."""
    readings = issue.observations.pm25.loc[: issue.issue_time]
    return readings.reindex(index=times, columns=locations.monitor).to_numpy(float)


def assign_monitors(issue: Issue, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return the id of the monitor that represents each point, or "".

    It is the nearest monitor within MONITOR_RADIUS_KM that has a valid reading within RECENT_WINDOW, or else the
    nearest that has a withheld one.
    """
    monitors = issue.monitors
    latitude = np.asarray(latitude, float)
    longitude = np.asarray(longitude, float)
    times = pd.date_range(issue.issue_time - RECENT_WINDOW, issue.issue_time, freq="h")
    flags = issue.observations.flags
    has_withheld = monitors.id.isin(flags["site"][flags["time_end"] >= times[0]]).to_numpy()
    has_valid = ~np.isnan(get_readings(issue, monitors, times)).all(axis=0)
    monitor_ids = np.full(len(latitude), "", object)
    monitor_latitude, monitor_longitude = monitors[["latitude", "longitude"]].to_numpy(float).T
    all_ids = monitors.id.to_numpy()
    order = np.argsort(latitude)
    for start in range(0, len(order), LATITUDE_BAND_SIZE):
        band = order[start : start + LATITUDE_BAND_SIZE]
        band_distance_km = np.abs(monitor_latitude - monitor_latitude.clip(*latitude[band[[0, -1]]])) * KM_PER_DEGREE
        for is_eligible in (has_withheld & ~has_valid, has_valid):  # the second pass overwrites the first
            candidates = np.flatnonzero(is_eligible & (band_distance_km <= MONITOR_RADIUS_KM))
            distance_km = compute_distance_km(
                latitude[band, None], longitude[band, None], monitor_latitude[candidates], monitor_longitude[candidates]
            )
            nearest = find_representative_monitors(distance_km)
            monitor_ids[band[nearest >= 0]] = all_ids[candidates[nearest[nearest >= 0]]]
    return monitor_ids


def list_withheld_readings(issue: Issue) -> pd.DataFrame:
    """Return the `id`, `name`, `time_end`, `withheld` (ug/m3), `reason` and `unresolved` of each, newest first."""
    flags = issue.observations.flags.rename(columns={"site": "id", "pm25": "withheld"})
    flags = flags[flags.time_end <= issue.issue_time].astype({"id": str})
    withheld = issue.monitors[["id", "name"]].astype(str).merge(flags, on="id")
    return withheld.sort_values(["time_end", "withheld"], ascending=False, ignore_index=True)


def get_monitor_status(issue: Issue) -> pd.DataFrame:
    """Return each monitor's `name` and `status`, and the `time_end`, `value` and `reason` of its latest reading.

    The index is the monitor's id, and the status is one of STATUSES.
    """
    observations = issue.observations
    recent_start = issue.issue_time - RECENT_WINDOW
    latest_withheld = list_withheld_readings(issue).drop_duplicates("id").set_index("id")
    is_censored = observations.readings["lower_bound"].to_pandas()
    pm25 = observations.pm25.loc[: issue.issue_time]
    rows = []
    for site, name in issue.monitors[["id", "name"]].to_numpy():
        valid_rows = np.flatnonzero(pm25[site].notna())
        last_time = pm25.index[valid_rows[-1]] if len(valid_rows) else pd.NaT
        flag = latest_withheld.loc[site] if site in latest_withheld.index else None
        # Both comparisons are false if `last_time` is NaT, which it is for a monitor without valid readings.
        is_reporting = last_time > recent_start
        is_superseded = flag is not None and last_time >= flag.time_end
        if flag is not None and flag.time_end > recent_start and not is_superseded:
            state = ("unresolved" if flag.unresolved else "withheld", flag.time_end, flag.withheld, flag.reason)
        elif site in observations.silent.index or not is_reporting:
            state = ("silent", observations.silent.get(site, last_time), np.nan, "")
        else:
            status = "full scale" if is_censored.at[last_time, site] else "reporting"
            state = (status, last_time, pm25[site].iloc[valid_rows[-1]], "")
        rows.append((site, name, *state))
    table = pd.DataFrame(rows, columns=["id", "name", "status", "time_end", "value", "reason"])
    return table.astype({"time_end": "datetime64[ns]"}).set_index("id")


def format_monitor_notices(
    status: pd.DataFrame, issue_time: pd.Timestamp, settings: Settings, language: Language
) -> dict[str, str]:
    """Return a sentence by id on each monitor that is neither reporting nor silent for MAX_SILENCE, most urgent first.

    `status` comes from `get_monitor_status`. If it has a column `timezone`, that overrides the region's.
    """
    is_retired = status.time_end <= issue_time - MAX_SILENCE
    flagged = status[(status.status != "reporting") & ~is_retired].sort_values("value", ascending=False)
    notices = {}
    for site, row in sorted(flagged.iterrows(), key=lambda item: STATUSES.index(item[1].status)):
        if pd.isna(row.time_end):
            notices[str(site)] = language.format_phrase("no_readings", name=row["name"])
            continue
        timezone = row.get("timezone", settings.region.timezone)
        notices[str(site)] = language.format_phrase(
            row.status.replace(" ", "_"),
            name=row["name"],
            value=f"{row.value:.0f} µg/m³",
            moment=language.format_weekday_time(row.time_end.tz_localize("UTC").tz_convert(timezone)),
            time=language.format_timestamp(row.time_end, timezone),
            reason=language.translate_reason(sanitize_text(row.reason)),
        )
    return notices


@dataclass(frozen=True)
class Conditions:
    """The NowCast and the model's trend at a set of locations. Arrays are on (location,).

    Attributes
    ----------
    pm25
        The NowCast in ug/m3, truncated to 0.1.
    is_measured
        Whether the NowCast comes from a monitor's readings alone.
    unconfirmed_pm25
        The monitor's unresolved high reading in ug/m3, or NaN.
    trends
        The distinct trends.
    trend_index
        Each location's index into `trends`.
    """

    pm25: np.ndarray
    is_measured: np.ndarray
    unconfirmed_pm25: np.ndarray
    trends: list[tuple[TrendEvent, ...]]
    trend_index: np.ndarray


def compute_conditions(
    issue: Issue,
    settings: Settings,
    percentiles: np.ndarray,
    monitor_ids: np.ndarray,
    monitor_status: pd.DataFrame,
    *,
    timezone_indices: np.ndarray,
    has_raw_forecast: bool,
) -> Conditions:
    """Return the conditions at locations.

    The NowCast is that of the location's monitor. If the readings are too few for one, the model's hourly medians
    fill their gaps.

    Parameters
    ----------
    issue
        The issue.
    settings
        The configuration.
    percentiles
        TREND_PERCENTILES in ug/m3 on (percentile, time, location), ending with the issue's last hour.
    monitor_ids
        The id of each location's monitor, or "".
    monitor_status
        The result of `get_monitor_status`.
    timezone_indices
        Each location's index into `settings.region.timezones`.
    has_raw_forecast
        Whether a smoke model covers any hour after the issue time.
    """
    past_hour_count = percentiles.shape[1] - len(issue.times) + 1
    site_indices, sites = pd.factorize(monitor_ids)
    hours = pd.date_range(end=issue.issue_time, periods=NOWCAST_HOURS, freq="h")
    readings = issue.observations.pm25.reindex(index=hours, columns=sites).to_numpy(float)[:, site_indices]
    past_medians = percentiles[TREND_PERCENTILES.index(50), :past_hour_count]
    pm25, is_measured = _compute_current_pm25(readings, past_medians[-NOWCAST_HOURS:])
    unresolved_values = monitor_status.value[monitor_status.status == "unresolved"]
    unconfirmed = unresolved_values.reindex(sites).to_numpy(float)[site_indices]

    breakpoints = AQI_TABLES[settings.output.aqi_table].breakpoints
    threshold = get_sensitive_threshold(settings.output)
    codes, leads = detect_trends(pm25, percentiles[:, past_hour_count:], breakpoints, threshold)
    keys, trend_index = find_distinct_columns(np.vstack([~np.isnan(unconfirmed), timezone_indices, codes, leads]))
    issue_time = issue.issue_time.to_pydatetime().replace(tzinfo=dt.UTC)

    @cache
    def build_event(code: int, lead: int, timezone_index: int) -> TrendEvent:
        timezone = ZoneInfo(settings.region.timezones[timezone_index])
        time = (issue_time + dt.timedelta(hours=lead)).astimezone(timezone).isoformat()
        event_type = cast(TrendType, TrendCode(code).name.lower())
        return TrendEvent(type=event_type, time=None if code == TrendCode.UNCERTAIN else time)

    trends = []
    for is_unconfirmed, timezone_index, *key in keys.tolist():
        events = zip(key[: len(codes)], key[len(codes) :], strict=True)
        trend = [build_event(code, lead, timezone_index) for code, lead in events if code != TrendCode.NONE]
        if is_unconfirmed:
            trend.insert(0, TrendEvent(type="unconfirmed"))
        if not has_raw_forecast:
            trend.append(TrendEvent(type="monitors_only"))
        trends.append(tuple(trend or [TrendEvent(type="steady")]))
    return Conditions(pm25, is_measured, unconfirmed, trends, trend_index)


def _compute_current_pm25(readings: np.ndarray, medians: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each location's truncated NowCast in ug/m3, and whether it comes from `readings` alone.

    Both arguments are on (time, location) and end at lead 0. `readings` has NOWCAST_HOURS, and `medians` may have
    fewer. If even the filled hours are too few for a NowCast, the result is the value of the last hour.
    """
    filled = readings.copy()
    recent = filled[-len(medians) :]
    np.copyto(recent, medians, where=np.isnan(recent))
    (measured,) = compute_nowcast(readings, NOWCAST_HOURS - 1)
    (estimated,) = compute_nowcast(filled, NOWCAST_HOURS - 1)
    is_measured = ~np.isnan(measured)
    return truncate_pm25(np.select([is_measured, ~np.isnan(estimated)], [measured, estimated], filled[-1])), is_measured


def find_distinct_columns(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct columns of an integer array as rows, and each column's index into them.

    This is `np.unique(keys.T, axis=0, return_inverse=True)` without its slow sort, so in order of first appearance.
    """
    inverse = np.zeros(keys.shape[1], np.int64)
    for row in keys:
        codes, values = pd.factorize(row)
        inverse = pd.factorize(inverse * len(values) + codes)[0]
    return keys[:, np.unique(inverse, return_index=True)[1]].T, inverse
