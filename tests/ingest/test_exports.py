"""Invented files in the shape of agencies' exports. Each has one monitor's six `VALUES`, unless stated otherwise."""

import json
import tomllib
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook
from typer.testing import CliRunner

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import MonitorFormat, MonitorSettings
from smokecal.configs.loading import load_settings
from smokecal.flows.cli import app
from smokecal.ingest import read_monitors
from smokecal.ingest.monitors import read_file
from smokecal.ingest.monitors.layouts import LAYOUTS
from smokecal.ingest.reading import inspect_file, resolve_monitor_file

EXPORTS = Path(__file__).with_name("exports")
VALUES = [12, 18, 25, 41, 37, 22]
STARTS = pd.date_range("2021-08-14 05:00", periods=6, freq="h")
HOUR = timedelta(hours=1)
NAN = np.nan
SITES = {"sites": EXPORTS / "sites.csv"}
PST = {"timezone": "Etc/GMT+8"}
END = {"stamp": "end"}
EBAM = END | {"columns": {"time": "Date/Time/GMT", "site": "Alias", "pm25": "ConcHr"}}


def get_export(number):
    return next(EXPORTS.glob(f"{number:02}-*"))


def assert_read_monitors_equal(path, expected=VALUES, **keys):
    """Assert that `read_monitors` gives one site with `expected` in the hours of STARTS, and return its result."""
    result = read_monitors(path, **keys)
    assert result.sizes["site"] == 1
    assert set(result.dropna("time", subset=["pm25"]).indexes["time"]) <= set(STARTS + HOUR)
    np.testing.assert_allclose(result["pm25"].reindex(time=STARTS + HOUR)[:, 0], expected)
    return result


@pytest.fixture
def assert_hours(parse_hours):
    def assert_hours(path, expected=VALUES, **keys):
        """Assert that the parser gives `expected` in the hours of STARTS, and no other value."""
        actual = parse_hours(path, **keys)
        expected = pd.Series(expected, STARTS).dropna()
        assert actual.index.tolist() == expected.index.tolist()
        np.testing.assert_allclose(actual, expected)

    return assert_hours


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(header, row, footer="", values=VALUES, hours=0, name="a.csv"):
        """`row` is filled with each hour's start `s` and end `e` on a clock `hours` ahead of UTC, and its value."""
        rows = [
            row.format(s=start, e=start + HOUR, v=value, mg=value / 1000, i=index)
            for index, (start, value) in enumerate(zip(STARTS + hours * HOUR, values, strict=True))
        ]
        (tmp_path / name).write_text("\n".join([header, *rows, footer]), "utf-8")
        return tmp_path / name

    return write_csv


@pytest.mark.parametrize(
    ("number", "keys", "expected"),
    [
        *((number, {}, VALUES) for number in (1, 2, 3, 4, 8, 9, 23, 25, 27)),
        *((number, {"format": "csv"}, VALUES) for number in (1, 4, 23, 27)),
        (1, EBAM, VALUES),
        (2, SITES | PST | {"columns": {"time": "Time (LST)"}}, VALUES),
        (2, {"timezone": "America/Los_Angeles", "columns": {"time": "Time (LST)"}}, VALUES),
        (3, PST | {"columns": {"pm25": "sample_measurement"}}, VALUES),
        *((number, SITES, [12, 18, NAN, 41, 37, 22]) for number in (5, 6)),
        *((number, SITES | PST | END, VALUES) for number in (10, 11, 18, 19, 21, 22)),
        *((number, PST, VALUES) for number in (11, 21, 22)),
        (12, EBAM, [12, 18, 25, 41, NAN, NAN]),
        (16, SITES, VALUES),
        (16, SITES | PST | {"columns": {"time": "start_hour"}}, VALUES),
        (17, SITES, VALUES),
        (20, SITES | PST | END, [12, NAN, NAN, 41, NAN, 22]),
        (23, END | {"columns": {"time": ":YYMMDDhhmm", "pm25": "RT"}}, VALUES),
        (24, END, VALUES),
        (33, SITES | END | {"timezone": "Etc/GMT-10"}, VALUES),
        (45, SITES | PST | END | {"columns": {"pm25": "PM25_Avg"}}, VALUES),
        (45, SITES | PST, VALUES),
        (46, PST, VALUES),
        (46, {"timezone": "America/Vancouver"}, VALUES),
        (51, SITES | {"class": "sensor"}, VALUES),
    ],
)
@pytest.mark.slow
def test_export_gives_the_expected_hours(number, keys, expected):
    result = assert_read_monitors_equal(get_export(number), expected, **keys)
    if "sites" in keys or number in (1, 4, 9, 23, 25, 27):
        assert (result["latitude"].item(), result["longitude"].item()) == (47.4, -120.3)


