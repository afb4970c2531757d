"""Reads DeepSpeed's ZeRO checkpoints, and gives the flat masters and moments their parameters' shapes.

The model's file lists the parameters of each group. In stages 1 and 2 a group is one flat tensor, of which
each rank saves a stretch. In stage 3 each rank saves its share of every parameter, one after another.
"""

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from yalm_jax.convert.history.layout import (
    StepLayout,
    UnknownLayoutError,
    add_torch_tensors,
    dense_start,
)
from yalm_jax.convert.history.tensors import Parts, StoredTensor, flat_parts, is_taken
from yalm_jax.convert.torch_file import Member, Tensor, TorchFile
from yalm_jax.errors import UserError, require
from yalm_jax.excp.arrays import boxes

_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,9})_(mp_rank_\d+)_optim_states\.pt")
_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d{1,9})_)?(mp_rank_\d+)_model_states\.pt")
_OTHER_LAYOUTS = {
    "DeepSpeed's ZeRO with expert parallelism": re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_.*\.pt"),
    "DeepSpeed's ZeRO with pipeline parallelism": re.compile(r"layer_\d+-model_(\d+-model_)?states\.pt"),
}
_MASTERS, _FROZEN = "masters", "frozen_param_fragments"

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]
_Shapes = dict[str, tuple[_Count, ...]]


class RankFiles(NamedTuple):
    """The files of one tensor-parallel rank, each by its data-parallel rank."""

    folder: Path
    name: str
    models: dict[int, Path]
    """Only in stage 3 is there more than one."""
    optimizers: dict[int, Path]

    @property
    def prefix(self) -> str:
        """Tells its parameters from those of the first tensor-parallel rank, which have the same names."""
        return "" if self.name == "mp_rank_00" else f"{self.name}."

    @property
    def is_stage_3(self) -> bool:
        return any(file.name.startswith("zero_pp") for file in self.models.values())


class _Flat(NamedTuple):
    """A vector in one rank's file."""

    file: Path
    start: int
    size: int
    dtype: np.dtype
    member: Member


_Group = dict[str, list[_Flat | None]]
"""Each rank's masters, and its moments under the optimizer's names for them."""
_Share = tuple[int, int, range]
"""A rank, an offset in its vector, and the entries of a parameter that begin there."""


def find(files: list[Path]) -> list[RankFiles]:
    """The files in this format. A model's files without any of its optimizer's are ordinary ones."""
    found: dict[tuple[Path, str], RankFiles] = {}
    for file in files:
        if match := _OPTIMIZER_FILE.fullmatch(file.name) or _MODEL_FILE.fullmatch(file.name):
            own = found.setdefault((file.parent, match[2]), RankFiles(file.parent, match[2], {}, {}))
            (own.optimizers if match.re is _OPTIMIZER_FILE else own.models)[int(match[1] or 0)] = file
    return [own for _, own in sorted(found.items()) if own.optimizers]


def shortfalls(files: RankFiles) -> Iterator[str]:
    """The files that are missing, by the count of ranks that the first optimizer's file gives."""
    content = TorchFile(files.optimizers[min(files.optimizers)], allows_objects=True).content
    ranks = max(_partition_counts(content), default=max(files.optimizers) + 1)
    wanted = {"optim": (files.optimizers, ranks), "model": (files.models, ranks if files.is_stage_3 else 1)}
    for kind, (present, count) in wanted.items():
        if (rank := next(n for n in itertools.count() if n not in present)) < count:
            yield f"{files.folder} lacks rank {rank}'s file {files.name}_{kind}_states.pt."


def add_files(layout: StepLayout, files: RankFiles, beside: Sequence[str]) -> None:
    """Adds the masters and the moments, and then the model's own tensors. `beside` names the folder's files.

    A master takes the name that its 16-bit copy has in the model's file.
    """
    for other, pattern in _OTHER_LAYOUTS.items():
        if any(map(pattern.fullmatch, beside)):
            raise UnknownLayoutError(files.folder, other)
    for shortfall in shortfalls(files):
        raise UserError(shortfall)
    reader = _Reader(files)
    try:
        reader.read()
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError):
        unknown = (
            "a ZeRO optimizer whose flat masters do not match its param_shapes, as after offload to NVMe"
        )
        raise UnknownLayoutError(files.folder, unknown) from None
    layout.tensors += reader.tensors
    for file, member in reader.members:
        layout.add_checksums(file, member)
    rest = {key: value for key, value in reader.model.content.items() if key != _FROZEN}
    if files.prefix:
        rest["module"] = {files.name: rest.get("module")}
    add_torch_tensors(layout, reader.model, rest)


