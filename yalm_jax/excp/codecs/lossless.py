"""The codec `lossless`. It takes no parameter, so every leaf is stored exactly and no step needs another."""

from yalm_jax.excp.codecs.protocol import Codec, Encoded


class LosslessCodec(Codec):
    is_lossy = False

    def bytes_per_parameter(self, keyframe: bool) -> float:
        return 10

    def encode(self, *_: object) -> Encoded:
        return Encoded()
