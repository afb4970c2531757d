"""What a run's history promises across launches, copies and other programs."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.helpers import ROOT, assert_same_bits, events, fingerprint, flip_byte, values
from tests.train.small_runs import fit, fit_in, saved, tokens, unbroken  # noqa: F401
from yalm_jax import excp
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.history import History
from yalm_jax.model.specs import named_specs
from yalm_jax.run.model_source import ModelSource

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("small_runs")


@pytest.fixture
def run(unbroken, tmp_path):
    """A copy of a finished run, with the steps 10, 20 and 24*."""
    return shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)


def test_a_milestone_outlives_the_launch_that_pinned_it_and_goes_with_its_step(
    fit, yalm, tmp_path_factory, tmp_path
):
    keeping = "checkpoint={every: 4, keep_last: 1}"
    fit(keeping, "stop_at=4")
    fit(keeping, "stop_at=9", "checkpoint.exact_every=4")
    fit(keeping, "stop_at=20")
    assert saved(tmp_path) == "4* 8* 16* 20*"

    # Here nothing but the steps themselves says which are pinned.
    yalm("ckpt", "copy", tmp_path / "checkpoints", copy := tmp_path_factory.mktemp("copy"))
    for step in (4, 16):
        shutil.rmtree(copy / f"{step}/exact")
    assert "Dropped steps: 16." in yalm("ckpt", "thin", copy, "--keep-last=1").out
    assert "Dropped steps: 4, 8." in yalm("ckpt", "thin", copy, "--keep-last=1", "--drop-exact").out


def test_a_milestone_is_resumed_exactly_even_by_a_launch_that_asks_for_the_chain(fit, yalm, tmp_path):
    fit("checkpoint.exact=0", "stop_at=1")
    fit("stop_at=10")
    fit("checkpoint.exact=0", "checkpoint.exact_every=10", "stop_at=12")
    yalm("rollback", tmp_path, "--to=10")
    fit("checkpoint.exact=0")
    assert (events(tmp_path, "resume")[-1]["kind"], saved(tmp_path)) == ("exact", "1 10* 20 24")


def test_a_history_knows_whether_it_still_has_the_runs_first_step(run, yalm):
    history = History(f"{run}/checkpoints")
    assert history.has_first_step()
    yalm("ckpt", "thin", run, "--keep-last=2")
    assert not history.has_first_step()


def test_the_frozen_marks_still_hold(yalm, tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/frozen/marks_v1.zip", tmp_path)
    assert History(str(tmp_path)).has_first_step()
    assert "Dropped steps: 1." in yalm("ckpt", "thin", tmp_path, "--keep-last=1").out
    assert not History(str(tmp_path)).has_first_step()
    assert restore_item(f"{tmp_path}/2/default")["step"] == 2


def test_a_stock_manager_restores_the_exact_state_of_a_step_with_either_or_both_copies(run, caplog):
    exact, link = (restore_item(f"{run}/checkpoints/24/{item}") for item in ("exact", "default"))
    older = restore_item(f"{run}/checkpoints/10/default")

    def restore(step, **options):
        return ocp.CheckpointManager(run / "checkpoints").restore(step, **options)

    assert_same_bits(restore(24, args=excp.Restore()), exact)
    (run / "checkpoints/24/default").rename(run / "link")  # as a SIGTERM or the clock leaves a step
    manager = ocp.CheckpointManager(run / "checkpoints")
    assert_same_bits(manager.restore(manager.latest_step(), args=excp.Restore(exact)), exact)
    assert_same_bits(manager.restore(10, args=excp.Restore()), older)
    assert_same_bits(restore(None), exact)
    assert_same_bits(restore(24, args=excp.Restore(weights_only=True)), {"params": exact["params"]})
    assert_same_bits(restore(24, args=ocp.args.Composite(exact=excp.Restore()))["exact"], exact)

    flip_byte(run / "checkpoints/24/exact/state.0")
    with pytest.raises(excp.CheckpointError, match=r"24/exact/state\.0 fails its checksum"):
        restore(24, args=excp.Restore())
    (run / "link").rename(run / "checkpoints/24/default")
    assert_same_bits(restore(24, args=excp.Restore()), link)
    assert "state.0 fails its checksum. So the step is read from its lossy copy" in caplog.text


@pytest.mark.parametrize("name", ["run_v1", "clock_step_v1"])
def test_a_stock_manager_restores_the_exact_state_that_a_release_saved(tmp_path, name):
    shutil.unpack_archive(ROOT / f"tests/data/frozen/{name}.zip", tmp_path)
    exact = max(tmp_path.rglob("exact"), key=lambda item: int(item.parent.name))
    restored = ocp.CheckpointManager(exact.parent.parent).restore(int(exact.parent.name), args=excp.Restore())
    assert_same_bits(restored, restore_item(str(exact)))


def test_a_users_item_named_exact_is_no_copy_of_another(tmp_path, yalm):
    one, other = {"a": np.ones(3)}, {"a": np.zeros(3)}
    with ocp.CheckpointManager(source := tmp_path / "source") as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.Composite(default=excp.Save(one), exact=excp.Save(other)))
        manager.save(3, args=ocp.args.Composite(exact=excp.Save(other)))
    yalm("ckpt", "copy", source, tmp_path / "copy")
    for folder in (source, tmp_path / "copy"):
        assert_same_bits(ocp.CheckpointManager(folder).restore(2, args=excp.Restore()), one)
        assert_same_bits(excp.Handler().restore(folder / "2/exact"), other)
        assert list(ocp.CheckpointManager(folder).restore(3)) == ["exact"]
    assert "--item" in yalm("ckpt", "export", source, "--steps=2", "--out", tmp_path / "out", code=1).err
    assert "Dropped steps: 1." in yalm("ckpt", "thin", source, "--keep-last=1").out


def test_a_copy_takes_a_users_json_item_named_exact(tmp_path, yalm):
    items = ocp.args.Composite(default=excp.Save({"a": np.ones(3)}), exact=ocp.args.JsonSave({"match": 0.5}))
    with ocp.CheckpointManager(tmp_path / "source") as manager:
        manager.save(1, args=items)
    yalm("ckpt", "copy", tmp_path / "source", tmp_path / "copy")
    assert json.loads((tmp_path / "copy/1/exact/metadata").read_text()) == {"match": 0.5}


def test_a_step_that_a_release_left_uncompressed_is_compressed(yalm, tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/data/frozen/run_v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("run/checkpoints/6/default")  # as a SIGTERM leaves a step
    exact = restore_item(f"{tmp_path}/run/checkpoints/6/exact")
    yalm("train", "run/config.yaml", "stop_at=7", "data.path=tokens")
    assert not events(tmp_path / "run", "save_failed")
    link = restore_item(f"{tmp_path}/run/checkpoints/6/default")
    assert_same_bits([link["progress"], link["guard"]], [exact["progress"], exact["guard"]])


def test_readers_take_the_compressed_copy_of_a_step_whose_exact_one_is_damaged(run, yalm, tmp_path_factory):
    link, out = restore_item(f"{run}/checkpoints/24/default"), tmp_path_factory.mktemp("out")
    flip_byte(run / "checkpoints/24/exact/weights.0")
    exported = yalm("ckpt", "export", run, "--out", out / "state")
    assert "Step 24 (delta)" in exported.out
    assert "weights.0 fails its checksum. So the step is read from its lossy copy." in exported.err
    assert_same_bits(ocp.CheckpointManager(out / "state").restore(24)["params"], link["params"])

    weights, sharding = ModelSource(run).weights(24), jax.tree.leaves(link["params"])[0].sharding
    target = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), link["params"]
    )
    assert weights.kind == "exact"  # the damage is in a late tensor
    assert_same_bits(weights.restore(target), link["params"])
    assert weights.kind == "delta"
    in_parts, (name, spec) = (
        ModelSource(run).weights(24),
        next(iter(named_specs(ModelSource(run).config).items())),
    )
    next(in_parts.parts(name, spec))
    assert in_parts.kind == "delta"  # from its first tensor on


def test_copying_takes_the_only_item_that_restores_and_trains_on_from_it(
    fit, yalm, tokens, unbroken, tmp_path, tmp_path_factory
):
    fit("stop_at=21")
    shutil.rmtree(tmp_path / "checkpoints/10/exact")
    flip_byte(tmp_path / "checkpoints/10/default/weights.0")
    flip_byte(tmp_path / "checkpoints/20/exact/state.0")
    copy = tmp_path_factory.mktemp("copy")
    outcome = yalm("ckpt", "copy", tmp_path, copy, code=1)
    assert "checkpoints/21: copied without its damaged item." in outcome.out
    assert saved(copy) == "21!"

    # Another try, after more damage, takes nothing from the copy.
    before = fingerprint(copy / "checkpoints")
    flip_byte(tmp_path / "checkpoints/21/exact/state.0")
    yalm("ckpt", "copy", tmp_path, copy, code=1)
    assert fingerprint(copy / "checkpoints") == before

    fit_in(tokens, copy)
    assert [(event["step"], event["kind"]) for event in events(copy, "resume")] == [(21, "exact")]
    assert values(copy) == values(unbroken)

    refused = yalm("ckpt", "copy", tmp_path, empty := tmp_path_factory.mktemp("empty"), code=1)
    assert "would begin again from step 0" in refused.err
    assert not list(empty.glob("*.yaml"))
