"""The codec of the ExCP paper."""
