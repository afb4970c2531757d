"""Faults in real runs, and going back by hand."""

import math
import shutil

import jax
import numpy as np
import pytest

import yalm_jax
from tests.helpers import (
    assert_same_bits,
    events,
    fingerprint,
    flip_byte,
    json_lines,
    programs_of,
    random_rows,
    values,
)
from yalm_jax.config.curriculum import Shape
from yalm_jax.data.stream import TokenStream
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.train.loop import Trainer
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.stability.guard import Alarm, Guard
from yalm_jax.train.step import Controls

pytestmark = pytest.mark.xdist_group("rollbacks")

SETTINGS = (
    *("steps=90", "precision=fp32", "curriculum=[]", "batch_size=16", "seq_len=16", "mesh.fsdp=1"),
    *(
        "optimizer.lr=0.05",
        "data.stdlib_chars=100000",
        "eval.every=90",
        "checkpoint={every: 20, probe_tokens: 0}",
    ),
)
SHAPE = Shape(16, 16)
TOKENS = SHAPE.tokens


@pytest.fixture
def train(yalm):
    return lambda run, *more, code=0: yalm("train", "tiny", f"run_dir={run}", *SETTINGS, *more, code=code)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    from yalm_jax.config.parse import load_config
    from yalm_jax.train.launch import open_run

    folder = tmp_path_factory.mktemp("runs") / "healthy"
    with open_run(load_config("tiny", [f"run_dir={folder}", *SETTINGS])) as run:
        run.train()
    assert [event["event"] for event in json_lines(folder / "events.jsonl")] == [
        "start",
        *["save"] * 5,
        "finish",
    ]
    return folder


@pytest.fixture
def copy(healthy, tmp_path):
    return shutil.copytree(healthy, tmp_path / "copy")


@pytest.fixture
def garbage(monkeypatch):
    """Puts bytes that Python's source never has in place of the data of some steps of a healthy run."""

    def spoil(first, last, spoiled=slice(None)):
        def rows(stream, position, count, length, real=TokenStream.rows):
            found = real(stream, position, count, length)
            if (first - 1) * TOKENS <= position < last * TOKENS:
                for array, noise in zip(found[:2], random_rows(count, length, position), strict=True):
                    array[spoiled] = 128 + noise[spoiled] // 2
            return found

        monkeypatch.setattr(TokenStream, "rows", rows)

    return spoil


@pytest.fixture
def poison(monkeypatch):
    """Writes a NaN into layer 1 after each of these steps in turn."""

    def arrange(*steps):
        due = list(steps)

        def launch(run, *arguments, real=Trainer.run_step):
            if due[:1] == [run.state.progress.step]:
                ffn_out = run.state.arrays["params"]["blocks"]["ffn_out"]
                ffn_out["kernel"] = ffn_out["kernel"].at[1, 0, 0].set(math.nan)
                due.pop(0)
            return real(run, *arguments)

        monkeypatch.setattr(Trainer, "run_step", launch)

    return arrange


def exact_steps(run):
    return sorted(int(path.parent.name) for path in run.glob("checkpoints/*/exact"))


@pytest.mark.parametrize("fault", ["gradient", "limit"])
def test_a_skipped_step_changes_nothing_but_the_schedule(fault):
    programs = programs_of(*SETTINGS, "precision=fp16")
    step, batch = programs.compile_step(SHAPE), programs.batcher.place(*random_rows(*SHAPE))
    state, _ = step(programs.initial_state(), batch, programs.place_controls())
    before = jax.tree.map(np.array, state)
    controls = Controls(loss_scale=2.0**40) if fault == "gradient" else Controls(max_loss=1)
    state, metrics = step(state, batch, programs.place_controls(controls))
    assert (metrics["skipped"], np.isfinite(metrics["grad_norm"])) == (True, fault == "limit")
    assert state["opt_state"]["rate"].count == 2
    assert_same_bits(*((one["params"], one["opt_state"]["adam"]) for one in (state, before)))


def test_fp16_finds_its_loss_scale_and_trains_as_fp32_does(train, healthy, tmp_path, monkeypatch):
    monkeypatch.setattr("yalm_jax.train.state.STEPS_TO_DOUBLE", 3)
    train(tmp_path, "precision=fp16")
    rows = values(tmp_path)
    assert len(events(tmp_path, "skip")) == sum(row["skipped"] for row in rows) > 0
    assert not events(tmp_path, "rollback")
    assert max(row["loss_scale"] for row in rows) > rows[0]["loss_scale"]
    assert rows[0]["grad_norm"] == pytest.approx(values(healthy)[0]["grad_norm"], rel=0.01)
    assert rows[-1]["val_loss"] == pytest.approx(values(healthy)[-1]["val_loss"], rel=0.1)


