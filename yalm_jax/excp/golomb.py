"""Codes small signed integers at close to their entropy, in whole-array NumPy operations.

A record is a few hundred to a few hundred thousand entries at about one bit each. There zstd's tables and
its one-bit minimum for a symbol would cost a tenth of the file; a Rice code needs only its parameter.
"""

import numpy as np

MAX_MAGNITUDE = (1 << 15) - 1
MAX_LAYERS = 3
"""Magnitudes from here on are rare, and share one Rice code."""
MAX_SHIFT = 24


class Writer:
    """A string of bits."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []

    def finish(self) -> bytes:
        return np.packbits(np.concatenate(self._parts)).tobytes()

    def number(self, value: int, width: int) -> None:
        self._parts.append(np.array([value >> place & 1 for place in reversed(range(width))], bool))

    def real(self, value: np.float32) -> None:
        self.number(int(value.view(np.uint32)), 32)

    def integers(self, values: np.ndarray) -> None:
        """Which are not zero, their signs, which of those exceed one, and so on."""
        if not values.size:
            return
        values = values.compress(self._flags(values != 0))
        if not values.size:
            return
        self._parts.append(values < 0)
        rest = abs(values) - 1
        # Flags pay only while each removes most of what is left.
        layers = MAX_LAYERS if rest.mean() < 1.5 else 1
        self.number(layers, 2)
        for _ in range(1, layers):
            rest = rest.compress(self._flags(rest != 0)) - 1
        self._naturals(rest)

    def _flags(self, flags: np.ndarray) -> np.ndarray:
        """Writes the gaps between the rarer of the two values."""
        if flags.size:
            inverted = 2 * np.count_nonzero(flags) > flags.size
            positions = np.flatnonzero(~flags if inverted else flags).astype(np.int32)
            self.number(int(inverted), 1)
            self.number(positions.size, flags.size.bit_length())
            positions[1:] -= positions[:-1] + 1
            self._naturals(positions)
        return flags

    def _naturals(self, values: np.ndarray) -> None:
        if not values.size:
            return
        guess = max(0, int(values.mean()).bit_length() - 1)
        shifts = range(max(0, guess - 1), guess + 1)
        shift = min(shifts, key=lambda shift: int((values >> shift).sum()) + shift * values.size)
        self.number(shift, 5)
        self._parts += [values & (1 << place) != 0 for place in range(shift)]
        ends = np.cumsum((values >> shift) + 1, dtype=np.intp)
        unary = np.zeros(ends[-1], bool)
        unary[ends - 1] = True
        self._parts.append(unary)


class Reader:
    """Raises ValueError on anything that a `Writer` could not have written for the sizes asked."""

    def __init__(self, record: bytes) -> None:
        self._bits, self._position = np.unpackbits(np.frombuffer(record, np.uint8)).view(bool), 0

    def number(self, width: int) -> int:
        return int.from_bytes(np.packbits(self._take(width)).tobytes(), "big") >> -width % 8

    def real(self) -> np.float32:
        return np.uint32(self.number(32)).view(np.float32)

    def integers(self, size: int) -> np.ndarray:
        values = np.zeros(size, np.int16)
        live = self._flags(size)
        if not live.size:
            return values
        negative, magnitudes = self._take(live.size), np.ones(live.size, np.int16)
        larger, layers = np.arange(live.size), self.number(2)
        for _ in range(1, layers):
            larger = larger.take(self._flags(larger.size))
            magnitudes[larger] += 1
        magnitudes[larger] += self._naturals(larger.size, MAX_MAGNITUDE - MAX_LAYERS).astype(np.int16)
        values[live] = magnitudes * (1 - 2 * negative.view(np.int8))
        return values

    def _flags(self, size: int) -> np.ndarray:
        """The positions of those that are set."""
        if not size:
            return np.zeros(0, np.intp)
        inverted, count = self.number(1), self.number(size.bit_length())
        positions = np.cumsum(self._naturals(count, size) + 1) - 1
        if count and positions[-1] >= size:
            raise ValueError("a run of zeros passes the end of its piece")
        if not inverted:
            return positions
        flags = np.ones(size, bool)
        flags[positions] = False
        return np.flatnonzero(flags)

    def _naturals(self, count: int, limit: int) -> np.ndarray:
        if not count:
            return np.zeros(0, np.intp)
        shift = self.number(5)
        planes = self._take(count * shift).reshape(shift, count)
        # The best shift keeps the unary parts short, so there is no need to search the whole record.
        ends = np.flatnonzero(self._bits[self._position : self._position + 3 * count])[:count]
        if ends.size < count or shift > MAX_SHIFT:
            raise ValueError("a Rice code is cut short or too long")
        self._position += int(ends[-1]) + 1
        values = (np.diff(ends, prepend=-1) - 1) << shift
        for place, plane in enumerate(planes):
            values += plane * (1 << place)
        if values.max() > limit:
            raise ValueError("a Rice code holds a number that is too large")
        return values

    def _take(self, count: int) -> np.ndarray:
        bits = self._bits[self._position : self._position + count]
        if bits.size < count:
            raise ValueError("a record ends early")
        self._position += count
        return bits
