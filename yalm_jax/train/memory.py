"""The bytes that one device needs for a step: a quick estimate, and the compiler's count."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from yalm_jax.config.schema import Config
from yalm_jax.errors import require
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import model_specs, named_specs, tensor_name
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.optim.optimizer import mirrored_parameters
from yalm_jax.optim.table import make_optimizer
from yalm_jax.parallel.mesh import device_memory
from yalm_jax.parallel.rules import ShardingRules
from yalm_jax.train.programs import TrainingPrograms
from yalm_jax.train.sharding_plan import ShardingPlan

HEADROOM = 0.95
"""Of a device's memory. The allocator wastes some, and evaluations need a little."""

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DeviceBytes:
    """The memory that training takes on one device."""

    weights: int
    """The master, its working copy, and what is gathered at one time."""
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


def unmodelled_rules(sharding_plan: ShardingPlan) -> list[str]:
    """The rules under which no estimate holds, since XLA then decides what to gather and to keep."""
    layout, rules = sharding_plan.layout, sharding_plan.layout.rules
    split = {
        axis: {name for name in names if layout.mesh.shape[name] > 1} for axis, names in rules.table.items()
    }
    tokens = split["batch"] | split["sequence"]
    channels = set(layout.mesh.shape) - tokens
    modelled = {
        "sequence": tokens - split["batch"],
        "stream": split["sequence"] | (split["heads"] & split["ffn"]),
        "hidden": tokens,
        "embed": tokens,
        "heads": channels,
        "ffn": channels,
        "layers": set(),
    }
    if any("experts" in spec.axes for spec in jax.tree.leaves(sharding_plan.specs)):
        modelled["experts"] = split["batch"]
    shown = {axis: f"sharding.{axis}=[{','.join(names)}]" for axis, names in rules.table.items()}
    # What is modelled depends on the batch's rule, which may be the only one that the user has set.
    beside = "" if rules.batch == ShardingRules.batch else f" beside {shown['batch']}"
    found = [shown[axis] + beside for axis, allowed in modelled.items() if not split[axis] <= allowed]
    return [*found, "sharding.tensors"] if rules.tensors and layout.mesh.size > 1 else found


