"""Installations to compare, the resource usage of child processes, and Markdown tables of results.

This module imports no numerical library, because a child's peak memory starts from its parent's.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

SMOKECAL_COMMAND = [sys.executable, "-m", "smokecal.flows"]
ROOT = Path(__file__).resolve().parents[1]
WORK_DIRECTORY = ROOT / "benchmarks" / "work"
PACKAGES = ("configs", "ingest", "features", "calibrate", "maps", "flows")
BASELINE_COMMIT = "340d42b"  # release 0.2, to which the speed targets are ratios
SAMPLE_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class ResourceUsage:
    """The wall time, CPU time, peak resident memory and standard output of a process with its descendants."""

    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gigabytes:.2f} GB"


@dataclass(frozen=True)
class Installation:
    """A source tree of smokecal that runs on this interpreter and its libraries.

    `namespace` is a directory in which `smokecal/` links to the tree's packages.
    """

    name: str
    namespace: Path

    @classmethod
    def from_source(cls, name: str, source_directory: Path) -> Self:
        """Return the installation of the packages in `source_directory`."""
        namespace = WORK_DIRECTORY / "namespaces" / name
        (namespace / "smokecal").mkdir(parents=True, exist_ok=True)
        for package in PACKAGES:
            link = namespace / "smokecal" / package
            link.unlink(missing_ok=True)
            link.symlink_to(source_directory / package)
        return cls(name, namespace)

    @classmethod
    def from_commit(cls, commit: str) -> Self:
        """Return the installation of a commit in this repository's history, extracted on first use."""
        source_directory = WORK_DIRECTORY / "sources" / commit
        if not source_directory.exists():
            archive = subprocess.check_output(["git", "archive", commit, *PACKAGES], cwd=ROOT)
            partial_directory = source_directory.with_suffix(".partial")
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(partial_directory)
            partial_directory.rename(source_directory)
        return cls.from_source(commit, source_directory)

    @property
    def python(self) -> list[str]:
        """The command that starts Python with this installation."""
        return ["env", f"PYTHONPATH={self.namespace}", sys.executable]

    @property
    def smokecal(self) -> list[str]:
        """The `smokecal` command."""
        return [*self.python, "-m", "smokecal.flows"]


class ProcessTreeSampler(threading.Thread):
    """A context in which the total memory and CPU time of a process and its descendants are sampled."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.peak_bytes = 0
        self._root = psutil.Process(pid)
        self._cpu_seconds: dict[int, float] = {}
        self._finished = threading.Event()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self.join()

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu_seconds.values())

    def run(self) -> None:
        while not self._finished.wait(SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.Error):  # a process exited during the sample
                self._sample()

    def _sample(self) -> None:
        processes = [self._root, *self._root.children(recursive=True)]
        self._cpu_seconds |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
        if len(processes) > 1 and psutil.LINUX:  # the proportional set size counts a shared page once
            total_bytes = sum(process.memory_full_info().pss for process in processes)
        else:
            total_bytes = sum(process.memory_info().rss for process in processes)
        self.peak_bytes = max(self.peak_bytes, total_bytes)


def build_environment() -> dict[str, str]:
    """Return this process's environment with no Prefect server configured, and with bytecode caching enabled."""
    return os.environ | {"PREFECT_API_URL": "", "PYTHONDONTWRITEBYTECODE": ""}


def measure_command(*command: object, statuses: tuple[int, ...] = (0,), cwd: Path | None = None) -> ResourceUsage:
    """Run `command` and return its usage. Exit unless its exit status is in `statuses`."""
    arguments = list(map(str, command))
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=cwd, env=build_environment()
        )
        # wait4 reports only the largest process's memory, and omits workers that a fork server started.
        with ProcessTreeSampler(process.pid) as sampler:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode not in statuses:
            sys.exit(f"{' '.join(arguments)} exited with status {process.returncode}:\n{stderr.read()}")
        peak_bytes = max(usage.ru_maxrss * (1 if psutil.MACOS else 1024), sampler.peak_bytes)
        cpu_seconds = max(usage.ru_utime + usage.ru_stime, sampler.cpu_seconds)
        return ResourceUsage(seconds, cpu_seconds, peak_bytes / 1e9, stdout.read())


def measure_python(code: str) -> ResourceUsage:
    """Run `code` in a new interpreter."""
    return measure_command(sys.executable, "-c", code)


def simulate_case(directory: Path, scenario: str) -> Path:
    """Simulate a season in a child process and return its configuration. `scenario` is the source of a `Scenario`."""
    measure_python(f"from smokecal.flows.demo.simulation import *; simulate(Path({str(directory)!r}), {scenario})")
    return directory / "config.toml"


def create_scratch_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary directory inside `WORK_DIRECTORY`, which is on disk where /tmp may be in memory."""
    WORK_DIRECTORY.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=WORK_DIRECTORY)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*headings: str) -> None:
    print_row(*headings)
    print_row(*["---"] * len(headings))
