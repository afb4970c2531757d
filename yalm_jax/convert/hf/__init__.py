"""Models as `transformers` stores them, in both directions."""
