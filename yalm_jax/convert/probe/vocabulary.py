"""What a probe needs of a checkpoint's tokenizer."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from yalm_jax.convert.hf.folder import SourceFolder
from yalm_jax.convert.hf.vocabulary import FILES, prepends_begin
from yalm_jax.data.tokenizer import HuggingFaceTokenizer, Tokenizer, open_tokenizer


class Vocabulary(NamedTuple):
    file: Path
    tokenizer: Tokenizer
    prefix: list[int]
    """The ids that the model finds before every text: its begin id, or none."""
    end: list[int]
    """Its end id, or none."""

    def encode(self, text: str) -> list[int]:
        """The ids of a text. As in transformers, a special token's name stands for that token."""
        if isinstance(self.tokenizer, HuggingFaceTokenizer):
            return self.tokenizer.encode_as_transformers(text)
        return self.tokenizer.encode([text])[0].tolist()

    def added_ids(self) -> list[int]:
        """The special tokens of a tokenizer.json, and any others that were added to it, but for blanks."""
        if not isinstance(self.tokenizer, HuggingFaceTokenizer):
            return []
        added = json.loads(self.tokenizer.content).get("added_tokens") or []
        return [token["id"] for token in added if token["content"].strip()]

    def chat_template(self) -> str:
        """The source of any templates for conversations. It is searched, and never run."""
        return "\n".join(self.tokenizer.carried.all_templates.values())


def find_vocabulary(folders: Iterable[Path]) -> Vocabulary | None:
    """That of the first folder that has a tokenizer. A damaged one raises `UserError`."""
    file = next((folder / name for folder in folders for name in FILES if (folder / name).is_file()), None)
    if file is None:
        return None
    tokenizer = open_tokenizer(str(file.absolute()))
    prefix = [tokenizer.bos] if prepends_begin(SourceFolder(file.parent), tokenizer) else []
    has_end = not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.has_own_end
    return Vocabulary(file, tokenizer, prefix, [tokenizer.eos] if has_end else [])
