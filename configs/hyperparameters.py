"""The numbers of the operational model that are not fitted to a window. Levels and variances are on the log scale.

The defaults of the fields marked "estimated" are starting values, which `smokecal learn` replaces. `SHIPPED` holds its
results. Every other default is set by hand, for the reason given beside it.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from smokecal.configs.errors import InputError

FILE_VERSION = 2
PRETRAINED_DIRECTORY = Path(__file__).with_name("pretrained")
Fraction = Annotated[float, Field(ge=0, le=1)]

logger = logging.getLogger(__name__)


class _ParameterGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class NormalPrior(_ParameterGroup):
    mean: float
    sd: PositiveFloat


class LogNormalPrior(_ParameterGroup):
    median: PositiveFloat
    log_sd: PositiveFloat = 0.4  # 30 days determine a time scale or range to within about a factor of 1.5


class VariancePrior(LogNormalPrior):
    log_sd: PositiveFloat = 1  # variances differ tenfold between clean and smoky months


class SurfacePrior(_ParameterGroup):
    """A Gaussian process over the map: the standard deviations of a shared, a regional and a local part."""

    mean: float = 0
    shared: NonNegativeFloat = 0
    regional: NonNegativeFloat
    local: NonNegativeFloat
    regional_km: PositiveFloat = 100  # the size of an airshed
    local_km: PositiveFloat = 3  # the size of a town or a grid cell


class BackgroundPriors(_ParameterGroup):
    # The mean is estimated. Clean-air levels differ by a factor of 1.6 between regions, and less within one.
    level: SurfacePrior = SurfacePrior(mean=1.9, shared=0.5, regional=0.25, local=0.15)
    smoke_threshold: PositiveFloat = 1  # a reading 2.7 times the level is as likely to be smoke as background
    day_variance: PositiveFloat = 0.1  # of one clean day's mean about the level
    cycle: SurfacePrior = SurfacePrior(shared=0.04, regional=0.035, local=0.05)  # diurnal harmonics are about 7%
    cycle_inflation: PositiveFloat = 12  # deviations last about half a day, so 12 hours count as one sample


class SmoothingPriors(_ParameterGroup):
    short_hours: PositiveFloat = 2  # Gaussian sd: the timing error of a plume from a nearby fire
    day_hours: PositiveFloat = 8  # Gaussian sd: spans one day
    memory_hours: PositiveFloat = 36  # e-folding time of smoke that the forecast models remove too soon
    gap_weight: PositiveFloat = 1e-3  # small enough to matter only at an hour that no run covers
    gap_hours: PositiveFloat = 24  # so that a missed daily run is bridged


class EffectPriors(_ParameterGroup):
    clean_air: PositiveFloat = 6  # 1 + a typical background in ug/m3
    smoke_identity: NormalPrior = NormalPrior(mean=0.7, sd=0.4)  # estimated: the weight of an untested smoke forecast
    total_identity: NormalPrior = NormalPrior(mean=0.7, sd=0.4)  # estimated: the same for total PM2.5
    spline_sd: PositiveFloat = 0.1  # lets all the splines together cancel or double the identity effect
    slope: SurfacePrior = SurfacePrior(regional=0.1, local=0.045)  # a local response within a third of the region's
    block_noise: PositiveFloat = 0.03  # the variance of a half-day mean about the residual fields
    noise_shape: PositiveFloat = 20  # inverse-gamma shape: whitened residuals have a variance of 1 within about 25%


class WeightPriors(_ParameterGroup):
    exponent: NonNegativeFloat = 4  # a model with 1.2 times the error has half the weight
    error_floor: PositiveFloat = 0.3  # three times the variance of clean air, so that clean days do not rank models
    raw_error_weight: NonNegativeFloat = 0.1  # the post-processor reads the raw forecast too, so its gross errors count
    variance_floor: PositiveFloat = 0.02  # the variance of instrument noise, below which a series carries no signal
    pooling_km: PositiveFloat = 100  # the size of an airshed
    prior_days: PositiveFloat = 3  # monitor-days of record before half of a model's skill is credited
    recent_hours: PositiveFloat = 12  # a broken feed is detected within half a day
    recent_prior_weight: PositiveFloat = 0.5  # so that a single monitor cannot condemn a model alone
    timing_tolerance_hours: NonNegativeInt = 6  # three times `SmoothingPriors.short_hours`
    no_forecast_weight: Fraction = 0.01  # it equals a model's when that has 3 times the error of no forecast
    min_weight: Annotated[float, Field(ge=0, le=0.05)] = 0.02  # a component below it changes no published quantile


class ResidualPriors(_ParameterGroup):
    # The medians are estimated.
    slow_regional_hours: LogNormalPrior = LogNormalPrior(median=100)
    fast_regional_hours: LogNormalPrior = LogNormalPrior(median=17)
    slow_local_hours: LogNormalPrior = LogNormalPrior(median=100)
    fast_local_hours: LogNormalPrior = LogNormalPrior(median=4)
    slow_regional_variance: VariancePrior = VariancePrior(median=0.17)
    fast_regional_variance: VariancePrior = VariancePrior(median=0.07)
    slow_local_variance: LogNormalPrior = LogNormalPrior(median=0.008)
    fast_local_variance: VariancePrior = VariancePrior(median=0.09)
    slow_regional_km: LogNormalPrior = LogNormalPrior(median=320)
    fast_regional_km: LogNormalPrior = LogNormalPrior(median=55)
    noise_variance: LogNormalPrior = LogNormalPrior(median=0.0075)
    local_km: PositiveFloat = 3  # the size of a town or a grid cell
    site_ratio_sd: NonNegativeFloat = 1  # instruments and valleys differ about threefold in variance
    noise_in_smoke: PositiveFloat = 0.15  # multiples of the noise variance: the proportional error of an instrument,
    noise_in_clean_air: NonNegativeFloat = 1.1  # and its absolute error, which fades on the log scale as PM2.5 rises
    tempering: PositiveFloat = 0.3  # smoke comes in bursts, so readings carry less information than normal ones would
    # Quiet hours dominate the likelihood, but episodes dominate the errors, and they are wider and more uniform.
    slow_inflation: PositiveFloat = 4
    site_ratio_shrinkage: Fraction = 0.5
    outlier_threshold_sd: PositiveFloat = 3  # the usual bound for a normal innovation
    min_shared_anomaly: NonNegativeFloat = 0.1  # about the standard deviation of instrument noise


class VarianceCoefficients(_ParameterGroup):
    """Terms of the log multiplier of the variance. They set the intervals of hindcasts and of daily tables."""

    constant: float = 0
    smoke: float = 0.4  # errors on the log scale are about 1.5 times as large in dense smoke
    innovations: float = 0.6  # volatility persists, and regresses toward its mean


class VariancePriors(_ParameterGroup):
    coefficients: VarianceCoefficients = VarianceCoefficients()
    max_smoke: PositiveFloat = 2  # errors stop growing above about 50 ug/m3
    innovation_hours: PositiveFloat = 18  # the time scale of the fast regional field
    innovation_km: PositiveFloat = 60  # its range
    innovation_prior_count: PositiveFloat = 6  # so that a few readings cannot set the variance
    max_squared_innovation: PositiveFloat = 16  # nor one outlier


class PatchSizes(_ParameterGroup):
    """The cost of the filter is cubic in the size of a patch, and distant sites add little accuracy."""

    exact_sites: PositiveInt = 100
    core_sites: PositiveInt = 40
    patch_sites: PositiveInt = 80
    blend_km: PositiveFloat = 20


class Hyperparameters(_ParameterGroup):
    background: BackgroundPriors = BackgroundPriors()
    smoothing: SmoothingPriors = SmoothingPriors()
    effect: EffectPriors = EffectPriors()
    weights: WeightPriors = WeightPriors()
    residuals: ResidualPriors = ResidualPriors()
    variance: VariancePriors = VariancePriors()
    patches: PatchSizes = PatchSizes()

    def save(self, path: Path) -> None:
        """Write, as JSON, the values that differ from the starting values or from `SHIPPED`."""
        references = [dict(_flatten(numbers.model_dump())) for numbers in (Hyperparameters(), SHIPPED)]
        document: dict[str, Any] = {"version": FILE_VERSION}
        for key, value in _flatten(self.model_dump()):
            if any(value != reference[key] for reference in references):
                _assign(document, key, value)
        path.write_text(json.dumps(document, indent=1) + "\n", "utf-8")

    @classmethod
    def load(cls, path: Path, defaults: Hyperparameters) -> Self:
        """Read a file of version 1 or 2. A value that it omits is taken from `defaults`."""
        try:
            document = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Correct [model] hyperparameters, or remove it.") from None
        except ValueError as error:
            raise InputError(f"{path}: the file is not JSON ({error}). Correct [model] hyperparameters.") from None
        version = document.pop("version", None) if isinstance(document, dict) else None
        if version not in (1, FILE_VERSION):
            raise InputError(f'{path}: "version" is {version!r}, but must be 1 or {FILE_VERSION}. Correct it.')
        values = defaults.model_dump()
        for key, value in _migrate_version_1(path, document) if version == 1 else _flatten(document):
            _assign(values, key, value)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            raise InputError(f"{path}: {'.'.join(map(str, details['loc']))}: {details['msg']}. Correct it.") from None


# The keys of version 1 that changed, with their keys in version 2.
_RENAMED_KEYS = {
    "background.smoke_above": ["background.smoke_threshold"],
    "background.daily": ["background.cycle"],
    "background.daily_inflation": ["background.cycle_inflation"],
    "smoothing.borrowing": ["smoothing.gap_weight"],
    "smoothing.borrowing_hours": ["smoothing.gap_hours"],
    "effect.face_value": ["effect.smoke_identity", "effect.total_identity"],
    "residuals.site_ratio_kept": ["residuals.site_ratio_shrinkage"],
    "residuals.shock_sds": ["residuals.outlier_threshold_sd"],
    "residuals.shared_in_clean_air": ["residuals.min_shared_anomaly"],
    "variance.highest_level": ["variance.max_smoke"],
    "variance.largest_innovation_square": ["variance.max_squared_innovation"],
}
# Prefixes of the keys of version 1 whose rules the model weights and the post-processor replace.
_RETIRED_KEYS = (
    *("recent_cycle.", "mixing.", "leads.", "trials.", "background.half_daily", "smoothing.stale_hours"),
    *(f"effect.{name}" for name in ("dense_", "unmonitored_km", "tested_hours", "untested_")),
    "residuals.noise_decay",
    *(
        f"variance.{name}"
        for name in ("coefficient_sd", "log_inflation", "most_in_space", "largest_square", "lead_hours")
    ),
    *(
        f"variance.coefficients.{name}"
        for name in ("lead", "effect", "disagreement", "innovations_by_lead", "site_ratio")
    ),
)


def _migrate_version_1(path: Path, document: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the (dotted key, value) pairs of a version 1 document, with the keys of version 2."""
    pairs = []
    retired = []
    for key, value in _flatten(document):
        prefix = ".".join(key.split(".")[:2])
        if key.startswith(_RETIRED_KEYS):
            retired.append(key)
        else:
            pairs += [
                (new_prefix + key.removeprefix(prefix), value) for new_prefix in _RENAMED_KEYS.get(prefix, [prefix])
            ]
    if retired:
        logger.warning("%s: the model no longer has %s. Run `smokecal learn` again.", path, ", ".join(retired))
    return pairs


def _flatten(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the (dotted key, value) pairs of a nested dictionary."""
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _assign(document: dict[str, Any], dotted_key: str, value: Any) -> None:
    *parents, key = dotted_key.split(".")
    for parent in parents:
        if not isinstance(document.get(parent), dict):
            document[parent] = {}
        document = document[parent]
    document[key] = value


SHIPPED = Hyperparameters.load(PRETRAINED_DIRECTORY / "hyperparameters.json", Hyperparameters())
