"""The Kalman recursions against direct conditioning of the joint normal distribution."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from smokecal.calibrate.gaussian_process.state_space import StateSpaceModel, compute_forecast_variance

RHO = np.array([0.95, 0.4])
VARIANCE = np.array([[0.7], [0.2]])
NOISE_VARIANCE = 0.1
HOUR_COUNT = 7
SITE_COUNT = 4


def simulate_problem(seed, missing_fraction):
    """Return the field covariances at the sites and one more location, and (hour, site) values."""
    rng = np.random.default_rng(seed)
    position = rng.uniform(0, 100, SITE_COUNT + 1)
    covariance = VARIANCE[:, :, None] * np.exp(
        -np.abs(position[:, None] - position) / np.array([80, 10])[:, None, None]
    )
    shape = (HOUR_COUNT, SITE_COUNT)
    return covariance, np.where(rng.random(shape) < missing_fraction, np.nan, rng.normal(size=shape))


def condition_directly(covariance, values, max_lead):
    lag = np.abs(np.subtract.outer(*2 * [np.arange(HOUR_COUNT + max_lead)]))
    prior = sum(np.kron(rho**lag, block) for rho, block in zip(RHO, covariance, strict=True))
    padded = np.pad(values, ((0, max_lead), (0, 1)), constant_values=np.nan).ravel()
    mask = np.isfinite(padded)
    weights = prior[:, mask] @ np.linalg.inv(prior[np.ix_(mask, mask)] + NOISE_VARIANCE * np.eye(mask.sum()))
    mean = weights @ padded[mask]
    variance = np.diag(prior - weights @ prior[mask])
    return mean.reshape(-1, SITE_COUNT + 1), variance.reshape(-1, SITE_COUNT + 1)


def run_filter(model, values, state=None):
    return list(model.filter(state or model.get_stationary_state(), values, NOISE_VARIANCE))


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 0.8, 1]))
def test_forecast_and_smoother_match_direct_conditioning(seed, missing_fraction):
    covariance, values = simulate_problem(seed, missing_fraction)
    model = StateSpaceModel(RHO, covariance[:, :SITE_COUNT, :SITE_COUNT])
    kriging = model.build_kriging(covariance[:, :, :SITE_COUNT], VARIANCE)
    steps = run_filter(model, values)
    mean, variance = condition_directly(covariance, values, max_lead=3)

    leads = np.arange(4)
    last_state = steps[-1].state
    np.testing.assert_allclose(RHO ** leads[:, None] @ kriging.compute_mean(last_state), mean[-4:], atol=1e-4)
    forecast_variance = compute_forecast_variance(RHO, VARIANCE, kriging.compute_covariance(last_state), leads)
    np.testing.assert_allclose(forecast_variance, variance[-4:], atol=1e-4)
    for hour, state in enumerate(model.smooth(steps)):
        np.testing.assert_allclose(kriging.compute_mean(state).sum(axis=0), mean[hour], atol=1e-4)
        np.testing.assert_allclose(kriging.compute_covariance(state).sum(axis=(0, 1)), variance[hour], atol=1e-4)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 1]))
def test_transferred_state_equals_filtering_with_the_new_site_throughout(seed, missing_fraction):
    covariance, values = simulate_problem(seed, missing_fraction)
    values = np.column_stack([np.r_[np.full(4, np.nan), 1, 2, 3], values])
    model = StateSpaceModel(RHO, covariance)
    early_state = run_filter(StateSpaceModel(RHO, covariance[:, 1:, 1:]), values[:4, 1:])[-1].state
    transferred = model.transfer_state(early_state, np.arange(SITE_COUNT), np.arange(1, SITE_COUNT + 1))
    actual = run_filter(model, values[4:], transferred)[-1].state
    expected = run_filter(model, values)[-1].state
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-5)
    np.testing.assert_allclose(actual.covariance, expected.covariance, atol=1e-5)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3]))
def test_reusing_the_gain_equals_filtering_another_series(seed, missing_fraction):
    covariance, values = simulate_problem(seed, missing_fraction)
    model = StateSpaceModel(RHO, covariance[:, :SITE_COUNT, :SITE_COUNT])
    other_values = np.sin(5 * values)
    means = np.zeros((len(RHO), SITE_COUNT, 1))
    for step, row in zip(run_filter(model, values), other_values, strict=True):
        means = model.apply_gain(step, means, row[:, None])[0]
    np.testing.assert_allclose(means[:, :, 0], run_filter(model, other_values)[-1].state.mean, atol=1e-9)


def test_without_sites_the_forecast_is_the_prior():
    model = StateSpaceModel(RHO, np.zeros((2, 0, 0)))
    state = run_filter(model, np.zeros((3, 0)))[-1].state
    error_covariance = model.build_kriging(np.zeros((2, 1, 0)), VARIANCE).compute_covariance(state)
    np.testing.assert_allclose(compute_forecast_variance(RHO, VARIANCE, error_covariance, np.arange(2)), 0.9)
