"""The 11 ring covariates of a log forecast Z.

With w = exp(-d / r), where d is the great-circle distance to each other cell of the domain:

    Mean(r) = sum(w Z) / sum(w)        Max(r) = max(w Z)

The covariates are Z, Mean(10), Max(10), Mean(20), ..., Max(50), with r in km. A cell without a value is excluded from
both statistics, and its covariates are NaN.
"""

from collections.abc import Sequence
from itertools import pairwise

lazy import numpy as np
lazy import xarray as xr

RADII_KM = (10, 20, 30, 40, 50)
COVARIATE_NAMES = ("forecast", *(f"{statistic}_{radius}" for radius in RADII_KM for statistic in ("mean", "max")))
_NESTED_MEANS = ("forecast", *(f"mean_{radius}" for radius in RADII_KM))


def difference_ring_means(covariates: xr.DataArray) -> xr.DataArray:
    """Return the thesis's form of `covariates`, which has Mean(10) - Z, Mean(20) - Mean(10), ... in place of the means.

    The dimension `covariate` may hold any of the names, in any order.
    """
    values = covariates.to_numpy().copy()
    subtract_inner_means(np.moveaxis(values, covariates.get_axis_num("covariate"), 0), covariates.indexes["covariate"])
    return covariates.copy(data=values)


def subtract_inner_means(values: np.ndarray, names: Sequence[str] = COVARIATE_NAMES) -> None:
    """Apply `difference_ring_means` in place to (covariate, ...) `values`."""
    indices = [list(names).index(name) for name in _NESTED_MEANS if name in names]
    for outer, inner in pairwise(reversed(indices)):
        values[outer] -= values[inner]
