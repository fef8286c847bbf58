"""Fitting the thesis model: preparing the sampler's arrays, sampling, and summarizing the posterior."""

from dataclasses import replace
from typing import Any

import numpy as np

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.gaussian_process.kernels import SiteCorrelation
from smokecal.calibrate.mcmc.chains import Posterior
from smokecal.calibrate.mcmc.priors import Selection, compute_effect_products, draw_group_scale, select_effects
from smokecal.calibrate.spatial.base import REVISION_WINDOW
from smokecal.calibrate.spatial.thesis.fitted import EffectBasis, ResidualSmoother, ThesisFit, ThesisParameters
from smokecal.calibrate.spatial.thesis.priors import DIRICHLET_ALPHA, Hyperpriors
from smokecal.calibrate.spatial.thesis.residuals import ResidualProcess, initialize_residual_process
from smokecal.calibrate.spatial.thesis.sampler import ThesisSampler, sample_posterior
from smokecal.configs.errors import InputError
from smokecal.configs.model import ModelSettings, ThesisSettings
from smokecal.features.rings import difference_ring_means

MAX_SITES = 250
MAX_SITE_HOURS = 1_000_000
MIN_OBSERVED_STEPS = 24  # with fewer, the chains may converge, but only to the vague priors
PREDICTIVE_DRAW_COUNT = 100
GAP_KRIGING_ITERATIONS = 5


