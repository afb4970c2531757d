"""The feed-forward. Shapes in names: B rows, T positions, H hidden, F its inner width."""

import jax

from yalm_jax.model.architecture import INIT_STD, Architecture
from yalm_jax.model.layers import Activation, Linear, Part
from yalm_jax.model.ops.precision import gelu, silu
from yalm_jax.registry import Registry

MLPS = Registry[type[Part]]("feed-forward")
"""What `model.mlp` chooses from."""


def geglu(hidden: jax.Array, gate: jax.Array) -> jax.Array:
    return gelu(hidden) * gate


def swiglu(hidden: jax.Array, gate: jax.Array) -> jax.Array:
    return silu(hidden) * gate


ACTIVATIONS = {"gelu": gelu, "geglu": geglu, "swiglu": swiglu}


@MLPS.register("dense")
class MLP(Part):
    """Two linear maps around an activation, and a third if that has a gate."""

    takes_padding = True

    def __init__(self, arch: Architecture) -> None:
        widening = (arch.hidden, arch.ffn), ("hidden", "ffn"), INIT_STD, arch.ffn_bias
        self.hidden = Linear(*widening, scope="ffn")
        self.gate = Linear(*widening, scope="ffn") if arch.is_gated else None
        self.activation = Activation(ACTIVATIONS[arch.activation])
        self.out = Linear(
            (arch.ffn, arch.hidden), ("ffn", "hidden"), arch.residual_std, arch.ffn_bias, scope="ffn"
        )

    def __call__(self, x_BTH: jax.Array) -> jax.Array:
        if self.gate is None:
            inner_BTF = self.activation(self.hidden(x_BTH))
        else:
            inner_BTF = self.activation(self.hidden(x_BTH), self.gate(x_BTH))
        return self.out(inner_BTF)
