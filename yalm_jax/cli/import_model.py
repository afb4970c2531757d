import os
from typing import Annotated

import typer


def import_model(
    source: Annotated[str, typer.Argument(help="A Hugging Face folder, or a name on the hub.")],
    out: Annotated[str, typer.Option(help="The model folder to write.")],
) -> None:
    """Convert a Llama or GPT-NeoX model from Hugging Face."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it must not take an accelerator from a run
    from yalm_jax.convert.hf import importing

    importing.import_model(source, out)


def import_yalm(
    source: Annotated[str, typer.Argument(help="The folder of layer_NN-model_00-model_states.pt files.")],
    out: Annotated[str, typer.Option(help="The model folder to write.")],
    heads: Annotated[
        int | None, typer.Option(help="Attention heads.  [default: 128, for the 100B model]")
    ] = None,
    vocab_file: Annotated[
        str | None, typer.Option("--vocab-file", "--tokenizer", help="voc_100b.sp.  [default: in ../vocab]")
    ] = None,
) -> None:
    """Convert Yandex's released weights. The same command resumes."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it must not take an accelerator from a run
    from yalm_jax.convert.yandex import importing

    importing.import_yalm(source, out, heads=heads, vocab_file=vocab_file)
