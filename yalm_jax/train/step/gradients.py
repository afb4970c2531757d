"""The loss and the gradient of a whole batch, a micro-batch at a time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from yalm_jax.model.layers import ParamSpec
from yalm_jax.model.thermometers import Readings, over_micro_batches
from yalm_jax.model.transformer import Params, YaLM, build_model
from yalm_jax.model.working import with_wide_gradients, working_copy
from yalm_jax.train.step.batches import Batch


def mean_loss(model: YaLM, params: Params, batch: Batch) -> jax.Array:
    """The mean loss of the live tokens, without dropout."""
    bound = model.bind(working_copy(model, params))
    return jax.lax.map(lambda micro_batch: bound.loss(*micro_batch)[0], _weighted(batch)).sum()


def accumulate(
    model: YaLM, params: Params, batch: Batch, key: jax.Array, scale: jax.Array | None
) -> tuple[jax.Array, Readings, Params]:
    """The mean loss, the thermometers, and the gradient in the master weights' layout.

    fp16 needs a `scale`, which keeps small gradients from vanishing on their way back.
    """
    wide, to_master = jax.vjp(lambda master: working_copy(model, master, narrow=False), params)
    add_up = _by_replica if len(batch.inputs) > 1 and model.compute.layout.replica_axes() else _add_up
    gradients, (losses, readings) = add_up(
        model, working_copy(model, params), wide, _weighted(batch, scale), key
    )
    sums = losses.sum(), to_master(gradients)[0]
    loss, gradients = sums if scale is None else optax.tree.scale(1 / scale, sums)
    return loss, over_micro_batches(readings), gradients


def _add_up(
    model: YaLM, narrow: Params, wide: Params, micro_batches: Any, key: jax.Array
) -> tuple[Params, Any]:
    """The gradient's sum, and each micro-batch's loss and thermometers."""

    def loss(wide: Params, micro_batch: Any) -> tuple[jax.Array, Readings]:
        return model.bind(with_wide_gradients(narrow, wide)).loss(*micro_batch)

    def add(sums: Params, micro_batch: Any) -> tuple[Params, Any]:
        measured, gradients = jax.value_and_grad(loss, has_aux=True)(wide, micro_batch)
        return _constrain(model, optax.tree.add(sums, gradients)), measured

    keys = jax.random.split(key, len(micro_batches[0]))
    return jax.lax.scan(add, optax.tree.zeros_like(wide), (*micro_batches, keys))


def _by_replica(
    model: YaLM, narrow: Params, wide: Params, micro_batches: Any, key: jax.Array
) -> tuple[Params, Any]:
    """`_add_up` inside each replica first, so that gradients cross the slowest links once a step."""
    layout = model.compute.layout
    axes = layout.replica_axes()

    def one_replica(narrow: Params, wide: Params, micro_batches: Any, key: jax.Array) -> tuple[Params, Any]:
        replica = build_model(
            model.config, dataclasses.replace(model.compute, layout=layout.inside_replica())
        )
        gradients, measured = _add_up(replica, narrow, wide, micro_batches, key[0])
        return jax.tree.map(lambda gradient: gradient[None], gradients), measured

    whole, by_rows = jax.P(), jax.P(None, axes)
    gradients, measured = jax.shard_map(
        one_replica,
        mesh=layout.mesh,
        in_specs=(whole, whole, by_rows, jax.P(axes)),
        out_specs=jax.P(axes),
        axis_names=set(axes),
        check_vma=False,
    )(narrow, wide, micro_batches, jax.random.split(key, layout.count(axes)))
    return jax.tree.map(lambda gradient: gradient.sum(0), gradients), measured


def _weighted(batch: Batch, scale: jax.Array | None = None) -> tuple[Any, ...]:
    """The arguments of the model's loss. Every live token weighs the same, however the batch is cut."""
    weights = batch.live.astype(jnp.float32) / batch.live.sum().astype(jnp.float32)
    return batch.inputs, batch.targets, weights if scale is None else weights * scale, batch.documents


def _constrain(model: YaLM, gradients: Params) -> Params:
    def constrain(spec: ParamSpec, gradient: Any) -> Any:
        axes = spec.unstacked.axes if isinstance(gradient, list) else spec.axes
        return jax.tree.map(lambda array: model.compute.constrain(array, axes), gradient)

    return jax.tree.map(constrain, model.specs(), gradients)
