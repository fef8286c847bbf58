"""The health of the service, for `smokecal status` and for notifications.

It is derived from the files in the output directory and not from Prefect's run states, so a stopped scheduler is
detected too.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from statistics import median_high
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel

from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import DAY, HOUR
from smokecal.flows.storage.issues import (
    GRID_NAME,
    MANIFEST_NAME,
    Manifest,
    MonitorNote,
    PublishState,
    StoredIssue,
    StoredState,
    find_newest_issue,
    find_published_issue,
    list_issue_names,
)
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT
lazy from smokecal.flows.alerts.tracking import AlertState
lazy from smokecal.flows.notifications import has_status_recipients, notify_status_change

DISK_WARNING_DAYS = 120  # a fire season
DISK_PROBLEM_DAYS = 2
RATE_SAMPLE_SIZE = 25  # the recent issues from which the interval between issues is estimated
MAX_PRINTED_NOTES = 20


class RunFailure(StoredState):
    """The newest run that failed and has not been superseded by a successful one."""

    relative_path: ClassVar[str] = "state/failure.json"

    issue_time: datetime = datetime.min  # the default means that there is no failure
    error: str = ""


class Age(BaseModel):
    """The time of an input or product, and its age in hours; both None if it is missing."""

    time: datetime | None
    hours: float | None

    @classmethod
    def from_time(cls, time: datetime | None, now: datetime) -> Self:
        return cls(time=time, hours=round((now - time) / HOUR, 2) if time else None)


class DiskUsage(BaseModel):
    """The free space, and how long it will last."""

    free_bytes: int
    bytes_per_day: int
    days_left: float | None  # None if retention bounds the growth before the disk is full

    def __str__(self) -> str:
        return (
            f"The disk will be full in about {self.days_left:.0f} days: {self.free_bytes / 1e9:.1f} GB is free, and "
            f"issues and runs take {self.bytes_per_day / 1e9:.2f} GB a day. "
            "Set or shorten [operations] keep_products, or free some space."
        )


class Status(BaseModel):
    """The output of `status --json`."""

    format: Literal[1] = 1
    stale: bool
    problems: dict[str, str]  # by subject: "product", "forecast", "model NAME", "monitors", "fit", "run", ...
    mode: str | None = None
    ages: dict[str, Age] = {}
    warnings: list[str] = []
    monitor_notes: list[MonitorNote] = []
    skill: list[dict[str, Any]] = []
    disk: DiskUsage | None = None

    def format_summary(self) -> str:
        """Return the status as lines of text."""
        state = "STALE" if self.stale else "Fresh"
        lines = [f"{state}, mode: {self.mode}" if self.mode else state]
        width = max(map(len, self.ages), default=0)
        for name, age in self.ages.items():
            text = f"{age.time:%Y-%m-%d %H:%M}Z  {age.hours:.1f} h old" if age.time else "none"
            lines.append(f"  {name:<{width}}  {text}")
        lines += [f"Problem: {problem}" for problem in self.problems.values()]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines += map(str, self.monitor_notes[:MAX_PRINTED_NOTES])
        if len(self.monitor_notes) > MAX_PRINTED_NOTES:
            lines.append(f"--json lists {len(self.monitor_notes) - MAX_PRINTED_NOTES} more monitors.")
        lines += format_skill(self.skill)
        return "\n".join(lines)


def format_skill(bands: Iterable[dict[str, Any]]) -> list[str]:
    """Return one sentence for each lead band of `Manifest.skill` that has category counts."""
    lines = []
    for band in bands:
        if "correct_count" not in band:
            continue
        line = (
            f"Last week at {band['lead']}: category right in {band['correct_count'] / band['count']:.0%} of "
            f"{band['count']:,} monitor-hours (persistence {band['persistence_correct_count'] / band['count']:.0%}); "
        )
        if band["event_count"]:
            line += (
                f"warnings missed in {band['missed_count']:,} of {band['event_count']:,} at 35.5 ug/m3 or more "
                f"(persistence {band['persistence_missed_count']:,}); "
            )
        else:
            line += "no warnings missed, as none was needed; "
        lines.append(f"{line}{band['false_alarm_count']:,} false alarms.")
    return lines


def read_status(settings: Settings, output_directory: Path, now: datetime) -> Status:
    """Return the status of `output_directory` at the naive UTC time `now`."""
    issue = find_newest_issue(output_directory)
    failure = RunFailure.read(output_directory)
    problems = {}
    if failure.error and (issue is None or failure.issue_time >= issue.manifest.issue_time):
        problems["run"] = f"The run for {failure.issue_time:%Y-%m-%d %H}Z failed: {failure.error}"
    if issue is None:
        return Status(stale=True, problems=problems | {"product": f"There is no product in {output_directory}."})

    manifest = issue.manifest
    times = _get_input_times(manifest)
    max_ages = _get_max_ages(settings, manifest)
    problems |= _find_overdue_inputs(times, max_ages, now)
    if manifest.fit_warnings:
        problems["fit"] = " ".join(manifest.fit_warnings)
    already_reported = {*manifest.fit_warnings, *map(str, manifest.monitor_notes)}
    warnings = [warning for warning in manifest.warnings if warning not in already_reported]

    if issue.is_draft:
        published = find_published_issue(output_directory)
        times["published"] = published.manifest.issue_time if published else None
        warnings.append(f"The draft of {manifest.issue_time:%Y-%m-%d %H}Z, {issue.id}, waits for approval.")
        if published is None or now - published.manifest.issue_time > max_ages["product"]:
            problems["review"] = "The public page is missing or out of date. Approve a draft at the desk."

    disk = estimate_disk_usage(output_directory, issue, settings.operations.keep_products)
    if disk.days_left is not None and disk.days_left < DISK_PROBLEM_DAYS:
        problems["disk"] = str(disk)
    elif disk.days_left is not None and disk.days_left < DISK_WARNING_DAYS:
        warnings.append(str(disk))

    delivery_problems, delivery_warnings = _check_delivery(settings, output_directory)
    problems |= delivery_problems
    return Status(
        stale=bool(problems),
        problems=problems,
        mode=manifest.mode,
        ages={name: Age.from_time(time, now) for name, time in times.items()},
        warnings=[*warnings, *delivery_warnings],
        monitor_notes=manifest.monitor_notes,
        skill=manifest.skill,
        disk=disk,
    )


def estimate_disk_usage(output_directory: Path, issue: StoredIssue, retention: timedelta | None) -> DiskUsage:
    """Extrapolate the size of the newest `issue` at the median interval between issues, by default one hour."""
    issue_time = issue.manifest.issue_time
    product_paths = [issue.directory / name for name in issue.manifest.files]
    issue_bytes = _sum_sizes([*product_paths, *output_directory.glob(f"record/{issue.directory.name}.*")])
    run_bytes_per_day = _sum_sizes(output_directory.glob(f"store/runs/*/{issue_time - DAY:%Y%m%d}*"))
    names = list_issue_names(output_directory)
    recent_names = [name for name in names[-RATE_SAMPLE_SIZE:] if (output_directory / name / MANIFEST_NAME).exists()]
    times = [datetime.strptime(name, FILENAME_TIME_FORMAT) for name in recent_names]
    interval_hours = [(end - start) / HOUR for start, end in pairwise(times)]
    issues_per_day = DAY / HOUR / median_high(interval_hours or [1])
    bytes_per_day = max(round(issue_bytes * issues_per_day) + run_bytes_per_day, 1)
    free_bytes = shutil.disk_usage(output_directory).free
    days_left: float | None = round(free_bytes / bytes_per_day, 1)
    if retention is not None:
        cutoff_name = f"{issue_time - retention:{FILENAME_TIME_FORMAT}}"
        retained_directories = (output_directory / name for name in names if name >= cutoff_name)
        manifests = (Manifest.read(path) for path in retained_directories if (path / GRID_NAME).exists())
        oldest = next(filter(None, manifests), issue.manifest)
        growth_period = retention - (issue_time - oldest.issue_time)
        # Staging directories and caches need some space even after growth stops.
        if free_bytes / bytes_per_day > max(growth_period / DAY, 0) + DISK_PROBLEM_DAYS:
            days_left = None
    return DiskUsage(free_bytes=free_bytes, bytes_per_day=bytes_per_day, days_left=days_left)


@contextmanager
def report_outcome(settings: Settings, output_directory: Path, issue_time: datetime) -> Iterator[None]:
    """Record whether the cycle in the block fails, and notify the recipients if that changes the status."""
    try:
        with record_failure(output_directory, issue_time):
            yield
    except Exception as error:
        if is_latest(output_directory, issue_time):
            body = f"The run for {issue_time:%Y-%m-%d %H}Z failed: {type(error).__name__}: {error}"
            notify_status_change(settings, output_directory, {"run"}, body)
        raise
    if has_status_recipients(settings) and is_latest(output_directory, issue_time):
        status = read_status(settings, output_directory, issue_time)
        notify_status_change(settings, output_directory, set(status.problems), status.format_summary())


@contextmanager
def record_failure(output_directory: Path, issue_time: datetime) -> Iterator[None]:
    """Store an exception from the block for `read_status`, until a run for this hour or a later one succeeds."""
    try:
        yield
    except Exception as error:
        if RunFailure.read(output_directory).issue_time <= issue_time:
            with suppress(OSError):
                RunFailure(issue_time=issue_time, error=f"{type(error).__name__}: {error}").write(output_directory)
        raise
    if RunFailure.read(output_directory).issue_time <= issue_time:
        (output_directory / RunFailure.relative_path).unlink(missing_ok=True)


def is_latest(output_directory: Path, issue_time: datetime) -> bool:
    """Return whether no later hour was made or attempted, so that this one represents the state of the service."""
    newest = find_newest_issue(output_directory)
    if newest and newest.manifest.issue_time > issue_time:
        return False
    return RunFailure.read(output_directory).issue_time <= issue_time


def _get_input_times(manifest: Manifest) -> dict[str, datetime | None]:
    return {
        "product": manifest.issue_time,
        "forecast": manifest.forecast_init,
        **{f"model {name}": time for name, time in manifest.models.items()},
        "monitors": manifest.newest_reading,
        "fit": manifest.fit_time if manifest.fit["readings"] else None,
        **{f"feed {name}": time for name, time in manifest.feeds.items()},
    }


def _get_max_ages(settings: Settings, manifest: Manifest) -> dict[str, timedelta]:
    """Return, for each checked input, its greatest age in normal operation plus `stale_after`."""
    operations = settings.operations
    normal_ages = {
        "product": timedelta(0),
        "monitors": min(feed.delay for feed in settings.monitors) + HOUR,
        "fit": settings.model.refit_every,
    }
    model_ages = {
        model.name: model.delay + (model.run_interval or operations.forecast_every) for model in settings.forecasts
    }
    if model_ages:
        normal_ages["forecast"] = max(model_ages.values())
    if len(model_ages) > 1:  # a single model is already reported as "forecast"
        normal_ages |= {f"model {name}": age for name, age in model_ages.items() if name in manifest.models}
    return {name: age + operations.stale_after for name, age in normal_ages.items()}


def _find_overdue_inputs(
    times: dict[str, datetime | None], max_ages: dict[str, timedelta], now: datetime
) -> dict[str, str]:
    """Return a message for each input in `max_ages` that is missing or too old, by name."""
    problems = {}
    for name, max_age in max_ages.items():
        time = times[name]
        if time is None:
            problems[name] = f"The newest product was made with no {name}."
        elif now - time > max_age:
            problems[name] = f"The age of the {name} is {(now - time) / HOUR:.1f} h; the limit is {max_age / HOUR:g} h."
    return problems


def _check_delivery(settings: Settings, output_directory: Path) -> tuple[dict[str, str], list[str]]:
    """Return the problems, by subject, and the warnings of the alerts and of the upload."""
    problems = {}
    warnings: list[str] = []
    if settings.alerts:
        alert_state = AlertState.read(output_directory)
        if errors := [*alert_state.unknown, *alert_state.send_errors]:
            problems["alerts"] = " ".join(errors)
        warnings += dict.fromkeys(
            f"The alert for {alert.name} stays active because there are no data from the {alert.missing_input}. "
            "A forecaster's category for the area overrides this."
            for alert in alert_state.alerts.values()
            if alert.missing_input
        )
    if settings.publish.url:
        publish_state = PublishState.read(output_directory)
        if publish_state.error:
            problems["publish"] = publish_state.error
        if publish_state.prune_error and settings.operations.keep_products:
            warnings.append(publish_state.prune_error)
        if publish_state.pending:
            warnings.append(f"Issues that are not yet at [publish] url: {len(publish_state.pending)}.")
    return problems, warnings


def _sum_sizes(paths: Iterable[Path]) -> int:
    total_bytes = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total_bytes += path.stat().st_size
    return total_bytes
