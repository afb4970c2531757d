"""Dropping steps from a chain without hard links, on storage whose every operation fails in turn."""

import contextlib
import functools

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.train.simulation import CHANGES, Bucket, Disk, Faulty
from yalm_jax import excp, storage
from yalm_jax.config.schema import CheckpointConfig
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.saving.saved import SavedSteps, survey
from yalm_jax.train.stability.watchdog import Watchdog


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Steps 1 to 9. The keyframes are 1, 4 and 7, and each other step is decoded from those back to one."""
    folder, chain = tmp_path_factory.mktemp("run"), excp.Chain(keyframe_every=3, exact=0)
    weights = np.random.default_rng(0).normal(0, [[[1]]] + [[[0.01]]] * 8, (9, 8, 8)).astype("f4").cumsum(0)
    options = ocp.CheckpointManagerOptions(preservation_policy=excp.KeepAncestors(chain))
    with pytest.MonkeyPatch.context() as patch, ocp.CheckpointManager(folder, options=options) as manager:
        patch.setattr(storage, "link", lambda *_: False)
        for step, weight in enumerate(weights, 1):
            manager.save(step, args=excp.Save({"params": {"w": weight}}, chain))
            manager.wait_until_finished()
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(params=["disk", "bucket"])
def medium(request, files, tmp_path, monkeypatch):
    medium = Disk(tmp_path) if request.param == "disk" else Bucket()
    medium.faulty = Faulty(medium)
    monkeypatch.setitem(storage.mounts, medium.root, medium.faulty)
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    monkeypatch.setattr("os.fsync", lambda _: None)
    for path, content in files.items():
        storage.write(f"{medium.root}/checkpoints/{path}", content)
    return medium


def drop(medium, fallback=9, milestone=None, **keeping):
    history = RunFolder(medium.root).history
    if milestone:
        history.pin(lambda step: step == milestone)
    saved = SavedSteps(history, CheckpointConfig(exact=0, **keeping), Watchdog(0), survey(history))
    saved.healthy_until = fallback
    saved.drop_unwanted(is_ending=lambda: False)


def whole_steps(medium):
    steps = RunFolder(medium.root).history.steps()
    assert not any(Verifier().problem(f"{step.directory}/default") for step in steps.values())
    return list(steps)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep_last": 1}, [7, 8, 9]),
        ({"keep_last": 5}, [4, 5, 6, 7, 8, 9]),
        ({"keep_every": 5}, [4, 5, 7, 8, 9]),
        ({"keep_last": 1, "milestone": 2}, [1, 2, 7, 8, 9]),
        ({"keep_last": 1, "fallback": 6}, [4, 5, 6, 7, 8, 9]),
        ({"keep_last": 1, "fallback": 0}, list(range(1, 10))),
    ],
)
def test_what_stays(medium, options, expected):
    drop(medium, **options)
    assert whole_steps(medium) == expected


def test_nothing_goes_if_a_kept_steps_needs_are_unknown(medium, caplog):
    storage.write(f"{medium.root}/checkpoints/5/default/manifest", b"rotten")
    drop(medium, keep_every=5)
    assert "Old steps stay for now" in caplog.text
    assert len(RunFolder(medium.root).history.steps()) == 9


def test_no_fault_harms_a_step_that_is_left(medium):
    action = functools.partial(drop, medium, keep_every=5)
    start, outcomes = medium.snapshot(), []
    medium.faulty.arm(before_change=lambda: outcomes.append(medium.snapshot()))  # as a kill would leave it
    action()
    for k, (operation, _) in enumerate(medium.faulty.operations):
        for takes_effect in {False, operation in CHANGES}:
            medium.load(start)
            medium.faulty.arm([k], takes_effect)
            with contextlib.suppress(OSError):
                action()
            outcomes.append(medium.snapshot())
    medium.faulty.arm()
    distinct = {frozenset(outcome): outcome for outcome in outcomes}
    assert len(distinct) > 8
    for outcome in distinct.values():
        medium.load(outcome)
        assert {4, 5, 7, 8, 9} <= set(whole_steps(medium))
        RunFolder(medium.root).history.clear_unfinished()
        action()
        assert {path.partition("/")[0] for path in storage.files(f"{medium.root}/checkpoints")} == set(
            "45789"
        )
