"""Tells a divergence from hard text, and from growth that does no harm.

Its verdicts follow from the steps' results, which are the same on every process, and from a memory that each
checkpoint holds.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import numpy as np

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import GuardConfig
from yalm_jax.model.thermometers import ATTENTION_LOGIT, OUTPUT_LOGIT
from yalm_jax.run.logs import Row

WATCHED = {ATTENTION_LOGIT: 10.0, "attention_rms": 1.0, "ffn_rms": 1.0, "stream_rms": 1.0, OUTPUT_LOGIT: 10.0}
"""In the order of the forward pass, each with the size below which its growth is of no interest."""
MOVED, RAN_AWAY = math.log(2), math.log(10)
LONG_PATIENCE = 8
"""Over `guard.patience`. In a healthy run, activations may leap and the loss may waver, but not for long."""
LOSS_RATE, NOISE_RATE, BASELINE_RATE = 0.1, 0.05, 0.02
SETTLING_STEPS = 20
"""After a start or a new shape, only a loss well above guessing's counts as a spike."""
SETTLING_MARGINS = 2
"""How far the best level may rise meanwhile. Trouble that begins then must not become the new normal."""
SPIKE_NOISES, RISE_NOISES = 6, 2.5
MIN_SCALE = 3.0
"""`guard.rise` is a share of at least this loss, since a low loss wavers as many nats as a high one."""
MIN_WINDOWS = 4
"""Rare text can fill a batch of fewer windows by chance, so no finite loss makes such a batch odd."""
HORIZON = 200
"""A sign of trouble that has lasted this many steps with no alarm is taken for the run's new normal."""


class Limits(NamedTuple):
    """A step is skipped if the losses of all its rows lie on one side of these."""

    min_loss: float
    max_loss: float


NO_LIMITS = Limits(-math.inf, math.inf)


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
    is_sudden: bool = False
    """Whether the values stopped being finite with no warning, as they do when a device errs."""
    is_backdated: bool = False
    """Whether the onset is only a guess, from before steps that had passed for healthy."""
    blame: Literal["data", "weights"] = "weights"
    bad_until: int = 0
    """If the data is to blame, a position at which it is sound again."""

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
    """What the guard knows. The fields' names are paths in checkpoints.

    Each `since` is the step at which something began, or 0.
    """

    baselines: np.ndarray
    """The running mean of each watched thermometer's logarithm, [layers, thermometers]."""
    moved_since: np.ndarray
    step: int = 0
    batch_size: int = 0
    seq_len: int = 0
    setting: int = 0
    """The hash of the settings of the loss under which it was learnt."""
    settling: int = 0
    ceiling: float = 0.0
    """On `best` while it settles, or 0 for none."""
    has_baselines: int = 0
    level: float = 0.0
    best: float = 0.0
    noise: float = 0.0
    last_loss: float = 0.0
    sound_position: int = 0
    """That of the last batch whose loss was at most `best`."""
    strikes: int = 0
    strikes_since: int = 0
    rising_since: int = 0
    runaway_steps: int = 0
    earlier_level: float = 0.0
    earlier_limits: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))

    @classmethod
    def new(cls, layers: int) -> "Memory":
        return cls(np.zeros((layers, len(WATCHED)), np.float32), np.zeros((layers, len(WATCHED)), np.int32))


