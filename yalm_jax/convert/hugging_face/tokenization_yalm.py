"""YaLM's tokenizer for `transformers`: SentencePiece with [NL] for a line feed, or else UTF-8 bytes."""

from pathlib import Path
from typing import Any

import sentencepiece
from transformers import PreTrainedTokenizer

BYTE_PIECES = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>"]


class YalmTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model", "bytes_file": "tokenizer.bytes"}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(self, vocab_file: str | None = None, bytes_file: str | None = None, **options: Any) -> None:
        file = Path(str(vocab_file or bytes_file))
        self._file_name, self._content = file.name, file.read_bytes()
        self._model, self._pieces, begin, end = None, BYTE_PIECES, 256, 257
        if vocab_file:
            self._model = model = sentencepiece.SentencePieceProcessor(model_proto=self._content)
            self._pieces, end = model.id_to_piece(list(range(model.vocab_size()))), model.eos_id()
            begin = model.bos_id() if model.bos_id() >= 0 else end
        self._ids = {piece: number for number, piece in enumerate(self._pieces)}
        self._mark = options.get("spelled_mark") or []  # the ids for a literal ▁, which would read as a space
        self._newline = "[NL]" if "[NL]" in self._ids else "\n"
        special = {
            "bos_token": self._pieces[begin],
            "eos_token": self._pieces[end],
            "pad_token": self._pieces[end],
        }
        # A literal <s> in the text is ordinary text.
        super().__init__(
            **special | {"split_special_tokens": True, "clean_up_tokenization_spaces": False} | options
        )

    @property
    def vocab_size(self) -> int:
        return len(self._pieces)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        if not self._model:
            return [self._pieces[byte] for byte in text.encode()]
        text = text.replace("\n", self._newline)
        first, *others = self._model.encode(text.split("▁") if self._mark else [text])
        ids = first + [number for part in others for number in self._mark + part]
        return [self._pieces[number] for number in ids]

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.get(token, 0)

    def _convert_id_to_token(self, index: int) -> str:
        return self._pieces[index] if index < len(self._pieces) else ""  # the model's table may be padded

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        ids = [self._ids[token] for token in tokens if token]
        if self._model:
            return self._model.decode(ids).replace(self._newline, "\n")
        return bytes(number for number in ids if number < 256).decode(errors="replace")

    def build_inputs_with_special_tokens(self, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        return [self._ids[str(self.bos_token)], *token_ids_0, *(token_ids_1 or [])]

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: Any = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        ids = [*token_ids_0, *(token_ids_1 or [])]
        if already_has_special_tokens:
            return [int(number in self.all_special_ids) for number in ids]
        return [1] + [0] * len(ids)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        file = Path(save_directory, "-".join(filter(None, [filename_prefix, self._file_name])))
        file.write_bytes(self._content)
        return (str(file),)
