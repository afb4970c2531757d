"""ExCP (arXiv 2406.11257) as an Orbax handler: checkpoints stored as quantized residuals.

This package stands alone: it loads neither Flax nor the trainer. The names below are its public surface.
What its subpackages export is for the rest of yalm_jax, and may change.
"""

from yalm_jax.errors import CheckpointError
from yalm_jax.excp import managers
from yalm_jax.excp.arrays.roles import Roles
from yalm_jax.excp.arrays.seeded import Normal
from yalm_jax.excp.chain.chain import Chain
from yalm_jax.excp.format.locking import lock
from yalm_jax.excp.handler import Handler, Restore, Save
from yalm_jax.excp.history.retention import KeepAncestors

managers.install()

__all__ = [
    "Chain",
    "CheckpointError",
    "Handler",
    "KeepAncestors",
    "Normal",
    "Restore",
    "Roles",
    "Save",
    "lock",
]
