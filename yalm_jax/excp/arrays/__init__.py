"""Pytrees and sharded arrays: their paths, roles and pieces."""

from yalm_jax.excp.arrays import boxes
from yalm_jax.excp.arrays.boxes import Box
from yalm_jax.excp.errors import PeerError

__all__ = ["Box", "PeerError", "boxes"]
