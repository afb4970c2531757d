"""Sharding experiments: simulated devices, layouts side by side, and rules that no estimate covers."""

import json
import math
import re
import subprocess
import sys

import pytest

from tests.helpers import programs_of
from tests.plan import sweep
from yalm_jax.cli.plan import split_overrides
from yalm_jax.errors import UserError
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.parallel.hlo import Program
from yalm_jax.plan.collectives import collectives, device_groups
from yalm_jax.plan.estimate import make_plan
from yalm_jax.train import memory

LAYERS, HIDDEN, FFN = 16, 256, 1024
SETTINGS = (
    f"model={{family: llama, heads: 4, layers: {LAYERS}, hidden: {HIDDEN}, ffn: {FFN}, vocab_size: 1024}}",
    *("curriculum=[]", "batch_size=16", "micro_batch=1", "seq_len=16", "thermometers.enabled=false"),
)
BY_LAYER = "sharding={layers: [fsdp], hidden: []}"
SWEPT = (
    "model={family: llama, layers: 8, hidden: 256, heads: 4, ffn: 1024, vocab_size: 2048, loss_chunk: 128}",
    *("precision=fp32", "batch_size=32", "seq_len=128", "micro_batch=2", "optimizer.name=adamw"),
)


def moves(plan, tensor):
    keys = "role", "kind", "axes", "type", "shape", "count"
    found = (one for one in plan["compiled"]["collectives"] if one["tensor"] == tensor)
    return sorted([one[key] for key in keys] for one in found if one["role"] in ("weight", "gradient"))


