"""Which settings and which data held from which step: the content of phases.json.

A launch's settings hold from the step that it resumes, and so do they after each of its rollbacks. What the
record has for later steps is then planned anew, and what it has for earlier ones never changes. A skip is a
range of positions, so the data up to the last skip ahead stays too, unless the launch changes it.
"""

import bisect
import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from yalm_jax import storage
from yalm_jax.config.parse import config_from_values
from yalm_jax.config.schema import MAX_STEPS, CheckpointConfig, Config
from yalm_jax.data.config import DataConfig
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.phases import DataPhase
from yalm_jax.data.released_splits import require_same_splits
from yalm_jax.errors import UserError, require
from yalm_jax.optim.schedules import scheduled_rate
from yalm_jax.run.rollback_log import MAX_BYTES, MAX_POSITION, RollbackLog

FORMAT_VERSION = 2
"""Version 1 gave each of the settings whole, and repeated text after a rise of `seq_len`."""
RECORDED = ("steps", "batch_size", "seq_len", "curriculum", "optimizer", "data")
"""The keys and sections of a config that the record holds."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """What held for the steps after `step`."""

    step: int
    config: Config
    """Has only the RECORDED keys, and `checkpoint.exact_every`."""
    fingerprints: tuple[str, ...] = ()
    """Those of the config's sources. Empty for a run from before this record, until they have been opened."""
    warm_from: float | None = None
    """The rate from which a raised schedule is approached, in the warm-up's steps after `warm_after`."""
    warm_after: int = 0

    @classmethod
    def of(cls, config: Config, step: int, fingerprints: Sequence[str] = ()) -> "Settings":
        pinning = CheckpointConfig(exact_every=config.checkpoint.exact_every)
        recorded = Config(checkpoint=pinning, **{key: getattr(config, key) for key in RECORDED})
        return cls(step, recorded, tuple(fingerprints))

    def mixtures(self) -> list[tuple[int, tuple[tuple[str, float], ...]]]:
        """The weights by fingerprint that hold after step 0, and after each stage that the run reaches."""
        data = self.config.data
        starts = (0, *(stage.after for stage in data.schedule if stage.after < self.config.steps))
        pairs = (zip(self.fingerprints, data.weights_at(after + 1), strict=True) for after in starts)
        return [(after, tuple(p for p in each if p[1])) for after, each in zip(starts, pairs, strict=True)]

    def has_stream_of(self, other: "Settings") -> bool:
        """Whether both put the same text at the same positions."""
        ours, theirs = (
            (one.mixtures(), one.config.batch_size, one.config.seq_len, one.config.curriculum)
            for one in (self, other)
        )
        return ours == theirs

    def scheduled(self, step: int) -> float:
        return float(scheduled_rate(self.config.optimizer, self.config.steps, step))

    def ramp_factor(self, step: int) -> float:
        """A step's rate over the schedule's."""
        done = (step - self.warm_after) / max(1, self.config.optimizer.warmup)
        if self.warm_from is None or done >= 1 or (scheduled := self.scheduled(step)) <= self.warm_from:
            return 1.0
        return done + (1 - done) * self.warm_from / scheduled

    def rate(self, step: int) -> float:
        """A step's rate, without the factor that rollbacks set."""
        return self.ramp_factor(step) * self.scheduled(step)


