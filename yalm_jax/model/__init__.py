"""The YaLM transformer, its kernels, its precision and its loss."""
