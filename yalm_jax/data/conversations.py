"""Reads a conversation from a record, in any of the forms that data sets use."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from yalm_jax.errors import UserError, require

Message = dict[str, Any]
ASSISTANT = "assistant"
LIST_FIELDS = "messages", "conversations", "conversation"
PAIR_FIELDS = "prompt", "completion"
MAX_MESSAGES, MAX_CHARS, MAX_DEPTH = 2048, 1 << 23, 64
_ROLES = {"human": "user", "gpt": ASSISTANT, "chatgpt": ASSISTANT, "model": ASSISTANT, "observation": "tool"}
"""Other data sets' names for the roles that templates know."""
_KNOWN_ROLES = "system", "user", ASSISTANT, "tool", "developer", "ipython"
_WEIGHT_FIELDS = "weight", "loss", "train", "training"
"""Other trainers' names for whether a message counts."""
_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
"""Templates and data sets differ in their name for it."""


class Conversation(NamedTuple):
    messages: list[Message]
    """As a template takes them: each has a `role`, and a string as its `content` unless it calls tools."""
    counted: Sequence[int] = ()
    """The places of the assistant's messages that count toward the loss."""
    tools: list[Any] | None = None
    chars: int = 0
    """Its size as JSON."""


def read_conversation(record: Any, field: str | None = None) -> Conversation:
    """The conversation in a record. `field` names its list of messages, if that has no usual name."""
    require(isinstance(record, dict), 'It is not an object. Write each one as {"messages": [...]}.')
    record = {key.strip().lower(): value for key, value in record.items() if value is not None}
    if (name := key_field(record, field)) is None:
        raise UserError(f"It {lacks_fields(record, field)}")
    if field or name in LIST_FIELDS:
        prompt, rest = [], _listed(record[name], name)
        # Data sets of preferences keep the question apart from each list of answers.
        if record.get("prompt") and _lacks_question(read_messages(rest)):
            prompt = _turns(record, "prompt", "user")
    else:
        prompt, rest = _turns(record, "prompt", "user"), _turns(record, "completion", ASSISTANT)
    messages = read_messages([*prompt, *rest])
    counted = [
        place
        for place, message in enumerate(messages)
        if place >= len(prompt) and message["role"] == ASSISTANT and _weight(message, place)
    ]
    require(counted, "It has no message of the assistant's to learn from. Mend or remove it.")
    opening = messages[0]["role"], messages[0].get("content")
    if (system := record.get("system") or record.get("system_prompt")) and opening != ("system", system):
        require(isinstance(system, str), "Its system prompt is not a string. Mend it.")
        require(messages[0]["role"] != "system", "It has two different system prompts. Remove one.")
        messages, counted = [{"role": "system", "content": system}, *messages], [n + 1 for n in counted]
    # Llama's template would announce even an empty list.
    tools = _listed(record.get("tools") or [], "tools") or None
    return Conversation(messages, counted, tools, _size([messages, tools]))


def key_field(names: Iterable[str], field: str | None = None) -> str | None:
    """The one of a record's fields that holds the assistant's turns, or None if it has no conversation."""
    given = {name.strip().lower(): name for name in names}
    usual = [*LIST_FIELDS, "completion"] if "prompt" in given else LIST_FIELDS
    return next((given[name] for name in ([field.lower()] if field else usual) if name in given), None)


def lacks_fields(names: Iterable[str], field: str | None = None) -> str:
    """What to say, after its place, of a record that has no `key_field`."""
    wanted = repr(field) if field else "`messages`, `conversations`, or `prompt` and `completion`"
    present = ", ".join(repr(name[:60]) for name in itertools.islice(names, 10)) or "none"
    return f"has no field {wanted}; its fields are: {present}. Name the list of messages with --field."


def fields_read(field: str | None = None) -> tuple[str, ...]:
    """The names of all that `read_conversation` may take from a record."""
    turns = (field.lower(), "prompt") if field else LIST_FIELDS + PAIR_FIELDS
    return "system", "system_prompt", "tools", *turns


