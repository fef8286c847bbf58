"""Each sampler leaves the joint distribution invariant, and Geweke's test detects an incorrect conditional."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from smokecal.calibrate.basis import AFFINE_COLUMN_COUNT, ThinPlateBasis
from smokecal.calibrate.mcmc import group_regression, priors, sparse_regression
from smokecal.calibrate.mcmc.group_regression import GroupRegression, GroupState, SufficientStatistics
from smokecal.calibrate.mcmc.likelihoods import (
    ASYMMETRIC_LAPLACE,
    BERNOULLI,
    GAUSSIAN,
    MIN_GAUSSIAN_SCALE,
    POISSON,
    Likelihood,
)
from smokecal.calibrate.mcmc.priors import ShrinkagePrior
from smokecal.calibrate.mcmc.process_regression import ProcessRegression, ProcessState, ProcessTerm
from smokecal.calibrate.mcmc.sparse_regression import (
    SURFACE_ALPHA,
    InclusionState,
    SparseRegression,
    SparseState,
    SpatialInclusion,
)
from tests.geweke import MAX_Z_SCORE, compute_geweke_score, draw_group_variances

RUN_COUNT = 200
# An error that fewer runs detect is also detected by RUN_COUNT.
DETECTION_RUN_COUNT = 80
pytestmark = pytest.mark.slow
LOGIT = Likelihood(BERNOULLI)
QUANTILE = Likelihood(ASYMMETRIC_LAPLACE, 0.8, 3.0, 1.0)
PRIORS = {
    "normal": ShrinkagePrior(priors.NORMAL, slab_variance=2.0),
    "point mass": ShrinkagePrior(priors.SPIKE_SLAB, slab_variance=4.0),
    "two normals": ShrinkagePrior(priors.SPIKE_SLAB, slab_variance=4.0, spike_variance=0.05),
    "cauchy slab": ShrinkagePrior(priors.SPIKE_SLAB, cauchy_slab=True, inclusion_shape=1.0, max_variance=50.0),
    "dl": ShrinkagePrior(priors.DIRICHLET_LAPLACE, alpha=0.4, max_variance=50.0),
    "lasso": ShrinkagePrior(priors.LASSO, max_variance=50.0),
    "adaptive lasso": ShrinkagePrior(priors.ADAPTIVE_LASSO, max_variance=50.0),
    "horseshoe": ShrinkagePrior(priors.HORSESHOE, max_variance=50.0),
}


def make_collinear_design(row_count, column_count):
    rng = np.random.default_rng(1)
    return rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))


def simulate_response(rng, likelihood, predictor, scale):
    if likelihood.kind == BERNOULLI:
        return (rng.random(len(predictor)) < expit(predictor)).astype(float)
    if likelihood.kind == POISSON:
        return rng.poisson(np.exp(predictor)).astype(float)
    if likelihood.kind == GAUSSIAN:
        return rng.normal(predictor, scale)
    above, below = rng.exponential(scale, (2, len(predictor)))
    return predictor + above / likelihood.quantile - below / (1 - likelihood.quantile)


def score_group_sampler(broken=None):
    sizes = np.array([2, 3, 1, 2])
    fixed_variances = np.array([np.nan, np.nan, 2.0, np.nan])
    X = make_collinear_design(9, 8)
    options = {"alpha": 0.9 if broken == "variances" else 0.5, "noise_prior": (3.0, 2.0)}
    base_statistics = SufficientStatistics.from_data(X, np.zeros(9))
    sampler = GroupRegression(base_statistics, sizes, fixed_variances, **options)
    projection = np.linalg.pinv(base_statistics.design.T) @ X.T

    def draw_prior(rng):
        noise = 2 / rng.gamma(3)
        variances = np.where(np.isnan(fixed_variances), draw_group_variances(rng, 4, 0.5), fixed_variances)
        return GroupState(rng.normal(size=8) * np.sqrt(noise * np.repeat(variances, sizes)), variances, noise)

    def compute_mean(state):
        return X @ sampler.record_state(state)["coefficients"]

    def step(rng, state, y):
        response = projection @ y
        count = 12 if broken == "noise" else 9
        sampler.statistics = replace(
            base_statistics, response=response, residual_sum_of_squares=y @ y - response @ response, row_count=count
        )
        return sampler.step(rng, state)

    def compute_statistics(state, y):
        return [
            *state.rotated_coefficients,
            *state.variances,
            state.noise_variance,
            np.sum((y - compute_mean(state)) ** 2) / state.noise_variance,
        ]

    return compute_geweke_score(
        draw_prior,
        lambda rng, state: rng.normal(compute_mean(state), state.noise_variance**0.5),
        step,
        compute_statistics,
        run_count=DETECTION_RUN_COUNT if broken else RUN_COUNT,
    )


def draw_sparse_state(rng, prior, count, log_odds=None):
    while True:
        global_variance = rng.standard_cauchy() ** 2
        mixing = np.full(count, prior.slab_variance)
        column_log_odds = log_odds
        if prior.kind == priors.SPIKE_SLAB:
            if column_log_odds is None:
                column_log_odds = np.full(count, np.subtract(*np.log(rng.gamma(prior.inclusion_shape, size=2))))
            if prior.cauchy_slab:
                mixing /= rng.chisquare(1, count)
            variances = np.where(rng.random(count) < expit(column_log_odds), mixing, prior.spike_variance)
        elif prior.kind == priors.DIRICHLET_LAPLACE:
            mixing = rng.exponential(size=count)
            variances = 2 * rng.gamma(prior.alpha, 2, count) ** 2 * mixing
        elif prior.kind == priors.HORSESHOE:
            variances = global_variance * rng.standard_cauchy(count) ** 2
        elif prior.kind == priors.NORMAL:
            variances = mixing
        else:
            rates = rng.exponential(size=count) if prior.kind == priors.ADAPTIVE_LASSO else 1
            variances = global_variance * rng.exponential(size=count) / rates
        if max(variances.max(), mixing.max()) <= prior.max_variance:
            variances = np.r_[1.0, variances]
            mixing = np.r_[1.0, mixing]
            column_log_odds = np.zeros(count) if column_log_odds is None else column_log_odds
            coefficients = rng.normal(0, np.sqrt(variances))
            return SparseState(
                coefficients, variances, mixing, np.r_[0.0, column_log_odds], global_variance, 1 / rng.gamma(3)
            )


def score_sparse_sampler(likelihood, prior, sampler_likelihood=None, sampler_prior=None):
    run_count = DETECTION_RUN_COUNT if sampler_likelihood or sampler_prior else RUN_COUNT
    sampler = SparseRegression(
        make_collinear_design(10, 4), np.zeros(10), sampler_likelihood or likelihood, sampler_prior or prior, 1.0, 2
    )

    def simulate_data(rng, state):
        return simulate_response(rng, likelihood, state.coefficients @ sampler.columns, state.scale)

    def step(rng, state, y):
        sampler.y = y
        return sampler.step(rng, state)

    def compute_statistics(state, y):
        predictor = state.coefficients @ sampler.columns
        residuals = y - (expit(predictor) if likelihood.kind == BERNOULLI else predictor)
        scales = [state.global_variance, state.scale, state.log_odds[1], state.variances.sum()]
        return [*state.coefficients, *state.variances, *state.mixing, *scales, residuals.sum(), residuals @ residuals]

    return compute_geweke_score(
        lambda rng: draw_sparse_state(rng, prior, 4), simulate_data, step, compute_statistics, run_count=run_count
    )


def score_inclusion_sampler(broken=False):
    prior = ShrinkagePrior(priors.SPIKE_SLAB, inclusion_shape=0.0)
    positions = np.random.default_rng(2).random((5, 2))
    site_prior = prior._replace(inclusion_shape=1.0) if broken else prior  # a beta prior ignores the surface
    sites = [
        SparseRegression(make_collinear_design(4, 1), np.zeros(4), QUANTILE, site_prior, 1.0, 2) for _ in positions
    ]
    sampler = SpatialInclusion(sites, ThinPlateBasis(positions)(positions))

    def draw_prior(rng):
        variances = np.where(np.arange(5) < AFFINE_COLUMN_COUNT, 1.0, draw_group_variances(rng, 1, SURFACE_ALPHA))[None]
        surfaces = rng.normal(0, np.sqrt(variances))
        states = [draw_sparse_state(rng, prior, 1, column_log_odds) for column_log_odds in sampler.basis @ surfaces.T]
        return InclusionState(states, surfaces, variances)

    def simulate_data(rng, state):
        return [
            simulate_response(rng, QUANTILE, site_state.coefficients @ sites[0].columns, site_state.scale)
            for site_state in state.site_states
        ]

    def step(rng, state, data):
        for site, y in zip(sites, data, strict=True):
            site.y = y
        return sampler.step(rng, state)

    def compute_statistics(state, _):
        included = np.array([site_state.variances[1] for site_state in state.site_states])
        agreement = (included - 0.5) @ sampler.basis @ state.surfaces[0]
        return [*state.surfaces[0], state.variances[0, -1], included.sum(), agreement]

    return compute_geweke_score(
        draw_prior,
        simulate_data,
        step,
        compute_statistics,
        run_count=250,
        step_count=8,
    )


def score_process_sampler(kind, signs, broken=False):
    likelihood = Likelihood(kind)
    rng = np.random.default_rng(3)
    prior = ShrinkagePrior(priors.HORSESHOE, global_scale=0.3, max_variance=3.0)
    # Uneven gaps, tied rows, and a knot with no data.
    knots = np.array([0, 0, 1, 2, 2, 4, 5, 5])
    spacing = np.array([0.0, 1.0, 0.3, 0.3, 2.0, 0.5])
    terms = [ProcessTerm(rng.permutation(knots), spacing, sign) for sign in signs]
    sampler_terms = [term._replace(spacing=np.ones(6)) for term in terms] if broken else terms
    X = make_collinear_design(8, 2) / 2
    sampler = ProcessRegression(sampler_terms, X, np.zeros(8), likelihood, prior, 0.5, 0.3, sweep_count=2)

    def draw_term(rng, sign):
        while True:
            global_variance = (0.3 * rng.standard_cauchy()) ** 2
            variances = np.r_[0.5, global_variance * spacing[1:] * rng.standard_cauchy(5) ** 2]
            if variances.max() <= prior.max_variance:
                increments = rng.normal(0, np.sqrt(variances))
                increments[1:] = sign * np.abs(increments[1:]) if sign else increments[1:]
                return increments, variances, [global_variance]

    def draw_prior(rng):
        parts = map(np.concatenate, zip(*(draw_term(rng, sign) for sign in signs), strict=True))
        scale = np.tan(rng.uniform(np.arctan(MIN_GAUSSIAN_SCALE), np.pi / 2))
        return ProcessState(*parts, rng.normal(0, 0.5**0.5, 2), scale)

    def compute_predictor(state):
        levels = state.increments.reshape(len(terms), -1).cumsum(axis=1)
        curves = (values[term.knot_indices] for values, term in zip(levels, terms, strict=True))
        return 0.3 + X @ state.coefficients + sum(curves)

    def step(rng, state, y):
        sampler.y = y
        return sampler.step(rng, state)

    def compute_statistics(state, y):
        mean = {GAUSSIAN: np.asarray, BERNOULLI: expit, POISSON: np.exp}[kind](compute_predictor(state))
        return [*np.concatenate(state[:4]), state.scale, np.sum(y - mean), np.sum((y - mean) ** 2)]

    def simulate_data(rng, state):
        return simulate_response(rng, likelihood, compute_predictor(state), state.scale)

    return compute_geweke_score(draw_prior, simulate_data, step, compute_statistics, run_count=RUN_COUNT)


@pytest.fixture
def small_blocks(monkeypatch):
    for module, column_count in ((group_regression, 4), (sparse_regression, 3)):
        monkeypatch.setattr(module, "MAX_JOINT_COLUMNS", column_count)
        monkeypatch.setattr(module, "MAX_BLOCK_COLUMNS", column_count)


def test_group_regression_is_invariant():
    assert score_group_sampler() < MAX_Z_SCORE


def test_blocked_group_regression_is_invariant(small_blocks):
    assert score_group_sampler() < MAX_Z_SCORE


@pytest.mark.parametrize("broken", ["variances", "noise"])
def test_incorrect_group_regression_is_detected(broken):
    assert score_group_sampler(broken) > MAX_Z_SCORE


@pytest.mark.parametrize("prior", ["normal", "point mass", "two normals", "dl", "lasso", "horseshoe"])
def test_blocked_logistic_regression_is_invariant(prior, small_blocks):
    assert score_sparse_sampler(LOGIT, PRIORS[prior]) < MAX_Z_SCORE


@pytest.mark.parametrize("prior", ["cauchy slab", "lasso", "adaptive lasso", "horseshoe"])
def test_quantile_regression_is_invariant(prior):
    assert score_sparse_sampler(QUANTILE, PRIORS[prior]) < MAX_Z_SCORE


def test_incorrect_logistic_regression_is_detected():
    assert score_sparse_sampler(LOGIT, PRIORS["dl"], sampler_prior=PRIORS["dl"]._replace(alpha=0.6)) > MAX_Z_SCORE


def test_incorrect_quantile_regression_is_detected():
    incorrect = QUANTILE._replace(scale_prior_shape=5.0)
    assert score_sparse_sampler(QUANTILE, PRIORS["horseshoe"], sampler_likelihood=incorrect) > MAX_Z_SCORE


def test_spatial_inclusion_is_invariant_and_errors_are_detected():
    assert score_inclusion_sampler() < MAX_Z_SCORE < score_inclusion_sampler(broken=True)


@pytest.mark.parametrize("kind", [GAUSSIAN, BERNOULLI, POISSON], ids=["gaussian", "bernoulli", "poisson"])
@pytest.mark.parametrize("signs", [[0.0], [-1.0, 0.0]], ids=["free", "monotone and free"])
def test_horseshoe_process_is_invariant(kind, signs):
    assert score_process_sampler(kind, signs) < MAX_Z_SCORE


@pytest.mark.parametrize("kind", [GAUSSIAN, POISSON], ids=["collapsed", "local"])
def test_incorrect_horseshoe_process_is_detected(kind):
    assert score_process_sampler(kind, [0.0], broken=True) > MAX_Z_SCORE
