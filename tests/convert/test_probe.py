"""The probe's predictions, curvature and samples, against PyTorch on small random models."""

import copy
import json
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest
import scipy.stats

from tests.infer.native import random_model, torch
from yalm_jax.convert.probe import CannotRun, Text, TextSize, open_model, sampling

pytestmark = pytest.mark.xdist_group("probe")

KINDS = {
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 2}, np.float32),
    "bf16": ("llama", {"attention_bias": True, "num_key_value_heads": 1}, ml_dtypes.bfloat16),
    "neox": ("gpt_neox", {}, np.float16),
}
WINDOWED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": None}
LATER_KINDS = {
    "gemma3": ("gemma3_text", WINDOWED | {"head_dim": 8, "query_pre_attn_scalar": 5}, np.float32),
    "olmo3": ("olmo3", WINDOWED | {"num_key_value_heads": 2}, ml_dtypes.bfloat16),
}
"""Between them they have every kind of layer that the later families add."""
VOCAB, LENGTH = 96, 8
TABLE, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Case(NamedTuple):
    theirs: Any
    weights: dict
    folder: Any

    def open(self, weights=None):
        return open_model(self.folder, {name: one.shape for name, one in (weights or self.weights).items()})

    def logits(self, weights, rows):
        model = copy.deepcopy(self.theirs)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter.copy_(torch.tensor(weights[stored_name(self, name)].astype(np.float32)))
            return model(torch.tensor(rows).long()).logits.double()


def stored_name(case, name):
    """transformers 5 renames GPT-NeoX's head as it loads it."""
    return "embed_out.weight" if name == HEAD and case.theirs.config.model_type == "gpt_neox" else name


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    made = {}
    for kind, (model_type, options, dtype) in (KINDS | LATER_KINDS).items():
        case = made[kind] = Case(random_model(model_type, **options), {}, tmp_path_factory.mktemp(kind))
        case.theirs.config.save_pretrained(case.folder)
        for name, parameter in case.theirs.named_parameters():
            stored = case.weights[stored_name(case, name)] = parameter.detach().numpy().astype(dtype)
            parameter.data = torch.tensor(stored.astype(np.float32))
    return made


@pytest.fixture(params=KINDS)
def case(cases, request):
    return cases[request.param]


def random_text(rows, highest=VOCAB):
    ids = np.random.default_rng(0).integers(highest, size=(rows, LENGTH + 1), dtype=np.int32)
    return Text(ids, ids)


def with_noise(weights, scale, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: (one + scale * rng.standard_normal(one.shape)).astype(np.float32)
        for name, one in weights.items()
    }


def compared(model, true, other, text):
    return model.compare(model.predict(true.get, text), true.get, model.predict(other.get, text), other.get)


@pytest.mark.parametrize("case", KINDS | LATER_KINDS, indirect=True)
def test_the_kl_and_the_losses_are_pytorchs(case):
    text, other = random_text(4), with_noise(case.weights, 0.03)
    ours = compared(case.open(), case.weights, other, text)

    true_log, other_log = (
        case.logits(one, text.judge[:, :-1]).log_softmax(-1) for one in (case.weights, other)
    )
    targets = torch.tensor(text.judge[:, 1:, None]).long()
    assert ours.kl.mean() > 0.01
    np.testing.assert_allclose(ours.kl, (true_log.exp() * (true_log - other_log)).sum(-1), rtol=1e-3)
    np.testing.assert_allclose(ours.true_loss, -true_log.gather(-1, targets)[..., 0], atol=1e-4)
    np.testing.assert_allclose(ours.other_loss, -other_log.gather(-1, targets)[..., 0], atol=1e-4)


def exact_fisher(case, row):
    """The diagonal for one row: every label's squared gradient at every position, times its probability."""
    names, parameters = zip(*case.theirs.named_parameters(), strict=True)
    case.theirs.set_attn_implementation("eager")
    log_p = case.theirs(torch.tensor(row[None]).long()).logits.log_softmax(-1).ravel()
    scaled = torch.diag(log_p.detach().exp().sqrt())
    gradients = torch.autograd.grad(log_p, parameters, scaled, is_grads_batched=True)
    return {
        stored_name(case, name): (gradient**2).sum(0).numpy() / len(row)
        for name, gradient in zip(names, gradients, strict=True)
    }


