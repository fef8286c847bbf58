"""A summary figure for each supporting model."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from smokecal.calibrate.models.additive import AdditiveRegression
from smokecal.calibrate.models.horseshoe_process import INVERSE_LINKS, HorseshoeProcess

SELECTED_COLOR = "#1f5fa8"
UNSELECTED_COLOR = "#8a8f98"
JUMP_COLOR = "#d9622b"
MAX_TERMS = 30
MAX_PANELS = 8
MAX_LABEL_LENGTH = 32
STYLE: Any = {
    "text.parse_math": False,  # column names may contain dollar signs
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
}


def plot_model(model: Any) -> Figure:
    """Return a figure of a fitted supporting model, with 95% intervals.

    It shows the effects of an `AdditiveRegression`, the curves of a `HorseshoeProcess`, the inclusion maps of a
    `QuantileRegression` with coordinates, and otherwise the linear coefficients.
    """
    with rc_context(STYLE):
        if isinstance(model, AdditiveRegression):
            return _plot_effects(model)
        if isinstance(model, HorseshoeProcess):
            return _plot_processes(model)
        return _plot_coefficients(model) if getattr(model, "coordinates", None) is None else _plot_inclusion_maps(model)


def _create_panels(
    count: int, max_columns: int, width_inches: float, height_inches: float
) -> tuple[Figure, list[Axes]]:
    column_count = min(count, max_columns)
    row_count = math.ceil(count / column_count)
    figure = Figure((width_inches * column_count, height_inches * row_count), dpi=120, layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _truncate_label(name: Any) -> str:
    label = str(name)
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: MAX_LABEL_LENGTH - 1]}…"


def _get_selection_colors(table: pd.DataFrame) -> list[str]:
    return np.where(table["selected"], SELECTED_COLOR, UNSELECTED_COLOR).tolist()


def _plot_coefficients(model: Any) -> Figure:
    all_terms = model.summary().iloc[1:]
    table = all_terms.sort_values("per_sd", key=np.abs).tail(MAX_TERMS)
    figure, (axes,) = _create_panels(1, 1, 7, 1.4 + 0.27 * len(table))
    rows = np.arange(len(table))
    colors = _get_selection_colors(table)
    axes.axvline(0, color="black", linewidth=0.6)
    lower, upper = (table[bound] * table["predictor_sd"] for bound in ("lower", "upper"))
    axes.hlines(rows, lower, upper, colors, linewidth=2)
    axes.scatter(table["per_sd"], rows, c=colors, zorder=3)
    axes.set_yticks(rows, list(map(_truncate_label, table.index)))
    quantity = f"quantile {model.quantile:g}" if hasattr(model, "quantile") else "log odds"
    suffix = f"; the largest {len(table)} of {len(all_terms)}" if len(table) < len(all_terms) else ""
    axes.set(xlabel=f"Change in {quantity} of {_truncate_label(model.response_names_[0])} per sd of the predictor")
    axes.set(title=f"Means and 95% intervals, blue if selected{suffix}", ylim=(-0.7, len(table) - 0.3))
    return figure


def _plot_inclusion_maps(model: Any) -> Figure:
    inclusion = model.summary()["inclusion"].dropna().unstack("term")
    latitude = inclusion.index.get_level_values("latitude").to_numpy()
    longitude = inclusion.index.get_level_values("longitude").to_numpy()
    grid_latitude, grid_longitude = np.meshgrid(*(np.linspace(x.min(), x.max(), 40) for x in (latitude, longitude)))
    surfaces = model.inclusion_map(grid_latitude, grid_longitude)
    names = inclusion.mean().nlargest(MAX_PANELS).index
    figure, panels = _create_panels(len(names), 3, 4.2, 3.4)
    color_scale: Any = {"cmap": "Blues", "vmin": 0, "vmax": 1}
    for axes, name in zip(panels, names, strict=True):
        surface = surfaces[name].to_numpy().reshape(grid_latitude.shape)
        axes.pcolormesh(grid_longitude, grid_latitude, surface, **color_scale)
        points = axes.scatter(longitude, latitude, c=inclusion[name], edgecolors="black", linewidths=0.6, **color_scale)
        axes.set(title=_truncate_label(name), xlabel="Longitude", ylabel="Latitude")
    figure.colorbar(points, ax=panels, label="Probability of inclusion")
    return figure


def _plot_effects(model: AdditiveRegression) -> Figure:
    table = model.summary().head(MAX_TERMS // 2)
    names = table.index[: min(max(table["selected"].sum(), 2), MAX_PANELS)]
    figure, (bar_axes, *panels) = _create_panels(len(names) + 1, 3, 4, 3.2)
    tick_labels = list(map(_truncate_label, table.index))
    colors = _get_selection_colors(table)
    bar_axes.barh(-np.arange(len(table)), table["variance_share"], color=colors, tick_label=tick_labels)
    bar_axes.set(title="Largest effects, blue if selected", xlabel="Share of variance")
    is_multi_output = len(model.response_names_) > 1
    response = "(shared)" if is_multi_output else model.response_names_[0]
    label = "Shared effect, in sds" if is_multi_output else f"Effect on {_truncate_label(response)}"
    variable_names = {effect.name: effect.variable_names for effect in model.effects_}
    for axes, name in zip(panels, names, strict=True):
        curves = model.effect(name)
        curve = curves[curves["response"] == response]
        axes.set_xlabel(_truncate_label(variable_names[name][0]))
        if "x2" in curve:
            surface = curve.pivot_table(values="mean", index="x2", columns="x")
            limit = surface.abs().max(axis=None)
            mesh = axes.pcolormesh(surface.columns, surface.index, surface, cmap="RdBu_r", vmin=-limit, vmax=limit)
            figure.colorbar(mesh, label=label)
            axes.set_ylabel(_truncate_label(variable_names[name][1]))
        else:
            _plot_curve(axes, curve, SELECTED_COLOR if table["selected"][name] else UNSELECTED_COLOR)
            axes.set_ylabel(label)
    return figure


def _plot_processes(model: HorseshoeProcess) -> Figure:
    curves = model.curves()
    residuals = model.compute_partial_residuals()
    jumps = model.jumps()
    figure, panels = _create_panels(len(model.term_names_), 1, 9, 3.4)
    is_rate = model.at_risk is not None or model.offset is not None
    # With a nonlinear link, a curve has the data's scale only if it is the sole term.
    use_data_scale = model.family == "gaussian" or len(model.encoders_) == 1 + is_rate
    response = _truncate_label(model.response_names_[0]) + (" rate" if is_rate else "")
    if use_data_scale:
        columns = ["mean", "lower", "upper"]
        curves[columns] = INVERSE_LINKS[model.family](curves[columns])
    for axes, name in zip(panels, model.term_names_, strict=True):
        if use_data_scale:
            points = residuals[residuals["term"] == name]
            axes.plot(points["x"], points["value"], ".", color=UNSELECTED_COLOR, markersize=4)
        _plot_curve(axes, curves[curves["term"] == name], SELECTED_COLOR)
        for jump in jumps[jumps["term"] == name].itertuples():
            axes.axvline(jump.before + (jump.after - jump.before) / 2, color=JUMP_COLOR, linewidth=0.8, zorder=0)
        axes.set_xlabel(_truncate_label(name))
        axes.set_ylabel(response if use_data_scale else f"Effect on {response}, link scale")
    panels[0].set_title("Mean and 95% interval; orange lines mark clear jumps")
    return figure


def _plot_curve(axes: Axes, curve: pd.DataFrame, color: str) -> None:
    """Draw a line with a band for numbers or times, and points with error bars for categories."""
    if curve["x"].dtype.kind in "fM":
        axes.fill_between(curve["x"], curve["lower"], curve["upper"], color=color, alpha=0.25, linewidth=0)
        axes.plot(curve["x"], curve["mean"], color=color)
    else:
        axes.vlines(curve["x"], curve["lower"], curve["upper"], color=color)
        axes.plot(curve["x"], curve["mean"], "o", color=color)
