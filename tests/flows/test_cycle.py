"""The hourly cycle: its grid, its cut-off, its degraded modes and its clean-up."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from smokecal.calibrate import SpatialAdditive
from smokecal.calibrate.spatial.base import FORECAST_LOOKBACK
from smokecal.configs.errors import InputError
from smokecal.flows import prediction
from smokecal.flows.cycle import run_cycle
from smokecal.flows.demo.simulation import TINY, simulate, write_bluesky
from smokecal.flows.inputs import Inputs
from smokecal.ingest import read_forecast
from smokecal.ingest.common.grid import Grid
from smokecal.maps import netcdf

NOW = "2024-08-05T06"
NEXT = "2024-08-05T07"


@pytest.fixture(scope="module")
def replayed_case(shared_issued_case, tmp_path_factory):
    """Return the read-only case after the cycle at NOW and then one at the start of that day's run."""
    case = shared_issued_case.copy(tmp_path_factory.mktemp("replayed") / "case")
    case.run("2024-08-05T00")
    return case


def test_grid_spans_lead_0_to_the_last_hour_on_the_run_cells(shared_issued_case):
    grid = shared_issued_case.load_grid(NOW)
    run = read_forecast(shared_issued_case.get_forecast_path(5))
    expected = run.sel(time=slice(NOW, None), lat=slice(46.499, 48.001), lon=slice(-121.001, -118.999))
    assert grid.pm25_raw.shape == expected.shape == (43, 16, 21)
    np.testing.assert_array_equal(grid.time, expected.time)
    np.testing.assert_allclose(grid.pm25_raw, expected, rtol=8e-3, atol=0.032)
    assert np.isfinite(grid.pm25).all()


def test_lead_0_at_a_run_start_comes_from_the_previous_run(replayed_case):
    raw = replayed_case.load_grid("2024-08-05T00").pm25_raw
    for lead, day in enumerate((4, 5)):
        source = read_forecast(replayed_case.get_forecast_path(day)).sel(time=raw.time[lead].values)
        cells = source.sel(lat=raw.lat.values, lon=raw.lon.values, method="nearest")
        np.testing.assert_allclose(raw[lead], cells, rtol=8e-3, atol=0.032)


@pytest.mark.slow
def test_next_hour_updates_without_refitting_and_equals_a_cold_start(issued_case, simulated_case, run_cli, monkeypatch):
    assert simulated_case.run(NEXT).refitted
    monkeypatch.delattr(SpatialAdditive, "fit")
    exit_status, stdout, _ = run_cli("run", issued_case.config, "--issue-time", NEXT, "--no-maps")
    assert exit_status == 0
    assert "mode: normal" in stdout
    assert "without refitting" in stdout
    assert "2024080507" in (issued_case.output_directory / "index.html").read_text()
    xr.testing.assert_equal(issued_case.load_grid(NEXT), simulated_case.load_grid(NEXT))


@pytest.mark.slow
def test_data_after_the_issue_time_do_not_change_the_issue(shared_issued_case, simulated_case):
    def randomize_future_readings(table):
        table.loc[NEXT:] = np.random.default_rng(0).uniform(0, 900, table.loc[NEXT:].shape)
        table["late"] = np.where(table.index >= NEXT, table.iloc[:, 0], np.nan)

    simulated_case.change_readings(randomize_future_readings)
    with (simulated_case.directory / "monitors_meta.csv").open("a") as meta:
        meta.write("late,Opens later,-120.0,47.2\n")
    write_bluesky(
        simulated_case.get_forecast_path(6),
        pd.Timestamp("2024-08-06"),
        TINY.grid,
        np.full((48, *TINY.grid.shape), 500, "f4"),
    )
    simulated_case.run("2024-08-06T12")  # leaves later readings, covariates, a later fit and a later record behind
    manifest = simulated_case.run(NOW)
    assert (manifest.fit_time, manifest.skill) == (pd.Timestamp("2024-08-05"), [])
    xr.testing.assert_equal(simulated_case.load_grid(NOW), shared_issued_case.load_grid(NOW))
    for name in ("sites.csv", "outlook.csv"):
        actual, expected = (
            pd.read_csv(source.get_issue_directory(NOW) / name).filter(regex="^(?!made)")
            for source in (simulated_case, shared_issued_case)
        )
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.slow
def test_revised_reading_changes_the_issue_without_a_refit(issued_case, shared_issued_case):
    issued_case.change_readings(lambda table: table.update(table.loc["2024-08-04T20":NOW] * 3))
    assert not issued_case.run(NOW).refitted
    assert float((issued_case.load_grid(NOW).log_mean - shared_issued_case.load_grid(NOW).log_mean)[0].mean()) > 0.3
    assert len(list((issued_case.output_directory / "record" / "_superseded").iterdir())) == 1


