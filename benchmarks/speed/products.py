"""Time the writing of one issue's products, and measure their size.

    python -m benchmarks.speed.products [--region US] [--hours 85] [--maps] [--out DIR]

The forecast and its sampler are synthetic, so the times are those of the products alone, with the
geography already cached. `US` has the cells of the contiguous US at 3 km, its counties, and 1,175 monitors.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.measurement import print_header, print_row
from smokecal.calibrate.distribution import KNOT
from smokecal.configs.loading import load_settings
from smokecal.configs.presets import find_region_preset, write_region_config
from smokecal.ingest.common.grid import Grid
from smokecal.ingest.observations import Observations
from smokecal.maps.geography.atlas import load_boundaries
from smokecal.maps.geography.places import load_places
from smokecal.maps.geography.zones import load_zones
from smokecal.maps.issue import Issue, Provenance
from smokecal.maps.netcdf import get_tile_shape
from smokecal.maps.products import write_products

MONITOR_COUNTS = {"WA": 55, "US": 1175}
NORMAL_SCORES = np.linspace(-3, 3, 9)


def simulate_prediction(lead, latitude, longitude):
    """Return moving plumes over clean air, on the dimensions that the arguments broadcast to."""
    plumes = (np.sin(latitude / 2 + lead / 9) * np.sin((longitude + latitude) / 3 - lead / 7)).clip(0) ** 4
    median = (1.6 + 4 * plumes * (1 + 0.15 * np.sin(9 * longitude) * np.sin(11 * latitude))).astype(np.float32)
    offsets = xr.DataArray(NORMAL_SCORES + 0.1 * NORMAL_SCORES**2, {KNOT: NORMAL_SCORES}) * (0.4 + lead / 100)
    return xr.Dataset(
        {"log_quantile": offsets.astype(np.float32) + median, "pm25_raw": (150 * plumes).astype(np.float32)}
    )


def simulate_issue(bbox, cell_degrees, monitor_count, hour_count):
    """Return an issue whose grid is lazy, as a cycle's is."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2023-08-20T08", periods=hour_count, freq="h")
    lead = xr.DataArray(np.arange(hour_count), {"time": times})
    grid = Grid(*(np.arange(bbox[low], bbox[low + 2], cell_degrees) for low in (1, 0)))
    axes = zip(("lat", "lon"), (grid.lat, grid.lon), get_tile_shape(hour_count, *grid.shape), strict=True)
    lazy_axes = (xr.DataArray(dask.array.from_array(axis, size), {name: axis}) for name, axis, size in axes)
    prediction = simulate_prediction(lead, *lazy_axes).transpose(KNOT, "time", "lat", "lon")
    ids = [f"site-{number}" for number in range(monitor_count)]
    latitude, longitude = (
        xr.DataArray(rng.choice(axis, monitor_count), {"site": ids}) for axis in (grid.lat, grid.lon)
    )
    at_monitors = simulate_prediction(lead, latitude, longitude).transpose(KNOT, "time", "site")
    sites = pd.DataFrame({"name": ids, "latitude": latitude, "longitude": longitude, "class": "reference"}, ids)
    readings = pd.DataFrame(
        rng.gamma(2, 8, (72, monitor_count)), pd.date_range(end=times[0], periods=72, freq="h"), ids
    )
    scores = rng.standard_normal((2000, hour_count, 1), np.float32)

    def sample_ranks(latitude, longitude, count, *, joint=True):
        return np.repeat(scores[:count], len(latitude), axis=2)

    provenance = Provenance("normal", times[0], times[0], simulated=True)
    return Issue(
        times[0],
        prediction,
        at_monitors,
        Observations.from_tables(sites, readings),
        sample_ranks,
        provenance,
        raw_forecasts={"hrrr": prediction.pm25_raw},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--region", choices=MONITOR_COUNTS, default="WA")
    parser.add_argument("--resolution", type=float, default=0.03, help="the cell size in degrees")
    parser.add_argument("--hours", type=int, default=49)
    parser.add_argument("--maps", action="store_true")
    parser.add_argument("--out", type=Path, help="keep the products and the cached geography in this directory")
    arguments = parser.parse_args()
    preset = find_region_preset(arguments.region)
    issue = simulate_issue(preset.box, arguments.resolution, MONITOR_COUNTS[arguments.region], arguments.hours)
    with tempfile.TemporaryDirectory() as name:
        output = arguments.out or Path(name)
        settings = load_settings(write_region_config(preset, Path(name)))
        load_places(settings, output)
        load_zones(settings, output, issue.cells)
        load_boundaries(output, issue.cells.bounds)
        start_seconds = time.perf_counter()
        start_cpu_seconds = time.process_time()
        write_products(issue, settings, output / "issue", maps=arguments.maps)
        seconds = time.perf_counter() - start_seconds
        cpu_seconds = time.process_time() - start_cpu_seconds
        byte_count = sum(path.stat().st_size for path in (output / "issue").rglob("*"))
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print_header("Cells", "Hours", "Time", "CPU", "Peak memory", "On disk")
    usage = f"{seconds:.1f} s", f"{cpu_seconds:.1f} s", f"{peak_gigabytes:.1f} GB", f"{byte_count / 1e6:.1f} MB"
    print_row(f"{issue.cells.size:,}", arguments.hours, *usage)


if __name__ == "__main__":
    main()
