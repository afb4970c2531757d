"""Turns conversations into token ids by a tokenizer's chat template, and finds the assistant's turns.

A turn is found by rendering the conversation again with a placeholder for that message. What the two
renderings have in common, before it and after its end token, is not the turn. So a template needs no
`generation` tags, and may write a turn in another way once others follow it.
"""

import functools
import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from yalm_jax.console import printable
from yalm_jax.data.conversations import ASSISTANT, Conversation, Message, map_strings, read_messages
from yalm_jax.data.markers import Markers, any_of, placeholder
from yalm_jax.data.sandbox import Sandbox
from yalm_jax.data.tokenizer import SentencePieceTokenizer, Tokenizer, with_carried
from yalm_jax.errors import UserError, require

_QUESTION = {"role": "user", "content": placeholder(9_000_001)}
_ANSWER = {"role": ASSISTANT, "content": placeholder(9_000_000)}
_FIRST_MESSAGE = 8_000_000
"""The numbers of these placeholders lie above all ids, which number those for markers."""
_OTHER_TEMPLATE = "Use a template that writes each message once, and a special token after each answer."

log = logging.getLogger(__name__)


class TurnForm(NamedTuple):
    """What a template writes around the text of the assistant's last turn."""

    lead_in: str
    """It lies between the generation prompt and the text, so the model has to write it too."""
    end: str
    """The name of the token that ends the turn."""


class ChatTemplate:
    """A tokenizer's chat template, for one thread. It runs in a sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "The tokenizer has no chat template. Use that of a chat model, or put a template in "
                "chat_template.jinja beside the tokenizer's file."
            )
        require(
            not _has_other_spaces(tokenizer),
            "After a special token, transformers places spaces otherwise than this tokenizer.model does. Use "
            "the model's tokenizer.json, which `save_pretrained` writes if there is none.",
        )
        self._tokenizer, self._sandbox = tokenizer, Sandbox(tokenizer.chat_template)
        # Gemma has added tokens for runs of blanks.
        self._added = {name: token for name, token in tokenizer.added_tokens.items() if name.strip()}

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which a model writes its answer to these messages."""
        _, text = self._hidden(Conversation(read_messages(messages)), add_generation_prompt=True)
        return np.concatenate(self._markers.encode(text).runs).tolist()

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """A conversation's ids, and its loss mask, which is true in its counted turns and at their ends."""
        conversation, text = self._hidden(conversation)
        self._require_all_written(conversation, text)
        edges = [
            edge for place in conversation.counted for edge in self._find_turn(conversation, place, text)
        ]
        require(
            edges == sorted(edges), f"The chat template mixes up the assistant's turns. {_OTHER_TEMPLATE}"
        )
        encoded = self._markers.encode(text)
        ids, edges = np.concatenate(encoded.runs), self._markers.tokens_before(encoded, edges)
        require(edges[0], "Nothing comes before the assistant's first word. Begin with another's message.")
        loss_mask = np.zeros(len(ids), bool)
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            loss_mask[start:stop] = True
        return ids, loss_mask

    @functools.cached_property
    def turn_form(self) -> TurnForm:
        """It refuses a template on which no model could learn to answer and to stop."""
        asked = self._render(Conversation([_QUESTION]), add_generation_prompt=True)
        before, *after = self._render(Conversation([_QUESTION, _ANSWER])).split(_ANSWER["content"])
        _, is_written, header = before.rpartition(_QUESTION["content"])
        require(
            is_written and len(after) == 1,
            f"The chat template does not write a question and then its answer. {_OTHER_TEMPLATE}",
        )
        end = any_of(self._added).match(after[0].lstrip())
        if end is None:
            raise UserError(
                "The chat template writes no special token after an answer, so a model would not learn to "
                f"stop. {_OTHER_TEMPLATE}"
            )
        prompted = asked.rpartition(_QUESTION["content"])[2]
        given = os.path.commonprefix([header, prompted])  # noqa: RUF071 (they are not paths)
        return TurnForm(header[len(given) :], end[0])

    @functools.cached_property
    def _special(self) -> Markers:
        """The tokens that no message may write. Others, such as Qwen3's `<think>`, are an answer's own."""
        tokenizer, names = self._tokenizer, list(self._added)
        named = {
            *map(self._added.get, filter(_is_text, tokenizer.special_tokens.values())),
            *tokenizer.stop_ids,
        }
        is_special = {
            name: self._added[name] in named or self._added[name] not in ids
            for name, ids in zip(names, tokenizer.encode(names), strict=True)
        }
        return Markers(tokenizer, {name: token for name, token in self._added.items() if is_special[name]})

    @functools.cached_property
    def _markers(self) -> Markers:
        """Those, and all that the template writes around a question: DeepSeek's are not marked as special."""
        asked = self._render(Conversation([_QUESTION]), add_generation_prompt=True)
        written = {name: self._added[name] for name in any_of(self._added).findall(asked)}
        return Markers(self._tokenizer, self._special.ids | written)

    def _render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        given = {"messages": conversation.messages, "tools": conversation.tools, "documents": None}
        return self._sandbox.render(
            {**self._tokenizer.special_tokens, **given, "add_generation_prompt": add_generation_prompt}
        )

    def _hidden(self, given: Conversation, add_generation_prompt: bool = False) -> tuple[Conversation, str]:
        """The conversation with placeholders for the markers that it spells, and its rendering."""
        messages = [
            map_strings((self._special if message["role"] == ASSISTANT else self._markers).hide, message)
            for message in given.messages
        ]
        hidden = given._replace(messages=messages, tools=map_strings(self._markers.hide, given.tools))
        text = self._render(hidden, add_generation_prompt)
        require(
            hidden == given or self._markers.reveal(text) == self._render(given, add_generation_prompt),
            "A message spells a special token, and the chat template acts on that. Remove it from the text.",
        )
        return hidden, text

    def _require_all_written(self, conversation: Conversation, text: str) -> None:
        """Refuses a template that passes over the tools, a message, or a part of the last answer."""
        messages = conversation.messages
        require(
            not conversation.tools or text != self._render(conversation._replace(tools=None)),
            "The chat template leaves out the list of tools. Describe them in the system prompt and remove "
            "the field `tools`, or use a template that knows tools.",
        )
        # Placeholders are found even if the template changes a text, as by quoting it.
        marks = {
            place: placeholder(_FIRST_MESSAGE + place)
            for place, message in enumerate(messages)
            if message["role"] != ASSISTANT and message.get("content", "").strip()
        }
        marked = [one | {"content": marks[n]} if n in marks else one for n, one in enumerate(messages)]
        written = self._render(conversation._replace(messages=marked))
        for place, mark in marks.items():
            require(
                mark in written,
                f"The chat template leaves out message {place + 1}, of the role {messages[place]['role']}. "
                "Move its text into a user's message, or remove it.",
            )
        # Earlier answers lose their reasoning on purpose, as they do when the model is served.
        answer = messages[-1].get("content", "") if messages[-1]["role"] == ASSISTANT else ""
        require(
            "".join(answer.split()) in "".join(text.split()),
            "The chat template leaves out a part of the last answer, such as its reasoning. Remove that "
            "part, or use a template that writes it.",
        )

    def _find_turn(self, conversation: Conversation, place: int, text: str) -> tuple[int, int]:
        """Where an assistant's message begins in the conversation's text, and where its end token ends."""
        messages, (lead_in, last_end) = conversation.messages, self.turn_form
        doubt = f"Cannot tell where the chat template writes message {place + 1}. {_OTHER_TEMPLATE}"
        replaced = conversation._replace(messages=[*messages[:place], _ANSWER, *messages[place + 1 :]])
        try:
            before, *after = self._render(replaced).split(_ANSWER["content"])
        except UserError:  # some take a tool's result only after a call
            raise UserError(doubt) from None
        end = self._markers.pattern.match(after[0].lstrip()) if len(after) == 1 else None
        if end is None or not (end[0] == last_end or self._added[end[0]] in self._tokenizer.stop_ids):
            raise UserError(doubt)
        before, rest = before.removesuffix(lead_in), end.string[end.end() :]
        start, stop = len(before), len(text) - len(rest)
        turn = text[start:stop]
        require(text == before + turn + rest and turn.endswith(tuple(self._markers.ids)), doubt)
        require(
            all(name in turn for name in _called(messages[place])),
            f"The chat template leaves out the tool calls of message {place + 1}. Write them into its "
            "content, or use a template that knows tools.",
        )
        return start, stop


