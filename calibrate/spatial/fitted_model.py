"""A fitted spatial model of either preset, with its effects and predictions as labeled arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import ndtri

from smokecal.calibrate.data import FORECAST, SITE_MEAN, History, Places
from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK, AdditiveFit, Analysis
from smokecal.calibrate.spatial.estimator import SpatialAdditive
from smokecal.configs.errors import InputError
from smokecal.features.rings import COVARIATE_NAMES, RADII_KM
from smokecal.ingest.common.grid import GLOBE, Grid, is_inside_box

CURVE_POINT_COUNT = 40
INTERVAL_NORMAL_SCORE = float(ndtri(0.975))
MIN_EFFECT_SD = 1e-4  # on the log scale; a cell whose total effect varies less has no meaningful correlation
MAX_MAP_CELLS = 5_000
LOCATION_CHUNK_SIZE = 2_000
MAX_JOINT_LOCATIONS = 2_000
MAX_SAMPLE_VALUES = 200_000_000  # draws * hours * locations
PM25_UNITS = {"units": "ug m-3"}


@dataclass(frozen=True, repr=False, eq=False)
class FittedModel:
    """A spatial model that is fitted to a window of data and updated to an issue time. `fit_model` returns one.

    Attributes
    ----------
    estimator
        The fitted `SpatialAdditive`.
    training
        The readings and forecasts that it was fitted to.
    history
        The readings and forecasts up to the issue time.
    times
        The ends of the time steps that it predicts, from lead 0.
    grid
        The cells of the region, or None if forecasts exist only at the monitors.
    get_places
        Returns the forecast runs at any latitudes and longitudes of the region.
    thresholds
        The concentrations, in ug/m3, whose probabilities of exceedance `predict` returns.
    """

    estimator: SpatialAdditive
    training: History
    history: History
    times: pd.DatetimeIndex
    grid: Grid | None = None
    get_places: Callable[[np.ndarray, np.ndarray], Places] = Places
    thresholds: Sequence[float] = ()

    def __repr__(self) -> str:
        return (
            f"FittedModel(preset={self.preset!r}, issue_time='{self.times[0]:%Y-%m-%dT%H}', "
            f"sites={len(self.training.sites)}, models={self.model_names}, converged={self.summary['converged']})"
        )

    @property
    def preset(self) -> str:
        """Either "operational" or "thesis"."""
        return self.estimator.settings.preset

    @property
    def summary(self) -> dict[str, Any]:
        """The fit's diagnostics, which include `sites`, `readings`, `converged`, `r_hat`, `ess` and `selected`."""
        return self.estimator.fit_.summary()

    @property
    def model_names(self) -> list[str]:
        """The forecast models that have effects. The thesis preset uses only the first model."""
        return list(self.training.sites.models)[: 1 if self.preset == "thesis" else None]

    @cached_property
    def analysis(self) -> Analysis:
        """The fit conditioned on the readings up to the issue time."""
        return self.estimator.update(self.history)

    @property
    def effects(self) -> xr.Dataset:
        """The effect curves, shrinkage and selection of the first forecast model; see `effects_by_model`."""
        if not self.model_names:
            raise InputError("This fit has no effects, because `runs` was empty. Fit it with forecast runs.")
        return self.effects_by_model[self.model_names[0]]

    @cached_property
    def effects_by_model(self) -> dict[str, xr.Dataset]:
        """A Dataset for each of `model_names`. Values and effects are on the scale log(1 + PM2.5).

        - `value` (covariate, point): evenly spaced values over the covariate's training range.
        - `effect`, `effect_lower`, `effect_upper` (covariate, point, site): the posterior mean of the curve at each
          monitor, and its 95% interval.
        - `effect_range` (covariate): the maximum minus the minimum of the mean curve, at the median site.
        - `lambda`, `phi` (draw, covariate): posterior draws of each curve's prior variance and of its Dirichlet weight.
        - `selected` (covariate): whether the covariate is needed to reproduce the fitted effect.
        - `definition` (covariate): the covariate's formula in Wei's notation.
        """
        return {name: self._compute_effects(name) for name in self.model_names}

    def predict(
        self, latitude: ArrayLike, longitude: ArrayLike, *, percentiles: Sequence[float] = (5, 25, 75, 95)
    ) -> xr.Dataset:
        """Predict the concentration in the air at points of the region, from lead 0 to the last forecast hour.

        Parameters
        ----------
        latitude, longitude
            Degrees north and east: two numbers, or two sequences of equal length.
        percentiles
            The levels of `pm25_percentile`, between 0 and 100.

        Returns
        -------
        The variables of `calibrated.nc`, unrounded, on (time, location). `log_background` is the level without smoke,
        and `log_effect` the contribution of the forecast models, both on the log scale.

        Raises
        ------
        InputError
            If a point is outside the region, or a percentile is not between 0 and 100.
        """
        latitude, longitude = self._validate_points(latitude, longitude)
        if not all(0 < level < 100 for level in percentiles):
            raise InputError(f"percentiles must be above 0 and below 100, not {list(percentiles)}.")
        chunks = (slice(start, start + LOCATION_CHUNK_SIZE) for start in range(0, len(latitude), LOCATION_CHUNK_SIZE))
        parts = [
            self._predict_locations(self.get_places(latitude[chunk], longitude[chunk]), percentiles) for chunk in chunks
        ]
        return self._label_locations(xr.concat(parts, "place"), latitude, longitude)

    def sample(self, latitude: ArrayLike, longitude: ArrayLike, draw_count: int = 200) -> xr.DataArray:
        """Return draws in ug/m3 on (draw, time, location), joint over hours and locations.

        The points are given as in `predict`, and there may be up to `MAX_JOINT_LOCATIONS` of them.
        """
        latitude, longitude = self._validate_points(latitude, longitude)
        if len(latitude) > MAX_JOINT_LOCATIONS:
            raise InputError(f"sample takes at most {MAX_JOINT_LOCATIONS:,} points, not {len(latitude):,}.")
        max_draw_count = MAX_SAMPLE_VALUES // (len(latitude) * len(self.times))
        if not 1 <= draw_count <= max_draw_count:
            raise InputError(f"draw_count must be from 1 to {max_draw_count:,} for these points, not {draw_count:,}.")
        log_draws = self.analysis.draw(self.get_places(latitude, longitude), self.times, draw_count)
        draws = log_draws.copy(data=np.expm1(np.maximum(log_draws.to_numpy(), 0)))
        return self._label_locations(draws.rename("pm25").assign_attrs(PM25_UNITS), latitude, longitude)

    def predict_maps(self, leads: Sequence[int]) -> xr.Dataset:
        """Return the median `pm25` and `pm25_raw` in ug/m3 on (time, lat, lon), at `leads` hours after the issue time.

        Rows and columns of the grid are skipped evenly, to leave about `MAX_MAP_CELLS` cells at most.
        """
        if not len(leads) or not all(lead in range(len(self.times)) for lead in leads):
            raise InputError(f"leads must be whole hours from 0 to {len(self.times) - 1}, not {list(leads)}.")
        grid, cells = self._map_cells
        indices = np.array(leads, int)
        times = self.times[: indices.max() + 1]
        fields = {
            "pm25": self.analysis.predict_distribution(cells, times).median().to_numpy(),
            "pm25_raw": np.expm1(cells.get_forecast(times, times[0]).to_numpy()),
        }
        variables = {
            name: (("time", "lat", "lon"), values[indices].reshape(-1, *grid.shape), PM25_UNITS)
            for name, values in fields.items()
        }
        return xr.Dataset(
            variables, {"time": times[indices], "lead": ("time", indices), "lat": grid.lat, "lon": grid.lon}
        )

    def compute_ring_correlations(self) -> xr.DataArray:
        """Return the absolute correlation in time between the first model's total effect and reduced versions of it.

        The result is on (reduction, lat, lon), on the cells of `predict_maps`. The reductions are the nearest cell's
        effect alone, the effects of the rings up to each radius, and all effects with each curve replaced by its
        least-squares line. The period is from 72 hours before the issue time to the last forecast hour. A cell whose
        effect is constant is NaN.
        """
        grid, cells = self._map_cells
        radii_km = RADII_KM[:-1]
        labels = ["Nearest cell only", *(f"Rings to {radius} km" for radius in radii_km), "All rings, straight lines"]
        correlations = np.full((len(labels), grid.size), np.nan)
        period = pd.date_range(self.times[0] - FORECAST_LOOKBACK, self.times[-1], freq="h")
        if self.model_names and cells.runs:
            terms = self._fit.terms(cells.get_covariates(period, self.times[0])).dropna("time", how="all")
            effects = {}
            linearized = np.zeros(terms.shape[:2])
            with np.errstate(invalid="ignore", divide="ignore"):
                for name in COVARIATE_NAMES:
                    values = np.nan_to_num(terms.sel(covariate=name).to_numpy().astype(float))
                    effect = self._fit.effect(cells, name, values)[0]
                    effects[name] = effect - effect.mean(axis=0)
                    values -= values.mean(axis=0)
                    linearized += np.nan_to_num((effects[name] * values).sum(axis=0) / (values**2).sum(axis=0) * values)
                rings = (effects[f"mean_{radius}"] + effects[f"max_{radius}"] for radius in RADII_KM)
                *partial_sums, total = np.cumsum([effects[FORECAST], *rings], axis=0)
                reduced = np.array([*partial_sums, linearized])
                total_norm = np.where(total.std(axis=0) > MIN_EFFECT_SD, np.linalg.norm(total, axis=0), np.nan)
                correlations = np.abs((reduced * total).sum(axis=1)) / (np.linalg.norm(reduced, axis=1) * total_norm)
        coordinates = {"reduction": labels, "lat": grid.lat, "lon": grid.lon}
        return xr.DataArray(correlations.reshape(-1, *grid.shape), coordinates, name="correlation")

    @property
    def _fit(self) -> AdditiveFit:
        return cast(AdditiveFit, self.estimator.fit_)

    @cached_property
    def _map_cells(self) -> tuple[Grid, Places]:
        if self.grid is None:
            raise InputError("This fit has no maps, because its forecasts exist only at the monitors.")
        stride = int(np.sqrt(self.grid.size / MAX_MAP_CELLS)) + 1
        grid = Grid(self.grid.lat[::stride], self.grid.lon[::stride])
        return grid, self.get_places(*grid.get_points())

    def _compute_effects(self, model: str) -> xr.Dataset:
        training = self.training
        sites = training.sites.positions
        terms = self._fit.terms(training.sites.get_covariates(training.times, training.issue_time, model))
        names = terms["covariate"].to_numpy().tolist()
        shrinkage = self._fit.shrinkage(model)
        values = np.zeros((len(names), CURVE_POINT_COUNT))
        mean, sd = np.zeros((2, *values.shape, len(sites)))
        for index, name in enumerate(names):
            term = terms.sel(covariate=name).to_numpy()
            term = term[np.isfinite(term)]
            if len(term) and name in shrinkage.indexes["covariate"]:
                values[index] = np.linspace(term.min(), term.max(), CURVE_POINT_COUNT)
                site_values = np.repeat(values[index, :, None], len(sites), axis=1)
                mean[index], sd[index] = self._fit.effect(sites, name, site_values, model)
        summary = self.summary
        selected_names = summary.get("models", {}).get(model, summary)["selected"]
        curve_dims = ("covariate", "point", "site")
        effects = xr.Dataset(
            {
                "effect": (curve_dims, mean),
                "effect_lower": (curve_dims, mean - INTERVAL_NORMAL_SCORE * sd),
                "effect_upper": (curve_dims, mean + INTERVAL_NORMAL_SCORE * sd),
                "effect_range": ("covariate", np.median(np.ptp(mean, axis=1), axis=1) if len(sites) else values[:, 0]),
                "selected": ("covariate", np.isin(names, selected_names)),
            },
            {
                "covariate": names,
                "definition": ("covariate", [_format_definition(name, self.preset) for name in names]),
                "value": (curve_dims[:2], values),
                "site": training.ids,
                "latitude": ("site", sites.latitude),
                "longitude": ("site", sites.longitude),
            },
            {"preset": self.preset, "model": model},
        )
        return effects.assign(shrinkage.reindex(covariate=names, fill_value=0))

    def _validate_points(self, latitude: ArrayLike, longitude: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        try:
            points = np.array([np.atleast_1d(latitude), np.atleast_1d(longitude)], float)
        except (TypeError, ValueError) as error:
            raise InputError(f"latitude and longitude must be numbers of equal count ({error}).") from error
        if points.ndim != 2 or not points.size:
            raise InputError(
                f"latitude and longitude must be non-empty and 1-dimensional, not of shape {points.shape[1:]}."
            )
        bounds = self.grid.bounds if self.grid else GLOBE
        if len(outside := np.flatnonzero(~is_inside_box(bounds, *points))):
            raise InputError(
                f"latitude={points[0, outside[0]]:g}, longitude={points[1, outside[0]]:g} is outside the region "
                f"{np.round(bounds, 2).tolist()} (west, south, east, north). Check the order and the signs, "
                "or fit with a larger bbox."
            )
        return points[0], points[1]

    def _predict_locations(self, locations: Places, percentiles: Sequence[float]) -> xr.Dataset:
        prediction = self.analysis.predict(locations, self.times)
        distribution = Predictive(prediction["log_quantile"])
        median = distribution.median()

        def stack_levels(dim: str, levels: Sequence[float], compute: Callable[[float], xr.DataArray]) -> xr.DataArray:
            values = np.array([compute(level) for level in levels]).reshape(len(levels), *median.shape)
            return xr.DataArray(values, {dim: np.array(levels, float)}, (dim, *median.dims))

        concentrations = {
            "pm25": median,
            "pm25_mean": distribution.mean(),
            "pm25_raw": median.copy(data=np.expm1(locations.get_forecast(self.times, self.times[0]).to_numpy())),
            "pm25_percentile": stack_levels(
                "percentile", percentiles, lambda level: distribution.quantile(level / 100)
            ),
        }
        return xr.Dataset(
            {name: values.assign_attrs(PM25_UNITS) for name, values in concentrations.items()}
            | {
                "probability_of_pm25_above_threshold": stack_levels(
                    "threshold", self.thresholds, distribution.exceedance
                ),
                "log_mean": distribution.log_mean(),
                "log_sd": distribution.log_sd(),
                "log_background": prediction["background"],
                "log_effect": prediction["effect"],
            }
        )

    def _label_locations[Data: (xr.Dataset, xr.DataArray)](
        self, data: Data, latitude: np.ndarray, longitude: np.ndarray
    ) -> Data:
        return data.rename({"place": "location"}).assign_coords(
            latitude=("location", latitude),
            longitude=("location", longitude),
            lead=("time", np.arange(len(self.times))),
        )


def build_monitor_dataset(history: History, times: pd.DatetimeIndex) -> xr.Dataset:
    """Return the readings of `history` at `times` as `read_monitors` would: `pm25(time, site)` in ug/m3."""
    pm25 = history.readings[["log_pm25"]].reindex(time=times).map(np.expm1).rename(place="site", log_pm25="pm25")
    return pm25.assign_coords(latitude=("site", history.sites.latitude), longitude=("site", history.sites.longitude))


def _format_definition(covariate: str, preset: str) -> str:
    """Return a covariate's formula. The thesis preset subtracts the next inner mean from each ring mean."""
    if covariate in (FORECAST, SITE_MEAN):
        return "Z" if covariate == FORECAST else "Mean of Z over sites"
    statistic, radius_km = covariate.split("_")
    definition = f"{statistic.capitalize()}({radius_km})"
    if statistic == "mean" and preset == "thesis":
        definition += " - " + ("Z", *(f"Mean({radius})" for radius in RADII_KM))[RADII_KM.index(int(radius_km))]
    return definition
