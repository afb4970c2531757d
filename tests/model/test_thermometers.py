"""The step's thermometers, against a forward pass written in NumPy."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import erf, softmax

from tests.helpers import programs_of, random_rows
from tests.model.helpers import random_params
from yalm_jax.config.curriculum import Shape

SHAPE, HEADS, WINDOW = Shape(8, 32), 4, 8
SETTINGS = "precision=fp32", "curriculum=[]", "batch_size=8", "seq_len=32", f"model.heads={HEADS}"


def activations(params, tokens):
    """For each layer, its attention logits and its three watched tensors; and the output logits."""

    def norm(x, p):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p[
            "bias"
        ]

    def linear(x, p):
        return x @ p["kernel"] + p["bias"]

    def gelu(x):
        return x * (1 + erf(x / 2**0.5)) / 2

    def rotate(x):
        half = x.shape[-1] // 2
        turn = np.exp(1j * np.arange(x.shape[1])[:, None, None] / 1e4 ** (np.arange(half) / half))
        turned = (x[..., :half] + 1j * x[..., half:]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    embedded = norm(params["embedding"][tokens].astype(float), params["embedding_norm"])
    normed = stream = np.concatenate([embedded, 0 * embedded], -1)
    layers = []
    for index in range(2):
        block, after = jax.tree.map(lambda x, i=index: x[i], (params["blocks"], params["stream_norms"]))
        q, k, v = np.split(linear(normed, block["qkv"]).reshape(*tokens.shape, HEADS, -1), 3, -1)
        logits = np.einsum("bqhc,bkhc->bhqk", rotate(q), rotate(k)) / q.shape[-1] ** 0.5
        logits = np.where(np.tri(tokens.shape[1]), logits, -np.inf)
        mixed = np.einsum("bhqk,bkhc->bqhc", softmax(logits, -1), v).reshape(stream.shape)
        attention = linear(mixed, block["attention_out"])
        normed = norm(stream + attention, block["ffn_norm"])
        ffn = linear(
            gelu(linear(normed, block["ffn_hidden"])) * linear(normed, block["ffn_gate"]), block["ffn_out"]
        )
        stream = stream + attention + ffn
        normed = norm(stream, after)
        layers.append((logits, {"attention": attention, "ffn": ffn, "stream": stream}))
    features = norm(gelu(linear(normed, params["head"])), params["head_norm"])
    return layers, features @ params["embedding"].T + params["vocab_bias"]


@pytest.mark.parametrize(
    ("stride", "devices", "overrides"),
    [
        (1, 1, ["micro_batch=3"]),
        (4, 8, ["mesh={data: 2, fsdp: 1, tensor: 2, context: 2}", "micro_batch=3", "model.scan=false"]),
    ],
)
def test_every_reading_is_what_its_name_says(stride, devices, overrides):
    settings = f"thermometers.stride={stride}", "optimizer={clip: 0, weight_decay: 0}"
    programs = programs_of(*SETTINGS, *settings, *overrides, devices=devices)
    params, (inputs, targets) = random_params(programs.model), random_rows(*SHAPE)
    state = programs.initial_state()
    state["params"] = jax.tree.map(
        lambda new, old: jax.device_put(new, old.sharding), params, state["params"]
    )
    step = programs.compile_step(SHAPE)
    state, metrics = jax.device_get(
        step(state, programs.batcher.place(inputs, targets), programs.place_controls())
    )

    layers, logits = activations(params, inputs)
    by_row = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(1)
    expected = {
        "row_loss_min": by_row.min(),
        "row_loss_max": by_row.max(),
        "output_logit_max": logits.max(),
        "attention_logit_max": [scores[..., :WINDOW, :WINDOW].max() for scores, _ in layers],
    }
    for name in ("attention", "ffn", "stream"):
        sample = np.array([tensors[name][:, ::stride].ravel() for _, tensors in layers])
        expected |= {
            f"{name}_min": sample.min(1),
            f"{name}_max": sample.max(1),
            f"{name}_rms": (sample**2).mean(1) ** 0.5,
        }
    # After one step, the first moment is a tenth of the gradient, and Adam's update is its sign.
    gradient = jax.tree.map(lambda mu: 10 * mu, state["opt_state"]["adam"].mu)
    stacks = jax.tree.leaves([gradient["blocks"], gradient["stream_norms"]])
    expected["layer_grad_norm"] = np.linalg.norm(
        np.hstack([stack.reshape(2, -1) for stack in stacks]), axis=1
    )

    def trust(weight, gradient):
        return np.linalg.norm(weight, axis=(-2, -1)) / np.linalg.norm(
            gradient / (abs(gradient) + 1e-8), axis=(-2, -1)
        )

    for name in ("qkv", "attention_out", "ffn_hidden", "ffn_gate", "ffn_out"):
        expected[f"{name}_trust"] = trust(
            params["blocks"][name]["kernel"], gradient["blocks"][name]["kernel"]
        )
    expected["head_trust"] = trust(params["head"]["kernel"], gradient["head"]["kernel"])
    expected["embedding_trust"] = trust(params["embedding"], gradient["embedding"])

    assert metrics["thermometers"].keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(metrics["thermometers"][name], values, rtol=2e-4, err_msg=name)
