from yalm_jax.errors import UserError


def advice_for(error: BaseException) -> str | None:
    """What to tell the user, or None for a fault of ours, which keeps its traceback."""
    if isinstance(error, UserError | OSError):
        return str(error)
    from yalm_jax.excp import CheckpointError  # slow to import

    if isinstance(error, CheckpointError):
        return str(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return (
            "Out of memory. Use more devices. In training, lower micro_batch or set model.remat=full; "
            "elsewhere, lower --batch-size."
        )
    return None
