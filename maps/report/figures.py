"""The report's graphics: matplotlib figures as SVG data URLs, and a time series of every site as SVG paths.

Each figure is drawn from small tables, so that worker processes can draw them while the caller formats the text.
"""

import base64
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib import colormaps, rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import AutoDateLocator, num2date
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter, StrMethodFormatter

from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.spatial.fitted_model import FittedModel
from smokecal.calibrate.verification.results import ForecastResults
from smokecal.calibrate.verification.scores import (
    BRIER_SCORE,
    PIT_BIN_COUNT,
    classify_arrivals,
    compute_reliability,
    reaches_threshold,
)
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
from smokecal.configs.timestamps import DAY
from smokecal.ingest.common.executors import Executor
from smokecal.maps.report.summary import FitDiagnostics, ReportContents
lazy from smokecal.maps.effect_plots import (
    STYLE,
    EmptyFigureError,
    create_panel_grid,
    plot_effects,
    plot_hourly_maps,
    plot_ring_correlations,
    plot_shrinkage,
)

MIN_RELIABILITY_COUNT = 20
_LEGEND_WIDTH_CHARACTERS = 145
_LEGEND_ROW_INCHES = 0.22
_MAIN_COLOR = "#0b3d91"
_BASELINE_COLORS = {
    "raw": "#8c8c8c",
    "persistence": "#d55e00",
    "linear": "#e69f00",
    "kalman": "#cc79a7",
    "emos": "#56b4e9",
    "kriging": "#009e73",
    "logistic": "#6a3d9a",
}
_IDEAL_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": ":"}
_LEAD_TITLES = {
    "mae": "Mean absolute error, µg/m³",
    "mse": "Log MSE",
    BRIER_SCORE: f"Brier score at {SENSITIVE_GROUPS_THRESHOLD} µg/m³",
}
# Narrower near zero, where most probabilities from clean air lie.
_PROBABILITY_EDGES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

# In SVG user units.
CHART_WIDTH = 1000
CHART_HEIGHT = 130
# The points of all charts together, and the limits for one chart.
_MAX_PAGE_POINTS = 150_000
_CHART_POINT_LIMITS = (120, 1500)
_PM25_TICKS = (0, 10, 35, 100, 300, 1000)
# A line breaks where the time between points exceeds this multiple of the smallest.
_MAX_GAP_RATIO = 3.5
_Y_TEXTS = np.array([f",{y}" for y in range(CHART_HEIGHT + 1)], object)

# The result of `compute_reliability`, by model.
type Reliability = dict[str, pd.DataFrame]


def render_figures(contents: ReportContents, executor: Executor) -> dict[str, str]:
    """Return each figure that has data as an SVG data URL, by name."""
    results = contents.results
    models = list(results.forecasts)
    lead_scores = contents.select_scores("lead")
    probabilities = _compute_exceedance_probabilities(results)
    reliability = _compute_model_reliability(results, probabilities, slice(None))
    plots: dict[str, Callable[[], Figure | None]] = {}
    if contents.fit:
        names = ("hours", "correlations", "curves", "shrinkage") if contents.fit.model.grid else ("curves", "shrinkage")
        plots |= {name: partial(_plot_fit, name, contents.fit, contents.site_names) for name in names}
    plots |= {
        "lead": partial(_plot_skill_by_lead, models, lead_scores, contents.lead_unit),
        "reliability": partial(
            _plot_calibration, models, reliability, contents.select_scores("all"), lead_scores, contents.lead_unit
        ),
        "clean_air": partial(_plot_reliability, models, _compute_clean_air_reliability(results, probabilities)),
    }
    urls = executor(_render_figure, list(plots.values()))
    return {name: url for name, url in zip(plots, urls, strict=True) if url}


