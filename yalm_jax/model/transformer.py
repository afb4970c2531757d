"""The YaLM transformer. Shapes in names: B rows, T positions, H hidden, E embedding, V vocabulary."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from yalm_jax.model.attention import attend, rotate
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import LayerNorm, Linear, ParamSpec, declare, dropout, gelu
from yalm_jax.model.loss import cross_entropy, fetch_output_layer, output_logits
from yalm_jax.model.precision import EMBEDDING_AXES, Compute, lookup

Params = dict[str, Any]
"""The weights as nested dictionaries, which is also their layout in a checkpoint."""

INIT_STD = 0.02
STREAM_AXES = ("batch", "sequence", None)
REMAT_POLICIES = {
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Block(nnx.Module):
    """All layers' weights, stacked. It is called on one layer's slice."""

    def __init__(self, config: ModelConfig) -> None:
        layers, hidden, ffn = config.layers, config.hidden, config.ffn
        residual_std = INIT_STD / math.sqrt(2 * layers)
        self.config = config
        self.qkv = Linear((hidden, 3 * hidden), ("hidden", "heads"), INIT_STD, layers)
        self.attention_out = Linear((hidden, hidden), ("heads", "hidden"), residual_std, layers)
        self.ffn_norm = LayerNorm(hidden, "hidden", layers)
        self.ffn_hidden = Linear((hidden, ffn), ("hidden", "ffn"), INIT_STD, layers)
        self.ffn_gate = Linear((hidden, ffn), ("hidden", "ffn"), INIT_STD, layers)
        self.ffn_out = Linear((ffn, hidden), ("ffn", "hidden"), residual_std, layers)

    def __call__(
        self, stream_BTH: jax.Array, normed_BTH: jax.Array, compute: Compute, key: jax.Array | None
    ) -> jax.Array:
        config, constrain = self.config, compute.layout.constrain
        weights_key, attention_key, ffn_key = _split_key(key, 3)

        def add(stream: jax.Array, branch: jax.Array, branch_key: jax.Array | None) -> jax.Array:
            return stream + dropout(constrain(branch, STREAM_AXES), config.dropout, branch_key)

        qkv = constrain(self.qkv(normed_BTH, compute), ("batch", "sequence", "heads"))
        q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], config.heads, -1), 3, axis=-1)
        mixed = attend(rotate(q), rotate(k), v, config, compute, weights_key).reshape(stream_BTH.shape)
        mixed = constrain(mixed, ("batch", "sequence", "heads"))
        stream_BTH = add(stream_BTH, self.attention_out(mixed, compute), attention_key)

        normed_BTH = self.ffn_norm(stream_BTH, compute)
        gated = gelu(self.ffn_hidden(normed_BTH, compute)) * self.ffn_gate(normed_BTH, compute)
        gated = constrain(gated, ("batch", "sequence", "ffn"))
        return add(stream_BTH, self.ffn_out(gated, compute), ffn_key)


class YaLM(nnx.Module):
    """Built abstract; `bind` gives it weights. Calling it maps tokens [B, T] to fp32 logits [B, T, V]."""

    def __init__(self, config: ModelConfig, compute: Compute) -> None:
        self.config, self.compute = config, compute
        self.embedding = declare(ParamSpec((config.vocab_size, config.embed), EMBEDDING_AXES, std=INIT_STD))
        self.embedding_norm = LayerNorm(config.embed, "embed")
        self.blocks = Block(config)
        # Row i normalises block i's output for its reader: block i + 1, or the head after the last.
        self.stream_norms = LayerNorm(config.hidden, "hidden", config.layers)
        self.head = Linear((config.hidden, config.embed), ("hidden", "embed"), INIT_STD)
        self.head_norm = LayerNorm(config.embed, "embed")
        self.vocab_bias = declare(ParamSpec((config.vocab_size,), ("vocab",)))

    def specs(self) -> Params:
        """A `ParamSpec` in the place of each weight."""
        specs = nnx.map_state(lambda _, param: param.spec, nnx.state(self))
        return nnx.to_pure_dict(specs)

    def count_parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in jax.tree.leaves(self.specs()))

    def bind(self, params: Params) -> "YaLM":
        graph, state = nnx.split(self)
        nnx.replace_by_pure_dict(state := jax.tree.map(lambda leaf: leaf, state), params)  # on a copy
        return nnx.merge(graph, state)

    def __call__(self, tokens_BT: jax.Array) -> jax.Array:
        table, bias = fetch_output_layer(self.embedding[...], self.vocab_bias[...], self.compute)
        return output_logits(self.features(tokens_BT), table, bias, self.compute)

    def loss(
        self, tokens_BT: jax.Array, targets_BT: jax.Array, weights_BT: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        """The weighted sum of the tokens' cross-entropies. Dropout acts only when a key is given."""
        features_BTE = self.features(tokens_BT, key if self.config.dropout else None)
        table, bias = self.embedding[...], self.vocab_bias[...]
        return cross_entropy(
            features_BTE, table, bias, targets_BT, weights_BT, self.compute, self.config.loss_chunk
        )

    def features(self, tokens_BT: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Everything up to the tied output layer."""
        config, compute = self.config, self.compute
        embedding_key, blocks_key = _split_key(key, 2)
        embedded_BTE = dropout(lookup(compute, self.embedding[...], tokens_BT), config.dropout, embedding_key)
        embedded_BTE = self.embedding_norm(embedded_BTE, compute)
        stream_BTH = jnp.pad(embedded_BTE, ((0, 0), (0, 0), (0, config.hidden - config.embed)))
        stream_BTH = self._run_blocks(stream_BTH, blocks_key)
        last_norm = jax.tree.map(lambda stack: stack[-1], self.stream_norms)
        projected_BTE = compute.layout.constrain(
            self.head(last_norm(stream_BTH, compute), compute), STREAM_AXES
        )
        return self.head_norm(gelu(projected_BTE), compute).astype(compute.dtype)

    def _run_blocks(self, stream_BTH: jax.Array, key: jax.Array | None) -> jax.Array:
        config, compute = self.config, self.compute

        def run_layer(stream: jax.Array, layer: tuple[Block, LayerNorm], index: jax.Array | int) -> jax.Array:
            block, norm = layer
            stream = compute.layout.constrain(stream, STREAM_AXES)
            normed = jnp.where(index == 0, stream, norm(stream, compute))  # block 0 has no norm of its own
            return block(stream, normed, compute, None if key is None else jax.random.fold_in(key, index))

        if config.remat != "none":
            run_layer = jax.checkpoint(
                run_layer, policy=REMAT_POLICIES[config.remat], prevent_cse=not config.scan
            )
        layers = self.blocks, jax.tree.map(functools.partial(jnp.roll, shift=1, axis=0), self.stream_norms)
        if config.scan:
            inputs = layers, jnp.arange(config.layers)
            return jax.lax.scan(lambda stream, layer: (run_layer(stream, *layer), None), stream_BTH, inputs)[
                0
            ]
        # The gradient of `unstack` is one concatenation; indexing would pad each layer's to the whole stack.
        stacks, structure = jax.tree.flatten(layers)
        for index, weights in enumerate(zip(*map(jnp.unstack, stacks), strict=True)):
            stream_BTH = run_layer(stream_BTH, jax.tree.unflatten(structure, weights), index)
        return stream_BTH


def _split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
