"""Migration of a feed's history after its name, location, timezone or stamp has changed."""

import numpy as np
import pandas as pd
import pytest

from smokecal.configs.errors import InputError
from smokecal.ingest.common.files import compute_hash
from smokecal.ingest.store import MonitorStore

START = pd.Timestamp("2015-08-20")
HOUR = pd.Timedelta(hours=1)
PM25 = 5.0 + np.random.default_rng(0).permutation(48)
PACIFIC = "America/Los_Angeles"

pytestmark = pytest.mark.slow


@pytest.fixture
def write_export(tmp_path):
    def write_export(name, hours, site="omak,48.4,-119.5", offset_hours=0, suffix="", pm25=PM25):
        lines = [
            f"{START + (hour + offset_hours) * HOUR:%Y-%m-%d %H:%M}{suffix},{site},{pm25[hour]}\n" for hour in hours
        ]
        (tmp_path / name).write_text("time,site,latitude,longitude,pm25\n" + "".join(lines))

    return write_export


@pytest.fixture
def refresh_store(tmp_path, make_settings):
    def refresh_store(*feeds):
        store = MonitorStore(make_settings(*feeds), tmp_path / "out")
        store.refresh(START, START + 48 * HOUR)
        return store

    return refresh_store


@pytest.fixture
def load_pm25(refresh_store):
    def load_pm25(*feeds):
        return refresh_store(*feeds).load_observations(START + 48 * HOUR, START).pm25

    return load_pm25


# The old file ends at hour 24. With a `first_new_hour` of 12 the files overlap, so their values can be compared.
@pytest.mark.parametrize(
    ("old", "new", "first_new_hour"),
    [
        ({"path": "a.csv"}, {"path": "a.csv", "name": "State"}, 24),
        ({"path": "a.csv", "name": "State"}, {"path": "b.csv", "name": "State"}, 12),
        ({"path": "a.csv", "name": "State"}, {"path": "b.csv", "name": "County"}, 12),
        ({"path": "a.csv"}, {"path": "b.csv"}, 24),
    ],
)
def test_renamed_feed_keeps_its_history_in_both_directions(
    write_export, refresh_store, load_pm25, old, new, first_new_hour
):
    write_export(old["path"], range(24))
    refresh_store(old)
    write_export(new["path"], range(first_new_hour, 40))
    np.testing.assert_array_equal(load_pm25(new)["omak"][:40], PM25[:40])
    write_export(old["path"], range(40, 48))
    np.testing.assert_array_equal(load_pm25(old)["omak"], PM25)


@pytest.mark.parametrize(
    ("export_options", "keys", "first_new_hour"),
    [
        ({"offset_hours": -7}, {"timezone": PACIFIC}, 12),
        ({"offset_hours": -7}, {"timezone": PACIFIC}, 24),
        ({"suffix": "Z"}, {"timezone": PACIFIC}, 12),
        ({"suffix": "Z"}, {"timezone": PACIFIC}, 24),
        ({"offset_hours": 1}, {"stamp": "end"}, 12),
        ({"offset_hours": -6}, {"timezone": PACIFIC, "stamp": "end", "name": "State"}, 24),
    ],
)
def test_corrected_timezone_or_stamp_shifts_stored_hours(
    write_export, refresh_store, load_pm25, export_options, keys, first_new_hour
):
    write_export("a.csv", range(24), **export_options)
    refresh_store({"path": "a.csv"})
    write_export("a.csv", range(first_new_hour, 48), **export_options)
    np.testing.assert_array_equal(load_pm25({"path": "a.csv", **keys})["omak"], PM25)


@pytest.mark.parametrize("other", [{"site": "twisp,48.4,-120.1"}, {"site": "omak,47,-122"}, {"pm25": PM25 / 2}])
def test_unrelated_feed_does_not_inherit_an_unused_history(write_export, refresh_store, load_pm25, other):
    write_export("a.csv", range(24))
    refresh_store({"path": "a.csv"})
    write_export("b.csv", range(12, 48), **other)
    assert load_pm25({"path": "b.csv"}).count().tolist() == [36]
    write_export("a.csv", range(24, 48))
    np.testing.assert_array_equal(load_pm25({"path": "a.csv"})["omak"], PM25)


def test_feeds_that_swap_names_keep_their_histories(write_export, load_pm25):
    for hours, names in ((range(24), "AB"), (range(24, 48), "BA")):
        write_export("a.csv", hours)
        write_export("b.csv", hours, site="twisp,48.4,-120.1", pm25=PM25 / 2)
        pm25 = load_pm25({"path": "a.csv", "name": names[0]}, {"path": "b.csv", "name": names[1]})
    np.testing.assert_array_equal(pm25.T, [PM25, PM25 / 2])


def test_history_survives_unreadable_and_missing_files(write_export, refresh_store, load_pm25, tmp_path):
    write_export("a.csv", range(48))
    refresh_store({"path": "a.csv"})
    (tmp_path / "a.csv").write_text("<html>")
    with pytest.raises(InputError, match="web page"):
        refresh_store({"path": "a.csv", "name": "State"})
    (tmp_path / "a.csv").unlink()
    np.testing.assert_array_equal(load_pm25({"path": "a.csv", "name": "State"})["omak"], PM25)


def test_unnamed_url_feed_keeps_its_version_2_directory_and_stores_no_key(
    file_server, make_settings, format_readings_csv, tmp_path
):
    url = f"{file_server.url}/secret-token/a.csv"
    file_server.files["/secret-token/a.csv"] = format_readings_csv({("omak", 48.4, -119.5): [1]})
    MonitorStore(make_settings({"path": url}), tmp_path).refresh(START, START + HOUR)
    (record_path,) = tmp_path.glob("store/monitors/*/feed.zip")
    options = make_settings({"path": url}).monitors[0].options
    assert record_path.parent.name == compute_hash(url, compute_hash(url), "UTC", options.stamp, options.units)
    assert b"secret-token" not in record_path.read_bytes()
