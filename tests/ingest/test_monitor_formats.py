import csv
import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import TableOptions
from smokecal.flows.cli import app
from smokecal.ingest.monitors import read_file
from smokecal.ingest.monitors.layouts import MonitorFile
from smokecal.ingest.monitors.pairs import read_pairs
from smokecal.ingest.reading import inspect_file


def read_readings(format_name, *arguments, **options):
    return pd.concat(read_file(MonitorFile(*arguments, options=TableOptions(format=format_name, **options))))


@pytest.mark.parametrize(
    ("name", "format_name", "sites", "values", "mean", "first"),
    [
        ("feeds/HourlyAQObs_2024041710.dat.gz", "airnow-obs", 1378, 1378, 7.2172, "2024-04-17T10"),
        ("feeds/HourlyAQObs_2024041712.dat", "airnow-obs", 1382, 1382, 7.5105, "2024-04-17T12"),
        ("feeds/HourlyData_2024041712.dat", "airnow-hourly", 1391, 1391, 7.4812, "2024-04-17T12"),
        ("feeds/hourly_88101_2015_WA.zip", "aqs", 16, 136_060, 7.3941, "2015-01-01T08"),
        ("feeds/airfire_utah_meta.csv", "airfire", 25, 5840, 10.5257, "2025-06-21T21"),
        ("wa2015/monitors_data.csv", "airfire", 60, 195_175, 7.6149, "2015-05-31T00"),
    ],
)
@pytest.mark.slow
def test_inspect_matches_independent_counts(shared_directory, name, format_name, sites, values, mean, first):
    result = json.loads(CliRunner().invoke(app, ["inspect", str(shared_directory / "data" / name), "--json"]).stdout)
    assert (result["format"], result["sites"], result["values"]) == (format_name, sites, values)
    assert result["mean"] == pytest.approx(mean, abs=5e-5)
    assert result["first_hour_start"] == f"{first}:00:00Z"


def test_inspect_describes_grids_and_site_lists(shared_directory):
    text = CliRunner().invoke(app, ["inspect", str(shared_directory / "data/grids/probe.nc")]).stdout
    assert "-121, 46, -120.8, 46.12" in text
    assert inspect_file(shared_directory / "data/grids/cdump_two_pollutants")["non_zero"] == 854
    assert inspect_file(shared_directory / "data/feeds/monitoring_site_locations_20240418.dat")["sites"] == 2001


def test_airnow_columns_are_read_by_name_and_bad_rows_screened(shared_directory, tmp_path):
    source = shared_directory / "data/feeds/HourlyAQObs_2024041712.dat"
    with source.open(encoding="utf-8") as original, (tmp_path / "a.dat").open("w", encoding="utf-8") as changed:
        csv.writer(changed).writerows(row[::-1] for row in csv.reader(original))
        changed.write('"cut","off\n')
    file = MonitorFile(tmp_path / "a.dat")
    pd.testing.assert_frame_equal(pd.concat(read_file(file)), read_readings("airnow-obs", source))
    assert file.notes == ["1 malformed rows were left out."]


def test_airnow_site_list_with_a_header(tmp_path):
    (tmp_path / "sites").write_text(
        "StationID|AQSID|FullAQSID|Parameter|MonitorType|SiteCode|SiteName|Status|Latitude|Longitude\n"
        "1|530470013|840530470013|PM2.5|Permanent|0013|Omak|Active|48.4|-119.5\n"
    )
    (tmp_path / "data").write_text("04/17/24|12:00|840530470013|Om|0|PM2.5|UG/M3|-1.5|Tribe\n")
    row = read_readings("airnow-hourly", tmp_path / "data", tmp_path / "sites").iloc[0]
    assert row.tolist()[:7] == ["840530470013", "", "Omak", 48.4, -119.5, pd.Timestamp("2024-04-17 12:00"), -1.5]


def test_airnow_value_that_ends_in_nul_bytes_raises(tmp_path):
    row = "04/17/24|12:00|530470013|Omak|-8|PM2.5|UG/M3|{}|Tribe\n"
    (tmp_path / "a.dat").write_text(row.format(35) + row.format("3\0"))
    with pytest.raises(InputError, match="line 2: it contains NUL bytes"):
        inspect_file(tmp_path / "a.dat")


