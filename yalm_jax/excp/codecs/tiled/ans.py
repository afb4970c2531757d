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
STATES, MIN_FOR_STATES = 8, 1 << 17
"""So many states take turns in a long stream, so the CPU works on as many numbers. A short one has one."""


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
    states, words = np.full(_count_states(numbers.size), LOWEST, np.uint64), np.empty(numbers.size, np.uint32)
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
    _fill_slots(_frequencies(roots), slots := np.empty(total * TOTAL, np.uint32))

    stream, numbers = reader.rest(), np.empty(classes.size, np.uint16)
    states = np.frombuffer(stream, "<u8", _count_states(classes.size)).astype(np.uint64)
    words = np.frombuffer(stream, "<u4", offset=states.nbytes)
    position = _decode(np.append(words, np.uint32(0)), states, slots, classes, numbers)
    if position != words.size or (states != LOWEST).any():
        raise ValueError("a stream of numbers does not end where its record does")
    return numbers


def _count_states(length: int) -> int:
    return STATES if length >= MIN_FOR_STATES else 1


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
    """Fills the words from their end, as the last number to go in is the first to come out."""
    start, turns = words.size, np.uint64(states.size - 1)
    for back in range(numbers.size):
        place = np.uint64(numbers.size - 1 - back)
        state, table, token = states[place & turns], classes[place], token_of[numbers[place]]
        frequency, width = np.uint64(frequencies[table, token]), LOW_BITS[token]
        if state >> (np.uint64(63 - PRECISION) - width) >= frequency:
            start -= 1
            words[np.uint64(start)] = state
            state >>= np.uint64(32)
        state = (state << width) + (np.uint64(numbers[place]) - LEAST[token])
        state += (state // frequency) * (np.uint64(TOTAL) - frequency) + np.uint64(starts[table, token])
        states[place & turns] = state
    return start


@compiled
def _fill_slots(frequencies: np.ndarray, slots: np.ndarray) -> None:
    """Each slot gets, from its highest bits down, its token's frequency, its rank in that, and the token."""
    slot = np.uint64(0)
    for table in range(len(frequencies)):
        for token in range(TOKENS):
            for rank in range(frequencies[table, token]):
                slots[slot] = frequencies[table, token] << (PRECISION + 6) | rank << 6 | token
                slot += np.uint64(1)


@compiled
def _decode(
    words: np.ndarray, states: np.ndarray, slots: np.ndarray, classes: np.ndarray, numbers: np.ndarray
) -> int:
    """Whatever the words are, it stays within its arrays. There must be a spare word at their end."""
    position, last, turns = np.uint64(0), np.uint64(words.size - 1), np.uint64(states.size - 1)
    within, precision = np.uint64(TOTAL - 1), np.uint64(PRECISION)
    for place in range(numbers.size):
        state = states[np.uint64(place) & turns]
        slot = np.uint64(slots[np.uint64(classes[place]) << precision | state & within])
        token, rank = slot & np.uint64(63), slot >> np.uint64(6) & within
        state = (slot >> np.uint64(PRECISION + 6)) * (state >> precision) + rank
        rest = state >> LOW_BITS[token]
        numbers[place] = LEAST[token] + state - (rest << LOW_BITS[token])
        if rest < np.uint64(LOWEST):
            rest = rest << np.uint64(32) | np.uint64(words[min(position, last)])
            position += np.uint64(1)
        states[np.uint64(place) & turns] = rest
    return int(position)
