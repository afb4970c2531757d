"""Translates between an architecture and the fields of a config.json."""

import dataclasses
import typing
from typing import Any

from yalm_jax.config.parse import show_value
from yalm_jax.convert.hf.classes import CLASSES, LLAMA_FIELDS, ROUTING, NativeClass, Windows, class_of
from yalm_jax.convert.hf.fields import FULL, SLIDING, Fields, shown
from yalm_jax.errors import UserError, require
from yalm_jax.model.architecture import Architecture, repeated
from yalm_jax.model.config import ModelConfig
from yalm_jax.run.schemas import MAX_LAYERS

LENGTH_FIELD = "max_position_embeddings"
SPELLINGS = {
    "rotary_base": ("rope_theta", "rotary_emb_base"),
    "rotary_share": ("partial_rotary_factor", "rotary_pct"),
    **{key: (LLAMA_FIELDS[key],) for key in ("kv_heads", "head_size", "attention_bias", "ffn_bias")},
}
"""Fields that are checked against every class, whether or not it has them itself."""
EXPERT_COUNTS = "num_experts", "num_local_experts"
"""transformers 5 takes either in every class, and may write another than it was given."""
ORIGINAL_LENGTH = {"rotary_original_length": "original_max_position_embeddings"}
SCALINGS = {
    "linear": {"rotary_scale": "factor"},
    "llama3": {
        "rotary_scale": "factor",
        **ORIGINAL_LENGTH,
        "rotary_low_turns": "low_freq_factor",
        "rotary_high_turns": "high_freq_factor",
    },
    "yarn": {
        "rotary_scale": "factor",
        **ORIGINAL_LENGTH,
        "yarn_low_turns": "beta_slow",
        "yarn_high_turns": "beta_fast",
        "yarn_gain": "attention_factor",
    },
}
"""The fields of each kind of rotary scaling. Every class has them all."""
YARN_DEFAULTS = {"yarn_low_turns": 1.0, "yarn_high_turns": 32.0, "yarn_gain": 0.0}
ROTARY_INTERVAL = "no_rope_layer_interval", 4
GEMMA_TEXT_MODEL = 'Gemma3ForCausalLM.from_pretrained(SRC, key_mapping={"^language_model.": ""})'
"""Without the mapping, transformers makes random weights."""
KINDS = typing.get_type_hints(Architecture)


def native_config(architecture: Architecture) -> dict[str, Any]:
    """The architecture's part of config.json, in the spelling of transformers 4, which 5 also reads.

    Raises:
        UserError: The family's class cannot express some of the options, which it names.
    """
    native, options = class_of(architecture), options_beyond_class(architecture)
    require(not options, f"{native.name} cannot express {', '.join(options)}.")
    return _written(architecture, native)


def options_beyond_class(architecture: Architecture) -> list[str]:
    """The settings that the family's class cannot express."""
    native, options = class_of(architecture), []
    if native.needs_whole_heads and architecture.hidden % architecture.heads:
        options.append(f"model.heads={architecture.heads}, which does not divide model.hidden")
        if "head_size" not in native.fields:
            return options
    # Whatever does not come back from its fields is beyond the class, and so is any option yet to be added.
    config, _ = read_config(_written(architecture, native), f"A config of {native.name}")
    theirs = _in_effect(config.architecture)
    beyond = [key for key, value in _in_effect(architecture).items() if value != theirs.get(key, value)]
    return options + [f"model.{key}={show_value(getattr(architecture, key))}" for key in beyond]


def _written(architecture: Architecture, native: NativeClass) -> dict[str, Any]:
    ours = dataclasses.asdict(architecture)
    activation = next((name for name, kind in native.activations.items() if kind == ours["activation"]), None)
    values: dict[str, Any] = {"architectures": [native.name], "model_type": native.model_type}
    values |= {field: (ours | {"activation": activation})[key] for key, (field, _) in native.fields.items()}
    if not native.declares_head_size and architecture.head_size * architecture.heads == architecture.hidden:
        del values["head_dim"]
    return values | _layer_fields(architecture, native) | _rotary_fields(architecture, native)


