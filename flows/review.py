"""A forecaster's actions, shared by the desk and the command line: edits, notes, monitors, undo and approval."""

import datetime as dt
import getpass
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

lazy import pandas as pd

from smokecal.configs.base import sanitize_text
from smokecal.configs.errors import InputError
from smokecal.configs.settings import CATEGORY_NAMES, Exclusion, Restoration, Settings, parse_category
from smokecal.configs.timestamps import HOUR, read_clock
from smokecal.flows.storage.decisions import (
    Approval,
    CategoryDecision,
    Change,
    Decisions,
    MonitorDecision,
    NoteDecision,
    Undo,
    store_decision,
)
from smokecal.flows.storage.directory import lock_output_directory
from smokecal.flows.storage.issues import (
    PublishState,
    StoredIssue,
    find_areas,
    find_issue,
    find_newest_issue,
    iter_issues,
    publish_draft,
)
lazy from smokecal.flows.alerts.advisory import Advisory, combine_alerts, compose_advisories
lazy from smokecal.flows.alerts.tracking import AlertState, advance_alerts
lazy from smokecal.flows.publishing import deliver_issue
lazy from smokecal.ingest.store.merge import match_exclusion
lazy from smokecal.maps.aqi import AQI_RANGES
lazy from smokecal.maps.local_time import get_today
lazy from smokecal.maps.localization import ENGLISH

MAX_REASON_LENGTH = 500
MAX_NOTE_LENGTH = 2000
MAX_LEAD_DAYS = 14
MAX_LOOKBACK_HOURS = 24 * 30
MAX_LISTED_NAMES = 6
APPROVAL_LOCK_TIMEOUT = dt.timedelta(minutes=2)
MODEL_CATEGORY = "model"  # given as a category, reverts an edit


class Cell(NamedTuple):
    """One area and local day of the outlook."""

    kind: str | None  # "place", "zone" or "monitor"; None for any
    name: str  # an id or a name
    day: str | dt.date  # YYYY-MM-DD, "today" or "tomorrow"


class Action(NamedTuple):
    """A stored action that `Review.undo` can revert."""

    id: str
    description: str


