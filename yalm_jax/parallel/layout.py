"""The table from logical axes to mesh axes, and the shardings that follow from it."""

import dataclasses
import math

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from yalm_jax.errors import require
from yalm_jax.parallel.mesh import MeshAxis

Axes = tuple[str | None, ...]
"""The logical name of each dimension of a tensor; None is never split."""


@dataclasses.dataclass(frozen=True)
class ShardingRules:
    """The mesh axes that split each logical axis. The defaults are ZeRO-3 with Megatron's tensor split."""

    batch: tuple[MeshAxis, ...] = ("data", "fsdp")
    sequence: tuple[MeshAxis, ...] = ("context",)
    hidden: tuple[MeshAxis, ...] = ("fsdp", "context")
    heads: tuple[MeshAxis, ...] = ("tensor",)
    ffn: tuple[MeshAxis, ...] = ("tensor",)
    vocab: tuple[MeshAxis, ...] = ("tensor", "fsdp", "context")
    embed: tuple[MeshAxis, ...] = ()
    layers: tuple[MeshAxis, ...] = ()

    def __post_init__(self) -> None:
        for name, mesh_axes in dataclasses.asdict(self).items():
            require(len(set(mesh_axes)) == len(mesh_axes), f"sharding.{name} names a mesh axis twice.")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh together with its rules."""

    mesh: Mesh
    rules: ShardingRules = ShardingRules()

    def sharding(self, axes: Axes) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*self._split(axes)))

    def constrain(self, x: jax.Array, axes: Axes) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(axes))

    def gathered(self, axes: Axes) -> NamedSharding:
        """A weight in use: whole along every mesh axis that also splits the tokens."""
        return NamedSharding(
            self.mesh, PartitionSpec(*self._split(axes, self.rules.batch + self.rules.sequence))
        )

    def gather(self, weight: jax.Array, axes: Axes) -> jax.Array:
        # Pinning the stored layout first keeps a preceding cast ahead of the collective.
        return jax.lax.with_sharding_constraint(self.constrain(weight, axes), self.gathered(axes))

    def attention_spec(self) -> PartitionSpec:
        """For [batch, length, heads, channels]: whole sequences, traded for a finer split of the heads."""
        batch, heads, sequence = self._split(("batch", "heads", "sequence"))
        return PartitionSpec(batch, None, heads + sequence, None)

    def ways(self, axis: str) -> int:
        """The number of parts into which a logical axis is split."""
        return self._count(getattr(self.rules, axis))

    def require_divisible(self, what: str, shape: tuple[int, ...], axes: Axes) -> None:
        for size, axis, mesh_axes in zip(shape, axes, self._split(axes), strict=True):
            self._require_size(f"{what} ({axis} size {size})", size, mesh_axes)

    def require_divisible_heads(self, heads: int) -> None:
        _, head_axes, sequence_axes = self._split(("batch", "heads", "sequence"))
        self._require_size(f"model.heads={heads}", heads, head_axes + sequence_axes)

    def _require_size(self, what: str, size: int, mesh_axes: tuple[str, ...]) -> None:
        sizes = {axis: self.mesh.shape[axis] for axis in mesh_axes}
        split = " x ".join(f"mesh.{axis}={ways}" for axis, ways in sizes.items() if ways > 1)
        require(
            size % self._count(mesh_axes) == 0,
            f"{what} does not divide over {split}. "
            f"Make it a multiple of {self._count(mesh_axes)}, or change the mesh.",
        )

    def _count(self, mesh_axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    def _split(self, axes: Axes, taken: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
        """A mesh axis splits only the first dimension that asks for it."""
        split = []
        for axis in axes:
            free = tuple(name for name in (getattr(self.rules, axis) if axis else ()) if name not in taken)
            split.append(free)
            taken += free
        return split
