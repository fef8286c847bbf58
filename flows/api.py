"""The Python API: one cycle from a configuration file, and a forecast or a fitted model from data in memory."""

import functools
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.data import FORECAST, History, Places
from smokecal.calibrate.spatial.estimator import SpatialAdditive
from smokecal.calibrate.spatial.fitted_model import FittedModel
from smokecal.configs.base import Box
from smokecal.configs.errors import InputError, ProductWarning, log_warnings
from smokecal.configs.feeds import ForecastKind, ForecastSettings, MonitorSettings
from smokecal.configs.loading import load_settings, parse_keys
from smokecal.configs.model import ModelSettings
from smokecal.configs.settings import RegionSettings, Settings
from smokecal.configs.timestamps import check_issue_time, get_current_time, parse_time_argument
from smokecal.features.covariate_cache import CovariateCache
from smokecal.flows.cycle import run_cycle
from smokecal.flows.fitting import ServingFit, get_issue_span, select_serving_fit, select_training_window
from smokecal.flows.inputs import SENSOR_TRAINING_SPAN, InMemoryRun, UsableRuns, assemble_history, attach_sensors
from smokecal.flows.prediction import build_grid_graph, get_forecast_times
from smokecal.flows.provenance import build_provenance
from smokecal.flows.storage.directory import resolve_output_directory
from smokecal.flows.storage.issues import GRID_NAME, get_issue_directory
from smokecal.ingest.common.files import NETCDF_LOCK
from smokecal.ingest.common.grid import Grid
from smokecal.maps.aqi import get_thresholds
from smokecal.maps.netcdf import build_calibrated_dataset

type RunFields = Mapping[Any, xr.DataArray] | Mapping[str, Mapping[Any, xr.DataArray]]

MARGIN_DEGREES = 0.5  # around the monitors, when no run defines the region
_ERROR_SOURCE = Path("keyword arguments")  # replaces the path of the configuration file in error messages


def run(
    config: str | Path, issue_time: str | datetime | None = None, out: str | Path | None = None, maps: bool = True
) -> xr.Dataset:
    """Run one cycle, as `smokecal run` does, and log its warnings.

    Parameters
    ----------
    config
        The configuration file.
    issue_time
        The data cut-off: a whole hour, in UTC unless it has an offset. The default is the current hour.
    out
        The output directory, in place of `[output] dir`.
    maps
        Whether to write the page, the images and the GIS files besides the data files.

    Returns
    -------
    The issue's `calibrated.nc`, loaded into memory. `pm25` is the median in ug/m3, on (time, lat, lon).

    Raises
    ------
    InputError
        Naming the file at fault, the cause and the remedy.
    """
    settings = load_settings(config)
    output_directory = resolve_output_directory(settings, None if out is None else Path(out))
    cutoff = get_current_time().floor("h") if issue_time is None else parse_time_argument(issue_time)
    manifest = run_cycle(settings, output_directory, cutoff, maps=maps)
    log_warnings(map(ProductWarning, manifest.warnings))
    path = get_issue_directory(settings, output_directory, cutoff) / GRID_NAME
    with NETCDF_LOCK:
        return xr.load_dataset(path, decode_timedelta=False)


def forecast(
    runs: RunFields,
    monitors: xr.Dataset,
    issue_time: str | datetime,
    *,
    kinds: Mapping[str, ForecastKind] | None = None,
    bbox: Box | None = None,
    **model: Any,
) -> xr.Dataset:
    """Calibrate forecast runs against monitors, without a configuration and without writing a file.

    Readings after the issue time, and runs that start after it, are not used. Every other run counts as published.

    Parameters
    ----------
    runs
        Each run's start, mapped to its ug/m3 on (time, lat, lon), as `read_forecast` returns it. For several models,
        each model's name mapped to its runs; the first gives the cells and `pm25_raw`. Empty for monitors alone.
    monitors
        `pm25(time, site)` with `latitude` and `longitude`, as `read_monitors` returns them. Times label the end of an
        hour.
    issue_time
        The data cut-off: a whole hour, in UTC unless it has an offset.
    kinds
        By name, "total" for a model of all PM2.5; the default is "smoke". A single model is named "forecast".
    bbox
        West, south, east and north of the result. The default is the runs' cells or the monitors' extent.
    **model
        The keys of `[model]`, such as `window="14d"`.

    Returns
    -------
    The content of `calibrated.nc`: `pm25`, the median in ug/m3 on (time, lat, lon), with percentiles and probabilities
    of exceedance. Its attributes `mode` and `warnings` report any missing input.

    Raises
    ------
    InputError
        If the data are not in these forms.
    """
    result = _fit_in_memory(runs, monitors, issue_time, kinds, bbox, model)
    fitted_model = result.fitted_model
    cutoff = fitted_model.times[0]
    region = result.runs.plan_region(result.grid, fitted_model.times)
    (grid,) = build_grid_graph([(fitted_model.analysis, fitted_model.times)], region, cutoff)
    provenance, _ = build_provenance(result.settings, fitted_model.history, result.runs, result.serving_fit)
    log_warnings(map(ProductWarning, (*provenance.warnings, *result.runs.errors)))
    return build_calibrated_dataset(cutoff, grid, provenance)


