import os
from typing import Annotated

import typer

from yalm_jax.console import results
from yalm_jax.errors import require

MAX_RUNS = 10
PAGE = "report.html"


def report(
    runs: Annotated[
        list[str], typer.Argument(help="Run folders, which may still be training, or one ladder.")
    ],
    out: Annotated[str | None, typer.Option(help=f"The page.  [default: {PAGE} in the first run]")] = None,
) -> None:
    """Draw runs on one self-contained HTML page."""
    require(len(runs) <= MAX_RUNS, f"A page has colours for {MAX_RUNS} runs, not {len(runs)}. Give fewer.")
    from yalm_jax import storage
    from yalm_jax.report.history import read_history
    from yalm_jax.report.ladder import render_ladder
    from yalm_jax.report.page import render
    from yalm_jax.run.ladder_record import read_ladder
    from yalm_jax.storage.paths import parse_address

    page = parse_address(out or (runs[0] if storage.is_local(runs[0]) else "."))
    page = os.path.normpath(f"{page}/{PAGE}") if not out or os.path.isdir(page) else page
    require(page.lower().endswith((".html", ".htm")), f"--out must be a folder or end in .html, not {page}.")
    ladder = read_ladder(runs[0]) if len(runs) == 1 else None
    text = render_ladder(runs[0], ladder) if ladder else render([read_history(run) for run in runs])
    storage.write(page, text.encode(errors="replace"))
    results.print(f"Wrote {page}")
