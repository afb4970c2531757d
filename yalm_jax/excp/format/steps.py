"""How Orbax lays out a folder of steps: FOLDER/STEP/ITEM."""

import dataclasses
import posixpath
import re

from etils import epath

from yalm_jax.excp.errors import CheckpointError
from yalm_jax.excp.format.manifest import MANIFEST, STATE, WEIGHTS

COMMIT_MARKER = "commit_success.txt"
_OWN_FILES = (MANIFEST, f"{WEIGHTS}.0", f"{STATE}.0")
_TEMPORARY_SUFFIX = re.compile(r"\.orbax-checkpoint-tmp(-\d+)?$")
_STEP_NAME = re.compile(r"(.*?)([0-9]+)")


@dataclasses.dataclass(frozen=True)
class Step:
    folder: str
    name: str

    @property
    def directory(self) -> str:
        return posixpath.join(self.folder, self.name)

    @property
    def number(self) -> int | None:
        return _parse(self.name)[1]

    def is_committed(self) -> bool:
        return epath.Path(self.directory, COMMIT_MARKER).exists()

    def has(self, item: str) -> bool:
        return epath.Path(self.directory, item).exists()

    def all_items(self) -> list[str]:
        return sorted(child.name for child in epath.Path(self.directory).iterdir() if child.is_dir())

    def items(self) -> list[str]:
        """The items that this handler wrote, those that have lost a file too."""
        return [item for item in self.all_items() if any(self.has(f"{item}/{name}") for name in _OWN_FILES)]


def locate(item_directory: str) -> tuple[Step, str]:
    """The step and the item's name, as they will be once Orbax has committed them."""
    step_directory, item = posixpath.split(item_directory)
    folder, step = posixpath.split(step_directory)
    return Step(folder, _TEMPORARY_SUFFIX.sub("", step)), _TEMPORARY_SUFFIX.sub("", item)


def list_steps(folder: str, prefix: str = "") -> dict[int, Step]:
    """The directories named PREFIX and a number, oldest first, whether committed or not."""
    steps = {_parse(step.name): step for step in _numbered_directories(folder)}
    return dict(sorted((n, step) for (start, n), step in steps.items() if start == prefix and n is not None))


def find_steps(folder: str) -> dict[int, Step]:
    """The steps of a folder whose prefix is not known. Beside plain numbers, `best_2024` is no step."""
    prefixes = sorted({_parse(step.name)[0] for step in _numbered_directories(folder)}) or [""]
    if prefixes[0] and len(prefixes) > 1:
        raise CheckpointError(
            f"{folder} holds several numbered series ({', '.join(prefixes)}). Move all but one elsewhere."
        )
    return list_steps(folder, prefixes[0])


def siblings(step: Step) -> dict[int, Step]:
    """The other steps of the same series."""
    prefix, own = _parse(step.name)
    steps = {} if own is None else list_steps(step.folder, prefix)
    return {number: other for number, other in steps.items() if number != own}


def are_siblings(first: str, second: str) -> bool:
    """Whether two directory names are different steps of one series."""
    (first_prefix, first_number), (second_prefix, second_number) = _parse(first), _parse(second)
    numbered = first_number is not None and second_number is not None
    return numbered and first_prefix == second_prefix and first_number != second_number


def _numbered_directories(folder: str) -> list[Step]:
    children = epath.Path(folder).iterdir() if epath.Path(folder).is_dir() else []
    numbered = [
        child for child in children if _STEP_NAME.fullmatch(_TEMPORARY_SUFFIX.sub("-tmp", child.name))
    ]
    return [Step(folder, child.name) for child in numbered if child.is_dir()]


def _parse(name: str) -> tuple[str, int | None]:
    match = _STEP_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)
