"""Reads conversations from JSON and tables."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from yalm_jax.data import kinds
from yalm_jax.data.conversations import Conversation, fields_read, key_field, lacks_fields, read_conversation
from yalm_jax.data.prepare import tables
from yalm_jax.data.prepare.documents import NoTextError, Reader
from yalm_jax.errors import UserError, require


class Found(NamedTuple):
    place: str
    """Its file, and its line or row."""
    conversation: Conversation


class ChatReader(Reader):
    """A `Reader` whose documents are conversations."""

    @property
    def list_field(self) -> str | None:
        """The field that holds the messages, if one was named."""
        return None if self.field == Reader.field else self.field

    def conversations(self, files: Iterable[Path]) -> Iterator[Found]:
        return cast(Iterator[Found], self.documents(files))

    def has_records(self, file: Path) -> bool:
        with contextlib.suppress(UserError):
            return any(dataclasses.replace(self, skip_bad=None).conversations([file]))
        return False

    def _documents_of(self, raw: Any, kind: str) -> Iterator[Any]:
        for place, record in self._placed_records(raw, kind):
            try:
                conversation = read_conversation(record, self.list_field)
            except UserError as error:
                self._reject(UserError(f"{place}: {error}"))
            else:
                yield Found(place, conversation)

    def _field_among(self, names: list[str]) -> str | None:
        return key_field(names, self.list_field)

    def _no_field(self, names: Iterable[str], place: str) -> NoTextError:
        return NoTextError(f"{place} {lacks_fields(names, self.list_field)}")

    def _placed_records(self, raw: Any, kind: str) -> Iterator[tuple[str, Any]]:
        if kind in kinds.DELIMITED:
            for place, names, cells in self._table_rows(raw, whole=True):
                yield place, dict(zip(names, cells, strict=True))
        elif kind in kinds.COLUMNAR:

            def choose(names: list[str]) -> list[str]:
                if self._field_among(names) is None:  # each row's message names the columns that there are
                    return names
                return [name for name in names if name.strip().lower() in fields_read(self.list_field)]

            for number, row in enumerate(tables.columnar_rows(raw, kind, choose), 1):
                yield f"{raw.name}, row {number}", _without_nulls(row)
        else:
            require(
                kind in kinds.JSON or self._is_json(raw, kind),
                f"{raw.name} is plain text, and --chat reads JSON and tables. Prepare it without --chat, and "
                "mix the two stores with data.sources.",
            )
            yield from self._objects(raw)


def _without_nulls(value: Any) -> Any:
    """Drops null fields, since a column gives each tool call the arguments of all the others as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
