"""The codecs by name, and the decoding of any record that one of them wrote."""

from typing import Literal, TypeAlias

import numpy as np

from yalm_jax.errors import CheckpointError
from yalm_jax.excp.codecs.paper.codec import PaperCodec
from yalm_jax.excp.codecs.protocol import Codec, Coding, Encoded, Limits
from yalm_jax.excp.codecs.tiled.codec import TiledCodec
from yalm_jax.excp.codecs.tiled.search import Goal
from yalm_jax.excp.format.manifest import DROPPED, EXACT, Manifest, StoredArray
from yalm_jax.excp.format.pieces import Piece


class LosslessCodec(Codec):
    """It takes no parameter, so every leaf is stored exactly and no step needs another."""

    is_lossy = False

    def bytes_per_parameter(self, keyframe: bool) -> float:
        return 10

    def encode(self, *_: object) -> Encoded:
        return Encoded()


CODECS: dict[str, Codec] = {
    "resume": TiledCodec(
        Goal(
            bits=1.15,
            safe_error=0.015,
            max_loss_rise=0.007,
            max_divergence=0.017,
            nearness=15,
            max_coarseness=1.35,
            max_grid_step=1.95,
        )
    ),
    "archive": TiledCodec(
        Goal(bits=0.30, safe_error=0.03, max_loss_rise=0.011, max_divergence=0.1, nearness=5)
    ),
    "paper": PaperCodec(),
    "lossless": LosslessCodec(),
}
CodecName: TypeAlias = Literal[*CODECS]  # type: ignore[valid-type]


def choose_codec(name: str, limits: Limits | None = None) -> Codec:
    """The codec of this name, with the user's limits in place of its own."""
    if not (isinstance(name, str) and name in CODECS):
        raise CheckpointError(f"Unknown codec {name!r}. Choose one of: {', '.join(CODECS)}.")
    return CODECS[name].with_limits(limits) if limits and limits != Limits() else CODECS[name]


def require_decodable(manifest: Manifest) -> None:
    """Refuses a manifest that names a coding which no codec of this release writes."""
    known = {(name, role) for name, coding in _codings().items() for role in coding.roles}
    for leaf in manifest.arrays().values():
        if leaf.coding != EXACT and (leaf.coding, leaf.role) not in {*known, (DROPPED, "first")}:
            raise CheckpointError(
                f"The checkpoint uses an unknown coding, {leaf.coding[:40]!r}. Upgrade yalm-jax."
            )


def apply_record(leaf: StoredArray, piece: Piece, record: bytes, values: np.ndarray, restoring: bool) -> None:
    """Applies a lossy piece to its predecessor's fp32 values. An ancestor's is not `restoring`."""
    _codings()[leaf.coding].apply(leaf, piece, record, values, restoring)


def _codings() -> dict[str, Coding]:
    return {name: coding for codec in CODECS.values() for name, coding in codec.codings.items()}
