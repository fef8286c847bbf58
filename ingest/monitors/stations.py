"""The monitor that each row belongs to and its position, from the row itself or from a station list."""

import csv
import re
from collections import defaultdict
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.ingest.common.files import get_file_signature, read_head
from smokecal.ingest.monitors.layouts import DEFAULT_HEADINGS, ReadContext, compose_aqs_ids
from smokecal.ingest.tables.reader import is_workbook, iter_text_blocks, raise_for_nul, read_table
from smokecal.ingest.tables.values import (
    filter_headings,
    find_column,
    find_coordinate_column,
    get_source,
    match_cells,
    match_heading,
    normalize_labels,
    parse_positions,
    raise_for_invalid_rows,
    require_column,
    to_text,
)

GPS_NOISE_DEGREES = 0.003
MAX_AIRNOW_BYTES = 2**28  # an AirNow file is about 1 MB
_POSITION = ["latitude", "longitude"]
_ID_HEADING = r".*(ids?|code|number|index|serial|site|station|name|point|monitor|sensor|location|address)"
_AIRNOW_LIST_ROW = re.compile(r"(?m)^\w{9,12}\|[^|\n]*\|\w*\|[^|]*\|(Active|Inactive)\||^StationID\|AQSID\|")
_AIRNOW_LIST_FIELDS = {"AQSID": 0, "Parameter": 1, "SiteName": 3, "Latitude": 8, "Longitude": 9}


class StationList:
    """A table of stations, in which ids are looked up by value in whichever id column contains them.

    Publishers use different headings and spellings for an id in readings and in station lists: see `normalize_id`.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        aqs_ids = compose_aqs_ids(table)
        if aqs_ids is not None:
            table = table.assign(AQSID=aqs_ids)
        parse_positions(table.iloc[:0])  # both columns must exist
        self.table = table
        self.label = get_source(table)
        self._get_index = cache(self._build_index)

    def find_id_columns(self, *preferred: str) -> list[str]:
        """Return the columns that may contain ids, starting with those headed `preferred`."""
        names = [*preferred, "deviceDeploymentID", *DEFAULT_HEADINGS["site"], *DEFAULT_HEADINGS["device"]]
        columns = [match_heading(self.table.columns, name) for name in names]
        columns += filter_headings(self.table.columns, _ID_HEADING)
        return list(dict.fromkeys(filter(None, columns))) or [require_column(self.table, "site")]

    def match_ids(self, ids: pd.Index, *preferred: str) -> tuple[str, list[list[int]]]:
        """Return the column that lists the most of `ids`, and each id's row numbers in it."""
        best_count = -1
        for column in self.find_id_columns(*preferred):
            exact, normalized = self._get_index(column)
            rows = [exact.get(site) or normalized.get(normalize_id(site), []) for site in ids]
            count = sum(map(bool, rows))
            if count > best_count:
                best_count = count
                best = column, rows
            if count == len(ids):
                break
        return best

    def locate(self, ids: pd.Index, *preferred: str) -> pd.DataFrame:
        """Return `name`, `latitude`, `longitude`, `sensor` and the `row` number for each of `ids` in the list."""
        column, rows = self.match_ids(ids, *preferred)
        row_numbers = np.array([row for id_rows in rows for row in id_rows], int)
        table = self.table.iloc[row_numbers]
        latitude, longitude = parse_positions(table)
        name_column = find_column(table, *DEFAULT_HEADINGS["name"]) or column
        class_column = find_column(table, "deviceType", "class")
        stations = pd.DataFrame(
            {
                "id": ids.repeat(list(map(len, rows))),
                "name": to_text(table[name_column]).astype(str).fillna("").array,
                "latitude": latitude,
                "longitude": longitude,
                "sensor": match_cells(table[class_column], ".*sensor.*") if class_column else False,
                "row": row_numbers,
            }
        )
        is_conflict = stations.duplicated("id") & ~stations.duplicated(["id", *_POSITION])
        problem = "is listed at two positions. Give a monitor that moved a new id."
        raise_for_invalid_rows(table, column, is_conflict, problem)
        return stations.drop_duplicates("id").set_index("id")

    def _build_index(self, column: str) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """Return the row numbers by id as written, and by normalized id."""
        exact = defaultdict(list)
        normalized = defaultdict(list)
        for row, site in enumerate(to_text(self.table[column]).tolist()):
            if isinstance(site, str):
                exact[site].append(row)
                normalized[normalize_id(site)].append(row)
        return exact, normalized


