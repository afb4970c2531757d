"""The options of the commands that run a model."""

import re
from typing import Annotated

import typer

from yalm_jax.errors import UserError

ModelPath = Annotated[str, typer.Argument(help="A run folder, a model folder, a history, or hf://ORG/NAME.")]
Step = Annotated[int | None, typer.Option(help="Which step of a run. 0 is its start.  [default: the newest]")]
Steps = Annotated[
    str | None,
    typer.Option(help="500, or 100,200, or 100:900, or all.  [default: the newest]"),
]
Precision = Annotated[
    str, typer.Option(help="bf16, fp16 or fp32. auto is fp32 on a CPU or if the model needs it, else bf16.")
]
Mesh = Annotated[
    str | None, typer.Option(help="Such as tensor=8, or data=2,tensor=4.  [default: one device]")
]
BatchSize = Annotated[int, typer.Option(help="Rows at a time.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", help="A module or a .py file that registers your own parts."),
]
VocabFile = Annotated[
    str | None,
    typer.Option(help="A tokenizer's file, if the model has none."),
]


def parse_mesh(text: str | None) -> dict[str, int]:
    sizes = {}
    for part in text.split(",") if text else []:
        match = re.fullmatch(r"\s*(?:mesh\.)?(\w+)\s*=\s*(-?[0-9]{1,9})\s*", part.lower())
        if not match:
            raise UserError(f"--mesh takes sizes such as tensor=8 or data=2,tensor=4, not {text!r}.")
        sizes[match[1]] = int(match[2])
    return sizes
