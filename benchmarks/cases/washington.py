"""Write a Washington 2015 benchmark case: forecast runs in BlueSky's format, monitors and a configuration.

    python -m benchmarks.cases.washington real OUT    real monitors; stand-in forecasts from real fires, simulated winds
    python -m benchmarks.cases.washington blank OUT   real monitors; forecasts of zero
    python -m benchmarks.cases.washington twin OUT    simulated monitors and forecasts, with the true field in truth.nc

The stand-in forecasts use no monitor value.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter, zoom

from benchmarks.reference_data import get_data_path

FIRST_RUN = pd.Timestamp("2015-08-10")
RUN_HOURS = 72
CELL_DEGREES = 0.04
KM_PER_DEGREE = np.array([76.0, 111.0])  # of longitude and of latitude, in Washington
PARTICLES_PER_FIRE_HOUR = 24
CONFIG = """\
[region]
bbox = [-124.8, 45.5, -116.9, 49.0]
timezone = "America/Los_Angeles"

[forecast]
format = "bluesky"
path = "forecasts/{init:%Y%m%d%H}/smoke_dispersion.nc"
delay = "0h"

[[monitors]]
format = "airfire"
meta = "monitors_meta.csv"
data = "monitors_data.csv"
"""


@dataclass(frozen=True)
class CaseGrid:
    """A grid of CELL_DEGREES cells, whose first cell is centered on (`lat0`, `lon0`)."""

    lon0: float
    lat0: float
    rows: int
    columns: int

    def locate_cells(self, lon, lat):
        """Return the row and the column of the nearest cell, which may be outside the grid."""
        rows = np.rint((lat - self.lat0) / CELL_DEGREES).astype(int)
        columns = np.rint((lon - self.lon0) / CELL_DEGREES).astype(int)
        return rows, columns


GRIDS = {"pnw": CaseGrid(-128.55, 39.75, 264, 514), "wa": CaseGrid(-125.51, 44.99, 113, 238)}


class Particles:
    """A dispersion model: smoke particles from the season's large fires, carried by a smooth wind."""

    def __init__(self, rng, fires, waves, lifetime):
        self.rng = rng
        self.fires = fires
        self.waves = waves
        self.lifetime = lifetime
        self.position = np.empty((0, 2), np.float32)
        self.mass = np.empty(0, np.float32)
        self.age = np.empty(0, np.int16)

    def copy_state(self):
        copy = Particles(self.rng, self.fires, self.waves, self.lifetime)
        copy.position = self.position
        copy.mass = self.mass
        copy.age = self.age
        return copy

    def advance(self, emission, wind):
        """Advance one hour. `emission` is by fire; `wind` (km/h) has the mean flow, then one row for each wave."""
        released = np.repeat(self.fires, PARTICLES_PER_FIRE_HOUR, axis=0)
        is_active = self.age < 2 * self.lifetime
        position = np.concatenate([self.position[is_active], released + self.rng.normal(0, 0.06, released.shape)])
        mass = np.concatenate([self.mass[is_active], np.repeat(emission, PARTICLES_PER_FIRE_HOUR)])
        flow = wind[0] + np.cos(position @ self.waves[:2] + self.waves[2]) @ wind[1:]
        flow += self.rng.normal(0, 5, flow.shape)
        self.position = (position + flow / KM_PER_DEGREE).astype(np.float32)
        self.mass = (mass * np.exp(-1 / self.lifetime)).astype(np.float32)
        self.age = np.concatenate([self.age[is_active] + 1, np.zeros(len(released), np.int16)])

    def compute_concentration(self, grid, sigma_cells):
        """Return the (lat, lon) concentration in ug/m3, smoothed by a Gaussian of `sigma_cells`."""
        row, column = grid.locate_cells(*self.position.T)
        is_inside = (row >= 0) & (row < grid.rows) & (column >= 0) & (column < grid.columns)
        total = np.bincount(
            row[is_inside] * grid.columns + column[is_inside], self.mass[is_inside], grid.rows * grid.columns
        )
        return gaussian_filter(total.reshape(grid.rows, grid.columns).astype(np.float32), sigma_cells, truncate=2.5)


def compute_emissions(fires, times):
    """Return the (time, fire) mass of a particle: a Gaussian season with an exponential tail and a daily cycle."""
    days = (times.values[:, None] - fires.peak_day.values) / np.timedelta64(1, "D")
    duration_days = fires.spread_days.values
    season = np.exp(-0.5 * (days / duration_days) ** 2) + 0.06 * np.exp(-np.abs(days) / 12)
    afternoon = 1 + 0.8 * np.cos(2 * np.pi * (times.hour.values[:, None] - 23) / 24)
    return 0.012 * fires.acres.values / duration_days * season * afternoon


