"""Trains a SentencePiece vocabulary on a sample of a corpus."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import sentencepiece

from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.tokenizer import CORES, TRAINED_EOS, SentencePieceTokenizer
from yalm_jax.errors import UserError, require

VOCAB_RANGE = range(300, 1_000_001)
SAMPLE_CHARS = 1 << 25
MIN_SAMPLE_OF_FILE = 1 << 14
MAX_TRAINING_LINE = 1024


def sample_text(files: Sequence[Path], reader: Reader) -> Iterator[str]:
    """An equal share from the start of each file, or of evenly spaced files if there are very many."""
    files = files[:: math.ceil(len(files) * MIN_SAMPLE_OF_FILE / SAMPLE_CHARS)]
    for file in files:
        left = SAMPLE_CHARS // len(files)
        for document in reader.documents([file]):
            chunks = []
            for chunk in [document] if isinstance(document, str) else document:
                chunks.append(chunk[:left])
                if (left := left - len(chunk)) <= 0:
                    break
            yield "".join(chunks)
            if left <= 0:
                break


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> SentencePieceTokenizer:
    """Trains a BPE that keeps whitespace and falls back to bytes. Little text gives fewer pieces."""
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
            num_threads=CORES,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        cause = f"its characters alone need {needed[1]}" if needed else str(error)
        raise UserError(f"Cannot train {vocab_size} pieces on this text: {cause}. Raise the size.") from None
    return SentencePieceTokenizer(model.getvalue(), "The trained vocabulary")
