"""The one file layout: records, a JSON header, and a trailer that checks the header."""

import hashlib
import itertools
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from yalm_jax.excp.errors import CheckpointError, DamagedError
from yalm_jax.excp.format import entropy, storage

FORMAT_VERSION = 2
MAGIC = b"ExCP"
MAX_HEADER_BYTES = 1 << 28
READ_BYTES = 1 << 23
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
    """An opened file. The header is checked at once, and each record as it is read."""

    def __init__(self, address: str) -> None:
        self.address = address
        length, digest, version, magic = _TRAILER.unpack(_read_end(address, _TRAILER.size))
        if magic != MAGIC or length > MAX_HEADER_BYTES:
            raise DamagedError(address, "is cut short, or is not an ExCP file")
        packed = _read_end(address, length + _TRAILER.size)[:length]
        if _digest(packed, version) != digest:
            raise DamagedError(address, "fails its checksum")
        if not 1 <= version <= FORMAT_VERSION:
            raise CheckpointError(f"{address} has format version {version}. Upgrade yalm-jax to read it.")
        self.checksum, self.version = digest.hex(), version
        with parsing(address):
            self.header: dict[str, Any] = json.loads(entropy.decompress(packed, MAX_HEADER_BYTES))
            lengths = [natural(size) for size, _ in self.header["records"]]
            self._offsets = [0, *itertools.accumulate(lengths)]

    def record(self, index: int) -> bytes:
        with parsing(self.address):
            return self._records(range(index, index + 1))[0]

    def record_size(self, index: int) -> int:
        with parsing(self.address):
            return self._offsets[index + 1] - self._offsets[index]

    def verify(self) -> int:
        """Checks all records, in a few large reads, and returns their size."""
        for _, run in itertools.groupby(
            range(len(self._offsets) - 1), lambda n: self._offsets[n] // READ_BYTES
        ):
            self._records(list(run))
        return self._offsets[-1]

    def _records(self, indices: Sequence[int]) -> list[bytes]:
        offsets, start = self._offsets, self._offsets[indices[0]]
        content = _read(self.address, slice(start, offsets[indices[-1] + 1]))
        records = [content[offsets[n] - start : offsets[n + 1] - start] for n in indices]
        if list(map(zlib.crc32, records)) != [self.header["records"][n][1] for n in indices]:
            raise DamagedError(self.address, "fails its checksum")
        return records


def natural(value: Any, limit: int = 1 << 48) -> int:
    """Returns a value read from a file, or raises `ValueError` unless it is an integer in range."""
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError(f"{str(value)[:40]} is not a whole number from 0 to {limit}")
    return value


def _digest(packed_header: bytes, version: int) -> bytes:
    # Covering the version tells a newer file from a damaged one.
    return hashlib.sha256(packed_header + struct.pack("<I", version)).digest()[:16]


def _read(address: str, part: slice) -> bytes:
    try:
        return storage.read(address, part)
    except FileNotFoundError:
        raise DamagedError(address, "is missing") from None


def _read_end(address: str, length: int) -> bytes:
    if len(content := _read(address, slice(-length, None))) < length:
        raise DamagedError(address, "is cut short")
    return content
