"""Publishers' table layouts, and the context in which one monitor file is read."""

import re
import tomllib
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any, cast
from zoneinfo import ZoneInfo

import pandas as pd

from smokecal.configs.base import get_unit_factor
from smokecal.configs.errors import InputError
from smokecal.configs.feeds import DateOrder, MonitorFormat, Period, Role, TableOptions, TimestampPosition
from smokecal.ingest.tables.reader import TableSource
from smokecal.ingest.tables.values import (
    concatenate_columns,
    find_column,
    match_heading,
    require_column,
    strip_annotation,
)

_AIRNOW_PARAMETERS = ("PM2.5", "PM10", "OZONE", "CO", "NO2", "SO2")
_AQS_ID_PARTS = {("State Code",): 2, ("County Code",): 3, ("Site Num", "Site Number"): 4}
_HOUR_HEADING = re.compile(r"(?:h|he|hr|hour)?(\d\d?)(?:00){0,2}")


@dataclass(frozen=True)
class MonitorFile:
    """A file to read, and the reader's report on it.

    Attributes
    ----------
    path
        The file, or a label for messages if `frame` is given.
    sites
        The station list, for files without positions.
    options
        The feed's keys.
    requires_positions
        Whether a file without positions is an error.
    notes
        Set by the reader: a sentence for each kind of row that it skipped.
    assumptions
        Set by the reader: how it interpreted the file, by topic.
    frame
        A table in memory, which is read in place of `path`.
    """

    path: Path
    sites: Path | pd.DataFrame | None = None
    options: TableOptions = field(default_factory=TableOptions)
    requires_positions: bool = True
    notes: list[str] = field(default_factory=list)
    assumptions: dict[str, str] = field(default_factory=dict)
    frame: pd.DataFrame | None = None


def build_readings(
    *,
    site: Any,
    start: Any,
    pm25: Any,
    latitude: Any,
    longitude: Any,
    name: Any = "",
    instrument: Any = "",
    flag: Any = "",
    sensor: Any = False,
) -> pd.DataFrame:
    """Return a table with one row for each value, and for each period that the file leaves empty.

    Each argument is a column, aligned by position, or a scalar. `start` is the start of the hour in naive UTC, or the
    local date of a 24-hour sample. `pm25` is in ug/m3. `flag` is the file's reason to withhold the value, or "".
    `sensor` marks a low-cost sensor.
    """
    columns = {
        "site": site,
        "instrument": instrument,
        "name": name,
        "latitude": latitude,
        "longitude": longitude,
        "start": start,
        "pm25": pm25,
        "flag": flag,
        "sensor": sensor,
    }
    return pd.DataFrame({key: getattr(column, "array", column) for key, column in columns.items()})


@dataclass(frozen=True)
class Layout:
    """One entry of layouts.toml. A pattern is a regular expression that ignores case.

    Attributes
    ----------
    format, title
        The value of the `format` key, and the name that `inspect` prints.
    required_headings, signature
        The headings that identify the layout, and a pattern to be found in the file's first lines.
    error
        If set, why a file in this layout cannot be used.
    period
        "24h" if the layout contains only daily values.
    timezone, stamp, date_order, units
        The publisher's conventions.
    standard_time
        Whether times are in the standard time of the feed's `timezone` all year.
    configurable
        Whether the operator chooses the time zone and the stamp, so that a feed's keys override the conventions.
    telemetry
        Whether an hour's value arrives after the hour, possibly several times, between GPS fixes.
    logger
        Whether a logger wrote the file directly, so that a power failure may have left a malformed line.
    columns
        Headings by role, which are tried before the default ones. An empty list disables the role.
    streamed_columns
        For files too large to hold in memory, the only columns that are read.
    reshape
        The transformation to one row per value: see `reader.reshape_table`.
    missing_values, missing_text
        The numbers, and a pattern for the text, that mean no value.
    pm25_parameter
        A pattern for PM2.5 in the parameter column, if it is not named in a standard way.
    valid_flags, valid_ranges
        By heading, a pattern for the flags, and the limits of the diagnostics, that do not withhold a value.
    sensor_cells, all_sensors
        By heading, a pattern for the cells that mark a low-cost sensor, and whether every monitor is one.
    """

    format: MonitorFormat
    title: str = ""
    required_headings: list[str] = field(default_factory=list)
    signature: str = ""
    error: str = ""
    period: Period | None = None
    timezone: str | None = None
    stamp: TimestampPosition | None = None
    date_order: DateOrder | None = None
    units: str | None = None
    standard_time: bool = False
    configurable: bool = False
    telemetry: bool = False
    logger: bool = False
    columns: dict[str, list[str]] = field(default_factory=dict)
    streamed_columns: list[str] = field(default_factory=list)
    reshape: str = ""
    missing_values: list[float] = field(default_factory=list)
    missing_text: str = ""
    pm25_parameter: str = ""
    valid_flags: dict[str, str] = field(default_factory=dict)
    valid_ranges: dict[str, list[float]] = field(default_factory=dict)
    sensor_cells: dict[str, str] = field(default_factory=dict)
    all_sensors: bool = False

    def matches(self, source: TableSource) -> bool:
        """Return whether `source` has this layout."""
        return (
            all(match_heading(source.headings, heading) for heading in self.required_headings)
            and re.search(self.signature, "\n".join(source.sample), re.IGNORECASE) is not None
            and (self.reshape != "hours_across" or bool(find_hour_columns(source.headings)))
        )


