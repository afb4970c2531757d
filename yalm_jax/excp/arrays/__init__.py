"""Pytrees and sharded arrays: their paths, roles and tiles, and their copies on the host."""
