"""The thesis sampler against an independent implementation of its model with dense matrices."""

from copy import copy
from dataclasses import replace
from functools import lru_cache

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.special import kv
from scipy.stats import geninvgauss, multivariate_normal

from smokecal.calibrate.gaussian_process.kernels import NUGGET, Matern, SiteCorrelation
from smokecal.calibrate.mcmc.chains import compute_bulk_ess
from smokecal.calibrate.mcmc.primitives import HamiltonianTuning
from smokecal.calibrate.spatial.thesis import coefficients as coefficient_updates
from smokecal.calibrate.spatial.thesis import residuals
from smokecal.calibrate.spatial.thesis.coefficients import Coefficients, CoefficientTarget
from smokecal.calibrate.spatial.thesis.priors import Hyperpriors
from smokecal.calibrate.spatial.thesis.residuals import INDEPENDENT_RANGE_KM, ResidualProcess
from smokecal.calibrate.spatial.thesis.sampler import ModeJump, ModePair, ThesisSampler, ThesisState, sample_posterior
from smokecal.configs.model import ThesisSettings
from tests.geweke import MAX_Z_SCORE, compute_geweke_score

pytestmark = pytest.mark.slow
PRIORS = Hyperpriors(
    variance_shape=4, variance_scale=3, range_shape=3, range_rate=0.5, range_floor_km=2, intercept_scale=2
)
DISTANCES = np.abs(np.subtract.outer([0.0, 20.0, 6.0], [0.0, 20.0, 6.0]))
SIZES = np.array([1, 2, 1])
TIME_COUNT = 5
GAPS = np.array([[0, 1, 1, 0, 0], [0, 0, 1, 0, 0], [1, 0, 1, 0, 1]], bool)
DESIGN = np.random.default_rng(0).normal(size=(3, 4, TIME_COUNT)).astype(np.float32)
DESIGN[:, 0] = 1
DESIGN *= ~GAPS[:, None] + np.float32(0.1)  # rows in the gaps are arbitrary, and large ones slow the chain
SPATIAL_SETTINGS = ThesisSettings().model_copy(update={"warmup": 0})
CONSTANT_SETTINGS = SPATIAL_SETTINGS.model_copy(update={"coefficients": "constant", "residuals": "independent"})
# Any two modes must leave the posterior exact. These differ in every way, and overlap so that jumps are often accepted.
MODES = ModePair(
    np.array([[1.5, 1.7, -0.1, 0.0, -0.2, 1.2, 0.5, 0.9], [2.1, 1.9, 0.1, -0.2, 0.0, 1.8, 0.9, 0.6]]),
    np.array([[0.4, 0.5, 0.8, 0.5, 0.4, 1.0, 0.5, 0.8], [0.5, 0.6, 0.9, 0.6, 0.5, 1.7, 0.8, 0.6]]),
)


@pytest.fixture
def reduced_pattern_counts(monkeypatch):
    """With three sites, three patterns would leave the fields no local part, and a jump would refit all."""
    monkeypatch.setattr("smokecal.calibrate.spatial.thesis.sampler.MAX_REFITTED_COEFFICIENTS", 8)
    monkeypatch.setattr(coefficient_updates, "PATTERNS_PER_COLUMN", 2)
    monkeypatch.setattr(coefficient_updates, "AMPLITUDE_SWEEP_COUNT", 1)


def compute_matern(distances, range_km):
    x = np.maximum(distances / range_km, 1e-9)
    return x * x * kv(2, x) / 2 + NUGGET * np.eye(distances.shape[-1])


def compute_kronecker(first, second):
    """Return `np.kron` of the last two axes, broadcasting the others."""
    product = first[..., :, None, :, None] * second[..., None, :, None, :]
    return product.reshape(*product.shape[:-4], first.shape[-1] * second.shape[-1], -1)


def compute_dense_covariance(range_km, rho, variance, noise_variance, distances=DISTANCES, times=TIME_COUNT):
    lags = np.abs(np.subtract.outer(np.arange(times), np.arange(times)))
    correlation = compute_kronecker(compute_matern(distances, range_km), rho**lags)
    return variance * correlation + noise_variance * np.eye(len(distances) * times)