@dataclass(frozen=True)
class Review:
    """The actions on one output directory. Each returns a confirmation for the user, or raises InputError."""

    settings: Settings
    output_directory: Path

    def get_newest_issue(self) -> StoredIssue:
        """Return the newest issue, published or draft."""
        if issue := find_newest_issue(self.output_directory):
            return issue
        raise InputError(f"{self.output_directory} contains no issue. Make one with `smokecal run`, or check --out.")

    def get_issue(self, issue_id: str) -> StoredIssue | None:
        """Return the published issue or draft with this id, or None if it was replaced."""
        return find_issue(self.output_directory, issue_id)

    def get_published_issue(self, before: StoredIssue | None = None) -> StoredIssue | None:
        """Return the newest published issue; with `before`, the newest other one that is not later than it."""
        for issue in iter_issues(self.output_directory):
            if before is None or (issue.id != before.id and issue.manifest.issue_time <= before.manifest.issue_time):
                return issue
        return None

    def get_first_date(self, issue: StoredIssue) -> dt.date:
        """Return the local day of the issue's first forecast hour, which "today" refers to."""
        return get_today(pd.Timestamp(issue.manifest.issue_time), self.settings).date()

    def set_categories(
        self,
        cells: Iterable[tuple[str | None, str, str | dt.date]],
        category: str,
        reason: str = "",
        aqi: int | None = None,
    ) -> str:
        """Set the category of several areas and days as one action. If one cell is invalid, nothing is stored.

        Parameters
        ----------
        cells
            The `Cell` tuples (kind, name, day) to edit.
        category
            An AQI category, or "model" to revert to the model's.
        reason
            Published with the category. Required unless `category` is "model".
        aqi
            The AQI to publish, within `category`.
        """
        issue = self.get_newest_issue()
        category_name = _parse_edit_category(category, aqi)
        reason = _validate_text(reason, "reason", MAX_REASON_LENGTH)
        if category_name and not reason:
            raise InputError("An edit needs a reason. Give one in a few words; it is published with the category.")
        outlook = issue.read_outlook(self.settings)
        common_fields = _build_common_fields(issue)
        decisions = {}
        for kind, name, day in cells:
            area, *others = find_areas(outlook, name, kind)
            if others:
                choices = [f'--kind {match.kind} --name "{match.id}"' for match in (area, *others)][:MAX_LISTED_NAMES]
                raise InputError(f'{len(others) + 1} areas are named "{name}". Choose with {" or ".join(choices)}.')
            date = _parse_day(day, area.today or self.get_first_date(issue))
            model_day = next((entry.model for entry in area.days if entry.date == date), None)
            decisions[area.kind, area.id, date] = CategoryDecision(
                **common_fields,
                **area.model_dump(include={"kind", "id", "name", "latitude", "longitude"}),
                date=date,
                category=category_name,
                model_category=CATEGORY_NAMES[model_day.category] if model_day else None,
                reason=reason,
                aqi=aqi,
            )
        if not decisions:
            raise InputError("An edit needs at least one area and one day.")
        return self._store_changes(list(decisions.values()))

    def set_note(self, text: str, last_day: str = "today") -> str:
        """Show `text` on every product until the end of the local day `last_day`. An empty `text` removes the note."""
        issue = self.get_newest_issue()
        text = _validate_text(text, "note", MAX_NOTE_LENGTH)
        date = pd.Timestamp(_parse_day(last_day, self.get_first_date(issue)))
        midnight = (date + pd.Timedelta(days=1)).tz_localize(
            self.settings.region.timezone, ambiguous=True, nonexistent="shift_forward"
        )
        until = max(midnight.tz_convert(None), pd.Timestamp(issue.manifest.issue_time) + HOUR)
        store_decision(self.output_directory, NoteDecision(**_build_common_fields(issue), text=text, until=until))
        if not text:
            return "The note is removed, from the next product on."
        return f"The note is on every product from the next one to the end of {ENGLISH.format_date(date)}."

    def exclude_monitor(self, site: str, hours: int, reason: str) -> str:
        """Withhold a monitor's readings from `hours` before the newest issue on. `reason` is never published."""
        return self._store_changes([self._build_monitor_decision(site, "exclude", hours, reason)])

    def trust_monitor(self, site: str, hours: int, reason: str) -> str:
        """Exempt a monitor from quality control, from `hours` before the newest issue until a day after it."""
        return self._include_monitor(self._build_monitor_decision(site, "trust", hours, reason))

    def restore_monitor(self, site: str, hours: int | None = None, reason: str = "") -> str:
        """Return a monitor to automatic quality control: its last `hours` of readings, or by default all of them."""
        decision = self._build_monitor_decision(site, "restore", hours or 0, reason)
        if hours is None:
            starts = [period.start for period in self._list_periods(site) if period.start]
            decision.start = min([decision.start, *starts])
        return self._include_monitor(decision)

    def get_last_action(self) -> Action | None:
        """Return the action that `undo` reverts by default: the last one that is not undone."""
        changes = Decisions.read(self.output_directory).changes
        if not changes:
            return None
        action_id = changes[-1].action_id
        return Action(action_id, self._format_changes([change for change in changes if change.action_id == action_id]))

    def undo(self, action_id: str | None = None) -> str:
        """Revert the action `action_id`, by default the last one. Repeating this for one id is not an error."""
        decisions = Decisions.read(self.output_directory)
        if any(isinstance(record, Undo) and record.target == action_id for record in decisions.records):
            return "That change is already undone."
        if action_id is None and decisions.changes:
            action_id = decisions.changes[-1].action_id
        changes = [change for change in decisions.changes if change.action_id == action_id]
        if not changes:
            raise InputError(f"{self.output_directory} contains no such change to undo.")
        undo = Undo(**_build_common_fields(self.get_newest_issue()), target=changes[0].action_id)
        store_decision(self.output_directory, undo)
        return f"Undone, from the next product on: {self._format_changes(changes)}."

    def select_draft(self, issue_time: dt.datetime | None = None) -> StoredIssue:
        """Return the newest draft, or that of `issue_time`; if it is already approved, return the published issue."""
        self.get_newest_issue()  # raises if there is none
        decisions = Decisions.read(self.output_directory)
        for drafts in (True, False):
            issues = iter_issues(self.output_directory, drafts=drafts)
            issue = next((issue for issue in issues if issue_time in (None, issue.manifest.issue_time)), None)
            if issue and (drafts or decisions.is_approved(issue.manifest.issue_time, issue.manifest.made_at)):
                return issue
        raise InputError("No such draft is waiting: it was replaced by later ones, or [operations] review is off.")

    def approve(self, issue_id: str) -> str:
        """Publish exactly the draft `issue_id`, and report any newer draft. Repeating this is not an error."""
        self.get_newest_issue()  # raises if there is none, before the lock creates the directory
        with lock_output_directory(self.output_directory, self.settings.operations.timeout, wait=APPROVAL_LOCK_TIMEOUT):
            issue = self.get_issue(issue_id)
            newest = self.get_newest_issue()
            if issue is None:
                raise InputError(
                    f"The draft {issue_id} was made again or replaced, and nothing was published. "
                    f"Read the newest issue, {newest.id}, and approve that."
                )
            manifest = issue.manifest
            if issue.is_draft:
                if manifest.decisions < Decisions.read(self.output_directory).count:
                    raise InputError(
                        f"The draft {issue_id} lacks the latest edits. Make it again, at the desk or with `smokecal "
                        f"run --issue-time {newest.manifest.issue_time:%Y-%m-%dT%H}`, and approve that."
                    )
                # Stored first, so that a kill cannot leave a published issue without its approval.
                approval = Approval(**_build_common_fields(issue), draft_made_at=manifest.made_at)
                store_decision(self.output_directory, approval)
                publish_draft(self.output_directory, issue)
            deliver_issue(self.settings, self.output_directory, issue_id)
        state = "published" if issue.is_draft else "already published"
        sentences = [f"The issue of {self._format_time(manifest.issue_time)} ({issue_id}) is {state}."]
        if newest.is_draft and newest.id != issue_id:
            sentences.append(
                f"A newer draft, of {self._format_time(newest.manifest.issue_time)} ({newest.id}), has arrived and "
                "is not published."
            )
        if self.settings.publish.url and (error := PublishState.read(self.output_directory).error):
            sentences.append(error)
        return " ".join(sentences)

    def preview_advisories(self, issue: StoredIssue) -> list[Advisory]:
        """Return, in each language, the advisory for all active alerts, with the edits made since `issue` applied."""
        if not self.settings.alerts:
            return []
        edits = Decisions(issue.manifest.issue_time, Decisions.read(self.output_directory).records).edits
        outlook = issue.read_outlook(self.settings).apply_edits(edits)
        previous_alerts = AlertState.read(self.output_directory).alerts
        alerts, _ = advance_alerts(previous_alerts, self.settings, outlook, issue.manifest)
        areas = combine_alerts(alert for alert in alerts.values() if alert.level)
        return compose_advisories(areas, "begins", issue.manifest.issue_time, self.settings) if areas else []

    def _store_changes(self, changes: Sequence[Change]) -> str:
        store_decision(self.output_directory, *changes)
        return f"{self._format_changes(changes)}, from the next product on."

    def _build_monitor_decision(
        self, site: str, action: Literal["exclude", "trust", "restore"], hours: int, reason: str
    ) -> MonitorDecision:
        issue = self.get_newest_issue()
        reason = _validate_text(reason, "reason", MAX_REASON_LENGTH)
        if not reason and action != "restore":
            raise InputError("A decision about a monitor needs a reason. Give one in a few words; it is not published.")
        if not 0 <= hours <= MAX_LOOKBACK_HOURS:
            raise InputError(f"hours is {hours}; it must be from 0 to {MAX_LOOKBACK_HOURS}. Use [[exclude]] for more.")
        start = issue.manifest.issue_time - hours * HOUR
        return MonitorDecision(**_build_common_fields(issue), site=site, action=action, start=start, reason=reason)

    def _include_monitor(self, decision: MonitorDecision) -> str:
        """Store a decision to trust or restore, and report the readings that stay excluded."""
        monitor = self._format_monitor(decision.site)
        rules = [rule for rule in self.settings.exclude if match_exclusion(rule, [decision.site]).any()]
        rule_sentences = [
            f"[[exclude]] still excludes its readings {self._format_period(rule)}. "
            "Remove that table from the configuration to use them."
            for rule in rules
        ]
        is_overridden = any((rule.start or dt.datetime.min) <= decision.start and not rule.end for rule in rules)
        has_effect = bool(self._list_periods(decision.site)) if decision.action == "restore" else not is_overridden
        if not has_effect:
            if rules:
                raise InputError(" ".join([f"{monitor} is unchanged.", *rule_sentences]))
            return f"{monitor} is not excluded or trusted, so nothing changed."

        confirmation = self._store_changes([decision])
        if is_overridden:
            confirmation = f"{monitor} stays excluded, although the forecasters' decisions about it are removed."
        period_sentences = [
            f"Its readings {self._format_period(period)} stay excluded."
            for period in self._list_periods(decision.site)
            if not isinstance(period, Restoration)
        ]
        return " ".join([confirmation, *period_sentences, *rule_sentences])

    def _list_periods(self, site: str) -> list[Exclusion]:
        """Return the periods for which forecasters have excluded or trusted the monitor `site`."""
        return [period for period in Decisions.read(self.output_directory).exclusions if period.site == site]

    def _format_changes(self, changes: Sequence[Change]) -> str:
        """Return a clause that describes the decisions of one action."""
        match changes[0]:
            case NoteDecision(text=text):
                return "The note is set" if text else "The note is removed"
            case MonitorDecision(site=site, action=action, start=start):
                state = {
                    "exclude": "excluded",
                    "trust": "trusted, until a day after this issue,",
                    "restore": "restored to the automatic checks",
                }[action]
                return f"{self._format_monitor(site)} is {state} for its readings after {self._format_time(start)}"
            case CategoryDecision(category=category, aqi=aqi):
                edits = [change for change in changes if isinstance(change, CategoryDecision)]
                names = _join_names(edit.name for edit in edits)
                dates = _join_names(ENGLISH.format_date(date) for date in sorted({edit.date for edit in edits}))
                value = (category or "the model's again") + ("" if aqi is None else f" (AQI {aqi})")
                return f"{names} on {dates} {'is' if len(edits) == 1 else 'are'} {value}"

    def _format_monitor(self, site: str) -> str:
        monitor = self.get_newest_issue().read_outlook(self.settings).get_area("monitor", site)
        return f"Monitor {monitor.name if monitor else site}"

    def _format_period(self, period: Exclusion) -> str:
        bounds = {"from": period.start, "until": period.end}
        return " ".join(f"{word} {self._format_time(time)}" for word, time in bounds.items() if time) or "at all times"

    def _format_time(self, time: dt.datetime) -> str:
        return ENGLISH.format_timestamp(pd.Timestamp(time), self.settings.region.timezone)


