"""Saves by the clock, which here calls at chosen steps."""

import contextlib
import json
import shutil
import threading

import pytest

import yalm_jax
from tests.helpers import ROOT, assert_same_bits, events, values
from tests.train.simulation import CHANGES, Bucket, Disk, Faulty
from tests.train.small_runs import fit, fit_in, poison, saved, tokens, unbroken  # noqa: F401
from yalm_jax import storage
from yalm_jax.config.parse import load_config, shipped_configs
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.codecs.tiled import encoder
from yalm_jax.excp.format.steps import Step
from yalm_jax.excp.history.marks import is_clock_step
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.model_source import ModelSource
from yalm_jax.train.loop import Trainer
from yalm_jax.train.saving.saver import Saver
from yalm_jax.train.stability import signals

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("small_runs")


class Crash(Exception):
    pass


def crash_at(step):
    def on_step(row):
        if row["step"] == step:
            raise Crash

    return on_step


@pytest.fixture
def clock(monkeypatch):
    """A set of the steps that the clock saves. It takes two steps to be heard."""
    steps = set()

    def launch(trainer, *arguments, real=Trainer.run_step):
        monkeypatch.setattr(signals.SaveClock, "asked", trainer.state.progress.step + 2 in steps)
        return real(trainer, *arguments)

    monkeypatch.setattr(Trainer, "run_step", launch)
    return steps


@pytest.fixture
def crashed(fit, clock, monkeypatch):
    """Trains with the clock's saves at some steps, until a crash at which no save is under way."""

    def train(steps, end, *overrides):
        def is_writing(saver):
            saver.wait()
            return False

        clock.update(steps)
        with monkeypatch.context() as patch, pytest.raises(Crash):  # noqa: PT012
            patch.setattr(Saver, "is_writing", is_writing)
            fit(*overrides, on_step=crash_at(end))
        clock.clear()

    return train


def test_every_shipped_config_saves_by_the_clock():
    assert {load_config(name).checkpoint.minutes for name in shipped_configs() if "yalm" in name} == {10}


def test_the_clock_calls_after_its_minutes_unless_a_save_is_being_written(monkeypatch):
    def asks(clock, seconds):
        with monkeypatch.context() as patch:
            patch.setattr(signals.time, "monotonic", lambda: clock._since + seconds)
            return clock.asked

    clock = signals.SaveClock(10)
    assert (asks(clock, 599), asks(clock, 601), asks(signals.SaveClock(None), 1e9)) == (False, True, False)
    clock.may_ask = False
    assert not asks(clock, 601)


@pytest.mark.parametrize(
    ("setting", "at_the_crash", "at_the_end"),
    [
        ("checkpoint.exact=1", "10* 13c 16c", "10 20 24*"),
        ("checkpoint.exact=2", "10* 13c 16c", "10 20* 24*"),
        ("checkpoint.codec=lossless", "10 13c 16c", "10 20 24"),
        ("checkpoint.exact=0", "10 13c 16c", "10 20 24"),
        ("checkpoint={every: 7, keep_last: 2}", "7 14* 16c", "21 24*"),
        ("checkpoint.exact_every=8", "8* 10* 13c 16*", "8* 10 16* 20 24*"),
        ("guard.enabled=false", "10* 16c", "10 20 24*"),
    ],
)
def test_a_crash_costs_the_steps_since_the_clocks_save_and_the_history_has_none_of_them(
    fit, crashed, unbroken, tmp_path, setting, at_the_crash, at_the_end
):
    crashed({3, 6, 13, 16}, 17, setting)
    assert saved(tmp_path) == at_the_crash
    fit(setting)
    assert saved(tmp_path) == at_the_end
    assert RunFolder(tmp_path).history.has_first_step() == ("keep_last" not in setting)
    assert [(event["step"], event["kind"]) for event in events(tmp_path, "resume")] == [(16, "exact")]
    assert values(tmp_path) == values(unbroken)
    if setting == "checkpoint.exact=1":
        assert_same_bits(*(restore_item(f"{run}/checkpoints/24/default") for run in (tmp_path, unbroken)))


def test_a_clock_step_stays_until_a_later_one_is_healthy_and_a_rollback_takes_it(
    fit, clock, yalm, tmp_path, monkeypatch
):
    clock.update({13, 17})
    poison(monkeypatch, 18)
    fit("stop_at=22")
    assert events(tmp_path, "rollback")[0]["to_step"] == 13
    assert (saved(tmp_path), saved(tmp_path / "abandoned/1")) == ("10 20* 22*", "17c")
    yalm("ckpt", "verify", tmp_path)


def test_the_clock_does_not_wait_for_the_codec(fit, clock, tmp_path, monkeypatch):
    released, found = threading.Event(), []

    def measure_tile(*arguments, real=encoder.Tile):
        assert released.wait(60)
        return real(*arguments)

    def save_by_clock(saver, step, state, real=Saver.save_by_clock):
        real(saver, step, state)
        saver._writing[-1].result()
        found.append(saved(tmp_path))
        released.set()

    monkeypatch.setattr(encoder, "Tile", measure_tile)
    monkeypatch.setattr(Saver, "save_by_clock", save_by_clock)
    clock.add(13)
    fit("stop_at=14")
    assert found == ["10! 13c"]