@pytest.mark.parametrize(
    ("number", "keys", "message"),
    [
        (10, PST, 'stamp = "end"'),
        *((number, END, "Set timezone") for number in (10, 11, 18, 21)),
        (26, {"format": "aqs"}, "daily.*hourly_88101"),
        (9, {"stamp": "start"}, "stamps each hour by its end"),
        (9, {"format": "aqs"}, 'not format "aqs" but "openaq"'),
        (1, {"units": "ug/m3"}, "too low"),
        (1, {"units": "ppm"}, "not a mass concentration"),
        (46, PST | {"stamp": "start"}, "stamps each hour by its end"),
        (45, PST | {"columns": {"pm25": "BattV_Min"}}, "not a raw hourly mean"),
        (47, {}, 'period = "24h"'),
        (47, {"period": "24h"}, "read_monitors returns hours"),
        (16, {"timezone": "UTC"}, "`timezone` would have no effect.*Etc/GMT"),
        (5, SITES | {"columns": {"latitude": "y"}}, "`columns.latitude` would have no effect"),
        (9, {"columns": {"date": "unit"}}, "`columns.date` would have no effect"),
        (9, {"max_sensors": 5}, "does not use max_sensors"),
        (37, {"class": "reference"}, "`class` would have no effect"),
        (37, {"units": "mg/m3"}, "`units` would have no effect"),
        (1, {"timzone": "UTC"}, 'Did you mean "timezone"'),
    ],
)
def test_error_names_the_missing_or_conflicting_key(number, keys, message):
    with pytest.raises(InputError, match=f"{get_export(number).name}.*{message}"):
        read_monitors(get_export(number), **keys)


def test_flagged_row_keeps_its_value_and_reason():
    (row,) = pd.concat(read_file(resolve_monitor_file(get_export(6), {})[0])).query("flag != ''").itertuples()
    assert (row.pm25, row.flag) == (240, "flagged at source: QC Code 9")
    assert read_monitors(get_export(25), format="aqs")["site"].item() == "539990001"


