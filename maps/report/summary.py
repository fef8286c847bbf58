"""The contents of the verification report, and its opening text: the verdict and the main findings."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.spatial.fitted_model import FittedModel
from smokecal.calibrate.verification.results import ForecastResults
from smokecal.calibrate.verification.scores import (
    ARRIVAL_GROUP,
    BRIER_SCORE,
    CLEAN_AIR_GROUP,
    CLEAN_AIR_LIMIT,
    MIN_BOOTSTRAP_DAYS,
    BlockBootstrap,
    score_categories,
)
from smokecal.configs.errors import ProductWarning
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
from smokecal.configs.timestamps import DAY, HOUR
from smokecal.maps.aqi import CATEGORIES, SENSITIVE_CATEGORY, AqiTable

UNIT = "µg/m³"
MAX_MAP_LEAD = 24  # in steps: the later of the two leads that the maps of a fit show
WARNING_LEVEL = f"{CATEGORIES[SENSITIVE_CATEGORY]} or worse"
# The forecasts that need no calibration, with which the verdict compares: each one's name and its definition.
_REFERENCES = {
    "persistence": ("persistence", "the latest reading, repeated"),
    "raw": ("the raw model", "its nearest cell, uncalibrated"),
}


@dataclass(frozen=True)
class FitDiagnostics:
    """One fit, for Figures 4.3 to 4.6 of Wei's thesis. `monitors` holds the readings that verify its forecast."""

    model: FittedModel
    monitors: xr.Dataset
    cache_directory: Path | None = None

    @property
    def max_effect_factor(self) -> float:
        """The largest factor by which one covariate changes 1 + PM2.5 over its range; 1 if none has an effect."""
        ranges = (effects["effect_range"].max().item() for effects in self.model.effects_by_model.values())
        return float(np.exp(max(ranges, default=0)))


@dataclass(frozen=True)
class ReportContents:
    """Everything that the report shows.

    Attributes
    ----------
    daily_results, daily_scores
        Of daily means; None unless the steps are shorter than a day and a whole day was forecast.
    description
        The protocol, in a few sentences.
    site_names
        By site id.
    edits
        The result of `score_edits`, if forecasters edited any evaluated day.
    """

    results: ForecastResults
    scores: pd.DataFrame
    daily_results: ForecastResults | None
    daily_scores: pd.DataFrame | None
    description: str
    warnings: list[ProductWarning]
    aqi: AqiTable
    site_names: dict[str, str]
    is_held_out: bool
    fit: FitDiagnostics | None
    edits: pd.DataFrame | None

    @cached_property
    def main_model(self) -> str:
        """The first model, which the report is about and from which differences are taken."""
        return next(iter(self.results.forecasts))

    @property
    def period_name(self) -> str:
        """The readings' averaging period in the plural, such as "hours"."""
        step = self.results.step
        if step in (HOUR, DAY):
            return "hours" if step == HOUR else "days"
        return f"{step / DAY:g}-day periods" if step > DAY else f"{step / HOUR:.3g}-hour periods"

    @property
    def lead_unit(self) -> str:
        return self.period_name if self.results.step in (HOUR, DAY) else "steps"

    @cached_property
    def site_scores(self) -> pd.DataFrame:
        """The main model's scores at each site, in decreasing order of error."""
        sites = self.select_scores("site", self.main_model)
        name = next(name for name in ("mae", "pinball", BRIER_SCORE) if name in sites and sites[name].notna().any())
        return sites.sort_values(name, ascending=False, kind="stable")

    def format_lead_band(self, band: str) -> str:
        """Return a heading such as "7-24 hours ahead" for a band's label, or for "all"."""
        if band in ("all", "0"):
            return "All leads" if band == "all" else "Lead 0"
        return f"{band} {self.lead_unit[:-1] if band == '1' else self.lead_unit} ahead"

    def format_site(self, site: str) -> str:
        """Return "name (id)", or the id of a site without a name."""
        name = self.site_names.get(site) or site
        return site if name == site else f"{name} ({site})"

    def select_scores(
        self, by: str, model: str | None = None, *, group: str | None = None, daily: bool = False
    ) -> pd.DataFrame:
        """Return the scores of one grouping, optionally for one `model` and one `group` only."""
        scores = self.daily_scores if daily else self.scores
        if scores is None:
            return self.scores.iloc[:0]
        is_selected = np.ones(len(scores), bool)
        for column, value in (("by", by), ("model", model), ("group", group)):
            if value is not None:
                is_selected &= (scores[column] == value).to_numpy()
        return scores[is_selected]

    def select_band_scores(self, model: str | None = None, *, daily: bool = False) -> pd.DataFrame:
        """Return the scores of each lead band and, if there are several, of all leads together."""
        bands = self.select_scores("band", model, daily=daily)
        if bands["group"].nunique() < 2:
            return bands
        return pd.concat([bands, self.select_scores("all", model, daily=daily)])


