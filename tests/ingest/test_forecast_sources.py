"""The public forecasts, against a local server that behaves like their publishers' servers."""

import shutil
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from smokecal.configs.feeds import SOURCES, ForecastSettings
from smokecal.configs.settings import Settings
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.download import client
from smokecal.ingest.forecasts.archive import ForecastArchive
from smokecal.ingest.forecasts.download import DownloadBudget
from tests.publishers import BACKGROUND_PM25, LAST_LEAD, Publishers

pytestmark = pytest.mark.slow

HOUR = timedelta(hours=1)
NOON = datetime(2025, 8, 1, 12)


def linear_field(latitude, longitude, time):
    """Linear in space and, within a day, in time, so the mean over a cell and an hour is the value at their center."""
    return 300 + 4 * latitude + 2 * longitude + time.hour + time.minute / 60


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF_SECONDS", 0)
    with Publishers(linear_field, coarsen=20) as server:
        yield server


@pytest.fixture
def short_hrrr(monkeypatch):
    """Shorten HRRR's long runs to four hours, and its short runs to two."""
    monkeypatch.setitem(SOURCES, ("hrrr", "main"), replace(SOURCES["hrrr", "main"], last_lead=4, last_short_lead=2))


class RunLister:
    """Lists runs from a new archive, as a new process would, and records that `archive` and its `warnings`."""

    def __init__(self, mirror_url, directory):
        self.mirror_url = mirror_url
        self.directory = directory

    def __call__(self, issue_time, *models, start=None, limit_downloads=False, **region):
        models = models or [{"source": "hrrr"}]
        settings = Settings(
            directory=self.directory,
            region={"bbox": [-115, 46, -113, 48], "timezone": "UTC", "resolution": 0.5, **region},
            forecast=[{"mirror": self.mirror_url, **model} if "source" in model else model for model in models],
            monitors={"format": "csv", "path": "monitors.csv"},
        )
        self.archive = ForecastArchive(settings, self.directory / "out")
        period = pd.Timestamp(start or issue_time), pd.Timestamp(issue_time)
        runs = self.archive.list_runs(*period, limit_downloads=limit_downloads)
        self.warnings = list(map(str, self.archive.warnings))
        return runs


@pytest.fixture
def list_runs(server, tmp_path):
    return RunLister(server.url, tmp_path)


def assert_linear_field(field, offset=0):
    field = field.sel(lat=slice(46, 48), lon=slice(-115, -113), time=field.time.dt.hour > 0)
    expected = offset + linear_field(field.lat, field.lon, field.time.dt) - 0.5  # at the middle of each hour
    assert abs(field - expected).max(skipna=False) <= 4  # the cells are coarse
    assert abs((field - expected).mean()) < 0.6


@pytest.mark.parametrize(
    ("source", "hours", "kind"),
    [("hrrr", 48, "smoke"), ("rrfs", 84, "smoke"), ("naqfc", 72, "total"), ("raqdps", 72, "smoke")],
)
def test_each_source_downloads_a_complete_run(list_runs, server, tmp_path, monkeypatch, source, hours, kind):
    monkeypatch.setattr(DownloadBudget, "is_exhausted", property(lambda budget: budget.run_count > 0))
    (run,) = list_runs(NOON + 6 * HOUR, {"source": source, "hours": [12]})
    assert (run.model, run.kind, run.init, run.end) == (source, kind, NOON, NOON + hours * HOUR)
    field = run.read()
    assert list(field.indexes["time"]) == [NOON + (hour + 1) * HOUR for hour in range(hours)]
    assert_linear_field(field, BACKGROUND_PM25 * (kind == "total"))
    assert not list_runs.warnings
    whole_files = [path for path, status, _ in server.log if status == 200 and not path.endswith(".idx")]
    assert bool(whole_files) == (source in ("naqfc", "raqdps"))
    (stored,) = (tmp_path / "out/store").rglob("*.nc")
    with xr.open_dataset(stored) as data:  # the region and a margin of 300 km
        assert (data.lat.min(), data.lat.max(), data.lon.min(), data.lon.max()) == (43.75, 50.25, -118.75, -109.25)
    assert sum(path.stat().st_size for path in (tmp_path / "out/cache/downloads").rglob("*") if path.is_file()) < 9000


