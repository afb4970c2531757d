"""Rot, failing storage, and what looking at a long folder costs."""

import collections
import contextlib
import errno
import itertools
import shutil

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_managers import LatestN

from tests.cli import other_trainer
from tests.cli.other_trainer import FILES, OTHER_RUN, RUN
from tests.excp.helpers import commit_all, history, kinds, manifest_of, save_all
from tests.helpers import assert_same_bits, fingerprint, flip_byte
from yalm_jax import excp, storage
from yalm_jax.convert.history.compress import Options, compress_folder
from yalm_jax.errors import DamagedError, StorageError
from yalm_jax.excp.chain import verify
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.format.steps import list_steps
from yalm_jax.excp.history import History
from yalm_jax.excp.tools.thin import thin_series

STATES = history(17, shapes={"w": (128, 128)})
LISTINGS = ("children", "files", "sizes")


class Death(BaseException):
    """Nothing catches it, as nothing catches SIGKILL."""


def save(folder, numbers, chain, item="default"):
    commit_all(folder, {number: STATES[number] for number in numbers}, chain, item)


@pytest.fixture
def intercept(monkeypatch):
    """Calls a function before each operation of the storage layer."""
    return lambda before: monkeypatch.setattr(storage, "observers", [before])


@pytest.fixture(params=["disk", "bucket"])
def semantics(request, monkeypatch):
    """A bucket neither links nor renames, and removes a directory file by file."""
    if request.param == "bucket":
        monkeypatch.setattr(storage, "_if_supported", lambda *_: False)

        def remove_tree(directory, real=storage.remove_tree):
            for path in storage.files(directory):
                storage.remove(f"{directory}/{path}")
            real(directory)

        monkeypatch.setattr(storage, "remove_tree", remove_tree)
    return request.param


def failing(operations, part=""):
    def before(operation, address):
        if operation in operations and part in address:
            raise StorageError(f"Cannot {operation} {address}: outage")

    return before


@pytest.mark.usefixtures("semantics")
@pytest.mark.parametrize("rotten", [1, 2, 4])
def test_no_save_builds_on_a_link_that_has_rotted(tmp_path, rotten):
    chain = excp.Chain()
    save(tmp_path, [1, 2, 3, 4], chain)
    flip_byte(tmp_path / f"{rotten}/default/weights.0")
    save(tmp_path, [5, 6], chain)
    assert [kinds(tmp_path)[number] for number in (5, 6)] == ["key", "delta"]
    assert "weights.0 fails its checksum" in manifest_of(tmp_path, 5).note
    assert not (tmp_path / "5/default/ancestors").exists()
    assert restore_item(f"{tmp_path}/6/default")["step"] == 6


def test_a_failed_read_of_the_parent_is_not_called_damage(tmp_path, intercept):
    chain = excp.Chain()
    save(tmp_path, [1, 2], chain)
    intercept(failing(["read"], "/2/default"))
    save(tmp_path, [3], chain)
    with pytest.raises(StorageError):
        restore_item(f"{tmp_path}/2/default")
    assert manifest_of(tmp_path, 3).note.startswith("the storage failed")


@pytest.mark.parametrize("operation", ["children", "files"])
def test_a_failed_listing_fails_the_save_and_never_leads_back_to_the_seed(tmp_path, intercept, operation):
    initial = {"params": {"w": excp.Normal(0, 0.02)}}
    save(tmp_path, [1], excp.Chain(initial=initial))
    chain = excp.Chain(initial=initial)
    intercept(failing([operation]))
    with pytest.raises(StorageError):
        save(tmp_path, [2], chain)
    intercept(failing([]))
    save(tmp_path, [3], chain)
    assert [ancestor.step for ancestor in manifest_of(tmp_path, 3).ancestors] == ["1"]


@pytest.mark.parametrize("operation", ["children", "files", "read"])
def test_retention_deletes_nothing_while_the_storage_fails(tmp_path, monkeypatch, intercept, operation):
    monkeypatch.setattr(storage, "link", lambda *_: False)
    save(tmp_path, [1, 2, 3], excp.Chain())
    chain = excp.Chain("lossless")  # so that only the policy looks at the folder

    class FailingPolicy(LatestN):
        def should_preserve(self, *arguments, **options):
            intercept(failing([operation]))
            return super().should_preserve(*arguments, **options)

    policy = excp.KeepAncestors(chain, FailingPolicy(2))
    save_all(tmp_path, {4: STATES[4]}, chain, preservation_policy=policy)
    assert ocp.CheckpointManager(tmp_path).all_steps() == [1, 2, 3, 4]


