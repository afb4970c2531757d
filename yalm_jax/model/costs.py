"""What a token costs one device in a training step. The planner and the memory estimate start from this."""

import functools
import math
from typing import NamedTuple

import numpy as np

from yalm_jax.model.architecture import Architecture, repeated
from yalm_jax.model.attention import ATTENTIONS
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.experts import Experts
from yalm_jax.model.layers import Part, build_part, parameters
from yalm_jax.model.mlp import MLPS
from yalm_jax.model.ops.attention import expected_kernel, window_within
from yalm_jax.model.ops.precision import ComputeContext

# Bytes moved outside the matmuls for each channel, as scripts/bench/compiled_step.py counts them for an H100.
STREAM_TRAFFIC = {"scanned": 96, "unrolled": 60}
HEAD_TRAFFIC = {"scanned": 47, "unrolled": 18}
FFN_TRAFFIC, LOGIT_TRAFFIC, SECOND_NORMS_TRAFFIC = 16, 8, 27
CHOICE_TRAFFIC, VISITOR_TRAFFIC = 16, 20
"""For each channel of a token: in each expert that it chose, and on each device that it is sent to."""


class TokenCosts(NamedTuple):
    """What one token takes of a device's arithmetic, memory and links."""

    flops: float
    """In matmuls, with any recomputation."""
    kept_bytes: int
    """What the forward pass keeps for the backward one."""
    layer_bytes: int
    """What the backward pass needs besides."""
    logit_bytes: int
    """What the loss needs while the token is in its chunk."""
    moved_bytes: float
    """Memory traffic outside the matmuls."""
    exchanged_bytes: dict[str, float]
    """Activations that are gathered or scattered, by the logical axis whose split causes it."""


@functools.lru_cache(64)
def flops_per_token(config: ModelConfig, length: int) -> int:
    """Matmul FLOPs, forward and backward, with no recomputation and only the scores that are not masked."""
    arch = config.architecture
    cycle = [
        sum(part.flops_per_token(length) for part in _parts(layer)) + _score_flops(layer, length)
        for layer in arch.cycle
    ]
    head = 2 * arch.embed * (arch.vocab_size + (arch.hidden if arch.ends.head_layer else 0))
    return round(3 * (sum(repeated(cycle, arch.layers)) + head))


def token_costs(
    config: ModelConfig, compute: ComputeContext, length: int, platform: str, masks_documents: bool
) -> TokenCosts:
    """The costs of a token in a row of `length`. The model must have a mesh, which may be abstract."""
    arch, ways, itemsize = config.architecture, compute.ways, np.dtype(compute.dtype).itemsize
    stream = config.hidden * ways("sequence") // ways("stream")
    attention, mlp = _parts(arch.cycle[0])
    (qkv, queries), (inner, ffn) = _channels(attention, compute), _channels(mlp, compute)
    routed = _routed_costs(mlp, compute)
    keys = arch.kv_heads * arch.head_size // ways("heads")
    extra = max(sum(part.extra_bytes_per_token(length) for part in _parts(layer)) for layer in arch.cycle)
    # Attention repeats key heads until each device has whole ones.
    repeated_keys = math.lcm(arch.kv_heads, compute.layout.attention_ways()) * arch.head_size // ways("heads")
    attended = qkv + 2 * (repeated_keys - keys)
    normed = queries + keys if arch.qk_norm else 0
    (vocab,) = compute.layout.gathered(("vocab",)).shard_shape((arch.vocab_size,))
    kernel = expected_kernel(config, compute.precision, platform, length)
    scores = (6 + itemsize) * length * config.heads // ways("heads") if kernel == "xla" else 0
    masks = len({window_within(layer, length) for layer in arch.cycle})
    mask = masks * itemsize * length * ways("sequence") if kernel == "cudnn" and masks_documents else 0
    flops = flops_per_token(config, length) + (_masked_flops(arch, length) if mask or scores else 0)
    logit_flops = 6 * arch.embed * arch.vocab_size
    flops = (flops - logit_flops) / min(ways("heads"), ways("ffn")) + logit_flops * vocab / arch.vocab_size
    outputs = 0 if arch.norm_place == "before" else 2 * itemsize * stream  # which their norms read

    whole_layer = 8 * stream + itemsize * (2 * config.hidden + attended + normed + queries + inner + ffn)
    whole_layer += outputs + extra + routed.kept_bytes - itemsize * routed.width  # experts keep no activation
    # The bytes that a layer keeps, and the extra forward passes of its matmuls and of the rest.
    kept, matmuls_again, rest_again = {
        "none": (whole_layer, 0, 0),
        "matmuls": (8 * stream + itemsize * (qkv + inner) + outputs + routed.kept_bytes, 0, 1),
        "full": (4 * stream, 1, 1),
    }[config.remat]
    recomputed = 0 if config.remat == "none" else whole_layer
    backward = recomputed + 8 * stream + itemsize * inner + scores + routed.working_bytes
    if not config.is_scanned and platform == "gpu":
        # XLA leaves the weights' gradients for last, and holds those of each branch's two ends until then.
        backward = max(backward, config.layers * 4 * itemsize * config.hidden)
    ends = 4 * stream + itemsize * (config.hidden + (4 * arch.embed if arch.ends.head_layer else 0))

    form = "scanned" if config.is_scanned else "unrolled"
    layer_traffic = (
        STREAM_TRAFFIC[form] * stream + HEAD_TRAFFIC[form] * (attended + normed) / 3 + FFN_TRAFFIC * inner / 2
    )
    layer_traffic += SECOND_NORMS_TRAFFIC * stream if arch.norm_place == "both" else 0
    layer_traffic += routed.moved_bytes / (1 + rest_again / 3)  # which no remat repeats much of
    branches = config.layers * config.hidden * itemsize
    return TokenCosts(
        flops=flops * (1 + matmuls_again / 3),
        kept_bytes=config.layers * kept + ends + mask,
        layer_bytes=backward,
        logit_bytes=2 * itemsize * vocab,
        moved_bytes=config.layers * layer_traffic * (1 + rest_again / 3) + LOGIT_TRAFFIC * vocab,
        # An all-reduce is a scatter and a gather. The feed-forward's result is never recomputed.
        exchanged_bytes={
            "heads": 2 * (2 + matmuls_again) * branches,
            "ffn": 2 * 2 * branches,
            "sequence": 4 * (2 + rest_again) * branches / ways("heads"),
            "experts": config.layers * routed.exchanged_bytes,
        },
    )


