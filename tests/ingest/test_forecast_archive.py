"""Listing, downloading and storing the runs of a model without a `source`."""

import gzip
import hashlib
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas import Timestamp

from smokecal.configs.errors import InputError
from smokecal.ingest.forecasts import store
from smokecal.ingest.forecasts.archive import ForecastArchive


class RunDayLister:
    """Returns the day of the month of each run in a new archive, and records the `archive`, `runs` and `warnings`."""

    def __init__(self, make_settings, output_directory):
        self.make_settings = make_settings
        self.output_directory = output_directory

    def __call__(self, start="2015-08-20", issue="2015-08-23", **forecast):
        self.archive = ForecastArchive(self.make_settings(forecast=forecast), self.output_directory)
        self.runs = self.archive.list_runs(Timestamp(start), Timestamp(issue))
        self.warnings = list(map(str, self.archive.warnings))
        return [run.init.day for run in self.runs]


@pytest.fixture
def list_run_days(tmp_path, make_settings):
    return RunDayLister(make_settings, tmp_path / "out")


@pytest.fixture
def run_paths(tmp_path, write_bluesky):
    """The paths of three-hour runs that start at 00Z, by day of the month."""
    return {day: write_bluesky(tmp_path / f"201508{day}00/run.nc", f"2015-08-{day}") for day in (20, 21, 22, 23, 24)}


@pytest.mark.parametrize("path", ["{init:%Y%m%d%H}/run.nc", "{init:%Y%m%d}00/*.nc", "*/run.nc", "**/run.nc"])
def test_only_published_runs_that_cover_the_start_are_listed(run_paths, list_run_days, path):
    assert list_run_days(path=path) == [20, 21, 22, 23]
    assert list_run_days("2015-08-21 03:00", path=path, delay="1h") == [21, 22]
    assert list_run_days("2015-08-21 04:00", "2015-08-23 01:00", path=path, delay="1h") == [22, 23]
    assert not list_run_days.warnings


def test_a_cached_header_is_reused_until_the_file_changes(
    run_paths, list_run_days, write_bluesky, monkeypatch, tmp_path
):
    list_run_days()
    before = [run.fingerprint for run in list_run_days.runs]
    next(tmp_path.glob("out/cache/runs-*.zip")).write_text("{")
    write_bluesky(run_paths[21], "2015-08-21", np.ones((5, 1, 4, 9)), west=-121.12)
    list_run_days()
    is_changed = [run.fingerprint != old for run, old in zip(list_run_days.runs, before, strict=True)]
    assert is_changed == [False, True, False, False]
    assert [pickle.loads(pickle.dumps(run)).read().sizes["lon"] for run in list_run_days.runs] == [6, 9, 6, 6]
    monkeypatch.delattr(store, "open_run")
    assert list_run_days() == [20, 21, 22, 23]


@pytest.mark.parametrize("path", ["{init:%Y%m%d%H}/run.nc", "*/run.nc"])
def test_bad_runs_are_skipped_and_named(run_paths, list_run_days, write_bluesky, path):
    run_paths[21].write_bytes(run_paths[21].read_bytes()[:-8])
    write_bluesky(run_paths[22], "2015-08-21 23:00")
    write_bluesky(run_paths[23], "2015-08-23", units="ppb")
    run_paths[24].write_text("not yet published, so it is not read")
    assert list_run_days(path=path) == [20]
    for warning, day, cause in zip(list_run_days.warnings, (21, 22, 23), ("cut off", "first hour", "ppb"), strict=True):
        assert str(run_paths[day]) in warning
        assert cause in warning


def test_a_model_that_never_had_a_usable_run_raises(tmp_path, list_run_days, write_bluesky):
    assert list_run_days() == []
    assert "No forecast run" in list_run_days.warnings[0]
    write_bluesky(tmp_path / "2015082200/run.nc", GDTYP=5)
    with pytest.raises(InputError, match="GDTYP 5"):
        list_run_days()
    with pytest.raises(InputError, match=r"typo\.nc: No such file"):
        list_run_days(path="typo.nc")


def test_a_fallback_supplies_the_runs_that_path_lacks(run_paths, list_run_days):
    run_paths[21].with_name("old.nc.gz").write_bytes(gzip.compress(run_paths[21].read_bytes()))
    run_paths[21].unlink()
    assert list_run_days(fallbacks=["{init:%Y%m%d%H}/old.nc.gz"]) == [20, 21, 22, 23]


