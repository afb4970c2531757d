"""What is on disk: run folders, with their logs and checkpoints, and model folders."""
