"""The tables of `yalm ckpt ls`."""

from typing import TYPE_CHECKING

from rich.filesize import decimal

from yalm_jax.cli.display import DIVERGENCE_LEGEND
from yalm_jax.console import figure, new_table, printable, results

if TYPE_CHECKING:
    from yalm_jax.excp.tools.inventory import Inventory

MAX_SUBTREES = 12
ROLES = {"weight": "weights", "first": "first moment", "second": "second moment", None: "-"}


def print_inventory(inventory: "Inventory") -> None:
    _print_steps(inventory)
    if inventory.newest and inventory.subtrees:
        results.print(printable(f"\nStep {inventory.newest.step}, item {inventory.newest.item}:"))
        _print_subtrees(inventory)
    _print_totals(inventory)


def _print_steps(inventory: "Inventory") -> None:
    has_divergence = any(summary.previous_divergence for summary in inventory.checkpoints)
    fidelity = ["Divergence", "Previous"] if has_divergence else ["Error"]
    table = new_table("Step", "Item", "Kind", "Size", "Ratio", *fidelity, "Loss", "Needs")
    for summary in inventory.checkpoints:
        divergences = [figure(value, ".2g") for value in (summary.divergence, summary.previous_divergence)]
        table.add_row(
            *(str(summary.step), printable(summary.item), summary.kind, decimal(summary.bytes)),
            f"{summary.state_bytes / (summary.bytes or 1):.1f}x",
            *(divergences if has_divergence else [figure(summary.error, ".1%")]),
            figure(summary.loss_rise, "+.2%"),
            str(len(summary.needs)),
        )
    results.print(table)
    results.print(DIVERGENCE_LEGEND if has_divergence else "Error is the restored weights' relative error.")
    results.print("Loss is the rise in the probe's loss, if there was a probe.")
    results.print("Needs counts the earlier steps that a restore decodes.")
    for summary in inventory.checkpoints:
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
            f"{decimal(inventory.linked_bytes)}. `yalm ckpt copy` does not, and it shrinks such a copy."
        )