def _render_figure(plot: Callable[[], Figure | None]) -> str | None:
    buffer = io.BytesIO()
    with rc_context(STYLE):
        figure = plot()
        if figure is None:
            return None
        figure.savefig(buffer, format="svg", dpi=130, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _plot_fit(name: str, fit: FitDiagnostics, site_names: dict[str, str]) -> Figure | None:
    """Return the named one of Figures 4.3 to 4.6 of Wei's thesis, or None if the fit has no data for it."""
    leads = sorted({0, len(fit.model.times) - 1})
    plots: dict[str, Callable[[FittedModel], Figure]] = {
        "shrinkage": plot_shrinkage,
        "curves": partial(plot_effects, site_names=site_names),
        "correlations": partial(plot_ring_correlations, cache_directory=fit.cache_directory),
        "hours": partial(plot_hourly_maps, monitors=fit.monitors, leads=leads, cache_directory=fit.cache_directory),
    }
    try:
        return plots[name](fit.model)
    except EmptyFigureError:
        return None


def _compute_exceedance_probabilities(results: ForecastResults) -> dict[str, np.ndarray]:
    """Return the (row,) probability of 35.5 ug/m3 or more from each model that gives one."""
    probabilities = {}
    for model, forecast in results.forecasts.items():
        if "log_quantile" in forecast:
            probabilities[model] = Predictive(forecast["log_quantile"]).exceedance(SENSITIVE_GROUPS_THRESHOLD).values
        elif "p_exceed" in forecast:
            probabilities[model] = forecast["p_exceed"].to_numpy()
    return probabilities


def _compute_model_reliability(
    results: ForecastResults, probabilities: dict[str, np.ndarray], rows: np.ndarray | slice
) -> Reliability:
    is_event = reaches_threshold(results.rows["observed"].to_numpy()[rows], SENSITIVE_GROUPS_THRESHOLD)
    return {
        model: compute_reliability(probability[rows], is_event, _PROBABILITY_EDGES)
        for model, probability in probabilities.items()
    }


def _compute_clean_air_reliability(
    results: ForecastResults, probabilities: dict[str, np.ndarray]
) -> dict[str, Reliability]:
    """Return the reliability of each subset of the forecasts issued in clean air that is large enough, by title."""
    is_clean, is_raw_smoke = classify_arrivals(results.rows)
    masks = {"Issued in clean air": is_clean, "With smoke in the raw model": is_clean & is_raw_smoke}
    return {
        f"{title}: {mask.sum():,} forecasts": _compute_model_reliability(results, probabilities, mask)
        for title, mask in masks.items()
        if probabilities and mask.sum() >= MIN_RELIABILITY_COUNT
    }


def _plot_skill_by_lead(models: Sequence[str], scores: pd.DataFrame, lead_unit: str) -> Figure | None:
    titles = {name: title for name, title in _LEAD_TITLES.items() if name in scores}
    if scores["group"].nunique() < 2 or not titles:
        return None
    figure, grid, styles = _create_model_panels(models, len(titles))
    for axes, (name, title) in zip(grid, titles.items(), strict=True):
        for model, rows in scores[["model", "group", name]].dropna().groupby("model", sort=False):
            axes.plot(rows["group"].astype(int), rows[name], **styles[model])
        _format_lead_axis(axes, title, lead_unit)
        # On a linear axis, the raw forecast's error would compress every other line.
        if name != BRIER_SCORE and scores[name].max() > 5 * scores[name].min() > 0:
            axes.set_yscale("log")
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.grid(alpha=0.25)
    return _add_legend(figure)


def _plot_calibration(
    models: Sequence[str],
    reliability: Reliability,
    overall_scores: pd.DataFrame,
    lead_scores: pd.DataFrame,
    lead_unit: str,
) -> Figure | None:
    """Draw a reliability diagram, the PIT histogram and the coverage by lead."""
    if not reliability:
        return None
    figure, (reliability_axes, pit_axes, coverage_axes), styles = _create_model_panels(models, 3)
    _draw_reliability(reliability_axes, reliability, styles)
    reliability_axes.set_title(f"Probability of {SENSITIVE_GROUPS_THRESHOLD} µg/m³ or more")
    histograms = overall_scores.set_index("model").filter(regex=r"^pit_\d")
    coverage = lead_scores.reindex(columns=["model", "group", "coverage"]).dropna()
    for model, rows in coverage.groupby("model", sort=False):
        density = histograms.loc[model].to_numpy(float) * PIT_BIN_COUNT
        pit_axes.stairs(density, np.linspace(0, 1, PIT_BIN_COUNT + 1), baseline=None, **styles[model])
        marker = "o" if len(rows) == 1 else None
        coverage_axes.plot(rows["group"].astype(int), 100 * rows["coverage"], marker=marker, **styles[model])
    pit_axes.axhline(1, **_IDEAL_STYLE)
    pit_axes.set(title="Probability integral transform", xlabel="Forecast percentile of the reading", ylabel="Density")
    pit_axes.set_ylim(bottom=0)
    coverage_axes.axhline(95, **_IDEAL_STYLE)
    _format_lead_axis(coverage_axes, "Coverage of 95% intervals, %", lead_unit)
    return _add_legend(figure)


def _plot_reliability(models: Sequence[str], panels: dict[str, Reliability]) -> Figure | None:
    if not panels:
        return None
    figure, grid, styles = _create_model_panels(models, len(panels))
    for axes, (title, reliability) in zip(grid, panels.items(), strict=True):
        _draw_reliability(axes, reliability, styles)
        axes.set_title(title)
    return _add_legend(figure)


def _draw_reliability(axes: Axes, reliability: Reliability, styles: dict[str, dict[str, Any]]) -> None:
    for model, all_bins in reliability.items():
        bins = all_bins[all_bins["count"] >= MIN_RELIABILITY_COUNT]
        axes.plot(bins["probability"], bins["frequency"], marker="o", markersize=3, **styles[model])
    axes.plot([0, 1], [0, 1], **_IDEAL_STYLE)
    axes.set(xlabel="Forecast probability", ylabel="Observed frequency")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _create_model_panels(models: Sequence[str], count: int) -> tuple[Figure, np.ndarray, dict[str, dict[str, Any]]]:
    """Return a figure with room for a legend, one row of `count` axes, and each model's line style.

    The main model is emphasized, and a baseline has the same color in every report.
    """
    palette = colormaps["tab20b"]
    styles: dict[str, dict[str, Any]] = {}
    for index, model in enumerate(models):
        color = _BASELINE_COLORS.get(model, palette(7 * index % palette.N))
        emphasis = {"color": _MAIN_COLOR, "linewidth": 2.4, "zorder": 3} if index == 0 else {}
        styles[model] = {"label": model, "color": color, "linewidth": 1.3} | emphasis
    legend_rows = math.ceil(len(styles) / _count_legend_columns(list(styles)))
    figure, grid = create_panel_grid(1, count, panel_height=2.9, footer=0.15 + _LEGEND_ROW_INCHES * legend_rows)
    return figure, grid[0], styles


def _format_lead_axis(axes: Axes, title: str, unit: str) -> None:
    axes.set(title=title, xlabel=f"Lead ({unit})")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 1.2, 2.4, 6, 10]))


