"""Requests that the harness's own model treats with care."""

import pytest

import yalm_jax
from yalm_jax.errors import UserError

pytestmark = pytest.mark.xdist_group("infer")
Instance = pytest.importorskip("lm_eval.api.instance").Instance


@pytest.fixture
def adapter(model_b):
    return yalm_jax.HarnessModel(model_b, batch_size=1, seq_length=32)


@pytest.mark.parametrize("texts", [("Return th", "e"), ("Return", ""), ("", "")])
def test_an_answer_that_adds_no_token_is_refused(adapter, texts):
    with pytest.raises(UserError, match=r"adds no token|no answer"):
        adapter.loglikelihood([Instance("loglikelihood", {}, texts, 0)])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"max_new_tokens": 3}, 3),
        ({"max_tokens": 3, "until": None}, 3),
        ({"max_gen_toks": 20, "max_new_tokens": 3}, 20),
        ({"num_beams": 1}, 16),
    ],
)
def test_every_name_for_the_limit_is_honoured(adapter, model_b, options, count):
    (expected,) = model_b.generate(["Return the"], greedy=True, out_seq_length=count, seq_length=32)
    assert len(expected.tokens) == count
    assert adapter.generate_until([Instance("generate_until", {}, ("Return the", options), 0)]) == [
        expected.text
    ]


def test_an_option_that_would_change_the_answer_is_refused(adapter):
    with pytest.raises(UserError, match="num_beams=10, which is not supported"):
        adapter.generate_until([Instance("generate_until", {}, ("Return the", {"num_beams": 10}), 0)])
