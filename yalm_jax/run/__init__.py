"""What a run or an import leaves on disk."""
