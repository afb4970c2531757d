"""The scan's own backward pass, against autodiff of the unrolled layers."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from tests.helpers import programs_of, random_rows
from tests.model.helpers import build, cut_at_zeros, random_params, random_tokens
from yalm_jax.config.curriculum import Shape
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops import attention
from yalm_jax.model.ops.stack import loops

SHAPE = Shape(8, 128)
SETTINGS = "curriculum=[]", "batch_size=8", "seq_len=128", "micro_batch=2", "data.mask_documents=true"


def loss_and_gradients(model, length):
    tokens, documents = random_tokens((2, length + 1)), np.arange(length)[None] // np.array([[7], [50]])

    # The inner jit makes the documents and the key tracers of a trace that ends before the backward pass.
    @jax.jit
    def loss(params, documents, key):
        weights = np.full((2, length), 1 / length, np.float32)
        return model.bind(params).loss(tokens[:, :-1], tokens[:, 1:], weights, documents, key)[0]

    return jax.jit(jax.value_and_grad(loss))(random_params(model), documents, jax.random.key(0))


def step_gradients(*overrides, devices=1):
    programs = programs_of(*SETTINGS, *overrides, devices=devices, optimizer=optax.trace(decay=0))
    batch = programs.batcher.place(*cut_at_zeros(*random_rows(*SHAPE)))
    state, _ = programs.compile_step(SHAPE)(programs.initial_state(), batch, programs.place_controls())
    return jax.device_get(state["opt_state"]["custom"].trace)


def assert_near(ours, expected, tolerance):
    scale = optax.tree.norm(expected)  # a key's bias has no gradient but rounding

    def compare(path, our, their):
        assert np.linalg.norm(our - their) <= tolerance * (np.linalg.norm(their) + 1e-3 * scale), path

    jax.tree.map_with_path(compare, ours, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.2},
        {"family": "neox", "remat": "matmuls"},
        {"family": "llama", "kv_heads": 2, "qk_norm": True},
        {"family": "gemma3", "layers": 5, "windows": (3, 0)},
    ],
    ids=str,
)
def test_a_scan_has_the_gradients_of_unrolled_layers(options):
    scanned, unrolled = build(**options), build(**options | {"scan": False, "remat": "none"})
    assert_near(loss_and_gradients(scanned, 16), loss_and_gradients(unrolled, 16), 1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"family": "gemma3", "layers": 26}, [(4, 6), (1, 2)]),
        ({"family": "smollm3", "layers": 36}, [(9, 4)]),
        ({"layers": 28, "windows": (0,) * 21 + (64,) * 7}, [(21, 1), (7, 1)]),
    ],
)
def test_few_layers_are_compiled_however_the_kinds_are_arranged(options, expected):
    arch = ModelConfig(**options).architecture
    assert [(turns, len(cycle)) for turns, cycle in loops(arch)] == expected
    assert [layer for turns, cycle in loops(arch) for layer in turns * cycle] == arch.each_layer


def test_a_scan_keeps_and_replays_a_fused_kernels_results(monkeypatch):
    monkeypatch.setitem(
        attention._FUSED, "splash", functools.partial(attention.splash_attention, interpret=True)
    )
    fused = loss_and_gradients(build(attention="splash", layers=2, heads=2), 128)
    assert_near(fused, loss_and_gradients(build(layers=2, heads=2, scan=False), 128), 1e-4)


@pytest.mark.parametrize(
    ("platform", "target", "forward"), [("gpu", "cuda", "Softmax("), ("tpu", "tpu", "splash_mha_fwd")]
)
def test_attention_is_not_computed_again_without_remat(monkeypatch, platform, target, forward):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)

    def kernels(remat):
        programs = programs_of(*SETTINGS, f"model.remat={remat}", platform=platform)
        text = programs.trace_step(SHAPE).lower(lowering_platforms=(target,)).as_text()
        return sum(forward in line for line in text.splitlines())

    assert (kernels("none"), kernels("matmuls")) == (1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides", [["model.scan=true"], ["model.scan=false"], ["model.remat=matmuls"]], ids=str
)
def test_a_gpus_sums_in_place_give_the_plain_gradients(overrides):
    """cuBLAS adds to the stream and to the stacks of gradients, which no test on a CPU exercises."""
    plain = step_gradients("precision=fp32", "model.scan=false", "micro_batch=8")
    assert_near(step_gradients(*overrides), plain, 0.05)