def test_runs_that_overwrite_one_file_are_stored(tmp_path, list_run_days, write_bluesky):
    for day in (20, 21, 22):
        write_bluesky(tmp_path / "current.nc", f"2015-08-{day}")
        assert list_run_days(path="current.nc") == list(range(20, day + 1))
    list_run_days.archive.delete_before(Timestamp("2015-08-21"))
    assert list_run_days(path="current.nc") == [21, 22]
    assert (tmp_path / "current.nc").exists()


def test_a_run_ends_with_its_last_values_in_the_region(tmp_path, list_run_days, write_bluesky):
    values = np.ones((6, 1, 4, 6))
    values[3:, ..., :3] = values[5] = np.nan
    write_bluesky(tmp_path / "2015082200/run.nc", values=values, west=-117.0)  # three columns are in the region
    assert list_run_days() == [22]
    assert list_run_days.runs[0].end == Timestamp("2015-08-22 03:00")
    assert list_run_days("2015-08-22 04:00") == []


def test_a_season_of_daily_values_is_one_run_of_local_days(tmp_path, list_run_days):
    coordinates = {"time": pd.date_range("2015-06-01", periods=90), "lat": [46, 47], "lon": [-121, -120]}
    values = np.multiply.outer(np.arange(90.0), np.ones((2, 2)))
    xr.DataArray(values, coordinates, name="pm25").to_netcdf(tmp_path / "daily.nc")
    assert list_run_days(path="daily.nc", format="cf", units="ug/m3") == [1]
    around_midnight = list_run_days.runs[0].read().sel(time=["2015-06-03 08:00", "2015-06-03 09:00"])
    assert around_midnight[:, 0, 0].values.tolist() == [1, 2]


def test_a_run_that_misses_the_region_is_skipped(run_paths, list_run_days, write_bluesky):
    write_bluesky(run_paths[22], west=-100.0)
    assert list_run_days() == [20, 21, 23]
    assert "lies outside the grid" in list_run_days.warnings[0]


def test_cached_runs_from_version_0_1_migrate_to_the_store(run_paths, list_run_days, file_server, tmp_path):
    cache = tmp_path / "out/cache/downloads/forecast"
    cache.mkdir(parents=True)
    for day in (20, 21):
        run_paths[day].rename(cache / hashlib.sha256(f"{file_server.url}/201508{day}00.nc".encode()).hexdigest()[:16])
    forecast = {"path": file_server.url + "/{init:%Y%m%d%H}.nc", "hours": [0]}
    assert list_run_days("2015-08-21", **forecast) == [21]
    shutil.rmtree(tmp_path / "out/cache")
    assert list_run_days(**forecast) == [20, 21]
    assert list_run_days.runs[0].read().sum() == 71 * 72 / 2


def test_a_replay_of_a_late_growing_file_matches_the_live_issues(list_run_days, file_server, write_bluesky, tmp_path):
    def list_end_hours(hour):
        list_run_days(
            "2015-08-22", f"2015-08-22 {hour:02d}:00", path=file_server.url + "/{init:%Y%m%d%H}.nc", hours=[0]
        )
        return [run.end.hour for run in list_run_days.runs]

    live = [list_end_hours(0)]
    for hour, length in ((1, 2), (2, 5)):
        file_server.files["/2015082200.nc"] = write_bluesky(tmp_path / "run.nc", values=np.ones((length, 1, 4, 6)))
        live.append(list_end_hours(hour))
    assert live == [list_end_hours(hour) for hour in range(3)] == [[], [2], [5]]


@pytest.mark.slow
def test_http_403_and_overdue_404_are_reported_for_unknown_cycles(run_paths, list_run_days, file_server):
    file_server.files["/2015082100.nc"] = run_paths[21]
    path = file_server.url + "/{init:%Y%m%d%H}.nc"
    list_run_days("2015-08-21", "2015-08-21 13:00", path=path)
    assert not list_run_days.warnings
    file_server.default = 403
    assert list_run_days("2015-08-21", "2015-08-21 14:00", path=path) == [21]
    assert "HTTP 403" in list_run_days.warnings[0]
    file_server.default = 404
    assert list_run_days("2015-08-21", "2015-08-22 00:00", path=path) == [21]
    assert "HTTP 404" in list_run_days.warnings[0]


