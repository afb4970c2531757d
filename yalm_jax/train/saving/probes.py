"""Has the training thread run a save's probe between two steps, since no other thread may use the devices."""

import contextlib
import dataclasses
import functools
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from yalm_jax.errors import is_device_fault
from yalm_jax.excp.arrays import host, trees
from yalm_jax.excp.arrays.snapshot import Snapshot
from yalm_jax.excp.chain.probing import Evaluate, Routed
from yalm_jax.parallel import peers
from yalm_jax.train.stability.watchdog import Watchdog


@dataclasses.dataclass
class _Request:
    snapshot: Snapshot
    weights: dict[trees.Path, host.Shards]
    answer: Future[np.ndarray | Routed] = dataclasses.field(default_factory=Future)


class ProbeQueue:
    """The codec's thread asks, and the training thread serves. Every process does both in the same order."""

    def __init__(self, probe: Callable[[Any], np.ndarray | Routed]) -> None:
        self.probe = probe
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._served, self._is_closed = 0, False
        self.asked = 0
        """The requests so far. A step carries the highest count of any process to all of them."""

    def evaluator(self, snapshot: Snapshot, watchdog: Watchdog) -> Evaluate:
        """What the codec calls while it encodes this snapshot."""
        return functools.partial(self._ask, snapshot, watchdog)

    def is_due(self, asked: int) -> bool:
        return self._served < asked

    def serve_next(self) -> None:
        """Serves a request that `is_due`."""
        if request := self._requests.get():
            self._serve(request)

    def serve_until(self, job: Future[None], watchdog: Watchdog) -> None:
        job.add_done_callback(lambda _: self._requests.put(None))
        while request := self._requests.get():
            with watchdog.watching("A checkpoint's probe"):
                self._serve(request)

    def _serve(self, request: _Request) -> None:
        self._served += 1
        try:
            weights = host.to_devices(request.snapshot.arrays(), request.weights)
            skeleton = trees.prune(request.snapshot.skeleton, set(weights))
            request.answer.set_result(self.probe(trees.rebuild(skeleton, weights)))
        except Exception as error:
            request.answer.set_exception(error)
            if is_device_fault(error):
                raise

    def close(self) -> None:
        """Refuses all requests, in a process that has failed alone or whose devices have."""
        self._is_closed = True
        with contextlib.suppress(queue.Empty):
            while True:
                if request := self._requests.get_nowait():
                    request.answer.cancel()

    def _ask(
        self, snapshot: Snapshot, watchdog: Watchdog, replaced: dict[trees.Path, host.Shards]
    ) -> np.ndarray | Routed:
        # Training has moved on, so the weights that are not replaced come from the snapshot too.
        weights = {
            path: replaced.get(path) or array.shards(array.read)
            for path, array in snapshot.arrays().items()
            if path[0] == "params"
        }
        peers.raise_if_peer_failed()  # from here on, every process is sure to ask
        self._requests.put(request := _Request(snapshot, weights))
        self.asked += 1
        if self._is_closed:
            self.close()
        with watchdog.waiting():
            return request.answer.result()
