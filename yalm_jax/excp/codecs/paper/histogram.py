"""Statistics and codebooks from histograms of fp32 values.

A bin is a value's top 14 bits, so bins are at most 3% wide at every scale. Counts are integers and
add exactly across shards: what is derived from them does not depend on the mesh.
"""

import math

import ml_dtypes
import numpy as np

SHIFT = 18
BINS = 1 << (32 - SHIFT)
CODEBOOK_SIZE = 15
LLOYD_ROUNDS = 40

_bits = np.arange(BINS, dtype=np.uint32) << SHIFT
_exponents = (_bits >> 23) & 0xFF
UNCODABLE = _exponents >= 127 + 100
"""Bins of NaN, infinity, and values so large that a sum could overflow."""
VALUES = (
    np.where(UNCODABLE | (_exponents == 0), 0, _bits | 1 << (SHIFT - 1)).view(np.float32).astype(np.float64)
)
"""The middle of each bin. Subnormals count as zero, because some backends flush them."""
MAGNITUDES = np.abs(VALUES)
_ASCENDING = np.argsort(VALUES, kind="stable")


def bin_of(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False).view(np.uint32) >> SHIFT


def count(values: np.ndarray | None, where: np.ndarray | None = None) -> np.ndarray:
    """The histogram of a vector, or of the entries that `where` selects. That of None is empty."""
    if values is None:
        return np.zeros(BINS, np.int64)
    return np.bincount(bin_of(values if where is None else values.compress(where)), minlength=BINS)


def mean_magnitude(counts: np.ndarray) -> float:
    used = np.flatnonzero(counts)
    return math.fsum(counts[used] * MAGNITUDES[used]) / int(counts.sum())


def median_magnitude(counts: np.ndarray) -> float:
    running = np.cumsum(counts[: BINS // 2] + counts[BINS // 2 :])
    return MAGNITUDES[np.searchsorted(running, running[-1] / 2)]


def codebook(counts: np.ndarray, size: int = CODEBOOK_SIZE) -> tuple[np.ndarray, np.ndarray]:
    """Runs k-means on a histogram. Returns the bf16 centres, and each bin's symbol, 0 if it is empty.

    Every process repeats this, so it uses only arithmetic that all processors round alike.
    """
    symbols = np.zeros(BINS, np.uint8)
    centres = np.zeros(size)
    used = _ASCENDING[counts[_ASCENDING] > 0]
    if used.size:
        values, weights = VALUES[used], counts[used].astype(np.float64)
        # The best centres have about the cube root of the values' density. Square roots are exact.
        gaps = np.minimum(
            np.diff(values, append=2 * values[-1] - values[max(0, values.size - 2)]), abs(values)
        )
        fourth_root = np.sqrt(np.sqrt(weights * gaps * gaps))
        spread = np.cumsum(fourth_root * np.sqrt(np.sqrt(fourth_root)))
        centres = values[np.searchsorted(spread, spread[-1] * (np.arange(size) + 0.5) / size)]
        for _ in range(LLOYD_ROUNDS):
            labels = np.searchsorted((centres[1:] + centres[:-1]) / 2, values)
            members = np.bincount(labels, weights, size)
            sums = np.bincount(labels, weights * values, size)
            centres, before = np.sort(np.where(members > 0, sums / np.maximum(members, 1), centres)), centres
            if np.array_equal(centres, before):
                break
        symbols[used] = 1 + np.searchsorted((centres[1:] + centres[:-1]) / 2, values)
    # bf16 has fp32's range. In fp16, as in the authors' script, a second moment under 3e-8 would vanish.
    return centres.astype(np.float32).astype(ml_dtypes.bfloat16), symbols
