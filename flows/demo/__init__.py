"""`smokecal demo`: a simulated season, processed by the same cycle as real data."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from rich.console import Console
from rich.progress import Progress
lazy import dask.threaded

from smokecal.configs.errors import InputError
from smokecal.flows.demo.simulation import CONFIG_HEADER, TINY, Scenario, simulate
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT

# Lazy, so that the second process starts before these slow imports.
lazy from smokecal.configs.loading import load_settings
lazy from smokecal.flows import cycle
lazy from smokecal.flows.fitting import get_issue_span
lazy from smokecal.flows.inputs import Inputs
lazy from smokecal.flows.storage.directory import resolve_output_directory
lazy from smokecal.flows.storage.record import write_record
lazy from smokecal.maps.front_page import find_front_page
lazy from smokecal.maps.geography.places import load_gazetteer

WASHINGTON = Scenario()
CASE_DIRECTORY_NAME = "simulated"
# After the last run's start: the morning forecast on the Pacific coast.
ISSUE_DELAY = timedelta(hours=15)
# Before the issue time: the earlier issues that the page's recent skill is scored on.
RECORDED_ISSUE_AGES = [timedelta(hours=hours) for hours in (63, 51, 39, 27, 15, 3)]


def run_demo(directory: Path, scenario: Scenario = WASHINGTON, *, warm_up: bool = False) -> Path:
    """Write the inputs in `directory`/simulated and the products in `directory`, and return the page to open.

    With `warm_up`, a second process compiles the numba kernels while this one simulates and reads the geography.
    """
    _check_demo_directory(directory)
    with _compile_in_background() if warm_up and (os.process_cpu_count() or 1) > 1 else nullcontext():
        return _run_steps(directory, scenario)


def _run_steps(directory: Path, scenario: Scenario) -> Path:
    """Simulate the season and run its last cycle, with a progress display. Return the page to open."""
    labels: dict[Callable[..., Any], str] = {
        simulate: "Simulating a few weeks of fires",
        seed_forecast_record: "Forecasting the last few days, to score them",
        cycle.ingest_inputs: "Reading the monitors",
        cycle.fit_model: "Fitting the model",
        cycle.update_model: "Filtering up to the issue time",
        cycle.predict_issue: "Predicting every cell",
        cycle.publish_issue: "Drawing maps and pages",
        cycle.clean_up: "Cleaning up",
    }
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(labels))

        def run_step[Result](function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
            if label := labels.get(function):
                console.print(f"[{progress.tasks[0].completed + 1}/{len(labels)}] {label}", markup=False)
                progress.advance(task)
            return function(*args, **kwargs)

        settings = load_settings(run_step(simulate, directory / CASE_DIRECTORY_NAME, scenario))
        output_directory = resolve_output_directory(settings, directory)
        load_gazetteer(settings, output_directory)  # read early, while the second process compiles the first kernels
        issue_time = scenario.init_times[-1] + ISSUE_DELAY
        run_step(seed_forecast_record, Inputs(settings, output_directory), issue_time)
        cycle.run_cycle(settings, output_directory, issue_time, step=run_step)
    return find_front_page(output_directory) or output_directory / f"{issue_time:{FILENAME_TIME_FORMAT}}" / "index.html"


def seed_forecast_record(inputs: Inputs, issue_time: pd.Timestamp) -> None:
    """Record the site forecasts of the issues at RECORDED_ISSUE_AGES, with the fit that serves the first of them."""
    times = [issue_time - age for age in RECORDED_ISSUE_AGES]
    cycle.ingest_period(inputs, times[0], issue_time)
    snapshots = [inputs.load_snapshot(time, get_issue_span(time, inputs.settings)) for time in times]
    fit = cycle.fit_model(inputs, snapshots[0])
    for snapshot in snapshots:
        write_record(inputs.output_directory, snapshot.history, cycle.update_model(snapshot, fit).at_monitors)


@contextmanager
def _compile_in_background() -> Iterator[None]:
    """Run `_compile_kernels` in another process until the block ends. The block does not wait for it."""
    with TemporaryDirectory(prefix="smokecal-demo-", ignore_cleanup_errors=True) as scratch_directory:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_compile_kernels, args=(Path(scratch_directory),), daemon=True)
        process.start()
        try:
            yield
        finally:
            process.kill()  # numba writes its cache atomically
            process.join()


def _compile_kernels(scratch_directory: Path) -> None:
    """Fill numba's cache by fitting a model and predicting a grid for the TINY season."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()
    inputs = Inputs(load_settings(simulate(scratch_directory, TINY)), scratch_directory / "output")
    snapshot = cycle.ingest_inputs(inputs, TINY.init_times[-1])
    update = cycle.update_model(snapshot, cycle.fit_model(inputs, snapshot))
    issue, _ = cycle.predict_issue(inputs, update)
    issue.grid.compute(scheduler=dask.threaded.get)


def _check_demo_directory(directory: Path) -> None:
    """Raise InputError if simulated data would join a real monitor store, or replace a product or a user's file."""
    case_directory = directory / CASE_DIRECTORY_NAME
    config = case_directory / "config.toml"
    is_demo = config.is_file() and config.read_bytes().startswith(CONFIG_HEADER.encode())
    if directory.is_file() or (not is_demo and (case_directory.exists() or (directory / "state").exists())):
        raise InputError(f"{directory} already holds something other than a demo. Give a new directory as --out.")
