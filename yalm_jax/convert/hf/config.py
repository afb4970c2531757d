"""Translates between an architecture and the fields of a config.json."""

import dataclasses
import json
import re
import typing
from typing import Any

from yalm_jax.config.parse import MAX_INTEGER, show_value
from yalm_jax.convert.hf.classes import CLASSES, LLAMA3_SCALING, NativeClass, class_of
from yalm_jax.errors import UserError, require
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.run.model_folder import MAX_LAYERS

LENGTH_FIELD, DEFAULT_LENGTH = "max_position_embeddings", 2048
SPELLINGS = {
    "rotary_base": ("rope_theta", "rotary_emb_base"),
    "rotary_share": ("partial_rotary_factor", "rotary_pct"),
    "kv_heads": ("num_key_value_heads",),
    "head_size": ("head_dim",),
    "ffn_bias": ("mlp_bias",),
}
"""Fields that are checked against either class, whether or not it has them itself."""
ROPE_SECTIONS = "rope_scaling", "rope_parameters"
"""transformers 4 writes the first, and 5 the second."""
NEUTRAL = {
    "add_cross_attention": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "pruned_heads": {},
    "rope_interleaved": False,
    "tie_encoder_decoder": False,
    "use_sliding_window": False,
}
"""Fields that change nothing while they have these values."""
HARMLESS = re.compile(
    # Records of where a model came from, and of how it was trained or is best run.
    r"_.*|.*_version|(torch_)?dtype|name_or_path|is_llama_config|unsloth_fixed|transformers\.js_config"
    r"|.*dropout(_prob)?|initializer_range|pretraining_tp|gradient_checkpointing|use_cache|is_decoder"
    r"|attn_implementation|chunk_size_feed_forward|torchscript|use_bfloat16|tf_legacy_loss|return_dict.*"
    r"|output_(attentions|hidden_states|scores)|id2label|label2id|problem_type|task_specific_params"
    # The tokenizer's, and defaults for generation.
    r"|.*_token_id|tokenizer_class|(max|min|max_sequence|model_max)_length|do_sample|temperature"
    r"|(top|typical)_[kp]|num_(beams|beam_groups|return_sequences)|.*_penalty|.*no_repeat_ngram_size"
    r"|early_stopping|remove_invalid_values|.*suppress_tokens|bad_words_ids"
)
MAX_NUMBER, MAX_SHOWN_CHARS = 1 << 31, 60
KINDS = typing.get_type_hints(Architecture) | {"seq_len": int}


def native_config(architecture: Architecture) -> dict[str, Any]:
    """The architecture's part of config.json, in the spelling of transformers 4, which 5 also reads.

    Raises:
        UserError: The family's class cannot express some of the options, which it names.
    """
    native, ours = class_of(architecture.family), dataclasses.asdict(architecture)
    hidden_act = next((name for name, kind in native.activations.items() if kind == ours["activation"]), None)
    fixed = native.fixed(architecture.hidden, architecture.heads)
    beyond = [key for key, value in fixed.items() if ours[key] != value]
    beyond += [] if hidden_act else ["activation"]
    options = [f"model.{key}={show_value(ours[key])}" for key in beyond]
    if architecture.hidden % architecture.heads:
        options.append(f"model.heads={architecture.heads}, which does not divide model.hidden")
    require(not options, f"{native.name} cannot express {', '.join(options)}.")
    values = {field: ours[key] for key, (field, _) in native.fields.items()} | {"hidden_act": hidden_act}
    if architecture.rotary_scale != 1:
        scaling = {field: ours[key] for key, field in LLAMA3_SCALING.items()}
        values["rope_scaling"] = {"rope_type": "llama3"} | scaling
    return {"architectures": [native.name], "model_type": native.model_type} | values


def read_config(values: dict[str, Any], source: str) -> tuple[ModelConfig, int]:
    """The model and the context length that a config.json describes.

    Raises:
        UserError: Some fields, which it names, are invalid, unknown, or ask for what we do not compute.
    """
    family = next((key for key, one in CLASSES.items() if one.model_type == values.get("model_type")), None)
    if family is None:
        raise UserError(
            f"{source} has {_shown('model_type', values.get('model_type'))}. "
            f"Only {' and '.join(one.model_type for one in CLASSES.values())} can be imported."
        )
    native, fields = CLASSES[family], _Fields(values, source)
    fields.require_one_of("model_type", [native.model_type])
    fields.require_one_of("architectures", [[native.name]])
    ours = _read_options(fields, native)
    length = fields.take("seq_len", [LENGTH_FIELD], DEFAULT_LENGTH)
    ours |= _read_scaling(fields, length)
    fields.require_none_left()
    require(ours["layers"] <= MAX_LAYERS, f"{source} has more than {MAX_LAYERS} num_hidden_layers.")
    try:
        return ModelConfig(family=family, embed=ours["hidden"], **ours), length
    except UserError as error:
        raise UserError(f"{source} describes no model that can be built: {error}") from None


