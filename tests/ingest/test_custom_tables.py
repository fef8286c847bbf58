"""Tables in no known layout give the right hours and values, or an error that names the key to set."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from smokecal.configs.errors import InputError
from smokecal.ingest import read_monitors

VALUES = [12, 18, 25, 41, 37, 22]
ENDS = pd.date_range("2021-08-14 06:00", periods=6, freq="h")
HOUR = pd.Timedelta(hours=1)


@pytest.fixture
def write_rows(tmp_path):
    def write_rows(header, row, flags=("", "")):
        """`row` is filled with each hour's start `s` and end `e` in UTC; the third hour gets the second of `flags`."""
        rows = (
            row.format(s=end - HOUR, e=end, pst=end - 9 * HOUR, pdt=end - 8 * HOUR, v=value, flag=flags[value == 25])
            for end, value in zip(ENDS, VALUES, strict=True)
        )
        (tmp_path / "a.csv").write_text("\n".join([header, *rows, ""]))
        return tmp_path / "a.csv"

    return write_rows


@pytest.fixture
def read_rows(write_rows, parse_hours):
    def read_rows(header, row, flags=("", ""), **keys):
        return parse_hours(write_rows(header, row, flags), **keys).reindex(ENDS - HOUR).tolist()

    return read_rows


@pytest.mark.parametrize(
    ("heading", "other"),
    [
        ("Parameter", "PM10"),
        ("Pollutant Name", "Black Carbon PM2.5 at 880 nm"),
        ("Measurement", "Volatile PM2.5"),
        ("Channel", "PM2.5 Flow"),
    ],
)
def test_rows_of_other_quantities_are_dropped(read_rows, heading, other):
    assert read_rows(f"time,site,{heading},value", "{s}Z,A,PM2.5,{v}\n{s}Z,A," + other + ",99") == VALUES


def test_unknown_column_that_distinguishes_repeated_rows_raises(read_rows, write_rows):
    table = "time,site,pm25,Kind", "{s}Z,A,{v},1h\n{s}Z,A,2,24h"
    with pytest.raises(InputError, match='differ in "Kind"'):
        read_rows(*table)
    assert read_rows(*table, columns={"duration": "Kind"}) == VALUES
    collocated = read_monitors(write_rows(*table), columns={"instrument": "Kind"})
    np.testing.assert_array_equal(collocated["pm25"][:, 0], [(value + 2) / 2 for value in VALUES])


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("time,site,Analyte,Value", "{s}Z,A,Ozone,{v}", "is not PM2.5"),
        ("time,site,value,Reporting Units", "{s}Z,A,{v},PPB", "not a mass concentration"),
        ("PM2.5 NowCast report\ntime,site,value", "{s}Z,A,{v}", "its title contains"),
        ("Running average\ntime,site,pm25,Temp max", "{s}Z,A,{v},30", "its title contains"),
        ("Type: AVG 24 Hr\ntime,site,pm25", "{s}Z,A,{v}", "its title contains"),
        ("Hourly maximum\ntime,site,pm25", "{s}Z,A,{v}", "its title contains"),
        ("Ozone report\ntime,site,value", "{s}Z,A,{v}", "its title contains"),
        ("time,site,PM2.5 (max)", "{s}Z,A,{v}", "not a raw hourly mean"),
        ("time,site,PM2.5 (8-hr avg)", "{s}Z,A,{v}", "not a raw hourly mean"),
        ("time,site,PM2.5 (moving average)", "{s}Z,A,{v}", "not a raw hourly mean"),
        ("time,site,pm25,Statistic", "{s}Z,A,{v},Maximum", "not a mean"),
        ("time,site,pm25,Frequency", "{s}Z,A,{v},24h rolling average derived from 1h average", "not a mean"),
        ("time,site,pm25,duration", "{s}Z,A,{v},5 min", "other samples are absent"),
        ("time,site,pm25_1h_raw,pm25_1h_calibrated", "{s}Z,A,{v},{v}", "may both contain PM2.5"),
        ("time,site,pm25,flag", "{s}Z,A,{v},7", "may flag the reading"),
        ("time,site,pm25,QC_Code", "{s}Z,A,{v},{flag}", "may flag the reading"),
        ("time,site,pm25,Null Code", "{s}Z,A,{v},{flag}", "may flag the reading"),
    ],
)
def test_possibly_invalid_or_non_hourly_values_raise(read_rows, header, row, message):
    with pytest.raises(InputError, match=message):
        read_rows(header, row, flags=("0", "9"))


