"""What a codec must provide. `table.py` lists those that exist."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from yalm_jax.excp.arrays.roles import ParameterPaths
from yalm_jax.excp.arrays.trees import Leaf, Path
from yalm_jax.excp.codecs.parameter import Parameter
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format.manifest import Location, StoredArray
from yalm_jax.excp.format.writer import Draft

Probe = Callable[[dict[Path, Leaf]], float]
"""The loss of the state with these leaves replaced. All processes must call it together."""


class Coding(NamedTuple):
    """A kind of record, which a manifest names for each array."""

    roles: tuple[str, ...]
    add: Callable[[StoredArray, Location, bytes, np.ndarray, bool], None]
    """Adds a piece's record to a vector of fp32 values. The flag is false for an ancestor's record."""


@dataclasses.dataclass
class Encoded:
    """What a codec reports about one save."""

    measured: dict[str, float] = dataclasses.field(default_factory=dict)
    """Stored in the manifest, and given to the next save."""
    warning: str = ""


class Codec(Protocol):
    """Turns weights and their moments into records. Subclass it to inherit the defaults."""

    is_lossy: bool = True
    uses_probe: bool = False
    codings: Mapping[str, Coding] = {}
    """The kinds of record that it writes, by name."""

    def bytes_per_parameter(self, keyframe: bool) -> float:
        """The typical size of a keyframe or a delta, for planning."""

    def with_limits(self, bits: float | None, max_loss_rise: float | None) -> "Codec":
        """Returns a copy that keeps to the user's limits, of which at least one is given."""
        raise CheckpointError("This codec takes neither bits nor max_loss_rise. Use resume or archive.")

    def cut(self, paths: ParameterPaths, leaves: Mapping[Path, Leaf]) -> Parameter | None:
        """Cuts a weight and its moments into pieces for `encode`. None has them stored exactly."""

    def encode(
        self, parameters: list[Parameter], draft: Draft, probe: Probe | None, previous: Mapping[str, float]
    ) -> Encoded:
        """Adds the parameters to the draft, and sets each one's reference to what a decoder will rebuild.

        All processes run it, and must add the same leaves. `previous` is what the parent's save measured.
        """
