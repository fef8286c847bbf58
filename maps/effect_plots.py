"""Figures 4.3 to 4.6 of Wei's thesis, for a fitted spatial model of either preset.

Margins are fixed in inches, because a layout engine more than doubles the time to draw.
"""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import rc_context
from matplotlib.collections import LineCollection
from matplotlib.colorbar import Colorbar
from matplotlib.colorizer import ColorizingArtist
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from smokecal.calibrate.data import to_log
from smokecal.calibrate.spatial.fitted_model import FittedModel, build_monitor_dataset
from smokecal.configs.errors import InputError
from smokecal.ingest.common.grid import Grid
lazy from smokecal.maps.geography.atlas import load_boundaries

WIDTH_INCHES = 11.0
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.titley": 1.0,  # an explicit position skips the measuring of tick labels
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a site may be named $1$
    "svg.fonttype": "none",
    "svg.hashsalt": "smokecal",
}
DEFAULT_CURVE_COUNT = 3
DEFAULT_SITE_COUNT = 6
DEFAULT_MAP_LEAD = 24
MAX_SITE_COUNT = 12
SELECTED_COLOR = "#b2182b"
UNSELECTED_COLOR = "0.35"
SHRINKAGE_TITLES = {"lambda": "λ: the prior variance of each effect", "phi": "φ: its fraction of the total"}
PM25_TICKS = (0, 2, 5, 10, 20, 50, 100, 200, 500)


class EmptyFigureError(InputError):
    """The fit has nothing that the figure shows."""


