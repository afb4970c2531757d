import re
from typing import Annotated

import typer

from yalm_jax.cli.data import AllowMissing, Encoding, Field, NoQuotes, NoSplits, Separator, print_store
from yalm_jax.errors import UserError, require

DEFAULT_VOCAB_SIZE = 32_000


def prepare(
    inputs: Annotated[
        list[str], typer.Argument(help="Text, JSON, Parquet, Arrow, CSV or TSV: files, folders or patterns.")
    ],
    out: Annotated[str, typer.Option(help="The folder of the new token store, which may be in a bucket.")],
    tokenizer: Annotated[
        str | None,
        typer.Option(
            help="`bytes`, a SentencePiece model, a tokenizer.json, a hub name, or a folder that has one."
        ),
    ] = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(help=f"Without --tokenizer: pieces to train.  [default: {DEFAULT_VOCAB_SIZE}]"),
    ] = None,
    field: Field = "text",
    encoding: Encoding = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Count bad records, and go on.")] = False,
    validation: Annotated[
        float | None,
        typer.Option(
            help="The share of documents to hold out, if there is no validation split.",
            show_default="0.01, but at most 100M tokens",
        ),
    ] = None,
    shard: Annotated[
        str, typer.Option(help="I/N: do one of N parts. The last to finish makes the store.")
    ] = "0/1",
    separator: Separator = None,
    no_quotes: NoQuotes = False,
    no_splits: NoSplits = False,
    allow_missing: AllowMissing = False,
    chat: Annotated[
        bool,
        typer.Option(
            "--chat", help="Read conversations through the tokenizer's chat template, to learn their answers."
        ),
    ] = False,
) -> None:
    """Turn text or conversations into a token store. The same command resumes."""
    require(not chat or tokenizer, "--chat needs a chat template. Name the model's folder with --tokenizer.")
    require(not chat or separator is None, "A conversation is never split. Leave out --separator.")
    require(
        tokenizer is None or vocab_size is None,
        "A given tokenizer has its own size. Use --tokenizer, or --vocab-size to train one, but not both.",
    )
    numbers = parse_shard(shard)
    from yalm_jax.cli.display.progress import preparing_progress
    from yalm_jax.data.chat import with_end_of_turn
    from yalm_jax.data.prepare import job as preparing
    from yalm_jax.data.prepare.chat_job import ChatJob
    from yalm_jax.data.prepare.chat_reader import ChatReader
    from yalm_jax.data.prepare.documents import Reader
    from yalm_jax.data.prepare.files import find_splits
    from yalm_jax.data.store import TokenStore
    from yalm_jax.data.tokenizer import open_tokenizer
    from yalm_jax.storage.paths import parse_address

    reader = (ChatReader if chat else Reader)(
        field,
        encoding,
        skip_bad,
        separator=separator,
        has_quotes=not no_quotes,
        has_splits=not no_splits,
        allow_missing=allow_missing,
    )
    files, folder = find_splits(inputs, reader), parse_address(out)
    size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
    chosen = size if tokenizer is None else open_tokenizer(tokenizer)
    if chat and not isinstance(chosen, int):
        chosen = with_end_of_turn(chosen)
    kind = ChatJob if chat else preparing.Job
    with preparing_progress() as show:
        is_whole = preparing.prepare(
            files, folder, chosen, reader, validation, preparing.Shard(*numbers), show, kind
        )
    if is_whole:
        print_store(TokenStore(folder))


def parse_shard(text: str) -> tuple[int, int]:
    """Job arrays count from 0 or from 1, so N/N is 0/N."""
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([1-9][0-9]{0,5})\s*", text)
    if not match or int(match[1]) > int(match[2]):
        raise UserError(f"--shard takes I/N, with I from 0 to N - 1 or from 1 to N, not {text!r}.")
    return int(match[1]) % int(match[2]), int(match[2])
