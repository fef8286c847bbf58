"""One hourly cycle. Each step is a plain function, which `orchestration` can run as a Prefect task."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.spatial.base import Analysis
from smokecal.configs.errors import InputError, ProductWarning
from smokecal.configs.feeds import is_url
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import check_issue_time
from smokecal.flows.alerts.tracking import find_silent_monitors
from smokecal.flows.attribution import write_attribution
from smokecal.flows.fitting import FitStore, ServingFit, get_issue_span
from smokecal.flows.inputs import Inputs, Snapshot, UsableRuns, compute_settings_key, find_latest_reading_time
from smokecal.flows.prediction import (
    MODEL_RAW_PREFIX,
    PointSampler,
    build_grid_graph,
    get_forecast_times,
    predict_monitors,
)
from smokecal.flows.provenance import build_provenance, find_newest_inits
from smokecal.flows.publishing import deliver_issue
from smokecal.flows.retention import apply_retention
from smokecal.flows.status import is_latest, report_outcome
from smokecal.flows.steps import StepRunner, call_directly
from smokecal.flows.storage.decisions import Decisions
from smokecal.flows.storage.directory import Lease, lock_output_directory
from smokecal.flows.storage.issues import (
    Manifest,
    build_monitor_notes,
    check_issue_directories,
    find_newest_issue,
    get_issue_directory,
    recover_interrupted_writes,
    stage_directory,
)
from smokecal.flows.storage.record import compute_recent_skill, write_record
from smokecal.ingest.fires import FireFeeds, FireObservations
from smokecal.maps.aqi import AQI_TABLES
from smokecal.maps.geography import check_geography
from smokecal.maps.issue import Issue, Plume
from smokecal.maps.local_time import get_hindcast_hours
from smokecal.maps.products import write_products

HINDCAST_WINDOW = pd.Timedelta(hours=48)  # of readings that the hindcast smooths
MIN_NAME_SIMILARITY = 0.7  # for a file name to be reported as a misspelling


@dataclass(frozen=True)
class Update:
    """The state of the model at an issue time.

    Attributes
    ----------
    snapshot
        The inputs.
    fit
        The serving fit.
    analysis
        The fit after it has assimilated the readings up to the issue time.
    at_monitors
        Its prediction on (time, site), from lead 0 to the horizon.
    """

    snapshot: Snapshot
    fit: ServingFit
    analysis: Analysis
    at_monitors: xr.Dataset


def run_cycle(
    settings: Settings,
    output_directory: Path,
    issue_time: pd.Timestamp,
    *,
    maps: bool = True,
    step: StepRunner = call_directly,
) -> Manifest:
    """Compute and deliver the issue for one hour, and return its manifest.

    Parameters
    ----------
    settings
        The configuration.
    output_directory
        The directory of the stores, the caches and the issues. It is locked during the cycle.
    issue_time
        The data cut-off, a whole hour in naive UTC.
    maps
        Whether to write the page, the images and the GIS files besides the data files.
    step
        Calls each step.
    """
    check_issue_time(issue_time)
    check_issue_directories(output_directory, [issue_time])
    with (
        report_outcome(settings, output_directory, issue_time),
        lock_output_directory(output_directory, settings.operations.timeout) as lease,
    ):
        recover_interrupted_writes(output_directory)
        decisions = Decisions.read(output_directory, issue_time)
        issue_settings = decisions.apply_exclusions(settings)
        inputs = Inputs(issue_settings, output_directory, limit_downloads=True, use_service_store=False)
        snapshot = step(ingest_inputs, inputs, issue_time)
        manifest = make_issue(
            inputs, snapshot, decisions, lease, maps=maps, step=step, scheduler=settings.dask.scheduler
        )
        step(deliver_issue, settings, output_directory, manifest.id)
        step(clean_up, inputs, snapshot, manifest)
    return manifest


def make_issue(
    inputs: Inputs,
    snapshot: Snapshot,
    decisions: Decisions,
    lease: Lease,
    *,
    maps: bool,
    step: StepRunner = call_directly,
    scheduler: str | None = None,
) -> Manifest:
    """Fit, update, predict and publish, and return the manifest. A backfill repeats this part of a cycle.

    The caller must have locked the output directory. The grid is computed on the dask cluster at `scheduler` or, if
    that is None, on this process's threads.
    """
    lease.renew()
    fit = step(fit_model, inputs, snapshot)
    lease.renew()
    fires = FireFeeds(inputs.settings, inputs.output_directory).load_recent(snapshot.issue_time)
    update = step(update_model, snapshot.add_warnings(fires.warnings), fit)
    issue, warnings = step(predict_issue, inputs, update)
    lease.renew()
    return step(publish_issue, inputs, update, _add_fires(issue, fires), warnings, decisions, lease, maps, scheduler)


def ingest_inputs(inputs: Inputs, issue_time: pd.Timestamp) -> Snapshot:
    """Download and load the inputs of one issue. Raises InputError for a faulty setup, before any slow work."""
    span = get_issue_span(issue_time, inputs.settings)
    warnings = _refresh_and_check(inputs, issue_time - span, issue_time)
    return inputs.load_snapshot(issue_time, span).add_warnings(warnings)


def ingest_period(inputs: Inputs, first_time: pd.Timestamp, last_time: pd.Timestamp) -> list[ProductWarning]:
    """Download the inputs of the issues from `first_time` to `last_time`, and return warnings for the operator."""
    start = first_time - get_issue_span(first_time, inputs.settings)
    return [*_refresh_and_check(inputs, start, last_time), *inputs.fetch_runs(start, last_time)]


def fit_model(inputs: Inputs, snapshot: Snapshot) -> ServingFit:
    """Return the fit that serves the issue, loaded or newly fitted."""
    return FitStore(inputs).get_serving_fit(snapshot.issue_time, has_pending_runs=snapshot.pending_run_count > 0)


def update_model(snapshot: Snapshot, fit: ServingFit) -> Update:
    """Assimilate the readings up to the issue time, and predict at the monitors."""
    analysis = fit.model.update(snapshot.history)
    times = get_forecast_times(snapshot.runs, snapshot.issue_time)
    return Update(snapshot, fit, analysis, predict_monitors(analysis, snapshot.history.sites, times))


def predict_issue(inputs: Inputs, update: Update) -> tuple[Issue, list[ProductWarning]]:
    """Return the issue, with the lazy graph of its forecast and hindcast, and its public warnings."""
    settings = inputs.settings
    snapshot = update.snapshot
    history = snapshot.history
    issue_time = snapshot.issue_time
    times = get_forecast_times(snapshot.runs, issue_time)
    hindcast_times = get_hindcast_hours(issue_time, settings)
    region = snapshot.runs.plan_region(snapshot.grid, hindcast_times.union(times))
    periods = [(update.analysis, times)]
    if len(hindcast_times):
        recent = replace(history.select_window(issue_time, HINDCAST_WINDOW), sites=history.sites)
        periods.append((update.fit.model.hindcast(recent, start=hindcast_times[0]), hindcast_times))
    models = list(snapshot.runs.models)
    grid, *hindcasts = build_grid_graph(periods, region, issue_time)
    raw_forecasts = {model: grid.get(MODEL_RAW_PREFIX + model, grid["pm25_raw"]) for model in models}

    provenance, warnings = build_provenance(
        settings,
        history,
        snapshot.runs,
        update.fit,
        monitor_notes=snapshot.observations.format_notes(),
        monitor_formats=snapshot.formats,
    )
    breakpoints = AQI_TABLES[settings.output.aqi_table].breakpoints
    issue = Issue(
        issue_time=issue_time,
        grid=grid[["log_quantile", "pm25_raw"]],
        hindcast=hindcasts[0][["log_quantile", "pm25_raw"]] if hindcasts else None,
        raw_forecasts=raw_forecasts,
        at_monitors=update.at_monitors,
        observations=snapshot.observations,
        draw=PointSampler(update.analysis, region, times),
        provenance=provenance,
        skill=compute_recent_skill(inputs.output_directory, history, breakpoints),
    )
    return issue, warnings


def publish_issue(
    inputs: Inputs,
    update: Update,
    issue: Issue,
    warnings: list[ProductWarning],
    decisions: Decisions,
    lease: Lease,
    maps: bool,
    scheduler: str | None = None,
) -> Manifest:
    """Write the products, with the forecaster's edits, and the manifest, and move them into place atomically."""
    settings = inputs.settings
    output_directory = inputs.output_directory
    snapshot = update.snapshot
    issue = replace(issue, edits=decisions.edits, note=decisions.note)
    last_day = snapshot.history.select_window(issue.issue_time, pd.Timedelta(days=1))
    with stage_directory(get_issue_directory(settings, output_directory, issue.issue_time)) as directory:
        outlook = write_products(
            issue, settings, directory, maps=maps, output_directory=output_directory, scheduler=scheduler
        )
        write_attribution(update.analysis, snapshot, issue.times, outlook, settings, directory, output_directory)
        manifest = Manifest(
            issue_time=issue.issue_time,
            made_at=issue.provenance.made_at,
            mode=issue.provenance.mode,
            warnings=[str(warning) for warning in (*warnings, *snapshot.warnings, *decisions.warnings)],
            forecast_init=issue.provenance.forecast_init,
            newest_reading=find_latest_reading_time(snapshot.history),
            feeds=snapshot.feed_times,
            monitors=len(last_day.drop_empty_sites().sites),
            fit_time=update.fit.time,
            refitted=update.fit.refitted,
            fit_warnings=[str(warning) for warning in update.fit.warnings],
            fit=update.fit.model.fit_.summary(),
            skill=[] if issue.skill is None else issue.skill.reset_index().to_dict("records"),
            version=version("smokecal"),
            settings_key=compute_settings_key(settings),
            inputs_key=snapshot.key,
            maps=maps,
            decisions=decisions.count,
            models=find_newest_inits(snapshot.runs, snapshot.issue_time),
            pending_runs=snapshot.pending_run_count,
            silent_monitors=find_silent_monitors(snapshot.observations, settings),
            monitor_notes=build_monitor_notes(snapshot.observations),
            files=sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()),
        )
        manifest.write(directory)
        lease.renew()
        # Written before the directory is moved, so that a kill cannot leave an issue that is missing from the record.
        write_record(output_directory, snapshot.history, update.at_monitors)
    return manifest


