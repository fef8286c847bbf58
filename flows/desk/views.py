"""The desk's view model of one issue, and its rendering as HTML."""

import datetime as dt
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jinja2
import pandas as pd

from smokecal.configs.errors import InputError
from smokecal.configs.settings import Restoration, Settings
from smokecal.configs.timestamps import get_current_time
from smokecal.flows.attribution import read_attribution
from smokecal.flows.review import MAX_NOTE_LENGTH, MAX_REASON_LENGTH, Action, Review
from smokecal.flows.status import read_status
from smokecal.flows.storage.decisions import Decisions, NoteDecision
from smokecal.flows.storage.issues import StoredIssue, iter_issues
from smokecal.ingest.observations import MAX_SILENCE, Observations
from smokecal.ingest.store import MonitorStore
from smokecal.ingest.store.merge import match_exclusion
from smokecal.maps.aqi import AQI_RANGES, CATEGORIES
from smokecal.maps.local_time import MAX_DAY_HOURS, to_local_time
from smokecal.maps.localization import ENGLISH
from smokecal.maps.outlook import AreaOutlook, DayOutlook, OfficialOutlook, read_outlook
from smokecal.maps.page.payload import format_skill, rank_areas_by_kind
from smokecal.maps.page.rendering import build_styles, create_environment

MIN_EDITABLE_DAYS = 5  # agencies issue five days, whatever the models' horizon
READING_HOURS = 24
MORNING_HOUR = 8
MIN_MORNING_AGE = dt.timedelta(hours=4)
_UTC_TIME = re.compile(r"\b\d{4}-\d\d-\d\d \d\d(:\d\d)?Z")


class CategoryChange(NamedTuple):
    """One area and day whose official category differs between two issues."""

    area: AreaOutlook
    previous: DayOutlook
    current: DayOutlook
    steps: int  # categories, positive if worse


class IssueComparison(NamedTuple):
    """The changes since an earlier issue, largest first."""

    label: str
    issue: StoredIssue
    changes: list[CategoryChange]


class ExclusionNote(NamedTuple):
    """A period for which a monitor is excluded or trusted."""

    description: str
    is_configured: bool  # by [[exclude]], which the desk cannot change


