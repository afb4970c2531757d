"""Stands between a stock Orbax manager and a folder of our checkpoints, before it overwrites or deletes.

A manager removes whatever is in the place of a new step before it calls a handler, and tells no handler of
a deletion. So `install` wraps its methods. With other checkpoints, a manager behaves as before.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
import logging
import posixpath
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.chain import independence
from yalm_jax.excp.chain.chain import writer_of
from yalm_jax.excp.format.locking import Claim, is_in_use, is_lock
from yalm_jax.excp.format.manifest import MANIFEST
from yalm_jax.excp.format.steps import CHAIN, EXACT_COPY, Step, is_trainers, siblings, step_number
from yalm_jax.excp.handler import Handler, Restore, Save
from yalm_jax.parallel import peers

DELETER = "_checkpoint_deleter"
"""The one private name of a manager that this relies on. No public one is told of its deletions."""

log = logging.getLogger(__name__)


class Keeper:
    """Holds a manager's folder from its first save of ours, and takes the place of its deleter."""

    def __init__(self, manager: ocp.CheckpointManager) -> None:
        self._manager = weakref.ref(manager)
        self._deleter: Any = getattr(manager, DELETER, None)
        self._path, self._folder = manager.directory, storage.absolute(manager.directory)
        self._claim: Claim | None = None
        self._owed: set[int] = set()
        """The steps that the manager has given up, but that a failure of the storage has kept."""
        self._leaving: set[int] = set()
        """Those that are still there because they are being deleted in the background."""

    def before_save(self, name: str, saves: list[Save]) -> None:
        """Refuses a second job, and a step at or before one that was saved behind the manager's back."""
        manager, step = self._manager(), Step(self._folder, name)
        assert manager is not None
        if self._deleter is None:
            raise CheckpointError(
                f"yalm-jax cannot see what Orbax {ocp.__version__} deletes. Upgrade yalm-jax, or install "
                "orbax-checkpoint 0.12."
            )
        if self._claim is None:
            self._claim = Claim.for_job(self._folder)
            # It may never be closed. The collector runs on any thread, which must not be kept waiting.
            self._when_collected = weakref.finalize(
                manager, threading.Thread(target=self._claim.release).start
            )
            self._when_collected.atexit = False
        with peers.together(f"save step {name}"):
            self._claim.confirm()
            if jax.process_index() == 0:
                self._require_newest(step, {*manager.all_steps(), *self._owed, *self._leaving})
        self._owed.difference_update([step.number])
        self._leaving.difference_update([step.number])
        for save in saves:
            writer_of(save.chain).leaving = self._leaving

    def delete(self, step: int) -> None:
        if self._claim and (manager := self._manager()):
            manager.wait_until_finished()  # a step that is being written may build on this one
        with self._making_way({step}):
            self._deleter.delete(step)

    def delete_steps(self, steps: Sequence[int]) -> None:
        """Orbax calls it after each commit. An error would make it forget the step that has committed."""
        steps = [*sorted(self._owed.difference(steps)), *steps]
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._making_way(set(steps)))
            except OSError as error:
                log.warning("Old steps stay until the next save: %s", error)
                self._owed = set(steps)
                return
            self._owed = set()
            self._deleter.delete_steps(steps)

    def release(self) -> None:
        if self._claim:
            self._when_collected.detach()
            self._claim.release()
        self._claim = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._deleter, name)

    def _require_newest(self, step: Step, known: set[int]) -> None:
        for number, other in {**siblings(step), step.number or 0: step}.items():
            if number >= (step.number or 0) and number not in known and other.is_committed():
                raise CheckpointError(
                    f"Another job has saved {other.directory} since this manager was opened. "
                    "Open the manager again and go on from its newest step, or use another folder."
                )

    def _may_be_ours(self, numbers: set[int]) -> bool:
        if self._claim:
            return True
        steps = (path for path in _entries(self._path) if step_number(path.name) in numbers)
        return storage.can_open(self._folder) and any(any(step.glob(f"*/{MANIFEST}")) for step in steps)

    @contextlib.contextmanager
    def _making_way(self, numbers: set[int]) -> Iterator[None]:
        """Holds the folder while these steps are deleted, once no other step needs them."""
        if not (numbers and jax.process_index() == 0 and self._may_be_ours(numbers)):
            yield
            return
        if self._claim:
            self._claim.confirm()
        there = {name: step_number(name) for name in storage.children(self._folder)}
        self._leaving.intersection_update(there.values())
        steps = [Step(self._folder, name) for name, number in there.items() if number in numbers]
        with contextlib.ExitStack() as stack:
            if ours := sorted((step for step in steps if step.items()), key=lambda step: -(step.number or 0)):
                if not (claim := self._claim):
                    stack.callback((claim := Claim(self._folder)).release)
                for oldest in {step.name.rstrip("0123456789"): step for step in ours}.values():
                    independence.free_from(oldest, numbers | self._leaving)
                claim.confirm()
                if isinstance(self._deleter, ocp.path.deleter.ThreadedCheckpointDeleter):
                    self._leaving |= numbers
            yield


