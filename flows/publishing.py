"""Delivering a new or approved issue: the front page, `latest/`, alerts, and the copy at `[publish] url`.

Files are selected from an issue's manifest and never by listing a directory, so nothing else can be published.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date
from itertools import islice, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError
lazy import fsspec
lazy import pandas as pd
lazy from fsspec.implementations.local import LocalFileSystem

from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings
from smokecal.flows.alerts.advisory import update_alerts
from smokecal.flows.alerts.cap import update_cap_feed
from smokecal.flows.storage.issues import (
    LATEST_DIRECTORY,
    MANIFEST_NAME,
    Manifest,
    PublishState,
    StoredIssue,
    delete_issue_files,
    find_issue,
    find_published_issue,
    link_or_copy,
    list_issue_names,
    recover_interrupted_writes,
    stage_directory,
    update_front_page,
)
from smokecal.ingest.common.files import ForeignFileError, compute_hash
from smokecal.maps.front_page import FRONT_PAGE_NAMES, SIGNATURE, find_front_page, write_front_page
from smokecal.maps.outlook import OUTLOOK_JSON
lazy from smokecal.maps.local_time import get_today

# The content of each file, by its path relative to a directory, in the order in which they are made visible.
type Files = Mapping[str, Path | bytes]
type Destination = DirectoryDestination | RemoteDestination

LATEST_PATTERN = re.compile(r"outlook\.(json|schema\.json|geojson)|card\.html|maps/outlook(\.\w+)?\.pdf")
DAILY_IMAGE_PATTERN = re.compile(r"maps/daily_(\d{4}-\d\d-\d\d)\.png")
STAGING_DIRECTORY = ".smokecal-staging"
UPLOAD_ATTEMPTS = 2  # in one cycle; every later cycle tries again
MAX_PRUNED_ISSUES = 24  # in one cycle, so that a backlog does not delay the next
# An hour can be made again with new edits, so even the files in an issue directory must not be cached for long.
ISSUE_CACHE_CONTROL = "public, max-age=300"
LATEST_CACHE_CONTROL = "no-cache"
CONTENT_TYPES = {
    ".atom": "application/atom+xml",
    ".csv": "text/csv; charset=utf-8",
    ".geojson": "application/geo+json",
    ".gif": "image/gif",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".json": "application/json",
    ".kmz": "application/vnd.google-earth.kmz",
    ".nc": "application/x-netcdf",
    ".parquet": "application/vnd.apache.parquet",
    ".pdf": "application/pdf",
    ".png": "image/png",
    ".tif": "image/tiff",
    ".webp": "image/webp",
    ".xml": "application/cap+xml",
}

logger = logging.getLogger(__name__)


def deliver_issue(settings: Settings, output_directory: Path, issue_id: str) -> None:
    """Deliver the issue `issue_id`, which was just made or approved. The caller holds the lock.

    A draft reaches only the alerts' recipients. Repeating the call completes whatever failed or was interrupted.
    """
    latest_files = update_latest(settings, output_directory)
    update_alerts(settings, output_directory)  # before the upload, which can be slow
    newest = find_published_issue(output_directory)
    if settings.publish.url and latest_files and newest:
        issue = find_issue(output_directory, issue_id)
        changed = issue if issue and not issue.is_draft and _is_publishable(issue) else None
        upload_public_files(settings, output_directory, newest, latest_files, changed)


def update_latest(settings: Settings, output_directory: Path) -> Files:
    """Make the front page and `latest/` show the newest published issue, and return the content of `latest/`."""
    if (issue := find_published_issue(output_directory)) is None:
        return {}
    update_front_page(output_directory)
    if not _is_publishable(issue):
        logger.warning("Warning: %s is from an older smokecal, so it is not copied to latest/ or uploaded.", issue.id)
        return {}
    files = list_latest_files(settings, issue, update_cap_feed(settings, output_directory, issue))
    try:
        DirectoryDestination(output_directory).replace_directory(LATEST_DIRECTORY, files)
    except ForeignFileError as error:
        logger.warning("Warning: %s/ is not updated. %s", LATEST_DIRECTORY, error)
    return files


def _is_publishable(issue: StoredIssue) -> bool:
    """Return False for an issue of version 0.2 or earlier, whose files can contain private reasons and URL tokens."""
    return OUTLOOK_JSON in issue.manifest.files


def list_issue_files(issue: StoredIssue) -> Files:
    """Return the public files of an issue, with its page and then its manifest last."""
    names = sorted(issue.file_names, key=lambda name: (name == MANIFEST_NAME, name == "index.html"))
    return {name: path for name in names if (path := issue.directory / name).exists()}  # retention deletes some


def list_latest_files(settings: Settings, issue: StoredIssue, feed_files: Files) -> Files:
    """Return the content of `latest/`: products of `issue` under fixed names, `feed_files`, and a manifest of them."""
    today = get_today(pd.Timestamp(issue.manifest.issue_time), settings).date()
    files: dict[str, Path | bytes] = {}
    for name, content in list_issue_files(issue).items():
        if match := DAILY_IMAGE_PATTERN.fullmatch(name):
            files[f"day_{(date.fromisoformat(match[1]) - today).days + 1}.png"] = content
        elif LATEST_PATTERN.fullmatch(name):
            files[PurePosixPath(name).name] = content
    files |= feed_files
    manifest = issue.manifest.model_copy(update={"files": sorted(files)})
    return files | {MANIFEST_NAME: manifest.model_dump_json(indent=2).encode()}


def upload_public_files(
    settings: Settings, output_directory: Path, newest: StoredIssue, latest_files: Files, changed: StoredIssue | None
) -> None:
    """Upload the pending issues to `[publish] url`. A failure is stored for `status`, and the next call retries.

    Parameters
    ----------
    settings
        Its `[publish] url` must be set.
    output_directory
        The caller holds its lock.
    newest
        The newest published issue.
    latest_files
        The content of `latest/`.
    changed
        The issue that was just published, if any; it may be older than `newest`.
    """
    state = PublishState.read(output_directory)
    latest_hash = compute_hash(settings.publish.url, latest_files[MANIFEST_NAME])
    if latest_hash != state.latest_hash:
        state.pending.add(newest.directory.name)
    if changed:
        state.pending.add(changed.directory.name)
    if not state.pending:
        return
    state.pruned_before = min(state.pruned_before, *state.pending)  # an expired hour may have been made again
    state.write(output_directory)
    for _ in range(UPLOAD_ATTEMPTS):
        try:
            destination = _open_destination(settings, output_directory)
            for name in sorted(state.pending, reverse=True):
                directory = output_directory / name
                if manifest := Manifest.read(directory):
                    destination.replace_directory(name, list_issue_files(StoredIssue(directory, manifest)))
                if directory == newest.directory:
                    _replace_latest(destination, newest, latest_files)
                    state.latest_hash = latest_hash
                state.pending.remove(name)
        except Exception as error:  # each fsspec implementation raises different exception types
            cause = _format_error(settings, error)
            state.error = (
                f"The upload to [publish] url failed ({cause}). Nothing is lost: the next run or approval retries it."
            )
        else:
            state.error = ""
            break
    state.write(output_directory)
    if state.error:
        logger.warning("Warning: %s", state.error)


def prune_destination(settings: Settings, output_directory: Path, cutoff_name: str) -> None:
    """Delete the large files of the issues named before `cutoff_name` from `[publish] url`, oldest first.

    Only files that an issue's manifest at the destination lists are deleted, and never those of the issue that its
    `latest/` shows. A failure is stored for `status`, and the next call retries. The caller holds the lock.
    """
    state = PublishState.read(output_directory)
    names = [name for name in list_issue_names(output_directory) if state.pruned_before <= name < cutoff_name]
    if not names:
        return
    state.prune_error = ""
    try:
        destination = _open_destination(settings, output_directory)
        latest = destination.read_manifest(LATEST_DIRECTORY)
        for name, next_name in islice(pairwise([*names, cutoff_name]), MAX_PRUNED_ISSUES):
            if manifest := destination.read_manifest(name):
                if latest and manifest.issue_time == latest.issue_time:
                    break
                destination.delete_files(name, manifest.list_expiring_files())
            state.pruned_before = next_name
    except Exception as error:  # each fsspec implementation raises its own library's exceptions
        cause = _format_error(settings, error)
        state.prune_error = f"Old products were not deleted from [publish] url ({cause}). The next run retries."
        logger.warning("Warning: %s", state.prune_error)
    state.write(output_directory)


def _replace_latest(destination: Destination, issue: StoredIssue, files: Files) -> None:
    """Replace `latest/` and the front page, unless the destination already shows a later issue."""
    current = destination.read_manifest(LATEST_DIRECTORY)
    if current and current.issue_time > issue.manifest.issue_time:
        logger.warning("Warning: [publish] url keeps its newer issue, %s, as the latest.", current.id)
        return
    destination.replace_directory(LATEST_DIRECTORY, files)
    destination.replace_front_page(issue)


def _open_destination(settings: Settings, output_directory: Path) -> Destination:
    url = str(settings.publish.url)
    filesystem, root = fsspec.url_to_fs(url if "://" in url else str(settings.resolve(url)), use_listings_cache=False)
    if not isinstance(filesystem, LocalFileSystem):
        return RemoteDestination(filesystem, root)
    directory = Path(root).resolve()
    if output_directory.resolve().is_relative_to(directory):
        raise InputError(f"{directory} contains the output directory, whose store/ is not public")
    recover_interrupted_writes(directory)
    return DirectoryDestination(directory)


def _format_error(settings: Settings, error: Exception) -> str:
    """Return the type and text of `error`, without the password or query of `[publish] url`."""
    cause = f"{type(error).__name__}: {error}".rstrip(".")
    for secret in re.findall(r"://[^/:@]*:(.+)@|\?(.+)", str(settings.publish.url)):
        cause = cause.replace("".join(secret), "***")
    return cause


class DirectoryDestination:
    """A local directory, in which each subdirectory is replaced atomically."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def read_manifest(self, directory: str) -> Manifest | None:
        return Manifest.read(self._root / directory)

    def replace_directory(self, directory: str, files: Files) -> None:
        with stage_directory(self._root / directory) as staging:
            for name, content in files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    link_or_copy(content, staging / name)
                else:
                    (staging / name).write_bytes(content)

    def delete_files(self, directory: str, names: Iterable[str]) -> None:
        delete_issue_files(self._root / directory, names)

    def replace_front_page(self, issue: StoredIssue) -> None:
        write_front_page(self._root, issue.directory.name)


