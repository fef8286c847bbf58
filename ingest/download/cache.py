"""The download cache: local copies of a feed's URLs, and an index of every request's outcome.

Monitor files, fire files, forecast runs and sensor APIs all keep their download state here. Staleness depends on the
issue time and not on the wall clock, so a replayed season makes the same requests as the live one.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from functools import partial
from itertools import takewhile
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel, Field, TypeAdapter
lazy import httpx
lazy from filelock import FileLock

from smokecal.configs.errors import InputError
from smokecal.configs.timestamps import HOUR, from_epoch_hours, to_epoch_hours
from smokecal.ingest.common.files import (
    compute_checksum,
    compute_hash,
    get_file_signature,
    load_state,
    save_state,
    write_atomically,
)
from smokecal.ingest.download.locations import redact_errors, redact_url
lazy from smokecal.ingest.download.client import DownloadError, NotFoundError, create_client, download_file

INDEX_VERSION = 2
INDEX_NAME = "ledger.zip"
MAX_CONSECUTIVE_FAILURES = 3  # then the server counts as down, and the remaining URLs wait for the next cycle

type Validator = Callable[[str, Path], None]  # raises InputError to reject the file downloaded from a URL


class UrlRecord(BaseModel):
    """The download state of one URL. Times are hours since 1970, and an alias is the field's key on disk."""

    due_at: float = Field(default=0, alias="due")  # when the file should have been published
    requested_at: float = Field(default=0, alias="asked")
    available_at: float = 0  # the first issue time that may use the copy
    miss_count: int = Field(default=0, alias="misses")  # consecutive responses without a usable file
    has_failed: bool = Field(default=False, alias="failed")  # the last request failed, other than as not found
    is_not_found: bool = Field(default=False, alias="absent")
    status_code: int = 0  # of the last failure
    error: str = Field(default="", alias="problem")
    file_signature: str = Field(default="", alias="state")
    checksum: str = ""
    conditional_headers: dict[str, str] = Field(default={}, alias="conditions")
    covered_hours: list[tuple[int, int]] = []  # for a time series API: the half-open ranges that need no request


class ApiUsage(BaseModel):
    """Usage of a metered API, by the wall clock, as the service counts it."""

    day: int = 0  # days since 1970
    points: int = 0  # spent on that day
    request_times: list[float] = []  # seconds since 1970, within the last hour


_RECORDS = TypeAdapter(dict[str, UrlRecord])


