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
from scipy import special

from tests.excp.helpers import (
    INITIAL,
    NEAR,
    codes_of,
    commit_all,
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
from yalm_jax.excp.arrays import threads, tiles
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.codecs.table import CODECS
from yalm_jax.excp.tools.inventory import take_inventory

SQUARE = {"w": (384, 384)}


def weights(state):
    return np.asarray(state["params"]["w"], np.float64)


def weighted_error(restored, state):
    root = np.sqrt(state["opt_state"][0].nu["w"])
    return np.sqrt(
        np.sum(root * (weights(restored) - weights(state)) ** 2) / np.sum(root * weights(state) ** 2)
    )


def nearest(directory, step):
    """The weights that the chain goes on from, before a restore makes them unbiased."""
    return {"params": {"w": Checkpoint(f"{directory}/{step}/default").reference(("params", "w"))}}


def distance_to(state, floor=1.0):
    """A loss that is least at the true weights."""
    return lambda other: floor + np.mean((weights(other) - weights(state)) ** 2) / 0.002**2


@pytest.mark.parametrize("bits", [0.4, 1, 2, 6])
def test_bits_are_spent_as_asked_and_almost_as_well_as_shannon_allows(tmp_path, bits):
    states = history(2, shapes=SQUARE)
    save_all(tmp_path, states, excp.Chain("archive", bits=bits, exact=0))
    spent = 8 * (tmp_path / "2/default/weights.0").stat().st_size / 384**2
    assert 0.95 * bits < spent < 1.02 * bits + 0.02
    # No code of a normal variable errs by less than 2 ** -bits, and rounding to a grid by 1.19 times that.
    assert 1 < weight_error(nearest(tmp_path, 2), states[2], "w") / 2**-spent < (1.15 if bits < 6 else 1.25)


@pytest.mark.quick
def test_the_default_ratios(tmp_path):
    states = history(3, shapes={"w": (512, 768)})
    for state in states.values():
        # Weights this spread keep their error far from its bound.
        state["params"]["w"] += np.random.default_rng(1).normal(0, 0.3, (512, 768)).astype("f4")
    for codec, ratio in (("resume", 76), ("archive", 260)):
        save_all(tmp_path / codec, states, excp.Chain(codec, exact=0))
        assert ratio < take_inventory(str(tmp_path / codec)).mean_delta_ratio < 1.15 * ratio


@pytest.mark.parametrize("shape", [(100, 300), (600, 400)], ids=["whole spectrum", "sketched"])
def test_a_low_rank_change_goes_into_factors(tmp_path, shape):
    states = structured(2, shape, rank=6)
    save_all(tmp_path, states, excp.Chain("archive", bits=1, exact=0))
    (code,) = codes_of(tmp_path, 2)
    assert 6 <= code.factors.exponents.size < 25
    # The coherent part is √6 times the noise, and a grid alone would leave half of both.
    assert weighted_error(nearest(tmp_path, 2), states[2]) < 0.3 * weighted_error(states[1], states[2])


def test_entries_with_large_gradients_get_finer_steps(tmp_path):
    states = history(2, shapes=SQUARE)
    states[2]["opt_state"][0].nu["w"][::2] *= 16
    save_all(tmp_path, states, excp.Chain(bits=4, exact=0))
    errors = weights(restore(tmp_path, 2)) - weights(states[2])
    assert errors[1::2].std() / errors[::2].std() == pytest.approx(2, rel=0.1)


def test_a_restore_to_resume_from_loses_no_progress(tmp_path):
    states, drift = history(8, shapes=SQUARE), np.random.default_rng(1).normal(0, 0.0007, (384, 384))
    for step, state in states.items():
        state["params"]["w"] += step * drift
    commit_all(tmp_path, states, excp.Chain(bits=1.3))
    restored, unboosted = (
        np.sum((weights(states[8]) - weights(read(tmp_path, 8))) * drift) / np.sum(drift**2)
        for read in (restore, nearest)
    )
    assert abs(restored) < 0.05 < 0.2 < unboosted


@pytest.mark.parametrize("codec", ["resume", "archive"])
def test_a_probe_buys_bits_until_the_loss_is_within_the_bound(tmp_path, yalm, codec):
    states, sizes = history(2, shapes=SQUARE), []
    for floor in (1000, 0.1, 0.03):
        directory, probe = tmp_path / str(floor), distance_to(states[2], floor)
        save_all(directory, states, excp.Chain(codec, probe=probe, max_loss_rise=0.005, exact=0))
        entry = json.loads(yalm("ckpt", "ls", directory, "--json").out)["checkpoints"][-1]
        rise = probe(restore(directory, 2)) / floor - 1
        assert (entry["probe_loss"], entry["restored_probe_loss"]) == pytest.approx(
            (floor, floor * (1 + rise))
        )
        assert (0 if floor == 1000 else 0.002) < rise <= 0.005
        assert f"{rise:+.2%}" in yalm("ckpt", "ls", directory).out
        sizes.append(entry["bytes"])
    assert sizes[0] < sizes[1] < sizes[2]
    # One loss says too little to lift the bound of a save with no probe.
    save_all(tmp_path / "blind", states, excp.Chain(codec, exact=0))
    assert_same_bits(restore(tmp_path / "1000", 2), restore(tmp_path / "blind", 2))


def test_the_probe_sees_exactly_what_a_restore_gives(tmp_path):
    states, seen = {n: sharded(state, 2, 4) for n, state in history(2, dtype=jnp.bfloat16).items()}, []
    states[2]["params"]["matrix"] = sharded(history(2, dtype=jnp.bfloat16)[2], 2, 1)["params"]["matrix"]
    save_all(tmp_path, states, excp.Chain(probe=lambda state: seen.append(state["params"]) or 1.0, exact=0))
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
    save_all(
        tmp_path, states, excp.Chain(probe=lambda s: seen.append(s["params"]) or total(s["params"]), exact=0)
    )
    assert jax.tree.map(type, seen[-1]) == jax.tree.map(type, states[2]["params"])
    assert kinds(tmp_path)[2] == "delta"


def test_blas_gets_its_threads_back_after_work_that_overlaps():
    before = threadpoolctl.threadpool_info()
    first, second = (threads.in_threads(abs, range(4)) for _ in range(2))
    assert [next(first), next(second), *first, *second] == [0, 0, 1, 2, 3, 1, 2, 3]
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize("failure", [2.0, np.nan, np.inf])
def test_a_bound_that_no_delta_can_keep_gives_a_keyframe(tmp_path, failure):
    states = history(2, shapes={"w": (32, 32)})
    save_all(
        tmp_path,
        states,
        excp.Chain(probe=lambda s: 1.0 if s["params"]["w"] is states[2]["params"]["w"] else failure, exact=0),
    )
    assert kinds(tmp_path)[2] == "key"
    assert "bound" in manifest_of(tmp_path, 2).note
    assert_same_bits(restore(tmp_path, 2)["params"], states[2]["params"])


@pytest.mark.parametrize("loss", [0.0, np.nan])
def test_a_probe_that_gives_no_scale_leaves_it_to_the_error(tmp_path, loss):
    states = history(2)
    save_all(tmp_path / "probed", states, excp.Chain(probe=lambda _: loss, exact=0))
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


def test_the_error_does_not_grow_over_130_steps_without_a_keyframe(tmp_path):
    states = history(130, shapes={"w": (96, 96)})
    commit_all(tmp_path, states, excp.Chain(bits=1.3, keyframe_every=1000))
    assert [manifest_of(tmp_path, step).level for step in (9, 37, 121)] == [1, 2, 3]
    errors = [
        weight_error(restore_item(f"{tmp_path}/{step}/default"), states[step], "w")
        for step in (5, 36, 37, 121, 130)
    ]
    assert 0.4 < min(errors) < max(errors) < min(NEAR, 1.3 * min(errors))


def test_a_probe_of_each_loss_gets_the_fewest_bits_that_keep_the_divergence(tmp_path, yalm):
    """The model is a softmax layer, and the labels are drawn from it, so that its true KL is known."""
    rng, states = np.random.default_rng(0), history(4, shapes={"w": (128, 256)})
    inputs = rng.normal(0, 25, (4096, 128)).astype("f4")

    def log_probabilities(state):
        return special.log_softmax(inputs @ np.asarray(state["params"]["w"]), axis=1)

    def kl(true, other):
        true, other = map(log_probabilities, (true, other))
        return np.mean(np.sum(np.exp(true) * (true - other), axis=1))

    labels = (log_probabilities(states[4]) + rng.gumbel(size=(4096, 256))).argmax(1)[:, None]
    sizes = []
    for bound in (0.004, 0.001):
        chain = excp.Chain(
            probe=lambda state: -np.take_along_axis(log_probabilities(state), labels, 1),
            max_divergence=bound,
            exact=0,
        )
        save_all(folder := tmp_path / str(bound), states, chain)
        first, *_, last = json.loads(yalm("ckpt", "ls", folder, "--json").out)["checkpoints"]
        assert first["divergence"] == 0
        assert 0.8 * bound < last["divergence"] <= bound
        assert last["divergence"] == pytest.approx(kl(states[4], restore(folder, 4)), rel=0.2)
        assert last["previous_divergence"] == pytest.approx(kl(states[4], restore(folder, 3)), rel=0.2)
        assert f"{last['divergence']:.2g}" in yalm("ckpt", "ls", folder).out
        sizes.append(8 * last["bytes"] / last["parameters"])
    assert sizes[1] - sizes[0] == pytest.approx(1, abs=0.25)  # a bit for each quartering


@pytest.mark.parametrize("codec", ["resume", "archive"])
def test_a_step_that_changed_little_is_still_far_nearer_than_the_one_before(tmp_path, codec):
    states = history(4, shapes={"w": (128, 128)})
    commit_all(tmp_path, states, excp.Chain(codec, probe=lambda state: 1 + weights(state)))
    true, before = weights(states[4]), weights(states[3])
    nearness = np.mean((before - true) ** 2) / np.mean((weights(restore(tmp_path, 4)) - true) ** 2)
    assert 0.75 < nearness / CODECS[codec].goal.nearness < 1.2


def test_a_probe_whose_own_noise_is_all_that_it_measures_does_not_lead_to_keyframes(tmp_path):
    rng = np.random.default_rng(0)
    chain = excp.Chain(probe=lambda _: rng.normal(3, 0.01, 1000))
    commit_all(tmp_path, history(3, shapes={"w": (128, 128)}), chain)
    newest = take_inventory(str(tmp_path)).checkpoints[-1]
    assert 20 < 12 * newest.parameters / newest.bytes < 50


def test_the_seeds_noise_is_the_same_under_xlas_optimizations():
    """The other tests turn them off, but fusion could round the trainer's first weights otherwise."""
    program = """
import jax
from tests.excp import test_paper
assert not jax.config.read("jax_disable_most_optimizations")
test_paper.test_seeded_noise_is_nearly_normal_and_the_same_in_xla_and_numpy()
"""
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)


