"""The speed and memory targets, each measured beside release 0.2 in one run.

    python -m benchmarks.speed.targets [ROW ...] [--prepare] [--no-baseline] [--repeat N] [--directory DIR]

The baseline is extracted from git history, and runs on the same interpreter, libraries and inputs. Each row's set-up is
not timed. It is kept in --directory and reused, and --prepare stops after it. Delete that directory after a change that
invalidates stored fits or caches. A shared machine's speed drifts, so --repeat alternates between the releases N times,
and reports the median run of each. The exit status is 1 if a target is missed.
"""

import argparse
import json
import random
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.cases import prepare_case
from benchmarks.measurement import (
    BASELINE_COMMIT,
    ROOT,
    WORK_DIRECTORY,
    Installation,
    ResourceUsage,
    create_scratch_directory,
    measure_command,
    print_header,
    print_row,
)
from benchmarks.reference_data import get_data_path
from benchmarks.speed import sources

WASHINGTON_BOX = (-124.8, 45.5, -116.9, 49.0)
WASHINGTON_SETUP_TIME = "2015-08-23T07"
WASHINGTON_ISSUE_TIMES = ("2015-08-23T08", "2015-08-23T09", "2015-08-23T10")
MIDWEST_OPTIONS = "--start 2023-05-15T12 --end 2023-07-30 --horizon 24 --every 24h --refit-every 4d"
MIDWEST_MODELS = "operational,persistence,raw"
EXPOSURE_POINT_COUNT = 100_000
EXPOSURE_OPTIONS = "--start 2015-08-20 --end 2015-08-26"
# Prints the wall and CPU seconds of three fits to the `days` before 1 September. A fit takes up to twice as long if its
# warm-up finds two modes, which depends on the seed.
FIT_THESIS = """
import json, sys, time
from pathlib import Path
import pandas as pd
from smokecal.calibrate import SpatialAdditive
from smokecal.configs.loading import load_settings
from smokecal.flows.inputs import Inputs
inputs = Inputs(load_settings(sys.argv[1]), Path(sys.argv[2]))
end = pd.Timestamp("2015-09-01")
span = pd.Timedelta(days=int(sys.argv[3]))
inputs.refresh(end - span, end)
history = inputs.history(end, span)
started = time.perf_counter(), time.process_time()
for seed in range(3):
    SpatialAdditive(preset="thesis", seed=seed, thesis=json.loads(sys.argv[4])).fit(history)
print(time.perf_counter() - started[0], time.process_time() - started[1])
"""


@dataclass(frozen=True)
class Target:
    """One row of the table.

    Attributes
    ----------
    label
        The work that is timed.
    prepare, measure
        Functions of an installation and of a directory that all rows share. `prepare` skips what is already there,
        and `measure` can be repeated.
    min_speedup
        The baseline's wall time over this tree's. If None, the baseline is not run.
    max_gigabytes
        The limit of this tree's peak memory.
    """

    label: str
    prepare: Callable[[Installation, Path], object]
    measure: Callable[[Installation, Path], ResourceUsage]
    min_speedup: float | None = None
    max_gigabytes: float | None = None

    def is_met(self, usage: ResourceUsage, speedup: float | None) -> bool:
        """Return whether the limits hold. A `speedup` of None was not measured, and is not checked."""
        is_fast = speedup is None or self.min_speedup is None or speedup >= self.min_speedup
        return is_fast and (self.max_gigabytes is None or usage.gigabytes < self.max_gigabytes)

    def format_limits(self) -> str:
        limits = (self.min_speedup and f"{self.min_speedup:g}x", self.max_gigabytes and f"{self.max_gigabytes:g} GB")
        return ", ".join(filter(None, limits))


