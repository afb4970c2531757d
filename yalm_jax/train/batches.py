"""Lays rows out as micro-batches on the devices, ahead of the step that needs them."""

import collections
import functools
import math
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from yalm_jax.config.curriculum import Shape
from yalm_jax.data.stream import TokenStream, number_documents
from yalm_jax.parallel.layout import Layout

BATCH_AXES = (None, "batch", "sequence")
PREFETCH = 2


class Batch(NamedTuple):
    """A step's tokens, each array [micro-batches, rows, length]."""

    inputs: jax.Array
    targets: jax.Array
    loss_mask: jax.Array
    """True for the tokens that count toward the loss."""
    documents: jax.Array | None = None
    """Each token's document, counted within its row, if documents are masked."""


class Batcher:
    """Makes batches in which a device takes at most `micro_tokens` at a time, or else one row.

    Masked rows pad the last micro-batch. With `end_of_document`, documents are kept apart, and with
    `end_begins` that id belongs to the next one.
    """

    def __init__(
        self, layout: Layout, micro_tokens: int, end_of_document: int | None = None, end_begins: bool = False
    ) -> None:
        self._ways, self._micro_tokens, self._end = layout.ways("batch"), micro_tokens, end_of_document
        self._sharding = layout.sharding(BATCH_AXES)
        self._end_begins = end_begins

    def dimensions(self, shape: Shape) -> tuple[int, int, int]:
        """The number of micro-batches, and the rows and the length of each."""
        device_rows = math.ceil(shape.batch_size / self._ways)
        count = math.ceil(device_rows / max(1, self._micro_tokens // shape.seq_len))
        return count, math.ceil(device_rows / count) * self._ways, shape.seq_len

    def abstract(self, shape: Shape) -> Batch:
        """A batch's shapes and shardings, to compile for."""
        array = functools.partial(jax.ShapeDtypeStruct, self.dimensions(shape), sharding=self._sharding)
        documents = [] if self._end is None else [array("int32")]
        return Batch(*[array("int32"), array("int32"), array("bool"), *documents])  # type: ignore[arg-type]

    def place(self, inputs: np.ndarray, targets: np.ndarray, loss_mask: np.ndarray | None = None) -> Batch:
        """A batch on the devices, from arrays [rows, length] that every process has whole."""
        arrays = inputs, targets, np.ones(inputs.shape, bool) if loss_mask is None else loss_mask
        return self._build(Shape(*inputs.shape), lambda rows: [array[rows] for array in arrays])

    def prefetch(
        self, stream: TokenStream, batches: Iterable[tuple[int, Shape]]
    ) -> Generator[tuple[int, Shape, Batch], None, None]:
        """Each position and shape with its batch, which a thread has read ahead."""

        def load(position: int, shape: Shape) -> tuple[int, Shape, Batch]:
            def read(rows: np.ndarray) -> list[np.ndarray]:
                runs, length = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1), shape.seq_len
                parts = [stream.read(position + int(run[0]) * length, len(run), length) for run in runs]
                inputs, targets = np.concatenate(parts, axis=1)
                return [inputs, targets, np.ones(inputs.shape, bool)]

            return position, shape, self._build(shape, read)

        with ThreadPoolExecutor(1, "batches") as pool:
            ahead: collections.deque[Future[tuple[int, Shape, Batch]]] = collections.deque()
            for position, shape in batches:
                ahead.append(pool.submit(load, position, shape))
                if len(ahead) > PREFETCH:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _build(self, shape: Shape, read: Callable[[np.ndarray], list[np.ndarray]]) -> Batch:
        """A batch, of which `read` is asked only for the rows that this process's devices take."""
        count, rows, _ = dimensions = self.dimensions(shape)
        wanted = np.zeros((count, rows), bool)
        for index in self._sharding.addressable_devices_indices_map(dimensions).values():
            wanted[(index or ())[:2]] = True
        numbers = np.flatnonzero(wanted.reshape(-1)[: shape.batch_size])
        inputs, targets, loss_mask = own = read(numbers)
        if self._end is not None:
            own = [inputs, targets, *number_documents(inputs, loss_mask, self._end, self._end_begins)]

        def distribute(values: np.ndarray) -> jax.Array:
            whole = np.zeros((count * rows, shape.seq_len), values.dtype)
            whole[numbers] = values
            return jax.make_array_from_callback(
                dimensions, self._sharding, whole.reshape(dimensions).__getitem__
            )

        return Batch(*map(distribute, own))
