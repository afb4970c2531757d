"""The codecs, which turn a weight and its moments into records."""

from yalm_jax.excp.codecs.protocol import Codec, Limits
from yalm_jax.excp.codecs.table import CodecName, choose_codec

__all__ = ["Codec", "CodecName", "Limits", "choose_codec"]
