"""Ranks the meshes of a target by their estimated speed."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.mesh import MESH_AXES, MeshConfig
from yalm_jax.plan.estimate import lay_out, memory_limit
from yalm_jax.plan.roofline import step_seconds
from yalm_jax.train.step.memory import estimate_bytes


def rank_meshes(config: Config, target: Target) -> list[dict[str, Any]]:
    """Each valid mesh at its best `model.remat` and `micro_batch`. Those that fit come first."""

    def order(entry: dict[str, Any]) -> tuple[bool, float]:
        return not entry["fits"], entry["step_seconds"] if entry["fits"] else entry["bytes"]

    ranked = []
    for shape in _factorisations(target.size, len(MESH_AXES)):
        with contextlib.suppress(UserError):  # something does not divide
            mesh = dict(zip(MESH_AXES, shape, strict=True))
            ranked.append(
                min((_judge(config, target, mesh, remat) for remat in ("none", "matmuls", "full")), key=order)
            )
    return sorted(ranked, key=order)


def _judge(config: Config, target: Target, mesh: dict[Any, int], remat: Any) -> dict[str, Any]:
    model = dataclasses.replace(config.model, remat=remat)
    blueprint = lay_out(
        dataclasses.replace(config, mesh=MeshConfig(**mesh), model=model, micro_batch="auto"), target
    )
    needed = estimate_bytes(blueprint, target.chip.platform).total
    overrides = [f"mesh.{axis}={size}" for axis, size in mesh.items()]
    return {
        "mesh": mesh,
        "remat": remat,
        "micro_batch": blueprint.micro_batch,
        "fits": needed <= memory_limit(target),
        "bytes": needed,
        "step_seconds": step_seconds(blueprint, target, config.stages().final),
        "overrides": [*overrides, f"micro_batch={blueprint.micro_batch}", f"model.remat={remat}"],
    }


def _factorisations(number: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (number,)
        return
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    for first in sorted({*small, *(number // factor for factor in small)}):
        yield from ((first, *rest) for rest in _factorisations(number // first, parts - 1))
