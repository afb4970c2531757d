import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.test_util import check_grads

from tests.helpers import programs_of
from tests.model.helpers import cut_at_zeros, random_params
from yalm_jax.config.curriculum import Shape
from yalm_jax.errors import UserError
from yalm_jax.model.ops.attention import cudnn_attention, splash_attention
from yalm_jax.model.ops.plain_attention import xla_attention

FULL_LENGTH = "seq_len=128", "curriculum=[]"
LAYOUTS = "data-parallel", "zero1", "zero3", "hybrid mesh.fsdp=4", "tensor-sequence", "context-parallel"


@pytest.fixture
def cudnn_installed(monkeypatch):
    """JAX asks for cuDNN's version while tracing, which needs the CUDA plugin. Lowering does not."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)


def output_and_gradients(attention, shape, dtype, kv_heads):
    q, k, v, cotangent = np.random.default_rng(0).normal(size=(4, *shape)).astype(jnp.bfloat16).astype(dtype)

    def run(q, k, v, cotangent):
        output, pullback = jax.vjp(attention, q, k, v)
        return output, *pullback(cotangent)

    return [
        np.asarray(result, np.float32)
        for result in jax.jit(run)(q, k[:, :, :kv_heads], v[:, :, :kv_heads], cotangent)
    ]


def packed(length):
    """Document numbers for two rows, with boundaries inside the kernels' tiles and on their edges."""
    return np.array(
        [np.searchsorted(ends, np.arange(length), "right") for ends in ([1, 77, 256], [300])], np.int32
    )


@pytest.mark.parametrize(
    ("masks", "heads"),
    [({}, 4), ({"documents": packed(384)}, 2), ({"documents": packed(384), "window": 100}, 2)],
    ids=["grouped", "packed", "packed in a window"],
)
def test_splash_matches_xla(masks, heads):
    kernels = functools.partial(splash_attention, interpret=True), xla_attention
    fused, plain = (
        output_and_gradients(functools.partial(f, **masks), (2, 384, heads, 80), np.float32, 2)
        for f in kernels
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), fused, plain)


@pytest.mark.parametrize(("window", "sides"), [(None, None), (30, (29, 0))])
def test_xla_attention_matches_jaxs_own_when_its_blocks_are_unequal(window, sides):
    documents = packed(131)
    mask = documents[:, None, :, None] == documents[:, None, None, :]
    kernels = (
        functools.partial(xla_attention, documents=documents, window=window),
        functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=True, local_window_size=sides),
    )
    ours, theirs = (output_and_gradients(f, (2, 131, 4, 8), np.float32, 2) for f in kernels)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), ours, theirs)


@pytest.mark.parametrize("documents", [None, packed(96)], ids=["whole", "packed"])
def test_cudnn_is_asked_for_the_right_window(monkeypatch, documents):
    """JAX's plain implementation stands in for it."""
    real, qkv = jax.nn.dot_product_attention, np.random.default_rng(0).normal(size=(3, 2, 96, 2, 8))
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **rest: real(*x, **rest))
    asked, plain = (
        jax.jit(f, static_argnums=4)(*qkv, documents, 7) for f in (cudnn_attention, xla_attention)
    )
    np.testing.assert_allclose(asked, plain, atol=1e-5)


@pytest.mark.usefixtures("cudnn_installed")
def test_each_layer_tells_cudnn_its_own_window():
    programs = programs_of(*FULL_LENGTH, "model.windows=[24, 0]", platform="gpu")
    text = programs.trace_step(Shape(16, 128)).lower(lowering_platforms=("cuda",)).as_text()
    assert sorted(re.findall(r"sliding_window_length\\22: (\d+)", text)) == ["0", "0", "24", "24"]


