"""`Chain(exact=...)`, and a manager that has saved stock checkpoints before."""

import json
import shutil
import threading
from operator import itemgetter
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.excp.helpers import NEAR, history, kinds, restore, save_all, sharded, weight_error
from tests.helpers import assert_same_bits, flip_byte
from yalm_jax import excp, storage
from yalm_jax.errors import StorageError
from yalm_jax.excp.codecs.tiled import low_rank
from yalm_jax.excp.tools.export import replay

STATES = history(5)


def copies(folder):
    return sorted(int(path.parts[-3]) for path in folder.glob("*[0-9]/default/exact"))


def first(count):
    return dict(list(STATES.items())[:count])


@pytest.mark.parametrize(("options", "exact"), [({}, 1), ({"exact": 2}, 2)])
def test_the_newest_steps_restore_bit_for_bit_and_the_others_from_the_chain(yalm, tmp_path, options, exact):
    save_all(tmp_path / "a", STATES, excp.Chain(**options))
    assert copies(tmp_path / "a") == [4, 5][-exact:]
    assert_same_bits(restore(tmp_path / "a", 5, STATES[5]), STATES[5])
    assert_same_bits(restore(tmp_path / "a", 5, weights_only=True), {"params": STATES[5]["params"]})
    assert 0.05 < weight_error(restore(tmp_path / "a", 3), STATES[3]) < NEAR

    listed = json.loads(yalm("ckpt", "ls", tmp_path / "a", "--json").out)["checkpoints"]
    assert [entry["step"] for entry in listed if entry["kind"] == "exact"] == [4, 5][-exact:]
    yalm("ckpt", "copy", tmp_path / "a", tmp_path / "b")
    yalm("ckpt", "export", tmp_path / "b", "--out", tmp_path / "c", "--format=original")
    exported = ocp.CheckpointManager(tmp_path / "c").restore(5, args=ocp.args.StandardRestore(STATES[5]))
    assert_same_bits(exported, STATES[5])


@pytest.mark.parametrize(
    "failing", ["exact/state.0", "exact/manifest", "tmp/weights.0", "tmp/manifest", "commit"]
)
def test_an_exact_copy_goes_only_once_a_later_one_has_committed(tmp_path, monkeypatch, failing):
    save_all(tmp_path, first(2), chain := excp.Chain(exact=1))

    def write(address, content, real=storage.write):
        if address.endswith(failing):
            raise StorageError("the disk is full")
        real(address, content)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write", write)
        if failing == "commit":
            patch.setattr(excp.Handler, "finalize", mock.Mock(side_effect=OSError("the disk is full")))
        manager = ocp.CheckpointManager(tmp_path)
        manager.save(3, args=excp.Save(STATES[3], chain))
        with pytest.raises(OSError, match="disk is full"):
            manager.wait_until_finished()
        manager.close()
    assert_same_bits(restore(tmp_path, 2, STATES[2]), STATES[2])
    save_all(tmp_path, {4: STATES[4]}, excp.Chain(exact=1))
    assert copies(tmp_path) == [4]


@pytest.mark.parametrize(
    ("options", "newest"),
    [
        ({"max_to_keep": 1, "enable_async_checkpointing": False}, 4),
        ({"max_to_keep": 1, "best_fn": itemgetter("score")}, 2),
        ({"max_to_keep": 1, "best_fn": itemgetter("score"), "enable_background_delete": True}, 2),
    ],
)
def test_the_newest_step_that_a_manager_keeps_is_exact(tmp_path, monkeypatch, options, newest):
    deleter, is_closing = ocp.path.deleter.StandardCheckpointDeleter, threading.Event()
    if "enable_background_delete" in options:  # it lags until the handler has closed
        monkeypatch.setattr(
            deleter, "delete", lambda *a, real=deleter.delete: is_closing.wait(60) and real(*a)
        )
        monkeypatch.setattr(
            excp.Handler, "close", lambda h, real=excp.Handler.close: (real(h), is_closing.set())
        )
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step, state in first(4).items():
            manager.save(step, args=excp.Save(state), metrics={"score": -abs(step - 2)})
    assert copies(tmp_path) == [newest]
    assert_same_bits(restore(tmp_path, newest, STATES[newest]), STATES[newest])


def test_a_lossy_restore_of_a_whole_state_says_what_is_lost(yalm, tmp_path, caplog):
    save_all(tmp_path, first(3), excp.Chain("archive"))

    def said(*arguments, **options):
        caplog.clear()
        restore(tmp_path, *arguments, **options)
        return "".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")

    zeros = "the first moments (the momentum, and any accumulated gradients) are zeros"
    assert f"1/default is restored lossily: {zeros}, and the second moments are approximate." in said(1)
    assert f"{zeros}, and the weights and second moments are approximate." in said(2, STATES[2])
    assert "too noisy to train on" in said(2)
    assert said(3) == said(2, weights_only=True) == said(2, {"params": STATES[2]["params"]}) == ""
    for layout in ("safetensors", "original"):
        done = yalm("ckpt", "export", tmp_path, "--steps=2:", "--format", layout, "--out", tmp_path / layout)
        assert f"The export of step 2 is lossy: {zeros}" in " ".join(done.err.split())


