from yalm_jax.excp.history.marks import is_clock_step, seems_clock_step  # noqa: F401  # MOVED
