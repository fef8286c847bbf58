"""A fit of the thesis model: its basis functions and parameters, its update with readings, prediction, and storage.

A prediction is a mixture over draws of the coefficients, each with its own filtered residual.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.basis import compute_spline_basis, scale_to_unit_interval
from smokecal.calibrate.data import FORECAST, History, Places
from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.gaussian_process.kernels import NUGGET, Matern, SiteCorrelation
from smokecal.calibrate.gaussian_process.kriging import compute_kriging_weights, invert_covariance
from smokecal.calibrate.gaussian_process.state_space import FieldKriging, FilterState, FilterStep, StateSpaceModel
from smokecal.calibrate.spatial.base import PATH_DIMS, Analysis, build_prediction, label_effects, label_time_and_place
from smokecal.configs.errors import InputError
from smokecal.configs.model import ThesisSettings
from smokecal.features.rings import COVARIATE_NAMES, difference_ring_means
from smokecal.ingest.common.executors import limit_blas_threads

SPLINE_COUNT = 5
MIN_COVARIATE_RANGE = 1e-4  # ring means of a uniform field differ by less, through rounding
CHUNK_SIZE = 50_000  # locations * time steps
FORMAT_VERSION = 2
# The smoother stores a few (site, site) matrices per step, about 3 GB at this many steps * sites * sites.
MAX_HINDCAST_SIZE = 100_000_000


@dataclass(frozen=True)
class EffectBasis:
    """The design matrix: an intercept, followed by each effect's basis functions, centered on the training data.

    A missing covariate has the mean effect, which is zero.
    """

    covariate_indices: np.ndarray  # (effect,) into COVARIATE_NAMES
    lower: np.ndarray  # (effect,) the training range, beyond which an effect is constant
    upper: np.ndarray
    means: np.ndarray  # (effect, basis function)
    rotations: np.ndarray  # (effect, function, function); they decorrelate the columns, and the prior is invariant

    @classmethod
    def from_covariates(cls, covariates: xr.DataArray, is_observed: np.ndarray, settings: ThesisSettings) -> Self:
        """Fit to (time, place, covariate) values where the mask `is_observed` is true, omitting constant covariates."""
        requested = [FORECAST] if settings.covariates == "nearest" else COVARIATE_NAMES
        names = [name for name in requested if name in covariates.indexes["covariate"]]
        values = covariates.sel(covariate=names).to_numpy()[is_observed]
        values = values[np.isfinite(values).all(axis=1)]
        lower = values.min(axis=0, initial=np.inf)
        upper = values.max(axis=0, initial=-np.inf)
        varying = np.flatnonzero(upper - lower > MIN_COVARIATE_RANGE)
        size = SPLINE_COUNT - 1 if settings.effects == "spline" else 1
        means = np.zeros((len(varying), size))
        rotations = np.zeros((len(varying), size, size))
        for effect, index in enumerate(varying):
            columns = _expand_values(scale_to_unit_interval(values[:, index], lower[index], upper[index]), size)
            means[effect] = columns.mean(axis=0)
            rotations[effect] = np.linalg.eigh(np.atleast_2d(np.cov(columns.T)))[1]
        indices = np.array([COVARIATE_NAMES.index(names[index]) for index in varying], int)
        return cls(indices, lower[varying].astype(float), upper[varying].astype(float), means, rotations)

    @cached_property
    def names(self) -> list[str]:
        """Each effect's covariate."""
        return [COVARIATE_NAMES[index] for index in self.covariate_indices]

    @cached_property
    def smoke_free_row(self) -> np.ndarray:
        """The row of the design at which every covariate is zero."""
        return self.compute_design(xr.DataArray(np.zeros(len(self.names)), {"covariate": self.names}))

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of columns in each group: the intercept, then the effects."""
        return np.array([1] + [self.means.shape[1]] * len(self.names))

    def get_columns(self, effect: int) -> slice:
        """Return one effect's columns in the design."""
        size = self.means.shape[1]
        return slice(1 + effect * size, 1 + (effect + 1) * size)

    def compute_effect_design(self, effect: int, values: np.ndarray) -> np.ndarray:
        """Return one effect's (..., basis function) columns, for any array of its covariate."""
        unit_values = scale_to_unit_interval(values, self.lower[effect], self.upper[effect])
        columns = _expand_values(unit_values, self.means.shape[1])
        return np.nan_to_num((columns - self.means[effect]) @ self.rotations[effect], copy=False)

    def compute_design(self, covariates: xr.DataArray) -> np.ndarray:
        """Return the float32 (..., column) design for (..., covariate) values."""
        design = np.ones((*covariates.shape[:-1], self.sizes.sum()), np.float32)
        for effect, name in enumerate(self.names):
            values = covariates.sel(covariate=name).to_numpy()
            design[..., self.get_columns(effect)] = self.compute_effect_design(effect, values)
        return design


