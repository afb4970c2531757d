"""How many threads are worth starting."""

import os


def usable_cores() -> int:
    """The cores that this process may run on, which a scheduler may make fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
