"""Training of the quantile network, with JAX. Prediction does not import this module.

Networks that differ only in their seed disagree in rare situations, such as a sudden plume. An ensemble is therefore
trained on the pinball loss, and then distilled into one network that reproduces the ensemble's mean quantiles.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from scipy.special import ndtri

from smokecal.calibrate.quantile_function import compute_hat_weights
from smokecal.calibrate.spatial.postprocessing.dataset import TRAINING_LEADS, TrainingSamples
from smokecal.calibrate.spatial.postprocessing.features import LEAD_FEATURE_COUNT, LeadArrays
from smokecal.calibrate.spatial.postprocessing.network import (
    NODE_LEADS,
    OUTPUT_COUNT,
    SCORES,
    QuantileNetwork,
    Weights,
    compute_knots,
    compute_median_and_slopes,
)

LEVELS = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.96, 0.985, 0.998])
# The pinball loss is nearly flat in an extreme quantile, so the tails get more weight than the CRPS gives them.
LEVEL_WEIGHTS = (4 * LEVELS * (1 - LEVELS)) ** -0.25
LEAD_WEIGHTS = (TRAINING_LEADS + 1.0) ** -0.25  # errors are smaller at short leads
# Errors within this range, where health warnings begin, count extra. A loss on an increasing transform stays proper.
SMOKE_RANGE = np.log1p([20, 125]).tolist()
SMOKE_WEIGHT = 1.0
LEVEL_INTERPOLATION = compute_hat_weights(SCORES, ndtri(LEVELS))
MAX_GRADIENT_NORM = 5
MIN_FEATURE_SCALE = 0.05


@dataclass(frozen=True)
class TrainingOptions:
    """The sizes of the hidden layers and of the ensemble, and the settings of AdamW for each member."""

    location_sizes: tuple[int, ...] = (96, 64)
    lead_sizes: tuple[int, ...] = (32, 32)
    member_count: int = 3
    step_count: int = 3500
    batch_size: int = 384
    learning_rate: float = 4e-3
    weight_decay: float = 1
    dropout: float = 0.25  # of the location features


def train_network(samples: TrainingSamples, options: TrainingOptions, seed: int) -> QuantileNetwork:
    """Return a network that reproduces the mean quantiles of `options.member_count` networks fitted to `samples`."""
    members = [train_member(samples, options, (seed, index)) for index in range(options.member_count)]
    return distill_ensemble(members, samples, options, seed) if len(members) > 1 else members[0]


def train_member(samples: TrainingSamples, options: TrainingOptions, seed: tuple[int, ...]) -> QuantileNetwork:
    """Return a network that minimizes the pinball loss on `samples`."""
    rng = np.random.default_rng(seed)
    features = samples.location_features
    scale = features.std(axis=0) + np.float32(MIN_FEATURE_SCALE)
    weights = _initialize_weights(features.shape[1], options, rng)
    network = QuantileNetwork(samples.feature_names, features.mean(axis=0), scale, weights)
    return _minimize_loss(Partial(compute_loss), network, samples, options, rng)


def distill_ensemble(
    members: list[QuantileNetwork], samples: TrainingSamples, options: TrainingOptions, seed: int
) -> QuantileNetwork:
    """Return a network that minimizes the squared difference from the mean knots of `members`, on `samples`."""
    member_weights = [member.weights for member in members]
    loss_function = Partial(_compute_distillation_loss, member_weights)
    # The target has no noise, so nothing is regularized.
    options = replace(options, step_count=options.step_count // 2, weight_decay=0, dropout=0)
    return _minimize_loss(loss_function, members[0], samples, options, np.random.default_rng(seed))


def _minimize_loss(
    loss_function: Partial,
    network: QuantileNetwork,
    samples: TrainingSamples,
    options: TrainingOptions,
    rng: np.random.Generator,
) -> QuantileNetwork:
    """Return `network` after AdamW steps on batches that are drawn in proportion to `samples.weight`."""
    weights = network.weights
    state = _build_optimizer(options.learning_rate, options.weight_decay).init(weights)
    warmup_steps = options.step_count // 20
    schedule = optax.warmup_cosine_decay_schedule(0, options.learning_rate, warmup_steps, options.step_count)
    cumulative_weight = np.cumsum(samples.weight, dtype=float)
    for learning_rate in np.asarray(jax.jit(schedule)(np.arange(options.step_count))):
        rows = np.searchsorted(cumulative_weight, rng.random(options.batch_size) * cumulative_weight[-1])
        location_features, by_lead, observed = samples.get_batch(rows)
        inputs = network.standardize(location_features)
        inputs *= (rng.random(inputs.shape, np.float32) >= options.dropout) / np.float32(1 - options.dropout)
        batch = (inputs, by_lead, observed)
        weights, state = _take_step(loss_function, weights, state, batch, learning_rate, float(options.weight_decay))
    return replace(network, weights=jax.tree.map(np.asarray, weights))


@jax.jit
def _take_step(
    loss_function: Partial, weights: Weights, state: Any, batch: tuple[Any, ...], learning_rate: Any, weight_decay: Any
) -> tuple[Weights, Any]:
    """Return the weights and the optimizer's state after one step. It is compiled once for each loss function."""
    gradient = jax.grad(loss_function)(weights, *batch)
    updates, state = _build_optimizer(learning_rate, weight_decay).update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state


