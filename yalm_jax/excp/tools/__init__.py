"""What `yalm ckpt` does to a folder of checkpoints."""
