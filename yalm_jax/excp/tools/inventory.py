"""What a folder of checkpoints holds, what it costs with each byte counted once, and what is sound."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, DamagedError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.chain.lineage import LINKS
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format.manifest import EXACT, MANIFEST, Manifest, StoredArray
from yalm_jax.excp.format.pieces import Mode
from yalm_jax.excp.format.steps import (
    COMMIT_MARKER,
    EXACT_COPY,
    directories_of,
    is_written,
    numbered,
    step_number,
)
from yalm_jax.excp.history import marks
from yalm_jax.excp.history.copies import problems_of
from yalm_jax.excp.history.folder import History
from yalm_jax.excp.tools.origin import FINGERPRINT, custom_metadata
from yalm_jax.storage.hub import is_on_hub

UNCOMPRESSED_BYTES = 12
"""The bytes of one parameter: an fp32 weight and two moments."""


@dataclasses.dataclass
class Tensor:
    """One weight of one step. Its figures are norms over the true weight's own, or None if not recorded."""

    name: str
    error: float | None
    """Of what a restore gets wrong."""
    change: float | None
    """Of the true change since the step before."""


@dataclasses.dataclass
class CheckpointSummary:
    """One item of one step, as `yalm ckpt ls` shows it."""

    step: int
    item: str
    kind: str = "damaged"
    codec: str = ""
    parameters: int = 0
    bytes: int = 0
    """The size of the files that this save wrote."""
    needs: list[int] = dataclasses.field(default_factory=list)
    """The earlier steps whose weight files it is decoded from."""
    restore_bytes: int = 0
    """The size of all the files that a restore reads."""
    note: str = ""
    problem: str | None = None
    error: float | None = None
    """The relative error of the worst tensor. Steps in format versions 1 and 2 did not record it."""
    worst_tensor: str | None = None
    tensors: list[Tensor] | None = None
    """All the weights, if they were asked for."""
    probe_loss: float | None = None
    restored_probe_loss: float | None = None
    divergence: float | None = None
    """The probe's estimate of the KL divergence from the true model to the restored one."""
    previous_divergence: float | None = None
    """The same to the previous checkpoint, which is what storing nothing would give."""
    state_bytes: int = 0
    """The size of the state's arrays in memory."""
    stored_exactly: dict[str, int] = dataclasses.field(default_factory=dict)
    """How much of that this save stored exactly, by subtree."""

    @property
    def is_exact(self) -> bool:
        """Whether the whole state comes back bit for bit, as a keyframe of weights alone may."""
        return self.kind == "exact" or 0 < self.state_bytes == sum(self.stored_exactly.values())

    @property
    def loss_rise(self) -> float | None:
        if not self.probe_loss or self.restored_probe_loss is None:
            return None
        return (self.restored_probe_loss - self.probe_loss) / abs(self.probe_loss)


@dataclasses.dataclass
class Subtree:
    path: str
    role: str | None
    state_bytes: int
    """Its size in memory."""
    bytes: int
    """The size of its records. One that a second moment shares counts for its weight."""
    exact_bytes: int
    """The size in memory of what this step stores exactly."""
    unchanged_bytes: int
    """Likewise, of what it takes from its parent as it is."""


@dataclasses.dataclass
class Inventory:
    """The checkpoints of a folder, and its size."""

    checkpoints: list[CheckpointSummary]
    total_bytes: int
    """The size of every file in the folder, Orbax's own included."""
    linked_bytes: int
    """The size of the steps' links to their ancestors, which a copy that ignores hard links adds."""
    stock_steps: list[int]
    """Those that stock Orbax saved. They count in `total_bytes`, but in no ratio."""
    stock_bytes: int
    clock_steps: list[int]
    subtrees: list[Subtree]
    """Those of `newest`."""
    exact_copies: list[CheckpointSummary]
    """Those that `yalm ckpt compress` keeps, so that `checkpoints` has each of its states once."""

    @property
    def every(self) -> list[CheckpointSummary]:
        return sorted([*self.checkpoints, *self.exact_copies], key=lambda summary: summary.step)

    @property
    def newest(self) -> CheckpointSummary | None:
        """The largest sound item of the newest step, a lossy one if there is any."""
        sound = [summary for summary in self.checkpoints if not summary.problem]
        return max(sound, key=lambda one: (one.codec != "lossless", one.step, one.state_bytes), default=None)

    @property
    def stored_exactly(self) -> dict[str, int]:
        return self.newest.stored_exactly if self.newest else {}

    @property
    def state_bytes(self) -> int:
        """The size in memory of all steps' states. An exact copy is no other state."""
        items = {(one.step, one.state_bytes, one.parameters) for one in self.checkpoints}
        return sum(size for _, size, _ in items)

    @property
    def uncompressed_bytes(self) -> int:
        """The size that one uncompressed copy of each step would have."""
        return UNCOMPRESSED_BYTES * sum(
            count for _, count in {(s.step, s.parameters) for s in self.checkpoints}
        )

    @property
    def folder_ratio(self) -> float | None:
        own = self.total_bytes - self.stock_bytes
        return self.uncompressed_bytes / own if own else None

    @property
    def mean_delta_ratio(self) -> float | None:
        """The ratio of the mean delta's size. The mean of the deltas' ratios would be too high."""
        deltas = [summary for summary in self.checkpoints if summary.kind == "delta" and summary.bytes]
        if not deltas:
            return None
        return (
            UNCOMPRESSED_BYTES
            * sum(summary.parameters for summary in deltas)
            / sum(summary.bytes for summary in deltas)
        )


