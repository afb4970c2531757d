"""Describes GPUs and TPUs to XLA, so that it can compile for them on a machine that has none."""

import contextlib
import importlib.util
import os
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from yalm_jax.config.schema import MAX_CPU_DEVICES
from yalm_jax.errors import install_command, require
from yalm_jax.parallel.hardware import GIB, Target


class _Architecture(NamedTuple):
    cores: int
    threads: int
    """That one core holds."""
    fp32_units: int
    shared_kib: int
    l2_mib: int
    clock_ghz: float


# By compute capability. One card stands for all that have it.
_ARCHITECTURES = {
    "8.0": _Architecture(108, 2048, 64, 164, 40, 1.41),
    "8.6": _Architecture(80, 1536, 128, 100, 6, 1.71),
    "8.9": _Architecture(142, 1536, 128, 100, 96, 2.52),
    "9.0": _Architecture(132, 2048, 128, 228, 50, 1.98),
    "10.0": _Architecture(148, 2048, 128, 228, 126, 1.965),
    "10.3": _Architecture(148, 2048, 128, 228, 126, 2.032),
    "12.0": _Architecture(188, 1536, 128, 100, 128, 2.6),
}


def absent_devices(target: Target) -> list[jax.Device]:
    """The target's devices, which can be compiled for but run nothing."""
    return {"cpu": _cpus, "gpu": _gpus, "tpu": _tpus}[target.platform](target)


def simulate(target: Target) -> None:
    """Splits the CPU into the target's devices. That works only before JAX starts."""
    require(target.size <= MAX_CPU_DEVICES, f"At most {MAX_CPU_DEVICES} devices can be simulated.")
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", max(target.size, jax.config.values["jax_num_cpu_devices"]))
        jax.config.update("jax_platforms", "cpu")


def torus_shape(chips: int, dimensions: int) -> list[int]:
    """The sides of a TPU slice: as near a square or a cube as the count's factors allow."""
    shape, factors, factor = [1] * dimensions, [], 2
    while chips > 1:
        if chips % factor:
            factor += 1
        else:
            factors.append(factor)
            chips //= factor
    for factor in reversed(factors):
        shape[shape.index(min(shape))] *= factor
    return shape if max(shape) <= 2 and dimensions == 3 else sorted(shape)


def _cpus(target: Target) -> list[jax.Device]:
    devices = jax.devices("cpu")
    require(
        len(devices) >= target.size,
        f"JAX has already started with {len(devices)} CPU device(s). Plan for {target} in a new process.",
    )
    return devices[: target.size]


def _tpus(target: Target) -> list[jax.Device]:
    require(
        target.name not in ("tpu8t", "tpu8i"),
        f"--compile cannot describe a {target.name} slice to libtpu. Plan without it, and run `yalm check`.",
    )
    require(
        importlib.util.find_spec("libtpu"), f"Compiling for a TPU needs libtpu: {install_command('tpu')}."
    )
    # Without these, libtpu asks the cloud's metadata server where it is.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    chips = target.island_size
    if target.name == "tpu7x":
        require(chips % 2 == 0, "A TPU7x chip is two devices, so give an even number.")
        chips //= 2
    shape = "x".join(map(str, torus_shape(chips, target.chip.torus)))
    options: dict[str, Any] = {"num_slices": target.islands}
    if target.name == "v4":
        options["chip_config_name"] = "megacore"
    if chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    return topologies.get_topology_desc(f"{target.name}:{shape}", "tpu", **options).devices


def _gpus(target: Target) -> list[jax.Device]:
    require(
        any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
        f"Compiling for a GPU needs JAX's CUDA plugin, but no GPU: {install_command('cuda13')}. "
        f"--target cpu:{target.size} needs no plugin.",
    )
    chip, gpu = target.chip, _ARCHITECTURES[target.chip.capability]
    major, minor = chip.capability.split(".")
    description = f"""
        platform_name: "CUDA"  device_description_str: "NVIDIA {chip.kinds.partition("|")[0]}"
        dnn_version_info {{ major: 9  minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major}  minor: {minor} }}
          core_count: {gpu.cores}  fpus_per_core: {gpu.fp32_units}
          clock_rate_ghz: {gpu.clock_ghz}  l2_cache_size: {gpu.l2_mib << 20}
          device_memory_size: {int(chip.memory_gib * GIB)}  memory_bandwidth: {chip.memory_speed * 10**9}
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {gpu.threads}
          shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {(gpu.shared_kib - 1) << 10}
          shared_memory_per_core: {gpu.shared_kib << 10}
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }}"""
    topology = f"{target.islands}x1x{target.island_size}"
    return topologies.get_topology_desc(
        "absent", "cuda", target_config=description, topology=topology
    ).devices
