"""Migration of a feed's history after its name, location, timezone, stamp or units have changed."""

import uuid
import zoneinfo
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from smokecal.configs.errors import ProductWarning
from smokecal.ingest.common.files import compute_hash
from smokecal.ingest.store.history import ANY_SOURCE, FUTURE_FLAG, UNFINISHED_FLAG, FeedHistory, StoredRows, compute_key

REPLACED_DIRECTORY_NAME = "replaced"  # contains the histories that have been migrated
UNIT_FACTORS = (1, 1000, 0.001)
MAX_SHIFT_HOURS = 15
MIN_AGREEMENT = 0.8  # fraction of common hours that are equal in two versions of one feed, allowing for revisions
# The number of distinct values that must agree to accept a conversion that the settings do, or do not, declare.
MIN_MATCHES_IF_DECLARED = 2
MIN_MATCHES_IF_UNDECLARED = 4
_COMPARED_MONTH_COUNT = 2
_COMPARED_SITE_COUNT = 100


@dataclass(frozen=True)
class FeedIdentity:
    """The settings that select a feed's history. The field names are keys in its stored record."""

    timezone: str | None = None
    stamp: str | None = None
    units: str | None = None
    label: str = ""  # the name or, without one, the location
    unnamed_label: str = ""  # the label that the feed would have without a name
    location: str = ""  # hashed, because a URL may contain a key

    @property
    def directory_name(self) -> str:
        """The name of the history's directory."""
        return compute_hash(self.label, self.location, self.timezone, self.stamp, self.units)

    def to_record(self) -> dict[str, Any]:
        """Return the fields to store. Labels are hashed or omitted, because a URL's path may contain a key."""
        return asdict(replace(self, label=compute_hash(self.label), unnamed_label=""))

    def has_same_conventions(self, other: FeedIdentity) -> bool:
        """Return whether both identities interpret a file's times and units alike."""
        return (self.timezone, self.stamp, self.units) == (other.timezone, other.stamp, other.units)

    def get_match_score(self, stored: FeedIdentity) -> tuple[bool, bool]:
        """Return (same location, same label). The location ranks first, because two feeds may swap their labels."""
        return self.location == stored.location, stored.label in (self.label, compute_hash(self.label))


class LegacyHistory(NamedTuple):
    """A history that no configured feed uses, with as much of its identity as is known."""

    history: FeedHistory
    identity: FeedIdentity


@dataclass(frozen=True)
class Conversion:
    """A correction of stored hours and values."""

    assumed_timezone: str = "UTC"
    actual_timezone: str = "UTC"
    stamp_offset_hours: int = 0  # from the stored end of an hour to its timestamp in the file
    shift_hours: int = 0  # from the timestamp to the correct end of the hour
    unit_factor: float = 1

    @classmethod
    def from_identities(cls, old: FeedIdentity, new: FeedIdentity) -> Self:
        """Return the change of time that the two identities declare."""
        return cls(
            assumed_timezone=old.timezone or "UTC",
            actual_timezone=new.timezone or "UTC",
            stamp_offset_hours=0 if old.stamp == "end" else -1,
            shift_hours=0 if new.stamp == "end" else 1,
        )

    @property
    def changes_hours(self) -> bool:
        """Whether `convert_hours` is other than the identity."""
        return self.assumed_timezone != self.actual_timezone or self.stamp_offset_hours + self.shift_hours != 0

    def convert_hours(self, hours: np.ndarray) -> np.ndarray:
        """Return the corrected ends of hours, counted from 1970."""
        if self.assumed_timezone == self.actual_timezone:
            return hours + self.stamp_offset_hours + self.shift_hours
        unique_hours, indices = np.unique(hours + self.stamp_offset_hours, return_inverse=True)
        local = pd.to_datetime(unique_hours, unit="h", utc=True).tz_convert(self.assumed_timezone).tz_localize(None)
        actual = local.tz_localize(
            self.actual_timezone, ambiguous=np.ones(len(local), bool), nonexistent="shift_forward"
        )
        return actual.tz_convert(None).to_numpy().astype("datetime64[h]").astype(int)[indices] + self.shift_hours

    def convert_readings(self, readings: StoredRows) -> StoredRows:
        """Return corrected rows that any source file may replace."""
        rows = readings.rows.copy()
        rows["source"] = ANY_SOURCE
        rows["hour"] = self.convert_hours(rows["hour"])
        if self.unit_factor != 1:
            rows["pm25"] = np.round(rows["pm25"] * self.unit_factor, 6)
        # Rows that move back in time were flagged as future only because of the wrong timezone.
        is_moved_back = rows["hour"] < readings.rows["hour"]
        rows["flag"][is_moved_back & np.isin(rows["flag"], [FUTURE_FLAG, UNFINISHED_FLAG])] = 0
        return replace(readings, rows=rows)


