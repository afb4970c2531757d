from yalm_jax.data.stream import Mixture  # noqa: F401  # MOVED
