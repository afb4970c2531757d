"""What runs on the devices: the training step, its optimizer and its batches."""
