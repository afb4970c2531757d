"""Series of checkpoints: saving against a parent, and restoring."""
