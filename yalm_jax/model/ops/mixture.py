"""Runs the experts on a mesh. They stay where they are, and the tokens come to them.

The devices that share the experts gather each other's tokens. Each works on those that chose its own
experts, and the results are summed and scattered back. No message's size depends on the routing.

Shapes in names: B rows, T positions, K choices of a token, H hidden.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax

from yalm_jax.model.ops import grouped
from yalm_jax.model.ops.grouped import Activation, Dispatch, Kernels, Room
from yalm_jax.model.ops.precision import MATMUL_AXES, STREAM_AXES, ComputeContext, cotangent
from yalm_jax.model.ops.tape import Tape
from yalm_jax.parallel.rules import Axes

WIDENING_AXES, OUT_AXES = ("experts", "hidden", "ffn"), ("experts", "ffn", "hidden")
WORK_AXES = ("experts", "batch", "sequence", "ffn")
"""What is split while the experts work, by precedence. They are also the axes of the widened tokens."""

Split = tuple[tuple[str, ...], ...]
"""The mesh axes of each dimension."""


def mix(
    compute: ComputeContext,
    tape: Tape,
    activation: Activation,
    x_BTH: jax.Array,
    chosen_BTK: jax.Array,
    shares_BTK: jax.Array,
    kernels: Kernels,
    homes: tuple[ComputeContext, ...] = (),
) -> jax.Array:
    """The sum of each token's chosen experts, weighted by their shares. It is split as the stream is.

    `homes` has each kernel's own context, since a sharding rule may name it.
    """
    homes = homes or (compute,) * (len(kernels.widening) + 1)
    experts, inner, _ = jax.tree.leaves(kernels.out)[0].shape
    work = _Work(compute, activation, (experts, *x_BTH.shape[:2], inner), homes)
    # One gather serves all uses, which XLA would not merge. A scan makes it again for the backward pass.
    fetched = work.fetch(jax.lax.stop_gradient(kernels))
    # The backward pass must not compute these again, and only what passes through the tape is kept.
    widened = _widen(work, jax.lax.stop_gradient(x_BTH), chosen_BTK, fetched)
    widened = [tape.product(one, WORK_AXES) for one in widened]
    return _finish(work, x_BTH, chosen_BTK, shares_BTK, widened, fetched, kernels)


@dataclasses.dataclass(frozen=True)
class _Sum:
    """Adds up the devices' partial results. Where it can, each device gets only the shard that it needs."""

    held: Split
    over: tuple[str, ...]
    wanted: Split

    @property
    def spec(self) -> jax.P:
        return jax.P(*(held + more for held, more in zip(self.held, self._scattered(), strict=True)))

    def __call__(self, partial: jax.Array) -> jax.Array:
        for dimension, names in enumerate(self._scattered()):
            if names:
                partial = jax.lax.psum_scatter(partial, names, scatter_dimension=dimension, tiled=True)
        rest = tuple(name for name in self.over if name not in itertools.chain(*self._scattered()))
        return jax.lax.psum(partial, rest) if rest else partial

    def _scattered(self) -> Split:
        return tuple(
            tuple(itertools.takewhile(self.over.__contains__, wanted[len(held) :]))
            if wanted[: len(held)] == held
            else ()
            for held, wanted in zip(self.held, self.wanted, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class _Work:
    """How the devices share one layer's experts and tokens."""

    compute: ComputeContext
    activation: Activation
    sizes: tuple[int, ...]
    """Along `WORK_AXES`."""
    homes: tuple[ComputeContext, ...]
    """Where each kernel lies between its uses. The last is that of `out`."""

    def split(self, axes: Axes) -> Split:
        """Of a tensor on the devices at work, which have its hidden dimension whole."""
        by_axis = dict(zip(WORK_AXES, _dividing(self.compute, WORK_AXES, self.sizes), strict=True))
        return tuple(by_axis.get(axis or "", ()) for axis in axes)

    def spec(self, axes: Axes) -> jax.P:
        return jax.P(*self.split(axes))

    def for_kernels(self, function: Callable[..., Any], *trees: Kernels) -> Kernels:
        """Maps a function over each kernel's home, its axes, and its entries in `trees`."""
        widening = zip(self.homes[:-1], *(tree.widening for tree in trees), strict=True)
        return Kernels(
            [function(home, WIDENING_AXES, *entries) for home, *entries in widening],
            function(self.homes[-1], OUT_AXES, *(tree.out for tree in trees)),
        )

    def sum_for_tokens(self, axes: Axes) -> _Sum:
        """The sum over the experts and their width, of a tensor that is then split by `axes`."""
        over = tuple(itertools.chain(*self.split(("experts", "ffn"))))
        return _Sum(self.split(MATMUL_AXES), over, _dividing(self.compute, axes, (*self.sizes[1:3], 1)))

    def sum_for_kernel(self, home: ComputeContext, axes: Axes, kernel: jax.Array) -> _Sum:
        """The sum over the tokens, of a kernel's gradient."""
        over = tuple(itertools.chain(*self.split(MATMUL_AXES)))
        return _Sum(self.split(axes), over, _dividing(home, axes, kernel.shape))

    def fetch(self, kernels: Kernels) -> Kernels:
        return self.for_kernels(lambda home, axes, kernel: home.fetch(kernel, axes), kernels)

    def dispatch(self, chosen_BTK: jax.Array) -> Dispatch:
        """On a device, the rows of its own experts."""
        chosen_NK, (names,) = _flat(chosen_BTK), self.split(("experts",))
        own = self.sizes[0] // self.compute.layout.count(names)
        first = own * jax.lax.axis_index(names) if names else 0
        return Dispatch(chosen_NK - first, own, Room.of(len(chosen_NK), chosen_NK.shape[1], self.sizes[0]))

    def on_devices(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if not self.compute.has_mesh:
            return function
        mesh = self.compute.layout.mesh
        return jax.shard_map(
            function,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(mesh.auto_axes),
            check_vma=False,
        )

    def in_specs(self) -> tuple[Any, ...]:
        """Of x, the choices, their shares, the widened tokens and the kernels."""
        kernels = self.for_kernels(lambda _, axes: self.spec(axes))
        return *[self.spec(MATMUL_AXES)] * 3, self.spec(WORK_AXES), kernels


def _dividing(compute: ComputeContext, axes: Axes, sizes: tuple[int, ...]) -> Split:
    """The mesh axes that split each dimension. Generation has tokens that not all of them divide."""
    if not compute.has_mesh:
        return ((),) * len(axes)
    layout = compute.layout
    return tuple(
        layout.dividing(size, (name for name in jax.tree.leaves(names) if layout.mesh.shape[name] > 1))
        for size, names in zip(sizes, layout.spec(axes), strict=True)
    )


def _widen(work: _Work, x_BTH: jax.Array, chosen_BTK: jax.Array, fetched: Kernels) -> list[jax.Array]:
    def on_device(x: jax.Array, chosen: jax.Array, widening: list[jax.Array]) -> list[jax.Array]:
        return [one[:, None] for one in grouped.widen(work.dispatch(chosen), _flat(x), widening)]

    of_tokens, *_, of_widened, of_kernels = work.in_specs()
    run = work.on_devices(on_device, (of_tokens, of_tokens, of_kernels.widening), of_widened)
    return run(x_BTH, chosen_BTK, fetched.widening)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _finish(
    work: _Work,
    x_BTH: jax.Array,
    chosen_BTK: jax.Array,
    shares_BTK: jax.Array,
    widened: list[jax.Array],
    fetched: Kernels,
    kernels: Kernels,
) -> jax.Array:
    """The rest of the forward pass. Its backward pass also covers `_widen`. `kernels` take the gradient."""
    add_up = work.sum_for_tokens(STREAM_AXES)

    def on_device(x: jax.Array, *others: Any) -> jax.Array:
        return add_up(grouped.forward(*_local(work, x, *others)).astype(x.dtype).reshape(x.shape))

    run = work.on_devices(on_device, work.in_specs(), add_up.spec)
    return work.compute.constrain(run(x_BTH, chosen_BTK, shares_BTK, widened, fetched), STREAM_AXES)


def _finish_forward(work: _Work, *inputs: Any) -> tuple[jax.Array, Any]:
    return _finish(work, *inputs), inputs


def _finish_backward(work: _Work, saved: Any, dy_BTH: jax.Array) -> tuple[Any, ...]:
    *inputs, fetched, kernels = saved
    for_tokens = work.sum_for_tokens(MATMUL_AXES)
    for_kernels = work.for_kernels(work.sum_for_kernel, fetched)

    def on_device(dy: jax.Array, x: jax.Array, chosen: jax.Array, *others: Any) -> Any:
        dx, d_shares, d_kernels = grouped.backward(*_local(work, x, chosen, *others), _flat(dy))
        return (
            for_tokens(dx.astype(x.dtype).reshape(x.shape)),
            for_tokens(d_shares.reshape(chosen.shape)),
            jax.tree.map(lambda add_up, gradient: add_up(gradient), for_kernels, d_kernels),
        )

    out_specs = for_tokens.spec, for_tokens.spec, jax.tree.map(lambda add_up: add_up.spec, for_kernels)
    run = work.on_devices(on_device, (work.spec(MATMUL_AXES), *work.in_specs()), out_specs)
    dx, d_shares, d_kernels = run(dy_BTH, *inputs, fetched)
    d_kernels = work.for_kernels(lambda home, axes, gradient: home.constrain(gradient, axes), d_kernels)
    return (
        dx,
        None,
        d_shares,
        None,
        None,
        jax.tree.map(lambda d, kernel: cotangent(kernel, d), d_kernels, kernels),
    )


_finish.defvjp(_finish_forward, _finish_backward)


def _local(
    work: _Work,
    x: jax.Array,
    chosen: jax.Array,
    shares: jax.Array,
    widened: list[jax.Array],
    kernels: Kernels,
) -> tuple[Activation, Dispatch, jax.Array, jax.Array, list[jax.Array], Kernels]:
    """A device's shards, as `grouped` takes them."""
    rows = [one[:, 0] for one in widened]
    return work.activation, work.dispatch(chosen), _flat(x), _flat(shares), rows, kernels


def _flat(x_BT: jax.Array) -> jax.Array:
    return x_BT.reshape(-1, x_BT.shape[-1])
