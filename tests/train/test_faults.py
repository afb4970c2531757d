"""Makes each storage operation of the real trainer fail in turn, and kills it between each two changes.

After every fault the invariants of docs/explanation/saving.md must hold, and a repeat of the command must
lead to the bits of an undisturbed run. Threads run inline, so that the k-th operation is always the same.

Each command that reads a run is likewise overtaken by the run at its k-th operation.

The scenarios that train take every fourth operation, and the commands a few. YALM_ALL_FAULTS=1 takes all.
"""

import dataclasses
import functools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.excp.helpers import manifest_of
from tests.helpers import free_ports
from tests.train.simulation import CHANGES, Bucket, Disk, Faulty
from yalm_jax import storage
from yalm_jax.cli import main
from yalm_jax.config.parse import dump_config, load_config, parse_config
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.errors import advice_for
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format.steps import list_directories, list_steps, remove_item
from yalm_jax.excp.history import History
from yalm_jax.excp.history.copies import problems_of
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.histories import thin_history
from yalm_jax.run.rewind import roll_back_by_hand
from yalm_jax.train import setup
from yalm_jax.train.launch import open_run
from yalm_jax.train.loop import Trainer
from yalm_jax.train.programs import TrainingPrograms

TOKENS_A_STEP, NEWEST, PATIENCE = 8, 28, 2
SETTINGS = (
    "model={layers: 1, hidden: 4, embed: 4, heads: 1, ffn: 2}",
    *("precision=fp32", "curriculum=[]", "batch_size=1", "seq_len=8", "micro_batch=1", "mesh.fsdp=1"),
    *("steps=1000", "optimizer.lr=1e-3", "eval={every: 1000, tokens: 8}", "thermometers.enabled=false"),
    *(
        "checkpoint={every: 4, keyframe_every: 3, probe_tokens: 0}",
        f"guard.patience={PATIENCE}",
        "watchdog.seconds=0",
    ),
)
ITEM = re.compile(r".*/([0-9]+)/(default|exact)(?=/manifest$)")


class World:
    """A medium with a run on it, and a record of what the trainer has done there."""

    def __init__(self, medium, tokens, patch):
        self.medium, self.faulty, self.tokens = medium, Faulty(medium), tokens
        self.run, self.fork = f"{medium.root}/run", f"{medium.root}/fork"
        self.committed, self.last_sound_step = set(), 0
        self.poisoned_position = self.trainer = None

        def commit(history, name, staged, items, *arguments, real=History.commit):
            real(history, name, staged, items, *arguments)
            for item in items if history.folder.startswith(medium.root) else ():
                manifest = medium.backend.read(f"{history.folder}/{name}/{item}/manifest", slice(None))
                self.committed = self.committed | {(int(name), item, manifest)}

        def launch(trainer, position, *arguments, real=Trainer.run_step):
            if position == self.poisoned_position:
                arrays = trainer.state.arrays
                arrays["params"] = jax.tree.map(lambda leaf: leaf * math.nan, arrays["params"])
            row = real(trainer, position, *arguments)
            if not row["skipped"]:
                self.last_sound_step = max(self.last_sound_step, row["step"])
            return row

        patch.setitem(storage.mounts, medium.root, self.faulty)
        patch.setattr(History, "commit", commit)
        patch.setattr(Trainer, "run_step", launch)

    def train(self, stop_at, run=None, *settings):
        with open_run(configure(run or self.run, self.tokens, stop_at, *settings)) as self.trainer:
            is_seed = self.trainer.state.kind == "seed"
            assert not (is_seed and self.committed), "it began again from the seed"
            self.trainer.train()
            assert is_seed or self.trainer.state.kind != "seed", "it went back to the seed"

    def save(self):
        return self.medium.snapshot(), self.committed, self.last_sound_step

    def load(self, saved):
        files, self.committed, self.last_sound_step = saved
        self.medium.load(files)
        self.faulty.arm()

    def items(self):
        """The directory of each item, wherever it now lies, by its step, name and manifest."""
        found = {}
        for path, content in self.medium.snapshot().items():
            if match := ITEM.match(path):
                found.setdefault((int(match[1]), match[2], bytes(content)), []).append(match[0])
        return found

    def damage(self, step):
        files = self.medium.snapshot()
        for path in filter(re.compile(rf"/{step}/(default|exact)/state").search, files):
            files[path] = files[path][:-1]
        self.medium.load(files)
        self.committed = {key for key in self.committed if key[0] != step}