@pytest.mark.usefixtures("semantics")
def test_falling_back_past_a_damaged_link_reads_little(tmp_path, monkeypatch):
    states = history(16, shapes={"a": (256, 256), "b": (256, 256)})
    monkeypatch.setitem(globals(), "STATES", states)
    save(tmp_path, states, excp.Chain("paper"))  # whose every step needs all before it
    sizes, real = [], storage.read
    monkeypatch.setattr(storage, "read", lambda *args: sizes.append(len(data := real(*args))) or data)
    restore_item(f"{tmp_path}/16/default")
    sound = sum(sizes)

    flip_byte(tmp_path / "2/default/weights.0")
    sizes.clear()
    for number in range(16, 1, -1):
        with pytest.raises(DamagedError, match=r"weights.0 fails its checksum.* still restores is 1\."):
            restore_item(f"{tmp_path}/{number}/default")
    assert sum(sizes) < 2.5 * sound


def test_a_file_that_was_put_back_is_not_held_against_a_step(tmp_path):
    save(tmp_path, [1, 2, 3], excp.Chain())
    content = (file := tmp_path / "2/default/weights.0").read_bytes()
    flip_byte(file)
    with pytest.raises(DamagedError):
        restore_item(f"{tmp_path}/3/default")
    file.write_bytes(content)
    assert restore_item(f"{tmp_path}/2/default")["step"] == 2


def test_advice_that_would_take_long_to_find_is_left_to_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "ADVICE_BYTES", 1000)
    save(tmp_path, [1, 2, 3], excp.Chain())
    flip_byte(tmp_path / "3/default/weights.0")
    with pytest.raises(DamagedError, match=r"fails its checksum\. `yalm ckpt verify"):
        restore_item(f"{tmp_path}/3/default")


def test_listings_do_not_grow_with_the_steps(tmp_path, yalm, intercept):
    def listings(count):
        folder, counts, made = tmp_path / str(count), collections.Counter(), []
        save(folder, range(1, count), excp.Chain("lossless"))
        intercept(lambda operation, _: counts.update([operation]))
        for action in (
            lambda: yalm("ckpt", "ls", folder),
            lambda: yalm("ckpt", "verify", folder),
            lambda: save(folder, [count], excp.Chain()),
            lambda: save(folder, [count], excp.Chain(), "new"),  # no earlier step has this item
            lambda: yalm("ckpt", "thin", folder, "--keep-last=2"),
        ):
            counts.clear()
            action()
            made.append(sum(counts[operation] for operation in LISTINGS))
        return made

    assert listings(6) == listings(17)


@pytest.mark.parametrize("fault", [StorageError("outage"), Death()], ids=["failure", "death"])
def test_thin_survives_a_fault_at_every_operation(tmp_path, semantics, intercept, fault):
    save(tmp_path / "whole", range(1, 6), excp.Chain(keyframe_every=3))
    expected = {number: restore_item(f"{tmp_path}/whole/{number}/default") for number in range(1, 6)}
    survivors = [5] if semantics == "disk" else [4, 5]
    checked = {}

    for k in itertools.count():
        folder, turns = tmp_path / "thinned", itertools.count()
        if not folder.exists():
            shutil.copytree(tmp_path / "whole", folder)
            before = fingerprint(folder)

        def strike(*_, k=k, turns=turns):
            turn = next(turns)
            if turn == k or (turn > k and isinstance(fault, Death)):
                raise fault

        intercept(strike)
        try:
            thin_series(History(str(folder)), 1, None)
        except type(fault):
            intercept(failing([]))
        else:
            assert next(turns) <= k, "a failure was swallowed"
            break
        if fingerprint(folder) == before:
            continue
        left = [number for number, step in list_steps(str(folder)).items() if step.is_committed()]
        assert left[-len(survivors) :] == survivors
        for number in left:
            assert_same_bits(restore_item(f"{folder}/{number}/default"), expected[number])
        thin_series(History(str(folder)), 1, None)
        assert {path.partition("/")[0] for path in storage.files(str(folder))} == set(map(str, survivors))
        checked[k] = left
        shutil.rmtree(folder)
    assert {len(left) for left in checked.values()} == set(range(len(survivors), 6))


@pytest.mark.usefixtures("semantics")
def test_thin_frees_a_disk_that_takes_no_more_bytes(tmp_path, yalm, intercept):
    save(tmp_path, [1, 2, 3], excp.Chain("lossless"))

    def refuse(operation, address):
        if operation in ("write", "copy", "link", "rename"):
            raise StorageError(f"Cannot {operation} {address}") from OSError(errno.ENOSPC, "No space left")

    intercept(refuse)
    yalm("ckpt", "thin", tmp_path, "--keep-last=1")
    assert storage.children(str(tmp_path)) == ["3"]


