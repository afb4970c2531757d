"""Runs that are extended, cooled down, given other data or longer rows, and thinned as they go."""

import base64
import json
import re
import shutil

import numpy as np
import pytest

import yalm_jax
from tests.helpers import events, fingerprint, values
from yalm_jax.config.parse import load_config
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.excp.chain.restore import restore_item
from yalm_jax.excp.format.steps import remove_item
from yalm_jax.report import charts
from yalm_jax.report.history import read_history
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.record import read_record
from yalm_jax.train.loop import Trainer
from yalm_jax.train.setup import set_up

pytestmark = pytest.mark.xdist_group("phases")

SETTINGS = (
    *("model={layers: 1, hidden: 16, embed: 16, heads: 1, ffn: 16}", "thermometers.enabled=false"),
    *("precision=fp32", "curriculum=[]", "batch_size=4", "seq_len=16", "mesh.fsdp=1", "tokens=3840"),
    *("optimizer={lr: 0.05, warmup: 4}", "eval={every: 10, tokens: 64}", "checkpoint.probe_tokens=0"),
)
LETTERS = {"a": "abcd", "b": "wxyz", "own": "ab"}


def make_store(folder, letters):
    texts = ["".join(row) for row in np.random.default_rng(0).choice(list(letters), (120, 30))]
    store_texts(texts, ByteTokenizer(), folder, 0.1)
    return texts


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, letters in LETTERS.items():
        texts = make_store(folder / name, letters)
    (folder / "own.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


def arguments(data, run):
    return (
        *("tiny", f"run_dir={run}", *SETTINGS),
        f"data.sources=[{{path: {data / 'a'}}}, {{path: {data / 'b'}, weight: 0}}]",
        "data.schedule=[{after: 40, weights: [1, 3]}]",
        f"eval.sets=[{{path: {data / 'own'}}}, {{path: {data / 'own.jsonl'}, name: text}}]",
        "checkpoint={every: 10, exact_every: 25}",
    )


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    """Its 60 steps read the source a, and after step 40 mostly b."""
    yalm_jax.fit(*arguments(data, folder := tmp_path_factory.mktemp("runs") / "whole"))
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def rows_of(yalm, run, step, *flags):
    return re.split(r"--- row \d+\n", yalm("data", "batch", run, step, *flags).out)[1:]


def sources_of(yalm, run, step):
    return "".join("a" if set(row) & set(LETTERS["a"]) else "b" for row in rows_of(yalm, run, step))


def saved(run):
    return " ".join(f"{n}{'*' * step.has('exact')}" for n, step in RunFolder(run).steps().items())


def test_a_scheduled_mixture_is_followed_and_does_not_alarm_the_guard(yalm, whole):
    rows = values(whole)
    assert [sources_of(yalm, whole, step) for step in (40, 41)] == ["aaaa", "babb"]
    assert rows[40]["loss"] > 1.15 * rows[39]["loss"]
    assert not any(row["skipped"] for row in rows)
    windows = json.loads(
        yalm("data", "show", RunFolder(whole).read_config().data.sources[1].path, "--json").out
    )
    windows = -(-windows["splits"]["train"]["tokens"] // 16)
    assert [rows[step - 1]["epochs/b"] for step in (40, 60)] == [0, 60 / windows]
    assert rows[-1]["tokens"] == 3840


def test_resumes_around_the_change_and_retention_change_no_bit(yalm, data, whole, tmp_path):
    for stop, more in ((40, ()), (41, ("checkpoint.exact_every=null", "checkpoint.keep_every=20"))):
        yalm("train", *arguments(data, tmp_path), f"stop_at={stop}", *more)
    assert saved(tmp_path) == "20 25* 30* 40* 41*"
    yalm("train", tmp_path / "config.yaml", "stop_at=null", "checkpoint={keep_every: null, keep_last: 2}")
    assert values(tmp_path) == values(whole)
    assert (saved(tmp_path), saved(whole)) == ("25* 50 60*", "10 20 25* 30 40 50* 60*")
    yalm("ckpt", "verify", tmp_path)


def test_the_guard_goes_back_across_a_scheduled_change_and_repeats_nothing(yalm, copy, monkeypatch):
    def launch(run, position, *rest, real=Trainer.run_step):
        if position == 41 * 64:
            run.state.arrays["params"]["vocab_bias"] *= np.nan
        return real(run, position, *rest)

    yalm("rollback", copy, "--to=25")
    monkeypatch.setattr(Trainer, "run_step", launch)
    yalm("train", copy / "config.yaml", "guard.patience=2", "stop_at=50")
    assert events(copy, "rollback")[-1]["to_step"] == 30
    assert [sources_of(yalm, copy, step) for step in (31, 40, 41)] == ["aaaa", "aaaa", "babb"]
    assert rows_of(yalm, copy, 41) != rows_of(yalm, copy, 41, "--abandoned=2")
    assert values(copy)[39]["epochs/b"] > 0


def test_the_guard_expects_a_stage_that_a_skip_brings_forward(yalm, copy):
    yalm("rollback", copy, "--to=25", "--skip=27:29", "--skip=45")
    log = yalm("train", copy / "config.yaml", "stop_at=40").err
    assert "After step 37, the data is" in log
    assert "covers other text" not in log
    assert [sources_of(yalm, copy, step) for step in (37, 38)] == ["aaaa", "babb"]
    assert not any(row["skipped"] for row in values(copy))


def test_each_source_and_set_is_evaluated(yalm, data, whole):
    last = values(whole)[-1]
    assert last["val_loss"] == last["val_loss/a"] != last["val_loss/b"]
    (text,) = yalm_jax.evaluate(whole, data / "own.jsonl", max_tokens=64, batch_size=4)
    assert last["val_loss/text"] == pytest.approx(text.loss, rel=1e-5)
    assert last["val_loss/own"] == pytest.approx(text.loss, rel=0.1)
    results = [json.loads(line) for line in yalm("eval", whole, "--json", "--batch-size=4").out.splitlines()]
    assert [one["source"] for one in results] == ["a", "b"]
    assert [one["loss"] for one in results] == pytest.approx(
        [last["val_loss/a"], last["val_loss/b"]], rel=0.05
    )


def test_past_batches_outlive_a_rollback_and_a_move_but_not_their_text(yalm, data, copy, tmp_path):
    before = yalm("data", "batch", copy, 45).out
    yalm("rollback", copy, "--to=25", "--skip=55")
    store = shutil.copytree(data / "a", tmp_path / "moved")
    moved = "train", copy / "config.yaml", "data={sources: [], schedule: []}", f"data.path={store}"
    assert "3456 to 3520 covers other text" in yalm(*moved, "stop_at=30").err
    assert [row["loss"] for row in values(copy)[25:]] == [
        json.loads(line)["loss"] for line in (copy / "abandoned/1/metrics.jsonl").read_text().splitlines()[:5]
    ]
    assert yalm("data", "batch", copy, 45, "--abandoned=1").out == before
    assert sources_of(yalm, copy, 45) == "aaaa"

    shutil.rmtree(store)
    make_store(store, "wxy")
    assert "data.fingerprint/moved was" in yalm(*moved, "stop_at=40").err
    assert not any(row["skipped"] for row in values(copy))
    assert values(copy)[-1]["epochs"] < 0.2
    assert sources_of(yalm, copy, 31) == "bbbb"
    assert "holds other text now" in yalm("data", "batch", copy, 30, code=1).err


def test_a_run_without_a_record_keeps_its_cursors_when_its_weights_change(yalm, data, tmp_path):
    def train(weights, stop):
        sources = ", ".join(
            f"{{path: {data / name}, weight: {weight}}}" for name, weight in zip("ab", weights, strict=True)
        )
        yalm(
            "train",
            *arguments(data, tmp_path),
            "data.schedule=[]",
            f"data.sources=[{sources}]",
            f"stop_at={stop}",
        )

    train((3, 1), 5)
    (tmp_path / "phases.json").unlink()
    train((1, 3), 10)
    last = values(tmp_path)[-1]
    rows = [row for step in range(1, 11) for row in rows_of(yalm, tmp_path, step)]
    assert len(set(map(str.strip, rows))) == 40
    assert last["epochs/a"] == pytest.approx(last["epochs/b"], rel=0.1)


def test_an_extension_with_longer_rows_keeps_the_moments_and_warms_up(yalm, whole, copy):
    log = yalm("train", copy / "config.yaml", "tokens=7680", "seq_len=32", "stop_at=66").err
    assert "seq_len was 16, and is now 32" in log
    assert "steps was 60, and is now 90" in log
    rows = values(copy)
    assert (rows[60]["position"], rows[60]["seq_len"]) == (3840, 32)
    assert restore_item(f"{copy}/checkpoints/66/exact")["opt_state"]["adam"]["count"] == 66
    cosine = 0.005 + 0.045 * (1 + np.cos(np.pi * (np.arange(60, 67) - 4) / 86)) / 2
    expected = 0.005 + (cosine - 0.005) * [0, 0.25, 0.5, 0.75, 1, 1, 1]
    np.testing.assert_allclose([row["lr"] for row in rows[59:]], expected, rtol=1e-5)
    assert events(copy, "resume")[0]["lr"] == pytest.approx([0.005, cosine[1]])
    assert yalm("data", "batch", copy, 60).out == yalm("data", "batch", whole, 60).out

    runs = [read_history(str(run)) for run in (whole, copy)]
    (axes,) = charts.loss_chart(runs).axes
    marks = [line.get_xdata()[0] for line in axes.lines if line.get_label() == "new phase"]
    assert marks == [41, 41, 61]
    titles = [axes.get_title("left") for axes in charts.held_out_charts(runs).axes]
    assert sorted(titles) == [f"val_loss/{name}" for name in ("a", "b", "own", "text")]
    yalm("report", whole, copy, "--out", copy)
    picture = re.search(r"base64,([^\"]*)", (copy / "report.html").read_text())[1]
    assert "2. steps=90 tokens=7680 seq_len=32" in base64.b64decode(picture).decode()


def test_a_cooldown_falls_from_its_steps_rate_to_the_floor(yalm, whole, copy, tmp_path):
    yalm("rollback", copy, "--lr-factor=0.5")  # which step 25 did not have
    before = fingerprint(copy)
    yalm("cooldown", copy, "--step=25", "--steps=5", "--out", fork := tmp_path / "cool")
    assert fingerprint(copy) == before
    log = yalm("train", fork / "config.yaml").err
    assert "Resuming from step 25 (exact)" in log
    assert "drops at once" not in log
    rows, original = values(fork), values(whole)
    assert rows[:25] == original[:25]
    assert [row["position"] for row in rows] == [row["position"] for row in original[:30]]
    expected = np.linspace(original[24]["lr"], 0.005, 6)
    np.testing.assert_allclose([row["lr"] for row in rows[24:]], expected, rtol=1e-5)
    assert "has no step 26" in yalm("cooldown", copy, "--step=26", "--steps=5", "--out", fork, code=1).err
    assert (
        "not an empty folder" in yalm("cooldown", copy, "--step=25", "--steps=5", "--out", fork, code=1).err
    )


def test_without_the_guard_a_nan_does_not_displace_the_last_sound_step(yalm, copy, monkeypatch):
    def launch(run, *rest, real=Trainer.run_step):
        run.state.arrays["params"]["vocab_bias"] *= np.nan
        return real(run, *rest)

    monkeypatch.setattr(Trainer, "run_step", launch)
    yalm("rollback", copy, "--to=30")
    thin = "checkpoint={every: 2, keep_last: 1, exact_every: null}"
    yalm("train", copy / "config.yaml", "guard.enabled=false", thin, "stop_at=34")
    yalm("train", copy / "config.yaml", "stop_at=38")  # it resumes from the NaN
    assert 30 in RunFolder(copy).steps()


def test_a_launch_that_never_trains_does_not_change_the_model(yalm, copy, monkeypatch):
    def fail(_):
        raise OSError("out of memory")

    monkeypatch.setattr(Trainer, "_compile", fail)
    yalm("train", copy / "config.yaml", "tokens=99999", "seq_len=64", "data.mask_documents=true", code=1)
    assert RunFolder(copy).read_config().seq_len == 64
    source = ModelSource(copy)
    assert (source.seq_len, source.max_length, source.masks_documents) == (16, 16, False)


def test_a_reader_outlives_an_exact_copy_that_the_run_drops(copy):
    source = ModelSource(copy)
    remove_item(RunFolder(copy).steps()[60], "exact")
    assert source.weights(60).kind == "delta"


def test_a_budget_counts_the_logged_tokens_of_a_run_without_a_record(copy):
    (copy / "phases.json").unlink()
    (last := copy / "last-launch.yaml").write_text(last.read_text().replace("batch_size: 4", "batch_size: 8"))
    with set_up(load_config(last, [f"run_dir={copy}", "tokens=5120"])) as setup:
        assert setup.config.steps == 60 + (5120 - 3840) // 128


def test_a_resume_without_its_sources_does_not_train_another_tokenizer(yalm, data, tmp_path):
    common = "tiny", f"run_dir={tmp_path}", *SETTINGS, "data.stdlib_vocab=384"
    yalm("train", *common, f"data.sources=[{{path: {data / 'a'}}}]", "stop_at=1")
    assert "its tokenizer is not this data's" in yalm("train", *common, "stop_at=2", code=1).err
    assert (tmp_path / "tokenizer.bytes").exists()


@pytest.mark.parametrize(
    "command",
    [
        *("cooldown {} --steps=5 --out", "rollback {} --fork", "ckpt average {} --steps=all --out"),
        *("ckpt copy {}", "ckpt export {} --out", "ckpt compress {} --out", "export {} --out"),
        "report {} --out",
    ],
)
def test_a_mistyped_bucket_is_not_taken_for_a_folder(yalm, whole, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert "gs://BUCKET/PATH" in yalm(*command.format(whole).split(), "gs:/bucket/out", code=1).err
    assert not list(tmp_path.iterdir())


def test_thinning_keeps_the_milestones_of_a_lossless_run(yalm, data, tmp_path):
    saves = "checkpoint={every: 1, exact_every: 2, codec: lossless}"
    yalm("train", *arguments(data, tmp_path), saves, "stop_at=7")
    yalm("ckpt", "thin", tmp_path, "--keep-last=1")
    assert list(RunFolder(tmp_path).steps()) == [2, 4, 6, 7]
    yalm("ckpt", "thin", tmp_path, "--keep-last=1", "--drop-exact")
    assert list(RunFolder(tmp_path).steps()) == [7]


def test_what_a_killed_command_left_is_pointed_out(yalm, whole, tmp_path):
    (left := tmp_path / ".out.partial-0123abcd").mkdir()
    said = yalm("ckpt", "average", whole, "--steps=50:60", "--out", tmp_path / "out").err
    assert f"{left} is left from an interrupted command" in said


def test_a_run_keeps_its_own_tokenizer_through_a_fork_and_other_sources(yalm, tmp_path, monkeypatch):
    own = "data={stdlib_vocab: 384, stdlib_chars: 30000}"
    yalm("train", "tiny", f"run_dir={tmp_path}/run", *SETTINGS, own, "stop_at=1")
    yalm("rollback", tmp_path / "run", "--fork", fork := tmp_path / "fork")
    monkeypatch.setattr("yalm_jax.data.tokenizer.CORES", 77)  # which a trained tokenizer records
    yalm("data", "batch", fork, 1)
    (made,) = fork.glob("stdlib-*/tokenizer.model")
    assert made.read_bytes() == (tmp_path / "run/tokenizer.model").read_bytes()
    record = read_record(RunFolder(fork))
    assert record.own_stores == {made.parent.name: record.tokenizer}
