"""What `yalm ckpt` does to a folder of checkpoints."""

from yalm_jax.excp.tools.compress import ORIGINAL, Contents, SourceStep, compress_series, custom_metadata
from yalm_jax.excp.tools.copy import copy_folder
from yalm_jax.excp.tools.export import open_in_order, open_manager, replay, write_safetensors, write_stock
from yalm_jax.excp.tools.inventory import UNCOMPRESSED_BYTES, CheckpointSummary, Inventory, take_inventory
from yalm_jax.excp.tools.stock_series import find_stock_series, write_stock_step
from yalm_jax.excp.tools.thin import thin_series

__all__ = [
    "ORIGINAL",
    "UNCOMPRESSED_BYTES",
    "CheckpointSummary",
    "Contents",
    "Inventory",
    "SourceStep",
    "compress_series",
    "copy_folder",
    "custom_metadata",
    "find_stock_series",
    "open_in_order",
    "open_manager",
    "replay",
    "take_inventory",
    "thin_series",
    "write_safetensors",
    "write_stock",
    "write_stock_step",
]
