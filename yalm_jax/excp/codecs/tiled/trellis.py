"""Trellis-coded quantization (Marcellin and Fischer, 1990), with four states.

A *lane* is a column of integers. Each one's parity is fixed by those before it, so it costs the bits of a
grid of spacing 2; but the search chooses the whole lane at once, and gets close to the error of a finer
grid. Near one bit an entry, that is worth a sixth of the squared error.
"""

import numpy as np

from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter

_START = np.array([[0], [1e9], [1e9], [1e9]], np.float32)
_STATE_BITS = np.array([[1], [2], [4], [8]], np.uint8)


def search(targets: np.ndarray, odd_cost: np.ndarray) -> np.ndarray:
    """Viterbi search: the allowed integers nearest to [length, lanes] targets. Odd ones cost extra."""
    parities = np.array([[0], [1]], np.float32)
    surcharge, totals = parities * odd_cost, np.tile(_START, targets.shape[1])
    choices = np.empty(targets.shape, np.uint8)
    # State s is reached from s >> 1 or from 2 + (s >> 1), by integers whose parity is s >> 1.
    for row, came_from_upper in zip(targets, choices, strict=True):
        distance = abs(row - _nearest(row, parities))
        cost = np.stack([distance, 2 - distance], axis=1)  # to the remainders [[0, 2], [1, 3]] modulo 4
        cost *= cost
        cost += surcharge[:, None]
        lower, upper = totals[:2, None] + cost, totals[2:, None] + cost[:, ::-1]
        came_from_upper[:] = ((upper < lower).reshape(4, -1) * _STATE_BITS).sum(0, dtype=np.uint8)
        totals = np.minimum(lower, upper).reshape(4, -1)

    state, remainders = totals.argmin(0).astype(np.uint8), np.empty(targets.shape, np.float32)
    for came_from_upper, remainder in zip(choices[::-1], remainders[::-1], strict=True):
        upper, parity = (came_from_upper >> state) & 1, state >> 1
        state, remainder[:] = parity + upper * 2, parity + ((state & 1) ^ upper) * 2
    return _nearest(targets, remainders)


def write(writer: BitWriter, lanes: np.ndarray) -> None:
    """Writes lanes: the even entries halved, then the odd ones as signs and halved magnitudes."""
    entries = lanes.reshape(-1)
    is_odd = (entries & 1).astype(bool)
    odd = entries.compress(is_odd)
    writer.number(odd.size, entries.size.bit_length())
    writer.integers(entries.compress(~is_odd) >> 1)
    writer.integers((odd + (odd > 0)) >> 1)


def read(reader: BitReader, length: int, widths: list[int]) -> np.ndarray:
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


def _nearest(targets: np.ndarray, remainder: np.ndarray) -> np.ndarray:
    quarters = targets - remainder
    quarters *= 0.25
    nearest = np.rint(quarters)
    nearest *= 4
    nearest += remainder
    return nearest
