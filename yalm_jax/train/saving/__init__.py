"""Saving a run while it trains, and restoring it."""
