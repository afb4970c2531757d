"""Which settings and which data held from which step: the content of phases.json.

A launch's settings hold from the step that it resumes, and so do they after each of its rollbacks. What the
record has for later steps is then planned anew, and what it has for earlier ones never changes.
"""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from yalm_jax.config.parse import config_from_values
from yalm_jax.config.rate import scheduled_rate
from yalm_jax.config.schema import CheckpointConfig, Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.phases import DataPhase
from yalm_jax.errors import UserError, require
from yalm_jax.paths import storage
from yalm_jax.run.ledger import MAX_BYTES, MAX_POSITION, Ledger

FORMAT_VERSION = 1
RECORDED = ("steps", "batch_size", "seq_len", "curriculum", "optimizer", "data")
"""The keys and sections of a config that the record holds."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """What held for the steps after `step`."""

    step: int
    config: Config
    """Has only the RECORDED keys, and `checkpoint.exact_every`."""
    warm_from: float | None = None
    """The rate of `step` itself, if the schedule's is higher and so is approached gradually."""

    @classmethod
    def of(cls, config: Config, step: int) -> "Settings":
        pinning = CheckpointConfig(exact_every=config.checkpoint.exact_every)
        return cls(step, Config(checkpoint=pinning, **{key: getattr(config, key) for key in RECORDED}))

    def scheduled(self, step: int) -> float:
        return float(scheduled_rate(self.config.optimizer, self.config.steps, step))

    def warming(self, step: int) -> float:
        """A step's rate over the schedule's."""
        done = (step - self.step) / max(1, self.config.optimizer.warmup)
        if self.warm_from is None or done >= 1 or (scheduled := self.scheduled(step)) <= self.warm_from:
            return 1.0
        return done + (1 - done) * self.warm_from / scheduled

    def rate(self, step: int) -> float:
        """A step's rate, without the factor that rollbacks set."""
        return self.warming(step) * self.scheduled(step)


@dataclasses.dataclass(frozen=True)
class Phases:
    settings: tuple[Settings, ...] = ()
    data: tuple[DataPhase, ...] = ()
    """Empty for a run from before this record, until its sources have been opened."""
    sources: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """The `name` and `path` that each fingerprint had last, the most recent at the end."""
    known_after: int = 0
    """Up to this step such a run had other data, of which there is no record."""

    def settings_at(self, step: int) -> Settings:
        return next((one for one in reversed(self.settings) if one.step < step), self.settings[0])

    def is_milestone(self, step: int) -> bool:
        """Whether `checkpoint.exact_every` pins a step: that of its own time, or the present one."""
        intervals = (one.config.checkpoint.exact_every for one in (self.settings_at(step), self.settings[-1]))
        return any(every and step % every == 0 for every in intervals)

    def tokens_until(self, step: int) -> int:
        """How many the steps up to this one trained on."""
        ends = [min(step, one.step) for one in self.settings[1:]] + [step]
        return sum(
            one.config.stages().tokens(one.step + 1, end)
            for one, end in zip(self.settings, ends, strict=True)
        )

    def going_on(self, config: Config, corpus: Corpus, ledger: Ledger, step: int, position: int) -> "Phases":
        """The record of a run that goes on from this step and position, under this config."""
        opened = {
            fingerprint: {"name": source.name, "path": storage.absolute(source.store.folder)}
            for fingerprint, source in zip(corpus.fingerprints, corpus.sources, strict=True)
        }
        return Phases(
            self._settings_from(config, step),
            self._data_from(config, corpus.fingerprints, ledger, step, position),
            {key: source for key, source in self.sources.items() if key not in opened} | opened,
            min(self.known_after, step),
        )

    def dump(self) -> bytes:
        def values(config: Config) -> dict[str, Any]:
            whole = dataclasses.asdict(config)
            pinning = {"exact_every": config.checkpoint.exact_every}
            return {key: whole[key] for key in RECORDED} | {"checkpoint": pinning}

        settings = [vars(one) | {"config": values(one.config)} for one in self.settings]
        record = {"version": FORMAT_VERSION, **vars(self), "settings": settings}
        return json.dumps(record, default=vars).encode() + b"\n"

    def _settings_from(self, config: Config, step: int) -> tuple[Settings, ...]:
        past, new = tuple(one for one in self.settings if one.step < step), Settings.of(config, step)
        if not past:
            return (new,)
        if past[-1].config == new.config:
            return past
        if new.rate(step + 1) > max(past[-1].rate(step), past[-1].rate(step + 1)):
            new = dataclasses.replace(new, warm_from=past[-1].rate(step))
        return *past, new

    def _data_from(
        self, config: Config, fingerprints: list[str], ledger: Ledger, step: int, position: int
    ) -> tuple[DataPhase, ...]:
        planned = list(_planned(config, fingerprints, ledger, step, position))
        # A phase inside a skipped range stays, so that the range keeps covering the same text.
        phases = [
            dataclasses.replace(one, step=min(one.step, step))
            for one in (self.data if step else ())
            if one.position < position
            or (one.position < planned[0].position and one.window <= config.seq_len)
        ]
        if phases:
            require(
                phases[-1].window <= config.seq_len,
                f"The run was trained with seq_len={phases[-1].window}, not {config.seq_len}, and a resume "
                "can only raise it. For shorter rows, begin a new run with init.path.",
            )
        for one in planned:
            if not phases:
                phases.append(dataclasses.replace(one, position=0))
            elif (one.window, one.weights) != (phases[-1].window, phases[-1].weights):
                phases.append(one)
        return tuple(phases)


