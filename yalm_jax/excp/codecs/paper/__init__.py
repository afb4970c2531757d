"""The codec of the ExCP paper."""

from yalm_jax.excp.codecs.paper import codec, histogram

__all__ = ["codec", "histogram"]
