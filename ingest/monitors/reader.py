"""Format detection, and the conversion of a table in any layout to readings with one row per value."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import MonitorFormat, TimestampPosition
from smokecal.ingest.common.files import read_head
from smokecal.ingest.monitors import airnow, concentrations, purpleair, timestamps
from smokecal.ingest.monitors.concentrations import FLAG_HEADING, MIN_PM25, compute_flags
from smokecal.ingest.monitors.layouts import (
    DEFAULT_HEADINGS,
    LAYOUTS,
    Layout,
    MonitorFile,
    ReadContext,
    build_readings,
    compose_aqs_ids,
    detect_layout,
    find_hour_columns,
    resolve_header,
)
from smokecal.ingest.monitors.stations import check_positions, load_station_list, resolve_stations, smooth_gps_noise
from smokecal.ingest.tables.reader import DelimitedText, TableSource, is_workbook, open_table
from smokecal.ingest.tables.values import (
    DUPLICATE_HEADER_SUFFIX,
    concatenate_columns,
    filter_headings,
    find_column,
    get_source,
    match_cells,
    match_heading,
    raise_for_invalid_rows,
    require_column,
    to_text,
)

MIN_SAMPLE_COMPLETENESS = 0.75  # of an hour's sub-hourly samples
INCOMPLETE_HOUR_FLAG = f"under {MIN_SAMPLE_COMPLETENESS:.0%} of the hour's samples"
MAX_SAMPLE_PM25 = 9_990  # ug/m3; higher sub-hourly samples are missing-value codes
MAX_DAILY_PM25 = 5_000
MIN_DAILY_MEDIAN = 0.3  # ug/m3; a lower median indicates mg/m3
_MAX_DAILY_REPEATS = 4  # distinct values for one sampler and day
_MAX_LABEL_COUNT = 50
_WIDE_CHUNK_VALUES = 2**20
_TIME_LIKE = r"[^a-z]*\d.*|.*\d\d:\d\d.*|[a-z]{3,9}\W+\d.*"
_MEASUREMENT_HEADING = re.compile(r"(?i)pm\W?(2.?5|10)|\b(temp(erature)?|humidity|rh|ozone|o3)\b")
_AIRNOW_READERS = {"airnow-obs": airnow.read_observations, "airnow-hourly": airnow.read_hourly_data}
_AIRNOW_LAYOUT = Layout("airnow-obs", timezone="UTC", stamp="start", date_order="month-first")
_WIDE_LAYOUT = Layout("airfire", "AirFire", stamp="start", configurable=True)


def read_file(file: MonitorFile) -> Iterator[pd.DataFrame]:
    """Yield a file's PM2.5 values in tables of bounded size, with the columns of `build_readings`.

    A key of the feed that had no effect on the file raises an InputError after the last table.
    """
    try:
        context, tables = _open_file(file)
        file.assumptions["format"] = context.layout.format
        row_count = 0
        for readings in tables:
            row_count += len(readings)
            yield readings
    except MemoryError:
        raise InputError(f"{file.path}: it does not fit in memory. Split it into parts.") from None
    if row_count:
        context.raise_for_unused_keys()


def find_airfire_pair(file: MonitorFile) -> tuple[Path, Path | None] | None:
    """Return AirFire's data file and its meta file if that is beside it, from either. Other formats give None."""
    path = file.path
    if ".csv" not in path.suffixes:
        return None
    file_format, source = _detect_format(file)
    if file_format != "airfire" or source is None:
        return None
    is_meta = _is_airfire_meta(source.headings)
    present, missing = ("meta", "data") if is_meta else ("data", "meta")
    sibling = path.with_name(re.sub(rf"{present}(?!.*{present})", missing, path.name))
    has_sibling = sibling != path and sibling.is_file()
    if is_meta and not has_sibling:
        raise InputError(f"{path}: this is AirFire metadata, and its data file is not beside it. Name the data file.")
    return (sibling, path) if is_meta else (path, sibling if has_sibling else None)


