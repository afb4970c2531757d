"""Errors that the user can mend. The command line prints them without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""

    exit_status = 1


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
