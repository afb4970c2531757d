"""The trainer: configuration, optimizer, step, loop and run folder."""
