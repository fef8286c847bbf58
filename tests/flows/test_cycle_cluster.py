"""The hourly cycle on a dask cluster of real processes on loopback."""

import os
import shutil
import signal
from contextlib import suppress

import pytest
import xarray as xr
lazy import rasterio
lazy from distributed import LocalCluster, WorkerPlugin

from smokecal.maps import netcdf, streaming

ISSUE_TIME = "2024-08-05T07"


def create_killing_plugin(directory):
    """Return a plugin that logs the tasks that start, and kills the first worker that starts a second tile."""

    class KillOneWorker(WorkerPlugin):  # local, so that it is pickled by value for the workers
        tile_count = 0

        def transition(self, key, start, finish, **_):
            if finish != "executing":
                return
            with (directory / "tasks").open("a") as log:
                print(key, file=log)
            self.tile_count += "_reduce_tile" in str(key)
            if self.tile_count == 2:
                with suppress(FileExistsError):
                    (directory / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)

    return KillOneWorker()


def read_products(simulated_case):
    directory = simulated_case.get_issue_directory(ISSUE_TIME)
    products = {name: (directory / name).read_bytes() for name in ("outlook.csv", "sites.csv", "why.csv")}
    for name in ("hourly.tif", "daily.tif"):
        with rasterio.open(directory / "gis" / name) as raster:
            products[name] = raster.read().tobytes()
    return products, simulated_case.load_grid(ISSUE_TIME)


@pytest.mark.slow
def test_cluster_that_loses_a_worker_writes_the_same_products_as_threads(issued_case, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(netcdf, "SMALL_TILE_SHAPE", (8, 8))
    monkeypatch.setattr(streaming, "MAX_IN_MEMORY_VALUES", 0)
    issued_case.configure_output('pictures = []\ngis = ["geotiff"]')
    issued_case.run(ISSUE_TIME, maps=True)
    expected_products, expected_grid = read_products(issued_case)

    shutil.rmtree(issued_case.get_issue_directory(ISSUE_TIME))
    for path in issued_case.output_directory.glob("cache/covariates/*.region"):
        path.unlink()
    log_directory = tmp_path_factory.mktemp("cluster")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster:
        with cluster.get_client() as client:
            client.register_plugin(create_killing_plugin(log_directory))
        issued_case.append_to_config(f'[dask]\nscheduler = "{cluster.scheduler_address}"\n')
        issued_case.run(ISSUE_TIME, maps=True)

    products, grid = read_products(issued_case)
    assert products == expected_products
    xr.testing.assert_equal(grid, expected_grid)
    started_tasks = (log_directory / "tasks").read_text().splitlines()
    tile_tasks = [key for key in started_tasks if "_reduce_tile" in key]
    assert (log_directory / "killed").exists()
    assert len(tile_tasks) > len(set(tile_tasks)) == 6
    assert any("_cache_blocks" in key for key in started_tasks)
    assert not list(issued_case.output_directory.glob(".partial-*"))