AQMIS_FOOTER = "\nQuality Flag Definition\n0 - No check made\n1 - Valid, as supplied\n"
LAYOUT_TEMPLATES = {
    "airnow-tech": (
        "Agency,Site,Site AQS,Param,Param AQS,POC,Method,Duration,Date (UTC),Time (UTC),Date (LST),Time (LST),"
        "Offset,Value,Unit,QC Code",
        "WA1,Ridge,539990001,PM2.5-88502,88502,3,771,1 Hr,{s:%m/%d/%Y},{s:%H}:00,8/13/2021,0:00,-8,{v},UG/M3,0",
        {},
    ),
    "aqmis": (
        "site,monitor,date,start_hour,value,variable,units,quality,prelim,name",
        "2000,-,{s:%Y-%m-%d},{s.hour},{v},PM25HR,Micrograms/Cubic Meter ( ug/m<sup>3</sup> ),1,Y,Ridge ",
        {"hours": -8, "footer": AQMIS_FOOTER},
    ),
    "airsis": (  # each reading arrives late, and is followed by a GPS fix that wanders
        "MasterTable_ID,Alias,Latitude,Longitude,Conc(mg/m3),Flow(l/m),AT(C),Alarm,TimeStamp,PDate",
        "1,Ridge,,,{mg},2.0,20,0,{e:%m/%d/%Y %I}:04:30 {e:%p},\n"
        "2,Ridge,47.400{i},-120.3,,,,,{e:%m/%d/%Y %I}:37:00 {e:%p},",
        {},
    ),
    "wrcc": (
        " Smoke E-BAM 1 \n:       GMT\t Deg \t Deg \t     \tug/m3\tug/m3\t     \n"
        ": Date/Time\t  GPS  \t  GPS  \tType   \tConc   \tConc   \tAlarm  \n"
        ":YYMMDDhhmm\t  Lat. \t  Lon. \t       \t RT    \tHly Av \t       ",
        "{e:%y%m%d%H%M}\t47.4\t-120.3\t0\t99\t{v}\t0\n{e:%y%m%d%H}30\t-9999\t-9999\t0\t-9999\t-9999\t-9999",
        {},
    ),
    "openaq": (
        "location_id,sensors_id,location,datetime,lat,lon,parameter,units,value",
        "1,7,Ridge-1,{e:%Y-%m-%dT%H}:00:00-07:00,47.4,-120.3,pm25,µg/m³,{v}\n"
        "1,8,Ridge-1,{e:%Y-%m-%dT%H}:00:00-07:00,47.4,-120.3,pm10,µg/m³,99",
        {"hours": -7},
    ),
    "eea": (
        "Countrycode,AirQualityStation,AirQualityStationEoICode,SamplingPoint,AirPollutant,AveragingTime,"
        "Concentration,UnitOfMeasurement,DatetimeBegin,DatetimeEnd,Validity,Verification",
        "XX,STA-1,XX0001A,SPO-1,PM2.5,hour,{v},µg/m3,{s} +01:00,{e} +01:00,1,1",
        {"hours": 1},
    ),
    "bc-air": (
        "DATE_PST,STATION_NAME,EMS_ID,PARAMETER,INSTRUMENT,RAW_VALUE,UNIT,ROUNDED_VALUE",
        "{e},Ridge,E000001,PM25,PM25_SHARP5030,{v},ug/m3,{v}",
        {"hours": -8},
    ),
    "clarity": (
        "datasourceId,startOfPeriod,endOfPeriod,pm2_5ConcMass24HourRollingMean.value,pm2_5ConcMass1HourMean.raw,"
        "pm2_5ConcMass1HourMean.value,locationLatitude,locationLongitude",
        "DAAAA0001,{s}Z,{e}Z,9,70,{v},47.4,-120.3",
        {},
    ),
    "uk-air": (
        "Data supplied by UK-AIR\nAll Data GMT hour ending\nStatus: R =Ratified\n,,Ridge,,,,,\n"
        'Date,time,Ozone,status,unit,"PM<sub>2.5</sub> particulate matter (Hourly measured)",status,unit\n',
        "{e:%d-%m-%Y},{e:%H}:00,50,S,ppb,{v},R,ugm-3 (FIDAS)",
        {},
    ),
}


@pytest.mark.parametrize("format_name", LAYOUT_TEMPLATES)
def test_layout_is_detected_without_keys(assert_hours, write_csv, format_name):
    header, row, keys = LAYOUT_TEMPLATES[format_name]
    path = write_csv(header, row, **keys)
    assert inspect_file(path)["format"] == format_name
    assert_hours(path, format=format_name)


def test_every_layout_is_a_format_choice():
    formats_without_layout = {"airfire", "airnow-obs", "airnow-hourly"}
    assert {layout.format for layout in LAYOUTS} == set(get_args(MonitorFormat)) - formats_without_layout


def test_met_one_local_time_and_alarms(assert_hours, write_csv):
    header = "BAM 1020\nStation, 5\nTime,Conc(mg/m3),Qtot(m3),AT(C),AT(C),E,U,M,F,"
    path = write_csv(header, "{e:%m/%d/%y %H:%M}, {mg}, 0.834,20,21,0,0,0,0,", hours=-8)
    path.write_text(path.read_text().replace("0.025, 0.834,20,21,0,0,0,0", "0.025, 0.1,20,21,0,0,0,1"))
    assert_hours(path, [12, 18, NAN, 41, 37, 22], **PST)
    quarters = "\n".join(f"{{e:%Y-%m-%d %H}}:{minute}:00,+000099,+0000{{v}},00000" for minute in ("00", "15", "30"))
    assert_hours(write_csv("Time,ConcRT(ug/m3),ConcHR(ug/m3),Status", quarters, hours=-8), **PST)


