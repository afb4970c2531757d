"""A series of stock Orbax checkpoints, as the source of a chain and as what that gives back."""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import posixpath
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import boxes, host, trees
from yalm_jax.excp.arrays.roles import LOSSY_DTYPES
from yalm_jax.excp.arrays.trees import Leaf, PyTree
from yalm_jax.excp.chain import stock
from yalm_jax.excp.format.steps import (
    COMMIT_MARKER,
    METADATA,
    STOCK_METADATA,
    Step,
    list_directories,
    numbered,
)
from yalm_jax.excp.tools.compress import Contents
from yalm_jax.excp.tools.export import stock_arguments, storing_stock
from yalm_jax.excp.tools.origin import Digests

ON_DEMAND_FROM = 1 << 14
"""Smaller arrays are read at once, all together."""
CACHED_TENSORS = 4

log = logging.getLogger(__name__)


def stock_steps(folder: str) -> dict[int, Step]:
    """The steps of a manager's directory, committed or not, or none if it is something else."""

    def is_stock(step: Step) -> bool:
        return step.number is not None and bool(step.stock_items() or STOCK_METADATA in step.files)

    directories = list_directories(folder)
    # Other trainers' folders may hold numbered logs or samples, which `numbered` takes for a second series.
    steps = numbered(directories, prefix=None) if any(map(is_stock, directories)) else {}
    return steps if any(map(is_stock, steps.values())) else {}


def find_stock_series(folder: str, item: str | None) -> dict[int, "StockStep"]:
    """Those of `stock_steps`, without a newest one that is unfinished."""
    steps = stock_steps(folder)
    if (
        len(steps) > 1
        and not (newest := steps[max(steps)]).is_committed()
        and steps[min(steps)].is_committed()
    ):
        log.warning("%s is not committed, and is left for a later call.", newest.directory)
        del steps[max(steps)]
    series = {number: StockStep.of(step, item) for number, step in steps.items()}
    if left_out := {
        name for one in series.values() for name in one.step.stock_items() if name not in one.items
    }:
        log.warning(
            "These items are not copied, and stay only in the source: %s.", ", ".join(sorted(left_out))
        )
    return series


@dataclasses.dataclass
class StockStep:
    step: Step
    items: list[str]
    """The pytrees to compress. A step that a bare checkpointer saved is one itself, named ""."""
    metadata: bytes
    """Orbax's own, as it was when the step was listed. Its first releases wrote none."""

    @classmethod
    def of(cls, step: Step, item: str | None) -> "StockStep":
        return cls(step, _chosen_items(step, item), _metadata(step))

    def fingerprint(self) -> str:
        """From Orbax's metadata, which has the time of the save to the nanosecond."""
        identity = self.metadata or self.step.directory.encode()
        return hashlib.sha256(identity + "/".join(self.items).encode()).hexdigest()[:16]

    def digests(self) -> Digests:
        return Digests({METADATA: self.fingerprint()} if self.metadata else {}, {})

    def has_changed(self) -> bool:
        now = Step(self.step.folder, self.step.name)
        return not self.step.files <= now.files or _metadata(now) != self.metadata

    def open(self) -> Contents:
        directory = self.step.directory
        states = {item or "default": _open_tree(posixpath.join(directory, item)) for item in self.items}
        try:
            metadata = dict(json.loads(self.metadata or "{}"))
        except (ValueError, TypeError):
            raise CheckpointError(f"{directory}/{METADATA} is damaged.") from None
        contents = Contents(
            states, {"name": self.step.name, "orbax": metadata, "is_bare": self.items == [""]}
        )
        if self.items != [""]:
            skipped = {*self.step.stock_items(), METADATA, COMMIT_MARKER}
            paths = [path for path in storage.files(directory) if path.partition("/")[0] not in skipped]
            contents.copied = {path: f"{directory}/{path}" for path in paths}
            handlers = metadata.get("item_handlers")
            handlers = handlers if isinstance(handlers, dict) else {}
            contents.handlers = {name: handler for name, handler in handlers.items() if name not in skipped}
        return contents