@pytest.mark.parametrize("heading", ["PM2.5 Flag", "Data Status", "Validation", "QA/QC Flag"])
def test_only_flags_of_pm25_withhold(read_rows, heading):
    header = f"time,site,PM2.5 (ug/m3),qc,{heading},O3 Flag"
    result = read_rows(header, "{s}Z,A,{v},OK,{flag},Invalid", flags=("Valid", "Invalid"))
    np.testing.assert_equal(result, [12, 18, np.nan, 41, 37, 22])


@pytest.mark.parametrize("heading", ["period_end_utc", "Date Time (hour ending)", "EndDate"])
def test_heading_or_title_sets_the_stamp(read_rows, heading):
    assert read_rows(f"{heading},site,pm25", "{e}Z,A,{v}", columns={"time": heading}) == VALUES
    assert read_rows("Hourly means - time ending\ntime,site,pm25", "{e}Z,A,{v}") == VALUES


def test_timezone_key_must_agree_with_the_heading(read_rows):
    assert read_rows("Time (PST),site,pm25", "{pst},A,{v}", timezone="America/Los_Angeles") == VALUES
    assert read_rows("Time (PDT),site,pm25", "{pdt},A,{v}", timezone="America/Los_Angeles") == VALUES
    with pytest.raises(InputError, match="is in UTC-07:00, not Etc/GMT"):
        read_rows("Time (PDT),site,pm25", "{pdt},A,{v}", timezone="Etc/GMT+8")


@pytest.mark.parametrize(
    ("other", "hourly"),
    [
        ("pm2_5", "pm2_5_1_hr"),
        ("PM2.5", "PM2.5 hourly average (ug/m3)"),
        ("PM2.5 (max)", "PM2.5 (avg)"),
        ("PM25_Max", "PM25_Avg"),
        ("PM25_24", "PM25"),
        ("PM2.5 (running mean)", "PM2.5 (BAM)"),
        ("pm25_lag_1h", "pm25"),
    ],
)
def test_hourly_mean_is_preferred_to_other_statistics(read_rows, other, hourly):
    assert read_rows(f"time,site,{other},{hourly}", "{s}Z,A,99,{v}") == VALUES


@pytest.mark.parametrize(
    ("heading", "hourly", "other"),
    [("Interval", "1h", "24h"), ("Statistic", "mean", "max"), ("Averaging Period", "1HR_AV", "24HR_RAV")],
)
def test_rows_of_other_statistics_are_dropped(read_rows, heading, hourly, other):
    assert read_rows(f"time,site,pm25,{heading}", "{s}Z,A,{v}," + hourly + "\n{s}Z,A,99," + other) == VALUES


@pytest.mark.parametrize(
    ("heading", "valid", "invalid"),
    [
        ("status", "In service", "Out of service"),
        ("status", "No fault", "Fault"),
        ("invalid", "false", "true"),
        ("flag", "Valid.", "AN"),
        ("Qualifier", "IT - Wildfire-U. S.", "AN - Machine Malfunction"),
        ("flagged", "0", "1"),
        ("flagged", "no", "yes"),
        ("flag_pm25", "False", "True"),
        ("Fault", "N", "Y"),
        ("qc_pass", "true", "false"),
    ],
)
def test_flag_withholds_whether_or_not_it_varies(read_rows, write_rows, heading, valid, invalid):
    table = f"time,site,pm25,{heading}", "{s}Z,A,{v},{flag}"
    assert read_rows(*table, flags=(valid, valid)) == VALUES
    np.testing.assert_equal(read_rows(*table, flags=(valid, invalid)), [12, 18, np.nan, 41, 37, 22])
    with pytest.warns(UserWarning, match="Every reading is withheld"):
        assert read_monitors(write_rows(*table, flags=(invalid, invalid)))["pm25"].count() == 0


