import contextlib
import gzip
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import fingerprint, flip_byte
from yalm_jax.data import store as store_module
from yalm_jax.data.documents import find_files, read_documents
from yalm_jax.data.prepare import prepare
from yalm_jax.data.stdlib import stdlib_documents
from yalm_jax.data.store import TokenStore
from yalm_jax.data.tokenizer import ByteTokenizer, open_tokenizer, train_tokenizer
from yalm_jax.errors import UserError

HERE = Path(__file__).parent
TEXTS = ["Война и мир\nтом первый", "two\u2028lines\x85here", "  spaced\ttext  "]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


class WideTokenizer(ByteTokenizer):
    """Reads a document as a list of ids."""

    vocab_size = 128_000

    def encode(self, texts):
        return [np.array(text.split(), np.int64) for text in texts]


def tokens_of(store, name):
    split = store.split(name)
    return split.read([(0, split.size)])[0].tolist()


def documents_of(tokens):
    return [
        bytes(part[1:].tolist()[:-1]).decode()
        for part in np.split(tokens, np.flatnonzero(np.equal(tokens, 256)))[1:]
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.encode("utf-8-sig")),
        ("a.json", LINES.encode("utf-16")),
        ("a.jsonl", LINES.replace("}\n", "}\r\n \r\n").rstrip().encode()),
        ("a.jsonl", LINES.replace('"text"', '"Text"').encode()),
        (
            "a b [1].jsonl.GZ",
            b"".join(gzip.compress(line.encode("utf-8-sig") + b"\n") for line in LINES.split("\n")),
        ),
    ],
    ids=range(6),
)
def test_json_lines_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_documents(tmp_path / name)) == TEXTS


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")]
)
def test_text_as_people_save_it(tmp_path, encoding, newline):
    for ending in ("", "\n", "\n \n\n"):
        (tmp_path / "a.txt").write_text(TEXTS[0] + ending, encoding, newline=newline)
        assert list(read_documents(tmp_path / "a.txt")) == [TEXTS[0] + "\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\nмир".encode("cp1251"), "a.txt, line 2 is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "a.txt, line 1 is not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "its fields are: body. Choose one with --field"),
        ("a.jsonl", b'{"text": null}', "is not a string"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b"[" * 100_000, "nests too deep"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Check that the file is whole"),
    ],
    ids=range(9),
)
def test_bad_input_is_named_and_leaves_no_store(yalm, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert (
        message
        in yalm("prepare", tmp_path / name, "--out", tmp_path / "out", "--tokenizer=bytes", code=1).err
    )
    assert [file.name for file in tmp_path.iterdir()] == [name]


@given(st.binary(max_size=40) | st.text('{}[]":,textn\\u0\n', max_size=30).map(str.encode))
def test_any_bytes_are_read_or_refused_in_words(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "fuzz.jsonl"
    file.write_bytes(content)
    with contextlib.suppress(UserError):
        assert all(text.encode() for text in read_documents(file))


def test_every_document_lands_whole_in_one_split(yalm, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "FILE_TOKENS", store_module.CHUNK_TOKENS)  # several files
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
    store = prepare(["abcdefghij" * 100], ByteTokenizer(), tmp_path / "out", 0.1)
    assert len(tokens_of(store, "validation")) == 100
    assert documents_of(tokens_of(store, "train") + tokens_of(store, "validation")) == ["abcdefghij" * 100]


def test_ids_above_65535_survive(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "load_tokenizer", lambda folder: WideTokenizer())
    store = prepare(["65535 65536 127999 0 0 0"], WideTokenizer(), tmp_path / "out", 0.01)
    assert tokens_of(store, "train") == [256, 65535, 65536, 127999, 0, 0]
    assert store.max_id == 127_999


@pytest.mark.parametrize("text", ["1 2 128000", "1 2 -1"])
def test_an_id_outside_the_vocabulary_is_an_error(tmp_path, text):
    with pytest.raises(UserError, match="outside the vocabulary of 128000"):
        prepare([text], WideTokenizer(), tmp_path / "out", 0.01)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: flip_byte(file, 20)], ids=["missing", "flipped"]
)
def test_a_damaged_store_is_not_read_as_zeros(tmp_path, damage):
    store = prepare(TEXTS * 20, ByteTokenizer(), tmp_path / "out", 0.1)
    damage(tmp_path / "out/train/c/0")
    with pytest.raises(UserError, match="train is damaged"):
        tokens_of(store, "train")


def test_the_frozen_version_1_store_opens(tmp_path):
    store = TokenStore(HERE / "frozen/store_v1")
    assert documents_of(tokens_of(store, "train") + tokens_of(store, "validation")) == ["Привет, мир!\n" * 20]
    newer = shutil.copytree(store.folder, tmp_path / "newer")
    (newer / "store.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match=r"version 2. Upgrade"):
        TokenStore(newer)


def test_a_trained_vocabulary_loses_nothing():
    documents = stdlib_documents(100_000)
    tokenizer = train_tokenizer(documents, 512)
    assert tokenizer.vocab_size == 512
    assert sum(map(len, tokenizer.encode(documents))) < 0.6 * sum(map(len, documents))
    for text in [*TEXTS, documents[0], "a\r\n\n  b…№"]:
        assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_a_vocabulary_in_yalms_style_matches_yandex():
    tokenizer = open_tokenizer(str(HERE / "yalm_reference/tiny.sp"))
    for case in json.loads((HERE / "yalm_reference/expected.json").read_bytes())["encode"]:
        assert [tokenizer.bos, *tokenizer.encode([case["text"]])[0]] == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["decoded"]


def test_a_short_note_beside_a_book_is_not_the_whole_validation_split(tmp_path):
    note = next(text for text in map(str, range(9999)) if zlib.crc32(text.encode()) < 0.01 * 2**32)
    store = prepare(["a" * 9000, note], ByteTokenizer(), tmp_path / "out", 0.01)
    assert (store.summaries["validation"].documents, store.summaries["validation"].tokens) == (1, 90)


def test_a_folders_links_are_followed_and_what_is_left_out_is_said(tmp_path, caplog):
    for name in ("in/part-00000", "real/a.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("text")
    (tmp_path / "in/linked").symlink_to(tmp_path / "real")
    (tmp_path / "real/back").symlink_to(tmp_path / "in")
    assert find_files([tmp_path / "in"]) == [tmp_path / "in/linked/a.txt"]
    assert "part-00000" in caplog.text
