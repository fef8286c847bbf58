"""Listing the forecast runs that an issue time may use, from local files and from downloads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import pandas as pd

from smokecal.configs.errors import InputError, ProductWarning
from smokecal.configs.feeds import ForecastSettings, GridOptions, apply_mirror, is_url
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT, compute_hash
from smokecal.ingest.common.grid import expand_box, merge_boxes
from smokecal.ingest.download.locations import (
    MAX_LEAD_HOURS,
    expand_template,
    find_local_files,
    has_lead_field,
    is_single_file,
    is_template,
    redact_url,
    strip_credentials,
)
from smokecal.ingest.forecasts.download import DownloadBudget, RunDownloader
from smokecal.ingest.forecasts.errors import translate_errors
from smokecal.ingest.forecasts.reader import open_grid
from smokecal.ingest.forecasts.store import (
    HeaderIndex,
    ReadArea,
    RunFile,
    RunHeader,
    RunStore,
    delete_runs_before,
    resolve_init,
)

MARGIN_KM = 150  # beyond the farthest monitor: three times the largest ring radius
MAX_DOWNLOADS_PER_CYCLE = 8  # runs of each model
DOWNLOAD_BUDGET_SECONDS = 120  # for each model
# The longest run that is assumed of a model without a `source`, and so how far back its starts are searched.
MAX_LOCAL_RUN_LENGTH = timedelta(days=16)
MAX_REMOTE_RUN_LENGTH = timedelta(days=4)
SHORT_RUN_LIFETIME = timedelta(hours=2)  # after its due time
_MAX_FIRST_LEAD = 6  # of a local run with a file for each lead
_MAX_LEAD_GAP = 24


class ForecastArchive:
    """The runs of all configured models.

    Parameters
    ----------
    settings
        The configuration.
    output_directory
        The directory of the stored runs and the caches.
    shared_directory
        Another output directory, whose stored runs are used too. Nothing is written to it.

    Attributes
    ----------
    warnings
        From the last call to `list_runs`.
    pending_run_count
        The runs that the last call to `list_runs` left for a later call to download.
    """

    def __init__(self, settings: Settings, output_directory: Path, shared_directory: Path | None = None) -> None:
        self.warnings: list[ProductWarning] = []
        self.pending_run_count = 0
        region = settings.region
        cache_directory = output_directory / "cache"
        box = expand_box(region.bbox, region.buffer_km + MARGIN_KM)
        area = ReadArea(region.bbox, box, settings.resolution, region.timezone, cache_directory / "weights")
        self._store_roots = [path / "store" / "runs" for path in (output_directory, shared_directory) if path]
        self._models = {
            model.name: _ModelArchive(settings, model, area, self._store_roots, cache_directory)
            for model in settings.forecasts
        }
        self._budgets: dict[str, DownloadBudget] = {}
        self._budget_issue_time = pd.Timestamp.min

    def list_runs(
        self,
        start: pd.Timestamp,
        issue_time: pd.Timestamp,
        *,
        limit_downloads: bool = False,
        max_downloads: int | None = None,
    ) -> list[RunFile]:
        """Return the runs published by `issue_time` that cover any hour from `start`, downloading missing ones.

        Runs are ordered by start, and then as in the configuration. With `limit_downloads`, all calls for one issue
        time download at most `max_downloads` runs of each model, newest first. An unusable run or model is skipped with
        a warning, but InputError is raised if no model has ever had a usable run.
        """
        if limit_downloads and issue_time > self._budget_issue_time:
            self._budgets = {}
            self._budget_issue_time = issue_time
        self.warnings = []
        runs_by_model = []
        errors = []
        for name, model in self._models.items():
            budget = DownloadBudget()
            if limit_downloads:
                new_budget = DownloadBudget(max_downloads or MAX_DOWNLOADS_PER_CYCLE, DOWNLOAD_BUDGET_SECONDS)
                budget = self._budgets.setdefault(name, new_budget)
            try:
                runs_by_model.append(model.list_runs(start, issue_time, budget))
                self.warnings += model.warnings
            except InputError as error:
                errors.append(error)
                self.warnings.append(ProductWarning(f'The forecast "{name}" is not used.', str(error)))
        if errors and not runs_by_model:
            raise errors[0]
        self.pending_run_count = sum(model.pending_run_count for model in self._models.values())
        runs = [run for model_runs in runs_by_model for run in model_runs]
        if runs and len(self._models) > 1:
            # All models share the first one's lattice, extended as far as any of them reaches.
            grids = [model_runs[-1].header.grid for model_runs in runs_by_model if model_runs]
            shared_grid = grids[0].extend_to(merge_boxes([grid.bounds for grid in grids]))
            runs = [replace(run, grid=shared_grid) for run in runs]
        return sorted(runs, key=lambda run: run.init)

    def delete_before(self, time: pd.Timestamp) -> None:
        """Delete the stored runs and cached headers of runs that started before `time`."""
        delete_runs_before(self._store_roots[0], time)
        for model in self._models.values():
            model.delete_before(time)


class _ModelArchive:
    """The runs of one model, from its `path` and then its `fallbacks`."""

    def __init__(
        self,
        settings: Settings,
        model: ForecastSettings,
        area: ReadArea,
        store_roots: Sequence[Path],
        cache_directory: Path,
    ) -> None:
        self.warnings: list[ProductWarning] = []
        self._settings = settings
        self._model = model
        self._area = area
        self._options = model.options
        self._read_errors: list[str] = []
        key = compute_hash(strip_credentials(model.path), self._options, area.key)
        self._headers = HeaderIndex(cache_directory / f"runs-{key}.zip", area)
        self._stores: dict[str, RunStore] = {}  # by location, with the mirror applied
        self._downloaders: dict[str, RunDownloader] = {}
        self._max_ages: dict[str, timedelta] = {}  # beyond which a location's publisher has deleted a run
        for template in model.locations:
            location = apply_mirror(template, model.mirror)
            store = RunStore(store_roots, template, self._options, area)
            self._stores[location] = store
            if is_url(location):
                downloads = cache_directory / "downloads"
                store.migrate_downloads(downloads / "forecast", partial(model.format_location, location))
                directory = downloads / f"runs-{compute_hash(strip_credentials(location), key)}"
                interval = settings.operations.forecast_every
                self._downloaders[location] = RunDownloader(model, location, store, directory, interval)
                if (spec := model.source_spec) and template in spec.fallbacks:
                    self._max_ages[location] = spec.fallback_retention

    @property
    def pending_run_count(self) -> int:
        return max((downloader.pending_run_count for downloader in self._downloaders.values()), default=0)

    def list_runs(self, start: pd.Timestamp, issue_time: pd.Timestamp, budget: DownloadBudget) -> list[RunFile]:
        """Return this model's part of `ForecastArchive.list_runs`, and set `warnings`."""
        model = self._model
        self.warnings = []
        self._read_errors = []
        runs_by_init = self._collect_runs(start, issue_time, budget)
        if self._read_errors and not self._headers:
            raise InputError(self._read_errors[-1])
        self.warnings += [
            ProductWarning("A forecast run was skipped.", error) for error in dict.fromkeys(self._read_errors)
        ]
        available = (runs_by_init[init].select_available(issue_time) for init in sorted(runs_by_init))
        covering = [run for run in available if run and run.end >= start]
        oldest_short_init = issue_time - model.delay - SHORT_RUN_LIFETIME
        runs = [
            run
            for run in covering
            if not model.is_short_run(run.init) or (run is covering[-1] and run.init >= oldest_short_init)
        ]
        if not runs:
            self.warnings.append(
                ProductWarning(
                    f'No forecast run of "{model.name}" covers {start:%Y-%m-%d %H}Z or later and was published by '
                    f"{issue_time:%Y-%m-%d %H}Z.",
                    f"Check [forecast] path, which is {redact_url(next(iter(self._stores)))}, and delay.",
                )
            )
        return runs

    def delete_before(self, time: pd.Timestamp) -> None:
        self._headers.delete_before(time)
        for downloader in self._downloaders.values():
            downloader.delete_before(time)

    def _collect_runs(
        self, start: pd.Timestamp, issue_time: pd.Timestamp, budget: DownloadBudget
    ) -> dict[pd.Timestamp, RunFile]:
        """Return each start's run from the first location that has it."""
        runs: dict[pd.Timestamp, RunFile] = {}
        requested: dict[str, dict[str, datetime]] = {}  # each remote location's URLs, with their starts
        last_init = issue_time - self._model.delay
        for location in self._stores:
            first_init = start - self._get_max_run_length(location)
            if is_url(location):
                requested[location] = self._download_runs(location, first_init, issue_time, set(runs), budget)
                candidates = self._list_stored_runs(location, first_init, last_init)
            else:
                candidates = self._list_local_runs(location, first_init, last_init, set(runs))
            for run in candidates:
                if runs.setdefault(run.init, run) is not run and not self._model.fallbacks:
                    cause = f"{run.paths[0]} starts when {runs[run.init].paths[0]} does, and is not used."
                    self.warnings.append(ProductWarning("A forecast run was skipped.", cause))
        self._headers.save()
        for location, inits_by_url in requested.items():
            # A run that another location supplied is not reported as missing.
            store = self._stores[location]
            other_inits = {init for init, run in runs.items() if run.paths[0] not in store}
            missing = {url: init for url, init in inits_by_url.items() if init not in other_inits}
            for error in self._downloaders[location].list_errors(missing, runs.keys(), issue_time):
                self.warnings.append(ProductWarning(f'A run of "{self._model.name}" was not downloaded.', error))
        return runs

    def _get_max_run_length(self, location: str) -> timedelta:
        if spec := self._model.source_spec:
            return spec.last_lead * HOUR
        return MAX_REMOTE_RUN_LENGTH if is_url(location) else MAX_LOCAL_RUN_LENGTH

    def _expand_location(
        self, location: str, first_init: datetime, last_init: datetime, skipped_inits: set[pd.Timestamp]
    ) -> dict[str, datetime]:
        """Map the location of each run that is still needed to its start."""
        model = self._model
        inits_by_location = expand_template(location, first_init, last_init, model.hours, model.format_location)
        if not is_template(location):
            return inits_by_location
        return {
            name: init
            for name, init in inits_by_location.items()
            if init not in skipped_inits and (not model.is_short_run(init) or last_init - init <= SHORT_RUN_LIFETIME)
        }

    def _download_runs(
        self,
        location: str,
        first_init: datetime,
        issue_time: pd.Timestamp,
        supplied_inits: set[pd.Timestamp],
        budget: DownloadBudget,
    ) -> dict[str, datetime]:
        """Update the store of a remote location, and return the URLs that it should have, with their starts."""
        last_init = issue_time - self._model.delay
        step_counts = {
            run.init: run.header.step_count
            for run in self._list_stored_runs(location, first_init, last_init, require_area=True)
        }
        # A second copy of a run that a fallback supplied would have a later available time, and change replays.
        fallback_inits = {
            run.init
            for other in self._downloaders.keys() - {location}
            for run in self._list_stored_runs(other, first_init, last_init, require_area=True)
        }
        if location in self._max_ages:
            first_init = max(first_init, issue_time - self._max_ages[location])
        skipped_inits = supplied_inits | (fallback_inits - set(step_counts))
        inits_by_url = self._expand_location(location, first_init, last_init, skipped_inits)
        self._downloaders[location].update(inits_by_url, step_counts, issue_time, budget)
        return inits_by_url

    def _list_stored_runs(
        self, location: str, first_init: datetime, last_init: datetime, require_area: bool = False
    ) -> list[RunFile]:
        """Return a location's stored runs. With `require_area`, silently omit those that must be downloaded again."""
        runs: dict[pd.Timestamp, RunFile] = {}
        for stored in self._stores[location].iter_runs():
            is_in_range = first_init <= stored.init <= last_init or not is_template(location)
            is_selected = is_in_range and stored.init.hour in self._model.hours
            if not is_selected or stored.init in runs or (require_area and not stored.matches_area):
                continue
            try:
                header = self._headers.get_header((stored.path,), stored.options)
                runs[stored.init] = self._build_run(stored.init, (stored.path,), stored.options, header)
            except InputError as error:
                if stored.matches_area and not require_area:
                    self._read_errors.append(str(error))
        return list(runs.values())

    def _list_local_runs(
        self, location: str, first_init: datetime, last_init: datetime, supplied_inits: set[pd.Timestamp]
    ) -> list[RunFile]:
        if is_single_file(location):  # each run overwrites it, so each is copied to the store for training
            path = self._settings.resolve(location)
            try:
                self._stores[location].copy_file(path, self._headers.get_header((path,), self._options).init)
            except InputError as error:
                self._read_errors.append(str(error))
            return self._list_stored_runs(location, first_init, last_init)
        runs = []
        for name, init in self._expand_location(location, first_init, last_init, supplied_inits).items():
            for paths in self._iter_run_files(location, name, init):
                directory_init = None if is_template(location) else _parse_directory_init(paths[0], location)
                if directory_init and not first_init <= directory_init <= last_init:
                    continue
                try:
                    run = self._open_local_run(location, name, paths, directory_init)
                except InputError as error:
                    self._read_errors.append(str(error))
                    continue
                if run.end > run.init and run.init.hour in self._model.hours:
                    runs.append(run)
        return runs

    def _iter_run_files(self, location: str, name: str, init: datetime) -> Iterator[tuple[Path, ...]]:
        """Yield the files of each run that `name`, which is `location` filled in for `init`, matches."""
        if not has_lead_field(location):
            yield from ((path,) for path in find_local_files(name, self._settings))
            return
        paths: list[Path] = []
        last_lead = _MAX_FIRST_LEAD
        for lead in range(MAX_LEAD_HOURS + 1):
            if lead > last_lead:
                break
            matches = find_local_files(self._model.format_location(location, init, lead), self._settings)
            if matches and matches[0] not in paths:
                paths.append(matches[0])
                last_lead = lead + _MAX_LEAD_GAP
        if paths:
            yield tuple(paths)

    def _open_local_run(
        self, location: str, name: str, paths: tuple[Path, ...], directory_init: datetime | None
    ) -> RunFile:
        """Return the run in `paths`, without any leads that are damaged or still being written."""
        try:
            header = self._headers.get_header(paths, self._options)
        except InputError as error:
            readable = tuple(path for path in paths if len(paths) > 1 and _is_readable(path, self._options))
            if not 0 < len(readable) < len(paths):
                raise
            self.warnings.append(ProductWarning("A lead of a forecast run was skipped.", str(error)))
            paths = readable
            header = self._headers.get_header(paths, self._options)
        with translate_errors(paths[0]):
            init = resolve_init(
                header,
                lambda init: self._model.format_location(location, init) == name and directory_init in (None, init),
            )
        return self._build_run(init, paths, self._options, header)

    def _build_run(
        self, init: pd.Timestamp, paths: tuple[Path, ...], options: GridOptions, header: RunHeader
    ) -> RunFile:
        model = self._model
        available = max(init + model.delay, header.stages[0].available)
        return RunFile(model.name, model.kind, init, available, paths, options, self._area, header)


def _is_readable(path: Path, options: GridOptions) -> bool:
    with suppress(InputError), open_grid(path, options):
        return True
    return False


def _parse_directory_init(path: Path, pattern: str) -> datetime | None:
    """Return the YYYYMMDDHH that names a directory which a wildcard of `pattern` matched in `path`."""
    for name in path.parts[-len(Path(pattern).parts) : -1]:
        if re.fullmatch(r"\d{10}", name) and name not in pattern:
            with suppress(ValueError):
                return datetime.strptime(name, FILENAME_TIME_FORMAT)
    return None
