"""The code that an export carries with it. Nothing here imports yalm_jax, or is imported by it."""
