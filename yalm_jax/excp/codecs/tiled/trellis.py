"""Trellis-coded quantization (Marcellin and Fischer, 1990), with four states.

A *lane* is a column of integers. Each one's parity is fixed by those before it, so it costs the bits of a
grid of spacing 2; but the search chooses the whole lane at once, and gets close to the error of a finer
grid. Near one bit an entry, that is worth a sixth of the squared error.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter

_START = np.array([[0], [1e9], [1e9], [1e9]], np.float32)
_STATE_BITS = np.array([[1], [2], [4], [8]], np.uint8)


def search(xp: Any, targets: Any, odd_cost: Any) -> Any:
    """Viterbi search: the allowed integers nearest to [length, lanes] targets. Odd ones cost extra."""

    parities = np.array([[0], [1]], np.float32)
    surcharge = parities * odd_cost

    def forward(totals: Any, row: Any) -> tuple[Any, Any]:
        """State s is reached from s >> 1 or from 2 + (s >> 1), by integers whose parity is s >> 1."""
        distance = abs(row - _nearest(xp, row, parities))
        cost = xp.stack([distance, 2 - distance], axis=1)  # to the remainders [[0, 2], [1, 3]] modulo 4
        cost *= cost
        cost += surcharge[:, None]
        lower, upper = totals[:2, None] + cost, totals[2:, None] + cost[:, ::-1]
        came_from_upper = (upper < lower).reshape(4, -1) * _STATE_BITS
        return xp.minimum(lower, upper).reshape(4, -1), came_from_upper.sum(0, dtype=np.uint8)

    def backward(state: Any, came_from_upper: Any) -> tuple[Any, Any]:
        upper, parity = (came_from_upper >> state) & 1, state >> 1
        return parity + upper * 2, parity + ((state & 1) ^ upper) * 2

    totals, choices = _scan(xp, forward, xp.tile(_START, targets.shape[1]), targets)
    _, remainders = _scan(xp, backward, totals.argmin(0).astype(np.uint8), choices, reverse=True)
    return _nearest(xp, targets, remainders.astype(np.float32))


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
    cursors, bounds = starts[:-1].reshape(2, -1).copy(), np.cumsum([0, *widths])

    lanes, state = np.empty((length, bounds[-1]), np.int16), np.zeros(bounds[-1], np.int16)
    rank = np.arange(bounds[-1])
    for row in lanes:
        is_odd = state & 1
        mask = is_odd.astype(bool)
        for places, cursor in zip((np.flatnonzero(~mask), np.flatnonzero(mask)), cursors, strict=True):
            firsts = places.searchsorted(bounds)
            counts = firsts[1:] - firsts[:-1]
            row[places] = pool.take(
                np.repeat(cursor - firsts[:-1], counts) + rank[: places.size], mode="clip"
            )
            cursor += counts
        state = 2 * is_odd + ((state ^ row) >> 1 & 1)
    if not (np.array_equal(cursors.reshape(-1), starts[1:]) and streams[1].all()):
        raise ValueError("a lane leaves its trellis")
    return lanes


def _nearest(xp: Any, targets: Any, remainder: Any) -> Any:
    quarters = targets - remainder
    quarters *= 0.25
    nearest = xp.rint(quarters)
    nearest *= 4
    nearest += remainder
    return nearest


def _scan(xp: Any, step: Callable[..., Any], carry: Any, rows: Any, reverse: bool = False) -> tuple[Any, Any]:
    if xp is not np:
        return jax.lax.scan(step, carry, rows, reverse=reverse)
    outputs = np.empty(rows.shape, np.uint8)
    for number in range(len(rows))[:: -1 if reverse else 1]:
        carry, outputs[number] = step(carry, rows[number])
    return carry, outputs
