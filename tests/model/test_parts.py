"""Users' own feed-forward, attention and loss, inside the model and the step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests.helpers import programs_of, random_rows
from tests.model import parts
from tests.model.helpers import build, layout_of, random_params, random_tokens
from tests.model.test_precision import BF16, FP32, equations, result_types
from yalm_jax import extend
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import load_config
from yalm_jax.errors import UserError
from yalm_jax.model import decoding, families
from yalm_jax.model.costs import flops_per_token, token_costs
from yalm_jax.model.specs import named_specs
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.table import make_optimizer
from yalm_jax.train.batches import Batch
from yalm_jax.train.gradients import accumulate

SHAPE = Shape(8, 8)
OWN = (
    "model={layers: 2, hidden: 16, embed: 16, heads: 2, ffn: 63, loss: test_smoothed, z_loss: 1e-2}",
    "model={mlp: test_experts, self_attention: test_window, self_attention_options: {window: 3}}",
    *("curriculum=[]", "batch_size=8", "seq_len=8", "optimizer={name: muon, eps: 1e-4, warmup: 0}"),
)
close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-5)


def windows(**options):
    return {"self_attention": "test_window", "self_attention_options": options}


def first_step(*overrides, devices):
    programs = programs_of(*OWN, "precision=fp32", *overrides, devices=devices)
    mask = np.random.default_rng(0).random(SHAPE) < np.linspace(0, 1, 8)[:, None]
    batch = programs.batcher.place(*random_rows(*SHAPE), mask)
    state, metrics = programs.compile_step(SHAPE)(programs.initial_state(), batch, programs.place_controls())
    return jax.device_get((state["params"], metrics)), mask


def test_a_mesh_of_scanned_replicas_gives_one_devices_update_and_reports():
    one, mask = first_step("model.scan=false", "micro_batch=8", devices=1)
    many, _ = first_step("mesh={data: 2, fsdp: 2, tensor: 2}", "micro_batch=1", devices=8)
    jax.tree.map(close, many, one)
    metrics, thermometers = one[1], one[1]["thermometers"]
    close(metrics["metric/position"], np.nonzero(mask)[1].mean() + 0.5)
    assert metrics["loss/share"] == pytest.approx(2 * 0.5 * 0.5, rel=0.1)
    assert thermometers["row_loss_min"] < metrics["loss"] < thermometers["row_loss_max"]


@pytest.mark.parametrize("remat", ["none", "full"])
def test_layers_with_their_own_options_have_the_gradient_of_the_formula_in_a_scan(remat):
    """Three layers make one cycle of two, and one layer that is left over."""
    options = {"layers": 3, "mlp": "test_experts", "loss": "test_smoothed", **windows(window=[0, 2])}
    options |= {"mlp_options": {"penalty": [0.5, 0]}, "loss_options": {"smoothing": 0.3}, "loss_chunk": 4}
    scanned, unrolled = build(**options, remat=remat), build(**options, scan=False)
    inputs, targets = random_tokens((4, 5)), random_tokens((4, 5), seed=1)
    mask = np.arange(5) < np.array([[5], [4], [0], [1]])
    batch = jax.tree.map(lambda x: x.reshape(2, 2, 5), Batch(inputs, targets, mask, None))

    def formula(params):
        features, by_token = (model := unrolled.bind(params)).features(inputs)
        assert by_token["loss/share"].shape == (2, 4, 5)
        share = by_token["loss/share"].sum(0).mean(where=mask)
        return parts.smoothed(model.logits(features), targets, 0.3).mean(where=mask) + share, share

    params = random_params(scanned)
    (expected, share), expected_gradients = jax.jit(jax.value_and_grad(formula, has_aux=True))(params)
    loss, readings, gradients = jax.jit(functools.partial(accumulate, scanned))(
        params, batch, jax.random.key(0), jnp.float32(64)
    )
    jax.tree.map(close, (loss, readings["loss/share"], gradients), (expected, share, expected_gradients))


@pytest.mark.parametrize("scan", [True, False])
def test_each_layer_gets_its_own_value_of_an_option(scan):
    """A token reaches as far ahead as the windows add up to. Each layer's index is its own, too."""
    model = build(layers=3, scan=scan, mlp="test_experts", **windows(window=[3, 1]))
    tokens = np.repeat(random_tokens((1, 8)), 2, axis=0)
    tokens[1, 0] += 1
    features, by_token = jax.jit(lambda params: model.bind(params).features(tokens))(random_params(model))
    assert (abs(features[0] - features[1]).max(-1) > 1e-6).tolist() == [True] * 5 + [False] * 3
    assert by_token["metric/position"][:, 0, 0].tolist() == [0, 1, 2]


def test_the_cache_serves_a_users_attention_and_layers_without_rotary():
    options = windows(window=[0, 3, 0], rotary=[True, True, False])
    model = build(layout=layout_of(tensor=2), layers=3, scan=False, kv_heads=2, mlp="test_experts", **options)
    tokens, last = random_tokens((2, 7)), np.array([6, 3])

    @jax.jit
    def run(params):
        bound = model.bind(params)
        cache = decoding.prefill(bound, tokens[:, :5], last - 1, 8)
        _, cache = decoding.extend(bound, cache, tokens[[0, 1], last - 1], last - 1, 8)
        return decoding.extend(bound, cache, tokens[[0, 1], last], last, 8)[0], bound(tokens)[[0, 1], last]

    close(*run(random_params(model)))


