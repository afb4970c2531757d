"""The YaLM transformer. Shapes in names: B rows, T positions, H hidden, E embedding, V vocabulary."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from yalm_jax.model.attention import attend
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.costs import TokenCosts, token_costs
from yalm_jax.model.layers import (
    LayerNorm,
    Linear,
    Params,
    ParamSpec,
    add_branch,
    declare,
    dropout,
    geglu,
    gelu,
)
from yalm_jax.model.loss import cross_entropy, fetch_output_layer, output_logits, token_cross_entropies
from yalm_jax.model.precision import EMBEDDING_AXES, ComputeContext, lookup
from yalm_jax.model.thermometers import ATTENTION_LOGIT, OUTPUT_LOGIT, Readings, over_tokens, read_block

Attention = Callable[..., tuple[jax.Array, Any]]
"""(a layer's cache, q, k, v, dropout key) -> (the attended values, an auxiliary output such as the cache)."""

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
        self.qkv = Linear(
            (hidden, 3 * hidden), ("hidden", "heads"), INIT_STD, layers, (config.head_size,) * 3
        )
        self.attention_out = Linear((hidden, hidden), ("heads", "hidden"), residual_std, layers)
        self.ffn_norm = LayerNorm(hidden, "hidden", layers)
        self.ffn_hidden = Linear((hidden, ffn), ("hidden", "ffn"), INIT_STD, layers)
        self.ffn_gate = Linear((hidden, ffn), ("hidden", "ffn"), INIT_STD, layers)
        self.ffn_out = Linear((ffn, hidden), ("ffn", "hidden"), residual_std, layers)

    def __call__(
        self,
        stream_BTH: jax.Array,
        normed_BTH: jax.Array,
        attention: Attention,
        compute: ComputeContext,
        key: jax.Array | None,
    ) -> tuple[jax.Array, tuple[Any, Readings]]:
        """The stream with both branches added, the attention's auxiliary output, and the thermometers."""
        config, constrain, dtype = self.config, compute.constrain, compute.dtype
        weights_key, attention_key, ffn_key = _split_key(key, 3)
        with jax.named_scope("qkv"):
            q, k, v = (
                constrain(x, ("batch", "sequence", "heads")).reshape(*x.shape[:2], -1, config.head_size)
                for x in self.qkv.in_parts(normed_BTH, compute)
            )
        mixed, aux = attention(q, k, v, weights_key)
        with jax.named_scope("attention_out"):
            mixed = constrain(mixed.reshape(stream_BTH.shape), ("batch", "sequence", "heads"))
            attended_BTH = constrain(self.attention_out(mixed, compute), STREAM_AXES)
            stream_BTH = add_branch(dtype, stream_BTH, dropout(attended_BTH, config.dropout, attention_key))

        normed_BTH = _for_matmul(self.ffn_norm(stream_BTH, compute), compute)
        with jax.named_scope("ffn"):
            gated = geglu(self.ffn_hidden(normed_BTH, compute), self.ffn_gate(normed_BTH, compute))
            gated = constrain(gated, ("batch", "sequence", "ffn"))
            fed_BTH = constrain(self.ffn_out(gated, compute), STREAM_AXES)
            stream_BTH = add_branch(dtype, stream_BTH, dropout(fed_BTH, config.dropout, ffn_key))

        watched = {"attention": attended_BTH, "ffn": fed_BTH, "stream": stream_BTH}
        return stream_BTH, (aux, read_block(compute.thermometer_stride, watched))


class YaLM(nnx.Module):
    """The language model, as a Flax NNX module. `yalm_jax.init_model` and a loaded model give one."""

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

    def token_costs(self, length: int, platform: str = "gpu", masks_documents: bool = False) -> TokenCosts:
        """The FLOPs and activation bytes of a token in a row of `length`, on one device."""
        return token_costs(self.config, self.compute, length, platform, masks_documents)

    def bind(self, params: Params) -> "YaLM":
        """A copy of the model that has these weights."""
        graph, state = nnx.split(self)
        state = jax.tree.map(lambda leaf: leaf, state)  # new variables, so that this model keeps its own
        nnx.replace_by_pure_dict(state, params)
        return nnx.merge(graph, state)

    def __call__(self, tokens_BT: jax.Array, documents_BT: jax.Array | None = None) -> jax.Array:
        """Maps token ids [B, T] to fp32 logits [B, T, V].

        Args:
          tokens_BT: the ids.
          documents_BT: a number for each token. If given, a token attends only to those with its own.
        """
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

    def token_losses(
        self, tokens_BT: jax.Array, targets_BT: jax.Array, documents_BT: jax.Array | None = None
    ) -> jax.Array:
        """Each token's cross-entropy, without dropout. It is for evaluation, and has no cheap gradient."""
        features_BTE, _ = self.features(tokens_BT, documents_BT)
        table, bias = self.embedding.get_value(), self.vocab_bias[...]
        return token_cross_entropies(
            features_BTE, table, bias, targets_BT, self.compute, self.config.loss_chunk
        )

    def features(
        self, tokens_BT: jax.Array, documents_BT: jax.Array | None = None, key: jax.Array | None = None
    ) -> tuple[jax.Array, Readings]:
        """The input of the tied output layer, and the thermometers of each layer and token."""

        def attention(_: None, q: jax.Array, k: jax.Array, v: jax.Array, key: jax.Array | None) -> Any:
            return attend(q, k, v, documents_BT, self.config, self.compute, key)

        embedding_key, blocks_key = _split_key(key, 2)
        stream_BTH = self.embed(tokens_BT, embedding_key)
        stream_BTH, largest_logits, readings = self.run_blocks(stream_BTH, attention, key=blocks_key)
        return self.read_out(stream_BTH), readings | {ATTENTION_LOGIT: jnp.asarray(largest_logits)}

    @jax.named_scope("embedding")
    def embed(self, tokens_BT: jax.Array, key: jax.Array | None = None) -> jax.Array:
        config, compute = self.config, self.compute
        embedded_BTE = dropout(lookup(compute, self.embedding.get_value(), tokens_BT), config.dropout, key)
        embedded_BTE = self.embedding_norm(embedded_BTE, compute, jnp.float32)
        return jnp.pad(embedded_BTE, ((0, 0), (0, 0), (0, config.hidden - config.embed)))

    def run_blocks(
        self, stream_BTH: jax.Array, attention: Attention, cache: Any = None, key: jax.Array | None = None
    ) -> tuple[jax.Array, Any, Readings]:
        """The loop over the layers, for training and decoding alike.

        It gives the final stream, and each layer's auxiliary output of `attention` and thermometers.
        The cache and those outputs are stacked if the layers are scanned, and otherwise lists.
        """
        config = self.config
        compute = dataclasses.replace(self.compute, rematerialized=config.remat != "none")

        def run_layer(is_first: bool | None, stream: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
            block, norm, cache, index = layer
            stream = compute.constrain(stream, STREAM_AXES)
            normed = _first_input(stream, compute) if is_first else norm(stream, compute)
            if is_first is None:  # in a scan, the index is traced
                normed = jnp.where(index == 0, _first_input(stream, compute), normed)
            layer_key = None if key is None else jax.random.fold_in(key, index)
            normed = _for_matmul(normed, compute)
            return block(stream, normed, functools.partial(attention, cache), compute, layer_key)

        if config.remat != "none":
            policy = REMAT_POLICIES[config.remat]
            run_layer = jax.checkpoint(
                run_layer, policy=policy, prevent_cse=not config.scan, static_argnums=0
            )
        if config.scan:
            norms = jax.tree.map(functools.partial(jnp.roll, shift=1, axis=0), self.stream_norms)
            layers = self.blocks, norms, cache, jnp.arange(config.layers)
            stream_BTH, outputs = jax.lax.scan(functools.partial(run_layer, None), stream_BTH, layers)
            return stream_BTH, outputs[0], outputs[1]

        run_layer = jax.jit(run_layer, static_argnums=0)  # so that it is not traced again for each layer
        auxes, readings = [], []
        for index in range(config.layers):
            norm = _layer_of(self.stream_norms, index - 1)
            layer = _layer_of(self.blocks, index), norm, _layer_of(cache, index), index
            stream_BTH, (aux, reading) = run_layer(index == 0, stream_BTH, layer)
            auxes.append(aux)
            readings.append(reading)
        return stream_BTH, auxes, jax.tree.map(lambda *rows: jnp.stack(rows), *readings)

    @jax.named_scope("head")
    def read_out(self, stream_BTH: jax.Array) -> jax.Array:
        """The head, up to the input of the tied output layer."""
        compute = self.compute
        normed_BTH = _layer_of(self.stream_norms, -1)(stream_BTH, compute)
        projected_BTE = compute.constrain(self.head(normed_BTH, compute), STREAM_AXES)
        return _for_matmul(self.head_norm(gelu(projected_BTE), compute), compute)


def build_model(config: ModelConfig, compute: ComputeContext = ComputeContext()) -> YaLM:  # noqa: B008
    """The model that `config` describes. It is abstract until `bind` gives it weights."""
    return YaLM(config, compute)


def _first_input(stream: jax.Array, compute: ComputeContext) -> jax.Array:
    """Block 0 has no norm of its own: the embedding's serves."""
    return stream.astype(compute.dtype)


def _for_matmul(normed: jax.Array, compute: ComputeContext) -> jax.Array:
    """Under sequence parallelism, gathers the positions once they have the matmuls' type."""
    return compute.constrain(compute.constrain(normed, STREAM_AXES), ("batch", "sequence", None))


def _layer_of(stacks: Any, index: int) -> Any:
    """One layer of a tree of stacks. A stack is an array, or in an unrolled working copy a list."""
    return jax.tree.map(lambda stack: stack[index], stacks, is_leaf=lambda node: isinstance(node, list))


def _split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
