"""Attribution of PM2.5 to wildfire smoke. Concentrations are in ug/m3.

| Definition | Background | Smoke |
|---|---|---|
| "no-fire" | a model run without fires | max(total - background, 0) |
| "plume" | estimated from the monitors | the same under an HMS plume, and 0 elsewhere |
| "excess" | estimated from the monitors | max(total - background, 0), whatever its source |

A smoke day needs a large excess and evidence of fire: a plume overhead, or smoke in a model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
lazy import shapely

from smokecal.calibrate.aggregation import compute_smoke_pm25
from smokecal.calibrate.distribution import Predictive
from smokecal.configs.settings import SmokeDefinition

SMOKE_DAY_THRESHOLD = 5.0
MODEL_SMOKE_THRESHOLD = 1.0  # a model's daily mean smoke that counts as evidence of fire
MIN_EVIDENCE_FRACTION = 0.5
PLUME_DENSITIES = ("none", "light", "medium", "heavy")


def compute_plume_density(plumes: pd.DataFrame | None, latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return the index in `PLUME_DENSITIES` of the densest plume over each point; NaN if `plumes` is None (unknown)."""
    if plumes is None:
        return np.full(len(latitude), np.nan)
    density = np.zeros(len(latitude))
    for polygon, name in zip(plumes["polygon"], plumes["density"], strict=True):
        shapely.prepare(polygon)
        density = np.maximum(density, PLUME_DENSITIES.index(name) * shapely.intersects_xy(polygon, longitude, latitude))
    return density


@dataclass(frozen=True)
class SmokeAttribution:
    """The rule that converts one day's total PM2.5 to smoke, by location. NaN marks an input that is missing."""

    background: np.ndarray
    smoke_fraction: np.ndarray  # of the excess over the background
    evidence_fraction: np.ndarray  # of that excess, for which there is evidence of fire

    @classmethod
    def from_evidence(
        cls, definition: SmokeDefinition, background: np.ndarray, plume_density: np.ndarray, model_smoke: np.ndarray
    ) -> Self:
        """Build the rule from the definition's background, `compute_plume_density`, and the models' smoke."""
        has_evidence = (plume_density > 0) | (model_smoke >= MODEL_SMOKE_THRESHOLD)
        smoke_fraction = np.minimum(plume_density, 1) if definition == "plume" else np.ones(len(background))
        return cls(*(np.asarray(values, np.float32) for values in (background, smoke_fraction, has_evidence)))

    def select_locations(self, indices: slice) -> Self:
        """Return the rule at `indices`."""
        return type(self)(*(values[indices] for values in vars(self).values()))

    def append_locations(self, other: Self) -> Self:
        """Return the rule for these locations followed by those of `other`."""
        return type(self)(*map(np.append, vars(self).values(), vars(other).values(), strict=True))

    def compute_smoke(self, total: np.ndarray) -> np.ndarray:
        """Return the smoke in (..., location) totals. It is monotonic in `total`, so it applies to quantiles too."""
        return compute_smoke_pm25(total, self.background) * self.smoke_fraction

    def exceeds_threshold(self, smoke: np.ndarray) -> np.ndarray:
        """Return whether smoke is at least `SMOKE_DAY_THRESHOLD` and the background, which clean days rarely are."""
        return smoke >= np.maximum(SMOKE_DAY_THRESHOLD, self.background)

    def classify_smoke_days(self, median_smoke: np.ndarray) -> np.ndarray:
        """Return 1 for a smoke day, 0 for none, and NaN if smoke is unknown or is high without evidence of fire."""
        is_high = self.exceeds_threshold(median_smoke)
        is_unknown = np.isnan(median_smoke) | (is_high & (self.evidence_fraction < MIN_EVIDENCE_FRACTION))
        return np.where(is_unknown, np.nan, is_high).astype(np.float32)

    def aggregate(self, compute_means: Callable[[np.ndarray], np.ndarray], median: np.ndarray) -> Self:
        """Return the rule for areas, given a function from values by location to weighted means by area.

        The fractions are weighted by each location's excess at its `median` total.
        """
        weights = np.nan_to_num(compute_smoke_pm25(median, self.background)) + 1e-6
        total_weight = compute_means(weights)
        return replace(
            self,
            background=compute_means(self.background).astype(np.float32),
            smoke_fraction=(compute_means(weights * self.smoke_fraction) / total_weight).astype(np.float32),
            evidence_fraction=(compute_means(weights * self.evidence_fraction) / total_weight).astype(np.float32),
        )


class AttributedDistribution(NamedTuple):
    """One day's total PM2.5 at a set of locations, and its attribution to smoke."""

    total: Predictive
    attribution: SmokeAttribution
