import dataclasses
import json
import re
import sys

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import programs_of
from yalm_jax.config.parse import load_config
from yalm_jax.config.schema import CheckpointConfig
from yalm_jax.errors import UserError
from yalm_jax.parallel.hardware import CHIPS, parse_target
from yalm_jax.plan import topologies
from yalm_jax.plan.compiled import attention_kernel, programs_for
from yalm_jax.plan.estimate import lay_out, make_plan
from yalm_jax.train import memory

CLUSTERS = [
    ("yalm-1.3b-a100-8", "a100-80gb:8", 8 * 312e12, 26.0),
    ("yalm-13b-a100-64", "a100-80gb:64", 64 * 312e12, 45.1),
    ("yalm-100b-a100-800", "a100-80gb:800", 800 * 312e12, 38.6),
    ("llama-8b", "h100:64", 64 * 989e12, 46.4),
    ("qwen3-8b", "h100:8", 8 * 989e12, 41.7),
    ("olmoe-1b-7b", "h100:8", 8 * 989e12, 37.1),
    ("qwen3-30b-a3b", "h100:64", 64 * 989e12, 49.5),
    ("yalm-100b-v4-1024", "v4-1024", 512 * 275e12, None),
    ("yalm-100b-v5p-512", "v5p-512", 256 * 459e12, None),
]
"""With the maker's FLOP/s, and the GiB that XLA counted for a step in scripts/compile_shipped.py."""
LAYOUTS = "data-parallel", "zero1", "zero3", "hybrid", "tensor-sequence", "context-parallel"


@pytest.fixture
def plan(yalm):
    def run(config, target, *more, code=0):
        return json.loads(yalm("plan", config, *more, "--target", target, "--json", code=code).out)

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A100-80GB:800", ("a100-80gb", 100, 8)),
        ("h100", ("h100", 1, 1)),
        ("h200:3x4", ("h200", 3, 4)),
        ("v4-1024", ("v4", 1, 512)),
        ("tpu-v5p:256", ("v5p", 1, 256)),
        ("v5litepod-16", ("v5e", 1, 16)),
        ("v6e:1024", ("v6e", 4, 256)),
        ("tpu7x-128", ("tpu7x", 1, 128)),
        ("GB200:144", ("gb200", 2, 72)),
        ("rtx-pro-6000", ("rtx-pro-6000", 1, 1)),
        ("tpu8t:512", ("tpu8t", 1, 512)),
    ],
)
def test_targets(text, expected):
    assert dataclasses.astuple(parse_target(text)) == expected


@given(st.lists(st.sampled_from([*CHIPS, "tpu-", ":", "-", "x", "0", "8", "12", "99999", " "])))
def test_any_target_is_read_or_refused_in_words(words):
    try:
        target = parse_target("".join(words))
    except UserError:
        return
    assert target.size >= 1
    assert parse_target(str(target)).size == target.size


@pytest.mark.quick
@pytest.mark.parametrize(("config", "target", "peak", "compiled_gib"), CLUSTERS)
def test_each_shipped_config_fits_its_cluster(plan, config, target, peak, compiled_gib):
    result = plan(config, target)
    assert (result["fits"], result["warnings"]) == (True, [])
    if compiled_gib:
        assert result["memory"]["total"] / 2**30 == pytest.approx(compiled_gib, rel=0.15)
    active, mfu = result["active_parameters"], result["estimate"]["mfu"]
    by_rule_of_thumb = 6 * active * result["estimate"]["tokens_per_second"] / peak
    # The rule omits attention, which weighs more beside experts.
    assert mfu == pytest.approx(by_rule_of_thumb, rel=0.1 if active == result["parameters"] else 0.35)
    assert 0.3 < mfu < 0.65


@pytest.mark.parametrize(
    ("config", "compiled_gib"), [("yalm-125m", 14.6), ("llama-125m", 14.2), ("yalm-1.3b", 39.3)]
)
def test_unrolled_layers_are_estimated_as_xla_counted_them(plan, config, compiled_gib):
    assert plan(config, "h100")["memory"]["total"] / 2**30 == pytest.approx(compiled_gib, rel=0.05)


