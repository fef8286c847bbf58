"""The posterior of one forecast model's curves, under the group Dirichlet-Laplace prior.

Hourly changes in a plume forecast are mostly timing error, and with a persistent residual they would dominate the
likelihood. The readings and the design are therefore averaged over half days before the residual is whitened.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from smokecal.calibrate.data import History, to_seconds
from smokecal.calibrate.spatial.operational.forecast_effect import (
    DAY_SPAN,
    SPANS,
    TIME_CHUNK_SIZE,
    EffectCurves,
    Predictors,
    TermSet,
    build_spline_table,
    get_slow_stride,
)
from smokecal.calibrate.spatial.operational.residual_fields import ResidualFields, split_disjoint_groups
from smokecal.calibrate.spatial.operational.site_parameters import compute_surface_covariance
from smokecal.configs.hyperparameters import Hyperparameters
from smokecal.features.rings import COVARIATE_NAMES

# An update does not sample, so it should not import the compiled samplers.
lazy from smokecal.calibrate.mcmc.chains import Schedule, run_chains
lazy from smokecal.calibrate.mcmc.group_regression import GroupRegression, SufficientStatistics

MIN_THREADED_COLUMNS = 64  # with fewer, a step is so short that the chains' threads only contend for the GIL


class EffectPosterior(NamedTuple):
    curves: EffectCurves
    slope: np.ndarray  # (site,) posterior mean of the spatially varying slope
    diagnostics: dict[str, Any]


class _CrossProducts(NamedTuple):
    """Whitened cross-products of one group of sites, with their levels and slopes integrated out."""

    gram: np.ndarray  # of the columns [design, readings]
    slope_weights: np.ndarray  # (site, column): times [-coefficients, 1], it gives the posterior mean of the slopes
    row_count: int


def sample_effect(
    priors: Hyperparameters, history: History, model: str, is_usable: np.ndarray, seed: int
) -> EffectPosterior:
    """Sample the curves of `model` from the (time, site) readings that `is_usable` marks as having a forecast."""
    kind = history.sites.models[model]
    terms = TermSet.from_covariates(history.sites.covariate_names)
    curves = EffectCurves(model, kind, terms, priors.effect.clean_air, build_spline_table(), np.zeros(0), np.zeros(0))
    group_sizes = curves.group_sizes
    spline_count = sum(group_sizes) - 1
    identity_prior = getattr(priors.effect, f"{kind}_identity")
    prior_mean = np.r_[identity_prior.mean, np.zeros(spline_count)]
    spline_sd = priors.effect.spline_sd * np.sqrt(len(COVARIATE_NAMES) / len(terms))
    prior_sd = np.r_[identity_prior.sd, np.full(spline_count, spline_sd)]

    design = _build_block_design(priors, history, curves, is_usable)
    anomaly = history.observed[:, :, None] - priors.background.level.mean
    columns = np.dstack([design[:, :, :-1], _average_blocks(anomaly, is_usable, _get_block_size(history))])
    groups = split_disjoint_groups(history.sites, priors.patches)
    products = [_compute_cross_products(priors, history, group, columns, design[:, :, -1]) for group in groups]
    gram = np.sum([product.gram for product in products], axis=0)
    slope = np.zeros(len(history.sites))
    if not gram[:-1, :-1].any():
        curves = replace(curves, coefficient_draws=prior_mean[None], variance_draws=np.ones((1, len(group_sizes))))
        return EffectPosterior(curves, slope, {"converged": True, "r_hat": None, "ess": None, "selected": []})

    transform = np.block([[np.diag(prior_sd), -prior_mean[:, None]], [np.zeros(len(prior_sd)), 1]])
    standardized = transform.T @ gram @ transform
    row_count = sum(product.row_count for product in products)
    moments = SufficientStatistics.from_products(
        standardized[:-1, :-1], standardized[:-1, -1], standardized[-1, -1], row_count
    )
    fixed_variances = np.r_[1, np.full(len(group_sizes) - 1, np.nan)]
    sampler = GroupRegression(moments, group_sizes, fixed_variances, noise_prior=2 * (priors.effect.noise_shape,))
    thread_count = 1 if len(prior_mean) < MIN_THREADED_COLUMNS else None
    posterior = run_chains(
        sampler, Schedule(chains=2, warmup=20, draws=200, max_draws=3200), seed, max_workers=thread_count
    )
    draws = prior_mean + prior_sd * posterior.pool_draws("coefficients")
    curves = replace(
        curves, coefficient_draws=draws.astype("f4"), variance_draws=posterior.pool_draws("variances").astype("f4")
    )
    for group, product in zip(groups, products, strict=True):
        slope[group] = product.slope_weights @ np.r_[-curves.coefficients, 1]
    diagnostics = {
        "converged": posterior.diagnostics.converged,
        "r_hat": round(posterior.diagnostics.r_hat, 3),
        "ess": round(posterior.diagnostics.ess),
        "selected": [terms.names[index] for index in select_terms(draws, gram[:-1, :-1], curves.column_terms)],
    }
    return EffectPosterior(curves, slope, diagnostics)


def select_terms(draws: np.ndarray, gram: np.ndarray, column_terms: np.ndarray) -> list[int]:
    """Return the indices of the terms that are needed to reproduce the fitted effect within its posterior uncertainty.

    With f the total effect and f_S that of a set of terms, forward selection adds terms until
    |E f - E f_S|^2 <= E |f - E f|^2 in the norm of `gram`. The set is empty only if E f is itself within that bound.
    """
    remainder = draws.mean(axis=0)
    tolerance = np.sum(gram * np.cov(draws.T, ddof=0))
    candidates = set(column_terms.tolist())
    selected = []
    while candidates and remainder @ gram @ remainder > tolerance:
        remainders = {term: remainder * (column_terms != term) for term in sorted(candidates)}
        best = min(remainders, key=lambda term: remainders[term] @ gram @ remainders[term])
        remainder = remainders[best]
        candidates.remove(best)
        selected.append(best)
    return sorted(selected)


def _compute_cross_products(
    priors: Hyperparameters, history: History, group: np.ndarray, columns: np.ndarray, slope_column: np.ndarray
) -> _CrossProducts:
    """Whiten the (block, site, column) `columns` of the sites `group`, and integrate out their slopes and levels."""
    sites = history.sites.positions.select(group)
    distance_km = sites.compute_distances(sites)
    block_step = _get_block_size(history) * history.step
    residual = ResidualFields.from_priors(priors.residuals).build_state_space(
        distance_km, np.zeros(len(sites)), block_step
    )
    indicators = np.broadcast_to(np.eye(len(sites), dtype=np.float32), (len(columns), len(sites), len(sites)))
    all_columns = np.dstack([columns[:, group], slope_column[:, group, None] * indicators, indicators])
    whitened = residual.whiten(all_columns.astype(np.float32), np.array(priors.effect.block_noise))
    gram = whitened.T @ whitened
    count = columns.shape[2]
    surfaces = (priors.effect.slope, priors.background.level)
    covariance = block_diag(*(compute_surface_covariance(surface, distance_km) for surface in surfaces))
    cross = gram[count:, :count]
    weights = covariance @ np.linalg.solve(gram[count:, count:] @ covariance + np.eye(len(covariance)), cross)
    return _CrossProducts(gram[:count, :count] - cross.T @ weights, weights[: len(sites)], len(whitened))


def _get_block_size(history: History) -> int:
    return max(history.steps_per_day // 2, 1)


def _average_blocks(values: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """Return weighted means of (time, site, column) `values` over the last whole blocks of `size` rows, or NaN."""
    first_row = len(values) % size
    shape = (len(values) // size, size, values.shape[1])
    weights = weights[first_row:].reshape(shape).astype(np.float32)
    totals = np.einsum("bts,btsc->bsc", weights, np.nan_to_num(values[first_row:]).reshape(*shape, values.shape[2]))
    counts = weights.sum(axis=1)[:, :, None]
    return totals / np.where(counts, counts, np.nan)


def _build_block_design(
    priors: Hyperparameters, history: History, curves: EffectCurves, is_usable: np.ndarray
) -> np.ndarray:
    """Return the (block, site, column) means of the design, with the slope's predictor as an extra last column."""
    block_size = _get_block_size(history)
    seconds = to_seconds(history.times)
    step_seconds = int(history.step.total_seconds())
    # The predictors are smooth, so every `stride`-th time step represents its block.
    stride = np.gcd(get_slow_stride(step_seconds) // step_seconds, block_size)
    chunk_size = max(TIME_CHUNK_SIZE // block_size, 1) * block_size
    design = np.full((len(seconds) // block_size, len(history.sites), sum(curves.group_sizes) + 1), np.nan, np.float32)
    for first_row in range(len(seconds) % block_size, len(seconds), chunk_size):
        rows = slice(first_row, first_row + chunk_size)
        times = seconds[rows][stride // 2 :: stride]
        predictors = Predictors.from_runs(
            priors.smoothing, history.sites, curves.name, curves.terms, times, seconds[-1], step_seconds
        )
        if predictors is not None:
            averages = np.stack([predictors.average(span, times) for span in range(len(SPANS))])
            values = np.dstack([curves.build_design(averages), averages[DAY_SPAN, :, :, curves.terms.slope_index]])
            counts = is_usable[rows].reshape(len(times), stride, len(history.sites)).sum(axis=1)
            means = _average_blocks(values, counts, block_size // stride)
            design[first_row // block_size :][: len(means)] = means
    return design