class NotebookFigure(Figure):
    """A figure that Jupyter displays even if pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@rc_context(STYLE)
def plot_shrinkage(fitted_model: FittedModel) -> Figure:
    """Return box plots of the posterior of each covariate's variance and weight (Figure 4.3).

    There is a row for each forecast model. Boxes span the quartiles and whiskers 95%; selected covariates are red.

    Raises
    ------
    InputError
        If no forecast model has several covariates that vary.
    """
    model_effects = [
        effects for effects in _list_sampled_effects(fitted_model) if effects["lambda"].any("draw").sum() > 1
    ]
    if not model_effects:
        raise EmptyFigureError(
            "There is no shrinkage to plot, because the fit has fewer than two covariates that vary."
        )
    figure, panels = create_panel_grid(len(model_effects), 2, panel_height=2.0, below=1.1)
    for row, effects in zip(panels, model_effects, strict=True):
        for axes, (name, title) in zip(row, SHRINKAGE_TITLES.items(), strict=True):
            artists = axes.boxplot(
                effects[name].to_numpy(),
                tick_labels=effects["covariate"].values,
                whis=(2.5, 97.5),
                showfliers=False,
                patch_artist=True,
                medianprops={"color": "black"},
            )
            for box, is_selected in zip(artists["boxes"], effects["selected"].values, strict=True):
                box.set_facecolor((SELECTED_COLOR, 0.6) if is_selected else "0.9")
            axes.set_title(_format_model_prefix(fitted_model, effects) + title)
            axes.tick_params("x", labelrotation=60)
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    return figure


@rc_context(STYLE)
def plot_effects(
    fitted_model: FittedModel,
    *,
    covariates: Sequence[str] | None = None,
    sites: Sequence[str] | None = None,
    site_names: Mapping[str, str] | None = None,
) -> Figure:
    """Return the effect curves with 95% intervals, in a row for each covariate and a column for each site (Figure 4.4).

    Parameters
    ----------
    fitted_model
        The result of `fit_model`.
    covariates
        Names from `fitted_model.effects`. The default is the three with the largest `effect_range`. The curves of
        selected covariates are red, and the others gray.
    sites
        The ids of up to 12 monitors. The default is six, evenly ranked from west to east.
    site_names
        Panel titles by id, in place of the ids.

    Raises
    ------
    InputError
        If a covariate or site is unknown, or the fit has no effect.
    """
    model_effects = _list_sampled_effects(fitted_model)
    curves = [effects.sel(covariate=name) for effects in model_effects for name in effects["covariate"].values]
    curves = [curve for curve in curves if curve["effect_range"]]
    curves.sort(key=lambda curve: -curve["effect_range"].item())
    if not curves:
        raise EmptyFigureError("There is no effect to plot, because no forecast varies at the monitors of the fit.")
    if covariates is None:
        curves = curves[:DEFAULT_CURVE_COUNT]
    else:
        names = _validate_labels(model_effects[0]["covariate"], covariates)
        curves = [effects.sel(covariate=name) for effects in model_effects for name in names]
    site_ids = curves[0]["site"]
    if sites is None:
        ranks = np.unique(np.linspace(0, len(site_ids) - 1, DEFAULT_SITE_COUNT).round().astype(int))
        sites = site_ids.sortby("longitude").values[ranks].tolist()
    sites = _validate_labels(site_ids, sites)
    if len(sites) > MAX_SITE_COUNT:
        raise InputError(f"sites has {len(sites)} ids, and the limit is {MAX_SITE_COUNT}.")

    figure, panels = create_panel_grid(len(curves), len(sites), panel_height=1.3, gap=0.15, sharey="all")
    for row, curve in zip(panels, curves, strict=True):
        name = curve["covariate"].item()
        values = curve["value"].to_numpy()
        mean, lower, upper = curve[["effect", "effect_lower", "effect_upper"]].sel(site=sites).to_dataarray().values
        for index, axes in enumerate(row):
            axes.fill_between(values, lower[:, index], upper[:, index], color="0.85", linewidth=0)
            axes.plot(values, mean[:, index], color=SELECTED_COLOR if curve["selected"] else UNSELECTED_COLOR)
            axes.set_xlabel(_format_model_prefix(fitted_model, curve) + curve["definition"].item())
        row[0].set_ylabel(f"Effect of {name}", fontsize=9)
    for axes, site in zip(panels[0], sites, strict=True):
        title = (site_names or {}).get(site) or site
        axes.set_title(title if len(title) <= 20 else f"{title[:12]}…{title[-7:]}", fontsize=9)
    return figure


@rc_context(STYLE)
def plot_ring_correlations(fitted_model: FittedModel, *, cache_directory: Path | None = None) -> Figure:
    """Return maps of `FittedModel.compute_ring_correlations`: how much of the effect each radius gives (Figure 4.5).

    The borders are cached in `cache_directory`, if it is given.

    Raises
    ------
    InputError
        If the effect is constant at every cell.
    """
    correlations = fitted_model.compute_ring_correlations()
    if correlations.isnull().all():
        raise EmptyFigureError("There is no correlation to plot, because the effect is constant near the issue time.")
    grid = Grid.from_dataset(correlations)
    figure, panels = _create_map_panels(grid, 2, cache_directory)
    for axes, field in zip(panels.flat, correlations, strict=True):
        mesh = axes.pcolormesh(grid.lon, grid.lat, field, vmin=0, vmax=1, cmap="viridis", rasterized=True)
        axes.set_title(field["reduction"].item())
    _add_colorbar(figure, mesh, "Absolute correlation with the total effect")
    return figure


@rc_context(STYLE)
def plot_hourly_maps(
    fitted_model: FittedModel,
    monitors: xr.Dataset | None = None,
    *,
    leads: Sequence[int] | None = None,
    cache_directory: Path | None = None,
) -> Figure:
    """Return maps of the raw forecast, the readings and the calibrated median, in a row for each lead (Figure 4.6).

    Parameters
    ----------
    fitted_model
        The result of `fit_model`.
    monitors
        The readings to draw, as `read_monitors` returns them. The default is the model's, which end at lead 0.
    leads
        Hours after the issue time. The default is 0 and, if `monitors` is given, 24 or the last lead.
    cache_directory
        Where the borders are cached, if anywhere.
    """
    if leads is None:
        leads = [0] if monitors is None else sorted({0, min(DEFAULT_MAP_LEAD, len(fitted_model.times) - 1)})
    maps = fitted_model.predict_maps(leads)
    if monitors is None:
        monitors = build_monitor_dataset(fitted_model.history, fitted_model.times)
    if not isinstance(monitors, xr.Dataset) or not {"pm25", "time", "latitude", "longitude"} <= set(monitors.variables):
        raise InputError("`monitors` must hold pm25(time, site), latitude and longitude, as read_monitors gives them.")
    readings = monitors["pm25"].reindex(time=maps["time"]).transpose("time", ...).to_numpy()
    grid = Grid.from_dataset(maps)
    figure, panels = _create_map_panels(grid, len(leads), cache_directory)
    scale = {"vmin": 0, "vmax": np.log1p(PM25_TICKS[-1]), "cmap": "YlOrBr"}
    for index, (raw_axes, observed_axes, calibrated_axes) in enumerate(panels):
        for axes, name in ((raw_axes, "pm25_raw"), (calibrated_axes, "pm25")):
            mesh = axes.pcolormesh(grid.lon, grid.lat, to_log(maps[name].values[index]), rasterized=True, **scale)
        raw_axes.set_ylabel(f"{maps.indexes['time'][index]:%Y-%m-%d %H}Z\nlead {leads[index]} h")
        observed_axes.set_facecolor("white")
        observed_axes.scatter(
            monitors["longitude"], monitors["latitude"], 36, to_log(readings[index]), edgecolors="0.2", lw=0.5, **scale
        )
    for axes, title in zip(panels[0], ("Raw forecast", "Observed", "Calibrated"), strict=True):
        axes.set_title(title)
    colorbar = _add_colorbar(figure, mesh, "PM2.5 (µg/m³)")
    colorbar.set_ticks(np.log1p(PM25_TICKS).tolist(), labels=[str(tick) for tick in PM25_TICKS])
    return figure


def create_panel_grid(
    row_count: int,
    column_count: int,
    *,
    panel_height: float,
    below: float = 0.5,
    gap: float = 0.85,
    right: float = 0.15,
    footer: float = 0.0,
    **options: Any,
) -> tuple[Figure, np.ndarray]:
    """Return a figure and its (row, column) axes.

    Lengths are in inches: `below` each panel, the `gap` between columns, the `right` margin, and the `footer`.
    """
    left = 0.85
    above = 0.3
    height = row_count * (above + panel_height + below) + footer
    panel_width = (WIDTH_INCHES - left - right - gap * (column_count - 1)) / column_count
    layout = {
        "left": left / WIDTH_INCHES,
        "right": 1 - right / WIDTH_INCHES,
        "top": 1 - above / height,
        "bottom": (below + footer) / height,
        "wspace": gap / panel_width,
        "hspace": (above + below) / panel_height,
    }
    figure = NotebookFigure((WIDTH_INCHES, height))
    return figure, figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=layout, **options)


def _list_sampled_effects(fitted_model: FittedModel) -> list[xr.Dataset]:
    """Return the effects of the forecast models that had data. Any other has one draw, which is the prior mean."""
    if not isinstance(fitted_model, FittedModel):
        raise InputError(f"fitted_model must be the result of fit_model, not a {type(fitted_model).__name__}.")
    return [effects for effects in fitted_model.effects_by_model.values() if effects.sizes["draw"] > 1]


def _format_model_prefix(fitted_model: FittedModel, effects: xr.Dataset) -> str:
    return f"{effects.attrs['model']}, " if len(fitted_model.model_names) > 1 else ""


def _validate_labels(coordinate: xr.DataArray, labels: Sequence[str]) -> list[str]:
    """Return `labels` as a list, or raise InputError unless they are a non-empty subset of `coordinate`."""
    requested = [labels] if isinstance(labels, str) else list(map(str, labels))
    available = coordinate.values.tolist()
    if not requested or not set(requested) <= set(available):
        raise InputError(f"{coordinate.name}s must be chosen from {available}, not {requested}.")
    return requested


def _create_map_panels(grid: Grid, row_count: int, cache_directory: Path | None) -> tuple[Figure, np.ndarray]:
    """Return a figure with room for a colorbar, and rows of three maps with borders."""
    west, south, east, north = grid.bounds
    boundaries = load_boundaries(cache_directory, grid.bounds)
    borders = [*boundaries.states, *boundaries.shores]
    aspect = 1 / np.cos(np.radians(grid.lat.mean()))
    height_ratio = np.clip(aspect * (north - south) / (east - west), 0.3, 1.5)
    figure, panels = create_panel_grid(row_count, 3, panel_height=3 * height_ratio, below=0.1, gap=0.1, right=1.1)
    for axes in panels.flat:
        axes.add_collection(LineCollection(borders, colors="0.35", linewidths=0.4, zorder=1.5, rasterized=True))
        axes.set(xticks=[], yticks=[], aspect=aspect, facecolor="0.85", xlim=(west, east), ylim=(south, north))
        axes.spines[:].set_visible(True)
    return figure, panels


def _add_colorbar(figure: Figure, mesh: ColorizingArtist, label: str) -> Colorbar:
    return figure.colorbar(mesh, cax=figure.add_axes((0.915, 0.1, 0.015, 0.8)), label=label)
