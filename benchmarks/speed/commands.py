"""Every command and public Python call, small and large, on simulated inputs.

    python -m benchmarks.speed.commands [GROUP ...] [--size small|large] [--baseline] [--seed N]

Small is 8 monitors on 16 x 21 cells for 6 days, or a table of 200 x 5. Large is 55 monitors on 88 x 198 cells, the
size of Washington, for 8 days, or a table of 1,000 x 10. The rows of a group run once each, in order, and share an
output directory, as in use. --baseline adds release 0.2 on the same inputs, for all but the desk.

`benchmarks.speed.targets` has `demo`, the `thesis` fit, and the large `exposure` and `evaluate --pairs`. The calls
`run`, `estimate_exposure` and `evaluate_forecasts`, and the supporting models' `fit` and `predict`, are timed through
their commands. The first use of an installation also compiles its numba kernels.
"""

import argparse
import json
import shlex
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measurement import (
    BASELINE_COMMIT,
    ROOT,
    Installation,
    ProcessTreeSampler,
    ResourceUsage,
    build_environment,
    create_scratch_directory,
    measure_command,
    measure_python,
    print_header,
    print_row,
    simulate_case,
)
from benchmarks.speed.desk import time_desk

type Rows = Iterator[tuple[str, ResourceUsage]]


class Size(NamedTuple):
    scenario: str
    day_count: int
    row_count: int
    column_count: int
    training_site_count: int
    training_window_count: int


SIZES = {"small": Size("TINY", 6, 200, 5, 5, 12), "large": Size("Scenario()", 8, 1000, 10, 20, 24)}
SIZE_INDEPENDENT_GROUPS = {"setup", "serve"}
LARGE_ROWS_IN_TARGETS = {"exposure, 2 days", "evaluate --pairs"}
SERVE_TIMEOUT_SECONDS = 600
HEALTH_CHECKS = {"status", "check"}  # their exit status 1 is a result, not a failure
SETUP_COMMANDS = {"--help": "--help", "init": "init", "init --region": "init --region Montana"}
INPUT_COMMANDS = {
    "inspect, a grid": "inspect {grid}",
    "inspect, monitors": "inspect {case}/monitors_data.csv",
    "check": "check {config} --issue-time {end}",
}
SERVICE_COMMANDS = {
    "run --no-maps, the first": "run {review} --issue-time {end}T00 --out {out} --no-maps",
    "edit": "edit {review} --name 'Chelan County' --date {end} --category Hazardous --reason Fire --out {out}",
    "run, the first with maps": "run {review} --issue-time {end}T01 --out {out}",
    "approve": "approve {review} --out {out}",
    "status": "status {review} --out {out}",
}
STUDY_COMMANDS = {
    "backfill, 2 issues": "backfill {config} --start {start} --end {end} --out {out} --no-maps",
    "exposure, 2 days": "exposure {config} --start {start} --end {end} --out {out}",
    "evaluate, 2 issues": "evaluate {config} --start {start} --end {end} --every 24h --out {out}",
    "evaluate --split": "evaluate {config} --start {first} --split {start} --end {end} --out {out}",
    "evaluate --pairs": "evaluate --pairs {case}/pairs.csv --start {start} --out {out}",
}
MODEL_COMMANDS = {
    f"model {kind}": f"model {kind} {{case}}/{table}.csv --response y --out {{out}}"
    for kind, table in {"additive": "table", "logistic": "binary", "quantile": "table", "hpr": "series"}.items()
}
LEARN_COMMANDS = {"learn": "learn {case}/network.csv --spells {training_window_count} --folds 0 --out {out}"}
WRITE_TABLES = """
import numpy as np, pandas as pd
rng = np.random.default_rng({seed})
table = pd.DataFrame(rng.uniform(size=({row_count}, {column_count}))).add_prefix("x")
table["y"] = np.sin(6 * table.x0) + 2 * table.x1 + rng.normal(0, 0.5, len(table))
table.to_csv("{case}/table.csv", index=False)
table.assign(y=1 * (table.y > 1)).to_csv("{case}/binary.csv", index=False)
table[["x0", "y"]].to_csv("{case}/series.csv", index=False)

sites = pd.read_csv("{case}/monitors_meta.csv", index_col=0)[["latitude", "longitude"]]
days = pd.read_csv("{case}/monitors_data.csv", index_col=0, parse_dates=True).resample("D").mean()
pairs = days.rename_axis(index="time", columns="site").stack().rename("observed").reset_index().join(sites, on="site")
pairs["forecast"] = pairs.observed.abs() * rng.lognormal(size=len(pairs))
pairs.dropna().to_csv("{case}/pairs.csv", index=False)

times = pd.date_range("2022-07-01", periods=48 * 24, freq="h", tz="UTC", name="time")
noise = pd.DataFrame(rng.normal(size=(len(times), {training_site_count})), times)
waves = noise.ewm(span=14).mean().ewm(span=14).mean()
network = np.exp(3 + 4 * waves).round(2).rename_axis(columns="site").stack().rename("pm25").reset_index()
network.assign(latitude=40 + 0.3 * network.site, longitude=-120.0).to_csv("{case}/network.csv", index=False)
"""


@dataclass(frozen=True)
class Workspace:
    """One installation's empty directory for one group, and the values of the commands' placeholders."""

    installation: Installation
    size: str
    directory: Path
    placeholders: dict[str, Any]

    @property
    def output_directory(self) -> Path:
        return self.directory / "output"

    def build_command(self, template: str) -> list[str]:
        words = (word.format(**self.placeholders, out=self.output_directory) for word in shlex.split(template))
        return [*self.installation.smokecal, *words]


