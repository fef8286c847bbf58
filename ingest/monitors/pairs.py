"""Reader for tables of paired observed and forecast PM2.5, at any regular time step."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.ingest.monitors.concentrations import (
    MIN_PM25,
    detect_flagged_rows,
    find_flag_columns,
    parse_heading_factor,
)
from smokecal.ingest.monitors.layouts import DEFAULT_HEADINGS
from smokecal.ingest.tables import (
    TableInput,
    find_column,
    normalize_labels,
    parse_numbers,
    parse_positions,
    parse_times,
    raise_for_invalid_rows,
    read_table,
    require_column,
)
from smokecal.ingest.tables.values import find_heading_timezone, get_source, split_subheadings

MAX_STEPS = 100_000
MAX_VALUES = 30_000_000  # steps x sites, gaps included; also the limit for each model's runs
MAX_MODELS = 16
DEFAULT_MODEL = "forecast"
MAX_OBSERVED_PM25 = 9000.0  # ug/m3; higher observations are missing-value codes. Forecasts have no upper limit
_MODEL_HEADING = re.compile(r"(?i)forecast[_ .-]+(\w[^(\[]*?)\s*([(\[].*)?")
_RESERVED_SUFFIX = re.compile(r"(?i)(issue|init|valid|reference)?[_ ]?(time|date|hour|day|lead)?|pm_?2[._]?5")


@dataclass(frozen=True)
class PairedSeries:
    """Observations and forecasts on one regular time axis.

    Attributes
    ----------
    sites
        `latitude` and `longitude`, indexed by site id in sorted order.
    times
        Naive UTC. The axis starts one step before the table's first time.
    observed
        (time, site) in ug/m3, NaN where missing.
    forecasts
        By model name, one row per forecast value: `time_index`, `site_index`, `pm25` in ug/m3 and, if
        `has_issue_times`, `issue_time`.
    """

    sites: pd.DataFrame
    times: pd.DatetimeIndex
    observed: np.ndarray
    forecasts: dict[str, pd.DataFrame]
    has_issue_times: bool


def read_pairs(source: TableInput) -> PairedSeries:
    """Read a table of `time`, `site`, `latitude`, `longitude`, `observed`, and `forecast` or `forecast_NAME` columns.

    An optional `issue_time` column gives the time at which each row's forecasts became available. Times are in
    UTC and values in ug/m3, unless a cell or a heading states otherwise. A flag column withholds observed values.
    """
    table = read_table(source)
    path = get_source(table)
    site_column = require_column(table, *DEFAULT_HEADINGS["site"])
    time_column = require_column(table, "time", "date", "datetime", "timestamp", "valid time")
    model_columns = _find_model_columns(table, path)
    issue_column = find_column(table, "issue_time", "issued", "init_time", "init")
    observed_column = require_column(table, "observed")
    subheadings, table = split_subheadings(table, time_column, observed_column, *model_columns.values())
    if table.empty:
        raise InputError(f"{path}: the table has no rows. Add one for each time and site.")

    row_times = _parse_utc_times(table, time_column)
    site_indices, sites = _parse_sites(table, site_column, row_times)
    times = _build_time_axis(table, time_column, row_times, len(sites), path)
    keys = pd.DataFrame({"time_index": times.get_indexer(row_times), "site_index": site_indices})

    values = _parse_observations(table, observed_column, subheadings)
    rows = _select_values(table, time_column, keys.assign(pm25=values), f'"{observed_column}". Keep only one.')
    observed = np.full((len(times), len(sites)), np.nan)
    observed[rows["time_index"], rows["site_index"]] = rows["pm25"]

    remedy = "Keep only one, or add an issue_time column."
    if issue_column:
        keys["issue_time"] = _parse_issue_times(table, issue_column, list(model_columns.values()))
        remedy = "Keep only one."
    forecasts = {}
    for model, column in model_columns.items():
        rows = keys.assign(pm25=_parse_concentrations(table, column, subheadings))
        forecasts[model] = _select_values(table, time_column, rows, f'"{column}". {remedy}')
        if issue_column:
            _check_run_sizes(forecasts[model], model, len(sites), path)
    return PairedSeries(sites, times, observed, forecasts, issue_column is not None)


def _find_model_columns(table: pd.DataFrame, path: str) -> dict[str, str]:
    """Return the heading of each model's forecasts, by model name."""
    matches = filter(None, map(_MODEL_HEADING.fullmatch, table.columns))
    columns = [(match[1], match[0]) for match in matches if not _RESERVED_SUFFIX.fullmatch(match[1])]
    default_headings = DEFAULT_MODEL, "forecast_pm25"
    default_column = find_column(table, *default_headings) if columns else require_column(table, *default_headings)
    if default_column:
        columns.insert(0, (DEFAULT_MODEL, default_column))
    if len({model.lower() for model, _ in columns}) < len(columns) or len(columns) > MAX_MODELS:
        raise InputError(
            f"{path}: it has {len(columns)} forecast columns. Give at most {MAX_MODELS}, each with its own name."
        )
    return dict(columns)


