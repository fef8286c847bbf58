"""Grid file formats: values, geometry, truncation, compression and size limits."""

import bz2
import gzip
import lzma
import struct
import tracemalloc
import zipfile

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from smokecal.configs.errors import InputError
from smokecal.ingest import read_forecast
from smokecal.ingest.common.files import open_bytes

ENDS = pd.date_range("2015-08-22 01:00", periods=3, freq="h")
LAT = [46, 46.04, 46.08, 46.12]
LON = [-121, -120.96, -120.92, -120.88, -120.84, -120.8]
VALUES = np.arange(72.0).reshape(3, 4, 6)


def assert_forecast_equals(forecast, values=VALUES):
    assert forecast.dims == ("time", "lat", "lon")
    assert list(forecast.indexes["time"]) == list(ENDS)
    np.testing.assert_allclose(forecast.lat, LAT, rtol=0, atol=1e-9)
    np.testing.assert_allclose(forecast.lon, LON, rtol=0, atol=1e-9)
    np.testing.assert_allclose(forecast, values, rtol=1e-6)


def build_cf_dataset(values=VALUES, units="ug m-3"):
    field = xr.DataArray(values, {"time": ENDS, "lat": LAT, "lon": LON}, attrs={"units": units})
    return field.to_dataset(name="pm25")


@pytest.mark.parametrize("name", ["probe.nc", "probe.cdump"])
def test_probe_files_match_their_documented_values(shared_directory, name):
    expected = np.zeros((3, 4, 6))
    expected[:, 0, 0] = [1, 2, 3]
    expected[:, 2, 4] = [10, 20, 30]
    assert_forecast_equals(read_forecast(shared_directory / "data/grids" / name), expected)


def test_a_cdump_with_two_pollutants_requires_variable(shared_directory):
    path = shared_directory / "data/grids/cdump_two_pollutants"
    with pytest.raises(InputError, match=r"TEST, MORE.*variable"):
        read_forecast(path)
    for variable, cells in (("TEST", 854), ("more", 920)):
        forecast = read_forecast(path, variable=variable)
        assert forecast.shape == (12, 601, 601)
        assert (np.count_nonzero(forecast, axis=(1, 2)) == cells).all()


def test_ozone_is_refused(shared_directory):
    with pytest.raises(InputError, match=r"ozone_lcc.*O3, but no PM25"):
        read_forecast(shared_directory / "data/grids/ozone_lcc.ncf")


def test_bluesky_gives_its_lowest_layer(tmp_path, write_bluesky):
    assert_forecast_equals(read_forecast(write_bluesky(tmp_path / "a.nc", values=np.stack([VALUES, VALUES + 99], 1))))


def test_bluesky_with_one_step_or_a_corner_origin(tmp_path, write_bluesky):
    single = read_forecast(write_bluesky(tmp_path / "a.nc", "2015-12-31 23:00", VALUES[:1, None]))
    assert list(single.indexes["time"]) == [pd.Timestamp("2016-01-01")]
    corner = read_forecast(write_bluesky(tmp_path / "b.nc", XORIG=-121.02, YORIG=45.98, GDNAM="HYSPLIT CONC"))
    np.testing.assert_allclose([corner.lon[0], corner.lat[0]], [-121, 46])


@pytest.mark.parametrize("packed", [0, 1])
def test_cdump_skips_the_deposition_level(tmp_path, encode_cdump, packed):
    grams = np.stack([VALUES + 7, VALUES, VALUES + 9], 1) / 1e6
    (tmp_path / "cdump").write_bytes(encode_cdump(grams, packed, (0, 100, 500)))
    assert_forecast_equals(read_forecast(tmp_path / "cdump"))


