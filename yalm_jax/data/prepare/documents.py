"""Reads documents from text, JSON and tables, without ever holding a whole file."""

import collections
import contextlib
import dataclasses
import io
import itertools
import logging
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from yalm_jax.data import kinds
from yalm_jax.data.conversations import key_field
from yalm_jax.data.prepare import tables
from yalm_jax.data.prepare.decoding import UNDECODABLE, decoded, is_empty, require_encoding
from yalm_jax.data.prepare.json_values import CHUNK_CHARS, MAX_RECORD_CHARS, json_values
from yalm_jax.errors import UserError, require

Document = str | Iterator[str]
"""A text file comes in chunks, which must be read before the next document is."""
MAX_TITLE_ROWS = 50
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_BLANK_LINES = re.compile(r"\A\s*\n")
_NAME = r"<\|(?:endoftext|end_of_text|startoftext|begin_of_text)\|>"
_OWN_LINE = r"(?<![^\n])(?:</s>|<eos>)(?![^\n])"
_ENDS_IN_FILE = rf"""(?<![\s=(\[{{,:]["'`]){_NAME}|{_NAME}(?!["'`])|{_OWN_LINE}"""
"""Anywhere but between quotation marks, as in `eos = "<|endoftext|>"`, where a text speaks of the token."""
_ENDS_IN_RECORD = (
    rf"(?<![^\n]){_NAME}|{_NAME}(?![^\n])|(?<=[^\s\"'`]){_NAME}(?=\w)|(?<=[.!?] ){_NAME}|{_OWN_LINE}"
)
"""A record is a document already, so a name that stands in a sentence is one of its words."""
_ANY_NAME = re.compile(r"<(?:\||/s>|eos>)")
_CONTEXT_CHARS = 32
"""More than a name and what the patterns look at on either side of it."""

log = logging.getLogger(__name__)


class NoTextError(UserError):
    """A file or a record is sound, but has no text in the field."""