@dataclass(frozen=True)
class DeskViewModel:
    """The data that the desk displays for one issue. Its tables are computed on first use.

    Attributes
    ----------
    review
        The actions on the output directory.
    issue
        The issue on display.
    newest
        The newest issue, which may be a later one.
    decisions
        All the decisions in force, including those made after `issue`.
    observations
        The stored readings, screened with the exclusions in `decisions`.
    """

    review: Review
    issue: StoredIssue
    newest: StoredIssue
    decisions: Decisions
    observations: Observations = field(compare=False)

    @classmethod
    def load(cls, review: Review, issue: StoredIssue, previous: Self | None = None) -> Self:
        """Return the view model of `issue`, reusing `previous` or its readings if their inputs are unchanged."""
        issue_time = pd.Timestamp(issue.manifest.issue_time)
        decisions = replace(Decisions.read(review.output_directory), issue_time=issue_time)
        inputs = (review, issue, decisions.exclusions)
        if previous and (previous.review, previous.issue, previous.decisions.exclusions) == inputs:
            observations = previous.observations
        else:
            store = MonitorStore(decisions.apply_exclusions(review.settings), review.output_directory)
            observations = store.load_observations(issue_time, issue_time - MAX_SILENCE)
        view = cls(review, issue, review.get_newest_issue(), decisions, observations)
        return previous if previous and previous == view else view

    @property
    def settings(self) -> Settings:
        return self.review.settings

    @property
    def issue_time(self) -> pd.Timestamp:
        return pd.Timestamp(self.issue.manifest.issue_time)

    @property
    def has_pending_changes(self) -> bool:
        """Whether there are decisions that the issue's files lack."""
        return self.decisions.count > self.issue.manifest.decisions

    @cached_property
    def outlook(self) -> OfficialOutlook:
        """The official outlook with the current edits."""
        return self.issue.read_outlook(self.settings).apply_edits(self.decisions.edits)

    @cached_property
    def dates(self) -> list[dt.date]:
        """The editable local days."""
        day_count = max(len(self.outlook.dates), MIN_EDITABLE_DAYS)
        return [self.review.get_first_date(self.issue) + dt.timedelta(days=offset) for offset in range(day_count)]

    @cached_property
    def areas_by_kind(self) -> dict[str, list[AreaOutlook]]:
        """The areas of each kind, worst first by the model's forecast, so that editing never moves a row."""
        areas = {(area.kind, area.id): area for area in self.outlook.areas}
        rankings = rank_areas_by_kind(self.outlook.apply_edits(()))
        return {kind: [areas[area.kind, area.id] for area in ranking] for kind, ranking in rankings.items()}

    @staticmethod
    def get_day(area: AreaOutlook, date: dt.date) -> DayOutlook:
        """Return the outlook of `area` on `date`, which has no category if the issue does not reach it."""
        return area.get_day(date) or DayOutlook(date=date)

    @cached_property
    def comparisons(self) -> list[IssueComparison]:
        """The changes since the last approved issue and since the last morning's, where those exist."""
        morning_time = self._get_morning_time()
        baselines: dict[str, StoredIssue] = {}
        for issue in iter_issues(self.review.output_directory):  # newest first
            manifest = issue.manifest
            if issue.id == self.issue.id or manifest.issue_time > self.issue_time:
                continue
            is_morning = manifest.issue_time <= morning_time
            if not baselines and self.decisions.is_approved(manifest.issue_time, manifest.made_at):
                baselines["the last approved issue"] = issue
            elif is_morning:
                baselines["the last morning"] = issue
            if is_morning:
                break
        return [IssueComparison(label, issue, self._list_changes(issue)) for label, issue in baselines.items()]

    def _get_morning_time(self) -> pd.Timestamp:
        """Return the last local MORNING_HOUR that is at least MIN_MORNING_AGE before the issue, as naive UTC."""
        hours = pd.date_range(end=self.issue_time - MIN_MORNING_AGE, periods=MAX_DAY_HOURS, freq="h")
        return hours[to_local_time(hours, self.settings.region.timezone).hour == MORNING_HOUR][-1]

    def _list_changes(self, baseline: StoredIssue) -> list[CategoryChange]:
        outlook = read_outlook(baseline.directory, self.settings)
        previous_areas = outlook.areas if outlook else ()
        previous_days = {(area.kind, area.id, day.date): day for area in previous_areas for day in area.days}
        changes = []
        for area in self.outlook.areas:
            for day in area.days:
                previous = previous_days.get((area.kind, area.id, day.date))
                if area.kind == "monitor" or previous is None or previous.category is None or day.category is None:
                    continue
                if day.category != previous.category:
                    changes.append(CategoryChange(area, previous, day, day.category - previous.category))
        return sorted(changes, key=lambda change: (abs(change.steps), change.current.aqi), reverse=True)

    @cached_property
    def verifications(self) -> list[tuple[AreaOutlook, int]]:
        """Each verified area with its error in categories (forecast minus observed), largest error first."""
        errors = [
            (area, area.yesterday.category - area.yesterday.observed_category)
            for area in self.outlook.list_verified_areas()
            if area.yesterday
        ]
        return sorted(errors, key=lambda item: abs(item[1]), reverse=True)

    @property
    def skill(self) -> list[str]:
        """Sentences on the last week's categories right and warnings missed."""
        records = self.issue.manifest.skill
        return format_skill(pd.DataFrame(records, [record["lead"] for record in records]), ENGLISH)

    def get_monitor_name(self, site: str) -> str:
        """Return the name of the monitor `site`, or its id if it has no recent readings."""
        return self.observations.sites["name"].get(site, site)

    def list_exclusions(self, site: str) -> list[ExclusionNote]:
        """Return the periods for which `site` is excluded or trusted, with their private reasons."""
        configured = [rule for rule in self.settings.exclude if match_exclusion(rule, [site]).any()]
        decided = [
            period
            for period in self.decisions.exclusions
            if period.site == site
            and not (isinstance(period, Restoration) and period.end and period.end <= self.issue_time)
        ]
        notes = []
        for period in (*decided, *configured):
            is_configured = period in configured
            state = "Trusted" if isinstance(period, Restoration) else "Excluded"
            bounds = {"from": period.start, "until": period.end}
            span = "".join(f" {word} {time:%Y-%m-%d %H:%M}Z" for word, time in bounds.items() if time)
            source = " by [[exclude]], which only the configuration file can change" if is_configured else ""
            reason = f" ({period.reason})" if period.reason else ""
            notes.append(ExclusionNote(f"{state}{span}{reason}{source}.", is_configured))
        return notes

    @cached_property
    def monitor_notes(self) -> dict[str, str]:
        """A description of each monitor that is excluded, trusted, withheld or silent, by site id."""
        quality_notes = {
            site: f"{note[0].upper()}{note[1:]}." for site, note in self.observations.get_site_notes().items()
        }
        sites = [*(period.site for period in self.decisions.exclusions), *quality_notes]
        notes = {
            site: [*(note.description for note in self.list_exclusions(site)), quality_notes.get(site, "")]
            for site in map(str, sites)
        }
        return {site: " ".join(sentences).strip() for site, sentences in notes.items() if any(sentences)}

    def list_readings(self, site: str) -> pd.DataFrame:
        """Return the last READING_HOURS at `site`, newest first: `time_end`, `pm25` and the `reason` if withheld."""
        hours = pd.date_range(end=self.issue_time, periods=READING_HOURS, freq="h")[::-1]
        flags = self.observations.flags
        flags = flags[flags["site"] == site].drop_duplicates("time_end").set_index("time_end").reindex(hours)
        accepted = self.observations.pm25.reindex(index=hours, columns=[site])[site]
        reasons = flags["reason"].astype(object).where(accepted.isna()).fillna("")
        pm25 = accepted.fillna(flags["pm25"].astype(float))
        return pd.DataFrame({"time_end": hours, "pm25": pm25, "reason": reasons})

    @cached_property
    def attribution(self) -> pd.DataFrame:
        """The issue's why.csv table."""
        return read_attribution(self.issue.directory)

    @property
    def note_last_date(self) -> dt.date:
        """The last local day of the note in force, or else today."""
        if not self.decisions.note:
            return self.dates[0]
        last_minute = pd.Timestamp(self.decisions.select(NoteDecision)[-1].until, tz="UTC") - pd.Timedelta(minutes=1)
        return last_minute.tz_convert(self.settings.region.timezone).date()

    @property
    def note_dates(self) -> list[dt.date]:
        """The days on which a note may end."""
        return sorted({*self.dates, self.note_last_date})

    @cached_property
    def last_action(self) -> Action | None:
        """The action that Undo reverts."""
        return self.review.get_last_action()


