"""Weights & Biases, which is an extra."""

import dataclasses
import importlib.util
import logging
import posixpath

from yalm_jax.config.schema import Config
from yalm_jax.errors import require
from yalm_jax.run.folder import RunFolder

log = logging.getLogger(__name__)


def require_wandb(config: Config) -> None:
    require(
        config.wandb.project is None or importlib.util.find_spec("wandb"),
        "wandb.project needs the package: pip install wandb.",
    )


class WeightsAndBiases:
    """One W&B run for each launch, grouped by the run's name. Training goes on without it if it fails."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        import wandb

        self._run = None
        try:
            self._run = wandb.init(
                project=config.wandb.project,
                group=posixpath.basename(folder.address),
                config=dataclasses.asdict(config),
                dir=folder.path,
            )
        except wandb.Error as error:
            log.warning("Weights & Biases gets nothing from this launch: %s", error)
        else:
            # Its own counter cannot go back, as ours does at a rollback.
            self._run.define_metric("*", step_metric="step")

    def add(self, step: int, scalars: dict[str, float]) -> None:
        if self._run:
            self._run.log({"step": step, **scalars})

    def close(self) -> None:
        if self._run:
            self._run.finish()
