"""The files of a checkpoint, and the storage that holds them."""

from yalm_jax.excp.format import entropy, manifest, writer
from yalm_jax.excp.format.locking import confirm_hold
from yalm_jax.excp.format.steps import (
    COMMIT_MARKER,
    Step,
    copies_of,
    list_directories,
    list_steps,
    remove_item,
    remove_step,
    step_number,
    write_metadata,
)

__all__ = [
    "COMMIT_MARKER",
    "Step",
    "confirm_hold",
    "copies_of",
    "entropy",
    "list_directories",
    "list_steps",
    "manifest",
    "remove_item",
    "remove_step",
    "step_number",
    "write_metadata",
    "writer",
]
