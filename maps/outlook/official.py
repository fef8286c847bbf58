"""The official outlook, and its files: outlook.json, its JSON Schema and outlook.geojson.

The outlook is the model's forecast, overridden by edits of zones and then by edits of places.
Official values are computed from the model's values and the edits, so the two cannot disagree. The docstrings of the
classes become the descriptions in the JSON Schema.
"""

import datetime as dt
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
    computed_field,
)
from pydantic_core import to_json

from smokecal.configs.base import sanitize_text
from smokecal.configs.settings import Settings
from smokecal.ingest.common.files import FILENAME_TIME_FORMAT, write_atomically
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.maps.aqi import AQI_RANGES, CATEGORIES, NO_CATEGORY, PALETTES, PROBABILITY_COLUMNS, SENSITIVE_CATEGORY
from smokecal.maps.localization import ENGLISH, Language
lazy from smokecal.calibrate.aggregation import MONITOR_RADIUS_KM
lazy from smokecal.maps.issue import ISO_TIME_FORMAT, Edit

OUTLOOK_JSON = "outlook.json"
OUTLOOK_SCHEMA = "outlook.schema.json"
OUTLOOK_GEOJSON = "outlook.geojson"
MIN_GEOJSON_DAYS = 5  # a GIS layer needs the same fields in every issue
NO_AQI = -1
NO_EDIT = -1
EDIT_ORDER = ("zone", "place", "monitor")  # an edit of a later kind overrides one of an earlier kind
CAVEAT_TYPES = ("unconfirmed", "monitors_only")  # facts about the inputs, which no edit contradicts

AreaKind = Literal["place", "monitor", "zone"]
TrendType = Literal[
    "worsens", "clears", "persists", "uncertain", "possible", "steady", "monitors_only", "unconfirmed", "edit"
]
# An index into CATEGORIES in Python, and the category's English name in JSON.
Category = Annotated[
    int,
    Field(ge=0, lt=len(CATEGORIES)),
    BeforeValidator(lambda value: CATEGORIES.index(value) if isinstance(value, str) else value),
    PlainSerializer(CATEGORIES.__getitem__, str, when_used="json"),
    WithJsonSchema({"type": "string", "enum": list(CATEGORIES)}),
]
Aqi = Annotated[int, Field(ge=0)]
Concentration = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]

logger = logging.getLogger(__name__)


class OutlookModel(BaseModel):
    """The base of the immutable models that make up outlook.json."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        use_attribute_docstrings=True,
        json_schema_serialization_defaults_required=True,
        field_title_generator=lambda name, _: name,
    )


class ModelDay(OutlookModel):
    """The model's forecast of a local day's mean PM2.5. Concentrations are in ug/m3."""

    category: Category
    aqi: Aqi
    pm25: Concentration
    """The median, which determines `category` and `aqi`."""
    pm25_p05: Concentration
    pm25_p95: Concentration
    probabilities: Annotated[tuple[Probability, ...], Field(min_length=len(CATEGORIES), max_length=len(CATEGORIES))]
    """The probability of each category, from Good to Hazardous."""
    part_day: bool = False
    """Whether the mean omits some of the day's hours."""
    hours_forecast: int = 24
    hours_past: int = 0
    """The number of measured or estimated hours up to the issue time."""
    past_pm25: float | None = None
    """The mean of those hours."""
    worst_hour: AwareDatetime | None = None
    """The start of the hour with the highest PM2.5, if the sampled paths agree on it."""

    def get_probability_at_least(self, category: int) -> float:
        """Return the probability of `category` or worse."""
        return min(round(sum(self.probabilities[category:]), 6), 1.0) if category else 1.0


