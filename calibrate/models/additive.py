"""Additive regression under the group Dirichlet-Laplace prior (Wei, chapter 2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold

from smokecal.calibrate.basis import compute_spline_basis, compute_tensor_basis, scale_to_unit_interval
from smokecal.calibrate.mcmc.group_regression import GroupRegression, SufficientStatistics
from smokecal.calibrate.mcmc.priors import Selection, select_groups
from smokecal.calibrate.models.base import (
    BayesianRegressor,
    ColumnEncoder,
    PosteriorVariables,
    check_design_size,
    check_open_interval,
    compute_interval,
    encode_continuous_responses,
    get_column_indices,
)
from smokecal.configs.errors import InputError

MAX_COEFFICIENTS = 10_000
# The default alpha is this over the number of effects. With a fixed alpha, the noise fitted by many null effects
# accumulates until they are selected.
TOTAL_ALPHA = 4.0
FOLD_COUNT = 5
MIN_SPLINE_VALUES = 3  # a predictor with fewer distinct values is linear
CURVE_POINT_COUNT = 101
SURFACE_POINT_COUNT = 25
# Prior variances, for standardized responses.
UNPENALIZED_VARIANCE = 100.0**2
CONFOUNDER_DEVIATION_VARIANCE = 1.0

type Columns = Sequence[str | int] | str | int | None


@dataclass(frozen=True)
class AdditiveVariable:
    """A predictor mapped to [0, 1] by its training range or ranks. A spline of it is constant beyond that range."""

    encoder: ColumnEncoder
    design_columns: np.ndarray
    values: np.ndarray  # the distinct training values of the first design column
    unit_values: np.ndarray  # their images in [0, 1]
    is_spline: bool

    @classmethod
    def from_design(
        cls, encoder: ColumnEncoder, design_columns: np.ndarray, design: np.ndarray, *, is_linear: bool, use_ranks: bool
    ) -> Self:
        values, counts = np.unique(design[:, design_columns[0]], return_counts=True)
        scores = np.cumsum(counts) - counts / 2 if use_ranks else values
        unit_values = scale_to_unit_interval(scores, scores[0], scores[-1])
        return cls(encoder, design_columns, values, unit_values, not is_linear and len(values) >= MIN_SPLINE_VALUES)

    def compute_basis(self, design: np.ndarray, size: int) -> np.ndarray:
        """Return the (row, basis function) values, centered over [0, 1]."""
        if not self.is_spline:
            return scale_to_unit_interval(design[:, self.design_columns], self.values[0], self.values[-1]) - 0.5
        unit_values = np.interp(design[:, self.design_columns[0]], self.values, self.unit_values)
        return compute_spline_basis(unit_values, size, orthonormal=False)

    def build_grid(self, point_count: int) -> tuple[Any, np.ndarray]:
        """Return points that span the predictor: in the user's units, and encoded as (point, design column)."""
        if categories := self.encoder.categories:
            return np.array(categories), np.eye(len(categories))[:, 1:]
        values = np.interp(np.linspace(0, 1, point_count if self.is_spline else 2), self.unit_values, self.values)
        return self.encoder.decode(values), values[:, None]


@dataclass(frozen=True)
class AdditiveEffect:
    """A main effect or a two-way interaction, which integrates to zero along each of its variables."""

    variables: tuple[AdditiveVariable, ...]
    basis_size: int
    is_confounder: bool = False

    @property
    def variable_names(self) -> list[str]:
        return [variable.encoder.name for variable in self.variables]

    @property
    def name(self) -> str:
        return ":".join(self.variable_names)

    def compute_basis(self, design: np.ndarray) -> np.ndarray:
        """Return the (row, basis function) values."""
        bases = [variable.compute_basis(design, self.basis_size) for variable in self.variables]
        return compute_tensor_basis(*bases) if len(bases) == 2 else bases[0]


