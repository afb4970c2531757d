from pathlib import Path
from typing import Annotated

import typer

from yalm_jax.cli.data import print_store
from yalm_jax.errors import require
from yalm_jax.report.console import messages

DEFAULT_VOCAB_SIZE = 32_000


def prepare(
    inputs: Annotated[list[Path], typer.Argument(help="Text files, JSON Lines files, or folders of them.")],
    out: Annotated[str, typer.Option(help="The folder of the new token store, which may be in a bucket.")],
    tokenizer: Annotated[
        str | None, typer.Option(help="`bytes`, a SentencePiece model, or a run or model to take it from.")
    ] = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(help=f"Without --tokenizer: pieces to train.  [default: {DEFAULT_VOCAB_SIZE}]"),
    ] = None,
    field: Annotated[str, typer.Option(help="The field of a JSON line that holds the text.")] = "text",
    validation: Annotated[float, typer.Option(help="The share of documents to hold out.")] = 0.01,
) -> None:
    """Turn text into a token store."""
    from yalm_jax.addresses import folder_at
    from yalm_jax.data import prepare as preparing
    from yalm_jax.data.documents import find_files, read_documents
    from yalm_jax.data.tokenizer import open_tokenizer, train_tokenizer

    require(
        tokenizer is None or vocab_size is None,
        "A given tokenizer has its own size. Use --tokenizer, or --vocab-size to train one, but not both.",
    )
    files = find_files(inputs)
    preparing.require_options(folder := folder_at(out), validation)
    with messages.status("Reading the tokenizer" if tokenizer else "Training the vocabulary") as status:
        size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
        chosen = (
            open_tokenizer(tokenizer)
            if tokenizer
            else train_tokenizer(preparing.sample_text(files, field), size)
        )
        documents = (text for file in files for text in read_documents(file, field))
        store = preparing.prepare(
            documents, chosen, folder, validation, lambda n: status.update(f"{n:,} tokens")
        )
    print_store(store)