def test_a_later_delta_is_not_decoded_from_its_parents_copy(tmp_path):
    save_all(tmp_path, first(2), excp.Chain(exact=1))
    save_all(tmp_path, {3: STATES[3]})
    *_, (state, _) = replay([f"{tmp_path}/2/default/exact", f"{tmp_path}/3/default"])
    assert_same_bits(state["params"], restore(tmp_path, 3)["params"])


def test_a_removal_that_fails_is_made_up_for(tmp_path, monkeypatch):
    def remove_tree(address, real=storage.remove_tree):
        if address.endswith("/exact"):
            raise StorageError("an outage")
        real(address)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "remove_tree", remove_tree)
        save_all(tmp_path, first(4), excp.Chain(exact=1))
    assert weight_error(restore(tmp_path, 1), STATES[1]) == 0
    save_all(tmp_path, {5: STATES[5]}, excp.Chain(exact=1))
    assert copies(tmp_path) == [5]


def test_the_exact_state_is_not_lost_with_the_codec(tmp_path, monkeypatch, caplog):
    save_all(tmp_path, first(2), chain := excp.Chain(exact=1))
    with monkeypatch.context() as patch:
        patch.setattr(low_rank, "analyse", mock.Mock(side_effect=MemoryError("no room")))
        save_all(tmp_path, {3: STATES[3]}, chain)
    assert "the codec failed. no room" in caplog.text
    assert_same_bits(restore(tmp_path, 3, STATES[3]), STATES[3])
    save_all(tmp_path, {4: STATES[4]}, chain)
    assert kinds(tmp_path) == {1: "key", 2: "delta", 3: "exact", 4: "delta"}
    assert copies(tmp_path) == [4]


def test_either_copy_survives_damage_to_the_other(yalm, tmp_path, caplog):
    save_all(tmp_path, first(3), excp.Chain(exact=2))
    flip_byte(tmp_path / "2/default/exact/weights.0")
    assert 0.05 < weight_error(restore(tmp_path, 2), STATES[2]) < NEAR
    assert "So the step is read from its lossy copy" in caplog.text
    assert "2/default/exact/weights.0 fails" in yalm("ckpt", "verify", tmp_path, code=1).out
    assert (
        "from its lossy copy" in yalm("ckpt", "export", tmp_path, "--steps=2", "--out", tmp_path / "out").err
    )
    flip_byte(tmp_path / "3/default/manifest")
    assert_same_bits(restore(tmp_path, 3, STATES[3]), STATES[3])

    shutil.rmtree(tmp_path / "2/default/exact")
    shutil.copytree(tmp_path / "3/default/exact", tmp_path / "2/default/exact")
    assert weight_error(restore(tmp_path, 2), STATES[2]) < NEAR  # another step's copy is not taken


def test_a_manager_switches_from_stock_checkpoints(yalm, tmp_path, caplog):
    states = {step: sharded(state, 2, 2) for step, state in first(4).items()}
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(states[step]))
    with ocp.CheckpointManager(tmp_path) as manager:
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, sharded(STATES[2], 4, 1))
        restored, chain = manager.restore(2, args=excp.Restore(target)), excp.Chain()
        assert_same_bits(restored, states[2])
        assert restored["params"]["stack"].sharding == target["params"]["stack"].sharding
        for step in (3, 4):
            manager.save(step, args=excp.Save(states[step], chain))
            manager.wait_until_finished()
    assert not [record for record in caplog.records if record.name.startswith("yalm_jax")]
    assert kinds(tmp_path, [3, 4]) == {3: "key", 4: "delta"}

    assert_same_bits(restore(tmp_path, 1, weights_only=True), {"params": STATES[1]["params"]})
    assert_same_bits(restore(tmp_path, 1, {"params": STATES[1]["params"]}), {"params": STATES[1]["params"]})
    for wrong in ({"matrx": np.zeros((64, 72), "f4")}, {"matrix": np.zeros((64, 8), "f4")}):
        with pytest.raises(excp.CheckpointError, match=r"matrx|shape"):
            restore(tmp_path, 1, {"params": wrong})
    assert "Step 1: a stock Orbax checkpoint" in yalm("ckpt", "verify", tmp_path).out
    assert "2 step(s) from 1 to 2 are stock" in yalm("ckpt", "ls", tmp_path).out
    assert "steps: 3." in yalm("ckpt", "thin", tmp_path, "--keep-last=1").out
