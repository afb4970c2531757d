"""Users' Optax transformations act as they would on a model with separate layers."""

import functools

import jax
import numpy as np
import optax
import pytest

from tests.helpers import assert_same_bits, programs_of, random_rows
from tests.train.test_optimizer import CONFIG, SPECS, STEPS, gradient, run, start
from yalm_jax.config.curriculum import Shape
from yalm_jax.errors import UserError
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.table import make_optimizer, register_optimizer
from yalm_jax.train.step import Controls

STACKS = ("stack", "stacked_bias")


def matrices(params):
    return jax.tree.map(lambda param: param.ndim == 2, params)


def all_but_layer_1(params):
    return jax.tree.map_with_path(lambda path, _: "layer_1" not in jax.tree_util.keystr(path), params)


def apart(tree):
    return tree | {name: {f"layer_{n}": layer for n, layer in enumerate(tree[name])} for name in STACKS}


def by_optax_alone(transformation):
    params = apart(start())
    state, update = transformation.init(params), jax.jit(transformation.update)
    for step in range(1, STEPS + 1):
        updates, state = update(apart(gradient(step)), state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    "transformation",
    [
        pytest.param(optax.lamb(0.05, weight_decay=0.1, mask=matrices), id="a norm and a mask by rank"),
        pytest.param(optax.contrib.muon(0.05), id="matrices only"),
        pytest.param(optax.adafactor(0.05, min_dim_size_to_factor=2), id="factored state"),
        pytest.param(optax.masked(optax.adam(0.05), all_but_layer_1), id="layers that differ"),
        pytest.param(optax.chain(optax.clip_by_global_norm(1), optax.sgd(1, 0.9)), id="a norm over all"),
        pytest.param(optax.MultiSteps(optax.lion(0.05), 2), id="wrapped"),
        pytest.param(optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.05, 0, 9)), id="injected"),
        pytest.param(optax.contrib.schedule_free_adamw(0.05), id="a copy of the weights"),
    ],
)
def test_a_transformation_acts_on_each_layer_as_if_there_were_no_stack(transformation):
    ours = apart(run(make_optimizer(CONFIG, STEPS, SPECS, given=transformation)))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, ours, by_optax_alone(transformation))


@register_optimizer("stock-adamw")
def stock_adamw(config):
    return optax.adamw(1.0, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=matrices)


def test_a_registered_transformation_takes_the_configs_clipping_and_schedule():
    def trained(name):
        return run(make_optimizer(OptimizerConfig(**vars(CONFIG) | {"name": name}), STEPS, SPECS))

    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, trained("stock-adamw"), trained("adamw"))


def test_a_transformation_may_read_the_loss():
    optimizer = make_optimizer(CONFIG, STEPS, SPECS, given=optax.polyak_sgd(max_learning_rate=1e9))
    updates = optimizer.update(gradient(2), optimizer.init(start()), start(), loss=3.0).updates
    expected = -3 * gradient(2)["matrix"] / optax.tree.norm(gradient(2)) ** 2
    np.testing.assert_allclose(updates["matrix"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("adam", None, "No optimizer is registered as `adam`. Choose one of: lamb, adamw, muon.*--plugin"),
        ("custom", None, r"fit\(..., optimizer=\)"),
        ("custom", optax.lion, r"such as optax.lion\(1e-4\), not <function lion"),
        (
            "custom",
            optax.adamw(0.1, mask=matrices(start()) | {"stack": {"kernel": True}}),
            "give masks and labels as functions",
        ),
        ("custom", optax.lbfgs(), "no `value_fn`.*missing"),
    ],
)
def test_what_is_no_optimizer_is_refused(name, given, message):
    with pytest.raises(UserError, match=message):
        run(make_optimizer(OptimizerConfig(name=name), STEPS, SPECS, given=given))


def test_the_name_of_a_given_optimizer_cannot_be_registered():
    with pytest.raises(UserError, match="stands for an optimizer given to `fit`"):
        register_optimizer("custom")


def test_its_state_is_split_like_the_weights_and_a_dry_run_changes_none_of_it():
    programs = programs_of("mesh={fsdp: 4, tensor: 2}", devices=8, optimizer=optax.lion(1e-3))
    assert programs.abstract_state["opt_state"]["custom"][0].mu == programs.abstract_state["params"]
    step, batch = programs.compile_step(Shape(8, 32)), programs.batcher.place(*random_rows(8, 32))

    state, metrics = step(programs.initial_state(), batch, programs.place_controls())
    assert metrics["lr"] is None  # and not the config's, which it does not use
    before = jax.device_get(state)
    state, measured = step(state, batch, programs.place_controls(Controls(dry_run=True)))
    assert measured["loss"] < metrics["loss"]
    assert_same_bits(jax.device_get(state), before)
