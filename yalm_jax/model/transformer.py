"""The transformer. Shapes in names: B rows, T positions, H hidden, E embedding, V vocabulary."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import Partial

from yalm_jax.model.config import ModelConfig
from yalm_jax.model.costs import TokenCosts, token_costs
from yalm_jax.model.layers import (
    Linear,
    Norm,
    Params,
    ParamSpec,
    activate,
    declare,
    dropout,
    gelu,
)
from yalm_jax.model.ops.attention import attend
from yalm_jax.model.ops.cross_entropy import (
    cross_entropy,
    fetch_output_layer,
    output_logits,
    token_cross_entropies,
)
from yalm_jax.model.ops.precision import EMBEDDING_AXES, STREAM_AXES, ComputeContext, Matrix, lookup, value_of
from yalm_jax.model.ops.scan import scan_layers
from yalm_jax.model.ops.tape import NO_TAPE, Tape
from yalm_jax.model.thermometers import ATTENTION_LOGIT, Readings, over_tokens, read_block, read_loss

Attention = Callable[..., tuple[jax.Array, Any]]
"""(q, k, v, dropout key) -> (the attended values, an auxiliary output such as the cache)."""

INIT_STD = 0.02
MATMUL_AXES, FFN_AXES = ("batch", "sequence", None), ("batch", "sequence", "ffn")
REMAT_POLICIES = {
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Block(nnx.Module):
    """All layers' weights, stacked. It is called on one layer's slice."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, shape = config, config.architecture
        layers, hidden, ffn = shape.layers, shape.hidden, shape.ffn
        queries, parts = shape.heads * shape.head_size, shape.qkv_parts
        residual_std = INIT_STD / math.sqrt(2 * layers)

        linear = functools.partial(Linear, layers=layers, has_bias=shape.attention_bias)
        self.qkv = linear((hidden, shape.kv_heads * sum(parts)), ("hidden", "heads"), INIT_STD, parts=parts)
        self.attention_out = linear((queries, hidden), ("heads", "hidden"), residual_std)
        if shape.qk_norm:
            rms = dataclasses.replace(shape, norm="rms")
            self.q_norm, self.k_norm = (Norm(rms, shape.head_size, None, layers) for _ in "qk")

        linear = functools.partial(Linear, layers=layers, has_bias=shape.ffn_bias)
        self.ffn_norm = Norm(shape, hidden, "hidden", layers)
        self.ffn_hidden = linear((hidden, ffn), ("hidden", "ffn"), INIT_STD)
        self.ffn_gate = linear((hidden, ffn), ("hidden", "ffn"), INIT_STD) if shape.is_gated else None
        self.ffn_out = linear((ffn, hidden), ("ffn", "hidden"), residual_std)

    def __call__(
        self,
        stream_BTH: jax.Array,
        normed_BTH: jax.Array,
        attention: Attention,
        compute: ComputeContext,
        key: jax.Array | None,
        tape: Tape,
    ) -> tuple[jax.Array, tuple[Any, Readings]]:
        """The stream with both branches added, the attention's auxiliary output, and the thermometers."""
        shape, constrain = self.config.architecture, compute.constrain
        weights_key, attention_key, ffn_key = _split_key(key, 3)

        def add(stream: jax.Array, linear: Linear, x: jax.Array, key: jax.Array | None) -> jax.Array:
            if key is None:
                return linear.add_to(stream, x, compute)
            return stream + dropout(constrain(linear(x, compute), STREAM_AXES), self.config.dropout, key)

        with jax.named_scope("qkv"):
            q, k, v = (
                constrain(x, ("batch", "sequence", "heads")).reshape(*x.shape[:2], -1, shape.head_size)
                for x in self.qkv.in_parts(tape.value(normed_BTH, MATMUL_AXES), compute, tape)
            )
        if shape.qk_norm:
            q, k = self.q_norm(q, compute), self.k_norm(k, compute)
        mixed, aux = tape.attention(lambda *qkv: attention(*qkv, weights_key), q, k, v)
        with jax.named_scope("attention_out"):
            mixed = constrain(mixed.reshape(*q.shape[:2], -1), ("batch", "sequence", "heads"))
            middle_BTH = add(stream_BTH, self.attention_out, mixed, attention_key)

        if not shape.parallel_residual:  # or nothing would read it in the backward pass
            middle_BTH = tape.product(middle_BTH, STREAM_AXES)
        normed_BTH = self.ffn_norm(stream_BTH if shape.parallel_residual else middle_BTH, compute)
        normed_BTH = tape.value(_for_matmul(normed_BTH, compute), MATMUL_AXES)
        with jax.named_scope("ffn"):
            inner = self.ffn_hidden(normed_BTH, compute, tape)
            gate = None if self.ffn_gate is None else self.ffn_gate(normed_BTH, compute, tape)
            # Without the checkpoint, the activation's fp32 terms would be kept for the backward pass.
            sparing = jax.checkpoint(activate, prevent_cse=not compute.scanned, static_argnums=0)
            inner = constrain(sparing(shape.activation, inner, gate), FFN_AXES)
            output_BTH = add(middle_BTH, self.ffn_out, tape.value(inner, FFN_AXES), ffn_key)

        return output_BTH, (aux, read_block(compute.thermometer_stride, stream_BTH, middle_BTH, output_BTH))