def test_a_users_matrices_compute_in_bf16_and_get_fp32_gradients():
    programs = programs_of(*OWN, "model={hidden: 24, self_attention_options: {window: 0}}", "micro_batch=4")
    step = list(equations(programs.trace_step(SHAPE).jaxpr.jaxpr))
    matmuls = [equation for equation in step if equation.primitive.name == "dot_general"]
    assert {operand.aval.dtype for matmul in matmuls for operand in matmul.invars} == {BF16}
    stacks = [one.outvars[0].aval for one in matmuls if sorted(one.outvars[0].aval.shape) == [2, 24, 126]]
    assert {stack.dtype for stack in stacks} == result_types(step, "dot_general", (63, 24)) == {FP32}


def test_matrices_of_one_name_have_their_own_trust_ratios():
    @extend.register_mlp("test_pair")
    class Pair(extend.Part):
        def __init__(self, arch):
            self.first, self.second = extend.MLP(arch), extend.MLP(arch)

    params = random_params(model := build(layers=1, mlp="test_pair"))
    lamb = make_optimizer(OptimizerConfig(), 1, model.specs())
    readings = jax.eval_shape(lambda: lamb.readings("trust", params, params))
    assert {"mlp_first_out_trust", "mlp_second_out_trust", "qkv_trust", "head_trust"} <= readings.keys()


def test_a_wholly_masked_batch_has_no_loss_and_no_gradient():
    model, tokens = build(layers=1, mlp="test_experts"), random_tokens((1, 2, 4))
    loss, readings, gradients = jax.jit(functools.partial(accumulate, model))(
        random_params(model),
        Batch(tokens, tokens, np.zeros(tokens.shape, bool), None),
        jax.random.key(0),
        None,
    )
    assert loss == readings["loss/share"] == optax.tree.norm(gradients) == 0


def test_evaluation_takes_the_plain_cross_entropy_and_needs_no_plugin_for_the_loss():
    model, tokens = build(layers=1, mlp="test_experts", loss="absent"), random_tokens((2, 4))
    bound = model.bind(random_params(model))
    ours, logits = jax.jit(lambda: (bound.losses_from(bound.features(tokens)[0], tokens), bound(tokens)))()
    close(ours, optax.softmax_cross_entropy_with_integer_labels(logits, tokens))
    close(ours, extend.cross_entropy(logits, tokens))


def test_a_linear_may_be_called_inside_a_parts_own_transformation():
    @extend.register_mlp("test_vmapped")
    class Vmapped(extend.MLP):
        def __call__(self, x):
            return jax.vmap(super().__call__)(x[None])[0]

    def gradients(model):
        loss = jax.grad(lambda params: model.bind(params).loss(tokens, tokens, np.ones((2, 4), "f4"))[0])
        return jax.jit(loss)(random_params(model))

    tokens = random_tokens((2, 4))
    jax.tree.map(close, gradients(build(layers=1, mlp="test_vmapped")), gradients(build(layers=1)))


def test_costs_follow_from_a_parts_parameters_or_from_what_it_declares():
    @extend.register_mlp("test_sparse")
    class Sparse(parts.Experts):
        def flops_per_token(self, length):
            return 1000

        def extra_bytes_per_token(self, length):
            return 7 * length

    dense, experts, sparse = (build(mlp=name) for name in ("dense", "test_experts", "test_sparse"))
    others = flops_per_token(dense.config, 10) - 2 * 6 * 3 * 32 * 48
    assert flops_per_token(experts.config, 10) == others + 2 * 6 * 32 * (2 + 2 * 96 + 48)
    assert flops_per_token(sparse.config, 10) == others + 2 * 3 * 1000
    kept = [
        token_costs(model.config, model.compute, 10, "gpu", False).kept_bytes
        for model in (dense, experts, sparse)
    ]
    assert np.diff(kept).tolist() == [2 * 4 * (2 + 2 * 96 - 2 * 48), 2 * 70]


def test_a_part_that_is_registered_anew_has_its_new_parameters():
    for width in (3, 5):

        @extend.register_mlp("test_notebook")
        class Cell(extend.Part):
            def __init__(self, arch, width=width):
                self.layers = nnx.List([extend.Linear((arch.hidden, width), ("hidden", None))])

        specs = named_specs(build(mlp="test_notebook").config)
        assert specs["blocks/mlp/layers/0/kernel"].shape == (2, 32, width)


@pytest.mark.parametrize("option", ["embedding_norm", "head_layer", "vocab_bias"])
def test_each_option_of_the_ends_works_alone(monkeypatch, option):
    row = families.FAMILIES["llama"]._replace(ends=families.Ends(**{option: True}))
    monkeypatch.setitem(families.FAMILIES, "llama", row)
    model, tokens = build(family="llama", norm_epsilon=3e-5), random_tokens((1, 4))
    own = {"embedding_norm": "stream_norms", "head_layer": "head", "vocab_bias": "vocab_bias"}
    assert set(own.values()) & model.specs().keys() == {own[option]}
    assert jax.eval_shape(lambda: model.bind(random_params(model))(tokens)).shape == (1, 4, 96)


