"""The terminal: results on standard output, progress and log lines on standard error."""

import contextlib
import logging
import re
import sys
from typing import IO, Any, cast

from rich import box
from rich.console import Console
from rich.table import Table


class _Expendable:
    """Standard error, whose loss must not stop a run: Ctrl-C also ends the `tee` that reads it."""

    @property
    def _stream(self) -> IO[str]:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # a live display redirects it to us

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


# Without markup, brackets in a user's paths and text stay text.
_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
results = Console(**_PLAIN)
messages = Console(file=cast(IO[str], _Expendable()), **_PLAIN)


class LogHandler(logging.Handler):
    """Prints through the console, so that lines appear above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        messages.print(label + printable(record.getMessage()))


def new_table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table


def printable(text: str) -> str:
    """Generated or stored text can hold control characters, which a terminal would obey."""
    return _CONTROLS.sub("\ufffd", text)


def figure(value: float | None, form: str) -> str:
    """A table's cell for a number that may be unknown."""
    return "-" if value is None else format(value, form)
