"""A checksum of the settings that move the loss. The guard learns the loss's level anew when it changes."""

import json
import zlib

from yalm_jax.run.phases import Phases
from yalm_jax.run.resolve import Launch


def loss_config_hash(launch: Launch, phases: Phases, step: int) -> int:
    """That of a step. Checkpoints store it, so it has no name and no path, since data may move."""
    config, weights = launch.config, phases.weights_at(step)
    total = sum(weight for _, weight in weights)
    shares = [(key, round(weight / total, 9)) for key, weight in weights]
    masking = "starts" if launch.boundary and launch.boundary.begins_next else config.data.mask_documents
    # A guard that was off has not followed the loss.
    values = [sorted(shares), masking, config.model.dropout, config.guard.enabled]
    values += [config.model.z_loss] if config.model.z_loss else []
    return zlib.crc32(json.dumps(values).encode())
