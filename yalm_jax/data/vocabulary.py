"""What all kinds of tokenizer share: their special tokens, and what their source said beside them."""

from yalm_jax.data.carried import ADDED_TOKENS, GENERIC_CLASS, OPTIONS, Carried, Json
from yalm_jax.errors import require

NO_ID = -1
"""Stands for an id that is not known. No token has it."""
SPACE_MARK = "▁"
IMAGE_TOKEN = "<image_soft_token>"
"""The last token of Gemma 3. No text is encoded as it, and the smaller models have no row for it."""


class Vocabulary:
    """What every kind of tokenizer has.

    Stores and runs know a tokenizer by its `content`. `bos` and `eos` are the ids between which a document
    lies, also for a chat model, whose turns end with another.
    """

    carried = Carried()
    """What its source said beside it."""
    bos: int
    eos: int
    begin_name: str
    end_name: str
    vocab_size: int
    added_tokens: dict[str, int]
    """The ids of all added and special tokens, by their text."""

    @property
    def needed_ids(self) -> int:
        """The least vocabulary of a model that uses it."""
        return self.vocab_size - (self.added_tokens.get(IMAGE_TOKEN) == self.vocab_size - 1)

    @property
    def chat_template(self) -> str | None:
        return self.carried.chat_template

    @property
    def special_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and the like, as a chat template sees them."""
        usual = {"eos_token": self.end_name} | (
            {"bos_token": self.begin_name} if self.bos != self.eos else {}
        )
        # A model type's own class has these by default, and the generic one has none.
        is_generic = (self.carried.options or {}).get("tokenizer_class") in (
            GENERIC_CLASS,
            "TokenizersBackend",
        )
        named = self.carried.named_tokens
        return {key: name for key, name in (named if named and is_generic else usual | named).items() if name}

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Those that end a generation: the source's, or if it gave none, its end token and a document's."""
        ends = self.added_tokens.get(self.special_tokens.get("eos_token", ""), self.eos), self.eos
        return self.carried.stop_ids or tuple(end for end in dict.fromkeys(ends) if end != NO_ID)


def require_declared_id(token: Json, found: int | None, source: str) -> None:
    require(
        found == token["id"],
        f"The {OPTIONS} or {ADDED_TOKENS} beside {source} gives {token['content'][:60]!r} the id "
        f"{token['id']}, but in that vocabulary it has {found}. Load the tokenizer in transformers, and "
        "write it with `save_pretrained`.",
    )
