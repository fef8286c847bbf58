"""The values, precision and CF conventions of calibrated.nc."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy import stats
lazy import rasterio
lazy from compliance_checker.runner import CheckSuite, ComplianceChecker

from smokecal.calibrate.quantile_function import MAX_LOG_PM25
from smokecal.maps import netcdf
from smokecal.maps.netcdf import build_calibrated_dataset
from tests.maps.factories import compute_stored_grid, make_issue, make_settings


def write_calibrated(issue, settings, path):
    compute_stored_grid(issue, settings, netcdf_path=path, has_daily_grid=False)


def assert_follows_cf(path, tmp_path):
    CheckSuite.load_all_available_checkers()
    report = tmp_path / "report.json"
    ComplianceChecker.run_checker(str(path), ["cf:1.9"], 0, "strict", output_filename=str(report), output_format="json")
    results = json.loads(report.read_text())["cf:1.9"]
    assert results["scored_points"] == results["possible_points"], [r for r in results["all_priorities"] if r["msgs"]]


@pytest.mark.slow
def test_calibrated_follows_cf_and_records_provenance(published_issue, tmp_path):
    _, issue, directory = published_issue
    assert_follows_cf(directory / "calibrated.nc", tmp_path)
    with xr.open_dataset(directory / "calibrated.nc") as file:
        assert file.time[0] == file.forecast_reference_time == file.time_bnds[0, 1] == issue.issue_time
        assert file.percentile.values.tolist() == [5, 25, 75, 95]
        assert file.threshold.values.tolist() == [9.1, 35.5, 55.5, 125.5, 225.5]
        assert file.attrs["mode"] == "normal"
        assert file.attrs["forecaster_note"].startswith("Wind shift")
        assert file.attrs["forecast_models"] == "hrrr 2015-08-23T00:00:00Z"
        assert "AirNow" in file.attrs["acknowledgment"]
        assert file.pm25.encoding["zlib"]


@pytest.mark.slow
def test_gdal_reads_calibrated_as_wgs_84_with_correct_cell_positions(published_issue):
    path = published_issue.directory / "calibrated.nc"
    cell = xr.load_dataset(path).pm25.isel(time=0, lat=2, lon=5)
    with rasterio.open(f"netcdf:{path}:pm25") as raster:
        assert raster.crs.to_epsg() == 4326
        assert next(raster.sample([(float(cell.lon), float(cell.lat))]))[0] == cell


def test_in_memory_dataset_equals_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = make_settings(tmp_path)
    issue = make_issue(settings, hours=3, details={"monitor_formats": "airfire"})
    dataset = build_calibrated_dataset(issue.issue_time, issue.grid, issue.provenance)
    assert list(tmp_path.iterdir()) == []
    write_calibrated(issue, settings, tmp_path / "c.nc")
    xr.testing.assert_identical(dataset, xr.load_dataset(tmp_path / "c.nc", decode_timedelta=False))
    dataset.to_netcdf(tmp_path / "saved.nc")
    dataset.close()


@pytest.mark.parametrize(
    ("center", "below", "above"), [(-0.3, 0.5, 0.5), (3.5, 0.8, 0.3), (np.log1p(50_000), 0.2, 1.5)]
)
def test_values_match_numerical_integration_at_any_magnitude_and_skew(tmp_path, monkeypatch, center, below, above):
    monkeypatch.setattr(netcdf, "MAX_SMALL_GRID_VALUES", 1)
    monkeypatch.setattr(netcdf, "LARGE_TILE_SHAPE", (16, 16))
    settings = make_settings(tmp_path)
    issue = make_issue(settings, hours=3)
    issue.grid.log_quantile[:, 2, 1, 4] = [center - below, center, center + above]
    write_calibrated(issue, settings, tmp_path / "c.nc")
    cell = xr.load_dataset(tmp_path / "c.nc").isel(time=2, lat=1, lon=4)
    scores = stats.norm.ppf(np.arange(5e-7, 1, 1e-6))
    logs = center + scores * np.where(scores < 0, below, above)
    values = np.expm1(np.maximum(logs, 0))
    np.testing.assert_allclose(4 + cell.pm25, 4 + np.median(values), rtol=0.004)
    np.testing.assert_allclose(4 + cell.pm25_percentile, 4 + np.percentile(values, [5, 25, 75, 95]), rtol=0.016)
    np.testing.assert_allclose(4 + cell.pm25_mean, 4 + values.clip(max=np.expm1(MAX_LOG_PM25)).mean(), rtol=0.016)
    np.testing.assert_allclose([cell.log_mean, cell.log_sd], [logs.mean(), logs.std()], atol=0.008)
    np.testing.assert_allclose(
        cell[netcdf.EXCEEDANCE], (values > cell.threshold.values[:, None]).mean(axis=1), atol=0.008
    )


def test_missing_raw_stays_nan_and_nan_prediction_is_not_written(tmp_path):
    settings = make_settings(tmp_path)
    issue = make_issue(settings, hours=3)
    issue.grid.pm25_raw[0] = np.nan
    write_calibrated(issue, settings, tmp_path / "c.nc")
    issue.grid.log_quantile[0, 1, 0, 0] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        write_calibrated(issue, settings, tmp_path / "c.nc")
    assert [path.name for path in tmp_path.iterdir()] == ["c.nc"]
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "c.nc").pm25_raw, issue.grid.pm25_raw, rtol=0.004, atol=0.016)