@extend.register_mlp("test_faulty")
class Faulty(extend.Part):
    def __init__(self, arch, fault, width=4):
        self.fault = fault
        self.weight = extend.parameter((width,), ("widths" if fault == "axis" else None,), "vector")
        self.stock = nnx.Linear(2, 2, rngs=nnx.Rngs(0)) if fault == "flax" else None
        self.noise = nnx.Dropout(0.5, rngs=nnx.Rngs(0)) if fault == "random" else None
        self.mean = jnp.zeros(())

    def __call__(self, x):
        if self.fault == "report":
            self.ctx.add_loss("wide", x)
        if self.fault == "inside":
            jax.vmap(lambda row: self.ctx.add_metric("row", row.mean()))(x)
        if self.fault == "einsum":
            self.ctx.einsum("bth,w->bt", x, self.weight)
        if self.fault == "state":
            self.mean = 0.9 * self.mean + 0.1 * x.mean()
        if self.fault == "write":
            self.weight.set_value(2 * self.ctx.read(self.weight))
        return x[..., :1] if self.fault == "shape" else x


extend.register_loss("test_mean")(lambda logits, targets: logits.mean())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("mlp: absent", "No feed-forward is registered as `absent`.*--plugin"),
        ("self_attention: absent", "No self-attention is registered as `absent`"),
        ("loss: absent", "No loss is registered as `absent`"),
        ("loss: test_mean", "must give each token's loss"),
        ("loss: test_smoothed, loss_options: {smooth: 1}", "'smooth'. Its options: smoothing"),
        ("mlp_options: {power: 2}", "'power'. Its options: none"),
        ("mlp_options: {power: [1, 2, 3]}", "has 3 values for model.layers=2"),
        ("mlp: test_faulty", "missing a required argument: 'fault'"),
        ("mlp: test_faulty, mlp_options: {fault: no, width: [2, 3]}", "must not change a part's parameters"),
        ("mlp: test_faulty, mlp_options: {fault: axis}", "hidden, ffn, heads, experts or None"),
        ("mlp: test_faulty, mlp_options: {fault: flax}", "mlp.stock.bias is not a declared parameter"),
        ("mlp: test_faulty, mlp_options: {fault: random}", "no random numbers of its own"),
        ("mlp: test_faulty, mlp_options: {fault: state}", "can keep no state"),
        ("mlp: test_faulty, mlp_options: {fault: write}", "can keep no state"),
        ("mlp: test_faulty, mlp_options: {fault: report}", "loss/wide must be a number or one for each"),
        ("mlp: test_faulty, mlp_options: {fault: inside}", "Call ctx.add_metric outside"),
        ("mlp: test_faulty, mlp_options: {fault: einsum}", "each letter in two places"),
        ("mlp: test_faulty, mlp_options: {fault: shape}", "must return one array of its input's shape"),
    ],
)
def test_a_mistake_is_refused_by_name(setting, message):
    def trace(tokens):
        model = build(**vars(load_config("tiny", [f"model={{vocab_size: 96, {setting}}}"]).model))
        return model.bind(random_params(model)).loss(tokens, tokens, jnp.ones(tokens.shape))

    with pytest.raises(UserError, match=message):
        jax.eval_shape(trace, random_tokens((1, 4)))


@pytest.mark.parametrize("read", [lambda kernel: kernel[0], lambda kernel: jnp.ones(32) @ kernel])
def test_a_matrix_that_is_read_without_the_context_is_refused_in_training(read):
    @extend.register_mlp("test_direct")
    class Direct(extend.MLP):
        def __call__(self, x):
            return x + read(self.hidden.kernel).sum()

    model, tokens = build("bf16", layers=1, mlp="test_direct"), random_tokens((1, 1, 4))
    step = functools.partial(accumulate, model, batch=Batch(tokens, tokens, tokens > 0), scale=None)
    with pytest.raises(Exception, match=r"ctx\.read"):
        jax.eval_shape(step, random_params(model), key=jax.random.key(0))


@extend.register_mlp("test_placed")
class Placed(extend.MLP):
    """It counts positions by itself, and so takes each generated token for the first."""

    def __call__(self, x):
        return super().__call__(x) * jnp.cos(jnp.arange(x.shape[1]))[:, None]


extend.register_attention("test_forgetful")(extend.MLP)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mlp": "test_placed"}, False),
        ({"self_attention": "test_forgetful"}, False),
        (windows(window=2), True),
    ],
)
def test_a_part_that_a_cache_does_not_serve_is_found_out(options, expected):
    model, tokens = build(layers=1, scan=False, **options), random_tokens((2, 4))
    is_faithful = jax.jit(lambda params: decoding.cache_is_faithful(model.bind(params), tokens))
    assert is_faithful(random_params(model)) == expected
