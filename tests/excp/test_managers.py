"""What keeps a stock manager from overwriting another job's steps, and from breaking those that it keeps."""

import gc
import itertools
import os
import shutil
import subprocess
import sys
import threading

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1

from tests.excp.helpers import commit_all, history, kinds, restore, save_all
from tests.helpers import ROOT, assert_same_bits, fingerprint
from yalm_jax import excp, storage
from yalm_jax.errors import StorageError, TakenError
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.storage import file_lock

pytestmark = pytest.mark.quick

STATES = history(7, shapes={"w": (64, 64)})


def steps(*numbers):
    return {number: STATES[number] for number in numbers}


def is_held(folder):
    try:
        file_lock.take(str(folder)).release()
    except TakenError:
        return True
    return False


def manager_of(folder, **options):
    return ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options))


@pytest.fixture
def deltas(tmp_path, no_links):
    """What five steps restore to, each of which is decoded from the directories of those before it."""
    commit_all(tmp_path, steps(1, 2, 3, 4, 5), excp.Chain())
    assert list(kinds(tmp_path).values()) == ["key"] + ["delta"] * 4
    return {number: restore_item(f"{tmp_path}/{number}/default") for number in range(1, 6)}


def assert_unchanged(folder, before, numbers):
    assert list(kinds(folder)) == numbers
    for number in before.keys() & numbers:
        assert_same_bits(restore_item(f"{folder}/{number}/default"), before[number])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"max_to_keep": 4}, [3, 4, 5, 6]),
        ({"max_to_keep": 2, "keep_period": 3, "enable_async_checkpointing": False}, [3, 5, 6]),
        ({"max_to_keep": 3, "enable_background_delete": True}, [4, 5, 6]),
    ],
)
def test_plain_retention_over_deltas_without_links(tmp_path, deltas, options, kept):
    save_all(tmp_path, steps(6), **options)
    assert_unchanged(tmp_path, deltas, kept)


def test_delete_breaks_neither_later_steps_nor_the_one_being_saved(tmp_path, deltas):
    ocp.CheckpointManager(tmp_path).delete(2)
    chain = excp.Chain()
    with manager_of(tmp_path, preservation_policy=excp.KeepAncestors(chain)) as manager:
        for step in (6, 7):
            manager.save(step, args=excp.Save(STATES[step], chain))
        manager.delete(6)
    assert_unchanged(tmp_path, deltas, [1, 3, 4, 5, 7])
    assert kinds(tmp_path)[7] == "delta"
    Verifier().check(f"{tmp_path}/7/default")


def test_the_v1_api_is_kept_in_check_too(tmp_path, deltas):
    policy = v1.training.preservation_policies.LatestN(3)
    with v1.training.Checkpointer(tmp_path, preservation_policy=policy) as checkpointer:
        checkpointer.save_checkpointables(6, {"default": excp.Save(STATES[6])})
        assert is_held(tmp_path)
    assert not is_held(tmp_path)
    assert_unchanged(tmp_path, deltas, [4, 5, 6])


def test_a_deletion_harms_nothing_whichever_call_before_it_fails(tmp_path, no_links, monkeypatch):
    commit_all(tmp_path / "whole", steps(1, 2, 3), excp.Chain())
    folder = tmp_path / "struck"
    for k in itertools.count():
        shutil.copytree(tmp_path / "whole", folder)

        def attempt(*arguments, k=k, turns=itertools.count()):  # noqa: B008
            if next(turns) == k:
                raise StorageError("an outage")

        with monkeypatch.context() as patch:
            patch.setattr(storage, "observers", [attempt])
            try:
                ocp.CheckpointManager(folder).delete(1)
                break
            except StorageError:
                pass
        for number in (1, 2, 3):
            Verifier().check(f"{folder}/{number}/default")
        shutil.rmtree(folder)
    assert k > 15
    assert list(kinds(folder)) == [2, 3]
    assert [Verifier().problem(f"{folder}/{number}/default") for number in (2, 3)] == [None, None]


def test_retention_that_fails_loses_no_save_and_is_made_up_for(tmp_path, deltas, monkeypatch, caplog):
    def copy(*_):
        raise StorageError("an outage")

    with manager_of(tmp_path, max_to_keep=4) as manager:
        with monkeypatch.context() as patch:
            patch.setattr(storage, "copy", copy)
            manager.save(6, args=excp.Save(STATES[6]))
            manager.wait_until_finished()
        assert "Old steps stay until the next save: an outage" in caplog.text
        assert_unchanged(tmp_path, deltas, [1, 2, 3, 4, 5, 6])
        manager.save(7, args=excp.Save(STATES[7]))
    assert_unchanged(tmp_path, deltas, [4, 5, 6, 7])