@pytest.mark.slow
def test_missing_urls_are_requested_with_backoff(run_paths, list_run_days, file_server):
    file_server.files = {f"/201508{day}00.nc": run_paths[day] for day in (20, 21)}
    path = file_server.url + "/{init:%Y%m%d%H}.nc"
    assert list_run_days(issue="2015-08-22 00:00", path=path) == [20, 21]
    assert len(file_server.take_log()) == 6 * 24 + 1
    assert "***.nc (due 2015-08-22 00Z) and 23 earlier" in list_run_days.warnings[0]
    list_run_days.archive.list_runs(Timestamp("2015-08-20"), Timestamp("2015-08-22"))
    assert not file_server.log

    file_server.files["/2015082200.nc"] = run_paths[22]  # late
    assert list_run_days(issue="2015-08-22 01:00", path=path) == [20, 21, 22]
    assert len(file_server.take_log()) == 13


def test_a_damaged_copy_is_downloaded_again_and_a_touched_one_is_not(run_paths, list_run_days, file_server):
    file_server.files = {f"/201508{day}00.nc": run_paths[day] for day in (20, 21)}
    forecast = {"path": file_server.url + "/{init:%Y%m%d%H}.nc", "hours": [0], "issue": "2015-08-21 18:00"}
    list_run_days(**forecast)
    file_server.take_log()
    list_run_days.runs[0].paths[0].write_bytes(b"?")
    list_run_days.runs[1].paths[0].touch()
    assert list_run_days(**forecast) == [20, 21]
    assert file_server.take_log() == [("/2015082000.nc", 200)]
    list_run_days.archive.delete_before(Timestamp("2015-08-21"))
    assert [run.paths[0].exists() for run in list_run_days.runs] == [False, True]


@pytest.mark.parametrize("body", ["<html>Not found</html>", "short", "another run"])
def test_an_invalid_download_does_not_replace_a_stored_run(run_paths, list_run_days, file_server, body):
    file_server.files["/2015082200.nc"] = run_paths[22]
    forecast = {"path": file_server.url + "/{init:%Y%m%d%H}.nc", "hours": [0]}
    list_run_days(issue="2015-08-22 01:00", **forecast)
    bodies = {"short": run_paths[22].read_bytes()[:-4], "another run": run_paths[21]}
    file_server.files["/2015082200.nc"] = bodies.get(body, body)
    assert list_run_days(issue="2015-08-22 02:00", **forecast) == [22]
    assert list_run_days.runs[0].read().sum() == 71 * 72 / 2
    assert f"{file_server.url}/***.nc (due 2015-08-22 00Z): " in list_run_days.warnings[0]


@pytest.mark.parametrize("path", ["{init:%Y%m%d%H}/run.nc", "*/run.nc"])
def test_hours_filters_templates_and_globs(run_paths, list_run_days, write_bluesky, tmp_path, path):
    write_bluesky(tmp_path / "2015082112/run.nc", "2015-08-21 12:00")
    assert list_run_days(path=path) == [20, 21, 21, 22, 23]
    assert list_run_days(path=path, hours=[12]) == [21]


def test_runs_in_a_shared_directory_are_used_without_a_download(
    run_paths, list_run_days, file_server, make_settings, tmp_path
):
    file_server.files["/2015082100.nc"] = run_paths[21]
    forecast = {"path": file_server.url + "/{init:%Y%m%d%H}.nc", "hours": [0]}
    list_run_days(**forecast)
    file_server.files = {}
    archive = ForecastArchive(make_settings(forecast=forecast), tmp_path / "study", tmp_path / "out")
    (run,) = archive.list_runs(Timestamp("2015-08-20"), Timestamp("2015-08-23"))
    archive.delete_before(Timestamp("2015-09-01"))
    assert run.read().sum() == 71 * 72 / 2


def test_a_run_stored_by_version_0_2_is_listed_and_read(list_run_days, file_server, tmp_path):
    shutil.copytree(Path(__file__).with_name("grid_exports") / "store-0.2", tmp_path / "out/store")
    path = "https://example.org/token/{init:%Y%m%d%H}.nc?key=1"
    assert list_run_days(path=path, mirror=file_server.url, hours=[0]) == [22]
    np.testing.assert_array_equal(list_run_days.runs[0].read().to_numpy().ravel(), range(72))
    assert ("/token/2015082200.nc", 404) not in file_server.log


def test_a_token_in_a_run_url_appears_in_no_warning_or_file(run_paths, list_run_days, file_server, tmp_path):
    file_server.files = {"/SECRET123/2015082100.nc": run_paths[21], "/SECRET123/2015082300.nc": "SECRET123 has expired"}
    assert list_run_days(path=file_server.url + "/SECRET123/{init:%Y%m%d%H}.nc", hours=[0]) == [21]
    assert len(list_run_days.warnings) == 2
    files = [f"{path} {path.read_bytes()}" for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert "SECRET" not in " ".join([*list_run_days.warnings, *files])
