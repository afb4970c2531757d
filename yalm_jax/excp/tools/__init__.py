"""What `yalm ckpt` does to a folder of checkpoints."""

from yalm_jax.excp.tools.compress import compress_series
from yalm_jax.excp.tools.copy import copy_folder
from yalm_jax.excp.tools.export import open_in_order, open_manager, replay, write_safetensors, write_stock
from yalm_jax.excp.tools.inventory import CheckpointSummary, take_inventory
from yalm_jax.excp.tools.thin import thin_series

__all__ = [
    "CheckpointSummary",
    "compress_series",
    "copy_folder",
    "open_in_order",
    "open_manager",
    "replay",
    "take_inventory",
    "thin_series",
    "write_safetensors",
    "write_stock",
]
