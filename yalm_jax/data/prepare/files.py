"""Finds a corpus's files, and opens them as people really save them."""

import bz2
import codecs
import collections
import contextlib
import glob
import gzip
import io
import logging
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from yalm_jax.errors import UserError, require
from yalm_jax.paths import local_path

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
KNOWN_SUFFIXES = (".txt", ".text", ".md", *JSON_SUFFIXES, ".parquet")
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
BUFFER_BYTES = 1 << 16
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
codecs.register_error("yalm-mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]

log = logging.getLogger(__name__)


def find_files(inputs: Iterable[str | Path]) -> list[Path]:
    """Files as given, a pattern's matches, and a folder's visible files of known kinds, in order of name."""
    files: list[Path] = []
    for given in inputs:
        path = local_path(given, "the text")
        matches = [path] if os.path.exists(path) else _matches(path)
        require(
            matches, f"{path} does not exist. Give text, JSON Lines or Parquet files, or folders of them."
        )
        files += [file for match in matches for file in _files_at(match)]
    counts = collections.Counter(map(os.path.realpath, files))
    if repeated := [file for file, count in counts.items() if count > 1]:
        log.warning(
            "%d file(s) are given more than once, and will be read so: %s.", len(repeated), repeated[0]
        )
    return files


def suffix(file: Path) -> str:
    name = Path(file.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name).suffix


def require_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"There is no encoding {encoding!r}. Give one such as cp1251 or koi8-r.") from None


@contextlib.contextmanager
def decoded(raw: io.BufferedReader, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Opens a file as text, with line feeds for all line endings. Its content tells the compression."""
    try:
        chosen = _choose_encoding(_decompressed(raw), encoding)
        text = io.TextIOWrapper(_decompressed(raw), chosen, "yalm-mark")
        yield text
        text.detach()
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, UnicodeError) as error:
        raise UserError(f"Cannot read {raw.name}: {error}. Check that the file is whole.") from None


def _decompressed(raw: io.BufferedReader) -> io.BufferedReader:
    raw.seek(0)
    magic = raw.read(6)
    raw.seek(0)
    opener = next((one for start, one in _OPENERS.items() if magic.startswith(start)), None)
    return io.BufferedReader(opener(raw), BUFFER_BYTES) if opener else raw


def _choose_encoding(binary: io.BufferedReader, given: str | None) -> str:
    """The byte-order mark's encoding, or else the given one, unless the text is plainly UTF-8."""
    sample = binary.read(BUFFER_BYTES)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if sample.startswith(mark)), None)
    if marked or not given:
        return marked or "UTF-8"
    # Nearly any bytes decode as cp1251, so a corpus's UTF-8 files would be misread without a word.
    while sample and sample.isascii():
        sample = binary.read(BUFFER_BYTES)
    text = codecs.utf_8_decode(sample + binary.read(BUFFER_BYTES), "yalm-mark", False)[0]
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "UTF-8" if text.count(UNDECODABLE) < MAX_DAMAGED_SHARE * beyond_ascii else given


def _matches(pattern: Path) -> list[Path]:
    """Expands a pattern. Folders that exist are literal, and matches inside a match are dropped."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    found = set(map(Path, glob.glob(str(glob.escape(str(root)) / pattern.relative_to(root)), recursive=True)))
    return sorted(match for match in found if found.isdisjoint(match.parents))


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file. Save its content to a file first.")
        return [path]
    visible = sorted(_visible_files(path, frozenset()))
    found, suffixes = [file for file in visible if suffix(file) in KNOWN_SUFFIXES], ", ".join(KNOWN_SUFFIXES)
    require(found, f"{path} holds no file ending in {suffixes}. Name other text files one by one.")
    if skipped := sorted(set(visible) - set(found)):
        log.warning(
            "Leaving out %d file(s) not ending in %s, such as %s.", len(skipped), suffixes, skipped[0]
        )
    return found


def _visible_files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Yields the files below a folder that are not hidden. It follows links, but not in circles."""
    if folder.resolve() not in above:
        for child in folder.iterdir():
            if not child.name.startswith("."):
                yield from _visible_files(child, above | {folder.resolve()}) if child.is_dir() else [child]


class _Zstandard(io.RawIOBase):
    """Decompresses zstd, and notices a file that is cut short, which the library's reader does not."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self._ready = raw, memoryview(b"")
        self._frame: Any = None
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` needs

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            is_between = self._frame is None or self._frame.eof
            if not (data := (self._frame and self._frame.unused_data) or self._raw.read(1 << 13)):
                if is_between:
                    return 0
                raise EOFError("it ends inside a compressed frame")
            self._frame = self._decompressor.decompressobj() if is_between else self._frame
            self._ready = memoryview(self._frame.decompress(data))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": _Zstandard,
    b"\x50\x2a\x4d\x18": _Zstandard,  # pzstd begins with a frame that is skipped
    **{b"BZh%d1A" % level: bz2.open for level in range(1, 10)},
}
