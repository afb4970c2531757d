"""Gives compressed steps back in the layout that they came in."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import msgspec

from yalm_jax import storage
from yalm_jax.convert.history.record import LAYOUT_VERSION
from yalm_jax.convert.history.writing import write_files
from yalm_jax.errors import UserError, require
from yalm_jax.excp import CheckpointError
from yalm_jax.excp.chain.restore import describe_loss
from yalm_jax.excp.format.steps import COMMIT_MARKER, Step
from yalm_jax.excp.history import Copies, states_of
from yalm_jax.excp.tools.compress import original_of
from yalm_jax.excp.tools.export import restore_on_cpu, warn_of_loss
from yalm_jax.excp.tools.stock_series import write_stock_step
from yalm_jax.storage.staging import scratch_folder


class _OriginalV1(msgspec.Struct):
    name: str | None = None
    """That of a stock Orbax step."""
    files: dict[str, str] | None = None
    """Or else each file's path in the source, by its key in the state."""


def export_original(steps: Sequence[Step], out: str) -> Iterator[tuple[Step, str]]:
    """Writes steps, and yields each with its first new entry."""
    originals = {step: original_of(step) for step in steps}
    entries = {step: _entries(step, original) for step, original in originals.items()}
    taken = set(storage.children(out)).intersection(name for names in entries.values() for name in names)
    require(not taken, f"{out} already holds {min(taken, default='')}. Choose another --out.")
    copies = {step: {item: Copies.of(step, item) for item in states_of(step)} for step in steps}
    losses = {}
    for step in steps:
        items = copies.pop(step)
        with scratch_folder(f"{out}/{entries[step][0]}") as scratch:
            if "files" in originals[step]:
                with _reading_layout(step):
                    files = {key: scratch / path for key, path in originals[step]["files"].items()}
                    version = originals[step].get("layout_version", 1)
                    items["default"].read(partial(write_files, files=files, version=version))
            else:
                states = {item: restore_on_cpu(one)[0] for item, one in items.items()}
                write_stock_step(str(scratch / entries[step][0]), step, states, originals[step])
            described = [one.read(describe_loss) for one in items.values()]
            losses[step.number or 0] = ", and ".join(filter(None, described))
            for name in entries[step]:
                _move(str(scratch / name), f"{out}/{name}")
        yield step, f"{out}/{entries[step][0]}"
    warn_of_loss(losses)


def _entries(step: Step, original: dict[str, Any]) -> list[str]:
    """The names of what a step was in its source's folder."""
    with _reading_layout(step):
        require(
            msgspec.convert(original.get("layout_version", 1), int) <= LAYOUT_VERSION,
            f"{step.directory} was compressed by a later release. Upgrade yalm-jax.",
        )
        stored = msgspec.convert(original, _OriginalV1)
        names = [stored.name or step.name] if stored.files is None else stored.files.values()
        paths = list(map(PurePosixPath, names))
        if not paths or any(path.is_absolute() or ".." in path.parts for path in paths):
            raise ValueError("a file lies outside the step")
        return list(dict.fromkeys(path.parts[0] for path in paths))


@contextlib.contextmanager
def _reading_layout(step: Step) -> Iterator[None]:
    try:
        yield
    except (UserError, CheckpointError):
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"The record of {step.directory}'s original layout is damaged: {error}.") from None


def _move(built: str, target: str) -> None:
    """Renames a file or a folder. Where that cannot be, what marks a folder as whole is copied last."""
    if not storage.rename(built, target):
        paths = sorted(storage.files(built), key=lambda path: (path.endswith(COMMIT_MARKER), -len(path)))
        for suffix in [f"/{path}" for path in paths] or [""]:
            storage.copy(built + suffix, target + suffix)
