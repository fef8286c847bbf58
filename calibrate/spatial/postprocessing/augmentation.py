"""Simulation of what the real training data lack: more fires, sudden plumes, and forecasts of every quality.

Simulated forecasts are derived from later readings, so they are used for training only and never for a score.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from smokecal.calibrate.data import FORECAST, SITE_MEAN, History, Places, Run, compute_site_means, label_covariates
from smokecal.configs.feeds import ForecastKind

FIRE_SIZE_LOG_SD = 0.5
MAX_BACKGROUND_PM25 = 12
PLUME_PEAK_RANGE = (60, 1200)  # ug/m3
PLUME_RADIUS_RANGE = (3, 25)  # km: from one valley to one town and its neighbors
LOCAL_PLUME_FRACTION = 0.75  # the others cover the whole network at once
RISE_HOURS_RANGE = (0.1, 1.5)
MAX_REMAINDER = 0.6  # the fraction of a plume's first hour that remains, decaying over PLUME_HOURS
PLUME_HOURS = 36
FRONT_SPEED_RANGE = (0.5, 30)  # km/h: from smoke that stays in its valley to smoke that moves with the wind
FRONT_DELAY_HOURS = 5
MIN_SCALABLE_PM25 = 20
NEW_FIRE_RADIUS_RANGE = (20, 300)  # km
ERROR_HOURS = 5.0  # the correlation scales of simulated forecast errors
ERROR_KM = 80.0
ERROR_GROWTH_HOURS = 48
COVARIATES = (FORECAST, SITE_MEAN)
RUN_SCHEDULES = ((24, 24), (24, 48), (24, 72), (24, 72), (12, 72), (6, 48))  # (interval, length) in hours


def extract_smoke(history: History) -> np.ndarray:
    """Return (time, site) ug/m3 above the network's typical level. Gaps of up to 6 steps are filled; others are 0."""
    pm25 = np.expm1(pd.DataFrame(history.observed).ffill(limit=6).to_numpy())
    return np.nan_to_num(np.maximum(pm25 - min(2 * np.nanquantile(pm25, 0.3), MAX_BACKGROUND_PM25), 0))


def scale_smoke(history: History, factor: np.ndarray | float) -> History:
    """Return `history` with the smoke in its readings multiplied by `factor`, which broadcasts to (time, site)."""
    pm25 = np.expm1(history.observed) + (factor - 1) * extract_smoke(history)
    return history.assign_values(log_pm25=np.log1p(np.maximum(pm25, 0)))


def sample_fire_size(rng: np.random.Generator) -> float:
    """Return a random factor by which to scale a fire."""
    return float(np.exp(np.clip(rng.normal(0, FIRE_SIZE_LOG_SD), -1, 1)))


def simulate_sudden_plume(history: History, onset_row: int, rng: np.random.Generator) -> History:
    """Return `history` with its smoke starting at `onset_row`, usually only near the monitor that is smokiest then.

    The monitor is chosen by that hour alone, so what follows is how the real smoke evolved. Dense plumes are rare, so
    the smoke is scaled up to one. Light smoke clears sooner than a dense plume, so a decaying remainder is added.
    The other monitors get their real smoke when a front reaches them, at a speed from `FRONT_SPEED_RANGE`.
    """
    smoke = extract_smoke(history)
    onset_smoke = smoke[onset_row]
    distance_km = _compute_distances_from(history.sites, onset_smoke.argmax())
    radius_km = rng.uniform(*PLUME_RADIUS_RANGE) if rng.random() < LOCAL_PLUME_FRACTION else np.inf
    hours = np.arange(len(history.times))[:, None] - (onset_row - 0.5)
    rise_hours = _sample_log_uniform(RISE_HOURS_RANGE, rng)
    plume = smoke + rng.uniform(0, MAX_REMAINDER) * onset_smoke * np.exp(-np.abs(hours) / PLUME_HOURS)
    plume *= np.exp(-distance_km / radius_km) * expit(hours / rise_hours - 1)
    if onset_smoke.max() > MIN_SCALABLE_PM25:
        plume *= max(_sample_log_uniform(PLUME_PEAK_RANGE, rng) / onset_smoke.max(), 1)
    arrival_hours = FRONT_DELAY_HOURS + distance_km / _sample_log_uniform(FRONT_SPEED_RANGE, rng)
    plume = np.maximum(plume, smoke * expit(hours - arrival_hours))
    return history.assign_values(log_pm25=np.log1p(np.maximum(np.expm1(history.observed) - smoke + plume, 0)))