def test_full_size_hrrr_is_downloaded_by_byte_range_and_regridded(list_runs, server, short_hrrr):
    with Publishers(linear_field) as full:
        (run,) = list_runs(NOON + 2 * HOUR, {"source": "hrrr", "mirror": full.url, "hours": [12]}, resolution=None)
    assert [size // 10**5 for _, status, size in full.log if status == 206] == [38] * 5
    field = run.read()
    np.testing.assert_allclose(Grid.from_dataset(field).spacing, 0.03)
    assert_linear_field(field)


@pytest.mark.parametrize(
    ("day", "linked_revision", "revision"),
    [("2025-03-24", "07", "01"), ("2025-08-01", "07", "05"), ("2026-08-01", None, "07"), ("2026-12-01", "09", "09")],
)
def test_firesmoke_resolves_the_revision_of_its_forecast_id(
    list_runs, server, write_bluesky, tmp_path, day, linked_revision, revision
):
    if linked_revision:
        server.files["/forecasts/current/"] = f'<a href="/forecasts/BSC00CA12-{linked_revision}/current/">Forecast</a>'
    for cycle, hour in (("18", 2), ("00", 8)):
        init = pd.Timestamp(day) + hour * HOUR
        path = write_bluesky(tmp_path / f"{hour}.nc", init, np.ones((24, 1, 4, 6)), west=-114.5)
        server.files[f"/forecasts/BSC{cycle}CA12-{revision}/{init:%Y%m%d%H}/dispersion.nc"] = path
    runs = list_runs(f"{day} 14:00", {"source": "firesmoke"}, resolution=None)
    assert [run.init.hour for run in runs] == [2, 8]
    assert runs[0].read().shape == (24, 4, 6)
    assert sum(path == "/forecasts/current/" for path, _, _ in server.log) == (revision != "01")


def test_naqfc_falls_back_to_nomads_while_the_bucket_is_stalled(list_runs, server, monkeypatch):
    monkeypatch.setitem(SOURCES, ("naqfc", "main"), replace(SOURCES["naqfc", "main"], last_lead=12))
    monkeypatch.setitem(LAST_LEAD, "naqfc", 12)
    model = {"source": "naqfc"}
    server.faults = {"CS/20250801/12": 404}
    runs = list_runs(NOON + 6 * HOUR, model)
    assert ([run.init.hour for run in runs], list_runs.warnings) == ([6, 12], [])
    assert [path.split("/")[-2] for path, _, _ in server.take_log() if path.startswith("/pub/")] == ["12"]
    assert_linear_field(runs[-1].read(), BACKGROUND_PM25)
    server.faults = {}
    assert list_runs(NOON + 7 * HOUR, model)[-1].paths == runs[-1].paths  # the bucket's late copy is not needed


def test_nomads_is_not_requested_beyond_its_retention(list_runs, server):
    server.faults = {"": 404}
    list_runs(NOON + 6 * HOUR, {"source": "naqfc"}, start=NOON - 240 * HOUR)
    assert sum(path.startswith("/pub/") for path, _, _ in server.log) == 2 * 3  # runs a day, for three days
    assert ForecastSettings(source="naqfc", path="local/{init:%Y%m%d%H}.grib2").fallbacks == ()


@pytest.mark.parametrize(
    ("keys", "expected_text"),
    [
        ({"path": "a.nc", "domain": "alaska"}, "without a source"),
        ({"path": "a.nc", "mirror": "copies"}, "mirror has no effect"),
        ({"path": "{edition}/a.nc"}, "has a value only with source"),
        ({"source": "rrfs", "hours": [1, 12]}, "has no run"),
    ],
)
def test_an_ineffective_forecast_key_is_an_error(keys, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        ForecastSettings(**keys)


@pytest.mark.parametrize("init", [datetime(2021, 12, 21, 12), datetime(2021, 12, 21, 18)])
def test_hrrr_units_before_and_after_december_2021(list_runs, short_hrrr, init):
    assert_linear_field(list_runs(init + 2 * HOUR)[-1].read())


def test_naqfc_directory_follows_the_model_version():
    model = ForecastSettings(source="naqfc")
    days = datetime(2021, 7, 19, 12), datetime(2021, 7, 20, 6), datetime(2024, 5, 14, 6)
    assert [model.format_location(model.path, day).split("/")[3] for day in days] == ["AQMv5", "AQMv6", "AQMv7"]


@pytest.mark.parametrize("sends_last_modified", [True, False])
def test_a_partial_run_is_completed_and_replays_identically(list_runs, server, short_hrrr, sends_last_modified):
    server.sends_last_modified = sends_last_modified
    server.late["hrrr", NOON] = timedelta(minutes=66)  # leads 0 to 2 are published by 14Z
    model = {"source": "hrrr", "hours": [12]}
    server.now = NOON + 2 * HOUR
    (live,) = list_runs(server.now, model)
    live_field = live.read()
    assert live.end == NOON + 2 * HOUR
    assert "only 3 of its leads" in list_runs.warnings[0]

    server.now = NOON + 3 * HOUR
    server.log = []
    (complete_run,) = list_runs(server.now, model)
    assert complete_run.end == NOON + 4 * HOUR
    assert len(server.take_log()) == 4
    assert not list_runs.warnings
    (replayed,) = list_runs(NOON + 2 * HOUR, model)
    xr.testing.assert_identical(replayed.read(), live_field)
    assert (
        replayed.fingerprint == complete_run.select_available(NOON + 2 * HOUR).fingerprint != complete_run.fingerprint
    )
    assert not server.log


def test_a_backfill_uses_a_late_run_only_once_it_was_published(list_runs, server, short_hrrr):
    server.late["hrrr", NOON] = timedelta(minutes=126)
    model = {"source": "hrrr", "hours": [12]}
    ends = [[run.end.hour for run in list_runs(NOON + hours * HOUR, model, start=NOON)] for hours in (4, 3, 2)]
    assert ends == [[16], [14], []]


def test_a_missing_lead_is_nan_until_it_is_published(list_runs, server, short_hrrr):
    model = {"source": "hrrr", "hours": [12]}
    server.faults = {"f02": 404}
    (run,) = list_runs(NOON + 2 * HOUR, model)
    assert list(run.read().isnull().all(["lat", "lon"])) == [False, True, True, False]
    server.faults = {}
    assert list_runs(NOON + 40 * HOUR, model, start=NOON)[0].read().notnull().all()


def test_a_short_run_is_listed_only_while_it_is_the_newest(list_runs, server, short_hrrr):
    assert [run.init.hour for run in list_runs(NOON + 5 * HOUR, start=NOON - 3 * HOUR)] == [6, 12, 15]
    assert {path[-19:-17] for path, status, _ in server.take_log() if status == 206} == {"06", "12", "15"}
    server.faults = {"t16z": 404}
    assert [run.init.hour for run in list_runs(NOON + 6 * HOUR, start=NOON)] == [12, 15]
    assert "due 2025-08-01 18Z" in list_runs.warnings[0]
    assert [run.init.hour for run in list_runs(NOON + 8 * HOUR, start=NOON)] == [12, 18]


def test_limit_downloads_fetches_the_newest_runs_first(list_runs, short_hrrr, monkeypatch):
    monkeypatch.setattr("smokecal.ingest.forecasts.archive.MAX_DOWNLOADS_PER_CYCLE", 2)
    time = NOON + 2 * HOUR
    start = NOON - 20 * HOUR
    assert [run.init for run in list_runs(time, start=start, limit_downloads=True)] == [NOON - 6 * HOUR, NOON]
    assert len(list_runs.archive.list_runs(pd.Timestamp(start), pd.Timestamp(time), limit_downloads=True)) == 2
    assert list_runs.archive.pending_run_count == 3
    assert len(list_runs(time, start=start, limit_downloads=True)) == 4
    assert (len(list_runs(time, start=start)), list_runs.archive.pending_run_count) == (5, 0)


@pytest.mark.parametrize(
    ("fault", "expected_text"), [(403, "HTTP 403"), (404, "HTTP 404"), (503, "HTTP 503"), ("cut", "cut off")]
)
def test_a_failed_run_is_reported_while_older_runs_are_used(list_runs, server, short_hrrr, fault, expected_text):
    model = {"source": "hrrr", "hours": [6, 12]}
    server.faults = {"t12z": fault}
    assert [run.init.hour for run in list_runs(NOON + 2 * HOUR, model, start=NOON - 2 * HOUR)] == [6]
    (warning,) = list_runs.warnings
    assert 'A run of "hrrr"' in warning
    assert expected_text in warning


def test_a_server_without_ranges_still_gives_the_right_record(list_runs, server, short_hrrr):
    server.faults = {"grib2": "no ranges"}
    assert_linear_field(list_runs(NOON + 2 * HOUR)[-1].read())


def test_an_index_that_points_at_another_record_is_refused(list_runs, server, short_hrrr):
    for lead in range(5):
        path = f"/hrrr.20250801/conus/hrrr.t12z.wrfsfcf{lead:02d}.grib2.idx"
        server.files[path] = server.get_content(path)[0].replace(b"MASSDEN", b"RH").replace(b"TMP:1", b"MASSDEN:8")
    assert list_runs(NOON + 2 * HOUR, {"source": "hrrr", "hours": [12]}) == []
    assert "but no MASSDEN" in list_runs.warnings[0]


def test_stored_runs_survive_cache_deletion_outage_and_region_change(list_runs, server, short_hrrr, tmp_path):
    model = {"source": "hrrr", "hours": [12]}
    list_runs(NOON + 2 * HOUR, model)
    shutil.rmtree(tmp_path / "out/cache")
    server.faults = {"": 404}
    server.log = []
    assert_linear_field(list_runs(NOON + 4 * HOUR, model)[0].read())
    assert not server.log
    assert_linear_field(list_runs(NOON + 4 * HOUR, model, bbox=[-116, 45, -112, 48])[0].read())


def test_models_share_the_first_grid_and_an_unreadable_model_is_skipped(list_runs, short_hrrr, write_bluesky, tmp_path):
    write_bluesky(tmp_path / "2025080112.nc", NOON, west=-114.5)
    (tmp_path / "broken.nc").write_text("no")
    local = {"name": "local", "path": "{init:%Y%m%d%H}.nc", "delay": "0h"}
    broken = {"name": "broken", "path": "broken.nc"}
    first, second = list_runs(NOON + 2 * HOUR, local, broken, {"source": "hrrr"}, resolution=None)
    assert (first.model, second.model) == ("local", "hrrr")
    small, large = xr.align(first.read(), second.read(), join="exact", exclude="time")
    np.testing.assert_array_equal(small.dropna("lat", how="all").dropna("lon", how="all").to_numpy().ravel(), range(72))
    assert_linear_field(large.coarsen(lat=25, lon=25, boundary="trim").mean())
    (warning,) = list_runs.warnings
    assert '"broken" is not used' in warning


def test_local_leads_form_one_run_without_a_truncated_lead(list_runs, server, tmp_path):
    for lead in range(4):
        path = f"/hrrr.20250801/conus/hrrr.t12z.wrfsfcf{lead:02d}.grib2"
        (tmp_path / f"copy{path}").parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"copy{path}").write_bytes(server.get_content(path)[0][: -9 if lead == 3 else None])
    (run,) = list_runs(NOON + 2 * HOUR, {"source": "hrrr", "mirror": "copy"})
    assert run.end == NOON + 2 * HOUR
    assert_linear_field(run.read())
    assert "f03.grib2: it is cut off" in list_runs.warnings[0]


def test_a_run_of_unknown_length_is_downloaded_to_its_last_lead(list_runs, server):
    path = server.url + "/hrrr.{init:%Y%m%d}/conus/hrrr.t{init:%H}z.wrfsfcf{lead:02d}.grib2"
    (run,) = list_runs(NOON + 7 * HOUR, {"path": path, "hours": [13]})
    assert run.end == NOON + 19 * HOUR
    assert not list_runs.warnings
