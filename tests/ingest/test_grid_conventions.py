"""The time, level and projection conventions of each family of grid files."""

from datetime import datetime
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray as xr

from smokecal.configs.errors import InputError
from smokecal.ingest import read_forecast
from smokecal.ingest.forecasts.reader import summarize_grid
from tests.grib_files import DUST, HRRR_GRID, SMOKE, TEMPERATURE, encode_message

EXPORTS = Path(__file__).with_name("grid_exports")
INIT = datetime(2025, 8, 1, 12)
COARSE = HRRR_GRID.coarsen(40)


def get_hourly_means(field):
    """Return the spatial mean, by the hour of the day at which it ends."""
    return dict(
        zip(field.time.dt.hour.values.tolist(), field.mean(["lat", "lon"]).values.round(2).tolist(), strict=True)
    )


def build_dataset(values, times, **attributes):
    coordinates = {"time": times, "lat": [47.25, 47.5], "lon": [-120.5, -120.25]}
    field = xr.DataArray(np.multiply.outer(values, np.ones((2, 2))), coordinates, ("time", "lat", "lon"))
    return field.assign_attrs(units="ug m-3", **attributes).to_dataset(name="pm25")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("level-zero-deposition.nc", {"units": "g/m3"}),
        ("zero-length-first-period.cdump", {}),
        ("cams-europe-hours.nc", {}),
        ("half-past-stamps.nc", {}),
        ("half-past-stamps.nc", {"stamp": "start", "format": "cf"}),
        ("cams-global-forecast-period.nc", {}),
    ],
)
def test_publisher_exports_give_the_standard_series(name, keys):
    field = read_forecast(EXPORTS / name, **keys)
    assert list(field.indexes["time"]) == list(pd.date_range("2021-08-14 06:00", periods=6, freq="h"))
    assert (field.lat.values.tolist(), field.lon.values.tolist()) == ([47.25, 47.5], [-120.5, -120.25])
    np.testing.assert_allclose(field, np.multiply.outer([12, 18, 25, 41, 37, 22], np.ones((2, 2))), rtol=1e-5)
    assert field.init == ("2021-08-14T00:00:00" if "cams" in name else "2021-08-14T05:00:00")


def test_a_reference_time_is_not_the_valid_time(tmp_path):
    single_lead = read_forecast(EXPORTS / "cams-global-one-lead.nc")
    assert (single_lead.init, list(single_lead.indexes["time"])) == (
        "2021-08-14T00:00:00",
        [pd.Timestamp("2021-08-15")],
    )
    # As cfgrib writes it, with the start under the name `time`.
    data = build_dataset([1.0, 2.0], ("time", [3, 4], {"units": "hours"})).rename(time="step")
    data.assign_coords(time=((), INIT, {"standard_name": "forecast_reference_time"})).to_netcdf(tmp_path / "a.nc")
    assert get_hourly_means(read_forecast(tmp_path / "a.nc")) == {15: 1, 16: 2}


@pytest.mark.parametrize(
    ("hours", "values", "expected"),
    [
        ([0, 1, 2], [10, 20, 60], {13: 15, 14: 40}),
        ([0, 3], [0, 30], {13: 5, 14: 15, 15: 25}),
        ([0, 0.5, 1], [0, 40, 0], {13: 20}),
        ([0, 1, 3, 4], [2, 4, 6, 8], {13: 3, 14: np.nan, 15: np.nan, 16: 7}),
        ([0, 1, 3, 5], [0, 2, 6, 10], {13: 1, 14: 3, 15: 5, 16: 7, 17: 9}),
        ([2], [9], {14: 9}),
    ],
)
def test_snapshots_are_averaged_over_each_hour(tmp_path, hours, values, expected):
    build_dataset(values, INIT + pd.to_timedelta(hours, "h"), cell_methods="time: point").to_netcdf(tmp_path / "a.nc")
    np.testing.assert_equal(get_hourly_means(read_forecast(tmp_path / "a.nc")), expected)


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "julian", "all_leap", "gregorian"])
def test_dates_of_any_calendar_are_taken_as_written(tmp_path, calendar):
    times = ("time", [13, 14], {"units": "hours since 2025-08-01", "calendar": calendar})
    build_dataset([1, 2], times).to_netcdf(tmp_path / "a.nc")
    assert read_forecast(tmp_path / "a.nc").indexes["time"][0] == pd.Timestamp("2025-08-01 13:00")


