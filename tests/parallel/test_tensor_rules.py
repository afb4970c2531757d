"""Rules that name one tensor."""

import jax
import numpy as np
import pytest

from tests.helpers import events, programs_of, values
from tests.model.test_scan import assert_near
from tests.parallel.test_expert_meshes import train
from yalm_jax.config.parse import load_config
from yalm_jax.errors import UserError
from yalm_jax.model.specs import tensor_name

RULES = """sharding.tensors=[
  {name: embedding, vocab: [], embed: [fsdp]},
  {name: "blocks/mlp/expert_*", hidden: []},
  {name: blocks/mlp/expert_out, experts: [], ffn: [], hidden: [expert]},
  {name: blocks/qkv/kernel, hidden: [], heads: [], state: [data]},
  {name: blocks/attention_out/kernel, layers: [fsdp]},
]"""
MESH = "mesh={data: 2, fsdp: 2, expert: 2}"


def test_a_rule_places_its_tensor_and_its_moments_and_no_other():
    def shards(*rules):
        state = programs_of("model.experts=4", MESH, *rules, devices=8).abstract_state
        params, moments = (
            {
                tensor_name(path): x.sharding.shard_shape(x.shape)
                for path, x in jax.tree.leaves_with_path(tree)
            }
            for tree in (state["params"], state["opt_state"]["adam"].nu)
        )
        assert params == moments
        return set(params.items())

    assert dict(shards(RULES) - shards()) == {
        "embedding": (384, 16),
        "blocks/mlp/expert_hidden": (2, 2, 64, 88),
        "blocks/mlp/expert_gate": (2, 2, 64, 88),
        "blocks/mlp/expert_out": (2, 4, 88, 32),
        "blocks/qkv/kernel": (2, 32, 192),
        "blocks/attention_out/kernel": (1, 64, 32),
    }


def test_named_tensors_train_as_on_one_device():
    (history, update), (expected_history, expected) = train(MESH, "micro_batch=1", RULES), train(devices=1)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), history, expected_history)
    assert_near(update, expected, 2e-4)


def test_a_run_stores_its_rules_and_resumes_under_others(yalm, tmp_path):
    settings = "model.layers=1", "curriculum=[]", "precision=fp32", "optimizer.name=muon", "mesh.fsdp=2"
    settings += "data.stdlib_chars=100000", "checkpoint.codec=lossless", "thermometers.enabled=false"
    first, second = (
        f"sharding.tensors=[{{name: blocks/ffn_out/kernel, {axes}}}]" for axes in ("hidden: []", "ffn: fsdp")
    )
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    yalm("train", "tiny", *settings, first, f"run_dir={whole}", "stop_at=4")
    yalm("train", "tiny", *settings, first, f"run_dir={resumed}", "stop_at=2")
    assert load_config(resumed / "config.yaml").sharding == load_config("tiny", [first]).sharding
    yalm("train", resumed / "config.yaml", second, "stop_at=4")
    assert "sharding.tensors" in events(resumed, "resume")[0]["changed"]
    ours, expected = ([row["loss"] for row in values(run)] for run in (resumed, whole))
    assert ours == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("name: blocks/qvk/kernel, hidden: []", "no such tensor. The nearest are blocks/qkv/kernel, "),
        ("name: qkv, hidden: []", "The nearest are blocks/qkv/bias, blocks/qkv/kernel\\."),
        ("name: embedding, hidden: []", "embedding has no axis hidden. It takes vocab, embed, state"),
        ("name: embedding", "names no axis"),
        ("hidden: []", r"sharding.tensors\[0\].name is missing"),
        ("name: embedding, vocab: [fsdp, fsdp]", "For embedding, vocab names a mesh axis twice"),
        ("name: blocks/qkv/kernel, layers: fsdp", r"qkv/kernel \(layers size 2\) does not divide"),
    ],
)
def test_a_rule_that_cannot_act_is_refused(rule, message):
    with pytest.raises(UserError, match=message):
        programs_of(f"sharding.tensors=[{{{rule}}}]", devices=8)
