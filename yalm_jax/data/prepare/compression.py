"""Decompresses a file to its very end, or fails."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
READ_BYTES, BUFFER_BYTES = 1 << 13, 1 << 16


def decompressed(raw: io.BufferedReader) -> io.BufferedReader:
    """A file's content from its start. Its first bytes tell the compression."""
    raw.seek(0)
    magic = raw.read(6)
    raw.seek(0)
    opener = next((one for start, one in _OPENERS.items() if magic.startswith(start)), None)
    return io.BufferedReader(opener(raw), BUFFER_BYTES) if opener else raw


class _ChunkReader(io.RawIOBase):
    """A file whose content comes from an iterator."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._ready = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ready = self._ready or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(ready))
        buffer[:count], self._ready = ready[:count], ready[count:]
        return count


def _members(raw: IO[bytes], decompressor: Callable[[], Any], padding: bytes = b"") -> Iterator[bytes]:
    """Decompresses member after member. The libraries' own readers end without a word at a bad one."""
    member, data = None, b""
    while data := data or raw.read(READ_BYTES):
        if member is None and not (data := data.lstrip(padding)):
            continue
        member = member or decompressor()
        if hasattr(member, "needs_input"):  # a few bytes of bzip2 may hold gigabytes
            yield member.decompress(data, BUFFER_BYTES)
            while not (member.eof or member.needs_input):
                yield member.decompress(b"", BUFFER_BYTES)
        else:
            yield member.decompress(data)
        member, data = (None, member.unused_data) if member.eof else (member, b"")
    if member:
        raise EOFError("it ends inside its compressed data")


def _zstd(raw: IO[bytes]) -> _ChunkReader:
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` needs
    return _ChunkReader(_members(raw, decompressor.decompressobj))


def _xz(raw: IO[bytes]) -> _ChunkReader:
    return _ChunkReader(_members(raw, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), padding=b"\0"))


def _bzip2(raw: IO[bytes]) -> _ChunkReader:
    return _ChunkReader(_members(raw, bz2.BZ2Decompressor))


_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": _xz,
    b"\x28\xb5\x2f\xfd": _zstd,
    b"\x50\x2a\x4d\x18": _zstd,  # pzstd begins with a frame that is skipped
    # A first block, or the end of an empty member.
    **{b"BZh%d%s" % (level, mark): _bzip2 for level in range(1, 10) for mark in (b"1A", b"\x17r")},
}