def _count_legend_columns(labels: list[str]) -> int:
    return max(min(len(labels), _LEGEND_WIDTH_CHARACTERS // (max(map(len, labels)) + 5)), 1)


def _add_legend(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(
        handles=list(lines.values()), loc="lower center", ncols=_count_legend_columns(list(lines)), columnspacing=1.2
    )
    return figure


@dataclass(frozen=True)
class SiteChart:
    """`paths` has SVG path data for "band", "median", "observed" and "raw"; `y_ticks` has each y and its ug/m3."""

    title: str
    paths: dict[str, str]
    y_ticks: list[tuple[float, int]]


@dataclass(frozen=True)
class SiteCharts:
    """The charts of one model. `leads` are the smallest and largest shown; `x_ticks` has each x and its label."""

    model: str
    leads: tuple[int, int]
    x_ticks: list[tuple[float, str]]
    sites: list[SiteChart]
    is_thinned: bool


def build_site_charts(contents: ReportContents) -> SiteCharts | None:
    """Return charts of the first model that has a distribution, at every site, worst first.

    Each time is taken from the issue whose lead is nearest to one day, or to 0 for held-out sites.
    """
    results = contents.results
    model = next((name for name, forecast in results.forecasts.items() if "log_quantile" in forecast), None)
    if model is None:
        return None
    target_lead = 0 if contents.is_held_out else DAY / results.step
    rows = results.rows.iloc[np.argsort(np.abs(results.rows["lead"].to_numpy() - target_lead), kind="stable")]
    rows = rows.drop_duplicates(["site", "time_end"]).sort_values("time_end")
    start = rows["time_end"].iloc[0]
    duration = max(rows["time_end"].iloc[-1] - start, results.step)
    distribution = Predictive(results.forecasts[model]["log_quantile"]).isel(row=rows.index.to_numpy())
    time_indices, times = pd.factorize(rows["time_end"])
    x = ((times - start) / duration * CHART_WIDTH).to_numpy()
    series = {
        "x": x[time_indices],
        "x_text": np.array([f"{value:.1f}" for value in x.tolist()], object)[time_indices],
        "observed": rows["observed"].to_numpy(),
        "raw": rows["raw"].to_numpy(),
        "lower": distribution.log_quantile_at(0.05).to_numpy(),
        "median": distribution.log_quantile_at(0.5).to_numpy(),
        "upper": distribution.log_quantile_at(0.95).to_numpy(),
    }
    site_rows = rows.groupby("site", observed=True).indices
    max_points = int(np.clip(_MAX_PAGE_POINTS // len(site_rows), *_CHART_POINT_LIMITS))
    charts = []
    for site in contents.site_scores["group"]:
        site_series = {name: values[site_rows[site]] for name, values in series.items()}
        charts.append(_build_chart(contents.format_site(site), site_series, max_points))
    leads = int(rows["lead"].min()), int(rows["lead"].max())
    is_thinned = max(map(len, site_rows.values())) > max_points
    return SiteCharts(model, leads, _compute_time_ticks(start, duration), charts, is_thinned)


def _compute_time_ticks(start: pd.Timestamp, duration: pd.Timedelta) -> list[tuple[float, str]]:
    locator = AutoDateLocator(minticks=3, maxticks=8)
    ticks = pd.DatetimeIndex(num2date(locator.tick_values(start, start + duration))).tz_localize(None).round("s")
    ticks = ticks[(ticks >= start) & (ticks <= start + 0.96 * duration)]
    time_format = "%d %b %Y" if (ticks == ticks.normalize()).all() else "%d %b %H:%MZ"
    return [((tick - start) / duration * CHART_WIDTH, f"{tick:{time_format}}") for tick in ticks]


def _build_chart(title: str, series: dict[str, np.ndarray], max_points: int) -> SiteChart:
    """Return the chart of one site's log values against `series["x"]`, which increases."""
    gaps = np.diff(series["x"])
    segments = np.cumsum(np.r_[False, gaps > _MAX_GAP_RATIO * gaps.min(initial=CHART_WIDTH)])
    if len(segments) > max_points:
        indices = _select_extremes(series["observed"], series["median"], max_points // 3)
        series = {name: values[indices] for name, values in series.items()}
        segments = segments[indices]
    peaks = [series["observed"].max(), series["median"].max(), np.quantile(series["upper"], 0.98), np.log1p(40)]
    y_max = 1.05 * max(peaks)

    def format_segments(name: str) -> list[list[str]]:
        """Return the "x,y" points of each unbroken segment of one series."""
        indices = np.flatnonzero(np.isfinite(series[name]))
        y = np.rint(CHART_HEIGHT * (1 - np.clip(series[name][indices] / y_max, 0, 1))).astype(int)
        breaks = np.flatnonzero((np.diff(indices) > 1) | (np.diff(segments[indices]) > 0)) + 1
        return [part.tolist() for part in np.split(series["x_text"][indices] + _Y_TEXTS[y], breaks) if len(part)]

    paths = {name: "".join(f"M{' '.join(points)}" for points in format_segments(name)) for name in ("median", "raw")}
    edges = zip(format_segments("upper"), format_segments("lower"), strict=True)
    paths["band"] = "".join(f"M{' '.join([*upper, *lower[::-1]])}Z" for upper, lower in edges)
    paths["observed"] = "".join(f"M{'h0M'.join(points)}h0" for points in format_segments("observed"))
    ticks = [tick for tick in _PM25_TICKS if np.log1p(tick) < y_max]
    return SiteChart(title, paths, [(round(CHART_HEIGHT * (1 - np.log1p(tick) / y_max), 1), tick) for tick in ticks])


def _select_extremes(observed: np.ndarray, median: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the sorted indices of the highest and lowest observation, and the highest median, in each equal bin."""
    bins = np.arange(len(observed)) * bin_count // len(observed)
    first_in_bin = np.searchsorted(bins, np.arange(bin_count))
    return np.unique([np.lexsort((key, bins))[first_in_bin] for key in (-observed, observed, -median)])
