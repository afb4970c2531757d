"""What a folder of checkpoints holds and what it costs, each stored byte counted once."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator

from etils import epath

from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format import storage
from yalm_jax.excp.format.steps import Step, find_steps

UNCOMPRESSED_BYTES = 12
"""For one parameter: an fp32 weight and two moments."""


@dataclasses.dataclass
class Entry:
    step: int
    item: str
    kind: str = "damaged"
    codec: str = ""
    parameters: int = 0
    bytes: int = 0
    """Of the files that this save wrote."""
    needs: list[int] = dataclasses.field(default_factory=list)
    """The earlier steps whose weight files it is decoded from."""
    restore_bytes: int = 0
    """Of its own files and those."""
    note: str = ""
    problem: str | None = None
    error: float | None = None
    """Of the restored weights, against their size, both weighted by the second moment."""
    probe_loss: float | None = None
    restored_probe_loss: float | None = None

    @property
    def ratio(self) -> float:
        return UNCOMPRESSED_BYTES * self.parameters / self.bytes if self.bytes else 0.0

    @property
    def loss_rise(self) -> float | None:
        if not self.probe_loss or self.restored_probe_loss is None:
            return None
        return (self.restored_probe_loss - self.probe_loss) / abs(self.probe_loss)


@dataclasses.dataclass
class Inventory:
    checkpoints: list[Entry]
    total_bytes: int
    """Of every file in the folder, Orbax's own included."""

    @property
    def uncompressed_bytes(self) -> int:
        """Of the same steps, one copy each."""
        return UNCOMPRESSED_BYTES * sum({entry.step: entry.parameters for entry in self.checkpoints}.values())

    @property
    def folder_ratio(self) -> float | None:
        return self.uncompressed_bytes / self.total_bytes if self.total_bytes else None

    @property
    def mean_delta_ratio(self) -> float | None:
        """Against a delta's mean size. The mean of the ratios would flatter."""
        deltas = [entry for entry in self.checkpoints if entry.kind == "delta" and entry.bytes]
        if not deltas:
            return None
        return (
            UNCOMPRESSED_BYTES
            * sum(entry.parameters for entry in deltas)
            / sum(entry.bytes for entry in deltas)
        )


def take_inventory(directory: str) -> Inventory:
    found = list(_files(root)) if (root := epath.Path(directory)).exists() else []
    sizes = {address: size for address, _, size in found}
    entries = [
        _describe(Entry(number, item), f"{step.directory}/{item}", sizes)
        for number, step in find_steps(directory).items()
        for item in step.items()
    ]
    return Inventory(entries, sum({identity: size for _, identity, size in found}.values()))


def _describe(entry: Entry, directory: str, sizes: dict[str, int]) -> Entry:
    def bytes_of(owners: Iterable[Files]) -> int:
        addresses = [files.prefix + name for files in owners for name in files.names()]
        return sum(sizes[address] if address in sizes else _size_elsewhere(address) for address in addresses)

    try:
        checkpoint = Checkpoint(directory)
        manifest = checkpoint.manifest
        entry.kind, entry.codec, entry.note = manifest.kind, manifest.codec, manifest.note
        entry.error, entry.probe_loss, entry.restored_probe_loss = map(
            manifest.measured.get, ("error", "loss", "restored_loss")
        )
        entry.parameters = sum(
            math.prod(leaf.shape) for leaf in manifest.arrays().values() if leaf.role == "weight"
        )
        numbers = (Step("", ancestor.step).number for ancestor in manifest.ancestors)
        entry.needs = [number for number in numbers if number is not None]
        entry.bytes = bytes_of([checkpoint.own])
        entry.restore_bytes = entry.bytes + bytes_of(checkpoint.ancestors)
    except CheckpointError as error:
        entry.problem = str(error)
    return entry


def _size_elsewhere(address: str) -> int:
    storage.read(address, slice(0, 1))  # raises the usual error if it is missing
    return epath.Path(address).stat().length


def _files(directory: epath.Path) -> Iterator[tuple[str, object, int]]:
    for child in directory.iterdir():  # epath's `walk` fails on S3
        with contextlib.suppress(FileNotFoundError):  # a live run renames and deletes as we look
            status = child.stat()
            if status.is_directory:
                yield from _files(child)
            else:
                yield str(child), storage.identity(str(child)), status.length
