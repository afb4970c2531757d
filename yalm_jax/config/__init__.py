"""A run's configuration: its keys, and how files and overrides are read."""
