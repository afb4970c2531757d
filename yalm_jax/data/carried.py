"""What the source of a tokenizer said beside it: special tokens, chat templates and settings for generation.

A Hugging Face folder spreads that over several files. A token store, a run and a model folder keep it in one,
so that an export can hand it back.
"""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from yalm_jax import storage
from yalm_jax.data.kinds import require_downloaded
from yalm_jax.errors import UserError, require
from yalm_jax.storage.records import parse_record

CARRIED, CONFIG = "carried.json", "config.json"
OPTIONS, GENERATION = "tokenizer_config.json", "generation_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
TEMPLATE, MORE_TEMPLATES, DEFAULT = "chat_template.jinja", "additional_chat_templates", "default"
SOURCE_FILES = OPTIONS, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE, GENERATION
OTHER_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json"
MAX_FILE_BYTES, MAX_CARRIED_BYTES, MAX_DEPTH = 1 << 25, 1 << 28, 32
GENERIC_CLASS = "PreTrainedTokenizerFast"
"""It runs a tokenizer.json as it stands. A model type's own class rebuilds the pipeline in its own way."""
LLAMA_CLASSES = "LlamaTokenizer", "LlamaTokenizerFast"
_GENERIC_MODEL_TYPES = "mistral", "mixtral", "olmo2", "olmo3"
_LEFT_BEHIND = re.compile(
    # These make transformers fetch or run code.
    r"auto_map|custom_(generate|pipelines)|trust_remote_code|(attn|experts)_implementation|init_inputs"
    # These name files, or record where and by whom the model was loaded.
    r"|.*_(file|files|path|dir)|vocab|merges|transformers_weights|_(?!from_model_config\Z|_type\Z).*"
    r"|is_local|local_files_only|subfolder|revision|proxies|token|(use_auth|hf|hub|access)_token"
)
_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\|\w+://)\S.*")
_HOLDS_TEXT = re.compile(r".*_tokens?|added_tokens_decoder|chat_template|stop_strings")
"""Their values may look like paths, and are not."""
_TEMPLATE_NAME = re.compile(r"\w[\w .-]{0,200}")

