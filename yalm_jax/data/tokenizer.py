"""Text to token ids and back."""

import functools
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import sentencepiece

from yalm_jax.addresses import folder_at
from yalm_jax.errors import UserError, require

MAX_MODEL_BYTES = 1 << 28
MAX_TRAINING_LINE = 1024
VOCAB_RANGE = range(300, 1_000_001)
TRAINED_BOS, TRAINED_EOS = 1, 2
"""YaLM's vocabulary has them too."""


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8."""

    file_name = "tokenizer.bytes"
    content = b"Ids 0 to 255 are bytes; 256 begins a document and 257 ends it.\n"
    vocab_size, bos, eos = 258, 256, 257

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def count_bytes(self, before: np.ndarray, ids: np.ndarray) -> int:
        return int((ids < 256).sum())


class SentencePieceTokenizer:
    file_name = "tokenizer.model"

    def __init__(self, content: bytes, source: str) -> None:
        self.content = content
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(content)
        except (RuntimeError, ValueError):
            raise UserError(f"{source} is not a SentencePiece model. Give a .model or .sp file.") from None
        self.vocab_size: int = self._model.vocab_size()
        self.bos: int = self._model.bos_id() if self._model.bos_id() >= 0 else self._model.eos_id()
        self.eos: int = self._model.eos_id()
        require(self.eos >= 0, f"{source} has no end-of-text piece. Train it with an eos_id.")
        # YaLM's vocabulary folds line feeds into spaces, and has this piece to stand for them.
        self._newline = "\n" if self._model.is_unknown(self._model.piece_to_id("[NL]")) else "[NL]"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        marked = [text.replace("\n", self._newline) for text in texts]
        return [np.array(ids, np.int64) for ids in self._model.encode(marked)]

    def decode(self, ids: Iterable[int]) -> str:
        return self._model.decode([int(token) for token in ids]).replace(self._newline, "\n")

    def count_bytes(self, before: np.ndarray, ids: np.ndarray) -> int:
        """Of the text that these ids stand for, given the id before each."""
        inside, first = self._piece_bytes
        return int(np.where(before == self.bos, first[ids], inside[ids]).sum())

    @functools.cached_property
    def _piece_bytes(self) -> np.ndarray:
        """Inside a document, and at its start, where a dummy space is dropped."""

        def sizes(token: int) -> tuple[int, int]:
            if self._model.is_byte(token) or self._model.is_unknown(token):
                return 1, 1
            piece = "" if self._model.is_control(token) else self._model.id_to_piece(token)
            inside = piece.replace("▁", " ").replace(self._newline, "\n")
            return len(inside.encode()), len(self.decode([token]).encode())

        return np.array([sizes(token) for token in range(self.vocab_size)]).T


Tokenizer = ByteTokenizer | SentencePieceTokenizer


def open_tokenizer(name: str) -> Tokenizer:
    """`bytes`, the path of a SentencePiece model, or a folder that keeps a tokenizer."""
    if name.lower() == "bytes":
        return ByteTokenizer()
    file = folder_at(name)
    if file.is_dir():
        return load_tokenizer(file)
    require(file.is_file(), f"The tokenizer {name} is not a file. Give `bytes` or a SentencePiece model.")
    return _read_model(file)


def _read_model(file: Path) -> SentencePieceTokenizer:
    with file.open("rb") as stream:
        content = stream.read(MAX_MODEL_BYTES + 1)
    require(len(content) <= MAX_MODEL_BYTES, f"{file} is too large to be a SentencePiece model.")
    return SentencePieceTokenizer(content, str(file))


def find_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer that a token store, a run or a model keeps."""
    if (folder / ByteTokenizer.file_name).exists():
        return ByteTokenizer()
    model = folder / SentencePieceTokenizer.file_name
    return _read_model(model) if model.exists() else None


def load_tokenizer(folder: Path) -> Tokenizer:
    if tokenizer := find_tokenizer(folder):
        return tokenizer
    raise UserError(f"{folder} has lost its tokenizer. Copy tokenizer.model or tokenizer.bytes back into it.")


def require_fits(tokenizer: Tokenizer, vocab_size: int, source: str) -> None:
    require(
        tokenizer.vocab_size <= vocab_size,
        f"{source} has {tokenizer.vocab_size} ids, but the model only {vocab_size}. It is another model's.",
    )


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> SentencePieceTokenizer:
    """BPE that keeps whitespace and falls back to bytes. Too little text gives fewer pieces."""
    require(
        vocab_size in VOCAB_RANGE, f"The vocabulary size must be from 300 to 1,000,000, not {vocab_size}."
    )
    lines = [line for text in texts for line in re.findall(f".{{1,{MAX_TRAINING_LINE}}}", text)]
    require(lines, "The input holds no text.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            eos_id=TRAINED_EOS,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            num_threads=os.cpu_count() or 1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        cause = f"its characters alone need {needed[1]}" if needed else str(error)
        raise UserError(f"Cannot train {vocab_size} pieces on this text: {cause}. Raise the size.") from None
    return SentencePieceTokenizer(model.getvalue(), "The trained vocabulary")
