"""From prompts to their continuations."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from yalm_jax.data.chat import ChatTemplate
from yalm_jax.data.conversations import Message
from yalm_jax.data.store import require_in_vocabulary
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import require, require_at_least
from yalm_jax.infer.decoder import Decoder, Request, Rows, bucket
from yalm_jax.infer.sampling import Sampling, stated_sampling
from yalm_jax.infer.sharded_model import ShardedModel

Prompt = str | Sequence[int] | np.ndarray | Sequence[Message]
"""Text or ids. In a chat, text is a user's message, and a list of messages is the conversation so far."""
MAX_LENGTH, MAX_BATCH_SIZE = 1 << 20, 1 << 16
_UNSETTLED = re.compile(r"(\ufffd{1,3}|\[|\[N|\[NL)\Z")
"""What the next token may change: the first bytes of a character, or of YaLM's name for a line feed."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags of `yalm generate`. Those of sampling are None if they are left out."""

    greedy: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 1234
    seq_length: int | None = None
    out_seq_length: int = 1024
    batch_size: int = 8
    recompute: bool = False
    chat: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        self.sampling(Sampling())  # it refuses bad values
        require(self.chat or self.system is None, "A system prompt is part of a chat. Add --chat.")
        require_at_least(1, self, "", "out_seq_length", "batch_size")
        require(0 <= self.seed < 1 << 32, f"seed must be from 0 to {(1 << 32) - 1}, not {self.seed}.")
        require(self.batch_size <= MAX_BATCH_SIZE, f"batch_size must be at most {MAX_BATCH_SIZE}.")
        require(
            self.seq_length is None or 2 <= self.seq_length <= MAX_LENGTH,
            f"seq_length must be from 2 to {MAX_LENGTH}, not {self.seq_length}.",
        )

    def sampling(self, default: Sampling) -> Sampling:
        """The default, with what was given. To give a temperature or a filter is to ask for sampling."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        given = {name: value for name, value in values.items() if value is not None}
        return dataclasses.replace(default, **{"greedy": False} | given) if given else default


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str | None = None
    """What follows the prompt. None after an error, or if the model has no tokenizer."""
    tokens: list[int] = dataclasses.field(default_factory=list)
    """The new ids, with the one at which the model stops if it came."""
    finished: bool = False
    """Whether it stopped, at a stop id or a stop string, before a limit came."""
    error: str | None = None


class Generator:
    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded, self._decoder = sharded, Decoder(sharded)

    def complete(self, prompts: Sequence[Prompt], settings: Settings) -> Iterator[Completion]:
        """Yields the prompts' completions in order, a batch at a time, from one compiled loop."""
        requests = [self._request(number, prompt, settings) for number, prompt in enumerate(prompts)]
        fitting, sampling = [request for request in requests if _fits(request)], self._sampling(settings)
        rows = self._sharded.batch_rows(min(settings.batch_size, len(fitting)))
        shape = rows, bucket(max((request.limit for request in fitting), default=1), self._length(settings))

        def decode() -> Iterator[Completion]:
            for first in range(0, len(fitting), rows):
                batch = fitting[first : first + rows]
                (ended,) = self._decoder.run(batch, shape, sampling, settings.seed, settings.recompute)
                yield from (self._completion(one, ended, row, settings.chat) for row, one in enumerate(batch))

        completions = decode()
        for request in requests:
            yield next(completions) if _fits(request) else self._too_long(request)

    def stream(self, prompt: Prompt, settings: Settings, number: int = 0) -> Iterator[str]:
        """Pieces of text, which together are what `complete` gives for the prompt of that number."""
        self._sharded.require_tokenizer()
        request = self._request(number, prompt, settings)
        require(_fits(request), str(self._too_long(request).error))
        shape, shown = (self._sharded.batch_rows(1), bucket(request.limit, self._length(settings))), 0
        for rows in self._decoder.run(
            [request], shape, self._sampling(settings), settings.seed, settings.recompute, True
        ):
            completion = self._completion(request, rows, 0, settings.chat)
            require(completion.error is None, str(completion.error))
            text = completion.text or ""
            if rows.lengths[0] < rows.limits[0]:
                text = _UNSETTLED.sub("", text)
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)

    def has_room(self, prompt: Prompt, settings: Settings) -> bool:
        """Whether it leaves room for all the new tokens, or else at least a quarter of the context."""
        length = self._length(settings)
        return len(self._ids(prompt, settings)) + min(settings.out_seq_length, length // 4) <= length

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._sharded.require_tokenizer())

    def _sampling(self, settings: Settings) -> Sampling:
        if not settings.chat:
            return settings.sampling(Sampling())
        return settings.sampling(
            stated_sampling(self._sharded.require_tokenizer().carried.generation_settings)
        )

    def _ids(self, prompt: Prompt, settings: Settings) -> np.ndarray:
        if not settings.chat:
            return np.asarray(self._sharded.encode(prompt) if isinstance(prompt, str) else prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        require(
            isinstance(messages, list | tuple),
            'In a chat, each prompt is a string, or a list such as [{"role": "user", "content": "Hi"}].',
        )
        system = [] if settings.system is None else [{"role": "system", "content": settings.system}]
        return np.asarray(self._template.prompt([*system, *cast(Sequence[Message], messages)]))

    def _length(self, settings: Settings) -> int:
        return settings.seq_length or self._sharded.source.seq_len

    def _request(self, number: int, prompt: Prompt, settings: Settings) -> Request:
        ids = self._ids(prompt, settings)
        require(
            ids.ndim == 1 and ids.size and np.issubdtype(ids.dtype, np.integer),
            "Each prompt must be a string, or a list of one or more token ids. Messages need chat=True.",
        )
        tokenizer, config = self._sharded.tokenizer, self._sharded.model.config
        require_in_vocabulary(ids, tokenizer.needed_ids if tokenizer else config.vocab_size, "A prompt")
        return Request(number, ids.tolist(), min(self._length(settings), ids.size + settings.out_seq_length))

    def _too_long(self, request: Request) -> Completion:
        return Completion(
            error=f"The prompt has {len(request.prompt)} tokens, and leaves no room within {request.limit}. "
            "Shorten it, or raise --seq-length."
        )

    def _completion(self, request: Request, rows: Rows, row: int, is_answer: bool) -> Completion:
        if rows.broken[row]:
            return Completion(error="The logits are not finite. Try --precision fp32, or an earlier step.")
        ids, tokenizer = rows.tokens[row, : rows.lengths[row]], self._sharded.tokenizer
        new, stops = ids[len(request.prompt) :].tolist(), self._decoder.stops
        has_stop_id = new[-1] in stops.ids
        finished = has_stop_id or stops.completes_string(ids)
        if tokenizer is None:
            return Completion(None, new, finished)
        # A stop id is no part of the text, even if the tokenizer does not know it as special.
        before, shown = [] if is_answer else list(request.prompt), new[:-1] if has_stop_id else new
        return Completion(_continuation(tokenizer, before, before + shown), new, finished)


def _continuation(tokenizer: Tokenizer, prompt: Sequence[int], whole: Sequence[int]) -> str:
    """The text that follows a prompt's. A character that the prompt only begins belongs to it."""
    # Alone, a continuation would lose its first space. The prompt as typed may differ from its decoding.
    before, text = tokenizer.decode(prompt), tokenizer.decode(whole)
    return text[len(os.path.commonprefix([before, text])) :]  # noqa: RUF071


def _fits(request: Request) -> bool:
    return len(request.prompt) < request.limit
