"""nanoGPT's and llm.c's files, and the document mask over data with one special id."""

import gzip
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yalm_jax
from tests.data.helpers import BYTE_LEVEL, tokens_of, write_megatron
from tests.helpers import json_lines
from yalm_jax.config.parse import load_config
from yalm_jax.data.config import EvalSet
from yalm_jax.data.corpus import open_store
from yalm_jax.data.held_out import open_set
from yalm_jax.data.tokenizer import UnknownTokenizer
from yalm_jax.errors import UserError
from yalm_jax.train.launch import open_run

IDS = np.random.default_rng(0).integers(0, 50257, 1000)
LIKE_A_DATE = np.concatenate([[60_000, 308], IDS[2:]])
SMALL = "precision=fp32", "curriculum=[]", "batch_size=8", "seq_len=8", "model.layers=1", "steps=2"
SMALL += "mesh.fsdp=1", "eval.every=1", "checkpoint={every: 1, probe_tokens: 0, codec: lossless}"


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.asarray(ids, dtype).tobytes()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (IDS.astype("<u2").tobytes(), IDS),
        ((IDS % 65).astype("<u2").tobytes(), IDS % 65),
        (LIKE_A_DATE.astype("<u2").tobytes(), LIKE_A_DATE),
        (llm_c(IDS), IDS),
        (llm_c(IDS + 70_000, 20240801, 7, "<u4"), IDS + 70_000),
    ],
    ids=["nanoGPT", "characters", "like a magic number", "GPT-2", "Llama 3"],
)
def test_one_file(yalm, tmp_path, content, ids):
    (file := tmp_path / "train.bin").write_bytes(content)
    assert [tokens_of(open_store(file), name) for name in ("train", "validation")] == [
        ids[:990].tolist(),
        ids[990:].tolist(),
    ]
    assert json.loads(yalm("data", "show", file, "--json").out)["max_id"] == ids.max()


@pytest.mark.quick
@given(st.lists(st.integers(0, 900), min_size=2, max_size=2).map(sorted))
def test_a_folder_is_its_training_shards_end_to_end(tmp_path_factory, span):
    if not (folder := tmp_path_factory.getbasetemp() / "shards").exists():
        folder.mkdir()
        names = "web_train_000001", "web_train_000002", "web_train_000003", "web_val_000000", "web_test"
        for name, ids in zip(names, np.split(IDS, [400, 400, 900, 950]), strict=True):
            (folder / f"{name}.bin").write_bytes(llm_c(ids))
        (folder / "meta.pkl").write_text("is never loaded")
    store = open_store(folder)
    assert store.split("train").read([tuple(span)]).tolist() == IDS[slice(*span)].tolist()
    assert (store.split("train").size, tokens_of(store, "validation")) == (900, IDS[900:950].tolist())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", llm_c(IDS)[:-2], "has 3,022 bytes, but its header describes 3,024"),
        ("a.bin", llm_c(IDS, version=2), "version 2"),
        ("a.bin", IDS.astype("<u2").tobytes()[:-1], "odd number of bytes"),
        ("a.bin", IDS.astype("<i4").tobytes(), "a.idx is missing"),
        ("a_text_document.bin", IDS.astype("<u2").tobytes(), "a_text_document.idx is missing"),
        ("a.bin", b"", "is empty"),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.bin", b"plain text\n" * 10, "holds text"),
        ("a.bin", b"Entry not found\n", "holds text"),
        ("a.bin", gzip.compress(IDS.tobytes()) * 2, "is compressed"),
        ("gpt2_124M.bin", llm_c(IDS, magic=20240326), "llm.c's models"),
        ("pytorch_model.bin", zipfile.stringFileHeader + bytes(100), "zip archive"),
    ],
    ids=range(12),
)
def test_what_is_not_token_ids_is_refused(yalm, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in yalm("data", "show", tmp_path / name, code=1).err


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
def test_both_meanings_of_megatrons_code_7(tmp_path, dtype):
    store = open_store(write_megatron(tmp_path / "a", [IDS[:300], IDS[300:]], code=7, dtype=dtype))
    assert tokens_of(store, "train") == IDS[:990].tolist()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("names", "path", "span"),
    [
        ("train val", "val.bin", (500, 1000)),
        ("train val", "", (500, 1000)),
        ("train test", "", (500, 1000)),
        ("val_0 val_1", "", (0, 1000)),
        ("a b", "", (0, 1000)),
        ("a b", "megatron", (0, 1000)),
    ],
)
def test_held_out_files_are_evaluated_whole(tmp_path, names, path, span):
    write_megatron(tmp_path / "megatron", [IDS], code=8, dtype="<u2")
    for name, ids in zip(names.split(), np.split(IDS, 2), strict=True):
        (tmp_path / f"{name}.bin").write_bytes(llm_c(ids))
    tokens = open_set(EvalSet(str(tmp_path / path)), UnknownTokenizer(50257), 100)
    assert tokens.read([(0, tokens.size)]).tolist() == IDS[slice(*span)].tolist()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("names", "trained"),
    [
        ("cooking unit-testing web-dev", 891),
        ("corpus test val", 300),
        ("wiki.dev wiki.test wiki.train", 300),
        ("cooking form-validation travel", None),
    ],
)
def test_a_word_in_a_name_holds_out_only_what_it_would_of_text_files(tmp_path, names, trained):
    for name, ids in zip(names.split(), np.split(IDS[:900], 3), strict=True):
        (tmp_path / f"{name}.bin").write_bytes(llm_c(ids))
    if trained:
        assert open_store(tmp_path).split("train").size == trained
    else:
        with pytest.raises(UserError, match=r"Cannot tell whether .*form-validation\.bin.*rename it"):
            open_store(tmp_path)


