"""The report's tables, with every cell formatted as text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from smokecal.calibrate.verification.catalog import compare_with_published, describe_model
from smokecal.calibrate.verification.scores import ARRIVAL_GROUP, BRIER_SCORE, CLEAN_AIR_GROUP, summarize_contributions
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
from smokecal.maps.aqi import CATEGORIES, SENSITIVE_CATEGORY
from smokecal.maps.report.summary import ReportContents

# The count of value columns that fits on a printed page.
MAX_VALUE_COLUMNS = 8


class _ScoreFormat(NamedTuple):
    heading: str
    spec: str
    best: str = ""


_SCORE_FORMATS = {
    "mae": _ScoreFormat("Mean absolute error, µg/m³", ".1f", "lowest"),
    "rmse": _ScoreFormat("RMSE, µg/m³", ".1f", "lowest"),
    "pm25_bias": _ScoreFormat("Bias, µg/m³", "+.1f", "0"),
    "category_hits": _ScoreFormat("Category right", ".0%", "highest"),
    "category_within_one": _ScoreFormat("Within one category", ".0%", "highest"),
    "daily_hits": _ScoreFormat("Daily category right", ".0%", "highest"),
    "nmb": _ScoreFormat("Normalised bias", "+.0%", "0"),
    "nme": _ScoreFormat("Normalised error", ".0%", "lowest"),
    "mse": _ScoreFormat("Log MSE", ".3f", "lowest"),
    "mad": _ScoreFormat("Log MAD", ".3f", "lowest"),
    "bias": _ScoreFormat("Log bias", "+.3f", "0"),
    "crps": _ScoreFormat("Log CRPS", ".3f", "lowest"),
    "quantile_score": _ScoreFormat("Log quantile score", ".3f", "lowest"),
    "pinball": _ScoreFormat("Pinball loss at 90%", ".3f", "lowest"),
    BRIER_SCORE: _ScoreFormat(f"Brier score at {SENSITIVE_GROUPS_THRESHOLD} µg/m³", ".4f", "lowest"),
    "brier_skill": _ScoreFormat("Brier skill", ".3f", "1"),
    "coverage_50": _ScoreFormat("In the 50% range", ".0%", "50%"),
    "coverage_90": _ScoreFormat("In the 90% range", ".0%", "90%"),
    "coverage": _ScoreFormat("In the 95% range", ".1%", "95%"),
    "above_q95": _ScoreFormat("Above the 95th percentile", ".1%", "5%"),
    "above_q99": _ScoreFormat("Above the 99th", ".1%", "1%"),
    "mean_ratio": _ScoreFormat("Mean over observed mean", ".2f", "1"),
}
_FORMATS = _SCORE_FORMATS | {
    "count": _ScoreFormat("Forecasts", ",.0f"),
    "observed_mean": _ScoreFormat("Mean reading, µg/m³", ".1f"),
    "event_frequency": _ScoreFormat(f"Reached {SENSITIVE_GROUPS_THRESHOLD} µg/m³", ".1%"),
    "p_exceed": _ScoreFormat("Mean probability given", ".1%", "the same"),
}
_WARNING_HEADINGS = ["Happened", "Warned of", "Missed", "Warnings given", "False alarms"]


@dataclass(frozen=True)
class ReportCell:
    """`comparison` is "better" or "worse" than the main model if the interval of the difference excludes zero."""

    text: str
    note: str = ""
    comparison: str = ""


@dataclass(frozen=True)
class ReportTable:
    """The first `label_count` columns identify a row. A table without rows or values is false."""

    headings: list[ReportCell]
    rows: list[list[ReportCell]]
    label_count: int = 1

    def __bool__(self) -> bool:
        return bool(self.rows) and len(self.headings) > self.label_count

    def split_columns(self) -> Iterator[ReportTable]:
        """Yield tables of at most `MAX_VALUE_COLUMNS` value columns, each with the label columns."""
        value_columns = np.arange(self.label_count, len(self.headings))
        for part in np.array_split(value_columns, math.ceil(len(value_columns) / MAX_VALUE_COLUMNS)):
            columns = (*range(self.label_count), *part)
            headings, *rows = ([row[column] for column in columns] for row in (self.headings, *self.rows))
            yield ReportTable(headings, rows, self.label_count)


def tabulate_models(contents: ReportContents) -> ReportTable:
    """Return the definition and headline scores of every model."""
    scores = contents.select_scores("all")
    scores = scores.assign(definition=scores["model"].map(describe_model))
    return _tabulate_scores(scores, {"model": "Model", "definition": "Definition"}, ["mae", "category_hits"])


def tabulate_differences(contents: ReportContents, name: str) -> ReportTable:
    """Return the score `name` by model and lead band, each with its difference from the main model's."""
    columns = ["model", "group", name, f"{name}_diff", f"{name}_diff_low", f"{name}_diff_high"]
    scores = contents.select_band_scores().reindex(columns=columns)
    spec = _FORMATS[name].spec
    rows: dict[str, list[ReportCell]] = {}
    for model, _, value, difference, lower, upper in scores.dropna(subset=name).itertuples(index=False):
        interval = "" if np.isnan(lower) else f" ({lower:+{spec}} to {upper:+{spec}})"
        comparison = "worse" if lower > 0 else "better" if upper < 0 else ""
        cell = ReportCell(format(value, spec), _format_value(difference, f"+{spec}") + interval, comparison)
        rows.setdefault(model, _to_cells(model)).append(cell)
    headings = _to_cells("Model", *map(contents.format_lead_band, scores["group"].unique()))
    return ReportTable(headings, list(rows.values()))