def test_envista_footer_and_column_per_station(assert_hours, write_csv):
    footer = "Minimum,,12\nMinDate,,8/13/2021\nAvg,,25.8\n"
    assert_hours(write_csv("Date,Time,PM25\n,,ug/m3", "{e:%m/%d/%Y},{e:%I:%M %p},{v}", footer, hours=-8), **PST)
    header = "Date & Time,Ridge,Ridge,Vale\n,O3,PM2.5,PM2.5\n,ppb,mg/m3,ug/m3"
    result = read_monitors(write_csv(header, "{e},30,{mg},{i}", hours=-8), **PST)["pm25"].sel(time=STARTS + HOUR)
    assert result.to_pandas().to_dict("list") == {"Ridge": VALUES, "Vale": [0, 1, 2, 3, 4, 5]}


def test_headings_give_zone_statistic_and_period(assert_hours, write_csv):
    assert_hours(write_csv("site,Time (PDT),pm25", "A,{s},{v}", hours=-7))
    assert_hours(write_csv("site,Time (UTC-08:00),pm25", "A,{s},{v}", hours=-8))
    assert_hours(write_csv("site,time,PM2.5 (NowCast),PM2.5 (ug/m3)", "A,{s}Z,5,{v}"))
    assert_hours(write_csv("site,start,end,pm25", "A,{s}Z,{e}Z,{v}", "A,2021-08-14 08:00Z,2021-08-15 08:00Z,139\n"))
    assert_hours(get_export(3), timezone="America/Los_Angeles", columns={"time": "time_local"})


def test_airnow_tech_pivoted_by_hour(assert_hours, tmp_path):
    hours = ",".join(map(str, range(24)))
    (tmp_path / "a.csv").write_text(
        f"Site/Site AQS/Param/POC,Date (LST),{hours},Average,Max\n"
        f"Ridge/539990001/PM2.5-88101/3,08/13/21,{',' * 21}12,18,25,18.3,25\n"
        f"Ridge/539990001/PM2.5-88101/3,08/14/21,41,37,22,{',' * 21}33.3,41\n"
        f"Ridge/539990001/O3/1,08/14/21,{hours},11.5,23\n"
    )
    assert_hours(tmp_path / "a.csv", **SITES, **PST)


def test_json_and_parquet_responses(assert_hours, tmp_path):
    pd.read_csv(get_export(4)).to_json(tmp_path / "airnow.json", orient="records")
    assert_hours(tmp_path / "airnow.json")
    pd.read_csv(get_export(4)).drop(columns="RawConcentration").to_json(tmp_path / "nowcast.json", orient="records")
    with pytest.raises(InputError, match="only the NowCast"):
        read_monitors(tmp_path / "nowcast.json")
    eea = pd.DataFrame({"Start": STARTS + HOUR, "End": STARTS + 2 * HOUR, "Value": VALUES})
    eea = eea.assign(Samplingpoint="XX/1", Pollutant=6001, Unit="ug.m-3", AggType="hour", Validity=[1, 1, -1, 1, 2, 3])
    eea.to_parquet(tmp_path / "a")
    assert_hours(tmp_path / "a", [12, 18, NAN, 41, 37, 22])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("airnow_api_data.json", "RawConcentration"),
        ("aqs_api_sampledata.json", "sample_measurement"),
        ("openaq_v3_hours.json", "value"),
    ],
)
def test_real_api_responses_match_their_json(shared_directory, name, value):
    path = shared_directory / "data/formats" / name
    response = json.loads(path.read_text("utf-8"))
    rows = response if isinstance(response, list) else response.get("Data") or response["results"]
    values = [row[value] for row in rows if row[value] not in (None, -999) and row.get("sample_duration") != "24 HOUR"]
    result = inspect_file(path)
    assert (result["values"], result["mean"]) == (len(values), pytest.approx(np.mean(values)))


def test_workbook_with_title_and_hour_24(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Data")
    for row in [["Cañon report"], [], ["Site", "Date", "Hour ending", "PM2.5 (µg/m³)"]]:
        sheet.append(row)
    for start, value in zip(STARTS - 8 * HOUR, VALUES, strict=True):
        clock = timedelta(hours=24) if start.hour == 23 else time(start.hour + 1)
        sheet.append(["Cañon", datetime(start.year, start.month, start.day), clock, value])
    workbook.save(tmp_path / "a.xlsx")
    assert assert_read_monitors_equal(tmp_path / "a.xlsx", **PST)["site"].item() == "Cañon"
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "b.xlsx")
    with pytest.raises(InputError, match="both contain data"):
        inspect_file(tmp_path / "b.xlsx")


