"""The size of a run's vocabulary follows from its data."""

import numpy as np
import pytest

from tests.helpers import ROOT
from yalm_jax.config.parse import load_config, shipped_configs
from yalm_jax.errors import UserError
from yalm_jax.run.corpus import find_corpus, with_known_vocabulary, with_vocabulary

pytestmark = pytest.mark.quick

BYTES = f"data.path={ROOT}/tests/data/frozen/store_v1"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launched(name, *overrides):
    config = load_config(name, overrides)
    return with_vocabulary(config, find_corpus(config.data))


def test_every_shipped_config_takes_the_tokenizers_size_unless_it_is_given_one():
    assert {launched(name, BYTES).model.vocab_size for name in shipped_configs()} == {384}
    assert launched("yalm-125m", BYTES, "model.vocab_size=50304").model.vocab_size == 50304


@pytest.mark.parametrize(("data", "size"), [([], 50304), ([BYTES], 384), (["data.path=absent"], 50304)])
def test_a_plan_goes_by_the_data_if_that_is_at_hand(data, size):
    assert with_known_vocabulary(load_config("llama-125m", data)).model.vocab_size == size


def test_token_files_are_searched_unless_they_are_too_large(monkeypatch):
    np.arange(1000, dtype="<u2").tofile("train.bin")
    assert launched("yalm-125m", "data.path=train.bin").model.vocab_size == 1024
    monkeypatch.setattr("yalm_jax.run.corpus.MAX_SCANNED_TOKENS", 100)
    assert launched("yalm-125m", "data.path=train.bin").model.vocab_size == 50304
    with pytest.raises(UserError, match="does not record its vocabulary"):
        launched("tiny", "data.path=train.bin")
