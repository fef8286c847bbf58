"""The interface that each preset of the spatial model implements."""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.distribution import Predictive

# A prediction reads the forecast this far before its first hour, so callers must pass the runs that cover that period.
FORECAST_LOOKBACK = timedelta(hours=72)
# Feeds revise their last 72 hours, so every update filters at least this period again.
REVISION_WINDOW = timedelta(hours=96)
PATH_DIMS = ("draw", "time", "place")


class Analysis(ABC):
    """A fit conditioned on the readings. Memory grows with the number of locations, so pass a large grid in chunks."""

    @abstractmethod
    def predict(self, places: Places, times: pd.DatetimeIndex, *, by_model: bool = False) -> xr.Dataset:
        """Predict consecutive time steps from lead 0 on or, for a hindcast, within its history.

        Returns
        -------
        Variables on (time, place), on the log scale:

        - `log_quantile`: the knots of a `Predictive` of the concentration in the air, whose mean is `log_mean`.
        - `reading_log_quantile`: the same for a monitor's reading, which includes instrument noise.
        - `background`: the level expected without smoke.
        - `effect`: the contribution of the forecast models. The remainder of `log_mean` comes from the monitors.
        - `model_effect`, if `by_model` is true: `effect` split along a dimension `model`.
        """

    @abstractmethod
    def ranks(self, places: Places, times: pd.DatetimeIndex, count: int, *, joint: bool = True) -> xr.DataArray:
        """Return `count` reproducible (draw, time, place) standard normal scores with the dependence of the errors.

        If `joint` is true they are correlated across locations and time, for up to about 2,000 locations. Otherwise all
        locations reuse the same random numbers, which is faster and is valid for statistics of one location at a time.
        """

    def predict_distribution(self, places: Places, times: pd.DatetimeIndex) -> Predictive:
        """Return the (time, place) distribution of the air alone, which can be cheaper than all of `predict`."""
        return Predictive(self.predict(places, times)["log_quantile"])

    def draw(self, places: Places, times: pd.DatetimeIndex, count: int, *, joint: bool = True) -> xr.DataArray:
        """Return (draw, time, place) log concentrations: the distributions of `predict`, evaluated at `ranks`."""
        distribution = self.predict_distribution(places, times)
        return distribution.log_sample(self.ranks(places, times, count, joint=joint))


class Fit(Protocol):
    """Parameters estimated from a window of history."""

    @property
    def converged(self) -> bool: ...

    def summary(self) -> dict[str, Any]:
        """Return JSON-serializable diagnostics: at least `sites`, `readings`, `r_hat`, `ess` and `selected`."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays from which the fit can be restored. None has the dtype object."""

    def update(self, history: History) -> Analysis:
        """Filter up to `history.issue_time`, which must not precede that of the fit. The sites may differ."""

    def hindcast(self, history: History, *, start: pd.Timestamp | None = None) -> Analysis:
        """Smooth over `history`, estimating each time step from both earlier and later readings.

        If `start` is given, earlier time steps inform the result but need not be predictable, which saves memory.
        """


@runtime_checkable
class AdditiveFit(Protocol):
    """A fit that exposes its effect curves. `model` defaults to the first forecast model."""

    def terms(self, covariates: xr.DataArray) -> xr.DataArray:
        """Return the arguments of the curves along the dimension `covariate`, from the ring covariates."""

    def shrinkage(self, model: str | None = None) -> xr.Dataset:
        """Return posterior draws of the curves' variances `lambda` and their fractions `phi`, on (draw, covariate)."""

    def effect(
        self, places: Places, covariate: str, values: np.ndarray, model: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation of the curve of `covariate` at (point, place) `values`."""


def build_prediction(latent: Predictive, reading: Predictive, **components: xr.DataArray) -> xr.Dataset:
    """Return the Dataset of `Analysis.predict`, from the distributions of the air and of a reading."""
    distributions = {"log_quantile": latent.log_quantile, "reading_log_quantile": reading.log_quantile}
    return xr.Dataset(distributions | {"log_mean": latent.log_mean()} | components)


def label_time_and_place(values: np.ndarray, times: pd.DatetimeIndex) -> xr.DataArray:
    """Return (time, place) values as a DataArray."""
    return xr.DataArray(values, {"time": times}, ("time", "place"))


def label_effects(effects: np.ndarray, models: list[str], times: pd.DatetimeIndex, by_model: bool) -> dict[str, Any]:
    """Return `effect`, and `model_effect` if `by_model`, from (model, time, place) `effects` of the first `models`."""
    components = {"effect": label_time_and_place(effects.sum(axis=0), times)}
    if by_model:
        padded = np.zeros((len(models), *effects.shape[1:]), effects.dtype)
        padded[: len(effects)] = effects[: len(padded)]
        coordinates = {"model": np.array(models, str), "time": times}
        components["model_effect"] = xr.DataArray(padded, coordinates, ("model", "time", "place"))
    return components
