"""Pytrees and sharded arrays: their paths, roles and tiles, and their copies on the host."""

from yalm_jax.excp.arrays import boxes, host, tiles, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.snapshot import Snapshot, take_snapshot

__all__ = ["Box", "Snapshot", "boxes", "host", "take_snapshot", "tiles", "trees"]
