"""Downloading the runs at one URL template into a RunStore, newest first."""

import math
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import pandas as pd
lazy import httpx

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import EditionSearch, ForecastSettings, apply_mirror
from smokecal.configs.timestamps import HOUR, from_epoch_hours, get_current_time, to_epoch_hours
from smokecal.ingest.common.executors import run_in_threads
from smokecal.ingest.common.files import compute_checksum
from smokecal.ingest.download.cache import DownloadCache
from smokecal.ingest.download.locations import (
    MAX_LEAD_HOURS,
    has_lead_field,
    is_template,
    redact_errors,
    strip_credentials,
)
from smokecal.ingest.forecasts.errors import GridError, translate_errors
from smokecal.ingest.forecasts.formats.grib import format_index_line, get_index_path, parse_index, select_record_key
from smokecal.ingest.forecasts.reader import open_grid, open_run
from smokecal.ingest.forecasts.store import RunStore, resolve_init
lazy from smokecal.ingest.download.client import DownloadError, DownloadResult, NotFoundError, download_file

REVISION_WINDOW = timedelta(hours=12)  # after its due time, a run may still appear or grow
MAX_CONCURRENT_DOWNLOADS = 8
_PROBE_LEAD_COUNT = 2  # a run that has none of its first leads has not been published
_MAX_INDEX_BYTES = 2**24


@dataclass
class DownloadBudget:
    """A limit on the new runs of one model that a cycle downloads before it makes its product."""

    max_runs: float = math.inf
    max_seconds: float = math.inf
    run_count: int = 0
    started_at: float = field(default_factory=time.monotonic)

    @property
    def is_exhausted(self) -> bool:
        """Whether a limit has been reached. The time limit applies only after the first run."""
        is_overdue = self.run_count > 0 and time.monotonic() - self.started_at > self.max_seconds
        return self.run_count >= self.max_runs or is_overdue


@dataclass(frozen=True)
class _RunRequest:
    url: str  # with `*` for the lead, if each lead has a file
    init: datetime
    stored_step_count: int
    issue_time: datetime


