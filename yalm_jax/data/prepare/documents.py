"""Reads documents from text, JSON and tables, without ever holding a whole file."""

import dataclasses
import io
import itertools
import logging
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from yalm_jax.data.prepare import compression
from yalm_jax.data.prepare.decoding import UNDECODABLE, decoded, require_encoding
from yalm_jax.data.prepare.json_values import CHUNK_CHARS, MAX_RECORD_CHARS, json_values
from yalm_jax.data.signatures import HEAD_BYTES, require_downloaded
from yalm_jax.errors import UserError, require

Document = str | Iterator[str]
"""A text file comes in chunks, which must be read before the next document is."""
PLAIN_SUFFIXES, WIKITEXT_SUFFIXES = (".txt", ".text", ".md"), (".tokens", ".raw")
TEXT_SUFFIXES = PLAIN_SUFFIXES + WIKITEXT_SUFFIXES
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
COLUMNAR_SUFFIXES = (".parquet", ".pq", ".arrow")
TABLE_SUFFIXES = {".csv": ",", ".tsv": "\t"}
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_BLANK_LINES = re.compile(r"\A\s*\n")
_DOUBTS = {
    _RECORD_START: "begins as JSON does. If it is, give it the extension .jsonl",
    re.compile(r"WARC/1\.\d\n"): "is a web archive, with headers. Extract its records first",
    re.compile(
        r"(?s).*?<\|endoftext\|>"
    ): "holds <|endoftext|>. --separator '<|endoftext|>' would split it there",
}
_UNQUOTED = "seems to hold further rows. If the table was written without quoting, add --no-quotes"

log = logging.getLogger(__name__)


def suffix(file: Path) -> str:
    name = Path(file.name.lower())
    return (name.with_suffix("") if name.suffix in compression.SUFFIXES else name).suffix


