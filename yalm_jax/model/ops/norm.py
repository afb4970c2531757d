"""LayerNorm and RMSNorm along the last dimension, written so that XLA makes few passes over memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

ESTIMATE_SHARE = 32
"""The mean of the first 32nd of a row is within six standard deviations of the whole row's."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def normalise(
    dtype: DTypeLike, epsilon: float, scanned: bool, x: jax.Array, scale: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """LayerNorm, or with no bias RMSNorm, computed in fp32 and cast to `dtype`."""
    return _forward(dtype, epsilon, scanned, x, scale, bias)[0]


def _forward(
    dtype: DTypeLike, epsilon: float, scanned: bool, x: jax.Array, scale: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, Any]:
    """XLA makes one kernel of this if nothing else reads the statistics, so the backward pass takes its own.

    That kernel would copy a scan's slices in and out, so there two kernels move less.
    """
    if scanned:
        mean, variance = jax.lax.optimization_barrier(_row_statistics(x, x, is_centred=bias is not None)[:2])
    else:
        mean = None if bias is None else _mean(x)
        variance = _mean(jnp.square(_less(x, mean)))
    y = _less(x, mean) * jax.lax.rsqrt(variance + epsilon) * scale
    return (y if bias is None else y + bias).astype(dtype), (x, scale, bias)


def _backward(dtype: DTypeLike, epsilon: float, scanned: bool, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """Takes the gradients in two passes: the statistics of each row, and then all else.

    The barrier makes each pass read the inputs afresh. XLA would otherwise write out the terms they share.
    """
    x, scale, bias = saved
    by_row = _row_statistics(x, dy * scale, is_centred=bias is not None)
    dy, (mean, variance, plain, weighted) = jax.lax.optimization_barrier((dy, by_row))
    inverse = jax.lax.rsqrt(variance + epsilon)
    normalised, rows = _less(x, mean) * inverse, tuple(range(x.ndim - 1))
    dx = (_less(dy * scale, plain) - normalised * (weighted * inverse)) * inverse
    d_bias = None if bias is None else dy.sum(rows, dtype=jnp.float32)
    return dx.astype(x.dtype), (dy * normalised).sum(rows), d_bias


def _row_statistics(x: jax.Array, g: jax.Array, is_centred: bool) -> tuple[Any, ...]:
    """The mean and variance of x, the mean of g, and the covariance of the two, in one pass over both."""
    if not is_centred:
        return None, _mean(jnp.square(_less(x, None))), None, _mean(g * x)
    # Moments about a value this near the mean lose at most five bits when they are moved to it.
    estimate = _mean(x[..., : -(-x.shape[-1] // ESTIMATE_SHARE)])
    shifted = x - estimate
    offset, plain = _mean(shifted), _mean(g)
    variance = jnp.maximum(_mean(jnp.square(shifted)) - jnp.square(offset), 0)
    return estimate + offset, variance, plain, _mean(g * shifted) - plain * offset


def _mean(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32).mean(-1, keepdims=True)


def _less(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    return x.astype(jnp.float32) if mean is None else x - mean


normalise.defvjp(_forward, _backward)
