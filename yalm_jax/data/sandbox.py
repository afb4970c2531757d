"""Renders a chat template, which is a stranger's program, where it can do no harm.

Jinja's sandbox keeps it from Python's objects and from files. Only a process of its own can also bound its
time and its memory.
"""

import contextlib
import json
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

from yalm_jax.console import printable
from yalm_jax.errors import UserError, require

MAX_TEMPLATE_CHARS, MAX_TEXT_CHARS = 1 << 20, 1 << 24
MAX_SECONDS, MAX_BYTES = 10.0, 1 << 30
"""The processor time of one rendering, and the memory of the process."""
_WORKER = Path(__file__).with_name("sandbox_worker.py")


class Sandbox:
    """Renders one template, for one thread. Its process starts when needed, and ends with this object."""

    def __init__(self, source: str) -> None:
        require(
            len(source) <= MAX_TEMPLATE_CHARS,
            f"The chat template has over {MAX_TEMPLATE_CHARS:,} characters. Check that it is one.",
        )
        self._source = source
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, variables: dict[str, Any]) -> str:
        requests = [variables]
        # A process that owes an answer, as after Ctrl-C, must not be asked again.
        process, self._process = self._process, None
        if process is None:
            process = subprocess.Popen(
                [sys.executable, "-P", str(_WORKER)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for its parent, and it ends when its input does
            )
            weakref.finalize(self, _end, process)
            limits = {"seconds": MAX_SECONDS, "bytes": MAX_BYTES, "chars": MAX_TEXT_CHARS}
            requests.insert(0, {"source": self._source, **limits})
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.writelines(f"{json.dumps(request)}\n".encode() for request in requests)
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            if (status := process.wait()) == -signal.SIGPROF:
                raise UserError(f"The chat template ran for over {MAX_SECONDS:g} s. Check that it is sound.")
            raise ChildProcessError(f"The process that renders the chat template ended with status {status}.")
        self._process, answer = process, json.loads(line)
        if "error" in answer:
            raise UserError(f"The chat template fails: {printable(answer['error']).rstrip('.')}.")
        return answer["text"]


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
