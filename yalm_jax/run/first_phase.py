"""Gives a run from before phases.json its one phase of data, in which it goes on as it always would have."""

import collections
import dataclasses
import logging
import math

from yalm_jax.config.schema import Config
from yalm_jax.data.config import DataConfig, SourceConfig
from yalm_jax.data.corpus import Corpus, fingerprint, numbered, open_store
from yalm_jax.data.mixture import Mixture
from yalm_jax.data.phases import DataPhase
from yalm_jax.errors import UserError
from yalm_jax.run.corpus import stdlib_corpus
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.phases import Phases

UNKNOWN = "unknown"

log = logging.getLogger(__name__)


def with_first_phase(phases: Phases, folder: RunFolder, now: Corpus | None = None) -> Phases:
    """Fingerprints the sources of a record that has none. One that is gone may have moved into `now`."""
    if phases.data:
        return phases
    config = phases.settings[0].config
    sources = config.data.all_sources or (_own_source(config.data, folder),)
    found = []
    for index, source in enumerate(sources):
        try:
            found.append(fingerprint(open_store(source.path)))
        except UserError:
            found.append(_find_moved(phases, folder, index, now) if now else UNKNOWN)
    keys = numbered(found)
    pairs = list(zip(keys, sources, strict=True))
    return dataclasses.replace(
        phases,
        settings=(dataclasses.replace(phases.settings[0], fingerprints=tuple(keys)),),
        data=(DataPhase(0, 0, config.seq_len, tuple((key, one.weight) for key, one in pairs if one.weight)),),
        sources={key: {"name": one.label, "path": one.path} for key, one in pairs},
    )


def _own_source(data: DataConfig, folder: RunFolder) -> SourceConfig:
    (source,) = stdlib_corpus(data, folder).sources
    return SourceConfig(str(source.store.folder), name=source.name)


def _find_moved(phases: Phases, folder: RunFolder, index: int, now: Corpus) -> str:
    """The fingerprint of the present source that has a lost one's name or place, and its logged size."""
    config = phases.settings[0].config
    sources = config.data.all_sources
    if not sources:  # the run's own store is damaged
        return UNKNOWN
    named = [one for one in now.sources if one.name == sources[index].label]
    guesses = [*named, *(now.sources[index : index + 1] if len(now.sources) == len(sources) else [])]
    step, windows = _logged_windows(config, folder, index)
    fitting = [
        one
        for one in guesses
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


def _logged_windows(config: Config, folder: RunFolder, index: int) -> tuple[int, float]:
    """The last step that logged a source's `epochs`, and the windows in an epoch by that. Else zeros."""
    sources = config.data.all_sources
    key = "epochs" if len(sources) == 1 else f"epochs/{sources[index].label}"
    for row in collections.deque((row for row in folder.metrics.rows() if row.get(key)), maxlen=1):
        read = (row["position"] + row["batch_size"] * row["seq_len"]) // config.seq_len
        return row["step"], Mixture([one.weight for one in sources]).counts(read)[index] / row[key]
    return 0, 0