def test_half_hour_zone_rounds_to_the_later_utc_hour(assert_hours, write_csv):
    """13:00-14:00 at +09:30 ends at 04:30 UTC, and counts as the hour that ends at 05:00."""
    assert_hours(write_csv("time,site,pm25", "{s},A,{v}", hours=9), timezone="Australia/Darwin")
    assert_hours(write_csv("time,site,pm25", "{s}+09:30,A,{v}", hours=9))
    assert_hours(write_csv("time,site,pm25", "{s}-03:30,A,{v}", hours=-4))


def test_unit_factor_is_applied_once(assert_hours, write_csv):
    assert_hours(write_csv("time,site,PM2.5 (mg/m3),unit", "{s}Z,A,{mg},mg/m3"))
    assert_hours(write_csv("time,site,pm25_mg_m3", "{s}Z,A,{mg}"))
    assert_hours(write_csv("time,site,PM2.5 (milligrams per cubic metre)", "{s}Z,A,{mg}"))
    assert_hours(write_csv("time,site,pm25\n,,mg/m3", "{s}Z,A,{mg}"))
    assert_hours(write_csv("time,site,pm25", "{s}Z,A,{mg}"), units="mg/m3")


@pytest.mark.parametrize("scale", [0.2, 1, 5, 25])
@pytest.mark.parametrize("header", ["time,site,pm25", "datetime,x,A"])
def test_unlabeled_milligrams_raise_at_any_level(write_csv, header, scale):
    path = write_csv(
        header, "{s}Z,,{mg}" if "x" in header else "{s}Z,A,{mg}", values=[round(scale * value) + 1 for value in VALUES]
    )
    with pytest.raises(InputError, match=r'too low.*units = "mg/m3"'):
        read_monitors(path)


@pytest.mark.parametrize(
    "values", [[0, 0, 1, 0, -1, 0], [0.1, 0.3, 0, 0.2, 0.1, 0.4], [0.43, 0.27, 0.31, 0.9, 0.12, 0.5]]
)
def test_clean_air_is_not_rejected_as_milligrams(assert_hours, write_csv, values):
    assert_hours(write_csv("time,site,pm25", "{s}Z,A,{v}", values=values), values)


def write_log(tmp_path, **sites):
    hours = pd.date_range("2021-08-14", periods=96, freq="h", tz="UTC", name="time")
    pd.DataFrame(sites, hours).rename_axis(columns="site").stack().rename("pm25").to_csv(tmp_path / "log.csv")
    return tmp_path / "log.csv"


def test_sustained_hundredths_of_milligrams_raise(tmp_path):
    path = write_log(tmp_path, A=np.random.default_rng(0).integers(12, 60, 96) / 100)
    with pytest.raises(InputError, match="too low"):
        read_monitors(path)
    assert read_monitors(path, units="mg/m3")["pm25"].min() >= 120


@pytest.mark.parametrize("hours", [4, 30])
def test_change_to_milligrams_is_withheld(tmp_path, hours):
    smoke, clean = (np.random.default_rng(0).integers(*span, 96) for span in ((110, 400), (100, 3000)))
    three_figures = np.where(clean < 1000, clean / 1000, (clean / 1000).round(2))
    changed = np.where(np.arange(96) < 96 - hours, smoke, smoke / 1000)
    with pytest.warns(UserWarning, match="Monitor A reads too low"):
        result = read_monitors(write_log(tmp_path, A=changed, B=clean / 1000, C=three_figures))
    assert result["pm25"].count("time").to_series().to_dict() == {"A": 96 - hours, "B": 96, "C": 96}


def test_one_monitor_in_milligrams_is_withheld_and_micrograms_are_not_scaled(write_csv):
    with pytest.warns(UserWarning, match="Monitor C reads too low"):
        result = read_monitors(write_csv("time,site,pm25", "{s}Z,A,{v}\n{s}Z,B,{v}\n{s}Z,C,{mg}"))
    assert result["pm25"].count("time").to_series().to_dict() == {"A": 6, "B": 6, "C": 0}
    with pytest.raises(InputError, match="impossibly high"):
        read_monitors(write_csv("Alias,Date/Time/GMT,ConcHR", "Ridge,{e},{v}"))


