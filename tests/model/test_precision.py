"""What runs in fp32 and what in bf16, read off the real training step."""

import jax
import jax.extend
import jax.numpy as jnp
import pytest

from tests.helpers import programs_of
from yalm_jax.config.curriculum import Shape

# No two of these are equal, so a shape tells which tensor it is.
ROWS, LENGTH, HIDDEN, EMBED, FFN, VOCAB, HEADS = 3, 20, 48, 24, 88, 384, 4
SIZES = (
    f"model={{hidden: {HIDDEN}, embed: {EMBED}, ffn: {FFN}, heads: {HEADS}}}",
    "curriculum=[]",
    f"seq_len={LENGTH}",
)
FP32, BF16 = jnp.dtype("float32"), jnp.dtype("bfloat16")


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.fixture(scope="module", params=["model.scan=true", "model.scan=false"])
def step(request):
    programs = programs_of(*SIZES, f"micro_batch={ROWS}", request.param)
    return list(equations(programs.trace_step(Shape(2 * ROWS, LENGTH)).jaxpr.jaxpr))


def result_types(step, primitive, ending):
    """The types that a primitive gives to results whose shapes end so."""
    results = [v.aval for equation in step if equation.primitive.name == primitive for v in equation.outvars]
    return {result.dtype for result in results if result.shape[-len(ending) :] == ending}


def test_every_matmul_takes_bf16(step):
    matmuls = [equation for equation in step if equation.primitive.name == "dot_general"]
    assert {operand.aval.dtype for matmul in matmuls for operand in matmul.invars} == {BF16}


@pytest.mark.parametrize("primitive", ["exp", "sub", "div"])
def test_attention_softmax_is_fp32(step, primitive):
    assert result_types(step, primitive, (HEADS, LENGTH, LENGTH)) == {FP32}


@pytest.mark.parametrize("primitive", ["add", "sub", "exp"])
def test_final_softmax_is_fp32(step, primitive):
    assert result_types(step, "dot_general", (LENGTH, VOCAB)) == {BF16}
    assert result_types(step, primitive, (LENGTH, VOCAB)) == {FP32}
    assert result_types(step, "log", (LENGTH,)) == {FP32}


def test_every_layer_norm_is_fp32(step):
    assert result_types(step, "rsqrt", (LENGTH, 1)) == {FP32}
    for width in (HIDDEN, EMBED):
        assert result_types(step, "square", (LENGTH, width)) == {FP32}


def test_residual_stream_is_fp32(step):
    """Each value that a LayerNorm reads from the stream is followed back through all its sums."""
    makers = {result: equation for equation in step for result in equation.outvars}
    centred = [
        e.invars[0]
        for e in step
        if e.primitive.name == "square" and e.invars[0].aval.shape[1:] == (LENGTH, HIDDEN)
    ]
    assert len(centred) >= 3
    for value in centred:
        while value in makers and makers[value].primitive.name not in ("scan", "jit"):
            assert value.aval.dtype == FP32
            value = makers[value].invars[0]
        assert value.aval.dtype == FP32


@pytest.mark.parametrize("shape", [(HIDDEN, HIDDEN), (HIDDEN, FFN), (HIDDEN, EMBED), (VOCAB, EMBED)])
def test_weight_gradients_are_made_and_accumulated_in_fp32(step, shape):
    for primitive in ("dot_general", "add", "scan"):
        assert result_types(step, primitive, shape) == {FP32}
        assert result_types(step, primitive, (HIDDEN, 3 * HIDDEN)) <= {FP32}  # unrolled, it is three squares


def test_bias_and_lookup_gradients_are_fp32(step):
    assert result_types(step, "scatter-add", (VOCAB, EMBED)) == {FP32}
    assert result_types(step, "reduce_sum", (FFN,)) == {FP32}


def test_a_llama_has_the_same_precisions():
    programs = programs_of(*SIZES, f"micro_batch={ROWS}", "model={family: llama, kv_heads: 2, qk_norm: true}")
    step = list(equations(programs.trace_step(Shape(2 * ROWS, LENGTH)).jaxpr.jaxpr))
    test_every_matmul_takes_bf16(step)
    assert result_types(step, "logistic", (LENGTH, FFN)) == {FP32}
    for normed in ((LENGTH, HIDDEN), (HEADS, HIDDEN // HEADS)):
        assert result_types(step, "square", normed) == {FP32}
    assert result_types(step, "dot_general", (VOCAB, HIDDEN)) == {FP32}


def test_fp32_is_not_rounded_on_accelerators():
    step = equations(programs_of(*SIZES, "precision=fp32").trace_step(Shape(ROWS, LENGTH)).jaxpr.jaxpr)
    precisions = {
        equation.params["precision"] for equation in step if equation.primitive.name == "dot_general"
    }
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}
