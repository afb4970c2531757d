"""Lossless coders for the records of a blob. Readers are told the size, and never exceed it."""

import struct

import numpy as np
import zstandard

DENSE, SPARSE = 0, 1
SPARSE_BELOW = 0.5
"""The share of non-zero bytes under which coding the runs of zeros wins."""
LONG_RUN = 255
_SPARSE_HEADER = struct.Struct("<BI")

# Records have few repeats. Looking for short ones is slow, and chance matches spoil the Huffman stage.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


def compress(content: bytes | np.ndarray, level: int | None = None) -> bytes:
    options = {"compression_params": _HUFFMAN_ONLY} if level is None else {"level": level}
    return zstandard.ZstdCompressor(**options).compress(memoryview(content))  # type: ignore[arg-type]


def decompress(frame: bytes | memoryview, limit: int) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= limit:
            raise ValueError("a zstd frame does not state its size, or is larger than its contents allow")
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(f"a zstd frame is invalid ({error})") from None


def pack_exact(values: np.ndarray, level: int | None = None) -> bytes:
    """Compresses values losslessly, byte plane by byte plane, so that exponents lie together."""
    planes = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, values.itemsize).T
    return compress(np.ascontiguousarray(planes).reshape(-1), level)


def unpack_exact(record: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    planes = _bytes_of(record, count * dtype.itemsize, exactly=True).reshape(dtype.itemsize, count)
    values = np.empty((count, dtype.itemsize), np.uint8)
    for index, plane in enumerate(planes):  # several times faster than a transposed copy
        values[:, index] = plane
    return values.reshape(-1).view(dtype)


def pack_bytes(symbols: np.ndarray) -> bytes:
    """Codes a vector of bytes, of which most are often zero."""
    live = symbols != 0
    if np.count_nonzero(live) >= SPARSE_BELOW * symbols.size:
        return bytes([DENSE]) + compress(symbols)
    positions = np.flatnonzero(live)
    long_runs, remainders = np.divmod(np.diff(positions, prepend=-1) - 1, LONG_RUN)
    runs = np.full(positions.size + long_runs.sum(), LONG_RUN, np.uint8)
    runs[np.cumsum(long_runs + 1) - 1] = remainders
    packed_runs = compress(runs)
    return _SPARSE_HEADER.pack(SPARSE, len(packed_runs)) + packed_runs + compress(symbols[positions])


def unpack_bytes(record: bytes, count: int) -> tuple[np.ndarray | slice, np.ndarray]:
    """Decodes a vector of bytes into positions and their values. All other positions hold zero."""
    view = memoryview(record)
    if record[:1] == bytes([DENSE]):
        return slice(None), _bytes_of(view[1:], count, exactly=True)
    if len(record) < _SPARSE_HEADER.size or record[0] != SPARSE:
        raise ValueError("a record is neither dense nor sparse")
    boundary = _SPARSE_HEADER.size + _SPARSE_HEADER.unpack_from(record)[1]
    runs = _bytes_of(view[_SPARSE_HEADER.size : boundary], count)
    closes = runs != LONG_RUN
    positions = np.cumsum(runs + closes, dtype=np.intp)[closes] - 1
    if positions.size and positions[-1] >= count:
        raise ValueError("a run of zeros passes the end of its piece")
    return positions, _bytes_of(view[boundary:], positions.size, exactly=True)


def _bytes_of(frame: bytes | memoryview, limit: int, exactly: bool = False) -> np.ndarray:
    content = decompress(frame, limit)
    if exactly and len(content) != limit:
        raise ValueError(f"a record holds {len(content)} bytes where {limit} belong")
    return np.frombuffer(content, np.uint8)
