"""The errors that the command line prints without a traceback, their exit statuses, and checks."""

import re
import sys

OUTAGE_STATUS, DEVICE_FAULT_STATUS = 7, 8
_OUT_OF_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED|out.of.memory|_ALLOC_FAILED|_ALLOCATION_FAILED", re.IGNORECASE
)
_RUNTIME_STATUS = re.compile(r"(ABORTED|FAILED_PRECONDITION|INTERNAL|RESOURCE_EXHAUSTED|UNKNOWN): ")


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


class PeerError(UserError, CheckpointError):
    """Another process failed at what this one was doing with it. It has that failure's exit status."""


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
        self.exit_status = OUTAGE_STATUS if transient else 1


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


def is_from_runtime(error: BaseException) -> bool:
    """Whether XLA's runtime raised it. A compiled call passes some of its errors on as a plain ValueError."""
    if type(error) is ValueError:
        return bool(_RUNTIME_STATUS.match(str(error)))
    jax = sys.modules.get("jax")  # some commands never import it
    return jax is not None and isinstance(error, jax.errors.JaxRuntimeError)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def is_device_fault(error: BaseException) -> bool:
    """Such as a CUDA error or a TPU's halt, which another launch may mend, unlike a lack of memory.

    Their wording varies, so all the runtime's other errors count.
    """
    return is_from_runtime(error) and not is_out_of_memory(error)


def exit_status(error: BaseException) -> int:
    return getattr(error, "exit_status", DEVICE_FAULT_STATUS if is_device_fault(error) else 1)


def advice_for(error: BaseException) -> str | None:
    """What to tell the user, or None for a fault of ours, which keeps its traceback."""
    if isinstance(error, UserError | CheckpointError | OSError):
        return str(error)
    if is_out_of_memory(error):
        return (
            "Out of memory. Use more devices. In training, lower micro_batch or set model.remat=full; "
            "elsewhere, lower --batch-size."
        )
    if is_device_fault(error):
        return f"A device or its runtime has failed. Run the same command again. ({first_line(error)})"
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