def test_within_a_process_the_mesh_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_TILE", 3000)
    states, meshes = history(3), {1: (2, 4), 2: (8, 1), 3: (1, 8)}
    save_all(tmp_path / "plain", states, excp.Chain(initial=INITIAL, exact=0))
    save_all(
        tmp_path / "sharded",
        {n: sharded(states[n], *meshes[n]) for n in states},
        excp.Chain(initial=INITIAL, exact=0),
    )
    assert len(manifest_of(tmp_path / "plain", 3).leaves["params", "stack"].pieces) > 8
    for mesh in meshes.values():
        target = sharded(states[3], *mesh)
        assert_same_bits(restore(tmp_path / "sharded", 3, target), restore(tmp_path / "plain", 3, states[3]))


@pytest.mark.parametrize("rows", [8, 32])
def test_tiles_as_thin_as_a_64_way_shards_keep_the_ratio(tmp_path, monkeypatch, rows):
    states = history(2, shapes={"w": (64, 2048)})
    commit_all(tmp_path / "whole", states, excp.Chain(bits=1.15))
    thin = [tiles.Region(((start, start + rows), (0, 2048)), (0,)) for start in range(0, 64, rows)]
    with monkeypatch.context() as patch:
        patch.setattr(tiles, "regions", lambda _, shape, __: thin if shape else [tiles.Region((), (0,))])
        commit_all(tmp_path / "thin", states, excp.Chain(bits=1.15))
    whole, thin = (take_inventory(f"{tmp_path}/{name}").checkpoints[-1] for name in ("whole", "thin"))
    assert thin.bytes < 1.05 * whole.bytes
    assert thin.error < 1.2 * whole.error


