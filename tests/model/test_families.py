"""The model's options on meshes. The tests of `yalm import` compare them with transformers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import programs_of, random_rows
from tests.model.helpers import build, layout_of, random_params, random_tokens
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import load_config
from yalm_jax.errors import UserError
from yalm_jax.model.costs import flops_per_token
from yalm_jax.model.decoding import extend, prefill
from yalm_jax.run.resolve import differences

LLAMA = "model={family: llama, kv_heads: 2, head_size: 16, qk_norm: true, z_loss: 1e-2, rotary_scale: 8}"
NEOX = "model={family: neox, ffn: 170, scan: false}"
GEMMA = "model={family: gemma3, kv_heads: 2, attention_scalar: 5, windows: [3, 0]}"
OLMO = (  # with Qwen2's biases and SmolLM3's layers. Like OLMo 3's, its vocabulary divides only in two.
    "model={family: olmo3, kv_heads: 2, vocab_size: 262, windows: [3], rotary_layers: [true, false], "
    "window_rotary_base: 0, rotary_scaling: yarn, rotary_scale: 4, attention_bias: true, "
    "attention_out_bias: false}"
)
SHAPE = Shape(8, 16)


@functools.cache
def first_step(*overrides, devices):
    settings = (
        "precision=fp32",
        "curriculum=[]",
        "batch_size=8",
        "seq_len=16",
        "optimizer={eps: 1e-4, warmup: 0}",
    )
    programs = programs_of(*settings, *overrides, devices=devices)
    batch = programs.batcher.place(*random_rows(*SHAPE))
    state, metrics = programs.compile_step(SHAPE)(programs.initial_state(), batch, programs.place_controls())
    return jax.device_get((state["params"], metrics))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ([LLAMA, "optimizer.name=muon"], ["mesh={fsdp: 1, tensor: 4, context: 2}", "model.remat=full"]),
        ([LLAMA, "optimizer.name=muon"], ["zero1", "mesh.tensor=2", "micro_batch=1", "model.scan=false"]),
        ([NEOX], ["mesh={data: 2, fsdp: 2, tensor: 2}", "sharding.stream=tensor", "model.scan=true"]),
        ([GEMMA], ["tensor-sequence", "model.remat=matmuls"]),
        ([OLMO], ["mesh={fsdp: 2, context: 2, tensor: 2}"]),
        ([OLMO], ["zero1", "mesh.tensor=4", "micro_batch=2", "model.scan=false"]),
    ],
    ids=["more shards than key heads", "unrolled replicas", "neox", "gemma3", "olmo3", "olmo3 in replicas"],
)
def test_a_mesh_gives_one_devices_update_and_thermometers(model, layout):
    close = functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-5)
    jax.tree.map(close, first_step(*model, *layout, devices=8), first_step(*model, devices=1))


def test_the_cache_holds_only_the_key_heads_that_a_mesh_needs():
    options = {"family": "llama", "kv_heads": 1, "qk_norm": True, "rotary_share": 0.5, "scan": False}
    model, tokens = build(layout=layout_of(tensor=2), **options), random_tokens((2, 6))

    @jax.jit
    def run(params):
        bound = model.bind(params)
        cache = prefill(bound, tokens[:, :5], np.full(2, 5), 8)
        return *extend(bound, cache, tokens[:, 5], np.full(2, 5), 8), bound(tokens)

    logits, cache, expected = run(random_params(model))
    np.testing.assert_allclose(logits, expected[:, 5], atol=1e-5)
    assert cache[0][0].shape == (2, 2, 8, 8)


def test_a_window_bounds_the_cache_and_serves_prompts_of_any_length():
    options = {"family": "olmo3", "windows": (4, 0), "vocab_size": 97, "scan": False}
    model = build(layout=layout_of(tensor=2).fitted_to_vocabulary(97), **options)
    tokens, lengths, rows = random_tokens((3, 16)), np.array([1, 4, 10]), np.arange(3)

    @jax.jit
    def run(params):
        def one_more(cache, positions):
            return extend(bound, cache, jnp.asarray(tokens)[rows, positions], positions, 16)[::-1]

        bound, positions = model.bind(params), lengths + np.arange(-1, 6)[:, None]
        cache, logits = jax.lax.scan(one_more, prefill(bound, tokens[:, :12], lengths, 16), positions)
        return cache, logits, bound(tokens)[rows, positions]

    cache, logits, expected = run(random_params(model))
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert [[array.shape[2] for array in layer] for layer in cache] == [[4, 4], [16, 16]]


def test_the_z_loss_has_the_value_and_the_gradient_of_its_formula():
    model = build(z_loss=0.1, layers=1, loss_chunk=8)
    tokens, targets = random_tokens((3, 7)), random_tokens((3, 7), seed=1)
    weights = np.random.default_rng(0).random((3, 7), np.float32)

    def plain(params):
        logits = model.bind(params)(tokens)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return (weights * (losses + 0.1 * jax.nn.logsumexp(logits, -1) ** 2)).sum()

    def chunked(params):
        return model.bind(params).loss(tokens, targets, weights)[0]

    results = jax.jit(lambda params: [jax.value_and_grad(f)(params) for f in (chunked, plain)])(
        random_params(model)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), *results)


@pytest.mark.quick
@pytest.mark.parametrize(("model", "queries"), [(LLAMA, 128), (NEOX, 64)])
def test_flops_count_every_matrix_but_a_lookup_table(model, queries):
    built = programs_of(model).model
    specs = built.specs() | {"embedding": None}
    matrices = sum(np.prod(spec.shape) for spec in jax.tree.leaves(specs) if spec.is_matrix)
    assert flops_per_token(built.config, 100) == 6 * (matrices + 2 * queries * 100)


@pytest.mark.parametrize("window", [1, 300, 1000, 5000])
def test_flops_count_only_the_scores_within_a_window(window):
    def flops(windows):
        return flops_per_token(load_config("tiny", [f"model.windows={windows}"]).model, 1000)

    hidden_pairs = np.tri(1000, k=-window).sum()  # in one of the two layers, which are 64 wide
    assert flops([0]) - flops([window, 0]) == pytest.approx(12 * 64 * hidden_pairs / 1000, rel=2e-3)


@pytest.mark.quick
def test_an_option_counts_as_changed_only_if_the_model_does():
    def changed(*overrides):
        return differences(load_config("tiny", ["model.family=llama"]), load_config("tiny", overrides))

    assert changed("model={family: llama, norm: rms, kv_heads: 8, embed: 16}") == {}
    assert changed("model={family: llama, rotary_base: 5e5}") == {"model.rotary_base": (1e4, 5e5)}
    assert changed() == {"model.family": ("llama", "yalm")}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.kv_heads=3", "multiple of model.kv_heads=3"),
        ("model.kv_heads=0", "model.kv_heads must be at least 1"),
        ("model.head_size=7", "of a head's 7 channels must be an even number"),
        ("model.rotary_share=0.1", "model.rotary_share=0.1"),
        ("model.rotary_share=2", "model.rotary_share=2"),
        ("model.rotary_low_turns=4", "below model.rotary_high_turns"),
        ("model.yarn_low_turns=40", "below model.yarn_high_turns"),
        ("model.windows=[4, -1]", "or 0 for a layer that sees all"),
        ("model.windows=[]", "model.windows"),
        ("model.rotary_layers=[true, true, false]", "model.rotary_layers"),
        ("model.attention_scalar=0", "model.attention_scalar must be at least 1"),
        ("model.norm_epsilon=0", "must be positive"),
        ("model.family=gpt2", "one of yalm, llama, neox"),
    ],
)
def test_an_impossible_option_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", [setting])