def render_desk(view: DeskViewModel, revision: str) -> str:
    """Return the desk's page. `revision` is the value that the page compares with when it polls."""
    status = read_status(view.settings, view.review.output_directory, get_current_time())
    warnings = list(dict.fromkeys([*status.warnings, *map(str, view.decisions.warnings)]))
    advisories = view.review.preview_advisories(view.issue)
    return _render_template(
        "desk.html",
        view,
        revision=revision,
        styles=build_styles(view.settings.output.palette, "components.css"),
        problems=list(status.problems.values()),
        warnings=warnings,
        advisories=advisories,
        attention_counts={
            "monitors": len(view.monitor_notes),
            "advisory": "!" * bool(advisories),
            "status": len(status.problems) + len(warnings),
        },
    )


def render_area(view: DeskViewModel, kind: str, area_id: str) -> str:
    """Return the regions of the page that describe one area, or a monitor that the outlook omits."""
    area = view.outlook.get_area(kind, area_id)
    site = area.monitor if area and kind != "monitor" else area_id
    site = site if site in view.observations.sites.index else None
    if area is None and (site is None or kind != "monitor"):
        raise InputError(f"The issue {view.issue.id} has no {kind} with the id {area_id!r}.")
    rows = view.attribution[(view.attribution["kind"] == kind) & (view.attribution["id"] == area_id)]
    columns: dict[str, dict] = {str(name): values for name, values in rows.set_index("date").to_dict().items()}
    labels = {"background": "Background", "part_monitors": "Monitors add"}
    return _render_template(
        "area.html",
        view,
        kind=kind,
        area=area,
        site=site,
        name=area.name if area else view.get_monitor_name(area_id),
        days=[day for day in area.days if day.model] if area else [],
        parts={
            labels.get(name, f"{name.removeprefix('part_')} adds"): values
            for name, values in columns.items()
            if name.startswith(("background", "part_")) and values
        },
        raw_forecasts={
            name.removeprefix("raw_"): values for name, values in columns.items() if name.startswith("raw_")
        },
    )


def render_error(message: str, root: str) -> str:
    """Return a page with `message` and a link to `root`, the desk's address."""
    styles = build_styles("standard", "components.css")
    return _ENVIRONMENT.get_template("layout.html").render(message=message, root=root, styles=styles, revision="")


def _render_template(name: str, view: DeskViewModel, /, **context: Any) -> str:
    return _ENVIRONMENT.get_template(name).render(view=view, timezone=view.settings.region.timezone, **context)


@jinja2.pass_context
def _format_local_time(context: jinja2.runtime.Context, time: dt.datetime | str) -> str:
    """Return the UTC `time` in the region's time zone, such as "Sat 22 Aug, 5 pm PDT"."""
    local_time = pd.to_datetime(time, utc=True).tz_convert(context["timezone"])
    return f"{ENGLISH.format_date(local_time)}, {ENGLISH.format_time(local_time)} {local_time:%Z}"


@jinja2.pass_context
def _localize_times(context: jinja2.runtime.Context, message: str) -> str:
    """Return an operator's `message` with its UTC times, such as "2015-08-23 00Z", in the region's time zone."""
    return _UTC_TIME.sub(lambda match: _format_local_time(context, match[0]), message)


def _format_concentration(value: float | None) -> str:
    return "" if value is None or pd.isna(value) else f"{value:z,.1f}"


_ENVIRONMENT = create_environment(jinja2.PackageLoader("smokecal.flows.desk"))
_ENVIRONMENT.filters |= {
    "day": ENGLISH.format_date,
    "concentration": _format_concentration,
    "local_time": _format_local_time,
    "localize_times": _localize_times,
}
_ENVIRONMENT.globals |= {
    "categories": CATEGORIES,
    "aqi_ranges": AQI_RANGES,
    "max_note_length": MAX_NOTE_LENGTH,
    "max_reason_length": MAX_REASON_LENGTH,
    "text": {"phrases": ENGLISH.phrases | {"search": "Find an area"}},
}