def format_verdict(contents: ReportContents) -> list[str]:
    """Return paragraphs on the main model's errors, categories and warnings, beside persistence and the raw model.

    A reference is left out if it lacks a forecast for any row.
    """
    if _get_medians(contents.results, contents.main_model) is None:
        return [f"The {contents.main_model} model gives no concentration, so only some scores apply."]
    references = [
        name for name in _REFERENCES if name != contents.main_model and _get_medians(contents.results, name) is not None
    ]
    return [" ".join(describe(contents, references)) for describe in (_compare_errors, _compare_categories)]


def list_findings(contents: ReportContents) -> list[tuple[str, str]]:
    """Return the title and text of each finding that applies."""
    topics = {
        "Size of the errors": _describe_errors,
        "Smoke that had not yet arrived": _describe_arrivals,
        "Ranges": _describe_intervals,
        "Worst site": _describe_worst_site,
        "Forecasters' edits": _describe_edits,
    }
    texts = {title: " ".join(describe(contents)) for title, describe in topics.items()}
    return [(title, text) for title, text in texts.items() if text]


def _get_medians(results: ForecastResults, model: str) -> np.ndarray | None:
    """Return (row,) medians in ug/m3 of a scored model or else of a reference; None unless every row has one."""
    forecast = results.forecasts.get(model, xr.Dataset())
    if "log_quantile" in forecast:
        return Predictive(forecast["log_quantile"]).median().to_numpy()
    log_medians = forecast["q50"] if "q50" in forecast else results.rows.get(model)
    return None if log_medians is None or np.isnan(log_medians).any() else np.expm1(np.asarray(log_medians))


def _compare_errors(contents: ReportContents, references: list[str]) -> Iterator[str]:
    """Compare mean absolute errors. A difference counts only if its 95% interval excludes zero."""
    results = contents.results
    observed = np.expm1(results.rows["observed"].to_numpy())
    errors = {name: np.abs(_get_medians(results, name) - observed) for name in (contents.main_model, *references)}
    main_errors = errors.pop(contents.main_model)
    comparisons = [
        f"{values.mean():.1f} for {_REFERENCES[name][0]} ({_REFERENCES[name][1]})" for name, values in errors.items()
    ]
    sentence = f"The {contents.main_model} forecast was off by {main_errors.mean():.1f} {UNIT} on average"
    yield f"{sentence}, against {' and '.join(comparisons)}." if comparisons else f"{sentence}."

    bootstrap = BlockBootstrap(results.rows["time_end"])
    outcomes: dict[str, list[str]] = {}
    for name, values in errors.items():
        lower, upper = bootstrap.compute_interval(values - main_errors, np.zeros(len(values), int), 1)[:, 0]
        if np.isnan(lower):
            template = f"With under {MIN_BOOTSTRAP_DAYS} full days, that is too little to say which is better."
        elif lower > 0 or upper < 0:
            template = f"It did {'better' if lower > 0 else 'worse'} than {{}}, by more than chance explains."
        else:
            template = "Its difference from {} could be chance."
        outcomes.setdefault(template, []).append(_REFERENCES[name][0])
    for template, names in outcomes.items():
        yield template.format(" and ".join(names))

    overall = contents.select_scores("all")
    if "mae_diff_high" in overall:
        better = overall["model"][(overall["mae_diff_high"] < 0) & ~overall["model"].isin(list(_REFERENCES))]
        if len(better):
            yield f"It did worse than {', '.join(better)}, defined in the table below."


def _compare_categories(contents: ReportContents, references: list[str]) -> Iterator[str]:
    """Compare correct categories and missed warnings, of daily means where there are any."""
    results = contents.daily_results or contents.results
    period_name = "days" if contents.daily_results else contents.period_name
    observed = np.expm1(results.rows["observed"].to_numpy())
    scores = {
        name: score_categories(np.asarray(_get_medians(results, name)), observed, contents.aqi.breakpoints)
        for name in (contents.main_model, *references)
    }
    main = scores.pop(contents.main_model)

    def format_references(attribute: str, spec: str) -> str:
        values = [f"{_REFERENCES[name][0]} {getattr(score, attribute):{spec}}" for name, score in scores.items()]
        return f" ({', '.join(values)})" if values else ""

    yield f"In {main.count:,} forecasts for {period_name}, it had the right AQI category in"
    yield f"{main.correct_fraction:.0%}{format_references('correct_fraction', '.0%')}."
    if main.event_count:
        yield f"Of the {main.event_count:,} that needed a warning ({WARNING_LEVEL}), it missed"
        yield f"{main.missed_count:,}{format_references('missed_count', ',')}."
    else:
        yield f"None needed a warning ({WARNING_LEVEL}), so this period shows nothing of skill in heavy smoke."
    yield f"False alarms: {main.false_alarm_count:,}{format_references('false_alarm_count', ',')}."


