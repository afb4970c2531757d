"""Text to token ids and back: the kinds of tokenizer, and how one is trained, opened and kept."""

import functools
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import sentencepiece

from yalm_jax import storage
from yalm_jax.data.kinds import require_downloaded
from yalm_jax.errors import UserError, require
from yalm_jax.storage.paths import Address, parse_address

MAX_MODEL_BYTES = 1 << 28
VOCAB_RANGE, MAX_TRAINING_LINE = range(300, 1_000_001), 1024
TRAINED_EOS = 2
"""The end id of the vocabularies that we train."""
NO_ID = -1
"""Stands for an id that is not known. No token has it."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
POOLED_CHARS = 1 << 18
"""Calls this large share one pool of threads. A smaller one would wait there behind them."""
SPACE_MARK, NEWLINE = "▁", "[NL]"
END_NAMES = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[EOS]", "[SEP]"
BEGIN_NAMES = "<|begin_of_text|>", "<s>", "<bos>", "<｜begin▁of▁sentence｜>", "[BOS]", "[CLS]"
OPTIONS = "tokenizer_config.json"
_PIPELINE_OPTIONS = "tokenizer_class", "legacy", "add_prefix_space"
"""Those by which transformers rebuilds the pipeline of a tokenizer.json."""
_LLAMA_2_NORMALIZER = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": SPACE_MARK},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
    ],
}


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8."""

    file_name = "tokenizer.bytes"
    content = b"Ids 0 to 255 are bytes; 256 begins a document and 257 ends it.\n"
    vocab_size, bos, eos = 258, 256, 257

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


class SentencePieceTokenizer:
    file_name = "tokenizer.model"

    def __init__(self, content: bytes, source: str) -> None:
        self.content = content
        self._model = model = sentencepiece.SentencePieceProcessor(num_threads=CORES)
        try:
            model.load_from_serialized_proto(content)
        except (RuntimeError, ValueError):
            raise UserError(f"{source} is neither a SentencePiece model nor a tokenizer.json.") from None
        self.vocab_size: int = model.vocab_size()
        self.bos: int = model.bos_id() if model.bos_id() >= 0 else model.eos_id()
        self.eos: int = model.eos_id()
        require(self.eos >= 0, f"{source} has no end-of-text piece. Train it with an eos_id.")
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


