"""The codecs `resume` and `archive`, which share bits out among tiles. See docs/codecs.md.

A tile's step follows its change since the previous checkpoint, whatever it is coded against. So a keyframe,
or a delta from an earlier parent, is as true as its neighbours, and takes more bits for it.
"""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import host, tiles
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.codecs.protocol import Codec, Coding, Encoded, Judge, Limits, Parameter
from yalm_jax.excp.codecs.tiled import quantizer, search
from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter
from yalm_jax.excp.codecs.tiled.search import Goal, Trial
from yalm_jax.excp.codecs.tiled.tile import Tile, is_codable
from yalm_jax.excp.codecs.tiled.tile_code import Code, Levels
from yalm_jax.excp.format.manifest import DROPPED, FACTORED, STATE, WEIGHTS, StoredArray
from yalm_jax.excp.format.pieces import Piece
from yalm_jax.excp.format.writer import Draft
from yalm_jax.parallel import peers

MIN_BUDGET = 8192
"""The least budget in bits. A manifest takes about as many, so a smaller one gains nothing."""
ROW_STEP = 0.7
"""The factor on a vector's step. Norms and biases are few and matter much."""
MAX_STEP = 0.6
"""The largest step, over a tile's RMS weight. One whose gradients are tiny for now must still follow."""
SENSITIVITY_POWER = 0.4
LONG_LINK_STEP, MAX_LONG_LINK_COARSENESS = 1.3, 1.6
"""The factor on a keyframe's or a longer link's steps, and its limit. Their grids are fuller, so err less."""
BITS_RANGE = (0.05, 10)
COPY_SHARE = 0.5
"""Of the budget, for a copy of the weights. An average moves less than they do, and more smoothly."""
KEYFRAME_BITS = 3.5
"""What a keyframe typically takes beyond a delta."""

Records = dict[Tile, bytes]
"""Of the tiles that a trial has coded. The others are stored exactly."""


def _apply_residual(
    leaf: StoredArray, piece: Piece, record: bytes, values: np.ndarray, restoring: bool
) -> None:
    Code.unpack(record, tiles.matrix_shape(piece.box, leaf.min_side)).apply(values, restoring)


def _apply_second_moment(leaf: StoredArray, piece: Piece, record: bytes, values: np.ndarray, _: bool) -> None:
    values += (
        Levels.read(BitReader(record), tiles.matrix_shape(piece.box, leaf.min_side))
        .second_moment()
        .reshape(-1)
    )


