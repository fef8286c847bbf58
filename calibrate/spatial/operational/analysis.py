"""Assimilation of readings into the residual fields, and prediction of each component at any location."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import DTypeLike

from smokecal.calibrate.data import Places, to_seconds
from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.gaussian_process.lattice import Lattice
from smokecal.calibrate.gaussian_process.state_space import (
    FieldKriging,
    FilterState,
    FilterStep,
    StateSpaceModel,
    compute_forecast_variance,
    simulate_ranks,
)
from smokecal.calibrate.spatial.base import PATH_DIMS, Analysis, build_prediction, label_effects, label_time_and_place
from smokecal.calibrate.spatial.operational.forecast_effect import EffectCurves, ModelEffects, compute_model_effects
from smokecal.calibrate.spatial.operational.model_weights import compute_weights
from smokecal.calibrate.spatial.operational.residual_fields import (
    FAST_LOCAL,
    FAST_REGIONAL,
    SLOW_REGIONAL,
    Patch,
    ResidualFields,
    compute_blend_weights,
)
from smokecal.calibrate.spatial.operational.site_parameters import SiteParameterInterpolator, SiteParameters
from smokecal.configs.hyperparameters import Hyperparameters
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.executors import limit_blas_threads

MAX_CACHED_LOCATIONS = 200  # the kriging weights of a set up to this size are cached, as it is often requested again
# Readings older than this many steps inform only the slow fields, so an update reads every third of them.
RECENT_STEP_COUNT = 30
OLD_READING_STRIDE = 3


@dataclass(frozen=True)
class GlobalParameters:
    """The parameters that all locations share."""

    priors: Hyperparameters
    step: pd.Timedelta
    models: tuple[EffectCurves, ...]
    fields: ResidualFields

    @property
    def step_seconds(self) -> int:
        return int(self.step.total_seconds())

    def compute_effects(
        self,
        locations: Places,
        site_parameters: SiteParameters,
        times: pd.DatetimeIndex,
        issue_time: pd.Timestamp,
        *,
        with_signals: bool = False,
    ) -> ModelEffects:
        """Return the effect of each forecast model at `times`, from the runs available at `issue_time`."""
        return compute_model_effects(
            self.priors.smoothing,
            self.models,
            locations,
            site_parameters,
            to_seconds(times),
            int(issue_time.timestamp()),
            self.step_seconds,
            with_signals=with_signals,
        )


class ObservationResiduals(NamedTuple):
    """The input of the filter, as arrays on (time, site)."""

    values: np.ndarray  # readings minus the background and the weighted mean effect; NaN for a gap
    noise_variance: np.ndarray
    is_censored: np.ndarray
    component_offsets: np.ndarray  # (time, site, component): add to `values` for the residual of each component

    def select(self, indices: np.ndarray) -> ObservationResiduals:
        """Return the sites at `indices`."""
        return ObservationResiduals(*(array[:, indices] for array in self))

    def select_rows(self, rows: slice) -> ObservationResiduals:
        """Return the time steps `rows`."""
        return ObservationResiduals(*(array[rows] for array in self))


class PatchState(NamedTuple):
    """The state of one patch at one time step."""

    fields: FilterState
    component_offsets: np.ndarray  # (field, site, component): add to `fields.mean` for the mean of each component
    squared_innovations: np.ndarray  # (site,) exponentially weighted sums of squared standardized innovations
    innovation_counts: np.ndarray  # (site,) the sums of those weights


class ResidualEstimate(NamedTuple):
    """The sum of the residual fields, as arrays that end in (time, location)."""

    mean: np.ndarray  # by component
    variance: np.ndarray  # including `level_variance`
    level_variance: np.ndarray  # the kriging variance of the background level
    log_innovation_ratio: np.ndarray  # of the recent squared innovations nearby to their expected value


class ComponentPrediction(NamedTuple):
    """The normal prediction of each component, as arrays on (component, time, location) unless stated otherwise."""

    background: np.ndarray  # (time, location)
    weight: np.ndarray
    effect: np.ndarray
    mean: np.ndarray
    variance: np.ndarray  # of the concentration in the air
    noise_variance: np.ndarray  # that a reading adds
    forecasts: ModelEffects  # by model, so without the last component
    site_parameters: SiteParameters
    residual: ResidualEstimate


class _PatchKriging(NamedTuple):
    """The kriged parameters and the kriging weights from one patch to one set of locations."""

    site_parameters: SiteParameters
    level_variance: np.ndarray  # (location,)
    field_variances: np.ndarray  # (field, location)
    fields: FieldKriging
    innovation_weights: np.ndarray  # (location, site)


@dataclass(frozen=True)
class PatchModel:
    """The residual fields at the sites of one patch."""

    parameters: GlobalParameters
    sites: Places
    site_parameters: SiteParameters
    # False for a sensor. Sensors share errors, so their innovations do not measure the air's variance.
    is_monitor: np.ndarray
    _kriging_cache: dict[bytes, _PatchKriging] = field(default_factory=dict)

    @cached_property
    def distance_km(self) -> np.ndarray:
        return self.sites.compute_distances(self.sites)

    @cached_property
    def state_space(self) -> StateSpaceModel:
        variance_ratio = self.site_parameters.variance_ratio
        return self.parameters.fields.build_state_space(self.distance_km, variance_ratio, self.parameters.step)

    def filter(self, residuals: ObservationResiduals, issue_time: pd.Timestamp) -> PatchState:
        """Return the state at the last row of `residuals`, which is at `issue_time`."""
        # The old rows are at fixed times of day, so that consecutive issues read the same ones.
        step_number = int(issue_time.timestamp()) // self.parameters.step_seconds
        recent_count = RECENT_STEP_COUNT + step_number % OLD_READING_STRIDE
        old_count = max(len(residuals.values) - recent_count, 0)
        old_rows = slice((old_count - 1) % OLD_READING_STRIDE, old_count, OLD_READING_STRIDE)
        state = self._get_initial_state(residuals, np.float32)
        for rows in (old_rows, slice(old_count, None, 1)):
            for _, next_state in self._iterate_steps(state, residuals.select_rows(rows), stride=rows.step):
                state = next_state
        return state

    def smooth(self, residuals: ObservationResiduals, state_count: int) -> list[PatchState]:
        """Return the states at the last `state_count` rows given all the rows, for the components' weighted mean."""
        residuals = residuals._replace(component_offsets=np.zeros_like(residuals.component_offsets))
        results = deque(self._iterate_steps(self._get_initial_state(residuals, float), residuals), state_count)
        smoothed = self.state_space.smooth([step for step, _ in results])
        return [
            state._replace(fields=FilterState(mean, covariance.astype(np.float32)))
            for (_, state), (mean, covariance) in zip(results, smoothed, strict=True)
        ]

    def _get_initial_state(self, residuals: ObservationResiduals, dtype: DTypeLike) -> PatchState:
        fields = self.state_space.get_stationary_state(dtype)
        offsets = np.zeros((*fields.mean.shape, residuals.component_offsets.shape[2]))
        return PatchState(fields, offsets, np.zeros(len(self.sites)), np.zeros(len(self.sites)))

    def _iterate_steps(
        self, state: PatchState, residuals: ObservationResiduals, stride: int = 1
    ) -> Iterator[tuple[FilterStep, PatchState]]:
        """Yield the filter's step and the patch's state at each row of `residuals`, which are `stride` steps apart."""
        priors = self.parameters.priors.variance
        decay = np.exp(-stride * (self.parameters.step / HOUR) / priors.innovation_hours)
        model = replace(self.state_space, rho=self.state_space.rho**stride)
        fields, offsets, squares, counts = state
        has_offsets = offsets.any() or residuals.component_offsets.any()
        steps = model.filter(
            fields, residuals.values, residuals.noise_variance, self._compute_outlier_variance, residuals.is_censored
        )
        for step, step_offsets in zip(steps, residuals.component_offsets, strict=True):
            if has_offsets:
                offsets = model.apply_gain(step, offsets, step_offsets)[0]
            squares = decay * squares
            counts = decay * counts
            weights = stride * self.is_monitor[step.observed_indices]
            squares[step.observed_indices] += weights * np.minimum(step.innovations**2, priors.max_squared_innovation)
            counts[step.observed_indices] += weights
            yield step, PatchState(step.state, offsets, squares, counts)

    def estimate(
        self, locations: Places, states: Sequence[PatchState], leads: np.ndarray
    ) -> tuple[SiteParameters, ResidualEstimate]:
        """Krige to `locations`. A negative lead uses the state of that time step, and any other the last state."""
        kriging = self._get_kriging(locations)
        rho = self.state_space.rho
        prior_count = self.parameters.priors.variance.innovation_prior_count
        mean = np.empty((states[-1].component_offsets.shape[2], len(leads), len(locations)), np.float32)
        variance, log_ratio = np.empty((2, len(leads), len(locations)), np.float32)
        origins = np.minimum(leads, 0)
        unique_origins = np.unique(origins)
        field_means = self._krige_means(kriging.fields, [states[origin - 1] for origin in unique_origins])
        for origin, field_mean in zip(unique_origins, field_means, strict=True):
            rows = origins == origin
            state = states[origin - 1]
            steps_ahead = leads[rows] - origin
            mean[:, rows] = (rho ** steps_ahead[:, None]).astype(field_mean.dtype) @ field_mean
            error_covariance = kriging.fields.compute_covariance(state.fields)
            variance[rows] = compute_forecast_variance(rho, kriging.field_variances, error_covariance, steps_ahead)
            sums = np.array([state.squared_innovations, state.innovation_counts], kriging.innovation_weights.dtype)
            squares, counts = sums @ kriging.innovation_weights.T
            log_ratio[rows] = np.log((squares + prior_count) / (counts + prior_count))
        level_variance = kriging.level_variance[None].astype(np.float32)
        estimate = ResidualEstimate(mean, np.maximum(variance, 1e-6) + level_variance, level_variance, log_ratio)
        return kriging.site_parameters, estimate

    def _get_kriging(self, locations: Places) -> _PatchKriging:
        if len(locations) > MAX_CACHED_LOCATIONS:
            return self._build_kriging(locations.approximate_distances(self.sites))
        key = locations.latitude.tobytes() + locations.longitude.tobytes()
        if (kriging := self._kriging_cache.get(key)) is None:
            kriging = self._build_kriging(locations.compute_distances(self.sites))
            self._kriging_cache.clear()
            self._kriging_cache[key] = kriging
        return kriging

    def _build_kriging(self, distance_km: np.ndarray) -> _PatchKriging:
        fields = self.parameters.fields
        site_parameters, level_variance = self._interpolator.interpolate(distance_km)
        ratio = site_parameters.variance_ratio
        variances = fields.compute_variances(ratio)
        cross_covariance = fields.compute_covariances(distance_km, ratio, self.site_parameters.variance_ratio)
        innovation_weights = np.exp(-distance_km / self.parameters.priors.variance.innovation_km)
        field_kriging = self.state_space.build_kriging(cross_covariance, variances)
        return _PatchKriging(site_parameters, level_variance, variances, field_kriging, innovation_weights)

    def _krige_means(self, kriging: FieldKriging, states: Sequence[PatchState]) -> np.ndarray:
        """Return (state, component, field, location) means, with the clipped local anomaly interpolated regionally.

        That changes nothing at a monitor, where the weights of every field select that monitor alone.
        """
        by_state = [state.fields.mean[:, :, None] + state.component_offsets for state in states]
        site_means = np.concatenate(by_state, axis=2, dtype=kriging.weights.dtype)
        anomaly = self.parameters.fields.clip_local_anomaly(site_means)
        site_means[FAST_LOCAL] -= anomaly
        means = site_means.mT @ kriging.weights.mT
        means[FAST_LOCAL] += anomaly.T @ kriging.weights[FAST_REGIONAL].T
        return means.swapaxes(0, 1).reshape(len(states), by_state[0].shape[2], len(means), means.shape[2])

    def _compute_outlier_variance(
        self, indices: np.ndarray, innovations: np.ndarray, precision: np.ndarray
    ) -> np.ndarray:
        return self.parameters.fields.compute_outlier_variance(innovations, precision) * self.is_monitor[indices]

    @cached_property
    def _interpolator(self) -> SiteParameterInterpolator:
        return SiteParameterInterpolator(
            self.parameters.priors.background.level, self.site_parameters, self.distance_km
        )


