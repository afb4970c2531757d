"""The model as a Flax user meets it."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import yalm_jax
from tests.helpers import assert_same_bits, programs_of
from tests.model.helpers import REFERENCE, from_release, load_case


def pure(state):
    return nnx.to_pure_dict(nnx.state(state))


def test_a_seed_gives_the_trainers_weights():
    weights = pure(yalm_jax.init_model("tiny", "seed=3"))
    assert_same_bits(weights, programs_of("seed=3").initial_state()["params"])
    assert not np.array_equal(weights["embedding"], yalm_jax.init_model("tiny").embedding[...])


@pytest.mark.quick
@pytest.mark.parametrize("mesh", [None, {"tensor": 2}])
def test_a_loaded_module_has_yandexs_logits_and_gradients(tmp_path, mesh):
    options, weights, expected = load_case("case_b")
    yalm_jax.import_yalm(REFERENCE / "case_b/weights", tmp_path / "model", heads=options["heads"])
    module, tokens = yalm_jax.load(tmp_path / "model", precision="fp32", mesh=mesh).module, expected["tokens"]

    def loss(module):
        return optax.softmax_cross_entropy_with_integer_labels(module(tokens[:, :-1]), tokens[:, 1:]).mean()

    assert_same_bits(pure(module), from_release(weights, options["layers"]))
    np.testing.assert_allclose(module(tokens), expected["logits"], atol=1e-4, rtol=0)
    jax.tree.map(
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-4),
        nnx.to_pure_dict(nnx.jit(nnx.grad(loss))(module)),
        from_release(expected, options["layers"]),
    )


def test_dropout_acts_only_between_train_and_eval():
    model, tokens = yalm_jax.init_model("tiny", "model={dropout: 0.5, layers: 1}"), np.array([[1, 2, 3]])
    call = nnx.jit(lambda model: model(tokens))
    new = call(model)
    model.train()
    first, second = call(model), call(model)
    model.eval()
    np.testing.assert_array_equal(call(model), new)
    assert not np.allclose(first, new)
    assert not np.allclose(first, second)


def test_two_modules_of_one_config_are_trees_of_one_structure():
    first, second = (yalm_jax.init_model("tiny", f"seed={seed}") for seed in (1, 2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
