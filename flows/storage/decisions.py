"""`edits/`: the append-only log of forecasters' decisions, with one JSON file for each action."""

import datetime as dt
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, NaiveDatetime, TypeAdapter, ValidationError
lazy import pandas as pd

from smokecal.configs.errors import ProductWarning
from smokecal.configs.settings import Exclusion, Restoration, Settings, parse_category
from smokecal.flows.storage.directory import resolve_output_directory
from smokecal.ingest.common.files import write_atomically
lazy from smokecal.maps.issue import Edit

DECISIONS_DIRECTORY = "edits"
TRUST_DURATION = dt.timedelta(hours=24)  # limited, so that quality control still detects a later fault
_FILE_PATTERN = f"{'[0-9]' * 8}T{'[0-9]' * 12}-*.json"

type CategoryName = Annotated[str, AfterValidator(parse_category)]


class Decision(BaseModel):
    """The fields common to all decisions. Times are UTC; field names are stored keys."""

    format: Literal[1] = 1
    made_at: NaiveDatetime  # shared by all the decisions of one action
    author: str
    issue_time: NaiveDatetime  # the newest issue when it was made; earlier issues are not affected

    @property
    def action_id(self) -> str:
        """The identity of the action that made this decision."""
        return f"{self.made_at:%Y%m%dT%H%M%S%f}"


class CategoryDecision(Decision):
    """A forecaster's category for one area and local day."""

    type: Literal["category"] = "category"
    kind: str
    id: str
    name: str
    latitude: float | None
    longitude: float | None
    date: dt.date
    category: CategoryName | None  # None reverts the day to the model
    model_category: CategoryName | None  # None if the issue did not reach `date`
    reason: str  # public
    aqi: int | None = None


class NoteDecision(Decision):
    """A public note on every issue before `until`. An empty `text` removes the note."""

    type: Literal["note"] = "note"
    text: str
    until: NaiveDatetime


class MonitorDecision(Decision):
    """From `start` on, exclude a monitor, exempt it from quality control, or restore the default."""

    type: Literal["monitor"] = "monitor"
    site: str = Field(min_length=1)
    action: Literal["exclude", "trust", "restore"]
    start: NaiveDatetime
    reason: str  # never published


class Undo(Decision):
    """Reverts all the decisions whose `action_id` is `target`."""

    type: Literal["undo"] = "undo"
    target: str


class Approval(Decision):
    """The approval of the draft of `issue_time` that was made at `draft_made_at`."""

    type: Literal["approval"] = "approval"
    draft_made_at: NaiveDatetime


type Change = CategoryDecision | NoteDecision | MonitorDecision
type AnyDecision = Annotated[Change | Undo | Approval, Field(discriminator="type")]
_FILE_CONTENT: TypeAdapter[AnyDecision | list[AnyDecision]] = TypeAdapter(AnyDecision | list[AnyDecision])


