"""Weights to and from other projects' formats, and averages of a run's steps."""
