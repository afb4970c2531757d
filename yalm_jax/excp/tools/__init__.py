"""What `yalm ckpt` does to a folder of checkpoints."""

from yalm_jax.excp.tools.compress import Contents, SourceStep, compress_series, original_of
from yalm_jax.excp.tools.copy import Copied, copy_folder
from yalm_jax.excp.tools.export import export_steps, replay, restore_on_cpu, warn_of_loss
from yalm_jax.excp.tools.inventory import (
    UNCOMPRESSED_BYTES,
    CheckpointSummary,
    Inventory,
    take_inventory,
    verify_steps,
)
from yalm_jax.excp.tools.stock_series import find_stock_series, write_stock_step
from yalm_jax.excp.tools.thin import thin_series

__all__ = [
    "UNCOMPRESSED_BYTES",
    "CheckpointSummary",
    "Contents",
    "Copied",
    "Inventory",
    "SourceStep",
    "compress_series",
    "copy_folder",
    "export_steps",
    "find_stock_series",
    "original_of",
    "replay",
    "restore_on_cpu",
    "take_inventory",
    "thin_series",
    "verify_steps",
    "warn_of_loss",
    "write_stock_step",
]
