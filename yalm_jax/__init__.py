"""YaLM pre-training in JAX. The public names are `load` and the `excp` package."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yalm_jax import excp
    from yalm_jax.infer.load import load

__all__ = ["excp", "load"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `yalm --help` does not import JAX and `excp` does not import Flax.
    if name == "load":
        return importlib.import_module("yalm_jax.infer.load").load
    if name == "excp":
        return importlib.import_module("yalm_jax.excp")
    raise AttributeError(f"module 'yalm_jax' has no attribute {name!r}")
