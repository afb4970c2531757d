"""The files of a checkpoint, and the storage that holds them."""

from yalm_jax.excp.format import entropy, manifest, writer
from yalm_jax.excp.format.locking import confirm_hold
from yalm_jax.excp.format.steps import (
    COMMIT_MARKER,
    TEMPORARY,
    Step,
    copies_of,
    copy_step,
    find_steps,
    is_temporary,
    list_directories,
    list_steps,
    move_step,
    numbered,
    remove_item,
    remove_step,
    step_number,
    write_metadata,
)

__all__ = [
    "COMMIT_MARKER",
    "TEMPORARY",
    "Step",
    "confirm_hold",
    "copies_of",
    "copy_step",
    "entropy",
    "find_steps",
    "is_temporary",
    "list_directories",
    "list_steps",
    "manifest",
    "move_step",
    "numbered",
    "remove_item",
    "remove_step",
    "step_number",
    "write_metadata",
    "writer",
]
