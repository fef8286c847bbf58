"""The simulated datasets of the papers behind the supporting models."""

import numpy as np
from scipy.special import ndtr

ADDITIVE_FUNCTIONS = (
    lambda x: np.exp(1.1 * x**3) - 2,
    lambda x: 2 * x - 1,
    lambda x: np.sin(4 * np.pi * x),
    lambda x: np.log((np.e**2 - 1) * x + 1) - 1,
)
LOGISTIC_COEFFICIENTS = np.pad([1, 1.5, -2, 2.5], (0, 196))


def make_step_function(levels):
    return lambda x: np.array(levels, dtype=float)[np.searchsorted([2, 5, 6, 8], x)]


# Each curve on [0, 10], with its noise sd.
CURVES = {
    "big steps": (make_step_function([0, 6, 1, 3, 10]), 0.5),
    "small steps": (make_step_function([0, 1, 2, 1, 3]), 0.5),
    "joined lines": (
        lambda x: np.select([x < 2, x < 3, x < 6, x < 9], [1.5 * x, 16 - 5 * x, 1, 10 - x], 5 * x - 44),
        0.5,
    ),
    "impulses": (lambda x: np.exp(np.select([x < 3, x < 7], [0, 3], 7) - x), 0.1),
    "abs(sin x)": (lambda x: np.abs(np.sin(x)), 0.2),
}


def simulate_correlated(rng, row_count, column_count, correlation):
    """Return standard normal (row, column) values whose columns follow an AR(1) process."""
    values = rng.normal(size=(row_count, column_count))
    for column in range(1, column_count):
        values[:, column] = correlation * values[:, column - 1] + np.sqrt(1 - correlation**2) * values[:, column]
    return values


def simulate_additive(rng, row_count, correlation=0.0, interactions=False, uniform=False):
    """Return X, the true mean and y, for `row_count` training rows followed by 500 test rows.

    The thesis rescales normal covariates by their range; `uniform` transforms them to uniform instead.
    """
    X = simulate_correlated(rng, row_count + 500, 10 if interactions else 50, correlation)
    X = ndtr(X) if uniform else np.clip((X - X[:row_count].min(axis=0)) / np.ptp(X[:row_count], axis=0), 0, 1)
    inputs = [X[:, 0], X[:, 2], X[:, 0] * X[:, 2]] if interactions else X.T
    mean = sum(function(x) for function, x in zip(ADDITIVE_FUNCTIONS, inputs, strict=False))
    return X, mean, mean + rng.normal(0, 1 if interactions else np.sqrt(1.5), len(X))


def simulate_logistic(rng, row_count, correlation=0.0):
    X = simulate_correlated(rng, row_count, len(LOGISTIC_COEFFICIENTS), correlation)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    return X, (rng.logistic(size=row_count) < X @ LOGISTIC_COEFFICIENTS).astype(int)


def simulate_curve(rng, name="big steps", family="gaussian", row_count=None):
    """Return x, the true mean and y."""
    function, sd = CURVES[name]
    x = np.linspace(0, 10, row_count or (150 if family == "bernoulli" else 100))
    mean = function(x) / (10 if family == "bernoulli" else 1)
    if family == "gaussian":
        return x, mean, rng.normal(mean, sd)
    return x, mean, rng.binomial(1, mean) if family == "bernoulli" else rng.poisson(mean)


def format_with_error(values, digits=3):
    """Return the mean with its standard error in parentheses."""
    return f"{np.mean(values):.{digits}f} ({np.std(values, ddof=1) / np.sqrt(len(values)):.{digits}f})"
