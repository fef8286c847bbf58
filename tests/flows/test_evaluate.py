"""`evaluate` on configured feeds: no look-ahead, agreement with `run`, and argument checks."""

import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner
lazy import netCDF4

from smokecal.calibrate import Predictive
from smokecal.configs.errors import InputError
from smokecal.configs.loading import load_settings
from smokecal.flows import cycle
from smokecal.flows.cli import app
from smokecal.flows.demo.simulation import TINY, simulate
from smokecal.flows.evaluation import evaluate_forecasts
from smokecal.flows.fitting import FitStore
from smokecal.flows.inputs import Inputs
from smokecal.flows.storage.decisions import MonitorDecision, store_decision

ISSUE_TIME = "2024-08-04T06"
DISTRIBUTION_MODELS = "operational,thesis-nearest-constant-independent-linear,baselines"
SHORT_THESIS_CHAINS = "\n[model.thesis]\nchains = 2\nwarmup = 40\ndraws = 20\nmax_draws = 0\n"
FORECAST_COLUMNS = ["log_mean", "log_sd", "q025", "q975", "q01", "q50", "q90", "p_exceed"]
KEY_COLUMNS = ["model", "site", "issue_time", "lead"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = simulate(tmp_path_factory.mktemp("case"), replace(TINY, days=7))
    path.write_text(path.read_text() + SHORT_THESIS_CHAINS)
    return path


@pytest.fixture(scope="module")
def first_site(config):
    return read_monitor_table(config).columns[0]


def get_predictions(config, start=ISSUE_TIME, end=ISSUE_TIME, **options):
    """Evaluations of one case share a directory, and so its cached inputs. Each still makes its own fits."""
    options.setdefault("out", config.parent.with_name(f"{config.parent.name}-evaluation"))
    return evaluate_forecasts(config, start, end, report=False, **options).predictions


def read_monitor_table(config, part="data"):
    return pd.read_csv(config.with_name(f"monitors_{part}.csv"), index_col=0)


def write_monitor_table(config, table, part="data"):
    table.to_csv(config.with_name(f"monitors_{part}.csv"), na_rep="NA")


def copy_case(config, directory):
    return shutil.copytree(config.parent, directory) / "config.toml"


def raise_readings(config, start="", sites=slice(None), factor=3, offset=20):
    """Increase the readings of `sites` in the hours that start at or after `start`, and return `config`."""
    readings = read_monitor_table(config)
    readings.loc[start:, sites] = (readings.loc[start:, sites] * factor + offset).round(1)
    write_monitor_table(config, readings)
    return config


def assert_same_forecasts(first, second, min_count):
    """Assert that the forecasts agree although some of their observations differ."""
    merged = first.merge(second, on=KEY_COLUMNS)
    assert len(merged) >= min_count
    assert set(merged.model) == set(first.model)
    assert (merged.observed_x != merged.observed_y).any()
    # One more site in a matrix product may change the last bit.
    actual, expected = (merged[[f"{name}_{side}" for name in FORECAST_COLUMNS]] for side in "xy")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "fold_count", "horizon"),
    [(DISTRIBUTION_MODELS, None, 30), ("logistic,quantile", None, 6), ("operational,baselines", 2, 30)],
)
def test_later_readings_runs_and_monitors_change_no_forecast(config, tmp_path, models, fold_count, horizon):
    changed = raise_readings(copy_case(config, tmp_path / "changed"), ISSUE_TIME)
    for path in sorted(changed.parent.glob("forecasts/*/*.nc"))[4:]:
        with netCDF4.Dataset(path, "a") as file:
            file["PM25"][:] = 400
    readings = read_monitor_table(changed)
    readings["0new"] = (readings.iloc[:, 0] + 7).where(readings.index > ISSUE_TIME)
    write_monitor_table(changed, readings)
    sites = read_monitor_table(changed, "meta")
    sites.loc["0new"] = sites.iloc[0]
    sites.loc["0new", "longitude"] -= 0.05
    write_monitor_table(changed, sites, "meta")

    options = {"horizon": horizon, "models": models, "holdout_folds": fold_count}
    expected = get_predictions(config, **options)
    actual = get_predictions(changed, end="2024-08-04T18", every="12h", **options)
    assert "0new" in set(actual.site)
    assert_same_forecasts(expected, actual, 0.9 * len(expected))


