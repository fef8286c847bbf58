"""How the cycle grows with monitors, cells and the training window, on simulated inputs.

    python -m benchmarks.speed.scale [west] [window] [tenth] [continent] [--beside OTHER/bin/smokecal]

`continent` takes many minutes and about 10 GB of disk; `tenth` is a tenth of it. `--beside` times another
installation on the same inputs.
"""

import argparse
import shutil
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.measurement import (
    SMOKECAL_COMMAND,
    ResourceUsage,
    create_scratch_directory,
    measure_command,
    measure_python,
    print_header,
    print_row,
    simulate_case,
)

START = datetime(2023, 6, 1)
# By name: the label, the days of training, and the arguments of `Scenario`.
CASES = {
    "washington": ("55 monitors, 88 x 198 cells", 30, ""),
    "west": (
        "550 monitors, 264 x 514 cells",
        30,
        "bbox=(-128.55, 39.75, -108.03, 50.27), margin=0, monitors=550, fires=25",
    ),
    "window": ("55 monitors, 88 x 198 cells, 300-day window", 300, ""),
    "tenth": (
        "150 monitors, 238 x 553 cells, three 48 h runs",
        30,
        "bbox=(-122, 38, -99.92, 47.48), margin=0, monitors=150, fires=4, run_hours=48, first_run_day=28",
    ),
    "continent": (
        "1,500 monitors, 751 x 1751 cells, three 48 h runs",
        30,
        "bbox=(-132, 21, -62, 51), margin=0, monitors=1500, fires=40, run_hours=48, first_run_day=28",
    ),
}
TIME_REFIT = """
import time, pandas as pd
from pathlib import Path
from smokecal.configs.loading import load_settings
from smokecal.flows.fitting import FitStore
from smokecal.flows.inputs import Inputs
config = Path({config!r})
fits = FitStore(Inputs(load_settings(config), config.parent / "output"))
started = time.perf_counter()
assert fits.get_serving_fit(pd.Timestamp({time!r})).refitted
print(time.perf_counter() - started)
"""


def prepare_inputs(directory: Path, days: int, scenario: str) -> tuple[Path, str, str]:
    """Simulate a case, and return its configuration and two consecutive issue times."""
    config = simulate_case(directory, f"Scenario(start=datetime{START.timetuple()[:3]}, days={days + 1}, {scenario})")
    config.write_text(f'{config.read_text()}\n[model]\nwindow = "{days}d"\n')
    first, later = (f"{START + timedelta(days=days, hours=hour):%Y-%m-%dT%H}" for hour in (0, 1))
    return config, first, later


def measure_cycles(days: int, scenario: str) -> tuple[ResourceUsage, ResourceUsage, ResourceUsage]:
    """Return the usage of the first cycle in an empty directory, of a refit alone, and of a later hour's cycle."""
    with create_scratch_directory() as directory:
        config, first, later = prepare_inputs(Path(directory), days, scenario)
        cold = measure_command(*SMOKECAL_COMMAND, "run", config, "--issue-time", first, "--no-maps")
        shutil.rmtree(config.parent / "output" / "fits")
        refit = measure_python(TIME_REFIT.format(config=str(config), time=first))
        hourly = measure_command(*SMOKECAL_COMMAND, "run", config, "--issue-time", later, "--no-maps")
    return cold, ResourceUsage(float(refit.output), refit.cpu_seconds, refit.gigabytes, ""), hourly


def compare_installations(names: list[str], other: Path) -> None:
    print_header("Case", "Installation", "First cycle", "Hourly cycle", "Its CPU time")
    for label, days, scenario in map(CASES.__getitem__, names):
        with create_scratch_directory() as directory:
            config, *times = prepare_inputs(Path(directory), days, scenario)
            for name, command in (("this", SMOKECAL_COMMAND), ("other", [other])):
                cold, hourly = (
                    measure_command(*command, "run", config, "--issue-time", time, "--no-maps") for time in times
                )
                shutil.rmtree(config.parent / "output")
                print_row(label, name, cold, hourly, f"{hourly.cpu_seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["west", "window"])
    parser.add_argument("--beside", type=Path)
    arguments = parser.parse_args()
    names = ["washington", *arguments.cases]
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if arguments.beside:
        compare_installations(arguments.cases, arguments.beside)
        return
    print_header("Case", "First cycle", "Refit", "x Washington", "Hourly cycle", "x Washington")
    reference = None
    for name in names:
        label, days, scenario = CASES[name]
        cold, refit, hourly = measure_cycles(days, scenario)
        reference = reference or (cold, refit, hourly)
        print_row(
            label,
            cold,
            refit,
            f"{refit.seconds / reference[1].seconds:.1f}",
            hourly,
            f"{hourly.seconds / reference[2].seconds:.1f}",
        )


if __name__ == "__main__":
    main()