class _Reader:
    """Its methods raise Python's own errors where the files hold something else than they expect."""

    def __init__(self, files: RankFiles) -> None:
        self._files, self.model = files, TorchFile(files.models[0], allows_objects=True)
        self.tensors: list[StoredTensor] = []
        self.members: dict[tuple[Path, Member], None] = {}
        """The storages that hold those, in order."""

    def read(self) -> None:
        shapes = msgspec.convert(self.model.content["param_shapes"], list[_Shapes])
        groups, paddings = self._read_optimizers()
        if self._files.is_stage_3:
            self._add_shared_out([each for group in shapes for each in group.items()], groups)
            self._add_frozen()
        else:
            for number, (own, group) in enumerate(zip(shapes, groups, strict=True)):
                self._add_end_to_end(own, paddings[number] if paddings else [0] * len(own), group)

    def _read_optimizers(self) -> tuple[list[_Group], list[list[int]] | None]:
        """The groups, and for each parameter in them the padding that follows it."""
        ranks, paddings = len(self._files.optimizers), None
        groups: dict[int, _Group] = defaultdict(lambda: defaultdict(lambda: [None] * ranks))
        for rank in range(ranks):
            opened = TorchFile(self._files.optimizers[rank], allows_objects=True)
            require(
                set(_partition_counts(opened.content)) <= {ranks},
                f"{opened.path} was not saved by {ranks} ranks, as its folder suggests. "
                "Move away the files that are left from another run.",
            )
            saved = opened.content["optimizer_state_dict"]
            if self._files.is_stage_3:
                masters, states = saved["fp32_flat_groups"], saved.get("optimizer_state_dict")
            else:
                masters, states = saved["single_partition_of_fp32_groups"], saved.get("base_optimizer_state")
            # An elastic checkpoint has a list of states, and any other the optimizer's own dictionary.
            states = dict(enumerate(states)) if isinstance(states, list) else (states or {}).get("state", {})
            for number, master in enumerate(masters):
                for key, view in {**states.get(number, {}), _MASTERS: master}.items():
                    groups[number][key][rank] = _flat(opened, view)
            paddings = msgspec.convert(saved.get("param_alignment_paddings"), list[list[_Count]] | None)
        return list(groups.values()), paddings

    def _add_end_to_end(self, shapes: _Shapes, paddings: list[int], group: _Group) -> None:
        """Stages 1 and 2. The masters lack the padding at the group's end, which the moments have."""
        edges = [0, *itertools.accumulate(flat.size if flat else 0 for flat in group[_MASTERS])]
        first = 0
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            last, shares = first + math.prod(shape), []
            for rank in range(bisect.bisect_right(edges, first) - 1, bisect.bisect_left(edges, last)):
                begin, end = max(first, edges[rank]), min(last, edges[rank + 1])
                shares.append((rank, begin - edges[rank], range(begin - first, end - first)))
            self._add_parameter(name, shape, shares, group)
            first = last + padding
        if abs(edges[-1] - first) > 2 * len(edges) + max(paddings, default=0):
            raise ValueError

    def _add_shared_out(self, shapes: list[tuple[str, tuple[int, ...]]], groups: list[_Group]) -> None:
        """Stage 3. A large group is saved as several, which the list of shapes does not show."""
        waiting, ranks = shapes[::-1], len(self._files.optimizers)
        for group in groups:
            offset, size = 0, first.size if (first := group[_MASTERS][0]) else 0
            while offset < size:
                name, shape = waiting.pop()
                self._add_parameter(name, shape, _equal_shares(shape, ranks, offset), group)
                offset += -(-math.prod(shape) // ranks)
        if any(math.prod(shape) for _, shape in waiting):
            raise ValueError

    def _add_frozen(self) -> None:
        shapes = msgspec.convert(self.model.content.get("frozen_param_shapes") or {}, _Shapes)
        ranks, fragments = len(self._files.optimizers), defaultdict(list)
        for rank in range(ranks if shapes else 0):
            opened = TorchFile(self._files.models[rank], allows_objects=True)
            for name in shapes:
                fragments[name].append(_flat(opened, opened.content[_FROZEN][name]))
        for name, shape in shapes.items():
            self._add(name, _MASTERS, shape, _equal_shares(shape, ranks, 0), fragments[name])

    def _add_parameter(self, name: str, shape: tuple[int, ...], shares: list[_Share], group: _Group) -> None:
        for key, flats in group.items():
            is_added = self._add(name, key, shape, shares, flats)
            if key == _MASTERS and not is_added and math.prod(shape) > 1:
                raise ValueError

    def _add(
        self, name: str, key: str, shape: tuple[int, ...], shares: list[_Share], flats: list[_Flat | None]
    ) -> bool:
        """Adds a tensor, unless a rank has no vector for it, or one that is too short or of another type."""
        held = [
            (flat, offset, entries)
            for rank, offset, entries in shares
            if entries and (flat := flats[rank]) and offset + len(entries) <= flat.size
        ]
        dtypes = {flat.dtype for flat, _, _ in held}
        is_whole = len(dtypes) == 1 and sum(len(entries) for _, _, entries in held) == math.prod(shape)
        if not (is_whole and is_taken(dtype := dtypes.pop(), shape)):
            return False
        parts = Parts(
            part
            for flat, offset, entries in held
            for part in flat_parts(
                flat.file, flat.start + offset * dtype.itemsize, dtype.itemsize, boxes.whole(shape), entries
            )
        )
        name = self._files.prefix + name
        name = f"module.{name}" if key == _MASTERS else f"optimizer.state.{name}.{key}"
        self.tensors.append(StoredTensor(self.model.path, name, dtype, shape, parts, is_sharded=True))
        self.members |= dict.fromkeys((flat.file, flat.member) for flat, _, _ in held)
        return True


def _equal_shares(shape: tuple[int, ...], ranks: int, offset: int) -> list[_Share]:
    size = math.prod(shape)
    share = -(-size // ranks)
    return [(rank, offset, range(rank * share, min((rank + 1) * share, size))) for rank in range(ranks)]


def _flat(opened: TorchFile, view: Any) -> _Flat | None:
    if not (isinstance(view, Tensor) and len(view.shape) == 1):
        return None
    if (start := dense_start(opened, view, [0])) is None:
        return None
    return _Flat(opened.path, start, view.shape[0], view.storage.dtype, opened.members[view.storage.key])


def _partition_counts(content: Any) -> list[int]:
    """The ranks among which an optimizer's file says that its groups are divided, if it says."""
    saved = content.get("optimizer_state_dict") if isinstance(content, dict) else None
    counts = saved.get("partition_count") if isinstance(saved, dict) else None
    return [count for count in (counts if isinstance(counts, list) else [counts]) if type(count) is int]
