import contextlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated

import typer

from yalm_jax.cli.advice import advice_for
from yalm_jax.console import messages
from yalm_jax.parallel.hardware import GPU_MEMORY_SHARE

ConfigSource = Annotated[str, typer.Argument(help="A YAML file, or a shipped name such as quickstart.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings such as optimizer.lr=1e-3, or further configs such as zero1."),
]
LOST_PEER_STATUS = 4
_LOST_PEER = re.compile(r"gloo|nccl|coordination service|barrier|heartbeat", re.IGNORECASE)


def train(
    config: ConfigSource,
    overrides: Overrides = None,
    coordinator: Annotated[str | None, typer.Option(help="HOST:PORT of process 0.")] = None,
    processes: Annotated[int | None, typer.Option(help="How many there are, without srun or mpirun.")] = None,
    process_id: Annotated[int | None, typer.Option(help="This one's number, from 0.")] = None,
    tpu_pod: Annotated[
        bool, typer.Option("--tpu-pod", help="Ask the TPU's metadata for the other hosts.")
    ] = False,
    peer_timeout: Annotated[
        int, typer.Option(help="Seconds of silence after which a process is dead.")
    ] = 100,
) -> None:
    """Train a model. The same command resumes it."""
    # JAX would leave a quarter of a GPU unused.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    from yalm_jax.cli.display.progress import training_progress
    from yalm_jax.cli.display.showcase import show_run
    from yalm_jax.config.parse import load_config
    from yalm_jax.parallel import cluster
    from yalm_jax.parallel.compiler import use_compilation_cache
    from yalm_jax.parallel.mesh import split_cpu
    from yalm_jax.train.launch import open_run

    loaded = load_config(config, overrides or [])
    split_cpu(loaded.cpu_devices)
    rank = cluster.join(cluster.Flags(coordinator, processes, process_id, tpu_pod, peer_timeout))
    if rank:
        logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    use_compilation_cache()
    with _leaving_at_once(rank), open_run(loaded) as run:
        with training_progress(run.progress.step, run.config.last_step, hidden=bool(rank)) as show:
            run.train(show)
        if run.config.showcase and run.progress.step >= run.config.steps and rank is None:
            show_run(run)
    if run.stop.agreed and run.progress.step < run.config.last_step:
        raise typer.Exit(128 + run.stop.agreed)


@contextlib.contextmanager
def _leaving_at_once(rank: int | None) -> Iterator[None]:
    """A process that fails must not wait for its peers at the exit: they are waiting for it."""
    try:
        yield
    except BaseException as error:
        status, advice = getattr(error, "exit_status", 1), advice_for(error)
        if rank is None or status != 1:  # all processes raise an error with its own status together
            raise
        if advice is None and _LOST_PEER.search(str(error)):
            cause = str(error).strip().splitlines()[0]
            status, advice = (
                LOST_PEER_STATUS,
                f"Another process has died. The same command resumes. ({cause})",
            )
        if advice is None:
            traceback.print_exc()
        else:
            messages.print(f"Error in process {rank}: {advice}")
        sys.stderr.flush()
        os._exit(status)
