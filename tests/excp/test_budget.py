"""The codecs `resume` and `archive`."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import threadpoolctl

from tests.excp.helpers import (
    INITIAL,
    NEAR,
    assert_keeps_the_decoders_reference,
    codes_of,
    history,
    kinds,
    manifest_of,
    restore,
    save_all,
    sharded,
    structured,
    weight_error,
)
from tests.helpers import ROOT, assert_same_bits
from yalm_jax import excp
from yalm_jax.excp.arrays import pieces
from yalm_jax.excp.arrays.roles import ParameterPaths
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.codecs.table import CODECS
from yalm_jax.excp.codecs.tiled import budget, tiles
from yalm_jax.excp.format.writer import Draft
from yalm_jax.excp.tools.inventory import take_inventory

SQUARE = {"w": (384, 384)}


def weights(state):
    return np.asarray(state["params"]["w"], np.float64)


def weighted_error(restored, state):
    root = np.sqrt(state["opt_state"][0].nu["w"])
    return np.sqrt(
        np.sum(root * (weights(restored) - weights(state)) ** 2) / np.sum(root * weights(state) ** 2)
    )


def distance_to(state, floor=1.0):
    """A loss that is least at the true weights."""
    return lambda other: floor + np.mean((weights(other) - weights(state)) ** 2) / 0.002**2


@pytest.mark.parametrize("bits", [0.4, 1, 2, 6])
def test_bits_are_spent_as_asked_and_almost_as_well_as_shannon_allows(tmp_path, bits):
    states = history(2, shapes=SQUARE)
    save_all(tmp_path, states, excp.Chain("archive", bits=bits))
    spent = 8 * (tmp_path / "2/default/weights.0").stat().st_size / 384**2
    assert 0.95 * bits < spent < 1.02 * bits + 0.02
    # No code of a normal variable errs by less than 2 ** -bits, and rounding to a grid by 1.19 times that.
    assert 1 < weight_error(restore(tmp_path, 2), states[2], "w") / 2**-spent < (1.15 if bits < 6 else 1.25)


@pytest.mark.quick
def test_the_default_ratios(tmp_path):
    states = history(3, shapes={"w": (512, 768)})
    for state in states.values():
        state["params"]["w"] += 0.05  # so that the error stays far from its bound
    for codec, ratio in (("resume", 70), ("archive", 290)):
        save_all(tmp_path / codec, states, excp.Chain(codec))
        assert ratio < take_inventory(str(tmp_path / codec)).mean_delta_ratio < 1.15 * ratio


@pytest.mark.parametrize("shape", [(100, 300), (600, 400)], ids=["whole spectrum", "sketched"])
def test_a_low_rank_change_goes_into_factors(tmp_path, shape):
    states = structured(2, shape, rank=6)
    save_all(tmp_path, states, excp.Chain("archive", bits=1))
    (code,) = codes_of(tmp_path, 2)
    assert 6 <= code.exponents.size < 25
    # The coherent part is √6 times the noise, and a grid alone would leave half of both.
    assert weighted_error(restore(tmp_path, 2), states[2]) < 0.3 * weighted_error(states[1], states[2])


def test_entries_with_large_gradients_get_finer_steps(tmp_path):
    states = history(2, shapes=SQUARE)
    states[2]["opt_state"][0].nu["w"][::2] *= 16
    save_all(tmp_path, states, excp.Chain(bits=4))
    errors = weights(restore(tmp_path, 2)) - weights(states[2])
    assert errors[1::2].std() / errors[::2].std() == pytest.approx(2, rel=0.1)


def test_a_restore_to_resume_from_loses_no_progress(tmp_path):
    states, drift = history(9, shapes=SQUARE), np.random.default_rng(1).normal(0, 0.0007, (384, 384))
    for step, state in states.items():
        state["params"]["w"] += step * drift
    lag = {}
    for codec in ("resume", "archive"):
        save_all(tmp_path / codec, states, excp.Chain(codec, bits=1.3))
        behind = weights(states[9]) - weights(restore(tmp_path / codec, 9))
        lag[codec] = np.sum(behind * drift) / np.sum(drift**2)
    assert abs(lag["resume"]) < 0.05 < 0.2 < lag["archive"]


def test_without_a_probe_the_weighted_error_is_bounded_and_recorded(tmp_path):
    states = structured(2, (200, 200))
    states[2]["params"]["w"] = np.random.default_rng(7).normal(0, 0.02, (200, 200)).astype("f4")
    for state in states.values():
        state["params"]["frozen"] = np.ones((200, 200), "f4")
    save_all(tmp_path, states)
    entry = take_inventory(str(tmp_path)).checkpoints[-1]
    assert (entry.kind, entry.probe_loss) == ("delta", None)
    assert 0.7 * CODECS["resume"].max_error < entry.error <= CODECS["resume"].max_error
    assert entry.error == pytest.approx(weighted_error(restore(tmp_path, 2), states[2]), rel=0.1)


@pytest.mark.parametrize("codec", ["resume", "archive"])
def test_a_probe_buys_bits_until_the_loss_is_within_the_bound(tmp_path, yalm, codec):
    states, sizes = history(2, shapes=SQUARE), []
    for floor in (1000, 10, 1):
        directory, probe = tmp_path / str(floor), distance_to(states[2], floor)
        save_all(directory, states, excp.Chain(codec, probe=probe, max_loss_rise=0.005))
        entry = json.loads(yalm("ckpt", "ls", directory, "--json").out)["checkpoints"][-1]
        rise = probe(restore(directory, 2)) / floor - 1
        assert (entry["probe_loss"], entry["restored_probe_loss"]) == pytest.approx(
            (floor, floor * (1 + rise))
        )
        assert (0 if floor == 1000 else 0.002) < rise <= 0.005
        assert f"{rise:+.2%}" in yalm("ckpt", "ls", directory).out
        sizes.append(entry["bytes"])
    assert sizes[0] < 384**2 / 8 * 1.1 * CODECS[codec].bits + 1000 < sizes[1] < sizes[2]


def test_the_probe_sees_exactly_what_a_restore_gives(tmp_path):
    states, seen = {n: sharded(state, 2, 4) for n, state in history(2, dtype=jnp.bfloat16).items()}, []
    states[2]["params"]["matrix"] = sharded(history(2, dtype=jnp.bfloat16)[2], 2, 1)["params"]["matrix"]
    save_all(tmp_path, states, excp.Chain(probe=lambda state: seen.append(state["params"]) or 1.0))
    restored = restore(tmp_path, 2, states[2])["params"]
    assert_same_bits(seen[-1], restored)
    assert all(seen[-1][name].sharding == array.sharding for name, array in restored.items())


def test_a_compiled_probe_takes_weights_that_are_on_no_mesh(tmp_path):
    states, seen = {n: sharded(state, 2, 4) for n, state in history(2).items()}, []
    for n, state in history(2).items():
        states[n]["params"] |= {
            "odd": state["params"]["odd"],
            "vector": jnp.asarray(state["params"]["vector"]),
        }
    total = jax.jit(lambda params: 1000 + sum(weight.mean() for weight in params.values()))
    save_all(tmp_path, states, excp.Chain(probe=lambda s: seen.append(s["params"]) or total(s["params"])))
    assert jax.tree.map(type, seen[-1]) == jax.tree.map(type, states[2]["params"])
    assert kinds(tmp_path)[2] == "delta"


def test_blas_gets_its_threads_back_after_work_that_overlaps():
    before = threadpoolctl.threadpool_info()
    first, second = (pieces.in_threads(abs, range(4)) for _ in range(2))
    assert [next(first), next(second), *first, *second] == [0, 0, 1, 2, 3, 1, 2, 3]
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize("failure", [2.0, np.nan, np.inf])
def test_a_bound_that_no_delta_can_keep_gives_a_keyframe(tmp_path, failure):
    states = history(2, shapes={"w": (32, 32)})
    save_all(
        tmp_path,
        states,
        excp.Chain(probe=lambda s: 1.0 if s["params"]["w"] is states[2]["params"]["w"] else failure),
    )
    assert kinds(tmp_path)[2] == "key"
    assert "bound" in manifest_of(tmp_path, 2).note
    assert_same_bits(restore(tmp_path, 2)["params"], states[2]["params"])


@pytest.mark.parametrize("loss", [0.0, np.nan])
def test_a_probe_that_gives_no_scale_leaves_it_to_the_weighted_error(tmp_path, loss):
    states = history(2)
    save_all(tmp_path / "probed", states, excp.Chain(probe=lambda _: loss))
    save_all(tmp_path / "plain", states)
    assert_same_bits(restore(tmp_path / "probed", 2), restore(tmp_path / "plain", 2))


@pytest.mark.parametrize("beta2", [0.95, 0.99, 0.999])
def test_the_first_updates_after_a_resume_are_of_normal_size(tmp_path, beta2):
    rng, adam = np.random.default_rng(0), optax.scale_by_adam(b2=beta2)
    shapes = {"w": (48, 64), "bias": (64,)}
    scales = {
        "w": np.outer(rng.lognormal(0, 3, 48), rng.lognormal(-9, 1, 64)) * rng.lognormal(0, 0.3, (48, 64))
    }
    scales["bias"] = rng.lognormal(-9, 3, 64)
    gradients = {
        name: (scales[name] * rng.normal(size=(2020, *shapes[name]))).astype("f4") for name in shapes
    }

    def run(opt_state, steps):
        part = jax.tree.map(lambda stack: stack[steps], gradients)
        return jax.lax.scan(lambda state, gradient: adam.update(gradient, state)[::-1], opt_state, part)

    params = history(1, shapes=shapes)[1]["params"]
    state = {"params": params, "opt_state": run(adam.init(params), slice(2000))[0]}
    save_all(tmp_path, {1: state})
    true, resumed = (
        run(each["opt_state"], slice(2000, None))[1] for each in (state, restore(tmp_path, 1, state))
    )
    for name in shapes:
        ratios = np.array(
            [np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(resumed[name], true[name], strict=True)]
        )
        # The first moment starts from zero, so it takes a few steps to fill.
        assert 0.35 < ratios.min() < 0.8 < ratios[9:].min() < ratios.max() < 1.25
        assert abs(resumed[name]).max() < 2 * abs(true[name]).max()


def test_the_error_does_not_grow_over_a_chain_of_1000(monkeypatch):
    """Through the encoder alone, since a chain on disk takes time quadratic in its length."""
    monkeypatch.setattr(budget, "MIN_BUDGET", 0)
    rng, path, errors = np.random.default_rng(0), ("w",), []
    weight = rng.normal(0, 0.02, (32, 48)).astype("f4")
    codec, reference, measured = CODECS["resume"].with_limits(1.3, None), None, {}
    for _ in range(1001):
        weight = weight + rng.normal(0, 0.002, weight.shape).astype("f4")
        tensor = codec.cut(ParameterPaths(path), {path: weight})
        tensor.has_reference, tensor.reference = reference is not None, reference or {}
        measured = codec.encode([tensor], Draft(), None, measured).measured
        reference = tensor.reference
        errors.append(np.std(reference[tensor.plan[0]] - weight.reshape(-1)) / 0.002)
    assert 0.4 < np.mean(errors[-100:]) < 1.03 * np.mean(errors[10:110]) < max(errors) < NEAR


@pytest.mark.parametrize("host_platforms", [("cpu",), ()], ids=["numpy", "compiled"])
def test_the_encoders_reference_is_the_decoders_to_the_bit(tmp_path, monkeypatch, host_platforms):
    monkeypatch.setattr(pieces, "HOST_PLATFORMS", host_platforms)
    states, seen = structured(4, (134, 260)), []
    chain = excp.Chain(bits=1.5, probe=lambda state: seen.append(state["params"]) or 1.0)
    with jax.set_mesh(jax.make_mesh((8,), ("ambient",))):
        save_all(tmp_path, {step: sharded(state, 2, 2) for step, state in states.items()}, chain)
    assert codes_of(tmp_path, 4)[0].exponents.size >= 4
    assert_keeps_the_decoders_reference(chain, tmp_path, 4)
    assert weighted_error(restore(tmp_path, 4), states[4]) < 0.3 * weighted_error(states[3], states[4])
    np.testing.assert_allclose(seen[-1]["w"], weights(restore(tmp_path, 4)), atol=1e-7)


def test_decoding_is_bit_identical_under_xlas_optimizations(tmp_path):
    """The other tests turn them off, but it is fusion that could round an encoder's reference otherwise."""
    program = """
import pathlib, sys, jax, pytest
from tests.excp import test_budget, test_paper
assert not jax.config.read("jax_disable_most_optimizations")
folder, patch = pathlib.Path(sys.argv[1]), pytest.MonkeyPatch()
test_paper.test_seeded_noise_is_nearly_normal_and_the_same_in_xla_and_numpy()
test_paper.test_neither_the_mesh_nor_the_kernels_change_a_bit(folder / "paper", patch, ())
test_budget.test_the_encoders_reference_is_the_decoders_to_the_bit(folder / "tiled", patch, ())
"""
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, env=environment, check=True)