@dataclasses.dataclass
class Reader:
    """Reads files as documents, and counts the bytes read and the records skipped."""

    field: str = "text"
    encoding: str | None = None
    skip_bad: bool | None = None
    """None where the command has no such option."""
    field_flag: str = "--field"
    separator: str | None = None
    has_quotes: bool = True
    """Whether quotation marks in a CSV or TSV file may enclose cells, rather than belong to the text."""
    has_splits: bool = True
    """Whether names and cards sort the files into splits. Otherwise all are read alike."""
    allow_missing: bool = False
    """Whether files may be empty, and a series or a card's list may lack some."""

    def __post_init__(self) -> None:
        require_encoding(self.encoding)
        require(self.separator != "", "The separator is empty. Give the text that lies between documents.")
        self.skipped, self.first_skipped = 0, ""
        self._earlier_bytes = 0
        self._sound_lines = 0
        """This file's records that go beyond ASCII, less those that its encoding cannot read."""
        self._raw: io.BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        """The bytes read so far, before decompression."""
        return self._earlier_bytes + (self._raw.tell() if self._raw and not self._raw.closed else 0)

    def documents(self, files: Iterable[Path]) -> Iterator[Document]:
        """Yields each text file, record or row, or its parts between separators, unless that is blank."""
        for file in files:
            with file.open("rb", 1 << 16) as raw:
                self._raw = raw  # type: ignore[assignment]
                self._sound_lines = 0
                kind, skipped, is_blank = kinds.suffix(file), self.skipped, True
                if not (self.allow_missing and is_empty(raw)):  # type: ignore[arg-type]
                    for document in self._documents_of(raw, kind):
                        is_blank = False
                        yield document
            if is_blank and skipped == self.skipped and not (self.allow_missing or kind in kinds.PAGES):
                self._reject(
                    NoTextError(f"{file} holds no text, as after a failed export. Mend or remove it.")
                )
            self._earlier_bytes += file.stat().st_size

    def texts(self, files: Iterable[Path]) -> Iterator[str]:
        return (one if isinstance(one, str) else "".join(one) for one in self.documents(files))

    def records(self, file: Path) -> Iterator[tuple[dict[str, Any], str]]:
        """Each JSON object, with the text in its field."""
        with file.open("rb", 1 << 16) as raw:
            yield from self._records(raw)

    def has_records(self, file: Path) -> bool:
        """Whether a JSON file or a table begins with a record that has the field."""
        try:
            return any(dataclasses.replace(self, skip_bad=None).texts([file]))
        except UserError:
            return False

    def has_text(self, file: Path) -> bool:
        """Whether a file has any document. It raises if the file is too damaged to tell."""
        # Skipping would keep a table from having title rows, and there the header tells.
        reader = dataclasses.replace(
            self, skip_bad=self.skip_bad or kinds.suffix(file) not in kinds.DELIMITED
        )
        with contextlib.suppress(NoTextError):
            for document in reader.documents([file]):
                collections.deque(document, 0)  # chunks must be read before their file is closed
                return True
        return False

    def _documents_of(self, raw: Any, kind: str) -> Iterator[Document]:
        knows_names = kind not in kinds.CODE
        if kind in kinds.COLUMNAR:
            texts = self._columnar_rows(raw, kind)
        elif kind in kinds.DELIMITED:
            texts = (cells[0] for _, _, cells in self._table_rows(raw))
        elif kind in kinds.JSON or self._is_json(raw, kind):
            texts = (text for _, text in self._records(raw))
        else:
            names = _ENDS_IN_FILE if knows_names else None
            for part in _split_file(self._chunks(raw), self.separator, names):
                if first := next(chunks := _trimmed(part, raw.name), ""):
                    yield itertools.chain([first], chunks)
            return
        names = _ENDS_IN_RECORD if knows_names else None
        for text in texts:
            parts = _split_record(text, self.separator, names)
            yield from (part for part in parts if part and not part.isspace())

    def _is_json(self, raw: Any, kind: str) -> bool:
        """Whether a file begins as JSON records do. It decides for names such as part-00000.gz."""
        with decoded(raw, self.encoding) as stream:
            if not _RECORD_START.match(stream.read(CHUNK_CHARS)):
                return False
        if kind not in kinds.PLAIN + kinds.PAGES:
            return True
        with decoded(raw, self.encoding) as stream:  # an article may open with a sample of JSON
            try:
                return not any(value.problem for value in itertools.islice(json_values(stream, raw.name), 2))
            except UserError:
                return False

    def _records(self, raw: Any) -> Iterator[tuple[dict[str, Any], str]]:
        for place, record in self._objects(raw):
            try:
                text = self._text_of(record, place)
            except UserError as error:
                self._reject(error)
            else:
                yield record, text

    def _objects(self, raw: Any) -> Iterator[tuple[str, Any]]:
        """Each JSON value, after its file and line."""
        with decoded(raw, self.encoding) as stream:
            for line, source, record, problem in json_values(stream, raw.name):
                if not self._is_decoded(source, stream.encoding, place := f"{raw.name}, line {line}"):
                    continue
                if problem:
                    advice = "Each line must be one whole object, with no comments or code fences."
                    self._reject(UserError(f"{place} is not JSON ({problem}). {advice}"))
                else:
                    yield place, record

    def _is_decoded(self, text: str, encoding: str, place: str) -> bool:
        if UNDECODABLE not in text and "\0" not in text:
            self._sound_lines += not text.isascii()
            return True
        if not self._sound_lines:  # skipping would drop every line that is not English
            raise _encoding_fault(text, encoding, place)
        self._sound_lines -= 1
        self._reject(_encoding_fault(text, encoding, place))
        return False

    def _text_of(self, record: Any, place: str) -> str:
        if not isinstance(record, dict):
            raise UserError(f'{place} is not an object. Write each one as {{"{self.field}": "..."}}.')
        key, inner = self._column(record, place)
        return self._checked(self._inside(record[key], inner, place), place)

    def _columnar_rows(self, raw: Any, kind: str) -> Iterator[str]:
        inner: list[str] = []

        def choose(names: list[str]) -> list[str]:
            column, inner[:] = self._column(names, raw.name)
            return [column]

        for number, row in enumerate(tables.columnar_rows(raw, kind, choose), 1):
            place, (cell,) = f"{raw.name}, row {number}", row.values()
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

    def _table_rows(self, raw: Any, whole: bool = False) -> Iterator[tuple[str, list[str], list[str]]]:
        """Each row's place, and the names and the cells of the field's column, or of the `whole` row."""
        with decoded(raw, self.encoding) as stream:
            dialect = tables.sniff(stream, raw.name, self.has_quotes, bool(self.skip_bad))
        with decoded(raw, self.encoding) as stream:
            rows = tables.rows(stream, raw.name, dialect)
            titles = list(itertools.islice(rows, dialect.titles))
            rows = (row for row in rows if any(map(str.strip, row.cells)))
            if not (top := list(itertools.islice(rows, MAX_TITLE_ROWS))):
                return
            # A spreadsheet pads a title to the table's width, and DuckDB takes that for the header.
            padded = list(itertools.takewhile(tables.is_padded_title, top[:-1]))
            if padded and self._field_among(top[len(padded)].cells):
                titles, top = titles + padded, top[len(padded) :]
            header, column = top[0], self._table_column(titles, top, raw.name, stream.encoding)
            rows = itertools.chain(top[1:], rows)
            if self.has_quotes and dialect.delimiter in "\t;|" and '"' not in header.source:
                rows = tables.with_sure_quotes(rows, raw.name, dialect, column)
            wanted = slice(None) if whole else slice(column, column + 1)
            for line, _, cells in rows:
                place, width = f"{raw.name}, line {line}", len(header.cells)
                if len(cells) != width:
                    problem = f"{place} has {len(cells)} cell(s), and the header {width}."
                    self._reject(UserError(f"{problem} {tables.ADVICE}"))
                elif width > 1 and cells == header.cells:  # files that were joined with `cat`
                    continue
                elif self._is_decoded("".join(cells[wanted]), stream.encoding, place):
                    yield place, header.cells[wanted], cells[wanted]

    def _field_among(self, names: list[str]) -> str | None:
        """The name by which a table's header is known."""
        return _key(self.field, names)

    def _table_column(self, titles: list[tables.Row], top: list[tables.Row], name: str, encoding: str) -> int:
        """The field's place in the header, `top[0]`. No row that may be the real header is passed over."""
        header, *below = top
        place = f"{name}, line {header.line}"
        is_padded = not header.cells[-1].strip()  # as a spreadsheet saves a title
        for row in titles + (below if is_padded else []):
            require(
                row.cells == header.cells or not self._field_among(row.cells),
                f"{name}: the header may be line {row.line}, with {len(row.cells)} cell(s), or line "
                f"{header.line}, with {len(header.cells)}. {tables.ADVICE}",
            )
        if (key := self._field_among(header.cells)) is None:
            if UNDECODABLE in header.source or "\0" in header.source:
                raise _encoding_fault(header.source, encoding, place)
            raise NoTextError(
                f"{self._no_field(header.cells, place)} If that is not the header, the table has title rows "
                f"or rows of another width. {tables.ADVICE}"
            )
        require(
            len(titles) <= MAX_TITLE_ROWS,
            f"{place} seems to be the header, but has too many rows above it. {tables.ADVICE}",
        )
        if header.line > 1:
            log.info("%s: the table begins on line %d.", name, header.line)
        return header.cells.index(key)

    def _chunks(self, raw: Any) -> Iterator[str]:
        line = 1
        with decoded(raw, self.encoding) as stream:
            while chunk := stream.read(CHUNK_CHARS):
                if places := [chunk.index(mark) for mark in (UNDECODABLE, "\0") if mark in chunk]:
                    line += chunk.count("\n", 0, min(places))
                    raise _encoding_fault(chunk, stream.encoding, f"{raw.name}, line {line}")
                line += chunk.count("\n")
                yield chunk.replace("\n\ufeff", "\n")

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

    def _no_field(self, names: Iterable[str], place: str) -> NoTextError:
        hint = " `yalm prepare --chat` reads conversations." if key_field(names) else ""
        return NoTextError(
            f"{place} has no field {self.field!r}; its fields are: {_listed(names)}. "
            f"Choose one with {self.field_flag}.{hint}"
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
            raise type(error)(f"{error}{hint}") from None
        self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or str(error)


def _key(wanted: str, names: Iterable[str]) -> str | None:
    """That name, or else the only one that differs from it just in letter case and blanks."""
    if wanted in names:
        return wanted
    similar = [name for name in names if name.strip().lower() == wanted.lower()]
    return similar[0] if len(similar) == 1 else None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:60]) for name in itertools.islice(names, 10)).replace("'", "") or "none"