@dataclasses.dataclass(frozen=True)
class Phases:
    settings: tuple[Settings, ...] = ()
    data: tuple[DataPhase, ...] = ()
    """Empty for a run from before this record, until its sources have been opened."""
    sources: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """The `name` and `path` that each fingerprint had last, the most recent at the end."""
    known_after: int = 0
    """A run from before this record changed its data at this step, so its earlier batches are unknown."""

    def settings_at(self, step: int) -> Settings:
        return next((one for one in reversed(self.settings) if one.step < step), self.settings[0])

    def weights_at(self, step: int) -> tuple[tuple[str, float], ...]:
        """A step's sources by fingerprint. Before a skip, they may be ahead of `data.schedule`."""
        return next(one for one in reversed(self.data) if one.step < step).weights

    def is_milestone(self, step: int) -> bool:
        """Whether `checkpoint.exact_every` pins a step: that of its own time, or the present one."""
        pinning = (self.settings_at(step), self.settings[-1]) if self.settings else ()
        return any((every := one.config.checkpoint.exact_every) and step % every == 0 for one in pinning)

    def turning_points(self) -> list[int]:
        """The steps after which the training changes, as it does not when a store merely moves."""

        def training(config: Config) -> Config:
            data = DataConfig(
                mask_documents=config.data.mask_documents, learn_starts=config.data.learn_starts
            )
            return dataclasses.replace(config, data=data, checkpoint=CheckpointConfig())

        pairs = itertools.pairwise(self.settings)
        steps = {new.step for old, new in pairs if training(old.config) != training(new.config)}
        return sorted(steps.union(one.step for one in self.data) - {0})

    def data_at(self, step: int) -> DataConfig:
        """A step's `data`, with each source where the run last saw it."""
        then, last = self.settings_at(step), self.settings[-1].config.data
        data, paths = then.config.data, [self.sources[key]["path"] for key in then.fingerprints]
        if not (paths and data.all_sources):
            return data
        data = dataclasses.replace(data, tokenizer=data.tokenizer and (last.tokenizer or data.tokenizer))
        if data.path:
            return dataclasses.replace(data, path=paths[0])
        pairs = zip(data.sources, paths, strict=True)
        sources = tuple(dataclasses.replace(one, path=path, name=one.label) for one, path in pairs)
        return dataclasses.replace(data, sources=sources)

    def tokens_until(self, step: int) -> int:
        """How many the steps up to this one trained on."""
        ends = [min(step, one.step) for one in self.settings[1:]] + [step]
        return sum(
            one.config.stages().tokens(one.step + 1, end)
            for one, end in zip(self.settings, ends, strict=True)
        )

    def replanned(
        self, config: Config, corpus: Corpus, rollback_log: RollbackLog, step: int, position: int
    ) -> "Phases":
        """The record of a run that goes on from this step and position, under this config."""
        for fingerprint, source in zip(corpus.fingerprints, corpus.sources, strict=True):
            require_same_splits(source, fingerprint, self.sources)
        opened = {
            fingerprint: {"name": source.name, "path": storage.absolute(source.store.folder)}
            for fingerprint, source in zip(corpus.fingerprints, corpus.sources, strict=True)
        }
        new = Settings.of(config, step, corpus.fingerprints)
        phases = Phases(
            self._settings_with(new),
            self._data_with(new, rollback_log, position),
            {key: source for key, source in self.sources.items() if key not in opened} | opened,
            min(self.known_after, step),
        )
        require(
            len(phases.dump()) <= MAX_BYTES,
            f"The run's record of its phases would be larger than {MAX_BYTES} bytes. Shorten "
            "data.schedule or data.sources, keep the last launch's, or begin a new run with init.path.",
        )
        return phases

    def dump(self) -> bytes:
        """The record as JSON. Each of its settings has only what differs from those before."""

        def values(one: Settings) -> dict[str, Any]:
            config = {key: getattr(one.config, key) for key in RECORDED}
            config |= {key: vars(value) for key, value in config.items() if dataclasses.is_dataclass(value)}
            pinning = {"exact_every": one.config.checkpoint.exact_every}
            return vars(one) | {"config": config | {"checkpoint": pinning}}

        settings = list(itertools.starmap(_changes, itertools.pairwise([{}, *map(values, self.settings)])))
        data = [{key: value for key, value in vars(one).items() if value is not False} for one in self.data]
        record = {"version": FORMAT_VERSION, **vars(self), "settings": settings, "data": data}
        return json.dumps(record, default=vars, separators=(",", ":")).encode() + b"\n"

    def _settings_with(self, new: Settings) -> tuple[Settings, ...]:
        step = new.step
        if not (past := tuple(one for one in self.settings if one.step < step)):
            return (new,)
        old = past[-1]
        if (old.config, old.fingerprints) == (new.config, new.fingerprints):
            return past
        same_warmup = old.config.optimizer.warmup == new.config.optimizer.warmup
        if same_warmup and old.scheduled(step + 1) == new.scheduled(step + 1):  # a ramp goes on as it was
            new = dataclasses.replace(new, warm_from=old.warm_from, warm_after=old.warm_after)
        elif new.rate(step + 1) > max(old.rate(step), old.rate(step + 1)):
            new = dataclasses.replace(new, warm_from=old.rate(step), warm_after=step)
        return *past, new

    def _data_with(self, new: Settings, rollback_log: RollbackLog, position: int) -> tuple[DataPhase, ...]:
        step, window, stages = new.step, new.config.seq_len, new.config.stages()

        def start_after(last: int) -> int:
            """Where the batch that follows a step begins, before it is moved to a window's edge."""
            end = rollback_log.after(position, stages.stretches(step + 1, last), window)
            return next(rollback_log.place(end, [stages.shape_at(last + 1)], 1))[0]

        def last_step_before(place: int) -> int:
            if place <= position:
                return step
            return bisect.bisect_left(range(MAX_STEPS), place, step, key=start_after)

        # Skips are positions, so the recorded data stays up to the last skip's end. If this launch changes
        # the stream, it stays only up to the launch's first batch.
        later = [one for one in self.settings if one.step > step]
        is_same = self.data and all(map(new.has_stream_of, [self.settings_at(step + 1), *later]))
        kept_until = last_step_before(rollback_log.skips[-1][1]) if is_same and rollback_log.skips else step
        planned_from = start_after(kept_until)
        phases = [
            dataclasses.replace(one, step=min(one.step, step)) for one in self.data if one.position < position
        ]
        if phases:
            require_no_shorter_rows(phases[-1].window, window)
        phases += [
            dataclasses.replace(one, step=last_step_before(one.position))
            for one in self.data
            if position <= one.position < planned_from and one.window <= window
        ]
        mixtures = new.mixtures()
        present = [weights for after, weights in mixtures if after <= kept_until][-1]
        for last, weights in [(kept_until, present), *(one for one in mixtures if one[0] > kept_until)]:
            if not phases or (window, weights) != (phases[-1].window, phases[-1].weights):
                phases.append(DataPhase(last, start_after(last) if phases else 0, window, weights))
        # Phases that are planned again just as they were keep their order.
        for index, (old, again) in enumerate(zip(self.data, phases, strict=False)):
            if old != again:
                break
            phases[index] = dataclasses.replace(again, repeats=old.repeats)
        return tuple(phases)


