"""The ways in which `yalm generate` takes prompts and gives text, with the fields of Yandex's scripts."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from yalm_jax.console import messages, printable
from yalm_jax.data.conversations import ASSISTANT, MAX_MESSAGES, Message
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.errors import UserError, require
from yalm_jax.infer.generate import Generator, Settings

MAX_PROMPT_FILE_CHARS = 1 << 30
STOP = "stop"

log = logging.getLogger(__name__)


def continue_file(
    ready: Callable[[], Generator],
    settings: Settings,
    source: Path,
    out: Path | None,
    reader: Reader,
    suffix: str,
) -> None:
    """Continues each prompt of a JSON Lines file. Every input row gets an output row, in order."""
    out = out or source.with_name(f"{source.name}.out")
    require(source.is_file(), f'{source} is not a file. Give JSON lines such as {{"{reader.field}": "..."}}.')
    require(not (out.exists() and out.samefile(source)), f"{out} is the input. Choose another output file.")
    require(reader.field != suffix, "The prompt and the continuation need different fields.")
    records, chars, failed = [], 0, 0
    for record, text in reader.records(source):
        records.append((record, text))
        chars += len(text)
        require(
            chars <= MAX_PROMPT_FILE_CHARS, f"{source} has over {MAX_PROMPT_FILE_CHARS} characters. Split it."
        )
    require(records, f"{source} holds no prompts.")
    with _rows_to(out) as write:
        completions = ready().complete([text for _, text in records], settings)
        for (record, _), completion in zip(records, completions, strict=True):
            if record.get(suffix, "") is None:  # a row of ours that is being tried again
                record.pop("error", None)
            write(
                record | {suffix: completion.text} | ({"error": completion.error} if completion.error else {})
            )
            failed += completion.error is not None
    if failed:
        log.warning("%d row(s) have an `error` in the place of a continuation.", failed)
    log.info("Wrote %d row(s) to %s.", len(records), out)


def write_samples(ready: Callable[[], Generator], settings: Settings, count: int, out: Path | None) -> None:
    with _rows_to(out) as write:
        for completion in ready().complete([""] * count, settings):
            require(completion.error is None, str(completion.error))
            write(
                {"text": completion.text, "length": len(completion.tokens), "finished": completion.finished}
            )


def show_continuation(generator: Generator, settings: Settings, prompt: str, number: int = 0) -> None:
    # Yandex's tokenizer drops bytes that are not UTF-8 too.
    prompt = prompt.encode(errors="ignore").decode()
    _show(generator.stream(prompt, settings, number), "" if settings.chat else prompt)


def converse(generator: Generator, settings: Settings) -> None:
    """Continues each line by itself, or in a chat answers it as the next message."""
    history: list[Message] = []
    for number, line in enumerate(_typed_lines("a message" if settings.chat else "a prompt")):
        try:
            if settings.chat:
                history = _answer(generator, settings, [*history, {"role": "user", "content": line}], number)
            else:
                show_continuation(generator, settings, line, number)
        except UserError as error:
            log.error("%s", error)


def _answer(generator: Generator, settings: Settings, whole: list[Message], number: int) -> list[Message]:
    """Shows the answer to a conversation, and returns as much of that as fitted, with the answer."""
    kept = whole[-(MAX_MESSAGES // 2 - 1) :]
    while len(kept) > 1 and not generator.has_room(kept, settings):
        kept = kept[2:]
    answer = _show(generator.stream(kept, settings, number))
    if len(kept) < len(whole):
        log.info("The context is full, so the model no longer sees the oldest messages.")
    return [*kept, {"role": ASSISTANT, "content": answer}]


def _show(pieces: Iterable[str], start: str = "") -> str:
    """Prints a text as it comes, and returns it. `start` goes before it once there is any."""
    shown: list[str] = []
    for piece in pieces:
        print(printable(piece if shown else start + piece), end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)


def _typed_lines(each_is: str) -> Iterator[str]:
    """The lines of standard input that are not blank, until one says to stop."""
    if is_typed := sys.stdin.isatty():
        messages.print(f"Each line is {each_is}. `{STOP}` alone, or Ctrl-D, ends the program.")
    while True:
        if is_typed:
            messages.print(">>> ", end="")
        line = sys.stdin.buffer.readline()
        text = line.decode("utf-8-sig", errors="ignore").rstrip("\r\n")
        if not line or text.strip() == STOP:
            return
        if text.strip():
            yield text


@contextlib.contextmanager
def _rows_to(out: Path | None) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that writes a JSON line. A file's old content stays until the first call."""
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("ab") if out else contextlib.nullcontext(sys.stdout.buffer) as file:
        is_stale = bool(out and out.is_file())

        def write(row: dict[str, Any]) -> None:
            nonlocal is_stale
            if is_stale:
                file.truncate(0)
                is_stale = False
            file.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            file.flush()

        yield write