class Guard:
    """Follows a run whose text is shuffled in windows of `window` tokens."""

    def __init__(self, config: GuardConfig, memory: Memory, vocab_size: int, window: int) -> None:
        self.memory, self._config, self._window = memory, config, window
        self._guessing = math.log(vocab_size)

    def settle(self, bounded: bool = True) -> None:
        """Learns the loss's level anew, as it may now move for a known reason: freely unless `bounded`."""
        memory = self.memory
        if not bounded:
            memory.ceiling = 0.0
        elif memory.best and not memory.settling:
            memory.ceiling = memory.best + SETTLING_MARGINS * self.margin
        memory.settling = SETTLING_STEPS

    def expect(self, setting: int) -> None:
        """Settles if the memory was made under other settings of the loss than those with this hash."""
        if self.memory.setting != setting:
            self.settle(bounded=False)
        self.memory.setting = setting

    def limits(self, step: int, shape: Shape, setting: int | None = None, repeats: bool = False) -> Limits:
        """A step's limits, from the steps up to two before it, as the last one is usually still running.

        Once the text `repeats`, the model may know a whole batch by heart, so no loss is too low.
        """
        memory = self.memory
        if shape.tokens < MIN_WINDOWS * self._window:
            return NO_LIMITS
        limits, level = self._limits(), memory.level
        if memory.step == step - 1:
            limits, level = Limits(*memory.earlier_limits), memory.earlier_level
        if NO_LIMITS in (limits, self._limits()) or setting not in (None, memory.setting):
            return NO_LIMITS
        if memory.settling or shape != (memory.batch_size, memory.seq_len):
            return self._wide(level)
        return limits._replace(min_loss=-math.inf) if repeats else limits

    def observe(self, row: Row, is_excused: bool = False) -> Alarm | None:
        """Takes each step's results in turn. Those of one that `is_excused` say nothing of the model."""
        memory, step, shape = self.memory, row["step"], Shape(row["batch_size"], row["seq_len"])
        memory.earlier_limits, memory.earlier_level = np.array(self._limits()), memory.level
        memory.step = step
        if shape != (memory.batch_size, memory.seq_len):
            memory.batch_size, memory.seq_len = shape
            self.settle()
        if is_excused or not self._config.enabled:
            return None
        growth = self._follow_thermometers(row)
        if not row["skipped"]:
            self._follow_loss(row)
        if row["skipped"] or (not memory.settling and self._is_high(min(row["loss"], memory.level))):
            memory.strikes, memory.strikes_since = memory.strikes + 1, memory.strikes_since or step
        else:
            memory.strikes = max(0, memory.strikes - 1)
            memory.strikes_since = memory.strikes_since if memory.strikes else 0
        return self._alarm(row, growth)

    def dismiss(self) -> None:
        """Takes back an alarm. The best level stays, or a slow divergence could pass a little at a time."""
        self.memory.strikes = self.memory.strikes_since = 0

    @property
    def margin(self) -> float:
        """How far the loss may rise over its best level."""
        return max(self._config.rise * max(self.memory.best, MIN_SCALE), RISE_NOISES * self.memory.noise)

    @property
    def healthy_until(self) -> int:
        """The last step that was followed by enough calm ones."""
        return (self._onset() or self.memory.step + 1) - 1 - self._config.patience

    @property
    def is_near_alarm(self) -> bool:
        """Whether the newest steps count towards an alarm."""
        return bool(self.memory.strikes or self.memory.runaway_steps)

    def _wide(self, level: float) -> Limits:
        # Wide layers start with logits that are far from uniform, so the first losses pass in any case.
        return Limits(-math.inf, max(1.25 * self._guessing, 1.1 * level) if level else math.inf)

    def _limits(self) -> Limits:
        memory = self.memory
        if memory.settling:  # on a language that it has never seen, a model does far worse than guessing
            return self._wide(memory.level) if memory.ceiling else NO_LIMITS
        spike = max(SPIKE_NOISES * memory.noise, self.margin)
        # Text that repeats itself shows as a collapse, and would spoil the weights as noise does.
        usual = min(memory.last_loss, memory.level)  # the last batch may have been a hard one
        return Limits(usual - max(spike, usual / 2, 1), memory.level + spike)

    def _is_high(self, loss: float) -> bool:
        return loss > self.memory.best + self.margin

    def _follow_loss(self, row: Row) -> None:
        memory, loss = self.memory, row["loss"]
        if not memory.level:
            memory.level = memory.best = memory.last_loss = loss
            memory.ceiling = max(loss, self._guessing)
            if row["batch_size"] * row["seq_len"] >= MIN_WINDOWS * self._window:  # or it may be easy text
                memory.ceiling = min(memory.ceiling, loss + SETTLING_MARGINS * self.margin)
        # While it settles the averages are short, so that they soon forget the old level.
        pace = 3 if memory.settling else 1
        # The best level never rises again, so a few easy batches must not pull it far down.
        memory.level += pace * LOSS_RATE * max(loss - memory.level, -self.margin)
        memory.noise += pace * NOISE_RATE * (abs(loss - memory.last_loss) - memory.noise)
        memory.best = min(memory.level, (memory.ceiling or math.inf) if memory.settling else memory.best)
        memory.last_loss, memory.settling = loss, max(0, memory.settling - 1)
        if loss <= memory.best:
            memory.sound_position = row["position"]
        rising = memory.level > memory.best + self.margin / 3
        memory.rising_since = (memory.rising_since or row["step"]) if rising else 0

    def _follow_thermometers(self, row: Row) -> np.ndarray:
        """How far each stands above its baseline, as a logarithm. What is not finite is infinitely far."""
        memory, readings = self.memory, row.get("thermometers")
        if readings is None:
            memory.has_baselines = memory.runaway_steps = 0
            memory.moved_since = np.zeros_like(memory.moved_since)
            return np.zeros_like(memory.baselines)
        if not np.any(readings["stream_rms"]):  # the loss mask has hidden every token that they sample
            return np.zeros_like(memory.baselines)
        sizes = np.ones_like(memory.baselines)
        for column, (name, floor) in enumerate(WATCHED.items()):
            layers = slice(None) if np.ndim(readings[name]) else -1  # the output comes after the last layer
            sizes[layers, column] = np.where(np.isfinite(readings[name]), readings[name] / floor, np.inf)
        logarithms = np.log(np.maximum(sizes, 1))
        if not memory.has_baselines and not row["skipped"]:
            memory.baselines, memory.has_baselines = logarithms, 1
        growth = logarithms - memory.baselines
        memory.moved_since = np.where(
            growth > MOVED, np.where(memory.moved_since, memory.moved_since, row["step"]), 0
        )
        memory.runaway_steps = memory.runaway_steps + 1 if growth.max() > RAN_AWAY else 0
        if not row["skipped"]:
            memory.baselines = memory.baselines + BASELINE_RATE * np.nan_to_num(growth, posinf=0)
        return growth

    def _onset(self) -> int:
        """The step of the first sign of the present trouble, or 0 if there is none."""
        memory = self.memory
        runaway = memory.step + 1 - memory.runaway_steps if memory.runaway_steps else 0
        starts = memory.strikes_since, memory.rising_since, runaway, *memory.moved_since.ravel()
        return int(min((start for start in starts if start > max(0, memory.step - HORIZON)), default=0))

    def _alarm(self, row: Row, growth: np.ndarray) -> Alarm | None:
        memory, patience = self.memory, self._config.patience
        is_steep = row["skipped"] or memory.level > memory.best + 2 * self.margin
        if memory.strikes >= patience and not math.isfinite(row["loss"] + row["grad_norm"]):
            cause = "not_finite"
        elif memory.runaway_steps >= LONG_PATIENCE * patience:
            cause = "runaway"
        elif memory.strikes >= (patience if is_steep else LONG_PATIENCE * patience):
            cause = "spikes" if row["skipped"] else "rise"
        else:
            return None
        # A slow drift has no beginning within the horizon, though its last strikes do.
        is_drift = 0 < memory.rising_since <= memory.step - HORIZON and cause == "rise"
        is_backdated = is_drift or not self._onset()
        onset = memory.step - HORIZON if is_backdated else self._onset()
        evidence = {
            "loss": row["loss"],
            "grad_norm": row["grad_norm"],
            "level": memory.level,
            "best": memory.best,
        }
        first, layer = "grad_norm" if math.isfinite(row["loss"]) and cause == "not_finite" else "loss", None
        if memory.moved_since.any():
            # Of those that moved in the same step, the first in the forward pass is the source.
            order = np.where(memory.moved_since, memory.moved_since, np.inf)
            index, column = map(int, np.unravel_index(order.argmin(), order.shape))
            first = list(WATCHED)[column]
            layer = None if first == OUTPUT_LOGIT else index
            evidence["baseline"] = WATCHED[first] * math.exp(memory.baselines[index, column])
            evidence["reading"] = evidence["baseline"] * math.exp(growth[index, column])
        had_warning = self._is_high(memory.level) or memory.runaway_steps > memory.strikes
        is_sudden = cause == "not_finite" and not had_warning
        return Alarm(
            cause, row["step"], row["position"], onset, first, layer, evidence, is_sudden, is_backdated
        )