def draw_hyperparameters(rng, settings, count):
    """Draw from the model's definition, including the Dirichlet and the gamma that the sampler integrates out."""
    ranges = geninvgauss.rvs(3, 2 * np.sqrt(0.5 * 2), scale=np.sqrt(2 / 0.5), size=(2, count), random_state=rng)
    variance, noise_variance = 3 / rng.gamma(4, size=(2, count))
    means = rng.dirichlet([0.5, 0.5], count) * rng.gamma(2 * 0.5, 2, (count, 1))
    lambdas = rng.exponential(np.column_stack([2**2 * rng.gamma(0.5, 2, count), means]))
    residual_range = ranges[1] if settings.residuals == "spatial" else np.full(count, INDEPENDENT_RANGE_KM)
    return zip(ranges[0], residual_range, rng.uniform(-1, 1, count), variance, noise_variance, lambdas, strict=True)


def make_sampler(settings, values):
    two_modes = MODES if settings.coefficients == "spatial" else None
    readings = np.where(GAPS, np.nan, values)
    return ThesisSampler(DESIGN, SIZES, readings, SiteCorrelation(DISTANCES), settings, PRIORS, two_modes)


def score_sampler(settings, run_count, move=ThesisSampler.step):
    prior_sampler = make_sampler(settings, np.zeros(GAPS.shape))
    prior_sampler.build_target(prior_sampler.initialize_state(np.random.default_rng(0)))  # fills its caches
    assert prior_sampler.jump is None or prior_sampler.jump.is_refitted.sum() == 8
    hyperparameters = draw_hyperparameters(np.random.default_rng(1), settings, 5 * run_count)
    pattern_count = 3 if settings.coefficients == "spatial" else 1

    def draw_prior(rng):
        beta_range, range_km, rho, variance, noise_variance, lambdas = next(hyperparameters)
        amplitudes = np.sqrt(noise_variance * lambdas)
        whitened = np.repeat(amplitudes, SIZES)[:, None] * rng.standard_normal((4, pattern_count))
        parameters = np.array([np.log(range_km), np.arctanh(rho), np.log(variance), np.log(noise_variance)])
        directions = 0.5 * np.triu(np.ones((4, 4)))[settings.residuals != "spatial" :]
        tunings = tuple(
            HamiltonianTuning(np.r_[np.ones(whitened.size), np.full(4, 0.6)], step) for step in (0.25, 0.45)
        )
        residual = ResidualProcess.from_parameters(parameters, prior_sampler.sites, TIME_COUNT)
        return ThesisState(None, Coefficients(whitened, amplitudes, beta_range), residual, directions, tunings)

    def compute_mean(state):
        return np.einsum("skt,ks->st", DESIGN, prior_sampler.compute_beta(state.coefficients))

    @lru_cache(1)
    def factorize_covariance(*parameters):
        return np.linalg.cholesky(compute_dense_covariance(*parameters))

    def compute_cholesky(state):
        process = state.residual
        return factorize_covariance(process.range_km, process.rho, process.variance, process.noise_variance)

    def simulate_data(rng, state):
        return compute_mean(state) + (compute_cholesky(state) @ rng.standard_normal(GAPS.size)).reshape(GAPS.shape)

    def step(rng, state, data):
        sampler = copy(prior_sampler)  # shares what is cached about the design and the sites
        object.__setattr__(sampler, "readings", np.where(GAPS, np.nan, data))
        return move(sampler, rng, replace(state, values=data))

    def compute_statistics(state, data):
        values = data if state.values is None else state.values
        whitened = np.linalg.solve(compute_cholesky(state), (values - compute_mean(state)).ravel())
        process = state.residual
        coefficients = state.coefficients
        standardized = coefficients.whitened / np.repeat(coefficients.amplitudes, SIZES)[:, None]
        scalars = [
            process.rho,
            process.variance,
            process.noise_variance,
            round(process.range_km, 9),
            coefficients.range_km,
        ]
        return [
            *scalars,
            *coefficients.amplitudes**2 / process.noise_variance,
            whitened @ whitened,
            *np.square(standardized).sum(axis=0),
        ]

    return compute_geweke_score(draw_prior, simulate_data, step, compute_statistics, run_count=run_count, step_count=4)


@pytest.mark.parametrize("settings", [SPATIAL_SETTINGS, CONSTANT_SETTINGS], ids=["spatial", "constant"])
def test_sampler_leaves_joint_distribution_invariant(reduced_pattern_counts, settings):
    assert score_sampler(settings, 200) < MAX_Z_SCORE