@functools.cache
def configure(run, tokens, stop_at, *settings):
    place = f"run_dir={run}", f"data.path={tokens}", f"stop_at={stop_at}"
    return load_config("tiny", [*SETTINGS, *place, *settings])


@dataclasses.dataclass
class Scenario:
    """`action` is struck by faults. It begins with a run that has saved every 4th step up to NEWEST."""

    action: Callable
    saved_afterwards: str
    """Each step of the run that goes on, with a star if it has its exact copy.

    Those in brackets are ancestors, which need to stay only where there are no hard links.
    """
    prepare: Callable = lambda _: None
    goes_on_in: str = "run"
    may_delete: frozenset = frozenset()
    """Steps. Besides them, an exact copy may go once a later one has proved healthy."""


def begin_empty(world):
    world.load(({}, set(), 0))


def poison_the_next_step(world):
    world.poisoned_position = NEWEST * TOKENS_A_STEP


ALL_FAULTS = bool(os.environ.get("YALM_ALL_FAULTS"))
SCENARIOS = {
    "first_save": Scenario(lambda world: world.train(4), "4*", begin_empty),
    "resume_and_save": Scenario(lambda world: world.train(32), "4 8 12 16 20 24 28* 32*"),
    "resume_past_damage": Scenario(
        lambda world: world.train(25),
        "4 8 12 16 20 24* 25*",
        lambda world: world.damage(NEWEST),
    ),
    "rollback": Scenario(lambda world: world.train(32), "4 8 12 16 20 24 28* 32*", poison_the_next_step),
    "rollback_by_hand": Scenario(
        lambda world: roll_back_by_hand(world.run, 24, [(25, 26)], 0.5, None), "4 8 12 16 20 24*"
    ),
    "fork": Scenario(
        lambda world: roll_back_by_hand(world.run, 24, [], None, world.fork), "(16 20) 24*", goes_on_in="fork"
    ),
    "thin": Scenario(
        lambda world: thin_history(world.run, 1, None, dry_run=False, drop_exact=False),
        "(16 20) 24* 28*",
        may_delete=frozenset(range(24)),
    ),
}


@pytest.fixture(scope="module", params=["disk", "bucket"])
def prepared(request, tmp_path_factory):
    folder, programs = tmp_path_factory.mktemp("faults"), []
    store_texts([f"{n} and {n} make {2 * n}." for n in range(400)], ByteTokenizer(), folder / "tokens", 0.1)

    def same_programs(*arguments, **options):
        programs[:] = programs or [TrainingPrograms(*arguments, **options)]
        return programs[0]

    def dump_once(texts, config, to_edit=False):
        return texts.get(key := repr((config, to_edit))) or texts.setdefault(
            key, dump_config(config, to_edit)
        )

    def inline(_, work, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "TrainingPrograms", same_programs)
        patch.setattr("yalm_jax.run.folder.parse_config", functools.cache(parse_config))
        patch.setattr("yalm_jax.run.folder.dump_config", functools.partial(dump_once, {}))
        patch.setattr(ThreadPoolExecutor, "submit", inline)
        patch.setattr(storage, "RETRY_SECONDS", 0)  # so that every fault is one that outlasts the retries
        patch.setattr("os.fsync", lambda _: None)
        # Code that went round the storage layer would reach nothing.
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        medium = Disk(folder / "disk") if request.param == "disk" else Bucket()
        world = World(medium, folder / "tokens", patch)
        world.train(NEWEST)
        yield world, world.save()


