"""Codes small signed integers at close to their entropy, in whole-array NumPy operations.

It serves all of a record but the grid. These lists are too short to pay for tables of their own, and a Rice
code needs only its parameter.
"""

from typing import Any

import numpy as np

MAX_MAGNITUDE = (1 << 15) - 1
MAX_LAYERS = 3
"""Magnitudes from here on are rare, and share one Rice code."""
MAX_SHIFT = 24


class BitWriter:
    """Builds a record in the codes of docs/format.md."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []

    def finish(self) -> bytes:
        return np.packbits(np.concatenate(self._parts)).tobytes()

    def number(self, value: int, width: int) -> None:
        self._parts.append(np.array([value >> place & 1 for place in reversed(range(width))], bool))

    def real(self, value: np.float32) -> None:
        self.number(int(value.view(np.uint32)), 32)

    def string(self, content: bytes) -> None:
        self._parts.append(np.unpackbits(np.frombuffer(content, np.uint8)).view(bool))

    def flags(self, places: np.ndarray, size: int) -> None:
        """Writes which of so many flags are set."""
        flags = np.zeros(size, bool)
        flags[places] = True
        self._write_nonzero(flags)

    def integers(self, values: np.ndarray) -> None:
        """Writes which values are not zero, their signs, which of those exceed one, and so on."""
        if not values.size:
            return
        values = self._write_nonzero(values)
        if not values.size:
            return
        self._parts.append(values < 0)
        rest = abs(values) - 1
        # Flags pay only while each removes most of what is left.
        layers = MAX_LAYERS if rest.mean() < 1.5 else 1
        self.number(layers, 2)
        for _ in range(1, layers):
            rest = self._write_nonzero(rest) - 1
        self._naturals(rest)

    def _write_nonzero(self, values: np.ndarray) -> np.ndarray:
        """Writes which are not zero, as the gaps between those of the rarer kind, and returns them."""
        if not values.size:
            return values
        flags = values != 0
        live = np.flatnonzero(flags)
        inverted = 2 * live.size > values.size
        marks = np.flatnonzero(~flags) if inverted else live
        self.number(inverted, 1)
        self.number(marks.size, values.size.bit_length())
        # Short gaps, in unary, are the flags themselves.
        if marks.size and marks[-1] + 1 < 3 * marks.size:
            self.number(0, 5)
            self._parts.append((flags != inverted)[: marks[-1] + 1])
        else:
            self._naturals(_gaps(marks))
        return values.take(live)

    def _naturals(self, values: np.ndarray) -> None:
        if not values.size:
            return
        guess = max(0, int(values.mean()).bit_length() - 1)
        shift = 0
        if guess:
            shift = min(guess - 1, guess, key=lambda n: int((values >> n).sum()) + n * values.size)
        self.number(shift, 5)
        self._parts += [values & (1 << place) != 0 for place in range(shift)]
        ends = np.cumsum((values >> shift) + 1, dtype=np.intp)
        unary = np.zeros(ends[-1], bool)
        unary[ends - 1] = True
        self._parts.append(unary)


class BitReader:
    """Reads a record. It raises `ValueError` for what a `BitWriter` could not have written."""

    def __init__(self, record: bytes) -> None:
        self._record, self._position = record, 0
        self._bits = np.unpackbits(np.frombuffer(record, np.uint8)).view(bool)

    def number(self, width: int) -> int:
        start = self._position
        self._take(width)
        around = int.from_bytes(self._record[start // 8 : (self._position + 7) // 8], "big")
        return around >> -self._position % 8 & (1 << width) - 1

    def real(self) -> np.float32:
        return np.uint32(self.number(32)).view(np.float32)

    def string(self, length: int) -> bytes:
        return np.packbits(self._take(8 * length)).tobytes()

    def flags(self, size: int) -> np.ndarray:
        """The places of those that are set."""
        places = self._flags(size)
        return np.arange(size) if places is None else places

    def rest(self) -> memoryview:
        """The whole bytes that are left."""
        return memoryview(self._record)[(self._position + 7) // 8 :]

    def bits_left(self) -> int:
        return self._bits.size - self._position

    def integers(self, size: int) -> np.ndarray:
        live = self._flags(size)
        count = size if live is None else live.size
        if not count:
            return np.zeros(size, np.int16)
        signs = 1 - 2 * self._take(count).view(np.int8)
        values = self._excess(count, self.number(2)) + np.int16(1)
        values *= signs
        return _spread(values, live, size)

    def _excess(self, count: int, layers: int) -> np.ndarray:
        if layers > 1 and count:
            larger = self._flags(count)
            excess = self._excess(count if larger is None else larger.size, layers - 1)
            return _spread(excess + np.int16(1), larger, count)
        values = _gaps(self._totals(count))
        if values.max(initial=0) > MAX_MAGNITUDE - MAX_LAYERS:
            raise ValueError("a Rice code holds a number that is too large")
        return values.astype(np.int16)

    def _flags(self, size: int) -> np.ndarray | None:
        """The positions of those that are set, or None if all are."""
        if not size:
            return None
        inverted, count = self.number(1), self.number(size.bit_length())
        positions = self._totals(count)
        if count and positions[-1] >= size:
            raise ValueError("a run of zeros passes the end of its piece")
        if not inverted:
            return positions
        return (~_spread(np.True_, positions, size)).nonzero()[0] if count else None

    def _totals(self, count: int) -> np.ndarray:
        """Where each of the next naturals would end, if they were gaps between marks."""
        if not count:
            return np.zeros(0, np.intp)
        shift = self.number(5)
        planes = self._take(count * shift).reshape(shift, count).view(np.uint8)
        # The best shift keeps the unary parts short, so there is no need to search the whole record.
        ends = self._bits[self._position : self._position + 3 * count].nonzero()[0][:count]
        if ends.size < count or shift > MAX_SHIFT:
            raise ValueError("a Rice code is cut short or too long")
        self._position += int(ends[-1]) + 1
        if shift:
            low_bits = np.einsum("p,pc->c", 1 << np.arange(shift), planes)
            # Each `end` has counted the marks before it, which must not be shifted.
            low_bits[1:] -= (1 << shift) - 1
            ends <<= shift
            ends += low_bits.cumsum()
        return ends

    def _take(self, count: int) -> np.ndarray:
        bits = self._bits[self._position : self._position + count]
        if bits.size < count:
            raise ValueError("a record ends early")
        self._position += count
        return bits


def _gaps(marks: np.ndarray) -> np.ndarray:
    """How many places lie before each mark and after the one before it."""
    gaps = marks.copy()
    gaps[1:] -= marks[:-1] + 1
    return gaps


def _spread(values: Any, positions: np.ndarray | None, size: int) -> np.ndarray:
    if positions is None:
        return values
    spread = np.zeros(size, values.dtype)
    spread[positions] = values
    return spread
