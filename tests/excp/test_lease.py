"""Holding a folder where there are no locks. The other jobs are files, and time is simulated."""

import errno
import fcntl
import os
import subprocess
import sys
from types import SimpleNamespace

import orbax.checkpoint as ocp
import pytest

from tests.excp.helpers import history, kinds, restore
from tests.excp.test_storage import root  # noqa: F401
from tests.helpers import ROOT, fingerprint
from yalm_jax import excp, storage
from yalm_jax.config.parse import load_config
from yalm_jax.errors import StorageError
from yalm_jax.run.folder import RunFolder
from yalm_jax.storage import file_lock, lease
from yalm_jax.train.setup import set_up

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("s3")

STATES = history(3, shapes={"w": (64, 64)})
OTHER = ".lock-1-0123456789ab-4242-89abcdef-"
"""A frozen sample of a lease's name, without the number of its renewal."""


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only in pauses, after each of which `meanwhile` is called. No thread renews a lease."""
    clock = SimpleNamespace(now=0.0, asleep=0.0, meanwhile=lambda: None)

    def sleep(seconds):
        clock.now += seconds
        clock.meanwhile()

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")  # as Lustre answers

    fake = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now + clock.asleep, sleep=sleep)
    monkeypatch.setattr(lease, "time", fake)
    monkeypatch.setattr(lease, "SECONDS", 4000)
    monkeypatch.setattr(fcntl, "flock", refuse)
    return clock


def leases(folder):
    return list(filter(lease.is_lease, storage.children(str(folder))))


def take_over(folder):
    for name in leases(folder):
        storage.remove(f"{folder}/{name}")


def keep_alive(folder, clock):
    def renew():
        take_over(folder)
        storage.write(f"{folder}/{OTHER}{clock.now // (lease.SECONDS / lease.RENEWALS):.0f}", b"")

    clock.meanwhile = renew
    renew()


def test_a_live_lease_refuses_and_a_dead_one_runs_out(root, clock):
    keep_alive(root, clock)
    with pytest.raises(excp.CheckpointError, match="already using"), excp.lock(root):
        pass
    assert clock.now < lease.SECONDS / 4
    (theirs,) = leases(root)

    clock.meanwhile, start = lambda: None, clock.now
    with excp.lock(root):
        assert lease.SECONDS < clock.now - start < 1.1 * lease.SECONDS
        assert len(leases(root)) == 1
        assert theirs not in leases(root)
    assert not leases(root)


@pytest.mark.parametrize("is_dead", [True, False])
def test_a_job_that_died_on_this_machine_is_not_waited_for(tmp_path, clock, is_dead):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    (tmp_path / f".lock-1-{lease._machine()}-{ended.pid if is_dead else os.getppid()}-89abcdef-3").touch()
    with excp.lock(tmp_path):
        assert (clock.now == 0) == is_dead


def test_of_two_that_come_at_once_the_other_may_win(tmp_path, clock, monkeypatch):
    def write(address, content, real=storage.write):
        real(address, content)
        monkeypatch.setattr(storage, "write", real)
        real(f"{tmp_path}/{OTHER}0", b"")

    monkeypatch.setattr(storage, "write", write)
    clock.meanwhile = lambda: (tmp_path / f"{OTHER}{clock.now:.0f}").touch()
    with pytest.raises(excp.CheckpointError, match="already using"), excp.lock(tmp_path):
        pass
    assert all(name.startswith(OTHER) for name in leases(tmp_path))


def test_a_renewal_at_the_last_moment_keeps_the_lease(tmp_path, monkeypatch):
    def remove(address, real=storage.remove):
        (tmp_path / f"{OTHER}1").touch()
        real(address)

    (tmp_path / f"{OTHER}0").touch()
    monkeypatch.setattr(storage, "remove", remove)
    with pytest.raises(excp.CheckpointError, match="already using"), excp.lock(tmp_path):
        pass


def test_a_thread_renews_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWALS", 1e6)
    with excp.lock(tmp_path):
        seen = set()
        while len(seen) < 4:
            seen.update(leases(tmp_path))
    assert not leases(tmp_path)


def test_an_outage_or_a_stall_costs_no_lease_if_no_other_job_came(tmp_path, clock, monkeypatch):
    def children(_):
        raise StorageError("throttled")

    with excp.lock(tmp_path):
        clock.now += 10 * lease.SECONDS
        with monkeypatch.context() as patch:
            patch.setattr(storage, "children", children)
            with pytest.raises(StorageError):
                storage.write(f"{tmp_path}/file", b"unconfirmed")
        assert not (tmp_path / "file").exists()
        storage.write(f"{tmp_path}/file", b"confirmed")
    assert (tmp_path / "file").read_bytes() == b"confirmed"


@pytest.mark.parametrize("passing", ["now", "asleep"])
def test_a_manager_that_was_taken_over_changes_nothing(tmp_path, clock, passing):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, args=excp.Save(STATES[step]))
        manager.wait_until_finished()
        take_over(tmp_path)  # by a job that has ended since
        setattr(clock, passing, 2 * lease.SECONDS)
        before = fingerprint(tmp_path)
        for change in (
            lambda: storage.write(f"{tmp_path}/2/default/manifest", b""),
            lambda: manager.delete(1),
            lambda: manager.save(3, args=excp.Save(STATES[3])),
        ):
            with pytest.raises(excp.CheckpointError, match="took over"):
                change()
    assert fingerprint(tmp_path) == before
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=excp.Save(STATES[3]))
    assert list(kinds(tmp_path)) == [1, 2, 3]
    assert restore(tmp_path, 3)["step"] == 3


def test_a_folder_that_is_made_anew_is_leased_anew(tmp_path, clock):
    old = ocp.CheckpointManager(tmp_path)
    old.save(1, args=excp.Save(STATES[1]))
    old.wait_until_finished()
    storage.remove_tree(str(tmp_path))
    with ocp.CheckpointManager(tmp_path) as new:
        new.save(1, args=excp.Save(STATES[1]))
        new.wait_until_finished()
        clock.now += lease.SECONDS
        new.save(2, args=excp.Save(STATES[2]))
        old.close()
        assert len(leases(tmp_path)) == 1
    assert list(kinds(tmp_path)) == [1, 2]


def test_a_run_that_was_taken_over_records_nothing(tmp_path, clock):
    folder = RunFolder(tmp_path)
    with excp.lock(folder.checkpoints):
        take_over(folder.checkpoints)
        clock.now += lease.SECONDS
        for change in (
            lambda: folder.metrics.append({"step": 1}),
            lambda: folder.record_rollback_log(folder.read_rollback_log()),
        ):
            with pytest.raises(excp.CheckpointError, match="took over"):
                change()
    assert storage.children(str(tmp_path)) == ["checkpoints"]


@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_a_second_trainer_in_a_bucket_is_refused(root, clock):
    keep_alive(f"{root}/run/checkpoints", clock)
    config = load_config("tiny", [f"run_dir={root}/run"])
    with pytest.raises(excp.CheckpointError, match="already using"), set_up(config):
        pass
    assert len(storage.files(f"{root}/run")) == 1


@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_a_process_that_ends_without_closing_frees_its_lease(root):
    script = f"""
from yalm_jax import storage
from yalm_jax.excp.format import locking
claim = locking.Claim({root!r})
assert len(storage.children({root!r})) == 2
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert not leases(root)


@pytest.mark.parametrize(
    ("mount", "shares"),
    [
        ("nfs4 rw,local_lock=none", True),
        ("nfs rw,nolock,local_lock=all", False),
        ("lustre rw,localflock", False),
        ("fuse.gcsfuse rw", False),
    ],
)
def test_a_lock_that_other_machines_do_not_see_is_not_trusted(tmp_path, monkeypatch, mount, shares):
    (tmp_path / "mounts").write_text(
        f"a / ext4 rw 0 0\nb {tmp_path} {mount} 0 0\nc {tmp_path}/x fuse rw 0 0\n"
    )
    monkeypatch.setattr(file_lock, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with excp.lock(tmp_path / "xy"):
        assert bool(leases(tmp_path / "xy")) != shares