class _Fields:
    """The fields of a config.json that are yet to be read. Null is the same as absent."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self._source, flat = source, dict(values)
        for section in ROPE_SECTIONS:
            if isinstance(flat.get(section), dict):
                flat |= {f"{section}.{name}": value for name, value in flat.pop(section).items()}
        self._left = {name: value for name, value in flat.items() if value is not None}

    def take(self, key: str, names: list[str], default: Any) -> Any:
        """The value for one of our keys. Versions of transformers differ on which spelling wins."""
        given = {name: self._left.pop(name) for name in names if name in self._left}
        for name, value in given.items():
            is_valid, wanted = _check(KINDS[key], value)
            require(is_valid, f"{self._source} has {_shown(name, value)}, which must be {wanted}.")
        shown = " and ".join(_shown(*field) for field in given.items())
        require(len(set(given.values())) < 2, f"{self._source} has both {shown}. Remove the wrong one.")
        return next(map(KINDS[key], given.values()), default)

    def require_one_of(self, name: str, allowed: list[Any]) -> Any:
        """Takes a field, or gives None if it is absent."""
        value = self._left.pop(name, None)
        require(
            value is None or value in allowed,
            f"{self._source} has {_shown(name, value)}, which yalm-jax does not compute. "
            f"It can import {' or '.join(map(json.dumps, allowed))}.",
        )
        return value

    def require_none_left(self) -> None:
        for name, value in NEUTRAL.items():
            self.require_one_of(name, [value])
        require("auto_map" not in self._left, f"{self._source} has auto_map: the model needs its own code.")
        require(
            "quantization_config" not in self._left,
            f"{self._source} has quantization_config. Import the model that it was quantised from.",
        )
        unknown = [_shown(*field) for field in self._left.items() if not HARMLESS.fullmatch(field[0])]
        require(
            not unknown,
            f"{self._source} has {', '.join(unknown[:20])}, which yalm-jax does not compute. "
            "If a field has no effect on the model, remove it from a copy of the folder.",
        )


def _read_options(fields: _Fields, native: NativeClass) -> dict[str, Any]:
    hidden_act = fields.require_one_of("hidden_act", list(native.activations))
    ours: dict[str, Any] = {"activation": native.activations[hidden_act or native.fields["activation"][1]]}
    for key, (field, default) in native.fields.items():
        if key not in ours:
            ours[key] = fields.take(key, [field, *_other_spellings(key)], default)
    for key, value in native.fixed(ours["hidden"], ours["heads"]).items():
        for name in _other_spellings(key):
            fields.require_one_of(name, [value])
        ours[key] = value
    return ours


def _read_scaling(fields: _Fields, length: int) -> dict[str, Any]:
    kinds = [fields.require_one_of(name, ["default", "llama3"]) for name in _in_rope("rope_type", "type")]
    if "llama3" not in kinds:
        return {}
    defaults = {"rotary_original_length": length}
    scaling = {
        key: fields.take(key, _in_rope(field), defaults.get(key)) for key, field in LLAMA3_SCALING.items()
    }
    missing = [field for key, field in LLAMA3_SCALING.items() if scaling[key] is None]
    require(not missing, f"The llama3 rotary scaling in config.json lacks {', '.join(missing)}.")
    return scaling


def _other_spellings(key: str) -> list[str]:
    names = SPELLINGS.get(key, ())
    return [*names, *(_in_rope(names[0]) if key.startswith("rotary") else ())]


def _in_rope(*names: str) -> list[str]:
    return [f"{section}.{name}" for section in ROPE_SECTIONS for name in names]


def _check(kind: type, value: Any) -> tuple[bool, str]:
    """Whether a value suits a key of this type, and what would."""
    if kind is bool:
        return type(value) is bool, "true or false"
    if kind is int:
        return type(value) is int and 0 < value < MAX_NUMBER, "a positive whole number below 2^31"
    return type(value) in (int, float) and 0 < value <= MAX_INTEGER, "a positive number up to 2^53"


def _shown(name: str, value: Any) -> str:
    text = f"{name}={json.dumps(value)}"
    return text if len(text) <= MAX_SHOWN_CHARS else f"{text[:MAX_SHOWN_CHARS]}..."