@pytest.mark.slow
def test_tile_size_does_not_change_the_grid(issued_case, shared_issued_case, monkeypatch):
    monkeypatch.setattr(prediction, "MAX_BATCH_VALUES", 2000)
    monkeypatch.setattr(netcdf, "SMALL_TILE_SHAPE", (9, 12))
    issued_case.run(NOW)
    xr.testing.assert_allclose(
        issued_case.load_grid(NOW)[["log_mean", "log_sd"]],
        shared_issued_case.load_grid(NOW)[["log_mean", "log_sd"]],
        0,
        0.016,
    )


def test_front_page_still_links_to_the_newest_issue_after_a_replay(replayed_case):
    assert "2024080506" in (replayed_case.output_directory / "index.html").read_text()


@pytest.mark.slow
def test_late_forecast_uses_the_previous_run(issued_case):
    issued_case.get_forecast_path(5).unlink()
    manifest = issued_case.run(NOW)
    assert (manifest.mode, manifest.forecast_init) == ("late forecast", pd.Timestamp("2024-08-04"))
    assert issued_case.load_grid(NOW).time[-1] == np.datetime64("2024-08-06T00")


@pytest.mark.slow
def test_missing_forecast_gives_monitors_only_mode_and_a_warning(issued_case, shared_issued_case, run_cli):
    for day in (4, 5):
        issued_case.get_forecast_path(day).unlink()
    exit_status, stdout, stderr = run_cli("run", issued_case.config, "--issue-time", NOW, "--no-maps")
    assert exit_status == 0
    assert "mode: monitors only" in stdout
    assert "[forecast] path" in stderr
    grid = issued_case.load_grid(NOW)
    assert "monitors alone" in grid.attrs["warnings"]
    assert "[forecast]" not in grid.attrs["warnings"]
    assert grid.sizes["time"] == 49
    np.testing.assert_array_equal(grid.lon, shared_issued_case.load_grid(NOW).lon)


@pytest.mark.slow
def test_grid_exists_without_any_forecast_run(simulated_case):
    shutil.rmtree(simulated_case.directory / "forecasts")
    assert simulated_case.run(NOW).mode == "monitors only"
    assert simulated_case.load_grid(NOW).pm25.shape == (49, 38, 50)


@pytest.mark.slow
def test_without_monitors_the_last_fit_serves_and_variance_grows(simulated_case):
    simulated_case.set_readings("2024-08-03T20", None, np.nan)
    standard_deviations = []
    for time in ("2024-08-04T00", "2024-08-04T06", "2024-08-06T06"):
        manifest = simulated_case.run(time)
        record = pd.read_parquet(
            simulated_case.output_directory / "record" / f"{simulated_case.get_issue_directory(time).name}.parquet"
        )
        standard_deviations.append(record.query("lead == 0").log_sd.mean())
    assert (manifest.mode, manifest.fit_time, manifest.refitted) == ("no monitors", pd.Timestamp("2024-08-04"), False)
    assert standard_deviations[0] < min(standard_deviations[1:])


@pytest.mark.slow
def test_prior_mode_is_labelled(simulated_case):
    assert simulated_case.run("2024-08-01T05").mode == "prior"
    assert "prior" in simulated_case.load_grid("2024-08-01T05").attrs.values()
    assert not (simulated_case.output_directory / "fits").exists()


@pytest.mark.slow
def test_empty_grid_warns_only_while_monitors_are_high(simulated_case):
    for day, init in enumerate(TINY.init_times, 1):
        write_bluesky(simulated_case.get_forecast_path(day), init, TINY.grid, np.zeros((48, *TINY.grid.shape), "f4"))
    noise = np.random.default_rng(0).uniform(0.8, 1.2, (12, 8))
    simulated_case.set_readings("2024-08-04T19", NOW, 5 * noise)
    assert not simulated_case.run(NOW).warnings
    simulated_case.set_readings("2024-08-04T19", NOW, 90 * noise)
    assert "grid is empty" in simulated_case.run(NOW).warnings[0]


