"""Spreads a series over several jobs. Each makes a chain of consecutive steps, and the last joins them."""

import contextlib
import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec

from yalm_jax import storage
from yalm_jax.errors import TakenError, require
from yalm_jax.excp.chain.chain import Chain
from yalm_jax.excp.format.steps import list_steps
from yalm_jax.excp.history.folder import History
from yalm_jax.excp.tools.backlog import Source
from yalm_jax.excp.tools.compress import Compressor
from yalm_jax.excp.tools.origin import Taken
from yalm_jax.excp.tools.series import (
    PLAN,
    SHARDS,
    add_exact_copies,
    add_steps,
    drop_older_copies,
    has_unfinished_shards,
    prepare,
    writing,
)
from yalm_jax.storage.records import parse_record

VERSION = 1
MAX_PLAN_BYTES = 1 << 24
TURN_SECONDS = 1.0
"""About how long a shard waits before it asks for the history again."""

log = logging.getLogger(__name__)


class _PlanV1(msgspec.Struct):
    """The first shard writes it, so that all cut the series alike even if that grows meanwhile."""

    version: int
    shards: int
    options: str
    steps: list[int]
    taken: list[tuple[int, int, Annotated[int, msgspec.Meta(ge=1)]]]


def compress_shard(
    source: Source,
    part_of: Callable[[list[int]], Source],
    target: str,
    chain: Chain,
    shard: tuple[int, int],
    options: str,
) -> Iterator[int]:
    """Compresses one of several parts of what a history lacks, and yields each step's number.

    Args:
      source: the whole series.
      part_of: gives a series of only these steps.
      target: the history.
      chain: its options.
      shard: this one's index, and the number of shards.
      options: a text that all shards must have in common.
    """
    (index, count), whole = shard, Compressor(History(target), chain)
    with _in_turn(whole.history):
        plan = _agreed_plan(source, whole, count, options)
        if plan is None:
            drop_older_copies(whole)
            return
        is_done = storage.is_file(_mark(target, index))
    if not is_done:
        yield from _compress_part(
            source, part_of, Compressor(History(_part(target, index)), chain), plan, index
        )
    with _in_turn(whole.history):
        if not has_unfinished_shards(target):  # this shard was done before, and another has joined
            return
        storage.write(_mark(target, index), b"")
        marks = {f"{target}/{SHARDS}/{name}" for name in storage.children(f"{target}/{SHARDS}")}
        if waiting := sum(_mark(target, other) not in marks for other in range(count)):
            log.warning("This shard is done. %d of %d are not, and the last joins the parts.", waiting, count)
            return
        _join(whole.history, count)
        drop_older_copies(whole)


@contextlib.contextmanager
def _in_turn(history: History) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for attempt in itertools.count():
            try:
                stack.enter_context(writing(history))
                break
            except TakenError:
                if attempt == 10:
                    log.warning("Waiting for another job to let go of %s.", history.folder)
                time.sleep(random.uniform(0, 2 * TURN_SECONDS))
        yield


def _agreed_plan(source: Source, whole: Compressor, count: int, options: str) -> _PlanV1 | None:
    """The plan that is under way, or else a new one. None if the history lacks nothing."""
    target = whole.history.folder
    file, fix = f"{target}/{PLAN}", f"To begin again, delete {target}/{SHARDS} once no shard is running."
    with contextlib.suppress(FileNotFoundError):
        plan = parse_record(storage.read(file), file, {VERSION: _PlanV1}, fix, MAX_PLAN_BYTES)
        require(
            (plan.shards, plan.options) == (count, options),
            f"{plan.shards} shards have begun on {target}. Give the same number, source and options. {fix}",
        )
        return plan
    storage.remove_tree(f"{target}/{SHARDS}")
    backlog = prepare(source, whole)
    add_exact_copies(source, whole, whole.exact - len(backlog.numbers))
    if not backlog.numbers:
        return None
    plan = _PlanV1(VERSION, count, options, backlog.numbers, backlog.taken.stored())
    storage.write(file, msgspec.json.encode(plan))
    return plan


def _compress_part(
    source: Source, part_of: Callable[[list[int]], Source], part: Compressor, plan: _PlanV1, index: int
) -> Iterator[int]:
    start, stop = (len(plan.steps) * n // plan.shards for n in (index, index + 1))
    own = [number for number in plan.steps[start:stop] if number in source.steps]
    if gone := [number for number in plan.steps[start:stop] if number not in own]:
        log.warning("These steps have left the source since the shards began: %s.", ", ".join(map(str, gone)))
    if not own:
        return
    # A step is coded with an eye on its neighbour, which may be another shard's.
    later, earlier = [n for n in source.steps if n > own[-1]], [n for n in source.steps if n < own[0]]
    near = part_of(sorted([*own, *(later[:1] or (earlier[-1:] if len(own) == 1 else []))]))
    mine = Source(near.folder, {number: near.steps[number] for number in own})
    with writing(part.history):
        backlog = prepare(mine, part)
        backlog.taken = Taken(plan.taken)
        for number in plan.steps:
            if backlog.numbers and number < backlog.numbers[0]:
                backlog.taken.add(number)
        yield from add_steps(mine, part, backlog, part.exact - (len(plan.steps) - stop))


def _join(history: History, count: int) -> None:
    """Moves the parts' steps into the history, oldest first, so that each finds its ancestors there."""
    for index in range(count):
        for step in list_steps(_part(history.folder, index)).values():
            if step.is_committed():  # any other is what an interrupted move has left
                history.take_in(step)
    storage.remove(f"{history.folder}/{PLAN}")
    storage.remove_tree(f"{history.folder}/{SHARDS}")


def _part(target: str, index: int) -> str:
    return f"{target}/{SHARDS}/{index}"


def _mark(target: str, index: int) -> str:
    return f"{_part(target, index)}.done"
