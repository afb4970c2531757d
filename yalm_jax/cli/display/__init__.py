"""Tables and progress bars for the terminal."""

DIVERGENCE_LEGEND = (
    "Divergence estimates the KL from the true model to the restored one, in nats a token. "
    "Previous is the same for the checkpoint before."
)
