"""Whole runs through the command line, on 8 devices."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX.record_writer import RecordWriter

import yalm_jax
from tests.excp.helpers import kinds
from tests.helpers import assert_same_bits, events, fingerprint, flip_byte, json_lines, random_rows, values
from yalm_jax import excp, storage
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import load_config
from yalm_jax.data.store import TokenStore
from yalm_jax.errors import UserError
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.codecs.tiled import encoder
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.train.launch import open_run
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.saving import refill

pytestmark = pytest.mark.xdist_group("runs")

SETTINGS = "mesh.tensor=2", "micro_batch=1", "model.dropout=0.05", "data.stdlib_chars=100000"
SETTINGS += "eval.tokens=512", "checkpoint.probe_tokens=512"


@pytest.fixture
def train(yalm):
    return lambda run, *overrides, code=0: yalm(
        "train", "tiny", f"run_dir={run}", *SETTINGS, *overrides, code=code
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "unbroken"
    with open_run(load_config("tiny", [f"run_dir={folder}", *SETTINGS])) as run:
        run.train()
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


@pytest.mark.quick
def test_a_run_learns_and_follows_its_curriculum(unbroken):
    rows = json_lines(unbroken / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert [(row["batch_size"], row["seq_len"]) for row in rows] == [(8, 32)] * 15 + [(16, 64)] * 25
    assert rows[-1]["tokens"] == 15 * 8 * 32 + 25 * 16 * 64
    assert [row["step"] for row in rows if "val_loss" in row] == [10, 20, 30, 40]
    assert rows[-1]["val_loss"] < rows[0]["loss"] - 0.5
    assert all(row["mfu"] is None and row["tokens_per_second"] > 0 for row in rows)

    board = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("loss")] == [row["loss"] for row in rows]
    assert len(board.Scalars("tokens_per_second")) == 40


@pytest.mark.quick
def test_three_resumes_change_no_bit(train, unbroken, tmp_path):
    for stop in (7, 15, 23):
        train(tmp_path, f"stop_at={stop}")
    assert "Resuming from step 23 (exact)" in train(tmp_path).err
    assert values(tmp_path) == values(unbroken)
    assert [(event["step"], event["kind"]) for event in events(tmp_path, "resume")] == [
        (7, "exact"),
        (15, "exact"),
        (23, "exact"),
    ]


def test_without_the_exact_copy_a_run_resumes_from_the_chain(train, yalm, unbroken, tmp_path):
    train(tmp_path, "checkpoint.exact=0", "stop_at=20")
    assert "Resuming from step 20 (lossy" in train(tmp_path, "checkpoint.exact=0").err
    ours, expected = values(tmp_path), values(unbroken)
    assert ours[:20] == expected[:20]
    assert ours[-1]["loss"] != expected[-1]["loss"]
    assert ours[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], rel=0.03)
    assert [(row["tokens"], row["lr"]) for row in ours] == [(row["tokens"], row["lr"]) for row in expected]
    listing = json.loads(yalm("ckpt", "ls", tmp_path, "--json").out)
    assert [entry["kind"] for entry in listing["checkpoints"]] == ["delta"] * 4


def test_a_lossy_resume_fills_the_momentum_again_and_changes_nothing_else(unbroken, copy):
    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    with open_run(load_config("tiny", [f"run_dir={copy}", *SETTINGS, "checkpoint.exact=0"])) as run:
        before = jax.tree.map(np.array, run.state.arrays)
        run.supervisor.refill_momentum()
        after = jax.tree.map(np.array, run.state.arrays)
    adam, true = (
        after["opt_state"]["adam"],
        restore_item(f"{unbroken}/checkpoints/40/exact")["opt_state"]["adam"],
    )
    assert np.corrcoef(flat(adam.mu), flat(true["mu"]))[0, 1] > 0.8
    after["opt_state"]["adam"] = adam._replace(mu=jax.tree.map(np.zeros_like, adam.mu))
    assert_same_bits(after, before)


def test_the_momentum_is_never_filled_from_text_that_was_skipped_or_is_yet_to_come():
    rollback_log, shape = RollbackLog(skips=[(800, 1600)]), Shape(2, 50)
    assert [at for at, _ in refill.last_batches(rollback_log, 2000, shape, 50)] == [
        *range(400, 800, 100),
        *range(1600, 2000, 100),
    ]
    assert [at for at, _ in refill.last_batches(rollback_log, 250, shape, 50)] == [0, 100]


def test_the_checkpoint_keys_reach_the_codec(train, yalm, tmp_path):
    def newest(*settings):
        train(tmp_path, "checkpoint.exact=0", *settings)
        listed = json.loads(yalm("ckpt", "ls", tmp_path, "--json").out)["checkpoints"]
        entry = [one for one in listed if one["kind"] != "exact"][-1]
        return entry | {"bits": 8 * entry["bytes"] / entry["parameters"]}

    unprobed = newest("stop_at=10", "checkpoint.bits=3", "checkpoint.probe_tokens=0")
    assert (unprobed["bits"], unprobed["probe_loss"]) == (pytest.approx(3, rel=0.06), None)
    strict = newest(
        "stop_at=15", "checkpoint.codec=archive", "checkpoint.bits=0.05", "checkpoint.max_loss_rise=0.001"
    )
    assert strict["restored_probe_loss"] <= 1.001 * strict["probe_loss"]
    assert strict["bits"] > 0.3


def test_a_run_resumes_unrolled_on_another_mesh(train, unbroken, tmp_path):
    train(tmp_path, "stop_at=35")
    train(tmp_path, "mesh={data: 2, fsdp: 1, tensor: 1}", "model.scan=false", "micro_batch=null")
    assert values(tmp_path)[-1]["val_loss"] == pytest.approx(values(unbroken)[-1]["val_loss"], rel=1e-3)
    assert events(tmp_path, "resume")[0]["changed"]["model.scan"] == [True, False]


def test_each_shape_compiles_once_and_the_loop_never_reads_the_device(train, tmp_path, monkeypatch):
    traced, trace_step, compile_step = [], TrainingPrograms.trace_step, TrainingPrograms.compile_step

    class Sealed:
        """A result that only another thread may wait for or look into."""

        def __init__(self, array):
            self._array = array

        def __getattr__(self, name):
            assert threading.current_thread() is not threading.main_thread(), f"the loop used {name}"
            return getattr(self._array, name)

    def sealing(programs, shape):
        step = compile_step(programs, shape)

        def run(state, *inputs):
            state, metrics = step(jax.tree.map(lambda leaf: getattr(leaf, "_array", leaf), state), *inputs)
            is_saved = next(steps) in (10, 18)  # a save and an evaluation do need the state
            return state if is_saved else jax.tree.map(Sealed, state), jax.tree.map(Sealed, metrics)

        return run

    steps = itertools.count(1)
    monkeypatch.setattr(TrainingPrograms, "compile_step", sealing)
    monkeypatch.setattr(
        TrainingPrograms, "trace_step", lambda self, shape: traced.append(shape) or trace_step(self, shape)
    )
    train(tmp_path, "stop_at=18")
    assert traced == [(8, 32), (16, 64)]
    assert len(values(tmp_path)) == 18


def test_ls_and_verify(yalm, unbroken):
    listing = json.loads(yalm("ckpt", "ls", unbroken, "--json").out)
    entries = [(entry["step"], entry["kind"], entry["needs"]) for entry in listing["checkpoints"]]
    assert entries == [
        (10, "delta", []),
        (20, "delta", [10]),
        (30, "delta", [10, 20]),
        (40, "delta", [10, 20, 30]),
        (40, "exact", []),
    ]
    files = {
        file.stat().st_ino: file.stat().st_size
        for file in (unbroken / "checkpoints").rglob("*")
        if file.is_file()
    }
    assert listing["total_bytes"] == sum(files.values())
    assert 0 < listing["total_bytes"] - sum(entry["bytes"] for entry in listing["checkpoints"]) < 4000
    assert listing["mean_delta_ratio"] > 50
    for entry in listing["checkpoints"][:4]:
        assert entry["probe_loss"] != entry["restored_probe_loss"] <= 1.007 * entry["probe_loss"]
        assert 0 < entry["divergence"] < min(0.02, entry["previous_divergence"] / 3)
    assert yalm("ckpt", "verify", unbroken).out.count("ok") == 4


def test_a_stock_manager_opens_the_run(unbroken):
    manager = ocp.CheckpointManager(unbroken / "checkpoints")
    assert manager.all_steps() == [10, 20, 30, 40]
    assert manager.restore(20)["progress"]["step"] == 20
    assert manager.restore(40, args=excp.Restore())["opt_state"]["adam"]["count"] == 40
    assert ocp.v1.load_checkpointables(unbroken / "checkpoints/20")["default"]["progress"]["step"] == 20


def test_load(unbroken):
    tokens, _ = random_rows(2, 16)
    newest, earlier = yalm_jax.load(unbroken, precision="fp32"), yalm_jax.load(unbroken, step=20)
    assert (newest.step, newest.kind, earlier.step, earlier.kind) == (40, "exact", 20, "delta")
    assert newest(tokens).shape == earlier(tokens).shape == (2, 16, 384)
    np.testing.assert_allclose(newest(tokens[0].tolist()), yalm_jax.load(unbroken)(tokens)[0], atol=0.05)
    with pytest.raises(UserError, match="id 384, outside the vocabulary"):
        newest([1, 384])
    with pytest.raises(UserError, match="no step 21"):
        yalm_jax.load(unbroken, step=21)


def test_validation_is_at_full_length_during_a_short_stage(train, tmp_path):
    train(tmp_path, "stop_at=10", "eval.tokens=1e6", "precision=fp32")
    (store,) = tmp_path.glob("stdlib-*")
    split = TokenStore(store).split("validation")
    tokens = split.read([(0, split.size)])
    rows = np.pad(tokens, (0, -len(tokens) % 64)).reshape(-1, 64)
    logits = jax.nn.log_softmax(yalm_jax.load(tmp_path, precision="fp32")(rows)).reshape(rows.size, -1)
    expected = -logits[np.arange(len(tokens) - 1), tokens[1:]].mean()
    assert values(tmp_path)[-1]["val_loss"] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers=3", "trained with model.layers=2, not 3"),
        ("model.heads=4", "trained with model.heads=8, not 4"),
        ("seed=1", "trained with seed=0, not 1"),
        ("seq_len=32", "trained with seq_len=64, not 32"),
        ("eval.sets=[{path: /no/such/text}]", "In eval.sets, text:"),
        ("data.stdlib_vocab=300", "its tokenizer is not this data's"),
        ("mesh.data=3", "does not divide"),
        ("data.path=/no/such/store", "/no/such/store does not exist"),
        ("model.vocab_size=256", "outside the vocabulary"),
        ("checkpoint.keyframe_every=100000", "keyframe_every must be from 1 to"),
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
    ],
)
def test_a_refusal_compiles_nothing_and_leaves_the_folder_alone(
    train, unbroken, monkeypatch, override, message
):
    monkeypatch.delattr(TrainingPrograms, "trace_step")
    before = fingerprint(unbroken)
    assert message in train(unbroken, "steps=50", override, code=1).err
    assert fingerprint(unbroken) == before


def test_a_refused_new_run_makes_no_folder(train, tmp_path):
    train(tmp_path / "run", "mesh.data=3", code=1)
    assert not (tmp_path / "run").exists()


def test_a_users_own_config_is_not_overwritten(train, tmp_path):
    (tmp_path / "config.yaml").write_text("version: 1\n")
    assert "is not a run folder" in train(tmp_path, code=1).err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["version: 1\n"]


def test_editing_the_runs_own_config_does_not_get_round_the_checks(yalm, copy):
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("heads: 8", "heads: 4"))
    assert "trained with model.heads=8, not 4" in yalm("train", config, f"run_dir={copy}", code=1).err


def test_a_launch_with_nothing_to_do_changes_nothing(train, unbroken):
    before = fingerprint(unbroken)
    assert "Nothing to do" in train(unbroken, "stop_at=30", "eval.every=7", "model.remat=full").err
    log = train(unbroken, "optimizer.lr=0.5", "precision=fp32", "steps=30", code=1).err
    assert "optimizer.lr=0.5 (it has 0.02)" in log
    assert "precision=fp32 (it has bf16)" in log
    assert "steps=30 (it has 40)" in log
    assert "another run_dir" in log
    assert fingerprint(unbroken) == before


def test_training_outlives_a_failing_tensorboard_file(train, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Disk quota exceeded")

    monkeypatch.setattr(RecordWriter, "flush", refuse)
    assert train(tmp_path, "stop_at=3").err.count("Disk quota exceeded") == 1
    assert len(values(tmp_path)) == 3


def test_a_second_trainer_is_refused(train, yalm, unbroken):
    before = fingerprint(unbroken)
    with excp.lock(unbroken / "checkpoints"):
        assert "Another process is already using" in train(unbroken, code=1).err
        assert (
            "Another process is already using" in yalm("ckpt", "thin", unbroken, "--keep-last=1", code=1).err
        )
    assert fingerprint(unbroken) == before


def test_after_damage_the_run_resumes_from_the_newest_sound_step(train, yalm, copy, unbroken):
    flip_byte(copy / "checkpoints/40/exact/weights.0")
    (copy / "checkpoints/40/default/state.0").unlink()
    (copy / "checkpoints/30/_CHECKPOINT_METADATA").write_text("{")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 41, "lo')
    assert "The newest step that restores whole is 30" in yalm("ckpt", "verify", copy, code=1).err

    log = train(copy).err
    assert "40/exact/weights.0 fails its checksum" in log
    assert "Resuming from step 30 (lossy" in log
    assert [row["step"] for row in values(copy)] == list(range(1, 41))
    assert values(copy)[:30] == values(unbroken)[:30]
    assert len(events(copy, "damaged_checkpoint")) == 2
    assert list(copy.glob("damaged/40-*/40/exact/weights.0"))
    yalm("ckpt", "verify", copy)


def test_copies_and_stray_files_among_the_checkpoints_are_no_steps(train, copy):
    shutil.copytree(copy / "checkpoints/10", copy / "checkpoints/backup-20261225")
    (copy / "checkpoints/.nfs000123").touch()
    assert "Resuming from step 40 (exact)" in train(copy).err


def test_a_run_with_no_sound_step_is_not_restarted_silently(train, copy):
    for manifest in copy.glob("checkpoints/*/*/manifest"):
        manifest.unlink()
    before = fingerprint(copy)
    assert "No checkpoint of" in train(copy, code=1).err
    assert fingerprint(copy) == before


@pytest.fixture
def full_disk(monkeypatch):
    def arrange(pattern):
        def write(address, content, real=storage.write):
            if re.search(pattern, address):
                raise OSError("No space left on device")
            real(address, content)

        monkeypatch.setattr(storage, "write", write)

    return arrange


@pytest.mark.parametrize(("failing", "code"), [(20, 0), (30, 1)])
def test_a_failed_save_is_reported_and_training_goes_on(
    train, yalm, unbroken, tmp_path, full_disk, failing, code
):
    full_disk(rf"/{failing}\.orbax")
    assert f"Step {failing} was not saved: No space left" in train(tmp_path, "stop_at=30", code=code).err
    assert {event["step"] for event in events(tmp_path, "save_failed")} == {failing}
    assert ocp.CheckpointManager(tmp_path / "checkpoints").all_steps() == [10, 50 - failing]
    assert (tmp_path / f"checkpoints/{50 - failing}/exact").exists()
    assert values(tmp_path) == values(unbroken)[:30]
    yalm("ckpt", "verify", tmp_path)


def test_without_room_for_the_exact_copy_the_deltas_commit_and_the_old_exact_step_stays(
    train, tmp_path, full_disk
):
    full_disk(r"/[234]0\.orbax.*/exact/")
    train(tmp_path, code=1)
    assert ocp.CheckpointManager(tmp_path / "checkpoints").all_steps() == [10, 20, 30, 40]
    assert [path.parent.name for path in tmp_path.glob("checkpoints/*/exact")] == ["10"]


def test_a_run_whose_saves_keep_failing_stops(train, tmp_path, full_disk):
    full_disk(r"/weights\.0")
    assert "3 saves in a row have failed" in train(tmp_path, code=6).err
    assert len(values(tmp_path)) == 30


def test_storage_that_cannot_be_written_is_refused_before_compiling(train, tmp_path, full_disk, monkeypatch):
    monkeypatch.delattr(TrainingPrograms, "trace_step")
    full_disk("checkpoints")
    assert "so training does not start. No space left" in train(tmp_path, code=1).err


@pytest.mark.parametrize("exact", [1, 0])
def test_an_error_in_the_codec_costs_no_step(train, yalm, unbroken, tmp_path, monkeypatch, exact):
    with monkeypatch.context() as patch:
        patch.setattr(
            "yalm_jax.excp.codecs.tiled.encoder.Tile",
            mock.Mock(side_effect=np.linalg.LinAlgError("no convergence")),
        )
        log = train(tmp_path, "stop_at=20", f"checkpoint.exact={exact}").err
    assert "no convergence (its compressed copy)" in log
    assert "Resuming from step 20 (exact)" in train(tmp_path, "stop_at=22").err
    assert values(tmp_path) == values(unbroken)[:22]
    assert_same_chain(tmp_path, unbroken)


def assert_same_chain(run, unbroken):
    for step in (10, 20):
        ours, expected = (restore_item(f"{one}/checkpoints/{step}/default") for one in (run, unbroken))
        assert_same_bits(ours, expected)


@pytest.fixture
def slow_codec(monkeypatch):
    """Holds the codec back until it is released."""
    released = threading.Event()

    def measure_tile(*arguments, real=encoder.Tile):
        assert released.wait(120)
        return real(*arguments)

    monkeypatch.setattr(encoder, "Tile", measure_tile)
    return released


def test_training_and_the_exact_copy_go_on_while_the_codec_is_behind(unbroken, tmp_path, slow_codec, caplog):
    def release_after_the_second_exact_copy():
        while not (tmp_path / "checkpoints/20/exact").exists() and not slow_codec.wait(0.02):
            pass
        found.extend(
            path.relative_to(tmp_path).as_posix() for path in sorted(tmp_path.glob("checkpoints/?0/*/"))
        )
        slow_codec.set()

    found = []
    threading.Thread(target=release_after_the_second_exact_copy, daemon=True).start()
    yalm_jax.fit("tiny", f"run_dir={tmp_path}", *SETTINGS, "stop_at=22")
    assert found == ["checkpoints/10/exact", "checkpoints/20/exact"]
    assert "Step 20 is due while an earlier one is still being compressed" in caplog.text
    assert "Step 22 is due" not in caplog.text
    assert values(tmp_path) == values(unbroken)[:22]
    assert_same_chain(tmp_path, unbroken)


@pytest.mark.parametrize("exact", [1, 0])
def test_a_stop_commits_the_exact_state_and_leaves_the_codecs_work_to_the_next_launch(
    unbroken, tmp_path, slow_codec, exact
):
    def stop_at_12(row):
        if row["step"] == 12:
            signal.raise_signal(signal.SIGTERM)
            slow_codec.set()

    arguments = "tiny", f"run_dir={tmp_path}", *SETTINGS
    step = yalm_jax.fit(*arguments, f"checkpoint.exact={exact}", on_step=stop_at_12).step
    items = {(int(path.parent.name), path.name) for path in tmp_path.glob("checkpoints/*/*/")}
    assert items == {(10, "exact"), (step, "exact")}
    assert not events(tmp_path, "save_failed")
    yalm_jax.fit(*arguments, "stop_at=20")
    assert values(tmp_path) == values(unbroken)[:20]
    assert kinds(tmp_path / "checkpoints") == dict.fromkeys((10, step, 20), "delta")


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_run_goes_on_where_it_now_is(train, yalm, unbroken, tmp_path, how):
    train(tmp_path / "old", "stop_at=10")
    how(tmp_path / "old", tmp_path / "new")
    before = fingerprint(tmp_path / "old")
    yalm("train", tmp_path / "new/config.yaml", "stop_at=12")
    assert values(tmp_path / "new") == values(unbroken)[:12]
    assert fingerprint(tmp_path / "old") == before


def test_a_run_dir_edited_into_a_runs_config_is_obeyed(copy, unbroken):
    (config := copy / "config.yaml").write_text(config.read_text().replace(str(unbroken), "elsewhere"))
    assert load_config(config).run_dir == "elsewhere"


def test_steps_whose_markers_were_lost_in_a_copy_are_kept(train, yalm, copy):
    for marker in copy.glob("checkpoints/**/commit_success.txt"):
        marker.unlink()
    assert "Resuming from step 40 (exact)" in train(copy).err
    assert yalm("ckpt", "verify", copy).out.count("ok") == 4


def test_fit_trains_and_resumes_as_the_command_does(unbroken, tmp_path):
    rows, arguments = [], ("tiny", f"run_dir={tmp_path}", *SETTINGS)
    assert yalm_jax.fit(*arguments, "stop_at=7", on_step=rows.append).step == 7
    result = yalm_jax.fit(*arguments, "stop_at=12", on_step=rows.append)
    assert (result.run_dir, result.step, result.signal) == (str(tmp_path), 12, None)
    assert [row["loss"] for row in rows] == [row["loss"] for row in values(unbroken)[:12]]
    with pytest.raises(ValueError, match=r"Did you mean optimizer\.lr"):
        yalm_jax.fit("tiny", "optimizer.lrr=1")


def test_training_outlives_the_death_of_wandb(train, tmp_path, monkeypatch):
    wandb = mock.MagicMock(__spec__=mock.Mock())
    wandb.init().log.side_effect = [None, ConnectionResetError("Connection lost")]
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    assert train(tmp_path, "stop_at=4", "wandb.project=trial").err.count("Connection lost") == 1
    assert len(values(tmp_path)) == 4


def test_a_run_that_diverges_stops_without_saving(train, tmp_path):
    train(tmp_path, "optimizer.lr=1e15", "stop_at=10", "guard.tries=0", code=3)
    assert not list(tmp_path.glob("checkpoints/[0-9]*"))
    assert len(values(tmp_path)) == events(tmp_path, "diverged")[0]["step"]


def test_a_profile_shows_an_oversized_embedding(train, tmp_path):
    settings = (
        "mesh={fsdp: 1, tensor: 1}",
        "curriculum=[]",
        "model={layers: 1, vocab_size: 16384}",
        "micro_batch=auto",
    )
    log = train(tmp_path, *settings, "profile.steps=2:3", "stop_at=4", "checkpoint.codec=lossless").err
    parts = re.findall(r"^  (\w+) +[\d.]+ ms", log.partition("over steps 2 to 3:")[2], re.MULTILINE)
    assert parts[0] == "loss"
    assert {"attention", "ffn", "norm", "optimizer", "embedding"} < set(parts)
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    assert "micro_batch=auto takes 16 row(s)" in log
    assert "micro_batch: auto" in (tmp_path / "config.yaml").read_text()


def test_thermometers_go_to_a_file_tensorboard_and_wandb(train, unbroken, tmp_path, monkeypatch):
    wandb = mock.MagicMock(Error=OSError, __spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train(tmp_path, "stop_at=5", "thermometers.every=2", "wandb.project=trial")
    readings = json_lines(tmp_path / "thermometers.jsonl")
    assert readings == [json_lines(unbroken / "thermometers.jsonl")[step - 1] for step in (1, 2, 4)]
    expected = [reading["stream_rms"][1] for reading in readings]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("stream_rms/layer_01")] == pytest.approx(expected)
    logged = [call.args[0] for call in wandb.init().log.call_args_list]
    assert [row["stream_rms/layer_01"] for row in logged if "stream_rms/layer_01" in row] == expected


def test_a_report_of_a_real_run(yalm, unbroken, tmp_path):
    yalm("report", unbroken, "--out", tmp_path)
    assert f"<td>{values(unbroken)[-1]['val_loss']:.4f}</td>" in (tmp_path / "report.html").read_text()


def test_sigterm_saves_and_stops(unbroken, tmp_path):
    command = [
        sys.executable,
        "-m",
        "yalm_jax",
        "train",
        "tiny",
        f"run_dir={tmp_path}",
        *SETTINGS,
        "checkpoint.every=99",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 1/40"))
        process.stderr.close()  # as when the signal also ends `tee`
        process.terminate()
    rows = values(tmp_path)
    assert process.returncode == 128 + signal.SIGTERM
    assert (tmp_path / f"checkpoints/{len(rows)}/exact").exists()
    assert rows == values(unbroken)[: len(rows)]


def test_export_gives_the_exact_copy_to_stock_orbax(yalm, unbroken, tmp_path):
    assert "Step 40 (exact)" in yalm("ckpt", "export", unbroken, "--out", tmp_path).out
    exported = ocp.StandardCheckpointer().restore(tmp_path / "40/default")
    exact = ocp.Checkpointer(excp.Handler()).restore(unbroken / "checkpoints/40/exact")
    assert_same_bits(exported["params"], exact["params"])


def test_the_showcase_compares_with_stock_orbax(train, copy):
    out = train(copy, "showcase=true").out
    rows = [
        line.split()
        for line in out.splitlines()
        if "delta" in line.split()[1:2] and line.split()[0].isdigit()
    ]
    assert [int(row[0]) for row in rows] == [10, 20, 30, 40]
    for *_, ratio, divergence, previous, true, restored in rows:
        assert 0 < 3 * float(divergence) < float(previous)
        assert float(ratio.removesuffix("x")) > 10
        assert float(restored) == pytest.approx(float(true), rel=0.05)
    assert len(out.partition("Generated text:")[2]) > 30
