"""`smokecal learn`: estimate the model's priors and train its post-processor from past readings and forecasts."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from dask.system import CPU_COUNT

from smokecal.calibrate.data import History, Places, to_log
from smokecal.calibrate.spatial.postprocessing.dataset import (
    TrainingSamples,
    TrainingWindow,
    generate_samples,
    sample_windows,
)
from smokecal.calibrate.spatial.postprocessing.features import HORIZON_HOURS
from smokecal.calibrate.spatial.postprocessing.learning import MapJobs, estimate_priors, score_network
from smokecal.calibrate.spatial.postprocessing.network import QuantileNetwork
from smokecal.calibrate.verification.pairs import build_pairs_history
from smokecal.configs.errors import InputError
from smokecal.configs.hyperparameters import Hyperparameters
from smokecal.configs.model import WEIGHTS_VERSION, ModelSettings
from smokecal.configs.timestamps import HOUR
from smokecal.ingest import read_monitors
from smokecal.ingest.common.executors import create_executor
from smokecal.ingest.common.files import reserve_output_files, write_atomically
from smokecal.ingest.monitors.pairs import read_pairs

# This import needs the optional extra `learn`.
lazy from smokecal.calibrate.spatial.postprocessing.training import TrainingOptions, train_network

WEIGHTS_FILENAME = "shape.npz"
PRIORS_FILENAME = "hyperparameters.json"
WINDOWS_PER_PRIOR_FIT = 8
STEPS_PER_WINDOW = 4  # more steps than this overfit a small training set

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingDataset:
    """The estimated priors, and the samples that the model gave with them in each window."""

    priors: Hyperparameters
    windows: list[tuple[TrainingWindow, TrainingSamples]]

    @classmethod
    def from_sources(cls, sources: Sequence[History], window_count: int, seed: int, map_jobs: MapJobs = map) -> Self:
        """Sample `window_count` windows from hourly `sources`, estimate the priors, and forecast through each."""
        windows = list(sample_windows(sources, window_count, np.random.default_rng(seed)))
        priors = estimate_priors(windows[: -(-len(windows) // WINDOWS_PER_PRIOR_FIT)], map_jobs)
        results = map_jobs(partial(generate_samples, settings=ModelSettings(hyperparameters=priors)), windows)
        pairs = [(window, samples) for window, samples in zip(windows, results, strict=True) if samples is not None]
        if not pairs:
            raise InputError("There is too little to learn from. Give at least two weeks of hourly readings.")
        return cls(priors, pairs)

    def train(self, seed: int, excluded_years: Collection[int] = ()) -> QuantileNetwork:
        """Return a network trained on the windows that hold no reading from `excluded_years`."""
        parts = [samples for window, samples in self.windows if window.years.isdisjoint(excluded_years)]
        options = replace(TrainingOptions(), step_count=min(STEPS_PER_WINDOW * len(parts), TrainingOptions.step_count))
        return train_network(TrainingSamples.concatenate(parts), options, seed)

    def cross_validate(self, seed: int, fold_count: int) -> pd.DataFrame:
        """Return, for each set of years, the scores on its unmodified windows of a network trained without it."""
        years = sorted({window.start.year for window, _ in self.windows})
        rows = {}
        for fold in (years[first::fold_count] for first in range(fold_count)):
            tests = [samples for window, samples in self.windows if window.is_unmodified and window.start.year in fold]
            if tests and any(window.years.isdisjoint(fold) for window, _ in self.windows):
                rows[" ".join(map(str, fold))] = score_network(
                    self.train(seed, fold), TrainingSamples.concatenate(tests)
                )
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("left out")


def learn_from_files(
    network_paths: Sequence[Path],
    pairs_paths: Sequence[Path],
    output_directory: Path,
    window_count: int,
    seed: int,
    fold_count: int,
    skipped_years: Collection[int],
) -> str:
    """Write the priors and the network's weights to `output_directory`, and return a report."""
    if not network_paths and not pairs_paths:
        raise InputError("No input was given. Name a file of monitor readings, or a table with --pairs.")
    if not (find_spec("jax") and find_spec("optax")):
        raise InputError("`smokecal learn` needs JAX and Optax. In the checkout, run: pip install '.[learn]'")
    weights_path = output_directory / WEIGHTS_FILENAME
    priors_path = output_directory / PRIORS_FILENAME
    with reserve_output_files(output_directory, (WEIGHTS_FILENAME, PRIORS_FILENAME)):
        sources = [*map(read_pairs_source, pairs_paths), *map(read_network_source, network_paths)]
        sources = [mask_years(source, skipped_years) for source in sources]
        logger.info("Forecasting through %d windows", window_count)
        with create_executor(None, CPU_COUNT) as map_jobs:
            dataset = TrainingDataset.from_sources(sources, window_count, seed, map_jobs)
        logger.info("Training the network")
        write_network(dataset.train(seed), weights_path)
        with write_atomically(priors_path) as temporary_path:
            dataset.priors.save(temporary_path)
        lines = [f"Trained on {sum(len(samples.weight) for _, samples in dataset.windows):,} forecasts."]
        if fold_count:
            logger.info("Cross-validating by year")
            table = dataset.cross_validate(seed, fold_count)
            lines.append(table.round(3).to_string() if len(table) else "Cross-validation needs two years or more.")
    lines += ["To use the result, add to [model]:", f"shape = '{weights_path}'", f"hyperparameters = '{priors_path}'"]
    return "\n".join(lines)


def read_network_source(path: Path) -> History:
    """Return the hourly readings of the reference monitors in a file."""
    monitors = read_monitors(path)
    monitors = monitors.isel(site=(monitors["class"] == "reference") & monitors["latitude"].notnull())
    if not monitors["pm25"].size:
        raise InputError(f"{path}: it has no reference monitor with a position. Add latitude and longitude columns.")
    times = pd.date_range(*monitors.indexes["time"][[0, -1]], freq="h")
    observed = to_log(monitors["pm25"].reindex(time=times).transpose("time", "site").to_numpy().astype(float))
    latitude, longitude, ids = (monitors[name].to_numpy() for name in ("latitude", "longitude", "site"))
    return History.from_array(Places(latitude, longitude, ids=ids.astype(str), models={}), times, observed)


def read_pairs_source(path: Path) -> History:
    """Return the readings and forecast runs in an hourly table of pairs."""
    history = build_pairs_history(read_pairs(path), HORIZON_HOURS)
    if history.step != HOUR:
        raise InputError(f"{path}: its time step is {history.step.to_pytimedelta()}, but `learn` needs hourly pairs.")
    return history


def mask_years(source: History, years: Collection[int]) -> History:
    """Return `source` without its readings from `years`."""
    return source.assign_values(log_pm25=np.where(source.times.year.isin(years)[:, None], np.nan, source.observed))


def write_network(network: QuantileNetwork, path: Path) -> None:
    """Write a weights file for `[model] shape`."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, shape_version=np.array(WEIGHTS_VERSION), **network.to_arrays())