def test_aqs_file_of_another_pollutant_raises(tmp_path):
    (tmp_path / "a.csv").write_text(
        "State Code,County Code,Site Num,Parameter Code,POC,Latitude,Longitude,Date GMT,Time GMT,"
        "Sample Measurement,Units of Measure,County Name\n53,7,11,44201,1,47,-120,2015-01-01,08:00,0.03,ppm,Chelan\n"
    )
    with pytest.raises(InputError, match=r"no PM2\.5"):
        read_readings("aqs", tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("time,site,latitude,longitude,pm25\n2015-08-23T13:00Z,007,48.4,-119.5,12.5", {}),
        ("Station ID;Lat;Long;Date;Time;PM2.5 (µg/m³)\n007;48,4;-119,5;23.08.2015;13:00;12,5", {}),
        ("date,hour,site,lat,lon,PM2.5 [mg/m3]\n2015-08-23,13,007,48.4,240.5,0.0125", {}),
        ("time_end,site,lat,lon,value\n2015-08-23 14:00,007,48.4,-119.5,12.5", {}),
        ("time,site,lat,lon,pm25\n2015-08-23 14:00,007,48.4,-119.5,12.5", {"stamp": "end"}),
        ("Time (PST),site,lat,lon,pm25\n2015-08-23 05:00,007,48.4,-119.5,12.5", {"timezone": "Etc/GMT+8"}),
        (
            "date_local,time_local,date_gmt,time_gmt,site,lat,lon,pm25\n1/1/15,5:00,8/23/15,13:00,007,48.4,-119.5,12.5",
            {},
        ),
        (
            "time,site,lat,lon,parameter,value,units\n2015-08-23T13Z,007,48.4,-119.5,o3,0.03,ppm\n"
            "2015-08-23T13Z,007,48.4,-119.5,pm25,12.5,µg/m³",
            {},
        ),
        (
            "when,box,y,x,conc\n2015-08-23 13:00,007,48.4,-119.5,12.5",
            {"columns": {"time": "when", "site": "box", "latitude": "y", "longitude": "x", "pm25": "conc"}},
        ),
    ],
)
def test_generic_table_variants_give_the_same_row(tmp_path, text, options):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    (row,) = read_readings("csv", tmp_path / "a.csv", **{"timezone": "UTC"} | options).itertuples()
    assert (row.site, row.latitude, row.longitude, row.pm25) == ("007", 48.4, -119.5, 12.5)
    assert row.start == pd.Timestamp("2015-08-23 13:00")


