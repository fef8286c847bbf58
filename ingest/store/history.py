"""One feed's history: the encoding of readings as rows, the rules for revising them, and their partitions on disk.

Hours are integers: the end of the hour, counted in hours from 1970-01-01 00:00 UTC. There is one partition for each
month. A live feed cannot be read again, so each partition has a spare copy, and either copy repairs the other.
"""

import shutil
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError, ProductWarning
from smokecal.configs.settings import RegionSettings
from smokecal.configs.timestamps import get_current_time, to_epoch_hours
from smokecal.ingest.common.files import (
    CorruptFileError,
    StateFile,
    compute_hash,
    get_file_signature,
    load_state,
    save_state,
    write_atomically,
)
from smokecal.ingest.common.geodesy import is_near_region
from smokecal.ingest.monitors.layouts import MonitorFile

# A series is one instrument at one position in one feed. Its key is a hash of these columns.
SERIES_COLUMNS = ["site", "instrument", "name", "latitude", "longitude", "sensor"]
type SeriesAttributes = tuple[str, str, str, float, float, bool]
# `source` is the key of the source file of the row. `flag` is 0, or the key of a reason to withhold the value.
ROW_DTYPE = np.dtype([("source", "<i8"), ("series", "<i8"), ("hour", "<i4"), ("pm25", "<f8"), ("flag", "<u4")])
ANY_SOURCE = 0  # the source of migrated rows, which any file may replace

MAX_SERIES = 100_000
MAX_VALUES_PER_HOUR = 8  # of one series
CLOCK_TOLERANCE_HOURS = 5 / 60  # by which a logger's clock may be ahead
FUTURE_REASON = "stamped in the future"
UNFINISHED_REASON = "sent before its hour had ended"
_HOURS_MODULUS = 1024  # exceeds the number of hours in a month

PARTITION_VERSION = 2
RECORD_NAME = "feed.zip"
RECORD_VERSION = 1
_VERSION_1_ROW_DTYPE = np.dtype([("source", "<i8"), ("series", "<i8"), ("hour", "<i4"), ("pm25", "<f8")])


def compute_key(*parts: object) -> int:
    """Return a 60-bit hash that identifies a series or a source."""
    return int(compute_hash(*parts)[:15], 16)


def compute_flag(reason: str) -> int:
    """Return the 32-bit key of a reason to withhold a value."""
    return zlib.crc32(reason.encode(errors="replace"))


FUTURE_FLAG = compute_flag(FUTURE_REASON)
UNFINISHED_FLAG = compute_flag(UNFINISHED_REASON)


