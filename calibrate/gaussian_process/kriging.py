"""Simple kriging: the conditional distribution of a zero-mean Gaussian process, given its values at some sites.

With site covariance K and cross-covariance c, the weights are w = K^-1 c and the kriging variance is var - w'c.
Every function accepts leading batch dimensions.
"""

import numpy as np

RELATIVE_JITTER = 1e-8


def invert_covariance(covariance: np.ndarray, jitter: float = RELATIVE_JITTER) -> np.ndarray:
    """Return the precision of a (..., site, site) covariance.

    `jitter` times the largest variance is added to the diagonal, so that sites may share coordinates.
    """
    scale = covariance.max(axis=(-2, -1), keepdims=True, initial=1e-12)
    return np.linalg.inv(covariance + jitter * scale * np.eye(covariance.shape[-1]))


def compute_kriging_weights(
    cross_covariance: np.ndarray, precision: np.ndarray, variance: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (..., location, site) kriging weights and the (..., location) kriging variance.

    Parameters
    ----------
    cross_covariance
        (..., location, site) covariance between the prediction locations and the sites.
    precision
        (..., site, site) inverse covariance of the values at the sites, including any noise.
    variance
        The prior variance at the locations; it broadcasts to (..., location).
    """
    weights = cross_covariance @ precision
    return weights, np.maximum(variance - np.einsum("...ps,...ps->...p", weights, cross_covariance), 0)


def compute_posterior_mean(covariance: np.ndarray, values: np.ndarray, noise_variance: np.ndarray) -> np.ndarray:
    """Return the posterior mean at the sites, K (K + diag(noise_variance))^-1 values."""
    return covariance @ np.linalg.solve(covariance + np.diag(noise_variance), values)


def predict_leave_one_out(precision: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the kriging estimate of each of `values` from the others: y - (P y) / diag(P), for precision P."""
    return values - precision @ values / np.diag(precision)
