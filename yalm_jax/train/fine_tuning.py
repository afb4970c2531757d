from yalm_jax.train.state import first_state  # noqa: F401  # MOVED