def test_frozen_weights_stay_exact_and_take_no_bits_from_the_others(tmp_path):
    states = history(3, shapes={"w": (128, 128), "frozen": (512, 512)})
    for state in states.values():
        state["params"]["frozen"] = states[1]["params"]["frozen"]
        state["opt_state"][0].nu["frozen"] *= 0
    save_all(tmp_path, states, excp.Chain(bits=1.15, exact=0))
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
    save_all(tmp_path, states, excp.Chain(bits=1, exact=0))
    assert np.std(weights(restore(tmp_path, 2)) - weights(states[2])) < 0.25 * np.std(weights(states[2]))


def test_an_outlier_and_empty_rows_do_no_harm(tmp_path):
    states = history(2, shapes={"w": (200, 64)})
    states[2]["params"]["w"][150, 7] += 0.5
    states[2]["params"]["w"][:120] = states[1]["params"]["w"][:120]
    states[2]["opt_state"][0].nu["w"][:120] = 0
    save_all(tmp_path, states)
    errors = abs(weights(restore(tmp_path, 2)) - weights(states[2]))
    assert errors[120:].max() < 0.02
    assert errors[:120].max() < 0.005


def test_one_huge_entry_hides_no_other_entrys_error(tmp_path):
    states = history(4, shapes={"w": (128, 128)})
    for step, state in states.items():
        state["params"]["w"][3, 5] = 1e4 * step
    commit_all(tmp_path, states, excp.Chain(keyframe_every=3))
    for step in (3, 4):
        assert 0.1 < weight_error(restore(tmp_path, step), states[step], "w") < 0.16


