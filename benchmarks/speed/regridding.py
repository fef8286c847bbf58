"""Regridding a 48-hour HRRR run with cached weights, against GDAL's averaging warp. Decoding is left out of both.

    python -m benchmarks.speed.regridding

The fields are simulated smoke on HRRR's grid; neither method's time depends on the values. GDAL is timed on a few
leads and scaled, on one thread as smokecal is.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rasterio import Affine
from rasterio.warp import Resampling, reproject

from benchmarks.measurement import print_header, print_row
from smokecal.ingest.common.grid import expand_box
from smokecal.ingest.forecasts.archive import MARGIN_KM
from smokecal.ingest.forecasts.mesh import Mesh, create_regridder

LEAD_COUNT = 49
WARPED_LEAD_COUNT = 4
LAMBERT = "+proj=lcc +lat_0=38.5 +lat_1=38.5 +lat_2=38.5 +lon_0=-97.5 +R=6371229"
HRRR = Mesh(1586693.847 - 3000 * np.arange(1059), -2697520.143 + 3000 * np.arange(1799), LAMBERT)
REGIONS = {"Montana": (-116.1, 44.3, -104, 49), "The contiguous US": (-125, 24.5, -66.9, 49.4)}


def main() -> None:
    if sys.argv[1:]:
        sys.exit(__doc__)
    field = np.random.default_rng(0).lognormal(0, 1, HRRR.shape).astype(np.float32)
    source_transform = Affine(3000, 0, HRRR.x[0] - 1500, 0, -3000, HRRR.y[0] + 1500)
    print_header("Region and margin", "Weights, once", "A run", "GDAL", "Speed against GDAL", "Difference of the means")
    for name, box in REGIONS.items():
        grid = HRRR.build_grid(expand_box(box, 150 + MARGIN_KM))
        with tempfile.TemporaryDirectory() as cache:
            started = time.process_time()
            create_regridder(HRRR, grid, Path(cache))
            weight_seconds = time.process_time() - started
            create_regridder.cache_clear()
            started = time.process_time()
            regrid = create_regridder(HRRR, grid, Path(cache))
            for _ in range(LEAD_COUNT):
                regridded = regrid(field[regrid.window])
            seconds = time.process_time() - started
        warped = np.empty(grid.shape, np.float32)
        started = time.process_time()
        for _ in range(WARPED_LEAD_COUNT):
            target = {"dst_transform": Affine(*grid.raster_transform), "dst_crs": "EPSG:4326", "dst_nodata": np.nan}
            reproject(
                field, warped, src_transform=source_transform, src_crs=LAMBERT, resampling=Resampling.average, **target
            )
        gdal_seconds = (time.process_time() - started) * LEAD_COUNT / WARPED_LEAD_COUNT
        difference = np.nanmean(regridded - warped[::-1]) / np.nanmean(regridded)
        print_row(
            name,
            f"{weight_seconds:.1f} s",
            f"{seconds:.2f} s",
            f"{gdal_seconds:.1f} s",
            f"{gdal_seconds / seconds:.0f}x",
            f"{difference:.2%}",
        )


if __name__ == "__main__":
    main()
