"""Reads documents from text, JSON and Parquet files, without ever holding a whole file."""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from yalm_jax.data.prepare.files import (
    JSON_SUFFIXES,
    KNOWN_SUFFIXES,
    UNDECODABLE,
    decoded,
    require_encoding,
    suffix,
)
from yalm_jax.data.prepare.json_values import CHUNK_CHARS, MAX_RECORD_CHARS, json_values
from yalm_jax.errors import UserError, require

Document = str | Iterator[str]
"""A text file comes in chunks, which must be read before the next document is."""
PARQUET_ROWS = 64
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_BLANK_LINES = re.compile(r"\A\s*\n")


@dataclasses.dataclass
class Reader:
    """Reads files as documents, and counts the bytes read and the records skipped."""

    field: str = "text"
    encoding: str | None = None
    skip_bad: bool | None = None
    """None where the command has no such option."""
    field_flag: str = "--field"

    def __post_init__(self) -> None:
        require_encoding(self.encoding)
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
        """Yields each text file, record or row as a document, unless it is blank."""
        for file in files:
            with file.open("rb", 1 << 16) as raw:
                self._raw = raw  # type: ignore[assignment]
                self._sound_lines = 0
                if suffix(file) in JSON_SUFFIXES or (
                    suffix(file) not in KNOWN_SUFFIXES and self._is_json(raw)
                ):
                    yield from (text for _, text in self._records(raw) if text and not text.isspace())
                elif suffix(file) == ".parquet":
                    yield from (text for text in self._rows(raw) if text and not text.isspace())
                elif first := next(chunks := self._chunks(raw), ""):
                    yield itertools.chain([first], chunks)
            self._earlier_bytes += file.stat().st_size

    def texts(self, files: Iterable[Path]) -> Iterator[str]:
        return (one if isinstance(one, str) else "".join(one) for one in self.documents(files))

    def records(self, file: Path) -> Iterator[tuple[dict[str, Any], str]]:
        """Each JSON object, with the text in its field."""
        with file.open("rb", 1 << 16) as raw:
            yield from self._records(raw)

    def _is_json(self, raw: Any) -> bool:
        """Whether a file begins as JSON records do. It decides for names such as part-00000.gz."""
        with decoded(raw, self.encoding) as stream:
            return bool(_RECORD_START.match(stream.read(CHUNK_CHARS)))

    def _records(self, raw: Any) -> Iterator[tuple[dict[str, Any], str]]:
        with decoded(raw, self.encoding) as stream:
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
        return self._checked(
            record[self.field if self.field in record else self._column(record, place)], place
        )

    def _rows(self, raw: IO[bytes]) -> Iterator[str]:
        import pyarrow  # slow to import
        import pyarrow.parquet

        try:
            table = pyarrow.parquet.ParquetFile(
                raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            column = self._column(table.schema_arrow.names, raw.name)
            batches = table.iter_batches(PARQUET_ROWS, columns=[column], use_threads=False)
            for number, cell in enumerate(itertools.chain.from_iterable(batch[0] for batch in batches), 1):
                place = f"{raw.name}, row {number}"
                try:
                    value = cell.as_py()
                    value = (
                        value.decode() if isinstance(value, bytes) else value
                    )  # as some writers store text
                    self._sound_lines += isinstance(value, str) and not value.isascii()
                except UnicodeDecodeError as error:
                    value = error.object.decode(encoding := self.encoding or "UTF-8", "yalm-mark")
                    if not self._is_decoded(value, encoding, place):
                        continue
                try:
                    text = self._checked(value, place)
                except UserError as error:
                    self._reject(error)
                else:
                    yield text
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(f"Cannot read {raw.name} as Parquet: {error} Check that it is whole.") from None

    def _chunks(self, raw: Any) -> Iterator[str]:
        """Yields a text file in chunks. Editors differ at its ends, so it is trimmed to one line feed."""
        line, blank, has_begun = 1, "", False
        with decoded(raw, self.encoding) as stream:
            while chunk := stream.read(CHUNK_CHARS):
                if places := [chunk.index(mark) for mark in (UNDECODABLE, "\0") if mark in chunk]:
                    line += chunk.count("\n", 0, min(places))
                    raise _encoding_fault(chunk, stream.encoding, f"{raw.name}, line {line}")
                line += chunk.count("\n")
                text = blank + chunk.replace("\n\ufeff", "\n")
                text = text if has_begun else _BLANK_LINES.sub("", text)
                blank = text[len(body := text.rstrip()) :]
                require(len(blank) <= MAX_RECORD_CHARS, f"{raw.name} has too long a run of blanks.")
                if body:
                    has_begun = True
                    yield body
        if has_begun:
            yield "\n"

    def _column(self, names: Iterable[str], place: str) -> str:
        similar = [name for name in names if name.strip().lower() == self.field.lower()]
        if self.field in names or len(similar) == 1:
            return self.field if self.field in names else similar[0]
        present = ", ".join(map(repr, itertools.islice(names, 10))).replace("'", "") or "none"
        raise UserError(
            f"{place} has no field {self.field!r}; its fields are: {present}. "
            f"Choose one with {self.field_flag}."
        )

    def _checked(self, text: Any, place: str) -> str:
        if not isinstance(text, str):
            raise UserError(f"{place}: the field {self.field!r} is not a string. Mend or remove it.")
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


def _encoding_fault(text: str, encoding: str, place: str) -> UserError:
    guesses = "utf-16-le" if text.count("\0") > 1 else "cp1251, koi8-r or cp1252"
    return UserError(
        f"{place} is not {encoding} text. Name the file's encoding, such as --encoding {guesses}, "
        "or mend that place if the rest is sound."
    )
