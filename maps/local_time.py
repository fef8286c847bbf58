"""Time zones, local days and local clock times. Input times are naive UTC and label the end of an hour."""

import datetime as dt
from dataclasses import dataclass
from functools import cache, lru_cache
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy import tzfpy

from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.maps.aqi import NOWCAST_HOURS

MAX_DAY_HOURS = 25  # the day on which daylight saving time ends
MIN_FORECAST_DAY_HOURS = 12  # a day with fewer known hours gets no daily forecast
# Zones are compared in a winter and a summer for which the time zone database applies their current rules.
_COMPARISON_TIMES = (dt.datetime(2100, 1, 15), dt.datetime(2100, 7, 15))


@dataclass(frozen=True)
class LocalDay:
    """The part of a local day that a sequence of consecutive hours covers.

    Attributes
    ----------
    date
        The local date.
    hours
        The day's positions in the sequence.
    full_hour_count
        The length of the whole day: 24, or 23 or 25 with `local_day = "clock"`.
    """

    date: pd.Timestamp
    hours: slice
    full_hour_count: int

    @property
    def hour_count(self) -> int:
        return self.hours.stop - self.hours.start


def find_timezone_indices(timezones: tuple[str, ...], latitude: ArrayLike, longitude: ArrayLike) -> np.ndarray:
    """Return, for each point, the index of the one of `timezones` whose UTC offsets best match its legal time zone.

    The legal boundaries are those of timezone-boundary-builder. Where it has none, the nautical time zone applies.
    """
    if len(timezones) == 1:
        return np.zeros(np.size(latitude), np.int8)
    names = [
        tzfpy.get_tz(x, y) or f"Etc/GMT{-round(x / 15):+d}"
        for x, y in zip(np.ravel(longitude).tolist(), np.ravel(latitude).tolist(), strict=True)
    ]
    indices = {name: _match_timezone(name, timezones) for name in set(names)}
    return np.fromiter(map(indices.__getitem__, names), np.int8, len(names))


@cache
def _match_timezone(timezone: str, candidates: tuple[str, ...]) -> int:
    """Return the index of the candidate whose UTC offsets are nearest to those of `timezone`.

    The winter offset, which is the smaller one, takes precedence because it defines a day in standard time.
    """

    def get_offsets(name: str) -> np.ndarray:
        return np.sort([pd.Timedelta(ZoneInfo(name).utcoffset(time)).total_seconds() for time in _COMPARISON_TIMES])

    differences = [tuple(np.abs(get_offsets(candidate) - get_offsets(timezone))) for candidate in candidates]
    return differences.index(min(differences))


def localize_settings(settings: Settings, timezone: str) -> Settings:
    """Return the settings for the part of the region that lies in `timezone`, as its only time zone."""
    region = settings.region.model_copy(update={"timezone": timezone, "other_timezones": ()})
    return settings.model_copy(update={"region": region})


def to_local_time(times: pd.DatetimeIndex, timezone: str) -> pd.DatetimeIndex:
    """Return `times` as aware timestamps in `timezone`."""
    return times.tz_localize("UTC").tz_convert(timezone)


def get_local_date(local_time: dt.datetime, local_day: str) -> dt.date:
    """Return the date of an aware time, in "standard" time as for EPA's daily AQI, or in "clock" time."""
    daylight_saving = local_time.dst() if local_day == "standard" else None
    return (local_time.replace(tzinfo=None) - (daylight_saving or dt.timedelta())).date()


def get_local_dates(hour_ends: pd.DatetimeIndex, timezone: str, local_day: str = "standard") -> pd.DatetimeIndex:
    """Return `get_local_date` of each hour's midpoint."""
    midpoints = to_local_time(hour_ends - HOUR / 2, timezone).to_pydatetime()
    return pd.DatetimeIndex([get_local_date(midpoint, local_day) for midpoint in midpoints]).as_unit(hour_ends.unit)


def split_local_days(hour_ends: pd.DatetimeIndex, settings: Settings) -> list[LocalDay]:
    """Return the local days that the consecutive hours `hour_ends` overlap, in order."""
    return list(_split_hours(hour_ends[0], len(hour_ends), settings.region.timezone, settings.output.local_day))


@lru_cache(maxsize=64)  # every chunk of areas needs the same days
def _split_hours(first_hour: pd.Timestamp, hour_count: int, timezone: str, local_day: str) -> tuple[LocalDay, ...]:
    padded_hours = pd.date_range(first_hour - MAX_DAY_HOURS * HOUR, periods=hour_count + 2 * MAX_DAY_HOURS, freq="h")
    dates = get_local_dates(padded_hours, timezone, local_day)
    days = []
    for date in dates[MAX_DAY_HOURS:-MAX_DAY_HOURS].unique():
        indices = np.flatnonzero(dates == date) - MAX_DAY_HOURS
        hours = slice(max(int(indices[0]), 0), min(int(indices[-1]) + 1, hour_count))
        days.append(LocalDay(date, hours, len(indices)))
    return tuple(days)


def get_today(issue_time: pd.Timestamp, settings: Settings) -> pd.Timestamp:
    """Return today's date, which is that of lead 1 in clock time, even if days run in standard time.

    In a region with several time zones, it is the earliest of their dates.
    """
    next_hour = pd.DatetimeIndex([issue_time + HOUR])
    return min(get_local_dates(next_hour, timezone, "clock")[0] for timezone in settings.region.timezones)


def list_forecast_days(hour_ends: pd.DatetimeIndex, issue_time: pd.Timestamp, settings: Settings) -> list[LocalDay]:
    """Return the days from today on that have an hour after `issue_time` and MIN_FORECAST_DAY_HOURS in `hour_ends`."""
    today = get_today(issue_time, settings)
    return [
        day
        for day in split_local_days(hour_ends, settings)
        if day.date >= today and hour_ends[day.hours][-1] > issue_time and day.hour_count >= MIN_FORECAST_DAY_HOURS
    ]


def get_hindcast_hours(issue_time: pd.Timestamp, settings: Settings) -> pd.DatetimeIndex:
    """Return the hours before lead 0 that the NowCast and today's mean in each time zone need."""
    first_hour = issue_time - (NOWCAST_HOURS - 1) * HOUR
    for timezone in settings.region.timezones:
        local_settings = localize_settings(settings, timezone)
        today = get_today(issue_time, local_settings)
        first_hour = min(first_hour, get_day_hours(today, today, local_settings)[0])
    return pd.date_range(first_hour, issue_time - HOUR, freq="h")


def get_day_hours(first_date: pd.Timestamp, last_date: pd.Timestamp, settings: Settings) -> pd.DatetimeIndex:
    """Return every hour of the local dates from `first_date` to `last_date`, inclusive."""
    hours = pd.date_range(first_date - 24 * HOUR, last_date + 48 * HOUR, freq="h")
    dates = get_local_dates(hours, settings.region.timezone, settings.output.local_day)
    return hours[(dates >= first_date) & (dates <= last_date)]


def format_hour_starts(hour_ends: pd.DatetimeIndex, timezone: str) -> np.ndarray:
    """Return the local start of each hour in ISO 8601, such as "2015-08-22T16:00-07:00"."""
    return np.array([start.isoformat(timespec="minutes") for start in to_local_time(hour_ends - HOUR, timezone)])
