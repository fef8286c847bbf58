"""Basis functions, random variates, diagnostics, the chain runner and effect selection, each against a reference."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.interpolate import BSpline
lazy import arviz

from smokecal.calibrate.basis import (
    AFFINE_COLUMN_COUNT,
    ThinPlateBasis,
    compute_spline_basis,
    compute_tensor_basis,
    scale_to_unit_interval,
)
from smokecal.calibrate.mcmc.chains import Schedule, compute_bulk_ess, compute_diagnostics, compute_r_hat, run_chains
from smokecal.calibrate.mcmc.group_regression import GroupRegression, SufficientStatistics
from smokecal.calibrate.mcmc.primitives import (
    MAX_VARIANCE,
    MIN_VARIANCE,
    draw_generalized_inverse_gaussian,
    draw_inverse_gaussian,
    draw_polya_gamma,
    draw_slice_sample,
)
from smokecal.calibrate.mcmc.priors import (
    compute_effect_products,
    select_effects,
    select_groups,
    update_group_variances,
)
from smokecal.calibrate.models.quantile import apply_sandwich_adjustment
from tests.geweke import draw_group_variances

GRID = (np.arange(4000) + 0.5) / 4000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("size", [4, 5, 10])
def test_splines_are_centered_orthonormal_and_span_the_b_splines(size):
    basis = compute_spline_basis(GRID, size)
    assert np.allclose(basis.mean(axis=0), 0, atol=1e-4)
    assert np.allclose(basis.T @ basis / len(GRID), np.eye(size - 1), atol=1e-3)
    splines = BSpline.design_matrix(GRID, np.r_[0, 0, 0, np.linspace(0, 1, size - 2), 1, 1, 1], 3).toarray()
    assert np.linalg.matrix_rank(np.column_stack([splines, basis]), tol=1e-8) == size
    combinations = np.linalg.lstsq(splines, compute_spline_basis(GRID, size, orthonormal=False))[0]
    assert np.allclose(combinations.T @ combinations, np.eye(size - 1))


def test_spline_extrapolation_is_constant():
    outside, boundary = compute_spline_basis(np.array([[-9.0, 50.0], [0.0, 1.0]]), 5)
    assert np.array_equal(outside, boundary)
    scaled = scale_to_unit_interval(np.array([[3.0, 7.0]]), np.array([2.0, 1.0]), np.array([4.0, 1.0]))
    assert scaled.tolist() == [[0.5, 0.0]]


def test_tensor_basis_integrates_to_zero_along_each_axis():
    varying = compute_spline_basis(GRID, 5)
    constant = compute_spline_basis(np.full(len(GRID), 0.3), 5)
    for surface in (compute_tensor_basis(varying, constant), compute_tensor_basis(constant, varying)):
        assert np.allclose(surface.mean(axis=0), 0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "a", "b"),
    [(-0.9, 1, 1e-30), (0, 1e-8, 1e-8), (0.5, 2, 3), (-110, 4, 50), (0.01, 1, 1e-20), (3, 1e6, 1e6)],
)
def test_generalized_inverse_gaussian_matches_its_density(rng, order, a, b):
    logs = np.log([draw_generalized_inverse_gaussian(rng, float(order), float(a), float(b)) for _ in range(3000)])
    grid = np.linspace(logs.min() - np.ptp(logs), logs.max() + np.ptp(logs), 20_000)
    log_density = order * grid - (a * np.exp(grid) + b * np.exp(-grid)) / 2
    cdf = np.cumsum(np.exp(log_density - log_density.max()))
    assert stats.kstest(logs, lambda x: np.interp(x, grid, cdf / cdf[-1])).pvalue > 1e-3


@pytest.mark.slow
@given(st.floats(-2000, 2000), st.floats(0, 1e100), st.floats(0, 1e100))
def test_generalized_inverse_gaussian_terminates_within_bounds(order, a, b):
    assert MIN_VARIANCE <= draw_generalized_inverse_gaussian(np.random.default_rng(0), order, a, b) <= MAX_VARIANCE


@pytest.mark.slow
@pytest.mark.parametrize("tilt", [0.0, 1.5, -4.0, 60.0])
def test_polya_gamma_matches_its_sum_of_exponentials(rng, tilt):
    weights = 1 / (2 * np.pi**2 * (np.arange(5000) + 0.5) ** 2 + tilt**2 / 2)
    series = rng.exponential(size=(5000, 200)) @ weights[:200] + weights[200:].sum()
    assert stats.ks_2samp([draw_polya_gamma(rng, tilt) for _ in series], series).pvalue > 1e-3


@pytest.mark.slow
def test_inverse_gaussian_tends_to_levy(rng):
    assert stats.kstest([draw_inverse_gaussian(rng, 1e12, 1.0) for _ in range(2000)], "levy").pvalue > 1e-3


def test_slice_sampler_matches_density_with_bounded_support(rng):
    draws = [0.5]
    for _ in range(4000):
        draws.append(draw_slice_sample(rng, lambda x, rate: -rate[0] * x if x > 0 else -np.inf, draws[-1], 0.3, (2.0,)))
    assert stats.kstest(draws[::5], stats.expon(scale=0.5).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_group_variance_update_leaves_prior_invariant(rng):
    variances = draw_group_variances(rng, 5000, 0.5)
    sizes = np.full(5000, 4)
    updated = update_group_variances(rng, variances, variances * rng.chisquare(sizes), sizes, 0.5)
    assert stats.ks_2samp(updated, draw_group_variances(rng, 20_000, 0.5)).pvalue > 1e-3


def test_diagnostics_equal_arviz(rng):
    draws = rng.normal(size=(4, 301, 5))
    for time in range(1, 301):
        draws[:, time] += [0, 0.6, 0.97, -0.4, 0.5] * draws[:, time - 1]
    draws[0, :, 1] *= 2
    draws[..., 4] = np.maximum(draws[..., 4], 0)  # ties, as under a point mass
    assert np.allclose(compute_r_hat(draws), arviz.rhat({"x": draws})["x"])
    assert np.allclose(compute_bulk_ess(draws), arviz.ess({"x": draws})["x"], rtol=0.01)


def test_stuck_or_nan_chains_are_not_converged(rng):
    mixing_draws = {"x": rng.normal(size=(4, 200)), "constant": np.ones((4, 200, 2))}
    assert compute_diagnostics(mixing_draws).converged
    assert not compute_diagnostics(mixing_draws | {"y": np.repeat(np.arange(4.0)[:, None], 200, axis=1)}).converged
    assert not compute_diagnostics(mixing_draws | {"y": np.full((4, 200), np.nan)}).converged


class AutoregressiveSampler:
    def initialize_state(self, rng):
        return 0, rng.normal()

    def step(self, rng, state):
        return state[0] + 1, 0.95 * state[1] + rng.normal()

    def record_state(self, state):
        return {"step": state[0], "x": state[1]}


def test_draws_do_not_depend_on_thread_count():
    serial, parallel = (
        run_chains(AutoregressiveSampler(), Schedule(3, 5, 50), 7, max_workers=count).draws["x"] for count in (1, 3)
    )
    assert np.array_equal(serial, parallel)
    assert len(set(serial[:, 0])) == 3


def test_chains_are_extended_and_thinned_until_convergence_or_max_draws():
    capped = run_chains(AutoregressiveSampler(), Schedule(2, 10, 100, 400), 0, monitored=["x"])
    assert not capped.diagnostics.converged
    assert np.array_equal(capped.draws["step"][0], 10 + np.arange(4, 401, 4))
    extended = run_chains(AutoregressiveSampler(), Schedule(2, 10, 90, 130), 0, monitored=["x"])
    assert (extended.draws["step"][0, -1], set(np.diff(extended.draws["step"][0]))) == (10 + 120, {1, 2})
    uncapped = run_chains(AutoregressiveSampler(), Schedule(2, 10, 100, 10**6), 0, monitored=["x"])
    assert uncapped.diagnostics.converged
    assert uncapped.draws["step"].max() < 10**5


def test_variation_explained_equals_brute_force(rng):
    X = rng.normal(size=(40, 7)) + rng.normal(size=(40, 1))
    sizes = np.array([2, 1, 3, 1])
    noise = rng.uniform(1, 2, 50)
    coefficients = rng.normal([2, 2, 0, 0, 0, 0, 3], 0.05, (50, 7))
    selection = select_effects(compute_effect_products(coefficients, X.T @ X / 40, sizes), noise)
    effects = sorted(np.add.reduceat(X * coefficients[0], [0, 2, 3, 6], axis=1).T, key=lambda f: -f @ f)
    total = np.sum(sum(effects) ** 2)
    expected = [total / (total + 40 * noise[0] + np.sum(sum(effects[k:]) ** 2)) for k in range(5)]
    assert np.allclose(selection.variation_explained[0], expected)
    assert selection.selected.tolist() == [True, False, False, True]
    chunked = select_groups(coefficients, X.T @ X / 40, sizes, noise)
    assert np.allclose(chunked.variation_explained, selection.variation_explained)


@pytest.mark.slow
def test_fixed_variances_give_ridge_posterior_with_singular_gram(rng):
    X = rng.normal(size=(60, 4)) * [1, 100, 1, 0]
    X[:, 2] = X[:, 0]
    y = X[:, 0] + rng.normal(size=60)
    sampler = GroupRegression(SufficientStatistics.from_products(X.T @ X, X.T @ y, y @ y, 60), [2, 2], [0.5, 2.0])
    posterior = run_chains(sampler, Schedule(2, 10, 1000), 0)
    covariance = np.linalg.inv(X.T @ X + np.diag([2, 2, 0.5, 0.5]))
    mean = covariance @ X.T @ y
    noise = (0.01 + (y @ y - mean @ X.T @ y) / 2) / (0.01 + 30 - 1)
    z_scores = (posterior.pool_draws("coefficients") - mean) / np.sqrt(noise * np.diag(covariance))
    assert np.allclose([z_scores.mean(axis=0), z_scores.std(axis=0) - 1], 0, atol=0.08)
    assert posterior.pool_draws("noise").mean() == pytest.approx(noise, rel=0.02)


def test_sandwich_adjustment_only_increases_variance(rng):
    draws = rng.normal(size=(500, 2)) @ [[1, 0.5], [0, 2]] + 3
    covariance = np.cov(draws.T, ddof=0)
    score_covariance = np.array([[9, 1], [1, 4]])
    adjusted = apply_sandwich_adjustment(draws, score_covariance)
    assert np.allclose(np.cov(adjusted.T, ddof=0), covariance @ score_covariance @ covariance)
    assert np.allclose(apply_sandwich_adjustment(draws, score_covariance / 1000), draws)


def test_thin_plate_basis_is_orthogonal_to_affine_terms_and_scale_invariant(rng):
    sites = rng.random((20, 2))
    basis, scaled = (ThinPlateBasis(points)(points) for points in (sites, 111 * sites + 5))
    assert np.allclose(basis[:, :AFFINE_COLUMN_COUNT].T @ basis[:, AFFINE_COLUMN_COUNT:], 0)
    assert np.square(basis[:, AFFINE_COLUMN_COUNT:]).sum(axis=1).mean() == pytest.approx(1)
    assert np.allclose(basis @ basis.T, scaled @ scaled.T)


@pytest.mark.slow
def test_samplers_do_not_import_sklearn_or_arviz():
    modules = "smokecal.calibrate.mcmc.group_regression, smokecal.calibrate.mcmc.chains"
    code = f"import sys, {modules}; print(*sys.modules)"
    assert not {"sklearn", "arviz"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
