"""The public alert feed: one Common Alerting Protocol (CAP) 1.2 message for each area, listed in an Atom feed.

The feed follows published issues only, so it tracks its alerts apart from the messages that follow drafts.
"""

import datetime as dt
import json
import re
import uuid
from pathlib import Path
from typing import ClassVar, Literal
from urllib.parse import urlsplit
from xml.etree import ElementTree

from pydantic import BaseModel, Field
lazy import pandas as pd
lazy import shapely

from smokecal.configs.settings import Settings
from smokecal.configs.timestamps import read_clock
from smokecal.flows.alerts.advisory import (
    ADVISORY_LANGUAGES,
    AreaAlert,
    Event,
    combine_alerts,
    format_advice,
    format_description,
    format_headline,
)
from smokecal.flows.alerts.tracking import Alert, advance_alerts
from smokecal.flows.storage.decisions import Decisions
from smokecal.flows.storage.issues import StoredIssue, StoredState
from smokecal.ingest.common.files import compute_hash
from smokecal.maps.localization import Language
lazy from smokecal.calibrate.aggregation import MONITOR_RADIUS_KM
lazy from smokecal.maps.local_time import get_day_hours, localize_settings
lazy from smokecal.maps.outlook import OUTLOOK_GEOJSON, OfficialOutlook

CAP_NAMESPACE = "urn:oasis:names:tc:emergency:cap:1.2"
ATOM_NAMESPACE = "http://www.w3.org/2005/Atom"
FEED_NAME = "alerts.atom"
CANCEL_RETENTION = dt.timedelta(days=1)  # how long a Cancel message stays in the feed
SEVERITIES = ("Minor", "Minor", "Moderate", "Moderate", "Severe", "Extreme")  # by AQI category
POLYGON_TOLERANCE_DEGREES = 0.01
_FEED_RECIPIENT = "cap"
_INVALID_XML_CHARACTERS = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

type CapStatus = Literal["Draft", "Actual", "Exercise"]


class CapMessage(BaseModel):
    """The newest message about one area. Times are naive UTC."""

    identifier: str
    sent: dt.datetime
    expires: dt.datetime
    status: CapStatus
    level: int  # 0 for a Cancel message
    headline: str
    content_hash: str  # of what an Update would report; probabilities, which change hourly, are left out
    reference: str  # "sender,identifier,sent", by which the next message cites this one
    xml: str


class CapState(StoredState):
    """The alerts as of the newest published issue, and the messages in the feed."""

    relative_path: ClassVar[str] = "state/cap.json"

    feed_id: uuid.UUID = Field(default_factory=uuid.uuid4)
    alerts: dict[str, Alert] = Field(default_factory=dict)
    messages: dict[str, CapMessage] = Field(default_factory=dict)  # by "kind|id" of the area


def update_cap_feed(settings: Settings, output_directory: Path, issue: StoredIssue) -> dict[str, bytes]:
    """Advance the feed to the published `issue`, and return its files by relative path, the Atom feed last.

    A message has the status Draft unless a forecaster approved the issue. The caller holds the lock.
    """
    state = CapState.read(output_directory)
    areas = []
    if settings.alerts:
        outlook = issue.read_outlook(settings)
        state.alerts, _ = advance_alerts(state.alerts, settings, outlook, issue.manifest)
        areas = combine_alerts(state.alerts.values())
    messages = {
        key: message
        for key, message in state.messages.items()
        if not message.level and message.expires > issue.manifest.issue_time
    }
    status = _get_status(settings, output_directory, issue) if areas else "Draft"
    for area in areas:
        key = f"{area.kind}|{area.id}"
        messages[key] = _update_message(state.messages.get(key), area, status, issue, outlook, settings)
    state.messages = messages
    state.alerts = {key: alert for key, alert in state.alerts.items() if alert.level and settings.alerts}
    for alert in state.alerts.values():
        alert.notified = {_FEED_RECIPIENT: alert.level}
    state.write(output_directory)
    files = {_get_message_path(message): message.xml.encode() for message in messages.values()}
    return files | {FEED_NAME: _build_atom_feed(state, issue, settings).encode()}


