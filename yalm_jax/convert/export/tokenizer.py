"""The files from which `AutoTokenizer` loads an export's tokenizer."""

import json
from pathlib import Path

from yalm_jax.convert.export.choice import is_native
from yalm_jax.convert.export.pipelines import describe
from yalm_jax.convert.hf.config import LENGTH_FIELD
from yalm_jax.convert.hf.vocabulary import CONVERTED_FROM, FILE_FOR_CODE, ORIGINAL_NAMES, digest
from yalm_jax.data.carried import (
    ADDED_TOKENS,
    GENERIC_CLASS,
    OPTIONS,
    SPECIAL_TOKENS,
    Carried,
    Json,
    template_file,
)
from yalm_jax.data.tokenizer import HuggingFaceTokenizer, SentencePieceTokenizer, Tokenizer
from yalm_jax.data.tokenizer_json import added_token
from yalm_jax.run.model_source import ModelSource

CODE = Path(__file__).parents[1] / "hf" / "remote_code"
PIPELINE_OPTIONS = {
    *("tokenizer_class", "backend", "legacy", "from_slow", "use_fast", "sp_model_kwargs", "spelled_mark"),
    *(
        "add_prefix_space",
        "add_bos_token",
        "add_eos_token",
        "begin_ids",
        "do_lower_case",
        "fix_mistral_regex",
    ),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", CONVERTED_FROM),
}
"""They change a text's ids. A tokenizer that we write anew has its own."""
OVERRULED_FAMILIES = {"qwen2"}
"""transformers 5 gives their dense models the family's tokenizer class, unless the tokenizer has code."""

Files = dict[str, bytes | Json]
"""The content of each file by its name: bytes, or else the values of a JSON file."""


def tokenizer_files(
    source: ModelSource, tokenizer: Tokenizer | None, carried: Carried, suppressed: object
) -> Files:
    """An import's files as they came, or else files that encode as we do and say what the source said.

    Args:
      source: the model.
      tokenizer: its tokenizer, if it has one that we use.
      carried: what was said beside that.
      suppressed: the export's `suppress_tokens`.
    """
    files: Files = {template_file(name): text.encode() for name, text in carried.templates.items()}
    if tokenizer is None or carried.verbatim:
        own = {tokenizer.file_name: tokenizer.content} if tokenizer else {}
        return files | _as_they_came(carried, source.max_length) | own
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template:
        tokenizer = _as_in_conversations(tokenizer)
    description = describe(tokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer) and not (
        description and is_native(source.config.architecture)
    ):
        return files | _with_code(source, tokenizer)
    assert description
    return files | _converted(source, tokenizer, description, suppressed)


def _as_in_conversations(tokenizer: HuggingFaceTokenizer) -> HuggingFaceTokenizer:
    """Puts the steps that encode a conversation into the file, since the export names no class to do so."""
    description = tokenizer.description_in_transformers()
    if description == tokenizer.description():
        return tokenizer
    return HuggingFaceTokenizer(json.dumps(description).encode(), "The model's tokenizer", tokenizer.carried)


def _as_they_came(carried: Carried, max_length: int) -> Files:
    files: dict[str, bytes | Json | None] = {
        OPTIONS: carried.options and _lengthened(carried.options, carried, max_length),
        SPECIAL_TOKENS: carried.special_tokens_map,
        ADDED_TOKENS: carried.added_tokens,
        **carried.vocabularies,
    }
    return {name: content for name, content in files.items() if content is not None}


def _lengthened(options: Json, carried: Carried, max_length: int) -> Json:
    """The options, with room for rows that are longer than the imported model's were."""
    stated = options.get("model_max_length"), (carried.config or {}).get(LENGTH_FIELD)
    if all(isinstance(length, int) and length < max_length for length in stated):
        return options | {"model_max_length": max_length}
    return options


