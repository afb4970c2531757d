"""Histories that other trainers wrote, as sources of a chain and as what that gives back."""
