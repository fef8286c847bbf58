import gzip
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from smokecal.configs.errors import InputError
from smokecal.ingest.tables import (
    convert_numeric_columns,
    find_column,
    parse_numbers,
    parse_positions,
    parse_times,
    read_table,
    reader,
    to_text,
)
from smokecal.ingest.tables.values import convert_to_utc, parse_clock_times, parse_wall_times

CLEAN_CSV = "site,name,value\n007,Omak,1.5\nB,Twisp,\nC,Peñasco,-2\n"


@pytest.fixture
def read_content(tmp_path):
    def read_content(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv")

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.encode("cp1252"),
        CLEAN_CSV.encode("utf-16"),
        CLEAN_CSV + "Sum,,-0.5\nAvg,,-0.25\n",
        '[{"site": "007", "name": "Omak", "value": 1.5}, {"site": "B", "name": "Twisp", "value": null},'
        '{"site": "C", "name": "Pe\\u00f1asco", "value": -2}]',
        CLEAN_CSV.replace(",", "\t"),
        "sep=;\n" + CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", " , "),
        "Smoke report,,\nExported:,today,\n,,\n" + CLEAN_CSV + ",,\nTotal,,-0.5\nSource: the district\n",
        "Station: A,Period: August,Type: AVG,Base: 1 Hr,Page 1\n" + CLEAN_CSV,
        "From:,1 Aug,To:\n" + CLEAN_CSV.replace("\n", ",note\n"),
        "# a comment, with, commas\n" + CLEAN_CSV.replace("\nB", "\n\nsite,name,value\nB"),
        CLEAN_CSV.replace("\n", ",\n"),
        "\ufeff" + CLEAN_CSV.replace("\nB", "\n\ufeffsite,name,value\nB"),
        CLEAN_CSV.replace("name", "name\u200b").replace("007", "\u200b007"),
        CLEAN_CSV.replace("Twisp,", "Twisp").replace("-", "\u2212").replace("ñ", "n\u0303"),
        '"","site","name","value"\n"1","007","Omak",1.5\n"2","B","Twisp",NA\n"3","C","Peñasco",-2',
    ],
)
def test_encodings_separators_titles_and_footers_give_the_same_cells(read_content, content):
    table = read_content(content)
    assert table[["site", "name"]].to_numpy().tolist() == [["007", "Omak"], ["B", "Twisp"], ["C", "Peñasco"]]
    np.testing.assert_array_equal(parse_numbers(table, "value"), [1.5, np.nan, -2])


def test_last_row_with_only_a_name_is_not_a_footer(read_content):
    assert read_content(CLEAN_CSV + "Moses Lake,,\n")["site"].iloc[-1] == "Moses Lake"


@pytest.mark.parametrize(
    "content",
    [
        "site,time,pm25\nA,2021-08-14 05:00,1\nSUM,2021-08-14 05:00,2\nSUM,2021-08-14 06:00,\n",
        "site,latitude,longitude\nA,47,-120\nB,46,-120\nSUM,48,-121\n",
    ],
)
def test_site_named_like_a_statistic_is_not_a_footer(read_content, content):
    assert len(read_content(content)) == 3


def test_duplicate_heading_raises_only_when_used(read_content):
    table = read_content("a,b,a\n1,2,3\n")
    assert find_column(table, "b") == "b"
    for use in (lambda: find_column(table, "a"), lambda: convert_numeric_columns(table)):
        with pytest.raises(InputError, match='two columns are headed "a"'):
            use()


def test_windows_1252_is_decoded_in_a_later_block(read_content, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 64)
    assert read_content(("site,x\n" + "Omak,1\n" * 50 + "Cañon,2\n").encode("cp1252"))["site"].iloc[-1] == "Cañon"


def test_decompressed_size_is_limited(read_content, monkeypatch):
    monkeypatch.setattr(reader, "MAX_TABLE_BYTES", 2**16)
    with pytest.raises(InputError, match="contains more than"):
        read_content(gzip.compress(b"site,x\n" + b"Omak,1\n" * 2**15))


