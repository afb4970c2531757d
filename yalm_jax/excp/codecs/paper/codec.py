"""The codec of the ExCP paper: residual, joint pruning, and 4-bit k-means codebooks.

With weights W, moments m and v, and the reconstructed predecessor R, for each parameter:

1. D = W - R. Keep the entries with |D| > median|D| * min(2.5, α / sqrt(mean v)).
2. Keep m and v where D is kept and |m| > β * mean|m|.
3. Replace what is kept by the nearest of 15 k-means centres; symbol 0 stands for zero.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays import boxes, collectives, pieces, trees
from yalm_jax.excp.arrays.pieces import Piece, as_float32, kernel, off_heap, take
from yalm_jax.excp.arrays.roles import ParameterPaths
from yalm_jax.excp.codecs.paper import histogram
from yalm_jax.excp.codecs.paper.histogram import BINS, MAGNITUDES, bin_of, count
from yalm_jax.excp.codecs.parameter import Parameter
from yalm_jax.excp.codecs.protocol import Codec, Coding, Encoded
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.manifest import STATE, WEIGHTS, Location, StoredArray
from yalm_jax.excp.format.writer import Draft, describe

MIN_SIZE = 128
"""Below this a codebook saves next to nothing."""
ALPHA = 5e-5
BETA = 2.0
MAX_FACTOR = 2.5
FACTOR_WITHOUT_V = 0.5
"""The paper has no rule for an optimizer without a second moment, so prune cautiously."""
MIN_KEPT_ENERGY = 0.05
"""A residual whose entries are all of one size falls under the threshold whole. That earns a warning."""
MIN_SIZE_TO_WARN = 4096
"""A norm's few entries often move all alike for a while, and catch up later."""


@dataclasses.dataclass
class _Survey:
    """Histograms, one row for each layer."""

    residual: np.ndarray
    first: np.ndarray
    second: np.ndarray
    outgrown: int
    """Entries whose residual is larger than the weight itself."""


