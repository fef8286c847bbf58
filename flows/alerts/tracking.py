"""The state machine of alerts, which advances once for each issue.

An alert begins or worsens immediately. Its level decreases only after a forecaster's edit, or after EASING_DELAY of low
forecasts made with the inputs that raised it. Categories and levels are indices into the AQI categories.
"""

import datetime as dt
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, Field, field_validator
lazy import numpy as np

from smokecal.configs.errors import InputError
from smokecal.configs.settings import CATEGORY_NAMES, Restoration, Settings
from smokecal.configs.timestamps import HOUR
from smokecal.flows.storage.issues import Manifest, SilentMonitor, StoredState, find_areas
lazy from smokecal.ingest.common.geodesy import compute_distance_km
lazy from smokecal.ingest.observations import Observations
lazy from smokecal.ingest.store.merge import match_exclusion
lazy from smokecal.maps.aqi import AQI_TABLES
lazy from smokecal.maps.outlook import AreaOutlook, DayOutlook, OfficialOutlook

HYSTERESIS_FACTOR = 2 / 3  # an active alert persists until its probability is below this fraction of `chance`
EASING_DELAY = dt.timedelta(hours=3)
UNSENT_END_RETENTION = dt.timedelta(days=7)  # after which an end is no longer sent to an unreachable recipient
SILENT_MONITOR_RADIUS_KM = 50
LAST_READING_COUNT = 3
NO_OBSERVATION_MODES = ("prior", "no monitors")
LOG_RECIPIENT = "log"  # the recipient id of the files in `alerts/`


class AlertDay(BaseModel):
    """A day on which an alert's rule is met."""

    date: dt.date
    category: int
    chance: float | None  # the probability of `category` or worse; None if the category is a forecaster's
    reason: str = ""  # the forecaster's


class Alert(BaseModel):
    """The state of one rule in one area."""

    kind: str
    id: str
    name: str
    channel: str | None  # the rule's `notify`
    threshold: int
    level: int = 0  # the worst category that is likely enough or set by a forecaster; 0 if the alert is not active
    model_level: int = 0  # the same without the forecaster's categories
    confirmed_at: dt.datetime  # the last issue that supported `model_level`, or could not refute it
    models: list[str] = []  # the forecast models that supported it
    days: list[AlertDay] = []
    missing_input: str = ""  # the input whose absence keeps the alert active, if any
    notified: dict[str, int] = {}  # the level in the last message to each recipient, by recipient id

    @property
    def area_key(self) -> tuple[str, str]:
        return self.kind, self.id


class AlertState(StoredState):
    """The alerts as of the newest issue, draft or published, and the problems in delivering them."""

    relative_path: ClassVar[str] = "state/alerts.json"

    alerts: dict[str, Alert] = Field(default_factory=dict)
    unknown: list[str] = Field(default_factory=list)  # a message for each configured name that matches no area
    send_errors: list[str] = Field(default_factory=list)

    @field_validator("alerts", mode="before")
    @classmethod
    def _migrate_alerts(cls, alerts: Any) -> Any:
        """Convert the alerts of version 0.2, whose keys included the rule's chance and the area."""
        if not isinstance(alerts, dict):
            return alerts
        migrated = {}
        for key, fields in alerts.items():
            if isinstance(fields, dict) and {"held_at", "block", "days"} <= fields.keys():
                category, _, channel, kind, area_id = key.split("|", 4)
                key = "|".join([category, channel, kind, area_id])
                is_from_model = any(day.get("chance") is not None for day in fields["days"])
                notified = {LOG_RECIPIENT: fields.get("logged", 0), channel: fields.get("sent", 0)}
                fields = fields | {
                    "kind": kind,
                    "id": area_id,
                    "channel": fields["block"],
                    "model_level": fields.get("level", 0) if is_from_model else 0,
                    "confirmed_at": fields["held_at"],
                    "notified": {recipient: level for recipient, level in notified.items() if level},
                }
            migrated[key] = fields
        return migrated


