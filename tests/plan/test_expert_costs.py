"""What experts cost, by the planner and by the compiler."""

import pytest

from scripts.bench import expert_flops
from tests.helpers import programs_of
from yalm_jax.config.parse import load_config
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.parallel.hlo import Program
from yalm_jax.plan.estimate import make_plan
from yalm_jax.plan.search import rank_meshes
from yalm_jax.train import memory


def assert_few_flops_are_wasted(experts, target):
    flops, loads = expert_flops.compiled_flops(experts, target), expert_flops.loads(experts)
    even, uneven, collapsed = loads.values()
    assert uneven.std() / uneven.mean() == pytest.approx(0.3, abs=0.01)
    assert 1 <= flops.at(even) < flops.at(uneven) <= 1.25
    assert flops.at(collapsed) < 2.25
    # A tile costs what its rows would in the batched matmul, and a little more to widen them again.
    assert 1 <= flops.tile / (flops.room.tile / even.sum()) < 1.25


@pytest.mark.parametrize("experts", expert_flops.MIXTURES)
def test_the_compiled_experts_waste_few_flops(experts):
    assert_few_flops_are_wasted(experts, "cpu")


@pytest.mark.parametrize(
    ("config", "target", "total", "active"),
    [("olmoe-1b-7b", "h100:8", "6.9", "1.3"), ("qwen3-30b-a3b", "h100:64", "30.5", "3.4")],
)
def test_total_and_active_parameters_are_shown(yalm, config, target, total, active):
    words = yalm("plan", config, "--target", target).out.split()
    assert words[1:2] + words[3:6] == ["parameters,", "of", "them", "active,"]
    assert [f"{int(words[place].replace(',', '')) / 1e9:.1f}" for place in (0, 2)] == [total, active]


def test_the_search_tries_the_expert_axis_only_for_experts():
    def sizes(*overrides):
        config = load_config("olmoe-1b-7b", ["batch_size=8", *overrides])
        return {one["mesh"]["expert"] for one in rank_meshes(config, parse_target("h100:4"))}

    assert sizes() == {1, 2, 4}
    assert sizes("model={experts: 6, active_experts: 2}") == {1, 2}
    assert sizes("model={experts: 0, active_experts: null, expert_ffn: null}") == {1}


def test_idle_experts_take_memory_and_muons_time_but_no_other_flops():
    def plan(*overrides):
        config = load_config("olmoe-1b-7b", ["mesh.expert=1", "micro_batch=16", *overrides])
        return make_plan(config, parse_target("h100"))

    def seconds(*overrides):
        return plan(*overrides)["estimate"]["step_seconds"]

    assert plan()["memory"]["optimizer"] > 5 * plan("model.experts=8")["memory"]["optimizer"]
    assert seconds() == pytest.approx(seconds("model.experts=8"), rel=0.1)
    # Five steps on each of 16 x 3 matrices of 1024 x 2048, for 56 more experts, at 70% of the peak.
    more = 56 * 48 * 5 * (4 * 1024**2 * 2048 + 2 * 1024**3) / (0.7 * 989e12)
    muon = [
        seconds(f"model.experts={n}", "optimizer.name=muon") - seconds(f"model.experts={n}") for n in (8, 64)
    ]
    assert muon[1] - muon[0] == pytest.approx(more, rel=0.02)


def test_auto_takes_the_largest_micro_batch_of_experts_that_fits():
    settings = "batch_size=8", "seq_len=256", "curriculum=[]", "thermometers.enabled=false", "precision=fp32"
    settings += "model={layers: 1, heads: 1, experts: 8, active_experts: 4}", "mesh.expert=2"
    built = {rows: programs_of(*settings, f"micro_batch={rows}", devices=2) for rows in ("auto", 1, 2, 4)}
    room = 1.01 * memory.compiled_bytes(built[2]) / memory.HEADROOM
    assert memory.fit_micro_batch(built["auto"], lambda one: built[one.micro_batch], room) is built[2]
    # The loop over tiles holds no collective, or devices with unlike loads would wait for each other.
    program = Program(built[2].compile_step(built[2].config.stages().final).as_text())
    in_loop = {one.opcode for one, times in program.executed(open_turns=0) if not times}
    assert in_loop
    assert not [opcode for opcode in in_loop if opcode.startswith(("all-", "reduce-scatter", "collective"))]
