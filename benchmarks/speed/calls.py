"""The public Python calls, timed in one process on the inputs that `benchmarks.speed.commands` prepares.

That benchmark runs this file with each installation, so it uses only documented names. It prints one JSON line for each
call: the name, then the wall and CPU seconds. The modules that a call is the first to import count against it.
"""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from smokecal import calibrate, ingest
from smokecal.configs.loading import load_settings
from smokecal.flows.inputs import Inputs


def time_call(name: str, function: Any, *arguments: Any, **options: Any) -> Any:
    """Print the time of one call, and return its result."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    result = function(*arguments, **options)
    print(json.dumps([name, time.perf_counter() - wall_start, time.process_time() - cpu_start]), flush=True)
    return result


def time_function(package: str, name: str, *arguments: Any, **options: Any) -> Any:
    """Time `smokecal.package.name` and return its result, or None if this installation lacks it."""
    module = importlib.import_module(f"smokecal.{package}")
    if name not in getattr(module, "__all__", ()):
        return None
    return time_call(name, lambda: getattr(module, name)(*arguments, **options))


def time_array_calls(case: Path, issue_time: pd.Timestamp) -> None:
    paths = sorted(case.glob("forecasts/*/*.nc"))
    field = time_function("ingest", "read_forecast", paths[-1])
    monitors = time_function("ingest", "read_monitors", case / "monitors_data.csv")
    time_function("features", "ring_covariates", np.log1p(field))
    runs = {path.parent.name: ingest.read_forecast(path) for path in paths}
    time_function("flows", "forecast", runs, monitors, issue_time)
    if (fitted := time_function("flows", "fit_model", runs, monitors, issue_time)) is not None:
        time_call("FittedModel.predict", fitted.predict, monitors["latitude"].values, monitors["longitude"].values)
        time_function("maps", "plot_effects", fitted)


def time_spatial_calls(case: Path, output_directory: Path, issue_time: pd.Timestamp) -> None:
    span = pd.Timedelta(days=30)
    inputs = Inputs(load_settings(case / "config.toml"), output_directory)
    inputs.refresh(issue_time - span, issue_time)
    history = time_call("Inputs.history", inputs.history, issue_time, span)
    times = pd.date_range(issue_time, periods=49, freq="h")
    model = calibrate.SpatialAdditive()
    time_call("SpatialAdditive.fit", model.fit, history)
    analysis = time_call("SpatialAdditive.update", model.update, history)
    time_call("SpatialAdditive.hindcast", model.hindcast, history)
    time_call("Analysis.predict", analysis.predict, history.sites, times)
    time_call("Analysis.draw", analysis.draw, history.sites, times, 200)


def main() -> None:
    case, output_directory = map(Path, sys.argv[1:3])
    issue_time = pd.Timestamp(sys.argv[3])
    time_array_calls(case, issue_time)
    time_spatial_calls(case, output_directory, issue_time)


if __name__ == "__main__":
    main()
