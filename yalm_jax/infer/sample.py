"""A short sample from a small model. It recomputes the whole window for every token."""

import numpy as np

from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.infer.load import Model

TEMPERATURE = 0.7


def sample_text(
    model: Model, tokenizer: Tokenizer, prompt: str, window: int, count: int, seed: int = 0
) -> str:
    rng = np.random.default_rng(seed)
    tokens = [tokenizer.bos, *tokenizer.encode([prompt])[0].tolist()]
    for _ in range(count):
        context = tokens[-window:]
        # One padded shape compiles once, and causal attention never looks at the padding.
        logits = np.asarray(model(np.pad(context, (0, window - len(context)))))[len(context) - 1]
        scores = logits[: tokenizer.vocab_size] / TEMPERATURE + rng.gumbel(size=tokenizer.vocab_size)
        tokens.append(int(scores.argmax()))
        if tokens[-1] == tokenizer.eos:
            break
    return tokenizer.decode(tokens)
