"""Quantile regression with variable selection (Kaveendri, Cripps and Ramesh)."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.special import expit
from sklearn.metrics import d2_pinball_score

from smokecal.calibrate.basis import ThinPlateBasis
from smokecal.calibrate.mcmc import priors
from smokecal.calibrate.mcmc.likelihoods import ASYMMETRIC_LAPLACE, Likelihood
from smokecal.calibrate.mcmc.priors import ShrinkagePrior
from smokecal.calibrate.mcmc.sparse_regression import SparseRegression, SpatialInclusion
from smokecal.calibrate.models.base import (
    BayesianRegressor,
    LinearModel,
    PosteriorVariables,
    check_open_interval,
    compute_interval,
    encode_continuous_responses,
    get_choice,
    get_column_indices,
)
from smokecal.configs.errors import InputError

# For a standardized response: the intercept's prior variance, and the upper bound on a coefficient's.
VAGUE_VARIANCE = 1e8
PRIORS = {
    "spike_slab": ShrinkagePrior(priors.SPIKE_SLAB, cauchy_slab=True, inclusion_shape=1.0, max_variance=VAGUE_VARIANCE),
    "lasso": ShrinkagePrior(priors.LASSO, max_variance=VAGUE_VARIANCE),
    "adaptive_lasso": ShrinkagePrior(priors.ADAPTIVE_LASSO, max_variance=VAGUE_VARIANCE),
    "horseshoe": ShrinkagePrior(priors.HORSESHOE, max_variance=VAGUE_VARIANCE),
}
MAX_SITES = 2000
MIN_ROWS_PER_SITE = 3


class QuantileRegression(BayesianRegressor, LinearModel):
    """Bayesian linear quantile regression, Q(y | x) = a + x'b, with an asymmetric Laplace working likelihood.

    Intervals use the draws after `apply_sandwich_adjustment`.

    Parameters
    ----------
    quantile
        The level, between 0 and 1.
    prior
        The prior on standardized b: "spike_slab", "lasso", "adaptive_lasso" or "horseshoe".
    coordinates
        The latitude and longitude columns. Each distinct position, listed in `sites_`, then has its own regression,
        the estimates gain a first axis, and each predictor's odds of inclusion vary smoothly in space.
    chains, draws, warmup, random_state
        See `BayesianModel`.
    """

    def __init__(
        self,
        quantile: float = 0.5,
        prior: str = "spike_slab",
        *,
        coordinates: tuple[str, str] | tuple[int, int] | None = None,
        chains: int = 4,
        draws: int = 250,
        warmup: int = 100,
        random_state: Any = None,
    ) -> None:
        self.quantile = quantile
        self.prior = prior
        self.coordinates = coordinates
        self.chains = chains
        self.draws = draws
        self.warmup = warmup
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior, given (row, column) predictors X and a numeric response y."""
        check_open_interval("quantile", self.quantile, 0, 1)
        prior = get_choice("prior", self.prior, PRIORS)
        likelihood = Likelihood(ASYMMETRIC_LAPLACE, float(self.quantile))
        design, responses = self._validate_training_data(X, y)
        response = encode_continuous_responses(responses)[:, 0]
        is_spatial = self.coordinates is not None
        standard_design = self._standardize_design(design, self._fit_sites(design) if is_spatial else None)
        center = np.quantile(response, self.quantile)
        deviations = np.abs(response - np.median(response))
        scale = np.median(deviations[deviations > 0])  # robust to a few extreme values, unlike the sd
        standard_response = (response - center) / scale

        site_indices = self._find_nearest_sites(design)
        if is_spatial:
            prior = prior._replace(inclusion_shape=0.0)
        site_masks = (site_indices == site for site in range(site_indices.max() + 1))
        samplers = [
            SparseRegression(standard_design[mask], standard_response[mask], likelihood, prior, VAGUE_VARIANCE)
            for mask in site_masks
        ]
        sampler = SpatialInclusion(samplers, self._thin_plate(self._thin_plate.sites)) if is_spatial else samplers[0]
        self._store_draws(self._sample_posterior(sampler).draws, samplers, center, scale)
        self._set_linear_estimates(self._pool_draws("intercept_adjusted"), self._pool_draws("coef_adjusted"))

        intercepts, coefficients = (draws.mean(axis=0)[site_indices] for draws in self._get_site_draws())
        self._residuals = response - intercepts - (coefficients * design[:, self._is_linear]).sum(axis=1)
        return self

    def inclusion_map(self, latitude: Any, longitude: Any) -> pd.DataFrame:
        """Return each predictor's inclusion probability (columns) at new positions in degrees (rows)."""
        if self.coordinates is None:
            raise InputError("there is no inclusion map; fit with coordinates=(latitude, longitude)")
        basis = self._thin_plate(self._project_positions(np.column_stack([np.ravel(latitude), np.ravel(longitude)])))
        surfaces = self._pool_draws("surfaces")
        probability = sum(expit(basis @ surface.T) for surface in surfaces) / len(surfaces)
        return pd.DataFrame(probability, columns=self._labels[self._is_linear])

    def summary(self) -> pd.DataFrame:
        """Return the coefficients with adjusted 95% intervals; with `coordinates`, for each site."""
        intercepts, coefficients = self._get_site_draws()
        sites = range(intercepts.shape[1])
        tables = [self._summarize_coefficients(intercepts[:, site], coefficients[:, site], site) for site in sites]
        if self.coordinates is None:
            return tables[0]
        return pd.concat(tables, keys=[*map(tuple, self.sites_)], names=["latitude", "longitude"])

    def _store_draws(
        self, draws: dict[str, np.ndarray], samplers: list[SparseRegression], center: float, scale: float
    ) -> None:
        """Set `posterior_`, with raw and adjusted coefficients, from draws for the response (y - center) / scale."""
        raw = np.concatenate([draws["intercept"][..., None], draws["coefficients"]], axis=-1)
        adjusted = raw.reshape(self.chains * self.draws, len(samplers), -1).copy()
        for site, likelihood_scale in enumerate(np.atleast_1d(draws["scale"].mean(axis=(0, 1)))):
            gram = samplers[site].columns @ samplers[site].columns.T
            score_covariance = gram * self.quantile * (1 - self.quantile) / likelihood_scale**2
            adjusted[:, site] = apply_sandwich_adjustment(adjusted[:, site], score_covariance)
        site_dims = () if self.coordinates is None else ("site",)
        variables: PosteriorVariables = {"scale": (site_dims, draws["scale"] * scale)}
        for suffix, values in (("", raw * scale), ("_adjusted", adjusted.reshape(raw.shape) * scale)):
            intercept, coefficients = self._to_data_units(values[..., 0] + center, values[..., 1:])
            variables[f"intercept{suffix}"] = (site_dims, intercept)
            variables[f"coef{suffix}"] = ((*site_dims, "term"), coefficients)
        optional_dims = {"included": (*site_dims, "term"), "global_scale": (), "surfaces": ("term", "basis")}
        variables |= {name: (dims, draws[name]) for name, dims in optional_dims.items() if name in draws}
        self._store_posterior(variables, term=self._labels[self._is_linear])

    def _fit_sites(self, design: np.ndarray) -> np.ndarray:
        """Set `sites_` and their basis, and return the mask of the design columns that are not coordinates."""
        indices = get_column_indices(self.coordinates, self.column_names_, "coordinates")
        is_predictor = ~np.isin(self._feature_indices, indices)
        if self.prior != "spike_slab":
            raise InputError(
                f"an inclusion map needs prior 'spike_slab', not {self.prior!r}; change it, or omit coordinates"
            )
        if len(set(indices)) != 2 or (~is_predictor).sum() != 2 or not is_predictor.any():
            raise InputError(
                f"coordinates={self.coordinates!r} must name two numeric columns that vary, "
                "and X must have at least one other predictor"
            )
        self._coordinate_columns = np.searchsorted(self._feature_indices, indices)
        self.sites_, row_counts = np.unique(design[:, self._coordinate_columns], axis=0, return_counts=True)
        max_latitude = np.abs(self.sites_[:, 0]).max()
        if max_latitude > 90:
            raise InputError(
                f"a latitude of {max_latitude:g} exceeds 90 degrees; give coordinates as latitude, longitude"
            )
        if len(row_counts) > MAX_SITES or row_counts.min() < MIN_ROWS_PER_SITE:
            raise InputError(
                f"the coordinates give {len(row_counts)} sites, the smallest with {row_counts.min()} rows; an "
                f"inclusion map takes up to {MAX_SITES} sites of at least {MIN_ROWS_PER_SITE} rows, so round the "
                "coordinates or drop small sites"
            )
        self._thin_plate = ThinPlateBasis(self._project_positions(self.sites_))
        return is_predictor

    def _project_positions(self, positions: np.ndarray) -> np.ndarray:
        """Return equirectangular (north, east) offsets from the first site, for (point, 2) degrees."""
        north, east = (positions - self.sites_[0]).T
        return np.column_stack([north, ((east + 180) % 360 - 180) * np.cos(np.radians(self.sites_[:, 0].mean()))])

    def _find_nearest_sites(self, design: np.ndarray) -> np.ndarray:
        if self.coordinates is None:
            return np.zeros(len(design), dtype=int)
        return KDTree(self._thin_plate.sites).query(self._project_positions(design[:, self._coordinate_columns]))[1]

    def _get_site_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the adjusted (draw, site) intercepts and (draw, site, term) coefficients."""
        intercepts = self._pool_draws("intercept_adjusted").reshape(self.chains * self.draws, -1)
        return intercepts, self._pool_draws("coef_adjusted").reshape(*intercepts.shape, -1)

    def _predict_draws(self, design: np.ndarray) -> np.ndarray:
        site_indices = self._find_nearest_sites(design)
        intercepts, coefficients = self._get_site_draws()
        draws = intercepts[:, site_indices]
        for site in np.unique(site_indices):
            mask = site_indices == site
            draws[:, mask] += coefficients[:, site] @ design[mask][:, self._is_linear].T
        return draws

    def _compute_predictive_interval(self, draws: np.ndarray, level: float) -> np.ndarray:
        """Use the training residuals as the noise distribution, since the likelihood is only a working one."""
        residuals = np.quantile(self._residuals, (np.arange(len(draws)) + 0.5) / len(draws))
        return compute_interval(draws + np.random.default_rng(self._seed).permutation(residuals)[:, None], level)

    def _compute_score(self, observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> float:
        return d2_pinball_score(observed, predicted, sample_weight=weights, alpha=self.quantile)


def apply_sandwich_adjustment(draws: np.ndarray, score_covariance: np.ndarray) -> np.ndarray:
    """Return (draw, parameter) values rescaled about their mean from covariance S to S J S (Yang, Wang and He 2016).

    J is `score_covariance`. No direction is narrowed, because where the prior dominates the data the sandwich
    understates the uncertainty.
    """
    mean = draws.mean(axis=0)
    whitened, singular_values, rotation = np.linalg.svd(draws - mean, full_matrices=False)
    root = singular_values[:, None] * rotation
    variance_ratios, directions = np.linalg.eigh(root @ score_covariance @ root.T / len(draws))
    return mean + whitened @ (directions * np.sqrt(np.maximum(variance_ratios, 1.0))) @ directions.T @ root
