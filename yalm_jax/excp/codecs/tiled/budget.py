"""The codecs `resume` and `archive`: a budget of bits, shared among all tiles, and a bound on the error.

One number, the coarseness, sets every tile's step. It is first fitted to the budget, and then lowered for as
long as the bound is broken. All processes decide from the same collected figures, so they stay in step.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from yalm_jax.excp.arrays import boxes, collectives, pieces, trees
from yalm_jax.excp.arrays.pieces import Piece, as_float32, kernel, take
from yalm_jax.excp.arrays.roles import ParameterPaths
from yalm_jax.excp.codecs.parameter import Parameter
from yalm_jax.excp.codecs.protocol import Codec, Coding, Encoded, Probe
from yalm_jax.excp.codecs.tiled import quantizer, tiles
from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter
from yalm_jax.excp.codecs.tiled.quantizer import Survey
from yalm_jax.excp.codecs.tiled.tile_code import Code, Levels
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format.manifest import DROPPED, FACTORED, WEIGHTS, Location, StoredArray
from yalm_jax.excp.format.writer import Draft, describe

MIN_SIZE = 32
BUDGET_BAND = (0.96, 1.02)
MIN_BUDGET = 8192
"""The least budget in bits. A manifest takes about as many, so a smaller one gains nothing."""
MAX_TRIES = 8
COARSENESS_RANGE = (2.0**-12, 8.0)
ROW_STEP = 0.7
"""The factor on a vector's step. Norms and biases are few and matter much."""
MAX_STEP = 0.8
"""The largest step, over a tile's RMS weight. One whose gradients are tiny for now must still follow."""
MAX_GROWTH = 16
"""A residual with this many times the energy of its weight is no use, and the weight is stored exactly."""
BITS_RANGE = (0.05, 10)


def _add_residual(
    _leaf: StoredArray, piece: Location, record: bytes, values: np.ndarray, restoring: bool
) -> None:
    with np.errstate(all="ignore"):
        values += Code.unpack(record, tiles.matrix_shape(piece.box)).residual(restoring)


def _add_second_moment(
    _leaf: StoredArray, piece: Location, record: bytes, values: np.ndarray, _: bool
) -> None:
    values += Levels.read(BitReader(record), tiles.matrix_shape(piece.box)).second_moment().reshape(-1)


_CODINGS = {"tiled": Coding(("weight",), _add_residual), FACTORED: Coding(("second",), _add_second_moment)}


@dataclasses.dataclass
class TiledCodec(Codec):
    """Low-rank factors and a trellis-coded grid for each tile. See docs/codecs.md."""

    bits: float
    """The budget, for each weight that has changed."""
    max_loss_rise: float
    max_error: float
    """The bound on the weighted error, which applies where there is no probe."""
    unbiased: bool
    """Whether a restore makes up for the progress that quantizing loses, at the price of some noise."""

    uses_probe = True
    codings = _CODINGS

    def bytes_per_parameter(self, keyframe: bool) -> float:
        return 4 if keyframe else self.bits / 8

    def with_limits(self, bits: float | None, max_loss_rise: float | None) -> Codec:
        codec = self
        if bits is not None:
            if not (isinstance(bits, numbers.Real) and BITS_RANGE[0] <= bits <= BITS_RANGE[1]):
                raise CheckpointError(f"bits must be from {BITS_RANGE[0]} to {BITS_RANGE[1]}, not {bits!r}.")
            codec = dataclasses.replace(codec, bits=float(bits), max_loss_rise=math.inf, max_error=math.inf)
        if max_loss_rise is not None:
            if not (isinstance(max_loss_rise, numbers.Real) and 0 < max_loss_rise < 1):
                raise CheckpointError(f"max_loss_rise must be a share such as 0.005, not {max_loss_rise!r}.")
            codec = dataclasses.replace(codec, max_loss_rise=float(max_loss_rise))
        return codec

    def cut(self, paths: ParameterPaths, leaves: Mapping[trees.Path, trees.Leaf]) -> Parameter | None:
        if leaves[paths.weight].size < MIN_SIZE:
            return None
        return Parameter(paths, leaves, tiles.plan, on_every_holder=True)  # the probe needs every replica

    def encode(
        self, parameters: list[Parameter], draft: Draft, probe: Probe | None, previous: Mapping[str, float]
    ) -> Encoded:
        tiles_of = {each: [_Tile(each, piece) for piece in each.plan] for each in parameters}
        every = [tile for own in tiles_of.values() for tile in own]
        surveyed = np.split(_collect(_survey, every, 5), np.cumsum([len(own) for own in tiles_of.values()]))
        figures = dict(zip(parameters, surveyed, strict=False))
        uncodable = {each for each in parameters if figures[each][:, 3].any()}
        coded = [
            each
            for each in parameters
            if each not in uncodable and _has_useful_reference(each, figures[each])
        ]

        measured: dict[str, float] = {}
        if coded:
            search = _Search([tile for each in coded for tile in tiles_of[each]], self, probe)
            measured = search.run(
                np.concatenate([figures[each] for each in coded]), previous.get("coarseness")
            )
        for parameter, own in tiles_of.items():
            if parameter in uncodable:
                parameter.keep_exactly(draft)
                parameter.keep_moments_exactly(draft)
            else:
                _store(parameter, own, draft, as_residual=bool(measured) and parameter in coded)
        return Encoded(measured)


