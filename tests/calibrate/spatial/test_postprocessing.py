"""Forecasts of the shipped post-processor from monitors alone, on small simulated networks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

from smokecal.calibrate import History, Places, Predictive, SpatialAdditive
from smokecal.calibrate.spatial.postprocessing.features import (
    LEAD_FEATURE_COUNT,
    MEDIAN_TERM_COUNT,
    LeadArrays,
    MonitorFeatures,
)
from smokecal.calibrate.spatial.postprocessing.migration import compute_version_1_features, merge_ensemble, pad_network
from smokecal.calibrate.spatial.postprocessing.network import compute_median_and_slopes
from smokecal.configs.model import ModelSettings, WeightsFile

STORED = Path(__file__).with_name("stored")
TIMES = pd.date_range(end="2024-08-20 15:00", periods=24 * 12, freq="h")
MONTH = pd.Timedelta(days=30)


def simulate_clean_air(seed, times=TIMES):
    rng = np.random.default_rng(seed)
    sites = Places(46 + 2 * rng.random(12), -121 + 3 * rng.random(12), ids=np.arange(12).astype(str), models={})
    fields = pd.DataFrame(rng.normal(size=(len(times), 13))).ewm(span=12).mean().to_numpy()
    observed = 1.8 + 0.7 * (fields[:, :12] + fields[:, 12:]) + rng.normal(0, 0.07, (len(times), 12))
    return History.from_array(sites, times, observed)


@pytest.fixture(scope="module", params=[0, 1])
def clean_history(request):
    return simulate_clean_air(request.param)


@pytest.fixture(scope="module")
def fitted_model(clean_history):
    return SpatialAdditive().fit(clean_history.select_window(TIMES[-15], MONTH))


def replace_last_values(history, pm25, sites=0):
    observed = history.observed.copy()
    observed[-len(pm25) :, sites] = np.log1p(pm25)
    return history.assign_values(log_pm25=observed)


def mark_last_unresolved(history, pm25, probability):
    """Return `history` with an unresolved last reading at its first site, as quality control passes it."""
    unresolved = np.full(history.observed.shape, np.nan)
    unresolved[-1, 0] = np.log1p(pm25)
    history = replace_last_values(history, [pm25 if probability >= 0.5 else np.nan])
    return history.assign_values(unresolved=unresolved, unresolved_probability=0 * unresolved + probability)


def make_lead_times(history):
    return pd.date_range(history.issue_time, periods=73, freq="h")


def predict_distribution(fitted_model, history, locations=None):
    return Predictive(
        fitted_model.update(history).predict(locations or history.sites, make_lead_times(history))["log_quantile"]
    )


def offset_first_site(history, northward_km):
    sites = history.sites
    return Places(
        sites.latitude[0] + np.array(northward_km) / 111.2, np.full(len(northward_km), sites.longitude[0]), models={}
    )


def test_clean_air_has_a_heavy_upper_tail(clean_history, fitted_model):
    tomorrow = predict_distribution(fitted_model, clean_history).isel(time=24)
    quantiles = [tomorrow.log_quantile_at(ndtr(score)).mean() for score in range(4)]
    assert quantiles[3] - quantiles[2] > 1.5 * (quantiles[1] - quantiles[0])  # they are equal for a normal


def test_sudden_plume_is_likely_to_persist_12_hours(clean_history, fitted_model):
    chance = predict_distribution(fitted_model, replace_last_values(clean_history, [600, 600])).exceedance(35.5)[12]
    assert 0.6 < chance[0] < 0.95  # 15 of 18 real ones did
    assert chance[1:].median() < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_median_is_stable_between_issues_while_a_monitor_reads_a_steady_200(seed):
    history = replace_last_values(simulate_clean_air(seed), np.full(40, 200))
    medians = []
    for issue_time in TIMES[-38:]:
        if not medians or issue_time.hour == 0:
            fitted_model = SpatialAdditive().fit(history.select_window(issue_time.floor("D"), MONTH))
        medians.append(
            float(predict_distribution(fitted_model, history.select_window(issue_time, MONTH)).median()[12, 0])
        )
    assert np.exp(np.abs(np.diff(np.log(medians)))).max() < 1.3
    assert min(medians) > 30


def test_interval_width_at_1_km_matches_collocated_spread(clean_history, fitted_model):
    smoky = replace_last_values(clean_history, [20, 60, 150, 300, 420, 380, 500, 610, 745])
    present = predict_distribution(fitted_model, smoky, offset_first_site(clean_history, [1, 25])).isel(time=0)
    factor = np.sqrt(present.quantile(0.95) / present.quantile(0.05))
    assert 500 < present.median()[0] < 900
    assert 1.2 < factor[0] < min(2.3, factor[1])  # in smoke, 90% of monitors within 4 km agree to a factor of 2


def test_mean_in_heavy_smoke_is_bounded(clean_history, fitted_model):
    rng = np.random.default_rng(0)
    heavy = replace_last_values(
        clean_history, np.geomspace(10, 400, 14)[:, None] * rng.lognormal(0, 0.4, (14, 12)), slice(None)
    )
    distribution = predict_distribution(fitted_model, heavy)
    assert (distribution.mean() / distribution.median()).where(distribution.median() > 35).max() < 3.5
    assert distribution.mean().max() < 1.6 * np.expm1(heavy.observed.max())


@pytest.mark.slow
@pytest.mark.parametrize("probability", [0.25, 0.8])
def test_unresolved_reading_is_mixed_in_locally_with_its_probability(clean_history, fitted_model, probability):
    locations = offset_first_site(clean_history, [0, 300])
    history = mark_last_unresolved(clean_history, 600, probability)
    chance = predict_distribution(fitted_model, history, locations).exceedance(35.5)[0]
    assert chance[0] == pytest.approx(probability, abs=0.1)
    assert chance[1] < 0.1
    is_smoky = fitted_model.update(history).draw(locations, make_lead_times(clean_history)[:4], 1000)[
        :, :, 0
    ] > np.log1p(35.5)
    assert is_smoky.all("time").mean() > 0.65 * is_smoky.any("time").mean()  # most paths follow one outcome


def test_present_value_is_continuous_in_a_first_high_reading(clean_history, fitted_model):
    histories = (mark_last_unresolved(clean_history, 480, 0.91), mark_last_unresolved(clean_history, 520, 0.87))
    lower, higher = (float(predict_distribution(fitted_model, history).median()[0, 0]) for history in histories)
    assert lower > 300
    assert higher == pytest.approx(lower, rel=0.15)


@pytest.mark.slow
def test_fireworks_are_forecast_to_clear_and_the_same_rise_in_august_is_not():
    medians = []
    for issue_time in ("2024-07-05 07:00", "2024-08-05 07:00"):  # local midnight
        history = simulate_clean_air(0, pd.date_range(end=issue_time, periods=len(TIMES), freq="h"))
        history = replace_last_values(history, np.outer([15, 60, 140], np.linspace(0.5, 1.5, 12)), slice(None))
        fitted_model = SpatialAdditive().fit(history.select_window(history.times[-8], MONTH))
        medians.append(predict_distribution(fitted_model, history).median()[14:49].mean())
    assert medians[0] < 15
    assert medians[1] > 1.5 * medians[0]


@pytest.mark.slow
def test_map_is_continuous_and_independent_of_the_requested_locations(clean_history, fitted_model):
    smoky = replace_last_values(clean_history, [80, 200])
    transect = offset_first_site(clean_history, np.arange(-100, 100, 0.1))
    knots = predict_distribution(fitted_model, smoky, transect).log_quantile
    assert (knots.diff("normal_score") > 0).all()
    assert abs(knots.diff("place").isel(place=np.r_[:950, 1050:1999])).max() < 0.1
    single = fitted_model.update(smoky).predict(transect.select(np.array([1234])), make_lead_times(clean_history)[3:9])
    np.testing.assert_allclose(single["log_quantile"][:, :, 0], knots[:, 3:9, 1234], atol=5e-3)  # see `Lattice`


@pytest.mark.slow
def test_joint_draws_have_the_skewed_marginals(clean_history, fitted_model):
    smoky = replace_last_values(clean_history, [600, 600])
    draws = fitted_model.update(smoky).draw(smoky.sites, make_lead_times(clean_history), 4000)
    for level in (0.05, 0.5, 0.95):
        is_below = draws.clip(0) <= predict_distribution(fitted_model, smoky).log_quantile_at(level)
        assert is_below.mean() == pytest.approx(level, abs=0.01)


@pytest.mark.slow
def test_seed_changes_the_draws(clean_history, fitted_model):
    reseeded = SpatialAdditive(seed=1).fit(clean_history.select_window(TIMES[-15], MONTH))
    first, repeated, second = (
        estimator.update(clean_history).ranks(clean_history.sites, make_lead_times(clean_history), 10)
        for estimator in (fitted_model, fitted_model, reseeded)
    )
    assert first.equals(repeated)
    assert not np.allclose(first, second, atol=0.1)


def test_daily_steps_and_a_week_without_readings_are_not_postprocessed(clean_history, fitted_model):
    daily = replace(
        clean_history, readings=clean_history.readings.isel(time=slice(23, None, 24)), step=pd.Timedelta(days=1)
    )
    days = pd.date_range(TIMES[-1], periods=2, freq="D")
    assert SpatialAdditive().fit(daily).update(daily).predict(daily.sites, days).sizes["normal_score"] == 2
    outage = replace_last_values(clean_history, np.full((200, 1), np.nan), slice(None))
    assert predict_distribution(fitted_model, outage).log_quantile.sizes["normal_score"] == 2


def test_migrated_version_1_network_reproduces_the_outputs_of_release_0_2():
    with np.load(STORED / "shape-1-outputs.npz") as archive:
        stored = dict(archive)
    sites = Places(stored["latitude"], stored["longitude"], ids=np.arange(5).astype(str), models={})
    history = History.from_array(sites, TIMES[-168:], stored["observed"])
    monitors = MonitorFeatures.from_history(history, stored["observed"][-1], np.zeros(5), compute_version_1_features)
    features = monitors.interpolate(Places(sites.latitude[:2] + 0.1, sites.longitude[:2])).features
    features |= dict(zip(stored["model_feature_names"], stored["model_features"], strict=True))
    median_terms = np.pad(stored["median_terms"], ((0, MEDIAN_TERM_COUNT - 17), (0, 0), (0, 0)), constant_values=1)
    ones = np.ones((49, 2))
    by_lead = LeadArrays(
        2 * ones, 0.5 * ones, 100 * ones, np.ones((LEAD_FEATURE_COUNT, 49, 2)), median_terms, stored["spread_terms"]
    )

    network = pad_network(merge_ensemble(WeightsFile.from_path(STORED / "shape-1.npz").read()[1]))
    median, slopes = compute_median_and_slopes(
        np, network.weights, network.standardize(features), by_lead, np.arange(49)
    )

    np.testing.assert_allclose(median, stored["median"], atol=1e-3)
    np.testing.assert_allclose(slopes, stored["slopes"], rtol=1e-3)


@pytest.mark.slow
def test_files_written_by_release_0_2_are_used_in_a_forecast(clean_history, fitted_model):
    migrated = SpatialAdditive(shape=STORED / "shape-1.npz", hyperparameters=STORED / "hyperparameters-1.json")
    migrated.fit(clean_history.select_window(TIMES[-15], MONTH))
    assert migrated.settings.hyperparameters.residuals.slow_regional_km.median == 326
    actual, shipped = (
        predict_distribution(estimator, clean_history).median() for estimator in (migrated, fitted_model)
    )
    assert not np.allclose(actual, shipped, rtol=0.01)
    np.testing.assert_allclose(actual, shipped, rtol=0.5)


@pytest.mark.parametrize("content", [None, b"not an archive", "unknown version", "no weights"])
def test_invalid_weights_file_is_named_in_the_error(tmp_path, content):
    path = tmp_path / "shape.npz"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        np.savez(path, shape_version=99 if content == "unknown version" else 2)
    with pytest.raises(ValueError, match=r"shape\.npz.*smokecal learn"):
        ModelSettings(shape=path)


def test_files_written_by_release_0_3_reproduce_its_medians():
    history = simulate_clean_air(0)
    migrated = SpatialAdditive(shape=STORED / "shape-2.npz", hyperparameters=STORED / "hyperparameters-2.json")
    migrated.fit(history.select_window(TIMES[-15], MONTH))
    medians = predict_distribution(migrated, replace_last_values(history, [80, 120, 100])).median()[[0, 6, 24, 48], 0]
    np.testing.assert_allclose(medians, [101.9, 23.2, 16.4, 20.2], rtol=0.02)