@pytest.mark.quick
@pytest.mark.parametrize("path", ["megatron", "megatron.idx", "train.bin"])
def test_a_set_that_the_run_trains_on_gives_only_what_it_holds_out(tmp_path, path):
    write_megatron(tmp_path / "megatron", [IDS], code=8, dtype="<u2")
    (tmp_path / "train.bin").write_bytes(llm_c(IDS))
    sources = [f"{tmp_path}/megatron.bin", f"{tmp_path}/./train.bin"]
    tokens = open_set(EvalSet(str(tmp_path / path)), UnknownTokenizer(50257), 100, sources)
    assert tokens.read([(0, tokens.size)]).tolist() == IDS[990:].tolist()


def test_an_id_that_ends_and_begins_is_trained_as_a_prompts_start(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(BYTE_LEVEL))
    np.tile(np.array([258, 5, 6, 7], "<u2"), 225).tofile(tmp_path / "train.bin")
    np.array([258, 5, 6, 258, 7, 8, 9, 258], "<u2").tofile(tmp_path / "val.bin")
    run = tmp_path / "run"
    settings = *SMALL, f"data.path={tmp_path}", "data.mask_documents=true"
    known = *settings, f"run_dir={run}", f"data.tokenizer={tmp_path}/tokenizer.json"

    def mask(*overrides):
        with open_run(load_config("tiny", overrides)) as trainer:
            return trainer.setup.boundary

    yalm_jax.fit("tiny", *known, "stop_at=1")
    model, nats = yalm_jax.load(run, precision="fp32"), 0
    for document in ([258, 5, 6, 258], [258, 7, 8, 9, 258]):  # each as a prompt has it
        logits = np.asarray(model(np.pad(document, (0, 5 - len(document)))), np.float64)
        nats += sum(np.log(np.exp(logits[n]).sum()) - logits[n, id] for n, id in enumerate(document[1:]))
    logged = json_lines(run / "metrics.jsonl")[-1]["val_loss"]
    assert [logged, next(yalm_jax.evaluate(run, precision="fp32")).loss] == pytest.approx(
        [nats / 7] * 2, rel=1e-5
    )

    assert next(yalm_jax.evaluate(run, tmp_path / "val.bin", precision="fp32")).tokens == 7

    assert mask(*known) == (258, True)
    with pytest.raises(UserError, match=r"needs the id that ends a document.*data\.tokenizer"):
        mask(*settings, f"run_dir={tmp_path}/unknown")
    assert not (tmp_path / "unknown").exists()
    np.tile(np.arange(200, dtype="<u2"), 4).tofile(lacking := tmp_path / "lacking.bin")
    with pytest.raises(UserError, match=r"finds no end id \(257\)"):
        mask(*settings, f"run_dir={tmp_path}/other", "data.tokenizer=bytes", f"data.path={lacking}")


def test_a_run_without_a_tokenizer_has_no_end_id(tmp_path):
    np.full(900, 2, "<u2").tofile(tmp_path / "twos.bin")
    settings = f"run_dir={tmp_path}/run", f"data.path={tmp_path}/twos.bin", "optimizer={lr: 0.1, warmup: 0}"
    yalm_jax.fit("tiny", *SMALL, *settings, "optimizer.name=adamw")
    (completion,) = yalm_jax.load(tmp_path / "run").generate([[2]], greedy=True, out_seq_length=3)
    assert (completion.tokens, completion.finished) == ([2, 2, 2], False)
    yalm_jax.export(tmp_path / "run", tmp_path / "hf")
    for name in "config.json", "generation_config.json":
        values = json.loads((tmp_path / "hf" / name).read_text())
        assert [values[f"{kind}_token_id"] for kind in ("bos", "eos", "pad")] == [None] * 3
