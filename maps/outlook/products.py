"""Assembly of an issue's official outlook from its forecast, for the listed areas and for arbitrary points."""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.aggregation import MONITOR_RADIUS_KM, compute_daily_means
from smokecal.calibrate.trend import TREND_PERCENTILES
from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.executors import limit_blas_threads, run_in_threads
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.maps.aqi import (
    AQI_TABLES,
    NO_CATEGORY,
    get_thresholds,
    round_columns,
    truncate_pm25,
)
from smokecal.maps.captions import get_forecaster_note
from smokecal.maps.geography import find_outside_jurisdiction
from smokecal.maps.geography.places import disambiguate_names, load_places
from smokecal.maps.geography.zones import load_zone_members, load_zones
from smokecal.maps.issue import Issue
from smokecal.maps.local_time import (
    find_timezone_indices,
    get_day_hours,
    get_today,
    list_forecast_days,
    localize_settings,
)
from smokecal.maps.outlook.conditions import (
    Conditions,
    assign_monitors,
    compute_conditions,
    find_distinct_columns,
    get_monitor_status,
    get_readings,
)
from smokecal.maps.outlook.official import (
    NO_AQI,
    NO_EDIT,
    AppliedEdit,
    AreaOutlook,
    CurrentConditions,
    DayVerification,
    OfficialOutlook,
    TrendEvent,
    assign_edits,
    build_days,
    read_outlook,
    resolve_trend,
    select_advice_category,
)
from smokecal.maps.outlook.tables import (
    AreaPaths,
    PathSampler,
    build_daily_table,
    build_hourly_table,
    get_percentile_levels,
)
from smokecal.maps.scales import get_sensitive_threshold
from smokecal.maps.streaming import GraphOptions, LocalDays, compute_grid

CHART_PERCENTILES = (5, 25, 75, 95)
MAX_VERIFIED_AGE_HOURS = 72  # the oldest issue, before a day began, that counts as its forecast


class _AreaSummary(NamedTuple):
    """The results for one chunk of areas."""

    conditions: list[dict[str, Any]]  # the fields `now` and `model_trend` of each `AreaOutlook`
    hourly: pd.DataFrame
    daily: pd.DataFrame


