"""Lowest bulk ESS per CPU second of each supporting model and of its peer: one chain each, on one core.

Both are timed only while they sample, without compiling or warm-up. The lowest is over all coefficients or levels,
the noise and the global scale. The point mass needs an Rscript with BoomSpikeSlab
(conda-forge has r-boomspikeslab).
"""

import argparse
import os
import time
import warnings
from unittest import mock

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import numpy as np

from benchmarks.measurement import print_header, print_row
from benchmarks.models import peers
from benchmarks.models.datasets import simulate_additive, simulate_correlated, simulate_curve, simulate_logistic
from smokecal.calibrate import AdditiveRegression, HorseshoeProcess, LogisticRegression, QuantileRegression
from smokecal.calibrate.basis import compute_spline_basis
from smokecal.calibrate.mcmc.chains import compute_diagnostics
from smokecal.calibrate.mcmc.likelihoods import GAUSSIAN, POISSON, Likelihood
from smokecal.calibrate.mcmc.priors import HORSESHOE, ShrinkagePrior
from smokecal.calibrate.mcmc.process_regression import ProcessRegression, ProcessTerm
from smokecal.calibrate.models import base


def iter_cases(multiple):
    """Yield the name, target ratio, smokecal model, X, y, and the NumPyro model or None for BoomSpikeSlab."""
    rng = np.random.default_rng(0)
    X, _, y = (values[: 500 * multiple] for values in simulate_additive(rng, 500 * multiple))
    basis = compute_spline_basis(X, 10, orthonormal=False).reshape(len(X), -1)
    yield "additive", 5, AdditiveRegression(alpha=0.5), X, y, peers.build_additive_model(basis, y, 9, 0.5)
    X = simulate_correlated(rng, 72 * multiple, 7, 0.3)
    y = X[:, 0] - 0.5 * X[:, 3] + rng.normal(size=len(X))
    yield "quantile 0.9", 5, QuantileRegression(0.9, "horseshoe"), X, y, peers.build_quantile_model(X, y, 0.9)
    X, y = simulate_logistic(rng, 500 * multiple)
    yield "logistic horseshoe", 2, LogisticRegression("horseshoe"), X, y, peers.build_logistic_model(X, y, "horseshoe")
    yield "logistic point mass", 2, LogisticRegression("point_mass", slab_sd=100), X, y, None
    for family, target, row_count in (("gaussian", 20, 100), ("bernoulli", 2, 150), ("poisson", 2, 100)):
        x, _, y = simulate_curve(rng, family=family, row_count=row_count * multiple)
        yield f"hpr {family}", target, HorseshoeProcess(family), x, y, peers.build_process_model(y, family)


def capture_sampler(model, X, y):
    """Return the sampler that `fit` runs."""
    with (
        mock.patch.object(base, "run_chains", wraps=base.run_chains) as runner,
        mock.patch.object(base, "MAX_EXTENSION", 1),
    ):
        model.set_params(chains=1, draws=20, warmup=0, random_state=0).fit(X, y)
    return runner.call_args.args[0]


def run_sampler(sampler, seconds):
    """Return the same as `peers.run_nuts`, for a smokecal sampler."""
    rng = np.random.default_rng(0)
    records = []
    state = sampler.initialize_state(rng)
    for _ in range(100):
        state = sampler.step(rng, state)
    start = time.process_time()
    while len(records) < 200 or time.process_time() - start < seconds:
        state = sampler.step(rng, state)
        records.append(sampler.record_state(state))
    cpu_seconds = time.process_time() - start
    names = records[0].keys() - {"variances", "included"}
    return {name: np.array([[record[name] for record in records]]) for name in names}, cpu_seconds


def print_sweep_costs():
    print()
    print_header("Points", "Gaussian, us per point per sweep", "Poisson")
    for point_count in (100, 1000, 10_000, 50_000):
        rng = np.random.default_rng(0)
        costs = []
        for kind in (GAUSSIAN, POISSON):
            y = simulate_curve(rng, family="poisson", row_count=point_count)[2]
            sweep_count = 500_000 // point_count
            term = ProcessTerm(np.arange(point_count), np.full(point_count, 1 / point_count), 0.0)
            prior = ShrinkagePrior(HORSESHOE)
            design = np.empty((point_count, 0))
            sampler = ProcessRegression([term], design, y, Likelihood(kind), prior, 25.0, sweep_count=sweep_count)
            start = time.process_time()
            sampler.step(rng, sampler.initialize_state(rng))
            costs.append(f"{1e6 * (time.process_time() - start) / sweep_count / point_count:.2f}")
        print_row(point_count, *costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--times", type=int, nargs="+", default=[1], help="multiples of the papers' rows")
    parser.add_argument("--effort", type=int, default=1, help="lengthen the peers' runs, for steadier figures")
    parser.add_argument("--sweeps", action="store_true", help="also print the horseshoe process's cost per point")
    parser.add_argument("--rscript", help="an Rscript that has BoomSpikeSlab")
    arguments = parser.parse_args()
    effort = arguments.effort
    warnings.simplefilter("ignore")
    print_header("Model", "Rows", "smokecal, ESS/s", "Peer", "Peer's ESS", "Peer, ESS/s", "Ratio", "Target")
    for multiple in arguments.times:
        for name, target, model, X, y, peer in iter_cases(multiple):
            if arguments.only not in name:
                continue
            is_large = multiple > 1
            draws, seconds = run_sampler(capture_sampler(model, X, y), effort * (4 if is_large else 1.5))
            rate = compute_diagnostics(draws).ess / seconds
            if peer:
                draws, seconds = peers.run_nuts(peer, 200 * effort, 200 * effort, 3 * effort)
            elif arguments.rscript:
                draws, seconds = peers.run_boom(arguments.rscript, X, y, effort * (400 if is_large else 2000))
            else:
                print_row(name, len(y), f"{rate:.3g}", "not run: no --rscript", "", "", "", f"{target}x")
                continue
            ess = compute_diagnostics(draws).ess
            peer_cells = ("NumPyro" if peer else "BoomSpikeSlab", f"{ess:.0f}", f"{ess / seconds:.3g}")
            print_row(name, len(y), f"{rate:.0f}", *peer_cells, f"{rate * seconds / ess:.1f}x", f"{target}x")
    if arguments.sweeps:
        print_sweep_costs()


if __name__ == "__main__":
    main()
