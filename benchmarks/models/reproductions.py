"""The papers' simulations for the supporting models: smokecal's means (standard errors) beside the published ones."""

import argparse
import re
import warnings
from itertools import product

import numpy as np
import pandas as pd
from scipy.stats import norm

from benchmarks.measurement import print_header, print_row
from benchmarks.models.datasets import (
    LOGISTIC_COEFFICIENTS,
    format_with_error,
    simulate_additive,
    simulate_correlated,
    simulate_curve,
    simulate_logistic,
)
from benchmarks.reference_data import get_data_path
from smokecal.calibrate import AdditiveRegression, HorseshoeProcess, LogisticRegression, QuantileRegression

SHORT_CHAINS = {"chains": 2, "draws": 150, "warmup": 60}
# (interactions, rows, correlation): MSE, then the percentage of true models by the oracle and by variation explained.
PUBLISHED_ADDITIVE = {
    (False, 200, 0.0): (1.85, 100, 86),
    (False, 200, 0.5): (2.36, 39, 25),
    (False, 500, 0.0): (1.52, 100, 96),
    (False, 500, 0.5): (2.06, 70, 59),
    (True, 200, 0.0): (1.21, 19, 15),
    (True, 500, 0.0): (1.19, 93, 93),
}
# L1 error, L2 error, coverage and Brier score, for independent and then for correlated covariates.
PUBLISHED_LOGISTIC = {
    "point_mass": ((0.74, 0.43, 0.999, 0.10), (2.24, 1.31, 0.993, 0.13)),
    "dl": ((4.47, 0.62, 1.000, 0.10), (5.73, 1.28, 0.998, 0.13)),
    "dl, rate 2": ((4.47, 0.62, 1.000, 0.10), (5.73, 1.28, 0.998, 0.13)),
    "horseshoe": ((3.84, 0.70, 0.998, 0.10), (3.39, 0.98, 0.997, 0.13)),
    "lasso": ((20.69, 2.34, 0.990, 0.12), (12.88, 2.09, 0.990, 0.14)),
    "normal": ((1090, 128.3, 0.776, 0.19), (1308, 126.2, 0.692, 0.22)),
}
# Mean absolute error and coverage.
PUBLISHED_PROCESS = {
    ("big steps", "gaussian"): (0.115, 0.980),
    ("small steps", "gaussian"): (0.150, 0.958),
    ("joined lines", "gaussian"): (0.216, 0.965),
    ("impulses", "gaussian"): (0.042, 0.962),
    ("abs(sin x)", "gaussian"): (0.089, 0.953),
    ("big steps", "bernoulli"): (0.065, 0.767),
    ("big steps", "poisson"): (0.494, 0.764),
}


def run_replicates(run_replicate, count, *arguments):
    """Return (measure, replicate) results. Each replicate has its own seed."""
    results = [run_replicate(np.random.default_rng(seed), seed, *arguments) for seed in range(count)]
    return np.array(results, dtype=float).T


def format_with_published(values, published, digits):
    return f"{format_with_error(values, digits)} / {published:.{digits}f}"


def reproduce_additive(options):
    def run_replicate(rng, seed, interactions, row_count, correlation, uniform):
        X, _, y = simulate_additive(rng, row_count, correlation, interactions, uniform)
        model = AdditiveRegression(interactions=interactions, random_state=seed, **SHORT_CHAINS)
        model.set_params(**{"alpha": options.alpha} if options.alpha else {}).fit(X[:row_count], y[:row_count])
        expected = {"x0", "x2", "x0:x2"} if interactions else {"x0", "x1", "x2", "x3"}
        selected = set(model.selected_effects_)
        largest = set(model.summary().index[: len(expected)])
        error_rates = (
            len(selected - expected) / (len(model.effects_) - len(expected)),
            len(expected - selected) / len(expected),
        )
        mse = np.mean((model.predict(X[row_count:]) - y[row_count:]) ** 2)
        return mse, largest == expected, selected == expected, *error_rates

    print_header("Covariates", "Design", "MSE", "Oracle true %", "Selected true %", "FP %", "FN %")
    for uniform, (design, (mse, oracle, expected)) in product((False, True), PUBLISHED_ADDITIVE.items()):
        name = f"n = {design[1]}, " + ("interactions" if design[0] else "AR(0.5)" if design[2] else "independent")
        if not re.search(options.only, name):
            continue
        results = run_replicates(run_replicate, options.replicates, *design, uniform)
        cells = (
            format_with_published(results[0], mse, 2),
            format_with_published(100 * results[1], oracle, 0),
            format_with_published(100 * results[2], expected, 0),
        )
        error_rates = (format_with_error(100 * rates, 1) for rates in results[3:])
        print_row("uniform" if uniform else "as stated", name, *cells, *error_rates)