def _build_common_fields(issue: StoredIssue) -> dict[str, Any]:
    """Return the fields of `Decision` for an action by the current user at the current time."""
    try:
        author = getpass.getuser()
    except OSError:  # a container's user may have no name
        author = f"user {os.getuid()}"
    return {"made_at": read_clock(), "author": author, "issue_time": issue.manifest.issue_time}


def _parse_day(day: str | dt.date, today: dt.date) -> dt.date:
    text = str(day).strip().lower()
    relative_days = {"today": today, "tomorrow": today + dt.timedelta(days=1)}
    try:
        date = relative_days.get(text) or dt.date.fromisoformat(text)
    except ValueError:
        raise InputError(f'"{text}" is not a day. Give one such as {today}, or today or tomorrow.') from None
    if not 0 <= (date - today).days <= MAX_LEAD_DAYS:
        raise InputError(
            f"{date} is not in the forecast. Give the newest issue's first day, {today}, "
            f"or one of the {MAX_LEAD_DAYS} after it."
        )
    return date


def _parse_edit_category(text: str, aqi: int | None) -> str | None:
    """Return the category's full name, or None for "model", after checking that it contains `aqi`."""
    if text.strip().lower() == MODEL_CATEGORY:
        if aqi is not None:
            raise InputError(f'aqi is {aqi}, but the category "{MODEL_CATEGORY}" uses the model\'s AQI. Omit it.')
        return None
    try:
        category = parse_category(text)
    except ValueError as error:
        raise InputError(f'{error}; or "{MODEL_CATEGORY}" to revert an edit.') from None
    min_aqi, max_aqi = AQI_RANGES[CATEGORY_NAMES.index(category)]
    if aqi is not None and not min_aqi <= aqi <= max_aqi:
        raise InputError(f"aqi is {aqi}; for {category} it must be from {min_aqi} to {max_aqi}.")
    return category


def _validate_text(text: str, parameter: str, max_length: int) -> str:
    text = sanitize_text(text)
    if len(text) > max_length:
        raise InputError(f"The {parameter} has {len(text):,} characters; the limit is {max_length:,}. Shorten it.")
    return text


def _join_names(names: Iterable[str]) -> str:
    """Return the distinct `names` as an English list, abbreviated after MAX_LISTED_NAMES."""
    items = list(dict.fromkeys(names))
    if len(items) > MAX_LISTED_NAMES:
        items[MAX_LISTED_NAMES:] = [f"{len(items) - MAX_LISTED_NAMES} more"]
    separator = "; " if any("," in item for item in items) else ", "
    return " and ".join(filter(None, [separator.join(items[:-1]), items[-1]]))
