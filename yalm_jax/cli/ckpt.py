"""`yalm ckpt`: list, verify, export, compress, copy and thin."""

import contextlib
import dataclasses
import enum
import json
import posixpath
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from yalm_jax.cli.display import DIVERGENCE_LEGEND
from yalm_jax.cli.model_options import Steps
from yalm_jax.console import figure, messages, new_table, printable, results
from yalm_jax.errors import UserError, require
from yalm_jax.run.step_selection import select_steps

if TYPE_CHECKING:
    from yalm_jax.excp.format import Step

CHAIN, EXACT = "default", "exact"
"""A run's two items. Importing the names from `run` would load JAX for `--help`."""

app = typer.Typer(help="List, check, convert, copy and thin checkpoints.", no_args_is_help=True)

Folder = Annotated[str, typer.Argument(help="A run folder, or the directory of a CheckpointManager.")]
Out = Annotated[str, typer.Option(help="The folder to write.")]
Item = Annotated[str | None, typer.Option(help="Which item, if a step has several.")]


class Format(enum.StrEnum):
    ORBAX = "orbax"
    SAFETENSORS = "safetensors"


@app.command()
def ls(
    run: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """List checkpoints, with their sizes, their fidelity and what each needs."""
    from yalm_jax.excp.tools import take_inventory

    inventory = take_inventory(_directory(run))
    if as_json:
        totals = ("uncompressed_bytes", "folder_ratio", "mean_delta_ratio")
        print(json.dumps(dataclasses.asdict(inventory) | {name: getattr(inventory, name) for name in totals}))
        return
    has_divergence = any(summary.previous_divergence for summary in inventory.checkpoints)
    table = new_table(
        "Step",
        "Item",
        "Kind",
        "Size",
        "Ratio",
        *(["Divergence", "Previous"] if has_divergence else ["Error"]),
        "Loss",
        "Needs",
    )
    for summary in inventory.checkpoints:
        divergences = [figure(value, ".2g") for value in (summary.divergence, summary.previous_divergence)]
        table.add_row(
            *(str(summary.step), summary.item, summary.kind, decimal(summary.bytes), f"{summary.ratio:.1f}x"),
            *(divergences if has_divergence else [figure(summary.error, ".1%")]),
            figure(summary.loss_rise, "+.2%"),
            str(len(summary.needs)),
        )
    results.print(table)
    results.print("Loss is the rise in the probe's. Needs counts the earlier steps that a restore decodes.")
    if has_divergence:
        results.print(DIVERGENCE_LEGEND)
    for summary in inventory.checkpoints:
        if summary.problem or (summary.kind == "key" and summary.note):
            remark = summary.problem or f"a keyframe, because {summary.note}."
            results.print(f"Step {summary.step}: {printable(remark)}")
    ratios = {"whole folder": inventory.folder_ratio, "mean delta": inventory.mean_delta_ratio}
    stated = ", ".join(f"{name} {ratio:.1f}x" for name, ratio in ratios.items() if ratio)
    results.print(f"{decimal(inventory.total_bytes)} on disk. Against 12 bytes a parameter: {stated or '-'}.")
    if inventory.linked_bytes:
        results.print(
            f"Steps share {decimal(inventory.linked_bytes)} by hard links, which `cp -r` and uploaders copy "
            "again for each step. `yalm ckpt copy` does not, and it shrinks such a copy."
        )


@app.command()
def verify(run: Folder) -> None:
    """Check every stored byte. Exits with 1 if any checkpoint would not restore."""
    from yalm_jax.excp.chain import Verifier

    steps, verifier, sound = _steps(run), Verifier(), []
    for number, step in steps.items():
        problems = [verifier.problem(f"{step.directory}/{item}") for item in step.items()]
        if not problems or not step.is_committed():
            problems.append(
                f"{step.directory} is unfinished, or has lost its files or its commit_success.txt."
            )
        results.print(f"Step {number}: {' '.join(filter(None, problems)) or 'ok'}")
        sound += [] if any(problems) else [number]
    if len(sound) < len(steps):
        way_out = f"The newest step that restores whole is {sound[-1]}." if sound else "None restores whole."
        raise UserError(f"{len(steps) - len(sound)} of {len(steps)} steps are damaged. {way_out}")


@app.command()
def export(
    run: Folder,
    out: Out,
    steps: Steps = None,
    to: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.ORBAX,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave the optimizer out.")] = False,
    item: Item = None,
) -> None:
    """Write steps as stock Orbax checkpoints or as safetensors, in one pass over the chain."""
    from yalm_jax.excp.format import list_steps, storage
    from yalm_jax.excp.tools import open_manager, replay, write_safetensors, write_stock

    chosen, out = _select(run, steps, item), storage.absolute(out)
    sources = [f"{step.directory}/{_item_of(step, item)}" for step in chosen.values()]
    files = {number: f"{out}/{number}.safetensors" for number in chosen}
    present = list_steps(out) if to is Format.ORBAX else [n for n in chosen if storage.is_file(files[n])]
    taken = [number for number in chosen if number in present]
    require(not taken, f"{out} already holds step {_listed(taken)}. Choose another --out.")

    others = {name for step in chosen.values() for name in step.all_items()} - {
        *map(posixpath.basename, sources)
    }
    if others := others - {CHAIN, EXACT}:
        messages.print(f"Warning: These items are not exported: {_listed(sorted(others))}.")

    with contextlib.ExitStack() as stack:
        manager = stack.enter_context(open_manager(out)) if to is Format.ORBAX else None
        for number, (state, kind) in zip(chosen, replay(sources, weights_only), strict=True):
            if manager:
                write_stock(manager, number, state)
            else:
                write_safetensors(files[number], state)
            results.print(f"Step {number} ({kind}): {f'{out}/{number}' if manager else files[number]}")


@app.command()
def compress(
    source: Annotated[str, typer.Argument(help="A series of stock Orbax checkpoints. It is only read.")],
    out: Out,
    codec: Annotated[str | None, typer.Option(help="resume, archive, paper or lossless.")] = None,
    bits: Annotated[
        float | None, typer.Option(help="Bits for each parameter, instead of the codec's.")
    ] = None,
    item: Item = None,
    weights: Annotated[str | None, typer.Option(help="The weights' path, if it is not found.")] = None,
    first_moment: Annotated[str | None, typer.Option(help="With --weights: the first moments' path.")] = None,
    second_moment: Annotated[
        str | None, typer.Option(help="With --weights: the second moments' path.")
    ] = None,
) -> None:
    """Turn a series of stock Orbax checkpoints into a chain."""
    from yalm_jax import excp
    from yalm_jax.excp.format import storage
    from yalm_jax.excp.tools import compress_series

    require(
        weights is not None or not (first_moment or second_moment), "Naming a moment needs --weights too."
    )
    roles = None if weights is None else excp.Roles(weights, first_moment, second_moment)
    chain = excp.Chain(*([codec.lower()] if codec else []), bits=bits, roles=roles)
    for step in compress_series(storage.absolute(source), storage.absolute(out), chain, item):
        results.print(f"Compressed step {step}.")
    ls(out)


@app.command()
def copy(
    source: Folder, target: Annotated[str, typer.Argument(help="An empty folder, or a bucket's.")]
) -> None:
    """Copy a run or a history to another disk or a bucket, each byte once, and verify it there."""
    from yalm_jax.excp.format import storage
    from yalm_jax.excp.tools import copy_folder
    from yalm_jax.run.folder import ABANDONED

    address, histories = storage.absolute(source), [""]
    if _directory(source) != address:
        rollbacks = storage.children(f"{address}/{ABANDONED}")
        histories = ["checkpoints", *(f"{ABANDONED}/{name}/checkpoints" for name in rollbacks)]
    failed = 0
    for step, problem in copy_folder(address, storage.absolute(target), histories):
        name = step.directory.removeprefix(f"{address}/")
        results.print(printable(f"{name}: not copied. {problem}" if problem else f"{name}: copied"))
        failed += bool(problem)
    require(
        not failed,
        f"{failed} step(s) are not in the copy, so keep {source}. The same command tries them again.",
    )


@app.command()
def thin(
    run: Folder,
    keep_every: Annotated[int | None, typer.Option(min=1, help="Keep the steps that this divides.")] = None,
    keep_last: Annotated[
        int | None, typer.Option(min=1, help="Keep this many of the newest.  [default: 1]")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    drop_exact: Annotated[
        bool,
        typer.Option("--drop-exact", help="Also drop a run's older exact states, which a rollback may need."),
    ] = False,
) -> None:
    """Drop steps. Every step that stays restores as before."""
    from yalm_jax import excp
    from yalm_jax.excp.format import LOCK_FILE, storage
    from yalm_jax.excp.tools import thin_series
    from yalm_jax.run.folder import RunFolder

    require(keep_every or keep_last, "Say what to keep, with --keep-every, --keep-last or both.")
    directory = _directory(run)
    is_run = storage.is_file(f"{posixpath.dirname(directory)}/config.yaml")
    has_lock = storage.is_file(f"{directory}/{LOCK_FILE}")
    with excp.lock(directory) if has_lock else contextlib.nullcontext():
        require(
            not (is_run and RunFolder(posixpath.dirname(directory)).read_ledger().pending),
            f"A rollback of {run} was interrupted. Launch the run or repeat the rollback, and then thin it.",
        )
        exact_item = EXACT if is_run and not drop_exact else None
        outcome = thin_series(directory, keep_last or 1, keep_every, dry_run, exact_item)
    results.print(f"{'Would drop' if dry_run else 'Dropped'} steps: {_listed(outcome.dropped)}.")
    if outcome.needed:
        results.print(f"Kept, because later steps are decoded from them: {_listed(outcome.needed)}.")
    if outcome.spared:
        results.print(
            f"Kept, because a rollback may need their exact state: {_listed(outcome.spared)}. "
            "--drop-exact drops them too."
        )


def _directory(run: str) -> str:
    from yalm_jax.excp.format import Step, find_steps, storage

    address = storage.absolute(run)
    names = storage.children(address)
    require(names, f"{run} is not a folder, or is empty. Give a run folder or its checkpoints.")
    if "checkpoints" in names:
        return f"{address}/checkpoints"
    if any(step.items() for step in find_steps(address).values()):
        return address
    step = Step(*posixpath.split(address))
    require(not step.items(), f"{run} is a single step. Give the folder that holds it, {step.folder}.")
    raise UserError(
        f"{run} holds no ExCP checkpoints. `yalm ckpt compress` makes them from stock Orbax ones."
    )


def _steps(run: str) -> dict[int, "Step"]:
    from yalm_jax.excp.format import find_steps

    steps = find_steps(_directory(run))
    require(steps, f"{run} has no checkpoint yet.")
    return steps


def _select(run: str, wanted: str | None, item: str | None) -> dict[int, "Step"]:
    steps = {number: step for number, step in _steps(run).items() if step.is_committed()}
    # A run's step may hold one tier alone. If no step has the item, `_item_of` says which there are.
    steps = {number: step for number, step in steps.items() if item in step.items()} or steps
    return {number: steps[number] for number in select_steps(wanted, steps, run)}


def _item_of(step: "Step", wanted: str | None) -> str:
    items = step.items()
    if wanted is None and items == [CHAIN, EXACT]:
        return EXACT
    chosen = [item for item in items if wanted in (None, item)]
    require(len(chosen) == 1, f"Step {step.name} has the items {_listed(items)}. Choose one with --item.")
    return chosen[0]


def _listed(values: list[int] | list[str]) -> str:
    return ", ".join(map(str, values)) or "none"