@lru_cache(maxsize=2**14)
def normalize_id(site: str) -> str:
    """Return an id without case, EEA's country prefix ("DE/"), AirNow's "840", AQS's hyphens or leading zeros."""
    site = re.sub(r"^[a-z]{2}/|\.0?$", "", site.casefold())
    site = re.sub(r"^(\d\d)-(\d{3})-(\d{4})$", r"\1\2\3", site)
    site = re.sub(r"^840(?=.{9}$)", "", site)
    return site.lstrip("0") if site.isdigit() else site


def is_airnow_site_list(path: Path) -> bool:
    """Return whether `path` is monitoring_site_locations.dat or Monitoring_Site_Locations_V2.dat."""
    return not is_workbook(path) and _AIRNOW_LIST_ROW.search(read_head(path).decode("latin-1")) is not None


def read_sites(path: Path) -> pd.DataFrame:
    """Return the rows of a station list, with its headings. A table without ids or positions is an InputError."""
    stations = _read_station_list(path, get_file_signature(path))
    stations.find_id_columns()
    return stations.table


def load_station_list(context: ReadContext) -> StationList | None:
    """Return the list that the `sites` or `meta` key names, or None."""
    context.used_keys.add("sites")
    sites = context.file.sites
    if isinstance(sites, pd.DataFrame):
        return StationList(read_table(sites))
    return None if sites is None else _read_station_list(sites, get_file_signature(sites))


def split_airnow_rows(path: Path, separator: str, code_page: str = "windows-1252") -> list[list[str]]:
    """Return the cells of each line. Lines are parsed separately, so that a stray quote affects one row only."""
    quote = '"' if separator == "," else None
    text = "".join(iter_text_blocks(path, MAX_AIRNOW_BYTES, code_page))
    raise_for_nul(text, str(path))
    lines = text.split("\n")
    try:
        return [next(csv.reader([line.strip()], delimiter=separator, quotechar=quote)) for line in lines]
    except csv.Error as error:
        raise InputError(f"{path}: this is not an AirNow file ({error}). Download it again.") from None


def resolve_stations(context: ReadContext, table: pd.DataFrame) -> tuple[pd.DataFrame, str | None]:
    """Return each row's `site`, `name`, `latitude`, `longitude` and `sensor`, and the column that identifies it.

    That column contains ids, or latitudes if each position is one monitor. It is None if the file has a single monitor.
    A position in the station list takes precedence over one in the table.
    """
    station_list = load_station_list(context)
    column = _find_site_column(context, table, station_list)
    if station_list is None:
        stations = _parse_row_positions(context, table).assign(sensor=False)
        has_fixed_positions = not context.layout.telemetry and stations["latitude"].notna().any()
        if column is None and has_fixed_positions:
            sites = stations["latitude"].ffill().astype(str) + "," + stations["longitude"].ffill().astype(str)
            column = _find_position_column(context, table, "latitude")
            context.file.assumptions["site"] = "each position is one monitor"
        else:
            sites = _get_site_ids(context, table, column, station_list)
    else:
        sites = _get_site_ids(context, table, column, station_list)
        stations = _join_station_list(context, table, sites, column, station_list)
    sites = normalize_labels(sites, stations["latitude"].to_numpy(), stations["longitude"].to_numpy())

    if station_list is None or context.get_named_heading("name"):
        name_column = context.find_column(table, "name")
        stations["name"] = (to_text(table[name_column]) if name_column else sites).array
    # Users fill these in on a monitor's first row only, and a GPS reports only occasionally.
    for name in ("name", *_POSITION):
        if stations[name].hasnans:
            site_codes, _ = pd.factorize(sites)
            stations[name] = stations[name].groupby(site_codes).ffill().groupby(site_codes).bfill().array
    return stations.assign(site=sites.array), column


