"""The predictive distribution that every model returns and every product and score reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import log1p
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.special import ndtr, ndtri

from smokecal.calibrate.quantile_function import (
    compute_crps,
    compute_hat_weights,
    compute_log_mean,
    compute_log_sd,
    compute_mean,
    compute_ranks,
    compute_values,
)

KNOT = "normal_score"
CHUNK_SIZE = 2**13  # points per kernel call, so that temporary arrays fit in the CPU cache


@dataclass(frozen=True)
class Predictive:
    """The distribution of log(1 + PM2.5) at each point of a labeled array.

    It is defined by its quantiles at a few standard normal scores, the knots. Between and beyond the knots the quantile
    is linear in the score, so two knots define a normal distribution and more knots allow skew and heavy tails.
    Probability below zero is assigned to a concentration of zero. The statistics are named as in `scipy.stats`.

    Dependence between points is represented by ranks: standard normal scores, which `sample` maps to concentrations.

    Parameters
    ----------
    log_quantile
        Increasing along the dimension `normal_score`, whose coordinate holds the scores. It may have other dimensions.
    """

    log_quantile: xr.DataArray

    def __post_init__(self) -> None:
        if self.log_quantile.dims[0] != KNOT:
            object.__setattr__(self, "log_quantile", self.log_quantile.transpose(KNOT, ...))

    @classmethod
    def normal(cls, log_mean: xr.DataArray, log_sd: xr.DataArray | np.ndarray | float) -> Self:
        """Return a normal distribution on the log scale."""
        knots = np.stack([log_mean.to_numpy(), (log_mean + log_sd).transpose(*log_mean.dims).to_numpy()])
        return cls(xr.DataArray(knots, {KNOT: [0.0, 1.0], **log_mean.coords}, (KNOT, *log_mean.dims)))

    def isel(self, **indexers: Any) -> Self:
        """Select points by position, as `xarray.DataArray.isel` does."""
        return type(self)(self.log_quantile.isel(indexers))

    def sel(self, **indexers: Any) -> Self:
        """Select points by label, as `xarray.DataArray.sel` does."""
        return type(self)(self.log_quantile.sel(indexers))

    def resample_knots(self, scores: np.ndarray) -> Self:
        """Return the distribution with its knots at the normal scores `scores`. A normal distribution is unchanged."""
        if np.array_equal(scores, self._scores):
            return self
        knots = self.log_quantile.to_numpy()
        resampled = np.tensordot(compute_hat_weights(self._scores, scores).astype(knots.dtype), knots, 1)
        return type(self)(xr.DataArray(resampled, {KNOT: scores, **self._coords}, self.log_quantile.dims))

    def quantile(self, level: float) -> xr.DataArray:
        """Return the quantile in ug/m3 at a probability `level` between 0 and 1."""
        result = self.log_quantile_at(level)
        np.expm1(result.data, out=result.data)
        return result

    def median(self) -> xr.DataArray:
        """Return the median in ug/m3."""
        return self.quantile(0.5)

    def mean(self) -> xr.DataArray:
        """Return the mean in ug/m3."""
        return self._apply(compute_mean)

    def cdf(self, pm25: float) -> xr.DataArray:
        """Return the probability of at most `pm25` ug/m3."""
        return self._apply(lambda scores, knots: ndtr(compute_ranks(scores, knots, log1p(pm25))))

    def exceedance(self, pm25: float) -> xr.DataArray:
        """Return the probability of more than `pm25` ug/m3."""
        return self._apply(lambda scores, knots: ndtr(-compute_ranks(scores, knots, log1p(pm25))))

    def log_quantile_at(self, level: float) -> xr.DataArray:
        """Return `quantile(level)` on the log scale."""
        scores = self._scores
        knots = self.log_quantile.to_numpy()
        score = ndtri(level)
        upper = int(np.clip(scores.searchsorted(score), 1, len(scores) - 1))
        fraction = float((score - scores[upper - 1]) / (scores[upper] - scores[upper - 1]))
        values = np.maximum((1 - fraction) * knots[upper - 1] + fraction * knots[upper], 0)
        return xr.DataArray(np.asarray(values), self._coords, self.log_quantile.dims[1:])

    def log_mean(self) -> xr.DataArray:
        """Return the mean on the log scale, without clipping negative values to zero."""
        return self._apply(compute_log_mean)

    def log_sd(self) -> xr.DataArray:
        """Return the standard deviation on the log scale, without clipping negative values to zero."""
        return self._apply(compute_log_sd)

    def rank(self, log_pm25: xr.DataArray | np.ndarray) -> xr.DataArray:
        """Return the normal score of one log value per point. Its normal CDF is the probability integral transform."""
        return self._apply(compute_ranks, log_pm25)

    def crps(self, log_pm25: xr.DataArray | np.ndarray) -> xr.DataArray:
        """Return the continuous ranked probability score on the log scale, for one log reading per point."""
        return self._apply(compute_crps, log_pm25)

    def log_sample(self, ranks: xr.DataArray) -> xr.DataArray:
        """Return log values, possibly negative, at normal scores `ranks` that have a dimension `draw`.

        Dimensions are matched by name and position, not by label. If `ranks` lacks a dimension, all points along it
        share the ranks, which is much faster. The result has the dimensions of `ranks`, then the missing ones.
        """
        variable = self.log_quantile.variable
        common_dims = [dim for dim in variable.dims[1:] if dim in ranks.dims]
        missing_dims = [dim for dim in variable.dims[1:] if dim not in ranks.dims]
        if missing_dims:
            rank_values = ranks.variable.transpose(*common_dims, "draw").to_numpy()
            knots = variable.transpose(*common_dims, KNOT, *missing_dims).to_numpy()
            missing_shape = knots.shape[rank_values.ndim :]
            flat_knots = knots.reshape(*knots.shape[: rank_values.ndim], int(np.prod(missing_shape)))
            values = compute_hat_weights(self._scores, rank_values).astype(knots.dtype, copy=False) @ flat_knots
            sample = xr.Variable(
                (*common_dims, "draw", *missing_dims), values.reshape(rank_values.shape + missing_shape)
            )
        else:
            knots = variable.set_dims((KNOT, *ranks.dims)).to_numpy()
            sample = xr.Variable(ranks.dims, compute_values(self._scores, knots, ranks.to_numpy()))
        return xr.DataArray(sample.transpose(*ranks.dims, *missing_dims), self._coords)

    def sample(self, ranks: xr.DataArray) -> xr.DataArray:
        """Return `log_sample(ranks)` in ug/m3."""
        sample = self.log_sample(ranks)
        values = sample.data
        np.exp(np.maximum(values, 0, out=values), out=values)  # float32 exp is vectorized, and expm1 is not
        values -= 1
        return sample

    @property
    def _scores(self) -> np.ndarray:
        return self.log_quantile.coords.variables[KNOT].to_numpy()

    @cached_property
    def _coords(self) -> xr.Coordinates:
        return self.log_quantile.drop_vars(KNOT).coords

    def _apply(self, kernel: Callable[..., np.ndarray], *arguments: xr.DataArray | np.ndarray) -> xr.DataArray:
        """Return `kernel(scores, knots, *arguments)` at every point, evaluated in chunks."""
        dims = self.log_quantile.dims[1:]
        shape = self.log_quantile.shape[1:]
        scores = self._scores
        knots = self.log_quantile.to_numpy().reshape(len(scores), -1)
        aligned = (array.transpose(*dims) if isinstance(array, xr.DataArray) else array for array in arguments)
        flat_arguments = [np.broadcast_to(array, shape).ravel() for array in aligned]
        result = np.empty(knots.shape[1], np.result_type(knots, *flat_arguments))
        for start in range(0, len(result), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            result[chunk] = kernel(scores, knots[:, chunk], *(array[chunk] for array in flat_arguments))
        return xr.DataArray(result.reshape(shape), self._coords, dims)
