"""Covariates derived from forecast grids, terrain and population."""

from smokecal.features.rings import COVARIATE_NAMES, RADII_KM

# Lazy, so that a cycle whose covariates are cached does not import numba.
lazy from smokecal.features.rings.covariates import compute_cell_covariates, compute_window_covariates, ring_covariates

__all__ = ["COVARIATE_NAMES", "RADII_KM", "compute_cell_covariates", "compute_window_covariates", "ring_covariates"]
