"""Satellite fire detections and smoke plumes, from NOAA's Hazard Mapping System (HMS) and NASA's FIRMS.

Times are naive UTC. A feed that fails gives a warning, and its layer is omitted.
"""

import warnings
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
lazy import pyogrio
lazy import shapely

from smokecal.configs.errors import InputError, ProductWarning
from smokecal.configs.feeds import FIRMS_KEY_PLACEHOLDER, FIRMS_KEY_VARIABLE, FireSettings, is_url
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import DAY, get_current_time
from smokecal.ingest.common.grid import expand_box, is_inside_box
from smokecal.ingest.download.cache import DownloadCache
from smokecal.ingest.download.locations import expand_template, find_local_files, is_template
from smokecal.ingest.tables import find_column, parse_positions, raise_for_invalid_rows, read_table, to_text

_PLUME_DAY_OFFSET = timedelta(hours=8)  # a day's plume file runs this long past midnight UTC
_SHAPEFILE_SIGNATURE = b"\0\0\x27\x0a"
_ZIP_SIGNATURE = b"PK\x03\x04"
_DENSITIES = {"medium": "medium", "16": "medium", "heavy": "heavy", "27": "heavy"}  # older files give a number


def read_detections(path: Path) -> pd.DataFrame:
    """Return the `time`, `latitude` and `longitude` of each row of an HMS text file or a FIRMS table."""
    table = read_table(path)
    date_column = find_column(table, "yearday", "acqdate")
    time_column = find_column(table, "time", "acqtime")
    if date_column is None or time_column is None:
        raise InputError(
            f"{path}: this is not a table of HMS or FIRMS detections, with YearDay and Time or acq_date and acq_time; "
            f"it begins {', '.join(map(str, table.columns))[:80]!r}. Check the path, and FIRMS's key."
        )
    times = _parse_times(to_text(table[date_column]), to_text(table[time_column]))
    cause = "is not a date and time as HMS or FIRMS write them. Download it again"
    raise_for_invalid_rows(table, date_column, times.isna().to_numpy(), cause)
    latitude, longitude = parse_positions(table)
    return pd.DataFrame({"time": times.to_numpy(), "latitude": latitude, "longitude": longitude}).dropna()