def test_generic_table_with_a_station_list(tmp_path):
    (tmp_path / "a.csv").write_text("time,site,pm25\n2015-08-23 13:00,B,1\n2015-08-23 13:00,A,2\n")
    (tmp_path / "sites.csv").write_text("site,name,lat,lon\nA,Omak,48.4,-119.5\nB,Twisp,48.3,-120.1\n")
    table = read_readings("csv", tmp_path / "a.csv", tmp_path / "sites.csv", timezone="UTC")
    assert table[["name", "latitude", "pm25"]].to_numpy().tolist() == [["Twisp", 48.3, 1], ["Omak", 48.4, 2]]
    assert inspect_file(tmp_path / "a.csv")["mean"] == 1.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,site,lat,lon,PM2.5 (AQI)\n2015-08-23 05:00,a,48,-119,1", "not a raw hourly mean"),
        ("time,site,lat,lon,pm25\n2015-08-23 05:00,a,-119,48,1", "swapped"),
        ("time,site,lat,lon,pm25\n2015-08-23 05:15,a,48,-119,1", "not on the hour"),
        ("time,site,lat,lon,pm25,unit\n2015-08-23 05:00,a,48,-119,1,ppb", "not a mass concentration"),
        ("date,hour,site,lat,lon,pm25\n2015-08-23,24,a,48,-119,1", "stamped by their end"),
        ("date,site,lat,lon,pm25\n" + "".join(f"2015-08-2{day},a,48,-119,1\n" for day in range(3)), "one time a day"),
        ("time,site,lat,lon,pm10\n2015-08-23 05:00,a,48,-119,1", 'no column is headed "pm25"'),
        ("time,site,lat,lon,PM2.5 (ppm)\n2015-08-23 05:00,a,48,-119,1", "not a mass concentration"),
        ("time,site,lat,lon,PM2.5 (mg/m3),unit\n2015-08-23 05:00,a,48,-119,1,ug/m3", "disagrees with"),
        ("time,site,lat,lon,pm25,PM25\n2015-08-23 05:00,a,48,-119,oops,1", "not a number"),
        ("time,site,lat,lon,pm25,pm25\n2015-08-23 05:00,a,48,-119,1,2", 'two columns are headed "pm25"'),
        ("time,site,lat,lon,param,value\n2015-08-23 05:00,a,48,-119,PM2.5 NowCast,1", "is not PM2.5"),
        ("time,site,lat,lon,duration,value\n2015-08-23 05:00,a,48,-119,24 HOUR,1", "is not one hour"),
        ("time,site,lat,lon,pm25,flag\n2015-08-23 05:00,a,48,-119,1,\n2015-08-23 06:00,a,48,-119,1,X", "valid ="),
        ("Date (UTC),Time (UTC),time (LST),site,lat,lon,pm25\nsoon,5:00,21:00,a,48,-119,1", "not a date"),
        ("time,site,pm25\n2015-08-23 05:00,a,1", "gives no position"),
    ],
)
def test_ambiguous_generic_table_raises(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=rf"a\.csv.*{message}"):
        read_readings("csv", tmp_path / "a.csv", timezone="UTC")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "windows-1252"])
def test_airnow_names_keep_their_accents(tmp_path, encoding):
    header = "AQSID,SiteName,Latitude,Longitude,ValidDate,ValidTime,PM25,PM25_Unit"
    (tmp_path / "a.dat").write_text(f"{header}\n080430003,Cañon,38.4,-105.2,04/17/2024,12:00,7,UG/M3\n", encoding)
    assert read_readings("airnow-obs", tmp_path / "a.dat")["name"].tolist() == ["Cañon"]


@pytest.mark.parametrize(
    "keys", [{"timezone": "America/Denver"}, {"stamp": "end"}, {"units": "mg/m3"}, {"columns": {"pm25": "PM10"}}]
)
def test_detected_airnow_file_rejects_keys_that_it_cannot_apply(tmp_path, keys):
    (tmp_path / "a.dat").write_text("04/17/24|12:00|530470013|Omak|-8|PM2.5|UG/M3|3.5|Tribe\n")
    assert inspect_file(tmp_path / "a.dat", timezone="UTC", stamp="start")["mean"] == 3.5
    with pytest.raises(InputError, match=f"`{next(iter(keys))}.*` would have no effect"):
        inspect_file(tmp_path / "a.dat", **keys)


def test_pairs_share_flags_units_and_heading_zones():
    table = pd.DataFrame({"Time (PST)": pd.date_range("2021-08-14", periods=3, freq="h"), "Station ID": 7})
    columns = {"observed (mg/m3)": [0.012, 0.5, 0.02], "forecast": 9, "flag": ["", "Invalid", ""]}
    pairs = read_pairs(table.assign(lat=47, lon=-120, **columns))
    assert (pairs.sites.index.tolist(), pairs.times[1]) == (["7"], pd.Timestamp("2021-08-14 08:00"))
    np.testing.assert_allclose(pairs.observed[1:, 0], [12, np.nan, 20])


def test_pairs_with_a_row_of_units(tmp_path):
    rows = "".join(f"2021-08-1{day},A,47,-120,0.012,9\n" for day in range(2))
    (tmp_path / "a.csv").write_text(f"time,site,lat,lon,observed,forecast\n,,deg,deg,mg/m3,ug/m3\n{rows}")
    assert read_pairs(tmp_path / "a.csv").observed[1:, 0].tolist() == [12, 12]
