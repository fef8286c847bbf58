"""Fitting of the operational model in stages, its storage, and its update with new readings."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from smokecal.calibrate.data import History, Places, to_seconds
from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK, REVISION_WINDOW
from smokecal.calibrate.spatial.operational.analysis import (
    GlobalParameters,
    ObservationResiduals,
    OperationalAnalysis,
    PatchModel,
    PatchState,
)
from smokecal.calibrate.spatial.operational.effect_regression import sample_effect
from smokecal.calibrate.spatial.operational.forecast_effect import SPANS, EffectCurves, ModelEffects, TermSet
from smokecal.calibrate.spatial.operational.model_weights import (
    TYPICAL_AGE_HOURS,
    combine_effects,
    compute_conditional_errors,
    compute_skill,
    compute_weights,
    verify_recent,
    verify_window,
)
from smokecal.calibrate.spatial.operational.residual_fields import (
    Patch,
    Periodogram,
    ResidualFields,
    ResidualParameters,
    build_patches,
    fit_residual_fields,
    split_disjoint_groups,
)
from smokecal.calibrate.spatial.operational.site_parameters import (
    SiteParameters,
    fit_cycle,
    fit_level,
    interpolate_site_parameters,
)
from smokecal.configs.hyperparameters import Hyperparameters
from smokecal.configs.model import ModelSettings
from smokecal.configs.timestamps import HOUR
from smokecal.ingest.common.executors import run_in_threads

FORMAT_VERSION = 3
MIN_FILTER_STEPS = 30  # for time steps so long that `REVISION_WINDOW` holds fewer
SUMMARY_LEAD_HOURS = (0, 24, 48)


class _Network(NamedTuple):
    """The sites of one analysis: those of the fit, then any new monitors, then the sensors."""

    sources: list[History]  # the readings of the monitors, then those of any sensors
    sites: Places
    monitor_count: int
    site_parameters: SiteParameters

    def assign_skill(self, skill: np.ndarray) -> Self:
        """Return a copy whose sites have the (model, statistic, site) `skill`."""
        return self._replace(site_parameters=self.site_parameters._replace(skill=skill))


class _Anomalies(NamedTuple):
    """Departures from the background at the sites of one source."""

    observed: np.ndarray  # (time, site)
    forecast: ModelEffects


@dataclass(frozen=True)
class OperationalFit:
    """The fitted parameters. A fit holds no filter state, so it is a function of its window alone."""

    parameters: GlobalParameters
    sites: Places  # with ids, without runs
    site_parameters: SiteParameters
    window_moments: np.ndarray  # the result of `verify_window`
    issue_time: pd.Timestamp
    seed: int
    diagnostics: dict[str, Any]

    @classmethod
    def from_history(cls, history: History, settings: ModelSettings) -> Self:
        """Fit the forecast effects, then the background, then the residual fields, to all of `history`."""
        priors = settings.hyperparameters
        history = _trim_to_first_reading(history.drop_empty_sites())
        sites = history.sites
        distance_km = sites.compute_distances(sites)
        parameters, site_parameters, effects, model_diagnostics = _fit_effects(
            priors, history, distance_km, settings.seed
        )

        # The weights need a background and the background needs the weighted effect, so the first pass weights equally.
        effect = effects.effect.sum(axis=0) / np.maximum((effects.effect != 0).sum(axis=0, dtype=np.float32), 1)
        for _ in range(2):
            level = fit_level(priors.background, history.observed - effect, history.steps_per_day, distance_km)
            cycle = fit_cycle(priors.background, history.observed - effect, history, distance_km)
            site_parameters = site_parameters._replace(level=level, cycle=cycle)
            window_moments = verify_window(priors.weights, parameters.models, history, site_parameters)
            skill = compute_skill(priors.weights, sites, window_moments, np.zeros_like(window_moments[:, :, 0]))
            previous_effect = effect
            effect = combine_effects(priors.weights, skill, effects)
            if np.array_equal(effect, previous_effect):  # as with one model, unless it is far worse than none
                break

        residuals = history.observed - site_parameters.compute_background(to_seconds(history.times)) - effect
        periodograms = [
            Periodogram.from_residuals(residuals[:, group], group, distance_km[np.ix_(group, group)], history.step)
            for group in split_disjoint_groups(sites, priors.patches)
        ]
        fields, ratios = fit_residual_fields(priors.residuals, list(filter(None, periodograms)), len(sites))
        variance_ratio = priors.residuals.site_ratio_shrinkage * ratios[0]
        return cls(
            parameters=replace(parameters, fields=fields.inflate_slow_field()),
            sites=sites.positions,
            site_parameters=site_parameters._replace(variance_ratio=variance_ratio, noise_ratio=ratios[1]),
            window_moments=window_moments,
            issue_time=history.issue_time,
            seed=settings.seed,
            diagnostics=_summarize_fit(priors, history, skill, model_diagnostics),
        )

    @property
    def converged(self) -> bool:
        return self.diagnostics["converged"]

    def summary(self) -> dict[str, Any]:
        return dict(self.diagnostics)

    def update(self, history: History) -> OperationalAnalysis:
        """Weight the models by their errors up to `history.issue_time`, and filter the recent readings."""
        if history.issue_time < self.issue_time:
            raise ValueError(f"issue_time={history.issue_time} is before that of the fit, {self.issue_time}")
        step_count = max(REVISION_WINDOW // history.step, MIN_FILTER_STEPS)
        history = history.select_window(history.issue_time, step_count * history.step + FORECAST_LOOKBACK)
        network = self._build_network(history, step_count)
        monitors = network.sources[0]
        indices = network.sites.get_indices(monitors.sites)
        monitor_parameters = network.site_parameters.select(indices)
        weight_priors = self.parameters.priors.weights
        recent_moments = np.zeros((*self.window_moments.shape[:2], network.monitor_count))
        recent_moments[:, :, indices] = verify_recent(
            weight_priors, self.parameters.models, monitors, monitor_parameters
        )
        anomalies = self._compute_anomalies(network, step_count, with_signals=True)
        skill = compute_skill(weight_priors, network.sites, self.window_moments, recent_moments)
        errors = compute_conditional_errors(
            weight_priors, network.sites, monitors.sites, *anomalies[0], history.step / HOUR
        )
        network = network.assign_skill(np.concatenate([skill, errors], axis=1))
        residuals = self._compute_residuals(network, anomalies)
        patches, models = self._build_patch_models(network)
        states = _map_patches(lambda model, part: [model.filter(part, history.issue_time)], patches, models, residuals)
        return OperationalAnalysis(
            self.parameters, network.sites, patches, models, states, history.issue_time, self.seed, is_hindcast=False
        )

    def hindcast(self, history: History, *, start: pd.Timestamp | None = None) -> OperationalAnalysis:
        """Weight the models by their errors in the fit's window, and smooth the readings."""
        first_row = 0 if start is None else int(history.times[:-1].searchsorted(start))
        step_count = len(history.times)
        network = self._build_network(history, step_count)
        recent_moments = np.zeros_like(self.window_moments[:, :, 0])
        network = network.assign_skill(
            compute_skill(self.parameters.priors.weights, network.sites, self.window_moments, recent_moments)
        )
        residuals = self._compute_residuals(network, self._compute_anomalies(network, step_count, with_signals=False))
        patches, models = self._build_patch_models(network)
        states = _map_patches(
            lambda model, part: model.smooth(part, step_count - first_row), patches, models, residuals
        )
        return OperationalAnalysis(
            self.parameters, network.sites, patches, models, states, history.issue_time, self.seed, is_hindcast=True
        )

    def terms(self, covariates: xr.DataArray) -> xr.DataArray:
        """Return those of `covariates` that have a curve."""
        terms = TermSet.from_covariates(covariates.indexes["covariate"])
        return covariates.sel(covariate=list(terms.names)).transpose(..., "covariate")

    def shrinkage(self, model: str | None = None) -> xr.Dataset:
        """Return draws of each covariate's variance `lambda`, summed over the spans, and its fraction `phi`."""
        curves = self.parameters.models[self._get_model_index(model)]
        variances = curves.variance_draws[:, 1:].reshape(len(curves.variance_draws), len(SPANS), -1).sum(axis=1)
        draws = xr.DataArray(variances, {"covariate": list(curves.terms.names)}, ("draw", "covariate"))
        return xr.Dataset({"lambda": draws, "phi": draws / draws.sum("covariate")})

    def effect(
        self, places: Places, covariate: str, values: np.ndarray, model: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of the effect of `covariate` if it stayed at `values` for days."""
        index = self._get_model_index(model)
        slope = self._interpolate_parameters(places).slope[index]
        return self.parameters.models[index].evaluate_term(covariate, values, slope)

    def to_arrays(self) -> dict[str, np.ndarray]:
        parameters = self.parameters
        header = {
            "version": FORMAT_VERSION,
            "issue_time": self.issue_time.isoformat(),
            "step": parameters.step.isoformat(),
            "hyperparameters": parameters.priors.model_dump(),
            "models": [[curves.name, curves.kind, curves.terms.names] for curves in parameters.models],
            "residuals": parameters.fields.parameters._asdict(),
            "seed": self.seed,
            "diagnostics": self.diagnostics,
        }
        arrays = self.site_parameters._asdict() | {
            "header": np.array(json.dumps(header)),
            "ids": np.asarray(self.sites.ids, str),
            "latitude": self.sites.latitude,
            "longitude": self.sites.longitude,
            "window_moments": self.window_moments,
        }
        for index, curves in enumerate(parameters.models):
            arrays["spline_table"] = curves.spline_table
            arrays[f"coefficient_draws_{index}"] = curves.coefficient_draws
            arrays[f"variance_draws_{index}"] = curves.variance_draws
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Restore a fit from the result of `to_arrays`."""
        header = json.loads(str(arrays["header"]))
        if header["version"] != FORMAT_VERSION:
            raise ValueError(f"The fit has format version {header['version']}, and only {FORMAT_VERSION} is supported")
        priors = Hyperparameters.model_validate(header["hyperparameters"])
        models = tuple(
            EffectCurves(
                name=name,
                kind=kind,
                terms=TermSet(tuple(term_names)),
                clean_air=priors.effect.clean_air,
                spline_table=arrays["spline_table"],
                coefficient_draws=arrays[f"coefficient_draws_{index}"],
                variance_draws=arrays[f"variance_draws_{index}"],
            )
            for index, (name, kind, term_names) in enumerate(header["models"])
        )
        fields = ResidualFields(priors.residuals, ResidualParameters(**header["residuals"]))
        return cls(
            parameters=GlobalParameters(priors, pd.Timedelta(header["step"]), models, fields),
            sites=Places(arrays["latitude"], arrays["longitude"], ids=arrays["ids"]),
            site_parameters=SiteParameters(*(arrays[name] for name in SiteParameters._fields)),
            window_moments=arrays["window_moments"],
            issue_time=pd.Timestamp(header["issue_time"]),
            seed=header["seed"],
            diagnostics=header["diagnostics"],
        )

    def _build_network(self, history: History, step_count: int) -> _Network:
        """Return the fitted sites, and the monitors and sensors that reported in the last `step_count` time steps."""
        sources = [_select_reporting_sites(history, step_count)]
        sites = _append_new_sites(self.sites, sources[0].sites)
        monitor_count = len(sites)
        if history.sensors is not None:
            sensors = history.sensors.select_window(history.issue_time, len(history.times) * history.step)
            sources.append(_select_reporting_sites(sensors, step_count))
            sites = _append_new_sites(sites, sources[-1].sites)
        return _Network(sources, sites, monitor_count, self._extend_parameters(sites))

    def _compute_anomalies(self, network: _Network, step_count: int, *, with_signals: bool) -> list[_Anomalies]:
        """Return the anomalies of each source in its last `step_count` time steps."""
        results = []
        for source in network.sources:
            times = source.times[-step_count:]
            parameters = network.site_parameters.select(network.sites.get_indices(source.sites))
            observed = source.observed[-step_count:] - parameters.compute_background(to_seconds(times))
            effects = self.parameters.compute_effects(
                source.sites, parameters, times, times[-1], with_signals=with_signals
            )
            results.append(_Anomalies(observed, effects))
        return results

    def _compute_residuals(self, network: _Network, anomalies: list[_Anomalies]) -> ObservationResiduals:
        """Return the input of the filter at all the sites of `network`."""
        step_count = len(anomalies[0].observed)
        shape = (step_count, len(network.sites))
        offsets = np.zeros((*shape, len(self.parameters.models) + 1), np.float32)
        residuals = ObservationResiduals(np.full(shape, np.nan), np.ones(shape), np.zeros(shape, bool), offsets)
        for source, (anomaly, effects) in zip(network.sources, anomalies, strict=True):
            indices = network.sites.get_indices(source.sites)
            parameters = network.site_parameters.select(indices)
            effect = combine_effects(self.parameters.priors.weights, parameters.skill, effects)
            known_variance = source.get_values("variance")[-step_count:]
            noise_variance = self.parameters.fields.compute_noise_variance(parameters, source.observed[-step_count:])
            residuals.values[:, indices] = anomaly - effect
            residuals.noise_variance[:, indices] = np.where(np.isnan(known_variance), noise_variance, known_variance)
            residuals.is_censored[:, indices] = source.get_values("lower_bound")[-step_count:] == 1
            residuals.component_offsets[:, indices] = np.dstack([*(effect - effects.effect), effect])
        return residuals

    def _build_patch_models(self, network: _Network) -> tuple[list[Patch], list[PatchModel]]:
        patches = build_patches(network.sites, self.parameters.priors.patches)
        models = [
            PatchModel(
                self.parameters,
                network.sites.select(patch.sites),
                network.site_parameters.select(patch.sites),
                is_monitor=patch.sites < network.monitor_count,
            )
            for patch in patches
        ]
        return patches, models

    def _extend_parameters(self, sites: Places) -> SiteParameters:
        """Return the parameters of `sites`, which start with the fitted sites. Those of the others are kriged."""
        new_sites = sites.select(slice(len(self.sites), None))
        if not len(new_sites):
            return self.site_parameters
        # The variance ratios describe individual instruments, so they are not interpolated.
        zeros = np.zeros(len(new_sites))
        kriged = self._interpolate_parameters(new_sites)._replace(variance_ratio=zeros, noise_ratio=zeros)
        return SiteParameters(
            *(np.concatenate(pair, axis=-1) for pair in zip(self.site_parameters, kriged, strict=True))
        )

    def _interpolate_parameters(self, locations: Places) -> SiteParameters:
        level_prior = self.parameters.priors.background.level
        return interpolate_site_parameters(level_prior, self.sites, self.site_parameters, locations)

    def _get_model_index(self, model: str | None) -> int:
        return 0 if model is None else [curves.name for curves in self.parameters.models].index(model)


def _map_patches(
    estimate: Callable[[PatchModel, ObservationResiduals], list[PatchState]],
    patches: list[Patch],
    models: list[PatchModel],
    residuals: ObservationResiduals,
) -> list[list[PatchState]]:
    """Return `estimate` of each patch's model and residuals, computed in threads."""
    pairs = zip(patches, models, strict=True)
    return run_in_threads(*(partial(estimate, model, residuals.select(patch.sites)) for patch, model in pairs))


def _fit_effects(
    priors: Hyperparameters, history: History, distance_km: np.ndarray, seed: int
) -> tuple[GlobalParameters, SiteParameters, ModelEffects, dict[str, dict[str, Any]]]:
    """Calibrate each forecast model alone. Return the parameters, the effects, and diagnostics by model."""
    sites = history.sites
    is_observed = np.isfinite(history.observed)
    site_parameters = SiteParameters.from_level(priors.background.level.mean, len(sites), len(sites.models))
    models = []
    usable_masks = []
    diagnostics = {}
    for index, (name, kind) in enumerate(sites.models.items()):
        is_usable = is_observed & np.isfinite(sites.get_forecast(history.times, history.issue_time, name).to_numpy())
        posterior = sample_effect(priors, history, name, is_usable, seed)
        site_parameters.slope[index] = posterior.slope
        models.append(posterior.curves)
        usable_masks.append(is_usable)
        coverage = round(float(is_usable.sum() / max(is_observed.sum(), 1)), 3)
        diagnostics[name] = posterior.diagnostics | {"kind": kind, "coverage": coverage}

    parameters = GlobalParameters(priors, history.step, tuple(models), ResidualFields.from_priors(priors.residuals))
    effects = parameters.compute_effects(sites, site_parameters, history.times, history.issue_time)
    for index, (curves, is_usable) in enumerate(zip(models, usable_masks, strict=True)):
        diagnostics[curves.name]["explained"] = _compute_explained_variance(
            history.observed, effects.effect[index], is_usable
        )
        if curves.kind == "total":
            # A total-PM2.5 forecast includes a background, which is subtracted from its effect.
            level = priors.background.level.mean
            values = np.where(is_usable, level + effects.effect[index], np.nan)
            site_parameters.offset[index] = level - fit_level(
                priors.background, values, history.steps_per_day, distance_km
            )
    if site_parameters.offset.any():
        effects = parameters.compute_effects(sites, site_parameters, history.times, history.issue_time)
    return parameters, site_parameters, effects, diagnostics


def _compute_explained_variance(observed: np.ndarray, effect: np.ndarray, is_usable: np.ndarray) -> float | None:
    """Return the fraction of the temporal variance of the usable readings that `effect` explains."""

    def sum_squared_deviations(values: np.ndarray) -> float:
        values = np.where(is_usable, values, 0)
        return (np.square(values).sum(axis=0) - values.sum(axis=0) ** 2 / np.maximum(is_usable.sum(axis=0), 1)).sum()

    total = sum_squared_deviations(observed)
    return round(float(1 - sum_squared_deviations(observed - effect) / total), 3) if total > 1e-6 else None


def _summarize_fit(
    priors: Hyperparameters, history: History, skill: np.ndarray, models: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Return `Fit.summary`. `r_hat` and `ess` are the worst among the models.

    A model's `share` is its mean weight over the sites, if every model has a recent run that covers that lead.
    """
    if not len(history.sites):
        skill = np.zeros((*skill.shape[:2], 1))
    age_hours = (TYPICAL_AGE_HOURS[0] + np.array(SUMMARY_LEAD_HOURS))[None, :, None]
    coverage = np.ones((len(models), len(SUMMARY_LEAD_HOURS), skill.shape[2]))
    shares = compute_weights(priors.weights, skill, coverage, age_hours).mean(axis=2)[:-1]
    sampled = [diagnostics for diagnostics in models.values() if diagnostics["r_hat"] is not None]
    return {
        "converged": all(diagnostics["converged"] for diagnostics in sampled),
        "r_hat": max((diagnostics["r_hat"] for diagnostics in sampled), default=None),
        "ess": min((diagnostics["ess"] for diagnostics in sampled), default=None),
        "selected": list(dict.fromkeys(name for diagnostics in sampled for name in diagnostics["selected"])),
        "sites": len(history.sites),
        "readings": int(np.isfinite(history.observed).sum()),
        "models": {
            name: {key: diagnostics[key] for key in ("kind", "coverage", "explained", "selected")}
            | {"share": dict(zip(map(str, SUMMARY_LEAD_HOURS), share.astype(float).round(3).tolist(), strict=True))}
            for (name, diagnostics), share in zip(models.items(), shares, strict=True)
        },
    }


def _trim_to_first_reading(history: History) -> History:
    first_row = np.argmax(np.isfinite(history.observed).any(axis=1)) if len(history.sites) else -1
    return replace(history, readings=history.readings.isel(time=slice(first_row, None)))


def _select_reporting_sites(history: History, step_count: int) -> History:
    return history.select(np.flatnonzero(np.isfinite(history.observed[-step_count:]).any(axis=0)))


def _append_new_sites(sites: Places, candidates: Places) -> Places:
    return sites.append_sites(candidates.positions.select(np.flatnonzero(sites.get_indices(candidates) < 0)))