def test_the_curvature_is_the_fisher_information(case):
    row = random_text(1).guide
    model, text = case.open(), Text(row.repeat(1024, 0), row)
    ours, theirs = model.curvature(case.weights.get, text), exact_fisher(case, row[0, :-1])

    assert ours.keys() == theirs.keys() == model.names
    for name, fisher in theirs.items():
        rows, columns = ours[name]
        if name in (TABLE, "gpt_neox.embed_in.weight"):  # ids that the row lacks are given a guess
            seen = row[0, :-1]
            np.testing.assert_allclose(rows[seen], fisher.mean(1)[seen], rtol=0.25, err_msg=name)
            assert np.corrcoef(columns, fisher.mean(0))[0, 1] > 0.95
            continue
        tolerance = 1e-3 if name == stored_name(case, HEAD) else 0.35  # the head's is not sampled
        if fisher.ndim == 1:
            assert columns is None
            np.testing.assert_allclose(rows, fisher, tolerance, atol=1e-9, err_msg=name)
        else:
            np.testing.assert_allclose(rows, fisher.mean(1), tolerance, err_msg=name)
            np.testing.assert_allclose(columns, fisher.mean(0), tolerance, err_msg=name)
        assert rows.mean() == pytest.approx(fisher.mean(), rel=0.15), name


@pytest.mark.parametrize("case", KINDS | LATER_KINDS, indirect=True)
def test_the_curvature_predicts_the_kl_of_small_errors(case):
    model, text, scale = case.open(), random_text(128), 0.002
    curvature = model.curvature(case.weights.get, text)
    predicted = sum(
        0.5 * scale**2 * curvature[name].rows.mean() * one.size for name, one in case.weights.items()
    )

    true = case.logits(case.weights, text.guide[:, :-1]).log_softmax(-1)
    others = (case.logits(with_noise(case.weights, scale, seed), text.guide[:, :-1]) for seed in range(16))
    measured = np.mean([(true.exp() * (true - one.log_softmax(-1))).sum(-1).mean() for one in others])
    assert predicted == pytest.approx(measured, rel=0.1)


def test_an_id_that_the_text_lacks_is_not_free_to_change(cases):
    case = cases["bf16"]
    rows = case.open().curvature(case.weights.get, random_text(16, highest=48))[TABLE].rows
    assert 0.1 < rows[48:].mean() / rows[:48].mean() < 1
    assert rows.min() > 0


@pytest.mark.parametrize("case", [*KINDS, "olmo3"], indirect=True)
def test_samples_follow_the_models_distribution(case):
    text = case.open().write_text(case.weights.get, size=TextSize(384, 128, LENGTH))
    assert (text.guide.shape, text.judge.shape) == ((384, LENGTH + 1), (128, LENGTH + 1))

    rows = np.concatenate(text)
    p = case.logits(case.weights, rows[:, :-1]).softmax(-1).numpy()
    drawn = np.take_along_axis(p, rows[:, 1:, None], -1)
    # A true sample's place in its distribution, from the likeliest id down, is uniform.
    places = (p * (p > drawn)).sum(-1) + drawn[..., 0] * np.random.default_rng(0).random(drawn.shape[:2])
    assert scipy.stats.kstest(places.ravel(), "uniform").pvalue > 0.001
    assert scipy.stats.kstest(places[:, -1], "uniform").pvalue > 0.001


@pytest.mark.parametrize("size", [1, 5, 64, 77])
def test_each_id_is_drawn_as_often_as_its_probability(size):
    p = np.random.default_rng(0).random(size, np.float32) * (np.arange(size) % 3 != 1)
    p /= p.sum()
    grid = (np.arange(200, dtype=np.float32) + 0.5) / 200
    chances = np.stack(np.meshgrid(grid, grid), -1).reshape(-1, 2)
    shares = np.bincount(sampling.draw(np.tile(p, (len(chances), 1)), chances), minlength=size) / len(chances)
    np.testing.assert_allclose(shares, p, atol=0.003)
    assert not shares[p == 0].any()