def test_airfire_v2_times_levels_and_fill_values(tmp_path):
    stored = np.stack([VALUES, VALUES + 5], 1)
    stored[1, 0, 1, 1] = -1e30
    coordinates = {
        "time": ("time", ENDS.as_unit("s").astype(int).astype(float), {"units": "seconds from 1970-1-1"}),
        "elevation": [100, 300],
        "lat": ("lat", np.float32(LAT), {"units": "Degrees North"}),
        "lon": ("lon", np.float32(LON), {"units": "Degrees East"}),
    }
    field = (("time", "elevation", "lat", "lon"), stored, {"units": "ug/m^3"})
    xr.Dataset({"PM25": field}, coordinates).to_netcdf(tmp_path / "a_v2.nc", format="NETCDF3_CLASSIC")
    assert_forecast_equals(read_forecast(tmp_path / "a_v2.nc"), np.where(stored[:, 0] < 0, np.nan, VALUES))


def add_time_bounds(data):
    data = data.assign(bounds=(("time", "side"), np.stack([ENDS - pd.Timedelta(hours=1), ENDS], 1)))
    data = data.assign_coords(time=ENDS - pd.Timedelta(minutes=30))
    data.time.attrs["bounds"] = "bounds"
    data.time.encoding["units"] = "minutes since 2015-01-01"
    return data


CF_VARIANTS = {
    "plain": lambda data: data,
    "north first": lambda data: data.isel(lat=slice(None, None, -1)),
    "0 to 360": lambda data: data.assign_coords(lon=data.lon + 360),
    "transposed": lambda data: data.transpose("lon", "time", "lat"),
    "long names": lambda data: data.rename(lat="latitude", lon="longitude", pm25="PM2_5"),
    "kilograms": lambda _: build_cf_dataset(VALUES / 1e9, "kg m**-3"),
    "micro sign": lambda _: build_cf_dataset(units="µg/m³"),
    "bounds": add_time_bounds,
    "pressure": lambda _: build_cf_dataset(VALUES).assign(
        p=("p", [500, 1000], {"units": "hPa"}),
        pm25=(("p", "time", "lat", "lon"), [VALUES + 1, VALUES], {"units": "ug/m3"}),
    ),
}


@pytest.mark.parametrize("variant", CF_VARIANTS)
def test_cf_variants_give_the_same_field(tmp_path, variant):
    CF_VARIANTS[variant](build_cf_dataset()).to_netcdf(tmp_path / "a.nc")
    assert_forecast_equals(read_forecast(tmp_path / "a.nc"))


def test_cf_stamped_by_the_start(tmp_path):
    build_cf_dataset().assign_coords(time=ENDS - pd.Timedelta(hours=1)).to_netcdf(tmp_path / "a.nc")
    assert_forecast_equals(read_forecast(tmp_path / "a.nc", stamp="start"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (build_cf_dataset(units="ppb"), "'ppb'"),
        (build_cf_dataset(units=""), "units"),
        (build_cf_dataset(VALUES, "kg/m3"), "units are wrong"),
        (build_cf_dataset(VALUES * np.nan), "every value is missing"),
        (build_cf_dataset().assign_coords(lat=[46, 46.08, 46.04, 46.12]), "out of order"),
        (build_cf_dataset().assign_coords(time=pd.date_range("2015-08-22", periods=3, freq="30min")), "whole hours"),
        (build_cf_dataset().isel(time=[0, 2, 1]), "out of order"),
        (build_cf_dataset().expand_dims(member=[1, 2]), "member"),
        (build_cf_dataset().rename(pm25="ozone"), "variable"),
        (build_cf_dataset().assign_coords(lon=np.arange(177.0, 183)), "crosses 180"),
    ],
)
def test_invalid_cf_files_are_rejected(tmp_path, data, message):
    data.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(InputError, match=rf"a\.nc.*{message}"):
        read_forecast(tmp_path / "a.nc")


@pytest.mark.parametrize("fill", [np.nan, np.inf, -999, 1e20, -9.999e36, netCDF4.default_fillvals["f4"]])
def test_fill_values_become_nan(tmp_path, write_bluesky, fill):
    stored = VALUES.copy()
    stored[1, 2] = fill
    forecast = read_forecast(write_bluesky(tmp_path / "a.nc", values=stored[:, None]))
    assert_forecast_equals(forecast, np.where(stored == VALUES, VALUES, np.nan))


