"""Recovery from kills, full disks, concurrent runs and corrupt files, and the safety of users' files."""

import errno
import gc
import itertools
import os
import random
import resource
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread, Timer

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr

from smokecal.configs.errors import InputError
from smokecal.flows import cycle
from smokecal.flows.inputs import Inputs
from smokecal.flows.provenance import find_newest_inits
from smokecal.flows.storage.directory import LockTimeoutError, lock_output_directory
from smokecal.flows.storage.issues import Manifest, list_issue_directories, stage_directory
from smokecal.ingest.download import client

NOW = "2024-08-05T06"
NEXT = "2024-08-05T07"
TOMORROW = "2024-08-06T06"
KILL_STRIDE = 0.125  # the mean distance between kills, as a fraction of a cycle's file operations
MODIFYING_EVENTS = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "shutil.rmtree"}


def assert_products_are_complete(simulated_case):
    output_directory = simulated_case.output_directory
    directories = list_issue_directories(output_directory)
    assert directories == sorted(output_directory.glob("[0-9]*"))
    for directory in directories:
        manifest = Manifest.read(directory)
        assert sorted(path.name for path in directory.iterdir()) == sorted([*manifest.files, "issue.json"])
        assert simulated_case.load_grid(manifest.issue_time).pm25.notnull().all()
        assert all(len(pd.read_csv(directory / name)) for name in ("sites.csv", "outlook.csv"))
        assert len(pd.read_parquet(output_directory / "record" / f"{directory.name}.parquet"))
    front_page = (output_directory / "index.html").read_text()
    assert any(directory.name in front_page for directory in directories)


def assert_recovers(simulated_case, time, expected):
    assert simulated_case.run(time).mode == "normal"
    xr.testing.assert_equal(simulated_case.load_grid(time), expected)
    assert_products_are_complete(simulated_case)
    assert not list(simulated_case.output_directory.rglob(".*"))


