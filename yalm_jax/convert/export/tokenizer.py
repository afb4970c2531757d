"""The files from which `AutoTokenizer` loads an export's tokenizer."""

from typing import Any

from yalm_jax.convert.export.pipelines import Json, added_token, describe, read_sentencepiece
from yalm_jax.convert.hf.classes import is_native
from yalm_jax.convert.yandex.original_tokenizer import CONVERTED_FROM, ORIGINAL_NAMES, digest
from yalm_jax.data.tokenizer import HuggingFaceTokenizer, SentencePieceTokenizer, Tokenizer
from yalm_jax.run.model_source import ModelSource

CUSTOM_CLASS = {
    "tokenizer_class": "YalmTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_yalm.YalmTokenizer", None]},
}
STANDARD_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
"""A model type's own class would rebuild the pipeline in its own way."""


def needs_code(source: ModelSource, tokenizer: Tokenizer | None) -> bool:
    """Whether the export runs SentencePiece itself, which only code can. That is exact for any vocabulary."""
    return not is_native(source.config.family) and isinstance(tokenizer, SentencePieceTokenizer)


def tokenizer_files(source: ModelSource, tokenizer: Tokenizer) -> dict[str, bytes | Json]:
    """The content of each file, by its name."""
    files: dict[str, bytes | Json] = {}
    options: dict[str, Any] = {
        "model_max_length": source.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(tokenizer, SentencePieceTokenizer):
        proto = read_sentencepiece(tokenizer)
        begin, end = proto.pieces[tokenizer.bos].piece, proto.pieces[tokenizer.eos].piece
        # llama.cpp reads this file, but not its options: it starts a text with a space unless told not to.
        files[tokenizer.file_name] = tokenizer.content
        options["add_prefix_space"] = proto.normalizer_spec.add_dummy_prefix
        if needs_code(source, tokenizer):
            options |= CUSTOM_CLASS | {"spelled_mark": tokenizer.spelled_mark}
    if not needs_code(source, tokenizer):
        description = describe(tokenizer)
        names = {token["id"]: token["content"] for token in description["added_tokens"]}
        begin, end = names[tokenizer.bos], names[tokenizer.eos]
        if is_native(source.config.family):
            description["added_tokens"] += _fillers(range(tokenizer.vocab_size, source.config.vocab_size))
        template = _template({} if source.prepends_begin is False else {begin: tokenizer.bos})
        description = description | {"post_processor": template}
        files[HuggingFaceTokenizer.file_name] = description
        if is_native(source.config.family):  # `yalm import` reads no other
            files[original := ORIGINAL_NAMES[tokenizer.file_name]] = tokenizer.content
            options[CONVERTED_FROM] = {original: digest(description)}
        options |= STANDARD_CLASS
        if (description.get("pre_tokenizer") or {}).get("add_prefix_space"):
            options["add_prefix_space"] = True  # or transformers 4 turns it off
    options |= {"bos_token": begin, "eos_token": end, "pad_token": end}
    return files | {"tokenizer_config.json": options}


def _fillers(padding: range) -> list[Json]:
    """Tokens for the ids that pad the vocabulary.

    Those ids stay suppressed when a native model is resized, so a token that is added later must not get one.
    """
    return [added_token(number, f"<|unused_id_{number}|>") for number in padding]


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
