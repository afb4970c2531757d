"""What each family's config fields and tensors are called in `transformers`, and what it cannot vary."""

import dataclasses
from collections.abc import Callable
from typing import Any

from yalm_jax.errors import require
from yalm_jax.model.architecture import Activation, Family


@dataclasses.dataclass(frozen=True)
class NativeClass:
    name: str
    model_type: str
    fields: dict[str, tuple[str, Any]]
    """For each of our keys, their field and the value that it has when left out. None follows from others."""
    activations: dict[str, Activation]
    """Ours for each `hidden_act`. An export takes the first that fits."""
    fixed: Callable[[int, int], dict[str, Any]]
    """Given `hidden` and `heads`, the only values that the class has for our remaining keys."""
    layer_prefix: str
    modules: dict[str, str]
    """Their name for each of ours. Several names are the parts that we interleave in one tensor."""


LLAMA = NativeClass(
    "LlamaForCausalLM",
    "llama",
    fields={
        "layers": ("num_hidden_layers", 32),
        "hidden": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "ffn": ("intermediate_size", 11008),
        "vocab_size": ("vocab_size", 32000),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "attention_bias": ("attention_bias", False),
        "ffn_bias": ("mlp_bias", False),
        "tied_head": ("tie_word_embeddings", False),
        "rotary_base": ("rope_theta", 10_000.0),
    },
    activations={"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"},
    fixed=lambda hidden, heads: {
        "norm": "rms",
        "parallel_residual": False,
        "qk_norm": False,
        "rotary_share": 1.0,
    },
    layer_prefix="model.layers",
    modules={
        "embedding": "model.embed_tokens",
        "attention_norms": "input_layernorm",
        "blocks/qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "blocks/attention_out": "self_attn.o_proj",
        "blocks/ffn_norm": "post_attention_layernorm",
        "blocks/ffn_hidden": "mlp.gate_proj",
        "blocks/ffn_gate": "mlp.up_proj",
        "blocks/ffn_out": "mlp.down_proj",
        "final_norm": "model.norm",
        "output_embedding": "lm_head",
    },
)
NEOX = NativeClass(
    "GPTNeoXForCausalLM",
    "gpt_neox",
    fields={
        "layers": ("num_hidden_layers", 44),
        "hidden": ("hidden_size", 6144),
        "heads": ("num_attention_heads", 64),
        "ffn": ("intermediate_size", 24576),
        "vocab_size": ("vocab_size", 50432),
        "norm_epsilon": ("layer_norm_eps", 1e-5),
        "activation": ("hidden_act", "gelu"),
        "attention_bias": ("attention_bias", True),
        "tied_head": ("tie_word_embeddings", False),
        "parallel_residual": ("use_parallel_residual", True),
        "rotary_base": ("rotary_emb_base", 10_000.0),
        "rotary_share": ("rotary_pct", 0.25),
    },
    activations={"gelu": "gelu"},
    fixed=lambda hidden, heads: {
        "norm": "layer",
        "ffn_bias": True,
        "qk_norm": False,
        "kv_heads": heads,
        "head_size": hidden // heads,
    },
    layer_prefix="gpt_neox.layers",
    modules={
        "embedding": "gpt_neox.embed_in",
        "attention_norms": "input_layernorm",
        "blocks/qkv": "attention.query_key_value",
        "blocks/attention_out": "attention.dense",
        "blocks/ffn_norm": "post_attention_layernorm",
        "blocks/ffn_hidden": "mlp.dense_h_to_4h",
        "blocks/ffn_out": "mlp.dense_4h_to_h",
        "final_norm": "gpt_neox.final_layer_norm",
        "output_embedding": "embed_out",
    },
)
CLASSES: dict[Family, NativeClass] = {"llama": LLAMA, "neox": NEOX}

LLAMA3_SCALING = {
    "rotary_scale": "factor",
    "rotary_original_length": "original_max_position_embeddings",
    "rotary_low_turns": "low_freq_factor",
    "rotary_high_turns": "high_freq_factor",
}
"""The fields of `rope_scaling`, which both classes have."""


def is_native(family: Family) -> bool:
    """Whether `transformers` has a class for the family. The export of any other carries its own code."""
    return family in CLASSES


def class_of(family: Family) -> NativeClass:
    require(is_native(family), f"transformers has no class of its own for model.family={family}.")
    return CLASSES[family]
