"""An export's config.json and generation_config.json. An imported model gets back those that it came with."""

import re

from yalm_jax.convert.export.choice import native_form
from yalm_jax.convert.export.custom import custom_config
from yalm_jax.convert.hf.config import LENGTH_FIELD, native_config, read_config
from yalm_jax.data.carried import Carried, Json
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.run.model_source import ModelSource

DTYPE_FIELDS = "dtype", "torch_dtype"
ROTARY_FIELD = re.compile(r"(rope|rotary|partial_rotary)_.*")


def model_config(source: ModelSource, tokenizer: Tokenizer | None, carried: Carried, dtype: str) -> Json:
    architecture, length = source.config.architecture, {LENGTH_FIELD: source.max_length}
    if carried.config is None:
        if native := native_form(architecture):
            # The class would stop training the embedding of an id for padding, and some have one by default.
            no_padding = {"pad_token_id": None}
            return native_config(native) | _ids(tokenizer) | length | {"dtype": dtype} | no_padding
        padding = {"pad_token_id": tokenizer.eos if tokenizer else None}
        return custom_config(architecture) | _ids(tokenizer) | length | {"dtype": dtype} | padding
    config = carried.config | length
    if read_config(config, f"The config that {source.address} carries")[0].architecture != architecture:
        # A run has set the frequencies anew. They have several spellings, and none of the old may stay.
        config = {name: value for name, value in config.items() if not ROTARY_FIELD.fullmatch(name)}
        config |= native_config(architecture)
    return config | dict.fromkeys([name for name in DTYPE_FIELDS if name in config] or ["dtype"], dtype)


def generation_config(source: ModelSource, tokenizer: Tokenizer | None, carried: Carried) -> Json | None:
    """None for an import that had no such file, whose settings transformers takes from config.json."""
    if carried.config is not None:
        return carried.generation
    if tokenizer is None:
        return _ids(None) | {"pad_token_id": None}
    values = {"pad_token_id": tokenizer.eos} | (carried.generation or {}) | _ids(tokenizer)
    values.pop("suppress_tokens", None)  # they would be another model's
    if padding := list(range(tokenizer.vocab_size, source.config.vocab_size)):
        values["suppress_tokens"] = padding
    return values


def _ids(tokenizer: Tokenizer | None) -> Json:
    if tokenizer is None:
        return {"bos_token_id": None, "eos_token_id": None}
    stops = list(tokenizer.stop_ids)
    return {"bos_token_id": tokenizer.bos, "eos_token_id": stops if len(stops) > 1 else stops[0]}