def test_the_clocks_failed_saves_do_not_stop_the_run_or_cost_the_last_good_one(
    crashed, tmp_path, monkeypatch
):
    def write(address, content, real=storage.write):
        if address.endswith("by_clock.json") and "/2." not in address:
            raise OSError("No space left on device")
        real(address, content)

    monkeypatch.setattr(storage, "write", write)
    crashed({2, 4, 6, 8}, 10)
    assert [event["step"] for event in events(tmp_path, "save_failed")] == [4, 6, 8]
    assert saved(tmp_path) == "2c"


@pytest.mark.parametrize("change", [{"id": "0123456789ab"}, {"version": 2}, "{", None])
def test_without_a_sure_mark_a_step_is_compressed_and_stays(fit, crashed, tmp_path, change):
    crashed({3}, 4)
    mark = tmp_path / "checkpoints/3/exact/by_clock.json"
    if change is None:
        mark.unlink()
    else:
        mark.write_text(change if change == "{" else json.dumps(json.loads(mark.read_text()) | change))
    fit("stop_at=13")
    assert saved(tmp_path) == "3 10* 13*"


def test_the_other_commands_take_a_clock_step(crashed, yalm, tmp_path, tmp_path_factory):
    crashed({13, 16}, 17)
    out = tmp_path_factory.mktemp("out")
    assert yalm_jax.load(tmp_path).step == 16
    select = ModelSource(tmp_path).select
    assert (select("all"), select("10,13"), select("11:")) == ([10], [10, 13], [13, 16])
    listing = json.loads(yalm("ckpt", "ls", tmp_path, "--json").out)
    assert [entry["step"] for entry in listing["checkpoints"] if entry["kind"] == "exact"] == [10, 13, 16]
    assert listing["clock_steps"] == [13, 16]
    yalm("ckpt", "verify", tmp_path)
    yalm("ckpt", "copy", tmp_path, out / "copy")
    yalm("ckpt", "thin", out / "copy", "--keep-last=1")
    assert saved(out / "copy") == saved(tmp_path) == "10* 13c 16c"
    yalm("cooldown", tmp_path, "--steps=8", "--out", out / "cool")
    yalm("train", out / "cool/config.yaml")
    assert saved(out / "cool") == "16 20 24*"


def test_the_frozen_mark_is_still_sure(tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/frozen/clock_step_v1.zip", tmp_path)
    assert is_clock_step(Step(str(tmp_path), "3"))
    assert restore_item(f"{tmp_path}/3/exact")["progress"]["step"] == 3


@pytest.mark.parametrize("kind", [Disk, Bucket])
def test_no_failure_on_the_way_to_a_deletion_costs_the_step_that_replaces_it(
    tokens, clock, tmp_path, monkeypatch, kind
):
    """Steps 3 and 5 are the clock's. A launch reads their marks, finds 5 healthy, and deletes 3."""
    medium = Disk(tmp_path) if kind is Disk else Bucket()
    faulty, run = Faulty(medium), f"{medium.root}/run"
    monkeypatch.setitem(storage.mounts, medium.root, faulty)
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    clock.update({3, 5})
    with pytest.raises(Crash):
        fit_in(tokens, run, on_step=crash_at(6))
    start, saver = medium.snapshot(), []
    monkeypatch.setattr(Saver, "__init__", lambda *a, real=Saver.__init__: saver.append(a) or real(*a))
    with pytest.raises(Crash):
        fit_in(tokens, run, on_step=crash_at(6))
    (_, *arguments), *_ = saver

    def delete():
        with Saver(*arguments).running() as one:
            one.mark_healthy(5)

    outcomes = []
    faulty.arm(before_change=lambda: outcomes.append(medium.snapshot()))  # as a kill would leave it
    delete()
    operations = faulty.operations
    assert saved(run) == "5c"
    for k, (operation, _) in enumerate(operations):
        for takes_effect in {False, operation in CHANGES}:
            medium.load(start)
            faulty.arm([k], takes_effect)
            with contextlib.suppress(OSError):
                delete()
            outcomes.append(medium.snapshot())
    faulty.arm()
    distinct = {frozenset(outcome): outcome for outcome in outcomes}
    assert len(distinct) > 2
    for outcome in distinct.values():
        medium.load(outcome)
        assert saved(run) in ("3c 5c", "5c")
        assert not any(
            Verifier().problem(f"{one.directory}/exact") for one in RunFolder(run).history.steps().values()
        )


def test_thin_keeps_as_much_of_the_history_beside_a_clock_step(crashed, yalm, tmp_path):
    crashed({18}, 19, "checkpoint.every=5")
    yalm("ckpt", "thin", tmp_path, "--keep-last=2", "--drop-exact")
    assert list(RunFolder(tmp_path).history.steps()) == [10, 15, 18]


def test_a_new_run_starts_from_a_step_that_its_source_keeps(crashed, tokens, tmp_path, tmp_path_factory):
    crashed({13, 16}, 17)
    fit_in(tokens, new := tmp_path_factory.mktemp("new"), f"init.path={tmp_path}", "stop_at=1")
    assert RunFolder(new).read_config().init.step == 10


def test_a_clock_step_that_becomes_a_milestone_stays(crashed, fit, tmp_path):
    crashed({13, 16}, 17)
    fit("checkpoint.exact_every=16")
    assert saved(tmp_path) == "10 16* 20 24*"