def fit_model(
    runs: RunFields,
    monitors: xr.Dataset,
    issue_time: str | datetime,
    *,
    kinds: Mapping[str, ForecastKind] | None = None,
    bbox: Box | None = None,
    **model: Any,
) -> FittedModel:
    """Fit the model that `forecast` uses, and return it for inspection and for prediction at points.

    As in `smokecal run`, the training window ends at the last multiple of `refit_every` (00Z by default) up to the
    issue time, and the readings since then update the residuals.

    Parameters
    ----------
    runs, monitors, issue_time, kinds, bbox
        As for `forecast`.
    **model
        The keys of `[model]`. `preset="thesis"` selects Wei's model, and `thesis={...}` its variant.

    Returns
    -------
    A `FittedModel`, with `effects`, `summary`, `predict(latitude, longitude)` and `sample`. The functions `plot_*` of
    `smokecal.maps` draw it. A fit that has not converged is returned too, and a warning is logged.

    Raises
    ------
    InputError
        If the data are not in the forms that `forecast` describes.
    """
    result = _fit_in_memory(runs, monitors, issue_time, kinds, bbox, model)
    log_warnings([*result.serving_fit.warnings, *map(ProductWarning, result.runs.errors)])
    return result.fitted_model


class _InMemoryFit(NamedTuple):
    fitted_model: FittedModel
    settings: Settings
    serving_fit: ServingFit
    runs: UsableRuns
    grid: Grid


def _fit_in_memory(
    runs: RunFields,
    monitors: xr.Dataset,
    issue_time: str | datetime,
    kinds: Mapping[str, ForecastKind] | None,
    bbox: Box | None,
    model_keys: dict[str, Any],
) -> _InMemoryFit:
    """Validate the arguments of `forecast`, and fit the model with the steps of the hourly cycle."""
    cutoff = parse_time_argument(issue_time)
    check_issue_time(cutoff)
    model_names, available_runs = _validate_runs(runs, cutoff)
    references, sensors = _validate_monitors(monitors, cutoff)
    if bbox is None:
        bbox = _infer_bbox(available_runs, references, next(iter(model_names), None))
    settings = _build_settings(model_names, kinds or {}, bbox, model_keys)
    models = {source.name: source.kind for source in settings.forecasts}
    cache = CovariateCache(None, settings.region.bbox)

    def load_history(end: pd.Timestamp, span: timedelta = settings.model.window) -> tuple[History, UsableRuns]:
        covering_runs = [run for run in available_runs if run.available <= end and run.end > end - span]
        return assemble_history(references, models, covering_runs, cache, end, span)

    def fit_estimator(training: History) -> ServingFit:
        return ServingFit(SpatialAdditive(settings.model).fit(training), training.issue_time)

    history, usable_runs = load_history(cutoff, get_issue_span(cutoff, settings))
    _check_overlap(history, usable_runs, references)
    if sensors.sizes["site"]:
        sensor_times = history.times[history.times > cutoff - SENSOR_TRAINING_SPAN]
        recent_sensors = sensors.reindex(time=sensor_times, fill_value={"lower_bound": False})
        recent_references = references.reindex(time=sensor_times, fill_value={"lower_bound": False})
        history = attach_sensors(history, recent_sensors, recent_references, available_runs, cache)
    training = select_training_window(lambda end: load_history(end)[0], cutoff, settings)
    fit = select_serving_fit(training, settings, fit_estimator)

    times = get_forecast_times(usable_runs, cutoff)
    grid = usable_runs.get_output_grid(Grid.from_box(settings.region.bbox))
    load_region = functools.cache(functools.partial(usable_runs.load_region, grid, times))

    def get_places(latitude: np.ndarray, longitude: np.ndarray) -> Places:
        return load_region().at(latitude, longitude)

    fitted_model = FittedModel(fit.model, training, history, times, grid, get_places, get_thresholds(settings.output))
    return _InMemoryFit(fitted_model, settings, fit, usable_runs, grid)


def _validate_runs(runs: Mapping[Any, Any], cutoff: pd.Timestamp) -> tuple[list[str], list[InMemoryRun]]:
    """Return the models' names, and their runs that start by `cutoff`, oldest first."""
    if not isinstance(runs, Mapping):
        raise InputError("`runs` must map each run's start to its DataArray, as in {start: read_forecast(path)}.")
    runs_by_model = runs if all(isinstance(value, Mapping) for value in runs.values()) else {FORECAST: runs}
    available_runs = []
    for model_name, fields in runs_by_model.items():
        for key, field in fields.items():
            if (init := parse_time_argument(key)) <= cutoff:
                available_runs.append(InMemoryRun(model_name, init, _validate_field(field, init)))
    return list(runs_by_model), sorted(available_runs, key=lambda run: run.init)


