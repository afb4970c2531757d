"""A tiny tokenizer of Llama 2's kind, in both forms of its tokenizer.json."""

import json

PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"]
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
MARKS = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
PIPELINES = [
    {"normalizer": {"type": "Sequence", "normalizers": MARKS}},
    {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}},
]


def write_llama_2(folder, pipeline, options):
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": PIECES[number], **FLAGS} for number in range(3)],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a", "▁ b"], "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description | pipeline))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder
