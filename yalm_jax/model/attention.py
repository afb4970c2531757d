"""Self-attention. Shapes in names: B rows, T positions, H hidden, N heads, C channels of a head."""

import dataclasses

import jax
from jax.typing import DTypeLike

from yalm_jax.model.architecture import INIT_STD, Architecture
from yalm_jax.model.layers import FusedLinear, Linear, Norm, Part
from yalm_jax.registry import Registry

ATTENTIONS = Registry[type[Part]]("self-attention")
"""What `model.self_attention` chooses from."""


class HeadsNorm(Norm):
    """The norm of queries or keys [B, T, N, C]: of each head with a shared gain, or of all heads as one."""

    def __init__(self, arch: Architecture, heads: int) -> None:
        self.is_by_head = arch.qk_norm_span == "head"
        super().__init__(
            arch, *((arch.head_size, None) if self.is_by_head else (heads * arch.head_size, "heads"))
        )

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        rows = x if self.is_by_head else x.reshape(*x.shape[:2], -1)
        return super().__call__(rows, dtype).reshape(x.shape)


@ATTENTIONS.register("rotary")
class Attention(Part):
    """Causal attention with rotary positions. A head of keys and values may serve several of queries."""

    def __init__(self, arch: Architecture) -> None:
        self.head_size, queries = arch.head_size, arch.heads * arch.head_size
        self.qkv = FusedLinear(
            (arch.hidden, arch.kv_heads * sum(arch.qkv_parts)),
            ("hidden", "heads"),
            INIT_STD,
            arch.attention_bias,
            scope="qkv",
            parts=arch.qkv_parts,
        )
        rms = dataclasses.replace(arch, norm="rms")
        self.q_norm = HeadsNorm(rms, arch.heads) if arch.qk_norm else None
        self.k_norm = HeadsNorm(rms, arch.kv_heads) if arch.qk_norm else None
        self.out = Linear(
            (queries, arch.hidden),
            ("heads", "hidden"),
            arch.residual_std,
            arch.attention_out_bias,
            scope="attention_out",
        )

    def __call__(self, x_BTH: jax.Array) -> jax.Array:
        return self.out(self.ctx.attend(*self.project(x_BTH)))

    def project(self, x_BTH: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, the keys and the values, each [B, T, N, C]."""
        q, k, v = (part.reshape(*x_BTH.shape[:2], -1, self.head_size) for part in self.qkv.in_parts(x_BTH))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return q, k, v
