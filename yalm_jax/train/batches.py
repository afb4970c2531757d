"""Lays rows out as micro-batches on the devices, ahead of the step that needs them."""

import collections
import functools
import math
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from yalm_jax.config.curriculum import Shape
from yalm_jax.data.stream import Rows, TokenStream
from yalm_jax.parallel.layout import Layout

BATCH_AXES = (None, "batch", "sequence")
PREFETCH = 2


class Batch(NamedTuple):
    """A step's tokens, each array [micro-batches, rows, length]."""

    inputs: jax.Array
    targets: jax.Array
    loss_mask: jax.Array
    """True for the tokens that count toward the loss."""
    segments: jax.Array | None = None
    """Each token's document, counted within its row, if documents are kept apart."""


class Batcher:
    """Makes batches in which a device takes at most `micro_tokens` at a time, or else one row.

    Masked rows pad the last micro-batch.
    """

    def __init__(self, layout: Layout, micro_tokens: int, has_segments: bool = False) -> None:
        self._ways, self._micro_tokens = layout.ways("batch"), micro_tokens
        self._sharding, self._has_segments = layout.sharding(BATCH_AXES), has_segments

    def dimensions(self, shape: Shape) -> tuple[int, int, int]:
        """The number of micro-batches, and the rows and the length of each."""
        device_rows = math.ceil(shape.batch_size / self._ways)
        count = math.ceil(device_rows / max(1, self._micro_tokens // shape.seq_len))
        return count, math.ceil(device_rows / count) * self._ways, shape.seq_len

    def abstract(self, shape: Shape) -> Batch:
        """A batch's shapes and shardings, to compile for."""
        array = functools.partial(jax.ShapeDtypeStruct, self.dimensions(shape), sharding=self._sharding)
        segments = array("int32") if self._has_segments else None
        return Batch(array("int32"), array("int32"), array("bool"), segments)  # type: ignore[arg-type]

    def place(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        loss_mask: np.ndarray | None = None,
        segments: np.ndarray | None = None,
    ) -> Batch:
        """A batch on the devices, from `Rows` that every process has whole.

        By default every target counts, and each row is one document.
        """
        if loss_mask is None:
            loss_mask = np.ones(inputs.shape, bool)
        if segments is None and self._has_segments:
            segments = np.zeros(inputs.shape, np.int32)
        shape, arrays = Shape(*inputs.shape), (inputs, targets, loss_mask, segments)
        own = self._own_rows(shape)
        return self._distribute(shape, own, Rows(*(array[own] for array in arrays if array is not None)))

    def prefetch(
        self, stream: TokenStream, batches: Iterable[tuple[int, Shape]]
    ) -> Generator[tuple[int, Shape, Batch], None, None]:
        """Each position and shape with its batch, which a thread has read ahead."""

        def load(position: int, shape: Shape) -> tuple[int, Shape, Batch]:
            own, length = self._own_rows(shape), shape.seq_len
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
            parts = [stream.rows(position + int(run[0]) * length, len(run), length) for run in runs]
            return position, shape, self._distribute(shape, own, Rows.concatenate(parts))

        with ThreadPoolExecutor(1, "batches") as pool:
            ahead: collections.deque[Future[tuple[int, Shape, Batch]]] = collections.deque()
            for position, shape in batches:
                ahead.append(pool.submit(load, position, shape))
                if len(ahead) > PREFETCH:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _own_rows(self, shape: Shape) -> np.ndarray:
        """The numbers of the rows that this process's devices take."""
        count, rows, _ = dimensions = self.dimensions(shape)
        wanted = np.zeros((count, rows), bool)
        for index in self._sharding.addressable_devices_indices_map(dimensions).values():
            wanted[(index or ())[:2]] = True
        return np.flatnonzero(wanted.reshape(-1)[: shape.batch_size])

    def _distribute(self, shape: Shape, numbers: np.ndarray, own: Rows) -> Batch:
        """A batch, from this process's rows and their numbers."""
        count, rows, _ = dimensions = self.dimensions(shape)

        def distribute(values: np.ndarray) -> jax.Array:
            whole = np.zeros((count * rows, shape.seq_len), values.dtype)
            whole[numbers] = values
            return jax.make_array_from_callback(
                dimensions, self._sharding, whole.reshape(dimensions).__getitem__
            )

        return Batch(*jax.tree.map(distribute, own))
