"""The detection and false-alarm rates of `smokecal check` for a real monitor that is shifted in time.

python -m benchmarks.skill.clock_check
"""

import numpy as np

from benchmarks.measurement import print_header, print_row
from benchmarks.reference_data import get_data_path
from smokecal.ingest import read_monitors
from smokecal.ingest.health_check import compute_anomalies, compute_neighbor_median, estimate_lag

SHIFT_HOURS = (0, 7, 1)


def main() -> None:
    us = read_monitors(get_data_path("networks/us_2023_08.csv.gz"))
    get_data_path("wa2015/monitors_meta.csv")
    washington = read_monitors(get_data_path("wa2015/monitors_data.csv")).sel(time=slice("2015-08-13", None))
    east = us.sel(site=(us.longitude > -104) & (us.latitude > 25) & (us.latitude < 49.1))
    print_header("Hours", "Monitors", *(f"Flagged when {shift} h off" for shift in SHIFT_HOURS))
    for hours in (slice(200, 272), slice(0, 720)):
        detections = []
        for network in (east, washington):
            pm25 = network["pm25"].isel(time=hours).to_pandas().dropna(axis="columns", how="all")
            sites = network[["latitude", "longitude"]].to_dataframe().loc[pm25.columns]
            neighbor_median = compute_neighbor_median(compute_anomalies(pm25), sites)
            shifted = [compute_anomalies(pm25.shift(shift)) for shift in SHIFT_HOURS]
            for site in np.flatnonzero(np.isfinite(shifted[0] + neighbor_median).sum(axis=0) > 48):
                detections.append(
                    [estimate_lag(anomalies[:, [site]], neighbor_median[:, [site]]) != 0 for anomalies in shifted]
                )
        print_row(
            hours.stop - hours.start, len(detections), *(f"{fraction:.1%}" for fraction in np.mean(detections, axis=0))
        )


if __name__ == "__main__":
    main()
