"""The thesis preset's public interface, with predictions checked against dense Gaussian conditioning."""

import io
import itertools
import json
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.special import kv

from smokecal.calibrate import History, Places, Predictive, Run, SpatialAdditive
from smokecal.calibrate.data import label_covariates
from smokecal.calibrate.spatial.thesis import fitted
from smokecal.configs.errors import InputError
from smokecal.configs.model import ModelSettings, ThesisSettings
from smokecal.features.rings import COVARIATE_NAMES, difference_ring_means

HOUR = pd.Timedelta(hours=1)
TIMES = pd.date_range("2024-08-01 01:00", periods=140, freq="h")
FIT_TIME = TIMES[119]
ISSUE_TIME = TIMES[129]
pytestmark = pytest.mark.slow
# Shorter than a configuration allows, but long enough to fit the strong effect of `simulate_history`.
SHORT_CHAINS = {"chains": 2, "warmup": 10, "draws": 6, "max_draws": 0}


def simulate_history(site_count=7, covariate_count=3):
    """The first covariate has a curved effect that grows to the north; the others have none."""
    rng = np.random.default_rng(0)
    latitude = rng.uniform(47, 48, site_count)
    longitude = rng.uniform(-121, -120, site_count)
    x = rng.uniform(0, 3, (len(TIMES), site_count, covariate_count)).astype(np.float32)
    residual = np.zeros(x.shape[:2])
    for time in range(1, len(TIMES)):
        residual[time] = 0.8 * residual[time - 1] + rng.normal(0, 0.15) + rng.normal(0, 0.05, site_count)
    observed = 2 + (latitude - 46.5) * x[..., 0] ** 2 / 4 + residual + rng.normal(0, 0.1, residual.shape)
    observed[rng.random(observed.shape) < 0.1] = np.nan
    observed[30:80, 0] = observed[10:13] = np.nan
    x[..., 1:2] += x[..., :1]  # the model subtracts the forecast from mean_10
    run = Run(TIMES[0] - HOUR, TIMES[0] - HOUR, label_covariates(x, TIMES, COVARIATE_NAMES[:covariate_count]))
    ids = np.array([f"site{index}" for index in range(site_count)])
    return History.from_array(
        Places(latitude, longitude, (run,), ids, COVARIATE_NAMES[:covariate_count]), TIMES, observed
    )


def truncate_history(history, time):
    return history.select_window(time, time - TIMES[0] + HOUR)


def fit_model(history, **options):
    settings = ThesisSettings().model_copy(update=SHORT_CHAINS | options)
    with dask.config.set(num_workers=1):  # on a model this small, threads only contend for the GIL
        return SpatialAdditive(preset="thesis", thesis=settings).fit(truncate_history(history, FIT_TIME))


def get_log_sd(prediction, name="log_quantile"):
    return Predictive(prediction[name]).log_sd().values


def transform_covariates(history, change):
    runs = tuple(
        replace(run, covariates=run.covariates.copy(data=change(run.covariates.values.copy())))
        for run in history.sites.runs
    )
    return replace(history, sites=replace(history.sites, runs=runs))


FULL_HISTORY = simulate_history()
TRAINING_HISTORY = FULL_HISTORY.select(slice(0, 5))


@pytest.fixture(scope="module")
def converged_model():
    return fit_model(TRAINING_HISTORY, warmup=60, draws=250, max_draws=2000)


def compute_matern(first, second, range_km):
    x = np.maximum(first.compute_distances(second) / range_km, 1e-9)
    return x * x * kv(2, x) / 2


