"""Describes our tokenizers in the terms of a tokenizer.json, which needs no code beside it."""

import json
from typing import Any

from yalm_jax.data.carried import Json
from yalm_jax.data.tokenizer import (
    NEWLINE,
    ByteTokenizer,
    HuggingFaceTokenizer,
    Piece,
    SentencePieceTokenizer,
    Tokenizer,
    schema,
)
from yalm_jax.data.tokenizer_json import added_token
from yalm_jax.data.vocabulary import SPACE_MARK

PROBES = "a", " one  two\tthree \r\n\n", "Ёж ▁ № 1…🙂 ", "x\u00a0\x01y"
"""They show how a vocabulary treats spaces, line ends, and characters that it folds or lacks."""


def describe(tokenizer: Tokenizer) -> Json | None:
    """A tokenizer.json that gives every text the same ids, or None if there can be none.

    The begin and end ids are among its added tokens.
    """
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _describe_sentencepiece(tokenizer)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return _describe_bytes()
    return tokenizer.description()


def read_sentencepiece(tokenizer: SentencePieceTokenizer) -> Any:
    """The model's pieces and options, as a protocol buffer."""
    return schema.ModelProto.FromString(tokenizer.extended)


def _describe_bytes() -> Json:
    """A byte-level BPE with no merges."""
    # ByteLevel shows a byte as itself if Latin-1 prints it, and the others as U+0100 onwards.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    vocabulary = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [added_token(number, name) for name, number in ByteTokenizer().added_tokens.items()],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _describe_sentencepiece(tokenizer: SentencePieceTokenizer) -> Json | None:
    """A BPE with the same pieces."""
    proto = read_sentencepiece(tokenizer)
    # Where a literal ▁ is spelt in bytes, the pieces hold true spaces: then ▁ is in none of them.
    space = " " if tokenizer.spelled_mark else SPACE_MARK
    names = [piece.piece.replace(SPACE_MARK, space) for piece in proto.pieces]
    added = [
        added_token(number, names[number], special=piece.type == Piece.CONTROL)
        for number, piece in enumerate(proto.pieces)
        if piece.type in (Piece.CONTROL, Piece.USER_DEFINED)
    ]
    symbols = [token["content"] for token in added if not token["special"]]
    if (
        proto.trainer_spec.model_type
        != schema.TrainerSpec.BPE  # the libraries break unigram ties differently
        or proto.normalizer_spec.precompiled_charsmap  # and normalise combining marks differently
        or proto.normalizer_spec.remove_extra_whitespaces
        or (symbols and tokenizer.starts_with_space)  # a symbol's own name would get that space too
        or NEWLINE in names
    ):
        return None
    decoders = [_replace(space, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    normalizers = [_replace(" ", space)]
    if tokenizer.starts_with_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": " "})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    description = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _model(proto, names),
    }
    probes = [*PROBES, *(f"a{symbol}b" for symbol in symbols)]
    return description if _has_same_ids(description, tokenizer, probes) else None


def _model(proto: Any, names: list[str]) -> Json:
    pieces = list(zip(names, proto.pieces, strict=True))
    scores = {name: piece.score for name, piece in pieces if piece.type == Piece.NORMAL}
    unknown = next(name for name, piece in pieces if piece.type == Piece.UNKNOWN)
    # SentencePiece joins the neighbours that make the best piece, and of equals the leftmost. Equal scores
    # are found among runs of spaces, where that means growing the longest.
    merges = [
        [name[:cut], name[cut:]]
        for name in sorted(scores, key=lambda name: (-scores[name], -len(name)))
        for cut in range(len(name) - 1, 0, -1)
        if name[:cut] in scores and name[cut:] in scores
    ]
    model = {"type": "BPE", "byte_fallback": proto.trainer_spec.byte_fallback}
    model |= {"unk_token": unknown, "fuse_unk": True}
    return model | {"vocab": {name: number for number, name in enumerate(names)}, "merges": merges}


def _replace(text: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"String": text}, "content": content}


def _has_same_ids(description: Json, tokenizer: SentencePieceTokenizer, texts: list[str]) -> bool:
    """Catches the rare options of SentencePiece, such as a space that ends a piece instead of starting it."""
    converted = HuggingFaceTokenizer(json.dumps(description).encode(), "The converted vocabulary")
    pairs = zip(tokenizer.encode(texts), converted.encode(texts), strict=True)
    return all(ours.tolist() == theirs.tolist() for ours, theirs in pairs)