@dataclasses.dataclass
class _Tile:
    parameter: Parameter
    piece: Piece
    survey: Survey | None = None
    record: bytes = b""
    code: Code | None = None
    step: float = 0.0
    """The quantization step at a coarseness of 1."""
    sensitivity: float = 1.0

    @property
    def size(self) -> int:
        return boxes.size(self.piece.box)


class _Search:
    """Finds the coarseness that meets the budget and keeps the bound."""

    def __init__(self, every: list[_Tile], codec: TiledCodec, probe: Probe | None) -> None:
        self._tiles, self._codec, self._probe = every, codec, probe

    def run(self, figures: np.ndarray, coarseness: float | None) -> dict[str, float]:
        """Encodes each tile, and returns what it measured, or nothing if no coarseness keeps the bound."""
        residual, weight, sensitivity, _, level_bits = figures.T
        sizes = np.array([tile.size for tile in self._tiles])
        sensitivity = self._share_out(sizes, residual, weight, sensitivity)
        changed = residual > 0  # frozen weights must neither add to the budget nor hide the others' error
        weight_energy = math.fsum(changed * weight * sensitivity**2) or 1.0

        budget = max(self._codec.bits * sizes[changed].sum(), min(MIN_BUDGET, 8 * sizes[changed].sum()))
        # A vector has a level for each entry, which can take more than the whole budget.
        budget = max(budget - level_bits[changed].sum(), budget * 2 / 3)
        coarseness, error = self._fit_budget(budget, changed, level_bits, coarseness)
        measured = {"coarseness": coarseness}

        true_loss = self._loss({}) if self._probe else math.nan
        for _ in range(MAX_TRIES):
            measured["error"] = math.sqrt(error / weight_energy)
            excess = (measured["error"] / self._codec.max_error) ** 2
            if 0 < abs(true_loss) < math.inf:
                measured |= {"loss": true_loss, "restored_loss": self._loss(self._restored())}
                excess = (measured["restored_loss"] - true_loss) / abs(true_loss) / self._codec.max_loss_rise
            if excess <= 1 and all(map(math.isfinite, measured.values())):
                return measured
            coarseness *= min(0.95, max(0.3, 0.98 * excess**-0.35)) if 1 < excess < math.inf else 0.3
            error = self._quantize(coarseness)[1].sum()
        return {}

    def _share_out(
        self, sizes: np.ndarray, residual: np.ndarray, weight: np.ndarray, sensitivity: np.ndarray
    ) -> np.ndarray:
        """Sets each tile's step halfway, by ratio, between one weighted step for all and equal bits for all.

        One step gives the least error now, but spends most bits on layers such as the output's, which a
        resumed run mends quickly.
        """
        known = sensitivity > 0
        sensitivity = np.where(known, sensitivity, np.median(sensitivity[known]) if known.any() else 1.0)
        rms = sensitivity * np.sqrt(residual / sizes)
        typical = np.average(rms, weights=sizes * (rms > 0)) if rms.any() else 0.0
        steps = np.sqrt(rms * typical) / sensitivity
        steps *= [ROW_STEP if tiles.matrix_shape(tile.piece.box)[0] == 1 else 1 for tile in self._tiles]
        steps = np.minimum(steps, MAX_STEP * np.sqrt(np.maximum(weight, residual / MAX_GROWTH) / sizes))
        for tile, step, own_sensitivity in zip(self._tiles, steps, sensitivity, strict=True):
            tile.step, tile.sensitivity = step, own_sensitivity
        return sensitivity

    def _fit_budget(
        self, budget: float, changed: np.ndarray, level_bits: np.ndarray, coarseness: float | None
    ) -> tuple[float, float]:
        """Finds the budget's coarseness and its error by the secant method, starting from the parent's."""
        count = sum(tile.size for tile, counts in zip(self._tiles, changed, strict=True) if counts) or 1
        wanted, slope, before = budget / count, 1.0, None
        octaves = math.log2(np.clip(coarseness or 1.6 * 2**-wanted, *COARSENESS_RANGE))
        for tries_left in reversed(range(MAX_TRIES)):
            bits, errors = self._quantize(2**octaves)
            spent = (bits - level_bits)[changed].sum() / count
            fits = BUDGET_BAND[0] * wanted <= spent <= BUDGET_BAND[1] * wanted
            if fits or not tries_left or (before and before[1] == spent):
                break
            if before and octaves != before[0]:
                slope = min(2, max(0.1, (before[1] - spent) / (octaves - before[0])))
            before = octaves, spent
            octaves += (spent - wanted * sum(BUDGET_BAND) / 2) / slope
            octaves = float(np.clip(octaves, *np.log2(COARSENESS_RANGE)))
        return 2**octaves, errors.sum()

    def _quantize(self, coarseness: float) -> np.ndarray:
        """Quantizes every tile, and returns each one's bits and weighted squared error."""

        def quantize(tile: _Tile) -> tuple[float, float]:
            assert tile.survey is not None
            operands = take(tile.parameter.weight, tile.piece), tile.parameter.reference[tile.piece]
            tile.code, error = quantizer.quantize(
                tile.survey, *operands, coarseness * tile.step, self._codec.unbiased
            )
            tile.record = tile.code.pack()
            return 8 * len(tile.record), error * tile.sensitivity**2

        return _collect(quantize, self._tiles, 2).T

    def _restored(self) -> dict[trees.Path, trees.Leaf]:
        codes = {(tile.parameter, tile.piece): tile.code for tile in self._tiles}

        def restore(parameter: Parameter) -> Any:
            def part(piece: Piece) -> Any:
                code = codes[parameter, piece]
                assert code is not None
                values = code.residual(restoring=True) + as_float32(parameter.reference[piece])
                return pieces.round_to(values, parameter.weight.dtype).reshape(boxes.shape(piece.box))

            return parameter.like_original(
                {piece.box: values for piece, values in parameter.map(part).items()}
            )

        return {
            parameter.path: restore(parameter)
            for parameter in dict.fromkeys(tile.parameter for tile in self._tiles)
        }

    def _loss(self, replaced: dict[trees.Path, trees.Leaf]) -> float:
        assert self._probe is not None
        loss = self._probe(replaced)
        return float(collectives.all_gather(np.array([loss if jax.process_index() == 0 else 0]))[0])


