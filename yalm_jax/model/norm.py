"""LayerNorm and RMSNorm along the last dimension, written so that XLA makes few passes over memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def normalise(
    dtype: DTypeLike, epsilon: float, x: jax.Array, scale: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """LayerNorm, or with no bias RMSNorm, computed in fp32 and cast to `dtype`."""
    return _forward(dtype, epsilon, x, scale, bias)[0]


def _forward(
    dtype: DTypeLike, epsilon: float, x: jax.Array, scale: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, Any]:
    """Normalises in two passes: XLA takes the mean as it writes `x`, and then all else in one kernel.

    It makes that kernel only if nothing else reads the variance, so the backward pass takes its own.
    """
    mean = None if bias is None else x.astype(jnp.float32).mean(-1, keepdims=True)
    x, mean = jax.lax.optimization_barrier((x, mean))
    y = _less(x, mean) * _inverse_deviation(_less(x, mean), epsilon) * scale
    return (y if bias is None else y + bias).astype(dtype), (x, mean, scale)


def _backward(dtype: DTypeLike, epsilon: float, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """Takes the gradients in two passes: the means along each row, and then all else.

    The barriers make each pass read the inputs afresh. XLA would otherwise write out the terms they share.
    """
    (x, mean, scale), dy = jax.lax.optimization_barrier((saved, dy))
    plain = None if mean is None else (dy * scale).mean(-1, keepdims=True)
    weighted = (dy * scale * _less(x, mean)).mean(-1, keepdims=True)
    by_row = mean, _inverse_deviation(_less(x, mean), epsilon), plain, weighted
    x, dy, (mean, inverse, plain, weighted) = jax.lax.optimization_barrier((x, dy, by_row))
    normalised, rows = _less(x, mean) * inverse, tuple(range(x.ndim - 1))
    dx = (_less(dy * scale, plain) - normalised * (weighted * inverse)) * inverse
    d_bias = None if mean is None else dy.sum(rows, dtype=jnp.float32)
    return dx.astype(x.dtype), (dy * normalised).sum(rows), d_bias


def _less(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    return x.astype(jnp.float32) if mean is None else x - mean


def _inverse_deviation(centred: jax.Array, epsilon: float) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)


normalise.defvjp(_forward, _backward)
