import filecmp
import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import yalm_jax
from tests.helpers import flip_byte, json_lines
from yalm_jax.data.held_out import Chunk
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.excp.codecs import table
from yalm_jax.infer.evaluate import _batches, _measured

pytestmark = pytest.mark.xdist_group("infer")

TEXTS = ["Привет, мир!\nОдин, два", " Return the number of lines.\n\n", "✓ x = 1"] * 2


@pytest.fixture
def text_file(tmp_path):
    (file := tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return file


@pytest.mark.quick
@pytest.mark.parametrize("options", ["--batch-size=5", "--batch-size=3 --mesh=fsdp=2,context=2"])
def test_every_token_of_a_text_counts_once(yalm, case_b, model_b, text_file, options):
    ids, length = np.concatenate([[*model_b.encode(text), 2] for text in TEXTS]), 11
    count = len(ids) - 1
    rows = np.pad(ids[:-1], (0, -count % length)).reshape(-1, length)
    logits = np.asarray(model_b(rows), np.float64).reshape(rows.size, -1)
    nats = -log_softmax(logits, -1)[np.arange(count), ids[1:]].sum()
    size = len("".join(TEXTS).encode())
    result = json.loads(
        yalm("eval", case_b, text_file, f"--seq-length={length}", *options.split(), "--json").out
    )
    assert (result["tokens"], result["bytes"]) == (count, size)
    assert [result[name] for name in ("loss", "perplexity", "bits_per_byte")] == pytest.approx(
        [nats / count, math.exp(nats / count), nats / math.log(2) / size], rel=1e-5
    )


def test_text_is_split_at_a_separator_as_prepare_splits_it(yalm, case_b, tmp_path):
    (tmp_path / "one.txt").write_text("a b\n--\nc d\n")
    (tmp_path / "two.jsonl").write_text('{"text": "a b\\n"}\n{"text": "c d\\n"}\n')
    one, two = (
        yalm("eval", case_b, tmp_path / name, r"--separator=--\n", "--seq-length=11", "--batch-size=5").out
        for name in ("one.txt", "two.jsonl")
    )
    assert one == two


def test_a_folder_is_read_whole_on_request_and_a_stray_bin_file_is_named(yalm, case_b, text_file):
    def tokens(*flags):
        options = "--seq-length=11", "--batch-size=5", "--json"
        return json.loads(yalm("eval", case_b, folder, *options, *flags).out)["tokens"]

    (folder := text_file.parent / "set").mkdir()
    for name in "train.jsonl", "test.jsonl":
        shutil.copy(text_file, folder / name)
    one_split = tokens()
    (folder / "train-2.jsonl").touch()
    assert tokens("--no-splits", "--allow-missing") == 2 * one_split + 1
    (folder / "args.bin").write_bytes(b"PK\x03\x04")
    assert "move it out of" in " ".join(yalm("eval", case_b, folder, code=1).err.split())


def test_a_store_has_the_bytes_of_its_text_and_another_tokenizers_is_refused(
    yalm, case_b, text_file, tmp_path
):
    yalm("prepare", text_file, "--tokenizer", case_b, "--out", tmp_path / "same")
    splits = [
        next(yalm_jax.evaluate(case_b, tmp_path / "same", split=s, seq_length=11, batch_size=5))
        for s in ("train", "validation")
    ]
    # Both copies of the last text are held out, so the one token of a split that is no target is a begin id.
    assert [one.bytes for one in splits] == [
        2 * len(text.encode()) for text in ("".join(TEXTS[:2]), TEXTS[2])
    ]
    yalm("prepare", text_file, "--tokenizer=bytes", "--out", tmp_path / "other")
    assert "another tokenizer" in yalm("eval", case_b, tmp_path / "other", code=1).err


def test_a_walk_gives_each_steps_own_figures_and_decodes_no_ancestor_again(yalm, run):
    def decodes(*options):
        with mock.patch.object(table, "apply_record", wraps=table.apply_record) as decode:
            rows = list(map(json.loads, yalm("eval", run, "--json", *options).out.splitlines()))
        return rows, decode.call_count

    walked, in_a_walk = decodes("--steps=4,5:")
    (alone,), for_two_links = decodes("--steps=8")
    assert [(row["step"], row["kind"]) for row in walked] == [(4, "delta"), (8, "delta"), (12, "exact")]
    assert alone == walked[1]
    assert 0 < in_a_walk <= 2 * for_two_links  # each link once for itself, and once for its child
    true = [row["val_loss"] for row in json_lines(run / "metrics.jsonl") if "val_loss" in row]
    assert walked[-1]["loss"] == pytest.approx(true[-1], rel=1e-5)
    assert [row["loss"] for row in walked] == pytest.approx(true, rel=0.02)


def test_a_step_with_only_its_exact_copy_opens(yalm, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("stdlib-*"))
    shutil.rmtree(copy / "checkpoints/12/default")
    evaluate = "eval", "--steps=8,12", "--json"
    assert yalm(*evaluate, copy).out == yalm(*evaluate, run).out
    generated = yalm("generate", copy, "--prompt=def ", "--out-seq-length=4")
    assert generated.out.startswith("def ")
    assert "Loaded step 12" in generated.err
    for folder, out in {copy: "alone", run: "both"}.items():
        yalm("export", folder, "--out", tmp_path / out)
    assert filecmp.cmp(tmp_path / "alone/model.safetensors", tmp_path / "both/model.safetensors", False)
    flip_byte(copy / "checkpoints/12/exact/weights.0")
    refusal = yalm("export", copy, "--out", tmp_path / "out", code=1).err
    assert "weights.0" in refusal
    assert "compressed copy is used" not in refusal


@given(
    st.lists(st.integers(0, 20), max_size=8),
    st.integers(1, 3),
    st.integers(1, 5),
    st.none() | st.integers(1, 60),
)
def test_batches_hold_each_pair_of_neighbours_once(sizes, rows, length, most):
    pieces = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1].astype(int))
    chunks = (Chunk(ids, np.ones(len(ids), bool), 0) for ids in pieces)
    pairs = [
        pair
        for inputs, targets, live, _ in _batches(_measured(chunks, ByteTokenizer(), most, []), (rows, length))
        for pair in zip(inputs[live], targets[live], strict=True)
    ]
    assert pairs == [(n, n + 1) for n in range(sum(sizes) - 1)][:most]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no data of its own"),
        ("missing.txt", "does not exist"),
        ("--steps=1-5", "--steps takes"),
        ("--limit=2", "need --tasks"),
    ],
)
def test_refusals(yalm, case_b, arguments, message):
    assert message in yalm("eval", case_b, *arguments.split(), code=1).err
