"""Pytrees and sharded arrays: their paths, roles and tiles, and their copies on the host."""

from yalm_jax.excp.arrays import boxes, collectives, host, tiles, trees
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.arrays.snapshot import Snapshot, take_snapshot
from yalm_jax.excp.errors import PeerError

__all__ = ["Box", "PeerError", "Snapshot", "boxes", "collectives", "host", "take_snapshot", "tiles", "trees"]
