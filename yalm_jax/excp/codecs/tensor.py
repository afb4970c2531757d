"""One weight with its moments and its reference, cut into pieces for a codec."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from yalm_jax.excp.arrays import pieces
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.pieces import Piece
from yalm_jax.excp.arrays.roles import Group
from yalm_jax.excp.arrays.seeded import Initial
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.codecs.tiled import tiles
from yalm_jax.excp.format.writer import Draft, describe

MIN_LAYER_SIZE = 1 << 14
MAX_LAYERS = 1024

Reference = dict[Piece, Any]
"""This process's pieces of a weight, as the decoder will rebuild them."""


class Tensor:
    def __init__(self, group: Group, leaves: Mapping[Path, Any], tiled: bool) -> None:
        self.path, self._original = group.weight, leaves[group.weight]
        paths = (group.weight, group.first, group.second)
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
        self.plan = (tiles.plan if tiled else pieces.plan)(self.weight, by_layer=stacked)
        self.local = [piece for piece in self.plan if (piece.is_held if tiled else piece.is_local)]

        self.has_reference = False
        self.reference: Reference = {}
        self.initial: Initial | None = None
        """Set when the reference is the seed's, not the parent's."""
        self.pruned_away = False
        """Set by a codec that kept almost nothing of the residual."""

    def layer_of(self, piece: Piece) -> int:
        return piece.box[0][0] if self.layers > 1 else 0

    def take(self, piece: Piece) -> list[Any]:
        """A piece of the weight and of each moment, with None for a moment that it lacks."""
        return [pieces.take(array, piece) for array in self._arrays]

    def map(self, function: Callable[[Piece], Any]) -> dict[Piece, Any]:
        return dict(zip(self.local, pieces.in_threads(function, self.local), strict=True))

    def like_original(self, parts: Mapping[Box, Any]) -> Any:
        """An array that can stand in for the weight in the caller's state."""
        array, original = pieces.assemble(self.weight, parts), self._original
        if not isinstance(original, jax.Array):
            return np.asarray(array) if getattr(array, "is_fully_addressable", False) else array
        if not original.committed and array.is_fully_addressable:  # it must stay free to join any mesh
            return jax.device_put(np.asarray(array))
        return jax.device_put(array, original.sharding)

    def keep_exactly(self, draft: Draft) -> None:
        """Stores the weight without loss. One copy serves both the writer and the next save."""
        self.reference.clear()
        self.reference = self.map(lambda piece: pieces.snapshot(self.weight, piece))
        draft.add_copies(self.path, describe(self.weight, "weight"), self.plan, self.reference)
