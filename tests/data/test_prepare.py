import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.bucket import point_clients
from tests.data.helpers import documents_of, tokens_of
from tests.helpers import fingerprint, flip_byte
from tests.proxy import Proxy
from yalm_jax import storage
from yalm_jax.data import store as store_module
from yalm_jax.data.prepare import blocks, job, store_writer
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import Splits
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.store import TokenStore
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.errors import StorageError, UserError
from yalm_jax.storage.staging import PLACING

pytestmark = pytest.mark.quick

HERE = Path(__file__).parent


class WideTokenizer(ByteTokenizer):
    """Reads a document as a list of ids."""

    vocab_size = 128_000

    def encode(self, texts):
        return [np.array(text.split(), np.int64) for text in texts]


def test_every_document_lands_whole_in_one_split(yalm, tmp_path, monkeypatch):
    monkeypatch.setattr(store_writer, "FILE_TOKENS", store_writer.CHUNK_TOKENS)  # several files
    texts = [f"document {number}\n" * 3 for number in range(600)]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:-1]))
    (tmp_path / "in/b.TXT").write_text(texts[-1])
    (tmp_path / "in/picture.png").write_bytes(b"\x89PNG")
    yalm("prepare", tmp_path / "in", "--out", tmp_path / "out", "--tokenizer", "bytes", "--validation", "0.1")

    train, held_out = (
        documents_of(tokens_of(TokenStore(tmp_path / "out"), name)) for name in ("train", "validation")
    )
    assert sorted(train + held_out) == sorted(texts)
    assert 35 < len(held_out) < 85
    shown = json.loads(yalm("data", "show", tmp_path / "out", "--json").out)
    assert (shown["documents"], shown["tokens"], shown["max_id"]) == (
        600,
        sum(len(text) + 2 for text in texts),
        257,
    )

    before = fingerprint(tmp_path / "out")
    assert "already exists" in yalm("prepare", tmp_path / "in", "--out", tmp_path / "out", code=1).err
    assert fingerprint(tmp_path / "out") == before


def test_one_long_document_gives_its_end_to_validation(tmp_path):
    store = store_texts(["abcdefghij" * 100], ByteTokenizer(), tmp_path / "out", 0.1)
    assert len(tokens_of(store, "validation")) == 100
    assert documents_of(tokens_of(store, "train") + tokens_of(store, "validation")) == ["abcdefghij" * 100]


def test_ids_above_65535_survive(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "load_tokenizer", lambda folder: WideTokenizer())
    store = store_texts(["65535 65536 127999 0 0 0"], WideTokenizer(), tmp_path / "out", 0.01)
    assert tokens_of(store, "train") == [256, 65535, 65536, 127999, 0, 0]
    assert store.max_id == 127_999


@pytest.mark.parametrize("text", ["1 2 128000", "1 2 -1"])
def test_an_id_outside_the_vocabulary_is_an_error(tmp_path, text):
    with pytest.raises(UserError, match="outside the vocabulary of 128000"):
        store_texts([text], WideTokenizer(), tmp_path / "out", 0.01)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: flip_byte(file, 20)], ids=["missing", "flipped"]
)
def test_a_damaged_store_is_not_read_as_zeros(tmp_path, damage):
    store = store_texts([f"Война и мир {n}" for n in range(60)], ByteTokenizer(), tmp_path / "out", 0.1)
    damage(tmp_path / "out/train/c/0")
    with pytest.raises(UserError, match="train is damaged"):
        tokens_of(store, "train")


def test_the_frozen_version_1_store_opens(tmp_path):
    store = TokenStore(HERE / "frozen/store_v1")
    assert documents_of(tokens_of(store, "train") + tokens_of(store, "validation")) == ["Привет, мир!\n" * 20]
    newer = shutil.copytree(store.folder, tmp_path / "newer")
    (newer / "store.json").write_text('{"version": 3}')
    with pytest.raises(UserError, match=r"version 3. Upgrade"):
        TokenStore(newer)


