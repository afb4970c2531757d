"""A mixture's state in the handler alone: the router's bias is exact, and each expert has its own bound."""

import numpy as np
import pytest

from tests.excp.helpers import commit_all, history, manifest_of, restore, save_all
from tests.helpers import assert_same_bits
from yalm_jax import excp
from yalm_jax.excp.arrays.mixtures import names_experts, names_router_bias, routers_among
from yalm_jax.excp.chain.probing import Routed
from yalm_jax.excp.chain.restore import restore_item

LAYERS, EXPERTS = 2, 24
SHAPES = {
    # By its shape alone, its experts would pass for the rows of a matrix.
    "expert_out": (LAYERS, EXPERTS, 20, 48),
    "router_bias": (LAYERS, EXPERTS),
    "dense": (128, 128),
}
SAFE = 0.015


def errors(folder, states, step=3):
    """Each expert's, as a share of its own norm."""
    true = states[step]["params"]["expert_out"]
    restored = restore_item(f"{folder}/{step}/default")["params"]["expert_out"]
    return np.linalg.norm(restored - true, axis=(-2, -1)) / np.linalg.norm(true, axis=(-2, -1))


def probe_of(tokens):
    """It feels only the experts that have tokens, and so little that it would allow any error."""

    def probe(state):
        params = state["params"]
        felt = params["expert_out"][tokens > 0].ravel()
        return 3 + 0.1 * np.concatenate([felt, params["dense"].ravel()])

    return probe


@pytest.mark.parametrize("codec", ["resume", "archive", "paper"])
def test_the_routers_bias_is_exact_in_keyframes_and_deltas_and_is_still_a_weight(tmp_path, codec):
    states = history(4, shapes=SHAPES)
    save_all(tmp_path, states, excp.Chain(codec, keyframe_every=3, exact=0))
    for step, state in states.items():
        restored = restore(tmp_path, step, weights_only=True)["params"]
        assert_same_bits(restored["router_bias"], state["params"]["router_bias"])
    assert not np.array_equal(restore(tmp_path, 3)["params"]["dense"], states[3]["params"]["dense"])
    assert restore(tmp_path, 3)["opt_state"][0]["nu"]["router_bias"].shape == SHAPES["router_bias"]


def test_an_expert_of_small_norm_keeps_max_error_by_its_own_norm(tmp_path):
    states = history(3, shapes=SHAPES)
    for state in states.values():
        state["params"]["expert_out"][1, 7] *= 1e-3
    commit_all(tmp_path, states, excp.Chain(bits=0.3, max_error=0.05, exact=0))
    assert 0.03 < errors(tmp_path, states).max() <= 0.05


@pytest.mark.parametrize("codec", ["resume", "archive"])
def test_experts_that_the_probe_misses_or_that_hardly_train_keep_the_safe_bound(tmp_path, codec):
    states, tokens = history(3, shapes=SHAPES), np.full((LAYERS, EXPERTS), 500)
    tokens[0, 3], tokens[1, 4] = 0, 20
    for state in states.values():
        state["opt_state"][0].nu["expert_out"][1, 9] *= 1e-6
    probe = probe_of(tokens)
    commit_all(tmp_path, states, excp.Chain(codec, probe=lambda state: Routed(probe(state), tokens), exact=0))
    safe = SAFE if codec == "resume" else 2 * SAFE
    assert np.argwhere(errors(tmp_path, states) <= safe).tolist() == [[0, 3], [1, 4], [1, 9]]


def test_under_a_probe_that_tells_only_losses_every_expert_keeps_the_safe_bound(tmp_path):
    states = history(3, shapes=SHAPES)
    commit_all(tmp_path, states, excp.Chain(probe=probe_of(np.eye(LAYERS, EXPERTS)), exact=0))
    assert (
        0 < errors(tmp_path, states).max() <= SAFE < manifest_of(tmp_path, 3).leaves["params", "dense"].error
    )


def test_without_a_probe_a_router_is_kept_far_nearer_than_other_matrices(tmp_path):
    commit_all(tmp_path, history(3, shapes=SHAPES | {"router": (LAYERS, 128, 32)}), excp.Chain(exact=0))
    router, dense = (manifest_of(tmp_path, 3).leaves["params", name].error for name in ("router", "dense"))
    assert 0 < router <= SAFE / 32
    assert dense > SAFE / 2


@pytest.mark.quick
def test_only_a_gate_beside_experts_is_a_router():
    routers = ["layers.1.mlp.gate.weight", "blocks/mlp/router", "MoeBlock_0/gate/kernel"]
    others = ["layers.1.mlp.experts.0.gate.weight", "blocks/mlp/expert_out", "MoeBlock_0/wi_0"]
    others += ["layers.0.mlp.gate.weight", "layers.11.mlp.gate.weight", "blocks/mlp/shared/gate/kernel"]
    found = routers_among([("params", *name.split("/")) for name in routers + others])
    assert {"/".join(path[1:]) for path in found} == set(routers)


def test_dead_experts_do_not_make_the_others_dearer(tmp_path):
    tokens, typical = np.full((LAYERS, EXPERTS), 500), []
    for name, factor in (("live", 1), ("dead", 1e-20)):
        states = history(3, shapes=SHAPES)
        for state in states.values():
            state["opt_state"][0].nu["expert_out"][:, :8] *= factor
        chain = excp.Chain(probe=lambda state: Routed(probe_of(tokens)(state), tokens), exact=0)
        commit_all(tmp_path / name, states, chain)
        typical.append(np.median(errors(tmp_path / name, states)[:, 8:]))
    assert typical[1] > 0.8 * typical[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("params/blocks/mlp/expert_gate", "experts"),
        ("params/model.layers.0.block_sparse_moe.experts.3.w1.weight", "experts"),
        ("params/model.layers.0.mlp.experts.gate_up_proj", "experts"),
        ("params/decoder/layers/MoeBlock_0/wi_0", "experts"),
        ("params/blocks/mlp/router_bias", "bias"),
        ("params/model.layers.3.mlp.gate.e_score_correction_bias", "bias"),
        ("params/layers.0.moe.expert_bias", "bias"),
        ("params/model.layers.3.mlp.shared_experts.up_proj.weight", None),
        ("params/model.layers.3.mlp.shared_expert_gate.weight", None),
        ("params/moe_model/layers/attention/query/kernel", None),
        ("params/blocks/qkv/bias", None),
    ],
)
def test_the_names_of_other_trainers(name, kind):
    path = tuple(name.split("/"))
    assert kind == ("bias" if names_router_bias(path) else "experts" if names_experts(path) else None)