def _open_file(file: MonitorFile) -> tuple[ReadContext, Iterator[pd.DataFrame]]:
    """Return the context for the file's layout, and an iterator over its readings."""
    file_format, source = _detect_format(file)
    if file.options.is_daily and file_format != "csv":
        raise InputError(f'{file.path}: format "{file_format}" has hourly values. Remove period = "24h".')
    if source is None:
        context = ReadContext(file, replace(_AIRNOW_LAYOUT, format=file_format))
        return context, _AIRNOW_READERS[file_format](context)
    if file_format == "airfire":
        context = ReadContext(file, _WIDE_LAYOUT, source.title)
        return context, _read_wide_table(context, source.read())
    source = resolve_header(source)
    context = ReadContext(file, detect_layout(file, source), source.title, source.headings)
    file.assumptions["layout"] = context.layout.title
    return context, _read_long_table(context, source)


def _detect_format(file: MonitorFile) -> tuple[MonitorFormat, TableSource | None]:
    """Return an AirNow format, "airfire" for a column per monitor, or "csv", with the open table for the last two."""
    requested = file.options.format
    if file.frame is None:
        head = "" if requested or is_workbook(file.path) else read_head(file.path).decode("latin-1")
        if requested == "airnow-hourly" or airnow.HOURLY_DATA_ROW.search(head):
            return "airnow-hourly", None
        if requested == "airnow-obs" or airnow.OBSERVATIONS_HEADER.match(head):
            return "airnow-obs", None
    elif requested in _AIRNOW_READERS:
        raise InputError(f'{file.path}: format "{requested}" is for files. Remove `format`.')
    source = open_table(file.path if file.frame is None else file.frame)
    if requested:
        return "airfire" if requested == "airfire" else "csv", source
    is_wide = _has_column_per_monitor(file, source) or _is_airfire_meta(source.headings)
    return "airfire" if is_wide else "csv", source


def _has_column_per_monitor(file: MonitorFile, source: TableSource) -> bool:
    """Return whether a table starts with "datetime", and has no heading or key that implies one row per value."""
    headings = source.headings
    return (
        match_heading(headings[:2], "datetime") is not None
        and not file.options.is_daily
        and not {"pm25", "site"} & file.options.columns.keys()
        and not match_heading(headings, *DEFAULT_HEADINGS["pm25"], *DEFAULT_HEADINGS["site"], "latitude", "lat")
        and not filter_headings(headings, FLAG_HEADING)
        and not _MEASUREMENT_HEADING.search(" ".join(headings))
        and not any(layout.matches(source) for layout in LAYOUTS if layout.format != "csv")
    )


def _is_airfire_meta(headings: list[str]) -> bool:
    return match_heading(headings, "deviceDeploymentID") is not None and not match_heading(headings, "datetime")


