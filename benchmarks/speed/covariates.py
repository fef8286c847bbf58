"""Ring covariates of a smoky 72-hour PNW-4km run, against SciPy's `grey_dilation` and `fftconvolve` cut at 3r.

    python -m benchmarks.speed.covariates [--case DIR] [--scipy-hours 3]

SciPy's time does not depend on the values, so it is timed on a few hours and scaled to 72. smokecal's time includes the
grid's weights, but not loading the compiled kernels. The NAM-3km rows tile the same smoke over 1751 x 751 cells.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks.cases import prepare_case
from benchmarks.measurement import WORK_DIRECTORY, measure_command, print_header, print_row

RUN_PATH = "forecasts/2015082200/smoke_dispersion.nc"
WORKLOADS = {
    "grid": "PNW-4km, every cell",
    "window": "PNW-4km, Washington's cells",
    "monitors": "PNW-4km, 60 monitors",
    "large": "NAM-3km, every cell, in chunks",
    "large monitors": "NAM-3km, 1,500 monitors",
}


def iter_scipy_covariates(field):
    """Yield the mean and maximum for each radius and hour, with one stencil from the central cell's size."""
    import numpy as np
    from scipy.ndimage import grey_dilation
    from scipy.signal import fftconvolve

    row_km = 111.195 * float(field.lat[1] - field.lat[0])
    column_km = 111.195 * float(field.lon[1] - field.lon[0]) * np.cos(np.radians(float(field.lat.mean())))
    for radius in (10, 20, 30, 40, 50):
        rows = int(3 * radius / row_km)
        columns = int(3 * radius / column_km)
        distance = np.hypot(row_km * np.arange(-rows, rows + 1)[:, None], column_km * np.arange(-columns, columns + 1))
        footprint = (distance > 0) & (distance <= 3 * radius)
        weights = np.exp(-distance / radius) * footprint
        total = fftconvolve(np.ones(field.shape[1:]), weights, "same")
        for hour in field.to_numpy():
            yield fftconvolve(hour, weights, "same") / total
            log_values = np.log(hour + 1e-30)
            yield np.exp(
                grey_dilation(log_values, footprint=footprint, structure=-distance / radius, mode="constant", cval=-99)
            )


def compute_max_error(field, covariates, rows, columns):
    """Return the largest absolute error of (time, cell, covariate) values against the untruncated definition."""
    import numpy as np

    from smokecal.ingest.common.geodesy import compute_distance_km

    lat = field.lat.to_numpy()
    lon = field.lon.to_numpy()
    log_pm25 = field.to_numpy().astype(float)
    max_error = 0.0
    for cell, (row_index, column_index) in enumerate(zip(rows, columns, strict=True)):
        distance = compute_distance_km(lat[row_index], lon[column_index], lat[:, None], lon)
        expected = [log_pm25[:, row_index, column_index]]
        previous = expected[0]
        for radius in (10, 20, 30, 40, 50):
            weights = np.exp(-distance / radius) * (distance > 0)
            mean = (log_pm25 * weights).sum(axis=(1, 2)) / weights.sum()
            expected += [mean - previous, (log_pm25 * weights).max(axis=(1, 2))]
            previous = mean
        max_error = max(max_error, np.abs(np.transpose(expected) - covariates[:, cell]).max())
    return max_error


def time_workload(name: str, path: Path, scipy_hours: int) -> dict[str, float]:
    import numpy as np
    import xarray as xr

    from smokecal.features import compute_cell_covariates, ring_covariates
    from smokecal.features.rings import subtract_inner_means
    from smokecal.ingest import read_forecast

    field = np.log1p(read_forecast(path))
    rng = np.random.default_rng(0)
    if name.startswith("large"):
        coords = {"lat": 25 + 0.033 * np.arange(751), "lon": -127 + 0.034 * np.arange(1751)}
        values = field.to_numpy()[:, np.arange(751)[:, None] % field.shape[1], np.arange(1751) % field.shape[2]]
        field = xr.DataArray(np.ascontiguousarray(values), coords, field.dims)
        del values
    window = (slice(144, 232), slice(94, 292)) if name in ("window", "monitors") else (slice(None), slice(None))
    count = 1500 if name == "large monitors" else 60
    rows, columns = (
        rng.choice(np.arange(size)[part], count) for size, part in zip(field.shape[1:], window, strict=True)
    )
    ring_covariates(field[:1, :9, :9].chunk() + 1).compute()
    compute_cell_covariates(field[:1, :9, :9] + 1, [0], [0])

    started = time.perf_counter()
    if name == "scipy":
        sum(1 for _ in iter_scipy_covariates(field[:scipy_hours]))
        return {"seconds": (time.perf_counter() - started) * len(field) / scipy_hours}
    if name.endswith("monitors"):
        sampled = compute_cell_covariates(field, rows, columns)
        subtract_inner_means(sampled.T)
    else:
        grid = ring_covariates(field.chunk(time=1) if name == "large" else field, window)
        indexers = {
            axis: xr.DataArray(field[axis].to_numpy()[index]) for axis, index in (("lat", rows), ("lon", columns))
        }
        sampled = grid.sel(indexers).to_numpy().transpose(1, 2, 0)
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "error": compute_max_error(field[::36], sampled[::36], rows[:12], columns[:12])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--case", type=Path, default=WORK_DIRECTORY / "real", help="the `real` case; written if it is absent"
    )
    parser.add_argument("--scipy-hours", type=int, default=3)
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        print(json.dumps(time_workload(arguments.work, arguments.case / RUN_PATH, arguments.scipy_hours)))
        return
    command = [sys.executable, "-m", __spec__.name, "--case", prepare_case("real", arguments.case), "--scipy-hours"]
    print_header("Work, 72 hours", "Time", "Peak memory", "Largest error", "Speed against SciPy (target 50x)")
    usage = measure_command(*command, arguments.scipy_hours, "--work", "scipy")
    scipy_seconds = json.loads(usage.output)["seconds"]
    print_row(f"PNW-4km, SciPy, scaled from {arguments.scipy_hours} hours", f"{scipy_seconds:.0f} s", "", "", "1x")
    for name, label in WORKLOADS.items():
        usage = measure_command(*command, 0, "--work", name)
        seconds, error = json.loads(usage.output).values()
        ratio = f"{scipy_seconds / seconds:.0f}x" if name == "grid" else ""
        print_row(label, f"{seconds:.2f} s", f"{usage.gigabytes:.2f} GB", f"{error:.0e}", ratio)


if __name__ == "__main__":
    main()
