"""The codecs by name, and the decoding of any record that one of them wrote."""

from typing import Literal, TypeAlias

import numpy as np

from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.codecs.lossless import LosslessCodec
from yalm_jax.excp.codecs.paper.codec import PaperCodec
from yalm_jax.excp.codecs.protocol import Codec, Coding
from yalm_jax.excp.codecs.tiled.budget import TiledCodec
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import entropy
from yalm_jax.excp.format.manifest import DROPPED, EXACT, Location, Manifest, StoredArray

CODECS: dict[str, Codec] = {
    "resume": TiledCodec(bits=1.28, max_loss_rise=0.007, max_error=0.08, unbiased=True),
    "archive": TiledCodec(bits=0.30, max_loss_rise=0.011, max_error=0.10, unbiased=False),
    "paper": PaperCodec(),
    "lossless": LosslessCodec(),
}
CodecName: TypeAlias = Literal[*CODECS]  # type: ignore[valid-type]


def choose_codec(name: str, bits: float | None = None, max_loss_rise: float | None = None) -> Codec:
    """The codec of this name, with the user's limits in place of its own."""
    if not (isinstance(name, str) and name in CODECS):
        raise CheckpointError(f"Unknown codec {name!r}. Choose one of: {', '.join(CODECS)}.")
    if bits is None and max_loss_rise is None:
        return CODECS[name]
    return CODECS[name].with_limits(bits, max_loss_rise)


def require_decodable(manifest: Manifest) -> None:
    """Refuses a manifest that names a coding which no codec of this release writes."""
    known = {(name, role) for name, coding in _codings().items() for role in coding.roles}
    for leaf in manifest.arrays().values():
        if leaf.coding != EXACT and (leaf.coding, leaf.role) not in {*known, (DROPPED, "first")}:
            raise CheckpointError(
                f"The checkpoint uses an unknown coding, {leaf.coding[:40]!r}. Upgrade yalm-jax."
            )


def add_decoded(
    leaf: StoredArray, piece: Location, record: bytes, values: np.ndarray, restoring: bool
) -> None:
    """Adds a lossy piece to a vector of fp32 values. `restoring` is false for an ancestor's."""
    _codings()[leaf.coding].add(leaf, piece, record, values, restoring)


def decode(leaf: StoredArray, piece: Location, record: bytes, restoring: bool) -> np.ndarray:
    """Decodes one piece's record into a vector. For a weight's residual, that is not yet the weight."""
    size = boxes.size(piece.box)
    if leaf.coding == EXACT:
        return entropy.unpack_exact(record, leaf.dtype, size)
    values = np.full(size, -0.0, np.float32)
    add_decoded(leaf, piece, record, values, restoring)
    return values


def _codings() -> dict[str, Coding]:
    return {name: coding for codec in CODECS.values() for name, coding in codec.codings.items()}