def test_a_daily_value_belongs_to_the_day_that_it_names(tmp_path):
    build_dataset([1, 2], pd.to_datetime(["2012-07-01", "2012-07-02"])).to_netcdf(tmp_path / "a.nc")
    field = read_forecast(tmp_path / "a.nc")
    assert (field.init, field.sizes["time"]) == ("2012-07-01T00:00:00", 48)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_classic_netcdf_truncation_is_detected(tmp_path, kind, unlimited):
    data = build_dataset([1, 2], ("time", [13.0, 14.0], {"units": "hours since 2025-08-01"}))
    data.to_netcdf(tmp_path / "a.nc", format=kind, engine="netcdf4", unlimited_dims=unlimited)
    assert get_hourly_means(read_forecast(tmp_path / "a.nc")) == {13: 1, 14: 2}
    (tmp_path / "cut.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-1])
    with pytest.raises(InputError, match="cut off"):
        read_forecast(tmp_path / "cut.nc")


def test_packed_values_that_are_unwritten_or_out_of_range_are_missing(tmp_path):
    data = build_dataset([1, 2, 3], ("time", [13, 14, 15], {"units": "hours since 2025-08-01"}))
    data["pm25"] = data.pm25.copy(data=np.multiply.outer([-32767, 0, 30001], np.ones((2, 2))).astype("i2"))
    data.pm25.attrs |= {"scale_factor": 0.01, "add_offset": 327.67, "valid_max": np.int16(30000)}
    data.to_netcdf(tmp_path / "a.nc")
    np.testing.assert_allclose(read_forecast(tmp_path / "a.nc")[:, 0, 0], [np.nan, 327.67, np.nan])


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("Concentration file output Averaged over the time steps", {2: 1, 3: 2, 4: 6}),
        ("Averaged. Timestamp represents ending computed date/time", {1: 1, 2: 2, 3: 6}),
        ("Concentration file output", {2: 1.5, 3: 4}),
        ("", {2: 1, 3: 2, 4: 6}),
    ],
)
def test_cmaq_origin_and_stamp_conventions(tmp_path, write_bluesky, description, expected):
    values = np.multiply.outer([1, 2, 6], np.ones((1, 4, 6)))
    path = write_bluesky(tmp_path / "a.nc", values=values, UPNAM="WR_ACONC", FILEDESC=description, XCENT=0.0)
    field = read_forecast(path)
    assert (get_hourly_means(field), field.lon[0], field.lat[0]) == (expected, -120.98, 46.02)
    with pytest.raises(InputError, match='its format is "ioapi"'):
        read_forecast(path, format="bluesky")


def test_airpact_projection_puts_the_border_at_49_north(shared_directory, tmp_path):
    path = tmp_path / "a.ncf"
    path.write_bytes((shared_directory / "data/formats/US_Canada_Mask_AIRPACT4.ncf").read_bytes())
    with netCDF4.Dataset(path, "a") as file:
        file.SDATE = 2025213
    canada = read_forecast(path, (-121, 48.5, -115, 49.5), 0.01, variable="Canada", units="ug/m3")[0]
    assert 49.5 - float(canada.mean() / canada.max()) == pytest.approx(49, abs=0.03)  # a cell is 0.036


@pytest.mark.parametrize("described_by", ["grid_mapping", "kilometres", "coordinates"])
def test_cf_on_a_projected_grid(tmp_path, described_by):
    crs = pyproj.CRS("+proj=lcc +lat_1=30 +lat_2=60 +lat_0=49 +lon_0=-121 +R=6370000")
    y = np.arange(-400e3, 0, 12e3)
    x = np.arange(200e3, 600e3, 12e3)
    lon, lat = pyproj.Proj(crs)(*np.meshgrid(x, y), inverse=True)
    data = xr.Dataset({"pm25": (("time", "y", "x"), [300 + 4 * lat + 2 * lon], {"units": "ug/m3"})}, {"time": [INIT]})
    if described_by == "coordinates":
        data = data.assign_coords(lat=(("y", "x"), lat), lon=(("y", "x"), lon))
    else:
        scale, units = (1000, "km") if described_by == "kilometres" else (1, "m")
        data = data.assign_coords(y=("y", y / scale, {"units": units}), x=("x", x / scale, {"units": units}))
        data["crs"] = ((), 0, crs.to_cf())
        data.pm25.attrs["grid_mapping"] = "crs"
    data.to_netcdf(tmp_path / "a.nc")
    field = read_forecast(tmp_path / "a.nc", (-117, 46, -114, 48))[0]
    xr.testing.assert_identical(read_forecast(data, (-117, 46, -114, 48))[0], field)
    assert field.shape == (20, 30)
    np.testing.assert_allclose(field, 300 + 4 * field.lat + 2 * field.lon, atol=0.1)


def test_a_real_wrfout_matches_its_native_values(shared_directory):
    path = shared_directory / "data/formats/wrf.day3.o3.nc"
    with pytest.raises(InputError, match="ppmv"):
        read_forecast(path, variable="o3")
    field = read_forecast(path, variable="o3", units="g/m3")
    with netCDF4.Dataset(path) as file:
        lat = file["XLAT"][60, 70]
        lon = file["XLONG"][60, 70]
        ozone = file["o3"][0, 0]
        assert field.indexes["time"][0] == pd.Timestamp(str(netCDF4.chartostring(file["Times"][0])).replace("_", " "))
    assert (
        ozone[59:62, 69:72].min() <= field[0].sel(lat=lat, lon=lon, method="nearest") / 1e6 <= ozone[59:62, 69:72].max()
    )
    assert field.mean() / 1e6 == pytest.approx(ozone.mean(), rel=0.02)


