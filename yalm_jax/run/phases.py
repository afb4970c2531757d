"""Which settings, data and batches held from which step: the content of phases.json.

A launch's settings hold from the step that it resumes, and so do they after each of its rollbacks. What the
record has for later steps is then planned anew, and what it has for earlier ones never changes. A skip is a
range of positions, so the data up to the last skip ahead stays too, unless the launch changes it.
"""

import bisect
import dataclasses
import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from yalm_jax import storage
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import config_from_values
from yalm_jax.config.schema import MAX_STEPS, CheckpointConfig, Config
from yalm_jax.data.config import DataConfig
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.phases import DataPhase
from yalm_jax.data.released_splits import require_same_splits
from yalm_jax.errors import UserError, require
from yalm_jax.optim.config import GIVEN
from yalm_jax.optim.schedules import scheduled_rate
from yalm_jax.run import schemas
from yalm_jax.run.rollback_log import MAX_BYTES, RollbackLog
from yalm_jax.storage.records import parse_record

FORMAT_VERSION = 3
RECORDED = ("steps", "batch_size", "seq_len", "curriculum", "optimizer", "data")
"""The keys and sections of a config that the record holds."""


@dataclasses.dataclass(frozen=True)
class Phase:
    """The settings that held for the steps after `step`."""

    step: int
    config: Config
    """Has only the RECORDED keys, and `checkpoint.exact_every`."""
    fingerprints: tuple[str, ...] = ()
    """Those of the config's sources. An old run has none until `migrate` has opened them."""
    warm_from: float | None = None
    """The rate from which a raised schedule is approached, in the warm-up's steps after `warm_after`."""
    warm_after: int = 0

    @classmethod
    def of(cls, config: Config, step: int, fingerprints: Sequence[str] = ()) -> "Phase":
        pinning = CheckpointConfig(exact_every=config.checkpoint.exact_every)
        recorded = Config(checkpoint=pinning, **{key: getattr(config, key) for key in RECORDED})
        return cls(step, recorded, tuple(fingerprints))

    def mixtures(self) -> list[tuple[int, tuple[tuple[str, float], ...]]]:
        """The weights by fingerprint that hold after step 0, and after each stage that the run reaches."""
        data = self.config.data
        starts = (0, *(stage.after for stage in data.schedule if stage.after < self.config.steps))
        return [(after, self._weights_at(after + 1)) for after in starts]

    def _weights_at(self, step: int) -> tuple[tuple[str, float], ...]:
        pairs = zip(self.fingerprints, self.config.data.weights_at(step), strict=True)
        return tuple((fingerprint, weight) for fingerprint, weight in pairs if weight)

    def has_stream_of(self, other: "Phase") -> bool:
        """Whether both put the same text at the same positions."""
        shapes = operator.attrgetter("batch_size", "seq_len", "curriculum")
        return self.mixtures() == other.mixtures() and shapes(self.config) == shapes(other.config)

    def scheduled(self, step: int) -> float:
        if self.config.optimizer.name == GIVEN:  # it has a schedule of its own, which is unknown here
            return 1.0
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


class Stretch(NamedTuple):
    """The steps after `step` took batches of this shape, end to end from `position`, at one rate factor."""

    step: int
    position: int
    batch_size: int
    seq_len: int
    lr_factor: float
    """That of the rollback log at the time."""

    @property
    def shape(self) -> Shape:
        return Shape(self.batch_size, self.seq_len)

    def position_of(self, step: int) -> int:
        return self.position + (step - 1 - self.step) * self.shape.tokens

    def runs_into(self, other: "Stretch") -> bool:
        """Whether a later stretch says nothing that this one does not."""
        return other == self._replace(step=other.step, position=self.position_of(other.step + 1))


@dataclasses.dataclass(frozen=True)
class Facts:
    """What holds for a whole run, and follows from no key of its config."""

    learns_starts: bool = True
    """Whether `data.mask_documents` gives an id that ends and begins documents to the one it begins."""
    start_location: str | None = None
    """`init.path` relative to the run's folder, by which it is known after both have moved."""
    start_needs_fp32: bool | None = None
    """Whether bf16 spoils the model at `init.path`, or None if that was not measured."""
    own_optimizer: str | None = None
    """A checksum of the paths and shapes in the state of a user's own optimizer, if the run has one."""


