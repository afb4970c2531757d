"""`yalm ckpt copy`."""

import contextlib
import itertools
import shutil
from unittest import mock

import pytest

from tests.excp.helpers import commit_all, history, restore, save_all
from tests.helpers import ROOT, assert_same_bits, fingerprint, flip_byte
from yalm_jax import excp, storage
from yalm_jax.errors import StorageError
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.format.steps import list_steps
from yalm_jax.excp.tools.copy import copy_folder
from yalm_jax.excp.tools.inventory import take_inventory

STATES = history(10, shapes={"w": (128, 128)})


@pytest.fixture
def source(tmp_path):
    commit_all(tmp_path / "source", STATES, excp.Chain())
    return tmp_path / "source"


def assert_restores_alike(copy, source):
    assert list(list_steps(str(copy))) == list(list_steps(str(source)))
    for number in list_steps(str(source)):
        assert_same_bits(*(restore_item(f"{folder}/{number}/default") for folder in (copy, source)))


def size(folder):
    return take_inventory(str(folder)).total_bytes


@pytest.mark.quick
def test_a_copy_that_lost_its_links_shrinks_again(yalm, source, tmp_path):
    shutil.copytree(source, tmp_path / "inflated")
    assert "`yalm ckpt copy`" in yalm("ckpt", "ls", source).out
    yalm("ckpt", "copy", tmp_path / "inflated", tmp_path / "copy")
    assert size(tmp_path / "copy") == size(source) < size(tmp_path / "inflated") / 5
    assert_restores_alike(tmp_path / "copy", source)


@pytest.mark.xdist_group("s3")
def test_a_thinned_history_goes_to_a_bucket_and_back_and_on(yalm, source, bucket, tmp_path):
    for step in (1, 2, 5):
        shutil.rmtree(source / str(step))
    before = fingerprint(source)
    yalm("ckpt", "copy", source, copy := f"{bucket}/copied")
    yalm("ckpt", "copy", copy, tmp_path / "back")
    assert fingerprint(source) == before
    for folder in (copy, tmp_path / "back"):
        assert size(folder) == pytest.approx(size(source), rel=0.005)
        assert_restores_alike(folder, source)

    commit_all(copy, {11: STATES[10]}, excp.Chain())
    assert "decoded from them: 3, 9, 10" in yalm("ckpt", "thin", copy, "--keep-last=1").out
    yalm("ckpt", "verify", copy)


@pytest.mark.parametrize("name", ["tiled_v1", "chain_v2"])
def test_each_version_is_copied_to_storage_without_links(yalm, tmp_path, monkeypatch, name):
    monkeypatch.setattr(storage, "_if_supported", lambda *_: False)
    yalm("ckpt", "copy", ROOT / "tests/data/frozen" / name, tmp_path)
    assert not list(tmp_path.rglob("ancestors"))
    assert_restores_alike(tmp_path, ROOT / "tests/data/frozen" / name)


