"""Running Markov chains until they converge.

The diagnostics are the rank-normalized split R-hat and bulk effective sample size of Vehtari et al. (2021). They equal
ArviZ's, which takes too long to import for the hourly cycle.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np
from scipy.special import ndtri

from smokecal.ingest.common.executors import limit_blas_threads, run_in_threads

MAX_R_HAT = 1.05
MIN_ESS = 100.0
EXTENSIONS_PER_DOUBLING = 3  # of an unconverged chain's length; convergence is tested after each
DIAGNOSTICS_CHUNK_SIZE = 30_000  # draws of all quantities that are ranked at once, so that they fit in the CPU cache


@dataclass(frozen=True)
class Diagnostics:
    """The largest R-hat and the smallest bulk ESS over all monitored quantities."""

    r_hat: float
    ess: float
    slowest_variable: str  # the one with the smallest ESS

    @property
    def converged(self) -> bool:
        return self.r_hat <= MAX_R_HAT and self.ess >= MIN_ESS


def compute_diagnostics(draws: Mapping[str, np.ndarray]) -> Diagnostics:
    """Return the diagnostics of named (chain, draw, ...) arrays. A non-finite draw counts as non-convergence."""
    max_r_hat = 1.0
    min_ess = np.inf
    slowest_variable = ""
    for name, values in draws.items():
        if not np.isfinite(values).all():
            return Diagnostics(np.inf, 0.0, name)
        if values.size:
            r_hat, ess = _compute_statistics(values)
            max_r_hat = max(max_r_hat, float(r_hat.max()))
            min_ess, slowest_variable = min((min_ess, slowest_variable), (float(ess.min()), name))
    return Diagnostics(max_r_hat, min_ess, slowest_variable)


def compute_r_hat(draws: np.ndarray) -> np.ndarray:
    """Return the larger of the bulk and folded R-hat for each quantity in (chain, draw, ...); 1 for a constant."""
    return _compute_statistics(draws)[0]


def compute_bulk_ess(draws: np.ndarray) -> np.ndarray:
    """Return the bulk effective sample size of each quantity in (chain, draw, ...)."""
    return _compute_statistics(draws)[1]


def _compute_statistics(draws: np.ndarray) -> np.ndarray:
    """Return the R-hat and the bulk ESS of (chain, draw, ...), stacked along a first axis."""
    quantities = draws.reshape(*draws.shape[:2], -1)
    statistics = np.empty((2, quantities.shape[2]))
    chunk_size = DIAGNOSTICS_CHUNK_SIZE // (draws.shape[0] * draws.shape[1]) + 1
    for start in range(0, quantities.shape[2], chunk_size):
        chunk = slice(start, start + chunk_size)
        half_chains = _split_chains(quantities[:, :, chunk])
        scores = _normalize_ranks(half_chains)
        folded_scores = _normalize_ranks(np.abs(half_chains - np.median(half_chains, axis=(1, 2), keepdims=True)))
        statistics[0, chunk] = np.maximum(_compute_scale_reduction(scores), _compute_scale_reduction(folded_scores))
        statistics[1, chunk] = _compute_ess(scores)
    return statistics.reshape(2, *draws.shape[2:])


def _split_chains(draws: np.ndarray) -> np.ndarray:
    """Return (chain, draw, quantity) draws as (quantity, half chain, draw)."""
    by_quantity = np.ascontiguousarray(np.moveaxis(draws, 2, 0))
    half_length = draws.shape[1] // 2
    return np.concatenate([by_quantity[..., :half_length], by_quantity[..., -half_length:]], axis=1, dtype=float)


def _normalize_ranks(values: np.ndarray) -> np.ndarray:
    """Return the normal scores of the ranks within each quantity of (quantity, ...), with ties averaged."""
    rows = values.reshape(len(values), -1)
    count = rows.shape[1]
    order = (rows.argsort(axis=1) + count * np.arange(len(rows))[:, None]).ravel()
    ordered = rows.ravel()[order]
    is_first = np.r_[True, ordered[1:] != ordered[:-1]]
    is_first[::count] = True
    starts = np.flatnonzero(is_first)
    tie_counts = np.diff(starts, append=len(order))
    scores = np.empty(len(order))
    scores[order] = _tabulate_normal_scores(count)[2 * (starts % count) + tie_counts - 1].repeat(tie_counts)
    return scores.reshape(values.shape)


@lru_cache(maxsize=4)
def _tabulate_normal_scores(count: int) -> np.ndarray:
    """Return Blom's normal scores for the ranks 1, 1.5, 2, ..., `count`."""
    return ndtri((np.linspace(1, count, 2 * count - 1) - 3 / 8) / (count + 1 / 4))


def _compute_scale_reduction(scores: np.ndarray) -> np.ndarray:
    """Return the (quantity,) R-hat of (quantity, half chain, draw) scores."""
    within_variance = np.maximum(scores.var(axis=2, ddof=1).mean(axis=1), 1e-12)
    variance_ratio = 1 - 1 / scores.shape[2] + scores.mean(axis=2).var(axis=1, ddof=1) / within_variance
    return np.where(scores.any(axis=(1, 2)), np.sqrt(variance_ratio), 1.0)


