"""Simulated low-cost sensors in a known field."""

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.cases.washington import simulate_ar1

FAULTS = ("stuck", "indoor", "erratic", "dead")


def simulate_sensors(pm25: xr.DataArray, count: int, seed: int, faulty_fraction: float = 0.05) -> pd.DataFrame:
    """Return a long table of `count` sensors at random cells of `pm25(time, lat, lon)`, labelled by the hour's end.

    All have a bias of +15%. Each has its own gain (sd 20%), an AR(1) drift of 15%, noise of 1 ug/m3, and gaps.
    """
    rng = np.random.default_rng(seed)
    hour_count = pm25.sizes["time"]
    rows = rng.integers(pm25.sizes["lat"], size=count)
    columns = rng.integers(pm25.sizes["lon"], size=count)
    true_pm25 = pm25.to_numpy()[:, rows, columns]
    gain = 1.15 * np.exp(rng.normal(0, 0.2, count) + 0.15 * simulate_ar1(rng, hour_count, (count,), 4))
    values = true_pm25 * gain + rng.normal(size=true_pm25.shape)
    for sensor in range(round(faulty_fraction * count)):
        cooking = (rng.random(hour_count) < 0.03) * rng.uniform(30, 200, hour_count)
        values[:, sensor] = {
            "stuck": round(rng.uniform(2, 200), 1),
            "indoor": 0.25 * values[:, sensor] + cooking,
            "erratic": np.exp(rng.normal(5, 1.5, hour_count)),
            "dead": rng.uniform(0, 0.4, hour_count),
        }[FAULTS[sensor % len(FAULTS)]]
    values[rng.random(true_pm25.shape) < 0.05] = np.nan
    table = {
        "time_end": np.repeat(pm25["time"].dt.strftime("%Y-%m-%dT%H:%MZ").to_numpy(), count),
        "site": np.tile([f"sensor-{number}" for number in range(count)], hour_count),
        "latitude": np.tile(pm25["lat"].to_numpy()[rows].round(4), hour_count),
        "longitude": np.tile(pm25["lon"].to_numpy()[columns].round(4), hour_count),
        "pm25": np.maximum(values, 0).round(1).ravel(),
    }
    return pd.DataFrame(table).dropna()