class AppliedEdit(OutlookModel):
    """A forecaster's category for a day. `kind`, `id` and `name` identify the edited area, such as a town's county."""

    kind: AreaKind
    id: str
    name: str
    date: dt.date
    category: Category
    aqi: Aqi | None = None
    """The AQI, if the forecaster gave one."""
    reason: str

    def resolve_aqi(self, model_aqi: ArrayLike) -> np.ndarray:
        """Return `aqi` if given, else the value in `category` nearest to `model_aqi`, or its midpoint for NO_AQI."""
        if self.aqi is not None:
            return np.full(np.shape(model_aqi), self.aqi)
        low, high = AQI_RANGES[self.category]
        is_unbounded = self.category == len(CATEGORIES) - 1
        nearest = np.clip(np.asarray(model_aqi), low, None if is_unbounded else high)
        return np.where(np.equal(model_aqi, NO_AQI), (low + high) // 2, nearest)


class DayOutlook(OutlookModel):
    """The official forecast of one area and local day."""

    date: dt.date
    model: ModelDay | None = None
    """Null if the model covers too little of the day."""
    edit: AppliedEdit | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def category(self) -> Category | None:
        """The forecaster's category, or else the model's. Null if there is no forecast."""
        source = self.edit or self.model
        return source.category if source else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def aqi(self) -> Aqi | None:
        """The forecaster's AQI, or else the model's. Null if there is no forecast."""
        if self.edit:
            return int(self.edit.resolve_aqi(self.model.aqi if self.model else NO_AQI))
        return self.model.aqi if self.model else None

    def get_probability_at_least(self, category: int) -> float | None:
        """Return the probability of `category` or worse: 1 or 0 on an edited day, and None without a forecast."""
        if self.edit:
            return float(self.edit.category >= category)
        return self.model.get_probability_at_least(category) if self.model else None


class CurrentConditions(OutlookModel):
    """EPA's NowCast at the issue time. Concentrations are in ug/m3."""

    category: Category
    aqi: Aqi
    pm25: Concentration
    is_measured: bool
    """Whether it comes from a monitor's readings alone."""
    unconfirmed_pm25: float | None = None
    """A high reading that quality control has neither confirmed nor rejected. It is not part of the NowCast."""
    unconfirmed_category: Category | None = None


class TrendEvent(OutlookModel):
    """One statement of what to expect."""

    type: TrendType
    time: AwareDatetime | None = None
    """When the air `worsens` or `clears`, until when smoke `persists`, or from when it is `possible`."""
    date: dt.date | None = None
    """The day of an `edit`."""
    category: Category | None = None
    """The category of an `edit`."""

    # Aware times are equal across time zones, but these events are worded differently.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrendEvent) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def _get_key(self) -> tuple:
        return self.type, self.time, self.time and self.time.utcoffset(), self.date, self.category


class DayVerification(OutlookModel):
    """The official forecast that was published before a day began, and the monitor's daily mean in ug/m3."""

    date: dt.date
    category: Category
    aqi: Aqi
    pm25: Concentration | None
    """The model's median."""
    observed_category: Category
    observed_aqi: Aqi
    observed_pm25: Concentration


class AreaOutlook(OutlookModel):
    """The official forecast of a place, monitor or zone."""

    kind: AreaKind
    id: str
    name: str
    """Distinct among the areas of its kind."""
    latitude: float
    longitude: float
    timezone: str | None = None
    """The time zone of its days and times. Null means the outlook's."""
    today: dt.date | None = None
    """The date there at the issue time. Null means the first of the outlook's `dates`."""
    in_jurisdiction: bool = True
    """False for a built-in town or county outside the US state or states that the region covers."""
    zone_ids: tuple[str, ...] = ()
    """The zones that contain this place or monitor."""
    monitor: str | None = None
    """The id of the monitor that represents this area."""
    monitor_status: str | None = None
    now: CurrentConditions | None = None
    days: tuple[DayOutlook, ...]
    """One for each of the outlook's `dates`."""
    model_trend: tuple[TrendEvent, ...] = ()
    """What the model expects, before edits."""
    yesterday: DayVerification | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def trend(self) -> tuple[TrendEvent, ...]:
        """What to expect: the model's statements that no edit contradicts, and then the edits."""
        edits = [(day.edit, day.model.category if day.model else NO_CATEGORY) for day in self.days if day.edit]
        return resolve_trend(self.model_trend, edits)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def advice_category(self) -> Category | None:
        """The category whose health advice applies today."""
        today = self.current_days[0]
        now = self.now
        category = select_advice_category(
            _fill_category(today.category),
            today.edit is not None,
            _fill_category(now.category if now else None),
            bool(now and now.is_measured),
            _fill_category(now.unconfirmed_category if now else None),
        )
        return None if category == NO_CATEGORY else int(category)

    @property
    def current_days(self) -> tuple[DayOutlook, ...]:
        """The days from `today` on. It is later than the outlook's first date once midnight has passed there."""
        if self.today is None:
            return self.days
        return tuple(day for day in self.days if day.date >= self.today) or (DayOutlook(date=self.today),)

    @property
    def severity(self) -> int:
        """The highest official AQI of now, today and tomorrow, or NO_AQI."""
        periods = (self.now, *self.current_days[:2])
        return max((period.aqi for period in periods if period and period.aqi is not None), default=NO_AQI)

    def get_day(self, date: dt.date) -> DayOutlook | None:
        """Return the outlook for `date`, or None if it is outside the outlook's dates."""
        return next((day for day in self.days if day.date == date), None)


class OfficialOutlook(OutlookModel):
    """The official smoke outlook of one issue."""

    schema_version: Literal[1] = 1
    """Raised when a field is removed or changes its meaning. Fields may be added without notice."""
    issue_time: AwareDatetime
    made_at: AwareDatetime | None = None
    timezone: str
    local_day: Literal["standard", "clock"] = "standard"
    """Whether days run from midnight to midnight in standard time or in clock time."""
    mode: str = "normal"
    """Anything but "normal" means that an input was missing or late."""
    simulated: bool = False
    agency: str = ""
    aqi_table: str = "2024"
    """The year of EPA's breakpoints."""
    note: str = ""
    dates: Annotated[tuple[dt.date, ...], Field(min_length=1)]
    """Consecutive local days, from the earliest `today` of any area to the last that the model or an edit covers."""
    edits: tuple[AppliedEdit, ...] = ()
    """The edits in force, in the order of application: a later one overrides an earlier one."""
    areas: tuple[AreaOutlook, ...]

    @property
    def default_area(self) -> AreaOutlook | None:
        """The place in the agency's jurisdiction with the worst air; without places, such a zone or monitor."""
        ranked = (area for kind in ("place", "zone", "monitor") for area in self.rank_areas(kind))
        return next((area for area in ranked if area.in_jurisdiction), next(iter(self.areas), None))

    def get_area(self, kind: str, id: str) -> AreaOutlook | None:
        """Return the area with this `kind` and `id`, or None."""
        return next((area for area in self.areas if area.id == id and area.kind == kind), None)

    def rank_areas(self, kind: str) -> list[AreaOutlook]:
        """Return the areas of `kind`, worst air first."""
        return sorted((area for area in self.areas if area.kind == kind), key=lambda area: -area.severity)

    def list_edits(self) -> list[AppliedEdit]:
        """Return the edits in force in display order: by date, and the worst category first."""
        return sorted(self.edits, key=lambda edit: (edit.date, -edit.category))

    def list_verified_areas(self) -> list[AreaOutlook]:
        """Return one area with `yesterday` for each monitor: the first place that it represents, or else itself."""
        by_monitor: dict[str | None, AreaOutlook] = {}
        for area in sorted(self.areas, key=lambda area: area.kind != "place"):
            if area.yesterday:
                by_monitor.setdefault(area.monitor, area)
        return list(by_monitor.values())

    def _resolve_edits(self, edits: Iterable[Edit]) -> list[AppliedEdit]:
        """Return `edits` in the order of application, without those of past days and of unknown areas.

        `edits` are oldest first. Of several for one area and day, the last is kept.
        """
        areas: dict[tuple[str, str], AreaOutlook] = {(area.kind, area.id): area for area in self.areas}
        applied: dict[tuple[str, str, dt.date], AppliedEdit] = {}
        for edit in edits:
            area = areas.get((edit.kind, edit.id))
            if area and edit.date >= self.dates[0]:
                key = (area.kind, area.id, edit.date)
                applied.pop(key, None)
                applied[key] = AppliedEdit(
                    kind=area.kind,
                    id=area.id,
                    name=area.name,
                    date=edit.date,
                    category=CATEGORIES.index(edit.category),
                    aqi=edit.aqi,
                    reason=sanitize_text(edit.reason),
                )
        return sorted(applied.values(), key=lambda edit: EDIT_ORDER.index(edit.kind))

    def apply_edits(self, edits: Iterable[Edit]) -> Self:
        """Return the outlook with `edits`, oldest first, in place of its current edits.

        An edit of a zone applies to the places and monitors inside it. An edit of a place applies to the monitors
        within MONITOR_RADIUS_KM.
        """
        applied = self._resolve_edits(edits)
        model_dates = (day.date for area in self.areas for day in area.days if day.model)
        todays = (area.today for area in self.areas if area.today)
        last_date = max((self.dates[0], *todays, *model_dates, *(edit.date for edit in applied)))
        dates = tuple(self.dates[0] + dt.timedelta(offset) for offset in range((last_date - self.dates[0]).days + 1))
        indices = {(area.kind, area.id): index for index, area in enumerate(self.areas)}
        is_monitor = np.array([area.kind == "monitor" for area in self.areas], bool)
        latitude, longitude = np.array([(area.latitude, area.longitude) for area in self.areas]).reshape(-1, 2).T

        def find_members(edit: AppliedEdit) -> np.ndarray:
            index = indices[edit.kind, edit.id]
            is_member = np.array([edit.kind == "zone" and edit.id in area.zone_ids for area in self.areas])
            if edit.kind == "place":
                distance_km = compute_distance_km(latitude[index], longitude[index], latitude, longitude)
                is_member = is_monitor & (distance_km <= MONITOR_RADIUS_KM)
            is_member[index] = True
            return is_member

        edit_indices = assign_edits(applied, dates, len(self.areas), find_members)
        areas = []
        for area, day_indices in zip(self.areas, edit_indices.T.tolist(), strict=True):
            day_edits = [None if index == NO_EDIT else applied[index] for index in day_indices]
            areas.append(_replace_edits(area, dict(zip(dates, day_edits, strict=True))))
        return self.model_copy(update={"dates": dates, "edits": tuple(applied), "areas": tuple(areas)})


def assign_edits(
    edits: Sequence[AppliedEdit],
    dates: Sequence[dt.date],
    location_count: int,
    find_members: Callable[[AppliedEdit], np.ndarray],
) -> np.ndarray:
    """Return the (date, location) index into `edits` of the last edit that covers each location, or NO_EDIT.

    `find_members` returns the mask or indices of the locations that an edit covers.
    """
    edit_indices = np.full((len(dates), location_count), NO_EDIT, np.int32)
    for index, edit in enumerate(edits):
        edit_indices[dates.index(edit.date), find_members(edit)] = index
    return edit_indices


def resolve_trend(
    model_trend: Sequence[TrendEvent], edits: Sequence[tuple[AppliedEdit, int]]
) -> tuple[TrendEvent, ...]:
    """Return the events of `model_trend` that no edit contradicts, followed by one event for each edit.

    `edits` pairs each edit, in order of date, with the model's category for its day. If an edit changes a category,
    only CAVEAT_TYPES and the model's timed events before that day remain. No clearing remains if an edit changes a
    category to one with a health warning.
    """
    overrides = [edit for edit, model_category in edits if edit.category != model_category]
    if overrides:
        adds_smoke = any(edit.category >= SENSITIVE_CATEGORY for edit in overrides)
        model_trend = [
            event
            for event in model_trend
            if event.type in CAVEAT_TYPES
            or (event.time and event.time.date() < overrides[0].date and not (adds_smoke and event.type == "clears"))
        ]
    return *model_trend, *(TrendEvent(type="edit", date=edit.date, category=edit.category) for edit, _ in edits)


def select_advice_category(
    day_category: ArrayLike,
    is_edited: ArrayLike,
    now_category: ArrayLike,
    is_measured: ArrayLike,
    unconfirmed_category: ArrayLike,
) -> np.ndarray:
    """Return the category whose advice applies today. The arguments broadcast, with NO_CATEGORY where unknown.

    It is the worst of today's category, the NowCast's and an unconfirmed reading's. An edit overrides the model's
    estimates and unconfirmed readings, but never lowers the advice below a measured NowCast.
    """
    measured_category = np.where(is_measured, now_category, NO_CATEGORY)
    current_category = np.where(is_edited, measured_category, np.maximum(now_category, unconfirmed_category))
    return np.maximum(day_category, current_category)


def _fill_category(category: int | None) -> int:
    return NO_CATEGORY if category is None else category


def _replace_edits(area: AreaOutlook, edits: Mapping[dt.date, AppliedEdit | None]) -> AreaOutlook:
    """Return `area` with one day for each date of `edits`, which has that date's edit and the same model values."""
    if {day.date: day.edit for day in area.days} == edits:
        return area
    models = {day.date: day.model for day in area.days}
    days = tuple(DayOutlook(date=date, model=models.get(date), edit=edit) for date, edit in edits.items())
    return area.model_copy(update={"days": days})


def format_trend_event(event: TrendEvent, language: Language) -> str:
    """Return a sentence without its full stop, such as "Likely to clear by Monday 5 pm"."""
    return language.phrases["trends"][event.type].format(
        moment=language.format_weekday_time(event.time) if event.time else "",
        date=language.format_date(event.date) if event.date else "",
        category="" if event.category is None else language.categories[event.category],
    )


def format_trend(events: Iterable[TrendEvent], language: Language) -> str:
    """Return one sentence for each event."""
    return " ".join(f"{format_trend_event(event, language).rstrip('.')}." for event in events)


def format_edits(edits: Iterable[AppliedEdit], language: Language) -> list[str]:
    """Return a text for each distinct day, category and reason in `edits`, which names all of its areas."""
    names: dict[tuple[dt.date, int, str], list[str]] = {}
    for edit in edits:
        names.setdefault((edit.date, edit.category, edit.reason), []).append(edit.name)
    return [
        language.format_phrase(
            "edit_notice",
            name="; ".join(area_names),
            date=language.format_date(date),
            category=language.categories[category],
            reason=reason,
        )
        for (date, category, reason), area_names in names.items()
    ]


def build_schema() -> dict[str, Any]:
    """Return the JSON Schema of outlook.json."""
    schema = OfficialOutlook.model_json_schema(mode="serialization")
    version = schema["properties"]["schema_version"]["const"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$id": f"urn:smokecal:outlook:{version}",
    } | schema


def write_outlook(outlook: OfficialOutlook, zone_geometries: Mapping[str, dict], palette: str, directory: Path) -> None:
    """Write OUTLOOK_JSON, OUTLOOK_SCHEMA and OUTLOOK_GEOJSON. `zone_geometries` holds GeoJSON geometries by zone id."""
    features = []
    for area in outlook.areas:
        if area.kind != "monitor":
            point = {"type": "Point", "coordinates": [area.longitude, area.latitude]}
            geometry = zone_geometries[area.id] if area.kind == "zone" else point
            properties = _build_properties(outlook, area, palette)
            features.append({"type": "Feature", "properties": properties, "geometry": geometry})
    contents = {
        OUTLOOK_JSON: outlook.model_dump_json(),
        OUTLOOK_SCHEMA: json.dumps(build_schema(), indent=2),
        OUTLOOK_GEOJSON: to_json({"type": "FeatureCollection", "features": features}).decode(),
    }
    for name, text in contents.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(f"{text}\n", "utf-8")


def read_outlook(directory: Path, settings: Settings) -> OfficialOutlook | None:
    """Return the outlook of the issue in `directory`, or None if it has none or the file is unreadable.

    An issue from before outlook.json is migrated from its CSV tables. It has no `now`, trends or `zone_ids`.
    """
    try:
        if (directory / OUTLOOK_JSON).exists():
            return OfficialOutlook.model_validate_json((directory / OUTLOOK_JSON).read_bytes())
        if (directory / "outlook.csv").exists():
            return _migrate_tables(directory, settings)
    except (OSError, ValueError, KeyError) as error:
        logger.warning("Warning: the outlook in %s cannot be read (%s).", directory, str(error).partition("\n")[0])
    return None


def build_days(rows: Iterable[Mapping[str, Any]], dates: Sequence[dt.date]) -> tuple[DayOutlook, ...]:
    """Return an unedited day for each of `dates`, from one area's rows of the daily table, with "" where missing."""
    models = {}
    for row in rows:
        fields = {name: row[name] for name in ModelDay.model_fields if row.get(name, "") != ""}
        models[row["date"]] = ModelDay(**fields, probabilities=tuple(row[name] for name in PROBABILITY_COLUMNS))
    return tuple(DayOutlook(date=date, model=models.get(date.isoformat())) for date in dates)


def _build_properties(outlook: OfficialOutlook, area: AreaOutlook, palette: str) -> dict[str, Any]:
    """Return flat properties, because GIS programs cannot style or filter by nested ones. Day 1 is today."""

    def get_name(category: int | None) -> str | None:
        return None if category is None else CATEGORIES[category]

    advice_category = area.advice_category
    properties: dict[str, Any] = {
        "kind": area.kind,
        "id": area.id,
        "name": area.name,
        "issue_time": f"{outlook.issue_time:{ISO_TIME_FORMAT}}",
        "mode": outlook.mode,
        "simulated": outlook.simulated,
        "now_category": get_name(area.now.category if area.now else None),
        "now_aqi": area.now.aqi if area.now else None,
        "trend": format_trend(area.trend, ENGLISH),
        "advice": None if advice_category is None else ENGLISH.advice[advice_category],
    }
    for offset in range(max(len(outlook.dates), MIN_GEOJSON_DAYS)):
        date = (area.today or outlook.dates[0]) + dt.timedelta(offset)
        day = area.get_day(date) or DayOutlook(date=date)
        fields = {
            "date": date.isoformat(),
            "category": get_name(day.category),
            "aqi": day.aqi,
            "color": None if day.category is None else PALETTES[palette][day.category],
            "edited": day.edit is not None,
            "edit_reason": day.edit.reason if day.edit else None,
            "model_category": get_name(day.model.category if day.model else None),
            "model_aqi": day.model.aqi if day.model else None,
        }
        properties |= {f"day{offset + 1}_{name}": value for name, value in fields.items()}
    return properties


def _migrate_tables(directory: Path, settings: Settings) -> OfficialOutlook:
    """Return the outlook in the daily tables of version 0.1 or 0.2, where `aqi` is always the model's."""
    paths = [directory / "outlook.csv", directory / "zone_outlook.csv"]
    rows_by_area: dict[tuple[str, str], list[dict]] = {}
    edits = []
    for path in filter(Path.exists, paths):
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        # Remove the apostrophe that `write_csv` puts before a formula.
        for row in table.replace(r"^'(?=\s*[=+\-@]|[\t\r])", "", regex=True).to_dict("records"):
            if row.get("edited") == "True":
                date = dt.date.fromisoformat(row["date"])
                edits.append(Edit(row["id"], date, row["category"], row["edit_reason"], row["kind"]))
            row["category"] = row.get("model_category", row["category"])
            rows_by_area.setdefault((row["kind"], row["id"]), []).append(row)
    issue_time = dt.datetime.strptime(directory.name, FILENAME_TIME_FORMAT).replace(tzinfo=dt.UTC)
    all_rows = [row for rows in rows_by_area.values() for row in rows]
    dates = sorted({dt.date.fromisoformat(row["date"]) for row in all_rows}) or [issue_time.date()]
    areas = [
        {name: rows[0].get(name) or None for name in ("kind", "id", "name", "latitude", "longitude", "monitor")}
        | {"days": build_days(rows, dates)}
        for rows in rows_by_area.values()
    ]
    labels = {name: row[name] for row in all_rows[:1] for name in ("mode", "simulated", "aqi_table") if name in row}
    fields = {"issue_time": issue_time, "timezone": settings.region.timezone, "dates": dates, "areas": areas}
    return OfficialOutlook.model_validate(fields | labels).apply_edits(edits)
