"""Which collectives a step runs, in which type and how often."""

import math

import pytest

from tests.helpers import programs_of
from yalm_jax.config.parse import load_config
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.parallel.hlo import Program
from yalm_jax.plan.collectives import collectives
from yalm_jax.plan.compiled import compile_with_partitioned, programs_for
from yalm_jax.plan.estimate import make_plan

LAYERS, HIDDEN, FFN, MICRO_BATCHES = 3, 48, 88, 2
SIZES = (
    f"model={{layers: {LAYERS}, hidden: {HIDDEN}, embed: 24, ffn: {FFN}, heads: 4}}",
    *("curriculum=[]", "seq_len=20", f"batch_size={8 * MICRO_BATCHES}", "micro_batch=1"),
)
REDUCTIONS = "all-reduce", "reduce-scatter"


def partitioned(*overrides):
    """The partitioner's output. The final CPU program widens every collective, and would always pass."""
    _, text = compile_with_partitioned(programs_of(*SIZES, *overrides, devices=8))
    return list(collectives(Program(text)))


def of_matrices(found, *kinds):
    return [one for one in found if one.kind in kinds and math.prod(one.array.shape) >= HIDDEN * 12]


def test_hybrid_gathers_a_layer_in_bf16_reduces_it_in_fp32_and_crosses_replicas_once():
    found = partitioned("hybrid", "mesh.fsdp=4")
    assert {one.array.dtype for one in found if one.kind in REDUCTIONS} <= {"f32", "s32"}
    # The embedding's gradient is summed from its tokens' ones, which rightly travel in fp32.
    gathers = [one for one in of_matrices(found, "all-gather") if not one.scope.endswith("scatter-add")]
    assert {one.array.dtype for one in gathers} == {"bf16"}
    turns = LAYERS * MICRO_BATCHES
    # Two such matrices, each for the forward and for the backward pass.
    assert [one.times for one in gathers if one.array.shape == (HIDDEN, FFN)] == [turns] * 4
    assert not [one for one in gathers if one.array.shape[0] == LAYERS]
    reductions = {
        (one.array.shape, one.times) for one in of_matrices(found, *REDUCTIONS) if one.array.shape[-1] == FFN
    }
    assert reductions == {((HIDDEN, FFN), turns), ((LAYERS, HIDDEN // 4, FFN), 1)}


def test_zero1_sends_each_weight_and_gradient_once_a_step():
    found = of_matrices(partitioned("zero1"), "all-gather", *REDUCTIONS)
    assert {(one.kind == "all-gather", one.array.dtype, one.times) for one in found} == {
        (True, "bf16", 1),
        (False, "f32", 1),
    }
    # The partitioner still calls a reduce-scatter an all-reduce, so each result is the whole tensor.
    planned = make_plan(programs_of(*SIZES, "zero1").config, parse_target("h100:8"))["traffic"]["data"]
    # Those of q, k and v stay all-reduces, which send twice as much.
    again = 3 * LAYERS * HIDDEN * HIDDEN * 4
    assert planned == pytest.approx(7 / 8 * (again + sum(one.array.bytes for one in found)), rel=0.05)


@pytest.mark.tpu_compiler
@pytest.mark.xdist_group("libtpu")
def test_on_a_tpu_gathers_are_bf16_and_overlapped_and_gradients_are_scattered_in_fp32():
    pytest.importorskip("libtpu", reason="needs the extra `tpu`")
    layers, hidden = 16, 1024
    model = f"model={{layers: {layers}, hidden: {hidden}, embed: 128, ffn: 2048, vocab_size: 1024}}"
    config = load_config(
        "tiny",
        [
            model,
            "model.remat=full",
            "zero3",
            "curriculum=[]",
            "seq_len=256",
            "batch_size=16",
            "data.mask_documents=true",
        ],
    )
    programs = programs_for(config, parse_target("v5e:8"))
    compiled = programs.compile_step(config.stages().final)
    text = compiled.as_text()
    assert "splash_mha_fwd" in text
    assert "splash_mha_dkv" in text

    found = [one for one in collectives(Program(text)) if math.prod(one.array.shape) >= hidden * hidden // 8]
    in_layers = [one for one in found if one.times >= layers]
    gathers = [one for one in in_layers if one.kind == "all-gather"]
    assert [one.array.dtype for one in gathers] == ["bf16"] * 14  # seven matrices, forward and recomputed
    assert all(math.prod(one.array.shape) <= 3 * hidden * hidden for one in found)
    assert sum(one.is_async for one in gathers) >= 6
    # A reduce-scatter may be unrolled into a ring of permutes inside the matmul.
    gradients = [one for one in in_layers if one.kind != "all-gather"]
    assert {one.kind for one in gradients} <= {"reduce-scatter", "collective-permute"}
    assert {one.array.dtype for one in gradients} == {"f32"}
    assert len(gradients) >= 5

    memory = compiled.memory_analysis()
    assert memory.peak_memory_in_bytes - memory.argument_size_in_bytes < 2 * programs.model.count_parameters()
