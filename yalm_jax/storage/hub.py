"""Downloads files from the Hugging Face Hub through its own client, which shows progress and caches them."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

from yalm_jax.errors import DamagedError, StorageError, UserError
from yalm_jax.storage.disk import Disk

SCHEME = "hf://"
NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_ADDRESS = re.compile(rf"{SCHEME}(?P<name>{NAME})(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?/?")


def is_on_hub(address: str) -> bool:
    return address.startswith(SCHEME)


class Repository:
    """A model's repository. All files come from the commit that gave the first."""

    def __init__(self, address: str) -> None:
        if not (match := _ADDRESS.fullmatch(address)):
            raise UserError(
                f"Cannot open {address}. Give a model's repository as hf://ORG/NAME, or with a branch, a tag "
                "or a commit as hf://ORG/NAME@REVISION."
            )
        self.name: str = match["name"]
        self.revision: str | None = match["revision"]

    def download(self, path: str) -> Path | None:
        """A file's place in the cache, or None if the repository has no such file."""
        from huggingface_hub import hf_hub_download

        try:
            file = Path(hf_hub_download(self.name, path, revision=self.revision))
        except Exception as error:  # its errors come from whichever HTTP library it uses
            if self._is_absent(path, error):
                return None
            raise StorageError(f"the hub gave no {path} for it: {_cause(error)}") from None
        self.revision = file.parents[path.count("/")].name
        return file

    def children(self, folder: str) -> list[str]:
        """The paths of the files in one of its folders."""
        from huggingface_hub import list_repo_files

        try:
            paths = list_repo_files(self.name, revision=self.revision)
        except Exception as error:
            raise StorageError(f"the hub did not list its files: {_cause(error)}") from None
        return [path for path in paths if path.rpartition("/")[0] == folder]

    def _is_absent(self, path: str, error: Exception) -> bool:
        """Whether the hub has said so, now or earlier. A hub that is out of reach says nothing."""
        from huggingface_hub import errors, try_to_load_from_cache

        if not isinstance(error, errors.LocalEntryNotFoundError):
            return isinstance(error, errors.EntryNotFoundError)
        # A mirror may answer without the header by which the client knows a missing file.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
            return True
        return not isinstance(try_to_load_from_cache(self.name, path, revision=self.revision), str | None)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


class HubFolder:
    """A read-only backend of `storage` for the listed files of one commit. No other file is ever asked for.

    Args:
      repository: one that has downloaded a file, and so knows its commit.
      sizes: the bytes of each file, by its path.
    """

    def __init__(self, repository: Repository, sizes: Mapping[str, int]) -> None:
        self.address = f"{SCHEME}{repository.name}@{repository.revision}"
        self._repository, self._sizes = repository, sizes
        self._downloaded: dict[str, Path] = {}

    def read(self, address: str, part: slice) -> bytes:
        return Disk().read(str(self._download(address)), part) if self.size(address) else b""

    def size(self, address: str) -> int:
        if (size := self._sizes.get(self._path(address))) is None:
            raise FileNotFoundError(address)
        return size

    def children(self, directory: str) -> list[str]:
        return list({path.partition("/")[0] for path in self.sizes(directory)})

    def files(self, directory: str, depth: int) -> list[str]:
        return [path for path in self.sizes(directory) if path.count("/") < depth]

    def sizes(self, directory: str) -> dict[str, int]:
        start = self._path(f"{directory}/")
        return {path[len(start) :]: size for path, size in self._sizes.items() if path.startswith(start)}

    def _path(self, address: str) -> str:
        return address.removeprefix(f"{self.address}/")

    def _download(self, address: str) -> Path:
        if address not in self._downloaded:
            try:
                file = self._repository.download(self._path(address))
            except StorageError as error:
                raise StorageError(f"Cannot read {self.address}, because {error}") from None
            if file is None:
                raise DamagedError(address, "is missing, so the upload is not finished")
            if file.stat().st_size != self.size(address):
                raise DamagedError(address, "is not the size that it was published with")
            self._downloaded[address] = file
        return self._downloaded[address]
