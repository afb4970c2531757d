import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from yalm_jax.cli.model_options import Plugins
from yalm_jax.console import printable, results
from yalm_jax.registry import import_plugins

if TYPE_CHECKING:
    from yalm_jax.data.corpus import Store

Field = Annotated[str, typer.Option(help="The field or column that holds the text, such as doc.text.")]
Encoding = Annotated[str | None, typer.Option(help="Of the files that are not UTF-8, such as cp1251.")]
NoSplits = Annotated[
    bool,
    typer.Option("--no-splits", help="Read all files alike, whichever split their names or a card give."),
]
AllowMissing = Annotated[
    bool, typer.Option("--allow-missing", help="Go on although some shards are empty or absent.")
]
Separator = Annotated[
    str | None,
    typer.Option(
        help=r"Also split text into documents here, such as '\n\n' or '\n---\n'.",
        callback=lambda typed: typed and typed.replace(r"\n", "\n").replace(r"\t", "\t"),
    ),
]
NoQuotes = Annotated[bool, typer.Option("--no-quotes", help="In CSV and TSV, take quotation marks for text.")]
MAX_SHOWN_TOKENS = 1 << 24
"""A larger source of the user's own is not read for its largest id. It may have no end to speak of."""
app = typer.Typer(help="Look at token stores.", no_args_is_help=True)


@app.command()
def show(
    path: Annotated[
        str, typer.Argument(help="A token store, another trainer's token files, or source://NAME:ARGUMENT.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plugins: Plugins = None,
) -> None:
    """Count a store's documents and tokens."""
    from yalm_jax.data.corpus import open_store

    import_plugins(plugins)
    print_store(open_store(path), as_json)


@app.command()
def batch(
    run: Annotated[str, typer.Argument(help="A run folder.")],
    step: Annotated[int, typer.Argument(help="A step that is done, or one to come.")],
    abandoned: Annotated[
        int | None, typer.Option(help="Look among the steps that this rollback left.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Print the text of a step's batch. Where a mask hides some, ⟦brackets⟧ mark what counts."""
    from yalm_jax.run.batches import batch_text

    import_plugins(plugins)
    position, rows = batch_text(run, step, abandoned)
    results.print(f"Step {step}: {len(rows)} rows from position {position:,}")
    for number, text in enumerate(rows):
        results.print(f"--- row {number}\n{printable(text)}")


def print_store(store: "Store", as_json: bool = False) -> None:
    import numpy as np

    from yalm_jax.data.registered import RegisteredStore
    from yalm_jax.data.store import ChatSummary
    from yalm_jax.data.stream import conversations_of
    from yalm_jax.data.tokenizer import UnknownTokenizer

    size = None if isinstance(store.tokenizer, UnknownTokenizer) else store.tokenizer.vocab_size
    tokens = sum(split.tokens for split in store.summaries.values())
    max_id = None if isinstance(store, RegisteredStore) and tokens > MAX_SHOWN_TOKENS else store.max_id
    if as_json:
        documents = sum(split.documents for split in store.summaries.values())
        totals = {"documents": documents, "tokens": tokens, "max_id": max_id, "vocab_size": size}
        print(json.dumps({**totals, "splits": store.summaries}, default=dataclasses.asdict))
        return
    vocabulary = f"vocabulary of {size:,}, end id {store.tokenizer.eos}" if size else "an unknown vocabulary"
    largest = "" if max_id is None else f", largest id {max_id:,}"
    results.print(f"{store.folder}: {vocabulary}{largest}")
    for name, split in store.summaries.items():
        if isinstance(split, ChatSummary) and (conversations := conversations_of(store.split(name))):
            median, most, longest = np.quantile(conversations.lengths, [0.5, 0.99, 1], method="higher")
            results.print(
                f"  {name}: {split.documents:,} conversations, {split.tokens:,} tokens, of which "
                f"{split.targets:,} count toward the loss\n"
                f"    lengths: median {median:,}, 99th percentile {most:,}, longest {longest:,}"
            )
            continue
        # Not all files count documents, and a split may be just the end of another split's last one.
        counted = f"{split.documents:,} documents, " if split.documents else ""
        results.print(f"  {name}: {counted}{split.tokens:,} tokens")
