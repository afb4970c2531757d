"""Codes small signed integers at close to their entropy.

It serves all of a record but the grid. These lists are too short to pay for tables of their own, and a Rice
code needs only its parameter.
"""

import numpy as np

from yalm_jax.excp.codecs.tiled.compiled import compiled

MAX_MAGNITUDE = (1 << 15) - 1
MAX_LAYERS = 3
"""Magnitudes from here on are rare, and share one Rice code."""
MAX_SHIFT = 24


class BitWriter:
    """Builds a record in the codes of docs/reference/format.md."""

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
        self._bits = np.unpackbits(np.frombuffer(record, np.uint8))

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
        return self._chosen(np.arange(size))

    def rest(self) -> memoryview:
        """The whole bytes that are left."""
        return memoryview(self._record)[(self._position + 7) // 8 :]

    def bits_left(self) -> int:
        return self._bits.size - self._position

    def integers(self, size: int) -> np.ndarray:
        values, live = np.zeros(size, np.int16), self.flags(size)
        if live.size:
            signs, magnitudes, still_open = (
                self._take(live.size),
                np.ones(live.size, int),
                np.arange(live.size),
            )
            for _ in range(self.number(2) - 1):
                still_open = self._chosen(still_open)
                magnitudes[still_open] += 1
            if _combine(live, signs, magnitudes, still_open, self._naturals(still_open.size), values):
                raise ValueError("a Rice code holds a number that is too large")
        return values

    def _chosen(self, places: np.ndarray) -> np.ndarray:
        """Those whose flags are set. It overwrites its argument."""
        if not places.size:
            return places
        is_inverted, marks = self.number(1), self.number(places.size.bit_length())
        if (kept := _keep(places, self._naturals(marks), is_inverted)) < 0:
            raise ValueError("a run of zeros passes the end of its piece")
        return places[:kept]

    def _naturals(self, count: int) -> np.ndarray:
        naturals = np.empty(count, int)
        if count:
            shift = self.number(5)
            planes = self._take(count * shift)
            if shift > MAX_SHIFT or (length := _rice(planes, self._bits[self._position :], naturals)) < 0:
                raise ValueError("a Rice code is cut short or too long")
            self._position += length
        return naturals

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


@compiled
def _rice(planes: np.ndarray, unary: np.ndarray, naturals: np.ndarray) -> int:
    """Decodes naturals from their low bits and their unary parts. Returns the length of those, or -1."""
    count, shift = naturals.size, planes.size // naturals.size
    found, length, zeros = 0, 0, 0
    while found < count:
        if length == unary.size:
            return -1
        bit = int(unary[np.uint64(length)])
        naturals[np.uint64(found)] = zeros << shift
        found, length, zeros = found + bit, length + 1, (zeros + 1) * (1 - bit)
    for plane in range(shift):
        bits = planes[plane * count :]
        for index in range(count):
            naturals[index] += bits[index] << plane
    return length


@compiled
def _keep(places: np.ndarray, gaps: np.ndarray, is_inverted: int) -> int:
    """Moves the marked places to the front, or all the others. Returns their count, or -1."""
    keeps, mark, kept = np.full(places.size, is_inverted, np.uint8), -1, np.uint64(0)
    for gap in gaps:
        mark += gap + 1
        if mark >= places.size:
            return -1
        keeps[np.uint64(mark)] = 1 - is_inverted
    for index in range(places.size):
        places[kept] = places[index]
        kept += np.uint64(keeps[index])
    return int(np.int64(kept))


@compiled
def _combine(
    live: np.ndarray,
    signs: np.ndarray,
    magnitudes: np.ndarray,
    still_open: np.ndarray,
    naturals: np.ndarray,
    values: np.ndarray,
) -> bool:
    """Puts the integers that are not zero in their places. Returns whether one is too large."""
    for index in range(naturals.size):
        if naturals[index] > MAX_MAGNITUDE - MAX_LAYERS:
            return True
        magnitudes[np.uint64(still_open[index])] += naturals[index]
    for index in range(live.size):
        values[np.uint64(live[index])] = magnitudes[index] * (1 - 2 * np.int64(signs[index]))
    return False