def test_a_run_is_copied_whole(yalm, source, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(source / "3", run / "abandoned/1/checkpoints/3")
    source.rename(run / "checkpoints")
    for name in (
        "config.yaml",
        "abandoned/1/metrics.jsonl",
        "checkpoints/.lock",
        "checkpoints/11.orbax-checkpoint-tmp/x",
    ):
        storage.write(f"{run}/{name}", name.encode())
    yalm("ckpt", "copy", run, tmp_path / "copy")
    left_out = set(storage.files(str(run))) ^ set(storage.files(f"{tmp_path}/copy"))
    assert left_out == {"checkpoints/.lock", "checkpoints/11.orbax-checkpoint-tmp/x"}
    yalm("ckpt", "verify", tmp_path / "copy/abandoned/1")


def test_damage_is_reported_and_the_sound_steps_are_copied(yalm, source, tmp_path):
    content = (file := source / "7/default/weights.0").read_bytes()
    flip_byte(file)
    outcome = yalm("ckpt", "copy", source, tmp_path / "copy", code=1)
    assert f"7: not copied. {file} fails its checksum" in outcome.out
    assert "2 step(s) are not in the copy" in outcome.err
    assert list(list_steps(f"{tmp_path}/copy")) == [1, 2, 3, 4, 5, 6, 9, 10]
    file.write_bytes(content)
    expected = restore_item(f"{source}/10/default")
    (source / "9/commit_success.txt").unlink()  # the disk goes on failing, in steps that are safe by now
    flip_byte(source / "10/default/manifest")
    yalm("ckpt", "copy", source, tmp_path / "copy")
    assert yalm("ckpt", "verify", tmp_path / "copy").out.count("ok") == 10
    assert_same_bits(restore_item(f"{tmp_path}/copy/10/default"), expected)


def interrupted_copy(source, target, histories):
    with contextlib.closing(copy_folder(str(source), str(target), lambda: histories)) as steps:
        list(itertools.islice(steps, 5))


def test_a_copy_that_goes_on_checks_what_is_there_and_passes_over_a_dead_link(yalm, source, tmp_path):
    (source / "debug.log").symlink_to(tmp_path / "gone")
    interrupted_copy(source, tmp_path / "copy", [""])
    flip_byte(tmp_path / "copy/2/default/weights.0")
    yalm("ckpt", "copy", source, tmp_path / "copy")
    assert_restores_alike(tmp_path / "copy", source)


def test_a_copy_does_not_go_on_after_a_rollback(yalm, source, tmp_path):
    (run := tmp_path / "run").mkdir()
    source.rename(run / "checkpoints")
    interrupted_copy(run, tmp_path / "copy", ["checkpoints"])
    shutil.move(run / "checkpoints/5", run / "abandoned/1/checkpoints/5")
    assert "from before a rollback" in yalm("ckpt", "copy", run, tmp_path / "copy", code=1).err


def test_a_rollback_during_a_copy_fails_it(yalm, source, tmp_path, monkeypatch):
    (run := tmp_path / "run").mkdir()
    source.rename(run / "checkpoints")

    def roll_back_after_step_5(line):
        if line.startswith("checkpoints/5:"):
            shutil.move(run / "checkpoints/5", run / "abandoned/1/checkpoints/5")

    monkeypatch.setattr("yalm_jax.cli.ckpt.results.print", roll_back_after_step_5)
    assert "rolled back while it was copied" in yalm("ckpt", "copy", run, tmp_path / "copy", code=1).err
    assert "from before a rollback" in yalm("ckpt", "copy", run, tmp_path / "copy", code=1).err


def test_a_step_that_a_live_run_adds_meanwhile_is_left_out(source, tmp_path):
    for copied in copy_folder(str(source), f"{tmp_path}/copy"):
        if copied.step.number == 10:
            commit_all(source, {11: STATES[1]}, excp.Chain())
    assert not (tmp_path / "copy/11").exists()


@pytest.mark.parametrize("target", ["source", "source/inside", ".", "taken", "taken/file"])
def test_nothing_is_written_over(yalm, source, tmp_path, target):
    storage.write(f"{tmp_path}/taken/file", b"mine")
    before = fingerprint(tmp_path)
    assert "Choose an" in yalm("ckpt", "copy", source, tmp_path / target, code=1).err
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize("has_links", [True, False])
def test_a_copy_goes_on_after_the_storage_fails_at_any_change(tmp_path, monkeypatch, has_links):
    commit_all(source := tmp_path / "source", {n: STATES[n] for n in (1, 2)}, excp.Chain())
    if not has_links:
        monkeypatch.setattr(storage, "_if_supported", lambda *_: False)
    for k in itertools.count():
        target, turns = f"{tmp_path}/{k}", itertools.count()

        def attempt(operation, *arguments, k=k, turns=turns):
            if operation in ("write", "copy", "link", "rename", "remove") and next(turns) >= k:
                raise StorageError("outage")

        with monkeypatch.context() as patch, contextlib.suppress(StorageError):
            patch.setattr(storage, "observers", [attempt])
            list(copy_folder(str(source), target))
            break
        for step in list_steps(target).values():
            assert not step.is_committed() or restore_item(f"{step.directory}/default")["step"] == step.number
        assert not any(copied.problems for copied in copy_folder(str(source), target))
        assert_restores_alike(target, source)
        assert size(target) == pytest.approx(size(source), abs=50)
    assert k > 10


def test_an_exact_copy_takes_the_place_of_the_damaged_item_that_holds_it(yalm, tmp_path):
    save_all(source := tmp_path / "source", {n: STATES[n] for n in (1, 2)}, excp.Chain())
    content = (file := source / "1/default/weights.0").read_bytes()
    flip_byte(file)
    for _ in range(2):
        assert (
            "2: copied without its damaged item"
            in yalm("ckpt", "copy", source, tmp_path / "copy", code=1).out
        )
        assert_same_bits(restore(tmp_path / "copy", 2, STATES[2]), STATES[2])
    file.write_bytes(content)
    yalm("ckpt", "copy", source, tmp_path / "copy")
    assert_restores_alike(tmp_path / "copy", source)


def test_a_copy_follows_a_run_that_drops_its_only_step(tmp_path):
    commit_all(source := tmp_path / "source", {3: STATES[3]}, excp.Chain("lossless"), "exact")

    def replace_the_step(operation, address):
        if operation == "files" and address == f"{source}/3" and not (source / "6").exists():
            commit_all(source, {6: STATES[6]}, excp.Chain("lossless"), "exact")
            shutil.rmtree(source / "3")

    with mock.patch.object(storage, "observers", [replace_the_step]):
        outcomes = list(copy_folder(str(source), f"{tmp_path}/copy"))
    assert [(one.step.number, one.is_there, one.problems) for one in outcomes] == [
        (3, False, []),
        (6, True, []),
    ]
    assert_same_bits(restore_item(f"{tmp_path}/copy/6/exact", STATES[6]), STATES[6])