@dataclasses.dataclass
class Reader:
    """Reads files as documents, and counts the bytes read and the records skipped."""

    field: str = "text"
    encoding: str | None = None
    skip_bad: bool | None = None
    """None where the command has no such option."""
    field_flag: str = "--field"
    separator: str | None = None
    as_is: bool = False
    """Takes names and first bytes for nothing: there are no splits or metadata, and a CSV file is text."""
    has_quotes: bool = True
    """Whether quotation marks in a CSV or TSV file enclose cells, rather than belong to the text."""
    doubts: set[str] = dataclasses.field(default_factory=set, repr=False)
    """The warnings given so far. Copies of a reader share them."""

    def __post_init__(self) -> None:
        require_encoding(self.encoding)
        require(self.separator != "", "The separator is empty. Give the text that lies between documents.")
        self.skipped, self.first_skipped = 0, ""
        self._earlier_bytes = 0
        self._sound_lines = 0
        """This file's records that go beyond ASCII, less those that its encoding cannot read."""
        self._raw: io.BufferedReader | None = None

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the files that are taken from a folder."""
        others = (".parquet",) if self.as_is else (*COLUMNAR_SUFFIXES, *TABLE_SUFFIXES, *WIKITEXT_SUFFIXES)
        return *PLAIN_SUFFIXES, *JSON_SUFFIXES, *others

    @property
    def bytes_read(self) -> int:
        """The bytes read so far, before decompression."""
        return self._earlier_bytes + (self._raw.tell() if self._raw and not self._raw.closed else 0)

    def documents(self, files: Iterable[Path]) -> Iterator[Document]:
        """Yields each text file, record or row, or its parts between separators, unless that is blank."""
        for file in files:
            if self.as_is and not file.stat().st_size:
                continue
            with file.open("rb", 1 << 16) as raw:
                self._raw = raw  # type: ignore[assignment]
                self._sound_lines = 0
                yield from self._documents_of(raw, suffix(file))
            self._earlier_bytes += file.stat().st_size

    def texts(self, files: Iterable[Path]) -> Iterator[str]:
        return (one if isinstance(one, str) else "".join(one) for one in self.documents(files))

    def records(self, file: Path) -> Iterator[tuple[dict[str, Any], str]]:
        """Each JSON object, with the text in its field."""
        with file.open("rb", 1 << 16) as raw:
            yield from self._records(raw)

    def has_field(self, file: Path) -> bool:
        """Whether a CSV or TSV file has the column."""
        from yalm_jax.data.prepare import tables

        dialect = tables.Dialect(TABLE_SUFFIXES[suffix(file)], self.has_quotes)
        with file.open("rb") as raw, decoded(raw, self.encoding) as stream:  # type: ignore[arg-type]
            return _key(self.field, tables.header(stream, str(file), dialect)) is not None

    def _documents_of(self, raw: Any, kind: str) -> Iterator[Document]:
        if kind in COLUMNAR_SUFFIXES:
            require_downloaded(raw.name, raw.peek()[:HEAD_BYTES])
            texts = self._columnar_rows(raw, kind)
        elif kind in TABLE_SUFFIXES and not self.as_is:
            texts = self._delimited_rows(raw, TABLE_SUFFIXES[kind])
        elif kind in JSON_SUFFIXES or (kind not in PLAIN_SUFFIXES and self._is_json(raw)):
            texts = (text for _, text in self._records(raw))
        else:
            for part in _between(self._chunks(raw), self.separator):
                if first := next(chunks := _trimmed(part, raw.name), ""):
                    yield itertools.chain([first], chunks)
            return
        if self.separator:
            texts = (part for text in texts for part in text.split(self.separator))
        yield from (text for text in texts if text and not text.isspace())

    def _is_json(self, raw: Any) -> bool:
        """Whether a file begins as JSON records do. It decides for names such as part-00000.gz."""
        with decoded(raw, self.encoding, not self.as_is) as stream:
            return bool(_RECORD_START.match(stream.read(CHUNK_CHARS)))

    def _records(self, raw: Any) -> Iterator[tuple[dict[str, Any], str]]:
        with decoded(raw, self.encoding, not self.as_is) as stream:
            for line, source, record, problem in json_values(stream, raw.name):
                if not self._is_decoded(source, stream.encoding, place := f"{raw.name}, line {line}"):
                    continue
                try:
                    text = self._text_of(record, problem, place)
                except UserError as error:
                    self._reject(error)
                else:
                    yield record, text

    def _is_decoded(self, text: str, encoding: str, place: str) -> bool:
        if UNDECODABLE not in text and "\0" not in text:
            self._sound_lines += not text.isascii()
            return True
        if not self._sound_lines:  # skipping would drop every line that is not English
            raise _encoding_fault(text, encoding, place)
        self._sound_lines -= 1
        self._reject(_encoding_fault(text, encoding, place))
        return False

    def _text_of(self, record: Any, problem: str | None, place: str) -> str:
        if problem:
            raise UserError(f"{place} is not JSON ({problem}). Each line must be one whole object.")
        if not isinstance(record, dict):
            raise UserError(f'{place} is not an object. Write each one as {{"{self.field}": "..."}}.')
        key, inner = self._column(record, place)
        return self._checked(self._inside(record[key], inner, place), place)

    def _columnar_rows(self, raw: Any, kind: str) -> Iterator[str]:
        from yalm_jax.data.prepare import tables  # pyarrow is slow to import

        inner: list[str] = []

        def choose(names: list[str]) -> str:
            column, inner[:] = self._column(names, raw.name)
            return column

        read = tables.arrow_cells if kind == ".arrow" else tables.parquet_cells
        for number, cell in enumerate(read(raw, choose), 1):
            place = f"{raw.name}, row {number}"
            try:
                value = self._inside(cell, inner, place)
                text = value if isinstance(value, bytes) else self._checked(value, place)
            except UserError as error:
                self._reject(error)
                continue
            try:
                text = text.decode() if isinstance(text, bytes) else text  # as some writers store text
                self._sound_lines += not text.isascii()
            except UnicodeDecodeError as error:
                text = error.object.decode(encoding := self.encoding or "UTF-8", "yalm-mark")
                if not self._is_decoded(text, encoding, place):
                    continue
            yield text

    def _delimited_rows(self, raw: Any, delimiter: str) -> Iterator[str]:
        from yalm_jax.data.prepare import tables

        def choose(names: list[str]) -> str:
            if (column := _key(self.field, names)) is None:
                raise UserError(
                    f"{self._no_field(names, raw.name)} The first line must name the columns, with "
                    f"{delimiter!r} between them. --as-is reads the file as one text."
                )
            return column

        with decoded(raw, self.encoding) as stream:
            dialect = tables.Dialect(delimiter, self.has_quotes)
            cells = tables.delimited_cells(stream, raw.name, dialect, choose, self._reject)
            for number, text in enumerate(cells, 1):
                if delimiter == "\t" and "\t" in text and "\n" in text:
                    self._warn_once(f"{raw.name}, row {number},", _UNQUOTED)
                if self._is_decoded(text, stream.encoding, f"{raw.name}, row {number}"):
                    yield text

    def _chunks(self, raw: Any) -> Iterator[str]:
        line = 1
        with decoded(raw, self.encoding, not self.as_is) as stream:
            for number, chunk in enumerate(iter(lambda: stream.read(CHUNK_CHARS), "")):
                if places := [chunk.index(mark) for mark in (UNDECODABLE, "\0") if mark in chunk]:
                    line += chunk.count("\n", 0, min(places))
                    raise _encoding_fault(chunk, stream.encoding, f"{raw.name}, line {line}")
                if not (number or self.separator or self.as_is):
                    self._warn_of_records(chunk, raw.name)
                line += chunk.count("\n")
                yield chunk.replace("\n\ufeff", "\n")

    def _warn_of_records(self, head: str, name: str) -> None:
        for pattern, doubt in _DOUBTS.items():
            if pattern.match(head, 0, 2 * HEAD_BYTES):
                self._warn_once(name, f"is read as one document, but {doubt}")

    def _warn_once(self, place: str, doubt: str) -> None:
        if doubt not in self.doubts:
            self.doubts.add(doubt)
            log.warning("%s %s.", place, doubt)

    def _column(self, names: Iterable[str], place: str) -> tuple[str, list[str]]:
        """The outermost name of the field, and the names inside that. A name may itself hold dots."""
        if (whole := _key(self.field, names)) is not None:
            return whole, []
        outer, *inner = self.field.split(".")
        if (key := _key(outer, names)) is None:
            raise self._no_field(names, place)
        return key, inner

    def _inside(self, value: Any, names: list[str], place: str) -> Any:
        """Follows names into a value. Through a list it takes every item's text, with blank lines between."""
        if not names:
            return value
        values = [value]
        for name in names:
            holders = [one for value in values for one in (value if isinstance(value, list) else [value])]
            values = []
            for holder in holders:
                fields = holder if isinstance(holder, dict) else {}
                if (key := _key(name, fields)) is None:
                    raise self._no_field(fields, place)
                values.append(fields[key])
        return values[0] if len(values) == 1 else "\n\n".join(self._checked(one, place) for one in values)

    def _no_field(self, names: Iterable[str], place: str) -> UserError:
        return UserError(
            f"{place} has no field {self.field!r}; its fields are: {_listed(names)}. "
            f"Choose one with {self.field_flag}."
        )

    def _checked(self, text: Any, place: str) -> str:
        if not isinstance(text, str):
            fields, fix = text[0] if isinstance(text, list) and text else text, "Mend or remove it."
            if isinstance(fields, dict):
                fix = f"It holds: {_listed(fields)}. Choose one with {self.field_flag} {self.field}.NAME."
            raise UserError(f"{place}: the field {self.field!r} is not a string. {fix}")
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError:
            raise UserError(f"{place} has half of a surrogate pair. Mend it.") from None
        return text

    def _reject(self, error: UserError) -> None:
        if not self.skip_bad:
            hint = "" if self.skip_bad is None else " --skip-bad would count such records and go on."
            raise UserError(f"{error}{hint}") from None
        self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or str(error)


