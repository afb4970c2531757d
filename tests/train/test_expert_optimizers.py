"""Optimizers take each expert's matrix on its own, on any mesh."""

import jax
import numpy as np
import optax
import pytest

from tests.helpers import programs_of, random_rows
from yalm_jax.config.curriculum import Shape
from yalm_jax.model.layers import ParamSpec
from yalm_jax.optim import muon
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.table import make_optimizer
from yalm_jax.parallel.hlo import Program
from yalm_jax.parallel.layout import Layout
from yalm_jax.parallel.mesh import MeshConfig, build_mesh
from yalm_jax.plan.compiled import collectives

RATE, DECAY = 0.01, 0.1
WIDENING = ("layers", "experts", "hidden", "ffn")
SPECS = {
    "expert_hidden": ParamSpec((3, 4, 16, 10), WIDENING, "matrix"),
    "expert_out": ParamSpec((3, 4, 10, 16), ("layers", "experts", "ffn", "hidden"), "matrix"),
}
MESHES = [
    ["mesh={fsdp: 2, expert: 4}"],
    ["mesh={data: 2, fsdp: 1, expert: 2, tensor: 2}"],
    ["zero1", "mesh={expert: 2}"],
    ["mesh={fsdp: 8}"],
]


def optimizer_of(name, layout):
    config = OptimizerConfig(name, RATE, warmup=0, final_lr_fraction=1, clip=0, weight_decay=DECAY)
    return make_optimizer(config, 1000, SPECS, layout)


def one_device():
    return Layout(build_mesh(MeshConfig(), jax.devices()[:1]))


def drawn(seed):
    """Each expert's are of another size, so one norm for a layer would show."""
    rng = np.random.default_rng(seed)
    sizes = np.float32([1, 3, 0.2, 0.1])[:, None, None]
    return {name: sizes * rng.standard_normal(spec.shape, np.float32) for name, spec in SPECS.items()}


def by_optax(name, weight, first, second):
    """The second update of one matrix."""
    if name == "lamb":
        stock = optax.lamb(RATE, 0.9, 0.99, eps=1e-8, weight_decay=DECAY)
        return stock.update(second, stock.update(first, stock.init(weight), weight)[1], weight)[0]
    momentum = second + 0.9 * (second + 0.9 * first)
    stock = optax.contrib.scale_by_muon(beta=0, nesterov=False, eps=1e-20)
    direction = stock.update(momentum, stock.init(momentum))[0]
    return -RATE * (0.2 * max(weight.shape) ** 0.5 * direction + DECAY * weight)


@pytest.mark.parametrize("mesh", MESHES, ids=" ".join)
@pytest.mark.parametrize("name", ["lamb", "muon"])
def test_each_expert_is_updated_as_optax_would_update_it_alone(name, mesh):
    layout = programs_of("model.experts=4", *mesh, devices=8).layout
    optimizer, arrays = optimizer_of(name, layout), [drawn(seed) for seed in range(3)]
    shardings = jax.tree.map(lambda spec: layout.stored(spec.shape, spec.axes), SPECS)

    def second_update(weights, first, second):
        state = optimizer.update(first, optimizer.init(weights), weights).state
        return optimizer.update(second, state, weights).updates

    updates = jax.jit(second_update, out_shardings=shardings)(*jax.device_put(arrays, [shardings] * 3))
    reference = jax.jit(lambda *matrices: by_optax(name, *matrices))
    for key, update in jax.device_get(updates).items():
        for expert in np.ndindex(3, 4):
            np.testing.assert_allclose(
                update[expert], reference(*(one[key][expert] for one in arrays)), atol=2e-6
            )


@pytest.mark.quick
@pytest.mark.parametrize("name", ["lamb", "muon"])
def test_a_starved_expert_keeps_its_weights_and_learns_again_when_it_is_fed(name):
    optimizer, params = optimizer_of(name, one_device()), drawn(0)
    state, update, moves = optimizer.init(params), jax.jit(optimizer.update), []
    for step in range(100):
        gradients = drawn(step + 1)
        if 5 <= step < 99:
            gradients["expert_out"][1, 0] = 0
            gradients["expert_out"][1, 1] *= 1e-12  # far below Adam's epsilon
            gradients["expert_out"][2] = 0
        updates, state, _ = update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        moves.append(np.linalg.norm(updates["expert_out"], axis=(-2, -1)))
    fed, starved = moves[4], np.sum(moves[5:99], 0)
    assert starved[1, 0] == starved[2].max() == 0
    assert starved[1, 1] < 1e-6 * fed[1, 1]
    assert (starved[1, 2:] > 80 * fed[1, 2:]).all()
    np.testing.assert_allclose(moves[99][1:], fed[1:], rtol=0.25)


@pytest.mark.quick
def test_muon_deals_experts_out_evenly_and_leaves_them_on_their_own_axis():
    sizes = {"data": 1, "fsdp": 8, "expert": 8, "context": 1, "tensor": 1}
    layout = Layout(jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes)))
    sharing = muon.share(ParamSpec((48, 128, 2048, 768), WIDENING, "matrix"), layout)
    assert (sharing.matrices, sharing.exchanges) == (48 * 128 // 64, [(1, ("fsdp",))])


def test_muon_exchanges_no_matrix_that_lies_whole_on_its_device():
    layout = programs_of("model.experts=4", "mesh={fsdp: 1, expert: 4}", devices=4).layout
    optimizer = optimizer_of("muon", layout)
    shardings = jax.tree.map(lambda spec: layout.stored(spec.shape, spec.axes), SPECS)
    step = jax.jit(lambda x: optimizer.update(x, optimizer.init(x), x).updates, out_shardings=shardings)
    text = step.lower(jax.device_put(drawn(0), shardings)).compile().as_text()
    assert max(one.array.bytes for one in collectives(Program(text))) < 100  # the gradients' norms


def test_a_users_optimizer_leaves_the_routers_bias_alone():
    adds_one = optax.stateless(lambda updates, _: optax.tree.ones_like(updates))
    settings = "model={layers: 1, experts: 4, balance_rate: 0}", "curriculum=[]", "seq_len=8"
    programs = programs_of(*settings, optimizer=adds_one)
    step, batch = programs.compile_step(Shape(16, 8)), programs.batcher.place(*random_rows(16, 8))
    mlp = step(programs.initial_state(), batch, programs.place_controls())[0]["params"]["blocks"]["mlp"]
    assert mlp["router"].mean() == pytest.approx(1, abs=0.1)
    assert not mlp["router_bias"].any()
