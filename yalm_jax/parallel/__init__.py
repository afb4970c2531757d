"""The device mesh and the table that maps tensors onto it."""
