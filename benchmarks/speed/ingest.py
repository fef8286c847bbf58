"""Reading full-size files, against plain pandas or xarray.

python -m benchmarks.speed.ingest
"""

import argparse
import zipfile
from pathlib import Path

from benchmarks.measurement import ResourceUsage, create_scratch_directory, measure_python, print_header, print_row
from benchmarks.reference_data import get_data_path

CONFIG = """
[region]
bbox = [-124.8, 45.5, -116.9, 49.0]
timezone = "America/Los_Angeles"
[forecast]
format = "bluesky"
path = "run.nc"
[[monitors]]
{feed}
"""
LOAD_STORE = """
import time
import pandas as pd
from pathlib import Path
from smokecal.configs.loading import load_settings
from smokecal.ingest.store import MonitorStore
started = time.process_time()
end = pd.Timestamp("2015-09-12")
store = MonitorStore(load_settings({config!r}), Path({config!r}).with_suffix(""))
store.refresh(end - pd.Timedelta(days=30), end)
assert len(store.load_observations(end, end - pd.Timedelta(days=30)).sites)
print(time.process_time() - started)
"""
WRITE_LARGE_RUN = """
import numpy as np, pandas as pd, xarray as xr
axes = dict(time=pd.date_range("2015-08-22 01:00", periods=72, freq="h"))
axes |= dict(lat=20 + 0.04 * np.arange(751), lon=-130 + 0.04 * np.arange(1751))
field = xr.DataArray(np.ones((72, 751, 1751), "f4"), axes, name="pm25", attrs=dict(units="ug/m3"))
field.to_netcdf({path!r}, format="NETCDF3_64BIT")
"""


def write_store_config(path: Path, feed: str) -> str:
    """Write a configuration with one monitor feed, and return the code that loads it into the store."""
    path.write_text(CONFIG.format(feed=feed))
    return LOAD_STORE.format(config=str(path))


def write_national_year(path: Path, copies: int) -> int:
    """Write Washington's real AQS rows and copies of them moved to other states, and return the row count."""
    with zipfile.ZipFile(get_data_path("feeds/hourly_88101_2015_WA.zip")) as source:
        header_line, _, rows = source.read(source.namelist()[0]).partition(b"\n")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("hourly.csv", "w", force_zip64=True) as file:
            file.write(header_line + b"\n" + rows)
            east = rows.replace(b",-12", b",-8").replace(b",-11", b",-9")
            for state in range(1, copies):
                file.write(east.replace(b'"53","', b'"%02d","' % state))
        return copies * rows.count(b"\n")


def print_comparison(label: str, usage: ResourceUsage, name: str, baseline_usage: ResourceUsage) -> None:
    ratios = f"{baseline_usage.seconds / usage.seconds:.1f}x", f"{baseline_usage.gigabytes / usage.gigabytes:.1f}x"
    print_row(label, usage, f"{name}: {baseline_usage}", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=66, help="of Washington's 136,060 AQS rows in the national file")
    copies = parser.parse_args().copies
    print_header("Work", "smokecal", "Baseline", "Speed ratio", "Memory ratio")
    with create_scratch_directory() as scratch_directory:
        directory = Path(scratch_directory)
        rows = write_national_year(directory / "aqs.zip", copies)
        usage = measure_python(write_store_config(directory / "aqs.toml", 'format = "aqs"\npath = "aqs.zip"'))
        baseline_usage = measure_python(
            f"import pandas as pd; pd.read_csv({str(directory / 'aqs.zip')!r}).query('Longitude < -116')"
        )
        print_comparison(
            f"AQS year of {rows:,} rows into the store (target: 1 GB)", usage, "pandas.read_csv", baseline_usage
        )

        path = str(directory / "run.nc")
        measure_python(WRITE_LARGE_RUN.format(path=path))
        usage = measure_python(f"from smokecal.ingest import read_forecast; read_forecast({path!r})")
        baseline_usage = measure_python(
            f"import xarray as xr; field = xr.load_dataarray({path!r}); field.where(field >= 0)"
        )
        print_comparison("A 72 h run of 1751 x 751 cells (0.38 GB)", usage, "xarray, masked", baseline_usage)

        pair = "\n".join(f"{kind} = '{get_data_path(f'wa2015/monitors_{kind}.csv')}'" for kind in ("meta", "data"))
        code = write_store_config(directory / "airfire.toml", f'format = "airfire"\n{pair}')
        for label in ("Washington's monitors, first hour", "Washington's monitors, a later hour"):
            print_row(label, f"{float(measure_python(code).output):.2f} s of CPU after imports", "", "", "")


if __name__ == "__main__":
    main()