def test_dropout_drops_the_same_weights_in_the_backward_pass():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 130, 2, 4)).astype(np.float32)
    dropping = jax.jit(functools.partial(xla_attention, rate=0.5, key=jax.random.key(0)))
    assert not np.allclose(dropping(q, k, v), xla_attention(q, k, v), atol=0.1)
    check_grads(dropping, (q, k, v), 1, ["rev"], eps=1e-2, rtol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("documents", [None, packed(512)], ids=["whole", "packed"])
@pytest.mark.parametrize(
    ("head_size", "kv_heads", "window"), [(64, 4, None), (80, 4, None), (128, 2, None), (128, 2, 100)]
)
def test_cudnn_matches_xla(head_size, kv_heads, window, documents):
    fused, plain = (
        output_and_gradients(
            functools.partial(kernel, documents=documents, window=window),
            (2, 512, 4, head_size),
            dtype,
            kv_heads,
        )
        for kernel, dtype in ((cudnn_attention, jnp.bfloat16), (xla_attention, np.float32))
    )
    for ours, exact in zip(fused, plain, strict=True):
        assert np.linalg.norm(ours - exact) < 1e-2 * np.linalg.norm(exact)


@pytest.mark.parametrize("model", ["{}", "{family: gemma3, windows: [4, 0]}"])
def test_packed_documents_have_the_loss_that_each_has_alone(model):
    settings = "precision=fp32", "curriculum=[]", "seq_len=16", f"model={model}"
    masked, plain = programs_of(*settings, "data.mask_documents=true"), programs_of(*settings)
    params, row = random_params(plain.model), np.arange(1, 18, dtype=np.int32)[None]
    row[0, [4, 11]] = 0  # the end of a document
    alone, live = np.zeros((3, 17), np.int32), np.zeros((3, 16), bool)
    for index, document in enumerate(np.split(row[0], [5, 12])):
        alone[index, : len(document)], live[index, : len(document) - 1] = document, True
    expected = plain.evaluate(params, plain.batcher.place(alone[:, :-1], alone[:, 1:], live))
    packed = masked.evaluate(params, masked.batcher.place(*cut_at_zeros(row[:, :-1], row[:, 1:])))
    np.testing.assert_allclose(packed, expected, rtol=1e-6)


@pytest.mark.gpu
def test_a_gpu_gets_cudnn():
    assert set(programs_of(*FULL_LENGTH).kernels.values()) == {"cudnn"}


@pytest.mark.usefixtures("cudnn_installed")
@pytest.mark.parametrize(
    "layout", [*LAYOUTS, "hybrid mesh.fsdp=2 data.mask_documents=true model.family=llama model.kv_heads=2"]
)
@pytest.mark.parametrize(
    ("platform", "target", "forward", "backward"),
    [
        ("gpu", "cuda", r"cudnn\$fmha\w*Softmax\(", r"cudnn\$fmha\w*SoftmaxBackward"),
        ("tpu", "tpu", "splash_mha_fwd", "splash_mha_dkv"),
    ],
)
def test_the_lowered_step_holds_the_fused_kernel(layout, platform, target, forward, backward):
    programs = programs_of(*FULL_LENGTH, *layout.split(), "micro_batch=1", devices=8, platform=platform)
    text = programs.trace_step(Shape(16, 128)).lower(lowering_platforms=(target,)).as_text()
    assert re.search(forward, text)
    assert re.search(backward, text)


@pytest.mark.usefixtures("cudnn_installed")
@pytest.mark.parametrize(
    ("platform", "setting", "reason"),
    [
        ("gpu", "precision=fp32", "needs precision=bf16"),
        ("gpu", "model.heads=16", "multiple of 8"),
        ("gpu", "model.dropout=0.1", "no dropout"),
        ("tpu", "seq_len=192", "multiple of 128"),
    ],
)
def test_a_fallback_on_an_accelerator_warns_with_the_reason(caplog, platform, setting, reason):
    assert set(programs_of(*FULL_LENGTH, setting, platform=platform).kernels.values()) == {"xla"}
    assert reason in caplog.text


def test_each_length_gets_the_best_kernel_it_can():
    assert programs_of("seq_len=128", platform="tpu").kernels == {32: "xla", 128: "splash"}


def test_a_cpu_uses_xla_without_a_warning(caplog):
    assert set(programs_of(platform="cpu").kernels.values()) == {"xla"}
    assert not caplog.records


def test_a_kernel_that_was_asked_for_never_falls_back():
    with pytest.raises(UserError, match=r"model\.attention=cudnn cannot run: the devices are of type cpu"):
        programs_of("model.attention=cudnn", platform="cpu")
