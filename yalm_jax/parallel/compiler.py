"""XLA's options, and its cache of compiled programs."""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from yalm_jax import storage
from yalm_jax.errors import UserError, install_command
from yalm_jax.storage.paths import require_known

OptionValue = bool | int | str
Options = dict[str, OptionValue]

OPTIONS: dict[str, Options] = {
    # A step's temporaries get fresh pages each time, so on a CPU their size is time too.
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,
        # Without this, the optimizer copies both moments before it updates them.
        "xla_cpu_copy_insertion_use_region_analysis": True,
        # JAX 0.10 drops barriers before it merges equal work, and so keeps what was to be computed again.
        "xla_disable_hlo_passes": "cse_barrier_expander",
    },
    "gpu": {
        # cuBLAS adds a bias or a gradient's running sum inside the matmul, and needs far less tuning.
        "xla_gpu_enable_triton_gemm": False,
        # Merging two matmuls copies their weights together, and their gradients apart, in every micro-batch.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Above 76 to 80% of a card, XLA would recompute activations on its own. A micro-batch that is too
        # large would then pass as fitting, and run slower than a smaller one.
        "xla_disable_hlo_passes": "rematerialization",
    },
}
SHARDED_OPTIONS: dict[str, Options] = {
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # Merged, a layer's gradients would all wait for the last, with no matmul left to hide them.
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 1 << 16,
        # Aborts a process whose host side is stuck in a step, as in a rendezvous, even with no watchdog.
        # It does not see a collective that hangs on the device. Only the watchdog ends that.
        "xla_gpu_execution_terminate_timeout": "30m",
    },
    "tpu": {
        "xla_enable_async_all_gather": True,
        "xla_tpu_overlap_compute_collective_tc": True,
        # libtpu refuses this continuation fusion on v5p and v6e, and names v5e as the one chip for it.
        "xla_tpu_enable_async_collective_fusion": False,
        # Gradients that are merged into one all-reduce are no longer reduce-scattered.
        "xla_jf_crs_combiner_threshold_in_bytes": 1 << 20,
    },
}
V5E_KINDS = "TPU v5 lite", "TPU v5e"
V5E_OPTIONS: Options = {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
}
PROFILING_OPTIONS: dict[str, Options] = {
    # A CUDA graph would show in the trace as one operation.
    "gpu": {"xla_gpu_enable_command_buffer": ""},
}
FRUGAL_OPTIONS: dict[str, Options] = {
    # Or it casts all of a program's weights before the first matmul.
    "cpu": {"xla_cpu_enable_concurrency_optimized_scheduler": False},
}

log = logging.getLogger(__name__)


def compiler_options(mesh: Mesh, profiling: bool = False) -> Options:
    """The options to compile a step with, less those that the user has set and those that XLA refuses.

    They are passed to each compilation, which raises on an unknown one. In XLA_FLAGS it would abort.
    """
    device = mesh.devices.flat[0]
    wanted = dict(OPTIONS.get(device.platform, {}))
    if mesh.size > 1:
        wanted |= SHARDED_OPTIONS.get(device.platform, {})
        wanted |= V5E_OPTIONS if device.device_kind in V5E_KINDS else {}
    if profiling:
        wanted |= PROFILING_OPTIONS.get(device.platform, {})
    flags = f"{os.environ.get('XLA_FLAGS', '')} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split()
    set_by_user = {flag.lstrip("-").partition("=")[0] for flag in flags}
    ours = tuple((name, value) for name, value in wanted.items() if not set_by_user & {name, f"no{name}"})
    return dict(_accepted(mesh, ours))


@functools.cache
def frugal_options() -> Options:
    """The options that keep a program on the default device small, if XLA takes them."""
    device = jax.local_devices()[0]
    wanted = FRUGAL_OPTIONS.get(device.platform, {})
    return {} if _refusal(Mesh([device], ("one",)), wanted) else wanted