def with_end_of_turn(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer of a model that learns its template, and so must stop at the token that ends a turn.

    A base model may have a template, and yet stop only at the end of a document.
    """
    name = ChatTemplate(tokenizer).turn_form.end
    if (end := tokenizer.added_tokens[name]) in tokenizer.stop_ids:
        return tokenizer
    log.info(
        "A model that is trained on this store will also stop at %s, which ends a turn.", printable(name)
    )
    return with_carried(tokenizer, tokenizer.carried.stopping_at([*tokenizer.stop_ids, end]))


def _has_other_spaces(tokenizer: Tokenizer) -> bool:
    """Whether SentencePiece puts a space before each stretch of text, and transformers would not run it."""
    kind = str((tokenizer.carried.options or {}).get("tokenizer_class"))
    is_converted = tokenizer.carried.verbatim or kind.startswith("LlamaTokenizer")
    return isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.starts_with_space and is_converted


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _called(message: Message) -> list[str]:
    """The names of the tools that a message calls."""
    calls = message.get("tool_calls", [])
    calls = calls if isinstance(calls, list) else [None]
    functions = [one.get("function") or one if isinstance(one, dict) else None for one in calls]
    require(
        all(isinstance(one, dict) and _is_text(one.get("name")) for one in functions),
        'Write `tool_calls` as a list of {"function": {"name": "...", "arguments": {...}}}.',
    )
    return [one["name"] for one in functions if one]
