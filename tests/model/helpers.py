"""Builds models for tests, and reads the golden values."""

import json
from pathlib import Path

import jax
import numpy as np

from yalm_jax.data.stream import Boundary, Rows
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops.precision import ComputeContext
from yalm_jax.model.transformer import build_model
from yalm_jax.parallel.layout import Layout
from yalm_jax.parallel.mesh import MeshConfig, build_mesh

REFERENCE = Path(__file__).parents[1] / "data" / "yalm_reference"
SMALL = {"layers": 2, "hidden": 32, "embed": 16, "heads": 4, "ffn": 48, "vocab_size": 96}


def layout_of(**sizes):
    config = MeshConfig(**{"fsdp": 1, **sizes})
    count = config.data * config.fsdp * config.tensor * config.context * config.expert
    return Layout(build_mesh(config, jax.devices()[:count]))


def build(precision="fp32", layout=None, **options):
    return build_model(ModelConfig(**{**SMALL, **options}), ComputeContext(layout or layout_of(), precision))


def random_params(model, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda spec: rng.normal(spec.fill, 0.1, spec.shape).astype("f4"), model.specs())


def random_tokens(shape, seed=0):
    return np.random.default_rng(seed).integers(0, SMALL["vocab_size"], shape, dtype=np.int32)


def cut_at_zeros(inputs, targets):
    """Rows in which the id 0 ends a document."""
    return Boundary(0).cut(Rows(inputs, targets, np.ones(inputs.shape, bool)))


def next_token_loss(model, params, tokens, key=None):
    targets = tokens[:, 1:]
    weights = np.full(targets.shape, 1 / targets.size, np.float32)
    return model.bind(params).loss(tokens[:, :-1], targets, weights, key=key)[0]


def load_case(name):
    """The sizes, the weights and the expected values of a golden case."""
    sizes = json.loads((REFERENCE / name / "config.json").read_text())
    options = {
        "layers": sizes["num_layers"],
        "hidden": sizes["hidden_size"],
        "embed": sizes["embedding_size"],
        "heads": sizes["num_attention_heads"],
        "ffn": sizes["intermediate_size"],
        "vocab_size": sizes["vocab_size"],
    }
    weights, expected = (dict(np.load(REFERENCE / name / f"{part}.npz")) for part in ("weights", "expected"))
    return options, weights, expected


def from_release(tensors, layers):
    """Tensors keyed as in Yandex's release, rearranged into our layout."""

    def get(number, key):
        return tensors[f"layer_{number:02d}-model_00-model_states/{key}"].astype(np.float32)

    def norm(number, key):
        return {"scale": get(number, f"{key}.weight"), "bias": get(number, f"{key}.bias")}

    def linear(number, key):
        return {"kernel": get(number, f"{key}.weight").T, "bias": get(number, f"{key}.bias")}

    def stack(parts):
        return jax.tree.map(lambda *rows: np.stack(rows), *parts)

    blocks, last = range(3, layers + 3), layers + 4
    linears = {
        "qkv": "attention.query_key_value",
        "attention_out": "attention.dense",
        "ffn_hidden": "mlp.dense_ffn_hidden",
        "ffn_gate": "mlp.dense_ffn_gate",
        "ffn_out": "mlp.dense_ffn_output",
    }
    return {
        "embedding": get(0, "word_embeddings.weight"),
        "embedding_norm": norm(1, "input_layernorm"),
        "blocks": {
            "ffn_norm": stack([norm(n, "post_attention_layernorm") for n in blocks]),
            **{ours: stack([linear(n, theirs) for n in blocks]) for ours, theirs in linears.items()},
        },
        "stream_norms": stack(
            [*(norm(n, "input_layernorm") for n in blocks[1:]), norm(last, "input_layer_norm")]
        ),
        "head": linear(last, "dense"),
        "head_norm": norm(last, "output_layer_norm"),
        "vocab_bias": get(last, "output_bias"),
    }
