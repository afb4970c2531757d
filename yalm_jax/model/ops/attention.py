"""Causal attention by the fastest kernel. Tensors are [batch, length, heads, channels].

Keys and values may have fewer heads than the queries. Each then serves a group of neighbouring query heads.
A `window` counts the tokens that each one sees, with itself.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from yalm_jax.errors import UserError
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import AttentionKernel, ModelConfig
from yalm_jax.model.ops.plain_attention import causal_scores, repeat_heads, within_reach, xla_attention
from yalm_jax.model.ops.precision import ComputeContext
from yalm_jax.model.ops.rotary import rotate

FUSED_KERNELS: dict[str, AttentionKernel] = {"gpu": "cudnn", "tpu": "splash"}
SPLASH_TILE = 128
SPLASH_BLOCK = 512
CUDNN_HEAD_SIZES = range(8, 257, 8)
MAX_AMPERE_HEAD_SIZE = 128
"""Before Hopper, cuDNN takes no larger heads. Gemma's have 256 channels."""
LOGIT_SAMPLE_SHARE, MIN_LOGIT_SAMPLE = 16, 8
"""Fused kernels hide their logits, so those among the first sixteenth of each row are computed again."""

log = logging.getLogger(__name__)


def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array | None = None, window: int | None = None
) -> jax.Array:
    """cuDNN cannot take both a mask and a window, so among documents the window is part of the mask."""
    kernel = functools.partial(jax.nn.dot_product_attention, q, k, v, is_causal=True, implementation="cudnn")
    if documents is None:
        return kernel(local_window_size=None if window is None else (window - 1, 0))
    mask, positions = documents[:, None, :, None] == documents[:, None, None, :], jnp.arange(q.shape[1])
    return kernel(mask=mask if window is None else mask & within_reach(positions[:, None], positions, window))


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None = None,
    window: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    _, length, heads, channels = q.shape
    block = math.gcd(length, SPLASH_BLOCK)
    blocks = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    shape = length, length
    seen = splash.CausalMask(shape) if window is None else splash.LocalMask(shape, (window - 1, 0), offset=0)
    mask = splash.MultiHeadMask([seen] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=interpret)
    scaled = (q.astype(jnp.float32) * channels**-0.5).astype(q.dtype)
    segments = None if documents is None else splash.SegmentIds(documents, documents)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (scaled, k, v)), segments).swapaxes(1, 2)


_FUSED: dict[str, Callable[..., jax.Array]] = {"cudnn": cudnn_attention, "splash": splash_attention}


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    arch: Architecture,
    rotary: bool,
    documents: jax.Array | None,
    config: ModelConfig,
    compute: ComputeContext,
    key: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Causal attention by `config.attention`, and a sample [batch, heads] of its largest logits.

    `arch` is the layer's own. If `rotary`, the queries and keys are first rotated.
    """
    window = window_within(arch, q.shape[1])
    mesh, spec = compute.layout.mesh, compute.layout.attention_spec()

    def constrain(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec)) if compute.has_mesh else x

    with jax.named_scope("rotary"):
        k, v = (repeat_heads(x, compute.layout.attention_ways() if compute.has_mesh else 1) for x in (k, v))
        q, k = (rotate(arch, constrain(x)) if rotary else constrain(x) for x in (q, k))
        # Without the barrier, the thermometer rotates its own copy, and so does a transposition on a CPU.
        q, k = jax.lax.optimization_barrier([q, k])
        v = constrain(v)
    with jax.named_scope("thermometers"):
        sample = min(q.shape[1], max(MIN_LOGIT_SAMPLE, q.shape[1] // LOGIT_SAMPLE_SHARE))
        prefixes = (repeat_heads(jax.lax.stop_gradient(x[:, :sample]), q.shape[2]) for x in (q, k))
        first_q, first_k = (x.swapaxes(1, 2) for x in prefixes)
        largest = causal_scores(first_q, first_k, documents, window, slice(0, sample)).max((2, 3))
    with jax.named_scope("attention"):
        if config.attention not in _FUSED or key is not None:
            return constrain(xla_attention(q, k, v, documents, window, config.dropout, key)), largest
        fused: Callable[..., jax.Array] = functools.partial(_FUSED[config.attention], window=window)
        if compute.has_mesh:
            fused = jax.shard_map(
                fused,
                mesh=mesh,
                in_specs=(spec, spec, spec, jax.P(spec[0])),
                out_specs=spec,
                axis_names=set(mesh.auto_axes),
                check_vma=False,
            )
        return fused(q, k, v, documents), largest


def window_within(arch: Architecture, length: int) -> int | None:
    """A layer's window, or None if that hides no token in a row of `length`."""
    return arch.window if arch.window and arch.window < length else None


def choose_kernel(
    config: ModelConfig, compute: ComputeContext, platform: str, length: int
) -> AttentionKernel:
    """The platform's fused kernel if it can run this model at this length, and otherwise XLA's."""
    if (wanted := _wanted(config, platform)) == "xla":
        return wanted
    obstacle = next(_obstacles(wanted, config, compute.precision, platform, length), None)
    if wanted == "cudnn":
        obstacle = obstacle or _cudnn_obstacle(config, compute, length)
    if obstacle is None:
        return wanted
    if config.attention != "auto":
        raise UserError(f"model.attention={wanted} cannot run: {obstacle}. Use model.attention=auto.")
    log.warning("Attention at length %d falls back from %s to the slower xla: %s.", length, wanted, obstacle)
    return "xla"


def expected_kernel(config: ModelConfig, precision: str, platform: str, length: int) -> AttentionKernel:
    """What `choose_kernel` will give, as far as that is known without the devices."""
    wanted = _wanted(config, platform)
    return "xla" if any(_obstacles(wanted, config, precision, platform, length)) else wanted


def _wanted(config: ModelConfig, platform: str) -> AttentionKernel:
    return FUSED_KERNELS.get(platform, "xla") if config.attention == "auto" else config.attention


def _obstacles(kernel: str, config: ModelConfig, precision: str, platform: str, length: int) -> Iterator[str]:
    if FUSED_KERNELS.get(platform) != kernel:
        yield f"the devices are of type {platform}"
    if precision != "bf16" and (kernel, precision) != ("cudnn", "fp16"):
        yield "it needs precision=bf16"
    if config.dropout:
        yield "the fused kernels have no dropout"
    if kernel == "splash" and length % SPLASH_TILE:
        yield f"the length must be a multiple of {SPLASH_TILE}"
    if kernel == "cudnn" and config.architecture.head_size not in CUDNN_HEAD_SIZES:
        yield f"the head size must be a multiple of 8, and at most {CUDNN_HEAD_SIZES[-1]}"


def _cudnn_obstacle(config: ModelConfig, compute: ComputeContext, length: int) -> str | None:
    if float(getattr(compute.layout.mesh.devices.flat[0], "compute_capability", 8)) < 8:
        return "cuDNN needs an Ampere GPU or newer"
    q = jax.ShapeDtypeStruct((1, length, 1, config.architecture.head_size), compute.dtype)
    try:  # JAX knows the installed cuDNN's limits, and checks them while tracing
        jax.eval_shape(jax.grad(lambda x: cudnn_attention(x, x, x).sum()), q)
    except (RuntimeError, ValueError) as error:
        return str(error).rstrip(".")
    return None
