"""Text to tokens, token stores, and the stream of batches."""