class YaLM(nnx.Module):
    """The language model, as a Flax NNX module. `yalm_jax.init_model` and a loaded model give one."""

    def __init__(self, config: ModelConfig, compute: ComputeContext) -> None:
        self.config, self.compute = config, compute
        self.architecture = shape = config.architecture
        table = ParamSpec((shape.vocab_size, shape.embed), EMBEDDING_AXES, "embedding", std=INIT_STD)
        self.embedding = declare(table)
        self.output_embedding = None if shape.tied_head else declare(table)
        self.blocks = Block(config)
        if shape.has_yalm_ends:
            self.embedding_norm = Norm(shape, shape.embed, "embed")
            # Row i normalises block i's output for its reader: block i + 1, or the head after the last.
            self.stream_norms = Norm(shape, shape.hidden, "hidden", shape.layers)
            self.head = Linear((shape.hidden, shape.embed), ("hidden", "embed"), INIT_STD)
            self.head_norm = Norm(shape, shape.embed, "embed")
            self.vocab_bias = declare(ParamSpec((shape.vocab_size,), ("vocab",), "vector"))
        else:
            self.attention_norms = Norm(shape, shape.hidden, "hidden", shape.layers)
            self.final_norm = Norm(shape, shape.hidden, "hidden")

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
        table, bias = fetch_output_layer(*self._output_layer(), self.compute)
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

        It includes any z-loss. Dropout acts only when a key is given. With document numbers, a token sees
        only its own document.
        """
        features_BTE, by_token = self.features(tokens_BT, documents_BT, key if self.config.dropout else None)
        (table, bias), config = self._output_layer(), self.config
        table = self.centred(table) if value_of(table).dtype == jnp.float32 else table  # not a working copy
        with jax.named_scope("loss"):
            loss, watched = cross_entropy(
                features_BTE,
                table,
                bias,
                targets_BT,
                weights_BT,
                self.compute,
                config.loss_chunk,
                config.z_loss,
            )
        readings = over_tokens(self.compute.thermometer_stride, by_token, weights_BT > 0)
        return loss, readings | read_loss(watched, weights_BT)

    def token_losses(
        self, tokens_BT: jax.Array, targets_BT: jax.Array, documents_BT: jax.Array | None = None
    ) -> jax.Array:
        """Each token's cross-entropy, without dropout. It is for evaluation, and has no cheap gradient."""
        features_BTE, _ = self.features(tokens_BT, documents_BT)
        table, bias = self._output_layer()
        return token_cross_entropies(
            features_BTE, table, bias, targets_BT, self.compute, self.config.loss_chunk
        )

    def features(
        self, tokens_BT: jax.Array, documents_BT: jax.Array | None = None, key: jax.Array | None = None
    ) -> tuple[jax.Array, Readings]:
        """The input of the output layer, and the thermometers of each layer and token."""

        def attend_within(documents: Any, _: None, q: jax.Array, k: jax.Array, v: jax.Array, key: Any) -> Any:
            return attend(q, k, v, documents, self.config, self.compute, key)

        attention = Partial(attend_within, documents_BT)

        embedding_key, blocks_key = _split_key(key, 2)
        stream_BTH = self.embed(tokens_BT, embedding_key)
        stream_BTH, largest_logits, readings = self.run_blocks(stream_BTH, attention, key=blocks_key)
        return self.read_out(stream_BTH), readings | {ATTENTION_LOGIT: jnp.asarray(largest_logits)}

    @jax.named_scope("embedding")
    def embed(self, tokens_BT: jax.Array, key: jax.Array | None = None) -> jax.Array:
        config, compute = self.config, self.compute
        embedded_BTE = dropout(lookup(compute, self.embedding.get_value(), tokens_BT), config.dropout, key)
        if not self.architecture.has_yalm_ends:
            return embedded_BTE
        embedded_BTE = self.embedding_norm(embedded_BTE, compute, jnp.float32)
        return jnp.pad(embedded_BTE, ((0, 0), (0, 0), (0, config.hidden - config.embed)))

    def run_blocks(
        self, stream_BTH: jax.Array, attention: Partial, cache: Any = None, key: jax.Array | None = None
    ) -> tuple[jax.Array, Any, Readings]:
        """The loop over the layers, for training and decoding alike.

        `attention` takes a layer's cache, and then the arguments of an `Attention`. The loop gives the final
        stream, and each layer's auxiliary output and thermometers. Only unrolled layers take a cache. It is a
        list, as their outputs are, while those of a scan are stacked.
        """
        config = self.config
        compute = dataclasses.replace(
            self.compute, scanned=config.scan, rematerialized=config.remat != "none"
        )
        # In YaLM each block takes the norm that is stored with the one before, and block 0 takes none.
        lags = self.architecture.has_yalm_ends
        norms, lag = (self.stream_norms, 1) if lags else (self.attention_norms, 0)

        def run_layer(
            skips_norm: bool | None, tape: Tape, stream: jax.Array, weights: Any, inputs: Any, index: Any
        ) -> tuple[jax.Array, Any]:
            (block, norm), (attention, cache, key) = weights, inputs
            stream = compute.constrain(stream, STREAM_AXES)
            normed = _first_input(stream, compute) if skips_norm else norm(stream, compute)
            if skips_norm is None:  # in a scan, the index is traced
                normed = jnp.where(index == 0, _first_input(stream, compute), normed)
            layer_key = None if key is None else jax.random.fold_in(key, index)
            return block(
                stream, _for_matmul(normed, compute), Partial(attention, cache), compute, layer_key, tape
            )

        if config.scan:
            norms = jax.tree.map(functools.partial(jnp.roll, shift=1, axis=0), norms) if lags else norms
            layer, inputs = functools.partial(run_layer, None if lags else False), (attention, None, key)
            stream_BTH, outputs = scan_layers(
                layer, config.remat, compute.layout, stream_BTH, (self.blocks, norms), inputs
            )
            return stream_BTH, outputs[0], outputs[1]

        if config.remat != "none":
            run_layer = jax.checkpoint(run_layer, policy=REMAT_POLICIES[config.remat], static_argnums=(0, 1))
        run_layer = jax.jit(run_layer, static_argnums=(0, 1))  # so that it is not traced again for each layer
        auxes, readings = [], []
        for index in range(config.layers):
            weights = _layer_of(self.blocks, index), _layer_of(norms, index - lag)
            inputs = attention, _layer_of(cache, index), key
            stream_BTH, (aux, reading) = run_layer(index < lag, NO_TAPE, stream_BTH, weights, inputs, index)
            auxes.append(aux)
            readings.append(reading)
        return stream_BTH, auxes, jax.tree.map(lambda *rows: jnp.stack(rows), *readings)

    @jax.named_scope("head")
    def read_out(self, stream_BTH: jax.Array) -> jax.Array:
        """The head, up to the input of the output layer."""
        compute = self.compute
        if not self.architecture.has_yalm_ends:
            return _for_matmul(self.final_norm(stream_BTH, compute), compute)
        normed_BTH = _layer_of(self.stream_norms, -1)(stream_BTH, compute)
        projected_BTE = compute.constrain(self.head(normed_BTH, compute), STREAM_AXES)
        return _for_matmul(self.head_norm(gelu(projected_BTE), compute), compute)

    def centred(self, table: Any) -> Any:
        """An untied fp32 output embedding less its mean row, if the loss is to round it to a narrower type.

        That changes no probability. But the mean drifts: Pythia's logits are near 1,050, where bf16's step
        is 8. A z-loss needs the true logits, and holds them near 0 itself.
        """
        if self.architecture.tied_head or self.config.z_loss or self.compute.precision == "fp32":
            return table
        return table - jax.lax.stop_gradient(table.mean(0))

    def _output_layer(self) -> tuple[Matrix, jax.Array]:
        """The output embedding, and the logits' bias, which only YaLM learns."""
        shape, table = (
            self.architecture,
            self.embedding if self.output_embedding is None else self.output_embedding,
        )
        return table.get_value(), self.vocab_bias[...] if shape.has_yalm_ends else jnp.zeros(shape.vocab_size)


def build_model(config: ModelConfig, compute: ComputeContext = ComputeContext()) -> YaLM:  # noqa: B008
    """The model that `config` describes. It is abstract until `bind` gives it weights."""
    return YaLM(config, compute)


def _first_input(stream: jax.Array, compute: ComputeContext) -> jax.Array:
    """Block 0 has no norm of its own: the embedding's serves."""
    return stream.astype(compute.dtype)


def _for_matmul(normed: jax.Array, compute: ComputeContext) -> jax.Array:
    """Under sequence parallelism, gathers the positions once they have the matmuls' type."""
    return compute.constrain(compute.constrain(normed, STREAM_AXES), MATMUL_AXES)


def _layer_of(stacks: Any, index: int) -> Any:
    """One layer of a tree of stacks. A stack is an array, or in an unrolled working copy a list."""
    return jax.tree.map(lambda stack: stack[index], stacks, is_leaf=lambda node: isinstance(node, list))


def _split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))
