"""The checkpoint handlers for Orbax's v0 and v1 APIs. Each reads what the other wrote."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import future

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.arrays.trees import PyTree
from yalm_jax.excp.chain import stock
from yalm_jax.excp.chain.chain import Chain, writer_of
from yalm_jax.excp.chain.lineage import Lineage
from yalm_jax.excp.chain.pending import PendingItem
from yalm_jax.excp.chain.predecessors import frozen_test
from yalm_jax.excp.chain.probing import Evaluate, evaluate_on
from yalm_jax.excp.chain.reader import Checkpoint
from yalm_jax.excp.chain.restore import abstract_tree
from yalm_jax.excp.chain.writer import ChainWriter
from yalm_jax.excp.format.locking import confirm_hold
from yalm_jax.excp.format.steps import HANDLER_NAME, locate
from yalm_jax.excp.guessing.guess import Guess, suggest_roles
from yalm_jax.excp.history.copies import restore_best
from yalm_jax.excp.history.retention import drop_old_copies
from yalm_jax.parallel import peers

log = logging.getLogger(__name__)


class Handler(ocp.AsyncCheckpointHandler):
    """The Orbax handler. A manager finds it through `Save` and `Restore`; a bare checkpointer is given it.

    Without a manager there are no earlier steps, so a save has no parent.

    Example:
      >>> with ocp.Checkpointer(excp.Handler()) as checkpointer:
      ...     checkpointer.save(folder / "final", args=excp.Save(state))
    """

    def __init__(self) -> None:
        self._saved: dict[str, ChainWriter] = {}
        """By item."""

    async def async_save(self, directory: epath.Path, args: "Save") -> list[future.Future]:
        return self._start(directory, args)

    def save(self, directory: epath.Path, args: "Save") -> None:
        for writing in self._start(directory, args):
            writing.result()

    def restore(self, directory: epath.Path, args: "Restore | None" = None) -> PyTree:
        return (args or Restore())._read(directory)

    def metadata(self, directory: epath.Path) -> PyTree:
        return _metadata(directory)

    def finalize(self, directory: epath.Path) -> None:
        """The last word before Orbax commits the step."""
        confirm_hold(locate(storage.absolute(directory))[0].folder)

    def close(self) -> None:
        while self._saved:
            item, writer = self._saved.popitem()
            if writer.exact and writer.newest_step:
                drop_old_copies(writer.newest_step, item, writer.exact, writer.leaving, is_finished=True)

    @classmethod
    def typestr(cls) -> str:
        return HANDLER_NAME

    def _start(self, directory: epath.Path, args: "Save") -> list[future.Future]:
        self._saved[locate(storage.absolute(directory))[1]] = writer_of(args.chain)
        # The parent's files are linked before returning, since the caller may delete it at once.
        future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0), name="excp_directory").result()
        return [future.CommitFutureAwaitingContractedSignals(args._start(directory), name="excp_write")]


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """The arguments of a save.

    Args:
      state: any pytree. It may be donated or changed as soon as the call to Orbax returns.
      chain: the series that it belongs to.

    Example:
      >>> with ocp.CheckpointManager(folder / "saved") as manager:
      ...     manager.save(1, args=excp.Save(state, excp.Chain()))
      True
    """

    state: PyTree
    chain: Chain = dataclasses.field(default_factory=Chain)

    def __post_init__(self) -> None:
        # Orbax waits for the save before, without a word, and only then calls the handler.
        self._is_early = isinstance(self.chain, Chain) and writer_of(self.chain).is_saving

    # Having these two methods keeps v1 from handing an item named "state" to its own pytree handler.
    async def save(self, directory: Any) -> Awaitable[None]:
        return self._start(await directory.await_creation())

    async def load(self, directory: epath.Path) -> Awaitable[None]:
        raise CheckpointError("excp.Save only saves. Load with excp.Restore.")

    def _start(self, directory: epath.Path) -> Coroutine[Any, Any, None]:
        """Does the part of a save that blocks, and returns the rest."""
        writer, address = writer_of(self.chain), storage.absolute(directory)
        if self._is_early:
            writer.warn_once(
                "A save was due while the one before was still being encoded, and has waited for it. "
                "To spare training that wait, save less often or give each process more cores."
            )
        line, (step, item) = peers.Line(), locate(address)
        with peers.together(f"save step {step.name}"):
            guess = Guess(self.state, writer.roles, item)
            snapshot = writer.snapshot(self.state, guess.certain, whole=writer.exact > 0)
            encode = functools.partial(
                _encode, writer, guess, snapshot, address, writer.find_lineage(address)
            )
            encoded = None
            if writer.probe:
                encoded = encode(evaluate_on(self.state, snapshot, writer.probe, writer.needs_each_loss))
        writer.is_saving = True
        return asyncio.to_thread(_finish, writer, line, address, lambda: encoded or encode(None))


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """The arguments of a restore.

    Args:
      target: the state or a part of it, real or abstract. It gives the node types, shardings and
        floating-point types. Without it, the result is plain dicts, lists and tuples on one device.
      weights_only: leave out every leaf that is not a weight; in a target, those become None.

    Example:
      >>> with ocp.CheckpointManager(folder / "restored") as manager:
      ...     _ = manager.save(1, args=excp.Save(state))
      ...     manager.wait_until_finished()
      ...     list(manager.restore(1, args=excp.Restore(weights_only=True)))
      ['params']
    """

    target: PyTree = None
    weights_only: bool = False

    def _read(self, directory: epath.Path) -> PyTree:
        return restore_best(storage.absolute(directory), self.target, self.weights_only)


class HandlerV1:
    """The handler for the v1 API. Checkpoints store its module and name, so it cannot move."""

    async def save(self, directory: Any, checkpointable: Save) -> Awaitable[None]:
        return await checkpointable.save(directory)

    async def load(
        self, directory: epath.Path, abstract_checkpointable: Restore | None = None
    ) -> Awaitable[PyTree]:
        # Read before returning, so that all processes agree on their restores in one order.
        return asyncio.sleep(0, (abstract_checkpointable or Restore())._read(directory))

    async def metadata(self, directory: epath.Path) -> PyTree:
        return _metadata(directory)

    def is_handleable(self, checkpointable: object) -> bool:
        return isinstance(checkpointable, Save)

    def is_abstract_handleable(self, abstract_checkpointable: object) -> bool:
        return isinstance(abstract_checkpointable, Restore)


try:
    ocp.v1.handlers.register_handler(HandlerV1)
except Exception as error:  # v1 is experimental, and a change to it must not take v0 along
    log.info("This Orbax's v1 API is not supported: %r", error)


def _metadata(directory: epath.Path) -> PyTree:
    if stock.is_stock(address := storage.absolute(directory)):
        return stock.stock_metadata(address)
    return abstract_tree(Checkpoint(address).manifest)


def _encode(
    writer: ChainWriter,
    guess: Guess,
    snapshot: Snapshot,
    directory: str,
    found: Lineage,
    evaluate: Evaluate | None,
) -> list[PendingItem]:
    """The item, and its exact copy if it has one. That is not lost with the codec."""

    def encode() -> PendingItem:
        settled = guess.settle(snapshot, frozen_test(snapshot, directory, found))
        return writer.encode(settled, directory, found, evaluate, suggest_roles)

    if not writer.exact:
        return [encode()]
    try:
        with peers.together("compress the state"):
            item = encode()
    except Exception as error:
        if type(error) is CheckpointError:  # a mistake in the options, which every later save would repeat
            raise
        log.error("Step %s is stored exactly only, as the codec failed. %s", locate(directory)[0].name, error)
        # Named roles may be what has failed.
        return [PendingItem.lossless(snapshot if guess.is_named else guess.settle(snapshot), directory)]
    return [item.exact_copy(), item]


def _finish(
    writer: ChainWriter, line: peers.Line, directory: str, encode: Callable[[], list[PendingItem]]
) -> None:
    step, item = locate(directory)
    try:
        with line.in_use(), peers.together(f"save step {step.name}"):
            if writer.exact:
                drop_old_copies(step, item, writer.exact, writer.leaving, is_finished=False)
            for pending in encode():
                pending.write()
    except Exception as error:
        # Orbax raises it only at the next wait.
        log.error("Saving step %s failed; earlier steps are unharmed. %s", step.name, error)
        raise
    finally:
        writer.is_saving = False
