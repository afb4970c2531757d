"""Roots, keyframes, retention and rollback."""

import errno
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_managers import BestN, LatestN

from tests.excp.helpers import (
    INITIAL,
    NEAR,
    commit_all,
    history,
    kinds,
    manifest_of,
    restore,
    save_all,
    weight_error,
)
from tests.helpers import assert_same_bits, flip_byte
from yalm_jax import excp, storage
from yalm_jax.excp.chain import lineage
from yalm_jax.excp.format.manifest import Ancestor
from yalm_jax.excp.tools.inventory import take_inventory

pytestmark = pytest.mark.quick

STATES = history(14)


def steps(*numbers):
    return {number: STATES[number] for number in numbers}


def assert_all_restore(directory):
    survivors = ocp.CheckpointManager(directory).all_steps()
    assert all(weight_error(restore(directory, step), STATES[step]) < NEAR for step in survivors)
    return survivors


def test_keyframes_bound_the_chain(tmp_path):
    save_all(tmp_path, steps(*range(1, 8)), excp.Chain(keyframe_every=3, exact=0))
    assert list(kinds(tmp_path).values()) == ["key", "delta", "delta"] * 2 + ["key"]
    assert [len(manifest_of(tmp_path, step).ancestors) for step in (3, 4, 5)] == [2, 0, 1]


def test_a_new_chain_continues_a_folder_as_the_old_one_would(tmp_path):
    def new_chain(**options):
        return excp.Chain(
            probe=lambda state: 1 + state["params"]["matrix"] * 50, keyframe_every=11, **options
        )

    for step in STATES:
        commit_all(tmp_path / "restarted", steps(step), new_chain(initial=INITIAL if step == 1 else None))
    commit_all(tmp_path / "living", STATES, new_chain(initial=INITIAL))
    assert_same_bits(restore(tmp_path / "restarted", 14), restore(tmp_path / "living", 14))


@pytest.mark.parametrize("keyframe_every", [1, 5, 32, 1000])
def test_no_restore_decodes_over_eight_checkpoints_and_most_deltas_span_one_interval(keyframe_every):
    chain, position, spans = [], keyframe_every, []
    for step in range(1000):
        found = lineage.follow(chain, position + 1, keyframe_every, max_links=8)
        spans += [step - int(found.ancestors[-1].step)] if found.ancestors else []
        chain, position = [*found.ancestors, Ancestor("", "", str(step), 1, "", found.level)], found.position
        assert len(chain) <= min(8, keyframe_every)
        assert bool(found.ancestors) == bool(step % keyframe_every)
    assert spans.count(1) >= (0.8 if keyframe_every <= 32 else 0.5) * len(spans)


def test_a_delta_from_an_earlier_parent_and_a_keyframe_are_as_true_as_their_neighbours(tmp_path):
    commit_all(tmp_path, STATES, excp.Chain(initial=INITIAL, keyframe_every=11))
    entries = {entry.step: entry for entry in take_inventory(str(tmp_path)).checkpoints}
    assert [entries[step].needs for step in (8, 9, 10, 12, 13)] == [[*range(1, 8)], [1], [1, 9], [], [12]]
    assert [len(list(tmp_path.glob(f"{step}/default/ancestors/*"))) for step in (8, 9, 12)] == [14, 2, 0]
    assert entries[12].kind == "key"
    assert entries[8].bytes < entries[9].bytes < 2.5 * entries[8].bytes > entries[12].bytes
    errors = [weight_error(restore(tmp_path, step), STATES[step]) for step in range(6, 15)]
    assert 0.1 < min(errors) < max(errors) < min(NEAR, 1.3 * min(errors))


def test_what_has_not_changed_stays_exact_and_is_stored_again_only_in_a_keyframe(tmp_path):
    frozen = history(1, seed=1, shapes={"w": (256, 256), "b": (64,)})[1]["params"]
    frozen["half"] = frozen["w"].astype("f2")
    others = {"table": np.arange(50_000) ** 3, "mask": np.full((64, 64), -np.inf, "f4")}
    states = {
        n: state | {"params": state["params"] | frozen, "others": others} for n, state in STATES.items()
    }
    for state in states.values():
        state["params"]["stack"] = np.stack([frozen["w"][:128, :128], state["params"]["stack"][1]])
    commit_all(tmp_path, states, excp.Chain(keyframe_every=11))
    for step in (2, 9, 12, 14):
        restored = restore(tmp_path, step)
        assert_same_bits({name: restored["params"][name] for name in frozen}, frozen)
        assert_same_bits(restored["others"], others)
        assert_same_bits(restored["params"]["stack"][0], frozen["w"][:128, :128])
        assert weight_error(restored, states[step]) > 0.05
    sizes = {entry.step: entry.bytes for entry in take_inventory(str(tmp_path)).checkpoints}
    assert [step for step, size in sizes.items() if size > 20_000] == [1, 12]


