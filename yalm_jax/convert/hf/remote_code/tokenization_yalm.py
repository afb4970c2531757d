"""Tokenizers for `transformers` that run SentencePiece itself. YaLM's piece [NL] is a line feed."""

import itertools
from pathlib import Path
from typing import Any

import sentencepiece
from transformers import PreTrainedTokenizer


class YalmTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(self, vocab_file: str, **options: Any) -> None:
        self._content = Path(vocab_file).read_bytes()
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=self._content)
        self._pieces = model.id_to_piece(list(range(model.vocab_size())))
        self._ids = {piece: number for number, piece in enumerate(self._pieces)}
        self._mark = options.get("spelled_mark") or []  # the ids for a literal ▁, which would read as a space
        self._newline = "[NL]" if "[NL]" in self._ids else "\n"
        self._start = options["begin_ids"]  # `save_pretrained` would drop the usual add_bos_token
        super().__init__(**options)

    @property
    def vocab_size(self) -> int:
        return len(self._pieces)

    def get_vocab(self) -> dict[str, int]:
        return self._ids | self.added_tokens_encoder

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        text = text.replace("\n", self._newline)
        first, *others = self._model.encode(text.split("▁") if self._mark else [text])
        ids = first + [number for part in others for number in self._mark + part]
        return [self._pieces[number] for number in ids]

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.get(token, 0)

    def _convert_id_to_token(self, index: int) -> str:
        return self._pieces[index] if index < len(self._pieces) else ""  # the model's table may be padded

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        added = self.added_tokens_encoder
        parts: list[str] = []
        for are_added, run in itertools.groupby(filter(None, tokens), added.__contains__):
            pieces = list(run)
            parts += pieces if are_added else [self._model.decode([self._ids[piece] for piece in pieces])]
        return "".join(parts).replace(self._newline, "\n")

    def _decode(self, *args: Any, **options: Any) -> str:
        # transformers 4 would put spaces around added tokens.
        return super()._decode(*args, **{"spaces_between_special_tokens": False} | options)

    def build_inputs_with_special_tokens(self, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        return [*self._start, *token_ids_0, *(token_ids_1 or [])]

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: Any = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        ids = [*token_ids_0, *(token_ids_1 or [])]
        if already_has_special_tokens:
            return [int(number in self.all_special_ids) for number in ids]
        return [1] * len(self._start) + [0] * len(ids)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        name = "-".join(filter(None, [filename_prefix, self.vocab_files_names["vocab_file"]]))
        file = Path(save_directory, name)
        file.write_bytes(self._content)
        return (str(file),)


class ExactTokenizer(YalmTokenizer):
    """For a model with no code of its own. Its file has a name that no other class would open and convert."""

    vocab_files_names = {"vocab_file": "sentencepiece.bin"}  # noqa: RUF012
