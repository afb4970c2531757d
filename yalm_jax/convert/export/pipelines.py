"""Describes our tokenizers in the terms of a tokenizer.json, which needs no code beside it."""

import base64
import json
import logging
import re
from typing import Any

from yalm_jax.data.carried import Json
from yalm_jax.data.tokenizer import (
    NEWLINE,
    SPACE_MARK,
    ByteTokenizer,
    HuggingFaceTokenizer,
    Piece,
    SentencePieceTokenizer,
    Tokenizer,
    added_token,
    schema,
)
from yalm_jax.errors import require

PROBES = "a", " one  two\tthree \r\n\n", "Ёж ▁ № 1…🙂 ", "x\u00a0\x01y"
"""They show how a vocabulary treats spaces, line ends, and characters that it folds or lacks."""

log = logging.getLogger(__name__)


def describe(tokenizer: Tokenizer) -> Json:
    """A tokenizer.json that gives a text the same ids. The begin and end ids are among its added tokens."""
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


def _describe_sentencepiece(tokenizer: SentencePieceTokenizer) -> Json:
    """A BPE or a unigram model with the same pieces. It refuses one that would encode otherwise."""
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
    decoders = [_replace(space, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if NEWLINE in names:
        decoders.append(_replace(re.escape(NEWLINE), "\n"))
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    normalizers = _normalizers(proto.normalizer_spec, symbols, NEWLINE in names, space)
    description = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _model(proto, names),
    }
    _require_same_ids(description, tokenizer, [*PROBES, *(f"a{symbol}b" for symbol in symbols)])
    if proto.normalizer_spec.precompiled_charsmap:
        log.warning("This vocabulary normalises text, and tokenizer.json may differ at combining marks.")
    if proto.trainer_spec.model_type == schema.TrainerSpec.UNIGRAM:
        log.warning("Of two spellings that score almost the same, tokenizer.json may take the other.")
    return description


def _normalizers(spec: Any, symbols: list[str], marks_newlines: bool, space: str) -> list[Json]:
    steps: list[Json] = []
    if spec.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": " "})
        if symbols:  # their own names pass through here too, and with a space would be found only after one
            steps.append(_replace(rf"\A (?=(?:{'|'.join(map(re.escape, symbols))})\z)", ""))
    if marks_newlines:
        steps.append(_replace("\n", NEWLINE))
    if table := spec.precompiled_charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if spec.remove_extra_whitespaces:
        leading = "" if spec.add_dummy_prefix else r"|\A +"
        steps.append(_replace(rf"[ {SPACE_MARK}]+\z|(?<= ) +{leading}", ""))
    return [*steps, _replace(" ", space)]


def _model(proto: Any, names: list[str]) -> Json:
    kind = schema.TrainerSpec.ModelType.Name(proto.trainer_spec.model_type)
    require(
        kind in ("BPE", "UNIGRAM"),
        f"The tokenizer is a SentencePiece model of type {kind}. A tokenizer.json can hold BPE or UNIGRAM.",
    )
    pieces = list(zip(names, proto.pieces, strict=True))
    scores = {name: piece.score for name, piece in pieces if piece.type == Piece.NORMAL}
    unknown = next(number for number, piece in enumerate(proto.pieces) if piece.type == Piece.UNKNOWN)
    model = {"byte_fallback": proto.trainer_spec.byte_fallback}
    if kind == "UNIGRAM":  # it would find a name such as <0x41> in the text, unless that scores too badly
        vocabulary = [[name, scores.get(name, -1e6)] for name in names]
        return model | {"type": "Unigram", "vocab": vocabulary, "unk_id": unknown}
    # SentencePiece joins the neighbours that make the best piece, and of equals the leftmost. Equal scores
    # are found among runs of spaces, where that means growing the longest.
    merges = [
        [name[:cut], name[cut:]]
        for name in sorted(scores, key=lambda name: (-scores[name], -len(name)))
        for cut in range(len(name) - 1, 0, -1)
        if name[:cut] in scores and name[cut:] in scores
    ]
    model |= {"type": "BPE", "unk_token": names[unknown], "fuse_unk": True}
    return model | {"vocab": {name: number for number, name in enumerate(names)}, "merges": merges}


def _replace(pattern: str, content: str) -> Json:
    kind = "String" if len(pattern) == 1 else "Regex"
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _require_same_ids(description: Json, tokenizer: SentencePieceTokenizer, texts: list[str]) -> None:
    """Catches the rare options of SentencePiece, such as a space that ends a piece instead of starting it."""
    converted = HuggingFaceTokenizer(json.dumps(description).encode(), "The converted vocabulary")
    for text, ours, theirs in zip(texts, tokenizer.encode(texts), converted.encode(texts), strict=True):
        require(
            ours.tolist() == theirs.tolist(),
            f"A tokenizer.json cannot express this SentencePiece model: it would encode {text!r} otherwise.",
        )