@pytest.fixture
def world(prepared):
    world, saved = prepared
    world.load(saved)
    world.poisoned_position = None
    return world


def check_invariants(world, scenario):
    items, verifier = world.items(), Verifier()
    exact = {step for step, item, _ in items if item == "exact"}
    healthy_until = world.last_sound_step - PATIENCE
    for key in world.committed:
        step, item, _ = key
        if not any(verifier.problem(directory) is None for directory in items.get(key, ())):
            is_replaced = item == "exact" and any(step < later <= healthy_until for later in exact)
            assert is_replaced or step in scenario.may_delete, f"{step}/{item} was lost"


def go_on(world, scenario):
    """Repeats the action and trains a step further. Returns the bits of the state, and the metrics."""
    run = getattr(world, scenario.goes_on_in)
    if not (scenario.goes_on_in == "fork" and storage.is_file(f"{run}/config.yaml")):
        scenario.action(world)
    world.train(last_step(scenario) + 1, run)
    check_invariants(world, scenario)
    rows = map(json.loads, storage.read(f"{run}/metrics.jsonl").splitlines())
    return (
        [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(world.trainer.state.to_tree())],
        [row | {"tokens_per_second": None} for row in rows],
    )


def last_step(scenario):
    return int(scenario.saved_afterwards.split()[-1].rstrip("*"))


def outline(world):
    """What a later command can depend on: the files, without their random names, and the ledgers."""
    files = {path: content for path, content in world.medium.snapshot().items() if "tensorboard" not in path}
    return frozenset(
        (
            re.sub("[0-9a-f]{8,}", "", path),
            bytes(content) if path.endswith("rollbacks.json") else None,
            content.count(b"\n") if path.endswith("metrics.jsonl") else None,
        )
        for path, content in files.items()
    )


def outcomes(world, scenario, chosen=slice(None)):
    """Yields each fault's description, with the world as that fault has left it."""
    start, deaths = world.save(), []
    world.faulty.arm(before_change=lambda: deaths.append((len(world.faulty.operations) - 1, world.save())))
    scenario.action(world)
    operations = world.faulty.operations
    for k, saved in deaths[chosen]:
        world.load(saved)
        yield f"death at {k}, {operations[k]}"

    def strike(*fault):
        """Returns the number of operations that the action came to."""
        world.load(start)
        world.faulty.arm(*fault)
        try:
            scenario.action(world)
        except (OSError, ValueError) as error:
            assert "Simulated" in advice_for(error)  # noqa: PT017
        made = world.faulty.operations
        world.faulty.arm()
        assert made[fault[0][0]][0] == operations[fault[0][0]][0]
        return len(made)

    for k, operation in list(enumerate(operations))[chosen]:
        went_on = strike([k]) > k + 1
        yield f"a failure at {k}, {operation}"
        if went_on:  # the second strikes the code that deals with the first
            strike([k, k + 1])
            yield f"two failures from {k}, {operation}"
        if operation[0] in CHANGES:
            strike([k], True)
            yield f"a lost answer at {k}, {operation}"


def survive(world, scenario, chosen):
    scenario.prepare(world)
    start = world.save()
    scenario.action(world)
    steps = RunFolder(getattr(world, scenario.goes_on_in)).history.steps()
    listed = re.sub(r"\(.*\)" if storage.is_local(world.run) else "[()]", "", scenario.saved_afterwards)
    assert [f"{number}{'*' * step.has('exact')}" for number, step in steps.items()] == listed.split()
    world.load(start)
    expected = go_on(world, scenario)
    world.load(start)
    checked, seen, count = set(), set(), 0
    for fault in outcomes(world, scenario, chosen):
        count += 1
        try:
            files, promised = outline(world), frozenset(key[:2] for key in world.committed)
            if (key := (files, promised, world.last_sound_step)) not in checked:
                checked.add(key)
                check_invariants(world, scenario)
            if files not in seen:
                seen.add(files)
                state, rows = go_on(world, scenario)
                assert state == expected[0], "the state differs from the undisturbed run's"
                assert rows == expected[1], "the metrics differ from the undisturbed run's"
        except Exception as error:
            error.add_note(f"After {fault}.")
            raise
    print(f"{count} faults, {len(seen)} different outcomes")


