"""Pytrees and sharded arrays: their paths, roles and tiles, and their copies on the host."""

from yalm_jax.excp.arrays.boxes import Box  # noqa: F401  # MOVED
from yalm_jax.excp.arrays.snapshot import Snapshot, take_snapshot  # noqa: F401  # MOVED
