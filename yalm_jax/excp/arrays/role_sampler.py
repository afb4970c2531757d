"""Settles what a state's structure leaves open, from samples of its values. All processes do so together."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.host import HostArray
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES, Mirrors, Moment, Tree, pair
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.parallel import collectives

SAMPLE = 1 << 12
"""Entries of each tile."""
MIN_COSINE = 0.3
"""Between the weights and a copy. An average that lags far behind has more, and a gradient next to none."""


class RoleSampler:
    """Answers questions about a snapshot's values."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._arrays = snapshot, snapshot.arrays()
        self._sample = functools.cache(functools.partial(_sample, self._arrays))

    def settle(self, is_frozen: Callable[[Iterable[Path]], bool]) -> Snapshot:
        """The snapshot with its parameters. `is_frozen` says whether arrays are as they were last saved."""
        structure = self._snapshot.structure
        weights = set(structure.weights)
        for mirrors in structure.mirrors:
            for tree in self._weights_among(mirrors, weights, is_frozen):
                weights.update(tree.values())
        moments = list(filter(self._is_as_named, structure.moments))
        parameters, loose = pair([path for path in self._arrays if path in weights], moments)
        # A weight that no optimizer vouches for may be a variance, which any error could turn negative.
        bare = [paths.weight for paths in parameters if not any(paths[1:])]
        negative, small, _ = self._signs(bare)
        delicate = {path for path, flag in zip(bare, (negative == 0) & (small > 0), strict=True) if flag}
        return dataclasses.replace(self._snapshot, parameters=parameters, loose=loose, delicate=delicate)

    def suggest_roles(self, unknown: Path, weights: Sequence[Path]) -> str:
        """The `Roles` that an array and those like it appear to have, as source code."""
        shape = self._arrays[unknown].shape
        twins = [
            path
            for path, array in self._arrays.items()
            if array.shape == shape and array.dtype.name in LOSSY_DTYPES and array.is_copied
        ]
        shared = {path: _common_end(path, unknown) for path in twins if path != unknown}
        depth = max(shared.values(), default=0)
        twins = [unknown, *(path for path in shared if shared[path] == depth > 0)]
        roots = {path: "/".join(path[: len(path) - depth] if depth else path[:1]) for path in twins}

        negative, _, energy = (dict(zip(twins, sums, strict=True)) for sums in self._signs(twins))
        main = max(twins, key=lambda path: (path in weights, negative[path] > 0, energy[path]))
        copies = [
            path for path in twins if path == main or (negative[path] and self._is_near([path], [main]))
        ]
        others = {path[0] for path in weights if path} - {path[0] for path in twins if path}
        named = {"weights": [*(roots[path] for path in copies), *sorted(others)]}
        for role, is_signed in (("first_moment", True), ("second_moment", False)):
            named[role] = [roots[p] for p in twins if p not in copies and (negative[p] > 0) == is_signed]
        arguments = (
            f"{role}={json.dumps(paths, ensure_ascii=False)}" for role, paths in named.items() if paths
        )
        return f"excp.Roles({', '.join(arguments)})"

    def _weights_among(
        self, mirrors: Mirrors, known: set[Path], is_frozen: Callable[[Iterable[Path]], bool]
    ) -> list[Tree]:
        """Each optimizer trains one of the trees. Those are weights, and so are the trees near them."""

        def is_near_any(tree: Tree, others: list[Tree]) -> bool:
            return any(self._is_near(list(tree.values()), list(other.values())) for other in others)

        trained = [tree for tree in mirrors.trees if known.issuperset(tree.values())]
        signed = [t for t in mirrors.trees if t not in trained and self._signs(t.values())[0].any()]
        unexplained: list[Tree] = []
        for tree in signed:
            if tree in mirrors.trees[: mirrors.outside] and not is_near_any(tree, trained + unexplained):
                unexplained.append(tree)
        if len(unexplained) > (missing := mirrors.optimizers - len(trained)) > 0:
            unexplained = [tree for tree in unexplained if not is_frozen(tree.values())]
        if len(unexplained) <= missing:
            trained += unexplained
        return trained + [tree for tree in signed if is_near_any(tree, trained)]

    def _is_as_named(self, moment: Moment) -> bool:
        """Whether a tree's values can be those of its kind of moment."""
        paths = list(moment.leaves.values())
        if moment.order == "first" and moment.is_typed:
            return True
        negative, _, energy = self._signs(paths)
        if moment.order == "second":
            if negative.any() and self._snapshot.structure.is_named:
                raise CheckpointError(
                    f"{trees.path_name(moment.root)} has negative entries, so it is no second moment. "
                    "Check the roles."
                )
            return not negative.any()
        has_second = any(other.order == "second" for other in self._snapshot.structure.moments)
        if not (has_second or negative.any() or not energy.any()):
            return False
        hosts = ([host[name] for name in moment.leaves] for host in moment.hosts[:1])
        return self._snapshot.structure.is_named or not any(self._is_copy(paths, host) for host in hosts)

    @np.errstate(all="ignore")
    def _signs(self, paths: Iterable[Path]) -> np.ndarray:
        """For each array: how many entries are negative, how many are small for it, and their energy."""
        samples = [self._sample(path).astype(np.float64) for path in paths]
        own = [[(x < 0).sum(), (4 * x.size * x * x < x @ x).sum(), x @ x] for x in samples]
        return collectives.all_sum(np.array(own, np.float64).reshape(-1, 3)).T

    def _is_near(self, these: list[Path], those: list[Path]) -> bool:
        return self._mean(these, those, lambda both, this, that: both / np.sqrt(this * that)) > MIN_COSINE

    def _is_copy(self, these: list[Path], those: list[Path]) -> bool:
        return self._mean(these, those, lambda both, this, that: 2 * both / (this + that)) > 1 - MIN_COSINE

    @np.errstate(all="ignore")
    def _mean(self, these: list[Path], those: list[Path], likeness: Callable[..., np.ndarray]) -> float:
        """A measure of two trees' likeness, from each pair of arrays' products, weighted by their size."""
        pairs = [
            [self._sample(path).astype(np.float64) for path in (this, that)]
            if self._arrays[this].tiles == self._arrays[that].tiles
            else [np.zeros(0)] * 2  # only arrays of one group are sure to be cut alike
            for this, that in zip(these, those, strict=True)
        ]
        products = collectives.all_sum(np.array([[x @ y, x @ x, y @ y] for x, y in pairs]).reshape(-1, 3))
        values = likeness(*products.T)
        sizes = np.isfinite(values) * [self._arrays[path].size for path in these]
        return float(np.nan_to_num(values, posinf=0, neginf=0) @ sizes / max(sizes.sum(), 1))


def _sample(arrays: Mapping[Path, HostArray], path: Path) -> np.ndarray:
    tiles = map(arrays[path].read, arrays[path].tiles)
    # An odd stride meets every column of the usual widths.
    parts = [tile.flat[:: tile.size // SAMPLE | 1].astype(np.float32) for tile in tiles]
    return np.concatenate([np.zeros(0, np.float32), *parts])


def _common_end(first: Path, second: Path) -> int:
    pairs = zip(reversed(first[1:]), reversed(second[1:]), strict=False)
    return next((n for n, (one, other) in enumerate(pairs) if one != other), min(len(first), len(second)) - 1)
