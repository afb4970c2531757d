"""Keeps training from going on from what the codec `archive` stored."""

from yalm_jax.config.schema import ARCHIVE
from yalm_jax.errors import DamagedError
from yalm_jax.excp.chain import Checkpoint
from yalm_jax.excp.format import Step
from yalm_jax.run.checkpoints import CHAIN, EXACT


def is_archived(item: str) -> bool:
    """Whether that codec wrote the item in this directory. Damage is left for the restore to report."""
    try:
        return Checkpoint(item).manifest.codec == ARCHIVE
    except DamagedError:
        return False


def is_only_archived(step: Step) -> bool:
    return not step.has(EXACT) and is_archived(f"{step.directory}/{CHAIN}")


def explain_archived(step: int, run: str, steps: dict[int, Step]) -> str:
    """Why a step is refused, and which others can be had."""
    exact = [number for number, one in steps.items() if number != step and one.has(EXACT)]
    others = f"The newest exact step is {exact[-1]}." if exact else "The run has no exact step."
    return f"Step {step} of {run} is kept only by the codec `{ARCHIVE}`, too noisily to train on. {others}"
