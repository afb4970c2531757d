"""Series of checkpoints: saving against a parent, retention, and restoring."""

from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.chain.leaves import assemble, own_share
from yalm_jax.excp.chain.pending import PendingItem
from yalm_jax.excp.chain.probing import Evaluate
from yalm_jax.excp.chain.reader import Checkpoint, plan_reads
from yalm_jax.excp.chain.restore import (
    describe_loss,
    open_and_restore,
    require_match,
    restore_item,
    stored_snapshot,
)
from yalm_jax.excp.chain.verify import Verifier, explain_damage
from yalm_jax.excp.chain.writer import KEYFRAME_EVERY

__all__ = [
    "KEYFRAME_EVERY",
    "Checkpoint",
    "Evaluate",
    "PendingItem",
    "Verifier",
    "assemble",
    "describe_loss",
    "explain_damage",
    "open_and_restore",
    "own_share",
    "plan_reads",
    "require_match",
    "restore_item",
    "stored_snapshot",
    "writer_of",
]
