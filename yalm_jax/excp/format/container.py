"""The one file layout: records, a JSON header, and a trailer that checks the header."""

import hashlib
import itertools
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, DamagedError
from yalm_jax.excp.format import entropy, schemas

FORMAT_VERSION = 3
MAGIC = b"ExCP"
MAX_HEADER_BYTES = 1 << 28
READ_BYTES = 1 << 23
TAIL_BYTES = 1 << 16
"""It holds the header of a blob of several thousand records, and most manifests whole."""
_TRAILER = struct.Struct("<I16sI4s")


def pack(
    header: dict[str, Any], records: Iterable[bytes] = (), version: int = FORMAT_VERSION
) -> Iterator[bytes]:
    """Yields the bytes of a file with this header and these records, without holding them all."""
    index = []
    for record in records:
        index.append([len(record), zlib.crc32(record)])
        yield record
    text = json.dumps({**header, "records": index}, separators=(",", ":")).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"The state's description exceeds {MAX_HEADER_BYTES} bytes. Save it in parts.")
    packed = entropy.compress(text, level=9)
    yield packed + _TRAILER.pack(len(packed), _digest(packed, version), version, MAGIC)


@contextmanager
def parsing(address: str) -> Iterator[None]:
    """Reports whatever a malformed file provokes as damage to that file."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedError(address, f"is malformed: {error}") from None


class Container:
    """An opened file. The header is checked at once, and each record as it is read.

    One request reads its last `tail_bytes`, and the records among those need no other.
    """

    def __init__(self, address: str, tail_bytes: int = TAIL_BYTES) -> None:
        self.address = address
        tail = _read_end(address, tail_bytes, least=_TRAILER.size)
        length, digest, version, magic = _TRAILER.unpack(tail[-_TRAILER.size :])
        if magic != MAGIC or length > MAX_HEADER_BYTES:
            raise DamagedError(address, "is cut short, or is not an ExCP file")
        if len(tail) < (ending := length + _TRAILER.size):
            tail = _read_end(address, ending, least=ending)
        packed = tail[-ending : -_TRAILER.size]
        if _digest(packed, version) != digest:
            raise DamagedError(address, "fails its checksum")
        if not 1 <= version <= FORMAT_VERSION:
            raise CheckpointError(f"{address} has format version {version}. Upgrade yalm-jax to read it.")
        self.checksum, self.version = digest.hex(), version
        with parsing(address):
            self.header: dict[str, Any] = json.loads(entropy.decompress(packed, MAX_HEADER_BYTES))
            index = msgspec.convert(self.header["records"], schemas.RecordIndex)
            self._offsets = [0, *itertools.accumulate(size for size, _ in index)]
        self._tail, self._tail_start = tail, self._offsets[-1] + ending - len(tail)
        if self._tail_start < 0 or (self._tail_start and len(tail) < tail_bytes):
            raise DamagedError(address, "is cut short" if self._tail_start > 0 else "fails its checksum")

    def record(self, index: int) -> bytes:
        return self.checked(index, self.read(*self.bounds(index)))

    def bounds(self, index: int) -> tuple[int, int]:
        """The offsets at which a record starts and stops."""
        with parsing(self.address):
            return self._offsets[index], self._offsets[index + 1]

    def record_size(self, index: int) -> int:
        start, stop = self.bounds(index)
        return stop - start

    def read(self, start: int, stop: int) -> bytes:
        """The bytes between two records' offsets, unchecked."""
        known = self._tail[max(start - self._tail_start, 0) : max(stop - self._tail_start, 0)]
        if start >= self._tail_start:
            return known
        return _read(self.address, slice(start, min(stop, self._tail_start))) + known

    def checked(self, index: int, content: bytes) -> bytes:
        """Returns the content, if it is that record's."""
        if zlib.crc32(content) != self.header["records"][index][1]:
            raise DamagedError(self.address, "fails its checksum")
        return content

    def verify(self) -> int:
        """Checks all records, in a few large reads, and returns their size."""
        offsets = self._offsets
        for _, run in itertools.groupby(range(len(offsets) - 1), lambda n: offsets[n] // READ_BYTES):
            indices = list(run)
            content = self.read(start := offsets[indices[0]], offsets[indices[-1] + 1])
            for index in indices:
                self.checked(index, content[offsets[index] - start : offsets[index + 1] - start])
        return offsets[-1]


def _digest(packed_header: bytes, version: int) -> bytes:
    # Covering the version tells a newer file from a damaged one.
    return hashlib.sha256(packed_header + struct.pack("<I", version)).digest()[:16]


def _read(address: str, part: slice) -> bytes:
    try:
        return storage.read(address, part)
    except FileNotFoundError:
        raise DamagedError(address, "is missing") from None


def _read_end(address: str, length: int, least: int) -> bytes:
    if len(content := _read(address, slice(-length, None))) < least:
        raise DamagedError(address, "is cut short")
    return content
