"""Parts are registered once, and a plugin that cannot be imported is refused by name."""

import sys

import pytest

from yalm_jax.errors import UserError
from yalm_jax.registry import Registry, import_plugins

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


def test_a_definition_may_run_again_but_no_other_takes_its_name():
    parts = Registry("loss")
    for number in (1, 2):

        @parts.register("mine")
        def mine(number=number):
            return number

    assert parts["mine"]() == 2
    with pytest.raises(UserError, match="`mine` is already registered"):
        parts.register("mine")(lambda: 3)
    with pytest.raises(UserError, match=r'as in @register\("mine"\)'):
        parts.register(mine)  # as a decorator without a name does
    with pytest.raises(UserError, match="Register a class or a function"):
        parts.register("made")(mine())


@pytest.mark.parametrize("plugin", ["lab_parts.mlp", "lab_parts/mlp.py"])
def test_a_plugin_is_a_module_or_a_file(plugin, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "mlp", raising=False)
    (tmp_path / "lab_parts").mkdir()
    (tmp_path / "lab_parts/mlp.py").write_text("open('imported', 'a').write('once')")
    import_plugins([plugin, plugin])
    assert (tmp_path / "imported").read_text() == "once"


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ("lab_absent", "finds no module lab_absent"),
        ("lab_absent.parts", "finds no module lab_absent.parts"),
        ("lab_absent.py", "finds no file .*lab_absent.py"),
        ("json.py", "has the name of another module, json"),
        ("../parts", "takes a module such as"),
        ("", "takes a module such as"),
    ],
)
def test_a_plugin_that_is_not_there_is_refused(plugin, message, tmp_path):
    (tmp_path / "json.py").touch()
    with pytest.raises(UserError, match=message):
        import_plugins([plugin])


def test_a_plugins_own_error_keeps_its_traceback(tmp_path):
    (tmp_path / "lab_broken.py").write_text("import lab_absent")
    with pytest.raises(ModuleNotFoundError, match="lab_absent"):
        import_plugins(["lab_broken"])


def test_a_plugin_that_misses_a_file_is_named(tmp_path):
    (tmp_path / "lab_reading.py").write_text("open('absent.json')")
    with pytest.raises(UserError, match=r"plugin lab_reading has failed.*absent\.json"):
        import_plugins(["lab_reading"])
