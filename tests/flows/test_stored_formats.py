"""Data that cannot be rebuilt, as each format version wrote them. Add a directory for a new version; never edit one."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from smokecal.configs.loading import load_settings
from smokecal.flows.cycle import run_cycle
from smokecal.ingest.store import MonitorStore

STORED = Path(__file__).parent / "stored"
NOW = pd.Timestamp("2024-08-01 03:00")


@pytest.mark.parametrize("stored", sorted(STORED.glob("version-?")), ids=lambda path: path.name)
@pytest.mark.slow
def test_stored_readings_and_record_open_after_the_feed_drops_them(stored, tmp_path):
    directory = shutil.copytree(stored, tmp_path / "case")
    (directory / "monitors.csv").write_text("time,site,latitude,longitude,pm25\n2024-08-01 03:00,A,47.1,-120.1,60\n")
    settings = load_settings(directory / "config.toml")
    output_directory = directory / "output"
    manifest = run_cycle(settings, output_directory, NOW, maps=False)

    readings = MonitorStore(settings, output_directory).load_observations(NOW, NOW - pd.Timedelta(hours=3)).pm25
    np.testing.assert_array_equal(readings[["A", "B"]], [[12.5, 8], [40, 9.5], [60, np.nan]])
    (skill,) = manifest.model_dump()["skill"]
    assert (skill["count"], skill["persistence"]) == (1, pytest.approx(np.log(61 / 41) ** 2, rel=1e-5))
    assert pd.read_parquet(output_directory / "record")["issue_time"].nunique() == 2


@pytest.mark.parametrize("first_hour_still_offered", [0, 6, 12])
@pytest.mark.slow
def test_version_1_readings_are_converted_to_the_stated_timezone_and_units(tmp_path, first_hour_still_offered):
    """A logger on Pacific time, and an E-BAM in mg/m3. Twelve hours of each are stored."""
    directory = shutil.copytree(STORED / "version-1-misread", tmp_path / "case")
    hours = np.arange(15)
    starts = pd.date_range("2024-07-31 19:00", periods=15, freq="h")
    header = "time,site,latitude,longitude,pm25\n"
    logger = [f"{starts[index] - pd.Timedelta(hours=7)},L,47.1,-120.1,{11 + 3 * index}\n" for index in hours]
    ebam = [f"{starts[index]}Z,E,47.2,-119.9,{(21 + 2 * index) / 1000}\n" for index in hours]
    for name, lines in (("logger.csv", logger), ("ebam.csv", ebam)):
        (directory / name).write_text(header + "".join(lines[first_hour_still_offered:]))
    config = directory / "config.toml"
    corrected_keys = 'path = "logger.csv"\nname = "Logger"\ntimezone = "America/Los_Angeles"'
    config.write_text(config.read_text().replace('path = "logger.csv"', corrected_keys) + 'units = "mg/m3"\n')
    settings = load_settings(config)
    output_directory = directory / "output"
    issue_time = starts[-1] + pd.Timedelta(hours=1)
    published = (output_directory / "2024080107" / "sites.csv").read_bytes()
    run_cycle(settings, output_directory, issue_time, maps=False)

    store = MonitorStore(settings, output_directory)
    observations = store.load_observations(issue_time, issue_time - pd.Timedelta(days=2))
    readings = observations.pm25.dropna(how="all")
    np.testing.assert_allclose(readings[["L", "E"]].T, [11 + 3 * hours, 21 + 2 * hours])
    assert (output_directory / "2024080107" / "sites.csv").read_bytes() == published