def test_chunks_keep_line_numbers_and_text(read_content, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_CELLS", 4)
    table = read_content("site,x\n007,1\n008,true\n\n009,1.50\n")
    assert table.T.to_dict("list") == {2: ["007", "1"], 3: ["008", "true"], 5: ["009", "1.50"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (b"\xd0\xcf\x11\xe0\0\0", "CSV UTF-8"),
        ("site,pm25,flow\na,12.5,16.7\nb,13.0,16.7\nc,2", "line 4: the file stops in the middle"),
        ("site,pm25\n" + "a,12.5\n" * 9 + "c,2", "line 11: the file stops in the middle"),
        ('[{"site": "a", "pm25": 2', "cut off"),
        ('[{"site": "a",\n"pm25": 2,}]', "line 2, column 10: the JSON is invalid"),
        ("site,pm25\n" + "a,12.5\n" * 20 + "b,2\0\0\0\0\n", "line 22: it contains NUL bytes"),
        ('{"Header": [{"status": "Failed"}], "Data": []}', "contains no rows"),
        (CLEAN_CSV + "D,Omak, WA,3\n", "line 5.*more cells"),
        ("a,b,c\n" + "1,2,3\n" * 300 + "1,2,3,4,5\n", "do not fit the header"),
        (CLEAN_CSV + 'D,"Omak,3\n', "close every quote"),
    ],
)
def test_malformed_file_error_names_the_cause(read_content, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        read_content(content)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "2"], [1234.5, 2]),
        (["1.234,5", "2,25"], [1234.5, 2.25]),
        (["1,234", "2.5"], [1234, 2.5]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1 234", "1e-3"], [1234, 0.001]),
        (["#N/A", "--"], [np.nan, np.nan]),
    ],
)
def test_parse_numbers_infers_the_decimal_mark(cells, expected):
    np.testing.assert_array_equal(parse_numbers(pd.DataFrame({"x": cells}), "x"), expected)


@pytest.mark.parametrize(("cell", "message"), [("1,234", "decimal comma"), ("<2", "not a number"), ("inf", "not a")])
def test_ambiguous_number_error_names_its_line(read_content, cell, message):
    with pytest.raises(InputError, match=f"line 4: '{cell}' under \"x\".*{message}"):
        parse_numbers(read_content(f'Title\nsite,x\na,2\nb,"{cell}"\n'), "x")


def test_point_is_ambiguous_only_beside_decimal_commas(read_content):
    table = read_content("lat;lon;wind;acres\n46.244;-114.159;0,25;2.495\n46.842;-114.021;1,5;950\n")
    np.testing.assert_array_equal(parse_positions(table), [[46.244, 46.842], [-114.159, -114.021]])
    with pytest.raises(InputError, match=r"line 2: '2.495' under \"acres\" could have a thousands point"):
        convert_numeric_columns(table[["wind", "acres"]])
    np.testing.assert_array_equal(
        parse_numbers(read_content("wind;acres\n0.25;2.495\n1.5;950\n"), "acres"), [2.495, 950]
    )


def test_positions_with_three_decimals_indicate_decimal_commas(read_content):
    table = read_content("lat;lon;people\n48,411;-119,527;4.800\n48,364;-120,122;950\n")
    with pytest.raises(InputError, match=r"line 2: '4.800' under \"people\" could have a thousands point"):
        parse_numbers(table, "people")


def test_label_spellings_are_merged(read_content):
    table = convert_numeric_columns(read_content("town,x\nOMAK,1\nOmak,2\nTwisp.,3\nOmak,4\n,5\nTwisp,6\nTwisp,7\n"))
    assert table["town"].fillna("?").tolist() == ["Omak", "Omak", "Twisp", "Omak", "?", "Twisp", "Twisp"]
    for tied in ("omak,1\nOmak,2", "Omak,2\nomak,1"):
        assert convert_numeric_columns(read_content(f"town,x\n{tied}\n"))["town"].tolist() == ["Omak", "Omak"]


def test_convert_numeric_columns_keeps_labels(read_content):
    table = convert_numeric_columns(read_content("kind,x\nnone,1\nsome,NA\nNA,2\n"))
    assert table["kind"].fillna("?").tolist() == ["none", "some", "?"]
    np.testing.assert_array_equal(table["x"], [1, np.nan, 2])
    with pytest.raises(InputError, match="line 12: 'oops'"):
        convert_numeric_columns(read_content("kind,x\n" + "a,1\n" * 10 + "a,oops\n"))


def test_find_column_ignores_case_spacing_and_unit():
    table = pd.DataFrame(columns=["Site ID", "PM2.5 (µg/m³)", "pm25_aqi"])
    assert [find_column(table, name) for name in ("site_id", "pm25", "pm10")] == ["Site ID", "PM2.5 (µg/m³)", None]


