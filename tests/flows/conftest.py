import os
import shutil
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import dask.threaded
import pandas as pd
import pytest
import xarray as xr

from smokecal.configs.loading import load_settings
from smokecal.flows.backfill import run_backfill
from smokecal.flows.cli import main
from smokecal.flows.cycle import run_cycle
from smokecal.flows.demo.simulation import simulate
from smokecal.flows.server import NO_TELEMETRY


@dataclass
class Case:
    """A tiny simulated season, with runs at 00Z from 1 to 6 August 2024, that a test may change."""

    directory: Path

    @property
    def config(self):
        return self.directory / "config.toml"

    @property
    def output_directory(self):
        return self.directory / "output"

    @property
    def settings(self):
        return load_settings(self.config)

    def copy(self, directory):
        return Case(shutil.copytree(self.directory, directory))

    def replace_in_config(self, old, new):
        assert old in self.config.read_text()
        self.config.write_text(self.config.read_text().replace(old, new))

    def append_to_config(self, text):
        """Append lines to the configuration, whose last table is initially [operations]."""
        self.config.write_text(f"{self.config.read_text()}{text}\n")

    def configure_output(self, text):
        """Add lines to the table [output]."""
        self.replace_in_config("[output]\n", f"[output]\n{text}\n")

    def get_forecast_path(self, day):
        return self.directory / "forecasts" / f"202408{day:02d}00" / "smoke_dispersion.nc"

    def change_readings(self, change):
        """Apply `change`, which modifies a table of (end of hour, site) in place, to the monitors' file."""
        path = self.directory / "monitors_data.csv"
        table = pd.read_csv(path, index_col=0)
        labels = table.index
        table.index = pd.to_datetime(table.index).tz_localize(None) + pd.Timedelta(hours=1)
        change(table)
        table.set_axis(labels).to_csv(path, na_rep="NA")

    def set_readings(self, first, last, value):
        def change(table):
            table.loc[first:last] = value

        self.change_readings(change)

    def run(self, time, maps=False):
        return run_cycle(self.settings, self.output_directory, pd.Timestamp(time), maps=maps)

    def backfill(self, start, end, every="24h", **options):
        period = pd.Timestamp(start), pd.Timestamp(end), pd.Timedelta(every)
        return run_backfill(self.settings, self.output_directory, *period, maps=False, **options)

    def get_issue_directory(self, time):
        return self.output_directory / f"{pd.Timestamp(time):%Y%m%d%H}"

    def load_grid(self, time):
        return xr.load_dataset(self.get_issue_directory(time) / "calibrated.nc", decode_timedelta=False)


@pytest.fixture(autouse=True)
def no_prefect_server(monkeypatch, tmp_path):
    """Tests never connect to a Prefect server that the developer has configured."""
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.delenv("PREFECT_PROFILES_PATH", raising=False)
    for name, value in (NO_TELEMETRY | {"PREFECT_HOME": str(tmp_path / "prefect")}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def base_case(tmp_path_factory):
    """Read-only: the simulated inputs, with no output. Fewer draws than the default make each cycle faster."""
    simulated_case = Case(simulate(tmp_path_factory.mktemp("tiny")).parent)
    simulated_case.replace_in_config("[operations]", "[output]\ndraws = 60\n\n[operations]")
    return simulated_case


@pytest.fixture(scope="session")
def shared_issued_case(base_case, tmp_path_factory):
    """Read-only: the case after one cycle, at 2024-08-05 06Z."""
    simulated_case = base_case.copy(tmp_path_factory.mktemp("issued") / "case")
    simulated_case.run("2024-08-05T06")
    return simulated_case


@pytest.fixture
def simulated_case(base_case, tmp_path):
    return base_case.copy(tmp_path / "case")


@pytest.fixture
def issued_case(shared_issued_case, tmp_path):
    return shared_issued_case.copy(tmp_path / "issued")


@pytest.fixture
def open_case():
    return Case


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command line in this process, and returns (exit status, stdout, stderr)."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["smokecal", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def fork_process():
    """A class that calls a function in a forked process, which needs no imports and which a test may kill."""
    children = []

    class ChildProcess:
        def __init__(self, function):
            self.pid = os.fork()
            if self.pid:
                children.append(self)
                return
            dask.threaded.default_pool = None  # fork does not copy their threads
            dask.threaded.pools.clear()
            try:
                function()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

        def send_signal(self, signal_number):
            os.kill(self.pid, signal_number)

        def wait(self):
            children.remove(self)
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    yield ChildProcess
    for child in children[:]:
        child.send_signal(signal.SIGKILL)
        child.wait()