def test_a_lone_spike_is_skipped(train, garbage, tmp_path):
    garbage(70, 70)
    train(tmp_path)
    assert [event["step"] for event in events(tmp_path, "skip")] == [70]
    assert not events(tmp_path, "rollback")


def test_a_batch_that_is_only_partly_hard_is_trained_on(train, garbage, healthy, tmp_path):
    garbage(70, 70, slice(8))
    train(tmp_path)
    assert values(tmp_path)[69]["loss"] > 1.5 * values(healthy)[69]["loss"]
    assert not events(tmp_path, "skip") + events(tmp_path, "rollback")


def test_a_dismissed_alarm_leaves_no_trace(train, healthy, tmp_path, monkeypatch):
    def observe(guard, row, real=Guard.observe, **options):
        real(guard, row, **options)
        alarm = Alarm("rise", row["step"], row["position"], 45, "loss", None, {"loss": row["loss"]})
        return alarm if row["step"] in (50, 60) else None

    monkeypatch.setattr(Guard, "observe", observe)
    train(tmp_path)
    assert values(tmp_path) == values(healthy)


def test_a_rate_that_is_too_high_from_the_start_is_cut_and_reported(yalm, healthy, tmp_path, caplog):
    caplog.set_level("INFO", "yalm_jax")
    settings = "tiny", f"run_dir={tmp_path}", *SETTINGS, "optimizer.lr=2", "checkpoint.every=10"
    result, rows = yalm_jax.fit(*settings), values(tmp_path)
    rollbacks = events(tmp_path, "rollback")
    assert [event["to_step"] for event in rollbacks[:2]] == [0, 0]
    assert list(tmp_path.glob("abandoned/*/checkpoints/10"))
    assert [row["position"] for row in rows] == [row["position"] for row in values(healthy)]
    assert (result.loss, result.val_loss) == (rows[-1]["loss"], rows[-1]["val_loss"])
    assert result.val_loss < 1.2 * values(healthy)[-1]["val_loss"]
    assert result.rollbacks == len(rollbacks)
    assert result.lr == pytest.approx(10 * rows[-1]["lr"])
    assert f"{result.val_loss:.4f}, peak learning rate {result.lr:.4g}, in place of" in caplog.messages[-1]
    assert yalm_jax.fit(*settings) == result

    yalm("report", tmp_path, healthy, "--out", page := tmp_path / "page.html")
    assert f"<td>{result.lr:.4g}</td>" in page.read_text()
    assert f"optimizer.lr={result.lr:.4g} (configured as 2" in page.read_text()


def test_a_stretch_of_garbage_is_left_out_at_the_full_rate(
    train, yalm, garbage, healthy, tmp_path, monkeypatch
):
    traced, trace = [], TrainingPrograms.trace_step
    monkeypatch.setattr(
        TrainingPrograms, "trace_step", lambda *arguments: traced.append(1) or trace(*arguments)
    )
    garbage(70, 90)
    train(tmp_path)
    (first,) = events(tmp_path, "rollback")
    assert (first["step"], first["onset"], first["to_step"], first["kind"]) == (74, 70, 60, "exact")
    assert (first["blame"], first["lr_factor"]) == ("data", 1)
    assert len(traced) == 1

    rows = values(tmp_path)
    assert rows[:60] == values(healthy)[:60]
    assert [row["step"] for row in rows] == list(range(1, 91))
    assert rows[60]["position"] == first["skips"][0][1] >= 90 * TOKENS
    assert rows[-1]["val_loss"] == pytest.approx(values(healthy)[-1]["val_loss"], rel=0.02)
    assert [row["step"] for row in json_lines(tmp_path / "abandoned/1/metrics.jsonl")] == list(range(61, 75))
    assert "\ufffd" in yalm("data", "batch", tmp_path, 70, "--abandoned=1").out
    assert "\ufffd" not in yalm("data", "batch", tmp_path, 70).out
    yalm("ckpt", "verify", tmp_path)


def test_garbage_that_was_taken_for_normal_is_left_out_too(train, garbage, healthy, tmp_path):
    garbage(1, 50)
    train(tmp_path)
    assert [(event["to_step"], event["lr_factor"]) for event in events(tmp_path, "rollback")] == [(0, 1)]
    assert values(tmp_path)[-1]["val_loss"] == pytest.approx(values(healthy)[-1]["val_loss"], rel=0.05)


