"""What two versions of a model predict for the same text, and how far apart that is."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.convert.probe.forward import streams
from yalm_jax.convert.probe.weights import Arrays, Weights, bind
from yalm_jax.model.config import ModelConfig


class Predictions(NamedTuple):
    """A model's predictions, in a form that its output layer turns into logits."""

    features: np.ndarray
    """[rows, positions, width]: the input of the output layer."""
    targets: np.ndarray
    """[rows, positions]: the token that comes next."""
    expert_tokens: tuple[np.ndarray, ...] = ()
    """For each layer of a mixture, how many tokens chose each expert."""


class Comparison(NamedTuple):
    """Figures [rows, positions] in nats. They are not finite where a model's logits are not."""

    kl: np.ndarray
    """From the true model's prediction to the other's, over the whole vocabulary."""
    true_loss: np.ndarray
    other_loss: np.ndarray


def predict(weights: Weights, rows: np.ndarray) -> Predictions:
    expert_tokens: list[np.ndarray] = []
    (last,) = collections.deque(streams(weights, rows[:, :-1], expert_tokens), maxlen=1)
    features = [np.asarray(_read_out(weights.config, weights.ends, x_BTH)) for x_BTH in last]
    return Predictions(np.concatenate(features), rows[:, 1:], tuple(expert_tokens))


def compare(
    true: Predictions, true_weights: Weights, other: Predictions, other_weights: Weights
) -> Comparison:
    if not np.array_equal(true.targets, other.targets):
        raise ValueError("The two predictions are of different texts.")
    outputs, features = (true_weights.output, other_weights.output), (true.features, other.features)
    return jax.device_get(_compare(true_weights.config, outputs, features, true.targets))


@functools.partial(jax.jit, static_argnums=0)
def _read_out(config: ModelConfig, ends: Arrays, x_BTH: jax.Array) -> jax.Array:
    return bind(config, ends).read_out(x_BTH)


@functools.partial(jax.jit, static_argnums=0)
def _compare(
    config: ModelConfig, outputs: tuple[Arrays, ...], features: tuple[jax.Array, ...], targets: jax.Array
) -> Comparison:
    """Holds the logits of one row at a time. Shapes in names: T positions, E width, V vocabulary."""

    def of_row(row: tuple[tuple[jax.Array, ...], jax.Array]) -> tuple[jax.Array, ...]:
        features, targets_T = row
        true_TV, other_TV = (
            bind(config, output).logits(features_TE[None])[0]
            for output, features_TE in zip(outputs, features, strict=True)
        )
        true_T1, other_T1 = (jax.nn.logsumexp(one, -1, keepdims=True) for one in (true_TV, other_TV))
        # With `log_softmax`, the whole comparison takes a CPU twice as long.
        kl_T = (jnp.exp(true_TV - true_T1) * (true_TV - other_TV - (true_T1 - other_T1))).sum(-1)
        chosen = jnp.arange(len(targets_T)), targets_T
        return jnp.maximum(kl_T, 0), true_T1[:, 0] - true_TV[chosen], other_T1[:, 0] - other_TV[chosen]

    return Comparison(*jax.lax.map(of_row, (features, targets)))
