"""`backfill`: agreement with hourly runs, the season, resumption, and a dask cluster that loses a worker."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import xarray as xr
lazy from distributed import Client, LocalCluster

from smokecal.configs.errors import InputError
from smokecal.flows import estimate_exposure, season, steps
from smokecal.flows.backfill import run_backfill
from smokecal.flows.storage.decisions import MonitorDecision, store_decision
from smokecal.flows.storage.issues import Manifest
from smokecal.ingest.common import executors

START = "2024-08-04T06"
END = "2024-08-05T06"
ISSUES = pd.date_range(START, END, freq="24h")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def one_day_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(season, "MAX_CHUNK_DAYS", 1)
        yield


@pytest.fixture(scope="module")
def backfilled_case(base_case, tmp_path_factory, one_day_chunks):
    simulated_case = base_case.copy(tmp_path_factory.mktemp("replayed") / "case")
    simulated_case.backfill(START, END)
    return simulated_case


def load_season(simulated_case):
    return xr.load_dataset(simulated_case.output_directory / "season.nc")


def assert_same_results(simulated_case, other):
    for issue in ISSUES:
        xr.testing.assert_equal(simulated_case.load_grid(issue), other.load_grid(issue))
        expected_skill = Manifest.read(other.get_issue_directory(issue)).skill
        assert Manifest.read(simulated_case.get_issue_directory(issue)).skill == expected_skill
    xr.testing.assert_equal(load_season(simulated_case), load_season(other))


def test_backfill_issues_equal_hourly_runs(backfilled_case, simulated_case):
    for issue in ISSUES:
        simulated_case.run(issue)
        xr.testing.assert_equal(simulated_case.load_grid(issue), backfilled_case.load_grid(issue))


def test_season_has_every_hour_and_matches_monitors(backfilled_case):
    estimate = load_season(backfilled_case)
    np.testing.assert_array_equal(estimate.time, pd.date_range(START, END, freq="h")[1:])
    assert all(estimate[name].notnull().all() for name in ("pm25", "log_sd", "pm25_daily", "pm25_smoke"))
    assert estimate.indexes["day"].day.tolist() == [3, 4]  # every local day that overlaps the hours
    assert (estimate.pm25_smoke <= estimate.pm25 * 1.002).all()
    meta = pd.read_csv(backfilled_case.directory / "monitors_meta.csv", index_col=0)
    readings = pd.read_csv(backfilled_case.directory / "monitors_data.csv", index_col=0, parse_dates=True).tz_localize(
        None
    )
    observed = np.log1p(readings.shift(freq="h").loc[estimate.time.values].clip(lower=0))
    cells = estimate.sel(lat=meta.latitude.to_xarray(), lon=meta.longitude.to_xarray(), method="nearest")
    assert np.nanmean((cells.log_mean.values - observed) ** 2) < np.nanvar(observed) / 5


def test_chunk_length_has_small_effect_on_season(backfilled_case, simulated_case, monkeypatch):
    monkeypatch.setattr(season, "MAX_CHUNK_DAYS", 4)
    simulated_case.backfill(START, END, every="48h")
    assert float(abs(load_season(simulated_case).log_mean - load_season(backfilled_case).log_mean).max()) < 0.05


def test_season_does_not_depend_on_requested_period(backfilled_case, simulated_case):
    simulated_case.backfill("2024-08-04T20", "2024-08-05T05")
    short_season = load_season(simulated_case)
    expected = load_season(backfilled_case).sel(time=short_season.time, day=short_season.day)
    xr.testing.assert_allclose(short_season, expected, rtol=0.01, atol=0.01)


def test_separate_output_directory_applies_desk_exclusions_from_their_issue_time(
    backfilled_case, simulated_case, tmp_path
):
    decision = {"site": "sim0001", "action": "exclude", "start": pd.Timestamp("2024-08-01"), "reason": "faulty"}
    exclusion = MonitorDecision(made_at=ISSUES[1], author="", issue_time=ISSUES[1], **decision)
    store_decision(simulated_case.output_directory, exclusion)
    run_backfill(simulated_case.settings, tmp_path / "replay", ISSUES[0], ISSUES[1], timedelta(days=1), maps=False)
    before, after = (
        xr.load_dataset(tmp_path / "replay" / f"{issue:%Y%m%d%H}" / "calibrated.nc", decode_timedelta=False).log_mean
        for issue in ISSUES[:2]
    )
    xr.testing.assert_equal(before, backfilled_case.load_grid(ISSUES[0]).log_mean)
    assert not after.equals(backfilled_case.load_grid(ISSUES[1]).log_mean)
    exposure = pd.read_csv(tmp_path / "replay" / "exposure.csv")
    unrestricted_exposure = pd.read_csv(backfilled_case.output_directory / "exposure.csv")
    assert exposure.km_to_monitor.mean() > unrestricted_exposure.km_to_monitor.mean()


def test_interrupted_backfill_resumes(backfilled_case, simulated_case):
    def run_until(stage_name):
        """Return the progress messages of a backfill that is interrupted after the first task of `stage_name`."""
        messages = []

        def report(progress):
            messages.append(progress.last_item)
            if progress.last_item.split()[0] == stage_name:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt) if stage_name else nullcontext():
            simulated_case.backfill(START, END, report=report)
        assert (simulated_case.output_directory / "season.nc").exists() == (stage_name is None)
        return messages

    attempts = [run_until(stage_name) for stage_name in ("issue", "season", None)]
    for interrupted, resumed in pairwise(attempts):
        expected = [f"{message.removesuffix(', already done')}, already done" for message in interrupted]
        assert resumed[: len(interrupted)] == expected
        assert "already done" not in resumed[-1]
    assert_same_results(simulated_case, backfilled_case)


def test_only_changed_issues_are_recomputed(backfilled_case, tmp_path):
    simulated_case = backfilled_case.copy(tmp_path / "again")
    tasks = []
    simulated_case.backfill(START, END, report=lambda progress: tasks.append(progress.last_item))
    assert all(task.endswith("already done") for task in tasks)
    simulated_case.change_readings(lambda table: table.update(table.loc["2024-08-04T12":"2024-08-04T18"] * 1.5))
    simulated_case.backfill(START, END, report=lambda progress: tasks.append(progress.last_item))
    assert [task for task in tasks if task.startswith("issue") and "already" not in task] == ["issue 2024-08-05 06Z"]
    assert not load_season(simulated_case).log_mean.equals(load_season(backfilled_case).log_mean)


@pytest.fixture(scope="module")
def cluster_client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def run_and_kill_worker(client, simulated_case, job, task_name):
    """Call `job` with the cluster configured, and kill the first worker that is given a task named `task_name`."""
    client.wait_for_workers(2)
    simulated_case.append_to_config(f'[dask]\nscheduler = "{client.scheduler.address}"')
    pids = client.run(os.getpid)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(job)
        busy_workers = []
        while not (busy_workers or future.done()):
            time.sleep(0.01)
            busy_workers = [worker for worker, tasks in client.processing().items() if task_name in str(tasks)]
        if busy_workers:
            os.kill(pids[busy_workers[0]], signal.SIGKILL)
        future.result()
    assert busy_workers
    assert not list(simulated_case.output_directory.rglob(".partial-*"))


def test_cluster_results_are_identical_after_worker_is_killed(backfilled_case, simulated_case, cluster_client):
    run_and_kill_worker(cluster_client, simulated_case, partial(simulated_case.backfill, START, END), "issue")
    assert_same_results(simulated_case, backfilled_case)


def test_exposure_on_cluster_is_identical_after_worker_is_killed(backfilled_case, tmp_path, cluster_client):
    local, remote = (backfilled_case.copy(tmp_path / name) for name in ("local", "remote"))
    local_job, remote_job = (
        partial(estimate_exposure, simulated_case.config, "2024-08-04", "2024-08-04", draws=3)
        for simulated_case in (local, remote)
    )
    local_job()
    run_and_kill_worker(cluster_client, remote, remote_job, "estimate_days")
    for name in ("exposure.csv", "exposure_draws.parquet"):
        assert (remote.output_directory / name).read_bytes() == (local.output_directory / name).read_bytes()
    xr.testing.assert_equal(load_season(remote), load_season(local))


def test_unreachable_scheduler_raises_input_error(simulated_case, monkeypatch):
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        simulated_case.append_to_config(f'[dask]\nscheduler = "tcp://127.0.0.1:{unused_socket.getsockname()[1]}"')
        with pytest.raises(InputError, match="No dask scheduler answers"):
            simulated_case.backfill(START, END)


@pytest.mark.parametrize(
    ("start", "every", "message"),
    [("2024-08-06", "24h", "before --start"), (START, "90min", "whole number"), (START, "daily", "not a duration")],
)
def test_invalid_period_exits_with_status_2(simulated_case, run_cli, start, every, message):
    exit_status, _, stderr = run_cli(
        "backfill", simulated_case.config, "--start", start, "--end", END, "--every", every
    )
    assert exit_status == 2
    assert message in stderr


def test_eta_excludes_skipped_tasks(monkeypatch):
    monkeypatch.setattr(steps.time, "monotonic", lambda: 60)
    progress = steps.Progress(total=10, start_seconds=0)
    progress.advance("first", 5, skipped=True)
    assert progress.estimate_remaining_time() is None
    progress.advance("second", 1)
    assert (progress.fraction, progress.estimate_remaining_time()) == (0.6, timedelta(minutes=4))