def _get_status(settings: Settings, output_directory: Path, issue: StoredIssue) -> CapStatus:
    if not Decisions.read(output_directory).is_approved(issue.manifest.issue_time, issue.manifest.made_at):
        return "Draft"
    return "Exercise" if settings.operations.simulated else "Actual"


def _update_message(
    previous: CapMessage | None,
    area: AreaAlert,
    status: CapStatus,
    issue: StoredIssue,
    outlook: OfficialOutlook,
    settings: Settings,
) -> CapMessage:
    """Return `previous` if it still describes `area`, and otherwise a message that supersedes it."""
    area_outlook = outlook.get_area(area.kind, area.id)  # None if the area has left the configuration
    today = area_outlook.current_days[0].date if area_outlook else outlook.dates[0]
    if area.level:
        last_date = pd.Timestamp(max([today, *(day.date for day in area.days)]))
        timezone = (area_outlook and area_outlook.timezone) or settings.region.timezone
        expires = get_day_hours(last_date, last_date, localize_settings(settings, timezone))[-1].to_pydatetime()
    else:
        expires = issue.manifest.issue_time + CANCEL_RETENTION
    days = [(day.date, day.category, day.reason) for day in area.days]
    content_hash = compute_hash(status, area.level, area.is_unconfirmed, days, expires)
    if previous and previous.content_hash == content_hash:
        return previous
    # Consumers discard drafts, so a message cites only one of its own status.
    cited = previous if previous and previous.level and (previous.status == status or not area.level) else None
    message_type, event = _classify_change(cited, area.level)
    sender = urlsplit(settings.output.agency_url or "").hostname or "smokecal"
    message_hash = compute_hash(area.kind, area.id, content_hash, previous and previous.identifier)
    identifier = f"smokecal-{issue.id}-{message_hash}"
    sent = read_clock().replace(microsecond=0)

    root = ElementTree.Element("alert", xmlns=CAP_NAMESPACE)
    _append_elements(
        root,
        identifier=identifier,
        sender=sender,
        sent=_format_time(sent),
        status=status,
        msgType=message_type,
        scope="Public",
        note="No forecaster has approved this message." if status == "Draft" else "",
        references=cited.reference if cited else "",
    )
    shapes = _list_shapes(area, issue, outlook)
    for code in settings.output.languages:
        info = _build_info(area, event, today, expires, ADVISORY_LANGUAGES[code], settings)
        area_element = ElementTree.SubElement(info, "area")
        _append_elements(area_element, areaDesc=area.name)
        for tag, text in shapes:
            _append_elements(area_element, **{tag: text})
        root.append(info)
    return CapMessage(
        identifier=identifier,
        sent=sent,
        expires=expires,
        status=status,
        level=area.level,
        headline=format_headline([area], event, ADVISORY_LANGUAGES[settings.output.languages[0]]),
        content_hash=content_hash,
        reference=f"{sender},{identifier},{_format_time(sent)}",
        xml=_serialize_xml(root),
    )


def _classify_change(cited: CapMessage | None, level: int) -> tuple[str, Event]:
    """Return CAP's `msgType` and the advisory's event, for a message at `level` that supersedes `cited`."""
    if not level:
        return "Cancel", "ends"
    if cited is None:
        return "Alert", "begins"
    return "Update", "worsens" if level > cited.level else "begins"


def _assess_forecast(area: AreaAlert, today: dt.date) -> tuple[str, str]:
    """Return CAP's `urgency` and `certainty`."""
    if not area.level:
        return "Past", "Unlikely"
    if area.is_unconfirmed or not area.days:
        return "Expected", "Possible"
    is_likely = any(day.category >= area.level and (day.chance is None or day.chance > 0.5) for day in area.days)
    return "Future" if area.days[0].date > today else "Expected", "Likely" if is_likely else "Possible"


