"""What a compressed step records of its source, so that a later call can tell what the trainer has done."""

import enum
import hashlib
import json
import os
from typing import Annotated, Any

import msgspec

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.format.steps import METADATA, Step

FINGERPRINT, ORIGINAL, ORIGIN = "compressed_from", "original", "origin"
"""The keys of a compressed step's custom metadata."""
VERSION = 1


class Digests(msgspec.Struct, frozen=True):
    """Of each of a step's files, by its path. An empty file has none, since it may only have been begun."""

    tensors: dict[str, str]
    others: dict[str, str]

    def every(self) -> dict[str, str]:
        return self.tensors | self.others


class Origin(msgspec.Struct, frozen=True):
    """Version 1 of the record."""

    version: int
    folder: str
    """A hash of the source's address. The address itself might be published with the history."""
    digests: Digests
    taken: list[tuple[int, int, Annotated[int, msgspec.Meta(ge=1)]]]
    """As ranges, the steps that the history has taken up to this one, even if `thin` has dropped them."""


class Change(enum.Enum):
    """What has become of a step in the source since it was compressed."""

    NONE = enum.auto()
    SHRUNK = enum.auto()
    """It lacks files, as when it is being deleted, or its optimizer has been."""
    GROWN = enum.auto()
    """Its tensors are all there, and further files have come or changed."""
    REWRITTEN = enum.auto()


def change_between(then: Digests, now: Digests) -> Change:
    if now == then:
        return Change.NONE
    common = then.tensors.keys() & now.tensors.keys()
    if any(then.tensors[path] != now.tensors[path] for path in common) or (now.tensors and not common):
        return Change.REWRITTEN
    has_news = not now.every().items() <= then.every().items()
    return Change.GROWN if has_news and common == then.tensors.keys() else Change.SHRUNK


def folder_id(address: str) -> str:
    real = os.path.realpath(address) if storage.is_local(address) else address
    return hashlib.sha256(os.fsencode(real)).hexdigest()[:16]


def custom_metadata(step: Step) -> dict[str, Any]:
    """That which a step was saved with. It is written first, so an unfinished step has it."""
    try:
        return dict(json.loads(storage.read(f"{step.directory}/{METADATA}"))["custom_metadata"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return {}


def origin_in(custom: dict[str, Any], step: Step) -> Origin | None:
    """The record in a step's custom metadata. The first releases wrote none."""
    if ORIGIN not in custom:
        return None
    try:
        if msgspec.convert(custom[ORIGIN]["version"], int) <= VERSION:
            return msgspec.convert(custom[ORIGIN], Origin)
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{step.directory}/{METADATA} is damaged: {error}. Restore that file, or choose an empty folder."
        ) from None
    raise CheckpointError(f"{step.directory} was compressed by a later release. Upgrade yalm-jax.")


class Taken:
    """A set of step numbers, kept as ranges because trainers save at regular intervals."""

    def __init__(self, ranges: list[tuple[int, int, int]]) -> None:
        self._ranges = [numbers for numbers in (range(*entry) for entry in ranges) if numbers]

    def __contains__(self, number: int) -> bool:
        return any(number in numbers for numbers in self._ranges)

    def has_any_before(self, number: int) -> bool:
        return any(numbers.start < number for numbers in self._ranges)

    def before(self, number: int) -> "Taken":
        return Taken([(start, min(stop, number), stride) for start, stop, stride in self.stored()])

    def add(self, number: int) -> None:
        """Adds a number that is above all others."""
        last = self._ranges[-1] if self._ranges else None
        if last and (last[0] == last[-1] or number == last[-1] + last.step):
            self._ranges[-1] = range(last.start, number + 1, number - last[-1])
        else:
            self._ranges.append(range(number, number + 1))

    def stored(self) -> list[tuple[int, int, int]]:
        return [(numbers.start, numbers.stop, numbers.step) for numbers in self._ranges]
