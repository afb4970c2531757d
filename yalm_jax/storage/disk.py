"""One try at each of the operations of `storage`, on a file system."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from yalm_jax.storage.failures import ABSENT


class Disk:
    """A file system. Nothing here locks a file, which Lustre and some NFS mounts refuse."""

    def read(self, address: str, part: slice) -> bytes:
        with open(address, "rb") as file:
            start, stop, _ = part.indices(os.fstat(file.fileno()).st_size)
            file.seek(start)
            return file.read(max(0, stop - start))

    def write(self, address: str, chunks: Callable[[], Iterable[bytes]]) -> None:
        with self._replacing(address) as file:
            file.writelines(chunks())

    def copy(self, source: str, target: str) -> None:
        with open(source, "rb") as original, self._replacing(target) as file:
            shutil.copyfileobj(original, file)

    def size(self, address: str) -> int | None:
        status = os.stat(address)
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def identity(self, address: str) -> object:
        status = os.stat(address)
        return status.st_dev, status.st_ino

    def children(self, directory: str) -> list[str]:
        return os.listdir(directory)

    def files(self, directory: str, depth: int) -> list[str]:
        found = []
        # A live run renames and deletes while a reader looks.
        with contextlib.suppress(*ABSENT), os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir():
                    found.append(entry.name)
                elif depth > 1:
                    found += [f"{entry.name}/{path}" for path in self.files(entry.path, depth - 1)]
        return found

    def sizes(self, directory: str) -> dict[str, int]:
        found = {}
        for path in self.files(directory, 64):
            with contextlib.suppress(FileNotFoundError):
                found[path] = os.stat(f"{directory}/{path}").st_size
        return found

    def link(self, source: str, target: str) -> None:
        self._make_directory(os.path.dirname(target))
        try:
            os.link(source, target)
        except FileExistsError:  # an earlier try may have worked, although it reported a failure
            if not os.path.samefile(source, target):
                raise

    def rename(self, source: str, target: str) -> None:
        self._make_directory(os.path.dirname(target))
        try:
            os.rename(source, target)
        except FileNotFoundError:  # likewise
            os.stat(target)
        self.sync(os.path.dirname(target))

    def sync(self, directory: str) -> None:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # as network mounts answer
                raise
        finally:
            os.close(descriptor)

    def remove(self, address: str) -> None:
        os.unlink(address)

    def remove_if_empty(self, directory: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(directory)

    def remove_tree(self, directory: str) -> None:
        def unless_gone(_function: object, _path: str, failure: Any) -> None:
            if not isinstance(failure[1], FileNotFoundError):
                raise failure[1]

        if os.path.islink(directory):
            os.unlink(directory)  # of a step that the user keeps elsewhere, only the link is ours
        else:
            shutil.rmtree(directory, onerror=unless_gone)

    def _make_directory(self, directory: str) -> None:
        # `exist_ok` would report a failed `stat` as "File exists". The next call names the real cause.
        with contextlib.suppress(FileExistsError):
            os.makedirs(directory)

    @contextlib.contextmanager
    def _replacing(self, address: str) -> Iterator[BinaryIO]:
        directory, name = os.path.split(os.path.abspath(address))
        self._make_directory(directory)
        partial = f"{directory}/.{name}.partial-{secrets.token_hex(4)}"
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, address)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise
        self.sync(directory)
