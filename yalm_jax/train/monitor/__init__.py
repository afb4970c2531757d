"""Where a run's metrics and profiles go."""
