import os
from typing import Annotated

import typer

from yalm_jax.errors import require
from yalm_jax.storage import hub


def import_model(
    source: Annotated[str, typer.Argument(help="A Hugging Face folder, or a name on the hub.")],
    out: Annotated[str, typer.Option(help="The model folder to write.")],
    revision: Annotated[
        str | None, typer.Option(help="A branch, a tag or a commit on the hub.  [default: main]")
    ] = None,
) -> None:
    """Convert a Llama, Qwen, Mistral, Gemma or other open model from Hugging Face."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it must not take an accelerator from a run
    from yalm_jax.convert.hf import importing

    if revision is not None:
        require(
            not os.path.exists(os.path.expanduser(source)),
            f"--revision is for a model on the hub, but {source} is here. For the hub's, give hf://{source}.",
        )
        source = f"{hub.SCHEME}{source.removeprefix(hub.SCHEME)}@{revision}"
    importing.import_model(source, out)


def import_yalm(
    source: Annotated[str, typer.Argument(help="The folder of layer_NN-model_00-model_states.pt files.")],
    out: Annotated[str, typer.Option(help="The model folder to write.")],
    heads: Annotated[
        int | None, typer.Option(help="Attention heads.  [default: 128, for the 100B model]")
    ] = None,
    vocab_file: Annotated[
        str | None, typer.Option("--vocab-file", help="voc_100b.sp.  [default: in ../vocab]")
    ] = None,
) -> None:
    """Convert Yandex's released weights. The same command resumes."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it must not take an accelerator from a run
    from yalm_jax.convert.yandex import importing

    importing.import_yalm(source, out, heads=heads, vocab_file=vocab_file)
