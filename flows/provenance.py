"""The provenance of an issue: its inputs, its mode, and warnings about missing or implausible inputs."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import get_args

import numpy as np
import pandas as pd

from smokecal.calibrate.data import History
from smokecal.configs.errors import DegradedMode, ProductWarning
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD, Settings
from smokecal.configs.timestamps import HOUR, get_current_time
from smokecal.flows.fitting import ServingFit
from smokecal.flows.inputs import UsableRuns, find_latest_reading_time, list_scale_warnings
from smokecal.flows.prediction import get_forecast_times
from smokecal.maps.issue import Provenance

EMPTY_GRID_LIMIT = 1.0  # ug/m3; a forecast whose maximum is lower is considered empty
RECENT_HOUR_COUNT = 3  # over which the monitors are averaged for comparison with an empty grid


def build_provenance(
    settings: Settings,
    history: History,
    runs: UsableRuns,
    fit: ServingFit,
    *,
    monitor_notes: Sequence[str] = (),
    monitor_formats: Sequence[str] = (),
) -> tuple[Provenance, list[ProductWarning]]:
    """Return the public provenance of an issue, and its warnings with their advice for the operator."""
    warnings = [
        *_check_monitors(history, settings),
        *_check_forecasts(runs, history.issue_time, settings),
        *list_scale_warnings(history),
        *fit.warnings,
        *_check_empty_grid(history, runs),
        *map(ProductWarning, monitor_notes),
    ]
    modes = {warning.mode for warning in warnings}
    mode = next((mode for mode in get_args(DegradedMode.__value__) if mode in modes), "normal")
    init_times = {model: init for model, init in find_newest_inits(runs, history.issue_time).items() if init}
    reading_time = find_latest_reading_time(history)
    details = {
        "smokecal_version": version("smokecal"),
        "model": fit.model.settings.preset,
        "fit_time": f"{fit.time:%Y-%m-%dT%H:%MZ}",
        "fit_converged": str(fit.model.fit_.converged).lower(),
        "forecast_format": ", ".join(model.format for model in settings.forecasts if model.format),
        "monitor_formats": ", ".join(monitor_formats or [feed.format for feed in settings.monitors if feed.format]),
        "monitors": str(len(history.sites)),
        "newest_reading": "none" if reading_time is None else f"{reading_time:%Y-%m-%dT%H:%MZ}",
    }
    provenance = Provenance(
        mode="prior" if fit.is_prior else mode,
        made_at=get_current_time(),
        forecast_init=max(init_times.values(), default=None),
        warnings=tuple(warning.message for warning in warnings),
        details=details,
        models=init_times,
        simulated=settings.operations.simulated,
        stale_after=settings.operations.stale_after,
    )
    return provenance, warnings


def find_newest_inits(runs: UsableRuns, issue_time: pd.Timestamp) -> dict[str, pd.Timestamp | None]:
    """Return, by model, the start of the newest run that extends beyond `issue_time`."""
    newest_runs = {model: runs.find_newest_run(model, issue_time) for model in runs.models}
    return {model: newest[0].init if newest else None for model, newest in newest_runs.items()}


def _check_monitors(history: History, settings: Settings) -> Iterator[ProductWarning]:
    advice = "Check the [[monitors]] feeds."
    reading_time = find_latest_reading_time(history)
    if reading_time is None:
        yield ProductWarning("No monitor in or near the region has reported.", advice, "no monitors")
        return
    age = history.issue_time - reading_time
    if age > min(feed.delay for feed in settings.monitors) + settings.operations.stale_after:
        message = f"No monitor has reported for {age // HOUR} hours, so uncertainty is growing."
        yield ProductWarning(message, advice, "no monitors")


def _check_forecasts(runs: UsableRuns, issue_time: pd.Timestamp, settings: Settings) -> Iterator[ProductWarning]:
    init_times = find_newest_inits(runs, issue_time)
    if not any(init_times.values()):
        consequence = "this product rests on the monitors alone and cannot foresee new smoke."
        if runs.models:
            message = f"No forecast run covers the hours ahead, so {consequence}"
            yield ProductWarning(message, "Check [forecast] path.", "monitors only")
        else:
            yield ProductWarning(f"No forecast model is used: {consequence}", mode="monitors only")
        return

    has_partial_run = False
    for model in settings.forecasts:
        subject = f"The {model.name} forecast" if len(runs.models) > 1 else "The forecast"
        init = init_times[model.name]
        if init is None:
            message = f"{subject} has no run for the hours ahead, so the other models are used without it."
            yield ProductWarning(message, "Check its [[forecast]] table.", "late forecast")
            continue
        if issue_time - init >= model.delay + (model.run_interval or settings.operations.forecast_every):
            age = f"{(issue_time - init) // HOUR} hours ago, at {init:%Y-%m-%d %H}Z"
            yield ProductWarning(f"{subject} is late: the newest run started {age}.", mode="late forecast")
        run, extent = next((run, cells.extent) for run, cells in reversed(runs.runs) if run.model == model.name)
        missing_times = extent.times[~extent.has_values & (extent.times > issue_time)]
        if len(missing_times):
            has_partial_run = True
            message = f"{subject} has no values for {_format_hours(missing_times)}."
            yield ProductWarning(message, f"Check the run of {run.init:%Y-%m-%d %H}Z.", "partial forecast")

    uncovered_times = get_forecast_times(runs, issue_time)[1:].difference(runs.list_covered_hours())
    if len(uncovered_times) and not has_partial_run:
        message = f"No forecast run covers {_format_hours(uncovered_times)}."
        yield ProductWarning(message, "Check [forecast] path.", "partial forecast")


def _check_empty_grid(history: History, runs: UsableRuns) -> Iterator[ProductWarning]:
    """Warn if monitors read smoke and the forecast has none, as when a model has lost its fire inputs."""
    recent_means = pd.DataFrame(np.expm1(history.observed[-RECENT_HOUR_COUNT:])).mean().dropna()
    smoky_count = int((recent_means >= SENSITIVE_GROUPS_THRESHOLD).sum())
    min_smoky_count = 2 if len(recent_means) > 2 else 1  # one among several may be a local source or a fault
    times = get_forecast_times(runs, history.issue_time)
    if smoky_count >= min_smoky_count and runs.find_max_forecast(times) < EMPTY_GRID_LIMIT:
        yield ProductWarning(
            f"The forecast grid is empty while {smoky_count} of {len(recent_means)} monitors read "
            f"{SENSITIVE_GROUPS_THRESHOLD} ug/m3 or more: the smoke model may be missing fires."
        )


def _format_hours(times: pd.DatetimeIndex) -> str:
    return f"{len(times)} of the hours ahead, from {times[0] - HOUR:%Y-%m-%d %H}Z"