def test_a_short_note_beside_a_book_is_not_the_whole_validation_split(tmp_path):
    note = next(text for text in map(str, range(9999)) if zlib.crc32(text.encode()) < 0.01 * 2**32)
    store = store_texts(["a" * 9000, note], ByteTokenizer(), tmp_path / "out", 0.01)
    assert (store.summaries["validation"].documents, store.summaries["validation"].tokens) == (1, 90)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Several groups of files, of several blocks each, with a book that spans some."""
    monkeypatch.setattr(job, "GROUP_BYTES", 30_000)
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 5000)
    (tmp_path / "in").mkdir()
    for name, count in {"a": 2000, "b": 30, "d": 900}.items():
        lines = [json.dumps({"text": f"{name} squared {n} is {n * n}"}) + "\n" for n in range(count)]
        (tmp_path / f"in/{name}.jsonl").write_text("".join(lines))
    (tmp_path / "in/c.txt").write_text(" ".join(map(str, range(20_000))))
    return tmp_path / "in"


def content_of(folder):
    return {path.relative_to(folder): digest for path, digest in fingerprint(folder).items()}


def count_blocks(monkeypatch):
    encoded = []
    monkeypatch.setattr(job, "encode", lambda *given: encoded.append(1) or blocks.encode(*given))
    return encoded


@pytest.mark.parametrize("shards", [["2/3", "0/3", "1/3"], [f"{n}/50" for n in range(1, 51)]])
def test_shards_share_the_work_and_give_the_one_process_store(yalm, corpus, tmp_path, monkeypatch, shards):
    encoded, shares = count_blocks(monkeypatch), []
    yalm("prepare", corpus, "--vocab-size=300", "--out", tmp_path / "whole")
    total = len(encoded)
    for shard in shards:
        assert not (tmp_path / "shared").exists()
        encoded.clear()
        yalm("prepare", corpus, "--vocab-size=300", "--out", tmp_path / "shared", "--shard", shard)
        shares.append(len(encoded))
    assert sum(shares) == total > 12
    assert max(shares) <= 0.6 * total
    assert content_of(tmp_path / "shared") == content_of(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path)) == ["in", "shared", "whole"]


def test_a_mended_file_is_read_again_and_the_others_are_not(yalm, corpus, tmp_path, monkeypatch):
    command, encoded = ("prepare", corpus, "--tokenizer=bytes", "--out"), count_blocks(monkeypatch)
    (corpus / "e.jsonl").write_text('{"text": "first"}\n{"text": 1}\n[')
    assert "e.jsonl, line 2" in yalm(*command, tmp_path / "out", code=1).err
    assert "Skipped 2 bad record(s)" in yalm(*command, tmp_path / "skipping", "--skip-bad").err
    (corpus / "e.jsonl").write_text('{"text": "first"}')
    encoded.clear()
    yalm(*command, tmp_path / "out")
    assert len(encoded) == 1
    assert content_of(tmp_path / "out") == content_of(tmp_path / "skipping")


KILLED = """
import os, sys
from yalm_jax.cli import main
from yalm_jax.data.prepare import blocks, job
job.GROUP_BYTES, blocks.BLOCK_CHARS, left, real = 30_000, 5000, [int(sys.argv[1])], os.fsync
def fsync(descriptor):
    left[0] -= 1
    real(descriptor) if left[0] else os.kill(os.getpid(), 9)
