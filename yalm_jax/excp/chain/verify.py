"""Checks stored bytes against their checksums, and explains the damage that a restore finds."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, DamagedError
from yalm_jax.excp.arrays.threads import in_threads
from yalm_jax.excp.chain.lineage import steps_with
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.format.steps import copies_of, locate
from yalm_jax.storage.hub import is_on_hub

ADVICE_BYTES = 1 << 31
"""What an error message may read in order to name a step that restores."""


class Verifier:
    """Checks checkpoints against their checksums, and reads a file that several need only once.

    It raises `OSError` if the storage fails, or once it has read more than `max_bytes`.
    """

    def __init__(self, max_bytes: float = math.inf) -> None:
        self._problems: dict[object, str] = {}
        self._bytes_left = max_bytes

    def check(self, directory: str) -> None:
        """Raises the error that restoring from this directory would."""
        checkpoint = Checkpoint(directory)
        # Oldest first, so that the steps after a damaged one are not read at all.
        for files in [*checkpoint.ancestors, checkpoint.own]:
            list(in_threads(functools.partial(self._check_file, files), files.names()))

    def problem(self, directory: str) -> str | None:
        """What is wrong with an item, or None if it restores."""
        try:
            self.check(directory)
        except CheckpointError as error:
            return str(error)
        return None

    def _check_file(self, files: Files, name: str) -> None:
        address = files.prefix + name
        try:
            key = storage.identity(address), files.checksum, name
        except FileNotFoundError:
            raise DamagedError(address, "is missing") from None
        if key not in self._problems:
            if self._bytes_left < 0:
                raise OSError(f"{address} is beyond what this check may read.")
            try:
                size, self._problems[key] = files.verify(name), ""
                self._bytes_left -= size
            except DamagedError as error:
                if error.problem == "is missing":  # only this link is, since a live run has just dropped it
                    raise
                self._problems[key] = error.problem
        if self._problems[key]:
            raise DamagedError(address, self._problems[key])


@dataclasses.dataclass
class _Damage:
    """A damaged file of an ancestor, kept for a caller that now tries the earlier steps in turn."""

    request: object = None
    name: str = ""
    affected: list[str] = dataclasses.field(default_factory=list)
    """The ids of the file's owner and of the steps between it and the one that failed."""
    advice: str = ""


_latest = _Damage()


def recheck(checkpoint: Checkpoint, request: object) -> None:
    """Fails at once if this request just failed for a descendant, on a file that is still damaged here."""
    if _latest.request == request and checkpoint.manifest.id in _latest.affected:
        for files in [*checkpoint.ancestors, checkpoint.own]:
            if files.id == _latest.affected[0]:
                files.verify(_latest.name)


@contextlib.contextmanager
def explain_damage(directory: str, request: object = None) -> Iterator[None]:
    """Adds to a `DamagedError` which step the file belongs to, and the newest step that restores."""
    global _latest
    try:
        yield
    except DamagedError as error:
        problem, found = error.problem, _Damage(request)
        with contextlib.suppress(CheckpointError, OSError):  # the manifest itself may be what is damaged
            checkpoint = Checkpoint(directory)
            if checkpoint.manifest.id in _latest.affected and error.address.endswith(_latest.name):
                found.advice = _latest.advice
            for index, files in enumerate(checkpoint.ancestors):
                if files.ancestor and error.address.startswith(files.prefix):
                    found.name = error.address.removeprefix(files.prefix)
                    found.affected = [later.id for later in checkpoint.ancestors[index:]]
                    problem += (
                        f" (it is {found.name} of step {files.ancestor.step}, on which this step builds)"
                    )
        found.advice = found.advice or _advise(directory)
        _latest = found
        raise DamagedError(error.address, f"{problem}. {found.advice}") from None


def _advise(directory: str) -> str:
    step, item = locate(directory)
    if is_on_hub(directory):  # looking would download other steps
        return "Try another step, or tell the history's owner"
    verifier = Verifier(ADVICE_BYTES)
    try:
        for other in steps_with(item, step, earlier_only=False):
            if not all(map(verifier.problem, copies_of(f"{other.directory}/{item}"))):
                return f"The newest step that still restores is {other.number}"
    except OSError:
        return f"`yalm ckpt verify {step.folder}` finds the steps that still restore"
    return f"No other step in {step.folder} restores the item `{item}`"
