"""Whether a stored model needs fp32: the verdict, and its record in a model folder."""

import json
import logging

from yalm_jax import storage
from yalm_jax.model.config import ModelConfig
from yalm_jax.run import schemas
from yalm_jax.run.rounding import Read, bf16_divergence
from yalm_jax.storage.records import parse_record

RECORD, FORMAT_VERSION = "precision.json", 1
MAX_RECORD_BYTES = 1 << 12
MAX_DIVERGENCE = 0.01
"""In nats a token. SmolLM2-135M has a thirtieth of it, and Pythia-70m thirty times as much."""

log = logging.getLogger(__name__)


def measure_need(config: ModelConfig, read: Read) -> bool:
    """Whether bf16 spoils the model's predictions."""
    log.info("Measuring whether the model can run in bf16.")
    divergence = bf16_divergence(config, read)
    # Weights that are not finite give NaN, and no precision mends them.
    needs_fp32 = divergence > MAX_DIVERGENCE
    verdict = "it needs fp32" if needs_fp32 else "bf16 is enough"
    log.info("bf16 moves its predictions by %.2g nats a token, so %s.", divergence, verdict)
    return needs_fp32


def record_need(folder: str, needs_fp32: bool) -> None:
    record = {"version": FORMAT_VERSION, "needs_fp32": needs_fp32}
    storage.write(f"{folder}/{RECORD}", json.dumps(record).encode() + b"\n")


def recorded_need(folder: str) -> bool | None:
    """What a model folder records, or None if it was never measured."""
    if not storage.is_file(file := f"{folder}/{RECORD}"):
        return None
    content = storage.read(file, slice(MAX_RECORD_BYTES + 1))
    fix = "Remove it, and the model is measured whenever it is opened."
    return parse_record(content, file, schemas.PRECISION, fix, MAX_RECORD_BYTES).needs_fp32
