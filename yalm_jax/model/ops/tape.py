"""The activations that a scanned layer keeps for its backward pass. See `scan.py`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from yalm_jax.model.config import Remat
from yalm_jax.parallel.layout import Layout
from yalm_jax.parallel.rules import Axes

ATTENTION_KERNELS = ("dot_product_attention_fwd_wrapper", "pallas_call")
"""The primitives of cuDNN's and Splash's attention, whose results are too dear to compute again."""

Tree = TypeVar("Tree")
Attend = Callable[..., tuple[jax.Array, Any]]
"""(q, k, v) -> (the attended values, an output that has no gradient)."""


class Tape:
    """A layer's marks on its activations. What it leaves unmarked is computed again, with the same result.

    This one keeps nothing. It serves where there is no backward pass, or where autodiff makes the choice.
    """

    remat: Remat = "full"

    def product(self, x: jax.Array, axes: Axes) -> jax.Array:
        """Marks the result of a matmul, which `remat=matmuls` keeps too."""
        return x if self.remat == "full" else self._keep(x, axes)

    def value(self, x: jax.Array, axes: Axes) -> jax.Array:
        """Marks a result that is cheap to compute again, which only `remat=none` keeps."""
        return self._keep(x, axes) if self.remat == "none" else x

    def attention(self, attend: Attend, *qkv: jax.Array) -> tuple[jax.Array, Any]:
        """Calls `attend`, whose backward pass needs values that the layer never sees."""
        return self._keep_attention(attend, qkv) if self.remat == "none" else attend(*qkv)

    def _keep(self, x: jax.Array, axes: Axes) -> jax.Array:
        return x

    def _keep_attention(self, attend: Attend, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        raise NotImplementedError


NO_TAPE = Tape()


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one layer puts into a stack."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    spec: jax.P | None = None
    """How it is split over the mesh, if that is known."""


class Survey(Tape):
    """Notes a `Slot` for each kept value."""

    def __init__(self, remat: Remat, layout: Layout) -> None:
        self.remat, self._layout = remat, layout
        self.slots: list[Any] = []

    def _keep(self, x: jax.Array, axes: Axes) -> jax.Array:
        self.slots.append(Slot(x.shape, x.dtype, self._layout.spec(axes)))
        return x

    def _keep_attention(self, attend: Attend, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        (mixed, residuals), aux = _attention_results(attend, qkv)

        def slot(x: jax.Array) -> Slot:
            return Slot(x.shape, x.dtype, self._layout.attention_spec() if x.shape == mixed.shape else None)

        self.slots.append(jax.tree.map(slot, (mixed, residuals)))
        return mixed, aux


class Recorder(Tape):
    """Writes what is kept into one layer's place in the stacks."""

    def __init__(self, remat: Remat, stacks: list[Any], index: jax.Array) -> None:
        self.remat, self._unwritten, self._index = remat, iter(stacks), index
        self.stacks: list[Any] = []

    def _keep(self, x: jax.Array, axes: Axes) -> jax.Array:
        self.stacks.append(write_layer(next(self._unwritten), x, self._index))
        # XLA writes in place only what has no other reader, so the layer goes on from the stack's copy.
        # Without the barrier, XLA would see that the two are equal.
        return read_layer(jax.lax.optimization_barrier(self.stacks[-1]), self._index)

    def _keep_attention(self, attend: Attend, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        (mixed, residuals), aux = _attention_results(attend, qkv)
        self.stacks.append(write_layer(next(self._unwritten), (mixed, residuals), self._index))
        return mixed, aux


class Player(Tape):
    """Gives back one layer's kept values, in the order in which they were recorded."""

    def __init__(self, remat: Remat, kept: list[Any]) -> None:
        self.remat, self._kept = remat, iter(kept)

    def _keep(self, x: jax.Array, axes: Axes) -> jax.Array:
        return _replace(x, next(self._kept))

    def _keep_attention(self, attend: Attend, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        mixed, kept = next(self._kept)

        def forward(*qkv: jax.Array) -> tuple[tuple[jax.Array, Any], Any]:
            _, pull_back, aux = _linearize(attend, qkv)
            computed, structure = jax.tree.flatten(pull_back)
            leaves = [new if old is None else old for new, old in zip(computed, kept, strict=True)]
            return (mixed, aux), jax.tree.unflatten(structure, leaves)

        replayed = jax.custom_vjp(attend)
        replayed.defvjp(forward, lambda pull_back, cotangents: pull_back(cotangents[0]))
        return replayed(*qkv)


def read_layer(stacks: Tree, index: ArrayLike) -> Tree:
    # A check for a negative index would hide from XLA that it is the loop's counter.
    return jax.tree.map(
        lambda stack: jax.lax.dynamic_index_in_dim(
            stack, index, keepdims=False, allow_negative_indices=False
        ),
        stacks,
    )


def write_layer(stacks: Tree, values: Tree, index: ArrayLike) -> Tree:
    return jax.tree.map(
        lambda stack, x: jax.lax.dynamic_update_index_in_dim(
            stack, x, index, 0, allow_negative_indices=False
        ),
        stacks,
        values,
    )


def _attention_results(attend: Attend, qkv: tuple[jax.Array, ...]) -> tuple[tuple[jax.Array, list[Any]], Any]:
    """What to keep of attention, and its other output. Leaves that the backward pass has anyway are None."""
    mixed, pull_back, aux = _linearize(attend, qkv)

    def is_new(leaf: Any) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.floating) and not any(leaf is x for x in qkv)

    return (mixed, [leaf if is_new(leaf) else None for leaf in jax.tree.leaves(pull_back)]), aux


def _linearize(attend: Attend, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, Any, Any]:
    """`jax.vjp`, whose backward function holds only the inputs and the kernel's results."""
    sparing = jax.checkpoint(
        attend, prevent_cse=False, policy=lambda primitive, *_, **__: primitive.name in ATTENTION_KERNELS
    )
    return jax.vjp(sparing, *qkv, has_aux=True)


@jax.custom_vjp
def _replace(computed: jax.Array, kept: jax.Array) -> jax.Array:
    """The kept value, whose gradient goes to the computed one."""
    return kept


_replace.defvjp(lambda _, kept: (kept, None), lambda _, cotangent: (cotangent, None))
