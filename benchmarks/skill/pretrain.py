"""Train the shipped post-processor, and one for each fold of the skill benchmarks.

    python -m benchmarks.skill.pretrain [--install]

This is `smokecal learn` on the reference data, with folds by region and season in place of years. The results go to
benchmarks/work/pretrain; `--install` also copies the shipped files to configs/pretrained.
"""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from dask.system import CPU_COUNT

from benchmarks.measurement import WORK_DIRECTORY
from benchmarks.reference_data import get_data_path
from smokecal.calibrate.data import History
from smokecal.calibrate.spatial.postprocessing.dataset import TrainingSamples, TrainingWindow
from smokecal.calibrate.spatial.postprocessing.training import TrainingOptions, train_network
from smokecal.configs.hyperparameters import PRETRAINED_DIRECTORY
from smokecal.flows.training import (
    PRIORS_FILENAME,
    WEIGHTS_FILENAME,
    TrainingDataset,
    read_network_source,
    read_pairs_source,
    write_network,
)
from smokecal.ingest.common.executors import create_executor

DIRECTORY = WORK_DIRECTORY / "pretrain"
WINDOW_COUNT = 2400
SEED = 0
MONTANA_PAIRS = ("montana_hrrr_hourly_2024", "montana_rrfs_hourly_2026")
NETWORKS = ("us_2023_08", "central_wa_2014_2023", "wa_2014_2018", "saskatchewan_2015_2025")


def is_in_fold_a(window: TrainingWindow) -> bool:
    """The US east of Montana in Canada's smoke of 2023, Montana in 2024, and four years of Washington's fires."""
    is_eastern = window.history.sites.longitude.mean() > -104
    is_canadian_smoke = is_eastern and pd.Timestamp("2023-04-15") < window.start < pd.Timestamp("2023-08-01")
    return is_canadian_smoke or not window.years.isdisjoint({2015, 2018, 2021, 2022, 2024})


def is_in_fold_b(window: TrainingWindow) -> bool:
    """The Northwest in August 2023, Montana in 2026, and two years of Washington's fires."""
    sites = window.history.sites
    is_northwest = sites.longitude.mean() < -104 and sites.latitude.mean() > 40
    is_august_2023 = pd.Timestamp("2023-08-01") < window.start < pd.Timestamp("2023-09-01")
    return (is_northwest and is_august_2023) or not window.years.isdisjoint({2017, 2020, 2026})


EXCLUSIONS: dict[str, Callable[[TrainingWindow], bool]] = {"a": is_in_fold_a, "b": is_in_fold_b}


def get_fold_weights(fold: str) -> Path:
    """Return the file of the network that was trained without `fold`."""
    path = DIRECTORY / f"without-{fold}.npz"
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Run: python -m benchmarks.skill.pretrain")
    return path


def read_sources() -> list[History]:
    """Return the tables of pairs, then the networks of monitors."""
    table = pd.read_parquet(get_data_path("pairs/us_2023.parquet"))
    table = table.sort_values(["site", "time"])
    table["time"] = table["time"].dt.tz_localize("UTC")
    keys = ["time", "site", "latitude", "longitude"]
    pairs = table[[*keys, "observed"]].assign(forecast_naqfc=table["naqfc"], forecast_hrrr=table["hrrr_smoke_analysis"])
    pairs["forecast_haqes"] = table.groupby("site")["haqes"].transform(lambda values: values.interpolate(limit=2))
    pairs.to_parquet(DIRECTORY / "us_2023_pairs.parquet")
    table[keys].assign(pm25=table["observed"]).to_parquet(DIRECTORY / "us_2023_monitors.parquet")
    pairs_paths = [
        DIRECTORY / "us_2023_pairs.parquet",
        *(get_data_path(f"pairs/{name}.csv.gz") for name in MONTANA_PAIRS),
    ]
    network_paths = [
        DIRECTORY / "us_2023_monitors.parquet",
        *(get_data_path(f"networks/{name}.csv.gz") for name in NETWORKS),
    ]
    return [*map(read_pairs_source, pairs_paths), *map(read_network_source, network_paths)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--install", action="store_true")
    options = parser.parse_args()
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    with create_executor(None, CPU_COUNT) as map_jobs:
        dataset = TrainingDataset.from_sources(read_sources(), WINDOW_COUNT, SEED, map_jobs)
    dataset.priors.save(DIRECTORY / PRIORS_FILENAME)
    write_network(dataset.train(SEED), DIRECTORY / WEIGHTS_FILENAME)
    for fold, is_excluded in EXCLUSIONS.items():
        samples = TrainingSamples.concatenate([part for window, part in dataset.windows if not is_excluded(window)])
        write_network(train_network(samples, TrainingOptions(), SEED), DIRECTORY / f"without-{fold}.npz")
    if options.install:
        for filename in (PRIORS_FILENAME, WEIGHTS_FILENAME):
            shutil.copyfile(DIRECTORY / filename, PRETRAINED_DIRECTORY / filename)


if __name__ == "__main__":
    main()
