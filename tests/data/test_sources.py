"""Megatron's files, and mixtures."""

import contextlib
import json
import os
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import write_megatron
from tests.helpers import json_lines, values
from tests.model.helpers import REFERENCE
from yalm_jax.data.corpus import Corpus, Source, open_store
from yalm_jax.data.stream import Mixture
from yalm_jax.errors import UserError

MEGATRON = REFERENCE / "megatron_u16/data"
SMALL = "tiny", "precision=fp32", "curriculum=[]", "batch_size=8", "seq_len=8", "model.layers=1", "steps=8"
SMALL += "mesh.fsdp=1", "eval={every: 4, tokens: 64}", "checkpoint={every: 4, probe_tokens: 0}"


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["", ".bin", ".idx"])
def test_megatrons_own_files(yalm, ending):
    documents = json.loads(MEGATRON.with_name("documents.json").read_bytes())["documents"]
    tokens = [token for document in documents for token in document]
    shown = json.loads(yalm("data", "show", f"{MEGATRON}{ending}", "--json").out)
    assert (shown["documents"], shown["tokens"], shown["max_id"]) == (20, len(tokens), max(tokens))
    splits = map(open_store(str(MEGATRON)).split, ("train", "validation"))
    assert [token for split in splits for token in split.read([(0, split.size)])] == tokens


@pytest.mark.parametrize(("code", "dtype"), [(4, "<i4"), (5, "<i8"), (6, "<f8")])
def test_wide_ids_split_sentences_and_a_merged_index(tmp_path, code, dtype):
    store = open_store(
        str(write_megatron(tmp_path / "v1.2", [[1, 127_999], [3], [4, 5], [6]], [0, 2], code, dtype))
    )
    assert (store.max_id, store.summaries["train"].documents) == (127_999, 3)


@given(st.integers(0, 441), st.integers(0, 255), st.booleans())
def test_any_damaged_index_is_refused_or_changes_no_token(tmp_path_factory, position, byte, is_cut):
    folder, index = tmp_path_factory.getbasetemp(), bytearray(MEGATRON.with_suffix(".idx").read_bytes())
    index[position] = byte
    (folder / "fuzz.idx").write_bytes(index[:position] if is_cut else index)
    shutil.copy(MEGATRON.with_suffix(".bin"), folder / "fuzz.bin")
    with contextlib.suppress(UserError):
        assert open_store(str(folder / "fuzz")).max_id == open_store(str(MEGATRON)).max_id
        assert not is_cut


def test_a_cut_or_lost_file_is_named(yalm, tmp_path):
    prefix = write_megatron(tmp_path / "a", [range(9)])
    os.truncate(tmp_path / "a.bin", 32)
    assert "a.bin has 32 bytes, but a.idx describes 36" in yalm("data", "show", prefix, code=1).err
    os.remove(tmp_path / "a.idx")
    assert "a.idx is missing" in yalm("data", "show", prefix, code=1).err


def test_a_sparse_file_is_read_past_32_bits(tmp_path, request):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 1, 2)
    (tmp_path / "a.idx").write_bytes(header + struct.pack("<iqqq", 1000, 10**10 - 2000, 0, 1))
    with (tmp_path / "a.bin").open("wb") as file:
        request.addfinalizer((tmp_path / "a.bin").unlink)
        file.truncate(10**10)
    stream = Corpus([Source("a", 1, open_store(str(tmp_path / "a")))]).stream(1024, 0)
    window = next(number for number in range(9 * 10**8, 10**9) if stream.locate(number)[1] > 2**32)
    _, start = stream.locate(window)
    with (tmp_path / "a.bin").open("r+b") as file:
        file.seek(2 * start)
        file.write(np.arange(1025, dtype="<u2"))
    assert stream.rows(1024 * window, 1, 1024).targets.tolist() == [list(range(1, 1025))]


@pytest.mark.quick
@given(st.lists(st.integers(1, 9), min_size=1, max_size=7), st.sampled_from([0, 3, 10**15]))
def test_a_mixture_is_exact_over_any_window(weights, first):
    mixture, total = Mixture([weight / 10 for weight in weights]), sum(weights)
    counts, history = mixture.counts(first), []
    for number in range(first, first + 2 * total):
        history.append(counts.copy())
        source, index = mixture.locate(number)
        assert index == counts[source]  # each source's windows come in turn, and none twice
        counts[source] += 1
    assert counts == mixture.counts(first + 2 * total)
    history = np.array(history) - history[0]
    assert (history[total:] - history[:total] == weights).all()
    errors = history - np.outer(np.arange(2 * total), weights) / total
    assert np.ptp(errors, axis=0).max() < (1 if len(weights) <= 2 else 2)


def test_the_mixtures_order_never_changes_between_releases():
    assert [Mixture([0.25, 0.75]).locate(n)[0] for n in range(8)] == [1, 0, 1, 1, 1, 0, 1, 1]


def test_a_run_on_a_mixture_resumes_on_another_mesh(yalm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "en.txt").write_text("e" * 801)
    yalm("prepare", "en.txt", "--tokenizer=bytes", "--out=en")
    write_megatron(tmp_path / "russian", [[ord("r")] * 97])
    train = "train", *SMALL, "data.sources=[{path: en, weight: 25}, {path: russian, weight: 75, name: ru}]"
    yalm(*train, "run_dir=whole")
    yalm(*train, "run_dir=broken", "stop_at=4")
    yalm(*train, "run_dir=broken", "mesh.fsdp=4")
    for whole, broken in zip(values(tmp_path / "whole"), values(tmp_path / "broken"), strict=True):
        whole = {key: value for key, value in whole.items() if value is not None}
        assert {key: broken[key] for key in whole} == pytest.approx(whole, rel=1e-4)
    assert whole["val_loss"] == pytest.approx(0.25 * whole["val_loss/en"] + 0.75 * whole["val_loss/ru"])
    assert whole["val_loss/en"] != whole["val_loss/ru"]
    assert (whole["epochs/en"], whole["epochs/ru"]) == (16 / 100, 48 / 12)

    monkeypatch.chdir(tmp_path / "en")
    rows = yalm("data", "batch", "../whole", 7).out.splitlines()[2::2]
    assert "".join(row[0] for row in rows) == "rerrrerr"
    yalm("prepare", "../en.txt", "--tokenizer", REFERENCE / "tiny.sp", "--out=../other")
    assert (
        "has another tokenizer than"
        in yalm("train", *SMALL, "data.sources=[{path: .}, {path: ../other}]", code=1).err
    )


def test_a_run_on_megatrons_files_needs_no_tokenizer(yalm, tmp_path):
    train = "train", *SMALL, f"data.path={MEGATRON}"
    assert (
        "outside the vocabulary of 8"
        in yalm(*train, f"run_dir={tmp_path / 'a'}", "model.vocab_size=8", code=1).err
    )
    yalm(*train, f"run_dir={tmp_path / 'run'}")
    result = json.loads(yalm("eval", tmp_path / "run", "--json").out)
    assert result["loss"] == pytest.approx(
        json_lines(tmp_path / "run/metrics.jsonl")[-1]["val_loss"], rel=1e-5
    )
    assert result["bits_per_byte"] is None
    assert "--vocab-file" in yalm("generate", tmp_path / "run", "--prompt=a", code=1).err
