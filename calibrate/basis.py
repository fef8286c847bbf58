"""Basis functions: centered cubic B-splines, their tensor products, and a thin-plate spline."""

from functools import cache

import numpy as np
from scipy.interpolate import BSpline
from scipy.linalg import null_space, solve_triangular
from scipy.spatial.distance import cdist
from scipy.special import xlogy

SPLINE_DEGREE = 3
MAX_THIN_PLATE_RANK = 30
AFFINE_COLUMN_COUNT = 3  # the columns 1, x and y of a thin-plate basis


def scale_to_unit_interval(values: np.ndarray, lower: np.ndarray | float, upper: np.ndarray | float) -> np.ndarray:
    """Return `(values - lower) / (upper - lower)`, or 0 where `upper == lower`. The result is not clipped."""
    width = np.asarray(upper, dtype=float) - lower
    return (values - lower) / np.where(width > 0, width, np.inf)


def compute_spline_basis(values: np.ndarray, size: int, *, orthonormal: bool = True) -> np.ndarray:
    """Evaluate the linear combinations of evenly spaced cubic B-splines that integrate to zero over [0, 1].

    Parameters
    ----------
    values
        Points of any shape. They are clipped to [0, 1], so extrapolation is constant.
    size
        Number of B-splines, at least 4.
    orthonormal
        If true, the functions are orthonormal over [0, 1], so the sum of squared coefficients is the curve's mean
        square. If false, the combination weights are orthonormal, so independent coefficients are equivalent to
        independent B-spline coefficients under the constraint, as in Wei's thesis.

    Returns
    -------
    Array of shape `(*values.shape, size - 1)`. Subtract its training means to center an effect on the data.
    """
    return _build_centered_splines(size, orthonormal)(np.clip(values, 0.0, 1.0))


def compute_tensor_basis(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (..., m * n) products of a (..., m) basis and a (..., n) basis.

    If both are centered, each product integrates to zero along either variable.
    """
    products = first[..., :, None] * second[..., None, :]
    return products.reshape(*products.shape[:-2], first.shape[-1] * second.shape[-1])


@cache
def _build_centered_splines(size: int, orthonormal: bool) -> BSpline:
    if size <= SPLINE_DEGREE:
        raise ValueError(f"size must be at least {SPLINE_DEGREE + 1} for a cubic basis, got {size}")
    breakpoints = np.linspace(0.0, 1.0, size - SPLINE_DEGREE + 1)
    knots = np.pad(breakpoints, SPLINE_DEGREE, mode="edge")
    # Four-point Gauss-Legendre quadrature on each interval is exact for a product of two cubics.
    nodes, weights = np.polynomial.legendre.leggauss(SPLINE_DEGREE + 1)
    points = (breakpoints[:-1, None] + breakpoints[1] * (nodes + 1) / 2).ravel()
    weights = np.tile(weights * breakpoints[1] / 2, len(breakpoints) - 1)
    splines = BSpline(knots, np.eye(size), SPLINE_DEGREE)(points)
    combinations = null_space((weights @ splines)[None, :])
    if orthonormal:
        columns = splines @ combinations
        cholesky = np.linalg.cholesky(columns.T @ (weights[:, None] * columns))
        combinations = solve_triangular(cholesky, combinations.T, lower=True).T
    return BSpline(knots, combinations, SPLINE_DEGREE)


class ThinPlateBasis:
    """A low-rank basis for the thin-plate Gaussian process with kernel r^2 log r, on (site, 2) planar coordinates.

    The first `AFFINE_COLUMN_COUNT` columns span the affine functions. The others are the kernel's leading
    eigenfunctions, orthogonal to those at the sites and scaled so that standard normal weights give a mean variance
    of 1 there. The basis does not depend on the units of the coordinates.
    """

    def __init__(self, sites: np.ndarray) -> None:
        self.sites = sites
        self.center = sites.mean(axis=0)
        self.radius = float(np.sqrt(np.square(sites - self.center).sum(axis=1).mean())) or 1.0
        affine, kernel = self._compute_affine_and_kernel(sites)
        projection = np.eye(len(sites)) - affine @ np.linalg.pinv(affine)
        eigenvalues, eigenvectors = np.linalg.eigh(projection @ kernel @ projection)
        leading = np.flatnonzero(eigenvalues > 1e-9)[-MAX_THIN_PLATE_RANK:]
        eigenvalues = eigenvalues[leading]
        self.kernel_weights = eigenvectors[:, leading] / np.sqrt(eigenvalues * eigenvalues.sum() / len(sites))
        self.affine_weights = np.linalg.pinv(affine) @ kernel @ self.kernel_weights

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the (point, column) basis at (point, 2) coordinates."""
        affine, kernel = self._compute_affine_and_kernel(points)
        return np.hstack([affine, kernel @ self.kernel_weights - affine @ self.affine_weights])

    def _compute_affine_and_kernel(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances = cdist(points, self.sites) / self.radius
        affine = np.column_stack([np.ones(len(points)), (points - self.center) / self.radius])
        return affine, xlogy(distances**2, distances)