def _build_optimizer(learning_rate: Any, weight_decay: Any) -> optax.GradientTransformation:
    adamw = optax.adamw(learning_rate, b2=0.99, weight_decay=weight_decay)
    return optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), adamw)


def _compute_distillation_loss(
    members: list[Weights], weights: Weights, inputs: Any, by_lead: LeadArrays, _observed: Any
) -> Any:
    """Return the squared difference per sample between the knots of `weights` and the mean knots of `members`."""
    target = sum(_predict_knots(member, inputs, by_lead) for member in members) / len(members)
    return jnp.square(_predict_knots(weights, inputs, by_lead) - target).mean(axis=-1).sum()


def _predict_knots(weights: Weights, inputs: Any, by_lead: LeadArrays) -> Any:
    return compute_knots(jnp, *compute_median_and_slopes(jnp, weights, inputs, by_lead, TRAINING_LEADS))


def compute_loss(weights: Weights, inputs: Any, by_lead: LeadArrays, observed: Any) -> Any:
    """Return the weighted pinball loss per sample, for (lead, sample) `observed` values with NaN for a gap."""
    quantiles = jnp.tensordot(LEVEL_INTERPOLATION, _predict_knots(weights, inputs, by_lead), 1)
    weight = jnp.isfinite(observed) * LEAD_WEIGHTS[:, None] * LEVEL_WEIGHTS[:, None, None]
    observed = jnp.nan_to_num(observed)
    # A negative quantile is published as zero, so it has no error when zero is observed.
    errors = observed - jnp.where(observed > 0, quantiles, jnp.maximum(quantiles, 0))
    errors += SMOKE_WEIGHT * (jnp.clip(observed, *SMOKE_RANGE) - jnp.clip(quantiles, *SMOKE_RANGE))
    return (weight * errors * (LEVELS[:, None, None] - (errors < 0))).sum() / observed.shape[1]


def _initialize_weights(feature_count: int, options: TrainingOptions, rng: np.random.Generator) -> Weights:
    """Return He-initialized hidden layers and zero output layers, so that training starts from the normal."""

    def initialize_layer(input_count: int, output_count: int) -> np.ndarray:
        matrix = rng.normal(0, (2 / input_count) ** 0.5, (output_count, input_count))
        return np.pad(matrix, ((0, 0), (0, 1))).astype(np.float32)

    def initialize_network(sizes: tuple[int, ...], output_count: int) -> tuple[np.ndarray, ...]:
        hidden_layers = (initialize_layer(*pair) for pair in pairwise(sizes))
        return *hidden_layers, np.zeros((output_count, sizes[-1] + 1), np.float32)

    return Weights(
        location_layers=initialize_network((feature_count, *options.location_sizes), OUTPUT_COUNT * len(NODE_LEADS)),
        context_layer=initialize_layer(options.location_sizes[-1], options.lead_sizes[0]) / 2,
        lead_layers=initialize_network((LEAD_FEATURE_COUNT, *options.lead_sizes), OUTPUT_COUNT),
    )