@pytest.mark.slow
def test_domain_can_change_between_runs(simulated_case):
    finer = Grid(np.arange(46.2, 48.3, 0.05), np.arange(-120.5, -118.0, 0.05))
    write_bluesky(
        simulated_case.get_forecast_path(5), pd.Timestamp("2024-08-05"), finer, np.full((48, *finer.shape), 7, "f4")
    )
    assert simulated_case.run("2024-08-05T00").mode == "normal"
    raw = simulated_case.load_grid("2024-08-05T00").pm25_raw
    assert raw.shape == (49, 31, 31)
    np.testing.assert_allclose(raw[1:], 7, rtol=2e-3)
    selector = {"lat": 47.0, "lon": -120.0, "method": "nearest"}
    before = read_forecast(simulated_case.get_forecast_path(4)).sel(time="2024-08-05T00").sel(**selector)
    assert float(raw[0].sel(**selector)) == pytest.approx(float(before), rel=8e-3, abs=0.032)


@pytest.mark.slow
def test_run_outside_the_region_is_skipped(issued_case):
    distant_grid = Grid(TINY.grid.lat - 10, TINY.grid.lon)
    write_bluesky(
        issued_case.get_forecast_path(5),
        pd.Timestamp("2024-08-05"),
        distant_grid,
        np.ones((48, *distant_grid.shape), "f4"),
    )
    manifest = issued_case.run(NOW)
    assert manifest.mode == "late forecast"
    assert any("outside the grid" in warning for warning in manifest.warnings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-121.0, 46.5, -119.0, 48.0", "-100, 30, -99, 31", "outside the grid"),
        ('"forecasts/', '"forcasts/', 'contains "forecasts" but no "forcasts"'),
        ("smoke_dispersion", "dispersion", 'contains "smoke_dispersion.nc"'),
        ("monitors_data", "monitor_data", "monitor_data.csv"),
        ("[operations]", '[model]\nwindow = "9000d"\n[operations]', "limit"),
    ],
)
def test_faulty_setup_gives_one_message_and_keeps_the_issue(
    issued_case, shared_issued_case, run_cli, old, new, message
):
    issued_case.replace_in_config(old, new)
    exit_status, _, stderr = run_cli("run", issued_case.config, "--issue-time", NOW, "--no-maps")
    assert exit_status == 2
    assert message in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert (issued_case.get_issue_directory(NOW) / "issue.json").read_text() == (
        shared_issued_case.get_issue_directory(NOW) / "issue.json"
    ).read_text()


def test_unreadable_forecasts_are_an_error_on_the_first_run(simulated_case):
    for day in range(1, 7):
        simulated_case.get_forecast_path(day).write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=r"smoke_dispersion\.nc"):
        simulated_case.run(NOW)


@pytest.mark.parametrize(("time", "message"), [("2024-08-05T06:30", "whole hour"), ("2200-01-01", "not come yet")])
def test_invalid_issue_times_are_refused(simulated_case, time, message):
    with pytest.raises(InputError, match=message):
        simulated_case.run(time)


@pytest.mark.parametrize("change", ["2024-03-10T10", "2024-11-03T09"])
@pytest.mark.slow
def test_daylight_saving_change_skips_and_repeats_no_hour(tmp_path, open_case, change):
    change = pd.Timestamp(change)
    simulated_case = open_case(
        simulate(tmp_path, replace(TINY, start=change.floor("D") - pd.Timedelta(days=2), days=3)).parent
    )
    for time in pd.date_range(end=change, periods=2, freq="h"):
        simulated_case.run(time)
        np.testing.assert_array_equal(
            simulated_case.load_grid(time).time, pd.date_range(time, change.floor("D") + pd.Timedelta("2D"), freq="h")
        )
    assert json.loads((simulated_case.get_issue_directory(change) / "issue.json").read_text())["refitted"] is False


