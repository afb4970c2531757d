"""Llama and GPT-NeoX as `transformers` has them built in, in both directions."""

from yalm_jax.convert.native.config import native_config
from yalm_jax.convert.native.tensors import native_tensors

__all__ = ["native_config", "native_tensors"]