def estimate_bytes(sharding_plan: ShardingPlan, platform: str) -> DeviceBytes:
    """An estimate from the shapes alone, at the final batch shape. See `unmodelled_rules` for its limits."""
    config, model, itemsize = sharding_plan.config, sharding_plan.config.model, sharding_plan.working_itemsize
    specs = jax.tree.leaves(sharding_plan.specs)
    experts = [sharding_plan.sizes(spec) for spec in specs if "experts" in spec.axes]
    stacks = [sharding_plan.sizes(spec) for spec in specs if spec.stacked and "experts" not in spec.axes]
    ends = [sharding_plan.sizes(spec) for spec in specs if not spec.stacked]
    every = experts + stacks + ends
    stored, working = sum(size.stored for size in every), sum(size.working for size in every)
    largest_end = max(size.gathered for size in ends)

    weights, gradients = 4 * stored + itemsize * working, 4 * working

    costs = sharding_plan.token_costs(config.seq_len, platform)
    tokens = sharding_plan.micro_batch * config.seq_len // sharding_plan.layout.ways("sequence")
    chunk = math.ceil(tokens / math.ceil(tokens / model.loss_chunk))
    in_layer, in_loss = tokens * costs.layer_bytes, chunk * costs.logit_bytes + 4 * largest_end
    if sharding_plan.gathers_layers:
        layer = [size.gathered // model.layers for size in stacks]
        weights += itemsize * largest_end
        in_layer += 2 * itemsize * sum(layer) + 4 * max(layer)
    # The loop over tiles needs all of a layer's experts and their gradients at once. Given unrolled layers,
    # a GPU adds those gradients to their sums only at the end.
    held = model.layers if platform == "gpu" and not model.scan else 1
    in_layer += (itemsize * model.scan + 4 * held) * sum(size.gathered for size in experts) // model.layers
    activations = tokens * costs.kept_bytes + max(in_layer, in_loss)
    # The update's own arrays come once the activations have gone.
    scratch = max(0, sharding_plan.optimizer.costs().scratch_bytes - activations)
    return DeviceBytes(weights, gradients, _own_optimizer_bytes(sharding_plan) + scratch, activations)


@functools.lru_cache(8)
def optimizer_bytes(
    optimizer: OptimizerConfig, model: ModelConfig, given: optax.GradientTransformation | None = None
) -> collections.Counter[str]:
    """The bytes of the optimizer's arrays, by the parameter that they mirror. The name "" has the others."""
    specs, sizes = model_specs(model), collections.Counter[str]()
    state = make_optimizer(optimizer, 1, specs, given=given).abstract_state()
    for leaf, parameter in zip(jax.tree.leaves(state), mirrored_parameters(state, specs), strict=True):
        if leaf.ndim:
            sizes[tensor_name(parameter or ())] += leaf.size * leaf.dtype.itemsize
    return sizes


def _own_optimizer_bytes(sharding_plan: ShardingPlan) -> int:
    config = sharding_plan.config
    whole = optimizer_bytes(config.optimizer, config.model, sharding_plan.given_optimizer)
    return whole[""] + sum(
        whole[name] * sharding_plan.sizes(spec).stored // math.prod(spec.shape)
        for name, spec in named_specs(config.model).items()
    )


def compiled_bytes(programs: TrainingPrograms) -> int:
    """The step's arguments and temporaries, at the final shape."""
    step = programs.compile_step(programs.config.stages().final)
    return step_bytes(step, programs.layout.mesh.devices.flat[0].platform)


def step_bytes(step: jax.stages.Compiled, platform: str) -> int:
    memory = step.memory_analysis()
    assert memory is not None
    if platform == "tpu":  # its temporaries include on-chip memory
        return memory.peak_memory_in_bytes
    apart = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return apart + memory.temp_size_in_bytes


def micro_batch_choices(device_rows: int) -> list[int]:
    """The sizes that differ in how many micro-batches a step takes, the smallest first."""
    return sorted({math.ceil(device_rows / count) for count in range(1, device_rows + 1)})


def largest_estimated(
    sharding_plan: ShardingPlan, platform: str, limit: float, error: float = 1
) -> int | None:
    """The largest micro-batch whose estimate fits, if the step takes `error` times its estimate."""
    for rows in reversed(micro_batch_choices(sharding_plan.device_rows)):
        needs = estimate_bytes(sharding_plan.with_micro_batch(rows), platform)
        if error * needs.total <= limit:
            return rows
    return None


def fit_micro_batch(
    whole: TrainingPrograms, build: Callable[[Config], TrainingPrograms], room: float | None = None
) -> TrainingPrograms:
    """The programs with the largest micro-batch that fits in `room`, by default a device's memory.

    The estimate only says which size to try next. The compiler decides, so this holds under any rules.
    """
    config, mesh = whole.config, whole.layout.mesh
    # Processes with unequal memory must still compile one program.
    room = room or float(multihost_utils.process_allgather(np.float32(device_memory(mesh))).min())
    platform, limit = mesh.devices.flat[0].platform, HEADROOM * room
    fitting, untried, error = None, micro_batch_choices(whole.sharding_plan.device_rows), 1.0
    while untried:
        if unmodelled_rules(whole.sharding_plan):
            guess = untried[len(untried) // 2]
        else:
            guess = largest_estimated(whole.sharding_plan, platform, limit, error) or 1
        rows = max((size for size in untried if size <= guess), default=untried[0])
        programs = build(dataclasses.replace(config, micro_batch=rows))
        try:
            needed = compiled_bytes(programs)
        except jax.errors.JaxRuntimeError as refusal:  # a TPU's compiler gives no program that does not fit
            if "RESOURCE_EXHAUSTED" not in str(refusal):
                raise
            needed = int(1.1 * limit)
        error = needed / estimate_bytes(programs.sharding_plan, platform).total
        if needed <= limit:
            fitting, untried = programs, [size for size in untried if size > rows]
        else:
            untried = [size for size in untried if size < rows]
    require(
        fitting,
        f"Even micro_batch=1 does not fit in {limit / 2**30:.1f} GiB. Set model.remat=full, lower "
        "model.loss_chunk, or use more devices; `yalm plan` shows what takes the memory.",
    )
    assert fitting
    log.info("micro_batch=auto takes %d row(s) at a time.", fitting.sharding_plan.micro_batch)
    return fitting
