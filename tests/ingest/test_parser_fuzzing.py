"""For any bytes, a reader returns a valid result or raises InputError."""

import contextlib
import gzip
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from smokecal.configs.errors import InputError
from smokecal.configs.feeds import TableOptions
from smokecal.configs.loading import load_settings
from smokecal.configs.presets import write_preset
from smokecal.configs.settings import RegionSettings
from smokecal.configs.timestamps import parse_time_argument
from smokecal.ingest import read_forecast
from smokecal.ingest.monitors import read_file
from smokecal.ingest.monitors.layouts import MonitorFile
from smokecal.ingest.reading import inspect_file
from smokecal.ingest.store.history import encode_readings
from smokecal.ingest.tables import parse_numbers, parse_times

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")]
fuzz = settings(phases=[Phase.generate], max_examples=int(os.environ.get("FUZZ_EXAMPLES", "15")))
REGION = RegionSettings(bbox=(-125, 45, -116, 49), timezone="UTC")
TOKENS = [b",", b";", b"|", b'"', b"\n", b"\r", b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"-", b"9999", b"e99", b"NA"]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 10**6),
        st.sampled_from([None, None, 0, 1, 8, 10**6]),
        st.sampled_from(TOKENS) | st.binary(max_size=2),
    ),
    min_size=1,
    max_size=3,
)
MONITORS = {
    "csv": "date,time (UTC),site,lat,lon,pm25\n8/23/2015,13:00,a,48,-120,1.5\n8/23/2015,14:00,a,48,-120,2\n",
    "airfire": "datetime,a_1,b_2\n2015-08-20T00:00:00Z,1,2\n2015-08-20T01:00:00Z,NA,3\n",
    "airnow-hourly": "04/17/24|12:00|530470013|Omak|-8|PM2.5|UG/M3|3.5|Tribe\n" * 3,
    "airnow-obs": "AQSID,SiteName,Latitude,Longitude,ValidDate,ValidTime,PM25,PM25_Unit\n"
    + '"530470013","Omak","48","-120","04/17/2024","12:00","3.5","UG/M3"\n' * 3,
    "aqs": "State Code,County Code,Site Num,Parameter Code,POC,Latitude,Longitude,Date GMT,Time GMT,Sample Measurement,"
    "Units of Measure,County Name\n" + "53,7,11,88101,1,47,-120,2015-01-01,08:00,3,ug/m3,Chelan\n" * 3,
}
EXPORTS = sorted(Path(__file__).with_name("exports").glob("[0-9]*"))
SITES = {
    "airfire": "deviceDeploymentID,locationName,latitude,longitude\na_1,A,48,-120\nb_2,B,47,-121\n",
    "airnow-hourly": "530470013|PM2.5|0013|Omak|Active|X|Tribe|R10|48|-119.5|0|-8|US||||||||||\n",
}


def apply_edits(content, edits):
    for index, removed, inserted in edits:
        index %= len(content) + 1
        content = content[:index] + inserted + content[index + (len(inserted) if removed is None else removed) :]
    return content


@pytest.fixture(scope="module")
def fuzz_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def grid_contents(fuzz_directory, write_bluesky, encode_cdump):
    grams = np.arange(12.0).reshape(2, 1, 2, 3) / 1e6
    bluesky = write_bluesky(fuzz_directory / "a.nc", values=grams)
    read_forecast(bluesky).drop_attrs().assign_attrs(units="ug/m3").to_netcdf(
        fuzz_directory / "b.nc", format="NETCDF3_CLASSIC"
    )
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("cdump"), encode_cdump(grams, 1))
    return {
        "packed": encode_cdump(grams, 1),
        "unpacked": encode_cdump(grams, 0),
        "bluesky": bluesky.read_bytes(),
        "cf": (fuzz_directory / "b.nc").read_bytes(),
        "gzip": gzip.compress(encode_cdump(grams, 1), mtime=0),
        "zip": zipped.getvalue(),
    }


@pytest.mark.parametrize("format_name", ["packed", "unpacked", "bluesky", "cf", "gzip", "zip"])
@fuzz
@given(EDITS)
def test_mutated_grid_is_valid_or_raises_input_error(fuzz_directory, grid_contents, format_name, edits):
    path = fuzz_directory / "grid"
    path.unlink(missing_ok=True)
    path.write_bytes(apply_edits(grid_contents[format_name], edits))
    with contextlib.suppress(InputError):
        forecast = read_forecast(path)
        assert 0 <= forecast.min() <= forecast.max() <= 1e8
        assert all(index.is_monotonic_increasing and index.is_unique for index in forecast.indexes.values())


@pytest.mark.parametrize(
    ("format_name", "part"),
    [*((format_name, "data") for format_name in MONITORS), *((format_name, "sites") for format_name in SITES)],
)
@fuzz
@given(EDITS)
def test_mutated_monitor_file_is_valid_or_raises_input_error(fuzz_directory, format_name, part, edits):
    for name, text in (("data", MONITORS[format_name]), ("sites", SITES.get(format_name, ""))):
        (fuzz_directory / name).write_bytes(apply_edits(text.encode(), edits if name == part else []))
    with contextlib.suppress(InputError):
        file = MonitorFile(
            fuzz_directory / "data",
            fuzz_directory / "sites" if format_name in SITES else None,
            TableOptions(format=format_name),
        )
        readings = encode_readings(read_file(file), file, REGION)
        assert not np.isinf(readings.rows["pm25"]).any()
        assert set(readings.rows["series"].tolist()) <= set(readings.series)
    with contextlib.suppress(InputError):
        assert inspect_file(fuzz_directory / part)["sites"] >= 0


@settings(fuzz, max_examples=4 * fuzz.max_examples)
@given(st.sampled_from(EXPORTS), EDITS)
def test_mutated_export_is_valid_or_raises_input_error(fuzz_directory, export, edits):
    (fuzz_directory / "export").write_bytes(apply_edits(export.read_bytes(), edits))
    with contextlib.suppress(InputError):
        result = inspect_file(fuzz_directory / "export", timezone="America/Denver")
        assert result["values"] == 0 or np.isfinite(result["mean"])


@fuzz
@given(st.lists(st.text("0123456789-+:/.,eTZ AMPUCaug", min_size=1, max_size=20), max_size=3))
def test_random_cells_are_valid_or_raise_input_error(cells):
    table = pd.DataFrame({"x": cells}, dtype=str)
    with contextlib.suppress(InputError):
        assert not np.isinf(parse_numbers(table, "x")).any()
    with contextlib.suppress(InputError):
        assert not parse_times(table, "x", "America/Denver").hasnans
    with contextlib.suppress(InputError):
        assert all(parse_time_argument(cell).tz is None for cell in cells)


@fuzz
@given(EDITS)
def test_mutated_configuration_is_valid_or_raises_input_error(fuzz_directory, edits):
    (fuzz_directory / "config.toml").unlink(missing_ok=True)
    path = write_preset("pnw-live", fuzz_directory)
    keys = b"\n".join(line.partition(b"#")[0].strip() for line in path.read_bytes().splitlines())
    path.write_bytes(apply_edits(keys, edits))
    with contextlib.suppress(InputError):
        assert load_settings(path).monitors