class HuggingFaceTokenizer:
    """A tokenizer.json. It does not say which token ends a document, so that is found by its name."""

    file_name = "tokenizer.json"

    def __init__(self, content: bytes, source: str, options: dict[str, Any] | None = None) -> None:
        import tokenizers

        self.content, self.options = content, options
        try:
            description = without_sampling(content)
            model: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._model, self._flags = _for_plain_text(model)
            self.has_own_end = any(self._model.token_to_id(name) is not None for name in END_NAMES)
            if not self.has_own_end:
                model.add_special_tokens([END_NAMES[0]])
                self._model, self._flags = _for_plain_text(model)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{source} is not a Hugging Face tokenizer.json: {error}.") from None
        vocabulary = self._model.get_vocab()
        # Some have an ordinary </s>, for HTML, beside a special <eos>.
        special = {
            token["content"] for token in description.get("added_tokens") or () if token.get("special")
        }
        names = vocabulary if special.isdisjoint(END_NAMES) else special
        self.end_name = next(name for name in END_NAMES if name in names)
        is_paired = self.end_name != END_NAMES[0]  # beside GPT-2's end, <s> would be a piece of HTML
        self.begin_name = next((name for name in BEGIN_NAMES if is_paired and name in names), self.end_name)
        self.bos, self.eos = vocabulary[self.begin_name], vocabulary[self.end_name]
        self.vocab_size: int = max(vocabulary.values()) + 1
        pieces = {byte: f"<0x{byte:02X}>" for byte in range(256)}
        self._id_of_byte = {byte: vocabulary[piece] for byte, piece in pieces.items() if piece in vocabulary}
        self._byte_of_id = {token: byte for byte, token in self._id_of_byte.items()}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._flags:
            return [np.from_dlpack(one.ids_dlpack) for one in self._model.encode_batch(texts, **self._flags)]
        encoded = self._model.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(one.ids, np.int32) for one in encoded]

    def encode_as_transformers(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Unlike `encode`, takes the name of a special token in the text for that token."""
        return list(self._with_special_tokens.encode(text, add_special_tokens=add_special_tokens).ids)

    @functools.cached_property
    def _with_special_tokens(self) -> Any:
        import tokenizers

        description = without_sampling(self.content) | {"padding": None, "truncation": None}
        if scheme := _llama_scheme(description, self.options):
            marking = {"replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}
            description |= {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", **marking}}
        model: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
        return model.compile() if hasattr(model, "compile") else model

    def decode(self, ids: Iterable[int]) -> str:
        mended: list[int] = []
        own = (int(token) for token in ids if token not in (self.bos, self.eos))
        for are_bytes, run in itertools.groupby(own, self._byte_of_id.__contains__):
            tokens = list(run)
            mended += self._whole_characters(tokens) if are_bytes else tokens
        return self._model.decode(mended)

    def _whole_characters(self, ids: Iterable[int]) -> list[int]:
        """Respells a run of byte pieces as valid UTF-8. For one bad byte, the library would give up all."""
        valid = bytes(self._byte_of_id[token] for token in ids).decode(errors="replace").encode()
        return [self._id_of_byte[byte] for byte in valid if byte in self._id_of_byte]


def without_sampling(content: bytes) -> dict[str, Any]:
    """Parses a tokenizer.json, less the options with which its model draws a text's spelling at random."""
    description = json.loads(content)
    for option in ("dropout", "alpha", "nbest_size"):
        description.get("model", {}).pop(option, None)
    return description


def _llama_scheme(description: dict[str, Any], options: dict[str, Any] | None) -> str | None:
    """Where transformers' `LlamaTokenizer` marks a space before text. None if the file's pipeline holds."""
    steps = description.get("normalizer"), (description.get("pre_tokenizer") or {}).get("type")
    if options is None:  # an earlier release's import, or the file alone
        return "first" if steps == (_LLAMA_2_NORMALIZER, None) else None
    is_llamas = options.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llamas or steps not in ((_LLAMA_2_NORMALIZER, None), (None, "Metaspace")):
        return None
    if options.get("add_prefix_space") is False:
        return "never"
    return "always" if options.get("legacy") else "first"


def _for_plain_text(model: Any) -> tuple[Any, dict[str, bool]]:
    """Turns off padding, truncation and special tokens in text. Also returns options for encoding."""
    if hasattr(model, "compile"):  # from version 1.0 on
        model.padding = model.truncation = None
        return model.compile(), {"add_special_tokens": False, "encode_special_tokens": True}
    model.no_padding()
    model.no_truncation()
    model.encode_special_tokens = True
    return model, {}


class UnknownTokenizer:
    """Shows ids as numbers, for other trainers' token files, which do not record their tokenizer."""

    file_name = "tokenizer.unknown"
    content = b"The data came as token ids, without its tokenizer.\n"
    bos = eos = NO_ID

    def __init__(self, vocab_size: int = 1 << 31) -> None:
        self.vocab_size = vocab_size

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
        return _read_model(address)
    if storage.children(address):
        return load_tokenizer(address)
    require(
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        and not name.lower().endswith((".model", ".sp", ".json")),
        f"The tokenizer {name} does not exist. Give `bytes`, a file, or a name on the Hugging Face hub.",
    )
    import huggingface_hub

    try:
        return _read_model(str(huggingface_hub.hf_hub_download(name, HuggingFaceTokenizer.file_name)))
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
            return ByteTokenizer()
        case UnknownTokenizer.file_name:
            return UnknownTokenizer()
        case name:
            return _read_model(f"{folder}/{name}")


def load_tokenizer(folder: Address) -> Tokenizer:
    if tokenizer := find_tokenizer(folder):
        return tokenizer
    raise UserError(f"{folder} has lost its tokenizer. Copy its {' or '.join(FILE_NAMES[:-1])} back into it.")


def files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    """What a folder keeps for `find_tokenizer`, by name."""
    options = tokenizer.options if isinstance(tokenizer, HuggingFaceTokenizer) else None
    beside = {} if options is None else {OPTIONS: json.dumps(options).encode() + b"\n"}
    return beside | {tokenizer.file_name: tokenizer.content}


def require_fits(tokenizer: Tokenizer, vocab_size: int, source: str) -> None:
    require(
        tokenizer.vocab_size <= vocab_size,
        f"{source} has {tokenizer.vocab_size} ids, but the model only {vocab_size}. It is another model's.",
    )


def _read_model(file: str) -> Tokenizer:
    require((storage.size(file) or 0) <= MAX_MODEL_BYTES, f"{file} is too large to be a tokenizer.")
    require_downloaded(file, content := storage.read(file))
    if file.lower().endswith(".json") or content.startswith(b"{"):
        return HuggingFaceTokenizer(content.removeprefix(b"\xef\xbb\xbf"), file, _read_options(file))
    return SentencePieceTokenizer(content, file)


def _read_options(model_file: str) -> dict[str, Any] | None:
    """The options beside a tokenizer.json that bear on its pipeline. None if it has no file of options."""
    folder, name = os.path.split(model_file)
    if name != HuggingFaceTokenizer.file_name or not storage.is_file(file := os.path.join(folder, OPTIONS)):
        return None
    try:
        options = json.loads(storage.read(file, slice(MAX_MODEL_BYTES)))
        return {key: value for key, value in options.items() if key in _PIPELINE_OPTIONS}
    except (ValueError, AttributeError, RecursionError):
        raise UserError(f"{file} is not a JSON object. Copy it again.") from None
