"""Held-out text is not trained on, wherever in the training files it lies."""

import json
import random

import pytest

from tests.data.helpers import tokens_of
from yalm_jax.data.prepare import blocks, passages
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_splits
from yalm_jax.data.prepare.job import prepare
from yalm_jax.data.store import SPLITS, TokenStore
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.errors import UserError

pytestmark = pytest.mark.quick


def story(number, length=400):
    return "".join(random.Random(number).choices("abcdefghijklmnop", k=length))


STORIES = [story(number) for number in range(40)]


@pytest.fixture
def split(tmp_path, monkeypatch):
    """Prepares text files from strings and JSON files from lists. Returns the text of each stored split."""
    monkeypatch.setattr(passages, "SLICE_TOKENS", 101)
    for name, size in ("FRAGMENT_CHARS", 500), ("SEARCH_CHARS", 200), ("BLOCK_CHARS", 2000):
        monkeypatch.setattr(blocks, name, size)

    (folder := tmp_path / "in").mkdir()

    def run(share=0.01, **files):
        for name, content in files.items():
            if isinstance(content, str):
                (folder / f"{name}.txt").write_text(content)
            else:
                (folder / f"{name}.json").write_text(json.dumps([{"text": text} for text in content]))
        prepare(find_splits([folder], Reader()), str(tmp_path / "out"), ByteTokenizer(), Reader(), share)
        store = TokenStore(tmp_path / "out")
        marks = {256: "<", 257: ">"}
        return ["".join(marks.get(token, chr(token)) for token in tokens_of(store, name)) for name in SPLITS]

    return run


def shares_a_passage(held, train, length=80):
    return any(held[start : start + length] in train for start in range(len(held) - length + 1))


@pytest.mark.parametrize("has_validation", [True, False])
def test_copies_of_test_documents_are_not_stored(split, has_validation):
    texts, given = [f"note {number}" for number in range(200)], {"val": ["note 7"]} if has_validation else {}
    train, held = split(0.2, train=texts, test=texts[::2], **given)
    assert sorted((train + held)[1:-1].split("><")) == sorted(texts[1::2])
    assert held


def test_the_end_of_a_big_file_is_not_trained_on_where_it_came_before(split):
    text = "".join(STORIES)
    train, held = split(big=text + "\n" + text)
    assert held[:-2] == text[-len(held) + 2 :]
    assert train == f"<{text[: -len(held) + 2]}{text[: -len(held) + 2]}"


@pytest.mark.parametrize("name", ["valid", "test"])
@pytest.mark.parametrize("form", [list, "\n\n".join])
def test_stories_of_a_held_out_split_are_cut_from_a_big_file(split, name, form):
    train, _ = split(train="\n\n".join(STORIES[:30]), **{name: form([STORIES[35], STORIES[3], STORIES[11]])})
    assert [number for number in range(29) if STORIES[number][2:-2] not in train] == [3, 11]
    assert not shares_a_passage(STORIES[3] + STORIES[11], train, 16)


@pytest.mark.parametrize("round_passages", [50, 1 << 20])
def test_near_copies_of_the_documents_that_we_hold_out_are_dropped(split, monkeypatch, round_passages):
    monkeypatch.setattr(passages, "ROUND_PASSAGES", round_passages)
    train, held = split(0.1, all=[f"{copy} {text}" for text in STORIES for copy in (1, 2)])
    assert sum(text in held for text in STORIES) > 1
    assert not shares_a_passage(held, train)
    assert all(train.count(text) == 2 for text in STORIES if text not in held)


@pytest.mark.parametrize("has_validation", [True, False])
def test_documents_of_stock_phrases_are_accepted(split, has_validation):
    phrases = ["The cat sat on the mat and looked at the door. ", "The dog ran to the park and came back. "]
    texts = ["".join(random.Random(number).choices(phrases, k=12)) for number in range(200)]
    train, held = split(train=texts[5:], **{"val": texts[:5]} if has_validation else {})
    assert len(train) > 10 * len(held) > 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.jsonl", ""),
        ("test.jsonl", '{"question": "Why?"}'),
        ("test.jsonl", '{"text": null}'),
        ("test.csv", "id,question\n1,Why?\n"),
        ("test.csv", "id,text\n"),
    ],
)
def test_a_test_file_without_such_text_is_passed_over(split, tmp_path, name, content):
    (tmp_path / "in" / name).write_text(content)
    stored = split(train=["a", "b", "c"], val=["d"], test_hard=["b"])
    assert stored == ["<a><c>", "<d>"]


def test_a_test_file_whose_first_record_has_no_text_is_not_passed_over(split):
    with pytest.raises(UserError, match="not a string"):
        split(train=["a", "b", "c"], val=["d"], test=[None, "b"])


@pytest.mark.parametrize(("prompt", "own"), [(200, 400), (2000, 10)])
def test_boilerplate_stays(split, prompt, own):
    texts = [story(99, prompt) + text[:own] for text in STORIES]
    assert split(train=texts[:30], val=texts[30:]) == [
        f"<{'><'.join(part)}>" for part in (texts[:30], texts[30:])
    ]


def test_one_file_of_short_questions_after_a_long_prompt_is_accepted(split):
    texts = [story(99, 1000) + text[:40] for text in STORIES]
    train, _ = split(train="".join(texts[:30]), val="".join(texts[30:]))
    assert train == f"<{''.join(texts[:30])}\n>"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"big": story(0) * 50}, "repeats itself so much"),
        ({"train": "Title " + story(0, 2000), "valid": story(0, 2000)}, "almost all copies"),
    ],
)
def test_text_that_leaves_nothing_apart_is_refused(split, files, message):
    with pytest.raises(UserError, match=message):
        split(**files)