def _split_record(text: str, separator: str | None, names: str | None) -> list[str]:
    """The documents in a text that is at hand."""
    pattern = _end_pattern(text, separator, names)
    return re.split(pattern, text) if pattern else [text]


def _split_file(chunks: Iterator[str], separator: str | None, names: str | None) -> Iterator[Iterator[str]]:
    """The documents in a text that comes in chunks. Each comes in chunks too."""
    reach = len(separator or "") + _CONTEXT_CHARS

    def numbered() -> Iterator[tuple[int, str]]:
        number, held, start = 0, "", 0
        for chunk in itertools.chain(chunks, [None]):
            held += chunk or ""
            settled = len(held) - (0 if chunk is None else reach)
            pattern = _end_pattern(held, separator, names)
            for match in re.compile(pattern).finditer(held, start) if pattern else ():
                if match.start() >= settled:
                    break
                yield number, held[start : match.start()]
                number, start = number + 1, match.end()
            stop = max(start, settled)
            yield number, held[start:stop]
            kept = max(0, stop - _CONTEXT_CHARS)
            held, start = held[kept:], stop - kept

    parts = itertools.groupby(numbered(), operator.itemgetter(0))
    return (map(operator.itemgetter(1), part) for _, part in parts)


def _end_pattern(text: str, separator: str | None, names: str | None) -> str:
    """What to split this text at. A pattern that looks behind is slow, so most text is spared it."""
    ends = f"(?=<)(?:{names})" if names and _ANY_NAME.search(text) else ""
    return "|".join(filter(None, [re.escape(separator or ""), ends]))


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
    if text.count("\0") == 1 and UNDECODABLE not in text:
        return UserError(f"{place} holds a NUL character, which is not text. Remove it.")
    guesses = "utf-16-le" if text.count("\0") > 1 else "cp1251, koi8-r or cp1252"
    return UserError(
        f"{place} is not {encoding} text. Name the file's encoding, such as --encoding {guesses}, "
        "or mend that place if the rest is sound."
    )