def test_a_keyframe_is_exact_where_the_grid_cannot_be_as_fine_as_the_changes(tmp_path):
    states = history(3, shapes={"w": (64, 64)})
    for state in states.values():
        state["params"]["w"] = 1 + state["params"]["w"] / 100
    commit_all(tmp_path, states, excp.Chain(keyframe_every=2))
    assert_same_bits(restore(tmp_path, 3)["params"], states[3]["params"])


def test_a_few_entries_beyond_the_grid_do_not_make_a_fine_keyframe_exact(tmp_path):
    states, weight = history(3, shapes={"w": (128, 128)}), np.random.default_rng(1).normal(size=(128, 128))
    weight[:2] *= 20
    for state in states.values():
        state["params"]["w"] += weight.astype("f4")
    commit_all(tmp_path, states, excp.Chain(keyframe_every=2))
    assert 0.3 < weight_error(restore(tmp_path, 3), states[3], "w") < 1
    assert 8 * (tmp_path / "3/default/weights.0").stat().st_size < 12 * 128**2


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

    chain = excp.Chain(probe=probe, exact=0)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=excp.Save(states[1], chain))
        with pytest.raises(ZeroDivisionError):
            manager.save(2, args=excp.Save(states[2], chain))
    save_all(tmp_path, {3: states[3]}, chain)
    assert kinds(tmp_path) == {1: "key", 3: "delta"}
