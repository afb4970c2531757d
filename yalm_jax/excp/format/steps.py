"""A folder of steps as Orbax lays it out, FOLDER/STEP/ITEM: listing, copying, moving and removing them.

Markers and manifests are what make files a checkpoint. They are written last and removed first, so that
half of a step is never taken for a whole one, even where directories cannot be renamed.
"""

import collections
import contextlib
import dataclasses
import errno
import functools
import json
import posixpath
import re
import time
from collections.abc import Iterable, Mapping

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, StorageError
from yalm_jax.excp.format.container import Container, parsing
from yalm_jax.excp.format.manifest import MANIFEST, STATE, WEIGHTS, Manifest

COMMIT_MARKER = "commit_success.txt"
METADATA = "_CHECKPOINT_METADATA"
STOCK_METADATA = "_METADATA"
"""Stock Orbax writes it for each pytree."""
CHAIN = "default"
"""The item that is a trainer's step's link in the chain. It is also Orbax's name for a step's only item."""
EXACT_COPY = "exact"
"""The directory that holds an item's state losslessly. See `copies_of`."""
TEMPORARY = ".orbax-checkpoint-tmp"
HANDLER_NAME = "yalm_jax.excp.handler.HandlerV1"
"""Every step stores this, for Orbax to find the handler again. It can never change."""
_TRAINER_LEAVES = {("progress", "step"), ("progress", "tokens"), ("progress", "position")}
"""The trainer of every release has saved these in its state."""
_OWN_FILES = (MANIFEST, f"{WEIGHTS}.0", f"{STATE}.0")
_TEMPORARY_SUFFIX = re.compile(rf"{re.escape(TEMPORARY)}(-\d+)?$")
_STEP_NAME = re.compile(r"(.*?)([0-9]+)")


@dataclasses.dataclass(frozen=True)
class Step:
    """A step's directory. What it holds is listed once, so a later change takes a new `Step`."""

    folder: str
    name: str
    listed: frozenset[str] | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def directory(self) -> str:
        return posixpath.join(self.folder, self.name)

    @property
    def number(self) -> int | None:
        return step_number(self.name)

    @functools.cached_property
    def files(self) -> frozenset[str]:
        """Its own files and those of its items, without the items' links."""
        return frozenset(storage.files(self.directory, depth=2)) if self.listed is None else self.listed

    def is_committed(self) -> bool:
        return COMMIT_MARKER in self.files

    def has(self, item: str) -> bool:
        """Whether the item was written to its end, and not by stock Orbax. It may have been damaged since."""
        is_marked = f"{item}/{COMMIT_MARKER}" in self.files and item not in self.stock_items()
        return f"{item}/{MANIFEST}" in self.files or is_marked

    def is_stock(self) -> bool:
        """Whether stock Orbax saved it, with no item of this handler's."""
        return bool(self.stock_items()) and not self.items()

    def stock_items(self) -> list[str]:
        """The pytrees that stock Orbax wrote."""
        return [item for item in self.all_items() if f"{item}/{STOCK_METADATA}" in self.files]

    def all_items(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.files if "/" in path})

    def items(self) -> list[str]:
        """The items that this handler wrote, those that have lost a file too."""
        return [
            item
            for item in self.all_items()
            if self.has(item) and any(f"{item}/{name}" in self.files for name in _OWN_FILES)
        ]


def step_number(name: str) -> int | None:
    """The number that ends a directory's name, or None if it is no step's."""
    return _parse(name)[1]


def locate(item_directory: str) -> tuple[Step, str]:
    """Splits an item's directory into its step and its name, without temporary suffixes."""
    step_directory, item = posixpath.split(item_directory)
    folder, step = posixpath.split(step_directory)
    return Step(folder, _TEMPORARY_SUFFIX.sub("", step)), _TEMPORARY_SUFFIX.sub("", item)


def saved_copies(step: Step) -> list[str]:
    """The items that a trainer's step has, the exact one first. Both hold the same state."""
    return [item for item in (EXACT_COPY, CHAIN) if step.has(item)]


def is_trainers(step: Step) -> bool:
    """Whether the trainer saved a step. A manager's user may give the same names to unrelated items.

    The manifests tell. If none can be read, there is no state that could be taken for another.
    """
    items = step.items()
    if not items or not set(items) <= {CHAIN, EXACT_COPY}:
        return False
    for item in items:
        with contextlib.suppress(CheckpointError), parsing(address := f"{step.directory}/{item}/{MANIFEST}"):
            if not _TRAINER_LEAVES.issubset(Manifest.read(Container(address)).leaves):
                return False
    return True


def copies_of(item_directory: str, in_run: bool = False) -> list[str]:
    """The directories that hold an item's state, best first. If none does, it is the item's own.

    The trainer commits STEP/exact before the codec has begun on STEP/default. The handler keeps its exact
    copy within the item, as STEP/ITEM/exact, since Orbax commits a step only once. A caller that knows the
    step to be the trainer's says so with `in_run`.
    """
    step_directory, item = posixpath.split(item_directory)
    beside, within = f"{step_directory}/{EXACT_COPY}", f"{item_directory}/{EXACT_COPY}"
    step = Step(*posixpath.split(step_directory))
    if item == CHAIN and is_written(beside) and (in_run or is_trainers(step)):
        return [beside, item_directory] if is_written(item_directory) else [beside]
    return [within, item_directory] if is_written(within) else [item_directory]


