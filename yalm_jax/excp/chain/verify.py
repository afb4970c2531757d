"""Checks stored bytes against their checksums, without decoding them."""

import contextlib
import os
from collections.abc import Iterator

from yalm_jax.excp.arrays import pieces
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.errors import CheckpointError, DamagedError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.steps import locate, siblings


class Verifier:
    """Reads each stored file once, however many checkpoints need it."""

    def __init__(self) -> None:
        self._sound: set[object] = set()

    def check(self, directory: str) -> None:
        """Raises the error that restoring this item would."""
        checkpoint = Checkpoint(directory)
        for files in [checkpoint.own, *checkpoint.ancestors]:
            for blob in [files.head, *map(files.blob, files.blob_names())]:
                identity = identify(blob.address)
                if identity not in self._sound:
                    for _ in pieces.in_threads(blob.record, range(len(blob))):
                        pass
                    self._sound.add(identity)

    def problem(self, directory: str) -> str | None:
        try:
            self.check(directory)
        except CheckpointError as error:
            return str(error)
        return None


def identify(address: str) -> object:
    """Equal for hard links to one file."""
    if not storage.is_local(address):
        return address
    status = os.stat(address)
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def explained(directory: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise explain(error, directory) from None


def explain(error: DamagedError, directory: str) -> DamagedError:
    """The same damage, with the file's origin and the way out."""
    problem = error.problem
    try:
        for files in Checkpoint(directory).ancestors:
            if files.ancestor and error.address.startswith(files.prefix):
                name = error.address.removeprefix(files.prefix)
                problem += f" (it is {name} of step {files.ancestor.step}, on which this step builds)"
    except CheckpointError:
        pass  # the manifest itself is what is damaged
    step, item = locate(directory)
    verifier = Verifier()
    for number, other in reversed(siblings(step).items()):
        if other.is_committed() and verifier.problem(f"{other.directory}/{item}") is None:
            return DamagedError(error.address, f"{problem}. The newest step that still restores is {number}")
    return DamagedError(
        error.address, f"{problem}. No other step in {step.folder} restores the item `{item}`"
    )
