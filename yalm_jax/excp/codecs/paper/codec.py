"""The codec of the ExCP paper: residual, joint pruning, and 4-bit k-means codebooks.

With weights W, moments m and v, and the reconstructed predecessor R, for each parameter:

1. D = W - R. Keep the entries with |D| > median|D| * min(2.5, α / sqrt(mean v)).
2. Keep m and v where D is kept and |m| > β * mean|m|.
3. Replace what is kept by the nearest of 15 k-means centres; symbol 0 stands for zero.
"""

import functools
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from yalm_jax.excp.arrays import boxes, tiles, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.host import off_heap
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.codecs.paper import histogram
from yalm_jax.excp.codecs.paper.histogram import BINS, MAGNITUDES, bin_of, count
from yalm_jax.excp.codecs.protocol import Codec, Coding, Encoded, Parameter
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.manifest import STATE, WEIGHTS, StoredArray
from yalm_jax.excp.format.pieces import Piece
from yalm_jax.excp.format.writer import Draft
from yalm_jax.parallel import peers

MAX_LAYERS = 1024
ALPHA = 5e-5
BETA = 2.0
MAX_FACTOR = 2.5
FACTOR_WITHOUT_V = 0.5
"""The paper has no rule for an optimizer without a second moment, so prune cautiously."""
MIN_KEPT_ENERGY = 0.05
"""A residual whose entries are all of one size falls under the threshold whole. That earns a warning."""
MIN_SIZE_TO_WARN = 4096
"""A norm's few entries often move all alike for a while, and catch up later."""
_ORDERS = ("first", "second")


def _add_decoded(leaf: StoredArray, piece: Piece, record: bytes, values: np.ndarray, _: bool) -> None:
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
    min_size = 128  # below this a codebook saves next to nothing

    def bytes_per_parameter(self, keyframe: bool) -> float:
        return 4 if keyframe else 0.6

    def encode(self, parameters: list[Parameter], draft: Draft, *_: object) -> Encoded:
        kept, errors = {}, {}
        for parameter in parameters:
            kept[parameter] = (encoder := _Encoder(parameter, draft)).run()
            errors[parameter.path] = math.fsum(encoder.errors)
        lagging = [
            trees.path_name(parameter.path)
            for parameter, share in kept.items()
            if share < MIN_KEPT_ENERGY and parameter.weight.size >= MIN_SIZE_TO_WARN
        ]
        if not lagging:
            return Encoded(errors=errors)
        names = ", ".join(lagging[:3]) + (" and more" if len(lagging) > 3 else "")
        return Encoded(
            errors=errors,
            warning=f"The paper's pruning dropped nearly all of the change in {names}, "
            "so the restored values lag behind. Use another codec.",
        )