def test_a_window_saves_time_only_where_the_kernel_is_told_of_it(plan):
    def estimates(*more):
        return [plan("qwen3-8b", "h100:8", f"model.windows={size}", *more)["estimate"] for size in (0, 512)]

    (whole, windowed), (packed, both) = estimates(), estimates("data.mask_documents=true")
    assert windowed["step_seconds"] < 0.97 * whole["step_seconds"]
    assert both["step_seconds"] == pytest.approx(packed["step_seconds"])
    assert both["mfu"] < 0.97 * packed["mfu"]


def test_heads_that_cudnn_takes_only_from_hopper_on_are_planned_without_it_before():
    config = load_config("llama-125m", ["model.head_size=256"])
    kernels = [lay_out(config, parse_target(chip)).config.model.attention for chip in ("a100-80gb", "h100")]
    assert kernels == ["xla", "auto"]


def test_a_vocabulary_that_the_mesh_does_not_divide_is_split_by_its_width(plan):
    odd, even = (plan("qwen3-8b", "h100:8", f"model.vocab_size={size}") for size in (100_278, 100_280))
    assert odd["memory"]["total"] == pytest.approx(even["memory"]["total"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(cluster[:2] for cluster in CLUSTERS),
        ("yalm-1.3b", "h100"),
        ("yalm-13b", "a100-80gb:64"),
        ("yalm-100b", "a100-80gb:800"),
    ],
)
def test_no_remat_or_micro_batch_that_fits_is_much_faster_than_the_shipped_ones(name, target):
    config, target = load_config(name, []), parse_target(target)
    shipped, fitting = make_plan(config, target), []
    for remat in ("none", "matmuls", "full"):
        model = dataclasses.replace(config.model, remat=remat)
        for rows in memory.micro_batch_choices(shipped["micro_batch"] * shipped["micro_batches"]):
            other = make_plan(dataclasses.replace(config, model=model, micro_batch=rows), target)
            if not other["fits"]:
                break
            fitting.append((other["estimate"]["step_seconds"], remat, rows))
    assert shipped["fits"]
    assert shipped["estimate"]["step_seconds"] <= 1.03 * min(fitting)[0], min(fitting)


@pytest.mark.parametrize("name", CHIPS)
def test_each_chip_is_planned_and_says_what_compiling_needs(plan, monkeypatch, name):
    assert 0.05 < plan("yalm-125m", f"{name}:2", "micro_batch=auto")["estimate"]["mfu"] < 0.7
    monkeypatch.setattr(topologies.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"pip install|Plan without it"):
        topologies.absent_devices(parse_target(f"{name}:2"))


def test_the_shipped_100b_is_not_bound_by_the_network(plan, monkeypatch):
    def seconds(*overrides):
        return plan("yalm-100b-a100-800", "a100-80gb:800", *overrides)["estimate"]["step_seconds"]

    shipped, with_twice_the_gathers = seconds(), seconds("micro_batch=4")
    monkeypatch.setitem(CHIPS, "a100-80gb", dataclasses.replace(CHIPS["a100-80gb"], network_speed=300))
    assert shipped < 1.1 * seconds() < with_twice_the_gathers


def test_the_states_bytes_are_those_of_the_real_state(plan):
    overrides = "tensor-sequence", "model.ffn=170"
    state = programs_of(*overrides, devices=8).initial_state()
    result = plan("tiny", "h100:8", *overrides)
    held = [leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(state["params"])]
    assert [tensor["bytes_per_device"] for tensor in result["tensors"]] == held
    assert result["memory"]["optimizer"] == 2 * sum(held)


