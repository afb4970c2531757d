"""Opens a file as text, however it was compressed and encoded, and refuses one that is not text."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any

import zstandard

from yalm_jax.data.kinds import HEAD_BYTES, TOKENS_ADVICE, refuse_other_formats
from yalm_jax.errors import UserError, require

MAX_UNPRINTABLE_SHARE = 0.01
"""Of a text's characters. Binary data has more, whatever encoding it is read in."""
MAX_DAMAGED_SHARE = 0.2
"""Of a UTF-8 file's characters beyond ASCII. In other encodings, most are not valid UTF-8."""
UNDECODABLE = "\udcff"
"""Stands for bytes that are not of the encoding, so that a later error can name their line."""
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
READ_BYTES, BUFFER_BYTES = 1 << 13, 1 << 16

codecs.register_error("yalm-mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]


def require_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"There is no encoding {encoding!r}. Give one such as cp1251 or koi8-r.") from None


@contextlib.contextmanager
def decoded(raw: io.BufferedReader, encoding: str | None, checked: bool = True) -> Iterator[io.TextIOWrapper]:
    """Opens a file as text, with line feeds for all line endings. If `checked`, it must begin as text."""
    try:
        sample = (binary := decompressed(raw)).read(BUFFER_BYTES)
        chosen = _choose_encoding(sample, binary, encoding)
        if checked and (sample or binary is not raw):  # a compressed file with nothing in it has failed
            _require_text(raw.name, sample[:HEAD_BYTES], chosen)
        text = io.TextIOWrapper(decompressed(raw), chosen, "yalm-mark")
        try:
            yield text
        finally:
            if not raw.closed:  # as it is if a caller has left a document half read
                text.detach()
    except (*DAMAGE, UnicodeError) as error:
        raise UserError(f"Cannot read {raw.name}: {error}. Check that the file is whole.") from None


def is_empty(raw: io.BufferedReader) -> bool:
    """Whether a file holds nothing once it is decompressed. A damaged one is left to its reader."""
    try:
        return not decompressed(raw).read(1)
    except DAMAGE:
        return False
    finally:
        raw.seek(0)


def _choose_encoding(sample: bytes, binary: io.BufferedReader, given: str | None) -> str:
    """The byte-order mark's encoding, or else the given one, unless the text is plainly UTF-8."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if sample.startswith(mark)), None)
    if marked or not given:
        return marked or "UTF-8"
    # Nearly any bytes decode as cp1251, so a corpus's UTF-8 files would be misread without a word.
    while sample and sample.isascii():
        sample = binary.read(BUFFER_BYTES)
    text = codecs.utf_8_decode(sample + binary.read(BUFFER_BYTES), "yalm-mark", False)[0]
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "UTF-8" if text.count(UNDECODABLE) < MAX_DAMAGED_SHARE * beyond_ascii else given


def _require_text(name: str, head: bytes, encoding: str) -> None:
    refuse_other_formats(name, head)
    text = codecs.utf_8_decode(head, "yalm-mark", False)[0]
    if head.startswith(tuple(_BYTE_ORDER_MARKS)) or not (UNDECODABLE in text or "\0" in text):
        return
    require(
        ".bin" not in PurePath(name.lower()).suffixes, f"{name} is a binary file, not text. {TOKENS_ADVICE}"
    )
    # The wide encodings are never chosen here. Text in them is only spared the wrong message.
    require(
        any(
            _is_printable(head, one) for one in (encoding, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        ),
        f"{name} is a binary file, not text. Leave it out, or extract its text first.",
    )


def _is_printable(head: bytes, encoding: str) -> bool:
    text = head.decode(encoding, "ignore" if encoding == "UTF-8" else "yalm-mark")
    odd = sum(unicodedata.category(one) in ("Cc", "Cn", "Co", "Cs") and one not in "\t\n\r\f" for one in text)
    return odd <= 2 + MAX_UNPRINTABLE_SHARE * len(text)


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