@pytest.mark.parametrize("time", [NOW, TOMORROW], ids=["replacing a product", "with a new run and a refit"])
def test_sigkill_at_random_file_operations_loses_nothing(shared_issued_case, issued_case, tmp_path, fork_process, time):
    """Each kill follows a count of changes to files, so it does not depend on the machine's speed."""
    rng = random.Random(0)
    operations = itertools.count()
    count_file = tmp_path / "operations"

    def run_until(simulated_case, operation_index, delay_seconds):
        def count_operation(event, arguments):
            is_write = event in MODIFYING_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            if is_write and str(tmp_path) in str(arguments) and next(operations) == operation_index:
                Timer(delay_seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()

        sys.addaudithook(count_operation)
        simulated_case.run(time)
        count_file.write_text(str(next(operations)))

    control_case = shared_issued_case.copy(tmp_path / "control")
    assert fork_process(partial(run_until, control_case, None, 0)).wait() == 0
    operation_count = int(count_file.read_text())
    previous_grid = shared_issued_case.load_grid(NOW)
    status = -signal.SIGKILL
    run_count = 0
    while status == -signal.SIGKILL:  # each run starts from the files that the previous kill left, and is killed later
        operation_index = int((run_count + rng.random()) * KILL_STRIDE * operation_count)
        status = fork_process(partial(run_until, issued_case, operation_index, rng.uniform(0, 0.003))).wait()
        run_count += 1
        assert_products_are_complete(issued_case)
        xr.testing.assert_equal(issued_case.load_grid(NOW), previous_grid)
    assert status == 0
    assert run_count > 5
    assert_recovers(issued_case, time, control_case.load_grid(time))


def test_file_size_limit_leaves_the_previous_issue(issued_case, shared_issued_case, fork_process):
    def run_with_size_limit(max_bytes):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
        with pytest.raises(OSError):
            issued_case.run(NOW)

    expected = Manifest.read(shared_issued_case.get_issue_directory(NOW))
    for max_bytes in (0, 3_000, 100_000):
        assert fork_process(partial(run_with_size_limit, max_bytes)).wait() == 0, max_bytes
        assert Manifest.read(issued_case.get_issue_directory(NOW)) == expected
        assert_products_are_complete(issued_case)
    assert_recovers(issued_case, NOW, shared_issued_case.load_grid(NOW))


def test_full_disk_gives_one_message(issued_case, shared_issued_case, run_cli, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_no_space)
        exit_status, _, stderr = run_cli("run", issued_case.config, "--issue-time", NEXT, "--no-maps")
    assert (exit_status, len(stderr.splitlines())) == (1, 1)
    assert "No space left" in stderr
    assert not issued_case.get_issue_directory(NEXT).exists()
    assert_recovers(issued_case, NOW, shared_issued_case.load_grid(NOW))


def test_concurrent_cycles_are_serialized(simulated_case, shared_issued_case, fork_process, tmp_path, monkeypatch):
    make_issue = cycle.make_issue
    marker = tmp_path / "in-progress"

    def make_issue_exclusively(*arguments, **options):
        marker.mkdir()
        manifest = make_issue(*arguments, **options)
        marker.rmdir()
        return manifest

    monkeypatch.setattr(cycle, "make_issue", make_issue_exclusively)
    children = [fork_process(partial(simulated_case.run, time)) for time in (NOW, NOW, NEXT)]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert_products_are_complete(simulated_case)
    xr.testing.assert_equal(simulated_case.load_grid(NOW), shared_issued_case.load_grid(NOW))


def test_stalled_cycle_is_displaced_and_cannot_publish(issued_case, fork_process, monkeypatch):
    def run_and_stall():
        os.setpgid(0, 0)  # a stopped process receives SIGHUP if its group is orphaned
        write = cycle.write_products

        def write_and_stop(*args, **kwargs):
            outlook = write(*args, **kwargs)
            os.kill(os.getpid(), signal.SIGSTOP)
            return outlook

        cycle.write_products = write_and_stop
        with pytest.raises(OSError):
            issued_case.run("2024-08-05T09")

    child = fork_process(run_and_stall)
    os.waitpid(child.pid, os.WUNTRACED)
    expired_time = time.time() - 3600
    os.utime(issued_case.output_directory / "state" / "run.lease", (expired_time, expired_time))
    issued_case.run(NEXT)
    child.send_signal(signal.SIGCONT)
    assert child.wait() == 0
    assert list_issue_directories(issued_case.output_directory)[-1] == issued_case.get_issue_directory(NEXT)
    assert_products_are_complete(issued_case)


def test_renewed_lease_is_not_displaced(tmp_path, monkeypatch):
    monkeypatch.setattr("smokecal.flows.storage.directory.POLL_INTERVAL_SECONDS", 0.01)
    with lock_output_directory(tmp_path, timedelta(hours=1)) as lease:
        os.utime(lease.path, (time.time() + 3600,) * 2)
        with pytest.raises(LockTimeoutError), lock_output_directory(tmp_path, timedelta(seconds=0.05)):
            pass
        lease.renew()


@pytest.mark.parametrize("damage", ["emptied", "truncated", "overwritten", "flipped"])
def test_cycle_recovers_from_corruption_of_every_cache_and_state_file(issued_case, shared_issued_case, damage):
    for path in issued_case.output_directory.rglob("*"):
        if path.is_file() and path.parent not in (issued_case.output_directory, issued_case.get_issue_directory(NOW)):
            data = bytearray(path.read_bytes())
            middle = len(data) // 2
            flipped = data[:middle] + bytes(byte ^ 0x55 for byte in data[middle : middle + 4]) + data[middle + 4 :]
            noise = random.Random(0).randbytes(len(data))
            contents = {"emptied": b"", "truncated": data[:middle], "overwritten": noise, "flipped": flipped}
            path.write_bytes(contents[damage])
    assert_recovers(issued_case, NOW, shared_issued_case.load_grid(NOW))


def test_corrupt_record_or_manifest_does_not_stop_later_cycles(issued_case):
    (issued_case.output_directory / "record" / "2024080506.parquet").write_text("lost")
    (issued_case.get_issue_directory(NOW) / "issue.json").write_text("{")
    assert issued_case.run(NEXT).skill == []


def test_kill_between_renames_is_recovered_without_atomic_exchange(issued_case, shared_issued_case, monkeypatch):
    monkeypatch.setattr("smokecal.flows.storage.issues._exchange_directories", lambda *directories: False)
    assert_recovers(issued_case, NOW, shared_issued_case.load_grid(NOW))
    issued_case.get_issue_directory(NOW).rename(issued_case.output_directory / ".replaced-2024080506")
    issued_case.run(NEXT)
    xr.testing.assert_equal(issued_case.load_grid(NOW), shared_issued_case.load_grid(NOW))


def test_failing_forecast_server_degrades_then_recovers(simulated_case, shared_issued_case, monkeypatch):
    fault = None
    served_faults = set()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not (fault and "2024080500" in self.path):
                super().do_GET()
                return
            served_faults.add(fault)
            if fault == "stalled":
                self.rfile.read()  # until the client times out
            elif fault == "truncated":
                with self.send_head() as file:
                    self.wfile.write(file.read(5000))
            else:
                self.send_error(fault)

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(client, "BACKOFF_SECONDS", 0)
    timeout_seconds = client.READ_TIMEOUT_SECONDS
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=simulated_case.directory)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        simulated_case.replace_in_config('path = "forecasts', f'hours = [0]\npath = "{url}/forecasts')
        try:
            for fault in (403, 500, "truncated", "stalled", 404):
                monkeypatch.setattr(client, "READ_TIMEOUT_SECONDS", 1 if fault == "stalled" else timeout_seconds)
                inputs = Inputs(simulated_case.settings, simulated_case.output_directory)
                snapshot = cycle.ingest_inputs(inputs, pd.Timestamp(NOW))
                assert fault in served_faults
                newest_inits = find_newest_inits(snapshot.runs, snapshot.issue_time)
                assert newest_inits == {"bluesky": pd.Timestamp("2024-08-04")}, fault
            assert simulated_case.run(NOW).mode == "late forecast"
            fault = None
            assert simulated_case.run(NOW).mode == "normal"
        finally:
            server.shutdown()
    xr.testing.assert_equal(simulated_case.load_grid(NOW).pm25_raw, shared_issued_case.load_grid(NOW).pm25_raw)


