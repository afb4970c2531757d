"""Ranks the meshes of a target by their estimated speed."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, TypedDict

from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError, require
from yalm_jax.model.specs import require_named_tensors
from yalm_jax.parallel.hardware import Target
from yalm_jax.parallel.mesh import MESH_AXES, MeshConfig
from yalm_jax.plan.advice import layout_warnings, replicated_tensors
from yalm_jax.plan.estimate import lay_out, memory_limit
from yalm_jax.plan.roofline import step_seconds
from yalm_jax.train.memory import estimate_bytes, unmodelled_rules


class Candidate(TypedDict):
    """A mesh with its best settings, and the overrides that select them."""

    mesh: dict[str, int]
    remat: str
    micro_batch: int
    fits: bool
    bytes: int
    step_seconds: float
    warnings: list[str]
    overrides: list[str]


def rank_meshes(config: Config, target: Target) -> list[Candidate]:
    """Every valid mesh: first those that fit with no warning, then the others that fit, fastest first."""
    require(
        not target.is_simulated,
        "--search ranks meshes by a chip's speeds. Name a chip, or compare some meshes with --layout.",
    )
    require_named_tensors(config.sharding, config.model)
    ranked = []
    for shape in _factorisations(target.size, len(MESH_AXES)):
        mesh: dict[Any, int] = dict(zip(MESH_AXES, shape, strict=True))
        if mesh["expert"] > 1 and not config.model.experts:  # it would only be fsdp again
            continue
        try:
            sharding_plan = lay_out(
                dataclasses.replace(config, mesh=MeshConfig(**mesh), micro_batch=1), target
            )
        except UserError:  # something does not divide
            continue
        require(
            not (rules := unmodelled_rules(sharding_plan)),
            f"--search ranks meshes by the estimate, which does not model {' or '.join(rules)}. "
            f"Search without that, or compare meshes with --target cpu:{target.size} and --layout.",
        )
        candidates = (_candidate(config, target, mesh, remat) for remat in ("none", "matmuls", "full"))
        ranked.append(min(candidates, key=_rank))
    return sorted(ranked, key=_rank)


def _rank(candidate: Candidate) -> tuple[int, float]:
    if not candidate["fits"]:
        return 2, candidate["bytes"]
    return 1 if candidate["warnings"] else 0, candidate["step_seconds"]


def _candidate(config: Config, target: Target, mesh: dict[Any, int], remat: Any) -> Candidate:
    model = dataclasses.replace(config.model, remat=remat)
    config = dataclasses.replace(config, mesh=MeshConfig(**mesh), model=model, micro_batch=1)
    overrides = [f"mesh.{axis}={size}" for axis, size in mesh.items()]
    if replicated_tensors(lay_out(config, target)):
        state = tuple(axis for axis, size in mesh.items() if size > 1)
        config = dataclasses.replace(config, sharding=dataclasses.replace(config.sharding, state=state))
        overrides.append(f"sharding.state=[{','.join(state)}]")
    largest = lay_out(dataclasses.replace(config, micro_batch="auto"), target)
    rows = max(size for size in range(1, largest.micro_batch + 1) if largest.device_rows % size == 0)
    sharding_plan = lay_out(dataclasses.replace(config, micro_batch=rows), target)
    needed = estimate_bytes(sharding_plan, target.chip.platform).total
    return {
        "mesh": mesh,
        "remat": remat,
        "micro_batch": rows,
        "fits": needed <= memory_limit(target),
        "bytes": needed,
        "step_seconds": step_seconds(sharding_plan, target, config.stages().final),
        "warnings": list(layout_warnings(sharding_plan, target)),
        "overrides": [*overrides, f"micro_batch={rows}", f"model.remat={remat}"],
    }


def _factorisations(number: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (number,)
        return
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    for first in sorted({*small, *(number // factor for factor in small)}):
        yield from ((first, *rest) for rest in _factorisations(number // first, parts - 1))
