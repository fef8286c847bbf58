"""The text of advisories, and their delivery to recipients and to the alert log."""

import logging
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

lazy import pandas as pd

from smokecal.configs.base import sanitize_text
from smokecal.configs.settings import CATEGORY_NAMES, Settings
from smokecal.flows.alerts.tracking import LOG_RECIPIENT, Alert, AlertDay, AlertState, advance_alerts, get_area_levels
from smokecal.flows.notifications import NotificationError, list_recipients
from smokecal.flows.storage.issues import StoredIssue, find_newest_issue
from smokecal.ingest.common.files import compute_hash, write_atomically
from smokecal.maps.localization import LANGUAGES, Language, format_percent

ALERTS_DIRECTORY = "alerts"
MAX_SUBJECT_NAMES = 3
ADVISORY_LANGUAGES = {
    code: Language(code, LANGUAGES[code].phrases | phrases)
    for code, phrases in tomllib.loads(files(__package__).joinpath("phrases.toml").read_text("utf-8")).items()
}

type Event = Literal["begins", "worsens", "ends"]

logger = logging.getLogger(__name__)


class Advisory(NamedTuple):
    """A message for the public."""

    language: str
    subject: str
    text: str


@dataclass(frozen=True)
class AreaAlert:
    """The alerts of all the rules for one area, combined.

    Attributes
    ----------
    level
        The highest level; 0 if every alert has ended.
    threshold
        The lowest threshold.
    days
        Each day's worst category, in order of date.
    is_unconfirmed
        Whether a missing input keeps an alert active.
    """

    kind: str
    id: str
    name: str
    level: int
    threshold: int
    days: tuple[AlertDay, ...]
    is_unconfirmed: bool


class _Announcement(NamedTuple):
    """The changes that one message reports to one recipient."""

    event: Event
    alerts: list[Alert]
    advisories: list[Advisory]


def update_alerts(settings: Settings, output_directory: Path) -> None:
    """Apply `[[alerts]]` to the newest issue, draft or not, and announce the changes. The caller holds the lock.

    After a failure to send, the next call reports the state at that time and not the one that was missed.
    """
    if not settings.alerts or (issue := find_newest_issue(output_directory)) is None:
        return
    previous = AlertState.read(output_directory).alerts
    alerts, unknown = advance_alerts(previous, settings, issue.read_outlook(settings), issue.manifest)
    state = AlertState(alerts=alerts, unknown=unknown)
    for announcement in _iter_announcements(state, list(alerts.values()), LOG_RECIPIENT, issue, settings):
        _write_announcement(announcement, issue, output_directory)
        _mark_notified(announcement, LOG_RECIPIENT)
    state.write(output_directory)

    for channel in dict.fromkeys(alert.channel for alert in alerts.values()):
        candidates = [alert for alert in alerts.values() if alert.channel == channel]
        for recipient in list_recipients(channel):
            try:
                for announcement in _iter_announcements(state, candidates, recipient.id, issue, settings):
                    for language, subject, text in announcement.advisories:
                        draft_subject = ADVISORY_LANGUAGES[language].format_phrase("advisory_draft", subject=subject)
                        recipient.send(draft_subject if issue.is_draft else subject, text)
                    _mark_notified(announcement, recipient.id)
                    state.write(output_directory)
            except NotificationError as error:
                state.send_errors.append(f"An alert has not been sent: {error}. The next run retries it.")
    state.write(output_directory)
    for message in [*state.unknown, *state.send_errors]:
        logger.warning("Warning: %s", message)


def combine_alerts(alerts: Iterable[Alert]) -> list[AreaAlert]:
    """Return one AreaAlert for each area, the worst first."""
    groups: dict[tuple[str, str], list[Alert]] = {}
    for alert in alerts:
        groups.setdefault(alert.area_key, []).append(alert)
    areas = []
    for (kind, area_id), group in groups.items():
        days = sorted((day for alert in group for day in alert.days), key=lambda day: (day.date, day.category))
        area = AreaAlert(
            kind=kind,
            id=area_id,
            name=_join_lines(group[0].name),
            level=max(alert.level for alert in group),
            threshold=min(alert.threshold for alert in group),
            days=tuple({day.date: day for day in days}.values()),
            is_unconfirmed=any(alert.missing_input for alert in group),
        )
        areas.append(area)
    return sorted(areas, key=lambda area: (-area.level, area.name))


def compose_advisories(
    areas: Sequence[AreaAlert], event: Event, issue_time: datetime, settings: Settings
) -> list[Advisory]:
    """Return the advisory for `areas` in each of `[output] languages`. They have all ended, or are all active."""
    advisories = []
    for code in settings.output.languages:
        language = ADVISORY_LANGUAGES[code]
        subject = format_headline(areas, event, language)
        agency = settings.output.agency
        time = language.format_timestamp(pd.Timestamp(issue_time), settings.region.timezone)
        issued = language.format_phrase("issued_by" if agency else "issued", time=time, agency=agency)
        paragraphs = [
            f"{subject}\n{issued}",
            language.format_phrase("simulated") if settings.operations.simulated else "",
            *(format_description(area, language) for area in areas),
        ]
        if event != "ends":
            paragraphs.append(f"{language.format_phrase('advisory_advice')}\n{format_advice(areas, language)}")
        paragraphs.append(language.format_phrase("translated"))
        advisories.append(Advisory(code, subject, "\n\n".join(filter(None, paragraphs))))
    return advisories


