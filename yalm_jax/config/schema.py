"""A run's configuration. scripts/reference.py copies each key's docstring into the manual."""

import bisect
import dataclasses
import re
from typing import Literal

from yalm_jax.config.curriculum import Curriculum, Shape, Stage
from yalm_jax.data.config import DataConfig, EvalConfig
from yalm_jax.errors import UserError, require, require_at_least
from yalm_jax.excp import Chain, CheckpointError
from yalm_jax.excp.chain.writer import KEYFRAME_EVERY
from yalm_jax.excp.codecs.protocol import Codec, Limits
from yalm_jax.excp.codecs.table import CodecName, choose_codec
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.ops.precision import Precision
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.parallel.mesh import MeshConfig
from yalm_jax.parallel.rules import ShardingRules

FORMAT_VERSION = 1
ARCHIVE = "archive"
"""The codec whose steps are too noisy to train on."""
MAX_CPU_DEVICES = 1024
MAX_STEPS = 1 << 24
"""The schedule counts steps in fp32."""


@dataclasses.dataclass(frozen=True)
class InitConfig:
    path: str | None = None
    """A model folder or a run to [continue](../how-to/continue.md#continuing-a-model)."""
    step: int | None = None
    """The step of that run. Unset, it is the newest, but for [saves by the
    clock](../explanation/saving.md#saves-by-the-clock)."""
    max_length: int | None = None
    """The context length that an export keeps. The run records that model's, whatever you set."""
    prepend_begin: bool | None = None
    """Whether an import's prompts take the begin id. The run records that model's, whatever you set."""

    def __post_init__(self) -> None:
        require(self.path or self.step is None, "init.step needs init.path, the run that has that step.")


