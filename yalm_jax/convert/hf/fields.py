"""Takes the fields of a config.json one by one, so that any which nothing has read can be refused."""

import json
import re
from collections.abc import Sequence
from typing import Any

from yalm_jax.config.parse import MAX_INTEGER
from yalm_jax.errors import require

FULL, SLIDING = "full_attention", "sliding_attention"
"""The kinds of layer in `layer_types`."""
SECTIONS = "rope_scaling", "rope_parameters", f"rope_parameters.{FULL}", f"rope_parameters.{SLIDING}"
"""Their fields go by dotted names. transformers 4 writes the first, and 5 the others."""
NEUTRAL = {
    "add_cross_attention": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "pruned_heads": {},
    "rope_interleaved": False,
    "tie_encoder_decoder": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
    "use_sliding_window": False,
}
"""Fields that change nothing while they have these values."""
HARMLESS = re.compile(
    # Records of where a model came from, and of how it was trained or is best run.
    r"_.*|.*_version|(torch_)?dtype|name_or_path|is_llama_config|unsloth_fixed|transformers\.js_config"
    r"|.*dropout(_prob)?|initializer_range|pretraining_tp|gradient_checkpointing|use_cache|is_decoder"
    r"|router_(aux_loss_coef|jitter_noise)|output_router_logits"
    r"|(attn|cache|experts)_implementation|chunk_size_feed_forward|torchscript|use_bfloat16|tf_legacy_loss"
    r"|return_dict.*|output_(attentions|hidden_states|scores)|id2label|label2id|problem_type"
    r"|task_specific_params"
    # The tokenizer's, and defaults for generation.
    r"|.*_token_id|tokenizer_class|(max|min|max_sequence|model_max)_length|do_sample|temperature"
    r"|(top|typical)_[kp]|num_(beams|beam_groups|return_sequences)|.*_penalty|.*no_repeat_ngram_size"
    r"|early_stopping|remove_invalid_values|.*suppress_tokens|bad_words_ids"
)
MAX_NUMBER, MAX_SHOWN_CHARS = 1 << 31, 80


class Fields:
    """The fields of a config.json that are yet to be read. Null is the same as absent, but to `is_null`."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.source, flat = source, dict(values)
        for section in SECTIONS:
            if isinstance(flat.get(section), dict):
                flat |= {f"{section}.{name}": value for name, value in flat.pop(section).items()}
        self._left = {name: value for name, value in flat.items() if value is not None}
        self._nulls = flat.keys() - self._left.keys()

    def is_null(self, name: str) -> bool:
        return name in self._nulls

    def take(self, kind: type, names: Sequence[str], default: Any, least: int = 1) -> Any:
        """A value that has these spellings. Versions of transformers differ on which of them wins."""
        given = {name: self._left.pop(name) for name in names if name in self._left}
        for name, value in given.items():
            is_valid, wanted = _check(kind, value, least)
            require(is_valid, f"{self.source} has {shown(name, value)}, which must be {wanted}.")
        return kind(self._agreed(given)) if given else default

    def take_one_of(self, names: Sequence[str], allowed: list[Any]) -> Any:
        """A value that has these spellings, or None if it is absent."""
        given = {name: self._left.pop(name) for name in names if name in self._left}
        for name, value in given.items():
            require(
                value in allowed,
                f"{self.source} has {shown(name, value)}, which yalm-jax does not compute. "
                f"It can import {' or '.join(map(json.dumps, allowed))}.",
            )
        return self._agreed(given) if given else None

    def take_any(self, name: str) -> Any:
        """A value of any type, or None if it is absent."""
        return self._left.pop(name, None)

    def take_by_layer(self, name: str, allowed: list[Any], layers: int) -> list[Any] | None:
        """A list with a value for each layer, or None if it is absent."""
        values = self._left.pop(name, None)
        if values is None:
            return None
        require(
            isinstance(values, list) and len(values) >= layers,
            f"{self.source} has {shown(name, values)}, which must list each of its {layers} layers.",
        )
        for value in values[:layers]:
            require(
                value in allowed,
                f"{self.source} has {shown(f'{name} with a layer', value)}, which yalm-jax does not compute. "
                f"It can import {' or '.join(map(json.dumps, allowed))}.",
            )
        return list(values[:layers])

    def require_none_left(self) -> None:
        for name, value in NEUTRAL.items():
            self.take_one_of([name], [value])
        require("auto_map" not in self._left, f"{self.source} has auto_map: the model needs its own code.")
        require(
            "quantization_config" not in self._left,
            f"{self.source} has quantization_config. Import the model that it was quantised from.",
        )
        unknown = [shown(*field) for field in self._left.items() if not HARMLESS.fullmatch(field[0])]
        require(
            not unknown,
            f"{self.source} has {', '.join(unknown[:20])}, which yalm-jax does not compute. "
            "If a field has no effect on the model, remove it from a copy of the folder.",
        )

    def _agreed(self, given: dict[str, Any]) -> Any:
        first, *others = given.values()
        both = " and ".join(shown(*field) for field in given.items())
        require(all(one == first for one in others), f"{self.source} has both {both}. Remove the wrong one.")
        return first


def shown(name: str, value: Any) -> str:
    text = f"{name}={json.dumps(value)}"
    return text if len(text) <= MAX_SHOWN_CHARS else f"{text[:MAX_SHOWN_CHARS]}..."


def _check(kind: type, value: Any, least: int) -> tuple[bool, str]:
    """Whether a value suits a key of this type, and what would."""
    if kind is bool:
        return type(value) is bool, "true or false"
    if kind is int:
        return type(value) is int and least <= value < MAX_NUMBER, f"a whole number from {least} to 2^31"
    return type(value) in (int, float) and 0 < value <= MAX_INTEGER, "a positive number up to 2^53"