def test_within_a_process_the_mesh_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "HOST_TILE", 3000)
    states, meshes = history(3), {1: (2, 4), 2: (8, 1), 3: (1, 8)}
    save_all(tmp_path / "plain", states, excp.Chain(initial=INITIAL))
    save_all(
        tmp_path / "sharded", {n: sharded(states[n], *meshes[n]) for n in states}, excp.Chain(initial=INITIAL)
    )
    assert len(manifest_of(tmp_path / "plain", 3).leaves["params", "stack"].pieces) > 8
    for mesh in meshes.values():
        target = sharded(states[3], *mesh)
        assert_same_bits(restore(tmp_path / "sharded", 3, target), restore(tmp_path / "plain", 3, states[3]))


def test_frozen_weights_stay_exact_and_take_no_bits_from_the_others(tmp_path):
    states = history(3, shapes={"w": (128, 128), "frozen": (512, 512)})
    for state in states.values():
        state["params"]["frozen"] = states[1]["params"]["frozen"]
        state["opt_state"][0].nu["frozen"] *= 0
    save_all(tmp_path, states)
    restored = restore(tmp_path, 3, states[3])
    assert_same_bits(restored["params"]["frozen"], states[1]["params"]["frozen"])
    assert not restored["opt_state"][0].nu["frozen"].any()
    assert (tmp_path / "3/default/weights.0").stat().st_size < 1.3 * 128**2 / 8 + 500
    assert weight_error(restored, states[3], "w") < NEAR


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_weights_and_gradients_is_of_no_account(tmp_path, scale):
    states = structured(2, (64, 96))
    for state in states.values():
        state["params"]["w"] *= scale
        state["opt_state"][0].nu["w"] *= scale**1.5
    save_all(tmp_path, states)
    restored = restore(tmp_path, 2, states[2])
    assert 0 < weighted_error(restored, states[2]) < 0.4 * weighted_error(states[1], states[2])
    assert np.mean(states[2]["opt_state"][0].nu["w"] / restored["opt_state"][0].nu["w"]) == pytest.approx(
        1, abs=0.15
    )


