import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from yalm_jax.report.console import printable, results

if TYPE_CHECKING:
    from yalm_jax.data.store import TokenStore

app = typer.Typer(help="Look at token stores.", no_args_is_help=True)


@app.command()
def show(
    path: Annotated[str, typer.Argument(help="A token store.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Count a store's documents and tokens."""
    from yalm_jax.addresses import folder_at
    from yalm_jax.data.store import TokenStore

    print_store(TokenStore(folder_at(path)), as_json)


@app.command()
def batch(
    run: Annotated[str, typer.Argument(help="A run folder.")],
    step: Annotated[int, typer.Argument(help="A step that is done, or one to come.")],
    abandoned: Annotated[
        int | None, typer.Option(help="Look among the steps that this rollback left.")
    ] = None,
) -> None:
    """Print the text of a step's batch."""
    from yalm_jax.train.rollback import batch_text

    position, rows = batch_text(run, step, abandoned)
    results.print(f"Step {step}: {len(rows)} rows from position {position:,}")
    for number, text in enumerate(rows):
        results.print(f"--- row {number}\n{printable(text)}")


def print_store(store: "TokenStore", as_json: bool = False) -> None:
    totals = {
        "documents": sum(split.documents for split in store.summaries.values()),
        "tokens": sum(split.tokens for split in store.summaries.values()),
        "max_id": store.max_id,
        "vocab_size": store.tokenizer.vocab_size,
    }
    if as_json:
        print(json.dumps({**totals, "splits": store.summaries}, default=dataclasses.asdict))
        return
    results.print(f"{store.folder}: vocabulary of {totals['vocab_size']:,}, largest id {store.max_id:,}")
    for name, split in store.summaries.items():
        results.print(f"  {name}: {split.documents:,} documents, {split.tokens:,} tokens")
