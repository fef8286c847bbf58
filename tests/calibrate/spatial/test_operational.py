"""The operational model on small simulated networks whose true values are known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from threadpoolctl import threadpool_info, threadpool_limits

from smokecal.calibrate import History, Places, Predictive, Run, SpatialAdditive
from smokecal.calibrate.data import label_covariates
from smokecal.calibrate.gaussian_process.lattice import Lattice
from smokecal.calibrate.spatial.operational.effect_regression import select_terms
from smokecal.calibrate.spatial.operational.fit import OperationalFit
from smokecal.calibrate.spatial.operational.forecast_effect import EffectCurves, TermSet, build_spline_table
from smokecal.calibrate.spatial.operational.residual_fields import (
    Periodogram,
    ResidualFields,
    ResidualParameters,
    build_patches,
    compute_blend_weights,
    fit_residual_fields,
)
from smokecal.configs.hyperparameters import Hyperparameters, PatchSizes, ResidualPriors
from smokecal.configs.model import ModelSettings
from smokecal.features.rings import COVARIATE_NAMES
from smokecal.ingest.common.grid import Grid

PRIOR_FIELDS = ResidualFields.from_priors(ResidualPriors())
HOUR = pd.Timedelta(hours=1)
DAY = pd.Timedelta(days=1)
START = pd.Timestamp("2024-08-01")


def sample_sites(rng, count, degrees=2.0):
    ids = np.array([f"site{index}" for index in range(count)])
    return Places(46 + degrees * rng.random(count), -121 + 1.5 * degrees * rng.random(count), ids=ids)


def simulate_residuals(rng, sites, hour_count, fields=PRIOR_FIELDS):
    model = fields.build_state_space(sites.compute_distances(sites), np.zeros(len(sites)), HOUR)
    roots = np.linalg.cholesky(model.covariance + 1e-9 * np.eye(len(sites)))
    rho = model.rho[:, None]
    values = np.einsum("kij,tkj->tki", roots, rng.normal(size=(hour_count, len(rho), len(sites))))
    for hour in range(1, hour_count):
        values[hour] = rho * values[hour - 1] + np.sqrt(1 - rho**2) * values[hour]
    return values.sum(axis=1) + np.sqrt(fields.parameters.noise_variance) * rng.normal(size=(hour_count, len(sites)))


def attach_forecast(locations, pm25):
    """Return `locations` with daily 72-hour runs of a (time, location) forecast that is the same in every ring."""
    values = np.repeat(np.log1p(pm25)[:, :, None], len(COVARIATE_NAMES), axis=2).astype(np.float32)
    covariates = label_covariates(values, pd.date_range(START + HOUR, periods=len(pm25), freq="h"))
    runs = (Run(START + row * HOUR, START + row * HOUR, covariates[row : row + 72]) for row in range(0, len(pm25), 24))
    return replace(locations, runs=tuple(runs))


def simulate_history(seed=0, site_count=16, day_count=14, gain=1.0, degrees=2.0):
    """Return smoke episodes that are `gain` times the forecast, with residuals from the model's prior."""
    rng = np.random.default_rng(seed)
    sites = sample_sites(rng, site_count, degrees)
    hours = np.arange(24 * day_count)
    phase = 2 * np.pi * (hours[:, None] / 83 + sites.latitude / 2) + np.sin(hours / 29)[:, None]
    smoke = 60 * np.maximum(np.sin(phase), 0) ** 3
    observed = np.log(5.5 + gain * smoke) + simulate_residuals(rng, sites, len(hours))
    observed[rng.random(observed.shape) < 0.05] = np.nan
    times = pd.date_range(START + HOUR, periods=len(hours), freq="h")
    return History.from_array(attach_forecast(sites, smoke), times, observed)


def truncate_history(history, day):
    return history.select_window(START + day * DAY, 30 * DAY)


def make_lead_times(history, horizon=48):
    return pd.date_range(history.issue_time, periods=horizon + 1, freq="h")


def predict_arrays(analysis, locations, times):
    prediction = analysis.predict(locations, times)
    prediction["log_sd"] = Predictive(prediction.log_quantile).log_sd()
    prediction["reading_sd"] = Predictive(prediction.reading_log_quantile).log_sd()
    return SimpleNamespace(**{name: variable.values for name, variable in prediction.items()})


def issue_forecast(model, history, locations=None):
    locations = history.sites if locations is None else locations
    return predict_arrays(model.update(history), locations, make_lead_times(history))


