"""Markdown tables, as the manual has them."""

import statistics
from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def spread(values: Sequence[float], style: str = "+.2%") -> str:
    """The mean, then the range."""
    mean = f"{statistics.mean(values):{style}}"
    return f"{mean} ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else mean
