"""why.csv: each area's published daily PM2.5, split into the background, each model's part and the monitors' part."""

import datetime as dt
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import compute_daily_means
from smokecal.calibrate.attribution import attribute_daily_value, attribute_median
from smokecal.calibrate.data import Places
from smokecal.calibrate.spatial.base import Analysis
from smokecal.configs.settings import Settings
from smokecal.flows.inputs import Snapshot
from smokecal.ingest.common.executors import limit_blas_threads, run_in_threads
from smokecal.maps.geography.zones import load_zones
from smokecal.maps.local_time import localize_settings, split_local_days
from smokecal.maps.outlook import OfficialOutlook
from smokecal.maps.writers.tables import write_csv

CSV_NAME = "why.csv"
PARQUET_NAME = "why.parquet"  # the same table with its types, which the desk reads
KEY_COLUMNS = ["kind", "id", "name", "date"]
CELL_CHUNK_SIZE = 2_000


def write_attribution(
    analysis: Analysis,
    snapshot: Snapshot,
    times: pd.DatetimeIndex,
    outlook: OfficialOutlook,
    settings: Settings,
    directory: Path,
    output_directory: Path,
) -> None:
    """Write why.csv and why.parquet in `directory`, with one row for each area and day that the model covers.

    `pm25` is the model's published value, and equals `background` + each `part_<model>` + `part_monitors`.
    `raw_<model>` is the raw forecast's mean over the day's forecast `hours` that it covers. All are in ug/m3.

    Parameters
    ----------
    analysis
        The model after it has assimilated `snapshot`.
    snapshot
        The issue's inputs.
    times
        The issue's hours, from lead 0.
    outlook
        The issue's official outlook.
    settings
        The configuration.
    directory
        The issue's directory.
    output_directory
        The parent directory of the geography cache.
    """
    day_hours = {
        (timezone, day.date.date()): day.hours
        for timezone in settings.region.timezones
        for day in split_local_days(times[1:], localize_settings(settings, timezone))
    }
    table = _list_area_days(outlook, list(day_hours))
    area_indices = table.pop("area_index")
    day_indices = table.pop("day_index")
    past_hours = table.pop("hours_past").to_numpy(float)
    past_mean = np.nan_to_num(table.pop("past_pm25").to_numpy(float))
    if len(table):
        days = list(day_hours.values())
        means = _compute_area_means(analysis, snapshot, times, days, outlook, settings, output_directory)
        values = pd.DataFrame(means.to_numpy()[area_indices, day_indices], columns=means["part"], dtype=float)
        part_names = values.columns[~values.columns.str.startswith("raw_")]
        total = table["pm25"].to_numpy()
        past_fraction = past_hours / (past_hours + table["hours"].to_numpy())
        parts = attribute_daily_value(values[part_names].to_numpy(), past_fraction, past_mean, total)
        values[part_names] = _round_parts(parts, total)
        table = table.join(values.round(1) + 0.0)  # adding 0.0 turns -0.0 into 0.0
    write_csv(table, directory / CSV_NAME)
    table.to_parquet(directory / PARQUET_NAME, index=False)


def read_attribution(directory: Path) -> pd.DataFrame:
    """Return the table that `write_attribution` wrote in `directory`; it is empty for an issue of release 0.2."""
    path = directory / PARQUET_NAME
    return pd.read_parquet(path) if path.is_file() else pd.DataFrame(columns=KEY_COLUMNS)


def _list_area_days(outlook: OfficialOutlook, days: list[tuple[str, dt.date]]) -> pd.DataFrame:
    """Return the model's published value for each area and day that is among the (time zone, date) pairs `days`."""
    rows = []
    for area_index, area in enumerate(outlook.areas):
        for day in area.days:
            key = area.timezone or outlook.timezone, day.date
            if (model := day.model) and key in days:
                values = model.hours_forecast, model.pm25, model.hours_past, model.past_pm25
                rows.append((area_index, days.index(key), area.kind, area.id, area.name, day.date, *values))
    value_columns = ["hours", "pm25", "hours_past", "past_pm25"]
    return pd.DataFrame(rows, columns=["area_index", "day_index", *KEY_COLUMNS, *value_columns])


def _compute_area_means(
    analysis: Analysis,
    snapshot: Snapshot,
    times: pd.DatetimeIndex,
    days: list[slice],
    outlook: OfficialOutlook,
    settings: Settings,
    output_directory: Path,
) -> xr.DataArray:
    """Return `_compute_daily_means` for `outlook.areas`.

    A monitor that the model uses is predicted at its site, any other point at its cell, and a zone as the weighted mean
    of its anchor cells.
    """
    grid = snapshot.grid
    region = snapshot.runs.plan_region(grid, times[1:])  # the grid's graph has cached the covariates

    def predict_cells(cells: np.ndarray) -> xr.DataArray:
        def predict_chunk(chunk: tuple[int, ...]) -> xr.DataArray:
            return _compute_daily_means(analysis, region.at(*grid.get_centers(np.array(chunk))), times, days)

        chunks = batched(cells, CELL_CHUNK_SIZE, strict=False)
        with limit_blas_threads():
            return xr.concat(run_in_threads(*(partial(predict_chunk, chunk) for chunk in chunks)), "place")

    points = [area for area in outlook.areas if area.kind != "zone"]
    site_indices = pd.Index(snapshot.history.ids).get_indexer(
        pd.Index([area.id if area.kind == "monitor" else None for area in points])
    )
    is_site = site_indices >= 0
    means = []
    if (~is_site).any():
        latitude, longitude = np.array([(area.latitude, area.longitude) for area in points])[~is_site].T
        means.append(predict_cells(grid.find_nearest_cells(latitude, longitude)))
    if is_site.any():
        at_sites = _compute_daily_means(analysis, snapshot.history.sites, times, days)
        means.append(at_sites.isel(place=site_indices[is_site]))
    if len(zone_weights := load_zones(settings, output_directory, grid).weights):
        means.append(zone_weights.average_anchors(predict_cells(zone_weights.anchors)))
    area_order = np.concatenate([np.argsort(is_site, kind="stable"), np.arange(len(points), len(outlook.areas))])
    return xr.concat(means, "place").isel(place=np.argsort(area_order))


def _compute_daily_means(
    analysis: Analysis, locations: Places, times: pd.DatetimeIndex, days: list[slice]
) -> xr.DataArray:
    """Return each day's mean of the hourly parts and raw forecasts after lead 0, in ug/m3 on (place, day, part)."""
    hourly = attribute_median(analysis.predict(locations, times[1:], by_model=True)).to_dataset("part")
    for model in locations.models:
        hourly[f"raw_{model}"] = np.expm1(locations.get_forecast(times[1:], times[0], model))
    values = hourly.to_dataarray("part").transpose("time", "place", "part")
    daily = compute_daily_means(values, days, min_count=1)
    return xr.DataArray(daily.swapaxes(0, 1), {"part": values["part"]}, ("place", "day", "part"))


def _round_parts(parts: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return (row, part) `parts` rounded to 0.1. Each row's largest part absorbs the difference from `total`."""
    rounded = parts.round(1)
    rounded[np.arange(len(parts)), np.abs(parts).argmax(axis=1)] += total - rounded.sum(axis=1)
    return rounded
