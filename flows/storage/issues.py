"""Issue directories: their manifests, drafts, atomic replacement, and recovery after a killed run."""

import fnmatch
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, Literal, Self
lazy import ctypes

from pydantic import BaseModel, Field, ValidationError

from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings
from smokecal.ingest.common.files import (
    FILENAME_TIME_FORMAT,
    PARTIAL_PREFIX,
    ForeignFileError,
    compute_hash,
    contains_bytes,
    write_atomically,
)
lazy from smokecal.ingest.observations import Observations
lazy from smokecal.maps.front_page import write_front_page
lazy from smokecal.maps.outlook import AreaOutlook, OfficialOutlook, read_outlook

MANIFEST_NAME = "issue.json"
GRID_NAME = "calibrated.nc"
DRAFTS_DIRECTORY = "drafts"
LATEST_DIRECTORY = "latest"
ISSUE_DIRECTORY_PATTERN = "[0-9]" * 10
PERMANENT_FILES = ("outlook.csv", "zone_outlook.csv", "outlook.json")  # which retention never deletes
MAX_DRAFT_COUNT = 3  # a draft under review survives the next two hourly runs
MIN_NAME_SIMILARITY = 0.7  # for an area to be suggested in place of an unknown name

_REPLACED_PREFIX = ".replaced-"
_INTERNAL_DIRECTORIES = ("cache", "fits", "record", "alerts", "state", "store")
_PARTIAL_NAME = re.compile(re.escape(PARTIAL_PREFIX) + "[0-9a-f]{32}")
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class StoredState(BaseModel):
    """The base class of small JSON files in the output directory whose loss is recoverable."""

    relative_path: ClassVar[str]

    format: Literal[1] = 1

    @classmethod
    def read(cls, output_directory: Path) -> Self:
        """Return the stored state, or the default state if the file is missing or corrupt."""
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((output_directory / cls.relative_path).read_bytes())
        return cls()

    def write(self, output_directory: Path) -> None:
        """Replace the stored state atomically."""
        with write_atomically(output_directory / self.relative_path) as path:
            path.write_text(self.model_dump_json(indent=2), encoding="utf-8")


class PublishState(StoredState):
    """The progress of the copy at `[publish] url`."""

    relative_path: ClassVar[str] = "state/publish.json"

    pending: set[str] = Field(default_factory=set)  # the names of the issue directories that are not uploaded yet
    latest_hash: str = ""  # of the destination and the content of `latest/`, when that was last uploaded
    error: str = ""  # of the last attempt to upload
    pruned_before: str = ""  # the issues with earlier names have no large files at the destination
    prune_error: str = ""  # of the last attempt to delete such files


class MonitorNote(BaseModel):
    """A monitor that has withheld readings, is at full scale, or is silent."""

    site: str
    name: str
    note: str

    def __str__(self) -> str:
        label = self.name if self.name == self.site else f"{self.name} ({self.site})"
        return f"Monitor {label}: {self.note}."


class SilentMonitor(BaseModel):
    """A monitor whose last valid readings were above Good, and that has had none since."""

    site: str
    name: str
    latitude: float
    longitude: float
    category: int  # the index of the AQI category of the highest of those readings


