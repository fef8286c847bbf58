import numpy as np
import pytest
import xarray as xr

from smokecal.calibrate.distribution import Predictive
from smokecal.maps import netcdf
from tests.maps.factories import compute_stored_grid, make_issue, make_settings


@pytest.fixture(scope="module")
def issue_and_grid(tmp_path_factory):
    """A skewed, noisy issue with some negative log quantiles, and its grid in tiles of unequal sizes."""
    settings = make_settings(tmp_path_factory.getbasetemp())
    issue = make_issue(settings, hours=5, step=0.2, sd=0.8, skew=2)
    rng = np.random.default_rng(0)
    for period in (issue.grid, issue.hindcast):
        period.log_quantile.values += rng.normal(0, 1, period.pm25_raw.shape).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(netcdf, "SMALL_TILE_SHAPE", (4, 7))
        grid = compute_stored_grid(issue, settings, has_daily_grid=False)
    assert len(grid.tiles) == 9
    return issue, grid


def test_window_quantiles_and_raw_forecast_match_the_issue(issue_and_grid):
    issue, grid = issue_and_grid
    window = {"time": slice(1, 4), "lat": slice(1, None, 3), "lon": slice(5, 16)}
    levels = [0.05, 0.5, 0.95]
    expected = [Predictive(issue.grid.log_quantile.isel(window)).log_quantile_at(level) for level in levels]
    np.testing.assert_allclose(grid.read_log_quantiles(levels, **window), expected, atol=1e-5)
    np.testing.assert_array_equal(grid.read_raw(3), issue.grid.pm25_raw[3])


@pytest.mark.parametrize("cells", [[], [208, 0, 100, 0, 18, 57]])
def test_cell_percentiles_span_the_hindcast_and_keep_the_order_of_cells(issue_and_grid, cells):
    issue, grid = issue_and_grid
    predictive = Predictive(xr.concat([issue.hindcast.log_quantile, issue.grid.log_quantile], "time"))
    fields = np.array([predictive.quantile(level) for level in (0.2, 0.5, 0.7)])
    expected = fields.reshape(*fields.shape[:2], -1)[..., cells]
    np.testing.assert_allclose(grid.compute_percentiles(np.array(cells, int), (20, 50, 70)), expected, 1e-5, 1e-5)