def test_a_tensor_that_seems_not_to_matter_still_follows_its_weights(tmp_path):
    states = history(2, shapes={"w": (64, 64), "loud": (256, 256)})
    states[2]["params"]["w"] *= -1
    states[2]["opt_state"][0].nu["w"] *= 1e-16
    save_all(tmp_path, states)
    assert np.std(weights(restore(tmp_path, 2)) - weights(states[2])) < 0.45 * np.std(weights(states[2]))


def test_an_outlier_and_empty_rows_do_no_harm(tmp_path):
    states = history(2, shapes={"w": (200, 64)})
    states[2]["params"]["w"][150, 7] += 0.5
    states[2]["params"]["w"][:120] = states[1]["params"]["w"][:120]
    states[2]["opt_state"][0].nu["w"][:120] = 0
    save_all(tmp_path, states)
    errors = abs(weights(restore(tmp_path, 2)) - weights(states[2]))
    assert errors[120:].max() < 0.02
    assert errors[:120].max() < 0.005


def test_a_weight_that_was_cleared_is_stored_exactly(tmp_path):
    states = history(2)
    states[2]["params"]["matrix"] *= 0
    save_all(tmp_path, states)
    assert not Checkpoint(f"{tmp_path}/2/default").read(("params", "matrix")).any()
    assert kinds(tmp_path)[2] == "delta"


def test_a_probe_that_fails_loses_that_save_only(tmp_path):
    states, calls = history(3), []

    def probe(state):
        calls.append(state["step"])
        return 1 / (calls != [2, 2])

    chain = excp.Chain(probe=probe)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=excp.Save(states[1], chain))
        with pytest.raises(ZeroDivisionError):
            manager.save(2, args=excp.Save(states[2], chain))
    save_all(tmp_path, {3: states[3]}, chain)
    assert kinds(tmp_path) == {1: "key", 3: "delta"}
    assert_keeps_the_decoders_reference(chain, tmp_path, 3)
