from yalm_jax.data.tokenizer import CORES, train_tokenizer  # noqa: F401  # MOVED
