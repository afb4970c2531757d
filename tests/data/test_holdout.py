"""Copies of a document fall on one side of the validation split."""

import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.helpers import tokens_of
from yalm_jax.data.prepare import blocks, holdout
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.store import SPLITS
from yalm_jax.data.tokenizer import ByteTokenizer

pytestmark = pytest.mark.quick


class Characters(ByteTokenizer):
    vocab_size = 1 << 16

    def encode(self, texts):
        return [np.array(list(map(ord, text)), np.int32) for text in texts]


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    def run(texts, share):
        with mock.patch("yalm_jax.data.store.load_tokenizer", return_value=Characters()):
            store = store_texts(texts, Characters(), tmp_path_factory.mktemp("store"), share)
        return [tokens_of(store, name) for name in SPLITS]

    return run


def book(number, length):
    """No character occurs twice, in it or in another."""
    return "".join(map(chr, range(1000 * number + 1000, 1000 * number + 1000 + length)))


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 7), max_size=12).flatmap(lambda more: st.permutations([*range(8), *more])),
    st.lists(st.integers(1, 900), min_size=8, max_size=8),
    st.sampled_from([0.01, 0.2, 0.5]),
)
def test_no_held_out_text_is_trained_on_and_none_is_lost(split, order, lengths, share):
    texts = [book(number, lengths[number]) for number in order]
    with mock.patch.multiple(blocks, FRAGMENT_CHARS=200, SEARCH_CHARS=200, BLOCK_CHARS=300):
        train, held = split(texts, share)
    assert set(train) & set(held) <= {256, 257}
    assert sorted(train + held) == sorted(token for text in texts for token in (256, *map(ord, text), 257))
    assert len(held) >= max(2, int(share * len(train + held)) / 4)


def test_a_book_that_is_there_twice_gives_the_same_end_twice(split):
    text = book(0, 998)
    assert zlib.crc32(text.encode()) > 0.1 * 2**32
    ids = list(map(ord, text))
    assert split([text, text], 0.1) == [[256, *ids[:-100], 257] * 2, ids[-100:] * 2]


def test_a_copy_that_comes_too_early_to_be_held_out_keeps_the_others_in_training(split):
    note = next(text for n in range(999) if zlib.crc32((text := book(9, n + 1)).encode()) < 0.1 * 2**32)
    _, held = split([note, book(0, 900), note, book(1, 900)], 0.1)
    assert ord(note[0]) not in held


def test_one_short_text_many_times_is_split_with_a_warning(split):
    with mock.patch.object(holdout.log, "warning") as warning:
        train, held = split(["abc"] * 100, 0.1)
    assert (len(train), len(held)) == (450, 50)
    assert "also trained on" in warning.call_args[0][0]
