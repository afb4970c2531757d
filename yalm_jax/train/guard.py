"""Tells a lone spike from a divergence. Its verdicts follow from the steps' results alone, which are the
same on every process, and from a memory that each checkpoint holds.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import GuardConfig
from yalm_jax.model.thermometers import ATTENTION_LOGIT, OUTPUT_LOGIT

WATCHED = {ATTENTION_LOGIT: 10.0, "attention_rms": 1.0, "ffn_rms": 1.0, "stream_rms": 1.0, OUTPUT_LOGIT: 10.0}
"""In the order of the forward pass, each with the size below which its growth is of no interest."""
MOVED, RAN_AWAY = math.log(2), math.log(10)
MAX_ATTENTION_LOGIT = 1e4
LOSS_RATE, NOISE_RATE, BASELINE_RATE = 0.1, 0.05, 0.02
SETTLING_STEPS = 20
"""After a start, a new shape or a lossy resume, only a loss well above guessing's counts as a spike."""
SETTLING_MARGINS = 2
"""How far the best level may rise meanwhile. Trouble that begins then must not become the new normal."""
SPIKE_NOISES, RISE_NOISES, MIN_RISE = 6, 2.5, 0.1
FIRST_LOSS_SCALE, MAX_LOSS_SCALE, STEPS_TO_DOUBLE = 2.0**16, 2.0**30, 200


class Limits(NamedTuple):
    """A step whose loss lies outside the first two is skipped."""

    min_loss: float
    max_loss: float
    loss_scale: float


@dataclasses.dataclass
class Alarm:
    cause: str
    """not_finite, spikes, rise or runaway."""
    step: int
    position: int
    onset: int
    thermometer: str
    """What moved first, with its layer."""
    layer: int | None
    evidence: dict[str, float]

    def __str__(self) -> str:
        what = {
            "not_finite": "the loss or the gradient has not been finite",
            "spikes": "the loss has been far from its level",
            "rise": "the loss has risen",
            "runaway": "a thermometer has run away",
        }[self.cause]
        where = "" if self.layer is None else f" of layer {self.layer}"
        return f"{what} since step {self.onset}; {self.thermometer}{where} moved first"


@dataclasses.dataclass
class Memory:
    """Each `since` is the step at which something began, or 0."""

    baselines: np.ndarray
    """The running mean of each watched thermometer's logarithm, [layers, thermometers]."""
    moved_since: np.ndarray
    step: int = 0
    batch_size: int = 0
    seq_len: int = 0
    setting: int = 0
    """A hash of the keys that move the loss."""
    settling: int = 0
    ceiling: float = 0.0
    """On `best` while it settles, or 0 for none."""
    has_baselines: int = 0
    level: float = 0.0
    best: float = 0.0
    noise: float = 0.0
    last_loss: float = 0.0
    sound_position: int = 0
    strikes: int = 0
    strikes_since: int = 0
    rising_since: int = 0
    runaway_steps: int = 0
    loss_scale: float = FIRST_LOSS_SCALE
    scaled_since: int = 0
    earlier_level: float = 0.0
    earlier_limits: np.ndarray = dataclasses.field(default_factory=lambda: np.array([0, 0, FIRST_LOSS_SCALE]))

    @classmethod
    def new(cls, layers: int) -> "Memory":
        return cls(np.zeros((layers, len(WATCHED)), np.float32), np.zeros((layers, len(WATCHED)), np.int32))