_CODINGS = {
    "tiled": Coding(("weight",), _apply_residual),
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
            goal = dataclasses.replace(goal, max_error=min(goal.max_error, float(error)))
        return dataclasses.replace(self, goal=goal)

    def encode(
        self, parameters: list[Parameter], draft: Draft, judge: Judge | None, previous: Mapping[str, float]
    ) -> Encoded:
        places = [(parameter, box) for parameter in parameters for box in parameter.weight.tiles]
        tiles_of: dict[Parameter, list[Tile]] = {parameter: [] for parameter in parameters}
        for tile in in_threads(lambda place: Tile(*place), places):
            tiles_of[tile.parameter].append(tile)
        own_flags = [_flags(own) for own in tiles_of.values()]
        bad_weight, bad_moment, changed = peers.all_sum(np.array(own_flags, np.int64)).T > 0
        # A tensor that is not finite somewhere is kept whole, for whoever looks for the cause.
        coded = dict(itertools.compress(tiles_of.items(), changed & ~bad_weight & ~bad_moment))

        records: Records = {}
        measured: dict[str, float] = {}
        if coded:
            records, measured = _Encoder(coded, self.goal).run(judge, previous.get("coarseness"))
        for (parameter, own), has_exact_moment in zip(tiles_of.items(), bad_moment, strict=True):
            _store(parameter, own, records, draft, has_exact_moment)
        return Encoded(measured)

    def encode_moment(self, path: Path, moment: host.HostArray, role: str, draft: Draft) -> None:
        if role == "first":
            draft.add_array(path, moment, role, STATE, DROPPED)
            return
        stored = draft.add_array(path, moment, role, STATE, FACTORED)
        stored.min_side = tiles.min_side(moment.shape)

        def factor(box: Box) -> bytes | None:
            second = moment.read(box).astype(np.float32).reshape(tiles.matrix_shape(box, stored.min_side))
            if not is_codable(second, least=0):
                return None
            quantizer.lay_out(second.shape, second).levels.write(writer := BitWriter())
            return writer.finish()

        for box, record in zip(moment.tiles, in_threads(factor, moment.tiles), strict=True):
            if record:
                draft.add_coded([path], box, record)
            else:
                draft.add_exact(path, moment, box)


class _Encoder:
    """Quantizes this process's changed tiles, at each coarseness that the search asks for."""

    def __init__(self, tiles_of: dict[Parameter, list[Tile]], goal: Goal) -> None:
        changed = [tile for own in tiles_of.values() for tile in own if tile.spectrum]
        self._tiles_of, self._tiles, self._goal = tiles_of, changed, goal
        self._is_long_link = any(each.reference is not each.previous for each in tiles_of)
        figures = [
            (t.size, t.change, t.weight_energy, t.sensitivity, 8 * len(t.levels_record)) for t in changed
        ]
        sizes, change, weight, sensitivity, level_bits = np.array(figures, np.float64).reshape(-1, 5).T

        # A tensor without a second moment counts as a typical one.
        known = sensitivity > 0
        count, logarithms = _total(sizes[known], sizes[known] * np.log(sensitivity[known]))
        typical = math.exp(logarithms / max(count, 1))
        self._sensitivity = np.where(known, sensitivity, typical)
        rms = self._sensitivity * np.sqrt(change / sizes)
        self._size, self._level_bits, rms_sum, self._change, self._weight_energy = _total(
            sizes, level_bits, sizes * rms, change * self._sensitivity**2, weight * self._sensitivity**2
        )
        # Halfway, by ratio, between one weighted step for all and equal bits for all; and finer still where
        # gradients are large, since the divergence grows with the second moment itself and not its root.
        steps = np.sqrt(rms * rms_sum / self._size) / self._sensitivity
        steps *= (typical / self._sensitivity) ** SENSITIVITY_POWER
        steps *= [ROW_STEP if tile.shape[0] == 1 else 1 for tile in changed]
        self._steps = np.minimum(steps, MAX_STEP * np.sqrt(weight / sizes))
        self._noise = np.sqrt(
            change / sizes * [tile.spectrum.noise_share for tile in changed if tile.spectrum]
        )

    def run(self, judge: Judge | None, coarseness: float | None) -> tuple[Records, dict[str, float]]:
        """The records and the measures of the chosen trial. Both are empty if none keeps the bounds."""
        goal, known = self._goal, judge({}) if judge else {}
        if not math.isfinite(known.get("loss", 0)):
            judge, known = None, {}
        start = coarseness or search.first_guess(goal.bits)
        if goal.follows_divergence(known) or self._is_long_link:
            first = self._attempt(
                min(start, goal.max_coarseness) if goal.follows_divergence(known) else start
            )
        else:
            (copies,) = _total([tile.size for tile in self._tiles if tile.parameter.paths.is_copy])
            budget = max(
                goal.bits * (1 - (1 - COPY_SHARE) * copies / self._size), min(MIN_BUDGET / self._size, 8)
            )
            # A vector has a level for each entry, which can take more than the whole budget.
            first = search.fit_budget(
                self._attempt, start, max(budget - self._level_bits / self._size, budget * 2 / 3)
            )

        def measure(trial: Trial) -> dict[str, float]:
            return {"error": trial.error} | (judge(self._restored(trial.records)) if judge else {})

        if not (found := search.fit_bounds(self._attempt, measure, first, goal)):
            return {}, {}
        trial, measured = found
        measured["coarseness"] = (trial if goal.follows_divergence(known) else first).coarseness
        if goal.max_error == math.inf:
            return trial.records, measured
        is_probed = bool(measured.get("loss") or goal.follows_divergence(known))
        records, error = self._bound_tiles(trial, only_copies=is_probed)
        return records, measured if is_probed else measured | {"error": error}

    def _bound_tiles(self, trial: Trial, only_copies: bool) -> tuple[Records, float]:
        """Refines the tiles that err too much and that no probe looks at. Gives their worst error too."""

        def refine(pair: tuple[Tile, float]) -> tuple[bytes, float]:
            (tile, step), record = pair, trial.records.get(pair[0], b"")
            if only_copies and not tile.parameter.paths.is_copy:
                return record, 0
            return tile.refine(record, step, self._goal.max_error)

        results = list(in_threads(refine, zip(self._tiles, self._steps_at(trial.coarseness), strict=True)))
        worst = np.zeros(jax.process_count())
        worst[jax.process_index()] = max((error for _, error in results), default=0)
        records = {tile: record for tile, (record, _) in zip(self._tiles, results, strict=True) if record}
        return records, float(peers.all_sum(worst).max())

    @np.errstate(invalid="ignore")
    def _steps_at(self, coarseness: float) -> np.ndarray:
        steps = np.fmin(coarseness * self._steps, self._goal.max_grid_step * self._noise)
        if self._is_long_link:
            steps *= np.clip(MAX_LONG_LINK_COARSENESS / coarseness, 1, LONG_LINK_STEP)
        return steps

    def _attempt(self, coarseness: float) -> Trial:
        steps = self._steps_at(coarseness)
        results = list(in_threads(lambda pair: Tile.quantize(*pair), zip(self._tiles, steps, strict=True)))
        records = {tile: record for tile, (record, _) in zip(self._tiles, results, strict=True) if record}
        bits = [8 * (len(record) - len(tile.levels_record)) for tile, record in records.items()]
        spent, error = _total(
            np.array(bits), np.array([error for _, error in results]) * self._sensitivity**2
        )
        relative = math.sqrt(error / (self._weight_energy or 1))
        return Trial(coarseness, spent / self._size, relative, error / (self._change or 1), records)

    def _restored(self, records: Records) -> dict[tuple[str, ...], host.Reader]:
        def read(own: dict[Box, Tile], box: Box) -> np.ndarray:
            return own[box].restored(records.get(own[box]))

        return {
            parameter.path: functools.partial(read, {tile.box: tile for tile in own})
            for parameter, own in self._tiles_of.items()
        }


def _flags(own: list[Tile]) -> list[bool]:
    """Whether any tile has an uncodable weight, an uncodable moment, or a residual to code."""
    return [
        not all(tile.is_weight_codable for tile in own),
        not all(tile.is_moment_codable for tile in own),
        any(tile.spectrum for tile in own),
    ]


def _total(*own: Any) -> list[float]:
    """The sum of each vector over all processes."""
    return peers.all_sum(np.array([math.fsum(values) for values in own])).tolist()


def _store(
    parameter: Parameter, own: list[Tile], records: Records, draft: Draft, has_exact_moment: bool
) -> None:
    """Adds a parameter to the draft. Its second moment shares its records, and its first is dropped."""
    stored = draft.add_array(parameter.path, parameter.weight, "weight", WEIGHTS, "tiled")
    stored.initial, stored.min_side = parameter.initial, tiles.min_side(stored.shape)
    factored = []
    for role, (path, moment) in parameter.moments.items():
        if role == "first":
            draft.add_array(path, moment, role, STATE, DROPPED)
        elif has_exact_moment:
            draft.add_exact_array(path, moment, role)
        else:
            draft.add_array(path, moment, role, WEIGHTS, FACTORED).min_side = stored.min_side
            factored = [path]
    for tile in own:
        if tile in records:
            draft.add_coded([parameter.path, *factored], tile.box, records[tile])
            continue
        if tile.is_same:
            draft.add_same(parameter.path, tile.box)
        else:
            draft.add_exact(parameter.path, parameter.weight, tile.box)
        if factored:
            draft.add_coded(factored, tile.box, tile.levels_record)