def test_weights_may_come_go_and_change_shape(tmp_path):
    later = {
        **STATES[2]["params"],
        "new": STATES[2]["params"]["odd"],
        "matrix": STATES[2]["params"]["matrix"][:9],
    }
    del later["odd"]
    save_all(tmp_path, {1: STATES[1], 2: {"params": later}, 3: STATES[3]})
    for name in ("new", "matrix"):
        assert_same_bits(restore(tmp_path, 2)["params"][name], later[name])
    assert 0 < weight_error(restore(tmp_path, 3), STATES[3]) < NEAR


@pytest.mark.parametrize("linkable", [True, False])
def test_a_chain_outlives_its_base(tmp_path, request, linkable):
    save_all(tmp_path / "pretrained", steps(1, 2))
    if not linkable:
        request.getfixturevalue("no_links")
    chain = excp.Chain(base=tmp_path / "pretrained/2/default", exact=0)
    options = ocp.CheckpointManagerOptions(preservation_policy=excp.KeepAncestors(chain, LatestN(1)))
    with ocp.CheckpointManager(tmp_path / "tuned", options=options) as manager:
        manager.save(3, args=excp.Save(STATES[3], chain))
        shutil.rmtree(tmp_path / "pretrained")
        manager.save(4, args=excp.Save(STATES[4], chain))
    assert [ancestor.step for ancestor in manifest_of(tmp_path / "tuned", 4).ancestors] == ["1", "2", "3"]
    assert assert_all_restore(tmp_path / "tuned") == ([4] if linkable else [3, 4])
    assert len(list(tmp_path.glob("tuned/*/default/ancestors/*.manifest"))) == (3 if linkable else 2)


@pytest.mark.parametrize(
    ("options", "survivors"),
    [
        ({"max_to_keep": 3}, [12, 13, 14]),
        ({"max_to_keep": 1, "enable_background_delete": True}, [14]),
        ({"max_to_keep": 2, "keep_period": 5}, [5, 10, 13, 14]),
        ({"max_to_keep": 2, "best_fn": lambda metrics: metrics["score"]}, [6, 13]),
        (
            {"max_to_keep": 2, "best_fn": lambda metrics: metrics["score"], "enable_background_delete": True},
            [6, 13],
        ),
        ({"preservation_policy": LatestN(2)}, [13, 14]),
    ],
)
def test_stock_retention_breaks_nothing(tmp_path, options, survivors):
    chain = excp.Chain(initial=INITIAL, exact=0)
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step, state in STATES.items():
            manager.save(step, args=excp.Save(state, chain), metrics={"score": step % 7})
    assert assert_all_restore(tmp_path) == survivors


def test_disk_use_stays_bounded(tmp_path):
    chain, sizes = excp.Chain(keyframe_every=4, exact=0), []
    for step in STATES:
        save_all(tmp_path, steps(step), chain, max_to_keep=3)
        sizes.append(take_inventory(str(tmp_path)).total_bytes)
    assert max(sizes[8:]) < 1.02 * max(sizes[:8])


def test_an_exact_array_that_keeps_changing_goes_with_its_step(tmp_path):
    noise = np.random.default_rng(0).bytes
    states = {n: STATES[n] | {"buffer": np.frombuffer(noise(1 << 20), "u1")} for n in range(1, 6)}
    save_all(tmp_path, states, max_to_keep=1)
    assert take_inventory(str(tmp_path)).total_bytes < 2.3 * (1 << 20)  # the keyframe's and its own


def test_deleting_the_parent_while_its_child_is_being_written(tmp_path):
    chain = excp.Chain(exact=0)
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2, 3, 4):
            manager.save(step, args=excp.Save(STATES[step], chain))
            if step > 1:
                manager.delete(step - 1)
    assert kinds(tmp_path) == {4: "delta"}
    shutil.copytree(tmp_path / "4", tmp_path / "elsewhere/4")
    shutil.rmtree(tmp_path / "4")
    assert assert_all_restore(tmp_path / "elsewhere") == [4]


def test_the_seed_is_not_used_again_once_every_step_is_deleted(tmp_path):
    chain = excp.Chain(initial=INITIAL, exact=0)
    save_all(tmp_path, steps(1), chain)
    shutil.rmtree(tmp_path / "1")
    save_all(tmp_path, steps(9), chain)
    assert kinds(tmp_path) == {9: "key"}


@pytest.mark.usefixtures("no_links")
def test_without_links_or_the_policy_every_step_is_a_keyframe(tmp_path, caplog):
    chain = excp.Chain(exact=0)
    excp.KeepAncestors(chain)  # made, but never given to the manager
    save_all(tmp_path, steps(1, 2, 3), chain, max_to_keep=2)
    assert kinds(tmp_path) == {2: "key", 3: "key"}
    assert caplog.text.count("no hard links") == 1
    assert "KeepAncestors" in manifest_of(tmp_path, 3).note


