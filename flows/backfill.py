"""The `backfill` command: replay past issues and write the season. An interrupted run resumes where it stopped."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import pandas as pd

from smokecal.configs.errors import InputError, log_warnings
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR, check_issue_time
from smokecal.flows import cycle
from smokecal.flows.fitting import FitStore, get_fit_time, get_issue_span
from smokecal.flows.inputs import Inputs, Snapshot
from smokecal.flows.publishing import update_latest
from smokecal.flows.season import (
    HourlyChunk,
    SeasonTasks,
    Stage,
    check_period,
    get_ingest_period,
    is_season_current,
    plan_season,
    run_stages,
    write_season,
)
from smokecal.flows.season_days import get_smoke_definition
from smokecal.flows.steps import Progress, StepRunner, call_directly
from smokecal.flows.storage import record
from smokecal.flows.storage.decisions import Decisions
from smokecal.flows.storage.directory import lock_output_directory, resolve_output_directory
from smokecal.flows.storage.issues import (
    DRAFTS_DIRECTORY,
    Manifest,
    check_issue_directories,
    recover_interrupted_writes,
)
from smokecal.ingest.common.executors import create_executor
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT, reserve_output_files
from smokecal.maps.geography.places import load_study_places
from smokecal.maps.writers.season import EXPOSURE_FILENAME, SEASON_FILENAME

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackfillTasks(SeasonTasks):
    """Tasks for one issue time each, from fresh inputs as in an hourly run. Each returns false if it had no work."""

    maps: bool

    def fit_model(self, issue_time: pd.Timestamp) -> bool:
        return FitStore(self.load_inputs(issue_time)).get_serving_fit(issue_time).refitted

    def record_site_forecasts(self, issue_time: pd.Timestamp) -> bool:
        inputs = self.load_inputs(issue_time)
        if self._is_issue_current(inputs, issue_time):
            return False
        snapshot = self._read_snapshot(inputs, issue_time)
        update = cycle.update_model(snapshot, FitStore(inputs).get_serving_fit(issue_time))
        record.write_record(self.output_directory, snapshot.history, update.at_monitors)
        return True

    def write_issue(self, issue_time: pd.Timestamp) -> bool:
        inputs = self.load_inputs(issue_time)
        if self._is_issue_current(inputs, issue_time):
            return False
        decisions = Decisions.read(self.output_directory, issue_time)
        snapshot = self._read_snapshot(inputs, issue_time)
        manifest = cycle.make_issue(inputs, snapshot, decisions, self.lease, maps=self.maps)
        for warning in manifest.warnings:
            logger.warning("Warning for %s: %s", f"{issue_time:%Y-%m-%d %H}Z", warning)
        return True

    def _read_snapshot(self, inputs: Inputs, issue_time: pd.Timestamp) -> Snapshot:
        return inputs.load_snapshot(issue_time, get_issue_span(issue_time, self.settings))

    def _is_issue_current(self, inputs: Inputs, issue_time: pd.Timestamp) -> bool:
        directory = self.output_directory / f"{issue_time:{FILENAME_TIME_FORMAT}}"
        manifest = Manifest.read(directory)
        return (
            manifest is not None
            and manifest.maps >= self.maps
            and manifest.decisions == Decisions.read(self.output_directory, issue_time).count
            and all((directory / name).exists() for name in manifest.files)
            and manifest.inputs_key == inputs.compute_key(issue_time, get_issue_span(issue_time, self.settings))
        )


def run_backfill(
    settings: Settings,
    output_directory: Path,
    start: pd.Timestamp,
    end: pd.Timestamp,
    every: timedelta,
    *,
    maps: bool = True,
    workers: int = 1,
    step: StepRunner = call_directly,
    report: Callable[[Progress], None] = Progress.log,
) -> Path:
    """Write the issues from `start` to `end`, inclusive, and the season between them; return the path of `season.nc`.

    Parameters
    ----------
    settings
        The configuration.
    output_directory
        Receives the issues and the season. It is locked until the backfill ends.
    start, end
        The first and last issue times, whole hours in naive UTC.
    every
        The time between issues, a whole number of hours.
    maps
        Whether to draw each issue's images and page.
    workers
        The number of processes, unless `[dask] scheduler` is set.
    step
        Runs each step, directly or as a Prefect task.
    report
        Called after each task.
    """
    check_issue_time(start)
    check_issue_time(end)
    check_period(start, end, "%Y-%m-%d %HZ")
    if every < HOUR or every % HOUR:
        raise InputError(f"--every must be a whole number of hours, such as 6h or 1d, not {every / HOUR:g} hours.")
    get_smoke_definition(settings)  # reject an invalid one before the slow work
    settings = _disable_review(settings, output_directory)
    issue_times = pd.date_range(start, end, freq=every)
    hours = pd.date_range(min(start + HOUR, end), end, freq="h")
    check_issue_directories(output_directory, issue_times)
    with (
        reserve_output_files(output_directory, (SEASON_FILENAME, EXPOSURE_FILENAME)),
        create_executor(settings.dask.scheduler, workers) as map_tasks,
        lock_output_directory(output_directory, settings.operations.timeout) as lease,
    ):
        recover_interrupted_writes(output_directory)
        tasks = BackfillTasks(settings, output_directory, lease, maps)
        inputs = tasks.load_inputs()
        log_warnings(step(cycle.ingest_period, inputs, *get_ingest_period(hours, settings)))
        plan = plan_season(inputs, hours, load_study_places(settings, output_directory))
        chunks = [] if is_season_current(inputs, plan) else plan.chunks
        is_parallel = workers > 1 or settings.dask.scheduler is not None
        step(run_stages, _build_stages(tasks, list(issue_times), chunks, is_parallel), map_tasks, inputs, lease, report)
        recover_interrupted_writes(output_directory)  # of any worker that died
        if chunks:
            step(write_season, tasks, plan, map_tasks)
    return output_directory / SEASON_FILENAME


def _disable_review(settings: Settings, output_directory: Path) -> Settings:
    """Return settings without review. A replay is never approved, so it must not share a reviewed directory."""
    is_service_directory = output_directory == resolve_output_directory(settings, None)
    if settings.operations.review and (is_service_directory or (output_directory / DRAFTS_DIRECTORY).exists()):
        raise InputError(
            f"A backfill would publish in {output_directory} without review. Give it a separate directory as --out."
        )
    return settings.model_copy(update={"operations": settings.operations.model_copy(update={"review": False})})


def _build_stages(
    tasks: BackfillTasks, issue_times: list[pd.Timestamp], chunks: list[HourlyChunk], is_parallel: bool
) -> list[Stage]:
    """Return the stages in order. All fits precede the issues, because a failed fit is replaced by an earlier one."""
    fit_times = sorted(
        {get_fit_time(time, tasks.settings) for time in issue_times} | {chunk.fit_time for chunk in chunks}
    )
    update_page = partial(update_latest, tasks.settings, tasks.output_directory)
    issue_cost = 5 if tasks.maps else 1
    stages = [
        Stage("fit", tasks.fit_model, fit_times, fit_times, cost=1),
        Stage("issue", tasks.write_issue, issue_times, issue_times, cost=issue_cost, on_completion=update_page),
        Stage("season", tasks.estimate_chunk, chunks, [chunk.hours[0] for chunk in chunks], cost=2),
    ]
    if is_parallel:
        # An issue scores the site forecasts of earlier issues, which must therefore be complete.
        stages.insert(1, Stage("site forecast", tasks.record_site_forecasts, issue_times, issue_times, cost=0.2))
    return stages