def simulate_ar1(rng, hour_count, size, time_scale):
    """Return (hour, *size) AR(1) series of unit variance, with an e-folding time of `time_scale` hours."""
    rho = np.exp(-1 / time_scale)
    series = rng.normal(size=(hour_count, *size))
    for hour in range(1, hour_count):
        series[hour] = rho * series[hour - 1] + np.sqrt(1 - rho**2) * series[hour]
    return series


def upsample_field(coarse, grid):
    """Interpolate a coarse unit-variance lattice to the grid, rescaled to about unit variance."""
    return zoom(coarse, (grid.rows / coarse.shape[0], grid.columns / coarse.shape[1]), order=1) * 1.45


def write_run(path, init, grid, fields):
    """Write one run in BlueSky's format: hours are labelled by their end, and the origin is the first cell's center."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ends = pd.date_range(init + pd.Timedelta(hours=1), periods=len(fields), freq="h")
    flags = np.stack([ends.year * 1000 + ends.day_of_year, ends.hour * 10000], axis=1).astype("i4")
    integer_attributes = {
        "FTYPE": 1,
        "SDATE": flags[0, 0],
        "STIME": flags[0, 1],
        "TSTEP": 10000,
        "NTHIK": 1,
        "NCOLS": grid.columns,
        "NROWS": grid.rows,
        "NLAYS": 1,
        "NVARS": 1,
        "GDTYP": 1,
        "VGTYP": 5,
    }
    float_attributes = {
        "P_ALP": 0,
        "P_BET": 0,
        "P_GAM": 0,
        "XCELL": CELL_DEGREES,
        "YCELL": CELL_DEGREES,
        "XORIG": grid.lon0,
        "XCENT": grid.lon0 + (grid.columns - 1) / 2 * CELL_DEGREES,
        "YORIG": grid.lat0,
        "YCENT": grid.lat0 + (grid.rows - 1) / 2 * CELL_DEGREES,
    }
    text_attributes = {
        "GDNAM": "HYSPLIT CONC",
        "UPNAM": "hysplit2netCDF",
        "VAR-LIST": "PM25",
        "FILEDESC": "Stand-in for benchmarks, not a BlueSky forecast",
        "HISTORY": "",
    }
    sizes = {"TSTEP": None, "DATE-TIME": 2, "LAY": 1, "VAR": 1, "ROW": grid.rows, "COL": grid.columns}
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as output:
        for name, size in sizes.items():
            output.createDimension(name, size)
        output.setncatts({key: np.int32(value) for key, value in integer_attributes.items()})
        output.setncatts({key: np.float64(np.float32(value)) for key, value in float_attributes.items()})
        output.setncatts({key: value.ljust(16) for key, value in text_attributes.items()})
        output.setncatts({"VGTOP": np.float32(-9999), "VGLVLS": np.array([100, 0], "f4")})
        time_flags = output.createVariable("TFLAG", "i4", ("TSTEP", "VAR", "DATE-TIME"))
        time_flags.units = "<YYYYDDD,HHMMSS>"
        pm25 = output.createVariable("PM25", "f4", ("TSTEP", "LAY", "ROW", "COL"))
        pm25.setncatts({"long_name": "PM25".ljust(16), "units": "ug/m^3".ljust(16)})
        time_flags[:] = flags[:, None]
        pm25[:] = np.asarray(fields)[:, None]


def write_forecasts(output, rng, grid, plumes, times, emission, wind, day_count):
    """Write daily 00Z runs, each with an error in every fire's size and a wind error that grows with lead."""
    for day in range(day_count):
        drift = simulate_ar1(rng, RUN_HOURS, wind.shape[1:], 18) * np.linspace(1.5, 4, RUN_HOURS)[:, None, None]
        size = 0.6 * np.exp(rng.normal(0, 0.7, emission.shape[1]))
        run = plumes.copy_state()
        fields = []
        for lead in range(RUN_HOURS):
            run.advance(emission[24 * day + lead] * size, wind[24 * day + lead] + drift[lead])
            fields.append(run.compute_concentration(grid, 1.0))
            if lead == 23:
                plumes = run.copy_state()
        init = times[24 * day]
        write_run(output / "forecasts" / f"{init:%Y%m%d%H}" / "smoke_dispersion.nc", init, grid, fields)