def is_written(copy: str) -> bool:
    """Whether an item or an exact copy was written to its end. It may have been damaged since."""
    return storage.is_file(f"{copy}/{MANIFEST}") or storage.is_file(f"{copy}/{COMMIT_MARKER}")


def list_directories(folder: str) -> list[Step]:
    """Every directory of a folder that holds files, a step or not, from one listing."""
    return directories_of(folder, storage.files(folder, depth=3))


def directories_of(folder: str, paths: Iterable[str]) -> list[Step]:
    """The same, from the paths of the folder's files."""
    found = collections.defaultdict(set)
    for name, _, inner in (path.partition("/") for path in paths):
        if inner and inner.count("/") < 2:
            found[name].add(inner)
    return [Step(folder, name, frozenset(files)) for name, files in found.items()]


def list_steps(folder: str, prefix: str | None = "") -> dict[int, Step]:
    """The directories named PREFIX and a number, oldest first, whether committed or not."""
    return numbered(list_directories(folder), prefix)


def siblings(step: Step) -> dict[int, Step]:
    """The other steps of the same series. Only their names are listed, until one is looked into."""
    prefix, own = _parse(step.name)
    names = [] if own is None else storage.children(step.folder)
    steps = numbered([Step(step.folder, name) for name in names], prefix)
    return {number: other for number, other in steps.items() if number != own}


def are_siblings(first: str, second: str) -> bool:
    """Whether two directory names are different steps of one series."""
    (first_prefix, first_number), (second_prefix, second_number) = _parse(first), _parse(second)
    are_numbered = first_number is not None and second_number is not None
    return are_numbered and first_prefix == second_prefix and first_number != second_number


def is_temporary(name: str) -> bool:
    """Whether this is what a step or an item is called while it is written or removed."""
    return bool(_TEMPORARY_SUFFIX.search(name))


def write_metadata(
    directory: str,
    items: Iterable[str],
    custom: Mapping[str, object] | None = None,
    others: Mapping[str, str] | None = None,
) -> None:
    """Writes the file from which an Orbax manager learns the handlers of our items, and of `others`."""
    now = time.time_ns()
    metadata = {
        "item_handlers": {**(others or {}), **dict.fromkeys(items, HANDLER_NAME)},
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
        "custom_metadata": custom or {},
    }
    storage.write(f"{directory}/{METADATA}", json.dumps(metadata).encode())


def copy_step(step: Step, folder: str, without: str | None = None) -> None:
    """Copies a step into another folder, but for one path in it. After an interruption, call it again."""
    paths = storage.files(step.directory)
    if without:
        paths = [path for path in paths if path != without and not path.startswith(f"{without}/")]
    for rank in range(4):
        storage.for_each(
            lambda path: storage.copy(f"{step.directory}/{path}", f"{folder}/{step.name}/{path}"),
            [path for path in paths if _rank(path) == rank],
        )


def move_step(step: Step, folder: str) -> None:
    """Moves a step into another folder. At every moment it is whole in one of the two."""
    target = f"{folder}/{step.name}"
    # What is there already comes from an interrupted copy, and cannot be renamed over.
    if storage.children(target) or not storage.rename(step.directory, target):
        copy_step(step, folder)
        remove_step(step)


def remove_step(step: Step) -> None:
    """Deletes a step. What an interruption leaves has a temporary name, or no marker."""
    leftover = f"{step.directory}{TEMPORARY}"
    storage.remove_tree(leftover)
    try:
        is_renamed = storage.rename(step.directory, leftover)
    except StorageError as error:
        if not is_disk_full(error):  # the longer name may need a block
            raise
        is_renamed = False
    if not is_renamed:
        leftover = step.directory
        _unmark(step, step.files)
    storage.remove_tree(leftover)


def remove_item(step: Step, item: str) -> None:
    """Deletes one item of a step. What an interruption leaves is whole, or is no item."""
    _unmark(step, frozenset({f"{item}/{COMMIT_MARKER}", f"{item}/{MANIFEST}"}))
    storage.remove_tree(f"{step.directory}/{item}")


def is_disk_full(error: StorageError) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _unmark(step: Step, paths: frozenset[str]) -> None:
    for path in sorted(filter(_rank, paths), key=lambda path: (-_rank(path), path)):
        storage.remove(f"{step.directory}/{path}")


def _rank(path: str) -> int:
    """A file's place in the order of writing: content, manifests, the items' markers, the step's marker."""
    _, inside_item, name = path.partition("/")
    if not inside_item:
        return 3 if path == COMMIT_MARKER else 0
    return {MANIFEST: 1, COMMIT_MARKER: 2}.get(name, 0)


def numbered(directories: list[Step], prefix: str | None = "") -> dict[int, Step]:
    """Those that are named PREFIX and a number, by that number, oldest first.

    With None, the names show the prefix. Beside plain numbers, `best_2024` is no step.
    """
    steps = {_parse(step.name): step for step in directories}
    if prefix is None:
        prefixes = sorted({start for start, number in steps if number is not None}) or [""]
        if (prefix := prefixes[0]) and len(prefixes) > 1:
            raise CheckpointError(
                f"{directories[0].folder} holds several numbered series ({', '.join(prefixes)}). "
                "Move all but one elsewhere."
            )
    return dict(sorted((n, step) for (start, n), step in steps.items() if start == prefix and n is not None))


def _parse(name: str) -> tuple[str, int | None]:
    match = None if is_temporary(name) else _STEP_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)
