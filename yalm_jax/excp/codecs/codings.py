"""Turns one record into its piece's values, whatever its coding."""

import numpy as np

from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.codecs.paper import codec as paper
from yalm_jax.excp.codecs.tiled import tiles
from yalm_jax.excp.codecs.tiled.golomb import Reader
from yalm_jax.excp.codecs.tiled.tile_code import Code, Levels
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.manifest import Array, Location


def add_decoded(leaf: Array, piece: Location, record: bytes, values: np.ndarray, restoring: bool) -> None:
    """Adds a lossy piece to a vector of fp32 values. `restoring` is false for an ancestor's."""
    if leaf.coding == "tiled":
        with np.errstate(all="ignore"):
            values += Code.unpack(record, tiles.matrix_shape(piece.box)).residual(restoring)
    elif leaf.coding == "factored":
        values += Levels.read(Reader(record), tiles.matrix_shape(piece.box)).second_moment().reshape(-1)
    else:
        paper.add_decoded(leaf, piece, record, values)


def decode(leaf: Array, piece: Location, record: bytes, restoring: bool) -> np.ndarray:
    size = boxes.size(piece.box)
    if leaf.coding == "exact":
        return entropy.unpack_exact(record, leaf.dtype, size)
    values = np.full(size, -0.0, np.float32)
    add_decoded(leaf, piece, record, values, restoring)
    return values
