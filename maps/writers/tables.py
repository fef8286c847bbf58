"""The CSV tables of an issue, and a CSV writer whose output is safe to open in a spreadsheet."""

import csv
import datetime as dt
import re
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from smokecal.calibrate.aggregation import get_percentile_column
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.files import write_atomically
from smokecal.maps.aqi import CATEGORIES, get_thresholds, round_columns
from smokecal.maps.issue import ISO_TIME_FORMAT, Provenance
from smokecal.maps.local_time import get_local_date
lazy from smokecal.maps.outlook import AreaOutlook
lazy from smokecal.maps.outlook.conditions import list_withheld_readings
lazy from smokecal.maps.outlook.products import ForecastProducts
lazy from smokecal.maps.outlook.tables import get_exceedance_column, get_percentile_levels

FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")  # a prefix that a spreadsheet evaluates
ROW_CHUNK_SIZE = 50_000  # rows that are formatted at once
WITHHELD_PERIOD = dt.timedelta(hours=72)
OFFICIAL_COLUMNS = [
    "kind",
    "id",
    "date",
    "category",
    "p_category_or_worse",
    "aqi",
    "model_category",
    "model_aqi",
    "edited",
    "edit_reason",
    "clears_at",
    "worsens_at",
]


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` atomically as UTF-8, without its index. Text that matches FORMULA_PATTERN gains a leading '."""
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        append_csv(table, temporary_path)


def append_csv(table: pd.DataFrame, path: Path) -> None:
    """Append rows in the format of `write_csv`, with a header if the file is empty."""
    with path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        if not file.tell():
            writer.writerow(map(_escape_formula, table.columns))
        for start in range(0, len(table), ROW_CHUNK_SIZE):
            columns = [_format_column(column) for _, column in table.iloc[start : start + ROW_CHUNK_SIZE].items()]
            writer.writerows(zip(*columns, strict=True))


def format_product_table(table: pd.DataFrame, settings: Settings, provenance: Provenance) -> pd.DataFrame:
    """Return `table` with the published precision and the columns `aqi_table`, `mode` and `simulated`."""
    labels = {"aqi_table": settings.output.aqi_table, "mode": provenance.mode, "simulated": provenance.simulated}
    return round_columns(table).assign(**labels)


def write_tables(products: ForecastProducts, directory: Path) -> None:
    """Write the hourly and daily tables of points and of zones, and the withheld readings."""
    issue = products.issue
    withheld = list_withheld_readings(issue)
    hourly = _select_configured_columns(products)
    zone_table = products.zones.table
    zone_hours = hourly[hourly.kind == "zone"].drop(columns=["monitor", "pm25_raw", "observed"], errors="ignore")
    daily = _build_official_table(products)
    point_days = products.points.merge(daily, on=["kind", "id"])
    tables = {
        "withheld.csv": withheld[withheld.time_end > issue.issue_time - WITHHELD_PERIOD],
        "sites.csv": _build_point_hours(hourly, products),
        "zones.csv": zone_hours.reindex(columns=zone_table.columns.union(zone_hours.columns, sort=False)),
        "outlook.csv": point_days.assign(
            monitor_status=point_days.monitor.map(products.monitor_status.status),
            monitor_note=point_days.monitor.map(issue.observations.get_site_notes()),
        ),
        "zone_outlook.csv": zone_table.merge(daily, on=["kind", "id"]),
    }
    for name, table in tables.items():
        table = format_product_table(table, products.settings, issue.provenance)
        write_csv(table.assign(issue_time=f"{issue.issue_time:{ISO_TIME_FORMAT}}"), directory / name)


def _build_point_hours(hourly: pd.DataFrame, products: ForecastProducts) -> pd.DataFrame:
    """Return the rows of `hourly` for places and monitors, with the state of each one's monitor at lead 0."""
    zone_columns = products.zones.table.columns.difference(products.points.columns)
    table = hourly[hourly.kind != "zone"].drop(columns=zone_columns, errors="ignore")
    if table.empty:
        return table
    status = products.monitor_status
    withheld = status[status.status.isin(["withheld", "unresolved"])]
    current_monitor = table.monitor.where(table.lead == 0)
    return table.assign(
        monitor_status=current_monitor.map(status.status),
        withheld=current_monitor.map(withheld.value),
        withheld_reason=current_monitor.map(withheld.reason),
    )


def _select_configured_columns(products: ForecastProducts) -> pd.DataFrame:
    """Return the hourly table without the percentiles and probabilities that only the page's chart needs."""
    configured = {
        *map(get_percentile_column, get_percentile_levels(products.settings)),
        *map(get_exceedance_column, get_thresholds(products.settings.output)),
    }
    optional = products.hourly.filter(regex=r"^(pm25_p\d|p_above_)").columns
    return products.hourly.drop(columns=optional.difference(list(configured)))


def _build_official_table(products: ForecastProducts) -> pd.DataFrame:
    """Return one row for each area and day that has a category: the official values, then the model's statistics."""
    rows = []
    for area in products.outlook.areas:
        change_times = _get_change_times(area, products.settings)
        rows += [
            (
                area.kind,
                area.id,
                day.date.isoformat(),
                CATEGORIES[day.category],
                day.model.get_probability_at_least(day.category) if day.model else None,
                day.aqi,
                CATEGORIES[day.model.category] if day.model else None,
                day.model.aqi if day.model else None,
                day.edit is not None,
                day.edit.reason if day.edit else "",
                change_times.get(("clears", day.date)),
                change_times.get(("worsens", day.date)),
            )
            for day in area.days
            if day.category is not None
        ]
    official = pd.DataFrame(rows, columns=OFFICIAL_COLUMNS).astype({"kind": str, "id": str, "model_aqi": "Int64"})
    statistics = products.daily.drop(columns=[*OFFICIAL_COLUMNS[3:], "hours_past", "past_pm25"], errors="ignore")
    table = official.merge(statistics, "left", on=["kind", "id", "date"])
    counts = {name: table[name].fillna(0).astype(int) for name in table if name.startswith("hours_")}
    return table.assign(**counts, part_day=table.get("part_day", pd.Series(False, table.index)).eq(True))


def _get_change_times(area: AreaOutlook, settings: Settings) -> dict[tuple[str, dt.date], str]:
    """Return the first time of each type of event in the official trend, by type and local day."""
    change_times: dict[tuple[str, dt.date], str] = {}
    timezone = ZoneInfo(area.timezone or settings.region.timezone)
    listed_dates = [day.date for day in area.days if day.category is not None]
    for event in area.trend:
        if event.time is None:
            continue
        date = get_local_date((event.time + HOUR / 2).astimezone(timezone), settings.output.local_day)
        if listed_dates:
            # An hour that belongs to no listed day, such as one in a short last day, goes to the nearest row.
            date = min(max(date, listed_dates[0]), listed_dates[-1])
        change_times.setdefault((event.type, date), event.time.isoformat(timespec="minutes"))
    return change_times


def _format_column(column: pd.Series) -> list[str]:
    """Return the text of each value, or "" where it is missing. Each distinct value is formatted once."""
    codes, values = pd.factorize(column)
    if isinstance(values, pd.DatetimeIndex):
        texts = values.strftime(ISO_TIME_FORMAT).tolist()
    elif values.dtype.kind == "f":
        texts = values.to_numpy().astype(str).tolist()
    else:
        texts = [_escape_formula(value) for value in values.tolist()]
    return np.array([*texts, ""], object)[codes].tolist()


def _escape_formula(value: object) -> str:
    """Return `value` as text, with a leading apostrophe if it is a string that matches FORMULA_PATTERN."""
    return f"'{value}" if isinstance(value, str) and FORMULA_PATTERN.match(value) else str(value)
