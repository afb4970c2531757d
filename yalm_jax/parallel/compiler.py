"""XLA's options, and its cache of compiled programs."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Options = dict[str, Any]

OPTIONS: dict[str, Options] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    "gpu": {
        # cuBLAS adds a bias or a gradient's running sum inside the matmul, and needs far less tuning.
        "xla_gpu_enable_triton_gemm": False,
        # Merging two matmuls copies their weights together, and their gradients apart, in every micro-batch.
        "xla_gpu_dot_merger_threshold_mb": 0,
    },
}
SHARDED_OPTIONS: dict[str, Options] = {
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # Merged, a layer's gradients would all wait for the last, with no matmul left to hide them.
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 1 << 16,
    },
    "tpu": {
        "xla_enable_async_all_gather": True,
        "xla_tpu_enable_async_collective_fusion": True,
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
        "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
        "xla_tpu_overlap_compute_collective_tc": True,
        # Gradients that are merged into one all-reduce are no longer reduce-scattered.
        "xla_jf_crs_combiner_threshold_in_bytes": 1 << 20,
    },
}
PROFILING_OPTIONS: dict[str, Options] = {
    # A CUDA graph would show in the trace as one operation.
    "gpu": {"xla_gpu_enable_command_buffer": ""},
}

log = logging.getLogger(__name__)


def compiler_options(mesh: Mesh, profiling: bool = False) -> Options:
    """Ours, less those that the user has set and those that this XLA does not know.

    They go to the compiler, which raises on a stale one. In XLA_FLAGS it would abort the process.
    """
    device = mesh.devices.flat[0]
    tables = [OPTIONS] + [SHARDED_OPTIONS] * (mesh.size > 1) + [PROFILING_OPTIONS] * profiling
    wanted = {name: value for table in tables for name, value in table.get(device.platform, {}).items()}
    words = f"{os.environ.get('XLA_FLAGS', '')} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split()
    users = {word.lstrip("-").partition("=")[0] for word in words}
    ours = [(name, value) for name, value in wanted.items() if not users & {name, f"no{name}"}]
    return dict(ours if _are_known(mesh, *ours) else [option for option in ours if _are_known(mesh, option)])


def use_compilation_cache() -> None:
    """In the user's own folder: compiled programs are code, and a run folder may come from anyone."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "yalm-jax")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            log.warning("Every launch will compile anew (%s). Set JAX_COMPILATION_CACHE_DIR.", error)
        else:
            jax.config.update("jax_compilation_cache_dir", str(folder))


@functools.cache
def _are_known(mesh: Mesh, *options: tuple[str, Any]) -> bool:
    scalar = jax.ShapeDtypeStruct((), "float32", sharding=NamedSharding(mesh, PartitionSpec()))
    try:
        jax.jit(jax.lax.neg).lower(scalar).compile(dict(options))
    except jax.errors.JaxRuntimeError as error:
        log.debug("XLA refuses %s: %s", options, error)
        return False
    return True
