"""A series of safetensors or PyTorch checkpoints as the source of a chain. Each is a folder, or files."""

import dataclasses
import functools
import hashlib
import logging
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from yalm_jax import storage
from yalm_jax.convert.history import formats, record
from yalm_jax.convert.history.layout import TENSOR_SUFFIXES, StepLayout, UnknownLayoutError
from yalm_jax.convert.history.matching import match_slots
from yalm_jax.convert.history.naming import Prefixes, Sorted, sort_tensors
from yalm_jax.convert.history.probing import SeriesProbe, StepProbe
from yalm_jax.convert.history.record import LAYOUT_VERSION
from yalm_jax.convert.history.shortfall import shortfalls
from yalm_jax.convert.history.tensors import StoredTensor
from yalm_jax.errors import require
from yalm_jax.excp.arrays import host
from yalm_jax.excp.arrays.mixtures import names_experts
from yalm_jax.excp.arrays.roles import StateRoles, WeightPaths
from yalm_jax.excp.format.steps import Step, numbered, step_number
from yalm_jax.excp.tools.compress import Contents

MOMENT_KEYS = {"first": "mu", "second": "nu"}
"""In stored paths, which must stay the same from step to step and from release to release."""
MAX_FILES = 100_000
"""In one step."""
FRESH_SECONDS = 600
FINGERPRINT_BYTES = 1 << 18
_STEP_NUMBERS = (r"(?:step|iter|iteration|checkpoint|ckpt)s?[-_=]?(\d+)", r"epoch[-_=]?(\d+)", r"\d+")

log = logging.getLogger(__name__)


def step_files(folder: str) -> dict[int, list[str]]:
    """Each step's files, relative to the folder and oldest first.

    The steps are the numbered folders that hold tensors, or else the numbered files.
    """
    entries = storage.children(folder)
    paths: dict[int, list[str]] = defaultdict(list)
    for name in entries:
        if (number := step_number(name)) is None:
            continue
        files = [f"{name}/{path}" for path in storage.files(f"{folder}/{name}")]
        if any(map(holds_tensors, files)):
            require(
                number not in paths, f"{folder} holds two steps numbered {number}. Move {name} elsewhere."
            )
            paths[number] = files
    # This refuses two series, such as checkpoint-500 beside ema-400.
    numbered([Step(folder, files[0].partition("/")[0]) for files in paths.values()], prefix=None)
    # With shards in it, the folder is one step, and the numbers are ranks.
    if not paths and not formats.is_sharded([Path(folder, name) for name in entries]):
        for name in entries:
            if Path(folder, name).is_file() and (number := _number_in(name)) is not None:
                paths[number].append(name)
    return {number: files for number, files in sorted(paths.items()) if any(map(holds_tensors, files))}


def is_whole(root: str | Path, files: list[str]) -> bool:
    """Whether a step's files are complete as far as their formats can tell. One that has gone is not."""
    return next(shortfalls(Path(root), files), None) is None


def find_file_series(
    folder: str, prefixes: Prefixes | None, probe: SeriesProbe | None
) -> dict[int, "FileStep"]:
    """The steps of `step_files`, without a newest one that seems to be unfinished."""
    root, entries, paths = Path(folder), storage.children(folder), step_files(folder)
    series = FileSeries(root, dict(paths), prefixes, probe)
    if series.is_being_written():
        log.warning(
            "Step %d is still being written, and is left for a later call.", series.paths.popitem()[0]
        )
    taken = {path.partition("/")[0] for files in paths.values() for path in files}
    if paths and (left_out := [name for name in entries if name not in taken]):
        shown = ", ".join(left_out[:8]) + (" and more" if len(left_out) > 8 else "")
        log.warning("These are no steps, and stay only in the source: %s.", shown)
    return {number: FileStep(series, number) for number in series.paths}


@dataclasses.dataclass
class FileSeries:
    root: Path
    paths: dict[int, list[str]]
    """Each step's files."""
    prefixes: Prefixes | None
    probe: SeriesProbe | None
    is_lossy: bool = True
    """A lossless codec needs no roles, and so takes any layout."""

    def __post_init__(self) -> None:
        self._matches: dict[frozenset[str], dict[str, str]] = {}
        self.read = functools.lru_cache(2)(self._read)

    def is_being_written(self) -> bool:
        """Whether the newest step is fresh, and is not whole or lacks files that the one before has."""
        if len(self.paths) < 2:
            return False
        *_, before, newest = self.paths.values()
        if not any(time.time() - (self.root / path).stat().st_mtime < FRESH_SECONDS for path in newest):
            return False
        if not formats.is_sharded([self.root / path for path in newest]):
            return len(newest) < len(before)
        # Its format counts its ranks, which may be fewer than before. So only kinds of file are compared.
        kinds = [{re.sub(r"\d+", "", path) for path in paths} for paths in (newest, before)]
        return len(kinds[0]) < len(kinds[1]) or not is_whole(self.root, newest)

    def sorted_tensors(self, number: int) -> Sorted:
        return self.read(number)[1]

    def matches(self, number: int, step: Sorted) -> dict[str, str]:
        """The weight of each slot of moments. It is worked out again only if the names change."""
        if (names := frozenset([*step.weights, *step.slots])) not in self._matches:
            nearest = min(self.paths, key=lambda other: (other == number, abs(other - number)))
            self._matches[names] = match_slots(step, lambda: self.sorted_tensors(nearest).weights)
        return self._matches[names]

    def _read(self, number: int) -> tuple[StepLayout, Sorted]:
        require(len(self.paths[number]) <= MAX_FILES, f"Step {number} has more than {MAX_FILES:,} files.")
        files = [self.root / path for path in self.paths[number]]
        try:
            layout = formats.lay_out(files)
        except UnknownLayoutError:
            if self.is_lossy:
                raise
            layout = formats.lay_out_singly(files)
        return layout, sort_tensors(layout.tensors, self.prefixes)


