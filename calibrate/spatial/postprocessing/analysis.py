"""The published forecast: the mixture of the post-processed components of the operational model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.quantile_function import compute_hat_weights, compute_log_sd
from smokecal.calibrate.spatial.base import Analysis, build_prediction
from smokecal.calibrate.spatial.operational.analysis import ComponentPrediction, OperationalAnalysis
from smokecal.calibrate.spatial.postprocessing.features import (
    FeatureFunction,
    MonitorFeatures,
    build_features,
    compute_site_features,
    has_recent_readings,
    select_leads,
)
from smokecal.calibrate.spatial.postprocessing.migration import compute_version_1_features, merge_ensemble, pad_network
from smokecal.calibrate.spatial.postprocessing.network import SCORES, QuantileNetwork
from smokecal.configs.model import WeightsFile
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.executors import limit_blas_threads
lazy from smokecal.calibrate.mixture import compute_mixture_knots

LOCATION_CHUNK_SIZE = 4096  # with smaller chunks, threads mostly wait for the GIL
UNRESOLVED_RANGE_KM = 300  # one reading has almost no influence beyond this
UNRESOLVED_HOURS = 24  # an older unresolved reading no longer affects the forecast enough to need a separate scenario


class ReadingScenario(NamedTuple):
    """The analysis under one assumption about the unresolved readings."""

    analysis: OperationalAnalysis
    monitors: MonitorFeatures

    @classmethod
    def from_history(
        cls, analysis: OperationalAnalysis, history: History, compute_features: FeatureFunction = compute_site_features
    ) -> ReadingScenario:
        """Attach the monitor features of `history` to the `analysis` of that history."""
        present = analysis.predict_components(history.sites, history.times[-1:])
        log_mean, effect = ((present.weight * values).sum(axis=0)[0] for values in (present.mean, present.effect))
        return cls(analysis, MonitorFeatures.from_history(history, log_mean, effect, compute_features))


class UnresolvedReadings(NamedTuple):
    """The monitors whose recent high readings quality control has neither confirmed nor rejected."""

    sites: Places
    probability: np.ndarray  # (site,) that its latest such reading is correct
    accepted: ReadingScenario  # in which they are all correct

    def compute_weight(self, locations: Places) -> np.ndarray:
        """Return the weight of `accepted` at each location: the nearest probabilities, fading out with distance."""
        distance_km = locations.approximate_distances(self.sites)
        weights = (distance_km + 1) ** -4
        fade = np.clip(2 - 2 * distance_km.min(axis=1) / UNRESOLVED_RANGE_KM, 0, 1)
        return fade * (weights @ self.probability.astype(np.float32)) / weights.sum(axis=1)


@dataclass(frozen=True)
class PostprocessedAnalysis(Analysis):
    """An operational analysis whose components are each transformed by the network, and then mixed."""

    network: QuantileNetwork
    scenario: ReadingScenario  # in which unresolved readings are wrong
    unresolved: UnresolvedReadings | None

    @classmethod
    def from_history(
        cls, update: Callable[[History], OperationalAnalysis], history: History, weights_file: WeightsFile
    ) -> Self | OperationalAnalysis:
        """Return `update(history)`, post-processed unless it has no hourly reading in the last week."""
        network, compute_features = _load_network(weights_file)
        values = history.get_values("unresolved")[-UNRESOLVED_HOURS:]
        is_unresolved = np.isfinite(values)

        def replace_unresolved(replacement: np.ndarray | float) -> History:
            observed = history.observed.copy()
            observed[-len(values) :] = np.where(is_unresolved, replacement, observed[-len(values) :])
            return history.assign_values(log_pm25=observed)

        rejected = replace_unresolved(np.nan) if is_unresolved.any() else history
        if history.step != HOUR or not has_recent_readings(rejected):
            return update(history)
        unresolved = None
        if len(indices := np.flatnonzero(is_unresolved.any(axis=0))):
            accepted = replace_unresolved(values)
            latest_rows = -1 - is_unresolved[::-1, indices].argmax(axis=0)
            probability = history.get_values("unresolved_probability")[latest_rows, indices]
            scenario = ReadingScenario.from_history(update(accepted), accepted, compute_features)
            unresolved = UnresolvedReadings(history.sites.positions.select(indices), probability, scenario)
        return cls(network, ReadingScenario.from_history(update(rejected), rejected, compute_features), unresolved)

    @limit_blas_threads()
    def predict(self, places: Places, times: pd.DatetimeIndex, *, by_model: bool = False) -> xr.Dataset:
        knots, components, interpolation = self._predict_knots(places, times, with_reading=True)
        latent, reading = (_label_knots(interpolation @ array, times) for array in knots)
        background = interpolation @ components.background
        effects = interpolation @ (components.weight * components.effect)
        terms = self.scenario.analysis.label_terms(background, effects, times, by_model)
        return build_prediction(latent, reading, **terms)

    @limit_blas_threads()
    def predict_distribution(self, places: Places, times: pd.DatetimeIndex) -> Predictive:
        knots, _, interpolation = self._predict_knots(places, times)
        return _label_knots(interpolation @ knots[0], times)

    @limit_blas_threads()
    def ranks(self, places: Places, times: pd.DatetimeIndex, count: int, *, joint: bool = True) -> xr.DataArray:
        """Return ranks in which the variance that post-processing and mixing add is constant along a path.

        That variance represents discrete events, such as the arrival of a plume, which affect many hours.
        """
        knots, components, interpolation = self._predict_knots(places, times)
        normal_variance = (components.weight * components.variance).sum(axis=0)
        fraction = interpolation @ np.maximum(1 - normal_variance / np.square(compute_log_sd(SCORES, knots[0])), 0)
        residual = components.residual._replace(variance=interpolation @ components.residual.variance)
        return self.scenario.analysis.simulate_ranks(
            places, times, count, components.site_parameters, residual, joint=joint, persistent_fraction=fraction
        )

    def _predict_knots(
        self, locations: Places, times: pd.DatetimeIndex, *, with_reading: bool = False
    ) -> tuple[np.ndarray, ComponentPrediction, np.ndarray]:
        """Return (target, knot, lead, location) quantiles and the components, at the leads of `select_leads`.

        The targets are the air and, if `with_reading` is true, a reading. The third result holds the (time, lead)
        weights that interpolate to `times`.
        """
        issue_time = self.scenario.analysis.issue_time
        if times[0] < issue_time:
            raise ValueError(f"times[0]={times[0]} is before the first step of this analysis; use `hindcast` instead")
        requested_leads = (times.to_numpy() - issue_time.to_datetime64()) // np.timedelta64(1, "h")
        leads = select_leads(requested_leads[-1])
        knots, components = self._postprocess(self.scenario, locations, leads, with_reading)
        if self.unresolved is not None:
            weight = self.unresolved.compute_weight(locations)
            if len(indices := np.flatnonzero(weight)):
                nearby = locations.select(indices)
                accepted, _ = self._postprocess(self.unresolved.accepted, nearby, leads, with_reading)
                weights = np.stack([1 - weight[indices], weight[indices]])[:, None]
                knots[..., indices] = _mix_knots(np.stack([knots[..., indices], accepted]), weights)
        return knots, components, compute_hat_weights(leads, requested_leads.astype(np.float32))

    def _postprocess(
        self, scenario: ReadingScenario, locations: Places, leads: np.ndarray, with_reading: bool
    ) -> tuple[np.ndarray, ComponentPrediction]:
        """Return the mixture's quantiles and the normal components at `leads`."""
        times = scenario.analysis.issue_time.to_datetime64() + leads * np.timedelta64(1, "h")
        components = scenario.analysis.predict_components(locations, pd.DatetimeIndex(times), with_signals=True)
        neighbors = scenario.monitors.interpolate(locations)
        kinds = [curves.kind for curves in scenario.analysis.parameters.models]
        knots = np.empty((1 + with_reading, len(SCORES), len(leads), len(locations)), np.float32)
        for chunk in _iterate_chunks(len(locations)):
            weights = components.weight[:, :, chunk]
            active = np.flatnonzero(weights.any(axis=(1, 2)))
            component_knots = []
            for component in active.tolist():
                features = build_features(components, component, kinds, neighbors, locations, times, chunk)
                noise_variance = components.noise_variance[component, :, chunk]
                removed_variances = (noise_variance, 0.0) if with_reading else (noise_variance,)
                component_knots.append(self.network.predict_knots(features, leads, removed_variances))
            knots[..., chunk] = _mix_knots(np.array(component_knots), weights[active])
        return knots, components


def _mix_knots(components: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mixture of (component, target, knot, lead, location) quantiles."""
    if len(components) == 1:
        return components[0]
    return compute_mixture_knots(SCORES, components.swapaxes(1, 2), weights[:, None]).swapaxes(0, 1)


def _label_knots(knots: np.ndarray, times: pd.DatetimeIndex) -> Predictive:
    return Predictive(xr.DataArray(knots, {KNOT: SCORES, "time": times}, (KNOT, "time", "place")))


def _iterate_chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + LOCATION_CHUNK_SIZE) for start in range(0, count, LOCATION_CHUNK_SIZE))


@lru_cache(maxsize=4)
def _load_network(weights_file: WeightsFile) -> tuple[QuantileNetwork, FeatureFunction]:
    """Return the network in a file, and the function that computes the monitor features that it was trained on."""
    version, arrays = weights_file.read()
    if version == 1:
        return pad_network(merge_ensemble(arrays)), compute_version_1_features
    return pad_network(QuantileNetwork.from_arrays(arrays)), compute_site_features
