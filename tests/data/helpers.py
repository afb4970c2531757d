import struct

import numpy as np
import tokenizers

from yalm_jax.data.tokenizer import HuggingFaceTokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_PIECES = [chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)]
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}

BYTE_LEVEL = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
    "added_tokens": [],
    "pre_tokenizer": _BYTES,
    "decoder": _BYTES,
    "model": {
        "type": "BPE",
        "vocab": {piece: number for number, piece in enumerate([*_PIECES, "ab", "Ġab"])},
        "merges": ["a b", "Ġ ab"],
    },
}
"""A tokenizer.json in GPT-2's manner: each byte is its own id, `ab` is 256 and ` ab` 257."""


def write_megatron(prefix, sequences, boundaries=None, code=4, dtype="<i4"):
    lengths = np.array(list(map(len, sequences)), "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    boundaries = np.array(boundaries or range(len(sequences) + 1), "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(boundaries))
    prefix.with_name(f"{prefix.name}.idx").write_bytes(b"".join([header, lengths, starts, boundaries]))
    prefix.with_name(f"{prefix.name}.bin").write_bytes(np.concatenate(sequences).astype(dtype))
    return prefix


def tokens_of(store, name):
    split = store.split(name)
    return split.read([(0, split.size)]).tolist()


def documents_of(tokens):
    return [
        bytes(part[1:].tolist()[:-1]).decode()
        for part in np.split(tokens, np.flatnonzero(np.equal(tokens, 256)))[1:]
    ]


def byte_fallback():
    """A tokenizer.json in Llama's manner, which spells all but `a` in bytes."""
    vocabulary = {piece: n for n, piece in enumerate([*(f"<0x{n:02X}>" for n in range(256)), "a", "▁"])}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    model.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    model.add_special_tokens(["<s>", "</s>"])
    return HuggingFaceTokenizer(model.to_str().encode(), "a test's")
