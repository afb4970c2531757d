# ruff: noqa: F401
from yalm_jax.errors import DEVICE_FAULT_STATUS, exit_status, is_device_fault, is_from_runtime  # MOVED