def clean_up(inputs: Inputs, snapshot: Snapshot, manifest: Manifest) -> None:
    """Delete the gridded covariates that no later issue needs, and apply the retention settings."""
    issue_time = snapshot.issue_time
    if is_latest(inputs.output_directory, issue_time):
        times = get_hindcast_hours(issue_time, inputs.settings).union(get_forecast_times(snapshot.runs, issue_time))
        inputs.cache.delete_regions_except(snapshot.runs.list_region_files(times))
    apply_retention(inputs, manifest)


def check_first_run(
    inputs: Inputs, start: pd.Timestamp, end: pd.Timestamp, feed_warnings: list[ProductWarning]
) -> None:
    """Raise InputError if a local feed is unusable and no issue has been published with these settings.

    After the first issue, a failing feed is treated as an outage, and the cycle degrades instead. `feed_warnings` is
    the result of `Inputs.refresh(start, end)`.
    """
    settings = inputs.settings
    newest_issue = find_newest_issue(inputs.output_directory)
    if newest_issue and newest_issue.manifest.settings_key == compute_settings_key(settings):
        return
    available_runs = inputs.list_runs(end, end - start)
    for model in settings.forecasts:
        usable = UsableRuns.from_newest_run({model.name: model.kind}, available_runs, inputs.cache)
        if usable.runs:
            continue
        if usable.errors:
            raise InputError(usable.errors[0])
        if not is_url(model.path) and (misspelling := _find_misspelling(settings.resolve(model.path))):
            raise InputError(f"[forecast] path matches no file: {misspelling} Correct the path.")
    are_feeds_local = not any(is_url(feed.readings_location) for feed in settings.monitors)
    if are_feeds_local and feed_warnings and not any(inputs.open_store().find_latest_times(end).values()):
        raise InputError(f"No monitor feed can be used. {feed_warnings[0]}")


