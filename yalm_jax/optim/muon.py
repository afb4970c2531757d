"""Muon (Jordan et al., 2024): the momentum of each layer's and each expert's matrices, orthogonalised.

Optax's own takes every 2-D array and no other, treats a fused projection as one matrix, and leaves the
sharding of the work to the compiler.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from yalm_jax.model.layers import Params, ParamSpec, split_parts
from yalm_jax.optim.adam import AdamW
from yalm_jax.optim.optimizer import Costs, Moments, Transformations
from yalm_jax.parallel.layout import Layout

NEWTON_SCHULZ_STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
UPDATE_RMS = 0.2
"""About that of Adam's updates, so that one rate serves all tensors (Liu et al., arXiv 2502.16982)."""
COPIES = 3
"""Of the matrices that a device orthogonalises: what it is sent, and the iteration's input and result."""


class Muon(AdamW):
    """Muon's direction for the matrices, and Adam's for the embeddings and the vectors."""

    normalises = True

    def direction(self) -> Transformations:
        def orthogonalise_all(momenta: Params, _params: Params) -> Params:
            return optax.tree.cast(jax.tree.map(self._orthogonalise, self.specs, momenta), jnp.float32)

        momentum = optax.trace(self.config.beta1, nesterov=True)
        directions = {"muon": optax.chain(momentum, optax.stateless(orthogonalise_all))} | super().direction()
        labels = jax.tree.map(lambda spec: "muon" if spec.kind == "matrix" else "adam", self.specs)
        return {"muon": optax.partition(directions, labels)}

    def moments(self, spec: ParamSpec) -> Moments:
        if spec.kind == "matrix":
            return Moments("muon/inner_states/muon/inner_state/0/trace", momentum_decay=self.config.beta1)
        return Moments("muon/inner_states/adam/inner_state/mu", "muon/inner_states/adam/inner_state/nu")

    def costs(self) -> Costs:
        assert self.layout
        flops, held, exchanges = 0, 0, []
        for spec in (spec for spec in jax.tree.leaves(self.specs) if spec.kind == "matrix"):
            sharing = share(spec, self.layout)
            own = jnp.dtype(self.dtype).itemsize * sharing.matrices * math.prod(spec.shape[-2:])
            flops, held = flops + sharing.matrices * _matrix_flops(spec), held + own
            # There and back. An all-to-all sends as much as a gather.
            exchanges += [(axes, 2 * own) for _, axes in sharing.exchanges]
            exchanges.append((sharing.replicas, own * self.layout.count(sharing.replicas)))
        return Costs(flops, COPIES * held, exchanges)

    def _orthogonalise(self, spec: ParamSpec, momentum: jax.Array) -> jax.Array:
        assert self.layout
        if spec.kind != "matrix":
            return momentum
        return _by_matrix(momentum.astype(self.dtype), spec, self.layout)


def orthogonalise(matrices: jax.Array) -> jax.Array:
    """Brings each matrix's singular values near 1, and then its entries' RMS near `UPDATE_RMS`."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT
    wide = matrices.astype(jnp.float32)
    wide /= abs(wide).max((-2, -1), keepdims=True) + 1e-30  # or a tiny gradient's squares would vanish
    x = (wide / (jnp.linalg.norm(wide, axis=(-2, -1), keepdims=True) + 1e-30)).astype(matrices.dtype)
    a, b, c = COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x * (UPDATE_RMS * math.sqrt(x.shape[-1]))


class Sharing(NamedTuple):
    """How the devices share a tensor's matrices. Layers or experts that lie apart stay apart."""

    stored: jax.P
    exchanges: list[tuple[int, tuple[str, ...]]]
    """The sides of a matrix that are split, 1 for its rows and 2 for its columns, with their mesh axes."""
    replicas: tuple[str, ...]
    """The mesh axes along which the tensor is whole."""
    matrices: int
    """For each device, with any padding."""


def share(spec: ParamSpec, layout: Layout) -> Sharing:
    stored, sizes = layout.of(spec.name).stored(spec.shape, spec.axes).spec, layout.mesh.shape
    split = [tuple(name for name in jax.tree.leaves(axes) if sizes[name] > 1) for axes in tuple(stored)]
    replicas = tuple(name for name in sizes if sizes[name] > 1 and name not in itertools.chain(*split))
    exchanges = [(side, axes) for side, axes in enumerate(split[-2:], 1) if axes]
    return Sharing(stored, exchanges, replicas, math.ceil(math.prod(spec.shape[:-2]) / layout.mesh.size))


def _matrix_flops(spec: ParamSpec) -> int:
    """The matmul FLOPs that one of a tensor's matrices takes."""
    (rows, columns), parts = spec.shape[-2:], spec.parts or (1,)
    sides = [sorted((rows, columns * part // sum(parts))) for part in parts]
    return NEWTON_SCHULZ_STEPS * sum(4 * short**2 * long + 2 * short**3 for short, long in sides)


def _by_matrix(tensor: jax.Array, spec: ParamSpec, layout: Layout) -> jax.Array:
    """Deals whole matrices out to all devices, orthogonalises them there, and brings the shards back.

    The exchanges are spelt out, since the compiler may get there by way of the whole stack on every device.
    """
    stored, exchanges, replicas, matrices = share(spec, layout)
    padded = matrices * layout.count(replicas + tuple(axis for _, axes in exchanges for axis in axes))

    @functools.partial(jax.shard_map, mesh=layout.mesh, in_specs=stored, out_specs=stored, check_vma=False)
    def on_device(shard: jax.Array) -> jax.Array:
        stack = shard.reshape(-1, *shard.shape[-2:])
        x = jnp.pad(stack, [(0, padded - len(stack)), (0, 0), (0, 0)])
        if replicas:
            x = x.reshape(layout.count(replicas), -1, *x.shape[1:])[jax.lax.axis_index(replicas)]
        for dimension, axes in exchanges:
            x = jax.lax.all_to_all(x, axes, 0, dimension, tiled=True)
        x = _in_parts(x, spec.parts)
        for dimension, axes in reversed(exchanges):
            x = jax.lax.all_to_all(x, axes, dimension, 0, tiled=True)
        x = jax.lax.all_gather(x, replicas, tiled=True) if replicas else x
        return x[: len(stack)].reshape(shard.shape)

    return on_device(tensor)


def _in_parts(fused: jax.Array, parts: tuple[int, ...]) -> jax.Array:
    """Orthogonalises each of the projections that are interleaved in a matrix."""
    if not parts:
        return orthogonalise(fused)
    by_group = [
        orthogonalise(matrix).reshape(*fused.shape[:-1], -1, width)
        for matrix, width in zip(split_parts(fused, parts), parts, strict=True)
    ]
    return jnp.concatenate(by_group, axis=-1).reshape(fused.shape)
