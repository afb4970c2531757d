"""The errors that the command line prints without a traceback, and checks that raise them."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""

    exit_status = 1


class CheckpointError(ValueError):
    """A checkpoint cannot be saved or restored as asked. The message names the cause.

    Example:
      >>> excp.Chain("zip")
      Traceback (most recent call last):
      yalm_jax.errors.CheckpointError: Unknown codec 'zip'. Choose one of: resume, ...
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


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_at_least(minimum: int, section: object, prefix: str, *keys: str) -> None:
    """Checks the named fields of a config section; those left unset pass."""
    for key in keys:
        value = getattr(section, key)
        require(value is None or value >= minimum, f"{prefix}{key} must be at least {minimum}, not {value}.")


def install_command(extra: str) -> str:
    """pip finds the extra in the installed package, whether that came from a wheel or from a checkout."""
    return f"pip install 'yalm-jax[{extra}]'"
