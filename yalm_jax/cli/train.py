import time
from typing import TYPE_CHECKING, Annotated

import typer

from yalm_jax.cli.model_options import Plugins
from yalm_jax.registry import import_plugins

if TYPE_CHECKING:
    from yalm_jax.config.schema import Config

ConfigSource = Annotated[str, typer.Argument(help="A YAML file, or a shipped name such as quickstart.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings such as optimizer.lr=1e-3, or further configs such as zero1."),
]
Coordinator = Annotated[str | None, typer.Option(help="HOST:PORT of process 0.")]
Processes = Annotated[int | None, typer.Option(help="How many there are, without srun or mpirun.")]
ProcessId = Annotated[int | None, typer.Option(help="This one's number, from 0.")]
TpuPod = Annotated[bool, typer.Option("--tpu-pod", help="Ask the TPU's metadata for the other hosts.")]
PeerTimeout = Annotated[int, typer.Option(help="Seconds of silence after which a process is dead.")]


def train(
    config: ConfigSource,
    overrides: Overrides = None,
    plugins: Plugins = None,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    tpu_pod: TpuPod = False,
    peer_timeout: PeerTimeout = 100,
) -> None:
    """Train a model. The same command resumes it."""
    started = time.monotonic()
    from yalm_jax.cli.failing import leaving_together
    from yalm_jax.config.parse import load_config
    from yalm_jax.parallel import peers
    from yalm_jax.parallel.cluster import Flags
    from yalm_jax.train.launch import join_job

    loaded = load_config(config, overrides or [])
    join_job(loaded, Flags(coordinator, processes, process_id, tpu_pod, peer_timeout))
    with peers.together():  # only now, since a module that uses a device would keep JAX from joining
        import_plugins(plugins)
    with leaving_together():
        signal = train_with_progress(loaded, started)
    if signal:
        raise typer.Exit(128 + signal)


def train_with_progress(config: "Config", started: float | None = None) -> int | None:
    """Trains a run in a job that has been joined. It returns the signal that stopped it, if one did."""
    import jax

    from yalm_jax.cli.display.progress import training_progress
    from yalm_jax.cli.display.showcase import show_run
    from yalm_jax.train.launch import open_run

    hidden = jax.process_index() != 0
    with open_run(config, started) as trainer:
        with training_progress(trainer.state.progress.step, trainer.config.last_step, hidden) as show:
            result = trainer.train(None if hidden else show)
        if config.showcase and result.step >= trainer.config.steps and jax.process_count() == 1:
            show_run(trainer)
    return result.signal
