"""What holds for every tensor, whatever a probe says: its error, its exact structure, and their record."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.excp.helpers import commit_all, history, kinds, manifest_of, restore, structured
from tests.helpers import assert_same_bits, flip_byte
from yalm_jax import excp
from yalm_jax.excp.arrays import tiles
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.references import References
from yalm_jax.excp.codecs.tiled.code import Code


def distance(other, true):
    other, true = (np.asarray(each, np.float64) for each in (other, true))
    return np.linalg.norm(other - true) / np.linalg.norm(true)


def error(folder, states, step, name="w"):
    return distance(restore(folder, step)["params"][name], states[step]["params"][name])


def seeing(name):
    return lambda state: 1 + np.asarray(state["params"][name], np.float64)


@pytest.mark.parametrize(("codec", "bound"), [("resume", 0.015), ("archive", 0.03)])
def test_without_a_probe_one_try_comes_just_under_the_safe_bound(tmp_path, monkeypatch, codec, bound):
    states, tries, pack = structured(2, (200, 300)), [], Code.apply
    with monkeypatch.context() as patch:
        patch.setattr(Code, "apply", lambda *given, **named: tries.append(pack(*given, **named)))
        commit_all(tmp_path, states, excp.Chain(codec))
    assert 0.7 * bound < error(tmp_path, states, 2) <= bound
    assert len(tries) == 1 or codec == "archive"  # near one bit, the prediction is rougher


def test_without_a_probe_gains_are_judged_by_their_spread(tmp_path):
    states = history(2, shapes={"stacked": (32, 128), "single": (6, 512)})
    for state in states.values():
        state["params"] = {name: 1 + weight for name, weight in state["params"].items()}
    commit_all(tmp_path, states, excp.Chain())
    restored = restore(tmp_path, 2)["params"]
    errors = {name: distance(restored[name] - 1, true - 1) for name, true in states[2]["params"].items()}
    assert 0 < 32 * errors["single"] < 0.015
    assert 0.011 < errors["stacked"] < 0.015


@pytest.mark.parametrize("has_moments", [False, True])
def test_without_a_probe_a_quiet_column_and_a_common_row_hide_no_error(tmp_path, has_moments):
    """As in the output tables of GPT-2 and Pythia, where the quiet columns meet the largest inputs."""
    states, scales = history(2, shapes={"w": (64, 1024)}), np.float32([0.1] * 128 + [1] * 896)
    common = np.random.default_rng(0).normal(0, 0.2, 1024).astype("f4")
    for state in states.values():
        state["params"]["w"] = common + scales * state["params"]["w"]
        if not has_moments:
            del state["opt_state"]
    commit_all(tmp_path, states, excp.Chain())
    restored, true = restore(tmp_path, 2)["params"]["w"] - common, states[2]["params"]["w"] - common
    assert 0 < distance(restored, true) < 0.015
    assert distance(restored[:, :128], true[:, :128]) < (0.043 if has_moments else 0.0175)


@pytest.mark.parametrize("options", [{"probe": seeing("loud")}, {"bits": 0.5}], ids=["probe", "budget"])
@pytest.mark.parametrize(("max_error", "bound"), [(None, 0.25), (0.03, 0.03)])
def test_a_tensor_that_seems_not_to_matter_keeps_the_bound(tmp_path, options, max_error, bound):
    states = history(2, shapes={"w": (2, 64, 64), "loud": (128, 128)})
    states[2]["params"]["w"][1] *= -1
    states[2]["opt_state"][0].nu["w"] *= 1e-16
    commit_all(tmp_path, states, excp.Chain(max_error=max_error, **options))
    assert (
        0.7 * bound < distance(restore(tmp_path, 2)["params"]["w"][1], states[2]["params"]["w"][1]) <= bound
    )


@pytest.mark.quick
@pytest.mark.parametrize("max_error", [0, 25, float("nan"), "1%"])
def test_a_max_error_that_is_no_share_is_refused(max_error):
    with pytest.raises(excp.CheckpointError, match="max_error must be a share"):
        excp.Chain(max_error=max_error)


@pytest.mark.parametrize("scale", [1e-22, 1e11, 1e20])
@pytest.mark.parametrize("bits", [None, 0.3])
def test_weights_of_an_odd_size_keep_the_bound(tmp_path, scale, bits):
    states = history(2, shapes={"w": (64, 64), "usual": (64, 64)})
    states[2]["params"]["w"] += 0.5 * states[1]["params"]["usual"]
    for state in states.values():
        state["params"]["w"] *= np.float32(scale)
    commit_all(tmp_path, states, excp.Chain(bits=bits))
    assert error(tmp_path, states, 2) <= (0.25 if bits else 0.015)


def test_a_bound_finer_than_the_type_gives_exact_weights(tmp_path):
    states = history(2, shapes={"w": (64, 64)}, dtype=jnp.bfloat16)
    commit_all(tmp_path, states, excp.Chain(max_error=1e-7))
    assert error(tmp_path, states, 2) <= 1e-7


@pytest.mark.parametrize("codec", ["resume", "archive", "paper"])
def test_each_tensors_error_and_true_change_are_recorded(tmp_path, codec):
    states = history(3, shapes={"w": (128, 160), "rows": (512, 64), "frozen": (64, 64), "small": (8,)})
    for state in states.values():
        state["params"]["frozen"] = states[1]["params"]["frozen"]
        state["params"]["rows"][20:] = states[1]["params"]["rows"][20:]
    commit_all(tmp_path, states, excp.Chain(codec, **({} if codec == "paper" else {"bits": 0.3})))
    assert {(leaf.error, leaf.change) for leaf in manifest_of(tmp_path, 1).weights().values()} == {
        (None, None)
    }
    for (_, name), leaf in manifest_of(tmp_path, 3).weights().items():
        assert (leaf.error or 0) == pytest.approx(error(tmp_path, states, 3, name), rel=0.01)
        assert leaf.change == pytest.approx(distance(*(states[n]["params"][name] for n in (2, 3))), rel=0.08)


def test_a_new_chain_does_not_know_the_change(tmp_path):
    for step, state in history(2).items():
        commit_all(tmp_path, {step: state}, excp.Chain())
    assert {leaf.change for leaf in manifest_of(tmp_path, 2).weights().values()} == {None}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_zeros_survive_while_the_mask_changes_and_through_keyframes(tmp_path, dtype):
    states = history(11, shapes={"w": (48, 64)}, dtype=dtype)
    for state in states.values():
        weight = state["params"]["w"]
        weight[abs(weight) < np.median(abs(weight.astype("f4")))] = 0
    commit_all(tmp_path, states, excp.Chain(bits=1, keyframe_every=10))
    assert (manifest_of(tmp_path, 9).level, kinds(tmp_path)[11]) == (1, "key")
    for step in (2, 8, 9, 11):
        np.testing.assert_array_equal(
            restore(tmp_path, step)["params"]["w"] == 0, states[step]["params"]["w"] == 0
        )
        assert 0 < error(tmp_path, states, step) < 0.25


@pytest.mark.parametrize("turned", [False, True], ids=["rows", "columns"])
def test_unchanged_rows_stay_exact_through_long_links_and_keyframes(tmp_path, turned):
    states, still = history(11, shapes={"w": (96, 96)}), np.random.default_rng(0).random(96) < 0.6
    still = (slice(None), still) if turned else still
    for state in states.values():
        state["params"]["w"][still] = states[1]["params"]["w"][still]
    commit_all(tmp_path, states, excp.Chain(keyframe_every=10))
    for step in (2, 9, 11):
        assert_same_bits(restore(tmp_path, step)["params"]["w"][still], states[1]["params"]["w"][still])
        assert 0 < error(tmp_path, states, step) < 0.015


@pytest.mark.parametrize(
    ("dtype", "typical"), [(np.float16, 2e-8), (np.float32, 1e-42), (jnp.bfloat16, 1e-39)]
)
def test_a_second_moment_that_was_above_zero_stays_so(tmp_path, dtype, typical):
    states = history(2, shapes={"w": (64, 64)})
    for state in states.values():
        state["opt_state"][0].nu["w"] = np.random.default_rng(0).exponential(typical, (64, 64)).astype(dtype)
    commit_all(tmp_path, states, excp.Chain())
    assert manifest_of(tmp_path, 2).leaves["opt_state", "0", "nu", "w"].coding == "factored"
    assert states[2]["opt_state"][0].nu["w"].astype("f8").any()
    assert (restore(tmp_path, 2, states[2])["opt_state"][0].nu["w"].astype("f8") > 0).all()


@pytest.mark.parametrize("room", [0, 20_000])
def test_what_a_chain_keeps_in_memory_spares_decoding_and_changes_no_bit(tmp_path, monkeypatch, room):
    monkeypatch.setattr(tiles, "MAX_TILE", 4096)
    states, decoded, unpack = history(11, shapes={"w": (128, 64)}), [], Code.unpack
    monkeypatch.setattr(Code, "unpack", lambda *given: decoded.append(1) or unpack(*given))
    commit_all(tmp_path / "roomy", states, excp.Chain())
    assert len(decoded) == 2 * 9  # each tile of each delta that a later save has built on, once
    writer_of(chain := excp.Chain()).references = References(room)
    commit_all(tmp_path / "tight", states, chain)
    assert len(decoded) > 2 * 2 * 9
    assert_same_bits(restore(tmp_path / "tight", 11), restore(tmp_path / "roomy", 11))


def test_a_chain_that_remembers_its_ancestors_still_finds_them_damaged(tmp_path):
    states, chain = history(4), excp.Chain()
    commit_all(tmp_path, {step: states[step] for step in (1, 2, 3)}, chain)
    flip_byte(tmp_path / "1/default/weights.0")
    commit_all(tmp_path, {4: states[4]}, chain)
    assert "fails its checksum" in manifest_of(tmp_path, 4).note
    assert_same_bits(restore(tmp_path, 4)["params"], states[4]["params"])
