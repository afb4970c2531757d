import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from tests.helpers import programs_of
from yalm_jax.errors import UserError
from yalm_jax.model.attention import cudnn_attention, splash_attention, xla_attention
from yalm_jax.train.curriculum import Shape

FULL_LENGTH = "seq_len=128", "curriculum=[]"
MESHES = ["mesh={fsdp: 8}", "mesh={data: 2, fsdp: 1, tensor: 2, context: 2}"]


@pytest.fixture
def cudnn_installed(monkeypatch):
    """JAX asks for cuDNN's version while tracing, which needs the CUDA plugin. Lowering does not."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)


def output_and_gradients(attention, shape, dtype):
    q, k, v, cotangent = np.random.default_rng(0).normal(size=(4, *shape)).astype(jnp.bfloat16).astype(dtype)

    def run(q, k, v, cotangent):
        output, pullback = jax.vjp(attention, q, k, v)
        return output, *pullback(cotangent)

    return [np.asarray(result, np.float32) for result in jax.jit(run)(q, k, v, cotangent)]


def test_splash_matches_xla():
    interpreted = functools.partial(splash_attention, interpret=True)
    fused, plain = (
        output_and_gradients(f, (2, 384, 2, 80), np.float32) for f in (interpreted, xla_attention)
    )
    np.testing.assert_allclose(fused, plain, atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 80, 128])
def test_cudnn_matches_xla(head_size):
    fused = output_and_gradients(cudnn_attention, (2, 512, 4, head_size), jnp.bfloat16)
    plain = output_and_gradients(xla_attention, (2, 512, 4, head_size), np.float32)
    for ours, exact in zip(fused, plain, strict=True):
        assert np.linalg.norm(ours - exact) < 1e-2 * np.linalg.norm(exact)


@pytest.mark.gpu
def test_a_gpu_gets_cudnn():
    assert set(programs_of(*FULL_LENGTH).kernels.values()) == {"cudnn"}


@pytest.mark.usefixtures("cudnn_installed")
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize(
    ("platform", "target", "forward", "backward"),
    [
        ("gpu", "cuda", "__cudnn$fmhaSoftmax(", "__cudnn$fmhaSoftmaxBackward"),
        ("tpu", "tpu", "splash_mha_fwd", "splash_mha_dkv"),
    ],
)
def test_the_lowered_step_holds_the_fused_kernel(mesh, platform, target, forward, backward):
    programs = programs_of(*FULL_LENGTH, mesh, devices=8, platform=platform)
    text = programs.trace_step(Shape(16, 128)).lower(lowering_platforms=(target,)).as_text()
    assert forward in text
    assert backward in text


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