@dataclass(frozen=True)
class StoredRows:
    """The rows of one file or one stored month.

    Attributes
    ----------
    series
        Series key -> the values of SERIES_COLUMNS.
    reasons
        Flag key -> its text.
    rows
        An array of ROW_DTYPE, with `pm25` in ug/m3. Only a file has blank rows, with no value and no flag.
    """

    series: dict[int, SeriesAttributes]
    reasons: dict[int, str]
    rows: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`, in order."""
        return cls(
            {key: attributes for part in parts for key, attributes in part.series.items()},
            {key: reason for part in parts for key, reason in part.reasons.items()},
            np.concatenate([np.empty(0, ROW_DTYPE), *(part.rows for part in parts)]),
        )

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the rows where `mask` is true."""
        return replace(self, rows=self.rows[mask])

    def has_same_rows(self, other: StoredRows) -> bool:
        """Return whether the rows are identical, bit for bit."""
        return np.array_equal(self.rows.view(np.uint8), other.rows.view(np.uint8))

    @property
    def is_blank(self) -> np.ndarray:
        """A mask of the rows with no value and no flag."""
        return np.isnan(self.rows["pm25"]) & (self.rows["flag"] == 0)

    @cached_property
    def flagged_rows(self) -> np.ndarray:
        """The rows that have a flag."""
        return self.rows[self.rows["flag"] != 0]

    @cached_property
    def unflagged_values(self) -> pd.DataFrame:
        """ug/m3 by hour (index) and series key (columns), NaN where missing or flagged."""
        hour_indices, hours = pd.factorize(self.rows["hour"], sort=True)
        series_indices, keys = pd.factorize(self.rows["series"])
        values = np.full((len(hours), len(keys)), np.nan)
        values[hour_indices, series_indices] = np.where(self.rows["flag"], np.nan, self.rows["pm25"])
        return pd.DataFrame(values, hours, keys, copy=False)

    def tabulate_series(self) -> pd.DataFrame:
        """Return a table of SERIES_COLUMNS, indexed by series key."""
        return pd.DataFrame(list(self.series.values()), pd.Index(list(self.series), dtype=int), SERIES_COLUMNS)


def encode_readings(
    chunks: Iterable[pd.DataFrame], file: MonitorFile, region: RegionSettings | None, *, expect_nearby: bool = True
) -> StoredRows:
    """Encode a reader's chunks, keeping the rows near `region` (all rows if it is None).

    Rows that are dropped because of a fault in the file are reported in `file.notes`. So is a file without
    any monitor near the region, if `expect_nearby` is true.
    """
    series: dict[int, SeriesAttributes] = {}
    reasons: dict[int, str] = {}
    row_blocks = [np.empty(0, ROW_DTYPE)]
    sites_without_position = set()
    off_hour_count = 0
    has_distant_values = False
    for chunk in chunks:
        has_value = chunk["pm25"].notna().to_numpy()
        is_on_hour = (chunk["start"].dt.minute == 0).to_numpy()
        keep_mask = chunk["start"].notna().to_numpy() & chunk["site"].notna().to_numpy()
        if region is not None:
            latitude = chunk["latitude"].to_numpy(float)
            longitude = chunk["longitude"].to_numpy(float)
            has_no_position = np.isnan(latitude + longitude)
            is_near = is_near_region(latitude, longitude, region)
            sites_without_position.update(chunk["site"][has_no_position & has_value].unique())
            has_distant_values |= bool((has_value & ~is_near).any())
            keep_mask &= is_near | (has_no_position & ~has_value)
        off_hour_count += (keep_mask & has_value & ~is_on_hour).sum()
        encoded = _encode_chunk(chunk[keep_mask & is_on_hour])
        series |= encoded.series
        reasons |= encoded.reasons
        row_blocks.append(encoded.rows)
        if len(series) > MAX_SERIES:
            raise InputError(
                f"{file.path}: it has over {MAX_SERIES:,} combinations of monitor, name and position. "
                "Give each monitor one name and a fixed position."
            )
    readings = StoredRows(series, reasons, np.concatenate(row_blocks))

    if sites_without_position and file.assumptions.get("format") != "airnow-hourly":
        file.notes.append(
            f"{len(sites_without_position)} monitors without a position were left out, "
            f"such as {min(sites_without_position)}."
        )
    if off_hour_count:
        file.notes.append(f"{off_hour_count} readings that do not start on the hour were left out.")
    if expect_nearby and has_distant_values and readings.is_blank.all():
        file.notes.append(
            "None of its monitors is in or near the region. Check [region] bbox and the longitudes' sign."
        )
    return _flag_future_rows(_split_duplicate_hours(readings, file))


def _encode_chunk(chunk: pd.DataFrame) -> StoredRows:
    """Return a table with the columns of `build_readings` as rows that have no source yet."""
    chunk = chunk.round({"latitude": 5, "longitude": 5})
    groups = chunk.groupby(SERIES_COLUMNS, observed=True, sort=False, dropna=False).ngroup().to_numpy()
    _, first_rows, series_indices = np.unique(groups, return_index=True, return_inverse=True)
    attributes = list(chunk[SERIES_COLUMNS].iloc[first_rows].itertuples(index=False, name=None))
    keys = [compute_key(*entry) for entry in attributes]
    reason_indices, reasons = pd.factorize(chunk["flag"])

    rows = np.zeros(len(chunk), ROW_DTYPE)
    rows["series"] = np.array(keys, int)[series_indices]
    rows["hour"] = chunk["start"].to_numpy().astype("datetime64[h]").astype(int) + 1
    rows["pm25"] = chunk["pm25"]
    rows["flag"] = np.array([*map(compute_flag, reasons), 0])[reason_indices]  # a missing flag has index -1
    series = dict(zip(keys, attributes, strict=True))
    return StoredRows(series, {compute_flag(reason): reason for reason in reasons if reason}, rows)


def _split_duplicate_hours(readings: StoredRows, file: MonitorFile) -> StoredRows:
    """Drop repeated rows, and assign different values for one series and hour to collocated instruments."""
    cell_keys = np.sort(readings.rows["series"] + readings.rows["hour"])
    if (cell_keys[1:] != cell_keys[:-1]).all():
        return readings
    table = pd.DataFrame(readings.rows).drop_duplicates().sort_values("pm25", key=pd.isna, kind="stable")
    table = table[table["pm25"].notna() | ~table.duplicated(["series", "hour"])]
    rows = readings.rows[table.index]
    occurrence = table.groupby(["series", "hour"]).cumcount().to_numpy()
    if occurrence.max() >= MAX_VALUES_PER_HOUR:
        site = readings.series[rows["series"][occurrence.argmax()]][0]
        raise InputError(
            f"{file.path}: monitor {site} has {occurrence.max() + 1} different readings for one hour, and the limit "
            f"is {MAX_VALUES_PER_HOUR}. Check that the times include the hour, and that each monitor has a unique id."
        )
    series = dict(readings.series)
    for index in np.flatnonzero(occurrence):
        site, instrument, name, latitude, longitude, is_sensor = series[rows["series"][index]]
        attributes = site, f"{instrument}#{occurrence[index] + 1}", name, latitude, longitude, is_sensor
        key = compute_key(*attributes)
        series[key] = attributes
        rows["series"][index] = key
    return StoredRows(series, readings.reasons, rows)


def _flag_future_rows(readings: StoredRows) -> StoredRows:
    """Flag, in place, the values whose hour has not ended yet."""
    hours_ahead = readings.rows["hour"] - (to_epoch_hours(get_current_time()) + CLOCK_TOLERANCE_HOURS)
    for reason, min_hours_ahead in ((UNFINISHED_REASON, 0), (FUTURE_REASON, 1)):
        is_early = (hours_ahead > min_hours_ahead) & np.isfinite(readings.rows["pm25"])
        if is_early.any():
            readings.rows["flag"][is_early] = compute_flag(reason)
            readings.reasons[compute_flag(reason)] = reason
    return readings


def apply_revisions(stored: StoredRows, new: StoredRows, downloaded_sources: Collection[int] = ()) -> StoredRows:
    """Return one month's `stored` rows, revised by `new`.

    A new row replaces the row of the same source, instrument and hour. A blank row deletes it, unless its source is
    in `downloaded_sources` and has lost most values of that hour. An absent row changes nothing.
    """
    new = new.select_rows(~_detect_server_outages(stored.rows, new, downloaded_sources))
    is_affected = pd.Series(stored.rows["hour"]).isin(pd.unique(new.rows["hour"])).to_numpy()
    affected = stored.select_rows(is_affected)
    combined = StoredRows.concatenate([affected, new])
    keep_mask = ~combined.is_blank
    if len(affected.rows):
        is_new = np.arange(len(combined.rows)) >= len(affected.rows)
        _propagate_future_flags(combined.rows, is_new)
        keep_mask &= ~_detect_replaced_rows(combined, is_new)
    rows = combined.rows[keep_mask]
    rows = rows[~pd.Series(rows["series"] + rows["hour"]).duplicated(keep="last").to_numpy()]
    rows = np.concatenate([stored.rows[~is_affected], rows])
    return StoredRows(
        {int(key): combined.series[key] for key in pd.unique(rows["series"])},
        {int(key): combined.reasons[key] for key in pd.unique(rows["flag"]) if key},
        rows,
    )


def _detect_server_outages(stored_rows: np.ndarray, new: StoredRows, downloaded_sources: Collection[int]) -> np.ndarray:
    """Return a mask of the blank rows of `new` in downloaded hours that have lost over half of their values."""
    is_downloaded_blank = new.is_blank & np.isin(new.rows["source"], list(downloaded_sources))
    if not is_downloaded_blank.any():
        return is_downloaded_blank
    new_rows = new.rows[~new.is_blank]
    stored_counts = pd.Series(stored_rows["source"] + stored_rows["hour"]).value_counts()
    new_counts = pd.Series(new_rows["source"] + new_rows["hour"]).value_counts()
    outages = stored_counts.index[new_counts.reindex(stored_counts.index, fill_value=0) < stored_counts / 2]
    return is_downloaded_blank & np.isin(new.rows["source"] + new.rows["hour"], outages)


def _detect_replaced_rows(combined: StoredRows, is_new: np.ndarray) -> np.ndarray:
    """Return a mask of the old rows that a new row replaces."""
    rows = combined.rows
    series = combined.tabulate_series()
    series["instrument"] = series["instrument"].str.replace(r"#\d+$", "", regex=True)
    series_indices = series.index.get_indexer(pd.Index(rows["series"]))
    instrument_ids = series.groupby(["site", "instrument"], dropna=False).ngroup().to_numpy()[series_indices]
    position_ids = series.groupby(["latitude", "longitude"], dropna=False).ngroup().to_numpy()[series_indices]
    source_ids, sources = pd.factorize(rows["source"])
    is_migrated = rows["source"] == ANY_SOURCE

    def match_rows(group_ids: np.ndarray, reference_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that share their group, hour and source with a reference row."""
        cells = group_ids * _HOURS_MODULUS + rows["hour"] % _HOURS_MODULUS
        source_cells = cells * len(sources) + source_ids
        is_match = pd.Series(source_cells).isin(source_cells[reference_mask]).to_numpy(copy=True)
        is_match[is_migrated] = pd.Series(cells[is_migrated]).isin(cells[reference_mask])
        return is_match

    # An id that disappears while a new id appears at the same position has been corrected.
    is_in_old = np.isin(instrument_ids, instrument_ids[~is_new])
    is_in_new = np.isin(instrument_ids, instrument_ids[is_new])
    is_renamed = ~is_in_new & match_rows(position_ids, ~is_in_old & ~combined.is_blank)
    return ~is_new & (match_rows(instrument_ids, is_new) | is_renamed)


def _propagate_future_flags(rows: np.ndarray, is_new: np.ndarray) -> None:
    """Flag, in place, new rows that repeat a value that was first sent before its hour began."""
    was_future = ~is_new & (rows["flag"] == FUTURE_FLAG)
    if was_future.any():
        cells = pd.MultiIndex.from_arrays([rows["series"], rows["hour"], rows["pm25"]])
        rows["flag"][cells.isin(cells[was_future])] = FUTURE_FLAG


class PartitionUnreadableError(Exception):
    """Both copies of a month's partition are missing or corrupt."""


@dataclass(frozen=True)
class Revision:
    """The current content of one source file."""

    source: str  # hash of the file's path or URL
    signature: str  # changes with the file, and with the settings that it is read with
    readings: StoredRows
    is_downloaded: bool


@dataclass
class FeedRecord:
    """Rebuildable metadata of a history. The field names are the keys in RECORD_NAME."""

    identity: dict[str, Any] = field(default_factory=dict)  # fields of a FeedIdentity
    sources: dict[str, str] = field(default_factory=dict)  # source -> its signature when it was last read
    months: list[str] = field(default_factory=list)
    traced: bool = False  # whether the search for a legacy history is complete
    future: dict[str, int] = field(default_factory=dict)  # source -> its last hour that was in the future
    formats: list[str] = field(default_factory=list)  # of the source files, for the products' credits


class _CachedPartition(NamedTuple):
    file_signatures: tuple[str, ...]
    is_verified: bool  # whether both copies are known to be equal
    readings: StoredRows


class FeedHistory:
    """The partitions and the record in one feed's directory. Months are named like "2015-08".

    `open`, `store_revisions`, `merge_older_rows` and `save_record` need the store's lock. The other methods only read.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.record = FeedRecord()
        self._cache: dict[str, _CachedPartition] = {}

    def open(self, hours: range = range(0)) -> list[ProductWarning]:
        """Load the record and repair the partitions of `hours`. Return a warning for each partition that is lost."""
        self.record = self.load_record()
        requested = _list_months_of_range(hours)
        self._restrict_cache(requested)
        present = self.list_months()
        missing = [month for month in self.record.months if month not in present]
        months = missing + sorted(set(requested) & set(present))
        return [warning for month in months for warning in self._repair_partition(month)]

    def load_record(self) -> FeedRecord:
        """Return the stored record, or an empty one."""
        stored = load_state(self.directory / RECORD_NAME, RECORD_VERSION)
        return FeedRecord(**stored.record) if stored else FeedRecord()

    def save_record(self, excluded_month: str = "") -> None:
        """Write `self.record`, listing the months on disk other than `excluded_month`."""
        self.record.months = [month for month in self.list_months() if month != excluded_month]
        save_state(self.directory / RECORD_NAME, RECORD_VERSION, asdict(self.record))

    def list_months(self) -> list[str]:
        """Return the months on disk, oldest first."""
        return sorted({path.name[:7] for path in self.directory.glob("[0-9]*-[0-9][0-9].*zip")})

    def is_empty(self) -> bool:
        """Return whether no source has been read and no month is stored."""
        return not self.record.sources and not self.list_months()

    def load_months(self, hours: range) -> list[StoredRows]:
        """Return the stored months that overlap `hours`. Raises PartitionUnreadableError."""
        months = sorted(set(_list_months_of_range(hours)) & set(self.list_months()))
        partitions = [self._load_partition(month) for month in months]
        self._restrict_cache(months)
        return partitions

    def iter_months_backward(self, last_hour: int | None = None) -> Iterator[StoredRows]:
        """Yield the readable months, newest first, starting with that of `last_hour` if it is given."""
        for month in reversed(self.list_months()):
            if last_hour is None or month <= _list_months_of_range(range(last_hour, last_hour + 1))[0]:
                with suppress(PartitionUnreadableError):  # the next call to `open` reports it
                    yield self._load_partition(month)
                if last_hour is None:
                    self._restrict_cache([])

    def find_latest_hour(self, last_hour: int) -> int | None:
        """Return the latest hour up to `last_hour` that has an unflagged value."""
        for readings in self.iter_months_backward(last_hour):
            hours = readings.rows["hour"]
            is_usable = (hours <= last_hour) & (readings.rows["flag"] == 0)
            if is_usable.any():
                return int(hours[is_usable].max())
        return None

    def store_revisions(self, revisions: list[Revision]) -> list[ProductWarning]:
        """Apply new versions of source files. Return a warning for each partition that is lost."""
        for revision in revisions:
            revision.readings.rows["source"] = compute_key(revision.source)
        downloaded = [compute_key(revision.source) for revision in revisions if revision.is_downloaded]
        new = StoredRows.concatenate([revision.readings for revision in revisions])
        warnings = self._update_partitions(new, partial(apply_revisions, downloaded_sources=downloaded))
        self.record.sources |= {revision.source: revision.signature for revision in revisions}
        self.save_record()
        return warnings

    def merge_older_rows(self, older: StoredRows) -> list[ProductWarning]:
        """Add rows that the stored rows take precedence over. Return a warning for each partition that is lost."""
        return self._update_partitions(older, lambda stored, added: apply_revisions(added, stored))

    def _update_partitions(
        self, new: StoredRows, combine: Callable[[StoredRows, StoredRows], StoredRows]
    ) -> list[ProductWarning]:
        """Replace each month of `new` by `combine(stored, new)`. Return a warning for each partition that is lost."""
        warnings = []
        hours = new.rows["hour"]
        for period in np.unique(_to_months(np.unique(hours))):
            month = str(period)
            start, stop = (period + np.arange(2)).astype("datetime64[h]").astype(int)
            if month in self.list_months():
                warnings += self._repair_partition(month)
            stored = self._load_partition(month) if month in self.list_months() else StoredRows.concatenate([])
            updated = combine(stored, new.select_rows((hours >= start) & (hours < stop)))
            if not updated.has_same_rows(stored):
                self._save_partition(month, updated)
            self._restrict_cache([month])
        return warnings

    def _repair_partition(self, month: str) -> list[ProductWarning]:
        """Make both copies equal. If neither is readable, quarantine them and mark every source as unread."""
        try:
            self._load_partition(month, repair=True)
        except PartitionUnreadableError:
            self.record.sources = {}
            self.save_record(excluded_month=month)
            for path in filter(Path.exists, self._get_paths(month)):
                path.rename(path.with_name(f"damaged-{uuid.uuid4().hex[:8]}-{path.name}"))
            advice = (
                f"In {self.directory}, both copies are damaged or missing. Hours that the feed no longer offers are "
                "lost, unless you restore a backup."
            )
            return [ProductWarning(f"The stored readings of {month} are being rebuilt from the feed.", advice)]
        return []

    def _load_partition(self, month: str, *, repair: bool = False) -> StoredRows:
        """Return a month from the cache or from its first readable copy. With `repair`, also make the copies equal."""
        signatures = self._get_file_signatures(month)
        cached = self._cache.get(month)
        if cached and cached.file_signatures == signatures and (cached.is_verified or not repair):
            return cached.readings
        main_path, spare_path = self._get_paths(month)
        main = _read_partition(main_path)
        spare = _read_partition(spare_path) if repair or main is None else None
        readings = main or spare
        if readings is None:
            raise PartitionUnreadableError(month)
        are_copies_equal = main and spare and main.has_same_rows(spare)
        if repair and not are_copies_equal:
            self._save_partition(month, readings)
        else:
            self._cache[month] = _CachedPartition(signatures, repair, readings)
        return readings

    def _save_partition(self, month: str, readings: StoredRows) -> None:
        main_path, spare_path = self._get_paths(month)
        record = {"series": list(readings.series.items()), "reasons": list(readings.reasons.items())}
        save_state(main_path, PARTITION_VERSION, record, {"rows": readings.rows})
        with write_atomically(spare_path) as temporary_path:
            shutil.copyfile(main_path, temporary_path)
        self._cache[month] = _CachedPartition(self._get_file_signatures(month), True, readings)

    def _restrict_cache(self, months: list[str]) -> None:
        self._cache = {month: cached for month, cached in self._cache.items() if month in months}

    def _get_paths(self, month: str) -> tuple[Path, Path]:
        return self.directory / f"{month}.zip", self.directory / f"{month}.spare.zip"

    def _get_file_signatures(self, month: str) -> tuple[str, ...]:
        return tuple(map(get_file_signature, self._get_paths(month)))


def _to_months(hours: np.ndarray) -> np.ndarray:
    return hours.astype("datetime64[h]").astype("datetime64[M]")


def _list_months_of_range(hours: range) -> list[str]:
    if not hours:
        return []
    first, last = _to_months(np.array([hours[0], hours[-1]]))
    step = np.timedelta64(1, "M")
    return np.arange(first, last + step, step).astype(str).tolist()


def _read_partition(path: Path) -> StoredRows | None:
    """Return None if the file is missing or corrupt. Other I/O errors propagate, since the data may be intact."""
    try:
        stored = StateFile.read(path)
        if stored.version == 1:
            return _convert_version_1(stored)
    except FileNotFoundError, CorruptFileError, KeyError:
        return None
    if stored.version != PARTITION_VERSION:
        raise InputError(
            f"{path}: it is in store format {stored.version}, and this smokecal reads formats up to "
            f"{PARTITION_VERSION}. Upgrade smokecal, or use another output directory."
        )
    series = {key: tuple(attributes) for key, attributes in stored.record["series"]}
    return StoredRows(series, dict(stored.record["reasons"]), stored.members["rows"])


def _convert_version_1(stored: StateFile) -> StoredRows:
    """Convert format 1, which stored raw row bytes and had neither flags nor sensors."""
    old_rows = np.frombuffer(stored.members["rows"], _VERSION_1_ROW_DTYPE)
    attributes_by_old_key: dict[int, Any] = {key: (*attributes, False) for key, attributes in stored.record["series"]}
    old_keys, key_indices = np.unique(old_rows["series"], return_inverse=True)
    new_keys = np.array([compute_key(*attributes_by_old_key[key]) for key in old_keys.tolist()], int)
    rows = np.zeros(len(old_rows), ROW_DTYPE)
    rows[["source", "series", "hour", "pm25"]] = old_rows
    rows["series"] = new_keys[key_indices]
    return StoredRows({compute_key(*attributes): attributes for attributes in attributes_by_old_key.values()}, {}, rows)
