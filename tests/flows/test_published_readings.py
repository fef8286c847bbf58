"""End-to-end tests from a feed's file to the published numbers, for faulty monitors and for sensors."""

import shutil

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow

ISSUE_TIME = pd.Timestamp("2024-08-05 06:00")
HOUR = pd.Timedelta(hours=1)


def get_present_value(grid, latitude, longitude):
    return float(grid["pm25"].isel(time=0).sel(lat=latitude, lon=longitude, method="nearest"))


def publish_readings(simulated_case, values, background=None):
    """Run a cycle whose first monitor ends with `values`, and return (lead 0 in its cell, its status)."""

    def replace_readings(table):
        if background is not None:
            table[:] = background * np.random.default_rng(0).uniform(0.8, 1.2, table.shape).round(2)
        times = pd.date_range(end=ISSUE_TIME, periods=len(values), freq="h")
        table.loc[times, table.columns[0]] = values

    simulated_case.change_readings(replace_readings)
    simulated_case.run(ISSUE_TIME)
    monitor = pd.read_csv(simulated_case.directory / "monitors_meta.csv", index_col=0).iloc[0]
    sites = pd.read_csv(simulated_case.get_issue_directory(ISSUE_TIME) / "sites.csv")
    status = sites["monitor_status"][(sites["id"] == monitor.name) & (sites["lead"] == 0)].item()
    return get_present_value(simulated_case.load_grid(ISSUE_TIME), monitor["latitude"], monitor["longitude"]), status


@pytest.mark.parametrize("values", [[40, 250, *[985] * 7], [60, 180, 420, 760, *[985] * 30]])
def test_monitor_at_full_scale_is_published_as_hazardous(issued_case, values):
    pm25, status = publish_readings(issued_case, values)
    assert pm25 > 500
    assert status == "full scale"


def test_monitor_stuck_at_zero_in_smoke_is_not_published_as_clean(issued_case):
    pm25, status = publish_readings(issued_case, [0] * 36, background=150)
    assert pm25 > 55
    assert status == "withheld"


@pytest.mark.parametrize("fault", [[-9.9], [0, 0]])
def test_no_signal_after_a_local_plume_is_not_published_as_clean(simulated_case, fault):
    plume = np.random.default_rng(1).normal(200, 15, 14).round(1)
    pm25, status = publish_readings(simulated_case, [*plume, *fault], background=6)
    assert status == "withheld"
    assert pm25 > 55.5


def test_days_of_an_error_code_after_one_smoky_hour_are_not_published_as_smoke(simulated_case):
    shutil.rmtree(simulated_case.directory / "forecasts")  # so that only the readings can put smoke on the map
    pm25, status = publish_readings(simulated_case, [6, 7, 55, *[985] * 96], background=6)
    assert pm25 < 12
    assert status == "withheld"
    assert pd.read_csv(simulated_case.get_issue_directory(ISSUE_TIME) / "outlook.csv")["pm25"].max() < 20


def test_present_value_is_continuous_in_a_first_high_reading(simulated_case):
    lower, higher = (publish_readings(simulated_case, [value], background=5)[0] for value in (480, 520))
    assert lower > 100
    assert higher == pytest.approx(lower, rel=0.2)


def test_sensors_change_the_map_only_when_they_agree_and_are_never_published(issued_case, shared_issued_case):
    baseline = shared_issued_case.load_grid(ISSUE_TIME)
    monitors = pd.read_csv(issued_case.directory / "monitors_meta.csv")
    cells = baseline["pm25"].isel(time=0).stack(cell=("lat", "lon"))
    distance = np.hypot(
        cells["lat"].values[:, None] - monitors["latitude"].values,
        cells["lon"].values[:, None] - monitors["longitude"].values,
    )
    latitude, longitude = cells["cell"].values[np.where(cells < 20, distance.min(axis=1), 0).argmax()]
    background = get_present_value(baseline, latitude, longitude)
    times = pd.date_range(end=ISSUE_TIME, periods=48, freq="h")
    noise = np.exp(np.random.default_rng(0).normal(0, 0.1, (4, 48)))
    issued_case.append_to_config('[[monitors]]\npath = "sensors.csv"\nclass = "sensor"')

    def publish_sensors(smoky_count, extra_line=""):
        values = noise * np.where((np.arange(4)[:, None] < smoky_count) & (np.arange(48) >= 45), 300, background)
        lines = [
            f"{time}Z,secret-{index},{latitude + index / 200},{longitude},{value:.1f}\n"
            for index in range(4)
            for time, value in zip(times, values[index], strict=True)
        ]
        header = "time_end,site,latitude,longitude,pm25\n"
        (issued_case.directory / "sensors.csv").write_text(header + "".join(lines) + extra_line)
        assert issued_case.run(ISSUE_TIME).monitors == len(monitors)
        return issued_case.load_grid(ISSUE_TIME)

    assert get_present_value(publish_sensors(1), latitude, longitude) < 2 * background
    plume = publish_sensors(4)
    assert get_present_value(plume, latitude, longitude) > 100
    assert not [
        path for path in issued_case.get_issue_directory(ISSUE_TIME).rglob("*.*") if b"secret" in path.read_bytes()
    ]
    future_line = f"{ISSUE_TIME + HOUR}Z,secret-9,{latitude},{longitude},900\n"
    np.testing.assert_array_equal(publish_sensors(4, future_line)["pm25"], plume["pm25"])
