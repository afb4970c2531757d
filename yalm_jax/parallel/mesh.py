"""The one mesh that every run uses, laid over the physical topology."""

import collections
import contextlib
import dataclasses
import logging
import math
import os
import re
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from yalm_jax.cores import usable_cores
from yalm_jax.errors import require
from yalm_jax.parallel.hardware import Target, chip_name

MeshAxis = Literal["data", "fsdp", "tensor", "context", "expert"]
MESH_AXES: tuple[MeshAxis, ...] = ("data", "fsdp", "expert", "context", "tensor")
"""From the slowest links to the fastest."""
AXIS_TYPES = (AxisType.Auto,) * len(MESH_AXES)
REMAINING = -1
HOST_SHARE = 0.5
THREADS_PER_CPU_DEVICE = 3
"""A collective blocks its thread, and a device may be in one of a loop's and one outside it at once. With
XLA's one thread for each device, none may be left for the device that all the others wait for."""

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. One axis may be -1, which takes the devices that remain."""

    data: int = 1
    """Splits the batch, with weights replicated."""
    fsdp: int | Literal["node"] = REMAINING
    """Splits the batch, and the weights, gradients and optimizer state (ZeRO-3). `node` takes what `tensor`,
    `context` and `expert` leave of a node or slice."""
    tensor: int = 1
    """Splits the heads, the feed-forward's channels and the vocabulary."""
    context: int = 1
    """Splits the sequence, and the weights as `fsdp` does. Inside attention, it splits heads instead."""
    expert: int = 1
    """Splits the experts, whose tokens come to them, and the batch and the other weights as `fsdp` does."""

    def __post_init__(self) -> None:
        sizes = dataclasses.asdict(self)
        for axis, size in sizes.items():
            require(
                size in (REMAINING, "node") or size >= 1, f"mesh.{axis} must be positive or -1, not {size}."
            )
        open_axes = [f"mesh.{axis}" for axis, size in sizes.items() if size == REMAINING]
        require(len(open_axes) <= 1, f"{' and '.join(open_axes)} are -1. Give a size to all but one.")

    def shape(self, devices: int, island_size: int) -> tuple[int, ...]:
        """The size of each of MESH_AXES, on devices of which `island_size` share a node or slice."""
        sizes = {axis: getattr(self, axis) for axis in MESH_AXES}
        if self.fsdp == "node":
            sizes["fsdp"] = max(1, island_size // abs(self.tensor * self.context * self.expert))
        fixed = math.prod(size for size in sizes.values() if size != REMAINING)
        asked = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size > 1)
        require(
            devices % fixed == 0,
            f"The mesh ({asked}) does not divide the {devices} available device(s). "
            f"Choose sizes whose product is {devices}.",
        )
        return tuple(devices // fixed if size == REMAINING else size for size in sizes.values())


def split_cpu(devices: int | None) -> None:
    """Splits the CPU into that many devices, unless the user has chosen a number or JAX has started.

    Either way it gives the devices enough threads.
    """
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    if devices and not flag and jax.config.values["jax_num_cpu_devices"] <= 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)
    count = max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 0)
    if count > 1 and THREADS_PER_CPU_DEVICE * count > usable_cores():
        os.environ.setdefault("PJRT_NPROC", str(THREADS_PER_CPU_DEVICE * count))


def build_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Arranges the devices, by default the job's, so that the inner axes stay inside a node or slice."""
    devices = sorted(devices or jax.devices(), key=lambda d: (_island(d), d.process_index, d.id))
    islands = collections.Counter(map(_island, devices))
    shape = config.shape(len(devices), min(islands.values()))
    used = math.prod(shape)
    if used < len(devices):
        require(
            devices[0].process_index == devices[-1].process_index,
            f"The mesh uses {used} of the job's {len(devices)} devices. Set mesh.data or mesh.fsdp to -1.",
        )
        log.warning("The mesh uses %d of %d devices; mesh.fsdp=-1 would use them all.", used, len(devices))
    if devices[0].platform != "tpu" or used < len(devices):
        grid = np.reshape(devices[:used], shape)
    elif len(islands) == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        between = across_islands(shape, len(islands))
        inside = [size // ways for size, ways in zip(shape, between, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(inside, between, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=AXIS_TYPES)


def target_of(mesh: Mesh) -> Target | None:
    """The planner's description of a mesh's devices, or None if it does not know their kind."""
    islands, name = len(set(map(_island, mesh.devices.flat))), chip_name(mesh.devices.flat[0].device_kind)
    return Target(name, islands, mesh.size // islands) if name else None


def across_islands(shape: Sequence[int], islands: int) -> list[int]:
    """How many nodes or slices each axis spans. The outer axes take them first."""
    between = []
    for size in shape:
        between.append(math.gcd(size, islands))
        islands //= between[-1]
    return between


def _island(device: jax.Device) -> int:
    """The index of a device's node or slice. On CPUs, each process stands for a node."""
    if device.platform != "cpu" and (index := getattr(device, "slice_index", None)) is not None:
        return index
    return 0 if device.platform == "tpu" else device.process_index


def device_memory(mesh: jax.sharding.Mesh, host_share: float = HOST_SHARE) -> int:
    """The bytes that one device may use. CPU devices divide `host_share` of the host's memory."""
    if stats := mesh.local_devices[0].memory_stats():
        return stats["bytes_limit"]
    return int(
        host_share * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / len(mesh.local_devices)
    )
