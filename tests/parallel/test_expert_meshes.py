import functools

import jax
import numpy as np
import pytest

from tests.helpers import programs_of, random_rows
from tests.model.test_scan import assert_near
from yalm_jax.config.curriculum import Shape
from yalm_jax.errors import UserError
from yalm_jax.train.step import Controls

SHAPE = Shape(16, 32)
SETTINGS = (
    *("precision=fp32", "curriculum=[]", f"seq_len={SHAPE.seq_len}", "optimizer={eps: 1e-4, warmup: 0}"),
    "model={experts: 8, expert_ffn: 21, shared_experts: 1, balance_loss: 0.1, balance_rate: 0.01}",
)


def batch(programs, seed):
    mask = np.arange(SHAPE.seq_len) < np.random.default_rng(seed).integers(33, size=(SHAPE.batch_size, 1))
    return programs.batcher.place(*random_rows(*SHAPE, seed), mask)


@functools.cache
def train(*overrides, devices=8):
    """Each step's losses, gradient and loads, and what two steps added to the weights."""
    programs = programs_of(*SETTINGS, *overrides, devices=devices)
    state, step, history = programs.initial_state(), programs.compile_step(SHAPE), []
    before = jax.tree.map(np.array, state["params"])
    for seed in range(2):
        state, metrics = step(state, batch(programs, seed), programs.place_controls())
        history.append([metrics[name] for name in ("loss", "loss/balance", "grad_norm")])
        history[-1] += [metrics["thermometers"][name] for name in ("expert_load", "router_entropy")]
    return jax.device_get(history), jax.tree.map(np.subtract, state["params"], before)


@pytest.mark.parametrize(
    "overrides",
    [
        ["mesh={fsdp: 1, expert: 8}", "micro_batch=1"],
        ["mesh={data: 2, fsdp: 2, expert: 2}", "micro_batch=1", "model.remat=matmuls"],
        ["mesh={expert: 2, tensor: 2, context: 2}", "sharding.stream=tensor", "model.remat=full"],
        ["zero1", "mesh={expert: 2, tensor: 2}", "micro_batch=3", "model.scan=false"],
        ["mesh={fsdp: 4, tensor: 2}", "sharding.experts=tensor"],
        ["mesh={fsdp: 2, expert: 4}", "sharding={experts: [fsdp, expert], ffn: [fsdp]}"],
    ],
    ids=" ".join,
)
def test_every_mesh_trains_experts_as_one_device_does(overrides):
    (history, update), (expected_history, expected_update) = train(*overrides), train(devices=1)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), history, expected_history)
    assert_near(update, expected_update, 2e-4)


def test_bf16_experts_train_inside_replicas():
    history, _ = train("precision=bf16", "mesh={data: 2, fsdp: 2, expert: 2}", "micro_batch=1")
    np.testing.assert_allclose(history[0][:3:2], train(devices=1)[0][0][:3:2], rtol=1e-2)


def test_the_bias_moves_against_the_load_and_only_in_steps_that_count():
    history, update = train(devices=1)
    steps = sum(np.sign((1 - load).round(5)) for *_, load, _ in history)
    expected = 0.01 * (steps - steps.mean(1, keepdims=True))
    np.testing.assert_allclose(update["blocks"]["mlp"]["router_bias"], expected, atol=1e-7)
    assert expected.any()

    programs = programs_of(*SETTINGS)
    for controls in (Controls(dry_run=1), Controls(max_loss=0)):
        step = programs.compile_step(SHAPE)
        state, _ = step(programs.initial_state(), batch(programs, 0), programs.place_controls(controls))
        assert not state["params"]["blocks"]["mlp"]["router_bias"].any()


def test_experts_must_divide_over_their_axis():
    with pytest.raises(UserError, match=r"experts size 6\) does not divide over mesh.expert=4"):
        programs_of("model.experts=6", "mesh.expert=4", devices=8)