class QuarterScaleLogistic(LogisticRegression):
    """The Dirichlet-Laplace prior if the thesis's Gamma(p alpha, 2) means a rate, as in R: a quarter of the scale."""

    def _standardize_design(self, design):
        return super()._standardize_design(design) / 4

    def _to_data_units(self, intercept, coefficients):
        return super()._to_data_units(intercept, coefficients / 4)


def reproduce_logistic(options):
    def run_replicate(rng, seed, prior, correlation):
        X, y = simulate_logistic(rng, 500, correlation)
        new_X, new_y = simulate_logistic(rng, 1000, correlation)
        model_class, prior = (QuarterScaleLogistic, "dl") if prior == "dl, rate 2" else (LogisticRegression, prior)
        # The thesis gives an sd of 100, but its errors under the normal prior are those of a variance of 100.
        slab_sd = 10 if prior == "normal" else 100
        model = model_class(prior, slab_sd=slab_sd, random_state=seed, **SHORT_CHAINS).fit(X, y)
        error = model.coef_ - LOGISTIC_COEFFICIENTS
        table = model.summary().iloc[1:]
        covered = (table["lower"] <= LOGISTIC_COEFFICIENTS) & (table["upper"] >= LOGISTIC_COEFFICIENTS)
        brier = np.mean((model.predict_proba(new_X)[:, 1] - new_y) ** 2)
        return np.abs(error).sum(), np.linalg.norm(error), covered.mean(), brier, model.diagnostics_.converged

    print_header("Covariates", "Prior", "L1 error", "L2 error", "Coverage", "Brier score", "Converged")
    for (index, name), prior in product(enumerate(("independent", "AR(0.8)")), PUBLISHED_LOGISTIC):
        if (prior == "normal" and not options.vague) or not re.search(options.only, f"{name} {prior}"):
            continue
        count = options.replicates
        *results, converged = run_replicates(run_replicate, count, prior, 0.8 * index)
        cells = map(format_with_published, results, PUBLISHED_LOGISTIC[prior][index], (2, 2, 3, 3), strict=True)
        print_row(name, prior, *cells, f"{converged.sum():.0f} of {count}")


def reproduce_engel(_):
    data = pd.read_csv(get_data_path("models/engel.csv"))
    exact = pd.read_csv(get_data_path("models/engel_rq_coefficients.csv"))
    print_header("Quantile", "Intercept (sd) / exact", "Slope (sd) / exact")
    for level, *published in exact.itertuples(index=False):
        table = QuantileRegression(level, draws=1000, random_state=0).fit(data[["income"]], data["foodexp"]).summary()
        cells = zip(table["mean"], table["sd"], published, (1, 3), strict=True)
        texts = (f"{mean:.{digits}f} ({sd:.{digits}f}) / {value:.{digits}f}" for mean, sd, value, digits in cells)
        print_row(level, *texts)