def tabulate_warnings_by_lead(contents: ReportContents, *, daily: bool) -> ReportTable:
    """Return the main model's warning counts at 35.5 ug/m3, and at each higher category that occurred."""
    scores = contents.select_band_scores(contents.main_model, daily=daily)
    thresholds = contents.aqi.breakpoints[SENSITIVE_CATEGORY - 1 :]
    rows = []
    for category, threshold in zip(CATEGORIES[SENSITIVE_CATEGORY:], thresholds, strict=True):
        counts = _select_warning_counts(scores, threshold)
        if threshold == SENSITIVE_GROUPS_THRESHOLD or counts.iloc[:, 2:].to_numpy().any():
            for _, band, *values in counts.itertuples(index=False):
                rows.append(_to_cells(category, contents.format_lead_band(band), *_format_warning_counts(*values)))
    return ReportTable(_to_cells("This or worse", "Lead", *_WARNING_HEADINGS), rows, 2)


def tabulate_warnings_by_model(contents: ReportContents) -> ReportTable:
    """Return every model's warning counts at 35.5 ug/m3 by lead band; empty if there is only one model."""
    counts = _select_warning_counts(contents.select_band_scores(), SENSITIVE_GROUPS_THRESHOLD)
    rows = [
        _to_cells(contents.format_lead_band(band), model, *_format_warning_counts(*values))
        for _, band_counts in counts.groupby("group", sort=False)
        for model, band, *values in band_counts.itertuples(index=False)
    ]
    headings = _to_cells("Lead", "Model", *_WARNING_HEADINGS)
    return ReportTable(headings, rows if len(contents.results.forecasts) > 1 else [], 2)


def tabulate_clean_air(contents: ReportContents, *, raw_forecast_smoke: bool) -> ReportTable:
    """Return each model's probability scores from clean air, optionally only where the raw model forecast smoke."""
    by, group = ARRIVAL_GROUP if raw_forecast_smoke else CLEAN_AIR_GROUP
    scores = _drop_missing(contents.select_scores(by, group=group), "p_exceed")
    names = ["count", "event_frequency", "p_exceed", "above_q95" if raw_forecast_smoke else "brier_skill"]
    return _tabulate_scores(scores, {"model": "Model"}, names)


def tabulate_calibration(contents: ReportContents, *, daily: bool) -> ReportTable:
    """Return the coverage of the main model's intervals by lead band, predicted level and week."""

    def format_level_and_band(group: str) -> str:
        level, _, band = group.partition(", ")
        return f"Median {level} µg/m³, {contents.format_lead_band(band).lower()}"

    formatters = {
        "band": contents.format_lead_band,
        "predicted level and band": format_level_and_band,
        "week": "Week from {}".format,
    }
    scores = pd.concat([contents.select_scores(by, contents.main_model, daily=daily) for by in formatters])
    labels = [formatters[by](group) for by, group in zip(scores["by"], scores["group"], strict=True)]
    scores = scores.assign(group=labels)
    names = ["count", "coverage_50", "coverage_90", "coverage", "above_q95", "above_q99", "mean_ratio"]
    return _tabulate_scores(_drop_missing(scores, "coverage"), {"group": "Group"}, names)


def tabulate_overall(contents: ReportContents) -> ReportTable:
    """Return every score of every model, over all rows."""
    return _tabulate_scores(contents.select_scores("all"), {"model": "Model"}, list(_SCORE_FORMATS))


def tabulate_observed_levels(contents: ReportContents) -> ReportTable:
    """Return every model's errors by the level of the observation."""
    scores = contents.select_scores("observed level").sort_values("group", kind="stable")
    names = ["count", "mae", "pm25_bias", "mse", "crps", "coverage"]
    return _tabulate_scores(scores, {"group": "Reading, µg/m³", "model": "Model"}, names)


