"""The models that `evaluate --models` accepts, and the published scores of the thesis variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from itertools import product

import pandas as pd

from smokecal.calibrate.verification.baselines import (
    Emos,
    LinearCalibration,
    PersistedResidual,
    SingleTargetModel,
)
from smokecal.calibrate.verification.forecasters import (
    FitFunction,
)
from smokecal.configs.errors import InputError
from smokecal.configs.model import ModelSettings

PRESETS = ("operational", "thesis")
BASELINES: dict[str, FitFunction] = {
    "raw": LinearCalibration.fit_raw,
    "persistence": PersistedResidual.fit_persistence,
    "linear": LinearCalibration.fit,
    "kalman": PersistedResidual.fit_kalman,
    "emos": Emos.fit,
    "kriging": PersistedResidual.fit_kriging,
}
SINGLE_TARGET_MODELS: dict[str, FitFunction] = {
    "logistic": SingleTargetModel.fit_logistic,
    "quantile": SingleTargetModel.fit_quantile,
}
_DEFINITIONS = {
    "operational": "The default calibration: the forecast around each place, weighed with the latest readings",
    "thesis": "Wei's spatial additive model, sampled in full",
    "raw": "The first smoke model's nearest cell, uncalibrated",
    "persistence": "The latest reading at the nearest monitor, repeated",
    "linear": "One regression of past readings on the smoke models' nearest cells",
    "kalman": "The smoke models' mean, less its recent bias at that site and time of day",
    "emos": "A regression on the forecast and the site's mean, with a spread that follows the forecast",
    "kriging": "One regression on the smoke models, plus its latest errors, interpolated and damped with lead",
    "logistic": "A logistic regression that gives only the probability of 35.5 µg/m³ or more",
    "quantile": "A quantile regression that gives only the 90th percentile",
}
_THESIS_OPTIONS = {
    "covariates": ("nearest", "rings"),
    "coefficients": ("constant", "spatial"),
    "residuals": ("independent", "spatial"),
    "effects": ("linear", "spline"),
}
THESIS_VARIANTS = {
    "-".join(("thesis", *values)): dict(zip(_THESIS_OPTIONS, values, strict=True))
    for values in product(*_THESIS_OPTIONS.values())
}
# Table 4.3 of Ran Wei's thesis, "Bayesian Variable Selection Using Continuous Shrinkage Priors for Nonparametric Models
# and Non-Gaussian Data": BlueSky's forecasts at 55 Washington monitors, 12 to 16 September 2015.
PUBLISHED_SCORES = pd.DataFrame(
    [
        (0.295, 0.416, 0.064, 0.036, 0.787),
        (0.313, 0.424, 0.043, 0.086, 0.779),
        (0.290, 0.421, 0.056, 0.033, 0.761),
        (0.307, 0.430, 0.137, 0.072, 0.783),
        (0.274, 0.373, -0.101, 0.104, 0.855),
        (0.280, 0.357, -0.118, 0.089, 0.819),
        (0.271, 0.369, -0.164, 0.091, 0.893),
        (0.288, 0.376, 0.193, 0.092, 0.875),
        (0.293, 0.401, -0.449, 0.154, 0.801),
        (0.270, 0.395, -0.343, 0.149, 0.825),
        (0.289, 0.386, 0.417, 0.122, 0.843),
        (0.267, 0.381, 0.210, 0.128, 0.863),
        (0.255, 0.362, -0.199, 0.140, 0.949),
        (0.248, 0.345, -0.200, 0.107, 0.952),
        (0.250, 0.356, -0.237, 0.116, 0.958),
        (0.243, 0.348, -0.205, 0.108, 0.963),
    ],
    index=list(THESIS_VARIANTS),
    columns=["mse", "mad", "bias", "variance", "coverage"],
)


@dataclass(frozen=True)
class ModelSpec:
    """A model to be scored. Exactly one of `settings` and `fit` is set.

    Attributes
    ----------
    settings
        The options of the spatial model.
    fit
        Fits any other model.
    excluded_forecast
        The name of a forecast model that is removed from its inputs.
    """

    name: str
    settings: ModelSettings | None = None
    fit: FitFunction | None = None
    excluded_forecast: str | None = None

    @property
    def is_expensive(self) -> bool:
        return self.settings is not None or self.name in SINGLE_TARGET_MODELS


def select_models(names: str | None, settings: ModelSettings, forecasts: Sequence[str]) -> list[ModelSpec]:
    """Return the models that `names` lists, in order and without repeats.

    Parameters
    ----------
    names
        Models and groups, separated by commas, in any letter case. By default, the preset and the baselines.
    settings
        The configured options of the spatial model.
    forecasts
        The names of the forecast models.
    """
    specs = {spec.name.lower(): spec for spec in _list_models(settings, forecasts)}
    baselines = [name for name in BASELINES if forecasts or name not in ("raw", "kalman")]
    groups = {
        "baselines": baselines + [f"raw_{forecast}" for forecast in forecasts[1:]],
        "variants": list(THESIS_VARIANTS),
        "without": [f"without_{forecast}" for forecast in forecasts],
    }
    requested = [name.strip().lower() for name in (names or "").split(",") if name.strip()]
    for name in requested:
        if name not in specs and name not in groups:
            hint = "".join(f' Did you mean "{match}"?' for match in get_close_matches(name, [*specs, *groups], 1))
            choices = ", ".join(choice for choice in (*specs, *groups) if choice not in THESIS_VARIANTS)
            raise InputError(
                f'--models: there is no model called "{name}".{hint} Choose from {choices}, '
                f"or one variant such as {next(iter(THESIS_VARIANTS))}."
            )
    requested = requested or [settings.preset, "baselines"]
    expanded = dict.fromkeys(member.lower() for name in requested for member in groups.get(name, [name]))
    if not expanded:
        raise InputError(
            '--models: "without" needs a forecast model to exclude, and there is none. Name another model.'
        )
    return [specs[name] for name in expanded]


def describe_model(name: str) -> str:
    """Return a one-line definition of a model that `select_models` returned."""
    if name in THESIS_VARIANTS:
        return "Wei's model with " + ", ".join(f"{value} {key}" for key, value in THESIS_VARIANTS[name].items())
    if name in _DEFINITIONS:
        return _DEFINITIONS[name]
    prefix, _, forecast = name.partition("_")
    return f"The nearest cell of {forecast}, uncalibrated" if prefix == "raw" else f"The calibration without {forecast}"


def compare_with_published(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the options, scores and published scores of the thesis variants in `scores`, which is indexed by model."""
    names = PUBLISHED_SCORES.index.intersection(scores.index, sort=False)
    table = pd.DataFrame([THESIS_VARIANTS[name] for name in names], names)
    for score in PUBLISHED_SCORES if len(names) else ():
        table[score] = scores.loc[names, score]
        table[f"Wei's {score}"] = PUBLISHED_SCORES.loc[names, score]
    return table


def _list_models(settings: ModelSettings, forecasts: Sequence[str]) -> list[ModelSpec]:
    specs = [ModelSpec(name, settings.model_copy(update={"preset": name})) for name in PRESETS]
    specs += [ModelSpec(name, fit=fit) for name, fit in (BASELINES | SINGLE_TARGET_MODELS).items()]
    for forecast in forecasts:
        specs.append(ModelSpec(f"raw_{forecast}", fit=partial(LinearCalibration.fit_raw, model=forecast)))
        specs.append(ModelSpec(f"without_{forecast}", settings, excluded_forecast=forecast))
    for name, options in THESIS_VARIANTS.items():
        update = {"preset": "thesis", "thesis": settings.thesis.model_copy(update=options)}
        specs.append(ModelSpec(name, settings.model_copy(update=update)))
    return specs
