"""A progress bar on a terminal, and plain lines anywhere else."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from yalm_jax.console import messages

SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def training_progress(
    done: int, last: int, hidden: bool = False
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives the function to call with each row of metrics."""
    columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=messages, disable=not messages.is_terminal, transient=True)
    task = bar.add_task("", total=last, completed=done)
    next_line = 0.0
    recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=9)

    def show(row: dict[str, Any]) -> None:
        nonlocal next_line
        text = f"loss {row['loss']:.3f}  {row['batch_size']} x {row['seq_len']}"
        recent.append(row)
        # The median, because a step that is followed by an evaluation or a save looks slow.
        typical = sorted(recent, key=lambda row: row["tokens_per_second"])[len(recent) // 2]
        text += f"  {typical['tokens_per_second']:,.0f} tokens/s"
        text += "" if typical["mfu"] is None else f"  MFU {typical['mfu']:.1%}"
        bar.update(task, completed=row["step"], description=text)
        due = not messages.is_terminal and time.monotonic() >= next_line
        if due or "val_loss" in row:
            validation = f"  validation loss {row['val_loss']:.3f}" if "val_loss" in row else ""
            messages.print(f"step {row['step']}/{last}  {text}{validation}")
            next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    with bar if messages.is_terminal and not hidden else contextlib.nullcontext():
        yield show


@contextlib.contextmanager
def preparing_progress() -> Iterator[Callable[[str, float, int], None]]:
    """Gives the function to call with the stage, the share of it that is done, and its tokens."""
    columns = BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=messages, disable=not messages.is_terminal, transient=True)
    task, next_line = bar.add_task("", total=1), 0.0

    def show(stage: str, share: float, tokens: int) -> None:
        nonlocal next_line
        text = f"{stage}: {share:.0%}, {tokens:,} tokens" if tokens else stage
        bar.update(task, completed=min(share, 0.999), description=text)  # a finished bar would stay so
        if not messages.is_terminal and time.monotonic() >= next_line:
            messages.print(text)
            next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    with bar if messages.is_terminal else contextlib.nullcontext():
        yield show
