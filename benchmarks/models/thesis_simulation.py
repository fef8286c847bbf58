"""Tables 4.1 and 4.2 of Wei's thesis: eight models on simulated additive effects that vary in space.

A replicate is sixteen short fits, each from the public `thesis` preset.
"""

import argparse
import itertools
import sys

import numpy as np
import pandas as pd

from benchmarks.measurement import print_header, print_row
from smokecal.calibrate import History, Places, Run, SpatialAdditive
from smokecal.calibrate.data import label_covariates
from smokecal.calibrate.gaussian_process.kernels import SiteCorrelation
from smokecal.features import COVARIATE_NAMES
from smokecal.ingest.common.geodesy import EARTH_RADIUS_KM

SPACING_KM = 10.0
STEP_COUNT = 365
TRAINING_STEP_COUNT = 300
COVARIATE_COUNT = 10
NOISE_SD = 1.5
ACTIVE_COVARIATES = set(COVARIATE_NAMES[:4])
MODELS = list(itertools.product(["constant", "spatial"], ["independent", "spatial"], ["linear", "spline"]))
# Test MSE, and the percentage of replicates that chose the true set, in the order of MODELS.
PUBLISHED = {
    "independent": ([17.04, 16.21, 17.05, 16.24, 7.45, 2.68, 7.48, 2.67], [26, 32, 20, 30, 52, 92, 40, 88]),
    "spatial": ([17.03, 16.32, 17.03, 16.34, 7.56, 3.87, 8.59, 3.22], [24, 28, 22, 24, 48, 76, 56, 84]),
}


def compute_true_effects(x):
    sine = np.sin(2 * np.pi * x)
    cosine = np.cos(2 * np.pi * x)
    waves = 0.6 * sine + 1.2 * cosine + 1.8 * sine**2 + 2.4 * cosine**3 + 3.0 * sine**3
    curves = [5 * x, 3 * (2 * x - 1) ** 2, 4 * sine / (2 - sine), waves]
    return np.stack([curve[..., index] for index, curve in enumerate(curves)], axis=-1)


def simulate_history(rng, errors):
    """Return data on a 10 x 10 grid at the equator, whose spacing is the thesis's unit of distance."""
    latitude, longitude = np.degrees(np.divmod(np.arange(100), 10)) * SPACING_KM / EARTH_RADIUS_KM
    grid = Places(latitude, longitude)
    root = SiteCorrelation(grid.compute_distances(grid)).compute_cholesky(SPACING_KM)
    x = (rng.random((STEP_COUNT, 100, COVARIATE_COUNT)) + rng.random((STEP_COUNT, 100, 1))) / 2
    signal = np.sum(compute_true_effects(x) * (root @ rng.standard_normal((100, 4))), axis=2)
    noise = NOISE_SD * rng.standard_normal((STEP_COUNT, 100))
    times = pd.date_range("2000-01-01", periods=STEP_COUNT, freq="h")
    names = COVARIATE_NAMES[:COVARIATE_COUNT]
    x[..., 1::2] = x[..., :1] + x[..., 1::2].cumsum(axis=-1)  # the model differences the ring means
    run = Run(times[0], times[0], label_covariates(x, times, names))
    sites = Places(latitude, longitude, (run,), np.arange(100).astype(str), names)
    return History.from_array(sites, times, signal + (noise @ root.T if errors == "spatial" else noise))


def score_model(history, model, sampler_options):
    """Return the MSE, MAD, type I and type II selection error rates, and whether the selected set is the true one."""
    options = dict(zip(["coefficients", "residuals", "effects"], model, strict=True))
    training = history.select_window(history.times[TRAINING_STEP_COUNT - 1], TRAINING_STEP_COUNT * history.step)
    estimator = SpatialAdditive(preset="thesis", window=f"{TRAINING_STEP_COUNT}h", thesis=options | sampler_options)
    fitted = estimator.fit(training)
    predicted = fitted.update(training).predict(history.sites, history.times[TRAINING_STEP_COUNT:]).log_mean.to_numpy()
    errors = predicted - history.observed[TRAINING_STEP_COUNT:]
    selected = set(fitted.fit_.summary()["selected"])
    error_rates = (
        len(selected - ACTIVE_COVARIATES) / (COVARIATE_COUNT - len(ACTIVE_COVARIATES)),
        len(ACTIVE_COVARIATES - selected) / len(ACTIVE_COVARIATES),
    )
    return np.mean(errors**2), np.mean(np.abs(errors)), *error_rates, selected == ACTIVE_COVARIATES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=5)
    parser.add_argument("--warmup", type=int, default=40)
    parser.add_argument("--draws", type=int, default=20)
    options = parser.parse_args()
    sampler_options = {
        "autoregressive": False,
        "chains": 2,
        "warmup": options.warmup,
        "draws": options.draws,
        "max_draws": 0,
    }
    for errors, published in PUBLISHED.items():
        scores = []
        for seed in range(options.replicates):
            history = simulate_history(np.random.default_rng(seed), errors)
            scores.append([score_model(history, model, sampler_options) for model in MODELS])
            print(f"{errors} errors: replicate {seed + 1} done", file=sys.stderr)
        means = np.mean(scores, axis=0)
        standard_errors = np.std(scores, axis=0, ddof=1) / np.sqrt(len(scores))
        print(f"\nData with {errors} errors, {len(scores)} replicates; standard errors in brackets\n")
        print_header(
            "Coefficients", "Residuals", "Effects", "MSE", "MAD", "Type I", "Type II", "True set", "Published MSE, set"
        )
        for model, mean, error, mse, truth in zip(MODELS, means, standard_errors, *published, strict=True):
            cells = (f"{value:.2f} ({standard_error:.2f})" for value, standard_error in zip(mean, error, strict=True))
            print_row(*model, *cells, f"{mse:.2f}, {truth / 100:.2f}")


if __name__ == "__main__":
    main()