def read_config(values: dict[str, Any], source: str) -> tuple[ModelConfig, int]:
    """The model and the context length that a config.json describes.

    Raises:
        UserError: Some fields, which it names, are invalid, unknown, or ask for what we do not compute.
    """
    require(
        values.get("model_type") != "gemma3",
        f"{source} is of a Gemma 3 that also reads images. Import its text model: in transformers, load it "
        f"with {GEMMA_TEXT_MODEL}, write it with save_pretrained(DIR, save_original_format=False), and "
        "save its tokenizer there too.",
    )
    model_type = values.get("model_type")
    require(
        isinstance(model_type, str) and model_type in CLASSES,
        f"{source} has {shown('model_type', model_type)}. These can be imported: {', '.join(CLASSES)}.",
    )
    (family, native), fields = CLASSES[values["model_type"]], Fields(values, source)
    for name in native.idle_fields:
        fields.take_any(name)
    fields.take_one_of(["model_type"], [native.model_type])
    fields.take_one_of(["architectures"], [[native.name]])
    ours = _read_options(fields, native)
    require(ours["layers"] <= MAX_LAYERS, f"{source} has more than {MAX_LAYERS} num_hidden_layers.")
    if native.has_experts:
        _require_no_dense_layer(fields)
        ours = ROUTING | {"ffn": ours["active_experts"] * ours["expert_ffn"]} | ours
    length = fields.take(int, [LENGTH_FIELD], native.max_length)
    ours |= _read_scaling(fields, native, length)
    rotary_layers = _read_rotary_layers(fields, native, ours["layers"])
    ours["rotary_layers"] = tuple(rotary_layers)
    if native.windows:
        ours["windows"] = _read_windows(fields, native.windows, rotary_layers)
        ours["window_rotary_base"] = _read_window_base(fields, native.windows, ours)
    try:
        config = ModelConfig(family=family, embed=ours["hidden"], **ours)
    except UserError as error:
        raise UserError(f"{source} describes no model that can be built: {error}") from None
    for key in SPELLINGS:  # those that the class has are taken already
        fields.take_one_of(_spellings(key, native), [getattr(config.architecture, key)])
    fields.require_none_left()
    return config, length


def _read_options(fields: Fields, native: NativeClass) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    for key, (field, default) in native.fields.items():
        if key == "activation":
            ours[key] = native.activations[fields.take_one_of([field], list(native.activations)) or default]
        elif key == "kv_heads" and fields.is_null(field):  # which is not the same as leaving it out
            ours[key] = None
        else:
            ours[key] = fields.take(KINDS[key], [field, *_spellings(key, native)], default)
    return ours


def _require_no_dense_layer(fields: Fields) -> None:
    for name, neutral in ("decoder_sparse_step", 1), ("mlp_only_layers", []):
        value = fields.take_any(name)
        require(
            value in (None, neutral),
            f"{fields.source} has {shown(name, value)}, which asks for layers without experts. "
            "yalm-jax computes only mixtures that have experts in every layer.",
        )


def _read_scaling(fields: Fields, native: NativeClass, length: int) -> dict[str, Any]:
    kind = fields.take_one_of(_in_rope(native, "rope_type", "type"), ["default", *SCALINGS])
    if kind not in SCALINGS:
        return {}
    if kind == "yarn":
        fields.take_one_of(_in_rope(native, "truncate"), [True])
    defaults, names = YARN_DEFAULTS | {"rotary_original_length": length}, SCALINGS[kind]
    ours = {key: fields.take(KINDS[key], _in_rope(native, names[key]), defaults.get(key)) for key in names}
    missing = [field for key, field in names.items() if ours[key] is None]
    require(not missing, f"The {kind} rotary scaling in {fields.source} lacks {', '.join(missing)}.")
    return ours | {"rotary_scaling": kind}


def _read_rotary_layers(fields: Fields, native: NativeClass, layers: int) -> list[bool]:
    """In `no_rope_layers`, despite its name, 1 marks a layer that is rotated."""
    if not native.has_rotary_layers:
        return [True] * layers
    interval = fields.take(int, ROTARY_INTERVAL[:1], ROTARY_INTERVAL[1])
    listed = fields.take_by_layer("no_rope_layers", [0, 1], layers)
    return list(map(bool, listed or ((layer + 1) % interval for layer in range(layers))))


def _read_windows(fields: Fields, windows: Windows, rotary_layers: list[bool]) -> tuple[int, ...]:
    is_on = not windows.has_switch or fields.take(bool, ["use_sliding_window"], False)
    default = None if fields.is_null("sliding_window") else windows.size
    size = fields.take(int, ["sliding_window"], default, least=int(is_on)) or 0
    if windows.rule is None:
        return (size if is_on else 0,)
    name, default = windows.setting
    setting = fields.take(int, [name] if name else [], default, least=0 if windows.has_switch else 1)
    if types := fields.take_by_layer("layer_types", [FULL, SLIDING], len(rotary_layers)):
        windowed = [kind == SLIDING for kind in types]
    else:
        is_off = windows.has_switch and not (is_on and size)
        windowed = [
            not is_off and windows.rule(layer, setting, one) for layer, one in enumerate(rotary_layers)
        ]
    require(
        (is_on and size) or not any(windowed),
        f"{fields.source} has layer_types with {SLIDING}, but "
        f"{'no sliding_window' if is_on else 'use_sliding_window is not true'}. Correct one of the two.",
    )
    return tuple(size if has_window else 0 for has_window in windowed)


