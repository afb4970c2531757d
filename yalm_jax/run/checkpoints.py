"""Reads a run's checkpoints."""

from typing import Any

import orbax.checkpoint as ocp

from yalm_jax import excp
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.format.steps import Step

CHAIN, EXACT = "default", "exact"


def restore_item(step: Step, item: str, target: Any) -> tuple[Any, str]:
    """The state, and its kind: exact, key or delta."""
    directory = f"{step.directory}/{item}"
    with ocp.Checkpointer(excp.Handler()) as checkpointer:
        state = checkpointer.restore(directory, args=excp.Restore(target))
    return state, Checkpoint(directory).manifest.kind
