"""Runs the tasks of lm-evaluation-harness on the steps of a run."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from yalm_jax.convert.history.model import open_model
from yalm_jax.errors import UserError, install_command, require
from yalm_jax.infer.load import Model
from yalm_jax.infer.sharded_model import ShardedModel


def run_tasks(
    path: str,
    tasks: list[str],
    include_path: Path | None,
    limit: int | None,
    *,
    steps: Sequence[int] | str | None,
    seq_length: int | None,
    batch_size: int,
    precision: str,
    mesh: Mapping[str, int],
    vocab_file: str | None,
) -> Iterator[dict[str, Any]]:
    require(
        importlib.util.find_spec("lm_eval"),
        f"--tasks needs lm-evaluation-harness: {install_command('harness')}.",
    )
    require(include_path is None or include_path.is_dir(), f"--include-path {include_path} is not a folder.")
    source = open_model(path, steps)
    chosen, sharded = source.select(steps), ShardedModel(source, precision, mesh, vocab_file)
    import lm_eval
    from lm_eval.tasks import TaskManager

    from yalm_jax.infer.harness import HarnessModel

    # The harness takes seconds to index its own tasks.
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(tasks) <= set(manager.all_tasks):
        manager = TaskManager(include_path=include_path)
    unknown = ", ".join(sorted(set(tasks) - set(manager.all_tasks)))
    require(tasks and not unknown, f"The harness has no task {unknown}. `lm-eval ls tasks` lists them.")
    try:  # before a large model takes minutes to load
        manager.load(tasks)
    except Exception as error:  # a task runs templates and loaders of its own
        raise UserError(
            f"The harness cannot load {', '.join(tasks)}: {type(error).__name__}: {error}"
        ) from None
    adapter = HarnessModel(Model(sharded), batch_size, seq_length)
    for weights in sharded.fill_each(chosen):
        outcome = lm_eval.simple_evaluate(
            adapter, tasks=tasks, task_manager=manager, limit=limit, log_samples=False
        )
        figures = {
            task: {
                name.removesuffix(",none"): x
                for name, x in metrics.items()
                if "," in name and not isinstance(x, str)
            }
            for task, metrics in outcome["results"].items()
        }
        yield {"step": weights.step, "kind": weights.kind, "tasks": figures}
