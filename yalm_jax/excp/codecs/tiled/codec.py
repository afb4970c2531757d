"""The codecs `resume` and `archive`. See docs/explanation/codecs.md."""

import dataclasses
import math
import numbers
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import host, tiles
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.codecs.protocol import Codec, Coding, Encoded, Judge, Limits, Parameter
from yalm_jax.excp.codecs.tiled import version_2
from yalm_jax.excp.codecs.tiled.code import Code
from yalm_jax.excp.codecs.tiled.encoder import Encoder, Records
from yalm_jax.excp.codecs.tiled.golomb import BitReader
from yalm_jax.excp.codecs.tiled.levels import Levels
from yalm_jax.excp.codecs.tiled.search import Goal
from yalm_jax.excp.codecs.tiled.tile import Tile, is_codable
from yalm_jax.excp.format.manifest import DROPPED, FACTORED, STATE, WEIGHTS, StoredArray
from yalm_jax.excp.format.pieces import Piece
from yalm_jax.excp.format.writer import Draft

TRELLIS = "trellis"
BITS_RANGE = (0.05, 10)
KEYFRAME_BITS = 3.5
"""What a keyframe typically takes beyond a delta."""


def _apply_trellis(
    leaf: StoredArray, piece: Piece, record: bytes, values: np.ndarray, restoring: bool
) -> None:
    Code.unpack(record, tiles.matrix_shape(piece.box, leaf.min_side)).apply(values, restoring)


def _apply_tiled(leaf: StoredArray, piece: Piece, record: bytes, values: np.ndarray, restoring: bool) -> None:
    version_2.apply(record, tiles.matrix_shape(piece.box, leaf.min_side), values, restoring)


def _apply_second_moment(leaf: StoredArray, piece: Piece, record: bytes, values: np.ndarray, _: bool) -> None:
    levels = Levels.read(BitReader(record), tiles.matrix_shape(piece.box, leaf.min_side))
    # A zero would divide an update by epsilon. Accelerators take fp32's subnormal numbers for zero.
    limits = ml_dtypes.finfo(leaf.dtype)
    least = limits.smallest_subnormal if leaf.dtype == np.float16 else limits.smallest_normal
    values += levels.second_moment(float(least)).reshape(-1)


_CODINGS = {
    TRELLIS: Coding(("weight",), _apply_trellis),
    "tiled": Coding(("weight",), _apply_tiled),
    FACTORED: Coding(("second",), _apply_second_moment),
}


@dataclasses.dataclass
class TiledCodec(Codec):
    """Low-rank factors and a trellis-coded grid for each tile."""

    goal: Goal

    uses_probe = True
    drops_first_moment = True
    min_size = 32
    max_links = 8
    codings = _CODINGS

    def bytes_per_parameter(self, keyframe: bool) -> float:
        return (self.goal.bits + keyframe * KEYFRAME_BITS) / 8

    def with_limits(self, limits: Limits) -> Codec:
        goal, (bits, rise, divergence, error) = self.goal, limits
        if bits is not None:
            if not (isinstance(bits, numbers.Real) and BITS_RANGE[0] <= bits <= BITS_RANGE[1]):
                raise CheckpointError(f"bits must be from {BITS_RANGE[0]} to {BITS_RANGE[1]}, not {bits!r}.")
            goal = Goal(float(bits), math.inf, math.inf, math.inf, nearness=0)
        if rise is not None:
            if not (isinstance(rise, numbers.Real) and 0 < rise < 1):
                raise CheckpointError(f"max_loss_rise must be a share such as 0.005, not {rise!r}.")
            goal = dataclasses.replace(goal, max_loss_rise=float(rise))
        if divergence is not None:
            if not (isinstance(divergence, numbers.Real) and 0 < divergence < math.inf):
                raise CheckpointError(f"max_divergence must be above 0, such as 0.01, not {divergence!r}.")
            goal = dataclasses.replace(goal, max_divergence=float(divergence))
        if error is not None:
            if not (isinstance(error, numbers.Real) and 0 < error <= 1):
                raise CheckpointError(f"max_error must be a share such as 0.05, not {error!r}.")
            goal = dataclasses.replace(goal, max_error=float(error))
        return dataclasses.replace(self, goal=goal)

    def encode(
        self, parameters: list[Parameter], draft: Draft, judge: Judge | None, previous: Mapping[str, float]
    ) -> Encoded:
        encoder = Encoder(parameters, self.goal, judge, previous.get("coarseness"))
        records, measured = encoder.run()
        errors = {}
        for parameter, own in encoder.tiles.items():
            factored = self._add_moments(parameter, draft, parameter in encoder.with_bad_guide)
            _add_weight(parameter, own, records, draft, factored)
            errors[parameter.path] = math.fsum(records[tile].error for tile in own if tile in records)
        return Encoded(measured, errors)

    def encode_moment(self, path: Path, moment: host.HostArray, role: str, draft: Draft) -> None:
        if role == "first":
            draft.add_array(path, moment, role, STATE, DROPPED)
            return
        stored = draft.add_array(path, moment, role, STATE, FACTORED)
        stored.min_side = tiles.min_side(moment.shape)

        def factor(box: Box) -> bytes | None:
            shape = tiles.matrix_shape(box, stored.min_side)
            second = moment.read(box).astype(np.float32, copy=False).reshape(shape)
            return Levels.fit(shape, second).pack() if is_codable(second, least=0) else None

        for box, record in zip(moment.tiles, in_threads(factor, moment.tiles), strict=True):
            if record:
                draft.add_coded([path], box, record)
            else:
                draft.add_exact(path, moment, box)

    def _add_moments(self, parameter: Parameter, draft: Draft, has_bad_guide: bool) -> list[Path]:
        """Adds a parameter's moments, and returns any that is to be read from the weight's own records."""
        factored = []
        for role, (path, moment) in parameter.moments.items():
            if role == "first" or parameter.curvature:
                self.encode_moment(path, moment, role, draft)
            elif has_bad_guide:
                draft.add_exact_array(path, moment, role)
            else:
                draft.add_array(path, moment, role, WEIGHTS, FACTORED).min_side = tiles.min_side(moment.shape)
                factored.append(path)
        return factored


def _add_weight(
    parameter: Parameter, own: list[Tile], records: Records, draft: Draft, factored: list[Path]
) -> None:
    stored = draft.add_array(parameter.path, parameter.weight, "weight", WEIGHTS, TRELLIS)
    stored.initial, stored.min_side = parameter.initial, tiles.min_side(stored.shape)
    for tile in own:
        if tile in records:
            draft.add_coded([parameter.path, *factored], tile.box, records[tile].record)
            continue
        if tile.is_same:
            draft.add_same(parameter.path, tile.box)
        else:
            draft.add_exact(parameter.path, parameter.weight, tile.box)
        if factored:
            draft.add_coded(factored, tile.box, tile.levels_record)
