"""The `yalm` command. Each module imports its heavy dependencies only when it runs."""

import importlib.metadata
import io
import logging
import os
import sys
from typing import Annotated

import typer

from yalm_jax.cli import (
    check,
    ckpt,
    compress,
    cooldown,
    data,
    evaluate,
    export,
    generate,
    import_model,
    ladder,
    plan,
    prepare,
    report,
    rollback,
    train,
)
from yalm_jax.console import LogHandler, messages
from yalm_jax.errors import advice_for, exit_status

app = typer.Typer(
    help="Pre-train language models, and keep their whole history as ExCP checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(prepare.prepare)
app.command()(plan.plan)
app.command()(ladder.ladder)
app.command()(check.check)
app.command()(train.train)
app.command()(report.report)
app.command()(rollback.rollback)
app.command()(cooldown.cooldown)
app.command("eval")(evaluate.evaluate)
app.command()(generate.generate)
app.command()(export.export)
app.command("import")(import_model.import_model)
app.command()(import_model.import_yalm)
app.add_typer(data.app, name="data")
ckpt.app.command()(compress.compress)
app.add_typer(ckpt.app, name="ckpt")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print("yalm-jax", importlib.metadata.version("yalm-jax"))
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    debugging = bool(os.environ.get("YALM_DEBUG"))
    _route_logs(debugging)
    os.environ.setdefault("EPATH_USE_TF", "0")  # or Orbax would reach buckets through TensorFlow
    if isinstance(sys.stdout, io.TextIOWrapper):  # paths and generated text may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="yalm")
    except Exception as error:
        advice = advice_for(error)
        if advice is None or debugging:
            raise
        messages.print(f"Error: {advice}")
        sys.exit(exit_status(error))


def _route_logs(debugging: bool) -> None:
    logger = logging.getLogger("yalm_jax")
    logger.handlers, logger.propagate = [LogHandler()], False
    logger.setLevel(logging.INFO)
    if not debugging:
        logging.getLogger("yalm_jax.excp").setLevel(logging.WARNING)
        # Orbax logs a traceback for each error that it also raises, and that we then report in words.
        logging.getLogger("absl").addFilter(lambda record: record.levelno >= logging.CRITICAL)
