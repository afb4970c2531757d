"""What holds for the package as a whole."""

import subprocess
import sys
from importlib.metadata import version

from typer.testing import CliRunner

from yalm_jax.cli import app


def test_the_command_names_its_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"yalm-jax {version('yalm-jax')}\n")


def test_help_imports_nothing_heavy():
    script = "import sys, yalm_jax.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "typer" in modules.split()
    assert not {"jax", "numpy", "tensorstore", "etils"} & set(modules.split())


def test_the_trainer_leaves_pytorch_alone(tmp_path):
    (tmp_path / "torch.py").write_text("print('imported')")
    program = "import yalm_jax.train.launch; print('ready'); import torch"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.split() == ["ready", "imported"]
