"""The hourly cycle, the demo and the 2015 backfill, as whole processes.

python -m benchmarks.speed.hourly_cycle [--case DIR] [--backfill]
"""

import argparse
from pathlib import Path

from benchmarks.cases import prepare_case
from benchmarks.measurement import (
    SMOKECAL_COMMAND,
    WORK_DIRECTORY,
    ResourceUsage,
    create_scratch_directory,
    measure_command,
    print_header,
    print_row,
)


def print_usage(label: str, usage: ResourceUsage) -> None:
    print_row(label, f"{usage.seconds:.2f} s", f"{usage.cpu_seconds:.2f} s", f"{usage.gigabytes:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case", type=Path, default=WORK_DIRECTORY / "real", help="the `real` case; written if it is absent"
    )
    parser.add_argument("--backfill", action="store_true", help="time the season's backfill instead")
    arguments = parser.parse_args()
    config = prepare_case("real", arguments.case) / "config.toml"

    print_header("Work", "Time", "CPU", "Peak memory")
    with create_scratch_directory() as output:
        if arguments.backfill:
            period = ["--start", "2015-08-13", "--end", "2015-09-16"]
            backfill = [*SMOKECAL_COMMAND, "backfill", config, *period, "--out", output, "--no-maps"]
            print_usage("Backfill: 35 daily issues and `season.nc`", measure_command(*backfill))
            print_usage("The same again, with nothing left to do", measure_command(*backfill))
            return

        def measure_run(time: str, *flags: str) -> ResourceUsage:
            return measure_command(*SMOKECAL_COMMAND, "run", config, "--issue-time", time, "--out", output, *flags)

        print_usage(
            "`--help`",
            min((measure_command(*SMOKECAL_COMMAND, "--help") for _ in range(5)), key=lambda usage: usage.seconds),
        )
        print_usage("First `run --no-maps` in an empty directory", measure_run("2015-08-23T00", "--no-maps"))
        for hour in ("01", "02", "06"):
            print_usage(f"A later hour's `run --no-maps`, {hour}Z", measure_run(f"2015-08-23T{hour}", "--no-maps"))
        print_usage("First `run` with maps", measure_run("2015-08-23T07"))
        print_usage("A later hour's `run` with maps", measure_run("2015-08-23T08"))
        print_usage("`run --no-maps` with a new forecast and a refit", measure_run("2015-08-24T00", "--no-maps"))
        print_usage("`demo`", measure_command(*SMOKECAL_COMMAND, "demo", "--out", Path(output) / "demo"))


if __name__ == "__main__":
    main()