def select_median(usages: Sequence[ResourceUsage]) -> ResourceUsage:
    """Return the one of `usages` with the median wall time."""
    return sorted(usages, key=lambda usage: usage.seconds)[len(usages) // 2]


def prepare_national(case: str, installation: Installation, directory: Path) -> None:
    sources.prepare_case(case, installation.smokecal, directory)


def measure_national(case: str, installation: Installation, directory: Path) -> ResourceUsage:
    return sources.measure_case(case, installation.smokecal, directory)


def prepare_washington(installation: Installation, directory: Path) -> Path:
    """Make one issue with every product, and return the directory with its output in `prepared`."""
    case = prepare_case("real", directory / "real")
    config = case / "every_product.toml"
    config.write_text((case / "config.toml").read_text() + '\n[output]\ngis = ["geotiff", "geojson", "kmz"]\n')
    state_directory = directory / f"washington-{installation.name}"
    if not (state_directory / "prepared").exists():
        shutil.rmtree(state_directory, ignore_errors=True)
        _run_washington(installation, state_directory, WASHINGTON_SETUP_TIME)
        (state_directory / "output").rename(state_directory / "prepared")
    return state_directory


def measure_washington(installation: Installation, directory: Path) -> ResourceUsage:
    """Return the usage of the median one of three consecutive hours."""
    state_directory = prepare_washington(installation, directory)
    shutil.rmtree(state_directory / "output", ignore_errors=True)
    shutil.copytree(state_directory / "prepared", state_directory / "output", symlinks=True)
    return select_median([_run_washington(installation, state_directory, time) for time in WASHINGTON_ISSUE_TIMES])


def _run_washington(installation: Installation, state_directory: Path, issue_time: str) -> ResourceUsage:
    config = state_directory.parent / "real" / "every_product.toml"
    options = ("--issue-time", issue_time, "--out", state_directory / "output")
    return measure_command(*installation.smokecal, "run", config, *options)


def compile_bytecode(installation: Installation, _directory: Path) -> None:
    """Compile the installation's modules, as an installer does."""
    measure_command(*installation.python, "-m", "compileall", "-q", *(installation.namespace / "smokecal").iterdir())


def measure_demo(installation: Installation, _directory: Path) -> ResourceUsage:
    """Return the usage of `demo` with empty caches of compiled kernels and fonts."""
    with create_scratch_directory() as scratch:
        caches = [f"{name}={scratch}/{name}" for name in ("NUMBA_CACHE_DIR", "MPLCONFIGDIR", "XDG_CACHE_HOME")]
        return measure_command("env", *caches, *installation.smokecal, "demo", "--out", Path(scratch, "demo"))


def run_evaluate(options: str, installation: Installation, _directory: Path) -> ResourceUsage:
    pairs = get_data_path("pairs/midwest_naqfc_hourly_2023.csv.gz")
    with create_scratch_directory() as output:
        arguments = ("--pairs", pairs, *options.split(), "--models", MIDWEST_MODELS, "--out", output)
        return measure_command(*installation.smokecal, "evaluate", *arguments)


def run_exposure(point_count: int, installation: Installation, directory: Path) -> ResourceUsage:
    config = prepare_case("real", directory / "real") / "config.toml"
    west, south, east, north = WASHINGTON_BOX
    rng = random.Random(0)
    rows = (f"{index},{rng.uniform(south, north):.5f},{rng.uniform(west, east):.5f}\n" for index in range(point_count))
    with create_scratch_directory() as scratch:
        points = Path(scratch, "points.csv")
        points.write_text("id,latitude,longitude\n" + "".join(rows))
        options = (*EXPOSURE_OPTIONS.split(), "--places", points, "--out", Path(scratch, "output"))
        return measure_command(*installation.smokecal, "exposure", config, *options)


def run_thesis(days: int, schedule: dict[str, int], installation: Installation, directory: Path) -> ResourceUsage:
    """Return the time of the fits alone, on the `twin` case, whose forecast is strongly correlated with the truth."""
    case = prepare_case("twin", directory / "twin")
    usage = measure_command(
        *installation.python,
        "-c",
        FIT_THESIS,
        case / "config.toml",
        case / installation.name,
        days,
        json.dumps(schedule),
    )
    seconds, cpu_seconds = map(float, usage.output.split()[-2:])
    return replace(usage, seconds=seconds, cpu_seconds=cpu_seconds)


# A set-up that is a small run of the same work compiles the numba kernels that it needs.
TARGETS = {
    "us": Target(
        "The contiguous US at 3 km, a new 48-hour run, no maps",
        partial(prepare_national, "us"),
        partial(measure_national, "us"),
        min_speedup=2,
        max_gigabytes=3,
    ),
    "us_products": Target(
        "The same to 84 hours, with every product",
        partial(prepare_national, "us_products"),
        partial(measure_national, "us_products"),
        max_gigabytes=4,
    ),
    "washington": Target("Washington's hourly cycle with every product", prepare_washington, measure_washington, 3),
    "demo": Target("`demo` in a new environment, compiling included", compile_bytecode, measure_demo, 2),
    "evaluate": Target(
        "`evaluate --pairs` on the Midwest",
        partial(run_evaluate, "--start 2023-06-27T12 --end 2023-06-28T12 --horizon 24 --every 24h"),
        partial(run_evaluate, MIDWEST_OPTIONS),
        min_speedup=5,
    ),
    "exposure": Target(
        f"`exposure` at {EXPOSURE_POINT_COUNT:,} points for 7 days",
        partial(run_exposure, 10),
        partial(run_exposure, EXPOSURE_POINT_COUNT),
        min_speedup=2,
    ),
    "thesis": Target(
        "Three `thesis` fits with a strong forecast, to 15 days, in two chains of a fixed length",
        partial(run_thesis, 2, {"chains": 2, "warmup": 40, "draws": 20, "max_draws": 0}),
        partial(run_thesis, 15, {"chains": 2, "max_draws": 0}),
        min_speedup=2,
    ),
}


def prepare_target(name: str, installation: Installation, directory: Path) -> None:
    """Run a row's set-up, unless it has already finished in `directory`."""
    marker = directory / f"{name}-{installation.name}.done"
    if not marker.exists():
        print(f"Preparing {name} for {installation.name}", file=sys.stderr, flush=True)
        TARGETS[name].prepare(installation, directory)
        marker.touch()


def report_target(target: Target, installations: list[Installation], directory: Path, repeat_count: int) -> bool:
    """Measure and print one row for this tree and any baseline after it. Return whether the target is met."""
    rounds = [[target.measure(installation, directory) for installation in installations] for _ in range(repeat_count)]
    current, *baselines = usages = [select_median(runs) for runs in zip(*rounds, strict=True)]
    cells = [f"{usage.seconds:.1f} s, {usage.cpu_seconds:.1f} s, {usage.gigabytes:.2f} GB" for usage in usages]
    speedup = baselines[0].seconds / current.seconds if baselines else None
    is_met = target.is_met(current, speedup)
    if baselines:
        comparison = [cells[1], f"{speedup:.2f}x", f"{baselines[0].cpu_seconds / current.cpu_seconds:.2f}x"]
    else:
        comparison = ["", "", ""]
    outcome = "not compared" if is_met and target.min_speedup and not baselines else "met" if is_met else "missed"
    print_row(target.label, cells[0], *comparison, target.format_limits(), outcome)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=TARGETS, help="default: all")
    parser.add_argument("--prepare", action="store_true", help="run only the set-up")
    parser.add_argument("--no-baseline", action="store_true", help="measure only this tree")
    parser.add_argument("--repeat", type=int, default=1, help="runs of each release")
    parser.add_argument("--directory", type=Path, default=WORK_DIRECTORY / "targets", help="holds the set-up")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    current = Installation.from_source("current", ROOT)
    baselines = [] if arguments.no_baseline else [Installation.from_commit(BASELINE_COMMIT)]
    rows = {
        name: [current, *baselines] if TARGETS[name].min_speedup else [current] for name in arguments.rows or TARGETS
    }
    for name, installations in rows.items():
        for installation in installations:
            prepare_target(name, installation, directory)
    if arguments.prepare:
        return 0
    print_header("Work", "This tree: time, CPU, memory", BASELINE_COMMIT, "Speed-up", "In CPU", "Target", "Result")
    results = [
        report_target(TARGETS[name], installations, directory, arguments.repeat) for name, installations in rows.items()
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