def test_valid_key_applies_to_the_column_with_its_codes(read_rows):
    result = read_rows("time,site,pm25,status,flag,error", "{s}Z,A,{v},OK,{flag},0.5", flags=("7", "8"), valid=[7])
    np.testing.assert_equal(result, [12, 18, np.nan, 41, 37, 22])


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "PDT", "UTC-7", "-07:00"])
def test_timezone_column_is_used_and_must_agree_with_the_key(read_rows, zone):
    table = "time,site,pm25,Time Zone", "{pdt},A,{v}," + zone
    assert read_rows(*table) == read_rows(*table, timezone="America/Los_Angeles") == VALUES
    with pytest.raises(InputError, match=f'line 2.*is in {zone} according to the column "Time Zone"'):
        read_rows(*table, timezone="UTC")
    assert read_rows(*table, timezone="Etc/GMT+7", columns={"timezone": ""}) == VALUES
    assert read_rows("time,site,pm25,timezone", "{s}Z,A,{v}," + zone) == VALUES


def test_title_gives_the_zone_or_standard_time(read_rows):
    assert read_rows("All times are in PST\ntime,site,pm25", "{pst},A,{v}") == VALUES
    assert read_rows("Local standard time\ntime,site,pm25", "{pst},A,{v}", timezone="America/Los_Angeles") == VALUES
    with pytest.raises(InputError, match="according to the title"):
        read_rows("Time zone: UTC\ntime,site,pm25", "{s},A,{v}", timezone="Etc/GMT+8")


@pytest.mark.parametrize("stamp", ["start", "end"])
def test_sub_hourly_samples_are_averaged_without_invalid_ones(stamp):
    rng = np.random.default_rng(0)
    values = rng.uniform(5, 50, (3, 12))
    times = pd.date_range("2021-08-14 05:00", periods=37, freq="5min", tz="UTC")
    table = pd.DataFrame({"time": times[1:] if stamp == "end" else times[:-1], "sn": "MOD-1", "pm25": values.ravel()})
    table = table.assign(lat=47.4 + rng.normal(0, 1e-4, 36), lon=-120.3, flag="ok")
    table.loc[0, "pm25"] = -999
    table.loc[[12, 24, 25, 26, 27], "flag"] = "invalid"
    result = read_monitors(table.sample(frac=1, random_state=0), stamp=stamp)
    assert (result["site"].item(), result["time"][0]) == ("MOD-1", ENDS[0])
    np.testing.assert_allclose(result["pm25"][:, 0], [*values[:2, 1:].mean(axis=1), np.nan])


def test_sub_hourly_rolling_mean_is_not_averaged_again():
    table = pd.DataFrame({"time": pd.date_range("2021-08-14", periods=12, freq="15min", tz="UTC"), "pm25_1h": 5})
    with pytest.raises(InputError, match="not on the hour"):
        read_monitors(table)


@pytest.mark.slow
def test_data_frames_and_xarray_objects_match_the_file(tmp_path):
    table = pd.DataFrame(
        {"time": ENDS.tz_localize("UTC") - HOUR, "site": 7, "lat": 47.4, "lon": -120.3, "pm25": VALUES}
    )
    table = pd.concat([table, table.assign(site=8, lat=48, pm25=table["pm25"] + 1, **{"class": "sensor"})])
    table.to_csv(tmp_path / "a.csv", index=False)
    expected = read_monitors(tmp_path / "a.csv")
    assert expected["class"].to_series().to_dict() == {"7": "reference", "8": "sensor"}
    in_milligrams = (expected["pm25"] / 1000).assign_attrs(units="mg m-3").rename(site="station")
    for source in (table, table.set_index(["time", "site"]), expected, expected["pm25"], in_milligrams):
        xr.testing.assert_identical(read_monitors(source), expected)
    wide = expected["pm25"].to_pandas()
    sites = table[["site", "lat", "lon", "class"]]
    xr.testing.assert_identical(read_monitors(wide, timezone="UTC", stamp="end", sites=sites), expected)
    with pytest.raises(InputError, match=r"DataFrame.*Set timezone"):
        read_monitors(wide)
    with pytest.raises(InputError, match="no variable pm25"):
        read_monitors(expected.rename(pm25="ozone"))
