"""Causal attention, and the rotary embedding (RoPE). Tensors are [batch, length, heads, channels].

Keys and values may have fewer heads than the queries. Each then serves a group of neighbouring query heads.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.errors import UserError
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import AttentionKernel, ModelConfig
from yalm_jax.model.ops.plain_attention import causal_scores, repeat_heads, xla_attention
from yalm_jax.model.ops.precision import ComputeContext

FUSED_KERNELS: dict[str, AttentionKernel] = {"gpu": "cudnn", "tpu": "splash"}
SPLASH_TILE = 128
SPLASH_BLOCK = 512
CUDNN_HEAD_SIZES = range(8, 257, 8)
LOGIT_WINDOW_SHARE, MIN_LOGIT_WINDOW = 16, 8
"""Fused kernels hide their logits, so those among the first sixteenth of each row are computed again."""

log = logging.getLogger(__name__)


def frequencies(arch: Architecture) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next.

    Llama 3's scaling slows the pairs that made few turns within the original length, and spares the quick.
    """
    half = arch.rotary_size // 2
    plain = arch.rotary_base ** (-np.arange(half) / half)
    turns = plain * arch.rotary_original_length / (2 * np.pi)
    return plain * np.interp(
        turns, (arch.rotary_low_turns, arch.rotary_high_turns), (1 / arch.rotary_scale, 1)
    )


@functools.partial(jax.jit, static_argnums=(0, 3))  # or the program would hold the tables once for each layer
def rotate(
    arch: Architecture, x: jax.Array, positions: jax.Array | None = None, length: int | None = None
) -> jax.Array:
    """Rotates the first d channels of [batch, length, heads, channels], pairing channel i with i + d/2.

    Positions count from 0, unless each token is given its own, below `length`.
    """
    angles = np.arange(length or x.shape[1])[:, None, None, None] * frequencies(arch)
    tables = np.cos(angles).astype(np.float32), (np.sin(angles) * [[-1], [1]]).astype(np.float32)
    cos, signed_sin = (table if positions is None else jnp.asarray(table)[positions] for table in tables)
    turning, still = x[..., : arch.rotary_size], x[..., arch.rotary_size :]
    halves = turning.reshape(*x.shape[:-1], 2, -1).astype(jnp.float32)
    turned = (halves * cos + jnp.flip(halves, -2) * signed_sin).astype(x.dtype).reshape(turning.shape)
    return jnp.concatenate([turned, still], -1) if still.size else turned


def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array | None = None
) -> jax.Array:
    mask = None if documents is None else documents[:, None, :, None] == documents[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array | None = None, interpret: bool = False
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    _, length, heads, channels = q.shape
    block = math.gcd(length, SPLASH_BLOCK)
    blocks = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=interpret)
    scaled = (q.astype(jnp.float32) * channels**-0.5).astype(q.dtype)
    segments = None if documents is None else splash.SegmentIds(documents, documents)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (scaled, k, v)), segments).swapaxes(1, 2)


_FUSED: dict[str, Callable[..., jax.Array]] = {"cudnn": cudnn_attention, "splash": splash_attention}


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rotary: Architecture | None,
    documents: jax.Array | None,
    config: ModelConfig,
    compute: ComputeContext,
    key: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Causal attention by `config.attention`, and a sample [batch, heads] of its largest logits.

    Queries and keys are first rotated, if `rotary` says how.
    """
    mesh, spec = compute.layout.mesh, compute.layout.attention_spec()

    def constrain(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec)) if compute.has_mesh else x

    with jax.named_scope("rotary"):
        k, v = (repeat_heads(x, compute.layout.attention_ways() if compute.has_mesh else 1) for x in (k, v))
        q, k = (rotate(rotary, constrain(x)) if rotary else constrain(x) for x in (q, k))
        # Without the barrier, the thermometer rotates its own copy, and so does a transposition on a CPU.
        q, k = jax.lax.optimization_barrier([q, k])
        v = constrain(v)
    with jax.named_scope("thermometers"):
        window = min(q.shape[1], max(MIN_LOGIT_WINDOW, q.shape[1] // LOGIT_WINDOW_SHARE))
        prefixes = (repeat_heads(jax.lax.stop_gradient(x[:, :window]), q.shape[2]) for x in (q, k))
        first_q, first_k = (x.swapaxes(1, 2) for x in prefixes)
        largest = causal_scores(first_q, first_k, documents, slice(0, window)).max((2, 3))
    with jax.named_scope("attention"):
        if config.attention not in _FUSED or key is not None:
            return constrain(xla_attention(q, k, v, documents, config.dropout, key)), largest
        fused = _FUSED[config.attention]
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
