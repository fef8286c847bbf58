"""The covariate cache, and the runs that the cycle builds from it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokecal import features
from smokecal.features import covariate_cache
from smokecal.features.rings import difference_ring_means
from smokecal.flows import cycle
from smokecal.flows.demo.simulation import TINY, write_bluesky
from smokecal.flows.fitting import FitStore
from smokecal.flows.inputs import Inputs, list_scale_warnings
from smokecal.ingest import read_forecast
from smokecal.ingest.common.grid import Grid

pytestmark = pytest.mark.slow

NOW = pd.Timestamp("2024-08-05T06")
DAY = pd.Timedelta(days=1)


def create_inputs(simulated_case):
    inputs = Inputs(simulated_case.settings, simulated_case.output_directory)
    inputs.refresh(NOW - DAY, NOW)
    return inputs


def test_cached_covariates_are_those_of_the_nearest_cell_in_the_whole_domain(simulated_case, monkeypatch):
    monkeypatch.setattr(covariate_cache, "BLOCK_HOURS", 5)
    domain_covariates = features.ring_covariates(np.log1p(read_forecast(simulated_case.get_forecast_path(5))))
    inputs = create_inputs(simulated_case)
    sites = inputs.history(NOW, DAY).sites
    corners = np.array([46.5, 48.0, 47.23]), np.array([-121.0, -119.0, -120.04])
    for places in (sites, inputs.grid_places(NOW, pd.DatetimeIndex([NOW])).at(*corners)):
        for index, (lat, lon) in enumerate(zip(places.latitude, places.longitude, strict=True)):
            expected = domain_covariates.sel(lat=lat, lon=lon, method="nearest").T
            np.testing.assert_allclose(difference_ring_means(places.runs[-1].covariates[:, index]), expected, atol=1e-4)


def test_omitting_replaced_hours_changes_no_prediction(issued_case):
    inputs = create_inputs(issued_case)
    times = pd.date_range(NOW, periods=43, freq="h")
    updated = cycle.update_model(cycle.ingest_inputs(inputs, NOW), FitStore(inputs).get_serving_fit(NOW))
    sites = replace(updated.snapshot.history.sites, ids=None)
    trimmed = inputs.grid_places(NOW, times).at(sites.latitude, sites.longitude)
    assert [len(run.times) for run in trimmed.runs[-2:]] == [24, 48]
    predictions = [updated.analysis.predict(places, times).log_mean for places in (trimmed, sites)]
    np.testing.assert_allclose(*predictions, atol=1e-3)


def test_a_new_monitor_computes_only_its_cell(issued_case, monkeypatch):
    cell_counts = []
    compute_cell_covariates = features.compute_cell_covariates

    def count_cells(field, rows, columns):
        cell_counts.append(len(rows))
        return compute_cell_covariates(field, rows, columns)

    monkeypatch.setattr(features, "compute_cell_covariates", count_cells)
    create_inputs(issued_case).load_snapshot(NOW, 5 * DAY)
    assert cell_counts == []
    issued_case.change_readings(lambda table: table.insert(0, "new", table.iloc[:, 0].where(table.index >= NOW) + 1))
    with (issued_case.directory / "monitors_meta.csv").open("a") as meta:
        meta.write("new,New,-120.95,46.55\n")
    assert issued_case.run("2024-08-05T08").monitors == 9
    assert cell_counts == [1] * 5


def test_a_replaced_run_is_computed_again(issued_case):
    write_bluesky(
        issued_case.get_forecast_path(5),
        pd.Timestamp("2024-08-05"),
        TINY.grid,
        np.full((48, *TINY.grid.shape), 9, "f4"),
    )
    issued_case.run(NOW)
    np.testing.assert_allclose(issued_case.load_grid(NOW).pm25_raw, 9, rtol=2e-3)


@pytest.mark.parametrize(("longitude", "used"), [(-121.3, True), (-121.9, False)])
def test_monitors_in_the_buffer_count_where_the_forecast_covers_them(simulated_case, longitude, used):
    simulated_case.change_readings(lambda table: table.insert(0, "west", table.iloc[:, 0] + 1))
    with (simulated_case.directory / "monitors_meta.csv").open("a") as meta:
        meta.write(f"west,West,{longitude},47\n")
    assert ("west" in create_inputs(simulated_case).history(NOW, DAY).ids) == used


@given(lat=st.floats(44, 48), lon=st.floats(-123, -119))
def test_locate_cells_matches_brute_force(lat, lon):
    grid = Grid(45 + 0.25 * np.arange(8), -122 + 0.1 * np.arange(20))
    (row,), (col,) = grid.locate_cells(np.array([lat]), np.array([lon]))
    north = np.abs(grid.lat - lat)
    east = np.abs(grid.lon - lon)
    if north.min() > 0.126 or east.min() > 0.051:
        assert row == col == -1
    elif north.min() <= 0.125 and east.min() <= 0.05:
        assert (north[row], east[col]) == (north.min(), east.min())


def test_only_a_forecast_in_wrong_units_gets_a_scale_warning(simulated_case):
    assert list_scale_warnings(create_inputs(simulated_case).history(NOW, 4 * DAY)) == []
    simulated_case.replace_in_config("[forecast]\n", '[forecast]\nname = "plumes"\nunits = "mg/m3"\n')
    (warning,) = list_scale_warnings(create_inputs(simulated_case).history(NOW, 4 * DAY))
    assert '"plumes" is far too high' in warning.message
    assert "wrong units" in warning.advice
