"""A simulated smoke season for the demo and for tests, written as the files that real feeds deliver.

The smoke comes from a Gaussian puff model: each fire releases one puff an hour, which is advected, spreads and decays.
A simulated forecast has errors in wind and emissions. Monitors also measure a background, residual haze and nocturnal
trapping in valleys, which forecasts lack.
"""

from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from pathlib import Path

import numpy as np
import pandas as pd
lazy from scipy.io import netcdf_file

from smokecal.configs.base import Box
from smokecal.ingest.common.files import write_atomically
from smokecal.ingest.common.grid import Grid

PUFF_AGES = np.arange(36)  # hours
_MIDLATITUDE_SCALE_KM = np.array([77.0, 111.0])  # one degree of longitude and of latitude
_MIN_CONCENTRATION = 0.05  # ug/m3; a particle model leaves clean cells at exactly zero
_WAVE_COUNT = 12  # random Fourier features of the spatial fields
_MAX_EXPONENT = 30  # of a puff's Gaussian profile, which keeps products of profiles from underflowing
# The first line of the configuration, which marks a directory as simulated.
CONFIG_HEADER = "# Simulated smoke and monitors: nothing here was measured."
CONFIG_TEMPLATE = """
[region]
bbox = {bbox}
timezone = "America/Los_Angeles"

[forecast]
format = "bluesky"
path = "forecasts/{{init:%Y%m%d%H}}/smoke_dispersion.nc"
delay = "0h"

[[monitors]]
format = "airfire"
meta = "monitors_meta.csv"
data = "monitors_data.csv"

[operations]
simulated = true
"""


