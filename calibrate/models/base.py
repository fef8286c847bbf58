"""Base classes of the supporting models: the encoding of a user's table, sampling, posterior storage and intervals."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api import types
from scipy.sparse import issparse
from scipy.special import ndtri
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from smokecal.calibrate.mcmc.chains import Posterior, Sampler, Schedule, run_chains
from smokecal.configs.errors import InputError

MAX_CATEGORIES = 100
EPOCH = pd.Timestamp(0)
MIN_ROWS = 5
MAX_DESIGN_SIZE = 100_000_000  # rows * columns
MAX_EXTENSION = 16  # chains that have not converged are extended, up to this multiple of `draws`
PREDICTION_CHUNK_SIZE = 4_000_000  # rows * draws * responses

type PosteriorVariables = dict[str, tuple[tuple[str, ...], np.ndarray]]


@dataclass(frozen=True)
class ColumnEncoder:
    """The encoding of one predictor: a number, a time in days, or one indicator per category after the first."""

    name: str
    index: int  # of the column in the user's table
    categories: tuple[str, ...] = ()
    is_time: bool = False

    @property
    def labels(self) -> list[str]:
        """The names of the design columns."""
        return [f"{self.name}={category}" for category in self.categories[1:]] or [self.name]

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the (row, label) design, with NaN for a missing value or an unknown category."""
        values = frame.iloc[:, self.index]
        if not self.categories:
            return to_float_array(values)[:, None]
        codes = pd.Index(self.categories).get_indexer(values.astype("string"))
        return np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(1, len(self.categories)))

    def decode(self, values: np.ndarray) -> Any:
        """Return encoded numbers or times in the column's original type."""
        return (EPOCH + pd.to_timedelta(values, unit="D")).round("ms") if self.is_time else values


def to_frame(table: Any) -> pd.DataFrame:
    """Return an array-like as a DataFrame with a range index and string column names (x0, x1, ... for an array)."""
    if issparse(table):
        raise InputError("sparse predictors are not supported; pass X.toarray()")
    if np.ndim(table) not in (1, 2):
        raise InputError(f"X and y must have 1 or 2 dimensions, with one row per observation; got {np.ndim(table)}")
    frame = pd.DataFrame(table if isinstance(table, pd.DataFrame | pd.Series) else np.asarray(table))
    frame = frame.reset_index(drop=True)
    frame.columns = [name if isinstance(name, str) else f"x{name}" for name in frame.columns]
    if frame.columns.has_duplicates:
        raise InputError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}; rename one")
    return frame


def to_float_array(values: pd.Series) -> np.ndarray:
    """Return a column as floats, with NaN where it is missing. Times and durations are converted to days."""
    if types.is_datetime64_any_dtype(values):
        values = pd.to_datetime(values, utc=True).dt.tz_localize(None) - EPOCH
    if types.is_timedelta64_dtype(values):
        values = values / pd.Timedelta(days=1)
    numbers = pd.to_numeric(values, errors="coerce")
    if types.is_complex_dtype(numbers):
        raise InputError(f"column {values.name!r} contains complex numbers; pass their real parts")
    floats = numbers.to_numpy(dtype=float, na_value=np.nan)
    is_invalid = values.notna().to_numpy() & ~np.isfinite(floats)
    if is_invalid.any():
        raise InputError(
            f"column {values.name!r} contains {str(values[is_invalid].iloc[0])!r}, which is not a finite number; "
            "correct it, or leave it empty if it is missing"
        )
    return floats


def to_float_matrix(frame: pd.DataFrame) -> np.ndarray:
    """Return `to_float_array` of every column, as (row, column)."""
    return np.column_stack([to_float_array(frame[name]) for name in frame])


def encode_continuous_responses(responses: pd.DataFrame) -> np.ndarray:
    """Return the (row, response) values; raise InputError if a response is constant."""
    values = to_float_matrix(responses)
    for name, column in zip(responses, values.T, strict=True):
        if len(np.unique(column[np.isfinite(column)])) < 2:
            raise InputError(f"the response {name!r} is constant; choose one with at least 2 distinct values")
    return values