def reproduce_coverage(options):
    def run_replicate(rng, seed, prior, level, growth):
        X = simulate_correlated(rng, 300, 6, 0.3)
        X[:, 0] = rng.uniform(0, 2, len(X))
        y = X[:, :3] @ [1, -0.7, 0.5] + (1 + growth * X[:, 0]) * rng.normal(size=len(X))
        expected = np.array([norm.ppf(level), 1 + growth * norm.ppf(level), -0.7, 0.5])
        posterior = QuantileRegression(level, prior, random_state=seed, **SHORT_CHAINS).fit(X, y).posterior_
        coverages = []
        for suffix in ("", "_adjusted"):
            draws = np.dstack([posterior[f"intercept{suffix}"], posterior[f"coef{suffix}"][..., :3]])
            lower, upper = np.quantile(draws, [0.025, 0.975], axis=(0, 1))
            coverages.append(np.mean((lower <= expected) & (expected <= upper)))
        return coverages

    print_header("Prior", "Quantile", "Noise", "Raw 95% coverage", "Adjusted")
    designs = ((0.5, 0.0), (0.9, 0.0), (0.9, 0.5))
    for prior, (level, growth) in product(("spike_slab", "lasso", "adaptive_lasso", "horseshoe"), designs):
        if not re.search(options.only, prior):
            continue
        results = run_replicates(run_replicate, 5 * options.replicates, prior, level, growth)
        print_row(prior, level, "growing" if growth else "constant", *(format_with_error(x, 2) for x in results))


def reproduce_inclusion(options):
    def run_replicate(rng, seed):
        sites = rng.uniform([44, -124], [48, -118], (60, 2))
        latitude, longitude = sites.T
        is_central = np.hypot(latitude - 46, (longitude + 121) * 0.7) < 1.4
        expected = np.column_stack([longitude > -121, is_central, np.zeros(len(sites), bool)])
        X = rng.normal(size=(60, 50, 3))
        y = (0.5 * expected[:, None] * X).sum(axis=2) + rng.normal(size=(60, 50))
        table = np.column_stack([np.repeat(sites, 50, axis=0), X.reshape(-1, 3)])
        model = QuantileRegression(coordinates=(0, 1), random_state=seed, **SHORT_CHAINS).fit(table, y.ravel())
        joint = model.inclusion_probability_[np.argsort(np.argsort(latitude)), 2:]
        site_models = [
            QuantileRegression(random_state=seed, **SHORT_CHAINS).fit(*site) for site in zip(X, y, strict=True)
        ]
        results = (
            joint,
            np.array([site.inclusion_probability_ for site in site_models]),
            model.inclusion_map(latitude, longitude),
        )
        return [
            score
            for probability in results
            for score in (np.mean((probability > 0.5) == expected), np.mean((probability - expected) ** 2))
        ]

    results = run_replicates(run_replicate, max(options.replicates // 5, 2))
    print_header("Inclusion from", "Accuracy", "Brier score")
    for name, scores in zip(("sites and map", "each site alone", "the map alone"), np.split(results, 3), strict=True):
        print_row(name, *map(format_with_error, scores))


def reproduce_process(options):
    def run_replicate(rng, seed, name, family):
        x, mean, y = simulate_curve(rng, name, family)
        model = HorseshoeProcess(family, random_state=seed, **SHORT_CHAINS).fit(x, y)
        lower, upper = model.credible_interval(x).T
        errors = [np.abs(predict(x) - mean).mean() for predict in (model.predict_median, model.predict)]
        return *errors, np.mean((lower <= mean) & (mean <= upper))

    # The authors score the posterior median.
    print_header("Curve", "Family", "Error of the median", "Coverage", "Error of the mean")
    for design, published in PUBLISHED_PROCESS.items():
        median, mean, covered = run_replicates(run_replicate, 2 * options.replicates, *design)
        cells = map(format_with_published, (median, covered), published, (3, 3), strict=True)
        print_row(*design, *cells, format_with_error(mean))


def main():
    studies = {
        "additive": reproduce_additive,
        "logistic": reproduce_logistic,
        "engel": reproduce_engel,
        "coverage": reproduce_coverage,
        "inclusion": reproduce_inclusion,
        "process": reproduce_process,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--replicates", type=int, default=15)
    parser.add_argument("--only", default="", help="additive, logistic, coverage: a regular expression for the rows")
    parser.add_argument("--alpha", type=float, help="of the additive model, in place of its default")
    parser.add_argument("--vague", action="store_true", help="add the logistic normal prior, which is slow to mix")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    studies[options.study](options)


if __name__ == "__main__":
    main()
