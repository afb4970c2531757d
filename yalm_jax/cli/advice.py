# ruff: noqa: F401, I001
from yalm_jax.errors import advice_for, exit_status as status_for  # MOVED