def simulate_true_field(rng, plumes, times, emission, wind):
    """Return (hour, lat, lon) PM2.5 in ug/m3: plumes that pool at night, plus unforecast haze and background."""
    grid = GRIDS["wa"]
    hour_count = len(times)
    pooling = upsample_field(rng.normal(size=(7, 12)), grid)
    towns = upsample_field(rng.normal(size=(12, 22)), grid)
    weather = simulate_ar1(rng, hour_count, (3, 5), 40)
    mixing = simulate_ar1(rng, hour_count, (8, 14), 7)
    night = np.cos(2 * np.pi * (times.hour.values - 14) / 24)
    haze = 0.0
    fields = []
    for hour in range(hour_count):
        plumes.advance(emission[hour], wind[hour])
        smoke = plumes.compute_concentration(grid, 2.5)
        haze = 0.97 * haze + 0.004 * gaussian_filter(smoke, 14)
        background = np.exp(1.2 + 0.25 * towns + 0.45 * upsample_field(weather[hour], grid) + 0.1 * night[hour])
        local = np.exp(0.3 * upsample_field(mixing[hour], grid))
        fields.append((background + haze + smoke * np.exp(0.5 * pooling + 0.25 * night[hour] * (1 + pooling))) * local)
    return np.array(fields, np.float32)


def write_twin(output, rng, truth, times, meta, observed):
    """Write truth.nc, and return noisy readings that are missing exactly where `observed` is."""
    grid = GRIDS["wa"]
    with netCDF4.Dataset(output / "truth.nc", "w") as dataset:
        axes = {
            "time": np.arange(1, len(times) + 1),
            "lat": grid.lat0 + CELL_DEGREES * np.arange(grid.rows),
            "lon": grid.lon0 + CELL_DEGREES * np.arange(grid.columns),
        }
        for name, values in axes.items():
            dataset.createDimension(name, len(values))
            dataset.createVariable(name, "f8", (name,))[:] = values
        dataset["time"].setncatts({"units": f"hours since {times[0]}", "long_name": "end of the averaging hour"})
        dataset.createVariable("pm25", "f4", tuple(axes))[:] = truth
    row, column = grid.locate_cells(meta.longitude.values, meta.latitude.values)
    exact = truth[:, row, column]
    drift = np.exp(0.12 * simulate_ar1(rng, len(times), (len(meta),), 4) + 0.04 * rng.standard_t(4, exact.shape))
    noise = rng.choice([0.2, 0.4, 1.8], len(meta)) * rng.normal(size=exact.shape)
    labels = pd.Index(times.strftime("%Y-%m-%dT%H:%M:%SZ"), name="datetime")
    readings = pd.DataFrame(exact * drift + noise, labels, observed.columns).round(1)
    return readings.where(observed.reindex(labels).notna())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["real", "blank", "twin"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--grid", choices=GRIDS, default="pnw", help="pnw: all of PNW-4km, 39 MB a run; wa: 8 MB")
    parser.add_argument("--days", type=int, default=38, help="daily runs, from 2015-08-10")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    rng = np.random.default_rng(arguments.seed)
    grid = GRIDS[arguments.grid]
    arguments.out.mkdir(parents=True, exist_ok=True)
    meta = pd.read_csv(get_data_path("wa2015/monitors_meta.csv"))
    readings = pd.read_csv(get_data_path("wa2015/monitors_data.csv"), index_col="datetime")
    times = pd.date_range(FIRST_RUN, periods=24 * (arguments.days - 1) + RUN_HOURS, freq="h")
    waves = np.vstack([rng.normal(0, 0.6, (2, 4)), rng.uniform(0, 2 * np.pi, 4)]).astype(np.float32)
    wind = simulate_ar1(rng, len(times), (5, 2), 30) * np.array([6, 3.5, 3.5, 3.5, 3.5])[:, None]
    wind[:, 0, 0] += 4

    if arguments.case == "blank":
        for init in times[: 24 * arguments.days : 24]:
            path = arguments.out / "forecasts" / f"{init:%Y%m%d%H}" / "smoke_dispersion.nc"
            write_run(path, init, grid, np.zeros((RUN_HOURS, grid.rows, grid.columns), "f4"))
    else:
        fires = pd.read_csv(get_data_path("wa2015/fires.csv"), parse_dates=["peak_day"])
        emission = compute_emissions(fires, times)
        fire_positions = fires[["longitude", "latitude"]].values
        write_forecasts(
            arguments.out, rng, grid, Particles(rng, fire_positions, waves, 24), times, emission, wind, arguments.days
        )
    if arguments.case == "twin":
        true_emission = emission * np.exp(0.5 * simulate_ar1(rng, len(times), (len(fires),), 24))
        truth = simulate_true_field(rng, Particles(rng, fire_positions, waves, 36), times, true_emission, wind)
        readings = write_twin(arguments.out, rng, truth, times, meta, readings)
    meta.to_csv(arguments.out / "monitors_meta.csv", index=False, na_rep="NA")
    readings.to_csv(arguments.out / "monitors_data.csv", na_rep="NA", float_format="%g")
    (arguments.out / "config.toml").write_text(CONFIG)


if __name__ == "__main__":
    main()
