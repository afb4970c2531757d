"""Series of checkpoints: saving against a parent, and restoring."""

# ruff: noqa: F401, I001
from yalm_jax.excp.chain.chain import writer_of  # MOVED
from yalm_jax.excp.chain.leaves import assemble, own_share  # MOVED
from yalm_jax.excp.chain.pending import PendingItem  # MOVED
from yalm_jax.excp.chain.probing import Evaluate  # MOVED
from yalm_jax.excp.chain.reader import Checkpoint, plan_reads  # MOVED
from yalm_jax.excp.chain.restore import describe_loss, open_and_restore, require_match  # MOVED
from yalm_jax.excp.chain.restore import restore_item, stored_snapshot  # MOVED
from yalm_jax.excp.chain.verify import Verifier, explain_damage  # MOVED
from yalm_jax.excp.chain.writer import KEYFRAME_EVERY  # MOVED
