"""The Python API: `run`, `forecast`, `fit_model` and the figures of a fitted model."""

import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from smokecal.configs.errors import InputError
from smokecal.features.rings import COVARIATE_NAMES, difference_ring_means
from smokecal.flows import fit_model, forecast
from smokecal.flows.demo.simulation import TINY
from smokecal.ingest import read_forecast, read_monitors
from smokecal.maps import plot_effects, plot_hourly_maps, plot_ring_correlations, plot_shrinkage

ISSUE_TIME = "2024-08-05T06"


@pytest.fixture(scope="module")
def forecast_runs(base_case):
    return {init: read_forecast(base_case.get_forecast_path(init.day)) for init in TINY.init_times}


@pytest.fixture(scope="module")
def monitor_readings(base_case):
    return read_monitors(base_case.directory / "monitors_data.csv")


@pytest.fixture(scope="module")
def documented_example(tmp_path_factory):
    """The variables that the script in docs/python.md defines, and the `directory` that it ran in."""
    directory = tmp_path_factory.mktemp("example")
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text("utf-8")
    with chdir(directory):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace := {})
    return SimpleNamespace(**namespace, directory=directory)


@pytest.fixture(scope="module", params=["operational", "thesis"])
def fitted_model(request, documented_example):
    return documented_example.model if request.param == "operational" else request.getfixturevalue("thesis_model")


@pytest.fixture(scope="module")
def thesis_model(documented_example):
    thesis = {"chains": 2, "warmup": 40, "draws": 20, "max_draws": 0}
    inputs = documented_example.runs, documented_example.monitors, documented_example.model.times[0]
    return fit_model(*inputs, preset="thesis", thesis=thesis, window="3d")


def test_documented_example_writes_figures_and_matches_the_command(documented_example, shared_issued_case):
    assert len(list(documented_example.directory.glob("*.png"))) == 4
    xr.testing.assert_equal(documented_example.published, shared_issued_case.load_grid(ISSUE_TIME))
    assert documented_example.paths.sizes == {"draw": 500, "time": 25, "place": 2}


@pytest.mark.slow
def test_prediction_at_cell_centers_equals_forecast(documented_example):
    indices = {"lat": xr.DataArray([3, 9], dims="location"), "lon": xr.DataArray([15, 2], dims="location")}
    cells = documented_example.calibrated.isel(indices)
    prediction = documented_example.model.predict(cells.lat, cells.lon)
    for name in set(cells.data_vars) - {"crs", "time_bnds", "forecast_period_bnds"}:
        np.testing.assert_allclose(prediction[name], cells[name], rtol=0.02, atol=0.07, err_msg=name)
    maps = documented_example.model.predict_maps([0, 24])
    np.testing.assert_allclose(maps.pm25, documented_example.calibrated.pm25[[0, 24]], rtol=0.01, atol=0.04)


@pytest.mark.slow
def test_effects_have_the_same_names_in_both_presets(fitted_model):
    effects = fitted_model.effects
    assert tuple(effects.covariate.values) == COVARIATE_NAMES
    definitions = {"operational": "Mean(20)", "thesis": "Mean(20) - Mean(10)"}
    assert effects.definition.sel(covariate="mean_20") == definitions[fitted_model.preset]
    assert ((effects.effect_lower <= effects.effect) & (effects.effect <= effects.effect_upper)).all()
    np.testing.assert_allclose(effects.phi.sum("covariate"), 1, rtol=1e-4)
    assert set(effects.covariate.values[effects.selected]) == set(fitted_model.summary["selected"]) != set()


@pytest.mark.slow
def test_operational_curves_recover_a_positive_effect(documented_example):
    curves = documented_example.model.effects.effect
    assert (curves[:, -1] - curves[:, 0]).sum("covariate").median() > 0.5


@pytest.mark.slow
def test_thesis_curves_sum_to_the_predicted_effect(thesis_model):
    """The curves are centered, so they match the prediction up to a constant."""
    effects = thesis_model.effects.sel(site="A")
    point = (effects.latitude.values[None], effects.longitude.values[None])
    covariates = thesis_model.get_places(*point).get_covariates(thesis_model.times, thesis_model.times[0])
    terms = difference_ring_means(covariates).values[:, 0]
    total = sum(map(np.interp, terms.T, effects.value.values, effects.effect.values, strict=True))
    predicted = thesis_model.predict(*point).log_effect.values[:, 0]
    assert np.std(total - predicted) < 0.1 * np.std(predicted)