@pytest.mark.slow
def test_predictions_equal_those_of_the_hourly_cycle(config, tmp_path):
    rows = get_predictions(config, horizon=24, models="operational")
    inputs = Inputs(load_settings(config), tmp_path)
    issue_time = pd.Timestamp(ISSUE_TIME)
    update = cycle.update_model(cycle.ingest_inputs(inputs, issue_time), FitStore(inputs).get_serving_fit(issue_time))
    reading = Predictive(update.at_monitors["reading_log_quantile"])
    expected = pd.DataFrame({"log_mean": reading.log_mean().to_series(), "log_sd": reading.log_sd().to_series()})
    expected = expected.loc[list(zip(rows.time_end, rows.site, strict=True))]
    np.testing.assert_allclose(rows[["log_mean", "log_sd"]], expected, atol=1e-5)

    starts = (rows.time_end - pd.Timedelta(hours=1)).dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    readings = read_monitor_table(config).stack()[list(zip(starts, rows.site, strict=True))]
    np.testing.assert_allclose(rows.observed, np.log1p(readings.clip(0)), 1e-6)
    assert set(rows.lead) == set(range(1, 25))


@pytest.mark.slow
def test_desk_exclusion_applies_from_the_issue_at_which_it_was_made(config, first_site, tmp_path):
    start = "2024-08-03T12"
    decided_at = "2024-08-04T12"
    times = {"made_at": f"{decided_at}:50", "issue_time": f"{decided_at}:00", "start": f"{start}:00"}
    decision = MonitorDecision(**times, author="A", site=first_site, action="exclude", reason="inlet")
    store_decision(tmp_path / "desk", decision)
    excluding = copy_case(config, tmp_path / "case")
    excluding.write_text(f'{config.read_text()}\n[[exclude]]\nsite = "{first_site}"\nstart = "{start}"\n')

    options = {"horizon": 3, "models": "operational"}
    actual = get_predictions(config, end=decided_at, out=tmp_path / "desk", **options)
    assert first_site not in set(actual.site)
    for issue_time, equivalent in ((ISSUE_TIME, config), (decided_at, excluding)):
        merged = actual.merge(get_predictions(equivalent, issue_time, issue_time, **options), on=KEY_COLUMNS)
        assert len(merged) == (actual.issue_time == issue_time).sum() > 0
        np.testing.assert_allclose(merged.log_mean_x, merged.log_mean_y, atol=1e-5)


@pytest.mark.slow
def test_held_out_site_affects_neither_its_fit_nor_its_update(config, first_site, tmp_path):
    options = {"horizon": 3, "models": "operational,baselines", "holdout_folds": 2}
    expected = get_predictions(config, **options)
    actual = get_predictions(raise_readings(copy_case(config, tmp_path / "changed"), sites=first_site), **options)
    assert set(expected.lead) == {0, 1, 2, 3}
    assert_same_forecasts(expected[expected.site == first_site], actual, 14)
    assert (expected.log_mean != actual.log_mean).any()


@pytest.mark.slow
def test_split_uses_later_runs_but_no_later_readings(config, tmp_path):
    options = {"start": "2024-08-01", "split": "2024-08-04", "end": "2024-08-07", "models": "operational,baselines"}
    rows = get_predictions(config, out=tmp_path / "out", **options)
    changed = get_predictions(raise_readings(copy_case(config, tmp_path / "changed"), "2024-08-04"), **options)
    assert_same_forecasts(rows, changed, 0.9 * len(rows))
    assert set(rows.lead) == set(range(1, 73))
    daily = {"every": "1d", "horizon": 24, "models": "raw", "out": tmp_path / "out"}
    newest = get_predictions(config, "2024-08-04", "2024-08-06", **daily)
    merged = rows[rows.model == "raw"].merge(newest, on=["site", "time_end"], validate="1:1")
    assert len(merged) == len(newest)
    np.testing.assert_allclose(merged.log_mean_x, merged.log_mean_y, atol=1e-6)


@pytest.mark.slow
def test_two_workers_write_the_same_files_as_one(config, tmp_path):
    options = {"models": "operational,kriging", "every": "24h", "horizon": 3, "out": tmp_path}
    contents = []
    for workers in (1, 2):
        files = evaluate_forecasts(config, "2024-08-03T06", ISSUE_TIME, workers=workers, **options).files
        contents.append({path.name: path.read_bytes() for path in files})
    assert contents[0]["report.html"].count(b"<img") >= 6
    assert contents[0] == contents[1]