def encode_binary_response(responses: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the first column's two sorted class labels, and its values as 0.0 or 1.0."""
    codes, classes = pd.factorize(responses.iloc[:, 0], sort=True)
    if len(classes) != 2:
        remedy = "give a threshold, or recode it" if len(classes) > 2 else "add rows of the other class"
        raise InputError(f"the response {responses.columns[0]!r} needs 2 classes but has {len(classes)}; {remedy}")
    return np.array(list(classes)), codes.astype(float)


def build_encoders(
    frame: pd.DataFrame, has_response: np.ndarray, offset_names: Collection[str] = ()
) -> tuple[list[ColumnEncoder], np.ndarray, list[str]]:
    """Choose the usable predictors: those that are not empty, constant, duplicated or high-cardinality text.

    Parameters
    ----------
    frame
        The predictors.
    has_response
        Mask of the rows that have a response.
    offset_names
        Numeric columns that get no coefficient, and so are retained even if constant or duplicated.

    Returns
    -------
    The encoders, the mask of the rows that are complete in those columns, and a note for each dropped column.
    """
    candidates = (name for name in frame if name not in offset_names)
    reasons = {name: _get_drop_reason(frame[name][has_response]) for name in candidates}
    drop_reasons = {name: reason for name, reason in reasons.items() if reason}
    is_complete = has_response & frame.drop(columns=list(drop_reasons)).notna().all(axis=1).to_numpy()
    training = frame[is_complete]
    encoders = []
    names_by_content: dict[bytes, str] = {}
    for index, name in enumerate(frame.columns):
        if name in drop_reasons or training.empty:
            continue
        if name in offset_names:
            encoders.append(ColumnEncoder(name, index))
            continue
        values = training[name]
        categories = tuple(sorted(values.astype("string").unique())) if _is_categorical(values) else ()
        encoder = ColumnEncoder(name, index, categories, types.is_datetime64_any_dtype(values))
        if values.nunique() < 2 or not np.ptp(encoded := encoder.encode(training), axis=0).any():
            drop_reasons[name] = "it is constant"
            continue
        original = names_by_content.setdefault(encoded.tobytes(), name)
        if original == name:
            encoders.append(encoder)
        else:
            drop_reasons[name] = f"it duplicates {original!r}"
    return encoders, is_complete, [f"Column {name!r} was dropped: {reason}." for name, reason in drop_reasons.items()]


def get_column_indices(columns: Iterable[str | int] | str | int | None, names: list[str], parameter: str) -> list[int]:
    """Return the indices in `names` of columns given by name or index. `parameter` names the option in an error."""
    if columns is None:
        return []
    indices = []
    for column in [columns] if isinstance(columns, str | int) else columns:
        if column not in names and column not in range(len(names)):
            raise InputError(
                f"{parameter} names {column!r}, which is not a column; choose from {', '.join(names[:30])}"
            )
        indices.append(names.index(column) if isinstance(column, str) else int(column))
    return indices


def _get_drop_reason(values: pd.Series) -> str | None:
    distinct_count = values.nunique()
    if distinct_count == 0:
        return "it is empty"
    if distinct_count == 1:
        return "it is constant"
    max_count = min(MAX_CATEGORIES, max(values.count() // 2, 2))
    if _is_categorical(values) and distinct_count > max_count:
        return f"it is text with {distinct_count} distinct values, over the limit of {max_count} categories"
    return None


def _is_categorical(values: pd.Series) -> bool:
    """A mostly numeric column is not categorical, so that a stray word in it is reported as an error."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return True
    if not (types.is_object_dtype(values) or types.is_string_dtype(values)):
        return False
    return bool(pd.to_numeric(values, errors="coerce").count() <= values.count() / 2)


class BayesianModel(BaseEstimator, ABC):
    """An estimator fitted by MCMC. Rows with a missing value are dropped by `fit`, and predicted as NaN.

    Parameters
    ----------
    chains
        Number of Markov chains.
    draws
        Draws stored from each chain. Chains that have not converged run up to 16 times as long, and are thinned.
    warmup
        Steps discarded at the start of each chain.
    random_state
        A seed or a `numpy.random.RandomState`.

    Attributes
    ----------
    posterior_
        The draws, as a Dataset on (chain, draw, ...) that ArviZ reads.
    selected_
        Mask over the columns of X.
    diagnostics_
        The largest R-hat and the smallest bulk ESS.
    n_rows_
        Number of rows used.
    notes_
        Descriptions of the rows and columns that were dropped.
    """

    chains: int
    draws: int
    warmup: int
    random_state: Any
    posterior_: xr.Dataset
    selected_: np.ndarray

    def credible_interval(self, X: Any, level: float = 0.95) -> np.ndarray:
        """Return (row, ..., 2) central limits at `level` for the modeled mean, probability or quantile."""
        return self._apply_to_rows(X, lambda design: compute_interval(self._predict_draws(design), level))

    def predict_interval(self, X: Any, level: float = 0.95) -> np.ndarray:
        """Return (row, ..., 2) central limits at `level` for a new observation; for two classes, its probability."""
        return self._apply_to_rows(
            X, lambda design: self._compute_predictive_interval(self._predict_draws(design), level)
        )

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """Return one row for each coefficient or effect."""

    def report(self) -> str:
        """Return the summary as text, with the convergence diagnostics and `notes_`."""
        check_is_fitted(self)
        status = "converged" if self.diagnostics_.converged else "NOT CONVERGED"
        diagnostics = f"R-hat {self.diagnostics_.r_hat:.3f}, lowest ESS {self.diagnostics_.ess:.0f}"
        title = f"{type(self).__name__} on {self.n_rows_} rows: {status} ({diagnostics})"
        return "\n".join([title, *self.notes_, "", self.summary().to_string(float_format="{:.4g}".format, na_rep="")])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "selected_")

    @abstractmethod
    def _predict_draws(self, design: np.ndarray) -> np.ndarray:
        """Return (draw, row, ...) posterior draws of the modeled mean, probability or quantile."""

    @abstractmethod
    def _compute_predictive_interval(self, draws: np.ndarray, level: float) -> np.ndarray:
        """Return the limits for a new observation, given the result of `_predict_draws`."""

    def _validate_training_data(
        self, X: Any, y: Any, *, multi_output: bool = False, offset_names: Collection[str] = ()
    ) -> tuple[np.ndarray, pd.DataFrame]:
        """Fit the encoders, and return the complete rows' design, in the data's units, and their responses."""
        self.__dict__.pop("selected_", None)
        self.__dict__.pop("feature_names_in_", None)
        self._check_chain_options()
        frame, responses = self._to_frames(X, y, multi_output)
        has_response = responses.notna().any(axis=1).to_numpy()
        self.encoders_, is_complete, self.notes_ = build_encoders(frame, has_response, offset_names)
        self.n_rows_ = int(is_complete.sum())
        if self.n_rows_ < MIN_ROWS:
            counts = frame.count()[frame.count() > 0]
            has_gaps = (counts < len(frame)).any()
            remedy = f"drop {counts.idxmin()!r}, which has the most missing values" if has_gaps else "add rows"
            raise InputError(
                f"only {self.n_rows_} of {len(frame)} rows are complete, and {MIN_ROWS} are needed; {remedy}"
            )
        if not self.encoders_:
            raise InputError(" ".join(["no predictor is usable; add one that varies.", *self.notes_]))
        if self.n_rows_ < len(frame):
            self.notes_.append(f"{len(frame) - self.n_rows_} of {len(frame)} rows were dropped for missing values.")

        self.n_features_in_ = frame.shape[1]
        self.column_names_ = list(frame.columns)
        self.response_names_ = list(responses.columns)
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.array(X.columns, dtype=object)
        # For each design column: the index of its column in X, and its name.
        self._feature_indices = np.array([encoder.index for encoder in self.encoders_ for _ in encoder.labels])
        self._labels = np.array([label for encoder in self.encoders_ for label in encoder.labels], dtype=object)
        check_design_size(self.n_rows_, len(self._labels))
        return self._encode_frame(frame[is_complete]), responses[is_complete]

    def _check_chain_options(self) -> None:
        for name, minimum in (("chains", 1), ("draws", 20), ("warmup", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < minimum:
                raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")

    def _to_frames(self, X: Any, y: Any, multi_output: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the predictors and the responses, with named columns; raise InputError if their shapes differ."""
        if y is None:
            raise InputError("fitting requires y to be passed, but the target y is None")
        frame = to_frame(X)
        responses = to_frame(y)
        response_count = responses.shape[1]
        if not isinstance(y, pd.DataFrame) and not isinstance(getattr(y, "name", None), str):
            responses.columns = [f"y{index}" for index in range(response_count)] if response_count > 1 else ["y"]
        if len(frame) != len(responses):
            raise InputError(f"there are {len(frame)} rows of predictors but {len(responses)} responses")
        if response_count != 1 and not multi_output:
            raise InputError(f"{type(self).__name__} takes one response, not {response_count}; fit each separately")
        return frame, responses

    def _encode_frame(self, frame: pd.DataFrame) -> np.ndarray:
        return np.hstack([encoder.encode(frame) for encoder in self.encoders_])

    def _apply_to_rows(self, X: Any, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply `function` to chunks of the design of X's complete rows. The result is NaN for the other rows."""
        check_is_fitted(self)
        frame = to_frame(X)
        if isinstance(X, pd.DataFrame) and hasattr(self, "feature_names_in_"):
            if missing := [encoder.name for encoder in self.encoders_ if encoder.name not in frame]:
                raise InputError(f"the model was fitted with column {missing[0]!r}, which is missing; add it")
            frame = frame.reindex(columns=self.column_names_)
        if frame.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        design = self._encode_frame(frame)
        is_complete = np.isfinite(design).all(axis=1)
        size = int(is_complete.sum()) * self.chains * self.draws * len(self.response_names_)
        chunks = np.array_split(design[is_complete], 1 + size // PREDICTION_CHUNK_SIZE)
        values = np.concatenate([function(chunk) for chunk in chunks])
        result = np.full((len(design), *values.shape[1:]), np.nan)
        result[is_complete] = values
        return result

    def _sample_posterior(self, sampler: Sampler[Any], monitored: Collection[str] | None = None) -> Posterior:
        """Run the chains and set `diagnostics_`; warn if they have not converged."""
        seed = self.random_state
        self._seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        schedule = Schedule(self.chains, self.warmup, self.draws, MAX_EXTENSION * self.draws)
        posterior = run_chains(sampler, schedule, self._seed, monitored=monitored)
        self.diagnostics_ = posterior.diagnostics
        if not self.diagnostics_.converged:
            diagnostics = f"R-hat {self.diagnostics_.r_hat:.2f}, ESS {self.diagnostics_.ess:.0f}"
            message = f"the chains have not converged ({diagnostics}); increase draws from {self.draws}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return posterior

    def _store_posterior(self, variables: PosteriorVariables, **coords: Any) -> None:
        """Set `posterior_` from each variable's (dimensions after chain and draw, values)."""
        data = {
            name: (("chain", "draw", *dims), np.asarray(values, float)) for name, (dims, values) in variables.items()
        }
        self.posterior_ = xr.Dataset(data, {"chain": range(self.chains), "draw": range(self.draws), **coords})

    def _pool_draws(self, name: str) -> np.ndarray:
        """Return a variable of `posterior_` as (chain * draw, ...)."""
        values = self.posterior_[name].to_numpy()
        return values.reshape(self.chains * self.draws, *values.shape[2:])

    def _build_feature_mask(self, indices: np.ndarray | list[int]) -> np.ndarray:
        return np.isin(np.arange(self.n_features_in_), indices)


class BayesianRegressor(RegressorMixin, BayesianModel):
    """A `BayesianModel` of a numeric response."""

    def predict(self, X: Any) -> np.ndarray:
        """Return the posterior mean of the modeled mean or quantile, for each row of X."""
        return self._apply_to_rows(X, lambda design: self._predict_draws(design).mean(axis=0))

    def predict_median(self, X: Any) -> np.ndarray:
        """Return the posterior median, which unlike the mean does not smooth a jump of uncertain position."""
        return self._apply_to_rows(X, lambda design: np.median(self._predict_draws(design), axis=0))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R^2 over the complete rows; for a quantile, the fraction of pinball loss explained."""
        observed = to_float_matrix(to_frame(y))
        predicted = to_frame(self.predict(X)).to_numpy()
        is_complete = np.isfinite(observed + predicted).all(axis=1)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_complete]
        return float(self._compute_score(observed[is_complete], predicted[is_complete], weights))

    def _compute_score(self, observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> float:
        return r2_score(observed, predicted, sample_weight=weights)

    def _draw_gaussian_noise(self) -> np.ndarray:
        """Return one normal error per draw of `scale`, stratified to reduce the intervals' Monte Carlo error."""
        scale = self._pool_draws("scale")
        normal_scores = ndtri((np.random.default_rng(self._seed).permutation(len(scale)) + 0.5) / len(scale))
        return (scale.T * normal_scores).T


class LinearModel(BayesianModel):
    """A `BayesianModel` with linear coefficients.

    Attributes
    ----------
    coef_, intercept_
        Posterior means in the data's units. A column that was dropped has the coefficient 0.
    coef_names_
        The columns of X, except that a categorical column has one entry for each category after the first.
    inclusion_probability_
        For each of `coef_names_`, under a spike-and-slab prior; otherwise None.
    """

    def _standardize_design(self, design: np.ndarray, is_linear: np.ndarray | None = None) -> np.ndarray:
        """Return the `is_linear` columns (all by default) with mean 0 and sd 1, the scale of the priors."""
        self._is_linear = np.ones(design.shape[1], dtype=bool) if is_linear is None else is_linear
        design = design[:, self._is_linear]
        self._design_mean = design.mean(axis=0)
        self._design_sd = design.std(axis=0)
        return (design - self._design_mean) / self._design_sd

    def _to_data_units(self, intercept: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return draws of the intercept and coefficients for the unstandardized design."""
        coefficients = coefficients / self._design_sd
        return intercept - coefficients @ self._design_mean, coefficients

    def _set_linear_estimates(self, intercept: np.ndarray, coefficients: np.ndarray) -> None:
        """Set the fitted attributes from pooled draws.

        A term is selected if its inclusion probability exceeds 0.5 or, without one, its 95% interval excludes 0.
        """
        feature_indices = self._feature_indices[self._is_linear]
        unused_indices = np.setdiff1d(np.arange(self.n_features_in_), feature_indices)
        order = np.argsort(np.concatenate([feature_indices, unused_indices]), kind="stable")

        def pad_unused(values: np.ndarray) -> np.ndarray:
            return np.concatenate([values, np.zeros((*values.shape[:-1], len(unused_indices)))], axis=-1)[..., order]

        unused_names = np.array(self.column_names_, dtype=object)[unused_indices]
        self.coef_names_ = np.concatenate([self._labels[self._is_linear], unused_names])[order]
        self.intercept_ = intercept.mean(axis=0)
        self.coef_ = pad_unused(coefficients.mean(axis=0))
        self.inclusion_probability_ = None
        if "included" in self.posterior_:
            inclusion = self._pool_draws("included").mean(axis=0)
            self.inclusion_probability_ = pad_unused(inclusion)
            is_selected = inclusion > 0.5
        else:
            is_selected = np.sign(compute_interval(coefficients)).prod(axis=-1) > 0
        self._is_selected = np.atleast_2d(is_selected)  # (site, term)
        self.selected_ = self._build_feature_mask(feature_indices[self._is_selected.any(axis=0)])

    def _summarize_coefficients(self, intercept: np.ndarray, coefficients: np.ndarray, site: int = 0) -> pd.DataFrame:
        names = ["(intercept)", *self._labels[self._is_linear]]
        table = summarize_draws(np.column_stack([intercept, coefficients]), names)
        table["predictor_sd"] = [np.nan, *self._design_sd]
        table["per_sd"] = table["mean"] * table["predictor_sd"]
        if "included" in self.posterior_:
            table["inclusion"] = [np.nan, *np.atleast_2d(self._pool_draws("included").mean(axis=0))[site]]
        return table.assign(selected=[True, *self._is_selected[site]]).rename_axis("term")


def compute_interval(draws: np.ndarray, level: float = 0.95) -> np.ndarray:
    """Return the (..., 2) central interval at `level` of (draw, ...) values."""
    check_open_interval("level", level, 0, 1)
    return np.moveaxis(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0), 0, -1)


def summarize_draws(draws: np.ndarray, names: Any) -> pd.DataFrame:
    """Return the `mean`, `sd` and 95% limits `lower` and `upper` of (draw, quantity) values, indexed by `names`."""
    lower, upper = compute_interval(draws).T
    return pd.DataFrame({"mean": draws.mean(axis=0), "sd": draws.std(axis=0), "lower": lower, "upper": upper}, names)


def get_choice[Choice](parameter: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    """Return `choices[value]`, or raise an InputError that names `parameter`."""
    if value not in list(choices):  # `value` may be unhashable
        raise InputError(f"{parameter} {value!r} is unknown; choose from {', '.join(map(str, choices))}")
    return choices[value]


def check_open_interval(parameter: str, value: Any, lower: float, upper: float) -> None:
    """Raise InputError unless `lower < value < upper`."""
    if not isinstance(value, Real) or not lower < float(value) < upper:
        raise InputError(f"{parameter} must be a number between {lower:g} and {upper:g}, exclusive, not {value!r}")


def check_design_size(row_count: int, column_count: int) -> None:
    """Raise InputError if the design would exceed `MAX_DESIGN_SIZE`."""
    if row_count * column_count > MAX_DESIGN_SIZE:
        raise InputError(
            f"{row_count:,} rows by {column_count:,} terms exceeds the limit of {MAX_DESIGN_SIZE:,} cells; "
            "use fewer rows or columns"
        )
