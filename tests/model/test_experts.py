"""The mixture of experts, against one that runs every expert on every token."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.model.helpers import SMALL, build, next_token_loss, random_params, random_tokens
from tests.model.test_scan import assert_near
from yalm_jax import extend
from yalm_jax.errors import UserError
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.costs import flops_per_token
from yalm_jax.model.mlp import swiglu
from yalm_jax.model.ops.grouped import Kernels, Room
from yalm_jax.model.ops.mixture import mix
from yalm_jax.model.ops.precision import CastMatrix, ComputeContext
from yalm_jax.model.ops.tape import NO_TAPE
from yalm_jax.model.thermometers import over_micro_batches, split_reported

EXPERTS, HIDDEN, WIDTH = 6, 12, 7
ROUTINGS = {
    "even": lambda rng, count: [rng.permutation(EXPERTS)[:2] for _ in range(count)],
    "two take all": lambda rng, count: [[4, 1]] * count,
    "one is full and one empty": lambda rng, count: [[0, rng.integers(2, EXPERTS)] for _ in range(count)],
}


def plain_mix(x, chosen, shares, kernels):
    hidden, gate = (jnp.einsum("bth,ehf->btef", x, kernel) for kernel in kernels.widening)
    results = jnp.einsum("btef,efh->bteh", jax.nn.silu(hidden) * gate, kernels.out)
    return (jnp.take_along_axis(results, chosen[..., None], 2) * shares[..., None]).sum(2)


def our_mix(x, chosen, shares, kernels, precision="fp32"):
    return mix(ComputeContext(precision=precision), NO_TAPE, swiglu, x, chosen, shares, kernels)


def case(routing, length):
    rng = np.random.default_rng(length)
    x, shares, *widening, out = (
        rng.normal(0, 0.5, shape).astype("f4")
        for shape in [
            (2, length, HIDDEN),
            (2, length, 2),
            *[(EXPERTS, HIDDEN, WIDTH)] * 2,
            (EXPERTS, WIDTH, HIDDEN),
        ]
    )
    chosen = np.array(ROUTINGS[routing](rng, 2 * length), np.int32).reshape(2, length, 2)
    return x, chosen, shares, Kernels(widening, out)


def result_and_gradients(function):
    @jax.jit
    def run(x, chosen, shares, kernels):
        y, pull_back = jax.vjp(
            lambda x, shares, kernels: function(x, chosen, shares, kernels), x, shares, kernels
        )
        return y, pull_back(jnp.cos(x))

    return run


@pytest.mark.parametrize("length", [1, 11, 101])
def test_no_token_is_dropped_however_uneven_the_loads(length):
    ours, plain = result_and_gradients(our_mix), result_and_gradients(plain_mix)
    for routing in ROUTINGS:
        inputs = case(routing, length)
        assert_near(results := ours(*inputs), plain(*inputs), 1e-5)
        unused = np.setdiff1d(np.arange(EXPERTS), inputs[1])
        assert not any(gradient[unused].any() for gradient in jax.tree.leaves(results[1][2]))


def test_an_expert_that_no_token_chose_cannot_reach_the_result():
    x, chosen, shares, kernels = case("one is full and one empty", 40)
    expected = our_mix(x, chosen, shares, kernels)
    for kernel in jax.tree.leaves(kernels):
        kernel[1] = np.nan
    np.testing.assert_array_equal(our_mix(x, chosen, shares, kernels), expected)


def test_bf16_experts_have_fp32_gradients():
    x, chosen, shares, kernels = case("one is full and one empty", 101)

    def narrow(x, chosen, shares, kernels):
        cast = jax.tree.map(lambda kernel: CastMatrix(kernel.astype(jnp.bfloat16), kernel), kernels)
        return our_mix(x.astype(jnp.bfloat16), chosen, shares, cast, "bf16").astype(jnp.float32)

    ours, expected = (result_and_gradients(one)(x, chosen, shares, kernels) for one in (narrow, plain_mix))
    assert_near(ours, expected, 2e-2)
    gradient = ours[1][2].out
    assert (gradient != gradient.astype(jnp.bfloat16)).mean() > 0.5


@pytest.mark.parametrize("experts", [8, 64])
def test_tiles_waste_few_rows_at_loads_like_those_of_trained_routers(experts):
    rng, room = np.random.default_rng(0), Room.of(8192, 2, experts)
    counts = rng.multinomial(2 * 8192, rng.dirichlet(np.full(experts, 12)), 50)  # they deviate by 30%
    rows = experts * room.capacity + room.tile * room.tiles(counts).sum(1)
    assert 1 < rows.mean() / (2 * 8192) < 1.2


@extend.register_mlp("plain_experts")
class PlainExperts(extend.Experts):
    def __call__(self, x):
        arch, read = self.arch, self.ctx.read
        logits = x @ read(self.router)
        scores = jax.nn.softmax(logits) if arch.router == "softmax" else jax.nn.sigmoid(logits)
        chosen = jax.lax.top_k(
            scores + (read(self.router_bias) if arch.router_bias else 0), arch.active_experts
        )[1]
        shares = jnp.take_along_axis(scores, chosen, -1)
        shares /= shares.sum(-1, keepdims=True) if arch.router_normalised else 1
        kernels = Kernels([read(self.expert_hidden), read(self.expert_gate)], read(self.expert_out))
        return plain_mix(x, chosen, arch.router_scale * shares, kernels) + (
            self.shared(x) if self.shared else 0
        )


@pytest.mark.parametrize(
    "options",
    [
        {"family": "llama", "shared_experts": 1, "router_scale": 2.5, "expert_ffn": 61},
        {"family": "olmoe", "active_experts": 3, "scan": False},
        {"family": "qwen3", "remat": "full"},
        {"family": "olmo2", "active_experts": 1, "remat": "matmuls"},
    ],
    ids=str,
)
def test_a_model_has_the_loss_and_the_gradients_of_plain_experts(options):
    ours = build(experts=EXPERTS, balance_loss=0, **options)
    plain = build(experts=EXPERTS, mlp="plain_experts", **options | {"scan": False, "remat": "none"})
    params, tokens = random_params(ours), random_tokens((3, 25))
    (loss, gradients), (expected_loss, expected) = (
        jax.jit(jax.value_and_grad(lambda params, model=model: next_token_loss(model, params, tokens)))(
            params
        )
        for model in (ours, plain)
    )
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-6)
    assert_near(gradients, expected, 1e-4)


def test_thermometers_and_the_balancing_loss_count_only_the_targets():
    model = build(family="llama", experts=4, balance_loss=0.5)
    params, tokens = random_params(model), random_tokens((2, 16))
    weights = np.float32(np.arange(16) < [[16], [5]]) / 21
    router = params["blocks"]["mlp"]
    router["router"][0] = 0  # so that layer 0 has even scores, and its bias alone decides
    router["router_bias"][0] = [0, 1, 0, 1]

    thermometers, reported = split_reported(jax.jit(model.bind(params).loss)(tokens, tokens, weights)[1])
    np.testing.assert_array_equal(thermometers["expert_choices_sum"].sum(1), [2 * 21] * 2)
    readings = over_micro_batches(jax.tree.map(lambda reading: reading[None], thermometers))
    np.testing.assert_allclose(readings["expert_load"][0], [0, 2, 0, 2])
    assert (readings["expert_load_max"][0], readings["dead_experts"][0]) == (2, 2)
    assert readings["router_entropy"][0] == pytest.approx(np.log(4)) != readings["router_entropy"][1]

    router["router"][1] = router["router_bias"][1] = 0
    router["router"][1, :, :2] = 100  # with the next two lines, experts 0 and 1 get all of the scores
    params["embedding"] += 10
    params["blocks"]["ffn_norm"]["scale"][1] = 1
    router["router"][1, :, 2:] = -100
    reported = jax.jit(model.bind(params).loss)(tokens, tokens, weights)[1]
    assert reported["loss/balance"] == pytest.approx(0.5 * (0 + 1) / 2, rel=1e-5)


@extend.register_mlp("by_position")
class ByPosition(extend.Experts):
    def choose(self, log_scores):
        return self.ctx.positions[..., None] % 2 + jnp.array([0, 2])


def test_a_users_choice_of_experts_is_followed_and_counted():
    model, tokens = build(experts=5, mlp="by_position"), random_tokens((2, 3))
    loss = jax.value_and_grad(
        lambda params: model.bind(params).loss(tokens, tokens, np.ones((2, 3))), has_aux=True
    )
    (_, readings), gradients = jax.jit(loss)(random_params(model))
    np.testing.assert_array_equal(readings["expert_choices_sum"], [[4, 2, 4, 2, 0]] * 2)
    np.testing.assert_array_equal(gradients["blocks"]["mlp"]["expert_out"].any((0, 2, 3)), [1, 1, 1, 1, 0])


@pytest.mark.parametrize(
    ("options", "scale"),
    [({}, 3), ({"router_scale": 0.5}, 0.5), ({"router": "softmax"}, 1), ({"family": "qwen3"}, 1)],
)
def test_only_a_normalised_sigmoid_is_scaled_by_default(options, scale):
    assert ModelConfig(experts=8, active_experts=3, **options).architecture.router_scale == scale


def test_flops_count_the_active_parameters():
    dense = ModelConfig(**SMALL)
    sparse = dataclasses.replace(dense, experts=64, active_experts=3, shared_experts=1)
    routers = 6 * SMALL["layers"] * SMALL["hidden"] * 64
    assert flops_per_token(sparse, 32) == flops_per_token(dense, 32) + routers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": 4, "active_experts": 5}, "model.active_experts=5 must not exceed 4"),
        ({"expert_ffn": 64}, "A dense model takes no model.expert_ffn"),
        ({"mlp": "experts"}, "Set model.experts"),
        ({"mlp": "by_position"}, "model.mlp=by_position needs experts"),
        ({"mlp": "not_sparse", "experts": 4}, "model.experts=4 would do nothing"),
    ],
)
def test_unsound_experts_are_refused(options, message):
    extend.register_mlp("not_sparse")(extend.MLP)
    with pytest.raises(UserError, match=message):
        build(**options)


def test_a_program_that_imports_nothing_else_can_build_a_mixture():
    program = "import yalm_jax; print(yalm_jax.init_model('tiny', 'model.experts=4').config.experts)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "4\n"
