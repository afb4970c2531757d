"""The bytes that one device sends along each mesh axis in a step, if collectives run as rings."""

import collections
import itertools
from collections.abc import Container

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel.mesh import MESH_AXES
from yalm_jax.train.step.blueprint import Blueprint

Traffic = dict[str, collections.Counter[str]]
"""Bytes by purpose, and then by mesh axis."""
LAYER_WEIGHTS, REPLICAS, ACTIVATIONS = "layer weights", "replicas", "activations"


def traffic(blueprint: Blueprint, shape: Shape) -> Traffic:
    layout, model, narrow = blueprint.layout, blueprint.config.model, blueprint.narrow_bytes
    micro_batches, rows, length = blueprint.batcher.dimensions(shape)
    sent: Traffic = {purpose: collections.Counter() for purpose in (LAYER_WEIGHTS, REPLICAS, ACTIVATIONS)}

    def add(purpose: str, axes: Container[str], whole: float) -> None:
        """One gather or reduce-scatter of `whole` bytes, an axis at a time. An all-reduce is two."""
        for axis in reversed(MESH_AXES):
            if axis in axes and (ways := layout.mesh.shape[axis]) > 1:
                sent[purpose][axis] += int(whole * (ways - 1) / ways)
                whole /= ways

    token_axes = {*layout.rules.batch, *layout.rules.sequence}
    for spec in jax.tree.leaves(blueprint.specs):
        sizes, working = blueprint.sizes(spec), set(itertools.chain(*mesh_axes(layout.sharding(spec.axes))))
        stored = set(itertools.chain(*mesh_axes(layout.stored(spec.shape, spec.axes))))
        # Gathered for the forward and for the backward pass; the gradient goes back in fp32.
        add(LAYER_WEIGHTS, working & token_axes, micro_batches * sizes.gathered * (2 * narrow + 4))
        deferred = set(layout.replica_axes())
        add(LAYER_WEIGHTS, token_axes - working - deferred, micro_batches * 2 * 4 * sizes.working)
        add(REPLICAS, deferred - stored, 2 * 4 * sizes.working)
        add(REPLICAS, deferred & stored, (4 + narrow) * sizes.working)

    tokens = micro_batches * rows * length / layout.ways("batch") / layout.ways("sequence")
    stream = model.layers * tokens * model.hidden * narrow
    passes = 2 + (model.remat == "full")
    add(ACTIVATIONS, set(layout.rules.heads) - token_axes, 2 * passes * stream)
    add(ACTIVATIONS, set(layout.rules.ffn) - token_axes, 2 * 2 * stream)  # its result is never recomputed
    add(
        ACTIVATIONS,
        set(layout.rules.sequence),
        4 * (2 + (model.remat != "none")) * stream / layout.ways("heads"),
    )
    return sent


def by_axis(sent: Traffic) -> dict[str, int]:
    return {axis: sum(part[axis] for part in sent.values()) for axis in MESH_AXES}


def mesh_axes(sharding: jax.NamedSharding) -> list[tuple[str, ...]]:
    """Those that split each dimension."""
    return [(names,) if isinstance(names, str) else names or () for names in sharding.spec]
