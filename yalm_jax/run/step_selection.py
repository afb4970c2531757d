from yalm_jax.run.histories import select_steps  # noqa: F401  # MOVED
