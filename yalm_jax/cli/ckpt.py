"""`yalm ckpt`: list, verify, export, average, copy and thin."""

import dataclasses
import enum
import json
from typing import Annotated

import typer

from yalm_jax import storage
from yalm_jax.cli.display.inventory import print_inventory
from yalm_jax.cli.model_options import Plugins, Steps
from yalm_jax.console import printable, results
from yalm_jax.errors import UserError, require
from yalm_jax.registry import import_plugins
from yalm_jax.storage.hub import is_on_hub
from yalm_jax.storage.paths import parse_address
from yalm_jax.storage.portable import is_portable, open_folder

app = typer.Typer(help="List, check, convert, average, copy and thin checkpoints.", no_args_is_help=True)

Folder = Annotated[
    str, typer.Argument(help="A run folder, a CheckpointManager's directory, or hf://ORG/NAME.")
]
Out = Annotated[str, typer.Option(help="The folder to write.")]
Item = Annotated[str | None, typer.Option(help="Which item, if a step has several.")]


class Format(enum.StrEnum):
    ORBAX = "orbax"
    SAFETENSORS = "safetensors"
    ORIGINAL = "original"


@app.command()
def ls(
    run: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="Also give each tensor's error, beside its change.")
    ] = False,
) -> None:
    """List checkpoints, with their sizes, their fidelity and what each needs."""
    from yalm_jax.excp.tools.inventory import take_inventory
    from yalm_jax.run.histories import open_history

    inventory = take_inventory(open_history(run).folder, tensors)
    if as_json:
        totals = ("uncompressed_bytes", "folder_ratio", "mean_delta_ratio", "state_bytes", "stored_exactly")
        print(json.dumps(dataclasses.asdict(inventory) | {name: getattr(inventory, name) for name in totals}))
        return
    print_inventory(inventory)
    if by_clock := inventory.clock_steps:
        results.print(f"Saved by the clock, and kept only until they are replaced: {_listed(by_clock)}.")


@app.command()
def verify(run: Folder) -> None:
    """Check every stored byte. Exits with 1 if any checkpoint would not restore."""
    from yalm_jax.excp.tools.inventory import verify_steps
    from yalm_jax.run.histories import open_history

    verdicts = {}
    for number, is_sound, remark in verify_steps(open_history(run)):
        results.print(f"Step {number}: {remark}")
        verdicts[number] = is_sound
    require(verdicts, f"{run} has no checkpoint yet.")
    if damaged := list(verdicts.values()).count(False):
        sound = [number for number in verdicts if verdicts[number]]
        way_out = f"The newest step that restores whole is {sound[-1]}." if sound else "None restores whole."
        raise UserError(f"{damaged} of {len(verdicts)} steps are damaged. {way_out}")


@app.command()
def export(
    run: Folder,
    out: Out,
    steps: Steps = None,
    to: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="orbax, safetensors or original.")
    ] = Format.ORBAX,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave the optimizer out.")] = False,
    item: Item = None,
) -> None:
    """Write steps as stock Orbax checkpoints, as safetensors, or in the layout that was compressed."""
    from yalm_jax.convert.history.original import export_original
    from yalm_jax.excp.tools.export import export_steps
    from yalm_jax.run.histories import choose_steps

    chosen, out = choose_steps(run, steps, item), storage.absolute(parse_address(out))
    if to is Format.ORIGINAL:
        require(
            not (weights_only or item), "--format original gives whole steps. Drop --weights-only and --item."
        )
        for step, written in export_original(list(chosen.values()), out):
            results.print(printable(f"Step {step.number}: {written}"))
    else:
        for number, kind, written in export_steps(chosen, out, to is Format.ORBAX, weights_only, item):
            results.print(printable(f"Step {number} ({kind}): {written}"))


@app.command()
def average(
    run: Annotated[str, typer.Argument(help="A run folder, a history, or hf://ORG/NAME.")],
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
    source: Folder,
    target: Annotated[str, typer.Argument(help="An empty folder, or a bucket's.")],
    portable: Annotated[
        bool,
        typer.Option("--portable", help="For publishing: no hard links, and none of a run's config or logs."),
    ] = False,
) -> None:
    """Copy a run or a history to another disk or a bucket, each byte once, and verify it there."""
    from yalm_jax.run.histories import copy_history
    from yalm_jax.run.publishing import publish_history

    require(
        not is_on_hub(target),
        "This cannot write to the Hub. Copy to a folder with --portable, and send that with `hf upload`.",
    )
    folder, failed = storage.absolute(open_folder(source)), 0
    write = publish_history if portable or is_portable(folder) else copy_history
    for copied in write(folder, storage.absolute(parse_address(target))):
        name = copied.step.directory.removeprefix(f"{folder}/")
        if copied.problems:
            outcome = "copied without its damaged item." if copied.is_there else "not copied."
        else:
            outcome = "copied" if copied.is_there else "passed over, as the run is writing or has dropped it"
        results.print(printable(" ".join([f"{name}:", outcome, *copied.problems])))
        failed += bool(copied.problems)
    require(
        not failed,
        f"{failed} step(s) are not in the copy, or not whole, so keep {source}. "
        "The same command tries them again.",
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
        typer.Option("--drop-exact", help="Also drop a run's older exact copies, which a rollback may need."),
    ] = False,
) -> None:
    """Drop steps. Every step that stays restores as before."""
    from yalm_jax.run.histories import thin_history

    require(keep_every or keep_last, "Say what to keep, with --keep-every, --keep-last or both.")
    outcome = thin_history(run, keep_last or 1, keep_every, dry_run, drop_exact)
    results.print(f"{'Would drop' if dry_run else 'Dropped'} steps: {_listed(outcome.dropped)}.")
    if outcome.needed:
        results.print(f"Kept, because later steps are decoded from them: {_listed(outcome.needed)}.")
    if outcome.spared:
        results.print(
            f"Kept, because a rollback may need their exact copy: {_listed(outcome.spared)}. "
            "--drop-exact drops them too."
        )


def _listed(values: list[int]) -> str:
    return ", ".join(map(str, values)) or "none"