def test_flag_column_and_valid_codes_from_keys(assert_hours, write_csv):
    path = write_csv("time,site,pm25,code", "{s}Z,A,{v},{i}")
    assert_hours(path, [12, 18, NAN, NAN, NAN, 22], columns={"flag": "code"}, valid=[0, 1, "5"])
    assert_hours(write_csv("time,site,pm25,flag", "{s}Z,A,{v},{i}"), columns={"flag": ""})


def test_single_station_is_identified_by_file_name(write_csv, tmp_path):
    sites = tmp_path / "sites.csv"
    sites.write_text("site,lat,lon\nOmak,48,-119\nOmak East,48.1,-119\nTwisp,48.3,-120\n")
    result = assert_read_monitors_equal(write_csv("time,pm25", "{s}Z,{v}", name="omak_east_2021.csv"), sites=sites)
    assert (result["site"].item(), result["latitude"].item()) == ("Omak East", 48.1)
    with pytest.raises(InputError, match="contains no unique id"):
        read_monitors(write_csv("time,pm25", "{s}Z,{v}"), sites=sites)
    with pytest.raises(InputError, match="several monitors"):
        read_monitors(write_csv("time,box,pm25", "{s}Z,A,{v}\n{s}Z,B,1"))


def test_inspect_prints_assumptions_and_a_valid_feed(assert_hours, write_csv):
    text = CliRunner().invoke(app, ["inspect", str(get_export(1))]).stdout
    assert all(words in text for words in ("AIRSIS E-BAM", "mg/m3", "in UTC", "the hour's end", '"Alarm"'))
    (table,) = tomllib.loads(text[text.index("[[monitors]]") :])["monitors"]
    assert MonitorSettings(**table).format == "airsis"

    path = write_csv("time,site,lat,lon,Level", "{s},A,47,-120,{v}", hours=-8)
    command = ["inspect", str(path), "--json", "--set", "columns.pm25=Level"]
    assert 'timezone = ""  # required' in json.loads(CliRunner().invoke(app, command).stdout)["config"]
    result = json.loads(CliRunner().invoke(app, [*command, "--set", "timezone=Etc/GMT+8"]).stdout)
    assert result["first_hour_start"] == "2021-08-14T05:00:00Z"
    assert_hours(**tomllib.loads(result["config"])["monitors"][0])


def test_airfire_marks_sensors_and_pads_with_blanks(tmp_path):
    (tmp_path / "a_meta.csv").write_text(
        "deviceDeploymentID,deviceType,latitude,longitude\nm,Monitor,47,-120\ns,Sensor,48,-120\n"
    )
    (tmp_path / "a_data.csv").write_text("datetime,m,s\n2021-08-14T05:00:00Z,1,NA\n2021-08-14T06:00:00Z,NA,4\n")
    assert read_monitors(tmp_path / "a_meta.csv")["class"].to_series().to_dict() == {"m": "reference", "s": "sensor"}
    file, _ = resolve_monitor_file(tmp_path / "a_data.csv", {})
    assert pd.concat(read_file(file))["site"].tolist() == ["m", "m", "s"]


@pytest.mark.parametrize("keys", [{}, {"columns": {"pm25": "pm2_5_cf_1"}}])
def test_purpleair_swapped_labels_get_the_atm_correction(keys):
    result = inspect_file(get_export(37), **keys)
    assert (result["values"], result["first_hour_start"]) == (3, "2021-08-14T05:00:00Z")
    assert result["mean"] == pytest.approx(97.484, abs=1e-3)


def test_purpleair_key_selects_the_output_or_one_channel(write_csv):
    path = write_csv("time_stamp,humidity,pm2.5_atm_a,pm2.5_atm_b,pm2.5_cf_1_a,pm2.5_cf_1_b", "{s}Z,50,98,102,147,153")
    for column, expected in [("pm2.5_atm_a", 0.786 * 98), ("pm2.5_cf_1_b", 0.524 * 153)]:
        assert inspect_file(path, columns={"pm25": column})["mean"] == pytest.approx(expected + 1.44)


