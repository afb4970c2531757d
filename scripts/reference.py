"""Writes the manual's reference of commands and keys from the code. A test fails until that is done.

    python -m scripts.reference

It fills each part of a page that lies between `<!-- generated: WHAT -->` and `<!-- end -->`.
"""

import fnmatch
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import typer.main

from yalm_jax.cli import app
from yalm_jax.config.parse import flatten_config, show_value
from yalm_jax.config.schema import Config
from yalm_jax.model.families import FAMILY_KEYS

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "docs/reference/commands.md", ROOT / "docs/reference/configuration.md"
GENERATED = re.compile(r"(<!-- generated: (\w+) ?(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def regenerated(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        lines = (
            commands(typer.main.get_command(app), "yalm", {}) if match[2] == "commands" else keys(match[3])
        )
        return "\n".join([match[1], *lines, match[4]])

    return GENERATED.sub(fill, page)


def row(*cells: str) -> str:
    return f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in cells)} |"


def commands(command: Any, name: str, described: dict[str, str]) -> Iterator[str]:
    """Each command's section. `described` gives each earlier row's command, so that none is repeated."""
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from commands(subcommand, f"{name} {word}", described)
        return
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    options = [one for one in command.params if one.param_type_name == "option"]
    needed = [f"{one.opts[0]} {one.name.upper()}" for one in options if one.required]
    yield from (f"## {name}", "", " ".join(["   ", name, *map(placeholder, arguments), *needed]), "")
    yield from (command.help, "")
    labels_by_command: dict[str, list[str]] = {}
    rows = []
    for one in arguments + options:
        meaning, _, default = one.help.removesuffix("]").partition("  [default: ")
        if not default and one.default is not None and one.default is not False:
            default = f"`{one.default}`"
        label = ", ".join(f"`{name}`" for name in (one.opts if one in options else [one.name.upper()]))
        first = described.setdefault(line := row(label, default, meaning), name)
        if first == name:
            rows.append(line)
        else:
            labels_by_command.setdefault(first, []).append(label)
    if rows:
        yield from (row("Argument", "Default", "Meaning"), "|---|---|---|", *rows, "")
    for first, labels in labels_by_command.items():
        yield from (f"As in [{first}](#{first.replace(' ', '-')}): {', '.join(labels)}.", "")


def placeholder(argument: Any) -> str:
    word = argument.name.upper() + ("..." if argument.nargs < 0 else "")
    return word if argument.required else f"[{word}]"


def keys(selection: str) -> Iterator[str]:
    """A table of keys. Each word of `selection` is a pattern, or FIRST:LAST in the order of the code."""
    defaults = flatten_config(Config())
    # For the options that a family sets, the manual has the default family's values.
    defaults |= {f"model.{key}": getattr(Config().model.architecture, key) for key in FAMILY_KEYS}
    defaults["run_dir"] = "runs/NAME"
    names = list(defaults)
    yield from (row("Key", "Default", "Meaning"), "|---|---|---|")
    for word in selection.split():
        first, _, last = word.partition(":")
        for key in names[names.index(first) : names.index(last) + 1] if last else fnmatch.filter(names, word):
            default = "unset" if defaults[key] is None else show_value(defaults[key]).replace('"', "")
            yield row(f"`{key}`", default if default == "unset" else f"`{default}`", meaning_of(key))
    yield ""


def meaning_of(key: str) -> str:
    """The docstring under the key's field."""
    section, _, name = key.rpartition(".")
    owner = type(getattr(Config(), section)) if section else Config
    docstring = module(owner.__module__)[owner.__name__][name].docstring
    if docstring is None:
        raise SystemExit(f"Describe the key {key} in a docstring under its field.")
    return docstring.value


@functools.cache
def module(name: str) -> griffe.Module:
    file = ROOT / f"{name.replace('.', '/')}.py"
    return griffe.visit(name, file, file.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