def get_future_readings(history, past):
    return history.observed[history.times.get_indexer(make_lead_times(past))]


@pytest.fixture(scope="module")
def history():
    return simulate_history()


@pytest.fixture(scope="module")
def model(history):
    return SpatialAdditive().fit(truncate_history(history, 9))


@pytest.mark.slow
def test_forecast_beats_persistence_and_normal_intervals_cover(history, model):
    errors = []
    persistence_errors = []
    scores = []
    for day in np.arange(9, 12, 0.25):
        past = truncate_history(history, day)
        observed = get_future_readings(history, past)
        errors.append((observed - issue_forecast(model, past).log_mean)[1:])
        persistence_errors.append(observed[1:] - observed[0])
        normal = issue_forecast(model.fit_, past)  # the simulated errors are normal, unlike real ones
        scores.append((np.abs(observed - normal.log_mean) / normal.reading_sd)[1:])
    assert model.fit_.converged
    assert np.nanmean(np.square(errors)) < 0.3 * np.nanmean(np.square(persistence_errors))
    assert 0.9 < np.mean(np.array(scores)[np.isfinite(scores)] < 1.96) < 0.995


@pytest.mark.parametrize("gain", [0.0, 0.4, 2.0])
@pytest.mark.slow
def test_fitted_effect_recovers_the_true_gain(gain):
    history = simulate_history(seed=1, gain=gain)
    fitted = SpatialAdditive().fit(history).hindcast(history).predict(history.sites, history.times).effect.values
    expected = np.log1p(gain * np.expm1(history.sites.get_forecast(history.times, history.issue_time).values) / 5.5)
    assert np.std(fitted - expected) < 0.15


def test_informative_forecast_has_a_selected_covariate(model):
    assert model.fit_.summary()["selected"]


def test_selection_keeps_only_terms_that_exceed_the_posterior_uncertainty():
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.1, (400, 6))
    column_terms = np.repeat(np.arange(3), 2)
    assert select_terms(noise + np.array([0, 0, 1, 1, 0.02, 0]), np.eye(6), column_terms) == [1]
    assert select_terms(noise, np.eye(6), column_terms) == []


@pytest.mark.slow
def test_update_with_a_new_site_and_a_revision_matches_filtering_the_whole_history(history):
    observed = history.observed.copy()
    observed[: 24 * 9 + 3, 0] = np.nan
    fit = SpatialAdditive().fit(truncate_history(history.assign_values(log_pm25=observed), 9)).fit_
    observed[24 * 7, 3] += 1
    later = history.assign_values(log_pm25=observed).select_window(START + 9.5 * DAY, 9.5 * DAY)
    actual = predict_arrays(fit.update(later), later.sites, make_lead_times(later))
    expected = predict_arrays(fit.hindcast(later), later.sites, make_lead_times(later))
    assert "site0" not in fit.sites.ids
    np.testing.assert_allclose(actual.log_mean, expected.log_mean, atol=0.03)
    np.testing.assert_allclose(actual.log_sd, expected.log_sd, atol=0.01, rtol=0.01)


def test_moved_monitor_is_filtered_at_its_new_position(history, model):
    past = truncate_history(history, 10)
    observed = past.observed.copy()
    observed[-6:, 0] = np.log1p(300)
    moved_sites = replace(past.sites, latitude=past.sites.latitude + 3 * (np.arange(16) == 0))
    moved = replace(past, sites=moved_sites).assign_values(log_pm25=observed)
    assert np.expm1(issue_forecast(model, moved).log_mean[0, 0]) > 200
    assert np.expm1(issue_forecast(model, moved, past.sites).log_mean[0, 0]) < 100


def test_censored_reading_is_a_lower_bound(history, model):
    def estimate_present(other_sites_pm25, bound):
        past = truncate_history(history, 10)
        observed = past.observed.copy()
        observed[-24:] = np.log1p(other_sites_pm25)
        observed[-24:, 0] = np.log1p(bound)
        is_censored = np.zeros(observed.shape, bool)
        is_censored[-24:, 0] = True
        censored = past.assign_values(log_pm25=observed, lower_bound=is_censored)
        return np.expm1(issue_forecast(model.fit_, censored).log_mean[0, 0])

    assert 985 < estimate_present(20, bound=985) < 2000
    assert estimate_present(900, bound=100) == pytest.approx(estimate_present(900, bound=np.nan), rel=0.05)


