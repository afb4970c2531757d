import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from yalm_jax.cli.data import AllowMissing, Encoding, Field, NoQuotes, NoSplits, Separator
from yalm_jax.cli.model_options import (
    BatchSize,
    Mesh,
    ModelPath,
    Plugins,
    Precision,
    Steps,
    VocabFile,
    parse_mesh,
)
from yalm_jax.console import printable, results
from yalm_jax.errors import require
from yalm_jax.registry import import_plugins


def evaluate(
    model: ModelPath,
    data: Annotated[
        list[str] | None, typer.Argument(help="Token stores, or text files.  [default: the run's sources]")
    ] = None,
    steps: Steps = None,
    split: Annotated[str, typer.Option(help="Of a token store or a data set.")] = "validation",
    field: Field = "text",
    encoding: Encoding = None,
    separator: Separator = None,
    no_quotes: NoQuotes = False,
    no_splits: NoSplits = False,
    allow_missing: AllowMissing = False,
    max_tokens: Annotated[int | None, typer.Option(help="Take only the first N tokens.")] = None,
    tasks: Annotated[
        str | None,
        typer.Option(help="Instead of DATA, tasks of lm-evaluation-harness, such as hellaswag,piqa."),
    ] = None,
    include_path: Annotated[Path | None, typer.Option(help="A folder of your own task files.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only N examples of each task.")] = None,
    seq_length: Annotated[int | None, typer.Option(help="Tokens in a row.  [default: the model's]")] = None,
    batch_size: BatchSize = 8,
    precision: Precision = "auto",
    mesh: Mesh = None,
    vocab_file: VocabFile = None,
    plugins: Plugins = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each result.")] = False,
) -> None:
    """Measure loss, perplexity and bits per byte, or run the harness's tasks."""
    require(
        not (tasks and (data or max_tokens)), "--tasks bring their own data. Leave out DATA and --max-tokens."
    )
    require(tasks or not (include_path or limit), "--include-path and --limit need --tasks.")
    import_plugins(plugins)
    options: dict[str, Any] = {
        "steps": steps,
        "seq_length": seq_length,
        "batch_size": batch_size,
        "precision": precision,
        "mesh": parse_mesh(mesh),
        "vocab_file": vocab_file,
    }
    from yalm_jax.infer import evaluate as evaluating
    from yalm_jax.infer.tasks import run_tasks
    from yalm_jax.parallel.compiler import use_compilation_cache
    from yalm_jax.run.logs import json_line

    use_compilation_cache()
    if tasks:
        for row in run_tasks(model, re.findall(r"[^,\s]+", tasks), include_path, limit, **options):
            print(json_line(row).decode() if as_json else _task_lines(row), end="", flush=True)
        return
    options |= {
        "separator": separator,
        "no_quotes": no_quotes,
        "no_splits": no_splits,
        "allow_missing": allow_missing,
    }
    for one in evaluating.evaluate(
        model, data or (), split=split, field=field, encoding=encoding, max_tokens=max_tokens, **options
    ):
        if as_json:
            print(json_line(dataclasses.asdict(one)).decode(), end="", flush=True)
        else:
            name = f"  {printable(one.source)}" if one.source else ""
            results.print(
                f"step {one.step} ({one.kind}){name}  loss {one.loss:.4f}  perplexity {one.perplexity:.2f}  "
                f"bits per byte {one.bits_per_byte:.4f}  on {one.tokens:,} tokens"
            )


def _task_lines(row: dict[str, Any]) -> str:
    return "".join(
        printable(f"step {row['step']} ({row['kind']})  {task}  {name} {value:.4f}\n")
        for task, metrics in row["tasks"].items()
        for name, value in metrics.items()
    )
