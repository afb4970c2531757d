"""The trainer: setting up, the step, the loop, saving, the guard and rollback."""