def test_a_missing_hour_becomes_nan(tmp_path):
    times = pd.to_datetime(["2015-08-22 01:00", "2015-08-22 02:00", "2015-08-22 04:00"])
    build_cf_dataset().assign_coords(time=times).to_netcdf(tmp_path / "a.nc")
    np.testing.assert_array_equal(read_forecast(tmp_path / "a.nc")[:, 0, 1], [1, 25, np.nan, 49])


@pytest.mark.parametrize("kind", ["bluesky", "netcdf4", "gzip"])
def test_truncation_at_any_length_is_detected(tmp_path, write_bluesky, kind):
    path = write_bluesky(tmp_path / "a.nc")
    if kind == "netcdf4":
        build_cf_dataset().to_netcdf(path)
    content = gzip.compress(path.read_bytes()) if kind == "gzip" else path.read_bytes()
    for size in [*range(0, len(content), len(content) // 25), len(content) - 4, len(content) - 1]:
        (cut := tmp_path / f"{size}.nc").write_bytes(content[:size])
        with pytest.raises(InputError, match=r"cut off|empty"):
            read_forecast(cut)


def test_an_html_error_page_is_identified(tmp_path):
    (tmp_path / "a.nc").write_text("<!DOCTYPE html><title>404</title>")
    with pytest.raises(InputError, match=r"a\.nc.*web page"):
        read_forecast(tmp_path / "a.nc")


@pytest.mark.parametrize("compressor", [gzip, bz2, lzma, zipfile])
def test_compressed_files_are_read(tmp_path, write_bluesky, compressor):
    content = write_bluesky(tmp_path / "a.nc").read_bytes()
    packed = tmp_path / "packed"
    if compressor is zipfile:
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.nc", content)
    else:
        packed.write_bytes(compressor.compress(content))
    assert_forecast_equals(read_forecast(packed))


def test_unpacking_stops_at_its_limit(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(bytes(2**22)))
    with pytest.raises(InputError, match="more than"), open_bytes(tmp_path / "a.gz", 2**20) as stream:
        stream.read()


def test_a_file_that_unpacks_past_the_limit_is_refused_before_it_is_used(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a,b\n" * 2**18) * 65)
    byte_count = 0
    with pytest.raises(InputError, match="more than"), open_bytes(tmp_path / "a.gz", 2**26) as stream:
        try:
            while chunk := stream.read(2**20):
                byte_count += len(chunk)
        except ValueError:
            raise RuntimeError("the parser's error") from None
    assert byte_count <= 2**23


def test_a_cdump_that_declares_a_huge_grid_is_refused(tmp_path, encode_cdump):
    small, huge = (struct.pack(">2i", *shape) for shape in ((4, 6), (23_000, 23_000)))
    (tmp_path / "cdump").write_bytes(encode_cdump(np.zeros((1, 1, 4, 6)), 1).replace(small, huge))
    with pytest.raises(InputError, match="23000 x 23000 cells"):
        read_forecast(tmp_path / "cdump")


def test_peak_memory_is_one_copy_of_the_run(tmp_path, write_bluesky):
    path = write_bluesky(tmp_path / "a.nc", values=np.ones((72, 1, 150, 300), "f4"))
    read_forecast(path)
    tracemalloc.start()
    size = read_forecast(path).nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * size


@pytest.mark.parametrize("variant", CF_VARIANTS)
def test_an_xarray_dataset_reads_like_its_file(tmp_path, variant):
    dataset = CF_VARIANTS[variant](build_cf_dataset())
    original = dataset.copy(deep=True)
    assert_forecast_equals(read_forecast(dataset))
    xr.testing.assert_identical(dataset, original)
    dataset.to_netcdf(tmp_path / "a.nc")
    for options in ({"decode_coords": "all"}, {"decode_cf": False}, {"chunks": {}}):
        with xr.open_dataset(tmp_path / "a.nc", **options) as opened:
            assert_forecast_equals(read_forecast(opened))


def test_a_data_array_is_read_under_any_name_and_keeps_its_init(tmp_path, write_bluesky):
    field = build_cf_dataset()["pm25"].rename("conc").assign_attrs(init="2015-08-21T12:00:00")
    forecast = read_forecast(field)
    assert_forecast_equals(forecast)
    assert forecast.init == field.init
    xr.testing.assert_identical(read_forecast(forecast), forecast)
    assert_forecast_equals(read_forecast(xr.load_dataset(write_bluesky(tmp_path / "a.nc"))))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (build_cf_dataset(units=""), "xarray object: its units"),
        (build_cf_dataset().drop_vars("lat"), "neither latitudes"),
        (build_cf_dataset().drop_vars("time"), "times cannot be read"),
        (pd.DataFrame({"pm25": [1.0]}), "not DataFrame"),
    ],
)
def test_an_unusable_in_memory_object_is_an_input_error(data, message):
    with pytest.raises(InputError, match=message):
        read_forecast(data)


@pytest.mark.parametrize(
    ("name", "attributes", "statistic"),
    [
        ("pm25", {"cell_methods": "time: maximum"}, "maximum"),
        ("pm25", {"cell_methods": "area: mean valid_time: minimum (interval: 1 hour)"}, "minimum"),
        ("pm25", {"cell_methods": "time: sum"}, "sum"),
        ("pm25", {"GRIB_stepType": "max"}, "maximum"),
        ("pm25", {"long_name": "Daily 1-hour maximum PM2.5"}, "maximum"),
        ("PM25_MAX", {}, "maximum"),
        ("pm25", {"long_name": "PM2.5, running average"}, "rolling mean"),
        ("pm25", {"long_name": "PM2.5 NowCast"}, "rolling mean"),
        ("pm25", {"long_name": "24-hour mean PM2.5"}, "rolling 24-hour mean"),
        ("smoke_24hr", {}, "rolling 24-hour mean"),
    ],
)
def test_a_statistic_other_than_a_mean_is_rejected(tmp_path, name, attributes, statistic):
    build_cf_dataset()["pm25"].rename(name).assign_attrs(attributes).to_netcdf(tmp_path / "a.nc")
    for keys in ({}, {"variable": name}):
        with pytest.raises(InputError, match=f"{name} is a {statistic}, not the mean"):
            read_forecast(tmp_path / "a.nc", **keys)


@pytest.mark.parametrize(
    ("frequency", "attributes"),
    [
        ("h", {"cell_methods": "time: lat: lon: mean (interval: 10 min)"}),
        ("h", {"long_name": "1-hour average PM2.5 from the 72 hour forecast, 5 min sampling"}),
        ("3h", {"long_name": "3-hr mean PM2.5"}),
        ("D", {"long_name": "24-hour mean PM2.5"}),
    ],
)
def test_a_mean_of_each_period_is_accepted(frequency, attributes):
    field = build_cf_dataset()["pm25"].assign_coords(time=pd.date_range("2015-08-22", periods=3, freq=frequency))
    np.testing.assert_allclose(read_forecast(field.assign_attrs(attributes)).mean(), VALUES.mean())


def test_overlapping_time_bounds_are_rejected_as_a_rolling_mean():
    dataset = build_cf_dataset().assign(bounds=(("time", "side"), np.stack([ENDS - pd.Timedelta(hours=24), ENDS], 1)))
    dataset.time.attrs["bounds"] = "bounds"
    with pytest.raises(InputError, match="rolling mean"):
        read_forecast(dataset)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"format": "grib2"}, 'its format is "bluesky", but format = "grib2"'),
        ({"stamp": "start"}, "mark the end of each period"),
        ({"delay": "1h"}, "delay has no effect"),
        ({"hours": [0]}, "hours has no effect"),
    ],
)
def test_a_key_that_cannot_apply_to_the_file_is_an_error(tmp_path, write_bluesky, keys, message):
    path = write_bluesky(tmp_path / "a.nc")
    assert_forecast_equals(read_forecast(path, format="bluesky", stamp="end"))
    with pytest.raises(InputError, match=message):
        read_forecast(path, **keys)