def _planned(
    config: Config, fingerprints: list[str], ledger: Ledger, step: int, position: int
) -> Iterator[DataPhase]:
    """A phase for the next step, and one for each later stage of `data.schedule`."""
    stages = config.stages()
    for last in (step, *(stage.after for stage in config.data.schedule if step < stage.after < config.steps)):
        end = ledger.after(position, stages.stretches(step + 1, last), config.seq_len)
        ((start, _),) = ledger.place(end, [stages.shape_at(last + 1)], 1)
        weights = zip(fingerprints, config.data.weights_at(last + 1), strict=True)
        yield DataPhase(last, start, config.seq_len, tuple(pair for pair in weights if pair[1]))


def parse_phases(content: bytes, file: str) -> Phases:
    damaged = UserError(
        f"{file} is damaged. Put back a copy. Or remove it, and the run goes on as if it had always had the "
        "settings of its last launch."
    )
    try:
        values = json.loads(content) if len(content) <= MAX_BYTES else {}
        if (version := values["version"]) == FORMAT_VERSION:
            phases = _from_values(values)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged from None
    require(version == FORMAT_VERSION, f"{file} has format version {version}. Upgrade yalm-jax to read it.")
    if not _is_sound(phases):
        raise damaged
    return phases


def _from_values(values: dict[str, Any]) -> Phases:
    return Phases(
        tuple(
            Settings(
                one["step"],
                config_from_values(one["config"]),
                None if one["warm_from"] is None else float(one["warm_from"]),
            )
            for one in values["settings"]
        ),
        tuple(
            DataPhase(**one | {"weights": tuple((str(key), float(weight)) for key, weight in one["weights"])})
            for one in values["data"]
        ),
        {key: {part: str(one[part]) for part in ("name", "path")} for key, one in values["sources"].items()},
        values["known_after"],
    )


def _is_sound(phases: Phases) -> bool:
    def are_rising(numbers: list[int], least: int = 0) -> bool:
        return all(type(n) is int and least <= n < MAX_POSITION for n in numbers) and numbers == sorted(
            numbers
        )

    data = phases.data
    return (
        bool(phases.settings)
        and are_rising([phases.known_after])
        and are_rising([one.step for one in phases.settings])
        and are_rising([one.step for one in data])
        and are_rising([one.position for one in data])
        and are_rising([one.window for one in data], least=1)
        and not (data and data[0].position)
        and all(one.weights for one in data)
        and all(
            key in phases.sources and 0 < weight < math.inf for one in data for key, weight in one.weights
        )
    )
