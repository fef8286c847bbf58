"""Thread pools, process pools and dask clusters."""

import logging
import os
import threading
import time
from functools import partial

import dask
import numpy as np
import psutil
import pytest
import xarray as xr
lazy from distributed import LocalCluster

from smokecal.configs.errors import InputError
from smokecal.ingest.common import executors
from smokecal.ingest.common.executors import compute_graph, create_executor, map_tiles, run_in_threads

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False, "protocol": "tcp://"}


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(executors.logger, "handle", lambda record: messages.append(record.getMessage()))
    return messages


@pytest.fixture
def job():
    def job(number):
        started = time.time()
        logging.getLogger("smokecal.job").warning("job %d", number)
        if number < 0:
            raise InputError("a negative number")
        time.sleep(600 if number == 99 else 0.02)
        return number**2, os.getpid(), started

    return job


@pytest.mark.slow
def test_process_pool_keeps_order_relays_warnings_and_stops_on_error(job, logged_warnings):
    with create_executor(None, 2) as executor:
        squares, pids, starts = zip(*executor(job, range(12)), strict=True)
        with pytest.raises(InputError, match="negative"):
            list(executor(job, [99, -1]))
    assert squares == tuple(number**2 for number in range(12))
    assert os.getpid() not in pids
    assert max(starts[2:5]) < starts[-1]
    assert logged_warnings == [f"job {number}" for number in range(12)]
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
def test_dead_worker_process_raises_os_error():
    with create_executor(None, 2) as executor, pytest.raises(OSError, match="worker process died"):
        list(executor(os._exit, [1, 1]))


@pytest.mark.slow
def test_cluster_times_out_without_workers_and_relays_warnings(job, logged_warnings, monkeypatch):
    monkeypatch.setattr(executors, "POLL_INTERVAL_SECONDS", 0.05)
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, create_executor(cluster.scheduler_address) as executor:
        with monkeypatch.context() as patch, pytest.raises(InputError, match="has no workers"):
            patch.setattr(executors, "WORKER_TIMEOUT_SECONDS", 0)
            list(executor(job, [1]))
        assert "Waiting" in logged_warnings[0]
        cluster.scale(1)
        assert [result[0] for result in executor(job, [2, 3])] == [4, 9]
    assert logged_warnings[-2:] == ["job 2", "job 3"]


def test_threads_return_results_in_order():
    assert run_in_threads(*(partial(pow, base, 2) for base in range(20))) == [base**2 for base in range(20)]


def test_thread_error_is_raised_only_after_running_tasks_finish():
    started = threading.Event()
    finished = threading.Event()

    def run_slowly():
        started.set()
        time.sleep(0.05)
        finished.set()

    with pytest.raises(ZeroDivisionError):
        run_in_threads(lambda: started.wait() / 0, run_slowly, max_workers=2)
    assert finished.is_set()


def test_graph_writes_every_tile_once_and_reads_lazy_or_loaded_arrays():
    values = xr.DataArray(np.arange(70.0).reshape(2, 5, 7), dims=("time", "lat", "lon"))
    arrays = {"loaded": values, "lazy": values.chunk(time=1, lon=2)}
    outputs = map_tiles(lambda window, tiles, scale: (window, scale * sum(tiles.values())), arrays, (2, 3), 10)
    totals = np.zeros(values.shape)

    def add_tile(result):
        totals[..., *result[0]] += result[1]

    compute_graph(outputs, add_tile)
    assert len(outputs) == 9
    np.testing.assert_array_equal(totals, 20 * values)


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["no workers", "no scheduler", "scheduler stops"])
def test_graph_runs_locally_if_the_cluster_is_unavailable(failure, logged_warnings, monkeypatch):
    results = []
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        address = cluster.scheduler_address
        if failure == "no workers":
            monkeypatch.setattr(executors, "WORKER_TIMEOUT_SECONDS", 0)
        elif failure == "no scheduler":
            monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 0.2)
            cluster.close()
        else:  # at the warning that there are no workers

            def close_cluster(record):
                logged_warnings.append(record.getMessage())
                cluster.close()

            monkeypatch.setattr(executors.logger, "handle", close_cluster)
        compute_graph([dask.delayed(pow)(3, 2)], results.append, address)
    assert results == [9]
    assert "on this machine" in logged_warnings[-1]
