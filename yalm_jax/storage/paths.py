"""Checks the addresses that users type."""

import os
import re
from pathlib import Path

from yalm_jax import storage
from yalm_jax.errors import require

Address = str | os.PathLike[str]
"""A local path, or gs://BUCKET/PATH or s3://BUCKET/PATH."""


def require_known(key: str, address: str) -> None:
    """Refuses a mistyped bucket or an unexpanded variable, which would pass for an odd local folder."""
    if re.fullmatch(r"(gs|s3)://[^/].*", address):
        return
    require(
        storage.is_local(address) and (not re.match(r"(?i)(gs|s3):", address) or os.path.exists(address)),
        f"{key} must be a local folder, gs://BUCKET/PATH or s3://BUCKET/PATH, not {address}.",
    )
    if variable := re.search(r"\$[{A-Za-z_][^/]*", address):
        require(
            os.path.exists(os.path.expanduser(address[: variable.end()])),
            f"{key} holds {variable[0]}, but variables are not expanded. Write out {address} in full.",
        )


def parse_address(address: Address) -> str:
    """Checks an address that a user gave, expands `~`, and drops a slash at its end."""
    require_known("A path", text := str(address))
    return str(Path(os.path.expanduser(text))) if storage.is_local(text) else text.rstrip("/")


def local_path(address: Address, content: str) -> Path:
    """The path of an input that is read by seeking or streaming. `content` names it in the refusal."""
    require(storage.is_local(str(address)), f"{address} is not local. Copy or mount {content} first.")
    return Path(os.path.expanduser(address))
