import re
from typing import Annotated

import typer

from yalm_jax.console import results
from yalm_jax.errors import UserError


def rollback(
    run: Annotated[str, typer.Argument(help="A run folder.")],
    to: Annotated[
        int | None, typer.Option(help="A saved step, or 0 for the start.  [default: the newest]")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="FIRST:LAST. Never train on these steps' data. May be repeated.")
    ] = None,
    lr_factor: Annotated[float | None, typer.Option(help="Use this multiple of the configured rate.")] = None,
    fork: Annotated[
        str | None, typer.Option(help="Go on in this new folder, and leave RUN as it is.")
    ] = None,
) -> None:
    """Go back to a step, skip data, change the rate, or fork. Then `yalm train` goes on from there."""
    from yalm_jax.run.rewind import roll_back_by_hand

    folder = roll_back_by_hand(run, to, [_steps(text) for text in skip or []], lr_factor, fork)
    rollback_log = folder.read_rollback_log()
    skipped = sum(stop - start for start, stop in rollback_log.skips)
    results.print(
        f"{folder.address} goes on from step {rollback_log.target}, at {rollback_log.lr_factor:g} times the "
        f"configured rate, with {skipped:,} tokens skipped."
    )


def _steps(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?", text)
    if not match:
        raise UserError(f"--skip takes a step, or a first and a last such as 120:140, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])