class HistoryComparison:
    """A comparison of the recent readings of a legacy history and a current one."""

    def __init__(self, old: StoredRows, new: StoredRows) -> None:
        self._old = old
        self._new = new
        self._old_sites = _list_sites(old)
        self._new_sites = _list_sites(new)
        old_positions = self._old_sites[["latitude", "longitude"]].drop_duplicates()
        new_positions = self._new_sites[["latitude", "longitude"]].drop_duplicates()
        common_positions = pd.MultiIndex.from_frame(old_positions.merge(new_positions).head(_COMPARED_SITE_COUNT))
        self._old_values = _pivot_by_position(old, common_positions)
        self._new_values = _pivot_by_position(new, common_positions)

    def has_same_monitors(self) -> bool:
        """Return whether most sites of each history are in the other, with the same id, position and class."""
        return 2 * len(self._old_sites.merge(self._new_sites)) > max(len(self._old_sites), len(self._new_sites))

    def has_conflicting_values(self) -> bool:
        """Return whether the histories have hours in common, and differ in most of them."""
        equal_values, common_count = self._compare_values(Conversion())
        return 2 * len(equal_values) < common_count

    def estimate_conversion(self, declared: Conversion) -> Conversion | None:
        """Return the conversion under which most common hours agree, or None. Ties go to `declared`."""
        expected = [declared, Conversion()]
        time_conversions = [
            *expected,
            *(replace(declared, shift_hours=declared.shift_hours + step) for step in (-1, 1)),
            *(Conversion(shift_hours=shift) for shift in range(-MAX_SHIFT_HOURS, MAX_SHIFT_HOURS + 1)),
        ]
        best = None
        best_count = 0
        for time_conversion, unit_factor in product(time_conversions, UNIT_FACTORS):
            candidate = replace(time_conversion, unit_factor=unit_factor)
            equal_values, common_count = self._compare_values(candidate)
            min_matches = MIN_MATCHES_IF_DECLARED if time_conversion in expected else MIN_MATCHES_IF_UNDECLARED
            has_evidence = len(np.unique(equal_values[equal_values != 0])) >= min_matches
            if has_evidence and len(equal_values) >= max(MIN_AGREEMENT * common_count, best_count + 1):
                best = candidate
                best_count = len(equal_values)
        return best

    def estimate_unit_factor(self, units_changed: bool) -> float:
        """Return the factor that gives the old values a plausible magnitude. It needs no common hours."""
        old = _get_magnitudes(self._old)
        new = _get_magnitudes(self._new)
        if not len(old):
            return 1
        if not units_changed:
            was_in_milligrams = old.max() < 1 and len(new) and np.median(new) > 30 * np.median(old) > 0
            return 1000 if was_in_milligrams else 1
        if np.median(old) < 1 and old.max() < 10:
            return 1000
        return 0.001 if np.median(old) > 1000 else 1

    def _compare_values(self, conversion: Conversion) -> tuple[np.ndarray, int]:
        """Return the values that are equal after `conversion`, and the number of values that both histories have."""
        converted_hours = conversion.convert_hours(self._old_values.index.to_numpy(int))
        indices = self._new_values.index.get_indexer(pd.Index(converted_hours))
        old = self._old_values.to_numpy(float)[indices >= 0] * conversion.unit_factor
        new = self._new_values.to_numpy(float)[indices[indices >= 0]]
        return new[np.isclose(old, new)], int(np.isfinite(old + new).sum())


def find_legacy_histories(
    directory: Path, identity: FeedIdentity, configured: Sequence[FeedIdentity]
) -> list[LegacyHistory]:
    """Return the unused histories in `directory` that match no `configured` feed better than `identity`."""
    names = {path.parent.name for path in directory.glob("*/[0-9]*.zip")} - {feed.directory_name for feed in configured}
    candidates = []
    for name in sorted(names):
        history = FeedHistory(directory / name)
        history.open()
        stored = FeedIdentity(**history.record.identity) if history.record.identity else None
        stored = stored or _recover_version_1_identity(name, configured)
        stored = stored or FeedIdentity(identity.timezone, identity.stamp, identity.units)
        if all(feed.get_match_score(stored) <= identity.get_match_score(stored) for feed in configured):
            candidates.append(LegacyHistory(history, stored))
    return candidates


