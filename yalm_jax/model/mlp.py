"""The feed-forward. Shapes in names: B rows, T positions, H hidden, F its inner width."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from yalm_jax.model.architecture import INIT_STD, Architecture
from yalm_jax.model.layers import Linear, Part
from yalm_jax.model.ops.precision import gelu, silu
from yalm_jax.registry import Registry

MLPS = Registry[type[Part]]("feed-forward")
"""What `model.mlp` chooses from."""
FFN_AXES = ("batch", "sequence", "ffn")


def geglu(hidden: jax.Array, gate: jax.Array) -> jax.Array:
    return gelu(hidden) * gate


def geglu_tanh(hidden: jax.Array, gate: jax.Array) -> jax.Array:
    return jax.nn.gelu(hidden.astype(jnp.float32), approximate=True).astype(hidden.dtype) * gate


def swiglu(hidden: jax.Array, gate: jax.Array) -> jax.Array:
    return silu(hidden) * gate


ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "gelu": gelu,
    "geglu": geglu,
    "geglu_tanh": geglu_tanh,
    "swiglu": swiglu,
}


class Activation(Part):
    """A feed-forward's pointwise function, whose fp32 terms are not kept for the backward pass."""

    def __init__(self, function: Callable[..., jax.Array]) -> None:
        self.function = function

    @jax.named_scope("ffn")
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        compute = self.ctx.compute
        inner = jax.checkpoint(self.function, prevent_cse=not compute.scanned)(*inputs)
        return self.ctx.tape.value(compute.constrain(inner, FFN_AXES), FFN_AXES)


@MLPS.register("dense")
class MLP(Part):
    """Two linear maps around an activation, and a third if that has a gate."""

    takes_padding = True
    """A working copy's zeros along `ffn` leave its result as it is. Subclasses do not inherit this."""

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
