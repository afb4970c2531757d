"""Decodes the coding `tiled`, which versions 1 and 2 of the format have. See docs/reference/format.md.

Rows are sorted by level and cut into blocks. Each column of a block is a *lane* of a four-state trellis, and
lanes of one class share their statistics.
"""

import numpy as np

from yalm_jax.excp.codecs.tiled.golomb import BitReader
from yalm_jax.excp.codecs.tiled.levels import MAX_LEVEL, Levels, relative_steps
from yalm_jax.excp.codecs.tiled.low_rank import Factors

MAX_LANE, MAX_CLASSES = 64, 16
SHIFT_UNIT, BOOST_UNIT = 1 / 64, 1 / 32


@np.errstate(all="ignore")
def apply(record: bytes, shape: tuple[int, int], values: np.ndarray, restoring: bool) -> None:
    """Turns a vector of the predecessor's fp32 values into the tile's."""
    reader = BitReader(record)
    levels, step, header = Levels.read(reader, shape), reader.real(), reader.integers(5)
    length, classes, rank = map(int, header[2:])
    if not (
        0 < length <= min(MAX_LANE, shape[0])
        and 0 < classes <= min(MAX_CLASSES, shape[1])
        and 0 <= rank <= min(shape)
        and abs(header[:2]).max() <= MAX_LEVEL
    ):
        raise ValueError("a tile's layout does not fit its shape")
    exponents, shifts, boosts = (reader.integers(size) for size in (rank, classes, classes))
    shifts, boosts = shifts * SHIFT_UNIT, boosts * BOOST_UNIT
    if not 0 < step < np.inf or abs(shifts).max() > 1 or not 0 <= boosts.min() <= boosts.max() <= 1:
        raise ValueError("a tile's step or one of its scales is out of range")
    factors = Factors.read(reader, exponents, shape)

    rows, columns = levels.floored(header[:2])
    middles = np.minimum(np.arange(0, shape[0], length) + length // 2, shape[0] - 1)
    lane_levels = np.add.outer(np.sort(rows)[middles], columns).reshape(-1)
    by_level = np.argsort(lane_levels, kind="stable")
    widths = [part.size for part in np.array_split(by_level, classes)]
    lanes = _read_lanes(reader, length, widths).astype(np.float32)
    lanes += lanes.clip(-1, 1) * np.repeat(shifts, widths).astype(np.float32)
    lanes *= np.repeat(1 + restoring * boosts, widths).astype(np.float32)

    blocks = lanes.take(np.argsort(by_level), axis=1).reshape(length, -1, shape[1])
    block, place = np.divmod(np.argsort(np.argsort(rows, kind="stable")), length)
    residual = blocks[place, block]
    if rank:
        residual += factors.product()
    row_steps, column_steps = relative_steps((rows, columns))
    residual *= (step * row_steps)[:, None] * column_steps
    values += residual.reshape(-1)

    words = np.frombuffer(reader.string(reader.bits_left() // 64 * 8), ">u4").astype(np.uint32)
    positions, outliers = words.reshape(2, -1)
    if positions.max(initial=0) >= values.size:
        raise ValueError("an outlier lies outside its tile")
    values[positions] = outliers.view(np.float32)


def _read_lanes(reader: BitReader, length: int, widths: list[int]) -> np.ndarray:
    """Reads several groups of lanes. They advance together, since many small steps fight for the GIL."""
    evens, odds = [], []
    for size in (length * width for width in widths):
        odd_count = min(size, reader.number(size.bit_length()))
        evens.append(reader.integers(size - odd_count))
        odds.append(reader.integers(odd_count))
    streams = [np.concatenate(evens), np.concatenate(odds)]
    pool = np.concatenate(streams)
    if max(pool.max(), -pool.min()) >= 1 << 14:
        raise ValueError("an entry of the grid is too large")
    pool *= 2
    pool[streams[0].size :] -= np.sign(streams[1])
    starts = np.cumsum([0, *(stream.size for stream in evens + odds)])
    cursors, bounds = starts[:-1].copy(), np.cumsum([0, *widths])

    lanes, state = np.empty((length, bounds[-1]), np.int16), np.zeros(bounds[-1], np.int16)
    # The lanes in an even state are marked in the first half, and those in an odd one in the second.
    width, marks = bounds[-1], np.empty((2, bounds[-1]), bool)
    edges, rank = np.concatenate([bounds, width + bounds[1:]]), np.arange(width)
    for row in lanes:
        is_odd = state & 1
        np.logical_not(np.not_equal(is_odd, 0, out=marks[1]), out=marks[0])
        places = marks.reshape(-1).nonzero()[0]
        firsts = places.searchsorted(edges)
        counts = firsts[1:] - firsts[:-1]
        sources = (cursors - firsts[:-1]).repeat(counts)
        sources += rank
        cursors += counts
        places[firsts[len(widths)] :] -= width
        row[places] = pool.take(sources, mode="clip")
        state = 2 * is_odd + ((state ^ row) >> 1 & 1)
    if not (np.array_equal(cursors, starts[1:]) and streams[1].all()):
        raise ValueError("a lane leaves its trellis")
    return lanes