def smooth_gps_noise(readings: pd.DataFrame) -> pd.DataFrame:
    """Return `readings` with a constant position for each site until it moves by over `GPS_NOISE_DEGREES`."""
    site_codes = pd.factorize(readings["site"])[0]
    positions = readings[_POSITION]
    has_moved = positions.groupby(site_codes).diff().abs().max(axis="columns") > GPS_NOISE_DEGREES
    deployments = has_moved.groupby(site_codes).cumsum().to_numpy()
    return readings.assign(**positions.groupby([site_codes, deployments]).transform("first"))


def check_positions(
    context: ReadContext, table: pd.DataFrame, stations: pd.DataFrame, site_column: str | None, has_value: np.ndarray
) -> None:
    """Raise an InputError for a row without a site, and for values that cannot be located."""
    file = context.file
    column = site_column or table.columns[0]
    raise_for_invalid_rows(table, column, stations["site"].isna(), "should name the monitor. Fill it in on every row.")
    is_unlocated = stations[_POSITION].isna().any(axis="columns").to_numpy() & has_value
    if station_list := load_station_list(context):
        raise_for_invalid_rows(table, column, is_unlocated, f"has no position in {station_list.label}. Add it there.")
    elif file.requires_positions and has_value.any() and is_unlocated[has_value].all():
        raise InputError(
            f'{file.path}: it gives no position. Add the columns "latitude" and "longitude", '
            "or name a table of site, latitude and longitude with `sites`."
        )
    elif file.requires_positions and file.options.is_daily:
        raise_for_invalid_rows(table, column, is_unlocated, "has no position on any row. Fill it in.")


@lru_cache(maxsize=1)  # one list serves many files
def _read_station_list(path: Path, _signature: str) -> StationList:
    """Return the list in `path`. The file's signature is only a part of the cache key."""
    return StationList(_read_airnow_site_list(path) if is_airnow_site_list(path) else read_table(path))


def _read_airnow_site_list(path: Path) -> pd.DataFrame:
    """Return the first PM2.5 row of each site, with NaN for invalid coordinates. The header is optional."""
    rows = split_airnow_rows(path, "|", "cp437")
    fields = _AIRNOW_LIST_FIELDS
    if set(fields) <= set(rows[0]):
        fields = {name: rows[0].index(name) for name in fields}
    cells = [[row[index] for index in fields.values()] for row in rows if len(row) > max(fields.values())]
    table = pd.DataFrame(cells, columns=list(fields), dtype=str).query("Parameter == 'PM2.5'")
    if table.empty:
        raise InputError(f"{path}: it lists no PM2.5 site. Name AirNow's monitoring_site_locations.dat.")
    table = table[~table["AQSID"].map(normalize_id).duplicated()]
    for column, limit in (("Latitude", 90), ("Longitude", 180)):
        degrees = pd.to_numeric(table[column], errors="coerce").astype(float)
        table[column] = degrees.where(degrees.abs() <= limit)
    table.attrs["source"] = str(path)
    return table


def _find_site_column(context: ReadContext, table: pd.DataFrame, station_list: StationList | None) -> str | None:
    """Return the column of ids. A table may have an id, a name and a serial number, and a station list any of them."""
    column = context.find_column(table, "site")
    if context.get_named_heading("site") is not None:
        return column
    device_column = context.find_column(table, "device")
    if station_list is not None:
        candidates = [*(match_heading(table.columns, name) for name in context.get_headings("site")), device_column]
        for candidate in dict.fromkeys(filter(None, candidates)):
            ids = pd.Index(to_text(table[candidate]).dropna().unique(), str)
            if any(station_list.match_ids(ids, candidate)[1]):
                return find_column(table, candidate)
    if column or device_column is None:
        return column
    # A serial number is the id only if the positions, or the file as a whole, cannot serve as one.
    position_count = 1 if station_list else len(_parse_row_positions(context, table).dropna().drop_duplicates())
    return None if table[device_column].nunique() == max(position_count, 1) else device_column


