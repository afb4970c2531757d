"""The files of a checkpoint, and how steps are laid out."""

# ruff: noqa: F401, I001
from yalm_jax.excp.format.locking import confirm_hold  # MOVED
from yalm_jax.excp.format.steps import COMMIT_MARKER, Step, copies_of  # MOVED
from yalm_jax.excp.format.steps import list_directories, list_steps, remove_item  # MOVED
from yalm_jax.excp.format.steps import remove_step, step_number, write_metadata  # MOVED