@pytest.mark.parametrize("cut", [None, 9, 25, 105])
def test_truncated_line_of_a_logger_is_skipped_with_a_warning(tmp_path, cut):
    lines = get_export(52).read_text().splitlines(keepends=True)
    if cut:  # repair the file's truncated line, then truncate another: in its time, in its id, or with a line break
        lines = [line[line.rindex("2021/") :] if "2021/" in line else line for line in lines]
        lines[41] = lines[41][:cut] + "\n" * (cut > 100)
    (tmp_path / "sd.csv").write_text("".join(lines))
    with pytest.warns(UserWarning, match="1 malformed rows were left out, from line 42"):
        result = read_monitors(tmp_path / "sd.csv")["pm25"]
    assert (result.count().item(), result.mean().item()) == (3, pytest.approx(97.5, abs=0.1))


def test_nul_bytes_in_a_logger_file_cost_only_their_line(write_csv):
    path = write_csv("Time,Qtot(m3),Conc(ug/m3)", "{e},0.834,{v}")
    path.write_text(path.read_text().replace(",25\n", ",2\0\0\0\0\n"))
    with pytest.warns(UserWarning, match="1 malformed rows were left out, from line 4"):
        assert_read_monitors_equal(path, [12, 18, NAN, 41, 37, 22], timezone="UTC")


def test_spellings_of_an_id_are_merged_only_at_one_position(write_csv):
    path = write_csv("time,site,lat,lon,pm25", "{s}Z,Ridge,47,-120,{v}\n{s}Z,ridge,48,-120,{i}")
    path.write_text(path.read_text().replace("Ridge", "RIDGE", 1).replace("Ridge", "Ridge.", 1))
    pm25 = read_monitors(path)["pm25"].to_pandas()
    assert pm25.to_dict("list") == {"Ridge": VALUES, "ridge": [0, 1, 2, 3, 4, 5]}


@pytest.mark.parametrize("name", ["43-eea-metadata-new.csv", "43-eea-metadata-old.tsv"])
def test_eea_station_lists(name):
    result = assert_read_monitors_equal(EXPORTS / "43-eea-readings.csv", sites=EXPORTS / name)
    assert (result["latitude"].item(), result["longitude"].item()) == (47.4, 14.3)


@pytest.mark.parametrize(
    ("site", "station_list"),
    [
        ("060990001", "Monitor code,lat,lon\n60990001,47.4,-120.3\n7,1,1\n7,2,2\n"),
        ("06-099-0001", "State Code,County Code,Site Number,Latitude,Longitude\n6,99,1,47.4,-120.3\n"),
        ("840060990001", "060990001|PM2.5|0001|Ridge|Active|X|Agency|R9|47.4|-120.3|0|-8|US\n"),
        ("RIDGE", "id,name,GPS Lat,GPS Long\n1,Ridge,47.4,-120.3\n"),
    ],
)
def test_station_list_is_matched_by_normalized_id(write_csv, tmp_path, site, station_list):
    (tmp_path / "sites.txt").write_text(station_list)
    result = assert_read_monitors_equal(
        write_csv("time,site,pm25", "{s}Z," + site + ",{v}"), sites=tmp_path / "sites.txt"
    )
    assert (result["site"].item(), result["latitude"].item()) == (site, 47.4)


@pytest.mark.parametrize(("heading", "first"), [("H{:02}", 1), ("{}:00", 0), ("Hour {}", 1)])
def test_column_for_each_hour_in_an_unknown_layout(assert_hours, tmp_path, heading, first):
    headings = ",".join(heading.format(hour) for hour in range(first, first + 24))
    values = ",".join(map(str, [9999] * 5 + VALUES + [-999] * 13))
    (tmp_path / "a.csv").write_text(f"Station ID,Date,{headings},Max\nA,2021-08-14,{values},41\n")
    assert_hours(tmp_path / "a.csv", timezone="UTC")


def test_campbell_maximum_is_rejected_by_its_processing_row(tmp_path):
    (tmp_path / "a.dat").write_text(get_export(45).read_text().replace("PM25_Avg", "PM25").replace('"Avg"', '"Max"'))
    with pytest.raises(InputError, match='is marked "Max"'):
        read_monitors(tmp_path / "a.dat", **PST)


def test_feed_name_may_have_accents(tmp_path):
    assert load_settings(get_export(54)).monitors[0].name == "Cañón monitors"
    (tmp_path / "a.toml").write_text(get_export(54).read_text("utf-8").replace("Cañón", "="))
    with pytest.raises(InputError, match="start with a letter or a digit"):
        load_settings(tmp_path / "a.toml")
