"""Seeded meshes and rules for eight devices, and how the estimate differs from the compiler under them."""

import json
import random

from yalm_jax.config.parse import load_config
from yalm_jax.parallel.hardware import parse_target
from yalm_jax.plan.compiled import compile_plan, programs_for
from yalm_jax.plan.estimate import lay_out, outline
from yalm_jax.plan.roofline import by_axis, traffic

CHOICES = {
    "hidden": [[], ["fsdp"], ["data", "fsdp"], ["fsdp", "expert", "context"], ["tensor"]],
    "heads": [[], ["tensor"], ["fsdp"]],
    "ffn": [[], ["tensor"], ["tensor", "fsdp"]],
    "vocab": [[], ["tensor"], ["fsdp"], ["tensor", "data"]],
    "embed": [["fsdp"], ["tensor"]],
    "stream": [["tensor"]],
    "state": [["data"], ["data", "fsdp", "tensor"]],
    "layers": [["fsdp"]],
    "experts": [[], ["fsdp", "expert"], ["tensor"]],
}


def draw(seed, sizes):
    """A config whose mesh divides it, with three rules changed. Every other one has experts."""
    rng, has_experts = random.Random(seed), seed % 2
    while True:
        axes = rng.choices(["data", "fsdp", "fsdp", "tensor", "context", *["expert"] * 2 * has_experts], k=3)
        overrides = [
            f"mesh={json.dumps({'fsdp': 1} | {axis: 2 ** axes.count(axis) for axis in axes})}",
            *(
                f"sharding.{axis}={json.dumps(rng.choice(CHOICES[axis]))}"
                for axis in rng.sample([*CHOICES], 3)
            ),
            f"model.remat={rng.choice(['none', 'matmuls', 'full'])}",
            f"model.experts={8 * has_experts}",
        ]
        config = load_config("tiny", ["curriculum=[]", "thermometers.enabled=false", *sizes, *overrides])
        plan = outline(config, parse_target("cpu:8"))
        if "problem" not in plan and not any("splits nothing" in line for line in plan["warnings"]):
            return config, overrides, plan["unmodelled"]


def errors(config, target):
    """The estimates of a device's memory and of what it sends, each over the compiler's count."""
    compiled = compile_plan(programs_for(config, target), target)
    sent = by_axis(traffic(lay_out(config, target), config.stages().final))
    return 1 + compiled["estimate_error"], sum(sent.values()) / compiled["sent_bytes"]
