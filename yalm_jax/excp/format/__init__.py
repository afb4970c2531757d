"""The files of a checkpoint, and how steps are laid out."""
