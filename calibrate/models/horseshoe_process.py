"""Horseshoe process regression (Chase, Taylor and Boonstra)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from smokecal.calibrate.mcmc.likelihoods import BERNOULLI, GAUSSIAN, POISSON, Likelihood
from smokecal.calibrate.mcmc.priors import HORSESHOE, ShrinkagePrior
from smokecal.calibrate.mcmc.process_regression import ProcessRegression, ProcessTerm
from smokecal.calibrate.models.base import (
    BayesianRegressor,
    LinearModel,
    PosteriorVariables,
    check_open_interval,
    compute_interval,
    encode_binary_response,
    encode_continuous_responses,
    get_choice,
    get_column_indices,
    summarize_draws,
    to_frame,
)
from smokecal.configs.errors import InputError

FAMILIES = {"gaussian": GAUSSIAN, "bernoulli": BERNOULLI, "poisson": POISSON}
INVERSE_LINKS: dict[str, Any] = {"gaussian": np.asarray, "bernoulli": expit, "poisson": np.exp}
MONOTONE_SIGNS = {None: 0.0, "increasing": 1.0, "decreasing": -1.0}
LINEAR_SD = 5.0  # prior sd of the first levels and the standardized coefficients
# Upper bounds on an increment's variance: for a standardized Gaussian response, and in log odds or log counts.
MAX_GAUSSIAN_VARIANCE = 1e6
MAX_LINK_VARIANCE = 20.0**2
MAX_KNOTS = 50_000
MAX_OFFSET = 25.0  # exp(25) exceeds the world's population
JUMP_WINDOW = 2  # a jump of uncertain position is summed over this many gaps on each side


class HorseshoeProcess(BayesianRegressor, LinearModel):
    """Regression on locally adaptive curves that may jump, plus linear covariates: g(E y) = sum_j f_j(x_j) + z'b.

    Between adjacent knots, f(x_k) - f(x_(k-1)) ~ N(0, tau^2 lambda_k^2 (x_k - x_(k-1))), with lambda_k half-Cauchy.

    Parameters
    ----------
    family
        "gaussian", "bernoulli" (logit link) or "poisson" (log link).
    terms
        The columns that have a curve; by default the first numeric one. The others are linear covariates.
    monotone
        "increasing" or "decreasing", or a mapping from some of the terms to those.
    grid
        Number of evenly spaced knots to add to each curve's observed values.
    global_scale
        The scale of tau's half-Cauchy prior, for x in [0, 1] and a response with sd 1.
    at_risk
        For the Poisson, a column of people or person-time to which the mean is proportional. Curves are log rates.
    offset
        As `at_risk`, for a column that holds its logarithm.
    chains, draws, warmup, random_state
        See `BayesianModel`.
    """

    def __init__(
        self,
        family: str = "gaussian",
        *,
        terms: Sequence[str | int] | str | int | None = None,
        monotone: str | Mapping[Any, str] | None = None,
        grid: int = 0,
        global_scale: float = 0.03,
        at_risk: str | int | None = None,
        offset: str | int | None = None,
        chains: int = 4,
        draws: int = 250,
        warmup: int = 150,
        random_state: Any = None,
    ) -> None:
        self.family = family
        self.terms = terms
        self.monotone = monotone
        self.grid = grid
        self.global_scale = global_scale
        self.at_risk = at_risk
        self.offset = offset
        self.chains = chains
        self.draws = draws
        self.warmup = warmup
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Sample the posterior, given (row, column) predictors X and a response y of the chosen family."""
        kind = get_choice("family", self.family, FAMILIES)
        check_open_interval("global_scale", self.global_scale, 0, 1e3)
        check_open_interval("grid", self.grid, -1, MAX_KNOTS)
        offset_names = self._get_offset_names(list(to_frame(X).columns))
        design, responses = self._validate_training_data(X, y, offset_names=offset_names)
        offset_indices = get_column_indices(offset_names, self.column_names_, "offset")
        self._offset_columns = np.searchsorted(self._feature_indices, offset_indices)
        response = self._encode_response(responses)
        terms = self._build_terms(design)
        offsets = self._compute_offsets(design)
        is_linear = ~np.isin(np.arange(design.shape[1]), np.append(self._term_columns, self._offset_columns))
        center = float(response.mean()) if kind == GAUSSIAN else 0.0
        self._response_scale = float(response.std()) if kind == GAUSSIAN else 1.0
        max_variance = MAX_GAUSSIAN_VARIANCE if kind == GAUSSIAN else MAX_LINK_VARIANCE
        sampler = ProcessRegression(
            terms,
            self._standardize_design(design, is_linear),
            (response - center) / self._response_scale,
            Likelihood(kind),
            ShrinkagePrior(HORSESHOE, global_scale=float(self.global_scale), max_variance=max_variance),
            linear_variance=LINEAR_SD**2,
            prior_mean=float(np.log(response.sum() / np.exp(offsets).sum())) if kind == POISSON else 0.0,
            offsets=offsets,
        )
        self._store_draws(self._sample_posterior(sampler).draws, center)
        intercept = np.sum([self._get_levels(term)[:, 0] for term in range(len(terms))], axis=0)
        self._set_linear_estimates(intercept, self._coefficients)
        is_nonconstant = [self._is_nonconstant(term) for term in range(len(terms))]
        self.selected_[self._feature_indices[self._term_columns]] = is_nonconstant
        self._training_design = design
        self._training_response = response
        return self

    def curves(self, level: float = 0.95) -> pd.DataFrame:
        """Return each `term` at its knots `x` on the link scale, with `mean`, `lower` and `upper` at `level`.

        The first term includes the intercept, and the others have mean zero over their knots.
        """
        tables = []
        for term, name in enumerate(self.term_names_):
            levels = self._get_levels(term)
            lower, upper = compute_interval(levels, level).T
            columns = {"x": self._decode_knots(term), "mean": levels.mean(axis=0), "lower": lower, "upper": upper}
            tables.append(pd.DataFrame({"term": name, **columns}))
        return pd.concat(tables, ignore_index=True)

    def compute_partial_residuals(self) -> pd.DataFrame:
        """Return `term`, `x` and `value` for each training row and term.

        `value` is a Gaussian response minus all other terms; otherwise it is the class, the count or the rate.
        """
        design = self._training_design
        knot_indices = list(map(np.searchsorted, self._knots, design[:, self._term_columns].T, strict=True))
        fitted = [self._get_levels(term).mean(axis=0)[indices] for term, indices in enumerate(knot_indices)]
        residuals = self._training_response - sum(fitted) - design[:, self._is_linear] @ self._coefficients.mean(axis=0)
        rates = self._training_response / np.exp(self._compute_offsets(design))
        values = [residuals + curve if self.family == "gaussian" else rates for curve in fitted]
        return pd.concat(
            pd.DataFrame({"term": name, "x": self._decode_knots(term)[knot_indices[term]], "value": values[term]})
            for term, name in enumerate(self.term_names_)
        )

    def jumps(self, size: float | None = None, probability: float = 0.9) -> pd.DataFrame:
        """Return the gaps in which a curve changes by more than `size` with at least this posterior `probability`.

        The default `size` is the larger of the noise sd and a quarter of the response's sd, or 0.25 on a link scale.
        The jump is most likely between `before` and `after`. Its `mean`, `lower`, `upper` and `probability` are
        measured over up to two more gaps on each side, so that uncertainty about its position does not hide it.
        """
        if size is None:
            is_gaussian = self.family == "gaussian"
            size = max(float(self._pool_draws("scale").mean()), self._response_scale / 4) if is_gaussian else 0.25
        rows = []
        for term, name in enumerate(self.term_names_):
            x = self._decode_knots(term)
            jumps = sorted(_find_jumps(self._get_levels(term), size, probability))
            rows += [(name, x[gap], x[gap + 1], *statistics) for gap, *statistics in jumps]
        return pd.DataFrame(rows, columns=["term", "before", "after", "mean", "lower", "upper", "probability"])

    def summary(self) -> pd.DataFrame:
        """Return the linear coefficients, the noise sd and the default `jumps`, with 95% intervals."""
        tables = [summarize_draws(self._coefficients, self._labels[self._is_linear])]
        if self.family == "gaussian":
            tables.append(summarize_draws(self._pool_draws("scale")[:, None], ["(noise sd)"]))
        jumps = self.jumps()
        jumps.index = [
            f"jump in {term} at {_format_knot(x)}" for term, x in zip(jumps["term"], jumps["after"], strict=True)
        ]
        return pd.concat([*tables, jumps[["mean", "lower", "upper"]].astype(float)]).rename_axis("term")

    def _encode_response(self, responses: pd.DataFrame) -> np.ndarray:
        if self.family == "bernoulli":
            self.outcomes_, response = encode_binary_response(responses)
            return response
        response = encode_continuous_responses(responses)[:, 0]
        invalid = response[(response < 0) | (response % 1 != 0)]
        if self.family == "poisson" and invalid.size:
            raise InputError(
                f"a Poisson response must be a count, not {invalid[0]:g}; correct it, or use family gaussian"
            )
        return response

    def _get_offset_names(self, names: list[str]) -> list[str]:
        indices = [
            *get_column_indices(self.at_risk, names, "at_risk"),
            *get_column_indices(self.offset, names, "offset"),
        ]
        if indices and self.family != "poisson":
            raise InputError(f"at_risk and offset need family poisson, not {self.family}")
        if len(indices) > 1:
            raise InputError(f"at_risk={self.at_risk!r} and offset={self.offset!r} are alternatives; give one column")
        return [names[index] for index in indices]

    def _compute_offsets(self, design: np.ndarray) -> np.ndarray:
        """Return the known part of each row's log mean, which is 0 without `at_risk` or `offset`."""
        values = design[:, self._offset_columns]
        name = "".join(self._labels[self._offset_columns])
        if self.at_risk is not None:
            invalid = values[values <= 0]
            if invalid.size:
                raise InputError(
                    f"{name!r} contains {invalid[0]:g}, but at_risk must be above 0; leave that cell empty"
                )
            return np.log(values).sum(axis=1)
        invalid = values[np.abs(values) > MAX_OFFSET]
        if invalid.size:
            raise InputError(
                f"{name!r} contains {invalid[0]:g}, but an offset is a logarithm, at most {MAX_OFFSET:g} in magnitude; "
                "give the column as at_risk"
            )
        return values.sum(axis=1)

    def _build_terms(self, design: np.ndarray) -> list[ProcessTerm]:
        """Set `term_names_` and each term's knots, and return the sampler's terms."""
        names = self.column_names_
        offset_indices = self._feature_indices[self._offset_columns]
        numeric = {
            encoder.index: encoder
            for encoder in self.encoders_
            if not encoder.categories and encoder.index not in offset_indices
        }
        requested = list(dict.fromkeys(get_column_indices(self.terms, names, "terms")))
        indices = requested or [next(iter(numeric), 0)]
        directions = dict.fromkeys(indices, self.monotone)
        if isinstance(self.monotone, Mapping):
            monotone_indices = get_column_indices(self.monotone, names, "monotone")
            directions = dict(zip(monotone_indices, self.monotone.values(), strict=True))
        for index in [*indices, *directions]:
            if index not in numeric or index not in indices:
                raise InputError(f"{names[index]!r} cannot have a curve; terms must name numbers or times that vary")
        self.term_names_ = [names[index] for index in indices]
        self._term_encoders = [numeric[index] for index in indices]
        self._term_columns = np.searchsorted(self._feature_indices, indices)
        self._signs = [get_choice("monotone", directions.get(index), MONOTONE_SIGNS) for index in indices]
        term_values = design[:, self._term_columns].T
        self._knots = [_add_grid_knots(np.unique(x), int(self.grid)) for x in term_values]
        knot_count = sum(map(len, self._knots))
        if knot_count > MAX_KNOTS:
            raise InputError(
                f"the curves have {knot_count:,} distinct values, over the limit of {MAX_KNOTS:,}; round them"
            )
        return [
            ProcessTerm(np.searchsorted(knots, x), np.diff(knots, prepend=knots[0]) / np.ptp(knots), sign)
            for knots, x, sign in zip(self._knots, term_values, self._signs, strict=True)
        ]

    def _store_draws(self, draws: dict[str, np.ndarray], center: float) -> None:
        """Set `posterior_` in the data's units, from draws for the standardized response."""
        intercept, coefficients = self._to_data_units(np.array(center), draws["coefficients"] * self._response_scale)
        levels = [draws[f"levels_{term}"] * self._response_scale for term in range(len(self._knots))]
        levels[0] += intercept[..., None]
        variables: PosteriorVariables = {
            f"curve_{term}": ((f"knot_{term}",), values) for term, values in enumerate(levels)
        }
        variables["global_scale"] = (("curve",), draws["global_scale"])
        if coefficients.size:
            variables["coef"] = (("term",), coefficients)
        if "scale" in draws:
            variables["scale"] = ((), draws["scale"] * self._response_scale)
        knots = {f"knot_{term}": values for term, values in enumerate(self._knots)}
        self._store_posterior(variables, term=self._labels[self._is_linear], curve=self.term_names_, **knots)
        self._coefficients = coefficients.reshape(self.chains * self.draws, coefficients.shape[-1])

    def _get_levels(self, term: int) -> np.ndarray:
        """Return the (draw, knot) values of a curve."""
        return self._pool_draws(f"curve_{term}")

    def _decode_knots(self, term: int) -> Any:
        return self._term_encoders[term].decode(self._knots[term])

    def _is_nonconstant(self, term: int) -> bool:
        """Return whether some two levels, relative to the curve's mean, have disjoint 95% intervals."""
        levels = self._get_levels(term)
        lower, upper = compute_interval(levels - levels.mean(axis=1, keepdims=True)).T
        return bool(lower.max() > upper.min())

    def _predict_draws(self, design: np.ndarray) -> np.ndarray:
        predictor = self._coefficients @ design[:, self._is_linear].T + self._compute_offsets(design)
        for term, column in enumerate(self._term_columns):
            predictor += self._interpolate_levels(term, design[:, column])
        return INVERSE_LINKS[self.family](predictor)

    def _interpolate_levels(self, term: int, x: np.ndarray) -> np.ndarray:
        """Return (draw, point) values of a curve.

        Between two knots, each draw takes its whole increment at one uniformly distributed point, so the posterior
        mean is linear. Beyond the knots it takes one more horseshoe increment, clipped to the curve's range so that
        the mean exists.
        """
        knots = self._knots[term]
        levels = self._get_levels(term)
        sign = self._signs[term]
        rng = np.random.default_rng([self._seed, term])
        count = len(levels)
        jump_positions = (rng.permutation(count)[:, None] + 0.5) / count
        fractional_indices = np.interp(x, knots, np.arange(len(knots))) + jump_positions
        values = np.take_along_axis(levels, fractional_indices.astype(int), axis=1)
        extrapolation = (x - np.clip(x, knots[0], knots[-1])) / np.ptp(knots)
        if extrapolation.any():
            tau = self._pool_draws("global_scale")[:, term] * self._response_scale
            magnitudes = np.abs(tau * rng.standard_cauchy(count) * rng.standard_normal(count))[: (count + 1) // 2]
            # Antithetic signs make the mean of an unconstrained increment exactly zero.
            increments = np.concatenate([sign * magnitudes] * 2 if sign else [magnitudes, -magnitudes])[:count]
            limit = np.ptp(levels.mean(axis=0))
            root_distances = np.sign(extrapolation) * np.sqrt(np.abs(extrapolation))
            values += np.clip(np.outer(increments, root_distances), -limit, limit)
        return values

    def _compute_predictive_interval(self, draws: np.ndarray, level: float) -> np.ndarray:
        if self.family == "gaussian":
            return compute_interval(draws + self._draw_gaussian_noise()[:, None], level)
        if self.family == "poisson":
            return np.round(compute_interval(np.random.default_rng(self._seed).poisson(draws), level))
        return compute_interval(draws, level)


def _find_jumps(
    levels: np.ndarray, size: float, min_probability: float
) -> Iterator[tuple[int, float, float, float, float]]:
    """Yield `(gap, mean, lower, upper, probability)` for each jump in (draw, knot) levels, the largest first.

    A jump's window ends at a gap that belongs to a larger jump or has a large increment of the opposite sign.
    """
    increments = np.diff(levels.mean(axis=0))
    is_assigned = np.zeros(len(increments), dtype=bool)
    candidate_count = np.count_nonzero(np.abs(increments) > size / (4 * JUMP_WINDOW))
    for gap in np.argsort(-np.abs(increments))[:candidate_count]:
        sign = np.sign(increments[gap])
        window = np.arange(max(gap - JUMP_WINDOW, 0), min(gap + JUMP_WINDOW + 1, len(increments)))
        barriers = window[is_assigned[window] | (increments[window] * sign < -size / 2)]
        if gap in barriers:
            continue
        start = max(barriers[barriers < gap] + 1, default=window[0])
        stop = min(barriers[barriers > gap], default=window[-1] + 1)
        change = levels[:, stop] - levels[:, start]
        probability = np.mean(change * sign > size)
        if probability >= min_probability:
            is_assigned[start:stop] = True
            lower, upper = compute_interval(change)
            yield gap, change.mean(), lower, upper, probability


def _add_grid_knots(knots: np.ndarray, count: int) -> np.ndarray:
    """Return `knots` with `count` evenly spaced points added, except those that nearly coincide with a knot."""
    grid = np.linspace(knots[0], knots[-1], count)
    fractional_indices = np.interp(grid, knots, np.arange(len(knots)))
    return np.union1d(knots, grid[np.abs(fractional_indices - np.round(fractional_indices)) > 1e-6])


def _format_knot(x: Any) -> str:
    return f"{x:%Y-%m-%d %H:%M}" if isinstance(x, pd.Timestamp) else f"{x:g}"
