"""YaLM pre-training in JAX. The names in `__all__` are public, and the modules are not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yalm_jax import excp, extend
    from yalm_jax.convert.export.folder import export
    from yalm_jax.convert.yandex.importing import import_yalm
    from yalm_jax.infer.evaluate import evaluate
    from yalm_jax.infer.harness import HarnessModel  # noqa: F401 (it needs an extra, so `*` leaves it out)
    from yalm_jax.infer.load import load
    from yalm_jax.run.initial import init_model
    from yalm_jax.train.launch import fit

__all__ = ["evaluate", "excp", "export", "extend", "fit", "import_yalm", "init_model", "load"]
_MODULES = {
    "HarnessModel": "infer.harness",
    "evaluate": "infer.evaluate",
    "export": "convert.export.folder",
    "fit": "train.launch",
    "import_yalm": "convert.yandex.importing",
    "init_model": "run.initial",
    "load": "infer.load",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `yalm --help` does not import JAX and `excp` does not import Flax.
    if name in _MODULES:
        return getattr(importlib.import_module(f"yalm_jax.{_MODULES[name]}"), name)
    if name in ("excp", "extend"):
        return importlib.import_module(f"yalm_jax.{name}")
    raise AttributeError(f"module 'yalm_jax' has no attribute {name!r}")
