"""Reads documents from text and JSON Lines files, as people really save them."""

import codecs
import contextlib
import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from yalm_jax.errors import UserError, require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md")
MAX_DOCUMENT_CHARS = 1 << 28
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

log = logging.getLogger(__name__)


def find_files(inputs: Iterable[Path]) -> list[Path]:
    """Files as given, and for each folder its visible text and JSON Lines files in order of name."""
    files = []
    for path in inputs:
        require(
            path.exists(), f"{path} does not exist. Give text files, JSON Lines files or folders of them."
        )
        if not path.is_dir():
            require(path.is_file(), f"{path} is not a regular file. Save its content to a file first.")
            files.append(path)
            continue
        visible = sorted(_visible_files(path, frozenset()))
        found = [file for file in visible if _suffix(file) in JSON_SUFFIXES + TEXT_SUFFIXES]
        suffixes = ", ".join(TEXT_SUFFIXES + JSON_SUFFIXES)
        require(found, f"{path} holds no file ending in {suffixes}. Name other text files one by one.")
        if skipped := sorted(set(visible) - set(found)):
            log.warning(
                "Leaving out %d file(s) not ending in %s, such as %s.", len(skipped), suffixes, skipped[0]
            )
        files += found
    return files


def read_documents(file: Path, field: str = "text") -> Iterator[str]:
    """A text file is one document; a JSON Lines file has one on each line. Blank ones are left out."""
    if _suffix(file) in JSON_SUFFIXES:
        documents: Iterable[str] = (text for _, text in read_records(file, field, "--field"))
    else:
        with _reading(file) as stream:
            whole = _checked(stream.read(MAX_DOCUMENT_CHARS + 1), file, first_line=1)
        documents = [whole.lstrip("\n").rstrip() + "\n"]  # editors differ in how a file ends
    yield from (text for text in documents if text and not text.isspace())


def read_records(file: Path, field: str, flag: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each JSON line, with the text in its `field`. `flag` is how a user chooses another."""
    with _reading(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_DOCUMENT_CHARS + 1), ""), 1):
            line = _checked(line, file, number).lstrip("\ufeff").strip()  # joined files keep each part's mark
            if line:
                yield _record_of(line, f"{file}, line {number}", field, flag)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[IO[str]]:
    try:
        with _open_text(file) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"Cannot read {file}: {error}. Check that the file is whole.") from None


def _visible_files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, but not in circles."""
    if folder.resolve() not in above:
        for child in folder.iterdir():
            if not child.name.startswith("."):
                yield from _visible_files(child, above | {folder.resolve()}) if child.is_dir() else [child]


def _record_of(line: str, place: str, field: str, flag: str) -> tuple[dict[str, Any], str]:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it nests too deep or holds a huge number")
        raise UserError(f"{place} is not JSON ({cause}). Each line must be one whole object.") from None
    require(
        isinstance(record, dict), f'{place} is not an object. Write each document as {{"{field}": "..."}}.'
    )
    names = [field] if field in record else [name for name in record if name.strip().lower() == field.lower()]
    if len(names) != 1:
        present = ", ".join(list(record)[:10]) or "none"
        raise UserError(f"{place} has no field {field!r}; its fields are: {present}. Choose one with {flag}.")
    text = record[names[0]]
    require(isinstance(text, str), f"{place}: the field {field!r} is not a string. Mend or remove the line.")
    require(_first_invalid(text) is None, f"{place} has half of a surrogate pair. Mend or remove the line.")
    return record, text


def _checked(text: str, file: Path, first_line: int) -> str:
    if len(text) > MAX_DOCUMENT_CHARS:
        raise UserError(
            f"{file}, line {first_line}: a document exceeds {MAX_DOCUMENT_CHARS} characters. Split it."
        )
    invalid = text.index("\0") if "\0" in text else _first_invalid(text)
    if invalid is not None:
        line = first_line + text.count("\n", 0, invalid)
        raise UserError(f"{file}, line {line} is not UTF-8 text, or holds a NUL. Convert it, as with iconv.")
    return text


def _first_invalid(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _open_text(file: Path) -> IO[str]:
    with file.open("rb") as raw:
        is_gzip = raw.read(2) == b"\x1f\x8b"
    binary = gzip.open(file) if is_gzip else file.open("rb")  # noqa: SIM115 (the wrapper closes it)
    start = binary.peek(4)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "utf-8-sig")
    # Bad bytes become surrogates here, so that the error can name their line.
    return io.TextIOWrapper(binary, encoding, errors="surrogateescape")


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix
