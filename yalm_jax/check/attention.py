"""Checks the attention kernel that the run will use against a plain one in fp32."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax.check.processes import on_each_process
from yalm_jax.errors import require
from yalm_jax.model.ops import attention
from yalm_jax.model.ops.precision import DTYPES
from yalm_jax.train.programs import TrainingPrograms

TOLERANCE = {"fp32": 5e-3, "fp16": 5e-3, "bf16": 2e-2}
"""The largest relative error. It is loose in fp32, which accelerators multiply with fewer bits."""
MAX_ROWS = 2
TENSORS = ("the output", "the gradient of q", "the gradient of k", "the gradient of v")


def check_attention(programs: TrainingPrograms) -> str:
    """Compares outputs and gradients at each length and window, with one device's share of heads."""
    config, found = programs.config, []
    for length, kernel in programs.kernels.items():
        expected = attention.expected_kernel(config.model, config.precision, jax.default_backend(), length)
        require(
            kernel == expected,
            f"At length {length} the {expected} kernel cannot run here, for the reason in the warning above. "
            "Install the extra cuda13 or cuda12 anew, or accept a slower run with model.attention=xla.",
        )
        layers = config.model.architecture.cycle
        for window in dict.fromkeys(attention.window_within(layer, length) for layer in layers):
            worst = max(on_each_process(functools.partial(_largest_error, programs, length, window)))
            found.append(
                f"{kernel} at length {length}{f' in a window of {window}' if window else ''}: {worst:.1e}"
            )
    return f"Largest relative error of the output and the gradients: {', '.join(found)}."


def _largest_error(programs: TrainingPrograms, length: int, window: int | None) -> float:
    config, layout, kernel = programs.config, programs.layout, programs.kernels[length]
    rows = min(programs.sharding_plan.micro_batch, MAX_ROWS)
    arch, ways, random = config.model.architecture, layout.attention_ways(), np.random.default_rng(0)
    heads = [arch.heads // ways] * 2 + [math.lcm(arch.kv_heads, ways) // ways] * 2
    tensors = [
        random.standard_normal((rows, length, count, arch.head_size), np.float32).astype(
            DTYPES[config.precision]
        )
        for count in heads
    ]
    documents = None
    if config.data.mask_documents:
        documents = np.cumsum(random.random((rows, length)) < 3 / length, axis=1, dtype=np.int32)

    results = _output_and_gradients(getattr(attention, f"{kernel}_attention"), documents, window, *tensors)
    with jax.default_matmul_precision("highest"):
        references = _output_and_gradients(
            _plain_attention, documents, window, *(x.astype(np.float32) for x in tensors)
        )
    errors = []
    for name, result, reference in zip(TENSORS, results, references, strict=True):
        errors.append(float(np.linalg.norm(result - reference) / (np.linalg.norm(reference) + 1e-6)))
        fix = "another precision" if kernel == "xla" else "model.attention=xla"
        require(
            errors[-1] <= TOLERANCE[config.precision],
            f"With the {kernel} kernel at length {length}, {name} is off by {errors[-1]:.1e} of its norm. "
            f"Train with {fix}, or install another version of JAX and of its accelerator libraries.",
        )
    return max(errors)


def _output_and_gradients(
    kernel: Callable[..., jax.Array], documents: np.ndarray | None, window: int | None, *tensors: np.ndarray
) -> list[np.ndarray]:
    def run(documents: jax.Array | None, cotangent: jax.Array, *qkv: jax.Array) -> tuple[jax.Array, ...]:
        output, backward = jax.vjp(functools.partial(kernel, documents=documents, window=window), *qkv)
        return output, *backward(cotangent.astype(output.dtype))

    return [np.asarray(result, np.float32) for result in jax.jit(run)(documents, *tensors)]


def _plain_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array | None, window: int | None
) -> jax.Array:
    """Unfused causal attention, one head at a time so that a long row's scores fit."""
    mask = None if documents is None else documents[:, None, :, None] == documents[:, None, None, :]
    sides = None if window is None else (window - 1, 0)

    @jax.checkpoint
    def one_head(qkv: jax.Array) -> jax.Array:
        q, k, v = qkv[:, :, :, None]
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, local_window_size=sides, implementation="xla"
        )[:, :, 0]

    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return jnp.moveaxis(jax.lax.map(one_head, jnp.moveaxis(jnp.stack([q, k, v]), 3, 0)), 0, 2)