def test_the_seed_decides_the_text_and_no_row_both_guides_and_judges(cases):
    case, size = cases["tied"], TextSize(8, 8, LENGTH)
    first, again, other = (
        case.open().write_text(case.weights.get, size=size, seed=seed) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(np.concatenate([*first, *other]), axis=0)) == 32


def test_a_device_with_no_room_reads_the_layers_again_and_writes_the_same_text(cases, monkeypatch):
    case, size, reads = cases["bf16"], TextSize(8, 8, LENGTH), []

    def read(name):
        reads.append(name)
        return case.weights[name]

    roomy = case.open().write_text(read, size=size)
    assert sorted(reads) == sorted(case.weights)

    reads.clear()
    monkeypatch.setattr(sampling, "spare_memory", lambda config: 0)
    monkeypatch.setattr(sampling, "MIN_CACHE_BYTES", 8 * 2 * 2 * LENGTH * 8 * 4)  # for half of the rows
    np.testing.assert_array_equal(case.open().write_text(read, size=size), roomy)
    assert reads.count("model.layers.1.mlp.up_proj.weight") == 2 * LENGTH


def test_rows_are_no_longer_than_the_models_context(cases):
    case = cases["tied"]
    assert case.open().write_text(case.weights.get, size=TextSize(1, 1, 128)).judge.shape == (1, 33)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "policy.model."])
def test_a_wrappers_prefix_and_a_tied_table_saved_twice_change_nothing(cases, prefix):
    case, text = cases["tied"], random_text(2)
    wrapped = {prefix + name: one for name, one in (case.weights | {HEAD: case.weights[TABLE]}).items()}
    model = case.open(wrapped)

    assert model.names == set(wrapped)
    curvature, plain = model.curvature(wrapped.get, text), case.open().curvature(case.weights.get, text)
    for name, same in (TABLE, TABLE), (HEAD, TABLE), (NORM, NORM):
        np.testing.assert_array_equal(curvature[prefix + name].rows, plain[same].rows)


def test_a_constant_that_older_versions_saved_is_passed_over(cases):
    case = cases["neox"]
    weights = case.weights | {"gpt_neox.layers.0.attention.rotary_emb.inv_freq": np.ones(1)}
    assert case.open(weights).names == set(case.weights)


@pytest.mark.parametrize(
    ("config", "shapes", "reason"),
    [
        (None, {}, "it has no config.json$"),
        ("{", {}, "config.json is not JSON"),
        ({"model_type": "gpt2"}, {}, 'its config.json has model_type="gpt2"'),
        ({"hidden_act": "relu"}, {}, 'hidden_act="relu", which yalm-jax does not compute'),
        ({"max_position_embeddings": 1}, {}, "only one position$"),
        ({"num_hidden_layers": 3}, {}, "it lacks tensors .* model.layers.2"),
        ({}, {NORM: (31,)}, r"model.norm.weight of shape \(31,\), where its config.json calls for \(32,\)$"),
        ({}, {"score.weight": (2, 32)}, "has no place for: score.weight$"),
        ({}, {f"module.{NORM}": (32,)}, "it has both model.norm.weight and module.model.norm.weight$"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(cases, tmp_path, config, shapes, reason):
    case = cases["tied"]
    if isinstance(config, dict):
        config = json.dumps(json.loads((case.folder / "config.json").read_text()) | config)
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(CannotRun, match=reason):
        open_model(tmp_path, {name: one.shape for name, one in case.weights.items()} | shapes)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_never_taken_for_a_good_model(cases, value):
    case, text = cases["tied"], random_text(4)
    model, broken = case.open(), case.weights | {NORM: np.full(32, value, np.float32)}
    with pytest.raises(CannotRun, match="predictions are not finite"):
        model.write_text(broken.get, size=TextSize(8, 8, LENGTH))
    with pytest.raises(CannotRun, match="gradients are not finite"):
        model.curvature(broken.get, text)
    assert not np.isfinite(compared(model, case.weights, broken, text).kl).any()