_DEFINITIONS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
DEFAULT_HEADINGS: dict[str, list[str]] = _DEFINITIONS["default_headings"]
LAYOUTS = [Layout(**entry) for entry in _DEFINITIONS["layout"]]


@dataclass(frozen=True)
class ReadContext:
    """One pass over a file: its layout, and the keys that have been applied so far.

    Readers obtain every key through this object, and end with `raise_for_unused_keys`. A key therefore either takes
    effect, agrees with the layout, or is an error.
    """

    file: MonitorFile
    layout: Layout
    title: str = ""  # the text above the header
    headings: list[str] = field(default_factory=list)  # as in the header, with "" for unnamed columns
    used_keys: set[str] = field(default_factory=set)

    def use_option(self, key: str) -> Any:
        """Return the value of a key of `TableOptions`, and record that it was applied."""
        self.used_keys.add(key)
        return getattr(self.file.options, key)

    def get_named_heading(self, role: str) -> str | None:
        """Return the heading that the `columns` key gives for `role`: "" if it disables the role, None if absent."""
        return self.file.options.columns.get(cast("Role", role))

    def get_headings(self, role: str) -> list[str]:
        """Return the headings to try for `role`: the `columns` key's, or else the layout's and the defaults."""
        heading = self.get_named_heading(role)
        if heading is not None:
            return [heading] if heading else []
        if self.layout.columns.get(role) == []:
            return []
        return [*self.layout.columns.get(role, []), *DEFAULT_HEADINGS.get(role, [])]

    def find_column(self, table: pd.DataFrame, role: str) -> str | None:
        """Return the column for `role`, or None, and record that its key was applied. A named column must exist."""
        self.used_keys.add(f"columns.{role}")
        if heading := self.get_named_heading(role):
            return require_column(table, heading)
        return find_column(table, *self.get_headings(role))

    def require_column(self, table: pd.DataFrame, role: str) -> str:
        """Return the column for `role`, or raise an InputError that gives the key to set."""
        remedy = f'Name the column that contains it with columns = {{ {role} = "..." }}.'
        return self.find_column(table, role) or require_column(table, role, remedy=remedy)

    def raise_for_unused_keys(self) -> None:
        """Raise an InputError for a key that was not applied and does not restate the layout's convention."""
        options = self.file.options
        layout = self.layout
        is_set_by_key = {
            "sites": self.file.sites is not None,
            "timezone": options.timezone is not None and not _has_same_standard_time(options.timezone, layout.timezone),
            "stamp": options.stamp not in (None, layout.stamp),
            "date_order": options.date_order not in (None, layout.date_order),
            "units": options.units is not None and get_unit_factor(options.units) != 1,
            "valid": bool(options.valid),
            "class": options.class_ == "reference" and layout.all_sensors,
        } | {f"columns.{role}": bool(heading) for role, heading in options.columns.items()}
        unused = [key for key, is_set in is_set_by_key.items() if is_set and key not in self.used_keys]
        if unused:
            clock = f", whose times are in {layout.timezone}" if "timezone" in unused and layout.timezone else ""
            raise InputError(
                f"{self.file.path}: `{'` and `'.join(unused)}` would have no effect on this file, which is read as "
                f'format "{layout.format}" with period "{options.period}"{clock}. Remove it from the feed.'
            )