@dataclass(frozen=True)
class Plumes:
    """Fires and their winds. The arrays start `len(PUFF_AGES)` hours before hour 0, which thus has aged smoke."""

    positions: np.ndarray  # (fire, 2): longitude and latitude
    emissions: np.ndarray  # (hour, fire)
    wind: np.ndarray  # (hour, fire, 2): eastward and northward km/h

    def compute_profiles(self, hour: int, lat: np.ndarray, lon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (puff, latitude) and (puff, longitude) factors, whose product is each puff's ug/m3.

        They have the precision of `lat` and `lon`.
        """
        release_hours = hour + len(PUFF_AGES) - PUFF_AGES
        centers = (self.positions + np.cumsum(self.wind[release_hours], axis=0) / _MIDLATITUDE_SCALE_KM).reshape(-1, 2)
        sigma_km = np.repeat(5 + 1.1 * PUFF_AGES, len(self.positions))[:, None]
        peak = (self.emissions[release_hours] * np.exp(-PUFF_AGES / 20)[:, None]).reshape(-1, 1) / sigma_km**2

        def compute_profile(degrees: np.ndarray, axis: int) -> np.ndarray:
            exponent = np.square(degrees - centers[:, [axis]].astype(degrees.dtype))
            exponent *= (-0.5 * (_MIDLATITUDE_SCALE_KM[axis] / sigma_km) ** 2).astype(degrees.dtype)
            return np.exp(exponent.clip(-_MAX_EXPONENT, 0, out=exponent), out=exponent)

        return peak.astype(lat.dtype) * compute_profile(lat, 1), compute_profile(lon, 0)

    def compute_field(self, hours: range, grid: Grid) -> np.ndarray:
        """Return (hour, lat, lon) in ug/m3."""
        field = np.empty((len(hours), *grid.shape), np.float32)
        lat = grid.lat.astype(np.float32)
        lon = grid.lon.astype(np.float32)
        for step, hour in enumerate(hours):
            lat_factors, lon_factors = self.compute_profiles(hour, lat, lon)
            field[step] = lat_factors.T @ lon_factors
        field[field < _MIN_CONCENTRATION] = 0
        return field

    def perturb(self, rng: np.random.Generator) -> Plumes:
        """Return these plumes with the errors of one forecast run: biased emissions and autocorrelated wind errors."""
        emission_factors = 0.5 * rng.lognormal(0, 0.5, len(self.positions))
        wind_errors = 2.2 * _simulate_ar1(rng, (len(self.wind), 1, 2), 15)
        return Plumes(self.positions, self.emissions * emission_factors, self.wind + wind_errors)


def simulate_plumes(rng: np.random.Generator, bbox: Box, fire_count: int, hour_count: int) -> Plumes:
    """Return fires in `bbox` that peak each afternoon and late in the period, under a variable westerly wind."""
    hours = np.arange(-len(PUFF_AGES), hour_count)[:, None]
    shape = len(hours), fire_count
    growth = 0.25 + np.exp(-(((hours / hour_count - rng.uniform(0.6, 1, fire_count)) / 0.3) ** 2))
    diurnal_cycle = 1 + 0.7 * np.cos((hours - 23) * np.pi / 12)
    sizes = 6000 * rng.lognormal(0, 0.4, fire_count)
    emissions = sizes * growth * diurnal_cycle * np.exp(0.4 * _simulate_ar1(rng, shape, 30))
    wind = [2, 0] + 5.5 * _simulate_ar1(rng, (len(hours), 1, 2), 36) + 2 * _simulate_ar1(rng, (*shape, 2), 12)
    return Plumes(_sample_positions(rng, bbox, fire_count, west_margin=0.35), emissions, wind)


def simulate_readings(
    rng: np.random.Generator, bbox: Box, monitor_count: int, plumes: Plumes, hour_starts: pd.DatetimeIndex
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the latitudes and longitudes of random monitors, and their (hour, monitor) ug/m3, with NaN in outages."""
    lon, lat = _sample_positions(rng, bbox, monitor_count, west_margin=0.15).round(4).T
    hour_count = len(hour_starts)
    shape = hour_count, monitor_count
    smoke = np.array([np.einsum("ps,ps->s", *plumes.compute_profiles(hour, lat, lon)) for hour in range(hour_count)])
    haze = _accumulate_with_decay(0.02 * smoke, 0.96)
    phases = np.column_stack([lon, lat]) @ rng.normal(0, 0.8, (2, _WAVE_COUNT)) + rng.uniform(0, 2 * np.pi, _WAVE_COUNT)
    basis = np.cos(phases) / 2.5
    valley_effect = basis @ rng.normal(size=_WAVE_COUNT)
    night_effect = np.cos((hour_starts.hour.to_numpy()[:, None] - 13) * np.pi / 12)
    weather_effect = _simulate_ar1(rng, (hour_count, _WAVE_COUNT), 30) @ basis.T
    background = np.exp(1.3 + 0.35 * weather_effect + 0.1 * night_effect)
    latent = background + haze + smoke * np.exp(0.3 * valley_effect + 0.25 * night_effect)
    readings = latent * np.exp(0.15 * _simulate_ar1(rng, shape, 4)) + rng.normal(0, 0.6, shape)
    readings[(_simulate_ar1(rng, shape, 12) > 2) | (rng.random(shape) < 0.01)] = np.nan
    return lat, lon, readings


def _simulate_ar1(rng: np.random.Generator, shape: tuple[int, ...], timescale_hours: float) -> np.ndarray:
    """Return stationary AR(1) series of unit variance along the first axis."""
    correlation = np.exp(-1 / timescale_hours)
    innovations = rng.normal(size=shape)
    innovations[1:] *= np.sqrt(1 - correlation**2)
    return _accumulate_with_decay(innovations, correlation)


def _accumulate_with_decay(values: np.ndarray, factor: float) -> np.ndarray:
    """Return y[t] = values[t] + factor y[t - 1] along the first axis, without the slow import of `scipy.signal`."""
    return np.array(list(accumulate(values, lambda total, value: value + factor * total)))


def _sample_positions(rng: np.random.Generator, bbox: Box, count: int, west_margin: float) -> np.ndarray:
    """Return (count, 2) longitudes and latitudes inside `bbox`, omitting a `west_margin` fraction that may be sea."""
    south_west, north_east = np.reshape(bbox, (2, 2))
    return south_west + (north_east - south_west) * rng.uniform([west_margin, 0.05], [0.97, 0.95], (count, 2))


@dataclass(frozen=True)
class Scenario:
    """The size of a simulated season.

    Attributes
    ----------
    bbox
        The region: west, south, east, north.
    margin
        The degrees by which the forecast's domain exceeds the region.
    cell
        The forecast's cell size in degrees.
    start, days
        The season's first day, and its length in days.
    first_run_day
        The index of the first day with a forecast run. From then on there is one at each 00Z.
    run_hours
        The length of a run.
    monitors, fires
        The number of monitors and of fires.
    seed
        The seed of the random number generator.
    """

    bbox: Box = (-124.8, 45.5, -116.9, 49.0)
    margin: float = 0.4
    cell: float = 0.04
    start: datetime = datetime(2024, 8, 1)
    days: int = 21
    first_run_day: int = 0
    run_hours: int = 72
    monitors: int = 55
    fires: int = 7
    seed: int = 0

    @property
    def grid(self) -> Grid:
        west, south, east, north = self.bbox
        lat, lon = (
            low - self.margin + self.cell * np.arange(round((high - low + 2 * self.margin) / self.cell) + 1)
            for low, high in ((south, north), (west, east))
        )
        return Grid(lat, lon)

    @property
    def init_times(self) -> pd.DatetimeIndex:
        return pd.date_range(self.start, periods=self.days, freq="D")[self.first_run_day :]


TINY = Scenario(bbox=(-121.0, 46.5, -119.0, 48.0), cell=0.1, days=6, run_hours=48, monitors=8, fires=2)


def simulate(directory: Path, scenario: Scenario = TINY) -> Path:
    """Write a simulated season's forecast runs, monitors and configuration, and return the configuration's path.

    Parameters
    ----------
    directory
        The directory to write, which is created if it is missing.
    scenario
        The size of the season. The default has six days and eight monitors.
    """
    rng = np.random.default_rng(scenario.seed)
    hours = pd.date_range(scenario.start, periods=24 * (scenario.days - 1) + scenario.run_hours, freq="h")
    true_plumes = simulate_plumes(rng, scenario.bbox, scenario.fires, len(hours))
    grid = scenario.grid
    config = write_config(directory, scenario)  # first, so that an interrupted demo is recognized
    _write_monitors(directory, rng, scenario, true_plumes, hours)
    for day, init in enumerate(scenario.init_times, scenario.first_run_day):
        field = true_plumes.perturb(rng).compute_field(range(24 * day, 24 * day + scenario.run_hours), grid)
        write_bluesky(directory / "forecasts" / f"{init:%Y%m%d%H}" / "smoke_dispersion.nc", init, grid, field)
    return config


def write_config(directory: Path, scenario: Scenario) -> Path:
    """Write the configuration of a simulated season as `config.toml` in `directory`, and return its path."""
    config = directory / "config.toml"
    directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(config) as temporary_path:
        temporary_path.write_text(CONFIG_HEADER + CONFIG_TEMPLATE.format(bbox=list(scenario.bbox)), encoding="utf-8")
    return config


def write_bluesky(path: Path, init: pd.Timestamp, grid: Grid, field: np.ndarray) -> None:
    """Write one run of (hour, lat, lon) PM2.5 in ug/m3, in the layout of BlueSky's NetCDF converter."""
    ends = pd.date_range(init, periods=len(field) + 1, freq="h")[1:]
    time_flags = np.column_stack([1000 * ends.year + ends.day_of_year, 10_000 * ends.hour]).astype(np.int32)
    sizes = {"TSTEP": None, "DATE-TIME": 2, "LAY": 1, "VAR": 1, "ROW": len(grid.lat), "COL": len(grid.lon)}
    attributes = {
        "SDATE": time_flags[0, 0],
        "STIME": time_flags[0, 1],
        "TSTEP": 10_000,
        "GDTYP": 1,
        "NLAYS": 1,
        "NVARS": 1,
    }
    attributes |= {"NROWS": len(grid.lat), "NCOLS": len(grid.lon), "VGLVLS": np.array([100, 0], np.float32)}
    attributes |= {"GDNAM": "HYSPLIT CONC", "VAR-LIST": "PM25", "FILEDESC": "Simulated by smokecal"}
    for axis_name, axis in (("X", grid.lon), ("Y", grid.lat)):
        spacing = (axis[-1] - axis[0]) / (len(axis) - 1)
        attributes |= {f"{axis_name}ORIG": axis[0], f"{axis_name}CELL": spacing, f"{axis_name}CENT": axis.mean()}
    with write_atomically(path) as temporary_path, netcdf_file(temporary_path, "w") as dataset:
        for name, size in sizes.items():
            dataset.createDimension(name, size)
        for name, value in attributes.items():
            setattr(dataset, name, value)
        dataset.createVariable("TFLAG", "i4", ("TSTEP", "VAR", "DATE-TIME"))[:] = time_flags[:, None]
        pm25 = dataset.createVariable("PM25", "f4", ("TSTEP", "LAY", "ROW", "COL"))
        pm25.units = "ug/m^3"
        pm25[:] = field[:, None]


def _write_monitors(
    directory: Path, rng: np.random.Generator, scenario: Scenario, plumes: Plumes, hour_starts: pd.DatetimeIndex
) -> None:
    """Write AirFire's two tables, whose hours are labelled by their start."""
    lat, lon, readings = simulate_readings(rng, scenario.bbox, scenario.monitors, plumes, hour_starts)
    ids = pd.Index([f"sim{number:04d}" for number in range(1, scenario.monitors + 1)], name="deviceDeploymentID")
    names = [f"Simulated {number}" for number in range(1, scenario.monitors + 1)]
    meta = pd.DataFrame({"locationName": names, "longitude": lon, "latitude": lat}, ids)
    meta.to_csv(directory / "monitors_meta.csv")
    labels = pd.Index(hour_starts.strftime("%Y-%m-%dT%H:%M:%SZ"), name="datetime")
    pd.DataFrame(readings.round(1), labels, ids).to_csv(directory / "monitors_data.csv", na_rep="NA")