@dataclass(frozen=True)
class OperationalAnalysis(Analysis):
    """The model before post-processing. `predict` returns the normal with the mean and variance of the mixture."""

    parameters: GlobalParameters
    sites: Places
    patches: list[Patch]
    patch_models: list[PatchModel]
    states: list[list[PatchState]]  # by patch, for the consecutive time steps that end at the issue time
    issue_time: pd.Timestamp
    seed: int
    is_hindcast: bool  # the smoother estimates only the weighted mean of the components

    @limit_blas_threads()
    def predict(self, places: Places, times: pd.DatetimeIndex, *, by_model: bool = False) -> xr.Dataset:
        components = self.predict_components(places, times)
        mean = (components.weight * components.mean).sum(axis=0)
        variance = (components.weight * (components.variance + np.square(components.mean - mean))).sum(axis=0)
        noise_variance = (components.weight * components.noise_variance).sum(axis=0)
        latent = Predictive.normal(label_time_and_place(mean, times), np.sqrt(variance))
        reading = Predictive.normal(label_time_and_place(mean, times), np.sqrt(variance + noise_variance))
        terms = self.label_terms(components.background, components.weight * components.effect, times, by_model)
        return build_prediction(latent, reading, **terms)

    def ranks(self, places: Places, times: pd.DatetimeIndex, count: int, *, joint: bool = True) -> xr.DataArray:
        estimate = self._estimate_residual(places.positions, self._get_leads(times))
        return self.simulate_ranks(places, times, count, *estimate, joint=joint)

    def predict_components(
        self, locations: Places, times: pd.DatetimeIndex, *, with_signals: bool = False
    ) -> ComponentPrediction:
        """Return the normal prediction and the weight of each component.

        variance = residual variance * exp(constant + smoke * clip(mean - background) + innovations * log ratio)
        """
        priors = self.parameters.priors
        site_parameters, residual = self._estimate_residual(locations.positions, self._get_leads(times))
        forecasts = self.parameters.compute_effects(
            locations, site_parameters, times, self.issue_time, with_signals=with_signals
        )
        weight = compute_weights(priors.weights, site_parameters.skill, forecasts.coverage, forecasts.age_hours)
        effect = np.concatenate([forecasts.effect, np.zeros_like(weight[:1])])
        smoke = residual.mean + ((weight * effect).sum(axis=0) if self.is_hindcast else effect)
        background = site_parameters.compute_background(to_seconds(times))
        mean = background + smoke
        coefficients = priors.variance.coefficients
        log_multiplier = coefficients.smoke * np.clip(smoke, 0, priors.variance.max_smoke)
        log_multiplier += coefficients.constant + coefficients.innovations * residual.log_innovation_ratio
        variance = residual.variance * np.exp(log_multiplier)
        noise_variance = self.parameters.fields.compute_noise_variance(site_parameters, mean)
        return ComponentPrediction(
            background, weight, effect, mean, variance, noise_variance, forecasts, site_parameters, residual
        )

    def label_terms(
        self, background: np.ndarray, weighted_effects: np.ndarray, times: pd.DatetimeIndex, by_model: bool
    ) -> dict[str, xr.DataArray]:
        """Return the variables `background`, `effect` and, if `by_model`, `model_effect` of `Analysis.predict`.

        `weighted_effects` holds each component's effect times its weight, on (component, time, location).
        """
        names = [curves.name for curves in self.parameters.models]
        effects = label_effects(weighted_effects[:-1], names, times, by_model)
        return {"background": label_time_and_place(background, times)} | effects

    @limit_blas_threads()
    def simulate_ranks(
        self,
        locations: Places,
        times: pd.DatetimeIndex,
        count: int,
        site_parameters: SiteParameters,
        residual: ResidualEstimate,
        *,
        joint: bool,
        persistent_fraction: np.ndarray | float = 0,
    ) -> xr.DataArray:
        """Return `Analysis.ranks`, with a further (time, location) `persistent_fraction` of variance constant in time.

        The error of the present state is also constant in time. Both are correlated like the fast regional field.
        """
        fields = self.parameters.fields
        leads = self._get_leads(times)
        rho = fields.compute_rho(self.parameters.step)
        variances = fields.compute_variances(site_parameters.variance_ratio)
        if leads[0] >= 0:
            process_variances = (1 - rho[:, None] ** (2 * leads))[:, :, None] * variances[:, None]
            fractions = process_variances / np.maximum(residual.variance, process_variances.sum(axis=0))
        else:
            variances[SLOW_REGIONAL] = 0  # the smoother determines this field almost exactly
            fractions = (variances / variances.sum(axis=0))[:, None] * (1 - residual.level_variance / residual.variance)
        fractions *= 1 - persistent_fraction
        fractions = np.concatenate([fractions, np.maximum(1 - fractions.sum(axis=0, keepdims=True), 0)])
        correlations = fields.compute_correlations(
            locations.compute_distances(locations) if joint else np.zeros((1, 1))
        )
        correlations = np.concatenate([correlations, correlations[[FAST_REGIONAL]]])
        seed = self.seed, int(self.issue_time.timestamp()) % 2**32
        ranks = simulate_ranks(seed, count, fractions, np.append(rho, 1), correlations, leads)
        return xr.DataArray(ranks, {"time": times}, PATH_DIMS)

    def _get_leads(self, times: pd.DatetimeIndex) -> np.ndarray:
        leads = (to_seconds(times) - int(self.issue_time.timestamp())) // self.parameters.step_seconds
        if leads[0] <= -len(self.states[0]):
            raise ValueError(f"times[0]={times[0]} is before the first step of this analysis; use `hindcast` instead")
        return leads

    def _estimate_residual(self, locations: Places, leads: np.ndarray) -> tuple[SiteParameters, ResidualEstimate]:
        """Return the kriged parameters and residual at `locations`, in float32."""
        if lattice := Lattice.from_locations(locations, self.sites):
            arrays = lattice.interpolate(self._blend_patches(lattice.nodes, leads))
        else:
            arrays = self._blend_patches(locations, leads)
        split = len(SiteParameters._fields)
        return SiteParameters(*arrays[:split]), ResidualEstimate(*arrays[split:])

    def _blend_patches(self, locations: Places, leads: np.ndarray) -> list[np.ndarray]:
        """Return the weighted means over the patches of the arrays of `PatchModel.estimate`."""
        blend_weights = compute_blend_weights(
            locations, self.sites, self.patches, self.parameters.priors.patches.blend_km
        )
        totals: list[np.ndarray] = []
        for model, states, weights in zip(self.patch_models, self.states, blend_weights, strict=True):
            if not len(indices := np.flatnonzero(weights)) and len(locations):
                continue
            site_parameters, residual = model.estimate(locations.select(indices), states, leads)
            arrays = (*site_parameters, *residual)
            totals = totals or [np.zeros((*array.shape[:-1], len(locations)), np.float32) for array in arrays]
            columns = slice(None) if len(indices) == len(locations) else indices
            for total, array in zip(totals, arrays, strict=True):
                total[..., columns] += weights[indices].astype(np.float32) * array
        return totals
