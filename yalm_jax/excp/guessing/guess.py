"""The roles that a state's structure shows, and those that only samples of its values can settle."""

import dataclasses
import json
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import samples, trees
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES, Roles, StateRoles, WeightPaths
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.trees import Path, PyTree
from yalm_jax.excp.guessing.structure import Mirrors, Moment, Tree, find_structure, pair

MIN_COSINE = 0.3
"""Between the weights and a copy. An average that lags far behind has more, and a gradient next to none."""
NEIGHBOURS = 8
"""Among many trees that mirror one another, each is compared with so many on either side of it."""

IsFrozen = Callable[[Iterable[Path]], bool]
"""Whether these arrays are as they were last saved."""


class Guess:
    """A guess in two stages, so that the values can be looked at off the thread that trains.

    Take a snapshot with the `certain` roles, and then `settle` that. The guess holds on to no array.

    Args:
      state: any pytree.
      named: what the user has said of it, if anything.
      item: the name under which it is saved.
    """

    def __init__(self, state: PyTree, named: Roles | None = None, item: str = "") -> None:
        self._structure = find_structure(trees.flatten(state), named, item)
        self._has_second = any(moment.order == "second" for moment in self._structure.moments)
        self.is_named = self._structure.is_named
        """Whether the user has named moments, which `settle` then refuses if their values do not fit."""

    @property
    def certain(self) -> StateRoles:
        """The weights and first moments that need no look at the values, and what will be compared."""
        structure = self._structure
        typed = [moment for moment in structure.moments if moment.order == "first" and moment.is_typed]
        paired = pair(sorted(structure.weights), [moment for moment in typed if moment.hosts])

        alike: list[list[Path]] = []
        for moment in structure.moments:
            alike += [[path, host[name]] for host in moment.hosts[:1] for name, path in moment.leaves.items()]
        one_for_each_list = {id(moment.hosts): moment for moment in structure.moments}
        for moment in one_for_each_list.values():
            alike += [[host[name] for host in moment.hosts] for name in moment.leaves if moment.hosts]
        for mirrors in structure.mirrors:
            found = [*mirrors.outside.values(), *mirrors.inside.values()]
            alike += [[tree[name] for tree in found] for name in found[0]]
        # Which weight a moment belongs to may yet change, with the weights that the values reveal.
        weights = [WeightPaths(paths.weight) for paths in paired.weights]
        return StateRoles(weights, dict.fromkeys(paired.unused_first_moments(), "first"), alike)

    def settle(self, snapshot: Snapshot, is_frozen: IsFrozen = lambda _: False) -> Snapshot:
        """The snapshot with all its roles. All processes call it."""
        weights = set(self._structure.weights)
        for mirrors in self._structure.mirrors:
            for tree in _weights_among(snapshot, mirrors, weights, is_frozen):
                weights.update(tree.values())
        moments = [moment for moment in self._structure.moments if self._fits_its_name(snapshot, moment)]
        roles = pair([path for path in snapshot.leaves if path in weights], moments)
        return dataclasses.replace(snapshot, roles=roles)

    def _fits_its_name(self, snapshot: Snapshot, moment: Moment) -> bool:
        """Whether a tree's values can be those of its kind of moment."""
        if moment.order == "first" and moment.is_typed:
            return True
        negative, _, energy = samples.signs(snapshot, moment.leaves.values())
        if moment.order == "second":
            if negative.any() and self.is_named:
                raise CheckpointError(
                    f"{trees.path_name(moment.root)} has negative entries, so it is no second moment. "
                    "Check the roles."
                )
            return not negative.any()
        may_be_squares = energy.any() and not negative.any()
        if may_be_squares and not self._has_second:
            return False
        if self.is_named or not moment.hosts:
            return True
        likeliest = moment.preferred[0][0]
        pairs = [(path, likeliest[name]) for name, path in moment.leaves.items()]
        return samples.closeness(snapshot, pairs) <= 1 - MIN_COSINE  # or else it is a copy of the weights


def optax_roles(state: PyTree) -> StateRoles:
    """The roles in a state whose weights are under `params`, and whose optimizer is any of Optax's kind.

    It reads no values, so the state may be abstract. A first moment counts only if a class of Optax's holds
    it, or if a second moment lies beside it.
    """
    flat = trees.flatten(state)
    structure = find_structure(flat, Roles(["params"]))
    with_second = {moment.root[:-1] for moment in structure.moments if moment.order == "second"}
    moments = [moment for moment in structure.moments if moment.is_typed or moment.root[:-1] in with_second]
    return pair([path for path in flat.leaves if path in structure.weights], moments)