def advance_alerts(
    previous: Mapping[str, Alert], settings: Settings, outlook: OfficialOutlook, manifest: Manifest
) -> tuple[dict[str, Alert], list[str]]:
    """Apply `[[alerts]]` to one issue.

    Returns
    -------
    The alerts that are active or whose end is still to be sent, by rule and area; and a message for each
    configured name that matches no area.
    """
    alerts: dict[str, Alert] = {}
    errors = []
    # Of two rules that differ only in `chance`, the lower decides, so it is applied last.
    for rule in sorted(settings.alerts, key=lambda rule: -rule.chance):
        channel = rule.notify or settings.operations.notify
        prefix = f"{rule.category}|{channel}|"
        for name in rule.names:
            try:
                areas = find_areas(outlook, name)
            except InputError as error:
                errors.append(f"[[alerts]] names: {error}")
                # The alerts of an area that is missing from the issue remain active.
                alerts = {key: alert for key, alert in previous.items() if key.startswith(prefix)} | alerts
                continue
            for area in areas:
                key = f"{prefix}{area.kind}|{area.id}"
                alert = previous.get(key) or Alert(
                    kind=area.kind,
                    id=area.id,
                    name=area.name,
                    channel=channel,
                    threshold=CATEGORY_NAMES.index(rule.category),
                    confirmed_at=manifest.issue_time,
                )
                alerts[key] = _advance_alert(alert, rule.chance, area, outlook, manifest)

    area_levels = get_area_levels(alerts.values())
    for alert in alerts.values():
        # Easing is not announced, but a later worsening from the lower level is.
        if level := alert.level or area_levels[alert.area_key]:
            alert.notified = {recipient: min(notified, level) for recipient, notified in alert.notified.items()}
        elif manifest.issue_time - alert.confirmed_at > UNSENT_END_RETENTION:
            alert.notified = {}
    return {key: alert for key, alert in alerts.items() if alert.level or alert.notified}, errors


def find_silent_monitors(observations: Observations, settings: Settings) -> list[SilentMonitor]:
    """Return the monitors whose valid readings stopped while above Good, unless `settings.exclude` withholds them."""
    hour_ends = observations.pm25.index
    if hour_ends.empty:
        return []
    overdue_time = hour_ends[-1] - max(feed.delay for feed in settings.monitors) - HOUR
    readings = observations.pm25.loc[:, observations.pm25.loc[overdue_time:].isna().all()]
    for rule in settings.exclude:
        if not isinstance(rule, Restoration) and (rule.end is None or rule.end >= hour_ends[-1]):
            readings = readings.loc[:, ~match_exclusion(rule, readings.columns)]
    monitors = []
    for site, values in readings.items():
        # A failing instrument's very last value may be low, so the highest of the last few is used.
        category = int(AQI_TABLES[settings.output.aqi_table].classify(values.dropna().tail(LAST_READING_COUNT).max()))
        if category > 0:
            position = observations.sites.loc[site, ["name", "latitude", "longitude"]]
            monitors.append(SilentMonitor(site=str(site), category=category, **position))
    return monitors


def get_area_levels(alerts: Iterable[Alert]) -> dict[tuple[str, str], int]:
    """Return the highest level of each area's alerts, by `Alert.area_key`."""
    return {alert.area_key: alert.level for alert in sorted(alerts, key=lambda alert: alert.level)}


