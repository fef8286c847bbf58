"""Reading of individual files, without the store.

`read_monitors` returns hourly readings, `read_samples` returns 24-hour samples, and `inspect_file` summarizes a monitor
or grid file for `smokecal inspect`.
"""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import xarray as xr

from smokecal.configs.errors import InputError, ProductWarning, log_warnings
from smokecal.configs.feeds import MonitorSettings
from smokecal.configs.loading import parse_keys
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import DAY, get_current_time
from smokecal.ingest.common.geodesy import is_near_region
from smokecal.ingest.monitors import MonitorFile, is_airnow_site_list, read_file, read_sites
from smokecal.ingest.monitors.layouts import DEFAULT_HEADINGS
from smokecal.ingest.monitors.reader import find_airfire_pair
from smokecal.ingest.monitors.timestamps import DEFAULT_STAMP_REASON
from smokecal.ingest.tables.reader import is_workbook
from smokecal.ingest.tables.values import UnknownZoneError, match_heading
lazy from smokecal.ingest.download.locations import find_local_files
lazy from smokecal.ingest.forecasts.reader import is_grid_file, summarize_grid
lazy from smokecal.ingest.store import build_file_observations
lazy from smokecal.ingest.store.merge import match_exclusion

type MonitorInput = str | Path | pd.DataFrame | xr.Dataset | xr.DataArray
type Summary = dict[str, Any]

SAMPLE_COLUMNS = ["site", "date", "latitude", "longitude", "pm25"]
_LOCATION_KEYS = ("sites", "meta", "data")
_TIMEZONE_LINE = 'timezone = ""  # required: "UTC", "Etc/GMT+8" (Pacific Standard Time all year), "America/Denver", ...'
_SITES_LINE = 'sites = ""  # required: a table of site, latitude and longitude'
_STAMP_LINE = 'stamp = "start"  # or "end", if 14:00 labels the mean of 13:00-14:00'


def read_monitors(path: MonitorInput, **keys: Any) -> xr.Dataset:
    """Read hourly PM2.5, merged and quality-controlled as a feed's is.

    Parameters
    ----------
    path
        One of:

        - A file in any known layout, which is detected from its content. Either file of an AirFire pair finds the
          other.
        - A DataFrame with the columns that such a file would have, or with a DatetimeIndex and a column per monitor.
        - A Dataset with `pm25`, or a DataArray, on `time` and a dimension of sites. As in the result, naive times are
          UTC and mark the hour's end, unless `timezone` or `stamp` is given.
    **keys
        Those of `[[monitors]]`, such as `timezone`, `stamp`, `units`, `columns` and `sites`. `class` is spelled
        `class_`, and `sites` may be a DataFrame. `name` labels warnings, and `delay` omits the most recent hours.

    Returns
    -------
    `pm25(time, site)` in ug/m3, where `time` is the hour's end in UTC and withheld values are NaN, with `name`,
    `class`, `latitude` and `longitude` by site. Positions are NaN if the input has none.

    Raises
    ------
    InputError
        If the input is invalid or ambiguous, or if a key cannot apply to it. The message names the key to change.
    """
    file, feed = resolve_monitor_file(path, keys)
    if feed.is_daily:
        raise InputError(
            f'{file.path}: period = "24h" is for the feeds of `smokecal exposure`, and read_monitors returns hours. '
            "Remove it."
        )
    dataset = build_file_observations(read_file(file), file).to_dataset(sensors=True)
    for note in dict.fromkeys(file.notes):
        warnings.warn(f"{feed.name or file.path}: {note}", stacklevel=2)
    return dataset.sel(time=slice(None, get_current_time() - feed.delay)) if feed.delay else dataset


def resolve_monitor_file(source: MonitorInput, keys: dict[str, Any]) -> tuple[MonitorFile, MonitorSettings]:
    """Return the file to read and its `keys`, which are validated as those of a feed are."""
    frame = None
    if isinstance(source, str | Path):
        path = Path(source)
    else:
        path = Path(type(source).__name__)
        frame = _name_time_index(source) if isinstance(source, pd.DataFrame) else _xarray_to_frame(source, keys)
    if keys.get("source"):
        raise InputError(f"{path}: `source` is for a feed, and this call reads a file. Remove it.")
    if keys.get("sites") is not None and keys.get("meta") is not None:
        raise InputError(f"{path}: `sites` and `meta` both name a station list. Remove one.")
    sites = keys.get("meta") if keys.get("sites") is None else keys["sites"]
    if sites is not None and not isinstance(sites, pd.DataFrame):
        sites = Path(sites)

    feed = _parse_feed_keys(keys, path)
    file = MonitorFile(Path(keys.get("data") or path), sites, feed.options, requires_positions=False, frame=frame)
    if pair := find_airfire_pair(file):
        data_path, meta_path = pair
        file = replace(file, path=data_path, sites=meta_path if sites is None else sites)
    return file, feed


