"""Migration of earlier weights files.

Version 1 holds an ensemble of location networks and no lead network. Version 2 lacks some lead features and terms.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from smokecal.calibrate.data import Places
from smokecal.calibrate.spatial.postprocessing.features import (
    LEAD_FEATURE_COUNT,
    ROUGHNESS_FLOOR,
    compute_mean_levels,
    compute_regional_features,
)
from smokecal.calibrate.spatial.postprocessing.network import (
    MEDIAN_GAINS,
    NODE_LEADS,
    OUTPUT_COUNT,
    QuantileNetwork,
    Weights,
)


def pad_network(network: QuantileNetwork) -> QuantileNetwork:
    """Return `network` with zero weights for the lead features and median terms that were added after its training."""
    location_layers, context_layer, (first_layer, *later_layers) = network.weights
    new_term_count = OUTPUT_COUNT - len(later_layers[-1])
    new_outputs = [MEDIAN_GAINS.stop - new_term_count] * new_term_count
    first_layer = np.insert(first_layer, [-1] * (LEAD_FEATURE_COUNT + 1 - first_layer.shape[1]), 0, axis=1)
    node_layer = np.insert(
        location_layers[-1], np.repeat(new_outputs, len(NODE_LEADS)).astype(int) * len(NODE_LEADS), 0, axis=0
    )
    weights = Weights(
        location_layers=(*location_layers[:-1], node_layer),
        context_layer=context_layer,
        lead_layers=(first_layer, *later_layers[:-1], np.insert(later_layers[-1], new_outputs, 0, axis=0)),
    )
    return replace(network, weights=weights)


def merge_ensemble(arrays: dict[str, np.ndarray]) -> QuantileNetwork:
    """Return one network whose coefficients equal the mean of those of a version 1 ensemble.

    The members are placed side by side in block-diagonal layers. The lead network has no inputs and zero weights.
    """
    first, *middle, last = (arrays[name].astype(np.float32) for name in sorted(arrays) if name.startswith("step_"))
    hidden_layers = [first.reshape(-1, first.shape[2])]
    hidden_layers += [np.column_stack([block_diag(*layer[:, :, :-1]), layer[:, :, -1].ravel()]) for layer in middle]
    output_layer = np.column_stack([*last[:, :, :-1], last[:, :, -1].sum(axis=0)]) / len(last)
    weights = Weights(
        location_layers=(*hidden_layers, output_layer),
        context_layer=np.zeros((1, output_layer.shape[1]), np.float32),
        lead_layers=(np.zeros((1, 1), np.float32), np.zeros((len(output_layer) // len(NODE_LEADS), 2), np.float32)),
    )
    return QuantileNetwork(tuple(arrays["names"].tolist()), arrays["centre"], arrays["scale"], weights)


def compute_version_1_features(readings: np.ndarray, sites: Places, age_hours: np.ndarray) -> dict[str, np.ndarray]:
    """Return the monitor features that a version 1 network was trained on, which use fixed windows."""
    features = compute_mean_levels(readings)
    ordered = np.sort(readings, axis=0)
    features |= {f"level_lag_{lag}": readings[-1 - lag] for lag in (2, 3, 5)}
    features |= {f"level_{hours}h": readings[-hours:].mean(axis=0) for hours in (6, 12)}
    features |= {f"level_max_{hours}h": readings[-hours:].max(axis=0) for hours in (6, 24, 72)}
    features |= {f"level_min_{hours}h": readings[-hours:].min(axis=0) for hours in (6, 24, 72)}
    features |= {f"level_week_p{percent}": ordered[len(ordered) * percent // 100] for percent in (10, 50, 90)}
    features["level_max_before"] = readings[-48:-12].max(axis=0)
    features["level_day_median"] = np.median(readings[-24:], axis=0)
    changes = {f"{hours}h": np.diff(readings, axis=0)[-hours:] for hours in (3, 8, 24, 96)}
    changes |= {f"over_{lag}h": (readings[lag:] - readings[:-lag])[-72:] for lag in (4, 12, 24)}
    features |= {
        f"roughness_{name}": np.log(np.abs(values).mean(axis=0) + ROUGHNESS_FLOOR) for name, values in changes.items()
    }
    regional = {
        "level_now": features["level_now"],
        "level_24h": features["level_24h"],
        "rise_2h": features["level_now"] - features["level_lag_2"],
        "rise_6h": features["level_now"] - features["level_6h"],
        "rise_day": features["level_24h"] - features["level_yesterday"],
        "roughness": features["roughness_over_12h"],
    }
    return features | compute_regional_features(regional, readings, sites, age_hours)
