"""Reads the tokenizer of a Hugging Face model, with all that an export must hand back."""

import hashlib
import json
import logging
from typing import Any

import msgspec

from yalm_jax.convert.hf.folder import MAX_JSON_BYTES, SourceFolder
from yalm_jax.data.carried import (
    CONFIG,
    MORE_TEMPLATES,
    OPTIONS,
    OTHER_VOCABULARIES,
    SOURCE_FILES,
    TEMPLATE,
    Carried,
    Json,
    checked,
    read_carried,
)
from yalm_jax.data.tokenizer import (
    NEWLINE,
    ByteTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    open_tokenizer,
    read_model,
    require_fits,
    schema,
)
from yalm_jax.data.tokenizer_json import END_NAMES
from yalm_jax.errors import require

FILES = HuggingFaceTokenizer.file_name, SentencePieceTokenizer.file_name
"""In the order in which transformers prefers them."""
FILE_FOR_CODE = "sentencepiece.bin"
"""A tokenizer.model that only an export's own code may run. Under its usual name, others would convert it."""
CONVERTED_FROM = "yalm_converted_from"
"""In an export's tokenizer_config.json: the original's name, and the digest of the tokenizer.json it gave.

Stores and runs know a tokenizer by its bytes, so an import takes the original back.
"""
ORIGINAL_NAMES = {
    ByteTokenizer.file_name: ByteTokenizer.file_name,
    SentencePieceTokenizer.file_name: SentencePieceTokenizer.file_name,
    HuggingFaceTokenizer.file_name: "original_tokenizer.json",
}
"""The name in an export, by the name in a model folder."""

log = logging.getLogger(__name__)


def read_tokenizer(folder: SourceFolder, config: Json, vocab_size: int) -> Tokenizer | None:
    """The model's tokenizer, if it has one that we can use. Its file is kept as it is."""
    file = next(filter(None, map(folder.find, (*FILES, FILE_FOR_CODE))), None)
    if file is None:
        log.warning("%s has no %s. To work with text, give --vocab-file.", folder.name, " or ".join(FILES))
        return None
    carried = read_settings(folder, config, but=file.name)
    tokenizer = read_model(str(file), carried)
    if original := _before_export(folder, tokenizer):
        tokenizer = original
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        if (ends := _ends(tokenizer)) is None:
            log.warning(
                "%s is left out: no file names the token that ends a text, and the model was not trained "
                "with a new one. The model takes token ids.",
                file,
            )
            return None
        tokenizer = read_model(str(file), carried.replace(ends=ends))
    elif file.name == FILE_FOR_CODE or not _converts_faithfully(tokenizer):
        tokenizer.carried = carried.replace(verbatim=False, vocabularies={})
    require_fits(tokenizer, vocab_size, str(file))
    return tokenizer


def read_settings(folder: SourceFolder, config: Json, but: str | None = None) -> Carried:
    """All that the folder says beside its weights, with its vocabulary's files `but` the one that we use."""
    present = [name for name in SOURCE_FILES if folder.find(name)]  # the hub sends only what is asked for
    if TEMPLATE in present:
        folder.fetch(MORE_TEMPLATES)
    home = folder.find(CONFIG)
    assert home
    files = {name: folder.find(name) for name in OTHER_VOCABULARIES if name != but}
    for file in filter(None, files.values()):
        require(file.stat().st_size <= MAX_JSON_BYTES, f"{file} is too large to be a vocabulary.")
    vocabularies = {name: file.read_bytes() for name, file in files.items() if file}
    values = msgspec.structs.asdict(read_carried(str(home.parent)))
    return checked(values | {"config": config, "vocabularies": vocabularies, "verbatim": True}, folder.name)


def prepends_begin(folder: SourceFolder, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer, as transformers runs it, puts the begin id before a text."""
    file = folder.find(HuggingFaceTokenizer.file_name)
    if file and isinstance(theirs := open_tokenizer(str(file)), HuggingFaceTokenizer):
        return theirs.encode_as_transformers("", add_special_tokens=True)[:1] == [tokenizer.bos]
    options = folder.read_json(OPTIONS) or {}
    return options.get("add_bos_token") is not False and options.get("begin_ids") != []


def digest(description: dict[str, Any]) -> str:
    """Of a tokenizer.json's values, however they are indented."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _before_export(folder: SourceFolder, tokenizer: Tokenizer) -> Tokenizer | None:
    """The tokenizer from which `yalm export` made this one, unless this one has been changed since."""
    record = (tokenizer.carried.options or {}).get(CONVERTED_FROM)
    if not (record and isinstance(tokenizer, HuggingFaceTokenizer)):
        return None
    present = digest(json.loads(tokenizer.content))
    carried = tokenizer.carried.replace(verbatim=False, vocabularies={})
    for name in ORIGINAL_NAMES.values():
        if record == {name: present} and (file := folder.find(name)):
            if name == ByteTokenizer.file_name:
                return ByteTokenizer(carried)
            return read_model(str(file), carried)
    return None


def _ends(tokenizer: HuggingFaceTokenizer) -> tuple[str, str] | None:
    """The names of the tokens between which the model's documents lay, as far as its files tell.

    A chat model's `eos_token` ends a turn. So a usual name for the end of a text goes before any other.
    """
    names = {number: name for name, number in tokenizer.vocabulary().items()}
    if not tokenizer.has_own_end:
        del names[tokenizer.eos]
    carried, known = tokenizer.carried, set(names.values())
    stated = [carried.named_tokens.get("eos_token"), *map(names.get, carried.stop_ids)]
    usual = [name for name in stated if name in END_NAMES]
    end = next((name for name in (*usual, tokenizer.end_name, *stated) if name and name in known), None)
    if end is None:
        return None
    first = tokenizer.encode_as_transformers("", add_special_tokens=True)[:1]
    if first and names.get(first[0], end) != end:
        return names[first[0]], end
    return (end if tokenizer.bos == tokenizer.eos else tokenizer.begin_name), end


def _converts_faithfully(tokenizer: Tokenizer) -> bool:
    """Whether transformers encodes with this tokenizer.model as SentencePiece does.

    Its classes take only the pieces. They make a BPE of them, which changes nothing in a text but its spaces.
    """
    proto, options = schema.ModelProto.FromString(tokenizer.content), tokenizer.carried.options or {}
    normalizer, kind = proto.normalizer_spec, str(options.get("tokenizer_class", "LlamaTokenizer"))
    starts_with_space = {
        "LlamaTokenizer": options.get("add_prefix_space") is not False,
        "GemmaTokenizer": False,
    }
    return (
        proto.trainer_spec.model_type == schema.TrainerSpec.BPE
        and proto.trainer_spec.byte_fallback
        and not (normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces)
        and not (proto.trainer_spec.treat_whitespace_as_suffix or NEWLINE in tokenizer.added_tokens)
        and normalizer.add_dummy_prefix == starts_with_space.get(kind.removesuffix("Fast"))
    )