def write_stock_step(directory: str, step: Step, states: dict[str, PyTree], original: dict[str, Any]) -> None:
    """Writes restored states as a stock step in a new local directory, with the step's other items."""
    with storing_stock(step.name):
        if original.get("is_bare"):
            with ocp.PyTreeCheckpointer() as checkpointer:
                checkpointer.save(directory, states["default"])
        else:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                arguments = {item: stock_arguments(state) for item, state in states.items()}
                checkpointer.save(directory, args=ocp.args.Composite(**arguments))
    skipped = {*step.items(), METADATA, COMMIT_MARKER}
    for path in storage.files(step.directory):
        if path.partition("/")[0] not in skipped:
            storage.copy(f"{step.directory}/{path}", f"{directory}/{path}")

    written = json.loads(storage.read(f"{directory}/{METADATA}"))
    metadata = original.get("orbax") or json.loads(storage.read(f"{step.directory}/{METADATA}"))
    if isinstance(handlers := metadata.get("item_handlers"), dict):
        present = storage.children(directory)
        # What the source's handlers wrote, they can read again; what ours wrote, they cannot.
        handlers = handlers if "orbax" in original else handlers | written["item_handlers"]
        metadata["item_handlers"] = {item: name for item, name in handlers.items() if item in present}
    storage.write(f"{directory}/{METADATA}", json.dumps(metadata).encode())


def _metadata(step: Step) -> bytes:
    try:
        return storage.read(f"{step.directory}/{METADATA}")
    except FileNotFoundError:
        return b""


def _chosen_items(step: Step, item: str | None) -> list[str]:
    if item is None and STOCK_METADATA in step.files:
        return [""]
    if not (chosen := [name for name in step.stock_items() if item in (None, name)]):
        names = ", ".join(step.stock_items())
        advice = f"Choose one of {names} with --item." if names else "Is it a stock Orbax checkpoint?"
        raise CheckpointError(f"Cannot tell which pytree of {step.directory} to compress. {advice}")
    return chosen


def _open_tree(directory: str) -> PyTree:
    """A stock pytree, whose large floating-point arrays are read only when they are needed."""
    described, lock = stock.stock_metadata(directory), threading.Lock()
    load = functools.lru_cache(CACHED_TENSORS)(_array_loader(directory))

    def is_large(leaf: Leaf) -> bool:
        return str(getattr(leaf, "dtype", "")) in LOSSY_DTYPES and math.prod(leaf.shape) >= ON_DEMAND_FROM

    def read(name: str, box: boxes.Box) -> np.ndarray:
        with lock:
            whole = load(name)
        return whole[boxes.within(box, boxes.whole(whole.shape))]

    def fill(leaf: Leaf, restored: Leaf) -> Leaf:
        if not is_large(leaf):
            return restored
        container = "numpy" if leaf.sharding is None else "jax"
        return host.on_demand(functools.partial(read, leaf.name), np.dtype(leaf.dtype), leaf.shape, container)

    small = jax.tree.map(lambda leaf: ocp.PLACEHOLDER if is_large(leaf) else leaf, described)
    restored = trees.flatten(stock.read_stock(directory, small, jax.devices("cpu")[0])).leaves
    return jax.tree.map_with_path(lambda keys, leaf: fill(leaf, restored[trees.path_of(keys)]), described)


def _array_loader(directory: str) -> Callable[[str], np.ndarray]:
    """Reads one array by its name. Orbax would go through the whole tree's description for each."""
    options = json.loads(storage.read(f"{directory}/{STOCK_METADATA}"))
    spec = storage.tensorstore_spec(directory) | {"driver": "zarr3" if options.get("use_zarr3") else "zarr"}
    if storage.is_file(f"{directory}/manifest.ocdbt"):
        spec["kvstore"] = {"driver": "ocdbt", "base": spec["kvstore"]}
    # Zarr would read a lost chunk as zeros, but older releases of Orbax left chunks of zeros out.
    spec["fill_missing_data_reads"] = not options.get("store_array_data_equal_to_fill_value")

    def load(name: str) -> np.ndarray:
        try:
            return ts.open(spec | {"path": name}, read=True).result().read().result()
        except ValueError as error:
            raise CheckpointError(f"Cannot read {name} of {directory}: {str(error).split(' [')[0]}") from None

    return load
