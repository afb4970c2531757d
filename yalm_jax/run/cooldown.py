"""Forks a run at a step, with a schedule that falls from that step's rate to its floor."""

import dataclasses
import logging

from yalm_jax.errors import require
from yalm_jax.paths import parse_address
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.logs import last_row_until
from yalm_jax.run.phases import RECORDED
from yalm_jax.run.rewind import requested_ledger, write_fork

log = logging.getLogger(__name__)


def fork_cooldown(address: str, step: int | None, steps: int, out: str) -> RunFolder:
    """Does what `yalm cooldown` is asked, and returns the new folder. After an interruption, repeat it."""
    source = RunFolder(address)
    config = source.read_config()
    source.fetch()
    ledger = requested_ledger(source, source.read_ledger(), step, [], None)
    require(step := ledger.target, f"A cooldown begins at a saved step. `yalm ckpt ls {address}` lists them.")
    phases = source.read_phases()
    settings = phases.settings_at(step)
    then, rate = dataclasses.replace(settings.config, data=phases.data_at(step)), settings.rate(step)
    floor = then.optimizer.lr * then.optimizer.final_lr_fraction
    require(
        rate, f"The rate of step {step} is 0, so there is nothing to cool down. Choose an earlier --step."
    )
    if rate <= floor:
        log.warning(
            "The rate of step %d is not above its floor, so it stays level. To go lower, train the fork with "
            "optimizer.final_lr_fraction=0.",
            step,
        )
    # Rollbacks since that step may have changed the factor.
    row, _ = last_row_until(source.metrics.path, step)
    if row and row["step"] == step and row.get("lr"):
        ledger.lr_factor = float(f"{row['lr'] / rate:.5g}")
    optimizer = dataclasses.replace(
        then.optimizer,
        lr=rate,
        warmup=min(then.optimizer.warmup, step),
        decay="wsd",
        decay_steps=steps,
        final_lr_fraction=min(1, floor / rate),
    )
    config = dataclasses.replace(config, **{key: getattr(then, key) for key in RECORDED})
    config = dataclasses.replace(config, steps=step + steps, tokens=None, stop_at=None, optimizer=optimizer)
    return write_fork(source, RunFolder(parse_address(out)), ledger, config)