def fit_posterior(history: History, settings: ModelSettings) -> ThesisFit:
    """Sample the posterior, and filter the residual up to `REVISION_WINDOW` before the end of `history`."""
    history = history.drop_empty_sites()
    _check_size(history)
    history = order_sites_by_maximin(history)
    sampler, basis, level = build_sampler(history, settings.thesis)
    posterior = sample_posterior(sampler, settings.seed)
    sites = Places(history.sites.latitude, history.sites.longitude, ids=np.asarray(history.ids, str))
    parameters = _build_parameters(posterior, basis, sites, level, settings.seed)

    smoother = ResidualSmoother.from_history(parameters, history)
    final_count = max(len(history.times) - max(REVISION_WINDOW // history.step, 1), 0)
    checkpoint = replace(smoother, residuals=smoother.residuals[:final_count]).compute_final_state()
    checkpoint_time = history.times[final_count] - history.step
    diagnostics = _build_diagnostics(history, posterior, basis, _select_effects(sampler, posterior))
    hyperparameters = _collect_hyperparameters(posterior, settings.seed)
    return ThesisFit(parameters, hyperparameters, diagnostics, checkpoint_time, checkpoint)


def order_sites_by_maximin(history: History) -> History:
    """Order each site as far as possible from earlier ones, so the Cholesky factor's columns run coarse to fine."""
    distances = history.sites.compute_distances(history.sites)
    order = [int(distances.sum(axis=1).argmin())]
    while len(order) < len(distances):
        nearest_distances = distances[order].min(axis=0)
        nearest_distances[order] = -1
        order.append(int(nearest_distances.argmax()))
    return history.select(np.array(order))


def build_sampler(history: History, settings: ThesisSettings) -> tuple[ThesisSampler, EffectBasis, float]:
    """Return the sampler, the basis, and the mean subtracted from the readings. Every site must have a reading."""
    observed_steps = np.flatnonzero(np.isfinite(history.observed).any(axis=1))
    rows = slice(observed_steps[0], observed_steps[-1] + 1)
    covariates = difference_ring_means(history.sites.get_covariates(history.times[rows], history.issue_time))
    observed = history.observed[rows].astype(float)
    is_observed = np.isfinite(observed)
    basis = EffectBasis.from_covariates(covariates, is_observed, settings)
    level = float(observed[is_observed].mean())
    readings = np.ascontiguousarray(np.where(is_observed, observed - level, np.nan).T)
    sites = SiteCorrelation(history.sites.compute_distances(history.sites))
    design = np.ascontiguousarray(basis.compute_design(covariates).transpose(1, 2, 0))
    residual, _ = initialize_residual_process(np.random.default_rng(0), readings, sites, settings, Hyperpriors())
    _krige_design_gaps(design, ~is_observed.T, residual)
    return ThesisSampler(design, basis.sizes, readings, sites, settings), basis, level


def _krige_design_gaps(design: np.ndarray, gaps: np.ndarray, residual: ResidualProcess) -> None:
    """Overwrite the design in the gaps with its kriging mean under the residual's covariance.

    No reading depends on those rows, so the posterior is exact for any values. With these, the imputed readings carry
    almost no information about the coefficients, and a long gap does not slow the chain.
    """
    for column in range(design.shape[1]):
        values = design[:, column].astype(float)
        for _ in range(GAP_KRIGING_ITERATIONS):
            values = residual.fill_gaps(np.zeros, values, gaps)
        design[:, column] = values


def _check_size(history: History) -> None:
    site_count = len(history.sites)
    step_count = len(history.times)
    if not site_count:
        raise InputError(
            f"The thesis preset has no monitor readings to fit before {history.issue_time:%Y-%m-%d %H:%M}Z. "
            'Check the monitor feeds, or use preset = "operational", which can start from its prior.'
        )
    if site_count > MAX_SITES or site_count * step_count > MAX_SITE_HOURS:
        raise InputError(
            f"The thesis preset takes up to {MAX_SITES} monitors and {MAX_SITE_HOURS:,} monitor-hours, and this fit "
            f"has {site_count:,} monitors over {step_count:,} hours. Shrink [region] bbox or [model] window, or use "
            'preset = "operational".'
        )


def _build_parameters(
    posterior: Posterior, basis: EffectBasis, sites: Places, level: float, seed: int
) -> ThesisParameters:
    noise_variance = posterior.pool_draws("noise_variance")
    indices = np.linspace(0, len(noise_variance) - 1, min(PREDICTIVE_DRAW_COUNT, len(noise_variance))).astype(int)
    variances = posterior.pool_draws("lambda") * noise_variance[:, None]
    is_spatial = "beta_range_km" in posterior.draws
    return ThesisParameters(
        basis,
        sites,
        beta=posterior.pool_draws("beta")[indices],
        amplitudes=np.repeat(np.sqrt(variances[indices]), basis.sizes, axis=1),
        beta_range_km=posterior.pool_draws("beta_range_km")[indices] if is_spatial else np.empty(0),
        level=level,
        rho=float(np.median(posterior.draws["rho"])),
        residual_range_km=float(np.median(posterior.draws["residual_range_km"])),
        # Means preserve the sum of these two, which is well identified even when each alone is not.
        residual_variance=float(posterior.draws["residual_variance"].mean()),
        noise_variance=float(noise_variance.mean()),
        seed=seed,
    )


def _collect_hyperparameters(posterior: Posterior, seed: int) -> dict[str, np.ndarray]:
    """Return the draws without `beta`, adding tau and phi, which the sampler integrates out, given lambda."""
    draws = {name: values for name, values in posterior.draws.items() if name != "beta"}
    variances = draws["lambda"][..., 1:]
    rng = np.random.default_rng(seed)
    scales = np.array([draw_group_scale(rng, variance, DIRICHLET_ALPHA) for variance in variances.flat])
    scales = scales.reshape(variances.shape)
    tau = scales.sum(axis=2)
    return draws | {
        "lambda_intercept": draws["lambda"][..., 0],
        "lambda": variances,
        "phi": scales / tau[..., None],
        "tau": tau,
    }


def _select_effects(sampler: ThesisSampler, posterior: Posterior) -> Selection:
    """Select effects by the variation that they explain at the observed sites and times."""
    beta = posterior.pool_draws("beta")
    beta = np.broadcast_to(beta, (*beta.shape[:2], len(sampler.design)))
    products = np.zeros((len(beta), len(sampler.sizes), len(sampler.sizes)))
    for site, (design, gaps) in enumerate(zip(sampler.design, sampler.gaps, strict=True)):
        observed_design = design[:, ~gaps].astype(float)
        products += compute_effect_products(beta[:, :, site], observed_design @ observed_design.T, sampler.sizes)
    residual_variance = posterior.pool_draws("residual_variance") + posterior.pool_draws("noise_variance")
    return select_effects(products[:, 1:, 1:] / np.sum(~sampler.gaps), residual_variance)


def _build_diagnostics(
    history: History, posterior: Posterior, basis: EffectBasis, selection: Selection
) -> dict[str, Any]:
    is_observed = np.isfinite(history.observed)
    diagnostics = posterior.diagnostics
    medians = {name: float(np.median(values)) for name, values in posterior.draws.items() if values.ndim == 2}
    return {
        "preset": "thesis",
        "sites": len(history.sites),
        "readings": int(is_observed.sum()),
        "converged": diagnostics.converged and int(is_observed.any(axis=1).sum()) >= MIN_OBSERVED_STEPS,
        "r_hat": round(min(diagnostics.r_hat, 999.0), 3),
        "ess": round(diagnostics.ess),
        "slowest": diagnostics.slowest_variable,
        "effects": basis.names,
        "selected": [basis.names[index] for index in np.flatnonzero(selection.selected)],
        "variation_explained": selection.variation_explained.mean(axis=0).tolist(),
    } | medians