def _validate_field(field: object, init: pd.Timestamp) -> xr.DataArray:
    """Return a run's field with ascending coordinates."""
    subject = f"The run of {init:%Y-%m-%d %H}Z"
    dims = {"time", "lat", "lon"}
    if not (isinstance(field, xr.DataArray) and field.size and set(field.dims) == dims and dims <= set(field.coords)):
        raise InputError(
            f"{subject} must be a DataArray on (time, lat, lon) with coordinates, as read_forecast gives it."
        )
    validated = _validate_times(field, subject)
    for axis in ("lat", "lon"):
        if not validated.indexes[axis].is_monotonic_increasing:
            validated = validated.sortby(axis)
    if validated.indexes["time"][0] < init:
        raise InputError(f"{subject} has hours before that start. Use each run's initialization time as its key.")
    return validated


def _validate_monitors(monitors: xr.Dataset, cutoff: pd.Timestamp) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the reference monitors and the low-cost sensors up to `cutoff`, without those that have no position."""
    required = {"pm25", "time", "site", "latitude", "longitude"}
    if not isinstance(monitors, xr.Dataset) or not required <= set(monitors.variables) or monitors["pm25"].ndim != 2:
        raise InputError("`monitors` must hold pm25(time, site), latitude and longitude, as read_monitors gives them.")
    monitors = _validate_times(monitors, "`monitors`").sel(time=slice(None, cutoff)).transpose("time", "site", ...)
    monitors = monitors.assign_coords(site=monitors["site"].astype(str))
    has_position = np.isfinite((monitors["latitude"] + monitors["longitude"]).to_numpy())
    if not has_position.any():
        raise InputError("`monitors` has no positions. Give read_monitors the list of sites, as sites=FILE.")
    site_ids = monitors.indexes["site"]
    if not site_ids.is_unique:
        raise InputError(
            f"`monitors` has two sites with the id {site_ids[site_ids.duplicated()][0]!r}. Merge or rename them."
        )
    is_sensor = monitors["class"].to_numpy() == "sensor" if "class" in monitors else np.zeros_like(has_position)
    return monitors.isel(site=has_position & ~is_sensor), monitors.isel(site=has_position & is_sensor)


def _validate_times[Data: (xr.Dataset, xr.DataArray)](data: Data, subject: str) -> Data:
    """Return `data` sorted by time, in naive UTC."""
    times = data.indexes["time"]
    if isinstance(times, pd.DatetimeIndex) and times.tz is not None:
        times = times.tz_convert("UTC").tz_localize(None)
    if not isinstance(times, pd.DatetimeIndex) or not times.is_unique or (times != times.floor("h")).any():
        raise InputError(f"{subject} needs times that are whole hours, each once. Label each hour by its end, in UTC.")
    data = data.assign_coords(time=times)
    return data if times.is_monotonic_increasing else data.sortby("time")


def _infer_bbox(runs: Sequence[InMemoryRun], monitors: xr.Dataset, first_model: str | None) -> Box:
    """Return the bounds of the first model's newest run or, without any run, a box around the monitors."""
    if runs:
        first_model_runs = [run for run in runs if run.model == first_model]
        west, south, east, north = Grid.from_dataset((first_model_runs or runs)[-1].field).bounds
    else:
        positions = np.stack([monitors["longitude"], monitors["latitude"]])
        west, south = positions.min(axis=1) - MARGIN_DEGREES
        east, north = positions.max(axis=1) + MARGIN_DEGREES
    return max(west, -180), max(south, -90), min(east, 180), min(north, 90)


def _build_settings(
    model_names: Sequence[str], kinds: Mapping[str, ForecastKind], bbox: Box, model_keys: dict[str, Any]
) -> Settings:
    """Return the settings of a configuration whose feeds have no delay."""
    if unknown := set(kinds) - set(model_names):
        raise InputError(f"`kinds` names {sorted(unknown)}, but the models are {list(model_names)}. Use those names.")
    tables = ({"name": name, "kind": kinds.get(name, "smoke"), "path": "memory", "delay": "0h"} for name in model_names)
    return Settings.model_construct(
        directory=Path(),
        region=parse_keys(RegionSettings, "region", {"bbox": bbox, "timezone": "UTC"}, _ERROR_SOURCE),
        forecasts=tuple(parse_keys(ForecastSettings, "forecast", table, _ERROR_SOURCE) for table in tables),
        monitors=(MonitorSettings.model_construct(delay=timedelta(0)),),
        model=parse_keys(ModelSettings, "model", model_keys, _ERROR_SOURCE),
    )


def _check_overlap(history: History, runs: UsableRuns, monitors: xr.Dataset) -> None:
    """Raise InputError if the runs miss the region or the monitors. In a call, that is a mistake and not an outage."""
    if runs.errors and not runs.runs:
        raise InputError(runs.errors[-1])
    if not len(history.sites) and monitors["pm25"].sel(time=slice(history.times[0], None)).notnull().any():
        raise InputError("No monitor lies on the runs' grid. Check the positions: western longitudes are negative.")