def _compute_ess(scores: np.ndarray) -> np.ndarray:
    """Return the (quantity,) ESS of (quantity, half chain, draw) scores. That of a constant is the draw count."""
    length = scores.shape[2]
    draw_count = scores.shape[1] * length
    means = scores.mean(axis=2, keepdims=True)
    padded_length = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(scores - means, padded_length)
    autocovariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1))[:, :length] / length
    within_variance = autocovariance[:, :1] * length / (length - 1)
    total_variance = np.maximum(autocovariance[:, :1] + means.var(axis=1, ddof=1), 1e-12)
    autocorrelation = 1 - (within_variance - autocovariance) / total_variance
    autocorrelation[:, 0] = 1
    # Geyer's initial monotone sequence: sum pairs of lags while they are positive, forcing them to be non-increasing.
    pair_count = max((length - 1) // 2 - 1, 0)
    pair_sums = autocorrelation[:, : 2 * pair_count].reshape(len(scores), pair_count, 2).sum(axis=2)
    monotone = np.maximum(np.minimum.accumulate(pair_sums, axis=1), 0)
    next_lag = autocorrelation[np.arange(len(scores)), 2 * np.count_nonzero(monotone, axis=1)]
    autocorrelation_time = np.maximum(2 * monotone.sum(axis=1) - 1 + np.maximum(next_lag, 0), 1 / np.log10(draw_count))
    return np.where(scores.any(axis=(1, 2)), draw_count / autocorrelation_time, draw_count)


class Sampler[State](Protocol):
    """A Markov transition kernel. Chains share one sampler across threads, so all mutable data belong in the state."""

    def initialize_state(self, rng: np.random.Generator) -> State:
        """Return a random initial state."""

    def step(self, rng: np.random.Generator, state: State) -> State:
        """Return the next state, without modifying `state`."""

    def record_state(self, state: State) -> Mapping[str, Any]:
        """Return the scalars and arrays to store as one draw, by variable name."""


@dataclass(frozen=True)
class Schedule:
    """The number of chains and their lengths.

    Attributes
    ----------
    chains
        Number of independent chains.
    warmup
        Steps discarded at the start of each chain.
    draws
        Draws stored from each chain.
    max_draws
        Chains that have not converged are extended, up to this many steps, and are thinned to `draws`.
    """

    chains: int = 4
    warmup: int = 200
    draws: int = 250
    max_draws: int = 0


@dataclass(frozen=True)
class Posterior:
    """Posterior draws, each (chain, draw, ...) as in a group of `arviz.from_dict`, and their diagnostics."""

    draws: dict[str, np.ndarray]
    diagnostics: Diagnostics

    def pool_draws(self, name: str) -> np.ndarray:
        """Return a variable's draws from all chains, with shape (chain * draw, ...)."""
        values = self.draws[name]
        return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


@limit_blas_threads()
def run_chains(
    sampler: Sampler[Any],
    schedule: Schedule,
    seed: int | None,
    *,
    monitored: Collection[str] | None = None,
    initial_states: Sequence[Any] | None = None,
    max_workers: int | None = None,
) -> Posterior:
    """Sample until the chains converge or reach `schedule.max_draws`.

    Parameters
    ----------
    sampler
        The transition kernel.
    schedule
        The number of chains and their lengths.
    seed
        Each chain has its own random stream, spawned from this seed.
    monitored
        Names of the variables that must converge; all by default.
    initial_states
        One state per chain, in place of `sampler.initialize_state`.
    max_workers
        Number of threads, by default the number of cores. It does not affect the result.
    """
    rngs = np.random.default_rng(seed).spawn(schedule.chains)
    chains = zip(rngs, initial_states or [None] * len(rngs), strict=True)
    warmup_tasks = [partial(_warm_up_chain, sampler, schedule.warmup, *chain) for chain in chains]
    states = run_in_threads(*warmup_tasks, max_workers=max_workers)
    stored: dict[str, np.ndarray] = {}  # every `stride`-th state
    stride = 1
    stored_count = 0
    target_count = schedule.draws
    while True:
        chains = zip(rngs, states, strict=True)
        tasks = [partial(_sample_chain, sampler, target_count - stored_count, stride, *chain) for chain in chains]
        states, records = map(list, zip(*run_in_threads(*tasks, max_workers=max_workers), strict=True))
        for name in records[0][0]:
            new_draws = np.array([[record[name] for record in chain] for chain in records])
            stored[name] = np.concatenate([stored[name], new_draws], axis=1) if stored_count else new_draws
        stored_count = target_count
        indices = np.arange(1, schedule.draws + 1) * stored_count // schedule.draws - 1
        draws = {name: values[:, indices] for name, values in stored.items()}
        diagnostics = compute_diagnostics({name: draws[name] for name in monitored or draws})
        if stored_count == 2 * schedule.draws:
            stored = draws
            stored_count = schedule.draws
            stride *= 2
        target_count = min(stored_count + math.ceil(schedule.draws / EXTENSIONS_PER_DOUBLING), 2 * schedule.draws)
        if diagnostics.converged or stride * target_count > schedule.max_draws:
            return Posterior(draws, diagnostics)


def _warm_up_chain[State](
    sampler: Sampler[State], step_count: int, rng: np.random.Generator, initial_state: State | None
) -> State:
    state = sampler.initialize_state(rng) if initial_state is None else initial_state
    for _ in range(step_count):
        state = sampler.step(rng, state)
    return state


def _sample_chain[State](
    sampler: Sampler[State], draw_count: int, stride: int, rng: np.random.Generator, state: State
) -> tuple[State, list[Mapping[str, Any]]]:
    records = []
    for _ in range(draw_count):
        for _ in range(stride):
            state = sampler.step(rng, state)
        records.append(sampler.record_state(state))
    return state, records
