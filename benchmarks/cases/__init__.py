"""Inputs that several benchmarks share."""

import sys
from pathlib import Path

from benchmarks.measurement import measure_command
lazy from benchmarks.reference_data import get_data_path


def prepare_case(name: str, directory: Path, seed: int = 0) -> Path:
    """Write the Washington 2015 case `name` in `directory` unless it is there, and return `directory`.

    Raises FileNotFoundError if the reference data that it needs are missing.
    """
    if not (directory / "config.toml").exists():
        get_data_path("wa2015/monitors_data.csv" if name == "blank" else "wa2015/fires.csv")
        measure_command(sys.executable, "-m", "benchmarks.cases.washington", name, directory, "--seed", seed)
    return directory