def _parse_feed_keys(keys: dict[str, Any], path: Path) -> MonitorSettings:
    """Return `keys` validated as a feed. Placeholders replace the locations, which are objects and not templates."""
    feed_keys = {key: value for key, value in keys.items() if key not in _LOCATION_KEYS}
    if keys.get("meta") is not None or keys.get("data") or keys.get("format") == "airfire":
        feed_keys |= {"meta": "meta", "data": "data"}
    else:
        feed_keys |= {"path": "path", "sites": "sites" if keys.get("format") == "airnow-hourly" else None}
    return parse_keys(MonitorSettings, "monitors", feed_keys, path)


def _name_time_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its DatetimeIndex named "datetime", as in a table with a column for each monitor."""
    is_time_index = isinstance(frame.index, pd.DatetimeIndex) and frame.index.name in (None, "time")
    return frame.rename_axis("datetime") if is_time_index and "datetime" not in frame.columns else frame


def _xarray_to_frame(source: xr.Dataset | xr.DataArray, keys: dict[str, Any]) -> pd.DataFrame:
    """Return one row per time and site, with xarray's conventions expressed as headings and columns."""
    if not isinstance(source, xr.Dataset | xr.DataArray):
        raise InputError(f"path is a {type(source).__name__}. Pass a file's path, a DataFrame or an xarray object.")
    dataset = source.to_dataset(name=source.name or "pm25") if isinstance(source, xr.DataArray) else source
    variable = _find_pm25_variable(dataset, keys.get("columns", {}).get("pm25"), type(source).__name__)
    dimensions = dataset[variable].dims
    dataset = dataset.drop_dims(set(dataset.dims) - set(dimensions))
    frame = dataset.to_dataframe().reset_index()
    frame = frame.rename(columns={name: "site" for name in dimensions if name != "time" and "site" not in frame})
    if "unresolved" in frame and variable == "pm25":  # quality control evaluates these values again
        frame["pm25"] = frame["pm25"].fillna(frame["unresolved"])
    if units := dataset[variable].attrs.get("units"):
        frame["units"] = units
    if frame["time"].dt.tz is None and "timezone" not in keys:
        frame["time"] = frame["time"].dt.tz_localize("UTC")
    return frame if "stamp" in keys else frame.rename(columns={"time": "time end"})


def _find_pm25_variable(dataset: xr.Dataset, requested: str | None, label: str) -> str:
    """Return the name of the PM2.5 variable. Raises InputError unless it is on `time` and at most one other axis."""
    if "time" not in dataset.dims or not isinstance(dataset.indexes.get("time"), pd.DatetimeIndex):
        raise InputError(f"{label}: it has no dimension `time` of timestamps. Rename or add one.")
    variable = requested or match_heading(map(str, dataset.data_vars), *DEFAULT_HEADINGS["pm25"]) or "pm25"
    if variable not in dataset.data_vars:
        raise InputError(
            f"{label}: it has no variable {variable}, only {list(dataset.data_vars)}. "
            'Name the one that contains PM2.5 with columns={"pm25": "..."}.'
        )
    if dataset[variable].ndim > 2:
        raise InputError(f"{label}: {variable} is on {dataset[variable].dims}. Monitors need time and site alone.")
    return variable


def read_samples(settings: Settings) -> pd.DataFrame:
    """Return one row for each site and local date in and around the region, with the columns `SAMPLE_COLUMNS`.

    `pm25` is in ug/m3, and is the mean over collocated samplers. Flagged and excluded samples are left out.
    """
    tables = [table for feed in settings.monitors if feed.is_daily for table in _iter_sample_tables(feed, settings)]
    if not tables:
        return pd.DataFrame(columns=SAMPLE_COLUMNS)
    samples = pd.concat(tables, ignore_index=True).astype({"site": str, "instrument": str})
    samples = samples[samples["flag"] == ""].rename(columns={"start": "date"})
    samples = samples[is_near_region(samples["latitude"].to_numpy(), samples["longitude"].to_numpy(), settings.region)]
    samples = samples[~_detect_excluded(samples, settings)]

    # Samplers that share an id are one site only if they also share a position.
    position_keys = ["site", samples["latitude"].round(2), samples["longitude"].round(2)]
    position_ids = samples.groupby(position_keys, sort=False).ngroup()
    ranks = position_ids.groupby(samples["site"]).rank(method="dense").astype(int)
    samples["site"] = samples["site"].where(ranks == 1, samples["site"] + " (" + ranks.astype(str) + ")")
    # AQS repeats a sampler's day for each air quality standard, so each sampler is averaged first.
    by_sampler = samples.groupby(["site", "date", "instrument"])[["latitude", "longitude", "pm25"]].mean()
    return by_sampler.groupby(["site", "date"]).mean().reset_index()


def _iter_sample_tables(feed: MonitorSettings, settings: Settings) -> Iterator[pd.DataFrame]:
    sites = _require_files(feed.sites, "sites", settings)[-1] if feed.sites else None
    for path in _require_files(feed.readings_location, "path", settings):
        file = MonitorFile(path, sites, feed.options)
        yield from read_file(file)
        log_warnings(ProductWarning(f"{path}: {note}") for note in file.notes)