def take_inventory(directory: str, with_tensors: bool = False) -> Inventory:
    """Describes a folder from one listing and its manifests. It reads no record."""
    listed = storage.sizes(directory)
    sizes = {f"{directory}/{path}": size for path, size in listed.items()}
    steps = numbered(directories_of(directory, listed), prefix=None)
    summaries = [
        _describe(CheckpointSummary(number, name), f"{step.directory}/{name}", sizes, with_tensors)
        for number, step in steps.items()
        for item in step.items()
        for name in (item, f"{item}/{EXACT_COPY}")
        if name == item or f"{step.directory}/{name}/{MANIFEST}" in sizes
    ]
    summaries = [  # without those that a live run has dropped since the listing
        one for one in summaries if not one.problem or is_written(f"{steps[one.step].directory}/{one.item}")
    ]
    distinct = {}
    for address, size in sizes.items():
        with contextlib.suppress(FileNotFoundError):  # a live run renames and deletes meanwhile
            distinct[storage.identity(address)] = size
    linked = sum(size for address, size in sizes.items() if address.split("/")[-2] == LINKS)
    stock = {number: step for number, step in steps.items() if step.is_stock()}
    within = tuple(f"{step.directory}/" for step in stock.values())
    stock_bytes = sum(size for address, size in sizes.items() if address.startswith(within))
    clock_steps = [number for number, step in steps.items() if marks.seems_clock_step(step)]
    copies = [
        one
        for one in summaries
        if one.item.endswith(f"/{EXACT_COPY}") and FINGERPRINT in custom_metadata(steps[one.step])
    ]
    summaries = [one for one in summaries if one not in copies]
    inventory = Inventory(
        summaries, sum(distinct.values()), linked, list(stock), stock_bytes, clock_steps, [], copies
    )
    # From the Hub, a blob's header comes only with the whole blob.
    if (newest := inventory.newest) and not is_on_hub(directory):
        with contextlib.suppress(CheckpointError):  # `verify` is what reports damage
            inventory.subtrees = measure_subtrees(Checkpoint(f"{steps[newest.step].directory}/{newest.item}"))
    return inventory


def verify_steps(history: History) -> Iterator[tuple[int, bool | None, str]]:
    """Checks every stored byte. Yields each step, whether it is sound, if that can be told, and a remark."""
    verifier = Verifier()
    for number, step in history.numbered().items():
        if step.is_stock():
            yield number, None, "a stock Orbax checkpoint, which is not checked"
            continue
        problems = problems_of(step, verifier)
        is_whole = bool(step.items()) and step.is_committed()
        if not (is_whole or problems) and history.is_in_flux(step):
            yield number, None, "still being written or removed"
        elif not is_whole:
            unfinished = f"{step.directory} is unfinished, or has lost its files or its {COMMIT_MARKER}."
            yield number, False, " ".join([*problems, unfinished])
        elif not storage.is_file(f"{step.directory}/{COMMIT_MARKER}"):
            yield number, None, "dropped meanwhile"
        else:
            yield number, not problems, " ".join(problems) or "ok"


def tensors_of(manifest: Manifest) -> list[Tensor]:
    return [
        Tensor(trees.path_name(path), 0.0 if weight.coding == EXACT else weight.error, weight.change)
        for path, weight in manifest.weights().items()
    ]


def worst_of(tensors: Iterable[Tensor]) -> Tensor | None:
    """The tensor with the largest error, if any is known to have one."""
    return max((tensor for tensor in tensors if tensor.error), key=lambda one: one.error or 0, default=None)


