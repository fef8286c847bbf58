"""The cycle that ingests a new HRRR or RRFS run, with the real monitors of August 2023.

    python -m benchmarks.speed.sources [CASE ...] [--beside CHECKOUT_OR_COMMAND] [--directory DIR] [--prepare]

The runs are full-size GRIB2 of simulated smoke, served on loopback by the tests' mock of NOAA's server. Their
download is timed, and their encoding is not. The set-up is an earlier cycle, which fits the model and fills the caches.
With --directory it is kept and reused, and --prepare stops after it. The national cases need 20 GB of disk.
"""

import argparse
import hashlib
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.measurement import ResourceUsage, create_scratch_directory, measure_command, print_header, print_row

REPOSITORY = Path(__file__).resolve().parents[2]
INIT_TIME = datetime(2023, 8, 20, 6)
SETUP_INIT_TIME = INIT_TIME - timedelta(hours=6)
SETUP_LAST_LEAD = 7  # the new run replaces later leads, so omitting them shortens only the set-up
DELAY_HOURS = {"hrrr": 2, "rrfs": 4}
US_BOX = [-125, 24.5, -66.9, 49.4]
OTHER_US_TIMEZONES = [f"America/{city}" for city in ("Los_Angeles", "Phoenix", "Chicago", "New_York", "Halifax")]
PROJECTED_CORE_COUNT = 32
CONFIG = """
[region]
bbox = {bbox}
timezone = "America/Denver"
{region_keys}
[[forecast]]
source = "{source}"
mirror = "{url}"

[[monitors]]
path = '{monitors}'
timezone = "UTC"
{tables}"""
# Runs the command line, and prints the measurements that `compute_graph` logs.
INSTRUMENTED_MAIN = """
import logging, runpy, sys
handler = logging.StreamHandler(sys.stdout)
handler.addFilter(lambda record: record.funcName == "compute_graph")
handler.format = lambda record: "graph " + " ".join(map(str, record.args))
logger = logging.getLogger("smokecal.ingest.common.executors")
logger.addHandler(handler)
logger.setLevel(logging.DEBUG)
runpy.run_module("smokecal.flows", run_name="__main__")
"""
INSTRUMENTED_COMMAND = [sys.executable, "-c", INSTRUMENTED_MAIN]


@dataclass(frozen=True)
class Case:
    """A region and a model. `region_keys` and `tables` are further TOML for the configuration."""

    label: str
    bbox: list[float]
    source: str = "hrrr"
    maps: bool = False
    region_keys: str = ""
    tables: str = ""


CASES = {
    "montana": Case("Montana, 48 hours, every map", [-116.1, 44.3, -104, 49], maps=True),
    "tenth": Case("A tenth of the contiguous US, 48 hours, no maps", [-112, 37, -93.6, 44.9]),
    "us": Case("The contiguous US at 3 km, 48 hours, no maps", US_BOX),
    "us_products": Case(
        "The contiguous US at 3 km, 84 hours, every product",
        US_BOX,
        "rrfs",
        maps=True,
        region_keys=f"other_timezones = {json.dumps(OTHER_US_TIMEZONES)}\n",
        tables='\n[output]\ngis = ["geotiff", "geojson", "kmz"]\n',
    ),
}


def prepare_case(name: str, command: Sequence[object], directory: Path) -> Path:
    """Run the set-up cycle of case `name` with `command`, unless `directory` has it, and return its directory."""
    case = CASES[name]
    key = hashlib.sha256(repr(list(map(str, command))).encode()).hexdigest()[:8]
    case_directory = directory.resolve() / f"{name}-{key}"
    if not (case_directory / "prepared").exists():
        shutil.rmtree(case_directory, ignore_errors=True)
        case_directory.mkdir(parents=True)
        with _start_server(case.source, directory) as server:
            (case_directory / "config.toml").write_text(CONFIG.format(**vars(case), **server))
            _run_cycle(case, command, case_directory, SETUP_INIT_TIME)
        (case_directory / "output").rename(case_directory / "prepared")
    return case_directory


def measure_case(name: str, command: Sequence[object], directory: Path) -> ResourceUsage:
    """Return the usage of the cycle with the new run. It starts from a copy of the state that the set-up left."""
    case_directory = prepare_case(name, command, directory)
    shutil.rmtree(case_directory / "output", ignore_errors=True)
    shutil.copytree(case_directory / "prepared", case_directory / "output", symlinks=True)
    with _start_server(CASES[name].source, directory):
        return _run_cycle(CASES[name], command, case_directory, INIT_TIME)


def print_graph_parts(usage: ResourceUsage) -> None:
    """Print the CPU seconds of an instrumented cycle's parts, and the time that they project for a cluster.

    time = outside + max(tasks / PROJECTED_CORE_COUNT, writer), because the client writes while the workers compute.
    """
    graphs = [list(map(float, line.split()[1:])) for line in usage.output.splitlines() if line.startswith("graph ")]
    output_count, task_seconds, writer_seconds = map(sum, zip(*graphs, strict=True))
    outside_seconds = usage.cpu_seconds - task_seconds - writer_seconds
    projection = outside_seconds + max(task_seconds / PROJECTED_CORE_COUNT, writer_seconds)
    print(
        f"CPU seconds: {task_seconds:.1f} parallel, in the graph's {output_count:.0f} outputs; {writer_seconds:.1f} "
        f"serial, in its writer; {outside_seconds:.1f} outside the graph, counted as serial. "
        f"Projected for {PROJECTED_CORE_COUNT} cores, without transfers: {projection:.0f} s."
    )