def test_a_checkpoint_too_near_the_trouble_is_passed_over(train, poison, tmp_path):
    poison(61)
    train(tmp_path)
    (event,) = events(tmp_path, "rollback")
    assert (event["cause"], event["to_step"], event["kind"]) == ("not_finite", 40, "exact")
    assert (event["thermometer"], event["layer"], event["lr_factor"]) == ("ffn_rms", 1, 1)
    assert (tmp_path / "abandoned/1/checkpoints/60/exact").exists()
    assert exact_steps(tmp_path) == [90]


def test_repeated_trouble_lowers_the_rate_and_restarts_change_nothing(train, poison, healthy, tmp_path):
    poison(8, 2)
    train(tmp_path / "unbroken", "stop_at=50")
    poison(8, 2)
    for stop in (23, 42, 50):
        train(tmp_path / "broken", f"stop_at={stop}")
        assert exact_steps(tmp_path / "broken") == {23: [20, 23], 42: [23, 40, 42], 50: [42, 50]}[stop]
    rows = values(tmp_path / "broken")
    assert rows == values(tmp_path / "unbroken")
    assert [(event["kind"], event["lr_factor"]) for event in events(tmp_path / "broken", "rollback")] == [
        ("seed", 1),
        ("seed", 0.3),
    ]
    assert rows[0]["position"] == 0
    assert rows[-1]["lr"] == pytest.approx(0.3 * values(healthy)[49]["lr"])


def test_a_mistyped_resume_goes_back_to_the_exact_step_that_it_began_from(train, copy):
    for weights in copy.glob("checkpoints/*/default/weights.0"):
        flip_byte(weights)
    train(copy, "steps=120", "optimizer.lr=20", "guard.tries=1", code=3)
    assert [(event["to_step"], event["kind"]) for event in events(copy, "rollback")] == [(90, "exact")]
    assert 90 in exact_steps(copy)


@pytest.mark.parametrize(("steps", "poisoned"), [(91, []), (110, [107])])
def test_an_end_that_is_untried_or_in_trouble_does_not_displace_the_exact_step_before(
    train, poison, copy, steps, poisoned
):
    poison(*poisoned)
    train(copy, f"steps={steps}", "checkpoint.every=1000")
    assert exact_steps(copy) == [90, steps]


def test_a_rotten_exact_copy_does_not_displace_a_sound_one(train, yalm, copy):
    train(copy, "steps=200", "stop_at=92")
    flip_byte(copy / "checkpoints/92/exact/weights.0")
    assert "Resuming from step 92 (lossy" in train(copy, "steps=200", "stop_at=99").err
    assert 90 in exact_steps(copy)


def test_a_run_is_not_thinned_in_the_middle_of_a_rollback(yalm, copy):
    (copy / "rollbacks.json").write_bytes(RollbackLog(rollbacks=1, target=40, pending=True).dump())
    before = fingerprint(copy)
    assert "was interrupted" in yalm("ckpt", "thin", copy, "--keep-last=1", code=1).err
    assert fingerprint(copy) == before


def test_a_damaged_target_is_passed_over_for_a_suspect_step_and_never_for_the_seed(train, yalm, poison, copy):
    yalm("rollback", copy, "--to=40")
    train(copy, "stop_at=60")
    for step in (20, 40):
        flip_byte(copy / f"checkpoints/{step}/default/weights.0")
    poison(61)
    train(copy, "stop_at=70")
    assert [(event["to_step"], event["kind"]) for event in events(copy, "rollback")[1:]] == [(60, "exact")]


def test_a_rollback_with_nothing_that_restores_moves_nothing(train, copy, monkeypatch):
    def launch(run, *arguments, real=Trainer.run_step):
        for manifest in copy.glob("checkpoints/*/*/manifest") if run.state.progress.step == 90 else ():
            manifest.write_bytes(b"rotten")
        return real(run, *arguments)

    monkeypatch.setattr(Trainer, "run_step", launch)
    before = fingerprint(copy / "checkpoints").keys()
    assert "No checkpoint of" in train(copy, "steps=99", "optimizer.lr=1e9", code=1).err
    assert fingerprint(copy / "checkpoints").keys() == before
    assert not events(copy, "rollback")


@pytest.mark.parametrize("how", ["fork", "thin"])
def test_early_trouble_in_a_fork_or_a_thinned_run_keeps_its_only_step(
    train, yalm, poison, healthy, copy, tmp_path, how
):
    if how == "fork":
        yalm("rollback", copy, "--to=80", "--fork", run := tmp_path / "fork")
    else:
        yalm("rollback", run := copy, "--to=80")
        yalm("ckpt", "thin", run, "--keep-last=1")
        (run / "rollbacks.json").unlink()
    poison(80, 80, 80, 80)
    train(run)
    assert [event["to_step"] for event in events(run, "rollback") if "onset" in event] == [80] * 4
    assert values(run)[:80] == values(healthy)[:80]


