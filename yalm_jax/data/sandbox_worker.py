"""The program that renders a chat template for `sandbox.py`, with the settings that transformers uses.

It runs as a script and imports nothing of the package, so that it starts quickly. Each line of its input is a
JSON request, and each line of its output the answer. The first request holds the template and the limits.
"""

import contextlib
import datetime
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils


class _GenerationTag(jinja2.ext.Extension):
    """Renders what lies between `generation` and `endgeneration` like any other text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(jinja2.utils.Namespace):
    """Hides names such as `__html__`, which libraries would call without asking the sandbox."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__class__", "_Namespace__attrs"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    now = datetime.datetime.now()  # one conversation's renderings must agree, even at midnight
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: now.strftime(format),
        namespace=_PublicNamespace,
        dict=lambda *pairs, **named: dict(*pairs, **named),  # and not the class, with its methods
    )
    return environment.from_string(source)


def main() -> None:
    settings, template = json.loads(sys.stdin.readline()), None
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and a job's may be lower
        resource.setrlimit(resource.RLIMIT_AS, (settings["bytes"], settings["bytes"]))
    for line in sys.stdin:
        # This signal ends the process, even in the middle of a huge multiplication.
        signal.setitimer(signal.ITIMER_PROF, settings["seconds"])
        try:
            template = template or _compile(settings["source"])
            text = template.render(json.loads(line))
            if len(text) > settings["chars"]:
                _refuse(f"it writes over {settings['chars']:,} characters")
            text.encode()  # half of a surrogate pair is no text
            answer = {"text": text}
        except MemoryError:
            answer = {"error": f"it needs over {settings['bytes'] >> 20:,} MiB of memory"}
        except Exception as error:  # a template can raise any
            answer = {"error": str(error)[:300] or type(error).__name__}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