def _parse_utc_times(table: pd.DataFrame, column: str) -> pd.DatetimeIndex:
    return parse_times(table, column, find_heading_timezone(column) or "UTC")


def _parse_concentrations(table: pd.DataFrame, column: str, subheadings: pd.DataFrame) -> np.ndarray:
    """Return a column in ug/m3, from the unit in its heading or in a row below that."""
    factors = (parse_heading_factor(table, text) for text in (column, *subheadings[column].dropna()))
    return parse_numbers(table, column) * next(filter(None, factors), 1)


def _parse_observations(table: pd.DataFrame, column: str, subheadings: pd.DataFrame) -> np.ndarray:
    """Return the observed column in ug/m3, with NaN for flagged values and for high missing-value codes."""
    values = _parse_concentrations(table, column, subheadings)
    remedy = "Empty the invalid observations, and remove this column."
    for flag_column in find_flag_columns(table, column):
        values[detect_flagged_rows(table, flag_column, np.isfinite(values), remedy)] = np.nan
    return np.where(values < MAX_OBSERVED_PM25, values, np.nan)


def _parse_sites(table: pd.DataFrame, column: str, times: pd.DatetimeIndex) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each row's site index, and each site's earliest position, indexed by id in sorted order."""
    raise_for_invalid_rows(table, column, table[column].isna(), "should name a site. Fill it in, or delete the row.")
    latitude, longitude = parse_positions(table)
    site_indices, site_ids = pd.factorize(normalize_labels(table[column], latitude, longitude), sort=True)
    rows = pd.DataFrame({"site": site_indices, "time": times, "latitude": latitude, "longitude": longitude})
    sites = rows.dropna().sort_values("time", kind="stable").groupby("site")[["latitude", "longitude"]].first()
    problem = "has no latitude and longitude on any row. Add them."
    raise_for_invalid_rows(table, column, ~rows["site"].isin(sites.index), problem)
    return site_indices, sites.set_axis(pd.Index(site_ids, dtype=str, name="site"))


def _build_time_axis(
    table: pd.DataFrame, column: str, times: pd.DatetimeIndex, site_count: int, path: str
) -> pd.DatetimeIndex:
    """Return every step from one before the first time. The step is the modal gap, which must divide all gaps."""
    unique_times = times.unique().sort_values()
    if len(unique_times) < 2:
        raise InputError(f"{path}: every row has the same time. Give at least two times.")
    first = unique_times[0]
    last = unique_times[-1]
    step = unique_times.to_series().diff().mode().iloc[0]
    phase = pd.Series((times - first) % step)
    problem = f"is off the table's regular step of {step.to_pytimedelta()}. Use one step, in UTC or standard time."
    raise_for_invalid_rows(table, column, phase != phase.mode().iloc[0], problem)
    step_count = (last - first) // step + 2
    if step_count > MAX_STEPS or step_count * site_count > MAX_VALUES:
        raise InputError(
            f"{path}: {first} to {last} is {step_count:,} steps at {site_count:,} sites, and the limits are "
            f"{MAX_STEPS:,} steps and {MAX_VALUES:,} values. Check for a mistyped year, or split the table."
        )
    return pd.date_range(first - step, last, freq=step)


def _parse_issue_times(table: pd.DataFrame, column: str, forecast_columns: list[str]) -> np.ndarray:
    """Return each row's issue time, which only rows without a forecast may omit."""
    is_empty = table[column].isna().to_numpy()
    has_forecast = table[forecast_columns].notna().any(axis="columns")
    problem = "should state when the row's forecast was known. Fill it in."
    raise_for_invalid_rows(table, column, is_empty & has_forecast, problem)
    issue_times = np.zeros(len(table), "datetime64[us]")
    if not is_empty.all():
        issue_times[~is_empty] = _parse_utc_times(table[~is_empty], column)
    return issue_times


def _select_values(table: pd.DataFrame, time_column: str, rows: pd.DataFrame, conflict: str) -> pd.DataFrame:
    """Return the `rows` whose `pm25` is present. Rows with equal keys must agree; `conflict` ends that error."""
    is_present = rows["pm25"] > MIN_PM25
    present = rows[is_present]
    is_conflict = present.drop(columns="pm25").duplicated() & ~present.duplicated()
    problem = f"repeats an earlier row's site and time with another {conflict}"
    raise_for_invalid_rows(table, time_column, is_conflict.reindex(rows.index, fill_value=False), problem)
    return present


def _check_run_sizes(forecasts: pd.DataFrame, model: str, site_count: int, path: str) -> None:
    """Raise an InputError if the runs of `model`, as dense arrays, would exceed MAX_STEPS or MAX_VALUES."""
    steps = forecasts.groupby("issue_time")["time_index"]
    value_count = (steps.max() - steps.min()).sum() * site_count
    if steps.ngroups > MAX_STEPS or value_count > MAX_VALUES:
        raise InputError(
            f"{path}: the runs of {model} have {steps.ngroups:,} issue times and {value_count:,} values, and the "
            f"limits are {MAX_STEPS:,} and {MAX_VALUES:,}. Check the issue_time column, or split the table."
        )