def read_plumes(path: Path) -> pd.DataFrame:
    """Return the `start`, `end`, `density` and Shapely `polygon` of each plume of an HMS shapefile, zipped or not."""
    try:
        with path.open("rb") as file:
            signature = file.read(4)
        if signature not in (_SHAPEFILE_SIGNATURE, _ZIP_SIGNATURE):
            raise ValueError("it is neither a shapefile nor a zip")
        gdal_path = f"/vsizip/{{{path}}}" if signature == _ZIP_SIGNATURE else path
        with warnings.catch_warnings(action="ignore"):  # some rings are not closed
            metadata, _, geometries, columns = pyogrio.raw.read(gdal_path)
        table = pd.DataFrame(dict(zip(map(str.lower, metadata["fields"]), columns, strict=True))).astype(str)
        start, end = (_parse_times(table[name].str[:7], table[name].str[7:]) for name in ("start", "end"))
        if end.isna().any():
            raise ValueError("its times are not like 2022162 1450")
    except (OSError, ValueError, KeyError, pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        cause = getattr(error, "strerror", None) or str(error).replace(str(path), "it")
        raise InputError(f"{path}: this is not a file of HMS plumes ({cause}). Check the path.") from None
    density_text = table.get("density", pd.Series("", table.index))
    density = density_text.str.lower().str.partition(".", expand=False).str[0]  # "16.000" becomes "16"
    polygons, rows = shapely.get_parts(shapely.from_wkb(geometries, on_invalid="fix"), return_index=True)
    plumes = pd.DataFrame({"start": start, "end": end, "density": density.map(_DENSITIES).fillna("light")})
    is_polygon = np.asarray(shapely.get_dimensions(polygons)) == 2
    return plumes.iloc[rows].assign(polygon=polygons)[is_polygon]


@dataclass(frozen=True)
class FireObservations:
    """The newest 24 hours of the feeds, in and around the region. A table is None if no feed supplied it."""

    detections: pd.DataFrame | None  # as from `read_detections`
    plumes: pd.DataFrame | None  # as from `read_plumes`
    warnings: tuple[ProductWarning, ...]


class FireFeeds:
    """The configured `[[fires]]` feeds. `warnings` lists the problems since the last call to `load_recent`."""

    def __init__(self, settings: Settings, output_directory: Path) -> None:
        self.warnings: list[ProductWarning] = []
        self._settings = settings
        self._cache_directory = output_directory / "cache" / "downloads" / "fires"
        self._box = expand_box(settings.region.bbox, settings.region.buffer_km)

    def load_recent(self, issue_time: datetime) -> FireObservations:
        """Return the rows published by `issue_time`. Daily files grow, so rows are filtered by their timestamps."""
        self.warnings = []
        detections = []
        plumes = []
        for feed in self._settings.fires:
            end = issue_time - feed.delay
            start = end - DAY
            if feed.source == "hms-plumes":
                tables = self._load_tables(feed, start - _PLUME_DAY_OFFSET, end, issue_time)
                plumes += [table[table["end"].between(start, end, "right")] for table in tables]
            else:
                tables = self._load_tables(feed, start, end, issue_time)
                detections += [table[table["time"].between(start, end, "right")] for table in tables]
        return FireObservations(_concatenate_tables(detections), _concatenate_tables(plumes), tuple(self.warnings))

    def read_daily_plumes(self, day: date) -> pd.DataFrame | None:
        """Return all plumes drawn for a day in the Americas, whenever published, or None if no feed has that day."""
        midnight = datetime(day.year, day.month, day.day)
        tables = []
        plume_feeds = [feed for feed in self._settings.fires if feed.source == "hms-plumes"]
        for feed in plume_feeds:
            for table in self._load_tables(feed, midnight, midnight, get_current_time()):
                daily_plumes = table[(table["end"] - _PLUME_DAY_OFFSET).dt.normalize() == midnight]
                if len(daily_plumes) or is_template(feed.get_location(self._box)):
                    tables.append(daily_plumes)
        return _concatenate_tables(tables)

    def delete_before(self, time: datetime) -> None:
        """Delete the downloaded files of the days before `time`."""
        DownloadCache(self._cache_directory, DAY).delete_before(time)

    def _load_tables(
        self, feed: FireSettings, start: datetime, end: datetime, issue_time: datetime
    ) -> list[pd.DataFrame]:
        """Return the rows near the region of each daily file from `start` to `end`."""
        location = feed.get_location(self._box)
        times_by_location = expand_template(location, start, end)
        if is_url(location):
            paths = self._download_files(feed, times_by_location, issue_time)
        else:
            paths = [path for name in times_by_location for path in find_local_files(name, self._settings)]
            if not paths:
                self._add_warning(feed, f"{location}: no file for {end:%Y-%m-%d}. Check [[fires]] path.")
        tables = []
        for path in paths:
            try:
                tables.append(self._read_nearby(feed, path))
            except InputError as error:
                self._add_warning(feed, str(error))
        return tables

    def _download_files(
        self, feed: FireSettings, times_by_url: dict[str, datetime], issue_time: datetime
    ) -> list[Path]:
        if FIRMS_KEY_PLACEHOLDER in feed.get_location(self._box) and not feed.api_key:
            self._add_warning(feed, f"FIRMS needs a key. Set {FIRMS_KEY_VARIABLE}, or [[fires]] key.")
            return []

        def validate(_url: str, path: Path) -> None:
            self._read_nearby(feed, path)

        due_times = {url: datetime(time.year, time.month, time.day) + DAY for url, time in times_by_url.items()}
        secrets = {FIRMS_KEY_PLACEHOLDER: feed.api_key} if feed.api_key else {}
        cache = DownloadCache(self._cache_directory, DAY, secrets)
        copies = cache.update(due_times, issue_time, validate)
        # The current day's file appears only with its first row.
        expected_urls = {url for url, due_time in due_times.items() if due_time <= issue_time or not copies}
        for error in cache.list_errors(due_times, expected_urls):
            self._add_warning(feed, error)
        return list(copies.values())

    def _read_nearby(self, feed: FireSettings, path: Path) -> pd.DataFrame:
        if feed.source == "hms-plumes":
            plumes = read_plumes(path)
            return plumes[shapely.intersects(shapely.envelope(plumes["polygon"].to_numpy()), shapely.box(*self._box))]
        detections = read_detections(path)
        is_inside = is_inside_box(self._box, detections["latitude"].to_numpy(), detections["longitude"].to_numpy())
        return detections[is_inside]

    def _add_warning(self, feed: FireSettings, cause: str) -> None:
        self.warnings.append(ProductWarning(f'The fire feed "{feed.source}" is incomplete.', cause))


def _concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame | None:
    return pd.concat(tables, ignore_index=True) if tables else None


def _parse_times(days: pd.Series, clock_times: pd.Series) -> pd.Series:
    """Combine days, as 2023232 or 2023-08-20, with times, as 0602, 06:02, or 602 after a spreadsheet saved them."""
    dates = pd.to_datetime(days.where(days.str.len() == 7), format="%Y%j", errors="coerce")
    dates = dates.fillna(pd.to_datetime(days, format="%Y-%m-%d", errors="coerce"))
    hours, minutes = divmod(pd.to_numeric(clock_times.str.replace(":", ""), errors="coerce"), 100)
    return dates + pd.to_timedelta((60 * hours + minutes).where(hours.between(0, 24) & (minutes < 60)), "min")
