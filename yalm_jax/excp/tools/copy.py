"""Copies a history to another disk or a bucket, each stored byte once.

Steps share their ancestors' files, by hard links or by address. The copy shares them in whichever way its
storage can, and holds all that it needs. Each step is verified there before it is committed.
"""

import dataclasses
from collections.abc import Callable, Iterator

from yalm_jax import storage
from yalm_jax.errors import CheckpointError, DamagedError, StorageError
from yalm_jax.excp.chain.independence import with_ancestors
from yalm_jax.excp.chain.lineage import LINKS
from yalm_jax.excp.chain.reader import Checkpoint, Files
from yalm_jax.excp.chain.verify import Verifier
from yalm_jax.excp.format.locking import is_lock, lock
from yalm_jax.excp.format.manifest import MANIFEST, Ancestor
from yalm_jax.excp.format.steps import (
    COMMIT_MARKER,
    TEMPORARY,
    Step,
    can_rename,
    find_steps,
    is_temporary,
    remove_step,
)

JOURNAL = ".copying"
"""Names the source of a copy that has not finished. Only such a copy is ever written over."""


def copy_folder(
    source: str, target: str, find_histories: Callable[[], list[str]] = lambda: [""]
) -> Iterator[tuple[Step, str | None]]:
    """Copies a folder, and yields each step with its problem, if any. After an interruption, call it again.

    `find_histories` lists the paths in it of the folders of steps, with "" for the folder itself.
    """
    if f"{target}/".startswith(f"{source}/") or f"{source}/".startswith(f"{target}/"):
        raise CheckpointError(f"The copy must lie outside {source}, and not hold it. Choose another folder.")
    histories = find_histories()
    # A rollback adds a history. What was copied before it would pass for steps that still stand.
    journal, origin = f"{target}/{JOURNAL}", "\n".join([source, *sorted(histories)]).encode()
    is_begun = storage.is_file(journal) and storage.read(journal) == origin
    if not is_begun and (storage.is_file(target) or not all(map(storage.is_partial, storage.files(target)))):
        raise CheckpointError(
            f"{target} holds something else, or a copy from before a rollback. Choose an empty folder."
        )
    storage.write(journal, origin)
    with lock(f"{target}/{histories[0]}".rstrip("/")):
        yield from _copy_locked(source, target, histories, find_histories)


def _copy_locked(
    source: str, target: str, histories: list[str], find_histories: Callable[[], list[str]]
) -> Iterator[tuple[Step, str | None]]:
    is_whole = True
    for path in histories:
        copier = _Copier(f"{target}/{path}".rstrip("/"))
        for step in find_steps(f"{source}/{path}".rstrip("/")).values():
            problem = copier.copy(step)
            is_whole = is_whole and not problem
            yield step, problem
    # Listed again, so that a step which a live run has added meanwhile is not taken for plain files.
    every = storage.sizes(source)  # unlike `files`, without links to nothing
    folders = (f"{source}/{path}".rstrip("/") for path in histories)
    steps = tuple(f"{step.directory}/" for folder in folders for step in find_steps(folder).values())
    others = [path for path in every if _is_kept(path) and not f"{source}/{path}".startswith(steps)]
    storage.for_each(lambda path: storage.copy(f"{source}/{path}", f"{target}/{path}"), others)
    if find_histories() != histories:
        raise CheckpointError(
            f"{source} was rolled back while it was copied, so {target} holds steps that no longer stand. "
            "Delete that copy, and make it again."
        )
    if is_whole:
        storage.remove(f"{target}/{JOURNAL}")


