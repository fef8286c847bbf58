"""Sensor bias correction and pooling, on simulated networks."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from smokecal.calibrate.sensors import correct_sensors, pool_sensors

HOUR_COUNT = 240


def compute_true_field(latitude, longitude):
    """Return (time, site) log PM2.5: a constant gradient plus a traveling wave."""
    hours = np.arange(HOUR_COUNT)[:, None]
    return 2.5 + 0.8 * (latitude - 47) + np.sin(hours / 20 + longitude * 2)


def simulate_network(count, seed, add_error=lambda true: true):
    latitude, longitude = np.random.default_rng(seed).uniform([46.5, -121], [47.5, -120], (count, 2)).T
    times = pd.date_range("2024-08-01", periods=HOUR_COUNT, freq="h")
    coordinates = {"time": times, "site": [f"{seed}-{n}" for n in range(count)]}
    coordinates |= {"latitude": ("site", latitude), "longitude": ("site", longitude)}
    return xr.Dataset(
        {"pm25": (("time", "site"), np.expm1(add_error(compute_true_field(latitude, longitude))))}, coordinates
    )


def compute_errors(corrected):
    return corrected["log_pm25"].to_numpy() - compute_true_field(
        corrected["latitude"].to_numpy(), corrected["longitude"].to_numpy()
    )


@pytest.mark.parametrize("seed", range(3))
def test_biases_are_removed_and_variances_match_the_remaining_error(seed):
    rng = np.random.default_rng(seed)
    bias = rng.normal(0, 0.3, 300)
    noise = np.where(np.arange(300) < 10, 0.6, 0.15)
    sensors = simulate_network(300, seed, lambda true: 0.1 + 1.1 * true + bias + noise * rng.normal(size=true.shape))
    sensors["pm25"] = sensors["pm25"].where(rng.random((HOUR_COUNT, 300)) > 0.1)
    corrected = correct_sensors(sensors, simulate_network(15, 99))
    error = compute_errors(corrected)
    assert abs(np.nanmean(error)) < 0.07  # 0.35 before correction
    assert np.nanmean(error, axis=0).std() < 0.13  # 0.3 before correction
    for group in (slice(10), slice(10, None)):
        assert 0.6 < np.nanmean(error[:, group] ** 2 / corrected["variance"].to_numpy()[:, group]) < 1.5


def test_plume_at_several_sensors_keeps_its_peak():
    sensors = simulate_network(200, 0, lambda true: true + np.random.default_rng(0).normal(0, 0.1, true.shape))
    sensors["latitude"].values[:4] = 47 + np.arange(4) / 200
    sensors["longitude"].values[:4] = -120.5
    sensors["pm25"][:, :4] = np.expm1(compute_true_field(sensors["latitude"].values[:4], -120.5))
    sensors["pm25"][-1, :4] = 400
    nearest = pool_sensors(sensors, simulate_network(10, 99)).sortby("sensors").isel(site=-1, time=-1)
    assert np.expm1(nearest["log_pm25"]) == pytest.approx(400, rel=0.25)
    assert nearest["variance"] < 0.3


def test_distant_monitors_do_not_change_the_bias_estimate():
    monitors = simulate_network(8, 99, lambda true: true + 2)
    corrected = correct_sensors(simulate_network(5, 0), monitors.assign_coords(latitude=monitors["latitude"] + 2))
    assert abs(compute_errors(corrected).mean()) < 0.1


def test_pooling_is_bounded_and_loses_no_sensor():
    sensors = simulate_network(1000, 0, lambda true: true + np.random.default_rng(0).normal(0, 0.3, true.shape))
    pooled = pool_sensors(sensors, simulate_network(10, 99), max_count=50)
    assert 25 < pooled.sizes["site"] <= 50
    assert pooled["sensors"].sum() == 1000
    assert compute_errors(pooled).std() < 0.12


@pytest.mark.parametrize(("sensors", "monitors"), [(0, 0), (0, 3), (1, 0), (1, 1), (3, 0)])
def test_pooling_accepts_empty_and_tiny_networks(sensors, monitors):
    pooled = pool_sensors(simulate_network(sensors, 0).isel(time=slice(2)), simulate_network(monitors, 1))
    assert pooled["log_pm25"].shape == (2, sensors)
    assert np.isfinite(pooled["log_pm25"]).all()
    assert (pooled["variance"] > 0.01).all()