def least_faithful(summaries: Iterable[CheckpointSummary]) -> str | None:
    """A sentence that names the worst tensor of all these checkpoints, if they record one."""
    lossy = [summary for summary in summaries if summary.worst_tensor]
    if not (worst := max(lossy, key=lambda summary: summary.error or 0, default=None)):
        return None
    return f"The worst tensor of all is {worst.worst_tensor}, off by {worst.error:.1%} at step {worst.step}."


def _describe(
    summary: CheckpointSummary, directory: str, sizes: dict[str, int], with_tensors: bool
) -> CheckpointSummary:
    def bytes_of(owners: Iterable[Files]) -> int:
        addresses = [files.prefix + name for files in owners for name in files.names()]
        return sum(sizes[address] if address in sizes else _size_elsewhere(address) for address in addresses)

    try:
        checkpoint = Checkpoint(directory)
        manifest = checkpoint.manifest
        summary.kind, summary.codec, summary.note = manifest.kind, manifest.codec, manifest.note
        summary.probe_loss, summary.restored_probe_loss = map(
            manifest.measured.get, ("loss", "restored_loss")
        )
        tensors = tensors_of(manifest)
        if worst := worst_of(tensors):
            summary.error, summary.worst_tensor = worst.error, worst.name
        elif tensors and all(tensor.error == 0 for tensor in tensors):
            summary.error = 0.0
        summary.tensors = tensors if with_tensors else None
        is_exact = (
            all(leaf.coding == EXACT for leaf in manifest.weights().values()) and not manifest.ancestors
        )
        summary.divergence = 0.0 if is_exact else manifest.measured.get("divergence")
        summary.previous_divergence = manifest.measured.get("previous_divergence")
        summary.parameters = sum(math.prod(leaf.shape) for leaf in manifest.weights().values())
        summary.state_bytes = sum(array.size_in_bytes for array in manifest.arrays().values())
        summary.stored_exactly = stored_exactly(manifest)
        numbers = (step_number(ancestor.step) for ancestor in manifest.ancestors)
        summary.needs = [number for number in numbers if number is not None]
        summary.bytes = bytes_of([checkpoint.own])
        summary.restore_bytes = summary.bytes + bytes_of(checkpoint.ancestors)
    except CheckpointError as error:
        summary.problem = str(error)
    return summary


def _size_elsewhere(address: str) -> int:
    if (size := storage.size(address)) is None:
        raise DamagedError(address, "is missing")
    return size


def by_subtree(manifest: Manifest) -> dict[str, list[StoredArray]]:
    """The arrays, under the largest subtrees below the root that hold only one role."""
    roles = defaultdict(set)
    for path, array in manifest.arrays().items():
        for length in range(1, len(path) + 1):
            roles[path[:length]].add(array.role)
    groups = defaultdict(list)
    for path, array in manifest.arrays().items():
        length = next((n for n in range(1, len(path)) if len(roles[path[:n]]) == 1), len(path))
        groups[trees.path_name(path[:length])].append(array)
    return groups


def stored_exactly(manifest: Manifest) -> dict[str, int]:
    """The size in memory of what a step stores exactly, for each subtree that has any."""
    sizes = {name: _total(arrays, Mode.EXACT) for name, arrays in by_subtree(manifest).items()}
    return {name: size for name, size in sizes.items() if size}


def measure_subtrees(checkpoint: Checkpoint) -> list[Subtree]:
    """The subtrees, the dearest first. It reads the header of every blob."""
    counted: set[tuple[str, int]] = set()
    subtrees = []
    groups = by_subtree(checkpoint.manifest).items()
    for name, arrays in sorted(groups, key=lambda group: group[1][0].role != "weight"):
        records = {
            (f"{array.series}.{piece.file}", piece.record)
            for array in arrays
            for piece in array.pieces
            if piece.mode != Mode.SAME
        }
        stored = sum(checkpoint.own.blob(blob).record_size(record) for blob, record in records - counted)
        counted |= records
        size = sum(array.size_in_bytes for array in arrays)
        subtrees.append(
            Subtree(name, arrays[0].role, size, stored, _total(arrays, Mode.EXACT), _total(arrays, Mode.SAME))
        )
    return sorted(subtrees, key=lambda subtree: (-subtree.bytes, -subtree.state_bytes))


def _total(arrays: list[StoredArray], mode: Mode) -> int:
    return sum(array.bytes_in(mode) for array in arrays)
