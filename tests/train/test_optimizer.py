import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from tests.helpers import programs_of
from yalm_jax.excp.guessing.guess import optax_roles
from yalm_jax.model.layers import ParamSpec
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.table import make_optimizer

pytestmark = pytest.mark.quick

SPECS = {
    "stack": ParamSpec((3, 5, 7), ("layers", None, None), "matrix"),
    "stacked_bias": ParamSpec((3, 7), ("layers", None), "vector"),
    "matrix": ParamSpec((4, 6), (None, None), "matrix"),
    "zero_matrix": ParamSpec((4, 6), (None, None), "matrix"),
    "scale": ParamSpec((6,), (None,), "vector"),
}
CONFIG = OptimizerConfig(lr=0.05, warmup=3, weight_decay=0.1, clip=8.0, final_lr_fraction=0.2)
STEPS = 10


def learning_rate(config, steps):
    return make_optimizer(config, steps, SPECS).schedule


def start():
    rng = np.random.default_rng(0)
    return {
        "stack": (rng.normal(size=(3, 5, 7)) * [[[0.01]], [[1]], [[30]]]).astype("f4"),
        "stacked_bias": np.zeros((3, 7), "f4"),
        "matrix": rng.normal(size=(4, 6)).astype("f4"),
        "zero_matrix": np.zeros((4, 6), "f4"),
        "scale": np.ones(6, "f4"),
    }


def gradient(step):
    """Odd steps are large enough to be clipped, even ones are not."""
    rng = np.random.default_rng(step)
    return {
        name: rng.normal(0, 3 if step % 2 else 0.1, spec.shape).astype("f4") for name, spec in SPECS.items()
    }


def run(optimizer, steps=STEPS):
    params = start()
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for step in range(1, steps + 1):
        updates, state, *_ = update(gradient(step), state, params)
        params = optax.apply_updates(params, updates)
    return params


def separate(tree):
    """One float64 tensor for each layer, as the paper has them."""
    return {
        (name, layer): np.array(tensor, np.float64)
        for name, value in tree.items()
        for layer, tensor in enumerate(value if name.startswith("stack") else [value])
    }


def lamb_from_the_paper():
    """Algorithm 2 of arXiv 1904.00962, with φ(z) = max(z, γ_l)."""
    x = separate(start())
    m, v = dict.fromkeys(x, 0.0), dict.fromkeys(x, 0.0)
    for t in range(1, STEPS + 1):
        g = separate(gradient(t))
        clip = min(1, 8 / np.sqrt(sum((part**2).sum() for part in g.values())))
        rate = 0.05 * (t / 3 if t <= 3 else 0.2 + 0.8 * (1 + np.cos(np.pi * (t - 3) / 7)) / 2)
        for i in x:
            m[i] = 0.9 * m[i] + 0.1 * clip * g[i]
            v[i] = 0.99 * v[i] + 0.01 * (clip * g[i]) ** 2
            r = m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.99**t)) + 1e-8)
            decay, floor = (0.1, 0) if x[i].ndim == 2 else (0, 0.02 * np.sqrt(x[i].size))
            direction = r + decay * x[i]
            phi = max(np.linalg.norm(x[i]), floor)
            x[i] = x[i] - rate * (phi / np.linalg.norm(direction) if phi else 1) * direction
    return x


def test_lamb_matches_the_paper_layer_by_layer():
    ours = separate(run(make_optimizer(CONFIG, STEPS, SPECS)))
    for name, expected in lamb_from_the_paper().items():
        np.testing.assert_allclose(
            ours[name], expected, rtol=0, atol=1e-5 * np.abs(expected).max(), err_msg=str(name)
        )


def test_a_zero_bias_keeps_moving_after_a_slow_warm_up():
    optimizer = make_optimizer(OptimizerConfig(lr=1e-2, warmup=100), 1000, SPECS)
    params, steady = start(), gradient(2)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(100):
        updates, state, *_ = update(steady, state, params)
        params = optax.apply_updates(params, updates)
    # With no floor in the trust ratio it would end near 1.6e-4.
    assert np.abs(params["stacked_bias"]).min() > 5e-3


def test_adamw_is_optax_adamw():
    config = OptimizerConfig(**{**vars(CONFIG), "name": "adamw"})
    mask = {name: "matrix" in name or name == "stack" for name in SPECS}
    stock = optax.adamw(learning_rate(config, STEPS), 0.9, 0.99, weight_decay=0.1, mask=mask)
    expected = run(optax.chain(optax.clip_by_global_norm(8), stock))
    close = functools.partial(np.testing.assert_allclose, atol=3e-7)  # our clip multiplies, and Optax divides
    jax.tree.map(close, run(make_optimizer(config, STEPS, SPECS)), expected)


@pytest.mark.parametrize(("decay", "at_a_quarter"), [("cosine", 0.8682), ("linear", 0.775)])
def test_schedule(decay, at_a_quarter):
    schedule = learning_rate(OptimizerConfig(lr=1, warmup=10, decay=decay), steps=110)
    rates = [schedule(step - 1) for step in (1, 10, 35, 110, 200)]
    np.testing.assert_allclose(rates, [0.1, 1, at_a_quarter, 0.1, 0.1], rtol=1e-4)


@pytest.mark.parametrize(
    ("decay_steps", "expected"), [(None, [1, 1, 0.55, 0.1]), (40, [1, 0.55, 0.325, 0.1])]
)
def test_warmup_stable_decay(decay_steps, expected):
    schedule = learning_rate(
        OptimizerConfig(lr=1, warmup=10, decay="wsd", decay_steps=decay_steps), steps=100
    )
    rates = [schedule(step - 1) for step in (5, 10, 60, 80, 90, 100)]
    np.testing.assert_allclose(rates, [0.5, 1, *expected], rtol=1e-5)


@pytest.mark.parametrize("name", ["lamb", "adamw", "muon"])
def test_the_declared_moments_are_those_that_optaxs_types_show(name):
    programs = programs_of(f"optimizer.name={name}", "optimizer.beta1=0.8")

    def arrays(roles):
        return {one.weight: (one.first, one.second) for one in roles.weights}

    assert arrays(programs.roles) == arrays(optax_roles(programs.abstract_state))
    decays = {one.momentum_decay for one in programs.roles.weights if not one.second}
    assert decays == ({0.8} if name == "muon" else set())


@pytest.mark.parametrize("name", ["lamb", "adamw", "muon"])
def test_the_embeddings_and_the_vectors_take_their_own_rates(name):
    specs = SPECS | {"matrix": ParamSpec((4, 6), (None, None), "embedding")}
    layout = programs_of().layout

    def updates(**factors):
        optimizer = make_optimizer(dataclasses.replace(CONFIG, name=name, **factors), STEPS, specs, layout)
        return jax.jit(optimizer.update)(gradient(1), optimizer.init(start()), start()).updates

    plain, own = updates(), updates(embedding_lr_factor=4, vector_lr_factor=0.25)
    for tensor, factor in {"matrix": 4, "scale": 0.25, "stacked_bias": 0.25, "stack": 1}.items():
        np.testing.assert_allclose(own[tensor], factor * plain[tensor], rtol=1e-6)
        assert plain[tensor].any()
