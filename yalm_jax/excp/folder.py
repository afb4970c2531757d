"""How Orbax lays out a folder of steps: FOLDER/STEP/ITEM."""

import dataclasses
import posixpath
import re

from etils import epath

from yalm_jax.excp.manifest import MANIFEST, STATE, WEIGHTS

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

    def items(self) -> list[str]:
        """The items that this handler wrote, those that have lost a file too."""
        directory = epath.Path(self.directory)
        children = [child for child in directory.iterdir() if child.is_dir()] if directory.is_dir() else []
        return sorted(child.name for child in children if any((child / name).exists() for name in _OWN_FILES))


def locate(item_directory: str) -> tuple[Step, str]:
    """The step and the item's name, as they will be once Orbax has committed them."""
    step_directory, item = posixpath.split(item_directory)
    folder, step = posixpath.split(step_directory)
    return Step(folder, _TEMPORARY_SUFFIX.sub("", step)), _TEMPORARY_SUFFIX.sub("", item)


def list_steps(folder: str) -> dict[int, Step]:
    """By number, oldest first. Listing does not show whether a step is committed."""
    names = [child.name for child in epath.Path(folder).iterdir()] if epath.Path(folder).is_dir() else []
    steps = [Step(folder, name) for name in names if not _TEMPORARY_SUFFIX.search(name)]
    return dict(sorted({step.number: step for step in steps if step.number is not None}.items()))


def siblings(step: Step) -> dict[int, Step]:
    """The other steps of the same series."""
    if step.number is None:
        return {}
    return {
        number: other
        for number, other in list_steps(step.folder).items()
        if are_siblings(other.name, step.name)
    }


def are_siblings(first: str, second: str) -> bool:
    """Whether two directory names are different steps of one series."""
    (first_prefix, first_number), (second_prefix, second_number) = _parse(first), _parse(second)
    numbered = first_number is not None and second_number is not None
    return numbered and first_prefix == second_prefix and first_number != second_number


def _parse(name: str) -> tuple[str, int | None]:
    match = _STEP_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)
