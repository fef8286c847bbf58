"""The Prefect flows, which run each step of a job as a task, and the hourly schedule of `smokecal serve`."""

import faulthandler
import logging
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, cast
from uuid import UUID

import httpx
import pandas as pd
from prefect import Flow, Task, flow, get_client, get_run_logger, runtime, serve
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, TaskRun
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.states import Completed, State
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.annotations import quote

from smokecal.configs.loading import load_settings
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR, get_current_time
from smokecal.flows.backfill import run_backfill
from smokecal.flows.cycle import run_cycle
from smokecal.flows.fitting import get_issue_span
from smokecal.flows.notifications import notify_status_change
from smokecal.flows.status import format_skill
from smokecal.flows.steps import Progress, StepRunner, call_directly
from smokecal.flows.storage.directory import LockTimeoutError, lock_output_directory, resolve_output_directory
from smokecal.flows.storage.issues import Manifest
from smokecal.ingest.common.files import compute_hash
from smokecal.ingest.forecasts.archive import ForecastArchive

# The steps that depend on a network or a shared disk. The others are deterministic, and would fail again.
RETRIED_STEPS = ("ingest_inputs", "ingest_period", "publish_issue")
RETRY_DELAYS_SECONDS = [10.0, 60.0]
# The output directory's lock serializes runs. With a limit of 1, an orphaned run would block every later one.
MAX_CONCURRENT_RUNS = 3
FLOW_RUN_RETENTION = timedelta(days=30)
MAX_DELETED_FLOW_RUNS = 50  # per hourly run
PREFETCH_MARGIN = timedelta(minutes=10)  # before the next issue is due
PREFETCH_PAUSE_SECONDS = 0.2  # lets a waiting run or approval acquire the lock

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskRunner:
    """A `StepRunner` that runs each function as a Prefect task of the same name.

    Attributes
    ----------
    label
        Appended to the name of each task run, such as the issue time.
    timeout
        The limit for each step. Exceeding it ends the whole process.
    """

    label: str
    timeout: timedelta | None = None

    def __call__[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        name = function.__name__
        retries: dict[str, Any] = {"retries": len(RETRY_DELAYS_SECONDS), "retry_delay_seconds": RETRY_DELAYS_SECONDS}
        task = Task(
            function,
            name=name,
            task_run_name=f"{name} {self.label}",
            cache_policy=NO_CACHE,
            persist_result=False,
            retry_condition_fn=_is_transient_failure,
            **(retries if name in RETRIED_STEPS else {}),
        )
        if self.timeout:
            # Unlike Prefect's timeout, this fires while compiled code holds the interpreter, and logs the stack.
            faulthandler.dump_traceback_later(self.timeout.total_seconds(), exit=True, file=sys.__stderr__ or 2)
        try:
            # `quote` stops Prefect from traversing and copying the arrays in the arguments.
            return task(*map(quote, args), **{key: quote(value) for key, value in kwargs.items()})
        finally:
            faulthandler.cancel_dump_traceback_later()


def _is_transient_failure(task: Task, task_run: TaskRun, state: State) -> bool:
    return isinstance(state.data, OSError) and not isinstance(state.data, LockTimeoutError | PermissionError)


def _notify_failure(flow: Flow, flow_run: FlowRun, state: State) -> None:
    out = flow_run.parameters.get("out")
    settings = load_settings(Path(flow_run.parameters["config"]))
    output_directory = resolve_output_directory(settings, Path(out) if out else None)
    notify_status_change(settings, output_directory, {"run"}, f"{flow.name}: {state.message}")


@flow(name="smokecal-run", persist_result=False, on_failure=[_notify_failure])
def run_flow(config: Path, issue_time: datetime, out: Path | None = None, maps: bool = True) -> Manifest:
    """Make the issue for `issue_time`, as `smokecal run` does, and return its manifest."""
    settings = load_settings(config)
    step = TaskRunner(f"{issue_time:%Y-%m-%d %H}Z")
    return _run_reported_cycle(settings, resolve_output_directory(settings, out), pd.Timestamp(issue_time), maps, step)


@flow(name="smokecal-hourly", persist_result=False, on_failure=[_notify_failure], on_crashed=[_notify_failure])
def hourly_flow(config: Path, out: Path | None = None, maps: bool = True) -> State:
    """Make the issue that is due at this run's scheduled time. A step's timeout terminates the whole process."""
    settings = load_settings(config)
    operations = settings.operations
    output_directory = resolve_output_directory(settings, out)
    scheduled_time = pd.Timestamp(runtime.flow_run.scheduled_start_time).tz_convert("UTC").tz_localize(None)
    issue_time = get_due_issue_time(scheduled_time, operations.minute)
    if issue_time < get_due_issue_time(get_current_time(), operations.minute):
        return Completed(name="Skipped", message="A later hour is already due.")
    logging.getLogger("smokecal").setLevel(logging.INFO)
    step = TaskRunner(f"{issue_time:%Y-%m-%d %H}Z", operations.timeout)
    manifest = _run_reported_cycle(settings, output_directory, issue_time, maps, step)
    for warning in manifest.warnings:
        get_run_logger().warning("%s", warning)
    if deployment_id := runtime.deployment.id:
        step(delete_old_flow_runs, UUID(deployment_id))
    prefetch_training_window(settings, output_directory, manifest, step)
    return Completed(message=manifest.format_summary())


@flow(name="smokecal-backfill", persist_result=False, on_failure=[_notify_failure])
def backfill_flow(
    config: Path,
    start: datetime,
    end: datetime,
    every: timedelta,
    out: Path | None = None,
    maps: bool = True,
    workers: int = 1,
) -> Path:
    """Replay the issues from `start` to `end`, as `smokecal backfill` does, and return the path of `season.nc`."""
    settings = load_settings(config)
    artifact_id = cast(UUID, create_progress_artifact(0, description="Starting"))

    def report_progress(progress: Progress) -> None:
        progress.log()
        update_progress_artifact(artifact_id, 100 * progress.fraction, description=progress.format_summary())

    return run_backfill(
        settings,
        resolve_output_directory(settings, out),
        pd.Timestamp(start),
        pd.Timestamp(end),
        every,
        maps=maps,
        workers=workers,
        step=TaskRunner(f"{start:%Y-%m-%d} to {end:%Y-%m-%d}"),
        report=report_progress,
    )


def serve_hourly(config: Path, output_directory: Path, minute: int, *, maps: bool = True) -> None:
    """Make the issue that is due now, and then one every hour, until interrupted. It needs a Prefect server.

    Parameters
    ----------
    config
        The absolute path of the configuration file, which each run reads again.
    output_directory
        An absolute path.
    minute
        The minute of each hour at which a run starts.
    maps
        Whether to write the page, the images and the GIS files besides the data files.
    """
    deployment = RunnerDeployment.from_flow(
        hourly_flow,
        name=f"smokecal-{compute_hash(output_directory)[:8]}",
        description="The hourly calibrated smoke forecast.",
        schedule=Cron(f"{minute} * * * *", timezone="UTC"),
        parameters={"config": str(config), "out": str(output_directory), "maps": maps},
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(deployment.apply())  # type: ignore[arg-type]
    logger.info("Writing to %s now, and at minute %d of every hour. Ctrl-C stops.", output_directory, minute)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_remove_traceback)
    serve(deployment, limit=MAX_CONCURRENT_RUNS, print_starting_message=False)


def get_due_issue_time(time: pd.Timestamp, minute: int) -> pd.Timestamp:
    """Return the newest issue time that is due at `time`, if issues are made `minute` minutes past the hour."""
    return (time - timedelta(minutes=minute)).floor("h")


def prefetch_training_window(
    settings: Settings, output_directory: Path, manifest: Manifest, step: StepRunner = call_directly
) -> int:
    """Download the training window's missing runs until the next issue is nearly due. Return how many remain."""
    issue_time = pd.Timestamp(manifest.issue_time)
    pending_count = manifest.pending_runs
    deadline = issue_time + HOUR + timedelta(minutes=settings.operations.minute) - PREFETCH_MARGIN
    while pending_count and get_current_time() < deadline:
        logger.info("Filling the training window: %d older runs to go", pending_count)
        time.sleep(PREFETCH_PAUSE_SECONDS)
        previous_count = pending_count
        try:
            pending_count = step(fetch_older_runs, settings, output_directory, issue_time)
        except OSError as error:  # the issue is already published, and the next hour retries
            logger.warning("Warning: the training window could not be filled: %s", error)
        if pending_count >= previous_count:
            break
    return pending_count


def fetch_older_runs(settings: Settings, output_directory: Path, issue_time: pd.Timestamp) -> int:
    """Download one batch of the training window's missing runs, and return how many remain."""
    with lock_output_directory(output_directory, settings.operations.timeout):
        archive = ForecastArchive(settings, output_directory)
        archive.list_runs(issue_time - get_issue_span(issue_time, settings) + HOUR, issue_time, limit_downloads=True)
        return archive.pending_run_count


def delete_old_flow_runs(deployment_id: UUID) -> None:
    """Delete the runs of one deployment that are older than FLOW_RUN_RETENTION, and their artifacts."""
    run_filter = filters.FlowRunFilter(
        deployment_id=filters.FlowRunFilterDeploymentId(any_=[deployment_id]),
        end_time=filters.FlowRunFilterEndTime(before_=get_current_time().tz_localize(UTC) - FLOW_RUN_RETENTION),
    )
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:  # the next run retries
        for run in client.read_flow_runs(flow_run_filter=run_filter, limit=MAX_DELETED_FLOW_RUNS):
            artifact_filter = filters.ArtifactFilter(flow_run_id=filters.ArtifactFilterFlowRunId(any_=[run.id]))
            for artifact in client.read_artifacts(artifact_filter=artifact_filter):
                client.delete_artifact(artifact.id)
            client.delete_flow_run(run.id)


def _remove_traceback(record: logging.LogRecord) -> bool:
    """Replace the traceback that Prefect logs for each lost connection by one line. Flow runs are not affected."""
    if record.exc_info and record.name.startswith("prefect"):
        record.msg = f"{record.getMessage()} ({record.exc_info[1]!r})"
        record.args = None
        record.exc_info = None
    return True


def _run_reported_cycle(
    settings: Settings, output_directory: Path, issue_time: pd.Timestamp, maps: bool, step: TaskRunner
) -> Manifest:
    manifest = run_cycle(settings, output_directory, issue_time, maps=maps, step=step)
    create_markdown_artifact(_format_artifact(manifest), key="smokecal-issue", description=f"Mode: {manifest.mode}")
    return manifest


def _format_artifact(manifest: Manifest) -> str:
    """Return an issue's inputs, warnings and recent skill as Markdown."""
    inputs = {"forecast run": manifest.forecast_init, **manifest.feeds, "fit": manifest.fit_time}
    lines = [manifest.format_summary(), "", "## Inputs", "| Input | Newest (UTC) |", "|---|---|"]
    lines += [f"| {_escape_markdown(name)} | {time or 'none'} |" for name, time in inputs.items()]
    lines += ["", "## Warnings", *([f"- {_escape_markdown(warning)}" for warning in manifest.warnings] or ["None."])]
    lines += ["", "## Recent skill", *(f"- {line}" for line in format_skill(manifest.skill))]
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!#~])", r"\\\1", " ".join(text.split()))
