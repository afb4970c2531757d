"""A folder of checkpoints: its steps, which copy of a step is read, and what is added and dropped."""

from yalm_jax.excp.format.steps import CHAIN, EXACT_COPY, saved_copies
from yalm_jax.excp.history import marks
from yalm_jax.excp.history.copies import Copies, DroppedError, in_order, is_archived, states_of
from yalm_jax.excp.history.folder import History
from yalm_jax.excp.history.retention import Retention, needs_of, retain

__all__ = [
    "CHAIN",
    "EXACT_COPY",
    "Copies",
    "DroppedError",
    "History",
    "Retention",
    "in_order",
    "is_archived",
    "marks",
    "needs_of",
    "retain",
    "saved_copies",
    "states_of",
]