class _RoutedCosts(NamedTuple):
    """What a token costs in one layer for being routed, at even loads."""

    width: int = 0
    """A device's share of the inner channels of the token's experts."""
    kept_bytes: int = 0
    working_bytes: int = 0
    moved_bytes: int = 0
    exchanged_bytes: int = 0


def _routed_costs(mlp: Part, compute: ComputeContext) -> _RoutedCosts:
    if not isinstance(mlp, Experts):
        return _RoutedCosts()
    arch, itemsize, devices = mlp.arch, np.dtype(compute.dtype).itemsize, compute.ways("experts")
    width = arch.active_experts * arch.expert_ffn // compute.ways("ffn")
    # For each token of its own, a device has that many rows of experts, and that many tokens of its group.
    rows, visitors = arch.active_experts * arch.hidden, devices * arch.hidden
    # The backward pass has the tokens and their gradients, and either their rows or its own fp32 sums.
    working = 2 * itemsize * visitors + max(itemsize * (3 * rows + width), itemsize * rows + 4 * visitors)
    return _RoutedCosts(
        width=width,
        kept_bytes=4 * (arch.experts + arch.active_experts),
        working_bytes=working,
        moved_bytes=CHOICE_TRAFFIC * rows + VISITOR_TRAFFIC * visitors,
        # Tokens come and results go. Then tokens come with their gradients, and gradients go. The
        # choices and their shares also make five trips.
        exchanged_bytes=5 * devices * (itemsize * arch.hidden + 4 * arch.active_experts),
    )


def _score_flops(layer: Architecture, length: int) -> float:
    """Of attention's two products, forward. A causal row has half of its square, less what a window hides."""
    hidden_side = length - (window_within(layer, length) or length)
    return 2 * (length - hidden_side**2 / length) * layer.heads * layer.head_size


def _masked_flops(arch: Architecture, length: int) -> float:
    """What the windows do not save, forward and backward, where a kernel takes them as a mask."""
    causal = 2 * length * arch.heads * arch.head_size
    return 3 * sum(causal - _score_flops(layer, length) for layer in arch.each_layer)


def _parts(layer: Architecture) -> tuple[Part, Part]:
    return build_part(ATTENTIONS, "self_attention", layer), build_part(MLPS, "mlp", layer)


def _channels(part: Part, compute: ComputeContext) -> tuple[int, int]:
    """A device's share of the channels that a part's matrices make, and of those that join the stream."""
    made, returned = 0, 0
    for spec in (param.spec for param in parameters(part).values() if param.spec.kind == "matrix"):
        count = math.prod(spec.shape[:-2])
        if isinstance(part, Experts) and spec.axes[0] == "experts":
            count = part.arch.active_experts
        if spec.axes[-1] == "hidden":
            returned += count * spec.shape[-2] // compute.ways(spec.axes[-2])
        else:
            made += count * (spec.shape[-1] // compute.ways(spec.axes[-1]))
    return made, returned
