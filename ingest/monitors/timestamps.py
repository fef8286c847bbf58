"""The hour or the day of each row of a monitor table, and the averaging of shorter samples to hours."""

import re
from dataclasses import dataclass, replace
from datetime import timezone as fixed_timezone
from typing import Literal
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import TimestampPosition
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.monitors.layouts import ReadContext, get_utc_offsets
from smokecal.ingest.tables.values import (
    Timezone,
    UnknownZoneError,
    WallTimes,
    convert_to_utc,
    create_missing_offsets,
    factorize_text,
    filter_headings,
    find_column,
    find_heading_timezone,
    get_source,
    is_yymmddhhmm,
    match_cells,
    match_heading,
    parse_clock_times,
    parse_utc_offset,
    parse_wall_times,
    raise_for_invalid_rows,
    split_words,
    to_text,
)

type Clock = Literal["standard", "local", "utc"]

DEFAULT_STAMP_REASON = 'by default; set stamp = "end" if 14:00 labels the mean of 13:00-14:00'
MAX_SAMPLE_INTERVAL = HOUR / 2  # of the samples that are averaged to hours
_START_HEADINGS = ("time start", "hour start", "start time", "start hour", "hour beginning", "start", "period start")
_END_HEADINGS = ("time end", "hour end", "end time", "end hour", "hour ending", "end", "period end")
_DAY_HEADINGS = ("date", "date local", "sample date", "day")
_CLOCK_PATTERNS: dict[Clock, str] = {
    "standard": r"\blst\b|standard",
    "local": r"local|\b(lt|ldt|[ecmp][sd]?t|ak[sd]t|pacific|mountain|central|eastern)\b|(utc|gmt) ?[-+] ?0?[1-9]",
    "utc": r"utc|gmt",
}
_TITLE_STANDARD_TIME = re.compile(r"(?i)local standard time|\bLST\b")
_TITLE_TIMEZONE = re.compile(
    r"(?i)\b(?:time ?zone|times)\b(?:\W+(?:are|in|shown|given)\b)*\W+"
    r"((?:UTC|GMT)(?: ?[-+] ?\d\d?(?::?\d\d)?)?|[A-Z]{3,4}\b(?!/)|[A-Z]+/[\w/+-]+)"
)


@dataclass(frozen=True)
class RowTimes:
    """Each row's timestamp in naive UTC and as written, and which end of the averaging period it marks."""

    utc: pd.DatetimeIndex
    wall: pd.DatetimeIndex
    stamp: TimestampPosition


def find_time_column(context: ReadContext, table: pd.DataFrame) -> str:
    """Return the column of timestamps or times of day or, for 24-hour samples, of dates."""
    if context.file.options.is_daily and not context.get_named_heading("time"):
        layout_headings = context.layout.columns.get("time", [])
        if column := context.find_column(table, "date") or find_column(table, *layout_headings, *_DAY_HEADINGS):
            return column
    if column := context.find_column(table, "time"):
        return column
    pattern = r"(sample|reading|measurement|observation|obs|utc|local)?(date|time|datetime|timestamp)[a-z]{0,4}"
    candidates = [name for name in filter_headings(table.columns, pattern) if "zone" not in name.lower()]
    return candidates[0] if len(candidates) == 1 else context.require_column(table, "time")


def detect_malformed_times(context: ReadContext, table: pd.DataFrame) -> np.ndarray:
    """Return a mask of a logger's rows whose timestamp cannot be parsed. It is empty if they are the majority."""
    column = find_time_column(context, table)
    is_malformed = _parse_wall_times(context, table, column, strict=False).times.isna()
    is_malformed &= match_cells(table[column], r".*\d.*")  # a row of units has no digit there
    return is_malformed & (is_malformed.sum() < len(table) / 2)