@dataclass(frozen=True)
class Decisions:
    """The decisions that apply to one issue time.

    Attributes
    ----------
    issue_time
        The issue to which they apply.
    records
        The log, oldest first, including decisions that were undone.
    warnings
        One for each unreadable file.
    """

    issue_time: dt.datetime
    records: tuple[AnyDecision, ...]
    warnings: tuple[ProductWarning, ...] = ()

    @classmethod
    def read(cls, output_directory: Path, issue_time: dt.datetime = dt.datetime.max) -> Self:
        """Return the decisions in `output_directory` that were made at or before the issue of `issue_time`."""
        records: list[AnyDecision] = []
        warnings = []
        for path in sorted((output_directory / DECISIONS_DIRECTORY).glob(_FILE_PATTERN)):
            try:
                content = _FILE_CONTENT.validate_json(path.read_bytes())
            except ValidationError:
                message = (
                    f"A forecaster's decision is ignored: {DECISIONS_DIRECTORY}/{path.name} is corrupt, or from a "
                    "newer smokecal."
                )
                advice = "Restore it from a backup, or repeat the decision and move the file away."
                warnings.append(ProductWarning(message, advice))
            else:
                records += content if isinstance(content, list) else [content]
        return cls(issue_time, tuple(record for record in records if record.issue_time <= issue_time), tuple(warnings))

    @cached_property
    def changes(self) -> list[Change]:
        """The decisions that change products and were not undone, oldest first."""
        undone = {record.target for record in self.records if isinstance(record, Undo)}
        return [
            record
            for record in self.records
            if not isinstance(record, Undo | Approval) and record.action_id not in undone
        ]

    def select[Kind: Change](self, kind: type[Kind]) -> list[Kind]:
        """Return the `changes` of one class, oldest first."""
        return [change for change in self.changes if isinstance(change, kind)]

    def is_approved(self, issue_time: dt.datetime, made_at: dt.datetime) -> bool:
        """Return whether a forecaster approved the version of the issue that was made at `made_at`."""
        approvals = (record for record in self.records if isinstance(record, Approval))
        return any((approval.issue_time, approval.draft_made_at) == (issue_time, made_at) for approval in approvals)

    @property
    def count(self) -> int:
        """The number of records that affect products. It never decreases, so it shows that an issue is outdated."""
        return sum(not isinstance(record, Approval) for record in self.records)

    @property
    def categories(self) -> list[CategoryDecision]:
        """The decision in force for each edited area and day, oldest first."""
        latest = {(edit.kind, edit.id, edit.date): edit for edit in self.select(CategoryDecision)}
        return sorted((edit for edit in latest.values() if edit.category), key=lambda edit: edit.made_at)

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The `categories` as input to the products, without the days that ended before the issue."""
        first_date = self.issue_time.date() - dt.timedelta(days=1)
        return tuple(
            Edit(edit.id, edit.date, str(edit.category), edit.reason, kind=edit.kind, aqi=edit.aqi)
            for edit in self.categories
            if edit.date >= first_date
        )

    @property
    def note(self) -> str:
        """The note in force, or an empty string."""
        notes = self.select(NoteDecision)
        return notes[-1].text if notes and self.issue_time < notes[-1].until else ""

    @property
    def exclusions(self) -> list[Exclusion]:
        """The periods for which monitors are excluded or trusted. A decision truncates earlier ones at its start."""
        periods: list[Exclusion] = []
        for decision in self.select(MonitorDecision):
            truncated = [
                period.model_copy(update={"end": min(period.end or decision.start, decision.start)})
                for period in periods
                if period.site == decision.site and period.start and period.start < decision.start
            ]
            periods = [period for period in periods if period.site != decision.site] + truncated
            if decision.action == "exclude":
                periods.append(Exclusion(site=decision.site, start=decision.start, reason=decision.reason))
            elif decision.action == "trust":
                end = decision.issue_time + TRUST_DURATION
                periods.append(Restoration(site=decision.site, start=decision.start, end=end, reason=decision.reason))
        return periods

    def apply_exclusions(self, settings: Settings) -> Settings:
        """Return `settings` with `exclusions` appended to `[[exclude]]`."""
        return settings.model_copy(update={"exclude": (*settings.exclude, *self.exclusions)})

    def tabulate_categories(self) -> pd.DataFrame:
        """Return `categories` with one column for each field, and `date` as YYYY-MM-DD."""
        columns = [name for name in CategoryDecision.model_fields if name not in ("format", "type")]
        return pd.DataFrame([edit.model_dump() | {"date": f"{edit.date}"} for edit in self.categories], columns=columns)


def read_service_decisions(
    settings: Settings, output_directory: Path, issue_time: dt.datetime = dt.datetime.max
) -> Decisions:
    """Return the decisions of both `[output] dir` and `output_directory`, for a job that has its own `--out`."""
    directories = dict.fromkeys([resolve_output_directory(settings, None), output_directory.resolve()])
    logs = [Decisions.read(directory, issue_time) for directory in directories]
    records = sorted((record for log in logs for record in log.records), key=lambda record: record.made_at)
    return Decisions(issue_time, tuple(records), tuple(warning for log in logs for warning in log.warnings))


def store_decision(output_directory: Path, *decisions: AnyDecision) -> None:
    """Append the decisions of one action to the log, atomically. No lock is needed, so this never waits for a run."""
    content: AnyDecision | list[AnyDecision] = decisions[0] if len(decisions) == 1 else list(decisions)
    name = f"{decisions[0].action_id}-{uuid.uuid4().hex[:8]}.json"
    with write_atomically(output_directory / DECISIONS_DIRECTORY / name) as path:
        path.write_bytes(_FILE_CONTENT.dump_json(content, indent=2))
