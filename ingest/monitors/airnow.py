"""Readers of AirNow's hourly files, which are stamped by the hour's start in UTC. Malformed rows are skipped."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.ingest.monitors.layouts import MonitorFile, ReadContext, build_readings
from smokecal.ingest.monitors.stations import load_station_list, split_airnow_rows
from smokecal.ingest.tables import require_column

HOURLY_DATA_ROW = re.compile(r"(?m)^\d\d/\d\d/\d\d\|\d\d:\d\d\|")
OBSERVATIONS_HEADER = re.compile(r"(?i)(?=.*Valid.?Date).*AQSID")
_MAX_UNLISTED_FRACTION = 0.1  # a few sites are always missing from the list
_HOURLY_DATA_FIELDS = ["date", "time", "site", "name", "offset", "parameter", "unit", "pm25", "agency"]
_OBSERVATION_FIELDS = {
    "ValidDate": "date",
    "ValidTime": "time",
    "AQSID": "site",
    "SiteName": "name",
    "PM25": "pm25",
    "PM25_Unit": "unit",
    "Latitude": "latitude",
    "Longitude": "longitude",
}


def read_observations(context: ReadContext) -> Iterator[pd.DataFrame]:
    """Read HourlyAQObs, which has one row per site, with its position. The order of its columns varies by year."""
    header, *rows = split_airnow_rows(context.file.path, ",")
    table = _build_table(context.file, rows, header)
    table = pd.DataFrame({role: table[require_column(table, name)] for name, role in _OBSERVATION_FIELDS.items()})
    yield _parse_rows(context.file, table[table["pm25"] != ""], "%m/%d/%Y %H:%M")


def read_hourly_data(context: ReadContext) -> Iterator[pd.DataFrame]:
    """Read HourlyData, which has one row per site and parameter. Positions and full names are in the site list."""
    file = context.file
    table = _build_table(file, split_airnow_rows(file.path, "|"), _HOURLY_DATA_FIELDS)
    table = table[table["parameter"] == "PM2.5"].assign(latitude=np.nan, longitude=np.nan)
    if station_list := load_station_list(context):
        stations = station_list.locate(pd.Index(table["site"].unique(), str), "AQSID").reindex(table["site"])
        unlisted_count = stations["latitude"].isna().sum()
        if unlisted_count > _MAX_UNLISTED_FRACTION * len(table):
            file.notes.append(f"{unlisted_count} of its sites are not in the site list.")
        table = table.assign(**{name: stations[name].array for name in ("name", "latitude", "longitude")})
    elif file.requires_positions:
        raise InputError(f"{file.path}: HourlyData gives no position. Name monitoring_site_locations.dat with `sites`.")
    yield _parse_rows(file, table, "%m/%d/%y %H:%M")


def _build_table(file: MonitorFile, rows: list[list[str]], header: list[str]) -> pd.DataFrame:
    """Return the `rows` that have as many cells as `header`, as text, and note how many others there are."""
    complete_rows = [row for row in rows if len(row) == len(header)]
    malformed_count = sum(map(bool, rows)) - len(complete_rows)
    if malformed_count > len(complete_rows) or len(set(header)) < len(header):
        raise InputError(f"{file.path}: most rows do not have the fields of this AirNow format. Check `format`.")
    if malformed_count:
        file.notes.append(f"{malformed_count} malformed rows were left out.")
    table = pd.DataFrame(complete_rows, columns=header, dtype=object)
    table.attrs["source"] = str(file.path)
    return table


def _parse_rows(file: MonitorFile, table: pd.DataFrame, time_format: str) -> pd.DataFrame:
    """Return the readings in the rows that have a valid time, value and unit."""
    file.assumptions["time"] = "the hour's start in UTC, by layout"
    starts = pd.to_datetime(table["date"] + " " + table["time"], format=time_format, errors="coerce")
    numbers = table[["pm25", "latitude", "longitude"]].apply(pd.to_numeric, errors="coerce").astype(float)
    is_in_micrograms = table["unit"].astype(str).str.upper() == "UG/M3"
    is_readable = starts.dt.year.between(1970, 2199) & np.isfinite(numbers["pm25"]) & is_in_micrograms
    if len(table) and not is_readable.any():
        raise InputError(f"{file.path}: none of its PM2.5 rows has a readable time, value and unit. Download it again.")
    if not is_readable.all():
        file.notes.append(f"{(~is_readable).sum()} PM2.5 rows without a readable time, value or unit were left out.")
    is_sensor = file.options.class_ == "sensor"
    readings = build_readings(
        site=table["site"], name=table["name"].fillna(""), start=starts, sensor=is_sensor, **numbers
    )
    return readings[is_readable.to_numpy()]