def compute_dense_posterior(parameters, history, places, times):
    """Return the mixture's mean and covariance over (time, place), from all the history's readings at once."""
    sites = parameters.sites
    basis = parameters.basis
    hour, history_site = np.nonzero(np.isfinite(history.observed))
    site = parameters.sites.get_indices(history.sites)[history_site]
    target_hours, location = np.divmod(np.arange(len(times) * len(places)), len(places))
    target_hours = np.asarray((times - history.times[0]) // HOUR)[target_hours]

    def compute_covariance(spatial, first, second):
        return parameters.residual_variance * spatial * parameters.rho ** np.abs(np.subtract.outer(first, second))

    nugget = 1e-6 * np.eye(len(sites))
    residual_range_km = parameters.residual_range_km
    site_correlation = compute_matern(sites, sites, residual_range_km) + nugget
    total = compute_covariance(site_correlation[np.ix_(site, site)], hour, hour)
    cross_correlation = compute_matern(places, sites, residual_range_km)
    cross = compute_covariance(cross_correlation[np.ix_(location, site)], target_hours, hour)
    gain = np.linalg.solve(total + parameters.noise_variance * np.eye(len(hour)), cross.T).T
    correlation = compute_matern(places, places, residual_range_km)[np.ix_(location, location)]
    covariance = compute_covariance(correlation, target_hours, target_hours) - gain @ cross.T
    observed_terms = difference_ring_means(history.sites.get_covariates(history.times, history.issue_time))
    observed_design = basis.compute_design(observed_terms)[hour, history_site]
    terms = difference_ring_means(places.get_covariates(times, history.issue_time))
    design = basis.compute_design(terms).reshape(len(location), -1)
    means = []
    for beta, amplitudes, range_km in zip(
        parameters.beta, parameters.amplitudes, parameters.beta_range_km, strict=True
    ):
        cross_correlation = compute_matern(sites, places, range_km)
        weights = np.linalg.solve(compute_matern(sites, sites, range_km) + nugget, cross_correlation)
        regression = parameters.level + np.sum(observed_design * beta.T[site], axis=1)
        residuals = history.observed[hour, history_site] - regression
        means.append(parameters.level + np.sum(design * (beta @ weights).T[location], axis=1) + gain @ residuals)
        conditional_correlation = compute_matern(places, places, range_km) - cross_correlation.T @ weights
        conditional_correlation = conditional_correlation[np.ix_(location, location)]
        covariance += conditional_correlation * (design * amplitudes**2 @ design.T) / len(parameters.beta)
    return np.mean(means, axis=0), covariance + np.cov(means, rowvar=False, ddof=0)


def assert_matches_dense_posterior(result, history, times):
    mean, covariance = compute_dense_posterior(result.parameters, history, FULL_HISTORY.sites, times)
    prediction = result.predict(FULL_HISTORY.sites, times)
    np.testing.assert_allclose(prediction.log_mean.values.ravel(), mean, atol=2e-4)
    np.testing.assert_allclose(get_log_sd(prediction).ravel(), np.sqrt(np.diag(covariance)), atol=2e-4)
    return mean, covariance


def test_fit_recovers_truth_and_selects_only_active_effect(converged_model):
    fit = converged_model.fit_
    summary = json.loads(json.dumps(fit.summary(), allow_nan=False))
    assert (summary["sites"], summary["selected"]) == (5, ["forecast"])
    assert summary["readings"] == np.isfinite(truncate_history(TRAINING_HISTORY, FIT_TIME).observed).sum()
    assert fit.converged
    assert summary["rho"] == pytest.approx(0.8, abs=0.12)
    curves, sd = fit.effect(FULL_HISTORY.sites, "forecast", np.outer([0, 3], np.ones(7)))
    np.testing.assert_allclose(curves[1] - curves[0], (FULL_HISTORY.sites.latitude - 46.5) * 9 / 4, atol=0.4)
    assert 0 < sd[1, :5].mean() < sd[1, 5:].mean()
    phi = fit.shrinkage()["phi"]
    assert np.median(phi, axis=0).argmax() == 0
    np.testing.assert_allclose(phi.sum(axis=1), 1)


def test_update_equals_dense_conditioning(converged_model):
    history = truncate_history(TRAINING_HISTORY, ISSUE_TIME)
    assert converged_model.fit_.checkpoint_time > TIMES[0]
    assert_matches_dense_posterior(converged_model.update(history), history, TIMES[129:135])


def test_update_handles_added_removed_and_revised_monitors(converged_model):
    observed = FULL_HISTORY.observed.copy()
    observed[:122, 5:] = observed[24:, 1] = np.nan
    observed[100:110, 2] += 1
    history = truncate_history(FULL_HISTORY.assign_values(log_pm25=observed), ISSUE_TIME)
    result = converged_model.update(history.select(np.array([6, 0, 5, 2, 3, 4])))
    assert len(result.parameters.sites) == 7
    assert_matches_dense_posterior(result, history, TIMES[129:133])


def test_hindcast_equals_dense_conditioning(converged_model, monkeypatch):
    monkeypatch.setattr(fitted, "CHUNK_SIZE", 72)
    history = truncate_history(FULL_HISTORY.select(slice(0, 6)), ISSUE_TIME)
    assert_matches_dense_posterior(converged_model.hindcast(history), history, TIMES[8:15])


@pytest.mark.parametrize(("kind", "times"), [("update", TIMES[129:133]), ("hindcast", TIMES[9:13])])
def test_draws_have_the_joint_distribution(converged_model, kind, times):
    history = truncate_history(TRAINING_HISTORY, ISSUE_TIME)
    result = getattr(converged_model, kind)(history)
    mean, covariance = assert_matches_dense_posterior(result, history, times)
    sd = np.sqrt(np.diag(covariance))
    z_scores = (result.draw(FULL_HISTORY.sites, times, 6000).values.reshape(6000, -1) - mean) / sd
    np.testing.assert_allclose(z_scores.mean(axis=0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(z_scores.T), covariance / np.outer(sd, sd), atol=0.1)
    independent_draws = result.draw(FULL_HISTORY.sites, times, 6000, joint=False).values
    np.testing.assert_allclose(independent_draws.std(axis=0).ravel(), sd, rtol=0.06)
    single_draws = result.draw(FULL_HISTORY.sites.select(slice(6, 7)), times, 6000, joint=False).values
    np.testing.assert_allclose(single_draws, independent_draws[..., 6:], atol=1e-5)


def test_effect_rejects_unknown_covariate_and_is_zero_for_omitted_one(converged_model):
    values = np.ones((2, 5))
    with pytest.raises(InputError, match="'forcast' is unknown; choose from forecast"):
        converged_model.fit_.effect(TRAINING_HISTORY.sites, "forcast", values)
    assert not np.any(converged_model.fit_.effect(TRAINING_HISTORY.sites, COVARIATE_NAMES[-1], values))


def test_covariates_are_found_by_name(converged_model):
    result = converged_model.update(truncate_history(TRAINING_HISTORY, FIT_TIME))
    shuffled = replace(TRAINING_HISTORY.sites, covariate_names=TRAINING_HISTORY.sites.covariate_names[::-1])
    first, second = (result.predict(places, TIMES[120:]).log_mean for places in (TRAINING_HISTORY.sites, shuffled))
    np.testing.assert_array_equal(first, second)


def test_restored_fit_gives_identical_draws(converged_model):
    file = io.BytesIO()
    np.savez(file, **converged_model.to_arrays())
    arrays = dict(np.load(io.BytesIO(file.getvalue())))
    restored = SpatialAdditive.from_arrays(arrays)
    history = truncate_history(FULL_HISTORY, ISSUE_TIME)
    first, second = (
        fit.update(history).draw(FULL_HISTORY.sites, TIMES[129:], 5) for fit in (converged_model, restored)
    )
    np.testing.assert_array_equal(first, second)
    assert restored.fit_.summary() == converged_model.fit_.summary()
    with pytest.raises(InputError, match="format version 0"):
        SpatialAdditive.from_arrays(arrays | {"fit.version": np.array(0)})


def test_variance_grows_without_monitors(converged_model):
    empty_history = truncate_history(TRAINING_HISTORY, FIT_TIME + 500 * HOUR).select(np.empty(0, int))
    times = pd.DatetimeIndex([empty_history.issue_time])
    late = converged_model.update(empty_history).predict(TRAINING_HISTORY.sites, times)
    analysis = converged_model.update(truncate_history(TRAINING_HISTORY, FIT_TIME))
    fresh = analysis.predict(TRAINING_HISTORY.sites, TIMES[119:120])
    assert (get_log_sd(late) > get_log_sd(fresh)).all()
    assert (get_log_sd(late) ** 2 > converged_model.fit_.summary()["residual_variance"]).all()


def test_extrapolation_is_constant_and_background_is_smoke_free(converged_model):
    result = converged_model.update(truncate_history(TRAINING_HISTORY, FIT_TIME))
    times = TIMES[139:]
    edge, beyond, clean = (
        result.predict(
            transform_covariates(TRAINING_HISTORY, lambda x, value=value: 0 * x + [value, 2 * value, value]).sites,
            times,
        )
        for value in (3, 9, 0)
    )
    np.testing.assert_array_equal(edge.log_mean, beyond.log_mean)
    assert (beyond.log_mean > clean.log_mean + 1).all()
    np.testing.assert_allclose(beyond.background, clean.log_mean, atol=0.03)
    np.testing.assert_allclose(beyond.background, 2, atol=0.3)


OPTIONS = {
    "covariates": ["nearest", "rings"],
    "coefficients": ["constant", "spatial"],
    "effects": ["linear", "spline"],
    "residuals": ["independent", "spatial"],
}


@pytest.mark.parametrize("values", list(itertools.product(*OPTIONS.values())), ids="-".join)
def test_each_variant_has_its_structure_and_skill(values):
    options = dict(zip(OPTIONS, values, strict=True))
    model = fit_model(TRAINING_HISTORY, **options)
    fit = model.fit_
    assert fit.shrinkage()["lambda"].shape[1] == {"nearest": 1, "rings": 3}[options["covariates"]]
    curves = fit.effect(TRAINING_HISTORY.sites, "forecast", np.outer(np.linspace(0.1, 2.9, 9), np.ones(5)))[0].T
    assert (np.ptp(curves, axis=0).max() > 1e-9) == (options["coefficients"] == "spatial")
    assert (np.abs(np.diff(curves, 2)).max() > 1e-6) == (options["effects"] == "spline")
    assert (fit.summary()["residual_range_km"] > 1) == (options["residuals"] == "spatial")
    analysis = model.update(truncate_history(TRAINING_HISTORY, FIT_TIME))
    errors = analysis.predict(TRAINING_HISTORY.sites, TIMES[120:]).log_mean - TRAINING_HISTORY.observed[120:]
    assert np.nanmean(errors**2) < 0.5 * np.nanvar(TRAINING_HISTORY.observed)


def test_without_autoregression_forecast_ignores_current_reading():
    model = fit_model(TRAINING_HISTORY, autoregressive=False)
    history = truncate_history(TRAINING_HISTORY, FIT_TIME)
    smoky = history.assign_values(log_pm25=history.observed + 3)
    first, second = (
        model.update(variant).predict(TRAINING_HISTORY.sites, TIMES[119:121]).log_mean for variant in (history, smoky)
    )
    assert (second[0] > first[0] + 2).all()
    np.testing.assert_array_equal(first[1], second[1])


def mask_covariates(covariates):
    covariates[40:90] = covariates[125:] = covariates[:, 1] = np.nan
    return covariates


COLLOCATED_SITES = replace(TRAINING_HISTORY.sites, latitude=np.full(5, 47.0), longitude=np.full(5, -120.0))
EDGE_CASES = {
    "all-zero forecast": (transform_covariates(TRAINING_HISTORY, np.zeros_like), 0),
    "no runs": (replace(TRAINING_HISTORY, sites=replace(TRAINING_HISTORY.sites, runs=())), 0),
    "uncovered hours": (transform_covariates(TRAINING_HISTORY, mask_covariates), 3),
    "one site": (TRAINING_HISTORY.select(slice(1, 2)), 3),
    "shared coordinates": (replace(TRAINING_HISTORY, sites=COLLOCATED_SITES), 3),
    "stuck readings": (TRAINING_HISTORY.assign_values(log_pm25=np.ones_like(TRAINING_HISTORY.observed)), 3),
}


@pytest.mark.parametrize(("history", "effect_count"), EDGE_CASES.values(), ids=EDGE_CASES)
def test_edge_case_histories_give_finite_predictions(history, effect_count):
    fit = fitted.ThesisFit.from_arrays(fit_model(history).fit_.to_arrays())
    assert fit.shrinkage()["phi"].shape[1] == effect_count
    result = fit.update(truncate_history(history, FIT_TIME))
    prediction = result.predict(history.sites, TIMES[119:])
    assert np.nanmean(np.abs(prediction.log_mean[0] - history.observed[119])) < 1
    assert (get_log_sd(prediction, "reading_log_quantile") > get_log_sd(prediction)).all()
    assert np.isfinite(result.draw(history.sites, TIMES[119:], 3)).all()


def test_single_reading_is_not_converged():
    observed = np.full_like(TRAINING_HISTORY.observed, np.nan)
    observed[119, 2] = 1.0
    history = TRAINING_HISTORY.assign_values(log_pm25=observed)
    model = fit_model(history)
    assert not model.fit_.converged
    prediction = model.update(truncate_history(history, FIT_TIME)).predict(TRAINING_HISTORY.sites, TIMES[119:])
    assert np.isfinite(get_log_sd(prediction)).all()


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (TRAINING_HISTORY.assign_values(log_pm25=TRAINING_HISTORY.observed * np.nan), "no monitor readings"),
        (simulate_history(251), "up to 250 monitors"),
    ],
)
def test_empty_or_oversized_history_raises_input_error(history, message):
    with pytest.raises(InputError, match=message):
        fit_model(history)


def test_documented_examples_run(converged_model):
    page = (Path(__file__).parents[4] / "docs" / "thesis.md").read_text()
    for block in re.findall(r"```toml\n(.*?)```", page, re.DOTALL):
        assert ModelSettings.model_validate(tomllib.loads(block)["model"]).preset == "thesis"
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    namespace = {"model": converged_model, "history": TRAINING_HISTORY}
    exec(example, namespace)
    assert namespace["mean"].shape == namespace["sd"].shape == (50, 5)