def run_jump_step(sampler, rng, state):
    return sampler.attempt_jump(rng, state, sampler.modes.draw_mode(rng, state.coefficients.range_km))


def test_jump_leaves_joint_distribution_invariant(reduced_pattern_counts):
    was_accepted = []

    def count_jumps(sampler, rng, state):
        after = run_jump_step(sampler, rng, state)
        was_accepted.append(after is not state)
        return after

    assert score_sampler(SPATIAL_SETTINGS, 300, count_jumps) < MAX_Z_SCORE
    assert np.mean(was_accepted) > 0.15


def test_jump_is_an_involution(reduced_pattern_counts):
    rng = np.random.default_rng(4)
    sampler = make_sampler(SPATIAL_SETTINGS, rng.normal(size=GAPS.shape))
    state = sampler.initialize_state(rng)
    target = sampler.build_target(state)
    proposed, residual, forward_log_ratio = sampler.jump.propose_state(0, target, state.coefficients)
    recovered, recovered_residual, backward_log_ratio = sampler.jump.propose_state(
        1, replace(target, residual=residual), proposed
    )
    np.testing.assert_allclose(recovered.whitened, state.coefficients.whitened, atol=1e-4)
    np.testing.assert_allclose(recovered_residual.parameters, state.residual.parameters)
    assert forward_log_ratio == pytest.approx(-backward_log_ratio, abs=1e-3)


def test_geweke_test_detects_missing_jacobian(reduced_pattern_counts, monkeypatch):
    map_hyperparameters = ModePair.map_hyperparameters
    monkeypatch.setattr(ModePair, "map_hyperparameters", lambda *arguments: (map_hyperparameters(*arguments)[0], 0.0))
    assert score_sampler(SPATIAL_SETTINGS, 300, run_jump_step) > MAX_Z_SCORE


def test_two_modes_are_found_only_for_separated_ranges():
    traces = np.random.default_rng(0).normal(4, 0.15, (4, 30, 8))
    assert ModePair.from_traces(traces) is None
    traces[2, :, 0] += 1.5
    traces[3, :, 0] += np.linspace(0, 1.5, 30)  # moves from one mode to the other
    np.testing.assert_allclose(ModePair.from_traces(traces).means[:, 0], [4, 5.5], atol=0.1)


def break_gaps(patch):
    def double_normals(draw):
        return lambda *arguments: draw(*arguments[:-1], 2 * arguments[-1])

    for name in ("_draw_all_series", "_redraw_sites"):
        patch.setattr(residuals, name, double_normals(getattr(residuals, name)))


def break_noise(patch):
    patch.setattr(Hyperpriors, "compute_variance_log_density", lambda self, value: -7 * value - 3 * np.exp(-value))


def break_fields(patch):
    density = CoefficientTarget.__call__
    patch.setattr(ModeJump, "propose_state", lambda *arguments: None)  # a jump would partly correct the error
    patch.setattr(
        CoefficientTarget, "__call__", lambda *args, **kwargs: tuple(0.3 * part for part in density(*args, **kwargs))
    )


def break_amplitudes(patch):
    draw = coefficient_updates._draw_amplitude
    patch.setattr(
        coefficient_updates, "_draw_amplitude", lambda rng, start, rate, *rest: draw(rng, start, rate / 3, *rest)
    )


@pytest.mark.parametrize(
    ("inject_error", "settings"),
    [
        (break_gaps, CONSTANT_SETTINGS),
        (break_noise, CONSTANT_SETTINGS),
        (break_fields, SPATIAL_SETTINGS),
        (break_amplitudes, CONSTANT_SETTINGS),
    ],
    ids=["gaps", "noise", "fields", "amplitudes"],
)
def test_geweke_test_detects_incorrect_conditional(reduced_pattern_counts, monkeypatch, inject_error, settings):
    inject_error(monkeypatch)
    assert score_sampler(settings, 80) > MAX_Z_SCORE


