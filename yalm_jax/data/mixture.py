"""Which source each window of the stream comes from, in constant time and with no randomness."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction


class Mixture:
    """Deterministic weighted interleaving of the sources, by recursive bisection."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._sums = [0, *itertools.accumulate(int(weight * scale) for weight in exact)]
        self.shares = [float(weight / sum(exact)) for weight in exact]

    def locate(self, number: int) -> tuple[int, int]:
        """A window's source, and how many of that source's came before it."""
        low, high = 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            before = self._from_first_half(number, low, high)
            if self._from_first_half(number + 1, low, high) > before:
                number, high = before, middle
            else:
                number, low = number - before, middle
        return low, number

    def counts(self, windows: int) -> list[int]:
        """How many of the stream's first `windows` windows each source gives."""

        def divide(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [count]
            first, middle = self._from_first_half(count, low, high), (low + high) // 2
            return divide(first, low, middle) + divide(count - first, middle, high)

        return divide(windows, 0, len(self.shares))

    def _from_first_half(self, count: int, low: int, high: int) -> int:
        part, whole = (self._sums[end] - self._sums[low] for end in ((low + high) // 2, high))
        return (2 * count * part + whole) // (2 * whole) if whole else 0
