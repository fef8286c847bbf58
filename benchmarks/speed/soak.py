"""Thirty simulated days of the hourly service in one process. CPU time, memory and disk per issue must stay flat.

    python -m benchmarks.speed.soak [--days 30] [--maps]

The region is small, so that costs that grow with the number of stored issues are conspicuous. Retention, an alert rule
and publishing to a directory are on, and the disk includes that directory.

The exit status is 1 if a quantity has grown from days 8-10 to the last three.
The reference is that late because the recent skill is scored on the last seven days. A shared machine's speed drifts,
so each issue's CPU time is compared as a ratio to that of a fixed workload that runs just after it.
"""

import argparse
import gc
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil

from benchmarks.measurement import create_scratch_directory, print_header, print_row
from smokecal.configs.loading import load_settings
from smokecal.flows.cycle import run_cycle
from smokecal.flows.demo.simulation import TINY, simulate

WINDOW_DAYS = 4
REFERENCE_DAYS = slice(7, 10)
MAX_GROWTH = {"relative_cpu": 1.25, "memory_mb": 1.1, "open_files": 1, "threads": 1, "added_kb": 1.25}
SCENARIO = replace(TINY, bbox=(-120.5, 47.2, -120.0, 47.6), run_hours=36, monitors=5)
PLACES = "name,latitude,longitude\nWenatchee,47.42,-120.31\n"
# It continues the simulated configuration's [operations].
CONFIG = f"""keep_products = "1d"
[model]
window = "{WINDOW_DAYS}d"
[output]
places = "places.csv"
draws = 50
[publish]
url = "public"
[[alerts]]
names = "Wenatchee"
"""


class DailyUsage(NamedTuple):
    """The state after a day's 24 issues. The CPU times are their medians, and `added_kb` is the growth per issue."""

    cpu_seconds: float
    relative_cpu: float
    memory_mb: float
    open_files: int
    threads: int
    added_kb: float
    cache_mb: float
    total_mb: float


def sum_file_sizes(directories: Iterable[Path]) -> int:
    """Return the bytes of all the files below `directories`. Hard links to one file count once."""
    stats = (path.stat() for directory in directories for path in directory.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def time_fixed_workload() -> float:
    """Return the CPU seconds of some operations on small tables, which resemble those of a small cycle."""
    started = time.process_time()
    for _ in range(40):
        table = pd.DataFrame({"key": [0, 1, 2] * 100, "value": range(300)})
        table.groupby("key").mean().to_csv()
    return time.process_time() - started


def run_service(directory: Path, day_count: int, maps: bool) -> Iterator[DailyUsage]:
    """Simulate the inputs in `directory`, and yield the usage after each day of hourly cycles."""
    scenario = replace(SCENARIO, days=WINDOW_DAYS + day_count)
    config = simulate(directory, scenario)
    config.write_text(config.read_text().replace("[forecast]", "[forecast]\nhours = [0]") + CONFIG)
    (directory / "places.csv").write_text(PLACES)
    output_directory = directory / "output"
    process = psutil.Process()
    previous_bytes = 0
    for day in scenario.init_times[WINDOW_DAYS:]:
        cpu_seconds = []
        relative_cpu = []
        for issue_time in pd.date_range(day, periods=24, freq="h"):
            started = time.process_time()
            run_cycle(load_settings(config), output_directory, issue_time, maps=maps)
            cpu_seconds.append(time.process_time() - started)
            relative_cpu.append(cpu_seconds[-1] / time_fixed_workload())
        total_bytes = sum_file_sizes([output_directory, directory / "public"])
        yield DailyUsage(
            cpu_seconds=pd.Series(cpu_seconds).median(),
            relative_cpu=pd.Series(relative_cpu).median(),
            memory_mb=process.memory_info().rss / 1e6,
            open_files=process.num_fds(),
            threads=process.num_threads(),
            added_kb=(total_bytes - previous_bytes) / 24 / 1e3,
            cache_mb=sum_file_sizes(output_directory / name for name in ("cache", "fits")) / 1e6,
            total_mb=total_bytes / 1e6,
        )
        previous_bytes = total_bytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--maps", action="store_true", help="also make the images and the page")
    arguments = parser.parse_args()
    gc.set_threshold(100_000)  # as the command line does
    print_header(
        "Day", "CPU s / issue", "Relative", "Memory MB", "Files", "Threads", "Added kB / issue", "Caches MB", "Disk MB"
    )
    rows = []
    with create_scratch_directory() as directory:
        for day, usage in enumerate(run_service(Path(directory), arguments.days, arguments.maps), 1):
            print_row(day, *(f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in usage))
            rows.append(usage)
    if len(rows) <= REFERENCE_DAYS.stop:
        return 0
    table = pd.DataFrame(rows)[list(MAX_GROWTH)]
    growth = table.tail(3).median() / table[REFERENCE_DAYS].median()
    print("\nGrowth:", ", ".join(f"{name} {factor:.2f}x" for name, factor in growth.items()))
    return int((growth > pd.Series(MAX_GROWTH)).any())


if __name__ == "__main__":
    sys.exit(main())
