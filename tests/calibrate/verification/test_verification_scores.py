"""The scores against the `scores` library and closed forms, and the coverage of their intervals."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats
lazy from scores.continuous import mae, mse, pbias, quantile_score, rmse
lazy from scores.probability import brier_score

from smokecal.calibrate.data import History, Places
from smokecal.calibrate.distribution import KNOT, Predictive
from smokecal.calibrate.verification.forecasters import (
    FORECAST_DIMS,
    build_normal_forecast,
    compute_daily_distribution,
)
from smokecal.calibrate.verification.results import ResultCollector, compute_forecast_columns
from smokecal.calibrate.verification.scores import (
    BlockBootstrap,
    CategoryScores,
    add_daily_hits,
    compute_scores,
    score_categories,
    score_edits,
)
from smokecal.maps.aqi import AQI_TABLES

BREAKPOINTS = (9.1, 35.5, 55.5)
HOUR = pd.Timedelta(hours=1)
SITES = np.arange(8)


def build_history(observed):
    """Return hourly log readings at sites "a", "b", ..., one degree of latitude apart."""
    hour_count, site_count = observed.shape
    sites = Places(47.0 + SITES[:site_count], np.full(site_count, -120.0), ids=np.array([*"abcdefgh"[:site_count]]))
    return History.from_array(sites, pd.date_range("2020-08-01", periods=hour_count, freq="h"), observed)


def build_collector(truth, issue_times, models):
    return ResultCollector(truth, issue_times, range(1, 49), (truth.times - HOUR).floor("D"), models)


@pytest.fixture(scope="module")
def rows_and_scores():
    """The rows and scores of a calibrated forecast, a biased one, and two that copy one number of the first."""
    rng = np.random.default_rng(0)
    shape = (48 * 40 + 1, 8)
    mean = rng.normal(1.6, 1.2, shape) + SITES / 8
    sd = rng.uniform(0.3, 0.9, shape)
    truth = build_history(np.where(rng.random(shape) < 0.2, np.nan, np.maximum(rng.normal(mean, sd), 0)))
    collector = build_collector(truth, truth.times[:-1:48], ["true", "biased", "logistic", "quantile"])
    for issue in range(40):
        steps = slice(48 * issue, 48 * issue + 49)
        normal = stats.norm(mean[steps], sd[steps])
        forecasts = {
            "true": build_normal_forecast(mean[steps], sd[steps]),
            "biased": build_normal_forecast(mean[steps] + 0.3, sd[steps]),
            "logistic": xr.Dataset({"p_exceed": (FORECAST_DIMS, normal.sf(np.log1p(35.5)))}),
            "quantile": xr.Dataset({"q90": (FORECAST_DIMS, np.maximum(normal.ppf(0.9), 0))}),
        }
        for model, forecast in forecasts.items():
            collector.add_forecast(model, issue, SITES, forecast)
    results, daily_results = collector.build_results()
    cells = truth.times.get_indexer(results.rows.time_end), results.rows.site.cat.codes
    scores = add_daily_hits(compute_scores(results, BREAKPOINTS), compute_scores(daily_results, BREAKPOINTS))
    return results.rows.assign(mean=mean[cells], sd=sd[cells]), scores.set_index(["model", "by", "group"]).sort_index()


@pytest.fixture
def rows(rows_and_scores):
    return rows_and_scores[0]


@pytest.fixture
def scores(rows_and_scores):
    return rows_and_scores[1]


@pytest.mark.parametrize(
    ("by", "group", "query"),
    [
        ("all", "all", "lead > 0"),
        ("band", "7-24", "7 <= lead <= 24"),
        ("lead", "48", "lead == 48"),
        ("site", "c", "site == 'c'"),
        ("week", "2020-08-08", "'2020-08-08' <= time_end < '2020-08-15'"),
        ("level at issue", "above 35", "expm1(at_issue) > 35"),
        ("predicted level", "above 35", "expm1(mean) > 35"),
        ("predicted level and band", "9-35, 25-48", "9 < expm1(mean) <= 35 and lead > 24"),
        ("observed level", "9-35", "9 < expm1(observed) <= 35"),
    ],
)
def test_group_scores_match_the_scores_library(rows, scores, by, group, query):
    rows = rows.query(query)
    mean = xr.DataArray(rows["mean"])
    observed = xr.DataArray(rows.observed)
    normal = stats.norm(rows["mean"], rows.sd)
    pm25 = np.expm1(mean.clip(0))
    observed_pm25 = np.expm1(observed)
    is_warning = pm25 >= 9.1
    is_event = observed_pm25 >= 9.1
    quantiles = {level: mean.copy(data=normal.ppf(level).clip(0)) for level in (0.05, *np.arange(1, 10) / 10, 0.95)}
    mean_pm25 = np.exp(rows["mean"] + rows.sd**2 / 2) * stats.norm.cdf(rows["mean"] / rows.sd + rows.sd) - normal.sf(0)
    expected = {
        "count": len(rows),
        "mse": mse(mean, observed),
        "mad": mae(mean, observed),
        "bias": (mean - observed).mean(),
        "mae": mae(pm25, observed_pm25),
        "rmse": rmse(pm25, observed_pm25),
        "nmb": pbias(pm25, observed_pm25) / 100,
        "nme": abs(pm25 - observed_pm25).sum() / observed_pm25.sum(),
        "mean_ratio": mean_pm25.sum() / observed_pm25.sum(),
        "quantile_score": 2 * np.mean([quantile_score(values, observed, level) for level, values in quantiles.items()]),
        "coverage_90": ((quantiles[0.05] <= observed) & (observed <= quantiles[0.95])).mean(),
        "above_q95": (observed > quantiles[0.95]).mean(),
        "brier_9.1": brier_score(mean.copy(data=normal.sf(np.log1p(9.1))), is_event.astype(float)),
        "events_9.1": is_event.sum(),
        "hit_rate_9.1": (is_warning & is_event).sum() / is_event.sum(),
        "false_alarm_ratio_9.1": (is_warning & ~is_event).sum() / is_warning.sum(),
    }
    expected = {name: float(value) for name, value in expected.items()}
    assert scores.loc["true", by, group][list(expected)].to_dict() == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_calibrated_forecast_has_nominal_coverage_and_uniform_pit(scores):
    overall = scores.loc["true", "all", "all"]
    assert 0.945 < overall.coverage < 0.96
    assert overall.quantile_score == pytest.approx(overall.crps, rel=0.06)
    np.testing.assert_allclose(overall.filter(regex="^pit_").astype(float), 0.1, atol=0.008)


def test_interval_of_a_real_difference_excludes_zero(scores):
    biased = scores.loc["biased", "band", "7-24"]
    assert 0 < biased.crps_diff_low < biased.crps_diff < biased.crps_diff_high
    assert biased.mse_diff == pytest.approx(biased.mse - scores.loc["true", "band", "7-24"].mse)


def test_single_target_models_have_only_the_scores_of_their_target(scores):
    overall = scores.xs(("all", "all"), level=("by", "group"))
    for model, name in (("logistic", "brier_35.5"), ("logistic", "hit_rate_35.5"), ("quantile", "pinball")):
        assert overall.loc[model, name] == pytest.approx(overall.loc["true", name], rel=1e-5)
    assert overall.loc[["logistic", "quantile"], "mse"].isna().all()


def test_daily_hits_compare_the_categories_of_days_with_18_hours(rows, scores):
    pm25 = pd.DataFrame({"forecast": np.expm1(rows["mean"].clip(0)), "observed": np.expm1(rows.observed)})
    by_day = pm25.groupby([rows.site, (rows.time_end - HOUR).dt.floor("D")], observed=True)
    days = by_day.mean()[by_day.size() >= 18]
    is_correct = np.digitize(days.forecast, BREAKPOINTS) == np.digitize(days.observed, BREAKPOINTS)
    overall = scores.loc["true", "all", "all"]
    assert len(days) < by_day.ngroups
    assert (overall.days, overall.daily_hits) == (len(days), pytest.approx(is_correct.mean()))


def test_forecasts_with_different_knots_keep_their_quantiles():
    truth = build_history(np.ones((97, 8)))
    ones = np.ones((49, 8))
    collector = build_collector(truth, truth.times[[0, 48]], ["model"])
    skewed = xr.DataArray(np.multiply.outer([2.5, 3, 5], ones), {KNOT: [-1.0, 0, 2]}, (KNOT, *FORECAST_DIMS))
    collector.add_forecast("model", 0, SITES, build_normal_forecast(2 * ones, 0.5 * ones))
    collector.add_forecast("model", 1, SITES, xr.Dataset({"log_quantile": skewed}))
    columns = compute_forecast_columns(collector.build_results()[0].forecasts["model"])
    z = stats.norm.ppf(0.95)
    np.testing.assert_allclose(columns["q05"][[0, -1]], [2 - z / 2, 3 - z / 2], 1e-6)
    np.testing.assert_allclose(columns["q95"][[0, -1]], [2 + z / 2, 3 + z], 1e-6)


@pytest.mark.parametrize("hours", [slice(None), [0] * 24], ids=["independent", "identical"])
def test_daily_intervals_follow_the_dependence_between_hours(hours):
    hourly = Predictive.normal(xr.DataArray(np.full((24, 400), 4.0), dims=FORECAST_DIMS), 0.5)
    ranks = xr.DataArray(np.random.default_rng(0).normal(size=(201, 24, 400))[:, hours], dims=("draw", *FORECAST_DIMS))
    daily = compute_daily_distribution(hourly, ranks[1:], np.zeros((24, 400), int))
    observed = np.log1p(np.expm1(4 + 0.5 * ranks[0]).mean("time"))
    lower, upper = (Predictive(daily["log_quantile"]).log_quantile_at(level)[0] for level in (0.05, 0.95))
    assert 0.86 < ((lower < observed) & (observed < upper)).mean() < 0.94
    np.testing.assert_allclose(daily["pm25_mean"], np.exp(4.125) - 1, 1e-5)


@pytest.mark.parametrize("day_count", [10, 60])
def test_bootstrap_interval_has_nominal_coverage_for_autocorrelated_errors(day_count):
    times = pd.date_range("2020-08-01", periods=24 * day_count, freq="h")
    group_count = 400
    errors = signal.lfilter([1], [1, -0.95], np.random.default_rng(1).normal(size=(len(times), group_count)), axis=0)
    bootstrap = BlockBootstrap(pd.Series(times.repeat(group_count)))
    lower, upper = bootstrap.compute_interval(errors.ravel(), np.tile(np.arange(group_count), len(times)), group_count)
    assert 0.9 < np.mean((lower < 0) & (upper > 0)) < 0.98


@pytest.mark.parametrize("hour_count", [73, 9 * 24 + 1])
def test_bootstrap_gives_no_interval_below_ten_effective_days(hour_count):
    bootstrap = BlockBootstrap(pd.Series(pd.date_range("2020-08-01", periods=hour_count, freq="h")))
    assert np.isnan(bootstrap.compute_interval(np.arange(float(hour_count)), np.zeros(hour_count, int), 1)).all()


def test_category_scores_count_misses_and_false_alarms_and_skip_missing_pairs():
    forecast = [5, 35.5, 35.49, 60, 40, np.nan, 5, -1]
    observed = [6, 35.5, 35.5, 40, 20, 100, np.nan, 0]
    result = score_categories(forecast, observed, BREAKPOINTS)
    assert result == CategoryScores(count=6, correct_count=3, event_count=3, missed_count=1, false_alarm_count=1)
    assert (result.correct_fraction, result.hit_count, result.warning_count) == (0.5, 2, 3)
    assert np.isnan(score_categories([], [], BREAKPOINTS).correct_fraction)


@given(st.lists(st.tuples(st.integers(-50, 3000), st.integers(-50, 3000)), min_size=1))
def test_category_scores_agree_with_the_published_categories(tenths):
    table = AQI_TABLES["2024"]
    forecast, observed = np.float32(np.transpose(tenths) / 10)
    expected = (table.classify(forecast) == table.classify(observed)).sum()
    assert score_categories(forecast, observed, table.breakpoints).correct_count == expected


def test_edits_are_verified_by_their_representative_monitors():
    observed = np.tile(np.log1p([5.0, 45, 100]), (49, 1))
    observed[1:8, 2] = np.nan  # leaves 17 hours of the first day
    truth = build_history(observed)
    categories = {"Good": 0, "Moderate": 9.1, "Sensitive": 35.5, "Unhealthy": 55.5}
    edits = pd.DataFrame(
        [
            ("place", "4 km from b", 48.04, "2020-08-01", "Sensitive", "Good"),
            ("place", "6 km from b", 48.05, "2020-08-01", "Sensitive", "Good"),
            ("monitor", "c", 49, "2020-08-01", "Good", "Unhealthy"),
            ("monitor", "c", 49, "2020-08-02", "Good", "Unhealthy"),
            ("zone", "county", np.nan, "2020-08-01", "Sensitive", "Good"),
        ],
        columns=["kind", "id", "latitude", "date", "category", "model_category"],
    ).assign(longitude=-120.0)
    result = score_edits(edits, truth, (truth.times - HOUR).floor("D"), {"county": np.array([0, 1])}, categories)
    assert result.observed_category.fillna("").tolist() == ["Sensitive", "", "", "Unhealthy", "Moderate"]
    assert result.outcome.tolist() == ["forecaster closer", "no monitor", "no monitor", "model closer", "equally close"]