def _key(wanted: str, names: Iterable[str]) -> str | None:
    """That name, or else the only one that differs from it just in letter case and blanks."""
    if wanted in names:
        return wanted
    similar = [name for name in names if name.strip().lower() == wanted.lower()]
    return similar[0] if len(similar) == 1 else None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:60]) for name in itertools.islice(names, 10)).replace("'", "") or "none"


def _between(chunks: Iterator[str], separator: str | None) -> Iterator[Iterator[str]]:
    """Splits a text that comes in chunks, as `str.split` would. Each part comes in chunks too."""

    def numbered(separator: str) -> Iterator[tuple[int, str]]:
        number, held = 0, ""
        for chunk in chunks:
            *ended, held = (held + chunk).split(separator)
            yield from enumerate(ended, number)
            number, settled = number + len(ended), max(0, len(held) - len(separator) + 1)
            yield number, held[:settled]
            held = held[settled:]
        yield number, held

    if not separator:
        return iter([chunks])
    parts = itertools.groupby(numbered(separator), operator.itemgetter(0))
    return (map(operator.itemgetter(1), part) for _, part in parts)


def _trimmed(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Editors differ at a text's ends, so it loses its first blank lines and ends in one line feed."""
    blank, has_begun = "", False
    for chunk in chunks:
        text = blank + chunk if has_begun else _BLANK_LINES.sub("", blank + chunk)
        blank = text[len(body := text.rstrip()) :]
        require(len(blank) <= MAX_RECORD_CHARS, f"{name} has too long a run of blanks.")
        if body:
            has_begun = True
            yield body
    if has_begun:
        yield "\n"


def _encoding_fault(text: str, encoding: str, place: str) -> UserError:
    guesses = "utf-16-le" if text.count("\0") > 1 else "cp1251, koi8-r or cp1252"
    return UserError(
        f"{place} is not {encoding} text. Name the file's encoding, such as --encoding {guesses}, "
        "or mend that place if the rest is sound."
    )
