"""The tables of `yalm ckpt ls`."""

from typing import TYPE_CHECKING

from rich.filesize import decimal

from yalm_jax.console import figure, new_table, printable, results

if TYPE_CHECKING:
    from yalm_jax.excp.tools.inventory import CheckpointSummary, Inventory

MAX_SUBTREES = 12
ROLES = {"weight": "weights", "first": "first moment", "second": "second moment", None: "-"}


def print_inventory(inventory: "Inventory") -> None:
    for summary in inventory.checkpoints:
        _print_tensors(summary)
    _print_steps(inventory)
    if inventory.newest and inventory.subtrees:
        results.print(printable(f"\nStep {inventory.newest.step}, item {inventory.newest.item}:"))
        _print_subtrees(inventory)
    _print_totals(inventory)


def _print_tensors(summary: "CheckpointSummary") -> None:
    """Plain lines, since a table would fold the long names."""
    if summary.tensors:
        lines = [f"Step {summary.step}, item {summary.item}:", f"{'Error':>8} {'Change':>8}  Tensor"]
        for tensor in summary.tensors:
            lines.append(f"{figure(tensor.error, '.2%'):>8} {figure(tensor.change, '.2%'):>8}  {tensor.name}")
        results.print(printable("\n".join(lines)), end="\n\n")


def _print_steps(inventory: "Inventory") -> None:
    from yalm_jax.excp.tools.inventory import least_faithful

    has_divergence = any(summary.previous_divergence for summary in inventory.checkpoints)
    fidelity = ["KL", "Previous"] if has_divergence else []
    table = new_table("Step", "Item", "Kind", "Size", "Ratio", *fidelity, "Error", "Loss", "Needs")
    for summary in inventory.every:
        divergences = [figure(value, ".2g") for value in (summary.divergence, summary.previous_divergence)]
        table.add_row(
            *(str(summary.step), printable(summary.item), summary.kind, decimal(summary.bytes)),
            f"{summary.state_bytes / (summary.bytes or 1):.1f}x",
            *(divergences if has_divergence else []),
            figure(summary.error, ".1%"),
            figure(summary.loss_rise, "+.2%"),
            str(len(summary.needs)),
        )
    results.print(table)
    if has_divergence:
        results.print(
            "KL is the probe's estimate of the divergence from the true model to the restored one, in nats a "
            "token. Previous is the same for the checkpoint before."
        )
    results.print("Error is the worst tensor's, as a share of its norm, if the step records it.")
    if worst := least_faithful(inventory.checkpoints):
        results.print(printable(worst))
    if any(summary.tensors for summary in inventory.checkpoints):
        results.print(
            "Change is how far the true tensor has moved since the step before, by the same measure."
        )
    results.print("Loss is the rise in the probe's loss, if there was a probe.")
    results.print("Needs counts the earlier steps that a restore decodes.")
    for summary in inventory.every:
        if summary.problem or (summary.kind == "key" and summary.note):
            remark = summary.problem or f"a keyframe, because {summary.note}."
            results.print(f"Step {summary.step}: {printable(remark)}")


def _print_subtrees(inventory: "Inventory") -> None:
    table = new_table("Subtree", "Role", "In memory", "Stored", "Exact", "Unchanged")
    for subtree in inventory.subtrees[:MAX_SUBTREES]:
        shares = (
            part / (subtree.state_bytes or 1) for part in (subtree.exact_bytes, subtree.unchanged_bytes)
        )
        table.add_row(
            *(
                printable(subtree.path),
                ROLES[subtree.role],
                decimal(subtree.state_bytes),
                decimal(subtree.bytes),
            ),
            *(f"{share:.0%}" for share in shares),
        )
    results.print(table)
    if rest := inventory.subtrees[MAX_SUBTREES:]:
        results.print(f"{len(rest)} more take {decimal(sum(subtree.bytes for subtree in rest))}.")


def _print_totals(inventory: "Inventory") -> None:
    deltas = [summary for summary in inventory.checkpoints if summary.kind == "delta"]
    sizes = {
        "whole folder": (inventory.state_bytes, inventory.total_bytes - inventory.stock_bytes),
        "mean delta": (sum(delta.state_bytes for delta in deltas), sum(delta.bytes for delta in deltas)),
    }
    stated = ", ".join(f"{name} {size / stored:.1f}x" for name, (size, stored) in sizes.items() if stored)
    results.print(f"{decimal(inventory.total_bytes)} on disk. Against the states' own size: {stated or '-'}.")
    if stock := inventory.stock_steps:
        results.print(
            f"{len(stock)} step(s) from {stock[0]} to {stock[-1]} are stock Orbax checkpoints. "
            f"They take {decimal(inventory.stock_bytes)} of that, and count in no ratio."
        )
    if inventory.linked_bytes:
        results.print(
            f"Steps share files by hard links, so `cp -r` or an uploader would add "
            f"{decimal(inventory.linked_bytes)}. `yalm ckpt copy` does not, and it shrinks such a copy. "
            "With --portable, it writes one that has no links."
        )
