"""`yalm check`: tries, on the real cluster, everything that a run will need.

Each check returns what it measured, or raises a `UserError` that names the fix. Every process runs every
check.
"""
