"""`yalm ckpt compress` on the checkpoints of transformers' mixtures of experts."""

import json
import shutil

import numpy as np
import pytest

import yalm_jax
from tests.cli.test_ckpt_probe import compress, kl, pairs
from tests.infer.native import random_model, torch

pytestmark = pytest.mark.xdist_group("probe")

DEAD = 5
FIELDS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 48, "head_dim": 16},
    "mixtral": {"num_local_experts": 8},
}


def save_series(folder, model_type, is_fused):
    """Three steps with AdamW's state, as a Trainer saves them. No token reaches one expert of layer 0."""
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_key_value_heads": 4, "num_experts_per_tok": 2}
    model = random_model(model_type, **sizes, **FIELDS[model_type], pad_token_id=None)
    optimizer, layer = torch.optim.AdamW(model.parameters(), lr=0.02), model.model.layers[0]
    for step in (1, 2, 3):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape)
        optimizer.step()
        # The stream's first channel is always large, and only that expert's score falls with it.
        model.model.embed_tokens.weight.data[:, 0] = 1
        layer.self_attn.o_proj.weight.data[0] = 0
        layer.post_attention_layernorm.weight.data[0] = 1
        layer.mlp.gate.weight.data[:, 0] = -100 * (torch.arange(8) == DEAD)
        model.save_pretrained(folder / f"checkpoint-{step}", save_original_format=not is_fused)
        torch.save(optimizer.state_dict(), folder / f"checkpoint-{step}/optimizer.pt")
    return folder


def expert_errors(true, restored):
    """[matrices, experts] of layer 0, each as a share of its own norm."""
    experts = (model.model.layers[0].mlp.experts.state_dict() for model in (true, restored))
    ours, theirs = ([one["gate_up_proj"], one["down_proj"]] for one in experts)
    return np.array(
        [(a - b).norm(dim=(1, 2)) / a.norm(dim=(1, 2)) for a, b in zip(ours, theirs, strict=True)]
    )


@pytest.mark.parametrize(("model_type", "is_fused"), [("qwen3_moe", False), ("mixtral", True)])
def test_a_mixture_is_probed_and_an_expert_that_is_not_reached_keeps_the_safe_bound(
    yalm, tmp_path, model_type, is_fused
):
    source = save_series(tmp_path / "run", model_type, is_fused)
    steps, _ = compress(yalm, source, "--codec=archive")
    for step, (true, restored) in zip(steps, pairs(yalm, source, source), strict=True):
        assert 0 < step["divergence"] <= 0.1
        assert 0.5 < step["divergence"] / kl(true, restored) < 2  # on other text, other tokens change experts
        errors = expert_errors(true, restored)
        assert 0 < errors[:, DEAD].max() <= 0.03
    assert errors.max() > 0.03
    # The optimizer holds the experts fused, however they are saved. Their moments are most of the step.
    assert steps[-1]["bytes"] < steps[-1]["state_bytes"] / 8

    ids = np.arange(32)[None]
    ours = yalm_jax.load(tmp_path / "history", step=3, precision="fp32")
    np.testing.assert_allclose(ours(ids), restored(torch.tensor(ids)).logits.detach(), atol=2e-3)


def test_a_mixture_that_cannot_be_run_keeps_the_safe_bound_for_each_expert(yalm, tmp_path):
    source = save_series(tmp_path / "run", "qwen3_moe", is_fused=True)
    true = shutil.copytree(source, tmp_path / "true")
    for file in source.glob("*/config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"mlp_only_layers": [1]}))
    steps, said = compress(yalm, source)
    assert "is not probed" in said
    *_, last = pairs(yalm, source, true)
    assert 0 < expert_errors(*last).max() <= 0.015
    assert steps[-1]["divergence"] is None
