"""The one mesh that every run uses."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
from jax.sharding import AxisType, Mesh

from yalm_jax.errors import require

MeshAxis = Literal["data", "fsdp", "tensor", "context"]
MESH_AXES: tuple[MeshAxis, ...] = get_args(MeshAxis)
REMAINING = -1

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. One axis may be -1, which takes the devices that remain."""

    data: int = 1
    fsdp: int = REMAINING
    tensor: int = 1
    context: int = 1

    def __post_init__(self) -> None:
        sizes = dataclasses.asdict(self)
        for axis, size in sizes.items():
            require(size >= 1 or size == REMAINING, f"mesh.{axis} must be positive or -1, not {size}.")
        open_axes = [f"mesh.{axis}" for axis, size in sizes.items() if size == REMAINING]
        require(len(open_axes) <= 1, f"{' and '.join(open_axes)} are -1. Give a size to all but one.")


def build_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    sizes = dataclasses.asdict(config)
    fixed = math.prod(size for size in sizes.values() if size != REMAINING)
    asked = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if size > 1)
    require(
        len(devices) % fixed == 0,
        f"The mesh ({asked}) does not divide the {len(devices)} available device(s). "
        f"Choose sizes whose product is {len(devices)}.",
    )
    shape = tuple(len(devices) // fixed if size == REMAINING else size for size in sizes.values())
    used = math.prod(shape)
    if used < len(devices):
        log.warning("The mesh uses %d of %d devices; mesh.fsdp=-1 would use them all.", used, len(devices))
    return jax.make_mesh(shape, MESH_AXES, (AxisType.Auto,) * len(MESH_AXES), devices=devices[:used])
