"""What `yalm ckpt` does to a folder of checkpoints."""

# ruff: noqa: F401, I001
from yalm_jax.excp.tools.compress import Contents, SourceStep, compress_series  # MOVED
from yalm_jax.excp.tools.compress import original_of  # MOVED
from yalm_jax.excp.tools.copy import Copied, copy_folder  # MOVED
from yalm_jax.excp.tools.export import export_steps, replay, restore_on_cpu  # MOVED
from yalm_jax.excp.tools.export import warn_of_loss  # MOVED
from yalm_jax.excp.tools.inventory import UNCOMPRESSED_BYTES, CheckpointSummary, Inventory  # MOVED
from yalm_jax.excp.tools.inventory import take_inventory, verify_steps  # MOVED
from yalm_jax.excp.tools.stock_series import find_stock_series, write_stock_step  # MOVED
from yalm_jax.excp.tools.thin import thin_series  # MOVED