def test_sensor_influence_decreases_with_its_variance(history, model):
    past = truncate_history(history, 10)
    location = Places(np.array([49.5]), np.array([-119.0]), ids=np.array(["sensor"]))
    sensors = History.from_array(location, past.times[-12:], np.full((12, 1), np.log1p(80)))

    def estimate_present(variance):
        with_sensors = replace(past, sensors=sensors.assign_values(variance=np.full((12, 1), variance)))
        return issue_forecast(model, with_sensors, location).log_mean[0, 0]

    assert 60 < np.expm1(estimate_present(0.02)) < 90
    assert abs(estimate_present(100) - issue_forecast(model, past, location).log_mean[0, 0]) < 0.2


def test_unknown_covariate_is_ignored(history, model):
    past = truncate_history(history, 10)
    names = ("wind", *COVARIATE_NAMES[::-1])
    runs = (
        replace(run, covariates=run.covariates.reindex(covariate=list(names), fill_value=9)) for run in past.sites.runs
    )
    extended = replace(past, sites=replace(past.sites, runs=tuple(runs), covariate_names=names))
    np.testing.assert_array_equal(issue_forecast(model, extended).log_mean, issue_forecast(model, past).log_mean)


def test_rolling_record_exposes_each_step_only_within_its_availability_lead(history):
    run = history.sites.runs[0]
    sites = replace(history.sites, runs=(replace(run, availability_lead=6 * HOUR),))
    is_available = sites.get_forecast(run.times, run.times[10]).notnull().all("place").values
    np.testing.assert_array_equal(is_available, np.arange(72) <= 16)


def test_restored_fit_predicts_identically(history, model, tmp_path):
    np.savez(tmp_path / "fit.npz", **model.to_arrays())
    restored = SpatialAdditive.from_arrays(dict(np.load(tmp_path / "fit.npz", allow_pickle=False)))
    past = truncate_history(history, 10)
    np.testing.assert_array_equal(issue_forecast(restored, past).log_mean, issue_forecast(model, past).log_mean)


def test_update_rejects_an_issue_time_before_the_fit(history, model):
    with pytest.raises(ValueError, match="before that of the fit"):
        model.update(truncate_history(history, 8))


@pytest.mark.parametrize(("site_count", "hour_count"), [(0, 24), (1, 1), (5, 3), (5, 30), (2, 200)])
@pytest.mark.slow
def test_forecast_has_skill_with_little_or_no_history(history, site_count, hour_count):
    past = history.select(np.arange(site_count)).select_window(START + hour_count * HOUR, 30 * DAY)
    prediction = issue_forecast(SpatialAdditive().fit(past), past, history.sites)
    observed = get_future_readings(history, past)
    assert np.nanmean((observed - prediction.log_mean) ** 2) < np.nanvar(observed)
    assert np.all((prediction.log_sd > 0) & (prediction.log_sd < 2.5))


def test_collocated_monitors_are_averaged(history):
    sites = replace(history.sites.positions, latitude=np.full(16, 47.0), longitude=np.full(16, -120.0))
    past = truncate_history(replace(history, sites=sites), 5)
    present = issue_forecast(SpatialAdditive().fit(past), past).log_mean[0]
    assert np.ptp(present) < 1e-3
    assert np.nanmin(past.observed[-1]) < present[0] < np.nanmax(past.observed[-1])


def test_dense_plume_far_from_monitors_stays_dense_and_uncertain():
    past = truncate_history(simulate_history(gain=0), 9)
    past = replace(past, sites=attach_forecast(past.sites, np.zeros((24 * 9, 16))))
    plume = np.zeros((24 * 12, 1))
    plume[24 * 9 + 6 :] = 600
    location = attach_forecast(Places(np.array([49.2]), np.array([-119.0])), plume)
    prediction = issue_forecast(SpatialAdditive().fit(past), past, location)
    assert np.expm1(prediction.log_mean[2, 0]) < 35
    assert np.expm1(prediction.log_mean[12:, 0].mean()) > 100
    assert prediction.log_sd[12:].min() > 0.6


def test_smoke_at_all_monitors_extends_to_cells_3_km_away(history, model):
    past = truncate_history(history, 10)
    observed = past.observed.copy()
    observed[-12:] = np.log1p(200)
    cells = replace(past.sites, latitude=past.sites.latitude + 0.03, ids=None)
    assert np.expm1(issue_forecast(model, past.assign_values(log_pm25=observed), cells).log_mean[0]).min() > 125


