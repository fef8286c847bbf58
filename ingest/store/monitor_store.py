"""Updating each configured feed's history from its files or URLs, and reading all feeds as one set of observations."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
lazy from filelock import FileLock

from smokecal.configs.errors import InputError, ProductWarning
from smokecal.configs.feeds import MonitorSettings, is_url
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR, from_epoch_hours, get_current_time, to_epoch_hours
from smokecal.ingest import monitors
from smokecal.ingest.common.files import compute_hash, get_file_signature
from smokecal.ingest.common.geodesy import is_near_region
from smokecal.ingest.download.cache import DownloadCache
from smokecal.ingest.download.locations import (
    expand_template,
    fill_template,
    find_local_files,
    is_template,
    redact_url,
    strip_credentials,
)
from smokecal.ingest.download.sensor_apis import SensorPoller
from smokecal.ingest.monitors.layouts import MonitorFile
from smokecal.ingest.observations import Observations
from smokecal.ingest.store.history import (
    FUTURE_FLAG,
    UNFINISHED_FLAG,
    FeedHistory,
    PartitionUnreadableError,
    Revision,
    StoredRows,
    encode_readings,
)
from smokecal.ingest.store.merge import SeriesTable, match_exclusion, merge_series
from smokecal.ingest.store.migration import FeedIdentity, find_legacy_histories, migrate_history
from smokecal.ingest.store.quality_control import LOOKBACK_HOURS, MAX_FULL_SCALE_HOURS, MIN_EXTREME_VALUE

REVISION_WINDOW = timedelta(hours=75)  # AirNow rewrites an hour's file for three days
DOWNLOAD_BUDGET_SECONDS = 180  # per feed, so that a first issue does not wait for weeks of hourly files
MAX_WARNINGS_PER_FEED = 8
MAX_SITE_LIST_AGE_DAYS = 7
_WRITE_BATCH_ROWS = 2**21
_LOOKBACK = timedelta(hours=LOOKBACK_HOURS)


class MonitorStore:
    """The readings of all configured feeds, kept in `output_directory`. Several processes may use it at once.

    The store in `fallback_directory`, if given, supplies the readings that this one lacks. It is only read.

    Attributes
    ----------
    warnings
        The problems found since the latest call to `refresh`.
    """

    def __init__(self, settings: Settings, output_directory: Path, fallback_directory: Path | None = None) -> None:
        self.warnings: list[ProductWarning] = []
        self._settings = settings
        labels = _list_labels(settings.monitors, redact_url)
        private_labels = _list_labels(settings.monitors, strip_credentials)
        self._feeds = [
            Feed(feed, label, private_label, settings, output_directory, fallback_directory)
            for feed, label, private_label in zip(settings.monitors, labels, private_labels, strict=True)
        ]

    def refresh(self, start: pd.Timestamp, end: pd.Timestamp, *, limit_downloads: bool = False) -> None:
        """Download and store the readings that issue times from `start` to `end` need.

        With `limit_downloads`, the oldest files are left for a later call once DOWNLOAD_BUDGET_SECONDS have passed.
        """
        self.warnings = []
        for feed in self._feeds:
            self._refresh_feed(feed, start - _LOOKBACK, end, limit_downloads)

    def load_observations(
        self, issue_time: pd.Timestamp, start: pd.Timestamp, sensors: timedelta = timedelta(0)
    ) -> Observations:
        """Return the hours that end after `start` and are available at `issue_time`, merged and quality-controlled.

        Later data cannot change the result. Low-cost sensors are loaded only for the last `sensors` of the period.
        """
        first_time = start.floor("h") + HOUR
        sensor_start = max(first_time, issue_time.floor("h") - sensors + HOUR) if sensors else None
        table = self._load_series(start - _LOOKBACK, issue_time, sensor_start)
        lookback_values = table.values[:LOOKBACK_HOURS][:, ~table.get_sensor_mask()]
        if (lookback_values >= MIN_EXTREME_VALUE).any():
            # The full-scale check needs the readings that preceded a run of extreme values.
            table = self._load_series(start - _LOOKBACK - MAX_FULL_SCALE_HOURS * HOUR, issue_time, sensor_start)
        if sensors or not any(feed.is_sensor_feed for feed in self._feeds):
            self._check_exclusions(table.series["site"], start, issue_time)
        return merge_series(table, first_time, self._settings.exclude, sensor_start)

    def find_latest_times(self, issue_time: pd.Timestamp) -> dict[str, pd.Timestamp | None]:
        """Return, by feed label, the end of the last stored hour that is available at `issue_time`."""
        return {feed.label: feed.find_latest_time(issue_time) for feed in self._feeds}

    def list_formats(self) -> list[str]:
        """Return the formats of the files that the feeds have read."""
        return sorted({name for feed in self._feeds for name in feed.list_formats()})

    def delete_before(self, time: pd.Timestamp) -> None:
        """Delete the downloaded files of hours before `time`. Their readings stay in the store."""
        for feed in self._feeds:
            feed.delete_before(time)

    def _refresh_feed(self, feed: Feed, start: datetime, end: datetime, limit_downloads: bool = False) -> None:
        self._add_warnings(feed.refresh(start, end, [other.identity for other in self._feeds], limit_downloads))

    def _load_series(
        self, start: pd.Timestamp, issue_time: pd.Timestamp, sensor_start: pd.Timestamp | None
    ) -> SeriesTable:
        sensor_lookback_start = sensor_start and sensor_start - _LOOKBACK
        tables = []
        for feed in self._feeds:
            try:
                table = feed.load_series(start, issue_time, sensor_lookback_start)
            except PartitionUnreadableError:
                self._refresh_feed(feed, start, issue_time)
                table = feed.load_series(start, issue_time, sensor_lookback_start)
            latitude, longitude = table.series[["latitude", "longitude"]].to_numpy(float).T
            tables.append(table.select_series(is_near_region(latitude, longitude, self._settings.region)))
        return SeriesTable.concatenate_feeds(tables)

    def _check_exclusions(self, site_ids: pd.Series, start: pd.Timestamp, issue_time: pd.Timestamp) -> None:
        """Add a warning for each exclusion that is active in the period and matches none of `site_ids`."""
        for exclusion in self._settings.exclude:
            is_active = (exclusion.start or start) < issue_time and (exclusion.end or issue_time) > start
            if is_active and not match_exclusion(exclusion, site_ids).any():
                message = f'[[exclude]] site "{exclusion.site}" matches no reporting monitor.'
                self._add_warnings([ProductWarning(message, "Check the id.")])

    def _add_warnings(self, warnings: list[ProductWarning]) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))


class Feed:
    """One `[[monitors]]` table, with its download caches and its history.

    `label` may be shown. `private_label` may contain a key from a URL's path, and is only hashed.
    """

    def __init__(
        self,
        feed: MonitorSettings,
        label: str,
        private_label: str,
        settings: Settings,
        output_directory: Path,
        fallback_directory: Path | None,
    ) -> None:
        options = feed.options
        location_hash = compute_hash(feed.readings_location)
        download_directory = output_directory / "cache" / "downloads"
        self.label = label
        self.is_sensor_feed = options.class_ == "sensor"
        self.identity = FeedIdentity(
            timezone=options.timezone,
            stamp=options.stamp,
            units=options.units,
            label=private_label,
            unnamed_label=strip_credentials(feed.readings_location),
            location=location_hash,
        )
        history_path = Path("store", "monitors", self.identity.directory_name)
        self._history = FeedHistory(output_directory / history_path)
        self._fallbacks = [FeedHistory(fallback_directory / history_path)] if fallback_directory else []
        self._feed = feed
        self._options = options
        self._settings = settings
        self._reading_cache = DownloadCache(download_directory / location_hash, REVISION_WINDOW)
        self._site_list_cache = DownloadCache(download_directory / f"{location_hash}-sites", timedelta(days=1))
        poll_directory = output_directory / "store" / "polled" / location_hash
        self._poller = SensorPoller(feed, settings, poll_directory) if feed.source else None
        self._location = self._poller.template if self._poller else feed.readings_location
        self._settings_hash = compute_hash(monitors.VERSION, options, settings.region.bbox, settings.region.buffer_km)
        self._warnings: list[ProductWarning] = []
        self._last_file: MonitorFile | None = None

    def load_series(self, start: datetime, issue_time: datetime, sensor_start: datetime | None) -> SeriesTable:
        """Return the hours from `start` to `issue_time`, with the values that are available at `issue_time`.

        A feed of low-cost sensors is loaded only from `sensor_start`, and not at all if that is None.
        """
        first_time = sensor_start if self.is_sensor_feed else start
        months = self._load_months(self._list_available_hours(first_time, issue_time)) if first_time else []
        hours = _list_hours(start, issue_time)
        table = SeriesTable.from_stored_rows(months, hours, self._get_last_available_hour(issue_time))
        return replace(table, series=table.series.assign(sensor=True)) if self.is_sensor_feed else table

    def find_latest_time(self, issue_time: datetime) -> pd.Timestamp | None:
        """Return the end of the last stored hour that is available at `issue_time`."""
        last_hour = self._get_last_available_hour(issue_time)
        hours = [history.find_latest_hour(last_hour) for history in (self._history, *self._fallbacks)]
        return max((pd.Timestamp(hour, unit="h") for hour in hours if hour is not None), default=None)

    def list_formats(self) -> list[str]:
        """Return the formats of the files that the feed has read."""
        return [name for history in (self._history, *self._fallbacks) for name in history.load_record().formats]

    def refresh(
        self, start: datetime, end: datetime, configured: Sequence[FeedIdentity], limit_downloads: bool
    ) -> list[ProductWarning]:
        """Store the files that are new or have changed, and return warnings.

        Raises InputError for an unreadable local file while the feed has no stored readings.
        """
        if self._feed.is_daily:
            return []
        self._history.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self._history.directory.parent / "lock"):
            self._warnings = self._history.open(self._list_available_hours(start, end))
            self._history.record.identity = self.identity.to_record()
            if self._poller and (poll_error := self._poller.update(start, end - self._feed.delay)):
                self._warnings.append(ProductWarning(f"{self.label}: {poll_error}"))
            # One day earlier, because a file may be named by a local day or year.
            location_times = expand_template(self._location, start - timedelta(days=1), end - self._feed.delay - HOUR)
            if is_url(self._location):
                files = self._download_files(location_times, end, limit_downloads)
            else:
                files = self._list_local_files(location_times, end)
            errors = self._store_files(files, location_times, end)
            if errors and self._is_empty() and any(path.exists() for _, path in files):
                raise InputError(errors[0])
            if not self._history.record.traced:
                self._migrate_legacy_history(configured)
            if errors and self._is_empty():
                raise InputError(errors[0])

        file_warnings = [ProductWarning(error, "The stored readings are used.") for error in errors]
        return self._truncate_warnings([*file_warnings, *self._check_future_readings(), *self._warnings])

    def delete_before(self, time: datetime) -> None:
        """Delete the downloaded files of hours before `time`."""
        self._reading_cache.delete_before(time)
        self._site_list_cache.delete_before(time)
        if self._poller:
            self._poller.delete_before(time)

    def _truncate_warnings(self, warnings: list[ProductWarning]) -> list[ProductWarning]:
        """Return up to MAX_WARNINGS_PER_FEED distinct warnings. If there are more, the last one gives their count."""
        warnings = list(dict.fromkeys(warnings))
        if len(warnings) <= MAX_WARNINGS_PER_FEED:
            return warnings
        shown_count = MAX_WARNINGS_PER_FEED - 1
        return [*warnings[:shown_count], ProductWarning(f"{self.label}: {len(warnings) - shown_count} more warnings.")]

    def _is_empty(self) -> bool:
        return all(history.is_empty() for history in (self._history, *self._fallbacks))

    def _load_months(self, hours: range) -> list[StoredRows]:
        """Return the months that overlap `hours`, in order of increasing precedence."""
        months = []
        for fallback in self._fallbacks:
            try:
                months += fallback.load_months(hours)
            except PartitionUnreadableError as error:
                raise InputError(
                    f"{fallback.directory}: both copies of the stored readings of {error} are damaged. Restore them "
                    "from a backup, or run `smokecal run` without --out to rebuild them from the feed."
                ) from None
        return months + self._history.load_months(hours)

    def _list_available_hours(self, start: datetime, issue_time: datetime) -> range:
        return _list_hours(start, issue_time - self._feed.delay)

    def _get_last_available_hour(self, issue_time: datetime) -> int:
        return self._list_available_hours(issue_time, issue_time).stop - 1

    def _check_future_readings(self) -> list[ProductWarning]:
        """Return a warning while any stored reading is stamped in the future."""
        last_time = from_epoch_hours(max(self._history.record.future.values(), default=0))
        if last_time <= get_current_time():
            return []
        message = f"{self.label}: readings are stamped in the future, up to {last_time:%Y-%m-%d %H}Z, and are withheld."
        return [ProductWarning(message, "Check the feed's timezone and stamp, and the logger's clock.")]

    def _migrate_legacy_history(self, configured: Sequence[FeedIdentity]) -> None:
        """Migrate the rows stored under other settings. The search repeats until the feed has sent data."""
        self._history.record.traced = not self._history.is_empty()
        if candidates := find_legacy_histories(self._history.directory.parent, self.identity, configured):
            self._warnings += migrate_history(self._history, self.identity, candidates, self._are_times_affected)
        self._history.save_record()

    def _are_times_affected(self, legacy: FeedIdentity) -> bool:
        """Return False if the last file gives the same times under `legacy`, as when they include a UTC offset."""
        if self._last_file is None:
            return True
        legacy_options = self._options.model_copy(update={"timezone": legacy.timezone or "UTC", "stamp": legacy.stamp})
        with suppress(InputError, StopIteration):
            times = next(monitors.read_file(self._last_file))["start"]
            legacy_times = next(monitors.read_file(replace(self._last_file, options=legacy_options)))["start"]
            return not times.equals(legacy_times)
        return True

    def _list_local_files(self, locations: Iterable[str], end: datetime) -> list[tuple[str, Path]]:
        """Return a (location, path) pair for each file. A plain path is listed even if it does not exist."""
        files = [(location, path) for location in locations for path in find_local_files(location, self._settings)]
        if not files and not is_template(self._location):
            return [(self._location, self._settings.resolve(self._location))]
        if not files and not self._poller:
            message = f"{self._location}: no file for the hours up to {end:%Y-%m-%d %H}Z."
            self._warnings.append(ProductWarning(message, "Check the path."))
        return files

    def _download_files(
        self, url_times: dict[str, datetime], end: datetime, limit_downloads: bool
    ) -> list[tuple[str, Path]]:
        """Return a (URL, cached path) pair for each available file."""
        # A file that was read with the current settings needs no cached copy once REVISION_WINDOW has passed.
        sources = self._history.record.sources
        stored_urls = {url for url in url_times if sources.get(compute_hash(url), "").startswith(self._settings_hash)}
        due_times = {url: time + HOUR + self._feed.delay for url, time in url_times.items()}
        budget_seconds = DOWNLOAD_BUDGET_SECONDS if limit_downloads else math.inf
        paths = self._reading_cache.update(due_times, end, self._validate_readings, stored_urls, budget_seconds)
        expected_urls = {
            url for url, time in due_times.items() if end - time < REVISION_WINDOW or not (paths or stored_urls)
        }
        self._warnings += map(ProductWarning, self._reading_cache.list_errors(due_times, expected_urls))
        return list(paths.items())

    def _store_files(
        self, files: list[tuple[str, Path]], location_times: dict[str, datetime], end: datetime
    ) -> list[str]:
        """Store the files that have changed, and return the error messages of unreadable local files."""
        errors = []
        batch: list[Revision] = []
        for location, path in files:
            try:
                if revision := self._read_revision(location, path, location_times[location], end):
                    batch.append(revision)
            except InputError as error:
                if is_url(location):
                    self._warnings.append(ProductWarning(str(error).replace(str(path), redact_url(location))))
                else:
                    errors.append(str(error))
            if sum(len(revision.readings.rows) for revision in batch) > _WRITE_BATCH_ROWS:
                self._warnings += self._history.store_revisions(batch)
                batch = []
        if batch:
            self._warnings += self._history.store_revisions(batch)
        return list(dict.fromkeys(errors))

    def _read_revision(self, location: str, path: Path, file_time: datetime, end: datetime) -> Revision | None:
        """Return the file's content, or None if it is unchanged since it was stored."""
        record = self._history.record
        source = compute_hash(location if is_url(location) else os.path.relpath(path, self._settings.directory))
        signature = f"{self._settings_hash} {get_file_signature(path)}"
        if record.sources.get(source) == signature:
            return None
        site_list = self._get_site_list(file_time, end)
        # AirNow's site list holds the current positions, so a new one must not move the hours that are already stored.
        if site_list and not monitors.is_airnow_site_list(site_list):
            signature += f" {get_file_signature(site_list)}"
        if record.sources.get(source) == signature:
            return None

        file = MonitorFile(path, site_list, self._options)
        # AirFire's online feeds of temporary monitors are national, and a region often has none deployed.
        expect_nearby = not (is_url(location) and self._options.format == "airfire")
        readings = encode_readings(monitors.read_file(file), file, self._settings.region, expect_nearby=expect_nearby)
        self._last_file = file
        record.formats = sorted({*record.formats, file.assumptions["format"]})
        record.future.pop(source, None)
        future_rows = readings.flagged_rows[np.isin(readings.flagged_rows["flag"], [FUTURE_FLAG, UNFINISHED_FLAG])]
        if len(future_rows):
            record.future[source] = int(future_rows["hour"].max())
        display_name = redact_url(location) if is_url(location) else path
        self._warnings += [ProductWarning(f"{display_name}: {note}") for note in file.notes]
        return Revision(source, signature, readings, is_url(location))

    def _get_site_list(self, file_time: datetime, end: datetime) -> Path | None:
        """Return the site list for `file_time`, falling back to the newest valid download of the days before."""
        template = self._feed.sites_location
        if template is None:
            return None
        if not is_url(template):
            location = fill_template(template, file_time)
            return (find_local_files(location, self._settings) or [self._settings.resolve(location)])[-1]
        errors: list[str] = []
        list_times = (file_time - timedelta(days=age) for age in range(MAX_SITE_LIST_AGE_DAYS + 1))
        for url, list_time in {fill_template(template, time): time for time in list_times}.items():
            due_times = {url: list_time if is_template(template) else end}
            paths = self._site_list_cache.update(due_times, end, self._validate_site_list)
            errors += self._site_list_cache.list_errors([url], [url])
            if paths:
                self._warnings += map(ProductWarning, errors[:1])
                return paths[url]
        raise InputError(errors[0] if errors else f"{redact_url(template)}: no site list. Check the address.")

    def _validate_readings(self, _url: str, path: Path) -> None:
        file = MonitorFile(path, options=self._options, requires_positions=False)
        if not sum(chunk["pm25"].count() for chunk in monitors.read_file(file)):
            raise InputError(f"{path}: the download contains no PM2.5 reading. Check the address if this lasts.")

    def _validate_site_list(self, _url: str, path: Path) -> None:
        if monitors.read_sites(path).empty:
            raise InputError(f"{path}: the download lists no site. Check the address if this lasts.")


def _list_hours(start: datetime, end: datetime) -> range:
    """Return the whole hours from `start` to `end` inclusive, counted from 1970."""
    return range(math.ceil(to_epoch_hours(start)), math.floor(to_epoch_hours(end)) + 1)


def _list_labels(feeds: Iterable[MonitorSettings], format_location: Callable[[str], str]) -> list[str]:
    """Return each feed's name or formatted location, with " (2)", " (3)" and so on appended to repeats."""
    counts: Counter[str] = Counter()
    labels = []
    for feed in feeds:
        label = feed.name or format_location(feed.readings_location)
        counts[label] += 1
        labels.append(label if counts[label] == 1 else f"{label} ({counts[label]})")
    return labels
