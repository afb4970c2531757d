"""`yalm ckpt`: list, verify, export, compress, average, copy and thin."""

import contextlib
import dataclasses
import enum
import functools
import json
import os
import posixpath
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from yalm_jax.cli.display.inventory import print_inventory
from yalm_jax.cli.model_options import Plugins, Steps
from yalm_jax.console import messages, printable, results
from yalm_jax.errors import UserError, require
from yalm_jax.registry import import_plugins
from yalm_jax.storage.paths import parse_address

if TYPE_CHECKING:
    from yalm_jax.excp.format import Step

CHAIN, EXACT = "default", "exact"
"""A run's two items. Importing the names from `run` would load JAX for `--help`."""

app = typer.Typer(help="List, check, convert, average, copy and thin checkpoints.", no_args_is_help=True)

Folder = Annotated[str, typer.Argument(help="A run folder, or the directory of a CheckpointManager.")]
Out = Annotated[str, typer.Option(help="The folder to write.")]
Item = Annotated[str | None, typer.Option(help="Which item, if a step has several.")]


class Format(enum.StrEnum):
    ORBAX = "orbax"
    SAFETENSORS = "safetensors"
    ORIGINAL = "original"


@app.command()
def ls(
    run: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """List checkpoints, with their sizes, their fidelity and what each needs."""
    from yalm_jax.excp.format import find_steps
    from yalm_jax.excp.tools import take_inventory
    from yalm_jax.run.clock_steps import seems_clock_step

    inventory = take_inventory(_directory(run))
    clock_steps = [number for number, step in find_steps(_directory(run)).items() if seems_clock_step(step)]
    if as_json:
        totals = ("uncompressed_bytes", "folder_ratio", "mean_delta_ratio", "state_bytes", "stored_exactly")
        figures = dataclasses.asdict(inventory) | {name: getattr(inventory, name) for name in totals}
        print(json.dumps(figures | {"clock_steps": clock_steps}))
        return
    print_inventory(inventory)
    if clock_steps:
        results.print(f"Saved by the clock, and kept only until they are replaced: {_listed(clock_steps)}.")


@app.command()
def verify(run: Folder) -> None:
    """Check every stored byte. Exits with 1 if any checkpoint would not restore."""
    from yalm_jax.excp.chain import Verifier

    steps, verifier, sound, stock = _steps(run), Verifier(), [], 0
    for number, step in steps.items():
        if step.is_stock():
            results.print(f"Step {number}: a stock Orbax checkpoint, which is not checked")
            stock += 1
            continue
        problems = [verifier.problem(f"{step.directory}/{item}") for item in step.items()]
        if not problems or not step.is_committed():
            problems.append(
                f"{step.directory} is unfinished, or has lost its files or its commit_success.txt."
            )
        results.print(f"Step {number}: {' '.join(filter(None, problems)) or 'ok'}")
        sound += [] if any(problems) else [number]
    if damaged := len(steps) - stock - len(sound):
        way_out = f"The newest step that restores whole is {sound[-1]}." if sound else "None restores whole."
        raise UserError(f"{damaged} of {len(steps)} steps are damaged. {way_out}")


@app.command()
def export(
    run: Folder,
    out: Out,
    steps: Steps = None,
    to: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.ORBAX,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave the optimizer out.")] = False,
    item: Item = None,
) -> None:
    """Write steps as stock Orbax checkpoints, as safetensors, or in the layout that was compressed."""
    from yalm_jax import storage
    from yalm_jax.excp.format import list_steps
    from yalm_jax.excp.tools import open_manager, replay, write_safetensors, write_stock

    chosen, out = _select(run, steps, item), storage.absolute(parse_address(out))
    if to is Format.ORIGINAL:
        require(
            not (weights_only or item), "--format original gives whole steps. Drop --weights-only and --item."
        )
        _export_original(list(chosen.values()), out)
        return
    items = [_item_of(step, item) for step in chosen.values()]
    sources = [_best(step, name) for step, name in zip(chosen.values(), items, strict=True)]
    files = {number: f"{out}/{number}.safetensors" for number in chosen}
    present = list_steps(out) if to is Format.ORBAX else [n for n in chosen if storage.is_file(files[n])]
    taken = [number for number in chosen if number in present]
    require(not taken, f"{out} already holds step {_listed(taken)}. Choose another --out.")

    others = {name for step in chosen.values() for name in step.all_items()}
    if others := others - {*items, CHAIN, EXACT}:
        messages.print(f"Warning: These items are not exported: {_listed(sorted(others))}.")

    with contextlib.ExitStack() as stack:
        manager = stack.enter_context(open_manager(out)) if to is Format.ORBAX else None
        for number, (state, kind) in zip(chosen, replay(sources, weights_only), strict=True):
            if manager:
                write_stock(manager, number, state)
            else:
                write_safetensors(files[number], state)
            results.print(f"Step {number} ({kind}): {f'{out}/{number}' if manager else files[number]}")
    if not weights_only:
        _warn_of_loss(dict(zip(chosen, ([source] for source in sources), strict=True)))


@app.command()
def compress(
    source: Annotated[
        str, typer.Argument(help="A folder of Orbax, safetensors or PyTorch checkpoints. It is only read.")
    ],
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
    """Turn a series of checkpoints into a chain: Orbax's, a transformers Trainer's, or any tensor files."""
    from yalm_jax import excp, storage
    from yalm_jax.convert.history.naming import Prefixes
    from yalm_jax.convert.history.series import find_file_series
    from yalm_jax.excp.tools import SourceStep, compress_series, find_stock_series

    require(
        weights is not None or not (first_moment or second_moment), "Naming a moment needs --weights too."
    )
    chain = functools.partial(excp.Chain, *([codec.lower()] if codec else []), bits=bits, exact=0)
    chain()  # it refuses a wrong option before anything is read
    address, target = storage.absolute(source), storage.absolute(parse_address(out))
    real = [os.path.realpath(path) if storage.is_local(path) else path for path in (address, target)]
    require(
        not f"{real[1]}/".startswith(f"{real[0]}/"),
        f"The output must lie outside {source}, which is never changed.",
    )
    steps: Mapping[int, SourceStep] = find_stock_series(address, item)
    roles = excp.Roles(weights, first_moment, second_moment) if steps and weights is not None else None
    if not steps and storage.is_local(address):
        steps = find_file_series(
            address, None if weights is None else Prefixes(weights, first_moment, second_moment)
        )
    require(
        steps,
        f"{source} holds no series of checkpoints. Give the directory of a stock Orbax manager, or a local "
        "folder with numbered files or folders of tensors, such as checkpoint-500/ or step_500.pt.",
    )
    for step in compress_series(steps, target, chain(roles=roles)):
        results.print(f"Compressed step {step}.")
    ls(out)


@app.command()
def average(
    run: Annotated[str, typer.Argument(help="A run folder.")],
    steps: Annotated[str, typer.Option(help="Such as 100:900, or 100,200,300.")],
    out: Out,
    decay: Annotated[
        str | None,
        typer.Option(help="linear, cosine or sqrt: weigh the steps as that decay of the rate would."),
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Average steps into a model that eval, generate and export open."""
    from yalm_jax.convert.average import average_steps

    import_plugins(plugins)
    chosen = average_steps(run, steps, out, decay and decay.lower())
    results.print(
        printable(f"{out} holds the average of {len(chosen)} steps from {chosen[0]} to {chosen[-1]}.")
    )


@app.command()
def copy(
    source: Folder, target: Annotated[str, typer.Argument(help="An empty folder, or a bucket's.")]
) -> None:
    """Copy a run or a history to another disk or a bucket, each byte once, and verify it there."""
    from yalm_jax import storage
    from yalm_jax.excp.tools import copy_folder
    from yalm_jax.run.folder import ABANDONED

    address, failed = storage.absolute(source), 0

    def histories() -> list[str]:
        if _directory(source) == address:
            return [""]
        rollbacks = sorted(storage.children(f"{address}/{ABANDONED}"))
        return ["checkpoints", *(f"{ABANDONED}/{name}/checkpoints" for name in rollbacks)]

    for step, problem in copy_folder(address, storage.absolute(parse_address(target)), histories):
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
    from yalm_jax.config.parse import LAST_LAUNCH
    from yalm_jax.excp.tools import thin_series
    from yalm_jax.run.clock_steps import seems_clock_step
    from yalm_jax.run.folder import RunFolder

    require(keep_every or keep_last, "Say what to keep, with --keep-every, --keep-last or both.")
    directory = _directory(run)
    folder = RunFolder(posixpath.dirname(directory))
    is_run = folder.has("config.yaml")
    with contextlib.nullcontext() if dry_run else excp.lock(directory):
        require(
            not (is_run and folder.read_rollback_log().pending),
            f"A rollback of {run} was interrupted. Launch the run or repeat the rollback, and then thin it.",
        )
        exact_item = EXACT if is_run and not drop_exact else None
        # Another trainer may have a config.yaml too.
        pinned = folder.read_phases().is_milestone if exact_item and folder.has(LAST_LAUNCH) else None
        outcome = thin_series(
            directory, keep_last or 1, keep_every, dry_run, exact_item, pinned, seems_clock_step
        )
    results.print(f"{'Would drop' if dry_run else 'Dropped'} steps: {_listed(outcome.dropped)}.")
    if outcome.needed:
        results.print(f"Kept, because later steps are decoded from them: {_listed(outcome.needed)}.")
    if outcome.spared:
        results.print(
            f"Kept, because a rollback may need their exact state: {_listed(outcome.spared)}. "
            "--drop-exact drops them too."
        )


def _export_original(steps: list["Step"], out: str) -> None:
    from yalm_jax.convert.history.original import export_original

    def items_of(step: "Step") -> dict[str, str]:
        if step.items() in ([CHAIN, EXACT], [EXACT]):
            return {CHAIN: f"{step.directory}/{EXACT}"}
        return {item: _best(step, item) for item in step.items()}

    items = {step: items_of(step) for step in steps}
    for step, written in export_original(items, out):
        results.print(printable(f"Step {step.number}: {written}"))
    _warn_of_loss({step.number or 0: list(items[step].values()) for step in steps})


def _warn_of_loss(exported: Mapping[int, list[str]]) -> None:
    """Says what is lossy in whole steps, given the directories of their items."""
    from yalm_jax.excp.chain import Checkpoint, describe_loss

    steps: dict[str, list[int]] = {}
    for number, directories in exported.items():
        if loss := ", and ".join(filter(None, (describe_loss(Checkpoint(one)) for one in directories))):
            steps.setdefault(loss, []).append(number)
    for loss, numbers in steps.items():
        messages.print(f"Warning: The export of step {_listed(numbers)} is lossy: {loss}.")


def _best(step: "Step", item: str) -> str:
    """The directory of an item, or of the exact copy within it if that is sound."""
    from yalm_jax.excp.chain import Verifier, copy_within

    copy = copy_within(f"{step.directory}/{item}")
    if copy and (problem := Verifier().problem(copy)):
        messages.print(
            printable(f"Warning: {problem} So step {step.number} is exported from its lossy copy.")
        )
        copy = None
    return copy or f"{step.directory}/{item}"


def _directory(run: str) -> str:
    from yalm_jax import storage
    from yalm_jax.excp.format import Step, find_steps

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
        f"{run} holds no ExCP checkpoints. `yalm ckpt compress` makes them from other checkpoints."
    )


def _steps(run: str) -> dict[int, "Step"]:
    from yalm_jax.excp.format import find_steps

    steps = find_steps(_directory(run))
    require(steps, f"{run} has no checkpoint yet.")
    return steps


def _select(run: str, wanted: str | None, item: str | None) -> dict[int, "Step"]:
    from yalm_jax.run.step_selection import select_steps

    steps = {n: step for n, step in _steps(run).items() if step.is_committed() and not step.is_stock()}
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