def migrate_history(
    history: FeedHistory,
    identity: FeedIdentity,
    candidates: Sequence[LegacyHistory],
    are_times_affected: Callable[[FeedIdentity], bool],
) -> list[ProductWarning]:
    """Merge the best-matching candidate into `history`, and move its directory to REPLACED_DIRECTORY_NAME.

    Parameters
    ----------
    history
        The feed's current history, whose rows take precedence.
    identity
        The feed's current identity.
    candidates
        From `find_legacy_histories`. Nothing is done if none of them belongs to this feed.
    are_times_affected
        Returns whether the feed's files give other times under an earlier identity's settings.

    Returns
    -------
    A warning for each partition that is lost.
    """
    new = _load_recent_readings(history)
    source_keys = [compute_key(source) for source in history.record.sources]
    matches = [_match_history(candidate, identity, new, source_keys, are_times_affected) for candidate in candidates]
    best_match = max(filter(None, matches), key=lambda match: match.rank, default=None)
    if best_match is None:
        return []

    legacy = best_match.history
    warnings = []
    for readings in legacy.iter_months_backward():
        warnings += history.merge_older_rows(best_match.conversion.convert_readings(readings))
    replaced_directory = legacy.directory.parent / REPLACED_DIRECTORY_NAME
    replaced_directory.mkdir(exist_ok=True)
    legacy.directory.rename(replaced_directory / f"{legacy.directory.name}-{uuid.uuid4().hex[:8]}")
    history.record.traced = True
    return warnings


class _HistoryMatch(NamedTuple):
    """A legacy history that belongs to a feed, and the conversion of its rows."""

    history: FeedHistory
    conversion: Conversion
    rank: tuple[bool, bool, int]  # same location, same label, last hour


def _match_history(
    candidate: LegacyHistory,
    identity: FeedIdentity,
    new: StoredRows,
    source_keys: list[int],
    are_times_affected: Callable[[FeedIdentity], bool],
) -> _HistoryMatch | None:
    """Return a match if `candidate` has the location or label of `identity`, or the same data as `new`."""
    old = _load_recent_readings(candidate.history)
    comparison = HistoryComparison(old, new)
    has_same_location, has_same_label = identity.get_match_score(candidate.identity)
    # Format 1 recorded neither the location nor the conventions that a file's layout implied.
    is_version_1 = not candidate.identity.location
    has_same_location |= is_version_1 and bool(np.isin(old.rows["source"], source_keys).any())
    declared = Conversion.from_identities(candidate.identity, identity)
    conversion = comparison.estimate_conversion(declared)
    has_same_data = comparison.has_same_monitors() and (conversion or not comparison.has_conflicting_values())
    if not (has_same_location or has_same_label or has_same_data):
        return None

    if not is_version_1 and candidate.identity.has_same_conventions(identity):
        conversion = Conversion()
    elif conversion is None:
        conversion = declared if declared.changes_hours and are_times_affected(candidate.identity) else Conversion()
        unit_factor = comparison.estimate_unit_factor(candidate.identity.units != identity.units)
        conversion = replace(conversion, unit_factor=unit_factor)
    last_hour = int(old.rows["hour"].max(initial=0))
    return _HistoryMatch(candidate.history, conversion, (has_same_location, has_same_label, last_hour))


def _load_recent_readings(history: FeedHistory) -> StoredRows:
    return StoredRows.concatenate(list(islice(history.iter_months_backward(), _COMPARED_MONTH_COUNT)))


def _recover_version_1_identity(directory_name: str, configured: Sequence[FeedIdentity]) -> FeedIdentity | None:
    """Search for the label, timezone and stamp whose hash ends a format 1 directory's name."""
    likely_timezones = ["UTC", *(feed.timezone for feed in configured if feed.timezone)]
    for list_timezones in (lambda: likely_timezones, zoneinfo.available_timezones):
        for feed, timezone, stamp in product(configured, list_timezones(), ("start", "end")):
            hashes = tuple(compute_hash(label, timezone, stamp) for label in (feed.label, feed.unnamed_label))
            if directory_name.endswith(hashes):
                return FeedIdentity(timezone, stamp, label=feed.label)
    return None


def _list_sites(readings: StoredRows) -> pd.DataFrame:
    dtypes = {"site": str, "latitude": float, "longitude": float, "sensor": bool}
    return readings.tabulate_series()[list(dtypes)].astype(dtypes).drop_duplicates()


def _get_magnitudes(readings: StoredRows) -> np.ndarray:
    pm25 = readings.rows["pm25"]
    return np.abs(pm25[np.isfinite(pm25)])


def _pivot_by_position(readings: StoredRows, positions: pd.MultiIndex) -> pd.DataFrame:
    """Return the maximum value by hour (index) and index in `positions` (columns)."""
    series = readings.tabulate_series()
    series_positions = pd.MultiIndex.from_frame(series[["latitude", "longitude"]])
    position_indices = pd.Series(positions.get_indexer(series_positions), series.index)
    rows = pd.DataFrame(readings.rows[np.isin(readings.rows["series"], series.index[position_indices >= 0])])
    table = rows.groupby(["hour", rows["series"].map(position_indices)])["pm25"].max().unstack()
    return table.reindex(columns=range(len(positions)))