def _expand_values(unit_values: np.ndarray, size: int) -> np.ndarray:
    if size == 1:
        return np.clip(unit_values, 0, 1)[..., None]
    return compute_spline_basis(unit_values, SPLINE_COUNT, orthonormal=False)


@dataclass(frozen=True)
class ThesisParameters:
    """Draws of the coefficient fields, and point estimates of the residual's parameters, which are well identified."""

    basis: EffectBasis
    sites: Places
    beta: np.ndarray  # (draw, column, site), or (draw, column, 1) for constant coefficients
    amplitudes: np.ndarray  # (draw, column)
    beta_range_km: np.ndarray  # (draw,), or empty for constant coefficients
    level: float
    rho: float
    residual_range_km: float
    residual_variance: float
    noise_variance: float
    seed: int

    @property
    def is_spatial(self) -> bool:
        """Whether the coefficients vary in space."""
        return bool(len(self.beta_range_km))

    @cached_property
    def residual_model(self) -> StateSpaceModel:
        covariance = self.residual_variance * self._site_correlation.compute_matrix(self.residual_range_km)
        return StateSpaceModel(np.array([self.rho]), covariance[None])

    def krige_coefficients(self, places: Places) -> tuple[np.ndarray, np.ndarray]:
        """Return the (place, column, draw) kriging means, and the (place, draw) kriging variance at unit amplitude."""
        draw_count, column_count, _ = self.beta.shape
        means = np.empty((draw_count, len(places), column_count))
        variances = np.zeros((draw_count, len(places)))
        if not self.is_spatial:
            means[:] = self.beta.transpose(0, 2, 1)
        cross_correlation = Matern(places.compute_distances(self.sites))
        for draw, range_km in enumerate(self.beta_range_km):
            weights, variances[draw] = compute_kriging_weights(
                cross_correlation.compute_correlation(range_km), self._precisions[draw], 1.0
            )
            means[draw] = weights @ self.beta[draw].T
        return means.transpose(1, 2, 0), variances.T

    def predict_regression(
        self, places: Places, design: np.ndarray, columns: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (place, row, draw) value of a (place, row, column) design, and its mean kriging variance."""
        beta, unit_variances = self.krige_coefficients(places)
        variances = unit_variances @ self.amplitudes[:, columns] ** 2 / len(self.beta)
        return design @ np.ascontiguousarray(beta[:, columns]), np.einsum("ptk,pk->pt", design**2, variances)

    def build_residual_kriging(self, places: Places) -> FieldKriging:
        correlation = Matern(places.compute_distances(self.sites)).compute_correlation(self.residual_range_km)
        cross_covariance = self.residual_variance * correlation[None]
        return self.residual_model.build_kriging(cross_covariance, np.array(self.residual_variance))

    def compute_conditional_cholesky(self, places: Places, range_km: float) -> np.ndarray:
        """Return the (place, place) Cholesky factor of a unit-variance field's covariance, given it at the sites."""
        cross_correlation = Matern(places.compute_distances(self.sites)).compute_correlation(range_km)
        site_correlation = self._site_correlation.compute_matrix(range_km)
        explained = cross_correlation @ np.linalg.solve(site_correlation, cross_correlation.T)
        correlation = SiteCorrelation(places.compute_distances(places)).compute_matrix(range_km)
        return np.linalg.cholesky(correlation - explained + NUGGET * np.eye(len(places)))

    def add_sites(self, sites: Places) -> Self:
        """Return the parameters with any new sites appended, at which each draw's fields are drawn conditionally."""
        new_sites = sites.select(np.flatnonzero(self.sites.get_indices(sites) < 0))
        if not len(new_sites):
            return self
        beta = self.beta
        if self.is_spatial:
            new_beta = self.krige_coefficients(new_sites)[0].transpose(2, 1, 0)
            normals = np.random.default_rng(self.seed).standard_normal(new_beta.shape) * self.amplitudes[:, :, None]
            for draw, range_km in enumerate(self.beta_range_km):
                new_beta[draw] += normals[draw] @ self.compute_conditional_cholesky(new_sites, range_km).T
            beta = np.concatenate([beta, new_beta], axis=2)
        return replace(self, sites=self.sites.append_sites(new_sites), beta=beta)

    def compute_residuals(self, history: History) -> np.ndarray:
        """Return the (time, draw, site) readings minus each draw's regression. `sites` must include the history's."""
        residuals = np.full((len(history.times), len(self.beta), len(self.sites)), np.nan)
        covariates = difference_ring_means(history.sites.get_covariates(history.times, history.issue_time))
        design = self.basis.compute_design(covariates) if len(history.sites) else np.empty(0)
        for history_index, site in enumerate(self.sites.get_indices(history.sites)):
            mean = design[:, history_index] @ self.beta[:, :, site if self.is_spatial else 0].T
            residuals[:, :, site] = history.observed[:, history_index, None] - self.level - mean
        return residuals

    @cached_property
    def _site_correlation(self) -> SiteCorrelation:
        return SiteCorrelation(self.sites.compute_distances(self.sites))

    @cached_property
    def _precisions(self) -> list[np.ndarray]:
        return [
            invert_covariance(self._site_correlation.compute_matrix(range_km), jitter=0)
            for range_km in self.beta_range_km
        ]


@dataclass(frozen=True)
class ResidualState:
    """The filtered residual field at the sites."""

    means: np.ndarray  # (draw, site)
    covariance: np.ndarray  # (site, site), common to all draws


@dataclass(frozen=True)
class ResidualSmoother:
    """A Kalman smoother for the residuals of all draws. They have the same gaps, and so share gains and covariances."""

    model: StateSpaceModel
    noise_variance: float
    initial_state: ResidualState  # at the step before the first
    residuals: np.ndarray  # (time, draw, site)

    @classmethod
    def from_history(
        cls, parameters: ThesisParameters, history: History, initial_state: ResidualState | None = None
    ) -> Self:
        """Build from the history's residuals. The initial state is by default the stationary distribution."""
        model = parameters.residual_model
        stationary_state = ResidualState(np.zeros((len(parameters.beta), len(parameters.sites))), model.covariance[0])
        residuals = parameters.compute_residuals(history)
        return cls(model, parameters.noise_variance, initial_state or stationary_state, residuals)

    @cached_property
    def means(self) -> np.ndarray:
        """The (time, draw, site) smoothed means."""
        return self._smooth_means(self.initial_state.means, self.residuals)

    @cached_property
    def covariances(self) -> list[np.ndarray]:
        """The smoothed (site, site) covariance at each time."""
        return [state.covariance for state in self.model.smooth(self._steps)]

    def compute_final_state(self) -> ResidualState:
        """Return the filtered state at the last step."""
        state = self.initial_state
        for step, values in zip(self._run_filter(), self.residuals, strict=True):
            state = ResidualState(self._apply_gain(step, state.means, values)[0], step.state.covariance)
        return state

    def draw_errors(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return (time, draw, site) deviations from `means`, as a simulated field minus its own smoothed estimate."""
        root = _compute_matrix_root(self.model.covariance[0])
        initial = rng.standard_normal((count, len(root))) @ _compute_matrix_root(self.initial_state.covariance).T
        innovations, noise = rng.standard_normal((len(self.residuals), 2, count, len(root))).swapaxes(0, 1)
        paths = _simulate_autoregression(self.model.rho[0], initial, innovations @ root.T)
        return paths - self._smooth_means(np.zeros_like(initial), paths + np.sqrt(self.noise_variance) * noise)

    def _smooth_means(self, means: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        smoothed = np.empty_like(residuals)
        innovations_by_step = []
        for time, step in enumerate(self._steps):
            means, innovations = self._apply_gain(step, means, residuals[time])
            smoothed[time] = means
            innovations_by_step.append(innovations)
        adjoint = np.zeros_like(means)
        for step, innovations, row in zip(self._steps[::-1], innovations_by_step[::-1], smoothed[::-1], strict=True):
            row += adjoint @ step.state.covariance
            adjoint[:, step.observed_indices] += (innovations - step.gain @ adjoint.T).T @ step.whitener
            adjoint *= self.model.rho
        return smoothed

    def _apply_gain(self, step: FilterStep, means: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, innovations = self.model.apply_gain(step, means.T[None], values.T)
        return means[0].T, innovations

    def _run_filter(self) -> Iterator[FilterStep]:
        state = FilterState(self.initial_state.means[:1], self.initial_state.covariance)
        return self.model.filter(state, self.residuals[:, 0], np.array(self.noise_variance))

    @cached_property
    def _steps(self) -> list[FilterStep]:
        return list(self._run_filter())


class ThesisAnalysis(Analysis):
    """The parameters, with a `smoother` whose last step is at `issue_time`."""

    def __init__(
        self, parameters: ThesisParameters, smoother: ResidualSmoother, issue_time: pd.Timestamp, step: pd.Timedelta
    ) -> None:
        self.parameters = parameters
        self.smoother = smoother
        self.issue_time = issue_time
        self.step = step
        # A grid is predicted in many chunks, all for the same times.
        self._get_smoother = lru_cache(1)(self._extend_smoother)
        self._get_errors = lru_cache(1)(self._draw_errors)

    @limit_blas_threads()
    def predict(self, places: Places, times: pd.DatetimeIndex, *, by_model: bool = False) -> xr.Dataset:
        """Return a normal distribution with the mixture's mean and variance; see `Analysis.predict`."""
        parameters = self.parameters
        rows, max_lead = self._locate_times(times)
        smoother = self._get_smoother(max_lead)
        residuals = smoother.means[rows]
        mean, variance, background, effect = np.empty((4, len(times), len(places)))
        for chunk, chunk_locations, design in self._iter_chunks(places, times):
            design = np.insert(design, 0, parameters.basis.smoke_free_row, axis=1)  # row 0 gives the background
            draws, coefficient_variance = parameters.predict_regression(chunk_locations, design)
            background[:, chunk] = draws[:, 0].mean(axis=1)
            effect[:, chunk] = draws[:, 1:].mean(axis=2).T - background[:, chunk]
            kriging = parameters.build_residual_kriging(chunk_locations)
            weights = kriging.weights[0]
            draws = draws[:, 1:] + np.tensordot(weights, residuals, (1, 2))
            mean[:, chunk] = draws.mean(axis=2).T
            variance[:, chunk] = (draws.var(axis=2) + coefficient_variance[:, 1:]).T
            for time, row in enumerate(rows):
                state_variance = np.einsum("ps,ps->p", weights @ smoother.covariances[row], weights)
                variance[time, chunk] += state_variance + kriging.kriging_variance[0]
        log_mean = label_time_and_place(parameters.level + mean, times)
        return build_prediction(
            Predictive.normal(log_mean, np.sqrt(variance)),
            Predictive.normal(log_mean, np.sqrt(variance + parameters.noise_variance)),
            background=label_time_and_place(parameters.level + background, times),
            **label_effects(effect[None], list(places.models), times, by_model),
        )

    @limit_blas_threads()
    def ranks(self, places: Places, times: pd.DatetimeIndex, count: int, *, joint: bool = True) -> xr.DataArray:
        """Return standardized draws from the mixture; see `Analysis.ranks`."""
        parameters = self.parameters
        rows, max_lead = self._locate_times(times)
        draw_indices = np.resize(np.random.default_rng(parameters.seed).permutation(len(parameters.beta)), count)
        residuals = self._get_smoother(max_lead).means[rows][:, draw_indices] + self._get_errors(max_lead, count)[rows]

        # Roots of the correlations of the kriging errors. A single column makes all locations share one error.
        beta_root = np.ones((len(places), 1))
        residual_root = np.ones((len(places), 1))
        if joint and len(places):
            residual_root = self._compute_correlation_root(places, parameters.residual_range_km)
            if parameters.is_spatial:
                beta_root = self._compute_correlation_root(places, float(np.median(parameters.beta_range_km)))
        rng = np.random.default_rng([parameters.seed, 1, int(rows[0])])
        beta_errors = rng.standard_normal((beta_root.shape[1], parameters.beta.shape[1], count))
        beta_errors *= parameters.amplitudes[draw_indices].T
        normals = rng.standard_normal((len(times) + 1, residual_root.shape[1], count))
        residual_errors = _simulate_autoregression(parameters.rho, normals[0], normals[1:]).swapaxes(0, 1).copy()

        paths = np.empty((count, len(times), len(places)), np.float32)
        for chunk, chunk_locations, design in self._iter_chunks(places, times):
            beta, unit_variances = parameters.krige_coefficients(chunk_locations)
            beta_sd = np.sqrt(unit_variances[:, None, draw_indices])
            beta = beta[..., draw_indices] + beta_sd * np.tensordot(beta_root[chunk], beta_errors, 1)
            kriging = parameters.build_residual_kriging(chunk_locations)
            total = design @ beta + np.tensordot(kriging.weights[0], residuals, (1, 2))
            total += np.tensordot(np.sqrt(kriging.kriging_variance.T) * residual_root[chunk], residual_errors, 1)
            paths[:, :, chunk] = parameters.level + total.T
        distribution = Predictive(self.predict(places, times)["log_quantile"])
        paths -= distribution.log_mean().to_numpy()
        paths /= distribution.log_sd().to_numpy()
        return xr.DataArray(paths, {"time": times}, PATH_DIMS)

    def _iter_chunks(self, places: Places, times: pd.DatetimeIndex) -> Iterator[tuple[slice, Places, np.ndarray]]:
        """Yield each chunk's slice, its locations, and its (place, time, column) design."""
        size = max(CHUNK_SIZE // max(len(times), 24), 1)
        for start in range(0, len(places), size):
            chunk = slice(start, start + size)
            chunk_locations = places.select(chunk)
            covariates = chunk_locations.get_covariates(times, self.issue_time).transpose("place", "time", "covariate")
            design = self.parameters.basis.compute_design(difference_ring_means(covariates))
            yield chunk, chunk_locations, design.astype(float)

    def _locate_times(self, times: pd.DatetimeIndex) -> tuple[np.ndarray, int]:
        """Return the times' rows in the smoother, and the number of steps by which it must be extended."""
        leads = np.asarray((times - self.issue_time) // self.step)
        rows = leads + len(self.smoother.residuals) - 1
        if rows.min() < 0:
            raise ValueError(f"times start at {times.min()}, before this analysis's first step; use a hindcast")
        return rows, max(int(leads.max()), 0)

    def _extend_smoother(self, step_count: int) -> ResidualSmoother:
        """Return the smoother with `step_count` future steps, which are gaps at every site."""
        if not step_count:
            return self.smoother
        residuals = np.pad(self.smoother.residuals, ((0, step_count), (0, 0), (0, 0)), constant_values=np.nan)
        return replace(self.smoother, residuals=residuals)

    def _draw_errors(self, max_lead: int, count: int) -> np.ndarray:
        return self._get_smoother(max_lead).draw_errors(np.random.default_rng([self.parameters.seed, 2]), count)

    def _compute_correlation_root(self, places: Places, range_km: float) -> np.ndarray:
        root = self.parameters.compute_conditional_cholesky(places, range_km)
        return root / np.linalg.norm(root, axis=1, keepdims=True)


def _simulate_autoregression(rho: float, initial: np.ndarray, innovations: np.ndarray) -> np.ndarray:
    """Return the steps after `initial` of an AR(1) whose stationary distribution is that of a row of `innovations`."""
    paths = np.sqrt(1 - rho**2) * innovations
    previous = initial
    for row in paths:
        row += rho * previous
        previous = row
    return paths


def _compute_matrix_root(covariance: np.ndarray) -> np.ndarray:
    """Return R with R R' = `covariance`, which may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))


@dataclass(frozen=True)
class ThesisFit:
    """The posterior, and the filtered residual at a checkpoint from which updates replay the readings.

    `posterior` holds the hyperparameters as (chain, draw, ...), a group for `arviz.from_dict`. The last axis of
    `lambda` and `phi` follows `summary()["effects"]`.
    """

    parameters: ThesisParameters
    posterior: dict[str, np.ndarray]
    diagnostics: dict[str, Any]
    checkpoint_time: pd.Timestamp
    checkpoint: ResidualState

    @property
    def converged(self) -> bool:
        return bool(self.diagnostics["converged"])

    @property
    def sites(self) -> Places:
        return self.parameters.sites

    def summary(self) -> dict[str, Any]:
        """Return the convergence diagnostics, the selected covariates and the hyperparameters' medians."""
        return dict(self.diagnostics)

    def update(self, history: History) -> ThesisAnalysis:
        """Filter the residual from the checkpoint to `history.issue_time`."""
        span = history.issue_time - self.checkpoint_time
        if span < history.step:
            raise ValueError(
                f"history.issue_time ({history.issue_time}) must be after the fit's checkpoint ({self.checkpoint_time})"
            )
        recent = history.select_window(history.issue_time, span).drop_empty_sites()
        parameters = self.parameters.add_sites(recent.sites)
        smoother = ResidualSmoother.from_history(parameters, recent, self._extend_checkpoint(parameters))
        previous_state = replace(smoother, residuals=smoother.residuals[:-1]).compute_final_state()
        last_step = replace(smoother, initial_state=previous_state, residuals=smoother.residuals[-1:])
        return ThesisAnalysis(parameters, last_step, history.issue_time, history.step)

    def hindcast(self, history: History, *, start: pd.Timestamp | None = None) -> ThesisAnalysis:
        """Smooth the residual over all of `history`."""
        history = history.drop_empty_sites()
        parameters = self.parameters.add_sites(history.sites)
        site_count = len(parameters.sites)
        if len(history.times) * site_count**2 > MAX_HINDCAST_SIZE:
            raise InputError(
                f"The thesis preset can smooth {MAX_HINDCAST_SIZE // site_count**2:,} hours at {site_count} monitors, "
                f'not {len(history.times):,}. Shorten [model] window, or use preset = "operational".'
            )
        smoother = ResidualSmoother.from_history(parameters, history)
        return ThesisAnalysis(parameters, smoother, history.issue_time, history.step)

    def terms(self, covariates: xr.DataArray) -> xr.DataArray:
        """Return the arguments of the curves: `covariates` with their means differenced."""
        return difference_ring_means(covariates)

    def shrinkage(self, model: str | None = None) -> xr.Dataset:
        """Return `lambda` and `phi` on (draw, covariate); 0 for a constant covariate. Only the first model is used."""
        indices = self.parameters.basis.covariate_indices
        expansion = np.eye(indices.max(initial=-1) + 1)[indices]
        draws = {
            name: (("draw", "covariate"), np.concatenate(self.posterior[name]) @ expansion)
            for name in ("lambda", "phi")
        }
        return xr.Dataset(draws, {"covariate": list(COVARIATE_NAMES[: expansion.shape[1]])})

    def effect(
        self, places: Places, covariate: str, values: np.ndarray, model: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and sd of a covariate's centered effect, at (point, place) log `values`.

        Both are zero for a ring covariate that the fit omits, because it was constant or was not requested.

        Raises
        ------
        InputError
            If `covariate` is not one of `COVARIATE_NAMES`.
        """
        if covariate not in COVARIATE_NAMES:
            raise InputError(f"covariate {covariate!r} is unknown; choose from {', '.join(COVARIATE_NAMES)}")
        basis = self.parameters.basis
        if covariate not in basis.names:
            return np.zeros(values.shape), np.zeros(values.shape)
        effect = basis.names.index(covariate)
        design = basis.compute_effect_design(effect, values.T)
        draws, kriging_variance = self.parameters.predict_regression(places, design, basis.get_columns(effect))
        return draws.mean(axis=2).T, np.sqrt(draws.var(axis=2) + kriging_variance).T

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fit as arrays named "group.field"."""
        names = (field.name for field in fields(self.parameters) if field.name not in ("basis", "sites"))
        groups: dict[str, dict[str, Any]] = {
            "parameters": {name: getattr(self.parameters, name) for name in names},
            "basis": asdict(self.parameters.basis),
            "sites": {"latitude": self.sites.latitude, "longitude": self.sites.longitude, "ids": self.sites.ids},
            "posterior": self.posterior,
            "checkpoint": asdict(self.checkpoint),
            "fit": {
                "version": FORMAT_VERSION,
                "diagnostics": json.dumps(self.diagnostics),
                "time": str(self.checkpoint_time),
            },
        }
        return {
            f"{group}.{name}": np.asarray(value) for group, values in groups.items() for name, value in values.items()
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Invert `to_arrays`."""

        def get_group(group: str) -> dict[str, Any]:
            values = {key.partition(".")[2]: value for key, value in arrays.items() if key.startswith(f"{group}.")}
            return {name: value if value.ndim else value.item() for name, value in values.items()}

        metadata = get_group("fit")
        version = metadata.get("version")
        if version != FORMAT_VERSION:
            raise InputError(
                f"This stored fit has format version {version}, not {FORMAT_VERSION}. Fit the model again."
            )
        basis = EffectBasis(**get_group("basis"))
        parameters = ThesisParameters(basis, Places(**get_group("sites")), **get_group("parameters"))
        diagnostics = json.loads(metadata["diagnostics"])
        checkpoint = ResidualState(**get_group("checkpoint"))
        return cls(parameters, get_group("posterior"), diagnostics, pd.Timestamp(metadata["time"]), checkpoint)

    def _extend_checkpoint(self, parameters: ThesisParameters) -> ResidualState:
        """Return the checkpoint, kriged to any sites that `parameters` adds."""
        if len(self.sites) == len(parameters.sites):
            return self.checkpoint
        indices = np.arange(len(self.sites))
        old_states = (FilterState(mean[None], self.checkpoint.covariance) for mean in self.checkpoint.means)
        states = [parameters.residual_model.transfer_state(state, indices, indices) for state in old_states]
        return ResidualState(np.concatenate([state.mean for state in states]), states[0].covariance)