def _add_decoded(leaf: StoredArray, piece: Location, record: bytes, values: np.ndarray, _: bool) -> None:
    """Adds a piece's residual, or its moment, to a vector of fp32 values."""
    codebooks = np.frombuffer(leaf.codebooks or b"", ml_dtypes.bfloat16).reshape(-1, histogram.CODEBOOK_SIZE)
    by_layer = len(codebooks) != 1
    if by_layer and ((len(codebooks),) != leaf.shape[:1] or boxes.size(piece.box[:1]) != 1):
        raise ValueError("codebooks do not match their array")
    table = _table(codebooks[piece.box[0][0] if by_layer else 0])
    low, high = np.tile(table, 16), np.repeat(table, 16)
    if leaf.coding == "moment":
        positions, symbols = entropy.unpack_bytes(record, values.size)
        values[positions] += (low if leaf.role == "first" else high).take(symbols)
        return
    # A complex number is two floats, so each byte's two symbols are looked up and added at once.
    pairs = np.stack([low, high], axis=1).view(np.complex64).ravel()
    even = values if values.size % 2 == 0 else np.append(values, np.float32(0))
    positions, symbols = entropy.unpack_bytes(record, even.size // 2)
    even.view(np.complex64)[positions] += pairs.take(symbols)
    if even is not values:
        values[:] = even[:-1]


_CODINGS = {
    "residual": Coding(("weight",), _add_decoded),
    "moment": Coding(("first", "second"), _add_decoded),
}


class PaperCodec(Codec):
    """The codec `paper`."""

    codings = _CODINGS

    def bytes_per_parameter(self, keyframe: bool) -> float:
        return 4 if keyframe else 0.6

    def cut(self, paths: ParameterPaths, leaves: Mapping[trees.Path, trees.Leaf]) -> Parameter | None:
        return Parameter(paths, leaves) if leaves[paths.weight].size >= MIN_SIZE else None

    def encode(self, parameters: list[Parameter], draft: Draft, *_: object) -> Encoded:
        kept = {parameter: _encode(parameter, draft) for parameter in parameters}
        lagging = [
            trees.path_name(parameter.path)
            for parameter, share in kept.items()
            if share < MIN_KEPT_ENERGY and parameter.weight.size >= MIN_SIZE_TO_WARN
        ]
        if not lagging:
            return Encoded()
        names = ", ".join(lagging[:3]) + (" and more" if len(lagging) > 3 else "")
        return Encoded(
            warning=f"The paper's pruning dropped nearly all of the change in {names}, "
            "so the restored values lag behind. Use another codec."
        )


def _encode(parameter: Parameter, draft: Draft) -> float:
    """Adds a weight and its moments to the draft, and returns the share of the residual's energy kept."""
    counts = _count_pieces(
        parameter, lambda piece: _survey(*parameter.take(piece), parameter.reference.get(piece)), 4
    )
    survey = _Survey(counts[:, 0], counts[:, 1], counts[:, 2], int(counts[:, 3].sum()))
    codable_moments = not counts[:, 1:3, histogram.UNCODABLE].any()
    # Against a predecessor that is no closer than zero, 4 bits would leave nothing of the weights.
    helpful = (
        survey.outgrown <= parameter.weight.size / 2 and not survey.residual[:, histogram.UNCODABLE].any()
    )

    symbols: dict[Piece, Any] = {}
    kept = 1.0
    if parameter.has_reference and helpful and codable_moments:
        symbols, kept = _encode_residual(parameter, draft, survey)
    else:
        parameter.keep_exactly(draft)
    if not codable_moments:
        parameter.keep_moments_exactly(draft)
    elif parameter.moments:
        _encode_moments(parameter, draft, survey, symbols)
    return kept


def _encode_residual(parameter: Parameter, draft: Draft, survey: _Survey) -> tuple[dict[Piece, Any], float]:
    books = []
    for residual, second in zip(survey.residual, survey.second, strict=True):
        factor = FACTOR_WITHOUT_V
        if second.any():
            root = math.sqrt(histogram.mean_magnitude(second))
            factor = min(MAX_FACTOR, ALPHA / root) if root else MAX_FACTOR
        books.append(
            histogram.codebook(residual * (histogram.median_magnitude(residual) * factor < MAGNITUDES))
        )

    energy = survey.residual * MAGNITUDES**2
    kept = (
        energy[np.array([symbols != 0 for _, symbols in books])].sum() / energy.sum() if energy.any() else 1.0
    )

    def quantize(piece: Piece) -> Any:
        centres, symbol_of_bin = books[parameter.layer_of(piece)]
        weight, reference = take(parameter.weight, piece), parameter.reference[piece]
        packed, parameter.reference[piece] = _quantize_residual(
            weight, reference, symbol_of_bin, _table(centres)
        )
        return off_heap(packed)

    symbols = parameter.map(quantize)
    draft.leaves[parameter.path] = dataclasses.replace(
        describe(parameter.weight, "weight"),
        coding="residual",
        pieces=draft.add_records(WEIGHTS, parameter.plan, symbols, entropy.pack_bytes, entry_bytes=0.5),
        codebooks=np.stack([centres for centres, _ in books]).tobytes(),
        initial=parameter.initial,
    )
    return symbols, kept


def _encode_moments(
    parameter: Parameter, draft: Draft, survey: _Survey, weight_symbols: dict[Piece, Any]
) -> None:
    limits = [
        np.float32(BETA * histogram.mean_magnitude(first) if first.any() else 0) for first in survey.first
    ]

    def operands(piece: Piece) -> tuple[Any, ...]:
        return *parameter.take(piece)[1:], weight_symbols.get(piece), limits[parameter.layer_of(piece)]

    kept = _count_pieces(parameter, lambda piece: _survey_kept(*operands(piece)), 2)
    books = [[histogram.codebook(counts) for counts in layer] for layer in kept]

    def quantize(piece: Piece) -> Any:
        symbol_of_bin = [symbols for _, symbols in books[parameter.layer_of(piece)]]
        return off_heap(_quantize_moments(*operands(piece), *symbol_of_bin))

    symbols = parameter.map(quantize)
    locations = draft.add_records(STATE, parameter.plan, symbols, entropy.pack_bytes, entry_bytes=1)
    for role, (path, moment) in parameter.moments.items():
        order = ("first", "second").index(role)
        codebooks = np.stack([layer[order][0] for layer in books]).tobytes()
        stored = describe(moment, role)
        draft.leaves[path] = dataclasses.replace(
            stored, coding="moment", pieces=locations, codebooks=codebooks
        )


def _count_pieces(parameter: Parameter, count_piece: Callable[[Piece], Any], histograms: int) -> np.ndarray:
    """Sums the pieces' histograms over all processes, into [layers, histograms, BINS]."""
    total = np.zeros((parameter.layers, histograms, BINS), np.int64)
    for piece, counts in zip(parameter.local, pieces.in_threads(count_piece, parameter.local), strict=True):
        total[parameter.layer_of(piece)] += np.asarray(counts)
    return collectives.all_sum(total)


def _table(centres: np.ndarray) -> np.ndarray:
    # Adding -0.0 changes no value, not even the sign of a zero.
    return np.concatenate([np.array([-0.0], np.float32), centres.astype(np.float32)])


@kernel
def _survey(xp: Any, weight: Any, first: Any, second: Any, reference: Any) -> Any:
    nothing = xp.zeros(BINS, np.int32)
    moments = [nothing if moment is None else count(xp, moment) for moment in (first, second)]
    if reference is None:
        return xp.stack([nothing, *moments, nothing])
    residual = as_float32(weight) - as_float32(reference)
    outgrown = xp.count_nonzero(xp.abs(residual) > xp.abs(as_float32(weight)))
    return xp.stack([count(xp, residual), *moments, (xp.arange(BINS) == 0) * outgrown])


@kernel
def _quantize_residual(
    xp: Any, weight: Any, reference: Any, symbol_of_bin: Any, table: Any
) -> tuple[Any, Any]:
    reference = as_float32(reference)
    symbols = symbol_of_bin.take(bin_of(as_float32(weight) - reference), mode="clip")
    reference += table.take(symbols, mode="clip")  # in place on the host, or the heap would fragment
    even = xp.pad(symbols, (0, 1)) if symbols.size % 2 else symbols
    return even[::2] + even[1::2] * np.uint8(16), reference


def _kept(xp: Any, first: Any, second: Any, weight_symbols: Any, limit: Any) -> Any:
    kept = xp.ones(second.size, bool) if first is None else abs(as_float32(first)) > limit
    if weight_symbols is None:  # an exact weight has lost nothing
        return kept
    halves = xp.stack([(weight_symbols & 15) != 0, weight_symbols > 15], axis=1)
    return kept & halves.reshape(-1)[: kept.size]


@kernel
def _survey_kept(xp: Any, first: Any, second: Any, weight_symbols: Any, limit: Any) -> Any:
    kept = _kept(xp, first, second, weight_symbols, limit)
    return xp.stack([xp.zeros(BINS, np.int32) if m is None else count(xp, m, kept) for m in (first, second)])


@kernel
def _quantize_moments(
    xp: Any, first: Any, second: Any, weight_symbols: Any, limit: Any, *symbol_of_bin: Any
) -> Any:
    halves = [
        symbols.take(bin_of(moment), mode="clip") * np.uint8(place)
        for moment, symbols, place in zip((first, second), symbol_of_bin, (1, 16), strict=True)
        if moment is not None
    ]
    return sum(halves[1:], halves[0]) * _kept(xp, first, second, weight_symbols, limit)