def read_messages(given: Sequence[Any]) -> list[Message]:
    """Messages in the form that templates take, from that form or from ShareGPT's."""
    require(
        1 <= len(given) <= MAX_MESSAGES,
        f"A conversation must have from 1 to {MAX_MESSAGES:,} messages, not {len(given):,}.",
    )
    _size(messages := [_message(one, f"Message {number}") for number, one in enumerate(given, 1)])
    return messages


def map_strings(function: Callable[[str], str], value: Any, depth: int = 0) -> Any:
    """A JSON value with the function applied to each string in it, be that a key or a value."""
    require(depth <= MAX_DEPTH, f"The conversation nests over {MAX_DEPTH} levels deep. Mend or remove it.")
    if isinstance(value, dict):
        return {function(key): map_strings(function, inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_strings(function, inner, depth + 1) for inner in value]
    return function(value) if isinstance(value, str) else value


def _message(given: Any, name: str) -> Message:
    form = 'Write each as {"role": "user", "content": "..."}.'
    require(isinstance(given, dict), f"{name} is not an object. {form}")
    # A table gives every message the fields of all, with null where one lacks them.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    require(isinstance(message.get("role"), str), f"{name} has no role. {form}")
    role = message["role"].strip().lower()
    message["role"] = role = _ROLES.get(role, role)
    require(
        role in _KNOWN_ROLES,
        f"{name} has the role {role[:60]!r}, which may or may not be the assistant's. Use system, user, "
        "assistant or tool.",
    )
    if not message.get("tool_calls"):  # templates ask only whether the field is there
        message.pop("tool_calls", None)
    elif isinstance(message["tool_calls"], list):
        message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    if isinstance(parts := message.get("content"), list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
        require(
            all(isinstance(text, str) for text in texts), f"{name} has a part that is not text. Remove it."
        )
        message["content"] = "".join(map(str, texts))
    require(
        isinstance(message.get("content", "" if "tool_calls" in message else None), str),
        f"{name} has no text as its content. {form}",
    )
    if reasoning := next((message[key] for key in _REASONING_FIELDS if key in message), None):
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """A tool call whose arguments are an object. OpenAI's form has JSON text, which templates would quote."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_parsed_text(call["function"])}
    return _with_parsed_text(call)


def _with_parsed_text(function: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(arguments := json.loads(function.get("arguments", "")), dict):
            return function | {"arguments": arguments}
    return function


def _lacks_question(messages: list[Message]) -> bool:
    return messages[0]["role"] == ASSISTANT and all(message["role"] != "user" for message in messages)


def _weight(message: Message, place: int) -> bool:
    weight = next((message[key] for key in _WEIGHT_FIELDS if key in message), 1)
    require(weight in (0, 1), f"Message {place + 1} has a weight that is neither 0 nor 1. Mend it.")
    return bool(weight)


def _turns(record: dict[str, Any], name: str, role: str) -> list[Any]:
    if not isinstance(value := record[name], str):
        require(isinstance(value, list), f"Its field {name!r} is neither text nor a list. Mend it.")
        return value
    # That is how CSV writes a missing value.
    require(value.strip(), f"Its field {name!r} is empty. Mend or remove it.")
    return [{"role": role, "content": value}]


def _listed(value: Any, name: str) -> list[Any]:
    """A list, which a table may hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    require(isinstance(value, list), f"Its field {name!r} is not a list. Mend it.")
    return value


def _size(value: Any) -> int:
    """Its characters as JSON. It refuses what cannot be sent to a template."""
    try:
        (text := json.dumps(value, ensure_ascii=False)).encode()
    except UnicodeEncodeError:
        raise UserError("The conversation has half of a surrogate pair. Mend it.") from None
    except (TypeError, ValueError, RecursionError):
        raise UserError(
            "A message holds what JSON cannot, such as bytes or a date. Remove that field."
        ) from None
    require(len(text) <= MAX_CHARS, f"The conversation has over {MAX_CHARS:,} characters. Split it.")
    return len(text)
