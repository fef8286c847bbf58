"""The interface of a model under verification, and its implementation for the spatial model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.spatial.estimator import SpatialAdditive
from smokecal.calibrate.verification.results import EFFECT_PREFIX, QUANTILES, RAW_PREFIX

FORECAST_DIMS = ("time", "place")
DAILY_DRAW_COUNT = 200


class Forecaster(Protocol):
    """A fitted model."""

    def predict(self, history: History, locations: Places, times: pd.DatetimeIndex) -> xr.Dataset:
        """Return the forecast of a monitor's reading on (time, place).

        `times` are consecutive steps from the history's issue time. A location whose id is not in the history is
        unmonitored. The result has the `log_quantile` of a `Predictive`, or only `p_exceed` or `q90`.
        """


# Takes the training history and the largest lead that will be requested.
type FitFunction = Callable[[History, int], Forecaster]


@dataclass(frozen=True)
class SpatialForecaster:
    """A fitted `SpatialAdditive`, as a `Forecaster`."""

    model: SpatialAdditive

    def predict(self, history: History, locations: Places, times: pd.DatetimeIndex) -> xr.Dataset:
        return self.predict_with_days(history, locations, times, np.full((len(times), len(locations)), -1))[0]

    def predict_with_days(
        self, history: History, locations: Places, times: pd.DatetimeIndex, day_index: np.ndarray
    ) -> tuple[xr.Dataset, xr.Dataset | None]:
        """Return the result of `predict` and that of `compute_daily_distribution`, or None if there is no day.

        The first also has each forecast model's raw value and effect, named by `RAW_PREFIX` and `EFFECT_PREFIX`.
        """
        analysis = self.model.update(history)
        predicted = analysis.predict(locations, times, by_model=True)
        variables = {"log_quantile": predicted["reading_log_quantile"].variable}
        for model in locations.models:
            variables[RAW_PREFIX + model] = locations.get_forecast(times, history.issue_time, model).variable
            variables[EFFECT_PREFIX + model] = predicted["model_effect"].sel(model=model).variable
        readings = xr.Dataset(variables, {KNOT: predicted[KNOT]})
        if day_index.max(initial=-1) < 0:
            return readings, None
        ranks = analysis.ranks(locations, times, DAILY_DRAW_COUNT, joint=False)
        return readings, compute_daily_distribution(Predictive(predicted["log_quantile"]), ranks, day_index)


def compute_daily_distribution(hourly: Predictive, ranks: xr.DataArray, day_index: np.ndarray) -> xr.Dataset:
    """Return `log_quantile` and `pm25_mean` (ug/m3) of the daily means, on (day, place).

    Parameters
    ----------
    hourly
        The marginal distributions on (time, place).
    ranks
        (draw, time, place) normal scores, which carry the dependence between steps.
    day_index
        (time, place): the day in whose mean each step counts, or -1.
    """
    in_day = day_index == np.arange(day_index.max() + 1)[:, None, None]
    weights = (in_day / np.maximum(in_day.sum(axis=1, keepdims=True), 1)).astype(np.float32)
    paths = hourly.sample(ranks).transpose("place", "draw", "time").to_numpy()
    levels = np.sort(list(QUANTILES.values()))
    # Weibull plotting positions give an interval from few draws its nominal coverage.
    quantiles = np.quantile(np.log1p(paths @ weights.T), levels, axis=1, method="weibull")
    means = (weights * hourly.mean().transpose(*FORECAST_DIMS).to_numpy()).sum(axis=1)
    variables = {
        "log_quantile": ((KNOT, "day", "place"), quantiles.swapaxes(1, 2)),
        "pm25_mean": (("day", "place"), means),
    }
    return xr.Dataset(variables, {KNOT: ndtri(levels)})


def build_normal_forecast(log_mean: np.ndarray, log_sd: np.ndarray) -> xr.Dataset:
    """Return the `log_quantile` of a normal on the log scale, from (time, place) arrays."""
    distribution = Predictive.normal(xr.DataArray(log_mean, dims=FORECAST_DIMS), log_sd)
    return distribution.log_quantile.to_dataset(name="log_quantile")


def stack_raw_forecasts(
    locations: Places, times: pd.DatetimeIndex, issue_time: pd.Timestamp, models: Sequence[str]
) -> np.ndarray:
    """Return the nearest cell's log forecast on (time, place, model); NaN where no usable run covers it."""
    forecasts = np.empty((len(times), len(locations), len(models)))
    for index, model in enumerate(models):
        forecasts[:, :, index] = locations.get_forecast(times, issue_time, model).to_numpy()
    return forecasts


def find_site_indices(history: History, locations: Places) -> np.ndarray:
    """Return each location's index among the history's sites, or -1 if the history has no reading there."""
    if locations.ids is None:
        return np.full(len(locations), -1)
    reporting = np.flatnonzero(np.isfinite(history.observed).any(axis=0))
    index_by_id = dict(zip(history.ids[reporting].tolist(), reporting.tolist(), strict=True))
    return np.array([index_by_id.get(site_id, -1) for site_id in locations.ids.tolist()], int)


def compute_finite_mean(values: np.ndarray, default: float) -> float:
    """Return the mean of the finite values, or `default` if there is none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else default
