"""What low-cost sensors add to the published grid, and what they cost. All data are simulated.

    python -m benchmarks.skill.sensors skill [--case DIR] [--seed N] [--every 53h]
    python -m benchmarks.skill.sensors cost

`skill` adds 400 sensors to `twin`, one in twenty faulty. `cost` adds 10,000 to 550 monitors.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.cases import prepare_case
from benchmarks.cases.sensor_network import simulate_sensors
from benchmarks.measurement import (
    SMOKECAL_COMMAND,
    WORK_DIRECTORY,
    create_scratch_directory,
    measure_command,
    print_header,
    print_row,
    simulate_case,
)
from benchmarks.speed.scale import CASES, START
from smokecal.configs.loading import load_settings
from smokecal.flows.cycle import run_cycle
from smokecal.ingest import read_monitors

SENSOR_FEED = '\n[[monitors]]\npath = "sensors/*.csv"\nclass = "sensor"\n'
LEADS = [0, 3, 12]


def add_sensor_feed(config: Path) -> Path:
    (config.parent / "sensors").mkdir()
    (sensor_config := config.with_name("sensors.toml")).write_text(config.read_text() + SENSOR_FEED)
    return sensor_config


def score_sensors(arguments: argparse.Namespace) -> None:
    case = prepare_case("twin", arguments.case).resolve()
    scores = {}
    truth = xr.load_dataarray(case / "truth.nc").sel(lat=slice(45.5, 49), lon=slice(-124.8, -116.9))
    with create_scratch_directory() as name:
        directory = Path(name)
        for path in case.iterdir():
            (directory / path.name).symlink_to(path)
        configs = {"Monitors": directory / "config.toml", "With sensors": add_sensor_feed(directory / "config.toml")}
        simulate_sensors(truth, 400, arguments.seed).to_csv(directory / "sensors" / "all.csv", index=False)
        for label, config in configs.items():
            settings = load_settings(config)
            output = directory / config.stem
            issue_scores = []
            for time in pd.date_range("2015-08-17", "2015-09-14", freq=arguments.every):
                run_cycle(settings, output, time, maps=False)
                grid = xr.load_dataset(output / f"{time:%Y%m%d%H}" / "calibrated.nc").isel(time=LEADS)
                true_pm25 = truth.sel(time=grid.time, lat=grid.lat, lon=grid.lon, method="nearest").to_numpy()
                lower, upper = grid["pm25_percentile"].sel(percentile=[5, 95]).to_numpy()[:, 0]
                errors = (grid["log_mean"].to_numpy() - np.log1p(true_pm25)) ** 2
                issue_scores.append(
                    [*errors.mean(axis=(1, 2)), np.mean((lower <= true_pm25[0]) & (true_pm25[0] <= upper))]
                )
            scores[label] = np.mean(issue_scores, axis=0)
    print_header("Every cell", *(f"MSE at lead {lead}" for lead in LEADS), "90% interval at lead 0")
    for label, (*errors, coverage) in scores.items():
        print_row(label, *(f"{error:.3f}" for error in errors), f"{coverage:.0%}")
    print_row("Lower by", *(f"{gain:.0%}" for gain in (1 - scores["With sensors"] / scores["Monitors"])[:-1]), "")


def measure_cost(_: argparse.Namespace) -> None:
    _, days, scenario = CASES["west"]
    first, later = (pd.Timestamp(START) + pd.Timedelta(days=days, hours=hour) for hour in (0, 1))
    with create_scratch_directory() as name:
        config = simulate_case(
            Path(name), f"Scenario(start=datetime{START.timetuple()[:3]}, days={days + 1}, {scenario})"
        )
        sensor_config = add_sensor_feed(config)
        settings = load_settings(config)
        # Each cell takes its nearest monitor's readings. The cost does not depend on the values.
        monitors = read_monitors(config.with_name("monitors_data.csv"))
        west, south, east, north = settings.region.bbox
        lat, lon = (
            xr.DataArray(np.linspace(*span, 150), dims=dim)
            for span, dim in (((south, north), "lat"), ((west, east), "lon"))
        )
        nearest = ((monitors.latitude - lat) ** 2 + (monitors.longitude - lon) ** 2).argmin("site")
        pm25 = monitors["pm25"].isel(site=nearest).assign_coords(lat=lat, lon=lon).sel(time=slice(None, later))
        table = simulate_sensors(pm25, 10_000, 0)
        is_newest = table["time_end"] == table["time_end"].iloc[-1]
        for day, part in table[~is_newest].groupby(table["time_end"].str[:10]):
            part.to_csv(config.parent / "sensors" / f"{day}.csv", index=False)
        for path in (config, sensor_config):
            measure_command(
                *SMOKECAL_COMMAND, "run", path, "--issue-time", first, "--no-maps", "--out", path.with_suffix("")
            )
        table[is_newest].to_csv(config.parent / "sensors" / "newest.csv", index=False)
        monitor_usage, sensor_usage = (
            measure_command(
                *SMOKECAL_COMMAND, "run", path, "--issue-time", later, "--no-maps", "--out", path.with_suffix("")
            )
            for path in (config, sensor_config)
        )
    print_header("Hourly cycle, 550 monitors", "Alone", "With 10,000 sensors", "Ratio", "Ratio of CPU time")
    print_row(
        "",
        monitor_usage,
        sensor_usage,
        f"{sensor_usage.seconds / monitor_usage.seconds:.1f}",
        f"{sensor_usage.cpu_seconds / monitor_usage.cpu_seconds:.1f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["skill", "cost"])
    parser.add_argument(
        "--case", type=Path, default=WORK_DIRECTORY / "twin", help="the `twin` case; written if it is absent"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sensors")
    parser.add_argument("--every", default="53h")
    arguments = parser.parse_args()
    {"skill": score_sensors, "cost": measure_cost}[arguments.part](arguments)


if __name__ == "__main__":
    main()
