"""Models as Hugging Face folders, written a shard at a time and without PyTorch or `transformers`."""