def _refresh_and_check(inputs: Inputs, start: pd.Timestamp, end: pd.Timestamp) -> list[ProductWarning]:
    geography_warnings = check_geography(inputs.settings, inputs.output_directory)
    feed_warnings = inputs.refresh(start, end)
    check_first_run(inputs, start, end, feed_warnings)
    return [*feed_warnings, *geography_warnings]


def _find_misspelling(template: Path) -> str | None:
    """Return a sentence about the first component of `template` that is missing, if a similar name exists."""
    directories = [Path(template.anchor)]
    for component in template.parts[1:]:
        pattern = re.sub(r"(\{[^}]*\}|\*)+", "*", component)
        matches = sorted(path for directory in directories for path in directory.glob(pattern))
        if not matches:
            names = [path.name for path in directories[-1].glob("*")]
            similar = [] if "*" in pattern else get_close_matches(component, names, 1, MIN_NAME_SIMILARITY)
            return f'{directories[-1]} contains "{similar[0]}" but no "{component}".' if similar else None
        directories = matches
    return None


def _add_fires(issue: Issue, fires: FireObservations) -> Issue:
    polygons = () if fires.plumes is None else fires.plumes[["density", "polygon"]].to_numpy()
    plumes = tuple(Plume(density, np.array(polygon.exterior.coords)[:, :2]) for density, polygon in polygons)
    return replace(issue, fires=fires.detections, plumes=plumes)
