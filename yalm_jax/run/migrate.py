"""Gives the record of a run that an earlier release wrote all that this one would have recorded.

It works in memory, so a read-only run opens, and the next launch stores the result. Where those releases kept
a fact only in the logs, it reads the logs. No other code decides anything from them.
"""

import collections
import dataclasses
import logging
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from yalm_jax import storage
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import parse_config, parse_values
from yalm_jax.config.schema import MAX_STEPS, Config
from yalm_jax.data.config import SourceConfig
from yalm_jax.data.corpus import Corpus, fingerprint, numbered, open_store
from yalm_jax.data.phases import DataPhase
from yalm_jax.data.stream import Mixture
from yalm_jax.errors import UserError
from yalm_jax.run.corpus import stdlib_corpus
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.logs import Row, last_row_until
from yalm_jax.run.phases import FORMAT_VERSION, Facts, Phase, Phases, Stretch
from yalm_jax.run.rollback_log import RollbackLog

UNKNOWN = "unknown"
"""The fingerprint of a source that is gone."""
DATA_KEYS = {"data.path", "data.sources", "data.stdlib_chars", "seq_len"}
"""A change of these gave a run without phases.json other text at every position."""

log = logging.getLogger(__name__)


def migrate_phases(folder: RunFolder, stored: Phases | None, is_abandoned: bool = False) -> Phases:
    """The settings and the facts, from phases.json of any version or without one. It opens no data."""
    if stored and stored.version == FORMAT_VERSION:
        return stored
    file = folder.read_config_file()
    config, values = parse_config(*file), parse_values(*file)
    phases = stored or _only_phase(folder, config, is_abandoned)
    data = list(phases.data)
    if phases.version == 1:  # it repeated text after a rise of seq_len
        for index in range(1, len(data)):
            data[index] = dataclasses.replace(
                data[index], repeats=data[index].window != data[index - 1].window
            )
    facts = Facts(
        learns_starts=_learns_starts(config, values, has_record=stored is not None),
        start_location=_start_location(folder, config),
        start_needs_fp32={"true": True, "false": False}.get(str(_value(values, "init", "needs_fp32"))),
    )
    return dataclasses.replace(phases, data=tuple(data), facts=facts, version=FORMAT_VERSION)


def migrate_batches(
    folder: RunFolder, phases: Phases, rollback_log: RollbackLog, saved: Sequence[int]
) -> Phases:
    """Adds the batch of each step so far. The rate's factor is read at the saved steps, for a cooldown."""
    if phases.batches:
        return phases
    folder.fetch(folder.metrics.path)
    batches: list[Stretch] = []
    factors = collections.deque((step, _logged_factor(folder, phases, step)) for step in saved)
    for step, position, shape in _each_batch(folder, phases, rollback_log, max(saved, default=1)):
        if factors and factors[0][0] < step:
            factors.popleft()
        factor = factors[0][1] if factors else None
        stretch = Stretch(step - 1, position, *shape, factor or rollback_log.lr_factor)
        if not (batches and batches[-1].runs_into(stretch)):
            batches.append(stretch)
    return dataclasses.replace(phases, batches=tuple(batches))


def migrate_data(folder: RunFolder, phases: Phases, now: Corpus | None) -> Phases:
    """Gives a run from before phases.json its one phase of data. A source that is gone may be in `now`."""
    if phases.data or not phases.settings:
        return phases
    (phase,) = phases.settings
    config, sources = phase.config, phase.config.data.all_sources
    if not sources:
        (own,) = stdlib_corpus(config.data, folder).sources
        sources = (SourceConfig(str(own.store.folder), name=own.name),)
    found = []
    for index, source in enumerate(sources):
        try:
            found.append(fingerprint(open_store(source.path)))
        except UserError:
            found.append(_find_moved(folder, phases, index, now) if now else UNKNOWN)
    keys = numbered(found)
    pairs = list(zip(keys, sources, strict=True))
    return dataclasses.replace(
        phases,
        settings=(dataclasses.replace(phase, fingerprints=tuple(keys)),),
        data=(DataPhase(0, 0, config.seq_len, tuple((key, one.weight) for key, one in pairs if one.weight)),),
        sources={key: {"name": one.label, "path": one.path} for key, one in pairs},
    )


def migrate_rollback_log(folder: RunFolder, stored: RollbackLog) -> RollbackLog:
    """Before version 3, only the last event told which steps `yalm rollback` had just skipped."""
    if stored.version >= 3:
        return stored
    folder.fetch(folder.events.path)
    event = _last(folder.events.rows()) or {}
    skipped = [(first, last) for first, last in event.get("skipped_steps", [])]
    return dataclasses.replace(stored, skipped_steps=skipped)


def first_release_loss_hash(before: Config, now: Config) -> int | None:
    """What the first release stored in place of `loss_config_hash`, or None if the loss may differ `now`.

    That was the checksum of the `repr` of its own dataclasses, which this spells out.
    """
    if (before.data, before.model.dropout) != (now.data, now.model.dropout):
        return None
    if before.guard.enabled != now.guard.enabled or now.model.z_loss or now.model.loss != "cross_entropy":
        return None

    def fields(section: object, *names: str) -> str:
        return ", ".join(f"{name}={getattr(section, name)!r}" for name in names)

    data = before.data
    sources = [f"SourceConfig({fields(source, 'path', 'weight', 'name')})" for source in data.sources]
    listed = f"{sources[0]}," if len(sources) == 1 else ", ".join(sources)
    rest = fields(data, "tokenizer", "stdlib_chars", "stdlib_vocab", "mask_documents")
    guard = fields(before.guard, "enabled", "rise", "patience", "tries", "lr_factor")
    text = f"(DataConfig(path={data.path!r}, sources=({listed}), {rest}), GuardConfig({guard}), "
    return zlib.crc32(f"{text}{before.model.dropout!r})".encode())


