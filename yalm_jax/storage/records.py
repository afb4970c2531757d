"""Checks stored JSON against the frozen schema of its format's version.

A schema is a `msgspec.Struct` that describes one version's file, and nothing else. It never changes once
released, and is never a class that the program also computes with, since those gain fields.
"""

import json
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from yalm_jax.errors import UserError, require

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    version: int


def parse_record(content: bytes, file: str, schemas: Mapping[int, type[T]], fix: str, max_bytes: int) -> T:
    """Parses a JSON object by the schema that its `version` names.

    Args:
      content: the file's bytes.
      file: its address, for messages.
      schemas: by version.
      fix: a sentence that tells the user what to do about a damaged file.
      max_bytes: the longest file that is parsed.
    """
    require(len(content) <= max_bytes, f"{file} is damaged: it has over {max_bytes:,} bytes. {fix}")
    try:
        values = json.loads(content)  # unlike msgspec's parser, it takes what an editor has saved with a BOM
        version = msgspec.convert(values, _Versioned).version
        if version in schemas:
            return msgspec.convert(values, schemas[version])
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is damaged: {str(error)[:200].rstrip('.')}. {fix}") from None
    raise UserError(f"{file} has format version {version}. Upgrade yalm-jax to read it.")