def prepare_inputs(case: Path, size: Size, seed: int) -> dict[str, Any]:
    """Simulate a season that ends today, since `serve` uses the current hour, and return the placeholders' values."""
    today = datetime.now(UTC).date()
    dates = {"first": today - timedelta(size.day_count - 1), "start": today - timedelta(3), "end": today - timedelta(2)}
    changes = f"days={size.day_count}, start=datetime{dates['first'].timetuple()[:3]}, seed={seed}"
    config = simulate_case(case, f"Scenario(**vars({size.scenario}) | dict({changes}))")
    review_config = case / "review.toml"
    review_config.write_text(f"{config.read_text()}review = true\n")
    measure_python(WRITE_TABLES.format(case=case, seed=seed, **size._asdict()))
    paths = {"case": case, "config": config, "review": review_config, "grid": max(case.glob("forecasts/*/*.nc"))}
    return paths | dates | size._asdict()


def time_commands(commands: dict[str, str], workspace: Workspace) -> Rows:
    for name, template in commands.items():
        if workspace.size == "large" and name in LARGE_ROWS_IN_TARGETS:
            continue
        statuses = (0, 1) if name in HEALTH_CHECKS else (0,)
        with create_scratch_directory() as directory:  # `init` writes in the working directory
            usage = measure_command(*workspace.build_command(template), statuses=statuses, cwd=Path(directory))
        yield name, usage


def time_service(workspace: Workspace) -> Rows:
    """Time a first issue, an edit, a draft and its approval, and then the desk on that output."""
    yield from time_commands(SERVICE_COMMANDS, workspace)
    if workspace.installation.name != BASELINE_COMMIT:  # whose desk has other routes
        yield from time_desk(workspace.build_command("desk {review} --out {out}"))


def time_serve(workspace: Workspace) -> Rows:
    """Time the first product, with the creation of the embedded Prefect server's database."""
    command = workspace.build_command("serve {config} --out {out} --no-maps --port 0")
    environment = {name: value for name, value in build_environment().items() if not name.startswith("PREFECT_")}
    environment["PREFECT_HOME"] = str(workspace.directory / "prefect")
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            with ProcessTreeSampler(process.pid) as sampler:
                while not (workspace.output_directory / "index.html").exists():
                    if process.poll() is not None or time.perf_counter() - started > SERVE_TIMEOUT_SECONDS:
                        raise RuntimeError(f"{shlex.join(command)} made no product")
                    time.sleep(0.2)
            usage = ResourceUsage(time.perf_counter() - started, sampler.cpu_seconds, sampler.peak_bytes / 1e9, "")
        finally:
            process.terminate()
    yield "serve, to the first product", usage


def time_calls(workspace: Workspace) -> Rows:
    arguments = workspace.placeholders["case"], workspace.output_directory, workspace.placeholders["end"]
    usage = measure_command(*workspace.installation.python, Path(__file__).with_name("calls.py"), *arguments)
    for name, seconds, cpu_seconds in map(json.loads, usage.output.splitlines()):
        yield name, ResourceUsage(seconds, cpu_seconds, 0, "")


GROUPS = {
    "setup": partial(time_commands, SETUP_COMMANDS),
    "inputs": partial(time_commands, INPUT_COMMANDS),
    "service": time_service,
    "serve": time_serve,
    "study": partial(time_commands, STUDY_COMMANDS),
    "model": partial(time_commands, MODEL_COMMANDS),
    "learn": partial(time_commands, LEARN_COMMANDS),
    "calls": time_calls,
}


def report_group(group: str, size: str, installations: list[Installation], placeholders: dict[str, Any]) -> None:
    """Print a row for each measurement of this tree, with that of any baseline after it. Unmeasured cells are empty."""
    results = []
    for installation in installations:
        with create_scratch_directory() as directory:
            results.append(dict(GROUPS[group](Workspace(installation, size, Path(directory), placeholders))))
    for name, usage in results[0].items():
        cells = [f"{usage.seconds:.2f} s", usage.cpu_seconds and f"{usage.cpu_seconds:.2f} s"]
        cells.append(usage.gigabytes and f"{usage.gigabytes:.2f} GB")
        for baseline in (rows.get(name) for rows in results[1:]):
            cells += [f"{baseline.seconds:.2f} s", f"{baseline.seconds / usage.seconds:.1f}x"] if baseline else ["", ""]
        print_row(f"`{name}`", "" if group in SIZE_INDEPENDENT_GROUPS else size, *(cell or "" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", choices=GROUPS, help="default: all")
    parser.add_argument("--size", choices=SIZES, help="default: both")
    parser.add_argument("--baseline", action="store_true", help=f"also time commit {BASELINE_COMMIT}")
    parser.add_argument("--seed", type=int, default=1, help="of the simulated inputs; the demo and the tests use 0")
    arguments = parser.parse_args()
    installations = [Installation.from_source("current", ROOT)]
    if arguments.baseline:
        installations.append(Installation.from_commit(BASELINE_COMMIT))
    print_header("Work", "Size", "Time", "CPU", "Peak memory", *[BASELINE_COMMIT, "Speed-up"] * arguments.baseline)
    for index, size in enumerate([arguments.size] if arguments.size else SIZES):
        with create_scratch_directory() as directory:
            placeholders = prepare_inputs(Path(directory), SIZES[size], arguments.seed)
            for group in arguments.groups or GROUPS:
                if index == 0 or group not in SIZE_INDEPENDENT_GROUPS:
                    report_group(group, size, installations, placeholders)


if __name__ == "__main__":
    main()
