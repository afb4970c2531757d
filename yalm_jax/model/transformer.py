"""The YaLM transformer. Shapes in names: B rows, T positions, H hidden, E embedding, V vocabulary."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from yalm_jax.model.attention import attend
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import LayerNorm, Linear, ParamSpec, declare, dropout, geglu, gelu
from yalm_jax.model.loss import cross_entropy, fetch_output_layer, output_logits
from yalm_jax.model.precision import EMBEDDING_AXES, ComputeContext, lookup
from yalm_jax.model.thermometers import OUTPUT_LOGIT, Readings, over_tokens, read_block

Params = dict[str, Any]
"""The weights as nested dictionaries, which is also their layout in a checkpoint."""

INIT_STD = 0.02
STREAM_AXES = ("batch", "stream", None)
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
        self,
        stream_BTH: jax.Array,
        normed_BTH: jax.Array,
        documents_BT: jax.Array | None,
        compute: ComputeContext,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Readings]:
        weights_key, *branch_keys = _split_key(key, 3)
        qkv = self.project(normed_BTH, compute)
        mixed, logits = attend(qkv, documents_BT, self.config, compute, weights_key)
        activations = self.finish(stream_BTH, mixed, compute, *branch_keys)
        return activations["stream"], read_block(compute.thermometer_stride, logits, **activations)

    def project(self, normed_BTH: jax.Array, compute: ComputeContext) -> jax.Array:
        """Queries, keys and values, as [B, T, heads, 3 x channels]."""
        with jax.named_scope("qkv"):
            qkv = compute.layout.constrain(self.qkv(normed_BTH, compute), ("batch", "sequence", "heads"))
        return qkv.reshape(*qkv.shape[:2], self.config.heads, -1)

    def finish(
        self,
        stream_BTH: jax.Array,
        mixed: jax.Array,
        compute: ComputeContext,
        attention_key: jax.Array | None = None,
        ffn_key: jax.Array | None = None,
    ) -> dict[str, jax.Array]:
        """From the attention's result on: both branches' outputs, and the stream with them added."""
        config, constrain = self.config, compute.layout.constrain
        with jax.named_scope("attention_out"):
            mixed = constrain(mixed.reshape(stream_BTH.shape), ("batch", "sequence", "heads"))
            attended_BTH = constrain(self.attention_out(mixed, compute), STREAM_AXES)
            stream_BTH += dropout(attended_BTH, config.dropout, attention_key)

        normed_BTH = _for_matmul(self.ffn_norm(stream_BTH, compute), compute)
        with jax.named_scope("ffn"):
            gated = geglu(self.ffn_hidden(normed_BTH, compute), self.ffn_gate(normed_BTH, compute))
            gated = constrain(gated, ("batch", "sequence", "ffn"))
            fed_BTH = constrain(self.ffn_out(gated, compute), STREAM_AXES)
            stream_BTH += dropout(fed_BTH, config.dropout, ffn_key)
        return {"attention": attended_BTH, "ffn": fed_BTH, "stream": stream_BTH}


class YaLM(nnx.Module):
    """Built abstract; `bind` gives it weights. Calling it maps tokens [B, T] to fp32 logits [B, T, V]."""

    def __init__(self, config: ModelConfig, compute: ComputeContext) -> None:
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

    def __call__(self, tokens_BT: jax.Array, documents_BT: jax.Array | None = None) -> jax.Array:
        return self.logits(self.features(tokens_BT, documents_BT)[0])

    def logits(self, features_BTE: jax.Array) -> jax.Array:
        table, bias = fetch_output_layer(self.embedding.get_value(), self.vocab_bias[...], self.compute)
        return output_logits(features_BTE, table, bias, self.compute)

    def loss(
        self,
        tokens_BT: jax.Array,
        targets_BT: jax.Array,
        weights_BT: jax.Array,
        documents_BT: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Readings]:
        """The weighted sum of the tokens' cross-entropies, and the thermometers of those that have weight.

        Dropout acts only when a key is given. With document numbers, a token sees only its own document.
        """
        features_BTE, by_token = self.features(tokens_BT, documents_BT, key if self.config.dropout else None)
        table, bias = self.embedding.get_value(), self.vocab_bias[...]
        with jax.named_scope("loss"):
            loss, largest_logit = cross_entropy(
                features_BTE, table, bias, targets_BT, weights_BT, self.compute, self.config.loss_chunk
            )
        readings = over_tokens(self.compute.thermometer_stride, by_token, weights_BT > 0)
        return loss, readings | {OUTPUT_LOGIT: largest_logit}

    def features(
        self, tokens_BT: jax.Array, documents_BT: jax.Array | None = None, key: jax.Array | None = None
    ) -> tuple[jax.Array, Readings]:
        """Everything up to the tied output layer."""
        embedding_key, blocks_key = _split_key(key, 2)
        stream_BTH, readings = self._run_blocks(
            self.embed(tokens_BT, embedding_key), documents_BT, blocks_key
        )
        return self.read_out(stream_BTH), readings

    @jax.named_scope("embedding")
    def embed(self, tokens_BT: jax.Array, key: jax.Array | None = None) -> jax.Array:
        config, compute = self.config, self.compute
        embedded_BTE = dropout(lookup(compute, self.embedding.get_value(), tokens_BT), config.dropout, key)
        embedded_BTE = self.embedding_norm(embedded_BTE, compute, jnp.float32)
        return jnp.pad(embedded_BTE, ((0, 0), (0, 0), (0, config.hidden - config.embed)))

    @jax.named_scope("head")
    def read_out(self, stream_BTH: jax.Array) -> jax.Array:
        compute = self.compute
        normed_BTH = layer_of(self.stream_norms, -1)(stream_BTH, compute)
        projected_BTE = compute.layout.constrain(self.head(normed_BTH, compute), STREAM_AXES)
        return _for_matmul(self.head_norm(gelu(projected_BTE), compute), compute)

    def _run_blocks(
        self, stream_BTH: jax.Array, documents_BT: jax.Array | None, key: jax.Array | None
    ) -> tuple[jax.Array, Readings]:
        config = self.config
        compute = dataclasses.replace(self.compute, recomputing=config.remat != "none")

        def run_layer(stream: jax.Array, layer: tuple[Block, LayerNorm, Any]) -> tuple[jax.Array, Readings]:
            block, norm, index = layer
            stream = compute.layout.constrain(stream, STREAM_AXES)
            normed = jnp.where(index == 0, _first_input(stream, compute), norm(stream, compute))
            layer_key = None if key is None else jax.random.fold_in(key, index)
            return block(stream, _for_matmul(normed, compute), documents_BT, compute, layer_key)

        if config.remat != "none":
            run_layer = jax.checkpoint(
                run_layer, policy=REMAT_POLICIES[config.remat], prevent_cse=not config.scan
            )
        if config.scan:
            norms = jax.tree.map(functools.partial(jnp.roll, shift=1, axis=0), self.stream_norms)
            return jax.lax.scan(run_layer, stream_BTH, (self.blocks, norms, jnp.arange(config.layers)))
        run_layer, readings = jax.jit(run_layer), []  # so that it is traced once, not once a layer
        for index in range(config.layers):
            layer = layer_of(self.blocks, index), layer_of(self.stream_norms, index - 1), index
            stream_BTH, reading = run_layer(stream_BTH, layer)
            readings.append(reading)
        return stream_BTH, jax.tree.map(lambda *rows: jnp.stack(rows), *readings)


def _first_input(stream: jax.Array, compute: ComputeContext) -> jax.Array:
    """Block 0 has no norm of its own: the embedding's serves."""
    return stream.astype(compute.dtype)


def _for_matmul(normed: jax.Array, compute: ComputeContext) -> jax.Array:
    """Under sequence parallelism, gathers the positions once they are narrow."""
    return compute.layout.constrain(
        compute.layout.constrain(normed, STREAM_AXES), ("batch", "sequence", None)
    )


def layer_of(module: Any, index: int) -> Any:
    """A stack is an array, or in an unrolled working copy a list."""
    return jax.tree.map(lambda stack: stack[index], module, is_leaf=lambda node: isinstance(node, list))


def _split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
