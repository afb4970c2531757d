# ruff: noqa: F401, I001
from yalm_jax.parallel.peers import Line, all_sum, broadcast, gather, on_any_process  # MOVED
from yalm_jax.parallel.peers import raise_if_peer_failed, together as all_or_none  # MOVED