@dataclasses.dataclass
class FileStep:
    series: FileSeries
    number: int

    def fingerprint(self) -> str:
        """From each file's name, size, start and end."""
        digest = hashlib.sha256()
        for path in self.series.paths[self.number]:
            address = str(self.series.root / path)
            digest.update(f"{path!r} {storage.size(address)}".encode())
            for part in (slice(FINGERPRINT_BYTES), slice(-FINGERPRINT_BYTES, None)):
                digest.update(storage.read(address, part))
        return digest.hexdigest()[:16]

    def open(self) -> Contents:
        layout, step = self.series.read(self.number)
        require(
            step.weights or not self.series.is_lossy,
            f"Found no weights in step {self.number} of {self.series.root}. They must be in fp32, bf16 or "
            "fp16, in safetensors, torch.save or .distcp files, and begin with what --weights gives, if "
            "anything.",
        )
        places, roles = _placed(step, self.series.matches(self.number, step))
        state: dict[str, Any] = {"files": {}}
        for tensor, (*parents, name) in places.items():
            node = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, state)
            node[name] = host.on_demand(tensor.read, tensor.dtype, tensor.shape)
        paths = self._paths_by_key()
        keys = {self.series.root / path: key for key, path in paths.items()}
        for file, key in keys.items():
            frame = layout.frame(file)
            state["files"][key] = host.on_demand(frame.read, np.dtype(np.uint8), (frame.size,))
        copies = {copy: places[step.weights[name]] for copy, name in step.copies.items()}
        state["layout"] = record.pack(layout, keys, places | copies)
        original: dict[str, Any] = {"layout_version": LAYOUT_VERSION, "files": paths}
        if permuted := [name for name, weight in step.weights.items() if weight.is_permuted]:
            original["permuted"] = permuted
        return Contents({"default": state}, original, roles={"default": roles}, probe=self._probe(step))

    def _paths_by_key(self) -> dict[str, str]:
        """A file's key is its path without the step's number, and so is the same in every step."""
        number, paths = re.compile(rf"(?<!\d)0*{self.number}(?!\d)"), dict[str, str]()
        for path in self.series.paths[self.number]:
            folder, _, name = path.rpartition("/")  # checkpoint-500 may hold DeepSpeed's global_step500
            key = f"{number.sub('#', folder)}/{name}" if folder else number.sub("#", name, count=1)
            paths[path if key in paths else key] = path
        return paths

    def _probe(self, step: Sorted) -> StepProbe | None:
        if self.series.probe is None:
            return None
        first, *later = self.series.paths
        following = self.series.sorted_tensors(later[0]).weights if later and self.number == first else {}
        largest = max(step.weights.values(), key=lambda tensor: tensor.size)
        # Shards lie in a folder of their own, below the one that has the model's config.
        around = [folder for folder in largest.file.parents if folder.is_relative_to(self.series.root)]
        folder = next((folder for folder in around[:-1] if (folder / "config.json").is_file()), around[0])
        return StepProbe(self.series.probe, self.number, folder, step.weights, following)


def _placed(step: Sorted, matches: dict[str, str]) -> tuple[dict[StoredTensor, tuple[str, ...]], StateRoles]:
    """The path at which each tensor is stored, and the roles of those paths."""
    places: dict[StoredTensor, tuple[str, ...]] = {t: ("params", name) for name, t in step.weights.items()}
    places |= {tensor: ("other", name) for name, tensor in step.others.items()}
    moments: dict[str, dict[str, tuple[str, ...]]] = {name: {} for name in step.weights}
    others, fused = {}, _fused_shapes(step)
    for name, slot in step.slots.items():
        for order, tensor in slot.items():
            if name in matches:
                places[tensor] = ("opt_state", MOMENT_KEYS[order], matches[name])
                moments[matches[name]][order] = places[tensor]
            elif len(tensor.shape) == 3 and tensor.shape[1:] in fused:
                places[tensor] = ("opt_state", MOMENT_KEYS[order], f"experts:{name}")
                others[places[tensor]] = order
            else:
                places[tensor] = ("other", MOMENT_KEYS[order], name)
    weights = [
        WeightPaths(("params", name), own.get("first"), own.get("second")) for name, own in moments.items()
    ]
    return places, StateRoles(weights, others)


def _fused_shapes(step: Sorted) -> set[tuple[int, ...]]:
    """The shapes of an expert's matrices, alone and two on top of one another.

    transformers 5 saves a tensor for each expert, but trains them fused. So their moments mirror no weight.
    """
    shapes = {
        one.shape for name, one in step.weights.items() if len(one.shape) == 2 and names_experts((name,))
    }
    return {(count * rows, columns) for rows, columns in shapes for count in (1, 2)}


def holds_tensors(path: str) -> bool:
    return path.lower().endswith(TENSOR_SUFFIXES)


def _number_in(name: str) -> int | None:
    """The step in a file's name. The number of a shard, a loss, or the 32 of fp32 is none."""
    stem = re.sub(r"-\d+-of-\d+|(fp|bf)(16|32)|\d+\.\d+", "", name.lower())
    numbers = next(filter(None, (re.findall(pattern, stem) for pattern in _STEP_NUMBERS)), None)
    return int(numbers[-1]) if numbers else None
