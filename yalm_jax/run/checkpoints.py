from yalm_jax.excp.history import CHAIN, tiers  # noqa: F401  # MOVED
from yalm_jax.excp.history import EXACT_COPY as EXACT  # noqa: F401  # MOVED
