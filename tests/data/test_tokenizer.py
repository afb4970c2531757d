import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import huggingface_hub.errors
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.data.helpers import BYTE_LEVEL, byte_fallback
from tests.model.helpers import REFERENCE
from yalm_jax.data.prepare import blocks
from yalm_jax.data.store import TokenStore
from yalm_jax.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer, open_tokenizer, train_tokenizer
from yalm_jax.errors import UserError
from yalm_jax.run.corpus import stdlib_documents

pytestmark = pytest.mark.quick


@functools.cache
def trained():
    return train_tokenizer(stdlib_documents(100_000), 512)


def test_a_trained_vocabulary_has_its_size_and_shortens_text():
    documents = stdlib_documents(100_000)
    assert trained().vocab_size == 512
    assert sum(map(len, trained().encode(documents))) < 0.6 * sum(map(len, documents))


@given(st.text() | st.text(" \n\t\r\0▁a<s>/\ufffd\ufeff"))
@example("a\r\n\n  b…№ ▁▁ [NL] <0x41> <unk>")
def test_a_trained_vocabulary_loses_nothing(text):
    assert trained().decode(trained().encode([text])[0]) == text


def test_calls_that_share_the_pool_of_threads_keep_their_own_ids(monkeypatch):
    lines = "".join(stdlib_documents(100_000)).splitlines()
    batches = [lines[first::40] for first in range(40)]

    def encode(batch):
        return [ids.tolist() for ids in trained().encode(batch)]

    alone = list(map(encode, batches))
    monkeypatch.setattr("yalm_jax.data.tokenizer.POOLED_CHARS", 0)
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(encode, batches)) == alone


def test_a_vocabulary_in_yalms_style_matches_yandex():
    tokenizer = open_tokenizer(str(REFERENCE / "tiny.sp"))
    for case in json.loads((REFERENCE / "expected.json").read_bytes())["encode"]:
        assert [tokenizer.bos, *tokenizer.encode([case["text"]])[0]] == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["decoded"]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_tokenizer_json_by_path_or_by_name(yalm, tmp_path, by_name):
    (file := tmp_path / "Tokenizer.JSON").write_text(json.dumps(BYTE_LEVEL), "utf-8-sig")
    (tmp_path / "a.jsonl").write_text('{"text": "ab ab <|endoftext|>."}\n{"text": "я"}')

    def download(*key, revision=None):
        if key != ("org/model", "tokenizer.json"):
            raise huggingface_hub.errors.EntryNotFoundError(key[1])
        return file

    with mock.patch("huggingface_hub.hf_hub_download", download):
        name = "org/model" if by_name else file
        yalm("prepare", tmp_path / "a.jsonl", "--tokenizer", name, "--out", tmp_path / "out")
    store = TokenStore(tmp_path / "out")
    ids = [
        token
        for name, split in store.summaries.items()
        for token in store.split(name).read([(0, split.tokens)])
    ]
    assert ids == [256, 257, *b" <|endoftext|>.", 258, *"я".encode(), 258]
    assert store.tokenizer.decode(ids) == "ab ab <|endoftext|>.я"


def test_special_tokens_go_before_ordinary_ones_with_a_likely_name():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": name, "special": "os" in name, **flags}
        for number, name in enumerate(("<s>", "</s>", "<bos>", "<eos>"), 258)
    ]
    tokenizer = HuggingFaceTokenizer(json.dumps(BYTE_LEVEL | {"added_tokens": added}).encode(), "a test's")
    assert (tokenizer.bos, tokenizer.eos) == (260, 261)


def test_dropout_is_left_off_and_the_file_is_kept_as_it_is():
    content = json.dumps(BYTE_LEVEL | {"model": BYTE_LEVEL["model"] | {"dropout": 0.5}}).encode()
    tokenizer = HuggingFaceTokenizer(content, "a test's")
    assert tokenizer.encode([" ab" * 99])[0].tolist() == [257] * 99
    assert tokenizer.content == content


@pytest.mark.parametrize("kind", ["bytes", "trained", "byte level", "byte fallback"])
def test_a_cut_inside_a_character_keeps_those_before_it(kind):
    tokenizer = {
        "bytes": ByteTokenizer,
        "trained": trained,
        "byte level": lambda: HuggingFaceTokenizer(json.dumps(BYTE_LEVEL).encode(), "a test's"),
        "byte fallback": byte_fallback,
    }[kind]()
    content = "a世界🙂aᚠ🙂".encode()
    ids = tokenizer.encode([content.decode()])[0].tolist()
    assert len(ids) == len(content)
    for cut in range(len(ids) + 1):
        assert tokenizer.decode(ids[:cut]).rstrip("\ufffd") == content[:cut].decode(errors="ignore")
        assert tokenizer.decode(ids[cut:]).lstrip("\ufffd") == content[cut:].decode(errors="ignore")


def test_what_is_no_tokenizer_is_refused(tmp_path):
    for name, content in {"a.json": b'{"a": 1}', "a.model": b"text", "b.json": b"\xff"}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match=f"{name} is n"):
            open_tokenizer(str(tmp_path / name))
    with pytest.raises(UserError, match="the hub gave no tokenizer"):
        open_tokenizer("org/model")  # the tests are offline


@pytest.mark.parametrize("kind", ["bytes", "trained", "yalm", "json"])
@pytest.mark.parametrize("gap", [" ", ""])
def test_a_book_on_one_line_is_cut_without_changing_a_token(kind, gap, monkeypatch):
    tokenizer = {
        "bytes": ByteTokenizer,
        "trained": trained,
        "yalm": lambda: open_tokenizer(str(REFERENCE / "tiny.sp")),
        "json": lambda: HuggingFaceTokenizer(json.dumps(BYTE_LEVEL).encode(), "a test's"),
    }[kind]()
    for name, size in {"FRAGMENT_CHARS": 500, "SEARCH_CHARS": 300, "BLOCK_CHARS": 2000}.items():
        monkeypatch.setattr(blocks, name, size)
    words = ["return", "the", "number", "ab", "self.", "мир", "…", "世界", "  ", "▁"]
    book = gap.join(random.Random(0).choices(words, k=6000))
    chunks = (book[start : start + 77] for start in range(0, len(book), 77))
    cut = list(blocks.blocks([chunks], tokenizer))
    assert cut == list(blocks.blocks([book], tokenizer))
    assert max(len(fragment.text) for block in cut for fragment in block) <= 800
    parts = [blocks.encode(block, tokenizer) for block in cut]
    begin = [tokenizer.bos] * (kind != "json")
    assert np.concatenate([part.ids for part in parts]).tolist() == [
        *begin,
        *tokenizer.encode([book])[0],
        tokenizer.eos,
    ]
    assert [sum(part.outline["ends"].sum() for part in parts), sum(part.bytes for part in parts)] == [
        1,
        len(book.encode()),
    ]
