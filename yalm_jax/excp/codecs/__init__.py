"""The codecs, which turn a weight and its moments into records."""

from yalm_jax.excp.codecs.protocol import Codec, Limits  # noqa: F401  # MOVED
from yalm_jax.excp.codecs.table import CodecName, choose_codec  # noqa: F401  # MOVED
