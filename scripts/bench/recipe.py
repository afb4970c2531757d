"""Switches parts of the recipe off, for the benchmarks that ask what each is worth.

They are patches and not config keys, because nobody should train without them.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
import jax.numpy as jnp

from yalm_jax.model import layers, transformer
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops import cross_entropy as loss
from yalm_jax.model.ops import plain_attention


def _normalise(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + ModelConfig.norm_epsilon)


def _without_fp32() -> list:
    """The norms, the residual stream and both softmaxes take the matmuls' type."""
    scores, logits = plain_attention.causal_scores, loss.output_logits
    fetch = loss.fetch_output_layer

    def narrow_output_layer(table, bias, compute):
        return tuple(weight.astype(compute.dtype) for weight in fetch(table, bias, compute))

    def norm(self, x, dtype=None):
        x, scale, bias = (one.astype(self.ctx.compute.dtype) for one in (x, self.scale[...], self.bias[...]))
        return _normalise(x) * scale + bias

    return [
        mock.patch.object(layers.Norm, "__call__", norm),
        mock.patch.object(
            plain_attention, "causal_scores", lambda q, *rest: scores(q, *rest).astype(q.dtype)
        ),
        mock.patch.object(loss, "output_logits", lambda x, *rest: logits(x, *rest).astype(x.dtype)),
        mock.patch.object(loss, "fetch_output_layer", narrow_output_layer),
    ]


def _without_embedding_norm() -> list:
    """The raw embedding enters the stream, and block 0 normalises its input as the others do."""
    norm = layers.Norm.__call__

    def all_but_the_embedding(self, x, dtype=None):
        return x if dtype else norm(self, x)

    def normalised_first(self, x, dtype=None, pre_norm=layers.PreNorm.__call__):
        if self.skips_first_layer:
            x = jnp.where(self.ctx.is_first, _normalise(x), x)
        return pre_norm(self, x, dtype)

    return [
        mock.patch.object(layers.Norm, "__call__", all_but_the_embedding),
        mock.patch.object(layers.PreNorm, "__call__", normalised_first),
    ]


def _without_pre_norm() -> list:
    """Post-LayerNorm: what a norm gives is also the stream that the next branch adds to."""

    def block(self, x):
        x = self.norm1(x).astype(x.dtype)
        x = self.norm2(x + self.ctx.branch(self.attention(x)), x.dtype)
        return x + self.ctx.branch(self.mlp(x))

    return [mock.patch.object(transformer.Block, "__call__", block)]


PARTS = {"fp32": _without_fp32, "embedding-norm": _without_embedding_norm, "pre-norm": _without_pre_norm}


@contextlib.contextmanager
def without(part: str | None) -> Iterator[None]:
    """It acts on the programs that are traced inside it."""
    with contextlib.ExitStack() as stack:
        for patch in PARTS[part]() if part else []:
            stack.enter_context(patch)
        yield
