"""Geweke's joint-distribution test, for any sampler.

Alternating "simulate data from the state" with "one step of the sampler" leaves the prior invariant only if every
conditional is correct. Here many short runs each start from an exact prior draw, so they are independent and the
comparison needs no estimate of autocorrelation.
"""

import numpy as np
from scipy.stats import norm, rankdata

# With a few dozen statistics, a correct sampler exceeds this about once in a thousand seeds.
MAX_Z_SCORE = 4.2


def draw_group_variances(rng, group_count, alpha):
    """Return each group's lambda, drawn from the group Dirichlet-Laplace prior."""
    return np.maximum(rng.exponential(rng.gamma(alpha, 2.0, group_count)), 1e-100)


def compute_geweke_score(draw_prior, simulate, step, compute_statistics, *, run_count=400, step_count=10, seed=0):
    """Return the largest |z| over the statistics' means and variances; below MAX_Z_SCORE for a correct sampler.

    draw_prior(rng) -> state; simulate(rng, state) -> data; step(rng, state, data) -> state;
    compute_statistics(state, data) -> a flat sequence of numbers. One should depend on both, such as a residual.
    """
    rng = np.random.default_rng(seed)
    prior_statistics = []
    chain_statistics = []
    for _ in range(4 * run_count):
        state = draw_prior(rng)
        prior_statistics.append(compute_statistics(state, simulate(rng, state)))
    for _ in range(run_count):
        state = draw_prior(rng)
        for _ in range(step_count):
            data = simulate(rng, state)
            state = step(rng, state, data)
            chain_statistics.append(compute_statistics(state, data))
    values = np.array(prior_statistics + chain_statistics, dtype=float)
    assert np.isfinite(values).all()
    scores = norm.ppf((rankdata(values, axis=0) - 0.5) / len(values))
    scores = np.hstack([scores, scores**2])[:, np.tile(np.ptp(values, axis=0) > 0, 2)]
    prior_scores = scores[: len(prior_statistics)]
    chain_scores = scores[len(prior_statistics) :].reshape(run_count, step_count, -1).mean(axis=1)
    standard_error = np.sqrt(prior_scores.var(axis=0) / len(prior_scores) + chain_scores.var(axis=0) / run_count)
    return float(
        np.max(np.abs(prior_scores.mean(axis=0) - chain_scores.mean(axis=0)) / np.maximum(standard_error, 1e-9))
    )
