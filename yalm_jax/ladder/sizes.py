"""A config at another width: the model in proportion, with its batch, its length and its settings."""

import dataclasses
import math
from typing import Any

from yalm_jax.config.curriculum import Stage
from yalm_jax.config.schema import Config
from yalm_jax.config.transfer import transfer
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.specs import count_active_parameters

WARMUP_SHARES = 0.05, 0.25
"""A long run's share of warm-up is too short for a small model, and a smoke test's is too long."""
SIGNIFICANT_BITS = 5
"""A size that is rounded to so many is off by 3% at most, and a large one suits any mesh."""
CHANNEL_MULTIPLE = 8


def at_width(config: Config, width: int, tokens_per_parameter: float, devices: int) -> Config:
    """The config's run for a model of another width and the same depth.

    The batch grows with the width, and whatever is counted in steps keeps its share of the run.

    Args:
      config: with its vocabulary known, and with settings that suit its own size.
      width: the new `model.hidden`, an even number.
      tokens_per_parameter: the run's length. In a mixture, only the active parameters count.
      devices: how many there are. Every batch is a multiple of that.
    """
    ratio, tuned_at = width / config.model.hidden, config.scale
    assert tuned_at.tokens
    model = _model_at(config.model, width)
    tokens = math.ceil(tokens_per_parameter * count_active_parameters(model))
    # A stage's short rows must make whole ones.
    multiple = math.lcm(devices, *(max(1, config.seq_len // stage.seq_len) for stage in config.curriculum))
    batch_size = _scaled(config.batch_size, ratio, multiple)
    longer = tokens / tuned_at.tokens * config.batch_size / batch_size

    def share(steps: Any) -> Any:
        return steps and max(1, round(steps * longer))

    def stage_at(stage: Stage) -> Stage:
        return Stage(share(stage.until), _scaled(stage.batch_size, ratio, multiple), stage.seq_len)

    # Stages that now end at one step are merged.
    stages = {stage.until: stage for stage in map(stage_at, config.curriculum)}
    schedule = {share(stage.after): stage for stage in config.data.schedule}
    saves = {key: share(getattr(config.checkpoint, key)) for key in ("every", "exact_every", "keep_every")}
    resized = dataclasses.replace(
        config,
        model=model,
        tokens=tokens,
        stop_at=None,
        batch_size=batch_size,
        curriculum=tuple(stages.values()),
        data=dataclasses.replace(
            config.data,
            schedule=tuple(dataclasses.replace(stage, after=after) for after, stage in schedule.items()),
        ),
        eval=dataclasses.replace(config.eval, every=share(config.eval.every)),
        checkpoint=dataclasses.replace(config.checkpoint, **saves),
    ).with_budget()
    warmup_share = min(max(config.optimizer.warmup / config.steps, WARMUP_SHARES[0]), WARMUP_SHARES[1])
    optimizer = dataclasses.replace(
        config.optimizer,
        warmup=math.ceil(warmup_share * resized.steps),
        decay_steps=share(config.optimizer.decay_steps),
    )
    return transfer(dataclasses.replace(resized, optimizer=optimizer), tuned_at)


def _model_at(model: ModelConfig, width: int) -> ModelConfig:
    arch, ratio = model.architecture, width / model.hidden
    if model.head_size is None:
        choices = [heads for heads in range(1, width // 2 + 1) if width % (2 * heads) == 0]
        heads = min(choices, key=lambda heads: abs(math.log(width / heads / arch.head_size)))
    else:
        heads = max(1, round(arch.heads * ratio))
    group = arch.heads // arch.kv_heads
    sizes: dict[str, Any] = {
        key: size if ratio == 1 else _scaled(size, ratio, CHANNEL_MULTIPLE)
        for key in ("embed", "ffn", "expert_ffn")
        if (size := getattr(model, key)) is not None
    }
    if arch.embed == arch.hidden or sizes["embed"] > width:
        sizes["embed"] = width
    if model.kv_heads is not None:
        sizes["kv_heads"] = heads // max(size for size in range(1, group + 1) if heads % size == 0)
    return dataclasses.replace(model, hidden=width, heads=heads, **sizes)


def _scaled(size: int, ratio: float, multiple: int) -> int:
    """The size times the ratio, as a round number that `multiple` divides."""
    unit = multiple << max(0, int(size * ratio / multiple).bit_length() - SIGNIFICANT_BITS)
    return unit * max(1, round(size * ratio / unit))


def round_widths(model: ModelConfig, least: int, most: int) -> list[int]:
    """The widths between two that hold a round number of the model's heads, in rising order."""
    unit = model.hidden // math.gcd(model.hidden, model.heads)
    counts = {count << shift for count in range(1, 2**SIGNIFICANT_BITS) for shift in range(most.bit_length())}
    return sorted(unit * count for count in counts if least <= unit * count <= most)