def _get_site_ids(
    context: ReadContext, table: pd.DataFrame, column: str | None, station_list: StationList | None
) -> pd.Series:
    """Return each row's id from `column` or, without one, the id of the file's only monitor."""
    if column:
        context.file.assumptions["site"] = f'"{column}"'
        return to_text(table[column])
    site = _identify_single_station(context, station_list)
    context.file.assumptions["site"] = f'the file contains one monitor, "{site}"'
    return pd.Series(site, table.index, str)


def _join_station_list(
    context: ReadContext, table: pd.DataFrame, sites: pd.Series, column: str | None, station_list: StationList
) -> pd.DataFrame:
    """Return each row's `name`, position and `sensor` from the list. An unlisted site gets the row's position."""
    site_codes, ids = pd.factorize(sites)
    matches = station_list.locate(pd.Index(ids, str), *context.get_headings("site")[:1], column or "site")
    matches = matches.reindex([*ids, None])  # the last entry is for the code -1
    stations = matches.iloc[site_codes].set_axis(table.index).drop(columns="row")
    stations["sensor"] = stations["sensor"].eq(True)
    is_unlisted = stations["latitude"].isna().to_numpy()
    if is_unlisted.any():
        stations.loc[is_unlisted, _POSITION] = _parse_row_positions(context, table[is_unlisted]).to_numpy()
    return stations


def _find_position_column(context: ReadContext, table: pd.DataFrame, coordinate: str) -> str | None:
    column = context.find_column(table, coordinate)
    if column or context.get_named_heading(coordinate) is not None:
        return column
    return find_coordinate_column(table, coordinate)


def _parse_row_positions(context: ReadContext, table: pd.DataFrame) -> pd.DataFrame:
    """Return each row's `latitude` and `longitude`, NaN where it has none."""
    latitude_column = _find_position_column(context, table, "latitude")
    if latitude_column is None:
        return pd.DataFrame(np.nan, table.index, _POSITION)
    longitude_column = _find_position_column(context, table, "longitude") or context.require_column(table, "longitude")
    if context.layout.telemetry:
        lacks_fix = match_cells(table[latitude_column], r"0(\.0*)?|-9{2,}(\.\d*)?")
        lacks_fix |= match_cells(table[longitude_column], r"-9{3,}(\.\d*)?")
        table = table.assign(**{name: table[name].mask(lacks_fix) for name in (latitude_column, longitude_column)})
    latitude, longitude = parse_positions(table, latitude_column, longitude_column)
    return pd.DataFrame({"latitude": latitude, "longitude": longitude}, table.index)


def _identify_single_station(context: ReadContext, station_list: StationList | None) -> str:
    """Return the id of a file's only monitor: the only one listed, or the one in the file's name or title."""
    path = context.file.path
    if station_list is None:
        first_line = context.title.partition("\n")[0].strip(" ,\t")
        is_station_name = context.layout.format == "wrcc" and first_line[:1] not in ("", ":")
        return first_line if is_station_name else path.name.partition(".")[0]
    ids = to_text(station_list.table[station_list.find_id_columns()[0]]).dropna().unique().tolist()
    if len(ids) == 1:
        return ids[0]
    for text in (path.name, context.title):
        mentioned = [site for site in ids if _pad_words(site) in _pad_words(text)]
        longest = max(mentioned, key=len, default="")
        if mentioned and all(_pad_words(site) in _pad_words(longest) for site in mentioned):
            return longest
    raise InputError(
        f'{path}: no column is headed "site", and its name contains no unique id of {station_list.label}. '
        'Put the id in the file\'s name, or name the column with columns = { site = "..." }.'
    )


def _pad_words(text: str) -> str:
    """Return the lower-case words of `text` between single spaces, so that `in` matches whole words."""
    return re.sub(r"[\W_]+", " ", f" {text.casefold()} ")