def serve_runs(source: str, directory: Path) -> None:
    """Encode the two runs of `source` into `directory`, print the server's address, and serve until stdin closes."""
    import numpy as np
    from scipy.ndimage import gaussian_filter

    from benchmarks.reference_data import get_data_path
    from tests import publishers
    from tests.grib_files import HRRR_GRID

    url_template = {
        "hrrr": "/hrrr.{0:%Y%m%d}/conus/hrrr.t{0:%H}z.wrfsfcf{1:02d}.grib2",
        "rrfs": "/rrfs.{0:%Y%m%d/%H}/rrfs.t{0:%H}z.2dfld.3km.f{1:03d}.conus.grib2",
    }[source]
    last_leads = {SETUP_INIT_TIME: SETUP_LAST_LEAD, INIT_TIME: publishers.LAST_LEAD[source]}
    urls = [url_template.format(init, lead) for init, last in last_leads.items() for lead in range(last + 1)]
    files = {url + suffix: directory / "grib" / (url[1:] + suffix) for url in urls for suffix in ("", ".idx")}
    if missing := {url: path for url, path in files.items() if not path.exists()}:
        noise = np.random.default_rng(0).normal(size=(HRRR_GRID.rows, HRRR_GRID.columns))
        layers = {size: gaussian_filter(noise, size) for size in (2, 8, 40)}
        pattern = sum(layer / layer.std() * size**0.5 for size, layer in layers.items())
        smoke = np.maximum(np.expm1(1.5 * pattern / pattern.std()), 0)  # half of the cells are nonzero

        def get_shifted_field(_latitude: np.ndarray, _longitude: np.ndarray, time: datetime) -> np.ndarray:
            return np.roll(smoke, 5 * ((time - INIT_TIME) // timedelta(hours=1)), axis=1)

        with publishers.Publishers(get_shifted_field) as encoder:
            for url, path in missing.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path = path.with_name("partial")
                temporary_path.write_bytes(encoder.get_content(url)[0])
                temporary_path.rename(path)
    # The URL is part of the key of a stored fit, so the port must stay the same. With `now`, only `files` exist.
    port_path = directory / "port"
    port = int(port_path.read_text()) if port_path.exists() else 0
    with publishers.Publishers(now=datetime.min, files=files, port=port) as server:
        port_path.write_text(server.url.rpartition(":")[2])
        print(json.dumps({"url": server.url, "monitors": str(get_data_path("networks/us_2023_08.csv.gz"))}), flush=True)
        sys.stdin.read()


@contextmanager
def _start_server(source: str, directory: Path) -> Iterator[dict[str, str]]:
    """Yield the `url` and `monitors` of the configuration, while a child process runs `serve_runs`."""
    command = [sys.executable, "-m", "benchmarks.speed.sources", "--serve", source, "--directory", directory.resolve()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=REPOSITORY) as server:
        yield json.loads(server.stdout.readline())


def _run_cycle(case: Case, command: Sequence[object], directory: Path, init_time: datetime) -> ResourceUsage:
    issue_time = init_time + timedelta(hours=DELAY_HOURS[case.source])
    options = ["--issue-time", f"{issue_time:%Y-%m-%dT%H}", *([] if case.maps else ["--no-maps"])]
    return measure_command(*command, "run", directory / "config.toml", *options, cwd=directory)


def _parse_command(text: str) -> list[str]:
    """Return the arguments that run smokecal, given a command line or a checkout that has `build/namespace`."""
    if not Path(text).is_dir():
        return shlex.split(text)
    return ["env", f"PYTHONPATH={Path(text).resolve() / 'build' / 'namespace'}", sys.executable, "-m", "smokecal.flows"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, default=["montana"])
    parser.add_argument("--beside", action="append", default=[], help="another checkout or command to time")
    parser.add_argument("--only-beside", action="store_true", help="skip this checkout")
    parser.add_argument("--directory", type=Path, help="keeps the inputs and the set-up for reuse")
    parser.add_argument("--prepare", action="store_true", help="stop after the set-up")
    parser.add_argument("--serve", choices=DELAY_HOURS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve_runs(arguments.serve, arguments.directory)
        return
    commands = {} if arguments.only_beside else {"this checkout": INSTRUMENTED_COMMAND}
    commands |= {text: _parse_command(text) for text in arguments.beside}
    with nullcontext(arguments.directory) if arguments.directory else create_scratch_directory() as directory:
        for name in arguments.cases:
            for command in commands.values():
                prepare_case(name, command, Path(directory))
        if arguments.prepare:
            return
        for name in arguments.cases:
            print_header(CASES[name].label, "Time and peak memory", "CPU time", "Relative time")
            usages = {}
            for label, command in commands.items():
                usage = measure_case(name, command, Path(directory))
                usages[label] = usage
                relative_time = usage.seconds / next(iter(usages.values())).seconds
                print_row(label, usage, f"{usage.cpu_seconds:.0f} s", f"{relative_time:.2f}")
            if "this checkout" in usages:
                print_graph_parts(usages["this checkout"])


if __name__ == "__main__":
    main()