@pytest.mark.slow
def test_recent_skill_is_scored_from_the_record(issued_case):
    skill = {band["lead"]: band for band in issued_case.run("2024-08-05T16").skill}
    readings = pd.read_csv(issued_case.directory / "monitors_data.csv", index_col=0, parse_dates=True).tz_localize(None)
    log_readings = np.log1p(readings.clip(lower=0)).shift(freq="h")
    record = pd.read_parquet(issued_case.output_directory / "record").query("7 <= lead <= 10")
    record = record[record.issue_time == pd.Timestamp(NOW)].copy()
    record["observed"] = [log_readings.loc[row.time_end, row.site] for row in record.itertuples()]
    record = record.dropna(subset="observed")
    assert list(skill) == ["1-6 h", "7-24 h"]
    assert skill["7-24 h"]["count"] == len(record)
    assert skill["7-24 h"]["model"] == pytest.approx(((record.log_mean - record.observed) ** 2).mean(), rel=1e-5)
    last_readings = log_readings.loc[:NOW].ffill().iloc[-1][record.site].to_numpy()
    assert skill["7-24 h"]["persistence"] == pytest.approx(((last_readings - record.observed) ** 2).mean(), rel=1e-5)


@pytest.mark.slow
def test_default_clean_up_deletes_only_expired_covariates(issued_case):
    user_file = issued_case.output_directory / "cache" / "covariates" / "2020 notes.region"
    user_file.write_text("user data")
    before = set(issued_case.output_directory.rglob("*.region"))
    issued_case.run("2024-08-06T12")
    assert (issued_case.get_issue_directory(NOW) / "calibrated.nc").exists()
    after = set(issued_case.output_directory.rglob("*.region"))
    assert user_file in after
    ends = sorted(pd.to_datetime(path.name[:10], format="%Y%m%d%H") for path in after - {user_file})
    assert ends[0] >= pd.Timestamp("2024-08-06T01") - FORECAST_LOOKBACK  # the NowCast needs 11 hours before lead 0
    assert len(set(ends)) == len(ends)  # none for hours that a newer run has replaced
    assert before & after > {user_file}


@pytest.mark.slow
def test_retention_deletes_only_large_generated_files(issued_case):
    issued_case.append_to_config('keep_products = "12h"')
    user_files = [
        issued_case.get_issue_directory(NOW) / "notes.nc",
        issued_case.output_directory / "2020010100" / "calibrated.nc",
    ]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    issued_case.run("2024-08-06T06")
    assert {path.name for path in issued_case.get_issue_directory(NOW).iterdir()} == {
        "issue.json",
        "zone_outlook.csv",
        "outlook.csv",
        "outlook.json",
        "notes.nc",
    }
    assert all(
        path.exists()
        for path in (
            *user_files,
            issued_case.get_forecast_path(1),
            issued_case.output_directory / "record" / "2024080506.parquet",
        )
    )
    assert [path.name[:10] for path in (issued_case.output_directory / "fits").iterdir()] == ["2024080600"]


@pytest.mark.parametrize("name", ["config.toml", "monitors_data.csv"])
def test_demo_does_not_overwrite_user_files(tmp_path, run_cli, name):
    user_file = tmp_path / "simulated" / name
    user_file.parent.mkdir()
    user_file.write_text("user data")
    exit_status, _, stderr = run_cli("demo", "--out", tmp_path)
    assert exit_status == 2
    assert "other than a demo" in stderr
    assert user_file.read_text() == "user data"


def test_study_directory_reads_the_service_store_but_a_cycle_does_not(issued_case, tmp_path):
    issue_time = pd.Timestamp(NOW)
    span = pd.Timedelta(days=3)
    expected = Inputs(issued_case.settings, issued_case.output_directory).load_observations(issue_time, span).pm25
    (issued_case.directory / "monitors_data.csv").unlink()
    study = Inputs(issued_case.settings, tmp_path / "study")
    study.refresh(issue_time - span, issue_time)
    pd.testing.assert_frame_equal(study.load_observations(issue_time, span).pm25, expected)
    with pytest.raises(InputError, match=r"monitors_data\.csv"):
        run_cycle(issued_case.settings, tmp_path / "other", issue_time, maps=False)


@pytest.mark.slow
def test_importing_the_cycle_loads_no_compiler_or_optimizer():
    code = "import sys, smokecal.flows.cycle; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numba", "scipy.optimize", "distributed"} & set(modules)
