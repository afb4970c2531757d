"""One weight with its moments and its reference, cut into pieces for a codec."""

import math
from collections.abc import Callable, Mapping

import jax
import numpy as np

from yalm_jax.excp.arrays import collectives, pieces
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.pieces import Array, Piece
from yalm_jax.excp.arrays.roles import ParameterPaths
from yalm_jax.excp.arrays.seeded import Initial
from yalm_jax.excp.arrays.trees import Leaf, Path
from yalm_jax.excp.format.writer import Draft, describe

MIN_LAYER_SIZE = 1 << 14
MAX_LAYERS = 1024

Reference = dict[Piece, Array]
"""This process's pieces of a weight, as the decoder will rebuild them."""


class Parameter:
    """A weight, its moments and its reference, which is what its residual is taken against.

    `plan` cuts the weight into pieces, and is told whether to keep layers apart. A piece is encoded by the
    process that writes it or, with `on_every_holder`, by all that hold it.
    """

    def __init__(
        self,
        paths: ParameterPaths,
        leaves: Mapping[Path, Leaf],
        plan: Callable[[Array, bool], list[Piece]] = pieces.plan,
        on_every_holder: bool = False,
    ) -> None:
        self.path, self._original = paths.weight, leaves[paths.weight]
        self._arrays = pieces.align([None if path is None else leaves[path] for path in paths])
        self.weight = self._arrays[0]
        self.moments = {
            role: (path, array)
            for role, path, array in zip(("first", "second"), paths[1:], self._arrays[1:], strict=True)
            if path is not None
        }
        # Scanned layers are stacked in one array, but each is a tensor with statistics of its own.
        shape = self.weight.shape
        stacked = len(shape) >= 3 and shape[0] <= MAX_LAYERS and math.prod(shape[1:]) >= MIN_LAYER_SIZE
        self.layers = shape[0] if stacked else 1
        self.plan = plan(self.weight, stacked)
        self.local = [piece for piece in self.plan if (piece.is_held if on_every_holder else piece.is_local)]

        self.has_reference = False
        self.reference: Reference = {}
        self.initial: Initial | None = None
        """Set when the reference is the seed's, not the parent's."""

    def layer_of(self, piece: Piece) -> int:
        return piece.box[0][0] if self.layers > 1 else 0

    def take(self, piece: Piece) -> tuple[Array, Array | None, Array | None]:
        """A piece of the weight and of each moment, with None for a moment that it lacks."""
        first, second = (None if array is None else pieces.take(array, piece) for array in self._arrays[1:])
        return pieces.take(self.weight, piece), first, second

    def map(self, function: Callable[[Piece], pieces.Result]) -> dict[Piece, pieces.Result]:
        """Calls a function for each of this process's pieces, on all cores."""
        return dict(zip(self.local, pieces.in_threads(function, self.local), strict=True))

    def like_original(self, parts: Mapping[Box, Array]) -> Array:
        """An array that can stand in for the weight in the caller's state."""
        array, original = pieces.assemble_like(self.weight, parts), self._original
        is_addressable = not isinstance(array, jax.Array) or array.is_fully_addressable
        if not isinstance(original, jax.Array):
            return np.asarray(array) if is_addressable else array
        if not original.committed and is_addressable:  # it must stay free to join any mesh
            return jax.device_put(np.asarray(array))
        return collectives.reshard(array, original.sharding)

    def keep_exactly(self, draft: Draft) -> None:
        """Stores the weight without loss. One copy serves both the writer and the next save."""
        self.reference.clear()
        self.reference = self.map(lambda piece: pieces.snapshot(self.weight, piece))
        draft.add_copies(self.path, describe(self.weight, "weight"), self.plan, self.reference)

    def keep_moments_exactly(self, draft: Draft) -> None:
        for role, (path, moment) in self.moments.items():
            draft.add_exact(path, moment, role)
