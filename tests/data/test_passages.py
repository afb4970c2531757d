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

    def run(share=0.01, **files):
        (folder := tmp_path / "in").mkdir()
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


def test_boilerplate_stays(split):
    texts = [story(99, 200) + text for text in STORIES]
    assert split(train=texts[:30], val=texts[30:]) == [
        f"<{'><'.join(part)}>" for part in (texts[:30], texts[30:])
    ]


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