def test_after_its_tries_it_stops_with_status_3(train, poison, tmp_path):
    poison(30, 30, 30)
    message = train(tmp_path, "guard.tries=2", code=3).err
    assert "after 2 rollback(s)" in message
    assert "ffn_rms of layer 1 moved first" in message
    assert [(event["thermometer"], event["layer"]) for event in events(tmp_path, "diverged")] == [
        ("ffn_rms", 1)
    ]
    train(tmp_path)
    assert math.isfinite(values(tmp_path)[-1]["val_loss"])


def test_a_guard_that_does_nothing_changes_no_bit(train, healthy, tmp_path):
    train(tmp_path, "guard.enabled=false")
    assert values(tmp_path) == values(healthy)


def test_without_the_guard_a_nan_stays(train, poison, tmp_path):
    poison(3)
    train(tmp_path, "guard.enabled=false", "stop_at=12")
    assert [row["loss"] is None for row in values(tmp_path)] == [False] * 3 + [True] * 9


def test_by_hand(train, yalm, copy, healthy):
    text = {step: yalm("data", "batch", copy, step).out.partition("\n")[2] for step in (44, 45, 51)}
    yalm("rollback", copy, "--to=40", "--skip=45:50", "--lr-factor=0.5")
    assert len(values(copy)) == 40
    assert (copy / "abandoned/1/checkpoints/90/exact").exists()
    planned = yalm("data", "batch", copy, 45).out
    assert planned.partition("\n")[2] == text[51] != text[45]

    assert "Resuming from step 40" in train(copy, "stop_at=46").err
    rows, before = values(copy), values(healthy)
    assert [row["position"] // TOKENS for row in rows[42:]] == [42, 43, 50, 51]
    assert rows[45]["lr"] == pytest.approx(before[45]["lr"] / 2)
    assert yalm("data", "batch", copy, 45).out == planned
    yalm("ckpt", "verify", copy)


def test_going_back_by_hand_forgets_the_trouble_of_later_steps(yalm, copy):
    (copy / "rollbacks.json").write_bytes(RollbackLog(rollbacks=1, tries=1, trouble_step=88).dump())
    yalm("rollback", copy, "--to=40")
    assert RunFolder(copy).read_rollback_log() == RollbackLog(rollbacks=2, target=40)


def test_repeating_a_rollback_skips_no_more(yalm, copy):
    first, again = (yalm("rollback", copy, "--to=40", "--skip=45:50").out for _ in range(2))
    assert f"with {6 * TOKENS:,} tokens skipped" in first
    assert again == first


def test_a_damaged_target_is_refused(yalm, copy):
    flip_byte(copy / "checkpoints/40/default/weights.0")
    before = fingerprint(copy)
    assert "Step 40 does not restore" in yalm("rollback", copy, "--to=40", code=1).err
    assert fingerprint(copy) == before


def test_a_fork_leaves_its_source_alone_and_outlives_it(yalm, copy, healthy, tmp_path):
    before = fingerprint(copy)
    yalm("rollback", copy, "--to=40", "--fork", tmp_path / "fork")
    assert fingerprint(copy) == before
    shutil.rmtree(copy)
    yalm("train", tmp_path / "fork/config.yaml")
    rows = values(tmp_path / "fork")
    assert rows[:40] == values(healthy)[:40]
    assert rows[-1]["val_loss"] == pytest.approx(values(healthy)[-1]["val_loss"], rel=0.02)
    yalm("ckpt", "verify", tmp_path / "fork")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--to=41"], "has no step 41"),
        (["--to=40", "--skip=30:45"], "must be a rising range after step 40"),
        (["--to=40", "--skip=50:999"], "has steps 1 to 90"),
        (["--skip=a-b"], "--skip takes a step"),
        (["--lr-factor=0"], "must be positive"),
        (["--lr-factor=nan"], "must be positive"),
        (["--lr-factor=1e308"], "at most 1000"),
        (["--fork=."], "is not an empty folder"),
    ],
)
def test_a_refusal_leaves_the_run_alone(yalm, healthy, arguments, message):
    before = fingerprint(healthy)
    assert message in yalm("rollback", healthy, *arguments, code=1).err
    assert fingerprint(healthy) == before
