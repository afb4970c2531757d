"""Every import keeps to the layers of the design."""

import ast
import functools
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.quick

LAYERS = {
    "root": [],
    "storage": ["root"],
    "parallel.peers": ["root"],
    "excp.arrays": ["storage", "parallel.peers"],
    "excp.format": ["excp.arrays"],
    "excp.codecs": ["excp.format"],
    "excp.guessing": ["excp.arrays"],
    "excp.chain": ["excp.codecs", "excp.guessing"],
    "excp.history": ["excp.chain"],
    "excp.handler": ["excp.history"],
    "excp.managers": ["excp.handler"],
    "excp": ["excp.managers"],
    "excp.tools": ["excp"],
    "parallel": ["storage", "parallel.peers"],
    "model": ["parallel"],
    "optim": ["model"],
    "data": ["storage"],
    "config": ["optim", "data", "excp.tools"],
    "run": ["config"],
    "train": ["run"],
    "infer": ["convert"],
    "convert": ["run"],
    "report": ["run"],
    "plan": ["train"],
    "check": ["plan"],
    "ladder": ["plan"],
    "extend": ["config"],
    "__init__": ["extend", "train", "infer", "convert"],
    "cli": ["__init__", "check", "ladder", "report"],
    "__main__": ["cli"],
}
"""What lies directly below each part. A part may import itself and everything below it."""
ROOT_MODULES = {"console", "cores", "errors", "registry"}


def part_of(name):
    first, second, *_ = [*name.split(".")[1:], "", ""]
    if first in ROOT_MODULES:
        return "root"
    if f"{first}.{second}" in LAYERS:
        return f"{first}.{second}"
    return "__init__" if not first or first in exports("yalm_jax") - {"excp", "extend"} else first


def reach_of(part):
    return {part}.union(*map(reach_of, LAYERS[part]))


@functools.cache
def exports(package):
    file = ROOT / package.replace(".", "/") / "__init__.py"
    for node in ast.parse(file.read_text()).body if file.exists() else []:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return set(ast.literal_eval(node.value))
    return set()


def names_used(module, source):
    """The full names that a source imports from yalm_jax, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def violations(module, source):
    """The names that this module may not use. A package's own file is the module PACKAGE.__init__."""
    own = part_of(module) if module.startswith("yalm_jax.") else "cli"  # a script may use what a command may
    if own not in LAYERS:
        return [f"{module} has no layer"]

    ours = [name for name in names_used(module, source) if name.partition(".")[0] == "yalm_jax"]
    return [name for name in ours if part_of(name) not in reach_of(own)]


def test_every_import_keeps_to_the_layers():
    files = [*ROOT.glob("yalm_jax/**/*.py"), *ROOT.glob("scripts/**/*.py")]
    sources = {".".join(file.relative_to(ROOT).with_suffix("").parts): file.read_text() for file in files}
    assert {"yalm_jax.__init__", "yalm_jax.storage.paths", "yalm_jax.excp.handler"} <= sources.keys()
    assert not {module: found for module in sources if (found := violations(module, sources[module]))}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("yalm_jax.infer.load", "from yalm_jax.train.loop import Loop"),
        ("yalm_jax.infer.load", "def late():\n    import yalm_jax.train.loop"),
        ("yalm_jax.infer.load", "from ..train import loop"),
        ("yalm_jax.infer.load", "from yalm_jax import fit"),
        ("yalm_jax.storage.paths", "from yalm_jax.run import folder"),
        ("yalm_jax.storage.paths", "from yalm_jax.excp.format import Step"),
        ("yalm_jax.data.store", "from yalm_jax.excp.format import Step"),
        ("yalm_jax.model.__init__", "from yalm_jax import data"),
        ("yalm_jax.excp.handler", "from yalm_jax.parallel.layout import Layout"),
        ("yalm_jax.excp.format.steps", "from yalm_jax.excp.chain import Checkpoint"),
        ("yalm_jax.excp.__init__", "from yalm_jax.excp.tools import replay"),
        ("yalm_jax.unplaced", ""),
    ],
)
def test_a_violation_is_caught(module, source):
    assert len(violations(module, source)) == 1
