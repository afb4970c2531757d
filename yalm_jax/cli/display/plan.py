"""A plan, on the terminal."""

import collections
import math
import shlex

from rich.filesize import decimal

from yalm_jax.console import new_table, results
from yalm_jax.parallel.hardware import Target
from yalm_jax.plan.estimate import CompiledPlan, Plan
from yalm_jax.plan.search import Candidate
from yalm_jax.plan.storage import Grace

SHOWN_MESHES = 10
SHOWN_SHARE = 1e-3
"""Of all that is sent. Collectives that send less share one line."""
SIMULATED_NOTE = (
    "That is a CPU's memory: it widens bf16 and has no fused attention. Compare layouts by it, and ask "
    "for a chip to see whether one fits."
)


def show_plan(plan: Plan, target: Target, ranked: list[Candidate] | None) -> None:
    """Prints a plan, with the outcomes of --search and --compile where there are any."""
    active = plan["active_parameters"]
    sparse = f", {active:,} of them active," if active < plan["parameters"] else ""
    results.print(f"{plan['parameters']:,} parameters{sparse} on {plan['target']}")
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

    if "memory" in plan:
        _show_estimates(plan)
    elif not target.is_simulated:
        results.print(f"There is no estimate, since it does not model {' or '.join(plan['unmodelled'])}.")
    if "compiled" in plan:
        _show_compiled(plan["compiled"], target)
    for warning in plan["warnings"]:
        results.print(f"Warning: {warning}")
    ways = " or ".join(plan["ways_to_save_memory"])
    if not plan["fits"]:
        can_search = ranked is None and not plan["unmodelled"]
        results.print(f"It does not fit. Try {'--search, or ' if can_search else ''}{ways}.")
    elif not target.is_simulated:
        results.print("It fits.")


def show_layouts(plans: dict[str, Plan | str], target: Target) -> None:
    """Prints a column for each layout. One that was refused has the reason in place of a plan."""
    columns, notes = [], []
    for number, (layout, plan) in enumerate(plans.items(), 1):
        results.print(f"{number}: {layout or 'the config as it is'}")
        if isinstance(plan, str):
            problem = plan
        else:
            problem = plan.get("problem") or plan.get("compiled", CompiledPlan(fits=True)).get("problem", "")
            notes += [f"Warning for {number}: {warning}" for warning in plan.get("warnings", [])]
        notes += [f"{number} has no figures. {problem}"] if problem else []
        columns.append({} if problem or isinstance(plan, str) else _figures(plan, target))
    table = new_table(f"On a device of {target}", *(str(number + 1) for number in range(len(plans))))
    for row in dict.fromkeys(row for column in sorted(columns, key=len, reverse=True) for row in column):
        table.add_row(row, *(column.get(row, "-") for column in columns))
    results.print(table)
    for note in [*notes, SIMULATED_NOTE] if target.is_simulated else notes:
        results.print(note)


def _figures(plan: Plan, target: Target) -> dict[str, str]:
    cells = {"Mesh": _mesh(plan["mesh"]), "Rows": f"{plan['micro_batches']} x {plan['micro_batch']}"}
    if "memory" in plan:
        cells["Memory, estimated"] = _memory(plan["memory"]["total"])
        cells["Sent, estimated"] = decimal(sum(plan["traffic"].values()))
        cells["Step, estimated"] = f"{plan['estimate']['step_seconds']:.3g} s"
    if compiled := plan.get("compiled"):
        cells["Memory, compiled"] = _memory(compiled["step_bytes"])
        cells["in temporaries"] = _memory(compiled["temporary_bytes"])
        cells["Collectives a step"] = f"{sum(one['count'] for one in compiled['collectives']):,}"
        cells["Sent, compiled"] = decimal(compiled["sent_bytes"])
        by_kind = collections.Counter[str]()
        for one in compiled["collectives"]:
            by_kind[one["kind"]] += one["sent_bytes"]
        kinds = "all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute"
        cells |= {f"by {kind}": decimal(by_kind[kind]) if by_kind[kind] else "-" for kind in kinds}
    return cells if target.is_simulated else cells | {"Fits": "yes" if plan["fits"] else "no"}


def _show_estimates(plan: Plan) -> None:
    memory, estimate, storage = plan["memory"], plan["estimate"], plan["checkpoints"]
    results.print("Memory of one device, estimated:")
    for part in ("weights", "gradients", "optimizer", "activations", "total", "limit"):
        results.print(f"  {part:<12}{_memory(memory[part]):>14}")
    sent = ", ".join(f"{axis} {decimal(size)}" for axis, size in plan["traffic"].items() if size)
    results.print(f"Sent by one device in a step: {sent or 'nothing'}.")
    results.print(
        f"Roofline estimate, not a measurement: {estimate['step_seconds']:.3g} s a step, "
        f"{estimate['tokens_per_second']:,.0f} tokens/s, MFU {estimate['mfu']:.0%}, "
        f"{_duration(estimate['days'])}."
    )
    results.print(
        f"{storage['count']} checkpoints: about {decimal(storage['excp_bytes'])} with ExCP, "
        f"exact copy included, and {decimal(storage['stock_bytes'])} without."
    )
    if by_clock := plan["clock_save_bytes"]:
        results.print(f"While the run lasts, saves by the clock take up to {decimal(by_clock)} more.")
    _show_grace(plan["grace"])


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
        table.add_row(*settings, _memory(entry["bytes"]), seconds, str(len(entry["warnings"]) or ""))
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


def _show_compiled(compiled: CompiledPlan, target: Target) -> None:
    if "problem" in compiled:
        results.print(f"\nThe compiler refuses the step: {compiled['problem']}")
        return
    results.print(
        f"\nCompiled in {compiled['seconds']:.0f} s, with {compiled['attention']} attention. The step takes "
        f"{_memory(compiled['step_bytes'])} of a device, {_memory(compiled['temporary_bytes'])} of it in "
        "temporaries."
    )
    if target.is_simulated:
        results.print(SIMULATED_NOTE)
    elif "estimate_error" in compiled:
        results.print(f"The estimate was off by {compiled['estimate_error']:+.1%}.")
    table, small = new_table("Collective", "Moves", "Along", "Result", "Times", "Sent"), []
    for one in compiled["collectives"]:
        if one["sent_bytes"] < SHOWN_SHARE * compiled["sent_bytes"]:
            small.append(one["sent_bytes"])
            continue
        result = f"{one['type']} {'x'.join(map(str, one['shape']))}, {decimal(one['bytes'])}"
        moved, times = f"{one['tensor']} {one['role']}", f"{one['count']:,}"
        table.add_row(one["kind"], moved, " ".join(one["axes"]), result, times, decimal(one["sent_bytes"]))
    if compiled["collectives"]:
        # Squeezed into a narrow terminal, the tensors' names would be cut apart.
        table.width = results.measure(table, options=results.options.update_width(1000)).maximum
        results.print(table, crop=False)
        results.print(f"A device sends {decimal(compiled['sent_bytes'])} in a step.")
    if small:
        results.print(
            f"Of that, {len(small)} smaller collectives send {decimal(sum(small))}. --json lists all."
        )


def _mesh(sizes: dict[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "one device"


def _duration(days: float) -> str:
    for unit, count in ("days", days), ("hours", 24 * days), ("minutes", 1440 * days):
        if count >= 2:
            return f"{count:.3g} {unit}"
    return f"{86400 * days:.3g} seconds"


def _memory(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