def test_repeated_cycles_leak_no_memory_or_descriptors(issued_case):
    """benchmarks.speed.soak does the same for 720 hours."""
    process = psutil.Process()
    usage = []
    for hours in np.split(pd.date_range(NEXT, periods=6, freq="h").to_numpy(), [2]):
        for hour in hours:
            issued_case.run(hour)
        gc.collect()
        usage.append(np.array([process.memory_info().rss, process.num_fds(), len(gc.get_objects())]))
    assert (usage[1] - usage[0] <= [20e6, 0, 3300]).all(), usage


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    "command", [["run", "--issue-time", "2024-08-05"], ["backfill", "--start", "2024-07-30", "--end", "2024-08-05"]]
)
def test_forecast_directory_as_output_is_refused(simulated_case, run_cli, command):
    before = read_tree(simulated_case.directory)
    exit_status, _, stderr = run_cli(*command, simulated_case.config, "--out", simulated_case.directory / "forecasts")
    assert exit_status == 2
    assert "was not written by smokecal" in stderr
    assert read_tree(simulated_case.directory) == before


@pytest.mark.parametrize("name", ["season.nc", "exposure.csv"])
def test_backfill_does_not_overwrite_user_files(simulated_case, name):
    simulated_case.output_directory.mkdir()
    (simulated_case.output_directory / name).write_text("user data")
    with pytest.raises(InputError, match=name):
        simulated_case.backfill(NOW, NOW)
    assert read_tree(simulated_case.output_directory) == {simulated_case.output_directory / name: b"user data"}


@pytest.mark.parametrize("manifest", ["valid", "corrupt"])
def test_user_files_in_an_issue_survive_a_rerun(issued_case, manifest):
    directory = issued_case.get_issue_directory(NOW)
    user_files = [
        directory / "notes.txt",
        directory / "maps/deep/user.png",
        issued_case.output_directory / ".partial-user",
        issued_case.output_directory / ".replaced-x",
    ]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
    (directory / "empty").mkdir()
    (directory / "link").symlink_to(issued_case.directory / "forecasts")
    if manifest == "corrupt":
        (directory / "issue.json").write_text("{")
    new_manifest = issued_case.run(NOW)
    assert [path.read_text() for path in user_files] == ["user data"] * 4
    assert (directory / "empty").is_dir()
    assert (directory / "link").readlink() == issued_case.directory / "forecasts"
    assert Manifest.read(directory) == new_manifest
    assert "notes.txt" not in new_manifest.files


def test_user_file_with_a_product_name_stops_the_issue(issued_case):
    (issued_case.get_issue_directory(NOW) / "index.html").write_text("user data")
    before = read_tree(issued_case.output_directory)
    with (
        pytest.raises(InputError, match=r"index\.html"),
        stage_directory(issued_case.get_issue_directory(NOW)) as directory,
    ):
        (directory / "index.html").write_text("product")
    assert read_tree(issued_case.output_directory) == before