def _advance_alert(
    alert: Alert, chance: float, area: AreaOutlook, outlook: OfficialOutlook, manifest: Manifest
) -> Alert:
    """Return the state of `alert` after one issue, for a rule that requires the probability `chance`."""
    today = area.current_days[0].date
    edited_dates = {day.date for day in area.current_days if day.edit}
    model_days = [day for day in area.current_days if day.model and not day.edit]
    likely_days = _select_days(model_days, chance, alert.threshold)
    possible_days = _select_days(model_days, chance * HYSTERESIS_FACTOR, alert.threshold)
    possible_level = _get_level(possible_days)
    previous_days = [day for day in alert.days if day.chance is not None and day.date >= today]
    supporting_dates = {day.date for day in previous_days if day.category >= alert.model_level} or {today}

    # The model's level is confirmed, overridden by edits, preserved during an outage, or lowered after a delay.
    model_level = max(alert.model_level, _get_level(likely_days))
    confirmed_at = manifest.issue_time
    models = alert.models
    missing_input = ""
    if possible_level >= model_level:
        models = [name for name, init_time in manifest.models.items() if init_time]
    elif supporting_dates <= edited_dates:
        model_level = possible_level
    elif missing_name := _find_missing_input(alert, previous_days, area, manifest):
        missing_input = missing_name
    elif manifest.issue_time - alert.confirmed_at >= EASING_DELAY:
        model_level = possible_level
    else:
        confirmed_at = alert.confirmed_at

    # The last readings of a monitor that has stopped reporting are a lower limit of an active alert's level.
    monitor = _find_silent_monitor(area, outlook, manifest) if alert.level and today not in edited_dates else None
    silent_level = min(alert.level, monitor.category) if monitor else 0
    if monitor and silent_level >= max(alert.threshold, model_level, possible_level + 1):
        model_level = silent_level
        confirmed_at = manifest.issue_time
        missing_input = f"monitor {monitor.name}"

    forecast_days = []
    if model_level:
        forecast_days = likely_days or possible_days
        if not (forecast_days or missing_input.startswith("monitor")):
            forecast_days = [day for day in previous_days if day.date not in edited_dates]
    edited_days = _select_edited_days(area.current_days, alert.threshold)
    days = sorted([*forecast_days, *edited_days], key=lambda day: day.date)
    update = {
        "name": area.name,
        "level": max(model_level, _get_level(edited_days)),
        "model_level": model_level,
        "confirmed_at": confirmed_at if alert.level or days else alert.confirmed_at,
        "models": models,
        "days": days,
        "missing_input": missing_input,
    }
    return alert.model_copy(update=update)


def _select_edited_days(days: Iterable[DayOutlook], threshold: int) -> list[AlertDay]:
    """Return the days on which a forecaster has set a category of at least `threshold`."""
    return [
        AlertDay(date=day.date, category=day.category, chance=None, reason=day.edit.reason)
        for day in days
        if day.edit and day.category is not None and day.category >= threshold
    ]


def _select_days(days: Iterable[DayOutlook], chance: float, threshold: int) -> list[AlertDay]:
    """Return each day's worst category from `threshold` up that has a probability of at least `chance`, if any."""
    selected = []
    for day in days:
        for category in reversed(range(threshold, len(CATEGORY_NAMES))):
            probability = round(day.get_probability_at_least(category) or 0, 6)
            if probability >= chance:
                selected.append(AlertDay(date=day.date, category=category, chance=probability))
                break
    return selected


def _get_level(days: Iterable[AlertDay]) -> int:
    return max((day.category for day in days), default=0)


def _find_missing_input(alert: Alert, days: list[AlertDay], area: AreaOutlook, manifest: Manifest) -> str:
    """Return the input without which this issue cannot refute the alert's remaining `days`, or an empty string."""
    if manifest.mode in NO_OBSERVATION_MODES:
        return "monitors"
    forecast_dates = {day.date for day in area.days if day.category is not None}
    if not forecast_dates or any(day.date not in forecast_dates for day in days):
        return "forecast"
    missing_models = [name for name in alert.models if name in manifest.models and not manifest.models[name]]
    return f"forecast {missing_models[0]}" if days and missing_models else ""


def _find_silent_monitor(area: AreaOutlook, outlook: OfficialOutlook, manifest: Manifest) -> SilentMonitor | None:
    """Return the silent monitor with the worst last readings among those that are the best evidence for `area`.

    These are the ones inside a zone, and those within SILENT_MONITOR_RADIUS_KM with no reporting monitor as near.
    """
    if not manifest.silent_monitors:
        return None
    silent_sites = {monitor.site for monitor in manifest.silent_monitors}
    monitors = [other for other in outlook.areas if other.kind == "monitor"]
    reporting = [other for other in monitors if other.now and other.now.is_measured and other.id not in silent_sites]
    positions = np.reshape([(other.latitude, other.longitude) for other in reporting], (-1, 2))
    distances_km = compute_distance_km(area.latitude, area.longitude, *positions.T)
    radius_km = distances_km.min(initial=SILENT_MONITOR_RADIUS_KM)
    sites_in_zone = {other.id for other in monitors if area.kind == "zone" and area.id in other.zone_ids}
    candidates = [
        monitor
        for monitor in manifest.silent_monitors
        if monitor.site in sites_in_zone
        or compute_distance_km(area.latitude, area.longitude, monitor.latitude, monitor.longitude) < radius_km
    ]
    return max(candidates, key=lambda monitor: monitor.category, default=None)
