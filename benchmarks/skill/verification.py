"""The tables of docs/verification.md, and further checks of skill, as Markdown.

    python -m benchmarks.skill.verification [PART ...] [--case NAME=DIR ...] [--lightgbm] [--rscript PATH]

Run `python -m benchmarks.skill.pretrain` first, for a post-processor that was trained without 2015.
Cases that are not given are written to benchmarks/work. With --rscript, mgcv joins the baselines:
`micromamba create -p DIR -c conda-forge r-mgcv` installs it, with DIR/bin/Rscript.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measurement import WORK_DIRECTORY, print_header, print_row
from benchmarks.skill import forecast_models, washington
from benchmarks.skill.runner import SkillRunner, Tables

PARTS: dict[str, Callable[[SkillRunner], Tables]] = {
    "montana": forecast_models.score_montana,
    "los-angeles": forecast_models.score_los_angeles,
    "useless": forecast_models.score_useless_model,
    "first-plume": forecast_models.score_first_plume,
    "blank": partial(washington.score_at_monitors, "blank"),
    "twin": partial(washington.score_at_monitors, "twin"),
    "real": partial(washington.score_at_monitors, "real"),
    "held-out": washington.score_held_out_sites,
    "every-cell": washington.score_every_cell,
    "split": washington.score_split,
}


def print_table(rows: list[dict[str, object]]) -> None:
    headings = list(dict.fromkeys(name for row in rows for name in row))
    print_header(*headings)
    for row in rows:
        values = (row.get(name, "") for name in headings)
        print_row(*(f"{value:.3f}" if isinstance(value, float) else value for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--case", nargs="+", metavar="NAME=DIR", default=[], help="a case that is already written")
    parser.add_argument(
        "--out", type=Path, default=WORK_DIRECTORY / "skill", help="keeps the covariates and the baselines' results"
    )
    parser.add_argument("--lightgbm", action="store_true", help="add LightGBM to the baselines at the monitors")
    parser.add_argument("--rscript", metavar="PATH", help="add mgcv too")
    parser.add_argument("--folds", type=int, default=8, help="of held-out sites; 99 leaves out one at a time")
    arguments = parser.parse_args()
    cases = {name: Path(directory).resolve() for name, _, directory in (text.partition("=") for text in arguments.case)}
    runner = SkillRunner(arguments.out.resolve(), cases, arguments.lightgbm, arguments.rscript, arguments.folds)
    runner.output_directory.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        started = time.perf_counter()
        try:
            tables = PARTS[part](runner)
        except FileNotFoundError as error:
            print(f"{part} is skipped: {error}", file=sys.stderr)
            continue
        for name, rows in tables.items():
            print(f"{name}\n")
            print_table(rows)
            print()
        print(f"({part}: {time.perf_counter() - started:.0f} s)\n", flush=True)


if __name__ == "__main__":
    main()