def test_single_outlier_has_bounded_effect_at_17_km(history, model):
    past = truncate_history(history, 10)
    observed = past.observed.copy()
    observed[-1, 0] = np.log1p(900)
    locations = replace(past.sites.select(np.zeros(2, int)), latitude=past.sites.latitude[0] + np.array([0, 0.15]))
    with_outlier = issue_forecast(model, past.assign_values(log_pm25=observed), locations)
    increase = with_outlier.log_mean[0] - issue_forecast(model, past, locations).log_mean[0]
    assert increase[0] > 2
    assert increase[1] < 0.3 * increase[0]


def test_local_anomaly_in_smoke_is_interpolated_regionally_and_changes_no_monitor(history, model, monkeypatch):
    past = truncate_history(history, 10)
    observed = past.observed.copy()
    observed[-24:] = 4
    observed[-1, 0] = 6
    smoky = past.assign_values(log_pm25=observed)
    locations = past.sites.select(np.array([0, 0, 1]))
    locations = replace(locations, latitude=locations.latitude + np.array([0, 0.1, 0]))
    with_anomaly = issue_forecast(model.fit_, smoky, locations).log_mean
    monkeypatch.setattr(ResidualFields, "clip_local_anomaly", lambda _, means: 0 * means[0])
    increase = with_anomaly - issue_forecast(model.fit_, smoky, locations).log_mean
    np.testing.assert_allclose(increase[:, [0, 2]], 0, atol=1e-4)
    assert 0.3 < increase[0, 1] < 2
    assert abs(increase[-1, 1]) < 0.01


def test_blas_uses_one_thread_during_a_fit_only(history, monkeypatch):
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    monkeypatch.setattr(OperationalFit, "from_history", lambda *_: get_thread_counts())
    with threadpool_limits(2):
        before = get_thread_counts()
        assert SpatialAdditive().fit(history).fit_ == {1}
        assert get_thread_counts() == before


def test_variance_increases_during_an_outage(history, model):
    is_outage = history.times.to_numpy()[:, None] > START + 9 * DAY
    gapped = history.assign_values(log_pm25=np.where(is_outage, np.nan, history.observed))
    positions = history.sites.positions
    sds = [issue_forecast(model, truncate_history(gapped, day), positions).log_sd[0].mean() for day in (9, 9.25, 11)]
    assert sds[0] < sds[1] < sds[2]


def test_hour_without_a_run_keeps_the_preceding_effect():
    location = attach_forecast(Places(np.array([47.0]), np.array([-120.0])), np.full((24, 1), 100.0))
    past = simulate_history(site_count=0, day_count=1)
    effect = issue_forecast(SpatialAdditive().fit(past), past, location).effect[:25, 0]
    assert effect.min() > 0.85 * effect[0] > 1.5


def test_diurnal_pattern_that_began_after_the_fit_is_forecast(history, model):
    def compute_evening_peak(times):
        return 0.6 * np.exp(-(((times.hour.to_numpy() - 19) / 2) ** 2))[:, None]

    past = truncate_history(history, 13.5)
    is_after_fit = (past.times > START + 9 * DAY)[:, None]
    changed = past.assign_values(log_pm25=past.observed + is_after_fit * compute_evening_peak(past.times))
    increase = (issue_forecast(model, changed).log_mean - issue_forecast(model, past).log_mean).mean(axis=1)
    assert np.corrcoef(increase, compute_evening_peak(make_lead_times(past))[:, 0])[0, 1] > 0.85
    assert 0.09 < np.ptp(increase) < 0.6