def test_layouts_side_by_side_show_what_each_really_moves(yalm):
    named = "hybrid mesh.fsdp=4 sharding.tensors=[{name: blocks/ffn_gate/kernel, hidden: []}]"
    layouts = [f"--layout={layout}" for layout in ("zero3", BY_LAYER, named, "mesh.tensor=3")]
    printed = yalm("plan", "tiny", *SETTINGS, "--target=cpu:8", *layouts, "--json").out
    zero3, by_layer, hybrid, unsuited = json.loads(printed)["layouts"]

    turns = 2 * LAYERS  # there are two micro-batches
    assert moves(zero3, "blocks/ffn_gate/kernel") == [
        ["gradient", "reduce-scatter", ["fsdp"], "f32", [HIDDEN // 8, FFN], turns],
        ["weight", "all-gather", ["fsdp"], "bf16", [HIDDEN, FFN], 2 * turns],
    ]
    assert zero3["compiled"]["sent_bytes"] == pytest.approx(2 * 8 * 7 / 8 * zero3["parameters"], rel=0.02)

    # Each turn of the loop over layers gathers all of them.
    whole = [one for one in moves(by_layer, "blocks/ffn_gate/kernel") if one[0] == "weight"]
    assert whole == [["weight", "all-gather", ["fsdp"], "bf16", [LAYERS, HIDDEN, FFN], 2 * turns]]
    assert by_layer["compiled"]["temporary_bytes"] > 3 * zero3["compiled"]["temporary_bytes"]

    assert moves(hybrid, "blocks/ffn_hidden/kernel") == [
        ["gradient", "all-reduce", ["data"], "f32", [LAYERS, HIDDEN // 4, FFN], 1],
        ["gradient", "reduce-scatter", ["fsdp"], "f32", [HIDDEN // 4, FFN], turns],
        ["weight", "all-gather", ["fsdp"], "bf16", [HIDDEN, FFN], 2 * turns],
    ]
    assert {one[1] for one in moves(hybrid, "blocks/ffn_gate/kernel")} == {"all-reduce"}
    assert "does not divide the 8" in unsuited["problem"]


def test_a_model_far_larger_than_the_machine_compiles_for_more_devices_than_jax_has():
    settings = "model={layers: 400, family: llama}", "curriculum=[]", "thermometers.enabled=false"
    command = [sys.executable, "-m", "yalm_jax", "plan", "yalm-100b", *settings, "zero3", "batch_size=32"]
    printed = subprocess.run([*command, "--target=cpu:32"], capture_output=True, text=True, check=True).stdout
    parameters = int(printed.split()[0].replace(",", ""))
    total, temporaries = map(float, re.findall(r"([\d.]+) GiB", printed)[:2])
    assert parameters > 5e11
    assert total - temporaries == pytest.approx(12 * parameters / 32 / 2**30, rel=0.01)
    assert re.search(r"all-gather +blocks/attention_out/kernel weight +fsdp +bf16 10240x10240", printed)


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        (BY_LAYER, "sharding.layers=[fsdp]"),
        ("sharding.ffn=fsdp", "sharding.ffn=[fsdp]"),
        ("sharding.batch=data", "sharding.hidden=[fsdp,expert,context] beside sharding.batch=[data]"),
        ("sharding.tensors=[{name: embedding, vocab: []}]", "sharding.tensors"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--search"], ["micro_batch=auto"]], ids=str)
def test_a_rule_that_is_not_modelled_is_never_estimated(yalm, rule, named, options):
    said = " ".join(yalm("plan", "tiny", *SETTINGS, rule, "--target=h100:8", *options, code=1).err.split())
    assert f"does not model {named}" in said
    assert "--target cpu:8" in said


def test_estimated_layouts_share_a_table_with_one_that_is_refused(yalm):
    layouts = [f"--layout={layout}" for layout in ("zero1", BY_LAYER, "zero3 mesh={tensor: 2}")]
    printed = yalm("plan", "yalm-1.3b", "zero3", "--target=h100:8", *layouts).out
    alone = yalm("plan", "yalm-1.3b", "--target=h100:8").out
    assert re.search(r"Mesh +data=8 +- +fsdp=4 tensor=2", printed)
    assert re.search(r"Memory, estimated +(\S+)", printed)[1] == re.search(r"total +(\S+)", alone)[1]
    assert "2 has no figures. The estimate does not model sharding.layers" in printed


def test_the_compiler_settles_the_micro_batch_under_such_a_rule(yalm, monkeypatch):
    """CPU devices stand for absent GPUs, whose memory holds two rows and not four."""
    settings = "model={layers: 2, heads: 1}", "curriculum=[]", "seq_len=256", "batch_size=8", BY_LAYER
    settings += "precision=fp32", "thermometers.enabled=false", "model.vocab_size=384"
    programs = programs_of(*settings, "micro_batch=2", devices=2)
    room = math.ceil(1.01 * memory.compiled_bytes(programs) / memory.HEADROOM)
    monkeypatch.setattr("yalm_jax.parallel.hardware.Chip.usable_bytes", room)
    monkeypatch.setattr(
        "yalm_jax.plan.compiled.absent_devices", lambda _: list(programs.layout.mesh.devices.flat)
    )
    printed = yalm(
        "plan", "tiny", *settings, "micro_batch=auto", "--target=h100:2", "--compile", "--json"
    ).out
    plan = json.loads(printed)
    assert (plan["micro_batch"], plan["fits"]) == (2, True)
    assert not {"memory", "traffic", "estimate", "estimate_error"} & {*plan, *plan["compiled"]}


@pytest.mark.parametrize("seed", [*range(18), 24, 33, 52])
def test_on_a_sweep_of_rules_the_estimate_is_near_the_compilers_count_or_refused(seed):
    """The last three seeds are there for their sequence parallelism and their heads that no axis splits."""
    config, overrides, unmodelled = sweep.draw(seed, SWEPT)
    if unmodelled:
        with pytest.raises(UserError, match="does not model"):
            make_plan(config, parse_target("h100:8"))
        return
    of_memory, of_traffic = sweep.errors(config, parse_target("cpu:8"))
    assert of_memory == pytest.approx(1, abs=0.15), overrides
    # The partitioner sums the gradients that q, k and v send back one by one. A GPU's passes add them first.
    assert 0.75 < of_traffic < 1.05, overrides


def test_recomputed_layers_are_always_scanned():
    """Unrolled, a GPU would hold every layer's recomputed values at once, and save next to nothing."""
    assert programs_of("model={scan: false, remat: full}").config.model.scan
    assert not programs_of("model.scan=false").config.model.scan


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("replica_groups={{0,4},{1,5}}, dimensions={0}", [0, 4]),
        ("source_target_pairs={{2,3},{3,2}}", [2, 3]),
        ("replica_groups=[2,4]<=[8], dimensions={0}", [0, 1, 2, 3]),
        ("replica_groups=[4,2]<=[2,4]T(1,0), dimensions={0}", [0, 4]),
        ("replica_groups=mesh['a'=2,'b'=2,'c'=2] {'a','c'}, dimensions={0}", [0, 1, 4, 5]),
        ("replica_groups=mesh['a'=8] {'a':(2)2}", [0, 2]),
        ("replica_groups=mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", [0, 4]),
    ],
)
def test_each_spelling_of_a_group_is_read(text, first):
    assert device_groups(text)[0] == first


@pytest.mark.parametrize("result", ["f32[8]", "((f32[8]), f32[8])"], ids=["alone", "after its operand"])
def test_an_asynchronous_all_reduce_counts_once(result):
    text = f"""ENTRY %main (a: f32[8]) -> f32[8] {{
      %a = f32[8] parameter(0)
      %start = {result} all-reduce-start(%a), replica_groups=[1,4]<=[4]
      ROOT %done = f32[8] all-reduce-done(%start)
    }}"""
    assert [one.sent_bytes({"data": 4}) for one in collectives(Program(text))] == [2 * 32 * 3 / 4]


def test_a_layout_is_cut_only_outside_brackets():
    assert split_overrides(" zero3  mesh={a: 1, b: [2, 3]} c=4") == ["zero3", "mesh={a: 1, b: [2, 3]}", "c=4"]
