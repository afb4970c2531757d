"""A state on the host, which is all that a save needs of it."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.host import HostArray
from yalm_jax.excp.arrays.mixtures import names_experts
from yalm_jax.excp.arrays.roles import NO_ROLES, StateRoles
from yalm_jax.excp.arrays.transfer import copy_to_host
from yalm_jax.excp.arrays.trees import Leaf, Path, PyTree, Value

SAMPLE = 1 << 12
"""Entries of each tile."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A state's tree, and this process's share of its arrays. It does not refer to the state itself."""

    skeleton: trees.Skeleton
    leaves: Mapping[Path, HostArray | Value]
    roles: StateRoles
    _samples: dict[Path, np.ndarray] = dataclasses.field(default_factory=dict)

    def arrays(self) -> dict[Path, HostArray]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, HostArray)}

    def array(self, path: Path) -> HostArray:
        leaf = self.leaves[path]
        assert isinstance(leaf, HostArray), path
        return leaf

    def sample(self, path: Path) -> np.ndarray:
        """Some entries of each of this process's tiles of an array, which is read only once for them."""
        if path not in self._samples:
            tiles = map(self.array(path).read, self.array(path).tiles)
            # An odd stride meets every column of the usual widths.
            parts = [tile.flat[:: tile.size // SAMPLE | 1].astype(np.float32) for tile in tiles]
            self._samples[path] = np.concatenate([np.zeros(0, np.float32), *parts])
        return self._samples[path]

    def forget_samples(self) -> None:
        self._samples.clear()

    def reading(self, readers: Mapping[Path, host.Reader]) -> "Snapshot":
        """A snapshot in which these arrays get their values elsewhere."""
        arrays = self.arrays()
        changed = {path: dataclasses.replace(arrays[path], read=read) for path, read in readers.items()}
        return dataclasses.replace(self, leaves={**self.leaves, **changed}, _samples={})

    def without(self, paths: Collection[Path]) -> "Snapshot":
        """A snapshot that does not hold on to these arrays' values."""
        return self.reading(dict.fromkeys(paths, host.not_copied))


def take_snapshot(
    state: PyTree,
    roles: StateRoles = NO_ROLES,
    unneeded: Callable[[Snapshot], Collection[Path]] = lambda _: (),
) -> Snapshot:
    """Copies a state to the host, except the values of the `unneeded` arrays. All processes call it."""
    flat = trees.flatten(state)
    for path, leaf in flat.leaves.items():
        _require_storable(path, leaf)
    groups = _merged([*roles.alike, *(paths.arrays() for paths in roles.weights)])
    grouped = {path for group in groups for path in group}
    groups += [[path] for path in flat.leaves if path not in grouped]

    leaves, data = dict(flat.leaves), {}
    experts = {paths.weight for paths in roles.weights if paths.has_experts}
    for turn, group in enumerate(groups):
        sharding = host.finest_sharding([flat.leaves[path] for path in group]) if len(group) > 1 else None
        for path in filter(lambda path: trees.is_array(flat.leaves[path]), group):
            leaves[path], data[path] = host.view(flat.leaves[path], sharding, turn)
        if any(path in experts or names_experts(path) for path in group):
            leaves |= {p: leaves[p].by_expert(turn) for p in group if isinstance(leaves[p], HostArray)}
    snapshot = Snapshot(flat.skeleton, leaves, roles)
    left_out = set(unneeded(snapshot))
    return snapshot.reading(copy_to_host({path: leaves[path] for path in data if path not in left_out}, data))


def _merged(sets: Iterable[Sequence[Path]]) -> list[list[Path]]:
    """Joins the sets that overlap, and leaves out those of one array."""
    group_of: dict[Path, list[Path]] = {}
    for paths in filter(lambda paths: len(paths) > 1, sets):
        for path in paths:
            smaller, larger = sorted((group_of.setdefault(one, [one]) for one in (paths[0], path)), key=len)
            if smaller is not larger:
                larger += smaller
                group_of |= dict.fromkeys(smaller, larger)
    return [sorted(group) for group in {id(group): group for group in group_of.values()}.values()]


def _require_storable(path: Path, leaf: Leaf) -> None:
    if trees.is_key(leaf) or (trees.is_array(leaf) and trees.NUMERIC_TYPE.fullmatch(leaf.dtype.name)):
        return
    if trees.is_array(leaf) or not isinstance(leaf, Value | HostArray):
        problem = (
            f"{leaf.dtype.name} is not a numeric type"
            if trees.is_array(leaf)
            else f"it is a {type(leaf).__name__}"
        )
        raise CheckpointError(
            f"Cannot store {trees.path_name(path)}: {problem}. "
            "Leaves must be numeric arrays, random keys, numbers, strings or bytes."
        )
