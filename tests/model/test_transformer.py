import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from tests.model.helpers import build, from_release, load_case, next_token_loss, random_params, random_tokens
from yalm_jax.model.ops.context import ends_context


def logits_of(model, params, tokens):
    return jax.jit(lambda params: model.bind(params)(tokens))(params)


@pytest.mark.quick
@pytest.mark.parametrize("case", ["case_a", "case_b"])
def test_logits_match_yandex(case):
    options, weights, expected = load_case(case)
    logits = logits_of(build(**options), from_release(weights, options["layers"]), expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "scan", "remat", "loss_chunk"),
    [
        ("case_a", True, "none", 1024),
        ("case_a", False, "none", 10),
        ("case_a", True, "matmuls", 1),
        ("case_b", False, "none", 16),
        ("case_b", True, "full", 1024),
    ],
)
def test_loss_and_every_gradient_match_yandex(case, scan, remat, loss_chunk):
    options, weights, expected = load_case(case)
    model = build(**options, scan=scan, remat=remat, loss_chunk=loss_chunk)
    loss_of = functools.partial(next_token_loss, model, tokens=expected["tokens"])
    loss, gradients = jax.jit(jax.value_and_grad(loss_of))(from_release(weights, options["layers"]))

    np.testing.assert_allclose(loss, expected["loss"], atol=1e-5)
    close = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-4)
    jax.tree.map(close, gradients, from_release(expected, options["layers"]))
    assert model.count_parameters() == sum(tensor.size for tensor in weights.values())


def test_bf16_stays_near_the_fp32_logits():
    options, weights, expected = load_case("case_a")
    logits = logits_of(build("bf16", **options), from_release(weights, 3), expected["tokens"])
    error = np.linalg.norm(logits - expected["logits"]) / np.linalg.norm(expected["logits"])
    assert 1e-4 < error < 3e-2


@pytest.mark.parametrize(("scanned", "outlier"), [(False, 0), (True, 0), (True, 100)])
def test_a_norm_is_accurate_for_a_stream_with_a_large_mean(scanned, outlier):
    """Taken as E[x²] - E[x]², this variance would be all rounding error."""
    model, rng = build(), np.random.default_rng(0)
    norm = model.bind(params := random_params(model)).embedding_norm
    x, dy = rng.normal(3000, 1, (2, 5, 16)).astype("f4"), rng.normal(size=(2, 5, 16)).astype("f4")
    x[..., 0] += outlier  # among the channels from which the mean is estimated
    norm.ctx = ends_context(model.config, dataclasses.replace(model.compute, scanned=scanned))
    y, pullback = jax.vjp(norm, x)

    def exact(x):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * params["embedding_norm"]["scale"] + params["embedding_norm"]["bias"]

    wide, nudges = x.astype(float), 1e-4 * np.eye(16)
    slopes = [((exact(wide + nudge) - exact(wide - nudge)) * dy).sum(-1) / 2e-4 for nudge in nudges]
    np.testing.assert_allclose(y, exact(wide), atol=2e-3)
    np.testing.assert_allclose(pullback(dy)[0], np.stack(slopes, -1), atol=2e-3)


def test_short_logits_are_a_prefix_of_the_long_ones():
    model, tokens = build(), random_tokens((2, 32))
    params = random_params(model)
    short, long = logits_of(model, params, tokens[:, :8]), logits_of(model, params, tokens)
    np.testing.assert_allclose(short, long[:, :8], atol=1e-5)


def test_chunked_loss_honours_weights():
    model, tokens, targets = build(loss_chunk=8), random_tokens((3, 13)), random_tokens((3, 13), seed=1)
    params, weights = random_params(model), np.random.default_rng(0).random((3, 13), np.float32).round()
    plain = optax.softmax_cross_entropy_with_integer_labels(logits_of(model, params, tokens), targets)
    chunked = jax.jit(lambda: model.bind(params).loss(tokens, targets, weights)[0])()
    np.testing.assert_allclose(chunked, (plain * weights).sum(), rtol=1e-5)


def test_loss_never_holds_all_logits():
    model, tokens = build(vocab_size=128_000, loss_chunk=64), random_tokens((8, 257))
    params = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, np.float32), model.specs())
    program = jax.jit(jax.grad(lambda params: next_token_loss(model, params, tokens))).lower(params).compile()
    all_logits_bytes = 8 * 256 * 128_000 * 4
    assert program.memory_analysis().temp_size_in_bytes < all_logits_bytes / 5


def test_dropout_is_off_by_default_and_follows_its_key():
    tokens, params = random_tokens((2, 17)), random_params(build())
    plain, dropping = (
        jax.jit(functools.partial(next_token_loss, model)) for model in (build(), build(dropout=0.2))
    )
    first, second = jax.random.key(1), jax.random.key(2)

    assert plain(params, tokens, first) == plain(params, tokens) == dropping(params, tokens)
    assert dropping(params, tokens, first) == dropping(params, tokens, first)
    assert len({float(dropping(params, tokens, key)) for key in (None, first, second)}) == 3


@pytest.mark.parametrize("scan", [True, False])
def test_rematerialisation_keeps_less_for_the_backward_pass(scan):
    def kept_bytes(remat):
        model = build(remat=remat, scan=scan)
        loss_of = functools.partial(next_token_loss, model, tokens=random_tokens((8, 65)))
        kept = jax.eval_shape(lambda params: jax.vjp(loss_of, params)[1], random_params(model))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))

    assert kept_bytes("full") < kept_bytes("matmuls") < kept_bytes("none")
