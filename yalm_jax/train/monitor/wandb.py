"""Weights & Biases, which is an extra."""

import contextlib
import importlib.util
import logging
import posixpath
from collections.abc import Iterator

from yalm_jax.config.parse import config_values
from yalm_jax.config.schema import Config
from yalm_jax.errors import install_command, require
from yalm_jax.run.folder import RunFolder

log = logging.getLogger(__name__)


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
