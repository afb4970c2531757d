"""What `yalm ckpt compress` says at its end: which steps are exact, and what the others have lost."""

from collections import defaultdict

from rich.filesize import decimal

from yalm_jax.console import printable, results
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import ROLE_NAMES
from yalm_jax.excp.format.steps import EXACT_COPY
from yalm_jax.excp.tools.inventory import CheckpointSummary, Inventory


def print_losses(inventory: Inventory, history: str) -> None:
    by_step = defaultdict(list)
    for summary in inventory.every:
        by_step[summary.step].append(summary)
    lossy = {step: items for step, summaries in by_step.items() if (items := _lossy_items(summaries))}
    if not lossy:
        results.print("\nNothing is lossy: every step comes back bit for bit.")
        return
    if exact := [step for step in by_step if step not in lossy]:
        size = sum(one.bytes for step in exact for one in by_step[step] if one.is_exact)
        results.print(f"\nExact, so that training goes on bit for bit: {_steps(exact)}, in {decimal(size)}.")
    else:
        results.print("\nNo step is exact, so keep an original to train on from.")
    summaries = [summary for items in lossy.values() for summary in items if not summary.problem]
    results.print(f"Lossy: {_steps(list(lossy))}.")
    for line in [*_of_weights(summaries), *_of_moments(summaries, history)]:
        results.print(printable(f"  {line}"))


def _lossy_items(summaries: list[CheckpointSummary]) -> list[CheckpointSummary]:
    exact = {one.item.removesuffix(f"/{EXACT_COPY}") for one in summaries if one.is_exact}
    return [one for one in summaries if one.item.removesuffix(f"/{EXACT_COPY}") not in exact]


def _steps(numbers: list[int]) -> str:
    if len(numbers) > 4:
        return f"{len(numbers)} steps from {numbers[0]} to {numbers[-1]}"
    return f"step{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _of_weights(summaries: list[CheckpointSummary]) -> list[str]:
    lines = []
    if with_error := [one for one in summaries if one.error]:
        worst = max(with_error, key=lambda one: one.error or 0)
        lines.append(
            f"Weights are off by at most {worst.error:.2%} of a tensor's norm ({worst.worst_tensor}, "
            f"step {worst.step})."
        )
    if unknown := sorted({one.step for one in summaries if one.error is None and one.kind == "delta"}):
        lines.append(f"The weights are approximate in {_steps(unknown)}, and their errors were not recorded.")
    if probed := [one for one in summaries if one.divergence]:
        worst = max(probed, key=lambda one: one.divergence or 0)
        lines.append(
            f"Predictions differ by a KL of at most {worst.divergence:.2g} nats a token (step {worst.step})."
        )
    if unprobed := sorted({one.step for one in with_error if one.divergence is None}):
        lines.append(f"The effect on predictions was not measured for {_steps(unprobed)}.")
    return lines


def _of_moments(summaries: list[CheckpointSummary], history: str) -> list[str]:
    """Goes by the newest of these steps, since a codec treats the moments of all alike."""
    fates = {}
    for summary in (one for one in summaries if one.step == summaries[-1].step):
        checkpoint = Checkpoint(f"{history}/{summary.step}/{summary.item}")
        dropped = checkpoint.manifest.dropped()
        for path, array in checkpoint.manifest.arrays().items():
            if array.role in ("first", "second") and checkpoint.is_lossy(path):
                fates[array.role] = "come back as zeros" if path in dropped else "are approximate"
    return [f"The {ROLE_NAMES[role]} {fate}." for role, fate in sorted(fates.items())]