class RunDownloader:
    """Downloads the runs at `location`, and records when each step was published, so that a replay uses the same steps.

    A model whose cycles are unknown is expected to publish a run at least every `default_interval`.
    """

    def __init__(
        self,
        model: ForecastSettings,
        location: str,
        store: RunStore,
        cache_directory: Path,
        default_interval: timedelta,
    ) -> None:
        self.pending_run_count = 0  # that the last update's budget left for later
        self._model = model
        self._location = location
        self._store = store
        self._cache = DownloadCache(cache_directory, REVISION_WINDOW)
        self._default_interval = default_interval
        self._current_revision: int | None = None

    def update(
        self,
        inits_by_url: dict[str, datetime],
        step_counts: dict[pd.Timestamp, int],
        issue_time: datetime,
        budget: DownloadBudget,
    ) -> None:
        """Download the runs in `inits_by_url` that are missing or may have changed.

        `step_counts` is the length of each stored run, by its start.
        """
        model = self._model
        stored = {model.format_location(self._location, init): count for init, count in sorted(step_counts.items())}
        requests = {url: _RunRequest(url, init, stored.get(url, 0), issue_time) for url, init in inits_by_url.items()}
        self.pending_run_count = 0
        self._current_revision = None

        def iter_within_budget(urls: list[str]) -> Iterator[str]:
            for url in urls:
                init = inits_by_url[url]
                stored_inits = (*step_counts, *self._store.added_inits)
                if model.is_short_run(init) and any(init < other <= issue_time - model.delay for other in stored_inits):
                    continue
                if budget.is_exhausted and url not in stored:
                    self.pending_run_count += 1
                else:
                    yield url

        def download_run(client: httpx.Client, url: str) -> None:
            added_count = len(self._store.added_inits)
            try:
                if has_lead_field(self._location):
                    self._download_leads(client, requests[url])
                else:
                    self._download_whole_run(client, requests[url])
            finally:
                budget.run_count += len(self._store.added_inits) > added_count and url not in stored

        with self._cache.lock():
            due_times = {url: run.init + model.delay for url, run in requests.items() if not self._is_final(run)}
            stale_urls = self._cache.select_stale_urls(due_times, issue_time, stored.__contains__)
            self._cache.download_urls(iter_within_budget(stale_urls), issue_time, download_run)

    def list_errors(
        self, inits_by_url: dict[str, datetime], usable_inits: Collection[datetime], issue_time: datetime
    ) -> list[str]:
        """Return the errors among `inits_by_url`. `usable_inits` are the starts of the model's runs at any location."""
        model = self._model
        newest_init = max(usable_inits, default=None)
        if newest_init is None or not is_template(self._location):
            return self._cache.list_errors(inits_by_url, inits_by_url)
        max_age = model.delay + self._default_interval
        # Unless the cycles are known, most hours start no run, so a missing file is normal until a run is overdue.
        is_run_expected = model.run_interval or issue_time - newest_init >= max_age
        # S3 answers 403 for a missing file, but a server that also answers 404 means 403 as a denial.
        is_403_a_denial = any(record.status_code == 404 for record in self._cache.records.values())
        denied_urls = {
            url for url in inits_by_url if is_403_a_denial and self._cache.get_record(url).status_code == 403
        }
        expected_urls = {
            url
            for url, init in inits_by_url.items()
            if issue_time - init <= max_age or init > newest_init
            if not (model.is_short_run(init) and init < newest_init)
            if is_run_expected or init in usable_inits or url in denied_urls
        }
        return self._cache.list_errors(inits_by_url, expected_urls)

    def delete_before(self, time: datetime) -> None:
        """Delete the cached leads of unfinished runs that were due before `time`."""
        self._cache.delete_before(time)

    def _get_final_time(self, init: datetime) -> datetime:
        return init + self._model.delay + REVISION_WINDOW

    def _is_final(self, run: _RunRequest) -> bool:
        """Return whether a stored run needs no request, even if the cache has been deleted."""
        if not run.stored_step_count or not is_template(self._location):
            return False
        if (spec := self._model.source_spec) and has_lead_field(self._location):
            return run.stored_step_count >= len(spec.list_leads(run.init))
        return not self._cache.get_record(run.url).requested_at and run.issue_time >= self._get_final_time(run.init)

    def _estimate_available_time(self, run: _RunRequest, init: datetime, modified_at: datetime | None) -> pd.Timestamp:
        """Return the first issue time that may use a file of `run`, given the server's Last-Modified."""
        final_time = self._get_final_time(init)
        if modified_at is not None and modified_at < final_time:  # a later time is that of an archive's copy
            # The current hour's product is made within that hour, and uses whatever has arrived.
            return min(pd.Timestamp(modified_at).ceil("h"), get_current_time().floor("h"))
        record = self._cache.get_record(run.url)
        requested_at = from_epoch_hours(record.requested_at)
        was_missing = record.is_not_found or run.stored_step_count > 0
        if was_missing and is_template(self._location) and init <= requested_at < final_time:
            return pd.Timestamp(requested_at if run.issue_time == requested_at else requested_at + HOUR)
        return pd.Timestamp(init)

    def _download_whole_run(self, client: httpx.Client, run: _RunRequest) -> None:
        model = self._model
        record = self._cache.get_record(run.url)
        with tempfile.TemporaryDirectory(dir=self._cache.directory) as directory:
            path = Path(directory, "run")
            with redact_errors(run.url, path):
                headers = record.conditional_headers if run.stored_step_count else {}
                result = self._download_any_revision(client, run, path, headers)
                checksum = compute_checksum(path) if result.is_modified else record.checksum
                if checksum != record.checksum or not run.stored_step_count:
                    with open_grid(path, model.options) as source:
                        init = resolve_init(source, lambda init: model.format_location(self._location, init) == run.url)
                        available_time = self._estimate_available_time(run, init, result.modified_at)
                        if source.step_count >= run.stored_step_count or not is_template(self._location):
                            self._store.add_run(source, init, [available_time] * source.step_count)
        record.checksum = checksum
        record.conditional_headers = result.conditional_headers

    def _download_any_revision(
        self, client: httpx.Client, run: _RunRequest, path: Path, headers: dict[str, str]
    ) -> DownloadResult:
        """Download a run whose edition may have a wildcard, trying the current revision and then earlier ones."""
        format_url = partial(self._model.format_location, self._location, run.init)
        spec = self._model.source_spec
        urls = [run.url]
        if spec and spec.edition_search and format_url(revision=0) != run.url:
            newest_revision = self._find_current_revision(client, spec.edition_search, path.with_name("page"))
            revisions = range(newest_revision, spec.edition_search.first_revision - 1, -1)
            urls = [format_url(revision=revision) for revision in revisions]
        for url in urls[:-1]:
            with suppress(NotFoundError):
                return download_grid(client, url, path, self._model, headers)
        return download_grid(client, urls[-1], path, self._model, headers)

    def _find_current_revision(self, client: httpx.Client, search: EditionSearch, page_path: Path) -> int:
        """Return the newest revision that is known or that the publisher's page names. It is read once an update."""
        if self._current_revision is None:
            self._current_revision = search.last_known_revision
            with suppress(DownloadError):
                download_file(client, apply_mirror(search.page_url, self._model.mirror), page_path, max_attempts=1)
                revisions = re.findall(search.pattern, page_path.read_text("latin-1"))
                self._current_revision = max([self._current_revision, *map(int, revisions)])
        return self._current_revision

    def _download_leads(self, client: httpx.Client, run: _RunRequest) -> None:
        """Download a run that has a file for each lead, store the available leads, and raise if any is missing.

        The leads stay in the cache until all have arrived or the run's revision window has passed.
        """
        spec = self._model.source_spec
        leads = spec.list_leads(run.init) if spec else range(MAX_LEAD_HOURS + 1)
        urls = {lead: self._model.format_location(self._location, run.init, lead) for lead in leads}
        cached_leads = [lead for lead in leads if self._is_lead_cached(urls[lead])]
        pending_leads = [lead for lead in leads if lead not in cached_leads]
        errors: dict[int, DownloadError | InputError] = {}
        while pending_leads:
            batch = pending_leads[: MAX_CONCURRENT_DOWNLOADS if cached_leads else _PROBE_LEAD_COUNT]
            del pending_leads[: len(batch)]
            tasks = (partial(self._download_lead, client, run, lead, urls[lead]) for lead in batch)
            outcomes = run_in_threads(*tasks, max_workers=MAX_CONCURRENT_DOWNLOADS)
            errors |= {lead: error for lead, error in zip(batch, outcomes, strict=True) if error}
            cached_leads = sorted({*cached_leads, *batch} - set(errors))
            if all(outcomes):
                is_past_end = not cached_leads or (not spec and batch[-1] > cached_leads[-1] + MAX_CONCURRENT_DOWNLOADS)
                if is_past_end or all(map(_is_outage, outcomes)):
                    break
        cached_urls = [urls[lead] for lead in cached_leads]
        is_finished = len(cached_leads) == len(leads) or run.issue_time >= self._get_final_time(run.init)
        try:
            self._store_leads(run, cached_urls)
        except InputError as error:
            is_finished = True
            raise InputError(str(error).removeprefix(str(self._cache.directory)).partition(": ")[2]) from None
        finally:
            for url in cached_urls if is_finished else ():
                self._cache.discard(url)
        _raise_for_missing_leads(errors, len(cached_leads), are_leads_known=spec is not None)

    def _is_lead_cached(self, url: str) -> bool:
        return self._cache.get_path(url).exists() and self._cache.get_record(url).available_at > 0

    def _download_lead(
        self, client: httpx.Client, run: _RunRequest, lead: int, url: str
    ) -> DownloadError | InputError | None:
        """Download one lead into the cache, and return the error if that fails."""
        with tempfile.TemporaryDirectory(dir=self._cache.directory) as directory:
            path = Path(directory, "lead")
            try:
                with redact_errors(url, path):
                    result = download_grid(client, url, path, self._model)
                    with open_grid(path, self._model.options) as source:
                        end = source.periods.ends[-1]
                        is_this_lead = source.step_count > 1 or 0 <= (end - run.init) / HOUR - lead <= 1
                        if source.reference_time not in (None, run.init) or not is_this_lead:
                            raise GridError(f"it contains {end:%Y-%m-%d %H}Z of another run or lead. Check the path")
            except (DownloadError, InputError) as error:
                return error
            if get_index_path(path).exists():
                get_index_path(path).replace(get_index_path(self._cache.get_path(url)))
            path.replace(self._cache.get_path(url))
        record = self._cache.get_record(url)
        record.due_at = to_epoch_hours(run.init + self._model.delay)
        record.available_at = to_epoch_hours(self._estimate_available_time(run, run.init, result.modified_at))
        return None

    def _store_leads(self, run: _RunRequest, urls: list[str]) -> None:
        if not urls:
            return
        with open_run([self._cache.get_path(url) for url in urls], self._model.options) as source:
            if source.step_count <= run.stored_step_count or source.periods.ends[-1] <= run.init:
                return
            times = [pd.Timestamp(from_epoch_hours(self._cache.get_record(url).available_at)) for url in urls]
            if len(times) != source.step_count:  # each file has several steps
                times = [max(times)] * source.step_count
            self._store.add_run(source, pd.Timestamp(run.init), times)


