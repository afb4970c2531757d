"""A state on the host, which is all that a save needs of it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.host import HostArray
from yalm_jax.excp.arrays.roles import ParameterPaths, Roles, Structure
from yalm_jax.excp.arrays.structure import find_structure
from yalm_jax.excp.arrays.transfer import copy_to_host
from yalm_jax.excp.arrays.trees import Leaf, Path, PyTree, Value


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A state's tree, and this process's share of its arrays. It does not refer to the state itself."""

    skeleton: trees.Skeleton
    leaves: Mapping[Path, HostArray | Value]
    structure: Structure
    parameters: Sequence[ParameterPaths] = ()
    """This and the rest are known once `Evidence` has settled them."""
    loose: Mapping[Path, str] = dataclasses.field(default_factory=dict)
    """The order of each moment that belongs to no parameter."""
    delicate: Collection[Path] = ()
    """The weights that must stay exact."""

    def arrays(self) -> dict[Path, HostArray]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, HostArray)}

    def reading(self, readers: Mapping[Path, host.Reader]) -> "Snapshot":
        """A snapshot in which these arrays get their values elsewhere."""
        arrays = self.arrays()
        changed = {path: dataclasses.replace(arrays[path], read=read) for path, read in readers.items()}
        return dataclasses.replace(self, leaves={**self.leaves, **changed})

    def without(self, paths: Collection[Path]) -> "Snapshot":
        """A snapshot that does not hold on to these arrays' values."""
        return self.reading(dict.fromkeys(paths, host.not_copied))


def take_snapshot(
    state: PyTree,
    roles: Roles | None = None,
    unneeded: Callable[[Snapshot], Collection[Path]] = lambda _: (),
    item: str = "",
) -> Snapshot:
    """Copies a state to the host, except the values of the `unneeded` arrays. All processes call it."""
    flat = trees.flatten(state)
    for path, leaf in flat.leaves.items():
        _require_storable(path, leaf)
    structure = find_structure(flat, roles, item)
    groups = structure.groups()
    grouped = {path for group in groups for path in group}
    groups += [[path] for path in flat.leaves if path not in grouped]

    arrays, data = {}, {}
    for turn, group in enumerate(groups):
        sharding = host.finest_sharding([flat.leaves[path] for path in group]) if len(group) > 1 else None
        for path in filter(lambda path: trees.is_array(flat.leaves[path]), group):
            arrays[path], data[path] = host.view(flat.leaves[path], sharding, turn)
    snapshot = Snapshot(flat.skeleton, flat.leaves | arrays, structure)
    left_out = set(unneeded(snapshot))
    return snapshot.reading(
        copy_to_host({path: arrays[path] for path in arrays if path not in left_out}, data)
    )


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
