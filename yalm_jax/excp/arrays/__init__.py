"""Pytrees and sharded arrays: their paths, roles and pieces."""