def tabulate_sites(contents: ReportContents) -> ReportTable:
    """Return the main model's scores at every site, worst first, beside the best other model there."""
    scores = contents.site_scores.assign(label=contents.site_scores["group"].map(contents.format_site))
    names = ["count", "observed_mean", "mae", "pm25_bias", "daily_hits", "coverage_90", "mse"]
    table = _tabulate_scores(scores, {"label": "Site"}, names)
    others = contents.select_scores("site").reindex(columns=["group", "model", "mae"]).dropna()
    others = others[others["model"] != contents.main_model]
    if others.empty:
        return table
    best = others.sort_values("mae").drop_duplicates("group").set_index("group").loc[scores["group"]]
    rows = [
        [*row, ReportCell(f"{mae:.1f}", model)]
        for row, (model, mae) in zip(table.rows, best.itertuples(index=False), strict=True)
    ]
    return ReportTable([*table.headings, ReportCell("Best other model's error, µg/m³")], rows)


def tabulate_forecast_models(contents: ReportContents) -> ReportTable:
    """Return each forecast model's availability, correlation and effect, and the change in MSE without it."""
    contributions = summarize_contributions(contents.results)
    overall = contents.select_scores("all").set_index("model").reindex(columns=["mse", "mse_diff"])
    changes = overall["mse_diff"].filter(regex="^without_").dropna() / overall["mse"].iloc[0]
    rows = []
    for model, covered, correlation, *effect_sds in contributions.itertuples():
        effects = [f"{np.expm1(sd):.0%}" for sd in effect_sds]
        change = [_format_value(changes.get(f"without_{model}"), "+.1%")] if len(changes) else []
        rows.append(_to_cells(model, f"{covered:.0%}", _format_value(correlation, ".2f"), *effects, *change))
    headings = _to_cells("Model", "Had a forecast", "Correlation with the readings")
    for band in contributions.columns[2:]:
        headings.append(ReportCell("Moved the forecast by", contents.format_lead_band(band).lower()))
    return ReportTable(headings + (_to_cells("Log MSE without it") if len(changes) else []), rows)


def tabulate_edits(contents: ReportContents) -> ReportTable:
    """Return each edited day with the forecaster's, the model's and the observed category."""
    headings = {
        "name": "Place or zone",
        "date": "Day",
        "category": "Forecaster",
        "model_category": "Model",
        "observed_category": "Measured",
        "outcome": "Outcome",
        "reason": "Reason",
    }
    records = [] if contents.edits is None else contents.edits[list(headings)].itertuples(index=False)
    rows = [_to_cells(*(_format_value(value, "") for value in record)) for record in records]
    return ReportTable(_to_cells(*headings.values()), rows, len(headings) - 1)


def tabulate_variants(contents: ReportContents) -> ReportTable:
    """Return the scores of any thesis variants beside the published ones."""
    table = compare_with_published(contents.select_scores("all").set_index("model"))
    rows = [_to_cells(*(_format_value(value, ".3f") for value in row)) for row in table.itertuples(index=False)]
    return ReportTable(_to_cells(*(name[0].upper() + name[1:] for name in table)), rows, 4)


def _tabulate_scores(scores: pd.DataFrame, labels: dict[str, str], names: Sequence[str]) -> ReportTable:
    """Return the columns `labels` under their given headings, then those of the scores `names` that have a value."""
    formats = {name: _FORMATS[name] for name in names if name in scores and scores[name].notna().any()}
    specs = [""] * len(labels) + [score_format.spec for score_format in formats.values()]
    records = scores[[*labels, *formats]].itertuples(index=False)
    rows = [_to_cells(*map(_format_value, record, specs, strict=True)) for record in records]
    headings = [ReportCell(heading, best and f"best: {best}") for heading, _, best in formats.values()]
    return ReportTable([*_to_cells(*labels.values()), *headings], rows, len(labels))


def _select_warning_counts(scores: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Return `model`, `group` and the counts of events, hits and warnings, for the rows that have them."""
    counts = [f"{name}_{threshold:g}" for name in ("events", "hits", "warnings")]
    return scores.reindex(columns=["model", "group", *counts]).dropna().astype(dict.fromkeys(counts, int))


def _format_warning_counts(events: int, hits: int, warnings: int) -> list[str]:
    def format_fraction(count: int, total: int) -> str:
        return f"{count:,} ({count / total:.0%})" if total else "0"

    false_alarms = format_fraction(warnings - hits, warnings)
    return [f"{events:,}", format_fraction(hits, events), f"{events - hits:,}", f"{warnings:,}", false_alarms]


def _drop_missing(scores: pd.DataFrame, name: str) -> pd.DataFrame:
    return scores.dropna(subset=name) if name in scores else scores.iloc[:0]


def _to_cells(*texts: str) -> list[ReportCell]:
    return [ReportCell(text) for text in texts]


def _format_value(value: object, spec: str) -> str:
    return value if isinstance(value, str) else "" if pd.isna(value) else format(value, spec)