def download_grid(
    client: httpx.Client,
    url: str,
    target: Path,
    model: ForecastSettings,
    conditional_headers: dict[str, str] | None = None,
) -> DownloadResult:
    """Download one grid file to `target`.

    Of GRIB2 with an `.idx`, only the records of `model.variable` are downloaded, and a matching `.idx` is written
    beside `target`, since it may have qualifiers that GDAL does not report.
    """
    spec = model.source_spec if model.source_spec and model.path == model.source_spec.path else None
    is_grib = model.format == "grib2" or re.search(r"(?i)\.gri?b2?$", strip_credentials(url))
    if not (spec.is_indexed if spec else is_grib):
        return download_file(client, url, target, conditional_headers)
    part_path = target.with_name(f"{target.name}.part")
    with translate_errors(target):
        try:
            result = download_file(client, re.sub(r"(?=\?)|$", ".idx", url, count=1), part_path, conditional_headers)
            if not result.is_modified:
                return result
            with part_path.open("rb") as index_file:
                records = parse_index(index_file.read(_MAX_INDEX_BYTES).decode("ascii", "replace"))
        except NotFoundError, GridError:
            if spec:  # the index follows its file shortly, and the file is a hundred times the size of the record
                raise
            return download_file(client, url, target, conditional_headers)
        key = select_record_key((record.key for record in records), model.variable)
    index_lines = []
    with target.open("wb") as file:
        for byte_range in dict.fromkeys((record.start, record.stop) for record in records if record.key == key):
            download_file(client, url, part_path, byte_range=byte_range)
            index_lines.append(format_index_line(file.tell(), key))
            with part_path.open("rb") as message_file:
                shutil.copyfileobj(message_file, file)
    get_index_path(target).write_text("".join(index_lines), "ascii", "replace")
    return result


def _is_outage(error: Exception | None) -> bool:
    return isinstance(error, DownloadError) and not isinstance(error, NotFoundError)


def _raise_for_missing_leads(
    errors: dict[int, DownloadError | InputError], cached_count: int, are_leads_known: bool
) -> None:
    """Raise the most informative of `errors`, unless all are for leads that need not exist."""
    if cached_count:
        # A run of means has no lead 0, and a run of unknown length simply ends.
        errors = {
            lead: error
            for lead, error in errors.items()
            if lead > 0 and (are_leads_known or not isinstance(error, NotFoundError))
        }
    if errors:
        lead = min(errors, key=lambda lead: (isinstance(errors[lead], NotFoundError), lead))
        error = errors[lead]
        if cached_count:
            raise type(error)(f"only {cached_count} of its leads have arrived; for lead {lead}, {error}")
        raise error
