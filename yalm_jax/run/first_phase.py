"""Gives a run from before phases.json its one phase of data, in which it goes on as it always would have."""

import dataclasses

from yalm_jax.config.schema import DataConfig, SourceConfig
from yalm_jax.data.corpus import Corpus, fingerprint, numbered, open_store
from yalm_jax.data.phases import DataPhase
from yalm_jax.errors import UserError
from yalm_jax.run.corpus import stdlib_corpus
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.phases import Phases


def with_first_phase(phases: Phases, folder: RunFolder, now: Corpus | None = None) -> Phases:
    """Fingerprints the sources of a record that has none. One that is gone may have moved into `now`."""
    if phases.data:
        return phases
    config = phases.settings[0].config
    sources = config.data.all_sources or (_own_source(config.data, folder),)
    keys = numbered([_fingerprint(sources, index, now) for index in range(len(sources))])
    pairs = list(zip(keys, sources, strict=True))
    return dataclasses.replace(
        phases,
        data=(DataPhase(0, 0, config.seq_len, tuple((key, one.weight) for key, one in pairs if one.weight)),),
        sources={key: {"name": one.label, "path": one.path} for key, one in pairs},
    )


def _own_source(data: DataConfig, folder: RunFolder) -> SourceConfig:
    (source,) = stdlib_corpus(data, folder.path).sources
    return SourceConfig(str(source.store.folder), name=source.name)


def _fingerprint(sources: tuple[SourceConfig, ...], index: int, now: Corpus | None) -> str:
    try:
        return fingerprint(open_store(sources[index].path))
    except UserError:
        present = list(now.sources) if now else []
        moved = [one for one in present if one.name == sources[index].label]
        moved += present[index : index + 1] if len(present) == len(sources) else []
        return fingerprint(moved[0].store) if moved else "unknown"