def suggest_roles(snapshot: Snapshot, unknown: Path) -> str:
    """Advises a program on the `Roles` of an array and those like it. All processes call it."""
    named = _likely_roles(snapshot, unknown)
    arguments = (f"{role}={json.dumps(paths, ensure_ascii=False)}" for role, paths in named.items())
    return f"give the chain roles=excp.Roles({', '.join(arguments)})"


def suggest_flags(snapshot: Snapshot, unknown: Path) -> str:
    """The same advice for `yalm ckpt compress`. There is none if a flag would need several paths."""
    named = _likely_roles(snapshot, unknown)
    if any(len(paths) > 1 for paths in named.values()):
        return ""
    flags = (f"--{role.replace('_', '-')}={path}" for role, (path,) in named.items())
    return f"give {shlex.join(flags)}"


def _likely_roles(snapshot: Snapshot, unknown: Path) -> dict[str, list[str]]:
    """The arguments of the `Roles` that an array and those like it appear to have."""
    weights, shape = snapshot.roles.weight_paths(), snapshot.array(unknown).shape
    # Its twins have its shape, and the paths that end most like its own.
    shared = {
        path: _common_end(path, unknown)
        for path, array in snapshot.arrays().items()
        if path != unknown and array.shape == shape and array.dtype.name in LOSSY_DTYPES and array.is_copied
    }
    depth = max(shared.values(), default=0)
    twins = [unknown, *(path for path in shared if shared[path] == depth > 0)]

    found = samples.signs(snapshot, twins)
    is_signed = dict(zip(twins, found.negative > 0, strict=True))
    energy = dict(zip(twins, found.energy, strict=True))
    main = max(twins, key=lambda path: (path in weights, is_signed[path], energy[path]))
    named: dict[str, list[str]] = {"weights": [], "first_moment": [], "second_moment": []}
    for path in twins:
        if path == main or (is_signed[path] and samples.cosine(snapshot, [(path, main)]) > MIN_COSINE):
            role = "weights"
        else:
            role = "first_moment" if is_signed[path] else "second_moment"
        named[role].append("/".join(path[:-depth] if depth else path[:1]))
    named["weights"] += sorted({path[0] for path in weights if path} - {path[0] for path in twins if path})
    return {role: paths for role, paths in named.items() if paths}


def _weights_among(snapshot: Snapshot, mirrors: Mirrors, known: set[Path], is_frozen: IsFrozen) -> list[Tree]:
    """Each optimizer trains one of the trees. Those are weights, and so are the trees near them."""
    by_root = mirrors.outside | mirrors.inside
    neighbours = _neighbours(list(by_root))

    def is_near_any(root: Path, others: Collection[Path]) -> bool:
        for other in neighbours[root]:
            if other in others:
                pairs = [(path, by_root[other][name]) for name, path in by_root[root].items()]
                if samples.cosine(snapshot, pairs) > MIN_COSINE:
                    return True
        return False

    trained = {root for root, tree in by_root.items() if known.issuperset(tree.values())}
    signed = [
        root
        for root, tree in by_root.items()
        if root not in trained and samples.signs(snapshot, tree.values()).negative.any()
    ]
    distinct = set(trained)
    for root in signed:
        if root in mirrors.outside and not is_near_any(root, distinct):
            distinct.add(root)
    unexplained = [root for root in signed if root in distinct]
    missing = mirrors.optimizers - len(trained)
    if len(unexplained) > missing > 0:
        unexplained = [root for root in unexplained if not is_frozen(by_root[root].values())]
    if len(unexplained) <= missing:
        trained.update(unexplained)
    copies = [root for root in signed if root not in trained and is_near_any(root, trained)]
    return [by_root[root] for root in [*trained, *copies]]


def _neighbours(roots: list[Path]) -> dict[Path, list[Path]]:
    """The roots that each may be a copy of. Comparing all with all would be too slow for a tree a layer.

    A layer and its copy share their rarest key, such as the layer's number, so the roots are sorted by that.
    """
    counts = Counter(key for root in roots for key in root)
    ordered = sorted(roots, key=lambda root: sorted((counts[key], key) for key in root))
    return {
        root: ordered[max(0, n - NEIGHBOURS) : n] + ordered[n + 1 : n + 1 + NEIGHBOURS]
        for n, root in enumerate(ordered)
    }


def _common_end(first: Path, second: Path) -> int:
    """How many keys two paths end in alike, not counting their first."""
    length = 0
    while length + 1 < min(len(first), len(second)) and first[-1 - length] == second[-1 - length]:
        length += 1
    return length
