"""The tiled graph, compared with the same quantities computed from the whole grid in memory."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import interp1d
from scipy.sparse import csr_array

from smokecal.calibrate.aggregation import DAILY_EXCEEDANCE, ZoneWeights
from smokecal.calibrate.distribution import KNOT
from smokecal.maps import netcdf, streaming
from smokecal.maps.local_time import LocalDay
from smokecal.maps.streaming import GraphOptions, LocalDays, compute_grid
from tests.maps.factories import make_issue, make_settings

DATES = pd.date_range("2015-08-22", periods=2)
# West of DIVIDE_LONGITUDE there are two days. East of it there is one, which is partial.
DIVIDE_LONGITUDE = -121.1
DAYS = LocalDays(
    [
        [LocalDay(DATES[0], slice(0, 24), 24), LocalDay(DATES[1], slice(24, 30), 6)],
        [LocalDay(DATES[1], slice(21, 34), 24)],
    ],
    lambda _, longitude: (longitude > DIVIDE_LONGITUDE).astype(int),
)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Return an issue whose cells all differ, random zones, and its grid in nine tiles on disk."""
    directory = tmp_path_factory.mktemp("tiles")
    settings = make_settings(directory, draws=60)
    issue = make_issue(settings, hours=20, step=0.2, skew=2)
    rng = np.random.default_rng(0)
    for grid in (issue.grid, issue.hindcast):
        grid.log_quantile.values += rng.normal(0, 0.8, grid.pm25_raw.shape).astype(np.float32)
    second_raw = (issue.grid.pm25_raw + 1).where(issue.grid.lat < 47.3)
    issue = replace(issue, raw_forecasts=issue.raw_forecasts | {"second": second_raw})
    weights = rng.random((3, issue.cells.size)) * (rng.random((3, issue.cells.size)) < 0.1)
    weights[2, issue.cells.size // 3 :] = 0
    zones = ZoneWeights(csr_array(weights), np.array([0, 2, 3]), np.array([0, 1, 2]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(netcdf, "SMALL_TILE_SHAPE", (4, 7))
        patch.setattr(streaming, "MAX_IN_MEMORY_VALUES", 0)
        grid = compute_grid(issue, settings, zones, DAYS, GraphOptions(tile_directory=directory))
    assert len(grid.tiles) == 9
    assert len(list(directory.glob("*.npy"))) == 27
    return issue, zones, grid


def get_path_knots(issue):
    knots = xr.concat([issue.hindcast.log_quantile, issue.grid.log_quantile], "time").to_numpy()
    return knots.reshape(*knots.shape[:2], -1)


def make_slices(size):
    return st.builds(slice, st.integers(0, size), st.none() | st.integers(0, size + 2), st.integers(1, 9))


@given(time=st.integers(-20, 19) | make_slices(20), lat=make_slices(11), lon=make_slices(19))
def test_read_equals_isel_of_the_whole_grid(case, time, lat, lon):
    issue, _, grid = case
    actual = grid.read(time, lat, lon)
    indexers = {"time": time, "lat": lat, "lon": lon}
    xr.testing.assert_equal(actual[list(issue.grid)], issue.grid.isel(indexers).astype(np.float32))
    np.testing.assert_array_equal(actual.raw_forecast.sel(model="second"), issue.raw_forecasts["second"].isel(indexers))


@given(cells=st.lists(st.integers(0, 11 * 19 - 1), max_size=12))
def test_selected_cells_keep_their_order_and_duplicates(case, cells):
    issue, _, grid = case
    cells = np.array(cells, int)
    expected = get_path_knots(issue)[..., cells]
    np.testing.assert_allclose(grid.paths.select_knots(cells), expected, atol=1e-6)
    np.testing.assert_allclose(grid.select_cells(cells).log_quantile, expected[:, -20:], atol=1e-6)


def test_zone_means_and_coverage_span_tile_borders(case):
    issue, zones, grid = case
    weights = zones.parts.toarray()
    expected = np.log(np.exp(get_path_knots(issue)) @ weights.T / weights.sum(axis=1))
    np.testing.assert_allclose(grid.zone_parts.log_quantile, expected, atol=1e-5)
    raw = issue.grid.pm25_raw.to_numpy().reshape(20, -1)
    expected_raw = raw @ np.array([weights[0] + weights[1], weights[2]]).T
    np.testing.assert_allclose(grid.zone_raw.sel(model="hrrr"), expected_raw, rtol=1e-5)
    assert grid.zone_raw.sel(model="second").isnull().all("time").values.tolist() == [True, False]
    np.testing.assert_allclose(grid.raw_coverage.T, [[1, 5 / 11]] * 20)
    assert grid.has_raw_forecast


@pytest.mark.parametrize("cell", [0, 8, 9, 120, 208])
def test_daily_statistics_follow_the_days_of_each_time_zone(case, cell):
    issue, _, grid = case
    row, column = np.unravel_index(cell, issue.cells.shape)
    ranks = grid.paths.sample_ranks(np.array([cell]), 60, joint=False).to_numpy()[..., 0]
    knots = get_path_knots(issue)[..., cell].T
    logs = [
        interp1d(issue.grid[KNOT], *pair[:1], fill_value="extrapolate")(pair[1])
        for pair in zip(knots, ranks, strict=True)
    ]
    draws = np.expm1(np.maximum(logs, 0))
    is_east = issue.cells.lon[column] > DIVIDE_LONGITUDE
    daily = grid.daily.isel(lat=row, lon=column)
    assert np.isnan(daily.pm25_daily[0]) == is_east
    for day in DAYS.by_timezone[int(is_east)]:
        means = draws[day.hours].mean(axis=0)
        actual = daily.sel(day=day.date)
        percentiles = [actual.pm25_daily, *actual.pm25_daily_percentile]
        np.testing.assert_allclose(percentiles, np.percentile(means, [50, 5, 95]), rtol=0.01)  # interpolation
        lower, upper = ((means >= factor * daily.threshold.values[:, None]).mean(axis=1) for factor in (1.01, 0.99))
        assert ((lower - 1e-6 <= actual[DAILY_EXCEEDANCE]) & (actual[DAILY_EXCEEDANCE] <= upper + 1e-6)).all()
        assert actual.cell_part_day == is_east