class _Encoder:
    """Encodes one parameter. Stacked layers each have their own histograms and codebooks."""

    def __init__(self, parameter: Parameter, draft: Draft) -> None:
        self._parameter, self._draft, self._weight = parameter, draft, parameter.weight
        shape = self._weight.shape
        self._layers = shape[0] if 0 in tiles.stack_axes(shape) and shape[0] <= MAX_LAYERS else 1
        self._residuals: dict[Box, np.ndarray] = {}
        self._kept: dict[Box, np.ndarray] = {}
        self.errors: list[float] = []
        """The sum of each tile's squared errors, before a restore rounds it to its type."""

    def run(self) -> float:
        """Adds the parameter to the draft, and returns the share of the residual's energy kept."""
        parameter, draft = self._parameter, self._draft
        # The paper takes every residual against the checkpoint before, so a keyframe has none.
        has_residual = parameter.reference is not None and parameter.reference is parameter.previous
        counts = self._count(functools.partial(self._survey, has_residual), 4)
        residual, first, second, outgrown = counts.swapaxes(0, 1)
        has_codable_moments = not counts[:, 1:3, histogram.UNCODABLE].any()
        # Against a predecessor that is no closer than zero, 4 bits would leave nothing of the weights.
        is_helpful = outgrown.sum() <= self._weight.size / 2 and not residual[:, histogram.UNCODABLE].any()

        share = 1.0
        if has_residual and is_helpful and has_codable_moments:
            share = self._encode_residual(residual, second)
        else:
            draft.add_exact_array(parameter.path, self._weight, "weight")
        if not has_codable_moments:
            for role, (path, moment) in parameter.moments.items():
                draft.add_exact_array(path, moment, role)
        elif parameter.moments:
            self._encode_moments(first)
        return share

    def _survey(self, has_residual: bool, box: Box) -> list[np.ndarray]:
        """The histograms of the residual and the moments, and how many entries the residual outgrew."""
        residual, outgrown = None, count(None)
        if has_residual:
            assert self._parameter.reference
            weight = _flat(self._weight.read(box))
            with np.errstate(all="ignore"):
                residual = self._residuals[box] = off_heap(weight - _flat(self._parameter.reference(box)))
            outgrown[0] = np.count_nonzero(abs(residual) > abs(weight))
        return [count(residual), *map(count, self._moments(box)), outgrown]

    def _encode_residual(self, residuals: np.ndarray, seconds: np.ndarray) -> float:
        books = []
        for residual, second in zip(residuals, seconds, strict=True):
            factor = FACTOR_WITHOUT_V
            if second.any():
                root = math.sqrt(histogram.mean_magnitude(second))
                factor = min(MAX_FACTOR, ALPHA / root) if root else MAX_FACTOR
            threshold = histogram.median_magnitude(residual) * factor
            books.append(histogram.codebook(residual * (threshold < MAGNITUDES)))

        def quantize(box: Box) -> bytes:
            (centres, symbol_of_bin), residual = books[self._layer_of(box)], self._residuals.pop(box)
            symbols = symbol_of_bin.take(bin_of(residual))
            errors = residual - _table(centres).take(symbols)
            self.errors.append(np.square(errors, dtype=np.float64).sum())
            self._kept[box] = symbols != 0
            even = np.pad(symbols, (0, symbols.size % 2))
            return entropy.pack_bytes(even[::2] + even[1::2] * np.uint8(16))

        stored = self._draft.add_array(self._parameter.path, self._weight, "weight", WEIGHTS, "residual")
        stored.codebooks = np.stack([centres for centres, _ in books]).tobytes()
        stored.initial = self._parameter.initial
        self._add_records([self._parameter.path], quantize)
        energy, is_kept = residuals * MAGNITUDES**2, np.array([symbols != 0 for _, symbols in books])
        return energy[is_kept].sum() / energy.sum() if energy.any() else 1.0

    def _encode_moments(self, firsts: np.ndarray) -> None:
        limits = [
            np.float32(BETA * histogram.mean_magnitude(first) if first.any() else 0) for first in firsts
        ]

        def pruned(box: Box) -> tuple[list[np.ndarray | None], np.ndarray]:
            first, _ = moments = self._moments(box)
            kept = (
                np.ones(boxes.size(box), bool) if first is None else abs(first) > limits[self._layer_of(box)]
            )
            return moments, kept & self._kept.get(box, True)  # an exact weight has lost nothing

        def survey(box: Box) -> list[np.ndarray]:
            moments, kept = pruned(box)
            return [count(moment, kept) for moment in moments]

        books = [list(map(histogram.codebook, layer)) for layer in self._count(survey, 2)]

        def quantize(box: Box) -> bytes:
            moments, kept = pruned(box)
            symbols = np.zeros(kept.size, np.uint8)
            for moment, (_, symbol_of_bin), place in zip(
                moments, books[self._layer_of(box)], (1, 16), strict=True
            ):
                if moment is not None:
                    symbols += symbol_of_bin.take(bin_of(moment)) * np.uint8(place)
            return entropy.pack_bytes(symbols * kept)

        for role, (path, moment) in self._parameter.moments.items():
            centres = [layer[_ORDERS.index(role)][0] for layer in books]
            self._draft.add_array(path, moment, role, STATE, "moment").codebooks = np.stack(centres).tobytes()
        self._add_records([path for path, _ in self._parameter.moments.values()], quantize)

    def _count(self, survey: Callable[[Box], list[np.ndarray]], histograms: int) -> np.ndarray:
        """Sums the tiles' histograms over all processes, into [layers, histograms, BINS]."""
        total = np.zeros((self._layers, histograms, BINS), np.int64)
        for box, counts in zip(self._weight.tiles, in_threads(survey, self._weight.tiles), strict=True):
            total[self._layer_of(box)] += counts
        return peers.all_sum(total)

    def _add_records(self, paths: list[trees.Path], quantize: Callable[[Box], bytes]) -> None:
        for box, record in zip(self._weight.tiles, in_threads(quantize, self._weight.tiles), strict=True):
            self._draft.add_coded(paths, box, record)

    def _moments(self, box: Box) -> list[np.ndarray | None]:
        moments = self._parameter.moments
        return [_flat(moments[role][1].read(box)) if role in moments else None for role in _ORDERS]

    def _layer_of(self, box: Box) -> int:
        return box[0][0] if self._layers > 1 else 0


def _flat(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False).reshape(-1)


def _table(centres: np.ndarray) -> np.ndarray:
    # Adding -0.0 changes no value, not even the sign of a zero.
    return np.concatenate([np.array([-0.0], np.float32), centres.astype(np.float32)])