@pytest.mark.slow
def test_smoke_episode_does_not_raise_the_background():
    clean = simulate_history(gain=0, day_count=20)
    clean = replace(clean, sites=clean.sites.positions)
    smoky = clean.assign_values(log_pm25=clean.observed + 3 * (np.arange(480) // 120 == 2)[:, None])
    before, after = (issue_forecast(SpatialAdditive().fit(past), past).background.mean() for past in (clean, smoky))
    assert abs(after - before) < 0.15  # the mean rises by 0.75


@pytest.mark.parametrize("joint", [True, False])
def test_draws_match_the_predicted_marginals_and_are_correlated(history, model, joint):
    past = truncate_history(history, 10)
    locations = replace(past.sites.select(np.zeros(3, int)), latitude=past.sites.latitude[0] + np.array([0, 0.05, 4]))
    analysis = model.fit_.update(past)
    draws = analysis.draw(locations, make_lead_times(past), 4000, joint=joint).values
    prediction = predict_arrays(analysis, locations, make_lead_times(past))
    np.testing.assert_allclose(draws.mean(axis=0), prediction.log_mean, atol=1e-3)
    np.testing.assert_allclose(draws.std(axis=0), prediction.log_sd, rtol=0.07)
    assert len(np.unique(draws[:, 24, 0])) > 3990
    temporal = np.corrcoef(draws[:, [24, 25, 48], 0].T)[0]
    spatial = np.corrcoef(draws[:, 24].T)[0]
    assert temporal[1] > 0.85 > 0.6 > temporal[2] > 0
    assert (spatial[1] > 0.6 > 0.3 > spatial[2]) if joint else spatial.min() > 0.7


@pytest.mark.slow
def test_hindcast_fills_a_gap_better_than_the_filter(history, model):
    gaps = [slice(start, start + 8) for start in range(60, 320, 30)]
    observed = history.observed.copy()
    for gap in gaps:
        observed[gap] = np.nan
    gapped = history.assign_values(log_pm25=observed)
    smoother = model.hindcast(gapped)
    errors = []
    for gap in gaps:
        analyses = (smoother, model.hindcast(gapped.select_window(history.times[gap.start - 1], 2 * DAY)))
        means = [predict_arrays(analysis, history.sites, history.times[gap]).log_mean for analysis in analyses]
        errors.append(history.observed[gap] - means)
    smoother_mse, filter_mse = np.nanmean(np.square(errors), axis=(0, 2, 3))
    assert smoother_mse < 0.8 * filter_mse


@pytest.mark.slow
def test_patches_approximate_the_exact_filter():
    history = simulate_history(seed=2, site_count=120, day_count=5, degrees=6)
    analyses = [
        OperationalFit.from_history(history, ModelSettings(hyperparameters=Hyperparameters(patches=sizes))).update(
            history
        )
        for sizes in (PatchSizes(exact_sites=120), PatchSizes())
    ]
    assert [len(analysis.patches) for analysis in analyses] == [1, 3]
    locations = sample_sites(np.random.default_rng(3), 200, 6)
    exact, patched = (predict_arrays(analysis, locations, make_lead_times(history, 6)) for analysis in analyses)
    assert np.sqrt(np.mean((exact.log_mean - patched.log_mean) ** 2)) < 0.15 * exact.log_sd.mean()


@pytest.mark.parametrize("is_hindcast", [False, True])
def test_dense_grid_is_interpolated_within_one_percent_and_is_exact_near_monitors(history, model, is_hindcast):
    past = truncate_history(history, 10)
    analysis = model.hindcast(past) if is_hindcast else model.fit_.update(past)
    times = past.times[-6:] if is_hindcast else make_lead_times(past, 6)
    cells = Places(*Grid.from_resolution((-123, 45, -117, 49), 0.03).get_points())
    assert len(Lattice.from_locations(cells, past.sites).nodes) < len(cells) / 4
    indices = np.random.default_rng(0).choice(len(cells), 900)
    interpolated = predict_arrays(analysis, cells, times)
    exact = predict_arrays(analysis, cells.select(indices), times)
    is_near = cells.select(indices).compute_nearest_distance(past.sites) < 20
    for name in ("log_mean", "log_sd"):
        errors = np.abs(getattr(interpolated, name)[:, indices] - getattr(exact, name))
        assert errors.max() < 0.01
        assert errors[:, is_near].max() < 2e-4


@given(st.floats(-80, 80), st.floats(-180, 176))
def test_lattice_reproduces_a_bilinear_function_anywhere(south, west):
    def evaluate_function(points):
        return ((points.latitude - south + 1) * (points.longitude - west - 2))[None].astype(np.float32)

    cells = Places(*Grid(south + 0.03 * np.arange(60), west + 0.05 * np.arange(80)).get_points())
    lattice = Lattice.from_locations(cells, Places(np.array([south + 0.5]), np.array([west + 1])))
    (values,) = lattice.interpolate([evaluate_function(lattice.nodes)])
    np.testing.assert_allclose(values, evaluate_function(cells), atol=1e-5)


def test_patch_blend_weights_are_continuous():
    sites = sample_sites(np.random.default_rng(4), 300, 8)
    patches = build_patches(sites, PatchSizes())
    assert sorted(np.concatenate([patch.core for patch in patches])) == list(range(300))
    transect = Places(np.linspace(46, 54, 9000), np.linspace(-121, -109, 9000))
    weights = compute_blend_weights(transect, sites, patches, 20)
    np.testing.assert_allclose(weights.sum(axis=0), 1, rtol=1e-6)
    assert np.abs(np.diff(weights)).max() < 0.03


def test_table_lookup_equals_design_times_coefficients():
    rng = np.random.default_rng(5)
    predictors = rng.exponential(2, (3, 4, 5, 11)).astype(np.float32)
    draws = rng.normal(size=(1, 133))
    curves = EffectCurves("model", "smoke", TermSet(COVARIATE_NAMES), 6, build_spline_table(), draws, np.ones((1, 34)))
    actual = sum(curves.evaluate_span(span, values) for span, values in enumerate(predictors))
    np.testing.assert_allclose(actual, curves.build_design(predictors) @ draws[0], atol=1e-4)
    uniform = np.broadcast_to(predictors[:1, :, :, :1], predictors.shape)
    np.testing.assert_allclose(
        curves.evaluate_uniform(uniform[0, :, :, 0]), curves.build_design(uniform) @ draws[0], atol=1e-4
    )


def test_whittle_gradient_matches_finite_differences():
    rng = np.random.default_rng(6)
    sites = sample_sites(rng, 5)
    residuals = np.where(rng.random((200, 5)) < 0.1, np.nan, simulate_residuals(rng, sites, 200))
    periodogram = Periodogram.from_residuals(residuals, np.arange(5), sites.compute_distances(sites), HOUR)
    point = np.r_[np.log(PRIOR_FIELDS.parameters), np.zeros(10)] + rng.normal(0, 0.3, 21)

    def evaluate_likelihood(point):
        fields = replace(PRIOR_FIELDS, parameters=ResidualParameters(*np.exp(point[:11])))
        return periodogram.compute_negative_log_likelihood(fields, point[11:].reshape(2, 5))

    _, gradient, ratio_gradient = evaluate_likelihood(point)
    expected = approx_fprime(point, lambda point: evaluate_likelihood(point)[0], 1e-6)
    np.testing.assert_allclose(np.r_[gradient, ratio_gradient.ravel()], expected, atol=1e-3)


@pytest.mark.slow
def test_whittle_estimate_nearly_attains_the_exact_likelihood_of_the_truth():
    rng = np.random.default_rng(7)
    variances = {"slow_regional_variance": 0.05, "fast_regional_variance": 0.33, "fast_local_variance": 0.022}
    sites = sample_sites(rng, 25)
    truth = replace(PRIOR_FIELDS, parameters=PRIOR_FIELDS.parameters._replace(**variances))
    residuals = np.where(rng.random((720, 25)) < 0.08, np.nan, simulate_residuals(rng, sites, 720, truth))
    distance_km = sites.compute_distances(sites)
    periodogram = Periodogram.from_residuals(residuals, np.arange(25), distance_km, HOUR)
    fitted = fit_residual_fields(ResidualPriors(site_ratio_sd=0), [periodogram], 25)[0]

    def compute_log_likelihood(fields):
        model = fields.build_state_space(distance_km, np.zeros(25), HOUR)
        steps = model.filter(model.get_stationary_state(), residuals, fields.parameters.noise_variance)
        return sum(np.log(np.diag(step.whitener)).sum() - step.innovations @ step.innovations / 2 for step in steps)

    best = compute_log_likelihood(truth)
    assert best - compute_log_likelihood(fitted) < 0.05 * (best - compute_log_likelihood(PRIOR_FIELDS))


@pytest.mark.slow
def test_daily_means_of_draws_are_centered_on_the_prediction(history):
    past = truncate_history(history, 6)
    locations = history.sites.select(np.arange(3))
    analysis = SpatialAdditive(window="14d").fit(past).update(past)
    times = make_lead_times(past, 24)
    expected = np.expm1(analysis.predict(locations, times).log_mean)[1:].mean(axis=0)
    daily_means = np.expm1(analysis.draw(locations, times, 500))[:, 1:].mean(axis=1)
    np.testing.assert_allclose(np.median(daily_means, axis=0), expected, rtol=0.25)


def test_hindcast_from_a_start_time_equals_the_end_of_the_full_hindcast(history, model):
    past = history.select_window(START + 10 * DAY, 2 * DAY)
    times = past.times[-7:]
    full, partial = (model.hindcast(past, start=start) for start in (None, times[0]))
    assert len(partial.states[0]) == len(times)
    assert partial.predict(past.sites, times).equals(full.predict(past.sites, times))