Json = dict[str, Any]
Id = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class _Token(msgspec.Struct):
    content: Annotated[str, msgspec.Meta(min_length=1)]
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class Carried(msgspec.Struct, omit_defaults=True):
    """Version 1 of carried.json: the source's files, less what names code or its owner's files.

    A field is None if the source had no such file.
    """

    options: Json | None = None
    """tokenizer_config.json."""
    special_tokens_map: Json | None = None
    added_tokens: dict[str, Id] | None = None
    templates: dict[str, str] = {}
    """Those that came in files of their own, by name. They go before any in `options`."""
    generation: Json | None = None
    """generation_config.json."""
    config: Json | None = None
    """config.json. Only an import carries it, and so do the models that descend from one."""
    vocabularies: dict[str, bytes] = {}
    """An import's files that we do not encode with, by name. llama.cpp and the slow tokenizers read them."""
    ends: tuple[str, str] | None = None
    """The tokens that begin and end a document, if an import has found them in a tokenizer.json."""
    verbatim: bool = False
    """Whether the tokenizer's files came with the model, and an export writes them as they came."""

    def __post_init__(self) -> None:
        if self.options and "auto_map" in self.options:  # its class is in the code that stays behind
            self.options = self.options | {"tokenizer_class": GENERIC_CLASS}
        for name in "options", "special_tokens_map", "generation", "config":
            setattr(self, name, _shareable(getattr(self, name)))
        if not all(map(_TEMPLATE_NAME.fullmatch, self.templates)):
            raise ValueError("a chat template's name must be a plain file name")
        if not self.vocabularies.keys() <= set(OTHER_VOCABULARIES):
            raise ValueError(f"a vocabulary's name must be one of {', '.join(OTHER_VOCABULARIES)}")
        # Reading each once here means that none can fail later, far from the file.
        _ = self.chat_template, self.declared_tokens, self.stop_ids, self.stop_strings

    @property
    def chat_template(self) -> str | None:
        """The template that transformers takes for a conversation without tools."""
        return self.all_templates.get(DEFAULT) or None

    @property
    def all_templates(self) -> dict[str, str]:
        """By name, from whichever file holds them."""
        if self.templates:
            return self.templates
        given = _typed(self.options, "chat_template", str | list[_NamedTemplate] | dict[str, str], OPTIONS)
        if isinstance(given, list):
            return {one.name: one.template for one in given}
        return {DEFAULT: given} if isinstance(given, str) else given or {}

    @property
    def named_tokens(self) -> dict[str, str | None]:
        """bos_token, eos_token and the like. One that is None is said not to exist."""
        values = self._token_options
        if isinstance(more := values.get("extra_special_tokens"), dict):
            values = values | more
        return {
            key: _content(_typed(values, key, str | _Token, OPTIONS))
            for key, value in values.items()
            if key.endswith("_token") and not isinstance(value, bool)
        }

    @property
    def special_names(self) -> list[str]:
        """The named tokens, and those that are only listed as special."""
        values, names = self._token_options, list(self.named_tokens.values())
        for key in "additional_special_tokens", "extra_special_tokens":
            if isinstance(values.get(key), list):
                names += map(_content, _typed(values, key, list[str | _Token], OPTIONS))
        return [name for name in names if name]

    @property
    def declared_tokens(self) -> list[Json]:
        """The added tokens, as a tokenizer.json lists them, in the order of their ids."""
        special = set(self.special_names)
        decoder = _typed(self.options, "added_tokens_decoder", dict[Id, _Token], OPTIONS)
        if decoder is None:
            older = (self.added_tokens or {}).items()
            decoder = {number: _Token(name, special=name in special) for name, number in older if name}
        tokens = [{"id": number, **msgspec.structs.asdict(decoder[number])} for number in sorted(decoder)]
        return [
            one | {"normalized": not one["special"]} if one["normalized"] is None else one for one in tokens
        ]

    @property
    def overrules_class(self) -> bool:
        """Whether transformers takes the generic class for this model, whichever the options name."""
        return (self.config or {}).get("model_type") in _GENERIC_MODEL_TYPES

    @property
    def generation_settings(self) -> Json:
        """transformers looks for them in config.json if there is no generation_config.json."""
        return (self.config or {}) if self.generation is None else self.generation

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Those at which transformers ends a generation."""
        given = self._generation_setting("eos_token_id", int | list[int])
        ids = [given] if isinstance(given, int) else given or []
        return tuple(number for number in ids if 0 <= number < 1 << 31)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """transformers also ends a generation with the token that completes one of these."""
        given = self._generation_setting("stop_strings", str | list[str])
        return tuple(filter(None, [given] if isinstance(given, str) else given or []))

    def _generation_setting(self, key: str, kind: Any) -> Any:
        file = CONFIG if self.generation is None else GENERATION
        return _typed(self.generation_settings, key, kind, file)

    @property
    def _token_options(self) -> Json:
        """transformers reads the two older files only if the options do not list the added tokens."""
        options = self.options or {}
        return options if "added_tokens_decoder" in options else options | (self.special_tokens_map or {})

    def replace(self, **changes: Any) -> "Carried":
        return Carried(**msgspec.structs.asdict(self) | changes)

    def with_generic_class(self) -> "Carried":
        return self.replace(options=(self.options or {}) | {"tokenizer_class": GENERIC_CLASS})

    def stopping_at(self, ids: Iterable[int]) -> "Carried":
        """With these among its stop ids, in the file from which transformers takes them."""
        stops = list(dict.fromkeys([*self.stop_ids, *ids]))
        if set(stops) == set(self.stop_ids):
            return self
        settings = self.generation_settings | {"eos_token_id": stops if len(stops) > 1 else stops[0]}
        is_in_config = self.generation is None and self.config is not None
        return self.replace(**{"config" if is_in_config else "generation": settings})

    def stored_files(self) -> dict[str, bytes]:
        """What a folder of ours keeps for `read_carried`, by name."""
        values = msgspec.to_builtins(self)
        return {CARRIED: json.dumps({"version": 1} | values).encode() + b"\n"} if values else {}


def read_carried(folder: str) -> Carried:
    """Reads what one of our folders keeps, or else the files of a Hugging Face folder."""
    if storage.is_file(file := f"{folder}/{CARRIED}"):
        content = storage.read(file, slice(MAX_CARRIED_BYTES + 1))
        return parse_record(content, file, {1: Carried}, "Copy it again.", MAX_CARRIED_BYTES)
    names = (name.removesuffix(".jinja") for name in storage.children(f"{folder}/{MORE_TEMPLATES}"))
    templates = {name: _read_text(f"{folder}/{template_file(name)}") for name in (DEFAULT, *names)}
    values = {
        "options": _read_object(f"{folder}/{OPTIONS}"),
        "special_tokens_map": _read_object(f"{folder}/{SPECIAL_TOKENS}"),
        "added_tokens": _read_object(f"{folder}/{ADDED_TOKENS}"),
        "templates": {name: text for name, text in templates.items() if text is not None},
        "generation": _read_object(f"{folder}/{GENERATION}"),
    }
    return checked(values, folder)


def read_beside_tokenizer(folder: str) -> Carried:
    """Like `read_carried`, for a tokenizer that leaves its model behind.

    It names the generic class if the model's config makes transformers pass over Llama's.
    """
    carried = read_carried(folder)
    if (carried.options or {}).get("tokenizer_class") not in LLAMA_CLASSES or carried.config is not None:
        return carried
    model_type = (_read_object(f"{folder}/{CONFIG}") or {}).get("model_type")
    return carried.with_generic_class() if model_type in _GENERIC_MODEL_TYPES else carried


def checked(values: Json, folder: str) -> Carried:
    """Builds it from the values of its fields, which came from this folder."""
    try:
        return msgspec.convert(values, Carried)
    except msgspec.ValidationError as error:
        raise UserError(f"Cannot use the settings in {folder}: {str(error)[:300]}. Mend the file.") from None


def template_file(name: str) -> str:
    """Where a Hugging Face folder keeps the chat template of this name."""
    return TEMPLATE if name == DEFAULT else f"{MORE_TEMPLATES}/{name}.jinja"


def _read_text(file: str) -> str | None:
    if not storage.is_file(file):
        return None
    content = storage.read(file, slice(MAX_FILE_BYTES + 1))
    require(len(content) <= MAX_FILE_BYTES, f"{file} has over {MAX_FILE_BYTES:,} bytes. It is another file.")
    if content or file.endswith(".json"):
        require_downloaded(file, content)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8. Save it as that.") from None


def _read_object(file: str) -> Json | None:
    if (text := _read_text(file)) is None:
        return None
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    require(isinstance(values, dict), f"{file} is not a JSON object. Copy it again.")
    return dict(values)


def _typed(values: Json | None, key: str, kind: Any, file: str) -> Any:
    """A field's value as that type, or None if it is absent or null."""
    try:
        return msgspec.convert((values or {}).get(key), kind | None, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key} in {file} is wrong ({error})") from None


def _content(token: str | _Token | None) -> str | None:
    return token.content if isinstance(token, _Token) else token


def _shareable(value: Any, is_text: bool = False, depth: int = 0) -> Any:
    """A JSON value without the fields that would run code, or show where its owner keeps files."""
    if depth > MAX_DEPTH:
        raise ValueError(f"values are nested more than {MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_shareable(one, is_text, depth + 1) for one in value if is_text or not _is_path(one)]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, one in value.items():
        holds_text = is_text or bool(_HOLDS_TEXT.fullmatch(key))
        if is_text or not (_LEFT_BEHIND.fullmatch(key) or (_is_path(one) and not holds_text)):
            kept[key] = _shareable(one, holds_text, depth + 1)
    return kept


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_ABSOLUTE_PATH.fullmatch(value))
