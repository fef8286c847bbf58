"""Regridding against ecCodes' figures for real files, GDAL's warp, and Shapely's areas."""

import numpy as np
import pytest
import shapely
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
lazy import rasterio
lazy from rasterio.warp import Resampling, reproject

from smokecal.ingest import read_forecast
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.forecasts.mesh import Mesh, compute_area_weights, create_regridder
from smokecal.ingest.forecasts.reader import summarize_grid

HRRR = "hrrr_massden_2026030100_f00.grib2"
NAQFC = "naqfc_pm25_2024051612_f01.grib2"


def apply_regridder(mesh, grid, values, cache_directory=None):
    regridder = create_regridder(mesh, grid, cache_directory)
    return regridder(values[regridder.window].astype("f4"))


def find_peak(field):
    cell = field[0].isel(field[0].argmax(...))
    return float(cell), float(cell.lat), float(cell.lon)


@pytest.mark.slow
def test_hrrr_keeps_its_mass_and_its_peak(shared_directory):
    field = read_forecast(shared_directory / "data/formats" / HRRR, (-100, 33, -92, 38))
    assert str(field.indexes["time"][0]) == "2026-03-01 00:00:00"
    assert field.weighted(np.cos(np.radians(field.lat))).mean() == pytest.approx(6.233, rel=0.005)
    maximum, *position = find_peak(field)
    assert 0.5 * 1769.24 < maximum <= 1769.24
    assert position == pytest.approx([34.6226, -93.4482], abs=0.03)


@pytest.mark.slow
def test_naqfc_bitmap_cells_are_nan(shared_directory):
    summary = summarize_grid(shared_directory / "data/formats" / NAQFC)
    assert (summary["missing"], summary["mean"]) == (129_961, pytest.approx(6.3546, abs=1e-4))
    field = read_forecast(shared_directory / "data/formats" / NAQFC, (-150, 45, -120, 62))
    assert (field.init, str(field.indexes["time"][0])) == ("2024-05-16T12:00:00", "2024-05-16 13:00:00")
    assert find_peak(field) == (
        pytest.approx(356.9, rel=0.03),
        pytest.approx(58.7059, abs=0.06),
        pytest.approx(-124.4795, abs=0.1),
    )


@pytest.mark.slow
def test_a_rotated_pole_grid_has_its_peak_at_the_known_position(shared_directory):
    path = shared_directory / "data/formats/hrdps_cape_rotated.grib2"
    _, *position = find_peak(read_forecast(path, (-85, 42, -82, 44), 0.005, variable="CAPE", units="ug/m3"))
    assert position == pytest.approx([42.5758, -83.5566], abs=0.015)


def test_regridding_matches_gdal_average_resampling(shared_directory):
    field = read_forecast(shared_directory / "data/formats" / HRRR, (-100, 33, -92, 38), 0.1)[0]
    warped = np.empty(field.shape)
    with rasterio.open(shared_directory / "data/formats" / HRRR) as source:
        target = {"dst_transform": rasterio.Affine(*Grid.from_dataset(field).raster_transform), "dst_crs": "EPSG:4326"}
        reproject(rasterio.band(source, 1), warped, resampling=Resampling.average, **target)
    assert np.corrcoef(field.values.ravel(), warped[::-1].ravel())[0, 1] > 0.999
    assert field.mean() == pytest.approx(warped.mean() * 1e9, rel=0.01)


@settings(max_examples=20)
@given(st.floats(0, 7), st.floats(0.03, 0.4), st.integers(0, 35))
def test_area_weights_match_shapely_intersections(angle, size, cell):
    points = (np.arange(6)[:, None] * 1j + np.arange(6) - 2.5 - 2.5j) * size * np.exp(1j * angle)
    mesh = Mesh(50 + points.imag, -120 + points.real)
    grid = Grid.from_resolution((-122, 48, -118, 52), 0.1)
    weights, (top, _, left, right) = compute_area_weights(mesh, grid)
    row, column = divmod(cell, 6)
    outline = points[row, column] + size * np.exp(1j * angle) * np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
    shape = shapely.Polygon(np.c_[outline.real - 120, np.sin(np.radians(50 + outline.imag))])
    lat, lon = grid.get_points()
    cells = shapely.box(lon - 0.05, np.sin(np.radians(lat - 0.05)), lon + 0.05, np.sin(np.radians(lat + 0.05)))
    expected = shapely.area(shapely.intersection(cells, shape)) / shapely.area(cells)
    actual = weights[:, [(row - top) * (right - left) + column - left]].toarray().ravel()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_coarser_cells_keep_the_mass_of_a_latitude_longitude_grid(tmp_path, write_bluesky):
    fine = read_forecast(path := write_bluesky(tmp_path / "a.nc"))
    expected = fine.coarsen(lat=2, lon=2).mean()
    xr.testing.assert_allclose(read_forecast(path, resolution=0.08), expected, rtol=1e-3)


def test_missing_cells_get_no_weight():
    mesh = Mesh(np.arange(0.5, 4), np.arange(0.5, 4))
    values = np.full((4, 4), 8.0)
    values[0, 0] = values[2:, 2] = values[2, 3] = np.nan
    actual = apply_regridder(mesh, Grid.from_resolution((0, 0, 6, 4), 2), values)
    np.testing.assert_allclose(actual, [[8, 8, np.nan], [8, np.nan, np.nan]], rtol=1e-6)


def test_weights_are_computed_once(tmp_path, monkeypatch):
    mesh = Mesh(np.arange(0.5, 4), np.arange(0.5, 4))
    grid = Grid.from_resolution((0, 0, 4, 4), 2)
    values = np.eye(4)
    first = apply_regridder(mesh, grid, values, tmp_path)
    create_regridder.cache_clear()
    monkeypatch.delattr("smokecal.ingest.forecasts.mesh.compute_area_weights")
    np.testing.assert_array_equal(apply_regridder(mesh, grid, values, tmp_path), first)


def test_a_grid_across_the_date_line_is_read_on_one_side(tmp_path):
    lon = np.arange(177.25, 183, 0.5)
    coordinates = {"time": [np.datetime64("2025-08-01", "ns")], "lat": [52.25, 52.75], "lon": lon}
    xr.DataArray([[lon, lon]], coordinates, name="pm25", attrs={"units": "ug/m3"}).to_netcdf(tmp_path / "a.nc")
    field = read_forecast(tmp_path / "a.nc", (-180, 52, -177, 53), 0.5)
    np.testing.assert_allclose(field[0, 0], field.lon + 360, rtol=1e-6)