@pytest.mark.parametrize("is_async", [True, False])
def test_a_second_job_is_refused_before_it_overwrites_or_deletes(tmp_path, is_async):
    save_all(tmp_path, steps(1))
    second = manager_of(tmp_path, enable_async_checkpointing=is_async)
    save_all(tmp_path, steps(3))
    first = file_lock.take(str(tmp_path))
    before = fingerprint(tmp_path)
    with pytest.raises(excp.CheckpointError, match="already using"):
        second.save(3, args=excp.Save(STATES[4]))
    with pytest.raises(excp.CheckpointError, match="already using"):
        second.delete(1)
    assert restore(tmp_path, 3)["step"] == 3  # a reader needs no lock
    assert fingerprint(tmp_path) == before

    first.release()
    for step in (2, 3):
        with pytest.raises(excp.CheckpointError, match=r"has saved \S+/3 since this manager was opened"):
            second.save(step, args=excp.Save(STATES[4]))
    second.close()
    assert list(kinds(tmp_path)) == [1, 3]
    assert restore(tmp_path, 3)["step"] == 3


def test_temporary_directories_are_cleared_only_once_their_job_has_gone(tmp_path):
    (saving := tmp_path / "1.orbax-checkpoint-tmp").mkdir()
    first = file_lock.take(str(tmp_path))
    with pytest.raises(excp.CheckpointError, match="already using"):
        save_all(tmp_path, steps(1), cleanup_tmp_directories=True)
    assert saving.exists()
    first.release()
    (tmp_path / file_lock.LOCK_FILE).touch()  # as a killed job leaves it
    save_all(tmp_path, steps(2), cleanup_tmp_directories=True)
    assert not saving.exists()


def test_the_managers_of_a_process_share_a_folder_until_the_last_is_closed_or_gone(tmp_path):
    first = manager_of(tmp_path, enable_async_checkpointing=False)
    assert not is_held(tmp_path)
    first.save(1, args=excp.Save(STATES[1]))
    with excp.lock(tmp_path):
        save_all(tmp_path, steps(2))
        with pytest.raises(excp.CheckpointError, match="already using"), excp.lock(tmp_path):
            pass
    first.save(3, args=excp.Save(STATES[3]))
    assert is_held(tmp_path)
    threads = set(threading.enumerate())
    del first
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert storage.children(str(tmp_path)) == ["1", "2", "3"]


def test_a_manager_of_other_checkpoints_is_left_alone(tmp_path):
    held = file_lock.take(str(tmp_path))
    with manager_of(tmp_path, max_to_keep=1) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.JsonSave({"step": step}))
    held.release()
    assert storage.children(str(tmp_path)) == ["2"]


def test_a_manager_of_other_checkpoints_needs_no_client_of_ours(tmp_path, monkeypatch):
    def attempt(*_):
        raise StorageError("no credentials")

    monkeypatch.setattr(storage, "observers", [attempt])
    (tmp_path / "9.orbax-checkpoint-tmp").mkdir()
    with manager_of(tmp_path, max_to_keep=2, cleanup_tmp_directories=True) as manager:
        for step in (1, 2, 3):
            manager.save(step, args=ocp.args.JsonSave({"step": step}))
        manager.wait_until_finished()
        manager.delete(2)
    assert os.listdir(tmp_path) == ["3"]


def test_a_folder_that_is_made_anew_is_locked_anew(tmp_path):
    old = manager_of(tmp_path, enable_async_checkpointing=False)
    old.save(1, args=excp.Save(STATES[1]))
    shutil.rmtree(tmp_path)
    with manager_of(tmp_path) as new:
        new.save(1, args=excp.Save(STATES[1]))
        assert is_held(tmp_path)
        old.close()
        assert is_held(tmp_path)
    assert not is_held(tmp_path)


FORKING_JOB = """
import os, sys
from yalm_jax.excp.format import locking
claim = locking.Claim(sys.argv[1])
locking._changing.acquire()  # as another thread may have
if os.fork():
    os._exit(0)
locking.Claim(sys.argv[1] + "/own")
claim.release()
print("forked", flush=True)
sys.stdin.read()
"""


def test_a_forked_child_does_not_keep_the_lock_of_a_killed_job(tmp_path):
    command, pipe = [sys.executable, "-c", FORKING_JOB, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT) as job:
        assert job.stdout.readline() == b"forked\n"
        job.wait()
        assert (tmp_path / file_lock.LOCK_FILE).exists()
        assert not is_held(tmp_path)
        assert is_held(tmp_path / "own")


def test_commands_that_write_are_refused_beside_a_writer(yalm, tmp_path):
    with ocp.CheckpointManager(tmp_path / "stock") as manager:
        manager.save(1, args=ocp.args.StandardSave(STATES[1]))
    commit_all(tmp_path / "live", steps(1, 2), excp.Chain())
    held = file_lock.take(f"{tmp_path}/live")
    for command in (["compress", tmp_path / "stock", "--out"], ["thin", "--keep-last=1"]):
        assert "already using" in yalm("ckpt", *command, tmp_path / "live", code=1).err
    assert "Would drop steps: 1." in yalm("ckpt", "thin", tmp_path / "live", "--keep-last=1", "--dry-run").out
    held.release()
