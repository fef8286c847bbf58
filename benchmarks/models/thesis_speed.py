"""The thesis posterior at Washington's monitors, with 11 covariates: the lowest ESS per CPU second, against peers.

Every sampler runs two chains in turn on one core, and is judged on the same 17 hyperparameters, without its warm-up.
A peer's warm-up would take hours, so it starts from smokecal's posterior, which also gives NUTS its mass matrix.
For steadier figures, increase --seconds and add --seeds.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.cases import prepare_case
from benchmarks.measurement import WORK_DIRECTORY, create_scratch_directory, print_header, print_row
from benchmarks.models.thesis_peers import HYPERPARAMETERS, collect_draws, run_gibbs, run_nuts, to_nuts_position
from smokecal.calibrate.mcmc.chains import compute_bulk_ess, compute_r_hat
from smokecal.calibrate.spatial.thesis.fitting import build_sampler, order_sites_by_maximin
from smokecal.calibrate.spatial.thesis.sampler import find_modes
from smokecal.configs.loading import load_settings
from smokecal.configs.model import ThesisSettings
from smokecal.flows.inputs import Inputs

SPLIT = pd.Timestamp("2015-09-12")


def load_training_history(case, window):
    with create_scratch_directory() as directory:
        inputs = Inputs(load_settings(prepare_case("real", case) / "config.toml"), Path(directory))
        inputs.refresh(SPLIT - window, SPLIT)
        return inputs.history(SPLIT, window)


def run_smokecal(sampler, state, seconds, seed):
    """Finish one chain's warm-up, and return the result of `collect_draws` and the state at each draw."""
    rng = np.random.default_rng(seed)
    while state.step_count < sampler.settings.warmup:
        state = sampler.step(rng, state)
    states = [state]

    def draw_hyperparameters():
        states.append(sampler.step(rng, states[-1]))
        record = sampler.record_state(states[-1])
        return [*map(record.get, HYPERPARAMETERS), *record["lambda"]]

    return collect_draws(draw_hyperparameters, seconds), states


def report_sampler(seed, name, chains, smokecal_rate=None):
    """Print a sampler's row, and return its lowest ESS per CPU second."""
    length = min(len(chain_draws) for chain_draws, _ in chains)
    draws = np.array([chain_draws[:length] for chain_draws, _ in chains])
    seconds = sum(chain_seconds * length / len(chain_draws) for chain_draws, chain_seconds in chains)
    ess = compute_bulk_ess(draws)
    medians = np.median(draws, axis=(0, 1))
    slowest = [*HYPERPARAMETERS, *(f"lambda_{group}" for group in range(len(ess)))][ess.argmin()]
    figures = [2 * length, f"{seconds:.0f}", f"{compute_r_hat(draws).max():.2f}", f"{ess.min():.0f} ({slowest})"]
    rate = ess.min() / seconds
    ratio = "" if smokecal_rate is None else f"{smokecal_rate / rate:.1f}x"
    print_row(seed, name, *figures, f"{rate:.2f}", ratio, ", ".join(f"{median:.3g}" for median in medians[:6]))
    return rate


def compare_samplers(sampler, seed, seconds, peers):
    """Return smokecal's lowest ESS per CPU second divided by each peer's."""
    sampler, starts = find_modes(sampler, seed)
    results = [run_smokecal(sampler, start, seconds, [seed, index]) for index, start in enumerate(starts)]
    chains, trajectories = zip(*results, strict=True)
    smokecal_rate = report_sampler(seed, "smokecal", chains)
    variances = np.var([to_nuts_position(sampler, state) for states in trajectories for state in states], axis=0)
    last_states = [states[-1] for states in trajectories]
    runs = {
        "gibbs": partial(run_gibbs, sampler, last_states, seconds, seed),
        "nuts": partial(run_nuts, sampler, last_states, 3 * seconds, seed, variances),
    }
    return [smokecal_rate / report_sampler(seed, name, runs[name](), smokecal_rate) for name in peers]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case", type=Path, default=WORK_DIRECTORY / "real", help="the `real` case; written if it is absent"
    )
    parser.add_argument("--seconds", type=float, default=10, help="of sampling in a chain; NUTS gets three times more")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--days", type=int, default=15, help="of hourly readings; the thesis has 30")
    parser.add_argument("--peers", nargs="*", choices=["gibbs", "nuts"], default=["nuts"])
    options = parser.parse_args()
    history = load_training_history(options.case, pd.Timedelta(days=options.days)).drop_empty_sites()
    sampler = build_sampler(order_sites_by_maximin(history), ThesisSettings(chains=2))[0]
    if hasattr(os, "sched_setaffinity"):  # so that JAX's idle threads are not charged to NUTS
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    medians = f"Medians of {', '.join(HYPERPARAMETERS)}, lambda_0"
    print_header(
        "Seed", "Sampler", "Draws", "CPU seconds", "R-hat", "Lowest ESS", "ESS / s", "smokecal / peer", medians
    )
    with threadpool_limits(1):
        ratios = [compare_samplers(sampler, seed, options.seconds, options.peers) for seed in options.seeds]
    for name, ratio in zip(options.peers, np.median(ratios, axis=0), strict=True):
        print(f"\nMedian over the seeds: {ratio:.1f}x {name}")


if __name__ == "__main__":
    main()
