"""Logistic regression under shrinkage priors (Wei, chapter 3)."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import ClassifierMixin

from smokecal.calibrate.mcmc import priors
from smokecal.calibrate.mcmc.likelihoods import BERNOULLI, Likelihood
from smokecal.calibrate.mcmc.priors import ShrinkagePrior
from smokecal.calibrate.mcmc.sparse_regression import SparseRegression
from smokecal.calibrate.models.base import (
    LinearModel,
    PosteriorVariables,
    check_open_interval,
    compute_interval,
    encode_binary_response,
    get_choice,
)
from smokecal.configs.errors import InputError

INTERCEPT_SD = 10.0
SPIKE_SD = 0.02


class LogisticRegression(ClassifierMixin, LinearModel):
    """Bayesian logistic regression for two classes, with variable selection: logit P(y = 1) = a + x'b.

    Parameters
    ----------
    prior
        The prior on standardized b: "dl" (Dirichlet-Laplace), "horseshoe", "lasso", "point_mass", "spike_slab" (a
        mixture of two normals) or "normal".
    alpha
        The Dirichlet-Laplace concentration; smaller is sparser.
    slab_sd
        The standard deviation of the slab, or of the normal prior.
    chains, draws, warmup, random_state
        See `BayesianModel`.
    """

    def __init__(
        self,
        prior: str = "dl",
        *,
        alpha: float = 0.1,
        slab_sd: float = 2.5,
        chains: int = 4,
        draws: int = 250,
        warmup: int = 100,
        random_state: Any = None,
    ) -> None:
        self.prior = prior
        self.alpha = alpha
        self.slab_sd = slab_sd
        self.chains = chains
        self.draws = draws
        self.warmup = warmup
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior, given (row, column) predictors X and labels y of two classes."""
        prior = self._build_prior()
        design, responses = self._validate_training_data(X, y)
        self.classes_, outcomes = encode_binary_response(responses)
        standard_design = self._standardize_design(design)
        sampler = SparseRegression(standard_design, outcomes, Likelihood(BERNOULLI), prior, INTERCEPT_SD**2)
        draws = self._sample_posterior(sampler).draws
        intercept, coefficients = self._to_data_units(draws["intercept"], draws["coefficients"])
        variables: PosteriorVariables = {"intercept": ((), intercept), "coef": (("term",), coefficients)}
        optional_dims = {"included": ("term",), "global_scale": ()}
        variables |= {name: (dims, draws[name]) for name, dims in optional_dims.items() if name in draws}
        self._store_posterior(variables, term=self._labels)
        self._set_linear_estimates(self._pool_draws("intercept"), self._pool_draws("coef"))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (row, 2) posterior mean probabilities of `classes_`."""
        probability = self._apply_to_rows(X, lambda design: self._predict_draws(design).mean(axis=0))
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> np.ndarray:
        """Return the more probable class for each row; raise InputError if a row is incomplete."""
        probability = self.predict_proba(X)[:, 1]
        if incomplete_count := np.isnan(probability).sum():
            raise InputError(
                f"{incomplete_count} rows of X have a missing value or an unknown category, so they have no class; "
                "drop them, or call predict_proba, which returns NaN for them"
            )
        return self.classes_[(probability > 0.5).astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy over the complete rows."""
        probability = self.predict_proba(X)[:, 1]
        observed = np.ravel(y)
        is_complete = np.isfinite(probability) & pd.notna(observed)
        is_correct = self.classes_[(probability[is_complete] > 0.5).astype(int)] == observed[is_complete]
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_complete]
        return float(np.average(is_correct, weights=weights))

    def summary(self) -> pd.DataFrame:
        """Return the coefficients on the log-odds scale, with 95% intervals."""
        return self._summarize_coefficients(self._pool_draws("intercept"), self._pool_draws("coef"))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _build_prior(self) -> ShrinkagePrior:
        check_open_interval("alpha", self.alpha, 0.001, 100)
        check_open_interval("slab_sd", self.slab_sd, SPIKE_SD, 1e4)
        slab_variance = float(self.slab_sd) ** 2
        choices = {
            "dl": ShrinkagePrior(priors.DIRICHLET_LAPLACE, alpha=float(self.alpha)),
            "horseshoe": ShrinkagePrior(priors.HORSESHOE),
            "lasso": ShrinkagePrior(priors.LASSO),
            "point_mass": ShrinkagePrior(priors.SPIKE_SLAB, slab_variance),
            "spike_slab": ShrinkagePrior(priors.SPIKE_SLAB, slab_variance, SPIKE_SD**2),
            "normal": ShrinkagePrior(priors.NORMAL, slab_variance),
        }
        return get_choice("prior", self.prior, choices)

    def _predict_draws(self, design: np.ndarray) -> np.ndarray:
        return expit(self._pool_draws("intercept")[:, None] + self._pool_draws("coef") @ design.T)

    def _compute_predictive_interval(self, draws: np.ndarray, level: float) -> np.ndarray:
        return compute_interval(draws, level)