class DownloadCache:
    """The downloads of one feed. Files and records are named by the hash of their URL, which may contain a token.

    Parameters
    ----------
    directory
        The location of the copies and the index. Several processes may share it.
    revision_window
        How long after its due time a file may still appear or be rewritten.
    secrets
        Maps a placeholder in the URLs to the secret that replaces it in the request only.
    """

    def __init__(self, directory: Path, revision_window: timedelta, secrets: Mapping[str, str] | None = None) -> None:
        self.directory = directory
        self.records: defaultdict[str, UrlRecord] = defaultdict(UrlRecord)
        self.usage = ApiUsage()
        self._revision_hours = revision_window / HOUR
        self._secrets = secrets or {}
        self._request_issue_times: dict[str, datetime] = {}  # so that one issue requests each URL once

    def get_record(self, url: str) -> UrlRecord:
        """Return the mutable record of `url`. Changes persist if they are made inside `lock`."""
        return self.records[compute_hash(url)]

    def get_path(self, url: str) -> Path:
        """Return the path of the copy of `url`, which may not exist."""
        return self.directory / compute_hash(url)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Load the index and exclude other processes. On exit, save the index if it has changed."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / "ledger.lock"):
            state = load_state(self.directory / INDEX_NAME, INDEX_VERSION)
            stored_index = state.record if state else {}
            stored_records = {key: record for key, record in stored_index.items() if key != "usage"}
            self.records = defaultdict(UrlRecord, _RECORDS.validate_python(stored_records))
            self.usage = ApiUsage(**stored_index.get("usage", {}))
            try:
                yield
            finally:
                index = _RECORDS.dump_python(dict(self.records), mode="json", by_alias=True, exclude_defaults=True)
                index["usage"] = self.usage.model_dump()
                if index != stored_index:
                    save_state(self.directory / INDEX_NAME, INDEX_VERSION, index)

    def update(
        self,
        due_times: dict[str, datetime],
        issue_time: datetime,
        validate: Validator,
        consumed_urls: Container[str] = (),
        timeout_seconds: float = math.inf,
    ) -> dict[str, Path]:
        """Download the stale URLs among `due_times`, newest first, and return the copy of each URL that has one.

        A download replaces a copy only if `validate` accepts it. A URL in `consumed_urls` needs no copy once its
        revision window has passed. Downloads that have not started within `timeout_seconds` wait for a later call.
        """

        def is_stored(url: str) -> bool:
            return url in consumed_urls or self._has_copy(url)

        with self.lock():
            urls = self.select_stale_urls(due_times, issue_time, is_stored)
            deadline = time.monotonic() + timeout_seconds
            urls_before_deadline = takewhile(lambda _: time.monotonic() < deadline, urls)
            self.download_urls(urls_before_deadline, issue_time, partial(self._download_copy, validate))
            return {url: self.get_path(url) for url in due_times if self._has_copy(url)}

    def select_stale_urls(
        self, due_times: dict[str, datetime], issue_time: datetime, is_stored: Callable[[str], bool]
    ) -> list[str]:
        """Return the URLs that may have new content, newest first. Those that failed last time come last."""
        self._request_issue_times = {
            url: time for url, time in self._request_issue_times.items() if time > issue_time - timedelta(days=1)
        }
        urls = [url for url in reversed(due_times) if self._is_stale(url, due_times[url], issue_time, is_stored)]
        return sorted(urls, key=lambda url: self.get_record(url).has_failed)

    def download_urls(
        self, urls: Iterable[str], issue_time: datetime, download: Callable[[httpx.Client, str], None]
    ) -> None:
        """Call `download(client, url)` for each URL, and record any DownloadError or InputError that it raises."""
        failure_count = 0
        client = None
        with ExitStack() as stack:
            for url in urls:
                self._request_issue_times[url] = issue_time
                record = self.get_record(url)
                if failure_count == MAX_CONSECUTIVE_FAILURES:
                    record.error = "not requested, because the server keeps failing. The next run will try again."
                    record.is_not_found = False
                    continue
                try:
                    client = client or stack.enter_context(create_client())
                    download(client, url)
                except (DownloadError, InputError) as error:
                    _record_outcome(record, issue_time, error)
                else:
                    _record_outcome(record, issue_time, None)
                failure_count = failure_count + 1 if record.has_failed else 0

    def list_errors(self, urls: Collection[str], expected_urls: Container[str]) -> list[str]:
        """Return one redacted line for each distinct error among `urls`, which are oldest first.

        A file that was not found is an error only if it is in `expected_urls`.
        """
        urls_by_error = defaultdict(list)
        for url in urls:
            record = self.get_record(url)
            if record.error and (url in expected_urls or not record.is_not_found):
                urls_by_error[record.error].append(url)
        lines = []
        for error, (*earlier_urls, url) in urls_by_error.items():
            subject = redact_url(url)
            if len(urls) > 1:  # a redacted URL may be the same for all of them
                subject += f" (due {from_epoch_hours(self.get_record(url).due_at):%Y-%m-%d %H}Z)"
            if earlier_urls:
                subject += f" and {len(earlier_urls)} earlier"
            lines.append(f"{subject}: {error}")
        return lines

    def discard(self, url: str) -> None:
        """Delete the copy and the record of `url`. Call it inside `lock`."""
        self.records.pop(compute_hash(url), None)
        self._delete_files(compute_hash(url))

    def delete_before(self, time: datetime) -> None:
        """Delete the copies that were due before `time`."""
        if not self.directory.exists():
            return
        with self.lock():
            for name, record in self.records.items():
                if 0 < record.due_at < to_epoch_hours(time):
                    self._delete_files(name)

    def _delete_files(self, name: str) -> None:
        for filename in (name, f"{name}.idx"):  # a GRIB2 copy has an index beside it
            (self.directory / filename).unlink(missing_ok=True)

    def _is_stale(self, url: str, due_time: datetime, issue_time: datetime, is_stored: Callable[[str], bool]) -> bool:
        """Return whether to request `url`. After the revision window, a missing file is retried with backoff."""
        record = self.get_record(url)
        record.due_at = max(record.due_at, to_epoch_hours(due_time))
        if url in self._request_issue_times and self._request_issue_times[url] >= issue_time:
            return False
        age_at_request = record.requested_at - record.due_at
        if record.has_failed or age_at_request < self._revision_hours:
            return True
        if record.miss_count:
            backoff_hours = min(age_at_request, 24 * 4 ** (record.miss_count - 1))
            return to_epoch_hours(issue_time) - record.requested_at >= backoff_hours
        return not is_stored(url)

    def _has_copy(self, url: str) -> bool:
        """Return whether the copy of `url` exists and matches its record."""
        record = self.get_record(url)
        path = self.get_path(url)
        signature = get_file_signature(path)
        # Copying the directory changes only the signature. A copy without a record was validated before it was named.
        if record.file_signature != signature and path.exists():
            checksum = compute_checksum(path)
            if record.checksum in ("", checksum):
                record.file_signature = signature
                record.checksum = checksum
        return record.file_signature == signature

    def _download_copy(self, validate: Validator, client: httpx.Client, url: str) -> None:
        """Replace the copy of `url` if the server has new content that `validate` accepts."""
        record = self.get_record(url)
        path = self.get_path(url)
        has_copy = self._has_copy(url)
        request_url = url
        for placeholder, secret in self._secrets.items():
            request_url = request_url.replace(placeholder, quote(secret, safe=""))
        try:
            with write_atomically(path) as download_path, redact_errors(request_url, download_path):
                headers = record.conditional_headers if has_copy else {}
                result = download_file(client, request_url, download_path, headers)
                checksum = compute_checksum(download_path) if result.is_modified else record.checksum
                if has_copy and checksum == record.checksum:
                    raise _UnchangedError
                validate(url, download_path)
        except _UnchangedError:
            pass
        record.checksum = checksum
        record.file_signature = get_file_signature(path)
        record.conditional_headers = result.conditional_headers
        if result.is_trimmed:
            raise InputError("it has no Content-Length and may be cut off, so its unterminated last line is ignored.")


class _UnchangedError(Exception):
    """Aborts the replacement of a copy, so that it keeps its modification time and is not parsed again."""


def _record_outcome(record: UrlRecord, issue_time: datetime, error: DownloadError | InputError | None) -> None:
    record.requested_at = max(record.requested_at, to_epoch_hours(issue_time))
    record.status_code = error.status_code if isinstance(error, DownloadError) else 0
    record.is_not_found = isinstance(error, NotFoundError)
    record.has_failed = isinstance(error, DownloadError) and not record.is_not_found
    if error is None:
        record.error = ""
        record.miss_count = 0
    elif record.has_failed:
        record.error = f"{error}. The next run will try again."
    else:
        record.error = f"{error}. Check the address if this lasts." if record.is_not_found else str(error)
        record.miss_count += 1