@pytest.mark.parametrize("optimizer", ["lamb", "muon"])
def test_a_stock_checkpoint_has_the_size_of_the_real_state(plan, optimizer):
    overrides = f"optimizer.name={optimizer}", "steps=1000", "checkpoint.every=1000"
    state = jax.tree.leaves(programs_of(*overrides).abstract_state)
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in state)
    assert plan("tiny", "h100", *overrides)["checkpoints"]["stock_bytes"] == pytest.approx(held, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "count", "keyframes", "deltas", "exact"),
    [
        ("{}", 100, 3, 97, 1),
        ("{exact_every: 250}", 120, 3, 117, 40),
        ("{keep_last: 3}", 3, 2, 8, 1),
        ("{keep_every: 5000}", 2, 2, 14, 1),
        ("{keep_last: 3, exact_every: 4000}", 5, 3, 23, 3),
    ],
)
def test_storage_follows_what_is_kept(plan, settings, count, keyframes, deltas, exact):
    """A step that is kept holds on to the links that it is decoded from, eight at most."""
    result = plan("tiny", "h100", "steps=10000", "checkpoint.every=100", f"checkpoint={settings}")
    size, parameters = CheckpointConfig().chosen_codec().bytes_per_parameter, result["parameters"]
    ours = parameters * (keyframes * size(True) + deltas * size(False) + exact * 10)
    assert result["checkpoints"] == pytest.approx(
        {"count": count, "stock_bytes": count * 12 * parameters, "excp_bytes": ours}
    )


def test_grace_is_a_step_a_copy_and_an_exact_write(plan, yalm):
    result = plan("yalm-1.3b", "h100:16")
    grace, parameters = result["grace"], result["parameters"]
    copying, writing = 12 * parameters / 16 / 10e9, 10 * parameters / 2e9
    assert grace["seconds"] == pytest.approx(result["estimate"]["step_seconds"] + copying + writing)
    assert (grace["advice"], plan("yalm-1.3b", "h100", "checkpoint.minutes=null")["clock_save_bytes"]) == (
        "",
        0,
    )
    printed = yalm("plan", "yalm-100b", "checkpoint.minutes=7", "--target=a100-80gb:800").out
    assert re.search(r"needs about \d+ s of grace: .* write 1.0 TB at an assumed 25.0 GB/s", printed)
    assert re.search(r"over the 30 s .* KillWait .* about 7 minutes", printed)
    assert "saves by the clock take up to 2.0 TB more" in printed


def test_repeated_key_heads_take_as_much_memory_as_real_ones(plan):
    def activations(kv_heads):
        layout = "mesh={tensor: 8, fsdp: 1}", "model.remat=none", "micro_batch=1", "model.heads=16"
        return plan("yalm-1.3b", "h100:8", *layout, f"model.kv_heads={kv_heads}")["memory"]["activations"]

    assert activations(2) == activations(8) < activations(16)


