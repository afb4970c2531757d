"""Keeps what a save has decoded, so that the next one decodes a single link and not every ancestor again."""

import math
import threading
from collections.abc import Callable, Collection

import numpy as np

from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.trees import Path
from yalm_jax.excp.chain.reader import Known

Place = tuple[Path, Box]


class References:
    """Each tile's reference in the newest save. It only spares work, and never changes a result.

    Args:
      room: the most bytes that it holds.
    """

    def __init__(self, room: float = math.inf) -> None:
        self._room, self._lock = room, threading.Lock()
        self._known: dict[Place, Known] = {}
        self._current: set[Place] = set()
        """Those that the present save has decoded, and so has found sound in the storage."""

    def begin_save(self, places: Collection[Place]) -> None:
        with self._lock:
            for place in self._known.keys() - places:
                self._room += self._known.pop(place).values.nbytes
            self._current.clear()

    def known(self, place: Place) -> Known | None:
        return self._known.get(place)

    def read(self, place: Place, source: str, decode: Callable[[Box], np.ndarray]) -> np.ndarray:
        """A tile as `decode` gives it, which is called once in a save. `source` is its checkpoint's id."""
        known = self._known.get(place)
        if known and known.id == source and place in self._current:
            return known.values
        values = decode(place[1])
        with self._lock:
            needed = 0 if place in self._known else values.nbytes
            if needed <= self._room:
                self._room -= needed
                self._known[place] = Known(source, values)
                self._current.add(place)
        return values