def _collect(function: Callable[[_Tile], Sequence[float]], every: list[_Tile], width: int) -> np.ndarray:
    """Calls a function for each tile held here, and gathers every tile's row from its writer."""
    table = np.zeros((len(every), width))
    held = {number: tile for number, tile in enumerate(every) if tile.piece.is_held}
    for number, row in zip(held, pieces.in_threads(function, held.values()), strict=True):
        if held[number].piece.is_local:
            table[number] = row
    return collectives.all_gather(table)


def _survey(tile: _Tile) -> tuple[float, ...]:
    operands = *tile.parameter.take(tile.piece), tile.parameter.reference.get(tile.piece)
    tile.survey = quantizer.survey(tiles.matrix_shape(tile.piece.box), *operands)
    return *tile.survey.energies, 8 * len(_pack_levels(tile.survey.grid.levels))


def _has_useful_reference(parameter: Parameter, figures: np.ndarray) -> bool:
    residual, weight = figures[:, :2].sum(0)
    return parameter.has_reference and residual <= MAX_GROWTH * weight < math.inf


def _store(parameter: Parameter, own: list[_Tile], draft: Draft, as_residual: bool) -> None:
    """Adds a parameter to the draft. Its second moment shares its records, and its first is dropped."""
    held = {tile.piece: tile for tile in own if tile.survey}

    def finish(piece: Piece) -> bytes:
        tile = held[piece]
        code, tile.code = tile.code, None
        if as_residual and code:
            parameter.reference[piece] = _advance(parameter.reference[piece], code.residual(restoring=False))
            return tile.record
        assert tile.survey is not None
        return _pack_levels(tile.survey.grid.levels)

    locations = []
    if as_residual or "second" in parameter.moments:
        locations = draft.add_records(WEIGHTS, parameter.plan, parameter.map(finish), None, entry_bytes=0.25)
    if as_residual:
        stored = describe(parameter.weight, "weight")
        draft.leaves[parameter.path] = dataclasses.replace(
            stored, coding="tiled", pieces=locations, initial=parameter.initial
        )
    else:
        parameter.keep_exactly(draft)
    for role, (path, moment) in parameter.moments.items():
        coding, listed = (FACTORED, locations) if role == "second" else (DROPPED, [])
        draft.leaves[path] = dataclasses.replace(describe(moment, role), coding=coding, pieces=listed)


def _pack_levels(levels: Levels) -> bytes:
    levels.write(writer := BitWriter())
    return writer.finish()


@kernel
def _advance(_xp: Any, reference: Any, residual: Any) -> Any:
    reference = as_float32(reference)
    reference += residual  # in place on the host, or the heap would fragment
    return reference
