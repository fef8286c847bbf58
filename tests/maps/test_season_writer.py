import numpy as np
import pandas as pd
import pytest
import xarray as xr
lazy from scipy.stats import lognorm

from smokecal.calibrate.distribution import Predictive
from smokecal.calibrate.exposure.smoke import AttributedDistribution, SmokeAttribution
from smokecal.ingest.common.grid import Grid
from smokecal.maps.issue import Provenance
from smokecal.maps.writers.season import open_season_writer
from tests.maps.factories import ISSUE_TIME, make_settings
lazy from tests.maps.test_netcdf_products import assert_follows_cf

GRID = Grid(np.linspace(46.4, 48.4, 5), np.linspace(-122.8, -119.2, 7))
PROVENANCE = Provenance("normal", ISSUE_TIME, ISSUE_TIME)


def make_hours(start):
    coords = {"time": pd.date_range(start, periods=24, freq="h"), "lat": GRID.lat, "lon": GRID.lon}
    raw = xr.DataArray(np.full((24, *GRID.shape), 30.0), coords)
    return xr.Dataset(
        {"log_quantile": Predictive.normal(np.log1p(raw), 0.5).log_quantile, "pm25_raw": raw, "pm25_smoke": raw - 4}
    )


@pytest.mark.slow
def test_season_follows_cf_and_holds_hours_and_days(tmp_path):
    total = Predictive.normal(xr.DataArray(np.full(GRID.size, np.log(41)), dims="place"), 0.5)
    with open_season_writer(tmp_path, GRID, make_settings(tmp_path), PROVENANCE, "plume") as writer:
        for date, density in (("2015-08-23", 1.0), ("2015-08-24", np.nan)):
            attribution = SmokeAttribution.from_evidence(
                "plume", *(np.full(GRID.size, value) for value in (4, density, 0))
            )
            writer.append_day(pd.Timestamp(date), 24, AttributedDistribution(total, attribution))
            writer.append_hours(make_hours(f"{date}T09"))
    assert_follows_cf(tmp_path / "season.nc", tmp_path)
    season = xr.load_dataset(tmp_path / "season.nc")
    assert (season.sizes["time"], season.indexes["day"].day.tolist()) == (48, [23, 24])
    assert "later monitor readings" in season.attrs["summary"]
    assert season.attrs["smoke_definition"] == "plume"
    np.testing.assert_allclose(season.pm25_smoke, 26, rtol=0.008)
    assert (season.day_bnds[:, 0] == season.day).all()
    assert (season.day_bnds[:-1, 1] == season.day[1:].values).all()

    cell = season.isel(lat=1, lon=1, day=0)
    expected = lognorm(0.5, -1, 41)
    np.testing.assert_allclose([cell.pm25_daily, cell.pm25_daily_mean], [40, expected.mean()], rtol=1e-3)
    np.testing.assert_allclose(cell.pm25_daily_percentile, expected.ppf([0.05, 0.25, 0.75, 0.95]), rtol=1e-3)
    np.testing.assert_allclose(cell.pm25_daily_smoke_percentile, cell.pm25_daily_percentile - 4, rtol=1e-3)
    assert cell.smoke_day == 1
    assert season.smoke_day[1].isnull().all()
    assert season.pm25_daily_smoke[1].isnull().all()


def test_failed_write_preserves_existing_season(tmp_path):
    (tmp_path / "season.nc").write_text("old")
    hours = make_hours("2015-08-23T09")
    context = open_season_writer(tmp_path, GRID, make_settings(tmp_path), PROVENANCE, "excess")
    with pytest.raises(ValueError, match="in order"), context as writer:
        writer.append_hours(hours)
        writer.append_hours(hours)
    assert [path.read_text() for path in tmp_path.iterdir() if path.is_file()] == ["old"]
