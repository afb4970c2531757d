"""It needs JAX's CUDA plugin, but no GPU, so .ci/gpu_versions runs it."""

import dataclasses
import re

import pytest

from scripts.bench.compiled_step import count
from tests.plan.test_expert_costs import assert_few_flops_are_wasted
from yalm_jax.config.parse import load_config
from yalm_jax.parallel.hardware import CHIPS, parse_target
from yalm_jax.parallel.hlo import Program
from yalm_jax.plan.compiled import plan_by_compiling, programs_for

pytest.importorskip("jax_cuda13_plugin")


def test_xla_does_not_rematerialize_a_step_that_is_too_large(monkeypatch):
    monkeypatch.setitem(CHIPS, "h100", dataclasses.replace(CHIPS["h100"], memory_gib=0.25))
    sizes = "model.layers=1", "model.vocab_size=256", "batch_size=1024", "seq_len=128", "curriculum=[]"
    config = load_config("tiny", [*sizes, "model.scan=false", "thermometers.enabled=false"])
    ours = plan_by_compiling(config, parse_target("h100"))["compiled"]
    assert (ours["rematerialized"], ours["fits"]) == (0, False)


def test_the_compiled_step_keeps_each_layers_window():
    model = "model={family: olmo3, windows: [32, 0], vocab_size: 258}"
    config = load_config("tiny", [model, "seq_len=128", "curriculum=[]", "thermometers.enabled=false"])
    text = programs_for(config, parse_target("h100")).compile_step(config.stages().final).as_text()
    assert sorted(re.findall(r'"sliding_window_length": ?"?(\d+)', text)) == ["0", "0", "32", "32"]


def test_a_scan_moves_little_more_than_unrolled_layers_and_repeats_no_matmul():
    def counts(scan):
        settings = "curriculum=[]", "batch_size=32", "model.layers=4", f"model.scan={scan}"
        config = load_config("yalm-1.3b", settings)
        step = programs_for(config, parse_target("h100")).compile_step(config.stages().final)
        return count(Program(step.as_text()))

    scanned, unrolled = counts(scan="true"), counts(scan="false")
    assert unrolled["gb_moved"] < 130
    assert scanned["gb_moved"] < 1.3 * unrolled["gb_moved"]
    assert scanned["matmul_tflop"] == pytest.approx(unrolled["matmul_tflop"], rel=1e-3)


@pytest.mark.parametrize("experts", [8, 64])
def test_the_compiled_experts_waste_few_flops(experts):
    assert_few_flops_are_wasted(experts, "h100")
