"""Reads the tokenizer of a Hugging Face model, and compares our use of it with the model's own."""

import json
import logging
from typing import Any

from yalm_jax.convert.hf.folder import CONFIG, SourceFolder
from yalm_jax.convert.yandex.original_tokenizer import CONVERTED_FROM, ORIGINAL_NAMES, digest
from yalm_jax.data.carried import OPTIONS, SOURCE_FILES
from yalm_jax.data.tokenizer import (
    ByteTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    open_tokenizer,
    require_fits,
)

FILES = HuggingFaceTokenizer.file_name, SentencePieceTokenizer.file_name
"""In the order in which transformers prefers them."""

log = logging.getLogger(__name__)


def read_tokenizer(folder: SourceFolder, config: dict[str, Any], vocab_size: int) -> Tokenizer | None:
    """The model's tokenizer, if it has one that we can use. Its file is kept as it is."""
    file = next(filter(None, map(folder.find, FILES)), None)
    if file is None:
        log.warning("%s has no %s. To work with text, give --vocab-file.", folder.name, " or ".join(FILES))
        return None
    for name in SOURCE_FILES:  # they are read with the tokenizer, so the hub must have sent them
        folder.find(name)
    tokenizer = open_tokenizer(str(file))
    if original := _before_export(folder, tokenizer):
        tokenizer = original
    elif isinstance(tokenizer, HuggingFaceTokenizer) and not tokenizer.has_own_end:
        log.warning(
            "%s is left out: none of its tokens has a known name for the end of a text, such as %s, and the "
            "model was not trained with a new one. The model takes token ids.",
            file,
            tokenizer.end_name,
        )
        return None
    require_fits(tokenizer, vocab_size, str(file))
    for field, verb, ours in ("bos_token_id", "begin", tokenizer.bos), ("eos_token_id", "end", tokenizer.eos):
        if (theirs := config.get(field)) not in (None, ours, [ours]):
            log.warning("%s has %s=%s, but here texts %s with id %d.", CONFIG, field, theirs, verb, ours)
    return tokenizer


def _before_export(folder: SourceFolder, tokenizer: Tokenizer) -> Tokenizer | None:
    """The tokenizer from which `yalm export` made this one, unless this one has been changed since."""
    record = (folder.read_json(OPTIONS) or {}).get(CONVERTED_FROM)
    if record and isinstance(tokenizer, HuggingFaceTokenizer):
        present = digest(json.loads(tokenizer.content))
        for name in ORIGINAL_NAMES.values():
            if record == {name: present} and (file := folder.find(name)):
                return ByteTokenizer() if name == ByteTokenizer.file_name else open_tokenizer(str(file))
    return None


def prepends_begin(folder: SourceFolder, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer, as transformers runs it, puts the begin id before a text."""
    file = folder.find(HuggingFaceTokenizer.file_name)
    if file and isinstance(theirs := open_tokenizer(str(file)), HuggingFaceTokenizer):
        return theirs.encode_as_transformers("", add_special_tokens=True)[:1] == [tokenizer.bos]
    return (folder.read_json(OPTIONS) or {}).get("add_bos_token") is not False
