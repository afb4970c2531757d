"""`yalm check`: tries, on the real cluster, everything that a run will need.

Each check returns what it measured, or raises a `UserError` that names the fix. It does the same on every
process, so that all go on to the next check together.
"""
