"""Benchmarks. Run one from the repository's root: `python -m scripts.bench.speed.decode --help`."""
