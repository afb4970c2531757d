"""The bytes that one device sends along each mesh axis in a step, if collectives run as rings."""

import collections
import itertools
from collections.abc import Container

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel.mesh import MESH_AXES
from yalm_jax.train.sharding_plan import ShardingPlan

Traffic = dict[str, collections.Counter[str]]
"""Bytes by purpose, and then by mesh axis."""
LAYER_WEIGHTS, REPLICAS, ACTIVATIONS, OPTIMIZER = "layer weights", "replicas", "activations", "optimizer"


def traffic(sharding_plan: ShardingPlan, shape: Shape) -> Traffic:
    """The traffic of one step with this batch shape."""
    layout, itemsize = sharding_plan.layout, sharding_plan.working_itemsize
    micro_batches = sharding_plan.batcher.dimensions(shape)[0]
    sent: Traffic = {
        purpose: collections.Counter() for purpose in (LAYER_WEIGHTS, REPLICAS, ACTIVATIONS, OPTIMIZER)
    }

    def add(purpose: str, axes: Container[str], whole: float) -> None:
        """One gather or reduce-scatter of `whole` bytes, an axis at a time. An all-reduce is two."""
        for axis in reversed(MESH_AXES):
            if axis in axes and (ways := layout.mesh.shape[axis]) > 1:
                sent[purpose][axis] += int(whole * (ways - 1) / ways)
                whole /= ways

    token_axes = {*layout.rules.batch, *layout.rules.sequence}
    for spec in jax.tree.leaves(sharding_plan.specs):
        sizes = sharding_plan.sizes(spec)
        working = set(itertools.chain(*mesh_axes(layout.sharding(spec.axes))))
        stored = set(itertools.chain(*mesh_axes(layout.stored(spec.shape, spec.axes))))
        # Gathered for the forward and for the backward pass; the gradient goes back in fp32.
        add(LAYER_WEIGHTS, working & token_axes, micro_batches * sizes.gathered * (2 * itemsize + 4))
        deferred = set(layout.replica_axes())
        add(LAYER_WEIGHTS, token_axes - working - deferred, micro_batches * 2 * 4 * sizes.working)
        add(REPLICAS, deferred - stored, 2 * 4 * sizes.working)
        add(REPLICAS, deferred & stored, (4 + itemsize) * sizes.working)

    for exchanged, whole in sharding_plan.optimizer.costs().exchanges:
        add(OPTIMIZER, exchanged, whole)

    tokens = sharding_plan.device_tokens(shape)
    for axis, per_token in sharding_plan.model.token_costs(shape.seq_len).exchanged_bytes.items():
        axes = set(layout.rules.mesh_axes(axis))
        add(ACTIVATIONS, axes if axis == "sequence" else axes - token_axes, tokens * per_token)
    return sent


def by_axis(sent: Traffic) -> dict[str, int]:
    return {axis: sum(part[axis] for part in sent.values()) for axis in MESH_AXES}


def mesh_axes(sharding: jax.NamedSharding) -> list[tuple[str, ...]]:
    """The mesh axes that split each dimension."""
    return [(names,) if isinstance(names, str) else names or () for names in sharding.spec]
