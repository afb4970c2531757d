"""A checksum of the settings that move the loss. The guard learns the loss's level anew when it changes."""

import json
import zlib

from yalm_jax.config.parse import LAST_LAUNCH
from yalm_jax.config.schema import Config
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.phases import Phases


def loss_config_hash(config: Config, phases: Phases, step: int) -> int:
    """That of a step. Checkpoints store it, so it has no name and no path, since data may move."""
    weights = phases.weights_at(step)
    total = sum(weight for _, weight in weights)
    shares = [(key, round(weight / total, 9)) for key, weight in weights]
    masking = "starts" if config.data.learn_starts else config.data.mask_documents
    # A guard that was off has not followed the loss.
    values = [sorted(shares), masking, config.model.dropout, config.guard.enabled]
    values += [config.model.z_loss] if config.model.z_loss else []
    return zlib.crc32(json.dumps(values).encode())


def first_release_setting(folder: RunFolder, now: Config) -> int | None:
    """What the first release stored for the folder's last launch, or None if the loss may differ `now`."""
    before = folder.read_config() if folder.has(LAST_LAUNCH) else now
    was, is_now = ((config.data, config.model.dropout, config.guard.enabled) for config in (before, now))
    if was != is_now or now.model.z_loss:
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
