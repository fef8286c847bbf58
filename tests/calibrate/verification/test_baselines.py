"""Each baseline against an independent computation, and the selection of models and folds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, signal, stats

from smokecal.calibrate.data import History, Places, Run, label_covariates
from smokecal.calibrate.verification.baselines import (
    InverseDistance,
    OrdinaryKriging,
    PersistedResidual,
    compute_reference_forecasts,
)
from smokecal.calibrate.verification.catalog import BASELINES, THESIS_VARIANTS, select_models
from smokecal.calibrate.verification.folds import assign_site_folds
from smokecal.calibrate.verification.results import compute_forecast_columns
from smokecal.configs.errors import InputError
from smokecal.configs.model import ModelSettings

ONE_DAY = pd.Timedelta(days=1)
# The rows of the simulated forecast that the `history` fixture covers.
WINDOW = slice(-768, -48)


def simulate_history(seed=0, hour_count=24 * 60, site_count=12):
    """Return log readings of 3 + 0.5 * forecast, plus a field that is correlated in space and time."""
    rng = np.random.default_rng(seed)
    times = pd.date_range("2020-08-01 01:00", periods=hour_count, freq="h")
    forecast = np.abs(signal.lfilter([0.5], [1, -0.9], rng.normal(size=(hour_count, site_count)), axis=0))
    covariates = label_covariates(forecast[..., None].astype("f4"), times, ("forecast",))
    run = Run(times[0] - ONE_DAY, times[0] - ONE_DAY, covariates)
    ids = np.array([f"s{index:02}" for index in range(site_count)])
    sites = Places(rng.uniform(46, 48, site_count), rng.uniform(-122, -119, site_count), (run,), ids, ("forecast",))
    cholesky = np.linalg.cholesky(np.exp(-sites.compute_distances(sites) / 150))
    residuals = signal.lfilter([0.25], [1, -0.85], rng.normal(size=forecast.shape) @ cholesky.T, axis=0)
    return History.from_array(sites, times, 3 + 0.5 * forecast + residuals)


def fit_and_predict(name, history, locations, horizon=6):
    times = pd.date_range(history.issue_time, periods=horizon + 1, freq=history.step)
    return compute_forecast_columns(BASELINES[name](history, horizon).predict(history, locations, times))


def add_second_model(history, log_forecast, first_row=0):
    run = history.sites.runs[0]
    covariates = run.covariates.copy(data=log_forecast[..., None].astype("f4"))[first_row:]
    runs = (run, replace(run, covariates=covariates, model="b"))
    return replace(history, sites=replace(history.sites, runs=runs, models={run.model: "smoke", "b": "total"}))


@pytest.fixture(scope="module")
def history():
    """Thirty days of readings, with 48 further hours of forecast."""
    season = simulate_history()
    return season.select_window(season.times[-49], 30 * ONE_DAY)


@pytest.fixture(scope="module")
def forecast(history):
    return history.sites.runs[0].forecast.to_numpy()


def test_raw_and_linear_equal_the_forecast_and_its_least_squares_fit(history, forecast):
    coefficients = np.polyfit(forecast[WINDOW].ravel().astype(float), history.observed.ravel(), 1)
    np.testing.assert_allclose(fit_and_predict("raw", history, history.sites)["log_mean"], forecast[-49:-42])
    linear = fit_and_predict("linear", history, history.sites)["log_mean"]
    np.testing.assert_allclose(linear, np.polyval(coefficients, forecast[-49:-42]), 1e-6)


def test_persistence_is_the_latest_reading_at_the_site_or_its_nearest_monitor(history):
    observed = history.observed.copy()
    observed[-5:, 1] = np.nan
    incomplete = history.assign_values(log_pm25=observed).select(slice(1, None))
    nearest = 2 + history.sites.compute_distances(history.sites)[0, 2:].argmin()
    expected = np.tile([observed[-1, nearest], observed[-6, 1], *observed[-1, 2:]], (7, 1))
    np.testing.assert_allclose(fit_and_predict("persistence", incomplete, history.sites)["log_mean"], expected)
    times = pd.date_range(history.issue_time, periods=7, freq="h")
    np.testing.assert_allclose(compute_reference_forecasts(incomplete, history.sites, times)["persistence"], expected)


def test_kalman_bias_is_the_posterior_mean_of_a_daily_random_walk(history, forecast):
    ratio = PersistedResidual.fit_kalman(history, 24).bias_variance_ratio
    errors = (history.observed[:, 0] - forecast[WINDOW, 0])[4::24]
    days = np.arange(len(errors))
    covariance = 1e6 + ratio * np.minimum.outer(days, days)
    bias = covariance[-1] @ np.linalg.solve(covariance + np.eye(len(days)), errors)
    predicted = fit_and_predict("kalman", history, history.sites, 24)["log_mean"]
    assert predicted[5, 0] == pytest.approx(forecast[-44, 0] + bias, abs=1e-4)


def test_emos_maximizes_the_censored_likelihood(history, forecast):
    censored = history.assign_values(log_pm25=np.maximum(history.observed - 3.2, 0))
    x = forecast[WINDOW].ravel().astype(float)
    y = censored.observed.ravel()

    def compute_loss(coefficients):
        normal = stats.norm(coefficients[0] + coefficients[1] * x, np.exp(coefficients[2] + coefficients[3] * x))
        return -np.where(y > 0, normal.logpdf(y), normal.logcdf(0)).mean()

    fitted = BASELINES["emos"](censored, 1).unmonitored[[0, 1, 3, 4]]
    np.testing.assert_allclose(fitted, optimize.minimize(compute_loss, np.zeros(4)).x, atol=2e-3)
    np.testing.assert_allclose(fitted[:2], [-0.2, 0.5], atol=0.08)


def test_kriging_matches_the_lagrange_multiplier_system(history):
    distances = history.sites.compute_distances(history.sites)
    system = np.pad(np.exp(-distances[1:, 1:] / 200) + 0.1 * np.eye(11), (0, 1), constant_values=1)
    system[-1, -1] = 0
    expected = np.linalg.solve(system, [*np.exp(-distances[0, 1:] / 200), 1])[:-1] @ history.observed[-1, 1:]
    estimates = OrdinaryKriging(200, 0.1).predict_leave_one_out(distances, history.observed[-1:])
    assert estimates[0, 0] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("interpolator", [OrdinaryKriging(200, 0.1), InverseDistance(), InverseDistance(np.inf)])
@settings(max_examples=15)
@given(missing=st.sets(st.integers(1, 11), max_size=10))
def test_leave_one_out_equals_interpolation_from_the_other_observed_sites(history, interpolator, missing):
    distances = history.sites.compute_distances(history.sites)
    field = history.observed[-1].copy()
    field[list(missing)] = np.nan
    others = np.flatnonzero(np.isfinite(field))[1:]
    expected = interpolator.predict(distances[:1, others], distances[np.ix_(others, others)], field[others])
    estimates = interpolator.predict_leave_one_out(distances, field[None])[0]
    assert estimates[0] == pytest.approx(expected[0])
    np.testing.assert_array_equal(np.isnan(estimates), np.isnan(field))


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_standardized_errors_have_unit_variance_with_and_without_a_monitor(name):
    season = simulate_history(seed=1, site_count=30)
    monitored = season.select(slice(0, 20))
    model = BASELINES[name](monitored.select_window(season.times[719], 30 * ONE_DAY), 6)
    errors = []
    for step in range(720, 1430, 7):
        recent = monitored.select_window(season.times[step], 10 * ONE_DAY)
        columns = compute_forecast_columns(model.predict(recent, season.sites, season.times[step : step + 7]))
        errors.append(((season.observed[step : step + 7] - columns["log_mean"]) / columns["log_sd"])[[1, 6]])
    squares = np.mean(np.square(errors), axis=0)
    np.testing.assert_allclose(np.sqrt([squares[:, :20].mean(axis=1), squares[:, 20:].mean(axis=1)]), 1, atol=0.2)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    seed=st.integers(0, 99),
    hour_count=st.integers(1, 60),
    site_count=st.integers(0, 4),
    missing_fraction=st.sampled_from([0, 0.7, 1]),
)
def test_every_baseline_is_finite_for_any_history(seed, hour_count, site_count, missing_fraction):
    season = simulate_history(seed, hour_count, 4)
    is_missing = np.random.default_rng(seed).random(season.observed.shape) < missing_fraction
    incomplete = season.assign_values(log_pm25=np.where(is_missing, np.nan, season.observed)).select(slice(site_count))
    for name in BASELINES:
        columns = fit_and_predict(name, incomplete, season.sites, horizon=30)
        assert columns["log_mean"].shape == columns["log_sd"].shape == (31, 4)
        assert np.isfinite(columns["log_mean"]).all()
        assert (columns["log_sd"] > 0).all()


def test_raw_is_the_training_mean_where_no_run_covers_an_hour(history):
    predicted = fit_and_predict("raw", history, history.sites, horizon=60)["log_mean"]
    assert predicted[-1] == pytest.approx(history.observed.mean())


def test_collocated_monitors_share_a_fold_and_a_new_monitor_changes_no_other(history):
    sites = replace(history.sites, latitude=history.sites.latitude.copy(), longitude=history.sites.longitude.copy())
    sites.latitude[7] = sites.latitude[2] + 0.001
    sites.longitude[7] = sites.longitude[2]
    observed = history.observed.copy()
    observed[:100, 11] = np.nan
    changed = replace(history, sites=sites).assign_values(log_pm25=observed)
    expected = [[2, 7] if site == 2 else [site] for site in range(12) if site != 7]
    assert sorted(fold.tolist() for fold in assign_site_folds(changed, 99)) == expected
    earlier = [fold.tolist() for fold in assign_site_folds(changed.select(slice(11)), 3)]
    assert [fold[fold != 11].tolist() for fold in assign_site_folds(changed, 3)] == earlier


def test_linear_regresses_on_the_subset_of_models_that_covers_each_hour(history, forecast):
    second = np.random.default_rng(1).gamma(2, size=forecast.shape)
    second[-46:] = np.nan
    two_models = add_second_model(history.assign_values(log_pm25=history.observed + 0.3 * second[WINDOW]), second)
    design = np.stack([np.ones_like(forecast), forecast, second], axis=-1)
    predicted = fit_and_predict("linear", two_models, two_models.sites)["log_mean"]
    for lead, size in ((2, 3), (3, 2)):
        coefficients = np.linalg.lstsq(design[WINDOW, :, :size].reshape(-1, size), two_models.observed.ravel())[0]
        np.testing.assert_allclose(predicted[lead], design[lead - 49, :, :size] @ coefficients, 1e-5)
    one_model = replace(two_models, sites=history.sites)
    for name in ("emos", "kriging"):
        sds = [fit_and_predict(name, case, case.sites)["log_sd"][2].mean() for case in (two_models, one_model)]
        assert sds[0] < 0.9 * sds[1]


def test_linear_ignores_a_model_without_training_pairs(history):
    two_models = add_second_model(history, np.full((1440, 12), 6.0), first_row=-48)
    actual, expected = (fit_and_predict("linear", case, case.sites)["log_mean"] for case in (two_models, history))
    np.testing.assert_allclose(actual, expected)


def test_select_models_expands_groups_and_suggests_similar_names():
    def list_names(names, forecasts=("HRRR",)):
        return [spec.name for spec in select_models(names, ModelSettings(preset="thesis"), forecasts)]

    assert list_names(None) == ["thesis", *BASELINES]
    assert list_names(" Linear, variants,linear") == ["linear", *THESIS_VARIANTS]
    assert list_names("baselines,without", ["a", "B"])[-3:] == ["raw_B", "without_a", "without_B"]
    assert "raw" not in list_names(None, [])
    *variants, thesis = (spec.settings for spec in select_models("variants,thesis", ModelSettings(), []))
    assert len(set(variants)) == 16
    assert thesis == variants[-1]
    with pytest.raises(InputError, match='Did you mean "persistence"'):
        list_names("persistance")
