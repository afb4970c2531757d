"""Devices and processes: the job, its mesh, the sharding of tensors, and the compiler."""
