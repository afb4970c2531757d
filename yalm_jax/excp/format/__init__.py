"""The files of a checkpoint, and the storage that holds them."""
