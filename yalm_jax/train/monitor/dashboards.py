"""TensorBoard's event file, and Weights & Biases, which is an extra. Training goes on if either fails."""

import contextlib
import importlib.util
import logging
import posixpath
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from yalm_jax.config.parse import config_values
from yalm_jax.config.schema import Config
from yalm_jax.errors import install_command, require
from yalm_jax.run.folder import RunFolder

# tensorboardX imports PyTorch where it finds it, for one annotation. That would add seconds to each launch.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter
finally:
    if sys.modules["torch"] is None:
        del sys.modules["torch"]

log = logging.getLogger(__name__)


class TensorBoard:
    """Writes scalars on the caller's thread: `SummaryWriter` blocks for good once an error ends its own."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._records: RecordWriter | None = None
        try:
            folder.mkdir(exist_ok=True)
            self._records = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}"))
        except OSError as error:
            log.warning("TensorBoard gets nothing from this launch: %s", error)
        self._write(Event(file_version="brain.Event:2"))
        # This hides what an earlier launch logged from this step on.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def close(self) -> None:
        if self._records:
            with contextlib.suppress(OSError):  # already warned of
                self._records.close()
        self._records = None

    def _write(self, event: Event) -> None:
        if self._records is None:
            return
        event.wall_time = time.time()
        try:
            self._records.write(event.SerializeToString())
            self._records.flush()
        except OSError as error:
            log.warning("TensorBoard gets no more from this launch: %s", error)
            self.close()


def require_wandb(config: Config) -> None:
    require(
        config.wandb.project is None or importlib.util.find_spec("wandb"),
        f"wandb.project needs the package: {install_command('wandb')}.",
    )


class WeightsAndBiases:
    """One W&B run for each launch, grouped by the run's name. Training goes on without it if it fails."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._run = None
        if config.wandb.project and folder.is_writer:
            with self._expendable():
                import wandb

                self._run = wandb.init(
                    project=config.wandb.project,
                    group=posixpath.basename(folder.address),
                    config=config_values(config),
                    # Offline data must outlive the launch, and a bucket's local copy does not.
                    dir=folder.address if folder.address == str(folder.path) else None,
                )
                # Its own counter cannot go back, as ours does at a rollback.
                self._run.define_metric("*", step_metric="step")

    def add(self, step: int, scalars: dict[str, float]) -> None:
        if self._run:
            with self._expendable():
                self._run.log({"step": step, **scalars})

    def close(self) -> None:
        if self._run:
            with self._expendable():
                self._run.finish()

    @contextlib.contextmanager
    def _expendable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # when its service dies, it raises whatever the socket does
            log.warning("Weights & Biases gets no more from this launch: %s", error)
            self._run = None
