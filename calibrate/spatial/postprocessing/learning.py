"""Empirical-Bayes priors of the operational model, and cross-validation of its post-processor."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from smokecal.calibrate.quantile_function import compute_crps
from smokecal.calibrate.spatial.operational.fit import OperationalFit
from smokecal.calibrate.spatial.operational.residual_fields import ResidualParameters
from smokecal.calibrate.spatial.postprocessing.dataset import (
    FIT_WINDOW,
    TRAINING_LEADS,
    TrainingSamples,
    TrainingWindow,
)
from smokecal.calibrate.spatial.postprocessing.features import FeatureSet
from smokecal.calibrate.spatial.postprocessing.network import SCORES, QuantileNetwork
from smokecal.configs.hyperparameters import Hyperparameters, NormalPrior
from smokecal.configs.model import ModelSettings
from smokecal.ingest.common.executors import limit_blas_threads

type MapJobs = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

MIN_SITE_COUNT = 5  # the fit of a smaller network mostly reproduces its prior
MIN_FIT_COUNT = 5
MIN_IDENTITY_SD = 0.15  # the windows of one season overlap, so their spread understates that between seasons
EM_STEP_COUNT = 200
LEAD_BANDS = {"1-6 h": (1, 6), "7-24 h": (7, 24), "25-48 h": (25, 48)}


def estimate_priors(windows: Sequence[TrainingWindow], map_jobs: MapJobs = map) -> Hyperparameters:
    """Return priors centered on the model's fits to `windows`. A prior with too few fits keeps its starting value."""
    start = Hyperparameters()
    fits = map_jobs(partial(_summarize_window, settings=ModelSettings(hyperparameters=start)), windows)
    table = pd.DataFrame([fit for fit in fits if fit])
    if len(table) < MIN_FIT_COUNT:
        return start
    values = start.model_dump()
    values["background"]["level"]["mean"] = round(table["level"].mean(), 2)
    for name in ResidualParameters._fields:
        values["residuals"][name]["median"] = float(f"{np.exp(np.log(table[name]).mean()):.3g}")
    for kind, rows in table.groupby("kind"):
        if len(rows) >= MIN_FIT_COUNT:
            prior = getattr(start.effect, f"{kind}_identity")
            estimate = estimate_normal_prior(
                prior, rows["identity_mean"].to_numpy(), rows["identity_variance"].to_numpy()
            )
            values["effect"][f"{kind}_identity"] = {"mean": round(estimate.mean, 2), "sd": round(estimate.sd, 2)}
    return Hyperparameters.model_validate(values)


def estimate_normal_prior(prior: NormalPrior, means: np.ndarray, variances: np.ndarray) -> NormalPrior:
    """Return the prior that maximizes the marginal likelihood of several fits, by the EM algorithm.

    `means` and `variances` are their normal posteriors under `prior`, which is divided out to give each likelihood.
    """
    precision = np.maximum(1 / variances - prior.sd**-2, 0)
    weighted_estimate = means * (precision + prior.sd**-2) - prior.mean * prior.sd**-2
    weighted_estimate[precision == 0] = 0
    mean = prior.mean
    variance = prior.sd**2
    for _ in range(EM_STEP_COUNT):
        posterior_variances = 1 / (precision + 1 / variance)
        posterior_means = posterior_variances * (weighted_estimate + mean / variance)
        mean = posterior_means.mean()
        variance = max(posterior_means.var() + posterior_variances.mean(), MIN_IDENTITY_SD**2)
    return NormalPrior(mean=mean, sd=variance**0.5)


def score_network(network: QuantileNetwork, samples: TrainingSamples) -> dict[str, float]:
    """Return the CRPS of `network` on `samples` divided by that of the model's normal prediction, by lead band."""
    location_features, by_lead, observed = samples.get_batch(slice(None))
    knots = network.predict_knots(FeatureSet(location_features, by_lead), TRAINING_LEADS)[0]
    crps = compute_crps(SCORES, knots, observed)
    normal_crps = compute_crps(np.array([0, 1]), np.stack([by_lead.mean, by_lead.mean + by_lead.sd]), observed)
    masks = {band: (first <= TRAINING_LEADS) & (last >= TRAINING_LEADS) for band, (first, last) in LEAD_BANDS.items()}
    return {f"CRPS ratio {band}": np.nansum(crps[mask]) / np.nansum(normal_crps[mask]) for band, mask in masks.items()}


@limit_blas_threads()
def _summarize_window(window: TrainingWindow, settings: ModelSettings) -> dict[str, Any]:
    """Return the parameters fitted to the unmodified data before `window`; empty if it has too few sites."""
    history = window.history.select_window(window.start, FIT_WINDOW).drop_empty_sites()
    if len(history.sites) < MIN_SITE_COUNT:
        return {}
    fit = OperationalFit.from_history(history, settings)
    summary: dict[str, Any] = fit.parameters.fields.parameters._asdict()
    summary["slow_regional_variance"] /= settings.hyperparameters.residuals.slow_inflation
    summary |= {"level": float(fit.site_parameters.level.mean()), "kind": None}
    for curves in fit.parameters.models:
        if len(draws := curves.coefficient_draws[:, 0]) > 1:
            summary |= {
                "kind": curves.kind,
                "identity_mean": float(draws.mean()),
                "identity_variance": float(draws.var()),
            }
    return summary