def release_compiler_memory() -> None:
    """Returns to the system what compiling has freed. glibc would keep hundreds of megabytes of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def use_compilation_cache() -> None:
    """Turns on JAX's persistent cache. Call it after joining the cluster, and before anything compiles.

    The default folder is the user's own: compiled programs are code, and a run folder may come from anyone.
    """
    address = jax.config.values["jax_compilation_cache_dir"]
    if address and not storage.is_local(address):
        _use_bucket(address)
    elif address is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "yalm-jax")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            log.warning("Every launch will compile anew (%s). Set JAX_COMPILATION_CACHE_DIR.", error)
        else:
            jax.config.update("jax_compilation_cache_dir", str(folder))
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        _disable_unshared_cache()
        # On CPUs only process 0 ever hits the cache. On JAX 0.12.1 its program then deadlocks with the
        # others' fresh ones, and only 0.10 is known not to.
        if jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 11):
            _enable_cache(False)


@contextlib.contextmanager
def cache_if_safe(mesh: Mesh) -> Iterator[None]:
    """Turns the persistent cache off meanwhile, if the mesh has several CPU devices.

    A CPU program that is loaded from it has lost the order between a loop's collectives and those around the
    loop. Sooner or later two devices enter different ones, and wait for each other.
    """
    is_unsafe = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
    if not (is_unsafe and jax.config.values["jax_enable_compilation_cache"]):
        yield
        return
    _enable_cache(False)
    try:
        yield
    finally:
        _enable_cache(True)


def _use_bucket(address: str) -> None:
    """Prepares for a cache in a bucket, or refuses one that JAX cannot reach."""
    # XLA would keep its autotuning there too, but the CUDA plugin can open only local files.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    require_known("JAX_COMPILATION_CACHE_DIR", address)
    try:
        epath.Path(address, "probe").exists()  # by JAX's own route, on which it would only warn
    except Exception as error:  # each client has its own
        extra = install_command("s3" if address.startswith("s3:") else "gcs")
        fix = extra if isinstance(error, ImportError) else "check the address and the credentials"
        raise UserError(
            f"JAX cannot reach JAX_COMPILATION_CACHE_DIR={address} ({error}). Name a folder, or {fix}."
        ) from error


def _disable_unshared_cache() -> None:
    """Turns the cache off unless every process sees a file that process 0 writes into it.

    Only process 0 writes entries. On GPUs the processes share the autotuning of each program, so those that
    missed the cache would wait for ever for one that hit it.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    wanted = bool(folder and jax.config.values["jax_enable_compilation_cache"])
    _enable_cache(False)  # the collectives below compile too
    nonce = multihost_utils.broadcast_one_to_all(np.frombuffer(os.urandom(16), np.uint32))
    token = f"{folder}/shared-{nonce.tobytes().hex()}"
    is_writer, visible = wanted and jax.process_index() == 0, False
    # Any failure, of whichever storage client, must still reach the collectives. It only turns the cache off.
    with contextlib.suppress(Exception):
        if is_writer:
            storage.write(token, b"")
    multihost_utils.sync_global_devices("cache token written")
    with contextlib.suppress(Exception):
        visible = wanted and storage.is_file(token)
    (blind,) = np.nonzero(~multihost_utils.process_allgather(np.array(visible)))
    with contextlib.suppress(Exception):
        if is_writer:
            storage.remove(token)
    _enable_cache(not blind.size)
    if wanted and blind.size:
        log.warning(
            "Every launch will compile anew, because process %d does not share the cache in %s. "
            "Set JAX_COMPILATION_CACHE_DIR to a folder that all hosts share.",
            blind[0],
            folder,
        )


def _enable_cache(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX remembers the setting from its first compilation


@functools.cache
def _accepted(mesh: Mesh, options: tuple[tuple[str, OptionValue], ...]) -> Options:
    """The options that XLA takes together. Of two that clash, the earlier stays."""
    if _refusal(mesh, dict(options)) is None:
        return dict(options)
    kept: Options = {}
    for name, value in options:
        if (reason := _refusal(mesh, kept | {name: value})) is None:
            kept[name] = value
        else:
            log.warning("XLA refuses the option %s, so the step is compiled without it (%s).", name, reason)
    return kept


def _refusal(mesh: Mesh, options: Options) -> str | None:
    scalar = jax.ShapeDtypeStruct((), "float32", sharding=NamedSharding(mesh, PartitionSpec()))
    try:
        jax.jit(jax.lax.neg).lower(scalar).compile(options)  # type: ignore[arg-type]
    except jax.errors.JaxRuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None
