"""What each family's config fields and tensors are called in `transformers`, and what they default to.

A key of ours that a class has no field for takes the value of its family's row.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from yalm_jax.errors import UserError
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.families import Activation, Family


@dataclasses.dataclass(frozen=True)
class Windows:
    """How a class says which of its layers have the window `sliding_window`."""

    size: int | None
    """The window if that field is left out."""
    rule: Callable[[int, int, bool], bool] | None = None
    """Whether a layer has it unless `layer_types` says: (its number, the setting, whether it is rotary).

    Without a rule every layer has it, and the class has no `layer_types`.
    """
    setting: tuple[str | None, int] = (None, 0)
    """The field that the rule reads, and the value that it has when left out."""
    has_switch: bool = False
    """Whether it takes `use_sliding_window` to turn the window on."""
    rotary_base: tuple[str | None, float] | None = None
    """If those layers rotate by a base of their own, its field in transformers 4 and its default."""


@dataclasses.dataclass(frozen=True)
class NativeClass:
    name: str
    model_type: str
    fields: dict[str, tuple[str, Any]]
    """For each of our keys, their field and the value that it has when left out. None follows from others."""
    max_length: int
    """`max_position_embeddings` if it is left out."""
    activations: dict[str, Activation]
    """Ours for each of theirs. An export takes the first that fits."""
    layer_prefix: str
    modules: dict[str, str]
    """Their name for each of ours. Several names are the parts that we interleave in one tensor.

    {expert} stands for an expert's number.
    """
    windows: Windows | None = None
    has_rotary_layers: bool = False
    """Whether it has `no_rope_layers`."""
    declares_head_size: bool = True
    """Some classes follow a `head_dim` that is given, and have none by themselves."""
    needs_whole_heads: bool = False
    """Whether it refuses a width that its heads do not divide, whatever their size."""
    idle_fields: tuple[str, ...] = ()
    """Fields of its released configs that it does not read."""

    @property
    def has_experts(self) -> bool:
        return "experts" in self.fields


LLAMA_FIELDS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
    "activation": "hidden_act",
    "attention_bias": "attention_bias",
    "ffn_bias": "mlp_bias",
    "tied_head": "tie_word_embeddings",
    "rotary_base": "rope_theta",
}
LLAMA_DEFAULTS = {
    **{"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": None, "head_size": None, "ffn": 11008},
    **{"vocab_size": 32000, "norm_epsilon": 1e-6, "activation": "silu", "tied_head": False},
    "rotary_base": 1e4,
}
"""Of the fields that every class like Llama has. Only some have those for biases."""
LLAMA_MODULES = {
    "embedding": "model.embed_tokens",
    "attention_norms": "input_layernorm",
    "blocks/qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "blocks/q_norm": "self_attn.q_norm",
    "blocks/k_norm": "self_attn.k_norm",
    "blocks/attention_out": "self_attn.o_proj",
    "blocks/ffn_norm": "post_attention_layernorm",
    "blocks/ffn_hidden": "mlp.gate_proj",
    "blocks/ffn_gate": "mlp.up_proj",
    "blocks/ffn_out": "mlp.down_proj",
    "final_norm": "model.norm",
    "output_embedding": "lm_head",
}
POST_NORM_MODULES = LLAMA_MODULES | {
    "blocks/attention_post_norm": "post_attention_layernorm",
    "blocks/ffn_norm": "pre_feedforward_layernorm",
    "blocks/ffn_post_norm": "post_feedforward_layernorm",
}
ROUTER = "blocks/mlp/router"
EXPERT_MATRICES = "blocks/mlp/expert_hidden", "blocks/mlp/expert_gate", "blocks/mlp/expert_out"
FUSED_ROUTER, FUSED_WIDENING, FUSED_OUT = "mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
"""transformers 5 holds a layer's experts under these names in every class, and may also save them so."""
ROUTING = {"router": "softmax", "router_normalised": True, "router_scale": 1.0, "router_bias": False}
"""That of every class with experts, unless it has a field to say otherwise."""


def _llama_fields(**defaults: Any) -> dict[str, tuple[str, Any]]:
    """Llama's fields, with the defaults that differ from its own."""
    return {key: (LLAMA_FIELDS[key], value) for key, value in (LLAMA_DEFAULTS | defaults).items()}


def _sparse_fields(count: tuple[str, int], active: int, **defaults: Any) -> dict[str, tuple[str, Any]]:
    """Llama's fields, with `intermediate_size` as the width of an expert."""
    fields = _llama_fields(**defaults)
    width = fields.pop("ffn")
    return fields | {"experts": count, "active_experts": ("num_experts_per_tok", active), "expert_ffn": width}


def _sparse_modules(block: str, *matrices: str) -> dict[str, str]:
    each = (f"{block}.experts.{{expert}}.{matrix}" for matrix in matrices)
    return LLAMA_MODULES | {ROUTER: f"{block}.gate"} | dict(zip(EXPERT_MATRICES, each, strict=True))


def _like_llama(
    name: str, model_type: str, fields: dict[str, tuple[str, Any]], max_length: int, **others: Any
) -> NativeClass:
    activations: dict[str, Activation] = {
        "silu": "swiglu",
        "swish": "swiglu",
        "gelu": "geglu",
        "gelu_pytorch_tanh": "geglu_tanh",
    }
    others.setdefault("modules", LLAMA_MODULES)
    return NativeClass(name, model_type, fields, max_length, activations, "model.layers", **others)


def _all_but_each_nth(layer: int, nth: int, is_rotary: bool) -> bool:
    return (layer + 1) % nth != 0


