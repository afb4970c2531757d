"""Tables of parts by name. Configs and stored runs hold the names, and never say where the code is."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

from yalm_jax.errors import UserError, require

T = TypeVar("T")


class Registry(Generic[T]):
    """The parts of one kind: ours, and those that a user's module has registered.

    Args:
      kind: what a message calls such a part, as in "feed-forward".
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._parts: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """Gives a decorator that enters a class or a function under this name."""
        require(
            isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII),
            f"The name of a {self._kind} must be a word of letters, digits, - and _, not {name!r:.80}. "
            'Give it to the decorator, as in @register("mine").',
        )

        def enter(part: T) -> T:
            require(callable(part), f"Register a class or a function as `{name}`, not {part!r:.80}.")
            # A notebook's cell may run again, and a file may be both the main program and a plugin.
            known = self._parts.get(name, part)
            require(
                _origin(known) == _origin(part),
                f"The {self._kind} `{name}` is already registered by {getattr(known, '__module__', known)}. "
                "Choose another name.",
            )
            self._parts[name] = part
            return part

        return enter

    def __getitem__(self, name: str) -> T:
        require(
            name in self._parts,
            f"No {self._kind} is registered as `{name}`. Choose one of: {', '.join(self._parts) or 'none'}. "
            "If it is your own, name its module with --plugin, or import that in your program.",
        )
        return self._parts[name]


def _origin(part: object) -> tuple[str | None, str | None]:
    """The file and the name of a definition."""
    name = getattr(part, "__module__", "")
    file = getattr(sys.modules.get(name), "__file__", None)
    return os.path.realpath(file) if file else name, getattr(part, "__qualname__", None)


def import_plugins(plugins: Iterable[str] | None) -> None:
    """Imports the modules that a user named, each by its name or as the path of a .py file."""
    for plugin in plugins or ():
        if plugin.endswith(".py"):
            _import_file(Path(plugin).expanduser().resolve())
        else:
            _import_module(plugin, os.getcwd())


def _import_file(file: Path) -> None:
    require(file.is_file(), f"--plugin finds no file {file}. Check its path on this host.")
    module = _import_module(file.stem, str(file.parent))
    require(
        Path(module.__file__ or "").resolve() == file,
        f"{file} has the name of another module, {file.stem}. Rename the file.",
    )


def _import_module(name: str, folder: str) -> ModuleType:
    require(
        re.fullmatch(r"[\w-]+(\.[\w-]+)*", name),
        f"--plugin takes a module such as my_lab.parts, or a file such as parts.py, not {name!r}.",
    )
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's data.py or test.py hides no installed package
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        is_the_plugin = f"{name}.".startswith(f"{error.name}.")
        if not is_the_plugin:  # an import within it, which the traceback shows
            raise
        raise UserError(f"--plugin finds no module {name}. Install it, or give its file's path.") from None
    except OSError as error:  # the command line shows these without a traceback
        raise UserError(f"The plugin {name} has failed: {error}") from error