@pytest.mark.parametrize("name", SCENARIOS)
def test_no_fault_costs_a_checkpoint_or_a_bit(world, name):
    is_sampled = name in ("resume_and_save", "resume_past_damage", "rollback") and not ALL_FAULTS
    survive(
        world, SCENARIOS[name], slice(2 * storage.is_local(world.run), None, 4) if is_sampled else slice(None)
    )


def test_with_retries_a_lost_answer_goes_unnoticed(world, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_SECONDS", 30)
    monkeypatch.setattr("time.sleep", lambda _: None)
    start = world.save()
    world.train(32)
    expected = outline(world)
    for k in [k for k, (operation, _) in enumerate(world.faulty.operations) if operation in CHANGES]:
        world.load(start)
        world.faulty.arm([k], takes_effect=True)
        world.train(32)
        assert outline(world) == expected, world.faulty.operations[k]


def clear_what_is_not_listed(patch):
    """Takes a listing that fails for an empty one, and clears away all that is not on it."""

    def clear(history):
        checkpoints = history.folder
        try:
            known = list_steps(checkpoints)
        except OSError:
            known = {}
        for directory in list_directories(checkpoints):
            if directory.number not in known:
                storage.remove_tree(directory.directory)
        if not known:
            raise OSError("Simulated stop, to look at what is left")

    patch.setattr(History, "clear_unfinished", clear)


def drop_exact_copies_in_a_rollback(patch):
    def drop(history, *_):
        for step in history.steps().values():
            remove_item(step, "exact")

    patch.setattr(History, "set_aside", drop)


def go_back_to_the_seed(patch):
    patch.setattr("yalm_jax.train.stability.rollback.Remedies.places", lambda *_: [])


@pytest.mark.parametrize(
    ("behaviour", "name", "complaint"),
    [
        (clear_what_is_not_listed, "resume_and_save", "was lost"),
        (drop_exact_copies_in_a_rollback, "rollback", "exact was lost"),
        (go_back_to_the_seed, "rollback", "back to the seed"),
    ],
)
def test_the_sweep_fails_for_a_trainer_that_loses_checkpoints(world, monkeypatch, behaviour, name, complaint):
    behaviour(monkeypatch)
    scenario = SCENARIOS[name]
    scenario.prepare(world)
    with pytest.raises(AssertionError, match=complaint):  # noqa: PT012
        for _ in outcomes(world, scenario):
            check_invariants(world, scenario)


READERS = {
    "ls": "ckpt ls {run} --json",
    "verify": "ckpt verify {run}",
    "export": "ckpt export {run} --steps=20: --format=safetensors --weights-only --out={out}",
    "average": "ckpt average {run} --steps=20:28 --out={out}",
    "copy": "ckpt copy {run} {out}",
    "eval": "eval {run} --steps=24: --json --max-tokens=8",
    "cooldown": "cooldown {run} --step=24 --steps=4 --out={out}",
}
OVERTAKEN = "dropped|rolled back|has no step|names only"


def drop_old_steps(world):
    world.train(36, None, "checkpoint.keep_last=1")


def go_another_way(world):
    roll_back_by_hand(world.run, 20, [(21, 22)], 0.5, None)
    world.train(NEWEST)


@pytest.fixture(scope="module")
def futures(prepared):
    """For each way in which the run goes on: its files after each change, the last being the end."""
    (world, start), found = prepared, {}
    for action in (drop_old_steps, go_another_way):
        world.load(start)
        world.poisoned_position, moments = None, found.setdefault(action, [])
        world.faulty.arm(before_change=lambda moments=moments: moments.append(world.medium.snapshot()))
        action(world)
        moments.append(world.medium.snapshot())
    return found


@pytest.fixture
def read(world, tmp_path, capsys, monkeypatch):
    """Runs a reader, and gives what it made. That is None after a refusal that blames the live run."""
    out = tmp_path / "out"
    for attribute in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger := logging.getLogger("yalm_jax"), attribute, getattr(logger, attribute))

    def run(name):
        shutil.rmtree(out, ignore_errors=True)
        with pytest.raises(SystemExit) as stopped:
            main(READERS[name].format(run=world.run, out=out).split())
        printed, said = capsys.readouterr()
        assert not re.search("damaged|missing|checksum|unfinished", printed + said), printed + said
        if stopped.value.code:
            assert name not in ("ls", "verify"), said
            assert re.search(OVERTAKEN, said), said
            return None
        if name == "eval":
            return {(row["step"], row["loss"]) for row in map(json.loads, printed.splitlines())}
        if name in ("copy", "cooldown"):
            steps = RunFolder(out).history.steps().values()
            assert not any(problems_of(step, Verifier()) for step in steps)
            assert max(step.number for step in steps) >= 20, "it would train from the seed"
        if name == "cooldown":  # its step and its skips must be of one history
            return {(manifest_of(out / "checkpoints", 24).id, str(RunFolder(out).read_rollback_log().skips))}
        files = {"export": "*.safetensors", "average": "**/c/**/*"}.get(name, "nothing")
        return {(str(file), file.read_bytes()) for file in out.glob(files) if file.is_file()}

    return run