os.fsync = fsync
main(sys.argv[2:])
"""


def test_kills_leave_no_store_and_lose_little(yalm, corpus, tmp_path, monkeypatch):
    command, encoded = ["prepare", corpus, "--tokenizer=bytes", "--out"], count_blocks(monkeypatch)
    (tmp_path / "out").mkdir()
    for writes in ("8", "17"):  # a file and then its directory are synced
        killed = subprocess.run([sys.executable, "-c", KILLED, writes, *command, tmp_path / "out"])
        assert killed.returncode == -signal.SIGKILL
        assert "not a token store" in yalm("data", "show", tmp_path / "out", code=1).err
    flip_byte(next((tmp_path / "out").glob(".partial/*/0.npz")))
    assert "lost or damaged" in yalm(*command, tmp_path / "out", code=1).err
    yalm(*command, tmp_path / "out")
    resumed = len(encoded)
    yalm(*command, tmp_path / "whole")
    assert resumed < len(encoded) - resumed - 4
    assert content_of(tmp_path / "out") == content_of(tmp_path / "whole")


@pytest.mark.parametrize("can_rename", [True, False])
def test_whichever_storage_operation_fails_the_same_command_finishes(yalm, tmp_path, monkeypatch, can_rename):
    (text := tmp_path / "a.txt").write_text("abcdefghij" * 20)
    yalm("prepare", text, "--tokenizer=bytes", "--out", tmp_path / "whole")
    if not can_rename:
        monkeypatch.setattr(storage, "rename", lambda *_: False)
    for failing in itertools.count():
        out, calls = tmp_path / str(failing), itertools.count()

        def attempt(*arguments):
            if next(calls) >= failing:  # noqa: B023
                raise StorageError("outage")

        with monkeypatch.context() as patch, contextlib.suppress(StorageError):
            patch.setattr(storage, "observers", [attempt])
            job.prepare(Splits([text], []), str(out), ByteTokenizer(), Reader(), 0.01)
        if not (out / "store.json").exists():
            yalm("prepare", text, "--tokenizer=bytes", "--out", out)
        (out / PLACING).unlink(missing_ok=True)
        assert content_of(out) == content_of(tmp_path / "whole")
        if next(calls) <= failing:
            break
    assert failing > 12


@pytest.mark.xdist_group("s3")
def test_a_failed_upload_keeps_the_tokens_and_a_refused_read_is_not_damage(
    yalm, bucket, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    encoded, out = count_blocks(monkeypatch), f"{bucket}/uploaded"
    command = "prepare", corpus, "--tokenizer=bytes", "--out"
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        point_clients(monkeypatch, "s3", proxy.url)
        with proxy.answering(403, "PUT .*validation"):
            assert "The tokens are kept" in yalm(*command, out, code=1).err
        assert "not a token store yet" in yalm("data", "show", out, code=1).err
        encoded.clear()
        yalm(*command, out)
        assert not encoded
        store = TokenStore(out)
        with proxy.answering(403, "GET .*train/c/"), pytest.raises(StorageError, match="Cannot read"):
            tokens_of(store, "train")
        with proxy.answering(503, "GET .*train/c/", times=3):
            tokens = tokens_of(store, "train")
        yalm(*command, tmp_path / "local")
        assert tokens == tokens_of(TokenStore(tmp_path / "local"), "train")
        assert storage.files(out) == storage.files(f"{tmp_path}/local")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--shard=3/2", "--shard takes"),
        ("--tokenizer=", "name is empty"),
        ("--encoding=rot13", "no encoding"),
        ("--tokenizer=a.model", "does not exist"),
        ("--tokenizer=~no-such-user/a.model", "does not exist"),
        ("~no-such-user/text", "does not exist"),
        ("--out=gs:/bucket/tokens", "must be a local folder"),
        ("--out=${HOME}/tokens", "variables are not expanded"),
    ],
)
def test_refusals(yalm, corpus, tmp_path, monkeypatch, option, message):
    monkeypatch.chdir(tmp_path)
    assert message in yalm("prepare", corpus, "--out", tmp_path / "out", option, code=1).err


@pytest.mark.parametrize(("flags", "low", "high"), [([], 200, 800), (["--validation=0.01"], 1500, 2500)])
def test_a_large_corpus_holds_out_less_unless_asked(yalm, tmp_path, monkeypatch, flags, low, high):
    monkeypatch.setattr("yalm_jax.data.prepare.holdout.MAX_DEFAULT_TOKENS", 500)
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "text {n:04d}"}}\n' for n in range(20_000)))
    yalm("prepare", tmp_path / "a.jsonl", "--tokenizer=bytes", "--out", tmp_path / "out", *flags)
    assert low < TokenStore(tmp_path / "out").summaries["validation"].tokens < high
