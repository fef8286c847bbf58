"""The Matern correlation of smoothness 2: x^2 K_2(x) / 2, where x = distance / range."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.interpolate import CubicHermiteSpline
from scipy.linalg import lapack
from scipy.special import kv

# Added to the diagonal, because so smooth a field has a nearly singular matrix. It also lets sites share coordinates.
NUGGET = 1e-6
# The correlation is tabulated as a piecewise cubic in log x, which is accurate to 1e-12 and ten times faster.
_TABLE_START = -15.0
_TABLE_SPACING = 1 / 400
_TABLE_SIZE = 7600
_CHOLESKY_SPACING = 0.1  # in log(range_km), between the factors that `interpolate_cholesky` interpolates


@dataclass(frozen=True)
class Matern:
    """Matern correlations at a fixed array of distances in km, for any range."""

    distances: np.ndarray

    def compute_correlation(self, range_km: float) -> np.ndarray:
        """Return the correlation at each distance."""
        return _evaluate_cubics(*self._look_up_cubics(range_km))

    def compute_derivative(self, range_km: float) -> np.ndarray:
        """Return the derivative of the correlation with respect to log(range_km)."""
        return _differentiate_cubics(*self._look_up_cubics(range_km))

    def _look_up_cubics(self, range_km: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients of each distance's table interval, and the offset within it."""
        positions = (self._table_positions - math.log(range_km) / _TABLE_SPACING).clip(0, _TABLE_SIZE - 1)
        intervals = positions.astype(np.intp)
        return _build_table().take(intervals, axis=1), positions - intervals

    @cached_property
    def _table_positions(self) -> np.ndarray:
        return (np.log(np.maximum(self.distances, 1e-30)) - _TABLE_START) / _TABLE_SPACING


class SiteCorrelation(Matern):
    """The Matern correlation matrix of one set of sites, from their (site, site) distances, with the `NUGGET`."""

    def compute_matrix(self, range_km: float) -> np.ndarray:
        return _add_nugget(self.compute_correlation(range_km))

    def compute_cholesky(self, range_km: float) -> np.ndarray:
        """Return the lower Cholesky factor of the matrix."""
        return _factorize_matrix(self.compute_matrix(range_km))

    def compute_cholesky_and_derivative(self, range_km: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor L, and its derivative in log(range_km): L tril(L^-1 dK L^-T), with the diagonal halved."""
        cubics = self._look_up_cubics(range_km)
        cholesky = _factorize_matrix(_add_nugget(_evaluate_cubics(*cubics)))
        inverse = lapack.dtrtri(cholesky, lower=True)[0]
        return cholesky, cholesky @ (inverse @ _differentiate_cubics(*cubics) @ inverse.T * self._lower_triangle)

    def interpolate_cholesky(self, range_km: float) -> tuple[np.ndarray, np.ndarray]:
        """Return `compute_cholesky_and_derivative`, approximated by a piecewise cubic in log(range_km)."""
        interval, offset = divmod(math.log(range_km) / _CHOLESKY_SPACING, 1)
        if interval not in self._cholesky_cubics:
            nodes = _CHOLESKY_SPACING * np.array([interval, interval + 1])
            values, slopes = zip(*map(self.compute_cholesky_and_derivative, np.exp(nodes)), strict=True)
            spline = CubicHermiteSpline([0, _CHOLESKY_SPACING], values, slopes)
            self._cholesky_cubics[interval] = spline.c.reshape(4, -1)
        x = offset * _CHOLESKY_SPACING
        powers = np.array([[x**3, x**2, x, 1], [3 * x**2, 2 * x, 1, 0]])
        cholesky, derivative = (powers @ self._cholesky_cubics[interval]).reshape(2, *self.distances.shape)
        return cholesky, derivative

    @cached_property
    def _cholesky_cubics(self) -> dict[float, np.ndarray]:
        """The (power, matrix entry) coefficients of each interval that has been used."""
        return {}

    @cached_property
    def _lower_triangle(self) -> np.ndarray:
        return np.tri(len(self.distances)) - np.eye(len(self.distances)) / 2


def _evaluate_cubics(coefficients: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return ((coefficients[0] * offsets + coefficients[1]) * offsets + coefficients[2]) * offsets + coefficients[3]


def _differentiate_cubics(coefficients: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return ((3 * coefficients[0] * offsets + 2 * coefficients[1]) * offsets + coefficients[2]) / -_TABLE_SPACING


def _add_nugget(matrix: np.ndarray) -> np.ndarray:
    np.fill_diagonal(matrix, 1 + NUGGET)
    return matrix


def _factorize_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor, overwriting `matrix`. NumPy's takes three times as long at this size."""
    cholesky, status = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(f"The sites' correlation matrix is not positive definite (dpotrf info={status})")
    return cholesky


@cache
def _build_table() -> np.ndarray:
    nodes = np.arange(_TABLE_SIZE + 1)
    x = np.exp(_TABLE_START + _TABLE_SPACING * nodes)
    return CubicHermiteSpline(nodes, x**2 * kv(2, x) / 2, -_TABLE_SPACING * x**3 * kv(1, x) / 2).c
