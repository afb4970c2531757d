"""Self-attention. Shapes in names: B rows, T positions, H hidden, N heads, C channels of a head."""

import dataclasses

import jax

from yalm_jax.model.architecture import INIT_STD, Architecture
from yalm_jax.model.layers import FusedLinear, Linear, Norm, Part
from yalm_jax.registry import Registry

ATTENTIONS = Registry[type[Part]]("self-attention")
"""What `model.self_attention` chooses from."""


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
        self.q_norm = Norm(rms, arch.head_size) if arch.qk_norm else None
        self.k_norm = Norm(rms, arch.head_size) if arch.qk_norm else None
        self.out = Linear(
            (queries, arch.hidden),
            ("heads", "hidden"),
            arch.residual_std,
            arch.attention_bias,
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