def _require_files(location: str, key: str, settings: Settings) -> list[Path]:
    if not (paths := find_local_files(location, settings)):
        raise InputError(f"{settings.resolve(location)}: there is no such local file. Check [[monitors]] {key}.")
    return paths


def _detect_excluded(samples: pd.DataFrame, settings: Settings) -> np.ndarray:
    """Return a mask of the samples whose day overlaps an `[[exclude]]` rule for their site."""
    local_ends = (samples["date"] + DAY).dt.tz_localize(
        settings.region.timezone, ambiguous=True, nonexistent="shift_forward"
    )
    ends = local_ends.dt.tz_convert(None)
    is_excluded = np.zeros(len(samples), bool)
    for rule in settings.exclude:
        overlaps = (ends > (rule.start or pd.Timestamp.min)) & (ends - DAY < (rule.end or pd.Timestamp.max))
        is_excluded |= overlaps.to_numpy() & np.asarray(match_exclusion(rule, samples["site"]))
    return is_excluded


def inspect_file(path: Path, /, **keys: Any) -> Summary:
    """Return a JSON-compatible summary of a file, read with the `keys` of a feed. Concentrations are in ug/m3.

    A monitor file's summary includes the reader's `assumptions`, and as `config` a `[[monitors]]` table for the file.
    """
    if not is_workbook(path) and is_grid_file(path):
        return summarize_grid(path, **keys)
    if is_airnow_site_list(path):
        return {"format": "airnow-sites", "sites": len(read_sites(path))}
    file, _ = resolve_monitor_file(path, keys)
    missing_lines = []
    try:
        summary = summarize_readings(file)
    except UnknownZoneError:
        file = replace(file, options=file.options.model_copy(update={"timezone": "UTC"}))
        summary = summarize_readings(file)
        file.assumptions["time"] = "no zone is given, so the hours are shown as written; a feed must set timezone"
        missing_lines.append(_TIMEZONE_LINE)
    file_format = file.assumptions.pop("format")
    locations = {"meta": file.sites or "", "data": file.path} if file_format == "airfire" else {"path": path}
    if "sites_bbox" not in summary and file_format != "airfire":
        missing_lines.append(_SITES_LINE)
    if file.assumptions.get("stamp", "").endswith(DEFAULT_STAMP_REASON):
        missing_lines.append(_STAMP_LINE)
    feed_keys = {"format": file_format} | locations | keys
    config_lines = ["[[monitors]]", *(f"{key} = {_format_toml(value)}" for key, value in feed_keys.items())]

    summary = {"format": file_format, "layout": file.assumptions.pop("layout", file_format)} | summary
    if file.notes:
        summary["notes"] = list(dict.fromkeys(file.notes))
    return summary | {"assumptions": file.assumptions, "config": "\n".join(config_lines + missing_lines)}


def summarize_readings(file: MonitorFile) -> Summary:
    """Return counts, extremes and the mean of the values that a file does not flag, before quality control.

    Times are UTC, except that 24-hour samples start at local midnight and are written without a zone.
    """
    sites: set[str] = set()
    value_count = 0
    flagged_count = 0
    total = 0.0
    extremes = []
    for readings in read_file(file):
        readings = readings[readings["pm25"].notna()]
        valid = readings[readings["flag"] == ""]
        flagged_count += len(readings) - len(valid)
        if len(valid):
            sites.update(valid["site"].unique())
            value_count += len(valid)
            total += float(valid["pm25"].sum())
            extremes.append(valid[["start", "pm25", "longitude", "latitude"]].agg(["min", "max"]))
    summary: Summary = {"sites": len(sites), "values": value_count, "flagged": flagged_count}
    if not extremes:
        return summary | dict.fromkeys(("mean", "min", "max", "first_hour_start", "last_hour_start"))
    minimum = pd.concat(extremes).min()
    maximum = pd.concat(extremes).max()
    time_format = "%Y-%m-%dT%H:00:00" + ("" if file.options.is_daily else "Z")
    summary |= {
        "mean": total / value_count,
        "min": float(minimum["pm25"]),
        "max": float(maximum["pm25"]),
        "first_hour_start": minimum["start"].strftime(time_format),
        "last_hour_start": maximum["start"].strftime(time_format),
    }
    if minimum.notna().all():
        edges = minimum["longitude"], minimum["latitude"], maximum["longitude"], maximum["latitude"]
        summary["sites_bbox"] = list(map(float, edges))
    return summary


def format_summary(summary: Summary) -> str:
    """Return the result of `inspect_file` as text for a terminal."""
    fields = {key: value for key, value in summary.items() if key not in ("assumptions", "config")}
    sections = ["\n".join(f"{key.replace('_', ' '):<18}{_format_value(value)}" for key, value in fields.items())]
    if "config" in summary:
        assumptions = [f"  {topic:<15} {text}" for topic, text in summary["assumptions"].items()]
        sections += ["\n".join(["Assumptions", *assumptions]), summary["config"]]
    return "\n\n".join(sections)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else str(value)


def _format_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value.as_posix() if isinstance(value, Path) else value, ensure_ascii=False)
