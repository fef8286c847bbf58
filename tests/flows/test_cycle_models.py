"""Cycles with incomplete runs, several models or none, and the readings that reach the model."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from smokecal.features.covariate_cache import CovariateCache
from smokecal.flows import cycle
from smokecal.flows.demo.simulation import TINY, write_bluesky
from smokecal.flows.inputs import Inputs, assemble_history
from smokecal.ingest import read_forecast
from smokecal.ingest.common.grid import split_into_tiles

NOW = pd.Timestamp("2024-08-05T06")
ONE_DAY = pd.Timedelta(days=1)


def delete_run_hours(simulated_case, day, hours):
    field = read_forecast(simulated_case.get_forecast_path(day)).to_numpy()
    field[hours] = np.nan
    write_bluesky(simulated_case.get_forecast_path(day), pd.Timestamp(2024, 8, day), TINY.grid, field)


def add_model(simulated_case, days, hours):
    """Add a second model, which always forecasts 3 ug/m3."""
    for day in days:
        init = pd.Timestamp(2024, 8, day)
        field = np.full((hours, *TINY.grid.shape), 3, "f4")
        write_bluesky(simulated_case.directory / "second" / f"{init:%Y%m%d%H}.nc", init, TINY.grid, field)
    simulated_case.replace_in_config("[forecast]", '[[forecast]]\nname = "first"')
    simulated_case.append_to_config(
        '[[forecast]]\nname = "second"\nkind = "total"\npath = "second/{init:%Y%m%d%H}.nc"\ndelay = "0h"'
    )


@pytest.fixture(scope="module")
def two_model_case(shared_issued_case, tmp_path_factory):
    """Return the read-only case and manifest after a cycle with a second model, whose runs are 140 hours long."""
    case = shared_issued_case.copy(tmp_path_factory.mktemp("two-models") / "case")
    add_model(case, range(1, 7), hours=140)
    return case, case.run(NOW)


@pytest.mark.slow
def test_run_that_is_empty_after_hour_20_gives_a_partial_forecast(issued_case):
    delete_run_hours(issued_case, 5, slice(20, None))
    manifest = issued_case.run(NOW)
    grid = issued_case.load_grid(NOW)
    assert manifest.mode == "partial forecast"
    assert grid.time[-1] == np.datetime64("2024-08-06T00")  # the end of the run before
    assert np.isfinite(grid.pm25_raw).all()


@pytest.mark.slow
def test_gap_in_a_run_is_reported(issued_case):
    delete_run_hours(issued_case, 5, slice(30, 36))
    assert issued_case.run(NOW).mode == "partial forecast"
    assert "6 of the hours ahead, from 2024-08-06 06Z" in issued_case.load_grid(NOW).attrs["warnings"]


@pytest.mark.slow
def test_horizon_is_the_longest_run_up_to_five_days(two_model_case, shared_issued_case):
    case, manifest = two_model_case
    grid = case.load_grid(NOW)
    assert (manifest.mode, manifest.models) == ("normal", dict.fromkeys(["first", "second"], NOW.floor("D")))
    assert grid.sizes["time"] == 121
    assert np.isfinite(grid.pm25).all()
    np.testing.assert_array_equal(grid.pm25_raw[:43], shared_issued_case.load_grid(NOW).pm25_raw)
    sites = Inputs(case.settings, case.output_directory).history(NOW, ONE_DAY).sites
    assert sites.models == {"first": "smoke", "second": "total"}
    np.testing.assert_allclose(sites.get_forecast(pd.DatetimeIndex([NOW]), NOW, "second"), np.log(4), rtol=1e-6)


@pytest.mark.parametrize(
    ("days", "message"), [([3, 4], "second forecast is late"), ([2], "second forecast has no run")]
)
@pytest.mark.slow
def test_late_model_is_reported_and_the_other_is_used(issued_case, days, message):
    add_model(issued_case, days, hours=48)
    manifest = issued_case.run(NOW)
    assert (manifest.mode, manifest.forecast_init) == ("late forecast", NOW.floor("D"))
    assert message in issued_case.load_grid(NOW).attrs["warnings"]
    assert issued_case.load_grid(NOW).sizes["time"] == 43


@pytest.mark.slow
def test_cycle_and_backfill_run_without_a_forecast_model(simulated_case):
    text = simulated_case.config.read_text()
    simulated_case.replace_in_config(text[text.index("[forecast]") : text.index("[[monitors]]")], "")
    assert simulated_case.backfill(NOW - ONE_DAY, NOW).exists()
    manifest = simulated_case.run(NOW)
    assert (manifest.mode, manifest.models) == ("monitors only", {})
    assert "Check" not in str(manifest.warnings)
    assert np.isfinite(simulated_case.load_grid(NOW).pm25).all()


def test_lower_bounds_and_unresolved_readings_reach_the_history():
    times = pd.date_range(end=NOW, periods=3, freq="h")
    coordinates = {
        "time": times,
        "site": list("abc"),
        "latitude": ("site", [47.0] * 3),
        "longitude": ("site", [-120.0] * 3),
    }
    names = ("pm25", "unresolved", "unresolved_probability")
    readings = xr.Dataset({name: (("time", "site"), np.full((3, 3), np.nan)) for name in names}, coordinates)
    readings["pm25"].loc[:, "a"] = [250, 985, 985]
    readings["lower_bound"] = readings["pm25"] == 985
    readings["unresolved"].loc[NOW, "b"] = 600
    readings["unresolved_probability"].loc[NOW, "b"] = 0.3
    history = assemble_history(readings, {}, [], CovariateCache(None, TINY.bbox), NOW, pd.Timedelta("3h"))[0]
    assert history.ids.tolist() == ["a", "b"]
    np.testing.assert_array_equal(history.get_values("lower_bound").T, [[False, True, True], 3 * [False]])
    np.testing.assert_allclose(np.expm1(history.get_values("unresolved")).T, [3 * [np.nan], [np.nan, np.nan, 600]])
    np.testing.assert_allclose(history.get_values("unresolved_probability").T, [3 * [np.nan], [np.nan, np.nan, 0.3]])


@pytest.mark.slow
def test_withheld_reading_is_reported_in_the_log_and_products(issued_case, run_cli):
    def add_jump(table):
        table.loc["2024-08-04T12":NOW] = np.random.default_rng(0).uniform(3, 5, (19, 8)).round(1)
        table.loc[NOW, "sim0003"] = 1600

    issued_case.change_readings(add_jump)
    _, _, stderr = run_cli("run", issued_case.config, "--issue-time", NOW.isoformat(), "--no-maps")
    for text in (
        stderr,
        issued_case.load_grid(NOW).attrs["warnings"],
        (issued_case.get_issue_directory(NOW) / "issue.json").read_text(),
    ):
        assert "(sim0003): a reading of 1600 ug/m3" in text


@given(rows=st.integers(1, 90), columns=st.integers(1, 90), cells=st.integers(1, 3000))
def test_tiles_cover_every_cell_once(rows, columns, cells):
    count = np.zeros((rows, columns))
    for tile in split_into_tiles((rows, columns), cells):
        count[tile] += 1
        assert count[tile].size <= cells
    assert (count == 1).all()


@pytest.mark.slow
def test_attribution_has_a_part_and_a_raw_value_for_each_model(two_model_case):
    case, _ = two_model_case
    attribution = pd.read_csv(case.get_issue_directory(NOW) / "why.csv")
    assert set(attribution.kind) == {"place", "monitor", "zone"}
    parts = attribution[["background", "part_first", "part_second", "part_monitors"]]
    np.testing.assert_allclose(parts.sum(axis=1), attribution.pm25, atol=0.03)
    np.testing.assert_allclose(attribution.raw_second.dropna(), 3, atol=0.01)
    assert attribution.raw_second.notna().any()


@pytest.mark.slow
def test_issue_has_each_raw_forecast(two_model_case):
    case, _ = two_model_case
    inputs = Inputs(case.settings, case.output_directory)
    snapshot = cycle.ingest_inputs(inputs, NOW)
    issue, _ = cycle.predict_issue(inputs, cycle.update_model(snapshot, cycle.fit_model(inputs, snapshot)))
    np.testing.assert_array_equal(issue.raw_forecasts["first"], issue.grid["pm25_raw"])
    np.testing.assert_allclose(issue.raw_forecasts["second"], np.full(issue.grid["pm25_raw"].shape, 3), rtol=1e-5)