class RemoteDestination:
    """A directory on an fsspec file system that cannot rename directories atomically, such as a bucket.

    Files are first uploaded under STAGING_DIRECTORY, so a failed transfer changes nothing that readers see. They are
    then moved on the server, one at a time, with the files that link to others last.
    """

    def __init__(self, filesystem: fsspec.AbstractFileSystem, root: str) -> None:
        self._filesystem = filesystem
        self._root = root.rstrip("/")

    def read_manifest(self, directory: str) -> Manifest | None:
        with suppress(FileNotFoundError, ValidationError):
            return Manifest.model_validate_json(self._filesystem.cat_file(f"{self._root}/{directory}/{MANIFEST_NAME}"))
        return None

    def replace_directory(self, directory: str, files: Files) -> None:
        previous = self.read_manifest(directory)
        cache_control = LATEST_CACHE_CONTROL if directory == LATEST_DIRECTORY else ISSUE_CACHE_CONTROL
        self._upload({f"{directory}/{name}": content for name, content in files.items()}, cache_control)
        if previous:
            self.delete_files(directory, [name for name in previous.files if name not in files])

    def delete_files(self, directory: str, names: Iterable[str]) -> None:
        for name in names:
            if ".." not in PurePosixPath(name).parts:
                with suppress(FileNotFoundError):
                    self._filesystem.rm_file(f"{self._root}/{directory}/{name}")

    def replace_front_page(self, issue: StoredIssue) -> None:
        page_path = find_front_page(issue.directory.parent)
        name = next(filter(self._is_front_page_replaceable, FRONT_PAGE_NAMES), None)
        if name and page_path:
            self._upload({name: page_path}, LATEST_CACHE_CONTROL)

    def _is_front_page_replaceable(self, name: str) -> bool:
        signature = SIGNATURE.encode()
        with suppress(FileNotFoundError):
            return self._filesystem.cat_file(f"{self._root}/{name}", start=0, end=len(signature)) == signature
        return True

    def _upload(self, files: Files, cache_control: str) -> None:
        filesystem = self._filesystem
        staging = f"{self._root}/{STAGING_DIRECTORY}"
        parents = [staging, *{f"{self._root}/{name}".rpartition("/")[0] for name in files}]
        is_bucket = "s3" in filesystem.protocol or "gcs" in filesystem.protocol
        if not is_bucket:  # a bucket has no directories, and `makedirs` would create the bucket
            for parent in parents:
                filesystem.makedirs(parent, exist_ok=True)
        for index, (name, content) in enumerate(files.items()):
            content_type = CONTENT_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")
            data = content.read_bytes() if isinstance(content, Path) else content
            filesystem.pipe_file(f"{staging}/{index}", data, **self._get_header_options(content_type, cache_control))
        for index, name in enumerate(files):
            filesystem.mv(f"{staging}/{index}", f"{self._root}/{name}")

    def _get_header_options(self, content_type: str, cache_control: str) -> dict[str, Any]:
        """Return the keyword arguments by which this file system stores HTTP headers, if it does."""
        if "s3" in self._filesystem.protocol:
            return {"ContentType": content_type, "CacheControl": cache_control}
        if "gcs" in self._filesystem.protocol:
            return {"content_type": content_type, "fixed_key_metadata": {"cache_control": cache_control}}
        return {}
