"""Where a run stops after SIGTERM. The same scenes play in one process, and in the second of two."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import Future
from pathlib import Path

import jax
import pytest

from tests.helpers import ROOT, events, free_ports, values
from tests.train.small_runs import (  # noqa: F401
    fit,
    fit_in,
    poison,
    saved,
    shared_programs,
    tokens,
    unbroken,
)
from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel import cluster
from yalm_jax.run.folder import RunFolder
from yalm_jax.train import loop, pipeline, setup
from yalm_jax.train.monitor.evaluation import Evaluator
from yalm_jax.train.monitor.metrics import MetricsWriter
from yalm_jax.train.saving.saver import Saver

# ruff: noqa: F811
pytestmark = pytest.mark.xdist_group("small_runs")


def preempt():
    if jax.process_index() == jax.process_count() - 1:
        signal.raise_signal(signal.SIGTERM)


def before(patch, owner, name, condition=lambda *_: True):
    real = getattr(owner, name)

    def wrapped(*arguments):
        if condition(*arguments):
            preempt()
        return real(*arguments)

    patch.setattr(owner, name, wrapped)


def in_a_slow_step(patch):
    def fetch(writer, row, real=MetricsWriter._fetch):
        if row["step"] == 3:
            time.sleep(0.2)  # by now the next step would be queued, were it not held back
            preempt()
        time.sleep({2: 1.5, 3: 0.5}.get(row["step"], 0))
        return real(writer, row)

    patch.setattr(pipeline, "LEAD_SECONDS", 0)
    patch.setattr(MetricsWriter, "_fetch", fetch)


def in_a_short_step(patch):
    before(patch, MetricsWriter, "write", lambda _, row: row["step"] == 4)


def in_an_evaluation(patch):
    before(patch, Evaluator, "validate")


def just_before_a_save(patch):
    before(patch, MetricsWriter, "write", lambda _, row: row["step"] == 10)


def in_a_save(patch):
    before(patch, Saver, "save")


def in_a_rollback(patch):
    poison(patch, 14)
    before(patch, loop, "roll_back")


def in_the_step_that_raises_an_alarm(patch):
    poison(patch, 14)
    before(patch, MetricsWriter, "write", lambda _, row: row["step"] == 14)


def in_the_last_step(patch):
    before(patch, MetricsWriter, "write", lambda _, row: row["step"] == 23)


SCENES = {
    in_a_slow_step: 3,
    in_a_short_step: 5,
    in_an_evaluation: 7,
    just_before_a_save: 10,
    in_a_save: 10,
    in_a_rollback: 10,
    in_the_step_that_raises_an_alarm: 10,
    in_the_last_step: 24,
}
"""Each with the step at which the run stops."""
IN_A_JOB = in_a_slow_step, in_an_evaluation, in_a_save, in_a_rollback, in_the_last_step


def play(scene, tokens, run, *overrides):
    with pytest.MonkeyPatch.context() as patch:
        scene(patch)
        return fit_in(tokens, run, *overrides)


@pytest.mark.parametrize("scene", SCENES)
def test_the_running_step_is_the_one_saved(scene, tokens, fit, unbroken, tmp_path):
    result, step = play(scene, tokens, tmp_path), SCENES[scene]
    assert (result.step, result.signal) == (step, None if step == 24 else signal.SIGTERM)
    assert saved(tmp_path).endswith((f"{step}!", f"{step}*"))
    assert [event["step"] for event in events(tmp_path, "save")].count(step) == 1
    assert len(values(tmp_path)) == step
    if not events(tmp_path, "rollback"):
        fit()
        assert values(tmp_path) == values(unbroken)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_stop_in_a_save_without_an_exact_copy_still_leaves_one(fit, tmp_path, monkeypatch, is_compressed):
    def save(saver, *arguments, real=Saver.save):
        if not is_compressed:
            preempt()
        real(saver, *arguments)
        saver.wait()
        preempt()

    monkeypatch.setattr(Saver, "save", save)
    fit("checkpoint.exact=0")
    assert saved(tmp_path) == ("10*" if is_compressed else "10!")


def test_the_state_is_written_beside_the_logs_and_commits_after_them(fit, tmp_path, monkeypatch):
    found = []

    def publish(folder, real=RunFolder.publish):
        if threading.current_thread() is not threading.main_thread():
            deadline = time.monotonic() + 30
            while not list(tmp_path.glob("checkpoints/*/exact/state.0")) and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.3)
            found.extend(file.name for file in tmp_path.glob("checkpoints/*/exact/*"))
        real(folder)

    monkeypatch.setattr(RunFolder, "publish", publish)
    fit("stop_at=2")
    assert ("state.0" in found, "manifest" in found) == (True, False)


def test_a_signal_to_one_process_stops_both_at_one_step(tokens, tmp_path):
    command = [sys.executable, __file__, tokens, tmp_path, f"127.0.0.1:{free_ports(1)[0]}"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    both = [subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE) for rank in "01"]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in both]
    finally:
        for process in both:
            process.kill()
    assert [process.returncode for process in both] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    for scene, step in zip(IN_A_JOB, first, strict=True):
        # Process 0 may launch one more step before it hears, unless that is held back.
        may_run_on = scene in (in_an_evaluation, in_a_save)
        assert SCENES[scene] <= step <= SCENES[scene] + may_run_on, scene.__name__
        assert saved(tmp_path / scene.__name__).endswith((f"{step}!", f"{step}*"))
    assert values(tmp_path / "resumed") == values(tmp_path / "in_the_last_step")[:9]


@pytest.mark.parametrize(
    ("seconds", "rows", "held"),
    [
        ([], 1, None),
        ([20], 1, 19.5),
        ([3, 20], 1, 19.5),
        ([20, 3], 1, 2.5),
        ([0.4, 0.4], 1, 0),
        ([20], 2, None),
    ],
)
def test_a_launch_is_held_until_the_running_step_is_about_to_end(monkeypatch, seconds, rows, held):
    """Steps of one row have taken these seconds. None stands for a wait until the running one has ended."""
    now, waits = types.SimpleNamespace(value=0.0), []
    monkeypatch.setattr(pipeline, "time", types.SimpleNamespace(monotonic=lambda: now.value))
    monkeypatch.setattr(pipeline, "wait", lambda _, timeout=None: waits.append(timeout))
    paced = pipeline.Pacer()
    steps = [paced.launch(Shape(size, 8), Future) for size in [*[1] * len(seconds), rows]]
    for step, taken in zip(steps, seconds, strict=False):
        now.value += taken
        step.set_result({})
    paced.hold()
    assert waits == ([] if held == 0 else [held])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_childs_signal_does_not_stop_training(fit):
    def on_step(row):
        if row["step"] == 3:
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            os.waitpid(child, 0)

    result = fit(on_step=on_step)
    assert (result.step, result.signal) == (24, None)


def play_all_in_a_job(tokens, folder, coordinator, rank):
    cluster.join(cluster.Flags(coordinator, 2, int(rank)))
    setup.TrainingPrograms = shared_programs
    steps = [play(scene, tokens, Path(folder, scene.__name__), "mesh.fsdp=2").step for scene in IN_A_JOB]
    play(in_a_short_step, tokens, Path(folder, "resumed"), "mesh.fsdp=2")
    fit_in(tokens, Path(folder, "resumed"), "mesh.fsdp=2", "stop_at=9")
    print(json.dumps(steps))


if __name__ == "__main__":
    play_all_in_a_job(*sys.argv[1:])
