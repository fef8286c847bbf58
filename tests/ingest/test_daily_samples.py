"""Feeds with `period = "24h"` go through the same keys, flags and ids as hourly ones."""

from pathlib import Path

import pandas as pd
import pytest

from smokecal.configs.errors import InputError
from smokecal.configs.loading import load_settings
from smokecal.ingest.reading import inspect_file, read_samples

EXPORTS = Path(__file__).with_name("exports")
REGION = '[region]\nbbox = [-121, 47, -120, 48]\ntimezone = "America/Los_Angeles"\n'


@pytest.fixture
def read_feed(tmp_path):
    def read_feed(source, keys=""):
        """Read the export with the number `source`, or the text `source`, with the TOML `keys`."""
        text = next(EXPORTS.glob(f"{source}-*")).read_text() if isinstance(source, int) else source
        (tmp_path / "a.csv").write_text(text)
        (tmp_path / "config.toml").write_text(f'{REGION}[[monitors]]\npath = "a.csv"\nperiod = "24h"\n{keys}')
        return read_samples(load_settings(tmp_path / "config.toml"))

    return read_feed


@pytest.mark.parametrize(
    ("number", "keys", "site", "expected"),
    [
        (35, "", "Ridge", {11: 8, 17: 16}),
        (35, 'valid = ["Valid"]', "Ridge", {11: 8, 17: 16}),
        (35, 'valid = ["Invalid"]', "Ridge", {14: 240}),
        (35, 'columns = { flag = "" }', "Ridge", {11: 8, 14: 240, 17: 16}),
        (36, "", "530070099", {13: 8, 14: 120, 15: 16}),
        (36, 'columns = { site = "Site Num" }', "0099", {13: 8, 14: 120, 15: 16}),
        (47, "", "539990001", {13: 8, 14: 120, 15: 16}),
    ],
)
def test_export_gives_the_expected_days(read_feed, number, keys, site, expected):
    samples = read_feed(number, keys)
    assert set(samples["site"]) == {site}
    assert dict(zip(samples["date"], samples["pm25"], strict=True)) == {
        pd.Timestamp(2021, 8, day): value for day, value in expected.items()
    }


def test_inspect_reads_daily_samples():
    summary = inspect_file(EXPORTS / "47-epa-daily-download.csv", period="24h")
    assert (summary["values"], summary["mean"], summary["first_hour_start"]) == (3, 48, "2021-08-13T00:00:00")
    assert 'period = "24h"' in summary["config"]


def test_aqs_incomplete_days_are_withheld_and_samplers_weigh_equally(read_feed):
    header = "State Code,County Code,Site Num,Parameter Code,POC,Latitude,Longitude,Date Local,Observation Percent"
    rows = [(1, 13, 100, 10)] * 3 + [(3, 13, 100, 20), (3, 14, 17, 5)]
    lines = [f"53,7,99,88101,{poc},47.4,-120.3,2021-08-{day},{percent},{mean}" for poc, day, percent, mean in rows]
    assert read_feed("\n".join([f"{header},Arithmetic Mean", *lines, ""]))["pm25"].tolist() == [15]


def test_station_list_units_duration_and_statistic_apply(read_feed):
    text = "date,site,duration,PM2.5 (daily max),PM2.5 (mg/m3)\n"
    text += "2021-08-13,Ridge,24 HOUR,0.5,0.012\n2021-08-13,Ridge,1 HOUR,0.5,0.3\n"
    samples = read_feed(text, f"sites = '{EXPORTS / 'sites.csv'}'")
    assert samples[["latitude", "pm25"]].to_numpy().tolist() == [[47.4, 12]]


@pytest.mark.parametrize("key", ['timezone = "UTC"', 'stamp = "end"', 'delay = "2h"', 'class = "sensor"'])
def test_hourly_keys_are_rejected(read_feed, key):
    with pytest.raises(InputError, match=f'period = "24h".*{key.split()[0]}'):
        read_feed(35, key)


def test_hourly_rows_are_not_averaged_as_samples(read_feed):
    rows = "".join(f"2021-08-13,{hour},A,47.4,-120.3,{hour + 5}\n" for hour in range(6))
    with pytest.raises(InputError, match="6 values a day"):
        read_feed(f"date,hour,site,lat,lon,pm25\n{rows}")
