"""What `yalm ckpt` does to a folder of checkpoints."""

from yalm_jax.excp.tools.compress import Contents, SourceStep, compress_series, original_of
from yalm_jax.excp.tools.copy import copy_folder
from yalm_jax.excp.tools.export import open_in_order, open_manager, replay, write_safetensors, write_stock
from yalm_jax.excp.tools.inventory import UNCOMPRESSED_BYTES, CheckpointSummary, Inventory, take_inventory
from yalm_jax.excp.tools.stock_series import find_stock_series, write_stock_step
from yalm_jax.excp.tools.thin import thin_series

__all__ = [
    "UNCOMPRESSED_BYTES",
    "CheckpointSummary",
    "Contents",
    "Inventory",
    "SourceStep",
    "compress_series",
    "copy_folder",
    "find_stock_series",
    "open_in_order",
    "open_manager",
    "original_of",
    "replay",
    "take_inventory",
    "thin_series",
    "write_safetensors",
    "write_stock",
    "write_stock_step",
]
