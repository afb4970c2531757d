from yalm_jax.data.kinds import HEAD_BYTES, require_downloaded  # noqa: F401  # MOVED