def format_headline(areas: Sequence[AreaAlert], event: Event, language: Language) -> str:
    """Return one line that names the event and the first few areas."""
    names = ", ".join(area.name for area in areas[:MAX_SUBJECT_NAMES])
    if len(areas) > MAX_SUBJECT_NAMES:
        names = language.format_phrase("advisory_more", names=names, count=len(areas) - MAX_SUBJECT_NAMES)
    return language.format_phrase(f"advisory_{event}", names=names)


def format_description(area: AreaAlert, language: Language) -> str:
    """Return an area's days with the forecaster's reasons, or its all-clear."""
    if not area.level:
        key = "advisory_all_clear" if _has_worse_category(area.threshold) else "advisory_all_clear_highest"
        return language.format_phrase(key, name=area.name, category=language.categories[area.threshold])
    lines = [f"{area.name}:", *(f"- {_format_day(day, language)}" for day in area.days)]
    if area.is_unconfirmed or not area.days:
        key = "advisory_unconfirmed" if area.is_unconfirmed else "advisory_continues"
        lines.append(f"- {language.format_phrase(key, category=language.categories[area.level])}")
    return "\n".join(lines)


def format_advice(areas: Iterable[AreaAlert], language: Language) -> str:
    """Return one line of health advice for each category that the areas mention, the worst first."""
    categories = {category for area in areas for category in (area.level, *(day.category for day in area.days))}
    return "\n".join(
        f"- {language.categories[category]}: {language.advice[category]}"
        for category in sorted(categories, reverse=True)
    )


def _format_day(day: AlertDay, language: Language) -> str:
    values = {"date": language.format_date(day.date), "category": language.categories[day.category]}
    if day.chance is None:
        return language.format_phrase("advisory_edited_day", reason=_join_lines(day.reason), **values).strip()
    key = "advisory_day" if _has_worse_category(day.category) else "advisory_day_highest"
    return language.format_phrase(key, chance=format_percent(day.chance), **values)


def _has_worse_category(category: int) -> bool:
    return category < len(CATEGORY_NAMES) - 1


def _join_lines(text: str) -> str:
    return " ".join(sanitize_text(text).split())


def _iter_announcements(
    state: AlertState, candidates: Sequence[Alert], recipient_id: str, issue: StoredIssue, settings: Settings
) -> Iterator[_Announcement]:
    """Yield the changes in `candidates` that a recipient has not received: the active alerts, then the ended ones.

    An end is withheld while any other rule is active in the same area.
    """
    area_levels = get_area_levels(state.alerts.values())
    raised = [alert for alert in candidates if alert.level > alert.notified.get(recipient_id, 0)]
    ended = [alert for alert in candidates if recipient_id in alert.notified and not area_levels[alert.area_key]]
    notified_areas = {alert.area_key for alert in candidates if recipient_id in alert.notified}
    raised_event: Event = "worsens" if all(alert.area_key in notified_areas for alert in raised) else "begins"
    changes: dict[Event, list[Alert]] = {raised_event: raised, "ends": ended}
    for event, alerts in changes.items():
        if area_keys := {alert.area_key for alert in alerts}:
            areas = combine_alerts(alert for alert in state.alerts.values() if alert.area_key in area_keys)
            yield _Announcement(event, alerts, compose_advisories(areas, event, issue.manifest.issue_time, settings))


def _mark_notified(announcement: _Announcement, recipient_id: str) -> None:
    for alert in announcement.alerts:
        if alert.level:
            alert.notified[recipient_id] = alert.level
        else:
            del alert.notified[recipient_id]


def _write_announcement(announcement: _Announcement, issue: StoredIssue, output_directory: Path) -> None:
    """Write the operator's summary as NAME.txt, and each advisory as NAME.LANGUAGE.txt."""
    names = ", ".join(area.name for area in combine_alerts(announcement.alerts))
    lines = [f"smokecal alert {announcement.event}: {names}", ""]
    for alert in announcement.alerts:
        outcome = f"met, at {CATEGORY_NAMES[alert.level]}" if alert.level else "no longer met"
        lines.append(f"{alert.name}: the rule for {CATEGORY_NAMES[alert.threshold]} is {outcome}.")
    source = "the unapproved draft" if issue.is_draft else "the issue"
    lines.append(f"From {source} {issue.id}; mode: {issue.manifest.mode}.")
    stem = f"{issue.directory.name}-{compute_hash(*announcement.advisories)[:8]}"
    texts = {f"{stem}.{advisory.language}.txt": advisory.text for advisory in announcement.advisories}
    for name, text in (texts | {f"{stem}.txt": "\n".join(lines)}).items():
        with write_atomically(output_directory / ALERTS_DIRECTORY / name) as path:
            path.write_text(f"{text}\n", encoding="utf-8")
    logger.warning("%s. The advisory is in %s", lines[0], output_directory / ALERTS_DIRECTORY / next(iter(texts)))