@pytest.mark.slow
def test_command_prints_a_variant_beside_its_published_scores(config, tmp_path):
    period = ["--start", "2024-08-01", "--split", "2024-08-03", "--end", "2024-08-04", "--no-report"]
    models = ["--models", "thesis-nearest-constant-independent-linear"]
    result = CliRunner().invoke(app, ["evaluate", str(config), *period, *models, "--out", str(tmp_path)])
    assert re.search(r"nearest +constant +independent +linear +[\d.]+ +0\.295 +[\d.]+ +0\.416", result.stdout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end": None}, "--end is missing"),
        ({"end": "2024-08-02"}, "before --start"),
        ({"every": "90min"}, "whole number of hours"),
        ({"every": "often"}, "not a duration"),
        ({"horizon": 0}, "--horizon must be"),
        ({"split": ISSUE_TIME}, "--split must lie"),
        ({"split": "2024-08-05", "horizon": 6}, "--horizon has no meaning"),
        ({"start": "2023-08-04", "end": "2023-08-05"}, "No monitor"),
    ],
)
def test_invalid_option_raises_input_error(config, options, message):
    with pytest.raises(InputError, match=message):
        get_predictions(config, **{"end": "2024-08-06"} | options)


@pytest.mark.parametrize(
    ("inputs", "message"), [([], "nothing to evaluate"), (["a.toml", "--pairs", "b.csv"], "CONFIG has no meaning")]
)
def test_command_needs_exactly_one_input(run_cli, tmp_path, inputs, message):
    status, _, errors = run_cli("evaluate", *inputs, "--start", ISSUE_TIME, "--out", tmp_path)
    assert status == 2
    assert message in errors


def test_documented_commands_parse(config, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "evaluate.md").read_text()
    commands = re.findall(r"^smokecal (evaluate .*)", page, re.MULTILINE)
    monkeypatch.setattr("smokecal.flows.cli.evaluate_forecasts", lambda *args, **kwargs: sys.exit(7))
    monkeypatch.chdir(config.parent)
    assert commands
    assert {CliRunner().invoke(app, shlex.split(line, comments=True)).exit_code for line in commands} == {7}


@pytest.mark.slow
def test_daily_forecast_and_observation_average_the_same_hours(config, tmp_path):
    hours = get_predictions(config, models="operational,persistence", out=tmp_path).set_index(["model", "site"])
    hours = hours[(hours.time_end - pd.Timedelta(hours=8.5)).dt.floor("D") == "2024-08-04"]
    means = np.log1p(np.expm1(hours[["observed", "q05", "q50", "q95"]]).groupby(["model", "site"]).mean())
    days = pd.read_parquet(tmp_path / "daily_predictions.parquet").set_index(["model", "site"])
    days = days[days.date.astype(str) == "2024-08-04"].join(means.add_suffix("_hourly"))
    assert len(days) > 8
    np.testing.assert_allclose(days.observed, days.observed_hourly, 1e-6)
    np.testing.assert_allclose(days.q50["persistence"], days.q50_hourly["persistence"], 1e-5)
    days = days.loc["operational"]
    assert (days.q95 - days.q05).between(0.05, days.q95_hourly - days.q05_hourly).all()


def test_foreign_file_in_the_output_directory_is_not_overwritten(config, tmp_path):
    (tmp_path / "report.html").write_text("user file")
    with pytest.raises(InputError, match="html was not written by smokecal"):
        get_predictions(config, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "user file"


@pytest.mark.slow
def test_sensors_improve_forecasts_but_are_not_scored_and_leak_no_held_out_monitor(config, first_site, tmp_path):
    positions = read_monitor_table(config, "meta")[["latitude", "longitude"]] + 0.003
    pm25 = (1.2 * read_monitor_table(config)).round(1).rename_axis(index="time", columns="site").stack()
    sensors = pm25.rename("pm25").reset_index().join(positions, on="site")
    with_sensors = copy_case(config, tmp_path / "sensors")
    sensors.assign(site="sensor " + sensors.site).to_csv(with_sensors.with_name("sensors.csv"), index=False)
    with_sensors.write_text(config.read_text() + '\n[[monitors]]\npath = "sensors.csv"\nclass = "sensor"\n')
    changed = raise_readings(copy_case(with_sensors, tmp_path / "changed"), sites=first_site, factor=2, offset=5)

    options = {"horizon": 0, "models": "operational", "holdout_folds": 2}
    baseline = get_predictions(config, **options)
    rows = get_predictions(with_sensors, **options)
    pd.testing.assert_frame_equal(rows[["site", "observed"]], baseline[["site", "observed"]])
    assert (rows.log_mean - rows.observed).abs().mean() < (baseline.log_mean - baseline.observed).abs().mean()
    assert_same_forecasts(rows[rows.site == first_site], get_predictions(changed, **options), 1)
