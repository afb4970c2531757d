from yalm_jax.excp.codecs.protocol import Parameter  # noqa: F401  # MOVED
