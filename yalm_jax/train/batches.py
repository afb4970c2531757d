"""Lays rows out as micro-batches on the devices, ahead of the step that needs them."""

import collections
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from yalm_jax.data.stream import TokenStream
from yalm_jax.parallel.layout import Layout
from yalm_jax.train.curriculum import Shape

BATCH_AXES = (None, "batch", "sequence")
PREFETCH = 2


class Batch(NamedTuple):
    """Each is [micro-batches, rows, length]. Rows that only fill up the last micro-batch are not live."""

    inputs: Any
    targets: Any
    live: Any


class Batcher:
    def __init__(self, layout: Layout, micro_batch: int) -> None:
        self._ways, self._micro_batch = layout.ways("batch"), micro_batch
        self._sharding = layout.sharding(BATCH_AXES)

    def abstract(self, shape: Shape) -> Batch:
        dimensions = self._dimensions(shape)
        return Batch(
            *(
                jax.ShapeDtypeStruct(dimensions, t, sharding=self._sharding)
                for t in ("int32", "int32", "bool")
            )
        )

    def place(self, inputs: np.ndarray, targets: np.ndarray, live: np.ndarray | None = None) -> Batch:
        dimensions = self._dimensions(Shape(*inputs.shape))
        padding = ((0, dimensions[0] * dimensions[1] - len(inputs)), (0, 0))
        arrays = inputs, targets, np.ones(inputs.shape, bool) if live is None else live
        return jax.device_put(
            Batch(*(np.pad(x, padding).reshape(dimensions) for x in arrays)), self._sharding
        )

    def prefetch(self, stream: TokenStream, position: int, shapes: Iterable[Shape]) -> Iterator[Batch]:
        def load(position: int, shape: Shape) -> Batch:
            return self.place(*stream.read(position, *shape))

        with ThreadPoolExecutor(1, "batches") as pool:
            ahead: collections.deque[Future[Batch]] = collections.deque()
            for shape in shapes:
                ahead.append(pool.submit(load, position, shape))
                position += shape.tokens
                if len(ahead) > PREFETCH:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _dimensions(self, shape: Shape) -> tuple[int, int, int]:
        device_rows = math.ceil(shape.batch_size / self._ways)
        count = math.ceil(device_rows / self._micro_batch)
        return count, math.ceil(device_rows / count) * self._ways, shape.seq_len
