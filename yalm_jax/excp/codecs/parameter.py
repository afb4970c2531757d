"""One weight with its moments, and what it is coded against."""

import dataclasses

from yalm_jax.excp.arrays.host import HostArray, Reader
from yalm_jax.excp.arrays.roles import WeightPaths
from yalm_jax.excp.arrays.seeded import Initial
from yalm_jax.excp.arrays.trees import Path


@dataclasses.dataclass(eq=False)
class Parameter:
    """A weight and its moments, which have the same tiles."""

    paths: WeightPaths
    weight: HostArray
    moments: dict[str, tuple[Path, HostArray]]
    """By role, those that it has."""
    guide: Reader | None = None
    """The second moment, which tells how much each entry matters: its own, the original's or an estimate."""
    previous: Reader | None = None
    """The weight in the previous checkpoint or the seed, as a decoder rebuilds it. None if it is new."""
    reference: Reader | None = None
    """What its residual is taken against. That is `previous` itself, unless this save passes over that."""
    initial: Initial | None = None
    """What the reference is made from, if not from the parent."""

    @property
    def path(self) -> Path:
        return self.paths.weight
