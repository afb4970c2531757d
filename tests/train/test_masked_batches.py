"""Batches of which a loss mask leaves little or nothing."""

import math

import jax
import numpy as np
import pytest

from tests.helpers import assert_same_bits, events, values
from tests.train.small_runs import fit, tokens  # noqa: F401
from yalm_jax import extend
from yalm_jax.errors import UserError
from yalm_jax.train.loop import Trainer
from yalm_jax.train.stability.guard import Limits

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("small_runs")

MASKED = range(6, 12)


@pytest.mark.parametrize("targets", [0, 1])
def test_the_guard_ignores_them_and_an_empty_one_changes_nothing(fit, tmp_path, monkeypatch, targets):
    states, levels = {}, {}

    def run_step(trainer, position, shape, batch, real=Trainer.run_step):
        step, arrays = trainer.state.progress.step + 1, trainer.state.arrays
        states[step] = jax.tree.map(np.array, (arrays["params"], dict(arrays["opt_state"], rate=None)))
        levels[step] = trainer.state.guard.memory.level
        if step not in MASKED:
            return real(trainer, position, shape, batch)
        mask = np.arange(shape.tokens).reshape(batch.loss_mask.shape) < targets
        batch = batch._replace(loss_mask=jax.device_put(mask, batch.loss_mask.sharding))
        with monkeypatch.context() as patch:  # limits that no loss meets
            patch.setattr(trainer.state.guard, "limits", lambda *_: Limits(math.inf, -math.inf))
            return real(trainer, position, shape, batch)

    monkeypatch.setattr(Trainer, "run_step", run_step)
    assert fit("stop_at=14").rollbacks == 0
    rows = values(tmp_path)
    assert [row["targets"] for row in rows] == [targets if row["step"] in MASKED else 16 for row in rows]
    assert not any(row["skipped"] for row in rows)
    assert not events(tmp_path, "skip")
    assert levels[7] == levels[13] != levels[14]  # the guard is a step behind
    assert [row["step"] for row in rows if row["loss"] is None] == ([] if targets else list(MASKED))
    if not targets:
        assert_same_bits(states[6], states[12])


@extend.register_source("untrainable")
def untrainable(_argument):
    ids = np.arange(1000) % 200
    return extend.TokenSource(extend.MaskedTokens(ids, ids < 0), ids, "bytes")


def test_a_probe_with_no_target_is_refused(fit):
    with pytest.raises(UserError, match="rows that probe the checkpoints have no token"):
        fit("data.path=source://untrainable:all", "checkpoint.probe_tokens=64")
