"""`evaluate --pairs` on two simulated years of daily means at 23 sites, with the baselines and the report.

python -m benchmarks.speed.pairs [--daily]
"""

import argparse
from pathlib import Path

from benchmarks.measurement import (
    SMOKECAL_COMMAND,
    create_scratch_directory,
    measure_command,
    measure_python,
    print_header,
    print_row,
)

WRITE_TABLE = """
import numpy as np, pandas as pd
from scipy.signal import lfilter
rng, times = np.random.default_rng(0), pd.date_range("2021-01-01", periods=730)
regional, local, error = (lfilter([0.6], [1, -0.8], rng.normal(size=(730, n)), axis=0) for n in (1, 23, 23))
table = pd.MultiIndex.from_product([times, range(23)], names=["time", "site"]).to_frame(index=False)
smoke = np.expm1(np.maximum(1.2 * regional + 0.6 * local, 0))
table.assign(
    latitude=np.tile(rng.uniform(45, 49, 23), 730), longitude=np.tile(rng.uniform(-116, -104, 23), 730),
    observed=(smoke + rng.gamma(6, 0.8, smoke.shape)).ravel(), forecast=(smoke * np.exp(0.6 * error)).ravel(),
).to_csv({path!r}, index=False)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--daily", action="store_true", help="also time a refit on every day")
    refit_options = {"the default": ()} | ({"every day": ("--refit-every", "1d")} if parser.parse_args().daily else {})
    print_header("Refits", "Time", "CPU")
    with create_scratch_directory() as directory:
        path = str(Path(directory) / "pairs.csv")
        measure_python(WRITE_TABLE.format(path=path))
        for name, flags in refit_options.items():
            usage = measure_command(
                *SMOKECAL_COMMAND, "evaluate", "--pairs", path, "--start", "2021-01-02", *flags, "--out", directory
            )
            print_row(name, f"{usage.seconds:.0f} s", f"{usage.cpu_seconds:.0f} s")


if __name__ == "__main__":
    main()