class _StackedRegression:
    """One or more responses on the same effects, stacked as a single group regression.

    With several responses, each one's coefficients are shared coefficients plus its own deviations. An effect's shared
    coefficients form one group, and all its deviations another. Responses are standardized, have a common noise
    variance, and each use the rows where they are not NaN.

    Parameters
    ----------
    basis
        (row, basis function) values.
    responses
        (row, response) values.
    sizes
        The number of consecutive basis functions in each effect.
    is_shrunk
        Mask over effects. The shrunk ones must come first.
    """

    def __init__(self, basis: np.ndarray, responses: np.ndarray, sizes: np.ndarray, is_shrunk: np.ndarray) -> None:
        response_count = responses.shape[1]
        self.copy_count = 1 if response_count == 1 else response_count + 1
        self.response_mean = np.nanmean(responses, axis=0)
        self.response_sd = np.nanstd(responses, axis=0)
        self.basis_mean = basis.mean(axis=0)
        self.shrunk_sizes = sizes[is_shrunk] * self.copy_count
        # The stacked column of each (copy, basis function). An effect's copies are adjacent; intercepts come last.
        effect_indices = np.repeat(np.arange(len(sizes)), sizes)
        starts = np.cumsum(sizes) - sizes
        shared_indices = np.arange(basis.shape[1]) + starts[effect_indices] * (self.copy_count - 1)
        self.column_indices = shared_indices + np.outer(np.arange(self.copy_count), sizes[effect_indices])
        self.statistics = self._stack_statistics(basis, responses)

        groups_per_effect = min(self.copy_count, 2)
        self.group_sizes = np.append(np.outer(sizes, [1, response_count][:groups_per_effect]), response_count)
        confounder_variances = [UNPENALIZED_VARIANCE, CONFOUNDER_DEVIATION_VARIANCE][:groups_per_effect]
        effect_variances = np.where(is_shrunk[:, None], np.nan, confounder_variances)
        self.fixed_variances = np.append(effect_variances, UNPENALIZED_VARIANCE)

    def select_effects(self, coefficients: np.ndarray, noise_variance: np.ndarray) -> Selection:
        """Select among the shrunk effects, each with its deviations, from pooled draws."""
        design = self.statistics.design[:, : self.shrunk_sizes.sum()]
        gram = design.T @ design / self.statistics.row_count
        return select_groups(coefficients[:, : design.shape[1]], gram, self.shrunk_sizes, noise_variance)

    def unstack_draws(self, draws: dict[str, np.ndarray]) -> PosteriorVariables:
        """Return each response's parameters in its own units on the uncentered basis, and the shared coefficients."""
        copies = draws["coefficients"][..., self.column_indices]
        standard_coefficients = copies if self.copy_count == 1 else copies[..., :1, :] + copies[..., 1:, :]
        coefficients = standard_coefficients * self.response_sd[:, None]
        standard_intercept = draws["coefficients"][..., self.column_indices.size :]
        intercept = self.response_mean + standard_intercept * self.response_sd - coefficients @ self.basis_mean
        variables: PosteriorVariables = {
            "intercept": (("response",), intercept),
            "coef": (("response", "basis"), coefficients),
            "scale": (("response",), np.sqrt(draws["noise"])[..., None] * self.response_sd),
        }
        if self.copy_count > 1:
            variables["shared_coef"] = (("basis",), copies[..., 0, :])
        return variables

    def _stack_statistics(self, basis: np.ndarray, responses: np.ndarray) -> SufficientStatistics:
        response_count = responses.shape[1]
        parts = []
        designs = []
        for index, response in enumerate(((responses - self.response_mean) / self.response_sd).T, -response_count):
            is_observed = np.isfinite(response)
            with_intercept = np.pad(basis[is_observed] - self.basis_mean, ((0, 0), (0, 1)), constant_values=1)
            part = SufficientStatistics.from_data(with_intercept, response[is_observed])
            design = np.zeros((len(part.design), self.column_indices.size + response_count))
            design[:, self.column_indices[0]] = part.design[:, :-1]
            design[:, self.column_indices[index]] = part.design[:, :-1]
            design[:, index] = part.design[:, -1]
            parts.append(part)
            designs.append(design)
        return SufficientStatistics(
            np.vstack(designs),
            np.concatenate([part.response for part in parts]),
            sum(part.residual_sum_of_squares for part in parts),
            sum(part.row_count for part in parts),
        )


