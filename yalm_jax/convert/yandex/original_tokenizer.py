"""How an export keeps the tokenizer from which its tokenizer.json was made, for an import to take back.

Stores and runs know a tokenizer by its bytes, so they would refuse the converted one.
"""

import hashlib
import json
from typing import Any

from yalm_jax.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer, SentencePieceTokenizer

CONVERTED_FROM = "yalm_converted_from"
"""In tokenizer_config.json: the original's name, and the digest of the tokenizer.json that it gave."""
ORIGINAL_NAMES = {
    ByteTokenizer.file_name: ByteTokenizer.file_name,
    SentencePieceTokenizer.file_name: SentencePieceTokenizer.file_name,
    HuggingFaceTokenizer.file_name: "original_tokenizer.json",
}
"""The name in an export, by the name in a model folder."""


def digest(description: dict[str, Any]) -> str:
    """Of a tokenizer.json's values, however they are indented."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
