"""Weights and their moments, which are all that is ever stored lossily, and how a user names them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays.trees import Path

LOSSY_DTYPES = ("float32", "bfloat16", "float16")

Tree = dict[Path, Path]
"""A subtree's floating-point arrays: the path of each in the state, by its path within the subtree."""


@dataclasses.dataclass(frozen=True)
class Roles:
    """Says where a state's weights and moments are, if that cannot be found out.

    Each argument is the path of a subtree, with "/" between keys, or a list of such paths. "" is the whole
    state. All else is stored exactly, except that Optax's moments are still found beside a list of weights.
    A save refuses roles that would code a moment as a weight, or as the other moment.

    Args:
      weights: the weights, and any copies of them.
      first_moment: mirrors the weights and holds the gradients' mean.
      second_moment: likewise, for the mean of their squares.

    Example:
      >>> chain = excp.Chain(roles=excp.Roles(["model", "average"], "optimizer/m", "optimizer/v"))
    """

    weights: str | Sequence[str]
    first_moment: str | Sequence[str] | None = None
    second_moment: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, paths in vars(self).items():
            if isinstance(paths, list | tuple) and paths and all(isinstance(path, str) for path in paths):
                object.__setattr__(self, name, tuple(paths))
            elif not (isinstance(paths, str) or (paths is None and name != "weights")):
                raise CheckpointError(
                    f"Roles takes a path such as 'model/layers', or a list of them, as {name}. "
                    f"It got {paths!r:.60}."
                )


def roots_of(paths: str | Sequence[str] | None) -> list[Path]:
    """The subtrees that one argument of `Roles` names."""
    names = [paths] if isinstance(paths, str) else paths or []
    return [tuple(filter(None, name.split("/"))) for name in names]


class WeightPaths(NamedTuple):
    """Where a weight and its moments are in a state. They all have one shape."""

    weight: Path
    first: Path | None = None
    """A running mean or sum of its gradients. A lossy codec may drop that."""
    second: Path | None = None
    """A running mean or sum of their squares, which tells how much each entry matters."""
    guide: Path | None = None
    """Another weight's second moment, which serves in place of its own. For a copy, the original's."""
    is_copy: bool = False
    """Whether it follows another weight, as an EMA does, and so gets a smaller budget."""
    momentum_decay: float | None = None
    """Set if `first` is the sum m = decay * m + gradient, and its square stands in for a second moment."""

    def arrays(self) -> list[Path]:
        return [path for path in (self.weight, self.first, self.second, self.guide) if path is not None]


@dataclasses.dataclass(frozen=True)
class StateRoles:
    """The roles of a state's arrays. Whatever it leaves out is stored exactly."""

    weights: Sequence[WeightPaths] = ()
    other_moments: Mapping[Path, str] = dataclasses.field(default_factory=dict)
    """Moments that are no weight's own, such as accumulated gradients. Each is "first" or "second"."""
    alike: Sequence[Sequence[Path]] = ()
    """Further sets of arrays of one shape that will be compared, and so must be cut into the same tiles."""

    def weight_paths(self) -> set[Path]:
        return {paths.weight for paths in self.weights}

    def unused_first_moments(self) -> list[Path]:
        """The first moments that do not stand in for a second."""
        own = [paths.first for paths in self.weights if paths.momentum_decay is None]
        others = [path for path, order in self.other_moments.items() if order == "first"]
        return [path for path in own + others if path is not None]


class ParameterPaths(NamedTuple):
    """Where a weight and its moments are in a state."""

    weight: Path
    first: Path | None = None
    second: Path | None = None
    guide: Path | None = None
    """For a copy of a weight, the original's second moment."""
    is_copy: bool = False


class Moment(NamedTuple):
    """A tree of first or second moments."""

    order: str
    root: Path
    leaves: Tree
    hosts: list[Tree]
    """The trees whose moments it may hold, the likeliest first."""
    is_typed: bool = False
    """Whether a class of Optax's says what it is, and not just a name."""


class Mirrors(NamedTuple):
    """Trees of the same names and shapes, at least one of which holds weights."""

    trees: list[Tree]
    outside: int
    """So many of the first lie outside any optimizer's state. The others can only be copies."""
    optimizers: int


@dataclasses.dataclass(frozen=True)
class Structure:
    """What a state's keys, types and shapes tell. The rest takes a look at its values."""

    weights: frozenset[Path]
    """Those that are certain."""
    moments: list[Moment]
    mirrors: list[Mirrors]
    is_named: bool = False
    """Whether the user has said what the moments are."""

    def muon_momenta(self) -> set[Path]:
        """The arrays that stand in for a second moment. Other optimizers' momenta have other scales."""
        return {
            path
            for moment in self.moments
            if moment.is_typed and "muon" in moment.root and moment.root[-1] == "trace"
            for path in moment.leaves.values()
        }

    def groups(self) -> list[list[Path]]:
        """The arrays that are compared or coded together, and so must be cut into the same tiles."""
        alike = [[moment.leaves, *moment.hosts] for moment in self.moments]
        group_of: dict[Path, list[Path]] = {}
        for trees in alike + [mirrors.trees for mirrors in self.mirrors]:
            for name in trees[0]:
                group = sorted({path for tree in trees for path in group_of.get(tree[name], [tree[name]])})
                group_of |= dict.fromkeys(group, group)
        return [group for path, group in group_of.items() if path == group[0]]


def pair(
    weights: Sequence[Path], moments: Collection[Moment]
) -> tuple[list[ParameterPaths], dict[Path, str]]:
    """Gives each weight its moments. Also returns the orders of the moments that are left over."""
    found: dict[Path, dict[str, Path]] = {path: {} for path in weights}
    loose, hosted = {}, set[Path]()
    for moment in moments:
        for name, path in moment.leaves.items():
            hosts = [found[tree[name]] for tree in moment.hosts if tree[name] in found]
            hosted.update(tree[name] for tree in moment.hosts[1:])
            if (free := next((host for host in hosts if moment.order not in host), None)) is not None:
                free[moment.order] = path
            elif hosts or not moment.hosts:
                loose[path] = moment.order
            for host in hosts if moment.order == "second" else []:
                host.setdefault("guide", path)
    return [
        ParameterPaths(weight, **paths, is_copy=weight in hosted and paths.keys() <= {"guide"})
        for weight, paths in found.items()
    ], loose
