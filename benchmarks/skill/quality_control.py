"""What quality control withholds from real networks.

python -m benchmarks.skill.quality_control [TABLE ...]

A table has the columns time (the hour's start, UTC), site, latitude, longitude and pm25.
"""

import argparse
from pathlib import Path

from benchmarks.measurement import print_header, print_row
from benchmarks.reference_data import SHARED_DIRECTORY
from smokecal.configs.feeds import TableOptions
from smokecal.ingest.monitors import read_file
from smokecal.ingest.monitors.layouts import MonitorFile
from smokecal.ingest.store import build_file_observations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, default=sorted(SHARED_DIRECTORY.glob("networks/*.csv.gz")))
    print_header("Network", "Kept", "Highest kept", "Lower bounds", "Withheld", "Highest withheld", "Reasons")
    for path in parser.parse_args().tables:
        file = MonitorFile(path, options=TableOptions(timezone="UTC"))
        observations = build_file_observations(read_file(file), file)
        accepted_count = observations.pm25.count().sum()
        flags = observations.flags
        reasons = ", ".join(f"{reason}: {count}" for reason, count in flags["reason"].value_counts().items())
        print_row(
            path.name,
            accepted_count,
            observations.pm25.max(axis=None),
            int(observations.readings["lower_bound"].sum()),
            len(flags),
            flags["pm25"].max(),
            reasons,
        )


if __name__ == "__main__":
    main()