@dataclasses.dataclass(frozen=True)
class Phases:
    settings: tuple[Phase, ...] = ()
    data: tuple[DataPhase, ...] = ()
    batches: tuple[Stretch, ...] = ()
    """To the end of the last launch's plan. An old run lacks these, or `data` too, until it is migrated."""
    sources: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """The `name` and `path` that each fingerprint had last, the most recent at the end."""
    known_after: int = 0
    """A run from before this record changed its data at this step, so its earlier text is unknown."""
    facts: Facts = Facts()
    version: int = dataclasses.field(default=FORMAT_VERSION, compare=False)
    """That of the file from which it was read."""

    def at(self, step: int) -> Phase:
        """The settings that trained a step, or will."""
        return next((one for one in reversed(self.settings) if one.step < step), self.settings[0])

    def stretch_at(self, step: int) -> Stretch:
        return next((one for one in reversed(self.batches) if one.step < step), self.batches[0])

    def position_after(self, step: int) -> int:
        """Where in the stream a step's batch ends."""
        return self.stretch_at(step).position_of(step + 1) if step else 0

    def tokens_until(self, step: int) -> int:
        """How many the steps up to this one trained on."""
        begun = [one for one in self.batches if one.step < step]
        ends = [*(one.step for one in begun[1:]), step]
        return sum((end - one.step) * one.shape.tokens for one, end in zip(begun, ends, strict=False))

    def data_phase_at(self, step: int) -> DataPhase:
        """A step's sources. Before a skip, they may be ahead of `data.schedule`."""
        return next(one for one in reversed(self.data) if one.step < step)

    def is_milestone(self, step: int) -> bool:
        """Whether `checkpoint.exact_every` pins a step: that of its own phase, or of any later one."""
        own = self.at(step).step if self.settings else 0
        intervals = (one.config.checkpoint.exact_every for one in self.settings if one.step >= own)
        return any(every and step % every == 0 for every in intervals)

    def turning_points(self) -> list[int]:
        """The steps after which the training changes, as it does not when a store merely moves."""

        def training(config: Config) -> Config:
            data = DataConfig(mask_documents=config.data.mask_documents)
            return dataclasses.replace(config, data=data, checkpoint=CheckpointConfig())

        pairs = itertools.pairwise(self.settings)
        steps = {new.step for old, new in pairs if training(old.config) != training(new.config)}
        return sorted(steps.union(one.step for one in self.data) - {0})

    def data_at(self, step: int) -> DataConfig:
        """A step's `data`, with each source where the run last saw it."""
        then, last = self.at(step), self.settings[-1].config.data
        data, paths = then.config.data, [self.sources[key]["path"] for key in then.fingerprints]
        if not (paths and data.all_sources):
            return data
        if data.tokenizer and last.tokenizer:  # it may have moved too
            data = dataclasses.replace(data, tokenizer=last.tokenizer)
        if data.path:
            return dataclasses.replace(data, path=paths[0])
        pairs = zip(data.sources, paths, strict=True)
        sources = tuple(dataclasses.replace(one, path=path, name=one.label) for one, path in pairs)
        return dataclasses.replace(data, sources=sources)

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
        new = Phase.of(config, step, corpus.fingerprints)
        phases = dataclasses.replace(
            self,
            settings=self._settings_with(new),
            data=self._data_with(new, rollback_log, position),
            batches=self._batches_with(new, rollback_log, position),
            sources={key: source for key, source in self.sources.items() if key not in opened} | opened,
            known_after=min(self.known_after, step),
        )
        require(
            len(phases.dump()) <= MAX_BYTES,
            f"The run's record of its phases would be larger than {MAX_BYTES} bytes. Shorten "
            "data.schedule or data.sources, keep the last launch's, or begin a new run with init.path.",
        )
        return phases

    def dump(self) -> bytes:
        """The record as JSON. Each phase has only what differs from the one before."""
        whole = [vars(phase) | {"config": _recorded_values(phase.config)} for phase in self.settings]
        record = vars(self) | {
            "version": FORMAT_VERSION,
            "settings": [_changes(old, new) for old, new in itertools.pairwise([{}, *whole])],
            "data": [
                {key: value for key, value in vars(one).items() if value is not False} for one in self.data
            ],
        }
        return json.dumps(record, default=vars, separators=(",", ":")).encode() + b"\n"

    def _settings_with(self, new: Phase) -> tuple[Phase, ...]:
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

    def _batches_with(self, new: Phase, rollback_log: RollbackLog, position: int) -> tuple[Stretch, ...]:
        step, batches = new.step, [one for one in self.batches if one.step < new.step]
        ahead = new.config.stages().stretches(step + 1, new.config.steps)
        for start, shape, count in rollback_log.place_stretches(position, ahead, new.config.seq_len):
            stretch = Stretch(step, start, *shape, rollback_log.lr_factor)
            if not (batches and batches[-1].runs_into(stretch)):
                batches.append(stretch)
            step += count
        return tuple(batches)

    def _data_with(self, new: Phase, rollback_log: RollbackLog, position: int) -> tuple[DataPhase, ...]:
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
        is_same = self.data and all(map(new.has_stream_of, [self.at(step + 1), *later]))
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
    """Reads any version. What an earlier one lacks is left to `migrate`."""
    fix = (
        "Put back a copy. Or remove it, and the run goes on as if it had always had the settings of its last "
        "launch."
    )
    stored = parse_record(content, file, schemas.PHASES, fix, MAX_BYTES)
    try:
        phases = _from_stored(stored)
        _require_sound(phases)
    except UserError as error:
        raise UserError(f"{file} is damaged: {error} {fix}") from None
    return phases