def some(values, count):
    values = list(values)
    return values if ALL_FAULTS else values[len(values) // (2 * count) :: max(1, len(values) // count)]


@pytest.mark.parametrize("name", READERS)
def test_a_reader_that_the_run_overtakes_sees_one_history_or_says_so(world, futures, read, name):
    def read_without_exact_copies():
        for step in (24, NEWEST):
            History(f"{world.run}/checkpoints").drop_item(str(step), "exact")
        return read(name)

    start = world.save()
    before = read(name)
    count = len(world.faulty.operations)
    world.load(start)
    lossy = read_without_exact_copies()
    assert name not in ("export", "average", "eval") or before != lossy

    for action, moments in futures.items():
        world.medium.load(moments[-1])
        after = read(name)
        if name in ("export", "eval") and action is go_another_way:
            # A step whose exact copy was replaced as it was opened is read from the new compressed one.
            after |= read_without_exact_copies()
        for k in some(range(count), 1 if name == "eval" else 4):
            world.load(start)

            def overtake(*_, k=k, end=moments[-1]):
                if len(world.faulty.operations) == k:
                    world.medium.load(end)

            with mock.patch.object(storage, "observers", [overtake]):
                found = read(name)
            histories = before if name == "average" else before | lossy, after or set()
            assert any((found or set()) <= one for one in histories), f"{action.__name__} at {k}"


@pytest.mark.parametrize("name", ["ls", "verify", "export", "copy"])
def test_a_reader_finds_no_damage_between_any_two_changes_of_a_run(world, futures, read, name):
    for k, files in some(enumerate(futures[drop_old_steps]), 8):
        world.medium.load(files)
        assert read(name) is not None, f"after change {k}"


def test_no_command_writes_beside_a_live_run(world, yalm, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(3, "f4")}, tmp_path / "step_100.safetensors")
    with open_run(configure(world.run, world.tokens, 32)):
        before = outline(world)
        for command in (
            ("ckpt", "thin", world.run, "--keep-last=1"),
            ("ckpt", "compress", tmp_path, "--out", f"{world.run}/checkpoints"),
            ("rollback", world.run, "--to=20"),
        ):
            assert "already using" in yalm(*command, code=1).err
        assert outline(world) == before