def _read_window_base(fields: Fields, windows: Windows, ours: dict[str, Any]) -> float:
    if windows.rotary_base is None:
        return 0.0
    (name, default), section = windows.rotary_base, f"rope_parameters.{SLIDING}"
    fields.take_one_of([f"{section}.rope_type", f"{section}.type"], ["default"])
    base = fields.take(float, [f"{section}.rope_theta", *([name] if name else [])], None)
    require(
        base or name or ours["rotary_base"] == default or not any(ours["windows"]),
        f"{fields.source} has rope_theta={ours['rotary_base']:g}. In its layers with a window, "
        f"transformers 4 takes that too, and 5 takes {default:g}. Give the right one as "
        f"{section}.rope_theta.",
    )
    return float(base or default)


def _layer_fields(architecture: Architecture, native: NativeClass) -> dict[str, Any]:
    """The fields that say which layers have a window, and which are rotated."""
    values: dict[str, Any] = {}
    if native.has_rotary_layers:
        values["no_rope_layers"] = list(map(int, repeated(architecture.rotary_layers, architecture.layers)))
    if (windows := native.windows) is None:
        return values
    size, sizes = max(architecture.windows), repeated(architecture.windows, architecture.layers)
    if size or windows.has_switch or not windows.rule:  # the others need one even if no layer uses it
        values["sliding_window"] = size or None
    if windows.has_switch:
        values["use_sliding_window"] = bool(size)
    if windows.rule:
        values["layer_types"] = [SLIDING if one else FULL for one in sizes]
    return values


def _rotary_fields(architecture: Architecture, native: NativeClass) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if kind := _scaling_of(architecture):
        ours = {key: getattr(architecture, key) for key in SCALINGS[kind]}
        given = {SCALINGS[kind][key]: one for key, one in ours.items() if one != YARN_DEFAULTS.get(key)}
        values["rope_scaling"] = {"rope_type": kind} | given
    if native.windows and native.windows.rotary_base:
        (name, default), base = native.windows.rotary_base, architecture.rotary_base
        window_base = architecture.window_rotary_base or base
        if name:
            values[name] = window_base
        elif (base, window_base) != (default, default):  # which only transformers 5 can be told
            full = values.get("rope_scaling", {"rope_type": "default"}) | {"rope_theta": base}
            values["rope_parameters"] = {
                FULL: full,
                SLIDING: {"rope_type": "default", "rope_theta": window_base},
            }
    return values


def _scaling_of(architecture: Architecture) -> str | None:
    is_plain = architecture.rotary_scale == 1 and architecture.rotary_scaling == ModelConfig.rotary_scaling
    return None if is_plain else architecture.rotary_scaling


def _in_effect(architecture: Architecture) -> dict[str, Any]:
    """The options, without those that the others leave with no effect."""
    values, kind = dataclasses.asdict(architecture), _scaling_of(architecture)
    idle = {key for names in SCALINGS.values() for key in names} - SCALINGS.get(kind or "", {}).keys()
    idle |= set() if architecture.qk_norm else {"qk_norm_span"}
    idle |= set() if any(architecture.windows) else {"window_rotary_base"}
    if architecture.experts and not architecture.shared_experts:
        idle |= {"ffn", "ffn_bias"}
    if kind is None:
        values["window_rotary_base"] = architecture.window_rotary_base or architecture.rotary_base
    # These follow another option unless they are set, and a refusal should name only that one.
    values["attention_scalar"] /= architecture.head_size
    values["attention_out_bias"] = architecture.attention_out_bias == architecture.attention_bias
    return {key: value for key, value in values.items() if key not in idle}


def _spellings(key: str, native: NativeClass) -> list[str]:
    names = EXPERT_COUNTS if key == "experts" else SPELLINGS.get(key, ())
    return [*names, *(_in_rope(native, names[0]) if key.startswith("rotary") else ())]


def _in_rope(native: NativeClass, *names: str) -> list[str]:
    """The places of these fields of the rotary embedding: for the layers with no window, if those differ."""
    is_by_type = native.windows and native.windows.rotary_base
    sections = "rope_scaling", f"rope_parameters.{FULL}" if is_by_type else "rope_parameters"
    return [f"{section}.{name}" for section in sections for name in names]
