"""What a fork, a cooldown and the guard make of a run's folder. Nothing here trains."""

import dataclasses

import numpy as np
import pytest

from yalm_jax import excp
from yalm_jax.config.curriculum import Stage
from yalm_jax.config.parse import LAST_LAUNCH, load_config
from yalm_jax.config.schema import CheckpointConfig, Config
from yalm_jax.data.config import DataConfig, MixtureStage, SourceConfig
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.errors import UserError
from yalm_jax.excp.format.steps import remove_step
from yalm_jax.excp.history import History
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.schedules import scheduled_rate
from yalm_jax.run import rewind
from yalm_jax.run.cooldown import fork_cooldown
from yalm_jax.run.corpus import find_corpus
from yalm_jax.run.folder import CONFIG, RunFolder
from yalm_jax.run.phases import Facts, Phases
from yalm_jax.run.record import read_phases, read_record
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.train.stability.rollback import is_new_trouble

pytestmark = pytest.mark.quick


def token_file(path, size=1000):
    path.parent.mkdir(exist_ok=True)
    (np.arange(size, dtype="<u2") % 200 + 4).tofile(path)
    return str(path)


def launch(run, step, facts=None, **changes):
    """Records what a launch at this step would, and returns its config."""
    config = dataclasses.replace(run.read_config(), **changes)
    before = read_phases(run) if step else Phases(facts=facts or Facts())
    run.record_phases(before.replanned(config, find_corpus(config.data), RollbackLog(), step, 32 * step))
    run.record_setup(config, ByteTokenizer())
    return config


@pytest.fixture
def run(tmp_path):
    """It has saved step 10, with 32 tokens in each step."""
    run, data = RunFolder(tmp_path / "run"), DataConfig(path=token_file(tmp_path / "web.bin"))
    run.record_setup(Config(data=data, batch_size=4, seq_len=8), ByteTokenizer())
    (item := run.path / "checkpoints/10/exact").mkdir(parents=True)
    excp.Handler().save(item, args=excp.Save({"w": np.ones(4, "f4")}, excp.Chain("lossless")))
    return run


def test_no_fork_is_made_of_a_step_that_is_dropped_meanwhile(run, tmp_path, monkeypatch):
    def after_a_drop(*arguments, real=History.fork):
        remove_step(run.steps()[10])
        return real(*arguments)

    monkeypatch.setattr(History, "fork", after_a_drop)
    with pytest.raises(UserError, match="was dropped"):
        rewind.roll_back_by_hand(run.address, 10, [], None, fork := str(tmp_path / "fork"))
    monkeypatch.undo()
    assert rewind.roll_back_by_hand(run.address, 0, [], None, fork).has(CONFIG)


def test_no_fork_is_made_of_a_copy_that_does_not_restore(run, tmp_path, monkeypatch):
    def copy_badly(*arguments, real=History.fork):
        real(*arguments)
        (tmp_path / "fork/checkpoints/10/exact/manifest").write_bytes(b"cut")

    monkeypatch.setattr(History, "fork", copy_badly)
    with pytest.raises(UserError, match="no fork"):
        rewind.roll_back_by_hand(run.address, 10, [], None, str(tmp_path / "fork"))


def test_a_run_that_begins_in_an_unfinished_fork_has_the_skips_that_its_resume_would_find(tmp_path):
    (folder := RunFolder(tmp_path)).record_rollback_log(RollbackLog(skips=[(0, 32)]))
    assert read_record(folder).with_data(folder).rollback_log.skips == [(0, 32)]


def test_a_rollback_and_a_cooldown_need_no_log(run, tmp_path):
    launch(run, 0)
    for _ in range(2):  # the same words again skip nothing more
        rewind.roll_back_by_hand(run.address, 10, [(12, 13)], 0.5, None)
        for log in (run.events, run.metrics):
            log.path.unlink()
    assert run.read_rollback_log().skips == [(11 * 32, 13 * 32)]
    assert fork_cooldown(run.address, 10, 5, str(tmp_path / "cool")).read_rollback_log().lr_factor == 1


def test_a_cooldown_finds_sources_that_have_moved_since_its_step(run, tmp_path):
    def data(folder):
        paths = token_file(folder / "a.bin"), token_file(folder / "b.bin", 2000)
        return DataConfig(sources=(SourceConfig(paths[0], 1, "a"), SourceConfig(paths[1], 0, "b")))

    launch(run, 0, data=data(tmp_path / "old"))
    moved = launch(run, 10, data=data(tmp_path / "new"))
    assert fork_cooldown(run.address, 10, 5, str(tmp_path / "cool")).read_config().data == moved.data


@pytest.mark.parametrize(("until", "shape"), [(12, (2, 8)), (10, (4, 4)), (9, (4, 8))])
def test_a_cooldown_keeps_its_steps_batch_and_mixture(run, tmp_path, until, shape):
    sources = tuple(SourceConfig(token_file(tmp_path / f"{n}.bin", 1000 * n), n) for n in (1, 2))
    data = DataConfig(sources=sources, schedule=(MixtureStage(5, (3, 0)), MixtureStage(10, (0, 1))))
    launch(run, 0, data=data, curriculum=(Stage(until, *shape),))
    cool = fork_cooldown(run.address, 10, 50, str(tmp_path / "cool")).read_config()
    assert cool.stages().shapes(11, 60) == [shape]
    assert dataclasses.replace(cool, batch_size=16).stages().shapes(11, 60) == [(16, shape[1])]
    assert {cool.data.weights_at(step) for step in range(11, 61)} == {(3, 0)}


@pytest.mark.parametrize(("steps", "last_rate"), [(100, 0.1), (10, 0)])
def test_a_cooldown_from_the_floor_falls_to_zero(run, tmp_path, steps, last_rate):
    launch(run, 0, steps=steps, optimizer=OptimizerConfig(lr=1, warmup=0))
    cool = fork_cooldown(run.address, 10, 5, str(tmp_path / "cool")).read_config()
    assert scheduled_rate(cool.optimizer, cool.steps, 15) == pytest.approx(last_rate)


def test_a_budgets_config_has_no_steps_to_edit_in_vain(run):
    launch(run, 0, tokens=640, steps=20)
    assert "\nsteps:" not in (run.path / CONFIG).read_text()
    assert [load_config(run.path / name).steps for name in (CONFIG, LAST_LAUNCH)] == [20, 20]


@pytest.mark.parametrize(
    ("options", "step", "is_new"),
    [
        ({"every": 1000}, 1500, False),
        ({"every": 500}, 1500, True),
        ({"every": 10**6, "keep_every": 500}, 1500, True),
        ({"every": 10**6}, 1500, False),
        ({"every": 10**6}, 1900, True),
        ({"every": 10**6, "minutes": None}, 1900, False),
    ],
)
def test_tries_are_counted_anew_after_an_interval_between_saves(options, step, is_new):
    assert is_new_trouble(CheckpointConfig(**options), 850, step) == is_new
