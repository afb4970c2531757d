from typing import Annotated

import typer


def import_model(
    source: Annotated[str, typer.Argument(help="A Hugging Face folder, or a name on the hub.")],
    out: Annotated[str, typer.Option(help="The model folder to write.")],
) -> None:
    """Convert a Llama or GPT-NeoX model from Hugging Face."""
    from yalm_jax.convert.native import importing

    importing.import_model(source, out)
