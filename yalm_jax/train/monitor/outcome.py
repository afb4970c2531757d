"""What a launch reports at its end."""

import dataclasses
import logging
import math

from yalm_jax.config.parse import show_value
from yalm_jax.errors import require
from yalm_jax.parallel import peers
from yalm_jax.run.logs import last_row_until
from yalm_jax.run.resolve import unmet_settings
from yalm_jax.train.setup import Setup

MAX_SHOWN = 80

log = logging.getLogger(__name__)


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
    lr: float | None
    """The peak learning rate that is really in use: `optimizer.lr`, less any cut by a rollback.

    It is None for an optimizer that was given to `fit`, which has a rate of its own.
    """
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
        lr=rollback_log.peak_rate(config),
        rollbacks=rollback_log.rollbacks,
    )


def confirm_finished(setup: Setup, step: int) -> None:
    """For a launch with no step left: says so if the run's model is the one asked for, and else refuses."""

    def brief(value: object) -> str:
        text = show_value(value)
        return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}..."

    length = "tokens" if setup.config.tokens else "steps"
    if setup.config.tokens and "epochs" in setup.config.given and "tokens" not in setup.config.given:
        length = "epochs"  # the launch has turned them into tokens
    changes = unmet_settings(setup, setup.corpus.fingerprints, step)
    unmet = ", ".join(f"{key}={brief(new)} (it has {brief(old)})" for key, (old, new) in changes.items())
    with peers.together():
        require(
            not unmet,
            f"{setup.folder.address} is already at step {step}, and was not trained with {unmet}. Choose "
            f"another run_dir for a new run. To go on with these settings, raise {length} or stop_at.",
        )
    log.info("Nothing to do: the run is at step %d. Raise %s or stop_at to go on.", step, length)


def describe(result: FitResult, lr_factor: float) -> str:
    """The losses and the rate, as a sentence for the log."""
    losses = {"loss": result.loss, "validation loss": result.val_loss}
    parts = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    if result.lr is None:
        parts.append(f"{lr_factor:.4g} times its optimizer's own learning rate")
    else:
        parts.append(f"peak learning rate {result.lr:.4g}")
        if lr_factor != 1:
            parts.append(f"in place of the configured {result.lr / lr_factor:.4g}")
    if result.rollbacks:
        parts.append(f"after {result.rollbacks} rollback(s)")
    return f"It has {', '.join(parts)}."