def test_posterior_matches_importance_sampling(reduced_pattern_counts, monkeypatch):
    rng = np.random.default_rng(2)
    is_observed = ~GAPS.ravel()
    values = 1.5 * DESIGN[:, 1] + np.arange(3)[:, None] + rng.normal(size=GAPS.shape)
    design = np.einsum("skt,sr->stkr", DESIGN, np.eye(3)).reshape(GAPS.size, -1)[is_observed]
    samples = map(np.array, zip(*draw_hyperparameters(rng, SPATIAL_SETTINGS, 20_000), strict=True))
    beta_range, *residual, lambdas = samples
    variances = residual[-1][:, None] * np.repeat(lambdas, SIZES, axis=1)
    prior = compute_kronecker(variances[:, None] * np.eye(4), compute_matern(DISTANCES, beta_range[:, None, None]))
    covariance = compute_dense_covariance(*(parameter[:, None, None] for parameter in residual))
    total = design @ prior @ design.T + covariance[:, is_observed][:, :, is_observed]
    weighted = np.linalg.solve(total, values[~GAPS])
    log_weights = -(np.linalg.slogdet(total)[1] + weighted @ values[~GAPS]) / 2
    summaries = np.column_stack([beta_range, *residual, np.sqrt(lambdas), np.matvec(prior, weighted @ design)])
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    expected = weights @ summaries

    monkeypatch.setattr(ModePair, "from_traces", lambda traces: MODES)
    sampler = make_sampler(ThesisSettings(warmup=60, draws=700, max_draws=0), values)
    with dask.config.set(num_workers=1):  # on a model this small, threads only contend for the GIL
        draws = sample_posterior(replace(sampler, modes=None), seed=0).draws
    names = ["beta_range_km", "residual_range_km", "rho", "residual_variance", "noise_variance"]
    sampled = np.dstack([*map(draws.get, names), np.sqrt(draws["lambda"]), draws["beta"].reshape(4, 700, -1)])
    error = np.sqrt(sampled.var(axis=(0, 1)) / compute_bulk_ess(sampled) + weights**2 @ (summaries - expected) ** 2)
    assert compute_bulk_ess(sampled).min() > 150
    assert np.abs((sampled.mean(axis=(0, 1)) - expected) / error).max() < 3.5


@given(st.floats(-2, 6), st.floats(-3, 3), st.floats(-4, 1), st.floats(-5, 1), st.integers(1, 20))
def test_residual_likelihood_equals_dense_likelihood(log_range, artanh_rho, log_variance, log_noise, times):
    distances = np.abs(np.subtract.outer([0.0, 0.0, 6.0, 90.0], [0.0, 0.0, 6.0, 90.0]))
    process = ResidualProcess.from_parameters(
        np.array([log_range, artanh_rho, log_variance, log_noise]), SiteCorrelation(distances), times
    )
    covariance = compute_dense_covariance(
        process.range_km, process.rho, process.variance, process.noise_variance, distances, times
    )
    values = np.random.default_rng(times).normal(size=(4, times))
    expected = multivariate_normal.logpdf(values.ravel(), cov=covariance) + values.size * np.log(2 * np.pi) / 2
    assert process.compute_log_likelihood(process.rotate_values(values)) == pytest.approx(expected, rel=1e-6, abs=1e-6)
    weighted = residuals.multiply_by_precision(values, process.get_factors(values.dtype))
    np.testing.assert_allclose(covariance @ weighted.ravel(), values.ravel(), atol=1e-6)


def test_gradient_matches_finite_differences():
    rng = np.random.default_rng(3)
    sampler = make_sampler(SPATIAL_SETTINGS, rng.normal(size=GAPS.shape))
    target = sampler.build_target(sampler.initialize_state(rng))
    position = rng.normal(size=16)
    position[-1] = 2.0
    np.testing.assert_allclose(
        target(position)[1], approx_fprime(position, lambda position: target(position)[0]), atol=1e-4
    )
    exact = target(position)[1]
    np.testing.assert_allclose(target(position, approximate=True)[1], exact, atol=1e-3 * np.abs(exact).max())


def test_tabulated_correlation_matches_bessel_function():
    x = np.geomspace(1e-9, 500, 20_001)
    np.testing.assert_allclose(Matern(7 * x).compute_correlation(7), x * x * kv(2, x) / 2, rtol=0, atol=1e-12)


@given(st.floats(-3, 7))
def test_interpolated_cholesky_factor_matches_the_exact_one(log_range):
    sites = SiteCorrelation(DISTANCES)
    exact = sites.compute_cholesky_and_derivative(np.exp(log_range))
    np.testing.assert_allclose(sites.interpolate_cholesky(np.exp(log_range)), exact, atol=2e-4)
