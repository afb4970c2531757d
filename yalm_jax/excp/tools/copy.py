"""Copies a history to another disk or a bucket, each stored byte once.

Steps share their ancestors' files, by hard links or by address. The copy shares them in whichever way its
storage can, and holds all that it needs. Each step is verified there before it is committed.
A portable copy shares them only by relative address, and takes nothing but the steps.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.chain.independence import with_ancestors
from yalm_jax.excp.chain.lineage import LINKS
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format.container import Container
from yalm_jax.excp.format.locking import is_lock
from yalm_jax.excp.format.manifest import MANIFEST, Ancestor
from yalm_jax.excp.format.steps import (
    CHAIN,
    COMMIT_MARKER,
    EXACT_COPY,
    Step,
    directories_of,
    is_temporary,
    is_trainers,
    numbered,
)
from yalm_jax.excp.history.copies import Copies, problems_of, states_of
from yalm_jax.excp.history.folder import History
from yalm_jax.storage.portable import INDEX, write_index

JOURNAL = ".copying"
"""Names the source of a copy that has not finished. Only such a copy is ever written over."""
MAX_PASSES = 3
"""Over a live run that keeps dropping its newest exact copy before that is copied."""


@dataclasses.dataclass
class Copied:
    """What became of one step of the source."""

    step: Step
    is_there: bool = False
    """Whether the step restores in the target. With a problem too, it does so from only one of its items."""
    problems: list[str] = dataclasses.field(default_factory=list)
    is_overtaken: bool = False
    """Whether a live run has dropped the step, or one of its copies."""


@dataclasses.dataclass
class Portable:
    """What a portable copy holds beside its steps."""

    describe_model: Callable[[str], None]
    """Writes the files that do so into the copy, whose address it is given."""
    seed: int | None = None


def copy_folder(
    source: str,
    target: str,
    find_histories: Callable[[], list[str]] = lambda: [""],
    portable: Portable | None = None,
) -> Iterator[Copied]:
    """Copies a folder, and yields each step. After an interruption, call it again.

    `find_histories` lists the folders of steps in it, the main one first. "" is the folder itself.
    A portable copy has the steps of the main one, in the target itself.
    """
    if f"{target}/".startswith(f"{source}/") or f"{source}/".startswith(f"{target}/"):
        raise CheckpointError(f"The copy must lie outside {source}, and not hold it. Choose another folder.")
    paths = find_histories()
    # A rollback adds a history. What was copied before it would pass for steps that still stand.
    journal, origin = f"{target}/{JOURNAL}", "\n".join([source, *sorted(paths)]).encode()
    if portable:  # the journal stays after damage, and would then be published
        origin = hashlib.sha256(origin).hexdigest().encode()
    is_begun = storage.is_file(journal) and storage.read(journal) == origin
    if not is_begun and (storage.is_file(target) or not all(map(storage.is_partial, storage.files(target)))):
        raise CheckpointError(
            f"{target} holds something else, or a copy from before a rollback. Choose an empty folder."
        )
    storage.write(journal, origin)
    if portable:
        storage.remove(f"{target}/{INDEX}")
    places = {paths[0]: ""} if portable else {path: path for path in paths}
    with contextlib.ExitStack() as stack:
        outcomes: dict[str, list[Copied]] = {path: [] for path in paths}
        for path, place in places.items():
            original = History(f"{source}/{path}".rstrip("/"), None)
            copy = stack.enter_context(History(f"{target}/{place}".rstrip("/"), None).writing("the copy"))
            for copied in _Copier(original, copy, is_portable=bool(portable)).copy_all():
                outcomes[path].append(copied)
                yield copied
        if (main := outcomes[paths[0]]) and not any(one.is_there for one in main):
            raise CheckpointError(
                f"No step of {source} could be copied. Its other files were left out too, since a run "
                "without its steps would begin again from step 0."
            )
        if portable:
            portable.describe_model(target)
        else:
            _copy_other_files(source, target, paths)
        if find_histories() != paths:
            raise CheckpointError(
                f"{source} was rolled back while it was copied, so {target} holds steps that no longer "
                "stand. Delete that copy, and make it again."
            )
        if portable:
            sizes = {path: size for path, size in storage.sizes(target).items() if _is_kept(path)}
            write_index(target, sizes, portable.seed)
        if not any(one.problems for history in outcomes.values() for one in history):
            storage.remove(journal)


def _copy_other_files(source: str, target: str, histories: list[str]) -> None:
    """Copies all that lies in no step, not even in one that a live run has added meanwhile."""
    files = [f"{source}/{path}" for path in storage.sizes(source) if _is_kept(path)]  # no links to nothing
    for folder in (f"{source}/{path}".rstrip("/") for path in histories):
        inside = [file.removeprefix(f"{folder}/") for file in files if file.startswith(f"{folder}/")]
        steps = tuple(
            f"{step.directory}/" for step in numbered(directories_of(folder, inside), None).values()
        )
        files = [file for file in files if not file.startswith(steps)]
    storage.for_each(lambda file: storage.copy(file, target + file.removeprefix(source)), files)


class _Copier:
    """Copies the steps of one folder, oldest first."""

    def __init__(self, source: History, target: History, is_portable: bool) -> None:
        self._source, self._target, self._verifier = source, target, Verifier()
        self._is_portable = is_portable
        self._homes: dict[str, Files] = {}
        """Where the files of each checkpoint are in the copy, by its id."""

    def copy_all(self) -> Iterator[Copied]:
        """Goes on to a live run's later steps only if they have replaced the newest one of the listing."""
        done: set[str] = set()
        for _ in range(MAX_PASSES):
            is_overtaken = False
            for step in self._source.numbered().values():
                if step.name not in done:
                    yield (copied := self._copy(step))
                    if step.is_committed() or copied.is_there:
                        done.add(step.name)
                        is_overtaken = copied.is_overtaken
            if not is_overtaken:
                return
        raise CheckpointError(
            f"{self._source.folder} drops its newest steps faster than they are copied. Stop the run, and "
            "repeat the command."
        )

    def _copy(self, step: Step) -> Copied:
        copy, copied = Step(self._target.folder, step.name), Copied(step)
        if copy.is_committed() and not problems_of(copy, self._verifier):
            # An earlier call made it. It outlives its source's damage, and gives way only to a sound step.
            is_outdated = _lacks_any(copy, step)
            copied.problems = problems_of(step, Verifier()) if is_outdated else []
            copied.is_there = not is_outdated or bool(copied.problems)
        if not copied.is_there:
            self._clear(step.name)
            self._write(step, copied)
        if not copied.is_there:
            self._clear(step.name)
            self._verifier = Verifier()
        for item in Step(self._target.folder, step.name).items():
            checkpoint = Checkpoint(f"{copy.directory}/{item}")
            for files in [checkpoint.own, *checkpoint.ancestors]:
                self._homes.setdefault(files.id, files)
        return copied

    def _clear(self, name: str) -> None:
        """Removes what an earlier try wrote of a step."""
        self._target.discard(name, self._target.staging(name), [])
        if Step(self._target.folder, name).files:
            self._target.drop(name)
            self._verifier = Verifier()  # it knows files by inodes, which will be free for others

    def _write(self, step: Step, copied: Copied) -> None:
        """Commits the step if each of its states has a sound copy."""
        staged, paths = self._target.staging(step.name), storage.files(step.directory)
        is_of_run = is_trainers(step)  # the trainer resumes from a copy as soon as that has its manifest
        if not (is_of_run or (step.is_committed() and COMMIT_MARKER in paths)):
            copied.is_overtaken = self._source.is_in_flux(step)
            if not copied.is_overtaken:
                copied.problems.append(f"{step.directory} is unfinished, or has lost its {COMMIT_MARKER}.")
            return
        states = states_of(step)
        ours = {COMMIT_MARKER, *states}
        if is_of_run:  # even one that is half written or half removed
            ours |= {CHAIN, EXACT_COPY}
        try:
            _copy_files(
                step.directory, staged, [path for path in paths if path.partition("/")[0] not in ours]
            )
        except FileNotFoundError as error:
            copied.is_overtaken = not storage.is_file(f"{step.directory}/{COMMIT_MARKER}")
            copied.problems = [] if copied.is_overtaken else [f"{error.filename} is missing."]
            return
        items = [self._write_state(step, state, staged, copied) for state in states]
        if all(items):
            self._target.commit(step.name, staged, [item for of_state in items for item in of_state])
            copied.is_there = True

    def _write_state(self, step: Step, state: str, staged: str, copied: Copied) -> list[str]:
        """Copies each sound copy of one state, and returns the items that those make."""
        copies, items = Copies.of(step, state), []
        for directory in reversed(copies.directories):
            path = directory.removeprefix(f"{step.directory}/")
            if path == f"{state}/{EXACT_COPY}" and state not in items:
                path = state  # it takes the place of the damaged item that holds it
            try:
                self._write_item(directory, f"{staged}/{path}")
                if "/" not in path:  # or it is an exact copy within an item
                    items.append(path)
            except (CheckpointError, FileNotFoundError) as error:
                storage.remove(f"{staged}/{path}/{MANIFEST}")
                storage.remove_tree(f"{staged}/{path}")
                self._verifier = Verifier()
                if copies.is_dropped(directory):
                    copied.is_overtaken = True
                else:  # by the name of the source's file, if that is at fault
                    copied.problems.append(Verifier().problem(directory) or str(error))
        return items

    def _write_item(self, source: str, target: str) -> None:
        original, apart = Checkpoint(source), (MANIFEST, COMMIT_MARKER, LINKS, EXACT_COPY)
        _copy_files(
            source, target, [path for path in storage.files(source) if path.partition("/")[0] not in apart]
        )
        ancestors = [self._bring(files, target) for files in original.ancestors]
        storage.write(f"{target}/{MANIFEST}", self._manifest(original.own, ancestors))
        self._verifier.check(target)

    def _bring(self, files: Files, directory: str) -> Ancestor:
        """Makes an ancestor available to an item of the copy, and returns its entry for that."""
        assert files.ancestor
        location, home = f"{LINKS}/{files.id}.", self._homes.get(files.id)
        if home is None:  # its step was thinned out, or is in another folder
            return self._take_in(files, directory, location)
        if not self._is_portable and all(
            storage.link(home.prefix + name, f"{directory}/{location}{name}") for name in files.names()
        ):
            storage.sync_directory(f"{directory}/{LINKS}")
        else:
            location = "../.." + home.prefix.removeprefix(self._target.folder)
        return dataclasses.replace(files.ancestor, location=location, checksum=home.checksum)

    def _take_in(self, files: Files, directory: str, location: str) -> Ancestor:
        assert files.ancestor
        prefix, checksum = f"{directory}/{location}", files.ancestor.checksum
        storage.for_each(lambda name: storage.copy(files.prefix + name, prefix + name), files.names())
        if self._is_portable:  # its own list is never read again, and may hold the owner's addresses
            unplaced = [dataclasses.replace(one, location="") for one in files.manifest.ancestors]
            storage.write(prefix + MANIFEST, self._manifest(files, unplaced))
            checksum = Container(prefix + MANIFEST).checksum
        return dataclasses.replace(files.ancestor, location=location, checksum=checksum)

    def _manifest(self, files: Files, ancestors: list[Ancestor]) -> bytes:
        """A keyframe's note may quote an error, with the owner's addresses. A portable copy drops that."""
        note = files.manifest.note
        return with_ancestors(files.head, ancestors, note="" if self._is_portable and "/" in note else note)


def _copy_files(source: str, target: str, paths: list[str]) -> None:
    storage.for_each(
        lambda path: storage.copy(f"{source}/{path}", f"{target}/{path}"), filter(_is_kept, paths)
    )


def _lacks_any(copy: Step, step: Step) -> bool:
    """Whether the step has an item that its copy lacks. A rollback may have put another in its place."""

    def ids(one: Step) -> list[str]:
        found = [key for state in states_of(one) for key in Copies.of(one, state).ids.values()]
        return [key for key in found if key is not None]

    has, wanted = ids(copy), ids(step)
    return len(wanted) > len(has) or any(key and key not in has for key in wanted)


def _is_kept(path: str) -> bool:
    """False for what only a running or an interrupted job leaves."""
    parts = path.split("/")
    return not (
        is_lock(parts[-1])
        or parts[-1] == JOURNAL
        or storage.is_partial(path)
        or any(map(is_temporary, parts))
    )
