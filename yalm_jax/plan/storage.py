"""The bytes of a run's state and of its checkpoints, and the time that a preempted run needs to save."""

import itertools
import math
from typing import TypedDict

import jax

from yalm_jax.config.schema import Config
from yalm_jax.excp.codecs.table import choose_codec
from yalm_jax.excp.tools.inventory import UNCOMPRESSED_BYTES
from yalm_jax.model.specs import count_parameters
from yalm_jax.parallel.hardware import Target
from yalm_jax.train.memory import optimizer_bytes
from yalm_jax.train.sharding_plan import ShardingPlan

DEFAULT_GRACE = 30
"""The seconds that Slurm's KillWait, Kubernetes and Google's spot machines give."""
COPY_SPEED, HOST_WRITE_SPEED, STORAGE_WRITE_SPEED = 10e9, 1e9, 25e9
"""In bytes a second: from a device to its host, from a host to the storage, and from all hosts together."""


def state_bytes(config: Config) -> int:
    """The fp32 weights and the optimizer's state."""
    return 4 * count_parameters(config.model) + optimizer_bytes(config.optimizer, config.model).total()


def exact_bytes(config: Config) -> int:
    """One exact checkpoint, as stored."""
    share = choose_codec("lossless").bytes_per_parameter(keyframe=True) / UNCOMPRESSED_BYTES
    return round(share * state_bytes(config))


def host_bytes(sharding_plan: ShardingPlan, processes: int) -> int:
    """The most memory that saves hold in one process."""
    config, specs = sharding_plan.config, jax.tree.leaves(sharding_plan.specs)
    snapshot = state_bytes(config) // processes
    if not config.checkpoint.chosen_codec().is_lossy:
        return snapshot
    # The codec holds as much again, with the parent's weights, while the next save is written. A probe's
    # weights come on top, and replicas do not divide those.
    devices = sharding_plan.layout.mesh.size // processes
    probed = sum(min(math.prod(spec.shape), devices * sharding_plan.sizes(spec).stored) for spec in specs)
    return 2 * snapshot + 4 * probed


def checkpoint_storage(config: Config, parameters: int) -> dict[str, int]:
    """The steps that are left when the run ends, and their bytes. No save by the clock is among them."""
    options, codec, state = config.checkpoint, config.checkpoint.chosen_codec(), state_bytes(config)

    def earlier_steps(*intervals: int | None) -> int:
        return _count_multiples(config.steps - 1, [interval for interval in intervals if interval])

    saved = earlier_steps(options.every, options.exact_every, options.keep_every) + 1
    pinned = earlier_steps(options.exact_every, options.keep_every)
    newest = (
        max(options.keep_last or 1, options.exact_steps) if options.keep_last or options.keep_every else saved
    )
    count = min(saved, pinned + newest)

    lossless = exact_bytes(config)
    if codec.is_lossy:
        # Each pinned step, and the oldest of the newest, holds on to the links that it is decoded from.
        ancestors = min(codec.max_links, options.keyframe_every) - 1
        links = min(saved, count + (pinned + 1) * ancestors)
        keyframes = min(
            (saved - 1) // options.keyframe_every,
            pinned + 1 + math.ceil((newest - 1) / options.keyframe_every),
        )
        ours = parameters * keyframes * codec.bytes_per_parameter(keyframe=True)
        ours += parameters * (links - keyframes) * codec.bytes_per_parameter(keyframe=False)
        ends_on_milestone = bool(options.exact_every and config.steps % options.exact_every == 0)
        exact = earlier_steps(options.exact_every) + max(options.exact_steps, ends_on_milestone)
        ours += min(count, exact) * lossless
    else:
        ours = count * lossless
    return {"count": count, "stock_bytes": count * state, "excp_bytes": round(ours)}


def _count_multiples(limit: int, intervals: list[int]) -> int:
    """The numbers from 1 to `limit` that any interval divides, by inclusion and exclusion."""
    return sum(
        (-1) ** (size + 1) * (limit // math.lcm(*chosen))
        for size in range(1, len(intervals) + 1)
        for chosen in itertools.combinations(intervals, size)
    )


class Grace(TypedDict):
    """The seconds of grace, their three parts, and the speeds in bytes a second that those assume."""

    seconds: float
    step_seconds: float
    copy_seconds: float
    write_seconds: float
    exact_bytes: int
    copy_speed: float
    write_speed: float
    advice: str


def needed_grace(config: Config, target: Target, step_seconds: float) -> Grace:
    """For a signal that comes as a step begins, with no earlier save still being written."""
    written = exact_bytes(config)
    write_speed = min(target.hosts * HOST_WRITE_SPEED, STORAGE_WRITE_SPEED)
    copying, writing = state_bytes(config) / target.size / COPY_SPEED, written / write_speed
    seconds = step_seconds + copying + writing
    return {
        "seconds": seconds,
        "step_seconds": step_seconds,
        "copy_seconds": copying,
        "write_seconds": writing,
        "exact_bytes": written,
        "copy_speed": COPY_SPEED,
        "write_speed": write_speed,
        "advice": grace_advice(config, seconds),
    }


def grace_advice(config: Config, seconds: float) -> str:
    """What to do about a grace of this length, or an empty string if schedulers give it by default."""
    if seconds <= DEFAULT_GRACE:
        return ""
    minutes = config.checkpoint.minutes
    loss = f"about {minutes:g} minutes" if minutes else f"{config.checkpoint.every} steps"
    return (
        f"That is over the {DEFAULT_GRACE} s that Slurm and spot machines give by default. Ask for more: "
        "GraceTime or KillWait in Slurm, terminationGracePeriodSeconds in Kubernetes. Without it, a "
        f"preemption loses up to {loss}, which checkpoint.minutes can lower."
    )
