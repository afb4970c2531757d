"""`yalm ckpt compress --follow` beside a trainer that writes, deletes and rolls back."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import orbax.checkpoint as ocp
import pytest

from tests.cli.other_trainer import (
    FILES,
    OTHER_RUN,
    RUN,
    assert_holds,
    contents,
    delete,
    exported,
    save,
    steps_of,
)
from tests.excp.helpers import kinds, restore
from tests.helpers import assert_same_bits
from yalm_jax import storage
from yalm_jax.convert.history import follow, watch
from yalm_jax.convert.history.compress import Options, follow_folder
from yalm_jax.errors import CheckpointError, StorageError, UserError
from yalm_jax.excp.tools import compress as tools
from yalm_jax.storage import file_lock

DEADLINE_SECONDS = 300
"""Only against a hang."""


def wait_for(condition):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held(tmp_path):
    return sorted(path.name for path in tmp_path.glob(".*.held/[!.]*"))


def of_run(*steps):
    return dict.fromkeys(steps, RUN)


class Follower:
    """Follows on a thread of its own. `rest` returns once it has seen all that has happened, and is idle."""

    def __init__(self, output, out):
        self.reported, self.error, self._rounds, self._is_stopping = [], None, 0, False
        self._steps = follow_folder(str(output), str(out), Options(), self._next_round)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def rest(self):
        for count in (lambda: LOOKS[0], lambda: self._rounds):
            wanted = count() + 3
            wait_for(lambda count=count, wanted=wanted: count() >= wanted or not self._thread.is_alive())
        assert self.error is None
        return self.reported

    def stop(self):
        self._is_stopping = True
        self._thread.join(DEADLINE_SECONDS)
        return self.error

    def _next_round(self):
        self._rounds += 1
        return self._is_stopping

    def _run(self):
        try:
            for step in self._steps:
                self.reported.append(step)
        except Exception as error:
            self.error = error


LOOKS, TRAINER = [0], threading.RLock()
"""While a test holds `TRAINER`, the source is not looked at, so its changes are seen all at once."""


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def start(output, out, monkeypatch):
    def look(watcher, real=watch.Watcher.look):
        with TRAINER:
            real(watcher)
        LOOKS[0] += 1

    def has_changed(watcher, steps, real=watch.Watcher.has_changed):
        with TRAINER:  # before the watcher's own lock, as in `look`
            return real(watcher, steps)

    monkeypatch.setattr(watch.Watcher, "look", look)
    monkeypatch.setattr(watch.Watcher, "has_changed", has_changed)
    for module, name in ((watch, "LOOK_SECONDS"), (watch, "BUCKET_LOOK_SECONDS"), (follow, "PAUSE_SECONDS")):
        monkeypatch.setattr(module, name, 0.01)
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 0)
    followers = []

    def begin(source=output, target=out):
        followers.append(Follower(source, target))
        return followers[-1]

    yield begin
    for follower in followers:
        follower.stop()


def train(follower, output, *steps, run=RUN, limit=None, files=FILES):
    for step in steps:
        with TRAINER:
            save(output, step, run, files)
            if limit:
                delete(output, *(n for n in RUN if n != step and (output / f"checkpoint-{n}").exists()))
        follower.rest()


@contextlib.contextmanager
def stalled(monkeypatch):
    """No step is committed meanwhile, as when the trainer is the faster one."""
    going = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(tools, "read_back", lambda *given, real=tools.read_back: going.wait() and real(*given))
        try:
            yield
        finally:
            going.set()


def test_it_waits_for_the_folder_takes_each_step_and_never_changes_the_source(
    start, output, out, tmp_path, monkeypatch
):
    operations = set()
    monkeypatch.setattr(storage, "observers", [lambda *one: str(output) in one[1] and operations.add(one[0])])
    (follower := start()).rest()
    assert not output.exists()
    train(follower, output, 1, 2, 3)
    assert (follower.reported, held(tmp_path)) == ([1, 2, 3], ["checkpoint-3"])
    assert follower.stop() is None
    assert_holds(out, of_run(1, 2, 3), tmp_path)
    assert contents(output) == contents(tmp_path / "true")
    assert operations <= {"children", "files", "size", "identity", "read", "link"}
    assert not list(tmp_path.glob(".*.held"))


def test_steps_that_the_trainer_deletes_before_their_turn_are_held(start, output, out, tmp_path, monkeypatch):
    (follower := start()).rest()
    with stalled(monkeypatch):
        for step in (1, 2, 3, 4):
            with TRAINER:
                folder = save(output, step)
            wait_for(lambda folder=folder: (folder / FILES[2]).stat().st_nlink == 2)
            if step > 1:  # slowly, so that the half-deleted step is seen
                (output / f"checkpoint-{step - 1}" / FILES[1]).unlink()
                wait_for(lambda looks=LOOKS[0]: LOOKS[0] > looks + 2)
                delete(output, step - 1)
    assert follower.stop() is None
    assert_holds(out, of_run(1, 2, 3, 4), tmp_path)
    assert list(kinds(out).values()) == ["key", "delta", "delta", "delta"]


def test_a_step_is_taken_only_once_it_is_whole(start, output, out, tmp_path):
    train(follower := start(), output, 1)
    train(follower, output, 2, files=FILES[:2])
    with TRAINER:
        file = save(output, 2) / FILES[1]
        file.write_bytes(file.read_bytes()[:-100])
    assert follower.rest() == [1]
    train(follower, output, 2)
    assert follower.reported == [1, 2]
    train(follower, output, 3, files=FILES[:1])
    assert follower.stop() is None
    assert_holds(out, of_run(1, 2), tmp_path)


def test_the_newest_step_must_be_left_alone_for_a_while(start, output, monkeypatch):
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 1000)
    train(follower := start(), output, 1, 2)
    assert follower.reported == [1]
    assert (follower.stop(), follower.reported) == (None, [1, 2])


def test_a_first_step_that_was_caught_half_written_is_done_again(start, output, out, tmp_path):
    follower = start()
    with TRAINER:
        (folder := output / "checkpoint-1").mkdir(parents=True)
        (folder / "training_args.bin").write_bytes(b"no weights")
    assert follower.rest() == []
    with TRAINER:
        (folder / "training_args.bin").unlink()
        save(output, 1, files=FILES[:1])
    assert follower.rest() == [1]
    train(follower, output, 1, 2)
    assert follower.reported == [1, 1, 2]
    assert_holds(out, of_run(1, 2), tmp_path)
    assert sorted(os.listdir(out)) == ["1", "2"]


def test_a_marker_that_the_trainer_removes_is_no_part_of_the_step(start, output, out, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 1000)
    follower = start()
    with TRAINER:
        (marker := save(output, 1) / "unfinished").write_text("yes")
    follower.rest()
    marker.unlink()
    follower.rest()
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 0)
    follower.rest()
    assert_holds(out, of_run(1), tmp_path)


def test_a_step_that_a_dying_trainer_left_is_passed_over(start, output, out, tmp_path, monkeypatch, caplog):
    train(follower := start(), output, 1)
    with TRAINER:
        (save(output, 2) / FILES[1]).write_bytes(b"cut")
    train(follower, output, 3)
    assert follower.reported == [1]
    monkeypatch.setattr(watch, "OVERTAKEN_SECONDS", 0)
    assert follower.rest() == [1, 3]
    assert re.search("Step 2 was never finished.*optimizer.safetensors is cut short", caplog.text)
    assert (follower.stop(), start().rest()) == (None, [])
    assert_holds(out, of_run(1, 3), tmp_path)


def test_thin_runs_beside_it(yalm, start, output, out, tmp_path):
    train(follower := start(), output, 1, 2, 3)
    yalm("ckpt", "thin", out, "--keep-every=2")
    lock = file_lock.take(str(out))
    train(follower, output, 4)
    assert follower.reported == [1, 2, 3]
    lock.release()
    assert follower.rest() == [1, 2, 3, 4]
    assert (follower.stop(), start().rest()) == (None, [])
    assert_holds(out, of_run(2, 3, 4), tmp_path)


def test_it_goes_on_when_the_previous_step_has_left_the_source(start, output, out, tmp_path):
    for step in (1, 2):
        train(follower := start(), output, step, limit=1)
        assert follower.stop() is None
        delete(output, step)
    assert_holds(out, of_run(1, 2), tmp_path)
    assert kinds(out)[2] == "delta"


@pytest.mark.parametrize("limit", [None, 1])
def test_the_trainer_rolls_back_and_writes_steps_anew(start, output, out, tmp_path, limit):
    train(follower := start(), output, 1, 2, 3, 4, limit=limit)
    train(follower, output, 2, run=OTHER_RUN, limit=limit)
    assert_holds(out, {1: RUN, 2: OTHER_RUN}, tmp_path)
    assert follower.stop() is None
    train(follower := start(), output, 3, run=OTHER_RUN, limit=limit)  # the old step 4 may still be there
    assert follower.reported == [3]
    assert_holds(out, {1: RUN, 2: OTHER_RUN, 3: OTHER_RUN}, tmp_path)
    assert_holds(out / "abandoned/1", of_run(2, 3, 4), tmp_path)


@pytest.mark.parametrize("is_thinned", [False, True])
def test_a_rollback_to_a_number_that_the_history_lacks(yalm, start, output, out, tmp_path, is_thinned):
    train(follower := start(), output, *((2, 3, 4) if is_thinned else (2, 4)))
    yalm("ckpt", "thin", out, "--keep-every=2")
    train(follower, output, 3, run=OTHER_RUN)
    assert_holds(out, {2: RUN, 3: OTHER_RUN}, tmp_path)
    train(follower, output, 1)  # it precedes the whole history, so nothing was resumed from
    assert steps_of(out) == [2, 3]


def test_a_step_that_was_set_aside_is_taken_again_once_the_trainer_repeats_it(start, output, out, tmp_path):
    train(start(), output, 2, 4, 3, 4)  # it went back to step 2, and then saved more often
    assert_holds(out, of_run(2, 3, 4), tmp_path)


def test_a_last_step_with_fewer_files_is_taken_if_only_the_links_have_it(start, output, out):
    train(follower := start(), output, 1)
    train(follower, output, 2, files=FILES[:2])
    shutil.rmtree(output)
    assert (follower.stop(), steps_of(out)) == (None, [1, 2])


def test_without_links_the_last_step_may_change_and_then_leave(start, output, out, monkeypatch):
    monkeypatch.setattr(storage, "link", lambda *_: False)
    train(follower := start(), output, 1)
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 1000)
    (output / "checkpoint-1/scores.json").write_text("{}")
    follower.rest()
    with TRAINER:
        delete(output, 1), save(output, 2)
    assert (follower.stop(), steps_of(out)) == (None, [1, 2])


def test_other_numbered_folders_do_not_end_it(start, output, out, tmp_path, caplog):
    train(follower := start(), output, 1)
    (samples := output / "samples-1").mkdir()
    (samples / "text.txt").write_text("no tensors")
    staged = save(tmp_path / "staged", 2).rename(output / "tmp-checkpoint-2")
    wait_for(
        lambda: "several numbered series (checkpoint-, tmp-checkpoint-)" in caplog.text or follower.error
    )
    staged.rename(output / "checkpoint-2")
    follower.rest()
    assert (follower.stop(), steps_of(out)) == (None, [1, 2])


def test_a_step_that_is_written_again_as_it_was_changes_nothing(start, output, out):
    train(follower := start(), output, 1, 2, 3, 2, 3)
    assert follower.reported == [1, 2, 3]
    assert sorted(os.listdir(out)) == ["1", "2", "3"]


def test_a_listing_that_fails_loses_nothing(start, output, out, tmp_path, monkeypatch):
    def refuse(operation, address):
        if operation in ("children", "files") and address.startswith(str(output)):
            failures.append(address)
            raise StorageError("Cannot list")

    train(follower := start(), output, 1)
    failures = []
    with monkeypatch.context() as patch:
        patch.setattr(storage, "observers", [refuse])
        wait_for(lambda: len(failures) > 2)
        save(output, 2)
    assert follower.rest() == [1, 2]


def test_without_hard_links_it_says_so_and_reads_the_source(
    start, output, out, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(storage, "link", lambda *_: False)
    train(follower := start(), output, 1, 2, 3, limit=1)
    assert follower.stop() is None
    assert "No hard link can be made" in caplog.text
    assert_holds(out, of_run(1, 2, 3), tmp_path)
    assert not list(tmp_path.glob(".*.held"))


def test_a_history_on_another_disk_has_its_steps_held_beside_the_source(start, out, tmp_path, monkeypatch):
    def link(source, target, real=storage.link):
        return ("/disk/" in source) == ("/disk/" in target) and real(source, target)

    monkeypatch.setattr(storage, "link", link)
    train(start(output := tmp_path / "disk/output"), output, 1, 2, limit=1)
    assert (held(tmp_path), held(tmp_path / "disk"), steps_of(out)) == ([], ["checkpoint-2"], [1, 2])


def test_beside_an_orbax_manager_that_keeps_one_step(start, output, out):
    follower = start()
    with ocp.CheckpointManager(output, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        for step in (1, 2, 3):
            with TRAINER:
                manager.save(step, args=ocp.args.StandardSave(RUN[step]))
                manager.wait_until_finished()
                for count in range(6 - 2 * step):  # the count of files falls, as OCDBT's may
                    (output / f"{step}/note-{count}").write_text("a note")
            follower.rest()
    assert (follower.stop(), kinds(out)) == (None, {1: "key", 2: "delta", 3: "delta"})
    assert_same_bits(restore(out, 3, RUN[3]), RUN[3])


@pytest.mark.xdist_group("s3")
def test_into_a_bucket_through_a_rollback(bucket, start, output, tmp_path):
    follower = start(target=(target := f"{bucket}/following"))
    train(follower, output, 1, 2, limit=1)
    train(follower, output, 2, run=OTHER_RUN)
    assert (follower.stop(), kinds(target)) == (None, {1: "key", 2: "delta"})
    assert exported(target, 2, tmp_path) == contents(output / "checkpoint-2")
    assert exported(f"{target}/abandoned/1", 2, tmp_path) == contents(save(tmp_path / "true", 2))


@pytest.mark.xdist_group("s3")
def test_a_step_in_a_bucket_is_ready_once_it_is_committed(bucket, out):
    watcher = watch.Watcher(source := f"{bucket}/followed", str(out))
    for step in (1, 2):
        for name, ready in (("default/d/0", []), ("default/_METADATA", []), ("commit_success.txt", [step])):
            storage.write(f"{source}/{step}/{name}", b"")
            watcher.look()
            assert list(watcher.ready(is_last=True)) == ready
        storage.remove_tree(f"{source}/{step}")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_is_whole_once_it_has_its_metadata(start, output, out, tmp_path):
    torch, dcp = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    follower = start()
    for step, run in ((1, RUN), (2, RUN), (2, OTHER_RUN)):
        with TRAINER:
            shutil.rmtree(output, ignore_errors=True)
            state = {"model": {name: torch.tensor(w) for name, w in run[step]["params"].items()}}
            dcp.save(state, checkpoint_id=(folder := output / f"checkpoint-{step}"), no_dist=True)
            (folder / ".metadata").rename(folder / ".metadata.tmp")
        before = len(follower.reported)
        assert len(follower.rest()) == before
        (folder / ".metadata.tmp").rename(folder / ".metadata")
        assert follower.rest()[before:] == [step]
        assert exported(out, step, tmp_path) == contents(folder)
    assert (steps_of(out), steps_of(out / "abandoned/1")) == ([1, 2], [2])


def test_what_cannot_be_followed_ends_it(yalm, start, output, out, tmp_path):
    save(tmp_path / "other", 1, OTHER_RUN)
    yalm("ckpt", "compress", tmp_path / "other", "--out", out)
    save(output, 1)
    assert isinstance(error := start().stop(), CheckpointError)
    assert "step 1 from elsewhere" in str(error)
    assert_holds(out, {1: OTHER_RUN}, tmp_path)

    shutil.rmtree(out), delete(output, 1)
    for step in (1, 2):
        (output / f"checkpoint-{step}").mkdir()
        (output / f"checkpoint-{step}/model.bin").write_bytes(b"no weights")
    follower = start()
    wait_for(lambda: follower.error)
    assert isinstance(follower.error, UserError)


@contextlib.contextmanager
def command(output, out, log):
    arguments = [sys.executable, "-m", "yalm_jax", "ckpt", "compress", output, "--out", out, "--follow"]
    with log.open("w") as stream, subprocess.Popen(arguments, stdout=stream, stderr=stream) as process:
        try:
            wait_for(lambda: "Following" in log.read_text() or process.poll() is not None)
            yield process
        finally:
            process.kill()


def test_after_a_kill_even_a_single_call_takes_up_the_held_steps(yalm, output, out, tmp_path):
    save(output, 1)
    with command(output, out, tmp_path / "log"):
        wait_for(lambda: "Compressed step 1." in (tmp_path / "log").read_text())
        assert "already using" in yalm("ckpt", "compress", output, "--out", out, code=1).err
        lock = None
        while not lock:  # with the history taken, the next steps can only be held
            with contextlib.suppress(CheckpointError):
                lock = file_lock.take(str(out))
        for step in (2, 3):
            folder = save(output, step)
            wait_for(lambda folder=folder: all((folder / name).stat().st_nlink == 2 for name in FILES))
    lock.release()
    delete(output, 1, 2, 3)
    save(output, 4)
    assert yalm("ckpt", "compress", output, "--out", out).out.count("Compressed step") == 3
    assert_holds(out, of_run(1, 2, 3, 4), tmp_path)
    assert not list(tmp_path.glob(".*.held"))


def test_beside_the_real_trainer_which_then_goes_on_bit_for_bit(output, out, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    rows = [
        {"input_ids": (row := (torch.arange(16) * (n % 7 + 1) + n) % 96), "labels": row} for n in range(99)
    ]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}

    class Pace(transformers.TrainerCallback):
        """Stands in for the minutes between two real saves, and stops a job as its time limit would."""

        def on_save(self, args, state, control, **_):
            files = list((output / f"checkpoint-{state.global_step}").iterdir())
            wait_for(lambda: all(file.stat().st_nlink == 2 for file in files))
            control.should_training_stop = state.global_step == 20

    def run(folder, resume=None, **options):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, **sizes))
        common = {"max_steps": 25, "learning_rate": 2e-3, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(folder, **common, **options)
        callbacks = [Pace()] if folder == output else []
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
        trainer.train(resume)
        weights, moments = dict(model.named_parameters()), trainer.optimizer.state
        return {
            "params": {name: weight.detach().numpy() for name, weight in weights.items()},
            "nu": {name: moments[weight]["exp_avg_sq"].numpy() for name, weight in weights.items()},
        }

    with command(output, out, log := tmp_path / "log") as process:
        last = run(output, save_steps=5, save_total_limit=1)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0, log.read_text()
    assert [path.name for path in output.glob("checkpoint-*")] == ["checkpoint-20"]
    assert kinds(out) == {5: "key", 10: "delta", 15: "delta", 20: "delta"}
    assert re.search(r"bit for bit: step 20, .*\nLossy: steps 5, 10, 15.\n.*\n.*a KL of", log.read_text())
    newest = contents(output / "checkpoint-20")
    assert all(exported(out, step, tmp_path).keys() == newest.keys() for step in (5, 10, 15))
    assert exported(out, 20, tmp_path) == newest
    # Only the held step before shows which weight each of the optimizer's numbered moments belongs to.
    assert_same_bits(restore(out, 20)["opt_state"]["nu"], last["nu"])

    resumed = run(tmp_path / "resumed", str(tmp_path / "exported/checkpoint-20"), save_strategy="no")
    assert_same_bits(resumed, run(tmp_path / "unbroken", save_strategy="no"))