_saving: contextvars.ContextVar[Keeper | None] = contextvars.ContextVar("saving", default=None)


def install() -> None:
    """Gives every manager a `Keeper`, also those of Orbax's v1 API, which are built on these classes."""
    _wrap(ocp.CheckpointManager, "__init__", _open)
    _wrap(ocp.CheckpointManager, "save", _save)
    _wrap(ocp.CheckpointManager, "restore", _restore)
    _wrap(ocp.CheckpointManager, "delete", _delete)
    _wrap(ocp.CheckpointManager, "close", _close)
    # A manager calls one of these once it has decided to save, and has waited for its last save.
    _wrap(ocp.Checkpointer, "save", _write)
    _wrap(ocp.AsyncCheckpointer, "save", _write)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return around(self, functools.partial(original, self, *arguments, **options))

    setattr(owner, name, method)


def _entries(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder as Orbax does. Our client may not reach a bucket that has nothing of ours."""
    return list(folder.iterdir()) if folder.is_dir() else []


def _keeper_of(manager: Any) -> Keeper:
    if not isinstance(getattr(manager, DELETER, None), Keeper):  # it may be older than this module
        setattr(manager, DELETER, Keeper(manager))
    return getattr(manager, DELETER)


def _open(manager: ocp.CheckpointManager, call: functools.partial) -> None:
    """Opens a manager without its clearing of temporary directories, if those may be another job's save."""
    given = inspect.signature(call.func).bind(*call.args, **call.keywords)
    options = given.arguments.get("options")
    if options and options.cleanup_tmp_directories and not options.multiprocessing_options.active_processes:
        folder = storage.absolute(given.arguments["directory"])
        if peers.on_any_process(
            jax.process_index() == 0
            and storage.can_open(folder)
            and any(is_lock(path.name) for path in _entries(epath.Path(folder)))
            and is_in_use(folder)
        ):
            given.arguments["options"] = options = copy.copy(options)
            options.cleanup_tmp_directories = False
    call.func(*given.args, **given.kwargs)
    _keeper_of(manager)


def _save(manager: ocp.CheckpointManager, call: Callable[[], bool]) -> bool:
    token = _saving.set(_keeper_of(manager))
    try:
        return call()
    finally:
        _saving.reset(token)


def _restore(manager: ocp.CheckpointManager, call: functools.partial) -> Any:
    """Restores a trainer's step that has only its exact copy, where Orbax would miss the item `default`."""
    given = inspect.signature(call.func).bind(*call.args, **call.keywords).arguments
    args = Restore() if given.get("args") is None and given.get("items") is None else given.get("args")
    if isinstance(args, Restore) and not given.get("directory"):
        number = manager.latest_step() if given.get("step") is None else given["step"]
        step = manager.directory / str(number)
        lacks_chain = (step / EXACT_COPY / MANIFEST).exists() and not (step / CHAIN).exists()
        if lacks_chain and is_trainers(Step(storage.absolute(manager.directory), step.name)):
            return Handler().restore(step / CHAIN, args)
    return call()


def _delete(manager: ocp.CheckpointManager, call: Callable[[], None]) -> None:
    _keeper_of(manager)
    call()


def _close(manager: ocp.CheckpointManager, call: Callable[[], None]) -> None:
    try:
        call()
    finally:
        _keeper_of(manager).release()


def _write(_: ocp.Checkpointer, call: functools.partial) -> None:
    keeper, items = _saving.get(), call.keywords.get("args")
    if keeper and isinstance(items, ocp.args.Composite):
        unwrapped = [getattr(item, "checkpointable", item) for item in items.values()]  # for v1
        if saves := [item for item in unwrapped if isinstance(item, Save)]:
            keeper.before_save(posixpath.basename(storage.absolute(call.args[1])), saves)
    call()
