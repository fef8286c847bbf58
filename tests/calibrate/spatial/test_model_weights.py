"""The weighting and mixing of forecast models, on small simulated networks whose true values are known."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from smokecal.calibrate import History, Places, Predictive, Run, SpatialAdditive
from smokecal.calibrate.data import FORECAST, SITE_MEAN, add_site_means, infer_forecast_kind, label_covariates

HOUR = pd.Timedelta(hours=1)
DAY = pd.Timedelta(days=1)
START = pd.Timestamp("2024-08-01")
DAY_COUNT = 26
FIT_DAY = 20
TIMES = pd.date_range(START + HOUR, periods=24 * DAY_COUNT, freq="h")
SITES = Places(
    np.tile(46 + 0.4 * np.arange(4), 2), np.repeat([-122.0, -116.0], 4), (), np.array(list("abcdefgh")), (FORECAST,)
)
IS_WEST = SITES.longitude < -119


def simulate_episodes(seed):
    """Return (time, site) smoke in ug/m3."""
    phases = np.random.default_rng(seed).uniform(0, 7, (3, 1, 1)) + SITES.latitude + IS_WEST
    waves = np.sin(np.arange(len(TIMES))[:, None] / np.array([6.1 + seed, 13, 29 - seed])[:, None, None] + phases)
    return 12 * np.maximum(waves.sum(axis=0), 0) ** 2


SMOKE = simulate_episodes(0)
UNRELATED_SMOKE = simulate_episodes(3)
CLEAN_READINGS = np.log(6) + np.random.default_rng(1).normal(0, 0.15, SMOKE.shape)
READINGS = CLEAN_READINGS + np.log1p(SMOKE / 6)


def make_runs(model, pm25, hour_count=120, days=range(DAY_COUNT), later_pm25=None):
    """Yield a run for each of `days`. Its hours after the first 24 come from `later_pm25`, if that is given."""
    for day in days:
        rows = slice(24 * day, 24 * day + hour_count)
        values = pm25[rows] if later_pm25 is None else np.vstack([pm25[rows][:24], later_pm25[rows][24:]])
        covariates = label_covariates(np.log1p(values, dtype=np.float32)[:, :, None], TIMES[rows], (FORECAST,))
        yield Run(START + day * DAY, START + day * DAY, covariates, model)


def make_history(*run_groups, readings=READINGS, **kinds):
    runs = sorted((run for group in run_groups for run in group), key=lambda run: run.init)
    models = {run.model: "smoke" for run in runs} | kinds
    return History.from_array(replace(SITES, runs=tuple(runs), models=models), TIMES, readings)


def fit_model(history):
    return SpatialAdditive().fit(history.select_window(START + FIT_DAY * DAY, FIT_DAY * DAY))


def issue_forecast(model, history, day=FIT_DAY, horizon=48, locations=None):
    """Predict with a `SpatialAdditive`, or before post-processing with its `fit_`."""
    past = history.select_window(START + day * DAY, FIT_DAY * DAY)
    times = pd.date_range(past.issue_time, periods=horizon + 1, freq="h")
    return model.update(past).predict(locations or past.sites, times, by_model=True)


def compute_mse(model, history):
    means = (issue_forecast(model.fit_, history, day).log_mean[1:] for day in range(FIT_DAY, FIT_DAY + 4))
    return np.mean([np.square(mean.values - READINGS[TIMES.get_indexer(mean.time)]) for mean in means])


def get_shares(model, name):
    return json.loads(json.dumps(model.fit_.summary(), allow_nan=False))["models"][name]["share"]


@pytest.fixture(scope="module")
def single_model_mse():
    history = make_history(make_runs("good", SMOKE))
    return compute_mse(fit_model(history), history)


@pytest.fixture(scope="module")
def two_model_fit():
    """A fit to an exact smoke model, and to a total-PM2.5 model that is 1.5 times too high."""
    return fit_model(make_history(make_runs("smoke", SMOKE), make_runs("total", 1.5 * (5 + SMOKE)), total="total"))


@pytest.mark.slow
def test_uninformative_model_gets_negligible_weight(single_model_mse):
    history = make_history(make_runs("useless", UNRELATED_SMOKE), make_runs("good", SMOKE))
    model = fit_model(history)
    assert compute_mse(model, history) < 1.03 * single_model_mse
    assert max(get_shares(model, "useless").values()) < 0.05
    diagnostics = model.fit_.summary()["models"]
    assert diagnostics["useless"]["explained"] < 0.3 < 0.8 < diagnostics["good"]["explained"]


@pytest.mark.slow
def test_each_model_has_more_weight_where_it_is_accurate():
    west = make_runs("west", np.where(IS_WEST, SMOKE, UNRELATED_SMOKE))
    history = make_history(west, make_runs("east", np.where(IS_WEST, UNRELATED_SMOKE, SMOKE)))
    magnitude = abs(issue_forecast(fit_model(history), history).model_effect).mean("time")
    assert (magnitude.sel(model="west") > 2 * magnitude.sel(model="east"))[IS_WEST].all()
    assert (magnitude.sel(model="east") > 2 * magnitude.sel(model="west"))[~IS_WEST].all()


@pytest.mark.slow
def test_weight_decreases_with_lead_for_a_model_accurate_only_on_its_first_day():
    noisy = SMOKE * np.exp(0.3 * np.log1p(simulate_episodes(5)) - 0.3)
    history = make_history(make_runs("early", SMOKE, later_pm25=UNRELATED_SMOKE), make_runs("steady", noisy))
    shares = get_shares(fit_model(history), "early")
    assert shares["0"] > 0.5 > 0.25 > shares["48"]


def test_total_model_does_not_change_the_background():
    history = make_history(make_runs("total", 1.5 * (5 + SMOKE)), total="total")
    prediction = issue_forecast(fit_model(history), history)
    assert 4 < np.expm1(prediction.background).mean() < 9
    assert abs(prediction.effect.values[SMOKE[TIMES.get_indexer(prediction.time)] == 0].mean()) < 0.3


@pytest.mark.parametrize("fault", ["short", "late", "absent", "zeros", "wrong units"])
def test_failing_model_is_replaced_continuously(two_model_fit, fault):
    day = FIT_DAY + 1
    earlier_runs = make_runs("smoke", SMOKE, hour_count=24, days=range(day - 1))
    faulty_runs = {
        "short": make_runs("smoke", SMOKE, hour_count=24, days=[day - 1, day]),
        "late": make_runs("smoke", SMOKE, hour_count=36, days=[day - 1]),
        "absent": (),
        "zeros": make_runs("smoke", 0 * SMOKE, days=[day - 1, day]),
        "wrong units": make_runs("smoke", 1e9 * (SMOKE + 1e-3), days=[day - 1, day]),
    }[fault]
    total_runs = list(make_runs("total", 1.5 * (5 + SMOKE)))
    expected, actual = (
        issue_forecast(two_model_fit.fit_, make_history(*runs, total_runs, total="total"), day, 96)
        for runs in ([make_runs("smoke", SMOKE)], [earlier_runs, faulty_runs])
    )
    difference = (actual.log_mean - expected.log_mean).values
    assert np.sqrt(np.mean(difference**2)) < 0.15
    assert np.abs(np.diff(difference, axis=0)).max() < 0.1
    np.testing.assert_allclose(actual.model_effect.sum("model"), actual.effect, atol=1e-5)


def test_model_in_wrong_units_is_ignored_after_the_other_model_ends(two_model_fit):
    broken_runs = make_runs("smoke", 1e9 * (SMOKE + 1e-3), days=[FIT_DAY - 1, FIT_DAY])
    history = make_history(broken_runs, make_runs("total", 1.5 * (5 + SMOKE), hour_count=24), total="total")
    assert np.expm1(issue_forecast(two_model_fit, history, horizon=119).log_mean).max() < SMOKE.max()


@pytest.mark.slow
@pytest.mark.parametrize("first_faulty_day", [0, FIT_DAY - 1, FIT_DAY])
def test_single_model_1000_times_too_high_leaves_clean_air_clean_far_from_monitors(first_faulty_day):
    forecast = np.where(np.arange(len(TIMES))[:, None] >= 24 * first_faulty_day, 1000, 1) * (0.1 + SMOKE / 100)
    history = make_history(make_runs("smoke", forecast), readings=CLEAN_READINGS)
    distant = replace(history.sites, latitude=history.sites.latitude + 3, ids=None)
    prediction = issue_forecast(fit_model(history), history, FIT_DAY + 1, locations=distant)
    assert Predictive(prediction.log_quantile).median().max() < 15


def test_hindcast_keeps_the_early_effect_of_a_model_that_fails_on_its_last_day(two_model_fit):
    history = make_history(
        make_runs("smoke", SMOKE, days=range(FIT_DAY)),
        make_runs("smoke", 1e4 + SMOKE, days=[FIT_DAY]),
        make_runs("total", 5 + SMOKE),
    ).select_window(START + (FIT_DAY + 1) * DAY, 10 * DAY)
    effects = two_model_fit.hindcast(history).predict(history.sites, history.times[:168], by_model=True).model_effect
    assert effects.sel(model="smoke").max() > 0.5


@pytest.mark.slow
def test_model_without_a_record_starts_with_a_small_weight(single_model_mse):
    history = make_history(make_runs("good", SMOKE), make_runs("new", UNRELATED_SMOKE, days=range(FIT_DAY, DAY_COUNT)))
    model = fit_model(history)
    assert get_shares(model, "new")["0"] < 0.05
    assert compute_mse(model, history) < 1.05 * single_model_mse


@pytest.mark.slow
def test_forecast_is_used_at_120_hours_and_is_optional():
    observed = READINGS[24 * FIT_DAY + 71 : 24 * FIT_DAY + 120]
    histories = (make_history(make_runs("good", SMOKE)), make_history())
    predictions = [issue_forecast(fit_model(history).fit_, history, horizon=120) for history in histories]
    with_forecast, without = (np.mean((prediction.log_mean.values[72:] - observed) ** 2) for prediction in predictions)
    assert with_forecast < 2 * 0.15**2 < without  # twice the noise variance
    assert not predictions[1].effect.any()


def test_restored_fit_of_two_models_predicts_identically(two_model_fit):
    history = make_history(make_runs("smoke", SMOKE), make_runs("total", 1.5 * (5 + SMOKE)), total="total")
    restored = SpatialAdditive.from_arrays(two_model_fit.to_arrays())
    assert issue_forecast(restored, history).equals(issue_forecast(two_model_fit, history))


@pytest.mark.slow
@pytest.mark.parametrize("hours_until_onset", [-2, 0, 6])
def test_fire_forecast_by_one_of_two_equal_models_has_at_least_a_40_percent_chance(hours_until_onset):
    earlier_smoke = SMOKE * (np.arange(len(TIMES)) < 24 * (FIT_DAY - 2))[:, None]
    with_fire = earlier_smoke.copy()
    with_fire[24 * FIT_DAY + hours_until_onset :, IS_WEST] = 300
    history = make_history(
        make_runs("fire", with_fire),
        make_runs("no fire", earlier_smoke),
        readings=CLEAN_READINGS + np.log1p(earlier_smoke / 6),
    )
    night = Predictive(issue_forecast(fit_model(history), history).log_quantile).isel(time=slice(12, 25))
    chance = night.exceedance(35.5).values
    assert 0.4 <= chance[:, IS_WEST].mean() < 0.6
    assert chance[:, ~IS_WEST].max() < 0.1
    assert (night.quantile(0.25)[:, IS_WEST] < 15).all()
    assert (night.quantile(0.8)[:, IS_WEST] > 55.5).all()


@pytest.mark.slow
@pytest.mark.parametrize("onset_lead", [1, 6, 18])
def test_first_dense_plume_after_weeks_of_zeros_is_a_warning_with_a_wide_interval(onset_lead):
    plume = np.zeros_like(SMOKE)
    plume[24 * FIT_DAY + onset_lead - 1 :, :3] = 800
    history = make_history(make_runs("quiet", plume, hour_count=48), readings=CLEAN_READINGS)
    distribution = Predictive(issue_forecast(fit_model(history), history).log_quantile)
    in_plume = distribution.isel(time=slice(onset_lead + 6, None), place=slice(3))
    assert in_plume.median().median() > 55.5
    assert (in_plume.quantile(0.95) > 10 * in_plume.quantile(0.05)).all()
    assert distribution.median()[0].max() < 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hours_since_onset", "has_arrived", "min_chance", "max_chance"),
    [(3, False, 0.4, 0.9), (20, False, 0, 0.2), (1, True, 0.9, 1), (3, True, 0.9, 1)],
)
def test_due_plume_is_likely_if_it_has_arrived_and_unlikely_if_20_hours_late(
    hours_since_onset, has_arrived, min_chance, max_chance
):
    plume = np.zeros_like(SMOKE)
    plume[24 * FIT_DAY :, :3] = 800
    readings = CLEAN_READINGS + has_arrived * np.log1p(plume / 6)
    history = make_history(make_runs("quiet", plume, hour_count=48), readings=readings)
    prediction = issue_forecast(fit_model(history), history, FIT_DAY + hours_since_onset / 24)
    distribution = Predictive(prediction.log_quantile).isel(time=slice(4, 12), place=slice(3))
    assert min_chance <= distribution.exceedance(35.5).mean() <= max_chance
    highest = max(np.expm1(readings[: 24 * FIT_DAY + hours_since_onset].max()), 800)
    assert distribution.median().max() < 1.6 * highest  # observed smoke is not added to the forecast


def test_forecast_kind_is_inferred_from_the_values():
    assert [infer_forecast_kind(np.log1p(values)) for values in (SMOKE, 3 + SMOKE)] == ["smoke", "total"]


def test_site_mean_averages_nearby_sites_that_have_a_forecast():
    pm25 = np.tile(np.where(IS_WEST, 20.0, 0), (len(TIMES), 1))
    pm25[:, 0] = np.nan
    sites = add_site_means(make_history(make_runs("good", pm25)).sites)
    means = sites.get_covariates(TIMES[:1], START).sel(covariate=SITE_MEAN).values[0]
    np.testing.assert_allclose(means, np.log1p(pm25[0]), atol=0.06)
