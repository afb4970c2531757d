"""Text to token ids and back: the kinds of tokenizer, and how one is trained, opened and kept."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from yalm_jax import storage
from yalm_jax.cores import usable_cores
from yalm_jax.data.carried import CONFIG, SOURCE_FILES, Carried, read_beside_tokenizer, read_carried
from yalm_jax.data.kinds import require_downloaded
from yalm_jax.data.tokenizer_json import HuggingFaceTokenizer
from yalm_jax.data.vocabulary import NO_ID, SPACE_MARK, Vocabulary, require_declared_id
from yalm_jax.errors import UserError, require
from yalm_jax.storage.paths import Address, parse_address

MAX_MODEL_BYTES = 1 << 28
VOCAB_RANGE, MAX_TRAINING_LINE = range(300, 1_000_001), 1024
TRAINED_EOS = 2
"""The end id of the vocabularies that we train."""
CORES = usable_cores()
POOLED_CHARS = 1 << 18
"""Calls this large share one pool of threads. A smaller one would wait there behind them."""
NEWLINE = "[NL]"
schema: Any = sentencepiece_model_pb2  # its classes are built when it is imported
Piece = schema.ModelProto.SentencePiece


class ByteTokenizer(Vocabulary):
    """Ids 0 to 255 are the bytes of UTF-8."""

    file_name = "tokenizer.bytes"
    content = b"Ids 0 to 255 are bytes; 256 begins a document and 257 ends it.\n"
    vocab_size, bos, eos = 258, 256, 257
    begin_name, end_name = "<s>", "</s>"

    def __init__(self, carried: Carried | None = None) -> None:
        self.carried = carried or Carried()
        self.added_tokens = {self.begin_name: self.bos, self.end_name: self.eos}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


class SentencePieceTokenizer(Vocabulary):
    file_name = "tokenizer.model"

    def __init__(self, content: bytes, source: str, carried: Carried | None = None) -> None:
        self.content, self.carried = content, carried or Carried()
        self._model = model = sentencepiece.SentencePieceProcessor(num_threads=CORES)
        try:
            model.load_from_serialized_proto(content)
        except (RuntimeError, ValueError):
            raise UserError(f"{source} is neither a SentencePiece model nor a tokenizer.json.") from None
        self.bos = model.bos_id() if model.bos_id() >= 0 else model.eos_id()
        self.eos = model.eos_id()
        require(self.eos >= 0, f"{source} has no end-of-text piece. Train it with an eos_id.")
        self.begin_name, self.end_name = model.id_to_piece([self.bos, self.eos])
        proto, declared = schema.ModelProto.FromString(content), self.carried.declared_tokens
        ids = {piece.piece: number for number, piece in enumerate(proto.pieces)}
        for token in declared:
            if (name := token["content"].replace(" ", SPACE_MARK)) not in ids:
                ids[name] = len(proto.pieces)
                proto.pieces.add(piece=name, type=Piece.CONTROL if token["special"] else Piece.USER_DEFINED)
            require_declared_id(token, ids[name], source)
        self.extended = content
        """The model, with a piece for each token that was added beside it."""
        if len(ids) > model.vocab_size():
            self.extended = proto.SerializeToString()
            model.load_from_serialized_proto(self.extended)
        self.vocab_size, self.starts_with_space = model.vocab_size(), proto.normalizer_spec.add_dummy_prefix
        whole = Piece.UNKNOWN, Piece.CONTROL, Piece.USER_DEFINED
        self.added_tokens = (
            {piece.piece: number for number, piece in enumerate(proto.pieces) if piece.type in whole}
            | {name: ids[name] for name in self.carried.special_names if name in ids}
            | {token["content"]: token["id"] for token in declared}
        )
        # YaLM's vocabulary folds line feeds into spaces, and has this piece to stand for them.
        self._newline = "\n" if model.is_unknown(model.piece_to_id(NEWLINE)) else NEWLINE
        # SentencePiece reads its own mark for a space as one. A vocabulary that loses nothing else spells it.
        mark, probe = [model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()], " \t№"
        is_lossless = model.decode(model.encode(probe) * 2) == probe * 2 and all(map(model.is_byte, mark))
        self.spelled_mark = mark if is_lossless else []

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        marked = (
            list(texts) if self._newline == "\n" else [text.replace("\n", self._newline) for text in texts]
        )
        pool = _thread_pool(os.getpid()) if sum(map(len, marked)) >= POOLED_CHARS else None
        encoded = self._model.encode_as_numpy(marked, thread_pool=pool)
        for index, text in enumerate(marked if self.spelled_mark else ()):
            if SPACE_MARK in text:
                parts = [
                    part
                    for ids in self._model.encode(text.split(SPACE_MARK))
                    for part in (self.spelled_mark, ids)
                ]
                encoded[index] = np.array([token for part in parts[1:] for token in part], np.int32)
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        return self._model.decode([int(token) for token in ids]).replace(self._newline, "\n")


@functools.cache
def _thread_pool(process: int) -> sentencepiece.ThreadPool:
    """The encoders' threads. Each process has its own, since threads do not survive a fork."""
    return sentencepiece.ThreadPool(CORES)


