"""How likely a model finds each of some given tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.infer.sharded_model import ShardedModel
from yalm_jax.model.layers import Params
from yalm_jax.model.loss import cross_entropy
from yalm_jax.model.ops.attention import choose_kernel
from yalm_jax.model.transformer import build_model


class Scorer:
    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded, self._program = sharded, sharded.jit(self._score)

    def __call__(
        self, inputs: np.ndarray, targets: np.ndarray, documents: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        """Each target's loss in float64, and whether it is the most likely token. All are [rows, length]."""
        rows, length = inputs.shape
        padding = (
            (0, self._sharded.batch_rows(rows) - rows),
            (0, -length % self._sharded.layout.ways("sequence")),
        )
        arrays = jax.tree.map(lambda x: np.pad(x, padding).astype(np.int32), (inputs, targets, documents))
        losses, is_best = (
            x[:rows, :length] for x in jax.device_get(self._program(self._sharded.params, *arrays))
        )
        return losses.astype(np.float64), is_best

    def _score(
        self, params: Params, inputs: jax.Array, targets: jax.Array, documents: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        config, compute = self._sharded.model.config, self._sharded.model.compute
        platform, (rows, length) = compute.layout.mesh.devices.flat[0].platform, inputs.shape
        kernel = choose_kernel(dataclasses.replace(config, attention="auto"), compute, platform, length)
        model = build_model(dataclasses.replace(config, attention=kernel), compute).bind(params)

        def at_position(column: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            logits, wanted = model.logits(column[0][:, None])[:, 0], column[1]
            return cross_entropy(logits, wanted), logits.argmax(-1) == wanted

        columns = model.features(inputs, documents)[0].swapaxes(0, 1), targets.T
        at_once = max(1, config.loss_chunk * compute.layout.ways("batch") // rows)
        return jax.tree.map(jnp.transpose, jax.lax.map(at_position, columns, batch_size=min(at_once, length)))