def _from_stored(stored: schemas.PhasesV2) -> Phases:
    settings = []
    values: dict[str, Any] = {"fingerprints": (), "warm_from": None, "warm_after": 0}
    for changes in stored.settings:
        values = _with_changes(values, msgspec.structs.asdict(changes))
        others = {key: value for key, value in values.items() if key != "config"}
        settings.append(Phase(config=config_from_values(values["config"]), **others))
    phases = Phases(
        settings=tuple(settings),
        data=tuple(DataPhase(**msgspec.structs.asdict(one)) for one in stored.data),
        sources=msgspec.to_builtins(stored.sources),
        known_after=stored.known_after,
        version=stored.version,
    )
    if isinstance(stored, schemas.PhasesV3):
        batches, facts = map(Stretch._make, stored.batches), Facts(**msgspec.structs.asdict(stored.facts))
        return dataclasses.replace(phases, batches=tuple(batches), facts=facts)
    return phases


def _require_sound(phases: Phases) -> None:
    """Checks what no schema can: that the parts agree."""
    data = phases.data
    rising = {
        "steps of `settings`": [one.step for one in phases.settings],
        "steps of `batches`": [one.step for one in phases.batches],
        "steps of `data`": [one.step for one in data],
        "positions of `data`": [one.position for one in data],
        "windows of `data`": [one.window for one in data],
    }
    for name, numbers in rising.items():
        require(numbers == sorted(numbers), f"The {name} are out of order.")
    require(not data or data[0].position == data[0].step == 0, "`data` does not begin at the start.")
    for phase in phases.settings:
        require(phase.warm_after <= phase.step, "A phase's warm-up begins after it.")
        sources = len(phase.config.data.weights_at(1)) if data else 0
        require(len(phase.fingerprints) == sources, "A phase does not have one fingerprint for each source.")
    used = {key for one in phases.settings for key in one.fingerprints}
    used |= {key for one in data for key, _ in one.weights}
    require(used <= phases.sources.keys(), "A fingerprint is missing from `sources`.")


def _recorded_values(config: Config) -> dict[str, Any]:
    values = {key: getattr(config, key) for key in RECORDED}
    sections = {key: vars(value) for key, value in values.items() if dataclasses.is_dataclass(value)}
    return values | sections | {"checkpoint": {"exact_every": config.checkpoint.exact_every}}


def _changes(old: dict[str, Any], new: dict[str, Any], depth: int = 2) -> dict[str, Any]:
    """What `_with_changes` needs to make a phase from the one before. A key's value is never split."""
    changes = {}
    for key, value in new.items():
        if key not in old or old[key] != value:
            is_section = depth and isinstance(value, dict)
            changes[key] = _changes(old.get(key, {}), value, depth - 1) if is_section else value
    return changes


def _with_changes(old: dict[str, Any], changes: dict[str, Any], depth: int = 2) -> dict[str, Any]:
    new = dict(old)
    for key, value in changes.items():
        if depth and isinstance(value, dict) and isinstance(old.get(key), dict):
            new[key] = _with_changes(old[key], value, depth - 1)
        elif value is not msgspec.UNSET:
            new[key] = value
    return new