_QWEN = {"kv_heads": 32, "ffn": 22016, "vocab_size": 151936}
_QWEN_WINDOWS = Windows(4096, lambda layer, first, _: layer >= first, ("max_window_layers", 28), True)
_OLMO = {"vocab_size": 50304, "norm_epsilon": 1e-5, "attention_bias": False}
_SPARSE_MODULES = _sparse_modules("mlp", "gate_proj", "up_proj", "down_proj")
_NORMALISED = {"router_normalised": ("norm_topk_prob", False)}

DENSE_CLASSES: dict[Family, NativeClass] = {
    "llama": _like_llama(
        "LlamaForCausalLM",
        "llama",
        _llama_fields(attention_bias=False, ffn_bias=False),
        2048,
        needs_whole_heads=True,
    ),
    "neox": NativeClass(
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
            "rotary_base": ("rotary_emb_base", 1e4),
            "rotary_share": ("rotary_pct", 0.25),
        },
        max_length=2048,
        activations={"gelu": "gelu"},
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
        needs_whole_heads=True,
    ),
    "mistral": _like_llama(
        "MistralForCausalLM", "mistral", _llama_fields(kv_heads=8, ffn=14336), 131072, windows=Windows(4096)
    ),
    "qwen2": _like_llama(
        "Qwen2ForCausalLM",
        "qwen2",
        _llama_fields(**_QWEN),
        32768,
        windows=_QWEN_WINDOWS,
        declares_head_size=False,
    ),
    "qwen3": _like_llama(
        "Qwen3ForCausalLM",
        "qwen3",
        _llama_fields(**_QWEN, head_size=128, attention_bias=False),
        32768,
        windows=_QWEN_WINDOWS,
    ),
    "smollm3": _like_llama(
        "SmolLM3ForCausalLM",
        "smollm3",
        _llama_fields(
            **{"layers": 36, "hidden": 2048, "heads": 16, "kv_heads": 4, "vocab_size": 128256},
            **{"attention_bias": False, "ffn_bias": False, "tied_head": True, "rotary_base": 2e6},
        ),
        32768,
        # Its released configs have Qwen's `max_window_layers`, which the class does not read.
        windows=Windows(None, lambda _, __, is_rotary: not is_rotary, ("max_window_layers", 0), True),
        has_rotary_layers=True,
        declares_head_size=False,
    ),
    "olmo2": _like_llama(
        "Olmo2ForCausalLM",
        "olmo2",
        _llama_fields(**_OLMO),
        2048,
        modules=POST_NORM_MODULES,
        declares_head_size=False,
    ),
    "olmo3": _like_llama(
        "Olmo3ForCausalLM",
        "olmo3",
        _llama_fields(**_OLMO, rotary_base=5e5),
        2048,
        modules=POST_NORM_MODULES,
        windows=Windows(4096, _all_but_each_nth, (None, 4), rotary_base=(None, 5e5)),
        declares_head_size=False,
    ),
    "gemma3": _like_llama(
        "Gemma3ForCausalLM",
        "gemma3_text",
        _llama_fields(
            **{"layers": 26, "hidden": 2304, "heads": 8, "kv_heads": 4, "head_size": 256, "ffn": 9216},
            **{"vocab_size": 262208, "attention_bias": False, "tied_head": True, "rotary_base": 1e6},
        )
        | {
            "activation": ("hidden_activation", "gelu_pytorch_tanh"),
            "attention_scalar": ("query_pre_attn_scalar", 256),
        },
        131072,
        modules=POST_NORM_MODULES,
        windows=Windows(
            4096, _all_but_each_nth, ("sliding_window_pattern", 6), rotary_base=("rope_local_base_freq", 1e4)
        ),
        needs_whole_heads=True,
    ),
}
SPARSE_CLASSES: dict[Family, NativeClass] = {
    "mistral": _like_llama(
        "MixtralForCausalLM",
        "mixtral",
        _sparse_fields(
            ("num_local_experts", 8), 2, kv_heads=8, ffn=14336, norm_epsilon=1e-5, rotary_base=1e6
        ),
        131072,
        modules=_sparse_modules("block_sparse_moe", "w1", "w3", "w2"),
        windows=Windows(None),
    ),
    "qwen3": _like_llama(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        _sparse_fields(
            ("num_experts", 128),
            8,
            layers=24,
            hidden=2048,
            kv_heads=4,
            vocab_size=151936,
            attention_bias=False,
        )
        | {"ffn": ("intermediate_size", 6144), "expert_ffn": ("moe_intermediate_size", 768), **_NORMALISED},
        32768,
        modules=_SPARSE_MODULES,
        windows=Windows(4096, has_switch=True),
        declares_head_size=False,
        idle_fields=("max_window_layers", "qkv_bias", "shared_expert_intermediate_size", "use_qk_norm"),
    ),
    "olmoe": _like_llama(
        "OlmoeForCausalLM",
        "olmoe",
        {
            key: field
            for key, field in _sparse_fields(
                ("num_experts", 64), 8, layers=16, hidden=2048, heads=16, ffn=2048, **_OLMO
            ).items()
            if key != "head_size"  # its norm of the queries is always as wide as the stream
        }
        | _NORMALISED,
        4096,
        modules=_SPARSE_MODULES,
        needs_whole_heads=True,
    ),
}
CLASSES = {
    native.model_type: (family, native)
    for classes in (DENSE_CLASSES, SPARSE_CLASSES)
    for family, native in classes.items()
}
"""Each class and its family, by the `model_type` of its config."""


def class_of(architecture: Architecture) -> NativeClass:
    """The class of the architecture's family, with experts if it has them."""
    classes, kind = (SPARSE_CLASSES, "with") if architecture.experts else (DENSE_CLASSES, "without")
    if architecture.family not in classes:
        raise UserError(f"transformers has no class for model.family={architecture.family} {kind} experts.")
    return classes[architecture.family]
