"""Rotary positions and causal attention. Tensors are [batch, length, heads, channels]."""

import functools
import logging
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.errors import UserError
from yalm_jax.model.config import Kernel, ModelConfig
from yalm_jax.model.layers import dropout
from yalm_jax.model.precision import Compute, attention_scores, matmul

ROTARY_BASE = 10_000.0
FUSED_KERNELS: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "splash"}
SPLASH_TILE = 128
SPLASH_BLOCK = 512

log = logging.getLogger(__name__)


def rotate(x: jax.Array) -> jax.Array:
    """Turns channel i with channel i + d/2 by an angle that grows with the position."""
    length, half = x.shape[1], x.shape[-1] // 2
    angles = np.arange(length)[:, None, None] * ROTARY_BASE ** (-np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)


def xla_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, rate: float = 0.0, key: jax.Array | None = None
) -> jax.Array:
    scores = attention_scores(q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
    return matmul("bhqk,bkhc->bqhc", dropout(weights, rate, key).astype(v.dtype), v)


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def splash_attention(q: jax.Array, k: jax.Array, v: jax.Array, interpret: bool = False) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    _, length, heads, channels = q.shape
    block = math.gcd(length, SPLASH_BLOCK)
    blocks = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=interpret)
    scaled = (q.astype(jnp.float32) * channels**-0.5).astype(q.dtype)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (scaled, k, v))).swapaxes(1, 2)


_FUSED: dict[str, Callable[..., jax.Array]] = {"cudnn": cudnn_attention, "splash": splash_attention}


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, config: ModelConfig, compute: Compute, key: jax.Array | None
) -> jax.Array:
    """Causal attention by the kernel that `choose_kernel` settled on."""
    mesh, spec = compute.layout.mesh, compute.layout.attention_spec()
    if config.attention in _FUSED:
        return jax.shard_map(
            _FUSED[config.attention], mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )(q, k, v)
    pin = functools.partial(jax.lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, spec))
    return pin(xla_attention(pin(q), pin(k), pin(v), config.dropout, key))


def choose_kernel(config: ModelConfig, compute: Compute, platform: str, length: int) -> Kernel:
    """The platform's fused kernel if it can run this model at this length, and otherwise XLA's."""
    wanted = FUSED_KERNELS.get(platform, "xla") if config.attention == "auto" else config.attention
    obstacle = (
        None if wanted == "xla" else next(iter(_obstacles(wanted, config, compute, platform, length)), None)
    )
    if obstacle is None:
        return wanted
    if config.attention != "auto":
        raise UserError(f"model.attention={wanted} cannot run: {obstacle}. Use model.attention=auto.")
    log.warning("Attention at length %d falls back from %s to the slower xla: %s.", length, wanted, obstacle)
    return "xla"


def _obstacles(
    kernel: str, config: ModelConfig, compute: Compute, platform: str, length: int
) -> Iterable[str]:
    if FUSED_KERNELS.get(platform) != kernel:
        yield f"the devices are of type {platform}"
    if compute.precision != "bf16":
        yield "it needs precision=bf16"
    if config.dropout:
        yield "the fused kernels have no dropout"
    if kernel == "splash" and length % SPLASH_TILE:
        yield f"the length must be a multiple of {SPLASH_TILE}"
    if kernel == "cudnn":
        if float(getattr(compute.layout.mesh.devices.flat[0], "compute_capability", 8)) < 8:
            yield "cuDNN needs an Ampere GPU or newer"
        q = jax.ShapeDtypeStruct((1, length, 1, config.head_size), compute.dtype)
        try:  # JAX knows the installed cuDNN's limits, and checks them while tracing
            jax.eval_shape(jax.grad(lambda x: cudnn_attention(x, x, x).sum()), q)
        except (RuntimeError, ValueError) as error:
            yield str(error).rstrip(".")