class Manifest(BaseModel):
    """The content of `issue.json`: an issue's inputs and files. Times are UTC; field names are stored keys."""

    format: Literal[1] = 1
    issue_time: datetime
    made_at: datetime
    mode: str
    warnings: list[str]
    forecast_init: datetime | None
    newest_reading: datetime | None
    feeds: dict[str, datetime | None]  # the newest hour of each feed
    monitors: int  # the number that reported in the last 24 hours
    fit_time: datetime
    refitted: bool
    fit_warnings: list[str]  # why the scheduled fit is not the one used
    fit: dict[str, Any]
    skill: list[dict[str, Any]]
    version: str
    settings_key: str
    inputs_key: str  # a hash of the settings and data, by which a backfill skips finished issues
    maps: bool
    files: list[str]  # relative to the issue directory, without the manifest itself
    models: dict[str, datetime | None] = {}  # the start of each forecast model's newest run
    pending_runs: int = 0  # runs of the training window that are not downloaded yet
    monitor_notes: list[MonitorNote] = []  # in order of decreasing priority
    silent_monitors: list[SilentMonitor] = []
    decisions: int = 0  # `Decisions.count` when the issue was made

    @property
    def id(self) -> str:
        """The identity of this version of the issue, such as "2024080506-1a2b3c4d". Approval does not change it."""
        version_hash = compute_hash(self.made_at, self.decisions, self.inputs_key, self.settings_key, self.maps)
        return f"{self.issue_time:{FILENAME_TIME_FORMAT}}-{version_hash[:8]}"

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Return the manifest in `directory`, or None if it is missing or corrupt."""
        try:
            return cls.model_validate_json((directory / MANIFEST_NAME).read_bytes())
        except FileNotFoundError, NotADirectoryError, ValidationError:
            return None

    def write(self, directory: Path) -> None:
        """Write `issue.json` into `directory`."""
        (directory / MANIFEST_NAME).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    def list_expiring_files(self) -> list[str]:
        """Return the `files` that retention deletes. The grid is last, so its absence shows that all are deleted."""
        return sorted(set(self.files) - set(PERMANENT_FILES), key=lambda name: name == GRID_NAME)

    def format_summary(self) -> str:
        """Return two lines for the operator: the issue's mode, and the fit that it used."""
        fit = "Refitted to the readings up to" if self.refitted else "Updated without refitting, from the fit of"
        lines = [
            f"Issue {self.issue_time:%Y-%m-%d %H}Z, mode: {self.mode}. {self.monitors} monitors are reporting.",
            f"{fit} {self.fit_time:%Y-%m-%d %H}Z." if self.fit["readings"] else "Updated from the model's prior.",
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class StoredIssue:
    """A published issue or a draft on disk."""

    directory: Path
    manifest: Manifest
    is_draft: bool = False

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def file_names(self) -> list[str]:
        """The files that smokecal wrote, relative to `directory`, with the manifest last."""
        return [*self.manifest.files, MANIFEST_NAME]

    def read_outlook(self, settings: Settings) -> OfficialOutlook:
        """Return the issue's official outlook, or raise InputError if its files were deleted."""
        if (outlook := read_outlook(self.directory, settings)) is None:
            raise InputError(
                f"{self.directory} has no outlook.json. Make it again with `smokecal run --issue-time "
                f"{self.manifest.issue_time:%Y-%m-%dT%H}`."
            )
        return outlook


def find_areas(outlook: OfficialOutlook, name: str, kind: str | None = None) -> list[AreaOutlook]:
    """Return the areas with the id `name` or else with that name, ignoring case and a state suffix such as ", WA".

    A monitor is returned only if no place or zone matches. Raises InputError if nothing matches.
    """
    areas = [area for area in outlook.areas if kind in (None, area.kind)]
    query = name.strip().casefold()
    short_names = {area.name: re.sub(r", \w\w$", "", area.name).casefold() for area in areas}
    for is_monitor in (False, True):
        candidates = [area for area in areas if (area.kind == "monitor") == is_monitor]
        matches = [area for area in candidates if area.id == name] or [
            area for area in candidates if query in (area.name.casefold(), short_names[area.name])
        ]
        if matches:
            return matches
    full_names = {short_name: full_name for full_name, short_name in short_names.items()}
    similar = get_close_matches(query, full_names, n=1, cutoff=MIN_NAME_SIMILARITY)
    similar += [short_name for short_name in full_names if query and query in short_name]
    hint = f'Did you mean "{full_names[similar[0]]}"? ' if similar else ""
    raise InputError(
        f'The newest issue has no place or zone named "{name}". {hint}Use one from its outlook.csv or '
        "zone_outlook.csv, or add it to [output] places."
    )


def build_monitor_notes(observations: Observations) -> list[MonitorNote]:
    """Return the manifest's notes about monitors, in order of decreasing priority."""
    names = observations.sites["name"]
    notes = observations.get_site_notes().items()
    return [MonitorNote(site=str(site), name=str(names.get(site, site)), note=note) for site, note in notes]


def get_issue_directory(settings: Settings, output_directory: Path, issue_time: datetime) -> Path:
    """Return the directory that a run writes: under `drafts/` if `[operations] review` is set."""
    parent = output_directory / DRAFTS_DIRECTORY if settings.operations.review else output_directory
    return parent / f"{issue_time:{FILENAME_TIME_FORMAT}}"


def list_issue_directories(parent: Path) -> list[Path]:
    """Return the issue directories directly under `parent`, oldest first."""
    return [parent / name for name in list_issue_names(parent) if (parent / name / MANIFEST_NAME).exists()]


def list_issue_names(parent: Path) -> list[str]:
    """Return the entries of `parent` that are named like issues, oldest first. None is opened, so this stays cheap."""
    try:
        return sorted(fnmatch.filter(os.listdir(parent), ISSUE_DIRECTORY_PATTERN))  # noqa: PTH208
    except FileNotFoundError, NotADirectoryError:
        return []


def iter_issues(output_directory: Path, *, drafts: bool = False) -> Iterator[StoredIssue]:
    """Yield the published issues, or the drafts, that have a valid manifest; newest first."""
    parent = output_directory / DRAFTS_DIRECTORY if drafts else output_directory
    for name in reversed(list_issue_names(parent)):
        if manifest := Manifest.read(parent / name):
            yield StoredIssue(parent / name, manifest, drafts)


def find_published_issue(output_directory: Path) -> StoredIssue | None:
    """Return the newest published issue, if there is one."""
    return next(iter_issues(output_directory), None)


def find_newest_issue(output_directory: Path) -> StoredIssue | None:
    """Return the newest issue, published or draft. Of two versions of one hour, return the one made later."""
    candidates = [next(iter_issues(output_directory, drafts=True), None), find_published_issue(output_directory)]
    return max(
        filter(None, candidates), key=lambda issue: (issue.manifest.issue_time, issue.manifest.made_at), default=None
    )


def find_issue(output_directory: Path, issue_id: str) -> StoredIssue | None:
    """Return the published issue or draft with this `Manifest.id`, or None if it was replaced or deleted."""
    if match := re.fullmatch("([0-9]{10})-[0-9a-f]{8}", issue_id):
        for parent in (output_directory, output_directory / DRAFTS_DIRECTORY):
            manifest = Manifest.read(parent / match[1])
            if manifest and manifest.id == issue_id:
                return StoredIssue(parent / match[1], manifest, is_draft=parent != output_directory)
    return None


def check_issue_directories(output_directory: Path, issue_times: Iterable[datetime]) -> None:
    """Raise ForeignFileError if something else, such as a forecast run, has the name of one of these issues."""
    for issue_time in issue_times:
        _check_replaceable(output_directory / f"{issue_time:{FILENAME_TIME_FORMAT}}")


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `directory` atomically if the block succeeds.

    Files that a user added to `directory` are preserved.
    """
    staging = directory.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}")
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        _replace_directory(directory, staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish_draft(output_directory: Path, draft: StoredIssue) -> None:
    """Publish the files of `draft` unchanged, and delete it and all earlier drafts. The caller holds the lock."""
    with stage_directory(output_directory / draft.directory.name) as staging:
        for name in draft.file_names:
            link_or_copy(draft.directory / name, staging / name)
    for other in list(iter_issues(output_directory, drafts=True)):
        if other.manifest.issue_time <= draft.manifest.issue_time:
            delete_issue_files(other.directory, other.file_names)


def delete_old_drafts(output_directory: Path) -> None:
    """Delete all drafts but the MAX_DRAFT_COUNT that were made last."""
    drafts = sorted(iter_issues(output_directory, drafts=True), key=lambda draft: draft.manifest.made_at, reverse=True)
    for draft in drafts[MAX_DRAFT_COUNT:]:
        delete_issue_files(draft.directory, draft.file_names)


def update_front_page(output_directory: Path) -> None:
    """Make `index.html` show the newest published issue, even if an older one was just made again."""
    if issue := find_published_issue(output_directory):
        write_front_page(output_directory, issue.directory.name)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source` as `target`; copy it if it belongs to another user or file system."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def delete_issue_files(directory: Path, names: Iterable[str]) -> None:
    """Delete the files `names` from `directory` in order, and every directory that becomes empty."""
    for name in names:
        path = directory / name
        if path.resolve().is_relative_to(directory.resolve()):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents:
                    (directory / parent).rmdir()


def recover_interrupted_writes(output_directory: Path) -> None:
    """Undo the partial replacements and delete the temporary files of a killed run. The caller holds the lock."""
    parents = output_directory, output_directory / DRAFTS_DIRECTORY
    backups = [path for parent in parents for path in parent.glob(_REPLACED_PREFIX + ISSUE_DIRECTORY_PATTERN)]
    for backup in [*backups, *output_directory.glob(_REPLACED_PREFIX + LATEST_DIRECTORY)]:
        directory = backup.with_name(backup.name.removeprefix(_REPLACED_PREFIX))
        backup.rename(backup.with_name(PARTIAL_PREFIX + uuid.uuid4().hex) if directory.exists() else directory)
    candidates = [path for parent in parents for path in parent.glob(f"{PARTIAL_PREFIX}*")]
    for name in _INTERNAL_DIRECTORIES:
        candidates += (output_directory / name).rglob(f"{PARTIAL_PREFIX}*")
    for path in candidates:
        if not _PARTIAL_NAME.match(path.name):
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _replace_directory(directory: Path, staging: Path) -> None:
    """Swap `staging` with `directory`, or rename it if `directory` does not exist."""
    _check_replaceable(directory)
    if not directory.exists():
        staging.rename(directory)
        return
    _link_user_files(directory, staging)
    if not _exchange_directories(staging, directory):
        backup = directory.rename(directory.with_name(_REPLACED_PREFIX + directory.name))
        staging.rename(directory)
        backup.rename(staging)


def _check_replaceable(directory: Path) -> None:
    """Raise ForeignFileError unless `directory` is missing, empty, or an issue directory."""
    if not os.path.lexists(directory):
        return
    if directory.is_symlink() or not directory.is_dir():
        raise ForeignFileError(directory)
    is_empty = not any(directory.iterdir())
    if not (is_empty or Manifest.read(directory) or contains_bytes(directory / GRID_NAME, b"smokecal")):
        raise ForeignFileError(directory)


def _link_user_files(directory: Path, staging: Path) -> None:
    """Link the files that the manifest does not list into `staging`. Unlike moving them, this is safe under a kill."""
    manifest = Manifest.read(directory)
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory)
        target = staging / name
        if path.is_dir() and not path.is_symlink():
            if not any(path.iterdir()):
                target.mkdir(parents=True, exist_ok=True)
            continue
        # Without a valid manifest, only the files that are being rewritten are known to be products.
        is_product = name.as_posix() in (MANIFEST_NAME, *manifest.files) if manifest else target.exists()
        if not is_product:
            if target.exists():
                raise ForeignFileError(path)
            link_or_copy(path, target)


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically with Linux's renameat2, which Python lacks. Return False if unsupported."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
