"""Runs a Hugging Face tokenizer.json: on plain text for training, or as transformers runs it."""

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from yalm_jax.data.carried import LLAMA_CLASSES, Carried, Json
from yalm_jax.data.vocabulary import SPACE_MARK, Vocabulary, require_declared_id
from yalm_jax.errors import UserError, require

END_NAMES = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[EOS]", "[SEP]"
BEGIN_NAMES = "<|begin_of_text|>", "<s>", "<bos>", "<｜begin▁of▁sentence｜>", "[BOS]", "[CLS]"
_LLAMA_2_NORMALIZER = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": SPACE_MARK},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
    ],
}


class HuggingFaceTokenizer(Vocabulary):
    """A tokenizer.json. It does not say which token ends a document, so that is found by its name."""

    file_name = "tokenizer.json"

    def __init__(self, content: bytes, source: str, carried: Carried | None = None) -> None:
        import tokenizers

        self.content, self.carried = content, carried or Carried()
        try:
            description = _without_sampling(content)
            own = description.get("added_tokens") or []
            self._added = self._with_ends(own, description["model"]["vocab"])
            model = tokenizers.Tokenizer.from_str(json.dumps(description | {"added_tokens": self._added}))
            self._model, self._flags = _for_plain_text(model)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{source} is not a Hugging Face tokenizer.json: {error}.") from None
        vocabulary = self.vocabulary()
        require(self.begin_name in vocabulary, f"{source} has no token {self.begin_name!r:.60}.")
        for token in self.carried.declared_tokens:
            require_declared_id(token, vocabulary.get(token["content"]), source)
        self.added_tokens = {token["content"]: vocabulary[token["content"]] for token in self._added}
        self.bos, self.eos = vocabulary[self.begin_name], vocabulary[self.end_name]
        self.vocab_size = max(vocabulary.values()) + 1
        pieces = {byte: f"<0x{byte:02X}>" for byte in range(256)}
        self._id_of_byte = {byte: vocabulary[piece] for byte, piece in pieces.items() if piece in vocabulary}
        self._byte_of_id = {token: byte for byte, token in self._id_of_byte.items()}

    def _with_ends(self, own: list[Json], pieces: dict[str, int] | list[Any]) -> list[Json]:
        """Names the begin and end tokens, and lists the added tokens of the file and of those beside it."""
        ids = (
            dict(pieces) if isinstance(pieces, dict) else {piece: at for at, (piece, _) in enumerate(pieces)}
        )
        ids |= {token["content"]: token["id"] for token in own}
        added = {token["content"]: token for token in (*own, *self.carried.declared_tokens)}
        # Some have an ordinary </s>, for HTML, beside a special <eos>.
        special = {token["content"] for token in own if token.get("special")}
        names = set(ids) if special.isdisjoint(END_NAMES) else special
        ids |= {name: token["id"] for name, token in added.items()}
        ends = [name for among in (names, ids) for name in END_NAMES if name in among]
        self.has_own_end, self.end_name = bool(ends or self.carried.ends), next(iter(ends), END_NAMES[0])
        is_paired = self.end_name != END_NAMES[0]  # beside GPT-2's end, <s> would be a piece of HTML
        self.begin_name = next((name for name in BEGIN_NAMES if is_paired and name in names), self.end_name)
        if self.carried.ends:
            self.begin_name, self.end_name = self.carried.ends
        ids.setdefault(self.end_name, max(ids.values(), default=-1) + 1)
        for name in self.begin_name, self.end_name, *self.carried.special_names:
            if name in ids:
                added.setdefault(name, added_token(ids[name], name))
        return list(added.values())

    def vocabulary(self) -> dict[str, int]:
        """The id of each piece and each added token."""
        return dict(self._model.get_vocab())

    def description(self) -> Json:
        """A tokenizer.json with all the added tokens, which neither samples, pads nor truncates."""
        added = [token | {"id": self.added_tokens[token["content"]]} for token in self._added]
        added.sort(key=lambda token: token["id"])  # the library numbers new ones as it meets them
        return _without_sampling(self.content) | {"added_tokens": added, "padding": None, "truncation": None}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._flags:
            return [np.from_dlpack(one.ids_dlpack) for one in self._model.encode_batch(texts, **self._flags)]
        encoded = self._model.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(one.ids, np.int32) for one in encoded]

    def encode_as_transformers(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Unlike `encode`, takes the name of a special token in the text for that token."""
        return list(self._with_special_tokens.encode(text, add_special_tokens=add_special_tokens).ids)

    def description_in_transformers(self) -> Json:
        """The description with the steps that transformers runs, where its class replaces the file's own."""
        description = self.description()
        if scheme := _llama_scheme(description, self.carried):
            marking = {"replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}
            description |= {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", **marking}}
        return description

    @functools.cached_property
    def _with_special_tokens(self) -> Any:
        import tokenizers

        model: Any = tokenizers.Tokenizer.from_str(json.dumps(self.description_in_transformers()))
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


def added_token(number: int, name: str, special: bool = True) -> Json:
    """A token that is found in the text before the model reads it: if not special, in the normalised text."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return {"id": number, "content": name, "special": special, "normalized": not special, **flags}


def _without_sampling(content: bytes) -> Json:
    """Parses a tokenizer.json, less the options with which its model draws a text's spelling at random."""
    description = json.loads(content)
    for option in ("dropout", "alpha", "nbest_size"):
        description.get("model", {}).pop(option, None)
    return description


def _llama_scheme(description: Json, carried: Carried) -> str | None:
    """Where transformers' `LlamaTokenizer` marks a space before text. None if the file's pipeline holds."""
    steps = description.get("normalizer"), (description.get("pre_tokenizer") or {}).get("type")
    if carried.overrules_class:
        return None
    if (options := carried.options) is None:  # an earlier release's import, or the file alone
        return "first" if steps == (_LLAMA_2_NORMALIZER, None) else None
    is_llamas = options.get("tokenizer_class") in LLAMA_CLASSES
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
