"""The matmuls of one device's experts, with static shapes and no token dropped.

Each expert has rows for an even share of the tokens, and one batched matmul serves all experts. The tokens
that find their expert full follow in small tiles, in a loop that runs as often as there are tiles.

Shapes in names: N tokens, K choices of a token, G experts, C rows of an expert, H hidden, F inner width.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from yalm_jax.model.ops.precision import matmul

TILES_IN_A_SHARE = 8
"""More would waste fewer rows at the end of an expert's tokens, and take more turns of the loop."""
ROW_MULTIPLE = 8

Activation = Callable[..., jax.Array]


class Kernels(NamedTuple):
    """The experts' matrices, or their gradients."""

    widening: list[Any]
    """[G, H, F] for each input of the activation."""
    out: Any
    """[G, F, H]."""


class Room(NamedTuple):
    """The rows of each expert in the batched matmul, and those of a tile."""

    capacity: int
    tile: int

    @classmethod
    def of(cls, tokens: int, choices: int, experts: int) -> "Room":
        """The capacity is 0 for a few tokens, as in generation, so that only chosen experts are read."""
        capacity = tokens * choices // experts // ROW_MULTIPLE * ROW_MULTIPLE
        tile = max(1, capacity // TILES_IN_A_SHARE // ROW_MULTIPLE) * ROW_MULTIPLE
        return cls(capacity, min(tile, tokens))

    def tiles(self, counts: Any) -> Any:
        """The tiles that experts with these numbers of tokens need."""
        return -(-(counts - self.capacity).clip(0) // self.tile)


class Dispatch:
    """Gives each choice of a token a row. Empty rows point past the end, so that they read zeros.

    Args:
      chosen_NK: distinct experts for each token. Those outside 0 to G - 1 are on other devices.
      experts: G.
      room: the rows.
    """

    def __init__(self, chosen_NK: jax.Array, experts: int, room: Room) -> None:
        self.room, self._size, self._choices = room, chosen_NK.size, chosen_NK.shape[1]
        chose_NKG = chosen_NK[..., None] == jnp.arange(experts)
        so_far_NG = chose_NKG.any(1).cumsum(0, dtype=jnp.int32)
        self._counts_G = so_far_NG[-1]
        self._starts_G = self._counts_G.cumsum() - self._counts_G
        self._tiles_G = room.tiles(self._counts_G)

        is_here_NK = chose_NKG.any(-1)
        rank_NK = jnp.where(chose_NKG, so_far_NG[:, None] - 1, 0).sum(-1)
        place_NK = jnp.where(chose_NKG, self._starts_G, 0).sum(-1) + rank_NK
        self._sorted = (
            jnp.zeros(self._size, jnp.int32)
            .at[jnp.where(is_here_NK, place_NK, self._size).ravel()]
            .set(jnp.arange(self._size), mode="drop")
        )
        self.rows_NK = jnp.where(
            is_here_NK & (rank_NK < room.capacity),
            chosen_NK * room.capacity + rank_NK,
            experts * room.capacity,
        )
        """Each choice's row in the batched matmul."""

    def batched(self) -> jax.Array:
        """[G, C]: the choice in each row of the batched matmul, as an index into [N * K]."""
        return self._choices_of(self._starts_G, self._counts_G, jnp.arange(self.room.capacity))

    def tokens(self, choices: jax.Array) -> jax.Array:
        return choices // self._choices

    def over_tiles(self, add_tile: Callable[[jax.Array, jax.Array, Any], Any], sums: Any) -> Any:
        """Folds `add_tile(expert, choices [1, C], sums)` over the choices that found their expert full."""
        ends_G = self._tiles_G.cumsum()

        def turn(index: jax.Array, sums: Any) -> Any:
            expert = (ends_G <= index).sum()
            first = self.room.capacity + (index - ends_G[expert] + self._tiles_G[expert]) * self.room.tile
            starts, counts = _of_expert((self._starts_G, self._counts_G), expert)
            return add_tile(
                expert, self._choices_of(starts, counts, first + jnp.arange(self.room.tile)), sums
            )

        return jax.lax.fori_loop(0, ends_G[-1], turn, sums)

    def _choices_of(self, starts_G: jax.Array, counts_G: jax.Array, ranks_C: jax.Array) -> jax.Array:
        choices_GC = _take(self._sorted, starts_G[:, None] + ranks_C)
        return jnp.where(ranks_C < counts_G[:, None], choices_GC, self._size)


def widen(dispatch: Dispatch, x_NH: jax.Array, widening: list[jax.Array]) -> list[jax.Array]:
    """The inputs [G, C, F] of the activation, for the rows of the batched matmul."""
    return _widen(_take(x_NH, dispatch.tokens(dispatch.batched())), widening)


def forward(
    activation: Activation,
    dispatch: Dispatch,
    x_NH: jax.Array,
    shares_NK: jax.Array,
    widened: list[jax.Array],
    kernels: Kernels,
) -> jax.Array:
    """The sum [N, H] of each token's experts here, weighted by their shares, in fp32."""

    def results(choices_GC: jax.Array, widened: list[jax.Array], out: jax.Array) -> jax.Array:
        inner_GCF = _weighted(activation, widened, _take(shares_NK.ravel(), choices_GC))
        return matmul("gcf,gfh->gch", inner_GCF, out)

    def add_tile(expert: jax.Array, choices: jax.Array, y_NH: jax.Array) -> jax.Array:
        held = kernels
        if not dispatch.room.capacity:  # or a CPU would widen every expert to fp32 before the loop
            held, expert = jax.lax.optimization_barrier((kernels, expert))
        own, tokens = _of_expert(held, expert), dispatch.tokens(choices)
        return _add_rows(y_NH, tokens, results(choices, _widen(_take(x_NH, tokens), own.widening), own.out))

    y_NH = _sum_choices(results(dispatch.batched(), widened, kernels.out), dispatch.rows_NK)
    return dispatch.over_tiles(add_tile, y_NH)


def backward(
    activation: Activation,
    dispatch: Dispatch,
    x_NH: jax.Array,
    shares_NK: jax.Array,
    widened: list[jax.Array],
    kernels: Kernels,
    dy_NH: jax.Array,
) -> tuple[jax.Array, jax.Array, Kernels]:
    """The fp32 gradients of x, the shares and the kernels. It widens the tokens of the tiles again."""

    def gradients(choices_GC: jax.Array, widened: list[jax.Array] | None, own: Kernels) -> Any:
        x_GCH, dy_GCH = (_take(values, dispatch.tokens(choices_GC)) for values in (x_NH, dy_NH))
        inner_GCF, pull_back = jax.vjp(
            functools.partial(_weighted, activation),
            widened or _widen(x_GCH, own.widening),
            _take(shares_NK.ravel(), choices_GC),
        )
        d_widened, d_shares_GC = pull_back(matmul("gch,gfh->gcf", dy_GCH, own.out))
        dxs = [matmul("gcf,ghf->gch", d, kernel) for d, kernel in zip(d_widened, own.widening, strict=True)]
        d_kernels = Kernels(
            [matmul("gch,gcf->ghf", x_GCH, d, to_fp32=True) for d in d_widened],
            matmul("gcf,gch->gfh", inner_GCF, dy_GCH, to_fp32=True),
        )
        return functools.reduce(jnp.add, dxs), d_shares_GC, d_kernels

    def add_tile(expert: jax.Array, choices: jax.Array, sums: Any) -> Any:
        (dx_NH, d_shares, d_kernels), tokens = sums, dispatch.tokens(choices)
        dx, d_share, d_own = gradients(choices, None, _of_expert(kernels, expert))
        d_kernels = jax.tree.map(
            lambda whole, old, new: jax.lax.dynamic_update_slice_in_dim(whole, old + new, expert, 0),
            d_kernels,
            _of_expert(d_kernels, expert),
            d_own,
        )
        return _add_rows(dx_NH, tokens, dx), _add_rows(d_shares, choices, d_share), d_kernels

    dx_GCH, d_shares_GC, d_kernels = gradients(dispatch.batched(), widened, kernels)
    d_shares = _take(d_shares_GC.ravel(), dispatch.rows_NK.ravel())
    sums = _sum_choices(dx_GCH, dispatch.rows_NK), d_shares, d_kernels
    dx_NH, d_shares, d_kernels = dispatch.over_tiles(add_tile, sums)
    return dx_NH, d_shares.reshape(shares_NK.shape), d_kernels


def _widen(x_GCH: jax.Array, widening: list[jax.Array]) -> list[jax.Array]:
    return [matmul("gch,ghf->gcf", x_GCH, kernel) for kernel in widening]


def _weighted(activation: Activation, widened: list[jax.Array], shares_GC: jax.Array) -> jax.Array:
    """The activation times its share. Weighting it here spares the backward pass the expert's result."""
    inner_GCF = activation(*widened)
    return (inner_GCF * shares_GC[..., None]).astype(inner_GCF.dtype)


def _sum_choices(rows_GCH: jax.Array, rows_NK: jax.Array) -> jax.Array:
    """Gathers each token's rows. A scatter would add them in an order that a GPU does not repeat."""
    rows = rows_GCH.reshape(-1, rows_GCH.shape[-1])
    return functools.reduce(jnp.add, (_take(rows, index).astype(jnp.float32) for index in rows_NK.T))


def _add_rows(sums: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    return sums.at[index].add(rows.astype(sums.dtype), mode="drop", wrap_negative_indices=False)


def _take(values: jax.Array, index: jax.Array) -> jax.Array:
    """Rows of `values`, and zeros for an index past the end."""
    if not len(values):
        return jnp.zeros((*index.shape, *values.shape[1:]), values.dtype)
    return jnp.asarray(values).at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _of_expert(tree: Any, expert: ArrayLike) -> Any:
    return jax.tree.map(
        lambda x: jax.lax.dynamic_slice_in_dim(x, expert, 1, allow_negative_indices=False), tree
    )
