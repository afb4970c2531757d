"""Kernels, custom gradients and the scan over layers: how the model is made fast and small."""
