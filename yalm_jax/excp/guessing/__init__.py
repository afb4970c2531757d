"""Guesses the roles in a state that comes from a user, by its types, names and values."""
