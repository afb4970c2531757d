"""What a codec is given, and what it must provide. `table.py` lists those that exist."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays.host import HostArray, Reader
from yalm_jax.excp.arrays.roles import WeightPaths
from yalm_jax.excp.arrays.seeded import Initial
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.format.manifest import StoredArray
from yalm_jax.excp.format.pieces import Piece
from yalm_jax.excp.format.schemas import MAX_ANCESTORS
from yalm_jax.excp.format.writer import Draft

Judge = Callable[[Mapping[Path, Reader]], dict[str, float]]
"""The probe's measures of the state with these weights replaced. All processes must call it together."""


@dataclasses.dataclass(eq=False)
class Parameter:
    """A weight and its moments, which have the same tiles."""

    paths: WeightPaths
    weight: HostArray
    moments: dict[str, tuple[Path, HostArray]]
    """By role, those that it has."""
    guide: Reader | None = None
    """The second moment, which tells how much each entry matters: its own, the original's or an estimate."""
    curvature: Reader | None = None
    """A better guide, from the model itself: an entry's step should shrink as the fourth root of this."""
    is_probed: bool = True
    """Whether a probe would see its errors."""
    is_probe_narrow: bool = False
    """Whether the model has learned from kinds of text that the probe lacks."""
    has_experts: bool = False
    """Whether it holds matrices that only some tokens meet."""
    reached: np.ndarray | None = None
    """Along its leading dimensions, the experts that get enough of the probe's tokens, if that is known."""
    previous: Reader | None = None
    """The weight in the previous checkpoint or the seed, as a decoder rebuilds it. None if it is new."""
    is_first: bool = False
    """Whether there is no such checkpoint, and `previous` is the weight in the next one."""
    reference: Reader | None = None
    """What its residual is taken against. That is `previous` itself, unless this save passes over that."""
    initial: Initial | None = None
    """What the reference is made from, if not from the parent."""

    @property
    def path(self) -> Path:
        return self.paths.weight


class Coding(NamedTuple):
    """A kind of record, which a manifest names for each array."""

    roles: tuple[str, ...]
    apply: Callable[[StoredArray, Piece, bytes, np.ndarray, bool], None]
    """Turns a vector of the predecessor's fp32 values into the piece's. The flag is false for an ancestor."""


class Limits(NamedTuple):
    """What a user may ask of a codec."""

    bits: float | None = None
    max_loss_rise: float | None = None
    max_divergence: float | None = None
    max_error: float | None = None


@dataclasses.dataclass
class Encoded:
    """What a codec reports about one save."""

    measured: dict[str, float] = dataclasses.field(default_factory=dict)
    """Stored in the manifest, and given to the next save."""
    errors: dict[Path, float] = dataclasses.field(default_factory=dict)
    """For each weight, the sum of the squared errors in this process's tiles."""
    warning: str = ""


class Codec(Protocol):
    """Turns weights and their moments into records. Subclass it to inherit the defaults."""

    is_lossy: bool = True
    uses_probe: bool = False
    drops_first_moment: bool = False
    min_size: int = 0
    """A weight with fewer entries is stored exactly, with its moments."""
    max_links: int = MAX_ANCESTORS
    """The most checkpoints that a restore decodes. To keep to it, a save goes back to an earlier parent."""
    codings: Mapping[str, Coding] = {}
    """The kinds of record that it writes, by name."""

    def bytes_per_parameter(self, keyframe: bool) -> float:
        """The typical size of a keyframe or a delta, for planning."""

    def with_limits(self, limits: Limits) -> "Codec":
        """Returns a copy that keeps to the user's limits, of which at least one is given."""
        raise CheckpointError(
            "This codec takes neither bits nor max_error, max_loss_rise or max_divergence. "
            "Use resume or archive."
        )

    def encode(
        self, parameters: list[Parameter], draft: Draft, judge: Judge | None, previous: Mapping[str, float]
    ) -> Encoded:
        """Adds the parameters to the draft, with this process's tiles of them.

        All processes run it, off the training thread, and must add the same arrays. `previous` is what the
        previous save measured.
        """

    def encode_moment(self, path: Path, moment: HostArray, role: str, draft: Draft) -> None:
        """May add a moment that belongs to no parameter. One that it leaves is stored exactly."""
        return