def _only_phase(folder: RunFolder, config: Config, is_abandoned: bool) -> Phases:
    """Without phases.json, a run is taken to have always had its last launch's settings."""
    folder.fetch(folder.events.path)
    change = _last(row for row in folder.events.rows() if DATA_KEYS.intersection(row.get("changed") or ()))
    known_after = 0
    if change:
        known_after = MAX_STEPS if is_abandoned else change["step"]
    return Phases((Phase.of(config, 0),), known_after=known_after)


def _learns_starts(config: Config, values: dict[str, Any], has_record: bool) -> bool:
    """A run that masks documents keeps its way of cutting them, which the key data.learn_starts gave."""
    if not config.data.mask_documents:
        return True
    if (recorded := _value(values, "data", "learn_starts")) is not None:
        return recorded == "true"
    # The first release had no key `tokens`. A config that has it is this release's, with its record removed.
    return "tokens" in values and not has_record


def _start_location(folder: RunFolder, config: Config) -> str | None:
    """Where `init.path` is now, relative to the run's folder, if the whole project has moved."""
    path = config.init.path
    if path is None or not (storage.is_local(path) and storage.is_local(folder.address)):
        return None
    if os.path.isabs(config.run_dir) or storage.absolute(config.run_dir) != folder.address:
        return None
    # This is the project's directory, so if the project has moved, the path's last parts lead on from here.
    parts = Path(path).parts
    for index in range(1, len(parts)):
        if os.path.isdir(ending := os.path.join(*parts[index:])):
            return os.path.relpath(ending, folder.address)
    return None


def _value(values: dict[str, Any], section: str, key: str) -> str | None:
    return values[section].get(key) if isinstance(values.get(section), dict) else None


def _find_moved(folder: RunFolder, phases: Phases, index: int, now: Corpus) -> str:
    """The fingerprint of the present source that has a lost one's name or place, and its logged size."""
    config = phases.settings[0].config
    sources = config.data.all_sources
    if not sources:  # the run's own store is damaged
        return UNKNOWN
    named = [one for one in now.sources if one.name == sources[index].label]
    in_its_place = [now.sources[index]] if len(now.sources) == len(sources) else []
    step, windows = _logged_windows(folder, config, index)
    fitting = [
        one
        for one in named + in_its_place
        if math.isclose(math.ceil(one.store.split("train").size / config.seq_len), windows, rel_tol=1e-9)
    ]
    if step <= phases.known_after:  # nothing that was logged speaks against the name
        fitting += named
    if not fitting:
        log.warning(
            "%s is gone, and no source is known to be it, so the data is taken for new text.",
            sources[index].path,
        )
    return fingerprint(fitting[0].store) if fitting else UNKNOWN


def _logged_windows(folder: RunFolder, config: Config, index: int) -> tuple[int, float]:
    """The last step that logged a source's `epochs`, and the windows in an epoch by that. Else zeros."""
    sources = config.data.all_sources
    folder.fetch(folder.metrics.path)
    key = "epochs" if len(sources) == 1 else f"epochs/{sources[index].label}"
    if not (row := _last(row for row in folder.metrics.rows() if row.get(key))):
        return 0, 0
    read = (row["position"] + row["batch_size"] * row["seq_len"]) // config.seq_len
    return row["step"], Mixture([one.weight for one in sources]).counts(read)[index] / row[key]


def _each_batch(
    folder: RunFolder, phases: Phases, rollback_log: RollbackLog, last_step: int
) -> Iterator[tuple[int, int, Shape]]:
    """Each step with its position and shape: as logged, or where the log has lost it, as it was planned."""
    rows = (row for row in folder.metrics.rows() if _has_batch(row))
    row, end = next(rows, None), 0
    for step in range(1, last_step + 1):
        while row and row["step"] < step:
            row = next(rows, None)
        if row and row["step"] == step:
            position, shape = row["position"], Shape(row["batch_size"], row["seq_len"])
        else:
            config = phases.at(step).config
            ((position, shape),) = rollback_log.place(end, [config.stages().shape_at(step)], config.seq_len)
        yield step, position, shape
        end = position + shape.tokens


def _has_batch(row: Row) -> bool:
    numbers = [row.get(key) for key in ("position", "batch_size", "seq_len")]
    return all(type(number) is int and number >= 0 for number in numbers) and all(numbers[1:])


def _logged_factor(folder: RunFolder, phases: Phases, step: int) -> float | None:
    """A step's logged rate over that of its settings, to the digits that fp32 has kept."""
    row, _ = last_row_until(folder.metrics.path, step)
    rate = phases.at(step).rate(step)
    if row and row["step"] == step and isinstance(row.get("lr"), float) and row["lr"] > 0 and rate:
        return float(f"{row['lr'] / rate:.5g}")
    return None


def _last(rows: Iterable[Row]) -> Row | None:
    last = collections.deque(rows, maxlen=1)
    return last[0] if last else None