def _read_wide_table(context: ReadContext, table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Read a table with a column for each monitor, such as AirFire's, whose meta file is the station list."""
    file = context.file
    time_column = require_column(table, "datetime", "time")
    times = timestamps.parse_row_times(context, table, time_column, np.zeros(len(table), int))
    starts = timestamps.compute_hour_starts(context, table, time_column, times)
    stations, factors = _resolve_column_stations(context, table.columns.drop(time_column))
    chunk_size = max(_WIDE_CHUNK_VALUES // max(len(table), 1), 1)
    for offset in range(0, len(stations), chunk_size):
        chunk = stations.iloc[offset : offset + chunk_size]
        scales = factors[chunk.index]
        values = np.array([concentrations.parse_values(context, table, site) for site in chunk.index])
        values *= scales.fillna(1).to_numpy()[:, None]
        # The empty cells before a monitor's first value are padding, and must not withdraw stored hours.
        sentinel = np.iinfo(int).max
        first_starts = np.where(np.isfinite(values), starts.asi8, sentinel).min(axis=1, initial=sentinel)
        site_indices, time_indices = np.nonzero(starts.asi8 >= first_starts[:, None])
        readings = build_readings(
            site=pd.Categorical(chunk.index)[site_indices],
            name=pd.Categorical(chunk["name"])[site_indices],
            latitude=chunk["latitude"].to_numpy()[site_indices],
            longitude=chunk["longitude"].to_numpy()[site_indices],
            start=starts[time_indices],
            pm25=values[site_indices, time_indices],
            sensor=chunk["sensor"].to_numpy(bool)[site_indices] | (file.options.class_ == "sensor"),
        )
        yield concentrations.check_magnitude(file, readings, has_unit=not scales.hasnans, is_scaled=(scales > 1).any())


def _resolve_column_stations(context: ReadContext, ids: pd.Index) -> tuple[pd.DataFrame, pd.Series]:
    """Return the stations to read among a wide table's columns `ids`, and by id the factor to ug/m3 or NaN."""
    file = context.file
    unlocated = pd.DataFrame({"name": "", "latitude": np.nan, "longitude": np.nan, "sensor": False}, ids)
    factors = pd.Series(concentrations.get_declared_factor(context), ids, float)
    station_list = load_station_list(context)
    if station_list is None:
        return unlocated, factors

    # The two files are not downloaded at the same instant, so each may have a monitor that the other lacks.
    stations = station_list.locate(ids)
    if len(ids) and stations.empty:
        raise InputError(
            f"{file.path}: none of its columns is listed in {station_list.label}. Name the meta file of this pair."
        )
    rows = station_list.table.iloc[stations["row"]]
    if factors.hasnans and (unit_column := find_column(rows, *DEFAULT_HEADINGS["unit"])):
        factors[stations.index] = concentrations.parse_unit_column(rows, unit_column, np.nan)
    if not file.requires_positions:
        return stations.combine_first(unlocated).reindex(ids), factors
    unlisted = ids.difference(stations.index)
    if len(unlisted):
        file.notes.append(f"{len(unlisted)} columns that the meta file lacks were left out, such as {unlisted[0]}.")
    return stations, factors


def _read_long_table(context: ReadContext, source: TableSource) -> Iterator[pd.DataFrame]:
    """Read a table that has, or can be reshaped to have, one row per value."""
    if context.layout.streamed_columns:
        yield from _stream_long_table(context, source)
        return
    if context.layout.logger:
        readings = _read_logger_file(context, source)
    else:
        readings = _parse_rows(context, reshape_table(context, source.read()))
    yield readings if context.file.options.is_daily else _drop_daily_samplers(context.file, readings)


def _stream_long_table(context: ReadContext, source: TableSource) -> Iterator[pd.DataFrame]:
    """Read a large table in chunks, with only the columns that its layout and the `columns` key name."""
    file = context.file
    headings = [*context.layout.streamed_columns, *file.options.columns.values()]
    has_rows = False
    has_pm25 = False
    for table in source.iter_chunks(lambda heading: match_heading([heading], *headings)):
        readings = _parse_rows(context, reshape_table(context, table))
        has_rows |= not table.empty
        has_pm25 |= not readings.empty
        yield readings
    if has_rows and not has_pm25:
        raise InputError(f"{file.path}: it contains no PM2.5. Download the hourly file of parameter 88101 or 88502.")


def _read_logger_file(context: ReadContext, source: TableSource) -> pd.DataFrame:
    """Return a logger's readings, without the rows that a power failure or a clock fault has corrupted."""
    skipped_lines: list[int] = []
    if isinstance(source, DelimitedText):
        source = replace(source, on_malformed_line=skipped_lines.append)
    table = source.read()
    try:
        readings = _parse_rows(context, table)
    except InputError:
        is_malformed = timestamps.detect_malformed_times(context, table)
        if not is_malformed.any():
            raise
        skipped_lines += table.index[is_malformed].tolist()
        readings = _parse_rows(context, table[~is_malformed])
    if skipped_lines:
        context.file.notes.append(f"{len(skipped_lines)} malformed rows were left out, from line {min(skipped_lines)}.")
    return readings


def _parse_rows(context: ReadContext, table: pd.DataFrame) -> pd.DataFrame:
    """Return the readings in a table with one row per value."""
    file = context.file
    layout = context.layout
    channels = {}
    if layout.format == "purpleair":
        table = purpleair.select_outdoor_rows(table)
        channels = purpleair.find_channel_columns(context, table)
    value_column = next(iter(channels.values()))[0] if channels else concentrations.find_value_column(context, table)
    file.assumptions["pm25"] = f'"{value_column}"'
    time_column = timestamps.find_time_column(context, table)
    table, subheadings = _drop_annotation_rows(table, time_column, value_column)
    stations, site_column = resolve_stations(context, table)

    is_selected, values = _select_values(context, table, time_column, value_column)
    table = _mask_rows(table, is_selected)
    stations = _mask_rows(stations, is_selected)
    has_value = np.isfinite(values)
    check_positions(context, table, stations, site_column, has_value)

    instrument_column = context.find_column(table, "instrument")
    readings = build_readings(
        site=stations["site"],
        instrument=_fill_empty(to_text(table[instrument_column])) if instrument_column else "",
        name=_fill_empty(stations["name"]),
        latitude=stations["latitude"],
        longitude=stations["longitude"],
        start=pd.NaT,
        pm25=values,
        flag=compute_flags(context, table, value_column, has_value),
        sensor=_detect_sensors(context, table) | stations["sensor"].to_numpy(bool),
    )
    series = readings.groupby(["site", "instrument"], observed=True, sort=False).ngroup().to_numpy()
    if channels:
        times = timestamps.parse_row_times(context, table, time_column, series)
        return purpleair.correct_samples(context, table, readings.assign(start=times.utc), times, series, channels)

    factors, has_unit = concentrations.resolve_unit_factors(context, table, value_column, subheadings)
    if (factors != 1).any():
        readings["pm25"] = (values * factors).round(9)
    if file.options.is_daily:
        readings["start"] = timestamps.parse_sample_dates(context, table, time_column)
        return _check_daily_samples(table, readings[values > MIN_PM25], value_column)

    times = timestamps.parse_row_times(context, table, time_column, series)
    readings["start"] = times.utc
    if not layout.telemetry:
        if site_column is None and instrument_column is None:
            _check_single_monitor(table, readings, time_column)
        if layout.format == "csv":
            _check_repeated_rows(table, readings, [time_column, value_column])
    readings = _convert_to_hours(context, table, readings, times, series, time_column, value_column)
    return concentrations.check_magnitude(file, readings, has_unit=has_unit, is_scaled=bool((factors > 1).any()))


def _select_values(
    context: ReadContext, table: pd.DataFrame, time_column: str, value_column: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the rows with a PM2.5 mean or an empty hour, and those rows' values in the file's unit."""
    is_daily = context.file.options.is_daily
    is_selected = concentrations.select_rows(context, table)
    if not is_daily:
        is_hourly = timestamps.select_hourly_periods(context, _mask_rows(table, is_selected), time_column)
        is_selected[is_selected] = is_hourly
    values = np.full(len(table), np.nan)
    values[is_selected] = concentrations.parse_values(context, _mask_rows(table, is_selected), value_column)
    # A telemetered row without a value is a GPS fix or a status report, and not an empty hour.
    may_be_empty_hour = table[time_column].notna().to_numpy() & (not context.layout.telemetry and not is_daily)
    is_selected &= np.isfinite(values) | may_be_empty_hour
    return is_selected, values[is_selected]


def _convert_to_hours(
    context: ReadContext,
    table: pd.DataFrame,
    readings: pd.DataFrame,
    times: timestamps.RowTimes,
    series: np.ndarray,
    time_column: str,
    value_column: str,
) -> pd.DataFrame:
    """Return `readings` stamped by the hour's start, with each sub-hourly series averaged to hours."""
    layout = context.layout
    # Sub-hourly rows under a heading that states one hour are a rolling mean, which must not be averaged again.
    may_be_samples = not layout.telemetry and concentrations.parse_averaging_hours(value_column) != 1
    is_sample = np.zeros(len(readings), bool)
    if may_be_samples and (times.utc.round("min").minute != 0).any():
        intervals = timestamps.estimate_sample_intervals(times.utc, series)
        is_sample = intervals.round("min") <= timestamps.MAX_SAMPLE_INTERVAL
    is_hourly = ~is_sample
    hourly_times = replace(times, utc=times.utc[is_hourly], wall=times.wall[is_hourly])
    starts = timestamps.compute_hour_starts(context, _mask_rows(table, is_hourly), time_column, hourly_times)
    hours = _mask_rows(readings, is_hourly).assign(start=starts)
    if layout.telemetry:  # each report in an hour repeats the mean of the hour before
        return smooth_gps_noise(hours).drop_duplicates(["site", "instrument", "start"], keep="last")
    if not is_sample.any():
        concentrations.check_hourly_durations(context, table)
        return hours
    context.file.assumptions["averaging"] = f"hourly means of samples, withheld with {INCOMPLETE_HOUR_FLAG}"
    means = _average_samples(readings[is_sample], times.stamp, intervals[is_sample])
    return pd.concat([hours, means], ignore_index=True)


def _average_samples(samples: pd.DataFrame, stamp: TimestampPosition, intervals: pd.TimedeltaIndex) -> pd.DataFrame:
    """Return the hourly means of sub-hourly readings, flagged where fewer than MIN_SAMPLE_COMPLETENESS are valid."""
    samples = smooth_gps_noise(samples)
    samples["pm25"] = samples["pm25"].where(samples["pm25"].between(MIN_PM25, MAX_SAMPLE_PM25))
    means, completeness = timestamps.average_to_hours(samples, stamp, intervals, ["pm25"])
    is_incomplete = (completeness["pm25"] < MIN_SAMPLE_COMPLETENESS) & means["pm25"].notna() & (means["flag"] == "")
    return means.assign(flag=means["flag"].mask(is_incomplete, INCOMPLETE_HOUR_FLAG))


def _mask_rows(table: pd.DataFrame, mask: np.ndarray) -> pd.DataFrame:
    """Return `table[mask]`, without a copy if every row is selected."""
    return table if mask.all() else table[mask]


def _fill_empty(column: pd.Series) -> pd.Series:
    return column.astype(str).fillna("") if column.hasnans else column


def _drop_annotation_rows(table: pd.DataFrame, time_column: str, value_column: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows with a time or a number, and the cells of `value_column` above the first, such as a unit."""
    is_data = np.zeros(len(table), bool)
    for column, pattern in ((time_column, _TIME_LIKE), (value_column, r"[-+]?[\d.,].*")):
        cells = table[column]
        if not is_data.all():
            is_data |= cells.notna().to_numpy() if cells.dtype.kind in "iufM" else match_cells(cells, pattern)
    first = is_data.argmax() if is_data.any() else len(table)
    return _mask_rows(table, is_data), to_text(table[value_column].iloc[:first]).dropna().tolist()


def _detect_sensors(context: ReadContext, table: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows of low-cost sensors. A row that the file marks as one stays one under any `class`."""
    is_sensor = np.full(len(table), context.layout.all_sensors or context.file.options.class_ == "sensor")
    for heading, pattern in context.layout.sensor_cells.items():
        if column := find_column(table, heading):
            is_sensor |= match_cells(table[column], pattern)
    return is_sensor


def _check_single_monitor(table: pd.DataFrame, readings: pd.DataFrame, time_column: str) -> None:
    """Raise an InputError if a table without ids often has two different values for one time."""
    is_conflict = readings[["start", "pm25"]].dropna().drop_duplicates().duplicated("start")
    if is_conflict.sum() > len(table) / 4:
        problem = 'is given twice. If there are several monitors, name their column with columns = { site = "..." }.'
        raise_for_invalid_rows(table, time_column, is_conflict.reindex(readings.index, fill_value=False), problem)


def _check_repeated_rows(table: pd.DataFrame, readings: pd.DataFrame, known_columns: list[str]) -> None:
    """Raise an InputError if an unexplained column distinguishes rows of one time, which would be averaged."""
    has_value = readings["pm25"].notna().to_numpy()
    keys = readings.loc[has_value, ["site", "instrument", "latitude", "longitude", "start"]]
    repeat_count = keys.duplicated().sum()
    if repeat_count <= len(keys) / 4:
        return
    name_column = match_heading(table.columns, *DEFAULT_HEADINGS["name"])
    for column in table.columns.difference([*known_columns, name_column or ""], sort=False):
        cells = table[column][has_value]
        is_label = cells.nunique() <= _MAX_LABEL_COUNT and match_cells(cells, r"[^:]*[a-z][^:]*").any()
        if is_label and keys.assign(label=cells.to_numpy()).duplicated().sum() < repeat_count / 2:
            raise InputError(
                f'{get_source(table)}: a monitor has several rows an hour, which differ in "{column}". Give that '
                f'column a role with columns = {{ parameter = "{column}" }}, or as duration, instrument or site.'
            )


def _check_daily_samples(table: pd.DataFrame, samples: pd.DataFrame, value_column: str) -> pd.DataFrame:
    """Return `samples`, which are indexed by their row number in `table`, if they are plausible daily means."""
    source = get_source(table)
    if samples.empty:
        raise InputError(f"{source}: it contains no PM2.5 sample. Check the file, and [[monitors]] columns.")
    valid = samples[samples["flag"] == ""]
    problem = f"exceeds {MAX_DAILY_PM25:,} ug/m3, the limit for a day. Check its units, or empty the cell."
    raise_for_invalid_rows(table.iloc[valid.index], value_column, valid["pm25"] > MAX_DAILY_PM25, problem)
    median = valid["pm25"].median()
    if median < MIN_DAILY_MEDIAN:
        raise InputError(
            f"{source}: its samples, with a median of {median:.3g}, are too low to be ug/m3. "
            'Set units = "mg/m3" if that is what they are.'
        )
    keys = ["site", "instrument", "latitude", "start"]
    count = valid.groupby(keys, observed=True, dropna=False)["pm25"].nunique().median()
    if count > _MAX_DAILY_REPEATS:
        raise InputError(f'{source}: a site has {count:g} values a day, so these are not daily. Remove period = "24h".')
    return samples


def _drop_daily_samplers(file: MonitorFile, readings: pd.DataFrame) -> pd.DataFrame:
    """Return `readings` without the unmarked filter samplers among hourly monitors, which report at one time of day."""
    series = readings.groupby(["site", "instrument"], observed=True).ngroup().to_numpy()
    hours = readings["start"].dt.hour.groupby(series).agg(["min", "max", "size"])
    has_one_hour = (hours["min"] == hours["max"]) & (hours["size"] > 2)
    if not has_one_hour.any():
        return readings
    candidates = readings[np.isin(series, hours.index[has_one_hour])]
    day_counts = candidates.groupby(["site", "instrument"], observed=True)["start"].transform("nunique")
    is_daily = readings.index.isin(candidates.index[day_counts > 2])
    if is_daily.any():
        file.notes.append(f"Monitor {readings['site'][is_daily].iloc[0]} reports once a day, and was left out.")
    return _mask_rows(readings, ~is_daily)


def reshape_table(context: ReadContext, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` after the transformation that its layout names, if any. Rows keep their line numbers."""
    return _RESHAPES[context.layout.reshape](context, table) if context.layout.reshape else table


def _add_aqs_ids(_context: ReadContext, table: pd.DataFrame) -> pd.DataFrame:
    """Add the `site`, `instrument` and `name` that AQS spreads over several columns, if the table has those."""
    sites = compose_aqs_ids(table)
    if sites is None:
        return table
    table = table.assign(site=sites)
    instrument_widths = {column: 0 for name in ("Parameter Code", "POC") if (column := find_column(table, name))}
    if instrument_widths:
        table["instrument"] = concatenate_columns(table, instrument_widths, "-")
    county = find_column(table, "County Name", "county")
    number = require_column(table, "Site Num", "Site Number")
    name_parts = {county or require_column(table, "County Code"): 0, number: 4}
    return table.assign(name=concatenate_columns(table, name_parts, " "))


def _melt_hours(_context: ReadContext, table: pd.DataFrame) -> pd.DataFrame:
    """Reshape a table with a column for each hour. Hours 1 to 24 mark the hour's end."""
    if joined := find_column(table, "Site/Site AQS/Param/POC"):  # AirNow-Tech's abbreviated form
        table = table.join(to_text(table[joined]).str.extract(r"(?P<Site>.*)/[^/]*/(?P<Param>[^/]*)/(?P<POC>[^/]*)$"))
    hours = find_hour_columns(list(table.columns))
    if not hours:
        raise InputError(f"{get_source(table)}: it has no column for each hour of the day. Check `format`.")
    time_heading = "Hour ending" if 24 in hours.values() else "Hour start"
    reserved = [*DEFAULT_HEADINGS["pm25"], time_heading]  # here, such a column could only summarize the day
    labels = [name for name in table.columns.drop(list(hours)) if not match_heading([name], *reserved)]
    melted = table.rename(columns=hours).melt(
        labels, list(hours.values()), var_name=time_heading, value_name="Value", ignore_index=False
    )
    melted.attrs = table.attrs
    return melted


def _melt_stations(context: ReadContext, table: pd.DataFrame) -> pd.DataFrame:
    """Reshape Envista's report with a column for each station, above a row of parameters and a row of units."""
    time_column = context.require_column(table, "time")
    subheadings = table[table[time_column].isna()].iloc[:2]
    if len(subheadings) < 2 or context.find_column(table, "pm25"):
        return table
    parameters = subheadings.iloc[0].dropna().astype(str)
    columns = [
        name
        for name, cell in parameters.items()
        if concentrations.is_pm25_name(cell)
        if concentrations.is_period_mean(cell, 1)
    ]
    if not columns:
        return table
    if "" in context.headings[: len(table.columns)]:
        raise InputError(f"{context.file.path}: some columns name no station. Export PM2.5 alone.")
    melted = table.drop(subheadings.index).melt(
        time_column, columns, var_name="Site", value_name="PM2.5", ignore_index=False
    )
    melted.attrs = table.attrs
    units = melted["Site"].map(subheadings.iloc[1])
    return melted.assign(Unit=units.array, Site=melted["Site"].str.rstrip(DUPLICATE_HEADER_SUFFIX).array)


def _add_century(_context: ReadContext, table: pd.DataFrame) -> pd.DataFrame:
    """Expand WRCC's YYMMDDhhmm in the first column."""
    column = table.columns[0]
    return table.assign(**{column: to_text(table[column]).str.replace(r"^(\d{10})$", r"20\1", regex=True)})


_RESHAPES: dict[str, Callable[[ReadContext, pd.DataFrame], pd.DataFrame]] = {
    "aqs_ids": _add_aqs_ids,
    "hours_across": _melt_hours,
    "stations_across": _melt_stations,
    "full_year": _add_century,
}