def get_utc_offsets(timezone: str) -> list[timedelta]:
    """Return a zone's UTC offsets in standard time and in daylight time."""
    return sorted(datetime(2024, month, 1, tzinfo=ZoneInfo(timezone)).utcoffset() or timedelta(0) for month in (1, 7))


def _has_same_standard_time(timezone: str, other: str | None) -> bool:
    return other is not None and get_utc_offsets(timezone)[0] == get_utc_offsets(other)[0]


def detect_layout(file: MonitorFile, source: TableSource) -> Layout:
    """Return the first layout that `source` has, which must agree with the keys `format` and `period`."""
    requested = file.options.format
    matching = [layout for layout in LAYOUTS if layout.matches(source)]
    layout = next((layout for layout in matching if requested in (None, "csv", layout.format)), None)
    if layout is None:
        if matching[0].format != "csv":
            raise InputError(
                f'{file.path}: this is not format "{requested}" but "{matching[0].format}". Remove `format`.'
            )
        layout = next(layout for layout in LAYOUTS if layout.format == requested)
    if layout.error:
        raise InputError(f"{file.path}: {layout.error}")
    if layout.period == "24h" and not file.options.is_daily:
        raise InputError(
            f'{file.path}: this is {layout.title}. For past exposure, set period = "24h". For forecasts, download the '
            "hourly file, hourly_88101_YEAR.zip, or the API's sampleData."
        )
    return layout


def resolve_header(source: TableSource) -> TableSource:
    """Return `source` with the correct headings, for the exports whose header is not one row above the data."""
    rows = [[cell.strip(' "') for cell in line.split(source.separator)] for line in source.sample[:20]]
    if rows[0][0] == "TOA5" and len(rows) > 1:  # Campbell Scientific: the logger's description, then the headings
        return replace(source, header_index=1, headings=rows[1])

    indices = [index for index, row in enumerate(rows) if row[0].startswith(":")]
    if len(indices) == 3 and rows[indices[2]][0] == ":YYMMDDhhmm":  # WRCC: a unit, then a name on two lines
        cells = zip_longest(*(rows[index] for index in indices), fillvalue="")
        headings = [f"{lower or upper} ({unit.lstrip(': ')})".removesuffix(" ()") for unit, upper, lower in cells]
        return replace(source, header_index=indices[2], headings=headings)

    if headings := _infer_airnow_api_headings(source.headings):
        return replace(source, headings=headings[: len(source.headings)], sample=[",".join(headings), *source.sample])
    return source


def _infer_airnow_api_headings(row: list[str]) -> list[str]:
    """Return the headings for a data row of AirNow's API, which sends no header. Any other row gives an empty list."""
    if len(row) < 6 or row[3] not in _AIRNOW_PARAMETERS or not all(cell[-1:].isdigit() for cell in row[:2]):
        return []
    # The unit is followed by the raw value, the AQI with its category, and the site, each only if it was requested.
    number_count = len(list(takewhile(re.compile(r"-?[\d.,E+]+").fullmatch, row[6:9])))
    aqi_count, raw_count = divmod(number_count, 2)
    return [
        *("Latitude", "Longitude", "UTC", "Parameter", "Value", "Unit"),
        *["RawConcentration"] * raw_count,
        *["", ""] * aqi_count,
        *("SiteName", "AgencyName", "FullAQSCode"),
        *[""] * len(row),
    ]


def find_hour_columns(headings: list[str]) -> dict[str, int]:
    """Return the hour of each heading if they run from 0 to 23 or from 1 to 24, as H01 or 01:00 do, else nothing."""
    matches = ((heading, _HOUR_HEADING.fullmatch(strip_annotation(heading))) for heading in headings)
    hours = {heading: int(match[1]) for heading, match in matches if match}
    return hours if sorted(hours.values()) in (list(range(24)), list(range(1, 25))) else {}


def compose_aqs_ids(table: pd.DataFrame) -> pd.Series | None:
    """Return nine-digit AQS site ids from the state, county and site columns, or None if one is absent."""
    columns = [find_column(table, *names) for names in _AQS_ID_PARTS]
    if None in columns:
        return None
    return concatenate_columns(table, dict(zip(map(str, columns), _AQS_ID_PARTS.values(), strict=True)))