def select_hourly_periods(context: ReadContext, table: pd.DataFrame, column: str) -> np.ndarray:
    """Return a mask that drops periods longer than an hour, if the table gives both ends of each period."""
    start_column = find_column(table, *_START_HEADINGS, "start of period")
    end_column = find_column(table, *_END_HEADINGS, "end of period")
    bounds = [name for name in (start_column, end_column) if name and not table[name].hasnans]
    if len(bounds) < 2 or column not in bounds or any(parse_clock_times(table[name]) is not None for name in bounds):
        return np.ones(len(table), bool)
    start, end = (_parse_wall_times(context, table, name).times for name in bounds)
    is_longer = end - start > 2 * HOUR  # an hour appears to last two when clocks go forward
    if is_longer.all():
        problem = "ends a period of more than an hour, as in every row. Export hourly means."
        raise_for_invalid_rows(table, bounds[1], is_longer, problem)
    return ~is_longer


def parse_sample_dates(context: ReadContext, table: pd.DataFrame, column: str) -> pd.DatetimeIndex:
    """Return the local date of each 24-hour sample."""
    dates = _parse_wall_times(context, table, column).times
    problem = "should be a date alone. Only 24-hour samples take a `period`."
    raise_for_invalid_rows(table, column, dates != dates.normalize(), problem)
    context.file.assumptions["time"] = f'"{column}", as local dates'
    is_publishers_column = match_heading([column], *context.layout.columns.get("time", [])) is not None
    ends_at_midnight = is_publishers_column and context.layout.stamp == "end"
    return dates - 24 * HOUR if ends_at_midnight else dates


def parse_row_times(context: ReadContext, table: pd.DataFrame, column: str, series: np.ndarray) -> RowTimes:
    """Return the timestamps in `column`, combined with a column of dates if it contains times of day.

    `series` numbers the instruments, to resolve the hour that repeats when clocks go back.
    """
    clock = _detect_clock(column)
    zone_heading = column
    description = f'"{column}"'
    clock_times = parse_clock_times(table[column])
    if clock_times is None:
        wall = _parse_wall_times(context, table, column)
    else:
        date_column, wall = _combine_with_dates(context, table, column, clock_times)
        zone_heading = column if clock else date_column
        clock = _detect_clock(zone_heading)
        description = f'"{date_column}" and "{column}"'
    if _is_standard_time(context, table, column, clock):
        clock = "standard"
    try:
        utc, reason = _convert_to_utc(context, table, column, wall, series, zone_heading, clock)
    except UnknownZoneError as error:
        # `inspect` shows times as written only if no heading marks them as local.
        raise error if clock is None else InputError(error) from None
    stamp, stamp_reason = _resolve_stamp(context, table, column, wall)
    context.file.assumptions["time"] = f"{description}, {reason}"
    context.file.assumptions["stamp"] = f"a time is the hour's {stamp}, {stamp_reason}"
    return RowTimes(utc, wall.times, stamp)


def compute_hour_starts(context: ReadContext, table: pd.DataFrame, column: str, times: RowTimes) -> pd.DatetimeIndex:
    """Return the start of each hourly row's period in naive UTC.

    An hour on a clock such as +09:30 counts as the later UTC hour, so that no value is used before it was measured.
    """
    utc = times.utc.round("min")
    if context.layout.telemetry:
        utc = utc.floor("h")
    elif (utc.minute != 0).any():
        utc = _align_to_utc_hours(context, table, column, utc, times.wall)
    unique_times = utc.unique().sort_values()
    is_once_a_day = len(unique_times) > 2 and np.diff(unique_times).min() >= 23 * HOUR
    is_date_only = len(utc) and match_heading([column], *_DAY_HEADINGS) and (times.wall.hour == 0).all()
    if is_once_a_day or (is_date_only and len(unique_times) > 1):
        raise InputError(
            f'{get_source(table)}: "{column}" has one time a day. Supply hourly readings, with the hour, '
            'or set period = "24h" to use daily samples for past exposure.'
        )
    return utc - HOUR if times.stamp == "end" else utc


def estimate_sample_intervals(times: pd.DatetimeIndex, series: np.ndarray) -> pd.TimedeltaIndex:
    """Return for each row the median time between the distinct timestamps of its series, NaT if there is only one."""
    samples = pd.DataFrame({"series": series, "time": times}).drop_duplicates().sort_values("time", kind="stable")
    medians = samples.groupby("series")["time"].diff().groupby(samples["series"]).median()
    return pd.TimedeltaIndex(medians.reindex(series))


