"""The bytes that one device needs for a step: a quick estimate, and the compiler's count."""

import dataclasses
import logging
import math
from collections.abc import Callable

import jax
import numpy as np

from yalm_jax.config.schema import Config
from yalm_jax.errors import require
from yalm_jax.excp.arrays import collectives
from yalm_jax.model.attention import expected_kernel
from yalm_jax.parallel.mesh import device_memory
from yalm_jax.train.step.blueprint import Blueprint
from yalm_jax.train.step.programs import TrainingPrograms

HEADROOM = 0.95
"""Of a device's memory. The allocator wastes some, and evaluations need a little."""

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DeviceBytes:
    weights: int
    """The master, its working copy, and what is gathered at one time."""
    gradients: int
    optimizer: int
    activations: int
    checkpoint: int
    """The reconstruction that the next residual is taken against."""

    @property
    def step(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations

    @property
    def total(self) -> int:
        return self.step + self.checkpoint


def estimate_bytes(blueprint: Blueprint, platform: str) -> DeviceBytes:
    config, model, specs = blueprint.config, blueprint.config.model, jax.tree.leaves(blueprint.specs)
    narrow = blueprint.narrow_bytes
    stored = sum(blueprint.sizes(spec).stored for spec in specs)
    working = sum(blueprint.sizes(spec).working for spec in specs)
    stacked = sum(blueprint.sizes(spec).working for spec in specs if spec.stacked)
    layer = [blueprint.sizes(spec).gathered // model.layers for spec in specs if spec.stacked]
    is_gathered = blueprint.gathers_layers
    table = blueprint.sizes(blueprint.specs["embedding"]).gathered

    # A scan gives each micro-batch's gradient whole, and only then can it be added to the sum.
    gradients = 4 * (working + stacked * (model.scan and blueprint.micro_batches > 1))
    kept, passing = _activation_bytes(blueprint, narrow, platform)
    in_layer = (2 * narrow * sum(layer) + 4 * max(layer)) * is_gathered + passing
    in_loss = _logit_bytes(blueprint, narrow) + 4 * table
    return DeviceBytes(
        weights=4 * stored + narrow * working + narrow * table * is_gathered,
        gradients=gradients,
        optimizer=8 * stored,
        activations=kept + max(in_layer, in_loss),
        checkpoint=4 * stored if config.checkpoint.chosen_codec().is_lossy else 0,
    )


def compiled_bytes(programs: TrainingPrograms) -> int:
    """The step's arguments and temporaries, at the final shape."""
    memory = programs.compile_step(programs.config.stages().final).memory_analysis()
    assert memory is not None
    if programs.layout.mesh.devices.flat[0].platform == "tpu":  # its temporaries include on-chip memory
        return memory.peak_memory_in_bytes
    apart = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return apart + memory.temp_size_in_bytes


def micro_batch_choices(device_rows: int) -> list[int]:
    """The sizes that differ in how many micro-batches a step takes, the smallest first."""
    return sorted({math.ceil(device_rows / count) for count in range(1, device_rows + 1)})


def largest_estimated(
    config: Config, mesh: object, platform: str, limit: float, error: float = 1
) -> int | None:
    """The largest micro-batch whose estimate fits, if the step takes `error` times its estimate."""
    for rows in reversed(micro_batch_choices(Blueprint(config, mesh).device_rows)):
        needs = estimate_bytes(Blueprint(dataclasses.replace(config, micro_batch=rows), mesh), platform)
        if error * needs.step + needs.checkpoint <= limit:
            return rows
    return None


def fit_micro_batch(whole: TrainingPrograms, build: Callable[[Config], TrainingPrograms]) -> TrainingPrograms:
    """With the largest micro-batch that fits. The estimate steers, and the compiler's count decides."""
    config, mesh = whole.config, whole.layout.mesh
    # Processes with unequal memory must still compile one program.
    memories = collectives.add_up(
        device_memory(mesh) * (np.arange(jax.process_count()) == jax.process_index())
    )
    platform, limit = mesh.devices.flat[0].platform, HEADROOM * int(memories.min())
    fitting, untried, error = None, micro_batch_choices(whole.blueprint.device_rows), 1.0
    while untried:
        guess = largest_estimated(config, mesh, platform, limit, error) or 1
        if fitting and guess <= fitting.blueprint.micro_batch:
            break
        rows = max((size for size in untried if size <= guess), default=untried[0])
        programs = build(dataclasses.replace(config, micro_batch=rows))
        estimate = estimate_bytes(programs.blueprint, platform)
        try:
            needed = compiled_bytes(programs)
        except jax.errors.JaxRuntimeError as refusal:  # a TPU's compiler gives no program that does not fit
            if "RESOURCE_EXHAUSTED" not in str(refusal):
                raise
            needed = int(1.1 * limit)
        error = needed / estimate.step
        if needed + estimate.checkpoint <= limit:
            fitting, untried = programs, [size for size in untried if size > rows]
        else:
            untried = [size for size in untried if size < rows]
    require(
        fitting,
        f"Even micro_batch=1 does not fit in {limit / 2**30:.1f} GiB. Set model.remat=full, lower "
        "model.loss_chunk, or use more devices; `yalm plan` shows what takes the memory.",
    )
    assert fitting
    log.info("micro_batch=auto takes %d row(s) at a time.", fitting.blueprint.micro_batch)
    return fitting


def _activation_bytes(blueprint: Blueprint, narrow: int, platform: str) -> tuple[int, int]:
    """What the forward pass keeps for the backward one, and what one layer's backward pass adds."""
    config, model, ways = blueprint.config, blueprint.config.model, blueprint.layout.ways
    tokens = blueprint.micro_batch * config.seq_len // ways("sequence")
    stream = 4 * model.hidden * ways("sequence") // ways("stream")
    normed, head = narrow * model.hidden, narrow * model.hidden // ways("heads")
    ffn = narrow * model.ffn // ways("ffn")
    kernel = expected_kernel(model, config.precision, platform, config.seq_len)
    scores = (4 + narrow) * config.seq_len * model.heads // ways("heads") if kernel == "xla" else 0
    mask = (
        narrow * config.seq_len * ways("sequence") if kernel == "cudnn" and config.data.mask_documents else 0
    )
    whole = 2 * stream + 2 * normed + 4 * head + 3 * ffn + scores
    kept = {"none": whole, "matmuls": stream + normed + 3 * head + 2 * ffn, "full": stream}[model.remat]
    passing = whole * (model.remat != "none") + 2 * stream + 2 * ffn + scores
    ends = stream + normed + 4 * narrow * model.embed
    return tokens * (model.layers * kept + ends + mask), tokens * passing


def _logit_bytes(blueprint: Blueprint, narrow: int) -> int:
    config, layout = blueprint.config, blueprint.layout
    tokens = blueprint.micro_batch * config.seq_len // layout.ways("sequence")
    chunk = math.ceil(tokens / math.ceil(tokens / config.model.loss_chunk))
    return (4 + narrow) * chunk * blueprint.sizes(blueprint.specs["vocab_bias"]).gathered
