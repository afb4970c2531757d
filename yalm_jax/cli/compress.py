"""`yalm ckpt compress`: turn another trainer's checkpoints into a history."""

from typing import Annotated

import typer

from yalm_jax import storage
from yalm_jax.cli.ckpt import Item, Out, ls
from yalm_jax.console import results
from yalm_jax.errors import require
from yalm_jax.storage.paths import parse_address


def compress(
    source: Annotated[
        str, typer.Argument(help="A folder of Orbax, safetensors or PyTorch checkpoints. It is only read.")
    ],
    out: Out,
    codec: Annotated[str, typer.Option(help="resume, archive, paper or lossless.")] = "resume",
    bits: Annotated[
        float | None, typer.Option(help="Bits for each parameter, instead of the codec's.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The bound on each tensor's relative error.  [default: 0.25]")
    ] = None,
    probe_text: Annotated[
        str | None, typer.Option(help="Text files to probe the model with, instead of its own samples.")
    ] = None,
    item: Item = None,
    weights: Annotated[str | None, typer.Option(help="The weights' path, if it is not found.")] = None,
    first_moment: Annotated[str | None, typer.Option(help="With --weights: the first moments' path.")] = None,
    second_moment: Annotated[
        str | None, typer.Option(help="With --weights: the second moments' path.")
    ] = None,
) -> None:
    """Turn a series of checkpoints into a chain: Orbax's, a transformers Trainer's, or any tensor files."""
    from yalm_jax.convert.history.compress import compress_folder
    from yalm_jax.convert.history.naming import Prefixes
    from yalm_jax.excp.codecs.protocol import Limits

    require(
        weights is not None or not (first_moment or second_moment), "Naming a moment needs --weights too."
    )
    named = None if weights is None else Prefixes(weights, first_moment, second_moment)
    target = storage.absolute(parse_address(out))
    limits = Limits(bits=bits, max_error=max_error)
    for step in compress_folder(source, target, codec.lower(), limits, item, named, probe_text):
        results.print(f"Compressed step {step}.")
    ls(out)
