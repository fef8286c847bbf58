"""The daily analysis against dense Gaussian algebra and simulated fields; calendar windows; smoke attribution."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from smokecal.calibrate.aggregation import ZoneWeights
from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.exposure.analysis import (
    PLACE_CHUNK_SIZE,
    DailyAnalysis,
    ErrorAutocorrelation,
    RankSimulator,
    StudyUnits,
    TerrainKernel,
    compute_terrain_coordinates,
)
from smokecal.calibrate.exposure.estimation import (
    blend_validation,
    compute_daily_field,
    list_windows,
    score_validation,
)
from smokecal.calibrate.exposure.smoke import SmokeAttribution
from smokecal.calibrate.gaussian_process.neighbors import NeighborKriging
from smokecal.configs.timestamps import DAY
from smokecal.features.static_covariates import compute_log_population
from smokecal.ingest.common.geodesy import compute_distance_km
from smokecal.ingest.common.grid import Grid

ORIGIN = (47.0, -120.0)
TRUE_KERNEL = TerrainKernel(0.6, 300.0, 0.03)
MONITOR_COUNT = 36
SITE_IDS = [str(site) for site in range(MONITOR_COUNT)]
DATES = pd.date_range("2024-08-01", periods=30)
LOG_POPULATION = np.random.default_rng(5).uniform(6, 10, 300)


class SimulatedField(NamedTuple):
    latitude: np.ndarray
    longitude: np.ndarray
    log_pm25: np.ndarray  # (day, location); the first MONITOR_COUNT locations are the monitors

    @property
    def points(self):
        return compute_terrain_coordinates(self.latitude, self.longitude, ORIGIN)


@pytest.fixture(scope="module")
def field():
    rng = np.random.default_rng(0)
    latitude, longitude = rng.uniform([45.5, -123], [48.5, -117], (300, 2)).T
    points = compute_terrain_coordinates(latitude, longitude, ORIGIN)
    anomalies = rng.normal(size=(30, 300)) @ np.linalg.cholesky(TRUE_KERNEL(points, points)).T
    return SimulatedField(latitude, longitude, 2.2 + 0.1 * LOG_POPULATION + anomalies)


def fit_analysis(field, readings, effect, background, log_population):
    count = readings.shape[1]
    by_site = {"latitude": field.latitude[:count], "longitude": field.longitude[:count]}
    by_site |= {"background": np.full(count, background), "log_population": log_population}
    monitors = xr.Dataset({name: ("place", values) for name, values in by_site.items()})
    dims = ("time", "place")
    return DailyAnalysis.fit(monitors.assign(log_pm25=(dims, readings), effect=(dims, np.full(readings.shape, effect))))


@pytest.fixture(scope="module")
def analysis(field):
    rng = np.random.default_rng(1)
    truth = field.log_pm25[:, :MONITOR_COUNT]
    readings = np.where(rng.random(truth.shape) < 0.1, np.nan, truth + rng.normal(0, 0.06, truth.shape))
    return fit_analysis(field, readings, 1.0, 2.0, LOG_POPULATION[:MONITOR_COUNT])


def test_terrain_coordinates_preserve_distances(field):
    points = field.points[:, :3]
    expected = compute_distance_km(field.latitude[:, None], field.longitude[:, None], field.latitude, field.longitude)
    np.testing.assert_allclose(cdist(points, points), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_neighbor_kriging_equals_gaussian_conditioning(field, leave_one_out):
    sites = field.points[:20]
    points = sites if leave_one_out else field.points[20:40]
    values = field.log_pm25[:2, :20].copy()
    values[1, ::3] = np.nan
    kriging = NeighborKriging(TRUE_KERNEL, sites, np.full(20, 0.01))
    mean, variance = kriging.predict(points, values, exclusion_km=0.5 * leave_one_out)
    for day, index in np.ndindex(mean.shape):
        used = np.flatnonzero(np.isfinite(values[day]) & ((np.arange(20) != index) | (not leave_one_out)))
        cross_covariance = TRUE_KERNEL(sites[used], points[[index]])[:, 0]
        weights = np.linalg.solve(TRUE_KERNEL(sites[used], sites[used]) + 0.01 * np.eye(len(used)), cross_covariance)
        expected = [weights @ values[day, used], TRUE_KERNEL(points, points)[index, index] - weights @ cross_covariance]
        np.testing.assert_allclose([mean[day, index], variance[day, index]], expected, rtol=1e-4)


def test_kernel_is_recovered_and_intervals_cover_between_monitors(field, analysis):
    kernel = analysis.anomaly_kriging.kernel
    assert 0.045 < analysis.trend.slopes[0] < 0.1  # between the prior mean and the truth
    assert kernel.regional_variance / kernel.range_km == pytest.approx(0.002, rel=0.35)
    latitude, longitude, truth = (values[..., MONITOR_COUNT:] for values in field)
    prediction = analysis.predict(latitude, longitude, np.ones_like(truth), LOG_POPULATION[MONITOR_COUNT:])
    lower, upper = np.stack([prediction.compute_log_quantiles(day)[[1, -2]] for day in range(30)], axis=1)
    assert ((lower < truth) & (truth < upper)).mean() == pytest.approx(0.9, abs=0.04)


def test_ranks_have_posterior_correlation_and_autocorrelation_across_windows(analysis):
    analysis = replace(analysis, autocorrelation=ErrorAutocorrelation(0.3, 0.5))
    latitude, longitude = np.random.default_rng(2).uniform([46.8, -120.4], [47.4, -119.6], (150, 2)).T
    latitude[1] = latitude[0]
    longitude[1] = longitude[0]
    earlier = RankSimulator(analysis, SITE_IDS, DATES, latitude, longitude, 4000, seed=0)
    later_analysis = replace(analysis, anomalies=analysis.anomalies[3:])
    later = RankSimulator(later_analysis, SITE_IDS, DATES[3:], latitude, longitude, 4000, seed=0)
    ranks = [earlier.draw_ranks(DATES[6]), earlier.draw_ranks(DATES[7]), later.draw_ranks(DATES[8])]

    kriging = analysis.anomaly_kriging
    points = compute_terrain_coordinates(latitude, longitude, analysis.origin)
    is_observed = np.isfinite(analysis.anomalies[6])
    sites = kriging.sites[is_observed]
    cross_covariance = kriging.kernel(sites, points)
    site_covariance = kriging.kernel(sites, sites) + np.diag(kriging.noise_variance[is_observed])
    expected = kriging.kernel(points, points) - cross_covariance.T @ np.linalg.solve(site_covariance, cross_covariance)
    errors = np.abs(np.cov(ranks[0].T) - expected / np.sqrt(np.outer(np.diag(expected), np.diag(expected))))
    assert errors.mean() < 0.03
    assert errors.max() < 0.2
    assert [np.mean(ranks[1] * ranks[2]), np.mean(ranks[0] * ranks[2])] == pytest.approx([0.65, 0.475], abs=0.06)


def test_ranks_do_not_depend_on_earlier_dates_drawn(field, analysis):
    first, second = (
        RankSimulator(analysis, SITE_IDS, DATES, field.latitude, field.longitude, 200, 0) for _ in range(2)
    )
    first.draw_ranks(DATES[2])
    np.testing.assert_array_equal(first.draw_ranks(DATES[5]), second.draw_ranks(DATES[5]))


def test_prediction_for_some_days_equals_that_for_the_window(field, analysis):
    arguments = (field.latitude, field.longitude, np.random.default_rng(4).random((30, 300)), LOG_POPULATION)
    window = analysis.predict(*arguments)
    subset = analysis.predict(*arguments, slice(4, 7))
    np.testing.assert_array_equal([subset.median, subset.variance], [window.median[4:7], window.variance[4:7]])
    np.testing.assert_array_equal(subset.log_background, window.log_background)


def test_variance_is_larger_under_a_forecast_plume_that_no_monitor_samples(analysis):
    analysis = replace(analysis, variance_coefficients=analysis.variance_coefficients * [1, 0, 1, 1, 1])
    effect = np.tile([1.0, 2.5], (30, 1))  # it is 1 at every monitor
    prediction = analysis.predict(np.full(2, 47.0), np.full(2, -120.0), effect, np.full(2, 8.0))
    assert (prediction.variance[:, 1] > 1.5 * prediction.variance[:, 0]).all()


def test_smooth_field_is_fitted_with_a_smooth_kernel(field, analysis):
    points = field.points[:MONITOR_COUNT]
    covariance = TerrainKernel(0.6, 150.0, 0.001, smoothness=9)(points, points) + 0.004 * np.eye(MONITOR_COUNT)
    readings = np.random.default_rng(6).multivariate_normal(np.full(MONITOR_COUNT, 3.0), covariance, 30)
    smooth = fit_analysis(field, readings, 1.0, 2.0, LOG_POPULATION[:MONITOR_COUNT])
    assert smooth.anomaly_kriging.kernel.smoothness > 3 > 1.5 > analysis.anomaly_kriging.kernel.smoothness


def test_persistent_model_effect_is_background_up_to_a_limit(analysis):
    effect = np.tile([0, 0, 0.4, 3], (30, 1))
    effect[:15, 1] = 3
    background = analysis.predict(np.full(4, 47.0), np.full(4, -120.0), effect, np.full(4, 8.0)).log_background
    np.testing.assert_allclose(background - background[0], [0, 0, 0.4, 0.5], atol=1e-5)


@pytest.mark.parametrize(("smoke_day_count", "additive_background", "limits"), [(0, 5, (4.5, 5.1)), (25, 25, (5, 11))])
def test_weeks_of_smoke_do_not_become_background(field, smoke_day_count, additive_background, limits):
    smoke = 2 * (np.arange(30) < smoke_day_count)[:, None]
    readings = np.log1p(5) + np.random.default_rng(3).normal(0, 0.3, (30, 8)) + smoke
    analysis = fit_analysis(field, readings, 0.0, np.log1p(additive_background), np.full(8, 8.0))
    prediction = analysis.predict(np.array([43.0]), np.array([-112.0]), np.zeros((30, 1)), np.array([8.0]))
    assert limits[0] < np.expm1(prediction.log_background.item()) < limits[1]


def test_terrain_reduces_covariance_and_kernel_is_positive_definite(field):
    hills, coast = (
        compute_terrain_coordinates(np.array([47.4]), np.array([east]), ORIGIN) for east in (-121.2, -122.4)
    )
    assert TRUE_KERNEL(hills, coast) < 0.9 * TRUE_KERNEL(hills * [1, 1, 1, 0, 0], coast * [1, 1, 1, 0, 0])
    covariance = TRUE_KERNEL(field.points, field.points)
    assert np.linalg.eigvalsh(covariance).min() > 0
    np.testing.assert_allclose(np.diag(covariance), TRUE_KERNEL.compute_variance(field.points))


def test_daily_field_takes_each_hour_from_first_run_that_has_it():
    hours = pd.date_range("2024-08-01T01", periods=72, freq="h")
    axes = {"lat": [1.0, 2.0], "lon": [5.0, 6.0]}
    newer = xr.DataArray(np.full((30, 2, 2), 10.0), {"time": hours[18:48], **axes})
    older = xr.DataArray(np.full((53, 2, 2), 2.0), {"time": hours[:53], **axes})
    newer[-6:] = np.nan
    means = compute_daily_field([newer, older], hours, [slice(0, 24), slice(24, 48), slice(48, 72)])
    np.testing.assert_allclose(means[:, 0, 0], [4, 8, np.nan])


def test_log_population_equals_brute_force(field):
    latitude, longitude, _ = field
    towns = pd.DataFrame({"latitude": latitude, "longitude": longitude, "population": np.exp(LOG_POPULATION)})
    distance_km = compute_distance_km(latitude[:, None], longitude[:, None], latitude, longitude)
    expected = np.log(300 + np.exp(-distance_km / 5) @ towns.population.to_numpy())
    np.testing.assert_allclose(compute_log_population(towns, latitude, longitude), expected, atol=0.02)


@given(st.integers(-400, 400), st.integers(1, 70), st.integers(14, 90))
def test_window_weights_sum_to_one_change_gradually_and_ignore_the_period(offset, day_count, length):
    dates = pd.date_range(DATES[0] + offset * DAY, periods=day_count)
    windows = list_windows(dates[0], dates[-1], DAY, length, length // 3)
    weights = np.array([window.compute_weights(dates) for window in windows])
    np.testing.assert_allclose(weights.sum(axis=0), 1)
    assert weights.any(axis=1).all()
    assert np.abs(np.diff(weights)).max(initial=0) <= 1 / (length // 3 + 1) + 1e-12
    expected = [window for window, weight in zip(windows, weights[:, -1], strict=True) if weight]
    assert list_windows(dates[-1], dates[-1], DAY, length, length // 3) == expected


@pytest.mark.parametrize(
    ("definition", "expected_smoke", "expected_smoke_day"),
    [
        ("excess", [35, 35, 35, 35, 1], [1, 1, np.nan, np.nan, 0]),
        ("plume", [35, 0, 0, np.nan, 1], [1, 0, 0, np.nan, 0]),
    ],
)
def test_smoke_day_needs_evidence_and_missing_plumes_are_unknown(definition, expected_smoke, expected_smoke_day):
    plume_density = np.array([2, 0, 0, np.nan, 1])
    model_smoke = np.array([0, 8, 0.2, np.nan, 8])
    attribution = SmokeAttribution.from_evidence(definition, np.full(5, 5.0), plume_density, model_smoke)
    smoke = attribution.compute_smoke(np.array([40, 40, 40, 40, 6.0]))
    np.testing.assert_array_equal(smoke, expected_smoke)
    np.testing.assert_array_equal(attribution.classify_smoke_days(smoke), expected_smoke_day)


def test_draws_of_more_places_than_one_chunk_equal_their_quantile_functions():
    rng = np.random.default_rng(7)
    place_count = 2 * PLACE_CHUNK_SIZE + 5
    places = pd.DataFrame({"latitude": 47.0, "longitude": -120.0, "population": rng.uniform(1, 9, place_count)})
    no_zones = ZoneWeights(csr_array((0, 1)), np.zeros(1, int), np.empty(0, int))
    units = StudyUnits(places, no_zones, Grid(np.array([47.0]), np.array([-120.0])), "all")
    log_median = rng.uniform(3, 4, place_count)
    distribution = Predictive.normal(xr.DataArray(log_median, dims="place"), 0.3)
    ranks = rng.normal(size=(4, place_count))
    expected = np.expm1(log_median + 0.3 * ranks)
    expected = np.column_stack([expected, np.average(expected, 1, places.population)])
    np.testing.assert_allclose(units.draw_totals(distribution, distribution, ranks), expected, rtol=1e-4)


def test_area_smoke_is_mean_of_its_locations_smoke():
    total = np.array([105.0, 25.0])
    attribution = SmokeAttribution.from_evidence("plume", np.full(2, 5.0), np.array([1.0, 0.0]), np.zeros(2))
    area = attribution.aggregate(lambda values: values.mean(keepdims=True), total)
    np.testing.assert_allclose(area.compute_smoke(total.mean(keepdims=True)), [50], rtol=1e-5)


def test_validation_rows_are_blended_on_log_scale():
    row = {
        "site": ["a"],
        "date": "2024-08-01",
        "observed": 5.0,
        "pm25_p05": 0.0,
        "pm25_p95": 99.0,
        "km_to_monitor": 7.0,
    }
    tables = [pd.DataFrame(row | {"pm25": median, "weight": weight}) for median, weight in ((0, 0.75), (15, 0.25))]
    expected = {"observed": 5, "pm25": 1, "pm25_p05": 0, "pm25_p95": 99, "km_to_monitor": 7}
    assert blend_validation(tables).set_index(["site", "date"]).squeeze().to_dict() == pytest.approx(expected)


def test_validation_scores_equal_known_values():
    rows = pd.DataFrame({"site": list("aabb"), "observed": [10, 20, 50, 60], "pm25": [12, 22, 46, 64]})
    rows = rows.assign(pm25_p05=rows.pm25 - 3, pm25_p95=rows.pm25 + 3, km_to_monitor=[5, 5, 30, 30])
    scores = score_validation(rows).set_index("group")
    expected = {"r2": 1 - 10 / 425, "r2_within_sites": 1 - 8 / 25, "rmse": 10**0.5, "bias": 1, "coverage_90": 0.5}
    assert scores.loc["all", list(expected)].to_dict() == pytest.approx(expected)
    assert scores["days"].tolist() == [4, 2, 2, 2]
