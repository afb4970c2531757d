"""Series of checkpoints: saving against a parent, retention, and restoring."""