def test_ls_lists_the_folder_once(tmp_path, yalm, intercept):
    save(tmp_path, [1, 2], excp.Chain())
    listed = []
    intercept(lambda *request: listed.append(request))
    yalm("ckpt", "ls", tmp_path)
    assert listed.count(("sizes", str(tmp_path))) + listed.count(("files", str(tmp_path))) == 1


def test_thin_clears_an_old_temporary_step_but_not_a_save_in_progress(tmp_path):
    save(tmp_path, [1, 2, 3], excp.Chain())
    for name in ("1", "3"):
        (tmp_path / name).rename(tmp_path / f"{name}.orbax-checkpoint-tmp")
    thin_series(History(str(tmp_path)), 1, None)
    assert storage.children(str(tmp_path)) == ["2", "3.orbax-checkpoint-tmp"]


def test_thin_spares_an_unfinished_step_whose_parent_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "link", lambda *_: False)
    save(tmp_path, [1, 2, 3], excp.Chain(keyframe_every=2, exact=0))
    shutil.rmtree(tmp_path / "1")
    (tmp_path / "2/commit_success.txt").unlink()
    save(tmp_path, [4, 5], excp.Chain("lossless"))
    retention = thin_series(History(str(tmp_path)), 1, None)
    assert (retention.dropped, retention.needed) == ([3, 4], [])


def test_thin_keeps_a_runs_exact_states_unless_told(tmp_path, yalm):
    (tmp_path / "config.yaml").touch()
    folder = tmp_path / "checkpoints"
    save(folder, [1, 2, 3, 4], excp.Chain())
    save(folder, [2, 5], excp.Chain("lossless"), "exact")
    assert "a rollback may need their exact copy: 2." in yalm("ckpt", "thin", tmp_path, "--keep-last=1").out
    assert list(list_steps(str(folder))) == [2, 4, 5]  # the next link of the chain builds on 4
    yalm("ckpt", "verify", tmp_path)
    exported = yalm("ckpt", "export", tmp_path, "--steps=all", "--item=default", "--out", tmp_path / "out")
    assert [line.split()[1] for line in exported.out.splitlines()] == ["2", "4"]
    yalm("ckpt", "thin", tmp_path, "--keep-last=1", "--drop-exact")
    assert list(list_steps(str(folder))) == [4, 5]


def test_thin_leaves_a_lossless_run_a_step_to_go_back_to(tmp_path, yalm):
    (tmp_path / "config.yaml").touch()
    save(tmp_path / "checkpoints", [1, 2, 3], excp.Chain("lossless"))
    yalm("ckpt", "thin", tmp_path, "--keep-last=1")
    assert list(list_steps(f"{tmp_path}/checkpoints")) == [2, 3]


@pytest.mark.usefixtures("semantics")
@pytest.mark.parametrize("task", ["a half-written step", "a rollback", "shards"])
def test_compress_goes_on_after_dying_at_any_operation(tmp_path, intercept, monkeypatch, task):
    monkeypatch.setattr(storage, "PARALLEL_REQUESTS", 1)
    output, begun, runs = tmp_path / "output", tmp_path / "begun", {1: RUN, 2: RUN}

    def compress(target, shard=(0, 1)):
        list(compress_folder(str(output), str(target), Options(), shard))

    other_trainer.save(output, 1, files=FILES[:1] if task == "a half-written step" else FILES)
    if task == "a half-written step":
        del runs[2]
    else:
        other_trainer.save(output, 2, OTHER_RUN if task == "a rollback" else RUN)
    compress(begun, (0, 2) if task == "shards" else (0, 1))
    for step in runs:
        other_trainer.save(output, step)
    last = (1, 2) if task == "shards" else (0, 1)

    for k in itertools.count():
        target, turns = shutil.copytree(begun, tmp_path / str(k)), itertools.count()

        def strike(operation, address, k=k, turns=turns):
            is_change = operation in ("write", "copy", "link", "rename", "remove", "remove_tree")
            if is_change and "/trial" not in address and next(turns) >= k:
                raise Death

        intercept(strike)
        with contextlib.suppress(Death):
            compress(target, last)
            break
        intercept(failing([]))
        compress(target, last)
        other_trainer.assert_holds(target, runs, tmp_path)
        assert set(storage.children(str(target))) - {"abandoned"} == set(map(str, runs))
        if task == "a rollback":
            kept = [one for one in target.glob("abandoned/*") if 2 in other_trainer.steps_of(one)]
            true = other_trainer.contents(other_trainer.save(tmp_path / "old", 2, OTHER_RUN))
            assert other_trainer.exported(kept[0], 2, tmp_path) == true
    assert k > 10
