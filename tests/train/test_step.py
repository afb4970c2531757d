import jax
import numpy as np
import optax
import pytest

from tests.helpers import assert_same_bits, programs_of, random_rows
from tests.model.helpers import layout_of
from yalm_jax.config.curriculum import Curriculum, Shape, Stage
from yalm_jax.config.parse import load_config
from yalm_jax.errors import UserError
from yalm_jax.model.costs import flops_per_token
from yalm_jax.model.ops.precision import ComputeContext
from yalm_jax.model.transformer import build_model
from yalm_jax.optim.optimizer import steps_taken
from yalm_jax.parallel.hardware import peak_flops


def test_accumulation_weighs_every_live_token_the_same():
    inputs, targets = random_rows(8, 32)
    live = np.arange(32) < np.array([32, 32, 32, 1, 0, 5, 2, 9])[:, None]

    def first_step(*overrides):
        programs = programs_of("precision=fp32", "model.layers=1", *overrides)
        state, metrics = programs.compile_step(Shape(8, 32))(
            programs.initial_state(), programs.batcher.place(inputs, targets, live), programs.place_controls()
        )
        return metrics, state["opt_state"]["adam"].mu  # a tenth of the gradient

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-8), first_step("micro_batch=3"), first_step()
    )


@pytest.mark.parametrize(
    "optimizer",
    [optax.lion(1e-3), optax.adafactor(1e-2, min_dim_size_to_factor=8), optax.contrib.muon(1e-2)],
    ids=["lion", "adafactor", "muon"],
)
def test_a_stock_optimizer_trains_and_a_nan_gradient_leaves_its_state_untouched(optimizer):
    programs = programs_of("precision=fp32", "model.layers=1", devices=2, optimizer=optimizer)
    step, batch = programs.compile_step(Shape(8, 32)), programs.batcher.place(*random_rows(8, 32))
    state, first = step(programs.initial_state(), batch, controls := programs.place_controls())

    sound = state["params"]["vocab_bias"]
    state["params"]["vocab_bias"] = sound + np.nan
    before = jax.tree.map(np.array, state)
    state, skipped = step(state, batch, controls)
    assert skipped["skipped"]
    assert np.isnan(skipped["grad_norm"])
    assert_same_bits(*((one["params"], one["opt_state"]["custom"]) for one in (state, before)))
    assert steps_taken(state["opt_state"]) == 2

    state["params"]["vocab_bias"] = sound
    assert step(state, batch, controls)[1]["loss"] < first["loss"]
    moments = [x for x in jax.tree.leaves(programs.abstract_state["opt_state"]) if x.shape == (384, 32)]
    assert not any(moment.sharding.is_fully_replicated for moment in moments)


def test_weights_start_as_the_specification_says():
    params = programs_of("model={hidden: 256, ffn: 512}").initial_state()["params"]
    blocks = params["blocks"]
    assert np.std(blocks["qkv"]["kernel"]) == pytest.approx(0.02, rel=0.01)
    assert np.std(blocks["ffn_out"]["kernel"]) == pytest.approx(0.02 / np.sqrt(2 * 2), rel=0.01)
    assert (
        abs(np.corrcoef(blocks["ffn_hidden"]["kernel"].ravel(), blocks["ffn_gate"]["kernel"].ravel())[0, 1])
        < 0.01
    )
    assert (params["stream_norms"]["scale"] == 1).all()
    assert not params["vocab_bias"].any()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("yalm-125m", pytest.approx(125e6, rel=0.02)),
        ("yalm-1.3b", pytest.approx(1.3e9, rel=0.02)),
        ("yalm-13b", pytest.approx(13e9, rel=0.02)),
        ("llama-125m", pytest.approx(125e6, rel=0.02)),
        ("llama-8b", 8_030_261_248),  # as Meta's has
        ("yalm-100b", 100_961_568_640),
    ],
)
def test_shipped_models_are_counted_without_being_allocated(name, count):
    model = build_model(load_config(name).model, ComputeContext(layout_of()))
    assert model.count_parameters() == count
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))


def test_flops_are_six_for_each_matrix_entry_plus_half_of_attention():
    programs = programs_of()
    matrices = sum(np.prod(spec.shape) for spec in jax.tree.leaves(programs.model.specs()) if spec.is_matrix)
    attention = 3 * 2 * (2 * 2 * 64 * 100) / 2  # passes x layers x (two matmuls of hidden x length), halved
    assert flops_per_token(programs.config.model, 100) == 6 * matrices + attention


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("TPU v5 lite", 197),
        ("TPU v5p", 459),
        ("NVIDIA RTX A1000", 0),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0),
        ("cpu", 0),
    ],
)
def test_peaks(kind, tflops):
    assert peak_flops(kind) == (tflops * 1e12 or None)


def test_curriculum():
    curriculum = Curriculum([Stage(2, 4, 8), Stage(5, 64, 16)], Shape(8, 32))
    assert [curriculum.shape_at(step) for step in (1, 2, 3, 5, 6)] == [
        (4, 8),
        (4, 8),
        (8, 16),
        (8, 16),
        (8, 32),
    ]
    assert curriculum.shapes(1, 2) == [(4, 8)]
    assert curriculum.shapes(5, 6) == [(8, 16), (8, 32)]


@pytest.mark.parametrize("stages", [[Stage(5, 8, 8), Stage(5, 8, 16)], [Stage(5, 8, 12)], [Stage(5, 3, 8)]])
def test_a_curriculum_that_does_not_fit_is_refused(stages):
    with pytest.raises(UserError, match="curriculum"):
        Curriculum(stages, Shape(8, 32))
