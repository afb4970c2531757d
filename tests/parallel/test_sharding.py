import functools

import jax
import numpy as np
import pytest

from tests.helpers import assert_same_bits, programs_of, random_rows
from tests.model.helpers import layout_of
from yalm_jax.config.curriculum import Shape
from yalm_jax.errors import UserError

SHAPE = Shape(16, 32)
SETTINGS = "precision=fp32", "curriculum=[]", f"seq_len={SHAPE.seq_len}", "model={loss_chunk: 24, ffn: 170}"
"""That feed-forward width divides by neither 4 nor 8."""


@functools.cache
def train(*overrides, devices=8):
    programs = programs_of(*SETTINGS, *overrides, devices=devices)
    state, step, history = programs.initial_state(), programs.compile_step(SHAPE), []
    for seed in range(4):
        state, metrics = step(
            state, programs.batcher.place(*random_rows(*SHAPE, seed)), programs.place_controls()
        )
        history.append([metrics["loss"], metrics["grad_norm"]])
    return np.array(history), jax.device_get(state["params"])


@pytest.mark.parametrize(
    "overrides",
    [
        ["data-parallel", "micro_batch=1"],
        ["zero1", "mesh.tensor=2", "micro_batch=1", "model.scan=false"],
        ["zero3"],
        ["tensor-sequence", "model.remat=matmuls"],
        ["context-parallel", "mesh.tensor=2", "model.remat=full"],
        ["mesh.tensor=8"],
        ["hybrid", "mesh={fsdp: 2, tensor: 2}", "micro_batch=3"],
        ["mesh={data: 4, fsdp: 2}", "sharding={layers: fsdp, hidden: data, vocab: [], embed: fsdp}"],
    ],
    ids=" ".join,
)
def test_every_mesh_trains_as_one_device_does(overrides):
    (history, params), (expected_history, expected_params) = train(*overrides), train(devices=1)
    np.testing.assert_allclose(history, expected_history, rtol=2e-5)
    for name in ("ffn_out", "ffn_gate"):
        kernels = [tree["blocks"][name]["kernel"] for tree in (params, expected_params)]
        np.testing.assert_allclose(*kernels, atol=2e-6 if name == "ffn_out" else 2e-5)


@pytest.mark.parametrize("layout", [["mesh.tensor=8"], ["tensor-sequence"], ["zero1"]], ids=str)
def test_a_width_that_does_not_divide_is_stored_unpadded_and_fully_split(layout):
    state = programs_of(*SETTINGS, *layout, devices=8).abstract_state
    for tree in (state["params"], state["opt_state"]["adam"].nu):
        kernel = tree["blocks"]["ffn_gate"]["kernel"]
        assert (kernel.shape, kernel.sharding.shard_shape(kernel.shape)) == ((2, 64, 170), (2, 8, 170))


@pytest.mark.parametrize(("ways", "padded"), [(1, 27328), (4, 27392), (8, 27648)])
def test_yalms_width_is_padded_to_whole_tiles(ways, padded):
    assert layout_of(tensor=ways).padded((10240, 27308), ("hidden", "ffn")) == (10240, padded)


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
    sizes = "model={layers: 32, hidden: 256, ffn: 1024, remat: full, scan: false}", "micro_batch=1"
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
        (["model.hidden=68", "model.heads=2"], r"\(hidden size 68\) does not divide over mesh.fsdp=8"),
        (["batch_size=12"], "batch_size=12 .* does not divide over mesh.fsdp=8"),
        (["sharding.ffn=tensr"], "must be one of data, fsdp, tensor, context"),
    ],
)
def test_what_does_not_divide_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        programs_of(*overrides, devices=8)
