"""The errors of saving and restoring."""


class CheckpointError(ValueError):
    """A checkpoint cannot be saved or restored as asked. The message names the cause.

    Example:
      >>> excp.Chain("zip")
      Traceback (most recent call last):
      yalm_jax.excp.errors.CheckpointError: Unknown codec 'zip'. Choose one of: resume, ...
    """


class PeerError(CheckpointError):
    """Another process failed at what this one was doing with it."""


class TakenError(CheckpointError):
    """Another job is writing to the folder."""

    def __str__(self) -> str:
        return f"Another process is already using {self.args[0]}. Stop it, or use another folder."


class DamagedError(CheckpointError):
    """A stored file is missing, or does not hold what was written."""

    def __init__(self, address: str, problem: str) -> None:
        super().__init__(address, problem)
        self.address, self.problem = address, problem

    def __str__(self) -> str:
        return f"{self.address} {self.problem}."


class StorageError(OSError):
    """The storage failed or refused. That says nothing about what it holds."""

    def __init__(self, message: str, transient: bool = False, is_throttled: bool = False) -> None:
        super().__init__(message)
        self.transient = transient
        """Whether a retry may succeed: true of an outage, false of a lack of permission or room."""
        self.is_throttled = is_throttled
        """Whether the storage went on asking for fewer requests."""
        self.exit_status = 7 if transient else 1