class ForecastProducts:
    """Everything that the writers of an issue render.

    Parameters
    ----------
    issue
        The forecast and the forecaster's edits.
    settings
        The configuration.
    output_directory
        Holds the earlier issues and the cached geography.
    options
        Where the grid's graph runs and what it writes. By default it runs here and writes nothing.

    Attributes
    ----------
    points
        The places and then the monitors: `kind`, `id`, `name`, `latitude`, `longitude`, `monitor`, `timezone`.
    zones
        The zones.
    grid
        The computed grid.
    monitor_status
        The result of `get_monitor_status`, with each monitor's `timezone`.
    hourly
        The model's statistics for each area and lead, in the order of `outlook.areas`.
    daily
        The model's statistics for each area and day.
    outlook
        The official outlook.
    """

    def __init__(
        self, issue: Issue, settings: Settings, output_directory: Path, options: GraphOptions | None = None
    ) -> None:
        self.issue = issue
        self.settings = settings
        self.output_directory = output_directory
        self.aqi_table = AQI_TABLES[settings.output.aqi_table]
        self.points = _locate_points(issue, settings, output_directory)
        self.zones = load_zones(settings, output_directory, issue.cells)
        monitor_timezones = self.points.timezone[self.points.kind == "monitor"].to_numpy()
        self.monitor_status = get_monitor_status(issue).assign(timezone=monitor_timezones)

        timezones = settings.region.timezones
        local_settings = {timezone: localize_settings(settings, timezone) for timezone in timezones}
        self._todays = {name: get_today(issue.issue_time, local).date() for name, local in local_settings.items()}
        days = [list_forecast_days(issue.path_times, issue.issue_time, local_settings[name]) for name in timezones]
        local_days = LocalDays(days, partial(find_timezone_indices, timezones))
        self.grid = compute_grid(issue, settings, self.zones.weights, local_days, options or GraphOptions())

        summaries = self._summarize_all_areas()
        self.hourly = _concatenate_tables([summary.hourly for summary in summaries], ["kind", "id"])
        self.daily = _concatenate_tables([summary.daily for summary in summaries], ["kind", "id", "date"])
        conditions = [fields for summary in summaries for fields in summary.conditions]
        self.outlook = self._build_model_outlook(conditions).apply_edits(issue.edits)

    @property
    def today_indices(self) -> list[int]:
        """For each time zone, the index into `outlook.dates` of its date at the issue time."""
        dates = self.outlook.dates
        return [min((today - dates[0]).days, len(dates) - 1) for today in self._todays.values()]

    @property
    def has_raw_forecast(self) -> bool:
        """Whether a smoke model covers any hour after the issue time."""
        return self.grid.has_raw_forecast

    @property
    def daily_grid(self) -> xr.Dataset:
        """The distribution of the model's daily means, as `StoredGrid.daily` describes it."""
        return self.grid.daily

    @cached_property
    def cell_outlooks(self) -> PointOutlooks:
        """The outlook of every grid cell, in row-major order."""
        return self.select_cells(np.arange(self.issue.cells.size))

    @cached_property
    def mapped_dates(self) -> list[dt.date]:
        """The dates that the model's grid or an edit covers."""
        dates = {*self.daily_grid.indexes["day"].date, *(edit.date for edit in self.outlook.edits)}
        return [date for date in self.outlook.dates if date in dates]

    def get_daily_fields(self, date: dt.date) -> xr.Dataset | None:
        """Return `daily_grid` for `date`, or None if the model does not cover it."""
        day = pd.Timestamp(date)
        return self.daily_grid.sel(day=day) if day in self.daily_grid.indexes["day"] else None

    def select_daily(self, name: str, cells: np.ndarray) -> np.ndarray:
        """Return a variable of `daily_grid` on (..., date, cell) for `outlook.dates`, with NaN on missing dates."""
        field = self.daily_grid[name].to_numpy()
        values = np.full((*field.shape[:-3], len(self.outlook.dates), len(cells)), np.nan, np.float32)
        day_indices = self.daily_grid.indexes["day"].get_indexer(pd.DatetimeIndex(self.outlook.dates))
        at_cells = field.reshape(*field.shape[:-2], self.issue.cells.size).take(cells, axis=-1)
        values[..., day_indices >= 0, :] = at_cells[..., day_indices[day_indices >= 0], :]
        return values

    def compute_conditions(
        self, percentiles: np.ndarray, monitor_ids: np.ndarray, timezone_indices: np.ndarray
    ) -> Conditions:
        """Return `conditions.compute_conditions` for locations of this issue."""
        return compute_conditions(
            self.issue,
            self.settings,
            percentiles,
            monitor_ids,
            self.monitor_status,
            timezone_indices=timezone_indices,
            has_raw_forecast=self.has_raw_forecast,
        )

    def select_cells(self, cells: np.ndarray) -> PointOutlooks:
        """Return the outlook of grid cells. A place's edit covers its nearest cell, however large the cells are."""
        latitude, longitude = self.issue.cells.get_centers(cells)

        def find_members(edit: AppliedEdit) -> np.ndarray:
            if edit.kind == "zone":
                return np.isin(cells, self.zones.footprints[self._zone_indices[edit.id]])
            place = self._get_edited_point(edit)
            is_near = compute_distance_km(place.latitude, place.longitude, latitude, longitude) <= MONITOR_RADIUS_KM
            nearest = self.issue.cells.find_nearest_cells(np.array([place.latitude]), np.array([place.longitude]))
            return is_near | (cells == nearest[0])

        return PointOutlooks(self, latitude, longitude, find_members)

    def select_points(self, latitude: np.ndarray, longitude: np.ndarray) -> PointOutlooks:
        """Return the outlook of points: the model's forecast of their cells, and the edits that contain them."""
        has_zone_edits = any(edit.kind == "zone" for edit in self.outlook.edits)
        members = self.zones.find_members(latitude, longitude) if has_zone_edits else np.empty((2, 0), int)

        def find_members(edit: AppliedEdit) -> np.ndarray:
            if edit.kind == "zone":
                return members[0, members[1] == self._zone_indices[edit.id]]
            place = self._get_edited_point(edit)
            return compute_distance_km(place.latitude, place.longitude, latitude, longitude) <= MONITOR_RADIUS_KM

        return PointOutlooks(self, latitude, longitude, find_members)

    @cached_property
    def _zone_indices(self) -> dict[str, int]:
        return {zone_id: index for index, zone_id in enumerate(self.zones.table.id)}

    def _get_edited_point(self, edit: AppliedEdit) -> AreaOutlook:
        area = self.outlook.get_area(edit.kind, edit.id)
        assert area is not None
        return area

    def _summarize_all_areas(self) -> list[_AreaSummary]:
        """Return the summary of each chunk of `points`, and then of `zones`, computed in threads."""
        output = self.settings.output
        levels = tuple(sorted({*get_percentile_levels(self.settings), *CHART_PERCENTILES}))
        thresholds = tuple(sorted({*get_thresholds(output), get_sensitive_threshold(output)}))
        sampler = PathSampler(self.issue, self.grid, output.draws, levels, thresholds)
        tasks = sampler.list_tasks(self.points, self.zones)
        with limit_blas_threads():
            return run_in_threads(*(partial(self._summarize_areas, task) for task in tasks))

    def _summarize_areas(self, sample_paths: Callable[[], AreaPaths]) -> _AreaSummary:
        paths = sample_paths()
        monitor_ids = np.asarray(paths.areas.get("monitor", [""] * len(paths.areas)), object)
        timezone_indices = pd.Index(self.settings.region.timezones).get_indexer(paths.areas.timezone)
        conditions = self.compute_conditions(paths.percentiles, monitor_ids, timezone_indices)
        hourly = build_hourly_table(paths, conditions.pm25, self.settings)
        return _AreaSummary(self._list_conditions(conditions), hourly, build_daily_table(paths, self.settings))

    def _list_conditions(self, conditions: Conditions) -> list[dict[str, Any]]:
        """Return the fields `now` and `model_trend` of each area."""
        category = self.aqi_table.classify(conditions.pm25).tolist()
        aqi = self.aqi_table.compute_aqi(conditions.pm25).tolist()
        unconfirmed_category = self.aqi_table.classify(conditions.unconfirmed_pm25).tolist()
        fields = []
        for index, trend_index in enumerate(conditions.trend_index):
            is_unconfirmed = unconfirmed_category[index] != NO_CATEGORY
            now = CurrentConditions(
                category=category[index],
                aqi=aqi[index],
                pm25=conditions.pm25[index],
                is_measured=bool(conditions.is_measured[index]),
                unconfirmed_pm25=conditions.unconfirmed_pm25[index] if is_unconfirmed else None,
                unconfirmed_category=unconfirmed_category[index] if is_unconfirmed else None,
            )
            fields.append({"now": now, "model_trend": conditions.trends[trend_index]})
        return fields

    def _tabulate_areas(self) -> pd.DataFrame:
        """Return `points` followed by the zones, with `in_jurisdiction`, and with names that are unique by kind."""
        table = pd.concat([self.points, self.zones.table.assign(monitor="")], ignore_index=True)
        table["in_jurisdiction"] = ~find_outside_jurisdiction(table, self.settings, self.output_directory)
        for _, rows in table.groupby("kind"):
            table.loc[rows.index, "name"] = disambiguate_names(rows)
        return table

    def _build_areas(self, dates: list[dt.date], conditions: list[dict[str, Any]]) -> Iterator[AreaOutlook]:
        """Yield the unedited outlook of each area for `dates`. `conditions` is that of `_AreaSummary`."""
        table = self._tabulate_areas()
        statuses = self.monitor_status.status.to_dict()

        daily_rows = defaultdict(list)
        for row in self.daily.astype(object).where(self.daily.notna(), "").to_dict("records"):
            daily_rows[row["kind"], row["id"]].append(row)

        all_zone_ids = self.zones.table.id.tolist()
        zone_ids = defaultdict(list)
        for point_index, zone_index in load_zone_members(self.zones, self.points, self.output_directory).T.tolist():
            zone_ids[point_index].append(all_zone_ids[zone_index])

        verifications: dict[tuple[str, str], DayVerification] = {}
        for timezone, rows in table[table.monitor != ""].groupby("timezone"):
            local_settings = localize_settings(self.settings, str(timezone))
            verifications |= verify_previous_day(self.issue, rows, local_settings, self.output_directory)

        for index, row in enumerate(table.to_dict("records")):
            yield AreaOutlook(
                **{name: row[name] for name in ("kind", "id", "name", "latitude", "longitude", "in_jurisdiction")},
                timezone=row["timezone"],
                today=self._todays[row["timezone"]],
                zone_ids=tuple(zone_ids[index]),
                monitor=row["monitor"] or None,
                monitor_status=statuses.get(row["monitor"]),
                days=build_days(daily_rows[row["kind"], row["id"]], dates),
                yesterday=verifications.get((row["kind"], row["id"])),
                **conditions[index],
            )

    def _build_model_outlook(self, conditions: list[dict[str, Any]]) -> OfficialOutlook:
        """Return the outlook without edits, from the earliest `today` to the last day that the model covers."""
        issue = self.issue
        settings = self.settings
        todays = list(self._todays.values())
        model_dates = map(dt.date.fromisoformat, self.daily.date.unique())
        dates = pd.date_range(min(todays), max([*todays, *model_dates])).date.tolist()
        return OfficialOutlook(
            issue_time=issue.issue_time.to_pydatetime().replace(tzinfo=dt.UTC),
            made_at=issue.provenance.made_at.to_pydatetime().replace(tzinfo=dt.UTC),
            timezone=settings.region.timezone,
            local_day=settings.output.local_day,
            mode=issue.provenance.mode,
            simulated=issue.provenance.simulated,
            agency=settings.output.agency,
            aqi_table=settings.output.aqi_table,
            note=get_forecaster_note(issue, settings),
            dates=tuple(dates),
            areas=tuple(self._build_areas(dates, conditions)),
        )


