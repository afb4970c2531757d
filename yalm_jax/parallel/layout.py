"""The shardings that follow from a mesh and its rules."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from yalm_jax.errors import require
from yalm_jax.parallel.mesh import MeshAxis
from yalm_jax.parallel.rules import WEIGHT_AXES, Axes, ShardingRules

PADDED_AXIS = "ffn"
"""The logical axis that is padded with zeros to divide over the mesh. There they change no result."""
TILES, MAX_PADDING = (64, 8), 0.02
"""A shard is padded further to the first of these multiples that adds no more than this share."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh with its sharding rules, which together give every tensor's sharding."""

    mesh: Any
    """A `Mesh`, or an `AbstractMesh` in a plan and inside a replica."""
    rules: ShardingRules = ShardingRules()
    tensor: str = ""
    """The parameter whose own rules come before the table."""

    def of(self, tensor: str) -> "Layout":
        """The layout for the parameter with this name."""
        return dataclasses.replace(self, tensor=tensor) if self.rules.tensors else self

    def fitted_to_vocabulary(self, size: int) -> "Layout":
        """With only those mesh axes on the vocabulary that divide it, since a trained model's size is fixed.

        The others split the tables' width instead, if the tables are gathered along them before their use.
        """
        rules, kept = self.rules, self.dividing(size, self.rules.vocab)
        moved = [name for name in rules.vocab if name not in kept and name in rules.batch + rules.sequence]
        embed = tuple(dict.fromkeys([*rules.embed, *moved]))
        return Layout(self.mesh, dataclasses.replace(rules, vocab=kept, embed=embed))

    def dividing(self, size: int, mesh_axes: Iterable[MeshAxis]) -> tuple[MeshAxis, ...]:
        """Those of the mesh axes that together divide a size. Earlier ones come first."""
        kept: tuple[MeshAxis, ...] = ()
        for name in mesh_axes:
            kept += (name,) if size % self.count((*kept, name)) == 0 else ()
        return kept

    def spec(self, axes: Axes) -> PartitionSpec:
        return PartitionSpec(*self._split(axes))

    def sharding(self, axes: Axes) -> NamedSharding:
        """The sharding of an activation, or of a weight's working copy."""
        return NamedSharding(self.mesh, self.spec(axes))

    def stored(self, shape: tuple[int, ...], axes: Axes) -> NamedSharding:
        """The sharding of a master weight or a moment.

        Each mesh axis of the rule `state` also splits the first dimension that it divides.
        """
        split, spare = self._split(axes), self.rules.mesh_axes("state", self.tensor)
        if PADDED_AXIS in axes and shape[index := axes.index(PADDED_AXIS)] % self.count(split[index]):
            spare, split[index] = split[index] + spare, ()
        dimensions = [index for index, axis in enumerate(axes) if axis not in ("layers", PADDED_AXIS)]
        for mesh_axis in spare:
            fitting = (i for i in dimensions if shape[i] % self.count((*split[i], mesh_axis)) == 0)
            if mesh_axis not in itertools.chain(*split) and (home := next(fitting, None)) is not None:
                split[home] += (mesh_axis,)
        return NamedSharding(self.mesh, PartitionSpec(*split))

    def padded(self, shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
        """The shape of a working copy: equal shards, each of whole tiles if that costs little."""

        def widen(size: int) -> int:
            ways = self.ways(PADDED_AXIS)
            *tiled, least = (size + -size % (ways * tile) for tile in (*TILES, 1))
            return next((width for width in tiled if width <= size * (1 + MAX_PADDING)), least)

        return tuple(
            widen(size) if axis == PADDED_AXIS else size for size, axis in zip(shape, axes, strict=True)
        )

    def replica_axes(self) -> tuple[str, ...]:
        """The mesh axes that split the batch and leave the working copy whole."""
        others = self.rules.used_for(*WEIGHT_AXES, "sequence", "stream")
        return tuple(name for name in self.rules.batch if name not in others and self.mesh.shape[name] > 1)

    def unused_axis_warnings(self) -> list[str]:
        """A sentence for each mesh axis whose devices repeat each other's work outside any experts."""
        used = self.rules.used_for(*self.rules.table.keys() - {"experts"})
        return [
            f"mesh.{name}={size} splits nothing but any experts, so its devices repeat all other work. "
            f"Add {name} to sharding.batch, or set mesh.{name}=1."
            if name in self.rules.used_for("experts")
            else f"mesh.{name}={size} splits nothing, so its devices all repeat the same work. "
            f"Set mesh.{name}=1, or name {name} in a rule of `sharding`."
            for name, size in self.mesh.shape.items()
            if size > 1 and name not in used
        ]

    def inside_replica(self) -> "Layout":
        """The layout as seen under a `shard_map` over the replica axes."""
        batch = tuple(name for name in self.rules.batch if name not in self.replica_axes())
        return Layout(jax.sharding.get_abstract_mesh(), dataclasses.replace(self.rules, batch=batch))

    def constrain(self, x: jax.Array, axes: Axes) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(axes))

    def gathered(self, axes: Axes) -> NamedSharding:
        """The sharding of a weight in use: whole along every mesh axis that also splits the tokens.

        Only experts stay split along those.
        """
        return NamedSharding(self.mesh, PartitionSpec(*self._split_in_use(axes)))

    def is_gathered(self, axes: Axes) -> bool:
        """Whether a weight must be all-gathered before it is used."""
        kept = set(itertools.chain(*self._split_in_use(axes)))
        return any(
            name not in kept and self.mesh.shape[name] > 1 for name in itertools.chain(*self._split(axes))
        )

    def gather(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """All-gathers a weight for use."""
        # Pinning the stored layout first keeps a preceding cast ahead of the collective.
        return jax.lax.with_sharding_constraint(self.constrain(weight, axes), self.gathered(axes))

    def attention_spec(self) -> PartitionSpec:
        """The spec of [batch, length, heads, channels]. Axes that split positions split the heads instead."""
        batch, heads, sequence = self._split(("batch", "heads", "sequence"))
        return PartitionSpec(batch, None, heads + sequence, None)

    def attention_ways(self) -> int:
        """The number of parts into which the heads are split during attention."""
        return self.count(tuple(itertools.chain(*self._split(("batch", "heads", "sequence"))[1:])))

    def ways(self, axis: str | None) -> int:
        """The number of parts into which the table splits a logical axis."""
        return self.count(self.rules.mesh_axes(axis))

    def require_divisible(self, what: str, shape: tuple[int, ...], axes: Axes) -> None:
        for size, axis, mesh_axes in zip(self.padded(shape, axes), axes, self._split(axes), strict=True):
            self._require_size(f"{what} ({axis} size {size})", size, mesh_axes)

    def require_divisible_heads(self, heads: int) -> None:
        _, head_axes, sequence_axes = self._split(("batch", "heads", "sequence"))
        self._require_size(f"model.heads={heads}", heads, head_axes + sequence_axes)

    def _require_size(self, what: str, size: int, mesh_axes: tuple[str, ...]) -> None:
        sizes = {axis: self.mesh.shape[axis] for axis in mesh_axes}
        split = " x ".join(f"mesh.{axis}={ways}" for axis, ways in sizes.items() if ways > 1)
        require(
            size % self.count(mesh_axes) == 0,
            f"{what} does not divide over {split}. "
            f"Make it a multiple of {self.count(mesh_axes)}, or change the mesh.",
        )

    def count(self, mesh_axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    def _split_in_use(self, axes: Axes) -> list[tuple[str, ...]]:
        of_experts = self.rules.mesh_axes("experts", self.tensor) if "experts" in axes else ()
        split = self._split(axes, self.rules.batch + self.rules.sequence + of_experts)
        if of_experts:
            split[axes.index("experts")] = of_experts
        return split

    def _split(self, axes: Axes, taken: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
        """The mesh axes of each dimension. A mesh axis splits only the first dimension that asks for it."""
        split = []
        for axis in axes:
            free = tuple(name for name in self.rules.mesh_axes(axis, self.tensor) if name not in taken)
            split.append(free)
            taken += free
        return split