class _Copier:
    """Copies the steps of one folder, oldest first."""

    def __init__(self, folder: str) -> None:
        self._folder, self._renames, self._verifier = folder, can_rename(folder), Verifier()
        self._homes: dict[str, Files] = {}
        """Where the files of each checkpoint are in the copy, by its id."""

    def copy(self, step: Step) -> str | None:
        """Copies a step, or says why it cannot be."""
        copy = Step(self._folder, step.name)
        is_there = copy.is_committed() and not any(
            self._verifier.problem(f"{copy.directory}/{item}") for item in copy.items()
        )
        try:
            if not step.is_committed():
                raise CheckpointError(f"{step.directory} is unfinished, or has lost its {COMMIT_MARKER}.")
            if not (is_there and _is_copy_of(copy, step)):
                is_there = False
                self._clear(step.name)
                self._write(step, copy)
        except (CheckpointError, FileNotFoundError) as error:
            if not is_there:  # a verified copy outlives its source's damage
                self._clear(step.name)
                return f"{error.filename} is missing." if isinstance(error, FileNotFoundError) else str(error)
        for item in Step(self._folder, step.name).items():
            checkpoint = Checkpoint(f"{copy.directory}/{item}")
            for files in [checkpoint.own, *checkpoint.ancestors]:
                self._homes.setdefault(files.id, files)
        return None

    def _clear(self, name: str) -> None:
        """Removes what an earlier try wrote of a step."""
        copy = Step(self._folder, name)
        if copy.files or storage.children(copy.directory + TEMPORARY):
            self._verifier = Verifier()  # it knows files by inodes, which will be free for others
        if copy.files:
            remove_step(copy)
        storage.remove_tree(copy.directory + TEMPORARY)

    def _write(self, step: Step, copy: Step) -> None:
        staged = copy.directory + TEMPORARY if self._renames else copy.directory
        ours = {f"{item}/{name}" for item in step.items() for name in (MANIFEST, LINKS)}
        paths = [path for path in storage.files(step.directory) if "/".join(path.split("/")[:2]) not in ours]
        markers = sorted((path for path in paths if path.endswith(COMMIT_MARKER)), key=len, reverse=True)

        def copy_file(path: str) -> None:
            storage.copy(f"{step.directory}/{path}", f"{staged}/{path}")

        storage.for_each(copy_file, [path for path in paths if path not in markers and _is_kept(path)])
        for item in step.items():
            original = Checkpoint(f"{step.directory}/{item}")
            ancestors = [self._bring(files, f"{staged}/{item}") for files in original.ancestors]
            storage.write(f"{staged}/{item}/{MANIFEST}", with_ancestors(original.own.head, ancestors))
            try:
                self._verifier.check(f"{staged}/{item}")
            except DamagedError:
                Verifier().check(original.directory)  # it names the source's file, if that is at fault
                raise
        for marker in markers:
            copy_file(marker)
        if self._renames and not storage.rename(staged, copy.directory):
            raise StorageError(f"Cannot rename {staged}, although a trial worked")

    def _bring(self, files: Files, directory: str) -> Ancestor:
        """Makes an ancestor available to an item of the copy, and returns its entry for that."""
        assert files.ancestor
        location, home = f"{LINKS}/{files.id}.", self._homes.get(files.id)
        if home is None:  # its step was thinned out, or is in another folder
            storage.for_each(
                lambda name: storage.copy(files.prefix + name, f"{directory}/{location}{name}"), files.names()
            )
            return dataclasses.replace(files.ancestor, location=location)
        if all(storage.link(home.prefix + name, f"{directory}/{location}{name}") for name in files.names()):
            storage.sync_directory(f"{directory}/{LINKS}")
        else:
            location = "../.." + home.prefix.removeprefix(self._folder)
        return dataclasses.replace(files.ancestor, location=location, checksum=home.checksum)


def _is_copy_of(copy: Step, step: Step) -> bool:
    """Whether it has each item that the step has now. A rollback may have put another in its place."""

    def identities(one: Step) -> set[str]:
        return {Checkpoint(f"{one.directory}/{item}").manifest.id for item in one.items()}

    return identities(step) <= identities(copy)


def _is_kept(path: str) -> bool:
    """False for what only a running or an interrupted job leaves."""
    parts = path.split("/")
    return not (
        is_lock(parts[-1])
        or parts[-1] == JOURNAL
        or storage.is_partial(path)
        or any(map(is_temporary, parts))
    )
