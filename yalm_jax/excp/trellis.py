"""Trellis-coded quantization (Marcellin and Fischer, 1990), with four states.

A *lane* is a column of integers. Each one's parity is fixed by those before it, so it costs the bits of a
grid of spacing 2; but the search chooses the whole lane at once, and gets close to the error of a finer
grid. Near one bit an entry, that is worth a fifth of the squared error.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from yalm_jax.excp.golomb import Reader, Writer

_UNREACHABLE = 1e9


def search(xp: Any, targets: Any, odd_cost: Any) -> Any:
    """The allowed integers nearest to [length, lanes] targets. An odd one costs `odd_cost` more."""

    def forward(totals: Any, row: Any) -> tuple[Any, Any]:
        even, odd = abs(row - _nearest(xp, row, 0)), abs(row - _nearest(xp, row, 1))
        # The cost of the best integer with each remainder modulo 4.
        cost = even * even, odd * odd + odd_cost, xp.square(2 - even), xp.square(2 - odd) + odd_cost
        best, came_from_upper = [], np.uint8(0)
        for state in range(4):
            remainder = (state >> 1) + 2 * (state & 1)
            lower, upper = (
                totals[state >> 1] + cost[remainder],
                totals[2 + (state >> 1)] + cost[remainder ^ 2],
            )
            best.append(xp.minimum(lower, upper))
            came_from_upper = came_from_upper + (upper < lower).astype(np.uint8) * np.uint8(1 << state)
        return best, came_from_upper

    def backward(state: Any, came_from_upper: Any) -> tuple[Any, Any]:
        upper, parity = (came_from_upper >> state) & 1, state >> 1
        return parity + upper * 2, parity + ((state & 1) ^ upper) * 2

    start = [xp.full(targets.shape[1], cost, np.float32) for cost in (0, *[_UNREACHABLE] * 3)]
    totals, choices = _scan(xp, forward, start, targets)
    _, remainders = _scan(xp, backward, xp.stack(totals).argmin(0).astype(np.uint8), choices, reverse=True)
    return _nearest(xp, targets, remainders.astype(np.float32))


def write(writer: Writer, lanes: np.ndarray) -> None:
    """The halves of the even entries; then the odd ones, as signs and the halves of their magnitudes."""
    entries = lanes.reshape(-1)
    is_odd = (entries & 1).astype(bool)
    odd = entries.compress(is_odd)
    writer.number(odd.size, entries.size.bit_length())
    writer.integers(entries.compress(~is_odd) >> 1)
    writer.integers((odd + (odd > 0)) >> 1)


def read(reader: Reader, length: int, width: int) -> np.ndarray:
    size = length * width
    odd_count = min(size, reader.number(size.bit_length()))
    even, odd = reader.integers(size - odd_count), reader.integers(odd_count)
    pool = np.concatenate([2 * even, 2 * odd - np.sign(odd)])
    lanes, state = np.empty((length, width), np.int16), np.zeros(width, np.int16)
    place, odd_before = np.arange(width, dtype=np.int32), 0
    for number, row in enumerate(lanes):
        is_odd = state & 1
        odd_so_far = np.cumsum(is_odd, dtype=np.int32) + odd_before
        next_even = place + number * width - odd_so_far
        pool.take(next_even + is_odd * (odd_so_far + (even.size - 1) - next_even), out=row, mode="clip")
        state = 2 * is_odd + ((state ^ row) >> 1 & 1)
        odd_before = int(odd_so_far[-1])
    if odd_before != odd_count or not odd.all():
        raise ValueError("a lane leaves its trellis")
    return lanes


def _nearest(xp: Any, targets: Any, remainder: Any) -> Any:
    return xp.rint((targets - remainder) * 0.25) * 4 + remainder


def _scan(xp: Any, step: Callable[..., Any], carry: Any, rows: Any, reverse: bool = False) -> tuple[Any, Any]:
    if xp is not np:
        return jax.lax.scan(step, carry, rows, reverse=reverse)
    outputs = np.empty(rows.shape, np.uint8)
    for number in range(len(rows))[:: -1 if reverse else 1]:
        carry, outputs[number] = step(carry, rows[number])
    return carry, outputs