class Guard:
    def __init__(self, config: GuardConfig, memory: Memory, vocab_size: int) -> None:
        self.memory, self._config = memory, config
        self._worse_than_guessing = 1.25 * math.log(vocab_size)

    def settle(self, bounded: bool = True) -> None:
        """The loss is about to move for a known reason, and unless `bounded` by any amount."""
        memory = self.memory
        if not bounded:
            memory.ceiling = 0.0
        elif memory.best and not memory.settling:
            memory.ceiling = memory.best + SETTLING_MARGINS * self._margin()
        memory.settling = SETTLING_STEPS

    def expect(self, setting: int, equivalent: int | None = None) -> None:
        """Settles if the memory was made under another `loss_setting` than this, or its equivalent."""
        if self.memory.setting not in (setting, equivalent):
            self.settle(bounded=False)
        self.memory.setting = setting

    def limits(self, step: int, shape: Shape) -> Limits:
        """From the steps up to two before, since the last one is usually still running."""
        memory = self.memory
        limits, level = self._limits(), memory.level
        if memory.step == step - 1:
            limits, level = Limits(*memory.earlier_limits), memory.earlier_level
        if memory.settling or shape != (memory.batch_size, memory.seq_len):
            return self._wide(level, limits.loss_scale)
        return limits

    def observe(self, row: dict[str, Any]) -> Alarm | None:
        """Takes each step's results in turn."""
        memory, step = self.memory, row["step"]
        memory.earlier_limits, memory.earlier_level, memory.step = (
            np.array(self._limits()),
            memory.level,
            step,
        )
        if (row["batch_size"], row["seq_len"]) != (memory.batch_size, memory.seq_len):
            memory.batch_size, memory.seq_len = row["batch_size"], row["seq_len"]
            self.settle()
        if "loss_scale" in row and self._rescale(row, row["loss_scale"]):
            return None
        if not self._config.enabled:
            return None
        growth = self._follow_thermometers(row)
        if row["skipped"]:
            memory.strikes, memory.strikes_since = memory.strikes + 1, memory.strikes_since or step
        else:
            memory.strikes = max(0, memory.strikes - 1)
            memory.strikes_since *= memory.strikes > 0
            memory.sound_position = row["position"]
            self._follow_loss(row["loss"], step)
        return self._alarm(row, growth)

    @property
    def healthy_until(self) -> int:
        """The last step that was followed by enough calm ones."""
        return (self._onset() or self.memory.step + 1) - 1 - self._config.patience

    def _wide(self, level: float, loss_scale: float) -> Limits:
        # Wide layers start with logits that are far from uniform, so the first losses pass in any case.
        return Limits(
            -math.inf, max(self._worse_than_guessing, 1.1 * level) if level else math.inf, loss_scale
        )

    def _limits(self) -> Limits:
        memory = self.memory
        if memory.settling:
            return self._wide(memory.level, memory.loss_scale)
        spike = max(SPIKE_NOISES * memory.noise, self._margin())
        # Text that repeats itself shows as a collapse, and would spoil the weights as noise does.
        collapse = max(spike, memory.last_loss / 2, 1)
        return Limits(memory.last_loss - collapse, memory.level + spike, memory.loss_scale)

    def _margin(self) -> float:
        return max(self._config.rise * self.memory.best, RISE_NOISES * self.memory.noise, MIN_RISE)

    def _rescale(self, row: dict[str, Any], used: float) -> bool:
        """Whether the step only overflowed fp16 on its way back, which a lower scale will mend."""
        memory = self.memory
        overflowed = math.isfinite(row["loss"]) and not math.isfinite(row["grad_norm"]) and used > 1
        if overflowed:
            memory.loss_scale, memory.scaled_since = max(1.0, used / 4), row["step"]
        elif row["step"] - memory.scaled_since >= STEPS_TO_DOUBLE:
            memory.loss_scale, memory.scaled_since = min(2 * memory.loss_scale, MAX_LOSS_SCALE), row["step"]
        return overflowed

    def _follow_loss(self, loss: float, step: int) -> None:
        memory = self.memory
        if not memory.level:
            memory.level, memory.last_loss = loss, loss
        # While it settles the averages are short, so that they soon forget the old level.
        pace = 3 if memory.settling else 1
        memory.noise += pace * NOISE_RATE * (abs(loss - memory.last_loss) - memory.noise)
        memory.level += pace * LOSS_RATE * (loss - memory.level)
        memory.best = min(memory.level, (memory.ceiling or math.inf) if memory.settling else memory.best)
        memory.last_loss, memory.settling = loss, max(0, memory.settling - 1)
        rising = memory.level > memory.best + self._margin() / 3
        memory.rising_since = (memory.rising_since or step) * rising

    def _follow_thermometers(self, row: dict[str, Any]) -> np.ndarray:
        """How far each stands above its baseline, as a logarithm. What is not finite is infinitely far."""
        memory, readings = self.memory, row.get("thermometers")
        if readings is None:
            memory.has_baselines, memory.runaway_steps, memory.moved_since = 0, 0, 0 * memory.moved_since
            return np.zeros_like(memory.baselines)
        sizes = np.ones_like(memory.baselines)
        for column, (name, floor) in enumerate(WATCHED.items()):
            layers = slice(None) if np.ndim(readings[name]) else -1  # the output comes after the last layer
            sizes[layers, column] = np.where(np.isfinite(readings[name]), readings[name] / floor, np.inf)
        logarithms = np.log(np.maximum(sizes, 1))
        if not memory.has_baselines and not row["skipped"]:
            memory.baselines, memory.has_baselines = logarithms, 1
        growth = logarithms - memory.baselines
        memory.moved_since = np.where(memory.moved_since, memory.moved_since, row["step"]) * (growth > MOVED)
        ran_away = growth.max() > RAN_AWAY or readings[ATTENTION_LOGIT].max() > MAX_ATTENTION_LOGIT
        memory.runaway_steps = (memory.runaway_steps + 1) * bool(ran_away)
        if not row["skipped"]:
            memory.baselines = memory.baselines + BASELINE_RATE * np.nan_to_num(growth, posinf=0)
        return growth

    def _onset(self) -> int:
        memory = self.memory
        runaway = (memory.step + 1 - memory.runaway_steps) * (memory.runaway_steps > 0)
        starts = memory.strikes_since, memory.rising_since, runaway, *memory.moved_since.ravel()
        return int(min((start for start in starts if start), default=0))

    def _alarm(self, row: dict[str, Any], growth: np.ndarray) -> Alarm | None:
        memory, patience = self.memory, self._config.patience
        if memory.strikes >= patience:
            cause = "spikes" if math.isfinite(row["loss"] + row["grad_norm"]) else "not_finite"
        elif memory.runaway_steps >= patience:
            cause = "runaway"
        elif not memory.settling and memory.level > memory.best + self._margin():
            cause = "rise"
        else:
            return None
        evidence = {
            "loss": row["loss"],
            "grad_norm": row["grad_norm"],
            "level": memory.level,
            "best": memory.best,
        }
        if not memory.moved_since.any() and cause != "runaway":
            first = "grad_norm" if math.isfinite(row["loss"]) and cause == "not_finite" else "loss"
            return Alarm(cause, row["step"], row["position"], self._onset(), first, None, evidence)
        # Of those that moved in the same step, the first in the forward pass is the source.
        order = (
            np.where(memory.moved_since, memory.moved_since, np.inf)
            if memory.moved_since.any()
            else -memory.baselines
        )
        layer, column = map(int, np.unravel_index(order.argmin(), order.shape))
        name = list(WATCHED)[column]
        evidence["baseline"] = WATCHED[name] * math.exp(memory.baselines[layer, column])
        evidence["reading"] = evidence["baseline"] * math.exp(growth[layer, column])
        return Alarm(
            cause,
            row["step"],
            row["position"],
            self._onset(),
            name,
            None if name == OUTPUT_LOGIT else layer,
            evidence,
        )