def test_a_missing_extra_is_named_as_pip_takes_it_without_a_checkout(yalm, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    said = yalm("plan", "tiny", "--target=v5e:1", "--compile", code=1).err
    assert "pip install 'yalm-jax[tpu]'" in " ".join(said.split())


def test_on_a_gpu_auto_and_the_search_stay_within_what_xla_schedules_for(plan):
    config, budget = ("yalm-1.3b", "h100", "model.layers=4"), 0.95 * 0.8 * 79.1 * 2**30
    assert 0.8 * budget < plan(*config, "micro_batch=auto")["memory"]["total"] <= budget
    assert plan(*config, "--search")["memory"]["limit"] == pytest.approx(budget)


def test_what_does_not_fit_exits_with_1(plan, yalm):
    result = plan("yalm-100b", "a100-80gb:8", "zero3", code=1)
    assert (result["parameters"], result["fits"]) == (100_961_568_640, False)
    assert result["memory"]["optimizer"] == pytest.approx(8 * result["parameters"] / 8, rel=1e-3)
    assert "does not divide the 8" in plan("yalm-100b", "a100-80gb:8", code=1)["problem"]
    assert "It does not fit" in yalm("plan", "yalm-13b", "--target=v5e:4", code=1).out


def test_a_large_replicated_tensor_is_warned_of_with_a_fix_that_works(plan):
    config = "yalm-1.3b", "h100:8", "data-parallel"
    (warning,) = [line for line in plan(*config)["warnings"] if line.startswith("embedding is replicated")]
    assert plan(*config, re.search(r"sharding\S+", warning)[0])["warnings"] == []


def test_an_expert_axis_that_repeats_work_or_leaves_its_node_is_named(plan):
    before_experts = "sharding={batch: [data, fsdp], hidden: [fsdp, context], vocab: [tensor, fsdp, context]}"
    (warning,) = plan("llama-8b", "h100:64", "mesh.expert=2", before_experts)["warnings"]
    assert "Add expert to sharding.batch" in warning
    (warning,) = plan("olmoe-1b-7b", "h100:64", "mesh.expert=16")["warnings"]
    assert "Lower mesh.expert" in warning
    assert plan("llama-8b", "h100:64", "mesh.expert=16")["warnings"] == []


def test_an_axis_that_splits_nothing_is_named(plan, yalm, tmp_path):
    unused = "mesh.tensor=4", "sharding={heads: [], ffn: [], vocab: []}"
    first, *others = plan("yalm-1.3b", "h100:8", "zero3", *unused)["warnings"]
    assert first.startswith("mesh.tensor=4 splits nothing")
    assert others
    assert "zero3" not in "".join(others)
    launched = yalm("train", "tiny", *unused, f"run_dir={tmp_path}", "model.layers=1", "stop_at=1")
    assert f"Warning: {first}" in launched.err


def test_advice_on_memory_leaves_out_what_is_in_use(yalm):
    printed = yalm("plan", "yalm-13b", "micro_batch=1", "model.remat=full", "--target=v5e:4", code=1).out
    assert printed.splitlines()[-1] == "It does not fit. Try --search, or more devices."


@pytest.mark.parametrize(
    ("config", "target", "settings"),
    [
        ("yalm-13b", "v5e:256", []),
        ("yalm-13b", "v4-256", []),
        ("yalm-1.3b", "h100:8", ["data-parallel"]),
        ("yalm-1.3b", "b200:16", ["sharding={heads: [], ffn: [], vocab: []}"]),
        ("yalm-1.3b", "a100-40gb:2", ["batch_size=46", "curriculum=[]"]),
        ("yalm-100b", "h200:200x2", []),
        ("yalm-125m", "v6e:2x8", []),
    ],
    ids=str,
)
def test_a_recommended_mesh_has_no_warning(plan, config, target, settings):
    found = plan(config, target, *settings, "--search")
    assert found["warnings"] == plan(config, target, *settings, *found["overrides"])["warnings"] == []


def test_no_mesh_is_recommended_when_each_has_a_warning(yalm):
    ragged = "model={hidden: 72, heads: 1}", "sharding={batch: [fsdp], sequence: [], heads: [], ffn: []}"
    printed = yalm(
        "plan", "tiny", *ragged, "sharding={vocab: [], hidden: [fsdp]}", "--target=v5e:2", "--search"
    ).out
    assert "None can be recommended" in printed
    assert "The best" not in printed


def test_the_compiled_mesh_is_the_planned_one(monkeypatch):
    """Eight CPU devices in one process stand for absent GPUs, which also claim to be in one node."""
    monkeypatch.setattr("yalm_jax.plan.compiled.absent_devices", lambda _: jax.devices())
    programs = programs_for(programs_of("hybrid").config, parse_target("h100:2x4"))
    assert dict(programs.layout.mesh.shape) == {"data": 2, "fsdp": 4, "expert": 1, "context": 1, "tensor": 1}


def test_attention_counts_as_fused_only_if_both_passes_are():
    forward, backward = (f'custom_call_target="__cudnn$fmhaSoftmax{end}"' for end in ("", "Backward"))
    texts = forward + backward, forward, backward, 'op_name="cudnn_attention"'
    assert [attention_kernel(text) for text in texts] == ["cudnn", "xla", "xla", "xla"]


def test_traffic_follows_zeros_arithmetic(plan):
    """ZeRO-3 gathers bf16 twice and scatters fp32 for each micro-batch; ZeRO-1 does each once a step."""
    settings = "batch_size=128", "curriculum=[]"
    sent = {name: plan("yalm-1.3b", "h100:16", name, *settings) for name in LAYOUTS[:4]}
    share = sent["zero3"]["parameters"] * 15 / 16
    assert sent["data-parallel"]["traffic"]["data"] == pytest.approx(8 * share, rel=0.01)
    # As compiled for A100s: the gradients of unrolled layers are all-reduced, and the others scattered.
    assert sent["zero1"]["traffic"]["data"] == pytest.approx(11.19e9 * 8 / 7 * 15 / 16, rel=0.01)
    # The tied embedding has a second gradient, from the output layer.
    again = 4 * 50304 * 2048 * 15 / 16
    assert sent["zero3"]["traffic"]["fsdp"] == pytest.approx(2 * (8 * share + again), rel=0.01)
    assert sent["hybrid"]["mesh"] == {"data": 2, "fsdp": 8, "expert": 1, "context": 1, "tensor": 1}
    assert sent["hybrid"]["traffic"]["data"] == pytest.approx(
        8 * sent["zero3"]["parameters"] / 8 / 2, rel=0.01
    )


def test_the_search_gives_overrides_that_plan_as_its_best(plan, yalm):
    found = plan("yalm-13b", "a100-40gb:32", "--search")
    ranked = [entry for entry in found["search"] if entry["fits"]]
    assert 3 < len(ranked) < len(found["search"])
    assert [entry["step_seconds"] for entry in ranked] == sorted(entry["step_seconds"] for entry in ranked)
    again = plan("yalm-13b", "a100-40gb:32", *found["overrides"])
    assert again["estimate"]["step_seconds"] == ranked[0]["step_seconds"]
    assert "The best: mesh.data=" in yalm("plan", "tiny", "--target=h100:2", "--search").out


@pytest.fixture(scope="module")
def by_micro_batch():
    """Eight rows in micro-batches of each size. Each program compiles once, when it is first asked for."""
    settings = "batch_size=8", "seq_len=256", "curriculum=[]", "model.layers=1", "thermometers.enabled=false"
    settings += "precision=fp32", "checkpoint.codec=lossless"
    return {rows: programs_of(*settings, f"micro_batch={rows}") for rows in ("auto", 1, 2, 3, 4, 8)}


@pytest.mark.parametrize("misjudged", [0.3, 1, 3])
def test_auto_takes_the_largest_micro_batch_that_fits(monkeypatch, by_micro_batch, misjudged):
    """The compiler's count decides, however far the estimate is from it."""

    def estimate(sharding_plan, platform, estimate=memory.estimate_bytes):
        parts = dataclasses.astuple(estimate(sharding_plan, platform))
        return memory.DeviceBytes(*(int(misjudged * part) for part in parts))

    def chosen(room):
        monkeypatch.setattr(memory, "device_memory", lambda _: room / memory.HEADROOM)
        fitted = memory.fit_micro_batch(by_micro_batch["auto"], lambda one: by_micro_batch[one.micro_batch])
        return fitted.sharding_plan.micro_batch

    monkeypatch.setattr(memory, "estimate_bytes", estimate)
    needed = memory.compiled_bytes(by_micro_batch[2])
    assert (chosen(1.05 * needed), chosen(0.95 * needed)) == (2, 1)
    with pytest.raises(UserError, match="Even micro_batch=1 does not fit"):
        chosen(0.95 * memory.compiled_bytes(by_micro_batch[1]))


@pytest.mark.parametrize(("target", "setting"), [("v5p-512", "precision=fp16"), ("h100", "model.heads=512")])
def test_attention_that_cannot_be_fused_is_counted(plan, target, setting):
    def activations(*more):
        config = "yalm-1.3b", target, "curriculum=[]", "micro_batch=1", "model.vocab_size=256", setting
        return plan(*config, *more)["memory"]["activations"]

    assert (
        activations() == activations("model.attention=xla") > activations("precision=bf16", "model.heads=16")
    )


@pytest.mark.tpu_compiler
@pytest.mark.xdist_group("libtpu")
def test_a_plan_compiles_for_two_slices(plan):
    pytest.importorskip("libtpu", reason="needs the extra `tpu`")
    sizes = "model.layers=2", "model.vocab_size=4096", "curriculum=[]", "seq_len=256", "batch_size=16"
    result = plan("yalm-125m", "v5e:2x4", "hybrid", *sizes, "--compile")
    assert (result["mesh"]["data"], result["mesh"]["fsdp"]) == (2, 4)
    assert (result["compiled"]["attention"], result["fits"]) == ("splash", True)
    assert ("all-gather", "bf16") in {(one["kind"], one["type"]) for one in result["compiled"]["collectives"]}
