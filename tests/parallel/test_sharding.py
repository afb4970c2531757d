import functools

import jax
import numpy as np
import pytest

from tests.helpers import assert_same_bits, programs_of, random_rows
from yalm_jax.errors import UserError
from yalm_jax.train.curriculum import Shape

SHAPE = Shape(16, 32)
SETTINGS = "precision=fp32", "curriculum=[]", f"seq_len={SHAPE.seq_len}", "model.loss_chunk=24"


@functools.cache
def train(*overrides, devices=8):
    programs = programs_of(*SETTINGS, *overrides, devices=devices)
    state, step, history = programs.initial_state(), programs.compile_step(SHAPE), []
    for seed in range(4):
        state, metrics = step(state, programs.batcher.place(*random_rows(*SHAPE, seed)))
        history.append([metrics["loss"], metrics["grad_norm"]])
    return np.array(history), jax.device_get(state["params"])


@pytest.mark.parametrize(
    "overrides",
    [
        ["mesh.data=8"],
        ["mesh.fsdp=8"],
        ["mesh.tensor=8"],
        ["mesh={data: 2, fsdp: 2, tensor: 2}", "micro_batch=3", "model.scan=false"],
        ["mesh={fsdp: 2, tensor: 2, context: 2}", "model.remat=full"],
        ["mesh={data: 4, fsdp: 2}", "sharding={layers: fsdp, hidden: data, vocab: [], embed: fsdp}"],
    ],
    ids=" ".join,
)
def test_every_mesh_trains_as_one_device_does(overrides):
    (history, params), (expected_history, expected_params) = train(*overrides), train(devices=1)
    np.testing.assert_allclose(history, expected_history, rtol=2e-5)
    kernels = [tree["blocks"]["ffn_out"]["kernel"] for tree in (params, expected_params)]
    np.testing.assert_allclose(*kernels, atol=2e-6)


def test_state_is_born_sharded_with_the_same_values():
    sharded = programs_of("mesh={fsdp: 4, tensor: 2}", devices=8).initial_state()
    assert_same_bits(sharded, programs_of().initial_state())
    for tree in (sharded["params"], sharded["opt_state"]["adam"].mu, sharded["opt_state"]["adam"].nu):
        for matrix in (
            tree["embedding"],
            *(part["kernel"] for part in tree["blocks"].values() if "kernel" in part),
        ):
            assert matrix.addressable_shards[0].data.size == matrix.size // 8


def test_no_device_holds_the_whole_model_or_its_gradients():
    sizes = "model={layers: 32, hidden: 256, ffn: 1024, remat: full}", "micro_batch=1"
    programs = programs_of(*SETTINGS, *sizes, devices=8)
    memory = programs.compile_step(SHAPE).memory_analysis()
    weight_bytes = 4 * programs.model.count_parameters()
    assert memory.argument_size_in_bytes < 1.03 * 3 * weight_bytes / 8  # some biases are replicated
    assert memory.alias_size_in_bytes > 0.99 * memory.argument_size_in_bytes  # the state is donated
    assert memory.temp_size_in_bytes < 0.75 * weight_bytes


def test_the_table_decides_the_layout():
    params = programs_of("sharding.hidden=[]", devices=8).abstract_state["params"]
    assert params["blocks"]["qkv"]["kernel"].sharding.is_fully_replicated
    assert not params["embedding"].sharding.is_fully_replicated


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.data=3"], r"mesh.data=3\) does not divide the 8 available"),
        (["mesh.tensor=16"], "does not divide the 8 available"),
        (["mesh.data=-1"], "mesh.data and mesh.fsdp are -1"),
        (["mesh.tensor=8", "model.heads=4"], "model.heads=4 does not divide over mesh.tensor=8"),
        (["mesh.tensor=8", "model.ffn=100"], r"\(ffn size 100\) does not divide over mesh.tensor=8"),
        (["batch_size=12"], "batch_size=12 .* does not divide over mesh.fsdp=8"),
        (["sharding.ffn=tensr"], "must be one of data, fsdp, tensor, context"),
    ],
)
def test_what_does_not_divide_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        programs_of(*overrides, devices=8)