@dataclasses.dataclass(frozen=True)
class Scale:
    """The size of a run, as far as its best settings depend on it."""

    hidden: int | None = None
    """The tuned run's `model.hidden`."""
    layers: int | None = None
    """The tuned run's `model.layers`."""
    batch_tokens: int | None = None
    """The tuned run's `batch_size` × `seq_len`."""
    tokens: int | None = None
    """All the tokens that the tuned run trained on."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "tuned_at.", "hidden", "layers", "batch_tokens", "tokens")


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    every: int = 1000
    """Steps between checkpoints."""
    exact: int = 1
    """How many of the newest steps keep an exact copy. With 0, a resume is lossy. The codec
    `archive` always keeps one."""
    codec: CodecName = "resume"
    """[The codec](checkpoints.md): `resume`, `archive`, `paper` or `lossless`."""
    bits: float | None = None
    """Bits a parameter, in place of [the codec's bounds](checkpoints.md#the-bounds) but `max_error`."""
    probe_tokens: int = 16_384
    """Training tokens on which each save measures its KL, [from every
    source](../explanation/codecs.md#measuring-fidelity). With 0 there is no probe."""
    max_loss_rise: float | None = None
    """The bound on the probe's loss, as a share of the true one. Unset, it is the codec's."""
    max_divergence: float | None = None
    """The bound on the probe's KL, in nats a token. Unset, it is the codec's."""
    max_error: float | None = None
    """The bound on each tensor's error, as a share of its norm. Unset, it is 0.25, and a lower one costs more
    bytes. `paper` and `lossless` take none."""
    keyframe_every: int = KEYFRAME_EVERY
    """One checkpoint in this many needs no other."""
    minutes: float | None = 10.0
    """After this long without a save, [save exactly](../explanation/saving.md#saves-by-the-clock) a step that
    stays only until a later one replaces it. `null` turns that off."""
    exact_every: int | None = None
    """Save and keep losslessly the steps that this divides."""
    keep_every: int | None = None
    """Save and keep the steps that this divides, and drop the others."""
    keep_last: int | None = None
    """Keep this many of the newest steps, and [drop the others](../how-to/resume.md#which-steps-stay)."""

    def __post_init__(self) -> None:
        require_at_least(
            1, self, "checkpoint.", "every", "keyframe_every", "exact_every", "keep_every", "keep_last"
        )
        require(
            self.minutes is None or self.minutes > 0,
            f"checkpoint.minutes must be positive, not {self.minutes}. For no saves by the clock, give null.",
        )
        require_at_least(0, self, "checkpoint.", "exact", "probe_tokens")
        require(
            self.probe_tokens or (self.max_loss_rise, self.max_divergence) == (None, None),
            "checkpoint.max_loss_rise or max_divergence needs checkpoint.probe_tokens above 0.",
        )
        try:
            self.chosen_codec()
            Chain(keyframe_every=self.keyframe_every)
        except CheckpointError as error:
            raise UserError(f"In `checkpoint`: {error}") from None

    def chosen_codec(self) -> Codec:
        limits = Limits(self.bits, self.max_loss_rise, self.max_divergence, self.max_error)
        return choose_codec(self.codec, limits)

    @property
    def exact_steps(self) -> int:
        """How many of the newest steps stay exact. Without one, an archived run could never go on."""
        return max(self.exact, int(self.codec == ARCHIVE))

    def is_due(self, step: int) -> bool:
        """Whether a step is saved whatever the clock says."""
        return any(every and step % every == 0 for every in (self.every, self.exact_every, self.keep_every))

    @property
    def uses_probe(self) -> bool:
        return self.probe_tokens > 0 and self.chosen_codec().uses_probe


@dataclasses.dataclass(frozen=True)
class GuardConfig:
    enabled: bool = True
    """[Skip bad steps and roll back](../explanation/guard.md). Without it a NaN reaches the weights, though
    the last finite checkpoint is still kept."""
    rise: float = 0.1
    """The share by which the smoothed loss may rise over its best. A best below 3 counts as 3."""
    patience: int = 5
    """Skipped steps, or steps with a risen loss, that raise an alarm."""
    tries: int = 8
    """The most consecutive rollbacks."""
    lr_factor: float = 0.3
    """Multiplies the learning rate when trouble comes back on other data."""

    def __post_init__(self) -> None:
        require_at_least(2, self, "guard.", "patience")
        require_at_least(0, self, "guard.", "tries")
        require(self.rise > 0, f"guard.rise must be positive, not {self.rise}.")
        require(
            0 < self.lr_factor <= 1, f"guard.lr_factor must be above 0 and at most 1, not {self.lr_factor}."
        )


@dataclasses.dataclass(frozen=True)
class WatchdogConfig:
    seconds: float = 90.0
    """The least time after which a step counts as hung. 0 turns [the watchdog](runs.md#the-watchdog)
    off."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "watchdog.", "seconds")


@dataclasses.dataclass(frozen=True)
class WandbConfig:
    project: str | None = None
    """Also log to this Weights & Biases project. It needs the extra `wandb`."""


@dataclasses.dataclass(frozen=True)
class ThermometerConfig:
    enabled: bool = True
    """Take each layer's statistics inside the step."""
    stride: int = 16
    """Activations are read at every Nth token."""
    every: int = 20
    """Steps between the readings that are written down. The guard sees every step's."""

    def __post_init__(self) -> None:
        require_at_least(1, self, "thermometers.", "stride", "every")


@dataclasses.dataclass(frozen=True)
class ProfileConfig:
    steps: str | None = None
    """A step, or a range such as `10:15`, to [trace](../how-to/clusters.md#tuning-a-run)."""

    def __post_init__(self) -> None:
        require(
            self.steps is None or self.range,
            f"profile.steps must be one step, or a first and a last such as 10:15, not {self.steps!r}.",
        )

    @property
    def range(self) -> range:
        match = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*(?::\s*([0-9]{1,9})\s*)?", self.steps or "")
        return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


@dataclasses.dataclass(frozen=True)
class Config:
    """A whole run. Building it, or any of its sections, refuses values that cannot work."""

    version: int = FORMAT_VERSION
    """The version of the config's and the run folder's format."""
    run_dir: str = "runs/run"
    """A local folder, or a `gs://` or `s3://` address. In the default, NAME is the config's."""
    seed: int = 0
    """The seed of the initial weights, the data order and dropout."""
    steps: int = 10_000
    """The schedule's length, at most 2²⁴."""
    tokens: int | None = None
    """[A budget](../how-to/resume.md#a-budget-of-tokens) such as `2e10`, which sets `steps` to the fewest
    that reach it."""
    epochs: float | None = None
    """[A budget](../how-to/resume.md#a-budget-of-tokens) in passes over the data, which sets `tokens`."""
    stop_at: int | None = None
    """Save and stop at this step, with the schedule unchanged."""
    precision: Precision = "bf16"
    """`bf16`, `fp32`, or `fp16` with [loss scaling](../explanation/recipe.md#precision). Left out, it is fp32
    if the model at `init.path` [needs that](families.md#models-that-need-fp32)."""
    batch_size: int = 256
    """Rows in a step, over all devices, once the curriculum is over."""
    seq_len: int = 1024
    """Tokens in a row, once the curriculum is over. A resume may [raise
    it](../how-to/resume.md#longer-rows)."""
    micro_batch: int | Literal["auto"] | None = None
    """Full-length rows that one device takes at a time; a short stage takes as many tokens. A larger share is
    accumulated. `auto` takes the most that fit, and unset takes the device's whole share."""
    curriculum: tuple[Stage, ...] = ()
    """Stages such as `{until: 500, batch_size: 64, seq_len: 256}`. A stage's length must divide `seq_len`,
    and its tokens must be a multiple of it. It is capped at the final shape."""
    showcase: bool = False
    """End with a table of checkpoint sizes and losses, and a sample of text. For small models."""
    cpu_devices: int | None = None
    """On a CPU, the devices to make of it, unless `JAX_NUM_CPU_DEVICES` is set."""
    model: ModelConfig = ModelConfig()
    init: InitConfig = InitConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    tuned_at: Scale = Scale()
    """Where the optimizer's settings were tuned. Loading transfers them to this run, and clears it."""
    data: DataConfig = DataConfig()
    mesh: MeshConfig = MeshConfig()
    sharding: ShardingRules = ShardingRules()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    guard: GuardConfig = GuardConfig()
    thermometers: ThermometerConfig = ThermometerConfig()
    profile: ProfileConfig = ProfileConfig()
    watchdog: WatchdogConfig = WatchdogConfig()
    wandb: WandbConfig = WandbConfig()
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    """No key itself, but the dotted keys that a file or an override has set, even if to their defaults."""

    def __post_init__(self) -> None:
        require(self.version == FORMAT_VERSION, f"The config has version {self.version}. Upgrade yalm-jax.")
        require_at_least(1, self, "", "steps", "tokens", "stop_at", "batch_size", "seq_len")
        require(self.epochs is None or self.epochs > 0, f"epochs must be above 0, not {self.epochs}.")
        if self.micro_batch != "auto":
            require_at_least(1, self, "", "micro_batch")
        require(
            self.cpu_devices is None or 1 <= self.cpu_devices <= MAX_CPU_DEVICES,
            f"cpu_devices must be from 1 to {MAX_CPU_DEVICES}, not {self.cpu_devices}.",
        )
        require(0 <= self.seed < 1 << 32, f"seed must be from 0 to {(1 << 32) - 1}, not {self.seed}.")
        require(self.steps <= MAX_STEPS, f"steps must be at most {MAX_STEPS}, not {self.steps}.")
        self.stages()
        names = [one.label for one in self.data.sources] + [one.label for one in self.eval.sets]
        twice = next((one.label for one in self.eval.sets if names.count(one.label) > 1), None)
        require(
            twice is None, f"Two of eval.sets and data.sources are called {twice}. Give each its own `name`."
        )

    def with_budget(self, step: int = 0, spent: int = 0) -> "Config":
        """With the `steps` that reach `tokens`, if that is set, for a run that has `spent` some by `step`."""
        if self.tokens is None:
            return self
        stages, left = self.stages(), self.tokens - spent
        steps = bisect.bisect_left(
            range(MAX_STEPS + 1), left, max(1, step), key=lambda n: stages.tokens(step + 1, n)
        )
        require(steps <= MAX_STEPS, f"tokens={self.tokens} takes over {MAX_STEPS} steps. Raise batch_size.")
        return dataclasses.replace(self, steps=steps)

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)

    @property
    def scale(self) -> Scale:
        stages = self.stages()
        return Scale(self.model.hidden, self.model.layers, stages.final.tokens, stages.tokens(1, self.steps))

    def stages(self) -> Curriculum:
        return Curriculum(self.curriculum, Shape(self.batch_size, self.seq_len))