class PointOutlooks:
    """The official outlook at arbitrary points, as arrays. -1 marks a missing category, AQI or edit.

    Parameters
    ----------
    products
        The issue's products.
    latitude
        The latitude of each point.
    longitude
        The longitude of each point.
    find_members
        Returns the mask or indices of the points that an edit of a zone or place covers.

    Attributes
    ----------
    edits
        The edits of zones and places. An edit of a monitor applies to that monitor alone.
    edit_index
        The index into `edits`, on (date, point) for `products.outlook.dates`.
    model_pm25
        The model's daily median in ug/m3 on (date, point), NaN on days that it does not cover.
    model_category
        Its category.
    category
        The official category, on (date, point).
    aqi
        The official AQI, on (date, point).
    """

    def __init__(
        self,
        products: ForecastProducts,
        latitude: np.ndarray,
        longitude: np.ndarray,
        find_members: Callable[[AppliedEdit], np.ndarray],
    ) -> None:
        self._products = products
        self._latitude = latitude
        self._longitude = longitude
        self._cells = products.issue.cells.find_nearest_cells(latitude, longitude)
        dates = products.outlook.dates
        self.model_pm25 = products.select_daily("pm25_daily", self._cells)
        self.model_category = np.empty(self.model_pm25.shape, np.int8)
        self.aqi = np.empty(self.model_pm25.shape, np.int32)
        for index, pm25 in enumerate(self.model_pm25):  # by date, to bound the temporary arrays of a national grid
            self.model_category[index] = products.aqi_table.classify(pm25)
            self.aqi[index] = np.nan_to_num(products.aqi_table.compute_aqi(pm25), nan=NO_AQI)
        self.edits = [edit for edit in products.outlook.edits if edit.kind != "monitor"]
        self.edit_index = assign_edits(self.edits, dates, len(latitude), find_members)
        self.category = self.model_category.copy()
        for index, edit in enumerate(self.edits):
            is_edited = self.edit_index == index
            self.category[is_edited] = edit.category
            self.aqi[is_edited] = edit.resolve_aqi(self.aqi[is_edited])

    @cached_property
    def timezone_indices(self) -> np.ndarray:
        """Each point's index into the region's time zones. It is that of its cell, as its daily means are."""
        centers = self._products.issue.cells.get_centers(self._cells)
        return find_timezone_indices(self._products.settings.region.timezones, *centers)

    @property
    def now_pm25(self) -> np.ndarray:
        """The NowCast in ug/m3, on (point,)."""
        return self._conditions.pm25

    @property
    def now_aqi(self) -> np.ndarray:
        return self._products.aqi_table.compute_aqi(self.now_pm25).astype(int)

    @property
    def now_category(self) -> np.ndarray:
        return self._products.aqi_table.classify(self.now_pm25)

    @property
    def now_is_measured(self) -> np.ndarray:
        return self._conditions.is_measured

    @property
    def unconfirmed_pm25(self) -> np.ndarray:
        """The unresolved high reading of each point's monitor in ug/m3, or NaN."""
        return self._conditions.unconfirmed_pm25

    @property
    def advice_category(self) -> np.ndarray:
        """The category whose health advice applies today, on (point,)."""
        unconfirmed_category = self._products.aqi_table.classify(self.unconfirmed_pm25)
        today = np.take(self._products.today_indices, self.timezone_indices), np.arange(len(self._cells))
        is_edited = self.edit_index[today] != NO_EDIT
        return select_advice_category(
            self.category[today], is_edited, self.now_category, self.now_is_measured, unconfirmed_category
        )

    @property
    def trends(self) -> list[tuple[TrendEvent, ...]]:
        """The distinct official trends."""
        return self._official_trends[0]

    @property
    def trend_index(self) -> np.ndarray:
        """Each point's index into `trends`."""
        return self._official_trends[1]

    @cached_property
    def _conditions(self) -> Conditions:
        issue = self._products.issue
        monitor_ids = assign_monitors(issue, self._latitude, self._longitude)
        percentiles = self._products.grid.compute_percentiles(self._cells, TREND_PERCENTILES)
        return self._products.compute_conditions(percentiles, monitor_ids, self.timezone_indices)

    @cached_property
    def _official_trends(self) -> tuple[list[tuple[TrendEvent, ...]], np.ndarray]:
        """`trends` and `trend_index`. Each distinct combination of a model's trend and edits is resolved once."""
        edited_model_category = np.where(self.edit_index == NO_EDIT, NO_CATEGORY, self.model_category)
        keys = np.vstack([self._conditions.trend_index, self.edit_index, edited_model_category])
        distinct_keys, key_index = find_distinct_columns(keys)
        date_count = len(self.edit_index)
        indices: dict[tuple[TrendEvent, ...], int] = {}
        trend_indices = []
        for model_index, *key in distinct_keys.tolist():
            days = zip(key[:date_count], key[date_count:], strict=True)
            edits = [(self.edits[index], model_category) for index, model_category in days if index != NO_EDIT]
            trend = resolve_trend(self._conditions.trends[model_index], edits)
            trend_indices.append(indices.setdefault(trend, len(indices)))
        return list(indices), np.array(trend_indices, int)[key_index]