def _with_code(source: ModelSource, tokenizer: SentencePieceTokenizer) -> Files:
    """Files that run SentencePiece itself, which only code can. That is exact for any vocabulary."""
    has_own_class = not is_native(source.config.architecture)
    name, file = (
        ("YalmTokenizer", tokenizer.file_name) if has_own_class else ("ExactTokenizer", FILE_FOR_CODE)
    )
    options = _options(source, tokenizer) | {
        "tokenizer_class": name,
        "auto_map": {"AutoTokenizer": [f"tokenization_yalm.{name}", None]},
        "begin_ids": [] if source.prepends_begin is False else [tokenizer.bos],
        "spelled_mark": tokenizer.spelled_mark,
    }
    return {file: tokenizer.extended, OPTIONS: options, **code_file("tokenization_yalm.py")}


def _converted(source: ModelSource, tokenizer: Tokenizer, description: Json, suppressed: object) -> Files:
    """A tokenizer.json that transformers runs as it stands."""
    files: Files = {}
    options = _options(source, tokenizer) | {"tokenizer_class": GENERIC_CLASS}
    if declared := {token["id"] for token in tokenizer.carried.declared_tokens}:
        # The original lacks them, so an import that takes it back must find them here.
        options["added_tokens_decoder"] = {
            token["id"]: {key: value for key, value in token.items() if key != "id"}
            for token in description["added_tokens"]
            if token["id"] in declared
        }
    begin = {} if source.prepends_begin is False else {tokenizer.begin_name: tokenizer.bos}
    description["post_processor"] = _template(begin)
    if is_native(source.config.architecture):  # `yalm import` reads no other
        # Ids stay suppressed when such a model is resized, so a token that is added later must not get one.
        padding = range(tokenizer.vocab_size, source.config.vocab_size)
        if suppressed == list(padding):
            description["added_tokens"] += [added_token(one, f"<|unused_id_{one}|>") for one in padding]
        files[original := ORIGINAL_NAMES[tokenizer.file_name]] = tokenizer.content
        options[CONVERTED_FROM] = {original: digest(description)}
    if isinstance(tokenizer, SentencePieceTokenizer):
        # llama.cpp reads the original, but not its options: it starts a text with a space unless told not to.
        options["add_prefix_space"] = tokenizer.starts_with_space
    elif (description.get("pre_tokenizer") or {}).get("add_prefix_space"):
        options["add_prefix_space"] = True  # or transformers 4 turns it off
    if source.config.family in OVERRULED_FAMILIES and not source.config.experts:
        options["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
        files |= code_file("tokenization_plain.py")
    return files | {HuggingFaceTokenizer.file_name: description, OPTIONS: options}


def _options(source: ModelSource, tokenizer: Tokenizer) -> Json:
    """The part of tokenizer_config.json that does not depend on how a text is encoded."""
    carried = tokenizer.carried
    options: Json = {
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
    }
    said = {
        key: value
        for key, value in (carried.options or {}).items()
        if key not in PIPELINE_OPTIONS and key not in carried.named_tokens
    }
    if carried.config is not None and carried.options is not None:
        options |= _lengthened(said, carried, source.max_length)
    else:
        options |= said | {"model_max_length": source.max_length, "pad_token": tokenizer.end_name}
        if not tokenizer.chat_template:  # which must see the same names there as here
            options["bos_token"] = tokenizer.begin_name
    # transformers would give a new id to a name that the vocabulary lacks.
    named = {key: name for key, name in tokenizer.special_tokens.items() if name in tokenizer.added_tokens}
    declared = [token["content"] for token in carried.declared_tokens if token["special"]]
    others = [
        name
        for name in dict.fromkeys([*carried.special_names, *declared])
        if name in tokenizer.added_tokens and name not in named.values()
    ]
    return options | named | ({"additional_special_tokens": others} if others else {})


def code_file(name: str) -> Files:
    return {name: (CODE / name).read_bytes()}


def _template(start: dict[str, int]) -> Json:
    """The step that puts these tokens, given by name and id, before a text."""
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*({"SpecialToken": {"id": name, "type_id": 0}} for name in start), first]
    special = {name: {"id": name, "ids": [number], "tokens": [name]} for name, number in start.items()}
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": special,
    }