def average_to_hours(
    samples: pd.DataFrame, stamp: TimestampPosition, intervals: pd.TimedeltaIndex, columns: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Average sub-hourly samples by site, instrument and UTC hour.

    Parameters
    ----------
    samples
        Readings whose `start` is each sample's timestamp. Flagged samples do not count.
    stamp
        Which end of its interval a timestamp marks. With "end", the sample at 06:00 belongs to the hour from 05:00.
    intervals
        Each sample's nominal interval.
    columns
        The columns to average.

    Returns
    -------
    hours
        Readings with the hourly means. An hour whose samples are all flagged keeps their mean and the first flag.
    completeness
        For each of `columns`, the number of valid samples as a fraction of the expected number.
    """
    samples = samples.assign(expected=(HOUR / intervals).to_numpy().round())
    samples = samples.drop_duplicates(["site", "instrument", "start"], keep="last").sort_values("start", kind="stable")
    timestamps = samples["start"].dt
    samples["start"] = timestamps.ceil("h") - HOUR if stamp == "end" else timestamps.floor("h")
    groups = samples.groupby(["site", "instrument", "start"], observed=True).ngroup()
    hours = samples.groupby(groups).first()
    is_valid = samples["flag"] == ""
    valid = samples[columns].where(is_valid, axis="index").groupby(groups)
    has_valid = is_valid.groupby(groups).any()
    hours[columns] = valid.mean().where(has_valid, samples[columns].groupby(groups).mean(), axis="index")
    hours["flag"] = hours["flag"].mask(has_valid, "")
    return hours.drop(columns="expected"), valid.count().div(hours["expected"], axis="index")


def _align_to_utc_hours(
    context: ReadContext, table: pd.DataFrame, column: str, utc: pd.DatetimeIndex, wall: pd.DatetimeIndex
) -> pd.DatetimeIndex:
    """Return `utc` with whole local hours rounded up to UTC hours. Raises InputError if most times are neither."""
    is_straddling = (utc.minute != 0) & (wall.round("min").minute == 0)
    if is_straddling.any():
        context.file.assumptions["hours"] = "the clock's hours straddle UTC's, and each counts as the later one"
    is_off_hour = (utc.minute != 0) & ~is_straddling
    if is_off_hour.mean() >= 0.5:
        problem = (
            "is not on the hour, like most rows. Supply hourly means stamped on the hour, "
            "or a column of samples at most 30 minutes apart."
        )
        raise_for_invalid_rows(table, column, is_off_hour, problem)
    return utc.where(~is_straddling, utc.ceil("h"))


def _parse_wall_times(context: ReadContext, table: pd.DataFrame, column: str, *, strict: bool = True) -> WallTimes:
    return parse_wall_times(table, column, context.use_option("date_order"), context.layout.date_order, strict=strict)


def _detect_clock(heading: str) -> Clock | None:
    """Return the kind of time that a heading states, or None."""
    text = heading.replace("_", " ")
    return next((clock for clock, pattern in _CLOCK_PATTERNS.items() if re.search(pattern, text, re.IGNORECASE)), None)


def _is_standard_time(context: ReadContext, table: pd.DataFrame, column: str, clock: Clock | None) -> bool:
    """Return whether the layout, the title or AQS's convention puts the times of `column` in local standard time."""
    if clock == "local" and match_heading([column], "time local") and find_column(table, "time gmt"):
        return True
    return clock != "utc" and bool(context.layout.standard_time or _TITLE_STANDARD_TIME.search(context.title))


def _combine_with_dates(
    context: ReadContext, table: pd.DataFrame, column: str, clock_times: pd.TimedeltaIndex
) -> tuple[str, WallTimes]:
    """Return the column of the dates for the times of day in `column`, and the combined timestamps."""
    raise_for_invalid_rows(table, column, clock_times.isna(), "should contain a time. Fill it in, or delete the row.")
    date_column = context.find_column(table, "date")
    if date_column is None:
        candidates = [name for name in table if re.match(r"(?i)(\w+[ _])?date(?! ?time|.of)", name) and name != column]
        year, month, day = (find_column(table, part) for part in ("year", "month", "day"))
        if year and month and day and not candidates:
            months, days = (to_text(table[part]).str.zfill(2) for part in (month, day))
            table = table.assign(**{year: to_text(table[year]) + "-" + months + "-" + days})
            candidates = [year]
        date_column = _match_date_column(table, column, candidates or list(filter(None, [day])))
    dates = _parse_wall_times(context, table, date_column)
    is_timed = (dates.times != dates.times.normalize()) | (abs(dates.offsets) > pd.Timedelta(0))
    raise_for_invalid_rows(table, date_column, is_timed, f'should be a date alone, since "{column}" contains the time.')
    has_hour_24 = bool((clock_times == 24 * HOUR).any())
    return date_column, WallTimes(dates.times + clock_times, create_missing_offsets(len(table)), has_hour_24)


def _match_date_column(table: pd.DataFrame, time_column: str, candidates: list[str]) -> str:
    """Return the one of `candidates` that is on the same clock as `time_column`."""
    clock = _detect_clock(time_column)
    clocks = {_detect_clock(name) for name in table if re.search(r"(?i)time|hour", name) and name not in candidates}
    same_clock = [name for name in candidates if _detect_clock(name) == clock]
    # If the table has one clock, only one heading of the pair need name it.
    compatible = [name for name in candidates if None in (_detect_clock(name), clock) and len(clocks - {None}) < 2]
    matches = same_clock or compatible
    column = matches[0] if len(matches) == 1 else match_heading(same_clock, "date")
    if column:
        return column
    raise InputError(
        f'{get_source(table)}: "{time_column}" has times of day, and no single column has dates on that clock. '
        'Name it with columns = { date = "..." }.'
    )


def _convert_to_utc(
    context: ReadContext,
    table: pd.DataFrame,
    column: str,
    wall: WallTimes,
    series: np.ndarray,
    zone_heading: str,
    clock: Clock | None,
) -> tuple[pd.DatetimeIndex, str]:
    """Return the timestamps in naive UTC, and the source of their time zone.

    An offset in the cell comes first, then the heading, the layout, and a time zone column or the title. The `timezone`
    key covers what remains, and must agree with a zone that the file states for its local times.
    """

    def convert(timezone: Timezone | None) -> pd.DatetimeIndex:
        return convert_to_utc(table, column, wall, timezone, series)

    layout = context.layout
    if clock == "utc" or wall.offsets.notna().all():
        context.used_keys.add("timezone")  # it applies to the feed's other files, if they state no zone
        return convert("UTC"), "in UTC, from the heading" if clock == "utc" else "each with its stated offset"
    heading_zone = find_heading_timezone(zone_heading)
    is_overridden = layout.configurable and context.file.options.timezone
    if layout.timezone and (heading_zone or not clock) and not is_overridden:
        timezone = heading_zone or layout.timezone
        return convert(timezone), f"in {timezone}, by layout"
    declared = context.use_option("timezone")
    if heading_zone:
        if declared and heading_zone.utcoffset(None) not in get_utc_offsets(declared):
            raise InputError(
                f'{context.file.path}: "{zone_heading}" is in {heading_zone}, not {declared}. Remove `timezone`.'
            )
        if not (declared and re.search(r"(?i)DT(?![a-z])", zone_heading)):  # a file headed PDT may run into winter
            return convert(heading_zone), f"in {heading_zone}, from the heading"
    elif stated := _convert_by_stated_zones(context, table, column, wall, series, clock):
        return stated
    if declared:
        qualifier = "'s standard time" if clock == "standard" else " unless they have an offset"
        return convert(_apply_clock(declared, clock)), f"in {declared}{qualifier}"
    if clock is None and is_yymmddhhmm(table[column]):
        return convert("UTC"), "assumed to be WRCC's YYMMDDhhmm in UTC; set timezone if they are not"
    return convert(None), "each with its stated offset"


def _convert_by_stated_zones(
    context: ReadContext, table: pd.DataFrame, column: str, wall: WallTimes, series: np.ndarray, clock: Clock | None
) -> tuple[pd.DatetimeIndex, str] | None:
    """Convert by a time zone column or the title, if that gives every row a known zone. Otherwise return None."""
    if zone_column := context.find_column(table, "timezone"):
        codes, names = factorize_text(to_text(table[zone_column]).groupby(series).ffill())
        origin = f'the column "{zone_column}"'
    elif context.get_named_heading("timezone") is None and (match := _TITLE_TIMEZONE.search(context.title)):
        codes = np.zeros(len(table), int)
        names = [match[1]]
        origin = "the title"
    else:
        return None
    declared = context.file.options.timezone
    zones = [_parse_timezone(name) for name in names]
    utc = np.full(len(table), "NaT", "datetime64[us]")
    for code, zone in enumerate(zones):
        rows = codes == code
        if zone is None:
            if zone_column and context.get_named_heading("timezone"):
                problem = 'is not a time zone. Write it like "America/Denver", "MST" or "UTC-7".'
                raise_for_invalid_rows(table, zone_column, rows, problem)
            continue
        subset = replace(wall, times=wall.times[rows], offsets=wall.offsets[rows])
        utc[rows] = convert_to_utc(table[rows], column, subset, _apply_clock(zone, clock), series[rows])
        if declared:
            expected = convert_to_utc(table[rows], column, subset, _apply_clock(declared, clock), series[rows])
            problem = (
                f'is in {names[code]} according to {origin}, but timezone = "{declared}". Remove `timezone`, or if '
                'that zone does not describe these times, ignore it with columns = { timezone = "" }.'
            )
            raise_for_invalid_rows(table[rows], column, expected != utc[rows], problem)
    return None if np.isnat(utc).any() else (pd.DatetimeIndex(utc), f"in the zone that {origin} gives")


def _parse_timezone(name: str) -> Timezone | None:
    """Return a UTC offset or an IANA name as a time zone, or None if it is neither."""
    offset = parse_utc_offset(name.removesuffix(".0"))
    if offset is not None:
        return fixed_timezone(offset) if abs(offset) <= 14 * HOUR else None
    return name if name in available_timezones() else None


def _apply_clock(timezone: Timezone, clock: Clock | None) -> Timezone:
    """Return a named zone's standard time if `clock` is "standard", and otherwise the zone itself."""
    if clock == "standard" and isinstance(timezone, str):
        return fixed_timezone(get_utc_offsets(timezone)[0])
    return timezone


def _resolve_stamp(
    context: ReadContext, table: pd.DataFrame, column: str, wall: WallTimes
) -> tuple[TimestampPosition, str]:
    """Return which end of the averaging period a timestamp marks, and the source of that information."""
    layout = context.layout
    declared = context.use_option("stamp")
    follows_layout = not (context.get_named_heading("time") and re.search(r"(?i)end|to\b", column))
    if declared and layout.stamp not in (None, declared) and not layout.configurable and follows_layout:
        raise InputError(f"{get_source(table)}: {layout.title} stamps each hour by its {layout.stamp}. Remove `stamp`.")
    if declared:
        return declared, "from the `stamp` key"
    if stated := _find_stated_stamp(context, column):
        return stated, "from the heading"
    if layout.stamp and follows_layout:
        return layout.stamp, "by the layout's default; check the instrument" if layout.configurable else "by layout"
    if wall.has_hour_24:
        raise InputError(
            f'{get_source(table)}: "{column}" contains 24:00, which suggests hours stamped by their end. '
            'Set stamp = "end" if so, or else "start".'
        )
    return "start", DEFAULT_STAMP_REASON


def _find_stated_stamp(context: ReadContext, column: str) -> TimestampPosition | None:
    """Return the stamp that the time column's heading states, or the title of a configurable export."""
    words = set(split_words(column))
    if match_heading([column], *_END_HEADINGS) or words & {"end", "ending"}:
        return "end"
    if match_heading([column], *_START_HEADINGS) or words & {"start", "begin", "beginning"}:
        return "start"
    match = re.search(r"(?i)\b(?:hour|time)[ -](ending|beginning)(?! *:? *\d)", context.title)
    if match and context.layout.configurable:
        return "end" if match[1].lower() == "ending" else "start"
    return None