def require_no_shorter_rows(trained: int, seq_len: int) -> None:
    require(
        trained <= seq_len,
        f"The run was trained with seq_len={trained}, not {seq_len}, and a resume can only raise it. "
        "For shorter rows, begin a new run with init.path, which starts the data anew.",
    )


def parse_phases(content: bytes, file: str) -> Phases:
    damaged = UserError(
        f"{file} is damaged. Put back a copy. Or remove it, and the run goes on as if it had always had the "
        "settings of its last launch."
    )
    try:
        values = json.loads(content) if len(content) <= MAX_BYTES else {}
        if (version := values["version"]) == 1:
            for before, phase in itertools.pairwise(values["data"]):
                phase["repeats"] = phase["window"] != before["window"]
        if is_known := version in (1, FORMAT_VERSION):
            phases = _from_values(values)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged from None
    require(is_known, f"{file} has format version {version}. Upgrade yalm-jax to read it.")
    if not _is_sound(phases):
        raise damaged
    return phases


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """What `_with_changes` needs to make the new values from the old."""
    return {
        key: _changes(old[key], value) if key in old and isinstance(value, dict) else value
        for key, value in new.items()
        if key not in old or old[key] != value
    }


def _with_changes(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return old | {
        key: _with_changes(old[key], value) if key in old and isinstance(value, dict) else value
        for key, value in changes.items()
    }


def _from_values(values: dict[str, Any]) -> Phases:
    return Phases(
        tuple(
            Settings(
                one["step"],
                config_from_values(one["config"]),
                tuple(map(str, one["fingerprints"])),
                None if one["warm_from"] is None else float(one["warm_from"]),
                one["warm_after"],
            )
            for one in itertools.accumulate(values["settings"], _with_changes)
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
        and all(are_rising([one.warm_after, one.step]) for one in phases.settings)
        and all(
            len(one.fingerprints) == (len(one.config.data.weights_at(1)) if data else 0)
            and phases.sources.keys() >= set(one.fingerprints)
            for one in phases.settings
        )
        and are_rising([one.step for one in data])
        and are_rising([one.position for one in data])
        and are_rising([one.window for one in data], least=1)
        and not (data and (data[0].position or data[0].step))
        and all(one.weights and type(one.repeats) is bool for one in data)
        and all(
            key in phases.sources and 0 < weight < math.inf for one in data for key, weight in one.weights
        )
    )
