import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.config.parse import dump_config, load_config
from yalm_jax.config.schema import Scale
from yalm_jax.config.transfer import RULES, transferred_settings
from yalm_jax.errors import UserError
from yalm_jax.model.specs import named_specs
from yalm_jax.run.corpus import with_vocabulary

pytestmark = pytest.mark.quick

RUN = (
    *("curriculum=[]", "steps=1600", "batch_size=16", "seq_len=64", "model={hidden: 256, layers: 16}"),
    "optimizer={lr: 0.016, weight_decay: 0.1, beta2: 0.99}",
)
TOKENS = 1600 * 16 * 64


def settings(optimizer, *overrides):
    config = load_config("tiny", [*RUN, f"optimizer.name={optimizer}", *overrides])
    return list(transferred_settings(config).values())


@pytest.mark.parametrize(
    ("optimizer", "tuned_at", "expected"),
    [  # the rate, the two factors, the weight decay, beta2 and the initial deviation
        ("adamw", "{hidden: 16}", [0.001, 4, 4, 1.6, 0.99, 0.005]),
        ("muon", "{hidden: 16}", [0.001, 4, 4, 1.6, 0.99, 0.005]),
        ("lamb", "{hidden: 16}", [0.016, 1, 1, 0.1, 0.99, 0.005]),
        ("adamw", "{layers: 1}", [0.008, 1, 1, 0.2, 0.99, 0.02]),
        ("lamb", "{layers: 1}", [0.008, 1, 1, 0.1, 0.99, 0.02]),
        ("muon", f"{{tokens: {TOKENS // 16}}}", [0.016, 1, 1, 0.00625, 0.99, 0.02]),
        ("lamb", f"{{tokens: {TOKENS // 16}}}", [0.004, 1, 1, 0.1, 0.99, 0.02]),
        ("lamb", "{batch_tokens: 64}", [0.064, 1, 1, 0.1, 0.95, 0.02]),
        ("adamw", "{batch_tokens: 64}", [0.032, 1, 1, 0.312, 0.95, 0.02]),
        ("adamw", "{batch_tokens: 2048}", [0.0135, 1, 1, 0.0595, 0.99499, 0.02]),
    ],
)
def test_each_rule_gives_the_values_of_the_manual(optimizer, tuned_at, expected):
    assert settings(optimizer, f"tuned_at={tuned_at}") == pytest.approx(expected)


@pytest.mark.parametrize("optimizer", RULES)
def test_settings_hold_as_written_without_a_rule_or_at_the_same_size(optimizer):
    same = f"tuned_at={{hidden: 256, layers: 16, batch_tokens: 1024, tokens: {TOKENS}}}"
    assert settings(optimizer) == settings(optimizer, same) == [0.016, 1, 1, 0.1, 0.99, 0.02]


def test_a_budget_of_tokens_counts_as_the_length():
    assert settings("lamb", f"tokens={16 * TOKENS}", f"tuned_at.tokens={TOKENS}")[0] == 0.004


def test_a_stored_config_is_not_transferred_twice(tmp_path):
    config = load_config("tiny", [*RUN, "optimizer.name=adamw", "tuned_at.hidden=16"])
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert config.tuned_at == Scale()
    assert load_config(tmp_path / "config.yaml") == config


@given(st.sampled_from(["adamw", "muon"]), *(st.integers(1, 10**power) for power in (4, 3, 7, 12)))
def test_weights_forget_over_one_share_of_any_run_but_not_at_once(optimizer, hidden, layers, batch, tokens):
    tuned_at = f"tuned_at={{hidden: {hidden}, layers: {layers}, batch_tokens: {batch}, tokens: {tokens}}}"
    rate, factor, _, decay, beta2, _ = settings(optimizer, tuned_at)
    most = max(0.1, 0.01 / rate / max(1, factor))
    assert math.isclose(decay, min(0.016 * 0.1 * tokens / batch / 1600 / rate, most), rel_tol=0.011)
    assert 0.95 <= beta2 <= 0.999


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tuned_at.hidden=0"], "tuned_at.hidden"),
        (["tuned_at.hidden=32", "epochs=2"], "Set tokens or steps"),
        (["tuned_at.hidden=32", "init.path=model"], "Set tuned_at=null"),
        (["tuned_at.hidden=32", "optimizer.name=signum"], "Choose one of lamb, adamw, muon"),
    ],
)
def test_what_no_rule_covers_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", overrides)


def test_the_advice_to_clear_it_works():
    assert load_config("tiny", ["tuned_at.hidden=32", "tuned_at=null"]) == load_config("tiny")


def test_the_initial_deviation_scales_the_matrices_alone():
    plain, halved = (
        named_specs(with_vocabulary(load_config("tiny", ["model.experts=4", *overrides]), None).model)
        for overrides in ([], ["model.init_std=0.01"])
    )
    assert (halved["blocks/qkv/kernel"].std, halved["embedding"].std) == (0.01, 0.02)
    assert halved["blocks/mlp/expert_out"].std == 0.01 / math.sqrt(2 * 2)
    assert halved["blocks/mlp/router"] == plain["blocks/mlp/router"]