def _build_info(
    area: AreaAlert, event: Event, today: dt.date, expires: dt.datetime, language: Language, settings: Settings
) -> ElementTree.Element:
    """Return the `info` element in one language, without its `area`. The schema fixes the order of its children."""
    urgency, certainty = _assess_forecast(area, today)
    paragraphs = [
        language.format_phrase("simulated") if settings.operations.simulated else "",
        format_description(area, language),
        language.format_phrase("translated"),
    ]
    info = ElementTree.Element("info")
    _append_elements(
        info,
        language=f"{language.code}-US",
        category="Health",
        event=language.format_phrase("advisory_event"),
        responseType="Execute" if area.level else "AllClear",
        urgency=urgency,
        severity=SEVERITIES[area.level],
        certainty=certainty,
        expires=_format_time(expires),
        senderName=settings.output.agency,
        headline=format_headline([area], event, language),
        description="\n\n".join(filter(None, paragraphs)),
        instruction=format_advice([area], language) if area.level else "",
        web=settings.output.agency_url or "",
    )
    return info


def _list_shapes(area: AreaAlert, issue: StoredIssue, outlook: OfficialOutlook) -> list[tuple[str, str]]:
    """Return (tag, text) of a zone's polygons or of a circle around a place, in CAP's latitude,longitude order."""
    geojson_path = issue.directory / OUTLOOK_GEOJSON
    if area.kind == "zone":
        features = json.loads(geojson_path.read_bytes())["features"] if geojson_path.exists() else []
        geometries = [
            shapely.geometry.shape(feature["geometry"]).simplify(POLYGON_TOLERANCE_DEGREES)
            for feature in features
            if (feature["properties"]["kind"], feature["properties"]["id"]) == (area.kind, area.id)
        ]
        rings = [polygon.exterior.coords for geometry in geometries for polygon in shapely.get_parts(geometry)]
        return [("polygon", " ".join(f"{point[1]:.4f},{point[0]:.4f}" for point in ring)) for ring in rings]
    place = outlook.get_area(area.kind, area.id)
    return [("circle", f"{place.latitude:.4f},{place.longitude:.4f} {MONITOR_RADIUS_KM:g}")] if place else []


def _build_atom_feed(state: CapState, issue: StoredIssue, settings: Settings) -> str:
    messages = sorted(state.messages.values(), key=lambda message: message.sent, reverse=True)
    feed = ElementTree.Element("feed", xmlns=ATOM_NAMESPACE)
    _append_elements(
        feed,
        id=state.feed_id.urn,
        title=ADVISORY_LANGUAGES[settings.output.languages[0]].format_phrase("advisory_feed_title"),
        updated=_format_time(max([issue.manifest.made_at, *(message.sent for message in messages)])),
    )
    _append_elements(ElementTree.SubElement(feed, "author"), name=settings.output.agency or "smokecal")
    ElementTree.SubElement(feed, "link", rel="self", href=FEED_NAME)
    for message in messages:
        entry = ElementTree.SubElement(feed, "entry")
        path = _get_message_path(message)
        _append_elements(
            entry,
            id=uuid.uuid5(state.feed_id, message.identifier).urn,
            title=message.headline if message.status == "Actual" else f"[{message.status}] {message.headline}",
            updated=_format_time(message.sent),
        )
        ElementTree.SubElement(entry, "link", rel="alternate", type="application/cap+xml", href=path)
    return _serialize_xml(feed)


def _get_message_path(message: CapMessage) -> str:
    return f"cap/{message.identifier}.xml"


def _append_elements(parent: ElementTree.Element, **texts: str) -> None:
    """Append a child for each non-empty text, in order."""
    for tag, text in texts.items():
        if text:
            ElementTree.SubElement(parent, tag).text = _INVALID_XML_CHARACTERS.sub("", text)


def _format_time(time: dt.datetime) -> str:
    """Return naive UTC in CAP's form, which forbids "Z" and writes UTC as -00:00. Atom accepts it too."""
    return f"{time:%Y-%m-%dT%H:%M:%S}-00:00"


def _serialize_xml(root: ElementTree.Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode()
