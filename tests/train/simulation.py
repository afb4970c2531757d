"""A disk and a bucket whose whole content can be saved and put back, and whose operations fail on demand."""

import errno
import os
import threading
from pathlib import Path

from yalm_jax import storage

CHANGES = {"write", "copy", "link", "rename", "remove", "remove_tree"}


class Disk:
    def __init__(self, folder):
        self.root, self.backend = str(folder), storage.Disk()

    def snapshot(self):
        """Each file's content, and None for a directory. Hard links to one file share one object."""
        contents, found = {}, {}
        for directory, _, names in os.walk(self.root):
            found[directory] = None
            for file in (f"{directory}/{name}" for name in names):
                found[file] = contents.setdefault(os.stat(file).st_ino, bytearray(Path(file).read_bytes()))
        return found

    def load(self, snapshot):
        for directory, _, names in os.walk(self.root, topdown=False):
            for name in names:
                os.unlink(f"{directory}/{name}")
            if directory not in snapshot:  # removing a directory is slow
                os.rmdir(directory)
        written = {}
        for path, content in snapshot.items():
            if content is None:
                os.makedirs(path, exist_ok=True)
            elif written.setdefault(id(content), path) == path:
                Path(path).write_bytes(content)
            else:
                os.link(written[id(content)], path)


class Bucket:
    """Stands in for fsspec's client: flat keys, and no links, renames, appends or locks."""

    root = "s3://simulated"

    def __init__(self):
        self.backend, self._objects = storage.Bucket(self), {}

    def snapshot(self):
        return dict(self._objects)

    def load(self, snapshot):
        self._objects = dict(snapshot)

    def cat_file(self, address, start=None, end=None, **_):
        if address not in self._objects:
            raise FileNotFoundError(address)
        return self._objects[address][start:end]

    def pipe_file(self, address, content, **_):
        self._objects[address] = bytes(content)

    def cp_file(self, source, target, **_):
        self._objects[target] = self.cat_file(source)

    def rm_file(self, address, **_):
        self._objects.pop(address, None)

    def info(self, address, **_):
        return {"type": "file", "size": len(self.cat_file(address))}

    def find(self, directory, **_):
        below = [address for address in self._objects if address.startswith(f"{directory}/")]
        return {address.removeprefix("s3://"): self.info(address) for address in below}

    def ls(self, directory, **_):
        depth = directory.count("/")
        return {"/".join(key.split("/")[:depth]) for key in self.find(directory)}


class Faulty:
    """Takes a backend's place, and numbers its operations on the storage under test."""

    def __init__(self, medium):
        self._medium = medium
        self.arm()

    def arm(self, failing=(), takes_effect=False, before_change=lambda: None):
        """Operations with these numbers fail. With `takes_effect`, it is only their answer that is lost."""
        self.operations = []
        self._failing, self._takes_effect, self._before_change = failing, takes_effect, before_change

    def __getattr__(self, operation):
        def run(address, *arguments):
            real = getattr(self._medium.backend, operation)
            # A lease's requests come from a thread of its own, so they would shift the numbers.
            if not address.startswith(self._medium.root) or threading.current_thread().name == "lease":
                return real(address, *arguments)
            fails = len(self.operations) in self._failing
            self.operations.append((operation, address))
            if fails and not self._takes_effect:
                raise OSError(errno.EIO, "Simulated failure")
            if operation in CHANGES:
                self._before_change()
            if operation == "remove_tree" and storage.is_local(address):  # which is not one act
                for path in self._medium.backend.files(address, 64):
                    os.unlink(f"{address}/{path}")
                    self._before_change()
            result = real(address, *arguments)
            if fails:
                raise OSError(errno.EIO, "Simulated loss of the answer")
            return result

        return run
