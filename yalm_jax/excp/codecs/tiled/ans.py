"""Codes many small natural numbers at their entropy, with range asymmetric numeral systems (Duda, 2013).

Each number has a *class*, and each class has a table of how often each *token* occurs, which is stored. A
token gives a number's three leading bits, and the others are stored as they are.
"""

import numpy as np

from yalm_jax.excp.codecs.tiled.compiled import compiled
from yalm_jax.excp.codecs.tiled.golomb import BitReader, BitWriter

PRECISION = 12
TOTAL = 1 << PRECISION
"""The sum of a table's frequencies."""
LOWEST = 1 << 31
"""The least state of the coder. The greatest is just under 2³² times that."""
TOKENS = 48
LOW_BITS = np.array([max(token // 4 - 1, 0) for token in range(TOKENS)], np.uint64)
LEAST = np.array([t if t < 8 else (4 + t % 4) << (t // 4 - 1) for t in range(TOKENS)], np.uint64)
"""The least number that has each token."""
MAX_NUMBER = int(LEAST[-1] + (1 << LOW_BITS[-1]) - 1)
TOKEN_OF = (np.searchsorted(LEAST, np.arange(MAX_NUMBER + 1), "right") - 1).astype(np.uint8)
MAX_ROOT = 1 << 12


def write(writer: BitWriter, numbers: np.ndarray, classes: np.ndarray, total: int) -> bytes:
    """Gives the tables of so many classes to the writer, and returns the stream that must follow its bits.

    The numbers are uint16, and their classes uint8.
    """
    assert numbers.max() <= MAX_NUMBER  # the compiled loops check no index
    _count(numbers, classes, TOKEN_OF, counts := np.zeros((total, TOKENS), np.int64))
    # A count is known only to about its square root, so finer figures would cost more than they save.
    roots = np.rint(np.sqrt(counts) / 2 + 0.25 * (counts > 0)).astype(np.int16)
    writer.number(used := int(np.flatnonzero(roots.any(0))[-1]) + 1, 6)
    writer.integers(roots[:, :used].reshape(-1))

    table = _frequencies(roots)
    states, words = np.full(2, LOWEST, np.uint64), np.empty(numbers.size, np.uint32)
    start = _encode(numbers, classes, TOKEN_OF, table, _starts(table), states, words)
    return states.astype("<u8").tobytes() + words[start:].astype("<u4").tobytes()


def read(reader: BitReader, classes: np.ndarray, total: int) -> np.ndarray:
    """Reverses `write`. It raises `ValueError` for a stream that does not end as it must."""
    if (used := reader.number(6)) > TOKENS:
        raise ValueError("a table has too many tokens")
    roots = np.zeros((total, TOKENS), np.int16)
    roots[:, :used] = reader.integers(total * used).reshape(total, used)
    if roots.min() < 0 or roots.max() > MAX_ROOT:
        raise ValueError("a table is out of range")
    table = _frequencies(roots)
    tokens = np.repeat(np.tile(np.arange(TOKENS, dtype=np.uint8), total), table.reshape(-1).astype(int))

    stream, numbers = reader.rest(), np.empty(classes.size, np.uint16)
    states = np.frombuffer(stream, "<u8", 2).astype(np.uint64)
    words = np.frombuffer(stream, "<u4", offset=16).astype(np.uint32)
    position = _decode(words, states, table, _starts(table), tokens, classes, numbers)
    if position != words.size or (states != LOWEST).any():
        raise ValueError("a stream of numbers does not end where its record does")
    return numbers


def _frequencies(roots: np.ndarray) -> np.ndarray:
    """Shares `TOTAL` out among each table's tokens, by the squares of their roots."""
    weights = roots.astype(np.int64) ** 2
    occurs = weights > 0
    spare = TOTAL - occurs.sum(1, keepdims=True)
    frequencies = occurs + weights * spare // np.maximum(weights.sum(1, keepdims=True), 1)
    frequencies[np.arange(len(roots)), weights.argmax(1)] += TOTAL - frequencies.sum(1)
    return frequencies.astype(np.uint16)


def _starts(frequencies: np.ndarray) -> np.ndarray:
    return np.cumsum(frequencies, axis=1, dtype=np.uint16) - frequencies


# Indices are unsigned throughout, or Numba would test each one for being counted from the end.


@compiled
def _count(numbers: np.ndarray, classes: np.ndarray, token_of: np.ndarray, counts: np.ndarray) -> None:
    for place in range(numbers.size):
        counts[classes[place], token_of[numbers[place]]] += 1


@compiled
def _encode(
    numbers: np.ndarray,
    classes: np.ndarray,
    token_of: np.ndarray,
    frequencies: np.ndarray,
    starts: np.ndarray,
    states: np.ndarray,
    words: np.ndarray,
) -> int:
    """Fills the words from their end, as the last number to go in is the first to come out.

    Two states take turns, so that the CPU can work on the next number before it is done with one.
    """
    state, other, start = states[0], states[1], words.size
    for back in range(numbers.size):
        place = np.uint64(numbers.size - 1 - back)
        state, other = other, state
        table, token = classes[place], token_of[numbers[place]]
        frequency, width = np.uint64(frequencies[table, token]), LOW_BITS[token]
        if state >> (np.uint64(63 - PRECISION) - width) >= frequency:
            start -= 1
            words[np.uint64(start)] = state
            state >>= np.uint64(32)
        state = (state << width) + (np.uint64(numbers[place]) - LEAST[token])
        state += (state // frequency) * (np.uint64(TOTAL) - frequency) + np.uint64(starts[table, token])
    states[0], states[1] = state, other
    return start


@compiled
def _decode(
    words: np.ndarray,
    states: np.ndarray,
    frequencies: np.ndarray,
    starts: np.ndarray,
    tokens: np.ndarray,
    classes: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Whatever the words are, it reads and writes only within its arrays."""
    state, other, position = states[0], states[1], 0
    for place in range(numbers.size):
        table, slot = np.uint64(classes[place]), state & np.uint64(TOTAL - 1)
        token = tokens[table * np.uint64(TOTAL) + slot]
        state = np.uint64(frequencies[table, token]) * (state >> np.uint64(PRECISION))
        state += slot - np.uint64(starts[table, token])
        rest = state >> LOW_BITS[token]
        numbers[place] = LEAST[token] + state - (rest << LOW_BITS[token])
        if rest < np.uint64(LOWEST):
            word = words[np.uint64(position)] if position < words.size else np.uint32(0)
            rest = (rest << np.uint64(32)) | np.uint64(word)
            position += 1
        state, other = other, rest
    states[0], states[1] = state, other
    return position
