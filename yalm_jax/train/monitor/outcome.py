"""What a launch reports at its end."""

import dataclasses
import math

from yalm_jax.parallel.peers import peers
from yalm_jax.run.logs import last_row_until
from yalm_jax.train.setup import Setup


@dataclasses.dataclass(frozen=True)
class FitResult:
    run_dir: str
    """The run's folder, as `load`, `evaluate` and `export` take it."""
    step: int
    """The step that was saved last."""
    signal: int | None
    """The number of the signal that stopped training before its last step, if one did."""
    loss: float | None
    """That step's training loss. It is NaN if that was not finite, and None if no such step is logged."""
    val_loss: float | None
    """That step's validation loss, if it was evaluated, as the run's last step always is."""
    lr: float
    """The peak learning rate that is really in use: `optimizer.lr`, less any cut by a rollback."""
    rollbacks: int
    """How often the run has gone back, in all its launches."""


def read_result(setup: Setup, step: int, signal: int | None) -> FitResult:
    """The result of a run that stands at this step. Every process calls it."""
    config, folder, rollback_log = setup.config, setup.folder, setup.rollback_log
    row = peers.on_first(lambda: last_row_until(folder.metrics.path, step)[0]) or {}

    def logged(key: str) -> float | None:
        if row.get("step") != step or key not in row:
            return None
        return math.nan if row[key] is None else row[key]

    return FitResult(
        run_dir=folder.address,
        step=step,
        signal=signal if step < config.last_step else None,
        loss=logged("loss"),
        val_loss=logged("val_loss"),
        lr=config.optimizer.lr * rollback_log.lr_factor,
        rollbacks=rollback_log.rollbacks,
    )


def describe(result: FitResult, configured_lr: float) -> str:
    """The losses and the rate, as a sentence for the log."""
    losses = {"loss": result.loss, "validation loss": result.val_loss}
    parts = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    parts.append(f"peak learning rate {result.lr:.4g}")
    if result.lr != configured_lr:
        parts.append(f"in place of the configured {configured_lr:.4g}")
    if result.rollbacks:
        parts.append(f"after {result.rollbacks} rollback(s)")
    return f"It has {', '.join(parts)}."