def verify_previous_day(
    issue: Issue, areas: pd.DataFrame, settings: Settings, output_directory: Path
) -> dict[tuple[str, str], DayVerification]:
    """Return yesterday's forecast and measurement by `(kind, id)`, for the `areas` whose monitor has a daily mean.

    The forecast is that of the last issue published before yesterday began, up to MAX_VERIFIED_AGE_HOURS before.
    """
    date = get_today(issue.issue_time, settings) - pd.Timedelta(days=1)
    hours = get_day_hours(date, date, settings)
    issue_times = pd.date_range(end=hours[0] - HOUR, periods=MAX_VERIFIED_AGE_HOURS + 1, freq="h")[::-1]
    outlooks = (read_outlook(output_directory / f"{time:{FILENAME_TIME_FORMAT}}", settings) for time in issue_times)
    previous = next(filter(None, outlooks), None)
    if previous is None:
        return {}
    forecasts = {(area.kind, area.id): area.get_day(date.date()) for area in previous.areas}
    observed = truncate_pm25(compute_daily_means(get_readings(issue, areas, hours), [slice(None)])[0])
    aqi_table = AQI_TABLES[settings.output.aqi_table]
    verifications = {}
    for kind, area_id, pm25 in zip(areas.kind, areas.id, observed.tolist(), strict=True):
        day = forecasts.get((kind, area_id))
        if np.isnan(pm25) or day is None or day.category is None or day.aqi is None:
            continue
        verifications[kind, area_id] = DayVerification(
            date=day.date,
            category=day.category,
            aqi=day.aqi,
            pm25=day.model.pm25 if day.model else None,
            observed_category=int(aqi_table.classify(pm25)),
            observed_aqi=int(aqi_table.compute_aqi(pm25)),
            observed_pm25=pm25,
        )
    return verifications


def _locate_points(issue: Issue, settings: Settings, output_directory: Path) -> pd.DataFrame:
    """Return `ForecastProducts.points`: the places and the monitors, each with its monitor and time zone."""
    places = load_places(settings, output_directory).table
    places = places.assign(monitor=assign_monitors(issue, places.latitude.values, places.longitude.values))
    points = pd.concat([places, issue.monitors], ignore_index=True)
    timezones = settings.region.timezones
    indices = find_timezone_indices(timezones, points.latitude, points.longitude)
    return points.assign(timezone=np.array(timezones, object)[indices])


def _concatenate_tables(tables: list[pd.DataFrame], key_columns: list[str]) -> pd.DataFrame:
    """Return `tables` as one table with the published precision. An empty result has `key_columns`."""
    tables = [table for table in tables if len(table)]
    return round_columns(pd.concat(tables, ignore_index=True)) if tables else pd.DataFrame(columns=key_columns)