class AdditiveRegression(BayesianRegressor):
    """Additive spline regression, y = a + sum_j f_j(x_j) + sum_jk f_jk(x_j, x_k) + noise, with effect selection.

    Effects are selected by the variation that they explain. Several responses are shrunk towards shared curves.

    Parameters
    ----------
    basis_size
        Number of B-splines in a main effect. From a list, the best is chosen by 5-fold cross-validation.
    alpha
        The Dirichlet concentration; smaller is sparser. By default 4 / the number of effects, at most 0.5. A list is
        cross-validated.
    interactions
        True for all pairs of columns, or a list of pairs.
    interaction_size
        Number of B-splines along each side of an interaction.
    linear_confounders, spline_confounders
        Columns to adjust for, which are never shrunk or selected.
    rank_transform
        Fit the other columns' curves on their ranks, which suits skewed predictors.
    chains, draws, warmup, random_state
        See `BayesianModel`.
    """

    def __init__(
        self,
        basis_size: int | Sequence[int] = 10,
        *,
        alpha: float | Sequence[float] | None = None,
        interactions: bool | Sequence[Sequence[str | int]] = False,
        interaction_size: int = 5,
        linear_confounders: Columns = None,
        spline_confounders: Columns = None,
        rank_transform: bool = False,
        chains: int = 4,
        draws: int = 250,
        warmup: int = 100,
        random_state: Any = None,
    ) -> None:
        self.basis_size = basis_size
        self.alpha = alpha
        self.interactions = interactions
        self.interaction_size = interaction_size
        self.linear_confounders = linear_confounders
        self.spline_confounders = spline_confounders
        self.rank_transform = rank_transform
        self.chains = chains
        self.draws = draws
        self.warmup = warmup
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior, given (row, column) predictors X and (row,) or (row, response) values y."""
        design, responses = self._validate_training_data(X, y, multi_output=True)
        response_values = encode_continuous_responses(responses)
        self.basis_size_, alpha = self._select_hyperparameters(X, y)
        self.effects_ = self._build_effects(design)
        sizes = np.array([effect.compute_basis(design[:1]).shape[1] for effect in self.effects_])
        response_count = response_values.shape[1]
        coefficient_count = sizes.sum() * (response_count + (response_count > 1))
        if coefficient_count > MAX_COEFFICIENTS:
            raise InputError(
                f"the model has {coefficient_count:,} coefficients, over the limit of {MAX_COEFFICIENTS:,}; "
                "use fewer columns, or list the pairs in interactions"
            )
        check_design_size(len(design), sizes.sum())
        is_shrunk = np.array([not effect.is_confounder for effect in self.effects_])
        self.alpha_ = float(np.clip(TOTAL_ALPHA / is_shrunk.sum(), 0.01, 0.5)) if alpha is None else alpha

        stacked = _StackedRegression(self._compute_basis(design), response_values, sizes, is_shrunk)
        sampler = GroupRegression(stacked.statistics, stacked.group_sizes, stacked.fixed_variances, alpha=self.alpha_)
        posterior = self._sample_posterior(sampler, monitored=("coefficients", "noise"))
        self.selection_ = stacked.select_effects(posterior.pool_draws("coefficients"), posterior.pool_draws("noise"))
        self._store_posterior(stacked.unstack_draws(posterior.draws), response=self.response_names_)
        self._effect_edges = np.cumsum([0, *sizes])
        self._is_single_output = np.ndim(y) == 1
        selected = [self.effects_[index] for index in np.flatnonzero(self.selection_.selected)]
        self.selected_effects_ = [effect.name for effect in selected]
        selected_indices = [variable.encoder.index for effect in selected for variable in effect.variables]
        self.selected_ = self._build_feature_mask(selected_indices)
        return self

    def summary(self) -> pd.DataFrame:
        """Return each candidate effect's fraction of the response's variance and how often it is among the largest."""
        selection = self.selection_
        columns = {
            "variance_share": selection.mean_squares,
            "inclusion": selection.inclusion,
            "selected": selection.selected,
        }
        names = pd.Index([effect.name for effect in self.effects_ if not effect.is_confounder], name="effect")
        return pd.DataFrame(columns, names).sort_values("variance_share", ascending=False)

    def effect(self, name: str, level: float = 0.95) -> pd.DataFrame:
        """Return the effect `name` ("a", or "a:b") on a grid, with its central interval at `level`.

        The columns are `x`, `x2` for an interaction, `response`, `mean`, `lower` and `upper`. With several responses,
        the response "(shared)" is their common curve, in standard deviations of a response.
        """
        index = get_column_indices(name, [effect.name for effect in self.effects_], "effect")[0]
        effect = self.effects_[index]
        columns = slice(*self._effect_edges[index : index + 2])
        grid, design = self._build_effect_grid(effect)
        draws_by_response = dict(zip(self.response_names_, np.moveaxis(self._pool_draws("coef"), 1, 0), strict=True))
        if "shared_coef" in self.posterior_:
            draws_by_response["(shared)"] = self._pool_draws("shared_coef")
        tables = []
        for response, coefficients in draws_by_response.items():
            curves = coefficients[:, columns] @ effect.compute_basis(design).T
            lower, upper = compute_interval(curves, level).T
            tables.append(grid.assign(response=response, mean=curves.mean(axis=0), lower=lower, upper=upper))
        return pd.concat(tables, ignore_index=True)

    def curves(self, level: float = 0.95) -> pd.DataFrame:
        """Return `effect` for every main effect and selected interaction, in one table with a `term` column."""
        names = [
            effect.name
            for effect in self.effects_
            if len(effect.variables) == 1 or effect.name in self.selected_effects_
        ]
        return pd.concat({name: self.effect(name, level) for name in names}, names=["term"]).reset_index("term")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _select_hyperparameters(self, X: Any, y: Any) -> tuple[int, float | None]:
        """Return `(basis_size, alpha)`, by cross-validation if either has several candidates."""
        grid = {name: np.atleast_1d(getattr(self, name)).tolist() for name in ("basis_size", "alpha")}
        for size in grid["basis_size"]:
            check_open_interval("basis_size", size, 3, 101)
        check_open_interval("interaction_size", self.interaction_size, 3, 101)
        for alpha in grid["alpha"]:
            if alpha is not None:
                check_open_interval("alpha", alpha, 0.001, 100)
        best = {name: values[0] for name, values in grid.items()}
        if max(map(len, grid.values())) > 1:
            folds = KFold(FOLD_COUNT, shuffle=True, random_state=self.random_state)
            search = GridSearchCV(clone(self), grid, cv=folds, refit=False, error_score="raise").fit(X, y)
            best = search.best_params_
            results = search.cv_results_
            self.cv_results_ = pd.DataFrame(results["params"]).assign(r2=results["mean_test_score"])
        return int(best["basis_size"]), best["alpha"]

    def _build_effects(self, design: np.ndarray) -> list[AdditiveEffect]:
        """Return the candidate main effects, the interactions, and then the confounders."""
        linear_indices = get_column_indices(self.linear_confounders, self.column_names_, "linear_confounders")
        spline_indices = get_column_indices(self.spline_confounders, self.column_names_, "spline_confounders")
        candidates: dict[int, AdditiveVariable] = {}
        confounders: dict[int, AdditiveVariable] = {}
        for encoder in self.encoders_:
            is_confounder = encoder.index in linear_indices + spline_indices
            variables = confounders if is_confounder else candidates
            variables[encoder.index] = AdditiveVariable.from_design(
                encoder,
                np.flatnonzero(self._feature_indices == encoder.index),
                design,
                is_linear=encoder.index in linear_indices,
                use_ranks=self.rank_transform and not is_confounder,
            )
        if not candidates:
            raise InputError("every usable column is a confounder; leave at least one to be selected")
        pairs = [(candidates[first], candidates[second]) for first, second in self._list_interactions(candidates)]
        return [
            *(AdditiveEffect((variable,), self.basis_size_) for variable in candidates.values()),
            *(AdditiveEffect(pair, int(self.interaction_size)) for pair in pairs),
            *(AdditiveEffect((variable,), self.basis_size_, is_confounder=True) for variable in confounders.values()),
        ]

    def _list_interactions(self, candidates: dict[int, AdditiveVariable]) -> list[tuple[int, ...]]:
        """Return the column indices of each pair that `interactions` selects among `candidates`."""
        if isinstance(self.interactions, bool | np.bool_):
            pairs: list[tuple[int, ...]] = [*combinations(candidates, 2)] if self.interactions else []
        else:
            indices = (get_column_indices(pair, self.column_names_, "interactions") for pair in self.interactions)
            pairs = sorted({tuple(sorted(pair)) for pair in indices})
        for pair in pairs:
            if len(pair) != 2 or len(candidates.keys() & set(pair)) != 2:
                raise InputError(
                    f"interactions has {[self.column_names_[index] for index in pair]}, but each entry must be a pair "
                    "of different columns that vary and are not confounders"
                )
        return pairs

    def _build_effect_grid(self, effect: AdditiveEffect) -> tuple[pd.DataFrame, np.ndarray]:
        """Return points that span an effect: as columns `x` and `x2` in the user's units, and as design rows."""
        point_count = CURVE_POINT_COUNT if len(effect.variables) == 1 else SURFACE_POINT_COUNT
        axes = [variable.build_grid(point_count) for variable in effect.variables]
        indices = np.indices([len(values) for values, _ in axes]).reshape(len(axes), -1)
        grid = pd.DataFrame()
        design = np.zeros((indices.shape[1], len(self._labels)))
        for axis, (values, encoded) in enumerate(axes):
            grid["x2" if axis else "x"] = values[indices[axis]]
            design[:, effect.variables[axis].design_columns] = encoded[indices[axis]]
        return grid, design

    def _compute_basis(self, design: np.ndarray) -> np.ndarray:
        return np.hstack([effect.compute_basis(design) for effect in self.effects_])

    def _predict_draws(self, design: np.ndarray) -> np.ndarray:
        draws = np.tensordot(self._pool_draws("coef"), self._compute_basis(design), (2, 1))
        draws += self._pool_draws("intercept")[..., None]
        return draws[:, 0] if self._is_single_output else draws.swapaxes(1, 2)

    def _compute_predictive_interval(self, draws: np.ndarray, level: float) -> np.ndarray:
        noise = self._draw_gaussian_noise()
        return compute_interval(draws + (noise if self._is_single_output else noise[:, None]), level)
