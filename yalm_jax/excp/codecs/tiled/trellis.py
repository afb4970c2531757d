"""Trellis-coded quantization (Marcellin and Fischer, 1990), with eight states.

Two quantizers take turns: one has the points 2k + 1/2, and the other their negatives. Which of them codes an
entry is fixed by the entries before it, so an entry costs only the bits of a grid of spacing 2. But a search
chooses all entries together, and gets close to the error of a finer grid. With an entropy coder, normal
values take about 0.07 bits more than any code must, at every rate.

What is stored of a point is its *size*, the whole part of its magnitude. Its sign follows from the state.
"""

import numpy as np

from yalm_jax.excp.codecs.tiled.compiled import compiled

NOISE = 0.29
"""The mean squared error, where the grid is fine."""
LANES = 64
"""Entry t follows entry t - 64. Each such lane has a state of its own, so the loops are vectorised."""


def search(targets: np.ndarray) -> np.ndarray:
    """The sizes of the allowed points that are nearest to a vector of fp32 values."""
    rows = _in_lanes(targets)
    choices, sizes = np.empty(rows.shape, np.uint8), np.empty(rows.shape, np.uint16)
    totals = _forward(rows, choices)
    _backward(rows, choices, totals.argmin(0).astype(np.int32), sizes)
    return sizes.reshape(-1)[: targets.size]


def signs(sizes: np.ndarray) -> np.ndarray:
    """The signs of the points that have these sizes, as int8."""
    rows = _in_lanes(sizes)
    _walk(rows, found := np.empty(rows.shape, np.int8))
    return found.reshape(-1)[: sizes.size]


def _in_lanes(values: np.ndarray) -> np.ndarray:
    padding = -values.size % LANES
    return (np.pad(values, (0, padding)) if padding else values).reshape(-1, LANES)


# The trellis is Ungerboeck's, with the checks 13 and 04 in octal. State s uses the quantizer s % 2, and goes
# on to (s >> 1) ^ 5 * (s % 2) ^ 2 * (k % 2).


@compiled
def _forward(targets: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """Viterbi's recursion. Bit s of a choice is the parity of k on the best way into state s."""
    totals = np.full((8, LANES), 1e30, np.float32)
    totals[0] = 0
    half, quarter, two, four = np.float32(0.5), np.float32(0.25), np.float32(2), np.float32(4)
    for row in range(len(targets)):
        for lane in range(LANES):
            # The distances to each quantizer's nearest point with an even k. Those with an odd k lie between.
            first, second = targets[row, lane] - half, targets[row, lane] + half
            first = abs(first - four * np.rint(first * quarter))
            second = abs(second - four * np.rint(second * quarter))
            a, b = first * first, (two - first) * (two - first)
            c, d = second * second, (two - second) * (two - second)
            t0, t1, t2, t3 = totals[0, lane], totals[1, lane], totals[2, lane], totals[3, lane]
            t4, t5, t6, t7 = totals[4, lane], totals[5, lane], totals[6, lane], totals[7, lane]
            by_even = t0 + a, t2 + a, t4 + a, t6 + a, t3 + c, t1 + c, t7 + c, t5 + c
            by_odd = t4 + b, t6 + b, t0 + b, t2 + b, t7 + d, t5 + d, t3 + d, t1 + d
            choice = 0
            for state in range(8):
                is_odd = by_odd[state] < by_even[state]
                # Only differences matter, and so the totals stay small enough for fp32.
                totals[state, lane] = (by_odd[state] if is_odd else by_even[state]) - t0
                choice |= is_odd << state
            choices[row, lane] = choice
    return totals


@compiled
def _backward(targets: np.ndarray, choices: np.ndarray, states: np.ndarray, sizes: np.ndarray) -> None:
    """Follows each lane's choices back from its best last state."""
    for back in range(len(targets)):
        row = np.uint64(len(targets) - 1 - back)
        for lane in range(LANES):
            state = states[lane]
            parity, is_negated = (choices[row, lane] >> state) & 1, state >> 2
            states[lane] = ((state ^ (5 * is_negated) ^ (2 * parity)) << 1) | is_negated
            target = -targets[row, lane] if is_negated else targets[row, lane]
            origin = np.float32(0.5) + np.float32(2 * parity)
            point = origin + np.float32(4) * np.rint((target - origin) * np.float32(0.25))
            sizes[row, lane] = np.int32(abs(point))


@compiled
def _walk(sizes: np.ndarray, signs: np.ndarray) -> None:
    states = np.zeros(LANES, np.uint16)
    for row in range(len(sizes)):
        for lane in range(LANES):
            state, size = states[lane], sizes[row, lane]
            signs[row, lane] = 1 - 2 * ((state ^ size) & 1)
            states[lane] = (state >> 1) ^ (5 * (state & 1)) ^ ((size + 1) & 2)