def simulate_valley_cycle(history: History, rng: np.random.Generator) -> np.ndarray:
    """Return (time, site) factors of a diurnal cycle whose amplitude and phase drift, as in a valley."""
    hour_count, site_count = history.observed.shape

    def simulate_drift(hours: float) -> np.ndarray:
        noise = gaussian_filter1d(rng.normal(size=(hour_count, site_count + 1)), hours, axis=0)
        return (noise[:, 1:] + noise[:, :1]) / noise.std() / 2**0.5

    peak_hour = rng.uniform(0, 24) + rng.normal(0, 2, site_count) + simulate_drift(10)
    wave = np.cos((history.times.hour.to_numpy()[:, None] - peak_hour) * np.pi / 12) + rng.uniform(
        -0.6, 0.6, site_count
    )
    amplitude = rng.uniform(0.3, 1.5, site_count) * (rng.random(site_count) < 0.6)
    amplitude = amplitude * np.clip(0.6 + 0.6 * simulate_drift(36), 0, 1.3)
    return np.exp(amplitude * (np.tanh(rng.uniform(1, 3, site_count) * wave) - 0.5))


def simulate_forecast(history: History, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return a (time, site) smoke forecast in ug/m3 of any quality from exact to useless, and its log error sd.

    It is the observed smoke, blurred, with random errors and with smoke from another time mixed in.
    """
    pm25 = np.expm1(pd.DataFrame(history.observed).ffill().bfill().fillna(0).to_numpy())
    smoke = np.maximum(pm25 - np.quantile(pm25, 0.4, axis=0), 0)
    error_sd = float(np.clip(rng.uniform(-0.4, 1.5), 0.05, None))
    kernel = np.exp(-history.sites.compute_distances(history.sites) / (1 + 40 * error_sd * rng.random()))
    smoke = gaussian_filter1d(smoke @ (kernel / kernel.sum(axis=0)), 0.5 + 3 * error_sd * rng.random(), axis=0)
    false_fraction = min(error_sd, 1) * rng.beta(0.5, 0.8)
    smoke = (1 - false_fraction) * smoke + false_fraction * np.roll(smoke, rng.integers(96, len(smoke) - 96), axis=0)
    smoke *= np.exp(
        rng.normal(-0.3 * error_sd, 0.4) + 0.7 * error_sd * _simulate_errors(history.sites, len(smoke), rng)
    )
    if rng.random() < 0.08:  # a model whose emissions miss the fire
        smoke = np.zeros_like(smoke)
    return smoke, error_sd


def simulate_new_fires(history: History, issue_rows: np.ndarray, rng: np.random.Generator) -> History:
    """Return `history` with a forecast of two new plumes, each due shortly before one of `issue_rows`.

    A plume arrives with a probability that falls from 0.97 for an exact model to 0.7 for a poor or untested one. With
    the errors in its size and timing, that matches the 50% to 70% of hours in which real, wide, dense plumes arrived.
    """
    is_untested = rng.random() < 0.35
    if is_untested:
        history = scale_smoke(history, 0)
    forecast, error_sd = simulate_forecast(history, rng)
    forecast *= rng.choice([0, 0.1]) if is_untested else 1
    outcome_sd = 1 if is_untested else min(error_sd, 1)
    pm25 = np.expm1(history.observed)
    hours = np.arange(len(pm25))[:, None]
    for center in rng.integers(len(history.sites), size=2):
        distance_km = _compute_distances_from(history.sites, center)
        radius_km = _sample_log_uniform(NEW_FIRE_RADIUS_RANGE, rng)
        footprint = _sample_log_uniform(PLUME_PEAK_RANGE, rng) * np.exp(-np.square(distance_km / radius_km))
        onset = rng.choice(issue_rows[1:]) - rng.uniform(0, 3) + rng.uniform(0, 0.02) * distance_km
        end = onset + rng.uniform(12, 96)
        variation = rng.uniform(0, 0.6) * _simulate_errors(history.sites, len(hours), rng)
        plume = (
            footprint
            * np.exp(variation)
            * expit((hours - onset) / _sample_log_uniform(RISE_HOURS_RANGE, rng))
            * expit((end - hours) / 4)
        )
        forecast += plume
        if rng.random() < 0.97 - 0.27 * outcome_sd:
            errors = rng.normal(-0.4, 0.6) + 0.7 * _simulate_errors(history.sites, len(hours), rng)
            rows = np.clip(np.arange(len(hours)) - round(rng.normal(3, 3) * max(outcome_sd, 0.8)), 0, len(hours) - 1)
            pm25 = pm25 + plume[rows] * np.exp(outcome_sd * errors)
    kind: ForecastKind = "total" if rng.random() < 0.3 else "smoke"
    forecast += (kind == "total") * rng.uniform(3, 9) * np.exp(0.3 * _simulate_errors(history.sites, len(hours), rng))
    history = history.assign_values(log_pm25=np.log1p(pm25))
    return replace(history, sites=simulate_runs(history, forecast, kind, error_sd * rng.random(), rng))


def simulate_runs(
    history: History, pm25: np.ndarray, kind: ForecastKind, error_sd: float, rng: np.random.Generator
) -> Places:
    """Return the sites of `history` with runs cut from one (time, site) series `pm25`.

    The smoke in each run gets a timing error and a lognormal error. Both start at zero, and the sd of the second
    reaches `error_sd` at a lead of `ERROR_GROWTH_HOURS`.
    """
    baseline = (
        np.fmin(pm25, np.nanquantile(np.nan_to_num(pm25), 0.4, axis=0)) if kind == "total" else np.zeros_like(pm25)
    )
    smoke = pm25 - baseline
    interval, length = RUN_SCHEDULES[rng.integers(len(RUN_SCHEDULES))]
    first_rows = np.arange(rng.integers(interval), len(smoke), interval)
    errors = _simulate_errors(history.sites, length * len(first_rows), rng).reshape(len(first_rows), length, -1)
    distance_km = history.sites.compute_distances(history.sites)
    runs = []
    for first_row, run_errors in zip(first_rows.tolist(), errors, strict=True):
        rows = np.arange(first_row, min(first_row + length, len(smoke)))
        sd = error_sd * (rows - first_row) / ERROR_GROWTH_HOURS
        shifted_rows = np.clip(rows + np.rint(rng.normal(0, 4) * sd).astype(int), 0, len(smoke) - 1)
        values = baseline[rows] + smoke[shifted_rows] * np.exp(sd[:, None] * run_errors[: len(rows)])
        init = history.times[first_row] - history.step
        runs.append(Run(init, init, _label_forecast(values, history.times[rows], distance_km)))
    return replace(history.sites, runs=tuple(runs), covariate_names=COVARIATES, models={FORECAST: kind})


def scale_forecast(sites: Places, factor: float) -> Places:
    """Return `sites` with every forecast concentration multiplied by `factor`."""
    distance_km = sites.compute_distances(sites)
    runs = []
    for run in sites.runs:
        pm25 = factor * np.expm1(run.arrays.values[:, :, run.arrays.names.index(FORECAST)])
        runs.append(replace(run, covariates=_label_forecast(pm25, run.times, distance_km)))
    return replace(sites, runs=tuple(runs), covariate_names=COVARIATES)


def smooth_readings(history: History) -> History:
    """Return `history` as a feed of NowCasts reports it in changing air: each hour has half the weight of the next."""
    pm25 = pd.DataFrame(np.expm1(history.observed))
    return history.assign_values(log_pm25=np.log1p(pm25.ewm(alpha=0.5).mean().where(pm25.notna()).to_numpy()))


def simulate_sensors(history: History, rng: np.random.Generator) -> History:
    """Return the monitors of `history` as sensors a few km away, with persistent and hourly errors."""
    site_count = len(history.sites)
    latitude = history.sites.latitude + rng.normal(0, 0.025, site_count)
    sites = replace(history.sites, latitude=latitude, ids=np.char.add("sensor ", history.ids))
    drift = gaussian_filter1d(rng.normal(size=history.observed.shape), ERROR_HOURS, axis=0)
    errors = rng.normal(0, 0.2, site_count) + 0.25 * drift / drift.std() + rng.normal(0, 0.12, drift.shape)
    readings = History.from_array(sites, history.times, np.maximum(history.observed + errors, 0))
    return readings.assign_values(variance=np.full(errors.shape, 0.2**2))


def _sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))


def _compute_distances_from(sites: Places, index: int | np.integer) -> np.ndarray:
    """Return the distance in km from the site at `index` to each of `sites`."""
    return sites.positions.select(np.array([index])).compute_distances(sites)[0]


def _label_forecast(pm25: np.ndarray, times: pd.DatetimeIndex, distance_km: np.ndarray) -> xr.DataArray:
    """Return the `COVARIATES` of a (time, site) forecast in ug/m3."""
    log_forecast = np.log1p(pm25, dtype=np.float32)
    return label_covariates(np.dstack([log_forecast, compute_site_means(log_forecast, distance_km)]), times, COVARIATES)


def _simulate_errors(sites: Places, hour_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (hour, site) normal errors with unit variance, correlated over `ERROR_HOURS` and `ERROR_KM`."""
    root = np.linalg.cholesky(np.exp(-sites.approximate_distances(sites) / ERROR_KM) + 1e-3 * np.eye(len(sites)))
    series = gaussian_filter1d(rng.normal(size=(hour_count, len(sites))), ERROR_HOURS, axis=0, mode="wrap")
    return series @ root.T * np.sqrt(2 * np.sqrt(np.pi) * ERROR_HOURS)