@pytest.mark.slow
def test_prediction_beats_raw_forecast_and_draws_follow_it(fitted_model, documented_example):
    monitor_readings = documented_example.monitors
    prediction = fitted_model.predict(monitor_readings.latitude, monitor_readings.longitude).isel(time=slice(25))
    observed = np.log1p(monitor_readings.pm25.sel(time=prediction.time).values)
    mse, raw_mse = (np.nanmean((np.log1p(prediction[name].values) - observed) ** 2) for name in ("pm25", "pm25_raw"))
    assert mse < raw_mse / 2
    draws = fitted_model.sample(monitor_readings.latitude[:3], monitor_readings.longitude[:3], 400)
    below_upper_quartile = draws <= prediction.pm25_percentile.sel(percentile=75).isel(location=slice(3))
    assert below_upper_quartile.mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.slow
def test_figures_draw_the_fitted_values(fitted_model, documented_example):
    effects = fitted_model.effects
    figure = plot_effects(fitted_model, covariates=["max_20"], sites=["B", "A"])
    assert [axes.get_title() for axes in figure.axes] == ["B", "A"]
    curve = effects.sel(covariate="max_20", site="A")
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_data(), [curve.value, curve.effect])
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert len(plot_effects(fitted_model).axes) == 3 * 6
    assert [label.get_text() for label in plot_shrinkage(fitted_model).axes[0].get_xticklabels()] == [*COVARIATE_NAMES]

    correlations = fitted_model.compute_ring_correlations()
    assert 0 <= correlations.min() <= correlations.max() <= 1 + 1e-9
    assert correlations.sel(reduction="Rings to 40 km").mean() > correlations.sel(reduction="Nearest cell only").mean()
    mesh = plot_ring_correlations(fitted_model).axes[0].collections[-1]
    np.testing.assert_allclose(mesh.get_array().filled(np.nan), correlations[0])

    markers = plot_hourly_maps(fitted_model, documented_example.monitors, leads=[12]).axes[1].collections[-1]
    observed = documented_example.monitors.pm25.sel(time=fitted_model.times[12])
    np.testing.assert_allclose(markers.get_array().filled(np.nan), np.log1p(observed), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict(-120, 47), "latitude=-120, longitude=47 is outside"),
        (lambda model: model.predict([47, 47.1], [-120]), "equal count"),
        (lambda model: model.predict([], []), "non-empty"),
        (lambda model: model.predict(47, -120, percentiles=[0]), "percentiles must"),
        (lambda model: model.sample(47, -120, 10**9), "draw_count must"),
        (lambda model: plot_effects(model, covariates=["Z"]), "covariates must be chosen from"),
        (lambda model: plot_effects(model, sites=["unknown"]), "sites must be chosen from"),
        (lambda model: plot_effects(model.effects), "result of fit_model"),
        (lambda model: plot_hourly_maps(model, leads=[200]), "leads must be"),
    ],
)
def test_invalid_arguments_of_fitted_model_raise_input_error(documented_example, call, message):
    with pytest.raises(InputError, match=message):
        call(documented_example.model)


@pytest.mark.slow
def test_fit_without_runs_predicts_and_has_no_effects(monitor_readings):
    model = fit_model({}, monitor_readings, ISSUE_TIME)
    assert model.predict(47.2, -120).pm25.notnull().all()
    for plot in (plot_effects, plot_shrinkage, plot_ring_correlations):
        with pytest.raises(InputError, match="There is no"):
            plot(model)


