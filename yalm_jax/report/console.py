"""The terminal: results on standard output, progress and log lines on standard error."""

import logging

from rich import box
from rich.console import Console
from rich.table import Table

# Without markup, brackets in a user's paths and text stay text.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class LogHandler(logging.Handler):
    """Prints through the console, so that lines appear above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        messages.print(label + record.getMessage())


def new_table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def printable(text: str) -> str:
    """Generated or stored text can hold control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)
