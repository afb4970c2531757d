"""The transformer. Shapes in names: B rows, T positions, H hidden, E embedding, V vocabulary."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from yalm_jax.model import experts  # noqa: F401 (it registers a mixture's feed-forward)
from yalm_jax.model.architecture import INIT_STD, Architecture
from yalm_jax.model.attention import ATTENTIONS
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import (
    Linear,
    NoPreNorm,
    Norm,
    Params,
    ParamSpec,
    Part,
    PostNorm,
    PreNorm,
    attach,
    build_part,
    parameter,
    parameters,
    set_name,
)
from yalm_jax.model.loss import training_loss
from yalm_jax.model.mlp import MLPS
from yalm_jax.model.ops.context import Rows, ends_context, split_key
from yalm_jax.model.ops.cross_entropy import fetch_output_layer, output_logits, token_cross_entropies
from yalm_jax.model.ops.precision import EMBEDDING_AXES, ComputeContext, Matrix, dropout, gelu, lookup
from yalm_jax.model.ops.stack import Stack
from yalm_jax.model.thermometers import Readings


class Block(Part):
    """One layer. `branch` applies any dropout, and lets the last matmul of a part do the addition."""

    def __init__(self, arch: Architecture) -> None:
        self.parallel_residual = arch.parallel_residual
        before, after = arch.norm_place != "after", arch.norm_place != "before"
        self.norm1 = PreNorm(arch, arch.shares_first_norm) if before else NoPreNorm()
        self.attention = build_part(ATTENTIONS, "self_attention", arch)
        self.attention_post_norm = PostNorm(arch, arch.hidden, "hidden") if after else None
        self.norm2 = PreNorm(arch) if before else NoPreNorm()
        self.mlp = build_part(MLPS, "mlp", arch)
        self.ffn_post_norm = PostNorm(arch, arch.hidden, "hidden") if after else None

    def __call__(self, x: jax.Array) -> jax.Array:
        attended = x + self.ctx.branch(self.attention(self.norm1(x)), self.attention_post_norm)
        source = x if self.parallel_residual else attended
        return attended + self.ctx.branch(self.mlp(self.norm2(source)), self.ffn_post_norm)


class Transformer(nnx.Module):
    """The language model, as a Flax NNX module. `yalm_jax.init_model` and a loaded model give one.

    Args:
      config: what it computes, and how.
      compute: its layout and precision.
      rngs: the source of the dropout that a call applies after `train()`.
    """

    def __init__(self, config: ModelConfig, compute: ComputeContext, rngs: nnx.Rngs | None = None) -> None:
        self.config, self.compute = config, compute
        self.architecture = arch = config.architecture
        self.rngs, self.deterministic = rngs if config.dropout else None, True

        table = (arch.vocab_size, arch.embed), EMBEDDING_AXES
        self.embedding = parameter(*table, "embedding", INIT_STD)
        self.output_embedding = None if arch.tied_head else parameter(*table, "embedding", INIT_STD)
        if arch.ends.embedding_norm:
            self.embedding_norm = Norm(arch, arch.embed, "embed")
        self.stack = Stack(Block, config, compute)
        self.stack.add_parameters(self)  # every block's, stacked by layer, and the final norm's
        if arch.ends.head_layer:
            self.head = Linear((arch.hidden, arch.embed), ("hidden", "embed"), INIT_STD, has_bias=True)
            self.head_norm = Norm(arch, arch.embed, "embed")
        if arch.ends.vocab_bias:
            self.vocab_bias = parameter((arch.vocab_size,), ("vocab",), "vector")
        for path, param in parameters(self).items():
            set_name(param, path)
        attach(self, ends_context(config, compute))

    def __call__(self, tokens_BT: jax.Array, segments_BT: jax.Array | None = None) -> jax.Array:
        """Maps token ids [B, T] to fp32 logits [B, T, V]. Dropout acts only between `train()` and `eval()`.

        Args:
          tokens_BT: the ids.
          segments_BT: a number for each token. If given, a token attends only to those with its own.
        """
        key = None if self.deterministic or self.rngs is None else self.rngs.dropout()
        return self.logits(self.features(tokens_BT, segments_BT, key)[0])

    def features(
        self,
        tokens_BT: jax.Array,
        segments_BT: jax.Array | None = None,
        key: jax.Array | None = None,
        mask_BT: jax.Array | None = None,
    ) -> tuple[jax.Array, Readings]:
        """The input of the output layer, and what each layer reports of each token."""
        embedding_key, blocks_key = split_key(key, 2)
        x_BTH = self.embed(tokens_BT, embedding_key)
        x_BTH, by_token, _ = self.stack.run(self, x_BTH, Rows(segments_BT, mask_BT, key=blocks_key))
        return self.read_out(x_BTH), by_token

    @jax.named_scope("embedding")
    def embed(self, tokens_BT: jax.Array, key: jax.Array | None = None) -> jax.Array:
        arch = self.architecture
        x_BTE = lookup(self.compute.of(self.embedding), self.embedding.get_value(), tokens_BT)
        if arch.ends.scaled_embedding:
            x_BTE *= math.sqrt(arch.embed)
        x_BTE = dropout(x_BTE, self.config.dropout, key)
        if arch.ends.embedding_norm:
            x_BTE = self.embedding_norm(x_BTE, jnp.float32)
        return jnp.pad(x_BTE, ((0, 0), (0, 0), (0, arch.hidden - arch.embed)))

    @jax.named_scope("head")
    def read_out(self, x_BTH: jax.Array) -> jax.Array:
        """The head, up to the input of the output layer."""
        x = self.stack.final_norm(self)(x_BTH)
        if self.architecture.ends.head_layer:
            x = self.head_norm(gelu(self.head(x)))
        return self.compute.for_matmul(x)

    def logits(self, features_BTE: jax.Array) -> jax.Array:
        table, bias = fetch_output_layer(*self.output_layer(), self.output_compute)
        return output_logits(features_BTE, table, bias, self.output_compute)

    @property
    def output_compute(self) -> ComputeContext:
        """The logits are split as the output embedding's rows are."""
        return self.compute.of(self.embedding if self.output_embedding is None else self.output_embedding)

    def output_layer(self) -> tuple[Matrix, jax.Array]:
        """The output embedding, and the logits' bias."""
        arch = self.architecture
        table = self.embedding if self.output_embedding is None else self.output_embedding
        return table.get_value(), self.vocab_bias[...] if arch.ends.vocab_bias else jnp.zeros(arch.vocab_size)

    def loss(
        self,
        tokens_BT: jax.Array,
        targets_BT: jax.Array,
        weights_BT: jax.Array,
        segments_BT: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Readings]:
        """The weighted sum of the tokens' training losses, and the readings of those that have weight.

        It includes any z-loss and the blocks' auxiliary losses. Dropout acts only when a key is given.
        """
        key = key if self.config.dropout else None
        features_BTE, by_token = self.features(tokens_BT, segments_BT, key, weights_BT > 0)
        compute, output_layer = self.output_compute, self.output_layer()
        return training_loss(
            self.config, compute, features_BTE, *output_layer, targets_BT, weights_BT, by_token
        )

    def losses_from(self, features_BTE: jax.Array, targets_BT: jax.Array) -> jax.Array:
        """Each token's plain cross-entropy, from the output of `features`. It has no cheap gradient."""
        return token_cross_entropies(
            features_BTE, *self.output_layer(), targets_BT, self.output_compute, self.config.loss_chunk
        )

    def bind(self, params: Params) -> "Transformer":
        """A copy of the model that has these weights."""
        graph, state = nnx.split(self)
        state = jax.tree.map(lambda leaf: leaf, state)  # new variables, so that this model keeps its own
        nnx.replace_by_pure_dict(state, params)
        return nnx.merge(graph, state)

    def specs(self) -> Params:
        """A `ParamSpec` in the place of each weight."""
        # Parts declare their matrices for the default, so that users' own follow `init_std` too.
        scale = self.config.init_std / INIT_STD

        def spec_of(_path: object, param: Any) -> ParamSpec:
            spec = param.spec
            return dataclasses.replace(spec, std=spec.std * scale) if spec.kind == "matrix" else spec

        return nnx.to_pure_dict(nnx.map_state(spec_of, nnx.state(self, nnx.Param)))

    def count_parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in jax.tree.leaves(self.specs()))


def build_model(config: ModelConfig, compute: ComputeContext = ComputeContext()) -> Transformer:  # noqa: B008
    """The model that `config` describes. It is abstract until `bind` gives it weights."""
    return Transformer(config, compute)