def _get_main_scores(
    contents: ReportContents, by: str = "all", group: str = "all", *, daily: bool = False
) -> pd.Series:
    """Return the main model's non-missing scores in one group; empty if the group has no rows."""
    rows = contents.select_scores(by, contents.main_model, group=group, daily=daily)
    return rows.iloc[0].dropna() if len(rows) else pd.Series()


def _describe_errors(contents: ReportContents) -> Iterator[str]:
    overall = _get_main_scores(contents)
    if "mae" not in overall:
        return
    direction = "high" if overall["pm25_bias"] > 0 else "low"
    yield f"Readings averaged {overall['observed_mean']:.1f} {UNIT},"
    yield f"and the forecast was {abs(overall['pm25_bias']):.1f} too {direction} on average."
    high_level = _get_main_scores(contents, "observed level", "above 35")
    if len(high_level):
        yield f"Where readings passed 35, they averaged {high_level['observed_mean']:.0f}"
        yield f"and it was off by {high_level['mae']:.0f}."
    lead_zero = _get_main_scores(contents, "band", "0")
    if len(lead_zero) and contents.results.max_lead:
        others = contents.select_scores("band", group="0").iloc[1:].dropna(subset="mae")
        best = others[~others["model"].str.startswith("without_")].nsmallest(1, "mae")
        comparison = "".join(f", against {row.mae:.1f} for {row.model}" for row in best.itertuples())
        yield f"At lead 0 it was off by {lead_zero['mae']:.1f}{comparison}."


def _describe_arrivals(contents: ReportContents) -> Iterator[str]:
    clean = _get_main_scores(contents, *CLEAN_AIR_GROUP)
    arrivals = _get_main_scores(contents, *ARRIVAL_GROUP)
    if "brier_skill" in clean:
        yield f"For forecasts issued while the latest reading was under {CLEAN_AIR_LIMIT:g} {UNIT}, the Brier skill for"
        yield f"{SENSITIVE_GROUPS_THRESHOLD} or more was {clean['brier_skill']:.2f} (0 is no skill, and 1 is perfect)."
    if "p_exceed" in arrivals:
        yield f"The raw model forecast {SENSITIVE_GROUPS_THRESHOLD} or more over clean air {arrivals['count']:,} times."
        yield f"That level came in {arrivals['event_frequency']:.0%} of them,"
        yield f"and the mean probability given was {arrivals['p_exceed']:.0%}."


def _describe_intervals(contents: ReportContents) -> Iterator[str]:
    overall = _get_main_scores(contents)
    daily = _get_main_scores(contents, daily=True)
    if "coverage_90" in overall:
        high_level = _get_main_scores(contents, "predicted level", "above 35")
        yield f"Its 90% ranges held {overall['coverage_90']:.0%} of the readings"
        yield (
            f"overall, and {high_level['coverage_90']:.0%} where it forecast over 35."
            if len(high_level)
            else "overall."
        )
    if "coverage_90" in daily:
        yield f"Those for whole days held {daily['coverage_90']:.0%}."


def _describe_worst_site(contents: ReportContents) -> Iterator[str]:
    worst = contents.site_scores.iloc[0].dropna()
    if len(contents.site_scores) > 1 and "mae" in worst:
        yield f"At {contents.format_site(worst['group'])} it was off by {worst['mae']:.1f} {UNIT},"
        yield f"where readings averaged {worst['observed_mean']:.1f}."


def _describe_edits(contents: ReportContents) -> Iterator[str]:
    if contents.edits is None:
        return
    counts = contents.edits["outcome"].value_counts()
    verified_count = contents.edits["observed_category"].count()
    yield f"Edited days: {len(contents.edits):,}, of which {verified_count:,} had a monitor to check them."
    if verified_count:
        yield f"The forecaster was closer on {counts.get('forecaster closer', 0):,},"
        yield f"the model on {counts.get('model closer', 0):,}, and neither on {counts.get('equally close', 0):,}."
