"""A plan, on the terminal."""

import math
import shlex

from rich.filesize import decimal

from yalm_jax.console import new_table, results
from yalm_jax.plan.compiled import CompiledPlan
from yalm_jax.plan.estimate import Plan
from yalm_jax.plan.search import Candidate
from yalm_jax.plan.storage import Grace

SHOWN_MESHES = 10


def show_plan(plan: Plan, ranked: list[Candidate] | None, compiled: CompiledPlan | None) -> None:
    """Prints a plan, with the outcomes of --search and --compile where there are any."""
    results.print(f"{plan['parameters']:,} parameters on {plan['target']}")
    if ranked is not None:
        _show_search(ranked)
    if "problem" in plan:
        results.print(f"It does not fit. {plan['problem']}")
        return
    results.print(
        f"Mesh: {_mesh(plan['mesh'])}. "
        f"A step is {plan['micro_batches']} x {plan['micro_batch']} row(s) a device."
    )
    table = new_table("Tensor", "Shape", "Master split over", "On a device")
    for tensor in plan["tensors"]:
        splits = ", ".join("*".join(names) or "-" for names in tensor["sharding"])
        table.add_row(
            tensor["name"], "x".join(map(str, tensor["shape"])), splits, decimal(tensor["bytes_per_device"])
        )
    results.print(table)

    memory, estimate, storage = plan["memory"], plan["estimate"], plan["checkpoints"]
    results.print("Memory of one device, estimated:")
    for part in ("weights", "gradients", "optimizer", "activations", "total", "limit"):
        results.print(f"  {part:<12}{_gib(memory[part]):>14}")
    sent = ", ".join(f"{axis} {decimal(size)}" for axis, size in plan["traffic"].items() if size)
    results.print(f"Sent by one device in a step: {sent or 'nothing'}.")
    results.print(
        f"Roofline estimate, not a measurement: {estimate['step_seconds']:.3g} s a step, "
        f"{estimate['tokens_per_second']:,.0f} tokens/s, MFU {estimate['mfu']:.0%}, "
        f"{_duration(estimate['days'])}."
    )
    results.print(
        f"{storage['count']} checkpoints: about {decimal(storage['excp_bytes'])} with ExCP, "
        f"exact tier included, and {decimal(storage['stock_bytes'])} without."
    )
    if by_clock := plan["clock_save_bytes"]:
        results.print(f"While the run lasts, saves by the clock take up to {decimal(by_clock)} more.")
    _show_grace(plan["grace"])
    if compiled:
        _show_compiled(compiled)
    for warning in plan["warnings"]:
        results.print(f"Warning: {warning}")
    if plan["fits"]:
        results.print("It fits.")
    elif ranked is None:
        results.print(f"It does not fit. Try --search, or {' or '.join(plan['ways_to_save_memory'])}.")
    else:
        results.print(f"It does not fit. Try {' or '.join(plan['ways_to_save_memory'])}.")


def _show_grace(grace: Grace) -> None:
    results.print(
        f"A preemption needs about {math.ceil(grace['seconds'])} s of grace: {grace['step_seconds']:.1f} s "
        f"for the step, {grace['copy_seconds']:.1f} s to copy the state at an assumed "
        f"{decimal(int(grace['copy_speed']))}/s a device, and {grace['write_seconds']:.1f} s to write "
        f"{decimal(grace['exact_bytes'])} at an assumed {decimal(int(grace['write_speed']))}/s. "
        "`yalm check` measures it."
    )
    if grace["advice"]:
        results.print(grace["advice"])


def _show_search(ranked: list[Candidate]) -> None:
    if not ranked:
        results.print("No mesh is valid. Make each stage's batch_size a multiple of the number of devices.")
        return
    table = new_table("Mesh", "Remat", "Micro-batch", "Memory", "Step (estimate)", "Warnings")
    for entry in ranked[:SHOWN_MESHES]:
        seconds = f"{entry['step_seconds']:.3g} s" if entry["fits"] else "does not fit"
        settings = _mesh(entry["mesh"]), entry["remat"], str(entry["micro_batch"])
        table.add_row(*settings, _gib(entry["bytes"]), seconds, str(len(entry["warnings"]) or ""))
    results.print(table)
    fitting, first = sum(entry["fits"] for entry in ranked), ranked[0]
    results.print(f"{len(ranked)} meshes are valid, and {fitting} fit. --json lists all.")
    if not fitting:
        verdict = "None can be recommended. The smallest"
    elif first["warnings"]:
        verdict = "None can be recommended, as each has a warning. The fastest"
    else:
        verdict = "The best"
    results.print(f"{verdict}: {shlex.join(first['overrides'])}\n")


def _show_compiled(compiled: CompiledPlan) -> None:
    if "problem" in compiled:
        results.print(f"\nThe compiler refuses the step: {compiled['problem']}")
        return
    results.print(
        f"\nCompiled in {compiled['seconds']:.0f} s, with {compiled['attention']} attention. The step takes "
        f"{_gib(compiled['step_bytes'])}; the estimate was off by {compiled['estimate_error']:+.1%}."
    )
    table = new_table("Collective", "Type", "Arrays a step", "Results on a device")
    for entry in compiled["collectives"]:
        table.add_row(entry["kind"], entry["type"], f"{entry['count']:,}", decimal(entry["result_bytes"]))
    if compiled["collectives"]:
        results.print(table)


def _mesh(sizes: dict[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "one device"


def _duration(days: float) -> str:
    return f"{days:.3g} days" if days >= 2 else f"{24 * days:.3g} hours"


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
