"""Run folders that earlier releases wrote, with how they went on from them."""

import shutil

import jax
import numpy as np
import pytest

import yalm_jax
from tests.helpers import ROOT, assert_same_bits, events, json_lines
from yalm_jax import excp
from yalm_jax.config.parse import load_config
from yalm_jax.errors import UserError
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.launch import open_run
from yalm_jax.train.state import RunState


def test_the_frozen_version_1_run_opens_and_goes_on(yalm, tmp_path, monkeypatch):
    """It stopped at step 6, after a rollback. `expected.jsonl` is how it went on when it was made."""
    shutil.unpack_archive(ROOT / "tests/data/frozen/run_v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert [yalm_jax.load("run", step).kind for step in (2, 6)] == ["delta", "exact"]
    yalm("report", "run")
    yalm("train", "run/config.yaml", "stop_at=null", "data.path=tokens")
    assert events(tmp_path / "run", "resume")[-1]["kind"] == "exact"
    rows, expected = (
        [[row[key] for key in ("step", "position", "lr", "loss")] for row in json_lines(file)]
        for file in ("run/metrics.jsonl", "expected.jsonl")
    )
    np.testing.assert_allclose(rows, expected, rtol=1e-4)


@pytest.fixture
def settled(tmp_path, monkeypatch):
    """It stopped at step 30 of 40, when its guard had learnt the loss's level."""
    shutil.unpack_archive(ROOT / "tests/data/frozen/run_v1_settled.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def by_path(state):
    name = lambda path: jax.tree_util.keystr(path, simple=True, separator="/")  # noqa: E731
    leaves = {name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(state)}
    return without_setting(as_version_1(leaves) if "version" in leaves else leaves)


def as_version_1(leaves):
    """With the loss scale where the earlier releases kept it."""
    limits = np.append(leaves["guard/earlier_limits"], leaves["loss_scale/previous"])
    scale = {
        "guard/loss_scale": leaves["loss_scale/value"],
        "guard/scaled_since": leaves["loss_scale/changed_at"],
    }
    return leaves | scale | {"guard/earlier_limits": limits}


def without_setting(leaves):
    return {path: leaf for path, leaf in leaves.items() if path != "guard/setting"}


def stored(run, step):
    return by_path(excp.Handler().restore(run / f"checkpoints/{step}/exact"))


def test_every_leaf_of_the_state_comes_back_bit_for_bit(settled):
    expected = without_setting(np.load("state_30.npz"))
    with open_run(load_config("run/config.yaml")) as run:
        resumed = by_path(run.state.to_tree())
    assert_same_bits({path: resumed[path] for path in expected}, expected)


@pytest.mark.parametrize("change", [[], ["guard.tries=3"]])
def test_it_goes_on_as_it_did_with_its_guard_undisturbed(yalm, settled, change):
    yalm("train", "run/config.yaml", "stop_at=35", *change)
    yalm("train", "run/config.yaml", "stop_at=null", "guard.lr_factor=0.5")
    rows, expected = json_lines(settled / "metrics.jsonl"), json_lines("expected.jsonl")
    for key in ("step", "tokens", "position", "batch_size", "seq_len", "skipped"):
        assert [row[key] for row in rows] == [row[key] for row in expected]
    # Another CPU or compiler rounds differently.
    for key in ("lr", "loss", "grad_norm"):
        np.testing.assert_allclose([row[key] for row in rows], [row[key] for row in expected], rtol=1e-5)
    final = stored(settled, 40)
    for path, leaf in without_setting(np.load("state_40.npz")).items():
        # That release chose the batch to replay, and the lower limit, by other rules.
        is_comparable = path not in ("guard/sound_position", "guard/earlier_limits")
        if path.startswith(("guard/", "progress/")) and is_comparable:
            np.testing.assert_allclose(final[path], leaf, rtol=1e-3, err_msg=path)


def test_its_batches_are_the_same_before_and_after_it_has_phases(yalm, settled):
    before = [yalm("data", "batch", "run", step).out for step in (3, 31)]
    yalm("train", "run/config.yaml", "stop_at=31")
    assert [yalm("data", "batch", "run", step).out for step in (3, 31)] == before


def test_a_batch_from_before_an_unrecorded_change_of_data_is_refused(yalm, settled):
    with (settled / "events.jsonl").open("a") as file:
        file.write('{"event": "resume", "step": 20, "changed": {"data.path": ["a", "b"]}}\n')
    yalm("rollback", "run", "--fork=fork")
    for run in ("run", "fork"):
        assert "batch of step 20 is unknown" in yalm("data", "batch", run, 20, code=1).err
        yalm("data", "batch", run, 21)


def test_a_change_that_moves_the_loss_makes_the_guard_settle(yalm, settled):
    yalm("train", "run/config.yaml", "stop_at=31", "data.mask_documents=true")
    assert stored(settled, 31)["guard/settling"] > 0


@pytest.mark.parametrize("name", ["run_v2.zip", "run_v3.zip"])
def test_a_run_in_fp16_that_was_rolled_back_by_hand_goes_on_as_it_did(yalm, tmp_path, monkeypatch, name):
    """After step 4 it skipped two batches and halved the rate. It stopped at step 9, which overflowed."""
    shutil.unpack_archive(ROOT / "tests/data/frozen" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    with open_run(load_config("run/config.yaml")) as run:
        resumed = by_path(run.state.to_tree())
    expected = without_setting(np.load("state_9.npz"))
    assert_same_bits({path: resumed[path] for path in expected}, expected)
    assert expected["guard/scaled_since"] > 0

    for step, factor in (4, 1), (8, 0.5):
        yalm("cooldown", "run", f"--step={step}", "--steps=2", f"--out=cool-{step}")
        assert RunFolder(f"cool-{step}").read_rollback_log().lr_factor == factor
    yalm("train", "run/config.yaml", "stop_at=null")
    assert events(tmp_path / "run", "resume")[-1]["changed"] == {"stop_at": [9, None]}
    rows, expected = (
        [[row[key] for key in ("step", "position", "lr", "loss", "loss_scale")] for row in json_lines(file)]
        for file in ("run/metrics.jsonl", "expected.jsonl")
    )
    np.testing.assert_allclose(rows, expected, rtol=1e-3)
    yalm("ckpt", "verify", "run")


def test_a_state_of_a_later_version_asks_for_an_upgrade():
    with pytest.raises(UserError, match=r"version 3\. Upgrade"):
        RunState.template(load_config("tiny", ["model.vocab_size=384"]), {}, {("version",): 3})
