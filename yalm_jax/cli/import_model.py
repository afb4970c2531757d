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