class UnknownTokenizer(Vocabulary):
    """Shows ids as numbers, for other trainers' token files, which do not record their tokenizer."""

    file_name = "tokenizer.unknown"
    content = b"The data came as token ids, without its tokenizer.\n"
    bos = eos = NO_ID
    begin_name = end_name = ""

    def __init__(self, vocab_size: int = 1 << 31, carried: Carried | None = None) -> None:
        self.vocab_size, self.carried, self.added_tokens = vocab_size, carried or Carried(), {}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        raise UserError(
            "That run was trained on token ids, and does not know their tokenizer. Name its file."
        )

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, ids))


Tokenizer = ByteTokenizer | SentencePieceTokenizer | HuggingFaceTokenizer | UnknownTokenizer
FILE_NAMES = [
    kind.file_name for kind in (ByteTokenizer, SentencePieceTokenizer, HuggingFaceTokenizer, UnknownTokenizer)
]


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


def open_tokenizer(name: str) -> Tokenizer:
    """Opens `bytes`, a tokenizer's file, a folder that keeps one, or a name on the Hugging Face hub."""
    require(name.strip(), "The tokenizer's name is empty. Give `bytes`, a file, or a name on the hub.")
    if name.lower() == "bytes":
        return ByteTokenizer()
    address = parse_address(name)
    if storage.is_file(address):
        return read_model(address)
    if storage.children(address):
        return load_tokenizer(address)
    require(
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        and not name.lower().endswith((".model", ".sp", ".json")),
        f"The tokenizer {name} does not exist. Give `bytes`, a file, or a name on the Hugging Face hub.",
    )
    import huggingface_hub

    try:
        file = str(huggingface_hub.hf_hub_download(name, HuggingFaceTokenizer.file_name))
        commit = os.path.basename(os.path.dirname(file))
        for beside in *SOURCE_FILES, CONFIG:
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download(name, beside, revision=commit)
        return read_model(file)
    except UserError:
        raise
    except Exception as error:  # its errors come from whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a file or a folder, and the hub gave no tokenizer.json for it: {cause}"
        ) from None


def find_tokenizer(folder: Address) -> Tokenizer | None:
    """The tokenizer that a token store, a run or a model keeps."""
    present = storage.children(str(folder))
    match next((name for name in FILE_NAMES if name in present), None):
        case None:
            return None
        case ByteTokenizer.file_name:
            return ByteTokenizer(read_carried(str(folder)))
        case UnknownTokenizer.file_name:
            return UnknownTokenizer(carried=read_carried(str(folder)))
        case name:
            return read_model(f"{folder}/{name}")


def load_tokenizer(folder: Address) -> Tokenizer:
    if tokenizer := find_tokenizer(folder):
        return tokenizer
    raise UserError(f"{folder} has lost its tokenizer. Copy its {' or '.join(FILE_NAMES[:-1])} back into it.")


def files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    """What a folder keeps for `find_tokenizer`, by name."""
    return tokenizer.carried.stored_files() | {tokenizer.file_name: tokenizer.content}


def with_carried(tokenizer: Tokenizer, carried: Carried) -> Tokenizer:
    """The same file, with other things said beside it."""
    if carried == tokenizer.carried:
        return tokenizer
    if isinstance(tokenizer, ByteTokenizer):
        return ByteTokenizer(carried)
    if isinstance(tokenizer, UnknownTokenizer):
        return UnknownTokenizer(tokenizer.vocab_size, carried)
    return type(tokenizer)(tokenizer.content, "The tokenizer", carried)


def require_fits(tokenizer: Tokenizer, vocab_size: int, source: str) -> None:
    require(
        tokenizer.needed_ids <= vocab_size,
        f"{source} has {tokenizer.vocab_size} ids, but the model only {vocab_size}. It is another model's.",
    )


def read_model(file: str, carried: Carried | None = None) -> Tokenizer:
    """Opens a tokenizer's file. Under its usual name, it carries by default what is said beside it."""
    require((storage.size(file) or 0) <= MAX_MODEL_BYTES, f"{file} is too large to be a tokenizer.")
    require_downloaded(file, content := storage.read(file))
    folder, name = os.path.split(file)
    if carried is None and name in FILE_NAMES:
        carried = read_beside_tokenizer(folder or ".")
    if file.lower().endswith(".json") or content.startswith(b"{"):
        return HuggingFaceTokenizer(content.removeprefix(b"\xef\xbb\xbf"), file, carried)
    return SentencePieceTokenizer(content, file, carried)
