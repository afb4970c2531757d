from yalm_jax.run.model_folder import record_need, recorded_need  # noqa: F401  # MOVED
