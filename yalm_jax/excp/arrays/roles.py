"""Weights and their moments, which are all that is ever stored lossily.

`StateRoles` says where they are, and is all that a save goes by. `Roles` is a user's hint to the guess at it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays.trees import Path

LOSSY_DTYPES = ("float32", "bfloat16", "float16")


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
    has_experts: bool = False
    """Whether it holds matrices that only some tokens meet. They lie in its last two dimensions."""
    is_exact: bool = False
    """Whether it is never stored lossily, as a router's bias is not, whose every bit may choose an expert."""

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


NO_ROLES = StateRoles()