def test_real_daily_output_on_a_curvilinear_grid(shared_directory):
    path = shared_directory / "data/wa2012/wrfchem_daily.nc"
    field = read_forecast(path, units="ug/m3")
    with xr.open_dataset(path) as stored:
        expected = float(stored.pm25.sel(time="2012-09-20").mean())
    assert field.sizes["time"] == 123 * 24
    assert field.sel(time="2012-09-20 12:00").mean() == pytest.approx(expected, rel=0.03)


def test_ambiguous_grib2_records_require_qualifiers(tmp_path):
    dust, smoke = (
        encode_message(COARSE, value / 1e9, INIT, 3, aerosol=kind) for value, kind in ((700, DUST), (20, SMOKE))
    )
    (path := tmp_path / "a.grib2").write_bytes(encode_message(COARSE, 280, INIT, 3, TEMPERATURE) + dust + smoke)
    with pytest.raises(InputError, match=r"2 of its records.*Dust dry.*organic matter dry:aerosol_size <2.5e-06"):
        read_forecast(path)
    assert get_hourly_means(read_forecast(path, source="rrfs")) == {15: 20}
    assert get_hourly_means(read_forecast(path, variable="massden:aerosol=Dust dry")) == {15: 700}
    assert summarize_grid(path)["format"] == "grib2"


def test_one_file_for_each_lead_forms_a_run(tmp_path):
    for lead, value in enumerate([10, 20, 60]):
        (tmp_path / f"f{lead:02d}.grib2").write_bytes(encode_message(COARSE, value / 1e9, INIT, lead))
    assert get_hourly_means(read_forecast(tmp_path / "f{lead:02d}.grib2", bbox=(-120, 40, -100, 48))) == {
        13: 15,
        14: 40,
    }


def test_invalid_grib2_files_and_arguments_are_rejected(shared_directory, tmp_path):
    with pytest.raises(InputError, match=r"APCP.*but no PM25"):
        read_forecast(shared_directory / "data/formats/hrrr_precipitation_2020121400_f12.grib2")
    content = encode_message(COARSE, np.arange(COARSE.columns) / 1e9, INIT, 0) + encode_message(COARSE, 1e-9, INIT, 1)
    (path := tmp_path / "a.grib2").write_bytes(content[:-3])
    with pytest.raises(InputError, match="cut off"):
        read_forecast(path)
    path.write_bytes(content)
    for keys, expected_text in (
        ({"bbox": (10, 40, 20, 50)}, "lies outside"),
        ({"bbox": (45, -120, 49, -110)}, "west, south, east, north"),
        ({"resolution": 3000}, "resolution"),
        ({"resolution": 0.001}, "the limits are"),
        ({"unit": "g/m3"}, 'Did you mean "units"'),
    ):
        with pytest.raises(InputError, match=expected_text):
            read_forecast(path, **keys)


@pytest.mark.parametrize(
    ("levels", "attributes"),
    [
        ([60, 137], {"long_name": "model_level_number"}),
        ([0.5, 0.995], {}),
        ([2, 1], {"long_name": "model_level_number", "positive": "up"}),
        ([1.0, 0.1], {"units": "km"}),
    ],
)
def test_the_layer_at_the_ground_is_read_however_levels_are_numbered(tmp_path, levels, attributes):
    data = build_dataset([40.0], [INIT]) * xr.DataArray([0, 1], {"level": ("level", levels, attributes)}, ["level"])
    data.to_netcdf(tmp_path / "a.nc")
    assert get_hourly_means(read_forecast(tmp_path / "a.nc", units="ug/m3")) == {12: 40}


def test_a_time_independent_ioapi_file_is_rejected(shared_directory):
    with pytest.raises(InputError, match="time-independent"):
        read_forecast(shared_directory / "data/formats/US_Canada_Mask_AIRPACT4.ncf", variable="USA")


@pytest.mark.parametrize("keys", [{}, {"variable": "PDMAX1"}])
def test_naqfc_daily_maximum_is_rejected(keys):
    with pytest.raises(InputError, match=r"PDMAX1 is a maximum.*ave_1hr_pm25"):
        read_forecast(EXPORTS / "daily-maximum.grib2", **keys)


def test_grib2_statistical_process_selects_the_mean_and_rejects_a_maximum(tmp_path):
    path = tmp_path / "a.grib2"
    maximum = encode_message(COARSE, 90e-9, INIT, 1, mean=True, statistic=2)
    path.write_bytes(maximum)
    with pytest.raises(InputError, match="MASSDEN is a maximum"):
        read_forecast(path)
    path.write_bytes(maximum + encode_message(COARSE, 20e-9, INIT, 1, mean=True))
    assert get_hourly_means(read_forecast(path)) == {13: 20}


def test_stamp_is_an_error_for_snapshots():
    with pytest.raises(InputError, match="mark snapshots"):
        read_forecast(build_dataset([1.0], [INIT], cell_methods="time: point"), stamp="end")
