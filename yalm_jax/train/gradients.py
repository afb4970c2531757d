"""The loss and the gradient of a whole batch, a micro-batch at a time."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from yalm_jax.model.layers import Params, ParamSpec, split_parts
from yalm_jax.model.loss import centred
from yalm_jax.model.ops.precision import CastMatrix, Matrix
from yalm_jax.model.ops.scan import RunningSum
from yalm_jax.model.thermometers import EXPERT_CHOICES, Readings, over_micro_batches, split_reported
from yalm_jax.model.transformer import Transformer, build_model
from yalm_jax.train.batches import Batch

LossInputs = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]
"""Tokens, targets, their weights, and segments."""
Measured = tuple[jax.Array, Readings]
"""A loss and its thermometers."""


@jax.named_scope("weights")
def working_copy(model: Transformer, params: Params, cast: bool = True) -> Params:
    """The copy of the master weights that a step makes once for all its micro-batches.

    It is padded, and cast to the matmuls' type. Without `cast`, it stays fp32, as its gradient does.
    Unrolled layers are separate arrays in it, and the query, key and value projections always are, so that
    a matmul reads its weight and adds to its gradient in place.
    """

    def one(spec: ParamSpec, master: jax.Array) -> Any:
        layout = model.compute.layout.of(spec.name)
        weight = master.astype(model.compute.dtype) if cast and spec.is_matrix else master
        stored, shape = layout.stored(spec.shape, spec.axes), layout.padded(spec.shape, spec.axes)
        padding = [(0, padded - size) for padded, size in zip(shape, spec.shape, strict=True)]
        # Cast and pad where it lies, and only then move it.
        weight = jax.lax.with_sharding_constraint(jnp.pad(weight, padding), stored)
        weight = layout.constrain(weight, spec.axes)
        apart = functools.partial(split_parts, parts=spec.parts) if spec.parts else lambda whole: whole
        if model.config.is_scanned or not spec.stacked:
            return apart(weight)
        return [apart(layer) for layer in jnp.unstack(weight)]

    if cast and "output_embedding" in params:
        table = centred(model.config, model.output_compute, params["output_embedding"])
        params = params | {"output_embedding": table}
    return jax.tree.map(one, model.specs(), params)


def token_losses(model: Transformer, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
    """Each token's loss, without dropout. For a mixture, also the unmasked tokens of each layer's experts."""
    bound = model.bind(working_copy(model, params))

    def of_rows(rows: Batch) -> tuple[jax.Array, jax.Array | None]:
        mask = rows.loss_mask if model.architecture.experts else None
        features, by_token = bound.features(rows.inputs, rows.segments, mask_BT=mask)
        return bound.losses_from(features, rows.targets), by_token.get(EXPERT_CHOICES)

    losses, choices = jax.lax.map(of_rows, batch)  # [micro-batches, layers, rows, experts]
    return losses, None if choices is None else choices.sum((0, 2))


def accumulate(
    model: Transformer, params: Params, batch: Batch, key: jax.Array, scale: jax.Array | None
) -> tuple[jax.Array, Readings, Params]:
    """The mean loss, the readings, and the gradient in the master weights' layout.

    The readings are the thermometers and what the parts report, which `split_reported` tells apart.
    fp16 needs a `scale`, which keeps small gradients from vanishing on their way back.
    """
    fp32, to_master = jax.vjp(lambda master: working_copy(model, master, cast=False), params)
    add_up = _by_replica if len(batch.inputs) > 1 and model.compute.layout.replica_axes() else _add_up
    gradients, (losses, readings) = add_up(
        model, working_copy(model, params), fp32, _weighted(batch, scale), key
    )
    thermometers, reported = split_reported(readings)
    sums = losses.sum(), jax.tree.map(jnp.sum, reported), to_master(gradients)[0]
    loss, reported, gradients = sums if scale is None else optax.tree.scale(1 / scale, sums)
    return loss, over_micro_batches(thermometers) | reported, gradients


def _add_up(
    model: Transformer, working: Params, fp32: Params, micro_batches: LossInputs, key: jax.Array
) -> tuple[Params, Measured]:
    """The gradient's sum, and each micro-batch's loss and thermometers."""
    specs = model.specs()

    def is_added_in_place(spec: ParamSpec) -> bool:
        return model.config.is_scanned and spec.stacked and spec.is_matrix

    def loss(sinks: Params, micro_batch: LossInputs, key: jax.Array) -> Measured:
        def weights(spec: ParamSpec, values: Any, sinks: Any) -> Any:
            return jax.tree.map(RunningSum if is_added_in_place(spec) else _with_fp32_gradient, values, sinks)

        return model.bind(jax.tree.map(weights, specs, working, sinks)).loss(*micro_batch, key)

    def add(sums: Params, keyed: tuple[LossInputs, jax.Array]) -> tuple[Params, Measured]:
        sinks = jax.tree.map(lambda spec, s, f: s if is_added_in_place(spec) else f, specs, sums, fp32)
        measured, gradients = jax.value_and_grad(loss, has_aux=True)(sinks, *keyed)
        sums = jax.tree.map(
            lambda spec, s, g: g if is_added_in_place(spec) else optax.tree.add(s, g), specs, sums, gradients
        )
        return _constrain(model, sums), measured

    keys = jax.random.split(key, len(micro_batches[0]))
    return jax.lax.scan(add, optax.tree.zeros_like(fp32), (micro_batches, keys))


def _by_replica(
    model: Transformer, working: Params, fp32: Params, micro_batches: LossInputs, key: jax.Array
) -> tuple[Params, Measured]:
    """`_add_up` inside each replica first, so that gradients cross the slowest links once a step."""
    layout = model.compute.layout
    axes = layout.replica_axes()

    def one_replica(
        working: Params, fp32: Params, micro_batches: LossInputs, key: jax.Array
    ) -> tuple[Params, Measured]:
        replica = build_model(
            model.config, dataclasses.replace(model.compute, layout=layout.inside_replica())
        )
        gradients, measured = _add_up(replica, working, fp32, micro_batches, key[0])
        return jax.tree.map(lambda gradient: gradient[None], gradients), measured

    whole, by_rows = jax.P(), jax.P(None, axes)
    gradients, measured = jax.shard_map(
        one_replica,
        mesh=layout.mesh,
        in_specs=(whole, whole, by_rows, jax.P(axes)),
        out_specs=jax.P(axes),
        axis_names=set(axes),
        check_vma=False,
    )(working, fp32, micro_batches, jax.random.split(key, layout.count(axes)))
    return jax.tree.map(lambda gradient: gradient.sum(0), gradients), measured


def _with_fp32_gradient(working: jax.Array, fp32: jax.Array) -> Matrix:
    """A weight that has the values of `working`, and whose gradient goes to `fp32`."""
    return fp32 if working.dtype == fp32.dtype else CastMatrix(working, fp32)


def _weighted(batch: Batch, scale: jax.Array | None) -> LossInputs:
    """The arguments of the model's loss. Every unmasked token weighs the same, however the batch is cut."""
    count = jnp.maximum(batch.loss_mask.sum(), 1)  # a wholly masked batch has no loss and no gradient
    weights = batch.loss_mask.astype(jnp.float32) / count.astype(jnp.float32)
    return batch.inputs, batch.targets, weights if scale is None else weights * scale, batch.segments


def _constrain(model: Transformer, gradients: Params) -> Params:
    def constrain(spec: ParamSpec, gradient: Any) -> Any:
        axes = spec.unstacked.axes if isinstance(gradient, list) else spec.axes
        return jax.tree.map(lambda array: model.compute.layout.of(spec.name).constrain(array, axes), gradient)

    return jax.tree.map(constrain, model.specs(), gradients)
