"""Storing, revising, merging and recovering the readings of monitor feeds."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from smokecal.configs.errors import InputError
from smokecal.ingest.store import MonitorStore, history, monitor_store

START = pd.Timestamp("2015-08-20")
HOUR = pd.Timedelta(hours=1)
OMAK = ("omak", 48.4, -119.52)
TWISP = ("twisp", 48.36, -120.12)
SEATTLE = ("seattle", 47.6, -122.3)
NAN = np.nan


@dataclass
class LocalFeeds:
    """Writes CSV feeds in `directory`. `store` is the one that the last call to `load` created."""

    directory: Path
    make_settings: Callable
    format_readings_csv: Callable
    store: MonitorStore | None = None

    def load(self, *feeds, hours=None, start=START, output_directory="out", options=(), **config):
        """Write one CSV for each feed, and return the observations of a new store for the hours after START."""
        for index, sites in enumerate(feeds):
            (self.directory / f"{index}.csv").write_text(self.format_readings_csv(sites, start))
        tables = [{"path": f"{index}.csv", **dict(options).get(index, {})} for index in range(len(feeds))]
        end = START + HOUR * (hours or max(len(values) for sites in feeds for values in sites.values()))
        self.store = MonitorStore(self.make_settings(*tables, **config), self.directory / output_directory)
        self.store.refresh(START, end)
        return self.store.load_observations(end, START)


@pytest.fixture
def local_feeds(tmp_path, make_settings, format_readings_csv):
    return LocalFeeds(tmp_path, make_settings, format_readings_csv)


def refresh_and_load(settings, directory, start, end):
    store = MonitorStore(settings, directory)
    store.refresh(pd.Timestamp(start), pd.Timestamp(end))
    return store.load_observations(pd.Timestamp(end), pd.Timestamp(start))


def test_hours_are_labelled_by_their_end_and_negative_values_are_kept(local_feeds):
    observations = local_feeds.load({OMAK: [1, "", -2.5]}, hours=4)
    assert list(observations.pm25.index) == [START + HOUR * step for step in (1, 2, 3, 4)]
    assert_array_equal(observations.pm25["omak"], [1, NAN, -2.5, NAN])
    assert observations.sites.loc["omak"].tolist() == [*OMAK, "reference"]


def test_issue_time_and_feed_delay_limit_the_hours(local_feeds):
    observations = local_feeds.load(
        {OMAK: [1, 2, 3, 4], SEATTLE: ["", "", "", 9]}, {TWISP: [5, 6, 7, 8]}, hours=3, options={1: {"delay": "90min"}}
    )
    assert list(observations.sites.index) == ["omak", "twisp"]
    assert_array_equal(observations.pm25.T, [[1, 2, 3], [5, NAN, NAN]])
    assert local_feeds.store.find_latest_times(START + 3 * HOUR) == {"0.csv": START + 3 * HOUR, "1.csv": START + HOUR}


def test_buffer_km_selects_sites_outside_the_bbox(local_feeds):
    sites = {("north", 50.3, -120): [1], ("too far", 50.4, -120): [1], ("corner", 50.1, -126.5): [1], ("0", 0, 0): [1]}
    assert list(local_feeds.load(sites).sites.index) == ["north"]
    assert len(local_feeds.load(sites, buffer_km=200).sites) == 3
    assert local_feeds.load(sites, buffer_km=0).sites.empty


def test_duplicate_rows_count_once_and_collocated_instruments_are_averaged(
    tmp_path, make_settings, format_readings_csv
):
    rows = [{OMAK: [2, 2]}, {OMAK: [2]}, {OMAK: [8, 999]}, {("omak-b", 48.4001, -119.52): [20, 4]}]
    (tmp_path / "monitors.csv").write_text("".join(map(format_readings_csv, rows)))
    observations = refresh_and_load(make_settings(), tmp_path, START, START + 2 * HOUR)
    assert_array_equal(observations.pm25.T, [[10, 3]])


def test_instrument_in_several_feeds_counts_once(local_feeds):
    first = {("840530470013", 48.4, -119.52): [1, "", 3]}
    observations = local_feeds.load(
        first, {("530470013_01", 48.41, -119.5): [9, 2, 9]}, {("county", 48.402, -119.52): [7, 7, 8, 4]}
    )
    assert list(observations.sites.index) == ["840530470013"]
    assert_array_equal(observations.pm25.T, [[1, 2, 3, 4]])


def test_same_id_at_different_positions_is_two_sites(local_feeds):
    observations = local_feeds.load({("1", 48.4, -119.52): [1]}, {("1", 48.42, -119.52): [2]})
    assert_array_equal(observations.pm25, [[1, 2]])
    assert observations.sites.index.is_unique


def test_moved_monitor_is_two_sites_and_corrected_position_is_one(local_feeds):
    observations = local_feeds.load(
        {("a", 48.4, -120): [1], ("a", 48.5, -120): ["", 2], ("a", 48.501, -120): ["", "", 3]}
    )
    assert observations.sites["latitude"].to_dict() == {"a": 48.501, "a@48.4000,-120.0000": 48.4}
    assert_array_equal(observations.pm25.T, [[NAN, 2, 3], [1, NAN, NAN]])


def test_rolling_file_revises_and_withdraws_but_keeps_history(local_feeds):
    local_feeds.load({OMAK: [1, 2, 3, 4], TWISP: [5, 6, 7, 8]})
    observations = local_feeds.load({OMAK: [30, "", 50], TWISP: [7, 8, 9]}, start=START + 2 * HOUR, hours=5)
    assert_array_equal(observations.pm25.T, [[1, 2, 30, NAN, 50], [5, 6, 7, 8, 9]])


def test_old_row_in_a_rolling_file_deletes_no_history(local_feeds):
    local_feeds.load({OMAK: [1, 2], TWISP: [3, 4], SEATTLE: [5, 6]})
    assert_array_equal(local_feeds.load({OMAK: [1, 2, 7]}).pm25.T, [[1, 2, 7], [5, 6, NAN], [3, 4, NAN]])


def test_monitor_absent_from_an_export_keeps_its_hours(local_feeds):
    local_feeds.load({OMAK: [1, 2], TWISP: [3, 4], SEATTLE: [5, 6]})
    assert_array_equal(
        local_feeds.load({OMAK: [1, 2, 7], SEATTLE: [5, 6, 8]}).pm25.T, [[1, 2, 7], [5, 6, 8], [3, 4, NAN]]
    )


def test_per_monitor_rolling_windows_accumulate(tmp_path, make_settings, format_readings_csv):
    for hour in range(4):
        late = format_readings_csv({OMAK: range(hour, hour + 3), TWISP: range(hour, hour + 3)}, START + hour * HOUR)
        early = format_readings_csv({SEATTLE: range(hour + 1, hour + 4)}, START + (hour + 1) * HOUR)
        (tmp_path / "monitors.csv").write_text(late + early)
        observations = refresh_and_load(make_settings(), tmp_path, START, START + 7 * HOUR)
    assert_array_equal(observations.pm25.T, [[*range(6), NAN], [NAN, *range(1, 7)], [*range(6), NAN]])


def test_monitor_is_silent_when_three_hours_overdue(local_feeds):
    feeds = {OMAK: [1, 2], TWISP: [1, 2, 3]}, {SEATTLE: [1]}
    observations = local_feeds.load(*feeds, hours=5, options={1: {"delay": "3h"}})
    assert observations.silent.to_dict() == {"omak": START + 2 * HOUR}
    assert observations.format_notes() == ["Monitor omak: silent for 3 hours, since 2015-08-20 02Z."]


def test_future_readings_stay_withheld_until_revised(local_feeds, monkeypatch):
    for elapsed_hours, values in ((1.5, [1, 2, 3, 4]), (9, [1, 2.5, 3, 44])):
        for module in (history, monitor_store):
            monkeypatch.setattr(
                module, "get_current_time", lambda elapsed_hours=elapsed_hours: START + elapsed_hours * HOUR
            )
        observations = local_feeds.load({OMAK: values})
        has_warning = "in the future, up to 2015-08-20 04Z" in " ".join(map(str, local_feeds.store.warnings))
        assert has_warning == (elapsed_hours < 4)
    assert_array_equal(observations.pm25["omak"], [1, 2.5, NAN, 44])
    assert observations.flags["reason"].tolist() == ["stamped in the future"]


def test_corrected_position_stamp_and_id_replace_the_old_rows(local_feeds):
    local_feeds.load({("omak", 47.4, -119.52): [1, 2, 3]})
    assert len(local_feeds.load({OMAK: [1, 2, 3]}).sites) == 1
    assert_array_equal(local_feeds.load({OMAK: [1, 2, 3]}, options={0: {"stamp": "end"}}).pm25["omak"], [2, 3, NAN])
    assert list(local_feeds.load({("oak", *OMAK[1:]): [1, 2, 3]}, options={0: {"stamp": "end"}}).sites.index) == ["oak"]


def test_full_scale_is_detected_when_it_began_before_the_window(local_feeds):
    local_feeds.load({OMAK: [60, 180, 420, 760, *[985] * 100]})
    observations = local_feeds.store.load_observations(START + 104 * HOUR, START + 102 * HOUR)
    assert_array_equal(observations.pm25["omak"], [985, 985])
    assert observations.readings["lower_bound"].sum() == 2


def test_exclusion_applies_to_all_feeds_and_unmatched_id_warns(local_feeds):
    exclude = [{"site": 530470013, "start": "2015-08-20T01", "end": "2015-08-20T03", "reason": "leak"}, {"site": "x"}]
    observations = local_feeds.load({("530470013_01", *OMAK[1:]): [1, 2, 3, 4]}, {OMAK: [1, 2, 3, 4]}, exclude=exclude)
    assert_array_equal(observations.pm25.T, [[1, NAN, NAN, 4]])
    assert observations.flags[["pm25", "reason"]].to_numpy().tolist() == [[2, "excluded"], [3, "excluded"]]
    assert list(map(str, local_feeds.store.warnings)) == [
        '[[exclude]] site "x" matches no reporting monitor. Check the id.'
    ]


VALUE = st.sampled_from(["", 3, 40.5, 40.5, 40.5, 40.5, 700, 985, 5000.5])
SITE = st.tuples(st.sampled_from(["a", "b", "530470013"]), st.sampled_from([48.4, 48.403, 48.42]), st.just(-120))
FEED = st.dictionaries(SITE, st.lists(VALUE, min_size=12, max_size=12), min_size=1, max_size=4)


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(FEED, min_size=1, max_size=2), st.integers(1, 11))
@pytest.mark.slow
def test_data_after_the_issue_time_do_not_change_observations(local_feeds, tmp_path, feeds, hours):
    truncated = [{site: values[:hours] for site, values in sites.items()} for sites in feeds]
    with_future, without_future = (
        local_feeds.load(*data, hours=hours, output_directory=Path(tempfile.mkdtemp(dir=tmp_path)))
        for data in (feeds, truncated)
    )
    assert with_future.readings.identical(without_future.readings)
    pd.testing.assert_frame_equal(with_future.flags, without_future.flags, check_exact=True)


def test_unreadable_local_file_is_an_error_only_while_the_store_is_empty(tmp_path, make_settings, format_readings_csv):
    with pytest.raises(InputError, match=r"monitors\.csv: No such file"):
        refresh_and_load(make_settings(), tmp_path, START, START + HOUR)
    (tmp_path / "monitors.csv").write_text(format_readings_csv({OMAK: [1]}))
    refresh_and_load(make_settings(), tmp_path, START, START + HOUR)
    (tmp_path / "monitors.csv").write_text("<html>")
    store = MonitorStore(make_settings(), tmp_path)
    store.refresh(START, START + HOUR)
    assert "web page" in str(store.warnings[0])
    assert_array_equal(store.load_observations(START + HOUR, START).pm25, [[1]])


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        *(("2015-08.zip", corrupt) for corrupt in ("flip", "cut", "delete")),
        ("2015-08.spare.zip", "flip"),
        ("2015-08.spare.zip", "delete"),
        ("feed.zip", "cut"),
    ],
)
@pytest.mark.slow
def test_one_corrupt_file_loses_no_history(local_feeds, tmp_path, name, corrupt):
    local_feeds.load({OMAK: [1, 2]})
    local_feeds.load({OMAK: [3]}, start=START + 2 * HOUR, hours=3)
    (path,) = (tmp_path / "out").rglob(name)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    if corrupt == "delete":
        path.unlink()
    else:
        path.write_bytes(content if corrupt == "flip" else content[:40])
    assert_array_equal(local_feeds.load({OMAK: [3]}, start=START + 2 * HOUR, hours=3).pm25["omak"], [1, 2, 3])
    assert len({copy.read_bytes() for copy in path.parent.glob("2015*.zip")}) == 1
    assert path.exists()


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_text("?")])
def test_unreadable_partition_is_rebuilt_with_a_warning(local_feeds, make_settings, tmp_path, corrupt):
    local_feeds.load({OMAK: [1, 2]})
    for path in (tmp_path / "out").rglob("2015*.zip"):
        corrupt(path)
    store = MonitorStore(make_settings({"path": "0.csv"}), tmp_path / "out")
    store.refresh(START, START + 2 * HOUR)
    assert_array_equal(store.load_observations(START + 2 * HOUR, START).pm25["omak"], [1, 2])
    assert "both copies" in str(store.warnings[0])


def test_newer_store_format_is_rejected(local_feeds, monkeypatch):
    local_feeds.load({OMAK: [1]})
    monkeypatch.setattr(history, "PARTITION_VERSION", 1)
    with pytest.raises(InputError, match="store format 2"):
        local_feeds.load({OMAK: [1]})


@pytest.mark.slow
def test_concurrent_refreshes_across_a_month_boundary(tmp_path, make_settings, format_readings_csv):
    for day in (30, 31):
        (tmp_path / f"08{day}.csv").write_text(format_readings_csv({OMAK: range(day, day + 24)}, f"2015-08-{day}"))
    for path in ("{time:%m%d}.csv", "08*.csv"):
        with ThreadPoolExecutor(4) as pool:
            arguments = make_settings({"path": path}), tmp_path / "out", "2015-08-30", "2015-09-01"
            for future in [pool.submit(refresh_and_load, *arguments) for _ in range(4)]:
                assert_array_equal(future.result().pm25["omak"], [*range(30, 54), *range(31, 55)])


@pytest.mark.slow
def test_real_season_has_no_peak_withheld(shared_directory, make_settings, tmp_path):
    files = {kind: str(shared_directory / f"data/wa2015/monitors_{kind}.csv") for kind in ("meta", "data")}
    observations = refresh_and_load(make_settings({"format": "airfire", **files}), tmp_path, "2015-05-31", "2015-11-01")
    assert observations.pm25.loc["2015-08-23 16:00", "530470013_01"] == 763.8
    assert observations.pm25.count().sum() + len(observations.flags) == 195_175
    assert observations.flags.value_counts(["site", "pm25", "reason"]).to_dict() == {
        ("530579999_01", 2.6, "stuck"): 53,
        ("530070011_01", 0, "zero straight after heavy smoke"): 1,
    }
    store = MonitorStore(make_settings({"format": "airfire", **files}), tmp_path)
    for hour in observations.pm25.max(axis="columns").nlargest(8).index:
        assert_array_equal(
            store.load_observations(hour, hour - HOUR).pm25.max(axis="columns"), observations.pm25.loc[hour].max()
        )


@pytest.mark.slow
def test_real_airnow_formats_agree(shared_directory, make_settings, tmp_path):
    feeds = shared_directory / "data/feeds"
    obs = {"format": "airnow-obs", "path": str(feeds / "HourlyAQObs_{time:%Y%m%d%H}.dat*")}
    hourly = {"format": "airnow-hourly", "path": str(feeds / "HourlyData_*"), "sites": str(feeds / "monitoring_*")}
    first_only, second_only, combined = (
        refresh_and_load(make_settings(*feeds), tmp_path, "2024-04-17 12:00", "2024-04-17 13:00")
        for feeds in ([obs], [hourly], [obs, hourly])
    )
    assert first_only.pm25.count().sum() > 91
    mobile_sites = ["840MM0399991", "840MM0639900"]
    pd.testing.assert_frame_equal(first_only.pm25, second_only.pm25.drop(columns=mobile_sites))
    pd.testing.assert_frame_equal(second_only.pm25, combined.pm25, check_like=True)


@pytest.mark.slow
def test_real_aqs_aligns_with_airfire(shared_directory, make_settings, tmp_path):
    for kind in ("meta", "data"):
        shutil.copy(shared_directory / f"data/wa2015/monitors_{kind}.csv", tmp_path / kind)
    airfire = {"format": "airfire", "meta": "meta", "data": "data"}
    aqs = {"format": "aqs", "path": str(shared_directory / "data/feeds/hourly_88101_2015_WA.zip")}
    first_only, second_only, combined = (
        refresh_and_load(make_settings(*feeds), tmp_path, "2015-08-13", "2015-09-17")
        for feeds in ([airfire], [aqs], [airfire, aqs])
    )
    assert len(first_only.sites) == 55
    assert len(combined.sites) == len({site[:9] for site in (*first_only.sites.index, *second_only.sites.index)})
    lags = {lag: first_only.pm25["530070011_01"].corr(second_only.pm25["530070011"].shift(lag)) for lag in (-1, 0, 1)}
    assert max(lags, key=lags.get) == 0


@pytest.mark.slow
def test_local_feeds_import_no_slow_library():
    code = "import sys, smokecal.ingest.store, smokecal.ingest.forecasts.archive; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"httpx", "netCDF4", "scipy", "xarray"} & set(loaded)


def test_fallback_store_supplies_missing_readings_and_is_not_modified(tmp_path, make_settings, format_readings_csv):
    service_directory = tmp_path / "service"
    (tmp_path / "monitors.csv").write_text(format_readings_csv({OMAK: [1, 2, 3], TWISP: [4, 5, 6]}))
    refresh_and_load(make_settings(), service_directory, START, START + 3 * HOUR)
    contents = {path: path.read_bytes() for path in service_directory.rglob("*") if path.is_file()}
    (tmp_path / "monitors.csv").write_text(format_readings_csv({OMAK: [30, 40]}, START + 2 * HOUR))
    store = MonitorStore(make_settings(), tmp_path / "study", service_directory)
    store.refresh(START, START + 4 * HOUR)
    assert_array_equal(store.load_observations(START + 4 * HOUR, START).pm25.T, [[1, 2, 30, 40], [4, 5, 6, NAN]])
    assert {path: path.read_bytes() for path in service_directory.rglob("*") if path.is_file()} == contents

    for path in service_directory.rglob("2015*.zip"):
        path.write_text("?")
    with pytest.raises(InputError, match="2015-08 are damaged"):
        store.load_observations(START + 4 * HOUR, START)
