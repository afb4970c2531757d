from typing import Annotated

import typer

from yalm_jax.cli.model_options import ModelPath, Plugins, Step, VocabFile
from yalm_jax.registry import import_plugins


def export(
    model: ModelPath,
    out: Annotated[str, typer.Option(help="The folder to write.")],
    step: Step = None,
    precision: Annotated[str, typer.Option(help="Of the stored weights: fp32, bf16 or fp16.")] = "fp32",
    vocab_file: VocabFile = None,
    plugins: Plugins = None,
) -> None:
    """Write a model as a Hugging Face folder."""
    from yalm_jax.convert.export import folder

    import_plugins(plugins)
    folder.export(model, out, step=step, precision=precision, vocab_file=vocab_file)