@pytest.mark.slow
def test_curvilinear_arrays_give_the_forecast_of_regular_ones(documented_example):
    def to_curvilinear(array):
        latitude, longitude = xr.broadcast(array.lat, array.lon)
        coordinates = {
            "XLAT": (("y", "x"), latitude.values),
            "XLONG": (("y", "x"), longitude.values + 1e-2 * (latitude.values - 47.25)),
        }
        return xr.DataArray(array.values, {"time": array.time, **coordinates}, ("time", "y", "x"))

    forecast_runs = {
        start: read_forecast(to_curvilinear(array), units="ug/m3", stamp="end")
        for start, array in documented_example.arrays.items()
    }
    prediction = fit_model(forecast_runs, documented_example.monitors, documented_example.model.times[0]).predict(
        [47.4, 47.0], [-120.3, -120.5]
    )
    assert abs(prediction.log_mean - documented_example.prediction.log_mean).mean() < 0.2


def test_forecast_matches_run_ignores_the_future_and_writes_nothing(
    forecast_runs, monitor_readings, shared_issued_case, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with_future = monitor_readings.assign(
        pm25=monitor_readings.pm25.where(monitor_readings.time <= np.datetime64(ISSUE_TIME), 900)
    )
    future_run = {TINY.init_times[-1]: forecast_runs[TINY.init_times[-1]] + 500}
    result = forecast(forecast_runs | future_run, with_future, ISSUE_TIME, bbox=TINY.bbox)
    xr.testing.assert_allclose(result, shared_issued_case.load_grid(ISSUE_TIME), rtol=0.02, atol=0.04)
    assert (result.attrs["mode"], list(tmp_path.iterdir())) == ("normal", [])


@pytest.mark.slow
def test_forecast_accepts_models_on_different_grids(forecast_runs, monitor_readings):
    coarse = {str(start): run[:, ::-2, ::2] + 4 for start, run in forecast_runs.items()}
    result = forecast(
        {"fine": forecast_runs, "coarse": coarse}, monitor_readings, "2024-08-04T23:00-07:00", kinds={"coarse": "total"}
    )
    expected_raw = forecast_runs[TINY.init_times[4]].sel(time=slice(ISSUE_TIME, None))
    np.testing.assert_allclose(result.pm25_raw, expected_raw, rtol=0.01, atol=0.04)
    assert np.isfinite(result.pm25).all()


@pytest.mark.slow
def test_forecast_accepts_minimal_monitors_with_a_sensor(monitor_readings):
    minimal = (
        monitor_readings[["pm25"]].drop_vars("name").assign_coords({"class": ("site", 7 * ["reference"] + ["sensor"])})
    )
    result = forecast({}, minimal.transpose("site", "time"), ISSUE_TIME)
    assert (result.attrs["mode"], result.attrs["monitors"], result.sizes["time"]) == ("monitors only", "7", 49)
    assert result.lat.min() < minimal.latitude[:7].min()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda runs, sites: (list(runs.values()), sites, {}), "must map"),
        (lambda runs, sites: ({ISSUE_TIME: runs[TINY.init_times[0]]}, sites, {}), "initialization time"),
        (lambda runs, sites: ({ISSUE_TIME: runs[TINY.init_times[0]][0]}, sites, {}), r"on \(time, lat, lon\)"),
        (lambda runs, sites: (runs, sites.pm25, {}), "as read_monitors"),
        (lambda runs, sites: (runs, sites.assign_coords(latitude=sites.latitude * np.nan), {}), "no positions"),
        (lambda runs, sites: (runs, sites.assign_coords(longitude=-sites.longitude), {}), "No monitor lies"),
        (lambda runs, sites: (runs, sites.assign_coords(time=sites.time + pd.Timedelta("30min")), {}), "whole hours"),
        (lambda runs, sites: (runs, sites, {"bbox": (0, 0, 1, 1)}), "outside the grid"),
        (lambda runs, sites: (runs, sites, {"windw": "3d"}), "window"),
        (lambda runs, sites: (runs, sites, {"kinds": {"hrrr": "total"}}), "Use those names"),
    ],
)
def test_invalid_input_raises_input_error(forecast_runs, monitor_readings, corrupt, message):
    forecast_runs, monitor_readings, options = corrupt(forecast_runs, monitor_readings)
    with pytest.raises(InputError, match=message):
        forecast(forecast_runs, monitor_readings, ISSUE_TIME, **options)


def test_importing_flows_does_not_import_numpy():
    subprocess.run([sys.executable, "-c", "import sys, smokecal.flows; assert 'numpy' not in sys.modules"], check=True)