@pytest.mark.parametrize(
    "cell",
    [
        *("2015-08-24T00:00:00Z", "2015-08-23 17:00-07:00", "2015-08-23 24:00", "2015/8/24 0:00 UTC", "2015-08-24T00"),
        *("8/23/2015 5:00 PM PDT", "8/23/15 16:00 PST", "24.08.2015 00:00", "24/08/2015", "24-Aug-15 00:00"),
        *("Aug 24, 2015 12:00 AM", "2015082400", "42240", "42239.9999999", "42240 0:00", "1440374400"),
        *("2015-08-23 17:00 UTC-7", "1508240000"),
    ],
)
def test_parse_times_accepts_common_formats(cell):
    assert parse_times(pd.DataFrame({"t": [cell]}), "t")[0] == pd.Timestamp("2015-08-24")


@pytest.mark.parametrize("cell", ["14:00", "August", "2015-13-01", "2015-08-23 14:00 XYZT", "12", "now", None])
def test_parse_times_rejects_incomplete_timestamps(cell):
    with pytest.raises(InputError, match='under "t"'):
        parse_times(pd.DataFrame({"t": ["2015-08-23", cell]}), "t")


def test_ambiguous_date_order_raises():
    table = pd.DataFrame({"t": ["08/09/2015 01:00"]})
    with pytest.raises(InputError, match="day or the month first"):
        parse_times(table, "t")
    assert parse_times(table, "t", date_order="day-first")[0] == pd.Timestamp("2015-09-08 01:00")
    assert parse_times(pd.DataFrame({"t": ["08/09/2015", "08/13/2015"]}), "t")[0] == pd.Timestamp("2015-08-09")


def test_daylight_saving_transitions():
    table = pd.DataFrame({"t": ["2015-11-01 01:00"] * 4})
    times = convert_to_utc(table, "t", parse_wall_times(table, "t"), "America/Los_Angeles", np.array([0, 1, 0, 1]))
    assert times.hour.tolist() == [8, 8, 9, 9]
    with pytest.raises(InputError, match="never happened"):
        parse_times(pd.DataFrame({"t": ["2015-03-08 02:00"]}), "t", "America/Los_Angeles")


def test_comma_groups_thousands_beside_decimal_points(read_content):
    table = read_content('lat,people\n47.412,783\n46.5,"3,400"\n')
    assert parse_numbers(table, "people").tolist() == [783, 3400]
    table = read_content("lat;people\n47.4;783\n46.5;3,400\n")
    assert parse_numbers(table, "people", grouping=True).tolist() == [783, 3400]
    with pytest.raises(InputError, match="decimal comma or a thousands comma"):
        parse_numbers(table, "people")


def test_hour_interval_is_not_read_as_a_utc_offset():
    table = pd.DataFrame({"t": ["2015-08-23 05:00-06:00", "2015-08-23 06:00-07:00", "2015-08-23 23:00-00:00"]})
    assert parse_times(table, "t").hour.tolist() == [5, 6, 23]


@pytest.mark.parametrize(
    "cells", [[0, 1, 13], ["0", "100", "1300"], ["12:00 AM", "1 a.m.", "1:00:00 PM"], ["00:00", "1.0", "13:00:00.000"]]
)
def test_parse_clock_times(cells):
    assert (parse_clock_times(pd.Series(cells)) / pd.Timedelta(hours=1)).tolist() == [0, 1, 13]


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "id": pd.array([7, None], "Int64"),
        "time": pd.date_range("2021-11-07 08:00", periods=2, freq="h", tz="UTC").tz_convert("America/Los_Angeles"),
        "single": np.array([12.3, np.nan], "float32"),
        "decimal": [Decimal("1.234"), None],
        "text": [" 0,25 ", ""],
    }
    pd.DataFrame(columns).to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert [dtype.kind for dtype in table.dtypes] == list("fMffO")
    assert to_text(table["id"]).fillna("?").tolist() == ["7", "?"]
    assert parse_times(table, "time").hour.tolist() == [8, 9]
    assert [parse_numbers(table, name)[0] for name in ("single", "decimal", "text")] == [12.3, 1.234, 0.25]


def test_workbook_keeps_its_types_without_title_and_footer(tmp_path):
    workbook = Workbook()
    rows = [[datetime(2021, 8, 14, hour), 1.234, value] for hour, value in enumerate([1.5, "NA", "2,5"])]
    for row in [["Report"], ["time", "number", "mixed"], *rows, ["Average", 1.234, 2]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx")
    assert (table.index.tolist(), table["time"].dtype.kind, table["number"].dtype.kind) == ([3, 4, 5], "M", "f")
    np.testing.assert_array_equal(parse_numbers(table, "mixed"), [1.5, np.nan, 2.5])
