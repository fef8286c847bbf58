"""The quantile network. For one location and lead, where m and s are the mean and standard deviation of a component:

    median = smooth_min(m + s * shift + sum_k gain_k * median_term_k, ceiling)
    slope_j = s * exp(stretch_j + sum_k spread_gain_k * spread_term_k)

`slope_j` is the slope of segment j of the quantile function. The coefficients are the sum of two outputs. A location
network gives them at `NODE_LEADS`, between which they are interpolated. A lead network adds a correction at each lead,
from that lead's features and the location network's last hidden layer. Zero coefficients return nearly the normal.

Training and prediction call the same functions, with JAX and with NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from smokecal.calibrate.quantile_function import compute_hat_weights
from smokecal.calibrate.spatial.postprocessing.features import (
    MEDIAN_TERM_COUNT,
    SPREAD_TERM_COUNT,
    FeatureSet,
    LeadArrays,
)

SCORES = np.array([-2.3, -1.3, -0.5, 0.0, 0.5, 1.3, 2.1, 3.0])  # the normal scores of the knots
MEDIAN_KNOT = SCORES.tolist().index(0)
NODE_LEADS = np.array([0, 1, 2, 4, 8, 14, 24, 36, 48])
SHIFT = 0
STRETCHES = slice(1, len(SCORES))
MEDIAN_GAINS = slice(STRETCHES.stop, STRETCHES.stop + MEDIAN_TERM_COUNT)
SPREAD_GAINS = slice(MEDIAN_GAINS.stop, MEDIAN_GAINS.stop + SPREAD_TERM_COUNT)
OUTPUT_COUNT = SPREAD_GAINS.stop
MAX_INPUT = 5.0  # standardized features are clipped to this, so the network does not extrapolate
CEILING_WIDTH = 0.1  # of the smooth minimum, on the log scale
LOG_STRETCH_RANGE = (-4, 3)
MAX_LOG_QUANTILE = np.log(2000)  # upper quantiles saturate here: real hourly readings are very rarely higher
MIN_LATENT_FRACTION = 0.3  # of the variance of a reading that is never attributed to the instrument
# (knot, segment): the offset of each knot from the median, per unit of each segment's slope.
KNOT_OFFSETS = np.clip(SCORES[:, None], SCORES[:-1], SCORES[1:]) - np.clip(0, SCORES[:-1], SCORES[1:])


class Weights(NamedTuple):
    """Dense layers as (output, input + 1) matrices, whose last column is the bias. Hidden layers use ReLU."""

    location_layers: tuple[Any, ...]
    context_layer: Any  # from the location network's last hidden layer to the lead network's first
    lead_layers: tuple[Any, ...]


@dataclass(frozen=True)
class QuantileNetwork:
    """Trained weights, with the names and standardization of the location features."""

    feature_names: tuple[str, ...]
    feature_mean: np.ndarray
    feature_scale: np.ndarray
    weights: Weights

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the contents of a weights file."""
        arrays = {f"location_{index}": layer for index, layer in enumerate(self.weights.location_layers)}
        arrays |= {f"lead_{index}": layer for index, layer in enumerate(self.weights.lead_layers)}
        arrays["context"] = self.weights.context_layer
        statistics = {"names": np.array(self.feature_names), "mean": self.feature_mean, "scale": self.feature_scale}
        return statistics | {name: layer.astype(np.float16) for name, layer in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Restore a network from the result of `to_arrays`."""

        def get_layers(prefix: str) -> tuple[np.ndarray, ...]:
            return tuple(arrays[name].astype(np.float32) for name in sorted(arrays) if name.startswith(prefix))

        weights = Weights(get_layers("location_"), arrays["context"].astype(np.float32), get_layers("lead_"))
        return cls(tuple(arrays["names"].tolist()), arrays["mean"], arrays["scale"], weights)

    def standardize(self, location_features: dict[str, np.ndarray]) -> np.ndarray:
        """Return the (feature, location) input of the location network."""
        table = np.stack([location_features[name] for name in self.feature_names], dtype=np.float32)
        return np.clip((table - self.feature_mean[:, None]) / self.feature_scale[:, None], -MAX_INPUT, MAX_INPUT)

    def predict_knots(
        self, features: FeatureSet, leads: np.ndarray, noise_variances: Sequence[np.ndarray | float] = (0,)
    ) -> list[np.ndarray]:
        """Return (knot, lead, location) log quantiles at `SCORES`, for each of `noise_variances`.

        The network predicts a reading. Removing the instrument's noise variance from each squared slope gives the air.
        """
        inputs = self.standardize(features.location_features)
        median, slopes = compute_median_and_slopes(np, self.weights, inputs, features.by_lead, leads)
        squares = np.square(slopes)
        return [
            compute_knots(np, median, np.sqrt(np.maximum(squares - variance, MIN_LATENT_FRACTION * squares)))
            for variance in noise_variances
        ]


def compute_knots(xp: ModuleType, median: Any, slopes: Any) -> Any:
    """Return the (knot, lead, location) log quantiles.

    An offset d above the median becomes c tanh(d / c), where c = max(MAX_LOG_QUANTILE - median, 1).
    """
    offsets = xp.tensordot(KNOT_OFFSETS.astype(np.float32), slopes, 1)
    headroom = xp.maximum(float(MAX_LOG_QUANTILE) - median, 1)
    upper_offsets = headroom * xp.tanh(offsets[MEDIAN_KNOT:] / headroom)
    return median + xp.concatenate([offsets[:MEDIAN_KNOT], upper_offsets])


def compute_median_and_slopes(
    xp: ModuleType, weights: Weights, inputs: Any, by_lead: LeadArrays, leads: np.ndarray
) -> tuple[Any, Any]:
    """Return the (lead, location) median and the (segment, lead, location) slopes of the quantile function.

    `xp` is `numpy` or `jax.numpy`, and `inputs` are the standardized (feature, location) location features.
    """

    def apply_layer(layer: Any, values: Any) -> Any:
        outputs = layer[:, :-1] @ values.reshape(len(values), -1)
        outputs += layer[:, -1:]
        return outputs.reshape(len(layer), *values.shape[1:])

    def apply_relu(values: Any) -> Any:
        return xp.clip(values, 0, np.inf)  # NumPy's `maximum` is slower with a scalar

    hidden = inputs
    for layer in weights.location_layers[:-1]:
        hidden = apply_relu(apply_layer(layer, hidden))
    node_outputs = apply_layer(weights.location_layers[-1], hidden).reshape(OUTPUT_COUNT, len(NODE_LEADS), -1)
    interpolation = compute_hat_weights(NODE_LEADS, np.minimum(leads, NODE_LEADS[-1]).astype(np.float32))

    lead_hidden = apply_layer(weights.lead_layers[0], xp.clip(by_lead.features, -MAX_INPUT, MAX_INPUT))
    lead_hidden += apply_layer(weights.context_layer, hidden)[:, None]
    for layer in weights.lead_layers[1:]:
        lead_hidden = apply_layer(layer, apply_relu(lead_hidden))
    outputs = interpolation @ node_outputs
    outputs += lead_hidden

    median = by_lead.mean + by_lead.sd * outputs[SHIFT] + (outputs[MEDIAN_GAINS] * by_lead.median_terms).sum(axis=0)
    excess = median - by_lead.ceiling
    median -= (excess + xp.sqrt(excess**2 + CEILING_WIDTH**2)) / 2
    log_stretch = outputs[STRETCHES] + (outputs[SPREAD_GAINS] * by_lead.spread_terms).sum(axis=0)
    return median, by_lead.sd * xp.exp(xp.clip(log_stretch, *LOG_STRETCH_RANGE))
