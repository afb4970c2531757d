import os
from typing import Annotated

import typer


def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped name such as quickstart.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings such as optimizer.lr=1e-3.")] = None,
) -> None:
    """Train a model. The same command resumes it."""
    os.environ.setdefault(
        "XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9"
    )  # JAX would leave a quarter of a GPU unused
    from yalm_jax.report.progress import training_progress
    from yalm_jax.report.showcase import show_run
    from yalm_jax.train.config_file import load_config
    from yalm_jax.train.loop import open_run

    with open_run(load_config(config, overrides or [])) as run:
        with training_progress(run.progress.step, run.config.last_step) as show:
            run.train(show)
        if run.stopped_by:
            raise typer.Exit(128 + run.stopped_by)
        if run.config.showcase and run.progress.step >= run.config.steps:
            show_run(run)
