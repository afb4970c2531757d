"""Training from Python. `yalm train` takes the same path."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

import jax
import optax

from yalm_jax.config.parse import load_config
from yalm_jax.config.schema import Config
from yalm_jax.parallel import cluster
from yalm_jax.parallel.compiler import use_compilation_cache
from yalm_jax.parallel.hardware import GPU_MEMORY_SHARE
from yalm_jax.parallel.mesh import split_cpu
from yalm_jax.train.loop import OnStep, Trainer
from yalm_jax.train.monitor.outcome import FitResult
from yalm_jax.train.setup import set_up


def fit(
    config: str | os.PathLike[str],
    *overrides: str,
    on_step: OnStep | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> FitResult:
    """Trains a model, as `yalm train` does. The same call resumes it.

    Under srun or mpirun it joins the job, unless the caller has already called `jax.distributed.initialize`.
    Progress goes to the logger `yalm_jax`.

    Args:
      config: a YAML file, or the name of a shipped config.
      *overrides: settings such as "optimizer.lr=1e-3", or further configs.
      on_step: is called on every process with each step's row of metrics.jsonl, and its `thermometers`.
        After a rollback, steps come again.
      optimizer: any Optax transformation, in place of the one that the config describes. Pass it again
        to resume the run.

    Returns:
      Where the run is, how far it came, its final loss, and the rate at which it really trained.

    Raises:
      ValueError: for a bad config, a run that has diverged for good, or saves that fail.
      OSError: for storage that fails.
      jax.errors.JaxRuntimeError: for a device that fails or runs out of memory.

    Example:
      >>> losses = []
      >>> result = yalm_jax.fit("tiny", "steps=20", on_step=lambda row: losses.append(row["loss"]))
      >>> model = yalm_jax.load(result.run_dir)
    """
    started, loaded = time.monotonic(), load_config(os.fspath(config), overrides)
    join_job(loaded, cluster.Flags())
    with open_run(loaded, started, optimizer) as trainer:
        return trainer.train(on_step)


def join_job(config: Config, flags: cluster.Flags) -> None:
    """Prepares JAX for training, before its first use. Only process 0 goes on logging progress."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would leave a quarter of a GPU unused
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    split_cpu(config.cpu_devices)
    if not jax.distributed.is_initialized():
        cluster.join(flags)
    if jax.process_index():
        logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    use_compilation_cache()


@contextlib.contextmanager
def open_run(
    config: Config, started: float | None = None, optimizer: optax.GradientTransformation | None = None
) -> Iterator[Trainer]:
    """A trainer that holds its run's folder, and has resumed from it."""
    with set_up(config, started, optimizer) as setup:
        yield Trainer(setup)