@pytest.mark.usefixtures("no_links")
@pytest.mark.parametrize(
    ("policy", "survivors"),
    [
        (LatestN(1), [11, 12, 13, 14]),
        (BestN(get_metric_fn=lambda metrics: metrics["score"], n=1), [1, 2, 3]),
        (None, list(STATES)),
    ],
    ids=["latest", "best", "all"],
)
def test_without_links_the_policy_keeps_ancestors(tmp_path, policy, survivors):
    chain = excp.Chain(keyframe_every=5, exact=0)
    options = ocp.CheckpointManagerOptions(
        preservation_policy=excp.KeepAncestors(chain, policy), best_fn=dict.popitem
    )
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step, state in STATES.items():
            manager.save(step, args=excp.Save(state, chain), metrics={"score": -abs(step - 3)})
    assert assert_all_restore(tmp_path) == survivors
    assert kinds(tmp_path)[survivors[-1]] == "delta"


def test_saving_again_after_a_rollback(tmp_path):
    chain, other = excp.Chain(exact=0), history(4, seed=1)
    save_all(tmp_path, steps(1, 2, 3, 4), chain)
    abandoned = restore(tmp_path, 4)
    ocp.CheckpointManager(tmp_path).delete(3)  # step 4 of the old history is left behind
    save_all(tmp_path, {3: other[3]}, chain)
    assert weight_error(restore(tmp_path, 3), other[3]) < 1  # against the other history's step 2
    assert_same_bits(restore(tmp_path, 4), abandoned)


@pytest.mark.usefixtures("no_links")
def test_two_histories_are_never_mixed(tmp_path):
    chain = excp.Chain(exact=0)
    save_all(tmp_path, steps(1, 2, 3), chain, preservation_policy=excp.KeepAncestors(chain))
    shutil.rmtree(tmp_path / "2")
    save_all(tmp_path, {2: history(2, seed=1)[2]}, chain)
    with pytest.raises(
        excp.CheckpointError, match=r"2/default/manifest is not the checkpoint.* restores is 2"
    ):
        restore(tmp_path, 3)


@pytest.mark.parametrize("failing_file", ["weights.0", "manifest"])
def test_a_failed_save_is_logged_at_once_and_poisons_nothing(tmp_path, monkeypatch, caplog, failing_file):
    def write(address, content, real=storage.write):
        if "/3.orbax" in address and address.endswith(failing_file):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(address, content)

    monkeypatch.setattr(storage, "write", write)
    chain, manager = excp.Chain(exact=0), ocp.CheckpointManager(tmp_path / "failing")
    for step in (1, 2, 3):
        manager.save(step, args=excp.Save(STATES[step], chain))
    with pytest.raises(OSError, match="No space"):
        manager.wait_until_finished()
    assert any("Saving step 3 failed" in message and "No space" in message for message in caplog.messages)
    manager.save(4, args=excp.Save(STATES[4], chain))
    manager.close()
    save_all(tmp_path / "sound", steps(1, 2, 4))
    assert_same_bits(restore(tmp_path / "failing", 4), restore(tmp_path / "sound", 4))


@pytest.mark.parametrize("restarted", [True, False])
def test_a_damaged_parent_is_not_built_upon(tmp_path, caplog, restarted):
    chain = excp.Chain(exact=0)
    save_all(tmp_path, steps(1, 2), chain)
    flip_byte(tmp_path / "1/default/weights.0", None if restarted else -1)
    save_all(tmp_path, steps(3), excp.Chain(exact=0) if restarted else chain)
    assert manifest_of(tmp_path, 3).kind == "key"
    assert "the parent is unusable" in caplog.text
    assert weight_error(restore(tmp_path, 3), STATES[3]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "zip"}, "Unknown codec 'zip'"),
        ({"bits": 0}, "bits must be from"),
        ({"bits": "2"}, "bits must be from"),
        ({"codec": "paper", "bits": 2}, "takes neither bits nor"),
        ({"probe": 0.5}, "must be a function"),
        ({"probe": lambda state: state, "initial": INITIAL}, "must return one number"),
        ({"max_loss_rise": 0.01}, "needs a probe"),
        ({"max_loss_rise": 1, "probe": len}, "must be a share"),
        ({"max_divergence": 0.01}, "needs a probe"),
        ({"max_divergence": 0, "probe": len}, "must be above 0"),
        ({"max_divergence": 0.01, "probe": len, "initial": INITIAL}, "each token's loss"),
        ({"keyframe_every": 0}, "keyframe_every must be"),
        ({"initial": STATES[1]}, "must hold an excp.Normal"),
        ({"initial": INITIAL["params"]}, "names no weight of the state"),
        ({"initial": INITIAL, "base": "x"}, "one root"),
    ],
    ids=range(15),
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(excp.CheckpointError, match=message):
        save_all(tmp_path, steps(1), excp.Chain(**options))


def test_any_folder_name_can_stand_in_a_note(tmp_path):
    directory = tmp_path / "a\u3000b\nc"
    save_all(directory, steps(1))
    (directory / "1/default/weights.0").unlink()
    save_all(directory, steps(2), max_to_keep=1)
    assert str(directory) in manifest_of(directory, 2).note
    assert assert_all_restore(directory) == [2]
